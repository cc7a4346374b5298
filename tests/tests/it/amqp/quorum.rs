//! What a queue does differently when it is declared as a quorum queue.

use triq_tests::{Cluster, eventually};

use super::*;

#[tokio::test]
async fn high_priority_messages_take_two_turns_in_three_and_keep_that_rank_through_a_restart() {
    let mut triq = crate::triq().start();
    let amqp = Amqp::connect(&triq).await;
    amqp.declare("q", json!({ "x-queue-type": "quorum" })).await;
    for (body, priority) in [("n1", 0), ("n2", 4), ("n3", 1), ("h1", 5), ("h2", 9), ("h3", 200), ("h4", 5), ("h5", 5)] {
        amqp.publish("", "q", body.as_bytes(), BasicProperties::default().with_priority(priority)).await.unwrap();
    }

    triq.kill();
    triq.restart();

    assert_eq!(Amqp::connect(&triq).await.drain("q").await, ["h1", "h2", "n1", "h3", "h4", "n2", "h5", "n3"]);
}

#[tokio::test]
async fn a_consumer_of_a_higher_priority_takes_over_once_the_active_one_has_settled() {
    let cluster = Cluster::start(2).await;
    let (low, high) = (Amqp::connect(&cluster[0]).await, Amqp::connect(&cluster[1]).await);
    for kind in ["quorum", "classic"] {
        low.declare(kind, json!({ "x-queue-type": kind, "x-single-active-consumer": true })).await;
        let mut first = low.consume(kind, json!({ "x-priority": 1 })).await;
        low.send(kind, &["1"]).await;
        let held = next(&mut first).await;
        let mut second = high.consume(kind, json!({ "x-priority": 2 })).await;
        low.send(kind, &["2"]).await;
        let active_priority = || {
            let consumers = cluster[0].json("GET", "/api/consumers", None).1.as_array().cloned().unwrap();
            let active = consumers.iter().filter(|it| it["queue"]["name"] == kind && it["active"] == true);
            active.map(|consumer| consumer["arguments"]["x-priority"].clone()).collect::<Vec<_>>()
        };

        if kind == "classic" {
            assert_eq!((body(&next(&mut first).await), active_priority()), ("2".into(), vec![json!(1)]));
            continue;
        }
        assert_eq!((low.depth(kind).await, active_priority()), (Some(1), vec![json!(2)]));
        held.ack(BasicAckOptions::default()).await.unwrap();
        assert_eq!(body(&next(&mut second).await), "2");
        eventually(Some(0), async || low.depth(kind).await).await;
    }
}

#[tokio::test]
async fn declaring_again_does_not_compare_the_consumer_timeout() {
    let cluster = Cluster::start(1).await;
    let amqp = Amqp::connect(&cluster[0]).await;
    amqp.declare("q", json!({ "x-queue-type": "quorum" })).await;
    amqp.declare("q", json!({ "x-queue-type": "quorum", "x-consumer-timeout": 60_000 })).await;
    assert_eq!(cluster[0].json("GET", "/api/queues/%2F/q", None).1["arguments"], json!({ "x-queue-type": "quorum" }));
}
