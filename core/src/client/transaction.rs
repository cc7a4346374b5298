//! What a client adds to a [`Transaction`].

use super::Client;
use crate::model::command::{Objection, Settlement};
use crate::model::entry::Content;
use crate::model::ids::{ConsumerId, MessageId, QueueId};
use crate::model::marks::Marks;
use crate::model::message::{Arena, Message, Parts};
use crate::model::rights::Right;
use crate::routing::route_cache::RouteCache;
use crate::routing::router::{Plan, Sender};
use crate::txn::transaction::{Transaction, TransactionError};

impl Transaction {
    /// After an error the transaction is as it was.
    pub fn publish(&mut self, by: &Client, parts: &Parts<'_>, blind_keys: &[&str]) -> Result<(), TransactionError> {
        self.publish_marked(by, parts, blind_keys, Marks::default())
    }

    /// As [`Self::publish`], with what the protocol knows of the message besides its parts.
    pub fn publish_marked(
        &mut self,
        by: &Client,
        parts: &Parts<'_>,
        blind_keys: &[&str],
        marks: Marks,
    ) -> Result<(), TransactionError> {
        by.check_publish(parts, blind_keys)?;
        by.note_publish();
        self.add_message(by.mailbox().clone(), Arena::default().message_with(parts, blind_keys))?;
        self.mark_last_message(marks);
        Ok(())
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

impl Client {
    /// What is wrong with the message itself, if a queue or the router would refuse it for that. A transaction says only
    /// [`crate::Refusal::NoKey`] for all of these. It is for a caller that then refuses the message, which is counted.
    pub fn objection_to(&self, parts: &Parts<'_>, marks: Marks) -> Option<Objection> {
        self.find_objection(parts, marks, |plan| plan.refuse())
    }

    /// As [`Self::objection_to`], for a message whose refusal has been counted.
    pub(crate) fn explain_refusal(&self, parts: &Parts<'_>) -> Option<Objection> {
        self.find_objection(parts, Marks::default(), |plan| plan.refusal())
    }

    fn find_objection(
        &self,
        parts: &Parts<'_>,
        marks: Marks,
        routers: fn(&Plan<'_>) -> Option<Objection>,
    ) -> Option<Objection> {
        let mut cache = RouteCache::default();
        let plan = self.services.router.plan(&mut cache, Sender::Transaction(&self.mailbox), parts, &[]).ok()?;
        let plan = plan.with_marks(marks);
        routers(&plan)
            .or_else(|| plan.queues().find_map(|queue| plan.objection(queue, &plan.entry(queue, Content::Unloaded))))
    }
}
