//! [`Gated`]: one node's way to the store.

use std::fmt::Debug;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::Notify;
use tokio::time::Instant;
use triq_storage::{Batch, MemoryStore, Page, PageLimit, Store, StoreError};

/// While it is shut, calls wait, as those of a paused process do.
pub(crate) struct Gated {
    store: Arc<MemoryStore>,
    is_open: AtomicBool,
    opened: Notify,
    made_at: Instant,
    trace: Mutex<DefaultHasher>,
    /// When the last call came, and how many have come at that instant.
    burst: Mutex<(Duration, u32)>,
}

impl Gated {
    pub(crate) fn new(store: Arc<MemoryStore>) -> Arc<Self> {
        let (opened, trace) = (Notify::new(), Mutex::default());
        Arc::new(Self { store, is_open: true.into(), opened, made_at: Instant::now(), trace, burst: Mutex::default() })
    }

    pub(crate) fn set_open(&self, is_open: bool) {
        self.is_open.store(is_open, Ordering::Relaxed);
        self.opened.notify_waiters();
    }

    /// A hash of the time and the keys of every call so far.
    pub(crate) fn trace(&self) -> u64 {
        self.trace.lock().unwrap().finish()
    }

    async fn pass(&self, keys: impl Hash + Debug) {
        let now = self.made_at.elapsed();
        (now, &keys).hash(&mut *self.trace.lock().unwrap());
        let burst = *self.burst.lock().unwrap();
        *self.burst.lock().unwrap() = (now, if burst.0 == now { burst.1 + 1 } else { 0 });
        // Virtual time stands still while a task is busy, so the test would never end.
        assert!(burst.1 != 20_000, "a node is in a loop, at {keys:?}");
        while !self.is_open.load(Ordering::Relaxed) {
            self.opened.notified().await;
        }
    }
}

#[async_trait::async_trait]
impl Store for Gated {
    async fn get(&self, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        self.pass(key).await;
        self.store.get(key).await
    }

    async fn scan(&self, range: Range<Bytes>, limit: PageLimit) -> Result<Page, StoreError> {
        self.pass(&range).await;
        self.store.scan(range, limit).await
    }

    async fn scan_back(&self, range: Range<Bytes>, limit: PageLimit) -> Result<Page, StoreError> {
        self.pass(&range).await;
        self.store.scan_back(range, limit).await
    }

    fn batch_bytes_max(&self) -> usize {
        self.store.batch_bytes_max()
    }

    async fn commit(&self, batch: Batch) -> Result<(), StoreError> {
        self.pass(batch.writes.iter().map(|write| write.key()).collect::<Vec<_>>()).await;
        self.store.commit(batch).await
    }
}
