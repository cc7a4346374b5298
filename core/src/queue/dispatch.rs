//! Handing messages out: pushed to consumers that have credit, or taken on request.

use super::consumers::{self, Consumer, Taker};
use super::jobs::{Answer, Progress};
use super::outbox::Session;
use super::pack::State;
use super::records::Receipt;
use super::{At, Queue, Step};
use crate::model::command::{ConsumerRules, Delivery, Hold, Notice, QueueError, Reply, TAKE_MAX, Take};
use crate::model::entry::Content;
use crate::model::ids::{ConsumerId, MessageId, NodeId};
use crate::model::stats::Reason;

/// A take or peek ends with the message that reaches this many bytes, since its answer is held in memory whole.
const ANSWER_BYTES: u64 = 64 << 20;

impl Progress {
    pub(super) fn wants_more(&self, max: u32) -> bool {
        self.found.len() < max.min(TAKE_MAX) as usize && self.count < ANSWER_BYTES
    }
}

impl Queue {
    pub(super) fn attach(&mut self, session: Session, id: ConsumerId, rules: ConsumerRules) -> Result<(), QueueError> {
        if self.consumers.has_exclusive() || (rules.exclusive && self.is_in_use(Some(session.node))) {
            return Err(QueueError::ExclusiveUse);
        }
        self.add_consumer(session, id, rules);
        Ok(())
    }

    pub(super) fn add_consumer(&mut self, session: Session, id: ConsumerId, rules: ConsumerRules) {
        self.consumers.add((session.node, id), Consumer::new(session, rules, None));
        self.lifetime.had_consumer = true;
        self.note_consumers_on(session.node);
    }

    pub(super) fn dispatch(&mut self) -> Step {
        while self.consumers.any_has_room(&self.rules) {
            let Some(at) = self.next_deliverable()? else { return Ok(()) };
            self.commits.check_room()?;
            if !self.offer(at) {
                break;
            }
        }
        if self.ready().count > 0 {
            for (consumer, session, gate) in self.consumers.take_starved(&self.rules) {
                self.outbox.notices(session, self.commits.ahead(gate)).push(Notice::Starved(consumer));
            }
        }
        Ok(())
    }

    fn next_deliverable(&mut self) -> Step<Option<At>> {
        while let Some(at) = self.next_ready()? {
            self.load_bodies(at.pack)?;
            if !self.is_expired(at) {
                return Ok(Some(at));
            }
            self.prepare_removal(at.pack)?;
            self.remove(at, Reason::Expired);
        }
        Ok(None)
    }

    /// Delivers a ready message, or returns `false` if no consumer that it may go to has room.
    pub(super) fn offer(&mut self, at: At) -> bool {
        let affinity = self.slot(at).entry.affinity;
        let Some(taker) = self.consumers.pick(&self.rules, affinity, self.now) else { return false };
        let gate = self.delivery_gate(at);
        let consumer = self.consumers.get_mut(taker).expect("it was just picked");
        if consumer.waiting.is_some() {
            self.serve_waiter(taker, at);
            return true;
        }
        consumer.in_flight += 1;
        consumer.gate = consumer.gate.max(gate);
        let (session, commits_ahead) = (consumer.session, self.commits.awaited(consumer.gate));
        let delivery = self.hand_out(at, State::Held(taker.0, Some(taker.1)));
        self.outbox.deliver(session, commits_ahead, taker.1, delivery);
        true
    }

    /// The commit that must land before the message goes out. An attempt that counts towards a limit is stored first,
    /// or a message that crashes the broker would never run out of them.
    fn delivery_gate(&self, at: At) -> u64 {
        if self.rules.attempts_max.is_some() { self.commits.next_number() } else { self.packs[at.pack].born_in }
    }

    pub(super) fn hand_out(&mut self, at: At, holder: State) -> Delivery<Content> {
        self.set_state(at, holder);
        let marks = self.marks_mut(at);
        marks.attempts = marks.attempts.saturating_add(1);
        self.totals.counters.delivered += 1;
        self.slot(at).delivery()
    }

