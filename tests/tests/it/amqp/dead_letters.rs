//! What a dead letter looks like.

use triq_tests::{Cluster, eventually};

use super::*;

fn dead_letters_to(queue: &str, mut arguments: Value) -> Value {
    arguments["x-dead-letter-exchange"] = json!("");
    arguments["x-dead-letter-routing-key"] = json!(queue);
    arguments
}

/// The queue, reason and count of each death.
fn deaths(delivery: &Delivery) -> Value {
    let all = headers(delivery)["x-death"].as_array().cloned().unwrap_or_default();
    all.iter().map(|death| json!([death["queue"], death["reason"], death["count"]])).collect()
}

#[tokio::test]
async fn an_expired_message_arrives_on_another_node_with_its_history() {
    let cluster = Cluster::start(2).await;
    let amqp = Amqp::connect(&cluster[0]).await;
    amqp.declare("q", json!({ "x-dead-letter-exchange": "amq.fanout" })).await;
    let mut grave = String::new();
    while grave.is_empty() || cluster.owner_of(&grave) == cluster.owner_of("q") {
        grave.push('g');
        amqp.declare(&grave, json!({})).await;
    }
    amqp.bind(&grave, "amq.fanout", "", json!({})).await;
    amqp.bind("q", "amq.direct", "key", json!({})).await;
    let properties = BasicProperties::default().with_expiration("1".into()).with_headers(fields(json!({ "n": 1 })));
    amqp.publish("amq.direct", "key", b"late", properties).await.unwrap();

    let dead = next(&mut amqp.consume(&grave, json!({})).await).await;
    assert_eq!(
        (dead.exchange.as_str(), dead.routing_key.as_str(), dead.properties.expiration()),
        ("amq.fanout", "key", &None)
    );
    let seen = headers(&dead);
    let time = seen["x-death"][0]["time"].as_u64().unwrap();
    assert!(time.abs_diff(cluster.broker(0).now().0 / 1000) < 600);
    let expected = json!({
        "n": 1,
        "x-death": [{
            "count": 1, "reason": "expired", "queue": "q", "exchange": "amq.direct", "routing-keys": ["key"],
            "original-expiration": "1", "time": time,
        }],
        "x-first-death-reason": "expired", "x-first-death-queue": "q", "x-first-death-exchange": "amq.direct",
        "x-last-death-reason": "expired", "x-last-death-queue": "q", "x-last-death-exchange": "amq.direct",
    });
    assert_eq!(seen, expected);
}

#[tokio::test]
async fn a_retry_loop_keeps_counting_even_through_a_republish() {
    let cluster = Cluster::start(3).await;
    let amqp = Amqp::connect(&cluster[0]).await;
    amqp.declare("work", dead_letters_to("wait", json!({}))).await;
    amqp.declare("wait", dead_letters_to("work", json!({ "x-message-ttl": 1 }))).await;
    amqp.send("work", &["job"]).await;
    let mut consumer = amqp.consume("work", json!({})).await;
    let mut delivery = next(&mut consumer).await;
    for round in 1..=4 {
        if round == 3 {
            amqp.publish("", "work", &delivery.data, delivery.properties.clone()).await.unwrap();
            delivery.ack(Default::default()).await.unwrap();
            delivery = next(&mut consumer).await;
        }
        delivery.nack(requeue(false)).await.unwrap();
        delivery = next(&mut consumer).await;
        assert_eq!(deaths(&delivery), json!([["wait", "expired", round], ["work", "rejected", round]]));
        assert_eq!(headers(&delivery)["x-first-death-queue"], "work");
    }
}

#[tokio::test]
async fn limits_on_deliveries_and_length_give_their_reasons() {
    let cluster = Cluster::start(2).await;
    let amqp = Amqp::connect(&cluster[0]).await;
    amqp.declare("grave", json!({})).await;
    amqp.declare("q", dead_letters_to("grave", json!({ "x-delivery-limit": 2, "x-max-length": 1 }))).await;
    let mut grave = amqp.consume("grave", json!({})).await;
    amqp.send("q", &["old", "new"]).await;
    assert_eq!(deaths(&next(&mut grave).await), json!([["q", "maxlen", 1]]));
    for count in [Value::Null, json!(1), json!(2)] {
        let delivery = amqp.get("q").await.unwrap();
        assert_eq!(headers(&delivery)["x-delivery-count"], count);
        delivery.nack(requeue(true)).await.unwrap();
    }
    assert_eq!(deaths(&next(&mut grave).await), json!([["q", "delivery_limit", 1]]));
}

