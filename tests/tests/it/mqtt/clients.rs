//! Whole clients of each version and transport.

use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use rumqttc::{AsyncClient, Event, MqttOptions, Packet, QoS, v5};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use triq_tests::{eventually, in_time};

use super::*;
use crate::triq;

#[tokio::test]
async fn a_3_1_1_client_works_through_a_queue_at_every_qos() {
    let node = triq().start();
    create_queue(&node, "q", "t", json!({}));
    let (client, mut events) = AsyncClient::new(MqttOptions::new("old", "127.0.0.1", node.mqtt.port()), 10);
    client.subscribe("$queue/q", QoS::ExactlyOnce).await.unwrap();
    for (qos, body) in [(QoS::AtMostOnce, "0"), (QoS::AtLeastOnce, "1"), (QoS::ExactlyOnce, "2")] {
        client.publish("t", qos, false, body).await.unwrap();
    }
    let (mut received, mut is_complete) = (Vec::new(), false);
    while received.len() < 3 || !is_complete {
        match in_time(events.poll()).await.unwrap() {
            Event::Incoming(Packet::Publish(publish)) => received.push((text(&publish.payload), publish.qos)),
            Event::Incoming(Packet::PubComp(_)) => is_complete = true,
            _ => {}
        }
    }
    assert_eq!(received, ["0", "1", "2"].map(|body| (body.into(), QoS::AtLeastOnce)));
    eventually(json!(0), async || get(&node, "/queue/q")["depth"].take()).await;
}

#[tokio::test]
async fn a_version_5_client_gets_its_own_large_message_back() {
    let node = triq().start();
    let mut options = v5::MqttOptions::new("new", "127.0.0.1", node.mqtt.port());
    options.set_max_packet_size(Some(8 << 20)).set_keep_alive(Duration::from_secs(60));
    let (client, mut events) = v5::AsyncClient::new(options, 10);
    let body: Vec<u8> = (0..3_000_000u32).map(|at| (at % 251) as u8).collect();
    client.subscribe("$queue/big/t", v5::mqttbytes::QoS::AtLeastOnce).await.unwrap();
    client.publish("t", v5::mqttbytes::QoS::AtLeastOnce, false, body.clone()).await.unwrap();
    loop {
        if let v5::Event::Incoming(v5::Incoming::Publish(publish)) = in_time(events.poll()).await.unwrap() {
            return assert!(publish.payload == body);
        }
    }
}

#[tokio::test]
async fn a_3_1_client_is_served_and_never_told_of_a_session() {
    let node = triq().start();
    for _ in 0..2 {
        let mut client = Mqtt::dial(&node).await;
        client.write(b"\x10\x0F\0\x06MQIsdp\x03\0\0\0\0\x01c\x8A\x06\0\x01\0\x01t\0\x30\x04\0\x01tx").await;
        for expected in [&b"\x20\x02\0\0"[..], b"\x90\x03\0\x01\0", b"\x30\x04\0\x01tx"] {
            assert_eq!(client.frame().await.unwrap(), expected);
        }
        client.disconnect().await;
    }
}

#[tokio::test]
async fn packets_may_span_websocket_messages() {
    let node = triq().arguments(&["--mqtt-ws", "127.0.0.1:0"]).start();
    let address = node.address_of("mqtt-ws").unwrap();
    let upgrade = async |subprotocols: &str| {
        let mut request = format!("ws://{address}/mqtt").into_client_request().unwrap();
        request.headers_mut().insert("Sec-WebSocket-Protocol", subprotocols.parse().unwrap());
        tokio_tungstenite::client_async(request, tokio::net::TcpStream::connect(address).await.unwrap()).await
    };
    assert!(upgrade("chat").await.is_err());
    let (mut socket, response) = upgrade("chat, mqtt").await.unwrap();
    assert_eq!(response.headers()["Sec-WebSocket-Protocol"], "mqtt");
    let (near, mut far) = tokio::io::duplex(1 << 20);
    tokio::spawn(async move {
        let mut piece = [0; 3];
        loop {
            tokio::select! {
                Ok(bytes @ 1..) = far.read(&mut piece) => socket.send(Message::binary(piece[..bytes].to_vec())).await.unwrap(),
                Some(Ok(message)) = socket.next() => far.write_all(&message.into_data()).await.unwrap(),
                else => return,
            }
        }
    });

    let mut browser = clean("browser").over(Mqtt::new(near)).await;
    browser.subscribe("t", 1).await;
    let large = "x".repeat(200_000);
    Mqtt::connect(&node).await.send_all("t", &["small", &large]).await;

    assert!(browser.bodies(2).await == ["small", &large]);
    assert_eq!(triq().start().address_of("mqtt-ws"), None);
}

#[tokio::test]
async fn a_shutdown_says_why_and_keeps_what_was_confirmed() {
    let mut node = triq().start();
    create_queue(&node, "q", "t", json!({}));
    let mut client = Mqtt::connect(&node).await;
    client.send_all("t", &numbers(0..100)).await;
    node.signal(rustix::process::Signal::TERM);
    assert_eq!(client.dismissal().await, 0x8B);
    assert!(node.wait_for_exit().success());
    node.restart();
    assert_eq!(get(&node, "/queue/q")["depth"], 100);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn an_idle_subscriber_costs_under_8_kib() {
    const CLIENTS: usize = 400;
    let node = triq().start();
    let mut clients = Vec::new();
    let mut resident_kib_with_more = async || {
        for _ in 0..CLIENTS {
            let name = format!("device-{}", clients.len());
            let mut client = clean(&name).to(&node).await;
            client.subscribe(&format!("commands/{name}"), 1).await;
            clients.push(client);
        }
        let status = std::fs::read_to_string(format!("/proc/{}/status", node.pid())).unwrap();
        let line = status.lines().find(|line| line.starts_with("RssAnon:")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap()
    };
    // The first batch pays for all that is made once.
    let (before, after) = (resident_kib_with_more().await, resident_kib_with_more().await);
    assert!(after.saturating_sub(before) < 8 * CLIENTS, "{} bytes each", (after - before) * 1024 / CLIENTS);
}
