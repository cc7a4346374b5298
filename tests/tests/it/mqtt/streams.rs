//! `$stream/`: replaying a log that is written on another node.

use rumqttc::v5::mqttbytes::v5::Publish;
use serde_json::json;
use triq_tests::Cluster;

use super::*;

fn property(publish: &Publish, name: &str) -> String {
    let all = &publish.properties.as_ref().unwrap().user_properties;
    all.iter().find(|(found, _)| found == name).unwrap().1.clone()
}

#[tokio::test]
async fn a_subscription_makes_a_stream_that_others_replay_from_any_time() {
    let cluster = Cluster::start(2).await;
    let (mut live, mut writer) = (Mqtt::connect(&cluster[0]).await, clean("sensor").to(&cluster[1]).await);
    assert_eq!(live.subscribe("$stream/s/t/#", 2).await, 1);
    writer.send_all("t/1", &numbers(0..4)).await;
    let mut times = Vec::new();
    for body in numbers(0..4) {
        let got = live.receive().await;
        assert_eq!([text(&got.topic), text(&got.payload), property(&got, "key")], ["t/1", &body, "sensor"]);
        times.push(property(&got, "ts"));
    }
    let mut readers = Vec::new();
    let starts = [("earliest", 0), ("0", 0), (&*times[2], 2), ("latest", 4), ("99999999999999999999", 4)];
    for (place, (offset, first)) in starts.into_iter().enumerate() {
        let mut reader = clean("").window(1).to(&cluster[place % 2]).await;
        assert!(reader.subscribe_from("$stream/s", (place % 2) as u8, offset).await.is_ok());
        readers.push((reader, first));
    }
    writer.send_all("$queue/s", &["4"]).await;
    for (mut reader, first) in readers {
        assert_eq!(reader.bodies(5 - first).await, numbers(first..5));
    }
    // Subscribing again starts again only if it says where.
    assert_eq!(live.bodies(1).await, ["4"]);
    assert_eq!(live.subscribe("$stream/s/t/#", 0).await, 0);
    writer.send_all("t/1", &["5"]).await;
    assert_eq!(live.bodies(1).await, ["5"]);
    live.subscribe_from("$stream/s/t/#", 1, "earliest").await.unwrap();
    assert_eq!(live.bodies(6).await, numbers(0..6));
}

#[tokio::test]
async fn a_malformed_offset_and_the_wrong_prefix_are_refused_by_name() {
    let cluster = Cluster::start(1).await;
    let mut client = Mqtt::connect(&cluster[0]).await;
    create_queue(&cluster[0], "q", "q/#", json!({}));
    client.subscribe("$stream/s/t", 1).await;
    for (filter, offset, expected) in [
        ("$stream/s", "first", "stream-offset must be"),
        ("$stream/s", "-1", "stream-offset must be"),
        ("$stream/s", "", "stream-offset must be"),
        ("$stream/q", "latest", "is no stream"),
        ("$queue/s", "latest", "is a stream"),
        ("$stream/+/t", "latest", "name must be"),
    ] {
        let reason = client.subscribe_from(filter, 1, offset).await.unwrap_err();
        assert!(reason.contains(expected), "{filter}: {reason}");
    }
}

#[tokio::test]
async fn settings_make_last_value_streams_and_turn_the_prefix_off() {
    let cluster = Cluster::start(1).await;
    let set = async |key: &str, value| {
        cluster.broker(0).topology().set_settings(vec![(key.into(), Some(value))]).await.unwrap();
    };
    set("streams.auto_create", json!({ "regular": false, "lastvalue": {} })).await;
    let mut reader = Mqtt::connect(&cluster[0]).await;
    reader.subscribe("$stream/s/t", 1).await;
    reader.unsubscribe("$stream/s/t").await;
    for (sender, body) in [("a", "old"), ("b", "only"), ("a", "new")] {
        clean(sender).to(&cluster[0]).await.send_all("t", &[body]).await;
    }
    reader.subscribe_from("$stream/s", 1, "earliest").await.unwrap();
    assert_eq!(reader.bodies(2).await, ["only", "new"]);

    set("streams.enable", json!(false)).await;
    assert_eq!(reader.subscribe("$stream/#", 1).await, 1);
    reader.send_all("$stream/plain", &["topic"]).await;
    assert_eq!(reader.bodies(1).await, ["topic"]);
}

#[tokio::test]
async fn a_reader_waits_for_its_stream_and_a_resumed_session_reads_on_from_the_end() {
    let cluster = Cluster::start(2).await;
    put(&cluster[0], "/queues/config", json!({ "find_queue_retry_interval": "50ms" }));
    let (mut reader, mut writer) = (persistent("r").to(&cluster[0]).await, Mqtt::connect(&cluster[1]).await);
    assert_eq!(reader.subscribe("$stream/s", 1).await, 1);
    let stream = json!({ "durable": true, "arguments": { "x-queue-type": "stream" } });
    assert_eq!(cluster[1].request("PUT", "/api/queues/%2F/s", Some(&stream)).0, 201);
    writer.send_all("$queue/s", &["first"]).await;
    assert_eq!(reader.bodies(1).await, ["first"]);
    reader.disconnect().await;
    let mut reader = persistent("r").to(&cluster[1]).await;
    writer.send_all("$queue/s", &["second"]).await;
    assert_eq!(reader.bodies(1).await, ["second"]);
}
