//! [`Router`]: the one place that decides where a message goes, whoever sends it.
//!
//! [`Router::plan`] makes a [`Plan`], and stores and sends nothing. A plan is then committed in one of two ways: a client
//! sends its copies straight to their queues, or they go to the queues' inboxes as part of some other commit.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

use foldhash::fast::FixedState;

use super::delayed::{self, Delayed, Delays, NewTimer};
use super::groups::MEMBERS_VHOST;
use super::mailbox::Mailbox;
use super::route_cache::{Route, RouteBudget, RouteCache, RouteKey};
use super::session_routes::SessionRoutes;
use super::subscribers::{Audience, Subscribers};
use super::topic_batch::TopicBatch;
use crate::catalog::Catalog;
use crate::catalog::definitions::{QueueInfo, RouteError};
use crate::model::affinity::Affinity;
use crate::model::command::Objection;
use crate::model::entry::{Content, Entry, History};
use crate::model::exchange_traffic::ExchangeMeter;
use crate::model::ids::QueueId;
use crate::model::key_expression::KeyContext;
use crate::model::marks::{self, Due, Marks};
use crate::model::message::{Message, Parts};
use crate::model::options::ExtendedRules;
use crate::model::shard::{Arrival, ShardId, ShardSet};
use crate::system::local::LocalNode;

/// Who sends a message.
#[derive(Clone, Copy)]
pub(crate) enum Sender<'a> {
    /// A client that publishes now.
    Client(&'a Mailbox),
    /// A client whose transaction is being committed. Its rights were checked when it added the message.
    Transaction(&'a Mailbox),
    /// The broker, for a client whose message it has accepted before: a will, or a delayed message.
    Stored(&'a Mailbox),
    /// The trigger of a queue in this virtual host.
    Trigger(&'a str),
    /// A queue in this virtual host, in which the message has died.
    DeadLetter(&'a str, &'a Arc<History>),
    /// An operator, who moves a dead letter back to this queue.
    Redrive(&'a Arc<QueueInfo>, &'a Arc<History>),
}

impl<'a> Sender<'a> {
    pub(super) fn client(self) -> Option<&'a Mailbox> {
        if let Self::Client(mailbox) | Self::Transaction(mailbox) | Self::Stored(mailbox) = self {
            Some(mailbox)
        } else {
            None
        }
    }

    /// What the broker itself passes on was accepted once, and a limit that was lowered since must not lose it.
    fn may_be_refused(self) -> bool {
        matches!(self, Self::Client(_) | Self::Transaction(_))
    }

    fn vhost(self) -> &'a str {
        match self {
            Self::Client(mailbox) | Self::Transaction(mailbox) | Self::Stored(mailbox) => &mailbox.identity.vhost,
            Self::Trigger(vhost) | Self::DeadLetter(vhost, _) => vhost,
            Self::Redrive(queue, _) => &queue.vhost,
        }
    }

    fn history(self) -> Option<&'a Arc<History>> {
        if let Self::DeadLetter(_, history) | Self::Redrive(_, history) = self { Some(history) } else { None }
    }
}

/// One message's way.
pub(crate) struct Plan<'a> {
    local: &'a LocalNode,
    catalog: &'a Catalog,
    sender: Sender<'a>,
    parts: &'a Parts<'a>,
    queues: &'a [Arc<QueueInfo>],
    extended_rules: &'a [(QueueId, Arc<ExtendedRules>)],
    audiences: &'a [Audience],
    /// The shards with sessions that collect any of the topics.
    shards: ShardSet,
    /// The groups among the queues that need no copy, each with the member that gets the message instead.
    members: Vec<(QueueId, Audience)>,
    topics: Option<&'a Arc<[Vec<u8>]>>,
    held_by: &'a [String],
    pub meter: Option<&'a Arc<ExchangeMeter>>,
    delays: &'a Delays,
    marks: Marks,
    due: Option<Due>,
    refusal: Option<Objection>,
    is_matched: bool,
    has_new_targets: bool,
}

pub(crate) struct Router {
    local: Arc<LocalNode>,
    catalog: Arc<Catalog>,
    subscribers: Arc<Subscribers>,
    session_routes: Arc<SessionRoutes>,
    delays: Delays,
    budget: Arc<RouteBudget>,
    look_ups: metrics::Counter,
}

