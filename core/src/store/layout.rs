//! Every stored key, and the encoding of values. `docs/cluster.md` has the same as a table.
//!
//! A key is a tag byte followed by big-endian numbers and further tags, so keys sort as their numbers do.

use std::ops::Range;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use triq_storage::StoreError;

use super::kinds::{BLOB_HOLDS, DefinitionKind, NodeKind, QueueKind, Space, Table};
use crate::model::ids::{MessageId, NodeId, QueueId, UniqueId};
use crate::model::time::Timestamp;

/// Rises with any change that an older triq would misread.
pub const FORMAT_VERSION: u32 = 2;

#[derive(Clone, Debug)]
pub(crate) struct Key(Vec<u8>);

impl Key {
    pub(super) fn new(table: Table) -> Self {
        let mut bytes = Vec::with_capacity(32);
        bytes.push(table as u8);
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
    Key::new(Table::Format)
}

pub(crate) fn link_secret() -> Key {
    Key::new(Table::LinkSecret)
}

pub(crate) fn steady_time() -> Key {
    Key::new(Table::SteadyTime)
}

pub(crate) fn definitions_version() -> Key {
    Key::new(Table::DefinitionsVersion)
}

pub(crate) fn definitions() -> Key {
    Key::new(Table::Definitions)
}

/// Followed by what identifies the definition within its kind.
pub(crate) fn definitions_of(kind: DefinitionKind) -> Key {
    definitions().byte(kind as u8)
}

/// Followed by a version and the change's place within it.
pub(crate) fn definitions_log() -> Key {
    Key::new(Table::DefinitionsLog)
}

/// Followed by a node id.
pub(crate) fn heartbeats() -> Key {
    Key::new(Table::Heartbeats)
}

/// Followed by a chunk number.
pub(crate) fn blob(id: UniqueId) -> Key {
    Key::new(Table::Blobs).unique(id)
}

/// Followed by the key under which the holder lists its hold.
pub(crate) fn blob_holders(id: UniqueId) -> Key {
    Key::new(Table::BlobHolders).unique(id)
}

/// Followed by a blob's id and the key of a hold on it that has ended.
pub(crate) fn released_blobs() -> Key {
    Key::new(Table::ReleasedBlobs)
}

/// Followed by the prefix of a queue or node that is gone, and whose keys are yet to be cleared.
pub(crate) fn tombstones() -> Key {
    Key::new(Table::Tombstones)
}

/// Followed by a name. Under a queue's or node's prefix, this lists the blobs that it holds.
pub(crate) fn blob_holds(prefix: &[u8]) -> Key {
    Key(prefix.into()).byte(BLOB_HOLDS)
}

/// Followed by the record's own key.
pub(crate) fn records(space: impl Space) -> Key {
    Key::new(Table::Records).bytes(space.name().as_bytes()).byte(0)
}

/// Lists the blob of the record with this stored key, if it has one.
pub(crate) fn record_hold(record: &[u8]) -> Key {
    Key::new(Table::RecordHolds).bytes(record)
}

pub(crate) fn all_under(prefix: &[u8]) -> Range<Bytes> {
    Key(prefix.into()).range()
}

#[derive(Clone, Copy)]
pub(crate) struct NodeKeys(pub NodeId);

impl NodeKeys {
    pub(crate) fn prefix(self) -> Key {
        Key::new(Table::Nodes).number(self.0.0)
    }

    fn key(self, kind: NodeKind) -> Key {
        self.prefix().byte(kind as u8)
    }

    /// Exists, empty, from the node's joining to its leaving. Guards rest on it.
    pub(crate) fn alive(self) -> Key {
        self.key(NodeKind::Alive)
    }

    pub(crate) fn heartbeat(self) -> Key {
        heartbeats().number(self.0.0)
    }

    pub(crate) fn commit_token(self, number: u16) -> Key {
        self.key(NodeKind::CommitToken).bytes(&number.to_be_bytes())
    }

