//! How a pack and its progress are stored. The order of all fields here is part of the stored format.

use std::borrow::Cow;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use triq_storage::StoreError;

use super::pack::{Pack, Slot, Status, StoredPack};
use crate::model::entry::Entry;
use crate::model::ids::MessageId;
use crate::model::time::Timestamp;
use crate::store::layout;

/// A pack's value, or its key list: each entry with its id, as the distance from the one before.
type PackRecord<'a> = Vec<(u64, Cow<'a, Entry>)>;

/// Which of a pack's messages are left, and the status of each. A pack without this record is untouched.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct ProgressRecord {
    /// The time of the pack's entry in the wake index.
    pub wake: Option<Timestamp>,
    runs: Vec<Run>,
}

/// Messages with consecutive ids and the same status.
#[derive(Debug, Serialize, Deserialize)]
struct Run {
    /// From the end of the run before.
    skip: u64,
    count: u64,
    status: Status,
}

impl ProgressRecord {
    pub(super) fn of(pack: &Pack, wake: Option<Timestamp>) -> Self {
        let mut runs: Vec<Run> = Vec::new();
        let mut end = 0;
        for slot in pack.live_slots() {
            match runs.last_mut() {
                Some(run) if end == slot.id.0 && run.status == slot.status => run.count += 1,
                _ => runs.push(Run { skip: slot.id.0 - end, count: 1, status: slot.status.clone() }),
            }
            end = slot.id.0 + 1;
        }
        Self { wake, runs }
    }

    /// The index of the run with this message, and the message's place in it.
    fn locate(&self, id: MessageId) -> Option<(usize, u64)> {
        let mut end = 0;
        self.runs.iter().enumerate().find_map(|(index, run)| {
            let start = end + run.skip;
            end = start + run.count;
            (start..end).contains(&id.0).then(|| (index, id.0 - start))
        })
    }

    pub(super) fn status_of(&self, id: MessageId) -> Option<&Status> {
        self.locate(id).map(|(index, _)| &self.runs[index].status)
    }

    /// Takes a message out, if it is there.
    pub(super) fn remove(&mut self, id: MessageId) {
        let Some((index, before)) = self.locate(id) else { return };
        let run = &mut self.runs[index];
        let after = run.count - before - 1;
        // What the next run must skip in addition, since this one now ends sooner.
        let mut freed = 0;
        let mut next = index + 1;
        match (before, after) {
            (0, 0) => (freed, next) = (self.runs.remove(index).skip + 1, index),
            (0, _) => (run.skip, run.count) = (run.skip + 1, after),
            (_, 0) => (run.count, freed) = (before, 1),
            _ => {
                run.count = before;
                let rest = Run { skip: 1, count: after, status: run.status.clone() };
                self.runs.insert(next, rest);
            }
        }
        if let Some(run) = self.runs.get_mut(next) {
            run.skip += freed;
        }
    }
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
    pub(super) fn encode_progress(&self, stored: &StoredPack) -> Option<Bytes> {
        let record = ProgressRecord::of(self, stored.wake);
        let untouched = self.live as usize == stored.count && record.runs.iter().all(|run| run.status == Status::NEW);
        (!untouched || stored.wake.is_some()).then(|| layout::encode(&record))
    }
}

/// A pack as it was read, without its settled messages.
#[derive(Debug)]
pub(crate) struct LoadedPack {
    pub(super) first: MessageId,
    pub(super) last: MessageId,
    pub(super) slots: Vec<Slot>,
    pub(super) stored: StoredPack,
}

