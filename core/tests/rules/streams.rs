//! Streams: the log, its readers and its retention.

use serde_json::json;
use triq_core::*;

use crate::gate::Gated;
use crate::world::*;

pub(crate) fn stream(edit: impl FnOnce(&mut QueueSpec)) -> QueueSpec {
    let mut spec = QueueSpec::stream();
    edit(&mut spec);
    spec
}

impl User {
    /// All that a new reader gets at once, each with its offset.
    async fn replay(&mut self, start: StreamStart) -> Vec<(u64, String)> {
        let stream = self.broker.queues().get(DEFAULT_VHOST, "q").unwrap().id;
        let reader = self.client.read_stream(stream, start, None, ConsumeOptions::default()).await.unwrap();
        let mut read = Vec::new();
        for _ in 0..20 {
            self.client.flush().await;
            pass(1).await;
            while let Some(Event::Delivery(_, delivery)) = self.client.next_event() {
                read.push((self.client.stream_place(reader).unwrap().offset, body(&delivery)));
            }
        }
        self.client.close_consumer(reader);
        read
    }
}

fn entries(offsets: std::ops::Range<u64>) -> Vec<(u64, String)> {
    offsets.map(|offset| (offset, offset.to_string())).collect()
}

#[tokio::test(start_paused = true)]
async fn a_reader_begins_exactly_where_it_asks_or_at_the_nearer_end() {
    let mut world = World::with(stream(|spec| spec.max_length = Some(2500))).await;
    let mut times = Vec::new();
    for first in (0..3000).step_by(100) {
        times.push(world.broker().now());
        world.user().send("q", &numbers(first..first + 100)).await;
        pass(700).await;
    }
    // Once from memory, and once from the store.
    for _ in 0..2 {
        for (start, first) in [
            (StreamStart::First, 500),
            (StreamStart::Last, 2999),
            (StreamStart::Next, 3000),
            (StreamStart::Offset(0), 500),
            (StreamStart::Offset(1234), 1234),
            (StreamStart::Offset(2900), 2900),
            (StreamStart::Offset(u64::MAX), 3000),
            (StreamStart::Time(times[17]), 1700),
            (StreamStart::Time(Timestamp(0)), 500),
            (StreamStart::Time(Timestamp(u64::MAX)), 3000),
        ] {
            assert_eq!(world.user().replay(start).await, entries(first..3000), "{start:?}");
        }
        world.crash().await;
    }
}

#[tokio::test(start_paused = true)]
async fn finding_an_offset_reads_a_small_part_of_the_log() {
    let mut world = World::with(QueueSpec::stream()).await;
    for _ in 0..400 {
        world.user().send("q", &["x".repeat(1000), "y".repeat(1000)]).await;
        pass(5).await;
    }
    world.crash().await;
    let before = world.store.bytes_read();
    let after = world.broker().streams().seek(world.id("q"), StreamStart::Offset(511)).await.unwrap();
    assert!(world.store.bytes_read() - before < 80_000, "{}", world.store.bytes_read() - before);
    assert_eq!(world.broker().streams().read(world.id("q"), after.next(), 1).await.unwrap()[0].place.offset, 511);
}

#[tokio::test(start_paused = true)]
async fn readers_of_the_tail_are_woken_share_its_memory_and_keep_to_their_windows() {
    let world = World::cluster(3).await;
    let stream = world.declare("q", QueueSpec::stream()).await;
    let mut readers = Vec::new();
    for node in 0..3 {
        let (mut user, options) = (world.user_on(node), ConsumeOptions { limit: Some(2), ..ConsumeOptions::default() });
        let is_odd: StreamFilter = Box::new(|parts| parts.body[0] % 2 == 1);
        let reader = user.client.read_stream(stream, StreamStart::Next, Some(is_odd), options).await.unwrap();
        assert!(user.received().await.is_empty());
        readers.push((user, reader));
    }
    let before = world.store.bytes_read();
    world.user().send("q", &[numbers(0..7), vec!["0".repeat(20_000)]].concat()).await;
    for (user, reader) in &mut readers {
        let first = user.received().await;
        assert_eq!(bodies(&first), ["1", "3"]);
        user.settle(*reader, &first, Settlement::Reject).await;
        assert_eq!(bodies(&user.received().await), ["5"]);
    }
    assert!(world.store.bytes_read() - before < 20_000, "the tail was read from the store");
    assert_eq!(world.ready("q").await, 8);

    world.broker().queues().delete(stream, DeleteIf::default()).await.unwrap();
    for (user, reader) in &mut readers {
        assert!(matches!(user.events().await[..], [Event::Ended(ended)] if ended == *reader));
    }
}

