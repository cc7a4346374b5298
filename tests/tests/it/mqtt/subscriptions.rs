//! Topics, subscription options, retained messages and properties.

use rumqttc::v5::mqttbytes::QoS;
use rumqttc::v5::mqttbytes::v5::{Filter, Login, Publish, PublishProperties, RetainForwardRule};
use serde_json::json;

use super::*;
use crate::triq;

#[tokio::test]
async fn wildcards_match_by_level_and_leave_out_dollar_topics() {
    let node = triq().start();
    let mut client = Mqtt::connect(&node).await;
    client.subscribe("+/b/#", 1).await;
    for topic in ["a/b", "a/c", "$SYS/b", "b", "é/b/c/d"] {
        client.send_all(topic, &[topic]).await;
    }
    assert_eq!(client.bodies(2).await, ["a/b", "é/b/c/d"]);
}

#[tokio::test]
async fn qos_is_the_lower_of_the_messages_and_the_subscriptions() {
    let node = triq().start();
    for hello in [clean(""), persistent("p")] {
        let mut client = hello.to(&node).await;
        for (granted, published) in (0..3).flat_map(|granted| (0..3).map(move |published| (granted, published))) {
            assert_eq!(client.subscribe("t", granted).await, granted);
            client.publish(message("t", [granted, published], published)).await;
            let received = client.receive().await;
            assert_eq!(
                (&received.payload[..], received.qos as u8),
                (&[granted, published][..], granted.min(published))
            );
        }
        client.unsubscribe("t").await;
    }
}

#[tokio::test]
async fn overlapping_subscriptions_give_one_message_with_all_their_options() {
    let node = triq().start();
    for (topic, hello) in [("a", clean("")), ("b", persistent("p"))] {
        let mut client = hello.to(&node).await;
        // Enough of them to be matched through an index.
        for other in numbers(0..20) {
            client.subscribe(&format!("other/{other}"), 1).await;
        }
        client.subscribe_with(Filter { preserve_retain: true, ..filter(topic, 0) }, Some(7)).await;
        client.subscribe_with(filter(&format!("{topic}/#"), 2), Some(300)).await;
        client.publish(Publish { retain: true, ..message(topic, "one", 2) }).await;
        client.publish(message(topic, "two", 2)).await;

        let first = client.receive().await;
        let mut ids = first.properties.unwrap().subscription_identifiers;
        ids.sort_unstable();
        assert_eq!((first.qos, first.retain, ids), (QoS::ExactlyOnce, true, vec![7, 300]));
        assert_eq!(client.bodies(1).await, ["two"]);
    }
}

#[tokio::test]
async fn no_local_leaves_out_a_clients_own_messages() {
    let node = triq().start();
    for hello in [clean("c"), persistent("p")] {
        let mut client = hello.to(&node).await;
        client.subscribe_with(Filter { nolocal: true, ..filter("t", 1) }, None).await;
        client.send_all("t", &["own"]).await;
        Mqtt::connect(&node).await.send_all("t", &["another's"]).await;
        assert_eq!(client.bodies(1).await, ["another's"]);
    }
}

#[tokio::test]
async fn retained_messages_survive_a_crash_and_follow_retain_handling() {
    let mut node = triq().start();
    let mut client = Mqtt::connect(&node).await;
    for (topic, body) in [("a", "old"), ("a", "new"), ("a/b", "gone"), ("a/b", ""), ("ab", "other")] {
        client.publish(retained(topic, body)).await;
    }
    node.restart();

    use RetainForwardRule::{Never, OnEverySubscribe, OnNewSubscribe};
    for (rule, expected) in [(OnEverySubscribe, [true, true]), (OnNewSubscribe, [true, false]), (Never, [false; 2])] {
        let mut client = Mqtt::connect(&node).await;
        for is_sent in expected {
            client.subscribe_with(Filter { retain_forward_rule: rule.clone(), ..filter("a/#", 1) }, None).await;
            client.send_all("a/live", &["live"]).await;
            if is_sent {
                let kept = client.receive().await;
                assert_eq!((text(&kept.payload), kept.retain), ("new".into(), true));
            }
            assert_eq!(client.bodies(1).await, ["live"]);
        }
    }
}

#[tokio::test]
async fn many_retained_messages_come_within_the_window() {
    let node = triq().start();
    let topics: Vec<String> = (0..700).map(|at| format!("t/{at:03}")).collect();
    let batch = topics.iter().map(|topic| json!({"topic": topic, "payload": topic, "qos": 1, "retain": true}));
    node.request("POST", "/api/v5/publish/bulk", Some(&batch.collect()));
    let mut client = clean("").window(2).to(&node).await;
    client.subscribe("t/+", 1).await;
    let held = [client.next().await, client.next().await];
    assert_eq!(client.ping().await, []);
    for publish in &held {
        client.acknowledge(publish).await;
    }
    assert_eq!(client.bodies(698).await, topics[2..]);
}

#[tokio::test]
async fn properties_come_back_exactly_and_aliases_work_both_ways() {
    let node = triq().start();
    create_queue(&node, "q", "long/topic", json!({}));
    let mut client = clean("").with(|asked| asked.topic_alias_max = Some(1)).to(&node).await;
    let written = PublishProperties {
        payload_format_indicator: Some(1),
        response_topic: Some("$queue/%61".into()),
        correlation_data: Some(vec![0, 255].into()),
        user_properties: [("b", "1"), ("a", "\n"), ("b", "")].map(|(name, value)| (name.into(), value.into())).into(),
        content_type: Some(String::new()),
        topic_alias: Some(9),
        ..PublishProperties::default()
    };
    for topic in ["long/topic", ""] {
        client.publish(Publish { properties: Some(written.clone()), ..message(topic, "x", 1) }).await;
    }
    client.subscribe("$queue/q", 1).await;
    for topic in ["long/topic", ""] {
        let read = client.receive().await;
        assert_eq!(text(&read.topic), topic);
        assert_eq!(read.properties, Some(PublishProperties { topic_alias: Some(1), ..written.clone() }));
    }
}

