//! [`Driver`]: gives a queue's state machine its commands, its reads, its commits and the time.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, MaybeDone, maybe_done};
use tokio::time::{Instant, Sleep};
use triq_storage::StoreError;

use super::fence::LeaseLost;
use super::gathering::Gathering;
use super::lease::{Committed, QueueLease};
use super::log_reader::LogReader;
use super::owned::{Duty, Input, Inputs, Kept, SharedStats};
use super::pacing::Pacing;
use super::services::Services;
use crate::catalog::definitions::QueueInfo;
use crate::cluster::Payload;
use crate::model::command::{Commands, Notice};
use crate::model::ids::{NodeId, QueueId};
use crate::model::stats::{Counters, Reason};
use crate::model::stream::LogPage;
use crate::model::throttle::Throttle;
use crate::queue::{CommitNeed, Queue, QueueLimits, QueueSummary, Read, Retirement};

/// How long a change that nobody waits for may wait for a commit to ride with.
const RIDE_WAIT: Duration = Duration::from_millis(50);
/// The longest sleep before a deadline, which bounds how late a step of the clock is noticed.
pub(super) const SLEEP_MAX: Duration = Duration::from_secs(60);
const MEMBERS_RECHECK: Duration = Duration::from_secs(1);
/// How many inputs are taken in before the queue runs.
const INPUTS_PER_TURN: usize = 256;

type CommitFuture = MaybeDone<BoxFuture<'static, Result<Committed, LeaseLost>>>;

pub(super) struct Driver {
    lease: Arc<QueueLease>,
    queue: Queue,
    pacing: Pacing,
    /// When a command last needed the queue to be loaded, if one has.
    used_at: Option<Instant>,
    commit: Option<CommitFuture>,
    /// What a group has asked its stream.
    stream_request: Option<BoxFuture<'static, Option<LogPage>>>,
    /// When the changes that nobody waits for are committed anyway. It is on the monotonic clock.
    ride_by: Option<Instant>,
    gathering: Gathering,
    members: Vec<NodeId>,
    /// Set when the queue is no longer this node's.
    ending: Option<Duty>,
    /// The counters as they were when the metrics and the log last heard of them.
    counters_seen: Counters,
    /// The queue's latest definition.
    info: Arc<QueueInfo>,
    keyless_log: Throttle,
}

impl Driver {
    /// Serves until the queue is unloaded, and then returns what is to be kept of it. If it is handed over or deleted
    /// instead, this leaves in `unserved` a stand-in for each session to end.
    pub(super) async fn run(
        mut self: Box<Self>,
        inputs: &mut Inputs,
        unserved: &mut Vec<Input>,
        stats: SharedStats,
    ) -> Result<Option<Kept>, LeaseLost> {
        self.refresh();
        unserved.drain(..).for_each(|input| self.take_in(input));
        self.take_in_waiting(inputs);
        let outcome = loop {
            match self.serve(inputs, &stats).await {
                Err(LeaseLost::Store(error @ StoreError::TooLarge { .. })) => {
                    if let Err(error) = Box::pin(self.reopen_after_refusal(error)).await {
                        break Err(error.into());
                    }
                }
                Ok(Some(kept)) => return Ok(Some(kept)),
                outcome => break outcome,
            }
        };
        *stats.lock() = None;
        let empty = |session| Commands { session, answered_below: 0, commands: Vec::new() };
        unserved.extend(self.queue.sessions().map(|session| Input::Commands(session.node, empty(session.number))));
        outcome
    }

    pub(super) async fn open(lease: Arc<QueueLease>, summary: Option<QueueSummary>) -> Result<Box<Self>, LeaseLost> {
        let (mut pacing, now) = (Pacing::new(lease.services.clone()), Instant::now());
        let info = lease.services.catalog.queue(lease.queue.id).unwrap_or_else(|| lease.queue.clone());
        let mut queue = Self::load(&lease, &info, pacing.limits(now)).await?;
        if let Some(summary) = summary {
            queue.resume(summary, lease.services.owned.clock_at(Instant::now()));
        }
        Ok(Box::new(Self {
            counters_seen: queue.stats().counters,
            info,
            keyless_log: Throttle::new(),
            members: lease.services.catalog.members(),
            lease,
            queue,
            pacing,
            used_at: None,
            commit: None,
            stream_request: None,
            ride_by: None,
            gathering: Gathering::new(now),
            ending: None,
        }))
    }

