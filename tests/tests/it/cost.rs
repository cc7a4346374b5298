//! Below a limit, cost grows no faster than the input.
//!
//! A broker, its adapters and their clients run on the test's own thread, on virtual time, and what that thread
//! allocates is counted. So the figures are the same on any machine, however busy.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use triq_core::{Broker, BrokerOptions, Clock, QueueSpec, Timestamp};
use triq_storage::MemoryStore;

use crate::amqp::raw::{frame, method, opening_with_channels, publish, with_headers};
use crate::clients::Via;
use crate::limits::{amqp_consume, mqtt_connect, mqtt_packet, mqtt_string, mqtt_subscribe, resp};

/// Buffers grow by doubling, so ten times the input may take twenty times the bytes. A square would take a hundred.
const FACTOR_MAX: u64 = 25;

/// What some connections say, all at once.
type Script = Vec<(Via, Vec<u8>)>;
/// What grows, its usual size, and the script for a size.
type Case<'a> = (&'a str, usize, &'a dyn Fn(usize) -> Script);

/// Input arrives in small pieces, as a parser that starts again for each would hate. Returns the bytes that came back.
async fn converse(broker: Broker, via: Via, input: Vec<u8>) -> usize {
    let ((near, far), peer) = (tokio::io::duplex(1024), ([127, 0, 0, 1], 1).into());
    match via {
        Via::Mqtt => tokio::spawn(triq_mqtt::serve(far, peer, broker)),
        Via::Resp => tokio::spawn(triq_resp::serve(far, peer, broker)),
        Via::Amqp => tokio::spawn(triq_amqp::serve(far, peer, broker)),
    };
    let (mut reader, mut writer) = tokio::io::split(near);
    let listen = async {
        let (mut heard, mut buffer) = (0, [0; 1024]);
        while let Ok(read) = tokio::time::timeout(Duration::from_secs(1), reader.read(&mut buffer)).await {
            heard += Some(read.unwrap()).filter(|read| *read > 0).expect("the broker closed the connection");
        }
        heard
    };
    let (written, heard) = tokio::join!(writer.write_all(&input), listen);
    written.map(|()| heard).unwrap()
}

/// The allocations, the bytes allocated, and the bytes answered or stored.
fn cost(script: Script) -> [u64; 3] {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let store = Arc::new(MemoryStore::new());
    let broker = runtime.block_on(async {
        let clock = Clock::virtual_from(Timestamp(1_000_000));
        let broker = Broker::start(BrokerOptions { clock, ..BrokerOptions::new(store.clone()) }).await.unwrap();
        let spec = QueueSpec { topic_filter: Some("t/#".into()), ..QueueSpec::default() };
        broker.queues().declare("/", "q", spec).await.unwrap();
        broker
    });
    let mut heard = 0;
    let allocated = allocation_counter::measure(|| {
        runtime.block_on(async {
            let tasks = script.into_iter().map(|(via, input)| converse(broker.clone(), via, input));
            heard = tasks.collect::<tokio::task::JoinSet<_>>().join_all().await.into_iter().sum();
        });
    });
    broker.halt();
    let stored: usize = store.entries().iter().map(|(_, value)| value.len()).sum();
    [allocated.count_total, allocated.bytes_total, (heard + stored) as u64]
}

fn mqtt(packets: Vec<u8>) -> Script {
    vec![(Via::Mqtt, [mqtt_connect(""), packets].concat())]
}

fn mqtt_publish(topic: &str, properties: &[u8], body: &[u8]) -> Script {
    // A packet's length is written as that of its properties is.
    mqtt(mqtt_packet(0x32, &[&mqtt_string(topic), b"\0\x01", &mqtt_packet(0, &[properties])[1..], body]))
}

fn amqp(frames: impl IntoIterator<Item = Vec<u8>>) -> Script {
    vec![(Via::Amqp, [opening_with_channels(0, "", 2047)].into_iter().chain(frames).flatten().collect())]
}

fn amqp_publish(body_bytes: usize) -> Vec<u8> {
    [publish(body_bytes as u64, b"\0\0"), frame(3, 1, &[0; 100]).repeat(body_bytes / 100)].concat()
}

fn redis(commands: impl IntoIterator<Item = Vec<u8>>) -> Script {
    vec![(Via::Resp, commands.into_iter().flatten().collect())]
}

