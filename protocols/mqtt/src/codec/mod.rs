//! Bytes to packets and back, for the server's side of MQTT 3.1, 3.1.1 and 5.
//!
//! Clause numbers in this crate are those of MQTT 5 unless they say otherwise. A decoded packet borrows from the read
//! buffer, so decoding a publish allocates only for its user properties.

mod decode;
pub(crate) mod encode;
mod properties;
mod reader;
#[cfg(test)]
mod tests;

pub(crate) use decode::{announced_bytes, connect_version, frame};
pub(crate) use properties::{Properties, PropertyWriter, property};
use triq_core::session::SubscriptionOptions;

/// The most that a remaining length can say (1.5.5).
pub(crate) const REMAINING_BYTES_MAX: usize = 268_435_455;
pub(crate) const STRING_BYTES_MAX: usize = u16::MAX as usize;

/// An MQTT version. Its value is the protocol level of a CONNECT.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Version {
    V31 = 3,
    V311 = 4,
    V5 = 5,
}

/// A reason code (2.4).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Code(pub u8);

impl Code {
    pub(crate) const SUCCESS: Self = Self(0x00);
    pub(crate) const NO_MATCHING_SUBSCRIBERS: Self = Self(0x10);
    pub(crate) const NO_SUBSCRIPTION_EXISTED: Self = Self(0x11);
    pub(crate) const UNSPECIFIED: Self = Self(0x80);
    pub(crate) const MALFORMED: Self = Self(0x81);
    pub(crate) const PROTOCOL_ERROR: Self = Self(0x82);
    pub(crate) const IMPLEMENTATION_SPECIFIC: Self = Self(0x83);
    pub(crate) const UNSUPPORTED_VERSION: Self = Self(0x84);
    pub(crate) const CLIENT_ID_INVALID: Self = Self(0x85);
    pub(crate) const BAD_CREDENTIALS: Self = Self(0x86);
    pub(crate) const NOT_AUTHORIZED: Self = Self(0x87);
    pub(crate) const SERVER_UNAVAILABLE: Self = Self(0x88);
    pub(crate) const BANNED: Self = Self(0x8A);
    pub(crate) const SHUTTING_DOWN: Self = Self(0x8B);
    pub(crate) const BAD_AUTHENTICATION_METHOD: Self = Self(0x8C);
    pub(crate) const KEEP_ALIVE_TIMEOUT: Self = Self(0x8D);
    pub(crate) const TAKEN_OVER: Self = Self(0x8E);
    pub(crate) const FILTER_INVALID: Self = Self(0x8F);
    pub(crate) const TOPIC_INVALID: Self = Self(0x90);
    pub(crate) const PACKET_ID_NOT_FOUND: Self = Self(0x92);
    pub(crate) const RECEIVE_MAXIMUM_EXCEEDED: Self = Self(0x93);
    pub(crate) const TOPIC_ALIAS_INVALID: Self = Self(0x94);
    pub(crate) const PACKET_TOO_LARGE: Self = Self(0x95);
    pub(crate) const QUOTA_EXCEEDED: Self = Self(0x97);
    pub(crate) const ADMINISTRATIVE_ACTION: Self = Self(0x98);
    pub(crate) const RETAIN_UNSUPPORTED: Self = Self(0x9A);
    pub(crate) const QOS_UNSUPPORTED: Self = Self(0x9B);
    pub(crate) const SHARED_UNSUPPORTED: Self = Self(0x9E);
    pub(crate) const CONNECTION_RATE_EXCEEDED: Self = Self(0x9F);
    pub(crate) const WILDCARDS_UNSUPPORTED: Self = Self(0xA2);

    pub(crate) fn is_failure(self) -> bool {
        self.0 >= 0x80
    }
}

/// Why the server ends a connection. An MQTT 5 client is told both parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{why} (0x{:02X})", code.0)]
pub(crate) struct Fault {
    pub code: Code,
    pub why: &'static str,
}

impl Fault {
    pub(crate) const fn new(code: Code, why: &'static str) -> Self {
        Self { code, why }
    }

    pub(crate) const fn malformed(why: &'static str) -> Self {
        Self::new(Code::MALFORMED, why)
    }

    pub(crate) const fn protocol(why: &'static str) -> Self {
        Self::new(Code::PROTOCOL_ERROR, why)
    }

    /// Fails with this fault if `broken`.
    pub(crate) fn when(self, broken: bool) -> Result<(), Self> {
        if broken { Err(self) } else { Ok(()) }
    }
}

/// What a client may send.
#[derive(Debug, PartialEq)]
pub(crate) enum Packet<'a> {
    Connect(Box<Connect<'a>>),
    Publish(Publish<'a>),
    Ack(AckKind, u16, Code),
    /// With the user property `stream-offset`.
    Subscribe(u16, Vec<(&'a str, SubscriptionOptions)>, Option<&'a str>),
    Unsubscribe(u16, Vec<&'a str>),
    PingRequest,
    Disconnect {
        code: Code,
        session_expiry_s: Option<u32>,
    },
}

/// PUBACK, PUBREC, PUBREL and PUBCOMP. Its value is the packet's first byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AckKind {
    Acknowledge = 0x40,
    Received = 0x50,
    Release = 0x62,
    Complete = 0x70,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Connect<'a> {
    pub is_bridge: bool,
    pub clean_start: bool,
    pub keep_alive_s: u16,
    pub properties: Properties<'a>,
    pub client_id: &'a str,
    /// Its packet id is 0.
    pub will: Option<Publish<'a>>,
    pub username: Option<&'a str>,
    pub password: Option<&'a [u8]>,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Publish<'a> {
    /// Empty if a topic alias stands for it.
    pub topic: &'a str,
    pub qos: u8,
    pub retain: bool,
    /// 0 at QoS 0.
    pub packet_id: u16,
    /// Most publishes have none, and a packet is moved a few times on its way.
    pub properties: Option<Box<Properties<'a>>>,
    pub payload: &'a [u8],
}
