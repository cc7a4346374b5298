//! [`Queue`]: every queue rule, as a state machine with no I/O and no clock.
//!
//! Its driver loops over four steps: [`Queue::submit`] commands; [`Queue::run`] them; start the commit that
//! [`Queue::take_commit`] gives, if none is in flight; and send the notices that [`Queue::take_notices`] releases.
//!
//! Only some packs are in memory. Work that needs another stalls, as on a page fault: `run` returns a [`Read`], the
//! driver hands its result to [`Queue::fill`], and the work resumes. The driver must not report a commit between those
//! two calls. Work also stalls when the next commit is full, which is what spreads a large job over many commits.

mod admit;
mod browse;
mod claims;
mod commit;
mod consumers;
mod dispatch;
mod gaps;
mod jobs;
mod lifetime;
mod log;
mod outbox;
mod pack;
mod paging;
mod peers;
mod records;
mod settle;
mod sharing;
mod slots;
mod stall;
mod upkeep;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use foldhash::HashMap;
use slab::Slab;

pub(crate) use commit::{Commit, CommitNeed, DeadLetter};
pub(crate) use lifetime::Retirement;
pub(crate) use paging::{Filled, Read};
pub(crate) use records::{Admission, Head, InboxRecord, LoadedPack, ReceiptRecord, Wake};

use crate::model::entry::Key;
use crate::model::ids::{MessageId, NodeId, QueueId};
use crate::model::rules::Rules;
use crate::model::stats::{QueueStats, Tally};
use crate::model::time::Timestamp;
use crate::store::layout::QueueKeys;

/// Roughly how much commands may put in one commit. Upkeep may add as much again.
const COMMIT_BYTES: usize = 1 << 20;

/// Why work cannot go on yet.
#[derive(Debug)]
enum Stall {
    Read(Read),
    CommitFull,
}

type Step<T = ()> = Result<T, Stall>;

/// A message in memory. Valid until the next commit is taken or the next read is asked for.
#[derive(Clone, Copy, Debug)]
struct At {
    pack: usize,
    slot: usize,
}

pub(crate) struct Queue {
    keys: QueueKeys,
    rules: Arc<Rules>,
    /// Never goes back, even across owners.
    now: Timestamp,
    totals: records::Totals,
    /// What consumers hold or have claimed, in all and by shard. Packs with such messages are always in memory.
    held: Tally,
    held_by_shard: Vec<Tally>,
    packs: Slab<pack::Pack>,
    /// By priority.
    logs: Vec<log::Log>,
    /// The newest message of each last-value key, with its priority.
    latest: HashMap<Key, (u8, MessageId)>,
    /// When packs in memory next need attention.
    timers: BTreeSet<(Timestamp, usize)>,
    paging: paging::Paging,
    upkeep: upkeep::Upkeep,
    lifetime: lifetime::Lifetime,
    watch: stall::Watch,
    consumers: consumers::Consumers,
    peers: BTreeMap<NodeId, peers::Peer>,
    /// Answers are only remembered in a cluster, as only there can a request be sent twice.
    keeps_receipts: bool,
    jobs: VecDeque<jobs::Job>,
    inbox: admit::Inbox,
    commits: commit::Commits,
    outbox: outbox::Outbox,
}

impl Queue {
    /// Picks up from a stored head and its receipts. `seed` decides the choices of random dispatch.
    pub(crate) fn open(
        id: QueueId,
        rules: Arc<Rules>,
        head: Head,
        receipts: Option<Vec<ReceiptRecord>>,
        now: Timestamp,
        seed: u64,
    ) -> Self {
        let now = now.max(head.time);
        let mut totals = head.totals;
        totals.by_shard.resize(rules.shards.into(), Tally::default());
        let mut queue = Self {
            keys: QueueKeys(id),
            now,
            held: Tally::default(),
            held_by_shard: vec![Tally::default(); rules.shards.into()],
            packs: Slab::new(),
            logs: (0..=rules.max_priority).map(|_| log::Log::default()).collect(),
            latest: HashMap::default(),
            timers: BTreeSet::new(),
            paging: paging::Paging::default(),
            upkeep: upkeep::Upkeep::new(head.next_wake, head.trigger_at, now.plus(rules.gc_interval_ms)),
            lifetime: lifetime::Lifetime::new(now, head.had_consumer),
            watch: stall::Watch::default(),
            consumers: consumers::Consumers::new(seed),
            peers: BTreeMap::new(),
            keeps_receipts: receipts.is_some(),
            jobs: VecDeque::new(),
            inbox: admit::Inbox::default(),
            commits: commit::Commits::default(),
            outbox: outbox::Outbox::default(),
            totals,
            rules,
        };
        queue.open_logs(head.logs);
        queue.open_peers(head.peers, receipts.unwrap_or_default());
        queue.scan_inbox();
        queue
    }

    pub(crate) fn set_rules(&mut self, rules: Arc<Rules>) {
        let old = std::mem::replace(&mut self.rules, rules);
        self.follow_new_rules(&old);
    }

    /// Does all the work that is possible now. If it returns a read, [`Self::fill`] it and run again.
    pub(crate) fn run(&mut self, now: Timestamp) -> Option<Read> {
        self.now = self.now.max(now);
        let read = match self.work() {
            Ok(()) => None,
            Err(Stall::CommitFull) => {
                self.commits.hurry();
                None
            }
            Err(Stall::Read(read)) => Some(read),
        };
        self.evict();
        self.watch_progress();
        read
    }

    fn work(&mut self) -> Step {
        self.recover()?;
        while self.lifetime.retired.is_none() {
            self.as_upkeep(Self::expire)?;
            self.dispatch()?;
            self.as_upkeep(Self::trim)?;
            if !self.do_next_job()? {
                self.retire_if_due();
                break;
            }
        }
        Ok(())
    }

    /// When [`Self::run`] has work even if nothing is submitted. Work that waits for a commit does not count.
    pub(crate) fn deadline(&self) -> Option<Timestamp> {
        let deadlines = [
            self.upkeep_deadline(),
            self.eviction_deadline(),
            self.retirement_deadline().map(|(at, _)| at),
            self.consumers.deadline(self.now),
        ];
        deadlines.into_iter().flatten().filter(|at| *at > self.now).min()
    }

    pub(crate) fn stats(&self) -> QueueStats {
        QueueStats {
            ready: self.ready(),
            delayed: self.totals.delayed,
            unacked: self.held,
            consumers: self.consumers.attached(),
            oldest: self.oldest_ready().map(MessageId::time),
            last_id: self.totals.last_id,
            counters: self.totals.counters.clone(),
            standstill: self.standstill(),
        }
    }

    fn ready(&self) -> Tally {
        self.totals.all.minus(self.held).minus(self.totals.delayed)
    }
}
