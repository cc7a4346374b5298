//! Looking at the messages in a queue, purging them, and sending dead letters back.

use std::num::NonZeroU64;
use std::sync::Arc;

use axum::Json;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use serde_json::{Value, json};
use triq_core::{Delivery, MessageId, QueueInfo, TAKE_MAX};

use super::Error;
use super::extract::{Body, Query, Queue, Running};
use super::paging::time;

#[derive(Deserialize)]
#[serde(default)]
pub(super) struct Peek {
    /// Only the first can be asked for by its number.
    page: u32,
    pub limit: u32,
    /// The id after which to start.
    cursor: Option<String>,
    ready: bool,
    pub truncate: usize,
}

impl Default for Peek {
    fn default() -> Self {
        Self { page: 1, limit: 20, cursor: None, ready: false, truncate: 64 << 10 }
    }
}

impl Peek {
    /// The id that the cursor gives, if there is one.
    pub(super) fn after(&self) -> Result<Option<MessageId>, Error> {
        if !(1..=TAKE_MAX).contains(&self.limit) {
            return Err(Error::field("limit", format_args!("must be from 1 to {TAKE_MAX}")));
        }
        if self.page != 1 && self.cursor.is_none() {
            return Err(Error::field("page", "a later page of messages needs the cursor that the one before gave"));
        }
        let read = |cursor| read_id(cursor).ok_or_else(|| Error::field("cursor", "must be a message's id"));
        self.cursor.as_deref().map(read).transpose()
    }
}

/// `cursor` is the id of the last message, if more follow it.
pub(super) fn message_page(data: impl Iterator<Item = Value>, cursor: Option<MessageId>) -> Json<Value> {
    let meta = cursor.map_or(json!({"hasnext": false}), |id| json!({"hasnext": true, "cursor": id.to_string()}));
    Json(json!({"data": Value::from_iter(data), "meta": meta}))
}

pub(super) fn read_id(text: &str) -> Option<MessageId> {
    let (ms, sequence) = text.split_once('-')?;
    MessageId::new(ms.parse().ok()?, sequence.parse().ok()?)
}

/// The start of a body, with its encoding. A cut through a character does not make text binary.
pub(super) fn payload(body: &[u8], bytes_max: usize) -> (&'static str, String) {
    match str::from_utf8(body) {
        Ok(text) => ("plain", text[..text.floor_char_boundary(bytes_max)].into()),
        Err(_) => ("base64", BASE64_STANDARD.encode(&body[..body.len().min(bytes_max)])),
    }
}

pub(super) fn describe(delivery: &Delivery, bytes_max: usize) -> Value {
    let (parts, text) = (delivery.parts(), String::from_utf8_lossy);
    let ((encoding, payload), (exchange, key)) = (payload(parts.body, bytes_max), parts.address.exchange_and_key());
    let headers = parts.headers.iter().map(|header| json!({"name": text(header.name), "value": text(header.value)}));
    let deaths = delivery.history.iter().flat_map(|history| &history.deaths).map(|death| {
        json!({"queue": death.queue, "reason": death.reason.name(), "count": death.count, "time": time(death.time)})
    });
    json!({
        "id": delivery.id.to_string(),
        "arrived_at": time(delivery.id.time()),
        "expires_at": delivery.expires_at.map(time),
        "protocol": parts.protocol.name(),
        "from": parts.from,
        // The topic is the one it was published to. The exchange and key are those that dead-lettering has given it.
        "topic": String::from_utf8_lossy(&delivery.message.parts().address.topic()),
        "exchange": exchange,
        "routing_key": String::from_utf8_lossy(&key),
        "priority": parts.priority,
        "attempts": delivery.earlier_attempts,
        "redelivered": delivery.redelivered,
        "content_type": parts.content_type.map(text),
        "correlation_id": parts.correlation.map(text),
        "reply_to": parts.reply_to.map(text),
        "headers": Value::from_iter(headers),
        "payload": payload,
        "payload_encoding": encoding,
        "payload_bytes": parts.body.len(),
        "truncated": parts.body.len() > bytes_max,
        "deaths": Value::from_iter(deaths),
    })
}

/// In the order of arrival. A page of large messages may be short though more follow.
pub(super) async fn peek(
    Running(broker): Running,
    Queue(queue): Queue,
    Query(asked): Query<Peek>,
) -> Result<Json<Value>, Error> {
    let (queue, after) = (broker.queues().as_queue(queue), asked.after()?.unwrap_or(MessageId::MIN));
    let page = async |after: MessageId, max| match asked.ready {
        true => broker.queues().peek_ready(queue.id, after.next()..=MessageId::MAX, max).await,
        false => broker.queues().peek(queue.id, after.next()..=MessageId::MAX, max).await,
    };
    let found = page(after, asked.limit).await?;
    let cursor = match found.last() {
        Some(last) if !page(last.id, 1).await?.is_empty() => Some(last.id),
        _ => None,
    };
    Ok(message_page(found.iter().map(|delivery| describe(delivery, asked.truncate)), cursor))
}

pub(super) fn unless_stream(queue: Arc<QueueInfo>, done: &str) -> Result<Arc<QueueInfo>, Error> {
    let refusal = || Error::bad_request(format_args!("A stream cannot be {done}, but one of its groups can"));
    Some(queue).filter(|queue| !queue.spec.is_stream()).ok_or_else(refusal)
}

pub(super) async fn purge(Running(broker): Running, Queue(queue): Queue) -> Result<Json<Value>, Error> {
    let queue = unless_stream(broker.queues().as_queue(queue), "purged")?;
    Ok(Json(json!({"purged": broker.queues().purge(queue.id).await?})))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Redrive {
    limit: Option<NonZeroU64>,
}

pub(super) async fn redrive(
    Running(broker): Running,
    Queue(queue): Queue,
    Body(asked): Body<Redrive>,
) -> Result<Json<Value>, Error> {
    let queue = unless_stream(broker.queues().as_queue(queue), "redriven")?;
    let moved = broker.queues().redrive(&queue, asked.limit.map_or(u64::MAX, u64::from)).await?;
    Ok(Json(json!({"moved": moved, "remaining": broker.queues().inspect(queue.id).await?.total().count})))
}
