//! [`WakeIndex`]: what a queue knows of its stored index of packs by when a timer in them is next due.

use std::collections::VecDeque;

use crate::model::time::{Timestamp, lowest};
use crate::queue::records::Wake;

pub(super) struct WakeIndex {
    /// Entries that have been read and are due.
    due: VecDeque<Wake>,
    /// No other entry comes before this one.
    unread_from: Option<Wake>,
}

impl WakeIndex {
    pub(super) fn new(unread_from: Option<Wake>) -> Self {
        Self { due: VecDeque::new(), unread_from }
    }

    pub(super) fn due(&self) -> impl Iterator<Item = Wake> {
        self.due.iter().copied()
    }

    pub(super) fn pop_due(&mut self) {
        self.due.pop_front();
    }

    pub(super) fn unread_from(&self) -> Option<Wake> {
        self.unread_from
    }

    /// Where the next owner would have to start reading.
    pub(super) fn first(&self) -> Option<Wake> {
        lowest(self.due.front().copied(), self.unread_from)
    }

    pub(super) fn note_written(&mut self, wake: Wake) {
        self.unread_from = lowest(self.unread_from, Some(wake));
    }

    /// Takes in a page that was read from [`Self::unread_from`] on.
    pub(super) fn fill(&mut self, mut page: Vec<Wake>, now: Timestamp) {
        let due = page.partition_point(|wake| wake.at <= now);
        let after_last = page.last().map(|last| Wake { pack: last.pack.next(), ..*last });
        self.unread_from = page.get(due).copied().or(after_last);
        page.truncate(due);
        self.due = page.into();
    }
}
