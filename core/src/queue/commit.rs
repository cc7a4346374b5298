//! [`Commits`]: the next commit and its budget. One commit is in flight at a time, and the next takes all that happens
//! meanwhile.

use std::collections::BTreeMap;
use std::ops::Deref;

use triq_storage::Batch;

use super::blocked::{Blocked, Step};
use super::drops::Drops;
use super::limits::QueueLimits;
use crate::model::entry::{Entry, History};
use crate::model::ids::{MessageId, QueueId, UniqueId};
use crate::model::message::Message;
use crate::model::rules::DeadLetterTarget;
use crate::model::stats::Reason;
use crate::model::time::Timestamp;
use crate::model::trace::TraceKind;
use crate::store::blob;

/// What a store counts for one write of a short key, besides the value.
pub(super) const WRITE_BYTES: usize = 250;
/// What the record of a death adds to an entry.
const DEATH_BYTES: usize = 400;
/// How many queues a dead-letter exchange is assumed to lead to, unless a recent commit has shown the real number.
const ASSUMED_FAN_OUT: usize = 16;
const FAN_OUT_TRUSTED_MS: u64 = 1000;
/// Commands wait while upkeep reads, so upkeep gets only this many reads for each commit.
const UPKEEP_READS_MAX: u32 = 16;
/// [`Spender::HeadExpiry`] comes on top of other upkeep, and gets this many times less.
const HEAD_EXPIRY_DIVISOR: u32 = 4;
/// [`Spender::KeySearch`] is charged 1 for each read, so any number above [`UPKEEP_READS_MAX`] will do.
const KEY_SEARCH_BUDGET: usize = 1000;
/// A pack with a message or two.
const SMALL_COMMIT_BYTES: usize = 2700;

#[derive(Debug)]
pub(crate) struct DeadLetter {
    pub entry: Entry,
    pub reason: Reason,
    pub time: Timestamp,
}

