//! What nodes and connections say to a *shard* of persistent sessions, and what it says back.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::entry::Content;
use super::filter_keys::FilterKeys;
use super::ids::{ClientId, UniqueId};
use super::subscription::SubscriptionOptions;
use super::time::Timestamp;

/// A set of shards is one word.
pub(crate) const SHARDS_MAX: u8 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct ShardId(pub u8);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ShardSet(pub u64);

impl ShardSet {
    pub(crate) fn is_empty(self) -> bool {
        self.0 == 0
    }
}

impl Iterator for ShardSet {
    type Item = ShardId;

    fn next(&mut self) -> Option<ShardId> {
        let lowest = (self.0 != 0).then(|| ShardId(self.0.trailing_zeros() as u8))?;
        self.0 &= self.0 - 1;
        Some(lowest)
    }
}

/// How a store's sessions are spread. It is fixed when the store is first used.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Sharding {
    pub count: u8,
    /// Unknown to clients, so that they cannot choose names or filters which collide.
    pub seed: u64,
}

impl Sharding {
    pub(crate) fn all(self) -> ShardSet {
        ShardSet(u64::MAX >> (SHARDS_MAX - self.count.clamp(1, SHARDS_MAX)))
    }

    pub(crate) fn shard_of(self, name: &[u8]) -> ShardId {
        ShardId((xxh3_64_with_seed(name, self.seed) % u64::from(self.count.clamp(1, SHARDS_MAX))) as u8)
    }

    pub(crate) fn filter_keys(self, vhost: &[u8]) -> FilterKeys {
        FilterKeys::new(self.seed, vhost)
    }
}

/// The virtual host in a session's name, which is the host's length in one byte, the host, and the client id.
pub(crate) fn vhost_of(name: &[u8]) -> &[u8] {
    name.split_first().and_then(|(length, rest)| rest.get(..usize::from(*length))).unwrap_or_default()
}

/// One session among all that a name has had or will have: the connection that began it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SessionId(pub ClientId);

/// A session's number in its shard. It is used again once the session has ended and been cleared away.
pub(crate) type Slot = u32;

/// A connection's hold on a session, which ends when another connection opens it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Tenure {
    pub slot: Slot,
    pub client: ClientId,
}

/// A message for those of a shard's sessions that collect any of its topics.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Arrival {
    pub topics: Arc<[Vec<u8>]>,
    pub content: Content,
}

impl Arrival {
    pub(crate) fn weight(&self) -> usize {
        self.topics.iter().map(Vec::len).sum::<usize>() + content_weight(&self.content)
    }
}

/// A message that a shard has taken in.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Collected {
    /// Rises within the shard.
    pub number: u64,
    pub arrived: Timestamp,
    pub content: Content,
    /// Whether a long wait stores it apart from its sessions, because there are several or it is a blob.
    pub is_shared: bool,
}

impl Collected {
    /// `None` too for a blob, whose expiry only its reader sees.
    pub(crate) fn expires_at(&self) -> Option<Timestamp> {
        let Content::Inline(message) = &self.content else { return None };
        Some(self.arrived.plus(message.parts().ttl_ms?))
    }
}

/// An upper bound on what a message adds to a commit.
pub(crate) fn content_weight(content: &Content) -> usize {
    const FIELDS: usize = 48;
    const BLOB_HOLD: usize = 800;
    FIELDS + if let Content::Inline(message) = content { message.size() } else { BLOB_HOLD }
}

/// The order of these fields is part of the stored format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct StoredSubscription {
    pub text: String,
    pub options: SubscriptionOptions,
    /// Where the filter begins in the text, if the session gets its own copy of what matches.
    pub own_filter_at: Option<u16>,
    /// `$queue/` and `$stream/` each have two meanings, between which a setting chose when the subscription was made.
    pub names_queue: bool,
}

