//! [`PackLog`]: the packs of one priority, in order, some in memory and the rest in gaps.

use std::collections::BTreeMap;
use std::ops::Range;

use super::gaps::Gaps;
use super::pack::{Pack, Slot, WAKE_STEP_MS};
use crate::model::ids::MessageId;

/// A pack on disk is read once for each time at which messages in it expire or are due. So one whose messages have more
/// than [`TTLS_MAX`] different TTLs or delays is kept this small.
const SCATTERED_PACK_BYTES: usize = 4 << 10;
const TTLS_MAX: usize = 3;

/// Packs in memory, from their first id to their index in the slab.
pub(super) type PackSet = BTreeMap<MessageId, usize>;

#[derive(Debug, Default)]
pub(super) struct PackLog {
    pub packs: PackSet,
    pub with_ready: PackSet,
    pub with_held: PackSet,
    pub open: Option<OpenPack>,
    pub gaps: Gaps,
    /// Gaps before this id hold only delayed messages, which the wake index brings back.
    pub unread_from: MessageId,
}

impl PackLog {
    /// The first gap that may hold ready messages.
    pub(super) fn unread(&self) -> Option<Range<MessageId>> {
        self.gaps.at_or_after(self.unread_from)
    }

    /// The only pack in memory that can have this id.
    pub(super) fn pack_around(&self, id: MessageId) -> Option<usize> {
        self.packs.range(..=id).next_back().map(|(_, pack)| *pack)
    }
}

/// The pack that takes a log's new messages, until it is full or its commit is taken.
#[derive(Debug)]
pub(super) struct OpenPack {
    pub index: usize,
    /// The different TTLs of its messages, in steps of the wake index.
    ttls: [Option<u64>; TTLS_MAX],
    has_more_ttls: bool,
}

/// How large a new pack may grow.
#[derive(Clone, Copy)]
pub(super) struct PackSize {
    pub slots: usize,
    pub bytes: usize,
}

impl OpenPack {
    pub(super) fn new(index: usize, first: &Slot) -> Self {
        let mut open = Self { index, ttls: [None; TTLS_MAX], has_more_ttls: false };
        open.note_ttl(first);
        open
    }

    /// Whether `slot` may join the pack. If not, the pack must be closed.
    pub(super) fn accepts(&mut self, pack: &Pack, slot: &Slot, weight: usize, max: PackSize) -> bool {
        self.note_ttl(slot);
        let bytes_max = if self.has_more_ttls { max.bytes.min(SCATTERED_PACK_BYTES) } else { max.bytes };
        pack.slots.len() < max.slots && pack.bytes + weight <= bytes_max
    }

    fn note_ttl(&mut self, slot: &Slot) {
        if let Some(ttl) = slot.due(None).map(|due| due.ms_since(slot.id.time()) / WAKE_STEP_MS) {
            self.has_more_ttls |= !self.ttls.iter_mut().any(|known| *known.get_or_insert(ttl) == ttl);
        }
    }
}
