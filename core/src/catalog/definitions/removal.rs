//! Removing definitions, in changes of a bounded size however much depends on them.
//!
//! A queue, exchange or node always goes in one small change. What depended on it goes in the same change while the
//! draft's budget lasts. The rest are *leftovers*: bindings that have lost an end, and the exclusive queues of a node
//! that has left. They are recognised by that alone, so clearing them goes on after a restart, and on any node.

use std::sync::Arc;

use bytes::Bytes;
use foldhash::{HashMap, HashSet};

use super::draft::{DefineError, Draft, PREDECLARED, queue_definition};
use super::records::{Binding, Change, Definition, Exchange, Target, to_json};
use super::{Definitions, Vhost};
use crate::catalog::access::User;
use crate::model::identity::DEFAULT_VHOST;
use crate::model::ids::{ClientId, NodeId, QueueId};
use crate::model::spec::{QueueSpec, SpecError};
use crate::store::layout::{self, NodeKeys, QueueKeys};

/// What removing one definition adds to a commit besides its entry in the log: four small writes at most.
const REMOVAL_BYTES: usize = 1000;

/// What a draft has removed so far.
pub(super) struct Removals {
    /// What is left of the budget, in bytes.
    room: usize,
    unbound: HashSet<Arc<Binding>>,
    /// How many of `unbound` each exchange is the source of.
    unbound_from: HashMap<(String, String), usize>,
}

impl Removals {
    pub(super) fn new(budget: usize) -> Self {
        Self { room: budget.max(1), unbound: HashSet::default(), unbound_from: HashMap::default() }
    }

    pub(super) fn is_spent(&self) -> bool {
        self.room == 0
    }
}

impl Draft<'_> {
    /// Calls `remove` for each item until the budget is spent. A fresh draft always has room for one.
    fn while_there_is_room<T>(&mut self, items: impl IntoIterator<Item = T>, remove: impl Fn(&mut Self, T)) {
        let mut items = items.into_iter();
        while self.removals.room > 0
            && let Some(item) = items.next()
        {
            remove(self, item);
        }
    }

    fn charge(&mut self, definition: &impl serde::Serialize) {
        self.removals.room = self.removals.room.saturating_sub(REMOVAL_BYTES + to_json(definition).len());
    }

    fn remove(&mut self, definition: Definition) {
        self.charge(&definition);
        self.changes.push(Change::Remove(definition));
    }

    /// Removes as many as the budget allows, and passes over those that are gone already.
    pub(crate) fn remove_queues(&mut self, queues: impl IntoIterator<Item = QueueId>) {
        self.while_there_is_room(queues, Self::remove_queue);
    }

    pub(crate) fn remove_queue(&mut self, id: QueueId) {
        let Some(queue) = self.current.queue_by_id(id) else { return };
        // There are only so many, and none may outlive its stream.
        self.current.groups_of(id).for_each(|group| self.remove_queue(group.id));
        // The id is all that a removal is applied by, and the queue's own spec may be large.
        self.remove(queue_definition(id, &queue.vhost, &queue.name, &QueueSpec::default()));
        let keys = QueueKeys(id);
        self.batch.delete(keys.fence()).put(layout::tombstones().bytes(&keys.prefix()), Bytes::new());
        self.unbind_all(&queue.vhost, &Target::Queue(queue.name.clone()));
    }

    pub(crate) fn remove_exchange(&mut self, exchange: &Exchange) {
        self.remove(Definition::Exchange(exchange.clone()));
        self.unbind_all(&exchange.vhost, &Target::Exchange(exchange.name.clone()));
    }

    /// Removes the bindings to and from a queue or exchange, as far as the budget allows.
    fn unbind_all(&mut self, vhost: &str, end: &Target) {
        let bindings = self.current.vhosts.get(vhost).into_iter().flat_map(|vhost| vhost.bindings_at(end));
        self.while_there_is_room(bindings, Self::unbind);
    }

    pub(super) fn unbind(&mut self, binding: &Arc<Binding>) {
        if !self.removals.unbound.insert(binding.clone()) {
            return;
        }
        self.remove(Definition::Binding(Binding::clone(binding)));
        let Some(source) = self.current.exchange(&binding.vhost, &binding.source).filter(|source| source.auto_delete)
        else {
            return;
        };
        let unbound = self.removals.unbound_from.entry((binding.vhost.clone(), binding.source.clone())).or_default();
        *unbound += 1;
        if *unbound == self.current.vhosts[&binding.vhost].by_source[&binding.source].all.len() {
            self.remove_exchange(source);
        }
    }

    pub(crate) fn remove_node(&mut self, id: NodeId) {
        let Some(node) = self.current.node(id) else { return };
        self.remove(Definition::Node(node.clone()));
        let keys = NodeKeys(id);
        self.batch.delete(keys.alive()).delete(keys.heartbeat());
        self.batch.put(layout::tombstones().bytes(&keys.prefix()), Bytes::new());
        self.remove_queues(self.current.exclusive_to_node(id));
    }

    /// Removes some leftovers, if there are any.
    pub(crate) fn clear_leftovers(&mut self) {
        let current = self.current;
        self.while_there_is_room(&current.orphaned, |draft, (vhost, end)| draft.unbind_all(vhost, end));
        self.remove_queues(current.departed_nodes().flat_map(|node| current.exclusive_to_node(node)));
    }

    /// Removes some of what a restart ends: queues and exchanges that are not durable, and exclusive queues.
    pub(crate) fn clear_transient(&mut self) {
        let current = self.current;
        let queues = current.all_queues().filter(|queue| queue.spec.ends_with_its_node());
        self.remove_queues(queues.map(|queue| queue.id));
        let exchanges = current.vhosts().flat_map(|vhost| current.exchanges(vhost));
        self.while_there_is_room(exchanges.filter(|exchange| !exchange.durable), Self::remove_exchange);
    }

    pub(crate) fn has_vhost_to_remove(&self, name: &str) -> Result<bool, DefineError> {
        if name == DEFAULT_VHOST {
            return Err(SpecError::new("name", "the default virtual host cannot be deleted").into());
        }
        Ok(self.current.has_vhost(name))
    }

    /// Removes some of what a virtual host holds or, once it is empty, the host itself. `false` if there is none.
    pub(crate) fn shrink_vhost(&mut self, name: &str) -> Result<bool, DefineError> {
        let Some(vhost) = self.current.vhosts.get(name) else { return Ok(false) };
        let is_declared = |exchange: &&Exchange| !PREDECLARED.iter().any(|(name, _)| *name == exchange.name);
        let mut declared = vhost.exchanges.values().filter(is_declared).peekable();
        let is_member =
            |user: &&User| user.permissions.contains_key(name) || user.default_vhost.as_deref() == Some(name);
        let mut members = self.current.users().filter(is_member).peekable();
        if members.peek().is_some() {
            while self.removals.room > 0
                && let Some(mut user) = members.next().cloned()
            {
                user.permissions.remove(name);
                user.default_vhost.take_if(|default| default == name);
                self.charge(&user);
                self.put_user(user)?;
            }
        } else if !vhost.by_target.is_empty() {
            self.while_there_is_room(vhost.by_target.values().flatten(), Self::unbind);
        } else if !vhost.queues.is_empty() {
            self.remove_queues(vhost.queues.values().map(|queue| queue.id));
        } else if declared.peek().is_some() {
            self.while_there_is_room(declared, Self::remove_exchange);
        } else if let Some(policy) = vhost.policies.iter().next() {
            self.remove_policy(name, &policy.name);
        } else {
            vhost.exchanges.values().for_each(|exchange| self.remove_exchange(exchange));
            self.changes.push(Change::Remove(Definition::Vhost(name.into())));
        }
        Ok(true)
    }
}

