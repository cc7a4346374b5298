//! What monitors and client libraries ask before they go on: `/api/health/checks`, `/api/feature-flags` and the like.

use axum::Json;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use serde_json::{Value, json};

use super::listing;
use super::queues::node_name;
use super::request::{Call, CallResult, ok};

/// Flags that the RabbitMQ whose API this follows always has on. Libraries read them as a test of its version.
const FEATURE_FLAGS: [(&str, &str); 3] = [
    ("implicit_default_bindings", "Every queue is bound to the default exchange by its name"),
    ("quorum_queue", "A queue can be declared with the type quorum"),
    ("stream_queue", "Streams, over AMQP 0-9-1"),
];

fn verdict(problem: Option<String>, details: Value) -> CallResult {
    let Some(reason) = problem else { return ok(json!({ "status": "ok" })) };
    let failed = listing::merged(json!({ "status": "failed", "reason": reason }), details);
    Ok((StatusCode::SERVICE_UNAVAILABLE, Json(failed)).into_response())
}

/// Whether this node can serve clients. All its virtual hosts and its definitions depend on the same store.
pub(super) fn in_service(call: &Call) -> CallResult {
    verdict(call.broker.unready_reason(), json!({}))
}

pub(super) async fn alarms(call: &Call) -> CallResult {
    let statuses = call.broker.monitor().node_statuses().await.into_iter();
    let alarms =
        statuses.filter_map(|(node, status)| Some(json!({ "node": node_name(node), "resource": status?.alarm? })));
    alarm_verdict(alarms.collect())
}

pub(super) fn local_alarms(call: &Call) -> CallResult {
    let node = node_name(call.broker.node_id());
    alarm_verdict(
        call.broker.alarm().map(|alarm| json!({ "node": node, "resource": alarm.name() })).into_iter().collect(),
    )
}

fn alarm_verdict(alarms: Vec<Value>) -> CallResult {
    verdict((!alarms.is_empty()).then(|| "There are alarms in effect".into()), json!({ "alarms": alarms }))
}

pub(super) fn feature_flags(call: &Call) -> CallResult {
    let common = json!({ "state": "enabled", "stability": "required", "provided_by": "triq", "doc_url": "" });
    let flag = |(name, description)| listing::merged(json!({ "name": name, "desc": description }), common.clone());
    listing::many(call, FEATURE_FLAGS.map(flag).into())
}
