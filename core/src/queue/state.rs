//! [`QueueState`]: the parts of a queue that its rules and jobs work on. Each part keeps its own fields private.

use std::sync::Arc;

use super::backlog::Backlog;
use super::blocked::{Blocked, Step};
use super::callers::{CallerSession, Callers};
use super::commit::{Commits, Spender};
use super::consumers::Consumers;
use super::dedup::Dedup;
use super::inbox::InboxReader;
use super::notices::{PendingNotices, Response};
use super::records::Receipt;
use super::rules::lifetime::Lifetime;
use super::rules::stalls::StallDetector;
use super::rules::trigger::TriggerTimer;
use super::schedule::Schedule;
use super::source::StreamSource;
use crate::model::command::{Notice, Reply};
use crate::model::ids::MessageId;
use crate::model::options::ExtendedRules;
use crate::model::rules::Rules;
use crate::model::stats::{QueueStats, Tally};
use crate::model::stream::LogBounds;
use crate::model::time::Now;

pub(crate) struct QueueState {
    pub rules: Arc<Rules>,
    pub extended: Arc<ExtendedRules>,
    pub now: Now,
    pub backlog: Backlog,
    pub schedule: Schedule,
    pub dedup: Dedup,
    /// Only a group has one.
    pub source: Option<Box<StreamSource>>,
    /// Only a stream has this: what its readers may see.
    pub committed_log: Option<Box<LogBounds>>,
    pub commits: Commits,
    pub consumers: Consumers,
    pub callers: Callers,
    pub notices: PendingNotices,
    pub inbox: InboxReader,
    pub lifetime: Lifetime,
    pub stalls: StallDetector,
    pub trigger: TriggerTimer,
}

impl QueueState {
    /// Runs work that no command is waiting behind, on the budget of `spender`. Returns `false` if the work has to go
    /// on later, and commands can then have their turn.
    pub(super) fn as_upkeep(&mut self, spender: Spender, work: impl FnOnce(&mut Self) -> Step) -> Step<bool> {
        if self.commits.is_upkeep_suspended() {
            return Ok(false);
        }
        let before = self.commits.set_spender(spender);
        let result = work(self);
        self.commits.set_spender(before);
        match result {
            Ok(()) => return Ok(true),
            Err(Blocked::Read(read)) if self.commits.allows_read(spender) => return Err(Blocked::Read(read)),
            Err(Blocked::Read(_) | Blocked::CommitFull) => self.commits.hurry(),
            Err(Blocked::DeadLettersPending | Blocked::AwaitingStream) => {}
        }
        Ok(false)
    }

    pub(super) fn respond(&mut self, session: CallerSession, request: u64, response: Response) {
        if let Some(receipt) = response.receipt {
            self.callers.keep_receipt(session.node, request, receipt, &mut self.commits);
        }
        self.notices.push(session, response.commits_ahead, Notice::Reply(request, response.reply));
    }

    /// A reply that goes out once every change so far is stored.
    pub(super) fn once_committed(&mut self, reply: Reply) -> Response {
        Response::after(self.commits.awaited(self.commits.latest_number()), reply)
    }

    /// Whoever hears this removes the queue, so its last dead letters must be out by then.
    pub(super) fn retired(&mut self, waiting: u64) -> Response {
        self.once_committed(Reply::Retired(waiting))
    }

    /// The reply to a request that changed `count` messages. Unless it `is_awaited`, no commit is started for its sake.
    pub(super) fn counted(&mut self, count: u64, is_awaited: bool) -> Response {
        let number = self.commits.latest_number();
        let commits_ahead = if is_awaited { self.commits.awaited(number) } else { self.commits.ahead(number) };
        let receipt = (self.callers.keeps_receipts() && count > 0).then_some(Receipt::Count(count));
        Response { receipt, ..Response::after(commits_ahead, Reply::Count(count)) }
    }

    pub(super) fn ready_count(&self) -> u64 {
        self.backlog.counts().ready().count
    }

    /// What a group has yet to take in from its stream.
    pub(super) fn lag(&self) -> Tally {
        self.source.as_ref().map_or_else(Tally::default, |source| source.lag())
    }

    /// Whether the queue has no message in any state.
    pub(super) fn is_empty(&self) -> bool {
        self.backlog.counts().all().count + self.schedule.length().count + self.lag().count == 0
    }

    /// The highest id that the queue has given out, whether to a message that was due or not.
    pub(super) fn last_id(&self) -> MessageId {
        self.backlog.last_id().max(self.schedule.last_id())
    }

    pub(super) fn stats(&self) -> QueueStats {
        self.stats_at(self.now)
    }

    pub(super) fn stats_at(&self, now: Now) -> QueueStats {
        let (counts, lag) = (self.backlog.counts(), self.lag());
        let mut counters = counts.counters().clone();
        self.schedule.add_counters_to(&mut counters);
        self.source.iter().for_each(|source| source.add_counters_to(&mut counters));
        let standstill = self.stalls.standstill(counts, !self.consumers.is_empty(), now);
        QueueStats {
            ready: counts.ready().plus(lag),
            delayed: counts.delayed().plus(self.schedule.length()),
            unacked: counts.held(),
            consumers: self.consumers.attached(),
            oldest: self.backlog.oldest_ready().map(|id| now.on_wall_clock(id.time())),
            last_id: self.source.as_ref().map_or(self.backlog.last_id(), |source| source.bounds().last_id),
            counters,
            // Nothing is meant to consume a stream.
            standstill: standstill.filter(|_| !self.extended.is_stream),
        }
    }
}
