//! [`RuleSources`]: which of a queue's declaration, its policy and the settings decides each of its rules.

use serde_json::Value;

use super::options::ExtendedRules;
use super::rules::{DeadLetterTarget, PolicyRules, Rules};
use super::spec::QueueSpec;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RuleSource {
    /// One of the queue's own fields, which an edit changes.
    Queue,
    /// An argument of the queue's declaration, by its AMQP name.
    Argument(&'static str),
    Policy,
    /// A setting, by its key.
    Setting(&'static str),
}

/// A rule that nothing sets has none. Where two sources say the same, the queue's own is named.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RuleSources {
    pub ttl: Option<RuleSource>,
    pub expiry: Option<RuleSource>,
    pub max_length: Option<RuleSource>,
    pub max_length_bytes: Option<RuleSource>,
    pub overflow: Option<RuleSource>,
    pub max_deliveries: Option<RuleSource>,
    pub retry_delay: Option<RuleSource>,
    pub consumer_timeout: Option<RuleSource>,
    pub dead_letters: Option<RuleSource>,
    pub dedup_window: Option<RuleSource>,
}

/// The first candidate that has the value in force, or else `otherwise`.
fn first_with<T: PartialEq, const N: usize>(
    in_force: Option<T>,
    candidates: [(Option<T>, RuleSource); N],
    otherwise: RuleSource,
) -> Option<RuleSource> {
    let found = candidates.into_iter().find(|(value, _)| *value == in_force);
    in_force.map(|_| found.map_or(otherwise, |(_, source)| source))
}

impl RuleSources {
    /// It looks for the values in force among those stated, and so repeats nothing of [`Rules::resolve`].
    pub(crate) fn trace(spec: &QueueSpec, policy: &PolicyRules, rules: &Rules, extended: &ExtendedRules) -> Self {
        use RuleSource::{Argument, Policy, Queue, Setting};
        // A field is the argument's for as long as no edit has changed it.
        let own = |name, value: Value| match spec.arguments.get(name) {
            Some(declared) if *declared == value => Argument(name),
            _ => Queue,
        };
        let own_or_policy =
            |in_force, name, stated: Option<u64>| first_with(in_force, [(stated, own(name, stated.into()))], Policy);
        let retention = Setting(match spec.is_declared_stream() {
            true => "streams.regular_stream_retention_period",
            false => "mq.regular_queue_retention_period",
        });
        let is_declared_stream = spec.is_declared_stream();
        let ttl = [
            // A stream's policy wins whatever the stream says.
            (policy.max_age_ms.filter(|_| is_declared_stream), Policy),
            (spec.retention_ms, own("x-retention", spec.retention_ms.into())),
            (spec.message_ttl_ms, Argument("x-message-ttl")),
            (spec.max_age_ms().filter(|_| is_declared_stream), Argument("x-max-age")),
            (policy.message_ttl_ms.filter(|_| !is_declared_stream), Policy),
            (policy.max_age_ms.filter(|_| spec.is_stream()), Policy),
        ];
        let deliveries = [
            (spec.max_deliveries, own("x-max-deliveries", spec.max_deliveries.into())),
            (spec.delivery_limit.map(|limit| limit.saturating_add(1)), Argument("x-delivery-limit")),
        ];
        let is_overflow_stated = spec.overflow.or(policy.overflow).is_some_and(|stated| stated == rules.overflow);
        Self {
            ttl: first_with(rules.ttl_ms, ttl, retention),
            expiry: own_or_policy(rules.expires_ms, "x-expires", spec.expires_ms),
            max_length: match spec.stands_for {
                Some(_) => rules.max_length.map(|_| Setting("mqtt.max_mqueue_len")),
                None => own_or_policy(rules.max_length, "x-max-length", spec.max_length),
            },
            max_length_bytes: own_or_policy(rules.max_length_bytes, "x-max-length-bytes", spec.max_length_bytes),
            overflow: is_overflow_stated
                .then(|| spec.overflow.map_or(Policy, |it| own("x-overflow", it.name().into()))),
            max_deliveries: first_with(rules.attempts_max, deliveries, Policy),
            retry_delay: match rules.backoff {
                Some(backoff) => Some(own("x-backoff", backoff.first_ms.into())),
                None => extended.retry.map(|_| match spec.arguments.contains_key("x-delayed-retry-min") {
                    true => Argument("x-delayed-retry-min"),
                    false => Policy,
                }),
            },
            consumer_timeout: own_or_policy(rules.consumer_timeout_ms, "x-consumer-timeout", spec.consumer_timeout_ms),
            dead_letters: rules.dead_letter.as_ref().map(|target| match (target, &spec.dead_letter_exchange) {
                (DeadLetterTarget::OwnQueue, _) => Queue,
                (_, Some(exchange)) => own("x-dead-letter-exchange", exchange.as_str().into()),
                (_, None) => Policy,
            }),
            dedup_window: first_with(extended.dedup_window_ms(), [(spec.dedup_window_ms(), Queue)], Policy),
        }
    }
}
