//! What comes to a session from topics and queues, and the client's answers to it.

use std::sync::Arc;

use super::Session;
use super::in_flight::{Awaiting, Origin};
use super::kept::{GroupDelivery, Kept};
use super::publishing::Outcome;
use super::source::Source;
use super::streams::StreamStamp;
use super::subscriptions::Subscription;
use crate::client::Event;
use crate::model::command::{Delivery, Settlement};
use crate::model::entry::History;
use crate::model::ids::ConsumerId;
use crate::model::message::{Address, Message, Parts};
use crate::model::stream::StreamStart;
use crate::model::subscription::SubscriptionOptions;
use crate::model::throttle::Throttle;
use crate::model::time::Timestamp;
use crate::model::topic::swap_separators;
use crate::model::trace::TraceKind;
use crate::routing::topic_buffers::TopicMessage;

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
    stamp: Option<Box<StreamStamp>>,
}

impl Offer {
    fn new(message: Message, qos: u8, options: SubscriptionOptions, waited_ms: u64) -> Self {
        let (ids, shows_retain) = (options.id.into_iter().collect(), options.retain_as_published);
        Self { qos, tag: 0, duplicate: false, ids, shows_retain, waited_ms, message, history: None, stamp: None }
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

    /// For a message that is read from a stream.
    pub fn stream_stamp(&self) -> Option<&StreamStamp> {
        self.stamp.as_deref()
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

pub(super) fn count_dropped(reason: &'static str) {
    metrics::counter!("triq_topic_messages_dropped_total", "reason" => reason).increment(1);
}

impl Session {
    /// For a message that was meant for this session's client.
    fn note_dropped(&self, reason: &'static str, parts: Option<&Parts<'_>>) {
        count_dropped(reason);
        self.client.mailbox().count_dropped();
        self.client.trace(TraceKind::Dropped, Some(reason), parts);
    }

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
            let offer = match self
                .next_kept()
                .or_else(|| self.next_retained())
                .or_else(|| self.next_own())
                .or_else(|| self.next_retained())
            {
                Some(offer) => {
                    // The client reports what comes through it, and these do not.
                    if self.client.is_traced() {
                        self.client.trace(TraceKind::Delivered, None, Some(&offer.parts()));
                    }
                    Some(offer)
                }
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
        self.forget_kept(packet_id, Awaiting::Acknowledgement);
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
        let settlement = match self.in_flight.origin(packet_id) {
            Some(Origin::Queue(..)) => Settlement::Retry,
            Some(Origin::Group(..)) if self.groups_retry() => Settlement::Retry,
            _ => {
                self.note_dropped("refused", None);
                Settlement::Reject
            }
        };
        self.in_flight.end(&mut self.client, packet_id, settlement);
    }

    /// The client has received a message at QoS 2, and is to be told to let go of its packet id. `false` if none has the packet id.
    pub fn mark_received(&mut self, packet_id: u16) -> bool {
        self.forget_kept(packet_id, Awaiting::Receipt);
        self.in_flight.mark_received(&mut self.client, packet_id);
        self.in_flight.awaiting(packet_id) == Some(Awaiting::Completion)
    }

    /// The client will not take a message at QoS 2, which ends the exchange.
    pub fn decline(&mut self, packet_id: u16) {
        self.forget_kept(packet_id, Awaiting::Receipt);
        if self.in_flight.awaiting(packet_id) == Some(Awaiting::Receipt) {
            self.end_as_refused(packet_id);
        }
    }

    /// The client has let go of the packet id of a message at QoS 2.
    pub fn complete(&mut self, packet_id: u16) {
        if self.in_flight.awaiting(packet_id) == Some(Awaiting::Completion) {
            self.in_flight.end(&mut self.client, packet_id, Settlement::Ack);
        }
    }

    /// The offer that was just made is larger than the client accepts. A queue dead-letters it.
    pub fn withdraw(&mut self, offer: &Offer) {
        static LOG: Throttle = Throttle::new();
        self.in_flight.awaiting(offer.tag).into_iter().for_each(|awaiting| self.forget_kept(offer.tag, awaiting));
        self.in_flight.end(&mut self.client, offer.tag, Settlement::Reject);
        self.note_dropped("too_large", Some(&offer.parts()));
        if let Some(held_back) = LOG.allow(self.now()) {
            tracing::warn!(client = ?self.client_id(), held_back, "mq_message_too_large: a message is over the subscriber's size limit");
        }
    }

    fn groups_retry(&self) -> bool {
        self.manager.definitions().extended_settings().mqtt.shared_subscription_retry.0.is_some()
    }

    /// What a group has sent at QoS 2 must not go to another member (MQTT-4.8.2-4 and -5). A persistent session has
    /// taken it out of the group already.
    pub(super) fn settle_for_close(&mut self) {
        let ends_shared = self.stored.is_none() && !self.groups_retry();
        let ended = self.in_flight.settle_received(&mut self.client, ends_shared);
        (0..ended).for_each(|_| self.note_dropped("member_left", None));
        self.pass_on_finished();
    }

    /// Tells the feed which of its messages the client has finished with.
    pub(super) fn pass_on_finished(&mut self) {
        if let Some(stored) = &mut self.stored {
            self.in_flight.finished.drain(..).for_each(|position| stored.feed.finish(position));
        }
    }

    /// Has a persistent session send an offer again if it resumes before the client has answered.
    fn keep(&mut self, offer: &Offer, from: Option<GroupDelivery>) {
        let sent_at = self.steady_now().time;
        if let Some(stored) = self.stored.as_mut().filter(|_| offer.qos > 0) {
            let kept = Kept { message: Message::new(&offer.parts()), sent_at, qos: offer.qos, ids: offer.ids.clone() };
            stored.kept.get_or_insert_default().keep(offer.tag, kept, from);
        }
    }

    fn forget_kept(&mut self, packet_id: u16, answered: Awaiting) {
        let kept = self.stored.as_mut().and_then(|stored| stored.kept.as_mut());
        kept.filter(|_| self.in_flight.awaiting(packet_id) == Some(answered))
            .into_iter()
            .for_each(|it| it.forget(packet_id));
    }

    fn next_kept(&mut self) -> Option<Offer> {
        let kept = self.stored.as_mut()?.kept.as_mut().filter(|kept| kept.awaiting_resend().next().is_some())?;
        self.in_flight.include_topic_messages(&mut self.client);
        let (packet_id, kept) = self.client.reserve_topic_message().then(|| kept.next_to_resend())??;
        self.in_flight.resume(packet_id, Origin::Topic);
        let options = SubscriptionOptions { retain_as_published: true, ..SubscriptionOptions::default() };
        let offer = Offer::new(kept.message, kept.qos, options, self.steady_now().time.ms_since(kept.sent_at));
        Some(Offer { tag: packet_id, duplicate: true, ids: kept.ids, ..offer })
    }

    /// Live messages can pass retained ones that wait for room in the window.
    fn drop_retained_older_than(&mut self, live: &Offer) {
        let sent_at = Timestamp(self.steady_now().time.0.saturating_sub(live.waited_ms));
        self.retained.supersede(&live.message, sent_at);
    }

    fn launch(&mut self, mut offer: Offer, origin: Origin) -> Option<Offer> {
        offer.tag = self.in_flight.begin(offer.qos, origin);
        Some(offer)
    }

    fn next_retained(&mut self) -> Option<Offer> {
        // An older message on the same topic must not come after the retained one.
        if self.stored.as_ref().is_some_and(|stored| stored.feed.taken_until() < stored.collected_until) {
            return None;
        }
        while let Some((key, retained)) = self.retained.page.front() {
            let options = self.subscriptions.get(*key).map(|subscription| subscription.options).unwrap_or_default();
            let (qos, since) = (retained.message.parts().qos.min(options.qos), retained.since);
            let options = SubscriptionOptions { retain_as_published: true, ..options };
            let offer = Offer::new(retained.message.clone(), qos, options, self.steady_now().time.ms_since(since));
            if offer.has_expired() {
                self.retained.page.pop_front();
            } else if qos == 0 || self.client.reserve_topic_message() {
                self.retained.page.pop_front();
                return self.launch(offer, Origin::Topic).inspect(|offer| self.keep(offer, None));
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
        let mut offer = Offer::new(message, qos, options, self.steady_now().time.ms_since(arrived));
        if offer.has_expired() {
            self.note_dropped("expired", Some(&offer.parts()));
            if qos > 0 {
                self.client.settle_topic_message();
            }
            return None;
        }
        let is_own_copy = |it: &Subscription| it.pattern.is_some();
        if self.subscriptions.overlaps_matter() && self.subscriptions.get(key).is_none_or(is_own_copy) {
            let matched = self.match_subscriptions(&offer.message.parts());
            (offer.ids, offer.shows_retain) = (matched.ids, matched.shows_retain);
        }
        self.drop_retained_older_than(&offer);
        self.launch(offer, Origin::Topic)
    }

    fn offer_delivery(&mut self, consumer: ConsumerId, delivery: Delivery) -> Option<Offer> {
        let (now, id) = (self.now(), delivery.id);
        let Some((key, subscription)) = self.subscriptions.of_consumer(consumer) else {
            // Its subscription has just ended, so it is for another consumer.
            self.client.settle(consumer, id, Settlement::Unsent);
            return None;
        };
        let (qos, origin) = match subscription.source {
            Source::Group { .. } => {
                (subscription.options.qos.min(delivery.message.parts().qos), Origin::Group(consumer, id))
            }
            // A queue's promise does not depend on how a message reached it.
            _ => (subscription.options.qos, Origin::Queue(consumer, id)),
        };
        let mut offer = Offer::of(delivery, qos, subscription.options, now);
        if subscription.start.is_some() {
            offer.stamp =
                Some(Box::new(StreamStamp::new(id, self.client.stream_place(consumer).and_then(|it| it.key.clone()))));
            self.subscriptions.set_start(key, StreamStart::After(id));
        }
        let offer = self.launch(offer, origin)?;
        if qos == 2 && !self.groups_retry() {
            self.keep(&offer, Some((consumer, id)));
        }
        Some(offer)
    }

    /// The next of the messages that the session's shard has collected, if the window has room for it.
    fn next_own(&mut self) -> Option<Offer> {
        loop {
            let stored = self.stored.as_mut()?;
            let (position, arrived, message) = stored.feed.peek()?;
            let (message, may_be_repeat) = (message.clone(), position < stored.unsure_until);
            let earlier = self.in_flight.earlier_flight(&mut self.client, position);
            let offer = self.offer_own(message, arrived, position, earlier.map(|(_, qos)| qos));
            if offer.as_ref().is_some_and(|offer| offer.qos > 0) {
                self.in_flight.include_topic_messages(&mut self.client);
                self.client.reserve_topic_message().then_some(())?;
            }
            let feed = &mut self.stored.as_mut()?.feed;
            feed.take();
            let Some(offer) = offer else {
                feed.finish(position);
                continue;
            };
            self.client.count_delivery();
            self.drop_retained_older_than(&offer);
            let Some((packet_id, _)) = earlier else {
                return self
                    .launch(Offer { duplicate: may_be_repeat && offer.qos == 1, ..offer }, Origin::Own(position));
            };
            self.in_flight.resume(packet_id, Origin::Own(position));
            return Some(Offer { tag: packet_id, duplicate: true, ..offer });
        }
    }

    /// `None` if it is not to be sent. One that an earlier connection was sent has that QoS, and is sent whatever it is.
    fn offer_own(
        &mut self,
        message: Message,
        arrived: Timestamp,
        position: u64,
        sent_at_qos: Option<u8>,
    ) -> Option<Offer> {
        let parts = message.parts();
        let matched = self.match_subscriptions(&parts);
        let qos = match (sent_at_qos, matched.qos) {
            _ if !self.client.mailbox().access.is_sent(self.presence.vhost(), &parts.address.topic()) => return None,
            (Some(qos), _) => qos,
            _ if self.in_flight.was_finished(position) => return None,
            (_, None | Some(0)) if matched.is_local => return None,
            (_, Some(qos)) => qos.min(parts.qos),
            _ if self.matches_further_key(&message) => 1,
            (_, None) => {
                self.note_dropped("unsubscribed", Some(&parts));
                return None;
            }
        };
        let offer = Offer::new(message, qos, SubscriptionOptions::default(), self.steady_now().time.ms_since(arrived));
        if sent_at_qos.is_none() && offer.has_expired() {
            self.note_dropped("expired", Some(&offer.parts()));
            return None;
        }
        Some(Offer { ids: matched.ids, shows_retain: matched.shows_retain, ..offer })
    }

    fn matches_further_key(&self, message: &Message) -> bool {
        let (Address::Exchange { also, .. }, mut matches) = (message.parts().address, false) else { return false };
        for key in also.into_iter().chain(message.blind_keys()) {
            self.subscriptions.matching(&swap_separators(key.as_bytes()), |_| matches = true);
        }
        matches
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
