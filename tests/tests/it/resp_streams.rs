//! Streams over RESP: several groups, a queue that turns into a stream, and the commands that are newer than Valkey's.

use std::collections::HashMap;

use redis::{Connection, Value};
use triq_tests::{Cluster, eventually};

use crate::amqp::Amqp;
use crate::mqtt::Mqtt;
use crate::resp::{Entries, call, connect, try_call};
use crate::resp_blocking::blocked;

fn run(redis: &mut Connection, lines: &[&str]) {
    lines.iter().for_each(|line| call::<()>(redis, line));
}

fn ids(entries: Entries) -> Vec<String> {
    entries.into_iter().map(|(id, _)| id).collect()
}

fn read(redis: &mut Connection, line: &str) -> Vec<String> {
    call::<Vec<(String, Entries)>>(redis, line).into_iter().flat_map(|(_, entries)| ids(entries)).collect()
}

fn error(redis: &mut Connection, line: &str) -> String {
    try_call::<Value>(redis, line).unwrap_err().to_string()
}

fn add(redis: &mut Connection, count: usize) -> Vec<String> {
    (0..count).map(|n| call(redis, &format!("XADD s * n {n}"))).collect()
}

#[tokio::test]
async fn a_queue_turns_into_a_stream_and_keeps_its_entries_and_claims() {
    let cluster = Cluster::start(2).await;
    let (redis, other) = (&mut connect(&cluster[0]), &mut connect(&cluster[1]));
    for turn in ["XGROUP CREATE s second 0", "XGROUP SETID s first 0", "XADD s 9999999999999-1 own id"] {
        run(redis, &["DEL s", "XGROUP CREATE s first $ MKSTREAM"]);
        let added = add(redis, 3);
        assert_eq!(read(redis, "XREADGROUP GROUP first c COUNT 2 STREAMS s >"), added[..2]);
        call::<()>(redis, &format!("XACK s first {}", added[0]));
        assert_eq!(call::<u64>(redis, "XLEN s"), 2);

        call::<()>(other, turn);

        // What is pending after a group's new position comes again as new.
        let pending = if turn.contains("SETID") { "COUNT 1 STREAMS s >" } else { "STREAMS s 0" };
        assert_eq!(read(redis, &format!("XREADGROUP GROUP first c {pending}")), added[1..2], "{turn}");
        assert_eq!(call::<u64>(redis, &format!("XACK s first {}", added[1])), 1);
        // To queue commands, the stream's own name still means its first group.
        assert!(ids(call(other, "MQ POP s COUNT 9")).contains(&added[2]), "{turn}");
        assert_eq!(call::<u64>(other, &format!("MQ ACK s {}", added[2])), 1);
        assert_eq!(ids(call(redis, "XRANGE s - + COUNT 2")), added[1..]);
    }
    call::<()>(redis, "MQ CREATE s MAXDELIVERY 1");
    call::<()>(other, "XGROUP SETID s first $");
    let doomed = add(redis, 1);
    assert_eq!(ids(call(other, "MQ POP s BLOCK 0")), doomed);
    call::<()>(other, &format!("MQ NACK s {}", doomed[0]));
    eventually(1, async || call::<u64>(other, "MQ DLQLEN s")).await;
    assert_eq!(call::<u64>(other, "MQ DLQLEN s::first"), 1);
    assert_eq!(cluster[0].json("GET", "/api/queues/%2F/s", None).1["type"], "stream");

    call::<()>(redis, "DEL s");
    add(redis, 2);
    call::<()>(redis, "XGROUP CREATE s late $");
    let new = add(redis, 1);
    assert_eq!((read(other, "XREADGROUP GROUP late c STREAMS s >"), call::<u64>(other, "XLEN s")), (new, 3));
}

#[tokio::test]
async fn a_blocked_reader_follows_its_queue_into_a_stream_and_hears_when_that_goes() {
    let cluster = Cluster::start(2).await;
    let redis = &mut connect(&cluster[0]);
    call::<()>(redis, "XGROUP CREATE s g $ MKSTREAM");
    let reader = blocked::<Vec<(String, Entries)>>(&cluster[1], "XREADGROUP GROUP g c BLOCK 0 STREAMS s >").await;
    call::<()>(redis, "XGROUP CREATE s h $");
    let added = add(redis, 1);
    let (key, entries) = reader.join().unwrap().unwrap().remove(0);
    assert_eq!((key.as_str(), ids(entries)), ("s", added));
    for (group, ending, code) in [("x", "XGROUP DESTROY s x", "NOGROUP"), ("y", "DEL s", "UNBLOCKED")] {
        call::<()>(redis, &format!("XGROUP CREATE s {group} $"));
        let line = format!("XREADGROUP GROUP {group} c BLOCK 0 STREAMS s >");
        let reader = blocked::<Value>(&cluster[1], &line).await;
        call::<()>(redis, ending);
        assert!([Some(code), Some("NOGROUP")].contains(&reader.join().unwrap().unwrap_err().code()));
    }
    call::<()>(redis, "MQ CREATE s TYPE stream");
    let reader = blocked::<Value>(&cluster[1], "XREAD BLOCK 20000 STREAMS s $").await;
    call::<()>(redis, "DEL s");
    assert_eq!(reader.join().unwrap().unwrap_err().code(), Some("UNBLOCKED"));
}

