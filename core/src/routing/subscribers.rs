//! [`Subscribers`]: the subscribers that have no queue. They get what is published while they are connected, and the store is not touched.
//!
//! Each node tells the others which patterns it has subscribers for, and is sent only what matches one.

use std::cmp::Reverse;
use std::collections::hash_map::Entry;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use bytes::Bytes;
use foldhash::{HashMap, HashSet};

use super::groups::{self, LiveGroups};
use super::mailbox::Mailbox;
use super::topic_batch::TopicBatch;
use super::trace::{Observation, Tracer};
use crate::cluster::links::Links;
use crate::cluster::{Interest, Payload};
use crate::model::affinity::Affinity;
use crate::model::ids::{ClientId, NodeId, QueueId};
use crate::model::message::{Message, TOPIC_EXCHANGE};
use crate::model::route_stamps::{RouteStamps, Subject};
use crate::model::rules::GroupRules;
use crate::model::topic::Pattern;
use crate::model::trace::TraceKind;
use crate::model::trie::Trie;
use crate::system::local::LocalNode;
use crate::system::read_mostly::ReadMostly;

#[derive(Clone, Copy, Debug, Default)]
pub struct SubscribeOptions {
    /// Caps the QoS of what it gets.
    pub qos: u8,
    /// Leaves out what this client publishes itself.
    pub no_local: bool,
    /// Of a client's subscriptions that have this set and match a message, only one with the highest QoS gets it.
    pub merged: bool,
    /// Leaves out what it would get above QoS 0, which reaches it through a queue.
    pub queued: bool,
}

/// Narrows a subscription in a way that no pattern can.
pub type TopicFilter = Arc<dyn Fn(&[u8]) -> bool + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Subscriber {
    pub mailbox: Arc<Mailbox>,
    pub key: u64,
    pub options: SubscribeOptions,
    pub filter: Option<TopicFilter>,
}

impl PartialEq for Subscriber {
    fn eq(&self, other: &Self) -> bool {
        (self.mailbox.client, self.key) == (other.mailbox.client, other.key)
    }
}

impl Eq for Subscriber {}

impl Hash for Subscriber {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (self.mailbox.client, self.key).hash(hasher);
    }
}

pub(crate) struct Subscribers {
    local: Arc<LocalNode>,
    links: Arc<Links>,
    index: ReadMostly<Index>,
    stamps: Arc<RouteStamps>,
    groups: LiveGroups,
    tracer: Arc<Tracer>,
}

#[derive(Default)]
struct Index {
    local: HashMap<String, Trie<Subscriber>>,
    remote: HashMap<String, Trie<NodeId>>,
    /// How many local subscribers each interest has. Only kept in a cluster.
    counts: HashMap<Interest, usize>,
    by_node: HashMap<NodeId, HashSet<Interest>>,
}

/// Who gets the messages on one topic.
#[derive(Default)]
pub(crate) struct Audience {
    /// Those of one client stand together.
    pub(super) local: Vec<Subscriber>,
    pub(super) nodes: Vec<NodeId>,
    /// Only set if there are nodes.
    pub(super) topic: Bytes,
}

