//! How a node calls its store: noting how each call went, trying again, and reading ranges whole.

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use triq_storage::{Batch, PageLimit, Store, StoreError};

use super::Stopped;
use super::node::Node;

impl Node {
    /// Records how a call to the store went. A store that has failed for good stops the node.
    pub(crate) fn observe<T>(&self, outcome: Result<T, StoreError>) -> Result<T, StoreError> {
        let trouble = outcome.as_ref().err().filter(|error| error.is_passing());
        if trouble.is_some() {
            metrics::counter!("triq_store_errors_total").increment(1);
        }
        let before = std::mem::replace(&mut *self.store_trouble.lock(), trouble.cloned());
        match (&outcome, trouble, before) {
            (Err(error @ StoreError::Failed(_)), ..) => self.stop(Stopped::StoreFailed(error.to_string())),
            (_, Some(error), None) => tracing::warn!(%error, "waiting for the store"),
            (_, None, Some(_)) => tracing::info!("the store answers again"),
            _ => {}
        }
        outcome
    }

    /// Makes a call to the store until it ends in something other than a passing error.
    pub(crate) async fn persist<T, F>(&self, mut call: impl FnMut() -> F) -> Result<T, StoreError>
    where
        F: Future<Output = Result<T, StoreError>>,
    {
        let mut pause = Duration::from_millis(5);
        loop {
            match self.observe(call().await) {
                Err(error) if error.is_passing() => tokio::time::sleep(pause).await,
                outcome => return outcome,
            }
            pause = (pause * 2).min(Duration::from_millis(500));
        }
    }

    /// Reads a whole range, which is not one consistent read.
    pub(crate) async fn scan_all(&self, range: Range<Bytes>) -> Result<Vec<(Bytes, Bytes)>, StoreError> {
        self.scan_all_in(&*self.store, range).await
    }

    pub(super) async fn scan_all_in(
        &self,
        store: &dyn Store,
        mut range: Range<Bytes>,
    ) -> Result<Vec<(Bytes, Bytes)>, StoreError> {
        let mut entries = Vec::new();
        loop {
            let page = self.persist(|| store.scan(range.clone(), PageLimit::DEFAULT)).await?;
            let next = page.resume_at();
            entries.extend(page.entries);
            let Some(next) = next else { return Ok(entries) };
            range.start = next;
        }
    }

    /// The value of a key that is written once, by whichever node comes first.
    pub(crate) async fn get_or_put(&self, key: Bytes, value: Bytes) -> Result<Bytes, StoreError> {
        loop {
            if let Some(stored) = self.persist(|| self.store.get(&key)).await? {
                return Ok(stored);
            }
            let mut batch = Batch::default();
            batch.guard(key.clone(), None).put(key.clone(), value.clone());
            match self.persist(|| self.store.commit(batch.clone())).await {
                Ok(()) | Err(StoreError::GuardFailed(_)) => {}
                Err(error) => return Err(error),
            }
        }
    }
}
