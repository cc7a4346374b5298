//! MQTT 5 properties (2.2.2): [`Properties`] as a client sent them, and [`PropertyWriter`] for the server's.

use super::Fault;
use super::encode::{put_binary, put_variable};
use super::reader::Reader;

/// The identifiers.
pub(crate) mod property {
    pub(crate) const PAYLOAD_FORMAT: u8 = 0x01;
    pub(crate) const MESSAGE_EXPIRY: u8 = 0x02;
    pub(crate) const CONTENT_TYPE: u8 = 0x03;
    pub(crate) const RESPONSE_TOPIC: u8 = 0x08;
    pub(crate) const CORRELATION_DATA: u8 = 0x09;
    pub(crate) const SUBSCRIPTION_ID: u8 = 0x0B;
    pub(crate) const SESSION_EXPIRY: u8 = 0x11;
    pub(crate) const ASSIGNED_CLIENT_ID: u8 = 0x12;
    pub(crate) const SERVER_KEEP_ALIVE: u8 = 0x13;
    pub(crate) const AUTHENTICATION_METHOD: u8 = 0x15;
    pub(crate) const AUTHENTICATION_DATA: u8 = 0x16;
    pub(crate) const REQUEST_PROBLEM_INFORMATION: u8 = 0x17;
    pub(crate) const WILL_DELAY: u8 = 0x18;
    pub(crate) const REQUEST_RESPONSE_INFORMATION: u8 = 0x19;
    pub(crate) const SERVER_REFERENCE: u8 = 0x1C;
    pub(crate) const REASON_STRING: u8 = 0x1F;
    pub(crate) const RECEIVE_MAXIMUM: u8 = 0x21;
    pub(crate) const TOPIC_ALIAS_MAXIMUM: u8 = 0x22;
    pub(crate) const TOPIC_ALIAS: u8 = 0x23;
    pub(crate) const MAXIMUM_QOS: u8 = 0x24;
    pub(crate) const RETAIN_AVAILABLE: u8 = 0x25;
    pub(crate) const USER_PROPERTY: u8 = 0x26;
    pub(crate) const MAXIMUM_PACKET_SIZE: u8 = 0x27;
    pub(crate) const WILDCARDS_AVAILABLE: u8 = 0x28;
    pub(crate) const SHARED_AVAILABLE: u8 = 0x2A;
}

use property::*;

/// A decoded user property takes several times its five bytes on the wire, so their number is bounded.
const USER_PROPERTIES_MAX: usize = 16_384;

/// Where a property block stands, which decides what it may hold.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    Connect,
    Will,
    Publish,
    Ack,
    Subscribe,
    Unsubscribe,
    Disconnect,
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Properties<'a> {
    pub payload_is_text: Option<bool>,
    pub message_expiry_s: Option<u32>,
    pub content_type: Option<&'a str>,
    pub response_topic: Option<&'a str>,
    pub correlation: Option<&'a [u8]>,
    pub user: Vec<(&'a str, &'a str)>,
    pub topic_alias: Option<u16>,
    pub will_delay_s: Option<u32>,
    pub subscription_id: Option<u32>,
    pub session_expiry_s: Option<u32>,
    pub authentication_method: Option<&'a str>,
    pub wants_problem_information: Option<bool>,
    pub receive_maximum: Option<u16>,
    pub topic_alias_maximum: Option<u16>,
    pub maximum_packet_size: Option<u32>,
}

