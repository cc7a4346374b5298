//! [`Driver`]: gives a queue's state machine its commands, its reads, its commits and the time.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, MaybeDone, maybe_done};
use tokio::time::{Instant, Sleep};

use super::lease::{LeaseLost, QueueLease};
use super::owned::{Input, Inputs, SharedStats};
use super::owners::Duty;
use crate::catalog::definitions::QueueInfo;
use crate::cluster::Payload;
use crate::model::command::Commands;
use crate::model::ids::NodeId;
use crate::model::stats::{Counters, Reason};
use crate::model::throttle::Throttle;
use crate::model::time::{Timestamp, lowest};
use crate::queue::{CommitNeed, Queue, Read, Retirement};
use crate::system::clock::Clock;

/// How long a change that nobody waits for may wait for a commit to ride with.
const RIDE_WAIT: Duration = Duration::from_millis(50);
/// About a round trip to a nearby client. It is too short for a timer.
const STRAGGLER_WAIT_MAX: Duration = Duration::from_micros(150);
/// The longest sleep before a deadline, which bounds how late a step of the clock is noticed.
const SLEEP_MAX_MS: u64 = 60_000;
/// How many inputs are taken in before the queue runs.
const INPUTS_PER_TURN: usize = 256;

type CommitFuture = MaybeDone<BoxFuture<'static, Result<usize, LeaseLost>>>;

pub(super) struct Driver {
    lease: Arc<QueueLease>,
    queue: Queue,
    commit: Option<CommitFuture>,
    /// When the changes that nobody waits for are committed anyway. It is on the monotonic clock.
    ride_by: Option<Instant>,
    commit_began: Instant,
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
    /// Serves until the queue is handed over or deleted. Leaves in `unserved` a stand-in for each session to end.
    pub(super) async fn run(
        lease: QueueLease,
        inputs: &mut Inputs,
        unserved: &mut Vec<Input>,
        stats: SharedStats,
    ) -> Result<(), LeaseLost> {
        let mut driver = Box::pin(Self::open(lease)).await?;
        driver.refresh();
        unserved.drain(..).for_each(|input| driver.take_in(input));
        let outcome = driver.serve(inputs, &stats).await;
        *stats.lock() = None;
        let empty = |session| Commands { session, answered_below: 0, commands: Vec::new() };
        unserved.extend(driver.queue.sessions().map(|(node, session)| Input::Commands(node, empty(session))));
        outcome
    }

    async fn open(lease: QueueLease) -> Result<Box<Self>, LeaseLost> {
        let (head, receipts) = lease.read_head().await?;
        let (services, info) = (&lease.services, &lease.queue);
        let receipts = services.local.is_clustered().then_some(receipts);
        let queue = Queue::open(
            info.id,
            info.rules.clone(),
            head,
            receipts,
            services.local.now(),
            services.local.id().0 ^ info.id.0,
        );
        let members = services.catalog.members();
        Ok(Box::new(Self {
            counters_seen: queue.stats().counters,
            info: info.clone(),
            keyless_log: Throttle::new(),
            members,
            lease: Arc::new(lease),
            queue,
            commit: None,
            ride_by: None,
            commit_began: Instant::now(),
            ending: None,
        }))
    }

    async fn serve(&mut self, inputs: &mut Inputs, stats: &SharedStats) -> Result<(), LeaseLost> {
        let mut timer = pin!(tokio::time::sleep(Duration::ZERO));
        while self.ending.is_none() {
            while let Some(read) = self.queue.run(self.lease.services.local.now()) {
                self.send_notices();
                Box::pin(self.read(read)).await?;
            }
            self.publish_stats(stats);
            self.send_notices();
            if let Some(why) = self.queue.retirement() {
                return Box::pin(self.retire(why)).await;
            }
            if self.commit.is_none() && self.is_time_to_commit() {
                self.start_commit();
            }
            let timed = self.arm(timer.as_mut());
            tokio::select! {
                biased;
                () = async { self.commit.as_mut().expect("checked by the condition").await }, if self.commit.is_some() => {
                    self.finish_commit().await?;
                    self.let_stragglers_in(inputs).await;
                }
                Some(input) = inputs.recv() => self.take_in(input),
                () = &mut timer, if timed => {}
            }
            // Whatever else has arrived belongs in the same commit.
            std::iter::from_fn(|| inputs.try_recv().ok()).take(INPUTS_PER_TURN).for_each(|input| self.take_in(input));
        }
        match self.ending {
            Some(Duty::HandOver) => Box::pin(self.hand_over()).await,
            _ => {
                self.count_deleted();
                Ok(())
            }
        }
    }

    fn take_in(&mut self, input: Input) {
        match input {
            Input::Commands(from, commands) if self.members.contains(&from) => self.queue.submit(from, commands),
            // An evicted node is refused.
            Input::Commands(..) => {}
            Input::Refresh => self.refresh(),
        }
    }

