//! A client's publishes: sending each planned copy straight to its queue, and confirming each in order once all its queues have answered.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;

use super::Client;
use super::delay_outbox::DelayOutbox;
use super::events::{Accepted, Confirmation, PublishOptions};
use super::shard_outbox::ShardOutbox;
use crate::catalog::definitions::{QueueInfo, RouteError};
use crate::model::command::{Objection, QueueError, Reply};
use crate::model::entry::{Content, INLINE_BYTES_MAX};
use crate::model::exchange_traffic::ExchangeTally;
use crate::model::ids::{MessageId, UniqueId};
use crate::model::marks::Marks;
use crate::model::message::{Arena, Message, Parts};
use crate::model::rights::Denied;
use crate::routing::mailbox::{Mail, Mailbox, Ticket};
use crate::routing::route_cache::RouteCache;
use crate::routing::router::Sender;
use crate::routing::topic_batch::TopicBatch;
use crate::runtime::alarms::Alarm;
use crate::store::staging::StagedBlob;
use crate::system::local::LocalNode;

/// What one client may have on its way to queues before it is told to stop reading.
pub(crate) const UNANSWERED_MAX: usize = 16_384;
const UNANSWERED_BYTES_MAX: usize = 8 << 20;
/// About as many publishes as can be read and admitted during one commit.
const BATCH_PUBLISHES: u64 = 512;
/// What each further copy of a message takes in memory on its way into a queue, besides the message itself.
const COPY_BYTES: usize = 256;

struct Pending {
    confirmation: Confirmation,
    wanted: bool,
    named_queue: bool,
    awaited: u32,
    bytes: usize,
}

impl Pending {
    fn add_copy(&mut self, message_bytes: usize, is_blob: bool) {
        // Each queue and shard writes the message into a commit of its own, unless the message is a blob.
        let further_copy = COPY_BYTES + if is_blob { 0 } else { message_bytes };
        self.bytes += if self.awaited == 0 { message_bytes } else { further_copy };
        self.awaited += 1;
    }
}

#[derive(Default)]
pub(super) struct Publishing {
    pending: VecDeque<Pending>,
    /// The ticket of the first that is pending.
    first: u64,
    bytes: usize,
    /// Boxed, as is `for_subscribers`, so that a connection that only receives has neither.
    route: Option<Box<RouteCache>>,
    pub by_exchange: ExchangeTally,
    /// For the messages of one flush that go to the same queues and subscribers.
    pub arena: Arena,
    /// Whether the last publish came during an alarm.
    in_alarm: AtomicBool,
    /// Blobs to store before the publishes that refer to them may go.
    pub unstaged: Vec<(UniqueId, Bytes)>,
    pub for_subscribers: Option<Box<TopicBatch>>,
    pub for_shards: Option<Box<ShardOutbox>>,
    pub for_later: Option<Box<DelayOutbox>>,
}

impl Client {
    /// Routes a message by its address, and has the next [`Self::flush`] send it.
    pub fn publish(&mut self, parts: &Parts<'_>, options: PublishOptions<'_>) -> Result<Accepted, RouteError> {
        self.publish_marked(parts, options, Marks::default())
    }