#[tokio::test]
async fn auto_subscriptions_are_in_force_by_connack() {
    let rules = r#"[{topic = "c/${clientid}", qos = 1}, {topic = "u/${username}/${host}"}]"#;
    let node = triq().config(&format!("auto_subscribe.topics = {rules}")).start();
    let topics = |client: &str| {
        let subscriptions = get(&node, &format!("/clients/{client}/subscriptions"));
        subscriptions.as_array().unwrap().iter().map(|it| it["topic"].clone()).collect::<Vec<_>>()
    };
    let mut publisher = clean("#").to(&node).await;
    let mut device = Hello { login: Some(Login::new("ann", "secret")), ..clean("d") }.to(&node).await;
    assert_eq!(publisher.publish(message("c/d", "hello", 1)).await, 0);
    assert_eq!(device.next().await.qos, QoS::AtLeastOnce);
    assert_eq!((topics("d"), topics("%23")), (vec![json!("c/d"), json!("u/ann/127.0.0.1")], vec![]));
}

#[tokio::test]
async fn what_is_switched_off_is_refused_and_announced() {
    let config = "mqtt { wildcard_subscription = false, shared_subscription = false, max_subscriptions = 1, server_keepalive = 90 }";
    let node = triq().config(config).start();
    let mut client = Mqtt::connect(&node).await;
    for (text, code) in [("#", 0xA2), ("$share/g/t", 0x9E), ("$exclusive/t", 0x8F), ("a", 0), ("a", 0), ("b", 0x97)] {
        assert_eq!(client.subscribe(text, 0).await, code, "{text}");
    }
    let granted = client.granted.unwrap();
    assert_eq!([granted.wildcard_subscription_available, granted.shared_subscription_available], [Some(0); 2]);
    assert_eq!(
        (granted.server_keep_alive, granted.assigned_client_identifier.map(|id| id.len())),
        (Some(90), Some(23))
    );
}

#[tokio::test]
async fn a_retained_message_that_waits_for_the_window_does_not_follow_a_newer_one() {
    let node = triq().start();
    let mut publisher = Mqtt::connect(&node).await;
    for (hello, qos) in [(clean(""), QoS::AtMostOnce), (persistent("p"), QoS::AtLeastOnce)] {
        for topic in ["s/1", "s/2", "s/3", "s/4"] {
            publisher.publish(retained(topic, "old")).await;
        }
        let mut client = hello.window(1).to(&node).await;
        client.subscribe("s/#", 1).await;
        let first = client.next().await;
        publisher.publish(Publish { qos, ..retained("s/4", "new") }).await;
        publisher.publish(message("s/end", "", 1)).await;
        client.acknowledge(&first).await;
        let mut last = None;
        let mut wanted = std::collections::BTreeSet::from(["s/2", "s/3", "s/end"].map(String::from));
        while !wanted.is_empty() {
            let publish = client.receive().await;
            wanted.remove(&text(&publish.topic));
            last = if publish.topic == "s/4" { Some(text(&publish.payload)) } else { last };
        }
        let late = client.ping().await.into_iter().find(|publish| publish.topic == "s/4");
        assert_eq!(late.map(|publish| text(&publish.payload)).or(last).as_deref(), Some("new"));
    }
}

#[tokio::test]
async fn a_bridge_gets_no_echo_and_sees_retain_flags_as_they_were_published() {
    let cluster = triq_tests::Cluster::start(1).await;
    let (mut bridge, mut other) = (Mqtt::dial(&cluster[0]).await, Mqtt::connect(&cluster[0]).await);
    // MQTT 3.1.1 with the bridge bit: CONNECT, SUBSCRIBE to `t`, and a publish to it at QoS 1.
    bridge.write(b"\x10\x0d\0\x04MQTT\x84\x02\0\0\0\x01b\x82\x06\0\x01\0\x01t\0\x32\x09\0\x01t\0\x02mine").await;
    for expected in [&b"\x20\x02\0\0"[..], b"\x90\x03\0\x01\0", b"\x40\x02\0\x02"] {
        assert_eq!(bridge.frame().await.unwrap(), expected);
    }
    other.publish(retained("t", "theirs")).await;
    assert_eq!(bridge.frame().await.unwrap(), &b"\x31\x09\0\x01ttheirs"[..]);
}

#[tokio::test]
async fn a_control_character_in_a_topic_reaches_subscribers_escaped() {
    let cluster = triq_tests::Cluster::start(1).await;
    let (mut publisher, mut subscriber) = (Mqtt::connect(&cluster[0]).await, Mqtt::connect(&cluster[0]).await);
    publisher.publish(retained("home/\thall", "21")).await;
    subscriber.subscribe("home/#", 1).await;
    publisher.publish(message("home/größe\u{85}", "22", 1)).await;
    let mut topics = [text(&subscriber.receive().await.topic), text(&subscriber.receive().await.topic)];
    topics.sort();
    assert_eq!(topics, ["home/%09hall", "home/größe%C2%85"]);
}
