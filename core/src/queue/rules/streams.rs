//! What is different about a queue that is a stream: it has readers in place of consumers.

use super::settlement;
use crate::model::command::Reply;
use crate::model::ids::MessageId;
use crate::model::stats::Reason;
use crate::queue::backlog::MessageState;
use crate::queue::blocked::Step;
use crate::queue::notices::Response;
use crate::queue::state::QueueState;

/// The consumers' nodes take them to the first group. What they hold stays held until that group has taken it over.
pub(crate) fn become_stream(queue: &mut QueueState) {
    queue.backlog.become_stream();
    queue.callers.expect_no_consumers();
    for take in queue.consumers.remove_all() {
        queue.respond(take.session, take.request, Response::now(Reply::Redirected));
    }
}

/// Whether any message is still held or waiting out a back-off, from when the stream was a queue.
pub(crate) fn has_bequests(queue: &QueueState) -> bool {
    queue.backlog.counts().all() != queue.backlog.counts().ready()
}

/// Without a first group, nobody will take them over.
pub(crate) fn release_if_heirless(queue: &mut QueueState) -> Step {
    if queue.extended.is_stream && !queue.extended.has_first_group && has_bequests(queue) {
        release(queue, &mut { MessageId::MIN }, MessageId::MAX)?;
    }
    Ok(())
}

/// Makes the messages up to `through` plain entries of the log.
pub(crate) fn release(queue: &mut QueueState, from: &mut MessageId, through: MessageId) -> Step {
    while has_bequests(queue)
        && let Some(at) = queue.backlog.first_from(*from)?
        && let message = queue.backlog.message(at)
        && let id = message.id()
        && id <= through
    {
        match message.status() {
            status if status.stale => settlement::remove(queue, at, Reason::Superseded)?,
            status if status.state == MessageState::Ready => {}
            _ => queue.backlog.set_state(queue.commits.reserve(at)?, MessageState::Ready, &mut queue.commits),
        }
        *from = id.next();
    }
    Ok(())
}

/// Answers those who wait for an id above one that is lower than `last_id`.
pub(crate) fn wake_readers(queue: &mut QueueState, last_id: MessageId) {
    for (session, request) in queue.consumers.watchers.take_woken(last_id) {
        queue.respond(session, request, Response::now(Reply::Done));
    }
}
