//! Looking at the messages in a queue, purging them, and sending dead letters back.

use std::num::NonZeroU64;
use std::sync::Arc;

use axum::Json;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use serde_json::{Value, json};
use triq_core::{
    Broker, ConnectionInfo, Delivery, MessageDetails, MessageId, Progress, QueueId, QueueInfo, Role, StreamStart,
};

use super::Error;
use super::browsing::Peek;
use super::connections::describe_connection;
use super::extract::{Body, Query, Queue, Running};
use super::paging::time;
use crate::merged;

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

/// The id of the first message to be shown, or a nearer one that no message has.
async fn first_id(broker: &Broker, queue: QueueId, start: StreamStart) -> Result<MessageId, Error> {
    Ok(match start {
        StreamStart::First => MessageId::MIN,
        StreamStart::After(id) => id.next(),
        StreamStart::Time(time) => MessageId::new(time.0, 0).unwrap_or(MessageId::MAX),
        StreamStart::Last => {
            let newest = broker.queues().peek_newest(queue, MessageId::MIN..=MessageId::MAX, 1, false).await?;
            newest.first().map_or(MessageId::MAX, |newest| newest.id)
        }
        StreamStart::Next => MessageId::MAX,
        _ => return Err(Error::field("from", "only a stream has offsets; give a message's id or a time")),
    })
}

fn describe_details(details: &MessageDetails, holder: Option<&ConnectionInfo>) -> Value {
    let (state, claimant, retry_at) = match &details.progress {
        Progress::Held => ("held", None, None),
        Progress::Claimed { claimant } => ("claimed", claimant.as_deref(), None),
        Progress::BackingOff { until } => ("backing_off", None, Some(time(*until))),
        _ => ("ready", None, None),
    };
    json!({
        "key": details.key.as_deref().map(String::from_utf8_lossy),
        "state": state,
        "holder": holder.map(describe_connection),
        "claimant": claimant,
        "retry_at": retry_at,
    })
}

/// In the order of arrival, or the reverse. A page of large messages may be short though more follow.
pub(super) async fn peek(
    Running(broker): Running,
    Queue(queue): Queue,
    Query(asked): Query<Peek>,
) -> Result<Json<Value>, Error> {
    let (queues, queue) = (broker.queues(), broker.queues().as_queue(queue));
    let start = match asked.start(broker.now())? {
        Some(start) => Some(first_id(&broker, queue.id, start).await?),
        None => None,
    };
    let (id, is_backwards, only_ready) = (queue.id, asked.newest_first, asked.ready);
    let read = |from, max| async move {
        Ok(match (is_backwards, only_ready) {
            (true, _) => queues.peek_newest(id, MessageId::MIN..=from, max, only_ready).await?,
            (false, true) => queues.peek_ready(id, from..=MessageId::MAX, max).await?,
            (false, false) => queues.peek(id, from..=MessageId::MAX, max).await?,
        })
    };
    let found = asked.browse(start, |delivery: &Delivery| delivery, read).await?;
    let details = queues.examine(&queue, &found.messages).await?;
    let rows = || found.messages.iter().zip(&details);
    let held: Vec<_> = rows().filter(|(_, it)| it.progress == Progress::Held).map(|(it, _)| it.id).collect();
    // Who is connected is for viewers to know.
    let is_asked = !held.is_empty() && broker.role() >= Some(Role::Viewer);
    let holders = if is_asked { broker.monitor().holders(id, held).await } else { Default::default() };
    Ok(found.reply(rows().map(|(delivery, details)| {
        merged(describe(delivery, asked.truncate), describe_details(details, holders.get(&delivery.id)))
    })))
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
