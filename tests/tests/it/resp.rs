//! The Redis protocol, through the `redis` crate and, for bad input, a bare socket.

use std::io::{Read, Write};
use std::net::TcpStream;

use redis::{Connection, FromRedisValue, RedisResult, Value};
use triq_tests::{Cluster, Endpoints, WAIT_LIMIT, eventually};

use crate::triq;

pub(crate) type Entries = Vec<(String, Vec<String>)>;

pub(crate) fn connect_with(node: &Endpoints, query: &str) -> Connection {
    let connection = redis::Client::open(format!("{}/{query}", node.redis_url())).unwrap().get_connection().unwrap();
    connection.set_read_timeout(Some(WAIT_LIMIT)).unwrap();
    connection
}

pub(crate) fn connect(node: &Endpoints) -> Connection {
    connect_with(node, "")
}

fn command(line: &str) -> redis::Cmd {
    let mut command = redis::Cmd::new();
    command.arg(line.split(' ').collect::<Vec<_>>());
    command
}

pub(crate) fn try_call<T: FromRedisValue>(connection: &mut Connection, line: &str) -> RedisResult<T> {
    command(line).query(connection)
}

pub(crate) fn call<T: FromRedisValue>(connection: &mut Connection, line: &str) -> T {
    try_call(connection, line).unwrap_or_else(|error| panic!("{line}: {error}"))
}

/// All that the server says until it closes the connection.
fn exchange(node: &Endpoints, input: &[u8]) -> String {
    let mut socket = TcpStream::connect(node.resp).unwrap();
    socket.set_read_timeout(Some(WAIT_LIMIT)).unwrap();
    socket.write_all(input).unwrap();
    let mut said = String::new();
    socket.read_to_string(&mut said).unwrap();
    said
}

#[test]
fn a_message_is_pushed_claimed_and_acknowledged_in_both_versions() {
    let triq = triq().start();
    for query in ["?protocol=resp2", "?protocol=resp3"] {
        let redis = &mut connect_with(&triq, query);
        assert_eq!(call::<Value>(redis, "MQ CREATE orders MAXDELIVERY 5"), Value::Okay);
        let id: String = call(redis, "mq push orders b 1 payload x a 2 b 3");
        let fields = ["b", "1", "payload", "x", "a", "2", "b", "3"].map(String::from).to_vec();
        assert_eq!(call::<Entries>(redis, "MQ POP orders COUNT 3"), [(id.clone(), fields)]);
        assert_eq!(call::<Entries>(redis, "MQ POP orders"), []);
        assert_eq!(call::<u64>(redis, &format!("MQ ACK orders {id} {id} 1-1 {}-0", u64::MAX)), 1);
        assert_eq!(call::<u64>(redis, &format!("MQ ACK missing {id}")), 0);
    }
}

#[test]
fn messages_and_claims_survive_a_crash() {
    let mut triq = triq().start();
    let redis = &mut connect(&triq);
    call::<()>(redis, "MQ CREATE q");
    let large = "x".repeat(300_000);
    let [claimed, waiting] = ["small", &large].map(|body| call::<String>(redis, &format!("MQ PUSH q payload {body}")));
    call::<Entries>(redis, "MQ POP q");

    triq.restart();

    let redis = &mut connect(&triq);
    assert_eq!(call::<Entries>(redis, "MQ POP q COUNT 9"), [(waiting, vec!["payload".into(), large])]);
    assert_eq!(call::<u64>(redis, &format!("MQ ACK q {claimed}")), 1);
}

