//! [`RecordReader`]: reads *records*, the durable key-values for state that is not a message.
//!
//! Each kind of record has a named space of keys. A [`crate::Transaction`] writes them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use triq_storage::{Page, PageLimit, StoreError};

use super::kinds::{RecordKind, Space};
use super::layout;
use super::staging::Blobs;
use super::storage::Storage;
use crate::model::entry::BlobRef;
use crate::model::ids::UniqueId;
use crate::system::local::REQUEST_TIMEOUT;

pub const RECORD_KEY_BYTES_MAX: usize = 4096;
const PAGE_RECORDS_MAX: usize = 10_000;
/// A page ends with the record that takes it past this.
const PAGE_BYTES: usize = 16 << 20;
const READS_AT_ONCE: usize = 32;
/// In a space that is an index of another, this record says that all records older than the index have been added.
pub(crate) const COMPLETE_KEY: &[u8] = b"";

#[derive(Clone, Debug)]
pub struct Record {
    pub key: Bytes,
    pub value: Bytes,
    /// What a guard on it compares.
    pub(crate) stored: Bytes,
}

impl Record {
    /// A record that is only to be expected, by what it is stored as.
    pub(crate) fn as_stored(key: Bytes, stored: Bytes) -> Self {
        Self { key, value: Bytes::new(), stored }
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct StoredRecord {
    /// Makes each write differ from every other, so that a guard also notices a change that was undone.
    pub written_by: UniqueId,
    pub value: StoredValue,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum StoredValue {
    Inline(Bytes),
    Blob(BlobRef),
}

/// Some records in key order.
#[derive(Debug, Default)]
pub struct RecordPage {
    pub records: Vec<Record>,
    /// If there may be more, the `after` that gets them.
    pub next: Option<Bytes>,
}

pub(crate) struct RecordReader {
    storage: Arc<Storage>,
    blobs: Arc<Blobs>,
    /// A bit for each [`RecordKind`] that is known to be a complete index.
    complete: AtomicU64,
    filling: Arc<Semaphore>,
}

impl RecordReader {
    pub(crate) fn new(storage: Arc<Storage>, blobs: Arc<Blobs>) -> Self {
        Self { storage, blobs, complete: AtomicU64::new(0), filling: Arc::new(Semaphore::new(1)) }
    }

    pub(crate) async fn get(&self, space: impl Space, key: &[u8]) -> Result<Option<Record>, StoreError> {
        if key.len() > RECORD_KEY_BYTES_MAX {
            return Ok(None);
        }
        in_time(self.read(space, key)).await
    }

    /// Up to `max` records whose keys start with `prefix` and come after `after`. Large ones make a page shorter.
    pub(crate) async fn page(
        &self,
        space: impl Space,
        prefix: &[u8],
        after: Option<&[u8]>,
        max: usize,
    ) -> Result<RecordPage, StoreError> {
        self.page_where(space, prefix, after, max, |_| true).await
    }

    /// As [`Self::page`], and leaves out the records whose keys `is_wanted` refuses, without reading their blobs.
    pub(crate) async fn page_where(
        &self,
        space: impl Space,
        prefix: &[u8],
        after: Option<&[u8]>,
        max: usize,
        is_wanted: impl FnMut(&Bytes) -> bool,
    ) -> Result<RecordPage, StoreError> {
        let mut range = layout::records(space).bytes(&prefix[..prefix.len().min(RECORD_KEY_BYTES_MAX + 1)]).range();
        if let Some(after) = after {
            range.start = range.start.max(layout::records(space).bytes(after).byte(0).into());
        }
        in_time(async {
            let stored = self.storage.scan(range, PageLimit::entries(max.clamp(1, PAGE_RECORDS_MAX))).await?;
            self.open_page(space, stored, is_wanted).await
        })
        .await
    }

    /// The records that exist of those with these keys, which are in order. Large ones make the page end early.
    pub(crate) async fn get_many(&self, space: impl Space, keys: &[Bytes]) -> Result<RecordPage, StoreError> {
        let get = async |key: Bytes| Ok::<_, StoreError>(self.storage.get(&key).await?.map(|stored| (key, stored)));
        let reads: Vec<_> = keys.iter().map(|key| get(layout::records(space).bytes(key).into())).collect();
        in_time(async {
            let stored: Vec<_> = stream::iter(reads).buffered(READS_AT_ONCE).try_collect().await?;
            self.open_page(space, Page { entries: stored.into_iter().flatten().collect(), more: false }, |_| true).await
        })
        .await
    }

    async fn open_page(
        &self,
        space: impl Space,
        stored: Page,
        mut is_wanted: impl FnMut(&Bytes) -> bool,
    ) -> Result<RecordPage, StoreError> {
        let (mut page, mut bytes, space_bytes) = (RecordPage::default(), 0, layout::records(space).len());
        let mut entries = stored.entries.into_iter();
        while bytes < PAGE_BYTES
            && let Some((key, stored)) = entries.next()
        {
            let key = key.slice(space_bytes..);
            if is_wanted(&key) {
                let record = match self.open(key.clone(), stored).await? {
                    Some(record) => Some(record),
                    None => self.read(space, &key).await?,
                };
                bytes += record.as_ref().map_or(0, |record| record.value.len());
                page.records.extend(record);
            }
            page.next = Some(key);
        }
        page.next = page.next.filter(|_| stored.more || entries.len() > 0);
        Ok(page)
    }

    /// Whether an index has its [`COMPLETE_KEY`]. That is never removed, so it is only read until it has been found.
    pub(crate) async fn is_complete(&self, index: RecordKind) -> Result<bool, StoreError> {
        if !self.is_known_complete(index) && self.get(index, COMPLETE_KEY).await?.is_some() {
            self.complete.fetch_or(1 << index as u32, Ordering::Relaxed);
        }
        Ok(self.is_known_complete(index))
    }

    /// `None` if the index is known to be complete, or while this node is already filling one.
    pub(crate) fn turn_to_fill(&self, index: RecordKind) -> Option<OwnedSemaphorePermit> {
        (!self.is_known_complete(index)).then(|| self.filling.clone().try_acquire_owned().ok())?
    }

    fn is_known_complete(&self, index: RecordKind) -> bool {
        self.complete.load(Ordering::Relaxed) & 1 << index as u32 != 0
    }

    /// A damaged record stops the node, as any damage to the store does.
    pub(crate) fn decode<T: DeserializeOwned>(&self, record: &Record) -> Result<T, StoreError> {
        self.storage.stop_on_failure(layout::decode(&record.key, &record.value))
    }

    async fn read(&self, space: impl Space, key: &[u8]) -> Result<Option<Record>, StoreError> {
        let stored_key = layout::records(space).bytes(key);
        let mut last = None;
        while let Some(stored) = self.storage.get(&stored_key).await? {
            if last.replace(stored.clone()).is_some_and(|last| last == stored) {
                return self.storage.stop_on_failure(Err(layout::damaged(&stored_key, "its blob is missing")));
            }
            if let Some(record) = self.open(Bytes::copy_from_slice(key), stored).await? {
                return Ok(Some(record));
            }
        }
        Ok(None)
    }

    /// `None` if the record was replaced, and its blob swept, while it was being read.
    async fn open(&self, key: Bytes, stored: Bytes) -> Result<Option<Record>, StoreError> {
        let value = match self.storage.stop_on_failure(layout::decode::<StoredRecord>(&key, &stored))?.value {
            StoredValue::Inline(value) => Some(value),
            StoredValue::Blob(reference) => self.blobs.read(reference).await?,
        };
        Ok(value.map(|value| Record { key, value, stored }))
    }
}

async fn in_time<T>(read: impl Future<Output = Result<T, StoreError>>) -> Result<T, StoreError> {
    let outcome = Box::pin(tokio::time::timeout(REQUEST_TIMEOUT, read)).await;
    outcome.unwrap_or_else(|_| Err(StoreError::Unavailable("a read timed out".into())))
}
