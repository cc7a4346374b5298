//! [`Batch`]: writes that apply together, and the guards that must hold for them to apply.

use std::ops::Range;

use bytes::Bytes;

use crate::StoreError;

/// FoundationDB allows 10,000; the rest is left for a deployment's key prefix.
pub const KEY_BYTES_MAX: usize = 9_000;
pub const VALUE_BYTES_MAX: usize = 100_000;
/// The limit on [`Batch::bytes`]. FoundationDB allows 10,000,000, counted in the same way.
pub const BATCH_BYTES_MAX: usize = 9_000_000;

/// The key prefix, with its separator, that every store counts. A batch that fits in one store therefore fits in all,
/// unless a deployment on FoundationDB has chosen a longer prefix.
const USUAL_PREFIX_BYTES: usize = 17;
/// What FoundationDB counts for each mutation, and for each conflict range, beside their keys and values.
const MUTATION_OVERHEAD_BYTES: usize = 44;
const CONFLICT_RANGE_OVERHEAD_BYTES: usize = 24;

/// FoundationDB describes a single key as the range from that key to the same key followed by a zero byte.
fn single_key_range(prefix_bytes: usize, key: &[u8]) -> usize {
    2 * (prefix_bytes + key.len()) + 1
}

/// The largest [`Batch::bytes`] at which any batch is sure to fit behind a prefix of this length.
#[cfg(feature = "fdb")]
pub(crate) fn bytes_max_behind(prefix_bytes: usize) -> usize {
    // A longer prefix makes nothing grow by a larger factor than a guard on the empty key.
    let guard = Guard { key: Bytes::new(), expected: None };
    BATCH_BYTES_MAX * guard.bytes() / guard.bytes_behind(prefix_bytes.max(USUAL_PREFIX_BYTES))
}

/// Holds when `key` has exactly the value `expected`, or is absent if that is `None`.
#[derive(Clone, Debug)]
pub struct Guard {
    pub key: Bytes,
    pub expected: Option<Bytes>,
}

impl Guard {
    /// What this guard adds to [`Batch::bytes`].
    pub fn bytes(&self) -> usize {
        self.bytes_behind(USUAL_PREFIX_BYTES)
    }

    fn bytes_behind(&self, prefix_bytes: usize) -> usize {
        CONFLICT_RANGE_OVERHEAD_BYTES + single_key_range(prefix_bytes, &self.key)
    }
}

#[derive(Clone, Debug)]
pub enum Write {
    Put(Bytes, Bytes),
    Delete(Bytes),
    /// Cheap on every store, however many keys the range holds. The embedded store frees them in the background.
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

    /// What this write adds to [`Batch::bytes`]: one mutation and one conflict range.
    pub fn bytes(&self) -> usize {
        self.bytes_behind(USUAL_PREFIX_BYTES)
    }

    fn bytes_behind(&self, prefix_bytes: usize) -> usize {
        let keys_and_values = match self {
            Self::Put(key, value) => prefix_bytes + key.len() + value.len() + single_key_range(prefix_bytes, key),
            Self::Delete(key) => 2 * single_key_range(prefix_bytes, key),
            Self::DeleteRange(range) => 2 * (2 * prefix_bytes + range.start.len() + range.end.len()),
        };
        MUTATION_OVERHEAD_BYTES + CONFLICT_RANGE_OVERHEAD_BYTES + keys_and_values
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

    /// The size that counts against [`BATCH_BYTES_MAX`], counted as FoundationDB does. A write takes 120 to
    /// 140 bytes beside its value and three or four copies of its key.
    pub fn bytes(&self) -> usize {
        self.bytes_behind(USUAL_PREFIX_BYTES)
    }

    fn bytes_behind(&self, prefix_bytes: usize) -> usize {
        let guards = self.guards.iter().map(|guard| guard.bytes_behind(prefix_bytes));
        guards.chain(self.writes.iter().map(|write| write.bytes_behind(prefix_bytes))).sum()
    }

    /// `prefix_bytes` is the length of what the store puts before each key.
    pub(crate) fn check_limits(&self, prefix_bytes: usize, batch_bytes_max: usize) -> Result<(), StoreError> {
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
        check("batch", self.bytes_behind(prefix_bytes.max(USUAL_PREFIX_BYTES)), batch_bytes_max)
    }
}
