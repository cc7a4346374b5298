//! [`OwnedQueues`]: the queues that this node owns, and the way to each.
//!
//! A *loaded* queue has a task. An *unloaded* one has a summary, and waits for a client, its next deadline or its inbox.
//! Each step between the two is made under one lock, so no command is lost or overtakes another.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};
use tokio::time::Instant;

use super::lease::QueueLease;
use crate::catalog::Catalog;
use crate::catalog::definitions::QueueInfo;
use crate::model::command::{Commands, Notice};
use crate::model::ids::{IdMap, NodeId, QueueId};
use crate::model::stats::QueueStats;
use crate::model::stream::LogBounds;
use crate::model::time::lowest;
use crate::queue::{ClockReading, QueueHead, QueueSummary};
use crate::system::local::LocalNode;
use crate::system::read_mostly::ReadMostly;

/// A step of the wall clock by this much moves the deadlines of all unloaded queues.
const CLOCK_STEP_MS_MIN: i64 = 500;

pub(super) enum Input {
    Commands(NodeId, Commands),
    /// The definitions have changed, or the last owner has let go.
    Refresh,
    /// For a group: its stream has made a commit.
    StreamChanged(Box<LogBounds>),
}

/// Ports bound what they send, so the channel needs no bound of its own.
pub(super) type Inputs = mpsc::UnboundedReceiver<Input>;

/// `None` while they are not known.
pub(super) type SharedStats = Arc<Mutex<Option<QueueStats>>>;

/// What the definitions say that this node should do about a queue.
pub(super) enum Duty {
    Own(Arc<QueueInfo>),
    HandOver,
    Deleted,
}

/// Why the definitions of a queue are looked at again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cause {
    /// The queue has just been made, so nothing is stored for it.
    Added,
    /// A node has left, which may have written to the queue's inbox and told nobody.
    MemberLeft,
    Other,
}

/// What a queue leaves when it is unloaded, and gets back when it is loaded.
#[derive(Default)]
pub(super) struct Kept {
    /// `None` until the queue's stored head has been read.
    pub summary: Option<QueueSummary>,
    /// That of the queue's fence when the summary was made.
    pub epoch: u64,
    /// Kept if no other node could want it, or if it holds the queue's messages.
    pub lease: Option<Arc<QueueLease>>,
}

/// What a queue's new task starts with.
pub(super) struct Loading {
    pub kept: Kept,
    pub inputs: Inputs,
    pub stats: SharedStats,
}

/// What has come of an unloaded queue's inputs.
pub(super) struct Attended {
    pub queue: QueueId,
    /// Each for a node's session.
    pub notices: Vec<(NodeId, u64, Vec<Notice>)>,
    pub loading: Option<Loading>,
}

/// What has come of a look at a queue's definitions.
#[derive(Default)]
pub(super) struct Followed {
    /// Set if the queue was not this node's before.
    pub gained: Option<Arc<QueueInfo>>,
    pub unserved: Vec<Input>,
}

struct Handle {
    inputs: mpsc::UnboundedSender<Input>,
    stats: SharedStats,
}

#[derive(Default)]
struct Unloaded {
    kept: Kept,
    inputs: Vec<Input>,
    /// When it is to be loaded, as listed in [`Table::due`].
    due: Option<Instant>,
    /// Tells this entry from an earlier one of the same queue, for which a read may still be under way.
    serial: u64,
}

impl Unloaded {
    fn must_hand_over(&self) -> bool {
        self.kept.lease.as_ref().is_some_and(|lease| lease.services.local.is_clustered())
    }
}

#[derive(Default)]
struct Table {
    loaded: IdMap<QueueId, Handle>,
    unloaded: IdMap<QueueId, Box<Unloaded>>,
    /// The unloaded queues that have inputs.
    called: VecDeque<QueueId>,
    due: BTreeSet<(Instant, QueueId)>,
    /// The unloaded queues whose stored state has to be looked at: those that someone waits for, and the others.
    unread: [BTreeSet<QueueId>; 2],
    /// The least that the wall clock has been ahead of the monotonic one since all of `due` was worked out.
    clock_offset_ms: Option<i64>,
}

pub(crate) struct OwnedQueues {
    local: Arc<LocalNode>,
    catalog: Arc<Catalog>,
    /// Where the monotonic clock that queues are given starts.
    started: Instant,
    /// The catalog may be read under this lock.
    table: ReadMostly<Table>,
    one_ended: Notify,
    pub(super) one_is_called: Notify,
    pub(super) first_due_changed: Notify,
    pub(super) one_is_unread: Notify,
    loaded_gauge: metrics::Gauge,
    loads: metrics::Counter,
}

