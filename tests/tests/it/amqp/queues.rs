//! Declaring, purging and deleting queues, and how long they live.

use triq_tests::{Cluster, eventually};

use super::*;
use crate::triq;

#[tokio::test]
async fn only_what_is_durable_survives_a_crash() {
    let mut triq = triq().start();
    let amqp = Amqp::connect(&triq).await;
    amqp.declare("durable", json!({})).await;
    amqp.try_declare("transient", QueueDeclareOptions::default(), json!({})).await.unwrap();
    amqp.bind("durable", "amq.direct", "key", json!({})).await;
    let large = "x".repeat(300_000);
    amqp.send("durable", &["", &large, "last"]).await;
    amqp.get("durable").await.unwrap();

    triq.restart();

    let amqp = Amqp::connect(&triq).await;
    amqp.publish("amq.direct", "key", b"bound", BasicProperties::default()).await.unwrap();
    assert_eq!(amqp.drain("durable").await, ["", &large, "last", "bound"]);
    assert_eq!(amqp.depth("transient").await, None);
}

#[tokio::test]
async fn a_bad_declaration_closes_its_channel_with_rabbitmqs_words() {
    let cluster = Cluster::start(1).await;
    let amqp = Amqp::connect(&cluster[0]).await;
    let durable = QueueDeclareOptions::durable();
    amqp.declare("q", json!({ "x-message-ttl": 5, "unknown": 1 })).await;
    amqp.declare("q", json!({ "x-message-ttl": 5, "unknown": 2, "x-queue-type": "classic" })).await;
    amqp.declare("endless", json!({ "x-delivery-limit": -1 })).await;
    let differs = |argument, how| {
        format!("406 PRECONDITION_FAILED - inequivalent arg '{argument}' for queue 'q' in vhost '/': {how}")
    };
    let invalid =
        |argument, how| format!("406 PRECONDITION_FAILED - invalid arg '{argument}' for queue 'q' in vhost '/': {how}");
    for (arguments, expected) in [
        (json!({ "x-message-ttl": 6 }), differs("x-message-ttl", "received '6' but current is '5'")),
        (json!({}), differs("x-message-ttl", "received none but current is the value '5' of type 'signedint'")),
        (json!({ "x-expires": 0 }), invalid("x-expires", "{value_zero,0}")),
        (json!({ "x-max-length": -1 }), invalid("x-max-length", "{value_negative,-1}")),
        (json!({ "x-max-length": "1" }), invalid("x-max-length", "\"expected integer, got longstr\"")),
        (json!({ "x-max-priority": 256 }), invalid("x-max-priority", "{max_value_exceeded,256}")),
        (json!({ "x-overflow": "spill" }), invalid("x-overflow", "invalid_overflow")),
        (json!({ "x-queue-type": "ring" }), invalid("x-queue-type", "\"unsupported queue type 'ring'\"")),
        (json!({ "x-shards": 0 }), invalid("x-shards", "must be from 1 to 256")),
        (
            json!({ "x-dead-letter-routing-key": "k" }),
            invalid("x-dead-letter-routing-key", "routing_key_but_no_dlx_defined"),
        ),
    ] {
        assert_eq!(refusal(amqp.try_declare("q", durable, arguments).await), expected);
    }
    let transient = amqp.try_declare("q", QueueDeclareOptions::default(), json!({})).await;
    assert_eq!(refusal(transient), differs("durable", "received 'false' but current is 'true'"));
    let reserved = refusal(amqp.try_declare("amq.q", durable, json!({})).await);
    assert_eq!(reserved, "403 ACCESS_REFUSED - queue name 'amq.q' contains reserved prefix 'amq.*'");
    let missing = amqp.try_declare("none", QueueDeclareOptions { passive: true, ..durable }, json!({})).await;
    assert_eq!(refusal(missing), "404 NOT_FOUND - no queue 'none' in vhost '/'");
}

