//! Clients that break the protocol, pass a limit or stop reading.

use rumqttc::v5::mqttbytes::v5::{Packet, Publish};
use serde_json::json;
use triq_tests::eventually;

use super::*;
use crate::triq;

#[tokio::test]
async fn a_violation_gets_its_reason_code_and_closes_only_that_connection() {
    let node = triq().config("mqtt { max_qos_allowed = 1, retain_available = false, max_topic_alias = 2 }").start();
    let mut bystander = Mqtt::connect(&node).await;
    assert_eq!(bystander.subscribe("t", 2).await, 1);
    let cases: &[(&[u8], u8)] = &[
        (b"\x00\x00", 0x81),
        (b"\x30\xFF\xFF\xFF\xFF", 0x81),
        (b"\x10\x0D\0\x04MQTT\x05\x02\0\0\0\0\0", 0x82),
        (b"\xE0\x07\0\x05\x11\0\0\0\x09", 0x82),
        (b"\x30\x06\0\0\x03\x23\0\x01", 0x82),
        (b"\x30\x04\0\x01+\0", 0x90),
        (b"\x30\x07\0\x01t\x03\x23\0\x03", 0x94),
        (b"\x30\xFF\xFF\xFF\x7F", 0x95),
        (b"\x31\x04\0\x01t\0", 0x9A),
        (b"\x34\x06\0\x01t\0\x01\0", 0x9B),
    ];
    for (bytes, code) in cases {
        let mut client = Mqtt::connect(&node).await;
        client.write(bytes).await;
        assert_eq!(client.dismissal().await, *code, "{bytes:02X?}");
    }
    bystander.send_all("t", &["still here"]).await;
    assert_eq!(bystander.bodies(1).await, ["still here"]);
}

#[tokio::test]
async fn a_bad_connect_is_refused_in_the_clients_own_version() {
    let node = triq().start();
    let cases: &[(&[u8], Option<u8>)] = &[
        (b"GET / HTTP/1.1\r\n\r\n", None),
        (b"\x10\x0C\0\x04MQTX\x04\x02\0\0\0\0", None),
        (b"\x10\x0C\0\x04MQTT\x04\x03\0\0\0\0", None),
        (b"\x10\x0C\0\x04MQTT\x06\x02\0\0\0\0", Some(1)),
        (b"\x10\x0C\0\x04MQTT\x04\0\0\0\0\0", Some(2)),
        (b"\x10\x0D\0\x04MQTT\x05\x03\0\0\0\0\0", Some(0x81)),
        (b"\x10\x11\0\x04MQTT\x05\x02\0\0\x04\x15\0\x01x\0\0", Some(0x8C)),
        (b"\x10\xFF\xFF\xFF\x01\0\x04MQTT\x05\x02\0", Some(0x95)),
    ];
    for (bytes, code) in cases {
        let mut client = Mqtt::dial(&node).await;
        client.write(bytes).await;
        assert_eq!(
            client.frame().await.map(|frame| (frame[0], frame[3])),
            code.map(|code| (0x20, code)),
            "{bytes:02X?}"
        );
        assert_eq!(client.frame().await, None);
    }
}

#[tokio::test]
async fn publishes_before_a_violation_are_still_answered() {
    let node = triq().config("mqtt.receive_maximum = 2").start();
    let mut client = Mqtt::connect(&node).await;
    assert_eq!(client.granted.as_ref().unwrap().receive_max, Some(2));
    client.write(b"\x34\x06\0\x01t\0\x01\0\x34\x06\0\x01t\0\x02\0\x34\x06\0\x01t\0\x03\0").await;
    assert_eq!([client.expect(PUBREC, 1).await, client.expect(PUBREC, 2).await], [0x10; 2]);
    assert_eq!(client.dismissal().await, 0x93);
}

#[tokio::test]
async fn a_body_over_the_limit_is_refused_and_not_retained() {
    let node = triq().config("max_body_bytes = 4").start();
    let mut client = Mqtt::connect(&node).await;
    assert_eq!(client.publish(retained("t", "12345")).await, 0x97);
    assert_eq!(client.publish(message("t", "12345", 1)).await, 0x97);
    assert_eq!(get(&node, "/mqtt/retainer/messages")["data"], json!([]));
}

#[tokio::test]
async fn a_message_over_a_subscribers_size_limit_is_passed_over_and_counted() {
    let node = triq().start();
    create_queue(&node, "q", "t", json!({"max_deliveries": 5}));
    let mut small = clean("").window(1).with(|asked| asked.max_packet_size = Some(64)).to(&node).await;
    small.subscribe("$queue/q", 1).await;
    small.subscribe("t", 1).await;
    Mqtt::connect(&node).await.send_all("t", &["x".repeat(64), "fits".into()]).await;
    assert_eq!(small.bodies(2).await, ["fits", "fits"]);
    assert_eq!(node.metric("triq_topic_messages_dropped_total{reason=\"too_large\"}"), Some(2.0));
    eventually(json!(1), async || node.json("GET", "/api/v5/queue/q::mq:dlq", None).1["depth"].take()).await;
}

#[tokio::test]
async fn a_subscriber_that_stops_reading_loses_qos_0_and_slows_nobody() {
    let node = triq().start();
    let (mut stuck, mut quick, mut publisher) =
        (Mqtt::connect(&node).await, Mqtt::connect(&node).await, Mqtt::connect(&node).await);
    stuck.subscribe("t", 0).await;
    quick.subscribe("t", 0).await;
    let large = message("t", vec![0; 1 << 20], 0);
    for _ in 0..48 {
        publisher.send(Packet::Publish(large.clone())).await;
        assert_eq!(quick.next().await.payload.len(), 1 << 20);
    }
    publisher.publish(message("t", "last", 1)).await;

    let mut kept = 0;
    while let Publish { payload, .. } = stuck.next().await
        && payload != "last"
    {
        kept += 1;
    }
    assert!(kept < 48);
    assert_eq!(
        node.metric("triq_topic_messages_dropped_total{reason=\"slow_subscriber\"}"),
        Some(f64::from(48 - kept))
    );
}

#[tokio::test]
async fn a_subscriber_that_stops_acknowledging_keeps_the_newest_of_a_bounded_number() {
    let node = triq().config("mqtt.max_mqueue_len = 3").start();
    let (mut stuck, mut publisher) = (clean("").window(1).to(&node).await, Mqtt::connect(&node).await);
    stuck.subscribe("t", 1).await;
    publisher.send_all("t", &["held"]).await;
    let held = stuck.next().await;
    publisher.send_all("t", &numbers(0..10)).await;
    stuck.acknowledge(&held).await;
    assert_eq!(stuck.bodies(3).await, numbers(7..10));
    assert_eq!(node.metric("triq_topic_messages_dropped_total{reason=\"session_full\"}"), Some(7.0));
}

#[tokio::test]
async fn a_client_that_hangs_up_at_once_loses_nothing_that_it_sent() {
    let node = triq().start();
    create_queue(&node, "q", "t", json!({}));
    let mut watcher = Mqtt::connect(&node).await;
    watcher.subscribe("will", 1).await;
    let mut client = clean("hasty").will("will", "cancelled", 0).to(&node).await;
    client.write(&[&b"\x30\x05\0\x01t\0x".repeat(5000)[..], b"\xE0\0"].concat()).await;
    drop(client);
    eventually(json!(5000), async || get(&node, "/queue/q")["depth"].take()).await;
    eventually(404, async || node.request("GET", "/api/v5/clients/hasty", None).0).await;
    watcher.send_all("will", &["only this"]).await;
    assert_eq!(watcher.bodies(1).await, ["only this"]);
}
