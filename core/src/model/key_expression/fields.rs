//! [`Field`]: a path into a message of any protocol, in the shape that EMQX gives an MQTT message.

use std::borrow::Cow;

use serde_json::Map;

use super::KeyContext;
use super::value::Value;
use crate::model::reply::reply_topic;

type FieldReader = for<'a> fn(&KeyContext<'a>) -> Option<Value<'a>>;

const USER_PROPERTIES: &str = "message.headers.properties.User-Property";

fn text(bytes: &[u8]) -> Option<Value<'_>> {
    Some(Value::Text(Cow::Borrowed(bytes)))
}

const LEAVES: [(&str, FieldReader); 20] = [
    ("message.from", |context| text(context.parts.from.as_bytes())),
    ("message.topic", |context| Some(Value::Text(context.parts.address.topic()))),
    ("message.payload", |context| text(context.parts.body)),
    ("message.qos", |context| Some(Value::Integer(context.parts.qos.into()))),
    ("message.timestamp", |context| Some(Value::Integer((context.now)().0 as i64))),
    ("message.id", |_| Some(format!("{:032X}", fastrand::u128(..)).into())),
    ("message.flags.retain", |context| Some(context.parts.retain.into())),
    ("message.flags.dup", |_| Some(false.into())),
    ("message.extra", |_| Some(Value::Map(Map::new()))),
    ("message.headers.client_attrs", |_| Some(Value::Map(Map::new()))),
    ("message.headers.protocol", |context| text(context.parts.protocol.name().as_bytes())),
    ("message.headers.proto_ver", |context| Some(Value::Integer(context.sender?.protocol_version.into()))),
    ("message.headers.username", |context| text(context.sender?.username.as_deref().unwrap_or("").as_bytes())),
    ("message.headers.peerhost", |context| Some(context.sender?.peer?.ip().to_string().into())),
    ("message.headers.peername", |context| Some(context.sender?.peer?.to_string().into())),
    ("message.headers.properties.Content-Type", |context| text(context.parts.content_type?)),
    ("message.headers.properties.Correlation-Data", |context| text(context.parts.correlation?)),
    ("message.headers.properties.Response-Topic", |context| Some(Value::Text(reply_topic(context.parts.reply_to?)))),
    ("message.headers.properties.Message-Expiry-Interval", |context| {
        Some(Value::Integer((context.parts.ttl_ms? / 1000) as i64))
    }),
    (USER_PROPERTIES, |context| {
        let string = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let headers = context.parts.headers.iter().map(|header| (string(header.name), string(header.value).into()));
        (!context.parts.headers.is_empty()).then(|| Value::Map(headers.collect()))
    }),
];

pub(super) enum Field {
    Leaf(FieldReader),
    Header(String),
    /// A path that has others below it, or else one that no message has.
    Branch(String),
}

impl Field {
    pub(super) fn new(segments: &[&str]) -> Self {
        let is = |path: &str, segments: &[&str]| path.split('.').eq(segments.iter().copied());
        match (LEAVES.iter().find(|(path, _)| is(path, segments)), segments) {
            (Some((_, read)), _) => Self::Leaf(*read),
            (None, [parent @ .., name]) if is(USER_PROPERTIES, parent) => Self::Header(name.to_string()),
            (None, _) => Self::Branch(segments.join(".") + "."),
        }
    }

    /// The path, if no message can have it.
    pub(super) fn impossible_path(&self) -> Option<&str> {
        let Self::Branch(prefix) = self else { return None };
        prefix.strip_suffix('.').filter(|_| !LEAVES.iter().any(|(path, _)| path.starts_with(prefix)))
    }

    pub(super) fn read<'a>(&self, context: &KeyContext<'a>) -> Option<Value<'a>> {
        match self {
            Self::Leaf(read) => read(context),
            Self::Header(name) => text(context.parts.header(name.as_bytes())?),
            Self::Branch(prefix) => {
                let mut tree = serde_json::Value::Null;
                for (path, read) in LEAVES {
                    if let Some((path, value)) = path.strip_prefix(prefix).and_then(|path| Some((path, read(context)?)))
                    {
                        *path.split('.').fold(&mut tree, |node, name| &mut node[name]) = value.to_json();
                    }
                }
                (!tree.is_null()).then(|| tree.into())
            }
        }
    }
}
