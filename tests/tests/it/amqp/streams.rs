//! Streams and their groups. They are written on one node and read on another.

use lapin::types::AMQPValue;
use triq_tests::Cluster;

use super::*;

fn stream() -> Value {
    json!({ "x-queue-type": "stream" })
}

async fn stream_of(bodies: &[&str]) -> (Cluster, Amqp, Amqp) {
    let cluster = Cluster::start(2).await;
    let (writer, reader) = (Amqp::connect(&cluster[0]).await, Amqp::connect(&cluster[1]).await);
    writer.declare("s", stream()).await;
    writer.send("s", bodies).await;
    reader.prefetch(100, false).await;
    (cluster, writer, reader)
}

async fn next_offset(consumer: &mut Consumer) -> u64 {
    headers(&next(consumer).await)["x-stream-offset"].as_u64().unwrap()
}

#[tokio::test]
async fn a_reader_starts_where_its_offset_says() {
    let (_cluster, writer, reader) = stream_of(&["0", "1", "2"]).await;
    let at = |seconds| {
        let mut arguments = FieldTable::default();
        arguments.insert("x-stream-offset".into(), AMQPValue::Timestamp(seconds));
        arguments
    };
    let from = |offset: Value| fields(json!({ "x-stream-offset": offset }));
    let mut readers = Vec::new();
    for (arguments, first) in [
        (FieldTable::default(), 3),
        (from(json!("next")), 3),
        (from(json!("first")), 0),
        (from(json!("last")), 2),
        (from(json!(1)), 1),
        (from(json!(-1)), 0),
        (from(json!(99)), 3),
        (from(json!("1h")), 0),
        (at(2), 0),
        (at(u64::MAX), 3),
    ] {
        let consumer = reader.basic_consume("s".into(), "".into(), Default::default(), arguments.clone());
        readers.push((consumer.await.unwrap(), arguments, first));
    }
    writer.send("s", &["3"]).await;
    for (mut consumer, arguments, first) in readers {
        for offset in first..=3 {
            let delivery = next(&mut consumer).await;
            let expected = (offset.to_string(), json!({ "x-stream-offset": offset }));
            assert_eq!((body(&delivery), headers(&delivery)), expected, "{arguments:?}");
        }
    }
}

#[tokio::test]
async fn every_settlement_only_returns_credit_and_a_deleted_stream_cancels_its_reader() {
    let (_cluster, writer, reader) = stream_of(&["0", "1", "2"]).await;
    reader.prefetch(1, false).await;
    let mut consumer = reader.consume("s", json!({ "x-stream-offset": "first" })).await;
    for (expected, is_requeued) in [("0", true), ("1", false), ("2", true)] {
        let delivery = next(&mut consumer).await;
        assert_eq!(body(&delivery), expected);
        delivery.nack(requeue(is_requeued)).await.unwrap();
    }
    assert_eq!(writer.depth("s").await, Some(3));
    writer.queue_delete("s".into(), Default::default()).await.unwrap();
    assert!(in_time(consumer.next()).await.is_none());
}

#[tokio::test]
async fn a_filter_is_exact_and_keeps_the_offsets() {
    let (_cluster, writer, reader) = stream_of(&["unmarked"]).await;
    for value in ["red", "green", "blue", "red"] {
        let properties = BasicProperties::default().with_headers(fields(json!({ "x-stream-filter-value": value })));
        writer.publish("", "s", b"", properties).await.unwrap();
    }
    for (filter, unfiltered, offsets) in [
        (json!("red"), false, &[1, 4][..]),
        (json!(["blue", "red"]), false, &[1, 3, 4]),
        (json!("blue"), true, &[0, 3]),
    ] {
        let arguments =
            json!({ "x-stream-offset": 0, "x-stream-filter": filter, "x-stream-match-unfiltered": unfiltered });
        let mut consumer = reader.consume("s", arguments).await;
        for offset in offsets {
            assert_eq!(next_offset(&mut consumer).await, *offset, "{filter}");
        }
    }
}

