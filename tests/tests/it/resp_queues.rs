//! What RESP has beyond Redis: the rest of `MQ`, triggers and transactions, alone and across nodes.

use std::collections::HashMap;
use std::io::Write;

use redis::{Connection, Value};
use triq_tests::{Cluster, Endpoints, WAIT_LIMIT, eventually};

use crate::clients::{Via, count, drain, receive, send};
use crate::resp::{Entries, call, connect, try_call};
use crate::triq;

fn refusal(redis: &mut Connection, line: &str) -> String {
    try_call::<Value>(redis, line).unwrap_err().to_string()
}

fn set_trigger(node: &Endpoints, callback: &str, debounce_ms: u64) -> redis::RedisResult<()> {
    redis::cmd("MQ").arg(("TRIGGER", "orders", callback, "DEBOUNCE", debounce_ms)).query(&mut connect(node))
}

#[tokio::test]
async fn a_claim_can_be_extended_and_a_peek_spends_nothing() {
    let triq = triq().start();
    let redis = &mut connect(&triq);
    call::<()>(redis, "MQ CREATE q MAXDELIVERY 1 ACKTIMEOUT 600000");
    let ids = ["a", "b"].map(|body| call::<String>(redis, &format!("MQ PUSH q payload {body}")));
    assert_eq!(call::<Entries>(redis, "MQ PEEK q COUNT 5").len(), 2);
    assert_eq!(call::<Entries>(redis, "MQ POP q")[0].0, ids[0]);
    assert_eq!(call::<Entries>(redis, "MQ PEEK q")[0].0, ids[1]);

    assert_eq!(call::<u64>(redis, &format!("MQ EXTEND q {} {} TIMEOUT 1", ids[0], ids[1])), 1);

    eventually(1, async || call::<u64>(redis, "MQ DLQLEN q")).await;
    let info: HashMap<String, Value> = call(redis, "MQ INFO q");
    assert_eq!(
        ["ready", "claimed", "dead-letters", "ttl"].map(|name| info[name].clone()),
        [Value::Int(1), Value::Int(0), Value::Int(1), Value::Nil]
    );
    assert!(call::<Vec<String>>(redis, "MQ HELP").iter().any(|line| line.starts_with("REDRIVE")));
}

#[tokio::test]
async fn redrive_moves_dead_letters_back_with_fresh_attempts_and_leaves_what_does_not_fit() {
    let cluster = Cluster::start(3).await;
    let redis = &mut connect(&cluster[1]);
    call::<()>(redis, "MQ CREATE q MAXDELIVERY 1 ACKTIMEOUT 1 MAXLEN 2 OVERFLOW reject-publish");
    let bodies = ["small".into(), "large".repeat(50_000), "third".into()];
    for body in &bodies {
        call::<()>(redis, &format!("MQ PUSH q payload {body}"));
        call::<Entries>(redis, "MQ POP q");
    }
    eventually(3, async || call::<u64>(redis, "MQ DLQLEN q")).await;
    call::<()>(redis, "MQ CREATE q ACKTIMEOUT 600000");

    assert_eq!(call::<u64>(redis, "MQ REDRIVE q COUNT 1"), 1);
    assert_eq!(call::<u64>(redis, "MQ REDRIVE q"), 1);

    eventually(2, async || count(&cluster[0], "q", "ready").await).await;
    assert_eq!((call::<u64>(redis, "MQ REDRIVE q"), call::<u64>(redis, "MQ DLQLEN q")), (0, 1));
    assert_eq!(drain(&cluster[2], "q").await, bodies[..2]);
}

#[tokio::test]
async fn a_blocked_client_is_served_from_any_node_and_takes_nothing_if_it_leaves() {
    let cluster = Cluster::start(2).await;
    let redis = &mut connect(&cluster[0]);
    call::<()>(redis, "MQ CREATE q MAXDELIVERY 1");
    assert_eq!(call::<Entries>(redis, "MQ POP q BLOCK 20"), []);
    for blocked in ["MQ POP q BLOCK 0", "BLPOP q 0", "BRPOP missing q 0"] {
        let mut socket = std::net::TcpStream::connect(cluster[1].resp).unwrap();
        socket.write_all(format!("{blocked}\r\n").as_bytes()).unwrap();
        socket.shutdown(std::net::Shutdown::Write).unwrap();
        std::io::read_to_string(socket).unwrap();
    }
    let mut waiting = connect(&cluster[1]);
    let waiting = std::thread::spawn(move || call::<(String, String)>(&mut waiting, "BLPOP missing q 0"));
    send(Via::Mqtt, &cluster[0], "q", &[b"job".into()], "").await.unwrap();
    assert_eq!(waiting.join().unwrap(), ("q".into(), "job".into()));
    eventually(1, async || count(&cluster[0], "q", "acknowledged").await).await;
}