    /// `None` if it now waits for a message.
    pub(super) fn take(
        &mut self,
        session: Session,
        request: u64,
        take: &Take,
        progress: &mut Progress,
    ) -> Step<Option<Answer>> {
        self.lifetime.used_at = self.now;
        self.take_more(session.node, take, progress)?;
        if progress.found.is_empty() && take.wait {
            let taker = consumers::waiter(session.node, request);
            self.consumers.add(taker, Consumer::new(session, ConsumerRules::default(), Some((request, take.clone()))));
            self.consumers.give_credit(taker, 1);
            return Ok(None);
        }
        Ok(Some(self.taken(progress)))
    }

    fn take_more(&mut self, node: NodeId, take: &Take, progress: &mut Progress) -> Step {
        while progress.wants_more(take.max)
            && let Some(at) = self.next_deliverable()?
        {
            self.take_one(at, node, take, progress);
        }
        Ok(())
    }

    fn take_one(&mut self, at: At, node: NodeId, take: &Take, progress: &mut Progress) {
        let (holder, gate) = match &take.hold {
            Hold::Consumer(consumer) => (State::Held(node, Some(*consumer)), self.delivery_gate(at)),
            Hold::Claim { timeout_ms, claimant } => {
                (self.new_claim(*timeout_ms, claimant.as_ref()), self.commits.next_number())
            }
        };
        progress.gate = progress.gate.max(gate);
        progress.count += self.slot(at).entry.fetched_bytes();
        progress.found.push(self.hand_out(at, holder));
    }

    pub(super) fn taken(&mut self, progress: &mut Progress) -> Answer {
        let found = std::mem::take(&mut progress.found);
        let receipt = (self.keeps_receipts && !found.is_empty())
            .then(|| Receipt::Taken(found.iter().map(|delivery| delivery.id).collect()));
        Answer {
            receipt,
            ..Answer::after(self.commits.awaited(progress.gate), Reply::Messages(found, self.ready().count))
        }
    }

    fn serve_waiter(&mut self, taker: Taker, at: At) {
        let Some(Consumer { session, waiting: Some((request, take)), .. }) = self.consumers.remove(taker) else {
            return;
        };
        let mut progress = Progress::default();
        self.take_one(at, session.node, &take, &mut progress);
        // It has waited long enough: what cannot be had without a stall is left for its next take.
        let _ = self.take_more(session.node, &take, &mut progress);
        self.lifetime.used_at = self.now;
        let answer = self.taken(&mut progress);
        self.answer(session, request, answer);
    }

    pub(super) fn stop_waiting(&mut self, node: NodeId, request: u64) {
        if let Some(waiter) = self.consumers.remove(consumers::waiter(node, request)) {
            self.lifetime.used_at = self.now;
            self.answer(waiter.session, request, Answer::now(Reply::Messages(Vec::new(), self.ready().count)));
        }
    }

    /// The first answer to a take, without those messages that its sender no longer holds.
    pub(super) fn taken_again(
        &mut self,
        holder: Option<Taker>,
        ids: &[MessageId],
        progress: &mut Progress,
    ) -> Step<Reply> {
        while let Some(id) = ids.get(progress.done) {
            if let Some(at) = self.find_in_memory(*id) {
                self.load_bodies(at.pack)?;
                match (holder, &self.slot(at).marks.state) {
                    (Some((node, consumer)), State::Held(by, None)) if *by == node => {
                        self.set_state(at, State::Held(node, Some(consumer)));
                        progress.found.push(self.slot(at).delivery());
                    }
                    (None, State::Claimed { .. }) => progress.found.push(self.slot(at).delivery()),
                    _ => {}
                }
            }
            progress.done += 1;
        }
        Ok(Reply::Messages(std::mem::take(&mut progress.found), self.ready().count))
    }
}
