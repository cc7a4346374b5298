//! [`Definitions`]: a node's copy of all that is defined in the cluster, at one version of the stored log.

mod dead_ends;
mod draft;
mod exchange_types;
mod footprint;
mod import;
mod meters;
mod policy;
mod records;
mod removal;
mod resolution;
mod ring;
mod routing;
mod streams;
mod vhost;
mod warnings;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use xxhash_rust::xxh3::xxh3_64_with_seed;

pub(crate) use dead_ends::DeadEnds;
pub use draft::DefineError;
pub(crate) use draft::Draft;
pub(crate) use exchange_types::{DELAY_HEADER, requested_delay_ms};
pub(crate) use footprint::Footprint;
pub use import::{Import, ImportExtras};
pub use policy::{ApplyTo, Policy, PolicyMatch};
pub use records::{Binding, Exchange, ExchangeKind, Matching, NodeRecord, Target};
pub(crate) use records::{Change, Definition, to_json};
pub use routing::RouteError;
pub use vhost::{TooManyConnections, VhostOptions};

use super::access::{Accounts, Ban, Bans, User, UserRecord};
use crate::model::exchange_traffic::ExchangeMeter;
use crate::model::ids::{ClientId, IdMap, NodeId, QueueId};
use crate::model::options::ExtendedRules;
use crate::model::route_stamps::Subject;
use crate::model::rules::Rules;
use crate::model::settings::{ExtendedSettings, Settings};
use crate::model::sources::SignInSources;
use crate::model::spec::QueueSpec;

/// A queue's definition at one moment. A change makes a new one.
#[derive(Debug)]
pub struct QueueInfo {
    pub id: QueueId,
    pub vhost: String,
    pub name: String,
    pub spec: QueueSpec,
    /// The policy that has gone into `rules`.
    pub policy: Option<Arc<Policy>>,
    pub rules: Arc<Rules>,
}

impl QueueInfo {
    /// Whether it is exclusive to another than this client.
    pub fn is_locked_against(&self, client: Option<ClientId>) -> bool {
        self.spec.exclusive_to.is_some_and(|owner| Some(owner) != client)
    }
}

#[derive(Clone, Default)]
struct Vhost {
    options: VhostOptions,
    /// How many of `queues` are not internal.
    visible_queues: u64,
    queues: HashMap<String, Arc<QueueInfo>>,
    exchanges: BTreeMap<String, Exchange>,
    by_source: HashMap<String, routing::Bindings>,
    by_target: HashMap<Target, HashSet<Arc<Binding>>>,
    policies: policy::Policies,
    /// For each exchange that one applies to.
    exchange_policies: HashMap<String, Arc<policy::Compiled>>,
    /// These are this node's own. They are here so that each goes with its exchange.
    meters: HashMap<String, Arc<ExchangeMeter>>,
    default_meter: Arc<ExchangeMeter>,
}

impl Vhost {
    fn match_exchange(&mut self, name: String) {
        match self.policies.for_exchange(&name).filter(|_| self.exchanges.contains_key(&name)) {
            Some(policy) => self.exchange_policies.insert(name, policy.clone()),
            None => self.exchange_policies.remove(&name),
        };
    }
}

#[derive(Clone)]
pub struct Definitions {
    version: u64,
    vhosts: BTreeMap<String, Vhost>,
    queues: BTreeMap<QueueId, Arc<QueueInfo>>,
    /// How many queues are not internal.
    visible_queues: u64,
    exclusive: BTreeSet<(ClientId, QueueId)>,
    /// Only for the queues that have any.
    extended_rules: IdMap<QueueId, Arc<ExtendedRules>>,
    stream_count: u64,
    /// Each stream with each of its groups.
    groups: BTreeSet<(QueueId, QueueId)>,
    /// The queues and exchanges that are gone and still have bindings, each with its virtual host. See `removal`.
    orphaned: BTreeSet<(String, Target)>,
    nodes: BTreeMap<NodeId, NodeRecord>,
    accounts: Accounts,
    bans: Bans,
    base_settings: Settings,
    overrides: BTreeMap<String, serde_json::Value>,
    settings: Arc<Settings>,
    base_extended: ExtendedSettings,
    extended: Arc<ExtendedSettings>,
}

/// What a node must look at again after some changes.
#[derive(Default)]
pub(crate) struct Affected {
    pub queues: Vec<QueueId>,
    /// The queues that are new. They are not in `queues`, unless more has happened to them.
    pub added_queues: Vec<QueueId>,
    pub members: bool,
    pub member_left: bool,
    pub users: bool,
    pub has_new_bans: bool,
    pub removed_vhosts: Vec<String>,
    pub routes: Vec<Subject>,
    /// Whether settings or policies have changed.
    rules: bool,
}

