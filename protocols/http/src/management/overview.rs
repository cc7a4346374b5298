//! `/api/overview` and `/api/nodes`

use serde_json::{Value, json};
use triq_amqp_model::RABBITMQ_VERSION;
use triq_core::{Alarm, NodeId, NodeStatus, ProcessStatus, ReportSubject};

use super::listing::{self, merged};
use super::queues::{self, Inspected, node_name};
use super::request::{Call, CallResult};
use super::{clients, exchanges};

const CLUSTER_NAME: &str = "triq";

pub(super) fn versions() -> Value {
    json!({ "product_name": "triq", "product_version": env!("CARGO_PKG_VERSION"), "rabbitmq_version": RABBITMQ_VERSION })
}

pub(super) async fn inspect(call: &Call, vhost: Option<&str>) -> Vec<Inspected> {
    queues::inspect(&call.broker, queues::all(&call.broker, vhost)).await
}

pub(super) fn totals(inspected: &[Inspected]) -> Value {
    queues::counts(inspected.iter().flat_map(|(_, stats)| stats))
}

pub(super) async fn overview(call: &Call) -> CallResult {
    let (inspected, connections) =
        tokio::join!(inspect(call, None), clients::all(&call.broker, ReportSubject::Connections, None));
    let exchanges = call.vhosts(None).into_iter().map(|vhost| exchanges::all(&call.broker.definitions(), &vhost).len());
    let overview = json!({
        "management_version": RABBITMQ_VERSION,
        "cluster_name": CLUSTER_NAME,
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

pub(super) fn cluster_name() -> Value {
    json!({ "name": CLUSTER_NAME })
}

/// RabbitMQ's tools insist on some fields about Erlang and plugins. There are no Erlang processes and no plugins here.
fn describe_process(process: &ProcessStatus) -> Value {
    json!({
        "os_pid": process.pid.to_string(), "processors": process.processors, "run_queue": process.tasks_waiting,
        "fd_used": process.open_files, "fd_total": process.open_files_max, "proc_used": 0, "proc_total": 0,
        "rates_mode": "basic", "enabled_plugins": [],
    })
}

/// A member that does not answer is listed as not running.
pub(super) async fn nodes(call: &Call) -> Vec<Value> {
    let (statuses, processes) =
        tokio::join!(call.broker.monitor().node_statuses(), call.broker.monitor().process_statuses());
    let (now, definitions) = (call.broker.now(), call.broker.definitions());
    let row = |(node, status): (NodeId, Option<NodeStatus>)| {
        let is_drained = definitions.node(node).is_some_and(|node| node.draining);
        let row = json!({ "name": node_name(node), "running": status.is_some(), "being_drained": is_drained });
        let Some(NodeStatus { started, alarm, resources, .. }) = status else { return row };
        let is_short_of = |resource: Alarm| alarm.as_deref() == Some(resource.name());
        let figures = json!({
            "type": "disc", "partitions": [], "uptime": now.ms_since(started),
            "mem_used": resources.memory_used, "mem_limit": resources.memory_limit, "mem_alarm": is_short_of(Alarm::Memory),
            "disk_free": resources.disk_free, "disk_free_limit": resources.disk_free_limit,
            "disk_free_alarm": is_short_of(Alarm::Disk),
        });
        let process = processes.iter().find(|(of, _)| *of == node).map(|(_, process)| describe_process(process));
        merged(merged(row, figures), process.unwrap_or_default())
    };
    statuses.into_iter().map(row).collect()
}
