//! What makes several nodes one broker: membership through the store, and links between the members.
//!
//! There is no consensus here. The store orders every change of membership, and fences decide who may write.
//! What comes over a link is reported to an observer, so this layer knows nothing of queues or subscribers.

pub(crate) mod calls;
pub(crate) mod links;
pub(crate) mod membership;

use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedSemaphorePermit, mpsc};

use crate::catalog::definitions::NodeRecord;
use crate::model::command::{Commands, Notice};
use crate::model::ids::{NodeId, QueueId};
use crate::model::message::Message;
use crate::model::shard::ShardMessage;
use crate::model::time::Timestamp;
use crate::model::topic::Pattern;

/// Rises with any change to a [`Frame`] that an older node would misread. Nodes with different ones do not link.
pub const LINK_VERSION: u32 = 6;

/// A virtual host, and a pattern in it that some node has subscribers for.
pub(crate) type Interest = (String, Pattern);

#[derive(Clone)]
pub struct ClusterOptions {
    /// Where the other nodes can reach this one.
    pub address: String,
    pub network: Arc<dyn Network>,
}

/// Makes links between nodes. Each end must prove to the other that it has `secret`, which the store keeps.
#[async_trait]
pub trait Network: Send + Sync + 'static {
    /// The links that others open to this node, until the receiver is dropped.
    fn listen(&self, own: NodeId, secret: Bytes) -> mpsc::Receiver<(NodeId, Link)>;

    async fn connect(&self, own: NodeId, peer: &NodeRecord, secret: Bytes) -> io::Result<Link>;
}

/// Frames arrive in order, and none is lost before the link ends. Dropping either half ends it.
///
/// The channels need no bound: publishers' windows and consumers' credit bound what queues exchange, and topic messages
/// have a budget that a frame holds until it is dropped.
pub struct Link {
    pub outgoing: mpsc::UnboundedSender<Frame>,
    pub incoming: mpsc::UnboundedReceiver<Frame>,
}

impl Link {
    /// Two ends that are joined to each other.
    pub fn pair() -> (Self, Self) {
        let ((to_b, from_a), (to_a, from_b)) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        (Self { outgoing: to_b, incoming: from_b }, Self { outgoing: to_a, incoming: from_a })
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Frame {
    payload: Payload,
    #[serde(skip)]
    _budget: Option<OwnedSemaphorePermit>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Payload {
    Commands {
        queue: QueueId,
        commands: Commands,
    },
    Notices {
        queue: QueueId,
        session: u64,
        notices: Vec<Notice>,
    },
    /// The sender has let go of a queue that is now the receiver's.
    Released(QueueId),
    /// The sender has applied the definitions up to this version.
    Applied(u64),
    Interested(Vec<Interest>),
    NotInterested(Interest),
    TopicMessages {
        vhost: String,
        messages: Vec<(Bytes, Message)>,
    },
    Call {
        call: u64,
        name: String,
        request: Bytes,
    },
    Return {
        call: u64,
        answer: Option<Bytes>,
    },
    Shard(ShardMessage),
    /// The serial of a client.
    Kick(u64),
    /// A pong shows that all before its ping has been dealt with, and that the link is alive.
    Ping(u64),
    Pong(u64),
    /// The sender's steady time.
    Time(Timestamp),
}
