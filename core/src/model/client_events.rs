//! The topics on which the broker tells of clients that come and go, and [`Departure`], the reason for going.

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::ids::NodeId;
use super::topic::{Level, Pattern};

/// A pattern must begin with this very level to match an event, so that `#` means what it did without them.
pub(crate) const FIRST_LEVEL: &str = "$SYS";
const SECOND_LEVEL: &str = "brokers";
/// What would make a client's id more than one plain level.
const ESCAPED: &AsciiSet = &CONTROLS.add(b'/').add(b'+').add(b'#').add(b'%');

/// Why a connection has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Departure {
    /// The client said goodbye.
    Normal,
    ConnectionLost,
    KeepAliveTimeout,
    /// The broker closed it over something that the client sent.
    ProtocolError,
    InternalError,
    /// Another connection has resumed its session.
    TakenOver,
    /// Another connection has replaced its session with a new one.
    Discarded,
    Kicked,
    Banned,
    /// Its token ran out.
    Expired,
    /// Its user lacks a right, or has lost one.
    NotAuthorized,
    ShuttingDown,
    NodeDown,
}

impl Departure {
    /// As EMQX spells it, where it has the same reason.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Normal => "normal",
            Self::ConnectionLost => "tcp_closed",
            Self::KeepAliveTimeout => "keepalive_timeout",
            Self::ProtocolError => "protocol_error",
            Self::InternalError => "internal_error",
            Self::TakenOver => "takenover",
            Self::Discarded => "discarded",
            Self::Kicked => "kicked",
            Self::Banned => "banned",
            Self::Expired => "expired",
            Self::NotAuthorized => "not_authorized",
            Self::ShuttingDown => "server_shutting_down",
            Self::NodeDown => "node_down",
        }
    }
}

/// `event` is the last level.
pub(crate) fn topic(node: NodeId, client_id: &str, event: &str) -> String {
    format!("{FIRST_LEVEL}/{SECOND_LEVEL}/triq@{node}/clients/{}/{event}", utf8_percent_encode(client_id, ESCAPED))
}

pub(crate) fn is_event(topic: &[u8]) -> bool {
    topic.starts_with(b"$SYS/brokers/")
}

/// Whether a routing key or a queue's name would be an event's topic, if a message were passed on under it.
pub(crate) fn topic_behind(key: &[u8]) -> Option<std::borrow::Cow<'_, [u8]>> {
    match key.strip_prefix(super::message::TOPIC_AS_QUEUE_PREFIX.as_bytes()) {
        Some(topic) => is_event(topic).then(|| topic.into()),
        None => key.starts_with(b"$SYS.brokers.").then(|| super::topic::swap_separators(key)),
    }
}

fn is_word(level: Option<&Level>, word: &str) -> bool {
    matches!(level, Some(Level::Word(own)) if **own == *word.as_bytes())
}

impl Pattern {
    /// Whether it is about the broker's own topics, and does not just happen to cover them.
    pub(crate) fn names_system_topics(&self) -> bool {
        is_word(self.levels.first(), FIRST_LEVEL)
    }

    pub(crate) fn matches_only_events(&self) -> bool {
        self.names_system_topics() && is_word(self.levels.get(1), SECOND_LEVEL) && self.levels.len() > 2
    }

    pub(crate) fn may_match_events(&self) -> bool {
        match self.levels.get(1).filter(|_| self.names_system_topics()) {
            Some(Level::Many) => true,
            Some(Level::One) => self.levels.len() > 2,
            _ => self.matches_only_events(),
        }
    }
}
