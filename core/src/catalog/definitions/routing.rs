//! Following the bindings from an address to the queues and topics that match it.

use std::borrow::Cow;
use std::sync::Arc;

use foldhash::HashSet;
use serde_json::Value;

use super::exchange_types::requested_delay_ms;
use super::records::{Binding, Definition, ExchangeKind, Matching, Target};
use super::ring::Ring;
use super::{Definitions, QueueInfo, Vhost};
use crate::model::client_events;
use crate::model::message::{Address, Parts, TOPIC_AS_QUEUE_PREFIX, TOPIC_EXCHANGE};
use crate::model::rights::Denied;
use crate::model::route_stamps::Subject;
use crate::model::spec::{NAME_BYTES_MAX, SpecError};
use crate::model::topic::{self, Pattern};
use crate::model::trie::Trie;

/// A change of a queue with more bindings than this makes every route stale, which is cheaper than naming them all.
const NAMED_BINDINGS_MAX: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RouteError {
    #[error("no such exchange")]
    NoExchange,
    #[error("the exchange is internal")]
    InternalExchange,
    #[error(transparent)]
    Denied(#[from] Denied),
}

#[derive(Debug, Default)]
pub(crate) struct Matches {
    /// Each once.
    pub queues: Vec<Arc<QueueInfo>>,
    /// For those who subscribe without a queue.
    pub topics: Vec<Vec<u8>>,
    /// The delayed exchanges that hold the message back.
    pub held_by: Vec<String>,
    /// Whether another message to the same address could go elsewhere.
    pub depends_on_headers: bool,
    /// What could change the route. Only complete for an address with one key.
    pub depends_on: Vec<Subject>,
}

/// How a message got where it did.
#[derive(Debug, Default)]
pub(crate) struct Trail {
    pub exchanges: Vec<String>,
    pub bindings: Vec<Arc<Binding>>,
    /// Each exchange that fell back on its alternate, with that.
    pub alternates: Vec<(String, String)>,
}

/// The bindings from one exchange.
#[derive(Clone, Default)]
pub(super) struct Bindings {
    pub all: HashSet<Arc<Binding>>,
    by_key: Trie<Arc<Binding>>,
    by_weight: Ring,
}

impl Bindings {
    pub(super) fn insert(&mut self, binding: Arc<Binding>) {
        if let Some(pattern) = binding.pattern() {
            self.by_key.insert(&pattern, binding.clone());
        }
        self.by_weight.insert(&binding);
        self.all.insert(binding);
    }

    pub(super) fn remove(&mut self, binding: &Arc<Binding>) -> bool {
        if let Some(pattern) = binding.pattern() {
            self.by_key.remove(&pattern, binding.clone());
        }
        self.by_weight.remove(binding);
        self.all.remove(binding)
    }
}

impl Binding {
    /// `None` for a binding on headers, or with a filter that is not valid.
    pub(crate) fn pattern(&self) -> Option<Pattern> {
        let key = self.key.as_bytes();
        match self.matching {
            Matching::Key(ExchangeKind::Direct) => Some(Pattern::exactly(&topic::swap_separators(key))),
            Matching::Key(ExchangeKind::Fanout) => Some(Pattern::everything()),
            Matching::Key(ExchangeKind::Topic) => Some(Pattern::from_binding_key(key)),
            Matching::Key(ExchangeKind::Headers) => None,
            Matching::Filter => Pattern::from_filter(&self.key).ok(),
        }
    }

    fn subject(&self) -> Subject {
        match self.pattern() {
            Some(pattern) => Subject::pattern(&self.vhost, &self.source, &pattern),
            None => Subject::exchange(&self.vhost, &self.source),
        }
    }

    pub(super) fn check_key(&self) -> Result<(), SpecError> {
        let is_valid = match self.matching {
            Matching::Key(ExchangeKind::Direct) if self.key.len() <= NAME_BYTES_MAX => true,
            Matching::Key(ExchangeKind::Headers) => true,
            _ => self.pattern().is_some_and(|pattern| pattern.is_within_limits()),
        };
        is_valid.then_some(()).ok_or_else(|| SpecError::new("key", "is not a valid pattern of at most 128 levels"))
    }

    /// Values are compared as text, which is what every protocol's headers have in common.
    fn matches_headers(&self, parts: &Parts<'_>) -> bool {
        let mode = self.arguments.get("x-match").and_then(Value::as_str).unwrap_or("all");
        let counts = |name: &str| name != "x-match" && (mode.ends_with("-with-x") || !name.starts_with("x-"));
        let mut wanted = self.arguments.iter().filter(|(name, _)| counts(name));
        let present = |(name, value): (&String, &Value)| {
            parts.header(name.as_bytes()).is_some_and(|found| match value {
                Value::Null => true,
                Value::String(text) => found == text.as_bytes(),
                other => found == other.to_string().as_bytes(),
            })
        };
        if mode.starts_with("any") { wanted.any(present) } else { wanted.all(present) }
    }
}

impl Definitions {
    /// Refuses an address that a client may not publish to.
    pub fn check_address(&self, vhost: &str, address: &Address<'_>) -> Result<(), RouteError> {
        match address {
            Address::Exchange { exchange, .. } if !exchange.is_empty() => match self.exchange(vhost, exchange) {
                Some(exchange) if exchange.internal => Err(RouteError::InternalExchange),
                Some(_) => Ok(()),
                None => Err(RouteError::NoExchange),
            },
            _ => Ok(()),
        }
    }

    pub(crate) fn alternate_of(&self, vhost: &str, exchange: &str) -> Option<&str> {
        self.vhosts.get(vhost)?.alternate_of(exchange)
    }

    /// Adds the subjects of all routes that putting or removing this definition could change.
    pub(super) fn add_subjects(&self, definition: &Definition, subjects: &mut Vec<Subject>) {
        match definition {
            Definition::Node(_) | Definition::VhostWith { .. } => {}
            Definition::Binding(binding) => subjects.push(binding.subject()),
            Definition::Exchange(exchange) => {
                subjects.push(Subject::exchange(&exchange.vhost, &exchange.name));
                self.add_subjects_of_bindings(&exchange.vhost, Target::Exchange(exchange.name.clone()), subjects);
            }
            Definition::Queue(queue) => {
                subjects.push(Subject::queue_name(&queue.vhost, queue.name.as_bytes()));
                self.add_subjects_of_bindings(&queue.vhost, Target::Queue(queue.name.clone()), subjects);
            }
            Definition::Setting { .. }
            | Definition::Vhost(_)
            | Definition::Policy(_)
            | Definition::User(_)
            | Definition::Ban(_) => subjects.push(Subject::EVERYTHING),
        }
    }

    fn add_subjects_of_bindings(&self, vhost: &str, target: Target, subjects: &mut Vec<Subject>) {
        match self.vhosts.get(vhost).and_then(|vhost| vhost.by_target.get(&target)) {
            Some(bindings) if bindings.len() > NAMED_BINDINGS_MAX => subjects.push(Subject::EVERYTHING),
            bindings => subjects.extend(bindings.into_iter().flatten().map(|binding| binding.subject())),
        }
    }

    /// All that a message reaches in the end, as if no exchange delayed it. `blind_keys` route like the address's own,
    /// but are not part of the message.
    pub(crate) fn route(&self, vhost: &str, parts: &Parts<'_>, blind_keys: &[&str]) -> Matches {
        self.search(vhost, parts, blind_keys, false, None)
    }

    pub(crate) fn route_with_trail(&self, vhost: &str, parts: &Parts<'_>) -> (Matches, Trail) {
        let mut trail = Trail::default();
        (self.search(vhost, parts, &[], false, Some(&mut trail)), trail)
    }

    /// As [`Self::route`], but it stops at each exchange that delays the message.
    pub(crate) fn route_now(&self, vhost: &str, parts: &Parts<'_>, blind_keys: &[&str]) -> Matches {
        self.search(vhost, parts, blind_keys, true, None)
    }

    fn search(
        &self,
        vhost_name: &str,
        parts: &Parts<'_>,
        blind_keys: &[&str],
        heeds_delays: bool,
        trail: Option<&mut Trail>,
    ) -> Matches {
        let mut route = Matches::default();
        let Some(vhost) = self.vhosts.get(vhost_name) else { return route };
        let mut search = Search { vhost, vhost_name, parts, heeds_delays, route: &mut route, trail };
        if let (Address::Topic(topic), []) = (&parts.address, blind_keys) {
            search.through(TOPIC_EXCHANGE, &[Cow::Borrowed(*topic)]);
        } else {
            let (exchange, key) = parts.address.exchange_and_key();
            let also = if let Address::Exchange { also, .. } = &parts.address { also.as_slice() } else { &[] };
            let keys = [&*key].into_iter().chain(also.iter().chain(blind_keys).map(|key| key.as_bytes()));
            match exchange {
                "" => keys.for_each(|key| search.by_name(key)),
                _ => search.through(exchange, &keys.map(topic::swap_separators).collect::<Vec<_>>()),
            }
        }
        route.queues.sort_unstable_by_key(|queue| queue.id);
        route.queues.dedup_by_key(|queue| queue.id);
        route.topics.sort_unstable();
        route.topics.dedup();
        route.held_by.sort_unstable();
        route.held_by.dedup();
        route
    }
}

impl Vhost {
    fn alternate_of(&self, exchange: &str) -> Option<&str> {
        let by_policy = || self.exchange_policies.get(exchange)?.rules.alternate_exchange.as_deref();
        self.exchanges.get(exchange)?.alternate.as_deref().or_else(by_policy)
    }
}

/// The look-up of one message's route.
struct Search<'a> {
    vhost: &'a Vhost,
    vhost_name: &'a str,
    parts: &'a Parts<'a>,
    heeds_delays: bool,
    route: &'a mut Matches,
    trail: Option<&'a mut Trail>,
}

