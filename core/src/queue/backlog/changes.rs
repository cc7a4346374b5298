//! The operations that change a [`Backlog`]. They keep every count and index in step, so that no rule has to.

use super::pack::{MessageState, Slot, Status, claim_bytes};
use super::resident::read;
use super::{Backlog, HIGH_TURNS_MAX, Loaded, Position};
use crate::model::entry::{Content, Entry};
use crate::model::ids::{ConsumerId, MessageId, NodeId};
use crate::model::stats::{Reason, Removal, Tally};
use crate::model::time::Timestamp;
use crate::model::trace::TraceKind;
use crate::queue::blocked::{Extent, Step};
use crate::queue::commit::{Commits, Reserved, WRITE_BYTES};

/// How long the age of the oldest message may be out of date after a value on disk was replaced.
const FIND_OLDEST_MS: u64 = 1000;
/// What a message adds to its pack's key list.
const KEY_LIST_BYTES: usize = 40;

impl Backlog {
    /// Adds a ready message at the tail, under an id above the last. An older one with its last-value key goes, or if it
    /// is held, will not come back.
    pub(crate) fn append(
        &mut self,
        entry: Reserved<&Entry>,
        id: MessageId,
        commits: &mut Commits,
    ) -> Step<Reserved<Loaded>> {
        self.supersede(*entry, commits)?;
        let at =
            self.push(Slot { id, offset: self.next_offset, entry: Entry::clone(*entry), status: Status::NEW }, commits);
        self.next_offset += 1;
        if self.is_stream {
            self.read_at = self.now.time;
        }
        Ok(entry.map(|_| Loaded(at)))
    }

    /// Adds a message that [`Self::next_due`] gives at `due`.
    pub(crate) fn append_delayed(
        &mut self,
        entry: Reserved<Entry>,
        id: MessageId,
        due: Timestamp,
        commits: &mut Commits,
    ) {
        let status = Status { state: MessageState::Delayed(due), ..Status::NEW };
        self.push(Slot { id, offset: self.next_offset, entry: entry.into_inner(), status }, commits);
        self.next_offset += 1;
    }

    pub(super) fn push(&mut self, mut slot: Slot, commits: &mut Commits) -> Position {
        let (id, entry) = (slot.id, &mut slot.entry);
        debug_assert!(id > self.last_id, "ids only rise");
        self.last_id = id;
        entry.strip_requests();
        entry.priority = entry.priority.min((self.priorities() - 1) as u8);
        entry.shard = (usize::from(entry.shard) % self.counts.shards()) as u8;
        let blob = entry.blob().filter(|_| !self.is_group);
        self.counts.add(slot.size(), slot.shard(), blob.is_some());
        self.counts.enter(slot.state(), slot.size(), slot.shard());
        if let Some(blob) = blob {
            commits.hold_blob(blob.id, &self.keys.queue.message_hold(id));
        }
        let (weight, claim_bytes) = (slot.entry.weight(), claim_bytes(slot.state()));
        commits.charge(weight + claim_bytes + if self.is_ordered() { KEY_LIST_BYTES } else { 0 });

        let index = self.packs.open_for(&slot, weight, self.pack_size(), commits.next_number());
        if let Some(last_values) = &mut self.last_values {
            last_values.insert(slot.entry.priority, &slot);
        }
        if let Some(lines) = &mut self.key_lines {
            lines.note(slot.entry.key, id, (&MessageState::Settled, slot.state()), self.now.time);
        }
        let pack = &mut self.packs[index];
        pack.last = id;
        pack.bytes += weight;
        pack.claim_bytes += claim_bytes;
        pack.live += 1;
        pack.ready += u32::from(*slot.state() == MessageState::Ready);
        pack.held += u32::from(slot.state().is_held());
        pack.slots.push(slot);
        let at = Position { pack: index, slot: pack.slots.len() - 1 };
        self.after_change(at, commits);
        at
    }

