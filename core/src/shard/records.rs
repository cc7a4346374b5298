//! What a shard stores. The order of all these fields and variants is part of the stored format.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::model::entry::Content;
use crate::model::ids::{ClientId, NodeId, UniqueId};
use crate::model::message::Message;
use crate::model::shard::{Arrival, Collected, SessionId, Slot, WillNote};
use crate::model::time::Timestamp;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct ShardHead {
    pub(super) next_message: u64,
    /// The number of each node's last request that was carried out.
    pub(super) applied: BTreeMap<NodeId, u64>,
    /// How many messages were taken in from each source that one commit could not finish.
    pub(super) begun: BTreeMap<Source, usize>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Source {
    Request(NodeId, u64),
    Inbox(UniqueId),
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Phase {
    Importing,
    Live,
    /// Its keys are being cleared.
    Ended,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct SessionRecord {
    pub(super) name: Bytes,
    pub(super) holder: Option<ClientId>,
    pub(super) life: Life,
    pub(super) backlog: BacklogRecord,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Life {
    pub id: SessionId,
    pub phase: Phase,
    /// When its last holder left.
    pub left_at: Timestamp,
    /// `u32::MAX` is for ever.
    pub expiry_s: u32,
    /// Without a holder, one whose timer is set.
    pub will: Option<Box<WillNote>>,
    pub unsure_until: u64,
    pub keeps_records: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct BacklogRecord {
    pub floor: u64,
    /// The positions that the session's packs have.
    pub packed: Range<u64>,
    pub dropped: u64,
    pub lapses: Lapses,
}

/// Runs of the oldest messages, all of which expire: where each run ends, and when its last message does.
pub(super) type Lapses = Box<[(u64, Timestamp)]>;

/// A session under its name, for listings. It changes only when a connection opens the session.
#[derive(Serialize, Deserialize)]
pub(crate) struct Head {
    pub id: SessionId,
    pub details: Bytes,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum WillTimer {
    Publish,
    Discard,
}

/// One session's copy of a message: its slot less the slot before, and how far its position is behind the message's
/// number, XORed with the same of the session before. So a session that is like the one before takes two bytes.
pub(super) type CopyStep = (Slot, u64);

/// What one commit has added to its sessions' backlogs, and what they have finished with.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct JournalRecord {
    /// No message of this record or a later one has a lower number.
    pub(super) messages_start: u64,
    /// Each with its sessions.
    pub(super) messages: Vec<(Arc<Collected>, Vec<CopyStep>)>,
    /// Each with the session's floor, and its count of dropped messages.
    pub(super) floors: Vec<(Slot, u64, u64)>,
}

/// A pack is a list of these.
#[derive(Serialize, Deserialize)]
pub(crate) enum Packed {
    Own(Timestamp, Message),
    /// The number of a [`StoredBody`].
    Shared(u64),
}

/// A message that packs refer to.
#[derive(Serialize, Deserialize)]
pub(crate) struct StoredBody {
    pub arrived: Timestamp,
    pub content: Content,
}

/// How many packs refer to a [`StoredBody`], and the blob that it holds.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct References {
    pub(super) count: u32,
    pub(super) blob: Option<UniqueId>,
}

/// Messages that another commit has stored for a shard, until its owner takes them in.
#[derive(Serialize, Deserialize)]
pub(crate) struct InboxRecord {
    pub vhost: String,
    pub arrivals: Vec<Arrival>,
}
