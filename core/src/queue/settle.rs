//! The end of a delivery: acknowledgement, or return with its attempts, back-off and dead-lettering.

use super::jobs::Progress;
use super::pack::State;
use super::{At, Queue, Step};
use crate::model::command::Settlement;
use crate::model::ids::{ConsumerId, MessageId, NodeId, UniqueId};
use crate::model::stats::Reason;

impl Queue {
    /// Counts in `progress` the messages that it settled.
    pub(super) fn settle(
        &mut self,
        holder: Option<(NodeId, ConsumerId)>,
        settlement: Settlement,
        ids: &[MessageId],
        progress: &mut Progress,
    ) -> Step {
        // A delivery that its dead owner never committed is not held here, but what the consumer decided still counts.
        let is_final = holder.is_some() && matches!(settlement, Settlement::Ack | Settlement::Reject);
        while let Some(&id) = ids.get(progress.done) {
            let found = if is_final { self.find(id)? } else { self.find_in_memory(id) };
            let found = found.filter(|at| match (&self.slot(*at).marks.state, holder) {
                (State::Claimed { .. }, None) => true,
                (State::Held(node, consumer), Some(holder)) if !is_final => {
                    *node == holder.0 && consumer.is_none_or(|consumer| consumer == holder.1)
                }
                _ => is_final,
            });
            if let Some(at) = found {
                self.end_delivery(at, settlement)?;
                progress.count += 1;
            }
            progress.done += 1;
        }
        Ok(())
    }

    /// It may take several commits, and the inbox record goes with the last. Ids are never used again, so doing it twice is
    /// harmless.
    pub(super) fn settle_inbox_record(
        &mut self,
        record: UniqueId,
        messages: &[(MessageId, bool)],
        progress: &mut Progress,
    ) -> Step {
        while let Some(&(id, is_rejected)) = messages.get(progress.done) {
            if let Some(at) = self.find(id)? {
                self.end_delivery(at, if is_rejected { Settlement::Reject } else { Settlement::Ack })?;
            }
            progress.done += 1;
        }
        self.commits.shared().delete(self.keys.inbox().unique(record));
        Ok(())
    }

    pub(super) fn end_delivery(&mut self, at: At, settlement: Settlement) -> Step {
        match settlement {
            Settlement::Ack => {
                self.commits.check_room()?;
                self.acknowledge(at);
            }
            Settlement::Reject => {
                self.prepare_removal(at.pack)?;
                self.remove(at, Reason::Rejected);
            }
            Settlement::Retry | Settlement::Interrupted | Settlement::Unsent => {
                self.prepare_removal(at.pack)?;
                self.give_back(at, settlement);
            }
        }
        Ok(())
    }

    fn give_back(&mut self, at: At, settlement: Settlement) {
        let spent = settlement == Settlement::Retry;
        let marks = self.marks_mut(at);
        marks.attempts = marks.attempts.saturating_sub((!spent).into());
        marks.interrupted |= settlement == Settlement::Interrupted;
        let (attempts, stale) = (marks.attempts, marks.stale);
        self.watch.saw_repeated_failure |= spent && attempts > 1;
        if stale {
            self.remove(at, Reason::Superseded);
        } else if spent && self.rules.is_out_of_attempts(attempts) {
            self.remove(at, Reason::DeliveryLimit);
        } else if self.is_expired(at) {
            self.remove(at, Reason::Expired);
        } else {
            let delay = self.rules.backoff.filter(|_| spent).map(|backoff| backoff.after(attempts));
            let until = delay.filter(|delay| *delay > 0).map(|delay| self.now.plus(delay));
            self.set_state(at, until.map_or(State::Ready, State::Delayed));
        }
    }

    /// Visits the messages that consumers of `node` hold. A stall starts it again from the first that is still held.
    pub(super) fn for_each_held_by(
        &mut self,
        node: NodeId,
        mut visit: impl FnMut(&mut Self, At, Option<ConsumerId>) -> Step,
    ) -> Step {
        let packs: Vec<usize> = self.logs.iter().flat_map(|log| log.with_held.values().copied()).collect();
        for pack in packs {
            for slot in 0..self.packs[pack].slots.len() {
                let at = At { pack, slot };
                if let State::Held(holder, consumer) = self.slot(at).marks.state
                    && holder == node
                {
                    visit(self, at, consumer)?;
                }
            }
        }
        Ok(())
    }
}
