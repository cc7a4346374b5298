//! [`Reclaimer`]: gives the embedded store's disk back after many deletions.
//!
//! fjall frees space as new writes push its compaction along. A queue that has just been drained brings no new writes.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use fjall::Keyspace;

const CHECK_EVERY: Duration = Duration::from_secs(10);
/// Below these, there is too little to gain.
const DISK_BYTES_MIN: u64 = 64 << 20;
const DELETIONS_MIN: u64 = 500;
/// It rests this many times as long as it has worked, so a store that is large and busy is not compacted without end.
const REST_FACTOR: u32 = 10;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Reclaimer(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

impl Reclaimer {
    pub(super) fn start(keyspace: Keyspace, deletions: Arc<AtomicU64>) -> std::io::Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let thread = std::thread::Builder::new().name("triq-reclaim".into()).spawn(move || {
            // An earlier run may have stopped before it got to this.
            deletions.fetch_add(DELETIONS_MIN, Ordering::Relaxed);
            let mut rest = CHECK_EVERY;
            while stopped.recv_timeout(rest) == Err(mpsc::RecvTimeoutError::Timeout) {
                let began = Instant::now();
                if deletions.load(Ordering::Relaxed) >= DELETIONS_MIN && keyspace.disk_space() >= DISK_BYTES_MIN {
                    deletions.store(0, Ordering::Relaxed);
                    if let Err(error) = reclaim(&keyspace) {
                        tracing::warn!(%error, "cannot give disk space back");
                    }
                }
                rest = CHECK_EVERY.max(began.elapsed() * REST_FACTOR);
            }
        })?;
        Ok(Self(Some((stop, thread))))
    }
}

fn reclaim(keyspace: &Keyspace) -> fjall::Result<()> {
    // One compaction drops the keys, the next the files of values that no key leads to.
    for _ in 0..2 {
        flush(keyspace)?;
        keyspace.major_compact()?;
    }
    flush(keyspace)
}

/// fjall only lets go of old versions, and so of their files, when it flushes a memtable that is not empty.
fn flush(keyspace: &Keyspace) -> fjall::Result<()> {
    keyspace.insert(b"\xFFflush", [])?;
    keyspace.rotate_memtable()?;
    let began = Instant::now();
    while keyspace.sealed_memtable_count() > 0 && began.elapsed() < FLUSH_TIMEOUT {
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}

impl Drop for Reclaimer {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use fjall::{Database, KeyspaceCreateOptions, KvSeparationOptions};

    use super::*;

    fn bytes_in(path: &Path) -> u64 {
        let inside = std::fs::read_dir(path).into_iter().flatten().flatten().map(|entry| bytes_in(&entry.path()));
        inside.sum::<u64>() + path.metadata().map_or(0, |file| file.len())
    }

    #[test]
    fn deleted_values_leave_the_disk_without_further_writes() {
        let folder = tempfile::tempdir().unwrap();
        let database = Database::builder(folder.path()).open().unwrap();
        let options = || KeyspaceCreateOptions::default().with_kv_separation(Some(KvSeparationOptions::default()));
        let keyspace = database.keyspace("test", options).unwrap();
        (0..100u8).for_each(|key| keyspace.insert([key], vec![key; 50_000]).unwrap());
        keyspace.rotate_memtable_and_wait().unwrap();
        (0..100u8).for_each(|key| keyspace.remove([key]).unwrap());
        assert!(bytes_in(keyspace.path()) > 5_000_000);

        reclaim(&keyspace).unwrap();

        // A flush of its own may still hold the last version that has them.
        let began = Instant::now();
        while bytes_in(keyspace.path()) > 100_000 {
            assert!(began.elapsed() < Duration::from_secs(30), "{} bytes are left", bytes_in(keyspace.path()));
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}