    async fn load(lease: &QueueLease, info: &QueueInfo, limits: QueueLimits) -> Result<Queue, StoreError> {
        let (head, receipts) = lease.read_head().await?;
        let Services { local, owned, catalog, .. } = &*lease.services;
        let (receipts, clock) = (local.is_clustered().then_some(receipts), owned.clock_at(Instant::now()));
        Ok(Queue::open(
            (info.id, &info.spec),
            (info.rules.clone(), catalog.extended_rules(info.id)),
            head,
            receipts,
            clock,
            limits,
            local.id().0 ^ info.id.0,
        ))
    }

    /// The queue in memory has changes that cannot be stored. The requests that made them fail, and the queue starts
    /// again from what is stored, under the same lease. Its callers send their other requests again.
    async fn reopen_after_refusal(&mut self, error: StoreError) -> Result<(), StoreError> {
        let (vhost, queue) = (&self.info.vhost, &self.info.name);
        tracing::error!(?vhost, ?queue, %error, "mq_commit_refused: the requests in a queue's commit have failed");
        (self.commit, self.stream_request, self.ride_by) = (None, None, None);
        self.queue.commit_refused();
        self.send_notices();
        for session in self.queue.sessions() {
            self.lease.services.ports.notify(session.node, self.info.id, session.number, vec![Notice::Lost]);
        }
        tokio::time::sleep(self.pacing.note_refused(Instant::now())).await;
        self.queue = Self::load(&self.lease, &self.info, self.pacing.limits(Instant::now())).await?;
        self.counters_seen = self.queue.stats().counters;
        self.refresh();
        Ok(())
    }

    /// Runs the queue, with its reads, until it has to wait. Returns the time and the limits of its last run.
    async fn run_queue(&mut self) -> Result<(Instant, QueueLimits), LeaseLost> {
        loop {
            let now = Instant::now();
            let limits = self.pacing.limits(now);
            let read = self.queue.run(self.lease.services.owned.clock_at(now), limits);
            self.pacing.note_cached(self.queue.cached_bytes());
            #[cfg(feature = "testing")]
            if self.lease.services.budget.scrutiny.get().is_some() {
                self.queue.check_invariants();
            }
            let Some(read) = read else { return Ok((now, limits)) };
            self.send_notices();
            Box::pin(self.read(read, limits.page_bytes())).await?;
        }
    }

    async fn serve(&mut self, inputs: &mut Inputs, stats: &SharedStats) -> Result<Option<Kept>, LeaseLost> {
        let mut timer = pin!(tokio::time::sleep(Duration::ZERO));
        while self.ending.is_none() {
            let (ran_at, limits) = self.run_queue().await?;
            self.publish_stats(stats);
            self.send_notices();
            if let Some(why) = self.queue.retirement() {
                return Box::pin(self.retire(why)).await.map(|()| None);
            }
            self.ask_stream();
            if self.commit.is_none() && self.is_time_to_commit(ran_at) {
                self.start_commit();
            }
            let unload_at = self.unload_time(limits, ran_at);
            if unload_at.is_some_and(|at| at <= ran_at) && inputs.is_empty() {
                return Box::pin(self.unload()).await.map(Some);
            }
            let timed = self.arm(timer.as_mut(), ran_at, unload_at);
            tokio::select! {
                biased;
                () = async { self.commit.as_mut().expect("checked by the condition").await }, if self.commit.is_some() => {
                    self.finish_commit().await?;
                }
                page = async { self.stream_request.as_mut().expect("checked by the condition").await }, if self.stream_request.is_some() => {
                    self.stream_request = None;
                    self.queue.answer_stream_request(page);
                }
                Some(input) = inputs.recv() => self.take_in(input),
                () = self.pacing.record_absorbed(), if limits.holds_back_dead_letters => {}
                () = &mut timer, if timed => {}
                // The node has stopped, and this task is about to be cancelled.
                else => std::future::pending().await,
            }
            // Whatever else has arrived belongs in the same commit.
            self.take_in_waiting(inputs);
        }
        match self.ending {
            Some(Duty::HandOver) => Box::pin(self.hand_over()).await?,
            _ => count_deleted(self.queue.stats().total().count),
        }
        Ok(None)
    }

    fn ask_stream(&mut self) {
        let Some(request) = self.queue.take_stream_request() else { return };
        let (services, group) = (self.lease.services.clone(), self.info.id);
        self.stream_request = Some(Box::pin(async move {
            match services.catalog.stream_of_group(group) {
                Some((rules, stream)) => LogReader(&services, stream).for_group(request, rules).await,
                // The group has gone with its stream, as the driver is about to hear.
                None => std::future::pending().await,
            }
        }));
    }

