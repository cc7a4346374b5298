//! [`PackWriter`]: which packs have changed, and the writes that store them.

use bytes::Bytes;
use triq_storage::Batch;

use super::pack::{Pack, StoredPack};
use super::resident::ResidentPacks;
use super::wakes::WakeIndex;
use crate::queue::commit::{Commits, WRITE_BYTES};
use crate::queue::records::Wake;
use crate::store::layout::{self, QueueKeys};

/// The most that one message adds to its pack's progress record, and what a claim on it adds to that.
const PROGRESS_BYTES: usize = 24;
pub(super) const CLAIM_BYTES: usize = 16 + crate::model::command::CLAIMANT_BYTES_MAX;

pub(super) struct PackWriter {
    keys: QueueKeys,
    has_key_lists: bool,
    /// The packs of the next commit, and of the one in flight.
    changed: Vec<usize>,
    in_flight: Vec<usize>,
}

impl PackWriter {
    pub(super) fn new(keys: QueueKeys, has_key_lists: bool) -> Self {
        Self { keys, has_key_lists, changed: Vec::new(), in_flight: Vec::new() }
    }

    /// Puts a pack in the next commit, and charges the most that its keys and its progress can take.
    pub(super) fn note_changed(&mut self, index: usize, pack: &mut Pack, commits: &mut Commits) {
        if pack.changed_in != commits.next_number() {
            pack.changed_in = commits.next_number();
            self.changed.push(index);
            commits.charge(4 * WRITE_BYTES + PROGRESS_BYTES * pack.live as usize + CLAIM_BYTES * pack.held as usize);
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

        let mut stored = StoredPack { count: pack.live as usize, has_progress: false, wake: pack.wake(queue_ttl_ms) };
        match old {
            Some(old) if pack.live > 0 && !pack.rewrite => stored.count = old.count,
            _ => {
                let lives = pack.live > 0;
                set(keys.packs(priority).number(last.0), lives.then(|| pack.encode()), old.is_some());
                if self.has_key_lists {
                    set(keys.key_lists(priority).number(last.0), lives.then(|| pack.encode_key_list()), old.is_some());
                }
            }
        }
        let progress = pack.encode_progress(&stored);
        stored.has_progress = progress.is_some();
        set(keys.progress(priority).number(last.0), progress, old.is_some_and(|old| old.has_progress));

        let old_wake = old.and_then(|old| old.wake);
        if old_wake != stored.wake {
            old_wake.into_iter().for_each(|at| set(keys.wake(at, priority, last), None, true));
            stored.wake.into_iter().for_each(|at| set(keys.wake(at, priority, last), Some(Bytes::new()), false));
        }
        stored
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
