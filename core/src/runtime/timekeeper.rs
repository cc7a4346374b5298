//! [`Timekeeper`]: carries the [steady time](crate::system::steady_clock) over a restart.

use std::sync::Arc;
use std::time::Duration;

use triq_storage::{Batch, StoreError};

use super::timers::{Job, JobError, RunsOn, Schedule};
use crate::model::time::Timestamp;
use crate::store::layout;
use crate::store::storage::{Durability, Storage};
use crate::system::local::LocalNode;

/// A crash loses up to this much of a time that is ahead of the wall clock.
const STORE_EVERY_MS: u64 = 10_000;
/// A step forward is stored this soon.
const LOOK_EVERY: Duration = Duration::from_secs(1);

pub(crate) struct Timekeeper {
    local: Arc<LocalNode>,
    storage: Arc<Storage>,
    stored: Timestamp,
}

impl Timekeeper {
    pub(crate) fn new(local: Arc<LocalNode>, storage: Arc<Storage>) -> Self {
        Self { local, storage, stored: Timestamp(0) }
    }

    pub(crate) fn schedule() -> Schedule {
        Schedule {
            pause: Duration::ZERO..=LOOK_EVERY,
            ..Schedule::every("storing the time", RunsOn::Leader, LOOK_EVERY)
        }
    }

    /// Call it before anything sets or reads a stored timer.
    pub(crate) async fn resume(&self) -> Result<(), StoreError> {
        let key = layout::steady_time();
        if let Some(stored) = self.storage.get(&key).await? {
            self.local.steady().observe(layout::decode(&key, &stored)?);
        }
        Ok(())
    }

    /// An attempt that lands late only makes the stored time older, so it needs no guard. Nor does it need an fsync of
    /// its own, since the commit of the next timer brings one.
    pub(crate) async fn store(&mut self) -> Result<(), StoreError> {
        let (time, mut batch) = (self.local.steady().now().time, Batch::default());
        batch.put(layout::steady_time(), layout::encode(&time));
        self.storage.commit_as(batch, Durability::Unsynced).await?;
        self.stored = time;
        Ok(())
    }
}

impl Job for Timekeeper {
    async fn run(&mut self) -> Result<Option<Timestamp>, JobError> {
        let now = self.local.steady().now();
        // An idle node whose clock is right writes nothing.
        if now.time >= self.stored.plus(STORE_EVERY_MS) && (now.lead_ms() > 0 || self.storage.take_has_committed()) {
            self.store().await?;
            // That commit is no reason for another.
            self.storage.take_has_committed();
        }
        Ok(None)
    }
}