impl OwnedQueues {
    pub(crate) fn new(local: Arc<LocalNode>, catalog: Arc<Catalog>) -> Self {
        Self {
            local,
            catalog,
            started: Instant::now(),
            table: ReadMostly::default(),
            one_ended: Notify::new(),
            one_is_called: Notify::new(),
            first_due_changed: Notify::new(),
            one_is_unread: Notify::new(),
            loaded_gauge: metrics::gauge!("triq_queues_loaded"),
            loads: metrics::counter!("triq_queues_opened_total"),
        }
    }

    pub(super) fn clock_at(&self, now: Instant) -> ClockReading {
        ClockReading { wall: self.local.now(), monotonic: now - self.started }
    }

    pub(super) fn duty(&self, queue: QueueId) -> Duty {
        let definitions = self.catalog.read();
        match definitions.queue_by_id(queue) {
            Some(info) if definitions.owner_of(info) == Some(self.local.id()) && !self.local.is_leaving() => {
                Duty::Own(info.clone())
            }
            Some(_) => Duty::HandOver,
            None => Duty::Deleted,
        }
    }

    pub(crate) fn stats(&self) -> Vec<(QueueId, QueueStats)> {
        let (table, clock) = (self.table.read(), self.clock_at(Instant::now()));
        let loaded = table.loaded.iter().filter_map(|(id, handle)| Some((*id, handle.stats.lock().clone()?)));
        let unloaded = table.unloaded.iter().filter_map(|(id, it)| Some((*id, it.kept.summary.as_ref()?.stats(clock))));
        loaded.chain(unloaded).collect()
    }

    #[cfg(feature = "testing")]
    pub(crate) fn loaded(&self) -> usize {
        self.table.read().loaded.len()
    }

    /// `false` if this node does not own the queue.
    pub(crate) fn submit(&self, queue: QueueId, from: NodeId, commands: Commands) -> bool {
        self.send(queue, Input::Commands(from, commands))
    }

    /// A stream's groups have the same owner, and one that is on its way to another asks the stream when it gets there.
    pub(super) fn tell_groups(&self, stream: QueueId, bounds: LogBounds) {
        let groups: Vec<QueueId> = self.catalog.read().groups_of(stream).map(|group| group.id).collect();
        groups.into_iter().for_each(|group| _ = self.send(group, Input::StreamChanged(Box::new(bounds))));
    }

    fn send(&self, queue: QueueId, input: Input) -> bool {
        if let Some(handle) = self.table.read().loaded.get(&queue) {
            return handle.inputs.send(input).is_ok();
        }
        let mut table = self.table.write();
        match table.loaded.get(&queue) {
            Some(handle) => handle.inputs.send(input).is_ok(),
            None => self.call(&mut table, queue, input),
        }
    }

    /// For a task that may be waiting for the queue's lease.
    pub(crate) fn refresh(&self, queue: QueueId) -> bool {
        self.table.read().loaded.get(&queue).is_some_and(|handle| handle.inputs.send(Input::Refresh).is_ok())
    }

    fn call(&self, table: &mut Table, queue: QueueId, input: Input) -> bool {
        let Some(unloaded) = table.unloaded.get_mut(&queue) else { return false };
        unloaded.inputs.push(input);
        // Inputs that are there already may be waiting for the queue's head, which the new one need not do.
        table.called.push_back(queue);
        self.one_is_called.notify_one();
        true
    }

    /// Brings a queue's entry in line with the definitions, or has its task do that.
    pub(super) fn follow(&self, queue: QueueId, cause: Cause) -> Followed {
        let (table, mut followed) = (&mut *self.table.write(), Followed::default());
        if let Some(handle) = table.loaded.get(&queue) {
            // A task that is just ending looks at the definitions again in any case.
            let _ = handle.inputs.send(Input::Refresh);
            return followed;
        }
        match (self.duty(queue), table.unloaded.get_mut(&queue)) {
            (Duty::Own(info), None) => {
                let summary = if cause == Cause::Added { self.summarize(&info, QueueHead::default()) } else { None };
                self.insert_unloaded(table, queue, Kept { summary, ..Kept::default() });
                followed.gained = Some(info);
            }
            (Duty::Own(info), Some(unloaded)) => {
                if let Some(summary) = &mut unloaded.kept.summary {
                    summary.set_members(|node| self.catalog.is_member(node));
                    if !summary.follow_rules(&info.rules, &self.catalog.extended_rules(queue)) {
                        self.load_by(table, queue, Instant::now());
                    }
                }
                if cause == Cause::MemberLeft {
                    self.mark_unread(table, queue);
                }
            }
            (Duty::HandOver, Some(unloaded)) if unloaded.must_hand_over() => self.load_by(table, queue, Instant::now()),
            (duty, _) => {
                let Some(unloaded) = table.take_unloaded(queue) else { return followed };
                if let (Duty::Deleted, Some(summary)) = (duty, &unloaded.kept.summary) {
                    metrics::counter!("triq_messages_deleted_with_queue_total").increment(summary.messages());
                }
                followed.unserved = unloaded.inputs;
                self.one_ended.notify_one();
            }
        }
        followed
    }

