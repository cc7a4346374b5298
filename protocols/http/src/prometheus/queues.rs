//! The series of the queues that this node owns. Past `monitoring.max_queues`, the newest queues share one set.

use std::sync::Arc;

use triq_core::{Broker, Counters, QueueInfo, QueueStats, Standstill, Timestamp};

use super::{Page, escape, streams};

/// No queue has this name, and Prometheus reads an empty label as absent.
const THE_REST: &str = "{vhost=\"\",queue=\"\"}";

struct Seen {
    is_stream: bool,
    stats: QueueStats,
    stall: Option<Standstill>,
    now: Timestamp,
}

impl Seen {
    fn seconds_since(&self, then: Timestamp) -> f64 {
        self.now.ms_since(then) as f64 / 1000.0
    }
}

struct Gauge {
    name: &'static str,
    help: &'static str,
    read: fn(&Seen) -> f64,
    /// Joins the values of the queues past the cap.
    join: fn(f64, f64) -> f64,
}

const fn summed(name: &'static str, help: &'static str, read: fn(&Seen) -> f64) -> Gauge {
    Gauge { name, help, read, join: |a, b| a + b }
}

#[rustfmt::skip]
const GAUGES: [Gauge; 7] = [
    summed("triq_queue_messages_ready", "Messages waiting for a consumer.", |it| it.stats.ready.count as f64),
    summed("triq_queue_messages_unacked", "Messages delivered or claimed, and not yet acknowledged.",
        |it| it.stats.unacked.count as f64),
    summed("triq_queue_messages_delayed", "Messages that are not due yet, or are waiting out a back-off.", |it| it.stats.delayed.count as f64),
    summed("triq_queue_bytes", "Size of the bodies of all messages in the queue.", |it| it.stats.total().bytes as f64),
    summed("triq_queue_consumers", "Attached consumers.", |it| it.stats.consumers.into()),
    summed("triq_queue_stalled", "1 while messages are waiting and none is being finished.",
        |it| it.stall.is_some().into()),
    Gauge {
        name: "triq_queue_oldest_message_age_seconds",
        help: "Age of the oldest ready message, or 0 if there is none.",
        read: |it| it.stats.oldest.map_or(0.0, |oldest| it.seconds_since(oldest)),
        join: f64::max,
    },
];

type ReadCounter = fn(&Counters) -> u64;

/// A sum of these would fall when a queue goes, so the rest have none. The node's own counters include them.
const COUNTERS: [(&str, &str, ReadCounter); 4] = [
    ("triq_queue_arrived_total", "Messages that the queue took in.", |counters| counters.arrived),
    ("triq_queue_delivered_total", "Deliveries, with repeated ones.", |counters| counters.delivered),
    ("triq_queue_acknowledged_total", "Messages that were acknowledged.", |counters| counters.acknowledged),
    ("triq_queue_dead_letters_lost_total", "Dead letters of this queue that were lost.", Counters::lost_dead_letters),
];

pub(super) fn write(page: &mut Page, broker: &Broker) {
    let (now, settings, mut owned) = (broker.now(), broker.settings(), broker.queues().owned());
    owned.retain(|(queue, _)| !queue.spec.internal);
    // By age, so that a queue does not lose its series to a newer one.
    owned.sort_unstable_by_key(|(queue, _)| queue.id);
    let cap = settings.monitoring.max_queues.0.map_or(usize::MAX, |max| max as usize);
    let labels: Vec<String> = owned.iter().take(cap).map(|(queue, _)| labels_of(queue)).collect();
    streams::write(page, broker, &owned, cap);
    let seen = |(queue, stats): (Arc<QueueInfo>, QueueStats)| Seen {
        is_stream: queue.spec.is_stream(),
        stall: stats.stall(now, &settings),
        stats,
        now,
    };
    let all: Vec<_> = owned.into_iter().map(seen).collect();
    let (named, rest) = (|| labels.iter().zip(&all), &all[labels.len()..]);

    let stalled = all.iter().filter(|seen| seen.stall.is_some()).count();
    page.single("triq_queues", "Queues that this node owns.", Some(all.len() as f64));
    page.single("triq_queues_stalled", "Those of them that are stalled.", Some(stalled as f64));
    page.single(
        "triq_queues_over_series_cap",
        "Those of them that have no series of their own.",
        Some(rest.len() as f64),
    );
    for Gauge { name, help, read, join } in GAUGES {
        // What a stream keeps is no backlog, and must not set off alerts or autoscalers as one.
        let own =
            named().filter(|(_, seen)| !seen.is_stream).map(|(labels, seen)| (format!("{{{labels}}}"), read(seen)));
        let rest = rest.iter().filter(|seen| !seen.is_stream).map(read).reduce(join);
        page.family(name, help, own.chain(rest.map(|value| (THE_REST.into(), value))));
    }
    for (name, help, read) in COUNTERS {
        page.family(
            name,
            help,
            named().map(|(labels, seen)| (format!("{{{labels}}}"), read(&seen.stats.counters) as f64)),
        );
    }
    let removed = named().flat_map(|(labels, seen)| {
        seen.stats.counters.removals().map(move |(why, count)| (format!("{{{labels},reason=\"{why}\"}}"), count as f64))
    });
    page.family("triq_queue_removed_total", "Messages that left unacknowledged or never got in.", removed);
    let stalls = named().filter_map(|(labels, seen)| {
        seen.stall
            .map(|stall| (format!("{{{labels},cause=\"{}\"}}", stall.cause.name()), seen.seconds_since(stall.since)))
    });
    page.family("triq_queue_stall_seconds", "How long a stalled queue has made no progress, by likely cause.", stalls);
}

fn labels_of(queue: &QueueInfo) -> String {
    format!("vhost=\"{}\",queue=\"{}\"", escape(&queue.vhost), escape(&queue.name))
}
