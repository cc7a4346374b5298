//! [`DefinitionsLog`]: how definitions are stored. Each has a record of its own, and in a cluster each version's changes
//! are also logged, for the other nodes to replay.

use std::sync::Arc;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use triq_storage::{Batch, PageLimit, StoreError};

use super::definitions::{Change, Definitions, to_json};
use crate::store::layout;
use crate::store::storage::Storage;

/// The log is kept this many versions behind the slowest member, for a node that is loading but has not joined yet.
pub(crate) const LOG_MARGIN: u64 = 1000;

pub(super) struct DefinitionsLog {
    storage: Arc<Storage>,
    /// A node that runs alone has nobody to log changes for.
    has_readers: bool,
}

/// What the log holds after some version.
#[derive(Default)]
pub(super) struct LogTail {
    /// The changes of each following version, in order.
    pub versions: Vec<Vec<Change>>,
    /// Whether the next version after those is stored, but no longer in the log.
    pub has_gap: bool,
}

impl DefinitionsLog {
    pub(super) fn new(storage: Arc<Storage>, has_readers: bool) -> Self {
        Self { storage, has_readers }
    }

    async fn stored_version(&self) -> Result<u64, StoreError> {
        let key = layout::definitions_version();
        self.storage.get(&key).await?.map_or(Ok(0), |value| layout::decode(&key, &value))
    }

    /// Fills empty definitions, a page at a time. The scan may also see parts of later versions than the one that they
    /// then have, which replaying the log from that version puts right.
    pub(super) async fn read_all(&self, into: &mut Definitions) -> Result<(), StoreError> {
        let (version, mut range) = (self.stored_version().await?, layout::definitions().range());
        loop {
            let page = self.storage.scan(range.clone(), PageLimit::DEFAULT).await?;
            let changes = page.entries.iter().map(|(key, value)| from_json(key, value).map(Change::Put));
            into.apply(version, changes.collect::<Result<_, _>>()?);
            let Some(next) = page.resume_at() else { return Ok(()) };
            range.start = next;
        }
    }

    pub(super) async fn read_after(&self, version: u64) -> Result<LogTail, StoreError> {
        let (wanted, mut tail) = (version + 1..self.stored_version().await? + 1, LogTail::default());
        if wanted.is_empty() {
            return Ok(tail);
        }
        let entries = self.storage.scan_all(start_of(wanted.start)..start_of(wanted.end)).await?;
        let mut versions = entries.chunk_by(|(a, _), (b, _)| a[..a.len() - 8] == b[..b.len() - 8]);
        for version in wanted {
            let Some(entries) = versions.next().filter(|entries| entries[0].0.starts_with(&start_of(version))) else {
                tail.has_gap = true;
                break;
            };
            tail.versions.push(entries.iter().map(|(key, value)| from_json(key, value)).collect::<Result<_, _>>()?);
        }
        Ok(tail)
    }

    /// The start of the batch that makes `version`. Its guard is that the stored version is the one before.
    pub(super) fn begin(&self, version: u64) -> Batch {
        let mut batch = Batch::default();
        batch.guard(layout::definitions_version(), (version > 1).then(|| layout::encode(&(version - 1))));
        batch.put(layout::definitions_version(), layout::encode(&version));
        batch
    }

    /// The writes for some changes of `version`, which follow `earlier` others.
    pub(super) fn writes(&self, version: u64, earlier: usize, changes: &[Change]) -> Batch {
        let mut batch = Batch::default();
        for (change, place) in changes.iter().zip(earlier as u64..) {
            match change {
                Change::Put(definition) => batch.put(definition.key(), to_json(definition)),
                Change::Remove(definition) => batch.delete(definition.key()),
            };
            if self.has_readers {
                batch.put(layout::definitions_log().number(version).number(place), to_json(change));
            }
        }
        batch
    }

    pub(super) async fn trim_before(&self, version: u64) -> Result<(), StoreError> {
        let mut batch = Batch::default();
        batch.delete_range(layout::definitions_log().into()..start_of(version));
        self.storage.try_commit(batch).await
    }
}

fn start_of(version: u64) -> Bytes {
    layout::definitions_log().number(version).into()
}

fn from_json<T: DeserializeOwned>(key: &[u8], value: &[u8]) -> Result<T, StoreError> {
    serde_json::from_slice(value).map_err(|error| layout::damaged(key, error))
}
