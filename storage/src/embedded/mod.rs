//! [`EmbeddedStore`]: fjall in a local folder, with one fsync for all the batches that arrived during the last one.

mod folder;
mod journal;
mod reclaim;
#[cfg(test)]
mod tests;
mod watermark;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use async_trait::async_trait;
use bytes::Bytes;
use fjall::{
    AbstractTree, Database, DatabaseBuilder, Keyspace, KeyspaceCreateOptions, KvSeparationOptions, PersistMode,
    Readable,
};
use tokio::sync::oneshot;

use self::folder::Folder;
use self::journal::Flushed;
use self::reclaim::Reclaimer;
use self::watermark::Watermark;
use crate::{Batch, Direction, OpenError, Page, PageLimit, Store, StoreError, Write};

const CACHE_BYTES: u64 = 8 << 20;
const MEMTABLE_BYTES: u64 = 16 << 20;
/// The smallest journal that fjall accepts. It bounds both recovery time and the disk that an empty store takes.
const JOURNAL_BYTES: u64 = 64 << 20;
const BLOB_FILE_BYTES: u64 = 32 << 20;
/// How many tables and blob files are kept open. Others are opened as they are read.
const FILES_KEPT_OPEN: usize = 128;
/// A group stops taking batches at this size, so that a flood of them does not delay the first without bound.
const GROUP_BYTES: usize = 16 << 20;

/// Holds the number of the last group that was written.
const GROUP_COUNT_KEY: &[u8] = b"\xFFgroups";

type CommitResult = Result<(), StoreError>;
/// Each caller waits for its answer, so the channel holds at most one of these for each task that commits.
type Submission = (Batch, oneshot::Sender<CommitResult>);

pub struct EmbeddedStore {
    folder: Arc<Folder>,
    database: Database,
    keyspace: Keyspace,
    writer: Option<(mpsc::Sender<Submission>, JoinHandle<()>)>,
    _reclaimer: Reclaimer,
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
        let has_sealed = journals.len() > 1;
        if has_sealed {
            // fjall's workers would at once move the older journals to tables, after which no gap could be seen.
            check(&open_fjall(Database::builder(path).worker_threads_unchecked(0)).map_err(refused)?.1)?;
        }
        let (database, keyspace) = open_fjall(Database::builder(path)).map_err(refused)?;
        if !has_sealed {
            check(&keyspace)?;
        }
        let groups = keyspace.get(GROUP_COUNT_KEY).map_err(refused)?.map_or(0, |stored| group_count(&stored));
        if groups < watermark::read(path).map_err(|error| folder.refuse(error))? {
            return Err(folder.refuse(folder::lost_commits(&"its journal")));
        }
        let watermark = Watermark::open(path).map_err(|error| folder.refuse(error))?;
        let deletions = Arc::new(AtomicU64::new(0));
        let reclaimer = Reclaimer::start(keyspace.clone(), deletions.clone()).map_err(|error| folder.refuse(error))?;
        let (submissions, received) = mpsc::channel();
        let writer = Writer {
            folder: folder.clone(),
            database: database.clone(),
            keyspace: keyspace.clone(),
            groups,
            watermark,
            deletions,
            failure: None,
        };
        let thread = std::thread::Builder::new()
            .name("triq-commit".into())
            .spawn(move || writer.run(&received))
            .map_err(|error| folder.refuse(error))?;
        Ok(Self { folder, database, keyspace, writer: Some((submissions, thread)), _reclaimer: reclaimer })
    }

    async fn page(&self, range: Range<Bytes>, limit: PageLimit, direction: Direction) -> Result<Page, StoreError> {
        if range.is_empty() {
            return Ok(Page::default());
        }
        self.read(move |snapshot, keyspace| {
            let entries = snapshot.range(keyspace, range).map(fjall::Guard::into_inner);
            let entries = entries.map(|entry| entry.map(|(key, value)| (key.into(), value.into())));
            Page::fill_from(direction, entries, limit)
        })
        .await
    }

    /// Reads through a snapshot, which never shows half of a batch, and off the async threads, as it may wait for disk.
    async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(fjall::Snapshot, &Keyspace) -> fjall::Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        let (snapshot, keyspace, folder) = (self.database.snapshot(), self.keyspace.clone(), self.folder.clone());
        let read = move || read(snapshot, &keyspace).map_err(|error| folder.failed(&error));
        tokio::task::spawn_blocking(read).await.map_err(|error| StoreError::Failed(error.to_string()))?
    }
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

