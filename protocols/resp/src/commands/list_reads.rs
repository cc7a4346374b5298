//! [`ListReads`]: what the `LRANGE`s of one `EXEC` have given.
//!
//! Clients pop a batch with `LRANGE` and then `LTRIM` or `DEL`. Other clients may push or trim between the two, so the
//! second must remove the very elements that the first gave, and not those that have their indexes by then.

use std::collections::HashMap;
use std::ops::Range;

use triq_core::MessageId;

use super::is;
use crate::request::Args;

/// Indexes count from the left, as the client's do.
#[derive(Default)]
pub(super) struct ListRead {
    pub length: u64,
    pub indexes: Range<u64>,
    /// There are fewer than indexes if another client took some meanwhile.
    pub ids: Vec<MessageId>,
}

/// The indexes from `start` to `stop`, either of which may count from the right, that a list of this length has.
pub(super) fn indexes([start, stop]: [i64; 2], length: u64) -> Range<u64> {
    let clamped = |index: i64, after| {
        let from_left: i128 = if index < 0 { i128::from(length) } else { 0 } + i128::from(index) + after;
        from_left.clamp(0, length.into()) as u64
    };
    let start = clamped(start, 0);
    start..clamped(stop, 1).max(start)
}

impl ListRead {
    /// The elements outside `kept`, if all of them were read.
    fn all_but(&self, kept: Range<u64>) -> Option<Vec<MessageId>> {
        let was_read =
            |part: Range<u64>| part.is_empty() || self.indexes.start <= part.start && part.end <= self.indexes.end;
        let removed = self.ids.iter().zip(self.indexes.clone()).filter(|(_, index)| !kept.contains(index));
        (was_read(0..kept.start) && was_read(kept.end..self.length)).then(|| removed.map(|(id, _)| *id).collect())
    }
}

#[derive(Default)]
pub(super) struct ListReads(HashMap<Vec<u8>, ListRead>);

impl ListReads {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn note(&mut self, key: &[u8], read: ListRead) {
        self.0.insert(key.into(), read);
    }

    /// For each command of the `EXEC`, before it runs. Any word of it may be a key.
    pub(super) fn forget_changed_by(&mut self, args: Args<'_>) {
        let is_one_of = |names: &[&str]| names.iter().any(|name| is(&args[0], name));
        if is_one_of(&["select", "auth", "hello", "reset"]) {
            self.0.clear();
        } else if !is_one_of(&["ltrim", "del", "unlink", "llen", "exists", "type", "ttl", "pttl", "publish"]) {
            args.skip(1).iter().for_each(|word| drop(self.0.remove(word)));
        }
    }

    /// What an `LTRIM` with these bounds removes of the list as it was read. `None` if that is more than was read.
    pub(super) fn take_trimmed(&mut self, key: &[u8], bounds: [i64; 2]) -> Option<Vec<MessageId>> {
        let read = self.0.remove(key)?;
        read.all_but(indexes(bounds, read.length))
    }

    /// `None` unless the whole list was read.
    pub(super) fn take_all(&mut self, key: &[u8]) -> Option<Vec<MessageId>> {
        self.0.remove(key)?.all_but(0..0)
    }
}