#[tokio::test]
async fn an_exclusive_queue_is_locked_on_every_node_and_goes_with_its_connection() {
    let cluster = Cluster::start(2).await;
    let (owner, other) = (Amqp::connect(&cluster[0]).await, Amqp::connect(&cluster[1]).await);
    let queue = owner.queue_declare("".into(), QueueDeclareOptions::exclusive(), FieldTable::default()).await.unwrap();
    let name = queue.name().as_str();
    assert!(name.starts_with("amq.gen-"));
    let passive = QueueDeclareOptions { passive: true, ..QueueDeclareOptions::default() };
    assert!(refusal(other.try_declare(name, passive, json!({})).await).starts_with("405 RESOURCE_LOCKED"));
    assert!(refusal(other.other().await.basic_get(name.into(), Default::default()).await).starts_with("405"));
    assert!(refusal(other.other().await.queue_delete(name.into(), Default::default()).await).starts_with("405"));

    // An empty name stands for the queue that the channel declared last.
    owner.bind("", "amq.fanout", "", json!({})).await;
    other.publish("amq.fanout", "", b"hello", BasicProperties::default()).await.unwrap();
    assert_eq!(owner.drain("").await, ["hello"]);

    owner.close().await;
    assert!(refusal(other.try_declare(name, passive, json!({})).await).starts_with("404"));
}

#[tokio::test]
async fn queues_go_when_abandoned_or_unused() {
    let cluster = Cluster::start(2).await;
    let amqp = Amqp::connect(&cluster[0]).await;
    let auto_delete = QueueDeclareOptions { auto_delete: true, ..QueueDeclareOptions::durable() };
    amqp.try_declare("brief", auto_delete, json!({})).await.unwrap();
    let [first, second] = [amqp.consume("brief", json!({})).await, amqp.consume("brief", json!({})).await];
    for (consumer, after) in [(first, Some(0)), (second, None)] {
        amqp.basic_cancel(consumer.tag(), Default::default()).await.unwrap();
        assert_eq!(amqp.depth("brief").await, after);
    }

    amqp.declare("unused", json!({ "x-expires": 50 })).await;
    eventually(true, async || cluster.broker(1).queues().get("/", "unused").is_none()).await;
}

#[tokio::test]
async fn purge_and_conditional_delete_count_what_was_waiting() {
    let cluster = Cluster::start(1).await;
    let amqp = Amqp::connect(&cluster[0]).await;
    let delete = async |if_unused, if_empty| {
        amqp.other().await.queue_delete("q".into(), QueueDeleteOptions { if_unused, if_empty, nowait: false }).await
    };
    amqp.declare("q", json!({})).await;
    amqp.send("q", &["held", "2", "3"]).await;
    amqp.prefetch(1, false).await;
    let mut consumer = amqp.consume("q", json!({})).await;
    next(&mut consumer).await;
    assert_eq!(refusal(delete(true, false).await), "406 PRECONDITION_FAILED - queue 'q' in vhost '/' in use");
    assert_eq!(refusal(delete(false, true).await), "406 PRECONDITION_FAILED - queue 'q' in vhost '/' not empty");
    assert_eq!(amqp.queue_purge("q".into(), Default::default()).await.unwrap(), 2);
    amqp.send("q", &["4"]).await;
    assert_eq!([delete(false, false).await.unwrap(), delete(false, false).await.unwrap()], [1, 0]);
    // The consumer is told, and its channel stays open.
    assert!(in_time(consumer.next()).await.is_none());
    amqp.declare("q", json!({})).await;
}

#[tokio::test]
async fn arguments_give_priorities_and_last_values() {
    let cluster = Cluster::start(1).await;
    let amqp = Amqp::connect(&cluster[0]).await;
    amqp.declare("ranked", json!({ "x-max-priority": 5 })).await;
    amqp.declare("latest", json!({ "x-key-expression": "message.headers.properties.User-Property.id" })).await;
    for (body, priority, id) in [("a", 0, 1), ("b", 5, 2), ("c", 9, 1), ("d", 1, 3)] {
        let properties = BasicProperties::default().with_priority(priority).with_headers(fields(json!({ "id": id })));
        for queue in ["ranked", "latest"] {
            amqp.publish("", queue, body.as_bytes(), properties.clone()).await.unwrap();
        }
    }
    assert_eq!(amqp.drain("ranked").await, ["b", "c", "d", "a"]);
    assert_eq!(amqp.drain("latest").await, ["b", "c", "d"]);
}
