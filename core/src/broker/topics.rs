//! Subscribers that have no queue: they get what is published while they are connected, and the store is not touched.
//!
//! Each node tells the others which patterns it has subscribers for, and is sent only what matches one.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use foldhash::{HashMap, HashSet};

use super::node::Node;
use crate::client::{Mailbox, SubscribeOptions, TopicMessage};
use crate::cluster::Payload;
use crate::model::ids::{ClientId, NodeId};
use crate::model::message::Message;
use crate::model::time::Timestamp;
use crate::model::topic::Pattern;
use crate::model::trie::Trie;

/// A virtual host, and a pattern in it.
pub(crate) type Interest = (String, Pattern);
/// Messages, each with the topic that it was routed to.
pub(crate) type Addressed = Vec<(Bytes, Message)>;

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

#[derive(Default)]
pub(crate) struct Subscribers {
    local: HashMap<String, Trie<Subscriber>>,
    remote: HashMap<String, Trie<NodeId>>,
    /// How many local subscribers each interest has. Only kept in a cluster.
    counts: HashMap<Interest, usize>,
    by_node: HashMap<NodeId, HashSet<Interest>>,
}

/// Who gets the messages on one topic.
#[derive(Default)]
pub(crate) struct Audience {
    local: Vec<Subscriber>,
    nodes: Vec<NodeId>,
    /// Only set if there are nodes.
    topic: Bytes,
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

impl Subscribers {
    pub(crate) fn audience(&self, vhost: &str, topic: &[u8], publisher: Option<ClientId>) -> Audience {
        let mut audience = self.local_audience(vhost, topic, publisher);
        self.remote.get(vhost).into_iter().for_each(|trie| trie.find(topic, |node| audience.nodes.push(*node)));
        audience.nodes.sort_unstable();
        audience.nodes.dedup();
        if !audience.nodes.is_empty() {
            audience.topic = Bytes::copy_from_slice(topic);
        }
        audience
    }

    fn local_audience(&self, vhost: &str, topic: &[u8], publisher: Option<ClientId>) -> Audience {
        let mut audience = Audience::default();
        self.local.get(vhost).into_iter().for_each(|trie| trie.find(topic, |found| audience.local.push(found.clone())));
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

    pub(crate) fn interests(&self) -> impl Iterator<Item = &Interest> {
        self.counts.keys()
    }
}

impl Node {
    pub(crate) fn subscribe(&self, interest: Interest, subscriber: Subscriber) {
        let mut topics = self.topics.write();
        topics.local.entry(interest.0.clone()).or_default().insert(&interest.1, subscriber);
        if self.clustered {
            let count = topics.counts.entry(interest.clone()).or_default();
            *count += 1;
            if *count == 1 {
                // Under the lock, so that it cannot cross with the full list that a new link starts with.
                self.peers.broadcast(|| Payload::Interested(vec![interest.clone()]));
            }
        }
        self.routing_version.fetch_add(1, Ordering::Release);
    }

    pub(crate) fn unsubscribe(&self, interest: Interest, subscriber: Subscriber) {
        let mut topics = self.topics.write();
        topics.local.get_mut(&interest.0).into_iter().for_each(|trie| trie.remove(&interest.1, subscriber.clone()));
        if let Entry::Occupied(mut count) = topics.counts.entry(interest) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                let (interest, _) = count.remove_entry();
                self.peers.broadcast(|| Payload::NotInterested(interest.clone()));
            }
        }
        self.routing_version.fetch_add(1, Ordering::Release);
    }

    pub(crate) fn add_interests(&self, node: NodeId, interests: Vec<Interest>) {
        let mut topics = self.topics.write();
        for interest in interests {
            topics.remote.entry(interest.0.clone()).or_default().insert(&interest.1, node);
            topics.by_node.entry(node).or_default().insert(interest);
        }
        self.routing_version.fetch_add(1, Ordering::Release);
    }

    /// Removes one interest of a node, or all.
    pub(crate) fn remove_interests(&self, node: NodeId, interest: Option<Interest>) {
        let mut topics = self.topics.write();
        let removed = match interest {
            Some(interest) => topics.by_node.get_mut(&node).and_then(|all| all.take(&interest)).into_iter().collect(),
            None => topics.by_node.remove(&node).unwrap_or_default(),
        };
        for (vhost, pattern) in removed {
            topics.remote.get_mut(&vhost).into_iter().for_each(|trie| trie.remove(&pattern, node));
        }
        self.routing_version.fetch_add(1, Ordering::Release);
    }

    /// Passes on what another node has sent for this node's subscribers.
    pub(crate) fn receive_topic_messages(&self, vhost: &str, messages: Vec<(Bytes, Message)>) {
        let mut outgoing = Outgoing::default();
        for same_topic in messages.chunk_by(|(a, _), (b, _)| a == b) {
            let audience = self.topics.read().local_audience(vhost, &same_topic[0].0, None);
            same_topic.iter().for_each(|(_, message)| outgoing.add(vhost, &audience, message, message.parts().qos));
        }
        outgoing.send(self);
    }
}

/// Topic messages, gathered so that each subscriber and each node gets one batch.
#[derive(Default)]
pub(crate) struct Outgoing {
    local: HashMap<u64, (Arc<Mailbox>, Vec<TopicMessage>)>,
    remote: BTreeMap<NodeId, Vec<(String, Addressed)>>,
}

impl Outgoing {
    pub(crate) fn add(&mut self, vhost: &str, audience: &Audience, message: &Message, qos: u8) {
        for subscriber in &audience.local {
            let (mailbox, qos) = (&subscriber.mailbox, qos.min(subscriber.options.qos));
            if qos > 0 && subscriber.options.queued {
                continue;
            }
            let (_, batch) = self.local.entry(mailbox.client.serial).or_insert_with(|| (mailbox.clone(), Vec::new()));
            batch.push(TopicMessage { key: subscriber.key, qos, message: message.clone(), arrived: Timestamp(0) });
        }
        for node in &audience.nodes {
            let batches = self.remote.entry(*node).or_default();
            let addressed = (audience.topic.clone(), message.clone());
            match batches.last_mut() {
                Some((last, batch)) if last == vhost => batch.push(addressed),
                _ => batches.push((vhost.into(), vec![addressed])),
            }
        }
    }

    pub(crate) fn send(&mut self, node: &Node) {
        // Taken, not drained, so that an idle publisher keeps no table the size of its last audience.
        let mut now = None;
        for (mailbox, mut batch) in std::mem::take(&mut self.local).into_values() {
            let now = *now.get_or_insert_with(|| node.clock.now());
            batch.iter_mut().for_each(|message| message.arrived = now);
            mailbox.post_topic_messages(batch);
        }
        for (to, batches) in std::mem::take(&mut self.remote) {
            batches.into_iter().for_each(|(vhost, messages)| node.peers.send_topic_messages(to, vhost, messages));
        }
    }
}
