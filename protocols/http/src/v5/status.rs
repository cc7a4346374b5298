//! `/status`: whether the node is serving, for checks that were written for EMQX.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::json;

use super::extract::Query;
use crate::Shared;

#[derive(Deserialize)]
pub(crate) struct Format {
    format: Option<String>,
}

pub(crate) async fn status(State(shared): State<Shared>, Query(asked): Query<Format>) -> Response {
    let broker = shared.broker().ok();
    let node = broker.as_ref().map_or_else(|| "triq".into(), |broker| node_name(broker.node_id()));
    let (status, state) = match broker.is_some_and(|broker| broker.unready_reason().is_none()) {
        true => (StatusCode::OK, "running"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "not_running"),
    };
    if asked.format.is_some_and(|format| format == "json") {
        let body = json!({"node_name": node, "cluster": "triq", "broker_status": "started", "app_status": state});
        return (status, Json(body)).into_response();
    }
    (status, format!("Node {node} is started\ntriq is {state}\n")).into_response()
}

pub(super) fn node_name(node: triq_core::NodeId) -> String {
    format!("triq@{node}")
}
