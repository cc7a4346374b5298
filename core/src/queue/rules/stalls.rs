//! [`StallDetector`]: notices that a queue has work waiting and gets none done, and tells the likely cause.

use crate::model::rules::DeadLetterTarget;
use crate::model::stats::{Reason, StallCause, Standstill};
use crate::model::time::{Now, Timestamp};
use crate::queue::backlog::Counts;
use crate::queue::state::QueueState;

/// Whether expiry is the way out that is meant for the queue's messages: it leads to an exchange, and nothing has ever
/// consumed the queue. Celery and others delay a message so.
pub(crate) fn is_delay_queue(queue: &QueueState) -> bool {
    let counters = queue.backlog.counts().counters();
    matches!(queue.rules.dead_letter, Some(DeadLetterTarget::Exchange { .. }))
        && !queue.lifetime.had_consumer()
        && counters.acknowledged + counters.removed(Reason::Rejected) + counters.removed(Reason::DeliveryLimit) == 0
}

/// Must follow every run of the queue.
pub(crate) fn observe(queue: &mut QueueState) {
    let has_ttl = || queue.extended.forwards_after_ttl || queue.backlog.timers().iter().any(Option::is_some);
    if is_delay_queue(queue) && has_ttl() {
        queue.stalls = StallDetector::default();
    } else {
        queue.stalls.observe(queue.backlog.counts(), queue.now.time);
    }
}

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

    fn observe(&mut self, counts: &Counts, now: Timestamp) {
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
