//! [`SteadyClock`]: the time of sessions, wills, strings, and delayed and retained messages. A queue keeps its own.
//!
//! It follows the wall clock forward. After the wall clock is set back, it stays ahead and goes on at the real rate.
//! Linked nodes tell each other theirs, and the store keeps a recent reading for the next start.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use tokio::time::Instant;

use super::clock::Clock;
use crate::model::time::{Now, Timestamp};

/// Two clocks are never read at one instant. Ignoring that much keeps the lead the same from one reading to the next,
/// so a client that sets an expiry reads back the very same time.
const JITTER_MS: u64 = 5;

pub(crate) struct SteadyClock {
    wall: Clock,
    started: Instant,
    /// The steady time at `started`, as all readings since imply it. It only rises.
    origin_ms: AtomicU64,
    lead_ms: AtomicU64,
}

impl SteadyClock {
    pub(super) fn new(wall: Clock) -> Self {
        Self { origin_ms: wall.now().0.into(), started: Instant::now(), wall, lead_ms: 0.into() }
    }

    pub(crate) fn now(&self) -> Now {
        // In this order, a thread that is held up between the two does not move the time forward for good.
        let (wall, elapsed_ms) = (self.wall.now(), self.elapsed_ms());
        let exact_lead_ms = self.raise(wall, elapsed_ms).ms_since(wall);
        let mut lead_ms = self.lead_ms.load(Relaxed);
        if exact_lead_ms.abs_diff(lead_ms) > JITTER_MS {
            lead_ms = if exact_lead_ms > JITTER_MS { exact_lead_ms } else { 0 };
            self.lead_ms.store(lead_ms, Relaxed);
        }
        Now::new(wall.plus(lead_ms), lead_ms)
    }

    /// Catches up with an earlier reading of another node's steady clock, or of an earlier run's.
    pub(crate) fn observe(&self, time: Timestamp) {
        self.raise(time, self.elapsed_ms());
    }

    fn elapsed_ms(&self) -> u64 {
        self.started.elapsed().as_millis() as u64
    }

    /// Returns the time at `elapsed_ms`, which is at least `floor`.
    fn raise(&self, floor: Timestamp, elapsed_ms: u64) -> Timestamp {
        let (known, implied) = (self.origin_ms.load(Relaxed), floor.0.saturating_sub(elapsed_ms));
        // Every thread reads this, so it is only written when it changes.
        if implied > known {
            self.origin_ms.fetch_max(implied, Relaxed);
        }
        Timestamp(known.max(implied)).plus(elapsed_ms)
    }
}