impl Search<'_> {
    fn by_name(&mut self, name: &[u8]) {
        self.route.depends_on.push(Subject::queue_name(self.vhost_name, name));
        let queue = str::from_utf8(name).ok().and_then(|name| self.vhost.queues.get(name));
        match (queue, name.strip_prefix(TOPIC_AS_QUEUE_PREFIX.as_bytes())) {
            (Some(queue), _) if !queue.spec.internal => self.route.queues.push(queue.clone()),
            (_, Some(topic)) => self.through(TOPIC_EXCHANGE, &[topic.into()]),
            _ => {}
        }
    }

    /// An exchange falls back on its alternate only if none of `topics` has a binding.
    fn through(&mut self, first: &str, topics: &[Cow<'_, [u8]>]) {
        let Self { vhost, vhost_name, parts, heeds_delays, route, trail } = self;
        // Most routes pass one exchange, and neither of these allocates for that.
        let (mut seen, mut pending) = (HashSet::default(), Vec::new());
        let mut unvisited_first = Some(first);
        while let Some(name) = unvisited_first
            .take()
            .or_else(|| std::iter::from_fn(|| pending.pop()).find(|name| *name != first && seen.insert(*name)))
        {
            if let [topic] = topics {
                route.depends_on.extend(Subject::of_topic(vhost_name, name, topic));
            }
            let Some(exchange) = vhost.exchanges.get(name) else { continue };
            if exchange.is_delayed() && *heeds_delays {
                route.depends_on_headers = true;
                if requested_delay_ms(parts).is_some() {
                    route.held_by.push(name.into());
                    continue;
                }
            }
            if name == TOPIC_EXCHANGE {
                route.topics.extend(topics.iter().map(|topic| topic.to_vec()));
            }
            let mut matched: Vec<&Arc<Binding>> = Vec::new();
            match (vhost.by_source.get(name), exchange.kind) {
                (Some(bindings), ExchangeKind::Headers) if exchange.routes_by_hash() => {
                    let part = exchange.hashed_part(parts);
                    route.depends_on_headers |= part.is_some();
                    let key = part.or(topics.first().map(|topic| &**topic)).unwrap_or_default();
                    matched.extend(bindings.by_weight.pick(key, |binding| vhost.has(&binding.target)));
                }
                (Some(bindings), ExchangeKind::Headers) => {
                    route.depends_on_headers = true;
                    matched.extend(bindings.all.iter().filter(|binding| binding.matches_headers(parts)));
                }
                (Some(bindings), _) => {
                    for topic in topics {
                        match name {
                            TOPIC_EXCHANGE => bindings.by_key.find_topic(topic, |binding| matched.push(binding)),
                            _ => bindings.by_key.find(topic, |binding| matched.push(binding)),
                        }
                        // Thousands of keys may each match the same thousands of bindings.
                        if matched.len() > 2 * bindings.all.len() {
                            matched.sort_unstable_by_key(|binding| Arc::as_ptr(binding));
                            matched.dedup_by_key(|binding| Arc::as_ptr(binding));
                        }
                    }
                }
                (None, _) => {}
            }
            let is_event = name == TOPIC_EXCHANGE && topics.iter().any(|topic| client_events::is_event(topic));
            let is_unbound = !is_event && !matched.iter().any(|binding| vhost.has(&binding.target));
            let alternate = is_unbound.then(|| vhost.alternate_of(name)).flatten();
            pending.extend(alternate);
            if let Some(trail) = trail {
                trail.exchanges.push(name.into());
                trail.bindings.extend(matched.iter().copied().filter(|it| vhost.has(&it.target)).cloned());
                trail.alternates.extend(alternate.map(|alternate| (name.into(), alternate.into())));
            }
            for binding in matched {
                match &binding.target {
                    Target::Queue(queue) => route.queues.extend(vhost.queues.get(queue).cloned()),
                    Target::Exchange(next) => pending.push(next),
                }
            }
        }
    }
}
