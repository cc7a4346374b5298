//! What comes to a session from topics and queues, and the client's answers to it.

use std::sync::Arc;

use super::Session;
use super::in_flight::{Awaiting, Origin};
use super::publishing::Outcome;
use super::source::Source;
use crate::client::Event;
use crate::model::command::{Delivery, Settlement};
use crate::model::entry::History;
use crate::model::ids::ConsumerId;
use crate::model::message::{Address, Message, Parts};
use crate::model::subscription::SubscriptionOptions;
use crate::model::throttle::Throttle;
use crate::model::time::Timestamp;
use crate::routing::mailbox::TopicMessage;

/// Message expiry is stated in seconds, so a topic message that has waited less than this is not looked into.
const NO_WAIT_MS: u64 = 100;

#[derive(Debug)]
pub enum SessionEvent {
    /// What became of a publish above QoS 0. These come in the order of the publishes.
    Published {
        tag: u16,
        qos: u8,
        outcome: Outcome,
    },
    Offer(Offer),
    /// Tell the client to let go of the packet id of an exactly-once message that it has received.
    Release(u16),
}

/// A message to send to the client.
#[derive(Debug)]
pub struct Offer {
    pub qos: u8,
    /// The packet id, which is 0 at QoS 0.
    pub tag: u16,
    /// The client may have had it before.
    pub duplicate: bool,
    /// Those of the subscriptions that it matches.
    pub ids: Vec<u32>,
    shows_retain: bool,
    waited_ms: u64,
    message: Message,
    history: Option<Arc<History>>,
}

impl Offer {
    fn new(message: Message, qos: u8, options: SubscriptionOptions, waited_ms: u64) -> Self {
        let (ids, shows_retain) = (options.id.into_iter().collect(), options.retain_as_published);
        Self { qos, tag: 0, duplicate: false, ids, shows_retain, waited_ms, message, history: None }
    }

    fn of(delivery: Delivery, qos: u8, options: SubscriptionOptions, now: Timestamp) -> Self {
        let offer = Self::new(delivery.message, qos, options, now.ms_since(delivery.id.time()));
        Self { duplicate: delivery.redelivered && qos == 1, history: delivery.history, ..offer }
    }

    /// With the expiry that is left, and the retain flag as this subscriber is to see it.
    pub fn parts(&self) -> Parts<'_> {
        let mut parts = self.message.parts();
        if let Some(history) = &self.history {
            (parts.address, parts.ttl_ms) = (history.address(), None);
        }
        parts.ttl_ms = parts.ttl_ms.map(|ttl_ms| ttl_ms.saturating_sub(self.waited_ms));
        parts.retain &= self.shows_retain;
        parts
    }

    fn has_expired(&self) -> bool {
        self.waited_ms >= NO_WAIT_MS && self.parts().ttl_ms == Some(0)
    }
}

/// What the subscriptions that match a message make of it together.
#[derive(Default)]
struct Matched {
    qos: Option<u8>,
    ids: Vec<u32>,
    shows_retain: bool,
    /// Some subscription leaves it out as the session's own.
    is_local: bool,
}

fn count_dropped(reason: &'static str) {
    metrics::counter!("triq_topic_messages_dropped_total", "reason" => reason).increment(1);
}

impl Session {
    /// [`Self::flush`] after taking events.
    pub fn next_event(&mut self) -> Option<SessionEvent> {
        loop {
            self.in_flight.finish_offer(&mut self.client);
            if let Some(answer) = self.publishing.next_answer() {
                return Some(answer);
            }
            if let Some(packet_id) = self.in_flight.releases.pop_front() {
                return Some(SessionEvent::Release(packet_id));
            }
            let offer = match self.next_retained() {
                Some(offer) => Some(offer),
                None => match self.client.next_event()? {
                    Event::Topic(message) => self.offer_topic_message(message),
                    Event::Delivery(consumer, delivery) => self.offer_delivery(consumer, delivery),
                    Event::Confirmed(confirmation) => {
                        self.publishing.confirm(confirmation);
                        None
                    }
                    Event::Ended(consumer) => {
                        self.consumer_ended(consumer);
                        None
                    }
                    Event::Answer(..) => None,
                },
            };
            if offer.is_some() {
                return offer.map(SessionEvent::Offer);
            }
        }
    }

