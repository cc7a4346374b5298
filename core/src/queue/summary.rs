//! [`QueueSummary`]: the few words that stay in memory of a queue that is unloaded.
//!
//! Loading a queue again is like starting after a crash, except that the summary brings back what is never stored: the
//! queue's time, its countdowns and its callers' sessions.

use std::sync::Arc;

use super::callers::CallerSession;
use super::records::QueueHead;
use super::rules::lifetime::{self, Lifetime, Retirement};
use super::rules::stalls::{self, StallDetector};
use super::rules::{expiry, trimming::Trimmer};
use super::time::{ClockReading, QueueTime};
use super::{CommitNeed, Queue, QueueLimits};
use crate::model::command::{Command, Commands, Notice, Op, Reply};
use crate::model::ids::{NodeId, QueueId};
use crate::model::options::ExtendedRules;
use crate::model::rules::Rules;
use crate::model::spec::QueueSpec;
use crate::model::stats::{QueueStats, Reason};
use crate::model::time::{Timestamp, lowest};

/// Loading a queue reads all its last-value keys, order keys and ids for de-duplication, so one with more stays loaded.
const KEYS_MAX: u64 = 10_000;

pub(crate) struct QueueSummary {
    rules: Arc<Rules>,
    extended: Arc<ExtendedRules>,
    time: QueueTime,
    /// Its times are the queue's own.
    stats: QueueStats,
    /// When the queue next has work.
    deadline: Option<Timestamp>,
    lifetime: Lifetime,
    stalls: StallDetector,
    emptied_at: Timestamp,
    collect_at: Timestamp,
    sessions: Vec<CallerSession>,
}

impl Commands {
    /// Whether a [`QueueSummary`] can answer them all.
    pub(crate) fn need_no_backlog(&self) -> bool {
        self.commands.iter().all(|command| match command {
            Command::Suspend => true,
            Command::Resume(consumers) => consumers.iter().all(|it| it.rules.is_none() && it.held.is_empty()),
            Command::Request(_, op) => {
                matches!(**op, Op::Inspect { .. } | Op::Retire { if_unused: false, if_empty: false })
            }
            Command::Credit(..) => false,
        })
    }
}

impl Queue {
    /// Those that only wait count too.
    pub(crate) fn has_consumers(&self) -> bool {
        !self.state.consumers.is_empty()
    }

    /// Whether nobody is attached or holds a message, and all work is done and stored.
    pub(crate) fn can_unload(&self) -> bool {
        let state = &self.state;
        let counts = state.backlog.counts();
        !self.has_consumers()
            && counts.held().count == 0
            && state.commits.need() == CommitNeed::None
            && !state.commits.is_in_flight()
            && !state.callers.expects_consumers(None)
            && state.lifetime.retirement().is_none()
            && (state.rules.last_value.is_none() && !state.backlog.is_ordered() || counts.all().count <= KEYS_MAX)
            && state.dedup.len() <= KEYS_MAX
            && state.schedule.is_idle()
            && state.source.as_ref().is_none_or(|source| source.is_idle())
            && self.jobs.is_empty()
            && self.trimmer.is_idle()
            && state.backlog.is_idle()
    }

    /// Only if [`Self::can_unload`], and just after a run.
    pub(crate) fn summary(&self) -> QueueSummary {
        // The run has done all that is due, even if a deadline that is only a bound still says otherwise.
        self.summarize(|deadline| *deadline > self.state.now.time)
    }

    fn summarize(&self, counts: impl Fn(&Timestamp) -> bool) -> QueueSummary {
        let state = &self.state;
        let deadlines = [
            expiry::head_deadline(state),
            state.trigger.deadline(),
            self.trimmer.deadline_if_needed(state),
            lifetime::retirement_deadline(state).map(|(at, _)| at),
            state.dedup.deadline(&state.extended),
        ];
        let timers = state.backlog.timers().into_iter().chain(state.schedule.timers());
        QueueSummary {
            rules: state.rules.clone(),
            extended: state.extended.clone(),
            time: self.time,
            stats: state.stats_at(state.now.without_lead()),
            deadline: deadlines.into_iter().chain(timers).flatten().filter(counts).min(),
            lifetime: state.lifetime.clone(),
            stalls: state.stalls.clone(),
            emptied_at: state.backlog.emptied_at(),
            collect_at: self.trimmer.collect_at(),
            sessions: state.callers.sessions().collect(),
        }
    }

    /// For a queue that has just been opened, and that no other owner has had since the summary was made.
    pub(crate) fn resume(&mut self, summary: QueueSummary, clock: ClockReading) {
        let (state, rules) = (&mut self.state, summary.rules);
        self.time = summary.time;
        state.now = self.time.advance(clock);
        (state.lifetime, state.stalls) = (summary.lifetime, summary.stalls);
        state.backlog.set_emptied_at(summary.emptied_at);
        state.backlog.set_ttl(rules.ttl_ms);
        state.rules = rules;
        self.trimmer = Trimmer::collecting_at(summary.collect_at);
        summary.sessions.into_iter().for_each(|session| state.callers.restore(session));
    }
}