/// How many dead letters were lost, by the name of the queue that they died in and by why.
#[derive(Debug, Default)]
pub(crate) struct LostLetters(pub BTreeMap<(String, &'static str), u64>);

impl LostLetters {
    pub(crate) fn add(&mut self, source: &str, reason: &'static str) {
        *self.0.entry((source.into(), reason)).or_default() += 1;
    }
}

/// Changes that must be stored together.
#[derive(Debug, Default)]
pub(crate) struct Commit {
    /// Keys that only the owner reads. A queue that is not durable keeps these in memory.
    pub own: Batch,
    /// Keys that others read or write too: blob holds and the inbox.
    pub shared: Batch,
    pub dead_letters: Vec<DeadLetter>,
    pub dead_letter_target: Option<DeadLetterTarget>,
    /// Messages that came as dead letters, and that this commit refuses or drops for good.
    pub lost: LostLetters,
    /// Dead letters on their way back to the queues that they died in.
    pub moves: Vec<(QueueId, Entry)>,
    /// What the queue's trigger publishes, if it fires with this commit.
    pub fired: Vec<Message>,
    /// Not stored.
    pub drops: Drops,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum CommitNeed {
    #[default]
    None,
    /// Nobody waits for the changes, so it is cheaper to store them with the next that somebody does wait for.
    Soon,
    Now,
}

/// Whose part of the budget is being spent. Each has its own, so none starves another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Spender {
    Commands,
    Upkeep,
    /// The upkeep that deliveries wait for: removing expired messages from the head of the queue.
    HeadExpiry,
    /// Looking for the next messages of keys. It writes nothing, so only its reads count.
    KeySearch,
}

/// Proof that the next commit has room for a change to one message. Only [`Commits::reserve`] makes one, and every
/// operation that changes the backlog asks for one, so no loop can outgrow a commit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reserved<T>(T);

impl<T> Reserved<T> {
    /// The same reservation, for the same message in another form.
    pub(crate) fn map<U>(self, convert: impl FnOnce(T) -> U) -> Reserved<U> {
        Reserved(convert(self.0))
    }

    pub(crate) fn as_ref(&self) -> Reserved<&T> {
        Reserved(&self.0)
    }

    pub(crate) fn into_inner(self) -> T {
        self.0
    }
}

impl<T> Deref for Reserved<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

/// Commits are numbered from 1 under each owner.
pub(crate) struct Commits {
    limits: QueueLimits,
    landed: u64,
    is_in_flight: bool,
    next: Commit,
    need: CommitNeed,
    spender: Spender,
    /// What each [`Spender`] has put in the next commit.
    spent: [usize; 4],
    /// How many reads each has asked for since the last commit was taken.
    reads: [u32; 4],
    /// The most queues that one dead letter went to, in the last commit that had any.
    fan_out: usize,
    /// After this, new bindings may well have raised `fan_out`.
    fan_out_trusted_until: Timestamp,
    now: Timestamp,
}

impl Commits {
    pub(super) fn new(limits: QueueLimits) -> Self {
        Self {
            limits,
            landed: 0,
            is_in_flight: false,
            next: Commit::default(),
            need: CommitNeed::None,
            spender: Spender::Commands,
            spent: [0; 4],
            reads: [0; 4],
            fan_out: 1,
            fan_out_trusted_until: Timestamp::default(),
            now: Timestamp::default(),
        }
    }

    pub(super) fn begin_run(&mut self, now: Timestamp, limits: QueueLimits) {
        (self.now, self.limits) = (now, limits);
    }

    pub(super) fn set_fan_out(&mut self, queues: usize) {
        (self.fan_out, self.fan_out_trusted_until) = (queues, self.now.plus(FAN_OUT_TRUSTED_MS));
    }

    pub(super) fn next_number(&self) -> u64 {
        self.landed + 1 + u64::from(self.is_in_flight)
    }

    /// The number of the commit with the latest change.
    pub(super) fn latest_number(&self) -> u64 {
        self.next_number() - u64::from(self.need == CommitNeed::None)
    }

    pub(super) fn is_in_flight(&self) -> bool {
        self.is_in_flight
    }

    pub(super) fn has_landed(&self, number: u64) -> bool {
        number <= self.landed
    }

    /// How many commits must land before commit `number` has.
    pub(super) fn ahead(&self, number: u64) -> usize {
        number.saturating_sub(self.landed) as usize
    }

    /// As [`Self::ahead`], and notes that a client waits for that commit.
    pub(super) fn awaited(&mut self, number: u64) -> usize {
        if number == self.next_number() {
            self.hurry();
        }
        self.ahead(number)
    }

    pub(super) fn need(&self) -> CommitNeed {
        self.need
    }

    /// Asks for the next commit to start as soon as it can.
    pub(super) fn hurry(&mut self) {
        self.need = CommitNeed::Now;
    }

    /// Whether someone waits for the next commit, and commands have put little in it.
    pub(super) fn is_small_and_urgent(&self) -> bool {
        self.need == CommitNeed::Now && self.spent[Spender::Commands as usize] < SMALL_COMMIT_BYTES
    }

    /// Returns who was spending before.
    pub(super) fn set_spender(&mut self, spender: Spender) -> Spender {
        std::mem::replace(&mut self.spender, spender)
    }

    pub(super) fn is_upkeep_suspended(&self) -> bool {
        self.limits.suspends_upkeep
    }

    /// Counts a read for upkeep, or ends its turn if it has had its reads. It always gets enough of them to make one
    /// change.
    pub(super) fn allows_read(&mut self, spender: Spender) -> bool {
        let budget = self.budget(spender);
        let reads_max = UPKEEP_READS_MAX / if spender == Spender::HeadExpiry { HEAD_EXPIRY_DIVISOR } else { 1 };
        let (reads, spent) = (&mut self.reads[spender as usize], &mut self.spent[spender as usize]);
        *reads = reads.saturating_add(1);
        let is_allowed = *spent == 0 || (*reads <= reads_max && *spent < budget);
        if !is_allowed {
            // Otherwise upkeep would go on with each page that a command reads, and leave the command nothing.
            *spent = budget.max(*spent);
        }
        is_allowed
    }

    fn budget(&self, spender: Spender) -> usize {
        match spender {
            Spender::Commands => 2 * self.limits.commit_bytes,
            Spender::Upkeep => self.limits.commit_bytes,
            Spender::KeySearch => KEY_SEARCH_BUDGET,
            Spender::HeadExpiry => self.limits.commit_bytes.div_ceil(HEAD_EXPIRY_DIVISOR as usize),
        }
    }

    /// A job starts with at least half of the commands' budget left, so all but the largest are stored whole.
    pub(super) fn check_room_for_job(&self) -> Step {
        if self.spent[Spender::Commands as usize] < self.limits.commit_bytes {
            Ok(())
        } else {
            Err(Blocked::CommitFull)
        }
    }

    /// Reserves room for one change to `subject`.
    pub(super) fn reserve<T>(&self, subject: T) -> Step<Reserved<T>> {
        let budget = self.budget(self.spender);
        if self.spent[self.spender as usize] < budget { Ok(Reserved(subject)) } else { Err(Blocked::CommitFull) }
    }

    pub(super) fn charge(&mut self, bytes: usize) {
        self.spent[self.spender as usize] += bytes;
        self.note_change();
    }

    /// Asks for a commit for the sake of the queue's head record, which every commit writes.
    pub(super) fn note_change(&mut self) {
        self.need = self.need.max(CommitNeed::Soon);
    }

    /// A command is never held back for its dead letters: two queues that are each other's target would deadlock.
    pub(super) fn check_dead_letters_flow(&self) -> Step {
        let is_held_back = self.limits.holds_back_dead_letters && self.spender != Spender::Commands;
        if is_held_back { Err(Blocked::DeadLettersPending) } else { Ok(()) }
    }

    pub(super) fn add_dead_letter(&mut self, letter: Reserved<DeadLetter>, target: &DeadLetterTarget) {
        let names_one_queue = match target {
            DeadLetterTarget::Exchange { exchange, .. } => exchange.is_empty(),
            DeadLetterTarget::OwnQueue => true,
        };
        let is_known = names_one_queue || self.now < self.fan_out_trusted_until;
        let copies = if is_known { self.fan_out } else { self.fan_out.max(ASSUMED_FAN_OUT) };
        self.charge((letter.entry.weight() + DEATH_BYTES) * copies);
        self.next.dead_letters.push(letter.0);
        self.next.dead_letter_target.get_or_insert_with(|| target.clone());
        self.hurry();
    }

    pub(super) fn note_drop(&mut self, kind: TraceKind, reason: &'static str, id: Option<MessageId>, entry: &Entry) {
        self.next.drops.note(kind, reason, id, entry, self.limits.traced_drops);
    }

    /// Notes that a message is gone for good, if it came as a dead letter.
    pub(super) fn note_if_dead_letter(&mut self, history: Option<&History>, reason: Reason) {
        if let Some(death) = history.and_then(|history| history.deaths.first()) {
            self.next.lost.add(&death.queue, reason.name());
        }
    }

    pub(super) fn add_move(&mut self, to: QueueId, entry: Reserved<Entry>) {
        self.charge(entry.weight());
        self.next.moves.push((to, entry.0));
    }

    /// Publishes a trigger's messages with the next commit. Firings that fall in the same commit count as one.
    pub(super) fn fire(&mut self, messages: &[Message]) {
        self.next.fired = messages.into();
        self.hurry();
    }

    pub(super) fn hold_blob(&mut self, blob: UniqueId, holder: &[u8]) {
        self.charge(2 * WRITE_BYTES);
        blob::hold(&mut self.next.shared, blob, holder);
    }

    pub(super) fn release_blob(&mut self, blob: UniqueId, holder: &[u8]) {
        self.charge(3 * WRITE_BYTES);
        blob::release(&mut self.next.shared, blob, holder);
    }

    /// The batch for one write to a key that only the owner reads.
    pub(super) fn own(&mut self) -> &mut Batch {
        self.charge(WRITE_BYTES);
        &mut self.next.own
    }

    /// The batch for one write to a key that others use too.
    pub(super) fn shared(&mut self) -> &mut Batch {
        self.charge(WRITE_BYTES);
        &mut self.next.shared
    }

    /// Makes the next commit the one in flight, and starts a new budget.
    pub(super) fn take(&mut self) -> Commit {
        assert!(!self.is_in_flight, "one commit at a time");
        (self.is_in_flight, self.need, self.spent, self.reads) = (true, CommitNeed::None, [0; 4], [0; 4]);
        std::mem::take(&mut self.next)
    }

    pub(super) fn note_landed(&mut self) {
        assert!(self.is_in_flight, "a commit was taken");
        (self.landed, self.is_in_flight) = (self.landed + 1, false);
    }
}