#[tokio::test]
async fn deleting_and_trimming_can_wait_for_every_group() {
    let cluster = Cluster::start(2).await;
    let redis = &mut connect(&cluster[0]);
    run(redis, &["XGROUP CREATE s a 0 MKSTREAM", "XGROUP CREATE s b 0"]);
    (1..=6).for_each(|n| call(redis, &format!("XADD s {n} n {n}")));
    run(redis, &["XREADGROUP GROUP a c STREAMS s >", "XREADGROUP GROUP b c STREAMS s >"]);
    for (line, expected) in [
        ("XACKDEL s a ACKED IDS 2 1-0 9-0", vec![2, -1]),
        ("XACKDEL s b ACKED IDS 1 1-0", vec![1]),
        ("XDELEX s ACKED IDS 2 1-0 2-0", vec![-1, 2]),
        ("XDELEX s DELREF IDS 1 2-0", vec![1]),
        ("XDELEX s IDS 1 6-0", vec![1]),
        ("XDELEX absent IDS 1 6-0", vec![-1]),
    ] {
        assert_eq!(call::<Vec<i64>>(redis, line), expected, "{line}");
    }
    assert_eq!(read(redis, "XREADGROUP GROUP b c COUNT 1 STREAMS s 0"), ["3-0"]);
    run(redis, &["XACK s a 3-0 4-0", "XACK s b 3-0"]);
    assert_eq!(call::<u64>(redis, "XTRIM s MAXLEN 0 ACKED"), 1);
    run(redis, &["XACK s b 4-0", "XADD s ACKED MAXLEN 1 NOMKSTREAM 7-0 n 7"]);
    assert_eq!(ids(call(redis, "XREVRANGE s + -")), ["7-0", "5-0"]);
    assert!(error(redis, "XDELEX s IDS 2 1-0").contains("numids"));
}

#[tokio::test]
async fn a_read_can_claim_idle_entries_first() {
    type Claimed = Vec<(String, Vec<(String, Vec<String>, u64, u64)>)>;
    let cluster = Cluster::start(1).await;
    let (redis, pod) = (&mut connect(&cluster[0]), "p".repeat(255));
    run(redis, &["XGROUP CREATE s g 0 MKSTREAM", "XADD s 1 a 1", "XADD s 2 a 2", "XADD s 3 a 3"]);
    assert_eq!(read(redis, &format!("XREADGROUP GROUP g {pod} COUNT 1 STREAMS s >")), ["1-0"]);
    let mut claim = |options: &str| {
        let found: Claimed = call(redis, &format!("XREADGROUP GROUP g c {options} STREAMS s >"));
        Vec::from_iter(
            found.into_iter().flat_map(|(_, entries)| entries).map(|(id, _, _, count)| format!("{id} {count}")),
        )
    };
    assert_eq!(claim("COUNT 2 CLAIM 0"), ["1-0 1", "2-0 0"]);
    assert_eq!(claim("CLAIM 600000"), ["3-0 0"]);
    assert_eq!(claim("COUNT 1 BLOCK 0 CLAIM 300"), ["1-0 2"]);
    assert!(error(redis, &format!("XREADGROUP GROUP g {pod}p STREAMS s >")).contains("255 bytes"));
}

#[tokio::test]
async fn a_group_tells_its_consumers_and_its_lag() {
    let cluster = Cluster::start(2).await;
    let (redis, other) = (&mut connect(&cluster[0]), &mut connect(&cluster[1]));
    run(redis, &["MQ CREATE s TYPE stream MAXLEN 100", "XGROUP CREATE s g 0", "XGROUP CREATECONSUMER s g idle"]);
    let added = add(redis, 3);
    read(redis, "XREADGROUP GROUP g busy COUNT 1 STREAMS s >");
    let mut show = |line: &str, names: &[&str]| {
        let all: Vec<HashMap<String, Value>> = call(other, line);
        let text = |value: &Value| redis::from_redis_value::<String>(value.clone()).unwrap();
        all.iter().flat_map(|one| names.iter().map(|name| text(&one[*name]))).collect::<Vec<_>>().join(" ")
    };
    let names = ["name", "consumers", "pending", "entries-read", "lag", "last-delivered-id"];
    eventually(format!("g 2 1 1 2 {}", added[0]), async || show("XINFO GROUPS s", &names)).await;
    assert_eq!(show("XINFO CONSUMERS s g", &["name", "pending"]), "busy 1 idle 0");
    call::<()>(redis, &format!("MQ CREATE s::ordered FROM {} ORDERKEY message.from", added[0]));
    assert_eq!(ids(call(redis, "MQ POP s::ordered COUNT 9 BLOCK 0")), added[1..2]);
    assert!(error(redis, "BLPOP s 0").contains("is a stream"));
    assert!(error(redis, "MQ POP s").contains("is a stream"));
    assert!(error(redis, "MQ CREATE s TYPE queue").contains("TYPE"));
}

#[tokio::test]
async fn consumers_on_other_protocols_go_on_when_their_queue_turns_into_a_stream() {
    let cluster = Cluster::start(2).await;
    let (redis, mut mqtt) = (&mut connect(&cluster[0]), Mqtt::connect(&cluster[1]).await);
    let (amqp, arguments) = (Amqp::connect(&cluster[1]).await, serde_json::json!({ "x-max-length": 100 }));
    amqp.declare("s", arguments.clone()).await;
    mqtt.subscribe("$queue/s", 1).await;
    call::<()>(redis, "XADD s * payload held");
    let held = mqtt.next().await;

    call::<()>(redis, "XADD s 9999999999999-0 payload new");

    mqtt.acknowledge(&held).await;
    assert_eq!(mqtt.bodies(1).await, ["new"]);
    mqtt.disconnect().await;
    amqp.declare("s", arguments).await;
    amqp.send("s", &["last"]).await;
    eventually(Some(1), async || amqp.depth("s").await).await;
    assert_eq!((amqp.drain("s").await, call::<u64>(redis, "XLEN s")), (vec!["last".into()], 3));
}
