//! One queue, three protocols. Each check takes a node to write through and one to read through, so that it runs alone,
//! across the nodes of a cluster, and on FoundationDB.

use lapin::BasicProperties;
use lapin::options::BasicNackOptions;
use rumqttc::v5::mqttbytes::QoS;
use rumqttc::v5::mqttbytes::v5::{Packet, PublishProperties};
use serde_json::json;
use triq_tests::{Cluster, Endpoints, eventually, in_time};

use crate::amqp::Amqp;
use crate::clients::*;
use crate::triq;

fn bodies() -> Vec<Vec<u8>> {
    vec![b"first".into(), Vec::new(), (0..=255).collect(), "größe".into(), vec![b'x'; 300_000]]
}

fn readings() -> Vec<Reading> {
    bodies().into_iter().map(|body| (body, Some("kPa".into()))).collect()
}

fn pairs() -> impl Iterator<Item = (Via, Via, String)> {
    PROTOCOLS.into_iter().flat_map(|from| PROTOCOLS.map(|to| (from, to, format!("{from:?}-to-{to:?}"))))
}

async fn any_protocol_reaches_any(writer: &Endpoints, reader: &Endpoints) {
    for (from, to, queue) in pairs() {
        command::<()>(reader, &format!("MQ CREATE {queue}")).await;
        send(from, writer, &queue, &bodies(), "kPa").await.unwrap();
        assert!(receive(to, reader, &queue, 5).await == readings(), "{queue}");
        assert_eq!(count(reader, &queue, "acknowledged").await, 5, "{queue}");
    }
}

async fn a_topic_filter_collects_from_every_protocol(writer: &Endpoints, reader: &Endpoints) {
    command::<()>(reader, "MQ CREATE temperatures TOPIC plant/+/temp").await;
    let (client, mut events) = mqtt(writer, false);
    let properties = PublishProperties {
        content_type: Some("text/plain".into()),
        correlation_data: Some("c-1".into()),
        ..Default::default()
    };
    client.publish_with_properties("plant/v1.2/temp", QoS::AtLeastOnce, false, "mqtt", properties).await.unwrap();
    in_time(next_packet(&mut events, |packet| matches!(packet, Packet::PubAck(_)).then_some(()))).await.unwrap();
    Amqp::connect(writer)
        .await
        .publish("amq.topic", "plant.b.temp", b"amqp", BasicProperties::default())
        .await
        .unwrap();
    assert_eq!(command::<u64>(writer, "PUBLISH plant/c/temp resp").await, 1);
    assert_eq!(command::<u64>(writer, "PUBLISH plant/c/pressure resp").await, 0);

    let amqp = Amqp::connect(reader).await;
    let first = amqp.get("temperatures").await.unwrap();
    let properties = [first.properties.content_type(), first.properties.correlation_id()]
        .map(|text| text.as_ref().unwrap().to_string());
    assert_eq!((first.routing_key.as_str(), properties), ("plant.v1/2.temp", ["text/plain", "c-1"].map(String::from)));
    for key in ["plant.b.temp", "plant.c.temp"] {
        assert_eq!(amqp.get("temperatures").await.unwrap().routing_key.as_str(), key);
    }
}

