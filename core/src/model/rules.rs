//! [`Rules`]: what holds for a queue now, worked out from its declaration, its policy and the broker's settings.

use std::time::Duration;

use serde_json::Value;

use super::key_expression::KeyExpression;
use super::options::{DEDUP_WINDOW_MS_MAX, RETRY_TYPE_PROBLEM, WINDOW_PROBLEM, retries_are_delayed};
use super::settings::{ExtendedSettings, QueueExpiry, Settings, Sharing};
use super::spec::{Backoff, Dispatch, NAME_BYTES_MAX, Overflow, QueueSpec, StandsFor, Trigger};
use super::stream::{AGE_PROBLEM, age_in_ms};
use super::time::lowest;

const TRIGGER_WINDOW_MS: u64 = 1000;
const DEAD_LETTER_SUFFIX: &str = "::mq:dlq";

/// The name of the queue that takes `queue`'s dead letters when it has a delivery maximum and no dead-letter exchange.
pub fn dead_letter_queue_name(queue: &str) -> String {
    format!("{queue}{DEAD_LETTER_SUFFIX}")
}

/// Whether the name is one that [`dead_letter_queue_name`] gives.
pub fn is_dead_letter_queue_name(name: &str) -> bool {
    name.ends_with(DEAD_LETTER_SUFFIX)
}

/// Whether a right holds on a queue. A right on a queue holds on its own dead-letter queue too.
pub(crate) fn covers_queue(name: &[u8], has_right: impl Fn(&[u8]) -> bool) -> bool {
    has_right(name) || name.strip_suffix(DEAD_LETTER_SUFFIX.as_bytes()).is_some_and(has_right)
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeadLetterTarget {
    /// Without a key, the message keeps its own.
    Exchange { exchange: String, key: Option<String> },
    /// The queue named by [`dead_letter_queue_name`], made when first needed.
    OwnQueue,
}

/// How a group shares out its messages, in place of [`Rules::dispatch`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupRules {
    pub sharing: Sharing,
    /// How [`Sharing::Sticky`] first chooses.
    pub first_pick: Sharing,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rules {
    pub last_value: Option<KeyExpression>,
    pub dispatch: Dispatch,
    pub group: Option<GroupRules>,
    pub single_active_consumer: bool,
    pub max_priority: u8,
    /// The lowest of the queue's retention and TTL. A message's own expiry may be lower still.
    pub ttl_ms: Option<u64>,
    pub auto_delete: bool,
    pub expires_ms: Option<u64>,
    pub queue_expiry: QueueExpiry,
    pub max_length: Option<u64>,
    pub max_length_bytes: Option<u64>,
    pub overflow: Overflow,
    pub shards: u16,
    pub max_shard_message_count: Option<u64>,
    pub max_shard_message_bytes: Option<u64>,
    pub gc_interval_ms: u64,
    /// How many deliveries a message may have in all.
    pub attempts_max: Option<u32>,
    pub backoff: Option<Backoff>,
    pub ack_timeout_ms: u64,
    pub consumer_timeout_ms: Option<u64>,
    pub dead_letter: Option<DeadLetterTarget>,
    pub trigger: Option<Trigger>,
    pub trigger_window_ms: u64,
}

/// What a policy's definition says.
#[derive(Debug, Default)]
pub(crate) struct PolicyRules {
    pub max_length: Option<u64>,
    pub max_length_bytes: Option<u64>,
    pub overflow: Option<Overflow>,
    pub message_ttl_ms: Option<u64>,
    pub expires_ms: Option<u64>,
    pub dead_letter_exchange: Option<String>,
    pub dead_letter_routing_key: Option<String>,
    pub delivery_limit: Option<u32>,
    pub consumer_timeout_ms: Option<u64>,
    pub alternate_exchange: Option<String>,
    pub max_age_ms: Option<u64>,
    pub dedup_window_ms: Option<u64>,
    pub delays_retries: Option<bool>,
    pub retry_min_ms: Option<u64>,
    pub retry_max_ms: Option<u64>,
}

/// Whether a policy's key, or an argument without its `x-`, only chooses how RabbitMQ places, replicates or stores a
/// queue. Here the store sees to all that, and a dead letter is always moved at least once.
pub fn is_storage_tuning(key: &str) -> bool {
    const KEYS: &str = "
        dead-letter-strategy initial-cluster-size max-in-memory-bytes max-in-memory-length member-placement-tag
        queue-leader-locator queue-master-locator queue-mode queue-version quorum-initial-group-size
        stream-filter-size-bytes stream-max-segment-size-bytes target-group-size
    ";
    KEYS.split_whitespace().any(|known| known == key)
}

impl PolicyRules {
    pub(crate) fn set(&mut self, key: &str, value: &Value) -> Result<(), &'static str> {
        let count = || value.as_u64().map(Some).ok_or("must be an integer of at least 0");
        let positive = || value.as_u64().filter(|ms| *ms > 0).map(Some).ok_or("must be an integer of at least 1");
        let name = || {
            let name = value.as_str().filter(|name| name.len() <= NAME_BYTES_MAX);
            name.map(|name| Some(name.into())).ok_or("must be a string of at most 255 bytes")
        };
        match key {
            "max-length" => self.max_length = count()?,
            "max-length-bytes" => self.max_length_bytes = count()?,
            "overflow" => {
                let overflow = value.as_str().and_then(Overflow::from_name);
                self.overflow = Some(overflow.ok_or("must be drop-head, reject-publish or reject-publish-dlx")?);
            }
            "message-ttl" => self.message_ttl_ms = count()?,
            "expires" => self.expires_ms = positive()?,
            "dead-letter-exchange" => self.dead_letter_exchange = name()?,
            "dead-letter-routing-key" => self.dead_letter_routing_key = name()?,
            // RabbitMQ writes "no limit" so.
            "delivery-limit" if value == -1 => {}
            "delivery-limit" => self.delivery_limit = count()?.map(|limit| limit.try_into().unwrap_or(u32::MAX)),
            "consumer-timeout" => self.consumer_timeout_ms = positive()?,
            "alternate-exchange" => self.alternate_exchange = name()?,
            "max-age" => self.max_age_ms = Some(value.as_str().and_then(age_in_ms).ok_or(AGE_PROBLEM)?),
            "dedup-window" => {
                let window_ms = value.as_u64().filter(|ms| (1..=DEDUP_WINDOW_MS_MAX).contains(ms));
                self.dedup_window_ms = Some(window_ms.ok_or(WINDOW_PROBLEM)?);
            }
            "delayed-retry-type" => self.delays_retries = Some(retries_are_delayed(value).ok_or(RETRY_TYPE_PROBLEM)?),
            "delayed-retry-min" => self.retry_min_ms = positive()?,
            "delayed-retry-max" => self.retry_max_ms = positive()?,
            _ if key.starts_with("ha-") || is_storage_tuning(key) => {}
            _ => return Err("is not a known key"),
        }
        Ok(())
    }
}

