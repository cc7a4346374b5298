//! Listing, cancelling and sending the messages that wait in a queue until they are due.

use axum::Json;
use axum::http::StatusCode;
use serde_json::{Value, json};
use triq_core::{MessageId, ScheduledMessage};

use super::Error;
use super::delayed::no_message;
use super::extract::{Id, Query, Queue, Running};
use super::messages::{self, Peek, message_page};
use super::paging::time;
use crate::merged;

pub(super) async fn list(
    Running(broker): Running,
    Queue(queue): Queue,
    Query(asked): Query<Peek>,
) -> Result<Json<Value>, Error> {
    let page = async |after: MessageId, max| broker.queues().scheduled(queue.id, after.next(), max).await;
    let found = page(asked.after()?.unwrap_or(MessageId::MIN), asked.limit).await?;
    let cursor = match found.last().map(|last| last.delivery.id) {
        Some(last) if !page(last, 1).await?.is_empty() => Some(last),
        _ => None,
    };
    let describe = |ScheduledMessage { delivery, due, .. }: &ScheduledMessage| {
        merged(messages::describe(delivery, asked.truncate), json!({"due_at": time(*due)}))
    };
    Ok(message_page(found.iter().map(describe), cursor))
}

pub(super) async fn cancel(Running(broker): Running, Queue(queue): Queue, Id(id): Id) -> Result<StatusCode, Error> {
    let found = broker.queues().cancel_scheduled(queue.id, vec![id]).await?;
    (found > 0).then_some(StatusCode::NO_CONTENT).ok_or_else(no_message)
}

pub(super) async fn send_now(Running(broker): Running, Queue(queue): Queue, Id(id): Id) -> Result<StatusCode, Error> {
    let found = broker.queues().send_scheduled_now(queue.id, vec![id]).await?;
    (found > 0).then_some(StatusCode::NO_CONTENT).ok_or_else(no_message)
}
