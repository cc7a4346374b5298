//! [`QueueTime`]: the time by which a queue gives out ids and runs its timers. It never goes back, and never stops.

use std::time::Duration;

use crate::model::time::{Now, Timestamp};

/// A smaller lead over the wall clock is not worth correcting in what clients are told.
const LEAD_MS_MIN: u64 = 1000;

/// One reading of the node's two clocks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ClockReading {
    pub wall: Timestamp,
    /// Since any fixed moment. Unlike the wall clock, it cannot be set.
    pub monotonic: Duration,
}

/// Follows the wall clock forward. After the wall clock is set back, the queue's time stays ahead of it, and goes on at
/// the rate of the monotonic clock. Unlike the node's steady clock, it moves with the queue from owner to owner, and
/// is told the time, so that a queue's rules read no clock.
#[derive(Clone, Copy)]
pub(super) struct QueueTime {
    /// The queue's time at one reading of the monotonic clock.
    anchor: (Timestamp, Duration),
}

impl QueueTime {
    /// `stored` is the time of the queue's last commit, under any owner.
    pub(super) fn resume(stored: Timestamp, reading: ClockReading) -> Self {
        Self { anchor: (stored.max(reading.wall), reading.monotonic) }
    }

    pub(super) fn advance(&mut self, reading: ClockReading) -> Now {
        let mut time = self.anchor.0.plus(reading.monotonic.saturating_sub(self.anchor.1).as_millis() as u64);
        if reading.wall > time {
            (time, self.anchor) = (reading.wall, (reading.wall, reading.monotonic));
        }
        let lead_ms = time.ms_since(reading.wall);
        Now::new(time, if lead_ms < LEAD_MS_MIN { 0 } else { lead_ms })
    }
}
