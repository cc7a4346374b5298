//! [`EmbeddedStore`]: fjall in a local folder, with one fsync for all the batches that arrived during the last one.

mod background;
mod cleared;
mod folder;
mod journal;
mod old_files;
mod pipeline;
#[cfg(test)]
mod range_tests;
mod reader;
mod reclaim;
mod space;
mod staging;
mod sweeper;
#[cfg(test)]
mod tests;
mod watermark;
mod writer;

use std::ops::Range;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, mpsc};

use async_trait::async_trait;
use bytes::Bytes;
use fjall::{AbstractTree, Database, DatabaseBuilder, Keyspace, KeyspaceCreateOptions, KvSeparationOptions};
use tokio::sync::{oneshot, watch};

use self::background::Background;
use self::folder::Folder;
use self::journal::Flushed;
use self::pipeline::Pipeline;
use self::reader::Reader;
use self::reclaim::Reclaimer;
use self::staging::{CommitResult, Job, Staging, Submission};
use self::watermark::Watermark;
use self::writer::{View, Writer};
use crate::{Batch, Direction, OpenError, Page, PageLimit, Snapshot, Store, StoreError, StoreStatus, Write};

const CACHE_BYTES: u64 = 8 << 20;
const MEMTABLE_BYTES: u64 = 16 << 20;
/// The smallest journal that fjall accepts. It bounds both recovery time and the disk that an empty store takes.
const JOURNAL_BYTES: u64 = 64 << 20;
const BLOB_FILE_BYTES: u64 = 32 << 20;
/// How many tables and blob files are kept open. Others are opened as they are read.
const FILES_KEPT_OPEN: usize = 128;
/// While this many ranges wait for the sweeper, a commit that deletes another waits too.
const CLEARED_RANGES_MAX: usize = 4096;

/// Holds the number of the last group that was written.
const GROUP_COUNT_KEY: &[u8] = b"\xFFgroups";

/// Fields drop in order. Staging ends once the sweeper and `submissions` are gone, and the folder stays locked until
/// all four threads have let go of the database.
pub struct EmbeddedStore {
    #[cfg_attr(not(test), expect(dead_code, reason = "only tests stop it before the store is dropped"))]
    sweeper: Option<Background>,
    _reclaimer: Background,
    submissions: mpsc::Sender<Submission>,
    _stager: Background,
    _writer: Background,
    view: watch::Receiver<Option<View>>,
    folder: Arc<Folder>,
    database: Database,
    keyspace: Keyspace,
}

impl EmbeddedStore {
    /// Opens or creates the store in `folder`, and locks it against other processes.
    pub fn open(path: &Path) -> Result<Self, OpenError> {
        let folder = Arc::new(Folder::new(path));
        let journals = folder.prepare()?;
        let refused = |error| match error {
            fjall::Error::Locked => OpenError::Locked(path.into()),
            error => folder.refuse(folder.describe(&error)),
        };
        let check = |keyspace: &Keyspace| match (journals.first(), flushed(keyspace).map_err(refused)?) {
            (Some(oldest), flushed) if !oldest.follows(&flushed) => Err(folder.refuse(format!(
                "{} is damaged, or the journal before it is missing; restore a backup",
                oldest.path.display()
            ))),
            _ => Ok(()),
        };
        // A folder that does not exist yet has no merges to put off.
        let free_bytes = space::free_bytes(path).unwrap_or(u64::MAX);
        let is_inspected_first = journals.len() > 1 || !journals.is_empty() && free_bytes < space::AMPLE_BYTES;
        if is_inspected_first {
            // fjall's workers would at once move the older journals to tables, after which no gap could be seen. They
            // would also start any merge that is due, whether or not it fits on the disk.
            let (_database, keyspace) =
                open_fjall(Database::builder(path).worker_threads_unchecked(0)).map_err(refused)?;
            check(&keyspace)?;
            postpone_large_merges(path, &keyspace).map_err(refused)?;
        }
        let (database, keyspace) = open_fjall(Database::builder(path)).map_err(refused)?;
        if !is_inspected_first {
            check(&keyspace)?;
        }
        let groups = keyspace.get(GROUP_COUNT_KEY).map_err(refused)?.map_or(0, |stored| group_count(&stored));
        if groups < watermark::read(path).map_err(|error| folder.refuse(error))? {
            return Err(folder.refuse(folder::lost_commits(&"its journal")));
        }
        let watermark = Watermark::open(path).map_err(|error| folder.refuse(error))?;
        let (deletions, (published, view)) = (Arc::new(AtomicU64::new(0)), watch::channel(None));
        let trees = (database.clone(), keyspace.clone());
        let writer = Writer::new(folder.clone(), trees, (groups, watermark), deletions.clone(), published);
        Self::start(writer.map_err(refused)?, view, deletions, folder.clone(), (database, keyspace))
            .map_err(|error| folder.refuse(error))
    }

