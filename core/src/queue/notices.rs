//! [`PendingNotices`]: what a queue has to tell its callers, held back until the commit that it depends on has landed.

use super::callers::CallerSession;
use super::records::Receipt;
use crate::model::command::{Delivery, Notice, QueueError, Reply};
use crate::model::entry::Content;
use crate::model::ids::ConsumerId;

#[derive(Debug)]
pub(crate) struct SessionNotices {
    pub session: CallerSession,
    pub notices: Vec<Notice>,
}

/// The reply to a request, with when it may be sent and what is kept to send it again.
pub(crate) struct Response {
    pub reply: Result<Reply, QueueError>,
    /// How many commits must land first.
    pub commits_ahead: usize,
    pub receipt: Option<Receipt>,
}

impl Response {
    pub(super) fn now(reply: Reply) -> Self {
        Self::after(0, reply)
    }

    pub(super) fn after(commits_ahead: usize, reply: Reply) -> Self {
        Self { reply: Ok(reply), commits_ahead, receipt: None }
    }

    pub(super) fn refused(error: QueueError) -> Self {
        Self { reply: Err(error), commits_ahead: 0, receipt: None }
    }
}

/// By how many more commits must land first: none, one or two.
#[derive(Default)]
pub(crate) struct PendingNotices([Vec<SessionNotices>; 3]);

impl PendingNotices {
    fn list(&mut self, session: CallerSession, commits_ahead: usize) -> &mut Vec<Notice> {
        let stage = &mut self.0[commits_ahead];
        let index = stage.iter().position(|pending| pending.session == session).unwrap_or_else(|| {
            stage.push(SessionNotices { session, notices: Vec::new() });
            stage.len() - 1
        });
        &mut stage[index].notices
    }

    pub(super) fn push(&mut self, session: CallerSession, commits_ahead: usize, notice: Notice) {
        self.list(session, commits_ahead).push(notice);
    }

    pub(super) fn deliver(
        &mut self,
        session: CallerSession,
        commits_ahead: usize,
        to: ConsumerId,
        delivery: Delivery<Content>,
    ) {
        let notices = self.list(session, commits_ahead);
        match notices.last_mut() {
            Some(Notice::Deliveries(consumer, deliveries)) if *consumer == to => deliveries.push(delivery),
            _ => notices.push(Notice::Deliveries(to, vec![delivery])),
        }
    }

    pub(super) fn commit_landed(&mut self) {
        let [free, next, later] = &mut self.0;
        for pending in next.drain(..) {
            match free.iter_mut().find(|earlier| earlier.session == pending.session) {
                Some(earlier) => earlier.notices.extend(pending.notices),
                None => free.push(pending),
            }
        }
        std::mem::swap(next, later);
    }

    /// Turns each reply that waits for a commit into an error, and drops the other notices that wait.
    pub(super) fn fail_uncommitted(&mut self) {
        let waiting = [1, 2].map(|stage| std::mem::take(&mut self.0[stage]));
        for SessionNotices { session, notices } in waiting.into_iter().flatten() {
            for notice in notices {
                if let Notice::Reply(request, _) = notice {
                    self.push(session, 0, Notice::Reply(request, Err(QueueError::Unavailable)));
                }
            }
        }
    }

    /// The notices that wait for no commit.
    pub(super) fn take_free(&mut self) -> Vec<SessionNotices> {
        std::mem::take(&mut self.0[0])
    }
}
