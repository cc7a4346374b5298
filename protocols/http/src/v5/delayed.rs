//! Listing, reading, cancelling and sending the messages that wait under `$delayed/` or in a delayed exchange.

use axum::Json;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::http::StatusCode;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use serde_json::{Value, json};
use triq_core::{Address, DelayedId, DelayedMessage, Search, Timestamp};

use super::Error;
use super::browsing::SEARCHED_MAX;
use super::extract::{Name, Query, Running, Vhost};
use super::paging::{Paging, time};
use super::status::node_name;

/// The node, which EMQX needs and triq does not, and the message's id.
type IdPath = Result<Path<(String, String)>, PathRejection>;

pub(super) fn no_message() -> Error {
    Error::new(StatusCode::NOT_FOUND, "MESSAGE_ID_NOT_FOUND", "No such message is waiting")
}

fn read_id(path: IdPath) -> Result<DelayedId, Error> {
    let malformed = || Error::new(StatusCode::BAD_REQUEST, "MESSAGE_ID_SCHEMA_ERROR", "Not a delayed message's id");
    DelayedId::parse(&path.map_err(Error::bad_request)?.1).ok_or_else(malformed)
}

fn describe(delayed: &DelayedMessage, now: Timestamp) -> Value {
    let (parts, due) = (delayed.message.parts(), delayed.due);
    let (exchange, key) = parts.address.exchange_and_key();
    json!({
        "msgid": delayed.id.to_string(),
        "node": node_name(delayed.id.node()),
        "publish_at": delayed.since.map(time),
        "delayed_interval": delayed.since.map(|since| due.ms_since(since) / 1000),
        "delayed_remaining": due.ms_since(now) / 1000,
        "expected_at": time(due),
        "topic": String::from_utf8_lossy(&parts.address.topic()),
        "exchange": exchange,
        "routing_key": String::from_utf8_lossy(&key),
        "qos": parts.qos,
        "from_clientid": parts.from,
        "from_username": delayed.username,
        "size": delayed.body_bytes,
    })
}

#[derive(Deserialize)]
pub(super) struct Filter {
    cursor: Option<String>,
    exchange: Option<String>,
    #[serde(default)]
    search: Search,
}

/// It reads no further than the page asked for, so only the last page tells the count.
pub(super) async fn list(
    Running(broker): Running,
    Vhost(vhost): Vhost,
    Query(paging): Query<Paging>,
    Query(Filter { cursor, exchange, search }): Query<Filter>,
) -> Result<Json<Value>, Error> {
    let read_cursor = |text: &str| DelayedId::parse(text).ok_or_else(|| Error::field("cursor", "is not valid"));
    let (range, mut after) = (paging.range()?, cursor.as_deref().map(read_cursor).transpose()?);
    let is_wanted = |delayed: &&DelayedMessage| {
        let parts = delayed.message.parts();
        let (topic, sent_to) = (parts.address.topic(), parts.address.exchange_and_key().0);
        exchange.as_deref().is_none_or(|wanted| sent_to == wanted)
            && search.is_in_any([&String::from_utf8_lossy(&topic), sent_to, parts.from])
    };
    let (mut data, mut count, mut searched) = (Vec::new(), 0, 0);
    while count <= range.end && (search.is_empty() || searched < SEARCHED_MAX) {
        let page = broker.delayed_messages().page(&vhost, after).await?;
        searched += page.messages.len();
        for delayed in page.messages.iter().filter(is_wanted) {
            data.extend(range.contains(&count).then(|| describe(delayed, broker.now())));
            count += 1;
        }
        after = page.next;
        if after.is_none() {
            break;
        }
    }
    let last = data.last().map(|last| last["msgid"].clone()).filter(|_| count > range.end);
    // A search that has reached its bound goes on from where it stopped.
    let last = last.or(after.map(|id| id.to_string().into()));
    let mut reply = paging.reply(data, count);
    reply["meta"]["hasnext"] = (last.is_some() || count > range.end).into();
    if let Some(meta) = reply["meta"].as_object_mut() {
        meta.extend(last.map(|id| ("cursor".into(), id)));
        meta.extend((!search.is_empty()).then(|| ("searched".into(), searched.into())));
        meta.retain(|name, _| name != "count" || after.is_none() && cursor.is_none());
    }
    Ok(reply)
}

pub(super) async fn show(Running(broker): Running, Vhost(vhost): Vhost, id: IdPath) -> Result<Json<Value>, Error> {
    let delayed = broker.delayed_messages().get(&vhost, read_id(id)?).await?.ok_or_else(no_message)?;
    let mut shown = describe(&delayed, broker.now());
    shown["payload"] = BASE64_STANDARD.encode(delayed.message.parts().body).into();
    Ok(Json(shown))
}

pub(super) async fn cancel(Running(broker): Running, Vhost(vhost): Vhost, id: IdPath) -> Result<StatusCode, Error> {
    let was_waiting = broker.delayed_messages().cancel(&vhost, read_id(id)?).await?;
    was_waiting.then_some(StatusCode::NO_CONTENT).ok_or_else(no_message)
}

pub(super) async fn send_now(Running(broker): Running, Vhost(vhost): Vhost, id: IdPath) -> Result<StatusCode, Error> {
    let was_waiting = broker.delayed_messages().send_now(&vhost, read_id(id)?).await?;
    was_waiting.then_some(StatusCode::NO_CONTENT).ok_or_else(no_message)
}

pub(super) async fn cancel_topic(
    Running(broker): Running,
    Vhost(vhost): Vhost,
    Name(topic): Name,
) -> Result<StatusCode, Error> {
    let (waiting, mut after, mut found) = (broker.delayed_messages(), None, false);
    loop {
        let page = waiting.page(&vhost, after).await?;
        for delayed in page.messages {
            if delayed.message.parts().address == Address::Topic(topic.as_bytes()) {
                found |= waiting.cancel(&vhost, delayed.id).await?;
            }
        }
        after = page.next;
        if after.is_none() {
            let none =
                || Error::new(StatusCode::NOT_FOUND, "MESSAGE_TOPIC_NOT_FOUND", "No message waits for the topic");
            return found.then_some(StatusCode::NO_CONTENT).ok_or_else(none);
        }
    }
}
