//! Identifiers. None is ever used twice.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::time::Timestamp;

/// For keys that the broker gives out itself, which no client can choose so that they collide. Its order is the same in
/// every run, as a simulation needs in order to replay.
pub(crate) type IdMap<K, V> = std::collections::HashMap<K, V, foldhash::fast::FixedState>;

/// One run of one process in the cluster. A node that restarts or is evicted comes back under a new id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId(pub u64);

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// A queue that is deleted and declared again gets a new id, and so shares no key with the old one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct QueueId(pub u64);

/// A connection, anywhere in the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ClientId {
    pub node: NodeId,
    pub serial: u64,
}

impl fmt::Display for ClientId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.node, self.serial)
    }
}

/// Something that holds deliveries from one queue. Unique on its node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ConsumerId(pub(crate) u64);

/// A name for something stored outside any queue: the node that made it, and a number unique there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct UniqueId(pub NodeId, pub u64);

/// `<ms>-<seq>`: when the queue took the message in, and its place in that millisecond. Rises within a queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct MessageId(pub(crate) u64);

const SEQUENCE_BITS: u32 = 20;

impl MessageId {
    pub const MIN: Self = Self(0);
    pub const MAX: Self = Self(u64::MAX);

    /// `None` if no queue could have given out this id.
    pub fn new(ms: u64, sequence: u64) -> Option<Self> {
        (ms >> (64 - SEQUENCE_BITS) == 0 && sequence >> SEQUENCE_BITS == 0)
            .then_some(Self(ms << SEQUENCE_BITS | sequence))
    }

    pub fn time(self) -> Timestamp {
        Timestamp(self.0 >> SEQUENCE_BITS)
    }

    pub fn sequence(self) -> u64 {
        self.0 & ((1 << SEQUENCE_BITS) - 1)
    }

    /// The lowest id above this one.
    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }

    /// The highest id below this one.
    pub fn previous(self) -> Self {
        Self(self.0.saturating_sub(1))
    }

    /// The id for a message that arrives at `now`, after this one. A full millisecond spills into the next.
    pub(crate) fn following(self, now: Timestamp) -> Self {
        self.next().max(Self(now.0 << SEQUENCE_BITS))
    }
}

impl fmt::Display for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.time().0, self.sequence())
    }
}
