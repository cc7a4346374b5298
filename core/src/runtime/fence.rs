//! [`Lease`]: one node's right to write one queue or one shard of sessions, kept in a fence.

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use triq_storage::{Batch, StoreError};

use super::services::Services;
use crate::model::ids::NodeId;
use crate::store::layout::{self, NodeKeys};
use crate::store::storage::Durability;
use crate::store::tokens::{CommitResult, CommitToken};
use crate::system::local::Stopped;

/// A commit token, which every commit of the owner checks and advances. That shuts out a former owner, and the owner's
/// own timed-out commits.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Fence {
    pub epoch: u64,
    sequence: u64,
    pub owner: Option<NodeId>,
}

impl Fence {
    /// One that is empty has never been taken.
    pub(super) fn decode(key: &[u8], stored: &[u8]) -> Result<Self, StoreError> {
        if stored.is_empty() { Ok(Self::default()) } else { layout::decode(key, stored) }
    }
}

/// Why a lease ended before it was released.
#[derive(Debug)]
pub(crate) enum LeaseLost {
    /// What it was for was deleted, or another node has taken it.
    FencedOut,
    Store(StoreError),
}

impl From<StoreError> for LeaseLost {
    fn from(error: StoreError) -> Self {
        Self::Store(error)
    }
}

pub(crate) struct Lease {
    services: Arc<Services>,
    key: Bytes,
    fence: Mutex<Fence>,
}

impl Lease {
    /// `stored` is what the fence's key was just read as. `None` if a live node has yet to release it.
    pub(crate) async fn acquire(
        services: &Arc<Services>,
        key: Bytes,
        stored: Option<Bytes>,
    ) -> Result<Option<Self>, LeaseLost> {
        let old = Fence::decode(&key, stored.as_deref().unwrap_or_default())?;
        let mut batch = Batch::default();
        batch.guard(NodeKeys(services.local.id()).alive(), Some(Bytes::new()));
        if let Some(owner) = old.owner.filter(|owner| *owner != services.local.id()) {
            if services.catalog.is_member(owner) {
                return Ok(None);
            }
            // It may have joined too recently for this node to know, so the store has the last word.
            batch.guard(NodeKeys(owner).alive(), None);
        }
        let fence = Fence { epoch: old.epoch + 1, sequence: 0, owner: Some(services.local.id()) };
        let token = CommitToken { key: key.clone(), old: stored, new: layout::encode(&fence) };
        // A lone node has no rival to shut out, and the fence reaches the disk with the first commit under it.
        let durability = if services.local.is_clustered() { Durability::Synced } else { Durability::Unsynced };
        match token.commit_as(&services.storage, batch, durability).await? {
            CommitResult::Committed => Ok(Some(Self { services: services.clone(), key, fence: Mutex::new(fence) })),
            CommitResult::GuardFailed(0) => {
                services.local.stop(Stopped::Evicted);
                Err(LeaseLost::FencedOut)
            }
            CommitResult::GuardFailed(_) | CommitResult::FencedOut => Ok(None),
        }
    }

    /// Rises with each owner, from 1.
    pub(crate) fn epoch(&self) -> u64 {
        self.fence.lock().epoch
    }

    pub(crate) async fn commit(&self, batch: Batch) -> Result<(), LeaseLost> {
        self.fenced(batch, Some(self.services.local.id())).await
    }

    /// Makes a last commit, after which another node can take the lease at once.
    pub(crate) async fn release(&self, batch: Batch) -> Result<(), LeaseLost> {
        self.fenced(batch, None).await
    }

    async fn fenced(&self, mut batch: Batch, owner: Option<NodeId>) -> Result<(), LeaseLost> {
        if self.services.local.is_clustered() {
            // The others look for an evicted node's inbox records once, so it may not write any after that.
            batch.guard(NodeKeys(self.services.local.id()).alive(), Some(Bytes::new()));
        }
        let old = *self.fence.lock();
        let new = Fence { sequence: old.sequence + 1, owner, ..old };
        let token = CommitToken { key: self.key.clone(), old: Some(layout::encode(&old)), new: layout::encode(&new) };
        match token.commit(&self.services.storage, batch).await? {
            CommitResult::Committed => *self.fence.lock() = new,
            CommitResult::FencedOut | CommitResult::GuardFailed(_) => return Err(LeaseLost::FencedOut),
        }
        Ok(())
    }
}
