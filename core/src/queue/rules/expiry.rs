//! What happens when time runs out: a message expires, its back-off ends, or a claim on it lapses.

use super::settlement;
use crate::model::command::Settlement;
use crate::model::stats::Reason;
use crate::model::time::Timestamp;
use crate::queue::backlog::MessageState;
use crate::queue::blocked::Step;
use crate::queue::state::QueueState;

pub(crate) fn expire(queue: &mut QueueState) -> Step {
    while let Some(at) = queue.backlog.next_due(&mut queue.commits)? {
        match queue.backlog.message(at).state() {
            MessageState::Claimed { .. } => settlement::end_delivery(queue, at, Settlement::Retry)?,
            _ if queue.backlog.is_expired(at) => settlement::remove(queue, at, Reason::Expired)?,
            _ => queue.backlog.set_state(queue.commits.reserve(at)?, MessageState::Ready, &mut queue.commits),
        }
    }
    expire_heads(queue)
}

/// The queue's own TTL runs out in the order of arrival, so only the oldest message of each priority needs a look.
fn expire_heads(queue: &mut QueueState) -> Step {
    let Some(ttl) = queue.rules.ttl_ms.filter(|_| queue.ready_count() > 0) else { return Ok(()) };
    for priority in 0..queue.backlog.priorities() {
        while queue.backlog.oldest_ready_in(priority).is_some_and(|id| id.time().plus(ttl) <= queue.now.time)
            && let Some(at) = queue.backlog.first_ready(priority)?
            && queue.backlog.is_expired(at)
        {
            settlement::remove(queue, at, Reason::Expired)?;
        }
    }
    Ok(())
}

/// When the queue's own TTL may next remove a ready message.
pub(crate) fn head_deadline(queue: &QueueState) -> Option<Timestamp> {
    let ttl = queue.rules.ttl_ms?;
    Some(queue.backlog.oldest_ready()?.time().plus(ttl))
}
