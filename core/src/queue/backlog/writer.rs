//! [`PackWriter`]: which packs have changed, and the writes that store them.

use bytes::Bytes;
use triq_storage::Batch;

use super::pack::{Pack, StoredPack};
use super::resident::ResidentPacks;
use super::wakes::WakeIndex;
use crate::queue::commit::{Commits, WRITE_BYTES};
use crate::queue::records::Wake;
use crate::store::layout::{self, BacklogKeys};

/// The most that one message adds to its pack's progress record, unless it is claimed.
const PROGRESS_BYTES: usize = 24;
/// Keeps a part of a progress record within one stored value.
const PROGRESS_PART_BYTES: usize = 90_000;

/// What is stored of a pack besides its progress.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PackForm {
    Entries,
    EntriesAndKeyList,
    /// A group's messages stay in its stream.
    References,
}

pub(super) struct PackWriter {
    keys: BacklogKeys,
    form: PackForm,
    /// The packs of the next commit, and of the one in flight.
    changed: Vec<usize>,
    in_flight: Vec<usize>,
}

impl PackWriter {
    pub(super) fn new(keys: BacklogKeys, form: PackForm) -> Self {
        Self { keys, form, changed: Vec::new(), in_flight: Vec::new() }
    }

    /// Puts a pack in the next commit, and charges the most that its keys and its progress can take.
    pub(super) fn note_changed(&mut self, index: usize, pack: &mut Pack, commits: &mut Commits) {
        if pack.changed_in != commits.next_number() {
            pack.changed_in = commits.next_number();
            self.changed.push(index);
            commits.charge(4 * WRITE_BYTES + PROGRESS_BYTES * pack.live as usize + pack.claim_bytes);
        }
    }

    /// Has the next commit store a loaded pack again, without its settled messages.
    pub(super) fn note_rewrite(&mut self, index: usize, pack: &mut Pack, commits: &mut Commits) {
        pack.rewrite = true;
        commits.charge(pack.live_weight());
        self.note_changed(index, pack, commits);
    }

    pub(super) fn write(
        &mut self,
        packs: &mut ResidentPacks,
        wakes: &mut WakeIndex,
        queue_ttl_ms: Option<u64>,
        batch: &mut Batch,
    ) {
        self.in_flight = std::mem::take(&mut self.changed);
        for &index in &self.in_flight {
            let pack = &mut packs[index];
            let stored = self.write_pack(pack, queue_ttl_ms, batch);
            if let Some(at) = stored.wake {
                wakes.note_written(Wake { at, priority: pack.priority, pack: pack.last });
            }
            (pack.stored, pack.rewrite) = (Some(stored), false);
            if pack.live as usize * 2 < pack.slots.len() {
                pack.drop_settled_slots();
            }
            packs.relist(index);
        }
    }

    fn write_pack(&self, pack: &Pack, queue_ttl_ms: Option<u64>, batch: &mut Batch) -> StoredPack {
        let (keys, priority, last, old) = (self.keys, pack.priority, pack.last, pack.stored.as_ref());
        let mut set = |key: layout::Key, value: Option<Bytes>, existed: bool| match value {
            Some(value) => drop(batch.put(key, value)),
            None if existed => drop(batch.delete(key)),
            None => {}
        };

        let mut stored = StoredPack { count: pack.live as usize, progress_parts: 0, wake: pack.wake(queue_ttl_ms) };
        match old {
            Some(old) if pack.live > 0 && !pack.rewrite => stored.count = old.count,
            _ => {
                let lives = pack.live > 0;
                let encode = if self.form == PackForm::References { Pack::encode_references } else { Pack::encode };
                set(keys.packs(priority).number(last.0), lives.then(|| encode(pack)), old.is_some());
                if self.form == PackForm::EntriesAndKeyList {
                    set(keys.key_lists(priority).number(last.0), lives.then(|| pack.encode_key_list()), old.is_some());
                }
            }
        }
        let progress = pack.encode_progress(&stored).unwrap_or_default();
        for part in progress.chunks(PROGRESS_PART_BYTES) {
            set(keys.progress_part(priority, last, stored.progress_parts), Some(progress.slice_ref(part)), false);
            stored.progress_parts += 1;
        }
        for part in stored.progress_parts..old.map_or(0, |old| old.progress_parts) {
            set(keys.progress_part(priority, last, part), None, true);
        }

        let old_wake = old.and_then(|old| old.wake);
        if old_wake != stored.wake {
            old_wake.into_iter().for_each(|at| set(keys.wake(at, priority, last), None, true));
            stored.wake.into_iter().for_each(|at| set(keys.wake(at, priority, last), Some(Bytes::new()), false));
        }
        stored
    }

    /// Has the next commit store a pack under the id of its last live message, and delete what was stored of it.
    pub(super) fn note_shortened(&mut self, index: usize, pack: &mut Pack, commits: &mut Commits) {
        if let Some(StoredPack { progress_parts, wake, .. }) = pack.stored.take() {
            let (keys, priority, last) = (self.keys, pack.priority, pack.last);
            let parts = (0..progress_parts).map(|part| keys.progress_part(priority, last, part));
            for key in
                parts.chain(wake.map(|at| keys.wake(at, priority, last))).chain([keys.packs(priority).number(last.0)])
            {
                commits.own().delete(key);
            }
        }
        pack.drop_settled_slots();
        pack.last = pack.slots.last().map_or(pack.last, |slot| slot.id);
        commits.charge(pack.live_weight());
        self.note_changed(index, pack, commits);
    }

    /// An emptied pack stays in memory until its deletion has landed, or a read of the gaps around it could bring it
    /// back.
    pub(super) fn commit_landed(&mut self, packs: &mut ResidentPacks, commits: &Commits) {
        for index in std::mem::take(&mut self.in_flight) {
            if packs[index].live == 0 && commits.has_landed(packs[index].changed_in) {
                packs.remove(index);
            }
        }
    }
}
