//! [`Queue`]: every queue rule, as a state machine with no I/O and no clock.
//!
//! Its driver loops over four steps: [`Queue::submit`] commands; [`Queue::run`] them; start the commit that
//! [`Queue::take_commit`] gives, if none is in flight; and send the notices that [`Queue::take_notices`] releases.
//!
//! Only some messages are in memory. Work that needs another blocks, as on a page fault: `run` returns a [`Read`], the
//! driver hands its result to [`Queue::fill`], and the work resumes. The driver must not take or report a commit
//! between those two calls. Work also blocks when the next commit is full, which spreads a large job over many commits.
//!
//! | Where | What |
//! |---|---|
//! | [`rules`] | What happens to a message at each stage of its life. A new queue rule goes here. |
//! | [`jobs`] | One job for each command, which applies the rules to the messages that the command names |
//! | [`backlog`] | The messages, and all knowledge of how they are stored and paged |
//! | [`schedule`] | The messages that are not due yet, in a backlog of their own |
//! | [`dedup`] | The ids that the queue has seen within its window |
//! | [`source`] | How far a group has got in its stream, and what it asks the stream next |
//! | [`state`] | The parts that rules and jobs work on: the backlog, the next commit, consumers, callers and notices |
//! | [`summary`] | What stays of a queue while it is unloaded |

mod backlog;
mod blocked;
mod callers;
mod commit;
mod consumers;
mod dedup;
mod drops;
mod inbox;
mod jobs;
mod limits;
mod notices;
mod records;
mod rules;
mod schedule;
mod sharing;
mod source;
mod state;
mod summary;
mod time;
mod watchers;

use std::sync::Arc;

pub(crate) use backlog::{LOG_PAGE_BYTES, LoadedPack};
pub(crate) use blocked::{Extent, PackPage, PackRead, Read, ReadResult};
pub(crate) use commit::{Commit, CommitNeed, DeadLetter, LostLetters};
#[cfg(feature = "testing")]
pub(crate) use dedup::DedupRecord;
pub(crate) use drops::DroppedMessage;
pub(crate) use limits::QueueLimits;
#[cfg(feature = "testing")]
pub(crate) use records::Format1Head;
pub(crate) use records::{Admission, InboxRecord, QueueHead, ReceiptRecord, Wake};
pub(crate) use rules::lifetime::Retirement;
pub(crate) use sharing::{GroupDispatch, GroupMembers};
pub(crate) use source::StreamRequest;
pub(crate) use summary::QueueSummary;
pub(crate) use time::ClockReading;

use self::backlog::{Backlog, BacklogShape};
use self::blocked::{Blocked, Step};
use self::callers::{CallerSession, Callers};
use self::commit::{Commits, Spender};
use self::consumers::Consumers;
use self::dedup::Dedup;
use self::inbox::InboxReader;
use self::jobs::JobQueue;
use self::notices::{PendingNotices, SessionNotices};
use self::rules::lifetime::{self, Lifetime};
use self::rules::stalls::{self, StallDetector};
use self::rules::trigger::TriggerTimer;
use self::rules::trimming::Trimmer;
use self::rules::{dispatch, expiry, groups, scheduling, streams};
use self::schedule::Schedule;
use self::source::StreamSource;
use self::state::QueueState;
use self::time::QueueTime;
use crate::model::command::{Commands, Notice};
use crate::model::ids::{NodeId, QueueId};
use crate::model::options::ExtendedRules;
use crate::model::rules::Rules;
use crate::model::spec::QueueSpec;
use crate::model::stats::QueueStats;
use crate::model::stream::{LogBounds, LogPage};
use crate::store::layout::QueueKeys;

pub(crate) struct Queue {
    keys: QueueKeys,
    time: QueueTime,
    state: QueueState,
    jobs: JobQueue,
    trimmer: Trimmer,
    /// A stream's bounds as the commit in flight stores them.
    bounds_in_flight: Option<Box<LogBounds>>,
}

