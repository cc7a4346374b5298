//! [`LastValues`]: what a last-value queue keeps in memory so that it can replace a value on disk without reading it.
//!
//! That is where each key's message is, and the progress record of each pack on disk. The packs themselves are paged as
//! in any other queue.

use std::collections::BTreeMap;

use bytes::Bytes;
use triq_storage::Batch;

use super::encoding::ProgressRecord;
use super::pack::{MessageState, Pack, Slot, is_sparse, wake_for};
use crate::model::entry::KeyHash;
use crate::model::ids::MessageId;
use crate::model::time::Timestamp;
use crate::queue::commit::{Commits, WRITE_BYTES};
use crate::store::layout::{self, BacklogKeys};

/// A key's newest message. There is one for each key, so it is packed into 20 bytes.
#[derive(Clone, Copy, Debug)]
#[repr(Rust, packed(4))]
pub(super) struct Newest {
    pub id: MessageId,
    pub bytes: u32,
    pub priority: u8,
    pub shard: u8,
    /// Only the message's pack says which blob, so replacing it does take a read.
    pub is_blob: bool,
    /// The message's own TTL, or 0 if it has none or this cannot hold it.
    ttl_ms: u32,
}

impl Newest {
    fn of(priority: u8, Slot { id, entry, .. }: &Slot) -> Self {
        let ttl_ms = entry.ttl_ms.and_then(|ms| ms.try_into().ok()).unwrap_or(0);
        Self { id: *id, bytes: entry.bytes, priority, shard: entry.shard, is_blob: entry.blob().is_some(), ttl_ms }
    }

    /// The time in the wake index of a pack that has only this message, as far as it is known here.
    fn wake(self) -> Option<Timestamp> {
        (self.ttl_ms > 0).then(|| wake_for(self.id.time().plus(self.ttl_ms.into())))
    }
}

/// A pack that is not in memory.
struct PackSummary {
    /// An encoded [`ProgressRecord`].
    progress: Box<[u8]>,
    live: u16,
    stored: u16,
}

impl PackSummary {
    /// `None` for a pack of which [`Newest`] says enough: only its last message is left, that is ready, and the pack's
    /// wake is the `implied_wake`. Each message of a slow publisher makes such a pack.
    fn new(
        last: MessageId,
        record: &ProgressRecord,
        implied_wake: Option<Timestamp>,
        live: u16,
        stored: u16,
    ) -> Option<Self> {
        let is_plain = live == 1
            && record.wake == implied_wake
            && !is_sparse(1, stored.into())
            && record.status_of(last).is_some_and(|status| status.state == MessageState::Ready);
        (!is_plain).then(|| Self { progress: layout::encode(record).as_ref().into(), live, stored })
    }

    fn record(&self) -> ProgressRecord {
        layout::decode(&[], &self.progress).expect("it was encoded here")
    }
}

pub(super) struct LastValues {
    /// A tree, unlike a hash table, never stops to grow, wastes little, and shrinks as keys go.
    newest: BTreeMap<u128, Newest>,
    /// By priority, and then by the pack's last id.
    summaries: Vec<BTreeMap<MessageId, PackSummary>>,
    /// The next commit's changes to packs on disk: the new progress record, or `None` if the pack is to be deleted.
    changes: BTreeMap<(u8, MessageId), Option<Bytes>>,
}

impl LastValues {
    pub(super) fn new(priorities: usize) -> Self {
        let summaries = (0..priorities).map(|_| BTreeMap::new()).collect();
        Self { newest: BTreeMap::new(), summaries, changes: BTreeMap::new() }
    }

    #[cfg(feature = "testing")]
    pub(super) fn len(&self) -> usize {
        self.newest.len()
    }

    pub(super) fn get(&self, key: &KeyHash) -> Option<Newest> {
        self.newest.get(&u128::from_le_bytes(*key)).copied()
    }

    /// Whether a message has not been replaced. The store may not know yet that it has.
    pub(super) fn is_current(&self, slot: &Slot) -> bool {
        slot.entry.key.is_none_or(|key| self.get(&key).is_some_and(|newest| slot.id == { newest.id }))
    }

    pub(super) fn insert(&mut self, priority: u8, slot: &Slot) {
        if let Some(key) = slot.entry.key.filter(|_| !slot.status.stale) {
            self.newest.insert(u128::from_le_bytes(key), Newest::of(priority, slot));
        }
    }

