//! `/api/connections`, `/api/channels` and `/api/consumers`: what AMQP clients have open, on every node.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use triq_amqp_model::is_reply_queue;
use triq_core::{Broker, ClientId, QueueId, ReportSubject, Role};

use super::listing;
use super::queues::ASKED_AT_ONCE;
use super::request::{Call, CallResult, Failure, deleted};

pub(super) async fn all(broker: &Broker, subject: ReportSubject, vhost: Option<&str>) -> Vec<Value> {
    let rows = broker.monitor().reports(subject).await.into_iter();
    let is_wanted = |row: &Value| vhost.is_none_or(|vhost| row["vhost"] == vhost || row["queue"]["vhost"] == vhost);
    let mut rows: Vec<Value> = rows.filter(is_wanted).filter(|row| may_see(broker, row)).collect();
    if subject == ReportSubject::Consumers {
        mark_active(broker, &mut rows).await;
    }
    rows.sort_by_cached_key(|row| row.get("name").unwrap_or(&row["consumer_tag"]).to_string());
    rows
}

/// Of the connections and channels, a user who is no viewer sees only its own.
fn may_see(broker: &Broker, row: &Value) -> bool {
    broker.role() >= Some(Role::Viewer)
        || match queue_of(row) {
            Some((vhost, name)) => broker.may_survey(vhost) && !is_reply_queue(name),
            None => broker.user().is_some_and(|user| row["user"] == user.name),
        }
}

fn queue_of(consumer: &Value) -> Option<(&str, &str)> {
    Some((consumer["queue"]["vhost"].as_str()?, consumer["queue"]["name"].as_str()?))
}

/// Asks each queue with a single active consumer which one that is.
async fn mark_active(broker: &Broker, consumers: &mut [Value]) {
    let single_active = |row: &Value| {
        let queue = queue_of(row).and_then(|(vhost, name)| broker.queues().get(vhost, name));
        queue.filter(|queue| queue.rules.single_active_consumer).map(|queue| queue.id)
    };
    let queues: BTreeSet<QueueId> = consumers.iter().filter_map(single_active).collect();
    let ask = |queue| async move { (queue, json!(broker.queues().active_consumer(queue).await.ok().flatten())) };
    let active: BTreeMap<QueueId, Value> = stream::iter(queues).map(ask).buffered(ASKED_AT_ONCE).collect().await;
    for row in consumers {
        let id = row.as_object_mut().and_then(|row| row.remove("consumer_id"));
        let status = match single_active(row) {
            None => "up",
            Some(queue) if active.get(&queue) == id.as_ref() => "single_active",
            Some(_) => "waiting",
        };
        (row["active"], row["activity_status"]) = ((status != "waiting").into(), status.into());
    }
}

async fn find(call: &Call, subject: ReportSubject, name: &str) -> Option<Value> {
    all(&call.broker, subject, None).await.into_iter().find(|row| row["name"] == name)
}

pub(super) async fn list(call: &Call, subject: ReportSubject, vhost: Option<&str>) -> CallResult {
    listing::many(call, all(&call.broker, subject, vhost).await)
}

pub(super) async fn show(call: &Call, subject: ReportSubject, name: &str) -> CallResult {
    listing::one(call, find(call, subject, name).await)
}

pub(super) async fn channels_of(call: &Call, connection: &str) -> CallResult {
    let mut channels = all(&call.broker, ReportSubject::Channels, None).await;
    channels.retain(|channel| channel["connection_details"]["name"] == connection);
    listing::many(call, channels)
}

pub(super) async fn close(call: &Call, name: &str) -> CallResult {
    let client = find(call, ReportSubject::Connections, name)
        .await
        .and_then(|row| ClientId::deserialize(&row["client_id"]).ok());
    call.broker.kick(client.ok_or_else(Failure::not_found)?);
    deleted(true)
}
