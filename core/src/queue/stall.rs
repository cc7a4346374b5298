//! Noticing that a queue has work waiting and gets none done, and telling the likely cause.

use super::Queue;
use crate::model::stats::{Reason, StallCause, Standstill};
use crate::model::time::Timestamp;

/// It is not stored, so a new owner starts the count again.
#[derive(Default)]
pub(super) struct Watch {
    /// How many messages consumers had finished with when it last looked.
    finished: u64,
    /// Whether a message has failed again since one was last finished with. Once is any consumer that restarts.
    pub saw_repeated_failure: bool,
    since: Option<Timestamp>,
}

impl Queue {
    /// Expiry and overflow empty a queue too, but are no sign that anything reads it.
    fn finished(&self) -> u64 {
        let counters = &self.totals.counters;
        let by_consumers = [Reason::Rejected, Reason::DeliveryLimit, Reason::Deleted, Reason::Redriven];
        counters.acknowledged + by_consumers.map(|reason| counters.removed(reason)).iter().sum::<u64>()
    }

    pub(super) fn watch_progress(&mut self) {
        let finished = self.finished();
        if finished != self.watch.finished || self.totals.all.count == 0 {
            self.watch = Watch { finished, ..Watch::default() };
        }
        // One long job with nothing behind it holds nobody up. A message that keeps failing is mostly held too.
        let is_waiting = self.totals.all.count > self.held.count || self.watch.saw_repeated_failure;
        self.watch.since = is_waiting.then(|| self.watch.since.unwrap_or(self.now));
    }

    pub(super) fn standstill(&self) -> Option<Standstill> {
        let (since, has_consumers, is_holding) = (self.watch.since?, !self.consumers.is_empty(), self.held.count > 0);
        let is_ready = self.ready().count > 0;
        let cause = match () {
            () if !is_ready && !is_holding => StallCause::BackingOff,
            () if !has_consumers && !is_holding => StallCause::NoConsumers,
            () if self.watch.saw_repeated_failure => StallCause::FailingDeliveries,
            () if !has_consumers => StallCause::UnsettledClaims,
            () if is_holding => StallCause::NotAcknowledging,
            () => StallCause::NoRoom,
        };
        Some(Standstill { since, cause })
    }
}
