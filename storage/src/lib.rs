//! Ordered bytes with atomic, guarded batches: all that triq asks of a store.
//!
//! The contract of [`Store`] is FoundationDB's, and every store enforces it, so that code which works on a laptop also
//! works in a cluster:
//!
//! - Keys, values and batches have size limits ([`KEY_BYTES_MAX`], [`VALUE_BYTES_MAX`], [`BATCH_BYTES_MAX`]).
//! - Keys that start with 0xFF are the store's own.
//! - A batch applies whole or not at all, and only if all its guards hold. `Ok` means that it is durable.
//! - A read sees every batch that was confirmed before the read began, and never part of a batch.
//! - A scan returns one page. Two pages are two reads, and may see different states.
//! - A commit may end with [`StoreError::OutcomeUnknown`], and may then still land later.

mod batch;
mod embedded;
mod error;
#[cfg(feature = "fdb")]
mod fdb;
mod memory;
#[cfg(any(feature = "fdb", test))]
mod sharing;

use std::convert::Infallible;
use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;

pub use batch::{BATCH_BYTES_MAX, Batch, Guard, KEY_BYTES_MAX, VALUE_BYTES_MAX, Write};
pub use embedded::EmbeddedStore;
pub use error::{OpenError, StoreError};
#[cfg(feature = "fdb")]
pub use fdb::{FdbNetwork, FdbStore};
pub use memory::{Fault, MemoryStore};

/// An ordered key-value store. The crate's documentation gives the contract.
#[async_trait]
pub trait Store: Send + Sync + 'static {
    async fn get(&self, key: &[u8]) -> Result<Option<Bytes>, StoreError>;

    /// Reads the first entries of `range`, in key order.
    async fn scan(&self, range: Range<Bytes>, limit: PageLimit) -> Result<Page, StoreError>;

    /// Reads the last entries of `range`, highest key first. [`Page::resume_before`] says where the next page ends.
    ///
    /// The default reads the whole range forwards and keeps its end. The stores of this crate read only the end.
    async fn scan_back(&self, mut range: Range<Bytes>, limit: PageLimit) -> Result<Page, StoreError> {
        let mut end = Page::default();
        loop {
            let page = self.scan(range.clone(), PageLimit::DEFAULT).await?;
            let next = page.resume_at();
            let highest_first = page.entries.into_iter().rev().chain(end.entries);
            let Ok(kept) = Page::fill(highest_first.map(Ok::<_, Infallible>), limit);
            let Some(next) = next else { return Ok(kept) };
            (end, range.start) = (kept, next);
        }
    }

    async fn commit(&self, batch: Batch) -> Result<(), StoreError>;

    /// As [`Store::commit`], but a crash may undo the batch, with all after it, until a later commit has been confirmed.
    ///
    /// The default is a durable commit. The embedded store leaves out the fsync.
    async fn commit_unsynced(&self, batch: Batch) -> Result<(), StoreError> {
        self.commit(batch).await
    }

    /// The largest [`Batch::bytes`] that a caller should commit. No batch is refused for its size up to this.
    fn batch_bytes_max(&self) -> usize {
        BATCH_BYTES_MAX
    }

    /// The store as it is now, to be read for as long as it takes. `None` if it cannot keep one state for long.
    fn snapshot(&self) -> Option<Box<dyn Snapshot>> {
        None
    }

    /// Asks the store about itself. On FoundationDB that costs the cluster some work, and may take seconds.
    async fn status(&self) -> StoreStatus {
        StoreStatus::default()
    }
}

/// One state of a store: every batch that was confirmed before it was taken, and never part of a batch.
#[async_trait]
pub trait Snapshot: Send + Sync {
    /// As [`Store::scan`], and every page is of the same state.
    async fn scan(&self, range: Range<Bytes>, limit: PageLimit) -> Result<Page, StoreError>;
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoreStatus {
    /// How much more the store's disk can take, if that is known. For a cluster, that of its fullest server.
    pub free_bytes: Option<u64>,
    /// Why the store cannot be used, in words for an operator.
    pub problem: Option<String>,
}

/// The order in which a scan returns keys.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    Forward,
    Backward,
}

/// Where a page ends: at this many entries, or with the entry that reaches this many bytes. A store may end it sooner.
#[derive(Clone, Copy, Debug)]
pub struct PageLimit {
    pub entries: usize,
    pub bytes: usize,
}

impl PageLimit {
    pub const DEFAULT: Self = Self { entries: 10_000, bytes: 1 << 20 };

    pub const fn entries(entries: usize) -> Self {
        Self { entries, ..Self::DEFAULT }
    }
}

/// The start of a range, or its end if it comes from [`Store::scan_back`].
#[derive(Debug, Default)]
pub struct Page {
    pub entries: Vec<(Bytes, Bytes)>,
    /// The range may go on after the last entry. Never set on an empty page.
    pub more: bool,
}

impl Page {
    /// Where the next page starts, if there may be one.
    pub fn resume_at(&self) -> Option<Bytes> {
        let (last, _) = self.entries.last().filter(|_| self.more)?;
        Some([last, &[0][..]].concat().into())
    }

    /// Where the range of the next [`Store::scan_back`] ends, if there may be another page.
    pub fn resume_before(&self) -> Option<Bytes> {
        self.entries.last().filter(|_| self.more).map(|(lowest, _)| lowest.clone())
    }

    fn fill_from<E>(
        direction: Direction,
        entries: impl DoubleEndedIterator<Item = Result<(Bytes, Bytes), E>>,
        limit: PageLimit,
    ) -> Result<Self, E> {
        match direction {
            Direction::Forward => Self::fill(entries, limit),
            Direction::Backward => Self::fill(entries.rev(), limit),
        }
    }

    fn fill<E>(entries: impl Iterator<Item = Result<(Bytes, Bytes), E>>, limit: PageLimit) -> Result<Self, E> {
        let mut page = Self::default();
        let mut bytes = 0;
        for entry in entries {
            let (key, value) = entry?;
            bytes += key.len() + value.len();
            page.entries.push((key, value));
            if page.entries.len() >= limit.entries || bytes >= limit.bytes {
                page.more = true;
                break;
            }
        }
        Ok(page)
    }
}
