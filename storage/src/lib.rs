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

    async fn commit(&self, batch: Batch) -> Result<(), StoreError>;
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

/// The start of a range.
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