impl Audience {
    /// Another node counts as one, however many subscribers it has.
    pub(crate) fn len(&self) -> usize {
        self.local.len() + self.nodes.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl Index {
    fn audience(&self, vhost: &str, topic: &[u8], publisher: Option<ClientId>) -> Audience {
        let mut audience = self.local_audience(vhost, topic, publisher);
        self.remote.get(vhost).into_iter().for_each(|trie| trie.find_topic(topic, |node| audience.nodes.push(*node)));
        audience.nodes.sort_unstable();
        audience.nodes.dedup();
        if !audience.nodes.is_empty() {
            audience.topic = Bytes::copy_from_slice(topic);
        }
        audience
    }

    fn local_audience(&self, vhost: &str, topic: &[u8], publisher: Option<ClientId>) -> Audience {
        let mut audience = Audience::default();
        self.local
            .get(vhost)
            .into_iter()
            .for_each(|trie| trie.find_topic(topic, |found| audience.local.push(found.clone())));
        audience.local.retain(|subscriber| subscriber.mailbox.access.is_sent(vhost, topic));
        audience
            .local
            .retain(|subscriber| !(subscriber.options.no_local && Some(subscriber.mailbox.client) == publisher));
        audience.local.retain(|subscriber| subscriber.filter.as_ref().is_none_or(|passes| passes(topic)));
        audience
            .local
            .sort_unstable_by_key(|it| (it.mailbox.client.serial, it.options.merged, Reverse(it.options.qos)));
        audience.local.dedup_by(|later, kept| kept.options.merged && later.mailbox.client == kept.mailbox.client);
        audience
    }
}

fn subject((vhost, pattern): &Interest) -> Subject {
    Subject::pattern(vhost, TOPIC_EXCHANGE, pattern)
}

impl Subscribers {
    pub(crate) fn new(local: Arc<LocalNode>, links: Arc<Links>, stamps: Arc<RouteStamps>, tracer: Arc<Tracer>) -> Self {
        Self { local, links, index: ReadMostly::default(), stamps, groups: LiveGroups::default(), tracer }
    }

    pub(super) fn audience(&self, vhost: &str, topic: &[u8], publisher: Option<ClientId>) -> Audience {
        self.index.read().audience(vhost, topic, publisher)
    }

    /// The one connected member of a group that gets a message of QoS 0. `None` if none is connected.
    pub(super) fn member_of(&self, group: QueueId, rules: GroupRules, affinity: Affinity) -> Option<Audience> {
        let topic = groups::topic_of(group, self.groups.pick(group, rules, affinity)?);
        Some(self.audience(groups::MEMBERS_VHOST, &topic, None)).filter(|audience| !audience.is_empty())
    }

    /// How many subscriptions on this node name each of the topics, without wildcards.
    pub(crate) fn count_exact(&self, vhost: &str, topics: &[Vec<u8>]) -> Vec<u64> {
        let index = self.index.read();
        let trie = index.local.get(vhost);
        topics.iter().map(|topic| trie.map_or(0, |trie| trie.count_exact(topic) as u64)).collect()
    }

    /// The topics with this prefix that subscriptions on this node name. `None` if they are too many or too long.
    pub(crate) fn exact_topics(&self, vhost: &str, prefix: &[u8], max: usize) -> Option<Vec<Vec<u8>>> {
        const BYTES_MAX: usize = 8 << 20;
        let (index, mut bytes) = (self.index.read(), 0);
        let topics = index.local.get(vhost).into_iter().flat_map(|trie| trie.exact_topics(prefix)).enumerate();
        let within_limits = |(earlier, topic): (usize, Vec<u8>)| {
            bytes += topic.len();
            (earlier < max && bytes <= BYTES_MAX).then_some(topic)
        };
        topics.map(within_limits).collect()
    }

    /// What this node's clients subscribe to, in no order.
    pub(crate) fn patterns(&self, vhost: &str, max: usize) -> Vec<Pattern> {
        self.index.read().local.get(vhost).into_iter().flat_map(Trie::patterns).take(max).collect()
    }

    /// Exchanges all interests afresh with a node whose link has just come up.
    pub(crate) fn link_opened(&self, peer: NodeId) {
        self.remove_interests(peer, None);
        // Sent under the lock, so that the list cannot cross with news of a later change.
        let index = self.index.read();
        self.links.send(peer, Payload::Interested(index.counts.keys().cloned().collect()));
    }

    pub(crate) fn subscribe(&self, interest: Interest, subscriber: Subscriber) {
        let mut index = self.index.write();
        index.local.entry(interest.0.clone()).or_default().insert(&interest.1, subscriber);
        self.groups.add(&interest);
        if self.local.is_clustered() {
            let count = index.counts.entry(interest.clone()).or_default();
            *count += 1;
            if *count == 1 {
                // Under the lock, so that it cannot cross with the full list that a new link starts with.
                self.links.broadcast(|| Payload::Interested(vec![interest.clone()]));
            }
        }
        self.stamps.note_change([subject(&interest)]);
    }

    /// Gives a subscriber new options, with no moment in which it would miss a message.
    pub(crate) fn replace(&self, interest: &Interest, subscriber: Subscriber) {
        if let Some(trie) = self.index.write().local.get_mut(&interest.0) {
            trie.remove(&interest.1, subscriber.clone());
            trie.insert(&interest.1, subscriber);
        }
        self.stamps.note_change([subject(interest)]);
    }

    pub(crate) fn unsubscribe(&self, interest: Interest, subscriber: Subscriber) {
        let mut index = self.index.write();
        self.groups.remove(&interest);
        index.local.get_mut(&interest.0).into_iter().for_each(|trie| trie.remove(&interest.1, subscriber.clone()));
        self.stamps.note_change([subject(&interest)]);
        if let Entry::Occupied(mut count) = index.counts.entry(interest) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                let (interest, _) = count.remove_entry();
                self.links.broadcast(|| Payload::NotInterested(interest.clone()));
            }
        }
    }

    pub(crate) fn add_interests(&self, node: NodeId, interests: Vec<Interest>) {
        let mut index = self.index.write();
        let subjects: Vec<_> = interests.iter().map(subject).collect();
        for interest in interests {
            self.groups.add(&interest);
            index.remote.entry(interest.0.clone()).or_default().insert(&interest.1, node);
            index.by_node.entry(node).or_default().insert(interest);
        }
        self.stamps.note_change(subjects);
    }

    /// Removes one interest of a node, or all.
    pub(crate) fn remove_interests(&self, node: NodeId, interest: Option<Interest>) {
        let mut index = self.index.write();
        let removed = match interest {
            Some(interest) => index.by_node.get_mut(&node).and_then(|all| all.take(&interest)).into_iter().collect(),
            None => index.by_node.remove(&node).unwrap_or_default(),
        };
        removed.iter().for_each(|interest| self.groups.remove(interest));
        for (vhost, pattern) in &removed {
            index.remote.get_mut(vhost).into_iter().for_each(|trie| trie.remove(pattern, node));
        }
        self.stamps.note_change(removed.iter().map(subject));
    }

    /// Sends all that has been gathered, and leaves the batch empty.
    pub(crate) fn send(&self, gathered: &mut TopicBatch) {
        if gathered.is_empty() {
            return;
        }
        let (now, (local, remote)) = (self.local.steady().now().time, gathered.take());
        for (mailbox, runs) in local {
            if let Some((reason, message)) = mailbox.post_topic_messages(runs, now) {
                let parts = message.parts();
                self.tracer
                    .observe(&Observation::at_client(TraceKind::Dropped, &mailbox, Some(&parts)).because(reason));
            }
        }
        for (to, batches) in remote {
            batches.into_iter().for_each(|(vhost, messages)| self.links.send_topic_messages(to, vhost, messages));
        }
    }

    /// Passes on what another node has sent for this node's subscribers.
    pub(crate) fn receive_topic_messages(&self, vhost: &str, messages: Vec<(Bytes, Message)>) {
        let mut gathered = TopicBatch::default();
        for same_topic in messages.chunk_by(|(a, _), (b, _)| a == b) {
            let audience = self.index.read().local_audience(vhost, &same_topic[0].0, None);
            same_topic.iter().for_each(|(_, message)| gathered.add(vhost, &audience, message, message.parts().qos));
        }
        self.send(&mut gathered);
    }
}
