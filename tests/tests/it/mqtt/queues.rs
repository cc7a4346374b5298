//! `$queue/`, in both directions.

use serde_json::json;
use triq_tests::eventually;

use super::*;
use crate::triq;

#[tokio::test]
async fn a_confirmed_message_survives_a_crash_until_it_is_acknowledged() {
    let mut node = triq().start();
    create_queue(&node, "q", "t/#", json!({}));
    let mut client = Mqtt::connect(&node).await;
    assert_eq!(client.publish(message("$queue/q", "named", 1)).await, 0);
    assert_eq!(client.publish(message("t/1", "by topic", 2)).await, 0);
    node.restart();

    let mut client = Mqtt::connect(&node).await;
    assert_eq!(client.subscribe("$queue/q", 2).await, 1);
    let (first, second) = (client.receive().await, client.next().await);
    assert_eq!(
        [&first, &second].map(|it| (text(&it.topic), text(&it.payload))),
        [("q", "named"), ("t/1", "by topic")].map(|(a, b)| (a.into(), b.into()))
    );
    client.vanish().await;

    let mut client = Mqtt::connect(&node).await;
    client.subscribe("$queue/q", 1).await;
    let again = client.receive().await;
    assert_eq!((again.payload, again.dup), (second.payload, true));
}

#[tokio::test]
async fn receive_maximum_holds_across_queues_and_topics() {
    let node = triq().config("mqtt.max_inflight = 40").start();
    for (name, asked, window) in [("a", Some(3), 3), ("b", None, 32), ("c", Some(1000), 40)] {
        create_queue(&node, name, name, json!({}));
        let mut client = clean(name).with(|it| it.receive_maximum = asked).to(&node).await;
        client.subscribe(&format!("$queue/{name}"), 1).await;
        client.subscribe(name, 1).await;
        Mqtt::connect(&node).await.send_all(name, &numbers(0..50)).await;
        let mut held = Vec::new();
        for _ in 0..window {
            held.push(client.next().await);
        }
        assert_eq!(client.ping().await, []);
        assert_eq!(get(&node, &format!("/clients/{name}"))["inflight_cnt"], window);
        for publish in &held {
            client.acknowledge(publish).await;
        }
        client.bodies(100 - window).await;
    }
}

#[tokio::test]
async fn a_negative_puback_tries_again_until_the_attempts_run_out() {
    let node = triq().start();
    create_queue(&node, "q", "t", json!({"max_deliveries": 2}));
    let mut client = Mqtt::connect(&node).await;
    client.subscribe("$queue/q", 1).await;
    client.send_all("t", &["poison"]).await;
    for is_again in [false, true] {
        let publish = client.next().await;
        assert_eq!(publish.dup, is_again);
        client.answer(PUBACK, publish.pkid, 0x80).await;
    }
    eventually(200, async || node.request("GET", "/api/v5/queue/q::mq:dlq", None).0).await;
    client.subscribe("$queue/q::mq:dlq", 1).await;
    assert_eq!(client.bodies(1).await, ["poison"]);
}

#[tokio::test]
async fn a_qos_0_consumer_acknowledges_on_send_and_unsubscribing_returns_the_rest() {
    let node = triq().start();
    create_queue(&node, "q", "t", json!({}));
    let mut client = Mqtt::connect(&node).await;
    client.send_all("t", &numbers(0..3)).await;
    client.subscribe("$queue/q", 1).await;
    for _ in 0..3 {
        client.next().await;
    }
    assert_eq!([client.unsubscribe("$queue/q").await, client.unsubscribe("$queue/q").await], [0, 0x11]);
    client.subscribe("$queue/q", 0).await;
    assert_eq!(client.bodies(3).await, numbers(0..3));
    eventually(json!(0), async || get(&node, "/queue/q")["depth"].take()).await;
}

