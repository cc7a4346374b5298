//! Where a message would go, and what it would only just miss. Nothing is sent.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::traces::Traces;
use crate::catalog::definitions::{Binding, Definitions, ExchangeKind, Matching, RouteError, Target};
use crate::model::ids::NodeId;
use crate::model::message::Parts;
use crate::model::near_miss::Miss;
use crate::model::rights::{Denied, Role};
use crate::model::topic::{Pattern, swap_separators};
use crate::runtime::services::Services;
use crate::store::layout;

const CALL: &str = "trace.subscribers";
/// How many queues, bindings or subscriptions are compared with the address, and how many of anything are listed.
const COMPARED_MAX: usize = 200_000;
const LISTED_MAX: usize = 100;
const NEAR_MISSES_MAX: usize = 10;

#[derive(Debug, Default)]
#[non_exhaustive]
pub struct RouteExplanation {
    /// Why a client may not publish to the address at all.
    pub error: Option<RouteError>,
    /// The first 100 bindings that it would follow, in the order of following.
    pub bindings: Vec<Arc<Binding>>,
    /// Each exchange that has no binding for it, with the alternate that takes it instead.
    pub alternates: Vec<(String, String)>,
    /// The first 100, by name.
    pub queues: Vec<String>,
    pub queue_count: usize,
    /// The filters of the first 100 subscriptions of connected clients, and of shared subscriptions.
    pub subscriptions: Vec<String>,
    /// Whether a persistent session collects it, even while its client is away.
    pub reaches_sessions: bool,
    /// The likeliest first.
    pub near_misses: Vec<NearMiss>,
    /// The members whose subscribers are not among these.
    pub silent_nodes: Vec<NodeId>,
}

#[derive(Debug)]
#[non_exhaustive]
pub struct NearMiss {
    pub miss: Miss,
    pub candidate: Candidate,
}

#[derive(Debug)]
#[non_exhaustive]
pub enum Candidate {
    Binding(Arc<Binding>),
    /// A connected client's, by its filter.
    Subscription(String),
    Queue {
        vhost: String,
        name: String,
    },
    Exchange {
        vhost: String,
        name: String,
    },
}

/// One node's subscriptions that match a topic, or nearly. Each is given as a topic filter.
type Subscriptions = Vec<(Option<Miss>, String)>;

#[derive(Serialize, Deserialize)]
struct Question {
    vhost: String,
    topics: Vec<Vec<u8>>,
}

impl Traces<'_> {
    /// A delayed exchange counts as if the message were due. Whether a queue would refuse it is not asked.
    pub async fn explain(self, vhost: &str, parts: &Parts<'_>) -> Result<RouteExplanation, Denied> {
        self.access.check_role(Role::Viewer)?;
        let definitions = self.services.catalog.snapshot();
        let (route, trail) = definitions.route_with_trail(vhost, parts);
        let is_internal = |binding: &Binding| is_to_internal_queue(&definitions, binding);
        let (shared, bindings): (Vec<_>, Vec<_>) = trail.bindings.into_iter().partition(|it| is_internal(it));
        let mut queues: Vec<_> = route.queues.iter().filter(|it| !it.spec.internal).map(|it| &it.name).collect();
        queues.sort_unstable();
        let mut explanation = RouteExplanation {
            error: definitions.check_address(vhost, &parts.address).err(),
            bindings: bindings.into_iter().take(LISTED_MAX).collect(),
            alternates: trail.alternates,
            queue_count: queues.len(),
            queues: queues.into_iter().take(LISTED_MAX).cloned().collect(),
            subscriptions: shared.iter().map(|binding| binding.key.clone()).collect(),
            reaches_sessions: !self.services.session_routes.find(vhost, &route.topics).is_empty(),
            ..RouteExplanation::default()
        };
        let (exchange, key) = parts.address.exchange_and_key();
        let (own_vhost, exchange, key) = (vhost.to_owned(), exchange.to_owned(), key.into_owned());
        let followed: foldhash::HashSet<_> = explanation.bindings.iter().chain(&shared).cloned().collect();
        let search = move || {
            let search = NearMissSearch { definitions: &definitions, vhost: &own_vhost, passed: &trail.exchanges };
            search.run(&exchange, &key, |binding| followed.contains(binding))
        };
        explanation.near_misses = tokio::task::spawn_blocking(search).await.unwrap_or_default();
        if !route.topics.is_empty() {
            self.add_subscribers(&mut explanation, &Question { vhost: vhost.into(), topics: route.topics }).await;
        }
        explanation.subscriptions.truncate(LISTED_MAX);
        explanation.near_misses.sort_by_key(|near| near.miss);
        explanation.near_misses.truncate(NEAR_MISSES_MAX);
        Ok(explanation)
    }

    async fn add_subscribers(self, explanation: &mut RouteExplanation, question: &Question) {
        explanation.silent_nodes = self.services.catalog.members();
        let mut all = Subscriptions::new();
        for (node, found) in self.services.calls.ask_all::<Subscriptions>(CALL, question).await {
            explanation.silent_nodes.retain(|silent| *silent != node);
            all.extend(found);
        }
        all.sort_unstable();
        all.dedup();
        for (miss, filter) in all {
            match miss {
                Some(miss) => {
                    explanation.near_misses.push(NearMiss { miss, candidate: Candidate::Subscription(filter) })
                }
                None => explanation.subscriptions.push(filter),
            }
        }
    }
}

