//! What each action needs.

use foldhash::HashSet;

use super::rights::Rights;
use super::standing::Standing;
use super::{Access, Principal};
use crate::catalog::Catalog;
use crate::catalog::definitions::{Binding, Definitions, Exchange, ExchangeKind, Matching, QueueInfo, Target};
use crate::model::client_events;
use crate::model::ids::QueueId;
use crate::model::message::{Address, Parts, Protocol, TOPIC_AS_QUEUE_PREFIX, TOPIC_EXCHANGE};
use crate::model::rights::{Denied, Right, Role};
use crate::model::rules::DeadLetterTarget;
use crate::model::spec::QueueSpec;
use crate::model::throttle::Throttle;
use crate::model::topic::{self, Pattern};
use crate::system::clock::Clock;

/// An exclusive queue with a name that starts so is one connection's address for replies. Nobody could guess the rest
/// of the name, so whoever has been told it may answer. A viewer can list it, and so gains nothing by knowing it.
pub const REPLY_QUEUE_PREFIX: &str = "amq.rabbitmq.reply-to.";

/// How much of a name a log line shows.
const LOGGED_BYTES_MAX: usize = 255;

fn is_for_replies(name: &str, spec: &QueueSpec) -> bool {
    spec.exclusive_to.is_some() && name.starts_with(REPLY_QUEUE_PREFIX)
}

impl Access {
    /// Every check ends here.
    pub(super) fn require(
        &self,
        denied: Denied,
        vhost: &str,
        name: &[u8],
        allows: impl FnOnce(&Standing<'_>) -> bool,
    ) -> Result<(), Denied> {
        if self.has(vhost, allows) { Ok(()) } else { Err(self.refuse(denied, vhost, name)) }
    }

    fn has(&self, vhost: &str, allows: impl FnOnce(&Standing<'_>) -> bool) -> bool {
        self.is_unlimited()
            || matches!(self, Self::User(principal) if principal.standing(vhost).as_ref().is_some_and(allows))
    }

    pub(crate) fn refuse(&self, denied: Denied, vhost: &str, name: &[u8]) -> Denied {
        static LOG: Throttle = Throttle::new();
        if self.is_undecided() {
            return denied;
        }
        metrics::counter!("triq_permission_denials_total").increment(1);
        if let Some(held_back) = LOG.allow(Clock::System.now()) {
            let user = self.user().map_or("", |user| &user.name);
            let name = String::from_utf8_lossy(&name[..name.len().min(LOGGED_BYTES_MAX)]);
            tracing::warn!(user, vhost, name = &*name, held_back, "access_denied: {denied}");
        }
        denied
    }

    pub(crate) fn check_role(&self, role: Role) -> Result<(), Denied> {
        if self.role() >= Some(role) { Ok(()) } else { Err(self.refuse(Denied::Role(role), "", b"")) }
    }

    pub(crate) fn check_queue_name(&self, right: Right, vhost: &str, name: &[u8]) -> Result<(), Denied> {
        self.require(Denied::Queue(right), vhost, name, |rights| rights.on_queue(right, name))
    }

    /// Only the core learns the id of an internal queue, and it has checked what that queue stands for.
    pub(crate) fn check_queue(&self, right: Right, catalog: &Catalog, queue: QueueId) -> Result<(), Denied> {
        if self.is_unlimited() {
            return Ok(());
        }
        let queue = catalog.queue(queue);
        match queue {
            Some(queue) if queue.spec.internal || self.awaits_replies_in(&queue) => Ok(()),
            // A queue that has become a stream goes on as its first group, for those who could use it before.
            Some(queue)
                if queue.spec.is_first_group()
                    && self.has(&queue.vhost, |it| it.on_queue(right, queue.familiar_name().as_bytes())) =>
            {
                Ok(())
            }
            Some(queue) => self.check_queue_name(right, &queue.vhost, queue.name.as_bytes()),
            // It is gone, which is what the caller is about to hear.
            None => Ok(()),
        }
    }

    /// Whether the queue is the address for replies of a connection that signed in as this very principal.
    fn awaits_replies_in(&self, queue: &QueueInfo) -> bool {
        let owner = queue.spec.exclusive_to.filter(|_| is_for_replies(&queue.name, &queue.spec));
        matches!((self, owner), (Self::User(principal), Some(owner)) if principal.clients.lock().contains(&owner))
    }

    /// Whether the holder may know that something has this name, and its counts.
    pub(crate) fn may_see(&self, vhost: &str, name: &[u8]) -> bool {
        let any = |rights: &Standing<'_>| {
            [Right::Read, Right::Write, Right::Configure].iter().any(|it| rights.on_queue(*it, name))
        };
        self.role() >= Some(Role::Viewer) || self.has(vhost, any) || self.has_peek(vhost, name)
    }

    /// Whether the holder may see a message that is in any of these queues, or on this topic. It counts no refusal.
    pub(crate) fn may_read_message<'a>(
        &self,
        vhost: &str,
        mut queues: impl Iterator<Item = &'a QueueInfo>,
        topic: Option<&[u8]>,
    ) -> bool {
        self.has(vhost, |rights| {
            let may_read = |name: &str| rights.on_queue(Right::Read, name.as_bytes());
            queues.any(|it| may_read(&it.name) || may_read(it.familiar_name()) || self.has_peek_into(it))
                || topic.is_some_and(|it| self.has_peek_at(vhost, &Address::Topic(it)))
                || topic
                    .is_some_and(|it| rights.on_topics(Right::Read, &Pattern::exactly(it)) && self.is_sent(vhost, it))
        })
    }

