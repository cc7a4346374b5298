//! Which packs are in memory: finding messages, reading the packs that they are in, and evicting those not needed.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::Range;

use super::pack::{Pack, Slot, State};
use super::records::{InboxRecord, LoadedPack, LogHead, Wake};
use super::{At, Queue, Stall, Step};
use crate::model::ids::{MessageId, UniqueId};
use crate::model::stats::Tally;
use crate::model::time::{Timestamp, lowest};

/// How much backlog a queue that is being read keeps in memory, and for how long after the last read.
const WINDOW_BYTES: usize = 4 << 20;
const WINDOW_MS: u64 = 2000;
/// When held messages have come to take this much more memory, their bodies and headers are left on disk. The second part
/// keeps the cost of looking through the packs in proportion to what was delivered.
const HELD_BYTES: usize = 16 << 20;
const HELD_BYTES_PER_PACK: usize = 256;

/// What a queue needs from the store before it can go on.
#[derive(Clone, Debug)]
pub(crate) enum Read {
    /// The first packs whose last id is in `ids`: one page, or a single pack, or their key lists in their place.
    Packs {
        priority: u8,
        ids: Range<MessageId>,
        single: bool,
        key_lists: bool,
    },
    /// One page of the packs whose last id is in `ids`, the first of which must be stored.
    Bodies {
        priority: u8,
        ids: Range<MessageId>,
    },
    /// The first entries of the wake index, from this one on.
    Wakes(Wake),
    InboxRecord(UniqueId),
    /// The first inbox records of the inbox, or the first after this one.
    InboxPage(Option<UniqueId>),
}

#[derive(Debug)]
pub(crate) enum Filled {
    /// No other pack has its last id in `covered`.
    Packs {
        priority: u8,
        covered: Range<MessageId>,
        key_lists: bool,
        packs: Vec<LoadedPack>,
    },
    Wakes(Vec<Wake>),
    InboxPage(Vec<(UniqueId, InboxRecord)>),
}

#[derive(Default)]
pub(super) struct Paging {
    /// Loaded packs without held messages, with those that dispatch will want last at the end.
    spare: BTreeSet<(bool, Reverse<u8>, MessageId, usize)>,
    spare_bytes: usize,
    read_at: Timestamp,
    /// Of the packs that are in memory for held messages alone, and the least of that since some were last unloaded.
    pinned_bytes: usize,
    least_pinned_bytes: usize,
    /// Set while one search needs packs of several logs at once.
    searching: bool,
    /// What must be read before anything else, to know all that is held and every last-value key.
    unrecovered: Vec<(u8, Range<MessageId>)>,
}

impl Paging {
    pub(super) fn note(&mut self, index: usize, pack: &Pack) {
        if pack.filing.pinned {
            self.pinned_bytes += pack.bytes;
        }
        if pack.filing.spare {
            self.spare.insert((!pack.filing.ready, Reverse(pack.priority), pack.first, index));
            self.spare_bytes += memory(pack);
        }
    }

    pub(super) fn forget(&mut self, index: usize, pack: &Pack) {
        if pack.filing.pinned {
            self.pinned_bytes -= pack.bytes;
        }
        if pack.filing.spare {
            self.spare.remove(&(!pack.filing.ready, Reverse(pack.priority), pack.first, index));
            self.spare_bytes -= memory(pack);
        }
    }
}

/// Slots take about as much again as the entries of small messages do.
fn memory(pack: &Pack) -> usize {
    2 * pack.bytes
}

fn read_packs<T>(priority: usize, ids: Range<MessageId>, single: bool) -> Step<T> {
    Err(Stall::Read(Read::Packs { priority: priority as u8, ids, single, key_lists: false }))
}

impl Queue {
    pub(super) fn open_logs(&mut self, heads: Vec<LogHead>) {
        for head in heads {
            let Some(log) = self.logs.get_mut(usize::from(head.priority)) else { continue };
            let all = head.first..self.totals.last_id.next();
            log.gaps.insert(all.clone(), all.clone());
            let held = head.held.map(|(first, last)| first..last.next());
            let needed = if self.rules.last_value.is_some() { Some(all) } else { held };
            self.paging.unrecovered.extend(needed.map(|ids| (head.priority, ids)));
        }
    }

    pub(super) fn recover(&mut self) -> Step {
        match self.paging.unrecovered.last().cloned() {
            Some((priority, ids)) => {
                let key_lists = self.rules.last_value.is_some();
                Err(Stall::Read(Read::Packs { priority, ids, single: false, key_lists }))
            }
            None => Ok(()),
        }
    }

    /// The oldest ready message of a log. Its body may be unloaded.
    pub(super) fn first_ready(&mut self, priority: usize) -> Step<Option<At>> {
        self.paging.read_at = self.now;
        let log = &self.logs[priority];
        let resident = log.with_ready.first_key_value();
        if let Some(gap) = log.unread().filter(|gap| resident.is_none_or(|(first, _)| gap.start < *first)) {
            return read_packs(priority, gap, false);
        }
        let Some((_, &index)) = resident else { return Ok(None) };
        let pack = &mut self.packs[index];
        pack.ready_from = pack.first_ready().expect("the pack is filed as having one");
        Ok(Some(At { pack: index, slot: pack.ready_from }))
    }