#[tokio::test]
async fn a_trigger_is_armed_by_any_protocol_and_heard_on_any_node() {
    let cluster = Cluster::start(3).await;
    let mut listener = connect(&cluster[2]);
    let mut listener = listener.as_pubsub();
    listener.set_read_timeout(Some(WAIT_LIMIT)).unwrap();
    listener.subscribe(&["events", "mq:trigger:orders"]).unwrap();
    set_trigger(&cluster[0], "PUBLISH events \"new order\"", 10).unwrap();

    send(Via::Amqp, &cluster[1], "orders", &[b"1".into()], "").await.unwrap();

    let heard = [(); 2].map(|()| listener.get_message().unwrap().get_payload::<String>().unwrap());
    assert_eq!(heard, ["new order", "PUBLISH events \"new order\""]);
    for callback in ["FLUSHALL", "MQ PUSH orders a b", "PUBLISH events", "*1", "PUBLISH \"open"] {
        assert!(set_trigger(&cluster[0], callback, 10).is_err(), "{callback}");
    }
    set_trigger(&cluster[0], "", 0).unwrap();
    assert_eq!(call::<HashMap<String, Value>>(&mut connect(&cluster[1]), "MQ INFO orders")["trigger"], Value::Nil);
}

#[tokio::test]
async fn a_trigger_survives_a_crash_and_may_push() {
    let mut triq = triq().start();
    call::<()>(&mut connect(&triq), "MQ CREATE audit");
    set_trigger(&triq, "MQ PUSH audit payload fired", 10).unwrap();
    triq.restart();
    call::<()>(&mut connect(&triq), "MQ PUSH orders n 1");
    assert_eq!(receive(Via::Amqp, &triq, "audit", 1).await, [(b"fired".to_vec(), None)]);
}

#[tokio::test]
async fn a_transaction_is_invisible_until_it_commits_and_makes_missing_queues() {
    let cluster = Cluster::start(3).await;
    let (redis, other) = (&mut connect(&cluster[0]), &mut connect(&cluster[1]));
    for ending in ["ABORT", "COMMIT"] {
        for line in ["TXN BEGIN", "SET order:99 paid", "MQ PUBLISH ship payload 99", "MQ PUBLISH bill payload 99"] {
            assert_eq!(call::<Value>(redis, line), Value::Okay);
        }
        assert_eq!(call::<String>(redis, "GET order:99"), "paid");
        assert_eq!(call::<u64>(other, "EXISTS order:99 ship bill"), 0);
        call::<()>(redis, &format!("TXN {ending}"));
    }
    assert_eq!(call::<String>(other, "GET order:99"), "paid");
    assert_eq!([drain(&cluster[2], "ship").await, drain(&cluster[2], "bill").await], [["99"], ["99"]]);
}

#[test]
fn a_transaction_applies_nothing_if_a_queue_refuses_a_read_is_stale_or_its_client_leaves() {
    let triq = triq().start();
    let (redis, other) = (&mut connect(&triq), &mut connect(&triq));
    for line in [
        "MQ CREATE full MAXLEN 1 OVERFLOW reject-publish",
        "MQ PUSH full n 1",
        "TXN BEGIN",
        "SET k 1",
        "MQ PUBLISH full n 2",
    ] {
        call::<()>(redis, line);
    }
    assert!(refusal(redis, "TXN COMMIT").contains("queue is full"));
    ["TXN BEGIN", "SET k 1", "INCR n"].into_iter().for_each(|line| call::<()>(redis, line));
    call::<()>(other, "INCR n");
    assert!(refusal(redis, "TXN COMMIT").contains("changed"));
    ["TXN BEGIN", "SET k 1", "QUIT"].into_iter().for_each(|line| call::<()>(redis, line));
    assert_eq!(call::<(Option<u64>, u64)>(other, "MGET k n"), (None, 1));
    for (line, cause) in [
        ("TXN COMMIT", "not in a cross-store"),
        ("MQ PUBLISH q a b", "TXN BEGIN"),
        ("TXN foo", "Unknown TXN subcommand"),
    ] {
        assert!(refusal(other, line).contains(cause), "{line}");
    }
}