impl Router {
    pub(crate) fn new(
        local: Arc<LocalNode>,
        catalog: Arc<Catalog>,
        subscribers: Arc<Subscribers>,
        session_routes: Arc<SessionRoutes>,
    ) -> Self {
        let look_ups = metrics::counter!("triq_route_lookups_total");
        let delays = Delays::new(local.clone());
        Self { local, catalog, subscribers, session_routes, delays, budget: Arc::default(), look_ups }
    }

    pub(crate) fn delays(&self) -> &Delays {
        &self.delays
    }

    /// `blind_keys` route like the address's own keys, but are not part of the message. Only [`Sender::Client`] can
    /// get an error.
    #[inline]
    pub(crate) fn plan<'a>(
        &'a self,
        cache: &'a mut RouteCache,
        sender: Sender<'a>,
        parts: &'a Parts<'a>,
        blind_keys: &[&str],
    ) -> Result<Plan<'a>, RouteError> {
        let mut plan = Plan {
            local: &self.local,
            catalog: &self.catalog,
            sender,
            parts,
            queues: &[],
            extended_rules: &[],
            audiences: &[],
            shards: ShardSet::default(),
            members: Vec::new(),
            topics: None,
            held_by: &[],
            meter: None,
            delays: &self.delays,
            marks: Marks::default(),
            due: None,
            refusal: None,
            is_matched: true,
            has_new_targets: false,
        };
        if let Sender::Redrive(queue, _) = sender {
            let extended_rules = vec![(queue.id, self.catalog.extended_rules(queue.id))];
            let place =
                cache.insert(None, Route { extended_rules, ..Route::default() }, 0, &self.budget, || self.local.now());
            let extended_rules = &cache.use_route(place).0.extended_rules;
            return Ok(Plan { queues: std::slice::from_ref(queue), extended_rules, ..plan });
        }
        let (stamps, key) =
            (self.catalog.route_stamps(), RouteKey::of(&parts.address).filter(|_| blind_keys.is_empty()));
        let stamp = stamps.latest();
        let place = match key.and_then(|key| cache.find(key, stamps, stamp)) {
            Some(place) => place,
            None => {
                cache.insert(key, self.look_up(sender, parts, blind_keys)?, stamp, &self.budget, || self.local.now())
            }
        };
        let route;
        (route, plan.has_new_targets) = cache.use_route(place);
        plan.meter = route.meter.as_ref();
        // Sessions come and go too often for a cached route to know of them. They keep no message of QoS 0.
        let topics = route.topics.as_ref().filter(|_| parts.qos > 0);
        let shards = topics.map(|topics| self.session_routes.find(sender.vhost(), topics)).unwrap_or_default();
        plan.is_matched = !route.queues.is_empty() || !route.audiences.is_empty() || !shards.is_empty();
        plan.is_matched |= !route.held_by.is_empty();
        if parts.body.len() > route.body_bytes_max && sender.may_be_refused() {
            return Ok(Plan { refusal: Some(Objection::TooLarge), ..plan });
        }
        // A dead letter has had its delay.
        if !parts.headers.is_empty() && sender.history().is_none() {
            match marks::due_time(parts, || self.local.now()) {
                Ok(due) => plan.due = due,
                Err(objection) if sender.may_be_refused() => return Ok(Plan { refusal: Some(objection), ..plan }),
                Err(_) => {}
            }
        }
        if parts.qos == 0 {
            let member = |queue: &Arc<QueueInfo>| {
                let rules = queue.rules.group?;
                let affinity = plan.with_key_context(|context| Affinity::of(context, rules));
                Some((queue.id, self.subscribers.member_of(queue.id, rules, affinity)?))
            };
            plan.members = route.queues.iter().filter_map(member).collect();
        }
        Ok(Plan {
            queues: &route.queues,
            extended_rules: &route.extended_rules,
            audiences: &route.audiences,
            shards,
            topics,
            held_by: &route.held_by,
            ..plan
        })
    }

    /// Whatever changes what this finds must tell the route stamps, under a subject that the route depends on.
    fn look_up(&self, sender: Sender<'_>, parts: &Parts<'_>, blind_keys: &[&str]) -> Result<Route, RouteError> {
        self.look_ups.increment(1);
        let (vhost, definitions) = (sender.vhost(), self.catalog.read());
        if let Sender::Client(mailbox) = sender {
            mailbox.access.check_send(&definitions, vhost, parts, blind_keys)?;
            definitions.check_address(vhost, &parts.address)?;
        }
        let matches = definitions.route_now(vhost, parts, blind_keys);
        let body_bytes_max = definitions.settings().max_body_bytes as usize;
        let extended_rules = matches.queues.iter().map(|queue| (queue.id, definitions.extended_rules(queue.id)));
        let extended_rules = extended_rules.filter(|(_, rules)| !Arc::ptr_eq(rules, ExtendedRules::plain()));
        let extended_rules = extended_rules.map(|(queue, rules)| (queue, rules.clone())).collect();
        let meter = definitions.meter_for(vhost, &parts.address).cloned();
        drop(definitions);
        let publisher = sender.client().map(|mailbox| mailbox.client);
        let audiences = matches.topics.iter().map(|topic| self.subscribers.audience(vhost, topic, publisher));
        let audiences: Vec<_> = audiences.filter(|audience| !audience.is_empty()).collect();
        let mut targets = FixedState::default().build_hasher();
        matches.queues.iter().for_each(|queue| queue.id.hash(&mut targets));
        audiences.iter().for_each(|audience| (&audience.local, &audience.nodes).hash(&mut targets));
        let depends_on = (!matches.depends_on_headers).then_some(matches.depends_on);
        let topics = (!matches.topics.is_empty()).then(|| matches.topics.into());
        Ok(Route {
            queues: matches.queues,
            extended_rules,
            audiences,
            topics,
            held_by: matches.held_by,
            body_bytes_max,
            meter,
            targets_hash: targets.finish(),
            depends_on,
        })
    }
}

