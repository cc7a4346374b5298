//! The copy of a message for the queues that ask for sender headers.

use super::router::{Plan, Sender};
use crate::model::message::Message;

impl Plan<'_> {
    pub(crate) fn has_signing_queue(&self) -> bool {
        self.queues().any(|queue| queue.spec.has_sender_headers())
    }

    /// `None` if the message has the broker's own headers already.
    pub(crate) fn signed(&self, message: &Message) -> Option<Message> {
        let (sender, catalog) = self.origin();
        let definitions = catalog.read();
        let username = match sender {
            // While nobody has to sign in, a user name is only the client's word.
            Sender::Client(_) | Sender::Transaction(_) if definitions.is_open() => None,
            Sender::Client(mailbox) | Sender::Transaction(mailbox) => mailbox.identity.username.as_deref(),
            Sender::Trigger(_) => None,
            Sender::DeadLetter(_, history) | Sender::Redrive(_, history) => {
                // Dying changes no header, so those that an earlier queue gave it are still there.
                let deaths = history.deaths.iter().chain([&history.first]);
                let mut earlier = deaths.filter_map(|death| definitions.queue(self.vhost(), &death.queue));
                if earlier.any(|queue| queue.spec.has_sender_headers()) {
                    return None;
                }
                None
            }
        };
        drop(definitions);
        Some(message.with_sender_headers(username.unwrap_or_default()))
    }
}
