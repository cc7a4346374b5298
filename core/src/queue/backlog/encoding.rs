//! How a pack and its progress are stored. The order of all fields here is part of the stored format.

use std::borrow::Cow;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use triq_storage::StoreError;

use super::PACK_SLOTS_MAX;
use super::pack::{Pack, Slot, Status, StoredPack};
use crate::model::entry::{Content, Entry, KeyHash};
use crate::model::ids::MessageId;
use crate::model::stream::Logged;
use crate::model::time::Timestamp;
use crate::store::layout;

/// Each entry with its id, as the distance from the one before. It is all of a pack's value in format 1.
type Entries<'a> = Vec<(u64, Cow<'a, Entry>)>;

/// A pack's value, or its key list.
#[derive(Serialize, Deserialize)]
enum PackRecord<'a> {
    /// First come the offsets, in runs without holes: the distance from the end of the run before, and the length.
    Entries(Vec<(u64, u32)>, Entries<'a>),
    References(Vec<References>),
}

/// Messages of a stream with consecutive ids and offsets, that are alike in all that a group's rules ask.
#[derive(Serialize, Deserialize)]
struct References {
    /// These two are from the end of the run before.
    id_skip: u64,
    offset_skip: u64,
    count: u16,
    bytes: u32,
    key: Option<KeyHash>,
}

