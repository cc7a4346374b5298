//! Creating, listing, changing and deleting queues. Those that other protocols made are among them.

use std::sync::Arc;

use axum::Json;
use axum::http::StatusCode;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use triq_core::session::is_plain_queue_name;
use triq_core::{Broker, DeleteIf, FieldError, QueueFields, QueueInfo, QueueSpec, QueueStats, Reason, Standstill};

use super::Error;
use super::extract::{Body, Query, Queue, Running, Vhost};
use super::paging::{Paging, time};

/// Fields that only replies have, so that a reply can be sent back; then EMQX's own tuning, which has no meaning here.
const IGNORED: [&str; 10] = [
    "depth",
    "stats",
    "consumer_max_inactive",
    "ping_interval",
    "redispatch_interval",
    "consumer_persistence_interval",
    "stream_max_buffer_size",
    "stream_max_unacked",
    "local_max_inflight",
    "busy_session_retry_interval",
];
const INSPECTED_AT_ONCE: usize = 64;

struct Request {
    name: Option<String>,
    /// `null` is for a queue that collects no topic.
    topic_filter: Option<Option<String>>,
    is_lastvalue: Option<bool>,
    sender_headers: Option<bool>,
    fields: QueueFields,
}

impl Request {
    fn read(mut body: Map<String, Value>) -> Result<Self, FieldError> {
        fn take<T: DeserializeOwned>(body: &mut Map<String, Value>, field: &str) -> Result<Option<T>, FieldError> {
            body.remove(field).map(T::deserialize).transpose().map_err(|error| FieldError::new(field, error))
        }
        body.retain(|field, _| !IGNORED.contains(&field.as_str()));
        Ok(Self {
            name: take(&mut body, "name")?,
            topic_filter: take(&mut body, "topic_filter")?,
            is_lastvalue: take(&mut body, "is_lastvalue")?,
            sender_headers: take(&mut body, "sender_headers")?,
            fields: FieldError::read(&body.into())?,
        })
    }

    fn apply(&self, spec: &mut QueueSpec) -> Result<(), FieldError> {
        self.topic_filter.iter().for_each(|filter| spec.topic_filter.clone_from(filter));
        self.sender_headers.into_iter().for_each(|has_them| spec.set_sender_headers(has_them));
        self.fields.apply(spec)
    }
}

/// A queue whose owner does not answer is shown without its figures.
pub(super) async fn describe(broker: &Broker, queue: Arc<QueueInfo>) -> Value {
    let stats = broker.queues().inspect(queue.id).await;
    let stats = stats.inspect_err(|error| tracing::debug!(queue = queue.name, %error, "a queue gave no figures")).ok();
    let mut shown = json!(QueueFields::of(&queue.spec));
    shown["name"] = json!(queue.name);
    shown["topic_filter"] = json!(queue.spec.topic_filter);
    shown["is_lastvalue"] = json!(queue.spec.last_value.is_some());
    shown["sender_headers"] = json!(queue.spec.has_sender_headers());
    shown["depth"] = json!(stats.as_ref().map(|stats| stats.total().count));
    shown["stats"] = json!(stats.as_ref().map(|stats| figures(broker, stats)));
    shown
}

pub(super) fn describe_stall(Standstill { since, cause }: Standstill) -> Value {
    json!({"since": time(since), "cause": cause.name(), "explanation": cause.explanation()})
}

fn figures(broker: &Broker, stats: &QueueStats) -> Value {
    let counters = &stats.counters;
    let removed = Reason::ALL.map(|reason| (reason.name().to_owned(), json!(counters.removed(reason))));
    json!({
        "ready": stats.ready.count,
        "unacked": stats.unacked.count,
        "delayed": stats.delayed.count,
        "bytes": stats.total().bytes,
        "consumers": stats.consumers,
        "arrived": counters.arrived,
        "delivered": counters.delivered,
        "acknowledged": counters.acknowledged,
        "removed": Map::from_iter(removed),
        "oldest_at": stats.oldest.map(time),
        "stall": stats.stall(broker.now(), &broker.settings()).map(describe_stall),
    })
}

