//! [`Entry`]: a message on its way into one queue, with all that the queue's rules need to know about it.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::affinity::Affinity;
use super::command::Objection;
use super::ids::UniqueId;
use super::key_expression::KeyContext;
use super::marks::{DedupId, Due, Marks, WantedId, dedup_id};
use super::message::{Address, Message};
use super::options::ExtendedRules;
use super::rules::Rules;
use super::stats::Reason;
use super::time::Timestamp;

/// A larger message is stored as a blob, so that a pack always fits in one stored value.
pub(crate) const INLINE_BYTES_MAX: usize = 32 << 10;
/// These bound a [`History`], which is stored in the pack beside its message.
const DEATHS_MAX: usize = 16;
const DEATH_KEYS_BYTES_MAX: usize = 1024;
pub(crate) const KEY_TEXT_BYTES_MAX: usize = 255;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Content {
    Inline(Message),
    Blob(BlobRef),
    /// The message is on disk only. The rest of the entry is in a key list, or in memory for a message that is held.
    Unloaded,
}

impl Content {
    /// The size of the message's body. For a blob, it includes the headers.
    pub(crate) fn body_bytes(&self) -> u32 {
        match self {
            Self::Inline(message) => message.parts().body.len() as u32,
            Self::Blob(blob) => blob.bytes,
            Self::Unloaded => 0,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct BlobRef {
    pub id: UniqueId,
    pub bytes: u32,
}

/// The hash of a last-value key or an order key, so that a key of any length costs a queue 16 bytes.
pub(crate) type KeyHash = [u8; 16];

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub content: Content,
    /// The size of the body alone, which is what length limits count.
    pub bytes: u32,
    pub priority: u8,
    pub ttl_ms: Option<u64>,
    pub key: Option<KeyHash>,
    pub shard: u8,
    pub affinity: Affinity,
    pub history: Option<Arc<History>>,
    pub extras: Option<Box<Extras>>,
}

/// What most entries do without. The order of these fields is part of the stored format.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Extras {
    /// The beginning of the key in a stream or in a queue with order by key, to be shown.
    pub key_text: Option<Bytes>,
    /// Whether the broker has written the message's sender headers.
    pub is_signed: bool,
    /// These three are for the queue to decide on, and it keeps none of them.
    pub due: Option<Due>,
    pub dedup_id: Option<DedupId>,
    pub wanted_id: Option<WantedId>,
    /// The priority, shard and TTL of a message that is not due yet, which only count from then on.
    pub when_due: Option<(u8, u8, Option<u64>)>,
}

/// An entry's last field. Its first two variants are stored as format 1 stored an optional history.
#[derive(Serialize, Deserialize)]
enum Tail<H, E> {
    Nothing,
    History(H),
    Extras(Option<H>, E),
}

impl Serialize for Entry {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let tail = match (&self.history, &self.extras) {
            (None, None) => Tail::Nothing,
            (Some(history), None) => Tail::History(history),
            (history, Some(extras)) => Tail::Extras(history.as_ref(), extras),
        };
        (&self.content, self.bytes, self.priority, self.ttl_ms, &self.key, self.shard, self.affinity, tail)
            .serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Entry {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (content, bytes, priority, ttl_ms, key, shard, affinity, tail) = Deserialize::deserialize(deserializer)?;
        let (history, extras) = match tail {
            Tail::Nothing => (None, None),
            Tail::History(history) => (Some(history), None),
            Tail::Extras(history, extras) => (history, Some(extras)),
        };
        Ok(Self { content, bytes, priority, ttl_ms, key, shard, affinity, history, extras })
    }
}

impl Entry {
    /// One that no rule has anything to say about.
    pub(crate) fn plain(content: Content, bytes: u32) -> Self {
        let affinity = Affinity::default();
        Self { content, bytes, priority: 0, ttl_ms: None, key: None, shard: 0, affinity, history: None, extras: None }
    }

    pub(crate) fn extras_mut(&mut self) -> &mut Extras {
        self.extras.get_or_insert_default()
    }