impl Definitions {
    pub(crate) fn new(settings: Settings, extended: ExtendedSettings) -> Self {
        Self {
            version: 0,
            vhosts: BTreeMap::new(),
            queues: BTreeMap::new(),
            visible_queues: 0,
            exclusive: BTreeSet::new(),
            extended_rules: IdMap::default(),
            stream_count: 0,
            groups: BTreeSet::new(),
            orphaned: BTreeSet::new(),
            nodes: BTreeMap::new(),
            accounts: Accounts::default(),
            bans: Bans::default(),
            settings: Arc::new(settings.clone()),
            base_settings: settings,
            extended: Arc::new(extended.clone()),
            base_extended: extended,
            overrides: BTreeMap::new(),
        }
    }

    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn settings(&self) -> &Arc<Settings> {
        &self.settings
    }

    /// The settings that this node started with, before the stored overrides.
    pub fn base_settings(&self) -> &Settings {
        &self.base_settings
    }

    pub fn extended_settings(&self) -> &Arc<ExtendedSettings> {
        &self.extended
    }

    /// As [`Self::base_settings`].
    pub fn base_extended_settings(&self) -> &ExtendedSettings {
        &self.base_extended
    }

    pub fn overrides(&self) -> &BTreeMap<String, serde_json::Value> {
        &self.overrides
    }

    pub fn nodes(&self) -> impl Iterator<Item = &NodeRecord> {
        self.nodes.values()
    }

    pub fn node(&self, id: NodeId) -> Option<&NodeRecord> {
        self.nodes.get(&id)
    }

    /// By name.
    pub fn users(&self) -> impl Iterator<Item = &User> {
        self.accounts.iter()
    }

    pub fn user(&self, name: &str) -> Option<&User> {
        self.accounts.named(name).map(|account| &account.user)
    }

    /// The tags that a user was last given. Those that stand for a role may be out of date.
    pub fn user_tags(&self, name: &str) -> &[String] {
        self.accounts.named(name).map_or(&[], |account| &account.tags)
    }

    pub fn user_record(&self, name: &str) -> Option<UserRecord> {
        self.accounts.named(name).map(|account| account.record())
    }

    /// What a user may peek at in a virtual host, besides what it may read.
    pub fn peek_pattern(&self, user: &str, vhost: &str) -> Option<&str> {
        self.accounts.named(user)?.peek.get(vhost).map(String::as_str)
    }

    /// Whether deleting a user would let everyone in without signing in.
    pub fn has_one_way_in(&self) -> bool {
        self.has_users() && self.users().nth(1).is_none() && self.sign_in_sources().is_empty()
    }

    pub fn has_users(&self) -> bool {
        self.users().next().is_some()
    }

    pub fn sign_in_sources(&self) -> &SignInSources {
        &self.base_extended.sign_in_sources
    }

    /// Whether nobody is asked to sign in, since there is neither a user nor a source of sign-ins.
    pub fn is_open(&self) -> bool {
        !self.has_users() && self.sign_in_sources().is_empty()
    }

    /// Whether someone could sign in under this name.
    pub(crate) fn may_sign_in(&self, name: &str) -> bool {
        self.user(name).is_some() || !self.sign_in_sources().is_empty()
    }

    /// Some may have run out.
    pub fn bans(&self) -> impl Iterator<Item = &Ban> {
        self.bans.iter()
    }

    pub(crate) fn ban_list(&self) -> &Bans {
        &self.bans
    }

    pub(crate) fn accounts(&self) -> &Accounts {
        &self.accounts
    }

    pub fn vhosts(&self) -> impl Iterator<Item = &str> {
        self.vhosts.keys().map(String::as_str)
    }

    pub fn has_vhost(&self, name: &str) -> bool {
        self.vhosts.contains_key(name)
    }

    /// Oldest first, without the internal ones.
    pub fn queues(&self) -> impl Iterator<Item = &Arc<QueueInfo>> {
        self.all_queues().filter(|queue| !queue.spec.internal)
    }

    pub fn all_queues(&self) -> impl Iterator<Item = &Arc<QueueInfo>> {
        self.queues.values()
    }

    pub fn queue(&self, vhost: &str, name: &str) -> Option<&Arc<QueueInfo>> {
        self.vhosts.get(vhost)?.queues.get(name)
    }

    pub fn queue_by_id(&self, id: QueueId) -> Option<&Arc<QueueInfo>> {
        self.queues.get(&id)
    }

    pub fn exclusive_queues(&self, client: ClientId) -> impl Iterator<Item = QueueId> {
        self.exclusive.range((client, QueueId(0))..=(client, QueueId(u64::MAX))).map(|(_, queue)| *queue)
    }

    /// The default exchange, `""`, is not among them.
    pub fn exchanges(&self, vhost: &str) -> impl Iterator<Item = &Exchange> {
        self.vhosts.get(vhost).into_iter().flat_map(|vhost| vhost.exchanges.values())
    }

