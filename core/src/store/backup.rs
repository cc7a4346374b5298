//! A backup: one state of the whole store as one file, which restores into any kind of store.
//!
//! After [`HEADING`] come blocks. Each is its length in four bytes, that many bytes of entries, and a checksum that goes
//! on from the block before, so that no block can be missing or out of place. An empty block ends the file.

use std::io::{ErrorKind, Read, Seek};
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use triq_storage::{Batch, PageLimit, Snapshot, Store, StoreError};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::layout::{self, FORMAT_VERSION};

const HEADING: &[u8] = b"triq backup 1\n";
/// Small enough for one commit of any store.
const BLOCK: PageLimit = PageLimit { entries: 2000, bytes: 256 << 10 };
/// With the entry that passes [`BLOCK`], and the lengths of all.
const BLOCK_BYTES_MAX: usize = 512 << 10;
/// Stands in place of the format version until a restore has ended, so that no node starts on half of one.
pub(crate) const UNFINISHED: &[u8] = b"restoring";
const ATTEMPTS_MAX: u32 = 30;
const RETRY_PAUSE: Duration = Duration::from_millis(500);

type Entries = Vec<(Bytes, Bytes)>;

/// Keys that start with 0xFF are the store's own.
fn everything() -> Range<Bytes> {
    Bytes::new()..Bytes::from_static(b"\xFF")
}

/// A backup that is being made. While it exists, the store cannot free what has been deleted since it began.
pub struct Backup {
    snapshot: Box<dyn Snapshot>,
    /// `None` once all has been read.
    unread: Option<Range<Bytes>>,
    checksum: Option<u64>,
    has_ended: bool,
}

impl Backup {
    /// `None` if the store cannot show one state of itself for that long, as FoundationDB cannot.
    pub(crate) fn begin(store: &dyn Store) -> Option<Self> {
        Some(Self { snapshot: store.snapshot()?, unread: Some(everything()), checksum: None, has_ended: false })
    }

