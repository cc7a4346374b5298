//! [`Client`]: one connection's way to publish and receive.
//!
//! Calls only buffer. An adapter's loop is:
//!
//! 1. Read from the socket and make the calls for what was read, for as long as [`Client::has_room`].
//! 2. Take [`Client::next_event`] into the write buffer until it gives `None` or the buffer is full.
//! 3. [`Client::flush`].
//! 4. Wait for the socket, for [`Client::wait`] (if step 2 ended in `None`), or for [`Client::closing`].
//!
//! Dropping a client returns what it holds to the queues, and deletes its exclusive queues.

mod consuming;
mod credit;
mod delay_outbox;
mod events;
mod outbox;
mod publishing;
mod receiving;
pub(crate) mod reports;
mod shard_outbox;
mod streams;
mod traces;
mod transaction;
mod undecided;

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::fast::FixedState;

pub(crate) use self::publishing::UNANSWERED_MAX;
pub use credit::WindowId;
pub use events::{Accepted, Answer, Confirmation, ConsumeOptions, Event, PublishOptions, Routed};
pub use streams::StreamFilter;

use crate::catalog::access::Access;
use crate::model::command::{Hold, Op, QueueError, Reply, Settlement, Take};
use crate::model::identity::Identity;
use crate::model::ids::{ClientId, ConsumerId, IdMap, QueueId};
use crate::model::message::Arena;
use crate::model::small::SmallMap;
use crate::model::topic::Pattern;
use crate::routing::mailbox::{Closing, Mail, Mailbox, Ticket};
use crate::routing::topic_buffers::TopicMessage;
use crate::runtime::order::{Order, ReplyTo};
use crate::runtime::services::Services;
use crate::system::local::REQUEST_TIMEOUT;

pub struct Client {
    services: Arc<Services>,
    mailbox: Arc<Mailbox>,
    outbox: outbox::Outbox,
    undecided: Vec<undecided::Undecided>,
    publishing: publishing::Publishing,
    consumers: SmallMap<ConsumerId, consuming::Consumer, FixedState>,
    readers: Option<Box<streams::Readers>>,
    credit: credit::Credit,
    /// Takes that may be waiting for a message.
    waiting: IdMap<Ticket, QueueId>,
    last_request: u64,
    /// Taken from the mailbox, and not yet turned into events.
    mail: VecDeque<Mail>,
    fetching: Option<Box<receiving::Fetching>>,
    subscriptions: SmallMap<u64, Pattern, FixedState>,
    topic_messages: VecDeque<TopicMessage>,
    topics_are_windowed: bool,
    topic_recall: Option<u32>,
    /// Counted here and added to the metrics once a batch.
    published: u64,
    unrouted: u64,
    delivered: u64,
}

impl Client {
    pub(crate) fn new(services: Arc<Services>, identity: Identity, access: Access) -> Self {
        services.meters.of(identity.protocol).connected();
        let username = access.user().map(|user| user.name.clone()).or(identity.username);
        let mailbox = services.connections.open(Identity { username, ..identity }, access);
        Self {
            services,
            mailbox,
            outbox: outbox::Outbox::default(),
            undecided: Vec::new(),
            publishing: publishing::Publishing::default(),
            consumers: SmallMap::Empty,
            readers: None,
            credit: credit::Credit::default(),
            waiting: IdMap::default(),
            last_request: u64::MAX,
            mail: VecDeque::new(),
            fetching: None,
            subscriptions: SmallMap::Empty,
            topic_messages: VecDeque::new(),
            topics_are_windowed: false,
            topic_recall: None,
            published: 0,
            unrouted: 0,
            delivered: 0,
        }
    }

    pub fn id(&self) -> ClientId {
        self.mailbox.client
    }

    pub(crate) fn mailbox(&self) -> &Arc<Mailbox> {
        &self.mailbox
    }

    pub fn identity(&self) -> &Identity {
        &self.mailbox.identity
    }

    /// Resolves when the broker wants the connection closed. Make it once, and pin it beside the loop.
    pub fn closing(&self) -> impl Future<Output = Closing> + Send + use<> {
        let mailbox = self.mailbox.clone();
        async move { mailbox.asked_to_close().await }
    }

