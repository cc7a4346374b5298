//! Publishing and getting messages over HTTP. Both see a message as an AMQP client would.

use axum::http::StatusCode;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use triq_amqp_model::properties::{self, Properties};
use triq_amqp_model::{Incoming, Named, Outgoing, Scratch, define};
use triq_core::{
    Answer, Client, Delivery, Event, Hold, Identity, NAME_BYTES_MAX, Protocol, PublishOptions, QueueInfo, Refusal,
    Settlement, TAKE_MAX, Take,
};

use super::exchanges;
use super::request::{Call, CallResult, Failure, ok};
use crate::client::wait_for;

/// The most that an AMQP client could send as properties, in the largest frame.
const PROPERTIES_BYTES_MAX: usize = 131_000;
/// A get ends with the batch that reaches either of these, since its answer is built in memory.
const GET_BYTES: usize = 64 << 20;
const GET_COUNT_MAX: i64 = 100_000;

fn client(call: &Call, vhost: &str) -> Client {
    call.broker.client(Identity { vhost: vhost.into(), ..Identity::new(Protocol::Http) })
}

pub(super) async fn publish(call: &Call, vhost: &str, exchange: &str) -> CallResult {
    let (fields, exchange) = (call.body(), exchanges::from_path(exchange));
    let (key, payload) = (fields.required("routing_key")?.as_bytes(), fields.required("payload")?);
    let decoded = match fields.text("payload_encoding")?.unwrap_or("string") {
        "string" => None,
        "base64" => Some(BASE64_STANDARD.decode(payload).map_err(|_| Failure::bad("payload: is not Base64"))?),
        _ => return Err(Failure::bad("'payload_encoding' must be string or base64")),
    };
    let properties = properties::from_json(&fields.object("properties")?);
    let properties = &properties.map_err(|name| Failure::bad(format_args!("the property '{name}' is not valid")))?;
    if key.len() > NAME_BYTES_MAX || properties.len() > PROPERTIES_BYTES_MAX {
        return Err(Failure::bad("the routing key or the properties are too long for AMQP"));
    }
    if let Some(alarm) = call.broker.alarm() {
        return Err(Failure::new(StatusCode::SERVICE_UNAVAILABLE, format_args!("low on {}", alarm.name())));
    }
    let (mut client, mut scratch) = (client(call, vhost), Scratch::default());
    let (from, body) = (&client.id().to_string(), decoded.as_deref().unwrap_or(payload.as_bytes()));
    let incoming = Incoming { exchange, key, properties, body, from, user: None, reply_queue: None };
    let (parts, blind_keys) = incoming.to_parts(&mut scratch)?;
    let accepted = client.publish(&parts, PublishOptions { confirm: true, blind_keys: &blind_keys });
    let routed = accepted.map_err(|error| Named::exchange(vhost, exchange).route_error(error))?.matched;
    let confirmed = |event| if let Event::Confirmed(confirmation) = event { Some(confirmation) } else { None };
    let confirmation = wait_for(&mut client, confirmed).await;
    match confirmation.strict_verdict() {
        Ok(_) => ok(json!({ "routed": routed })),
        Err(refusal @ Refusal::Unavailable) => Err(Failure::new(StatusCode::SERVICE_UNAVAILABLE, refusal)),
        Err(refusal) => {
            let why = confirmation.objection().map_or_else(|| refusal.to_string(), |objection| objection.to_string());
            Err(Failure::bad(format_args!("Unable to publish message: {why}")))
        }
    }
}

/// How a get shows payloads.
struct Payloads {
    always_base64: bool,
    bytes_max: usize,
}

impl Payloads {
    fn row(&self, delivery: &Delivery, queue: &QueueInfo, left: u64) -> Value {
        let message = Outgoing::new(delivery, Some(queue), usize::MAX);
        let shown = &message.body[..message.body.len().min(self.bytes_max)];
        let (encoding, payload) = match str::from_utf8(shown) {
            Ok(text) if !self.always_base64 => ("string", text.into()),
            _ => ("base64", BASE64_STANDARD.encode(shown)),
        };
        let properties = Properties::read(&message.properties).unwrap_or_default().to_json();
        json!({
            "payload_bytes": message.body.len(), "redelivered": delivery.redelivered, "exchange": message.exchange,
            "routing_key": String::from_utf8_lossy(&message.key), "message_count": left,
            "properties": if properties.is_empty() { json!([]) } else { properties.into() },
            "payload": payload, "payload_encoding": encoding,
        })
    }
}

pub(super) async fn get(call: &Call, vhost: &str, name: &str) -> CallResult {
    let (fields, named) = (call.body(), Named::queue(vhost, name));
    let queue = define::as_queue(&call.broker, define::find_queue(&call.broker, named, None)?, "basic.get")?;
    let count = fields.integer("count")?.unwrap_or(1).clamp(0, GET_COUNT_MAX) as usize;
    let settlement = match fields.required("ackmode")? {
        // A look at a message must not use up its attempts.
        "ack_requeue_true" => Settlement::Interrupted,
        "ack_requeue_false" => Settlement::Ack,
        "reject_requeue_true" => Settlement::Retry,
        "reject_requeue_false" => Settlement::Reject,
        other => return Err(Failure::bad(format_args!("unknown ackmode '{other}'"))),
    };
    let always_base64 = match fields.text("encoding")?.unwrap_or("auto") {
        encoding @ ("auto" | "base64") => encoding == "base64",
        _ => return Err(Failure::bad("'encoding' must be auto or base64")),
    };
    let bytes_max = fields.integer("truncate")?.and_then(|bytes| bytes.try_into().ok()).unwrap_or(usize::MAX);
    let payloads = Payloads { always_base64, bytes_max };

    let mut client = client(call, vhost);
    let holder = client.holder(queue.id);
    let (mut rows, mut taken, mut bytes) = (Vec::new(), Vec::new(), 0);
    while rows.len() < count && bytes < GET_BYTES {
        let max = TAKE_MAX.min((count - rows.len()) as u32);
        client.take(queue.id, Take { max, hold: Hold::Consumer(holder), wait: false });
        let answered = |event| if let Event::Answer(_, answer) = event { Some(answer) } else { None };
        let answer = wait_for(&mut client, answered).await.map_err(|error| named.queue_error(error))?;
        let Answer::Messages(found, ready) = answer else { break };
        for (delivery, after) in found.iter().zip((0..found.len() as u64).rev()) {
            rows.push(payloads.row(delivery, &queue, ready + after));
            taken.push(delivery.id);
            bytes += delivery.parts().body.len();
        }
        if found.is_empty() || ready == 0 {
            break;
        }
    }
    taken.into_iter().for_each(|id| client.settle(holder, id, settlement));
    client.close().await;
    ok(rows)
}
