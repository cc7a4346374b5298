//! Listing, cancelling and sending the messages that wait in a queue until they are due.

use axum::Json;
use axum::http::StatusCode;
use serde_json::{Value, json};
use triq_core::ScheduledMessage;

use super::browsing::Peek;
use super::delayed::no_message;
use super::extract::{Id, Query, Queue, Running};
use super::paging::time;
use super::{Error, messages};
use crate::merged;

pub(super) async fn list(
    Running(broker): Running,
    Queue(queue): Queue,
    Query(asked): Query<Peek>,
) -> Result<Json<Value>, Error> {
    if asked.newest_first || asked.from.is_some() {
        let field = if asked.newest_first { "newest_first" } else { "from" };
        return Err(Error::field(field, "delayed messages are listed only from the first, or from a cursor"));
    }
    let (queues, queue) = (broker.queues(), queue.id);
    let read = |from, max| async move { Ok(queues.scheduled(queue, from, max).await?) };
    let found = asked.browse(None, |message: &ScheduledMessage| &message.delivery, read).await?;
    let describe = |ScheduledMessage { delivery, due, .. }: &ScheduledMessage| {
        merged(messages::describe(delivery, asked.truncate), json!({"due_at": time(*due)}))
    };
    Ok(found.reply(found.messages.iter().map(describe)))
}

pub(super) async fn cancel(Running(broker): Running, Queue(queue): Queue, Id(id): Id) -> Result<StatusCode, Error> {
    let found = broker.queues().cancel_scheduled(queue.id, vec![id]).await?;
    (found > 0).then_some(StatusCode::NO_CONTENT).ok_or_else(no_message)
}

pub(super) async fn send_now(Running(broker): Running, Queue(queue): Queue, Id(id): Id) -> Result<StatusCode, Error> {
    let found = broker.queues().send_scheduled_now(queue.id, vec![id]).await?;
    (found > 0).then_some(StatusCode::NO_CONTENT).ok_or_else(no_message)
}
