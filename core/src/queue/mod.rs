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
//! | [`state`] | The parts that rules and jobs work on: the backlog, the next commit, consumers, callers and notices |
//! | [`summary`] | What stays of a queue while it is unloaded |

mod backlog;
mod blocked;
mod callers;
mod commit;
mod consumers;
mod inbox;
mod jobs;
mod limits;
mod notices;
mod records;
mod rules;
mod sharing;
mod state;
mod summary;
mod time;
mod watchers;

use std::sync::Arc;

pub(crate) use backlog::LoadedPack;
pub(crate) use blocked::{Extent, PackPage, PackRead, Read, ReadResult};
pub(crate) use commit::{Commit, CommitNeed, DeadLetter};
pub(crate) use limits::QueueLimits;
pub(crate) use records::{Admission, InboxRecord, QueueHead, ReceiptRecord, Wake};
pub(crate) use rules::lifetime::Retirement;
pub(crate) use sharing::{GroupDispatch, GroupMembers};
pub(crate) use summary::QueueSummary;
pub(crate) use time::ClockReading;

use self::backlog::Backlog;
use self::blocked::{Blocked, Step};
use self::callers::{CallerSession, Callers};
use self::commit::{Commits, Spender};
use self::consumers::Consumers;
use self::inbox::InboxReader;
use self::jobs::JobQueue;
use self::notices::{PendingNotices, Response, SessionNotices};
use self::rules::lifetime::{self, Lifetime};
use self::rules::stalls::StallDetector;
use self::rules::trigger::TriggerTimer;
use self::rules::trimming::Trimmer;
use self::rules::{dispatch, expiry};
use self::state::QueueState;
use self::time::QueueTime;
use crate::model::command::{Commands, Notice, Reply};
use crate::model::ids::{NodeId, QueueId};
use crate::model::rules::Rules;
use crate::model::spec::QueueSpec;
use crate::model::stats::QueueStats;
use crate::store::layout::{self, QueueKeys};

pub(crate) struct Queue {
    keys: QueueKeys,
    time: QueueTime,
    state: QueueState,
    jobs: JobQueue,
    trimmer: Trimmer,
}

impl Queue {
    /// Picks up from a stored head and, in a cluster, its receipts. `seed` decides the choices of random dispatch.
    pub(crate) fn open(
        (id, spec): (QueueId, &QueueSpec),
        rules: Arc<Rules>,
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
        let state = QueueState {
            now,
            backlog: Backlog::open(keys, spec, &rules, &head, limits, now),
            commits: Commits::new(limits),
            consumers: Consumers::new(seed, spec.is_quorum()),
            callers: Callers::open(keys, &head, receipts),
            notices: PendingNotices::default(),
            inbox: InboxReader::new(keys),
            lifetime: Lifetime::new(now.time, head.had_consumer),
            stalls: StallDetector::default(),
            trigger: TriggerTimer::new(head.trigger_at),
            rules,
        };
        let mut queue = Self { keys, time, state, jobs: JobQueue::default(), trimmer };
        queue.scan_inbox();
        queue
    }

    pub(crate) fn set_rules(&mut self, rules: Arc<Rules>) {
        let state = &mut self.state;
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
        self.state.commits.begin_run(self.state.now.time, limits);
        self.state.lifetime.begin_run(self.state.now.time);
        let result = self.work();
        let state = &mut self.state;
        let read = match result {
            Ok(()) | Err(Blocked::DeadLettersPending) => None,
            Err(Blocked::CommitFull) => {
                state.commits.hurry();
                None
            }
            Err(Blocked::Read(read)) => Some(read),
        };
        state.backlog.evict(read.is_some(), &mut state.commits);
        state.stalls.observe(state.backlog.counts(), state.now.time);
        read
    }

    fn work(&mut self) -> Step {
        let state = &mut self.state;
        state.backlog.recover()?;
        state.trigger.fire_if_due(&state.rules, state.now.time, &mut state.commits);
        while state.lifetime.retirement().is_none() {
            state.as_upkeep(Spender::Upkeep, expiry::expire)?;
            dispatch::dispatch(state)?;
            state.as_upkeep(Spender::Upkeep, |state| self.trimmer.trim(state))?;
            if !self.jobs.run_next(state)? {
                lifetime::retire_if_due(state);
                break;
            }
        }
        for (session, request) in state.consumers.watchers.take_woken(state.backlog.last_id()) {
            state.respond(session, request, Response::now(Reply::Done));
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
        }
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
        ];
        let deadlines = deadlines.into_iter().chain(state.backlog.deadlines()).flatten();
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
            ..state.backlog.write_changes(&mut commit)
        };
        state.callers.write_changes(&mut commit.own, &mut head);
        commit.own.put(self.keys.head(), layout::encode(&head));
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

    /// The memory that counts against [`QueueLimits::cache_bytes`].
    pub(crate) fn cached_bytes(&self) -> usize {
        self.state.backlog.cached_bytes()
    }

    /// Panics if the queue's parts disagree. It looks at every message in memory.
    #[cfg(feature = "testing")]
    pub(crate) fn check_invariants(&self) {
        self.state.backlog.check();
        self.state.consumers.check(self.state.backlog.resident_messages().filter_map(|slot| match slot.state() {
            backlog::MessageState::Held(node, Some(consumer)) => Some((*node, *consumer)),
            _ => None,
        }));
    }
}