#[tokio::test]
async fn dead_letters_are_routed_by_the_headers_that_they_are_delivered_with() {
    let cluster = Cluster::start(1).await;
    let amqp = Amqp::connect(&cluster[0]).await;
    amqp.declare("q", json!({ "x-dead-letter-exchange": "amq.headers" })).await;
    for (queue, header) in [("rejected", "x-first-death-reason"), ("expired", "x-last-death-reason")] {
        amqp.declare(queue, json!({})).await;
        amqp.bind(queue, "amq.headers", "", json!({ "x-match": "all-with-x", header: queue })).await;
    }
    amqp.send("q", &["bad"]).await;
    amqp.get("q").await.unwrap().nack(requeue(false)).await.unwrap();
    amqp.publish("", "q", b"late", BasicProperties::default().with_expiration("1".into())).await.unwrap();

    for (queue, expected) in [("rejected", "bad"), ("expired", "late")] {
        triq_tests::eventually(Some(1), async || amqp.depth(queue).await).await;
        assert_eq!(amqp.drain(queue).await, [expected]);
    }
}

#[tokio::test]
async fn a_dead_letter_keeps_its_further_keys_through_a_second_death() {
    let cluster = Cluster::start(1).await;
    let amqp = Amqp::connect(&cluster[0]).await;
    amqp.declare("first", json!({ "x-message-ttl": 0, "x-dead-letter-exchange": "amq.fanout" })).await;
    amqp.declare("second", json!({ "x-message-ttl": 0, "x-dead-letter-exchange": "amq.topic" })).await;
    amqp.declare("last", json!({})).await;
    for (queue, exchange, key) in
        [("first", "amq.direct", "own"), ("second", "amq.fanout", ""), ("last", "amq.topic", "cc")]
    {
        amqp.bind(queue, exchange, key, json!({})).await;
    }
    let properties = BasicProperties::default().with_headers(fields(json!({ "CC": ["cc"] })));
    amqp.publish("amq.direct", "own", b"twice dead", properties).await.unwrap();
    assert_eq!(body(&next(&mut amqp.consume("last", json!({})).await).await), "twice dead");
}

#[tokio::test]
async fn a_dead_letter_is_routed_by_every_key_that_it_came_by_until_a_queue_replaces_them() {
    let cluster = Cluster::start(2).await;
    let amqp = Amqp::connect(&cluster[0]).await;
    amqp.declare("q", json!({ "x-dead-letter-exchange": "amq.direct" })).await;
    amqp.declare("rekeying", json!({ "x-dead-letter-exchange": "amq.direct", "x-dead-letter-routing-key": "q" })).await;
    for key in ["q", "copy", "blind"] {
        amqp.declare(&format!("by-{key}"), json!({})).await;
        amqp.bind(&format!("by-{key}"), "amq.direct", key, json!({})).await;
    }
    let keys = || BasicProperties::default().with_headers(fields(json!({ "CC": ["copy"], "BCC": ["blind"] })));
    for queue in ["rekeying", "q"] {
        amqp.publish("", queue, queue.as_bytes(), keys()).await.unwrap();
        amqp.get(queue).await.unwrap().nack(requeue(false)).await.unwrap();
    }

    let blind = next(&mut amqp.consume("by-blind", json!({})).await).await;
    assert_eq!((body(&blind), &headers(&blind)["x-death"][0]["routing-keys"]), ("q".into(), &json!(["q", "copy"])));
    assert_eq!(headers(&blind).get("BCC"), None);
    eventually([Some(2), Some(1)], async || [amqp.depth("by-q").await, amqp.depth("by-copy").await]).await;
}