    /// The ready message that is next in turn.
    pub(super) fn next_ready(&mut self) -> Step<Option<At>> {
        if self.ready().count > 0 {
            for priority in (0..self.logs.len()).rev() {
                if let Some(at) = self.first_ready(priority)? {
                    return Ok(Some(at));
                }
            }
        }
        Ok(None)
    }

    /// No ready message of the log is older than this, which is found without reading.
    pub(super) fn oldest_ready_in(&self, priority: usize) -> Option<MessageId> {
        let log = &self.logs[priority];
        let pack = log.with_ready.first_key_value().map(|(_, index)| &self.packs[*index]);
        let resident = pack.and_then(|pack| Some(pack.slots[pack.first_ready()?].id));
        lowest(resident, log.unread().map(|gap| gap.start))
    }

    pub(super) fn oldest_ready(&self) -> Option<MessageId> {
        let any = self.paging.unrecovered.is_empty() && self.ready().count > 0;
        any.then(|| (0..self.logs.len()).filter_map(|priority| self.oldest_ready_in(priority)).min())?
    }

    /// The first pack of a log whose last id is at least `from`.
    pub(super) fn pack_from(&self, priority: usize, from: MessageId, single: bool) -> Step<Option<usize>> {
        let log = &self.logs[priority];
        let around = log.pack_around(from).filter(|index| self.packs[*index].last >= from);
        let resident = around.or_else(|| log.packs.range(from..).next().map(|(_, index)| *index));
        match log.gaps.at_or_after(from) {
            Some(gap) if resident.is_none_or(|index| gap.start < self.packs[index].first) => {
                read_packs(priority, gap, single)
            }
            _ => Ok(resident),
        }
    }

    pub(super) fn find_in_log(&self, priority: usize, id: MessageId) -> Option<At> {
        let pack = self.logs[priority].pack_around(id)?;
        Some(At { pack, slot: self.packs[pack].find(id)? })
    }

    /// Enough for a message that is held.
    pub(super) fn find_in_memory(&self, id: MessageId) -> Option<At> {
        (0..self.logs.len()).find_map(|priority| self.find_in_log(priority, id))
    }

    pub(super) fn find(&mut self, id: MessageId) -> Step<Option<At>> {
        let found = self.find_in_memory(id);
        let gap = |(priority, log): (usize, &super::log::Log)| {
            Some((priority, log.gaps.at_or_after(id).filter(|gap| gap.start == id)?))
        };
        let unread = if found.is_none() { self.logs.iter().enumerate().find_map(gap) } else { None };
        self.keep_packs(unread.is_some());
        unread.map_or(Ok(found), |(priority, gap)| read_packs(priority, gap, true))
    }

    /// While set, nothing is evicted, so a search that reads from several logs in turn gets to see them all.
    pub(super) fn keep_packs(&mut self, keep: bool) {
        self.paging.searching = keep;
    }

    pub(super) fn load_bodies(&self, index: usize) -> Step {
        let pack = &self.packs[index];
        // Only a last-value queue has every pack in memory. In any other, reading on could bring back purged ones.
        let end = if self.rules.last_value.is_some() { MessageId::MAX } else { pack.last.next() };
        if pack.loaded {
            Ok(())
        } else {
            Err(Stall::Read(Read::Bodies { priority: pack.priority, ids: pack.last..end }))
        }
    }

    pub(crate) fn fill(&mut self, filled: Filled) {
        match filled {
            Filled::Packs { priority, covered, key_lists, packs } => {
                self.fill_packs(priority, covered, key_lists, packs)
            }
            Filled::Wakes(wakes) => self.fill_wakes(wakes),
            Filled::InboxPage(records) => self.inbox.fetched = Some(records),
        }
    }

    fn fill_packs(&mut self, priority: u8, mut covered: Range<MessageId>, key_lists: bool, packs: Vec<LoadedPack>) {
        self.paging.read_at = self.now;
        covered.start = packs.first().map_or(covered.start, |pack| pack.first.min(covered.start));
        let log = &mut self.logs[usize::from(priority)];
        if log.unread().is_some_and(|gap| covered.contains(&gap.start)) {
            log.unread_from = covered.end;
        }
        log.gaps.remove(&covered);
        if let Some((_, ids)) = self.paging.unrecovered.last_mut() {
            ids.start = covered.end;
            self.paging.unrecovered.pop_if(|(_, ids)| ids.is_empty());
        }
        for loaded in packs {
            let around = self.logs[usize::from(priority)].pack_around(loaded.last);
            match around.filter(|index| self.packs[*index].last == loaded.last) {
                Some(index) => self.restore_bodies(index, loaded.slots),
                None => self.adopt(priority, loaded, !key_lists),
            }
        }
    }

