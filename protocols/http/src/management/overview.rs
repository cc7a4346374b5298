//! `/api/overview`, `/api/nodes` and `/api/vhosts`

use serde_json::{Value, json};
use triq_core::ReportSubject;

use super::listing::{self, merged};
use super::queues::{self, Inspected, node_name};
use super::request::{Call, CallResult};
use super::{clients, exchanges};

/// The RabbitMQ whose API this follows. Tools choose their requests by it.
const RABBITMQ_VERSION: &str = "4.2.0";

pub(super) fn versions() -> Value {
    json!({ "product_name": "triq", "product_version": env!("CARGO_PKG_VERSION"), "rabbitmq_version": RABBITMQ_VERSION })
}

async fn inspect(call: &Call, vhost: Option<&str>) -> Vec<Inspected> {
    queues::inspect(&call.broker, queues::all(&call.broker, vhost)).await
}

fn totals(inspected: &[Inspected]) -> Value {
    queues::counts(inspected.iter().flat_map(|(_, stats)| stats))
}

pub(super) async fn overview(call: &Call) -> CallResult {
    let (inspected, connections) =
        tokio::join!(inspect(call, None), clients::all(&call.broker, ReportSubject::Connections, None));
    let exchanges = call.vhosts(None).into_iter().map(|vhost| exchanges::all(&call.broker.definitions(), &vhost).len());
    let overview = json!({
        "management_version": RABBITMQ_VERSION,
        "cluster_name": "triq",
        "node": node_name(call.broker.node_id()),
        "queue_totals": totals(&inspected),
        "object_totals": {
            "queues": inspected.len(),
            "exchanges": exchanges.sum::<usize>(),
            "connections": connections.len(),
            "channels": connections.iter().filter_map(|connection| connection["channels"].as_u64()).sum::<u64>(),
            "consumers": inspected.iter().flat_map(|(_, stats)| stats).map(|stats| u64::from(stats.consumers)).sum::<u64>(),
        },
    });
    listing::one(call, Some(merged(overview, versions())))
}

pub(super) fn nodes(call: &Call) -> CallResult {
    let rows = (call.broker.definitions().nodes())
        .map(|node| json!({ "name": node_name(node.id), "running": true, "being_drained": node.draining }))
        .collect();
    listing::many(call, rows)
}

async fn vhost_row(call: &Call, name: &str) -> Value {
    merged(json!({ "name": name }), totals(&inspect(call, Some(name)).await))
}

pub(super) async fn vhosts(call: &Call) -> CallResult {
    let mut rows = Vec::new();
    for name in call.vhosts(None) {
        rows.push(vhost_row(call, &name).await);
    }
    listing::many(call, rows)
}

pub(super) async fn vhost(call: &Call, name: &str) -> CallResult {
    listing::one(call, Some(vhost_row(call, name).await))
}
