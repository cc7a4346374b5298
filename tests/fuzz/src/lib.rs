//! What the fuzzers of the three protocols share: a broker on virtual time, and connections to it in memory.
//!
//! Input goes through the real adapter into real queues. It is then read back through every protocol, since a message
//! that one accepts must not break another.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use triq_core::{Broker, BrokerOptions, Clock, Protocol, QueueSpec, Settings, Timestamp};
use triq_storage::MemoryStore;

/// Keeps a small input from asking for much memory.
const BODY_BYTES_MAX: u32 = 64 << 10;
/// How long the broker may be silent before its answers count as complete.
const QUIET: Duration = Duration::from_millis(200);
const ANSWER_BYTES_MAX: usize = 1 << 20;

pub fn amqp_frame(kind: u8, channel: u8, payload: &[u8]) -> Vec<u8> {
    [&[kind, 0, channel][..], &(payload.len() as u32).to_be_bytes(), payload, b"\xCE"].concat()
}

/// From the protocol header to an open channel 1.
pub fn amqp_opening() -> Vec<u8> {
    let start_ok = amqp_frame(1, 0, b"\0\x0A\0\x0B\0\0\0\0\x05PLAIN\0\0\0\x04\0a\0b\0");
    let tune_ok = amqp_frame(1, 0, b"\0\x0A\0\x1F\0\x09\0\0\x10\0\0\0");
    let open = amqp_frame(1, 0, b"\0\x0A\0\x28\x01/\0\0");
    [b"AMQP\0\0\x09\x01".to_vec(), start_ok, tune_ok, open, amqp_frame(1, 1, b"\0\x14\0\x0A\0")].concat()
}

pub const MQTT_5_CONNECT: &[u8] = b"\x10\x0E\0\x04MQTT\x05\x02\0\0\0\0\x01c";

/// Sends `input` in pieces of at most `piece_bytes` to a new broker, whose queue `q` collects every topic.
pub fn serve(protocol: Protocol, input: &[u8], piece_bytes: usize) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.expect("a runtime").block_on(async {
        let settings = Settings { max_body_bytes: BODY_BYTES_MAX, ..Settings::default() };
        let clock = Clock::virtual_from(Timestamp(1_800_000_000_000));
        let store = Arc::new(MemoryStore::new());
        // Starting all of the shards would take longer than any input.
        triq_core::testing::use_few_shards(&*store, 2).await;
        let options = BrokerOptions { settings, clock, ..BrokerOptions::new(store) };
        let broker = Broker::start(options).await.expect("a broker");
        let spec = QueueSpec { topic_filter: Some("#".into()), ..QueueSpec::default() };
        let queue = broker.queues().declare("/", "q", spec).await.expect("a queue").queue.id;

        converse(&broker, protocol, input, piece_bytes).await;

        if broker.queues().inspect(queue).await.is_ok_and(|stats| stats.ready.count > 0) {
            let consume = amqp_frame(1, 1, b"\0\x3C\0\x14\0\0\x01q\0\0\0\0\0\0");
            for (protocol, input) in [
                (Protocol::Resp, b"MQ PEEK q\r\n".to_vec()),
                (Protocol::Amqp, [amqp_opening(), consume].concat()),
                (Protocol::Mqtt, [MQTT_5_CONNECT, b"\x82\x0E\0\x01\0\0\x08$queue/q\x01"].concat()),
            ] {
                assert!(converse(&broker, protocol, &input, 4096).await > 0, "{protocol:?} is no longer served");
            }
        }
        assert_eq!(broker.unready_reason(), None);
        broker.halt();
    });
}

/// Returns how many bytes came back.
async fn converse(broker: &Broker, protocol: Protocol, input: &[u8], piece_bytes: usize) -> usize {
    let ((near, far), peer) = (tokio::io::duplex(piece_bytes), ([127, 0, 0, 1], 1).into());
    match protocol {
        Protocol::Mqtt => tokio::spawn(triq_mqtt::serve(far, peer, broker.clone())),
        Protocol::Amqp => tokio::spawn(triq_amqp::serve(far, peer, broker.clone())),
        _ => tokio::spawn(triq_resp::serve(far, peer, broker.clone())),
    };
    let (mut reader, mut writer) = tokio::io::split(near);
    let listen = async {
        let (mut heard, mut buffer) = (0, [0; 4096]);
        while heard < ANSWER_BYTES_MAX
            && let Ok(Ok(read @ 1..)) = tokio::time::timeout(QUIET, reader.read(&mut buffer)).await
        {
            heard += read;
        }
        heard
    };
    // The broker may have closed the connection, or be waiting in a blocking command.
    tokio::join!(tokio::time::timeout(QUIET, writer.write_all(input)), listen).1
}

/// Cuts input into parts of a selector, a length and that many bytes, so that a mutation seldom breaks the framing.
pub fn parts(mut input: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    std::iter::from_fn(move || {
        let [selector, length] = *input.split_off(..2)?.first_chunk()?;
        Some((selector, input.split_off(..input.len().min(length.into()))?))
    })
}

/// The first byte of an input chooses how it is split.
pub fn piece_bytes(choice: u8) -> usize {
    [4096, 4096, 64, 7][usize::from(choice >> 6)]
}
