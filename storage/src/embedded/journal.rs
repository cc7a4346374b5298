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
/// The end of each batch. The file `version` holds these same bytes.
pub(super) const TRAILER: [u8; 4] = *b"FJL\x03";
const END: u8 = 3;

pub(super) struct Journal {
    pub path: PathBuf,
    /// Where its last whole batch ends.
    whole_bytes: u64,
    /// Whether a batch that is not whole starts at `whole_bytes`.
    is_torn: bool,
    groups: Option<RangeInclusive<u64>>,
    /// The sequence number of its first group.
    first_sequence: u64,
}

/// The last group that has moved on to tables, and the highest sequence number in them.
pub(super) struct Flushed {
    pub group: u64,
    pub sequence: Option<u64>,
}

/// Reads all journals of a folder, oldest first.
pub(super) fn read_all(folder: &Path) -> io::Result<Vec<Journal>> {
    let mut numbered: Vec<(u64, PathBuf)> = Vec::new();
    for entry in folder.read_dir()? {
        let path = entry?.path();
        let number = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".jnl")?.parse().ok());
        numbered.extend(number.map(|number| (number, path)));
    }
    numbered.sort_unstable();
    let mut last_sequence = None;
    numbered.into_iter().map(|(_, path)| Journal::read(path, &mut last_sequence)).collect()
}

/// The place of the first journal that the next one does not follow on from.
fn first_break(journals: &[Journal], confirmed: u64) -> Option<usize> {
    journals.iter().zip(journals.iter().skip(1)).position(|(journal, next)| {
        let is_continued = |groups: &RangeInclusive<u64>| match &next.groups {
            Some(later) => *later.start() == groups.end() + 1,
            // Whichever of the two has lost the rest, `next` shows it too, unless it is empty.
            None => next.is_torn || *groups.end() >= confirmed,
        };
        journal.is_torn || !journal.groups.as_ref().is_some_and(is_continued)
    })
}

/// The first journal that has lost a group, given that groups up to `confirmed` were written.
pub(super) fn first_damaged(journals: &[Journal], confirmed: u64) -> io::Result<Option<&Journal>> {
    let Some(active) = journals.last().filter(|_| confirmed > 0) else { return Ok(None) };
    if let Some(place) = first_break(journals, confirmed) {
        return Ok(Some(&journals[place]));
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

/// Leaves the commits before the first damage. Later ones would build on what is lost.
pub(super) fn cut_at_damage(journals: &mut Vec<Journal>) -> io::Result<()> {
    let kept = first_break(journals, 0).map_or(journals.len(), |place| place + 1);
    // Newest first, so that a crash here leaves no gap.
    for Journal { path, .. } in journals.drain(kept..).rev() {
        tracing::warn!(file = ?path, "setting aside a journal that follows a damaged one");
        std::fs::rename(&path, path.with_extension("dropped"))?;
        File::open(path.with_file_name("."))?.sync_all()?;
    }
    journals.iter().try_for_each(Journal::drop_torn_end)
}

impl Journal {
    pub(super) fn has_groups(&self) -> bool {
        self.groups.is_some()
    }

    /// For the oldest journal: whether the tables hold all that came before it, and fjall replays all that they lack.
    pub(super) fn follows(&self, flushed: &Flushed) -> bool {
        self.groups.as_ref().is_none_or(|groups| {
            *groups.start() <= flushed.group
                || *groups.start() == flushed.group + 1 && Some(self.first_sequence) > flushed.sequence
        })
    }

    fn read(path: PathBuf, last_sequence: &mut Option<u64>) -> io::Result<Self> {
        let mut reader = BufReader::with_capacity(256 << 10, File::open(&path)?);
        let mut journal = Self { path, whole_bytes: 0, is_torn: false, groups: None, first_sequence: 0 };
        // The file is made at its full length, so zeros follow the last batch.
        while let Some([tag @ 1..=u8::MAX]) = unless_cut_short(take(&mut reader).map(Some))? {
            let batch = if tag == START { unless_cut_short(read_batch(&mut reader))? } else { None };
            // The checksum leaves out the sequence number, which decides which of two values is the newer.
            let Some((sequence, group)) = batch.filter(|(sequence, _)| Some(*sequence) > *last_sequence) else {
                journal.is_torn = true;
                break;
            };
            (journal.whole_bytes, *last_sequence) = (reader.stream_position()?, Some(sequence));
            if let Some(group) = group {
                if journal.groups.is_none() {
                    journal.first_sequence = sequence;
                }
                journal.groups = Some(journal.groups.map_or(group, |groups| *groups.start())..=group);
            }
        }
        Ok(journal)
    }

    /// fjall would do this itself for a batch that ends early, but refuses one with a hole, which a power cut can leave.
    fn drop_torn_end(&self) -> io::Result<()> {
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
