//! The reclaimer: gives the embedded store's disk back after many deletions, and keeps fjall's merges within the disk.
//!
//! fjall frees space as new writes push its compaction along. A queue that has just been drained brings no new writes.
//! So the reclaimer compacts all tables, but only when what is still live fits on the disk and the garbage is worth it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use fjall::{AbstractTree, Database, Keyspace};

use super::background::Signals;
use super::old_files::OldFiles;
use super::space::{self, RESERVE_BYTES};

const CHECK_SPACE_EVERY: Duration = Duration::from_millis(250);
const RECLAIM_EVERY: Duration = Duration::from_secs(10);
/// With a smaller store, fewer deletions or less garbage than these, there is too little to gain.
const DISK_BYTES_MIN: u64 = 64 << 20;
const DELETIONS_MIN: u64 = 500;
const GARBAGE_BYTES_MIN: u64 = 16 << 20;
/// A compaction may write at most this many bytes for each that it frees.
const WRITTEN_PER_FREED_MAX: u64 = 4;
/// The reclaimer rests this many times as long as it has worked, so a large, busy store is not compacted without end.
const REST_FACTOR: u32 = 10;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);
/// fjall keeps a value of this size in a blob file.
const BLOB_BYTES_MIN: u64 = 1024;
/// What a table or a blob file takes for an entry beside its key and value, at most.
const ENTRY_OVERHEAD_BYTES: u64 = 32;

pub(super) struct Reclaimer<F> {
    pub database: Database,
    pub keyspace: Keyspace,
    pub free_bytes: F,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Verdict {
    Compacted,
    NotWorthIt,
    DoesNotFit,
}

/// What the live entries take on disk.
#[derive(Default)]
struct Live {
    table_bytes: u64,
    blob_bytes: u64,
}

impl<F: Fn() -> std::io::Result<u64>> Reclaimer<F> {
    pub(super) fn run(&self, deletions: &AtomicU64, signals: &Signals) {
        // An earlier run may have stopped before it got to this.
        deletions.fetch_add(DELETIONS_MIN, Ordering::Relaxed);
        let (mut due, mut was_short) = (Instant::now() + RECLAIM_EVERY, false);
        let (mut old_files, mut release_due) = (OldFiles::default(), Instant::now());
        while !signals.is_stopped() {
            if let Err(error) = self.postpone_large_merges() {
                tracing::warn!(%error, "cannot keep the store's compactions within the free disk");
                signals.wait(Some(RECLAIM_EVERY));
                continue;
            }
            let began = Instant::now();
            if !old_files.is_empty() && began >= release_due {
                if let Err(error) = self.release(&mut old_files) {
                    tracing::warn!(%error, "cannot give disk space back");
                }
                release_due = Instant::now() + RECLAIM_EVERY;
            }
            // While a reader has the old files, another compaction could free nothing either.
            if old_files.is_empty()
                && began >= due
                && deletions.load(Ordering::Relaxed) >= DELETIONS_MIN
                && self.keyspace.disk_space() >= DISK_BYTES_MIN
            {
                deletions.store(0, Ordering::Relaxed);
                let before = self.keyspace.disk_space();
                let verdict = self.reclaim(&mut old_files, || signals.is_stopped());
                let verdict = verdict.inspect_err(|error| tracing::warn!(%error, "cannot give disk space back")).ok();
                let is_short = verdict == Some(Verdict::DoesNotFit);
                if is_short && !was_short {
                    tracing::warn!("deleted data stays on disk until there is room for a copy of the live data");
                }
                // Room may be made without a deletion, and one compaction rewrites only some of the blob files.
                if is_short || self.keyspace.disk_space() + GARBAGE_BYTES_MIN < before {
                    deletions.fetch_add(DELETIONS_MIN, Ordering::Relaxed);
                }
                (due, was_short) = (Instant::now() + RECLAIM_EVERY.max(began.elapsed() * REST_FACTOR), is_short);
            }
            signals.wait(Some(CHECK_SPACE_EVERY));
        }
    }

    fn postpone_large_merges(&self) -> fjall::Result<()> {
        if self.database.active_compactions() == 0 && space::is_merge_at_risk(&self.keyspace, (self.free_bytes)()?) {
            space::start_new_level(&self.keyspace)?;
        }
        Ok(())
    }

