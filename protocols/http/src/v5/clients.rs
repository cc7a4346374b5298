//! MQTT clients and their subscriptions, on all nodes, with the persistent sessions that are not connected.

use std::net::IpAddr;

use axum::Json;
use axum::http::StatusCode;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use triq_core::session::{SessionDetails, SessionInfo, Source, SubscriptionInfo, SubscriptionOptions};
use triq_core::topic::Pattern;
use triq_core::{AutoSubscription, Broker, Search};

use super::Error;
use super::extract::{Body, Name, Query, Running, Vhost};
use super::listing::{Key, Listing};
use super::paging::{Moment, Paging, note_unreachable, time};
use super::shared_queues::SharedQueues;
use super::status::node_name;
use crate::merged;

const KICKED_AT_ONCE: usize = 64;
/// Sorting by a count asks each session's shard, so it takes in only the first that match.
const WEIGHED_MAX: usize = 10_000;

fn no_client() -> Error {
    Error::new(StatusCode::NOT_FOUND, "CLIENTID_NOT_FOUND", "Client ID not found")
}

/// Whether a filter of a listing, if it is given, lets something through.
fn passes<T>(filter: &Option<T>, test: impl FnOnce(&T) -> bool) -> bool {
    filter.as_ref().is_none_or(test)
}

async fn describe_all(broker: &Broker, vhost: &str, sessions: Vec<SessionInfo>) -> Result<Vec<Value>, Error> {
    let all = broker.mqtt_sessions().describe_all(vhost, sessions).await?;
    let shared = SharedQueues::of(broker, vhost, all.iter().map(|it| &it.info).collect()).await;
    Ok(all.iter().map(|it| merged(describe(it), shared.figures(it.info.subscriptions.values()))).collect())
}

fn describe(SessionDetails { info: session, waiting, dropped, .. }: &SessionDetails) -> Value {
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
        "mqueue_len": waiting,
        "mqueue_dropped": dropped,
    })
}

#[derive(Default, PartialEq, Deserialize)]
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

impl ClientFilter {
    fn lets_through(&self, session: &SessionInfo) -> bool {
        let username = session.username.as_deref();
        passes(&self.username, |wanted| username == Some(wanted))
            && passes(&self.like_username, |part| username.is_some_and(|name| name.contains(part)))
            && passes(&self.like_clientid, |part| session.client_id.contains(part))
            && passes(&self.conn_state, |state| (*state == ConnectionState::Connected) == session.node.is_some())
            && passes(&self.node, |wanted| session.node.is_some_and(|node| node_name(node) == *wanted))
            && passes(&self.ip_address, |wanted| session.peer.is_some_and(|peer| peer.ip().to_canonical() == *wanted))
            && passes(&self.clean_start, |wanted| *wanted == session.clean_start)
            && passes(&self.proto_ver, |wanted| *wanted == session.protocol_version)
            && passes(&self.gte_connected_at, |from| session.connected_at >= from.0)
            && passes(&self.lte_connected_at, |until| session.connected_at <= until.0)
    }
}

/// All sessions a page at a time, or the one with a client id.
struct Scan<'a> {
    broker: &'a Broker,
    vhost: &'a str,
    client_id: Option<&'a str>,
    after: Option<Vec<u8>>,
    is_over: bool,
}

impl<'a> Scan<'a> {
    fn new(broker: &'a Broker, vhost: &'a str, client_id: Option<&'a str>) -> Self {
        Self { broker, vhost, client_id, after: None, is_over: false }
    }

