//! Every kind of stored record, by the bytes that tell it from the others. `layout` builds keys from these alone.
//!
//! The values are part of the stored format. The compatibility tests list the variants, and fail on one that no stored
//! sample has.

use strum::{IntoStaticStr, VariantArray};

/// The first byte of a key.
#[derive(Clone, Copy, VariantArray)]
#[repr(u8)]
pub(crate) enum Table {
    Format = b'F',
    LinkSecret = b'S',
    SteadyTime = b'T',
    DefinitionsVersion = b'V',
    Definitions = b'D',
    DefinitionsLog = b'L',
    Heartbeats = b'l',
    Blobs = b'b',
    BlobHolders = b'h',
    ReleasedBlobs = b'r',
    Tombstones = b'x',
    Records = b'K',
    RecordHolds = b'R',
    Nodes = b'n',
    Queues = b'q',
    Sharding = b'H',
    Shards = b's',
}

/// Under a node's prefix or a queue's, the list of the blobs that it holds.
pub(super) const BLOB_HOLDS: u8 = b'B';

/// The byte after a node's prefix.
#[derive(Clone, Copy, VariantArray)]
#[repr(u8)]
pub(crate) enum NodeKind {
    Alive = b'a',
    CommitToken = b't',
    BlobHolds = BLOB_HOLDS,
}

/// The byte after a queue's prefix.
#[derive(Clone, Copy, VariantArray)]
#[repr(u8)]
pub(crate) enum QueueKind {
    Fence = b'F',
    Head = b'H',
    Inbox = b'I',
    Handover = b'M',
    Packs = b'p',
    Progress = b'g',
    KeyLists = b'k',
    Wakes = b'w',
    Receipts = b'r',
    ScheduledPacks = b'd',
    ScheduledProgress = b'e',
    ScheduledWakes = b'v',
    DedupIds = b'u',
    BlobHolds = BLOB_HOLDS,
}

/// The byte after the number of a shard of sessions.
#[derive(Clone, Copy, VariantArray)]
#[repr(u8)]
pub(crate) enum ShardKind {
    Fence = b'F',
    Head = b'H',
    Inbox = b'I',
    Sessions = b's',
    Journal = b'j',
    Packs = b'p',
    Bodies = b'm',
    References = b'r',
    BlobHolds = BLOB_HOLDS,
}

/// The byte after [`Table::Definitions`]. Definitions are loaded in this order, each after those that it depends on.
#[derive(Clone, Copy, VariantArray)]
#[repr(u8)]
pub(crate) enum DefinitionKind {
    Setting = 10,
    Node = 20,
    Vhost = 30,
    Policy = 35,
    Exchange = 40,
    Queue = 50,
    Binding = 60,
    /// And bans.
    User = 70,
}

/// The broker's own spaces under [`Table::Records`]. A space is stored under its variant's name, in kebab case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, VariantArray, IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub(crate) enum RecordKind {
    /// Keyed by virtual host, then by the hash of the name, then by the name.
    Strings,
    /// Keyed by when a string expires, then by the string's key.
    StringExpiries,
    /// These three are a session in format 1, and are only read to be migrated. The first two are keyed by virtual
    /// host and client id, and the third by a node and then by a session that the node holds.
    Sessions,
    SessionProgress,
    SessionsHeld,
    /// Keyed by virtual host and client id.
    SessionHeads,
    /// Keyed by a session's id. A message that only its exchange keeps has the packet id after that.
    SessionExchanges,
    /// Keyed by the connection that gave the will.
    Wills,
    /// Keyed by when a delayed publish or a will is due.
    Timers,
    /// Keyed by virtual host and topic.
    Retained,
    /// Keyed by virtual host and the topic of a retained message, with its levels in reverse.
    RetainedIndex,
    /// Keyed by a group of subscribers, then by a persistent member.
    GroupMembers,
    /// Keyed by virtual host and topic filter.
    ExclusiveSubscriptions,
    /// The connections that client events have announced: by virtual host and client id, and again by node.
    Presence,
}

/// A space of records: one of the broker's own, or an [`ApplicationSpace`].
pub(crate) trait Space: Copy + Send + Sync {
    fn name(&self) -> &str;
}

impl Space for RecordKind {
    fn name(&self) -> &str {
        <&'static str>::from(self)
    }
}

/// A space that a program which embeds the broker has named.
#[derive(Clone, Copy)]
pub(crate) struct ApplicationSpace<'a>(pub &'a str);

impl Space for ApplicationSpace<'_> {
    fn name(&self) -> &str {
        self.0
    }
}
