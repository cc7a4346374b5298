//! [`ResidentPacks`]: the packs that are in memory, the indexes over them, and the gaps between them.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut, Range};

use slab::Slab;

use super::cache::{CacheEntry, CacheKind, PackCache};
use super::log::{OpenPack, PackLog, PackSize};
use super::pack::{Listing, Pack, Slot};
use crate::model::ids::MessageId;
use crate::model::time::{Timestamp, lowest};
use crate::queue::blocked::{Extent, PackRead, Step};
use crate::queue::records::LogHead;

/// A pack is named by its index in the slab. Whoever changes a pack's counts calls [`Self::relist`] afterwards.
pub(super) struct ResidentPacks {
    slab: Slab<Pack>,
    /// By priority.
    logs: Vec<PackLog>,
    /// When a message of each pack is next due. Of packs that are due together, the older one comes first.
    timers: BTreeSet<(Timestamp, MessageId, usize)>,
    cache: PackCache,
    /// The number of the queue's current run.
    run: u64,
}

impl Index<usize> for ResidentPacks {
    type Output = Pack;

    fn index(&self, index: usize) -> &Pack {
        &self.slab[index]
    }
}

impl IndexMut<usize> for ResidentPacks {
    fn index_mut(&mut self, index: usize) -> &mut Pack {
        &mut self.slab[index]
    }
}

pub(super) fn read<T>(priority: usize, ids: Range<MessageId>, extent: Extent) -> Step<T> {
    Err(PackRead { priority: priority as u8, ids, extent }.into())
}

impl ResidentPacks {
    pub(super) fn new(priorities: usize) -> Self {
        let logs = (0..priorities).map(|_| PackLog::default()).collect();
        Self { slab: Slab::new(), logs, timers: BTreeSet::new(), cache: PackCache::default(), run: 0 }
    }