    fn summarize(&self, info: &QueueInfo, head: QueueHead) -> Option<QueueSummary> {
        let rules = (info.rules.clone(), self.catalog.extended_rules(info.id));
        QueueSummary::of_stored((info.id, &info.spec), rules, head, self.clock())
    }

    fn clock(&self) -> ClockReading {
        self.clock_at(Instant::now())
    }

    fn insert_unloaded(&self, table: &mut Table, queue: QueueId, kept: Kept) {
        // A lease keeps the node's parts alive, and `clear` has run for the last time.
        if self.local.is_stopped() {
            return;
        }
        let is_known = kept.summary.is_some();
        table
            .unloaded
            .insert(queue, Box::new(Unloaded { kept, serial: self.local.next_serial(), ..Unloaded::default() }));
        if is_known { self.schedule(table, queue) } else { self.mark_unread(table, queue) }
    }

    fn mark_unread(&self, table: &mut Table, queue: QueueId) {
        table.unread[1].insert(queue);
        self.one_is_unread.notify_one();
    }

    /// Has the queue loaded at its summary's deadline.
    fn schedule(&self, table: &mut Table, queue: QueueId) {
        let now = Instant::now();
        let clock = self.clock_at(now);
        let summary = table.unloaded.get_mut(&queue).and_then(|unloaded| unloaded.kept.summary.as_mut());
        let wait = summary.and_then(|summary| summary.next_work_in_ms(clock)).map(Duration::from_millis);
        if let Some(at) = wait.and_then(|wait| now.checked_add(wait)) {
            table.clock_offset_ms = lowest(table.clock_offset_ms, Some(offset_ms(clock)));
            self.load_by(table, queue, at);
        }
    }

    fn load_by(&self, table: &mut Table, queue: QueueId, at: Instant) {
        let Some(unloaded) = table.unloaded.get_mut(&queue).filter(|it| it.due.is_none_or(|due| at < due)) else {
            return;
        };
        if let Some(later) = unloaded.due.replace(at) {
            table.due.remove(&(later, queue));
        }
        table.due.insert((at, queue));
        if table.due.first() == Some(&(at, queue)) {
            self.first_due_changed.notify_one();
        }
    }

    /// When the next unloaded queue has to be loaded.
    pub(super) fn first_due(&self) -> Option<Instant> {
        let (table, offset) = (&mut *self.table.write(), offset_ms(self.clock()));
        if table.clock_offset_ms.take_if(|lowest| offset >= *lowest + CLOCK_STEP_MS_MIN).is_some() {
            let queues: Vec<_> = table.due.iter().map(|(_, queue)| *queue).collect();
            queues.into_iter().for_each(|queue| self.schedule(table, queue));
        }
        table.due.first().map(|(at, _)| *at)
    }

    pub(super) fn load_first_due(&self) -> Option<(QueueId, Loading)> {
        let table = &mut *self.table.write();
        let (_, queue) = *table.due.first().filter(|(at, _)| *at <= Instant::now())?;
        Some((queue, self.load(table, queue)?))
    }

    fn load(&self, table: &mut Table, queue: QueueId) -> Option<Loading> {
        let Unloaded { kept, inputs: waiting, .. } = *table.take_unloaded(queue)?;
        let (sender, inputs) = mpsc::unbounded_channel();
        waiting.into_iter().for_each(|input| drop(sender.send(input)));
        let stats = Arc::new(Mutex::new(kept.summary.as_ref().map(|summary| summary.stats(self.clock()))));
        table.loaded.insert(queue, Handle { inputs: sender, stats: stats.clone() });
        self.loaded_gauge.increment(1);
        self.loads.increment(1);
        Some(Loading { kept, inputs, stats })
    }