impl Queue {
    /// Picks up from a stored head and, in a cluster, its receipts. `seed` decides the choices of random dispatch.
    pub(crate) fn open(
        (id, spec): (QueueId, &QueueSpec),
        (rules, extended): (Arc<Rules>, Arc<ExtendedRules>),
        head: QueueHead,
        receipts: Option<Vec<ReceiptRecord>>,
        clock: ClockReading,
        limits: QueueLimits,
        seed: u64,
    ) -> Self {
        let keys = QueueKeys(id);
        let mut time = QueueTime::resume(head.time, clock);
        let now = time.advance(clock);
        let trimmer = Trimmer::new(&rules, now.time);
        let source = extended.is_group.then(|| Box::new(StreamSource::open(spec, head.group)));
        let shape = BacklogShape::of(spec, &rules, &extended);
        let state = QueueState {
            now,
            backlog: Backlog::open(keys.backlog(), shape, &head.backlog, limits, now),
            schedule: Schedule::open(keys, head.schedule.as_ref(), limits, now),
            dedup: Dedup::open(keys, head.dedup.clone()),
            source,
            committed_log: None,
            commits: Commits::new(limits),
            consumers: Consumers::new(seed, spec.is_quorum()),
            callers: Callers::open(keys, &head, receipts),
            notices: PendingNotices::default(),
            inbox: InboxReader::new(keys),
            lifetime: Lifetime::new(now.time, head.had_consumer),
            stalls: StallDetector::default(),
            trigger: TriggerTimer::new(head.trigger_at),
            rules,
            extended,
        };
        let mut queue = Self { keys, time, state, jobs: JobQueue::default(), trimmer, bounds_in_flight: None };
        if queue.state.extended.is_stream {
            streams::become_stream(&mut queue.state);
            queue.state.committed_log = Some(Box::new(queue.state.backlog.log_bounds()));
        }
        queue.scan_inbox();
        queue
    }

    pub(crate) fn set_rules(&mut self, rules: Arc<Rules>, extended: Arc<ExtendedRules>) {
        let state = &mut self.state;
        let was_stream = std::mem::replace(&mut state.extended, extended).is_stream;
        if state.extended.is_stream && !was_stream {
            streams::become_stream(state);
            // Its readers wait for a commit, which says how far the log is stored.
            state.commits.hurry();
        }
        let old = std::mem::replace(&mut state.rules, rules);
        state.backlog.set_ttl(state.rules.ttl_ms);
        state.lifetime.follow_rules(&old, &state.rules);
        state.trigger.follow_rules(&old, &state.rules, &mut state.commits);
        self.trimmer.follow_rules(&old, &state.rules, state.now.time);
    }

    pub(crate) fn submit(&mut self, node: NodeId, batch: Commands) {
        let session = CallerSession { node, number: batch.session };
        if self.state.callers.accept(node, &batch) {
            self.jobs.add_commands(session, batch.commands);
        } else {
            self.state.notices.push(session, 0, Notice::Lost);
        }
    }

    /// Takes back the messages that consumers held on nodes that are no longer members.
    pub(crate) fn set_members(&mut self, is_member: impl Fn(NodeId) -> bool) {
        self.state.callers.nodes().filter(|node| !is_member(*node)).for_each(|node| self.jobs.add_node_left(node));
    }

    /// Looks for inbox records that nobody has announced, as when their sender died just after it committed them.
    pub(crate) fn scan_inbox(&mut self) {
        self.jobs.add_inbox_scan();
    }

