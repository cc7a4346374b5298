//! The values that a queue stores beside its packs. The order of all fields here is part of the stored format.

use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use triq_storage::StoreError;

use crate::model::command::PublishedRun;
use crate::model::entry::Entry;
use crate::model::ids::{MessageId, NodeId};
use crate::model::stats::{Counters, Tally};
use crate::model::stream::GroupPosition;
use crate::model::time::Timestamp;
use crate::store::layout;

/// The queue's head record, which every commit rewrites. Start-up reads nothing else, unless messages are held.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct QueueHead {
    pub(super) time: Timestamp,
    pub(super) backlog: BacklogHead,
    /// The number of the latest [`ReceiptRecord`].
    pub(super) last_receipt: u64,
    pub(super) trigger_at: Option<Timestamp>,
    pub(super) had_consumer: bool,
    pub(super) callers: Vec<CallerHead>,
    pub(super) schedule: Option<BacklogHead>,
    pub(super) dedup: Option<DedupHead>,
    pub(super) group: Option<GroupPosition>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct BacklogHead {
    pub last_id: MessageId,
    pub next_offset: u64,
    pub totals: Totals,
    pub logs: Vec<LogHead>,
    /// No entry of the wake index comes before this one.
    pub next_wake: Option<Wake>,
    /// Whether every pack has a key list for the sake of order by key.
    pub is_ordered: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct DedupHead {
    /// The numbers of the stored records of ids.
    pub records: Range<u64>,
    /// When the newest id came.
    pub newest: Timestamp,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Format1Head {
    time: Timestamp,
    last_id: MessageId,
    last_receipt: u64,
    totals: Totals,
    logs: Vec<LogHead>,
    next_wake: Option<Wake>,
    trigger_at: Option<Timestamp>,
    had_consumer: bool,
    callers: Vec<CallerHead>,
}

impl QueueHead {
    pub(crate) fn encode(&self) -> Bytes {
        layout::encode_marked(self, 128)
    }

    pub(crate) fn decode(key: &[u8], value: &[u8]) -> Result<Self, StoreError> {
        if let Some(value) = layout::after_mark(value) {
            return layout::decode(key, value);
        }
        let Format1Head { time, last_id, last_receipt, totals, logs, next_wake, trigger_at, had_consumer, callers } =
            layout::decode(key, value)?;
        let next_offset = totals.counters.arrived;
        let backlog = BacklogHead { last_id, next_offset, totals, logs, next_wake, is_ordered: false };
        Ok(Self { time, backlog, last_receipt, trigger_at, had_consumer, callers, ..Self::default() })
    }

    /// The nodes that have stored receipts, each with the number of its first record.
    pub(crate) fn receipts(&self) -> impl Iterator<Item = (NodeId, u64)> {
        self.callers.iter().filter_map(|caller| Some((caller.node, caller.first_receipt?)))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Totals {
    /// Every message that is not settled, in all and by shard.
    pub all: Tally,
    pub by_shard: Vec<Tally>,
    pub delayed: Tally,
    /// How many messages have their bodies in blobs.
    pub blobs: u64,
    pub counters: Counters,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct LogHead {
    pub priority: u8,
    /// Reads start here, and so never cross the keys of deleted packs.
    pub first: MessageId,
    /// The last ids of the first and last pack with held messages.
    pub held: Option<(MessageId, MessageId)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct CallerHead {
    pub node: NodeId,
    pub has_consumers: bool,
    pub first_receipt: Option<u64>,
}

/// An entry of the wake index, which lists packs by when a timer in them is next due. The key holds all of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Wake {
    pub at: Timestamp,
    pub priority: u8,
    /// The pack's last id.
    pub pack: MessageId,
}

impl Wake {
    pub(crate) fn from_key(key: &[u8]) -> Result<Self, StoreError> {
        let number = |back| layout::number_at(key, back);
        Ok(Self { at: Timestamp(number(16)?), priority: number(8)? as u8, pack: MessageId(number(0)?) })
    }
}

/// Something in a queue's inbox, written there by a transaction that is not its owner's.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum InboxRecord {
    /// Messages that the queue's limits may still refuse.
    Offered(Vec<Entry>),
    /// Messages that were checked against the limits before the commit, and cannot be refused now.
    Admitted(Vec<Entry>),
    /// Messages that a consumer is done with, each with whether it rejected it.
    Settled(Vec<(MessageId, bool)>),
    /// Messages that did not fit before the commit. The queue only counts them, and dead-letters them if it should.
    Refused(Vec<Entry>),
}

/// What is known of a message that goes into an inbox record.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Admission {
    Offered,
    Admitted,
    Refused,
}

impl InboxRecord {
    pub(crate) fn of(admission: Admission, entries: Vec<Entry>) -> Self {
        match admission {
            Admission::Offered => Self::Offered(entries),
            Admission::Admitted => Self::Admitted(entries),
            Admission::Refused => Self::Refused(entries),
        }
    }
}

/// The answer to a request that changed something, kept until its sender is known to have it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Receipt {
    Count(u64),
    /// For a publish that takes several commits, it covers the messages that are stored so far.
    Published(Vec<PublishedRun>),
    Taken(Vec<MessageId>),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ReceiptRecord {
    pub(super) sender: NodeId,
    pub(super) number: u64,
    /// The record goes once the sender has its answers up to this request.
    pub(super) kept_through: u64,
    pub(super) receipts: Vec<(u64, Receipt)>,
}
