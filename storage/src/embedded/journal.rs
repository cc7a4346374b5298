//! Reading fjall's journals without changing them, to tell a torn last write from damage.
//!
//! fjall cuts a journal at the first place that it cannot read, and goes on with the next journal. That is right for a
//! write that was never confirmed. Anywhere else it loses commits, and destroys the intact ones behind the damage.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::Xxh3;

use super::GROUP_COUNT_KEY;

const START: u8 = 1;
const ITEM: u8 = 2;
/// It is also all that the file `version` holds.
pub(super) const TRAILER: [u8; 4] = *b"FJL\x03";
const END: u8 = 3;

pub(super) struct Journal {
    pub path: PathBuf,
    /// Where its last whole batch ends.
    whole_bytes: u64,
    /// Whether a batch starts there.
    is_torn: bool,
    groups: Option<RangeInclusive<u64>>,
}

/// Oldest first.
pub(super) fn read_all(folder: &Path) -> io::Result<Vec<Journal>> {
    let mut numbered: Vec<(u64, PathBuf)> = Vec::new();
    for entry in folder.read_dir()? {
        let path = entry?.path();
        let number = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".jnl")?.parse().ok());
        numbered.extend(number.map(|number| (number, path)));
    }
    numbered.sort_unstable();
    numbered.into_iter().map(|(_, path)| Journal::read(path)).collect()
}

/// The first journal that has lost a group, given that groups up to `confirmed` were written.
pub(super) fn first_damaged(journals: &[Journal], confirmed: u64) -> io::Result<Option<&Journal>> {
    let Some((active, sealed)) = journals.split_last().filter(|_| confirmed > 0) else { return Ok(None) };
    for (journal, next) in sealed.iter().zip(&journals[1..]) {
        let is_continued = |groups: &RangeInclusive<u64>| match &next.groups {
            Some(later) => *later.start() == groups.end() + 1,
            // Whichever of the two has lost the rest, `next` shows it too, unless it is empty.
            None => next.is_torn || *groups.end() >= confirmed,
        };
        if journal.is_torn || !journal.groups.as_ref().is_some_and(is_continued) {
            return Ok(Some(journal));
        }
    }
    let is_damaged = match journals.iter().rev().find_map(|journal| journal.groups.as_ref()) {
        Some(groups) => *groups.end() < confirmed,
        // Either the confirmed groups have all moved on to tables, or they lie behind damage in the first batch.
        None => {
            let mark = [GROUP_COUNT_KEY, &confirmed.to_be_bytes()].concat();
            memchr::memmem::find(&std::fs::read(&active.path)?, &mark).is_some()
        }
    };
    Ok(is_damaged.then_some(active))
}

impl Journal {
    fn read(path: PathBuf) -> io::Result<Self> {
        let mut reader = BufReader::with_capacity(256 << 10, File::open(&path)?);
        let mut journal = Self { path, whole_bytes: 0, is_torn: false, groups: None };
        let mut last_sequence = None;
        // The file is made at its full length, so zeros follow the last batch.
        while let Some([tag @ 1..=u8::MAX]) = unless_cut_short(take(&mut reader).map(Some))? {
            let batch = if tag == START { unless_cut_short(read_batch(&mut reader))? } else { None };
            // The checksum leaves out the sequence number, which decides which of two values is the newer.
            let Some((sequence, group)) = batch.filter(|(sequence, _)| Some(*sequence) > last_sequence) else {
                journal.is_torn = true;
                break;
            };
            (journal.whole_bytes, last_sequence) = (reader.stream_position()?, Some(sequence));
            if let Some(group) = group {
                journal.groups = Some(journal.groups.map_or(group, |groups| *groups.start())..=group);
            }
        }
        Ok(journal)
    }

    /// fjall would do this itself for a batch that ends early, but refuses one with a hole, which a power cut can leave.
    pub(super) fn drop_torn_end(&self) -> io::Result<()> {
        if self.is_torn {
            tracing::warn!(file = ?self.path, at = self.whole_bytes, "dropping the end of a journal, which is not whole");
            let file = File::options().write(true).open(&self.path)?;
            file.set_len(self.whole_bytes)?;
            file.sync_all()?;
        }
        Ok(())
    }
}

/// What follows a batch's first byte. Returns its sequence number and its group, or `None` if it is not whole.
fn read_batch(reader: &mut impl Read) -> io::Result<Option<(u64, Option<u64>)>> {
    let (items, sequence) = (u32::from_le_bytes(take(reader)?), u64::from_le_bytes(take(reader)?));
    let (mut checksum, mut group, mut content) = (Xxh3::new(), None, Vec::new());
    for _ in 0..items {
        // After the tag come the kind of value, its compression and its keyspace. Of the two lengths of the value, the
        // second is as stored.
        let head: [u8; 21] = take(reader)?;
        let [ITEM, .., k0, k1, _, _, _, _, v0, v1, v2, v3] = head else { return Ok(None) };
        let (key_bytes, value_bytes) = (u16::from_le_bytes([k0, k1]), u32::from_le_bytes([v0, v1, v2, v3]));
        content.clear();
        reader.take(u64::from(key_bytes) + u64::from(value_bytes)).read_to_end(&mut content)?;
        checksum.update(&head);
        checksum.update(&content);
        if let Some((GROUP_COUNT_KEY, count)) = content.split_at_checked(key_bytes.into()) {
            group = count.first_chunk().copied().map(u64::from_be_bytes);
        }
    }
    let end = (take(reader)?, u64::from_le_bytes(take(reader)?), take(reader)?);
    Ok((end == ([END], checksum.digest(), TRAILER)).then_some((sequence, group)))
}

pub(super) fn take<const N: usize>(reader: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    reader.read_exact(&mut bytes).map(|()| bytes)
}

fn unless_cut_short<T>(read: io::Result<Option<T>>) -> io::Result<Option<T>> {
    read.or_else(|error| if error.kind() == io::ErrorKind::UnexpectedEof { Ok(None) } else { Err(error) })
}