impl Vhost {
    pub(super) fn has(&self, end: &Target) -> bool {
        match end {
            Target::Queue(name) => self.queues.contains_key(name),
            Target::Exchange(name) => self.exchanges.contains_key(name),
        }
    }

    /// Whether both ends of a binding exist. One that has lost an end is a leftover, and counts for nothing.
    pub(super) fn connects(&self, binding: &Binding) -> bool {
        self.has(&binding.target) && self.exchanges.contains_key(&binding.source)
    }

    /// The bindings to and from a name, leftovers included.
    fn bindings_at(&self, end: &Target) -> impl Iterator<Item = &Arc<Binding>> + use<'_> {
        let from = if let Target::Exchange(name) = end { self.by_source.get(name) } else { None };
        from.into_iter().flat_map(|bindings| &bindings.all).chain(self.by_target.get(end).into_iter().flatten())
    }
}

impl Definitions {
    pub(crate) fn has_leftovers(&self) -> bool {
        !self.orphaned.is_empty() || self.departed_nodes().next().is_some()
    }

    /// Whether a queue or exchange of this name is gone, and has left bindings that a new one would inherit.
    pub(super) fn is_orphaned(&self, vhost: &str, end: Target) -> bool {
        !self.orphaned.is_empty() && self.orphaned.contains(&(vhost.into(), end))
    }

    /// Forgets the names in `orphaned` that exist after all, or have no bindings left.
    pub(super) fn settle_orphaned(&mut self) {
        self.orphaned.retain(|(vhost, end)| {
            self.vhosts.get(vhost).is_some_and(|vhost| !vhost.has(end) && vhost.bindings_at(end).next().is_some())
        });
    }

    fn exclusive_to_node(&self, node: NodeId) -> impl Iterator<Item = QueueId> + use<'_> {
        let from = (ClientId { node, serial: 0 }, QueueId(0));
        self.exclusive.range(from..).take_while(move |(client, _)| client.node == node).map(|(_, queue)| *queue)
    }

    /// The nodes that have exclusive queues and are no members.
    fn departed_nodes(&self) -> impl Iterator<Item = NodeId> {
        let first_from = |node: u64| {
            let from = (ClientId { node: NodeId(node), serial: 0 }, QueueId(0));
            self.exclusive.range(from..).next().map(|(client, _)| client.node)
        };
        let all = std::iter::successors(first_from(0), move |node| first_from(node.0.checked_add(1)?));
        all.filter(|node| self.node(*node).is_none())
    }
}