    fn reclaim(&self, old_files: &mut OldFiles, is_stopped: impl Fn() -> bool) -> fjall::Result<Verdict> {
        let (disk_bytes, table_bytes) = (self.keyspace.disk_space(), self.table_bytes());
        let Some(live) = self.measure(is_stopped)? else { return Ok(Verdict::NotWorthIt) };
        let relocated = space::relocated_bytes(&self.keyspace)?.min(live.blob_bytes);
        // The tables that were written during the measurement count as live.
        let written = live.table_bytes + self.table_bytes().saturating_sub(table_bytes) + relocated;
        let garbage = disk_bytes.saturating_sub(live.table_bytes + live.blob_bytes);
        if garbage < GARBAGE_BYTES_MIN.max(written / WRITTEN_PER_FREED_MAX) {
            return Ok(Verdict::NotWorthIt);
        }
        // A quarter more, for what clients write meanwhile.
        if written + written / 4 + RESERVE_BYTES > (self.free_bytes)()? {
            return Ok(Verdict::DoesNotFit);
        }
        self.flush()?;
        let with_old_tables = self.keyspace.tree.current_version();
        self.keyspace.major_compact()?;
        let with_old_blobs = self.keyspace.tree.current_version();
        old_files.keep(with_old_tables, &self.database);
        // The old tables go first, since the next merge may need their room.
        self.release(old_files)?;
        // The keys are gone. This merge drops the blob files that no key leads to any more.
        space::start_new_level(&self.keyspace)?;
        old_files.keep(with_old_blobs, &self.database);
        self.release(old_files).map(|()| Verdict::Compacted)
    }

    fn release(&self, old_files: &mut OldFiles) -> fjall::Result<()> {
        self.flush().map(|()| old_files.delete_unread(&self.database))
    }

    fn table_bytes(&self) -> u64 {
        self.keyspace.tree.current_version().iter_levels().map(|level| level.size()).sum()
    }

    /// Reads every table, but no blob file. `None` if it was stopped.
    fn measure(&self, is_stopped: impl Fn() -> bool) -> fjall::Result<Option<Live>> {
        let (mut live, mut checked_at) = (Live::default(), Instant::now());
        // One guard gives either its key or its size.
        let snapshot = self.database.snapshot();
        let entries = || fjall::Readable::iter(&snapshot, &self.keyspace);
        for (count, (key, value)) in entries().zip(entries()).enumerate() {
            let (entry_bytes, value_bytes) = (key.key()?.len() as u64 + ENTRY_OVERHEAD_BYTES, u64::from(value.size()?));
            live.table_bytes += entry_bytes;
            match value_bytes {
                ..BLOB_BYTES_MIN => live.table_bytes += value_bytes,
                _ => live.blob_bytes += entry_bytes + value_bytes,
            }
            if count % 1024 == 0 && checked_at.elapsed() >= CHECK_SPACE_EVERY {
                if is_stopped() {
                    return Ok(None);
                }
                self.postpone_large_merges()?;
                checked_at = Instant::now();
            }
        }
        Ok(Some(live))
    }