#[test]
fn a_client_pipeline_may_wrap_a_transaction_in_multi() {
    let mut triq = triq().start();
    let mut pipeline = redis::pipe();
    for line in [
        "TXN BEGIN",
        "SET k v",
        "MQ PUBLISH q payload 1",
        "TXN COMMIT",
        "MQ PUSH q payload 2",
        "MQ POP q COUNT 5 BLOCK 0",
        "MQ POP q BLOCK 0",
    ] {
        pipeline.atomic().add_command(redis::Cmd::new().arg(line.split(' ').collect::<Vec<_>>()).clone());
    }
    let (_, _, _, _, _, both, none): ((), (), (), (), String, Entries, Entries) =
        pipeline.query(&mut connect(&triq)).unwrap();
    assert_eq!((both.len(), none.len()), (2, 0));
    triq.restart();
    assert_eq!(call::<String>(&mut connect(&triq), "GET k"), "v");
}

#[tokio::test]
async fn streams_and_lists_are_views_of_the_queues_of_other_protocols() {
    let cluster = Cluster::start(2).await;
    let redis = &mut connect(&cluster[1]);
    call::<()>(redis, "XGROUP CREATE q workers $ MKSTREAM");
    send(Via::Amqp, &cluster[0], "q", &[b"one".into(), b"two".into()], "kPa").await.unwrap();
    let read: Vec<(String, Entries)> = call(redis, "XREADGROUP GROUP workers w1 COUNT 1 BLOCK 0 STREAMS q >");
    let (id, fields) = &read[0].1[0];
    assert_eq!(fields, &["payload", "one", "unit", "kPa"]);
    assert_eq!((call::<u64>(redis, &format!("XACK q workers {id}")), call::<u64>(redis, "XLEN q")), (1, 1));
    assert_eq!(call::<String>(redis, "LPOP q"), "two");
    call::<()>(redis, "RPUSH q three");
    assert_eq!(receive(Via::Mqtt, &cluster[0], "q", 1).await[0].0, b"three");
    assert_eq!((call::<u64>(redis, "DEL q"), call::<u64>(&mut connect(&cluster[0]), "EXISTS q")), (1, 0));
}

#[test]
fn what_a_queue_cannot_honour_is_an_error_that_says_so() {
    let triq = triq().start();
    let redis = &mut connect(&triq);
    ["XADD s * a b", "XGROUP CREATE s first 0", "RPUSH l a b", "SET text x"]
        .into_iter()
        .for_each(|line| call::<()>(redis, line));
    for (line, cause) in [
        ("XADD s 5-1 a b", "equal or smaller than the target stream top item"),
        ("XADD s 9999999999999-1048576 a b", "sequence number under 2^20"),
        ("XSETID s 9999999999999-0 ENTRIESADDED 7", "ENTRIESADDED must be 1"),
        ("RPOP l", "first-in, first-out"),
        ("LPUSH l c", "first-in, first-out"),
        ("EVAL return 0", "no Lua"),
        ("HSET h a b", "no hashes"),
        ("SET l x", "WRONGTYPE"),
        ("EXPIRE l 5", "MQ CREATE with TTL"),
        ("MQ PUSH text a b", "WRONGTYPE"),
        ("MQ POP text", "WRONGTYPE"),
        ("MQ CREATE text", "WRONGTYPE"),
    ] {
        let refusal = refusal(redis, line);
        assert!(refusal.contains(cause), "{line}: {refusal}");
    }
    assert_eq!(call::<Vec<String>>(redis, "LRANGE l 0 -1"), ["a", "b"]);
}

