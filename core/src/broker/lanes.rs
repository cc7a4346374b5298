//! Commits that land exactly once, however often the store says that it does not know whether they did.
//!
//! Such a commit checks and replaces a *witness* key that only its maker writes. If a retry finds the witness changed,
//! reading it tells whether the first try landed. A queue's witness is its fence. Everything else borrows a lane.

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use triq_storage::{Batch, Guard, StoreError};

use super::node::Node;
use crate::store::layout::{self, NodeKeys};

const LANES: u8 = 64;

/// A key, with the value that it has and the one that it gets.
pub(super) struct Witness {
    pub key: Bytes,
    pub old: Option<Bytes>,
    pub new: Bytes,
}

pub(crate) struct Lanes {
    /// The number and stored value of each lane that is not in use.
    free: Mutex<Vec<(u8, Option<Bytes>)>>,
    available: Semaphore,
}

impl Lanes {
    pub(super) fn new() -> Self {
        Self {
            free: Mutex::new((0..LANES).map(|lane| (lane, None)).collect()),
            available: Semaphore::new(LANES.into()),
        }
    }

    pub(super) fn are_all_busy(&self) -> bool {
        self.available.available_permits() == 0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Landing {
    Landed,
    /// The witness was changed by someone else.
    ShutOut,
    /// The batch's own guard at this position did not hold.
    Refused(usize),
}

impl Node {
    pub(super) async fn commit_witnessed(&self, mut batch: Batch, witness: &Witness) -> Result<Landing, StoreError> {
        batch.guards.insert(0, Guard { key: witness.key.clone(), expected: witness.old.clone() });
        batch.put(witness.key.clone(), witness.new.clone());
        let started = tokio::time::Instant::now();
        match self.persist(|| self.store.commit(batch.clone())).await {
            Ok(()) => {
                metrics::histogram!("triq_store_commit_seconds").record(started.elapsed());
                Ok(Landing::Landed)
            }
            Err(StoreError::GuardFailed(0)) => {
                let found = self.persist(|| self.store.get(&witness.key)).await?;
                Ok(if found.as_ref() == Some(&witness.new) { Landing::Landed } else { Landing::ShutOut })
            }
            Err(StoreError::GuardFailed(position)) => Ok(Landing::Refused(position - 1)),
            Err(error) => Err(error),
        }
    }

    /// Waits for as long as the store is away, and must not be cancelled, or its lane is lost: call it from a task.
    pub(crate) async fn commit_once(self: &Arc<Self>, batch: Batch) -> Result<Landing, StoreError> {
        let _permit = self.lanes.available.acquire().await.expect("never closed");
        let (lane, old) = self.lanes.free.lock().pop().expect("there is one for each permit");
        let fresh = || layout::encode(&self.next_serial());
        let mut witness = Witness { key: NodeKeys(self.id).lane(lane).into(), old, new: fresh() };
        let mut outcome = self.commit_witnessed(batch, &witness).await;
        if let Ok(Landing::Refused(_)) = outcome {
            // An earlier try may still be on its way, and its guards may come to hold again. Moving the lane on stops it.
            let tried = std::mem::replace(&mut witness.new, fresh());
            if self.commit_witnessed(Batch::default(), &witness).await? == Landing::ShutOut {
                let found = self.persist(|| self.store.get(&witness.key)).await?;
                outcome = Ok(if found.as_ref() == Some(&tried) { Landing::Landed } else { Landing::ShutOut });
                witness.new = tried;
            }
        }
        let value = if outcome.is_ok() { Some(witness.new) } else { witness.old };
        self.lanes.free.lock().push((lane, value));
        outcome
    }
}