impl<'a> Plan<'a> {
    /// A plan that refuses its message has no queues and no subscribers.
    pub(crate) fn refusal(&self) -> Option<Objection> {
        self.refusal
    }

    /// As [`Self::refusal`], for the caller that acts on it. The refusal is counted.
    pub(crate) fn refuse(&self) -> Option<Objection> {
        self.refusal.inspect(|objection| {
            let reason = if *objection == Objection::TooLarge { "too_large" } else { "bad_delay" };
            metrics::counter!("triq_publishes_refused_total", "reason" => reason).increment(1);
        })
    }

    pub(super) fn parts(&self) -> &'a Parts<'a> {
        self.parts
    }

    pub(crate) fn marks(&self) -> Marks {
        self.marks
    }

    pub(crate) fn with_marks(self, marks: Marks) -> Self {
        Self { marks, ..self }
    }

    /// Why one of [`Self::queues`] will refuse its copy, whatever it holds.
    pub(crate) fn objection(&self, queue: &QueueInfo, entry: &Entry) -> Option<Objection> {
        entry.objection(&queue.rules, self.extended_rules(queue.id).unwrap_or(ExtendedRules::plain()))
    }

    fn extended_rules(&self, queue: QueueId) -> Option<&'a ExtendedRules> {
        let place = self.extended_rules.binary_search_by_key(&queue, |(id, _)| *id).ok()?;
        Some(&self.extended_rules[place].1)
    }

    /// Whether any queue or subscriber matched the address, even if none of them gets this message.
    pub(crate) fn is_matched(&self) -> bool {
        self.is_matched
    }

    /// Whether the sender's message before this one went to other queues or subscribers.
    pub(crate) fn has_new_targets(&self) -> bool {
        self.has_new_targets
    }

    /// How many subscribers get the message. Those of another node count as one.
    pub(crate) fn subscribers(&self) -> u32 {
        (self.audiences.iter().map(Audience::len).sum::<usize>() + self.members.len()) as u32
    }

    /// The queues that get a copy.
    pub(crate) fn queues(&self) -> impl Iterator<Item = &'a Arc<QueueInfo>> {
        // Both are in the order of the queues' ids.
        let is_passed_by = |queue: &QueueInfo| self.members.binary_search_by_key(&queue.id, |(id, _)| *id).is_ok();
        self.queues.iter().filter(move |queue| !self.closes_cycle(queue) && !is_passed_by(queue))
    }

    pub(super) fn origin(&self) -> (Sender<'a>, &'a Catalog) {
        (self.sender, self.catalog)
    }

    pub(crate) fn vhost(&self) -> &'a str {
        self.sender.vhost()
    }

    /// The shards of sessions that get a copy.
    pub(crate) fn shards(&self) -> ShardSet {
        self.shards
    }

    /// The copy for each of [`Self::shards`].
    pub(crate) fn arrivals(&self, content: Content) -> impl Iterator<Item = (ShardId, Arrival)> {
        let arrival = self.topics.map(|topics| Arrival { topics: topics.clone(), content });
        self.shards.filter_map(move |shard| Some((shard, arrival.clone()?)))
    }

    /// How many delayed exchanges hold the message back.
    pub(crate) fn delays(&self) -> usize {
        self.held_by.len()
    }

    /// The record for each of [`Self::delays`]. Notify [`Self::timer_set`] once they are committed.
    pub(crate) fn timers(&self, message: &Message) -> impl Iterator<Item = NewTimer> {
        self.held_by.iter().map(move |exchange| {
            let (message, delay_ms) = delayed::held_by(exchange, message, &self.parts.address);
            let username = self.sender.client().and_then(|mailbox| mailbox.identity.username.clone());
            let (vhost, history) = (self.vhost().into(), self.sender.history().cloned());
            self.delays.timer(Delayed { vhost, username, message, since: None, history }, delay_ms)
        })
    }

    pub(crate) fn timer_set(&self) -> Arc<tokio::sync::Notify> {
        self.delays.timer_set.clone()
    }

    /// Whether some queue goes without a dead letter, because that would go round for ever.
    pub(crate) fn breaks_cycle(&self) -> bool {
        self.queues.iter().any(|queue| self.closes_cycle(queue))
    }

    fn closes_cycle(&self, queue: &QueueInfo) -> bool {
        matches!(self.sender, Sender::DeadLetter(_, history) if history.would_cycle(&queue.name))
    }

    /// The copy for one of [`Self::queues`], with all that the queue's rules need to know about the message.
    pub(crate) fn entry(&self, queue: &QueueInfo, content: Content) -> Entry {
        let mut entry = self.with_key_context(|context| Entry::new(content, context, &queue.rules));
        entry.priority = queue.spec.priority_for(self.parts.priority);
        entry.history = self.sender.history().cloned();
        if let Some(rules) = self.extended_rules(queue.id) {
            self.with_key_context(|context| {
                entry.add_key(context, rules);
                // A dead letter that comes round again is no repeat by its sender.
                if entry.history.is_none() {
                    let marks = self.parts.amqp_message_id().map_or(self.marks, |id| self.marks.with_message_id(id));
                    entry.add_dedup_id(context, rules, marks);
                }
            });
            // Only its retention takes a message from a stream.
            entry.ttl_ms.take_if(|_| rules.is_stream);
        }
        if self.marks.is_signed || queue.spec.has_sender_headers() {
            entry.extras_mut().is_signed = true;
        }
        // The broker's own queues stand for subscribers, who get a message at once.
        if (self.due.is_some() || self.marks.wanted_id.is_some()) && !queue.spec.internal {
            let extras = entry.extras_mut();
            (extras.due, extras.wanted_id) = (self.due, self.marks.wanted_id);
        }
        entry
    }

    fn with_key_context<T>(&self, read: impl FnOnce(&KeyContext<'_>) -> T) -> T {
        let sender = self.sender.client().map(|mailbox| &mailbox.identity);
        read(&KeyContext { parts: self.parts, sender, now: &|| self.local.now(), node: self.local.id() })
    }

    /// Adds the message for each of its subscribers.
    pub(crate) fn gather(&self, batch: &mut TopicBatch, message: &Message) {
        self.audiences.iter().for_each(|audience| batch.add(self.sender.vhost(), audience, message, self.parts.qos));
        self.members.iter().for_each(|(_, member)| batch.add(MEMBERS_VHOST, member, message, 0));
    }
}
