//! [`Meters`]: what the clients of each protocol do on this node, counted once for the metrics and the overview.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use metrics::{Counter, Gauge, Histogram};
use serde::{Deserialize, Serialize};

use crate::Protocol;

/// The counts are since the node started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    pub connections: u64,
    pub published: u64,
    /// Published, and matched no queue and no subscriber.
    pub unrouted: u64,
    /// To consumers and subscribers, whether pushed or taken.
    pub delivered: u64,
}

impl std::iter::Sum for Traffic {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, one| Self {
            connections: sum.connections + one.connections,
            published: sum.published + one.published,
            unrouted: sum.unrouted + one.unrouted,
            delivered: sum.delivered + one.delivered,
        })
    }
}

pub(crate) struct Count(AtomicU64, Counter);

impl Count {
    /// Moves a client's own count here.
    pub(crate) fn take_from(&self, count: &mut u64) {
        if *count > 0 {
            self.0.fetch_add(*count, Relaxed);
            self.1.increment(std::mem::take(count));
        }
    }
}

/// It keeps its series, since looking one up allocates.
pub(crate) struct Meter {
    connections: (AtomicU64, Gauge),
    opened: Counter,
    pub published: Count,
    pub unrouted: Count,
    pub delivered: Count,
    /// One sample for each batch that a queue answers.
    pub confirm_seconds: Histogram,
}

impl Meter {
    fn new(protocol: Protocol) -> Self {
        let labels = [("protocol", protocol.name())];
        let count = |name: &'static str| Count(AtomicU64::new(0), metrics::counter!(name, &labels));
        Self {
            connections: (AtomicU64::new(0), metrics::gauge!("triq_connections", &labels)),
            opened: metrics::counter!("triq_connections_opened_total", &labels),
            published: count("triq_messages_published_total"),
            unrouted: count("triq_messages_unrouted_total"),
            delivered: count("triq_messages_delivered_total"),
            confirm_seconds: metrics::histogram!("triq_publish_confirm_seconds", &labels),
        }
    }

    pub(crate) fn connected(&self) {
        self.connections.0.fetch_add(1, Relaxed);
        self.connections.1.increment(1);
        self.opened.increment(1);
    }

    pub(crate) fn disconnected(&self) {
        self.connections.0.fetch_sub(1, Relaxed);
        self.connections.1.decrement(1);
    }

    pub(super) fn read(&self) -> Traffic {
        Traffic {
            connections: self.connections.0.load(Relaxed),
            published: self.published.0.load(Relaxed),
            unrouted: self.unrouted.0.load(Relaxed),
            delivered: self.delivered.0.load(Relaxed),
        }
    }
}

pub(crate) struct Meters([Meter; Protocol::ALL.len()]);

impl Meters {
    pub(super) fn new() -> Self {
        Self(Protocol::ALL.map(Meter::new))
    }

    pub(crate) fn of(&self, protocol: Protocol) -> &Meter {
        &self.0[protocol as usize]
    }
}