impl LoadedPack {
    pub(crate) fn decode(key: &[u8], value: &[u8], progress: Option<&Bytes>) -> Result<Self, StoreError> {
        let record: PackRecord<'_> = layout::decode(key, value)?;
        let progress: Option<ProgressRecord> = progress.map(|value| layout::decode(key, value)).transpose()?;
        let last = MessageId(layout::number_at(key, 0)?);
        let first = MessageId(record.first().ok_or_else(|| layout::damaged(key, "the pack is empty"))?.0);
        let stored = StoredPack {
            count: record.len(),
            has_progress: progress.is_some(),
            wake: progress.as_ref().and_then(|progress| progress.wake),
        };
        let everything = || vec![Run { skip: 0, count: u64::MAX, status: Status::NEW }];
        let mut end = 0u64;
        let runs = progress.map_or_else(everything, |progress| progress.runs).into_iter().map(|run| {
            let start = end.saturating_add(run.skip);
            end = start.saturating_add(run.count);
            (start..end, run.status)
        });
        let mut runs = runs.peekable();
        let mut id = 0u64;
        let mut slots = Vec::with_capacity(record.len());
        for (step, entry) in record {
            id = id.saturating_add(step);
            while runs.next_if(|(ids, _)| ids.end <= id).is_some() {}
            if let Some((_, status)) = runs.peek().filter(|(ids, _)| ids.contains(&id)) {
                slots.push(Slot { id: MessageId(id), entry: entry.into_owned(), status: status.clone() });
            }
        }
        if id > last.0 || slots.is_empty() {
            return Err(layout::damaged(key, "the pack does not agree with its key or its progress"));
        }
        slots.shrink_to_fit();
        Ok(Self { first, last, slots, stored })
    }

    #[cfg(feature = "testing")]
    pub(crate) fn reread_progress(key: &[u8], value: &[u8]) -> Result<Bytes, StoreError> {
        layout::decode::<ProgressRecord>(key, value).map(|progress| layout::encode(&progress))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::entry::Content;
    use crate::model::ids::NodeId;
    use crate::model::message::{Address, Message, Parts, Protocol};
    use crate::queue::backlog::pack::MessageState;

    fn state() -> impl Strategy<Value = MessageState> {
        let claim = |(at, name): (u64, Option<String>)| MessageState::Claimed {
            since: Timestamp(at / 2),
            until: Timestamp(at),
            claimant: name.map(Into::into),
        };
        prop_oneof![
            3 => Just(MessageState::Ready),
            2 => Just(MessageState::Settled),
            1 => any::<u64>().prop_map(|node| MessageState::Held(NodeId(node), None)),
            1 => any::<u64>().prop_map(|at| MessageState::Delayed(Timestamp(at))),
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
                pack.slots.push(Slot { id: pack.last, entry: entry(body.as_bytes()), status: Status::NEW });
            }
            let (key, value) = (pack.last.0.to_be_bytes(), pack.encode());
            for (slot, (_, _, state, attempts)) in pack.slots.iter_mut().zip(messages) {
                slot.status = Status { state, attempts, ..Status::NEW };
            }
            pack.live = pack.live_slots().count() as u32;
            prop_assume!(pack.live > 0);
            let stored = StoredPack { count: pack.slots.len(), has_progress: false, wake: None };
            let progress = pack.encode_progress(&stored);

            let loaded = LoadedPack::decode(&key, &value, progress.as_ref()).unwrap();

            prop_assert_eq!(format!("{:?}", loaded.slots), format!("{:?}", pack.live_slots().collect::<Vec<_>>()));
            for cut in 0..value.len() {
                prop_assert!(LoadedPack::decode(&key, &value[..cut], progress.as_ref()).is_err());
            }
            for cut in progress.iter().flat_map(|progress| (0..progress.len()).map(|cut| progress.slice(..cut))) {
                prop_assert!(LoadedPack::decode(&key, &value, Some(&cut)).is_err());
            }
        }

        #[test]
        fn removing_from_a_progress_record_is_the_same_as_settling_in_the_pack(
            messages in prop::collection::vec((1..3u64, 0..2u32), 1..12),
            removals in prop::collection::vec(any::<prop::sample::Index>(), 1..12),
        ) {
            let mut pack = Pack::new(0, MessageId::MIN, 0);
            for (step, attempts) in messages {
                pack.last = MessageId(pack.last.0 + step);
                pack.slots.push(Slot { id: pack.last, entry: entry(b""), status: Status { attempts, ..Status::NEW } });
            }
            let mut record = ProgressRecord::of(&pack, None);
            for removal in removals {
                let slot = removal.get_mut(&mut pack.slots);
                slot.status.state = MessageState::Settled;
                record.remove(slot.id);
                prop_assert_eq!(layout::encode(&record), layout::encode(&ProgressRecord::of(&pack, None)));
            }
        }
    }
}