async fn attempts_are_counted_across_protocols(writer: &Endpoints, reader: &Endpoints) {
    command::<()>(writer, "MQ CREATE poison MAXDELIVERY 3").await;
    command::<()>(writer, "MQ PUSH poison action process item_id 42").await;
    let amqp = Amqp::connect(reader).await;
    let first = amqp.get("poison").await.unwrap();
    assert_eq!(
        serde_json::from_slice::<serde_json::Value>(&first.data).unwrap(),
        json!({ "action": "process", "item_id": "42" })
    );
    first.nack(BasicNackOptions { requeue: true, multiple: false }).await.unwrap();
    let second: Entries = command(writer, "MQ POP poison BLOCK 0").await;
    assert_eq!(command::<u64>(reader, &format!("MQ NACK poison {}", second[0].0)).await, 1);
    let (client, mut events) = mqtt(reader, true);
    client.subscribe("$queue/poison", QoS::AtLeastOnce).await.unwrap();
    in_time(next_packet(&mut events, |packet| matches!(packet, Packet::Publish(_)).then_some(()))).await.unwrap();

    drop(events);

    eventually(1, async || command::<u64>(writer, "MQ DLQLEN poison").await).await;
    let dead = amqp.get("poison::mq:dlq").await.unwrap();
    let reason = &dead.properties.headers().as_ref().unwrap().inner()["x-first-death-reason"];
    assert_eq!(reason.as_long_string().unwrap().to_string(), "delivery_limit");
}

async fn limits_and_last_values_hold_for_every_protocol(writer: &Endpoints, reader: &Endpoints) {
    command::<()>(reader, "MQ CREATE full MAXLEN 1 OVERFLOW reject-publish").await;
    command::<()>(reader, "MQ PUSH full payload kept").await;
    command::<()>(reader, "MQ CREATE latest LASTVALUE message.headers.properties.User-Property.unit").await;
    for (via, refusal) in PROTOCOLS.into_iter().zip(["Quota", "queue is full", "Nack"]) {
        let error = send(via, writer, "full", &[b"refused".into()], "").await.unwrap_err().to_string();
        assert!(error.contains(refusal), "{error}");
        send(via, writer, "latest", &[format!("own {via:?}").into()], &format!("{via:?}")).await.unwrap();
        send(via, writer, "latest", &[format!("shared {via:?}").into()], "shared").await.unwrap();
    }
    assert_eq!(drain(reader, "full").await, ["kept"]);
    assert_eq!(drain(reader, "latest").await, ["own Mqtt", "own Resp", "own Amqp", "shared Amqp"]);
}

pub(crate) async fn check_all(writer: &Endpoints, reader: &Endpoints) {
    any_protocol_reaches_any(writer, reader).await;
    a_topic_filter_collects_from_every_protocol(writer, reader).await;
    attempts_are_counted_across_protocols(writer, reader).await;
    limits_and_last_values_hold_for_every_protocol(writer, reader).await;
}

#[tokio::test]
async fn protocols_cross_on_one_node() {
    let triq = triq().start();
    check_all(&triq, &triq).await;
}

#[tokio::test]
async fn protocols_cross_between_nodes() {
    let cluster = Cluster::start(3).await;
    check_all(&cluster[1], &cluster[2]).await;
}

#[tokio::test]
async fn any_protocol_reaches_any_through_a_crash_and_stays_acknowledged() {
    let mut triq = triq().start();
    for (from, _, queue) in pairs() {
        command::<()>(&triq, &format!("MQ CREATE {queue}")).await;
        send(from, &triq, &queue, &bodies(), "kPa").await.unwrap();
    }
    triq.restart();
    for (_, to, queue) in pairs() {
        assert!(receive(to, &triq, &queue, 5).await == readings(), "{queue}");
        // A peek is answered only once all before it is committed.
        command::<Entries>(&triq, &format!("MQ PEEK {queue}")).await;
    }
    triq.restart();
    for (.., queue) in pairs() {
        assert_eq!((count(&triq, &queue, "ready").await, count(&triq, &queue, "claimed").await), (0, 0), "{queue}");
    }
}

/// Whether it succeeded, and its report.
fn run_bench<'a>(arguments: impl Iterator<Item = &'a str>) -> (bool, serde_json::Value) {
    let mut bench = std::process::Command::new(env!("CARGO_BIN_EXE_triq-under-test"));
    let output = bench.args(["bench", "--json"]).args(arguments).output().unwrap();
    (output.status.success(), serde_json::from_slice(&output.stdout).unwrap_or_default())
}

