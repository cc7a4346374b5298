//! The connections of all protocols on all nodes, and what each consumes.

use axum::Json;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use triq_core::session::Source;
use triq_core::{
    Broker, ClientId, ConnectionFilter, ConnectionInfo, ConnectionOrder, ConsumerInfo, NodeId, Protocol, QueueId,
    ReportSubject,
};

use super::Error;
use super::extract::{Name, Query, Running};
use super::listing::Listing;
use super::paging::{Paging, note_unreachable};
use super::status::node_name;
use crate::merged;

/// How far the list of connections can be paged, since each node also sends all rows before the page. A search finds
/// the rest.
const CONNECTIONS_LISTED_MAX: usize = 10_000;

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
}

pub(super) async fn list(
    Running(broker): Running,
    Query(paging): Query<Paging>,
    Query(wanted): Query<Wanted>,
    Query(listing): Query<Listing<ConnectionOrder>>,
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
        search: Some(listing.search.into()),
        max: range.end,
    };
    let (found, count) =
        broker.monitor().connections_by(filter, listing.sort.unwrap_or_default(), listing.sort_reverse).await;
    let reply = paging.reply(found.iter().skip(range.start).map(describe_connection).collect(), count);
    Ok(note_unreachable(reply, &broker))
}

async fn find(broker: &Broker, id: &str) -> Result<ConnectionInfo, Error> {
    let missing = || Error::not_found("No such connection");
    let read = |(node, serial): (&str, &str)| {
        Some(ClientId { node: NodeId(u64::from_str_radix(node, 16).ok()?), serial: serial.parse().ok()? })
    };
    let id = id.split_once('.').and_then(read).ok_or_else(missing)?;
    let filter = ConnectionFilter { id: Some(id), vhost: None, protocol: None, search: None, max: 1 };
    broker.monitor().connections(filter).await.0.pop().ok_or_else(missing)
}

fn source(kind: &str, name: &str, state: &str, unacked: Option<u64>) -> Value {
    json!({"kind": kind, "name": name, "state": state, "unacked": unacked})
}

/// `None` for a queue that has gone, or that only stands for a subscription.
fn queue_source(broker: &Broker, (queue, consumer): &(QueueId, Option<ConsumerInfo>)) -> Option<Value> {
    let queue = broker.queues().by_id(*queue).filter(|queue| !queue.spec.internal)?;
    let state = match consumer {
        Some(ConsumerInfo { is_attached: true, .. }) => "consuming",
        Some(ConsumerInfo { room: 1.., .. }) => "waiting",
        _ => "polling",
    };
    Some(source("queue", &queue.name, state, consumer.as_ref().map(|consumer| consumer.unacked)))
}

/// Subscriptions and readers of streams, of which only the connection itself knows.
async fn other_sources(broker: &Broker, connection: &ConnectionInfo) -> Result<Vec<Value>, Error> {
    let report = |subject| broker.monitor().report_of(connection.id, subject);
    let stream = |name: &str| {
        let stream = broker.queues().as_queue(broker.queues().get(&connection.vhost, name)?);
        stream.spec.is_stream().then(|| source("stream", name, "reading", None))
    };
    Ok(match connection.protocol {
        Protocol::Amqp => {
            let consumers = report(ReportSubject::Consumers).await;
            consumers.iter().filter_map(|consumer| stream(consumer["queue"]["name"].as_str()?)).collect()
        }
        Protocol::Resp => {
            let describe = |row: &Value| {
                let (kind, name) = (row["kind"].as_str()?, row["name"].as_str()?);
                Some(source(kind, name, if kind == "stream" { "reading" } else { "subscribed" }, None))
            };
            report(ReportSubject::RespSources).await.iter().filter_map(describe).collect()
        }
        Protocol::Mqtt => {
            let client_id = connection.name.as_deref().unwrap_or_default();
            let session = broker.mqtt_sessions().find(&connection.vhost, client_id).await?;
            let subscriptions = session.iter().flat_map(|session| &session.subscriptions);
            let sources = subscriptions.filter_map(|(text, subscription)| match &subscription.source {
                Source::Queue { name, .. } => stream(name),
                _ => Some(source("topic", text, "subscribed", None)),
            });
            sources.collect()
        }
        Protocol::Http => Vec::new(),
    })
}

pub(super) async fn show(Running(broker): Running, Name(id): Name) -> Result<Json<Value>, Error> {
    let connection = find(&broker, &id).await?;
    let consumed = broker.monitor().consumed_by(connection.id).await;
    let mut sources: Vec<Value> = consumed.iter().filter_map(|it| queue_source(&broker, it)).collect();
    sources.sort_by(|a, b| a["name"].as_str().cmp(&b["name"].as_str()));
    sources.extend(other_sources(&broker, &connection).await?);
    Ok(Json(merged(describe_connection(&connection), json!({"sources": sources}))))
}

pub(super) async fn close(Running(broker): Running, Name(id): Name) -> Result<StatusCode, Error> {
    broker.kick(find(&broker, &id).await?.id);
    Ok(StatusCode::NO_CONTENT)
}
