//! Clients that never read, never acknowledge or never finish their handshake, against the real binary.

use std::net::SocketAddr;
use std::time::Duration;

use futures_util::SinkExt;
use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use triq_tests::{Triq, WAIT_LIMIT, eventually, in_time};

use crate::amqp::raw::{consume, opening};
use crate::clients::{PROTOCOLS, command, count, receive, send};
use crate::mqtt::{Mqtt, clean};
use crate::triq;

const MIB: u64 = 1 << 20;
/// The largest that a queue keeps in its own memory, and not as a blob.
const BODY_BYTES: usize = 32_000;
pub(crate) const MQTT_CONNECT: &[u8] = b"\x10\x0c\0\x04MQTT\x04\x02\0\0\0\0";

fn with_websocket() -> Triq {
    triq().arguments(&["--mqtt-ws", "127.0.0.1:0"]).start()
}

fn resident_bytes(triq: &Triq) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", triq.pid())).unwrap();
    let kib = status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next());
    kib.unwrap().parse::<u64>().unwrap() * 1024
}

pub(crate) async fn say(address: SocketAddr, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(address).await.unwrap();
    stream.write_all(bytes).await.unwrap();
    stream
}

async fn upgrade(triq: &Triq) -> tokio_tungstenite::WebSocketStream<TcpStream> {
    let address = triq.address_of("mqtt-ws").unwrap();
    let mut request = format!("ws://{address}/mqtt").into_client_request().unwrap();
    request.headers_mut().insert("Sec-WebSocket-Protocol", "mqtt".parse().unwrap());
    tokio_tungstenite::client_async(request, TcpStream::connect(address).await.unwrap()).await.unwrap().0
}

async fn assert_others_are_served(triq: &Triq) {
    command::<()>(triq, "MQ CREATE others").await;
    for via in PROTOCOLS {
        send(via, triq, "others", &["served".into()], "").await.unwrap();
        assert_eq!(receive(via, triq, "others", 1).await[0].0, b"served");
    }
}

/// Returns how much the broker has grown by it for good: the least that it had in the second half. The store's write
/// buffers, of 16 MiB each, come and go meanwhile. `after_each` is given the number of messages in each batch.
async fn publish_mib(triq: &Triq, mib: u64, mut after_each: impl AsyncFnMut(usize)) -> u64 {
    let (mut publisher, batch) = (Mqtt::connect(triq).await, vec![vec![7; BODY_BYTES]; 32]);
    let (before, mut sizes) = (resident_bytes(triq), Vec::new());
    for _ in 0..mib {
        publisher.send_all("t", &batch).await;
        after_each(batch.len()).await;
        sizes.push(resident_bytes(triq));
    }
    println!("resident MiB: {:?}", sizes.iter().step_by(10).map(|size| size / MIB).collect::<Vec<_>>());
    sizes[sizes.len() / 2..].iter().min().unwrap().saturating_sub(before)
}

#[tokio::test]
async fn subscribers_that_never_read_cost_bounded_memory_and_hold_nobody_up() {
    let triq = with_websocket();
    let subscribe = [MQTT_CONNECT, b"\x82\x06\0\x01\0\x01t\0"].concat();
    let mut browser = upgrade(&triq).await;
    browser.send(Message::binary(subscribe.clone())).await.unwrap();
    let _deaf = [say(triq.mqtt, &subscribe).await, say(triq.resp, b"SUBSCRIBE t\r\n").await];
    eventually(3, async || command::<u64>(&triq, "PUBLISH t probe").await).await;
    let mut reader = Mqtt::connect(&triq).await;
    reader.subscribe("t", 0).await;

    let mut read = async |sent| {
        for _ in 0..sent {
            assert_eq!(reader.next().await.payload.len(), BODY_BYTES);
        }
    };
    publish_mib(&triq, 100, &mut read).await;

    let growth = publish_mib(&triq, 200, &mut read).await;

    assert!(growth < 50 * MIB, "it grew by {} MiB", growth / MIB);
    assert!(triq.metric("triq_topic_messages_dropped_total{reason=\"slow_subscriber\"}") > Some(15_000.0));
}

