//! How a group follows its stream: taking messages in, losing those that the stream has lost, and being moved back.

use super::settlement;
use crate::model::command::TAKE_MAX;
use crate::model::ids::MessageId;
use crate::model::stats::{Reason, Removal};
use crate::queue::backlog::LogCursor;
use crate::queue::blocked::{Blocked, Step};
use crate::queue::commit::{CommitNeed, Spender};
use crate::queue::source::{Missed, StreamRequest};
use crate::queue::state::QueueState;

/// Blocks while the backlog is not fit for any other work.
pub(crate) fn follow_stream(queue: &mut QueueState) -> Step {
    let Some(source) = &queue.source else { return Ok(()) };
    let (position, floor) = (source.position(), source.unswept_floor());
    remove_lost(queue)?;
    if position.inherits {
        take_in(queue)?;
        return Err(Blocked::AwaitingStream);
    }
    // The stored position alone says that this is needed, so it goes on under the next owner.
    if queue.backlog.last_id() > position.after {
        rewind(queue, position.after)?;
    }
    queue.as_upkeep(Spender::Upkeep, |queue| {
        floor.map_or(Ok(()), |floor| remove_overtaken(queue, floor))?;
        take_in(queue)
    })?;
    Ok(())
}

fn why_gone(queue: &QueueState, id: MessageId) -> Removal {
    queue.source.as_ref().map_or(Removal::Overtaken, |source| source.why_gone(id))
}

fn remove_lost(queue: &mut QueueState) -> Step {
    while let Some(id) = queue.source.as_mut().and_then(|source| source.lost().last().copied()) {
        if let Some(at) = queue.backlog.find(id)? {
            settlement::remove(queue, at, why_gone(queue, id))?;
        }
        queue.source.iter_mut().for_each(|source| _ = source.lost().pop());
    }
    Ok(())
}

/// What a consumer holds stays its own to settle.
fn remove_overtaken(queue: &mut QueueState, floor: MessageId) -> Step {
    let mut cursor = LogCursor::default();
    while queue.backlog.may_have_before(floor)
        && let Some(at) = queue.backlog.next_waiting(&mut cursor, floor.previous())?
    {
        settlement::remove(queue, at, why_gone(queue, MessageId::MIN))?;
    }
    queue.source.iter_mut().for_each(|source| source.note_swept(floor));
    Ok(())
}

fn take_in(queue: &mut QueueState) -> Step {
    while let Some(source) = queue.source.as_mut().filter(|source| source.has_arrivals()) {
        let room = queue.commits.reserve(())?;
        let before = source.position();
        let (missed, message) = source.advance();
        if source.position() != before {
            queue.commits.note_change();
        }
        count(queue, missed);
        if let Some(message) = message {
            queue.backlog.refer_to(room.map(|()| message), &mut queue.commits);
            queue.trigger.arm(&queue.rules, queue.now.time);
        }
    }
    Ok(())
}

fn count(queue: &mut QueueState, missed: Missed) {
    if let Some((why, count @ 1..)) = missed {
        queue.backlog.count_passed_over(why, count, &mut queue.commits);
    }
}

/// Drops what the group is about to get again, claimed or not.
fn rewind(queue: &mut QueueState, after: MessageId) -> Step {
    let mut from = after.next();
    while let Some(at) = queue.backlog.first_from(from)? {
        from = queue.backlog.message(at).id();
        settlement::remove(queue, at, Reason::Purged)?;
    }
    queue.backlog.cut_after(after, &mut queue.commits)
}

/// For a purge: gives up a group's lag, and returns how long it was.
pub(crate) fn skip_to_end(queue: &mut QueueState) -> u64 {
    let Some((lag, missed)) = queue.source.as_mut().map(|source| source.skip_to_end()) else { return 0 };
    count(queue, missed);
    queue.backlog.count_passed_over(Reason::Purged, lag, &mut queue.commits);
    lag
}

pub(crate) fn next_request(queue: &mut QueueState, jobs: u64) -> Option<StreamRequest> {
    let position = queue.source.as_ref()?.position();
    // The stream forgets the claims up to the id in the request, so they must be stored here first.
    if position.inherits && queue.commits.need() != CommitNeed::None {
        queue.commits.hurry();
        return None;
    }
    if position.inherits && queue.commits.is_in_flight() || queue.backlog.last_id() > position.after {
        return None;
    }
    let rules = &queue.rules;
    // These rules have to see every message as it comes.
    let is_eager = rules.max_length.or(rules.max_length_bytes).is_some() || rules.trigger.is_some();
    let has_room = queue.ready_count() < TAKE_MAX.into() || is_eager;
    queue.source.as_mut()?.next_request(has_room, jobs)
}