impl QueueSummary {
    /// `None` if messages were held or consumers attached, which only the loaded queue can sort out. A group has to be
    /// loaded too, to ask its stream how far behind it is.
    pub(crate) fn of_stored(
        queue: (QueueId, &QueueSpec),
        rules: (Arc<Rules>, Arc<ExtendedRules>),
        head: QueueHead,
        clock: ClockReading,
    ) -> Option<Self> {
        let has_held = head.backlog.logs.iter().any(|log| log.held.is_some());
        if has_held || head.callers.iter().any(|caller| caller.has_consumers) || rules.1.is_group {
            return None;
        }
        // It is never run, so its limits and its seed do not matter.
        let mut queue = Queue::open(queue, rules, head, None, clock, QueueLimits::for_store(usize::MAX), 0);
        let state = &mut queue.state;
        state.backlog.skip_recovery();
        stalls::observe(state);
        // Only the loaded queue can tell how much space the values that were replaced still take.
        let counts = state.backlog.counts();
        let may_have_garbage = counts.all().count > 0 && counts.counters().removed(Reason::Superseded) > 0;
        let summary = queue.summarize(|_| true);
        Some(Self { deadline: lowest(summary.deadline, may_have_garbage.then_some(summary.collect_at)), ..summary })
    }

    pub(crate) fn stats(&self, clock: ClockReading) -> QueueStats {
        let (now, mut stats) = ({ self.time }.advance(clock), self.stats.clone());
        let times = stats.oldest.iter_mut().chain(stats.standstill.iter_mut().map(|standstill| &mut standstill.since));
        times.for_each(|time| *time = now.on_wall_clock(*time));
        stats
    }

    /// In how long the queue has to be loaded even if nobody uses it.
    pub(crate) fn next_work_in_ms(&mut self, clock: ClockReading) -> Option<u64> {
        let now = self.time.advance(clock).time;
        self.deadline.map(|deadline| deadline.ms_since(now))
    }

    /// `false` if the queue has to be loaded to follow the new rules. An empty queue is only concerned by those on its
    /// own lifetime and its trigger.
    pub(crate) fn follow_rules(&mut self, rules: &Arc<Rules>, extended: &Arc<ExtendedRules>) -> bool {
        if !Arc::ptr_eq(extended, &self.extended) && *extended != self.extended {
            return false;
        }
        let lifetime = |rules: &Rules| (rules.auto_delete, rules.expires_ms, rules.queue_expiry);
        let is_unconcerned = self.stats.total().count == 0
            && self.deadline.is_none()
            && (lifetime(rules) == lifetime(&self.rules) || !rules.auto_delete && rules.expires_ms.is_none());
        let follows = Arc::ptr_eq(rules, &self.rules) || is_unconcerned || **rules == *self.rules;
        if follows {
            self.rules = rules.clone();
        }
        follows
    }

    pub(crate) fn set_members(&mut self, is_member: impl Fn(NodeId) -> bool) {
        self.sessions.retain(|session| is_member(session.node));
    }

    /// Does what the queue would with commands that [`Commands::need_no_backlog`].
    pub(crate) fn answer(&mut self, node: NodeId, batch: &Commands, clock: ClockReading) -> Vec<Notice> {
        let session = CallerSession { node, number: batch.session };
        let is_later = |known: &CallerSession| known.node == node && known.number > session.number;
        if matches!(batch.commands.first(), Some(Command::Suspend)) && !self.sessions.iter().any(is_later) {
            self.sessions.retain(|known| known.node != node);
            self.sessions.reserve_exact(1);
            self.sessions.push(session);
        }
        if !self.sessions.contains(&session) {
            return vec![Notice::Lost];
        }
        let mut notices = Vec::new();
        for command in &batch.commands {
            let Command::Request(request, op) = command else { continue };
            let reply = match **op {
                _ if self.retirement().is_some() => break,
                Op::Inspect { as_use } => {
                    if as_use {
                        // The deadline stays. Loading the queue early only moves it.
                        self.lifetime.note_use(self.time.advance(clock).time);
                    }
                    Reply::Stats(Box::new(self.stats(clock)))
                }
                _ => {
                    self.lifetime.retire_on_request();
                    Reply::Retired(self.stats.total().count)
                }
            };
            notices.push(Notice::Reply(*request, Ok(reply)));
        }
        notices
    }

    pub(crate) fn retirement(&self) -> Option<Retirement> {
        self.lifetime.retirement()
    }

    pub(crate) fn messages(&self) -> u64 {
        self.stats.total().count
    }
}
