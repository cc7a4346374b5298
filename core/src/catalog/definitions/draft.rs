//! [`Draft`]: the next version of the definitions. It checks each change and adds what must go with it.

use std::sync::Arc;

use bytes::Bytes;
use serde_json::Value;
use triq_storage::Batch;

use super::policy::Policy;
use super::records::{Binding, Change, Definition, Exchange, ExchangeKind, Matching, NodeRecord, QueueRecord, Target};
use super::removal::Removals;
use super::{Definitions, QueueInfo};
use crate::model::command::Objection;
use crate::model::ids::{NodeId, QueueId};
use crate::model::message::TOPIC_EXCHANGE;
use crate::model::rights::Denied;
use crate::model::spec::{QueueSpec, SpecError, check_name};
use crate::store::layout::{FORMAT_VERSION, NodeKeys, QueueKeys};

/// A queue's id is the version that made it, and its place among that version's queues.
const QUEUES_PER_VERSION_BITS: u32 = 20;

pub(super) const PREDECLARED: [(&str, ExchangeKind); 5] = [
    ("amq.direct", ExchangeKind::Direct),
    ("amq.fanout", ExchangeKind::Fanout),
    ("amq.headers", ExchangeKind::Headers),
    ("amq.match", ExchangeKind::Headers),
    (TOPIC_EXCHANGE, ExchangeKind::Topic),
];

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DefineError {
    #[error(transparent)]
    Invalid(#[from] SpecError),
    #[error("no virtual host '{0}'")]
    NoVhost(String),
    #[error("no queue '{0}'")]
    NoQueue(String),
    #[error("no exchange '{0}'")]
    NoExchange(String),
    #[error("no user '{0}'")]
    NoUser(String),
    #[error("an administrator with a password must exist for as long as any user does")]
    NoAdministrator,
    #[error(transparent)]
    Denied(#[from] Denied),
    #[error("the exchange is in use")]
    ExchangeInUse,
    #[error("the limit of {0} queues is reached (mq.max_queue_count)")]
    TooManyQueues(u64),
    #[error("the definition is too large to store")]
    TooLarge,
    /// The change may take effect all the same.
    #[error("the store is unavailable")]
    Unavailable,
}

/// Its methods check against `current`, and do not see the draft's own changes.
pub(crate) struct Draft<'a> {
    pub current: &'a Definitions,
    pub changes: Vec<Change>,
    /// Other guards and writes, which commit with the changes.
    pub batch: Batch,
    queues_added: u64,
    pub(super) removals: Removals,
    /// A name that the draft wants is not free until the leftovers of a removal have been cleared.
    pub waits_for_leftovers: bool,
}

impl<'a> Draft<'a> {
    /// `budget` is about how many bytes the draft's removals may add to its commit.
    pub(crate) fn new(current: &'a Definitions, budget: usize) -> Self {
        Self {
            current,
            changes: Vec::new(),
            batch: Batch::default(),
            queues_added: 0,
            removals: Removals::new(budget),
            waits_for_leftovers: false,
        }
    }

    /// For a draft that shares its version with others, which have added this many queues.
    pub(crate) fn after_adding(self, queues_added: u64) -> Self {
        Self { queues_added, ..self }
    }

    pub(crate) fn queues_added(&self) -> u64 {
        self.queues_added
    }

    pub(crate) fn version(&self) -> u64 {
        self.current.version + 1
    }

    pub(crate) fn check_vhost(&self, vhost: &str) -> Result<(), DefineError> {
        self.current.has_vhost(vhost).then_some(()).ok_or_else(|| DefineError::NoVhost(vhost.into()))
    }

    /// `false` if it exists.
    pub(crate) fn add_vhost(&mut self, name: &str) -> Result<bool, DefineError> {
        check_name(name)?;
        if self.current.has_vhost(name) {
            return Ok(false);
        }
        self.changes.push(Change::Put(Definition::Vhost(name.into())));
        let exchanges = PREDECLARED.map(|(exchange, kind)| Exchange::new(name, exchange, kind));
        self.changes.extend(exchanges.map(|exchange| Change::Put(Definition::Exchange(exchange))));
        Ok(true)
    }

    /// `false` if it replaces one of that name.
    pub(crate) fn set_policy(&mut self, policy: &Policy) -> Result<bool, DefineError> {
        self.check_vhost(&policy.vhost)?;
        policy.check()?;
        let old = self.current.policy(&policy.vhost, &policy.name);
        if old.map(Arc::as_ref) != Some(policy) {
            self.changes.push(Change::Put(Definition::Policy(policy.clone())));
        }
        Ok(old.is_none())
    }

    /// `false` if there is none.
    pub(crate) fn remove_policy(&mut self, vhost: &str, name: &str) -> bool {
        let policy = self.current.policy(vhost, name);
        self.changes.extend(policy.map(|policy| Change::Remove(Definition::Policy(Policy::clone(policy)))));
        policy.is_some()
    }

    /// For a name that no queue has.
    pub(crate) fn add_queue(&mut self, vhost: &str, name: &str, spec: &QueueSpec) -> Result<QueueId, DefineError> {
        let most = self.current.settings.mq.max_queue_count;
        if !spec.internal && self.current.visible_queues + self.queues_added >= most {
            return Err(DefineError::TooManyQueues(most));
        }
        if !spec.internal {
            self.check_vhost_has_room(vhost)?;
        }
        self.check_new_stream_or_group(vhost, name, spec)?;
        self.add_queue_past_limit(vhost, name, spec)
    }

    pub(crate) fn add_queue_past_limit(
        &mut self,
        vhost: &str,
        name: &str,
        spec: &QueueSpec,
    ) -> Result<QueueId, DefineError> {
        self.check_vhost(vhost)?;
        spec.check()?;
        // It could only live on a node that has just left, whose exclusive queues have been removed for the last time.
        if spec.exclusive_to.is_some_and(|client| self.current.node(client.node).is_none()) {
            return Err(DefineError::Unavailable);
        }
        self.waits_for_leftovers |= self.current.is_orphaned(vhost, Target::Queue(name.into()));
        let id = QueueId(self.version() << QUEUES_PER_VERSION_BITS | self.queues_added);
        self.queues_added += 1;
        self.changes.push(Change::Put(queue_definition(id, vhost, name, spec)));
        let binding = spec.topic_filter.as_ref().map(|filter| Binding::filter(vhost, name, filter));
        self.changes.extend(binding.map(|binding| Change::Put(Definition::Binding(binding))));
        // An empty fence is one that nobody has claimed. Without one, the queue is gone.
        self.batch.put(QueueKeys(id).fence(), Bytes::new());
        Ok(id)
    }

    /// As [`Self::update_queue`], with all that must follow an operator's edit.
    pub(crate) fn edit_queue(&mut self, queue: &QueueInfo, mut spec: QueueSpec) -> Result<(), DefineError> {
        spec.keep_declared_options(&queue.spec);
        // The rules for the consumers of a queue that has become a stream are its first group's.
        if let Some(group) = self.current.first_group_of(queue)
            && spec.for_its_first_group() != queue.spec.for_its_first_group()
        {
            self.update_queue(group, &spec.passed_on_to(group.spec.clone()))?;
        }
        self.update_queue(queue, &spec)
    }

    pub(crate) fn update_queue(&mut self, queue: &QueueInfo, spec: &QueueSpec) -> Result<(), DefineError> {
        queue.spec.check_change(spec)?;
        if queue.spec != *spec {
            self.put_queue(queue, spec);
        }
        if queue.spec.topic_filter != spec.topic_filter {
            let binding = |filter: &String| Definition::Binding(Binding::filter(&queue.vhost, &queue.name, filter));
            self.changes.extend(queue.spec.topic_filter.iter().map(binding).map(Change::Remove));
            self.changes.extend(spec.topic_filter.iter().map(binding).map(Change::Put));
        }
        Ok(())
    }

    pub(super) fn put_queue(&mut self, queue: &QueueInfo, spec: &QueueSpec) {
        self.changes.push(Change::Put(queue_definition(queue.id, &queue.vhost, &queue.name, spec)));
    }

    /// `false` if one of that name exists, which is left as it is.
    pub(crate) fn add_exchange(&mut self, exchange: &Exchange) -> Result<bool, DefineError> {
        self.check_vhost(&exchange.vhost)?;
        check_name(&exchange.name)?;
        let is_new = self.current.exchange(&exchange.vhost, &exchange.name).is_none();
        self.waits_for_leftovers |= self.current.is_orphaned(&exchange.vhost, Target::Exchange(exchange.name.clone()));
        self.changes.extend(is_new.then(|| Change::Put(Definition::Exchange(exchange.clone()))));
        Ok(is_new)
    }

    /// Gives the binding its source's way of matching, unless it is a filter.
    fn as_stored(&self, binding: &Binding) -> Result<Binding, DefineError> {
        let source = self.current.exchange(&binding.vhost, &binding.source);
        let source = source.ok_or_else(|| DefineError::NoExchange(binding.source.clone()))?;
        let matching = if binding.matching == Matching::Filter { Matching::Filter } else { Matching::Key(source.kind) };
        Ok(Binding { matching, ..binding.clone() })
    }

    fn find(&self, binding: &Binding) -> Option<&'a Arc<Binding>> {
        self.current.vhosts.get(&binding.vhost)?.by_target.get(&binding.target)?.get(binding)
    }

    pub(crate) fn add_binding(&mut self, binding: &Binding) -> Result<(), DefineError> {
        let binding = self.as_stored(binding)?;
        match &binding.target {
            Target::Queue(name) if self.current.queue(&binding.vhost, name).is_none() => {
                return Err(DefineError::NoQueue(name.clone()));
            }
            Target::Queue(name)
                if self.current.queue(&binding.vhost, name).is_some_and(|it| it.spec.group_of().is_some()) =>
            {
                return Err(SpecError::new("queue", Objection::SentToGroup).into());
            }
            Target::Exchange(name) if self.current.exchange(&binding.vhost, name).is_none() => {
                return Err(DefineError::NoExchange(name.clone()));
            }
            _ => {}
        }
        binding.check_key()?;
        if let Some(source) = self.current.exchange(&binding.vhost, &binding.source).filter(|it| it.routes_by_hash()) {
            source.check_weight(&binding)?;
            // Only a target's first weight counts, and no order is stored that could tell the first from a second.
            if self.current.bindings_to(&binding.vhost, &binding.target).any(|other| other.source == source.name) {
                return Ok(());
            }
        }
        if self.find(&binding).is_none() {
            self.changes.push(Change::Put(Definition::Binding(binding)));
        }
        Ok(())
    }

    /// `false` if there is no such binding.
    pub(crate) fn remove_binding(&mut self, binding: &Binding) -> bool {
        let found = self.as_stored(binding).ok().and_then(|binding| self.find(&binding));
        found.inspect(|binding| self.unbind(binding)).is_some()
    }

    /// `None` resets a setting to what each node was started with.
    pub(crate) fn set_settings(&mut self, settings: &[(String, Option<Value>)]) -> Result<(), DefineError> {
        let mut overrides = self.current.overrides.clone();
        for (key, value) in settings.iter().cloned() {
            match value {
                Some(value) if overrides.insert(key.clone(), value.clone()).as_ref() != Some(&value) => {
                    self.changes.push(Change::Put(Definition::Setting { key, value }));
                }
                Some(_) => {}
                None => self
                    .changes
                    .extend(overrides.remove(&key).map(|value| Change::Remove(Definition::Setting { key, value }))),
            }
        }
        self.current.base_extended.overridden(&self.current.base_settings, &overrides)?;
        Ok(())
    }

    pub(crate) fn add_node(&mut self, id: NodeId, address: &str) {
        let node = NodeRecord { id, address: address.into(), joined: self.version(), draining: false };
        self.changes.push(Change::Put(Definition::Node(node)));
        self.batch.put(NodeKeys(id).alive(), Bytes::new());
    }

    pub(crate) fn drain_node(&mut self, id: NodeId) {
        let node = self.current.node(id).map(|node| NodeRecord { draining: true, ..node.clone() });
        self.changes.extend(node.map(|node| Change::Put(Definition::Node(node))));
    }
}

pub(super) fn queue_definition(id: QueueId, vhost: &str, name: &str, spec: &QueueSpec) -> Definition {
    Definition::Queue(Box::new(QueueRecord {
        id,
        vhost: vhost.into(),
        name: name.into(),
        spec: spec.clone(),
        format: Some(FORMAT_VERSION),
    }))
}
