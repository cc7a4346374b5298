//! [`Timers`]: the one service that runs whatever must happen later or regularly.
//!
//! A [`Job`] is run on a [`Schedule`]. Work that is set for a time and must survive a crash is a job too: see `due`.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;

use crate::catalog::Catalog;
use crate::model::throttle::Throttle;
use crate::model::time::Timestamp;
use crate::store::staging::Blobs;
use crate::store::sweeper::Sweeper;
use crate::system::local::LocalNode;

/// How soon a job that has failed is run again, if its schedule allows.
const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// Wake-ups come in bursts, as when many sessions close at once. One run after this pause serves them all.
const WAKE_PAUSE: Duration = Duration::from_millis(25);

pub(crate) type JobError = Box<dyn std::error::Error + Send + Sync>;

pub(crate) trait Job: Send + 'static {
    /// Returns when the job next has work, in steady time, if it knows.
    fn run(&mut self) -> impl Future<Output = Result<Option<Timestamp>, JobError>> + Send;
}

/// A job that needs no I/O, and cannot fail.
impl<F: FnMut() + Send + 'static> Job for F {
    async fn run(&mut self) -> Result<Option<Timestamp>, JobError> {
        self();
        Ok(None)
    }
}

impl Job for Sweeper {
    async fn run(&mut self) -> Result<Option<Timestamp>, JobError> {
        self.sweep().await?;
        Ok(None)
    }
}

impl Job for Arc<Blobs> {
    async fn run(&mut self) -> Result<Option<Timestamp>, JobError> {
        self.release_strays().await?;
        Ok(None)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RunsOn {
    /// See [`Catalog::is_leader`].
    Leader,
    EveryNode,
}

pub(crate) struct Schedule {
    /// What the job does, for the log.
    pub name: &'static str,
    pub runs_on: RunsOn,
    /// The shortest and the longest pause before a run. The first run comes after the shortest.
    pub pause: RangeInclusive<Duration>,
    /// Notifying it brings the next run forward.
    pub wake: Arc<Notify>,
}

impl Schedule {
    pub(crate) fn every(name: &'static str, runs_on: RunsOn, pause: Duration) -> Self {
        Self { name, runs_on, pause: pause..=pause, wake: Arc::default() }
    }
}

pub(crate) struct Timers {
    local: Arc<LocalNode>,
    catalog: Arc<Catalog>,
}

impl Timers {
    pub(crate) fn new(local: Arc<LocalNode>, catalog: Arc<Catalog>) -> Self {
        Self { local, catalog }
    }

    /// Runs a job for as long as the node runs. Each job has a task of its own, so none holds up another.
    pub(crate) fn start(&self, schedule: Schedule, mut job: impl Job) {
        let (local, catalog, log) = (self.local.clone(), self.catalog.clone(), Throttle::new());
        let (shortest, longest) = schedule.pause.into_inner();
        self.local.spawn(async move {
            let mut pause = shortest;
            loop {
                if tokio::time::timeout(pause.clamp(shortest, longest), schedule.wake.notified()).await.is_ok() {
                    tokio::time::sleep(WAKE_PAUSE.min(pause)).await;
                }
                let is_ours = schedule.runs_on == RunsOn::EveryNode || catalog.is_leader();
                pause = match if is_ours { job.run().await } else { Ok(None) } {
                    Ok(next) => {
                        next.map_or(longest, |next| Duration::from_millis(next.ms_since(local.steady().now().time)))
                    }
                    Err(error) => {
                        if let Some(held_back) = log.allow(local.now()) {
                            tracing::warn!(%error, held_back, "{} failed, and is tried again", schedule.name);
                        }
                        RETRY_PAUSE
                    }
                };
            }
        });
    }
}
