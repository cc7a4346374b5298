//! Counting the messages that clients publish to each exchange.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

/// Since the exchange was made, or the node started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ExchangeTraffic {
    pub published: u64,
    /// Published, and matched no queue and no subscriber.
    pub unrouted: u64,
}

impl ExchangeTraffic {
    pub(crate) fn add(&mut self, other: Self) {
        self.published += other.published;
        self.unrouted += other.unrouted;
    }

    pub(crate) fn one(is_unrouted: bool) -> Self {
        Self { published: 1, unrouted: is_unrouted.into() }
    }
}

/// One exchange's traffic on this node.
#[derive(Debug, Default)]
pub(crate) struct ExchangeMeter {
    published: AtomicU64,
    unrouted: AtomicU64,
}

impl ExchangeMeter {
    pub(crate) fn add(&self, traffic: ExchangeTraffic) {
        for (count, more) in [(&self.published, traffic.published), (&self.unrouted, traffic.unrouted)] {
            if more > 0 {
                count.fetch_add(more, Relaxed);
            }
        }
    }

    pub(crate) fn read(&self) -> ExchangeTraffic {
        ExchangeTraffic { published: self.published.load(Relaxed), unrouted: self.unrouted.load(Relaxed) }
    }
}

/// A publisher's own count for the exchange that it used last. All publishers share a meter, so it adds to that only
/// once a batch.
#[derive(Default)]
pub(crate) struct ExchangeTally(Option<(Arc<ExchangeMeter>, ExchangeTraffic)>);

impl ExchangeTally {
    #[inline]
    pub(crate) fn count(&mut self, meter: Option<&Arc<ExchangeMeter>>, is_unrouted: bool) {
        match (&mut self.0, meter) {
            (Some((last, traffic)), Some(meter)) if Arc::ptr_eq(last, meter) => {
                traffic.add(ExchangeTraffic::one(is_unrouted));
            }
            _ => {
                self.flush();
                self.0 = meter.map(|meter| (meter.clone(), ExchangeTraffic::one(is_unrouted)));
            }
        }
    }

    pub(crate) fn flush(&mut self) {
        if let Some((meter, traffic)) = &mut self.0 {
            meter.add(std::mem::take(traffic));
        }
    }
}
