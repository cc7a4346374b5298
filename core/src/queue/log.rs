//! [`Log`]: the packs of one priority, in order, some in memory and the rest in gaps.

use std::collections::BTreeMap;
use std::ops::Range;

use super::gaps::Gaps;
use crate::model::ids::MessageId;

/// Packs in memory, from their first id to their place in the queue's slab.
pub(super) type PackSet = BTreeMap<MessageId, usize>;

#[derive(Debug, Default)]
pub(super) struct Log {
    pub packs: PackSet,
    pub with_ready: PackSet,
    pub with_held: PackSet,
    /// The pack that takes new messages, until it is full or its commit is taken.
    pub open: Option<usize>,
    pub gaps: Gaps,
    /// Gaps before this id hold only delayed messages, which the wake index brings back.
    pub unread_from: MessageId,
}

impl Log {
    /// The first gap that may hold ready messages.
    pub(super) fn unread(&self) -> Option<Range<MessageId>> {
        self.gaps.at_or_after(self.unread_from)
    }

    /// The only pack in memory that can have this id.
    pub(super) fn pack_around(&self, id: MessageId) -> Option<usize> {
        self.packs.range(..=id).next_back().map(|(_, pack)| *pack)
    }
}
