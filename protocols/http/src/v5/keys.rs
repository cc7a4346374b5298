//! The keys that stand out in a queue with order by key.

use axum::Json;
use serde_json::{Value, json};
use triq_core::KeyBacklog;

use super::Error;
use super::extract::{Queue, Running};
use super::paging::time;

fn describe(keys: &[KeyBacklog]) -> Value {
    let one = |it: &KeyBacklog| json!({"key": String::from_utf8_lossy(&it.key), "messages": it.messages, "since": time(it.since)});
    keys.iter().map(one).collect()
}

pub(super) async fn show(Running(broker): Running, Queue(queue): Queue) -> Result<Json<Value>, Error> {
    let details = broker.queues().details(broker.queues().as_queue(queue).id).await?;
    let (busiest, blocked) = (describe(&details.busiest_keys), describe(&details.blocked_keys));
    Ok(Json(json!({"count": details.keys, "busiest": busiest, "blocked": blocked})))
}
