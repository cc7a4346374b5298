//! Frames written by hand: bad input, exact bytes, and time-outs on virtual time.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::time::Instant;
use triq_core::{Broker, BrokerOptions, Clock, MessageId, QueueSpec, Timestamp};
use triq_storage::{Fault, MemoryStore};

use super::*;

pub(crate) fn frame(kind: u8, channel: u16, payload: &[u8]) -> Vec<u8> {
    [&[kind][..], &channel.to_be_bytes(), &(payload.len() as u32).to_be_bytes(), payload, b"\xce"].concat()
}

pub(crate) fn method(channel: u16, class: u8, id: u8, fields: &[u8]) -> Vec<u8> {
    frame(1, channel, &[&[0, class, 0, id], fields].concat())
}

pub(crate) fn long(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

/// The method and header that publish to the queue `q` on channel 1.
pub(crate) fn publish(size: u64, properties: &[u8]) -> Vec<u8> {
    let header = [b"\0\x3c\0\0", &size.to_be_bytes()[..], properties].concat();
    [method(1, 60, 40, b"\0\0\0\x01q\0"), frame(2, 1, &header)].concat()
}

pub(crate) fn with_headers(table: &[u8]) -> Vec<u8> {
    [&b"\x20\0"[..], &long(table)].concat()
}

pub(crate) fn consume(flags: u8) -> Vec<u8> {
    method(1, 60, 20, &[b"\0\0\x01q\x01t", &[flags][..], &long(b"")].concat())
}

/// All that a client sends until it has channel 1 open.
pub(crate) fn opening(heartbeat: u8, product: &str) -> Vec<u8> {
    opening_with_channels(heartbeat, product, 9)
}

pub(crate) fn opening_with_channels(heartbeat: u8, product: &str, channel_max: u16) -> Vec<u8> {
    let properties = long(&table::from_json(json!({ "product": product }).as_object().unwrap()).unwrap());
    let start_ok = [&properties[..], b"\x05PLAIN", &long(b"\0guest\0guest"), b"\x05en_US"].concat();
    let tune_ok = method(0, 10, 31, &[&channel_max.to_be_bytes()[..], &[0, 0, 0x20, 0, 0, heartbeat]].concat());
    let opens = [method(0, 10, 40, b"\x01/\0\0"), method(1, 20, 10, b"\0")].concat();
    [b"AMQP\0\0\x09\x01".to_vec(), method(0, 10, 11, &start_ok), tune_ok, opens].concat()
}

/// A broker that has the queue `q`.
pub(crate) async fn broker() -> Broker {
    broker_and_store().await.0
}

pub(crate) async fn broker_and_store() -> (Broker, Arc<MemoryStore>) {
    let (clock, store) = (Clock::virtual_from(Timestamp(1_000_000)), Arc::<MemoryStore>::default());
    let broker = Broker::start(BrokerOptions { clock, ..BrokerOptions::new(store.clone()) }).await.unwrap();
    broker.queues().declare("/", "q", QueueSpec::default()).await.unwrap();
    (broker, store)
}

pub(crate) async fn ready(broker: &Broker) -> u64 {
    // On virtual time, this returns once all else is idle.
    tokio::time::sleep(Duration::from_secs(1)).await;
    broker.queues().inspect(broker.queues().get("/", "q").unwrap().id).await.unwrap().ready.count
}

struct Raw(DuplexStream);

impl Raw {
    fn dial(broker: &Broker) -> Self {
        let (near, far) = tokio::io::duplex(64 << 10);
        tokio::spawn(triq_amqp::serve(far, ([127, 0, 0, 1], 1).into(), broker.clone()));
        Self(near)
    }

    /// With channel 1 open.
    async fn open(broker: &Broker, heartbeat: u8, product: &str) -> Self {
        let mut raw = Self::dial(broker);
        raw.write(&opening(heartbeat, product)).await;
        while raw.read().await.unwrap().1 != 1 {}
        raw
    }

    async fn write(&mut self, bytes: &[u8]) {
        self.0.write_all(bytes).await.unwrap();
    }

    /// The type, channel and payload of the next frame, unless the connection ends.
    async fn read(&mut self) -> Option<(u8, u16, Vec<u8>)> {
        let (kind, channel) = (self.0.read_u8().await.ok()?, self.0.read_u16().await.unwrap());
        let mut payload = vec![0; self.0.read_u32().await.unwrap() as usize + 1];
        self.0.read_exact(&mut payload).await.unwrap();
        assert_eq!(payload.pop(), Some(0xCE));
        Some((kind, channel, payload))
    }

    /// The channel, code and text of the next close.
    async fn closed(&mut self) -> (u16, u16, String) {
        loop {
            if let (1, channel, payload) = self.read().await.unwrap()
                && let [0, 10, 0, 50, high, low, length, text @ ..] | [0, 20, 0, 40, high, low, length, text @ ..] =
                    &payload[..]
            {
                let text = String::from_utf8(text[..usize::from(*length)].into()).unwrap();
                return (channel, u16::from_be_bytes([*high, *low]), text);
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn bad_input_closes_its_channel_or_connection_and_no_other() {
    let broker = broker().await;
    let mut bystander = Raw::open(&broker, 0, "").await;
    let deep = (0..1000).fold(Vec::new(), |inner, _| [&b"\x01aF"[..], &long(&inner)].concat());
    for (input, channel, code, text) in [
        (b"\x03\0\x01\xff\xff\xff\xff".to_vec(), 0, 501, "frame_too_large"),
        (b"\x08\0\0\0\0\0\0\0".to_vec(), 0, 501, "invalid_frame_end_marker"),
        (method(1, 99, 1, b""), 0, 501, "cannot decode"),
        (method(1, 50, 10, &[b"\0\0\x01z\0", &long(&deep)[..]].concat()), 0, 501, "cannot decode"),
        ([publish(1, b"\0\0"), frame(3, 1, b"ab")].concat(), 0, 501, "longer than its header says"),
        (publish(0, &with_headers(&deep)), 0, 502, "nested too deeply"),
        (publish(0, &with_headers(b"\x01aU\0\0")), 0, 502, "unknown field type 'U'"),
        (publish(0, b"\x80\0\x09x"), 0, 502, "runs past the end"),
        (method(1, 60, 81, b""), 0, 501, "cannot decode"),
        (method(2, 60, 70, b"\0\0\x01q\0"), 0, 504, "expected 'channel.open'"),
        (method(1, 20, 10, b"\0"), 0, 504, "second 'channel.open' seen"),
        (frame(3, 1, b"body"), 0, 505, "expected method frame"),
        ([publish(1, b"\0\0"), publish(1, b"\0\0")].concat(), 0, 505, "expected content body"),
        (method(10, 20, 10, b"\0"), 0, 530, "channel_max"),
        ([consume(0), consume(0)].concat(), 0, 530, "attempt to reuse consumer tag 't'"),
        (method(1, 60, 40, b"\0\0\0\x01q\x02"), 0, 540, "immediate=true"),
        (method(1, 60, 10, b"\0\0\0\x01\0\0\0"), 0, 540, "prefetch_size!=0 (1)"),
        (method(1, 60, 110, b"\0"), 0, 540, "requeue=false"),
        (method(1, 20, 20, b"\0"), 0, 540, "active=false"),
        (method(1, 60, 80, b"\0\0\0\0\0\0\0\x09\0"), 1, 406, "unknown delivery tag 9"),
        (publish(1 << 40, b"\0\0"), 1, 406, "message size 1099511627776 is larger than configured max size 67108864"),
        (method(1, 60, 70, b"\0\0\x03a\0b\0"), 1, 404, "no queue 'a\u{fffd}b'"),
    ] {
        let mut raw = Raw::open(&broker, 0, "").await;
        raw.write(&input).await;
        let closed = raw.closed().await;
        assert!((closed.0, closed.1) == (channel, code) && closed.2.contains(text), "{text}: {closed:?}");
        if channel == 0 {
            assert_eq!(raw.read().await, None);
        }
    }
    bystander.write(&publish(0, b"\0\0")).await;
    assert_eq!(ready(&broker).await, 1);
}

#[tokio::test(start_paused = true)]
async fn properties_come_back_byte_for_byte_however_the_frames_arrive() {
    let broker = broker().await;
    let mut raw = Raw::open(&broker, 0, "").await;
    let mut table = b"\x01zt\x01\x01zb\xff\x02\xff\0V".to_vec();
    for (tag, width) in [
        (b'B', 1),
        (b's', 2),
        (b'u', 2),
        (b'I', 4),
        (b'i', 4),
        (b'f', 4),
        (b'D', 5),
        (b'l', 8),
        (b'L', 8),
        (b'd', 8),
        (b'T', 8),
    ] {
        table.extend([&[1, tag, tag][..], &[0xfe; 8][..width]].concat());
    }
    for (tag, value) in [(b'S', &b"\xff\0"[..]), (b'x', b"\0"), (b'A', b"t\0V"), (b'F', b"\x01bV\x01aV")] {
        table.extend([&[1, tag, tag][..], &long(value)].concat());
    }
    let properties = [&b"\xa4\0\x01\xff"[..], &long(&table), b"\x02\0\xfe"].concat();
    let message = [publish(4, &properties), frame(3, 1, b"body")].concat();
    raw.write(&consume(0b1010)).await;
    for cut in 0..message.len() {
        raw.write(&message[..cut]).await;
        tokio::time::sleep(Duration::from_millis(1)).await;
        raw.write(&message[cut..]).await;
        let [_, header, body] = [raw.read().await, raw.read().await, raw.read().await].map(|frame| frame.unwrap().2);
        assert_eq!((&header[12..], &body[..]), (&properties[..], &b"body"[..]));
    }
}

#[tokio::test(start_paused = true)]
async fn a_wrong_header_is_answered_with_the_right_one_and_a_slow_handshake_is_ended() {
    let broker = broker().await;
    for (input, answer, seconds) in [(&b"GET / HTTP/1.1\r\n"[..], &b"AMQP\0\0\x09\x01"[..], 0), (b"AMQ", b"", 10)] {
        let (mut raw, start, mut said) = (Raw::dial(&broker), Instant::now(), Vec::new());
        raw.write(input).await;
        raw.0.read_to_end(&mut said).await.unwrap();
        assert_eq!((&said[..], start.elapsed().as_secs()), (answer, seconds));
    }
}

#[tokio::test(start_paused = true)]
async fn heartbeats_keep_a_connection_and_two_missed_ones_end_it() {
    let broker = broker().await;
    let mut raw = Raw::open(&broker, 10, "").await;
    for _ in 0..10 {
        assert_eq!(raw.read().await, Some((8, 0, Vec::new())));
        raw.write(&frame(8, 0, b"")).await;
    }
    let silent_since = Instant::now();
    while raw.read().await.is_some() {}
    assert_eq!(silent_since.elapsed().as_secs(), 20);
}

#[tokio::test(start_paused = true)]
async fn heartbeats_go_on_while_the_store_is_slow() {
    let declare = method(1, 50, 10, &[b"\0\0\x01z\x02", &long(b"")[..]].concat());
    let large = [publish(40_000, b"\0\0"), frame(3, 1, &[0; 4000]).repeat(10)].concat();
    for input in [declare, large] {
        let (broker, store) = broker_and_store().await;
        let mut raw = Raw::open(&broker, 2, "").await;
        raw.read().await.unwrap();

        store.inject(Fault::Stall(Duration::from_secs(12)));
        raw.write(&input).await;
        for _ in 0..30 {
            let next = tokio::time::timeout(Duration::from_secs(2), raw.read()).await;
            assert!(matches!(next, Ok(Some(_))), "{next:?}");
            raw.write(&frame(8, 0, b"")).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_acknowledgement_may_take_thirty_minutes() {
    let broker = broker().await;
    let (mut raw, start) = (Raw::open(&broker, 0, "").await, Instant::now());
    raw.write(&[publish(0, b"\0\0"), consume(0)].concat()).await;
    let (channel, code, _) = raw.closed().await;
    assert_eq!((channel, code, start.elapsed().as_secs(), ready(&broker).await), (1, 406, 1800, 1));
}

#[tokio::test(start_paused = true)]
async fn a_consumer_that_never_reads_leaves_the_backlog_in_its_queue() {
    let broker = broker().await;
    let mut publisher = Raw::open(&broker, 0, "").await;
    publisher.write(&[publish(1000, b"\0\0"), frame(3, 1, &[0; 1000])].concat().repeat(6000)).await;
    assert_eq!(ready(&broker).await, 6000);
    let mut deaf = Raw::open(&broker, 0, "").await;
    deaf.write(&consume(0)).await;
    assert!((3000..6000).contains(&ready(&broker).await));
    drop(deaf);
    assert_eq!(ready(&broker).await, 6000);
}

#[tokio::test(start_paused = true)]
async fn kombu_can_raise_the_prefetch_of_a_running_consumer() {
    for (product, left) in [("py-amqp", 2), ("any other", 4)] {
        let broker = broker().await;
        let mut raw = Raw::open(&broker, 0, product).await;
        let prefetch = |count| method(1, 60, 10, &[0, 0, 0, 0, 0, count, 0]);
        raw.write(&[publish(0, b"\0\0").repeat(5), prefetch(1), consume(0), prefetch(3)].concat()).await;
        assert_eq!(ready(&broker).await, left);
    }
}

#[tokio::test(start_paused = true)]
async fn a_mandatory_publish_in_a_transaction_is_returned_before_the_commit_is_answered() {
    let broker = broker().await;
    let mut raw = Raw::open(&broker, 0, "").await;
    let mandatory = [method(1, 60, 40, b"\0\0\0\x01z\x01"), frame(2, 1, b"\0\x3c\0\0\0\0\0\0\0\0\0\0\0\0")].concat();
    raw.write(&[method(1, 90, 10, b""), mandatory, method(1, 90, 20, b"")].concat()).await;
    for start in [[0, 90, 0, 11], [0, 60, 0, 50], [0, 60, 0, 0], [0, 90, 0, 21]] {
        assert_eq!(raw.read().await.unwrap().2[..4], start);
    }
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_confirms_what_it_has_read_and_then_says_why_it_closes() {
    let broker = broker().await;
    let mut raw = Raw::open(&broker, 0, "").await;
    raw.write(&[method(1, 85, 10, b"\0"), publish(0, b"\0\0")].concat()).await;
    raw.read().await.unwrap();
    tokio::spawn(async move { broker.shut_down().await });
    assert_eq!(raw.read().await.unwrap().2, b"\0\x3c\0\x50\0\0\0\0\0\0\0\x01\0");
    let (_, code, text) = raw.closed().await;
    assert_eq!(
        (code, text.as_str()),
        (320, "CONNECTION_FORCED - broker forced connection closure with reason 'shutdown'")
    );
}

#[tokio::test(start_paused = true)]
async fn a_delivery_that_was_never_written_spends_no_attempt() {
    let broker = broker().await;
    let queue = broker.queues().get("/", "q").unwrap();
    broker.queues().update(&queue, |spec| spec.max_deliveries = Some(1)).await.unwrap();
    let mut deaf = Raw::open(&broker, 0, "").await;
    deaf.write(&[publish(8000, b"\0\0"), frame(3, 1, &[0; 8000])].concat().repeat(30)).await;
    deaf.write(&consume(0)).await;
    assert_eq!(ready(&broker).await, 0);
    drop(deaf);
    // The pipe took eight, and the start of a ninth.
    assert_eq!(ready(&broker).await, 21);
}

#[tokio::test(start_paused = true)]
async fn publishes_that_come_together_keep_their_own_properties_and_limits() {
    let broker = broker().await;
    broker.topology().set_settings(vec![("max_body_bytes".into(), Some(8.into()))]).await.unwrap();
    let mut raw = Raw::open(&broker, 0, "p").await;
    // Runs of three, and enough of them to be flushed in parts.
    let sent: Vec<(String, u8)> = (0..700u32).map(|number| (number.to_string(), (number / 3 % 2) as u8)).collect();
    let frames = |body: &str, priority| [publish(body.len() as u64, &[8, 0, priority]), frame(3, 1, body.as_bytes())];
    let mut input: Vec<_> = sent.iter().flat_map(|(body, priority)| frames(body, *priority)).collect();
    input.extend([frames("too large", 1), frames("after", 1)].concat());
    raw.write(&input.concat()).await;

    assert_eq!(raw.closed().await.2, "PRECONDITION_FAILED - message size 9 is larger than configured max size 8");
    assert_eq!(ready(&broker).await, 700);
    let queue = broker.queues().get("/", "q").unwrap().id;
    let stored = broker.queues().peek(queue, MessageId::MIN..=MessageId::MAX, 1000).await.unwrap();
    let stored = stored.iter().map(|it| it.message.parts());
    assert_eq!(Vec::from_iter(stored.map(|it| (String::from_utf8_lossy(it.body).into_owned(), it.priority))), sent);
}
