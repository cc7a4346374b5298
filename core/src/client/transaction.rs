//! What a client adds to a [`Transaction`].

use super::Client;
use crate::model::command::Settlement;
use crate::model::ids::{ConsumerId, MessageId, QueueId};
use crate::model::message::{Arena, Message, Parts};
use crate::model::rights::Right;
use crate::txn::transaction::{Transaction, TransactionError};

impl Transaction {
    /// After an error the transaction is as it was.
    pub fn publish(&mut self, by: &Client, parts: &Parts<'_>, blind_keys: &[&str]) -> Result<(), TransactionError> {
        by.check_publish(parts, blind_keys)?;
        by.note_publish();
        self.add_message(by.mailbox().clone(), Arena::default().message_with(parts, blind_keys))
    }

    /// Acknowledges a claimed message and publishes `parts` in its place. If no queue is there to take the new message,
    /// the commit fails with a conflict, so that the old one stays. An alarm does not hold the client back for this,
    /// since it adds nothing, and it is how some workers consume.
    pub fn move_claim(
        &mut self,
        by: &Client,
        queue: QueueId,
        message: MessageId,
        parts: &Parts<'_>,
    ) -> Result<(), TransactionError> {
        by.mailbox.access.check_queue(Right::Read, &by.services.catalog, queue)?;
        by.check_publish(parts, &[])?;
        self.add_message(by.mailbox().clone(), Message::new(parts))?;
        self.add_settlement(queue, message, false);
        self.require_queues();
        Ok(())
    }

    /// Makes an acknowledgement or a rejection part of the commit. A return needs none, since a crash brings it about
    /// too. Either way, call [`Client::settle`] after the commit, which is what frees the consumer's window.
    pub fn settle(&mut self, by: &Client, consumer: ConsumerId, message: MessageId, settlement: Settlement) {
        if let (Some(queue), Settlement::Ack | Settlement::Reject) = (by.queue_of(consumer), settlement) {
            self.add_settlement(queue, message, settlement == Settlement::Reject);
        }
    }
}
