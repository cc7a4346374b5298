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
/// Values are freed by the compaction after the one that drops their keys.
const ROUNDS: u32 = 3;

pub(crate) struct Reclaimer(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

impl Reclaimer {
    pub(crate) fn start(keyspace: Keyspace, deletions: Arc<AtomicU64>) -> std::io::Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let thread = std::thread::Builder::new().name("triq-reclaim".into()).spawn(move || {
            // An earlier run may have stopped before it got to this.
            let (mut rest, mut rounds_left) = (CHECK_EVERY, ROUNDS);
            while stopped.recv_timeout(rest) == Err(mpsc::RecvTimeoutError::Timeout) {
                if deletions.load(Ordering::Relaxed) >= DELETIONS_MIN {
                    deletions.store(0, Ordering::Relaxed);
                    rounds_left = ROUNDS;
                }
                let began = Instant::now();
                if rounds_left > 0 && keyspace.disk_space() >= DISK_BYTES_MIN {
                    rounds_left -= 1;
                    if let Err(error) = keyspace.rotate_memtable().and_then(|_| keyspace.major_compact()) {
                        tracing::warn!(%error, "cannot give disk space back");
                    }
                }
                rest = CHECK_EVERY.max(began.elapsed() * REST_FACTOR);
            }
        })?;
        Ok(Self(Some((stop, thread))))
    }
}

impl Drop for Reclaimer {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
