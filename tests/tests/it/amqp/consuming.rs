//! Prefetch, settling, and who gets a message.

use triq_tests::{Cluster, eventually};

use super::*;

async fn with_queue(arguments: Value, bodies: &[&str]) -> (Cluster, Amqp) {
    let cluster = Cluster::start(2).await;
    Amqp::connect(&cluster[0]).await.declare("q", arguments).await;
    let amqp = Amqp::connect(&cluster[1 - cluster.owner_of("q")]).await;
    amqp.send("q", bodies).await;
    (cluster, amqp)
}

#[tokio::test]
async fn prefetch_is_fixed_for_a_consumer_when_it_starts() {
    let (_cluster, amqp) = with_queue(json!({}), &["1", "2", "3", "4", "5", "6", "7", "8"]).await;
    amqp.prefetch(2, false).await;
    let mut first = amqp.consume("q", json!({})).await;
    let held = [next(&mut first).await, next(&mut first).await];
    amqp.prefetch(3, false).await;
    assert_eq!(amqp.depth("q").await, Some(6));
    let _second = amqp.consume("q", json!({})).await;
    eventually(Some(3), async || amqp.depth("q").await).await;

    held[1].ack(BasicAckOptions { multiple: true }).await.unwrap();
    assert_eq!([body(&next(&mut first).await), body(&next(&mut first).await)], ["6", "7"]);
    assert_eq!(amqp.drain("q").await, ["8"]);
}

#[tokio::test]
async fn a_global_prefetch_is_shared_and_changes_at_once() {
    let (_cluster, amqp) = with_queue(json!({}), &["1", "2", "3", "4", "5", "6"]).await;
    amqp.prefetch(2, true).await;
    let _consumers = [amqp.consume("q", json!({})).await, amqp.consume("q", json!({})).await];
    eventually(Some(4), async || amqp.depth("q").await).await;
    amqp.prefetch(5, true).await;
    eventually(Some(1), async || amqp.depth("q").await).await;
}

#[tokio::test]
async fn returned_messages_keep_their_place_and_a_cancel_returns_none() {
    let (cluster, amqp) = with_queue(json!({}), &["1", "2", "3"]).await;
    amqp.get("q").await.unwrap().reject(BasicRejectOptions { requeue: true }).await.unwrap();
    let again = amqp.get("q").await.unwrap();
    assert_eq!((body(&again).as_str(), again.redelivered, headers(&again)), ("1", true, json!({})));
    amqp.basic_recover(BasicRecoverOptions { requeue: true }).await.unwrap();

    let mut consumer = amqp.consume("q", json!({})).await;
    let [_, second, _] = [next(&mut consumer).await, next(&mut consumer).await, next(&mut consumer).await];
    amqp.basic_cancel(consumer.tag(), Default::default()).await.unwrap();
    assert_eq!(amqp.depth("q").await, Some(0));
    second.ack(Default::default()).await.unwrap();
    amqp.channel.close(200, "".into()).await.unwrap();
    eventually(Some(2), async || amqp.depth("q").await).await;
    assert_eq!(Amqp::connect(&cluster[0]).await.drain("q").await, ["1", "3"]);
}

#[tokio::test]
async fn a_higher_priority_consumer_is_filled_first() {
    let (_cluster, amqp) = with_queue(json!({}), &[]).await;
    amqp.prefetch(2, false).await;
    let mut low = amqp.consume("q", json!({})).await;
    let mut high = amqp.consume("q", json!({ "x-priority": 5 })).await;
    amqp.send("q", &["1", "2", "3"]).await;
    assert_eq!(
        [next(&mut high).await, next(&mut high).await, next(&mut low).await].map(|got| body(&got)),
        ["1", "2", "3"]
    );
}

#[tokio::test]
async fn a_single_active_consumer_hands_over_when_it_is_cancelled() {
    let (_cluster, amqp) = with_queue(json!({ "x-single-active-consumer": true }), &[]).await;
    let mut first = amqp.consume("q", json!({})).await;
    let mut second = amqp.consume("q", json!({ "x-priority": 5 })).await;
    amqp.send("q", &["1", "2"]).await;
    assert_eq!([next(&mut first).await, next(&mut first).await].map(|got| body(&got)), ["1", "2"]);
    amqp.basic_cancel(first.tag(), Default::default()).await.unwrap();
    amqp.send("q", &["3"]).await;
    assert_eq!(body(&next(&mut second).await), "3");
}

