//! Creating, listing, moving and deleting a stream's groups. A group is a queue too, and the routes of queues do the rest.

use std::sync::Arc;

use axum::Json;
use axum::http::StatusCode;
use futures_util::StreamExt;
use serde::Deserialize;
use serde_json::{Value, json};
use triq_core::{Broker, DeleteIf, GroupInfo, QueueInfo};

use super::Error;
use super::extract::{Body, Group, Running, Stream};
use super::paging::time;
use super::queue_request::{Request, take};
use super::queues::{INSPECTED_AT_ONCE, describe_stall};
use super::start::Start;
use crate::retention;

/// A group whose owner does not answer is shown without its figures.
async fn describe(broker: &Broker, stream: &QueueInfo, group: Arc<QueueInfo>) -> Value {
    let (info, now) = (broker.streams().group_info(group.id).await.ok(), broker.now());
    let figures = |GroupInfo { lag, entries_read, stats, .. }: GroupInfo| {
        json!({
            "lag": lag,
            "unacked": stats.unacked.count,
            "consumers": stats.consumers,
            "next_offset": entries_read,
            "oldest_at": stats.oldest.map(time),
            "overtaken": stats.counters.overtaken(),
            "retention_used": retention::used(&stream.rules, &stats, now),
            "stall": stats.stall(now, &broker.settings()).map(describe_stall),
        })
    };
    json!({
        "name": group.name.strip_prefix(&stream.name).and_then(|rest| rest.strip_prefix("::")),
        "queue": group.name,
        "order_key": group.spec.order_key(),
        "stats": info.map(figures),
    })
}

/// By name, and only those that the sender may see. A stream has few enough for one answer.
pub(super) async fn list(Running(broker): Running, Stream(stream): Stream) -> Json<Vec<Value>> {
    let mut groups = broker.streams().groups(stream.id);
    groups.retain(|group| broker.check_sight(&group.vhost, &group.name).is_ok());
    groups.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    let described: Vec<_> = groups.into_iter().map(|group| describe(&broker, &stream, group)).collect();
    Json(futures_util::stream::iter(described).buffered(INSPECTED_AT_ONCE).collect().await)
}

pub(super) async fn create(
    Running(broker): Running,
    Stream(stream): Stream,
    Body(mut body): Body,
) -> Result<Json<Value>, Error> {
    let from: Start = take(&mut body, "from")?.ok_or_else(|| Error::field("from", "is required"))?;
    let (request, start) = (Request::read(body)?, from.at(broker.now())?);
    let group = broker.streams().create_group(&stream, request.name()?, start, request.new_group()?).await?;
    Ok(Json(describe(&broker, &stream, group).await))
}

pub(super) async fn show(Running(broker): Running, Group { stream, group }: Group) -> Json<Value> {
    Json(describe(&broker, &stream, group).await)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Move {
    from: Start,
}

pub(super) async fn move_to(
    Running(broker): Running,
    Group { stream, group }: Group,
    Body(Move { from }): Body<Move>,
) -> Result<Json<Value>, Error> {
    broker.streams().move_group(&group, from.at(broker.now())?).await?;
    Ok(Json(describe(&broker, &stream, group).await))
}

pub(super) async fn delete(Running(broker): Running, Group { group, .. }: Group) -> Result<StatusCode, Error> {
    broker.queues().delete(group.id, DeleteIf::default()).await?;
    Ok(StatusCode::NO_CONTENT)
}