    /// Answers the next unloaded queue's inputs from its summary, or else loads it. `None` if no queue has any.
    pub(super) fn attend(&self) -> Option<Attended> {
        let table = &mut *self.table.write();
        let (queue, now) = (table.called.pop_front()?, Instant::now());
        let mut attended = Attended { queue, notices: Vec::new(), loading: None };
        let Some(unloaded) = table.unloaded.get_mut(&queue).filter(|it| !it.inputs.is_empty()) else {
            return Some(attended);
        };
        let is_light = |input: &Input| matches!(input, Input::Commands(_, commands) if commands.need_no_backlog());
        let can_stay = unloaded.inputs.iter().all(is_light) && unloaded.due.is_none_or(|due| due > now);
        match &mut unloaded.kept.summary {
            Some(summary) if can_stay => {
                for input in std::mem::take(&mut unloaded.inputs) {
                    // An evicted node is refused.
                    if let Input::Commands(from, commands) = input
                        && self.catalog.is_member(from)
                    {
                        attended.notices.push((
                            from,
                            commands.session,
                            summary.answer(from, &commands, self.clock_at(now)),
                        ));
                    }
                }
                if summary.retirement().is_none() {
                    return Some(attended);
                }
            }
            None if can_stay && self.catalog.all_know_the_members() => {
                if table.unread[1].remove(&queue) {
                    table.unread[0].insert(queue);
                }
                return Some(attended);
            }
            _ => {}
        }
        Some(Attended { loading: self.load(table, queue), ..attended })
    }

    /// Up to `max` queues whose stored state is to be read, each with the serial for [`Self::note_read`], in order.
    pub(super) fn take_unread(&self, max: usize) -> Vec<(QueueId, u64)> {
        let Table { unread: [awaited, others], unloaded, .. } = &mut *self.table.write();
        let unread = if awaited.is_empty() { others } else { awaited };
        let queues = std::iter::from_fn(|| unread.pop_first());
        queues.filter_map(|queue| Some((queue, unloaded.get(&queue)?.serial))).take(max).collect()
    }

    /// `head` comes with the fence's epoch, and is `None` if the store shows that the queue has to be loaded.
    pub(super) fn note_read(&self, queue: QueueId, serial: u64, head: Option<(u64, QueueHead)>) {
        let table = &mut *self.table.write();
        let Some(unloaded) = table.unloaded.get_mut(&queue).filter(|it| it.serial == serial) else { return };
        let (is_called, is_quiet) = (!unloaded.inputs.is_empty(), head.is_some());
        if let (None, Some((epoch, head)), Duty::Own(info)) = (&unloaded.kept.summary, head, self.duty(queue)) {
            unloaded.kept.epoch = epoch;
            unloaded.kept.summary = self.summarize(&info, head);
        }
        if is_quiet && unloaded.kept.summary.is_some() {
            self.schedule(table, queue);
        } else {
            self.load_by(table, queue, Instant::now());
        }
        if is_called {
            table.called.push_back(queue);
            self.one_is_called.notify_one();
        }
    }

    /// Ends a queue's task, which must have served all but what is left in `inputs`.
    pub(super) fn unload(&self, queue: QueueId, kept: Kept, inputs: &mut Inputs) {
        let table = &mut *self.table.write();
        self.remove_loaded(table, queue);
        self.insert_unloaded(table, queue, kept);
        // Any change of the definitions since the task last looked has left an input, which loads the queue again.
        while let Ok(input) = inputs.try_recv() {
            self.call(table, queue, input);
        }
    }

    pub(super) fn remove(&self, queue: QueueId) {
        self.remove_loaded(&mut self.table.write(), queue);
        self.one_ended.notify_one();
    }

    fn remove_loaded(&self, table: &mut Table, queue: QueueId) {
        if table.loaded.remove(&queue).is_some() {
            self.loaded_gauge.decrement(1);
        }
        if table.loaded.capacity() > 1024.max(8 * table.loaded.len()) {
            table.loaded.shrink_to_fit();
        }
    }

    /// For a node that is leaving: has every queue commit what it has and release its lease, and waits for that.
    pub(crate) async fn release_all(&self) {
        let queues: Vec<QueueId> = {
            let table = self.table.read();
            table.loaded.keys().chain(table.unloaded.keys()).copied().collect()
        };
        queues.into_iter().for_each(|queue| drop(self.follow(queue, Cause::Other)));
        while !self.table.read().is_empty() {
            self.one_ended.notified().await;
        }
    }

    /// For a node that has stopped.
    pub(crate) fn clear(&self) {
        let table = std::mem::take(&mut *self.table.write());
        self.loaded_gauge.decrement(table.loaded.len() as f64);
    }
}

impl Table {
    fn is_empty(&self) -> bool {
        self.loaded.is_empty() && self.unloaded.is_empty()
    }

    fn take_unloaded(&mut self, queue: QueueId) -> Option<Box<Unloaded>> {
        let unloaded = self.unloaded.remove(&queue)?;
        if let Some(due) = unloaded.due {
            self.due.remove(&(due, queue));
        }
        for unread in &mut self.unread {
            unread.remove(&queue);
        }
        Some(unloaded)
    }
}

fn offset_ms(clock: ClockReading) -> i64 {
    clock.wall.0 as i64 - clock.monotonic.as_millis() as i64
}