    pub(super) fn logs(&self) -> &[PackLog] {
        &self.logs
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (usize, &Pack)> {
        self.slab.iter()
    }

    pub(super) fn begin_run(&mut self) {
        self.run += 1;
    }

    /// Keeps a pack in memory if this run ends in a read, so that work which needs several packs gets them together.
    pub(super) fn mark_used(&mut self, index: usize) -> usize {
        self.slab[index].used_in = self.run;
        index
    }

    pub(super) fn insert(&mut self, pack: Pack) -> usize {
        let (priority, first) = (usize::from(pack.priority), pack.first);
        let index = self.slab.insert(pack);
        self.logs[priority].packs.insert(first, index);
        self.relist(index);
        index
    }

    /// The pack that a new message goes in.
    pub(super) fn open_for(&mut self, slot: &Slot, weight: usize, max: PackSize, commit: u64) -> usize {
        let priority = usize::from(slot.entry.priority);
        if let Some(open) = &mut self.logs[priority].open
            && open.accepts(&self.slab[open.index], slot, weight, max)
        {
            return open.index;
        }
        let index = self.insert(Pack::new(slot.entry.priority, slot.id, commit));
        self.logs[priority].open = Some(OpenPack::new(index, slot));
        index
    }

    pub(super) fn close_open_packs(&mut self) {
        self.logs.iter_mut().for_each(|log| log.open = None);
    }

    /// Takes a pack out of memory. If it has messages left, a gap takes its place.
    pub(super) fn remove(&mut self, index: usize) -> Pack {
        self.list(index, Listing::default());
        self.set_timer(index, None);
        let pack = self.slab.remove(index);
        let log = &mut self.logs[usize::from(pack.priority)];
        log.packs.remove(&pack.first);
        if pack.live > 0 || log.gaps.len() > 1 {
            let before = log.pack_around(pack.first).map_or(MessageId::MIN, |index| self.slab[index].last);
            let after = log.packs.range(pack.first..).next().map_or(MessageId::MAX, |(first, _)| *first);
            match pack.live_slots().next() {
                Some(first) => log.gaps.insert(first.id..pack.last.next(), before..after),
                None => log.gaps.join(before..after),
            }
        }
        if let Some(slot) = pack.first_ready() {
            log.unread_from = log.unread_from.min(pack.slots[slot].id);
        }
        pack
    }

    /// Brings the indexes into line with a pack's counts.
    pub(super) fn relist(&mut self, index: usize) {
        let pack = &self.slab[index];
        let listing = Listing { ready: pack.ready > 0, held: pack.held > 0, cached: CacheEntry::of(pack) };
        if listing != pack.listing {
            self.list(index, listing);
        }
    }

    fn list(&mut self, index: usize, new: Listing) {
        let pack = &mut self.slab[index];
        let log = &mut self.logs[usize::from(pack.priority)];
        let old = std::mem::replace(&mut pack.listing, new);
        self.cache.replace(index, pack, old.cached, new.cached);
        for (set, was, is) in [(&mut log.with_ready, old.ready, new.ready), (&mut log.with_held, old.held, new.held)] {
            match (was, is) {
                (false, true) => drop(set.insert(pack.first, index)),
                (true, false) => drop(set.remove(&pack.first)),
                _ => {}
            }
        }
    }

    pub(super) fn first_timer(&self) -> Option<(Timestamp, usize)> {
        self.timers.first().map(|(at, _, index)| (*at, *index))
    }

    pub(super) fn set_timer(&mut self, index: usize, timer: Option<Timestamp>) {
        let pack = &mut self.slab[index];
        if let Some(old) = std::mem::replace(&mut pack.timer, timer) {
            self.timers.remove(&(old, pack.first, index));
        }
        self.timers.extend(timer.map(|at| (at, pack.first, index)));
    }

    pub(super) fn reset_timer(&mut self, index: usize, queue_ttl_ms: Option<u64>) {
        let pack = &mut self.slab[index];
        pack.due_from = 0;
        let due = pack.slots.iter().filter_map(|slot| slot.due(queue_ttl_ms)).min();
        self.set_timer(index, due);
    }

    pub(super) fn cached_bytes(&self, kind: CacheKind) -> usize {
        self.cache.bytes(kind)
    }

    /// The packs that have to go for the cache to hold only `bytes_max` of this kind. Those nearest the head stay, and
    /// `tail_bytes` of the newest.
    pub(super) fn excess(
        &self,
        kind: CacheKind,
        bytes_max: usize,
        mut tail_bytes: usize,
        spares_used: bool,
    ) -> Vec<usize> {
        let mut excess = self.cache.bytes(kind).saturating_sub(bytes_max);
        if excess == 0 {
            return Vec::new();
        }
        let bytes = |index: &usize| self.slab[*index].listing.cached.map_or(0, CacheEntry::bytes);
        let within_tail = |index: &usize| tail_bytes.checked_sub(bytes(index)).map(|left| tail_bytes = left).is_some();
        let within_excess = |index: &usize| {
            let is_within = excess > 0;
            excess = excess.saturating_sub(bytes(index));
            is_within
        };
        // A pack that is spared counts as gone: it soon will be, and nothing nearer the head should go in its place.
        let chosen = self.cache.least_wanted(kind).skip_while(within_tail).take_while(within_excess);
        chosen.filter(|index| !(spares_used && self.slab[*index].used_in == self.run)).collect()
    }

    /// Notes that a log may have stored packs anywhere in `ids`.
    pub(super) fn open_gap(&mut self, priority: usize, ids: Range<MessageId>) {
        self.logs[priority].gaps.insert(ids.clone(), ids);
    }

    /// Notes that all packs of a log in `ids` have been read.
    pub(super) fn close_gap(&mut self, priority: usize, ids: &Range<MessageId>) {
        let log = &mut self.logs[priority];
        if log.unread().is_some_and(|gap| ids.contains(&gap.start)) {
            log.unread_from = ids.end;
        }
        log.gaps.remove(ids);
    }

    pub(super) fn take_gaps(&mut self) -> impl Iterator<Item = (u8, Range<MessageId>)> {
        let logs = self.logs.iter_mut().zip(0..=u8::MAX);
        logs.flat_map(|(log, priority)| log.gaps.take_all().map(move |gap| (priority, gap)))
    }

    /// Forgets that a log may have stored packs after `id`.
    pub(super) fn cut_gaps(&mut self, priority: usize, id: MessageId) {
        let log = &mut self.logs[priority];
        log.gaps.remove(&(id.next()..MessageId::MAX));
        log.unread_from = log.unread_from.min(id.next());
    }

    /// The first pack in memory whose last id is at least `from`.
    pub(super) fn resident_from(&mut self, priority: usize, from: MessageId) -> Option<usize> {
        let log = &self.logs[priority];
        let around = log.pack_around(from).filter(|index| self.slab[*index].last >= from);
        let index = around.or_else(|| log.packs.range(from..).next().map(|(_, index)| *index))?;
        Some(self.mark_used(index))
    }

    /// The first pack of a log whose last id is at least `from`.
    pub(super) fn first_from(&mut self, priority: usize, from: MessageId, extent: Extent) -> Step<Option<usize>> {
        let resident = self.resident_from(priority, from);
        match self.logs[priority].gaps.at_or_after(from) {
            Some(gap) if resident.is_none_or(|index| gap.start < self.slab[index].first) => read(priority, gap, extent),
            _ => Ok(resident),
        }
    }

    /// The last pack of a log whose first id is at most `through`.
    pub(super) fn last_through(&mut self, priority: usize, through: MessageId) -> Step<Option<usize>> {
        // If the next pack left memory, its gap could grow over `through` again.
        self.resident_from(priority, through);
        let log = &self.logs[priority];
        // Packs are stored under their last ids, so one that reaches past `through` is found by reading forward.
        if let Some(gap) = log.gaps.starting_at(through).filter(|gap| gap.end > through.next()) {
            return read(priority, gap, Extent::FirstPack);
        }
        let resident = log.pack_around(through);
        match log.gaps.last_through(through) {
            Some(gap) if resident.is_none_or(|index| gap.start > self.slab[index].last) => {
                read(priority, gap, Extent::LastPack)
            }
            _ => Ok(resident.map(|index| self.mark_used(index))),
        }
    }

    /// The pack with a log's oldest ready message.
    pub(super) fn first_with_ready(&mut self, priority: usize, extent: Extent) -> Step<Option<usize>> {
        let log = &self.logs[priority];
        let resident = log.with_ready.first_key_value();
        if let Some(gap) = log.unread().filter(|gap| resident.is_none_or(|(first, _)| gap.start < *first)) {
            return read(priority, gap, extent);
        }
        Ok(resident.map(|(_, index)| *index).map(|index| self.mark_used(index)))
    }

    /// No ready message of the log is older than this id, which is found without reading.
    pub(super) fn oldest_ready_bound(&self, priority: usize) -> Option<MessageId> {
        let log = &self.logs[priority];
        let pack = log.with_ready.first_key_value().map(|(_, index)| &self.slab[*index]);
        let resident = pack.and_then(|pack| Some(pack.slots[pack.first_ready()?].id));
        lowest(resident, log.unread().map(|gap| gap.start))
    }

    /// No message of the log, in any state, is older than this id, which is found without reading.
    pub(super) fn oldest_bound(&self, priority: usize) -> Option<MessageId> {
        let log = &self.logs[priority];
        let resident = log.packs.values().find_map(|index| self.slab[*index].live_slots().next());
        lowest(resident.map(|slot| slot.id), log.gaps.at_or_after(MessageId::MIN).map(|gap| gap.start))
    }

    /// Where the next owner finds each log's messages.
    pub(super) fn log_heads(&self) -> Vec<LogHead> {
        let heads = self.logs.iter().zip(0..=u8::MAX).filter_map(|(log, priority)| {
            let mut held = log.with_held.values().map(|index| self.slab[*index].last);
            Some(LogHead {
                priority,
                first: self.oldest_bound(priority.into())?,
                held: held.next().map(|first| (first, held.next_back().unwrap_or(first))),
            })
        });
        heads.collect()
    }
}