    pub(crate) fn staging_hold(self, blob: UniqueId) -> Key {
        self.key(NodeKind::BlobHolds).unique(blob)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct QueueKeys(pub QueueId);

impl QueueKeys {
    pub(crate) fn prefix(self) -> Key {
        Key::new(Table::Queues).number(self.0.0)
    }

    fn key(self, kind: QueueKind) -> Key {
        self.prefix().byte(kind as u8)
    }

    pub(crate) fn fence(self) -> Key {
        self.key(QueueKind::Fence)
    }

    pub(crate) fn head(self) -> Key {
        self.key(QueueKind::Head)
    }

    /// The fence, the head, the inbox and the handover, which stand together in this order.
    pub(crate) fn outline(self) -> Range<Bytes> {
        self.fence().into()..self.handover().range().end
    }

    /// Followed by an inbox record's id.
    pub(crate) fn inbox(self) -> Key {
        self.key(QueueKind::Inbox)
    }

    /// The memory of a non-durable queue, between two owners.
    pub(crate) fn handover(self) -> Key {
        self.key(QueueKind::Handover)
    }

    pub(crate) fn backlog(self) -> BacklogKeys {
        BacklogKeys { queue: self, is_schedule: false }
    }

    /// For the messages that are not due yet.
    pub(crate) fn schedule(self) -> BacklogKeys {
        BacklogKeys { queue: self, is_schedule: true }
    }

    pub(crate) fn dedup_ids(self, record: u64) -> Key {
        self.key(QueueKind::DedupIds).number(record)
    }

    /// Followed by a number that rises with each record.
    pub(crate) fn receipts(self, sender: NodeId) -> Key {
        self.key(QueueKind::Receipts).number(sender.0)
    }

    pub(crate) fn message_hold(self, message: MessageId) -> Key {
        self.key(QueueKind::BlobHolds).number(message.0)
    }

    pub(crate) fn inbox_hold(self, record: UniqueId, place: usize) -> Key {
        self.key(QueueKind::BlobHolds).unique(record).number(place as u64)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct BacklogKeys {
    pub queue: QueueKeys,
    is_schedule: bool,
}

impl BacklogKeys {
    fn key(self, kind: QueueKind, in_schedule: QueueKind) -> Key {
        self.queue.key(if self.is_schedule { in_schedule } else { kind })
    }

    /// These three are followed by the id of the pack's last message, so a scan from any id starts at the pack with it.
    pub(crate) fn packs(self, priority: u8) -> Key {
        self.key(QueueKind::Packs, QueueKind::ScheduledPacks).byte(priority)
    }

    pub(crate) fn progress(self, priority: u8) -> Key {
        self.key(QueueKind::Progress, QueueKind::ScheduledProgress).byte(priority)
    }

    pub(crate) fn key_lists(self, priority: u8) -> Key {
        self.queue.key(QueueKind::KeyLists).byte(priority)
    }

    /// A progress record that is too long for one value goes on in further parts, which are numbered from 1.
    pub(crate) fn progress_part(self, priority: u8, pack: MessageId, part: u8) -> Key {
        let key = self.progress(priority).number(pack.0);
        if part == 0 { key } else { key.byte(part) }
    }

    pub(crate) fn wakes(self) -> Key {
        self.key(QueueKind::Wakes, QueueKind::ScheduledWakes)
    }

    pub(crate) fn wake(self, at: Timestamp, priority: u8, pack: MessageId) -> Key {
        self.wakes().number(at.0).number(priority.into()).number(pack.0)
    }
}

/// Begins a head or a pack that is in the form of format 2. No number is encoded so, and those of format 1 begin with one.
const FORMAT_2_MARK: [u8; 2] = [0x80, 0];

pub(crate) fn encode_marked(value: &impl Serialize, capacity: usize) -> Bytes {
    encode_sized(&(FORMAT_2_MARK, value), capacity)
}

/// What follows the mark. `None` for a value that is as format 1 had it.
pub(crate) fn after_mark(value: &[u8]) -> Option<&[u8]> {
    value.strip_prefix(&FORMAT_2_MARK)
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