impl Drop for EmbeddedStore {
    fn drop(&mut self) {
        // The folder stays locked until the writer has let go of the database.
        if let Some((submissions, thread)) = self.writer.take() {
            drop(submissions);
            let _ = thread.join();
        }
    }
}

#[async_trait]
impl Store for EmbeddedStore {
    async fn get(&self, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        let key = key.to_vec();
        self.read(move |snapshot, keyspace| Ok(snapshot.get(keyspace, key)?.map(Bytes::from))).await
    }

    async fn scan(&self, range: Range<Bytes>, limit: PageLimit) -> Result<Page, StoreError> {
        self.page(range, limit, Direction::Forward).await
    }

    async fn scan_back(&self, range: Range<Bytes>, limit: PageLimit) -> Result<Page, StoreError> {
        self.page(range, limit, Direction::Backward).await
    }

    async fn commit(&self, batch: Batch) -> CommitResult {
        batch.check_limits(0, self.batch_bytes_max())?;
        let (answer, answered) = oneshot::channel();
        if let Some((submissions, _)) = &self.writer {
            // A failed send drops `answer`, which the wait below reports.
            let _ = submissions.send((batch, answer));
        }
        answered.await.unwrap_or_else(|_| Err(StoreError::Failed("its writer has stopped".into())))
    }
}

/// The only thread that writes, which is what makes checking a guard and applying its batch one step.
struct Writer {
    folder: Arc<Folder>,
    database: Database,
    keyspace: Keyspace,
    groups: u64,
    watermark: Watermark,
    deletions: Arc<AtomicU64>,
    /// After a failed write or fsync nobody knows what the disk holds, so nothing more is tried.
    failure: Option<StoreError>,
}

/// The final value of each key that a group of batches touches. `None` deletes it.
type Group = BTreeMap<Bytes, Option<Bytes>>;

impl Writer {
    fn run(mut self, submissions: &mpsc::Receiver<Submission>) {
        while let Ok(first) = submissions.recv() {
            let mut group = Group::new();
            let mut answers = Vec::new();
            let mut bytes = 0;
            for (batch, answer) in std::iter::once(first).chain(submissions.try_iter()) {
                bytes += batch.bytes();
                let outcome = self.stage(batch, &mut group).unwrap_or_else(|error| Err(self.fail(&error)));
                answers.push((answer, outcome));
                if bytes >= GROUP_BYTES {
                    break;
                }
            }
            if self.failure.is_none()
                && let Err(error) = self.write(group)
            {
                self.fail(&error);
            }
            for (answer, outcome) in answers {
                let _ = answer.send(self.failure.clone().map_or(outcome, Err));
            }
        }
    }

    fn stage(&self, batch: Batch, group: &mut Group) -> fjall::Result<CommitResult> {
        for (position, guard) in batch.guards.iter().enumerate() {
            let current = match group.get(&guard.key) {
                Some(staged) => staged.clone(),
                None => self.keyspace.get(&guard.key)?.map(Bytes::from),
            };
            if current != guard.expected {
                return Ok(Err(StoreError::GuardFailed(position)));
            }
        }
        for write in batch.writes {
            match write {
                Write::Put(key, value) => drop(group.insert(key, Some(value))),
                Write::Delete(key) => drop(group.insert(key, None)),
                Write::DeleteRange(range) => {
                    group.range_mut(range.clone()).for_each(|(_, staged)| *staged = None);
                    for entry in self.keyspace.range(range) {
                        group.insert(entry.key()?.into(), None);
                    }
                }
            }
        }
        Ok(Ok(()))
    }

    fn write(&mut self, group: Group) -> fjall::Result<()> {
        if group.is_empty() {
            return Ok(());
        }
        self.groups += 1;
        self.deletions.fetch_add(group.values().filter(|value| value.is_none()).count() as u64, Ordering::Relaxed);
        // fdatasync also covers a change of the journal's length, which is all the metadata that recovery needs.
        let mut batch = self.database.batch().durability(Some(PersistMode::SyncData));
        for (key, value) in group {
            match value {
                Some(value) => batch.insert(&self.keyspace, key, value),
                None => batch.remove(&self.keyspace, key),
            }
        }
        batch.insert(&self.keyspace, GROUP_COUNT_KEY, self.groups.to_be_bytes());
        batch.commit()?;
        Ok(self.watermark.set(self.groups)?)
    }

    fn fail(&mut self, error: &fjall::Error) -> StoreError {
        self.failure.get_or_insert_with(|| self.folder.failed(error)).clone()
    }
}
