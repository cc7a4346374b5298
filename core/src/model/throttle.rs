//! [`Throttle`]: keeps a log line that clients can cause at will from flooding the log.

use std::sync::atomic::{AtomicU64, Ordering};

use super::time::Timestamp;

const QUIET_MS: u64 = 10_000;

#[derive(Debug, Default)]
pub struct Throttle {
    next_allowed_ms: AtomicU64,
    held_back: AtomicU64,
}

impl Throttle {
    pub const fn new() -> Self {
        Self { next_allowed_ms: AtomicU64::new(0), held_back: AtomicU64::new(0) }
    }

    /// Whether to log now, and if so how many lines were held back since the last one.
    pub fn allow(&self, now: Timestamp) -> Option<u64> {
        if now.0 < self.next_allowed_ms.load(Ordering::Relaxed) {
            self.held_back.fetch_add(1, Ordering::Relaxed);
            return None;
        }
        self.next_allowed_ms.store(now.plus(QUIET_MS).0, Ordering::Relaxed);
        Some(self.held_back.swap(0, Ordering::Relaxed))
    }
}
