//! What an operator asks of every node at once: how it is doing, who is connected, and who consumes a queue.

use std::net::SocketAddr;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Broker;
use super::node::Node;
use super::traffic::Traffic;
use crate::client::Mailbox;
use crate::model::ids::{ClientId, NodeId, QueueId};
use crate::model::message::Protocol;
use crate::model::stats::StallCause;
use crate::model::time::Timestamp;
use crate::store::layout;

pub(super) const CALL: &str = "survey";
/// How many of its stalled queues a node names.
const STALLED_NAMED_MAX: usize = 20;

/// In bytes, as far as the process can tell. Publishers are held back at the limits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resources {
    pub memory_used: Option<u64>,
    pub memory_limit: Option<u64>,
    pub disk_free: Option<u64>,
    pub disk_free_limit: Option<u64>,
}

/// Over the queues that one node owns, without the internal ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueTotals {
    pub queues: u64,
    pub ready: u64,
    pub unacked: u64,
    pub delayed: u64,
    pub bytes: u64,
    pub consumers: u64,
    pub stalled: u64,
}

impl std::iter::Sum for QueueTotals {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, one| Self {
            queues: sum.queues + one.queues,
            ready: sum.ready + one.ready,
            unacked: sum.unacked + one.unacked,
            delayed: sum.delayed + one.delayed,
            bytes: sum.bytes + one.bytes,
            consumers: sum.consumers + one.consumers,
            stalled: sum.stalled + one.stalled,
        })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeStatus {
    pub version: String,
    pub started: Timestamp,
    /// Why it takes no clients, if it does not.
    pub unready: Option<String>,
    /// What it is short of.
    pub alarm: Option<String>,
    pub resources: Resources,
    /// In the order of [`Protocol::ALL`].
    pub traffic: [Traffic; Protocol::ALL.len()],
    pub queues: QueueTotals,
    /// Those that have been stalled longest, each with the messages in it.
    pub stalled: Vec<(Timestamp, QueueId, StallCause, u64)>,
}

/// How this node stands with the store and the other nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reach {
    pub store: bool,
    pub members: usize,
    /// The other members that it has a link to.
    pub linked: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConnectionInfo {
    pub id: ClientId,
    pub protocol: Protocol,
    pub vhost: String,
    pub name: Option<String>,
    pub username: Option<String>,
    pub peer: Option<SocketAddr>,
}

