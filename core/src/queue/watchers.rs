//! [`Watchers`]: readers that wait for a message to arrive, and take none.

use std::collections::BTreeMap;

use super::callers::CallerSession;
use crate::model::ids::{MessageId, NodeId};

#[derive(Default)]
pub(super) struct Watchers {
    /// By node and request number. Each waits for an id above the one that it names.
    waiting: BTreeMap<(NodeId, u64), (CallerSession, MessageId)>,
    /// No watcher names a lower id.
    lowest: Option<MessageId>,
}

impl Watchers {
    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub(super) fn add(&mut self, session: CallerSession, request: u64, after: MessageId) {
        self.waiting.insert((session.node, request), (session, after));
        self.lowest = Some(self.lowest.map_or(after, |lowest| lowest.min(after)));
    }

    pub(super) fn remove(&mut self, node: NodeId, request: u64) -> Option<CallerSession> {
        self.waiting.remove(&(node, request)).map(|(session, _)| session)
    }

    pub(super) fn remove_all_on(&mut self, node: NodeId) {
        self.waiting.retain(|(other, _), _| *other != node);
    }

    /// Removes the watchers for which `last_id` is news, and returns their sessions and request numbers.
    pub(super) fn take_woken(&mut self, last_id: MessageId) -> Vec<(CallerSession, u64)> {
        if self.lowest.is_none_or(|lowest| lowest >= last_id) {
            return Vec::new();
        }
        let woken = self.waiting.extract_if(.., |_, (_, after)| *after < last_id);
        let woken = woken.map(|((_, request), (session, _))| (session, request)).collect();
        self.lowest = self.waiting.values().map(|(_, after)| *after).min();
        woken
    }
}
