//! What a queue does unasked: expiry, lapsing claims, ending back-offs, firing its trigger, trimming to its limits, and GC.

use std::collections::VecDeque;

use super::pack::State;
use super::paging::Read;
use super::records::Wake;
use super::{At, Queue, Stall, Step};
use crate::model::command::Settlement;
use crate::model::ids::MessageId;
use crate::model::rules::Rules;
use crate::model::spec::Overflow;
use crate::model::stats::Reason;
use crate::model::time::{Timestamp, lowest};

pub(super) struct Upkeep {
    /// Entries of the wake index that are due, and a bound below which there is no other.
    due_wakes: VecDeque<Wake>,
    wakes_from: Option<Wake>,
    /// A lowered length limit trims even a queue that otherwise refuses instead.
    shrinking: bool,
    /// A new queue expiry counts from when it was set, or it could end an idle queue on the spot.
    expiry_is_new: bool,
    /// When the trigger fires, if an arrival has armed it.
    pub trigger_at: Option<Timestamp>,
    gc_at: Timestamp,
    /// While GC trims shards: the log and id that it has got to.
    gc_cursor: Option<(usize, MessageId)>,
    /// Packs that GC has yet to rewrite, by log and last id.
    gc_sparse: Vec<(usize, MessageId)>,
}

impl Upkeep {
    pub(super) fn new(wakes_from: Option<Wake>, trigger_at: Option<Timestamp>, gc_at: Timestamp) -> Self {
        Self {
            trigger_at,
            due_wakes: VecDeque::new(),
            wakes_from,
            shrinking: false,
            expiry_is_new: false,
            gc_at,
            gc_cursor: None,
            gc_sparse: Vec::new(),
        }
    }

    pub(super) fn note_wake(&mut self, wake: Wake) {
        self.wakes_from = lowest(self.wakes_from, Some(wake));
    }

    pub(super) fn next_wake(&self) -> Option<Wake> {
        lowest(self.due_wakes.front().copied(), self.wakes_from)
    }
}

impl Queue {
    pub(super) fn follow_new_rules(&mut self, old: &Rules) {
        let rules = &self.rules;
        self.upkeep.shrinking |= (old.max_length, old.max_length_bytes) != (rules.max_length, rules.max_length_bytes);
        self.upkeep.expiry_is_new |= old.expires_ms != rules.expires_ms;
        self.upkeep.gc_at = self.upkeep.gc_at.min(self.now.plus(rules.gc_interval_ms));
        if old.trigger != rules.trigger && self.upkeep.trigger_at.take().is_some() {
            self.commits.charge(0);
        }
        if old.ttl_ms != rules.ttl_ms {
            let packs: Vec<usize> = self.packs.iter().map(|(index, _)| index).collect();
            packs.into_iter().for_each(|pack| self.reset_timer(pack));
        }
    }

    pub(super) fn upkeep_deadline(&self) -> Option<Timestamp> {
        let head = self.rules.ttl_ms.and_then(|ttl| Some(self.oldest_ready()?.time().plus(ttl)));
        let deadlines = [
            self.timers.first().map(|(at, _)| *at),
            self.upkeep.wakes_from.map(|wake| wake.at),
            head,
            self.upkeep.trigger_at,
            (self.totals.all.count > 0).then_some(self.upkeep.gc_at),
        ];
        deadlines.into_iter().flatten().filter(|at| *at > self.now).min()
    }

    pub(super) fn expire(&mut self) -> Step {
        if std::mem::take(&mut self.upkeep.expiry_is_new) {
            self.lifetime.used_at = self.now;
        }
        if self.upkeep.trigger_at.take_if(|at| *at <= self.now).is_some() {
            self.commits.fire(self.rules.trigger.as_ref().map_or(&[], |trigger| &trigger.messages));
        }
        loop {
            while let Some(&(_, pack)) = self.timers.first().filter(|(at, _)| *at <= self.now) {
                self.attend(pack)?;
            }
            if !self.wake_next_pack()? {
                return self.expire_heads();
            }
        }
    }

    fn attend(&mut self, pack: usize) -> Step {
        for slot in 0..self.packs[pack].slots.len() {
            let at = At { pack, slot };
            if self.slot(at).due(&self.rules).is_none_or(|due| due > self.now) {
                continue;
            }
            self.prepare_removal(pack)?;
            match self.slot(at).marks.state {
                State::Claimed { .. } => self.end_delivery(at, Settlement::Retry)?,
                _ if self.is_expired(at) => self.remove(at, Reason::Expired),
                _ => self.set_state(at, State::Ready),
            }
        }
        self.reset_timer(pack);
        Ok(())
    }