    fn supersede(&mut self, newer: &Entry, commits: &mut Commits) -> Step {
        let Some(older) = newer.key.and_then(|key| self.last_values.as_ref()?.get(&key)) else { return Ok(()) };
        let priority = usize::from(older.priority);
        match (self.find_in_log(priority, older.id), &mut self.last_values) {
            (Some(at), _) if self.packs[at.pack].slots[at.slot].state().is_held() => {
                self.status_mut(at, commits).stale = true;
                return Ok(());
            }
            (Some(at), _) => {
                if !self.is_stream {
                    self.note_drop(at, TraceKind::Dropped, Reason::Superseded.into(), commits);
                }
                self.settle(at, commits)
            }
            (None, Some(last_values)) => {
                if older.is_blob
                    && let Some(gap) = self.packs.logs()[priority].gaps.starting_at(older.id)
                {
                    return read(priority, gap, Extent::FirstPack);
                }
                let (size, shard) = (Tally::one(older.bytes), older.shard.into());
                self.removals.note(older.id, commits);
                self.counts.leave(&last_values.settle_on_disk(older, self.keys, commits), size, shard);
                self.counts.enter(&MessageState::Settled, size, shard);
                self.find_oldest_at.get_or_insert(self.now.time.plus(FIND_OLDEST_MS));
            }
            (None, None) => return Ok(()),
        }
        self.counts.counters_mut().count_removed(Reason::Superseded, 1);
        Ok(())
    }

    /// Counts messages that arrived and were not let in.
    pub(crate) fn count_passed_over(&mut self, removal: impl Into<Removal>, count: u64, commits: &mut Commits) {
        self.counts.counters_mut().count_passed_over(removal, count);
        commits.note_change();
    }

    pub(crate) fn count_lost_dead_letters(&mut self, count: u64, commits: &mut Commits) {
        self.counts.counters_mut().count_lost_dead_letters(count);
        commits.note_change();
    }

    /// Gives a waiting message to a consumer or a claimant, which spends an attempt.
    pub(crate) fn hand_out(&mut self, at: Reserved<Position>, holder: MessageState, commits: &mut Commits) {
        self.set_state(at, holder, commits);
        let status = &mut self.packs[at.pack].slots[at.slot].status;
        status.attempts = status.attempts.saturating_add(1);
        self.counts.counters_mut().delivered += 1;
        self.high_turns = self.high_turns.map(|turns| (turns + 1) % (HIGH_TURNS_MAX + 1));
    }

    /// For any state but [`MessageState::Settled`], which takes [`Self::acknowledge`] or [`Self::remove`].
    pub(crate) fn set_state(&mut self, at: Reserved<Position>, state: MessageState, commits: &mut Commits) {
        debug_assert_ne!(state, MessageState::Settled);
        commits.charge(claim_bytes(&state));
        self.change_state(at.into_inner(), state, commits);
    }

    pub(crate) fn set_attempts(&mut self, at: Reserved<Position>, attempts: u32, commits: &mut Commits) {
        self.status_mut(*at, commits).attempts = attempts;
    }

    pub(crate) fn mark_interrupted(&mut self, at: Reserved<Position>, commits: &mut Commits) {
        self.status_mut(*at, commits).interrupted = true;
    }

    /// Says which consumer of its node holds a message. That is not stored, so it takes no room in a commit.
    pub(crate) fn set_consumer(&mut self, at: Position, consumer: Option<ConsumerId>) {
        if let MessageState::Held(_, holder) = &mut self.packs[at.pack].slots[at.slot].status.state {
            *holder = consumer;
        }
    }

    /// Forgets which of a node's consumers holds each of the messages that the node has.
    pub(crate) fn forget_consumers_on(&mut self, node: NodeId) {
        let mut cursor = super::LogCursor::default();
        while let Some(at) = self.next_held_by(node, &mut cursor) {
            self.set_consumer(at, None);
            cursor.step();
        }
    }