fn is_to_internal_queue(definitions: &Definitions, binding: &Binding) -> bool {
    let Target::Queue(name) = &binding.target else { return false };
    definitions.queue(&binding.vhost, name).is_some_and(|queue| queue.spec.internal)
}

struct NearMissSearch<'a> {
    definitions: &'a Definitions,
    vhost: &'a str,
    /// The exchanges that the message passes.
    passed: &'a [String],
}

impl NearMissSearch<'_> {
    fn run(&self, exchange: &str, key: &[u8], is_followed: impl Fn(&Arc<Binding>) -> bool) -> Vec<NearMiss> {
        let Self { definitions, vhost, passed } = *self;
        let mut found = Vec::new();
        if exchange.is_empty() && str::from_utf8(key).is_ok_and(|name| definitions.queue(vhost, name).is_none()) {
            let queues = definitions.queues().map(|it| (&it.vhost, &it.name));
            found.extend(self.alike(queues, key, |vhost, name| Candidate::Queue { vhost, name }));
        }
        let exchanges = || definitions.vhosts().flat_map(|vhost| definitions.exchanges(vhost));
        if !exchange.is_empty() && definitions.exchange(vhost, exchange).is_none() {
            let names = exchanges().map(|it| (&it.vhost, &it.name));
            found.extend(self.alike(names, exchange.as_bytes(), |vhost, name| Candidate::Exchange { vhost, name }));
        }
        // Those that it passes come first, in case there are too many to compare.
        let is_passed = |vhost: &str, name: &str| vhost == self.vhost && passed.iter().any(|it| it == name);
        let own = passed.iter().flat_map(|name| definitions.bindings_from(vhost, name));
        let others = exchanges().filter(|it| !is_passed(&it.vhost, &it.name));
        let bindings = own.chain(others.flat_map(|it| definitions.bindings_from(&it.vhost, &it.name)));
        let topic = swap_separators(key);
        for binding in bindings.take(COMPARED_MAX).filter(|binding| !is_followed(binding)) {
            let miss = match (binding.pattern(), is_passed(&binding.vhost, &binding.source)) {
                (Some(pattern), true) if !pattern.matches(&topic) => Miss::of(&pattern, &topic),
                (None, true) if self.is_on_headers(binding) => Some(Miss::Headers),
                // One that takes everything says nothing of this key.
                (Some(pattern), false) if pattern.has_word() && pattern.matches(&topic) => match binding.vhost == vhost
                {
                    true => Some(Miss::OtherExchange),
                    false => (binding.source == exchange).then_some(Miss::OtherVhost),
                },
                _ => None,
            };
            let candidate = || match is_to_internal_queue(definitions, binding) {
                true => Candidate::Subscription(binding.key.clone()),
                false => Candidate::Binding(binding.clone()),
            };
            found.extend(miss.map(|miss| NearMiss { miss, candidate: candidate() }));
        }
        found
    }

    fn is_on_headers(&self, binding: &Binding) -> bool {
        binding.matching == Matching::Key(ExchangeKind::Headers)
            && self.definitions.exchange(self.vhost, &binding.source).is_some_and(|it| !it.routes_by_hash())
    }

    /// Of things that have a virtual host and a name, those that may have been meant by `given`.
    fn alike<'n>(
        &self,
        named: impl Iterator<Item = (&'n String, &'n String)>,
        given: &[u8],
        candidate: impl Fn(String, String) -> Candidate,
    ) -> Vec<NearMiss> {
        let near = |(vhost, name): (&String, &String)| {
            let miss = match vhost == self.vhost {
                true => Miss::between(name.as_bytes(), given)?,
                false => (name.as_bytes() == given).then_some(Miss::OtherVhost)?,
            };
            Some(NearMiss { miss, candidate: candidate(vhost.clone(), name.clone()) })
        };
        named.take(COMPARED_MAX).filter_map(near).collect()
    }
}

fn compare(patterns: Vec<Pattern>, topics: &[Vec<u8>]) -> Subscriptions {
    let outcome = |pattern: &Pattern| match topics.iter().any(|topic| pattern.matches(topic)) {
        true => Some(None),
        false => topics.iter().find_map(|topic| Miss::of(pattern, topic)).map(Some),
    };
    let mut found: Subscriptions = patterns.iter().filter_map(|it| Some((outcome(it)?, it.filter()))).collect();
    found.sort_unstable();
    found.truncate(LISTED_MAX + NEAR_MISSES_MAX);
    found
}

pub(super) fn serve(services: &Arc<Services>) {
    // Listing the patterns holds up new subscriptions, so searches take turns.
    let (subscribers, turns) = (services.subscribers.clone(), Arc::new(tokio::sync::Mutex::new(())));
    services.calls.serve(CALL, move |question| {
        let (subscribers, turns) = (subscribers.clone(), turns.clone());
        async move {
            let Question { vhost, topics } = postcard::from_bytes(&question).ok()?;
            let _turn = turns.lock().await;
            let search = move || compare(subscribers.patterns(&vhost, COMPARED_MAX), &topics);
            tokio::task::spawn_blocking(search).await.ok().map(|found| layout::encode(&found))
        }
    });
}
