//! `/trace`: following messages, the sample of lost ones, and where a message would go.

use std::collections::BTreeMap;

use axum::Json;
use serde::Deserialize;
use serde_json::{Value, json};
use triq_core::session::Destination;
use triq_core::topic::Pattern;
use triq_core::{
    Address, Binding, Candidate, Header, NearMiss, NodeId, Parts, Protocol, TOPIC_EXCHANGE, Target, TraceEvent,
    TraceFilter, TracePage, TracedMessage,
};

use super::Error;
use super::extract::{Body, Query, Running, Vhost};
use super::messages::payload;
use super::paging::time;
use super::status::node_name;
use crate::management::exchanges::from_path;
use crate::merged;

#[derive(Deserialize)]
pub(super) struct Wanted {
    topic: Option<String>,
    exchange: Option<String>,
    queue: Option<String>,
    client: Option<String>,
    trace: Option<String>,
}

impl Wanted {
    fn filter(self, vhost: String) -> Result<TraceFilter, Error> {
        let mut filter = TraceFilter::default();
        let topic = self.topic.as_deref().map(Pattern::from_filter).transpose();
        filter.topic = topic.map_err(|error| Error::field("topic", error))?;
        filter.exchange = self.exchange.as_deref().map(|name| from_path(name).into());
        (filter.vhost, filter.queue, filter.client) = (vhost, self.queue, self.client);
        Ok(filter)
    }
}

fn describe_message(message: &TracedMessage) -> Value {
    let address = Address::Exchange { exchange: &message.exchange, key: &message.key, also: Vec::new() };
    let body = message.body.as_deref();
    // The body may have been cut through a character.
    let text = body.map(|body| match str::from_utf8(body) {
        Err(cut) if cut.error_len().is_none() && body.len() as u64 != message.body_bytes => &body[..cut.valid_up_to()],
        _ => body,
    });
    let (encoding, payload) = text.map(|body| payload(body, usize::MAX)).unzip();
    json!({
        "protocol": message.protocol.name(),
        "exchange": message.exchange,
        "routing_key": String::from_utf8_lossy(&message.key),
        "topic": (message.exchange == TOPIC_EXCHANGE).then(|| String::from_utf8_lossy(&address.topic()).into_owned()),
        "from": message.from,
        "payload": payload,
        "payload_encoding": encoding,
        "payload_bytes": message.body_bytes,
        "truncated": body.is_some_and(|body| (body.len() as u64) < message.body_bytes),
    })
}

fn describe_event(event: &TraceEvent) -> Value {
    let client = event.client.as_ref().map(|it| json!({"name": it.name, "username": it.username, "peer": it.peer}));
    json!({
        "time": time(event.time),
        "since": event.since.map(time),
        "node": node_name(event.node),
        "event": event.kind.name(),
        "reason": event.reason,
        "message": event.message.as_ref().map(describe_message),
        "id": event.id.map(|id| id.to_string()),
        "queues": event.queues,
        "queue_count": event.queue_count,
        "subscribers": event.subscribers,
        "client": client,
    })
}

fn node_names(nodes: &[NodeId]) -> Value {
    nodes.iter().copied().map(node_name).collect()
}

fn describe_page(page: &TracePage) -> Value {
    let events = Value::from_iter(page.events.iter().map(describe_event));
    json!({"events": events, "missed": page.missed, "silent_nodes": node_names(&page.silent_nodes)})
}

pub(super) async fn follow(
    Running(broker): Running,
    Vhost(vhost): Vhost,
    Query(wanted): Query<Wanted>,
) -> Result<Json<Value>, Error> {
    let given = wanted.trace.as_deref().map(|id| u64::from_str_radix(id, 16)).transpose();
    let given = given.map_err(|_| Error::field("trace", "must be the one that an earlier answer gave"))?;
    let id = given.unwrap_or_else(|| broker.traces().new_id());
    let page = broker.traces().follow(id, wanted.filter(vhost)?).await?;
    if page.silent_nodes.contains(&broker.node_id()) {
        return Err(Error::unavailable("Too many traces are running. One ends ten seconds after it was last asked."));
    }
    Ok(Json(merged(describe_page(&page), json!({"trace": format!("{id:x}")}))))
}

