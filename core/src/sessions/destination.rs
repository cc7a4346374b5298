//! [`Destination`]: what the topic of a publish asks for. Also how reply addresses are written as topics.

use std::borrow::Cow;

use super::source::queue_name;
use crate::model::message::{Address, TOPIC_AS_QUEUE_PREFIX};
use crate::model::reply::QUEUE_PREFIX;
use crate::model::settings::Settings;
use crate::model::time::Timestamp;

/// The first byte of `Parts::native` in a message from a session or the API, if its sender said that the body is text.
pub const TEXT_BODY: u8 = 1;
/// A larger number after `$delayed/` is a Unix time, and must be within this many seconds of now.
const DELAY_S_MAX: u64 = 42_949_669;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Destination<'a> {
    /// From `$delayed/<seconds>/<topic>`.
    pub delay_s: Option<u32>,
    name: Cow<'a, str>,
    is_queue: bool,
}

impl<'a> Destination<'a> {
    pub fn topic(topic: &'a str) -> Self {
        Self { delay_s: None, name: topic.into(), is_queue: false }
    }

    pub fn queue(name: &'a str) -> Self {
        Self { is_queue: true, ..Self::topic(name) }
    }

    /// Only a topic that starts with `$` can be anything but [`Self::topic`]. `None` if it is not what its prefix needs.
    pub fn parse(topic: &'a str, settings: &Settings, now: impl FnOnce() -> Timestamp) -> Option<Self> {
        let (delay_s, topic) = match topic.strip_prefix("$delayed/").filter(|_| settings.delayed.enable) {
            Some(rest) => {
                let (when, topic) = rest.split_once('/').filter(|(_, topic)| !topic.is_empty())?;
                (Some(delay_s(when.parse().ok()?, now)?), topic)
            }
            None => (None, topic),
        };
        match topic.strip_prefix(QUEUE_PREFIX).filter(|_| settings.mq.enable) {
            // The name alone identifies a queue, as it does in a subscription.
            Some(rest) => Some(Self { delay_s, name: queue_name(rest.split('/').next()?)?, is_queue: true }),
            None => Some(Self { delay_s, ..Self::topic(topic) }),
        }
    }

    pub fn address(&self) -> Address<'_> {
        if self.is_queue { Address::Queue(&self.name) } else { Address::Topic(self.name.as_bytes()) }
    }
}

fn delay_s(when: u64, now: impl FnOnce() -> Timestamp) -> Option<u32> {
    if when <= DELAY_S_MAX {
        return Some(when as u32);
    }
    let now_s = now().0 / 1000;
    (when.abs_diff(now_s) <= DELAY_S_MAX).then(|| when.saturating_sub(now_s) as u32)
}

/// The `Parts::reply_to` that stands for a topic to reply on. [`reply_topic`] gives that topic back, or else the usual
/// spelling of the same queue.
pub fn reply_address(topic: &str, settings: &Settings) -> Vec<u8> {
    let rest = topic.strip_prefix(QUEUE_PREFIX).filter(|_| settings.mq.enable);
    match rest.and_then(|rest| queue_name(rest.split('/').next()?)) {
        Some(name) => name.as_bytes().into(),
        None => [TOPIC_AS_QUEUE_PREFIX, topic].concat().into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::reply::reply_topic;

    fn parse(topic: &str) -> Option<Destination<'_>> {
        Destination::parse(topic, &Settings::default(), || Timestamp(1_800_000_000_000))
    }

    #[test]
    fn prefixes_name_a_delay_and_a_queue() {
        let found = parse("$delayed/5/$queue/a%2Fb/ignored").unwrap();
        assert_eq!((found.delay_s, found.address()), (Some(5), Address::Queue("a/b")));
        assert_eq!(parse("$delayed/1800000060/t").unwrap().delay_s, Some(60));
        assert_eq!(parse("$SYS/x"), Some(Destination::topic("$SYS/x")));
        for topic in ["$delayed/x/t", "$delayed/5", "$delayed/5/", "$delayed/99999999/t", "$queue/", "$queue/%FF"] {
            assert_eq!(parse(topic), None, "{topic}");
        }
    }

    #[test]
    fn a_reply_topic_comes_back_as_it_was_written() {
        for (topic, address) in [("a/b", "$topic/a/b"), ("$queue/a%2Fb", "a/b"), ("$queue/q", "q")] {
            assert_eq!(reply_address(topic, &Settings::default()), address.as_bytes());
            assert_eq!(reply_topic(address.as_bytes()), topic.as_bytes());
        }
        assert_eq!(reply_address("$queue/%61/filter", &Settings::default()), b"a");
        assert_eq!(reply_topic(b"$topic/a+"), &b"$queue/$topic%2Fa%2B"[..]);
    }
}
