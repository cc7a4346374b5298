//! The copy of a message for the queues that ask for sender headers.

use super::router::{Plan, Sender};
use crate::model::message::Message;

impl Plan<'_> {
    pub(crate) fn has_signing_queue(&self) -> bool {
        self.queues().any(|queue| queue.spec.has_sender_headers())
    }

    /// `None` if the message has the broker's own headers already, from a queue that it has died in.
    pub(crate) fn signed(&self, message: &Message) -> Option<Message> {
        let (sender, catalog) = self.origin();
        let username = match sender {
            _ if self.marks().is_signed => return None,
            // While nobody has to sign in, a user name is only the client's word.
            Sender::Client(mailbox) | Sender::Transaction(mailbox) | Sender::Stored(mailbox)
                if !catalog.read().is_open() =>
            {
                mailbox.identity.username.as_deref()
            }
            _ => None,
        };
        Some(message.with_sender_headers(username.unwrap_or_default()))
    }
}