pub(super) async fn losses(
    Running(broker): Running,
    Vhost(vhost): Vhost,
    Query(wanted): Query<Wanted>,
) -> Result<Json<Value>, Error> {
    Ok(Json(describe_page(&broker.traces().losses(wanted.filter(vhost)?).await?)))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Addressed {
    topic: Option<String>,
    exchange: Option<String>,
    routing_key: Option<String>,
    #[serde(default)]
    headers: BTreeMap<String, String>,
}

fn describe_binding(binding: &Binding) -> Value {
    let (kind, destination) = match &binding.target {
        Target::Queue(name) => ("queue", name),
        Target::Exchange(name) => ("exchange", name),
    };
    json!({
        "vhost": binding.vhost, "exchange": binding.source, "key": binding.key, "arguments": binding.arguments,
        "destination_type": kind, "destination": destination,
    })
}

fn describe_near_miss(near: &NearMiss) -> Option<Value> {
    let candidate = match &near.candidate {
        Candidate::Binding(binding) => {
            json!({"kind": "binding", "name": binding.key, "binding": describe_binding(binding)})
        }
        Candidate::Subscription(filter) => json!({"kind": "subscription", "name": filter}),
        Candidate::Queue { vhost, name } => json!({"kind": "queue", "name": name, "vhost": vhost}),
        Candidate::Exchange { vhost, name } => json!({"kind": "exchange", "name": name, "vhost": vhost}),
        _ => return None,
    };
    Some(merged(candidate, json!({"explanation": near.miss.explanation()})))
}

pub(super) async fn route(
    Running(broker): Running,
    Vhost(vhost): Vhost,
    Body(asked): Body<Addressed>,
) -> Result<Json<Value>, Error> {
    let destination;
    let address = match (&asked.topic, &asked.exchange, asked.routing_key.as_deref()) {
        (Some(topic), None, None) if topic.contains(['+', '#']) => {
            return Err(Error::field("topic", "must be the topic of one message, without + or #"));
        }
        (Some(topic), None, None) => {
            destination = Destination::parse(topic, &broker.settings(), || broker.now())
                .ok_or_else(|| Error::field("topic", "expected $queue/<name> or $delayed/<seconds>/<topic>"))?;
            destination.address()
        }
        (None, Some(exchange), key) => {
            Address::Exchange { exchange: from_path(exchange), key: key.unwrap_or("").as_bytes(), also: Vec::new() }
        }
        _ => return Err(Error::bad_request("Give either a topic, or an exchange and a routing key")),
    };
    if address.topic().len() > usize::from(u16::MAX) {
        return Err(Error::bad_request("No protocol carries an address of over 65535 bytes"));
    }
    let headers = asked.headers.iter().map(|(name, value)| Header { name: name.as_bytes(), value: value.as_bytes() });
    let parts = Parts { headers: headers.collect(), ..Parts::new(Protocol::Http, address, "", b"") };
    let route = broker.traces().explain(&vhost, &parts).await?;
    let alternates = route.alternates.iter().map(|(from, to)| json!({"exchange": from, "alternate": to}));
    Ok(Json(json!({
        "error": route.error.map(|error| error.to_string()),
        "bindings": Value::from_iter(route.bindings.iter().map(|binding| describe_binding(binding))),
        "alternates": Value::from_iter(alternates),
        "queues": route.queues,
        "queue_count": route.queue_count,
        "subscriptions": route.subscriptions,
        "persistent_sessions": route.reaches_sessions,
        "near_misses": Value::from_iter(route.near_misses.iter().filter_map(describe_near_miss)),
        "silent_nodes": node_names(&route.silent_nodes),
    })))
}
