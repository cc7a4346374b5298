//! A client's publishes: routing them, and confirming each in order once all its queues have answered.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;

use super::Client;
use super::events::{Accepted, Confirmation, PublishOptions, Ticket};
use crate::broker::Alarm;
use crate::broker::topics::{Audience, Outgoing};
use crate::definitions::{QueueInfo, RouteError};
use crate::model::command::{QueueError, Refusal, Reply};
use crate::model::entry::{Content, Entry, INLINE_BYTES_MAX};
use crate::model::ids::{MessageId, UniqueId};
use crate::model::key_expression::KeyContext;
use crate::model::message::{Address, Arena, Message, Parts};
use crate::model::rights::Denied;

/// What one client may have on its way to queues before it is told to stop reading.
pub(crate) const UNANSWERED_MAX: usize = 16_384;
const UNANSWERED_BYTES_MAX: usize = 8 << 20;

struct Pending {
    confirmation: Confirmation,
    wanted: bool,
    named_queue: bool,
    awaited: u32,
    bytes: usize,
}

/// Where the last publish went, which is mostly where the next one goes.
#[derive(Default)]
struct LastRoute {
    /// The routing version that it holds for, if it can be used again.
    version: Option<u64>,
    address: (u8, String, Vec<u8>),
    queues: Vec<Arc<QueueInfo>>,
    audiences: Vec<Audience>,
    body_bytes_max: usize,
}

#[derive(Default)]
pub(super) struct Publishing {
    pending: VecDeque<Pending>,
    /// The ticket of the first that is pending.
    first: u64,
    bytes: usize,
    route: LastRoute,
    /// For the messages of one flush that take the same route.
    pub arena: Arena,
    /// Whether the last publish came during an alarm.
    in_alarm: AtomicBool,
    /// Blobs to store before the publishes that refer to them may go.
    pub unstaged: Vec<(UniqueId, Bytes)>,
    pub for_subscribers: Outgoing,
}

impl Client {
    /// Routes a message by its address, and has the next [`Self::flush`] send it.
    pub fn publish(&mut self, parts: &Parts<'_>, options: PublishOptions<'_>) -> Result<Accepted, RouteError> {
        self.find_route(parts, options.blind_keys)?;
        self.note_publish();
        let publishing = &mut self.publishing;
        let route = &publishing.route;
        let ticket = Ticket(publishing.first + publishing.pending.len() as u64);
        let subscribers = route.audiences.iter().map(Audience::len).sum::<usize>() as u32;
        let matched = subscribers > 0 || !route.queues.is_empty();
        let mut pending = Pending {
            confirmation: Confirmation { ticket, stored: 0, id: None, subscribers, discarded: false, refusal: None },
            wanted: options.confirm,
            named_queue: parts.address.queue().is_some(),
            awaited: 0,
            bytes: 0,
        };
        if parts.body.len() > route.body_bytes_max {
            (pending.confirmation.subscribers, pending.confirmation.refusal) = (0, Some(Refusal::TooLarge));
            metrics::counter!("triq_publishes_refused_total", "reason" => "too_large").increment(1);
        } else if matched {
            let message = publishing.arena.message(parts);
            let vhost = &self.mailbox.identity.vhost;
            route
                .audiences
                .iter()
                .for_each(|audience| publishing.for_subscribers.add(vhost, audience, &message, parts.qos));
            pending.awaited = route.queues.iter().filter(|queue| queue.takes(parts)).count() as u32;
            if pending.awaited > 0 {
                pending.bytes = message.encoded().len();
                self.enqueue(parts, &message, ticket);
            }
        } else {
            self.unrouted += 1;
        }
        if pending.wanted || pending.awaited > 0 {
            self.publishing.bytes += pending.bytes;
            self.publishing.pending.push_back(pending);
        }
        self.published += 1;
        Ok(Accepted { ticket, matched })
    }

    /// Whether it may publish this, for a message that is to be sent later or by another way.
    pub fn check_publish(&self, parts: &Parts<'_>, blind_keys: &[&str]) -> Result<(), Denied> {
        self.mailbox.access.check_send(&self.node.definitions.read(), &self.mailbox.identity.vhost, parts, blind_keys)
    }

    /// Whether to go on reading from the connection. Events make room again.
    pub fn has_room(&self) -> bool {
        self.publishing.pending.len() < UNANSWERED_MAX
            && self.publishing.bytes < UNANSWERED_BYTES_MAX
            && self.held_back().is_none()
    }

    /// The alarm that leaves this client no room, which it does once the client has published during it.
    /// [`Self::wait`] returns when it ends.
    pub fn held_back(&self) -> Option<Alarm> {
        self.node.alarm().filter(|_| self.publishing.in_alarm.load(Ordering::Relaxed))
    }

    /// A publish counts towards [`Self::held_back`] even if it only goes into a transaction.
    pub(crate) fn note_publish(&self) {
        self.publishing.in_alarm.store(self.node.alarm().is_some(), Ordering::Relaxed);
    }