    /// When to look next whether the queue can be unloaded. If that is not after `now`, it can.
    fn unload_time(&self, limits: QueueLimits, now: Instant) -> Option<Instant> {
        // This runs at every turn of a busy queue, so the cheap conditions come first.
        if self.queue.has_consumers() {
            return None;
        }
        let Services { catalog, owned, .. } = &*self.lease.services;
        let pause = catalog.unload_after()?;
        let at = self.used_at.map_or(Some(now), |used_at| used_at.checked_add(pause))?;
        if at > now {
            return Some(at);
        }
        if !self.queue.can_unload() || limits.suspends_upkeep || limits.holds_back_dead_letters {
            return None;
        }
        // A node that still takes itself for the owner could take the lease, and leave the summary out of date.
        if !catalog.all_know_the_members() {
            return Some(now + MEMBERS_RECHECK);
        }
        let next_work = self.queue.summary().next_work_in_ms(owned.clock_at(now));
        next_work.is_none_or(|ms| Duration::from_millis(ms) > pause).then_some(now)
    }

    async fn unload(&mut self) -> Result<Kept, LeaseLost> {
        let lease = self.lease.outlasts_unloading().then(|| self.lease.clone());
        if lease.is_none() {
            self.lease.release().await?;
        }
        Ok(Kept { summary: Some(self.queue.summary()), epoch: self.lease.epoch(), lease })
    }

    fn take_in_waiting(&mut self, inputs: &mut Inputs) {
        std::iter::from_fn(|| inputs.try_recv().ok()).take(INPUTS_PER_TURN).for_each(|input| self.take_in(input));
    }

    fn take_in(&mut self, input: Input) {
        match input {
            Input::Commands(from, commands) if self.members.contains(&from) => {
                if !commands.need_no_backlog() {
                    self.used_at = Some(Instant::now());
                }
                self.gathering.note_requests(commands.awaiting_commit(), Instant::now);
                self.queue.submit(from, commands);
            }
            // An evicted node is refused.
            Input::Commands(..) => {}
            Input::Refresh => self.refresh(),
            Input::StreamChanged(bounds) => {
                self.used_at = Some(Instant::now());
                self.queue.note_stream_bounds(*bounds);
            }
        }
    }

    fn refresh(&mut self) {
        let services = &self.lease.services;
        match services.owned.duty(self.lease.queue.id) {
            Duty::Own(info) => {
                self.info = info.clone();
                self.queue.set_rules(info.rules.clone(), services.catalog.extended_rules(info.id));
            }
            duty => self.ending = Some(duty),
        }
        let members: Vec<NodeId> = services.catalog.members();
        // First, since a node that has left may have committed the acknowledgement of what it held.
        if self.members.iter().any(|node| !members.contains(node)) {
            self.queue.scan_inbox();
        }
        self.queue.set_members(|node| members.contains(&node));
        self.members = members;
    }

    /// The commit in flight goes on meanwhile, but the queue hears of its landing only once it has what was read.
    async fn read(&mut self, read: Read, page_bytes: usize) -> Result<(), LeaseLost> {
        let lease = self.lease.clone();
        let mut reading = pin!(lease.read(read, page_bytes));
        let early = match &mut self.commit {
            Some(commit) => tokio::select! { biased; () = commit => None, result = &mut reading => Some(result) },
            None => None,
        };
        let has_landed = early.is_none();
        let result = match early {
            Some(result) => result,
            None => reading.await,
        };
        self.queue.fill(result?);
        if has_landed {
            self.finish_commit().await?;
        }
        // A queue that is not durable reads from memory, and would otherwise never let another task run.
        tokio::task::coop::consume_budget().await;
        Ok(())
    }

    fn is_time_to_commit(&mut self, now: Instant) -> bool {
        match self.queue.commit_need() {
            CommitNeed::None => false,
            CommitNeed::Soon => *self.ride_by.get_or_insert(now + RIDE_WAIT) <= now,
            CommitNeed::Now => self.waits_for_callers_until(now).is_none(),
        }
    }

    fn start_commit(&mut self) {
        let (lease, mut commit) = (self.lease.clone(), self.queue.take_commit());
        commit.drops.take().into_iter().for_each(|dropped| lease.services.tracer.observe_drop(&self.info, dropped));
        self.commit = Some(maybe_done(Box::pin(async move { lease.commit(commit).await })));
        self.ride_by = None;
        self.gathering.note_commit_began(Instant::now());
    }

