//! Commits that are applied exactly once, however often the store answers that it does not know whether they were.
//!
//! Such a commit checks and replaces a *commit token*: a key that only the committer writes. A retry that finds the
//! token changed reads it, and so learns whether the first attempt was committed. A queue's token is its fence. Every
//! other commit borrows one from its node's [`TokenPool`].

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use triq_storage::{Batch, Guard, StoreError};

use super::layout::{self, NodeKeys};
use super::storage::{Durability, Storage};
use crate::system::local::LocalNode;

/// How many commits outside queues a node can have in flight. The token that was freed last is used next, so only as many
/// are ever stored as have been in flight at once.
const POOL_SIZE: u16 = 4096;

/// A key, with the value that it has before the commit and the value that the commit gives it.
pub(crate) struct CommitToken {
    pub key: Bytes,
    pub old: Option<Bytes>,
    pub new: Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CommitResult {
    Committed,
    /// Someone else has changed the token.
    FencedOut,
    /// The batch's own guard at this position did not hold.
    GuardFailed(usize),
}

impl CommitToken {
    pub(crate) async fn commit(&self, storage: &Storage, batch: Batch) -> Result<CommitResult, StoreError> {
        self.commit_as(storage, batch, Durability::Synced).await
    }

    pub(crate) async fn commit_as(
        &self,
        storage: &Storage,
        mut batch: Batch,
        durability: Durability,
    ) -> Result<CommitResult, StoreError> {
        batch.guards.insert(0, Guard { key: self.key.clone(), expected: self.old.clone() });
        batch.put(self.key.clone(), self.new.clone());
        let started = tokio::time::Instant::now();
        match storage.commit_as(batch, durability).await {
            Ok(()) => {
                storage.commit_seconds.record(started.elapsed());
                Ok(CommitResult::Committed)
            }
            Err(StoreError::GuardFailed(0)) => read_result(storage, &self.key, &self.new).await,
            Err(StoreError::GuardFailed(position)) => Ok(CommitResult::GuardFailed(position - 1)),
            Err(error) => Err(error),
        }
    }
}

/// Whether the commit that would give a token this value was applied.
async fn read_result(storage: &Storage, key: &[u8], value: &Bytes) -> Result<CommitResult, StoreError> {
    let found = storage.get(key).await?;
    Ok(if found.as_ref() == Some(value) { CommitResult::Committed } else { CommitResult::FencedOut })
}

pub(crate) struct TokenPool {
    local: Arc<LocalNode>,
    storage: Arc<Storage>,
    /// The number and stored value of each token that is not in use.
    free: Mutex<Vec<(u16, Option<Bytes>)>>,
    available: Semaphore,
}

impl TokenPool {
    pub(crate) fn new(local: Arc<LocalNode>, storage: Arc<Storage>) -> Self {
        let free = Mutex::new((0..POOL_SIZE).map(|number| (number, None)).collect());
        Self { local, storage, free, available: Semaphore::new(POOL_SIZE.into()) }
    }

    pub(crate) fn in_use(&self) -> usize {
        usize::from(POOL_SIZE) - self.available.available_permits()
    }

    /// Waits for as long as the store is away. Cancelling it would lose a token, so call it from a task of its own.
    pub(crate) async fn commit_once(&self, batch: Batch) -> Result<CommitResult, StoreError> {
        self.commit_once_as(batch, Durability::Synced).await
    }

    pub(crate) async fn commit_once_as(
        &self,
        batch: Batch,
        durability: Durability,
    ) -> Result<CommitResult, StoreError> {
        let _permit = self.available.acquire().await.expect("never closed");
        let (number, old) = self.free.lock().pop().expect("there is one for each permit");
        let fresh = || layout::encode(&self.local.next_serial());
        let mut token = CommitToken { key: NodeKeys(self.local.id()).commit_token(number).into(), old, new: fresh() };
        let mut result = token.commit_as(&self.storage, batch, durability).await;
        if let Ok(CommitResult::GuardFailed(_)) = result {
            // An earlier attempt may still be on its way, and its guards may come to hold again. Advancing the token
            // stops that attempt.
            let tried = std::mem::replace(&mut token.new, fresh());
            if token.commit(&self.storage, Batch::default()).await? == CommitResult::FencedOut {
                result = Ok(read_result(&self.storage, &token.key, &tried).await?);
                token.new = tried;
            }
        }
        let value = if result.is_ok() { Some(token.new) } else { token.old };
        self.free.lock().push((number, value));
        result
    }
}