fn in_resp_transaction(count: usize) -> Script {
    let publishes = resp(["MQ", "PUBLISH", "q", "payload", "x"]).repeat(count);
    redis([resp(["TXN", "BEGIN"]), publishes, resp(["TXN", "COMMIT"])])
}

#[test]
fn ten_times_the_input_costs_about_ten_times_as_much() {
    let text = |bytes| "x".repeat(bytes);
    let cases: [Case<'_>; 19] = [
        ("MQTT body", 100_000, &|bytes| mqtt_publish("t", b"", &vec![0; bytes])),
        ("RESP body", 100_000, &|bytes| redis([resp(["MQ", "PUSH", "q", "payload", &text(bytes)])])),
        ("AMQP body", 100_000, &|bytes| amqp([amqp_publish(bytes)])),
        ("name", 25, &|bytes| {
            // Listed often, since what else is stored varies by more than a short name takes.
            redis([resp(["MQ", "CREATE", &text(bytes.max(2))]), resp(["KEYS", "*"]).repeat(20)])
        }),
        ("MQTT headers", 100, &|count| mqtt_publish("t", &b"\x26\0\x01a\0\x01b".repeat(count), b"")),
        ("AMQP headers", 100, &|count| amqp([publish(0, &with_headers(&b"\x01aI\0\0\0\x01".repeat(count)))])),
        ("RESP fields", 100, &|count| {
            redis([resp([&["MQ", "PUSH", "q", "a", "b"][..], &["a", "b"].repeat(count)].concat())])
        }),
        ("topic depth", 12, &|levels| mqtt_publish(&format!("t{}", "/level".repeat(levels)), b"", b"")),
        ("MQTT subscriptions", 300, &|count| mqtt(mqtt_subscribe((0..=count).map(|number| format!("a/{number}/#"))))),
        ("RESP subscriptions", 300, &|count| redis((0..count).map(|number| resp(["SUBSCRIBE", &number.to_string()])))),
        ("MQTT subscriptions to a queue", 100, &|count| {
            mqtt(mqtt_subscribe((0..=count).map(|number| format!("$queue/q/{number}"))))
        }),
        ("AMQP consumers on one channel", 100, &|count| amqp((0..count).map(|_| amqp_consume(1)))),
        ("AMQP consumers with one prefetch for all", 100, &|count| {
            amqp([method(1, 60, 10, b"\0\0\0\0\x03\xE8\x01"), amqp_consume(1).repeat(count)])
        }),
        ("AMQP consumers, a channel each", 100, &|count| {
            amqp((2..count as u16 + 2).flat_map(|channel| [method(channel, 20, 10, b"\0"), amqp_consume(channel)]))
        }),
        ("channels", 200, &|count| amqp((0..count).map(|number| method(number as u16 + 2, 20, 10, b"\0")))),
        ("MQTT connections", 50, &|count| vec![mqtt(mqtt_subscribe(["$queue/q".into()])); count].concat()),
        ("AMQP connections", 50, &|count| vec![amqp([amqp_consume(1)]); count].concat()),
        ("AMQP transaction", 300, &|count| {
            amqp([method(1, 90, 10, b""), amqp_publish(100).repeat(count), method(1, 90, 20, b"")])
        }),
        ("RESP transaction", 300, &in_resp_transaction),
    ];
    let mut too_dear = Vec::new();
    for (what, usual, script) in cases {
        let [none, usual, tenfold] = [0, usual, 10 * usual].map(|size| cost(script(size)));
        let [usual, tenfold] = [usual, tenfold].map(|cost| [0, 1, 2].map(|kind| cost[kind].saturating_sub(none[kind])));
        println!("{what}: {usual:?}, and for ten times as much {tenfold:?}");
        assert!(tenfold[2] > 5 * usual[2], "{what}: the larger input was not all served");
        // A few allocations come and go with the order of a hash table.
        let is_in_proportion =
            tenfold[0] <= FACTOR_MAX * (usual[0] + 10) && tenfold[1] <= FACTOR_MAX * (usual[1] + 1000);
        too_dear.extend((!is_in_proportion).then_some(what));
    }
    assert!(too_dear.is_empty(), "{too_dear:?}");
}
