//! [`KeptMessages`]: messages in flight that a persistent session has to send again when it resumes, and that its shard
//! does not have: retained ones, and those that a group has given it at QoS 2.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};

use crate::model::ids::{ConsumerId, MessageId};
use crate::model::message::Message;
use crate::model::time::Timestamp;

/// Messages at QoS 1 are only stored as the connection closes, or when they take this much memory.
const UNSAVED_BYTES_MAX: usize = 1 << 20;

/// The order of these fields is part of the stored format.
#[derive(Serialize, Deserialize)]
pub(super) struct Kept {
    /// As it was sent, and when.
    pub message: Message,
    pub sent_at: Timestamp,
    pub qos: u8,
    pub ids: Vec<u32>,
}

/// A message in a group's queue, which leaves that in the commit that stores it for the session.
pub(super) type GroupDelivery = (ConsumerId, MessageId);

/// All by packet id.
#[derive(Default)]
pub(super) struct KeptMessages {
    unsaved: BTreeMap<u16, (Kept, Option<GroupDelivery>)>,
    unsaved_bytes: usize,
    saved: BTreeSet<u16>,
    /// Those that are stored, and that the client no longer needs.
    obsolete: BTreeSet<u16>,
    /// Those of an earlier connection, in the order in which they were sent.
    to_resend: VecDeque<(u16, Kept)>,
}

impl KeptMessages {
    pub(super) fn restore(mut stored: Vec<(u16, Kept)>) -> Self {
        stored.sort_by_key(|(_, kept)| kept.sent_at);
        Self { saved: stored.iter().map(|(id, _)| *id).collect(), to_resend: stored.into(), ..Self::default() }
    }

    pub(super) fn keep(&mut self, packet_id: u16, kept: Kept, from: Option<GroupDelivery>) {
        self.unsaved_bytes += kept.message.size();
        self.obsolete.remove(&packet_id);
        self.unsaved.insert(packet_id, (kept, from));
    }

    /// For any packet id that the client has answered.
    pub(super) fn forget(&mut self, packet_id: u16) {
        self.unsaved_bytes -= self.unsaved.remove(&packet_id).map_or(0, |(kept, _)| kept.message.size());
        if self.saved.remove(&packet_id) {
            self.obsolete.insert(packet_id);
            self.to_resend.retain(|(id, _)| *id != packet_id);
        }
    }

    /// The packet id and QoS of each that has yet to be sent again.
    pub(super) fn awaiting_resend(&self) -> impl Iterator<Item = (u16, u8)> {
        self.to_resend.iter().map(|(id, kept)| (*id, kept.qos))
    }

    pub(super) fn next_to_resend(&mut self) -> Option<(u16, Kept)> {
        self.to_resend.pop_front()
    }

    pub(super) fn is_changed(&self) -> bool {
        !self.unsaved.is_empty() || !self.obsolete.is_empty()
    }

    pub(super) fn must_be_saved(&self) -> bool {
        self.unsaved_bytes > UNSAVED_BYTES_MAX
    }

    /// Call it only to store the result.
    pub(super) fn take_unsaved(&mut self) -> BTreeMap<u16, (Kept, Option<GroupDelivery>)> {
        self.unsaved_bytes = 0;
        self.saved.extend(self.unsaved.keys());
        std::mem::take(&mut self.unsaved)
    }

    /// Call it only to delete the result.
    pub(super) fn take_obsolete(&mut self) -> BTreeSet<u16> {
        std::mem::take(&mut self.obsolete)
    }
}
