//! Values that may be too long for one key, stored under that key followed by the number of each part.

use bytes::Bytes;
use triq_storage::Batch;

use super::layout::Key;

const PART_BYTES: usize = 90_000;
const NUMBER_BYTES: usize = size_of::<u16>();

fn part_key(key: &Key, part: u16) -> Key {
    key.clone().bytes(&part.to_be_bytes())
}

/// Returns how many parts it took.
pub(crate) fn put(batch: &mut Batch, key: &Key, value: &Bytes) -> u16 {
    let parts = value.chunks(PART_BYTES).zip(0..);
    for (part, number) in parts {
        batch.put(part_key(key, number), value.slice_ref(part));
    }
    value.len().div_ceil(PART_BYTES) as u16
}

pub(crate) fn delete(batch: &mut Batch, key: &Key, parts: u16) {
    for part in 0..parts {
        batch.delete(part_key(key, part));
    }
}

/// The key, the value and the number of parts of each value among entries that were read in order.
pub(crate) fn join(entries: &[(Bytes, Bytes)]) -> impl Iterator<Item = (&[u8], Vec<u8>, u16)> {
    fn key_of((key, _): &(Bytes, Bytes)) -> &[u8] {
        &key[..key.len().saturating_sub(NUMBER_BYTES)]
    }
    entries.chunk_by(|a, b| key_of(a) == key_of(b)).map(|parts| {
        let value = parts.iter().map(|(_, part)| &part[..]).collect::<Vec<_>>().concat();
        (key_of(&parts[0]), value, parts.len() as u16)
    })
}
