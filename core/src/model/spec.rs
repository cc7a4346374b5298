//! [`QueueSpec`]: a queue as it was declared. [`crate::Rules`] is what follows from it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::ids::ClientId;
use super::key_expression::KeyExpression;
use super::message::{Message, TOPIC_AS_QUEUE_PREFIX};
use super::topic::Pattern;

pub const NAME_BYTES_MAX: usize = 255;
/// What the names of the internal queues of groups and of sessions start with.
pub(crate) const GROUP_QUEUE_PREFIX: &str = "$share/";
pub(crate) const SESSION_QUEUE_PREFIX: &str = "$session/";
const SHARDS_MAX: u16 = 256;
/// The retention of a queue that collects a topic filter and states none.
pub(super) const WEEK_MS: u64 = 7 * 24 * 3_600_000;

/// Which of the consumers that have room gets the next message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Dispatch {
    Random,
    #[default]
    RoundRobin,
    LeastInflight,
}

impl Dispatch {
    pub const ALL: [Self; 3] = [Self::Random, Self::RoundRobin, Self::LeastInflight];

    pub fn name(self) -> &'static str {
        match self {
            Self::Random => "random",
            Self::RoundRobin => "round_robin",
            Self::LeastInflight => "least_inflight",
        }
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|dispatch| dispatch.name() == name)
    }
}

/// What a publish does to a queue that is at its length limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Overflow {
    #[default]
    DropHead,
    RejectPublish,
    RejectPublishDlx,
}

impl Overflow {
    pub const ALL: [Self; 3] = [Self::DropHead, Self::RejectPublish, Self::RejectPublishDlx];

    pub fn name(self) -> &'static str {
        match self {
            Self::DropHead => "drop-head",
            Self::RejectPublish => "reject-publish",
            Self::RejectPublishDlx => "reject-publish-dlx",
        }
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|overflow| overflow.name() == name)
    }
}

/// The wait before a retry: `first_ms` after one attempt, doubling with each further one, up to `max_ms`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Backoff {
    pub first_ms: u64,
    pub max_ms: u64,
}

impl Backoff {
    /// With the longest wait for those who state none.
    pub fn starting_at(first_ms: u64) -> Self {
        Self { first_ms, max_ms: first_ms.max(300_000) }
    }

    pub(crate) fn after(self, attempts: u32) -> u64 {
        self.first_ms.saturating_mul(2u64.saturating_pow(attempts.saturating_sub(1))).min(self.max_ms)
    }
}

/// Whose messages an internal queue holds. The settings of subscriptions then give it its rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StandsFor {
    /// One persistent session, which gets messages at QoS 0 straight from their topics.
    Session,
    /// The members of a shared subscription.
    Group,
}

/// What a queue publishes, once, at the end of a window that an arrival opens.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trigger {
    /// As the user wrote it, to be shown.
    pub text: String,
    pub messages: Vec<Message>,
    /// The window, if not the queue's.
    pub debounce_ms: Option<u64>,
}

/// The default is a durable, regular, round-robin queue that keeps messages until they are consumed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct QueueSpec {
    /// Cannot be changed. A queue that is not durable keeps its messages in its owner's memory.
    pub durable: bool,
    pub auto_delete: bool,
    /// The queue lives on this client's node, and goes when the client does.
    pub exclusive_to: Option<ClientId>,
    /// The broker's own: outside the queue count, listings, policies and per-queue metrics.
    pub internal: bool,
    pub stands_for: Option<StandsFor>,
    /// Binds the queue to the topics that match.
    pub topic_filter: Option<String>,
    /// The key expression of a last-value queue. Whether there is one cannot be changed.
    pub last_value: Option<String>,
    pub dispatch: Dispatch,
    pub single_active_consumer: bool,
    /// Cannot be changed.
    pub max_priority: u8,
    pub retention_ms: Option<u64>,
    /// Whether `mq.regular_queue_retention_period` applies, if this is not a last-value queue.
    pub follows_regular_retention: bool,
    pub message_ttl_ms: Option<u64>,
    /// How long the queue may go unused.
    pub expires_ms: Option<u64>,
    pub max_length: Option<u64>,
    pub max_length_bytes: Option<u64>,
    pub overflow: Option<Overflow>,
    /// Cannot be changed.
    pub shards: u16,
    pub max_shard_message_count: Option<u64>,
    pub max_shard_message_bytes: Option<u64>,
    /// Allows this many deliveries, and gives the queue a dead-letter queue of its own.
    pub max_deliveries: Option<u32>,
    /// Allows this many redeliveries.
    pub delivery_limit: Option<u32>,
    pub backoff: Option<Backoff>,
    /// How long a claim lasts.
    pub ack_timeout_ms: u64,
    /// How long a consumer may hold a delivery, in protocols that can end one that takes longer.
    pub consumer_timeout_ms: Option<u64>,
    pub dead_letter_exchange: Option<String>,
    pub dead_letter_routing_key: Option<String>,
    pub trigger: Option<Trigger>,
    /// The window of a trigger that states none.
    pub debounce_ms: Option<u64>,
    /// What the declaring protocol stated in its own terms, kept to be shown and compared. The type of queue and the options
    /// that have no field here are read from it.
    pub arguments: BTreeMap<String, serde_json::Value>,
}

impl Default for QueueSpec {
    fn default() -> Self {
        Self {
            durable: true,
            auto_delete: false,
            exclusive_to: None,
            internal: false,
            stands_for: None,
            topic_filter: None,
            last_value: None,
            dispatch: Dispatch::RoundRobin,
            single_active_consumer: false,
            max_priority: 0,
            retention_ms: None,
            follows_regular_retention: false,
            message_ttl_ms: None,
            expires_ms: None,
            max_length: None,
            max_length_bytes: None,
            overflow: None,
            shards: 1,
            max_shard_message_count: None,
            max_shard_message_bytes: None,
            max_deliveries: None,
            delivery_limit: None,
            backoff: None,
            ack_timeout_ms: 30_000,
            consumer_timeout_ms: None,
            dead_letter_exchange: None,
            dead_letter_routing_key: None,
            trigger: None,
            debounce_ms: None,
            arguments: BTreeMap::new(),
        }
    }
}

