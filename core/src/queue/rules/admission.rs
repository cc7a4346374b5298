//! Letting a message in or refusing it: last-value keys, repeats, delays, and the length limits that refuse.

use super::{dispatch, redrive};
use crate::model::command::Objection;
use crate::model::entry::{Entry, KeyHash};
use crate::model::ids::MessageId;
use crate::model::spec::Overflow;
use crate::model::stats::{Reason, Removal, Tally};
use crate::model::trace::TraceKind;
use crate::queue::blocked::Step;
use crate::queue::commit::{DeadLetter, Reserved};
use crate::queue::records::Admission;
use crate::queue::state::QueueState;

/// Whether a length limit would refuse the `arriving` messages, which replace the ones with these keys.
pub(crate) fn would_refuse(queue: &QueueState, arriving: Tally, keys: &[KeyHash]) -> bool {
    let rules = &queue.rules;
    if rules.overflow == Overflow::DropHead {
        return false;
    }
    let replaced = keys.iter().filter_map(|key| queue.backlog.ready_with_key(key));
    let staying = replaced.fold(queue.backlog.counts().ready(), Tally::minus).plus(queue.schedule.length());
    staying.plus(arriving).exceeds(rules.max_length, rules.max_length_bytes)
}

/// A repeat gets the id of the message that it repeats.
pub(crate) fn admit(queue: &mut QueueState, entry: &Entry, admission: Admission) -> Step<Result<MessageId, Objection>> {
    let entry = queue.commits.reserve(entry)?;
    let (due, dedup_id) = entry.extras.as_ref().map_or((None, None), |extras| (extras.due, extras.dedup_id));
    if let Some(first) = dedup_id.and_then(|id| queue.dedup.find(&id, &queue.extended, queue.now.time)) {
        queue.backlog.count_passed_over(Removal::Duplicate, 1, &mut queue.commits);
        queue.commits.note_drop(TraceKind::Dropped, Removal::Duplicate.name(), None, *entry);
        return Ok(Ok(first));
    }
    let id = match id_for(queue, *entry) {
        Ok(id) => id,
        Err(objection) => {
            let reason = if objection == Objection::NoKey { Reason::NoKey } else { Reason::Refused };
            queue.commits.note_if_dead_letter(entry.history.as_deref(), reason);
            queue.backlog.count_passed_over(reason, 1, &mut queue.commits);
            queue.commits.note_drop(TraceKind::Refused, objection.name(), None, *entry);
            return Ok(Err(objection));
        }
    };
    // Only a redrive sends a dead letter that was checked first. A publish may have come in since that check.
    let is_redriven = admission == Admission::Admitted && entry.history.is_some();
    if is_redriven && redrive::is_outdated(queue, entry.key) {
        queue.backlog.count_passed_over(Reason::Superseded, 1, &mut queue.commits);
        queue.commits.note_drop(TraceKind::Dropped, Reason::Superseded.name(), None, *entry);
        return Ok(Ok(id));
    }
    let goes_back = is_redriven && redrive::must_go_back(queue, entry.bytes);
    let is_refused = match admission {
        Admission::Offered => would_refuse(queue, Tally::one(entry.bytes), entry.key.as_slice()),
        decided => decided == Admission::Refused || goes_back,
    };
    if is_refused {
        queue.commits.note_drop(TraceKind::Refused, Objection::Full.name(), None, *entry);
        let is_passed_on = goes_back || queue.rules.overflow == Overflow::RejectPublishDlx;
        if let Some(target) = queue.rules.dead_letter.as_ref().filter(|_| is_passed_on) {
            let time = queue.now.on_wall_clock(queue.now.time);
            let letter = entry.map(|entry| DeadLetter { entry: entry.clone(), reason: Reason::MaxLength, time });
            queue.commits.add_dead_letter(letter, target);
        } else {
            queue.commits.note_if_dead_letter(entry.history.as_deref(), Reason::Refused);
        }
        queue.backlog.count_passed_over(Reason::Refused, 1, &mut queue.commits);
        return Ok(Err(Objection::Full));
    }
    let due = due.map(|due| queue.now.of_wall_clock(due.at).min(queue.now.time.plus(due.wait_ms)));
    match due.filter(|due| *due > queue.now.time) {
        Some(due) => queue.schedule.add(entry, id, due, &mut queue.commits),
        None => append(queue, entry, id)?,
    }
    if let Some(dedup_id) = dedup_id {
        queue.dedup.remember((dedup_id, id), queue.now.time, &queue.extended, &mut queue.commits);
    }
    Ok(Ok(id))
}

fn id_for(queue: &QueueState, entry: &Entry) -> Result<MessageId, Objection> {
    if let Some(objection) = entry.objection(&queue.rules, &queue.extended) {
        return Err(objection);
    }
    let Some(wanted) = entry.extras.as_ref().and_then(|extras| extras.wanted_id) else {
        return Ok(queue.last_id().following(queue.now.time));
    };
    let id = wanted.following(queue.last_id()).ok_or(Objection::IdTooLow)?;
    // A message's age is told by its id, so this one would be confirmed and gone.
    let is_too_old = queue.rules.ttl_ms.is_some_and(|ttl| id.time().plus(ttl) <= queue.now.time);
    if is_too_old { Err(Objection::IdTooOld) } else { Ok(id) }
}

/// Adds a message that is due and has been let in.
pub(super) fn append(queue: &mut QueueState, entry: Reserved<&Entry>, id: MessageId) -> Step {
    let at = queue.backlog.append(entry, id, &mut queue.commits)?;
    // Offering the message now lets a waiting consumer have one that a TTL or a length limit of 0 would remove.
    // A waiting take is otherwise left to dispatch, which can give it the whole batch.
    if queue.ready_count() == 1
        && (queue.consumers.attached() > 0 || queue.backlog.is_expired(at.position()))
        && queue.backlog.has_deliverable()
    {
        dispatch::offer(queue, at);
    }
    queue.trigger.arm(&queue.rules, queue.now.time);
    Ok(())
}
