//! What a client adds to a [`Transaction`].

use super::Client;
use crate::model::command::Settlement;
use crate::model::ids::{ConsumerId, MessageId};
use crate::model::message::{Message, Parts};
use crate::txn::transaction::{Transaction, TransactionError};

impl Transaction {
    /// After an error the transaction is as it was.
    pub fn publish(&mut self, by: &Client, parts: &Parts<'_>, blind_keys: &[&str]) -> Result<(), TransactionError> {
        by.check_publish(parts, blind_keys)?;
        by.note_publish();
        self.add_message(by.mailbox().clone(), Message::new(parts), blind_keys)
    }

    /// Makes an acknowledgement or a rejection part of the commit. A return needs none, since a crash brings it about
    /// too. Either way, call [`Client::settle`] after the commit, which is what frees the consumer's window.
    pub fn settle(&mut self, by: &Client, consumer: ConsumerId, message: MessageId, settlement: Settlement) {
        if let (Some(queue), Settlement::Ack | Settlement::Reject) = (by.queue_of(consumer), settlement) {
            self.add_settlement(queue, message, settlement == Settlement::Reject);
        }
    }
}
