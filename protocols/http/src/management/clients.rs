//! `/api/connections`, `/api/channels` and `/api/consumers`: what AMQP clients have open, on every node.

use serde::Deserialize;
use serde_json::Value;
use triq_core::{Broker, ClientId, ReportSubject};

use super::listing;
use super::request::{Call, CallResult, Failure, deleted};

pub(super) async fn all(broker: &Broker, subject: ReportSubject, vhost: Option<&str>) -> Vec<Value> {
    let rows = broker.monitor().reports(subject).await.into_iter();
    let is_wanted = |row: &Value| vhost.is_none_or(|vhost| row["vhost"] == vhost || row["queue"]["vhost"] == vhost);
    let mut rows: Vec<Value> = rows.filter(is_wanted).collect();
    rows.sort_by_cached_key(|row| row.get("name").unwrap_or(&row["consumer_tag"]).to_string());
    rows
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
