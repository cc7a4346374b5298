//! Logs and the metrics recorder.

use std::io::IsTerminal;
use std::time::Duration;

use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tracing_subscriber::EnvFilter;

use crate::Failure;

const SECONDS_BUCKETS: [f64; 14] =
    [0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0, 15.0];
const UPKEEP_EVERY: Duration = Duration::from_secs(5);

const COUNTERS: [(&str, &str); 9] = [
    ("triq_messages_published_total", "Messages received from publishers."),
    ("triq_messages_delivered_total", "Messages pushed from queues to consumers."),
    ("triq_messages_unrouted_total", "Published messages that matched no queue and no subscriber."),
    ("triq_publishes_refused_total", "Publishes refused before they reached a queue."),
    ("triq_topic_messages_dropped_total", "Messages dropped because a subscriber or a node link was too far behind."),
    ("triq_dead_letters_dropped_total", "Dead letters that had nowhere to go."),
    ("triq_messages_deleted_with_queue_total", "Messages that were in a queue when it was deleted."),
    ("triq_queues_removed_total", "Queues that were deleted, expired or auto-deleted."),
    ("triq_cluster_evictions_total", "Nodes that this node evicted after their lease ran out."),
];

/// `TRIQ_LOG` takes a level, or levels by module: `debug`, `info,triq_core=debug`.
pub(crate) fn start_logging() {
    let filter =
        EnvFilter::try_from_env("TRIQ_LOG").unwrap_or_else(|_| EnvFilter::new("info,fjall=warn,lsm_tree=warn"));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_target(false);
    logs.with_writer(std::io::stderr).with_ansi(std::io::stderr().is_terminal()).init();
}

pub(crate) fn start_metrics() -> Result<PrometheusHandle, Failure> {
    let handle = PrometheusBuilder::new().set_buckets(&SECONDS_BUCKETS)?.install_recorder()?;
    for (name, help) in COUNTERS {
        metrics::describe_counter!(name, help);
    }
    metrics::describe_gauge!("triq_connections", "Connected clients.");
    metrics::describe_gauge!("triq_alarm", "1 while publishers are held back for want of this resource.");
    metrics::describe_gauge!("process_resident_memory_bytes", "Resident memory of the process.");
    metrics::describe_histogram!("triq_store_commit_seconds", "How long commits to the store take.");
    let upkeep = handle.clone();
    tokio::spawn(async move {
        loop {
            // Without this, histogram samples pile up between scrapes.
            upkeep.run_upkeep();
            if let Some(bytes) = crate::alarms::resident_bytes() {
                metrics::gauge!("process_resident_memory_bytes").set(bytes as f64);
            }
            tokio::time::sleep(UPKEEP_EVERY).await;
        }
    });
    Ok(handle)
}
