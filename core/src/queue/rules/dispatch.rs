//! Handing messages out: pushed to consumers that have credit, or taken on request.

use super::settlement;
use crate::model::command::{Delivery, Hold, Notice, REPLY_BYTES, Reply, TAKE_MAX, Take};
use crate::model::entry::Content;
use crate::model::ids::NodeId;
use crate::model::stats::Reason;
use crate::queue::backlog::{Backlog, Loaded, MessageState, Position};
use crate::queue::blocked::Step;
use crate::queue::commit::{Reserved, Spender};
use crate::queue::consumers::{Recipient, WaitingTake};
use crate::queue::notices::Response;
use crate::queue::records::Receipt;
use crate::queue::state::QueueState;

/// Pushes ready messages to consumers, for as long as there are both.
pub(crate) fn dispatch(queue: &mut QueueState) -> Step {
    while queue.consumers.any_has_room(&queue.rules) {
        let NextInLine::Ready(at) = next_in_line(queue)? else { return Ok(()) };
        let at = queue.commits.reserve(queue.backlog.load(at)?)?;
        if !offer(queue, at) {
            break;
        }
    }
    if queue.backlog.has_deliverable() {
        for (consumer, session, gate) in queue.consumers.take_starved(&queue.rules) {
            queue.notices.push(session, queue.commits.ahead(gate), Notice::Starved(consumer));
        }
    }
    Ok(())
}

#[derive(Clone, Copy)]
pub(crate) enum NextInLine {
    Ready(Position),
    Nothing,
    /// Upkeep has yet to find it: too many expired messages are in the way, or the next message of a key is unknown.
    Pending,
}

/// The message to deliver next. Expired ones in front of it are removed, as upkeep, since there can be millions.
pub(crate) fn next_in_line(queue: &mut QueueState) -> Step<NextInLine> {
    while let Some(at) = queue.backlog.next_deliverable()? {
        if !queue.backlog.is_expired(at) {
            return Ok(NextInLine::Ready(at));
        }
        if !queue.as_upkeep(Spender::HeadExpiry, remove_expired_head)? {
            return Ok(NextInLine::Pending);
        }
    }
    // A group with order by key reads on past the keys that are out.
    let mut source = queue.source.iter_mut().filter(|_| queue.backlog.is_ordered());
    let is_pending = queue.backlog.is_searching_keys() || source.any(|source| source.check_has_read_all().is_err());
    Ok(if is_pending { NextInLine::Pending } else { NextInLine::Nothing })
}

fn remove_expired_head(queue: &mut QueueState) -> Step {
    while let Some(at) = queue.backlog.next_deliverable()?.filter(|at| queue.backlog.is_expired(*at)) {
        settlement::remove(queue, at, Reason::Expired)?;
    }
    Ok(())
}

/// Delivers a ready message, or returns `false` if no consumer that it may go to has room.
pub(super) fn offer(queue: &mut QueueState, at: Reserved<Loaded>) -> bool {
    let (affinity, gate) = (queue.backlog.message(at.position()).affinity(), delivery_gate(queue, at.position()));
    match queue.consumers.assign(&queue.rules, affinity, gate, queue.now.time) {
        Some(Recipient::Consumer { key: (node, consumer), session, gate }) => {
            let holder = MessageState::Held(node, Some(consumer));
            hand_out(queue, at.map(Loaded::position), holder);
            queue.notices.deliver(session, queue.commits.awaited(gate), consumer, queue.backlog.delivery(*at));
        }
        Some(Recipient::Take(WaitingTake { session, request, take })) => {
            let mut taken = Taken::default();
            taken.add(queue, at, session.node, &take);
            // The take has waited long enough. What cannot be had without blocking is left for its next one.
            let _ = taken.fill(queue, session.node, &take);
            queue.lifetime.note_use(queue.now.time);
            let response = taken.respond(queue);
            queue.respond(session, request, response);
        }
        None => return false,
    }
    true
}