    /// The client has answered a message at QoS 1.
    pub fn acknowledge(&mut self, packet_id: u16, accepted: bool) {
        match self.in_flight.awaiting(packet_id) {
            Some(Awaiting::Acknowledgement) if accepted => {
                self.in_flight.end(&mut self.client, packet_id, Settlement::Ack)
            }
            Some(Awaiting::Acknowledgement) => self.end_as_refused(packet_id),
            _ => {}
        }
    }

    /// A queue tries a refused message again. Anything else discards it, as MQTT-4.8.2-6 demands of a group, unless a
    /// setting has groups try again too.
    fn end_as_refused(&mut self, packet_id: u16) {
        let groups_retry = self.manager.definitions().extended_settings().mqtt.shared_subscription_retry.0.is_some();
        let settlement = match self.in_flight.origin(packet_id) {
            Some(Origin::Queue(..)) => Settlement::Retry,
            Some(Origin::Group(..)) if groups_retry => Settlement::Retry,
            _ => {
                count_dropped("refused");
                Settlement::Reject
            }
        };
        self.in_flight.end(&mut self.client, packet_id, settlement);
    }

    /// The client has received a message at QoS 2, and is to be told to let go of its packet id. `false` if none has the packet id.
    pub fn mark_received(&mut self, packet_id: u16) -> bool {
        let now = self.now();
        self.in_flight.mark_received(&mut self.client, packet_id, now);
        self.in_flight.awaiting(packet_id) == Some(Awaiting::Completion)
    }

    /// The client will not take a message at QoS 2, which ends the exchange.
    pub fn decline(&mut self, packet_id: u16) {
        if self.in_flight.awaiting(packet_id) == Some(Awaiting::Receipt) {
            self.end_as_refused(packet_id);
        }
    }

    /// The client has let go of the packet id of a message at QoS 2.
    pub fn complete(&mut self, packet_id: u16) {
        if self.in_flight.awaiting(packet_id) == Some(Awaiting::Completion) {
            let now = self.now();
            self.in_flight.complete(&mut self.client, packet_id, now);
        }
    }

    /// The offer that was just made is larger than the client accepts. A queue dead-letters it.
    pub fn withdraw(&mut self, offer: &Offer) {
        static LOG: Throttle = Throttle::new();
        self.in_flight.end(&mut self.client, offer.tag, Settlement::Reject);
        count_dropped("too_large");
        if let Some(held_back) = LOG.allow(self.now()) {
            tracing::warn!(client = ?self.client_id(), held_back, "mq_message_too_large: a message is over the subscriber's size limit");
        }
    }

    /// Live messages can pass retained ones that wait for room in the window.
    fn drop_retained_older_than(&mut self, live: &Offer) {
        let sent_at = Timestamp(self.now().0.saturating_sub(live.waited_ms));
        self.retained.supersede(&live.message, sent_at);
    }

    fn launch(&mut self, mut offer: Offer, origin: Origin) -> Option<Offer> {
        offer.tag = self.in_flight.begin(offer.qos, origin);
        Some(offer)
    }

    fn next_retained(&mut self) -> Option<Offer> {
        while let Some((key, retained)) = self.retained.page.front() {
            let options = self.subscriptions.get(*key).map(|subscription| subscription.options).unwrap_or_default();
            let (qos, since) = (retained.message.parts().qos.min(options.qos), retained.since);
            let options = SubscriptionOptions { retain_as_published: true, ..options };
            let offer = Offer::new(retained.message.clone(), qos, options, self.now().ms_since(since));
            if offer.has_expired() {
                self.retained.page.pop_front();
            } else if qos == 0 || self.client.reserve_topic_message() {
                self.retained.page.pop_front();
                return self.launch(offer, Origin::Topic);
            } else {
                break;
            }
        }
        None
    }

