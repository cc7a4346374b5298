//! [`Outgoing`]: a delivery as an AMQP consumer sees it, whichever protocol wrote it.

use std::borrow::Cow;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::json;
use triq_core::{Death, Delivery, History, Parts, Protocol, QueueInfo};

use crate::encoding::{is_plain_short_string, plain_short_string};
use crate::properties::{Properties, Property};
use crate::table::{self, Field};

/// These headers hold a value that does not fit the property or field of the same name.
pub(crate) const CORRELATION_HEADER: &str = "x-correlation-id";
const CONTENT_TYPE_HEADER: &str = "x-content-type";
const REPLY_TO_HEADER: &str = "x-reply-to";
const ROUTING_KEY_HEADER: &str = "x-routing-key";
/// An array of `[name, value]`, for headers whose names do not fit a table.
const HEADERS_HEADER: &str = "x-headers";
/// Starts a `correlation_id` that stands for binary data.
pub(crate) const ESCAPED_CORRELATION_PREFIX: &str = "triq-base64:";
/// The type of a body that holds the real body and headers, because those would not fit one frame.
const ENVELOPE_TYPE: &[u8] = b"application/vnd.triq.envelope+json";
const DELAY_HEADER: &str = "x-delay";
const PERSISTENT: &[u8] = &[2];

pub struct Outgoing<'a> {
    pub exchange: &'a str,
    /// At most 255 bytes.
    pub key: Cow<'a, [u8]>,
    /// Encoded.
    pub properties: Cow<'a, [u8]>,
    pub body: Cow<'a, [u8]>,
}

impl<'a> Outgoing<'a> {
    /// `queue` is only looked at for a message that has been delivered before. Another protocol's message gets
    /// properties of at most `properties_bytes_max`, but for its history.
    pub fn new(delivery: &'a Delivery, queue: Option<&QueueInfo>, properties_bytes_max: usize) -> Self {
        let parts = delivery.parts();
        let (exchange, key) = parts.address.exchange_and_key();
        let mut outgoing = Self { exchange, key, properties: parts.native.into(), body: parts.body.into() };
        if parts.protocol != Protocol::Amqp {
            outgoing.translate(&parts, properties_bytes_max);
        } else if let Some(properties) = crate::sender::properties_with_sender(&parts) {
            outgoing.properties = properties.into();
        }
        if let Some(negated) = served_delay(&parts) {
            outgoing.set_header(DELAY_HEADER, Field::new(b'l', &negated.to_be_bytes()));
        }
        let attempts = Some(delivery.earlier_attempts).filter(|count| *count > 0 && queue.is_some_and(shows_attempts));
        if attempts.is_some() || delivery.history.is_some() {
            outgoing.properties = annotate(&outgoing.properties, attempts, delivery.history.as_deref()).into();
        }
        outgoing
    }

    /// Replaces any header of that name.
    pub fn set_header(&mut self, name: &str, value: Field<'_>) {
        let mut properties = Properties::read(&self.properties).unwrap_or_default();
        let mut headers = table::without(properties.headers(), |other| other == name.as_bytes());
        // For the lengths, the type and a number, so that it need not grow piece by piece.
        headers.reserve(name.len() + 16);
        table::put(&mut headers, name, value);
        properties[Property::Headers] = Some(&headers);
        self.properties = properties.encode().into();
    }

    fn translate(&mut self, parts: &Parts<'_>, bytes_max: usize) {
        let key = std::mem::take(&mut self.key);
        let odd_key = Some(&*key).filter(|key| !is_plain_short_string(key));
        let escaped_correlation = parts
            .correlation
            .filter(|id| !is_plain_short_string(id))
            .map(|id| format!("{ESCAPED_CORRELATION_PREFIX}{}", BASE64_STANDARD.encode(id)));
        let (priority, expiration) = ([parts.priority], parts.ttl_ms.map(|ms| ms.to_string()));
        let (mut properties, mut headers) = (Properties::default(), foreign_headers(parts));
        for (property, header, value) in [
            (Property::ContentType, CONTENT_TYPE_HEADER, parts.content_type),
            (Property::CorrelationId, CORRELATION_HEADER, parts.correlation),
            (Property::ReplyTo, REPLY_TO_HEADER, parts.reply_to),
        ] {
            match value {
                Some(value) if !is_plain_short_string(value) => table::put(&mut headers, header, Field::string(value)),
                value => properties[property] = value,
            }
        }
        if let Some(escaped) = escaped_correlation.as_deref().filter(|id| is_plain_short_string(id.as_bytes())) {
            properties[Property::CorrelationId] = Some(escaped.as_bytes());
        }
        odd_key.into_iter().for_each(|key| table::put(&mut headers, ROUTING_KEY_HEADER, Field::string(key)));
        properties[Property::Headers] = Some(&headers[..]).filter(|headers| !headers.is_empty());
        properties[Property::DeliveryMode] = Some(PERSISTENT);
        properties[Property::Priority] = (parts.priority > 0).then_some(&priority);
        properties[Property::Expiration] = expiration.as_deref().map(str::as_bytes);
        self.properties = properties.encode().into();
        if self.properties.len() > bytes_max {
            self.body = envelope(&properties, parts.body).into();
            (properties[Property::Headers], properties[Property::ContentType]) = (None, Some(ENVELOPE_TYPE));
            self.properties = properties.encode().into();
        }
        self.key = odd_key.map(|key| plain_short_string(key).into_bytes().into()).unwrap_or(key);
    }
}