    pub(super) fn remove(&mut self, slot: &Slot) {
        if let Some(key) = slot.entry.key.filter(|_| !slot.status.stale) {
            self.newest.remove(&u128::from_le_bytes(key));
        }
    }

    pub(super) fn note_left_memory(&mut self, pack: &Pack) {
        let Some(stored) = &pack.stored else { return };
        let record = ProgressRecord::of(pack, stored.wake);
        let wake = pack.live_slots().next().and_then(|slot| Newest::of(pack.priority, slot).wake());
        if let Some(summary) = PackSummary::new(pack.last, &record, wake, pack.live as u16, stored.count as u16) {
            self.summaries[usize::from(pack.priority)].insert(pack.last, summary);
        }
    }

    pub(super) fn note_entered_memory(&mut self, priority: u8, last: MessageId) {
        self.summaries[usize::from(priority)].remove(&last);
    }

    /// The last id and the progress of the pack on disk with this message, if that pack has a summary.
    fn summarised(&self, message: Newest) -> Option<(MessageId, ProgressRecord, MessageState)> {
        let (last, summary) = self.summaries[usize::from(message.priority)].range(message.id..).next()?;
        let record = summary.record();
        let state = record.status_of(message.id)?.state.clone();
        Some((*last, record, state))
    }

    /// The priority and last id of the pack on disk with the first message that `is_missing` picks.
    pub(super) fn find_pack(&self, is_missing: impl Fn(&Newest) -> bool) -> Option<(u8, MessageId)> {
        let message = self.newest.values().copied().find(is_missing)?;
        Some((message.priority, self.summarised(message).map_or(message.id, |(last, ..)| last)))
    }

    pub(super) fn state_on_disk(&self, message: Newest) -> MessageState {
        self.summarised(message).map_or(MessageState::Ready, |(.., state)| state)
    }

    /// Settles a message whose pack is not in memory, and returns the state that it had. The caller replaces its key.
    pub(super) fn settle_on_disk(&mut self, message: Newest, keys: BacklogKeys, commits: &mut Commits) -> MessageState {
        let priority = message.priority;
        let Some((last, mut record, state)) = self.summarised(message) else {
            self.delete_pack(priority, message.id, message.wake(), keys, commits);
            return MessageState::Ready;
        };
        let summaries = &mut self.summaries[usize::from(priority)];
        let PackSummary { live, stored, .. } = summaries.remove(&last).expect("it was just found");
        if live == 1 {
            self.delete_pack(priority, last, record.wake, keys, commits);
            return state;
        }
        record.remove(message.id);
        summaries.extend(PackSummary::new(last, &record, None, live - 1, stored).map(|summary| (last, summary)));
        let encoded = layout::encode(&record);
        let bytes = WRITE_BYTES + encoded.len();
        let earlier = self.changes.insert((priority, last), Some(encoded)).flatten();
        commits.charge(bytes.saturating_sub(earlier.map_or(0, |earlier| WRITE_BYTES + earlier.len())));
        state
    }

    fn delete_pack(
        &mut self,
        priority: u8,
        last: MessageId,
        wake: Option<Timestamp>,
        keys: BacklogKeys,
        commits: &mut Commits,
    ) {
        if let Some(at) = wake {
            commits.own().delete(keys.wake(at, priority, last));
        }
        self.changes.insert((priority, last), None);
        commits.charge(3 * WRITE_BYTES);
    }

    /// The priority and last id of each pack on disk that is worth rewriting.
    pub(super) fn sparse_packs(&self) -> impl Iterator<Item = (u8, MessageId)> {
        self.summaries.iter().zip(0..=u8::MAX).flat_map(|(summaries, priority)| {
            let sparse = summaries.iter().filter(|(_, pack)| is_sparse(pack.live.into(), pack.stored.into()));
            sparse.map(move |(last, _)| (priority, *last))
        })
    }

    pub(super) fn write_changes(&mut self, keys: BacklogKeys, batch: &mut Batch) {
        for ((priority, last), progress) in std::mem::take(&mut self.changes) {
            let progress_key = keys.progress(priority).number(last.0);
            match progress {
                Some(progress) => batch.put(progress_key, progress),
                None => batch
                    .delete(progress_key)
                    .delete(keys.packs(priority).number(last.0))
                    .delete(keys.key_lists(priority).number(last.0)),
            };
        }
    }
}