    /// Brings in a pack that the wake index says is due, so that its timer can fire. `false` if there is none.
    fn wake_next_pack(&mut self) -> Step<bool> {
        let Some(&wake) = self.upkeep.due_wakes.front() else {
            // A read cannot see the entries of a commit that is in flight, and would skip them for good.
            let due = self.upkeep.wakes_from.filter(|wake| wake.at <= self.now && !self.commits.is_in_flight());
            return due.map_or(Ok(false), |wake| Err(Stall::Read(Read::Wakes(wake))));
        };
        self.commits.check_room()?;
        let priority = usize::from(wake.priority);
        let pack = if priority < self.logs.len() { self.pack_from(priority, wake.pack, true)? } else { None };
        match pack.filter(|pack| self.packs[*pack].last == wake.pack) {
            // Its commit replaces the entry.
            Some(pack) => self.touch(pack),
            // A purge clears packs without looking for their entries.
            None => drop(self.commits.own().delete(self.keys.wake(wake.at, wake.priority, wake.pack))),
        }
        self.upkeep.due_wakes.pop_front();
        Ok(true)
    }

    pub(super) fn fill_wakes(&mut self, mut wakes: Vec<Wake>) {
        let due = wakes.partition_point(|wake| wake.at <= self.now);
        let after_last = wakes.last().map(|last| Wake { pack: last.pack.next(), ..*last });
        self.upkeep.wakes_from = wakes.get(due).copied().or(after_last);
        wakes.truncate(due);
        self.upkeep.due_wakes = wakes.into();
    }

    /// The queue's own TTL runs out in the order of arrival, so only the head of each log needs a look.
    fn expire_heads(&mut self) -> Step {
        let Some(ttl) = self.rules.ttl_ms.filter(|_| self.ready().count > 0) else { return Ok(()) };
        for priority in 0..self.logs.len() {
            while self.oldest_ready_in(priority).is_some_and(|id| id.time().plus(ttl) <= self.now)
                && let Some(at) = self.first_ready(priority)?
                && self.is_expired(at)
            {
                self.prepare_removal(at.pack)?;
                self.remove(at, Reason::Expired);
            }
        }
        Ok(())
    }

    pub(super) fn trim(&mut self) -> Step {
        if self.rules.overflow == Overflow::DropHead || self.upkeep.shrinking {
            while self.ready().exceeds(self.rules.max_length, self.rules.max_length_bytes)
                && let Some(at) = self.next_ready()?
            {
                self.prepare_removal(at.pack)?;
                self.remove(at, Reason::MaxLength);
            }
            self.upkeep.shrinking = false;
        }
        if self.upkeep.gc_at <= self.now {
            self.start_gc();
        }
        self.trim_shards()?;
        self.rewrite_sparse_packs()
    }

    fn start_gc(&mut self) {
        self.upkeep.gc_at = self.now.plus(self.rules.gc_interval_ms);
        self.upkeep.gc_cursor.get_or_insert((0, MessageId::MIN));
        // A sparse pack is rewritten before it leaves memory, so only those in memory can be sparse.
        let sparse = self.packs.iter().filter(|(_, pack)| pack.is_sparse());
        self.upkeep.gc_sparse = sparse.map(|(_, pack)| (pack.priority.into(), pack.last)).collect();
        self.upkeep.gc_sparse.sort_unstable_by(|a, b| b.cmp(a));
    }

    fn shard_is_over(&self, shard: usize) -> bool {
        let waiting = self.totals.by_shard[shard].minus(self.held_by_shard[shard]);
        waiting.exceeds(self.rules.max_shard_message_count, self.rules.max_shard_message_bytes)
    }

    fn trim_shards(&mut self) -> Step {
        while let Some((priority, from)) = self.upkeep.gc_cursor {
            if priority == self.logs.len() || !(0..self.held_by_shard.len()).any(|shard| self.shard_is_over(shard)) {
                self.upkeep.gc_cursor = None;
                break;
            }
            let Some(pack) = self.pack_from(priority, from, false)? else {
                self.upkeep.gc_cursor = Some((priority + 1, MessageId::MIN));
                continue;
            };
            self.commits.check_room()?;
            for slot in 0..self.packs[pack].slots.len() {
                let at = At { pack, slot };
                if self.slot(at).marks.state.is_waiting() && self.shard_is_over(self.slot(at).entry.shard.into()) {
                    self.remove(at, Reason::ShardLimit);
                }
            }
            self.upkeep.gc_cursor = Some((priority, self.packs[pack].last.next()));
        }
        Ok(())
    }

    fn rewrite_sparse_packs(&mut self) -> Step {
        while let Some(&(priority, last)) = self.upkeep.gc_sparse.last() {
            if let Some(pack) = self.logs[priority].pack_around(last).filter(|pack| self.packs[*pack].is_sparse()) {
                self.commits.check_room()?;
                self.load_bodies(pack)?;
                self.rewrite(pack);
            }
            self.upkeep.gc_sparse.pop();
        }
        Ok(())
    }
}