    /// How many publishes have no outcome yet, or one that has not been taken as an event.
    pub fn unconfirmed(&self) -> usize {
        self.publishing.pending.len()
    }

    fn find_route(&mut self, parts: &Parts<'_>, blind_keys: &[&str]) -> Result<(), RouteError> {
        let (kind, exchange, key, simple) = match &parts.address {
            Address::Queue(name) => (0, "", name.as_bytes(), true),
            Address::Topic(topic) => (1, "", *topic, true),
            Address::Exchange { exchange, key, also } => (2, *exchange, *key, also.is_empty()),
        };
        let simple = simple && blind_keys.is_empty();
        let version = self.node.routing_version.load(Ordering::Acquire);
        let last = &mut self.publishing.route;
        // Comparing two empty slices by `memcmp` is slow on some processors, and the exchange is mostly empty.
        let same = |a: &[u8], b: &[u8]| a.len() == b.len() && (a.is_empty() || a == b);
        let is_same_address = last.address.0 == kind
            && same(last.address.1.as_bytes(), exchange.as_bytes())
            && same(&last.address.2, key);
        if simple && last.version == Some(version) && is_same_address {
            return Ok(());
        }
        self.publishing.arena = Arena::default();
        let vhost = &self.mailbox.identity.vhost;
        let definitions = self.node.definitions.read();
        self.mailbox.access.check_send(&definitions, vhost, parts, blind_keys)?;
        definitions.check_address(vhost, &parts.address)?;
        let route = definitions.route(vhost, parts, blind_keys);
        last.body_bytes_max = definitions.settings().max_body_bytes as usize;
        drop(definitions);
        let topics = self.node.topics.read();
        last.audiences =
            route.topics.iter().map(|topic| topics.audience(vhost, topic, Some(self.mailbox.client))).collect();
        last.queues = route.queues;
        last.version = (simple && !route.depends_on_headers).then_some(version);
        last.address.0 = kind;
        exchange.clone_into(&mut last.address.1);
        key.clone_into(&mut last.address.2);
        Ok(())
    }

    fn enqueue(&mut self, parts: &Parts<'_>, message: &Message, ticket: Ticket) {
        let queues = &self.publishing.route.queues;
        let encoded = message.encoded();
        let needs_blob = encoded.len() > INLINE_BYTES_MAX && queues.iter().any(|queue| queue.spec.durable);
        let staged = needs_blob.then(|| Arc::new(self.node.new_blob(encoded)));
        self.publishing.unstaged.extend(staged.as_ref().map(|staged| (staged.reference.id, encoded.clone())));
        let context = KeyContext {
            parts,
            sender: Some(&self.mailbox.identity),
            now: &|| self.node.clock.now(),
            node: self.node.id,
        };
        for queue in queues.iter().filter(|queue| queue.takes(parts)) {
            let blob = staged.as_ref().filter(|_| queue.spec.durable);
            let content =
                blob.map_or_else(|| Content::Inline(message.clone()), |staged| Content::Blob(staged.reference));
            self.outbox.publish(queue.id, Entry::new(content, &context, &queue.rules), ticket, blob, &self.mailbox);
        }
    }
}

impl Publishing {
    pub(super) fn take_reply(&mut self, tickets: Vec<Ticket>, reply: Result<Reply, QueueError>) {
        let mut tickets = tickets.into_iter();
        if let Ok(Reply::Published(outcomes)) = &reply {
            for outcome in outcomes {
                for (place, ticket) in (0..u64::from(outcome.count)).zip(tickets.by_ref()) {
                    self.record(ticket, Some(outcome.first.map(|first| MessageId(first.0 + place))));
                }
            }
        }
        // A queue that was deleted meanwhile is as one that never matched.
        let outcome = (!matches!(reply, Err(QueueError::Gone))).then_some(Err(Refusal::Unavailable));
        if outcome.is_some() && tickets.len() > 0 {
            metrics::counter!("triq_publishes_refused_total", "reason" => "unavailable")
                .increment(tickets.len() as u64);
        }
        tickets.for_each(|ticket| self.record(ticket, outcome));
    }

    fn record(&mut self, ticket: Ticket, outcome: Option<Result<MessageId, Refusal>>) {
        let pending = &mut self.pending[(ticket.0 - self.first) as usize];
        let confirmation = &mut pending.confirmation;
        pending.awaited -= 1;
        match outcome {
            Some(Ok(id)) => (confirmation.stored, confirmation.id) = (confirmation.stored + 1, Some(id)),
            Some(Err(Refusal::NoKey)) if !pending.named_queue => confirmation.discarded = true,
            Some(Err(refusal)) if confirmation.refusal != Some(Refusal::Unavailable) => {
                confirmation.refusal = Some(refusal)
            }
            Some(Err(_)) | None => {}
        }
    }

    pub(super) fn next_confirmation(&mut self) -> Option<Confirmation> {
        while let Some(done) = self.pending.pop_front_if(|pending| pending.awaited == 0) {
            self.first += 1;
            self.bytes -= done.bytes;
            if done.wanted {
                return Some(done.confirmation);
            }
        }
        None
    }
}