#[tokio::test]
async fn the_load_generator_plays_a_fleet_and_notices_a_lost_session() {
    let triq = triq().start();
    let (mqtt, amqp) = (format!("mqtt://{}", triq.mqtt), format!("amqp://{}", triq.amqp));
    let bench = |url: &str, shape: &str| {
        let (ok, report) = run_bench([url, "--shape"].into_iter().chain(shape.split(' ')));
        ok.then(|| report["messages"].as_u64().unwrap())
    };
    for (shape, count) in [
        ("onboard --devices 30", 30),
        ("commands --devices 7 -n 100", 100),
        ("broadcast --devices 7 -n 10", 70),
        ("telemetry --devices 7 -n 100", 100),
        ("retained --devices 300 -n 20", 20),
        ("onboard --devices 5 --fleet f --offline", 5),
        ("commands --devices 5 --fleet f --offline -n 15", 15),
        ("resume --devices 5 --fleet f -n 15", 15),
    ] {
        assert_eq!(bench(&mqtt, shape), Some(count), "{shape}");
    }
    assert_eq!(bench(&mqtt, "resume --devices 6 --fleet f -n 0"), None);
    assert_eq!(bench(&amqp, "temporary-queues -n 40"), Some(40));
}

#[tokio::test]
async fn the_load_generator_reads_streams_and_groups_and_sets_off_queue_rules() {
    let triq = triq().start();
    let (amqp, redis) = (format!("amqp://{}", triq.amqp), triq.redis_url());
    let bench = |url: &str, flags: &str| {
        let (ok, report) = run_bench([url, "-n", "300"].into_iter().chain(flags.split(' ')));
        ok.then(|| report["messages"].as_u64().unwrap())
    };
    let key = "message.headers.properties.User-Property.key";
    for (url, flags, count) in [
        (&amqp, "--queue-type stream --queue log", 300),
        (&amqp, "--queue-type stream --queue log --producers 0", 300),
        (&amqp, "--groups 3", 900),
        (&redis, "--groups 3", 900),
        (&amqp, &format!("--keys 7 --argument x-order-key={key}"), 300),
        (&amqp, "--message-ids --argument x-dedup-window=60000", 300),
        (
            &amqp,
            &format!(
                "--queue keys --consumers 0 --keys 7 --argument x-dedup-window=60000 --argument x-dedup-key={key}"
            ),
            300,
        ),
        (&amqp, "--queue later --consumers 0 --header x-opt-delivery-delay=60000", 300),
    ] {
        assert_eq!(bench(url, flags), Some(count), "{url} {flags}");
    }
    assert_eq!((count(&triq, "keys-0", "ready").await, count(&triq, "later-0", "ready").await), (7, 0));
    assert_eq!(bench(&redis, "--keys 7"), None);
}

#[tokio::test]
async fn the_load_generator_sends_on_any_protocol_and_receives_on_any() {
    let triq = triq().start();
    let urls = [format!("mqtt://{}", triq.mqtt), triq.redis_url(), format!("amqp://{}", triq.amqp)];
    let bench = |arguments: &[&str]| run_bench(["-n", "500"].iter().chain(arguments).copied());
    for (send, receive) in urls.iter().flat_map(|send| urls.iter().map(move |receive| (send, receive))) {
        let (ok, report) = bench(&[
            send,
            "--receive",
            receive,
            "--setup",
            &urls[1],
            "--producers",
            "3",
            "--consumers",
            "2",
            "--queues",
            "2",
        ]);
        assert!(ok && report["messages"] == 500 && report["missing"] == 0, "{send} to {receive}: {report}");
    }
    assert!(bench(&[&urls[0], "--topic-qos", "0", "--rate", "5000"]).0);
    // What an earlier run left in the queue comes as well, and is noticed.
    assert!(bench(&[&urls[2], "--queue", "left", "--consumers", "0", "--size", "17"]).0);
    let (ok, report) = bench(&[&urls[2], "--queue", "left"]);
    assert!(!ok && report["damaged"] == 500, "{report}");
}
