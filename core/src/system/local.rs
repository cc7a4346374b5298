//! [`LocalNode`]: this node's id, its clock, its tasks, and whether it still runs.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{OnceLock, Weak};
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::clock::Clock;
use super::steady_clock::SteadyClock;
use crate::model::ids::{NodeId, UniqueId};
use crate::model::time::Timestamp;

/// How long a client waits for the store or a queue's owner. It covers a takeover after a node's death.
pub(crate) const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);

/// Why a broker has stopped. It never starts again; a new one does.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Stopped {
    #[error("shutting down")]
    ShutDown,
    #[error("the other nodes took this one for dead")]
    Evicted,
    #[error("{0}")]
    StoreFailed(String),
}

pub(crate) trait StopObserver: Send + Sync {
    /// Called once, after the node's tasks have been cancelled.
    fn stopped(&self, why: &Stopped);
}

pub(crate) struct LocalNode {
    id: NodeId,
    clock: Clock,
    steady: SteadyClock,
    clustered: bool,
    started: Timestamp,
    serial: AtomicU64,
    draining: AtomicBool,
    leaving: AtomicBool,
    stopped: OnceLock<Stopped>,
    halt: CancellationToken,
    observer: Weak<dyn StopObserver>,
}

/// Two processes that start at the same moment must not draw the same number, but a simulation must replay.
fn draw(clock: &Clock) -> u64 {
    matches!(clock, Clock::System).then(getrandom::u64).and_then(Result::ok).unwrap_or_else(|| fastrand::u64(..))
}

impl LocalNode {
    pub(crate) fn new(clock: Clock, clustered: bool, observer: Weak<dyn StopObserver>) -> Self {
        Self {
            id: NodeId(draw(&clock)),
            started: clock.now(),
            steady: SteadyClock::new(clock.clone()),
            clock,
            clustered,
            serial: AtomicU64::new(1),
            draining: AtomicBool::new(false),
            leaving: AtomicBool::new(false),
            stopped: OnceLock::new(),
            halt: CancellationToken::new(),
            observer,
        }
    }

    pub(crate) fn id(&self) -> NodeId {
        self.id
    }

    pub(crate) fn clock(&self) -> &Clock {
        &self.clock
    }

    pub(crate) fn now(&self) -> Timestamp {
        self.clock.now()
    }

    pub(crate) fn steady(&self) -> &SteadyClock {
        &self.steady
    }

    pub(crate) fn started(&self) -> Timestamp {
        self.started
    }

    pub(crate) fn is_clustered(&self) -> bool {
        self.clustered
    }

    /// A number that this node has not given out before.
    pub(crate) fn next_serial(&self) -> u64 {
        self.serial.fetch_add(1, Ordering::Relaxed)
    }

    /// A number that no client can foresee.
    pub(crate) fn secret_number(&self) -> u64 {
        draw(&self.clock)
    }

    pub(crate) fn unique_id(&self) -> UniqueId {
        UniqueId(self.id, self.next_serial())
    }

    /// Starts a task. If the node stops first, the task is cancelled and gives `None`.
    pub(crate) fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<Option<T>> {
        tokio::spawn(self.halt.child_token().run_until_cancelled_owned(task))
    }

    /// Starts work that must finish even if its caller goes away. The future waits for that work, and gives `None`
    /// after [`REQUEST_TIMEOUT`] or if the node stops.
    pub(crate) fn run_detached<T: Send + 'static, F: Future<Output = T> + Send + 'static>(
        &self,
        work: F,
    ) -> impl Future<Output = Option<T>> + Send + use<T, F> {
        let task = self.spawn(work);
        async move { tokio::time::timeout(REQUEST_TIMEOUT, task).await.ok()?.ok()? }
    }

    /// Marks the start of a shutdown, from when new clients are turned away.
    pub(crate) fn start_draining(&self) {
        self.draining.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.draining.load(Ordering::Relaxed)
    }

    /// Marks the last step of a shutdown, in which the node gives up its queues and its membership.
    pub(crate) fn start_leaving(&self) {
        self.leaving.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_leaving(&self) -> bool {
        self.leaving.load(Ordering::Relaxed)
    }

    /// Ends every task and client at once. Nothing is confirmed after this.
    pub(crate) fn stop(&self, why: Stopped) {
        // Taken first, since one of the tasks that are about to end keeps the observer alive.
        let observer = self.observer.upgrade();
        if self.stopped.set(why.clone()).is_ok() {
            self.halt.cancel();
            observer.inspect(|observer| observer.stopped(&why));
        }
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.halt.is_cancelled()
    }

    /// Why the node has stopped or is about to, if it has or is.
    pub(crate) fn stop_reason(&self) -> Option<Stopped> {
        self.stopped.get().cloned().or(self.is_draining().then_some(Stopped::ShutDown))
    }

    pub(crate) async fn stopped(&self) -> Stopped {
        self.halt.cancelled().await;
        self.stopped.get().cloned().unwrap_or(Stopped::ShutDown)
    }
}
