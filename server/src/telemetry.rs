//! Logs and the metrics recorder.

use std::io::IsTerminal;
use std::time::Duration;

use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use serde::{Deserialize, Serialize};
use tracing_subscriber::EnvFilter;

use crate::Failure;

const SECONDS_BUCKETS: [f64; 14] =
    [0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0, 15.0];
const UPKEEP_EVERY: Duration = Duration::from_secs(5);

/// The recorder's series: each with its help, and the label and values that it has at 0 from the start. Without that
/// 0, `increase()` would miss the first event. Those with no values here are started by the broker.
#[rustfmt::skip]
const SERIES: &[(&str, &str, &str, &[&str])] = &[
    ("triq_connections", "Connected clients.", "protocol", &[]),
    ("triq_connections_opened_total", "Clients that have connected.", "protocol", &[]),
    ("triq_connections_refused_total", "Connections that came when a limit on their number was reached.", "", &[]),
    ("triq_connections_abandoned_total", "Connections that their client closed while they were not being read.", "", &[]),
    ("triq_protocol_errors_total", "Connections ended for breaking their protocol.", "protocol", &["resp", "amqp"]),
    ("triq_resp_unsupported_commands_total", "Redis commands that triq does not have.", "", &[]),
    (
        "triq_outside_sign_ins_total",
        "Sign-ins and renewals that were put to the sources of sign-ins.",
        "outcome",
        &["admitted", "unknown", "denied", "bad_token", "expired", "wrong_claim", "bad_rules", "bad_name", "unavailable", "not_in_force"],
    ),
    ("triq_sign_in_refusals_total", "Sign-ins that were refused, by why.",
        "reason", &["wrong_password", "too_many_attempts", "banned", "unknown", "denied", "bad_token", "expired",
            "wrong_claim", "bad_rules", "bad_name", "unavailable", "not_in_force"]),
    ("triq_authorizer_calls_total", "Calls that asked a service about a right.",
        "outcome", &["allow", "deny", "ignore", "unavailable"]),
    ("triq_sign_in_failures_total", "Sign-ins that were refused.", "protocol", &["mqtt", "resp", "amqp", "http"]),
    ("triq_permission_denials_total", "Actions that a user's permissions did not allow.", "", &[]),
    ("triq_client_events_total", "Client events that were published.", "event", &["connected", "disconnected"]),
    ("triq_client_events_dropped_total", "Client events that came faster than they could be published.", "", &[]),
    ("triq_messages_published_total", "Messages received from publishers.", "protocol", &[]),
    ("triq_messages_delivered_total", "Messages given to consumers and subscribers.", "protocol", &[]),
    ("triq_messages_unrouted_total", "Published messages that matched no queue and no subscriber.", "protocol", &[]),
    ("triq_route_lookups_total", "Messages whose route was not cached.", "", &[]),
    ("triq_messages_acknowledged_total", "Messages that consumers of this node's queues acknowledged.", "", &[]),
    ("triq_messages_removed_total", "Messages that left a queue unacknowledged or never got in.", "reason", &[]),
    ("triq_messages_deleted_with_queue_total", "Messages that were in a queue when it was deleted.", "", &[]),
    ("triq_publish_confirm_seconds", "How long a queue takes to confirm a batch of publishes.", "protocol", &[]),
    ("triq_delayed_messages_cancelled_total", "Messages cancelled while they waited to be routed.", "", &[]),
    ("triq_publishes_refused_total", "Publishes refused before they reached a queue.",
        "reason", &["too_large", "unavailable", "bad_destination", "bad_delay", "transaction"]),
    ("triq_topic_messages_dropped_total", "Messages that a topic's subscriber did not get.",
        "reason", &["slow_subscriber", "session_full", "node_link", "too_large", "expired", "unsubscribed", "refused",
            "member_left", "session_ended"]),
    ("triq_sessions", "Persistent sessions in the shards that this node owns.", "", &[]),
    ("triq_session_messages", "Messages that those sessions have not finished with.", "", &[]),
    ("triq_sessions_refused_total", "Persistent sessions that mqtt.max_sessions left no room for.", "", &[]),
    ("triq_dead_letters_total", "Messages that died in a queue that has a place for dead letters.", "reason", &[]),
    ("triq_dead_letters_dropped_total", "Dead letters that had nowhere to go, or that their queue refused or dropped.",
        "reason", &["no_route", "cycle", "missing_body", "refused", "no_key", "maxlen", "shard_limit", "expired"]),
    ("triq_queues_removed_total", "Queues that were deleted, expired or auto-deleted.",
        "reason", &["requested", "expired", "auto_delete"]),
    ("triq_queues_loaded", "Queues that are in memory, internal ones included.", "", &[]),
    ("triq_queues_opened_total", "Times that an unloaded queue was loaded.", "", &[]),
    ("triq_store_commit_seconds", "How long commits to the store take.", "", &[]),
    ("triq_store_oldest_commit_seconds", "How long the oldest unfinished commit has been under way.", "", &[]),
    ("triq_cache_bytes", "What queues keep in memory of their stored messages.", "", &[]),
    ("triq_cache_limit_bytes", "The budget for what queues keep in memory of their stored messages.", "", &[]),
    ("triq_store_errors_total", "Calls to the store that failed or timed out.", "", &[]),
    ("triq_fdb_transactions_total", "Transactions that were sent to FoundationDB to be committed.", "", &[]),
    ("triq_cluster_evictions_total", "Nodes that this node evicted after their lease ran out.", "", &[]),
    ("triq_clock_lead_seconds", "How far the time of timers outside queues is ahead of this node's clock.", "", &[]),
    ("triq_alarm", "1 while publishers are held back for want of this resource.", "resource", &["memory", "disk"]),
];

