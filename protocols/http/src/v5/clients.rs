//! MQTT clients and their subscriptions, on all nodes, with the persistent sessions that are not connected.

use std::net::IpAddr;

use axum::Json;
use axum::http::StatusCode;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use triq_core::session::{SessionInfo, Source, SubscriptionInfo, SubscriptionOptions};
use triq_core::topic::Pattern;
use triq_core::{AutoSubscription, Broker, Reason};

use super::Error;
use super::extract::{Body, Name, Query, Running, Vhost};
use super::paging::{Moment, Paging, time};
use super::status::node_name;

const INSPECTED_AT_ONCE: usize = 64;

fn no_client() -> Error {
    Error::new(StatusCode::NOT_FOUND, "CLIENTID_NOT_FOUND", "Client ID not found")
}

/// Whether a filter of a listing, if it is given, lets something through.
fn passes<T>(filter: &Option<T>, test: impl FnOnce(&T) -> bool) -> bool {
    filter.as_ref().is_none_or(test)
}

async fn describe(broker: &Broker, vhost: &str, session: SessionInfo) -> Value {
    let stats = match broker.mqtt_sessions().queue_of(vhost, &session) {
        Some(queue) => broker.queues().inspect(queue).await.ok(),
        None => Some(Default::default()),
    };
    json!({
        "clientid": session.client_id,
        "username": session.username,
        "connected": session.node.is_some(),
        "node": session.node.map(node_name),
        "connected_at": time(session.connected_at),
        "disconnected_at": session.disconnected_at.map(time),
        "ip_address": session.peer.map(|peer| peer.ip()),
        "port": session.peer.map(|peer| peer.port()),
        "proto_name": "MQTT",
        "proto_ver": session.protocol_version,
        "keepalive": session.keep_alive_s,
        "clean_start": session.clean_start,
        "expiry_interval": session.expiry_s,
        "is_persistent": session.is_persistent,
        "durable": session.is_persistent,
        "subscriptions_cnt": session.subscriptions.len(),
        "inflight_cnt": session.in_flight,
        "mqueue_len": stats.as_ref().map(|stats| stats.ready.count),
        "mqueue_dropped": stats.as_ref().map(|stats| stats.counters.removed(Reason::MaxLength)),
    })
}

