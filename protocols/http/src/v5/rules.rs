//! The rules in force for a queue or a stream, where each comes from, and what is wrong with them.

use serde_json::{Value, json};
use triq_core::{DeadLetterTarget, Definitions, FieldError, QueueInfo, RuleSource, dead_letter_queue_name};

/// The fields `rules`, `dead_letters`, `sources` and `warnings` of a queue.
pub(super) fn of_queue(definitions: &Definitions, queue: &QueueInfo) -> Value {
    let (rules, extended, from) = (&queue.rules, definitions.extended_rules(queue.id), definitions.rule_sources(queue));
    let sources = [
        ("ttl_ms", from.ttl),
        ("expires_ms", from.expiry),
        ("max_length", from.max_length),
        ("max_length_bytes", from.max_length_bytes),
        ("overflow", from.overflow),
        ("max_deliveries", from.max_deliveries),
        ("retry_delay_ms", from.retry_delay),
        ("consumer_timeout_ms", from.consumer_timeout),
        ("dedup_window_ms", from.dedup_window),
        ("dead_letters", from.dead_letters),
    ];
    let retry = rules.backoff.map(|backoff| (backoff.first_ms, backoff.max_ms)).or(extended.delayed_retry_ms());
    json!({
        "rules": {
            "ttl_ms": rules.ttl_ms,
            "expires_ms": rules.expires_ms,
            "max_length": rules.max_length,
            "max_length_bytes": rules.max_length_bytes,
            "overflow": rules.overflow,
            "max_deliveries": rules.attempts_max,
            "retry_delay_ms": retry.map(|(first_ms, _)| first_ms),
            "retry_delay_max_ms": retry.map(|(_, max_ms)| max_ms),
            "ack_timeout_ms": rules.ack_timeout_ms,
            "consumer_timeout_ms": rules.consumer_timeout_ms,
            "max_priority": rules.max_priority,
            "dedup_window_ms": extended.dedup_window_ms(),
            "single_active_consumer": rules.single_active_consumer,
        },
        "dead_letters": dead_letters(queue),
        "sources": describe_sources(queue, &sources),
        "warnings": describe_warnings(&definitions.warnings(queue)),
    })
}

/// The fields `sources` and `warnings` of a stream.
pub(super) fn of_stream(definitions: &Definitions, stream: &QueueInfo) -> Value {
    let from = definitions.rule_sources(stream);
    let sources = [
        ("max_age_ms", from.ttl),
        ("max_length", from.max_length),
        ("max_length_bytes", from.max_length_bytes),
        ("dedup_window_ms", from.dedup_window),
    ];
    json!({"sources": describe_sources(stream, &sources), "warnings": describe_warnings(&definitions.warnings(stream))})
}

fn dead_letters(queue: &QueueInfo) -> Option<Value> {
    Some(match queue.rules.dead_letter.as_ref()? {
        DeadLetterTarget::OwnQueue => {
            json!({"exchange": null, "routing_key": null, "queue": dead_letter_queue_name(queue.familiar_name())})
        }
        DeadLetterTarget::Exchange { exchange, key } => {
            json!({"exchange": exchange, "routing_key": key, "queue": key.as_ref().filter(|_| exchange.is_empty())})
        }
    })
}

fn describe_sources(queue: &QueueInfo, sources: &[(&str, Option<RuleSource>)]) -> Value {
    let describe = |source| match source {
        RuleSource::Argument(name) => json!({"kind": "argument", "name": name}),
        RuleSource::Policy => json!({"kind": "policy", "name": queue.policy.as_ref().map(|policy| &policy.name)}),
        RuleSource::Setting(key) => json!({"kind": "setting", "name": key}),
        _ => json!({"kind": "queue", "name": null}),
    };
    sources.iter().filter_map(|(rule, source)| Some((*rule, describe((*source)?)))).collect()
}

pub(super) fn describe_warnings(warnings: &[FieldError]) -> Value {
    warnings.iter().map(|warning| json!({"field": warning.field, "message": warning.problem})).collect()
}
