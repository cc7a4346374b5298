//! [`Order`]: what a client asks of a queue's port, and where the answer goes.

use std::sync::Arc;

use tokio::sync::oneshot;

use crate::model::command::{Op, QueueError, Reply, Settlement};
use crate::model::ids::{ConsumerId, QueueId};
use crate::routing::mailbox::{Mail, Mailbox, Ticket};
use crate::store::staging::StagedBlob;

pub(crate) enum Order {
    /// The blobs stay held until the queue has answered, however long the client waits.
    Request(Op, ReplyTo, Vec<Arc<StagedBlob>>),
    /// Starts an account for something that will hold deliveries.
    Open(ConsumerId, Arc<Mailbox>),
    Credit(ConsumerId, u32),
    /// Returns all but the first `handed` deliveries as unsent, and those as `rest`, if given.
    Cancel {
        consumer: ConsumerId,
        handed: u64,
        rest: Option<Settlement>,
        reply_to: ReplyTo,
    },
    StopWaiting(Arc<Mailbox>, Ticket),
}

impl Order {
    pub(crate) fn request(op: Op, reply_to: ReplyTo) -> Self {
        Self::Request(op, reply_to, Vec::new())
    }

    /// The order with whether it is for a stream's first group. Either may have what is to stop waiting.
    pub(super) fn for_either(self) -> impl Iterator<Item = (Self, bool)> {
        let (own, is_for_consumers) = match &self {
            Self::StopWaiting(mailbox, ticket) => (Some((Self::StopWaiting(mailbox.clone(), *ticket), false)), true),
            Self::Request(op, ..) => (None, op.is_for_consumers()),
            _ => (None, true),
        };
        own.into_iter().chain([(self, is_for_consumers)])
    }
}

pub(crate) enum ReplyTo {
    Nobody,
    Caller(oneshot::Sender<Result<Reply, QueueError>>),
    Client(Arc<Mailbox>, Ticket),
    /// With the ticket of each message.
    Publisher(Arc<Mailbox>, Vec<Ticket>),
}

impl ReplyTo {
    /// Gives the reply back if nobody takes it.
    pub(super) fn send(
        self,
        queue: QueueId,
        op: &Arc<Op>,
        reply: Result<Reply, QueueError>,
    ) -> Option<Result<Reply, QueueError>> {
        let returned = match self {
            Self::Nobody => return Some(reply),
            Self::Caller(caller) => return caller.send(reply).err(),
            Self::Client(mailbox, ticket) => mailbox.post(Mail::Reply { ticket, queue, op: op.clone(), reply }),
            Self::Publisher(mailbox, tickets) => mailbox.post(Mail::Published(tickets, reply)),
        };
        if let Some(Mail::Reply { reply, .. }) = returned { Some(reply) } else { None }
    }
}
