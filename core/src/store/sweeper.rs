//! [`Sweeper`]: clears what nothing refers to any more: the keys of deleted queues and departed nodes, and blobs
//! without holders.
//!
//! Whoever deletes such a thing stores a *mark*. The sweeper acts on a mark only in the round after it first saw the
//! mark, which gives a commit or a read that was already on its way the time to finish.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use triq_storage::{Batch, PageLimit, StoreError};

use super::storage::Storage;
use super::{blob, layout};

pub(crate) const SWEEP_EVERY: Duration = Duration::from_secs(5);
const MARKS_PER_ROUND: PageLimit = PageLimit { entries: 100_000, bytes: 16 << 20 };
const MARKS_PER_BATCH: usize = 200;
const BATCHES_AT_ONCE: usize = 8;
const PREFIXES_AT_ONCE: usize = 16;

type Marks = Vec<(Bytes, Bytes)>;

pub(crate) struct Sweeper {
    storage: Arc<Storage>,
    /// The marks that the last round saw.
    tombstones: Marks,
    released_blobs: Marks,
}

impl Sweeper {
    pub(crate) fn new(storage: Arc<Storage>) -> Self {
        Self { storage, tombstones: Marks::new(), released_blobs: Marks::new() }
    }

    /// A mark stays stored until its work is done, so later rounds make up for one that fails.
    pub(crate) async fn sweep(&mut self) -> Result<(), StoreError> {
        let (tombstones, released) = (std::mem::take(&mut self.tombstones), std::mem::take(&mut self.released_blobs));
        for marks in tombstones.chunks(MARKS_PER_BATCH) {
            self.clear_prefixes(marks).await?;
        }
        let sweeps: Vec<_> = released.chunks(MARKS_PER_BATCH).map(|marks| self.sweep_blobs(marks)).collect();
        stream::iter(sweeps).buffer_unordered(BATCHES_AT_ONCE).try_collect::<()>().await?;
        let tombstones = self.first_under(layout::tombstones(), MARKS_PER_ROUND).await?;
        self.released_blobs = self.first_under(layout::released_blobs(), MARKS_PER_ROUND).await?;
        self.tombstones = tombstones;
        Ok(())
    }

    async fn first_under(&self, prefix: layout::Key, limit: PageLimit) -> Result<Marks, StoreError> {
        Ok(self.storage.try_read(self.storage.store().scan(prefix.range(), limit)).await?.entries)
    }

    async fn clear_prefixes(&self, tombstones: &[(Bytes, Bytes)]) -> Result<(), StoreError> {
        let prepared: Vec<_> = tombstones.iter().map(|(tombstone, _)| self.prepare_clearing(tombstone)).collect();
        let mut prepared = stream::iter(prepared).buffered(PREFIXES_AT_ONCE);
        let mut batch = Batch::default();
        while let Some(writes) = prepared.try_next().await? {
            batch.append(writes);
        }
        self.storage.try_commit(batch).await
    }

    /// Releases the blobs that a tombstone's prefix holds, and returns the writes that then clear it.
    async fn prepare_clearing(&self, tombstone: &Bytes) -> Result<Batch, StoreError> {
        let (prefix, mut clearing) = (&tombstone[layout::tombstones().len()..], Batch::default());
        clearing.delete(tombstone.clone());
        // A temporary queue has mostly stored nothing, and clearing a range costs far more than looking.
        if self.storage.scan(layout::all_under(prefix), PageLimit::entries(1)).await?.entries.is_empty() {
            return Ok(clearing);
        }
        let mut holds = Some(layout::blob_holds(prefix).range());
        while let Some(range) = holds {
            let page = self.storage.scan(range.clone(), PageLimit::entries(MARKS_PER_BATCH)).await?;
            let mut batch = Batch::default();
            for (key, blob) in &page.entries {
                blob::release(&mut batch, layout::decode(key, blob)?, key);
            }
            if !batch.writes.is_empty() {
                self.storage.try_commit(batch).await?;
            }
            holds = page.resume_at().map(|next| next..range.end);
        }
        clearing.delete_range(layout::all_under(prefix));
        Ok(clearing)
    }

    async fn sweep_blobs(&self, released: &[(Bytes, Bytes)]) -> Result<(), StoreError> {
        let mut batch = Batch::default();
        for (key, blob) in released {
            let blob = layout::decode(key, blob)?;
            if self.first_under(layout::blob_holders(blob), PageLimit::entries(1)).await?.is_empty() {
                batch.delete_range(layout::blob(blob).range());
            }
            batch.delete(key.clone());
        }
        self.storage.try_commit(batch).await
    }
}
