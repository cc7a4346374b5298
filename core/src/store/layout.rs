//! Every stored key, and the encoding of values. `docs/cluster.md` has the same as a table.
//!
//! A key is a tag byte followed by big-endian numbers and further tags, so keys sort as their numbers do.

use std::ops::Range;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use triq_storage::StoreError;

use crate::model::ids::{MessageId, NodeId, QueueId, UniqueId};
use crate::model::time::Timestamp;

/// Rises with any change that an older triq would misread.
pub const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Debug)]
pub(crate) struct Key(Vec<u8>);

impl Key {
    fn new(tag: u8) -> Self {
        let mut bytes = Vec::with_capacity(32);
        bytes.push(tag);
        Self(bytes)
    }

    pub(crate) fn byte(mut self, byte: u8) -> Self {
        self.0.push(byte);
        self
    }

    pub(crate) fn number(self, number: u64) -> Self {
        self.bytes(&number.to_be_bytes())
    }

    pub(crate) fn unique(self, id: UniqueId) -> Self {
        self.number(id.0.0).number(id.1)
    }

    pub(crate) fn bytes(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }

    /// All keys that start with this one.
    pub(crate) fn range(self) -> Range<Bytes> {
        let mut end = self.0.clone();
        while end.pop_if(|byte| *byte == u8::MAX).is_some() {}
        *end.last_mut().expect("a key starts with an ASCII tag") += 1;
        self.0.into()..end.into()
    }

    /// The keys that are this one followed by a message id in `ids`.
    pub(crate) fn ids(self, ids: &Range<MessageId>) -> Range<Bytes> {
        self.clone().number(ids.start.0).into()..self.number(ids.end.0).into()
    }
}

impl From<Key> for Bytes {
    fn from(key: Key) -> Self {
        key.0.into()
    }
}

impl std::ops::Deref for Key {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

/// The number that ends `back` bytes before the end of `key`.
pub(crate) fn number_at(key: &[u8], back: usize) -> Result<u64, StoreError> {
    let bytes = key.len().checked_sub(back).and_then(|end| key[..end].last_chunk());
    bytes.map(|bytes| u64::from_be_bytes(*bytes)).ok_or_else(|| damaged(key, "it is too short"))
}

pub(crate) fn format() -> Key {
    Key::new(b'F')
}

pub(crate) fn link_secret() -> Key {
    Key::new(b'S')
}

pub(crate) fn definitions_version() -> Key {
    Key::new(b'V')
}

/// Followed by a kind and what identifies the definition within it.
pub(crate) fn definitions() -> Key {
    Key::new(b'D')
}

/// Followed by a version and the change's place within it.
pub(crate) fn definitions_log() -> Key {
    Key::new(b'L')
}

/// Followed by a node id.
pub(crate) fn heartbeats() -> Key {
    Key::new(b'l')
}

/// Followed by a chunk number.
pub(crate) fn blob(id: UniqueId) -> Key {
    Key::new(b'b').unique(id)
}

/// Followed by the key under which the holder lists its hold.
pub(crate) fn blob_holders(id: UniqueId) -> Key {
    Key::new(b'h').unique(id)
}

/// Followed by a blob's id and the key of a hold on it that has ended.
pub(crate) fn released_blobs() -> Key {
    Key::new(b'r')
}

/// Followed by the prefix of a queue or node that is gone, and whose keys are yet to be cleared.
pub(crate) fn tombstones() -> Key {
    Key::new(b'x')
}

/// Followed by a name. Under a queue's or node's prefix, this lists the blobs that it holds.
pub(crate) fn blob_holds(prefix: &[u8]) -> Key {
    Key(prefix.into()).byte(b'B')
}

/// Followed by the record's own key.
pub(crate) fn records(space: &str) -> Key {
    Key::new(b'K').bytes(space.as_bytes()).byte(0)
}

/// Lists the blob of the record with this stored key, if it has one.
pub(crate) fn record_hold(record: &[u8]) -> Key {
    Key::new(b'R').bytes(record)
}

pub(crate) fn all_under(prefix: &[u8]) -> Range<Bytes> {
    Key(prefix.into()).range()
}

#[derive(Clone, Copy)]
pub(crate) struct NodeKeys(pub NodeId);

impl NodeKeys {
    pub(crate) fn prefix(self) -> Key {
        Key::new(b'n').number(self.0.0)
    }

    /// Exists, empty, from the node's joining to its leaving. Guards rest on it.
    pub(crate) fn alive(self) -> Key {
        self.prefix().byte(b'a')
    }

    pub(crate) fn heartbeat(self) -> Key {
        heartbeats().number(self.0.0)
    }

    pub(crate) fn lane(self, lane: u8) -> Key {
        self.prefix().byte(b't').byte(lane)
    }

    pub(crate) fn staging_hold(self, blob: UniqueId) -> Key {
        blob_holds(&self.prefix()).unique(blob)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct QueueKeys(pub QueueId);

impl QueueKeys {
    pub(crate) fn prefix(self) -> Key {
        Key::new(b'q').number(self.0.0)
    }

    pub(crate) fn fence(self) -> Key {
        self.prefix().byte(b'F')
    }

    pub(crate) fn head(self) -> Key {
        self.prefix().byte(b'H')
    }

    /// Followed by an inbox record's id.
    pub(crate) fn inbox(self) -> Key {
        self.prefix().byte(b'I')
    }

    /// The memory of a non-durable queue, between two owners.
    pub(crate) fn handover(self) -> Key {
        self.prefix().byte(b'M')
    }

    /// These three are followed by the id of the pack's last message, so a scan from any id starts at the pack with it.
    pub(crate) fn packs(self, priority: u8) -> Key {
        self.prefix().byte(b'p').byte(priority)
    }

    pub(crate) fn progress(self, priority: u8) -> Key {
        self.prefix().byte(b'g').byte(priority)
    }

    pub(crate) fn key_lists(self, priority: u8) -> Key {
        self.prefix().byte(b'k').byte(priority)
    }

    pub(crate) fn wakes(self) -> Key {
        self.prefix().byte(b'w')
    }

    pub(crate) fn wake(self, at: Timestamp, priority: u8, pack: MessageId) -> Key {
        self.wakes().number(at.0).number(priority.into()).number(pack.0)
    }

    /// Followed by a number that rises with each record.
    pub(crate) fn receipts(self, sender: NodeId) -> Key {
        self.prefix().byte(b'r').number(sender.0)
    }

    pub(crate) fn message_hold(self, message: MessageId) -> Key {
        blob_holds(&self.prefix()).number(message.0)
    }

    pub(crate) fn inbox_hold(self, record: UniqueId, place: usize) -> Key {
        blob_holds(&self.prefix()).unique(record).number(place as u64)
    }
}

pub(crate) fn encode(value: &impl Serialize) -> Bytes {
    encode_sized(value, 64)
}

pub(crate) fn encode_sized(value: &impl Serialize, capacity: usize) -> Bytes {
    let mut buffer = Vec::with_capacity(capacity);
    postcard::to_io(value, &mut buffer).expect("stored records always encode");
    buffer.into()
}

pub(crate) fn decode<T: DeserializeOwned>(key: &[u8], value: &[u8]) -> Result<T, StoreError> {
    postcard::from_bytes(value).map_err(|error| damaged(key, error))
}

pub(crate) fn damaged(key: &[u8], cause: impl std::fmt::Display) -> StoreError {
    StoreError::Failed(format!("the record {} is damaged: {cause}", key.escape_ascii()))
}