#[tokio::test]
async fn a_message_gets_three_deliveries_unless_the_queue_says_otherwise() {
    let triq = triq().start();
    let redis = &mut connect(&triq);
    // Creating a queue again changes only the options that are named.
    for line in ["three", "two MAXDELIVERY 2", "two TTL 600000 DEBOUNCE 5", "endless MAXDELIVERY 0"] {
        call::<()>(redis, &format!("MQ CREATE {line}"));
    }
    for (queue, expected, dead) in [("three", 3, 1), ("two", 2, 1), ("endless", 10, 0)] {
        let id: String = call(redis, &format!("MQ PUSH {queue} n 1"));
        let mut deliveries = 0;
        while deliveries < 10 && !call::<Entries>(redis, &format!("MQ POP {queue}")).is_empty() {
            deliveries += call::<u64>(redis, &format!("MQ NACK {queue} {id}"));
        }
        assert_eq!(deliveries, expected, "{queue}");
        eventually(dead, async || call::<u64>(redis, &format!("MQ DLQLEN {queue}"))).await;
    }
    assert_eq!(call::<Entries>(redis, "MQ POP two::mq:dlq")[0].1, ["n", "1"]);
}

#[tokio::test]
async fn options_set_the_rules_of_the_queue() {
    let triq = triq().start();
    let redis = &mut connect(&triq);
    let fields = |entries: Entries| entries.into_iter().map(|(_, fields)| fields.join(" ")).collect::<Vec<_>>();

    call::<()>(redis, "MQ CREATE full MAXLEN 1 OVERFLOW reject-publish");
    call::<()>(redis, "MQ PUSH full n 1");
    assert_eq!(try_call::<()>(redis, "MQ PUSH full n 2").unwrap_err().detail(), Some("queue is full"));

    call::<()>(redis, "MQ CREATE latest LASTVALUE message.topic TOPIC plant/+");
    for line in ["plant/a 1", "plant/b 2", "plant/a 3"] {
        assert_eq!(call::<u64>(redis, &format!("PUBLISH {line}")), 1);
    }
    assert_eq!(call::<u64>(redis, "PUBLISH elsewhere 4"), 0);
    assert_eq!(fields(call(redis, "MQ POP latest COUNT 9")), ["payload 2 topic plant/b", "payload 3 topic plant/a"]);

    call::<()>(redis, "MQ CREATE brief ACKTIMEOUT 50 BACKOFF 10 20");
    call::<()>(redis, "MQ PUSH brief n 1");
    for _ in 0..2 {
        eventually(vec!["n 1".to_owned()], async || fields(call(redis, "MQ POP brief"))).await;
    }
}

#[tokio::test]
async fn pipelined_replies_keep_their_order_across_queues_and_nodes() {
    const ROUNDS: usize = 3000;
    let cluster = Cluster::start(3).await;
    let redis = &mut connect(&cluster[0]);
    let mut pipeline = redis::pipe();
    for round in 0..ROUNDS {
        let queue = round % 7;
        if round < 7 {
            pipeline.add_command(command(&format!("MQ CREATE q{queue}"))).ignore();
        }
        for line in [format!("MQ PUSH q{queue} n {round}"), format!("ECHO {round}"), format!("MQ POP q{queue}")] {
            pipeline.add_command(command(&line));
        }
    }
    let replies: Vec<Value> = pipeline.query(redis).unwrap();
    assert_eq!(replies.len(), 3 * ROUNDS);
    for (round, replies) in replies.chunks(3).enumerate() {
        let (id, echoed, popped): (String, String, Entries) =
            redis::from_redis_value(Value::Array(replies.to_vec())).unwrap();
        assert_eq!((&echoed, popped), (&round.to_string(), vec![(id, vec!["n".into(), echoed.clone()])]));
    }
}