    /// Whether the holder may list all that is defined in the virtual host, but for the addresses for replies.
    pub(crate) fn may_survey(&self, vhost: &str) -> bool {
        self.role() >= Some(Role::Viewer) || self.has_management_tag() && self.has(vhost, |_| true)
    }

    pub(crate) fn check_sight(&self, catalog: &Catalog, queue: QueueId) -> Result<(), Denied> {
        let hidden = (self.role() < Some(Role::Viewer)).then(|| catalog.queue(queue));
        match hidden.flatten() {
            Some(hidden) if !self.may_see(&hidden.vhost, hidden.name.as_bytes()) && !self.may_survey(&hidden.vhost) => {
                self.check_queue(Right::Read, catalog, queue)
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn check_string(&self, right: Right, vhost: &str, name: &[u8]) -> Result<(), Denied> {
        self.require(Denied::String(right), vhost, name, |rights| rights.on_name(right, name))
    }

    pub(crate) fn check_exchange(&self, right: Right, vhost: &str, name: &str) -> Result<(), Denied> {
        self.require(Denied::Exchange(right), vhost, name.as_bytes(), |it| it.on_exchange(right, name.as_bytes()))
    }

    /// `None` is every key.
    pub(crate) fn check_routing_key(
        &self,
        definitions: &Definitions,
        right: Right,
        (vhost, exchange): (&str, &str),
        key: Option<&[u8]>,
    ) -> Result<(), Denied> {
        let is_topic = definitions.exchange(vhost, exchange).is_none_or(|it| it.kind == ExchangeKind::Topic);
        let allows = |rights: &Standing<'_>| rights.on_routing_key(right, exchange, is_topic, key);
        self.require(Denied::Topic(right), vhost, key.unwrap_or(b"#"), allows)
    }

    /// For what cannot tell client events from the other topics that match, and so needs the right on them too.
    pub(crate) fn check_topics(&self, right: Right, vhost: &str, pattern: &Pattern) -> Result<(), Denied> {
        self.check_pattern(right, vhost, pattern, pattern.may_match_events())
    }

    /// For a client's own subscription. One such as `$SYS/#` is granted without the events, by [`Self::is_sent`].
    pub(crate) fn check_subscription(&self, vhost: &str, pattern: &Pattern) -> Result<(), Denied> {
        self.check_pattern(Right::Read, vhost, pattern, pattern.matches_only_events())
    }

    /// Whether a subscriber gets a message on a topic that its subscription matches.
    pub(crate) fn is_sent(&self, vhost: &str, topic: &[u8]) -> bool {
        let is_named = |principal: &Principal| {
            let own = |rights: &Rights| rights.on_events(Right::Read, &Pattern::exactly(topic));
            principal.rights(vhost).is_some_and(own) || principal.asking.has_noted_event(topic)
        };
        !client_events::is_event(topic) || self.is_unlimited() || matches!(self, Self::User(it) if is_named(it))
    }

    fn check_pattern(&self, right: Right, vhost: &str, pattern: &Pattern, has_events: bool) -> Result<(), Denied> {
        let allows =
            |it: &Standing<'_>| if has_events { it.on_events(right, pattern) } else { it.on_topics(right, pattern) };
        match self.has(vhost, allows) {
            true => Ok(()),
            false => Err(self.refuse(Denied::Topic(right), vhost, &topic::swap_separators(&pattern.binding_key()))),
        }
    }

    pub(crate) fn check_topic(&self, right: Right, vhost: &str, topic: &[u8]) -> Result<(), Denied> {
        if self.is_unlimited() { Ok(()) } else { self.check_topics(right, vhost, &Pattern::exactly(topic)) }
    }

    /// A filter that is not valid is refused for that by whoever uses it.
    pub(crate) fn check_filter(&self, vhost: &str, filter: &str) -> Result<(), Denied> {
        let pattern = if self.is_unlimited() { None } else { Pattern::from_filter(filter).ok() };
        pattern.map_or(Ok(()), |pattern| self.check_topics(Right::Read, vhost, &pattern))
    }

    /// As [`Self::check_subscription`].
    pub(crate) fn check_own_filter(&self, vhost: &str, filter: &str) -> Result<(), Denied> {
        let pattern = if self.is_unlimited() { None } else { Pattern::from_filter(filter).ok() };
        pattern.map_or(Ok(()), |pattern| self.check_subscription(vhost, &pattern))
    }

    pub(super) fn narrows_topics(&self, vhost: &str) -> bool {
        !self.has(vhost, |rights| !rights.narrows_topics())
    }

    /// The queues behind an exchange or a topic take what their bindings say, since those were checked when they were
    /// made. A topic is checked however it is reached, or one device could speak for another through an exchange.
    pub(crate) fn check_send(
        &self,
        definitions: &Definitions,
        vhost: &str,
        parts: &Parts<'_>,
        blind_keys: &[&str],
    ) -> Result<(), Denied> {
        if self.is_unlimited() {
            return Ok(());
        }
        let (exchange, key) = parts.address.exchange_and_key();
        let also = if let Address::Exchange { also, .. } = &parts.address { also.as_slice() } else { &[] };
        let mut keys = [&*key].into_iter().chain(also.iter().chain(blind_keys).map(|key| key.as_bytes()));
        // Wherever it is sent, a binding or its death may take a message to the topic that its key spells.
        let mut events = keys.clone().filter_map(client_events::topic_behind);
        events.try_for_each(|topic| self.check_topic(Right::Write, vhost, &topic))?;
        match exchange {
            "" => keys.try_for_each(|name| self.check_send_by_name(definitions, vhost, name)),
            TOPIC_EXCHANGE => {
                keys.try_for_each(|key| self.check_topic(Right::Write, vhost, &topic::swap_separators(key)))
            }
            _ => {
                self.check_exchange(Right::Write, vhost, exchange)?;
                keys.try_for_each(|key| {
                    self.check_routing_key(definitions, Right::Write, (vhost, exchange), Some(key))
                })?;
                let route = self.narrows_topics(vhost).then(|| definitions.route(vhost, parts, blind_keys));
                route
                    .iter()
                    .flat_map(|route| &route.topics)
                    .try_for_each(|it| self.check_topic(Right::Write, vhost, it))
            }
        }
    }

    fn check_send_by_name(&self, definitions: &Definitions, vhost: &str, name: &[u8]) -> Result<(), Denied> {
        let text = str::from_utf8(name).unwrap_or_default();
        let queue = definitions.queue(vhost, text).filter(|queue| !queue.spec.internal);
        match (queue, name.strip_prefix(TOPIC_AS_QUEUE_PREFIX.as_bytes())) {
            (None, Some(topic)) => self.check_topic(Right::Write, vhost, topic),
            // An answer that comes after its requester has gone is no fault of the responder's.
            _ if text.starts_with(REPLY_QUEUE_PREFIX)
                && queue.is_none_or(|queue| is_for_replies(text, &queue.spec))
                && self.role() == Some(Role::Client) =>
            {
                self.require(Denied::Vhost, vhost, name, |_| true)
            }
            _ => self.check_queue_name(Right::Write, vhost, name),
        }
    }

    /// For having the broker pass messages on to an exchange later. Without a key, they keep theirs, which may be any.
    fn check_onward(
        &self,
        definitions: &Definitions,
        vhost: &str,
        exchange: &str,
        key: Option<&str>,
    ) -> Result<(), Denied> {
        match (exchange, key) {
            (_, Some(key)) => {
                let address = Address::Exchange { exchange, key: key.as_bytes(), also: Vec::new() };
                self.check_send(definitions, vhost, &Parts::new(Protocol::Http, address, "", b""), &[])?;
                // Headers, which are not known yet, may decide the way to a topic.
                match !exchange.is_empty()
                    && self.narrows_topics(vhost)
                    && leads_to_topics(definitions, vhost, exchange)
                {
                    true => self.check_topic(Right::Write, vhost, &topic::swap_separators(key.as_bytes())),
                    false => Ok(()),
                }
            }
            ("" | TOPIC_EXCHANGE, None) => self.check_any_key(definitions, vhost, exchange),
            (_, None) => {
                self.check_exchange(Right::Write, vhost, exchange)?;
                self.check_routing_key(definitions, Right::Write, (vhost, exchange), None)?;
                self.check_any_key(definitions, vhost, exchange)
            }
        }
    }

    /// For the queues and topics that could be reached through an exchange just by choosing a key.
    fn check_any_key(&self, definitions: &Definitions, vhost: &str, exchange: &str) -> Result<(), Denied> {
        if exchange.is_empty() {
            self.require(Denied::Queue(Right::Write), vhost, b".*", |rights| rights.on_every_name(Right::Write))?;
        }
        let names_topics = || exchange.is_empty() || leads_to_topics(definitions, vhost, exchange);
        match exchange == TOPIC_EXCHANGE || self.narrows_topics(vhost) && names_topics() {
            true => self.check_topics(Right::Write, vhost, &Pattern::everything()),
            false => Ok(()),
        }
    }

    /// Gets the authoriser's answers for declaring a queue, which cannot wait once it is under way.
    pub(crate) async fn prepare_to_declare(&self, catalog: &Catalog, (vhost, name): (&str, &str), spec: &QueueSpec) {
        self.prepare(|| {
            let definitions = catalog.read();
            match definitions.queue(vhost, name) {
                Some(_) if self.may_see(vhost, name.as_bytes()) => Ok(()),
                _ => self.check_spec(&definitions, (vhost, name), None, spec),
            }
        })
        .await;
    }

    /// For making a queue, or changing one from `old`. What stays as it was needs no rights of its own.
    pub(crate) fn check_spec(
        &self,
        definitions: &Definitions,
        (vhost, name): (&str, &str),
        old: Option<&QueueSpec>,
        new: &QueueSpec,
    ) -> Result<(), Denied> {
        match old {
            _ if self.is_unlimited() => return Ok(()),
            None if is_for_replies(name, new) => self.require(Denied::Vhost, vhost, name.as_bytes(), |_| true)?,
            _ if new.is_first_group()
                && self.has(vhost, |it| it.on_queue(Right::Configure, new.familiar_name(name).as_bytes())) => {}
            _ => self.check_queue_name(Right::Configure, vhost, name.as_bytes())?,
        }
        if let Some(stream) = new.group_of().filter(|_| old.is_none()) {
            self.check_queue_name(Right::Read, vhost, stream.as_bytes())?;
        }
        let (blank, name) = (QueueSpec::default(), name.as_bytes());
        let old = old.unwrap_or(&blank);
        if let Some(filter) = new.topic_filter.as_ref().filter(|_| new.topic_filter != old.topic_filter) {
            self.check_queue_name(Right::Write, vhost, name)?;
            self.check_filter(vhost, filter)?;
        }
        let key = &new.dead_letter_routing_key;
        if (&new.dead_letter_exchange, key) != (&old.dead_letter_exchange, &old.dead_letter_routing_key) {
            match &new.dead_letter_exchange {
                Some(exchange) => {
                    self.check_queue_name(Right::Read, vhost, name)?;
                    self.check_onward(definitions, vhost, exchange, key.as_deref())?;
                }
                // A key on its own steers the dead letters of whatever exchange a policy names, now or later.
                None if key.is_some() => self.check_role(Role::Administrator)?,
                None => {}
            }
        }
        let mut messages = new.trigger.iter().filter(|_| new.trigger != old.trigger).flat_map(|it| &it.messages);
        messages.try_for_each(|message| self.check_send(definitions, vhost, &message.parts(), &[]))
    }

    pub(crate) fn check_new_exchange(&self, definitions: &Definitions, exchange: &Exchange) -> Result<(), Denied> {
        self.check_exchange(Right::Configure, &exchange.vhost, &exchange.name)?;
        exchange.alternate.iter().try_for_each(|alternate| {
            self.check_exchange(Right::Read, &exchange.vhost, &exchange.name)?;
            self.check_onward(definitions, &exchange.vhost, alternate, None)
        })
    }

    /// For making it, or removing it.
    pub(crate) fn check_binding(&self, definitions: &Definitions, binding: &Binding) -> Result<(), Denied> {
        let (vhost, key) = (&binding.vhost, binding.key.as_bytes());
        match &binding.target {
            _ if self.is_unlimited() => return Ok(()),
            Target::Queue(name) => {
                self.check_queue_name(Right::Write, vhost, name.as_bytes())?;
                // A binding lets in keys of its maker's choice, which dead letters may keep. Topics are checked anyway.
                let target = definitions.queue(vhost, name).and_then(|queue| queue.rules.dead_letter.as_ref());
                if let Some(DeadLetterTarget::Exchange { exchange, key: None }) = target
                    && (binding.source != TOPIC_EXCHANGE || exchange.is_empty())
                {
                    self.check_any_key(definitions, vhost, exchange)?;
                }
            }
            Target::Exchange(name) => self.check_onward(definitions, vhost, name, None)?,
        }
        match (binding.source.as_str(), binding.matching) {
            (TOPIC_EXCHANGE, Matching::Filter) => self.check_filter(vhost, &binding.key),
            (TOPIC_EXCHANGE, Matching::Key(_)) => {
                self.check_topics(Right::Read, vhost, &Pattern::from_binding_key(key))
            }
            (source, _) => {
                self.check_exchange(Right::Read, vhost, source)?;
                self.check_routing_key(definitions, Right::Read, (vhost, source), Some(key))
            }
        }
    }
}

/// Whether any message sent to the exchange could come out on a topic.
fn leads_to_topics(definitions: &Definitions, vhost: &str, exchange: &str) -> bool {
    let (mut seen, mut pending) = (HashSet::default(), vec![exchange]);
    while let Some(name) = pending.pop() {
        if seen.insert(name) {
            pending.extend(definitions.alternate_of(vhost, name));
            for binding in definitions.bindings_from(vhost, name) {
                if let Target::Exchange(next) = &binding.target {
                    pending.push(next);
                }
            }
        }
    }
    seen.contains(TOPIC_EXCHANGE)
}
