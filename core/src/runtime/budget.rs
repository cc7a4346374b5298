//! [`QueueBudget`]: the memory that all of a node's queues share for copies of stored messages.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use metrics::Gauge;

/// The part of the node's memory limit that queues may use for their caches.
const MEMORY_DIVISOR: u64 = 4;
/// The budget of a node that does not know its memory limit.
const DEFAULT_BYTES: usize = 256 << 20;
/// A queue's use is rounded up to this, so that most runs leave the shared counters alone.
const GRANULE_BYTES: usize = 4 << 10;

pub(crate) struct QueueBudget {
    limit: AtomicUsize,
    used: AtomicUsize,
    /// How many queues use any of it.
    users: AtomicUsize,
    used_gauge: Gauge,
    #[cfg(feature = "testing")]
    pub scrutiny: std::sync::OnceLock<Scrutiny>,
}

/// Has each queue check its invariants after every step.
#[cfg(feature = "testing")]
#[derive(Clone, Copy)]
pub(crate) struct Scrutiny {
    /// Makes commits, packs and pages about this small, whatever the store would take.
    pub commit_bytes: Option<usize>,
}

impl QueueBudget {
    pub(crate) fn new() -> Self {
        let budget = Self {
            limit: AtomicUsize::new(0),
            used: AtomicUsize::new(0),
            users: AtomicUsize::new(0),
            used_gauge: metrics::gauge!("triq_cache_bytes"),
            #[cfg(feature = "testing")]
            scrutiny: std::sync::OnceLock::new(),
        };
        budget.used_gauge.increment(0);
        budget.follow_memory_limit(None);
        budget
    }

    pub(crate) fn follow_memory_limit(&self, memory_limit: Option<u64>) {
        let bytes =
            memory_limit.map_or(DEFAULT_BYTES, |bytes| (bytes / MEMORY_DIVISOR).try_into().unwrap_or(usize::MAX));
        self.limit.store(bytes, Relaxed);
        metrics::gauge!("triq_cache_limit_bytes").set(bytes as f64);
    }

    #[cfg(feature = "testing")]
    pub(crate) fn used(&self) -> usize {
        self.used.load(Relaxed)
    }
}

/// What one queue uses of the budget. Dropping it gives that back.
pub(super) struct BudgetShare {
    budget: Arc<QueueBudget>,
    bytes: usize,
}

impl BudgetShare {
    pub(super) fn new(budget: Arc<QueueBudget>) -> Self {
        Self { budget, bytes: 0 }
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// The most that the queue may keep now: an equal part for each queue that keeps anything, and never more than the
    /// others have left.
    pub(super) fn allowance(&self) -> usize {
        let QueueBudget { limit, used, users, .. } = &*self.budget;
        let (limit, of_others) = (limit.load(Relaxed), used.load(Relaxed).saturating_sub(self.bytes));
        let users = users.load(Relaxed) + usize::from(self.bytes == 0);
        (limit / users.max(1)).min(limit.saturating_sub(of_others)) / GRANULE_BYTES * GRANULE_BYTES
    }

    pub(super) fn set(&mut self, bytes: usize) {
        let (old, new) = (self.bytes, bytes.next_multiple_of(GRANULE_BYTES));
        let QueueBudget { used, users, used_gauge, .. } = &*self.budget;
        if new > old {
            used.fetch_add(new - old, Relaxed);
            used_gauge.increment((new - old) as f64);
        } else if new < old {
            used.fetch_sub(old - new, Relaxed);
            used_gauge.decrement((old - new) as f64);
        }
        if old == 0 && new > 0 {
            users.fetch_add(1, Relaxed);
        } else if old > 0 && new == 0 {
            users.fetch_sub(1, Relaxed);
        }
        self.bytes = new;
    }
}

impl Drop for BudgetShare {
    fn drop(&mut self) {
        self.set(0);
    }
}