    async fn next(&mut self, max: usize) -> Result<Option<Vec<SessionInfo>>, Error> {
        let sessions = self.broker.mqtt_sessions();
        if std::mem::replace(&mut self.is_over, true) {
            return Ok(None);
        }
        if let Some(client_id) = self.client_id {
            return Ok(sessions.find(self.vhost, client_id).await?.map(|found| vec![found]));
        }
        let page = sessions.page(self.vhost, self.after.as_deref(), max).await?;
        (self.is_over, self.after) = (page.next.is_none(), page.next);
        Ok(Some(page.sessions))
    }
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Column {
    Clientid,
    Username,
    ConnectedAt,
    Inflight,
    /// For it alone and in what it shares, together.
    Waiting,
    Dropped,
}

fn key(session: &SessionInfo, column: Column) -> Key {
    match column {
        Column::Username => Key::text(session.username.as_deref().unwrap_or_default()),
        Column::ConnectedAt => Key::Number(session.connected_at.0),
        Column::Inflight => Key::Number(session.in_flight.into()),
        _ => Key::text(&session.client_id),
    }
}

/// Each session with the count that it is sorted by.
async fn weigh(
    broker: &Broker,
    vhost: &str,
    all: Vec<SessionInfo>,
    by: Column,
) -> Result<Vec<(u64, SessionInfo)>, Error> {
    let all = broker.mqtt_sessions().describe_all(vhost, all).await?;
    if by == Column::Dropped {
        return Ok(all.into_iter().map(|it| (it.dropped, it.info)).collect());
    }
    let shared = SharedQueues::of(broker, vhost, all.iter().map(|it| &it.info).collect()).await;
    Ok(all.into_iter().map(|it| (it.waiting + shared.waiting(it.info.subscriptions.values()), it.info)).collect())
}

fn mentions(session: &SessionInfo, search: &Search) -> bool {
    search.is_in_any([&session.client_id].into_iter().chain(&session.username))
        || session.peer.is_some_and(|peer| search.is_in(&peer.to_string()))
}

pub(super) async fn list(
    Running(broker): Running,
    Vhost(vhost): Vhost,
    Query(paging): Query<Paging>,
    Query(filter): Query<ClientFilter>,
    Query(listing): Query<Listing<Column>>,
) -> Result<Json<Value>, Error> {
    let (mut selection, sessions) = (listing.selection(paging)?, broker.mqtt_sessions());
    let by_count = listing.sort.filter(|column| matches!(column, Column::Waiting | Column::Dropped));
    // Only a filter or an order makes it look at every session.
    let is_all = filter == ClientFilter::default() && listing.search.is_empty();
    let is_plain = is_all && listing.sort.is_none() && !listing.sort_reverse;
    let known_count = if is_plain { Some(sessions.count(&vhost).await? as usize) } else { None };
    let end = if is_plain { paging.range()?.end } else { usize::MAX };
    let (mut scan, mut count) = (Scan::new(&broker, &vhost, filter.clientid.as_deref()), 0);
    while count < end
        && let Some(mut some) = scan.next(end - count).await?
    {
        some.retain(|session| filter.lets_through(session) && mentions(session, &listing.search));
        count += some.len();
        let Some(column) = by_count else {
            some.iter().for_each(|session| selection.offer(|column| key(session, column), || session.clone()));
            continue;
        };
        some.truncate(WEIGHED_MAX - selection.count());
        for (weight, session) in weigh(&broker, &vhost, some, column).await? {
            selection.offer(|_| Key::Number(weight), || session);
        }
    }
    let (shown, sorted) = selection.finish();
    let mut reply = paging.reply(describe_all(&broker, &vhost, shown).await?, known_count.unwrap_or(count));
    if by_count.is_some() && count > WEIGHED_MAX {
        reply["meta"]["sorted"] = sorted.into();
    }
    Ok(note_unreachable(reply, &broker))
}

pub(super) async fn show(Running(broker): Running, Vhost(vhost): Vhost, Name(id): Name) -> Result<Json<Value>, Error> {
    let session = broker.mqtt_sessions().find(&vhost, &id).await?.ok_or_else(no_client)?;
    describe_all(&broker, &vhost, vec![session]).await?.pop().map(Json).ok_or_else(no_client)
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
    kicks.buffer_unordered(KICKED_AT_ONCE).try_collect::<()>().await?;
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
    let shared = SharedQueues::of(&broker, &vhost, vec![&session]).await;
    let all = session.subscriptions.iter();
    Ok(Json(all.map(|(text, it)| merged(describe_subscription(&session, text, it), shared.figures([it]))).collect()))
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
    let (range, mut scan) = (paging.range()?, Scan::new(&broker, &vhost, filter.clientid.as_deref()));
    let (mut shown, mut count) = (Vec::new(), 0);
    while let Some(some) = scan.next(usize::MAX).await? {
        for SessionDetails { info, .. } in broker.mqtt_sessions().describe_all(&vhost, some).await? {
            for (text, subscription) in info.subscriptions.iter().filter(|(text, it)| filter.lets_through(text, it)) {
                shown.extend(range.contains(&count).then(|| describe_subscription(&info, text, subscription)));
                count += 1;
            }
        }
    }
    Ok(paging.reply(shown, count))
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
