//! `/backup`: all that the node stores, as one file.

use axum::body::Body;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use triq_core::Backup;

use super::Error;
use super::extract::Running;

/// If the store fails on the way, the answer is broken off, and the file lacks the end that a restore asks for.
pub(super) async fn download(Running(broker): Running) -> Result<Response, Error> {
    let why = "a cluster's store cannot be read at one moment from here: use FoundationDB's own backup, fdbbackup";
    let backup = broker.backup()?.ok_or_else(|| Error::new(StatusCode::CONFLICT, "NOT_POSSIBLE", why))?;
    let next = |mut backup: Backup| async move { backup.next_part().await.map(|part| part.map(|part| (part, backup))) };
    let parts = Body::from_stream(stream::try_unfold(backup, next));
    Ok(([(CONTENT_TYPE, "application/octet-stream")], parts).into_response())
}
