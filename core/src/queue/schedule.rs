//! [`Schedule`]: a queue's messages that are not due yet.
//!
//! They wait in a backlog of their own, so that no search of the queue's has to pass them. Each is moved to the tail of
//! the queue when it is due, and only then do its TTL and its place in any order begin.

use super::backlog::{Backlog, BacklogShape, LogCursor, MessageState, Position};
use super::blocked::{Blocked, Read, ReadResult, Step};
use super::commit::{Commit, Commits, Reserved};
use super::limits::QueueLimits;
use super::records::BacklogHead;
use crate::model::command::Delivery;
use crate::model::entry::{Content, Entry};
use crate::model::ids::MessageId;
use crate::model::stats::{Counters, Reason, Removal, Tally};
use crate::model::time::{Now, Timestamp};
use crate::store::layout::QueueKeys;

pub(crate) struct Schedule {
    keys: QueueKeys,
    run: (Now, QueueLimits),
    /// Made for the queue's first delayed message.
    backlog: Option<Box<Backlog>>,
}

/// Says that a read is for the schedule's backlog.
fn own<T>(step: Step<T>) -> Step<T> {
    step.map_err(|blocked| match blocked {
        Blocked::Read(read) => Blocked::Read(Read::Scheduled(Box::new(read))),
        other => other,
    })
}

impl Schedule {
    pub(super) fn open(keys: QueueKeys, head: Option<&BacklogHead>, limits: QueueLimits, now: Now) -> Self {
        let open = |head| Box::new(Backlog::open(keys.schedule(), BacklogShape::default(), head, limits, now));
        Self { keys, run: (now, limits), backlog: head.map(open) }
    }

    pub(super) fn begin_run(&mut self, now: Now, limits: QueueLimits) {
        self.run = (now, limits);
        self.backlog.iter_mut().for_each(|backlog| backlog.begin_run(now, limits));
    }

    pub(super) fn length(&self) -> Tally {
        self.backlog.as_ref().map_or_else(Tally::default, |backlog| backlog.counts().all())
    }

    pub(super) fn last_id(&self) -> MessageId {
        self.backlog.as_ref().map_or(MessageId::MIN, |backlog| backlog.last_id())
    }

    /// A message that has moved on counts here as acknowledged, and in the queue as arrived.
    pub(super) fn add_counters_to(&self, counters: &mut Counters) {
        if let Some(own) = self.backlog.as_ref().map(|backlog| backlog.counts().counters()) {
            counters.arrived += own.arrived - own.acknowledged;
            Removal::all().filter(|it| own.of(*it) > 0).for_each(|it| counters.count_removed(it, own.of(it)));
        }
    }

    pub(super) fn add(&mut self, entry: Reserved<&Entry>, id: MessageId, due: Timestamp, commits: &mut Commits) {
        let ((now, limits), keys) = (self.run, self.keys.schedule());
        let empty = || Box::new(Backlog::open(keys, BacklogShape::default(), &BacklogHead::default(), limits, now));
        self.backlog.get_or_insert_with(empty).append_delayed(entry.map(Entry::scheduled), id, due, commits);
    }

    /// A message that is due. It is given again until [`Self::finish`].
    pub(super) fn next_due(&mut self, commits: &mut Commits) -> Step<Option<Position>> {
        self.backlog.as_mut().map_or(Ok(None), |backlog| own(backlog.next_due(commits)))
    }

    pub(super) fn find(&mut self, id: MessageId) -> Step<Option<Position>> {
        self.backlog.as_mut().map_or(Ok(None), |backlog| own(backlog.find(id)))
    }

    /// The message as the queue is to get it.
    pub(super) fn entry(&mut self, at: Position) -> Step<Entry> {
        let backlog = self.backlog.as_mut().expect("a position was found in it");
        own(backlog.load(at)).map(|loaded| backlog.entry(loaded).due())
    }

    /// For a message that the queue has been given.
    pub(super) fn finish(&mut self, at: Reserved<Position>, commits: &mut Commits) {
        self.backlog.iter_mut().for_each(|backlog| backlog.acknowledge(at, commits));
    }

