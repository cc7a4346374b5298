//! Persistent sessions, takeover, wills and exactly-once exchanges, through crashes of the real binary.

use rumqttc::v5::mqttbytes::v5::{Packet, Publish};
use serde_json::json;

use super::*;
use crate::triq;

#[tokio::test]
async fn a_session_collects_while_away_and_through_a_crash() {
    let mut node = triq().start();
    let mut client = persistent("c").to(&node).await;
    client.subscribe_with(filter("t/#", 2), Some(5)).await;
    client.subscribe("dropped", 1).await;
    client.unsubscribe("dropped").await;
    node.restart();
    let mut publisher = Mqtt::connect(&node).await;
    assert_eq!(publisher.publish(message("dropped", "never", 1)).await, 0x10);
    for level in 0..3 {
        publisher.publish(message("t/1", level.to_string(), level)).await;
    }
    node.restart();

    let mut client = persistent("c").to(&node).await;
    assert!(client.resumed);
    assert_eq!(client.next().await.properties.unwrap().subscription_identifiers, [5]);
    assert_eq!(client.bodies(1).await, ["2"]);
    assert_eq!(get(&node, "/queues")["data"], json!([]));

    assert!(!clean("c").to(&node).await.resumed);
    assert_eq!(Mqtt::connect(&node).await.publish(message("t/1", "unheard", 1)).await, 0x10);
}

#[tokio::test]
async fn a_takeover_resends_what_was_in_flight_under_the_same_identifiers() {
    let node = triq().start();
    let mut first = persistent("c").to(&node).await;
    first.subscribe("t", 2).await;
    for (body, level) in [("done", 1), ("one", 1), ("two", 2)] {
        first.publish(message("t", body, level)).await;
    }
    first.receive().await;
    let sent = [first.next().await, first.next().await];
    first.ping().await;

    let mut second = persistent("c").to(&node).await;

    assert_eq!(first.dismissal().await, 0x8E);
    assert_eq!([second.next().await, second.next().await], sent.map(|publish| Publish { dup: true, ..publish }));
}

#[tokio::test]
async fn a_retained_message_in_flight_is_sent_again_on_resume_until_it_is_answered() {
    let mut node = triq().start();
    for level in [1, 2] {
        let publish = Publish { retain: true, ..message(&format!("t/{level}"), "kept", level) };
        Mqtt::connect(&node).await.publish(publish).await;
    }
    let mut client = persistent("c").to(&node).await;
    client.subscribe_with(filter("t/+", 2), Some(7)).await;
    let sent = [client.next().await, client.next().await];
    client.disconnect().await;
    node.restart();

    let mut client = persistent("c").to(&node).await;
    assert_eq!([client.receive().await, client.receive().await], sent.map(|publish| Publish { dup: true, ..publish }));
    client.disconnect().await;
    assert_eq!(persistent("c").to(&node).await.ping().await, []);
}

#[tokio::test]
async fn a_session_past_the_limit_is_refused_as_over_quota() {
    let node = triq().config("mqtt.max_sessions = 1").start();
    let _first = persistent("first").to(&node).await;
    let refusal = persistent("second").try_over(Mqtt::dial(&node).await).await.err();
    assert_eq!(refusal, Some(rumqttc::v5::mqttbytes::v5::ConnectReturnCode::QuotaExceeded));
    assert_eq!((node.metric("triq_sessions"), node.metric("triq_sessions_refused_total")), (Some(1.0), Some(1.0)));
}

#[tokio::test]
async fn a_qos_2_publish_is_stored_once_however_often_a_crash_has_it_repeated() {
    let mut node = triq().start();
    create_queue(&node, "q", "t", json!({}));
    for dup in [false, true] {
        let mut client = persistent("c").to(&node).await;
        client.send(Packet::Publish(Publish { pkid: 7, dup, ..message("t", "once", 2) })).await;
        assert_eq!(client.expect(PUBREC, 7).await, 0);
        node.restart();
    }
    let mut client = persistent("c").to(&node).await;
    for code in [0, 0x92] {
        client.answer(PUBREL, 7, 0).await;
        assert_eq!(client.expect(PUBCOMP, 7).await, code);
    }
    node.restart();
    let mut client = persistent("c").to(&node).await;
    client.send(Packet::Publish(Publish { pkid: 7, ..message("t", "another", 2) })).await;
    client.expect(PUBREC, 7).await;
    client.subscribe("$queue/q", 1).await;
    assert_eq!(client.bodies(2).await, ["once", "another"]);
}

