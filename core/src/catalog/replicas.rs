//! [`Replicas`]: how far each other node has applied the definitions, so that a change can wait for all of them.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::model::ids::NodeId;

#[derive(Default)]
pub(super) struct Replicas {
    applied: Mutex<BTreeMap<NodeId, u64>>,
    changed: Notify,
}

impl Replicas {
    pub(super) fn set_members(&self, members: impl Iterator<Item = NodeId>) {
        let mut applied = self.applied.lock();
        *applied = members.map(|node| (node, applied.get(&node).copied().unwrap_or(0))).collect();
        self.changed.notify_waiters();
    }

    pub(super) fn note_applied(&self, node: NodeId, version: u64) {
        if let Some(applied) = self.applied.lock().get_mut(&node) {
            *applied = version.max(*applied);
        }
        self.changed.notify_waiters();
    }

    pub(super) fn have_applied(&self, version: u64) -> bool {
        self.applied.lock().values().all(|applied| *applied >= version)
    }

    /// Returns when every member has applied `version`, or is a member no more.
    pub(super) async fn wait_for(&self, version: u64) {
        loop {
            let changed = self.changed.notified();
            if self.have_applied(version) {
                return;
            }
            changed.await;
        }
    }
}