pub(crate) fn hand_out(queue: &mut QueueState, at: Reserved<Position>, holder: MessageState) {
    if let Some(source) = &mut queue.source {
        source.note_delivered(queue.backlog.message(*at));
    }
    queue.backlog.hand_out(at, holder, &mut queue.commits);
}

/// The commit that must land before a message goes to a consumer. An attempt that counts towards a limit is stored
/// first, or a message that crashes the broker would never run out of attempts. So is which message of a key is out, or
/// the next owner could hand out the one before it again.
fn delivery_gate(queue: &QueueState, at: Position) -> u64 {
    let is_stored_first = queue.rules.attempts_max.is_some() || queue.backlog.is_ordered();
    if is_stored_first { queue.commits.next_number() } else { queue.backlog.stored_by(at) }
}

/// The messages for one reply.
#[derive(Default)]
pub(crate) struct Gathered {
    deliveries: Vec<Delivery<Content>>,
    bytes: u64,
}

impl Gathered {
    pub(crate) fn has_room(&self, max: u32) -> bool {
        self.deliveries.len() < max.min(TAKE_MAX) as usize && self.bytes < REPLY_BYTES
    }

    pub(crate) fn add(&mut self, backlog: &Backlog, at: Loaded) {
        self.bytes += backlog.entry(at).fetched_bytes();
        self.deliveries.push(backlog.delivery(at));
    }

    pub(crate) fn reverse(&mut self) {
        self.deliveries.reverse();
    }

    pub(crate) fn take_reply(&mut self, queue: &QueueState) -> Reply {
        Reply::Messages(std::mem::take(&mut self.deliveries), queue.ready_count() + queue.lag().count)
    }

    /// The response to a request that now holds these messages. It goes out once the commit `gate` has landed.
    pub(crate) fn respond_as_taken(&mut self, queue: &mut QueueState, gate: u64) -> Response {
        let receipt = (queue.callers.keeps_receipts() && !self.deliveries.is_empty())
            .then(|| Receipt::Taken(self.deliveries.iter().map(|delivery| delivery.id).collect()));
        Response { receipt, ..Response::after(queue.commits.awaited(gate), self.take_reply(queue)) }
    }
}

/// What one take has got so far.
#[derive(Default)]
pub(crate) struct Taken {
    messages: Gathered,
    /// The commit that must land before they go out.
    gate: u64,
}

impl Taken {
    pub(crate) fn is_empty(&self) -> bool {
        self.messages.deliveries.is_empty()
    }

    pub(crate) fn has_room(&self, take: &Take) -> bool {
        self.messages.has_room(take.max)
    }

    /// Takes ready messages until the take has enough or none is left. Returns `false` if it has stopped short of that
    /// because upkeep has yet to find the next.
    pub(crate) fn fill(&mut self, queue: &mut QueueState, node: NodeId, take: &Take) -> Step<bool> {
        while self.messages.has_room(take.max) {
            let at = match next_in_line(queue)? {
                NextInLine::Ready(at) => queue.commits.reserve(queue.backlog.load(at)?)?,
                NextInLine::Nothing => break,
                NextInLine::Pending => return Ok(false),
            };
            self.add(queue, at, node, take);
        }
        Ok(true)
    }

    fn add(&mut self, queue: &mut QueueState, at: Reserved<Loaded>, node: NodeId, take: &Take) {
        let (holder, gate) = match &take.hold {
            Hold::Consumer(consumer) => {
                (MessageState::Held(node, Some(*consumer)), delivery_gate(queue, at.position()))
            }
            Hold::Claim { timeout_ms, claimant } => {
                (settlement::new_claim(queue, *timeout_ms, claimant.as_ref()), queue.commits.next_number())
            }
        };
        self.gate = self.gate.max(gate);
        hand_out(queue, at.map(Loaded::position), holder);
        self.messages.add(&queue.backlog, *at);
    }

    pub(crate) fn respond(&mut self, queue: &mut QueueState) -> Response {
        self.messages.respond_as_taken(queue, self.gate)
    }
}
