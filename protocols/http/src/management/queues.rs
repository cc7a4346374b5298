//! `/api/queues`

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use triq_amqp_model::{Named, arguments, define, is_reply_queue};
use triq_core::{Broker, DeleteIf, NodeId, QueueError, QueueInfo, QueueSpec, QueueStats, ReportSubject};

use super::listing::{self, Selection, merged};
use super::request::{Call, CallResult, Failure, Fields, created, deleted};
use super::{clients, policies, rates};

pub(super) const ASKED_AT_ONCE: usize = 256;

pub(super) type Inspected = (Arc<QueueInfo>, Result<QueueStats, QueueError>);

pub(super) fn node_name(node: NodeId) -> String {
    format!("triq@{node}")
}

/// By virtual host and name, without the queues behind direct reply-to.
pub(super) fn all(broker: &Broker, vhost: Option<&str>) -> Vec<Arc<QueueInfo>> {
    let is_wanted = |queue: &&Arc<QueueInfo>| {
        vhost.is_none_or(|vhost| vhost == queue.vhost)
            && broker.may_survey(&queue.vhost)
            && !is_reply_queue(&queue.name)
    };
    let mut queues: Vec<_> = broker.definitions().queues().filter(is_wanted).cloned().collect();
    queues.sort_unstable_by(|a, b| (&a.vhost, &a.name).cmp(&(&b.vhost, &b.name)));
    queues
}

/// Asks each queue for its counts. Those that were deleted meanwhile are left out.
pub(super) async fn inspect(broker: &Broker, queues: Vec<Arc<QueueInfo>>) -> Vec<Inspected> {
    let ask = |queue: Arc<QueueInfo>| async move {
        let stats = broker.queues().inspect(queue.id).await;
        (queue, stats)
    };
    let mut all: Vec<Inspected> = stream::iter(queues).map(ask).buffered(ASKED_AT_ONCE).collect().await;
    all.retain(|(_, stats)| *stats != Err(QueueError::Gone));
    all
}

/// A message that waits out a back-off counts as ready.
pub(super) fn counts<'a>(stats: impl Iterator<Item = &'a QueueStats>) -> Value {
    let (all, unacked) =
        stats.fold((0, 0), |(all, unacked), stats| (all + stats.total().count, unacked + stats.unacked.count));
    json!({ "messages": all, "messages_ready": all - unacked, "messages_unacknowledged": unacked })
}

/// What an export holds of a queue.
pub(super) fn definition(queue: &QueueInfo) -> Value {
    json!({
        "name": queue.name, "vhost": queue.vhost, "durable": queue.spec.durable, "auto_delete": queue.spec.auto_delete,
        "arguments": arguments::of(&queue.spec), "type": arguments::queue_type(&queue.spec),
    })
}

fn row(call: &Call, (queue, stats): &Inspected) -> Value {
    let facts = json!({
        "type": if queue.spec.is_stream() { "stream" } else { arguments::queue_type(&queue.spec) },
        "exclusive": queue.spec.exclusive_to.is_some(),
        "node": call.broker.definitions().owner_of(queue).map(node_name),
        "state": if stats.is_ok() { "running" } else { "down" },
        // A queue that has become a stream is exported with the type that it was declared with.
        "type": if queue.spec.is_stream() { "stream" } else { arguments::queue_type(&queue.spec) },
    });
    let row = merged(merged(definition(queue), facts), policies::applied(queue.policy.as_deref()));
    let Ok(stats) = stats else { return row };
    let more = json!({
        "consumers": stats.consumers,
        "message_bytes": stats.total().bytes,
        "message_bytes_ready": stats.total().bytes - stats.unacked.bytes,
        "message_bytes_unacknowledged": stats.unacked.bytes,
        "message_stats": rates::message_stats(call, queue.id, &stats.counters),
    });
    merged(merged(row, counts([stats].into_iter())), more)
}

pub(super) async fn list(call: &Call, vhost: Option<&str>) -> CallResult {
    let mut selection = Selection::new(call, all(&call.broker, vhost), |queue| &queue.name)?;
    let inspected = inspect(&call.broker, std::mem::take(&mut selection.items)).await;
    selection.answer(call, inspected.iter().map(|queue| row(call, queue)).collect())
}

pub(super) fn find(call: &Call, vhost: &str, name: &str) -> Result<Arc<QueueInfo>, Failure> {
    call.broker.check_sight(vhost, name)?;
    call.broker.queues().get(vhost, name).ok_or_else(Failure::not_found)
}

pub(super) async fn show(call: &Call, vhost: &str, name: &str) -> CallResult {
    let inspected = inspect(&call.broker, vec![find(call, vhost, name)?]).await;
    let row = inspected.first().map(|queue| row(call, queue));
    // Autoscalers poll this, and the details would ask every connection each time.
    let wants_consumers = call.parameter("columns").is_some_and(|columns| columns.contains("consumer_details"));
    let mut details = json!({});
    if wants_consumers {
        call.broker.check_surveyor()?;
        let mut consumers = clients::all(&call.broker, ReportSubject::Consumers, Some(vhost)).await;
        consumers.retain(|consumer| consumer["queue"]["name"] == name);
        details["consumer_details"] = consumers.into();
    }
    listing::one(call, row.map(|row| merged(row, details)))
}

pub(super) fn read(queue: Named<'_>, fields: Fields<'_>) -> Result<QueueSpec, Failure> {
    let mut arguments = fields.arguments()?;
    if let Some(kind) = fields.text("type")?.filter(|kind| !["", "classic"].contains(kind)) {
        arguments.entry("x-queue-type".into()).or_insert(kind.into());
    }
    Ok(arguments::to_spec(queue, fields.flag("durable")?, fields.flag("auto_delete")?, arguments)?)
}

pub(super) async fn declare(call: &Call, vhost: &str, name: &str) -> CallResult {
    let queue = Named::queue(vhost, name);
    let declared = define::declare_queue(&call.broker, queue, read(queue, call.body())?).await?;
    if !declared.created {
        call.broker.queues().touch(declared.queue.id).await.map_err(|error| queue.queue_error(error))?;
    }
    Ok(created(declared.created))
}

pub(super) async fn delete(call: &Call, vhost: &str, name: &str) -> CallResult {
    let conditions = DeleteIf { unused: call.is_set("if-unused"), empty: call.is_set("if-empty") };
    let outcome = call.broker.queues().delete(find(call, vhost, name)?.id, conditions).await;
    outcome.map_err(|error| Named::queue(vhost, name).queue_error(error))?;
    deleted(true)
}

pub(super) async fn purge(call: &Call, vhost: &str, name: &str) -> CallResult {
    let queue = define::as_queue(&call.broker, find(call, vhost, name)?, "queue.purge")?;
    call.broker.queues().purge(queue.id).await.map_err(|error| Named::queue(vhost, name).queue_error(error))?;
    deleted(true)
}