    /// As [`Self::publish`], with what the protocol knows of the message besides its parts.
    pub fn publish_marked(
        &mut self,
        parts: &Parts<'_>,
        options: PublishOptions<'_>,
        marks: Marks,
    ) -> Result<Accepted, RouteError> {
        // A route that is kept stands for the permission too, but an authoriser's answer runs out.
        if self.mailbox.access.has_authorizer() {
            self.check_publish(parts, options.blind_keys)?;
        }
        let Self { services, mailbox, publishing, outbox, .. } = self;
        let route = publishing.route.get_or_insert_default();
        let plan = match services.router.plan(route, Sender::Client(mailbox), parts, options.blind_keys) {
            Ok(plan) => plan.with_marks(marks),
            Err(error) => return Err(self.trace_route_error(parts, error)),
        };
        services.tracer.keep(services.tracer.consider_plan(&plan));
        let ticket = Ticket(publishing.first + publishing.pending.len() as u64);
        let (subscribers, refusal, matched) = (plan.subscribers(), plan.refuse(), plan.is_matched());
        publishing.by_exchange.count(plan.meter, !matched && refusal.is_none());
        let mut pending = Pending {
            confirmation: Confirmation { ticket, stored: 0, id: None, subscribers, discarded: false, refusal },
            wanted: options.confirm,
            named_queue: parts.address.queue().is_some(),
            awaited: 0,
            bytes: 0,
        };
        if plan.has_new_targets() {
            publishing.arena = Arena::default();
        }
        if matched && refusal.is_none() {
            let message = publishing.arena.message_with(parts, options.blind_keys);
            if subscribers > 0 {
                plan.gather(publishing.for_subscribers.get_or_insert_default(), &message);
            }
            let mut outgoing = |message: Message, is_signed: bool| {
                // A queue that is not durable keeps even a large message in memory.
                let stores_it =
                    |queue: &Arc<QueueInfo>| queue.spec.durable && queue.spec.has_sender_headers() == is_signed;
                let needs_blob = message.size() > INLINE_BYTES_MAX
                    && (!is_signed && !plan.shards().is_empty() || plan.queues().any(stores_it));
                let staged = needs_blob.then(|| Arc::new(services.blobs.reserve(message.encoded())));
                publishing.unstaged.extend(staged.as_ref().map(|it| (it.reference.id, message.encoded().clone())));
                (message, staged)
            };
            let signed = plan.has_signing_queue().then(|| plan.signed(&message)).flatten().map(|it| outgoing(it, true));
            let plain = outgoing(message, false);
            let content = |message: &Message, blob: Option<&Arc<StagedBlob>>| {
                blob.map_or_else(|| Content::Inline(message.clone()), |it| Content::Blob(it.reference))
            };
            for queue in plan.queues() {
                let (message, staged) = signed.as_ref().filter(|_| queue.spec.has_sender_headers()).unwrap_or(&plain);
                let blob = staged.as_ref().filter(|_| queue.spec.durable);
                outbox.publish(queue.id, plan.entry(queue, content(message, blob)), ticket, blob, mailbox);
                pending.add_copy(message.size(), blob.is_some());
            }
            for timer in plan.timers(&plain.0) {
                pending.add_copy(timer.value.len(), false);
                publishing.for_later.get_or_insert_default().push(ticket, timer);
            }
            if !plan.shards().is_empty() {
                let (message, staged) = &plain;
                for (shard, arrival) in plan.arrivals(content(message, staged.as_ref())) {
                    publishing.for_shards.get_or_insert_default().publish(shard, arrival, ticket, staged.as_ref());
                    pending.add_copy(message.size(), staged.is_some());
                }
            }
        }
        if pending.wanted || pending.awaited > 0 {
            publishing.bytes += pending.bytes;
            publishing.pending.push_back(pending);
        }
        self.note_publish();
        self.published += 1;
        self.unrouted += u64::from(!matched && refusal.is_none());
        Ok(Accepted { ticket, matched })
    }

    /// Whether it may publish this, for a message that is to be sent later or by another way.
    pub fn check_publish(&self, parts: &Parts<'_>, blind_keys: &[&str]) -> Result<(), Denied> {
        let Mailbox { access, identity, .. } = &*self.mailbox;
        let checked = access.check_send(&self.services.catalog.read(), &identity.vhost, parts, blind_keys);
        checked.map_err(|denied| self.trace_route_error(parts, denied))
    }

    /// Whether to go on reading from the connection. Events make room again.
    pub fn has_room(&self) -> bool {
        self.publishing.pending.len() < UNANSWERED_MAX
            && self.unanswered_bytes() < UNANSWERED_BYTES_MAX
            && self.held_back().is_none()
    }

    /// Whether so many publishes wait for a flush that their queues should start on them: see [`Self::flush_early`].
    pub fn has_full_batch(&self) -> bool {
        self.published >= BATCH_PUBLISHES && !self.outbox.is_empty()
    }

    /// Flushes in the middle of a read, and lets the queues run. Their commits then overlap the rest of the read.
    pub async fn flush_early(&mut self) {
        self.flush().await;
        // A task that this one wakes runs on the same thread, and no other thread can take it.
        tokio::task::yield_now().await;
    }

    /// The alarm that leaves this client no room, which it does once the client has published during it.
    /// [`Self::wait`] returns when it ends.
    pub fn held_back(&self) -> Option<Alarm> {
        self.services.alarms.raised().filter(|_| self.publishing.in_alarm.load(Ordering::Relaxed))
    }

