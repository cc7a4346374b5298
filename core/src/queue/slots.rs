//! The few operations that change a message's state. They keep every count and set in step, so no rule has to.

use super::commit::DeadLetter;
use super::pack::{Filing, Marks, PACK_BYTES, PACK_SLOTS, Pack, Slot, State};
use super::{At, Queue, Step};
use crate::model::entry::{Content, Entry};
use crate::model::ids::MessageId;
use crate::model::stats::{Reason, Tally};
use crate::model::time::Timestamp;
use crate::store::blob;

impl Queue {
    pub(super) fn slot(&self, at: At) -> &Slot {
        &self.packs[at.pack].slots[at.slot]
    }

    /// For all marks but the state, which [`Self::set_state`] changes.
    pub(super) fn marks_mut(&mut self, at: At) -> &mut Marks {
        self.touch(at.pack);
        &mut self.packs[at.pack].slots[at.slot].marks
    }

    pub(super) fn is_expired(&self, at: At) -> bool {
        self.slot(at).expiry(&self.rules).is_some_and(|expiry| expiry <= self.now)
    }

    /// Adds a ready message at the tail.
    pub(super) fn append(&mut self, mut entry: Entry) -> At {
        let id = self.totals.last_id.following(self.now);
        self.totals.last_id = id;
        entry.priority = entry.priority.min(self.rules.max_priority);
        entry.shard = (u16::from(entry.shard) % self.rules.shards) as u8;
        let (weight, size) = (entry.weight(), Tally::one(entry.bytes));
        self.totals.all = self.totals.all.plus(size);
        let shard = &mut self.totals.by_shard[usize::from(entry.shard)];
        *shard = shard.plus(size);
        if let Some(blob) = entry.blob() {
            self.totals.blobs += 1;
            blob::hold(self.commits.shared(), blob.id, &self.keys.message_hold(id));
        }
        if let Some(key) = entry.key {
            self.latest.insert(key, (entry.priority, id));
        }
        self.commits.charge(weight);

        let index = self.open_pack(entry.priority, id, weight);
        let pack = &mut self.packs[index];
        pack.slots.push(Slot { id, entry, marks: Marks::NEW });
        pack.last = id;
        pack.bytes += weight;
        pack.live += 1;
        pack.ready += 1;
        let at = At { pack: index, slot: pack.slots.len() - 1 };
        self.after_change(at);
        at
    }

    fn open_pack(&mut self, priority: u8, id: MessageId, weight: usize) -> usize {
        let log = &mut self.logs[usize::from(priority)];
        let has_room = |pack: &Pack| pack.slots.len() < PACK_SLOTS && pack.bytes + weight <= PACK_BYTES;
        log.open.filter(|open| has_room(&self.packs[*open])).unwrap_or_else(|| {
            let index = self.packs.insert(Pack::new(priority, id, self.commits.next_number()));
            log.packs.insert(id, index);
            *log.open.insert(index)
        })
    }

    pub(super) fn set_state(&mut self, at: At, new: State) {
        let pack = &mut self.packs[at.pack];
        let slot = &mut pack.slots[at.slot];
        let (size, shard) = (Tally::one(slot.entry.bytes), usize::from(slot.entry.shard));
        match &slot.marks.state {
            State::Ready => pack.ready -= 1,
            State::Delayed(_) => self.totals.delayed = self.totals.delayed.minus(size),
            State::Held(node, consumer) => {
                if let Some(consumer) = consumer {
                    self.consumers.count_settled((*node, *consumer));
                }
            }
            State::Claimed { .. } => {}
            State::Settled => unreachable!("a settled message cannot be found"),
        }
        match new {
            State::Ready => {
                pack.ready += 1;
                pack.ready_from = pack.ready_from.min(at.slot);
            }
            State::Delayed(_) => self.totals.delayed = self.totals.delayed.plus(size),
            State::Settled => pack.live -= 1,
            State::Held(..) | State::Claimed { .. } => {}
        }
        if slot.marks.state.is_held() != new.is_held() {
            let change = if new.is_held() { Tally::plus } else { Tally::minus };
            pack.held = if new.is_held() { pack.held + 1 } else { pack.held - 1 };
            self.held = change(self.held, size);
            self.held_by_shard[shard] = change(self.held_by_shard[shard], size);
        }
        if new != State::Ready && pack.ready_from == at.slot {
            pack.ready_from += 1;
        }
        slot.marks.state = new;
        self.after_change(at);
    }

