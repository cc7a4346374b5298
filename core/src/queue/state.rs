//! [`QueueState`]: the parts of a queue that its rules and jobs work on. Each part keeps its own fields private.

use std::sync::Arc;

use super::backlog::Backlog;
use super::blocked::{Blocked, Step};
use super::callers::{CallerSession, Callers};
use super::commit::{Commits, Spender};
use super::consumers::Consumers;
use super::inbox::InboxReader;
use super::notices::{PendingNotices, Response};
use super::records::Receipt;
use super::rules::lifetime::Lifetime;
use super::rules::stalls::StallDetector;
use super::rules::trigger::TriggerTimer;
use super::time::Now;
use crate::model::command::{Notice, Reply};
use crate::model::rules::Rules;
use crate::model::stats::QueueStats;

pub(crate) struct QueueState {
    pub rules: Arc<Rules>,
    pub now: Now,
    pub backlog: Backlog,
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
            Err(Blocked::DeadLettersPending) => {}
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

    pub(super) fn stats(&self) -> QueueStats {
        self.stats_at(self.now)
    }

    pub(super) fn stats_at(&self, now: Now) -> QueueStats {
        let counts = self.backlog.counts();
        QueueStats {
            ready: counts.ready(),
            delayed: counts.delayed(),
            unacked: counts.held(),
            consumers: self.consumers.attached(),
            oldest: self.backlog.oldest_ready().map(|id| now.on_wall_clock(id.time())),
            last_id: self.backlog.last_id(),
            counters: counts.counters().clone(),
            standstill: self.stalls.standstill(counts, !self.consumers.is_empty(), now),
        }
    }
}
