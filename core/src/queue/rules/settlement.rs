//! The end of a delivery, and of a message: acknowledgement, return with attempts and back-off, and dead-lettering.

use std::sync::Arc;

use crate::model::command::{CLAIMANT_BYTES_MAX, Settlement};
use crate::model::stats::{Reason, Removal};
use crate::model::trace::TraceKind;
use crate::queue::backlog::{MessageState, Position};
use crate::queue::blocked::Step;
use crate::queue::commit::DeadLetter;
use crate::queue::state::QueueState;

/// The state for a claim that starts now.
pub(crate) fn new_claim(queue: &QueueState, timeout_ms: Option<u64>, claimant: Option<&Arc<str>>) -> MessageState {
    MessageState::Claimed {
        since: queue.now.time,
        until: queue.now.time.plus(timeout_ms.unwrap_or(queue.rules.ack_timeout_ms)),
        claimant: claimant.filter(|name| name.len() <= CLAIMANT_BYTES_MAX).cloned(),
    }
}

pub(crate) fn end_delivery(queue: &mut QueueState, at: Position, settlement: Settlement) -> Step {
    match settlement {
        Settlement::Ack => {
            let at = queue.commits.reserve(at)?;
            release_from_consumer(queue, *at);
            queue.backlog.acknowledge(at, &mut queue.commits);
            Ok(())
        }
        Settlement::Reject => remove(queue, at, Reason::Rejected),
        Settlement::Retry | Settlement::Interrupted | Settlement::Unsent => give_back(queue, at, settlement),
    }
}

/// Puts a held message back in the queue, unless it has been replaced, is out of attempts or has expired.
fn give_back(queue: &mut QueueState, at: Position, settlement: Settlement) -> Step {
    let is_spent = settlement == Settlement::Retry;
    let status = queue.backlog.message(at).status();
    let attempts = status.attempts.saturating_sub((!is_spent).into());
    if status.stale {
        remove(queue, at, Reason::Superseded)?;
    } else if is_spent && queue.rules.is_out_of_attempts(attempts) {
        remove(queue, at, Reason::DeliveryLimit)?;
    } else if queue.backlog.is_expired(at) {
        remove(queue, at, Reason::Expired)?;
    } else {
        let at = queue.commits.reserve(at)?;
        let doubling = queue.rules.backoff.map(|backoff| backoff.after(attempts));
        let delay = doubling.or(queue.extended.retry.map(|backoff| backoff.after(attempts))).filter(|_| is_spent);
        let until = delay.filter(|delay| *delay > 0).map(|delay| queue.now.time.plus(delay));
        release_from_consumer(queue, *at);
        queue.backlog.set_attempts(at, attempts, &mut queue.commits);
        if settlement == Settlement::Interrupted {
            queue.backlog.mark_interrupted(at, &mut queue.commits);
        }
        queue.backlog.set_state(at, until.map_or(MessageState::Ready, MessageState::Delayed), &mut queue.commits);
    }
    if is_spent && attempts > 1 {
        queue.stalls.note_repeated_failure();
    }
    Ok(())
}

/// Removes a message in any state, and dead-letters it if the reason and the queue's rules call for that.
pub(crate) fn remove(queue: &mut QueueState, at: Position, removal: impl Into<Removal>) -> Step {
    let (at, removal) = (queue.commits.reserve(at)?, removal.into());
    if let (Some(target), Removal::For(reason)) =
        (queue.rules.dead_letter.as_ref().filter(|_| removal.dead_letters()), removal)
    {
        queue.commits.check_dead_letters_flow()?;
        let loaded = queue.backlog.load(*at)?;
        let (entry, time) = (queue.backlog.entry(loaded).clone(), queue.now.on_wall_clock(queue.now.time));
        queue.commits.add_dead_letter(at.map(|_| DeadLetter { entry, reason, time }), target);
    } else if let Removal::For(reason @ (Reason::MaxLength | Reason::ShardLimit | Reason::Expired)) = removal
        // What a stream's retention takes has been kept as long as it was meant to be.
        && !(queue.extended.is_stream || queue.extended.is_group)
    {
        queue.commits.note_if_dead_letter(queue.backlog.message(*at).history(), reason);
    }
    note_for_traces(queue, *at, removal);
    release_from_consumer(queue, *at);
    queue.backlog.remove(at, removal, &mut queue.commits);
    Ok(())
}

/// What somebody has asked to remove is no loss, and neither is what a stream's retention takes.
fn note_for_traces(queue: &mut QueueState, at: Position, removal: Removal) {
    let is_asked_for = matches!(removal, Removal::For(Reason::Purged | Reason::Deleted | Reason::Redriven));
    if !is_asked_for && !queue.extended.is_stream {
        let is_dead_letter = queue.rules.dead_letter.is_some() && removal.dead_letters();
        let kind = if is_dead_letter { TraceKind::DeadLettered } else { TraceKind::Dropped };
        queue.backlog.note_drop(at, kind, removal, &mut queue.commits);
    }
}

fn release_from_consumer(queue: &mut QueueState, at: Position) {
    if let MessageState::Held(node, Some(consumer)) = *queue.backlog.message(at).state() {
        queue.consumers.count_settled((node, consumer));
    }
}
