//! [`Pacing`]: works out a queue's limits for each run, from the store, the node's memory and how recent commits went.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot::{self, error::TryRecvError};
use tokio::time::Instant;

use super::budget::BudgetShare;
use super::services::Services;
use crate::model::command::{QueueError, Reply};
use crate::model::time::lowest;
use crate::queue::QueueLimits;
use crate::routing::trace::BUFFER_EVENTS;

/// Upkeep makes no more dead letters while this many commits' worth wait in their queues' inboxes.
const PENDING_COMMITS_MAX: usize = 2;
/// A queue that keeps more than this looks at its allowance this often, since other queues may have come to need it.
const LARGE_CACHE_BYTES: usize = 256 << 10;
const LARGE_CACHE_REVIEW: Duration = Duration::from_secs(2);
/// After a refused commit: the first pause of upkeep, which doubles with each further refusal, and the longest.
const FIRST_SUSPENSION: Duration = Duration::from_millis(250);
const SUSPENSION_MAX: Duration = Duration::from_secs(60);
/// How long commits stay smaller once upkeep has resumed.
const PROBATION: Duration = Duration::from_secs(60);

/// A record that a queue has committed to another's inbox, and that the other has been asked to take in.
pub(super) struct PendingRecord {
    pub bytes: usize,
    /// Any answer ends the wait, and so does the request's time-out.
    pub absorbed: oneshot::Receiver<Result<Reply, QueueError>>,
}

/// Commits that the store has refused for their size, each soon after the one before.
#[derive(Clone, Copy)]
struct Refusals {
    count: u32,
    suspended_until: Instant,
}

pub(super) struct Pacing {
    services: Arc<Services>,
    share: BudgetShare,
    pending: VecDeque<PendingRecord>,
    pending_bytes: usize,
    refusals: Option<Refusals>,
}

impl Pacing {
    pub(super) fn new(services: Arc<Services>) -> Self {
        let share = BudgetShare::new(services.budget.clone());
        Self { services, share, pending: VecDeque::new(), pending_bytes: 0, refusals: None }
    }

    pub(super) fn limits(&mut self, now: Instant) -> QueueLimits {
        let mut limits = self.store_limits();
        limits.cache_bytes = self.share.allowance();
        limits.traced_drops = if self.services.tracer.is_on() { BUFFER_EVENTS } else { 0 };
        let is_answered = |record: &mut PendingRecord| !matches!(record.absorbed.try_recv(), Err(TryRecvError::Empty));
        while let Some(record) = self.pending.pop_front_if(is_answered) {
            self.pending_bytes -= record.bytes;
        }
        limits.holds_back_dead_letters = self.pending_bytes >= PENDING_COMMITS_MAX * limits.commit_bytes;
        self.refusals.take_if(|refusals| now >= refusals.suspended_until + PROBATION);
        if let Some(Refusals { count, suspended_until }) = self.refusals {
            limits.commit_bytes = limits.commit_bytes.unbounded_shr(2 * count).max(1);
            limits.suspends_upkeep = now < suspended_until;
        }
        limits
    }

    fn store_limits(&self) -> QueueLimits {
        #[cfg(feature = "testing")]
        if let Some(bytes) = self.services.budget.scrutiny.get().and_then(|scrutiny| scrutiny.commit_bytes) {
            return QueueLimits::for_store(8 * bytes);
        }
        QueueLimits::for_store(self.services.storage.store().batch_bytes_max())
    }

    pub(super) fn note_cached(&mut self, bytes: usize) {
        self.share.set(bytes);
    }

    pub(super) fn note_sent(&mut self, records: Vec<PendingRecord>) {
        self.pending_bytes += records.iter().map(|record| record.bytes).sum::<usize>();
        self.pending.extend(records);
    }

    /// Waits until the oldest pending record has been taken in. It may be cancelled.
    pub(super) async fn record_absorbed(&mut self) {
        if let Some(record) = self.pending.front_mut() {
            // An error too means that there is nothing more to wait for.
            let _ = (&mut record.absorbed).await;
            self.pending_bytes -= record.bytes;
            self.pending.pop_front();
        }
    }

    /// Makes commits smaller and suspends upkeep, more so with each refusal, so that the same commit is not tried again
    /// at once. Returns how long the queue should rest before it is opened again.
    pub(super) fn note_refused(&mut self, now: Instant) -> Duration {
        let earlier = self.refusals.map_or(0, |refusals| refusals.count.min(16));
        let suspension = (FIRST_SUSPENSION * (1 << earlier)).min(SUSPENSION_MAX);
        self.refusals = Some(Refusals { count: earlier + 1, suspended_until: now + suspension });
        suspension / 50
    }

    /// When the limits may next change in a way that the queue should act on.
    pub(super) fn next_review(&self, now: Instant) -> Option<Instant> {
        let resumption = self.refusals.map(|refusals| refusals.suspended_until).filter(|until| *until > now);
        lowest(resumption, (self.share.bytes() > LARGE_CACHE_BYTES).then(|| now + LARGE_CACHE_REVIEW))
    }
}
