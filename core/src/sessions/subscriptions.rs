//! [`Subscriptions`]: those of one session, found by their text, their consumer or a topic.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::groups::LiveMember;
use super::source::Source;
use super::streams;
use crate::model::ids::ConsumerId;
use crate::model::stream::StreamStart;
use crate::model::subscription::SubscriptionOptions;
use crate::model::topic::Pattern;
use crate::model::trie::Trie;

/// With more than this many, matching a topic goes through a trie.
const FEW: usize = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SubscriptionState {
    #[default]
    Active,
    /// Its queue is missing, or cannot be consumed now.
    Waiting,
    /// It is attached to a queue that collects something other than the filter that it gave.
    FilterDiffers,
}

pub(super) struct Subscription {
    pub text: String,
    pub source: Source,
    pub options: SubscriptionOptions,
    /// That of [`Source::own_filter`].
    pub pattern: Option<Pattern>,
    pub consumer: Option<ConsumerId>,
    /// For a stream: where its next consumer starts.
    pub start: Option<StreamStart>,
    /// Whether making its queue has failed, as at a limit on queues, and is to be tried again.
    pub awaits_creation: bool,
    /// For a group, while there is a consumer.
    member: Option<Box<LiveMember>>,
}

#[derive(Default)]
pub(super) struct Subscriptions {
    /// Boxed, since a table makes room for several and most sessions have one.
    by_key: HashMap<u64, Box<Subscription>>,
    keys: HashMap<String, u64>,
    by_consumer: HashMap<ConsumerId, u64>,
    by_topic: Option<Box<Trie<u64>>>,
    last_key: u64,
    /// How many have an option that adds to a message which another of them brings.
    marking: usize,
}

fn marks(subscription: &Subscription) -> usize {
    let options = subscription.options;
    usize::from(subscription.pattern.is_some() && (options.id.is_some() || options.retain_as_published))
}

impl Subscriptions {
    pub(super) fn len(&self) -> usize {
        self.keys.len()
    }

    pub(super) fn key_of(&self, text: &str) -> Option<u64> {
        self.keys.get(text).copied()
    }

    pub(super) fn get(&self, key: u64) -> Option<&Subscription> {
        self.by_key.get(&key).map(Box::as_ref)
    }

    pub(super) fn of_consumer(&self, consumer: ConsumerId) -> Option<(u64, &Subscription)> {
        let key = *self.by_consumer.get(&consumer)?;
        Some((key, self.get(key)?))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (u64, &Subscription)> {
        self.by_key.iter().map(|(key, subscription)| (*key, &**subscription))
    }

    /// One that has the same text keeps its key and its consumer, and takes the new options.
    pub(super) fn put(&mut self, text: &str, source: Source, options: SubscriptionOptions) -> u64 {
        self.last_key += 1;
        let key = *self.keys.entry(text.into()).or_insert(self.last_key);
        let pattern = source.own_filter().and_then(|filter| Pattern::from_filter(filter).ok());
        let old = self.by_key.remove(&key);
        self.marking -= old.as_deref().map_or(0, marks);
        let awaits_creation = old.as_ref().is_some_and(|old| old.awaits_creation);
        let (consumer, member, start) = old.map(|old| (old.consumer, old.member, old.start)).unwrap_or_default();
        let start = start.or(streams::is_stream(text, &source).then_some(StreamStart::Next));
        let subscription =
            Subscription { text: text.into(), source, options, pattern, consumer, start, awaits_creation, member };
        self.marking += marks(&subscription);
        self.by_key.insert(key, Box::new(subscription));
        let unindexed: Vec<u64> = match &self.by_topic {
            None if self.len() > FEW => self.by_key.keys().copied().collect(),
            None => Vec::new(),
            Some(_) => vec![key],
        };
        for key in unindexed {
            let trie = self.by_topic.get_or_insert_default();
            self.by_key[&key].pattern.iter().for_each(|pattern| trie.insert(pattern, key));
        }
        key
    }

    pub(super) fn remove(&mut self, key: u64) -> Option<Subscription> {
        let subscription = Subscription { member: None, ..*self.by_key.remove(&key)? };
        self.keys.remove(&subscription.text);
        self.marking -= marks(&subscription);
        subscription.consumer.map(|consumer| self.by_consumer.remove(&consumer));
        if let Some((trie, pattern)) = self.by_topic.as_mut().zip(subscription.pattern.as_ref()) {
            trie.remove(pattern, key);
        }
        Some(subscription)
    }

    /// Returns the one that it had.
    pub(super) fn set_consumer(&mut self, key: u64, consumer: Option<ConsumerId>) -> Option<ConsumerId> {
        let subscription = self.by_key.get_mut(&key)?;
        let old = std::mem::replace(&mut subscription.consumer, consumer);
        subscription.member.take_if(|_| old != consumer);
        old.map(|old| self.by_consumer.remove(&old));
        self.by_consumer.extend(consumer.map(|consumer| (consumer, key)));
        old
    }

    pub(super) fn set_awaits_creation(&mut self, key: u64, awaits: bool) {
        self.by_key.get_mut(&key).into_iter().for_each(|subscription| subscription.awaits_creation = awaits);
    }

    /// Does nothing to a subscription that is not to a stream.
    pub(super) fn set_start(&mut self, key: u64, start: StreamStart) {
        self.by_key.get_mut(&key).into_iter().flat_map(|it| &mut it.start).for_each(|old| *old = start);
    }

    /// Gives a subscription to a group its place among the connected members, unless it has one.
    pub(super) fn join_members(&mut self, key: u64, join: impl FnOnce(ConsumerId) -> Option<Box<LiveMember>>) {
        if let Some(it) = self.by_key.get_mut(&key).filter(|it| matches!(it.source, Source::Group { .. })) {
            it.member = it.member.take().or_else(|| join(it.consumer?));
        }
    }

    /// For a connection that is closing.
    pub(super) fn leave_members(&mut self) {
        self.by_key.values_mut().for_each(|subscription| subscription.member = None);
    }

    /// Whether a message needs [`Self::matching`], or the subscription that brought it tells all.
    pub(super) fn overlaps_matter(&self) -> bool {
        self.marking > 0 && self.len() > 1
    }

    /// Visits those that get their own copy of a message on this topic.
    pub(super) fn matching(&self, topic: &[u8], mut visit: impl FnMut(SubscriptionOptions)) {
        match &self.by_topic {
            Some(trie) => trie.find(topic, |key| visit(self.by_key[key].options)),
            None => {
                let matches = |it: &&Subscription| it.pattern.as_ref().is_some_and(|pattern| pattern.matches(topic));
                self.by_key
                    .values()
                    .map(Box::as_ref)
                    .filter(matches)
                    .for_each(|subscription| visit(subscription.options));
            }
        }
    }
}