#[tokio::test(flavor = "multi_thread")]
async fn consumers_that_never_read_or_never_acknowledge_cost_bounded_memory() {
    let triq = triq().start();
    crate::mqtt::create_queue(&triq, "q", "t", serde_json::json!({}));
    let mut forgetful = clean("forgetful").window(100).to(&triq).await;
    forgetful.subscribe("$queue/q", 1).await;
    // It has no prefetch limit.
    let consumer = [opening(0, ""), consume(0)].concat();
    let _deaf = [say(triq.amqp, &consumer).await, say(triq.resp, &b"MQ POP q COUNT 10 BLOCK 0\r\n".repeat(200)).await];
    eventually(2, async || count(&triq, "q", "consumers").await).await;
    // While they are alone they get all that they can hold, and the rest stays in the queue.
    publish_mib(&triq, 200, async |_| {}).await;
    let mut due = count(&triq, "q", "ready").await as usize;
    assert!(due > 1000);
    // It reads each batch before the next is sent. Were it to lag, up to 2,048 bodies would wait for it.
    let mut greedy = say(triq.amqp, &consumer).await;
    let mut keep_pace = async |sent| {
        let mut deliveries = (&mut greedy).take(((std::mem::take(&mut due) + sent) * BODY_BYTES) as u64);
        in_time(tokio::io::copy(&mut deliveries, &mut tokio::io::sink())).await.unwrap();
    };
    keep_pace(0).await;

    let growth = publish_mib(&triq, 400, keep_pace).await;

    assert!(growth < 150 * MIB, "it grew by {} MiB", growth / MIB);
    assert_others_are_served(&triq).await;
}

