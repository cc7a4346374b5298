//! Looking into a queue and changing what is in it, other than by consuming: for operators, and for views of a queue.

use std::ops::RangeInclusive;

use super::queues::Queues;
use crate::model::command::{Claim, ClaimFilter, Delivery, Op, QueueError, REPLY_BYTES, Reclaim, Reply, TAKE_MAX};
use crate::model::ids::{MessageId, QueueId};

impl Queues<'_> {
    /// The first messages with ids in `ids`, held ones included. It spends no attempt.
    pub async fn peek(
        self,
        queue: QueueId,
        ids: RangeInclusive<MessageId>,
        max: u32,
    ) -> Result<Vec<Delivery>, QueueError> {
        self.browse(queue, ids, max, false, |ids, max| Op::Peek { ids, max, only_ready: false }).await
    }

    /// As [`Self::peek`], without the messages that are held or waiting out a back-off.
    pub async fn peek_ready(
        self,
        queue: QueueId,
        ids: RangeInclusive<MessageId>,
        max: u32,
    ) -> Result<Vec<Delivery>, QueueError> {
        self.browse(queue, ids, max, false, |ids, max| Op::Peek { ids, max, only_ready: true }).await
    }

    /// The last messages with ids in `ids`, oldest first, without reading those before them. With `only_ready`, it leaves
    /// out the same messages as [`Self::peek_ready`]. If they are too large for one answer, the older ones are missing.
    pub async fn peek_newest(
        self,
        queue: QueueId,
        ids: RangeInclusive<MessageId>,
        max: u32,
        only_ready: bool,
    ) -> Result<Vec<Delivery>, QueueError> {
        self.browse(queue, ids, max, true, |ids, max| Op::PeekNewest { ids, max, only_ready }).await
    }

    /// A group has the first of its messages itself, and the rest are still only in its stream.
    async fn browse(
        self,
        queue: QueueId,
        ids: RangeInclusive<MessageId>,
        max: u32,
        is_from_newest: bool,
        op: impl Fn(RangeInclusive<MessageId>, u32) -> Op,
    ) -> Result<Vec<Delivery>, QueueError> {
        let Some((_, stream)) = self.services.catalog.stream_of_group(queue) else {
            return self.messages(self.ask_to_peek(queue, op(ids, max)).await?).await;
        };
        let Reply::Position(position) = self.ask_to_peek(queue, Op::Position).await? else {
            return Err(QueueError::Unavailable);
        };
        let ((first, last), after) = (ids.into_inner(), position.0.after);
        let mut parts = [(queue, first..=last.min(after)), (stream, first.max(after.next())..=last)];
        if is_from_newest {
            parts.reverse();
        }
        let mut found: Vec<Delivery> = Vec::new();
        for (queue, ids) in parts {
            // An answer that is large may have been cut short, and nothing may be left out between the two.
            if found.iter().map(|delivery| delivery.message.size() as u64).sum::<u64>() < REPLY_BYTES / 2 {
                let reply = self.services.ports.ask(queue, op(ids, max.min(TAKE_MAX) - found.len() as u32)).await?;
                found.extend(self.messages(reply).await?);
            }
        }
        found.sort_by_key(|delivery| delivery.id);
        Ok(found)
    }

    pub async fn claims(self, queue: QueueId, filter: ClaimFilter) -> Result<Vec<Claim>, QueueError> {
        let Reply::Claims(claims) = self.ask_to_peek(queue, Op::Claims(filter)).await? else {
            return Err(QueueError::Unavailable);
        };
        Ok(claims)
    }

    /// Starts claims afresh, to lapse after `timeout_ms` or else the queue's time-out. Returns how many were found.
    pub async fn extend_claims(
        self,
        queue: QueueId,
        ids: Vec<MessageId>,
        timeout_ms: Option<u64>,
    ) -> Result<u64, QueueError> {
        Ok(self.ask_to_read(queue, Op::Extend(ids, timeout_ms)).await?.count())
    }

    pub async fn reclaim(self, queue: QueueId, reclaim: Reclaim) -> Result<Vec<Delivery>, QueueError> {
        self.messages(self.ask_to_read(queue, Op::Reclaim(reclaim)).await?).await
    }

    /// Deletes messages, held or not, and returns how many were found.
    pub async fn delete_messages(self, queue: QueueId, ids: Vec<MessageId>) -> Result<u64, QueueError> {
        Ok(self.ask_to_read(queue, Op::Delete(ids)).await?.count())
    }

    /// As [`Self::delete_messages`], and spares those that are held or waiting out a back-off.
    pub async fn delete_ready(self, queue: QueueId, ids: Vec<MessageId>) -> Result<u64, QueueError> {
        Ok(self.ask_to_read(queue, Op::DeleteReady(ids)).await?.count())
    }

    /// Deletes the oldest messages while the queue has more than `keep` or their ids are under `below`.
    pub async fn trim(self, queue: QueueId, keep: u64, below: MessageId) -> Result<u64, QueueError> {
        Ok(self.ask_to_read(queue, Op::Trim { keep, below, spared_from: MessageId::MAX }).await?.count())
    }

    async fn messages(self, reply: Reply) -> Result<Vec<Delivery>, QueueError> {
        let Reply::Messages(found, _) = reply else { return Err(QueueError::Unavailable) };
        self.services.blobs.fetch_all(found).await
    }
}
