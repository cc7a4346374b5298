//! Creating, listing, changing and deleting queues. Those that other protocols made are among them.

use std::sync::Arc;

use axum::Json;
use axum::http::StatusCode;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use triq_core::{Broker, Counters, DeleteIf, QueueFields, QueueInfo, QueueStats, Standstill};

use super::Error;
use super::extract::{Body, Query, Queue, Running, Vhost};
use super::paging::{Paging, time};
use super::queue_request::Request;
use super::ranking::{self, Ranked};

pub(super) const INSPECTED_AT_ONCE: usize = 64;

/// `None` if the queue's owner does not answer.
pub(super) async fn inspect(broker: &Broker, queue: &QueueInfo) -> Option<QueueStats> {
    let stats = broker.queues().inspect(queue.id).await;
    stats.inspect_err(|error| tracing::debug!(queue = queue.name, %error, "a queue gave no figures")).ok()
}

/// What a request can set, as the queue has it.
pub(super) fn fields(queue: &QueueInfo) -> Value {
    let mut shown = json!(QueueFields::of(&queue.spec));
    shown["name"] = json!(queue.name);
    shown["topic_filter"] = json!(queue.spec.topic_filter);
    shown["is_lastvalue"] = json!(queue.spec.last_value.is_some());
    shown["sender_headers"] = json!(queue.spec.has_sender_headers());
    shown["order_key"] = json!(queue.spec.order_key());
    shown["dedup_window"] = json!(queue.spec.dedup_window_ms());
    shown["dedup_key"] = json!(queue.spec.dedup_key());
    shown
}

/// A queue whose owner does not answer is shown without its figures. One that has become a stream has its first group's.
pub(super) async fn describe(broker: &Broker, queue: Arc<QueueInfo>) -> Value {
    let stats = inspect(broker, &broker.queues().as_queue(queue.clone())).await;
    describe_with(broker, &queue, stats)
}

fn describe_with(broker: &Broker, queue: &QueueInfo, stats: Option<QueueStats>) -> Value {
    let mut shown = fields(queue);
    shown["is_stream"] = json!(queue.spec.is_stream());
    shown["group_of"] = json!(queue.spec.group_of());
    shown["depth"] = json!(stats.as_ref().map(|stats| stats.total().count));
    shown["stats"] = json!(stats.as_ref().map(|stats| figures(broker, queue, stats)));
    shown
}

pub(super) fn describe_stall(Standstill { since, cause }: Standstill) -> Value {
    json!({"since": time(since), "cause": cause.name(), "explanation": cause.explanation()})
}

pub(super) fn removals(counters: &Counters) -> Value {
    counters.removals().collect()
}

fn figures(broker: &Broker, queue: &QueueInfo, stats: &QueueStats) -> Value {
    let counters = &stats.counters;
    json!({
        "ready": stats.ready.count,
        "unacked": stats.unacked.count,
        "delayed": stats.delayed.count,
        "bytes": stats.total().bytes,
        "consumers": stats.consumers,
        "arrived": counters.arrived,
        "delivered": counters.delivered,
        "acknowledged": counters.acknowledged,
        "removed": removals(counters),
        "dead_letters_lost": counters.lost_dead_letters(),
        "oldest_at": stats.oldest.map(time),
        "ttl_ms": queue.rules.ttl_ms,
        "stall": stats.stall(broker.now(), &broker.settings()).map(describe_stall),
    })
}

pub(super) async fn create(
    Running(broker): Running,
    Vhost(vhost): Vhost,
    Body(body): Body,
) -> Result<Json<Value>, Error> {
    let request = Request::read(body)?;
    let declared = broker.queues().declare(&vhost, request.name()?, request.new_queue()?).await?;
    if !declared.created {
        return Err(Error::already_exists("Message queue already exists"));
    }
    Ok(Json(describe(&broker, declared.queue).await))
}

#[derive(Deserialize)]
pub(super) struct Wanted {
    like_name: Option<String>,
    cursor: Option<String>,
}

impl Wanted {
    /// For a list that [`ranking`] makes, which would otherwise pass over these in silence.
    pub(super) fn check_is_unused(&self) -> Result<(), Error> {
        let given = self.like_name.as_ref().map(|_| "like_name").or(self.cursor.as_ref().map(|_| "cursor"));
        given.map_or(Ok(()), |field| Err(Error::field(field, "does not go with search, condition or sort")))
    }

    /// One page of the queues that `is_listed` picks, by name, and its `meta`.
    pub(super) fn page(
        self,
        broker: &Broker,
        paging: Paging,
        is_listed: impl Fn(&QueueInfo) -> bool,
    ) -> Result<(Vec<Arc<QueueInfo>>, Value), Error> {
        let (range, part) = (paging.range()?, self.like_name.unwrap_or_default());
        let after = BASE64_URL_SAFE_NO_PAD.decode(self.cursor.unwrap_or_default()).ok();
        let after = after.and_then(|name| String::from_utf8(name).ok());
        let after = after.ok_or_else(|| Error::field("cursor", "is not one that a reply gave"))?;
        let mut queues: Vec<_> = broker.definitions().queues().cloned().collect();
        queues.retain(|queue| queue.name > after && queue.name.contains(&part) && is_listed(queue));
        queues.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        let mut meta = json!({"hasnext": queues.len() > range.end});
        if queues.len() > range.end {
            meta["cursor"] = BASE64_URL_SAFE_NO_PAD.encode(&queues[range.end - 1].name).into();
        }
        Ok((queues.into_iter().skip(range.start).take(range.len()).collect(), meta))
    }
}

/// Groups are among them. Streams have a list of their own.
pub(super) async fn list(
    Running(broker): Running,
    Query(paging): Query<Paging>,
    Vhost(vhost): Vhost,
    Query(wanted): Query<Wanted>,
    Query(ranked): Query<Ranked>,
) -> Result<Json<Value>, Error> {
    if let Some(query) = ranked.query(&vhost, false) {
        wanted.check_is_unused()?;
        return ranking::page(&broker, paging, query, describe_with).await;
    }
    let (queues, meta) = wanted.page(&broker, paging, |queue| queue.vhost == vhost && !queue.spec.is_stream())?;
    let described: Vec<_> = queues.into_iter().map(|queue| describe(&broker, queue)).collect();
    let data: Vec<Value> = stream::iter(described).buffered(INSPECTED_AT_ONCE).collect().await;
    Ok(Json(json!({"data": data, "meta": meta})))
}

pub(super) async fn show(Running(broker): Running, Queue(queue): Queue) -> Json<Value> {
    Json(describe(&broker, queue).await)
}

pub(super) async fn update(
    Running(broker): Running,
    Queue(queue): Queue,
    Body(body): Body,
) -> Result<Json<Value>, Error> {
    let queue = Request::read(body)?.update(&broker, &queue).await?;
    Ok(Json(describe(&broker, queue).await))
}

pub(super) async fn delete(Running(broker): Running, Queue(queue): Queue) -> Result<StatusCode, Error> {
    broker.queues().delete(queue.id, DeleteIf::default()).await?;
    Ok(StatusCode::NO_CONTENT)
}
