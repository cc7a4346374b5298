//! What a [`Backlog`] does as a stream's log, and as a group's references to one.

use super::pack::{MessageState, Slot, Status};
use super::{Backlog, Position};
use crate::model::entry::{Content, Entry};
use crate::model::ids::MessageId;
use crate::model::stream::{LogBounds, LogPage, Logged};
use crate::queue::blocked::{Blocked, Step};
use crate::queue::commit::{Commits, Reserved};

/// A page ends with the message that reaches this many bytes.
pub(crate) const LOG_PAGE_BYTES: u64 = 256 << 10;

/// A stream's removals that a crash could still undo: the number of each of the last two commits, and its highest id.
#[derive(Default)]
pub(super) struct RecentRemovals([(u64, MessageId); 2]);

impl RecentRemovals {
    pub(super) fn note(&mut self, id: MessageId, commits: &Commits) {
        let commit = commits.next_number();
        let latest = &mut self.0[commit as usize % 2];
        *latest = (commit, id).max(*latest);
    }
}

impl Backlog {
    /// From now on the newest packs are the last to leave memory, since that is where most readers are.
    pub(crate) fn become_stream(&mut self) {
        self.is_stream = true;
    }

    /// They count once the next commit has landed.
    pub(crate) fn log_bounds(&self) -> LogBounds {
        let length = self.counts.all();
        let oldest = self.packs.oldest_bound(0).filter(|_| length.count > 0);
        LogBounds {
            first_id: oldest.unwrap_or(self.last_id.next()),
            last_id: self.last_id,
            next_offset: self.next_offset,
            length,
            is_last_value: self.last_values.is_some(),
        }
    }

    /// Whether a message with an id below this one may be left, which is found without reading.
    pub(crate) fn may_have_before(&self, id: MessageId) -> bool {
        self.counts.waiting().count > 0 && self.packs.oldest_bound(0).is_some_and(|oldest| oldest < id)
    }

    /// Whether a message above `id` may be gone from memory, but not yet from the store.
    pub(crate) fn has_uncommitted_removal_after(&self, id: MessageId, commits: &Commits) -> bool {
        self.removals.0.iter().any(|(commit, highest)| *highest > id && !commits.has_landed(*commit))
    }

    pub(crate) fn raise_last_id(&mut self, id: MessageId, commits: &mut Commits) {
        self.last_id = self.last_id.max(id);
        commits.note_change();
    }

    /// The messages after `after` and within `bounds`. It never blocks: if they are on disk, the page says where.
    pub(crate) fn read_log(&mut self, after: MessageId, max: u32, bounds: LogBounds) -> LogPage {
        self.read_at = self.now.time;
        let (mut page, mut bytes) = (LogPage { messages: Vec::new(), through: after, stored: None, bounds }, 0);
        while max > 0 && page.has_more() {
            let from = page.through.next();
            let pack = self.packs.resident_from(0, from).map(|index| &self.packs[index]);
            let pack = pack.filter(|pack| pack.first <= bounds.last_id);
            let gap =
                self.packs.logs()[0].gaps.at_or_after(from).filter(|gap| pack.is_none_or(|it| gap.start < it.first));
            let unloaded = pack.filter(|pack| !pack.loaded).map(|pack| from.max(pack.first)..pack.last.next());
            if let Some(stored) = gap.or(unloaded) {
                page.stored = page.messages.is_empty().then_some(stored);
                break;
            }
            let Some(pack) = pack else {
                page.through = bounds.last_id;
                break;
            };
            for slot in pack.slots[pack.slots.partition_point(|slot| slot.id < from)..].iter().filter(|it| it.is_live())
            {
                if page.messages.len() >= max as usize || bytes >= LOG_PAGE_BYTES {
                    return page;
                }
                bytes += slot.entry.fetched_bytes();
                page.messages.push(slot.logged());
                page.through = slot.id;
            }
            page.through = pack.last;
        }
        page
    }

    /// Adds a message of the group's stream, under the id and offset that it has there.
    pub(crate) fn refer_to(&mut self, message: Reserved<Logged>, commits: &mut Commits) {
        let Logged { id, offset, entry, status } = message.into_inner();
        let mut status = status.map_or(Status::NEW, |status| status.with_times(|at| self.now.of_wall_clock(at)));
        // Its node says again what its consumers hold, and that spends the attempt again.
        if let MessageState::Held(..) = status.state {
            (status.state, status.attempts) = (MessageState::Ready, status.attempts.saturating_sub(1));
        }
        let entry = Entry { ttl_ms: None, ..entry };
        self.push(Slot { id, offset, entry, status: Status { stale: false, ..status } }, commits);
    }

    /// Gives a group's pack its bodies, and returns the ids of the messages that the stream no longer has.
    pub(crate) fn fill_stream_bodies(&mut self, last: MessageId, found: Vec<Logged>) -> Vec<MessageId> {
        self.read_at = self.now.time;
        let Some(index) = self.packs.logs()[0].pack_around(last) else { return Vec::new() };
        let pack = &mut self.packs[index];
        // A blob may have gone with its message, so only what the stream has now counts.
        pack.slots.iter_mut().for_each(|slot| slot.entry.content = Content::Unloaded);
        for Logged { id, entry: Entry { content, history, extras, .. }, .. } in found {
            if let Some(slot) = pack.find(id) {
                let entry = &mut pack.slots[slot].entry;
                (entry.content, entry.history, entry.extras) = (content, history, extras);
            }
        }
        (pack.bytes, pack.loaded) = (pack.live_weight(), true);
        let lost =
            pack.live_slots().filter(|slot| matches!(slot.entry.content, Content::Unloaded)).map(Slot::id).collect();
        self.packs.relist(index);
        lost
    }

    /// Lets a group take in ids above `id` again. Every such message must have been removed in this run or before.
    pub(crate) fn cut_after(&mut self, id: MessageId, commits: &mut Commits) -> Step {
        self.packs.close_open_packs();
        let last_pack = self.packs.logs()[0].packs.last_key_value().map(|(_, index)| *index);
        if let Some(index) = last_pack.filter(|index| self.packs[*index].last > id) {
            if self.packs[index].live == 0 {
                // An emptied pack stays in memory, where it is in the way, until its deletion has landed.
                return Err(Blocked::CommitFull);
            }
            commits.reserve(())?;
            self.writer.note_shortened(index, &mut self.packs[index], commits);
            self.packs.relist(index);
        }
        self.packs.cut_gaps(0, id);
        self.last_id = id;
        self.key_lines.iter_mut().for_each(|lines| lines.cut_after(id));
        commits.note_change();
        Ok(())
    }

    /// A message of a queue that has become a stream, with how far it had got.
    pub(crate) fn bequest(&mut self, at: Position) -> Step<Logged> {
        let at = self.load(at)?;
        let slot = self.message(at.position());
        // After a step of the clock, a stream's time and its new group's differ.
        let status = slot.status.clone().with_times(|at| self.now.on_wall_clock(at));
        Ok(Logged { status: Some(Box::new(status)), ..slot.logged() })
    }
}

impl Slot {
    fn logged(&self) -> Logged {
        Logged { id: self.id, offset: self.offset, entry: self.entry.clone(), status: None }
    }
}
