//! Streams and their groups: how a spec says that it is one, and what a stream tells those who read it.
//!
//! A stream is a queue whose messages nobody takes. A group is a queue whose backlog refers to a stream's messages. Both
//! are marked among the queue's arguments, so they are exported and imported with them.

use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::command::Delivery;
use super::entry::Entry;
use super::ids::MessageId;
use super::spec::{Overflow, QueueSpec, SpecError, first_broken};
use super::stats::Tally;
use super::status::Status;
use super::time::Timestamp;

/// A stream is removed with its groups in one commit, and tells each of them of every commit of its own.
pub const STREAM_GROUPS_MAX: usize = 256;

const TYPE: &str = "x-queue-type";
const MAX_AGE: &str = "x-max-age";
const KEEPS_ACKNOWLEDGED: &str = "x-keep-acknowledged";
const GROUP_OF: &str = "x-group-of";
const GROUP_AFTER: &str = "x-group-after";
const IS_FIRST_GROUP: &str = "x-first-group";

/// Where a reader or a group begins. A place outside the log means its nearer end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StreamStart {
    First,
    /// The newest message.
    Last,
    /// The next message to arrive.
    Next,
    Offset(u64),
    /// The first message that arrived at this time or later.
    Time(Timestamp),
    /// This id need not have been given out yet.
    After(MessageId),
}

/// What a stream knows of a message besides its id.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct StreamPlace {
    /// How many messages the stream had taken in before this one.
    pub offset: u64,
    /// The first 255 bytes of the message's key, if the stream has a key expression.
    pub key: Option<Bytes>,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StreamMessage {
    pub delivery: Delivery,
    pub place: StreamPlace,
}

/// The ends of a stream's log, as far as it is committed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct LogBounds {
    /// No message has a lower id.
    pub first_id: MessageId,
    pub last_id: MessageId,
    pub next_offset: u64,
    pub length: Tally,
    /// Whether messages leave the log because newer ones replace them.
    pub is_last_value: bool,
}

/// A message of a stream's log.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Logged {
    pub id: MessageId,
    pub offset: u64,
    pub entry: Entry,
    /// How far the message had got in the queue that has become this stream. Only the first group is told.
    pub status: Option<Box<Status>>,
}

/// What one read of a stream found.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LogPage {
    pub messages: Vec<Logged>,
    /// The read has passed all ids up to this one.
    pub through: MessageId,
    /// In place of messages: the next ones are in the packs stored under these ids, which the reader reads for itself.
    pub stored: Option<Range<MessageId>>,
    pub bounds: LogBounds,
}

impl LogPage {
    pub(crate) fn has_more(&self) -> bool {
        self.through < self.bounds.last_id
    }
}

/// How far a group has got in its stream. The order of the fields is part of the stored format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct GroupPosition {
    /// The group's backlog has all that the group still needs of the messages up to this id.
    pub after: MessageId,
    /// The offset that the next message would have. It is unknown from a move until the stream has been read.
    pub next_offset: Option<u64>,
    pub last_delivered: MessageId,
    /// The offset after that of the last message delivered. It is unknown for as long as `next_offset` is.
    pub entries_read: Option<u64>,
    /// Whether claims are still to be taken over from the queue that became the stream.
    pub inherits: bool,
}

/// The name under which a group is a queue.
pub fn group_queue_name(stream: &str, group: &str) -> String {
    format!("{stream}::{group}")
}

/// Reads an age as RabbitMQ writes it: a positive number and one of `Y`, `M`, `D`, `h`, `m` and `s`.
pub fn age_in_ms(text: &str) -> Option<u64> {
    const DAY_S: u64 = 86_400;
    let units = [('Y', 365 * DAY_S), ('M', 30 * DAY_S), ('D', DAY_S), ('h', 3600), ('m', 60), ('s', 1)];
    let (number, seconds) = units.into_iter().find_map(|(unit, seconds)| Some((text.strip_suffix(unit)?, seconds)))?;
    number.parse::<u64>().ok().filter(|number| *number > 0)?.checked_mul(seconds * 1000)
}

pub(super) const AGE_PROBLEM: &str = "must be a positive number and one of Y, M, D, h, m and s";

impl QueueSpec {
    /// Unless it is given a retention, it keeps messages for `streams.regular_stream_retention_period`.
    pub fn stream() -> Self {
        Self { arguments: [(TYPE.into(), "stream".into())].into(), ..Self::default() }
    }

    /// A stream as Redis has them: it has no retention of its own, and to queue commands its name means its first group.
    pub fn keeping_acknowledged(mut self) -> Self {
        self.arguments.insert(KEEPS_ACKNOWLEDGED.into(), true.into());
        self
    }

    pub fn is_stream(&self) -> bool {
        self.is_declared_stream() || self.keeps_acknowledged()
    }

    /// Whether it was made as a stream by name, unlike one that [`Self::keeps_acknowledged`].
    pub fn is_declared_stream(&self) -> bool {
        self.arguments.get(TYPE).is_some_and(|kind| kind == "stream")
    }

    pub fn keeps_acknowledged(&self) -> bool {
        self.arguments.get(KEEPS_ACKNOWLEDGED).is_some_and(|keeps| keeps == true)
    }

    pub(super) fn stream_kind(&self) -> (bool, bool) {
        (self.is_declared_stream(), self.keeps_acknowledged())
    }

    /// The name of the stream, if this is a group.
    pub fn group_of(&self) -> Option<&str> {
        self.arguments.get(GROUP_OF)?.as_str()
    }

    /// Whether this is the group that its stream's own name means to queue commands.
    pub fn is_first_group(&self) -> bool {
        self.group_of().is_some() && self.arguments.contains_key(IS_FIRST_GROUP)
    }

