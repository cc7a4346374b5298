//! [`Writer`]: the one thread that commits, with one fsync for all the batches that arrived during the last one.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use bytes::Bytes;
use fjall::{AbstractTree, Database, Keyspace, PersistMode, Snapshot};
use tokio::sync::{oneshot, watch};

use super::cleared::{self, ClearedRanges};
use super::folder::Folder;
use super::watermark::Watermark;
use super::{GROUP_COUNT_KEY, MEMTABLE_BYTES};
use crate::{Batch, StoreError, Write};

/// A group stops taking batches at this size, so that a flood of them does not delay the first without bound.
const GROUP_BYTES: usize = 16 << 20;
/// A flush that has failed never ends, and only the next write reports that.
const FLUSH_WAIT_MAX: Duration = Duration::from_secs(1);

pub(super) type CommitResult = Result<(), StoreError>;
/// Each caller waits for its answer, so the channel holds at most one of these for each task that commits.
pub(super) type Submission = (Job, oneshot::Sender<CommitResult>);
/// The final value of each key that a group of batches touches. `None` deletes it.
pub(super) type Group = BTreeMap<Bytes, Option<Bytes>>;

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

/// One state of the store, with the ranges that a read of it must skip. The writer publishes one only while there are
/// such ranges, because a snapshot that is kept stops fjall from freeing what has been overwritten since.
#[derive(Clone)]
pub(super) struct View {
    pub snapshot: Snapshot,
    pub cleared: Arc<ClearedRanges>,
}

/// Being the only thread that writes is what makes checking a guard and applying its batch one step.
pub(super) struct Writer {
    folder: Arc<Folder>,
    database: Database,
    keyspace: Keyspace,
    groups: u64,
    /// Whether the last group was written without an fsync.
    has_unsynced: bool,
    watermark: Watermark,
    deletions: Arc<AtomicU64>,
    cleared: Arc<ClearedRanges>,
    /// The keys that were written into cleared ranges since the sweeper's last step, which it may not have seen.
    unswept: Vec<Bytes>,
    /// Dropped when the store fails, which wakes whoever waits for a change.
    view: Option<watch::Sender<Option<View>>>,
    /// After a failed write or fsync nobody knows what the disk holds, so nothing more is tried.
    failure: Option<StoreError>,
}

impl Writer {
    pub(super) fn new(
        folder: Arc<Folder>,
        (database, keyspace): (Database, Keyspace),
        (groups, watermark): (u64, Watermark),
        deletions: Arc<AtomicU64>,
        view: watch::Sender<Option<View>>,
    ) -> fjall::Result<Self> {
        let (cleared, unswept, view) = (Arc::new(ClearedRanges::load(&keyspace)?), Vec::new(), Some(view));
        let writer = Self {
            folder,
            database,
            keyspace,
            groups,
            has_unsynced: false,
            watermark,
            deletions,
            cleared,
            unswept,
            view,
            failure: None,
        };
        writer.publish_view();
        Ok(writer)
    }

    /// `wake_sweeper` is called after each group that leaves ranges to sweep.
    pub(super) fn run(mut self, submissions: &mpsc::Receiver<Submission>, wake_sweeper: impl Fn()) {
        while let Ok(first) = submissions.recv() {
            let (mut group, mut answers, mut bytes) = (Group::new(), Vec::new(), 0);
            let (was_clear, mut needs_sync) = (self.cleared.is_empty(), false);
            for (job, answer) in std::iter::once(first).chain(submissions.try_iter()) {
                let outcome = match job {
                    Job::Commit { batch, needs_sync: this_one } => {
                        (bytes, needs_sync) = (bytes + batch.bytes(), needs_sync || this_one);
                        self.stage(batch, &mut group)
                    }
                    Job::Sweep(swept) => swept.map(|swept| self.stage_sweep(swept, &mut group)).map(Ok),
                };
                answers.push((answer, outcome.unwrap_or_else(|error| Err(self.fail(&error)))));
                if bytes >= GROUP_BYTES {
                    break;
                }
            }
            if was_clear && !self.cleared.is_empty() {
                // A fresh snapshot may soon show the group's writes, while its reader knows nothing of the ranges.
                self.set_view(Some(View { snapshot: self.database.snapshot(), cleared: Arc::default() }));
            }
            if self.failure.is_none()
                && let Err(error) = self.write(group, needs_sync)
            {
                self.fail(&error);
            }
            if !(was_clear && self.cleared.is_empty()) {
                self.publish_view();
                wake_sweeper();
            }
            for (answer, outcome) in answers {
                // A caller that has stopped waiting needs no answer.
                let _ = answer.send(self.failure.clone().map_or(outcome, Err));
            }
            self.wait_for_flushes();
        }
    }

