//! The whole cluster as any one node can tell it: the overview, the nodes, and the connections of all protocols.

use axum::Json;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use triq_core::{
    Broker, ClientId, ConnectionFilter, ConnectionInfo, NodeId, NodeStatus, Protocol, QueueTotals, Standstill, Traffic,
};

use super::Error;
use super::extract::{Name, Query, Running};
use super::paging::{Paging, time};
use super::queues::describe_stall;
use super::status::node_name;
use crate::merged;

/// How far the list of connections can be paged, since each node also sends all rows before the page. A search finds
/// the rest.
const CONNECTIONS_LISTED_MAX: usize = 10_000;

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
    let nodes = broker.monitor().node_statuses().await;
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
        "nodes": Value::from_iter(nodes.iter().map(|node| describe_node(&broker, node))),
    }))
}

pub(super) fn describe_connection(connection: &ConnectionInfo) -> Value {
    json!({
        "id": connection.id.to_string(),
        "node": node_name(connection.id.node),
        "protocol": connection.protocol.name(),
        "vhost": connection.vhost,
        "name": connection.name,
        "username": connection.username,
        "peer": connection.peer,
    })
}

#[derive(Deserialize)]
pub(super) struct Wanted {
    /// The virtual host to list, or all if none is given.
    vhost: Option<String>,
    protocol: Option<String>,
    search: Option<String>,
}

pub(super) async fn connections(
    Running(broker): Running,
    Query(paging): Query<Paging>,
    Query(wanted): Query<Wanted>,
) -> Result<Json<Value>, Error> {
    let range = paging.range()?;
    if range.end > CONNECTIONS_LISTED_MAX {
        return Err(Error::field(
            "page",
            format_args!("only the first {CONNECTIONS_LISTED_MAX} are listed; use `search`"),
        ));
    }
    let protocol = wanted.protocol.map(|name| {
        let known = Protocol::ALL.into_iter().find(|protocol| protocol.name() == name);
        known.ok_or_else(|| Error::field("protocol", "must be mqtt, resp, amqp or http"))
    });
    let filter = ConnectionFilter {
        id: None,
        vhost: wanted.vhost,
        protocol: protocol.transpose()?,
        search: wanted.search,
        max: range.end,
    };
    let (found, count) = broker.monitor().connections(filter).await;
    Ok(paging.reply(found.iter().skip(range.start).map(describe_connection).collect(), count))
}

pub(super) async fn close_connection(Running(broker): Running, Name(id): Name) -> Result<StatusCode, Error> {
    let missing = || Error::not_found("No such connection");
    let read = |(node, serial): (&str, &str)| {
        Some(ClientId { node: NodeId(u64::from_str_radix(node, 16).ok()?), serial: serial.parse().ok()? })
    };
    let id = id.split_once('.').and_then(read).ok_or_else(missing)?;
    let (found, _) = broker
        .monitor()
        .connections(ConnectionFilter { id: Some(id), vhost: None, protocol: None, search: None, max: 1 })
        .await;
    broker.kick(found.first().ok_or_else(missing)?.id);
    Ok(StatusCode::NO_CONTENT)
}
