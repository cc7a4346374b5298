//! [`Metered`]: a store that takes time as a disk does, and counts what it is asked to write.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use triq_core::*;
use triq_storage::{Batch, MemoryStore, Page, PageLimit, Store, StoreError, Write};

use crate::world::*;

const READ_MS: u64 = 1;
const COMMIT_MS: u64 = 2;
const COMMIT_BYTES_PER_MS: usize = 200_000;

pub(crate) struct Metered {
    store: Arc<MemoryStore>,
    written: AtomicUsize,
    most_deleted: AtomicUsize,
}

impl World {
    /// Restarts the first node on a metered store.
    pub(crate) async fn meter(&mut self) -> Arc<Metered> {
        let meter = Arc::new(Metered { store: self.store.clone(), written: 0.into(), most_deleted: 0.into() });
        self.nodes[0].halt();
        self.nodes[0] = Broker::start(BrokerOptions { store: meter.clone(), ..self.options() }).await.unwrap();
        meter
    }
}

impl Metered {
    /// The keys and values of all writes.
    pub(crate) fn bytes_written(&self) -> usize {
        self.written.load(Relaxed)
    }

    /// The most deletions that one commit has had.
    pub(crate) fn most_keys_deleted(&self) -> usize {
        self.most_deleted.load(Relaxed)
    }
}

#[async_trait::async_trait]
impl Store for Metered {
    async fn get(&self, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        pass(READ_MS).await;
        self.store.get(key).await
    }

    async fn scan(&self, range: Range<Bytes>, limit: PageLimit) -> Result<Page, StoreError> {
        pass(READ_MS).await;
        self.store.scan(range, limit).await
    }

    async fn commit(&self, batch: Batch) -> Result<(), StoreError> {
        let (mut bytes, mut deleted) = (0, 0);
        for write in &batch.writes {
            bytes += write.key().len();
            match write {
                Write::Put(_, value) => bytes += value.len(),
                Write::Delete(_) | Write::DeleteRange(_) => deleted += 1,
            }
        }
        self.written.fetch_add(bytes, Relaxed);
        self.most_deleted.fetch_max(deleted, Relaxed);
        pass(COMMIT_MS + (bytes / COMMIT_BYTES_PER_MS) as u64).await;
        self.store.commit(batch).await
    }
}