impl Rules {
    /// How long a consumer may leave a delivery unsettled: what it asked for itself, or else what the queue or the
    /// settings say.
    pub fn consumer_timeout(&self, asked_ms: Option<u64>, settings: &Settings) -> Duration {
        // Ten years stand for no limit, and keep the sum with any instant in range.
        const LONGEST: Duration = Duration::from_secs(315_360_000);
        match asked_ms.or(self.consumer_timeout_ms).unwrap_or(settings.amqp.consumer_timeout.ms()) {
            0 => LONGEST,
            ms => Duration::from_millis(ms).min(LONGEST),
        }
    }

    pub(crate) fn is_out_of_attempts(&self, spent: u32) -> bool {
        self.attempts_max.is_some_and(|max| spent >= max)
    }

    /// Where the declaration and the policy both speak, the lower number wins, and otherwise the declaration.
    pub(crate) fn resolve(
        spec: &QueueSpec,
        policy: &PolicyRules,
        settings: &Settings,
        extended: &ExtendedSettings,
    ) -> Self {
        let regular_retention = (spec.follows_regular_retention && spec.last_value.is_none())
            .then(|| settings.mq.regular_queue_retention_period.ms());
        let dead_letter = match spec.dead_letter_exchange.as_ref().or(policy.dead_letter_exchange.as_ref()) {
            Some(exchange) => Some(DeadLetterTarget::Exchange {
                exchange: exchange.clone(),
                key: spec.dead_letter_routing_key.as_ref().or(policy.dead_letter_routing_key.as_ref()).cloned(),
            }),
            None => spec.max_deliveries.map(|_| DeadLetterTarget::OwnQueue),
        };
        let trigger_window = spec.trigger.as_ref().and_then(|trigger| trigger.debounce_ms);
        let max_length = lowest(spec.max_length, policy.max_length);
        let delivery_limit = lowest(spec.delivery_limit, policy.delivery_limit);
        let rules = Self {
            last_value: spec.last_value.as_deref().and_then(|text| KeyExpression::parse(text).ok()),
            dispatch: spec.dispatch,
            group: (spec.stands_for == Some(StandsFor::Group)).then_some(GroupRules {
                sharing: settings.mqtt.shared_subscription_strategy,
                first_pick: settings.mqtt.shared_subscription_initial_sticky_pick,
            }),
            single_active_consumer: spec.single_active_consumer,
            max_priority: spec.max_priority,
            ttl_ms: lowest(
                lowest(spec.retention_ms, regular_retention),
                lowest(spec.message_ttl_ms, policy.message_ttl_ms),
            ),
            auto_delete: spec.auto_delete,
            expires_ms: lowest(spec.expires_ms, policy.expires_ms),
            queue_expiry: settings.mq.queue_expiry,
            max_length: spec.stands_for.map_or(max_length, |_| settings.mqtt.max_mqueue_len.0.map(u64::from)),
            max_length_bytes: lowest(spec.max_length_bytes, policy.max_length_bytes),
            overflow: spec.overflow.or(policy.overflow).unwrap_or_default(),
            shards: spec.shards,
            max_shard_message_count: spec.max_shard_message_count,
            max_shard_message_bytes: spec.max_shard_message_bytes,
            gc_interval_ms: settings.mq.gc_interval.ms().max(1),
            attempts_max: lowest(spec.max_deliveries, delivery_limit.map(|limit| limit.saturating_add(1))),
            backoff: match (spec.stands_for, &extended.mqtt.shared_subscription_retry.0) {
                (Some(StandsFor::Group), Some(first)) => Some(Backoff::starting_at(first.ms())),
                _ => spec.backoff,
            },
            ack_timeout_ms: spec.ack_timeout_ms,
            consumer_timeout_ms: lowest(spec.consumer_timeout_ms, policy.consumer_timeout_ms),
            dead_letter,
            trigger: spec.trigger.clone(),
            trigger_window_ms: trigger_window.or(spec.debounce_ms).unwrap_or(TRIGGER_WINDOW_MS),
        };
        match spec.group_of() {
            // A group cannot refuse what its stream has accepted.
            Some(_) => Self { overflow: Overflow::DropHead, ..rules },
            None if spec.is_stream() => rules.for_stream(spec, policy, extended),
            None => rules,
        }
    }

