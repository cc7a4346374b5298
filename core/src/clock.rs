//! [`Timestamp`], and the [`Clock`] that the broker reads it from.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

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

#[derive(Clone, Debug, Default)]
pub enum Clock {
    #[default]
    System,
    /// Follows tokio's time, which a test can pause and advance.
    Virtual { started: Instant, at_start_ms: Arc<AtomicI64> },
}

impl Clock {
    pub fn virtual_from(start: Timestamp) -> Self {
        Self::Virtual { started: Instant::now(), at_start_ms: Arc::new(AtomicI64::new(start.0 as i64)) }
    }

    /// Sets a virtual clock forward or back, as a time daemon might.
    pub fn step(&self, ms: i64) {
        if let Self::Virtual { at_start_ms, .. } = self {
            at_start_ms.fetch_add(ms, Ordering::Relaxed);
        }
    }

    pub fn now(&self) -> Timestamp {
        match self {
            Self::System => Timestamp(SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |t| t.as_millis() as u64)),
            Self::Virtual { started, at_start_ms } => Timestamp(
                (started.elapsed().as_millis() as u64).saturating_add_signed(at_start_ms.load(Ordering::Relaxed)),
            ),
        }
    }
}

/// The lower of two bounds, either of which may be absent.
pub(crate) fn lowest<T: Ord>(a: Option<T>, b: Option<T>) -> Option<T> {
    match (a, b) {
        (Some(a), Some(b)) => Some(a.min(b)),
        (a, b) => a.or(b),
    }
}