#[tokio::test]
async fn a_group_is_declared_as_a_queue_with_an_offset() {
    let (cluster, writer, reader) = stream_of(&["0", "1", "2"]).await;
    let retrying = json!({ "x-stream-offset": "first", "x-max-deliveries": 2 });
    for _ in 0..2 {
        writer.declare("s::all", retrying.clone()).await;
    }
    writer.declare("s::late", json!({ "x-stream-offset": 2 })).await;
    let mut worker = reader.consume("s::late", json!({})).await;
    assert_eq!(body(&next(&mut worker).await), "2");
    reader.get("s::all").await.unwrap().nack(requeue(true)).await.unwrap();
    assert_eq!(reader.drain("s::all").await, ["0", "1", "2"]);
    assert_eq!(writer.depth("s").await, Some(3));

    let other = Cluster::start(1).await;
    let file = cluster[0].json("GET", "/api/definitions", None).1;
    assert_eq!(other[0].json("POST", "/api/definitions", Some(&file)), (204, Value::Null));
    assert_eq!(other[0].json("GET", "/api/queues/%2F/s", None).1["type"], "stream");
    let copy = Amqp::connect(&other[0]).await;
    copy.send("s", &["new"]).await;
    assert_eq!(body(&next(&mut copy.consume("s::late", json!({})).await).await), "new");
}

#[tokio::test]
async fn what_a_stream_cannot_do_is_refused() {
    let (cluster, writer, _) = stream_of(&[]).await;
    writer.declare("q", json!({})).await;
    writer.declare("s::taken", json!({})).await;
    let (durable, first) = (QueueDeclareOptions::durable(), json!({ "x-stream-offset": "first" }));
    let with = |name: &str, value: Value| json!({ "x-queue-type": "stream", name: value });
    for (name, options, arguments, expected) in [
        ("n", QueueDeclareOptions::default(), stream(), "invalid property 'non-durable'"),
        ("n", QueueDeclareOptions { exclusive: true, ..durable }, stream(), "invalid property 'exclusive-owner'"),
        ("n", QueueDeclareOptions { auto_delete: true, ..durable }, stream(), "invalid property 'auto-delete'"),
        ("n", durable, with("x-message-ttl", json!(1)), "of queue type rabbit_stream_queue"),
        ("n", durable, with("x-max-age", json!("1w")), "invalid arg 'x-max-age'"),
        ("s", durable, with("x-max-age", json!("1h")), "inequivalent arg 'x-max-age'"),
        ("s", durable, json!({}), "inequivalent arg 'x-queue-type'"),
        ("q", durable, stream(), "inequivalent arg 'x-queue-type'"),
        ("q::g", durable, first.clone(), "404 NOT_FOUND - no stream 'q'"),
        ("s::taken", durable, first.clone(), "invalid arg 'x-stream-offset'"),
        ("s::mq:dlq", durable, first.clone(), "is no group"),
    ] {
        let refused = refusal(writer.try_declare(name, options, arguments).await);
        assert!(refused.contains(expected), "{refused}");
    }
    for (name, (prefetch, global, no_ack), arguments, expected) in [
        ("s", (0, false, false), json!({}), "406 PRECONDITION_FAILED - consumer prefetch count is not set for stream"),
        ("s", (1, false, true), json!({}), "540 NOT_IMPLEMENTED - automatic acknowledgement not supported by stream"),
        ("s", (1, true, false), json!({}), "540 NOT_IMPLEMENTED - queue 's' in vhost '/' does not support global qos"),
        ("s", (1, false, false), json!({ "x-stream-offset": "latest" }), "invalid arg 'x-stream-offset'"),
        ("s", (1, false, false), json!({ "x-stream-offset": 1.5 }), "invalid arg 'x-stream-offset'"),
        ("s", (1, false, false), json!({ "x-stream-filter": [1] }), "invalid arg 'x-stream-filter'"),
        ("q", (1, false, false), first, "of queue type rabbit_classic_queue"),
    ] {
        let amqp = Amqp::connect(&cluster[1]).await;
        amqp.prefetch(prefetch, false).await;
        amqp.prefetch(global.into(), true).await;
        let options = BasicConsumeOptions { no_ack, ..Default::default() };
        let refused = refusal(amqp.basic_consume(name.into(), "".into(), options, fields(arguments)).await);
        assert!(refused.contains(expected), "{refused}");
    }
    let refused = refusal(Amqp::connect(&cluster[1]).await.basic_get("s".into(), Default::default()).await);
    assert_eq!(refused, "540 NOT_IMPLEMENTED - basic.get not supported by stream queues queue 's' in vhost '/'");
    let refused = refusal(writer.queue_purge("s".into(), Default::default()).await);
    assert_eq!(refused, "540 NOT_IMPLEMENTED - queue.purge not supported by stream queues queue 's' in vhost '/'");
}