impl ConnectionInfo {
    pub(super) fn of(mailbox: &Mailbox) -> Self {
        let identity = &mailbox.identity;
        Self {
            id: mailbox.client,
            protocol: identity.protocol,
            vhost: identity.vhost.clone(),
            name: identity.name.clone(),
            username: identity.username.clone(),
            peer: identity.peer,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConnectionFilter {
    pub id: Option<ClientId>,
    pub vhost: Option<String>,
    pub protocol: Option<Protocol>,
    /// Part of the name, the user's name or the address.
    pub search: Option<String>,
    /// How many to describe. The rest are only counted.
    pub max: usize,
}

impl ConnectionFilter {
    fn lets_through(&self, mailbox: &Mailbox) -> bool {
        let identity = &mailbox.identity;
        let is_found = |part: &str| {
            [&identity.name, &identity.username].into_iter().flatten().any(|text| text.contains(part))
                || identity.peer.is_some_and(|peer| peer.to_string().contains(part))
        };
        self.id.is_none_or(|id| id == mailbox.client)
            && self.vhost.as_ref().is_none_or(|vhost| *vhost == identity.vhost)
            && self.protocol.is_none_or(|protocol| protocol == identity.protocol)
            && self.search.as_deref().is_none_or(is_found)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConsumerInfo {
    pub connection: ConnectionInfo,
    /// Whether messages are sent to it unasked. If not, it holds what it took, or is waiting in a take.
    pub is_attached: bool,
    pub unacked: u64,
    /// How many more it can be sent now.
    pub room: u32,
}

#[derive(Serialize, Deserialize)]
enum Question {
    Status,
    Connections(ConnectionFilter),
    Consumers(QueueId),
}

impl Broker {
    /// Of every member, or `None` for one that did not answer.
    pub async fn node_statuses(&self) -> Vec<(NodeId, Option<NodeStatus>)> {
        let mut answers = self.survey::<NodeStatus>(&Question::Status).await;
        let mut answer_of = |id| answers.extract_if(.., |(node, _)| *node == id).next().map(|(_, status)| status);
        self.definitions().nodes().map(|node| (node.id, answer_of(node.id))).collect()
    }

    /// The first that match, by node and then oldest first, and how many match in all.
    pub async fn connections(&self, filter: ConnectionFilter) -> (Vec<ConnectionInfo>, usize) {
        let max = filter.max;
        let answers = self.survey::<(Vec<ConnectionInfo>, usize)>(&Question::Connections(filter)).await;
        let count = answers.iter().map(|(_, (_, count))| count).sum();
        (answers.into_iter().flat_map(|(_, (found, _))| found).take(max).collect(), count)
    }

    /// On all nodes. Claims belong to no connection, so their makers are not among them.
    pub async fn consumers(&self, queue: QueueId) -> Vec<ConsumerInfo> {
        let answers = self.survey::<Vec<ConsumerInfo>>(&Question::Consumers(queue)).await;
        let mut all: Vec<_> = answers.into_iter().flat_map(|(_, consumers)| consumers).collect();
        all.sort_by_key(|consumer| consumer.connection.id);
        all
    }

    pub fn resources(&self) -> Resources {
        *self.node.resources.lock()
    }

    pub fn set_resources(&self, resources: Resources) {
        *self.node.resources.lock() = resources;
    }

    pub fn reach(&self) -> Reach {
        let members = self.definitions().nodes().count();
        let store = self.node.store_trouble.lock().is_none();
        Reach { store, members, linked: self.node.peers.linked() }
    }

    async fn survey<T: DeserializeOwned>(&self, question: &Question) -> Vec<(NodeId, T)> {
        let answers = self.call_all(CALL, layout::encode(question)).await;
        answers.into_iter().filter_map(|(node, answer)| Some((node, postcard::from_bytes(&answer).ok()?))).collect()
    }

    pub(super) fn answer_survey(&self, question: &[u8]) -> Option<Bytes> {
        Some(match postcard::from_bytes(question).ok()? {
            Question::Status => layout::encode(&self.status()),
            Question::Connections(filter) => layout::encode(&self.node.connections(&filter)),
            Question::Consumers(queue) => {
                let port = self.node.ports.read().get(&queue).cloned();
                layout::encode(&port.map(|port| port.consumers()).unwrap_or_default())
            }
        })
    }

    fn status(&self) -> NodeStatus {
        let (now, settings) = (self.now(), self.settings());
        let (mut queues, mut stalled) = (QueueTotals::default(), Vec::new());
        for (queue, stats) in self.owned_queues().iter().filter(|(queue, _)| !queue.spec.internal) {
            queues.queues += 1;
            queues.ready += stats.ready.count;
            queues.unacked += stats.unacked.count;
            queues.delayed += stats.delayed.count;
            queues.bytes += stats.total().bytes;
            queues.consumers += u64::from(stats.consumers);
            let stall = stats.stall(now, &settings);
            stalled.extend(stall.map(|stall| (stall.since, queue.id, stall.cause, stats.total().count)));
        }
        queues.stalled = stalled.len() as u64;
        stalled.sort_unstable_by_key(|(since, queue, ..)| (*since, *queue));
        stalled.truncate(STALLED_NAMED_MAX);
        NodeStatus {
            version: env!("CARGO_PKG_VERSION").into(),
            started: self.node.started,
            unready: self.unready_reason(),
            alarm: self.alarm().map(|alarm| alarm.name().into()),
            resources: self.resources(),
            traffic: Protocol::ALL.map(|protocol| self.node.meters.of(protocol).read()),
            queues,
            stalled,
        }
    }
}

impl Node {
    fn connections(&self, filter: &ConnectionFilter) -> (Vec<ConnectionInfo>, usize) {
        // Connecting needs this lock, so the search comes after it.
        let mut found: Vec<_> = self.clients.lock().values().cloned().collect();
        found.retain(|mailbox| filter.lets_through(mailbox));
        found.sort_unstable_by_key(|mailbox| mailbox.client);
        (found.iter().take(filter.max).map(|mailbox| ConnectionInfo::of(mailbox)).collect(), found.len())
    }
}
