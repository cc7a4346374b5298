//! Keeping compactions within the free disk.
//!
//! A compaction writes its output before it frees its input. If one of fjall's own runs out of disk, the store fails,
//! and fjall starts the same compaction again each time it is opened.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;

use fjall::{AbstractTree, Keyspace};
use lsm_tree::compaction::PullDown;

/// Left free by any compaction, for the journal and the memtables that are flushed meanwhile.
pub(super) const RESERVE_BYTES: u64 = 64 << 20;
/// A smaller level is cheap enough to merge into, and there are only six levels to spend.
const POSTPONED_LEVEL_BYTES_MIN: u64 = 64 << 20;
/// With this much free, any merge into the top level fits: fjall starts a new one when it passes 256 MiB.
pub(super) const AMPLE_BYTES: u64 = 2 << 30;

pub(super) fn free_bytes(folder: &Path) -> io::Result<u64> {
    let disk = rustix::fs::statvfs(folder)?;
    Ok(disk.f_bavail.saturating_mul(disk.f_frsize))
}

/// The number and the size of the first level under level 0 that has tables. fjall merges new tables into it.
fn top_level(keyspace: &Keyspace) -> Option<(usize, u64)> {
    let version = keyspace.tree.current_version();
    version.iter_levels().map(|level| level.size()).enumerate().skip(1).find(|(_, bytes)| *bytes > 0)
}

/// Whether fjall's next merges might not fit: new tables into the top level, and that level's overflow into the next,
/// while the input of the first merge is still on disk.
pub(super) fn is_merge_at_risk(keyspace: &Keyspace, free_bytes: u64) -> bool {
    let new_bytes = keyspace.tree.current_version().l0().size();
    top_level(keyspace).is_some_and(|(number, bytes)| {
        let needed = 2 * (bytes + new_bytes + RESERVE_BYTES);
        number > 1 && bytes >= POSTPONED_LEVEL_BYTES_MIN && free_bytes < needed.min(AMPLE_BYTES)
    })
}

/// Merges the tables of level 0 into an empty level above the top one, which costs only their own size. fjall then
/// merges new tables into that small level, and allows each level under it ten times its former size, so the large
/// merges are put off. As any merge does, this one also drops the blob files that no table refers to.
pub(super) fn start_new_level(keyspace: &Keyspace) -> fjall::Result<()> {
    if let Some((number @ 2.., _)) = top_level(keyspace)
        && keyspace.l0_table_count() > 0
    {
        // With a watermark of 0 it keeps every version of a key, so no snapshot is affected.
        keyspace.tree.compact(Arc::new(PullDown(0, number as u8 - 1)), 0)?;
    }
    Ok(())
}

/// The most that a compaction of all tables copies out of blob files. fjall rewrites the oldest quarter of those files
/// that are at least a quarter garbage, but not all garbage.
pub(super) fn relocated_bytes(keyspace: &Keyspace) -> fjall::Result<u64> {
    let (version, mut referenced) = (keyspace.tree.current_version(), BTreeMap::<u64, u64>::new());
    for table in version.iter_tables() {
        for link in table.list_blob_file_references()?.unwrap_or_default() {
            *referenced.entry(link.blob_file_id).or_default() += link.on_disk_bytes;
        }
    }
    let mut fragmented = Vec::new();
    for (id, bytes) in referenced {
        let file_bytes = version.blob_files.get(id).map_or(Ok(0), |file| file.path().metadata().map(|it| it.len()))?;
        fragmented.extend((bytes <= file_bytes / 4 * 3).then_some(bytes));
    }
    Ok(fragmented[..fragmented.len().div_ceil(4)].iter().sum())
}