impl<'a> Properties<'a> {
    /// Reads a block that has been cut to its stated length, so that no property can reach past it.
    pub(super) fn read(block: &'a [u8], place: Place) -> Result<Self, Fault> {
        use Place::{Ack, Connect, Disconnect, Publish, Subscribe, Will};
        let (mut block, mut found, mut seen) = (Reader(block), Self::default(), 0u64);
        while !block.is_empty() {
            let id = block.byte()?;
            match (id, place) {
                (PAYLOAD_FORMAT, Publish | Will) => found.payload_is_text = Some(flag(block.byte()?)?),
                (MESSAGE_EXPIRY, Publish | Will) => found.message_expiry_s = Some(block.four_bytes()?),
                (CONTENT_TYPE, Publish | Will) => found.content_type = Some(block.string()?),
                (RESPONSE_TOPIC, Publish | Will) => found.response_topic = Some(response_topic(block.string()?)?),
                (CORRELATION_DATA, Publish | Will) => found.correlation = Some(block.binary()?),
                (TOPIC_ALIAS, Publish) => found.topic_alias = Some(block.two_bytes()?),
                (WILL_DELAY, Will) => found.will_delay_s = Some(block.four_bytes()?),
                (SUBSCRIPTION_ID, Subscribe) => found.subscription_id = Some(not_zero(block.variable()? as u32)?),
                (SUBSCRIPTION_ID, Publish) => {
                    return Err(Fault::protocol("a client cannot publish a subscription identifier"));
                }
                (SESSION_EXPIRY, Connect | Disconnect) => found.session_expiry_s = Some(block.four_bytes()?),
                (AUTHENTICATION_METHOD, Connect) => found.authentication_method = Some(block.string()?),
                (AUTHENTICATION_DATA, Connect) => drop(block.binary()?),
                (REQUEST_PROBLEM_INFORMATION, Connect) => found.wants_problem_information = Some(flag(block.byte()?)?),
                (REQUEST_RESPONSE_INFORMATION, Connect) => drop(flag(block.byte()?)?),
                (RECEIVE_MAXIMUM, Connect) => found.receive_maximum = Some(not_zero(block.two_bytes()?)?),
                (TOPIC_ALIAS_MAXIMUM, Connect) => found.topic_alias_maximum = Some(block.two_bytes()?),
                (MAXIMUM_PACKET_SIZE, Connect) => found.maximum_packet_size = Some(not_zero(block.four_bytes()?)?),
                (REASON_STRING, Ack | Disconnect) | (SERVER_REFERENCE, Disconnect) => drop(block.string()?),
                (USER_PROPERTY, _) => {
                    Fault::new(super::Code::PACKET_TOO_LARGE, "a packet can have at most 16384 user properties")
                        .when(found.user.len() == USER_PROPERTIES_MAX)?;
                    found.user.push((block.string()?, block.string()?));
                    continue;
                }
                _ => return Err(Fault::malformed("a property is unknown, or does not belong in this packet")),
            }
            Fault::protocol("a property is given twice").when(seen & 1 << id != 0)?;
            seen |= 1 << id;
        }
        Fault::protocol("there is authentication data but no method")
            .when(seen & 1 << AUTHENTICATION_DATA != 0 && found.authentication_method.is_none())?;
        Ok(found)
    }
}

fn flag(byte: u8) -> Result<bool, Fault> {
    Fault::protocol("a property must be 0 or 1").when(byte > 1)?;
    Ok(byte == 1)
}

fn not_zero<T: Default + PartialEq>(value: T) -> Result<T, Fault> {
    Fault::protocol("a property cannot be 0").when(value == T::default())?;
    Ok(value)
}

fn response_topic(topic: &str) -> Result<&str, Fault> {
    Fault::protocol("a response topic cannot be empty or hold a wildcard")
        .when(topic.is_empty() || !mqttbytes_core::valid_topic(topic))?;
    Ok(topic)
}

/// A property block in the making, without its length. Strings and binary data must fit a two-byte length.
#[derive(Default)]
pub(crate) struct PropertyWriter(Vec<u8>);

impl PropertyWriter {
    pub(crate) fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// Writes a property whose value has one, two or four bytes, in network order.
    pub(crate) fn fixed<const N: usize>(&mut self, id: u8, value: [u8; N]) {
        self.0.push(id);
        self.0.extend_from_slice(&value);
    }

    pub(crate) fn variable(&mut self, id: u8, value: u32) {
        self.0.push(id);
        put_variable(&mut self.0, value as usize);
    }

    pub(crate) fn binary(&mut self, id: u8, value: &[u8]) {
        self.0.push(id);
        put_binary(&mut self.0, value);
    }

    pub(crate) fn user(&mut self, name: &[u8], value: &[u8]) {
        self.binary(USER_PROPERTY, name);
        put_binary(&mut self.0, value);
    }
}
