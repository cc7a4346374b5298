//! [`Source`]: what the text of a subscription asks for.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

use super::subscribing::SubscribeError;
use crate::model::reply::QUEUE_PREFIX;
use crate::model::settings::Settings;
use crate::model::shard::StoredSubscription;
use crate::model::spec::NAME_BYTES_MAX;
use crate::model::subscription::SubscriptionOptions;
use crate::model::topic::{self, Pattern};

/// The group of a shared subscription that names none.
const NO_GROUP: &str = "$queue";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Source {
    Topics(String),
    /// `$exclusive/<filter>`: no other session may have the same.
    Exclusive(String),
    /// `$share/<group>/<filter>`: each message goes to one member.
    Group {
        group: String,
        filter: String,
    },
    /// `$queue/<name>[/<filter>]` or `$stream/<name>[/<filter>]`: the filter is for making it, if it is missing.
    Queue {
        name: String,
        filter: Option<String>,
    },
}

impl Source {
    /// Without `has_queues`, `$queue/` begins a shared subscription. Without `has_streams`, `$stream/` begins a topic.
    fn split(text: &str, has_queues: bool, has_streams: bool) -> Result<Self, SubscribeError> {
        let invalid = SubscribeError::Invalid;
        let group = |group: &str, filter: &str| match () {
            () if group.is_empty() || group.contains(['+', '#']) => Err(invalid("the group's name is not valid")),
            () if filter.starts_with("$share/") || filter.starts_with(QUEUE_PREFIX) => {
                Err(invalid("shared subscriptions cannot be nested"))
            }
            () => Ok(Self::Group { group: group.into(), filter: filter.into() }),
        };
        Ok(match text.split_once('/') {
            Some(("$share", rest)) => {
                let (name, filter) = rest.split_once('/').ok_or(invalid("expected $share/<group>/<filter>"))?;
                group(name, filter)?
            }
            Some(("$queue", filter)) if !has_queues => group(NO_GROUP, filter)?,
            Some(("$stream", _)) if !has_streams => Self::Topics(text.into()),
            Some(("$queue" | "$stream", rest)) => {
                let (name, filter) = rest.split_once('/').map_or((rest, None), |(name, filter)| (name, Some(filter)));
                let name = queue_name(name).ok_or(invalid("a queue's name must be 1 to 255 bytes of UTF-8"))?;
                Self::Queue { name: name.into(), filter: filter.map(String::from) }
            }
            Some(("$exclusive", filter)) => Self::Exclusive(filter.into()),
            _ => Self::Topics(text.into()),
        })
    }

    pub(super) fn of_stored(stored: &StoredSubscription) -> Result<Self, SubscribeError> {
        Self::split(&stored.text, stored.names_queue, stored.names_queue)
    }

    pub(super) fn to_store(&self, text: &str, options: SubscriptionOptions) -> StoredSubscription {
        let own_filter_at = self.own_filter().map(|filter| (text.len() - filter.len()) as u16);
        StoredSubscription {
            text: text.into(),
            options,
            own_filter_at,
            names_queue: matches!(self, Self::Queue { .. }),
        }
    }

    /// Whether a subscription to it has a record outside its session: a membership or a lock.
    pub(super) fn has_records(&self) -> bool {
        matches!(self, Self::Exclusive(_) | Self::Group { .. })
    }

    pub(super) fn parse(text: &str, settings: &Settings, has_streams: bool) -> Result<Self, SubscribeError> {
        let (source, invalid) = (Self::split(text, settings.mq.enable, has_streams)?, SubscribeError::Invalid);
        let levels_max = topic::LEVELS_MAX.min(settings.mqtt.max_topic_levels.get().into());
        if source.filter().is_some_and(|filter| topic::is_deeper_than(filter.as_bytes(), levels_max)) {
            return Err(invalid("the filter has more levels than mqtt.max_topic_levels, or than 128"));
        }
        match source.filter().map(Pattern::from_filter) {
            Some(Err(_)) => Err(invalid("the topic filter is not valid")),
            _ => Ok(source),
        }
    }

    pub fn filter(&self) -> Option<&str> {
        match self {
            Self::Topics(filter) | Self::Exclusive(filter) | Self::Group { filter, .. } => Some(filter),
            Self::Queue { filter, .. } => filter.as_deref(),
        }
    }

    /// The filter, if the session gets its own copy of all that matches it.
    pub(super) fn own_filter(&self) -> Option<&str> {
        self.filter().filter(|_| matches!(self, Self::Topics(_) | Self::Exclusive(_)))
    }
}

/// Percent-decoding lets one level of a topic name any queue.
pub(super) fn queue_name(level: &str) -> Option<Cow<'_, str>> {
    let is_plain = level.bytes().all(|byte| !matches!(byte, b'%' | b'+' | b'#'));
    let name = match is_plain {
        true => level.into(),
        false => percent_decode_str(level).decode_utf8().ok().filter(|_| !level.contains(['+', '#']))?,
    };
    (1..=NAME_BYTES_MAX).contains(&name.len()).then_some(name)
}

/// Whether a queue of this name may be made by a subscription, or through the API that goes with them.
pub fn is_plain_queue_name(name: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    (1..=NAME_BYTES_MAX).contains(&name.len()) && name.bytes().all(is_plain)
}
