//! [`Gaps`]: the ranges of message ids in which a log may have packs that are not in memory.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::model::ids::MessageId;

/// Disjoint ranges, each stored as its end and its start.
#[derive(Debug, Default)]
pub(super) struct Gaps(BTreeMap<MessageId, MessageId>);

impl Gaps {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// The first gap with ids at or after `id`, without the part of it that lies before `id`.
    pub(super) fn at_or_after(&self, id: MessageId) -> Option<Range<MessageId>> {
        self.0.range(id.next()..).next().map(|(end, start)| id.max(*start)..*end)
    }

    /// The rest of the gap that `id` is in, from `id` on.
    pub(super) fn starting_at(&self, id: MessageId) -> Option<Range<MessageId>> {
        self.at_or_after(id).filter(|gap| gap.start == id)
    }

    /// The last gap that has no id above `id`.
    pub(super) fn last_through(&self, id: MessageId) -> Option<Range<MessageId>> {
        self.0.range(..=id.next()).next_back().map(|(end, start)| *start..*end)
    }

    /// Adds a gap, and joins it to those within `free`, a range around it in which no pack is in memory.
    pub(super) fn insert(&mut self, mut gap: Range<MessageId>, free: Range<MessageId>) {
        for (end, start) in self.0.extract_if(free.start.next()..=free.end, |_, _| true) {
            gap = gap.start.min(start)..gap.end.max(end);
        }
        self.0.insert(gap.end, gap.start);
    }

    /// Joins the gaps within `free`, a range in which no pack is in memory.
    pub(super) fn join(&mut self, free: Range<MessageId>) {
        if let Some((&end, &start)) = self.0.range(free.start.next()..=free.end).next() {
            self.insert(start..end, free);
        }
    }

    pub(super) fn remove(&mut self, ids: &Range<MessageId>) {
        while let Some((&end, &start)) = self.0.range(ids.start.next()..).next()
            && start < ids.end
        {
            self.0.remove(&end);
            if start < ids.start {
                self.0.insert(ids.start, start);
            }
            if ids.end < end {
                self.0.insert(end, ids.end);
            }
        }
    }

    pub(super) fn take_all(&mut self) -> impl Iterator<Item = Range<MessageId>> + use<> {
        std::mem::take(&mut self.0).into_iter().map(|(end, start)| start..end)
    }
}
