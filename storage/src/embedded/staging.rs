//! [`Staging`]: checks guards, and gathers the batches that pass into the group that is written next.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use fjall::Keyspace;
use tokio::sync::oneshot;

use super::cleared::{self, ClearedRanges};
use crate::{Batch, StoreError, Write};

/// A group stops taking batches at this size, so that a flood of them does not delay the first without bound.
const GROUP_BYTES: usize = 16 << 20;

pub(super) type CommitResult = Result<(), StoreError>;
/// Each caller waits for its answer, so the channel holds at most one of these for each task that commits.
pub(super) type Submission = (Job, oneshot::Sender<CommitResult>);
/// The final value of each key that a group of batches touches. `None` deletes it.
pub(super) type Writes = BTreeMap<Bytes, Option<Bytes>>;

pub(super) enum Job {
    Commit {
        batch: Batch,
        needs_sync: bool,
    },
    /// One step of the sweeper, or the error that it met while reading.
    Sweep(fjall::Result<Swept>),
}

/// Parts of cleared ranges, and all the keys that the sweeper found in them.
#[derive(Default)]
pub(super) struct Swept {
    pub ranges: Vec<Range<Bytes>>,
    pub keys: Vec<Bytes>,
}

/// Jobs that share one write and one fsync.
pub(super) struct Group {
    pub writes: Arc<Writes>,
    /// As they stand after these writes.
    pub cleared: Arc<ClearedRanges>,
    pub needs_sync: bool,
    /// What each job is told if the write succeeds. An error is one of reading, and fails the store.
    pub outcomes: Vec<(oneshot::Sender<CommitResult>, fjall::Result<CommitResult>)>,
}

/// All writes pass through here in turn, which is what makes checking a guard and applying its batch one step.
pub(super) struct Staging {
    keyspace: Keyspace,
    writes: Writes,
    bytes: usize,
    needs_sync: bool,
    outcomes: Vec<(oneshot::Sender<CommitResult>, fjall::Result<CommitResult>)>,
    /// Those of the group that is being written, which the keyspace does not show yet.
    being_written: Option<Arc<Writes>>,
    cleared: Arc<ClearedRanges>,
    /// The keys that were written into cleared ranges since the sweeper's last step, which it may not have seen.
    unswept: Vec<Bytes>,
}

impl Staging {
    pub(super) fn new(keyspace: Keyspace, cleared: Arc<ClearedRanges>) -> Self {
        let (writes, outcomes, unswept) = Default::default();
        Self { keyspace, writes, bytes: 0, needs_sync: false, outcomes, being_written: None, cleared, unswept }
    }

    pub(super) fn jobs(&self) -> usize {
        self.outcomes.len()
    }

    pub(super) fn is_full(&self) -> bool {
        self.bytes >= GROUP_BYTES
    }

    pub(super) fn add(&mut self, (job, answer): Submission) {
        let outcome = match job {
            Job::Commit { batch, needs_sync } => {
                (self.bytes, self.needs_sync) = (self.bytes + batch.bytes(), self.needs_sync || needs_sync);
                self.add_batch(batch)
            }
            Job::Sweep(swept) => swept.map(|swept| self.add_sweep(swept)).map(Ok),
        };
        self.outcomes.push((answer, outcome));
    }

    /// Call it only when the group before has been written, and again until it gives `None`.
    pub(super) fn take_group(&mut self) -> Option<Group> {
        self.being_written = (self.jobs() > 0).then(|| Arc::new(std::mem::take(&mut self.writes)));
        self.bytes = 0;
        Some(Group {
            writes: self.being_written.clone()?,
            cleared: self.cleared.clone(),
            needs_sync: std::mem::take(&mut self.needs_sync),
            outcomes: std::mem::take(&mut self.outcomes),
        })
    }

    fn current(&self, key: &Bytes) -> fjall::Result<Option<Bytes>> {
        if let Some(staged) = self.writes.get(key) {
            return Ok(staged.clone());
        }
        match self.being_written.as_ref().and_then(|writes| writes.get(key)) {
            _ if self.cleared.contains(key) => Ok(None),
            Some(written) => Ok(written.clone()),
            None => Ok(self.keyspace.get(key)?.map(Bytes::from)),
        }
    }

    fn add_batch(&mut self, batch: Batch) -> fjall::Result<CommitResult> {
        for (position, guard) in batch.guards.iter().enumerate() {
            if self.current(&guard.key)? != guard.expected {
                return Ok(Err(StoreError::GuardFailed(position)));
            }
        }
        let writes = &mut self.writes;
        for write in batch.writes {
            match write {
                Write::Put(key, value) => {
                    if self.cleared.contains(&key) {
                        Arc::make_mut(&mut self.cleared).remove(&(key.clone()..cleared::key_after(&key)), writes);
                        self.unswept.push(key.clone());
                    }
                    writes.insert(key, Some(value));
                }
                Write::Delete(key) => drop(writes.insert(key, None)),
                Write::DeleteRange(range) => {
                    let range = cleared::clamp(range);
                    if !range.is_empty() {
                        writes.range_mut(range.clone()).for_each(|(_, staged)| *staged = None);
                        Arc::make_mut(&mut self.cleared).add(range, writes);
                    }
                }
            }
        }
        Ok(Ok(()))
    }

    fn add_sweep(&mut self, swept: Swept) {
        // A key that has been written again is no longer in a cleared range, unless it has been cleared again too.
        let keys = swept.keys.into_iter().chain(std::mem::take(&mut self.unswept));
        self.writes.extend(keys.filter(|key| self.cleared.contains(key)).map(|key| (key, None)));
        swept.ranges.iter().for_each(|range| Arc::make_mut(&mut self.cleared).remove(range, &mut self.writes));
    }
}