/// A delayed exchange negates the header as all protocols see it, and cannot edit AMQP's own properties.
fn served_delay(parts: &Parts<'_>) -> Option<i64> {
    let text = parts
        .header(DELAY_HEADER.as_bytes())
        .filter(|text| text.starts_with(b"-") && parts.protocol == Protocol::Amqp)?;
    let mut sent = Vec::new();
    table::get(Properties::read(parts.native).ok()?.headers(), DELAY_HEADER)?.append_text(&mut sent);
    str::from_utf8(text).ok().filter(|_| sent != text)?.parse().ok()
}

fn foreign_headers(parts: &Parts<'_>) -> Vec<u8> {
    let (mut headers, mut misfits) = (Vec::new(), Vec::new());
    for header in &parts.headers {
        if is_plain_short_string(header.name) {
            table::put(&mut headers, header.name, Field::string(header.value));
        } else {
            Field::new(b'A', &string_array([header.name, header.value])).write(&mut misfits);
        }
    }
    if !misfits.is_empty() {
        table::put(&mut headers, HEADERS_HEADER, Field::new(b'A', &misfits));
    }
    headers
}

fn string_array<'a>(strings: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut items = Vec::new();
    strings.into_iter().for_each(|string| Field::string(string).write(&mut items));
    items
}

fn envelope(properties: &Properties<'_>, body: &[u8]) -> Vec<u8> {
    let headers = table::entries(properties.headers()).map(|(name, field)| {
        let value = if field.tag == b'x' { json!({ "base64": field.to_json() }) } else { field.to_json() };
        json!([String::from_utf8_lossy(name), value])
    });
    let envelope = json!({
        "headers": headers.collect::<Vec<_>>(),
        "content_type": properties[Property::ContentType].map(String::from_utf8_lossy),
        "payload_base64": BASE64_STANDARD.encode(body),
    });
    envelope.to_string().into_bytes()
}

/// As in RabbitMQ, a plain classic queue gives a message back with the very headers that it was sent with.
fn shows_attempts(queue: &QueueInfo) -> bool {
    queue.rules.attempts_max.is_some() || crate::arguments::queue_type(&queue.spec) == "quorum"
}

fn annotate(encoded: &[u8], attempts: Option<u32>, history: Option<&History>) -> Vec<u8> {
    let mut properties = Properties::read(encoded).unwrap_or_default();
    let old = properties.headers();
    let mut headers = table::without(old, |name| {
        (attempts.is_some() && name == b"x-delivery-count")
            || (history.is_some() && (name == b"x-death" || name.starts_with(b"x-last-death-")))
    });
    if let Some(attempts) = attempts {
        table::put(&mut headers, "x-delivery-count", Field::new(b'l', &i64::from(attempts).to_be_bytes()));
    }
    if let Some(history) = history {
        table::put(&mut headers, "x-death", Field::new(b'A', &deaths(history, table::get(old, "x-death"))));
        let first = Some(&history.first).filter(|_| table::get(old, "x-first-death-reason").is_none());
        for (which, death) in [("first", first), ("last", history.deaths.first())] {
            for (name, value) in death.into_iter().flat_map(death_names) {
                table::put(&mut headers, format!("x-{which}-death-{name}"), Field::string(value.as_bytes()));
            }
        }
        properties[Property::Expiration] = None;
    }
    properties[Property::Headers] = Some(&headers);
    properties.encode()
}

