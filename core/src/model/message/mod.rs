//! [`Message`]: what a publisher sent, in a form that every protocol can read.
//!
//! A message is one immutable buffer, encoded once at publish, then stored, forwarded and shared as it is.
//! [`Parts`] is both what an adapter builds one from and the view that it reads one through.

mod encoding;
mod native;

use std::borrow::Cow;

use bytes::{Bytes, BytesMut};
use serde::{Deserialize, Serialize};

use super::topic;

/// The exchange whose routing keys are the topics of every protocol.
pub const TOPIC_EXCHANGE: &str = "amq.topic";
/// A queue name that starts with this and names no queue stands for the topic that follows. It is how a reply address
/// that is a topic reaches protocols whose reply addresses are queue names.
pub const TOPIC_AS_QUEUE_PREFIX: &str = "$topic/";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Protocol {
    Mqtt,
    Resp,
    Amqp,
    Http,
}

impl Protocol {
    pub const ALL: [Self; 4] = [Self::Mqtt, Self::Resp, Self::Amqp, Self::Http];

    pub fn name(self) -> &'static str {
        match self {
            Self::Mqtt => "mqtt",
            Self::Resp => "resp",
            Self::Amqp => "amqp",
            Self::Http => "http",
        }
    }
}

/// Where the publisher sent a message. A protocol that has no such thing reads it by [`Address::topic`] or
/// [`Address::exchange_and_key`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address<'a> {
    Queue(&'a str),
    /// Levels are separated by `/`.
    Topic(&'a [u8]),
    /// The exchange `""` sends to the queue that `key` names. `also` are further keys to route by.
    Exchange {
        exchange: &'a str,
        key: &'a [u8],
        also: Vec<&'a str>,
    },
}

impl<'a> Address<'a> {
    /// The name that the publisher gave, if it named a queue.
    pub fn queue(&self) -> Option<&'a [u8]> {
        match *self {
            Self::Queue(name) => Some(name.as_bytes()),
            Self::Exchange { exchange: "", key, .. } => Some(key),
            _ => None,
        }
    }

    /// The address as a topic. That of a message sent straight to a queue is the queue's name. It may be empty, or hold
    /// bytes that the reading protocol has to escape.
    pub fn topic(&self) -> Cow<'a, [u8]> {
        match (self.queue(), self) {
            (Some(name), _) => name.strip_prefix(TOPIC_AS_QUEUE_PREFIX.as_bytes()).unwrap_or(name).into(),
            (None, Self::Exchange { key, .. }) => topic::swap_separators(key),
            (None, Self::Topic(topic)) => (*topic).into(),
            (None, Self::Queue(name)) => name.as_bytes().into(),
        }
    }

    /// The address as an exchange and a routing key. The key may be over 255 bytes.
    pub fn exchange_and_key(&self) -> (&'a str, Cow<'a, [u8]>) {
        match *self {
            Self::Queue(name) => ("", name.as_bytes().into()),
            Self::Topic(topic) => (TOPIC_EXCHANGE, topic::swap_separators(topic)),
            Self::Exchange { exchange, key, .. } => (exchange, key.into()),
        }
    }
}

/// A header as other protocols see it. An adapter with typed headers gives each value's text here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header<'a> {
    #[serde(with = "serde_bytes")]
    pub name: &'a [u8],
    #[serde(with = "serde_bytes")]
    pub value: &'a [u8],
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parts<'a> {
    /// The protocol that wrote the message, and so the one that can read `native`.
    pub protocol: Protocol,
    pub address: Address<'a>,
    /// The publisher: a client id, a connection's name, or else an id unique to the connection.
    pub from: &'a str,
    /// In the publisher's order, duplicates included.
    pub headers: Vec<Header<'a>>,
    pub content_type: Option<&'a [u8]>,
    pub correlation: Option<&'a [u8]>,
    /// A queue name. A topic is written with [`TOPIC_AS_QUEUE_PREFIX`].
    pub reply_to: Option<&'a [u8]>,
    pub priority: u8,
    pub ttl_ms: Option<u64>,
    /// How hard a topic subscriber may try to get it: 0 at most once, 1 at least once, 2 exactly once.
    pub qos: u8,
    pub retain: bool,
    /// Whatever else the writing adapter needs in order to give back exactly what was written.
    pub native: &'a [u8],
    pub body: &'a [u8],
}

impl<'a> Parts<'a> {
    pub fn new(protocol: Protocol, address: Address<'a>, from: &'a str, body: &'a [u8]) -> Self {
        Self {
            protocol,
            address,
            from,
            headers: Vec::new(),
            content_type: None,
            correlation: None,
            reply_to: None,
            priority: 0,
            ttl_ms: None,
            qos: 1,
            retain: false,
            native: &[],
            body,
        }
    }

    /// The value of the last header with this name.
    pub fn header(&self, name: &[u8]) -> Option<&'a [u8]> {
        self.headers.iter().rfind(|header| header.name == name).map(|header| header.value)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Bytes")]
pub struct Message(Bytes);

impl Message {
    /// Copies the parts, so the message keeps no socket buffer alive.
    pub fn new(parts: &Parts<'_>) -> Self {
        Arena::default().message(parts)
    }

    /// The routing keys that no receiver gets to see. They are kept because a dead letter is routed by them again.
    pub(crate) fn blind_keys(&self) -> Vec<&str> {
        encoding::blind_keys(&self.0).unwrap_or_default()
    }

    pub fn parts(&self) -> Parts<'_> {
        encoding::decode(&self.0).expect("checked when the message was made")
    }

    /// Of all its parts together.
    pub fn size(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn encoded(&self) -> &Bytes {
        &self.0
    }
}

impl TryFrom<Bytes> for Message {
    type Error = &'static str;

    fn try_from(encoded: Bytes) -> Result<Self, Self::Error> {
        encoding::decode(&encoded).ok_or("not a message")?;
        Ok(Self(encoded))
    }
}

/// Lets small messages share an allocation. Each keeps it all alive, so use one only for messages that stay together.
#[derive(Default)]
pub(crate) struct Arena {
    spare: BytesMut,
    /// It grows with use, so no more than half of it is ever wasted.
    used: usize,
}

impl Arena {
    pub(crate) fn message(&mut self, parts: &Parts<'_>) -> Message {
        self.message_with(parts, &[])
    }

    pub(crate) fn message_with(&mut self, parts: &Parts<'_>, blind_keys: &[&str]) -> Message {
        const CHUNK_BYTES_MAX: usize = 8 << 10;
        let encoder = encoding::Encoder::new(parts, blind_keys);
        if self.spare.capacity() < encoder.len() {
            self.spare = BytesMut::with_capacity(encoder.len().max(self.used.min(CHUNK_BYTES_MAX)));
        }
        self.used += encoder.len();
        encoder.write(&mut self.spare);
        Message(self.spare.split().freeze())
    }
}
