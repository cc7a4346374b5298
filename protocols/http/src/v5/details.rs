//! All that is known of one queue: the rules that hold for it, what feeds it, and who consumes it.

use axum::Json;
use serde_json::{Value, json};
use triq_core::{ConsumerInfo, Protocol, Target};

use super::cluster::by_protocol;
use super::connections::describe_connection;
use super::extract::{Queue, Running};
use super::queues::describe;
use super::rules;
use super::status::node_name;
use crate::merged;

const CONSUMERS_SHOWN_MAX: usize = 1000;

fn describe_consumer(consumer: &ConsumerInfo) -> Value {
    let state = json!({"attached": consumer.is_attached, "unacked": consumer.unacked, "room": consumer.room});
    merged(describe_connection(&consumer.connection), state)
}

pub(super) async fn show(Running(broker): Running, Queue(queue): Queue) -> Json<Value> {
    let consumed = broker.queues().as_queue(queue.clone()).id;
    let (described, consumers) = tokio::join!(describe(&broker, queue.clone()), broker.monitor().consumers(consumed));
    let count = |protocol: Protocol| consumers.iter().filter(|it| it.connection.protocol == protocol).count().into();
    let definitions = broker.definitions();
    let bindings = definitions.bindings_to(&queue.vhost, &Target::Queue(queue.name.clone()));
    let bindings = Value::from_iter(bindings.map(|binding| json!({"exchange": binding.source, "key": binding.key})));
    let more = json!({
        "vhost": queue.vhost,
        "node": definitions.owner_of(&queue).map(node_name),
        "durable": queue.spec.durable,
        "auto_delete": queue.spec.auto_delete,
        "exclusive": queue.spec.exclusive_to.is_some(),
        "policy": queue.policy.as_ref().map(|policy| &policy.name),
        "bindings": bindings,
        "consumers_by_protocol": by_protocol(count),
        "consumers": Value::from_iter(consumers.iter().take(CONSUMERS_SHOWN_MAX).map(describe_consumer)),
    });
    Json(merged(merged(described, more), rules::of_queue(&definitions, &queue)))
}
