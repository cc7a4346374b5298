//! Gathering changes into commits. One is in flight at a time, and the next takes all that happens meanwhile.

use bytes::Bytes;
use triq_storage::Batch;

use super::outbox::Addressed;
use super::pack::Stored;
use super::records::{Head, LogHead, Wake};
use super::{COMMIT_BYTES, Queue, Stall, Step};
use crate::model::entry::Entry;
use crate::model::ids::{MessageId, QueueId};
use crate::model::message::Message;
use crate::model::rules::DeadLetterTarget;
use crate::model::stats::Reason;
use crate::model::time::{Timestamp, lowest};
use crate::store::layout;

/// What dying adds to an entry.
const DEATH_BYTES: usize = 400;

#[derive(Debug)]
pub(crate) struct DeadLetter {
    pub entry: Entry,
    pub reason: Reason,
    pub time: Timestamp,
}

/// All of it must land together.
#[derive(Debug, Default)]
pub(crate) struct Commit {
    /// Keys that only the owner reads. A queue that is not durable keeps these in memory.
    pub own: Batch,
    /// Keys that others read or write too: blob holds and the inbox.
    pub shared: Batch,
    pub dead_letters: Vec<DeadLetter>,
    pub dead_letter_target: Option<DeadLetterTarget>,
    /// Dead letters on their way back.
    pub moves: Vec<(QueueId, Entry)>,
    /// What the queue's trigger publishes, if it fires with this commit.
    pub fired: Vec<Message>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum CommitNeed {
    #[default]
    None,
    /// Nobody waits for it, so it is cheaper to let it ride with the next one that somebody does.
    Soon,
    Now,
}

/// Commits are numbered from 1 under each owner.
pub(super) struct Commits {
    landed: u64,
    /// The packs in it.
    in_flight: Option<Vec<usize>>,
    next: Commit,
    need: CommitNeed,
    packs: Vec<usize>,
    /// What commands and upkeep have each put in the next commit. They have a budget each, so neither starves.
    bytes: [usize; 2],
    in_upkeep: bool,
    /// The most queues that one dead letter can go to.
    dead_letter_copies: usize,
}

impl Default for Commits {
    fn default() -> Self {
        Self {
            landed: 0,
            in_flight: None,
            next: Commit::default(),
            need: CommitNeed::None,
            packs: Vec::new(),
            bytes: [0; 2],
            in_upkeep: false,
            dead_letter_copies: 1,
        }
    }
}

impl Commits {
    pub(super) fn next_number(&self) -> u64 {
        self.landed + 1 + u64::from(self.is_in_flight())
    }

    /// The commit with the latest change.
    pub(super) fn latest_number(&self) -> u64 {
        self.next_number() - u64::from(self.need == CommitNeed::None)
    }

    pub(super) fn is_in_flight(&self) -> bool {
        self.in_flight.is_some()
    }

    pub(super) fn has_landed(&self, number: u64) -> bool {
        number <= self.landed
    }

    /// How many commits must land before `number` has.
    pub(super) fn ahead(&self, number: u64) -> usize {
        number.saturating_sub(self.landed) as usize
    }

    /// As [`Self::ahead`], for something that a client waits for.
    pub(super) fn awaited(&mut self, number: u64) -> usize {
        if number == self.next_number() {
            self.need = CommitNeed::Now;
        }
        self.ahead(number)
    }

    pub(super) fn hurry(&mut self) {
        self.need = CommitNeed::Now;
    }

    pub(super) fn charge(&mut self, bytes: usize) {
        self.bytes[usize::from(self.in_upkeep)] += bytes;
        self.need = self.need.max(CommitNeed::Soon);
    }

    /// Removing a backlog writes little, but commands wait while it is read. So that ends upkeep's turn too.
    pub(super) fn charge_for_reading(&mut self, bytes: usize) {
        const READ_FOR_EACH_WRITTEN: usize = 8;
        if self.in_upkeep {
            self.charge(bytes / READ_FOR_EACH_WRITTEN);
        }
    }

    pub(super) fn check_room(&self) -> Step {
        if self.bytes[usize::from(self.in_upkeep)] < COMMIT_BYTES { Ok(()) } else { Err(Stall::CommitFull) }
    }

    pub(super) fn add_pack(&mut self, index: usize, bytes: usize) {
        self.packs.push(index);
        self.charge(bytes);
    }

    pub(super) fn add_dead_letter(&mut self, letter: DeadLetter, target: &DeadLetterTarget) {
        self.charge((letter.entry.weight() + DEATH_BYTES) * self.dead_letter_copies);
        self.next.dead_letters.push(letter);
        self.next.dead_letter_target.get_or_insert_with(|| target.clone());
        self.hurry();
    }

    pub(super) fn add_move(&mut self, to: QueueId, entry: Entry) {
        self.charge(entry.weight());
        self.next.moves.push((to, entry));
    }

    /// Firings that fall in the same commit are one.
    pub(super) fn fire(&mut self, messages: &[Message]) {
        self.next.fired = messages.into();
        self.hurry();
    }

    pub(super) fn own(&mut self) -> &mut Batch {
        self.charge(200);
        &mut self.next.own
    }