fn death_names(death: &Death) -> [(&'static str, &str); 3] {
    [("reason", death.reason.name()), ("queue", &death.queue), ("exchange", &death.exchange)]
}

/// The items of `x-death`. A client that republishes a dead letter sends its earlier deaths along, and they count on.
fn deaths(history: &History, republished: Option<Field<'_>>) -> Vec<u8> {
    let mut earlier: Vec<Field<'_>> = republished.into_iter().flat_map(Field::items).collect();
    let mut items = Vec::new();
    for death in &history.deaths {
        let is_same = |item: &mut Field<'_>| {
            let says =
                |name, text: &str| table::get(item.bytes, name).and_then(Field::as_string) == Some(text.as_bytes());
            item.tag == b'F' && says("queue", &death.queue) && says("reason", death.reason.name())
        };
        let counts =
            earlier.extract_if(.., is_same).map(|item| table::get(item.bytes, "count").and_then(Field::as_integer));
        let count = counts.fold(death.count as i64, |sum, count| sum.saturating_add(count.unwrap_or(1)));
        let mut entry = Vec::new();
        table::put(&mut entry, "count", Field::new(b'l', &count.to_be_bytes()));
        for (name, value) in death_names(death) {
            table::put(&mut entry, name, Field::string(value.as_bytes()));
        }
        table::put(&mut entry, "time", Field::new(b'T', &(death.time.0 / 1000).to_be_bytes()));
        table::put(&mut entry, "routing-keys", Field::new(b'A', &string_array(death.keys.iter().map(Vec::as_slice))));
        if let Some(ms) = death.ttl_ms {
            table::put(&mut entry, "original-expiration", Field::string(ms.to_string().as_bytes()));
        }
        Field::new(b'F', &entry).write(&mut items);
    }
    earlier.into_iter().for_each(|item| item.write(&mut items));
    items
}

#[cfg(test)]
mod tests {
    use serde_json::Value;
    use triq_core::{Address, Header, Message, MessageId};

    use super::*;
    use crate::{Incoming, Scratch};

    fn delivery(parts: &Parts<'_>) -> Delivery {
        let (id, message) = (MessageId::MIN, Message::new(parts));
        Delivery { id, message, earlier_attempts: 0, redelivered: false, expires_at: None, history: None }
    }

    #[test]
    fn what_amqp_cannot_carry_moves_to_headers() {
        let long = "é".repeat(200);
        let mut parts = Parts::new(Protocol::Mqtt, Address::Topic(long.as_bytes()), "device", b"body");
        parts.headers = vec![Header { name: b"unit", value: b"kPa" }, Header { name: long.as_bytes(), value: b"1" }];
        (parts.correlation, parts.reply_to) = (Some(long.as_bytes()), Some(&b"a\0b"[..]));
        let delivery = delivery(&parts);
        let outgoing = Outgoing::new(&delivery, None, 4096);
        assert_eq!(outgoing.key, &long.as_bytes()[..254]);
        let headers = json!({
            "unit": "kPa", "x-headers": [[long, "1"]], "x-correlation-id": long, "x-reply-to": "a\0b", "x-routing-key": long,
        });
        let properties = Properties::read(&outgoing.properties).unwrap().to_json();
        assert_eq!(Value::from(properties), json!({ "delivery_mode": 2, "headers": headers }));
    }

    #[test]
    fn a_binary_correlation_comes_back_in_a_reply_that_repeats_the_property() {
        let mut request = Parts::new(Protocol::Mqtt, Address::Queue("q"), "device", b"?");
        request.correlation = Some(b"\xff\0");
        let delivery = delivery(&request);
        let outgoing = Outgoing::new(&delivery, None, 4096);
        let mut repeated = Properties::default();
        repeated[Property::CorrelationId] = Properties::read(&outgoing.properties).unwrap()[Property::CorrelationId];
        assert!(is_plain_short_string(repeated[Property::CorrelationId].unwrap()));
        let properties = &repeated.encode();
        let reply =
            Incoming { exchange: "", key: b"", properties, body: b"!", from: "", user: None, reply_queue: None };
        assert_eq!(reply.to_parts(&mut Scratch::default()).unwrap().0.correlation, request.correlation);
    }

    #[test]
    fn headers_too_large_for_a_frame_travel_in_the_body() {
        let large = "x".repeat(5000);
        let mut parts = Parts::new(Protocol::Resp, Address::Queue("q"), "app", b"body");
        parts.headers = vec![Header { name: b"large", value: large.as_bytes() }];
        let delivery = delivery(&parts);
        let outgoing = Outgoing::new(&delivery, None, 4096);
        assert_eq!(Properties::read(&outgoing.properties).unwrap()[Property::ContentType], Some(ENVELOPE_TYPE));
        let expected = json!({ "headers": [["large", large]], "content_type": null, "payload_base64": "Ym9keQ==" });
        assert_eq!(serde_json::from_slice::<Value>(&outgoing.body).unwrap(), expected);
    }
}