#[tokio::test]
async fn a_refusal_is_a_reason_code_or_else_a_disconnect() {
    let node = triq().start();
    create_queue(&node, "full", "t", json!({"max_length": 0, "overflow": "reject-publish"}));
    create_queue(
        &node,
        "keyed",
        "k",
        json!({"is_lastvalue": true, "key_expression": "message.headers.properties.User-Property.k"}),
    );
    let cases = [
        ("$queue/none", 0x90),
        ("$queue/%FF", 0x90),
        ("$queue/full", 0x97),
        ("t", 0x97),
        ("$queue/keyed", 0x83),
        ("u", 0x10),
    ];
    for (hello, level) in [(clean(""), 1), (clean(""), 2), (persistent("p"), 2)] {
        let mut client = hello.to(&node).await;
        for (topic, code) in cases {
            assert_eq!(client.publish(message(topic, "x", level)).await, code, "{topic} at QoS {level}");
        }
    }
    let keyless = || get(&node, "/queue/keyed")["stats"]["removed"]["no_key"].as_u64().unwrap();
    let refused = keyless();
    assert_eq!((Mqtt::connect(&node).await.publish(message("k", "x", 1)).await, keyless()), (0x10, refused + 1));
    eventually(true, async || node.log().contains("mq_key_missing")).await;

    let mut old = Mqtt::dial(&node).await;
    old.write(b"\x10\x0C\0\x04MQTT\x04\x02\0\0\0\0\x32\x05\0\x01t\0\x01").await;
    assert_eq!((old.frame().await.unwrap()[0], old.frame().await), (0x20, None));
}

#[tokio::test]
async fn subscribing_makes_the_kind_of_queue_that_is_set() {
    let node = triq().start();
    let mut client = Mqtt::connect(&node).await;
    client.subscribe("$queue/latest/t/+", 1).await;
    put(&node, "/queues/config", json!({"auto_create": {"regular": {"dispatch_strategy": "round_robin"}}}));
    client.subscribe("$queue/all/t/+", 1).await;
    put(&node, "/queues/config", json!({"auto_create": {"regular": false, "lastvalue": false}}));
    assert_eq!(client.subscribe("$queue/none/t/+", 1).await, 1);

    let queues = get(&node, "/queues");
    let made = queues["data"].as_array().unwrap().iter();
    let made: Vec<_> =
        made.map(|it| json!([it["name"], it["topic_filter"], it["key_expression"], it["dispatch_strategy"]])).collect();
    assert_eq!(made, [json!(["all", "t/+", null, "round_robin"]), json!(["latest", "t/+", "message.from", "random"])]);
    assert!(node.log().contains("$share/$queue/latest/t/+"));
    for bad in ["$queue/", "$queue/a b/t", "$queue/+", "$queue/q/a/#/b", "$queue/%FF"] {
        assert_eq!(client.subscribe(bad, 1).await, 0x8F, "{bad}");
    }
}

#[tokio::test]
async fn a_subscription_that_waits_or_differs_is_logged_and_shown() {
    let node = triq().config("mq.find_queue_retry_interval = 20ms").start();
    let state = async || get(&node, "/clients/c/subscriptions")[0]["state"].take();
    let mut client = clean("c").to(&node).await;
    create_queue(&node, "q", "t", json!({}));
    client.subscribe("$queue/q/other", 1).await;
    assert_eq!(state().await, "filter_differs");

    node.request("DELETE", "/api/v5/queue/q", None);
    eventually(json!("waiting"), state).await;
    create_queue(&node, "q", "other", json!({}));
    client.send_all("other", &["found"]).await;

    assert_eq!(client.bodies(1).await, ["found"]);
    assert_eq!(state().await, "active");
    assert!(["mq_filter_differs", "mq_queue_missing"].iter().all(|line| node.log().contains(line)));
}

#[tokio::test]
async fn a_full_queue_treats_a_persistent_sessions_qos_2_as_any_other_publish() {
    use crate::clients::{command, count};
    let node = triq().start();
    command::<()>(&node, "MQ CREATE q MAXLEN 1 OVERFLOW reject-publish-dlx TOPIC t").await;
    command::<()>(&node, "MQ CREATE latest MAXLEN 1 OVERFLOW reject-publish LASTVALUE message.from TOPIC v").await;
    let mut client = persistent("c").to(&node).await;
    for (topic, code) in [("$queue/q", 0), ("$queue/q", 0x97), ("t", 0x97), ("v", 0), ("v", 0), ("$queue/latest", 0)] {
        assert_eq!(client.publish(message(topic, "m", 2)).await, code, "{topic}");
    }
    let mut subscriber = Mqtt::connect(&node).await;
    subscriber.subscribe("t", 0).await;
    assert_eq!(client.publish(message("t", "m", 2)).await, 0);
    eventually(3, async || command::<u64>(&node, "MQ DLQLEN q").await).await;
    assert_eq!((count(&node, "q", "ready").await, count(&node, "latest", "ready").await), (1, 1));
}