#[test]
fn counters_lose_no_increment_and_a_scan_finds_every_key_once() {
    let triq = triq().start();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            let mut redis = connect(&triq);
            scope.spawn(move || (0..25).for_each(|_| call::<()>(&mut redis, "INCR n")));
        }
    });
    let redis = &mut connect(&triq);
    assert_eq!(call::<u64>(redis, "GET n"), 100);
    let mut names: Vec<String> = (0..60).map(|number| format!("key:{number:02}")).collect();
    for (number, name) in names.iter().enumerate() {
        call::<()>(redis, &if number % 4 == 0 { format!("MQ CREATE {name}") } else { format!("SET {name} x") });
    }
    let mut found: Vec<String> = redis::Commands::scan_match(redis, "key:*").unwrap().map(Result::unwrap).collect();
    [&mut names, &mut found].into_iter().for_each(|names| names.sort());
    assert_eq!(found, names);
}

#[tokio::test]
async fn subscribers_hear_every_protocol_on_every_node_in_both_versions() {
    let cluster = Cluster::start(2).await;
    for query in ["?protocol=resp2", "?protocol=resp3"] {
        let mut listener = crate::resp::connect_with(&cluster[0], query);
        let mut listener = listener.as_pubsub();
        listener.psubscribe("plant/[ab]*/temp").unwrap();
        assert_eq!(call::<u64>(&mut connect(&cluster[0]), "PUBLISH plant/c/temp no"), 0);
        let amqp = crate::amqp::Amqp::connect(&cluster[1]).await;
        amqp.publish("amq.topic", "plant.a1.temp", b"21", Default::default()).await.unwrap();
        let heard = listener.get_message().unwrap();
        assert_eq!((heard.get_channel_name(), heard.get_payload_bytes()), ("plant/a1/temp", &b"21"[..]));
    }
}

#[test]
fn a_reply_is_bounded_by_all_that_its_messages_hold() {
    let triq = triq().start();
    let redis = &mut connect(&triq);
    let file = vec![b'x'; 33 << 20];
    for _ in 0..3 {
        redis::cmd("XADD").arg(("s", "*", "payload", "x", "file", &file)).exec(redis).unwrap();
    }
    assert!(refusal(redis, "XREAD COUNT 1 STREAMS s s s s s s s s 0 0 0 0 0 0 0 0").contains("256 MiB"));
    assert_eq!(call::<Vec<Value>>(redis, "MQ POP s COUNT 10").len(), 2);
}

#[tokio::test]
async fn a_blocked_subscriber_that_does_not_read_loses_messages_and_does_not_hoard_them() {
    let triq = triq().start();
    let (redis, mut socket) = (&mut connect(&triq), std::net::TcpStream::connect(triq.resp).unwrap());
    socket.write_all(b"HELLO 3\r\nSUBSCRIBE ch\r\nBLPOP none 0\r\n").unwrap();
    eventually(1, async || call::<u64>(redis, "PUBLISH ch x")).await;
    let body = vec![b'x'; 1 << 20];
    (0..80).for_each(|_| redis::cmd("PUBLISH").arg(("ch", &body)).exec(redis).unwrap());
    assert!(triq.metric("triq_topic_messages_dropped_total{reason=\"slow_subscriber\"}") >= Some(20.0));
}

#[test]
fn a_transaction_with_a_part_that_failed_applies_nothing() {
    let triq = triq().start();
    let redis = &mut connect(&triq);
    call::<()>(redis, "SET text x");
    let large = format!("MQ PUBLISH q payload {}", "x".repeat(20_000));
    for parts in [
        vec![&*large; 60],
        vec!["MQ PUBLISH q a b c"],
        vec!["SET a"],
        vec!["INCR text"],
        vec!["MULTI", "MQ PUBLISH q a b", "GET", "EXEC"],
        vec!["MQ PUBLSIH q"],
    ] {
        ["TXN BEGIN", "SET order paid"].into_iter().for_each(|line| call::<()>(redis, line));
        assert!(parts.iter().filter(|line| try_call::<()>(redis, line).is_err()).count() > 0);
        assert!(refusal(redis, "TXN COMMIT").contains("discarded"));
        assert_eq!(call::<u64>(redis, "EXISTS order q"), 0);
    }
    ["TXN BEGIN", "SET order paid"].into_iter().for_each(|line| call::<()>(redis, line));
    refusal(redis, "MQ POP missing");
    call::<()>(redis, "TXN COMMIT");
}