    /// The name by which the users of the queue `name` have known it. For a first group, that is its stream's.
    pub(crate) fn familiar_name<'a>(&'a self, name: &'a str) -> &'a str {
        self.group_of().filter(|_| self.is_first_group()).unwrap_or(name)
    }

    /// The group starts after this id, unless it has been moved since.
    pub(crate) fn group_start(&self) -> MessageId {
        let parse = |(ms, sequence): (&str, &str)| MessageId::new(ms.parse().ok()?, sequence.parse().ok()?);
        let text = self.arguments.get(GROUP_AFTER).and_then(Value::as_str);
        text.and_then(|text| parse(text.split_once('-')?)).unwrap_or(MessageId::MIN)
    }

    pub(crate) fn into_group(mut self, stream: &str, after: MessageId, is_first: bool) -> Self {
        self.arguments.insert(GROUP_OF.into(), stream.into());
        self.arguments.insert(GROUP_AFTER.into(), after.to_string().into());
        self.arguments.remove(IS_FIRST_GROUP);
        self.arguments.extend(is_first.then(|| (IS_FIRST_GROUP.into(), true.into())));
        self
    }

    /// The rules of this queue that concern its consumers. The others stay with the stream that it becomes.
    pub(crate) fn for_its_first_group(&self) -> Self {
        self.passed_on_to(Self::default())
    }

    /// `group`, with those rules as they are here.
    pub(crate) fn passed_on_to(&self, mut group: Self) -> Self {
        let is_for_consumers = |name: &str| name.starts_with("x-delayed-retry-") || name == super::usage::PUSH_END;
        group.arguments.retain(|name, _| !is_for_consumers(name));
        let stated = self.arguments.iter().filter(|(name, _)| is_for_consumers(name));
        group.arguments.extend(stated.map(|(name, value)| (name.clone(), value.clone())));
        Self {
            dispatch: self.dispatch,
            single_active_consumer: self.single_active_consumer,
            max_deliveries: self.max_deliveries,
            delivery_limit: self.delivery_limit,
            backoff: self.backoff,
            ack_timeout_ms: self.ack_timeout_ms,
            consumer_timeout_ms: self.consumer_timeout_ms,
            dead_letter_exchange: self.dead_letter_exchange.clone(),
            dead_letter_routing_key: self.dead_letter_routing_key.clone(),
            ..group
        }
    }

    /// Format 1 kept any argument without heeding it. Those that would now change what the queue is are left out.
    pub(crate) fn without_unheeded_arguments(mut self) -> Self {
        self.arguments.retain(|name, _| ![KEEPS_ACKNOWLEDGED, GROUP_OF, IS_FIRST_GROUP].contains(&name.as_str()));
        self.set_sender_headers(false);
        while let Err(SpecError { field, .. }) = self.check_options()
            && self.arguments.remove(field).is_some()
        {}
        self
    }

    pub(super) fn max_age_ms(&self) -> Option<u64> {
        age_in_ms(self.arguments.get(MAX_AGE)?.as_str()?)
    }

    /// Refuses what a stream or a group cannot honour.
    pub(super) fn check_stream_or_group(&self) -> Result<(), SpecError> {
        let is_group = self.group_of().is_some();
        if !is_group && !self.is_stream() {
            return Ok(());
        }
        let not = if is_group { "does not work with a group" } else { "does not work with a stream" };
        // A queue that has become a stream keeps the rules that it gave its first group, to be compared with declarations.
        let is_declared = self.is_declared_stream();
        first_broken([
            ("durable", !self.durable, "must be set for a stream or a group"),
            ("exclusive_to", self.exclusive_to.is_some(), not),
            ("internal", self.internal, not),
            ("auto_delete", self.auto_delete && !is_group, not),
            ("max_priority", self.max_priority > 0 || self.is_quorum() && !is_group, not),
            ("overflow", self.overflow.is_some_and(|overflow| overflow != Overflow::DropHead), not),
            ("x-order-key", self.order_key().is_some() && !is_group, "is a rule of a stream's groups"),
            ("single_active_consumer", self.single_active_consumer && is_declared, not),
            ("max_deliveries", self.max_deliveries.is_some() && is_declared, not),
            ("delivery_limit", self.delivery_limit.is_some() && is_declared, not),
            ("backoff", self.backoff.is_some() && is_declared, not),
            ("dead_letter_exchange", self.dead_letter_exchange.is_some() && is_declared, not),
            (MAX_AGE, self.arguments.contains_key(MAX_AGE) && self.max_age_ms().is_none(), AGE_PROBLEM),
            (TYPE, is_group && self.is_stream(), "a group cannot be a stream"),
            ("topic_filter", is_group && self.topic_filter.is_some(), not),
            ("last_value", is_group && self.last_value.is_some(), not),
            ("shards", is_group && self.shards > 1, not),
            ("sender_headers", is_group && self.has_sender_headers(), "is a rule of the group's stream"),
            ("x-dedup-window", is_group && self.dedup_window_ms().is_some(), "is a rule of the group's stream"),
        ])
    }
}

/// The group's own name, if the queue `name` may be a group of `stream`.
pub(crate) fn group_name_in<'a>(name: &'a str, stream: &str) -> Result<&'a str, SpecError> {
    let group = name.strip_prefix(stream).and_then(|rest| rest.strip_prefix("::")).filter(|group| !group.is_empty());
    match group {
        None => Err(SpecError::new("name", "must be the stream's name, two colons and the group's")),
        Some(_) if super::rules::is_dead_letter_queue_name(name) => {
            Err(SpecError::new("name", "is that of a dead-letter queue, which is no group"))
        }
        Some(group) => Ok(group),
    }
}