    /// Does all the work that is possible now. If it returns a read, [`Self::fill`] it and run again.
    pub(crate) fn run(&mut self, clock: ClockReading, limits: QueueLimits) -> Option<Read> {
        self.state.now = self.time.advance(clock);
        self.state.backlog.begin_run(self.state.now, limits);
        self.state.schedule.begin_run(self.state.now, limits);
        self.state.commits.begin_run(self.state.now.time, limits);
        self.state.lifetime.begin_run(self.state.now.time);
        let result = self.work();
        let state = &mut self.state;
        let read = match result {
            Ok(()) | Err(Blocked::DeadLettersPending | Blocked::AwaitingStream) => None,
            Err(Blocked::CommitFull) => {
                state.commits.hurry();
                None
            }
            Err(Blocked::Read(read)) => Some(read),
        };
        state.backlog.evict(read.is_some(), &mut state.commits);
        state.schedule.evict(read.is_some(), &mut state.commits);
        stalls::observe(state);
        if let Some(last_id) = state.committed_log.as_ref().map(|committed| committed.last_id) {
            streams::wake_readers(state, last_id);
        }
        read
    }

    fn work(&mut self) -> Step {
        let state = &mut self.state;
        state.backlog.recover()?;
        state.dedup.recover(&state.extended, state.now.time, &mut state.commits)?;
        state.trigger.fire_if_due(&state.rules, state.now.time, &mut state.commits);
        streams::release_if_heirless(state)?;
        while state.lifetime.retirement().is_none() {
            groups::follow_stream(state)?;
            state.as_upkeep(Spender::Upkeep, expiry::expire)?;
            state.as_upkeep(Spender::Upkeep, scheduling::admit_due)?;
            loop {
                let search = |state: &mut QueueState| state.backlog.search_keys(&mut state.commits);
                let knows_keys = !state.backlog.is_searching_keys() || state.as_upkeep(Spender::KeySearch, search)?;
                dispatch::dispatch(state)?;
                state.as_upkeep(Spender::Upkeep, |state| self.trimmer.trim(state))?;
                // Either may have used up the ids that were known of a key.
                if !(knows_keys && state.backlog.is_searching_keys()) {
                    break;
                }
            }
            if !self.jobs.run_next(state)? {
                lifetime::retire_if_due(state);
                break;
            }
        }
        if !state.extended.is_stream {
            streams::wake_readers(state, state.backlog.last_id());
        }
        // An arrival may have armed a trigger that has no delay.
        state.trigger.fire_if_due(&state.rules, state.now.time, &mut state.commits);
        Ok(())
    }

    pub(crate) fn fill(&mut self, result: ReadResult) {
        match result {
            ReadResult::Packs(pages) => pages.into_iter().for_each(|page| self.state.backlog.fill_packs(page)),
            ReadResult::Wakes(page) => self.state.backlog.fill_wakes(page),
            ReadResult::InboxPage(records) => self.state.inbox.fill(records),
            ReadResult::Scheduled(result) => self.state.schedule.fill(*result),
            ReadResult::DedupIds(records, next) => self.state.dedup.fill(records, next, &self.state.extended),
            ReadResult::StreamBodies(last, found) => {
                let lost = self.state.backlog.fill_stream_bodies(last, found);
                self.state.source.iter_mut().for_each(|source| source.note_lost(&lost));
            }
        }
    }

    /// What a group has to ask its stream now. It asks nothing more until it has had [`Self::answer_stream_request`].
    pub(crate) fn take_stream_request(&mut self) -> Option<StreamRequest> {
        groups::next_request(&mut self.state, self.jobs.submitted())
    }

    /// `None` if the stream could not be reached.
    pub(crate) fn answer_stream_request(&mut self, page: Option<LogPage>) {
        if let Some(source) = &mut self.state.source {
            source.take_answer(page);
        }
    }

    /// Tells a group of a commit of its stream.
    pub(crate) fn note_stream_bounds(&mut self, bounds: LogBounds) {
        self.state.source.iter_mut().for_each(|source| source.note_bounds(bounds));
    }

    /// A stream's log, as far as it is committed.
    pub(crate) fn committed_log(&self) -> Option<LogBounds> {
        self.state.committed_log.as_deref().copied()
    }

