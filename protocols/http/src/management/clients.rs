//! `/api/connections`, `/api/channels` and `/api/consumers`: what AMQP clients have open, on every node.

use serde::Deserialize;
use serde_json::Value;
use triq_amqp_model::REPORT_CALL;
use triq_core::{Broker, ClientId};

use super::listing;
use super::request::{Call, CallResult, Failure, deleted};

pub(super) async fn all(broker: &Broker, kind: &str, vhost: Option<&str>) -> Vec<Value> {
    let answers = broker.call_all(REPORT_CALL, kind.to_owned().into()).await;
    let rows = answers.iter().flat_map(|(_, answer)| serde_json::from_slice::<Vec<Value>>(answer).unwrap_or_default());
    let is_wanted = |row: &Value| vhost.is_none_or(|vhost| row["vhost"] == vhost || row["queue"]["vhost"] == vhost);
    let mut rows: Vec<Value> = rows.filter(is_wanted).collect();
    rows.sort_by_cached_key(|row| row.get("name").unwrap_or(&row["consumer_tag"]).to_string());
    rows
}

async fn find(call: &Call, kind: &str, name: &str) -> Option<Value> {
    all(&call.broker, kind, None).await.into_iter().find(|row| row["name"] == name)
}

pub(super) async fn list(call: &Call, kind: &str, vhost: Option<&str>) -> CallResult {
    listing::many(call, all(&call.broker, kind, vhost).await)
}

pub(super) async fn show(call: &Call, kind: &str, name: &str) -> CallResult {
    listing::one(call, find(call, kind, name).await)
}

pub(super) async fn channels_of(call: &Call, connection: &str) -> CallResult {
    let mut channels = all(&call.broker, "channels", None).await;
    channels.retain(|channel| channel["connection_details"]["name"] == connection);
    listing::many(call, channels)
}

pub(super) async fn close(call: &Call, name: &str) -> CallResult {
    let client = find(call, "connections", name).await.and_then(|row| ClientId::deserialize(&row["client_id"]).ok());
    call.broker.kick(client.ok_or_else(Failure::not_found)?);
    deleted(true)
}
