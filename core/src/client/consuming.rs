//! A client's consumers, takes and topic subscriptions.

use std::sync::Arc;

use tokio::sync::oneshot;

use super::Client;
use super::credit::{Loan, WindowId};
use super::events::ConsumeOptions;
use crate::model::command::{ConsumerRules, Op, QueueError, Reply, Settlement, Take};
use crate::model::ids::{ConsumerId, MessageId, QueueId};
use crate::model::rights::{Denied, Right};
use crate::model::topic::Pattern;
use crate::routing::mailbox::{Mail, Mailbox, Ticket};
use crate::routing::subscribers::{SubscribeOptions, Subscriber, TopicFilter};
use crate::runtime::order::{Order, ReplyTo};

/// Stands for the topic messages above QoS 0 when they share a window with consumers. No real consumer has this id.
pub(super) const TOPIC_CONSUMER: ConsumerId = ConsumerId(0);

pub(super) struct Consumer {
    pub queue: QueueId,
    /// It reads a stream, and its queue is told nothing.
    pub is_reader: bool,
    /// How many deliveries the adapter has been given, and how many of those it has yet to settle.
    pub handed: u64,
    pub unsettled: u64,
    pub cancelled: bool,
}

impl Client {
    /// `None` is no limit.
    pub fn open_window(&mut self, size: Option<u32>) -> WindowId {
        self.credit.open_window(size)
    }

    pub fn resize_window(&mut self, window: WindowId, size: Option<u32>) {
        self.credit.resize_window(window, size);
    }

    pub fn close_window(&mut self, window: WindowId) {
        self.credit.close_window(window);
    }

    /// Attaches a consumer. Its deliveries start after the next [`Self::flush`].
    pub async fn consume(&mut self, queue: QueueId, options: ConsumeOptions) -> Result<ConsumerId, QueueError> {
        let check = || self.mailbox.access.check_queue(Right::Read, &self.services.catalog, queue);
        self.mailbox.access.prepare(check).await;
        check()?;
        let consumer = self.holder(queue);
        let rules = ConsumerRules {
            priority: options.priority,
            exclusive: options.exclusive,
            since: self.services.local.steady().now().time,
        };
        match self.call(queue, |reply_to| Order::request(Op::Attach(consumer, rules), reply_to)).await {
            Ok(_) => {
                self.credit.add(consumer, options.window, options.limit);
                Ok(consumer)
            }
            Err(error) => {
                self.close_consumer(consumer);
                Err(error)
            }
        }
    }

    /// Makes something that is sent nothing, but can hold what is taken for it with [`crate::Hold::Consumer`].
    pub fn holder(&mut self, queue: QueueId) -> ConsumerId {
        let consumer = ConsumerId(self.services.local.next_serial());
        self.consumers
            .insert(consumer, Consumer { queue, is_reader: false, handed: 0, unsettled: 0, cancelled: false });
        self.outbox.push(queue, Order::Open(consumer, self.mailbox.clone()));
        consumer
    }

    /// Stops a consumer's deliveries. What it has been given stays its own to settle. If that ends an auto-delete
    /// queue, the queue is gone when this returns.
    pub async fn cancel(&mut self, id: ConsumerId) {
        self.end_consumer(id, None).await;
    }

    /// As [`Self::cancel`], and returns to the queue what it has not settled.
    pub async fn detach(&mut self, id: ConsumerId) {
        self.end_consumer(id, Some(self.settlement_on_close())).await;
    }

    /// As [`Self::detach`], without waiting.
    pub fn close_consumer(&mut self, id: ConsumerId) {
        if let Some((queue, handed)) = self.mark_ended(id, true) {
            let rest = Some(self.settlement_on_close());
            self.outbox.push(queue, Order::Cancel { consumer: id, handed, rest, reply_to: ReplyTo::Nobody });
        }
    }

    async fn end_consumer(&mut self, id: ConsumerId, rest: Option<Settlement>) {
        let Some((queue, handed)) = self.mark_ended(id, rest.is_some()) else { return };
        if let Ok(Reply::Retired(_)) =
            self.call(queue, |reply_to| Order::Cancel { consumer: id, handed, rest, reply_to }).await
        {
            // Only to wait until the queue is gone. If this fails, the queue's owner still removes it.
            let _ = self.services.catalog.remove_queue(queue).await;
        }
    }

