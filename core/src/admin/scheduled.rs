//! A queue's messages that are not due yet, and its other details.

use super::queues::Queues;
use crate::model::command::{Op, QueueError, Reply};
use crate::model::details::{QueueDetails, ScheduledMessage};
use crate::model::ids::{MessageId, QueueId};

impl Queues<'_> {
    /// Keys are taken from messages, so this needs the right to peek at them.
    pub async fn details(self, queue: QueueId) -> Result<QueueDetails, QueueError> {
        let Reply::Details(details) = self.ask_to_peek(queue, Op::Details).await? else {
            return Err(QueueError::Unavailable);
        };
        Ok(*details)
    }

    /// The first messages that are not due yet, from the id `from` on. Their ids are in the order in which they were sent.
    pub async fn scheduled(
        self,
        queue: QueueId,
        from: MessageId,
        max: u32,
    ) -> Result<Vec<ScheduledMessage>, QueueError> {
        let Reply::Scheduled(found) = self.ask_to_peek(queue, Op::Scheduled(from, max)).await? else {
            return Err(QueueError::Unavailable);
        };
        let mut messages = Vec::with_capacity(found.len());
        for (delivery, due) in found {
            let message = self.services.blobs.fetch_in_time(delivery.message.clone()).await?;
            messages.extend(message.map(|message| ScheduledMessage { delivery: delivery.with(message), due }));
        }
        Ok(messages)
    }

    /// Returns how many were found.
    pub async fn cancel_scheduled(self, queue: QueueId, ids: Vec<MessageId>) -> Result<u64, QueueError> {
        Ok(self.ask_to_read(queue, Op::CancelScheduled(ids)).await?.count())
    }

    /// Makes messages due now, in this order, and returns how many were found.
    pub async fn send_scheduled_now(self, queue: QueueId, ids: Vec<MessageId>) -> Result<u64, QueueError> {
        Ok(self.ask_to_read(queue, Op::SendScheduled(ids)).await?.count())
    }
}
