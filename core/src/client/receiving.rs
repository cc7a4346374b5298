//! Turning a client's mail into events, reading large bodies from the store on the way.

use tokio::task::JoinHandle;

use super::Client;
use super::consuming::TOPIC_CONSUMER;
use super::events::{Answer, Event};
use crate::model::command::{Delivery, Hold, Objection, Op, QueueError, Reply, Settlement, Take};
use crate::model::entry::Content;
use crate::model::ids::{ConsumerId, MessageId, QueueId};
use crate::model::trace::TraceKind;
use crate::routing::mailbox::{Mail, Ticket};
use crate::runtime::order::{Order, ReplyTo};

/// Mail that has been taken from its place, and waits for bodies. Later mail waits behind it, to keep its order.
pub(super) struct Fetching {
    purpose: Purpose,
    task: JoinHandle<Option<Result<Vec<Delivery>, QueueError>>>,
    done: Option<Result<Vec<Delivery>, QueueError>>,
    wanted: Vec<Delivery<Content>>,
}

enum Purpose {
    Delivery(ConsumerId),
    Answer { ticket: Ticket, queue: QueueId, holder: Option<ConsumerId>, ready: u64 },
}

impl Drop for Fetching {
    fn drop(&mut self) {
        self.task.abort();
    }
}

fn inline(delivery: Delivery<Content>) -> Result<Delivery, Delivery<Content>> {
    let Delivery { id, message, earlier_attempts, redelivered, expires_at, history } = delivery;
    match message {
        Content::Inline(message) => Ok(Delivery { id, message, earlier_attempts, redelivered, expires_at, history }),
        message => Err(Delivery { id, message, earlier_attempts, redelivered, expires_at, history }),
    }
}

impl Client {
    /// Returns when [`Self::next_event`] may have something new. It is safe to cancel.
    ///
    /// Only wait once `next_event` has given `None`. An adapter whose socket is full just stops taking events, which
    /// stops its queues from sending more.
    pub async fn wait(&mut self) {
        let arrived = self.mailbox.woken();
        let Some(fetching) = self.fetching.as_mut().filter(|fetching| fetching.done.is_none()) else {
            return arrived.await;
        };
        tokio::select! {
            biased;
            () = arrived => {}
            done = &mut fetching.task => fetching.done = Some(done.ok().flatten().unwrap_or(Err(QueueError::Unavailable))),
        }
    }

    /// [`Self::flush`] after taking events, since they free credit.
    pub fn next_event(&mut self) -> Option<Event> {
        let event = self.next_from_any_source();
        if let Some(event) = event.as_ref().filter(|_| self.is_traced()) {
            self.trace_event(event);
        }
        event
    }

    #[inline]
    fn next_from_any_source(&mut self) -> Option<Event> {
        // No source may keep another waiting for long.
        if self.readers.as_ref().is_some_and(|readers| readers.is_within_page())
            && let Some(event) = self.next_from_streams()
        {
            return Some(event);
        }
        if let Some(message) = self.topic_messages.pop_front() {
            return Some(Event::Topic(message));
        }
        if let Some(event) = self.next_from_queues() {
            return Some(event);
        }
        self.take_topic_messages();
        if self.fetching.is_none() {
            self.mailbox.take_mail(&mut self.mail);
        }
        let event = self.next_from_queues().or_else(|| self.topic_messages.pop_front().map(Event::Topic));
        event.or_else(|| self.next_from_streams())
    }

    fn take_topic_messages(&mut self) {
        let room = if self.topics_are_windowed { self.credit.lent(TOPIC_CONSUMER) } else { u32::MAX };
        let (taken, more) = self.mailbox.take_topic_messages(&mut self.topic_messages, room);
        // It is only called once the last have all been given out.
        self.delivered += self.topic_messages.len() as u64;
        if taken > 0 {
            self.credit.delivered(TOPIC_CONSUMER, taken);
        }
        if let Some(amount) = self.topic_recall.take() {
            self.credit.recalled(TOPIC_CONSUMER, amount);
        }
        if more {
            self.credit.starved(TOPIC_CONSUMER);
        }
    }

    fn next_from_queues(&mut self) -> Option<Event> {
        loop {
            if let Some(confirmation) = self.publishing.next_confirmation() {
                if confirmation.refusal == Some(Objection::Unavailable) {
                    self.trace(TraceKind::Refused, Some(Objection::Unavailable.name()), None);
                }
                return Some(Event::Confirmed(confirmation));
            }
            let event = match self.fetching.take_if(|fetching| fetching.done.is_some()) {
                Some(fetched) => self.finish_fetch(*fetched),
                None if self.fetching.is_some() => return None,
                None => match self.mail.front_mut()? {
                    Mail::Deliveries(consumer, deliveries) if deliveries.len() > 0 => {
                        let (consumer, delivery) = (*consumer, deliveries.next()?);
                        self.open_delivery(consumer, delivery)
                    }
                    _ => self.mail.pop_front().and_then(|mail| self.open(mail)),
                },
            };
            if event.is_some() {
                return event;
            }
        }
    }

    fn open(&mut self, mail: Mail) -> Option<Event> {
        match mail {
            Mail::Deliveries(..) => {}
            Mail::Starved(consumer) => self.credit.starved(consumer),
            Mail::RecallOverdue(consumer) => self.credit.recall_is_overdue(consumer),
            Mail::Published(..) | Mail::Collected(..) => self.publishing.take_reply(mail, &self.services.local),
            Mail::Ended(id) => {
                let was_active = self.is_active(id);
                self.mark_ended(id, false);
                return was_active.then_some(Event::Ended(id));
            }
            Mail::Reply { ticket, queue, op, reply } => {
                self.waiting.remove(&ticket);
                return self.open_reply(ticket, queue, &op, reply).inspect(|event| self.trace_answer(queue, event));
            }
        }
        None
    }

