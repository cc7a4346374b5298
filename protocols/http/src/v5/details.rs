//! All that is known of one queue: the rules that hold for it, what feeds it, and who consumes it.

use axum::Json;
use serde_json::{Value, json};
use triq_core::{ConsumerInfo, DeadLetterTarget, Protocol, QueueInfo, Target, dead_letter_queue_name};

use super::cluster::{by_protocol, describe_connection};
use super::extract::{Queue, Running};
use super::queues::describe;
use super::status::node_name;
use crate::merged;

const CONSUMERS_SHOWN_MAX: usize = 1000;

fn dead_letters(queue: &QueueInfo) -> Option<Value> {
    Some(match queue.rules.dead_letter.as_ref()? {
        DeadLetterTarget::OwnQueue => {
            json!({"exchange": null, "routing_key": null, "queue": dead_letter_queue_name(&queue.name)})
        }
        DeadLetterTarget::Exchange { exchange, key } => {
            json!({"exchange": exchange, "routing_key": key, "queue": key.as_ref().filter(|_| exchange.is_empty())})
        }
    })
}

fn describe_consumer(consumer: &ConsumerInfo) -> Value {
    let state = json!({"attached": consumer.is_attached, "unacked": consumer.unacked, "room": consumer.room});
    merged(describe_connection(&consumer.connection), state)
}

pub(super) async fn show(Running(broker): Running, Queue(queue): Queue) -> Json<Value> {
    let consumed = broker.queues().as_queue(queue.clone()).id;
    let (described, consumers) = tokio::join!(describe(&broker, queue.clone()), broker.monitor().consumers(consumed));
    let count = |protocol: Protocol| consumers.iter().filter(|it| it.connection.protocol == protocol).count().into();
    let (definitions, rules) = (broker.definitions(), &queue.rules);
    let bindings = definitions.bindings_to(&queue.vhost, &Target::Queue(queue.name.clone()));
    let bindings = Value::from_iter(bindings.map(|binding| json!({"exchange": binding.source, "key": binding.key})));
    let more = json!({
        "vhost": queue.vhost,
        "node": definitions.owner_of(&queue).map(node_name),
        "durable": queue.spec.durable,
        "auto_delete": queue.spec.auto_delete,
        "exclusive": queue.spec.exclusive_to.is_some(),
        "policy": queue.policy.as_ref().map(|policy| &policy.name),
        "rules": {
            "ttl_ms": rules.ttl_ms,
            "expires_ms": rules.expires_ms,
            "max_length": rules.max_length,
            "max_length_bytes": rules.max_length_bytes,
            "overflow": rules.overflow,
            "max_deliveries": rules.attempts_max,
            "ack_timeout_ms": rules.ack_timeout_ms,
            "max_priority": rules.max_priority,
            "dedup_window_ms": definitions.extended_rules(queue.id).dedup_window_ms(),
            "single_active_consumer": rules.single_active_consumer,
        },
        "dead_letters": dead_letters(&queue),
        "bindings": bindings,
        "consumers_by_protocol": by_protocol(count),
        "consumers": Value::from_iter(consumers.iter().take(CONSUMERS_SHOWN_MAX).map(describe_consumer)),
    });
    Json(merged(described, more))
}
