//! The job that counts what lower limits would remove.

use crate::model::command::{Excess, Reply};
use crate::queue::blocked::Step;
use crate::queue::notices::Response;
use crate::queue::state::QueueState;

/// One request looks at no more than this, since the queue's other commands wait behind it.
const LOOKED_AT_MAX: u32 = 5000;
const BYTES_READ_MAX: u64 = 4 << 20;

#[derive(Default)]
pub(super) struct ExcessJob {
    /// What is left of the request, once the job has begun.
    rest: Option<Excess>,
    count: u64,
    looked_at: u32,
    bytes_read: u64,
}

impl ExcessJob {
    pub(super) fn run(&mut self, queue: &mut QueueState, asked: Excess) -> Step<Response> {
        let rest = self.rest.get_or_insert(asked);
        while let Some(at) = queue.backlog.first_from(rest.from)? {
            let message = queue.backlog.message(at);
            let is_too_old = rest.ttl_ms.is_some_and(|ttl| message.id().time().plus(ttl) <= queue.now.time);
            if !is_too_old && rest.bytes == 0 {
                break;
            }
            if self.looked_at == LOOKED_AT_MAX || self.bytes_read >= BYTES_READ_MAX {
                return Ok(Response::now(Reply::Excess { count: self.count, rest: Box::new(*rest), is_done: false }));
            }
            if message.state().is_waiting() {
                self.count += 1;
                rest.bytes = rest.bytes.saturating_sub(message.size().bytes);
            }
            (self.looked_at, self.bytes_read) = (self.looked_at + 1, self.bytes_read + message.size().bytes);
            rest.from = message.id().next();
        }
        Ok(Response::now(Reply::Excess { count: self.count, rest: Box::new(*rest), is_done: true }))
    }
}
