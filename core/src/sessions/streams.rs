//! Subscriptions to `$stream/<name>[/<filter>]`, which read a stream and store nothing.
//!
//! [`Source`] is closed, so such a subscription is a [`Source::Queue`], and its text tells it from one to a queue.

use bytes::Bytes;

use super::source::Source;
use super::subscribing::SubscribeError;
use crate::catalog::definitions::QueueInfo;
use crate::model::ids::MessageId;
use crate::model::stream::StreamStart;

/// What a subscriber is told of a message's place in its stream.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StreamStamp {
    /// When it arrived, in Unix microseconds. As a `stream-offset`, this starts at the same message.
    pub time_us: u64,
    /// Absent if the stream has no key expression.
    pub key: Option<Bytes>,
}

impl StreamStamp {
    /// Ids have only milliseconds, so a message's place within its millisecond stands for the microseconds.
    pub(super) fn new(id: MessageId, key: Option<Bytes>) -> Self {
        Self { time_us: id.time().0 * 1000 + id.sequence().min(999), key }
    }
}

pub(super) fn is_stream(text: &str, source: &Source) -> bool {
    matches!(source, Source::Queue { .. }) && text.starts_with("$stream/")
}

/// Reads the user property `stream-offset`.
pub(super) fn read_offset(text: &str) -> Result<StreamStart, SubscribeError> {
    match text {
        "earliest" => Ok(StreamStart::First),
        "latest" => Ok(StreamStart::Next),
        _ if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_digit()) => {
            Err(SubscribeError::Invalid("stream-offset must be earliest, latest or a Unix time in microseconds"))
        }
        _ => {
            let first = text.parse().ok().and_then(|us: u64| MessageId::new(us / 1000, us % 1000));
            Ok(first.map_or(StreamStart::Next, |first| StreamStart::After(first.previous())))
        }
    }
}

/// A queue that has become a stream answers to both prefixes.
pub(super) fn check_prefix(queue: &QueueInfo, wants_stream: bool) -> Result<(), SubscribeError> {
    let problem = match wants_stream {
        true if !queue.spec.is_stream() => "that queue is no stream: subscribe to $queue/<name>",
        false if queue.spec.is_declared_stream() => {
            "that is a stream: subscribe to $stream/<name>, or to a group as $queue/<name>::<group>"
        }
        _ => return Ok(()),
    };
    Err(SubscribeError::Invalid(problem))
}
