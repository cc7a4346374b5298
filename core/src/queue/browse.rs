//! Work on the whole backlog: peeking at it, and deleting, moving or purging what is in it.

use std::ops::RangeInclusive;

use super::jobs::Progress;
use super::pack::State;
use super::{At, Queue, Step};
use crate::model::ids::{MessageId, QueueId};
use crate::model::stats::{Reason, Tally};

impl Queue {
    /// Finds messages in the order of their ids, held ones included, and changes nothing.
    pub(super) fn peek(
        &mut self,
        ids: &RangeInclusive<MessageId>,
        max: u32,
        only_ready: bool,
        progress: &mut Progress,
    ) -> Step {
        progress.cursor = progress.cursor.max(*ids.start());
        while progress.wants_more(max) {
            self.keep_packs(true);
            let next = self.next_live(progress.cursor)?.filter(|at| self.slot(*at).id <= *ids.end());
            next.map_or(Ok(()), |at| self.load_bodies(at.pack))?;
            self.keep_packs(false);
            let Some(at) = next else { break };
            let slot = self.slot(at);
            progress.cursor = slot.id.next();
            if (slot.marks.state.is_held() || !self.is_expired(at)) && (!only_ready || slot.marks.state == State::Ready)
            {
                progress.count += slot.entry.fetched_bytes();
                progress.found.push(slot.delivery());
            }
        }
        Ok(())
    }

    /// The message with the lowest id at or after `from`, in any log.
    fn next_live(&self, from: MessageId) -> Step<Option<At>> {
        let mut best: Option<At> = None;
        for priority in 0..self.logs.len() {
            let mut cursor = from;
            while let Some(pack) = self.pack_from(priority, cursor, self.logs.len() > 1)? {
                let slots = &self.packs[pack].slots;
                let start = slots.partition_point(|slot| slot.id < from);
                if let Some(slot) = (start..slots.len()).find(|slot| slots[*slot].is_live()) {
                    if best.is_none_or(|best| slots[slot].id < self.slot(best).id) {
                        best = Some(At { pack, slot });
                    }
                    break;
                }
                cursor = self.packs[pack].last.next();
            }
        }
        Ok(best)
    }

    pub(super) fn delete(&mut self, ids: &[MessageId], progress: &mut Progress) -> Step {
        while let Some(&id) = ids.get(progress.done) {
            self.commits.check_room()?;
            if let Some(at) = self.find(id)? {
                self.remove(at, Reason::Deleted);
                progress.count += 1;
            }
            progress.done += 1;
        }
        Ok(())
    }

    pub(super) fn trim_oldest(&mut self, keep: u64, below: MessageId, progress: &mut Progress) -> Step {
        while self.totals.all.count > keep || progress.cursor < below {
            self.commits.check_room()?;
            self.keep_packs(true);
            let oldest = self.next_live(progress.cursor)?;
            self.keep_packs(false);
            let Some(at) = oldest.filter(|at| self.totals.all.count > keep || self.slot(*at).id < below) else { break };
            progress.cursor = self.slot(at).id.next();
            progress.count += 1;
            self.remove(at, Reason::Deleted);
        }
        Ok(())
    }

    pub(super) fn move_to(&mut self, to: QueueId, ids: &[MessageId], progress: &mut Progress) -> Step {
        while let Some(&id) = ids.get(progress.done) {
            self.commits.check_room()?;
            if let Some(at) = self.find(id)?.filter(|at| self.slot(*at).marks.state == State::Ready) {
                self.load_bodies(at.pack)?;
                self.commits.add_move(to, self.slot(at).entry.clone());
                self.remove(at, Reason::Redriven);
                progress.count += 1;
            }
            progress.done += 1;
        }
        Ok(())
    }

    /// Removes all that nobody holds, and counts it in `progress`.
    pub(super) fn purge(&mut self, progress: &mut Progress) -> Step {
        while progress.done < self.logs.len() {
            let priority = progress.done;
            // Packs on disk are cleared unread, unless they may hold blobs, which must be released one by one.
            let pack = match self.totals.blobs {
                0 => self.logs[priority].packs.range(progress.cursor..).next().map(|(_, pack)| *pack),
                _ => self.pack_from(priority, progress.cursor, false)?,
            };
            let Some(pack) = pack else {
                (progress.done, progress.cursor) = (priority + 1, MessageId::MIN);
                continue;
            };
            self.commits.check_room()?;
            progress.count += self.purge_pack(pack);
            progress.cursor = self.packs[pack].last.next();
        }
        // What came back or was read in behind the cursor while the purge was stalled.
        let packs: Vec<usize> = self.packs.iter().map(|(index, _)| index).collect();
        progress.count += packs.into_iter().map(|pack| self.purge_pack(pack)).sum::<u64>();
        progress.count += self.clear_gaps();
        Ok(())
    }

    fn purge_pack(&mut self, pack: usize) -> u64 {
        let live = self.packs[pack].live;
        for slot in 0..self.packs[pack].slots.len() {
            if self.slot(At { pack, slot }).marks.state.is_waiting() {
                self.remove(At { pack, slot }, Reason::Purged);
            }
        }
        (live - self.packs[pack].live).into()
    }

    fn clear_gaps(&mut self) -> u64 {
        for (log, priority) in self.logs.iter_mut().zip(0..=u8::MAX) {
            while let Some(gap) = log.gaps.at_or_after(MessageId::MIN) {
                log.gaps.remove(&gap);
                let batch = self.commits.own();
                batch.delete_range(self.keys.packs(priority).ids(&gap));
                batch.delete_range(self.keys.progress(priority).ids(&gap));
            }
        }
        let cleared = self.totals.all.minus(self.held).count;
        self.totals.counters.count_removed(Reason::Purged, cleared);
        (self.totals.all, self.totals.delayed) = (self.held, Tally::default());
        self.totals.by_shard.clone_from(&self.held_by_shard);
        if cleared > 0 && self.held.count == 0 {
            self.lifetime.emptied_at = self.now;
        }
        cleared
    }
}
