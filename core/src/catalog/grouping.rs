//! Changes of queues and their bindings that wait together are committed together, as one version.
//!
//! A plan sees only committed definitions, and not the drafts before it in its group. So a draft joins a group only if
//! no other there touches the same queue, and any draft that touches more than queues and their bindings goes alone.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::definitions::{DefineError, Draft, Footprint};
use super::{Catalog, Proposal};
use crate::system::local::REQUEST_TIMEOUT;

/// How many plans are run for one group. Every publisher that looks up a route waits while the group is applied.
const PLANS_MAX: usize = 256;
/// A larger draft goes alone, so that none makes the store refuse the others for its size.
const DRAFT_BYTES_MAX: usize = 16 << 10;

type Plan = dyn Fn(&mut Draft<'_>) -> Result<(), DefineError> + Send + Sync;

enum Verdict {
    Done,
    GoesAlone,
}

struct Waiting {
    plan: Arc<Plan>,
    since: Instant,
    verdict: oneshot::Sender<Result<Verdict, DefineError>>,
}

#[derive(Default)]
pub(super) struct WaitingChanges {
    line: VecDeque<Waiting>,
    has_committer: bool,
}

impl Catalog {
    /// As [`Self::change`], and shares a commit with others of its kind. Whether `plan` may change a queue or its
    /// bindings must not depend on any other queue.
    pub(crate) async fn change_queues<T, F>(self: &Arc<Self>, plan: F) -> Result<T, DefineError>
    where
        T: Send + 'static,
        F: Fn(&mut Draft<'_>) -> Result<T, DefineError> + Send + Sync + 'static,
    {
        let latest = Arc::new(Mutex::new(None));
        let kept = latest.clone();
        let plan: Arc<Plan> = Arc::new(move |draft| plan(draft).map(|outcome| *kept.lock() = Some(outcome)));
        let grouped = async {
            let verdict =
                if self.changes_nothing(&*plan)? { Verdict::Done } else { self.join_group(plan.clone()).await? };
            if let Verdict::Done = verdict {
                self.wait_for_all_nodes().await;
            }
            Ok::<_, DefineError>(verdict)
        };
        let verdict = tokio::select! {
            biased;
            _ = self.local.stopped() => Err(DefineError::Unavailable),
            verdict = tokio::time::timeout(REQUEST_TIMEOUT, grouped) => verdict.unwrap_or(Err(DefineError::Unavailable)),
        };
        if let Verdict::GoesAlone = verdict? {
            self.change(move |draft| plan(draft)).await?;
        }
        latest.lock().take().ok_or(DefineError::Unavailable)
    }

    /// Such a plan is answered at once, even while the store is away.
    fn changes_nothing(&self, plan: &Plan) -> Result<bool, DefineError> {
        let definitions = self.read();
        let mut draft = Draft::new(&definitions, 1);
        plan(&mut draft).map(|()| draft.changes.is_empty())
    }

    async fn join_group(self: &Arc<Self>, plan: Arc<Plan>) -> Result<Verdict, DefineError> {
        let ((verdict, given), now) = (oneshot::channel(), Instant::now());
        let had_committer = {
            let mut waiting = self.waiting.lock();
            waiting.drop_overdue(now);
            waiting.line.push_back(Waiting { plan, since: now, verdict });
            std::mem::replace(&mut waiting.has_committer, true)
        };
        if !had_committer {
            self.local.spawn(self.clone().commit_groups());
        }
        given.await.unwrap_or(Err(DefineError::Unavailable))
    }

    async fn commit_groups(self: Arc<Self>) {
        loop {
            let _turn = self.committing.lock().await;
            let candidates: Vec<Waiting> = {
                let mut waiting = self.waiting.lock();
                waiting.drop_overdue(Instant::now());
                waiting.has_committer = !waiting.line.is_empty();
                let count = waiting.line.len().min(PLANS_MAX);
                waiting.line.drain(..count).collect()
            };
            if candidates.is_empty() {
                return;
            }
            let (proposal, mut members, mut later) = self.form_group(candidates);
            if !members.is_empty() {
                match self.propose(proposal).await {
                    Ok(false) => later = members.drain(..).chain(later).collect(),
                    outcome => members.into_iter().for_each(|it| it.answer(outcome.clone().map(|_| Verdict::Done))),
                }
            }
            let mut waiting = self.waiting.lock();
            later.into_iter().rev().for_each(|deferred| waiting.line.push_front(deferred));
        }
    }

    /// Returns the group's version, its members, and those that have to wait for the next group. The rest are answered.
    fn form_group(&self, candidates: Vec<Waiting>) -> (Proposal, Vec<Waiting>, Vec<Waiting>) {
        let (definitions, budget) = (self.read(), self.removal_budget());
        let (mut proposal, mut members, mut later) = (self.proposal(definitions.version() + 1), Vec::new(), Vec::new());
        let (mut touched, mut queues_added, mut bytes) = (Footprint::default(), 0, 0);
        for waiting in candidates {
            if bytes >= budget {
                later.push(waiting);
                continue;
            }
            let mut draft = Draft::new(&definitions, budget.min(DRAFT_BYTES_MAX / 2)).after_adding(queues_added);
            let planned = (waiting.plan)(&mut draft);
            if planned.is_err() || draft.changes.is_empty() {
                waiting.answer(planned.map(|()| Verdict::Done));
                continue;
            }
            let writes = self.log.writes(proposal.version, proposal.changes.len(), &draft.changes);
            match draft.footprint().filter(|_| writes.bytes() <= DRAFT_BYTES_MAX) {
                None => waiting.answer(Ok(Verdict::GoesAlone)),
                Some(footprint) if !touched.try_add(&footprint) => later.push(waiting),
                Some(_) => {
                    (queues_added, bytes) = (draft.queues_added(), bytes + writes.bytes() + draft.batch.bytes());
                    proposal.add(draft, writes);
                    members.push(waiting);
                }
            }
        }
        (proposal, members, later)
    }
}

impl Waiting {
    fn answer(self, verdict: Result<Verdict, DefineError>) {
        // A caller that has stopped waiting needs no answer.
        let _ = self.verdict.send(verdict);
    }
}

impl WaitingChanges {
    /// Their callers have been told that the store is unavailable.
    fn drop_overdue(&mut self, now: Instant) {
        while self.line.pop_front_if(|waiting| waiting.since + REQUEST_TIMEOUT <= now).is_some() {}
    }
}