    /// A publish counts towards [`Self::held_back`] even if it only goes into a transaction.
    pub(crate) fn note_publish(&self) {
        self.publishing.in_alarm.store(self.services.alarms.raised().is_some(), Ordering::Relaxed);
    }

    /// For a caller that must publish more than there is room for, and cannot take events meanwhile. If the copies on
    /// their way are over the limit, it flushes and waits until half are answered. The confirmations stay to be taken.
    pub async fn pace_publishes(&mut self) {
        if self.unanswered_bytes() < UNANSWERED_BYTES_MAX {
            return;
        }
        self.flush().await;
        loop {
            self.take_publish_replies();
            self.publishing.discharge_answered();
            if self.publishing.bytes < UNANSWERED_BYTES_MAX / 2 {
                // The wake-ups that were used here were also for other mail.
                return self.mailbox.wake();
            }
            self.mailbox.woken().await;
        }
    }

    fn unanswered_bytes(&self) -> usize {
        self.publishing.bytes + self.publishing.for_subscribers.as_ref().map_or(0, |it| it.copy_bytes())
    }

    /// How many publishes have no outcome yet, or one that has not been taken as an event.
    pub fn unconfirmed(&self) -> usize {
        self.publishing.pending.len()
    }
}

impl Publishing {
    pub(super) fn take_reply(&mut self, reply: Mail, local: &LocalNode) {
        match reply {
            Mail::Published(tickets, reply) => self.take_queues_reply(tickets, reply),
            Mail::Collected(tickets, None) => self.take_queues_reply(tickets, Err(QueueError::Unavailable)),
            Mail::Collected(tickets, Some(counts)) => {
                // A session's messages have no ids that a client could use, so this tells only the time.
                let id = MessageId::MIN.following(local.now());
                for (ticket, count) in tickets.into_iter().zip(counts) {
                    let Pending { confirmation, awaited, .. } = &mut self.pending[(ticket.0 - self.first) as usize];
                    *awaited -= 1;
                    confirmation.stored += count;
                    confirmation.id = confirmation.id.or((count > 0).then_some(id));
                }
            }
            _ => {}
        }
    }

    fn take_queues_reply(&mut self, tickets: Vec<Ticket>, reply: Result<Reply, QueueError>) {
        let mut tickets = tickets.into_iter();
        if let Ok(Reply::Published(outcomes)) = &reply {
            for outcome in outcomes {
                for (place, ticket) in (0..u64::from(outcome.count)).zip(tickets.by_ref()) {
                    self.record(ticket, Some(outcome.first.map(|first| MessageId(first.0 + place))));
                }
            }
        }
        // A queue that was deleted meanwhile is as one that never matched.
        let outcome = (!matches!(reply, Err(QueueError::Gone))).then_some(Err(Objection::Unavailable));
        if outcome.is_some() && tickets.len() > 0 {
            metrics::counter!("triq_publishes_refused_total", "reason" => "unavailable")
                .increment(tickets.len() as u64);
        }
        tickets.for_each(|ticket| self.record(ticket, outcome));
    }

    fn record(&mut self, ticket: Ticket, outcome: Option<Result<MessageId, Objection>>) {
        let pending = &mut self.pending[(ticket.0 - self.first) as usize];
        let confirmation = &mut pending.confirmation;
        pending.awaited -= 1;
        match outcome {
            Some(Ok(id)) => (confirmation.stored, confirmation.id) = (confirmation.stored + 1, Some(id)),
            Some(Err(Objection::NoKey)) if !pending.named_queue => confirmation.discarded = true,
            Some(Err(refusal)) if confirmation.refusal != Some(Objection::Unavailable) => {
                confirmation.refusal = Some(refusal)
            }
            Some(Err(_)) | None => {}
        }
    }

    /// Stops charging for the publishes whose queues have all answered.
    fn discharge_answered(&mut self) {
        let (mut unseen, mut newest_first) = (self.bytes, self.pending.iter_mut().rev());
        while unseen > 0
            && let Some(pending) = newest_first.next()
        {
            unseen -= pending.bytes;
            if pending.awaited == 0 {
                self.bytes -= std::mem::take(&mut pending.bytes);
            }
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
