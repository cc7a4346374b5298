//! [`Filters`]: which sessions collect each filter.

use std::collections::BTreeSet;
use std::collections::hash_map::Entry;
use std::num::NonZeroU64;

use super::small_set::SmallSet;
use crate::model::filter_keys::FilterKeys;
use crate::model::ids::IdMap;
use crate::model::shard::Slot;

struct Node {
    parent: Option<NonZeroU64>,
    children: u32,
    sessions: SmallSet<Slot>,
}

#[derive(Default)]
pub(super) struct Filters {
    nodes: IdMap<u64, Node>,
    /// The keys that came or went since the other nodes were last told. Absent while the shard loads.
    changed: Option<BTreeSet<u64>>,
}

impl Filters {
    pub(super) fn start_noting_changes(&mut self) {
        self.changed = Some(BTreeSet::new());
    }

    /// Returns the filter's own key.
    pub(super) fn insert(&mut self, keys: FilterKeys, filter: &str, slot: Slot) -> u64 {
        let mut parent = 0;
        for key in keys.path(filter) {
            if let Entry::Vacant(free) = self.nodes.entry(key) {
                free.insert(Node { parent: NonZeroU64::new(parent), children: 0, sessions: SmallSet::Empty });
                self.nodes.get_mut(&parent).into_iter().for_each(|parent| parent.children += 1);
                self.changed.iter_mut().for_each(|changed| changed.extend([key]));
            }
            parent = key;
        }
        self.nodes.get_mut(&parent).into_iter().for_each(|node| node.sessions.insert(slot));
        parent
    }

    pub(super) fn remove(&mut self, mut key: u64, slot: Slot) {
        self.nodes.get_mut(&key).into_iter().for_each(|node| node.sessions.remove(slot));
        while let Entry::Occupied(node) = self.nodes.entry(key)
            && node.get().children == 0
            && node.get().sessions.is_empty()
        {
            self.changed.iter_mut().for_each(|changed| changed.extend([key]));
            let Some(parent) = node.remove().parent else { break };
            key = parent.get();
            self.nodes.get_mut(&key).into_iter().for_each(|parent| parent.children = parent.children.saturating_sub(1));
        }
    }

    /// The sessions that collect any of the topics, in rising order and each once.
    pub(super) fn find(&self, keys: FilterKeys, topics: &[Vec<u8>]) -> Vec<Slot> {
        let mut matched = Vec::new();
        for topic in topics {
            let has = |key| self.nodes.contains_key(&key);
            keys.find(topic, has, |key| matched.extend(has(key).then_some(key)));
        }
        // Thousands of topics may each match the same filter of thousands of sessions.
        matched.sort_unstable();
        matched.dedup();
        let mut slots: Vec<Slot> = matched.iter().flat_map(|key| self.nodes[key].sessions.iter()).collect();
        slots.sort_unstable();
        slots.dedup();
        slots
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = u64> {
        self.nodes.keys().copied()
    }

    /// The keys that were added, and those that were removed.
    pub(super) fn take_changes(&mut self) -> (Vec<u64>, Vec<u64>) {
        let changed = self.changed.as_mut().map(std::mem::take).unwrap_or_default();
        changed.into_iter().partition(|key| self.nodes.contains_key(key))
    }
}