pub(super) async fn create(
    Running(broker): Running,
    Vhost(vhost): Vhost,
    Body(body): Body,
) -> Result<Json<Value>, Error> {
    let request = Request::read(body)?;
    let name = request.name.ok_or_else(|| Error::field("name", "is required"))?;
    if !is_plain_queue_name(&name) {
        return Err(Error::field("name", "must be 1 to 255 letters, digits, `_`, `-` or `.`"));
    }
    let filter = request.topic_filter.ok_or_else(|| Error::field("topic_filter", "is required, but may be null"))?;
    let mut spec = request.fields.new_spec(filter.as_deref(), request.is_lastvalue.unwrap_or(true))?;
    spec.set_sender_headers(request.sender_headers == Some(true));
    let declared = broker.queues().declare(&vhost, &name, spec).await?;
    if !declared.created {
        return Err(Error::new(StatusCode::BAD_REQUEST, "ALREADY_EXISTS", "Message queue already exists"));
    }
    Ok(Json(describe(&broker, declared.queue).await))
}

#[derive(Deserialize)]
pub(super) struct Wanted {
    like_name: Option<String>,
    cursor: Option<String>,
}

pub(super) async fn list(
    Running(broker): Running,
    Query(paging): Query<Paging>,
    Vhost(vhost): Vhost,
    Query(Wanted { like_name, cursor }): Query<Wanted>,
) -> Result<Json<Value>, Error> {
    let range = paging.range()?;
    let after =
        BASE64_URL_SAFE_NO_PAD.decode(cursor.unwrap_or_default()).ok().and_then(|name| String::from_utf8(name).ok());
    let after = after.ok_or_else(|| Error::field("cursor", "is not one that a reply gave"))?;
    let mut queues: Vec<_> = broker.definitions().queues().cloned().collect();
    queues.retain(|queue| {
        queue.vhost == vhost && queue.name > after && queue.name.contains(like_name.as_deref().unwrap_or_default())
    });
    queues.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    let mut meta = json!({"hasnext": queues.len() > range.end});
    if queues.len() > range.end {
        meta["cursor"] = BASE64_URL_SAFE_NO_PAD.encode(&queues[range.end - 1].name).into();
    }
    let described: Vec<_> =
        queues.into_iter().skip(range.start).take(range.len()).map(|queue| describe(&broker, queue)).collect();
    let data: Vec<Value> = stream::iter(described).buffered(INSPECTED_AT_ONCE).collect().await;
    Ok(Json(json!({"data": data, "meta": meta})))
}

pub(super) async fn show(Running(broker): Running, Queue(queue): Queue) -> Json<Value> {
    Json(describe(&broker, queue).await)
}

/// Changes only the fields that are sent.
pub(super) async fn update(
    Running(broker): Running,
    Queue(queue): Queue,
    Body(body): Body,
) -> Result<Json<Value>, Error> {
    let request = Request::read(body)?;
    let fixed = "cannot be changed once the queue exists";
    if request.name.as_ref().is_some_and(|sent| *sent != queue.name) {
        return Err(Error::field("name", fixed));
    }
    if request.is_lastvalue.is_some_and(|sent| sent != queue.spec.last_value.is_some()) {
        return Err(Error::field("is_lastvalue", fixed));
    }
    request.apply(&mut queue.spec.clone())?;
    // The broker checks the outcome again, in case the queue has changed meanwhile.
    let queue = broker.queues().update(&queue, move |spec| drop(request.apply(spec))).await?;
    Ok(Json(describe(&broker, queue).await))
}

pub(super) async fn delete(Running(broker): Running, Queue(queue): Queue) -> Result<StatusCode, Error> {
    broker.queues().delete(queue.id, DeleteIf::default()).await?;
    Ok(StatusCode::NO_CONTENT)
}
