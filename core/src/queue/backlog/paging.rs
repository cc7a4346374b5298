//! How a [`Backlog`]'s packs come into memory and leave it.

use super::cache::CacheKind;
use super::encoding::LoadedPack;
use super::pack::{MessageState, Pack, claim_bytes};
use super::resident::read;
use super::{Backlog, Position};
use crate::model::ids::MessageId;
use crate::model::time::Timestamp;
use crate::queue::blocked::{Extent, PackPage, Step};
use crate::queue::commit::Commits;
use crate::queue::records::Wake;

/// The most that a queue keeps of packs that nobody holds a message of, and for how long after the last read.
const READ_AHEAD_BYTES_MAX: usize = 4 << 20;
const READ_AHEAD_MS: u64 = 2000;
/// The most that a queue keeps of the bodies of held messages.
const HELD_BYTES_MAX: usize = 16 << 20;

/// A pack that is worth rewriting, by priority and last id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SparsePack(u8, MessageId);

impl Backlog {
    /// Blocks until all that is held, and every last-value key, is known.
    pub(crate) fn recover(&self) -> Step {
        let Some((priority, ids)) = self.unrecovered.last().cloned() else { return Ok(()) };
        read(priority.into(), ids, if self.last_values.is_some() { Extent::KeyLists } else { Extent::FirstPage })
    }

    pub(crate) fn fill_wakes(&mut self, page: Vec<Wake>) {
        self.wakes.fill(page, self.now.time);
    }

    pub(crate) fn fill_packs(&mut self, PackPage { priority, mut covered, has_bodies, packs }: PackPage) {
        // A group stores only references, so what it reads of its own is without bodies.
        let has_bodies = has_bodies && !self.is_group;
        self.read_at = self.now.time;
        covered.start = packs.first().map_or(covered.start, |pack| pack.first.min(covered.start));
        self.packs.close_gap(priority.into(), &covered);
        let mut adopted = Vec::new();
        for loaded in packs {
            let around = self.packs.logs()[usize::from(priority)].pack_around(loaded.last);
            match around.filter(|index| self.packs[*index].last == loaded.last) {
                Some(index) if self.packs[index].loaded || !has_bodies => {}
                Some(index) => {
                    self.packs[index].reload(loaded.slots);
                    self.packs.relist(index);
                }
                None => adopted.extend(self.adopt(priority, loaded, has_bodies)),
            }
        }
        // A list of last-value keys has served its purpose once they are known.
        let has_served = !has_bodies && self.last_values.is_some();
        for index in adopted.into_iter().filter(|_| has_served) {
            if self.packs[index].held == 0 {
                self.leave_on_disk(index);
            }
        }
        if let Some((_, ids)) = self.unrecovered.last_mut() {
            ids.start = covered.end;
            self.unrecovered.pop_if(|(_, ids)| ids.is_empty());
        }
    }

    /// `None` if none of the pack's messages is left.
    fn adopt(&mut self, priority: u8, loaded: LoadedPack, has_bodies: bool) -> Option<usize> {
        let LoadedPack { first, last, mut slots, mut stored } = loaded;
        match &mut self.last_values {
            Some(last_values) if self.unrecovered.is_empty() => {
                let read = slots.len();
                slots.retain(|slot| last_values.is_current(slot));
                // The commit that says which have been replaced is on its way.
                stored.progress_parts = stored.progress_parts.max((slots.len() < read).into());
                last_values.note_entered_memory(priority, last);
            }
            Some(last_values) => slots.iter().for_each(|slot| last_values.insert(priority, slot)),
            None => {}
        }
        if slots.is_empty() {
            return None;
        }
        let mut pack = Pack { last, slots, stored: Some(stored), loaded: has_bodies, ..Pack::new(priority, first, 0) };
        for slot in &pack.slots {
            pack.live += 1;
            pack.bytes += slot.entry.weight();
            pack.ready += u32::from(*slot.state() == MessageState::Ready);
            if slot.state().is_held() {
                pack.held += 1;
                pack.claim_bytes += claim_bytes(slot.state());
                self.counts.enter(slot.state(), slot.size(), slot.shard());
            }
        }
        let index = self.packs.insert(pack);
        self.packs.reset_timer(index, self.ttl_ms);
        Some(index)
    }