/// The other series are counters if their names end in `_total`, and else gauges.
const HISTOGRAMS: [&str; 2] = ["triq_publish_confirm_seconds", "triq_store_commit_seconds"];

/// The `log` section of the configuration.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Log {
    console: Console,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Console {
    formatter: Formatter,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Formatter {
    #[default]
    Text,
    Json,
}

/// `TRIQ_LOG` takes a level, or levels by module: `debug`, `info,triq_core=debug`.
pub(crate) fn start_logging(log: Log) {
    let filter =
        EnvFilter::try_from_env("TRIQ_LOG").unwrap_or_else(|_| EnvFilter::new("info,fjall=warn,lsm_tree=warn"));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_target(false).with_writer(std::io::stderr);
    match log.console.formatter {
        Formatter::Text => logs.with_ansi(std::io::stderr().is_terminal()).init(),
        Formatter::Json => logs.json().flatten_event(true).init(),
    }
}

pub(crate) fn start_metrics() -> Result<PrometheusHandle, Failure> {
    let handle = PrometheusBuilder::new().set_buckets(&SECONDS_BUCKETS)?.install_recorder()?;
    for &(name, help, label, values) in SERIES {
        let labelled = values.iter().map(|value| vec![(label, *value)]);
        let starting = labelled.chain(label.is_empty().then(Vec::new));
        if name.ends_with("_total") {
            metrics::describe_counter!(name, help);
            starting.for_each(|labels| drop(metrics::counter!(name, &labels)));
        } else if HISTOGRAMS.contains(&name) {
            metrics::describe_histogram!(name, help);
            starting.for_each(|labels| drop(metrics::histogram!(name, &labels)));
        } else {
            metrics::describe_gauge!(name, help);
            starting.for_each(|labels| drop(metrics::gauge!(name, &labels)));
        }
    }
    let upkeep = handle.clone();
    tokio::spawn(async move {
        loop {
            // Without this, histogram samples pile up between scrapes.
            upkeep.run_upkeep();
            tokio::time::sleep(UPKEEP_EVERY).await;
        }
    });
    Ok(handle)
}
