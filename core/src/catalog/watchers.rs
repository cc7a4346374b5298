//! [`QueueWatchers`]: wakes those who wait for a queue of some name to be declared or redefined.

use std::sync::Arc;

use tokio::sync::Notify;
use tokio::sync::futures::OwnedNotified;
use xxhash_rust::xxh3::xxh3_64;

const SLOTS: usize = 1024;

/// Names share a fixed number of slots, so nothing has to be removed, and a change wakes few who wait for another name.
pub(super) struct QueueWatchers(Vec<Arc<Notify>>);

impl QueueWatchers {
    pub(super) fn new() -> Self {
        Self((0..SLOTS).map(|_| Arc::default()).collect())
    }

    fn slot(&self, name: &str) -> &Arc<Notify> {
        &self.0[xxh3_64(name.as_bytes()) as usize % SLOTS]
    }

    /// Resolves after the next [`Self::wake`] for this name, even one that comes before the first poll.
    pub(super) fn next_wake(&self, name: &str) -> OwnedNotified {
        self.slot(name).clone().notified_owned()
    }

    pub(super) fn wake(&self, name: &str) {
        self.slot(name).notify_waiters();
    }
}