    /// The memory that [`Self::evict`] could give back.
    pub(crate) fn cached_bytes(&self) -> usize {
        self.packs.cached_bytes(CacheKind::ReadAhead) + self.packs.cached_bytes(CacheKind::HeldBodies)
    }

    pub(super) fn eviction_deadline(&self) -> Option<Timestamp> {
        (self.packs.cached_bytes(CacheKind::ReadAhead) > 0).then(|| self.read_at.plus(READ_AHEAD_MS))
    }

    /// Brings the cache within its limit. If the run ends in a read, the packs that it has used stay for the next.
    pub(crate) fn evict(&mut self, ends_in_read: bool, commits: &mut Commits) {
        // An acknowledgement needs no body, so a consumer that never sends one costs a few words for each message.
        let held_max = HELD_BYTES_MAX.min(self.limits.cache_bytes - self.limits.cache_bytes / 4);
        for index in self.packs.excess(CacheKind::HeldBodies, held_max, 0, ends_in_read) {
            let pack = &mut self.packs[index];
            if commits.has_landed(pack.born_in) && !pack.rewrite {
                pack.unload();
                self.packs.relist(index);
            }
        }
        let left = self.limits.cache_bytes - self.packs.cached_bytes(CacheKind::HeldBodies).min(held_max);
        let is_being_read = self.now.time < self.read_at.plus(READ_AHEAD_MS);
        let read_ahead_max = if is_being_read { left.min(READ_AHEAD_BYTES_MAX) } else { 0 };
        // Retention works at a stream's head, and most of its readers at its tail.
        let tail_bytes = if self.is_stream { read_ahead_max / 4 * 3 } else { 0 };
        for index in self.packs.excess(CacheKind::ReadAhead, read_ahead_max, tail_bytes, ends_in_read) {
            let pack = &mut self.packs[index];
            if !commits.has_landed(pack.changed_in) {
                continue;
            }
            if pack.is_sparse() && pack.loaded && commits.check_room_for_job().is_ok() {
                self.writer.note_rewrite(index, pack, commits);
            } else {
                self.leave_on_disk(index);
            }
        }
    }

    fn leave_on_disk(&mut self, index: usize) {
        let pack = self.packs.remove(index);
        if let Some(last_values) = &mut self.last_values {
            last_values.note_left_memory(&pack);
        }
    }

    /// The packs that are known to be mostly settled messages, with the oldest last.
    pub(crate) fn sparse_packs(&self) -> Vec<SparsePack> {
        let resident =
            self.packs.iter().filter(|(_, pack)| pack.is_sparse()).map(|(_, pack)| (pack.priority, pack.last));
        let on_disk = self.last_values.iter().flat_map(|last_values| last_values.sparse_packs());
        let mut sparse: Vec<_> = resident.chain(on_disk).map(|(priority, last)| SparsePack(priority, last)).collect();
        sparse.sort_unstable_by(|a, b| b.cmp(a));
        sparse
    }

    /// Stores a pack again without its settled messages, if it is still there and still sparse.
    pub(crate) fn compact(&mut self, SparsePack(priority, last): SparsePack, commits: &mut Commits) -> Step {
        commits.reserve(())?;
        let found = self.packs.first_from(priority.into(), last, Extent::FirstPack)?;
        if let Some(index) = found.filter(|index| self.packs[*index].is_sparse() && !self.packs[*index].rewrite) {
            self.load(Position { pack: index, slot: 0 })?;
            self.writer.note_rewrite(index, &mut self.packs[index], commits);
        }
        Ok(())
    }
}
