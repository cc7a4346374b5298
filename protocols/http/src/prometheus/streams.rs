//! The series of the streams and groups that this node owns.

use std::sync::Arc;

use triq_core::{Broker, QueueInfo, QueueStats};

use super::{Page, escape};
use crate::retention;

/// Gauges by their labels, which are `None` for what is past `monitoring.max_queues`.
type Samples<const N: usize> = Vec<(Option<String>, [f64; N])>;
/// A name, its help, and what joins the values past the cap.
type Gauge = (&'static str, &'static str, fn(f64, f64) -> f64);

const SUM: fn(f64, f64) -> f64 = |a, b| a + b;

const OF_STREAMS: [Gauge; 3] = [
    ("triq_stream_messages", "Messages that the stream keeps.", SUM),
    ("triq_stream_bytes", "Size of their bodies.", SUM),
    ("triq_stream_oldest_message_age_seconds", "Age of the oldest of them, or 0 if there is none.", f64::max),
];
const OF_GROUPS: [Gauge; 2] = [
    ("triq_stream_group_lag", "Messages that wait for the group, now or after a back-off.", SUM),
    (
        "triq_stream_group_retention_used_ratio",
        "The share of the stream's retention that the group's backlog takes up. At 1, unread messages are removed.",
        f64::max,
    ),
];

/// The first `cap` of `owned` have series of their own.
pub(super) fn write(page: &mut Page, broker: &Broker, owned: &[(Arc<QueueInfo>, QueueStats)], cap: usize) {
    let (now, mut streams, mut groups) = (broker.now(), Samples::new(), Samples::new());
    for (at, (queue, stats)) in owned.iter().enumerate() {
        let labels = |stream: &str| format!("vhost=\"{}\",stream=\"{}\"", escape(&queue.vhost), escape(stream));
        if queue.spec.is_stream() {
            let (length, age_ms) = (stats.total(), stats.oldest.map_or(0, |oldest| now.ms_since(oldest)));
            let values = [length.count as f64, length.bytes as f64, age_ms as f64 / 1000.0];
            streams.push(((at < cap).then(|| labels(&queue.name)), values));
        } else if let Some(stream) = queue.spec.group_of().and_then(|name| broker.queues().get(&queue.vhost, name)) {
            let lag = stats.ready.count + stats.delayed.count;
            let labels = (at < cap).then(|| format!("{},queue=\"{}\"", labels(&stream.name), escape(&queue.name)));
            groups.push((labels, [lag as f64, retention::used(&stream.rules, stats, now)]));
        }
    }
    write_gauges(page, OF_STREAMS, &streams, "vhost=\"\",stream=\"\"");
    write_gauges(page, OF_GROUPS, &groups, "vhost=\"\",stream=\"\",queue=\"\"");
}

fn write_gauges<const N: usize>(page: &mut Page, gauges: [Gauge; N], samples: &Samples<N>, the_rest: &str) {
    for (at, (name, help, join)) in gauges.into_iter().enumerate() {
        let own = samples.iter().filter_map(|(labels, values)| Some((labels.as_deref()?, values[at])));
        let rest = samples.iter().filter(|(labels, _)| labels.is_none()).map(|(_, values)| values[at]).reduce(join);
        let all = own.chain(rest.map(|value| (the_rest, value)));
        page.family(name, help, all.map(|(labels, value)| (format!("{{{labels}}}"), value)));
    }
}