    async fn finish_commit(&mut self) -> Result<(), LeaseLost> {
        if let Some(commit) = &mut self.commit {
            (&mut *commit).await;
            let committed = Pin::new(commit).take_output().expect("it has just finished")?;
            self.commit = None;
            self.gathering.note_commit_landed(Instant::now());
            let before = self.queue.committed_log();
            self.queue.commit_landed(committed.fan_out);
            // Before any publisher is answered, so that an unloaded group cannot give it counts that lack its message.
            if let Some(bounds) = self.queue.committed_log().filter(|bounds| Some(*bounds) != before) {
                self.lease.services.owned.tell_groups(self.info.id, bounds);
            }
            self.pacing.note_sent(committed.records);
            self.send_notices();
        }
        Ok(())
    }

    fn waits_for_callers_until(&self, now: Instant) -> Option<Instant> {
        self.gathering.wait_until(now).filter(|_| self.queue.has_small_urgent_commit())
    }

    /// `false` if there is nothing to wake for. A timer that is set too early is left, as a needless turn is cheap.
    fn arm(&self, timer: Pin<&mut Sleep>, now: Instant, unload_at: Option<Instant>) -> bool {
        let work = self.queue.next_work_in_ms().map(|ms| now + Duration::from_millis(ms).min(SLEEP_MAX));
        let commit_at = self.waits_for_callers_until(now).or(self.ride_by).filter(|_| self.commit.is_none());
        let times = [work, commit_at, self.pacing.next_review(now), unload_at];
        let Some(at) = times.into_iter().flatten().min() else { return false };
        if timer.deadline() <= now || at < timer.deadline() {
            timer.reset(at);
        }
        true
    }

    fn send_notices(&mut self) {
        for pending in self.queue.take_notices() {
            let session = pending.session;
            self.lease.services.ports.notify(session.node, self.lease.queue.id, session.number, pending.notices);
        }
    }

    fn publish_stats(&mut self, shared: &SharedStats) {
        let stats = self.queue.stats();
        let keyless = stats.counters.removed(Reason::NoKey);
        if self.counters_seen.removed(Reason::NoKey) < keyless
            && self.keyless_log.allow(self.lease.services.local.now()).is_some()
        {
            let queue = &self.lease.queue.name;
            tracing::warn!(?queue, total = keyless, "mq_key_missing: discarded a message without a last-value key");
        }
        self.lease.services.meters.count_progress(
            &self.info,
            self.queue.is_delay_queue(),
            &self.counters_seen,
            &stats.counters,
        );
        self.counters_seen.clone_from(&stats.counters);
        *shared.lock() = Some(stats);
    }

    async fn flush(&mut self) -> Result<(), LeaseLost> {
        self.finish_commit().await?;
        if self.queue.commit_need() != CommitNeed::None {
            self.start_commit();
        }
        self.finish_commit().await
    }

    /// Commands that the queue has not got to are left. Their ports send them to the next owner.
    async fn hand_over(&mut self) -> Result<(), LeaseLost> {
        self.flush().await?;
        self.lease.release().await?;
        let (services, queue) = (&self.lease.services, &self.lease.queue);
        let successor = services.catalog.read().owner_of(queue);
        successor.into_iter().for_each(|successor| services.links.send(successor, Payload::Released(queue.id)));
        Ok(())
    }

    async fn retire(&mut self, why: Retirement) -> Result<(), LeaseLost> {
        // The queue's last dead letters must get out. Whoever asked may delete the queue first, which is no fault.
        if let Err(LeaseLost::Store(error)) = self.flush().await {
            return Err(error.into());
        }
        let (info, messages) = (&self.lease.queue, self.queue.stats().total().count);
        if why != Retirement::Requested && messages > 0 {
            tracing::warn!(vhost = ?info.vhost, queue = ?info.name, messages, ?why, "mq_queue_removed: an unused queue is removed with messages in it");
        }
        remove_retired(&self.lease.services, info.id, why, messages).await;
        Ok(())
    }
}

pub(super) async fn remove_retired(services: &Services, queue: QueueId, why: Retirement, messages: u64) {
    metrics::counter!("triq_queues_removed_total", "reason" => why.name()).increment(1);
    count_deleted(messages);
    Box::pin(services.catalog.remove_queues(vec![queue])).await;
}

fn count_deleted(messages: u64) {
    metrics::counter!("triq_messages_deleted_with_queue_total").increment(messages);
}