#[tokio::test]
async fn an_exclusive_consumer_keeps_others_out_on_every_node() {
    let (cluster, amqp) = with_queue(json!({}), &[]).await;
    let exclusive = BasicConsumeOptions { exclusive: true, ..Default::default() };
    let _only = amqp.basic_consume("q".into(), "".into(), exclusive, Default::default()).await.unwrap();
    let other = Amqp::connect(&cluster[cluster.owner_of("q")]).await;
    let refused = refusal(other.basic_consume("q".into(), "".into(), Default::default(), Default::default()).await);
    assert_eq!(refused, "403 ACCESS_REFUSED - queue 'q' in vhost '/' in exclusive use");
}

#[tokio::test]
async fn a_delivery_that_is_held_too_long_closes_its_channel_and_goes_back() {
    let (_cluster, amqp) = with_queue(json!({ "x-consumer-timeout": 100 }), &["1"]).await;
    let mut consumer = amqp.consume("q", json!({})).await;
    next(&mut consumer).await;
    let refused = refusal(in_time(consumer.next()).await.unwrap());
    assert_eq!(
        refused,
        "406 PRECONDITION_FAILED - delivery acknowledgement on channel 1 timed out. Timeout value used: 100 ms"
    );
    eventually(Some(1), async || amqp.depth("q").await).await;
}

#[tokio::test]
async fn a_direct_reply_reaches_a_requester_on_another_node() {
    let (cluster, requester) = with_queue(json!({}), &[]).await;
    let responder = Amqp::connect(&cluster[cluster.owner_of("q")]).await;
    let request = BasicProperties::default().with_reply_to("amq.rabbitmq.reply-to".into());
    let consume = async |channel: &Channel, no_ack| {
        let options = BasicConsumeOptions { no_ack, ..Default::default() };
        channel.basic_consume("amq.rabbitmq.reply-to".into(), "".into(), options, Default::default()).await
    };
    let mut replies = consume(&requester, true).await.unwrap();
    requester.publish("", "q", b"?", request.clone()).await.unwrap();
    let reply_to = responder.get("q").await.unwrap().properties.reply_to().clone().unwrap().to_string();
    assert_eq!(responder.depth(&reply_to).await, Some(0));
    responder.send(&reply_to, &["!"]).await;
    assert_eq!(body(&next(&mut replies).await), "!");

    assert_eq!(refusal(consume(&requester, true).await), "406 PRECONDITION_FAILED - reply consumer already set");
    assert_eq!(responder.depth(&reply_to).await, None);
    assert!(responder.publish("", &reply_to, b"", Default::default()).await.unwrap().take_message().is_some());
    assert!(refusal(consume(&responder.other().await, false).await).ends_with("reply consumer cannot acknowledge"));
    assert!(refusal(responder.publish("", "q", b"", request).await).ends_with("fast reply consumer does not exist"));
}

#[tokio::test]
async fn a_consumer_outlives_the_crash_of_its_queues_node_and_an_exclusive_queue_does_not() {
    let (cluster, amqp) = with_queue(json!({}), &["1", "2"]).await;
    let owner = cluster.owner_of("q");
    let doomed = Amqp::connect(&cluster[owner]).await;
    doomed.try_declare("own", QueueDeclareOptions::exclusive(), json!({})).await.unwrap();
    amqp.prefetch(1, false).await;
    let mut consumer = amqp.consume("q", json!({})).await;
    let first = next(&mut consumer).await;

    cluster.broker(owner).halt();

    first.ack(Default::default()).await.unwrap();
    assert_eq!(body(&next(&mut consumer).await), "2");
    assert_eq!(amqp.depth("q").await, Some(0));
    amqp.try_declare("own", QueueDeclareOptions::exclusive(), json!({})).await.unwrap();
}