    /// `false` if there is no such message.
    pub(super) fn cancel(&mut self, id: MessageId, commits: &mut Commits) -> Step<bool> {
        let (Some(at), Some(backlog)) = (self.find(id)?, &mut self.backlog) else { return Ok(false) };
        backlog.remove(commits.reserve(at)?, Reason::Deleted, commits);
        Ok(true)
    }

    /// The message with the lowest id at or after `from`, with when it is due and the memory that it takes when fetched.
    pub(super) fn first_from(&mut self, from: MessageId) -> Step<Option<(Delivery<Content>, Timestamp, u64)>> {
        let Some(backlog) = &mut self.backlog else { return Ok(None) };
        let Some(at) = own(backlog.first_from(from))? else { return Ok(None) };
        let (loaded, now) = (own(backlog.load(at))?, self.run.0);
        let due = if let MessageState::Delayed(due) = backlog.message(at).state() { *due } else { now.time };
        Ok(Some((backlog.delivery(loaded), now.on_wall_clock(due), backlog.entry(loaded).fetched_bytes())))
    }

    pub(super) fn can_purge_unread(&self) -> bool {
        self.backlog.as_ref().is_none_or(|backlog| backlog.can_purge_unread())
    }

    /// Removes all, and adds their number to `purged`.
    pub(super) fn purge_unread(&mut self, purged: &mut u64, commits: &mut Commits) -> Step {
        let Some(backlog) = &mut self.backlog else { return Ok(()) };
        let mut cursor = LogCursor::default();
        while let Some(at) = backlog.next_waiting_in_memory(&mut cursor) {
            backlog.remove(commits.reserve(at)?, Reason::Purged, commits);
            *purged += 1;
        }
        *purged += backlog.purge_unread(commits.reserve(())?, commits);
        Ok(())
    }

    /// Removes the next message, if its id is at most `through`.
    pub(super) fn purge_next(
        &mut self,
        cursor: &mut LogCursor,
        through: MessageId,
        commits: &mut Commits,
    ) -> Step<bool> {
        let Some(backlog) = &mut self.backlog else { return Ok(false) };
        let Some(at) = own(backlog.next_waiting(cursor, through))? else { return Ok(false) };
        backlog.remove(commits.reserve(at)?, Reason::Purged, commits);
        Ok(true)
    }

    pub(super) fn fill(&mut self, result: ReadResult) {
        match (&mut self.backlog, result) {
            (Some(backlog), ReadResult::Packs(pages)) => pages.into_iter().for_each(|page| backlog.fill_packs(page)),
            (Some(backlog), ReadResult::Wakes(page)) => backlog.fill_wakes(page),
            _ => {}
        }
    }

    pub(super) fn evict(&mut self, ends_in_read: bool, commits: &mut Commits) {
        self.backlog.iter_mut().for_each(|backlog| backlog.evict(ends_in_read, commits));
    }

    pub(super) fn cached_bytes(&self) -> usize {
        self.backlog.as_ref().map_or(0, |backlog| backlog.cached_bytes())
    }

    pub(super) fn deadlines(&self) -> [Option<Timestamp>; 4] {
        self.backlog.as_ref().map_or([None; 4], |backlog| backlog.deadlines())
    }

    pub(super) fn timers(&self) -> [Option<Timestamp>; 2] {
        self.backlog.as_ref().map_or([None; 2], |backlog| backlog.timers())
    }

    pub(super) fn is_idle(&self) -> bool {
        self.backlog.as_ref().is_none_or(|backlog| backlog.is_idle())
    }

    pub(super) fn write_changes(&mut self, commit: &mut Commit) -> Option<BacklogHead> {
        Some(self.backlog.as_mut()?.write_changes(commit))
    }

    pub(super) fn commit_landed(&mut self, commits: &Commits) {
        self.backlog.iter_mut().for_each(|backlog| backlog.commit_landed(commits));
    }

    #[cfg(feature = "testing")]
    pub(super) fn check(&self) {
        self.backlog.iter().for_each(|backlog| backlog.check());
    }
}
