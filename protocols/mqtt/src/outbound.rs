//! A message of any protocol as a PUBLISH.
//!
//! What MQTT cannot carry is percent-escaped, or moved to user properties. A client would otherwise take the packet for
//! malformed and hang up, and the message would come back for ever.

use std::borrow::Cow;
use std::fmt::Write;

use bytes::BytesMut;
use triq_core::session::{Offer, reply_topic};
use triq_core::{Parts, Protocol};

use crate::aliases::{Alias, OutboundAliases};
use crate::codec::encode::{Encoder, Publish, TooLarge};
use crate::codec::{PropertyWriter, STRING_BYTES_MAX, Version, property};
use crate::inbound::NO_FORMAT;

/// Stands for the empty routing key. No escaped topic can be mistaken for it.
const EMPTY_TOPIC: &str = "%";

pub(crate) fn write(
    output: &mut BytesMut,
    encoder: Encoder,
    aliases: &mut OutboundAliases,
    offer: &Offer,
) -> Result<(), TooLarge> {
    let parts = offer.parts();
    let address = parts.address.topic();
    let whole_topic = if address.is_empty() { EMPTY_TOPIC.as_bytes().into() } else { escape(&address, b"+#") };
    let topic = longest_string(&whole_topic);
    let (mut properties, mut alias) = (PropertyWriter::default(), None);
    if encoder.version == Version::V5 {
        write_properties(&mut properties, &parts);
        if topic.len() < whole_topic.len() {
            write_user(&mut properties, b"topic", &whole_topic);
        }
        if let Some(stamp) = offer.stream_stamp() {
            write_user(&mut properties, b"ts", stamp.time_us.to_string().as_bytes());
            write_user(&mut properties, b"key", &escape(stamp.key.as_deref().unwrap_or(parts.from.as_bytes()), b""));
        }
        offer.ids.iter().for_each(|id| properties.variable(property::SUBSCRIPTION_ID, *id));
        alias = aliases.find(topic);
    }
    if let Some(Alias::Known(alias) | Alias::Free(alias)) = alias {
        properties.fixed(property::TOPIC_ALIAS, alias.to_be_bytes());
    }
    let publish = Publish {
        topic: if let Some(Alias::Known(_)) = alias { &[] } else { topic },
        qos: offer.qos,
        retain: parts.retain,
        duplicate: offer.duplicate,
        packet_id: offer.tag,
        properties: &properties,
        payload: parts.body,
    };
    encoder.publish(output, &publish)?;
    if let Some(Alias::Free(alias)) = alias {
        aliases.set(topic, alias);
    }
    Ok(())
}

fn write_properties(properties: &mut PropertyWriter, parts: &Parts<'_>) {
    // What came as MQTT goes as it came. Only topics are escaped even then, since any subscriber must check those.
    let text = |bytes| if parts.protocol == Protocol::Mqtt { Cow::Borrowed(bytes) } else { escape(bytes, b"") };
    let (format, spelled_reply_topic) = match (parts.protocol, parts.native) {
        (Protocol::Mqtt | Protocol::Http, [format, topic @ ..]) => (*format, topic),
        _ => (NO_FORMAT, &[][..]),
    };
    if format != NO_FORMAT {
        properties.fixed(property::PAYLOAD_FORMAT, [format]);
    }
    if let Some(ttl_ms) = parts.ttl_ms {
        // Some clients refuse 0, and a message that is being delivered has not expired.
        let seconds = u32::try_from(ttl_ms.div_ceil(1000)).unwrap_or(u32::MAX).max(1);
        properties.fixed(property::MESSAGE_EXPIRY, seconds.to_be_bytes());
    }
    parts.headers.iter().for_each(|header| write_user(properties, &text(header.name), &text(header.value)));
    let mut write = |id, name: &str, value: &[u8]| match value.len() {
        ..=STRING_BYTES_MAX => properties.binary(id, value),
        _ => write_user(properties, name.as_bytes(), &escape(value, b"")),
    };
    parts.content_type.inspect(|value| write(property::CONTENT_TYPE, "content_type", &text(value)));
    parts.correlation.inspect(|value| write(property::CORRELATION_DATA, "correlation_id", value));
    if !spelled_reply_topic.is_empty() {
        write(property::RESPONSE_TOPIC, "reply_to", &escape(spelled_reply_topic, b""));
    } else if let Some(topic) = parts.reply_to.filter(|address| !address.is_empty()).map(reply_topic) {
        write(property::RESPONSE_TOPIC, "reply_to", &escape(&topic, b""));
    }
}

/// A value that is too long for one property is spread over several of the same name, in order.
fn write_user(properties: &mut PropertyWriter, name: &[u8], mut value: &[u8]) {
    let short_name = longest_string(name);
    if short_name.len() < name.len() {
        write_user(properties, b"header_name", name);
    }
    loop {
        let piece = longest_string(value);
        properties.user(short_name, piece);
        value = &value[piece.len()..];
        if value.is_empty() {
            return;
        }
    }
}

/// As much of some UTF-8 as fits in a string, without cutting a character.
fn longest_string(text: &[u8]) -> &[u8] {
    let starts_character = |at: &usize| text.get(*at).is_none_or(|byte| byte & 0xC0 != 0x80);
    &text[..(0..=text.len().min(STRING_BYTES_MAX)).rev().find(starts_character).unwrap_or(0)]
}

/// Escapes what is not UTF-8, the characters that 1.5.4 forbids or lets a client refuse, and those in `also`.
fn escape<'a>(bytes: &'a [u8], also: &[u8]) -> Cow<'a, [u8]> {
    if bytes.iter().all(|byte| (b' '..=b'~').contains(byte) && !also.contains(byte)) {
        return bytes.into();
    }
    let is_noncharacter = |c: char| matches!(c, '\u{FDD0}'..='\u{FDEF}') || c as u32 & 0xFFFE == 0xFFFE;
    let mut text = String::with_capacity(bytes.len());
    let push_escaped = |text: &mut String, bytes: &[u8]| {
        bytes.iter().for_each(|byte| write!(text, "%{byte:02X}").expect("a string takes all that is written to it"));
    };
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            if c.is_control() || is_noncharacter(c) || c.is_ascii() && also.contains(&(c as u8)) {
                push_escaped(&mut text, c.encode_utf8(&mut [0; 4]).as_bytes());
            } else {
                text.push(c);
            }
        }
        push_escaped(&mut text, chunk.invalid());
    }
    text.into_bytes().into()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn only_what_cannot_be_carried_is_escaped() {
        assert_eq!(escape("größe/50%".as_bytes(), b"+#"), "größe/50%".as_bytes());
        assert_eq!(escape(b"a/+/#\0\xFF\n\xEF\xBF\xBF", b"+#"), &b"a/%2B/%23%00%FF%0A%EF%BF%BF"[..]);
    }

    #[test]
    fn a_long_value_is_cut_between_characters() {
        let value = "é".repeat(40_000);
        assert_eq!(longest_string(value.as_bytes()), &value.as_bytes()[..65_534]);
    }

    proptest! {
        #[test]
        fn any_bytes_escape_to_a_valid_topic(bytes: Vec<u8>) {
            let escaped = escape(&bytes, b"+#");
            let topic = mqttbytes_core::primitives::validate_mqtt_string(&escaped).unwrap();
            prop_assert!(mqttbytes_core::valid_topic(topic));
        }
    }
}
