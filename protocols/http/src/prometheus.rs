//! `/metrics`: the recorder's series, then those of each queue that this node owns.
//!
//! The recorder cannot forget a series, so a queue's are written at each scrape, and go when the queue goes.

use std::fmt::{self, Write};

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use triq_core::{Broker, QueueStats, Reason, Timestamp};

use crate::Shared;

struct Gauge {
    name: &'static str,
    help: &'static str,
    read: fn(&QueueStats, Timestamp) -> f64,
}

const GAUGES: [Gauge; 6] = [
    Gauge {
        name: "triq_queue_messages_ready",
        help: "Messages waiting for a consumer.",
        read: |stats, _| stats.ready.count as f64,
    },
    Gauge {
        name: "triq_queue_messages_unacked",
        help: "Messages delivered or claimed, and not yet acknowledged.",
        read: |stats, _| stats.unacked.count as f64,
    },
    Gauge {
        name: "triq_queue_messages_delayed",
        help: "Messages waiting out a back-off.",
        read: |stats, _| stats.delayed.count as f64,
    },
    Gauge {
        name: "triq_queue_bytes",
        help: "Size of the bodies of all messages in the queue.",
        read: |stats, _| stats.total().bytes as f64,
    },
    Gauge { name: "triq_queue_consumers", help: "Attached consumers.", read: |stats, _| stats.consumers.into() },
    Gauge {
        name: "triq_queue_oldest_message_age_seconds",
        help: "Age of the oldest ready message, or 0 if there is none.",
        read: |stats, now| stats.oldest.map_or(0, |oldest| now.ms_since(oldest)) as f64 / 1000.0,
    },
];

const REMOVED: &str = "triq_queue_removed_total";

pub(crate) async fn scrape(State(shared): State<Shared>) -> impl IntoResponse {
    let mut page = shared.metrics.render();
    if let Ok(broker) = shared.broker() {
        write_queues(&mut page, &broker).expect("a string takes all that is written to it");
    }
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page)
}

fn write_queues(page: &mut String, broker: &Broker) -> fmt::Result {
    let now = broker.now();
    let visible = broker.owned_queues().into_iter().filter(|(queue, _)| !queue.spec.internal);
    let queues: Vec<(String, QueueStats)> = visible
        .map(|(queue, stats)| (format!("vhost=\"{}\",queue=\"{}\"", escape(&queue.vhost), escape(&queue.name)), stats))
        .collect();
    if queues.is_empty() {
        return Ok(());
    }
    for Gauge { name, help, read } in GAUGES {
        writeln!(page, "# HELP {name} {help}\n# TYPE {name} gauge")?;
        queues.iter().try_for_each(|(labels, stats)| writeln!(page, "{name}{{{labels}}} {}", read(stats, now)))?;
    }
    writeln!(page, "# HELP {REMOVED} Messages that left unacknowledged or never got in.\n# TYPE {REMOVED} counter")?;
    for (labels, stats) in &queues {
        for reason in Reason::ALL {
            writeln!(page, "{REMOVED}{{{labels},reason=\"{}\"}} {}", reason.name(), stats.counters.removed(reason))?;
        }
    }
    Ok(())
}

/// These three are all that the text format escapes in a label's value.
fn escape(value: &str) -> String {
    value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n")
}
