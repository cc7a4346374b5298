//! [`Trimmer`]: keeps a queue within its length limits at all times, and within its shard limits at each collection.

use super::settlement;
use crate::model::ids::MessageId;
use crate::model::rules::Rules;
use crate::model::spec::Overflow;
use crate::model::stats::Reason;
use crate::model::time::Timestamp;
use crate::queue::backlog::{LogCursor, SparsePack};
use crate::queue::blocked::Step;
use crate::queue::state::QueueState;

pub(crate) struct Trimmer {
    /// A lowered length limit trims even a queue that otherwise refuses new messages instead.
    is_limit_new: bool,
    /// When the next garbage collection starts, which trims shards and then compacts what is stored.
    collect_at: Timestamp,
    /// Set while a collection trims shards.
    shard_cursor: Option<LogCursor>,
    /// What the collection has yet to compact, with the next one last.
    sparse: Vec<SparsePack>,
}

impl Trimmer {
    pub(crate) fn new(rules: &Rules, now: Timestamp) -> Self {
        Self::collecting_at(now.plus(rules.gc_interval_ms))
    }

    pub(crate) fn collecting_at(collect_at: Timestamp) -> Self {
        Self { is_limit_new: false, collect_at, shard_cursor: None, sparse: Vec::new() }
    }

    pub(crate) fn collect_at(&self) -> Timestamp {
        self.collect_at
    }

    pub(crate) fn is_idle(&self) -> bool {
        !self.is_limit_new && self.shard_cursor.is_none() && self.sparse.is_empty()
    }

    pub(crate) fn follow_rules(&mut self, old: &Rules, new: &Rules, now: Timestamp) {
        self.is_limit_new |= (old.max_length, old.max_length_bytes) != (new.max_length, new.max_length_bytes);
        self.collect_at = self.collect_at.min(now.plus(new.gc_interval_ms));
    }

    pub(crate) fn deadline(&self, queue: &QueueState) -> Option<Timestamp> {
        (queue.backlog.counts().all().count > 0).then_some(self.collect_at)
    }

    /// As [`Self::deadline`], for a queue to which nothing will be added, and only if there is something to do then.
    pub(crate) fn deadline_if_needed(&self, queue: &QueueState) -> Option<Timestamp> {
        if queue.rules.overflow == Overflow::DropHead && is_too_long(queue) {
            return Some(queue.now.time);
        }
        (shards_over(queue) > 0 || !queue.backlog.sparse_packs().is_empty()).then_some(self.collect_at)
    }

    pub(crate) fn trim(&mut self, queue: &mut QueueState) -> Step {
        if queue.rules.overflow == Overflow::DropHead || self.is_limit_new {
            while is_too_long(queue)
                && let Some(at) = queue.backlog.next_ready()?
            {
                settlement::remove(queue, at, Reason::MaxLength)?;
            }
            self.is_limit_new = false;
        }
        if self.collect_at <= queue.now.time {
            self.collect_at = queue.now.time.plus(queue.rules.gc_interval_ms);
            self.shard_cursor.get_or_insert_default();
            self.sparse = queue.backlog.sparse_packs();
        }
        if let Some(cursor) = &mut self.shard_cursor {
            trim_shards(queue, cursor)?;
            self.shard_cursor = None;
        }
        while let Some(&pack) = self.sparse.last() {
            queue.backlog.compact(pack, &mut queue.commits)?;
            self.sparse.pop();
        }
        self.sparse.shrink_to_fit();
        queue.backlog.find_oldest()
    }
}

fn is_too_long(queue: &QueueState) -> bool {
    queue.backlog.counts().ready().exceeds(queue.rules.max_length, queue.rules.max_length_bytes)
}

fn is_over(queue: &QueueState, shard: usize) -> bool {
    let waiting = queue.backlog.counts().waiting_in_shard(shard);
    waiting.exceeds(queue.rules.max_shard_message_count, queue.rules.max_shard_message_bytes)
}

fn shards_over(queue: &QueueState) -> usize {
    (0..queue.backlog.counts().shards()).filter(|shard| is_over(queue, *shard)).count()
}

fn trim_shards(queue: &mut QueueState, cursor: &mut LogCursor) -> Step {
    let mut shards_over = shards_over(queue);
    while shards_over > 0
        && let Some(at) = queue.backlog.next_waiting(cursor, MessageId::MAX)?
    {
        let shard = queue.backlog.message(at).shard();
        if is_over(queue, shard) {
            settlement::remove(queue, at, Reason::ShardLimit)?;
            shards_over -= usize::from(!is_over(queue, shard));
        } else {
            // Passing over a message is progress too, and so must end upkeep's turn in time.
            queue.commits.reserve(())?;
            queue.commits.charge(1);
        }
        cursor.step();
    }
    Ok(())
}
