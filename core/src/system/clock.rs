//! [`Clock`]: where the broker reads the time, which a test can replace.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{SystemTime, UNIX_EPOCH};

use tokio::time::Instant;

use crate::model::time::Timestamp;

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