    pub(crate) fn acknowledge(&mut self, at: Reserved<Position>, commits: &mut Commits) {
        self.counts.counters_mut().acknowledged += 1;
        self.settle(*at, commits);
    }

    pub(crate) fn remove(&mut self, at: Reserved<Position>, removal: impl Into<Removal>, commits: &mut Commits) {
        self.counts.counters_mut().count_removed(removal, 1);
        self.settle(*at, commits);
    }

    /// Reports a message that is about to be removed.
    pub(crate) fn note_drop(&self, at: Position, kind: TraceKind, removal: Removal, commits: &mut Commits) {
        let slot = self.message(at);
        commits.note_drop(kind, removal.name(), Some(slot.id), &slot.entry);
    }

    /// Whether [`Self::purge_unread`] may be used. Blobs and keys have to be let go of one by one, and
    /// the ranges to delete must fit in one commit.
    pub(crate) fn can_purge_unread(&self) -> bool {
        let gaps: usize = self.packs.logs().iter().map(|log| log.gaps.len()).sum();
        self.counts.stored().blobs == 0
            && self.last_values.is_none()
            && self.key_lines.is_none()
            && gaps * 2 * WRITE_BYTES <= self.limits.commit_bytes
    }

    /// Deletes every pack on disk, and returns how many messages they had. No message in memory may be waiting.
    pub(crate) fn purge_unread(&mut self, _: Reserved<()>, commits: &mut Commits) -> u64 {
        for (priority, gap) in self.packs.take_gaps() {
            commits.own().delete_range(self.keys.packs(priority).ids(&gap));
            commits.own().delete_range(self.keys.progress(priority).ids(&gap));
        }
        self.removals.note(self.last_id, commits);
        let purged = self.counts.purge_waiting();
        if purged > 0 && self.counts.all().count == 0 {
            self.emptied_at = self.now.time;
        }
        purged
    }

    fn settle(&mut self, at: Position, commits: &mut Commits) {
        self.change_state(at, MessageState::Settled, commits);
        let slot = &mut self.packs[at.pack].slots[at.slot];
        if self.is_stream {
            self.removals.note(slot.id, commits);
        }
        if let Some(blob) = slot.entry.blob().filter(|_| !self.is_group) {
            self.counts.note_blob_released();
            commits.release_blob(blob.id, &self.keys.queue.message_hold(slot.id));
        }
        if let Some(last_values) = &mut self.last_values {
            last_values.remove(slot);
        }
        (slot.entry.content, slot.entry.history, slot.entry.extras) = (Content::Unloaded, None, None);
        if self.counts.all().count == 0 {
            self.emptied_at = self.now.time;
        }
    }

    fn change_state(&mut self, at: Position, new: MessageState, commits: &mut Commits) {
        let pack = &mut self.packs[at.pack];
        let old = pack.replace_state(at.slot, new);
        let slot = &pack.slots[at.slot];
        self.counts.leave(&old, slot.size(), slot.shard());
        self.counts.enter(slot.state(), slot.size(), slot.shard());
        if let Some(lines) = &mut self.key_lines {
            lines.note(slot.entry.key, slot.id, (&old, slot.state()), self.now.time);
        }
        self.after_change(at, commits);
    }

    fn after_change(&mut self, at: Position, commits: &mut Commits) {
        let pack = &mut self.packs[at.pack];
        self.writer.note_changed(at.pack, pack, commits);
        if let Some(due) = pack.slots[at.slot].due(self.ttl_ms)
            && pack.timer.is_none_or(|timer| due < timer)
        {
            self.packs.set_timer(at.pack, Some(due));
        }
        self.packs.relist(at.pack);
    }

    /// For all of a status but the state.
    fn status_mut(&mut self, at: Position, commits: &mut Commits) -> &mut Status {
        let pack = &mut self.packs[at.pack];
        self.writer.note_changed(at.pack, pack, commits);
        &mut pack.slots[at.slot].status
    }
}
