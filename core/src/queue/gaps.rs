//! [`Gaps`]: the ranges of message ids in which a log may have packs that are not in memory.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::model::ids::MessageId;

/// Disjoint ranges, each stored as its end and its start.
#[derive(Debug, Default)]
pub(super) struct Gaps(BTreeMap<MessageId, MessageId>);

impl Gaps {
    /// What lies at or after `id` of the first gap that has any such part.
    pub(super) fn at_or_after(&self, id: MessageId) -> Option<Range<MessageId>> {
        self.0.range(id.next()..).next().map(|(end, start)| id.max(*start)..*end)
    }

    /// Adds a gap, and joins it to those within `free`, a range around it in which no pack is in memory.
    pub(super) fn insert(&mut self, mut gap: Range<MessageId>, free: Range<MessageId>) {
        for (end, start) in self.0.extract_if(free.start.next()..=free.end, |_, _| true) {
            gap = gap.start.min(start)..gap.end.max(end);
        }
        self.0.insert(gap.end, gap.start);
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
}