#[derive(Deserialize)]
pub(super) struct ClientFilter {
    clientid: Option<String>,
    username: Option<String>,
    like_clientid: Option<String>,
    like_username: Option<String>,
    conn_state: Option<ConnectionState>,
    node: Option<String>,
    ip_address: Option<IpAddr>,
    clean_start: Option<bool>,
    proto_ver: Option<u8>,
    gte_connected_at: Option<Moment>,
    lte_connected_at: Option<Moment>,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum ConnectionState {
    Connected,
    Disconnected,
}

/// All sessions, or the one with this client id.
async fn sessions(broker: &Broker, vhost: &str, client_id: Option<&str>) -> Result<Vec<SessionInfo>, Error> {
    Ok(match client_id {
        Some(client_id) => broker.mqtt_sessions().get(vhost, client_id).await?.into_iter().collect(),
        None => broker.mqtt_sessions().list(vhost).await?,
    })
}

pub(super) async fn list(
    Running(broker): Running,
    Vhost(vhost): Vhost,
    Query(paging): Query<Paging>,
    Query(filter): Query<ClientFilter>,
) -> Result<Json<Value>, Error> {
    let range = paging.range()?;
    let mut found = sessions(&broker, &vhost, filter.clientid.as_deref()).await?;
    found.retain(|session| {
        let username = session.username.as_deref();
        passes(&filter.username, |wanted| username == Some(wanted))
            && passes(&filter.like_username, |part| username.is_some_and(|name| name.contains(part)))
            && passes(&filter.like_clientid, |part| session.client_id.contains(part))
            && passes(&filter.conn_state, |state| (*state == ConnectionState::Connected) == session.node.is_some())
            && passes(&filter.node, |wanted| session.node.is_some_and(|node| node_name(node) == *wanted))
            && passes(&filter.ip_address, |wanted| session.peer.is_some_and(|peer| peer.ip().to_canonical() == *wanted))
            && passes(&filter.clean_start, |wanted| *wanted == session.clean_start)
            && passes(&filter.proto_ver, |wanted| *wanted == session.protocol_version)
            && passes(&filter.gte_connected_at, |from| session.connected_at >= from.0)
            && passes(&filter.lte_connected_at, |until| session.connected_at <= until.0)
    });
    let count = found.len();
    let described: Vec<_> = found
        .into_iter()
        .skip(range.start)
        .take(range.len())
        .map(|session| describe(&broker, &vhost, session))
        .collect();
    Ok(paging.reply(stream::iter(described).buffered(INSPECTED_AT_ONCE).collect().await, count))
}

pub(super) async fn show(Running(broker): Running, Vhost(vhost): Vhost, Name(id): Name) -> Result<Json<Value>, Error> {
    let session = broker.mqtt_sessions().get(&vhost, &id).await?.ok_or_else(no_client)?;
    Ok(Json(describe(&broker, &vhost, session).await))
}

pub(super) async fn kick(Running(broker): Running, Vhost(vhost): Vhost, Name(id): Name) -> Result<StatusCode, Error> {
    broker.mqtt_sessions().end(&vhost, &id).await?.then_some(StatusCode::NO_CONTENT).ok_or_else(no_client)
}

/// An id that has no session is passed over.
pub(super) async fn kick_all(
    Running(broker): Running,
    Vhost(vhost): Vhost,
    Body(ids): Body<Vec<String>>,
) -> Result<StatusCode, Error> {
    let (sessions, vhost) = (broker.mqtt_sessions(), &vhost);
    let kicks = stream::iter(ids).map(|id| async move { sessions.end(vhost, &id).await.map(drop) });
    kicks.buffer_unordered(INSPECTED_AT_ONCE).try_collect::<()>().await?;
    Ok(StatusCode::NO_CONTENT)
}

fn describe_subscription(session: &SessionInfo, text: &str, subscription: &SubscriptionInfo) -> Value {
    let options = subscription.options;
    json!({
        "node": session.node.map(node_name),
        "clientid": session.client_id,
        "topic": text,
        "qos": options.qos,
        "nl": u8::from(options.no_local),
        "rap": u8::from(options.retain_as_published),
        "rh": options.retain_handling as u8,
        "durable": session.is_persistent,
        "state": subscription.state,
    })
}

pub(super) async fn subscriptions_of(
    Running(broker): Running,
    Vhost(vhost): Vhost,
    Name(id): Name,
) -> Result<Json<Vec<Value>>, Error> {
    let session = broker.mqtt_sessions().get(&vhost, &id).await?.ok_or_else(no_client)?;
    Ok(Json(session.subscriptions.iter().map(|(text, it)| describe_subscription(&session, text, it)).collect()))
}

#[derive(Deserialize)]
pub(super) struct SubscriptionFilter {
    clientid: Option<String>,
    topic: Option<String>,
    match_topic: Option<String>,
    qos: Option<u8>,
    share_group: Option<String>,
    state: Option<triq_core::session::SubscriptionState>,
}

impl SubscriptionFilter {
    fn lets_through(&self, text: &str, subscription: &SubscriptionInfo) -> bool {
        let source = &subscription.source;
        let pattern = || Pattern::from_filter(source.filter()?).ok();
        passes(&self.topic, |topic| topic == text || source.filter() == Some(topic))
            && passes(&self.match_topic, |topic| pattern().is_some_and(|pattern| pattern.matches(topic.as_bytes())))
            && passes(&self.qos, |qos| *qos == subscription.options.qos)
            && passes(&self.share_group, |wanted| matches!(source, Source::Group { group, .. } if group == wanted))
            && passes(&self.state, |state| *state == subscription.state)
    }
}

pub(super) async fn subscriptions(
    Running(broker): Running,
    Vhost(vhost): Vhost,
    Query(paging): Query<Paging>,
    Query(filter): Query<SubscriptionFilter>,
) -> Result<Json<Value>, Error> {
    let (range, sessions) = (paging.range()?, sessions(&broker, &vhost, filter.clientid.as_deref()).await?);
    let all =
        sessions.iter().flat_map(|session| session.subscriptions.iter().map(move |(text, it)| (session, text, it)));
    let found: Vec<_> = all.filter(|(_, text, it)| filter.lets_through(text, it)).collect();
    let page = found.iter().skip(range.start).take(range.len());
    Ok(paging.reply(page.map(|(session, text, it)| describe_subscription(session, text, it)).collect(), found.len()))
}

async fn change(
    broker: &Broker,
    vhost: &str,
    id: &str,
    topic: &str,
    options: Option<SubscriptionOptions>,
) -> Result<(), Error> {
    let outcome = broker.mqtt_sessions().change_subscription(vhost, id, topic, options).await.ok_or_else(no_client)?;
    outcome.map_err(|problem| Error::field("topic", problem))
}

pub(super) async fn subscribe(
    Running(broker): Running,
    Vhost(vhost): Vhost,
    Name(id): Name,
    Body(wanted): Body<AutoSubscription>,
) -> Result<Json<Value>, Error> {
    change(&broker, &vhost, &id, &wanted.topic, Some(wanted.options()?)).await?;
    let session = broker.mqtt_sessions().get(&vhost, &id).await?.ok_or_else(no_client)?;
    let made = session.subscriptions.get(&wanted.topic).ok_or_else(no_client)?;
    Ok(Json(describe_subscription(&session, &wanted.topic, made)))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Unwanted {
    topic: String,
}

pub(super) async fn unsubscribe(
    Running(broker): Running,
    Vhost(vhost): Vhost,
    Name(id): Name,
    Body(unwanted): Body<Unwanted>,
) -> Result<StatusCode, Error> {
    change(&broker, &vhost, &id, &unwanted.topic, None).await.map(|()| StatusCode::NO_CONTENT)
}
