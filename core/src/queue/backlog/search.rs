//! Finding messages in a [`Backlog`]. A search that returns a [`Step`] may block for a read.

use std::ops::RangeInclusive;

use super::last_values::Newest;
use super::pack::{MessageState, Slot};
use super::resident::read;
use super::{Backlog, HIGH_TURNS_MAX, Position};
use crate::model::entry::KeyHash;
use crate::model::ids::{MessageId, NodeId};
use crate::model::stats::Tally;
use crate::queue::blocked::{Blocked, Extent, PackRead, Read, Step};
use crate::queue::commit::Commits;

/// One read fetches a pack that is due for each this many bytes of a page.
const DUE_PACK_BYTES: usize = 16 << 10;

/// How far a walk over the backlog has got, which goes through one priority after another. It stays valid across runs.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LogCursor {
    priority: usize,
    from: MessageId,
}

impl LogCursor {
    /// Moves past the message that the walk has just given.
    pub(crate) fn step(&mut self) {
        self.from = self.from.next();
    }

    fn next_log(&mut self) {
        *self = Self { priority: self.priority + 1, from: MessageId::MIN };
    }
}

impl Backlog {
    /// The oldest ready message of one priority.
    pub(crate) fn first_ready(&mut self, priority: usize) -> Step<Option<Position>> {
        self.read_at = self.now.time;
        let Some(index) = self.packs.first_with_ready(priority, Extent::FirstPage)? else { return Ok(None) };
        let pack = &mut self.packs[index];
        pack.ready_from = pack.first_ready().expect("the pack is listed as having one");
        Ok(Some(Position { pack: index, slot: pack.ready_from }))
    }

    /// The ready message that is next in turn: the oldest of the highest priority. In a quorum queue, every third turn
    /// goes to the oldest of either priority.
    pub(crate) fn next_ready(&mut self) -> Step<Option<Position>> {
        if self.counts.ready().count > 0 {
            if self.high_turns == Some(HIGH_TURNS_MAX)
                && let Some(high) = self.first_ready(1)?
                && let Some(normal) = self.first_ready(0)?
            {
                return Ok(Some(if self.message(high).id < self.message(normal).id { high } else { normal }));
            }
            for priority in (0..self.priorities()).rev() {
                if let Some(at) = self.first_ready(priority)? {
                    return Ok(Some(at));
                }
            }
            self.read_missing_pack()?;
        }
        Ok(None)
    }

    /// Ready messages are counted, and none was found. If a last-value key says in which pack, asks for that pack, so
    /// that the driver reports the damage by name.
    fn read_missing_pack(&self) -> Step {
        let is_missing = |message: &Newest| {
            let priority = usize::from(message.priority);
            self.find_in_log(priority, message.id).is_none()
                && self.packs.logs()[priority].gaps.starting_at(message.id).is_none()
        };
        let missing = self.last_values.as_ref().and_then(|last_values| last_values.find_pack(is_missing));
        missing.map_or(Ok(()), |(priority, last)| read(priority.into(), last..last.next(), Extent::Bodies))
    }

    /// No ready message of this priority is older than this id, which is found without reading.
    pub(crate) fn oldest_ready_in(&self, priority: usize) -> Option<MessageId> {
        self.packs.oldest_ready_bound(priority)
    }

    /// As [`Self::oldest_ready_in`], for all priorities. `None` if no message is ready.
    pub(crate) fn oldest_ready(&self) -> Option<MessageId> {
        let any = self.unrecovered.is_empty() && self.counts.ready().count > 0;
        any.then(|| (0..self.priorities()).filter_map(|priority| self.oldest_ready_in(priority)).min())?
    }

    /// Keeps [`Self::oldest_ready`] close to the truth while values are replaced on disk, at one read a second.
    pub(crate) fn find_oldest(&mut self) -> Step {
        if self.find_oldest_at.is_some_and(|at| at <= self.now.time) {
            for priority in 0..self.priorities() {
                self.packs.first_with_ready(priority, Extent::FirstPack)?;
            }
            self.find_oldest_at = None;
        }
        Ok(())
    }

    pub(super) fn find_in_log(&self, priority: usize, id: MessageId) -> Option<Position> {
        let pack = self.packs.logs()[priority].pack_around(id)?;
        Some(Position { pack, slot: self.packs[pack].find(id)? })
    }

