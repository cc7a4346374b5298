//! [`Timestamp`]: a point in time, as it is stored and compared.

use serde::{Deserialize, Serialize};

/// Milliseconds since the Unix epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Timestamp(pub u64);

impl Timestamp {
    pub fn plus(self, ms: u64) -> Self {
        Self(self.0.saturating_add(ms))
    }

    /// Zero if `earlier` is not earlier.
    pub fn ms_since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}

/// A reading of a clock that does not go back, and so may be ahead of the wall clock.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Now {
    pub time: Timestamp,
    lead_ms: u64,
}

impl Now {
    pub(crate) fn new(time: Timestamp, lead_ms: u64) -> Self {
        Self { time, lead_ms }
    }

    /// How far `time` is ahead of the wall clock.
    pub(crate) fn lead_ms(self) -> u64 {
        self.lead_ms
    }

    /// With this, [`Self::on_wall_clock`] leaves times as they are.
    pub(crate) fn without_lead(self) -> Self {
        Self { lead_ms: 0, ..self }
    }

    /// Undoes [`Self::on_wall_clock`].
    pub(crate) fn of_wall_clock(self, time: Timestamp) -> Timestamp {
        time.plus(self.lead_ms)
    }

    /// Converts one of this clock's times for those who compare it with the wall clock.
    pub(crate) fn on_wall_clock(self, time: Timestamp) -> Timestamp {
        Timestamp(time.0.saturating_sub(self.lead_ms))
    }
}

/// The lower of two bounds, either of which may be absent.
pub(crate) fn lowest<T: Ord>(a: Option<T>, b: Option<T>) -> Option<T> {
    match (a, b) {
        (Some(a), Some(b)) => Some(a.min(b)),
        (a, b) => a.or(b),
    }
}