    fn start(
        writer: Writer,
        view: watch::Receiver<Option<View>>,
        deletions: Arc<AtomicU64>,
        folder: Arc<Folder>,
        (database, keyspace): (Database, Keyspace),
    ) -> std::io::Result<Self> {
        let path = keyspace.path().to_owned();
        let free_bytes = move || space::free_bytes(&path);
        let reclaimer = Reclaimer { database: database.clone(), keyspace: keyspace.clone(), free_bytes };
        let reclaimer = Background::start("triq-reclaim", move |signals| reclaimer.run(&deletions, signals))?;
        let (submissions, received) = mpsc::channel();
        let (swept, seen, to_writer) = (keyspace.clone(), view.clone(), submissions.clone());
        let sweeper = Background::start("triq-sweep", move |signals| sweeper::run(&swept, &seen, &to_writer, signals))?;
        let pipeline = Arc::new(Pipeline::new(Staging::new(keyspace.clone(), writer.cleared()), writer));
        let (shared, wake_sweeper) = (pipeline.clone(), sweeper.waker());
        let _writer =
            Background::start("triq-write", move |signals| shared.write_when_handed_over(signals, wake_sweeper))?;
        let (hand_over, wake_sweeper) = (_writer.waker(), sweeper.waker());
        let _stager = Background::start("triq-commit", move |_| pipeline.stage(&received, hand_over, wake_sweeper))?;
        let sweeper = Some(sweeper);
        Ok(Self { sweeper, _reclaimer: reclaimer, submissions, _stager, _writer, view, folder, database, keyspace })
    }

    /// Reads go through a snapshot, which never shows half of a batch.
    fn reader(&self) -> Reader {
        // The snapshot is taken under the borrow, so that the writer cannot clear a range between the two.
        let published = self.view.borrow();
        let view =
            published.clone().unwrap_or_else(|| View { snapshot: self.database.snapshot(), cleared: Arc::default() });
        Reader { view, keyspace: self.keyspace.clone(), folder: self.folder.clone() }
    }

    async fn commit_batch(&self, batch: Batch, needs_sync: bool) -> CommitResult {
        batch.check_limits(0, self.batch_bytes_max())?;
        if batch.writes.iter().any(|write| matches!(write, Write::DeleteRange(_))) {
            let has_room = |view: &Option<View>| view.as_ref().is_none_or(|it| it.cleared.len() < CLEARED_RANGES_MAX);
            // The wait fails only if the store has, and the writer then answers with the cause.
            let _ = self.view.clone().wait_for(has_room).await;
        }
        self.submit(Job::Commit { batch, needs_sync }).await
    }

    async fn submit(&self, job: Job) -> CommitResult {
        let stopped = || StoreError::Failed("its writer has stopped".into());
        let (answer, answered) = oneshot::channel();
        self.submissions.send((job, answer)).map_err(|_| stopped())?;
        answered.await.map_err(|_| stopped())?
    }
}

/// Must be called before fjall's workers run. Opening the store has removed the output of any merge that failed.
fn postpone_large_merges(path: &Path, keyspace: &Keyspace) -> fjall::Result<()> {
    if space::is_merge_at_risk(keyspace, space::free_bytes(path)?) {
        if keyspace.l0_table_count() == 0 {
            // A new level needs a table to start with.
            keyspace.tree.flush_active_memtable(0)?;
        }
        space::start_new_level(keyspace)?;
    }
    Ok(())
}

fn open_fjall(builder: DatabaseBuilder<Database>) -> fjall::Result<(Database, Keyspace)> {
    let database = builder
        .cache_size(CACHE_BYTES)
        .max_cached_files(Some(FILES_KEPT_OPEN))
        .max_journaling_size(JOURNAL_BYTES)
        .open()?;
    let keyspace = database.keyspace("triq", || {
        KeyspaceCreateOptions::default()
            .max_memtable_size(MEMTABLE_BYTES)
            .with_kv_separation(Some(KvSeparationOptions::default().file_target_size(BLOB_FILE_BYTES)))
    })?;
    Ok((database, keyspace))
}

fn group_count(stored: &[u8]) -> u64 {
    stored.first_chunk().copied().map_or(0, u64::from_be_bytes)
}

/// Reads the tables alone, since what the journals have added would hide a gap between the two.
fn flushed(keyspace: &Keyspace) -> fjall::Result<Flushed> {
    let (mut flushed, key) = (Flushed { group: 0, sequence: None }, fjall::UserKey::from(GROUP_COUNT_KEY));
    for table in keyspace.tree.current_version().iter_tables() {
        flushed.sequence = flushed.sequence.max(Some(table.get_highest_seqno()));
        if let Some(newest) = table.range(key.clone()..=key.clone()).next().transpose()? {
            flushed.group = flushed.group.max(group_count(&newest.value));
        }
    }
    Ok(flushed)
}

#[async_trait]
impl Store for EmbeddedStore {
    async fn get(&self, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        self.reader().get(key.to_vec()).await
    }

    async fn scan(&self, range: Range<Bytes>, limit: PageLimit) -> Result<Page, StoreError> {
        self.reader().page(range, limit, Direction::Forward).await
    }

    async fn scan_back(&self, range: Range<Bytes>, limit: PageLimit) -> Result<Page, StoreError> {
        self.reader().page(range, limit, Direction::Backward).await
    }

    async fn commit(&self, batch: Batch) -> CommitResult {
        self.commit_batch(batch, true).await
    }

    async fn commit_unsynced(&self, batch: Batch) -> CommitResult {
        self.commit_batch(batch, false).await
    }

    fn snapshot(&self) -> Option<Box<dyn Snapshot>> {
        Some(Box::new(self.reader()))
    }

    async fn status(&self) -> StoreStatus {
        match space::free_bytes(self.keyspace.path()) {
            Ok(bytes) => StoreStatus { free_bytes: Some(bytes), problem: None },
            Err(error) => StoreStatus { free_bytes: None, problem: Some(format!("cannot measure its disk: {error}")) },
        }
    }
}