    /// fjall only lets go of old versions, and so of their files, when it flushes a memtable that is not empty.
    fn flush(&self) -> fjall::Result<()> {
        self.keyspace.insert(b"\xFFflush", [])?;
        self.keyspace.rotate_memtable()?;
        let began = Instant::now();
        while self.keyspace.sealed_memtable_count() > 0 && began.elapsed() < FLUSH_TIMEOUT {
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;
    use std::path::Path;

    use tempfile::TempDir;

    use super::*;
    use crate::embedded::open_fjall;

    const MIB: u64 = 1 << 20;

    fn bytes_in(path: &Path) -> u64 {
        let inside = std::fs::read_dir(path).into_iter().flatten().flatten().map(|entry| bytes_in(&entry.path()));
        inside.sum::<u64>() + path.metadata().map_or(0, |file| file.len())
    }

    /// A store with `count` values in the last level, on a disk that says that it has `free` bytes.
    fn store(
        count: u32,
        value_bytes: usize,
        free: &AtomicU64,
    ) -> (Reclaimer<impl Fn() -> std::io::Result<u64>>, TempDir) {
        let folder = tempfile::tempdir().unwrap();
        let (database, keyspace) = open_fjall(Database::builder(folder.path())).unwrap();
        let mut ingestion = keyspace.start_ingestion().unwrap();
        (0..count).for_each(|key| ingestion.write(key.to_be_bytes(), vec![7; value_bytes]).unwrap());
        ingestion.finish().unwrap();
        keyspace.major_compact().unwrap();
        (Reclaimer { database, keyspace, free_bytes: || Ok(free.load(Ordering::Relaxed)) }, folder)
    }

    fn delete(keyspace: &Keyspace, keys: Range<u32>) {
        keys.for_each(|key| keyspace.remove(key.to_be_bytes()).unwrap());
    }

    fn wait_until_under(keyspace: &Keyspace, bytes: u64) {
        // A flush of fjall's own may still hold the last version that has the files.
        let began = Instant::now();
        while bytes_in(keyspace.path()) > bytes {
            assert!(began.elapsed() < Duration::from_secs(30), "{} bytes are left", bytes_in(keyspace.path()));
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    #[test]
    fn deleted_values_leave_the_disk_without_further_writes_and_need_no_room_to() {
        let free = AtomicU64::new(RESERVE_BYTES + MIB);
        let (reclaimer, _folder) = store(2000, 50_000, &free);
        // These fill two blob files, and the values that stay are far more than is free.
        delete(&reclaimer.keyspace, 0..1400);

        assert_eq!(reclaimer.reclaim(&mut OldFiles::default(), || false).unwrap(), Verdict::Compacted);

        wait_until_under(&reclaimer.keyspace, 34 * MIB);
    }

    #[test]
    fn the_reclaimer_deletes_emptied_files_itself_even_if_a_reader_had_them() {
        for has_reader in [false, true] {
            let (free, mut old_files) = (AtomicU64::new(space::AMPLE_BYTES), OldFiles::default());
            let (reclaimer, _folder) = store(1400, 50_000, &free);
            delete(&reclaimer.keyspace, 0..1400);
            // A reader from before this flush would keep the deleted keys too.
            reclaimer.flush().unwrap();
            reclaimer.flush().unwrap();
            let reader = has_reader.then(|| reclaimer.database.snapshot());

            assert_eq!(reclaimer.reclaim(&mut old_files, || false).unwrap(), Verdict::Compacted);

            assert!(reclaimer.keyspace.disk_space() < MIB);
            assert_eq!(old_files.is_empty(), !has_reader);
            if let Some(reader) = reader {
                drop(reader);
                reclaimer.flush().unwrap();
                assert!(bytes_in(reclaimer.keyspace.path()) > 1400 * 50_000);
                reclaimer.release(&mut old_files).unwrap();
            }
            wait_until_under(&reclaimer.keyspace, MIB);
        }
    }

    #[test]
    fn tables_are_compacted_only_when_that_pays_and_fits() {
        let free = AtomicU64::new(RESERVE_BYTES + 10 * MIB);
        let (reclaimer, _folder) = store(40_000, 1000, &free);
        delete(&reclaimer.keyspace, 0..1000);
        assert_eq!(reclaimer.reclaim(&mut OldFiles::default(), || false).unwrap(), Verdict::NotWorthIt);

        delete(&reclaimer.keyspace, 1000..25_000);
        assert_eq!(reclaimer.reclaim(&mut OldFiles::default(), || false).unwrap(), Verdict::DoesNotFit);

        delete(&reclaimer.keyspace, 25_000..35_000);
        assert_eq!(reclaimer.reclaim(&mut OldFiles::default(), || false).unwrap(), Verdict::Compacted);
        wait_until_under(&reclaimer.keyspace, 6 * MIB);
    }

    #[test]
    fn on_a_short_disk_new_tables_are_not_merged_into_a_large_level() {
        let free = AtomicU64::new(space::AMPLE_BYTES);
        let (reclaimer, _folder) = store(70_000, 1000, &free);
        let keyspace = &reclaimer.keyspace;
        let last_level = || keyspace.tree.current_version().level(6).unwrap().list_ids();
        // Each table spans all keys, so that a merge into the last level would rewrite all of it.
        let add_table = |round: u32| {
            delete(keyspace, round..round + 1);
            reclaimer.flush().unwrap();
            while reclaimer.database.active_compactions() > 0 {
                std::thread::sleep(Duration::from_millis(10));
            }
        };
        let before = last_level();
        add_table(0);
        assert!(!space::is_merge_at_risk(keyspace, free.swap(100 * MIB, Ordering::Relaxed)));

        let began = Instant::now();
        while keyspace.l0_table_count() > 0 {
            assert!(began.elapsed() < Duration::from_secs(30));
            reclaimer.postpone_large_merges().unwrap();
        }
        (1..=4).for_each(add_table);
        while keyspace.l0_table_count() >= 4 {
            assert!(began.elapsed() < Duration::from_secs(30));
            std::thread::sleep(Duration::from_millis(10));
        }

        assert_eq!(last_level(), before);
        assert_eq!([4u32, 5].map(|key| keyspace.contains_key(key.to_be_bytes()).unwrap()), [false, true]);
    }
}