impl StoredSubscription {
    /// The filter whose messages wait for the session.
    pub(crate) fn collected_filter(&self) -> Option<&str> {
        self.text.get(usize::from(self.own_filter_at.filter(|_| self.options.qos > 0)?)..)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum SubscriptionChange {
    Put(StoredSubscription),
    /// By its text.
    Remove(String),
    /// No subscription of the session collects this filter any more.
    StopCollecting(String),
}

/// What a shard knows of a will. The message is a record, under the id of the connection that gave it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct WillNote {
    pub connection: ClientId,
    pub delay_s: u32,
    /// Whether its record has a blob, which only a transaction can write and remove.
    pub is_large: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Opening {
    pub name: Bytes,
    pub client: ClientId,
    pub clean_start: bool,
    /// With 0, no session is made.
    pub expiry_s: u32,
    /// What listings show of the connection.
    pub details: Bytes,
    /// With its record, unless that is large.
    pub will: Option<(WillNote, Bytes)>,
    /// Makes a session under this id that has been stored in an older format. See [`ShardRequest::FinishImport`].
    pub import: Option<SessionId>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Leaving {
    pub name: Bytes,
    pub client: ClientId,
    /// As in [`Flow`].
    pub floor: u64,
    pub expiry_s: Option<u32>,
    pub drops_will: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Imported {
    pub left_at: Timestamp,
    pub will: Option<WillNote>,
    pub keeps_records: bool,
    /// As in [`Opened`].
    pub unsure_until: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ShardRequest {
    Publish {
        vhost: String,
        arrivals: Vec<Arrival>,
    },
    /// Takes in what another commit has stored for the shard.
    Absorb(UniqueId),
    Open(Box<Opening>),
    /// Answered once every node routes by the changes.
    Subscribe(Tenure, Vec<SubscriptionChange>),
    /// The session is about to have records outside its shard, which its end must remove.
    KeepRecords(Tenure),
    Close(Leaving),
    /// By name, as is the next.
    End(Bytes),
    Inspect(Bytes),
    /// Of the sessions in a virtual host.
    Count(String),
    /// Adds messages to one session that is being imported.
    Append(Tenure, Vec<(Timestamp, Content)>),
    /// Until this, an imported session is discarded by the next attempt, or when its holder goes.
    FinishImport(Tenure, Imported),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Opened {
    pub slot: Slot,
    pub id: SessionId,
    /// The session's head as it is stored. A commit that expects it fails once the session has been taken over.
    pub head: Bytes,
    pub floor: u64,
    /// A connection that was lost with its node may have been sent the messages before this position.
    pub unsure_until: u64,
    pub keeps_records: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct SessionState {
    pub slot: Slot,
    pub id: SessionId,
    pub left_at: Option<Timestamp>,
    pub expiry_s: u32,
    pub waiting: u64,
    pub dropped: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum ShardReply {
    Done,
    /// How many sessions took each message.
    Collected(Vec<u32>),
    Opened(Box<Opened>),
    /// The position after the messages that the session has, or 0 if it has none.
    Subscribed(u64),
    /// When the will is due, if there is one.
    Closed(Option<Timestamp>),
    State(Box<SessionState>),
    /// A count of sessions, or the position of the first message that was appended.
    Number(u64),
    NoSession,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ShardError {
    TakenOver,
    TooManySessions,
    Unavailable,
}

/// A connection's word on its messages, which have consecutive *positions* in their session. It gets no answer.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Flow {
    pub tenure: Tenure,
    /// Rises each time that the connection starts afresh, since flows and deliveries are lost with a link or an owner.
    pub generation: u32,
    /// Only in the first flow of a generation: the position to go on from.
    pub start: Option<u64>,
    /// The connection has finished with all before this position.
    pub floor: u64,
    /// How many more it may be sent.
    pub credit: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ShardCommand {
    /// Each node numbers its requests, and sends them again until they are answered or it gives up on them. `previous`
    /// is the last before this one that it still waits for, or 0.
    Request {
        number: u64,
        previous: u64,
        request: Arc<ShardRequest>,
    },
    Flow(Flow),
}

/// Consecutive messages of one session.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Run {
    Recent(Vec<Arc<Collected>>),
    /// This many, which the connection reads from the store itself.
    Stored(u32),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ShardNotice {
    Answer(u64, Result<ShardReply, ShardError>),
    /// For the client with this serial. `follows` is where the delivery before it ended, which shows a loss.
    Delivery {
        serial: u64,
        generation: u32,
        follows: u64,
        first: u64,
        run: Run,
    },
}

/// What a shard's owner tells every node of the filters that the shard collects.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RouteUpdate {
    pub shard: ShardId,
    /// Of the owner's lease, and the update's number under that lease.
    pub version: (u64, u64),
    /// Whether `added` is all that there is. Such an update also says that the sender takes the shard's requests.
    pub is_whole: bool,
    pub added: Arc<[u64]>,
    pub removed: Arc<[u64]>,
    pub sessions: u32,
}

/// What nodes send each other about shards.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ShardMessage {
    Command(ShardId, ShardCommand),
    Notices(ShardId, Vec<ShardNotice>),
    Routes(RouteUpdate),
    /// The sender routes by this version of the shard's filters.
    RoutesApplied(ShardId, (u64, u64)),
}
