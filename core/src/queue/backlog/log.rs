//! [`PackLog`]: the packs of one priority, in order, some in memory and the rest in gaps.

use std::collections::BTreeMap;
use std::ops::Range;

use super::gaps::Gaps;
use super::pack::{Pack, WAKE_STEP_MS};
use crate::model::entry::Entry;
use crate::model::ids::MessageId;

/// Keeps a pack's progress, at worst, within one stored value.
const PACK_SLOTS_MAX: usize = 1000;
/// Replacing a value rewrites the progress record of its pack, which grows with the number of slots.
const LAST_VALUE_SLOTS_MAX: usize = 48;
/// A pack on disk is read once for each time at which messages in it expire. So one whose messages have more than
/// [`TTLS_MAX`] different TTLs is kept this small.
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

impl OpenPack {
    pub(super) fn new(index: usize, first: &Entry) -> Self {
        let mut open = Self { index, ttls: [None; TTLS_MAX], has_more_ttls: false };
        open.note_ttl(first);
        open
    }

    /// Whether `entry` may join the pack. If not, the pack must be closed.
    pub(super) fn accepts(&mut self, pack: &Pack, entry: &Entry, weight: usize, pack_bytes: usize) -> bool {
        self.note_ttl(entry);
        let slots_max = if entry.key.is_some() { LAST_VALUE_SLOTS_MAX } else { PACK_SLOTS_MAX };
        let bytes_max = if self.has_more_ttls { pack_bytes.min(SCATTERED_PACK_BYTES) } else { pack_bytes };
        pack.slots.len() < slots_max && pack.bytes + weight <= bytes_max
    }

    fn note_ttl(&mut self, entry: &Entry) {
        if let Some(ttl) = entry.ttl_ms.map(|ms| ms / WAKE_STEP_MS) {
            self.has_more_ttls |= !self.ttls.iter_mut().any(|known| *known.get_or_insert(ttl) == ttl);
        }
    }
}
