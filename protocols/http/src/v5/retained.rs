//! Listing, reading and deleting retained messages.

use axum::Json;
use axum::http::StatusCode;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use serde_json::{Value, json};
use triq_core::Search;
use triq_core::session::Retained;
use triq_core::topic::Pattern;

use super::Error;
use super::extract::{Name, Query, Running, Vhost};
use super::listing::{Key, Listing};
use super::paging::{Paging, time};

fn no_message() -> Error {
    Error::not_found("The topic has no retained message")
}

fn describe(retained: &Retained) -> Value {
    let parts = retained.message.parts();
    json!({
        "topic": String::from_utf8_lossy(&parts.address.topic()),
        "qos": parts.qos,
        "publish_at": time(retained.since),
        "from_clientid": parts.from,
        "size": parts.body.len(),
    })
}

#[derive(Deserialize)]
pub(super) struct Filter {
    topic: Option<String>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Column {
    Topic,
    PublishAt,
    Size,
}

fn key(retained: &Retained, column: Column) -> Key {
    match column {
        Column::Topic => Key::text(&String::from_utf8_lossy(&retained.message.parts().address.topic())),
        Column::PublishAt => Key::Number(retained.since.0),
        Column::Size => Key::Number(retained.message.parts().body.len() as u64),
    }
}

fn mentions(retained: &Retained, search: &Search) -> bool {
    let parts = retained.message.parts();
    search.is_in(parts.from) || search.is_in(&String::from_utf8_lossy(&parts.address.topic()))
}

pub(super) async fn list(
    Running(broker): Running,
    Vhost(vhost): Vhost,
    Query(paging): Query<Paging>,
    Query(Filter { topic }): Query<Filter>,
    Query(listing): Query<Listing<Column>>,
) -> Result<Json<Value>, Error> {
    let (mut selection, mut after) = (listing.selection(paging)?, None);
    topic.as_deref().map(Pattern::from_filter).transpose().map_err(|error| Error::field("topic", error))?;
    loop {
        let (found, next) = broker.retained_messages().page(&vhost, topic.as_deref(), after.as_deref()).await?;
        for retained in found.iter().filter(|retained| mentions(retained, &listing.search)) {
            selection.offer(|column| key(retained, column), || describe(retained));
        }
        after = next;
        if after.is_none() {
            let (data, count) = selection.finish();
            return Ok(paging.reply(data, count));
        }
    }
}

pub(super) async fn show(
    Running(broker): Running,
    Vhost(vhost): Vhost,
    Name(topic): Name,
) -> Result<Json<Value>, Error> {
    let retained = broker.retained_messages().get(&vhost, &topic).await?.ok_or_else(no_message)?;
    let mut shown = describe(&retained);
    shown["payload"] = BASE64_STANDARD.encode(retained.message.parts().body).into();
    Ok(Json(shown))
}

pub(super) async fn delete(
    Running(broker): Running,
    Vhost(vhost): Vhost,
    Name(topic): Name,
) -> Result<StatusCode, Error> {
    broker.retained_messages().delete(&vhost, &topic).await?.then_some(StatusCode::NO_CONTENT).ok_or_else(no_message)
}

pub(super) async fn delete_all(Running(broker): Running, Vhost(vhost): Vhost) -> Result<StatusCode, Error> {
    broker.retained_messages().clear(&vhost).await?;
    Ok(StatusCode::NO_CONTENT)
}