    fn open_reply(
        &mut self,
        ticket: Ticket,
        queue: QueueId,
        op: &Op,
        reply: Result<Reply, QueueError>,
    ) -> Option<Event> {
        match (op, reply) {
            (Op::Recall(consumer, _), reply) => {
                self.credit.recalled(*consumer, reply.map_or(0, |reply| reply.count() as u32));
                None
            }
            (_, Ok(Reply::Messages(found, ready))) => {
                self.delivered += found.len() as u64;
                let holder =
                    if let Op::Take(Take { hold: Hold::Consumer(holder), .. }) = op { Some(*holder) } else { None };
                if found.iter().any(|delivery| !matches!(delivery.message, Content::Inline(_))) {
                    self.start_fetch(Purpose::Answer { ticket, queue, holder, ready }, found);
                    return None;
                }
                let found: Vec<Delivery> = found.into_iter().filter_map(|delivery| inline(delivery).ok()).collect();
                let wanted = holder.is_none_or(|holder| self.hand(holder, found.len() as u64));
                Some(Event::Answer(ticket, Ok(Answer::Messages(if wanted { found } else { Vec::new() }, ready))))
            }
            (_, reply) => Some(Event::Answer(ticket, reply.map(|reply| Answer::Count(reply.count())))),
        }
    }

    fn open_delivery(&mut self, consumer: ConsumerId, delivery: Delivery<Content>) -> Option<Event> {
        match inline(delivery) {
            Ok(delivery) => self.hand_pushed(consumer).then_some(Event::Delivery(consumer, delivery)),
            Err(delivery) => {
                if self.is_active(consumer) {
                    self.start_fetch(Purpose::Delivery(consumer), vec![delivery]);
                }
                None
            }
        }
    }

    fn is_active(&self, id: ConsumerId) -> bool {
        self.consumers.get(&id).is_some_and(|consumer| !consumer.cancelled)
    }

    /// Takes in the replies to publishes, ahead of all other mail.
    pub(super) fn take_publish_replies(&mut self) {
        self.mailbox
            .take_publish_replies(&mut self.mail, |reply| self.publishing.take_reply(reply, &self.services.local));
    }

    /// Counts deliveries as given to the adapter. `false` if the consumer is cancelled, which has returned them.
    fn hand(&mut self, id: ConsumerId, count: u64) -> bool {
        let Some(consumer) = self.consumers.get_mut(&id).filter(|consumer| !consumer.cancelled) else { return false };
        consumer.handed += count;
        consumer.unsettled += count;
        true
    }

    pub(super) fn hand_pushed(&mut self, id: ConsumerId) -> bool {
        let handed = self.hand(id, 1);
        if handed {
            self.credit.delivered(id, 1);
            self.delivered += 1;
        }
        handed
    }

    fn start_fetch(&mut self, purpose: Purpose, found: Vec<Delivery<Content>>) {
        let (wanted, blobs) = (found.clone(), self.services.blobs.clone());
        let task = self.services.local.spawn(async move { blobs.fetch_all(found).await });
        self.fetching = Some(Box::new(Fetching { purpose, task, done: None, wanted }));
    }

    fn finish_fetch(&mut self, mut fetched: Fetching) -> Option<Event> {
        let mut found = fetched.done.take()?;
        if let (Err(_), &Purpose::Delivery(consumer)) = (&found, &fetched.purpose)
            && self.is_active(consumer)
            && !self.services.local.is_stopped()
        {
            // If it went back to its queue, the deliveries behind it would overtake it. Only confirmations may.
            self.start_fetch(Purpose::Delivery(consumer), std::mem::take(&mut fetched.wanted));
            self.take_publish_replies();
            return None;
        }
        let (holder, wanted) = match fetched.purpose {
            Purpose::Delivery(consumer) => (Some(consumer), self.hand_pushed(consumer)),
            Purpose::Answer { holder, .. } => {
                (holder, holder.is_none_or(|holder| self.hand(holder, fetched.wanted.len() as u64)))
            }
        };
        // A body that the store could not give now is tried again. One that it does not have cannot be delivered, ever.
        let settlement = if found.is_ok() { Settlement::Reject } else { Settlement::Unsent };
        let is_found = |id: &MessageId| found.iter().flatten().any(|delivery| delivery.id == *id);
        let missing: Vec<MessageId> = fetched.wanted.iter().map(|it| it.id).filter(|id| !is_found(id)).collect();
        match (holder, &fetched.purpose) {
            (Some(holder), _) if wanted => missing.into_iter().for_each(|id| self.settle(holder, id, settlement)),
            (None, Purpose::Answer { queue, .. }) if !missing.is_empty() => {
                self.outbox.push(*queue, Order::request(Op::Settle(None, settlement, missing), ReplyTo::Nobody));
            }
            _ => {}
        }
        found.iter_mut().filter(|_| !wanted).for_each(Vec::clear);
        match fetched.purpose {
            Purpose::Delivery(consumer) => Some(Event::Delivery(consumer, found.ok()?.pop()?)),
            Purpose::Answer { ticket, queue, ready, .. } => {
                let event = Event::Answer(ticket, found.map(|found| Answer::Messages(found, ready)));
                self.trace_answer(queue, &event);
                Some(event)
            }
        }
    }
}
