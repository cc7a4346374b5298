//! Clearing what nothing refers to any more: the keys of deleted queues and departed nodes, blobs without holders, and
//! expired strings.
//!
//! One node does it for all. It acts on a mark only in the round after it first saw it, which gives a commit or a read
//! that was already on its way the time to finish.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use triq_storage::{Batch, PageLimit, StoreError};

use super::node::Node;
use crate::model::time::Timestamp;
use crate::store::{blob, layout};

const ROUND: Duration = Duration::from_secs(5);
/// A sweep of expired strings starts this far before the last one ended, for writers whose clocks or commits were late.
const SWEEP_OVERLAP_MS: u64 = 60_000;
const MARKS_PER_ROUND: PageLimit = PageLimit { entries: 100_000, bytes: 16 << 20 };
const MARKS_PER_BATCH: usize = 200;
const BATCHES_AT_ONCE: usize = 8;

type Marks = Vec<(Bytes, Bytes)>;

impl Node {
    pub(super) async fn keep_house(self: Arc<Self>) {
        let mut seen = (Marks::new(), Marks::new());
        let mut swept_until = Timestamp::default();
        loop {
            tokio::time::sleep(ROUND).await;
            let (tombstones, released) = std::mem::take(&mut seen);
            if self.is_janitor() {
                // A mark stays stored until its work is done, so a round that fails is made up for by the next.
                seen = self.clean(tombstones, released).await.unwrap_or_default();
                let began = self.clock.now();
                if self.broker().sweep_strings(swept_until).await.is_ok() {
                    swept_until = Timestamp(began.0.saturating_sub(SWEEP_OVERLAP_MS));
                }
            }
        }
    }

    pub(crate) fn is_janitor(&self) -> bool {
        self.definitions.read().nodes().next().is_some_and(|first| first.id == self.id)
    }

    async fn clean(&self, tombstones: Marks, released: Marks) -> Result<(Marks, Marks), StoreError> {
        let tombstones = stream::iter(tombstones).map(|(key, _)| self.clear_prefix(key));
        tombstones.buffer_unordered(BATCHES_AT_ONCE).try_collect::<()>().await?;
        let sweeps: Vec<_> = released.chunks(MARKS_PER_BATCH).map(|marks| self.sweep_blobs(marks)).collect();
        stream::iter(sweeps).buffer_unordered(BATCHES_AT_ONCE).try_collect::<()>().await?;
        let marks = async |key: layout::Key| self.observe(self.store.scan(key.range(), MARKS_PER_ROUND).await);
        Ok((marks(layout::tombstones()).await?.entries, marks(layout::released_blobs()).await?.entries))
    }

    async fn clear_prefix(&self, tombstone: Bytes) -> Result<(), StoreError> {
        let prefix = &tombstone[layout::tombstones().len()..];
        for holds in self.scan_all(layout::blob_holds(prefix).range()).await?.chunks(MARKS_PER_BATCH) {
            let mut batch = Batch::default();
            for (key, blob) in holds {
                blob::release(&mut batch, layout::decode(key, blob)?, key);
            }
            self.observe(self.store.commit(batch).await)?;
        }
        let mut batch = Batch::default();
        batch.delete_range(layout::all_under(prefix)).delete(tombstone.clone());
        self.observe(self.store.commit(batch).await)
    }

    async fn sweep_blobs(&self, released: &[(Bytes, Bytes)]) -> Result<(), StoreError> {
        let mut batch = Batch::default();
        for (key, blob) in released {
            let blob = layout::decode(key, blob)?;
            let holders = self.store.scan(layout::blob_holders(blob).range(), PageLimit::entries(1)).await;
            if self.observe(holders)?.entries.is_empty() {
                batch.delete_range(layout::blob(blob).range());
            }
            batch.delete(key.clone());
        }
        self.observe(self.store.commit(batch).await)
    }
}
