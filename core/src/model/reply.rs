//! How the address for replies to a message is written as a topic.

use std::borrow::Cow;

use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

use super::message::TOPIC_AS_QUEUE_PREFIX;

pub(crate) const QUEUE_PREFIX: &str = "$queue/";

const ESCAPED_IN_A_LEVEL: &AsciiSet = &CONTROLS.add(b'%').add(b'/').add(b'+').add(b'#');

/// The topic on which a publish reaches a `Parts::reply_to`.
pub fn reply_topic(reply_to: &[u8]) -> Cow<'_, [u8]> {
    let is_publishable =
        |topic: &&[u8]| str::from_utf8(topic).is_ok_and(|topic| !topic.is_empty() && !topic.contains(['+', '#', '\0']));
    match reply_to.strip_prefix(TOPIC_AS_QUEUE_PREFIX.as_bytes()).filter(is_publishable) {
        Some(topic) => topic.into(),
        None => format!("{QUEUE_PREFIX}{}", percent_encode(reply_to, ESCAPED_IN_A_LEVEL)).into_bytes().into(),
    }
}
