//! The jobs of a consumer: attaching and leaving, taking messages, and settling them.

use super::Finish;
use crate::model::command::{ConsumerRules, Hold, Op, QueueError, Reply, Settlement, Take};
use crate::model::ids::{ConsumerId, MessageId, NodeId};
use crate::queue::backlog::MessageState;
use crate::queue::blocked::Step;
use crate::queue::callers::CallerSession;
use crate::queue::consumers::{ConsumerKey, WaitingTake};
use crate::queue::notices::Response;
use crate::queue::rules::dispatch::{Gathered, Taken};
use crate::queue::rules::{lifetime, settlement};
use crate::queue::state::QueueState;

pub(super) fn attach(queue: &mut QueueState, session: CallerSession, id: ConsumerId, rules: ConsumerRules) -> Response {
    if queue.consumers.has_exclusive() || (rules.exclusive && lifetime::is_in_use(queue, Some(session.node))) {
        return Response::refused(QueueError::ExclusiveUse);
    }
    queue.consumers.attach(session, id, rules, 0);
    lifetime::note_consumers_on(queue, session.node);
    Response::now(Reply::Done)
}

pub(super) fn cancel(queue: &mut QueueState, consumer: ConsumerKey) -> Response {
    queue.consumers.remove(consumer);
    lifetime::note_consumers_on(queue, consumer.0);
    lifetime::retire_if_due(queue);
    match queue.lifetime.retirement() {
        Some(_) => queue.retired(queue.ready_count()),
        None => Response::now(Reply::Done),
    }
}

/// The reply follows the consumer's deliveries, so that its client can tell how much credit is still out.
pub(super) fn recall(queue: &mut QueueState, consumer: ConsumerKey, most: u32) -> Response {
    let commits_ahead = queue.commits.ahead(queue.consumers.gate(consumer));
    Response::after(commits_ahead, Reply::Count(queue.consumers.take_credit(consumer, most).into()))
}

pub(super) fn stop_waiting(queue: &mut QueueState, node: NodeId, request: u64) -> Response {
    if let Some(waiting) = queue.consumers.stop_waiting(node, request) {
        queue.lifetime.note_use(queue.now.time);
        queue.respond(waiting.session, request, Response::now(Reply::Messages(Vec::new(), queue.ready_count())));
    } else if let Some(session) = queue.consumers.watchers.remove(node, request) {
        queue.respond(session, request, Response::now(Reply::Done));
    }
    Response::now(Reply::Done)
}

#[derive(Default)]
pub(super) struct TakeJob(Taken);

impl TakeJob {
    pub(super) fn run(
        &mut self,
        queue: &mut QueueState,
        session: CallerSession,
        request: u64,
        take: &Take,
    ) -> Step<Finish> {
        queue.lifetime.note_use(queue.now.time);
        if !self.0.fill(queue, session.node, take)? && self.0.is_empty() {
            return Ok(Finish::Deferred);
        }
        // With order by key, a take that has nothing was deferred above, since reading on may take long.
        let wants_more = self.0.has_room(take) && !queue.backlog.is_ordered();
        if let Some(source) = queue.source.as_mut().filter(|_| wants_more) {
            source.check_has_read_all()?;
        }
        if self.0.is_empty() && take.wait {
            queue.consumers.start_waiting(WaitingTake { session, request, take: take.clone() });
            return Ok(Finish::Waiting);
        }
        Ok(Finish::Response(self.0.respond(queue)))
    }
}

/// Gives the first reply to a take or a reclaim again, without the messages that its sender no longer holds.
#[derive(Default)]
pub(super) struct RepeatTakeJob {
    done: usize,
    messages: Gathered,
}

impl RepeatTakeJob {
    pub(super) fn run(&mut self, queue: &mut QueueState, node: NodeId, op: &Op, ids: &[MessageId]) -> Step<Response> {
        let consumer = if let Op::Take(Take { hold: Hold::Consumer(id), .. }) = op { Some(*id) } else { None };
        while let Some(&id) = ids.get(self.done) {
            let is_still_held = |state: &MessageState| match consumer {
                Some(_) => *state == MessageState::Held(node, None),
                None => matches!(state, MessageState::Claimed { .. }),
            };
            let found = queue.backlog.find_in_memory(id);
            if let Some(at) = found.filter(|at| is_still_held(queue.backlog.message(*at).state())) {
                let loaded = queue.backlog.load(at)?;
                queue.backlog.set_consumer(at, consumer);
                self.messages.add(&queue.backlog, loaded);
            }
            self.done += 1;
        }
        let reply = self.messages.take_reply(queue);
        Ok(queue.once_committed(reply))
    }
}

#[derive(Default)]
pub(super) struct SettleJob {
    done: usize,
    settled: u64,
}

impl SettleJob {
    /// Settles what `holder` holds or, without one, what anyone has claimed.
    pub(super) fn run(
        &mut self,
        queue: &mut QueueState,
        holder: Option<ConsumerKey>,
        how: Settlement,
        ids: &[MessageId],
    ) -> Step<Response> {
        // A delivery that a dead owner never committed is not held here, but what the consumer decided still counts.
        let is_final = holder.is_some() && matches!(how, Settlement::Ack | Settlement::Reject);
        while let Some(&id) = ids.get(self.done) {
            let found = if is_final { queue.backlog.find(id)? } else { queue.backlog.find_in_memory(id) };
            let found = found.filter(|at| match (queue.backlog.message(*at).state(), holder) {
                (MessageState::Claimed { .. }, None) => true,
                (MessageState::Held(node, consumer), Some(holder)) if !is_final => {
                    *node == holder.0 && consumer.is_none_or(|consumer| consumer == holder.1)
                }
                _ => is_final,
            });
            if let Some(at) = found {
                settlement::end_delivery(queue, at, how)?;
                self.settled += 1;
            }
            self.done += 1;
        }
        // No client waits for a consumer's settlement, so it is stored with whatever commit comes next.
        Ok(queue.counted(self.settled, holder.is_none()))
    }
}