#[test]
fn a_client_that_has_finished_sending_gets_every_reply() {
    let triq = triq().start();
    call::<()>(&mut connect(&triq), "XGROUP CREATE s g 0 MKSTREAM");
    let mut socket = std::net::TcpStream::connect(triq.resp).unwrap();
    socket.set_read_timeout(Some(WAIT_LIMIT)).unwrap();
    socket.write_all(&b"XREADGROUP GROUP g c STREAMS s >\r\nPING\r\n".repeat(100)).unwrap();
    socket.shutdown(std::net::Shutdown::Write).unwrap();
    assert_eq!(std::io::read_to_string(socket).unwrap(), "*-1\r\n+PONG\r\n".repeat(100));
}

#[tokio::test]
async fn a_read_without_acknowledgement_that_fails_loses_nothing() {
    let triq = triq().start();
    let redis = &mut connect(&triq);
    ["XGROUP CREATE s g 0 MKSTREAM", "XGROUP CREATE secret g 0 MKSTREAM"]
        .into_iter()
        .for_each(|line| call::<()>(redis, line));
    call::<String>(redis, "XADD s * a b");
    let admin = crate::access::Login::admin(&triq);
    let user = admin.add("u", "client", serde_json::json!({"configure": "", "write": "^secret$", "read": "^s$"}));
    let redis = &mut redis::Client::open(format!("redis://u:{}@{}", user.password, triq.resp))
        .unwrap()
        .get_connection()
        .unwrap();

    assert!(refusal(redis, "XREADGROUP GROUP g c NOACK STREAMS s secret > >").to_lowercase().contains("perm"));

    assert_eq!(call::<u64>(redis, "XLEN s"), 1);
}

#[tokio::test]
async fn scan_returns_queues_and_strings_a_few_at_a_time_and_each_once() {
    let cluster = Cluster::start(1).await;
    let redis = &mut connect(&cluster[0]);
    let mut all: Vec<String> = (0..60).map(|n| format!("{}{n}", if n % 6 == 0 { 's' } else { 'q' })).collect();
    for name in &all {
        let line = if name.starts_with('s') { format!("SET {name} v") } else { format!("RPUSH {name} v") };
        call::<()>(redis, &line);
    }

    let (mut cursor, mut found) = (None, Vec::new());
    while cursor != Some(0) {
        let (next, page): (u64, Vec<String>) = call(redis, &format!("SCAN {} COUNT 7", cursor.unwrap_or(0)));
        assert!(page.len() <= 7, "{page:?}");
        // A key that has been returned may go without disturbing the cursor.
        page.first().inspect(|name| call::<()>(redis, &format!("DEL {name}")));
        cursor = Some(next);
        found.extend(page);
    }

    all.sort();
    found.sort();
    assert_eq!(found, all);
}

#[tokio::test]
async fn lrange_reads_only_the_end_of_the_list_that_it_is_near() {
    const LENGTH: usize = 12_000;
    let cluster = Cluster::start(1).await;
    let redis = &mut connect(&cluster[0]);
    let pushed: Vec<String> = (0..LENGTH).map(|number| format!("{number:04000}")).collect();
    for some in pushed.chunks(500) {
        redis::cmd("RPUSH").arg("k").arg(some).exec(redis).unwrap();
    }
    let before = cluster.store.bytes_read();

    assert!(call::<Vec<String>>(redis, "LRANGE k -10 -1") == pushed[LENGTH - 10..]);

    let read = cluster.store.bytes_read() - before;
    assert!(read < 8 << 20, "{read} of the list's 48 MB were read");
    // This takes several pages, and skips some elements first.
    assert!(call::<Vec<String>>(redis, "LRANGE k -2500 -1200") == pushed[LENGTH - 2500..=LENGTH - 1200]);
    call::<()>(redis, "LPUSH left a b c d e");
    for (range, expected) in [("0 1", "ed"), ("1 2", "dc"), ("-2 -1", "ba"), ("0 -1", "edcba"), ("3 1", "")] {
        assert_eq!(call::<Vec<String>>(redis, &format!("LRANGE left {range}")).concat(), expected);
    }
}
