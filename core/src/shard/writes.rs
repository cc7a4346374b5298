//! [`Writes`]: what the next commit has so far, and its size.

use bytes::Bytes;
use triq_storage::{Batch, Write};

use crate::model::ids::{ClientId, UniqueId};
use crate::store::kinds::RecordKind;
use crate::store::layout;
use crate::store::records::{StoredRecord, StoredValue};

#[derive(Default)]
pub(super) struct Writes {
    pub batch: Batch,
    /// How many of the batch's writes `bytes` covers.
    counted: usize,
    bytes: usize,
}

/// A small record as a transaction would store it.
pub(super) fn stored_record(by: ClientId, value: Bytes) -> Bytes {
    layout::encode(&StoredRecord { written_by: UniqueId(by.node, by.serial), value: StoredValue::Inline(value) })
}

impl Writes {
    pub(super) fn is_empty(&self) -> bool {
        self.batch.writes.is_empty()
    }

    /// Counts what is only added to the batch as it is sealed.
    pub(super) fn reserve(&mut self, bytes: usize) {
        self.bytes += bytes;
    }

    /// An empty commit has room for one step, however small the limit.
    pub(super) fn has_room(&mut self, bytes_max: usize) -> bool {
        self.bytes += self.batch.writes[self.counted..].iter().map(Write::bytes).sum::<usize>();
        self.counted = self.batch.writes.len();
        self.bytes == 0 || self.bytes < bytes_max
    }

    pub(super) fn put_record(&mut self, kind: RecordKind, key: &[u8], by: ClientId, value: Bytes) {
        self.batch.put(layout::records(kind).bytes(key), stored_record(by, value));
    }

    /// Only for a record without a blob.
    pub(super) fn delete_record(&mut self, kind: RecordKind, key: &[u8]) {
        self.batch.delete(layout::records(kind).bytes(key));
    }

    pub(super) fn take(&mut self) -> Batch {
        std::mem::take(self).batch
    }
}