    pub fn exchange(&self, vhost: &str, name: &str) -> Option<&Exchange> {
        self.vhosts.get(vhost)?.exchanges.get(name)
    }

    /// In the order in which they win.
    pub fn policies(&self, vhost: &str) -> impl Iterator<Item = &Arc<Policy>> + use<'_> {
        self.vhosts.get(vhost).into_iter().flat_map(|vhost| vhost.policies.iter())
    }

    pub fn policy(&self, vhost: &str, name: &str) -> Option<&Arc<Policy>> {
        self.policies(vhost).find(|policy| policy.name == name)
    }

    /// The policy that applies to an exchange.
    pub fn exchange_policy(&self, vhost: &str, exchange: &str) -> Option<&Arc<Policy>> {
        Some(&self.vhosts.get(vhost)?.exchange_policies.get(exchange)?.policy)
    }

    pub fn bindings_from(&self, vhost: &str, exchange: &str) -> impl Iterator<Item = &Arc<Binding>> + use<'_> {
        let bindings = self.vhosts.get(vhost).and_then(|vhost| vhost.by_source.get(exchange));
        bindings.into_iter().flat_map(|bindings| &bindings.all).filter(|binding| self.is_in_force(binding))
    }

    pub fn bindings_to(&self, vhost: &str, target: &Target) -> impl Iterator<Item = &Arc<Binding>> + use<'_> {
        self.vhosts
            .get(vhost)
            .and_then(|vhost| vhost.by_target.get(target))
            .into_iter()
            .flatten()
            .filter(|binding| self.is_in_force(binding))
    }

    fn is_in_force(&self, binding: &Binding) -> bool {
        self.orphaned.is_empty() || self.vhosts.get(&binding.vhost).is_some_and(|vhost| vhost.connects(binding))
    }

    /// The node that should own a queue. Every node works out the same one, by rendezvous hashing, so a node that joins
    /// or leaves moves only its own share of the queues. A group goes with its stream, whose memory it shares.
    pub fn owner_of(&self, queue: &QueueInfo) -> Option<NodeId> {
        let placed_as = || self.stream_of(queue).map_or(queue.id, |stream| stream.id);
        queue.spec.exclusive_to.map(|client| client.node).or_else(|| self.node_for(placed_as().0))
    }

    /// The node that ranks highest for a number, so that a node which joins or leaves moves only its own share.
    pub(crate) fn node_for(&self, number: u64) -> Option<NodeId> {
        let rank = |node: &&NodeRecord| (!node.draining, xxh3_64_with_seed(&number.to_be_bytes(), node.id.0));
        self.nodes().max_by_key(rank).map(|node| node.id)
    }

    /// Applying a change again, or over a later state, is harmless once the changes after it have been applied too.
    pub(crate) fn apply(&mut self, version: u64, changes: Vec<Change>) -> Affected {
        let mut affected = Affected::default();
        for change in changes {
            let (Change::Put(definition) | Change::Remove(definition)) = &change;
            self.add_subjects(definition, &mut affected.routes);
            match change {
                Change::Put(definition) => self.put(definition, &mut affected),
                Change::Remove(definition) => self.remove(definition, &mut affected),
            }
        }
        if affected.rules {
            affected.queues.extend(self.resolve_rules());
        }
        self.settle_orphaned();
        self.version = version;
        affected
    }

    fn put(&mut self, definition: Definition, affected: &mut Affected) {
        match definition {
            Definition::Setting { key, value } => {
                self.overrides.insert(key, value);
                affected.rules = true;
            }
            Definition::Node(node) => {
                self.nodes.insert(node.id, node);
                affected.members = true;
            }
            Definition::Vhost(name) => drop(self.vhosts.entry(name).or_default()),
            Definition::VhostWith { name, options } => self.vhosts.entry(name).or_default().options = options,
            Definition::Policy(policy) => {
                self.vhosts.entry(policy.vhost.clone()).or_default().policies.put(policy);
                affected.rules = true;
            }
            Definition::Exchange(exchange) => {
                let (vhost, name) = (self.vhosts.entry(exchange.vhost.clone()).or_default(), exchange.name.clone());
                vhost.exchanges.insert(name.clone(), exchange);
                vhost.meters.entry(name.clone()).or_default();
                vhost.match_exchange(name);
            }
            Definition::Queue(record) => {
                let records::QueueRecord { id, vhost, name, spec, format } = *record;
                let spec = if format.is_some() { spec } else { spec.without_unheeded_arguments() };
                if self.queues.contains_key(&id) { &mut affected.queues } else { &mut affected.added_queues }.push(id);
                self.put_queue(id, vhost, name, spec);
                affected.queues.extend(self.stream_with_first_group(id));
            }
            Definition::Binding(binding) => {
                let binding = Arc::new(binding);
                let vhost = self.vhosts.entry(binding.vhost.clone()).or_default();
                if !vhost.connects(&binding) {
                    let ends = [binding.target.clone(), Target::Exchange(binding.source.clone())];
                    self.orphaned.extend(ends.map(|end| (binding.vhost.clone(), end)));
                }
                vhost.by_target.entry(binding.target.clone()).or_default().insert(binding.clone());
                vhost.by_source.entry(binding.source.clone()).or_default().insert(binding);
            }
            Definition::Ban(ban) => {
                self.bans.put(*ban);
                affected.has_new_bans = true;
            }
            Definition::User(user) => {
                self.accounts.put(*user);
                affected.users = true;
            }
        }
    }

    fn put_queue(&mut self, id: QueueId, vhost: String, name: String, spec: QueueSpec) {
        let (queue, extended) = self.resolve_queue(id, vhost, name, spec);
        self.exclusive.extend(queue.spec.exclusive_to.map(|client| (client, id)));
        self.groups.extend(self.stream_of(&queue).map(|stream| (stream.id, id)));
        self.set_extended_rules(id, extended);
        let (vhost, visible) = (self.vhosts.entry(queue.vhost.clone()).or_default(), !queue.spec.internal);
        if vhost.queues.insert(queue.name.clone(), queue.clone()).is_none() && visible {
            vhost.visible_queues += 1;
        }
        if self.queues.insert(id, queue).is_none() && visible {
            self.visible_queues += 1;
        }
    }

    /// The stream whose name means this queue, if there is one. Its ports must follow when the queue comes or goes.
    fn stream_with_first_group(&self, queue: QueueId) -> Option<QueueId> {
        let group = self.queues.get(&queue).filter(|queue| queue.spec.is_first_group())?;
        Some(self.stream_of(group)?.id)
    }

    fn remove(&mut self, definition: Definition, affected: &mut Affected) {
        match definition {
            Definition::Setting { key, .. } => {
                self.overrides.remove(&key);
                affected.rules = true;
            }
            Definition::Node(node) => {
                self.nodes.remove(&node.id);
                (affected.members, affected.member_left) = (true, true);
            }
            Definition::Vhost(name) | Definition::VhostWith { name, .. } => {
                self.vhosts.remove(&name);
                affected.removed_vhosts.push(name);
            }
            Definition::Policy(policy) => {
                self.vhosts.get_mut(&policy.vhost).into_iter().for_each(|vhost| vhost.policies.remove(&policy.name));
                affected.rules = true;
            }
            Definition::Exchange(exchange) => {
                let Some(vhost) = self.vhosts.get_mut(&exchange.vhost) else { return };
                vhost.exchanges.remove(&exchange.name);
                vhost.meters.remove(&exchange.name);
                vhost.match_exchange(exchange.name.clone());
                self.orphaned.insert((exchange.vhost, Target::Exchange(exchange.name)));
            }
            Definition::Queue(record) => {
                affected.queues.extend(self.stream_with_first_group(record.id));
                let Some(queue) = self.queues.remove(&record.id) else { return };
                affected.queues.push(queue.id);
                self.set_extended_rules(queue.id, ExtendedRules::default());
                self.stream_of(&queue).map(|stream| stream.id).map(|stream| self.groups.remove(&(stream, queue.id)));
                self.visible_queues -= u64::from(!queue.spec.internal);
                queue.spec.exclusive_to.map(|client| self.exclusive.remove(&(client, queue.id)));
                if let Some(vhost) = self.vhosts.get_mut(&queue.vhost)
                    && vhost.queues.get(&queue.name).is_some_and(|named| named.id == queue.id)
                {
                    vhost.queues.remove(&queue.name);
                    vhost.visible_queues = vhost.visible_queues.saturating_sub((!queue.spec.internal).into());
                    self.orphaned.insert((queue.vhost.clone(), Target::Queue(queue.name.clone())));
                }
            }
            Definition::Binding(binding) => {
                let Some(vhost) = self.vhosts.get_mut(&binding.vhost) else { return };
                let binding = Arc::new(binding);
                if vhost.by_target.get_mut(&binding.target).is_some_and(|set| set.remove(&binding) && set.is_empty()) {
                    vhost.by_target.remove(&binding.target);
                }
                if vhost
                    .by_source
                    .get_mut(&binding.source)
                    .is_some_and(|from| from.remove(&binding) && from.all.is_empty())
                {
                    vhost.by_source.remove(&binding.source);
                }
            }
            Definition::Ban(ban) => self.bans.remove(&ban),
            Definition::User(record) => {
                self.accounts.remove(&record.user.name);
                affected.users = true;
            }
        }
    }
}
