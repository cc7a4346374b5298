//! [`ClearedRanges`]: range deletes that are committed, but whose keys are still in fjall.
//!
//! fjall cannot delete a range, and visiting every key of a large one would hold up all other commits. So a commit only
//! records the range, and reads skip it. The sweeper then deletes its keys a few at a time, and the record shrinks until
//! it is gone. A key that is written inside such a range splits it in two.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::ops::Range;

use bytes::Bytes;
use fjall::Keyspace;

use super::staging::Writes;
use crate::KEY_BYTES_MAX;

/// A record's key is this and the end of its range. Its value is the start.
const RECORD_PREFIX: &[u8] = b"\xFFcleared/";
const OWN_KEYS_START: Bytes = Bytes::from_static(b"\xFF");

/// Ranges that do not overlap, each stored as its start under its end. Every change also goes into the `group` given.
#[derive(Clone, Default)]
pub(super) struct ClearedRanges(BTreeMap<Bytes, Bytes>);

pub(super) fn key_after(key: &[u8]) -> Bytes {
    [key, &[0]].concat().into()
}

/// The same keys as in `range` but for the store's own, with an end that is short enough for a record's key.
pub(super) fn clamp(Range { start, mut end }: Range<Bytes>) -> Range<Bytes> {
    end.truncate(KEY_BYTES_MAX + 1);
    start..end.min(OWN_KEYS_START)
}

impl ClearedRanges {
    pub(super) fn load(keyspace: &Keyspace) -> fjall::Result<Self> {
        let records = keyspace.prefix(RECORD_PREFIX).map(|record| {
            let (key, start) = record.into_inner()?;
            Ok((Bytes::copy_from_slice(&key[RECORD_PREFIX.len()..]), Bytes::copy_from_slice(&start)))
        });
        records.collect::<fjall::Result<_>>().map(Self)
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Range<Bytes>> {
        self.ending_after(&[])
    }

    pub(super) fn contains(&self, key: &[u8]) -> bool {
        self.ending_after(key).next().is_some_and(|range| range.start <= key)
    }

    /// The parts of `range` that are not cleared, in order.
    pub(super) fn visible_parts(&self, range: Range<Bytes>) -> Vec<Range<Bytes>> {
        let (mut parts, mut from) = (Vec::new(), range.start.clone());
        for cleared in self.overlapping(&range) {
            parts.push(std::mem::replace(&mut from, cleared.end)..cleared.start);
        }
        parts.push(from..range.end);
        parts.retain(|part| !part.is_empty());
        parts
    }

    pub(super) fn add(&mut self, range: Range<Bytes>, group: &mut Writes) {
        self.remove(&range, group);
        self.set(range, group);
    }

    pub(super) fn remove(&mut self, range: &Range<Bytes>, group: &mut Writes) {
        for cleared in self.overlapping(range).collect::<Vec<_>>() {
            self.0.remove(&cleared.end);
            group.insert([RECORD_PREFIX, &cleared.end].concat().into(), None);
            self.set(cleared.start..range.start.clone(), group);
            self.set(range.end.clone()..cleared.end, group);
        }
    }

    fn set(&mut self, range: Range<Bytes>, group: &mut Writes) {
        if !range.is_empty() {
            group.insert([RECORD_PREFIX, &range.end].concat().into(), Some(range.start.clone()));
            self.0.insert(range.end, range.start);
        }
    }

    fn ending_after(&self, key: &[u8]) -> impl Iterator<Item = Range<Bytes>> + use<'_> {
        self.0.range::<[u8], _>((Excluded(key), Unbounded)).map(|(end, start)| start.clone()..end.clone())
    }

    fn overlapping(&self, range: &Range<Bytes>) -> impl Iterator<Item = Range<Bytes>> {
        self.ending_after(&range.start).take_while(|cleared| cleared.start < range.end)
    }
}