    fn restore_bodies(&mut self, index: usize, slots: Vec<Slot>) {
        let pack = &mut self.packs[index];
        if !pack.loaded {
            for stored in slots {
                if let Some(slot) = pack.find(stored.id) {
                    pack.slots[slot].entry = stored.entry;
                }
            }
            pack.bytes = pack.live_slots().map(|slot| slot.entry.weight()).sum();
            pack.loaded = true;
            self.refile(index);
        }
    }

    fn adopt(&mut self, priority: u8, loaded: LoadedPack, has_bodies: bool) {
        let mut pack = Pack::new(priority, loaded.first, 0);
        (pack.last, pack.slots, pack.stored, pack.loaded) =
            (loaded.last, loaded.slots, Some(loaded.stored), has_bodies);
        for slot in &pack.slots {
            pack.live += 1;
            pack.bytes += slot.entry.weight();
            pack.ready += u32::from(slot.marks.state == State::Ready);
            if slot.marks.state.is_held() {
                let (size, shard) = (Tally::one(slot.entry.bytes), usize::from(slot.entry.shard));
                pack.held += 1;
                self.held = self.held.plus(size);
                self.held_by_shard[shard] = self.held_by_shard[shard].plus(size);
            }
            if let Some(key) = slot.entry.key.filter(|_| !slot.marks.stale) {
                self.latest.insert(key, (priority, slot.id));
            }
        }
        let index = self.packs.insert(pack);
        self.logs[usize::from(priority)].packs.insert(loaded.first, index);
        self.refile(index);
        self.reset_timer(index);
    }

    pub(super) fn eviction_deadline(&self) -> Option<Timestamp> {
        (self.paging.spare_bytes > 0).then(|| self.paging.read_at.plus(WINDOW_MS))
    }

    pub(super) fn evict(&mut self) {
        self.unload_held();
        let window = if self.now < self.paging.read_at.plus(WINDOW_MS) { WINDOW_BYTES } else { 0 };
        if self.paging.searching || self.paging.spare_bytes <= window {
            return;
        }
        let mut excess = self.paging.spare_bytes - window;
        let spare = self.paging.spare.iter().rev().map(|(.., index)| *index);
        let within_excess = |index: &usize| {
            let wanted = excess > 0;
            excess = excess.saturating_sub(memory(&self.packs[*index]));
            wanted
        };
        // A pack with uncommitted changes counts as gone: it will be, and nothing nearer the head should go for it.
        let chosen: Vec<usize> = spare.take_while(within_excess).collect();
        for index in chosen {
            match &self.packs[index] {
                pack if !self.commits.has_landed(pack.changed_in) => {}
                pack if pack.is_sparse() => self.rewrite(index),
                _ if self.rules.last_value.is_some() => self.unload_bodies(index),
                _ => self.leave_on_disk(index),
            }
        }
    }

    /// An acknowledgement needs no body, so a consumer that never sends one costs a few words for each message.
    fn unload_held(&mut self) {
        let Paging { pinned_bytes, least_pinned_bytes: least, searching, .. } = &mut self.paging;
        *least = (*least).min(*pinned_bytes);
        if *searching || *pinned_bytes - *least < HELD_BYTES + HELD_BYTES_PER_PACK * self.packs.len() {
            return;
        }
        let is_stored = |pack: &Pack| self.commits.has_landed(pack.born_in) && !pack.rewrite;
        let chosen = self.packs.iter().filter(|(_, pack)| pack.filing.pinned && is_stored(pack));
        chosen.map(|(index, _)| index).collect::<Vec<_>>().into_iter().for_each(|index| self.unload_bodies(index));
        self.paging.least_pinned_bytes = self.paging.pinned_bytes;
    }

    /// Has the next commit store the pack without its settled messages.
    pub(super) fn rewrite(&mut self, index: usize) {
        if self.commits.check_room().is_ok() {
            self.packs[index].rewrite = true;
            self.commits.charge(self.packs[index].live_slots().map(|slot| slot.entry.weight()).sum());
            self.touch(index);
        }
    }

    fn unload_bodies(&mut self, index: usize) {
        self.packs[index].loaded = false;
        self.refile(index);
        let pack = &mut self.packs[index];
        pack.drop_settled_slots();
        pack.slots.iter_mut().for_each(|slot| slot.entry = slot.entry.unloaded());
    }

    fn leave_on_disk(&mut self, index: usize) {
        let pack = self.forget_pack(index);
        let log = &mut self.logs[usize::from(pack.priority)];
        let before = log.pack_around(pack.first).map_or(MessageId::MIN, |index| self.packs[index].last);
        let after = log.packs.range(pack.first..).next().map_or(MessageId::MAX, |(first, _)| *first);
        let first_live = pack.live_slots().next().map_or(pack.first, |slot| slot.id);
        log.gaps.insert(first_live..pack.last.next(), before..after);
        if let Some(slot) = pack.first_ready() {
            log.unread_from = log.unread_from.min(pack.slots[slot].id);
        }
    }
}
