//! The jobs of a stream, which is read, and of a group, which is moved.

use crate::model::command::{QueueError, Reply, TAKE_MAX};
use crate::model::ids::MessageId;
use crate::model::marks::WANTED_ID_MAX;
use crate::model::stats::Reason;
use crate::model::status::Status;
use crate::model::stream::{LogPage, Logged};
use crate::queue::backlog::{LOG_PAGE_BYTES, LogCursor};
use crate::queue::blocked::{Blocked, Step};
use crate::queue::notices::Response;
use crate::queue::rules::{settlement, streams};
use crate::queue::state::QueueState;

/// The asker's node may know of a change to the definitions that the queue has yet to hear of.
fn not_that_kind() -> Response {
    Response::refused(QueueError::Unavailable)
}

/// The page has only what is committed, so it mostly waits for nothing. But a reader never goes back for a message that
/// it has passed, so it may only pass one whose removal is stored.
pub(super) fn read(queue: &mut QueueState, after: MessageId, max: u32) -> Step<Response> {
    match queue.committed_log.as_deref() {
        Some(&committed) => {
            queue.lifetime.note_use(queue.now.time);
            let waits = max > 0 && queue.backlog.has_uncommitted_removal_after(after, &queue.commits);
            let bounds = if waits { queue.backlog.log_bounds() } else { committed };
            let page = Reply::Page(Box::new(queue.backlog.read_log(after, max.min(TAKE_MAX), bounds)));
            Ok(if waits { queue.once_committed(page) } else { Response::now(page) })
        }
        // It has only just become a stream.
        None if queue.extended.is_stream => Err(Blocked::CommitFull),
        None => Ok(not_that_kind()),
    }
}

/// The count is 0 if the stream has given out a higher id.
pub(super) fn raise_last_id(queue: &mut QueueState, id: MessageId) -> Response {
    if !queue.extended.is_stream {
        return not_that_kind();
    }
    let is_possible = (queue.last_id()..=WANTED_ID_MAX).contains(&id);
    if is_possible {
        queue.backlog.raise_last_id(id, &mut queue.commits);
    }
    queue.counted(is_possible.into(), true)
}

/// Gives a stream's first group the next messages with their states, until none is left that is held or backing off.
#[derive(Default)]
pub(super) struct InheritJob {
    released_to: MessageId,
    messages: Vec<Logged>,
    bytes: u64,
}

impl InheritJob {
    pub(super) fn run(&mut self, queue: &mut QueueState, after: MessageId) -> Step<Response> {
        if !queue.extended.is_stream {
            return Ok(not_that_kind());
        }
        streams::release(queue, &mut self.released_to, after)?;
        let last = |messages: &[Logged]| messages.last().map_or(after, |message| message.id);
        // Messages that have come back are at the head, so the first page is for the sake of their attempts.
        while (after == MessageId::MIN || streams::has_bequests(queue))
            && (self.messages.len() < TAKE_MAX as usize && self.bytes < LOG_PAGE_BYTES)
            && let Some(at) = queue.backlog.first_from(last(&self.messages).next())?
        {
            let message = queue.backlog.bequest(at)?;
            self.bytes += message.entry.fetched_bytes();
            self.messages.push(message);
        }
        let (through, bounds) = (last(&self.messages), queue.backlog.log_bounds());
        let page = LogPage { messages: std::mem::take(&mut self.messages), through, stored: None, bounds };
        Ok(queue.once_committed(Reply::Page(Box::new(page))))
    }
}

pub(super) fn position(queue: &mut QueueState) -> Response {
    match queue.source.as_ref().map(|source| (source.position(), source.bounds())) {
        Some(position) => Response::now(Reply::Position(Box::new(position))),
        None => not_that_kind(),
    }
}

/// Moves a group. Of the messages up to its new position, it keeps those that it has delivered and not finished with.
#[derive(Default)]
pub(super) struct SeekJob {
    /// `None` until the position has been set.
    skipped: Option<LogCursor>,
}

impl SeekJob {
    pub(super) fn run(&mut self, queue: &mut QueueState, after: MessageId) -> Step<Response> {
        let Some(source) = &mut queue.source else { return Ok(not_that_kind()) };
        let cursor = self.skipped.get_or_insert_with(|| {
            source.seek(after);
            LogCursor::default()
        });
        queue.commits.note_change();
        while let Some(at) = queue.backlog.next_waiting(cursor, after)? {
            if *queue.backlog.message(at).status() == Status::NEW {
                settlement::remove(queue, at, Reason::Purged)?;
            }
            cursor.step();
        }
        Ok(queue.counted(1, true))
    }
}

#[derive(Default)]
pub(super) struct UnfinishedJob {
    done: usize,
    unfinished: Vec<MessageId>,
}

impl UnfinishedJob {
    pub(super) fn run(&mut self, queue: &mut QueueState, ids: &[MessageId]) -> Step<Response> {
        let Some(source) = &queue.source else { return Ok(not_that_kind()) };
        let after = source.position().after;
        while let Some(&id) = ids.get(self.done) {
            if id > after || queue.backlog.find(id)?.is_some() {
                self.unfinished.push(id);
            }
            self.done += 1;
        }
        Ok(queue.once_committed(Reply::Ids(std::mem::take(&mut self.unfinished))))
    }
}