    pub(super) fn shared(&mut self) -> &mut Batch {
        self.charge(200);
        &mut self.next.shared
    }
}

impl Queue {
    /// Runs work that nobody waits for. When it has had its share of a commit, commands go on without it.
    pub(super) fn as_upkeep(&mut self, work: fn(&mut Self) -> Step) -> Step {
        self.commits.in_upkeep = true;
        let outcome = work(self);
        self.commits.in_upkeep = false;
        if let Err(Stall::CommitFull) = outcome {
            self.commits.hurry();
            return Ok(());
        }
        outcome
    }

    pub(crate) fn set_dead_letter_copies(&mut self, copies: usize) {
        self.commits.dead_letter_copies = copies.max(1);
    }

    pub(crate) fn commit_need(&self) -> CommitNeed {
        self.commits.need
    }

    /// Whether someone waits for the next commit, and it has no more in it than a message or two.
    pub(crate) fn has_small_urgent_commit(&self) -> bool {
        self.commits.need == CommitNeed::Now && self.commits.bytes[0] < 2048
    }

    pub(crate) fn take_notices(&mut self) -> Vec<Addressed> {
        self.outbox.take_free()
    }

    /// The commit before must have landed.
    pub(crate) fn take_commit(&mut self) -> Commit {
        assert!(!self.commits.is_in_flight(), "one commit at a time");
        let packs = std::mem::take(&mut self.commits.packs);
        let mut commit = std::mem::take(&mut self.commits.next);
        for index in &packs {
            self.write_pack(*index, &mut commit.own);
        }
        self.logs.iter_mut().for_each(|log| log.open = None);
        self.write_receipts(&mut commit.own);
        commit.own.put(self.keys.head(), layout::encode(&self.head()));
        self.inbox.commit_taken();
        (self.commits.in_flight, self.commits.need, self.commits.bytes) = (Some(packs), CommitNeed::None, [0; 2]);
        commit
    }

    pub(crate) fn commit_landed(&mut self) {
        self.commits.landed += 1;
        // An emptied pack stays until now, or a read of the gaps around it could bring it back.
        for index in self.commits.in_flight.take().expect("a commit was taken") {
            if self.packs[index].live == 0 && self.commits.has_landed(self.packs[index].changed_in) {
                self.forget_pack(index);
            }
        }
        self.inbox.commit_landed();
        self.outbox.commit_landed();
    }

    fn write_pack(&mut self, index: usize, batch: &mut Batch) {
        let (keys, has_key_list) = (self.keys, self.rules.last_value.is_some());
        let pack = &mut self.packs[index];
        let (priority, last) = (pack.priority, pack.last);
        let old = pack.stored.take();
        let mut set = |key: layout::Key, value: Option<Bytes>, existed: bool| match value {
            Some(value) => drop(batch.put(key, value)),
            None if existed => drop(batch.delete(key)),
            None => {}
        };

        let mut stored = Stored { count: pack.live as usize, has_progress: false, wake: pack.wake(&self.rules) };
        match &old {
            Some(old) if pack.live > 0 && !pack.rewrite => stored.count = old.count,
            _ => {
                let lives = pack.live > 0;
                set(keys.packs(priority).number(last.0), lives.then(|| pack.encode()), old.is_some());
                if has_key_list {
                    set(keys.key_lists(priority).number(last.0), lives.then(|| pack.encode_key_list()), old.is_some());
                }
            }
        }
        let progress = pack.encode_progress(&stored);
        stored.has_progress = progress.is_some();
        set(keys.progress(priority).number(last.0), progress, old.as_ref().is_some_and(|old| old.has_progress));

        let old_wake = old.and_then(|old| old.wake);
        if old_wake != stored.wake {
            old_wake.into_iter().for_each(|at| set(keys.wake(at, priority, last), None, true));
            stored.wake.into_iter().for_each(|at| set(keys.wake(at, priority, last), Some(Bytes::new()), false));
        }
        if let Some(at) = stored.wake {
            self.upkeep.note_wake(Wake { at, priority, pack: last });
        }
        (pack.stored, pack.rewrite) = (Some(stored), false);
        if pack.live as usize * 2 < pack.slots.len() {
            pack.drop_settled_slots();
        }
        self.refile(index);
    }

    fn head(&self) -> Head {
        let logs = self.logs.iter().zip(0..=u8::MAX).filter_map(|(log, priority)| {
            let resident = log.packs.values().find_map(|index| self.packs[*index].live_slots().next());
            let gap = log.gaps.at_or_after(MessageId::MIN);
            let mut held = log.with_held.values().map(|index| self.packs[*index].last);
            Some(LogHead {
                priority,
                first: lowest(resident.map(|slot| slot.id), gap.map(|gap| gap.start))?,
                held: held.next().map(|first| (first, held.next_back().unwrap_or(first))),
            })
        });
        Head {
            time: self.now,
            totals: self.totals.clone(),
            logs: if self.totals.all.count > 0 { logs.collect() } else { Vec::new() },
            next_wake: self.upkeep.next_wake(),
            trigger_at: self.upkeep.trigger_at,
            had_consumer: self.lifetime.had_consumer,
            peers: self.peer_heads(),
        }
    }
}
