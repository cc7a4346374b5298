//! Cutting a client's bytes into frames, and reading each as a [`Packet`].

use mqttbytes_core::primitives::{self, Error};
use triq_core::session::{RetainHandling, SubscriptionOptions};

use super::properties::Place;
use super::reader::Reader;
use super::{AckKind, Code, Connect, Fault, Packet, Properties, Publish, Version};

/// Each filter of a packet is held, acted on and answered, so their number is bounded.
const FILTERS_MAX: usize = 16_384;
const CONNECT: u8 = 0x10;

/// One whole packet, not yet read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Frame<'a> {
    first_byte: u8,
    body: &'a [u8],
    /// With its fixed header.
    pub bytes: usize,
}

/// The first frame of `input`, or `None` until all of it is there. One that is too large fails on its header alone.
pub(crate) fn frame(input: &[u8], bytes_max: usize) -> Result<Option<Frame<'_>>, Fault> {
    let header = match primitives::parse_fixed_header(input.iter()) {
        Ok(header) => header,
        Err(Error::InsufficientBytes(_)) => return Ok(None),
        Err(_) => return Err(Fault::malformed("the remaining length is not valid")),
    };
    let bytes = header.frame_length();
    Fault::new(Code::PACKET_TOO_LARGE, "the packet is over mqtt.max_packet_size, or a CONNECT over 1 MiB")
        .when(bytes > bytes_max)?;
    let body = input.get(1 + header.remaining_len_len..bytes);
    Ok(body.map(|body| Frame { first_byte: header.byte1, body, bytes }))
}

/// The size of the frame that `input` starts with, or 0 until its fixed header is there.
pub(crate) fn announced_bytes(input: &[u8]) -> usize {
    primitives::parse_fixed_header(input.iter()).map_or(0, |header| header.frame_length())
}

/// A bridge sets this bit in the protocol level.
const BRIDGE: u8 = 0x80;

/// The version that a connection's first bytes ask for, or `None` until enough have come. It is known before the
/// whole CONNECT is, so that a bad one can be refused in the client's own terms.
pub(crate) fn connect_version(input: &[u8]) -> Result<Option<Version>, Fault> {
    Fault::protocol("the first packet must be CONNECT").when(input.first().is_some_and(|byte| *byte != CONNECT))?;
    let header = match primitives::parse_fixed_header(input.iter()) {
        Err(Error::InsufficientBytes(_)) => return Ok(None),
        header => header.map_err(|_| Fault::malformed("the remaining length is not valid"))?,
    };
    // No CONNECT is shorter than the longest protocol name with its level.
    Fault::malformed("the CONNECT is too short").when(header.remaining_len < 9)?;
    match input[1 + header.remaining_len_len..].first_chunk::<9>() {
        None => Ok(None),
        Some([0, 6, b'M', b'Q', b'I', b's', b'd', b'p', level]) if level & !BRIDGE == 3 => Ok(Some(Version::V31)),
        Some([0, 4, b'M', b'Q', b'T', b'T', level, ..]) if level & !BRIDGE == 4 => Ok(Some(Version::V311)),
        Some([0, 4, b'M', b'Q', b'T', b'T', 5, ..]) => Ok(Some(Version::V5)),
        Some([0, 6, b'M', b'Q', b'I', b's', b'd', b'p', _] | [0, 4, b'M', b'Q', b'T', b'T', ..]) => {
            Err(Fault::new(Code::UNSUPPORTED_VERSION, "the protocol level is not supported"))
        }
        Some(_) => Err(Fault::malformed("the protocol name is not MQTT")),
    }
}

impl<'a> Frame<'a> {
    pub(crate) fn is_publish(self) -> bool {
        self.first_byte >> 4 == 3
    }

    pub(crate) fn is_ping(self) -> bool {
        self.first_byte >> 4 == 12
    }

    pub(crate) fn packet(self, version: Version) -> Result<Packet<'a>, Fault> {
        let mut body = Body { reader: Reader(self.body), version };
        // MQTT 3.1 marks any packet that it sends again, where later versions reserve the bit.
        let resent = if version == Version::V31 { 0x08 } else { 0 };
        let packet = match self.first_byte & !resent {
            0x30..=0x3F => return body.publish(self.first_byte).map(Packet::Publish),
            0x40 => body.ack(AckKind::Acknowledge)?,
            0x50 => body.ack(AckKind::Received)?,
            0x62 => body.ack(AckKind::Release)?,
            0x70 => body.ack(AckKind::Complete)?,
            CONNECT => Packet::Connect(Box::new(body.connect()?)),
            0x82 => body.subscribe()?,
            0xA2 => body.unsubscribe()?,
            0xC0 => Packet::PingRequest,
            0xE0 => {
                let (code, properties) = body.reason(Place::Disconnect)?;
                Packet::Disconnect { code, session_expiry_s: properties.and_then(|found| found.session_expiry_s) }
            }
            0x20 | 0x90 | 0xB0 | 0xD0 => return Err(Fault::protocol("only a server may send this packet")),
            0xF0 => return Err(Fault::protocol("AUTH needs an authentication method (4.12)")),
            _ => return Err(Fault::malformed("the packet type or its flags are reserved (2.1.3)")),
        };
        Fault::malformed("there are bytes after the packet's last field").when(!body.reader.is_empty())?;
        Ok(packet)
    }
}

struct Body<'a> {
    reader: Reader<'a>,
    version: Version,
}

