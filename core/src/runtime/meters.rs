//! [`Meters`]: what this node's clients and queues do, counted once for the metrics and the overview.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use metrics::{Counter, Gauge, Histogram};
use serde::{Deserialize, Serialize};

use crate::catalog::definitions::QueueInfo;
use crate::model::message::Protocol;
use crate::model::stats::{Counters, Reason, Removal};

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
    pub(crate) fn add(&self, count: u64) {
        self.0.fetch_add(count, Relaxed);
        self.1.increment(count);
    }

    /// Moves a client's own count here.
    pub(crate) fn take_from(&self, count: &mut u64) {
        if *count > 0 {
            self.add(std::mem::take(count));
        }
    }
}

/// The figures of one protocol. It keeps a handle to each metric, since looking one up allocates.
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

    pub(crate) fn read(&self) -> Traffic {
        Traffic {
            connections: self.connections.0.load(Relaxed),
            published: self.published.0.load(Relaxed),
            unrouted: self.unrouted.0.load(Relaxed),
            delivered: self.delivered.0.load(Relaxed),
        }
    }
}

pub(crate) struct Meters {
    protocols: [Meter; Protocol::ALL.len()],
    acknowledged: Counter,
    /// In the order of [`Removal::all`]: all that were removed, and the dead letters among them.
    removed: Vec<(Counter, Counter)>,
}

impl Meters {
    pub(crate) fn new() -> Self {
        let by_reason = |reason: Removal| {
            let counter = |name: &'static str| metrics::counter!(name, "reason" => reason.name());
            let dead_letters = if reason.dead_letters() { counter("triq_dead_letters_total") } else { Counter::noop() };
            (counter("triq_messages_removed_total"), dead_letters)
        };
        Self {
            protocols: Protocol::ALL.map(Meter::new),
            acknowledged: metrics::counter!("triq_messages_acknowledged_total"),
            removed: Removal::all().map(by_reason).collect(),
        }
    }

    pub(crate) fn of(&self, protocol: Protocol) -> &Meter {
        &self.protocols[protocol as usize]
    }

    /// Adds what a queue has done between two looks at it. These outlive the queue, and its own series.
    pub(crate) fn count_progress(&self, queue: &QueueInfo, is_delay_queue: bool, before: &Counters, now: &Counters) {
        let added = |reason| now.of(reason).saturating_sub(before.of(reason));
        // The broker's own queues stand for subscribers, and their sessions count what they drop for other reasons.
        if queue.spec.internal {
            for (reason, label) in [(Reason::MaxLength, "session_full"), (Reason::Expired, "expired")] {
                if let more @ 1.. = added(reason.into()) {
                    metrics::counter!("triq_topic_messages_dropped_total", "reason" => label).increment(more);
                }
            }
            return;
        }
        if now.acknowledged > before.acknowledged {
            self.acknowledged.increment(now.acknowledged - before.acknowledged);
        }
        for (reason, (removed, dead_letters)) in Removal::all().zip(&self.removed) {
            if let more @ 1.. = added(reason) {
                removed.increment(more);
                let is_hop = is_delay_queue && reason == Reason::Expired.into();
                dead_letters.increment(if queue.rules.dead_letter.is_some() && !is_hop { more } else { 0 });
            }
        }
    }
}