    /// How long after the last run the queue has work even if nothing is submitted. Work that waits for a commit, or
    /// for a change of limits, does not count.
    pub(crate) fn next_work_in_ms(&self) -> Option<u64> {
        let (state, now) = (&self.state, self.state.now.time);
        let deadlines = [
            expiry::head_deadline(state),
            state.trigger.deadline(),
            self.trimmer.deadline(state),
            lifetime::retirement_deadline(state).map(|(at, _)| at),
            state.consumers.deadline(now),
            state.dedup.deadline(&state.extended),
        ];
        let deadlines =
            deadlines.into_iter().chain(state.backlog.deadlines()).chain(state.schedule.deadlines()).flatten();
        deadlines.filter(|at| *at > now).min().map(|at| at.ms_since(now))
    }

    pub(crate) fn commit_need(&self) -> CommitNeed {
        self.state.commits.need()
    }

    /// Whether someone waits for the next commit, and it has no more in it than a message or two.
    pub(crate) fn has_small_urgent_commit(&self) -> bool {
        self.state.commits.is_small_and_urgent()
    }

    /// The commit before must have landed.
    pub(crate) fn take_commit(&mut self) -> Commit {
        let state = &mut self.state;
        let mut commit = state.commits.take();
        let mut head = QueueHead {
            time: state.now.time,
            trigger_at: state.trigger.deadline(),
            had_consumer: state.lifetime.had_consumer(),
            backlog: state.backlog.write_changes(&mut commit),
            schedule: state.schedule.write_changes(&mut commit),
            dedup: state.dedup.write_changes(&mut commit.own),
            group: state.source.as_ref().map(|source| source.position()),
            ..QueueHead::default()
        };
        self.bounds_in_flight = state.extended.is_stream.then(|| Box::new(state.backlog.log_bounds()));
        state.callers.write_changes(&mut commit.own, &mut head);
        commit.own.put(self.keys.head(), head.encode());
        state.inbox.commit_taken();
        commit
    }

    /// `fan_out` is the most queues that one of the commit's dead letters went to, or 0.
    pub(crate) fn commit_landed(&mut self, fan_out: usize) {
        let state = &mut self.state;
        state.commits.note_landed();
        if fan_out > 0 {
            state.commits.set_fan_out(fan_out);
        }
        state.backlog.commit_landed(&state.commits);
        state.schedule.commit_landed(&state.commits);
        state.committed_log = self.bounds_in_flight.take();
        state.inbox.commit_landed();
        state.notices.commit_landed();
    }

    /// Fails every request that has a part in the commit in flight or in the next, so that no caller sends it again.
    /// Afterwards only the notices and the sessions may be taken: the queue has to be opened afresh.
    pub(crate) fn commit_refused(&mut self) {
        self.state.notices.fail_uncommitted();
        self.jobs.fail_started(&mut self.state);
    }

    pub(crate) fn take_notices(&mut self) -> Vec<SessionNotices> {
        self.state.notices.take_free()
    }

    /// The sessions that must be told when this owner stops.
    pub(crate) fn sessions(&self) -> impl Iterator<Item = CallerSession> {
        self.state.callers.sessions()
    }

    /// Once this is set, the queue does nothing more.
    pub(crate) fn retirement(&self) -> Option<Retirement> {
        self.state.lifetime.retirement()
    }

    pub(crate) fn stats(&self) -> QueueStats {
        self.state.stats()
    }

    /// Whether what expires here is only passed on, and so is no sign of trouble.
    pub(crate) fn is_delay_queue(&self) -> bool {
        stalls::is_delay_queue(&self.state)
    }

    /// The memory that counts against [`QueueLimits::cache_bytes`].
    pub(crate) fn cached_bytes(&self) -> usize {
        self.state.backlog.cached_bytes() + self.state.schedule.cached_bytes()
    }

    /// Panics if the queue's parts disagree. It looks at every message in memory.
    #[cfg(feature = "testing")]
    pub(crate) fn check_invariants(&self) {
        self.state.backlog.check();
        self.state.schedule.check();
        self.state.consumers.check(self.state.backlog.resident_messages().filter_map(|slot| match slot.state() {
            backlog::MessageState::Held(node, Some(consumer)) => Some((*node, *consumer)),
            _ => None,
        }));
    }
}
