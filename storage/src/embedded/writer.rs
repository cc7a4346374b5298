//! [`Writer`]: writes one group of batches with one fsync, and then answers them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use fjall::{AbstractTree, Database, Keyspace, PersistMode, Snapshot};
use tokio::sync::watch;

use super::cleared::ClearedRanges;
use super::folder::Folder;
use super::staging::{Group, Writes};
use super::watermark::Watermark;
use super::{GROUP_COUNT_KEY, MEMTABLE_BYTES};
use crate::StoreError;

/// A flush that has failed never ends, and only the next write reports that.
const FLUSH_WAIT_MAX: Duration = Duration::from_secs(1);

/// One state of the store, with the ranges that a read of it must skip. The writer publishes one only while there are
/// such ranges, because a snapshot that is kept stops fjall from freeing what has been overwritten since.
#[derive(Clone)]
pub(super) struct View {
    pub snapshot: Snapshot,
    pub cleared: Arc<ClearedRanges>,
}

pub(super) struct Writer {
    folder: Arc<Folder>,
    database: Database,
    keyspace: Keyspace,
    groups: u64,
    /// Whether the last group was written without an fsync.
    has_unsynced: bool,
    watermark: Watermark,
    deletions: Arc<AtomicU64>,
    /// As they stand on disk.
    cleared: Arc<ClearedRanges>,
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
        let (cleared, view) = (Arc::new(ClearedRanges::load(&keyspace)?), Some(view));
        let writer = Self {
            folder,
            database,
            keyspace,
            groups,
            has_unsynced: false,
            watermark,
            deletions,
            cleared,
            view,
            failure: None,
        };
        writer.publish_view();
        Ok(writer)
    }

    pub(super) fn cleared(&self) -> Arc<ClearedRanges> {
        self.cleared.clone()
    }

    pub(super) fn commit(&mut self, Group { writes, cleared, needs_sync, outcomes }: Group, wake_sweeper: impl Fn()) {
        let decide =
            |(answer, outcome): (_, fjall::Result<_>)| (answer, outcome.unwrap_or_else(|it| Err(self.fail(&it))));
        let answers: Vec<_> = outcomes.into_iter().map(decide).collect();
        let was_clear = std::mem::replace(&mut self.cleared, cleared).is_empty();
        if was_clear && !self.cleared.is_empty() {
            // A fresh snapshot may soon show the group's writes, while its reader knows nothing of the ranges.
            self.set_view(Some(View { snapshot: self.database.snapshot(), cleared: Arc::default() }));
        }
        if self.failure.is_none()
            && let Err(error) = self.write(&writes, needs_sync)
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

    /// A group of the sweeper's alone needs no fsync: if it is lost, the same keys are swept again.
    fn write(&mut self, group: &Writes, needs_sync: bool) -> fjall::Result<()> {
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
                // Both are copied, since a slice in a memtable would keep the whole of a large body in memory.
                Some(value) => batch.insert(&self.keyspace, &key[..], &value[..]),
                None => batch.remove(&self.keyspace, &key[..]),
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