/// `field` is the name of a [`QueueSpec`] field, for the adapter to put in its own terms.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {problem}")]
pub struct SpecError {
    pub field: &'static str,
    pub problem: String,
}

impl SpecError {
    pub(crate) fn new(field: &'static str, problem: impl ToString) -> Self {
        Self { field, problem: problem.to_string() }
    }
}

impl QueueSpec {
    /// The defaults of a queue that is made to collect a topic filter: the latest message of each publisher, for a week.
    pub fn collecting(topic_filter: &str) -> Self {
        Self {
            topic_filter: Some(topic_filter.into()),
            last_value: Some("message.from".into()),
            dispatch: Dispatch::Random,
            retention_ms: Some(WEEK_MS),
            follows_regular_retention: true,
            ..Self::default()
        }
    }

    pub fn check(&self) -> Result<(), SpecError> {
        if let Some(filter) = &self.topic_filter {
            Pattern::from_filter(filter).map_err(|error| SpecError::new("topic_filter", error))?;
        }
        if let Some(expression) = &self.last_value {
            KeyExpression::parse(expression).map_err(|error| SpecError::new("last_value", error))?;
        }
        self.check_options()?;
        self.check_stream_or_group()?;
        let too_long = |name: &Option<String>| name.as_ref().is_some_and(|name| name.len() > NAME_BYTES_MAX);
        first_broken([
            ("shards", !(1..=SHARDS_MAX).contains(&self.shards), "must be from 1 to 256"),
            ("max_deliveries", self.max_deliveries == Some(0), "must be at least 1"),
            ("expires_ms", self.expires_ms == Some(0), "must be at least 1"),
            ("ack_timeout_ms", self.ack_timeout_ms == 0, "must be at least 1"),
            ("backoff", self.backoff.is_some_and(|b| b.first_ms > b.max_ms), "the first delay is over the longest"),
            ("dead_letter_exchange", too_long(&self.dead_letter_exchange), "is over 255 bytes"),
            ("dead_letter_routing_key", too_long(&self.dead_letter_routing_key), "is over 255 bytes"),
        ])
    }

    /// Whether it was declared as one of RabbitMQ's quorum queues, which rank messages and consumers in their own way.
    pub(crate) fn is_quorum(&self) -> bool {
        self.arguments.get("x-queue-type").is_some_and(|kind| kind == "quorum")
    }

    /// A quorum queue that states no priorities has two, normal and high, unless its order is that of its keys or stream.
    pub(crate) fn has_quorum_priorities(&self) -> bool {
        self.max_priority == 0 && self.is_quorum() && self.order_key().is_none() && self.group_of().is_none()
    }

    /// The queue's own priority for a message that states `priority`.
    pub(crate) fn priority_for(&self, priority: u8) -> u8 {
        const NORMAL_MAX: u8 = 4;
        if priority > NORMAL_MAX && self.has_quorum_priorities() { 1 } else { priority.min(self.max_priority) }
    }

    /// Refuses changes that the messages already stored could not follow.
    pub(crate) fn check_change(&self, new: &Self) -> Result<(), SpecError> {
        let fixed = "cannot be changed once the queue exists";
        first_broken([
            ("durable", self.durable != new.durable, fixed),
            ("exclusive_to", self.exclusive_to != new.exclusive_to, fixed),
            ("internal", self.internal != new.internal, fixed),
            ("last_value", self.last_value.is_some() != new.last_value.is_some(), "cannot be turned on or off later"),
            ("max_priority", self.max_priority != new.max_priority, fixed),
            ("arguments", self.is_quorum() != new.is_quorum(), "x-queue-type cannot be changed once the queue exists"),
            ("arguments", self.stream_kind() != new.stream_kind(), "a stream stays one, and so does a queue"),
            (
                "arguments",
                (self.group_of(), self.is_first_group()) != (new.group_of(), new.is_first_group()),
                "a group stays with its stream",
            ),
            ("x-order-key", self.order_key() != new.order_key(), fixed),
            ("shards", self.shards != new.shards, fixed),
            ("sender_headers", self.has_sender_headers() != new.has_sender_headers(), fixed),
        ])?;
        new.check()
    }
}

pub(super) fn first_broken<const N: usize>(checks: [(&'static str, bool, &str); N]) -> Result<(), SpecError> {
    let broken = checks.into_iter().find(|(_, broken, _)| *broken);
    broken.map_or(Ok(()), |(field, _, problem)| Err(SpecError::new(field, problem)))
}

/// A queue with such a name would take the messages of a topic, whoever may read that.
pub(crate) fn check_queue_name(name: &str) -> Result<(), SpecError> {
    let is_internal = [GROUP_QUEUE_PREFIX, SESSION_QUEUE_PREFIX].iter().any(|prefix| name.starts_with(prefix));
    first_broken([
        ("name", name.starts_with(TOPIC_AS_QUEUE_PREFIX), "cannot start with $topic/, which addresses a topic"),
        ("name", is_internal, "cannot start with $share/ or $session/, which the broker's own queues do"),
    ])?;
    check_name(name)
}

pub(crate) fn check_name(name: &str) -> Result<(), SpecError> {
    match name.len() {
        1..=NAME_BYTES_MAX => Ok(()),
        _ => Err(SpecError::new("name", "must be 1 to 255 bytes long")),
    }
}