#[tokio::test(start_paused = true)]
async fn a_reader_that_has_gone_lets_its_stream_be_unloaded() {
    let world = World::with(QueueSpec::stream()).await;
    assert_eq!(world.user().replay(StreamStart::First).await, []);
    pass(40_000).await;
    assert_eq!(testing::loaded_queues(world.broker()), 0);
}

#[tokio::test(start_paused = true)]
async fn retention_is_a_week_unless_the_stream_or_a_policy_says_otherwise() {
    const DAY_MS: u64 = 86_400_000;
    let world = World::with(QueueSpec::stream()).await;
    world.declare("aged", stream(|spec| drop(spec.arguments.insert("x-max-age".into(), "1h".into())))).await;
    world.declare("sized", stream(|spec| spec.max_length_bytes = Some(2))).await;
    world.declare("ruled", stream(|spec| spec.retention_ms = Some(1000))).await;
    let definition = serde_json::from_value(json!({ "max-age": "2D", "message-ttl": 1 })).unwrap();
    let (vhost, name, pattern) = (DEFAULT_VHOST.into(), "p".into(), "^ruled$".into());
    let policy = Policy { vhost, name, pattern, apply_to: ApplyTo::Streams, priority: 0, definition };
    world.broker().topology().set_policy(policy).await.unwrap();
    let names = ["q", "aged", "sized", "ruled"];
    for name in names {
        world.user().send(name, &["a", "b", "c"]).await;
    }
    for (days, expected) in [(1, [3, 0, 2, 3]), (2, [3, 0, 2, 0]), (5, [0, 0, 2, 0])] {
        world.clock.step((days * DAY_MS) as i64);
        pass(61_000).await;
        for (name, expected) in names.into_iter().zip(expected) {
            assert_eq!(world.ready(name).await, expected, "{name} after {days} more days");
        }
    }
    assert_eq!(world.stats("sized").await.standstill, None);
}

#[tokio::test(start_paused = true)]
async fn a_last_value_stream_keeps_the_newest_of_each_key_under_its_offset() {
    let mut world = World::with(stream(|spec| spec.last_value = Some("message.from".into()))).await;
    for (from, body) in [("a", "0"), ("b", "1"), ("a", "2"), ("c", "3"), ("a", "4")] {
        world.user().publish(Parts { from, ..to_queue("q", body) }).await.unwrap();
    }
    world.crash().await;
    let read = world.user().replay(StreamStart::First).await;
    assert_eq!(read, [(1, "1".into()), (3, "3".into()), (4, "4".into())]);
    let first = world.broker().streams().read(world.id("q"), MessageId::MIN, 1).await.unwrap();
    assert_eq!(first[0].place.key.as_deref(), Some(&b"b"[..]));
}

#[tokio::test(start_paused = true)]
async fn a_stream_takes_rising_ids_of_a_senders_own_and_refuses_a_delay() {
    let world = World::with(QueueSpec::default().keeping_acknowledged()).await;
    world.declare("plain", QueueSpec::default()).await;
    world.declare("weekly", QueueSpec::stream()).await;
    let (mut user, id) = (world.user(), |ms, sequence| MessageId::new(ms, sequence).unwrap());
    let mut send = async |parts: Parts<'_>, marks| {
        user.client.publish_marked(&parts, PublishOptions::CONFIRMED, marks).unwrap();
        let confirmation = user.confirmation().await;
        confirmation.id.ok_or_else(|| confirmation.objection().unwrap())
    };
    for (queue, wanted, outcome) in [
        ("q", WantedId::Exactly(id(5, 1)), Ok(id(5, 1))),
        ("q", WantedId::Exactly(id(5, 1)), Err(Objection::IdTooLow)),
        ("q", WantedId::At(Timestamp(5)), Ok(id(5, 2))),
        ("q", WantedId::At(Timestamp(4)), Err(Objection::IdTooLow)),
        ("q", WantedId::Exactly(MessageId::MAX), Err(Objection::IdTooLow)),
        ("q", WantedId::Exactly(WANTED_ID_MAX.next()), Err(Objection::IdTooLow)),
        ("weekly", WantedId::At(Timestamp(5)), Err(Objection::IdTooOld)),
        ("plain", WantedId::At(Timestamp(5)), Err(Objection::IdInQueue)),
    ] {
        assert_eq!(send(to_queue(queue, "x"), Marks::default().with_wanted_id(wanted)).await, outcome, "{wanted:?}");
    }
    let headers = vec![Header { name: DELAY_HEADER.as_bytes(), value: b"100" }];
    assert_eq!(send(Parts { headers, ..to_queue("q", "x") }, Marks::default()).await, Err(Objection::DelayInStream));

    let streams = world.broker().streams();
    assert_eq!(streams.set_last_id(world.id("q"), id(5, 1)).await, Ok(false));
    assert_eq!(streams.set_last_id(world.id("q"), id(9, 0)).await, Ok(true));
    let info = streams.info(world.id("q")).await.unwrap();
    assert_eq!((info.first, info.last_id, info.entries_added), (Some((id(5, 1), 0)), id(9, 0), 2));
}