#[tokio::test]
async fn a_client_that_asks_without_reading_the_answers_is_read_no_further() {
    let triq = with_websocket();
    command::<()>(&triq, &format!("SET large {}", "x".repeat(BODY_BYTES))).await;
    let before = resident_bytes(&triq);
    let mut browser = upgrade(&triq).await;
    browser.send(Message::binary(MQTT_CONNECT)).await.unwrap();
    // A mask of zeros leaves the bytes as they are.
    let pings = b"\xC0\0".repeat(60);
    let masked_pings = [&b"\x82\xF8\0\0\0\0"[..], &pings].concat();
    let cancel = crate::amqp::raw::method(1, 60, 30, &[&[255][..], &[b't'; 255], &[0]].concat());
    let floods = [
        (say(triq.mqtt, MQTT_CONNECT).await, pings),
        (browser.into_inner(), masked_pings),
        (say(triq.resp, b"").await, b"BLPOP nothing 0.01\r\n".to_vec()),
        // The same QoS 2 publish again and again, which is answered without being routed.
        (say(triq.mqtt, MQTT_CONNECT).await, b"\x34\x05\0\x01t\0\x01".to_vec()),
        (say(triq.resp, b"").await, b"GET large\r\n".to_vec()),
        (say(triq.amqp, &opening(0, "")).await, cancel),
        (say(triq.http, b"").await, b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n".to_vec()),
    ];

    let stalled = join_all(floods.into_iter().map(async |(mut stream, request)| {
        let requests = request.repeat(1 + 65536 / request.len());
        for _ in 0..2000 {
            match tokio::time::timeout(Duration::from_secs(2), stream.write_all(&requests)).await {
                Ok(written) => written.unwrap(),
                Err(_) => return stream,
            }
        }
        panic!("it read 128 MiB of {:?}", request.escape_ascii().to_string());
    }))
    .await;

    assert_others_are_served(&triq).await;
    let growth = resident_bytes(&triq).saturating_sub(before);
    assert!(growth < 200 * MIB, "{} connections took {} MiB", stalled.len(), growth / MIB);
}

#[tokio::test]
async fn handshakes_that_trickle_cost_little_and_are_cut_off() {
    const EACH: usize = 50;
    let triq = with_websocket();
    let before = resident_bytes(&triq);
    // Each announces as much as it may, and then sends it a byte at a time.
    let beginnings: [(SocketAddr, &[u8]); 5] = [
        (triq.mqtt, b"\x10\xF0\xFF\x3F\0\x04MQTT\x04\x02\0\0"),
        (triq.address_of("mqtt-ws").unwrap(), b"GET /mqtt HTTP/1.1\r\nX: "),
        (triq.resp, b"*1\r\n$16000\r\n"),
        (triq.amqp, b"AMQP\0\0\x09\x01\x01\0\0\0\0\x0F\0"),
        (triq.http, b"GET / HTTP/1.1\r\nX: "),
    ];
    let mut streams = Vec::new();
    for (address, beginning) in beginnings.repeat(EACH) {
        streams.push(say(address, beginning).await);
    }
    let trickles = join_all(streams.into_iter().map(async |mut stream| {
        let mut heard = [0; 1024];
        while !matches!(tokio::time::timeout(Duration::from_secs(1), stream.read(&mut heard)).await, Ok(Ok(0) | Err(_)))
        {
            let _ = stream.write_all(b"x").await;
        }
    }));
    let meanwhile = async {
        in_time(assert_others_are_served(&triq)).await;
        let growth = resident_bytes(&triq).saturating_sub(before);
        assert!(growth < 30 * MIB, "it grew by {} MiB", growth / MIB);
    };
    // The longest time-out is as long as the wait limit.
    tokio::join!(tokio::time::timeout(2 * WAIT_LIMIT, trickles), meanwhile).0.expect("some were never cut off");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_flood_of_connections_leaves_the_store_its_files() {
    let triq = triq().open_files(512).start();
    crate::mqtt::create_queue(&triq, "q", "t", serde_json::json!({}));
    let mut publisher = Mqtt::connect(&triq).await;

    let mut flood = Vec::new();
    for _ in 0..600 {
        flood.push(say(triq.resp, b"").await);
    }

    // Of 512 files, 112 are for clients.
    eventually(Some(489.0), async || triq.metric("triq_connections_refused_total")).await;
    assert!(triq.log().contains("its limit of open files"));
    // Enough for the store to make a new table, blob file and manifest.
    for _ in 0..24 {
        publisher.send_all("t", &vec![vec![7; BODY_BYTES]; 32]).await;
    }
    let blob_files = triq.data_dir().join("keyspaces/1/blobs");
    eventually(true, async || blob_files.read_dir().unwrap().next().is_some()).await;
    drop(flood);
    eventually(Some(0.0), async || triq.metric("triq_connections{protocol=\"resp\"}")).await;
    assert_eq!(count(&triq, "q", "ready").await, 24 * 32);
    assert_others_are_served(&triq).await;
}

#[tokio::test]
async fn past_its_memory_budget_it_holds_publishers_back_and_serves_consumers() {
    let mut first = triq().start();
    command::<()>(&first, "MQ CREATE q").await;
    command::<String>(&first, "MQ PUSH q payload before").await;
    first.stop();
    let folder = first.data_dir();
    let triq = triq().env("TRIQ_LIMITS__MEMORY", "1MB").arguments(&["--data-dir", folder.to_str().unwrap()]).start();
    eventually(Some(1.0), async || triq.metric("triq_alarm{resource=\"memory\"}")).await;

    let message = serde_json::json!({"topic": "$queue/q", "payload": "after"});
    assert_eq!(triq.request("POST", "/api/v5/publish", Some(&message)).0, 503);

    assert_eq!(triq.request("GET", "/readyz", None).0, 200);
    assert_eq!(receive(PROTOCOLS[0], &triq, "q", 1).await[0].0, b"before");
}

#[tokio::test]
async fn a_connection_over_the_limit_is_not_given_the_time_of_a_handshake() {
    let triq = triq().env("TRIQ_LIMITS__MAX_CONNECTIONS", "1").arguments(&["--resp", "proxy://127.0.0.1:0"]).start();
    let mut admitted = say(triq.resp, b"").await;
    // With the same time, this one would be closed after the other.
    tokio::time::sleep(Duration::from_secs(1)).await;
    let mut refused = say(triq.resp, b"").await;

    assert_eq!(in_time(refused.read(&mut [0])).await.unwrap(), 0);

    admitted.write_all(b"PROXY UNKNOWN\r\nPING\r\n").await.unwrap();
    assert_eq!(in_time(admitted.read_u8()).await.unwrap(), b'+');
}

#[tokio::test]
async fn below_the_disk_floor_delayed_messages_and_strings_are_stopped_too() {
    let triq = triq().env("TRIQ_LIMITS__FREE_DISK", "1000TB").start();
    eventually(Some(1.0), async || triq.metric("triq_alarm{resource=\"disk\"}")).await;
    let error = crate::resp::try_call::<()>(&mut crate::resp::connect(&triq), "SET k v").unwrap_err();
    assert_eq!(error.code(), Some("OOM"));
    let mut client = Mqtt::connect(&triq).await;

    client.send_all("$delayed/1000/t", &["the last that is read"]).await;

    assert!(tokio::time::timeout(Duration::from_millis(500), client.ping()).await.is_err());
}