#[tokio::test]
async fn a_qos_2_delivery_goes_on_from_its_last_step_after_a_crash() {
    let mut node = triq().start();
    let mut client = persistent("c").to(&node).await;
    client.subscribe("t", 2).await;
    client.publish(message("t", "once", 2)).await;
    let sent = client.next().await;
    node.restart();

    let mut client = persistent("c").to(&node).await;
    assert_eq!(client.next().await, Publish { dup: true, ..sent.clone() });
    client.answer(PUBREC, sent.pkid, 0).await;
    client.expect(PUBREL, sent.pkid).await;
    node.restart();

    let mut client = persistent("c").to(&node).await;
    client.expect(PUBREL, sent.pkid).await;
    client.answer(PUBCOMP, sent.pkid, 0).await;
    client.publish(message("t", "next", 2)).await;
    assert_eq!(client.bodies(1).await, ["next"]);
}

#[tokio::test]
async fn a_qos_2_publish_with_too_many_copies_for_one_commit_still_reaches_all() {
    let node = triq().start();
    let names = numbers(0..40);
    names.iter().for_each(|name| drop(create_queue(&node, name, "t", json!({}))));
    assert_eq!(persistent("c").to(&node).await.publish(message("t", [0; 30_000], 2)).await, 0);
    assert!(get(&node, "/queues")["data"].as_array().unwrap().iter().all(|queue| queue["depth"] == 1));
}

#[tokio::test]
async fn a_full_session_drops_its_oldest_and_counts_them() {
    let node = triq().config("mqtt.max_mqueue_len = 3").start();
    let mut client = persistent("c").to(&node).await;
    client.subscribe("t", 1).await;
    client.disconnect().await;
    Mqtt::connect(&node).await.send_all("t", &numbers(0..10)).await;
    let shown = get(&node, "/clients/c");
    assert_eq!(json!([shown["connected"], shown["mqueue_len"], shown["mqueue_dropped"]]), json!([false, 3, 7]));
    assert_eq!(persistent("c").to(&node).await.bodies(3).await, numbers(7..10));
    assert_eq!(node.metric("triq_topic_messages_dropped_total{reason=\"session_full\"}"), Some(7.0));
}

#[tokio::test]
async fn what_waits_for_a_session_that_ends_is_counted() {
    let node = triq().start();
    let mut client = persistent("c").to(&node).await;
    client.subscribe("t", 1).await;
    client.disconnect().await;
    Mqtt::connect(&node).await.send_all("t", &numbers(0..4)).await;
    clean("c").to(&node).await;
    assert_eq!(node.metric("triq_topic_messages_dropped_total{reason=\"session_ended\"}"), Some(4.0));
}

#[tokio::test]
async fn a_will_is_published_unless_the_client_says_goodbye() {
    let mut node = triq().start();
    let mut watcher = persistent("watcher").to(&node).await;
    watcher.subscribe("will", 1).await;
    for hello in [clean("c"), persistent("p")] {
        let connect = async |body| hello.clone().will("will", body, 0).to(&node).await;
        connect("goodbye").await.disconnect().await;
        connect("vanished").await.vanish().await;
        let _taken_over = connect("taken over").await;
        connect("asked for").await.write(b"\xE0\x01\x04").await;
        assert_eq!(watcher.bodies(3).await, ["vanished", "taken over", "asked for"]);
    }
    watcher.disconnect().await;

    let _connected = persistent("p").will("will", "crashed", 0).to(&node).await;
    node.restart();
    let mut watcher = persistent("watcher").to(&node).await;
    // Acknowledgements from just before the crash may be lost.
    while watcher.bodies(1).await != ["crashed"] {}
}

#[tokio::test]
async fn a_delayed_publish_survives_a_crash() {
    let mut node = triq().start();
    create_queue(&node, "q", "t", json!({}));
    let mut client = persistent("c").to(&node).await;
    for (topic, level, code) in [("$delayed/1/t", 1, 0), ("$delayed/1/$queue/q", 2, 0), ("$delayed/soon/t", 1, 0x90)] {
        assert_eq!(client.publish(message(topic, topic, level)).await, code);
    }
    node.restart();
    let mut client = Mqtt::connect(&node).await;
    client.subscribe("$queue/q", 1).await;
    assert_eq!(client.bodies(2).await, ["$delayed/1/t", "$delayed/1/$queue/q"]);
}

#[tokio::test]
async fn a_burst_with_more_copies_than_there_is_room_for_is_published_whole_even_if_its_sender_leaves() {
    let node = crate::triq().start();
    for number in 0..40 {
        let mut device = persistent(&format!("d{number}")).to(&node).await;
        device.subscribe("all", 1).await;
        device.disconnect().await;
    }
    let mut publisher = Mqtt::connect(&node).await;
    let publish = |id: u16| [&b"\x32\x09\0\x03all"[..], &id.to_be_bytes(), b"\0x"].concat();
    publisher.write(&[(1..=2000).flat_map(publish).collect(), b"\xe0\0".to_vec()].concat()).await;
    while publisher.frame().await.is_some() {}
    triq_tests::eventually(serde_json::json!(2000), async || get(&node, "/clients/d39")["mqueue_len"].clone()).await;
}
