//! Durable key-values beside the queues, for state that is not a message: [`Record`].
//!
//! Keys live in named spaces, one for each kind of state. They are read here and written by a [`crate::Transaction`].

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use triq_storage::{PageLimit, StoreError};

use super::Broker;
use super::node::{Node, PATIENCE};
use super::transaction::TransactionError;
use crate::model::entry::BlobRef;
use crate::model::ids::UniqueId;
use crate::store::{blob, layout};

pub const RECORD_KEY_BYTES_MAX: usize = 4096;

#[derive(Clone, Debug)]
pub struct Record {
    pub key: Bytes,
    pub value: Bytes,
    /// What a guard on it compares.
    pub(super) stored: Bytes,
}

#[derive(Serialize, Deserialize)]
pub(super) struct StoredRecord {
    /// Makes each write differ from every other, so that a guard also notices a change that was undone.
    pub written_by: UniqueId,
    pub value: StoredValue,
}

#[derive(Serialize, Deserialize)]
pub(super) enum StoredValue {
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

impl Broker {
    pub async fn record(&self, space: &str, key: &[u8]) -> Result<Option<Record>, TransactionError> {
        if key.len() > RECORD_KEY_BYTES_MAX {
            return Ok(None);
        }
        in_time(self.node.read_record(space, key)).await
    }

    /// Up to `max` records whose keys start with `prefix` and come after `after`. Large ones make a page shorter.
    pub async fn records(
        &self,
        space: &str,
        prefix: &[u8],
        after: Option<&[u8]>,
        max: usize,
    ) -> Result<RecordPage, TransactionError> {
        const PAGE_BYTES: usize = 16 << 20;
        let node = &self.node;
        let mut range = layout::records(space).bytes(&prefix[..prefix.len().min(RECORD_KEY_BYTES_MAX + 1)]).range();
        if let Some(after) = after {
            range.start = range.start.max(layout::records(space).bytes(after).byte(0).into());
        }
        in_time(async {
            let stored =
                node.persist(|| node.store.scan(range.clone(), PageLimit::entries(max.clamp(1, 10_000)))).await?;
            let (mut page, mut bytes) = (RecordPage::default(), 0);
            let mut entries = stored.entries.into_iter();
            while bytes < PAGE_BYTES
                && let Some((key, stored)) = entries.next()
            {
                let key = key.slice(layout::records(space).len()..);
                let record = match node.open_record(key.clone(), stored).await? {
                    Some(record) => Some(record),
                    None => node.read_record(space, &key).await?,
                };
                bytes += record.as_ref().map_or(0, |record| record.value.len());
                page.records.extend(record);
                page.next = Some(key);
            }
            page.next = page.next.filter(|_| stored.more || entries.len() > 0);
            Ok(page)
        })
        .await
    }
}

async fn in_time<T>(read: impl Future<Output = Result<T, StoreError>>) -> Result<T, TransactionError> {
    Box::pin(tokio::time::timeout(PATIENCE, read)).await.ok().and_then(Result::ok).ok_or(TransactionError::Unavailable)
}

impl Node {
    async fn read_record(&self, space: &str, key: &[u8]) -> Result<Option<Record>, StoreError> {
        let stored_key = layout::records(space).bytes(key);
        let mut last = None;
        while let Some(stored) = self.persist(|| self.store.get(&stored_key)).await? {
            if last.replace(stored.clone()).is_some_and(|last| last == stored) {
                return self.observe(Err(layout::damaged(&stored_key, "its blob is missing")));
            }
            if let Some(record) = self.open_record(Bytes::copy_from_slice(key), stored).await? {
                return Ok(Some(record));
            }
        }
        Ok(None)
    }

    /// `None` if it was replaced, and its blob swept, while it was being read.
    async fn open_record(&self, key: Bytes, stored: Bytes) -> Result<Option<Record>, StoreError> {
        let value = match self.observe(layout::decode::<StoredRecord>(&key, &stored))?.value {
            StoredValue::Inline(value) => Some(value),
            StoredValue::Blob(reference) => self.persist(|| blob::fetch(&*self.store, reference)).await?,
        };
        Ok(value.map(|value| Record { key, value, stored }))
    }
}
