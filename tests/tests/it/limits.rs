//! Past each limit of `docs/limits.md`, the refusal names it. Where a size is announced, the refusal comes without the
//! bytes: none of these conversations sends them.

use std::net::SocketAddr;

use rumqttc::v5::mqttbytes::v5::{Publish, PublishProperties};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use triq_tests::{WAIT_LIMIT, eventually};

use crate::amqp::raw::{frame, long, method, opening, publish, with_headers};
use crate::mqtt::{Mqtt, message, persistent};
use crate::triq;

pub(crate) fn mqtt_packet(first_byte: u8, fields: &[&[u8]]) -> Vec<u8> {
    let (mut packet, mut length) = (vec![first_byte], fields.concat().len());
    while length > 127 {
        packet.push(length as u8 | 128);
        length >>= 7;
    }
    [&packet[..], &[length as u8], &fields.concat()].concat()
}

pub(crate) fn mqtt_string(text: &str) -> Vec<u8> {
    [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat()
}

pub(crate) fn mqtt_connect(client_id: &str) -> Vec<u8> {
    mqtt_packet(0x10, &[b"\0\x04MQTT\x05\x02\0\0\0", &mqtt_string(client_id)])
}

pub(crate) fn mqtt_subscribe(filters: impl IntoIterator<Item = String>) -> Vec<u8> {
    let filters: Vec<u8> = filters.into_iter().flat_map(|filter| [mqtt_string(&filter), vec![1]].concat()).collect();
    mqtt_packet(0x82, &[b"\0\x01\0", &filters])
}

pub(crate) fn resp<'a>(words: impl IntoIterator<Item = &'a str>) -> Vec<u8> {
    let bulks: Vec<String> = words.into_iter().map(|word| format!("${}\r\n{word}\r\n", word.len())).collect();
    format!("*{}\r\n{}", bulks.len(), bulks.concat()).into()
}

/// The broker makes up its tag.
pub(crate) fn amqp_consume(channel: u16) -> Vec<u8> {
    method(channel, 60, 20, &[&b"\0\0\x01q\0\0"[..], &long(b"")].concat())
}

fn http(request_line: &str, rest: &str) -> Vec<u8> {
    format!("{request_line} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n{rest}").into()
}

fn http_with_body(request_line: &str, body: &str) -> Vec<u8> {
    http(request_line, &format!("Content-Length: {}\r\n\r\n{body}", body.len()))
}

/// Returns the connection once its answers hold `expected`.
async fn converse(what: &str, address: SocketAddr, input: &[u8], expected: &str) -> TcpStream {
    let (mut stream, mut heard) = (TcpStream::connect(address).await.unwrap(), Vec::new());
    // It may close before it has read all.
    let _ = stream.write_all(input).await;
    while !String::from_utf8_lossy(&heard).contains(expected) {
        let read = tokio::time::timeout(WAIT_LIMIT, stream.read_buf(&mut heard)).await;
        let tail = heard[heard.len().saturating_sub(300)..].escape_ascii();
        assert!(matches!(read, Ok(Ok(1..))), "{what}: {read:?}, and no {expected:?} in {tail}");
    }
    stream
}

