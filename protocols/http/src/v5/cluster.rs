//! The whole cluster as any one node can tell it: the overview and the nodes.

use axum::Json;
use serde_json::{Value, json};
use triq_core::{Broker, NodeId, NodeStatus, Protocol, QueueCondition, QueueTotals, Standstill, Traffic};

use super::extract::Running;
use super::paging::time;
use super::queues::describe_stall;
use super::ranking::deepest;
use super::status::node_name;
use crate::merged;

pub(super) fn by_protocol(value: impl Fn(Protocol) -> Value) -> Value {
    Value::from_iter(Protocol::ALL.map(|protocol| (protocol.name(), value(protocol))))
}

fn describe_node(broker: &Broker, (id, status): &(NodeId, Option<NodeStatus>)) -> Value {
    let record = broker.definitions().node(*id).cloned();
    let state = match status {
        None => "unreachable",
        Some(_) if record.as_ref().is_some_and(|record| record.draining) => "draining",
        Some(NodeStatus { unready: Some(_), .. }) => "unready",
        Some(_) => "running",
    };
    let address = record.map(|record| record.address).unwrap_or_default();
    let known = json!({"node": node_name(*id), "node_status": state, "address": address});
    let Some(status) = status else { return known };
    let told = json!({
        "version": status.version,
        "uptime": broker.now().ms_since(status.started),
        "problem": status.unready,
        "alarm": status.alarm,
        "connections": status.traffic.iter().map(|traffic| traffic.connections).sum::<u64>(),
        "protocols": by_protocol(|protocol| json!(status.traffic[protocol as usize])),
        "totals": status.queues,
    });
    merged(merged(known, told), json!(status.resources))
}

pub(super) async fn nodes(Running(broker): Running) -> Json<Value> {
    Json(broker.monitor().node_statuses().await.iter().map(|node| describe_node(&broker, node)).collect())
}

pub(super) async fn overview(Running(broker): Running) -> Json<Value> {
    let (nodes, deepest, dead_letters) = tokio::join!(
        broker.monitor().node_statuses(),
        deepest(&broker, QueueCondition::NotEmpty),
        deepest(&broker, QueueCondition::DeadLetters)
    );
    let statuses = || nodes.iter().flat_map(|(_, status)| status);
    let traffic = |protocol| json!(statuses().map(|status| status.traffic[protocol as usize]).sum::<Traffic>());
    let stalled = statuses().flat_map(|status| &status.stalled).filter_map(|&(since, queue, cause, depth)| {
        let queue = broker.queues().by_id(queue)?;
        let stall = describe_stall(Standstill { since, cause });
        Some(json!({"vhost": queue.vhost, "name": queue.name, "depth": depth, "stall": stall}))
    });
    let vhosts = Value::from_iter(broker.definitions().vhosts());
    Json(json!({
        "time": time(broker.now()),
        "version": env!("CARGO_PKG_VERSION"),
        "node": node_name(broker.node_id()),
        "vhosts": vhosts,
        "protocols": by_protocol(traffic),
        "totals": statuses().map(|status| status.queues).sum::<QueueTotals>(),
        "stalled": Value::from_iter(stalled),
        "deepest": deepest,
        "dead_letters": dead_letters,
        "nodes": Value::from_iter(nodes.iter().map(|node| describe_node(&broker, node))),
    }))
}
