//! The values that a queue stores. The order of all fields here is part of the stored format.

use std::borrow::Cow;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use triq_storage::StoreError;

use super::pack::{Marks, Pack, Slot, Stored};
use crate::model::command::Outcome;
use crate::model::entry::Entry;
use crate::model::ids::{MessageId, NodeId};
use crate::model::stats::{Counters, Tally};
use crate::model::time::Timestamp;
use crate::store::layout;

/// Rewritten by every commit. It is all that start-up must read of a queue that nobody holds a message of.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Head {
    pub(super) time: Timestamp,
    pub(super) totals: Totals,
    pub(super) logs: Vec<LogHead>,
    /// No entry of the wake index comes before this one.
    pub(super) next_wake: Option<Wake>,
    pub(super) trigger_at: Option<Timestamp>,
    pub(super) had_consumer: bool,
    pub(super) peers: Vec<PeerHead>,
}

impl Head {
    /// The nodes that have stored receipts, each with the number of its first record.
    pub(crate) fn receipts(&self) -> impl Iterator<Item = (NodeId, u64)> {
        self.peers.iter().filter_map(|peer| Some((peer.node, peer.first_receipt?)))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Totals {
    pub last_id: MessageId,
    pub last_receipt: u64,
    /// Every message that is not settled, in all and by shard.
    pub all: Tally,
    pub by_shard: Vec<Tally>,
    pub delayed: Tally,
    /// How many of them are blobs.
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
pub(super) struct PeerHead {
    pub node: NodeId,
    pub has_consumers: bool,
    pub first_receipt: Option<u64>,
}

/// An entry of the wake index, which is all key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Wake {
    pub at: Timestamp,
    pub priority: u8,
    /// Its last id.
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
    Offered(Vec<Entry>),
    /// They were checked against the limits before the commit, and cannot be refused now.
    Admitted(Vec<Entry>),
    /// Messages that a consumer is done with, each with whether it rejected it.
    Settled(Vec<(MessageId, bool)>),
    /// The queue had no room for them before the commit. It only counts them, and dead-letters them if it should.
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
pub(super) enum Receipt {
    Count(u64),
    Published(Vec<Outcome>),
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

/// A pack's value, or its key list: each entry with its id, as the distance from the one before.
type PackRecord<'a> = Vec<(u64, Cow<'a, Entry>)>;

/// Which of a pack's messages are left, and their marks. A pack without this record is untouched.
#[derive(Debug, Serialize, Deserialize)]
struct Progress {
    wake: Option<Timestamp>,
    runs: Vec<Run>,
}

/// Messages with consecutive ids and equal marks.
#[derive(Debug, Serialize, Deserialize)]
struct Run {
    /// From the end of the run before.
    skip: u64,
    count: u64,
    marks: Marks,
}

impl Pack {
    pub(super) fn encode(&self) -> Bytes {
        layout::encode_sized(&self.record(Cow::Borrowed), self.bytes)
    }

    pub(super) fn encode_key_list(&self) -> Bytes {
        layout::encode(&self.record(|entry| Cow::Owned(entry.unloaded())))
    }

    fn record<'a>(&'a self, entry: impl Fn(&'a Entry) -> Cow<'a, Entry>) -> PackRecord<'a> {
        let mut previous = 0;
        let entries =
            self.live_slots().map(|slot| (slot.id.0 - std::mem::replace(&mut previous, slot.id.0), entry(&slot.entry)));
        entries.collect()
    }

    /// `None` if the pack's own value says all that there is to say.
    pub(super) fn encode_progress(&self, stored: &Stored) -> Option<Bytes> {
        let mut runs: Vec<Run> = Vec::new();
        let mut end = 0;
        for slot in self.live_slots() {
            match runs.last_mut() {
                Some(run) if end == slot.id.0 && run.marks == slot.marks => run.count += 1,
                _ => runs.push(Run { skip: slot.id.0 - end, count: 1, marks: slot.marks.clone() }),
            }
            end = slot.id.0 + 1;
        }
        let untouched = self.live as usize == stored.count && runs.iter().all(|run| run.marks == Marks::NEW);
        (!untouched || stored.wake.is_some()).then(|| layout::encode(&Progress { wake: stored.wake, runs }))
    }
}

/// A pack as it was read, without its settled messages.
#[derive(Debug)]
pub(crate) struct LoadedPack {
    pub(super) first: MessageId,
    pub(super) last: MessageId,
    pub(super) slots: Vec<Slot>,
    pub(super) stored: Stored,
}

impl LoadedPack {
    pub(crate) fn decode(key: &[u8], value: &[u8], progress: Option<&Bytes>) -> Result<Self, StoreError> {
        let record: PackRecord<'_> = layout::decode(key, value)?;
        let progress: Option<Progress> = progress.map(|value| layout::decode(key, value)).transpose()?;
        let last = MessageId(layout::number_at(key, 0)?);
        let first = MessageId(record.first().ok_or_else(|| layout::damaged(key, "the pack is empty"))?.0);
        let stored = Stored {
            count: record.len(),
            has_progress: progress.is_some(),
            wake: progress.as_ref().and_then(|progress| progress.wake),
        };
        let everything = || vec![Run { skip: 0, count: u64::MAX, marks: Marks::NEW }];
        let mut end = 0u64;
        let runs = progress.map_or_else(everything, |progress| progress.runs).into_iter().map(|run| {
            let start = end.saturating_add(run.skip);
            end = start.saturating_add(run.count);
            (start..end, run.marks)
        });
        let mut runs = runs.peekable();
        let mut id = 0u64;
        let mut slots = Vec::with_capacity(record.len());
        for (step, entry) in record {
            id = id.saturating_add(step);
            while runs.next_if(|(ids, _)| ids.end <= id).is_some() {}
            if let Some((_, marks)) = runs.peek().filter(|(ids, _)| ids.contains(&id)) {
                slots.push(Slot { id: MessageId(id), entry: entry.into_owned(), marks: marks.clone() });
            }
        }
        if id > last.0 || slots.is_empty() {
            return Err(layout::damaged(key, "the pack does not agree with its key or its progress"));
        }
        slots.shrink_to_fit();
        Ok(Self { first, last, slots, stored })
    }

    pub(crate) fn last(&self) -> MessageId {
        self.last
    }

    #[cfg(feature = "testing")]
    pub(crate) fn reread_progress(key: &[u8], value: &[u8]) -> Result<Bytes, StoreError> {
        layout::decode::<Progress>(key, value).map(|progress| layout::encode(&progress))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::entry::Content;
    use crate::model::message::{Address, Message, Parts, Protocol};
    use crate::queue::pack::State;

    fn state() -> impl Strategy<Value = State> {
        let claim = |(at, name): (u64, Option<String>)| State::Claimed {
            since: Timestamp(at / 2),
            until: Timestamp(at),
            claimant: name.map(Into::into),
        };
        prop_oneof![
            3 => Just(State::Ready),
            2 => Just(State::Settled),
            1 => any::<u64>().prop_map(|node| State::Held(NodeId(node), None)),
            1 => any::<u64>().prop_map(|at| State::Delayed(Timestamp(at))),
            1 => any::<(u64, Option<String>)>().prop_map(claim),
        ]
    }

    fn entry(body: &[u8]) -> Entry {
        let content = Content::Inline(Message::new(&Parts::new(Protocol::Resp, Address::Queue("q"), "", body)));
        let (bytes, affinity) = (body.len() as u32, Default::default());
        Entry { content, bytes, priority: 0, ttl_ms: None, key: None, shard: 0, affinity, history: None }
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(64))]
        #[test]
        fn a_pack_comes_back_with_its_progress_and_is_refused_if_cut_at_any_byte(
            messages in prop::collection::vec((prop_oneof![Just(1), 1..1u64 << 40], ".{0,9}", state(), 0..2u32), 1..12),
        ) {
            let mut pack = Pack::new(0, MessageId::MIN, 0);
            for (step, body, ..) in &messages {
                pack.last = MessageId(pack.last.0 + step);
                pack.slots.push(Slot { id: pack.last, entry: entry(body.as_bytes()), marks: Marks::NEW });
            }
            let (key, value) = (pack.last.0.to_be_bytes(), pack.encode());
            for (slot, (_, _, state, attempts)) in pack.slots.iter_mut().zip(messages) {
                slot.marks = Marks { state, attempts, ..Marks::NEW };
            }
            pack.live = pack.live_slots().count() as u32;
            prop_assume!(pack.live > 0);
            let progress = pack.encode_progress(&Stored { count: pack.slots.len(), has_progress: false, wake: None });

            let loaded = LoadedPack::decode(&key, &value, progress.as_ref()).unwrap();

            prop_assert_eq!(format!("{:?}", loaded.slots), format!("{:?}", pack.live_slots().collect::<Vec<_>>()));
            for cut in 0..value.len() {
                prop_assert!(LoadedPack::decode(&key, &value[..cut], progress.as_ref()).is_err());
            }
            for cut in progress.iter().flat_map(|progress| (0..progress.len()).map(|cut| progress.slice(..cut))) {
                prop_assert!(LoadedPack::decode(&key, &value, Some(&cut)).is_err());
            }
        }
    }
}