    /// Returns the consumer's queue and how many it has been handed, if the queue must be told.
    pub(super) fn mark_ended(&mut self, id: ConsumerId, wholly: bool) -> Option<(QueueId, u64)> {
        let consumer = self.consumers.get_mut(&id)?;
        let ended = (!consumer.is_reader).then_some((consumer.queue, consumer.handed));
        self.readers.iter_mut().for_each(|readers| readers.remove(id));
        consumer.cancelled = true;
        self.credit.cancel(id);
        if wholly || consumer.unsettled == 0 {
            self.consumers.remove(&id);
            self.credit.remove(id);
        }
        ended
    }

    /// A client that the broker sends away has not failed at anything.
    fn settlement_on_close(&self) -> Settlement {
        if self.mailbox.is_asked_to_close() { Settlement::Interrupted } else { Settlement::Retry }
    }

    pub(crate) fn queue_of(&self, id: ConsumerId) -> Option<QueueId> {
        self.consumers.get(&id).filter(|consumer| !consumer.is_reader).map(|consumer| consumer.queue)
    }

    pub fn settle(&mut self, id: ConsumerId, message: MessageId, settlement: Settlement) {
        let Some(consumer) = self.consumers.get_mut(&id) else { return };
        consumer.unsettled = consumer.unsettled.saturating_sub(1);
        if !consumer.is_reader {
            self.outbox.settle(consumer.queue, id, message, settlement);
        }
        self.credit.settled(id);
        if consumer.cancelled && consumer.unsettled == 0 {
            self.mark_ended(id, true);
        }
    }

    /// Answered with [`super::Answer::Messages`]. Claims are answered once they are committed.
    pub fn take(&mut self, queue: QueueId, take: Take) -> Ticket {
        let waits = take.wait;
        let ticket = self.request(queue, Op::Take(take));
        self.waiting.extend(waits.then_some((ticket, queue)));
        ticket
    }

    /// Waits, without taking anything, until a message with an id above `after` has arrived, or for
    /// [`Self::stop_waiting`]. It is answered with an [`super::Answer::Count`] that means nothing.
    pub fn await_arrival(&mut self, queue: QueueId, after: MessageId) -> Ticket {
        let ticket = self.request(queue, Op::AwaitArrival(after));
        self.waiting.insert(ticket, queue);
        ticket
    }

    /// Has a waiting take answered now. It may have found a message meanwhile.
    pub fn stop_waiting(&mut self, ticket: Ticket) {
        if let Some(queue) = self.waiting.remove(&ticket) {
            self.outbox.push(queue, Order::StopWaiting(self.mailbox.clone(), ticket));
        }
    }

    /// Settles claims, whoever made them. Answered, once committed, with the [`super::Answer::Count`] of those found.
    pub fn settle_claims(&mut self, queue: QueueId, messages: Vec<MessageId>, settlement: Settlement) -> Ticket {
        self.request(queue, Op::Settle(None, settlement, messages))
    }

    /// Answered with the [`super::Answer::Count`] of ready messages, as it is after this client's earlier publishes.
    pub fn count_ready(&mut self, queue: QueueId) -> Ticket {
        self.request(queue, Op::Inspect { as_use: false })
    }

    /// As [`crate::Queues::trim`], in order with this client's publishes.
    pub fn trim(&mut self, queue: QueueId, keep: u64, below: MessageId) -> Ticket {
        self.request(queue, Op::Trim { keep, below, spared_from: MessageId::MAX })
    }

    fn request(&mut self, queue: QueueId, op: Op) -> Ticket {
        // Counting down keeps these apart from the tickets of publishes.
        self.last_request -= 1;
        let ticket = Ticket(self.last_request);
        match self.check_request(queue, &op, ticket) {
            Ok(()) => self.outbox.push(queue, Order::request(op, ReplyTo::Client(self.mailbox.clone(), ticket))),
            Err(denied) => {
                drop(self.mailbox.post(Mail::Reply { ticket, queue, op: op.into(), reply: Err(denied.into()) }))
            }
        }
        ticket
    }

    /// Sends an order after all that is buffered, and waits for its answer.
    async fn call(&mut self, queue: QueueId, order: impl FnOnce(ReplyTo) -> Order) -> Result<Reply, QueueError> {
        let (caller, answer) = oneshot::channel();
        self.outbox.push(queue, order(ReplyTo::Caller(caller)));
        self.flush().await;
        answer.await.unwrap_or(Err(QueueError::Unavailable))
    }