impl PackRecord<'_> {
    fn decode(key: &[u8], value: &[u8]) -> Result<Self, StoreError> {
        match layout::after_mark(value) {
            Some(value) => layout::decode(key, value),
            None => Ok(Self::Entries(Vec::new(), layout::decode(key, value)?)),
        }
    }

    /// `None` if there are more than a pack can have.
    fn into_slots(self) -> Option<Vec<Slot>> {
        let slot = |id, offset, entry| Slot { id: MessageId(id), offset, entry, status: Status::NEW };
        let (mut id, mut offset) = (0u64, 0u64);
        let mut advance_offset = |skip: u64, count: u64| {
            let first = offset.wrapping_add(skip);
            offset = first.wrapping_add(count);
            (0..count).map(move |place| first.wrapping_add(place))
        };
        match self {
            Self::Entries(offsets, entries) => {
                let mut offsets = offsets.into_iter().flat_map(|(skip, count)| advance_offset(skip, count.into()));
                let slots = entries.into_iter().map(|(step, entry)| {
                    id = id.saturating_add(step);
                    slot(id, offsets.next().unwrap_or(0), entry.into_owned())
                });
                Some(slots.collect())
            }
            Self::References(runs) => {
                let count = runs.iter().map(|run| usize::from(run.count)).sum();
                let mut slots = Vec::with_capacity(Some(count).filter(|count| *count <= PACK_SLOTS_MAX)?);
                for References { id_skip, offset_skip, count, bytes, key } in runs {
                    id = id.saturating_add(id_skip);
                    for offset in advance_offset(offset_skip, count.into()) {
                        slots.push(slot(id, offset, Entry { key, ..Entry::plain(Content::Unloaded, bytes) }));
                        id = id.saturating_add(1);
                    }
                }
                Some(slots)
            }
        }
    }
}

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
        layout::encode_marked(&self.record(Cow::Borrowed), self.bytes)
    }

    pub(super) fn encode_key_list(&self) -> Bytes {
        layout::encode_marked(&self.record(|entry| Cow::Owned(entry.unloaded())), 64)
    }

    fn record<'a>(&'a self, entry: impl Fn(&'a Entry) -> Cow<'a, Entry>) -> PackRecord<'a> {
        let (mut offsets, mut entries) = (Vec::<(u64, u32)>::new(), Vec::with_capacity(self.live as usize));
        let (mut previous, mut end) = (0, 0);
        for slot in self.live_slots() {
            match offsets.last_mut() {
                Some((_, count)) if slot.offset == end => *count += 1,
                _ => offsets.push((slot.offset.wrapping_sub(end), 1)),
            }
            entries.push((slot.id.0 - previous, entry(&slot.entry)));
            (previous, end) = (slot.id.0, slot.offset.wrapping_add(1));
        }
        PackRecord::Entries(offsets, entries)
    }

    pub(super) fn encode_references(&self) -> Bytes {
        let (mut runs, mut id_end, mut offset_end) = (Vec::<References>::new(), 0, 0);
        for Slot { id, offset, entry: Entry { bytes, key, .. }, .. } in self.live_slots() {
            let (id_skip, offset_skip) = (id.0 - id_end, offset.wrapping_sub(offset_end));
            match runs.last_mut() {
                Some(run) if (id_skip, offset_skip) == (0, 0) && (run.bytes, run.key) == (*bytes, *key) => {
                    run.count += 1
                }
                _ => runs.push(References { id_skip, offset_skip, count: 1, bytes: *bytes, key: *key }),
            }
            (id_end, offset_end) = (id.next().0, offset.wrapping_add(1));
        }
        layout::encode_marked(&PackRecord::References(runs), 64)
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
    /// `progress` has the parts of the pack's progress record, in order.
    pub(crate) fn decode(key: &[u8], value: &[u8], progress: &[Bytes]) -> Result<Self, StoreError> {
        let slots = PackRecord::decode(key, value)?.into_slots();
        let mut slots = slots.ok_or_else(|| layout::damaged(key, "the pack is too long"))?;
        let progress_parts = progress.len() as u8;
        let progress: Option<ProgressRecord> =
            (progress_parts > 0).then(|| layout::decode(key, &progress.concat())).transpose()?;
        let last = MessageId(layout::number_at(key, 0)?);
        let (Some(first), Some(highest)) = (slots.first().map(Slot::id), slots.last().map(Slot::id)) else {
            return Err(layout::damaged(key, "the pack is empty"));
        };
        let wake = progress.as_ref().and_then(|progress| progress.wake);
        let stored = StoredPack { count: slots.len(), progress_parts, wake };
        let everything = || vec![Run { skip: 0, count: u64::MAX, status: Status::NEW }];
        let mut end = 0u64;
        let runs = progress.map_or_else(everything, |progress| progress.runs).into_iter().map(|run| {
            let start = end.saturating_add(run.skip);
            end = start.saturating_add(run.count);
            (start..end, run.status)
        });
        let mut runs = runs.peekable();
        slots.retain_mut(|slot| {
            while runs.next_if(|(ids, _)| ids.end <= slot.id.0).is_some() {}
            let run = runs.peek().filter(|(ids, _)| ids.contains(&slot.id.0));
            run.map(|(_, status)| slot.status.clone_from(status)).is_some()
        });
        if highest > last || slots.is_empty() {
            return Err(layout::damaged(key, "the pack does not agree with its key or its progress"));
        }
        slots.shrink_to_fit();
        Ok(Self { first, last, slots, stored })
    }

    pub(crate) fn len(&self) -> usize {
        self.slots.len()
    }

    /// For a pack of a stream.
    pub(crate) fn into_log(self) -> impl Iterator<Item = Logged> {
        self.slots.into_iter().map(|Slot { id, offset, entry, .. }| Logged { id, offset, entry, status: None })
    }

    #[cfg(feature = "testing")]
    pub(crate) fn reread(key: &[u8], value: &[u8]) -> Result<Bytes, StoreError> {
        Self::decode(key, value, &[])?;
        Ok(match PackRecord::decode(key, value)? {
            PackRecord::Entries(_, entries) if layout::after_mark(value).is_none() => layout::encode(&entries),
            record => layout::encode_marked(&record, value.len()),
        })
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
        Entry::plain(content, body.len() as u32)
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
                pack.slots.push(Slot { id: pack.last, offset: pack.last.0 / 2, entry: entry(body.as_bytes()), status: Status::NEW });
            }
            let (key, value) = (pack.last.0.to_be_bytes(), pack.encode());
            for (slot, (_, _, state, attempts)) in pack.slots.iter_mut().zip(messages) {
                slot.status = Status { state, attempts, ..Status::NEW };
            }
            pack.live = pack.live_slots().count() as u32;
            prop_assume!(pack.live > 0);
            let stored = StoredPack { count: pack.slots.len(), progress_parts: 0, wake: None };
            let progress = pack.encode_progress(&stored);

            let loaded = LoadedPack::decode(&key, &value, progress.as_slice()).unwrap();

            prop_assert_eq!(format!("{:?}", loaded.slots), format!("{:?}", pack.live_slots().collect::<Vec<_>>()));
            let references = LoadedPack::decode(&key, &pack.encode_references(), &[]).unwrap();
            let facts = |slot: &Slot| (slot.id, slot.offset, slot.entry.bytes);
            prop_assert!(references.slots.iter().map(facts).eq(pack.live_slots().map(facts)));
            for cut in 0..value.len() {
                prop_assert!(LoadedPack::decode(&key, &value[..cut], progress.as_slice()).is_err());
            }
            for cut in progress.iter().flat_map(|progress| (0..progress.len()).map(|cut| progress.slice(..cut))) {
                prop_assert!(LoadedPack::decode(&key, &value, &[cut]).is_err());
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
                pack.slots.push(Slot { id: pack.last, offset: 0, entry: entry(b""), status: Status { attempts, ..Status::NEW } });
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
