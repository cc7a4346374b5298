//! Creating, listing, changing, reading and deleting streams. Those that other protocols made are among them.

use std::sync::Arc;

use axum::Json;
use axum::http::StatusCode;
use futures_util::StreamExt;
use serde::Deserialize;
use serde_json::{Value, json};
use triq_core::{Broker, DeleteIf, QueueInfo, QueueStats, StreamMessage, StreamStart};

use super::extract::{Body, Query, Running, Stream, Vhost};
use super::messages::{Peek, message_page};
use super::paging::{Paging, time};
use super::queue_request::Request;
use super::queues::{INSPECTED_AT_ONCE, Wanted, fields, inspect, removals};
use super::start::Start;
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
    let (stats, mut shown) = (inspect(broker, &stream).await, fields(&stream));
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
            "node": definitions.owner_of(&stream).map(node_name),
        },
        "stats": stats.as_ref().map(figures),
    });
    merged(merged(shown, more), super::rules::of_stream(&definitions, &stream))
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
) -> Result<Json<Value>, Error> {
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

#[derive(Deserialize)]
pub(super) struct Reading {
    from: Option<Start>,
}

/// A cursor takes the place of `from`. A page of large messages may be short though more follow.
pub(super) async fn read(
    Running(broker): Running,
    Stream(stream): Stream,
    Query(asked): Query<Peek>,
    Query(Reading { from }): Query<Reading>,
) -> Result<Json<Value>, Error> {
    let (streams, start) = (broker.streams(), from.map_or(Ok(StreamStart::First), |from| from.at(broker.now()))?);
    let after = match asked.after()? {
        Some(cursor) => cursor,
        None => streams.seek(stream.id, start).await?,
    };
    let found = streams.read(stream.id, after.next(), asked.limit).await?;
    let cursor = match found.last().map(|last| last.delivery.id) {
        Some(last) if !streams.read(stream.id, last.next(), 1).await?.is_empty() => Some(last),
        _ => None,
    };
    let describe = |StreamMessage { delivery, place, .. }: &StreamMessage| {
        let place = json!({"offset": place.offset, "key": place.key.as_deref().map(String::from_utf8_lossy)});
        merged(messages::describe(delivery, asked.truncate), place)
    };
    Ok(message_page(found.iter().map(describe), cursor))
}