#[test]
fn a_command_error_names_its_cause_and_leaves_the_connection_usable() {
    let cases = [
        ("MQ", "-ERR wrong number of arguments for 'MQ' command"),
        ("MQ PUSH q a b c", "-ERR wrong number of arguments for 'MQ PUSH' command"),
        ("MQ CREATE q TTL", "-ERR wrong number of arguments for 'MQ CREATE' command"),
        ("MQ SHOVE", "-ERR unknown MQ subcommand"),
        ("MQ PUSH q a b", "-ERR stream is not a durable queue"),
        ("MQ POP q", "-ERR stream is not a durable queue"),
        ("MQ POP q COUNT 0", "-ERR invalid COUNT value"),
        ("MQ CREATE q MAXDELIVERY -1", "-ERR invalid MAXDELIVERY value"),
        ("MQ CREATE q DEBOUNCE soon", "-ERR invalid DEBOUNCE value"),
        ("MQ CREATE q ACKTIMEOUT 0", "-ERR invalid ACKTIMEOUT value: must be at least 1"),
        ("MQ ACK q 5", "-ERR invalid message ID format"),
        ("HELLO 4", "-NOPROTO unsupported protocol version"),
        ("SELECT 16", "-ERR DB index is out of range"),
        (r#""a\r\n+OK""#, "-ERR unknown command 'a  +OK', with args beginning with: "),
        ("PING", "+PONG"),
        ("QUIT", "+OK"),
    ];
    let input: String = cases.iter().map(|(line, _)| format!("{line}\r\n")).collect();
    let said = exchange(&triq().start(), input.as_bytes());
    assert_eq!(said.lines().collect::<Vec<_>>(), cases.map(|(_, reply)| reply));
}

#[test]
fn a_framing_error_closes_only_its_own_connection_after_the_replies_it_owes() {
    let triq = triq().start();
    let bystander = &mut connect(&triq);
    for (input, error) in [
        ("*1\r\n$67108865\r\n".into(), "invalid bulk length: over max_body_bytes"),
        ("*99999999999\r\n".into(), "invalid multibulk length: a request can have 1048576 arguments"),
        ("*1\r\n".repeat(20_000), "expected '$', got '*'"),
        ("a".repeat(70_000), "too big inline request: over 64 KiB"),
        ("POST / HTTP/1.1\r\n\r\nMQ CREATE q\r\n".into(), "this port speaks RESP, not HTTP"),
    ] {
        let said = exchange(&triq, format!("PUBLISH a b\r\n{input}").as_bytes());
        assert_eq!(said, format!(":0\r\n-ERR Protocol error: {error}\r\n"));
    }
    assert_eq!(call::<String>(bystander, "PING"), "PONG");
}

#[test]
fn the_handshakes_of_real_clients_are_answered() {
    let triq = triq().start();
    let redis = &mut connect(&triq);
    let hello: std::collections::HashMap<String, Value> = call(redis, "HELLO 2 AUTH any thing SETNAME worker");
    assert_eq!((&hello["proto"], &hello["id"]), (&Value::Int(2), &call(redis, "CLIENT ID")));
    assert_eq!(call::<String>(redis, "CLIENT GETNAME"), "worker");
    assert!(call::<String>(redis, "CLIENT INFO").contains(" lib-name=redis-rs "));
    assert_eq!(call::<redis::InfoDict>(redis, "INFO").get("loading"), Some(0));
    assert_eq!(call::<Vec<Value>>(redis, "COMMAND").len(), call::<usize>(redis, "COMMAND COUNT"));
    assert_eq!(call::<Vec<String>>(redis, "CONFIG GET appendonly"), ["appendonly", "yes"]);
}

#[tokio::test]
async fn pubsub_tells_who_subscribes_by_name_on_all_nodes() {
    let cluster = Cluster::start(2).await;
    let mut connections = [connect(&cluster[0]), connect(&cluster[1])];
    let [mut first, mut second] = connections.each_mut().map(Connection::as_pubsub);
    first.subscribe(&["app#/#", "app#/#room/1", "app#/", "other"]).unwrap();
    second.subscribe(&["app#/#", "application"]).unwrap();
    second.psubscribe("app*").unwrap();
    let redis = &mut connect(&cluster[1]);

    let counts: Vec<(String, u64)> = call(redis, "PUBSUB NUMSUB app#/# other app#");
    assert_eq!(counts, [("app#/#".into(), 2), ("other".into(), 1), ("app#".into(), 0)]);
    for (pattern, expected) in [
        ("*", &["app#/", "app#/#", "app#/#room/1", "application", "other"][..]),
        ("app#/#*", &["app#/#", "app#/#room/1"]),
        ("app*n", &["application"]),
        ("absent/*", &[]),
    ] {
        assert_eq!(call::<Vec<String>>(redis, &format!("PUBSUB CHANNELS {pattern}")), expected);
    }
}