    /// Sends all that is buffered. It only has to wait for an authoriser, or when large bodies must be stored first, and should not be
    /// cancelled then: their publishes would be refused.
    ///
    /// A queue deals with things in the order in which a node's clients flushed them and its broker asked them, so a
    /// [`crate::Queues::inspect`] after a flush sees that flush's publishes.
    pub async fn flush(&mut self) {
        if !self.undecided.is_empty() {
            Box::pin(self.prepare_undecided()).await;
        }
        if !self.publishing.unstaged.is_empty() {
            let storing = tokio::time::timeout(REQUEST_TIMEOUT, self.services.blobs.write(&self.publishing.unstaged));
            if let Ok(Ok(())) = Box::pin(storing).await {
                self.publishing.unstaged.clear();
            }
        }
        self.send();
    }

    fn send(&mut self) {
        self.refuse_undecided();
        if !std::mem::take(&mut self.publishing.unstaged).is_empty() {
            let mut tickets = self.outbox.withdraw_blob_publishes();
            tickets.extend(self.publishing.for_shards.iter_mut().flat_map(|it| it.withdraw_blob_publishes()));
            self.mailbox.post(Mail::Published(tickets, Err(QueueError::Unavailable)));
        }
        self.publishing.arena = Arena::default();
        self.lend_credit();
        self.outbox.send(&self.services.ports);
        if let Some(for_shards) = self.publishing.for_shards.take() {
            for_shards.send(&self.services.shard_ports, &self.mailbox);
        }
        if let Some(for_later) = self.publishing.for_later.take() {
            for_later.send(&self.services, &self.mailbox);
        }
        let had_no_room = !self.has_room();
        if let Some(gathered) = &mut self.publishing.for_subscribers {
            self.services.subscribers.send(gathered);
        }
        // Sending to subscribers makes room, and no event tells the adapter so.
        if had_no_room && self.has_room() {
            self.mailbox.wake();
        }
        let meter = self.services.meters.of(self.mailbox.identity.protocol);
        meter.published.take_from(&mut self.published);
        meter.unrouted.take_from(&mut self.unrouted);
        meter.delivered.take_from(&mut self.delivered);
        self.publishing.by_exchange.flush();
    }

    /// As dropping it, but returns only when its exclusive queues, and auto-delete queues that it ends, are gone.
    pub async fn close(mut self) {
        self.flush().await;
        for consumer in self.consumers.keys().copied().collect::<Vec<_>>() {
            self.detach(consumer).await;
        }
        let removal = self.services.ports.clone().remove_queues(self.exclusive_queues());
        let _ = tokio::time::timeout(REQUEST_TIMEOUT, removal).await;
    }

    fn exclusive_queues(&self) -> Vec<QueueId> {
        self.services.catalog.read().exclusive_queues(self.id()).collect()
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        for mail in self.mailbox.close().into_iter().chain(std::mem::take(&mut self.mail)) {
            // Nobody will hear of these claims, so their messages need not wait for them to lapse.
            if let Mail::Reply { queue, op, reply: Ok(Reply::Messages(taken, _)), .. } = mail
                && matches!(*op, Op::Take(Take { hold: Hold::Claim { .. }, .. }))
            {
                let ids = taken.iter().map(|delivery| delivery.id).collect();
                self.outbox.push(queue, Order::request(Op::Settle(None, Settlement::Unsent, ids), ReplyTo::Nobody));
            }
        }
        self.waiting.keys().copied().collect::<Vec<_>>().into_iter().for_each(|ticket| self.stop_waiting(ticket));
        self.consumers.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| self.close_consumer(id));
        self.subscriptions.keys().copied().collect::<Vec<_>>().into_iter().for_each(|key| self.unsubscribe(key));
        self.send();
        self.services.connections.remove(&self.mailbox);
        let exclusive = self.exclusive_queues();
        if !exclusive.is_empty() && tokio::runtime::Handle::try_current().is_ok() {
            self.services.ports.remove_queues_later(exclusive);
        }
        self.services.meters.of(self.mailbox.identity.protocol).disconnected();
    }
}
