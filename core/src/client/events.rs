//! What an adapter gives a [`super::Client`], and what it gets back.

use super::credit::WindowId;
use crate::model::command::{Delivery, Objection, QueueError, Refusal};
use crate::model::ids::{ConsumerId, MessageId};
use crate::routing::mailbox::Ticket;
use crate::routing::topic_buffers::TopicMessage;

#[derive(Clone, Copy, Debug, Default)]
pub struct PublishOptions<'a> {
    /// Whether to get an [`Event::Confirmed`].
    pub confirm: bool,
    /// Further routing keys, which no receiver gets to see.
    pub blind_keys: &'a [&'a str],
}

impl PublishOptions<'_> {
    pub const CONFIRMED: Self = Self { confirm: true, blind_keys: &[] };
}

/// What is known of a publish at once.
#[derive(Clone, Copy, Debug)]
pub struct Accepted {
    /// Meaningless unless a confirmation was asked for.
    pub ticket: Ticket,
    /// Whether any queue or subscriber matched.
    pub matched: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct ConsumeOptions {
    /// The most unsettled deliveries for this consumer alone.
    pub limit: Option<u32>,
    pub window: Option<WindowId>,
    /// A lower one gets messages only while the higher ones are full.
    pub priority: i32,
    pub exclusive: bool,
}

#[derive(Debug)]
pub enum Event {
    /// These come in the order of the publishes.
    Confirmed(Confirmation),
    /// Settle each exactly once, even for a consumer that does not acknowledge: then as soon as it is written.
    Delivery(ConsumerId, Delivery),
    Topic(TopicMessage),
    /// Those of different queues, and those that wait for a commit and those that do not, come in any order.
    Answer(Ticket, Result<Answer, QueueError>),
    /// The consumer's queue was deleted. Settling what it held is harmless.
    Ended(ConsumerId),
}

#[derive(Debug)]
pub enum Answer {
    /// With how many are still ready.
    Messages(Vec<Delivery>, u64),
    Count(u64),
}

/// What became of one publish, once every queue that it went to has committed it or refused.
#[derive(Clone, Copy, Debug)]
pub struct Confirmation {
    pub ticket: Ticket,
    /// How many queues stored it, and its id in one of them.
    pub stored: u32,
    pub id: Option<MessageId>,
    /// How many subscribers it was passed to. Those of another node count as one.
    pub subscribers: u32,
    pub(super) discarded: bool,
    pub(super) refusal: Option<Objection>,
}

/// Where a message that was not refused went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Routed {
    Queue(MessageId),
    SubscribersOnly,
    /// Only last-value queues matched, and it had no key for them.
    Discarded,
    Nowhere,
}

impl Confirmation {
    /// Refuses only a message that nobody took, so one full queue does not fail a topic's every publisher. A queue
    /// that could not answer always counts, since the message may be lost to it.
    pub fn verdict(&self) -> Result<Routed, Refusal> {
        let taken = self.stored > 0 || self.subscribers > 0 || self.discarded;
        self.judge(self.refusal.filter(|refusal| !taken || *refusal == Objection::Unavailable))
    }

    /// Refuses a message that any queue refused. The others keep their copies.
    pub fn strict_verdict(&self) -> Result<Routed, Refusal> {
        self.judge(self.refusal)
    }

    /// Why the message was refused, if either verdict says that it was. It is more exact than they are.
    pub fn objection(&self) -> Option<Objection> {
        self.refusal
    }

    fn judge(&self, refusal: Option<Objection>) -> Result<Routed, Refusal> {
        refusal.map_or(Ok(()), |objection| Err(objection.refusal()))?;
        Ok(match self.id {
            Some(id) => Routed::Queue(id),
            None if self.subscribers > 0 => Routed::SubscribersOnly,
            None if self.discarded => Routed::Discarded,
            None => Routed::Nowhere,
        })
    }
}