    /// The next part of the file, or `None` after its end.
    pub async fn next_part(&mut self) -> Result<Option<Bytes>, StoreError> {
        let Some(checksum) = self.checksum else {
            self.checksum = Some(0);
            return Ok(Some(Bytes::from_static(HEADING)));
        };
        if self.has_ended {
            return Ok(None);
        }
        let mut entries = Entries::new();
        if let Some(range) = self.unread.take() {
            let page = self.snapshot.scan(range.clone(), BLOCK).await?;
            self.unread = page.resume_at().map(|next| next..range.end);
            entries = page.entries;
        }
        self.has_ended = entries.is_empty();
        let content = if self.has_ended { Bytes::new() } else { layout::encode_sized(&entries, BLOCK.bytes) };
        let checksum = *self.checksum.insert(xxh3_64_with_seed(&content, checksum));
        Ok(Some([&(content.len() as u32).to_be_bytes(), &content[..], &checksum.to_be_bytes()].concat().into()))
    }
}

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RestoreError {
    #[error("it is not a backup of triq")]
    NoBackup,
    #[error("it is cut short")]
    CutShort,
    #[error("it is damaged")]
    Damaged,
    #[error("it has format version {0}, and this triq reads up to version {FORMAT_VERSION}; use a newer triq")]
    NewerFormat(String),
    #[error("the store is not empty")]
    NotEmpty,
    #[error("another restore is writing to the store")]
    Overtaken,
    #[error(transparent)]
    Io(std::io::Error),
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl From<std::io::Error> for RestoreError {
    fn from(error: std::io::Error) -> Self {
        if error.kind() == ErrorKind::UnexpectedEof { Self::CutShort } else { Self::Io(error) }
    }
}

/// Reads a backup's blocks, and checks each.
struct Blocks<R> {
    file: R,
    checksum: u64,
    bytes_read: u64,
}

impl<R: Read> Blocks<R> {
    fn open(mut file: R) -> Result<Self, RestoreError> {
        let mut heading = Vec::new();
        file.by_ref().take(HEADING.len() as u64).read_to_end(&mut heading)?;
        (heading == HEADING).then_some(Self { file, checksum: 0, bytes_read: 0 }).ok_or(RestoreError::NoBackup)
    }

    fn next(&mut self) -> Result<Option<Entries>, RestoreError> {
        let (mut length, mut checksum) = ([0; 4], [0; 8]);
        self.file.read_exact(&mut length)?;
        let length = Some(u32::from_be_bytes(length) as usize).filter(|length| *length <= BLOCK_BYTES_MAX);
        let mut content = vec![0; length.ok_or(RestoreError::Damaged)?];
        self.file.read_exact(&mut content)?;
        self.file.read_exact(&mut checksum)?;
        self.checksum = xxh3_64_with_seed(&content, self.checksum);
        self.bytes_read += content.len() as u64;
        if self.checksum != u64::from_be_bytes(checksum) || content.is_empty() && self.file.read(&mut [0])? > 0 {
            return Err(RestoreError::Damaged);
        }
        (!content.is_empty()).then(|| postcard::from_bytes(&content).map_err(|_| RestoreError::Damaged)).transpose()
    }
}

/// A backup that has been read to its end and found whole.
pub struct CheckedBackup<R> {
    file: R,
    format: Bytes,
    bytes: u64,
}

impl<R: Read + Seek> CheckedBackup<R> {
    pub fn check(mut file: R) -> Result<Self, RestoreError> {
        let (mut blocks, mut format) = (Blocks::open(&mut file)?, None);
        while let Some(entries) = blocks.next()? {
            format = format.or(entries.into_iter().find(|(key, _)| **key == *layout::format()).map(|(_, value)| value));
        }
        let (format, bytes) = (format.ok_or(RestoreError::Damaged)?, blocks.bytes_read);
        match String::from_utf8_lossy(&format) {
            text if text.parse().is_ok_and(|version: u32| version <= FORMAT_VERSION) => {}
            text => return Err(RestoreError::NewerFormat(text.escape_debug().to_string())),
        }
        Ok(Self { file, format, bytes })
    }

    /// For a store that is empty, or has what an unfinished restore has left. `progress` is told how many bytes are done,
    /// and of how many.
    pub async fn restore(mut self, store: &dyn Store, mut progress: impl FnMut(u64, u64)) -> Result<(), RestoreError> {
        let key = Bytes::from(layout::format());
        let found = persist(async || store.get(&key).await).await?;
        let is_empty =
            persist(async || store.scan(everything(), PageLimit::entries(1)).await).await?.entries.is_empty();
        if !is_empty && !found.as_ref().is_some_and(|found| found.starts_with(UNFINISHED)) {
            return Err(RestoreError::NotEmpty);
        }
        // Every commit rests on a mark of this restore's own, so one that lands late, or another's, changes nothing.
        let mark = Bytes::from([UNFINISHED, &fastrand::u64(..).to_be_bytes()].concat());
        let mut batch = Batch::default();
        batch.guard(key.clone(), found).delete_range(everything()).put(key.clone(), mark.clone());
        commit(store, batch, &mark).await?;
        self.file.rewind()?;
        let mut blocks = Blocks::open(&mut self.file)?;
        while let Some(entries) = blocks.next()? {
            let mut batch = Batch::default();
            batch.guard(key.clone(), Some(mark.clone()));
            entries.into_iter().filter(|(other, _)| *other != key).for_each(|(key, value)| _ = batch.put(key, value));
            commit(store, batch, &mark).await?;
            progress(blocks.bytes_read, self.bytes);
        }
        let mut batch = Batch::default();
        batch.guard(key.clone(), Some(mark)).put(key, self.format.clone());
        commit(store, batch, &self.format).await
    }
}

/// `outcome` is what the format's key holds once the batch has been committed.
async fn commit(store: &dyn Store, batch: Batch, outcome: &Bytes) -> Result<(), RestoreError> {
    match persist(async || store.commit(batch.clone()).await).await {
        // An earlier attempt may have landed after all.
        Err(StoreError::GuardFailed(_)) => {
            let found = persist(async || store.get(&layout::format()).await).await?;
            (found.as_ref() == Some(outcome)).then_some(()).ok_or(RestoreError::Overtaken)
        }
        other => Ok(other?),
    }
}

async fn persist<T>(attempt: impl AsyncFn() -> Result<T, StoreError>) -> Result<T, StoreError> {
    for _ in 1..ATTEMPTS_MAX {
        match attempt().await {
            Err(error) if error.is_passing() => tokio::time::sleep(RETRY_PAUSE).await,
            outcome => return outcome,
        }
    }
    attempt().await
}