    /// Allows one memtable that is being flushed and one that is filling. fjall itself would let five and more pile up.
    fn wait_for_flushes(&self) {
        let is_behind = || {
            self.keyspace.sealed_memtable_count() > 1 || self.keyspace.tree.active_memtable().size() > MEMTABLE_BYTES
        };
        let began = Instant::now();
        while self.failure.is_none() && is_behind() && began.elapsed() < FLUSH_WAIT_MAX {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    fn stage(&mut self, batch: Batch, group: &mut Group) -> fjall::Result<CommitResult> {
        for (position, guard) in batch.guards.iter().enumerate() {
            let current = match group.get(&guard.key) {
                Some(staged) => staged.clone(),
                None if self.cleared.contains(&guard.key) => None,
                None => self.keyspace.get(&guard.key)?.map(Bytes::from),
            };
            if current != guard.expected {
                return Ok(Err(StoreError::GuardFailed(position)));
            }
        }
        for write in batch.writes {
            match write {
                Write::Put(key, value) => {
                    if self.cleared.contains(&key) {
                        Arc::make_mut(&mut self.cleared).remove(&(key.clone()..cleared::key_after(&key)), group);
                        self.unswept.push(key.clone());
                    }
                    group.insert(key, Some(value));
                }
                Write::Delete(key) => drop(group.insert(key, None)),
                Write::DeleteRange(range) => {
                    let range = cleared::clamp(range);
                    if !range.is_empty() {
                        group.range_mut(range.clone()).for_each(|(_, staged)| *staged = None);
                        Arc::make_mut(&mut self.cleared).add(range, group);
                    }
                }
            }
        }
        Ok(Ok(()))
    }

    fn stage_sweep(&mut self, swept: Swept, group: &mut Group) {
        // A key that has been written again is no longer in a cleared range, unless it has been cleared again too.
        let keys = swept.keys.into_iter().chain(std::mem::take(&mut self.unswept));
        group.extend(keys.filter(|key| self.cleared.contains(key)).map(|key| (key, None)));
        swept.ranges.iter().for_each(|range| Arc::make_mut(&mut self.cleared).remove(range, group));
    }

    /// A group of the sweeper's alone needs no fsync: if it is lost, the same keys are swept again.
    fn write(&mut self, group: Group, needs_sync: bool) -> fjall::Result<()> {
        // Even a commit that writes nothing confirms those before it, and its guards may rest on them.
        if group.is_empty() && !(needs_sync && self.has_unsynced) {
            return Ok(());
        }
        (self.groups, self.has_unsynced) = (self.groups + 1, !needs_sync);
        self.deletions.fetch_add(group.values().filter(|value| value.is_none()).count() as u64, Ordering::Relaxed);
        // fdatasync also covers a change of the journal's length, which is all the metadata that recovery needs.
        let durability = if needs_sync { PersistMode::SyncData } else { PersistMode::Buffer };
        let mut batch = self.database.batch().durability(Some(durability));
        for (key, value) in group {
            match value {
                // The value is copied, since a slice in a memtable would keep the whole of a large body in memory.
                Some(value) => batch.insert(&self.keyspace, key, &value[..]),
                None => batch.remove(&self.keyspace, key),
            }
        }
        batch.insert(&self.keyspace, GROUP_COUNT_KEY, self.groups.to_be_bytes());
        batch.commit()?;
        if needs_sync {
            self.watermark.set(self.groups)?;
        }
        Ok(())
    }

    fn publish_view(&self) {
        let view = || View { snapshot: self.database.snapshot(), cleared: self.cleared.clone() };
        self.set_view((!self.cleared.is_empty()).then(view));
    }

    fn set_view(&self, view: Option<View>) {
        if let Some(published) = &self.view {
            published.send_replace(view);
        }
    }

    fn fail(&mut self, error: &fjall::Error) -> StoreError {
        self.view = None;
        self.failure.get_or_insert_with(|| self.folder.failed(error)).clone()
    }
}