    /// Subscribes to the topics that match, under a key of the caller's choice, in place of any subscription with that
    /// key. When this returns, it gets what is published on any node.
    pub async fn subscribe(&mut self, key: u64, pattern: Pattern, options: SubscribeOptions) -> Result<(), Denied> {
        self.subscribe_filtered(key, pattern, options, None).await
    }

    /// As [`Self::subscribe`], for only those of the matching topics that the filter passes.
    pub async fn subscribe_filtered(
        &mut self,
        key: u64,
        pattern: Pattern,
        options: SubscribeOptions,
        filter: Option<TopicFilter>,
    ) -> Result<(), Denied> {
        let Mailbox { access, identity, .. } = &*self.mailbox;
        access.prepare(|| access.check_subscription(&identity.vhost, &pattern)).await;
        self.check_subscription(&pattern)?;
        let subscriber = Subscriber { filter, mailbox: self.mailbox.clone(), key, options };
        let interest = (self.mailbox.identity.vhost.clone(), pattern.clone());
        if self.subscriptions.get(&key) == Some(&pattern) {
            self.services.subscribers.replace(&interest, subscriber);
            return Ok(());
        }
        self.unsubscribe(key);
        self.services.subscribers.subscribe(interest, subscriber);
        self.subscriptions.insert(key, pattern);
        if self.services.local.is_clustered() {
            Box::pin(self.services.links.round_trip()).await;
        }
        Ok(())
    }

    /// Whether it may subscribe to this.
    pub fn check_subscription(&self, pattern: &Pattern) -> Result<(), Denied> {
        self.mailbox.access.check_subscription(&self.mailbox.identity.vhost, pattern)
    }

    /// Messages that had already arrived under the key still come.
    pub fn unsubscribe(&mut self, key: u64) {
        if let Some(pattern) = self.subscriptions.remove(&key) {
            let subscriber = Subscriber {
                filter: None,
                mailbox: Arc::clone(&self.mailbox),
                key,
                options: SubscribeOptions::default(),
            };
            self.services.subscribers.unsubscribe((self.mailbox.identity.vhost.clone(), pattern), subscriber);
        }
    }

    /// Makes topic messages above QoS 0 count against a window, and wait while it is full. Without this call they are
    /// not limited. Call it once, before subscribing.
    pub fn limit_topic_messages(&mut self, window: WindowId) {
        self.credit.add(TOPIC_CONSUMER, Some(window), None);
        self.topics_are_windowed = true;
    }

    /// Takes a place in the window for a message that the caller has from elsewhere, to be settled as a topic message.
    /// After `false`, [`Self::wait`] returns when there may be one.
    pub fn reserve_topic_message(&mut self) -> bool {
        let has_room = self.credit.lent(TOPIC_CONSUMER) > 0;
        if has_room {
            self.credit.delivered(TOPIC_CONSUMER, 1)
        } else {
            self.credit.starved(TOPIC_CONSUMER)
        }
        has_room
    }

    /// Counts a message that the caller has from elsewhere as delivered.
    pub(crate) fn count_delivery(&mut self) {
        self.delivered += 1;
    }

    pub fn settle_topic_message(&mut self) {
        self.credit.settled(TOPIC_CONSUMER);
    }

    pub(super) fn lend_credit(&mut self) {
        while let loans = self.credit.rebalance()
            && !loans.is_empty()
        {
            for loan in loans {
                match loan {
                    Loan::Lend(TOPIC_CONSUMER, _) => self.mailbox.wake(),
                    // With messages waiting it is about to use its credit, as a queue would have before a recall came.
                    Loan::Recall(TOPIC_CONSUMER, amount) => self.topic_recall = Some(amount),
                    Loan::Lend(id, _) if self.consumers[&id].is_reader => self.mailbox.wake(),
                    Loan::Recall(id, amount) if self.consumers[&id].is_reader => {
                        self.readers.iter_mut().for_each(|readers| readers.recall(id, amount));
                        self.mailbox.wake();
                    }
                    Loan::Lend(id, amount) => self.outbox.push(self.consumers[&id].queue, Order::Credit(id, amount)),
                    Loan::Recall(id, amount) => drop(self.request(self.consumers[&id].queue, Op::Recall(id, amount))),
                }
            }
        }
        if self.topic_recall.is_some() {
            self.mailbox.wake();
        }
    }
}