#[tokio::test]
async fn past_each_limit_the_refusal_names_it() {
    let config = "max_body_bytes = 40000, mq.max_queue_count = 1, amqp { channel_max = 9, max_consumers = 2 }
        mqtt { max_topic_levels = 4, max_subscriptions = 2, max_clientid_len = 23, receive_maximum = 2 }";
    let node = triq().config(config).start();
    converse("set-up", node.resp, b"MQ CREATE q\r\n", "+OK").await;
    let mqtt = |packet: Vec<u8>| (node.mqtt, [mqtt_connect(""), packet].concat());
    let mqtt_publish = |topic, rest: &[u8]| mqtt(mqtt_packet(0x32, &[&mqtt_string(topic), b"\0\x01", rest]));
    let amqp = |frames: &[Vec<u8>]| (node.amqp, [opening(0, ""), frames.concat()].concat());
    let text = "x".repeat(30_000);
    let (name, names) = (&text[..256], |count| (0..count).map(|number: usize| number.to_string()));
    let deep_table = (0..33).fold(Vec::new(), |inner, _| [&b"\x01aF"[..], &long(&inner)].concat());
    // 16,385 empty user properties, after their length.
    let properties = [&b"\x85\x80\x05"[..], &b"\x26\0\0\0\0".repeat(16_385)].concat();
    let unreleased = (1..4).flat_map(|id| mqtt_packet(0x34, &[b"\0\x01t\0", &[id, 0]])).collect();
    let in_amqp_transaction = [publish(8000, b"\0\0"), frame(3, 1, &[0; 8000])].concat().repeat(130);
    let in_resp_transaction = resp(["MQ", "PUBLISH", "q", "payload", &text]).repeat(34);
    let binding = [b"\0\0\x01q\x09amq.topic\xFF", &[b'.'; 255][..], b"\0", &long(b"")].concat();
    let expression = format!(r#"{{"name":"k","topic_filter":"t","key_expression":"{}"}}"#, &text[..1025]);
    let announced = |request_line| (node.http, http(request_line, "Content-Length: 999999999\r\n\r\n"));

    for (what, (address, input), expected) in [
        ("MQTT body", mqtt_publish("$queue/q", &[0; 40_002]), "max_body_bytes"),
        ("RESP body", (node.resp, b"*1\r\n$40001\r\n".into()), "max_body_bytes"),
        ("AMQP body", amqp(&[publish(40_001, b"\0\0")]), "configured max size 40000"),
        ("HTTP publish", announced("POST /api/v5/publish"), "1101908 bytes"),
        ("REST body", announced("POST /api/v5/queues"), "1048576 bytes"),
        ("management body", announced("PUT /api/queues/%2F/q"), "1048576 bytes"),
        ("MQTT packet", mqtt(b"\x30\xFF\xFF\xFF\x01".into()), "mqtt.max_packet_size"),
        ("CONNECT", (node.mqtt, b"\x10\x81\x80\x40\0\x04MQTT\x05\x02\0\0".into()), "CONNECT over 1 MiB"),
        ("AMQP frame", amqp(&[b"\x03\0\x01\0\0\x20\x01".into()]), "{frame_too_large,8193,8184}"),
        ("RESP request", (node.resp, resp([&text[..]; 37])), "1 MiB over max_body_bytes"),
        ("RESP arguments", (node.resp, b"*1048577\r\n".into()), "1048576 arguments"),
        ("inline command", (node.resp, text.repeat(3).into()), "64 KiB"),
        ("MQTT name", mqtt(mqtt_subscribe([format!("$queue/{name}")])), "1 to 255 bytes"),
        ("RESP name", (node.resp, resp(["MQ", "CREATE", name])), "1 to 255 bytes"),
        ("HTTP name", (node.http, http_with_body(&format!("PUT /api/queues/%2F/{name}"), "{}")), "1 to 255 bytes"),
        ("string name", (node.resp, resp(["SET", &text[..4097], ""])), "4096 bytes"),
        ("client identifier", (node.mqtt, mqtt_connect(&text[..24])), "mqtt.max_clientid_len"),
        ("key expression", (node.http, http_with_body("POST /api/v5/queues", &expression)), "1024 bytes"),
        ("MQTT headers", mqtt_publish("t", &properties), "16384 user properties"),
        ("AMQP headers", amqp(&[publish(0, &with_headers(&deep_table))]), "32 levels"),
        ("HTTP headers", (node.http, http("GET /", &format!("X: {}", text.repeat(3)))), "Header Fields Too Large"),
        ("topic depth", mqtt_publish("a/b/c/d/e", b"\0"), "mqtt.max_topic_levels"),
        ("filter depth", mqtt(mqtt_subscribe(["a/b/c/d/#".into()])), "mqtt.max_topic_levels"),
        ("binding depth", amqp(&[method(1, 50, 20, &binding)]), "128 levels"),
        ("MQTT subscriptions", mqtt(mqtt_subscribe(names(3))), "mqtt.max_subscriptions"),
        ("filters in a packet", mqtt(mqtt_subscribe(names(16_385))), "16384 topic filters"),
        ("channel name", (node.resp, resp(["SUBSCRIBE", &text[..1025]])), "1024 bytes"),
        ("RESP subscriptions", (node.resp, resp(["SUBSCRIBE"].into_iter().chain(vec!["c"; 100_001]))), "100000"),
        ("AMQP consumers", amqp(&[1; 3].map(amqp_consume)), "amqp.max_consumers"),
        ("channels", amqp(&[method(10, 20, 10, b"\0")]), "channel_max (9)"),
        ("unfinished publishes", mqtt(unreleased), "Receive Maximum"),
        ("queues", (node.resp, resp(["MQ", "CREATE", "another"])), "mq.max_queue_count"),
        ("AMQP transaction", amqp(&[method(1, 90, 10, b""), in_amqp_transaction]), "limit of 1 MB"),
        ("RESP transaction", (node.resp, [resp(["TXN", "BEGIN"]), in_resp_transaction].concat()), "limit of 1 MB"),
    ] {
        converse(what, address, &input, expected).await;
    }
    // At the limit, and after all of that, it still serves.
    assert_eq!(Mqtt::connect(&node).await.publish(message("$queue/q/c/d", [0; 40_000], 1)).await, 0);
}

#[tokio::test]
async fn a_connection_over_a_limit_is_told_which_in_its_own_protocol() {
    let node = triq().config("limits.max_connections = 2").open_files(512).start();
    let admitted = [Mqtt::connect(&node).await, Mqtt::connect(&node).await];
    for (address, input) in [(node.mqtt, mqtt_connect("")), (node.resp, Vec::new()), (node.amqp, opening(0, ""))] {
        converse("one too many", address, &input, "limits.max_connections").await;
    }
    converse("MQTT 3.1.1", node.mqtt, b"\x10\x0c\0\x04MQTT\x04\x02\0\0\0\0", "\x20\x02\0\x03").await;
    eventually(Some(4.0), async || node.metric("triq_connections_refused_total")).await;
    drop(admitted);
    eventually(true, async || {
        let (mut stream, mut heard) = (TcpStream::connect(node.resp).await.unwrap(), [0; 5]);
        stream.write_all(b"PING\r\n").await.is_ok() && stream.read_exact(&mut heard).await.is_ok() && heard == *b"+PONG"
    })
    .await;

    // Of 512 files, 16 are for HTTP.
    let mut idle = Vec::new();
    for _ in 0..16 {
        idle.push(TcpStream::connect(node.http).await.unwrap());
    }
    converse("HTTP", node.http, &http("GET /metrics", "\r\n"), "as many HTTP connections").await;
    converse("a probe", node.http, &http("GET /readyz", "\r\n"), "200 OK").await;
}

#[tokio::test]
async fn a_listener_may_have_a_limit_of_its_own() {
    let node = triq().config("listeners.tcp.default { bind = 0, max_connections = 1 }").without_flag("--mqtt").start();
    let _admitted = Mqtt::connect(&node).await;
    converse("one too many", node.mqtt, &mqtt_connect(""), "its max_connections").await;
    converse("another listener", node.resp, b"PING\r\n", "+PONG").await;
}

#[tokio::test]
async fn what_expires_while_it_waits_for_a_session_is_counted() {
    let node = triq().start();
    let mut away = persistent("away").to(&node).await;
    away.subscribe("t", 1).await;
    away.disconnect().await;
    let properties = Some(PublishProperties { message_expiry_interval: Some(1), ..Default::default() });
    Mqtt::connect(&node).await.publish(Publish { properties, ..message("t", "brief", 1) }).await;
    eventually(Some(1.0), async || node.metric("triq_topic_messages_dropped_total{reason=\"expired\"}")).await;
}