    /// What goes on with the message if it dies.
    pub(crate) fn marks(&self) -> Marks {
        Marks { is_signed: self.extras.as_ref().is_some_and(|extras| extras.is_signed), ..Marks::default() }
    }

    pub(crate) fn key_text(&self) -> Option<&Bytes> {
        self.extras.as_ref()?.key_text.as_ref()
    }

    /// Works out the key by which a queue keeps order, or which a stream keeps for its readers.
    pub(crate) fn add_key(&mut self, context: &KeyContext<'_>, rules: &ExtendedRules) {
        let expression = rules.order_key.as_ref().or(rules.stream_key.as_ref());
        let Some(key) = expression.and_then(|it| it.evaluate(context)).filter(|key| !key.is_empty()) else { return };
        if rules.order_key.is_some() {
            self.key = Some(xxh3_128(&key).to_le_bytes());
        }
        self.extras_mut().key_text = Some(Bytes::copy_from_slice(&key[..key.len().min(KEY_TEXT_BYTES_MAX)]));
    }

    /// Works out the id by which the queue knows a repeat of this message.
    pub(crate) fn add_dedup_id(&mut self, context: &KeyContext<'_>, rules: &ExtendedRules, marks: Marks) {
        let Some(dedup) = &rules.dedup else { return };
        let by_header = || dedup_id(context.parts.header(dedup.header.as_bytes())?);
        let id = match &dedup.key {
            Some(expression) => expression.evaluate(context).and_then(|key| dedup_id(&key)),
            None if dedup.trusts_message_id => {
                marks.dedup_id.or_else(|| dedup_id(context.parts.amqp_message_id()?)).or_else(by_header)
            }
            None => by_header(),
        };
        if id.is_some() {
            self.extras_mut().dedup_id = id;
        }
    }

    /// Leaves out what was only for the queue to decide on.
    pub(crate) fn strip_requests(&mut self) {
        if let Some(extras) = &mut self.extras {
            (extras.due, extras.dedup_id, extras.wanted_id) = (None, None, None);
            self.extras.take_if(|extras| extras.key_text.is_none() && extras.when_due.is_none() && !extras.is_signed);
        }
    }

    /// The entry as it waits to be due.
    pub(crate) fn scheduled(&self) -> Self {
        let mut entry = Self { priority: 0, shard: 0, ttl_ms: None, ..self.clone() };
        entry.extras_mut().when_due = Some((self.priority, self.shard, self.ttl_ms));
        entry
    }

    /// Undoes [`Self::scheduled`].
    pub(crate) fn due(&self) -> Self {
        let mut entry = self.clone();
        (entry.priority, entry.shard, entry.ttl_ms) = entry.extras_mut().when_due.take().unwrap_or_default();
        entry
    }

    pub(crate) fn new(content: Content, context: &KeyContext<'_>, rules: &Rules) -> Self {
        let parts = context.parts;
        let key = rules.last_value.as_ref().and_then(|expression| expression.evaluate(context));
        let shard = match rules.shards {
            1 => 0,
            shards => (xxh3_64(key.as_deref().unwrap_or(parts.from.as_bytes())) % u64::from(shards)) as u8,
        };
        Self {
            content,
            bytes: u32::try_from(parts.body.len()).unwrap_or(u32::MAX),
            priority: parts.priority.min(rules.max_priority),
            ttl_ms: parts.ttl_ms,
            key: key.map(|key| xxh3_128(&key).to_le_bytes()),
            shard,
            affinity: rules.group.map(|group| Affinity::of(context, group)).unwrap_or_default(),
            history: None,
            extras: None,
        }
    }

    /// Why a queue with these rules refuses the message, whatever else it has.
    pub(crate) fn objection(&self, rules: &Rules, extended: &ExtendedRules) -> Option<Objection> {
        let extras = self.extras.as_deref();
        match () {
            () if extended.is_group => Some(Objection::SentToGroup),
            () if rules.last_value.is_some() && self.key.is_none() => Some(Objection::NoKey),
            () if extended.is_stream => extras?.due.map(|_| Objection::DelayInStream),
            () => extras?.wanted_id.map(|_| Objection::IdInQueue),
        }
    }