    fn after_change(&mut self, at: At) {
        self.touch(at.pack);
        self.refile(at.pack);
        if let Some(due) = self.slot(at).due(&self.rules)
            && self.packs[at.pack].timer.is_none_or(|timer| due < timer)
        {
            self.set_timer(at.pack, Some(due));
        }
    }

    pub(super) fn acknowledge(&mut self, at: At) {
        self.totals.counters.acknowledged += 1;
        self.settle_slot(at);
    }

    /// Stalls until [`Self::remove`] can dead-letter a message of this pack.
    pub(super) fn prepare_removal(&mut self, pack: usize) -> Step {
        self.commits.check_room()?;
        if self.rules.dead_letter.is_some() { self.load_bodies(pack) } else { Ok(()) }
    }

    pub(super) fn remove(&mut self, at: At, reason: Reason) {
        self.totals.counters.count_removed(reason, 1);
        self.commits.charge_for_reading(self.slot(at).entry.weight());
        if reason.dead_letters() && self.rules.dead_letter.is_some() {
            self.dead_letter(self.slot(at).entry.clone(), reason);
        }
        self.settle_slot(at);
    }

    pub(super) fn dead_letter(&mut self, entry: Entry, reason: Reason) {
        if let Some(target) = &self.rules.dead_letter {
            self.commits.add_dead_letter(DeadLetter { entry, reason, time: self.now }, target);
        }
    }

    fn settle_slot(&mut self, at: At) {
        self.set_state(at, State::Settled);
        let Slot { id, entry, marks } = &mut self.packs[at.pack].slots[at.slot];
        let size = Tally::one(entry.bytes);
        self.totals.all = self.totals.all.minus(size);
        let shard = &mut self.totals.by_shard[usize::from(entry.shard)];
        *shard = shard.minus(size);
        if let Some(blob) = entry.blob() {
            self.totals.blobs -= 1;
            self.commits.charge(entry.weight());
            blob::release(self.commits.shared(), blob.id, &self.keys.message_hold(*id));
        }
        if let Some(key) = entry.key.filter(|_| !marks.stale) {
            self.latest.remove(&key);
        }
        (entry.content, entry.history) = (Content::Unloaded, None);
        if self.totals.all.count == 0 {
            self.lifetime.emptied_at = self.now;
        }
    }

    /// Puts the pack in the next commit.
    pub(super) fn touch(&mut self, index: usize) {
        let pack = &mut self.packs[index];
        if pack.changed_in != self.commits.next_number() {
            pack.changed_in = self.commits.next_number();
            // The most that its progress can take.
            self.commits.add_pack(index, 400 + 24 * pack.live as usize + 72 * pack.held as usize);
        }
    }

    pub(super) fn set_timer(&mut self, pack: usize, timer: Option<Timestamp>) {
        if let Some(old) = std::mem::replace(&mut self.packs[pack].timer, timer) {
            self.timers.remove(&(old, pack));
        }
        self.timers.extend(timer.map(|at| (at, pack)));
    }

    pub(super) fn reset_timer(&mut self, pack: usize) {
        self.set_timer(pack, self.packs[pack].slots.iter().filter_map(|slot| slot.due(&self.rules)).min());
    }

    pub(super) fn refile(&mut self, index: usize) {
        let pack = &self.packs[index];
        let (ready, held, is_a_copy) = (pack.ready > 0, pack.held > 0, pack.loaded && pack.stored.is_some());
        let filing =
            Filing { ready, held, spare: is_a_copy && !held && pack.live > 0, pinned: is_a_copy && held && !ready };
        if filing != pack.filing {
            self.file(index, filing);
        }
    }

    pub(super) fn file(&mut self, index: usize, filing: Filing) {
        let pack = &mut self.packs[index];
        let log = &mut self.logs[usize::from(pack.priority)];
        self.paging.forget(index, pack);
        let old = std::mem::replace(&mut pack.filing, filing);
        self.paging.note(index, pack);
        for (set, was, is) in
            [(&mut log.with_ready, old.ready, filing.ready), (&mut log.with_held, old.held, filing.held)]
        {
            match (was, is) {
                (false, true) => drop(set.insert(pack.first, index)),
                (true, false) => drop(set.remove(&pack.first)),
                _ => {}
            }
        }
    }

    /// Takes a pack out of memory.
    pub(super) fn forget_pack(&mut self, index: usize) -> Pack {
        self.file(index, Filing::default());
        self.set_timer(index, None);
        let pack = self.packs.remove(index);
        self.logs[usize::from(pack.priority)].packs.remove(&pack.first);
        pack
    }
}
