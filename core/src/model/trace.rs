//! [`TraceEvent`]: one thing that happened to one message, as an operator is shown it.

use std::net::SocketAddr;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::ids::{MessageId, NodeId};
use super::message::Protocol;
use super::time::Timestamp;
use super::topic::Pattern;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum TraceKind {
    /// It was sent on to queues or subscribers. A queue may still refuse it.
    Published,
    Delivered,
    /// It left a queue as a dead letter.
    DeadLettered,
    /// It matched no queue and no subscriber.
    Unrouted,
    Refused,
    /// It was accepted, and then removed before a consumer had finished with it.
    Dropped,
}

impl TraceKind {
    /// The kinds of which a sample is kept even while nobody traces.
    pub const LOSSES: [Self; 3] = [Self::Unrouted, Self::Refused, Self::Dropped];

    pub fn name(self) -> &'static str {
        match self {
            Self::Published => "published",
            Self::Delivered => "delivered",
            Self::DeadLettered => "dead_lettered",
            Self::Unrouted => "unrouted",
            Self::Refused => "refused",
            Self::Dropped => "dropped",
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TraceEvent {
    pub time: Timestamp,
    pub node: NodeId,
    pub kind: TraceKind,
    pub reason: Option<String>,
    /// Missing if the message was only on disk when it was dropped.
    pub message: Option<TracedMessage>,
    pub id: Option<MessageId>,
    /// The first of the queues that it went to, or the one that it came from.
    pub queues: Vec<String>,
    pub queue_count: u32,
    /// Another node counts as one, and so does a shard of sessions.
    pub subscribers: u32,
    /// Who published it, or whom it was meant for.
    pub client: Option<TracedClient>,
    /// For a loss in the sample: when one like it was first seen.
    pub since: Option<Timestamp>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TracedMessage {
    pub protocol: Protocol,
    pub exchange: String,
    /// As a routing key. A very long one is cut.
    pub key: Vec<u8>,
    pub from: String,
    pub body_bytes: u64,
    /// The start of the body. The sample keeps none, and only someone who may read the message is given it.
    pub body: Option<Bytes>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TracedClient {
    /// Its client id or connection name, or else the id of its connection.
    pub name: String,
    pub username: Option<String>,
    pub peer: Option<SocketAddr>,
}

/// An event must meet all the conditions that are set.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TraceFilter {
    pub vhost: String,
    /// For the topic, or the routing key as a topic.
    pub topic: Option<Pattern>,
    pub exchange: Option<String>,
    pub queue: Option<String>,
    /// The name, id or user of the publisher or the receiver.
    pub client: Option<String>,
}

/// What a trace has seen since it was last asked.
#[derive(Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TracePage {
    /// The oldest first.
    pub events: Vec<TraceEvent>,
    /// Events that matched and found the buffer full.
    pub missed: u64,
    /// The members that did not answer, or that run as many traces as they may.
    pub silent_nodes: Vec<NodeId>,
}
