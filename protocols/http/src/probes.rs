//! `/healthz` and `/readyz`.

use axum::extract::State;
use axum::http::StatusCode;

use crate::Shared;

/// A restart cures nothing that the process does not cure itself, so answering at all is health enough.
pub(crate) async fn alive() -> &'static str {
    "ok\n"
}

pub(crate) async fn ready(State(shared): State<Shared>) -> (StatusCode, String) {
    match shared.broker().map_or_else(Some, |broker| broker.unready_reason()) {
        Some(reason) => (StatusCode::SERVICE_UNAVAILABLE, reason + "\n"),
        None => (StatusCode::OK, "ready\n".into()),
    }
}
