//! A delayed message becomes due.

use super::admission;
use crate::queue::backlog::Position;
use crate::queue::blocked::Step;
use crate::queue::state::QueueState;

pub(crate) fn admit_due(queue: &mut QueueState) -> Step {
    while let Some(at) = queue.schedule.next_due(&mut queue.commits)? {
        admit(queue, at)?;
    }
    Ok(())
}

/// Moves a message from the schedule to the tail of the queue. It was confirmed, so no limit refuses it now.
pub(crate) fn admit(queue: &mut QueueState, at: Position) -> Step {
    let entry = queue.commits.reserve(queue.schedule.entry(at)?)?;
    admission::append(queue, entry.as_ref(), queue.last_id().following(queue.now.time))?;
    queue.schedule.finish(entry.map(|_| at), &mut queue.commits);
    Ok(())
}
