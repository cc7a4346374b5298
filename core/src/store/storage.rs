//! [`Storage`]: how a node calls its store. It retries what may pass, and notes how each call went.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use triq_storage::{Batch, Page, PageLimit, Store, StoreError};

use super::health::Health;
use super::layout::NodeKeys;
use crate::system::local::{LocalNode, Stopped};

const FIRST_RETRY_PAUSE: Duration = Duration::from_millis(5);
const RETRY_PAUSE_MAX: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Durability {
    Synced,
    /// See [`Store::commit_unsynced`].
    Unsynced,
}

pub(crate) struct Storage {
    local: Arc<LocalNode>,
    store: Arc<dyn Store>,
    health: Health,
    /// Kept, since looking a metric up takes a lock.
    pub(super) commit_seconds: metrics::Histogram,
}

impl Storage {
    pub(crate) fn new(local: Arc<LocalNode>, store: Arc<dyn Store>) -> Self {
        Self {
            local,
            store,
            health: Health::default(),
            commit_seconds: metrics::histogram!("triq_store_commit_seconds"),
        }
    }

    /// The store itself, whose calls are neither retried nor noted.
    pub(crate) fn store(&self) -> &dyn Store {
        &*self.store
    }

    /// Why the store cannot be relied on now, if it cannot.
    pub(crate) fn trouble(&self) -> Option<StoreError> {
        self.health.trouble()
    }

    /// Stops the node if the outcome says that the store has failed for good, as a damaged record does.
    pub(crate) fn stop_on_failure<T>(&self, outcome: Result<T, StoreError>) -> Result<T, StoreError> {
        if let Err(error @ StoreError::Failed(_)) = &outcome {
            self.local.stop(Stopped::StoreFailed(error.to_string()));
        }
        outcome
    }

    /// Makes a read until it ends in something other than a passing error.
    pub(crate) async fn read<T, F>(&self, mut read: impl FnMut() -> F) -> Result<T, StoreError>
    where
        F: Future<Output = Result<T, StoreError>>,
    {
        with_retries(|| self.try_read(read())).await
    }

    /// Makes one attempt at a read.
    pub(crate) async fn try_read<T>(&self, read: impl Future<Output = Result<T, StoreError>>) -> Result<T, StoreError> {
        let outcome = read.await;
        self.health.note_read(outcome.as_ref().err());
        self.stop_on_failure(outcome)
    }

    pub(crate) async fn get(&self, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        self.read(|| self.store.get(key)).await
    }

    pub(crate) async fn scan(&self, range: Range<Bytes>, limit: PageLimit) -> Result<Page, StoreError> {
        self.read(|| self.store.scan(range.clone(), limit)).await
    }

    /// Reads a whole range, which is not one consistent read.
    pub(crate) async fn scan_all(&self, range: Range<Bytes>) -> Result<Vec<(Bytes, Bytes)>, StoreError> {
        all_pages(range, |range| self.scan(range, PageLimit::DEFAULT)).await
    }

    /// Commits until the outcome is known. The batch may be applied more than once, so it must be harmless to repeat or
    /// carry a commit token.
    pub(crate) async fn commit(&self, batch: Batch) -> Result<(), StoreError> {
        self.commit_as(batch, Durability::Synced).await
    }

    pub(crate) async fn commit_as(&self, batch: Batch, durability: Durability) -> Result<(), StoreError> {
        let _in_flight = self.health.begin_commit();
        with_retries(|| self.attempt_commit(batch.clone(), durability)).await
    }

    /// Whether a commit has begun since the last call.
    pub(crate) fn take_has_committed(&self) -> bool {
        self.health.take_has_committed()
    }

    /// Makes one attempt at a commit.
    pub(crate) async fn try_commit(&self, batch: Batch) -> Result<(), StoreError> {
        let _in_flight = self.health.begin_commit();
        self.attempt_commit(batch, Durability::Synced).await
    }

    async fn attempt_commit(&self, batch: Batch, durability: Durability) -> Result<(), StoreError> {
        let outcome = match durability {
            Durability::Synced => self.store.commit(batch).await,
            Durability::Unsynced => self.store.commit_unsynced(batch).await,
        };
        self.health.note_commit(outcome.as_ref().err());
        self.stop_on_failure(outcome)
    }

    /// The value of a key that is written once, by whichever node comes first.
    pub(crate) async fn get_or_put(&self, key: Bytes, value: Bytes) -> Result<Bytes, StoreError> {
        loop {
            if let Some(stored) = self.get(&key).await? {
                return Ok(stored);
            }
            let mut batch = Batch::default();
            batch.guard(key.clone(), None).put(key.clone(), value.clone());
            match self.commit(batch).await {
                Ok(()) | Err(StoreError::GuardFailed(_)) => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Exports the age of the oldest commit in flight. If the store is in trouble and nobody is committing, this makes
    /// a commit of its own, since only a commit can show that the trouble is over.
    pub(crate) fn check_health(self: &Arc<Self>) {
        let oldest = self.health.oldest_commit();
        metrics::gauge!("triq_store_oldest_commit_seconds").set(oldest.unwrap_or_default());
        if oldest.is_none() && self.trouble().is_some() {
            let (storage, mut probe) = (self.clone(), Batch::default());
            // Nothing is ever stored under the bare prefix.
            probe.delete(NodeKeys(self.local.id()).prefix());
            self.local.spawn(async move { storage.commit(probe).await });
        }
    }
}

async fn with_retries<T, F>(mut call: impl FnMut() -> F) -> Result<T, StoreError>
where
    F: Future<Output = Result<T, StoreError>>,
{
    let mut pause = FIRST_RETRY_PAUSE;
    loop {
        match call().await {
            Err(error) if error.is_passing() => tokio::time::sleep(pause).await,
            outcome => return outcome,
        }
        pause = (pause * 2).min(RETRY_PAUSE_MAX);
    }
}

/// The entries of every page that `scan` gives for a range.
pub(crate) async fn all_pages<F>(
    mut range: Range<Bytes>,
    scan: impl Fn(Range<Bytes>) -> F,
) -> Result<Vec<(Bytes, Bytes)>, StoreError>
where
    F: Future<Output = Result<Page, StoreError>>,
{
    let mut entries = Vec::new();
    loop {
        let page = scan(range.clone()).await?;
        let next = page.resume_at();
        entries.extend(page.entries);
        let Some(next) = next else { return Ok(entries) };
        range.start = next;
    }
}
