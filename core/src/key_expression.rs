//! [`KeyExpression`]: picks the last-value key out of a message, by a path such as `message.from`.

use std::borrow::Cow;

use crate::{Clock, Identity, Parts};

const TEXT_BYTES_MAX: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{problem} at character {position}")]
pub struct KeyExpressionError {
    pub problem: &'static str,
    /// Counted from 1.
    pub position: usize,
}

/// What an expression can see.
pub(crate) struct KeyContext<'a> {
    pub parts: &'a Parts<'a>,
    /// Absent for a message that no connection is publishing now, such as a dead letter.
    pub sender: Option<&'a Identity>,
    pub clock: &'a Clock,
    pub node: crate::NodeId,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyExpression {
    path: Vec<String>,
}

impl KeyExpression {
    pub fn parse(text: &str) -> Result<Self, KeyExpressionError> {
        let error = |problem, rest: &str| KeyExpressionError {
            problem,
            position: text[..text.trim_end().len() - rest.len()].chars().count() + 1,
        };
        let mut rest = text.trim();
        if text.len() > TEXT_BYTES_MAX {
            return Err(error("the expression is over 1024 bytes", rest));
        }
        let mut path = Vec::new();
        loop {
            let (segment, after) = match rest.chars().next() {
                Some(quote @ ('\'' | '"')) => {
                    rest[1..].split_once(quote).ok_or_else(|| error("unclosed quote", rest))?
                }
                _ => match rest.find(|c: char| !c.is_ascii_alphanumeric() && !"_-".contains(c)).unwrap_or(rest.len()) {
                    0 => return Err(error("expected a name", rest)),
                    end => rest.split_at(end),
                },
            };
            path.push(segment.to_owned());
            match after.strip_prefix('.') {
                Some(after) => rest = after,
                None if after.is_empty() => return Ok(Self { path }),
                None => return Err(error("expected `.` or the end", after)),
            }
        }
    }

    /// `None` if the message has nothing at the path.
    pub(crate) fn evaluate<'a>(&self, context: &KeyContext<'a>) -> Option<Cow<'a, [u8]>> {
        let (parts, sender) = (context.parts, context.sender);
        let text = |text: String| Some(Cow::Owned(text.into_bytes()));
        let mut path = [""; 5];
        let segments = path.get_mut(..self.path.len())?;
        segments.iter_mut().zip(&self.path).for_each(|(slot, segment)| *slot = segment);
        match *segments {
            ["message", "from"] => Some(parts.from.as_bytes().into()),
            ["message", "topic"] => Some(parts.address.topic()),
            ["message", "payload"] => Some(parts.body.into()),
            ["message", "qos"] => text(parts.qos.to_string()),
            ["message", "timestamp"] => text(context.clock.now().0.to_string()),
            ["message", "id"] => text(format!("{:032X}", fastrand::u128(..))),
            ["message", "flags", "retain"] => text(parts.retain.to_string()),
            ["message", "flags", "dup"] => text(false.to_string()),
            ["message", "headers", "protocol"] => Some(parts.protocol.name().as_bytes().into()),
            ["message", "headers", "proto_ver"] => text(sender?.protocol_version.to_string()),
            ["message", "headers", "username"] => Some(sender?.username.as_deref().unwrap_or("").as_bytes().into()),
            ["message", "headers", "peerhost"] => text(sender?.peer?.ip().to_string()),
            ["message", "headers", "peername"] => text(sender?.peer?.to_string()),
            ["message", "headers", "properties", "User-Property", name] => parts.header(name.as_bytes()).map(Cow::from),
            ["message", "headers", "properties", "Content-Type"] => parts.content_type.map(Cow::from),
            ["message", "headers", "properties", "Correlation-Data"] => parts.correlation.map(Cow::from),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Address, Header, Protocol};

    fn key(expression: &str) -> Option<String> {
        let address = Address::Exchange { exchange: "amq.topic", key: b"a.v1/2", also: Vec::new() };
        let mut parts = Parts::new(Protocol::Amqp, address, "dev-7", b"body");
        parts.headers = vec![Header { name: b"a.b", value: b"old" }, Header { name: b"a.b", value: b"new" }];
        let context = KeyContext { parts: &parts, sender: None, clock: &Clock::System, node: crate::NodeId(0) };
        KeyExpression::parse(expression).unwrap().evaluate(&context).map(|key| String::from_utf8_lossy(&key).into())
    }

    #[test]
    fn paths_walk_the_message() {
        assert_eq!(key(" message.from ").as_deref(), Some("dev-7"));
        assert_eq!(key("message.topic").as_deref(), Some("a/v1.2"));
        assert_eq!(key("message.headers.properties.'User-Property'.\"a.b\"").as_deref(), Some("new"));
        assert_eq!(key("message.headers.properties.User-Property.missing"), None);
        assert_eq!(key("message.payload.a.b.c.d"), None);
    }

    #[test]
    fn a_syntax_error_says_where() {
        for (text, position) in [("", 1), ("message.", 9), ("message.'a", 9), ("concat(", 7)] {
            assert_eq!(KeyExpression::parse(text).unwrap_err().position, position, "{text}");
        }
    }
}