#[tokio::test(start_paused = true)]
async fn transactions_dead_letters_and_triggers_reach_a_stream() {
    let fired =
        Trigger { text: String::new(), messages: vec![Message::new(&to_queue("work", "fired"))], debounce_ms: None };
    let world = World::with(stream(|spec| spec.trigger = Some(fired))).await;
    world.declare("work", dead_lettering_to("q", |_| {})).await;
    let (mut user, mut transaction) = (world.user(), Transaction::default());
    transaction.publish(&user.client, &to_queue("q", "committed"), &[]).unwrap();
    world.broker().commit(transaction).await.unwrap();
    pass(1100).await;
    let taken = user.pop("work", 1).await;
    user.settle_claims("work", &taken, Settlement::Reject).await;
    pass(10).await;
    assert_eq!(user.replay(StreamStart::First).await, [(0, "committed".into()), (1, "fired".into())]);
}

#[tokio::test(start_paused = true)]
async fn what_a_stream_cannot_honour_is_refused_by_name() {
    let world = World::alone().await;
    type Edit = fn(&mut QueueSpec);
    let edits: [(&str, Edit); 6] = [
        ("durable", |spec| spec.durable = false),
        ("max_priority", |spec| spec.max_priority = 2),
        ("overflow", |spec| spec.overflow = Some(Overflow::RejectPublish)),
        ("max_deliveries", |spec| spec.max_deliveries = Some(2)),
        ("x-order-key", |spec| spec.set_order_key(Some("message.from"))),
        ("x-max-age", |spec| drop(spec.arguments.insert("x-max-age".into(), "1 week".into()))),
    ];
    for (field, edit) in edits {
        let declared = world.broker().queues().declare(DEFAULT_VHOST, "q", stream(edit)).await;
        assert!(matches!(&declared, Err(DefineError::Invalid(error)) if error.field == field), "{declared:?}");
    }
    let stream = world.declare("q", QueueSpec::stream()).await;
    assert!(world.user().client.consume(stream, ConsumeOptions::default()).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn a_reader_passes_a_removed_message_only_once_the_removal_is_stored() {
    let mut world = World::with(QueueSpec::stream()).await;
    world.nodes[0].shut_down().await;
    let gate = Gated::new(world.store.clone());
    world.nodes[0] = Broker::start(BrokerOptions { store: gate.clone(), ..world.options() }).await.unwrap();
    world.user().send("q", &numbers(0..10)).await;
    let (stream, streams) = (world.id("q"), world.broker().streams());

    gate.set_open(false);
    let trim = streams.trim(stream, 4, MessageId::MIN, DeleteMode::KeepClaims);
    let read = async {
        pass(100).await;
        let log = streams.read(stream, MessageId::MIN, 10).await.unwrap();
        (log.len(), world.clock.now())
    };
    let reopen = async {
        pass(1000).await;
        gate.set_open(true);
        world.clock.now()
    };
    let (trimmed, (left, read_at), reopened_at) = tokio::join!(trim, read, reopen);
    assert_eq!((trimmed, left), (Ok(6), 4));
    assert!(read_at >= reopened_at);
}