    /// Finds any message that is held, and perhaps others.
    pub(crate) fn find_in_memory(&self, id: MessageId) -> Option<Position> {
        (0..self.priorities()).find_map(|priority| self.find_in_log(priority, id))
    }

    pub(crate) fn find(&mut self, id: MessageId) -> Step<Option<Position>> {
        if let Some(at) = self.find_in_memory(id) {
            return Ok(Some(at));
        }
        for priority in 0..self.priorities() {
            if let Some(gap) = self.packs.logs()[priority].gaps.starting_at(id) {
                return read(priority, gap, Extent::FirstPack);
            }
            // If the next pack left memory, its gap could grow over `id` again.
            self.packs.resident_from(priority, id);
        }
        Ok(None)
    }

    /// The message with the lowest id at or after `from`, in any state and of any priority.
    pub(crate) fn first_from(&mut self, from: MessageId) -> Step<Option<Position>> {
        let extent = if self.priorities() > 1 { Extent::FirstPack } else { Extent::FirstPage };
        let mut best: Option<Position> = None;
        for priority in 0..self.priorities() {
            let mut cursor = from;
            while let Some(pack) = self.packs.first_from(priority, cursor, extent)? {
                if let Some(slot) = self.packs[pack].find_from(from, Slot::is_live) {
                    if best.is_none_or(|best| self.packs[pack].slots[slot].id < self.message(best).id) {
                        best = Some(Position { pack, slot });
                    }
                    break;
                }
                cursor = self.packs[pack].last.next();
            }
        }
        Ok(best)
    }

    /// The message with the highest id at or before `through`, in any state and of any priority.
    pub(crate) fn last_through(&mut self, through: MessageId) -> Step<Option<Position>> {
        let mut best: Option<Position> = None;
        for priority in 0..self.priorities() {
            let mut cursor = through.min(self.last_id);
            while let Some(pack) = self.packs.last_through(priority, cursor)? {
                let slots = &self.packs[pack].slots;
                let end = slots.partition_point(|slot| slot.id <= through);
                if let Some(slot) = slots[..end].iter().rposition(Slot::is_live) {
                    if best.is_none_or(|best| slots[slot].id > self.message(best).id) {
                        best = Some(Position { pack, slot });
                    }
                    break;
                }
                cursor = self.packs[pack].first.previous();
            }
        }
        Ok(best)
    }

    /// Moves `cursor` to the next message that nobody holds, if its id is at most `through`.
    pub(crate) fn next_waiting(&mut self, cursor: &mut LogCursor, through: MessageId) -> Step<Option<Position>> {
        while cursor.priority < self.priorities() {
            let pack = match cursor.from <= through {
                true => self.packs.first_from(cursor.priority, cursor.from, Extent::FirstPage)?,
                false => None,
            };
            match self.advance(cursor, pack, |slot| slot.state().is_waiting()) {
                Some(at) if cursor.from <= through => return Ok(Some(at)),
                _ => {}
            }
        }
        Ok(None)
    }

    /// As [`Self::next_waiting`], but passes over what is on disk.
    pub(crate) fn next_waiting_in_memory(&mut self, cursor: &mut LogCursor) -> Option<Position> {
        while cursor.priority < self.priorities() {
            let pack = self.packs.resident_from(cursor.priority, cursor.from);
            if let Some(at) = self.advance(cursor, pack, |slot| slot.state().is_waiting()) {
                return Some(at);
            }
        }
        None
    }

    /// Moves `cursor` to the next message that a consumer on `node` holds.
    pub(crate) fn next_held_by(&mut self, node: NodeId, cursor: &mut LogCursor) -> Option<Position> {
        while cursor.priority < self.priorities() {
            let pack = self.packs.resident_from(cursor.priority, cursor.from);
            if let Some(index) = pack.filter(|index| self.packs[*index].held == 0) {
                cursor.from = self.packs[index].last.next();
                continue;
            }
            let is_wanted = |slot: &Slot| matches!(slot.state(), MessageState::Held(holder, _) if *holder == node);
            if let Some(at) = self.advance(cursor, pack, is_wanted) {
                return Some(at);
            }
        }
        None
    }

