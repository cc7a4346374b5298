//! Reading and changing settings. A change is stored, and holds on every node by the time it is answered.

use axum::Json;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use triq_core::{AutoSubscribe, Broker, Definitions, FieldError};

use super::Error;
use super::extract::{Body, Running};
use super::rules::describe_warnings;

fn section(broker: &Broker, name: &str) -> Value {
    broker.extended_settings().join_tree(&broker.settings())[name].take()
}

/// What the keys that are sent would replace in one section. `null` gives one back to the configuration file.
pub(super) fn changes(
    broker: &Broker,
    name: &str,
    sent: Map<String, Value>,
) -> Result<Vec<(String, Option<Value>)>, Error> {
    let current = section(broker, name);
    if let Some(unknown) = sent.keys().find(|key| current.get(key).is_none()) {
        return Err(Error::field(unknown, "no such setting"));
    }
    // A form sends back all that it was shown, and what it has not changed must not start to override the file.
    let changed = sent.into_iter().filter(|(key, value)| current[key] != *value);
    let changes = changed.map(|(key, value)| (format!("{name}.{key}"), Some(value).filter(|value| !value.is_null())));
    Ok(changes.collect())
}

async fn update(broker: &Broker, name: &str, sent: Map<String, Value>) -> Result<(), Error> {
    Ok(broker.topology().set_settings(changes(broker, name, sent)?).await?)
}

/// What is accepted in the settings and cannot do what it says.
pub(super) fn warnings(definitions: &Definitions) -> Vec<FieldError> {
    let (settings, streams) = (definitions.settings(), &definitions.extended_settings().streams);
    let rules = settings.auto_subscribe.topics.iter().filter_map(|rule| {
        let problem = format!("The auto-subscribe rule {} cannot work: {}.", rule.topic, rule.problem(definitions)?);
        Some(FieldError::new("auto_subscribe.topics", problem))
    });
    let templates =
        [("mq.auto_create", settings.mq.auto_create.spec("#")), ("streams.auto_create", streams.auto_created("#"))];
    let of_templates = templates.into_iter().flat_map(|(key, spec)| {
        // A template is for every virtual host, so no one's policies and exchanges count.
        let found = spec.into_iter().flat_map(|spec| definitions.warnings_for_new("", "", &spec));
        found
            .filter(|it| it.field != "dead_letter_exchange")
            .map(move |it| FieldError::new(key, format!("Auto-creation: {}", it.problem)))
    });
    rules.chain(of_templates).collect()
}

pub(super) async fn show_warnings(Running(broker): Running) -> Json<Value> {
    Json(describe_warnings(&warnings(&broker.definitions())))
}

pub(super) async fn show_mq(Running(broker): Running) -> Json<Value> {
    Json(section(&broker, "mq"))
}

pub(super) async fn update_mq(Running(broker): Running, Body(mut sent): Body) -> Result<StatusCode, Error> {
    // EMQX's tuning of its own limit counters. Here they are exact.
    sent.remove("quota");
    update(&broker, "mq", sent).await.map(|()| StatusCode::NO_CONTENT)
}

pub(super) async fn show_streams(Running(broker): Running) -> Json<Value> {
    Json(section(&broker, "streams"))
}

pub(super) async fn update_streams(Running(broker): Running, Body(mut sent): Body) -> Result<StatusCode, Error> {
    // EMQX's own tuning.
    sent.retain(|key, _| key != "quota" && key != "check_stream_status_interval");
    update(&broker, "streams", sent).await.map(|()| StatusCode::NO_CONTENT)
}

pub(super) async fn show_mqtt(Running(broker): Running) -> Json<Value> {
    Json(section(&broker, "mqtt"))
}

pub(super) async fn update_mqtt(Running(broker): Running, Body(sent): Body) -> Result<Json<Value>, Error> {
    update(&broker, "mqtt", sent).await?;
    Ok(Json(section(&broker, "mqtt")))
}

/// EMQX keeps the MQTT settings in its global zone.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Zone {
    mqtt: Map<String, Value>,
}

pub(super) async fn show_zone(Running(broker): Running) -> Json<Value> {
    Json(json!({"mqtt": section(&broker, "mqtt")}))
}

pub(super) async fn update_zone(Running(broker): Running, Body(zone): Body<Zone>) -> Result<Json<Value>, Error> {
    update(&broker, "mqtt", zone.mqtt).await?;
    Ok(show_zone(Running(broker)).await)
}

pub(super) async fn show_auto_subscribe(Running(broker): Running) -> Json<Value> {
    Json(json!(broker.settings().auto_subscribe.topics))
}

pub(super) async fn update_auto_subscribe(
    Running(broker): Running,
    Body(rules): Body<Option<Vec<Value>>>,
) -> Result<Json<Value>, Error> {
    if rules.as_ref().is_some_and(|rules| rules.len() > AutoSubscribe::RULES_MAX) {
        let message = format!("There can be at most {} rules", AutoSubscribe::RULES_MAX);
        return Err(Error::new(StatusCode::CONFLICT, "EXCEED_LIMIT", message));
    }
    update(&broker, "auto_subscribe", Map::from_iter([("topics".into(), json!(rules))])).await?;
    Ok(show_auto_subscribe(Running(broker)).await)
}