    fn refresh(&mut self) {
        let services = &self.lease.services;
        match Duty::of(services, self.lease.queue.id) {
            Duty::Own(info) => {
                self.info = info.clone();
                self.queue.set_rules(info.rules.clone());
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

    /// The commit in flight goes on meanwhile, but the queue hears of its landing only afterwards.
    async fn read(&mut self, read: Read) -> Result<(), LeaseLost> {
        let mut reading = pin!(self.lease.read(read));
        let early = match &mut self.commit {
            Some(commit) => tokio::select! { biased; () = commit => None, filled = &mut reading => Some(filled) },
            None => None,
        };
        let filled = match early {
            Some(filled) => filled,
            None => reading.await,
        };
        self.queue.fill(filled?);
        Ok(())
    }

    fn is_time_to_commit(&mut self) -> bool {
        match self.queue.commit_need() {
            CommitNeed::None => false,
            CommitNeed::Soon => *self.ride_by.get_or_insert_with(|| Instant::now() + RIDE_WAIT) <= Instant::now(),
            CommitNeed::Now => true,
        }
    }

    fn start_commit(&mut self) {
        let (lease, commit) = (self.lease.clone(), self.queue.take_commit());
        self.commit = Some(maybe_done(Box::pin(async move { lease.commit(commit).await })));
        (self.ride_by, self.commit_began) = (None, Instant::now());
    }

    async fn finish_commit(&mut self) -> Result<(), LeaseLost> {
        if let Some(commit) = &mut self.commit {
            (&mut *commit).await;
            let copies = Pin::new(commit).take_output().expect("it has just finished")?;
            self.commit = None;
            self.queue.commit_landed();
            if copies > 0 {
                self.queue.set_dead_letter_copies(copies);
            }
            self.send_notices();
        }
        Ok(())
    }

    /// Two clients that each wait for their last answer fall out of step, and then each commit serves only one of them.
    /// Letting the one that was just answered come back first often puts both in one commit.
    async fn let_stragglers_in(&mut self, inputs: &Inputs) {
        // Virtual time does not pass while a task runs.
        if self.queue.has_small_urgent_commit() && matches!(self.lease.services.local.clock(), Clock::System) {
            let until = Instant::now() + self.commit_began.elapsed().min(STRAGGLER_WAIT_MAX);
            while inputs.is_empty() && Instant::now() < until {
                tokio::task::yield_now().await;
            }
        }
    }

    /// `false` if there is nothing to wake for. A timer that is set too early is left, as a needless turn is cheap.
    fn arm(&self, timer: Pin<&mut Sleep>) -> bool {
        let now = Instant::now();
        let wait =
            |at: Timestamp| Duration::from_millis(at.ms_since(self.lease.services.local.now()).min(SLEEP_MAX_MS));
        let Some(at) = lowest(self.queue.deadline().map(|at| now + wait(at)), self.ride_by) else {
            return false;
        };
        if timer.deadline() <= now || at < timer.deadline() {
            timer.reset(at);
        }
        true
    }

    fn send_notices(&mut self) {
        for addressed in self.queue.take_notices() {
            let session = addressed.session;
            self.lease.services.ports.notify(session.node, self.lease.queue.id, session.number, addressed.notices);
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
        self.lease.services.meters.count_progress(&self.info, &self.counters_seen, &stats.counters);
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

    /// Commands that it has not got to are left. Their ports send them to the next owner.
    async fn hand_over(&mut self) -> Result<(), LeaseLost> {
        self.flush().await?;
        self.lease.release().await?;
        let (services, queue) = (&self.lease.services, &self.lease.queue);
        let successor = services.catalog.read().owner_of(queue);
        successor.into_iter().for_each(|successor| services.links.send(successor, Payload::Released(queue.id)));
        Ok(())
    }

    async fn retire(&mut self, why: Retirement) -> Result<(), LeaseLost> {
        // Its last dead letters must get out. Whoever asked may delete the queue first, which is no fault.
        if let Err(LeaseLost::Store(error)) = self.flush().await {
            return Err(error.into());
        }
        let (info, messages) = (&self.lease.queue, self.queue.stats().total().count);
        if why != Retirement::Requested && messages > 0 {
            tracing::warn!(vhost = ?info.vhost, queue = ?info.name, messages, ?why, "mq_queue_removed: an unused queue is removed with messages in it");
        }
        metrics::counter!("triq_queues_removed_total", "reason" => why.name()).increment(1);
        self.count_deleted();
        self.lease.services.catalog.remove_queues(vec![info.id]).await;
        Ok(())
    }

    fn count_deleted(&self) {
        metrics::counter!("triq_messages_deleted_with_queue_total").increment(self.queue.stats().total().count);
    }
}
