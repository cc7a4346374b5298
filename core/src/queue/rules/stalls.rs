//! [`StallDetector`]: notices that a queue has work waiting and gets none done, and tells the likely cause.

use crate::model::stats::{Reason, StallCause, Standstill};
use crate::model::time::Timestamp;
use crate::queue::backlog::Counts;
use crate::queue::time::Now;

/// Nothing here is stored, so a new owner starts the count again.
#[derive(Clone, Default)]
pub(crate) struct StallDetector {
    /// How many messages consumers had finished with at the last look.
    finished: u64,
    /// Whether a message has failed for at least the second time since one was last finished with. A single failure
    /// means little, since any consumer that restarts causes some.
    saw_repeated_failure: bool,
    since: Option<Timestamp>,
}

impl StallDetector {
    pub(crate) fn note_repeated_failure(&mut self) {
        self.saw_repeated_failure = true;
    }

    pub(crate) fn observe(&mut self, counts: &Counts, now: Timestamp) {
        // Expiry and overflow empty a queue too, but are no sign that anything reads it.
        let by_consumers = [Reason::Rejected, Reason::DeliveryLimit, Reason::Deleted, Reason::Redriven];
        let counters = counts.counters();
        let finished = counters.acknowledged + by_consumers.map(|reason| counters.removed(reason)).iter().sum::<u64>();
        if finished != self.finished || counts.all().count == 0 {
            *self = Self { finished, ..Self::default() };
        }
        // One long job with nothing behind it holds nobody up. A message that keeps failing is held most of the time.
        let is_waiting = counts.waiting().count > 0 || self.saw_repeated_failure;
        self.since = is_waiting.then(|| self.since.unwrap_or(now));
    }

    pub(crate) fn standstill(&self, counts: &Counts, has_consumers: bool, now: Now) -> Option<Standstill> {
        let (since, is_holding) = (now.on_wall_clock(self.since?), counts.held().count > 0);
        let cause = match () {
            () if counts.ready().count == 0 && !is_holding => StallCause::BackingOff,
            () if !has_consumers && !is_holding => StallCause::NoConsumers,
            () if self.saw_repeated_failure => StallCause::FailingDeliveries,
            () if !has_consumers => StallCause::UnsettledClaims,
            () if is_holding => StallCause::NotAcknowledging,
            () => StallCause::NoRoom,
        };
        Some(Standstill { since, cause })
    }
}
