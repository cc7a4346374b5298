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
        // A time further ahead than the quiet period was set before the clock stepped back.
        if (1..=QUIET_MS).contains(&self.next_allowed_ms.load(Ordering::Relaxed).saturating_sub(now.0)) {
            self.held_back.fetch_add(1, Ordering::Relaxed);
            return None;
        }
        self.next_allowed_ms.store(now.plus(QUIET_MS).0, Ordering::Relaxed);
        Some(self.held_back.swap(0, Ordering::Relaxed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clock_that_steps_back_does_not_silence_the_log() {
        let (throttle, today, tomorrow) = (Throttle::new(), Timestamp(1_000_000), Timestamp(87_400_000));
        assert_eq!(
            [tomorrow, tomorrow.plus(9999), today, today].map(|now| throttle.allow(now)),
            [Some(0), None, Some(1), None]
        );
    }
}
