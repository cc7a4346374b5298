//! The jobs on messages that are not due yet: listing them, cancelling them, and making them due now.

use crate::model::command::{Delivery, REPLY_BYTES, Reply, TAKE_MAX};
use crate::model::entry::Content;
use crate::model::ids::MessageId;
use crate::model::time::Timestamp;
use crate::queue::blocked::Step;
use crate::queue::notices::Response;
use crate::queue::rules::scheduling;
use crate::queue::state::QueueState;

#[derive(Default)]
pub(super) struct ListScheduledJob {
    found: Vec<(Delivery<Content>, Timestamp)>,
    bytes: u64,
}

impl ListScheduledJob {
    pub(super) fn run(&mut self, queue: &mut QueueState, from: MessageId, max: u32) -> Step<Response> {
        while self.found.len() < max.min(TAKE_MAX) as usize
            && self.bytes < REPLY_BYTES
            && let from = self.found.last().map_or(from, |(last, _)| last.id.next())
            && let Some((delivery, due, bytes)) = queue.schedule.first_from(from)?
        {
            self.found.push((delivery, due));
            self.bytes += bytes;
        }
        Ok(queue.once_committed(Reply::Scheduled(std::mem::take(&mut self.found))))
    }
}

#[derive(Default)]
pub(super) struct ChangeScheduledJob {
    done: usize,
    found: u64,
}

impl ChangeScheduledJob {
    pub(super) fn cancel(&mut self, queue: &mut QueueState, ids: &[MessageId]) -> Step<Response> {
        self.run(queue, ids, |queue, id| queue.schedule.cancel(id, &mut queue.commits))
    }

    pub(super) fn send(&mut self, queue: &mut QueueState, ids: &[MessageId]) -> Step<Response> {
        self.run(queue, ids, |queue, id| match queue.schedule.find(id)? {
            Some(at) => scheduling::admit(queue, at).map(|()| true),
            None => Ok(false),
        })
    }

    fn run(
        &mut self,
        queue: &mut QueueState,
        ids: &[MessageId],
        change: fn(&mut QueueState, MessageId) -> Step<bool>,
    ) -> Step<Response> {
        while let Some(&id) = ids.get(self.done) {
            self.found += u64::from(change(queue, id)?);
            self.done += 1;
        }
        Ok(queue.counted(self.found, true))
    }
}