    fn offer_topic_message(&mut self, arrival: TopicMessage) -> Option<Offer> {
        let TopicMessage { key, qos, message, arrived } = arrival;
        // What had arrived before its subscription ended still comes.
        let options = self.subscriptions.get(key).map(|subscription| subscription.options).unwrap_or_default();
        let mut offer = Offer::new(message, qos, options, self.now().ms_since(arrived));
        if offer.has_expired() {
            count_dropped("expired");
            if qos > 0 {
                self.client.settle_topic_message();
            }
            return None;
        }
        if self.subscriptions.overlaps_matter() {
            let matched = self.match_subscriptions(&offer.message.parts());
            (offer.ids, offer.shows_retain) = (matched.ids, matched.shows_retain);
        }
        self.drop_retained_older_than(&offer);
        self.launch(offer, Origin::Topic)
    }

    fn offer_delivery(&mut self, consumer: ConsumerId, delivery: Delivery) -> Option<Offer> {
        let (now, id) = (self.now(), delivery.id);
        let Some((_, subscription)) = self.subscriptions.of_consumer(consumer) else {
            return self.offer_own(consumer, delivery);
        };
        let (qos, origin) = match subscription.source {
            Source::Group { .. } => {
                (subscription.options.qos.min(delivery.message.parts().qos), Origin::Group(consumer, id))
            }
            // A queue's promise does not depend on how a message reached it.
            _ => (subscription.options.qos, Origin::Queue(consumer, id)),
        };
        let offer = Offer::of(delivery, qos, subscription.options, now);
        self.launch(offer, origin)
    }

    fn offer_own(&mut self, consumer: ConsumerId, delivery: Delivery) -> Option<Offer> {
        let (now, id) = (self.now(), delivery.id);
        let resumed = self.in_flight.resume(&mut self.client, consumer, id);
        let parts = delivery.parts();
        let matched = self.match_subscriptions(&parts);
        let qos = match (resumed, matched.qos) {
            (Some((_, qos)), _) => Some(qos),
            // These were sent straight from their topic.
            _ if parts.qos == 0 => None,
            (_, None | Some(0)) if matched.is_local => None,
            _ if self.in_flight.was_received(id, now) => None,
            (_, Some(qos)) => Some(qos.min(parts.qos)),
            // It matched by one of its further keys.
            _ if matches!(&parts.address, Address::Exchange { also, .. } if !also.is_empty()) => Some(1),
            (_, None) => {
                count_dropped("unsubscribed");
                None
            }
        };
        let Some(qos) = qos else {
            self.client.settle(consumer, id, Settlement::Ack);
            return None;
        };
        let offer = Offer::of(delivery, qos, SubscriptionOptions::default(), now);
        let offer = Offer { ids: matched.ids, shows_retain: matched.shows_retain, ..offer };
        self.drop_retained_older_than(&offer);
        match resumed {
            Some((packet_id, _)) => Some(Offer { tag: packet_id, duplicate: true, ..offer }),
            None => self.launch(offer, Origin::Own(consumer, id)),
        }
    }

    fn match_subscriptions(&self, parts: &Parts<'_>) -> Matched {
        let is_own = parts.from == self.client_id() && parts.protocol == self.client.identity().protocol;
        let mut matched = Matched::default();
        self.subscriptions.matching(&parts.address.topic(), |options| {
            if options.no_local && is_own {
                matched.is_local = true;
            } else {
                matched.qos = matched.qos.max(Some(options.qos));
                matched.ids.extend(options.id);
                matched.shows_retain |= options.retain_as_published;
            }
        });
        matched
    }
}