    /// Nothing is delivered from a stream, and what its retention takes is no dead letter.
    fn for_stream(mut self, spec: &QueueSpec, policy: &PolicyRules, extended: &ExtendedSettings) -> Self {
        if spec.is_declared_stream() {
            // As in RabbitMQ, a policy's retention wins, and its TTL and expiry are only for queues.
            let stated = lowest(spec.max_age_ms(), lowest(spec.retention_ms, spec.message_ttl_ms));
            (self.ttl_ms, self.expires_ms) = (policy.max_age_ms.or(stated), spec.expires_ms);
            self.max_length_bytes = policy.max_length_bytes.or(spec.max_length_bytes);
            if self.ttl_ms.or(self.max_length).or(self.max_length_bytes).is_none() {
                self.ttl_ms = Some(extended.streams.regular_stream_retention_period.ms());
            }
        } else {
            // Its consumers are its first group's now, so it cannot tell whether it is in use.
            (self.ttl_ms, self.expires_ms) = (lowest(self.ttl_ms, policy.max_age_ms), None);
        }
        Self {
            overflow: Overflow::DropHead,
            gc_interval_ms: extended.streams.gc_interval.ms().max(1),
            attempts_max: None,
            backoff: None,
            dead_letter: None,
            ..self
        }
    }
}