    /// Moves `cursor` to the next wanted message of `pack`, or else past it. Without a pack, moves to the next
    /// priority.
    fn advance(&self, cursor: &mut LogCursor, pack: Option<usize>, wanted: impl Fn(&Slot) -> bool) -> Option<Position> {
        let Some(pack) = pack else {
            cursor.next_log();
            return None;
        };
        let found = self.packs[pack].find_from(cursor.from, wanted).map(|slot| Position { pack, slot });
        cursor.from = found.map_or(self.packs[pack].last.next(), |at| self.message(at).id);
        found
    }

    /// For each priority, in the order of their ids, the held messages in `ids` and some that are not held.
    pub(crate) fn held_within<'a>(
        &'a self,
        ids: &'a RangeInclusive<MessageId>,
    ) -> impl Iterator<Item = impl Iterator<Item = &'a Slot>> {
        self.packs.logs().iter().map(move |log| {
            let start = log.pack_around(*ids.start()).map_or(MessageId::MIN, |pack| self.packs[pack].first);
            let slots = log.with_held.range(start..).flat_map(|(_, pack)| &self.packs[*pack].slots);
            slots.skip_while(|slot| slot.id < *ids.start()).take_while(|slot| slot.id <= *ids.end())
        })
    }

    /// Whether a message in any state has this last-value key.
    pub(crate) fn has_value_for(&self, key: &KeyHash) -> bool {
        self.last_values.as_ref().is_some_and(|last_values| last_values.get(key).is_some())
    }

    /// The size of the ready message that a new one with this last-value key would replace.
    pub(crate) fn ready_with_key(&self, key: &KeyHash) -> Option<Tally> {
        let last_values = self.last_values.as_ref()?;
        let newest = last_values.get(key)?;
        let is_ready = match self.find_in_log(newest.priority.into(), newest.id) {
            Some(at) => *self.message(at).state() == MessageState::Ready,
            None => last_values.state_on_disk(newest) == MessageState::Ready,
        };
        is_ready.then(|| Tally::one(newest.bytes))
    }

    /// A message whose own expiry, back-off or claim has run out. It is given again until its state has been changed.
    pub(crate) fn next_due(&mut self, commits: &mut Commits) -> Step<Option<Position>> {
        let (now, ttl_ms) = (self.now.time, self.ttl_ms);
        loop {
            while let Some((_, index)) = self.packs.first_timer().filter(|(at, _)| *at <= now) {
                let pack = &mut self.packs[index];
                let is_due = |slot: &usize| pack.slots[*slot].due(ttl_ms).is_some_and(|due| due <= now);
                if let Some(slot) = (pack.due_from..pack.slots.len()).find(is_due) {
                    pack.due_from = slot;
                    return Ok(Some(Position { pack: self.packs.mark_used(index), slot }));
                }
                self.packs.reset_timer(index, ttl_ms);
            }
            if !self.wake_next_pack(commits)? {
                return Ok(None);
            }
        }
    }

    /// Brings in a pack that the wake index says is due, so that its timer can fire. `false` if there is none.
    fn wake_next_pack(&mut self, commits: &mut Commits) -> Step<bool> {
        let Some(wake) = self.wakes.due().next() else {
            // A read cannot see the entries of a commit that is in flight, and would skip them for good.
            let due = self.wakes.unread_from().filter(|wake| wake.at <= self.now.time && !commits.is_in_flight());
            return due.map_or(Ok(false), |wake| Err(Blocked::Read(Read::Wakes(wake))));
        };
        commits.reserve(())?;
        let logs = self.packs.logs();
        let unread = self.wakes.due().map_while(|wake| {
            logs.get(usize::from(wake.priority))?.gaps.starting_at(wake.pack)?;
            Some(PackRead { priority: wake.priority, ids: wake.pack..wake.pack.next(), extent: Extent::FirstPack })
        });
        let reads: Vec<PackRead> = unread.take(self.limits.page_bytes().div_ceil(DUE_PACK_BYTES)).collect();
        if !reads.is_empty() {
            return Err(Blocked::Read(Read::Packs(reads)));
        }
        let around = logs.get(usize::from(wake.priority)).and_then(|log| log.pack_around(wake.pack));
        match around.filter(|index| self.packs[*index].last == wake.pack) {
            // Writing the pack replaces its entry.
            Some(index) => self.writer.note_changed(index, &mut self.packs[index], commits),
            // A purge clears packs without looking for their entries.
            None => drop(commits.own().delete(self.keys.wake(wake.at, wake.priority, wake.pack))),
        }
        self.wakes.pop_due();
        Ok(true)
    }
}
