//! Publishing as an MQTT client would, `$queue/`, `$delayed/` and retained messages included.

use std::net::SocketAddr;

use axum::Json;
use axum::extract::{ConnectInfo, Request};
use axum::http::StatusCode;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use serde_json::{Value, json};
use triq_core::session::{Destination, Outcome, Publisher, TEXT_BODY, reply_address};
use triq_core::{
    Address, Broker, FieldError, Header, Identity, Message, NAME_BYTES_MAX, Objection, Parts, Protocol, Refusal,
};

use super::Error;
use super::extract::{Running, Vhost, read_json};
use super::publish_words::{self, Retention};
use crate::body::publish_bytes_max;

/// What a key expression sees as `message.from`.
const SENDER: &str = "http_api";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Publish {
    #[serde(default)]
    topic: String,
    /// In place of `topic`. It reaches a queue whatever `$queue/` is set to mean.
    queue: Option<String>,
    /// Only for a single publish.
    #[serde(default)]
    explain: bool,
    payload: String,
    #[serde(default)]
    payload_encoding: Encoding,
    #[serde(default)]
    qos: u8,
    #[serde(default)]
    retain: bool,
    #[serde(default)]
    properties: Properties,
    /// Older EMQX clients send one. It is not who published.
    #[serde(default, rename = "clientid")]
    _client_id: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Encoding {
    #[default]
    Plain,
    Base64,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Properties {
    user_properties: std::collections::BTreeMap<String, String>,
    content_type: Option<String>,
    response_topic: Option<String>,
    correlation_data: Option<String>,
    message_expiry_interval: Option<u32>,
    payload_format_indicator: Option<u8>,
}

fn check_topic(field: &str, topic: &str) -> Result<(), FieldError> {
    match (1..=usize::from(u16::MAX)).contains(&topic.len()) && !topic.contains(['+', '#', '\0']) {
        true => Ok(()),
        false => Err(FieldError::new(field, "must be 1 to 65535 bytes, without `+`, `#` or NUL")),
    }
}

impl Publish {
    /// The message to publish, and its delay in seconds.
    fn message(self, broker: &Broker) -> Result<(Message, Option<u32>), FieldError> {
        let (settings, properties) = (broker.settings(), &self.properties);
        properties.response_topic.iter().try_for_each(|topic| check_topic("properties.response_topic", topic))?;
        let destination = match &self.queue {
            Some(_) if !self.topic.is_empty() => return Err(FieldError::new("queue", "cannot be given with a topic")),
            Some(name) if !(1..=NAME_BYTES_MAX).contains(&name.len()) => {
                return Err(FieldError::new("queue", "must be 1 to 255 bytes"));
            }
            Some(name) => Destination::queue(name),
            None => {
                check_topic("topic", &self.topic)?;
                Destination::parse(&self.topic, &settings, || broker.now())
                    .ok_or_else(|| FieldError::new("topic", "expected $queue/<name> or $delayed/<seconds>/<topic>"))?
            }
        };
        if self.qos > 2 {
            return Err(FieldError::new("qos", "must be 0, 1 or 2"));
        }
        if self.retain && !settings.mqtt.retain_available {
            return Err(FieldError::new("retain", "retained messages are off (mqtt.retain_available)"));
        }
        let body = match self.payload_encoding {
            Encoding::Plain => self.payload.into_bytes(),
            Encoding::Base64 => {
                BASE64_STANDARD.decode(self.payload).map_err(|_| FieldError::new("payload", "is not Base64"))?
            }
        };
        let reply_to = properties.response_topic.as_ref().map(|topic| reply_address(topic, &settings));
        let headers = properties.user_properties.iter();
        let parts = Parts {
            headers: headers.map(|(name, value)| Header { name: name.as_bytes(), value: value.as_bytes() }).collect(),
            content_type: properties.content_type.as_deref().map(str::as_bytes),
            correlation: properties.correlation_data.as_deref().map(str::as_bytes),
            reply_to: reply_to.as_deref(),
            ttl_ms: properties.message_expiry_interval.map(|seconds| u64::from(seconds) * 1000),
            qos: self.qos,
            retain: self.retain,
            native: match properties.payload_format_indicator {
                None | Some(0) => &[],
                Some(1) => &[TEXT_BODY],
                Some(_) => return Err(FieldError::new("properties.payload_format_indicator", "must be 0 or 1")),
            },
            ..Parts::new(Protocol::Http, destination.address(), SENDER, &body)
        };
        Ok((Message::new(&parts), destination.delay_s))
    }
}

fn publisher(broker: &Broker, vhost: String, peer: SocketAddr) -> Result<Publisher, Error> {
    if let Some(alarm) = broker.alarm() {
        return Err(Error::unavailable(format!("publishers are held back for want of {}", alarm.name())));
    }
    let identity = Identity { vhost, name: Some(SENDER.into()), peer: Some(peer), ..Identity::new(Protocol::Http) };
    Ok(Publisher::new(broker, identity))
}

async fn send(
    broker: &Broker,
    mut publisher: Publisher,
    messages: Vec<(Message, Option<u32>)>,
) -> Result<Vec<(StatusCode, Value)>, Error> {
    let outcomes = publisher.publish(messages.clone()).await?;
    let explain = |(outcome, (message, _)): (Outcome, (Message, _))| {
        let may_be_at_fault = matches!(outcome, Outcome::Refused(Refusal::NoKey) | Outcome::Unheard);
        answer(broker, outcome, may_be_at_fault.then(|| publisher.objection_to(&message)).flatten())
    };
    Ok(outcomes.into_iter().zip(messages).map(explain).collect())
}

async fn send_and_explain(
    broker: &Broker,
    mut publisher: Publisher,
    vhost: &str,
    (message, delay_s): (Message, Option<u32>),
) -> Result<(StatusCode, Value), Error> {
    let parts = message.parts();
    let retention = match parts.address {
        Address::Topic(_) if parts.retain && !parts.body.is_empty() => Some(Retention::Kept),
        Address::Topic(topic) if parts.retain => {
            let old = broker.retained_messages().get(vhost, &String::from_utf8_lossy(topic)).await;
            Some(if matches!(old, Ok(None)) { Retention::NothingToClear } else { Retention::Cleared })
        }
        _ => None,
    };
    let report = publisher.publish_and_report(message.clone(), delay_s).await?;
    let (status, mut answer) = answer(broker, report.outcome, report.objection);
    if !report.outcome.is_refusal() {
        let (explanation, has_effect) = publish_words::of_report(&report, delay_s, retention);
        (answer["explanation"], answer["has_effect"]) = (explanation.into(), has_effect.into());
    }
    Ok((status, answer))
}

/// The reason codes are those of an MQTT 5 PUBACK.
fn answer(broker: &Broker, outcome: Outcome, objection: Option<Objection>) -> (StatusCode, Value) {
    let (status, code, message) = match outcome {
        // A message has an id of its own only in a queue.
        Outcome::Taken(id) => {
            let id = id.map_or_else(|| broker.now().0.to_string(), |id| id.to_string());
            return (StatusCode::OK, json!({"id": id}));
        }
        Outcome::Denied(_) => (StatusCode::FORBIDDEN, 0x87, "not_authorized"),
        Outcome::Unheard => (StatusCode::ACCEPTED, 0x10, "no_matching_subscribers"),
        Outcome::NoQueue | Outcome::BadDestination => (StatusCode::NOT_FOUND, 0x90, "no_such_queue"),
        Outcome::Refused(Refusal::NoKey) => (StatusCode::BAD_REQUEST, 0x83, "no_last_value_key"),
        Outcome::Refused(Refusal::TooLarge) => (StatusCode::BAD_REQUEST, 0x97, "payload_too_large"),
        Outcome::Refused(Refusal::Full) => (StatusCode::SERVICE_UNAVAILABLE, 0x97, "queue_is_full"),
        Outcome::Refused(Refusal::Unavailable) => (StatusCode::SERVICE_UNAVAILABLE, 0x80, "failed_to_dispatch"),
    };
    let more_exact = objection.filter(|it| outcome == Outcome::Refused(Refusal::NoKey) && *it != Objection::NoKey);
    let message = more_exact.map_or_else(|| message.into(), |objection| objection.to_string());
    let explanation = publish_words::of_failure(outcome, objection);
    (status, json!({"reason_code": code, "message": message, "explanation": explanation}))
}

pub(super) async fn one(
    Running(broker): Running,
    Vhost(vhost): Vhost,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    request: Request,
) -> Result<(StatusCode, Json<Value>), Error> {
    let (publish, _reservation): (Publish, _) = read_json(request, publish_bytes_max(&broker)).await?;
    let (explains, message) = (publish.explain, publish.message(&broker)?);
    let publisher = publisher(&broker, vhost.clone(), peer)?;
    let (status, answer) = match explains {
        true => send_and_explain(&broker, publisher, &vhost, message).await?,
        false => send(&broker, publisher, vec![message]).await?.remove(0),
    };
    Ok((status, Json(answer)))
}

/// Nothing is sent unless all are valid. Each then has its own answer.
pub(super) async fn bulk(
    Running(broker): Running,
    Vhost(vhost): Vhost,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    request: Request,
) -> Result<(StatusCode, Json<Vec<Value>>), Error> {
    let (publishes, _reservation): (Vec<Publish>, _) = read_json(request, publish_bytes_max(&broker)).await?;
    let messages = publishes.into_iter().enumerate().map(|(at, publish)| {
        let alone = FieldError::new("explain", "is only for a single publish");
        (if publish.explain { Err(alone) } else { publish.message(&broker) })
            .map_err(|error| FieldError::new(format!("[{at}].{}", error.field), error.problem))
    });
    let messages = messages.collect::<Result<_, _>>()?;
    let (statuses, answers): (Vec<_>, Vec<_>) =
        send(&broker, publisher(&broker, vhost, peer)?, messages).await?.into_iter().unzip();
    Ok((statuses.into_iter().max().unwrap_or(StatusCode::OK), Json(answers)))
}
