//! [`Batch`]: writes that apply together, and the guards that must hold for them to apply.

use std::ops::Range;

use bytes::Bytes;

use crate::StoreError;

/// FoundationDB allows 10,000; the rest is left for a deployment's key prefix.
pub const KEY_BYTES_MAX: usize = 9_000;
pub const VALUE_BYTES_MAX: usize = 100_000;
/// FoundationDB allows 10,000,000 and counts each key again as a conflict range, as [`Batch::bytes`] does.
pub const BATCH_BYTES_MAX: usize = 9_000_000;

/// Holds when `key` has exactly the value `expected`, or is absent if that is `None`.
#[derive(Clone, Debug)]
pub struct Guard {
    pub key: Bytes,
    pub expected: Option<Bytes>,
}

#[derive(Clone, Debug)]
pub enum Write {
    Put(Bytes, Bytes),
    Delete(Bytes),
    /// Cheap on FoundationDB. The embedded store visits each key, so keep such ranges to some thousands of keys.
    DeleteRange(Range<Bytes>),
}

impl Write {
    /// The key that is written, or the first of a range.
    pub fn key(&self) -> &Bytes {
        match self {
            Self::Put(key, _) | Self::Delete(key) => key,
            Self::DeleteRange(range) => &range.start,
        }
    }
}

/// Guards are checked against the state before the batch. Writes apply in order.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    pub guards: Vec<Guard>,
    pub writes: Vec<Write>,
}

impl Batch {
    pub fn guard(&mut self, key: impl Into<Bytes>, expected: Option<Bytes>) -> &mut Self {
        self.guards.push(Guard { key: key.into(), expected });
        self
    }

    pub fn put(&mut self, key: impl Into<Bytes>, value: impl Into<Bytes>) -> &mut Self {
        self.writes.push(Write::Put(key.into(), value.into()));
        self
    }

    pub fn delete(&mut self, key: impl Into<Bytes>) -> &mut Self {
        self.writes.push(Write::Delete(key.into()));
        self
    }

    pub fn delete_range(&mut self, range: Range<Bytes>) -> &mut Self {
        if range.start < range.end {
            self.writes.push(Write::DeleteRange(range));
        }
        self
    }

    pub fn append(&mut self, mut other: Self) -> &mut Self {
        self.guards.append(&mut other.guards);
        self.writes.append(&mut other.writes);
        self
    }

    /// The size that counts against [`BATCH_BYTES_MAX`].
    pub fn bytes(&self) -> usize {
        let guards = self.guards.iter().map(|guard| 2 * guard.key.len());
        let writes = self.writes.iter().map(|write| match write {
            Write::Put(key, value) => 3 * key.len() + value.len(),
            Write::Delete(key) => 4 * key.len(),
            Write::DeleteRange(range) => 2 * (range.start.len() + range.end.len()),
        });
        guards.chain(writes).sum()
    }

    pub(crate) fn check_limits(&self) -> Result<(), StoreError> {
        let check = |what, bytes, limit| match bytes > limit {
            true => Err(StoreError::TooLarge { what, bytes, limit }),
            false => Ok(()),
        };
        for write in &self.writes {
            check("key", write.key().len(), KEY_BYTES_MAX)?;
            if let Write::Put(_, value) = write {
                check("value", value.len(), VALUE_BYTES_MAX)?;
            }
        }
        check("batch", self.bytes(), BATCH_BYTES_MAX)
    }
}
