//! `/topics`: the topic filters that MQTT sessions subscribe to, each once for every node that has such a session.

use std::collections::BTreeSet;

use axum::Json;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use triq_core::Broker;

use super::Error;
use super::extract::{Name, Query, Running, Vhost};
use super::paging::Paging;
use super::status::node_name;

#[derive(Deserialize)]
pub(super) struct Wanted {
    topic: Option<String>,
    node: Option<String>,
}

/// A session without a connection has no node.
async fn routes(broker: &Broker, vhost: &str, wanted: Wanted) -> Result<BTreeSet<(String, Option<String>)>, Error> {
    let mut routes = BTreeSet::new();
    for session in broker.mqtt_sessions().list(vhost).await? {
        let node = session.node.map(node_name);
        let filters = session.subscriptions.values().filter_map(|subscription| subscription.source.filter());
        let filters = filters.filter(|filter| wanted.topic.as_deref().is_none_or(|topic| topic == *filter));
        if wanted.node.is_none() || wanted.node == node {
            routes.extend(filters.map(|filter| (filter.to_owned(), node.clone())));
        }
    }
    Ok(routes)
}

fn describe((topic, node): &(String, Option<String>)) -> Value {
    json!({ "topic": topic, "node": node })
}

pub(super) async fn list(
    Running(broker): Running,
    Vhost(vhost): Vhost,
    Query(paging): Query<Paging>,
    Query(wanted): Query<Wanted>,
) -> Result<Json<Value>, Error> {
    let (range, routes) = (paging.range()?, routes(&broker, &vhost, wanted).await?);
    Ok(paging.reply(routes.iter().skip(range.start).take(range.len()).map(describe).collect(), routes.len()))
}

pub(super) async fn show(
    Running(broker): Running,
    Vhost(vhost): Vhost,
    Name(topic): Name,
) -> Result<Json<Value>, Error> {
    let routes = routes(&broker, &vhost, Wanted { topic: Some(topic), node: None }).await?;
    match routes.is_empty() {
        true => Err(Error::new(StatusCode::NOT_FOUND, "TOPIC_NOT_FOUND", "Topic not found")),
        false => Ok(Json(routes.iter().map(describe).collect())),
    }
}
