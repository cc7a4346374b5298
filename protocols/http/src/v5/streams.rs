//! Creating, listing, changing, reading and deleting streams. Those that other protocols made are among them.

use std::sync::Arc;

use axum::Json;
use axum::http::StatusCode;
use futures_util::StreamExt;
use serde_json::{Value, json};
use triq_core::{Broker, DeleteIf, MessageId, QueueId, QueueInfo, QueueStats, StreamMessage};

use super::browsing::Peek;
use super::extract::{Body, Query, Running, Stream, Vhost};
use super::paging::{Paging, time};
use super::queue_request::Request;
use super::queues::{INSPECTED_AT_ONCE, Wanted, fields, inspect, removals};
use super::ranking::{self, Ranked};
use super::status::node_name;
use super::{Error, messages};
use crate::merged;

/// The fields of a queue that concern its consumers, of which a stream has none.
const NOT_SHOWN: [&str; 7] = [
    "dispatch_strategy",
    "max_deliveries",
    "backoff",
    "overflow",
    "dead_letter_exchange",
    "dead_letter_routing_key",
    "order_key",
];

fn figures(stats: &QueueStats) -> Value {
    json!({
        "length": stats.total().count,
        "bytes": stats.total().bytes,
        "arrived": stats.counters.arrived,
        "removed": removals(&stats.counters),
        "oldest_at": stats.oldest.map(time),
    })
}

/// It does not load a stream that is unused, so it has no offsets.
async fn outline(broker: &Broker, stream: Arc<QueueInfo>) -> Value {
    outline_with(broker, &stream, inspect(broker, &stream).await)
}

fn outline_with(broker: &Broker, stream: &QueueInfo, stats: Option<QueueStats>) -> Value {
    let mut shown = fields(stream);
    shown.as_object_mut().into_iter().for_each(|all| all.retain(|name, _| !NOT_SHOWN.contains(&name.as_str())));
    let (definitions, rules) = (broker.definitions(), &stream.rules);
    let more = json!({
        // A stream that states none has the default, which EMQX shows here too.
        "data_retention_period": rules.ttl_ms.map_or(json!("infinity"), Value::from),
        "group_count": definitions.groups_of(stream.id).count(),
        "rules": {
            "max_age_ms": rules.ttl_ms,
            "max_length": rules.max_length,
            "max_length_bytes": rules.max_length_bytes,
            "dedup_window_ms": definitions.extended_rules(stream.id).dedup_window_ms(),
            "policy": stream.policy.as_ref().map(|policy| &policy.name),
            "node": definitions.owner_of(stream).map(node_name),
        },
        "stats": stats.as_ref().map(figures),
    });
    merged(merged(shown, more), super::rules::of_stream(&definitions, stream))
}

async fn describe(broker: &Broker, stream: Arc<QueueInfo>) -> Json<Value> {
    let (info, mut shown) = tokio::join!(broker.streams().info(stream.id), outline(broker, stream.clone()));
    if let Some(info) = info.ok().filter(|_| shown["stats"].is_object()) {
        shown["stats"]["first_offset"] = json!(info.first.map(|(_, offset)| offset));
        shown["stats"]["next_offset"] = json!(info.entries_added);
    }
    Json(shown)
}

pub(super) async fn create(
    Running(broker): Running,
    Vhost(vhost): Vhost,
    Body(body): Body,
) -> Result<Json<Value>, Error> {
    let request = Request::read(body)?;
    let declared = broker.queues().declare(&vhost, request.name()?, request.new_stream()?).await?;
    match declared.created {
        true => Ok(describe(&broker, declared.queue).await),
        false if declared.queue.spec.is_stream() => Err(Error::already_exists("Message stream already exists")),
        false => Err(Error::already_exists("A queue has this name, and streams share the names of queues")),
    }
}

pub(super) async fn list(
    Running(broker): Running,
    Query(paging): Query<Paging>,
    Vhost(vhost): Vhost,
    Query(wanted): Query<Wanted>,
    Query(ranked): Query<Ranked>,
) -> Result<Json<Value>, Error> {
    if let Some(query) = ranked.query(&vhost, true) {
        wanted.check_is_unused()?;
        return ranking::page(&broker, paging, query, outline_with).await;
    }
    let (streams, meta) = wanted.page(&broker, paging, |queue| queue.vhost == vhost && queue.spec.is_stream())?;
    let outlines: Vec<_> = streams.into_iter().map(|stream| outline(&broker, stream)).collect();
    let data: Vec<Value> = futures_util::stream::iter(outlines).buffered(INSPECTED_AT_ONCE).collect().await;
    Ok(Json(json!({"data": data, "meta": meta})))
}

pub(super) async fn show(Running(broker): Running, Stream(stream): Stream) -> Json<Value> {
    describe(&broker, stream).await
}

pub(super) async fn update(
    Running(broker): Running,
    Stream(stream): Stream,
    Body(body): Body,
) -> Result<Json<Value>, Error> {
    let stream = Request::read(body)?.update(&broker, &stream).await?;
    Ok(describe(&broker, stream).await)
}

pub(super) async fn delete(Running(broker): Running, Stream(stream): Stream) -> Result<StatusCode, Error> {
    broker.queues().delete(stream.id, DeleteIf::default()).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// The last messages up to an id, oldest first. Only reading forwards gives their offsets.
async fn read_back(
    broker: &Broker,
    stream: QueueId,
    through: MessageId,
    max: u32,
) -> Result<Vec<StreamMessage>, Error> {
    let newest = broker.queues().peek_newest(stream, MessageId::MIN..=through, max, false).await?;
    let Some((mut from, last)) = newest.first().zip(newest.last()).map(|(first, last)| (first.id, last.id)) else {
        return Ok(Vec::new());
    };
    let (mut found, count) = (Vec::new(), newest.len() as u32);
    drop(newest);
    while from <= last {
        let page = broker.streams().read(stream, from, count).await?;
        from = page.last().map_or(last, |message| message.delivery.id).next();
        found.extend(page.into_iter().filter(|message| message.delivery.id <= last));
    }
    Ok(found)
}

/// A cursor takes the place of `from`. A page of large messages may be short though more follow.
pub(super) async fn read(
    Running(broker): Running,
    Stream(stream): Stream,
    Query(asked): Query<Peek>,
) -> Result<Json<Value>, Error> {
    let (broker, stream, is_backwards) = (&broker, stream.id, asked.newest_first);
    let start = match asked.start(broker.now())? {
        Some(start) => Some(broker.streams().seek(stream, start).await?.next()),
        None => None,
    };
    // Backwards, the first message to be shown is the one that reading forwards would start with.
    let start = match start.filter(|_| is_backwards) {
        Some(start) => broker.streams().read(stream, start, 1).await?.first().map(|first| first.delivery.id),
        None => start,
    };
    let read = |from, max| async move {
        match is_backwards {
            true => read_back(broker, stream, from, max).await,
            false => Ok(broker.streams().read(stream, from, max).await?),
        }
    };
    let found = asked.browse(start, |message: &StreamMessage| &message.delivery, read).await?;
    let describe = |StreamMessage { delivery, place, .. }: &StreamMessage| {
        let place = json!({"offset": place.offset, "key": place.key.as_deref().map(String::from_utf8_lossy)});
        merged(messages::describe(delivery, asked.truncate), place)
    };
    Ok(found.reply(found.messages.iter().map(describe)))
}
