//! Confirms, transactions, and the checks on a publish.

use triq_core::Alarm;
use triq_tests::{Cluster, eventually};

use super::*;

async fn publish_on(channel: &Channel, queue: &str, body: &str) -> lapin::PublisherConfirm {
    channel
        .basic_publish("".into(), queue.into(), Default::default(), body.as_bytes(), Default::default())
        .await
        .unwrap()
}

#[tokio::test]
async fn every_pipelined_publish_gets_its_own_verdict() {
    let cluster = Cluster::start(2).await;
    let amqp = Amqp::connect(&cluster[0]).await;
    amqp.declare("open", json!({})).await;
    amqp.declare("limited", json!({ "x-max-length": 100, "x-overflow": "reject-publish" })).await;
    let second = amqp.other().await;
    second.confirm_select(Default::default()).await.unwrap();
    let mut pending = Vec::new();
    for round in 0..200 {
        pending.push((publish_on(&amqp, "open", "").await, true));
        pending.push((publish_on(&amqp, "limited", "").await, round < 100));
        pending.push((publish_on(&second, "nowhere", "").await, true));
    }
    for (confirm, is_taken) in pending {
        assert_eq!(in_time(confirm).await.unwrap().is_ack(), is_taken);
    }
    assert_eq!([amqp.depth("open").await, amqp.depth("limited").await], [Some(200), Some(100)]);
}

#[tokio::test]
async fn a_bad_property_closes_the_channel() {
    let cluster = Cluster::start(1).await;
    let plain = BasicProperties::default;
    Amqp::connect(&cluster[0]).await.publish("", "q", b"", plain().with_user_id("guest".into())).await.unwrap();
    for (properties, detail) in [
        (plain().with_user_id("root".into()), "user_id property set to 'root' but authenticated user was 'guest'"),
        (plain().with_expiration("soon".into()), "invalid expiration 'soon': no_integer"),
        (plain().with_expiration("-1".into()), "invalid expiration '-1': {value_negative,-1}"),
    ] {
        let refused = refusal(Amqp::connect(&cluster[0]).await.publish("", "q", b"", properties).await);
        assert_eq!(refused, format!("406 PRECONDITION_FAILED - {detail}"));
    }
}

#[tokio::test]
async fn a_transaction_reaches_all_its_queues_or_none() {
    let cluster = Cluster::start(3).await;
    let amqp = Amqp::connect(&cluster[0]).await;
    amqp.declare("in", json!({})).await;
    amqp.declare("out", json!({})).await;
    amqp.declare("small", json!({ "x-max-length": 1, "x-overflow": "reject-publish" })).await;
    amqp.send("in", &["1", "2"]).await;
    let tx = amqp.other().await;
    tx.tx_select().await.unwrap();
    let work = async |tag| {
        for queue in ["out", "small"] {
            publish_on(&tx, queue, "result").await;
        }
        tx.basic_ack(tag, Default::default()).await.unwrap();
    };
    let take = async || tx.basic_get("in".into(), Default::default()).await.unwrap().unwrap().delivery.delivery_tag;
    let depths =
        async || [amqp.depth("in").await, amqp.depth("out").await, amqp.depth("small").await].map(Option::unwrap);

    let first = take().await;
    work(first).await;
    tx.tx_rollback().await.unwrap();
    assert_eq!(depths().await, [1, 0, 0]);
    work(first).await;
    assert_eq!(depths().await, [1, 0, 0]);
    tx.tx_commit().await.unwrap();
    assert_eq!(depths().await, [1, 1, 1]);

    work(take().await).await;
    assert!(refusal(tx.tx_commit().await).starts_with("406 PRECONDITION_FAILED - partial tx completion"));
    assert_eq!((amqp.drain("in").await, depths().await), (vec!["2".into()], [0, 1, 1]));
}

#[tokio::test]
async fn transactions_and_confirms_do_not_mix() {
    let cluster = Cluster::start(1).await;
    let amqp = Amqp::connect(&cluster[0]).await;
    assert!(refusal(amqp.other().await.tx_commit().await).ends_with("channel is not transactional"));
    assert!(refusal(amqp.tx_select().await).ends_with("cannot switch from confirm to tx mode"));
    let tx = amqp.other().await;
    tx.tx_select().await.unwrap();
    assert!(refusal(tx.confirm_select(Default::default()).await).ends_with("cannot switch from tx to confirm mode"));
}

#[tokio::test]
async fn an_alarm_blocks_a_connection_once_it_publishes_and_loses_nothing() {
    let cluster = Cluster::start(1).await;
    let (publisher, consumer) = (Amqp::connect(&cluster[0]).await, Amqp::connect(&cluster[0]).await);
    publisher.declare("q", json!({})).await;
    cluster.broker(0).set_alarm(Some(Alarm::Memory));
    publisher.send("q", &["1"]).await;
    eventually(true, async || publisher.connection.status().blocked()).await;
    let release = async {
        assert_eq!(consumer.drain("q").await, ["1"]);
        assert!(!consumer.connection.status().blocked());
        cluster.broker(0).set_alarm(None);
    };
    tokio::join!(publisher.send("q", &["2"]), release);
    assert!(!publisher.connection.status().blocked());
    assert_eq!(consumer.drain("q").await, ["2"]);
}

#[tokio::test]
async fn an_alarm_blocks_a_transaction_too() {
    let cluster = Cluster::start(1).await;
    let amqp = Amqp::connect(&cluster[0]).await;
    amqp.declare("q", json!({})).await;
    let tx = amqp.other().await;
    tx.tx_select().await.unwrap();
    cluster.broker(0).set_alarm(Some(Alarm::Disk));
    publish_on(&tx, "q", "1").await;
    eventually(true, async || amqp.connection.status().blocked()).await;
    cluster.broker(0).set_alarm(None);
    in_time(tx.tx_commit()).await.unwrap();
    assert_eq!(amqp.drain("q").await, ["1"]);
}