impl<'a> Body<'a> {
    fn properties(&mut self, place: Place) -> Result<Option<Box<Properties<'a>>>, Fault> {
        match if self.version == Version::V5 { self.reader.variable()? } else { 0 } {
            0 => Ok(None),
            bytes => Ok(Some(Box::new(Properties::read(self.reader.take(bytes)?, place)?))),
        }
    }

    /// A reason code and properties, of which a packet may leave out the second or both (3.4.2.1).
    fn reason(&mut self, place: Place) -> Result<(Code, Option<Box<Properties<'a>>>), Fault> {
        if self.version != Version::V5 || self.reader.is_empty() {
            return Ok((Code::SUCCESS, None));
        }
        let code = Code(self.reader.byte()?);
        Ok((code, if self.reader.is_empty() { None } else { self.properties(place)? }))
    }

    fn ack(&mut self, kind: AckKind) -> Result<Packet<'a>, Fault> {
        Ok(Packet::Ack(kind, self.reader.packet_id()?, self.reason(Place::Ack)?.0))
    }

    fn publish(mut self, flags: u8) -> Result<Publish<'a>, Fault> {
        let qos = flags >> 1 & 3;
        Fault::malformed("QoS cannot be 3").when(qos == 3)?;
        Fault::malformed("DUP cannot be set at QoS 0 (3.3.1.1)")
            .when(qos == 0 && flags & 0x08 != 0 && self.version != Version::V31)?;
        let topic = self.reader.topic()?;
        let packet_id = if qos > 0 { self.reader.packet_id()? } else { 0 };
        let properties = self.properties(Place::Publish)?;
        Fault::protocol("a publish needs a topic name or a topic alias")
            .when(topic.is_empty() && properties.as_ref().is_none_or(|found| found.topic_alias.is_none()))?;
        Ok(Publish { topic, qos, retain: flags & 1 != 0, packet_id, properties, payload: self.reader.0 })
    }

    fn connect(&mut self) -> Result<Connect<'a>, Fault> {
        // The name and the level have given the version.
        self.reader.binary()?;
        let is_bridge = self.reader.byte()? & BRIDGE != 0;
        let flags = self.reader.byte()?;
        let [reserved, clean_start, has_will, _, _, will_retain, has_password, has_username] =
            std::array::from_fn(|bit| flags >> bit & 1 == 1);
        let will_qos = flags >> 3 & 3;
        Fault::malformed("the connect flags are not valid (3.1.2.3)").when(
            reserved
                || will_qos == 3
                || (!has_will && (will_qos > 0 || will_retain))
                || (has_password && !has_username && self.version != Version::V5),
        )?;
        let keep_alive_s = self.reader.two_bytes()?;
        let properties = *self.properties(Place::Connect)?.unwrap_or_default();
        let client_id = self.reader.string()?;
        let will = has_will.then(|| self.will(will_qos, will_retain)).transpose()?;
        let username = has_username.then(|| self.reader.string()).transpose()?;
        let password = has_password.then(|| self.reader.binary()).transpose()?;
        Ok(Connect { is_bridge, clean_start, keep_alive_s, properties, client_id, will, username, password })
    }

    fn will(&mut self, qos: u8, retain: bool) -> Result<Publish<'a>, Fault> {
        let properties = self.properties(Place::Will)?;
        let topic = self.reader.topic()?;
        Fault::new(Code::TOPIC_INVALID, "a will needs a topic").when(topic.is_empty())?;
        Ok(Publish { topic, qos, retain, packet_id: 0, properties, payload: self.reader.binary()? })
    }

    fn subscribe(&mut self) -> Result<Packet<'a>, Fault> {
        let packet_id = self.reader.packet_id()?;
        let properties = self.properties(Place::Subscribe)?.unwrap_or_default();
        let id = properties.subscription_id;
        let stream_offset = properties.user.iter().rfind(|(name, _)| *name == "stream-offset").map(|(_, value)| *value);
        let reserved = if self.version == Version::V5 { 0xC0 } else { 0xFC };
        let filters = self.filters(|reader| {
            let (filter, bits) = (reader.string()?, reader.byte()?);
            Fault::malformed("reserved subscription options are set (3.8.3.1)").when(bits & reserved != 0)?;
            Fault::protocol("QoS cannot be 3").when(bits & 3 == 3)?;
            let retain_handling =
                RetainHandling::try_from(bits >> 4).map_err(|_| Fault::protocol("Retain Handling cannot be 3"))?;
            let (no_local, retain_as_published) = (bits & 4 != 0, bits & 8 != 0);
            Fault::protocol("a shared subscription cannot have No Local (3.8.3.1)")
                .when(no_local && filter.starts_with("$share/"))?;
            Ok((filter, SubscriptionOptions { qos: bits & 3, no_local, retain_as_published, retain_handling, id }))
        });
        Ok(Packet::Subscribe(packet_id, filters?, stream_offset))
    }

    fn unsubscribe(&mut self) -> Result<Packet<'a>, Fault> {
        let packet_id = self.reader.packet_id()?;
        self.properties(Place::Unsubscribe)?;
        Ok(Packet::Unsubscribe(packet_id, self.filters(Reader::string)?))
    }

    fn filters<T>(&mut self, read: impl Fn(&mut Reader<'a>) -> Result<T, Fault>) -> Result<Vec<T>, Fault> {
        Fault::protocol("the packet names no topic filter").when(self.reader.is_empty())?;
        let mut filters = Vec::new();
        while !self.reader.is_empty() {
            Fault::new(Code::PACKET_TOO_LARGE, "a packet can have at most 16384 topic filters")
                .when(filters.len() == FILTERS_MAX)?;
            filters.push(read(&mut self.reader)?);
        }
        Ok(filters)
    }
}
