//! Listing, reading and deleting retained messages.

use axum::Json;
use axum::http::StatusCode;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use serde_json::{Value, json};
use triq_core::session::Retained;
use triq_core::topic::Pattern;

use super::Error;
use super::extract::{Name, Query, Running, Vhost};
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

pub(super) async fn list(
    Running(broker): Running,
    Vhost(vhost): Vhost,
    Query(paging): Query<Paging>,
    Query(Filter { topic }): Query<Filter>,
) -> Result<Json<Value>, Error> {
    let range = paging.range()?;
    topic.as_deref().map(Pattern::from_filter).transpose().map_err(|error| Error::field("topic", error))?;
    let (mut data, mut count, mut after) = (Vec::new(), 0, None);
    loop {
        let (found, next) = broker.retained_messages().page(&vhost, topic.as_deref(), after.as_deref()).await?;
        data.extend(found.iter().zip(count..).filter(|(_, at)| range.contains(at)).map(|(it, _)| describe(it)));
        (count, after) = (count + found.len(), next);
        if after.is_none() {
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
