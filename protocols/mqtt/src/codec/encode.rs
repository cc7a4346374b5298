//! Writing the packets that a server sends.

use bytes::{BufMut, BytesMut};
use mqttbytes_core::primitives::len_len;

use super::{AckKind, Code, Fault, PropertyWriter, REMAINING_BYTES_MAX, Version, property};

/// What a client has said about the packets that it can read.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Encoder {
    pub version: Version,
    pub packet_bytes_max: usize,
    /// Whether an acknowledgement may carry a reason string (3.1.2.11.7).
    pub explains: bool,
}

pub(crate) struct Publish<'a> {
    pub topic: &'a [u8],
    pub qos: u8,
    pub retain: bool,
    pub duplicate: bool,
    pub packet_id: u16,
    pub properties: &'a PropertyWriter,
    pub payload: &'a [u8],
}

/// The client does not accept a packet of that size, so nothing was written (3.1.2.11.4).
#[derive(Debug, PartialEq)]
pub(crate) struct TooLarge;

pub(super) fn put_variable(out: &mut impl BufMut, mut value: usize) {
    while value >= 0x80 {
        out.put_u8(value as u8 | 0x80);
        value >>= 7;
    }
    out.put_u8(value as u8);
}

pub(super) fn put_binary(out: &mut impl BufMut, value: &[u8]) {
    let bytes = u16::try_from(value.len()).expect("callers keep to the longest string");
    out.put_u16(bytes);
    out.put_slice(value);
}

impl Encoder {
    pub(crate) fn new(version: Version) -> Self {
        Self { version, packet_bytes_max: usize::MAX, explains: true }
    }

    /// Every packet is some fields, the properties if the version has them, and some more fields.
    fn packet(
        self,
        out: &mut BytesMut,
        first_byte: u8,
        before: &[&[u8]],
        properties: &PropertyWriter,
        after: &[u8],
    ) -> Result<(), TooLarge> {
        let properties = (self.version == Version::V5).then_some(properties.bytes());
        let remaining = before.iter().map(|field| field.len()).sum::<usize>()
            + properties.map_or(0, |block| len_len(block.len()) + block.len())
            + after.len();
        let bytes = 1 + len_len(remaining) + remaining;
        if remaining > REMAINING_BYTES_MAX || bytes > self.packet_bytes_max {
            return Err(TooLarge);
        }
        out.reserve(bytes);
        out.put_u8(first_byte);
        put_variable(out, remaining);
        before.iter().for_each(|field| out.extend_from_slice(field));
        if let Some(block) = properties {
            put_variable(out, block.len());
            out.extend_from_slice(block);
        }
        out.extend_from_slice(after);
        Ok(())
    }

    /// The reason string is left out where it would make the packet too large (3.4.2.2.2).
    fn explained(self, out: &mut BytesMut, first_byte: u8, before: &[u8], why: Option<&str>, after: &[u8]) {
        let mut properties = PropertyWriter::default();
        why.inspect(|why| properties.binary(property::REASON_STRING, why.as_bytes()));
        if self.packet(out, first_byte, &[before], &properties, after).is_err() {
            self.regardless_of_size(out, first_byte, before, &PropertyWriter::default(), after);
        }
    }

    /// Writes a packet even if it is over the client's limit, for an answer without which the client would wait for
    /// ever.
    fn regardless_of_size(
        self,
        out: &mut BytesMut,
        first: u8,
        before: &[u8],
        properties: &PropertyWriter,
        after: &[u8],
    ) {
        Self::new(self.version).packet(out, first, &[before], properties, after).expect("answers are small");
    }

    pub(crate) fn publish(self, out: &mut BytesMut, publish: &Publish<'_>) -> Result<(), TooLarge> {
        let first_byte = 0x30 | u8::from(publish.duplicate) << 3 | publish.qos << 1 | u8::from(publish.retain);
        let topic_bytes = u16::try_from(publish.topic.len()).map_err(|_| TooLarge)?.to_be_bytes();
        let packet_id = publish.packet_id.to_be_bytes();
        let packet_id: &[u8] = if publish.qos > 0 { &packet_id } else { &[] };
        self.packet(out, first_byte, &[&topic_bytes, publish.topic, packet_id], publish.properties, publish.payload)
    }

    pub(crate) fn ack(self, out: &mut BytesMut, kind: AckKind, packet_id: u16, code: Code) {
        let [high, low] = packet_id.to_be_bytes();
        match code {
            _ if code == Code::SUCCESS || self.version != Version::V5 => {
                out.extend_from_slice(&[kind as u8, 2, high, low])
            }
            // Some clients expect the properties' length once there is a reason code.
            Code(code) => out.extend_from_slice(&[kind as u8, 4, high, low, code, 0]),
        }
    }

    /// Only MQTT 5 can refuse a publish.
    pub(crate) fn refuse_publish(self, out: &mut BytesMut, kind: AckKind, packet_id: u16, code: Code, why: &str) {
        let [high, low] = packet_id.to_be_bytes();
        self.explained(out, kind as u8, &[high, low, code.0], self.explains.then_some(why), &[]);
    }

    pub(crate) fn accept_connection(self, out: &mut BytesMut, session_present: bool, properties: &PropertyWriter) {
        let flags = u8::from(session_present && self.version != Version::V31);
        self.regardless_of_size(out, 0x20, &[flags, 0], properties, &[]);
    }

    /// Before MQTT 5, a fault without a return code of its own is not answered (MQTT 3.1.1, 3.2.2.3).
    pub(crate) fn refuse_connection(self, out: &mut BytesMut, fault: Fault) {
        let code = match fault.code {
            code if self.version == Version::V5 => code.0,
            Code::UNSUPPORTED_VERSION => 1,
            Code::CLIENT_ID_INVALID => 2,
            Code::SERVER_UNAVAILABLE | Code::CONNECTION_RATE_EXCEEDED | Code::QUOTA_EXCEEDED => 3,
            Code::BAD_CREDENTIALS => 4,
            Code::NOT_AUTHORIZED | Code::BANNED => 5,
            _ => return,
        };
        self.explained(out, 0x20, &[0, code], Some(fault.why), &[]);
    }

    /// `why` explains the first failure.
    pub(crate) fn suback(self, out: &mut BytesMut, packet_id: u16, codes: &[Code], why: Option<&str>) {
        let has_reasons = self.version == Version::V5;
        let codes: Vec<u8> = codes.iter().map(|code| if has_reasons { code.0 } else { code.0.min(0x80) }).collect();
        self.explained(out, 0x90, &packet_id.to_be_bytes(), why.filter(|_| self.explains), &codes);
    }

    pub(crate) fn unsuback(self, out: &mut BytesMut, packet_id: u16, codes: &[Code]) {
        let codes: Vec<u8> = codes.iter().filter(|_| self.version == Version::V5).map(|code| code.0).collect();
        self.explained(out, 0xB0, &packet_id.to_be_bytes(), None, &codes);
    }

    pub(crate) fn ping_response(self, out: &mut BytesMut) {
        out.extend_from_slice(&[0xD0, 0]);
    }

    /// Before MQTT 5 a server only closes the connection.
    pub(crate) fn disconnect(self, out: &mut BytesMut, fault: Fault) {
        if self.version == Version::V5 {
            self.explained(out, 0xE0, &[fault.code.0], Some(fault.why), &[]);
        }
    }
}
