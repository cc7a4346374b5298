//! Letting a message in or refusing it: last-value keys, and the length limits that refuse.

use super::dispatch;
use crate::model::command::Refusal;
use crate::model::entry::{Entry, KeyHash};
use crate::model::ids::MessageId;
use crate::model::spec::Overflow;
use crate::model::stats::{Reason, Tally};
use crate::queue::blocked::Step;
use crate::queue::commit::DeadLetter;
use crate::queue::records::Admission;
use crate::queue::state::QueueState;

/// Whether a length limit would refuse the `arriving` messages, which replace the ones with these keys.
pub(crate) fn would_refuse(queue: &QueueState, arriving: Tally, keys: &[KeyHash]) -> bool {
    let rules = &queue.rules;
    if rules.overflow == Overflow::DropHead {
        return false;
    }
    let replaced = keys.iter().filter_map(|key| queue.backlog.ready_with_key(key));
    let staying = replaced.fold(queue.backlog.counts().ready(), Tally::minus);
    staying.plus(arriving).exceeds(rules.max_length, rules.max_length_bytes)
}

pub(crate) fn admit(queue: &mut QueueState, entry: &Entry, admission: Admission) -> Step<Result<MessageId, Refusal>> {
    let entry = queue.commits.reserve(entry)?;
    if entry.lacks_key(&queue.rules) {
        queue.backlog.count_refused(Reason::NoKey, &mut queue.commits);
        return Ok(Err(Refusal::NoKey));
    }
    let is_refused = match admission {
        Admission::Offered => would_refuse(queue, Tally::one(entry.bytes), entry.key.as_slice()),
        decided => decided == Admission::Refused,
    };
    if is_refused {
        if let (Overflow::RejectPublishDlx, Some(target)) = (queue.rules.overflow, &queue.rules.dead_letter) {
            let time = queue.now.on_wall_clock(queue.now.time);
            let letter = entry.map(|entry| DeadLetter { entry: entry.clone(), reason: Reason::MaxLength, time });
            queue.commits.add_dead_letter(letter, target);
        }
        queue.backlog.count_refused(Reason::Refused, &mut queue.commits);
        return Ok(Err(Refusal::Full));
    }
    let at = queue.backlog.append(entry, &mut queue.commits)?;
    let id = queue.backlog.message(at.position()).id();
    // Offering the message now lets a waiting consumer have one that a TTL or a length limit of 0 would remove.
    // A waiting take is otherwise left to dispatch, which can give it the whole batch.
    if queue.ready_count() == 1 && (queue.consumers.attached() > 0 || queue.backlog.is_expired(at.position())) {
        dispatch::offer(queue, at);
    }
    queue.trigger.arm(&queue.rules, queue.now.time);
    Ok(Ok(id))
}