    pub(crate) fn blob(&self) -> Option<BlobRef> {
        match self.content {
            Content::Blob(blob) => Some(blob),
            _ => None,
        }
    }

    /// What the message takes in memory once it is fetched, headers included.
    pub(crate) fn fetched_bytes(&self) -> u64 {
        self.blob().map_or(self.weight() as u64, |blob| blob.bytes.into())
    }

    /// An upper bound on the bytes that the entry adds to a pack.
    pub(crate) fn weight(&self) -> usize {
        const FIELDS: usize = 56;
        const BLOB_HOLD: usize = 800;
        let content = match &self.content {
            Content::Inline(message) => message.encoded().len(),
            Content::Blob(_) => BLOB_HOLD,
            Content::Unloaded => 0,
        };
        let extras = self.extras.as_ref().map_or(0, |it| FIELDS + it.key_text.as_ref().map_or(0, Bytes::len));
        FIELDS + content + extras + self.history.as_deref().map_or(0, History::weight)
    }

    /// The entry as a queue keeps it in memory while its body stays on disk.
    pub(crate) fn unloaded(&self) -> Self {
        let content = self.blob().map_or(Content::Unloaded, Content::Blob);
        Self { content, history: None, extras: None, ..*self }
    }
}

/// What dead-lettering has done to a message. It stands beside the message, so that a move rewrites no body.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    /// The address that the message has had since its last death, in place of its own.
    pub exchange: String,
    #[serde(with = "serde_bytes")]
    pub key: Vec<u8>,
    /// Newest first, one for each queue and reason, and at most 16.
    pub deaths: Vec<Death>,
    /// The very first death, as it was recorded then.
    pub first: Death,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Death {
    pub queue: String,
    pub reason: Reason,
    pub count: u64,
    pub time: Timestamp,
    /// How the message had reached `queue`.
    pub exchange: String,
    pub keys: Vec<Vec<u8>>,
    /// The message's own expiry, which dying removes.
    pub ttl_ms: Option<u64>,
}

impl History {
    pub fn address(&self) -> Address<'_> {
        Address::Exchange { exchange: &self.exchange, key: &self.key, also: Vec::new() }
    }

    pub(crate) fn after(earlier: Option<&Self>, mut death: Death, exchange: &str, key: &[u8]) -> Self {
        let mut room = DEATH_KEYS_BYTES_MAX;
        death.keys.retain_mut(|key| {
            let fits = room > 0;
            key.truncate(room);
            room = room.saturating_sub(key.len() + 2);
            fits
        });
        let first = earlier.map_or_else(|| death.clone(), |history| history.first.clone());
        let mut deaths = earlier.map_or_else(Vec::new, |history| history.deaths.clone());
        if let Some(repeat) = deaths.iter().position(|old| old.queue == death.queue && old.reason == death.reason) {
            death = deaths.remove(repeat);
            death.count += 1;
        }
        deaths.insert(0, death);
        deaths.truncate(DEATHS_MAX);
        Self { exchange: exchange.into(), key: key[..key.len().min(DEATH_KEYS_BYTES_MAX)].into(), deaths, first }
    }

    /// The same deaths, with the address that the message had when it last died.
    pub(crate) fn before_last_death(&self) -> Self {
        let death = self.deaths.first().unwrap_or(&self.first);
        Self { exchange: death.exchange.clone(), key: death.keys.first().cloned().unwrap_or_default(), ..self.clone() }
    }

    /// Whether going to `queue` would close a loop that no consumer's rejection is part of, and that nothing would end.
    pub(crate) fn would_cycle(&self, queue: &str) -> bool {
        let automatic = self.deaths.iter().take_while(|death| death.reason != Reason::Rejected);
        automatic.into_iter().any(|death| death.queue == queue)
    }

    fn weight(&self) -> usize {
        let death =
            |d: &Death| 40 + d.queue.len() + d.exchange.len() + d.keys.iter().map(|k| k.len() + 2).sum::<usize>();
        8 + self.exchange.len() + self.key.len() + self.deaths.iter().chain([&self.first]).map(death).sum::<usize>()
    }
}
