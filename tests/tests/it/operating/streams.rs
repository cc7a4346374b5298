//! Streams and their groups over REST, in metrics, and through an export.

use std::time::Duration;

use serde_json::{Value, json};
use triq_tests::{Cluster, Endpoints, eventually};

use super::{column, get, ok, post};
use crate::rest::failure;
use crate::triq;

fn create(node: &Endpoints, mut fields: Value) -> Value {
    for (name, value) in [("name", json!("s")), ("topic_filter", json!("t/#")), ("is_lastvalue", json!(false))] {
        fields[name] = value;
    }
    post(node, "/streams", fields)
}

fn append(node: &Endpoints, numbers: std::ops::Range<u32>) {
    post(node, "/publish/bulk", numbers.map(|n| json!({"topic": "t/1", "payload": n.to_string()})).collect());
}

#[tokio::test]
async fn streams_are_managed_by_emqxs_routes_with_its_errors() {
    let cluster = Cluster::start(2).await;
    let (a, b) = (&cluster[0], &cluster[1]);
    let made = create(a, json!({"read_max_unacked": 1000}));
    assert_eq!(
        (&made["key_expression"], &made["data_retention_period"]),
        (&json!("message.from"), &json!(604_800_000))
    );
    assert_eq!(post(b, "/message_streams/streams", json!({"name": "z", "topic_filter": "z"}))["is_lastvalue"], true);
    post(a, "/queues", json!({"name": "q", "topic_filter": null}));
    let first = get(b, "/streams?limit=1");
    let rest = get(a, &format!("/message_streams/streams?cursor={}", first["meta"]["cursor"].as_str().unwrap()));
    assert_eq!((column(&first, "name"), column(&rest, "name")), (json!(["s"]), json!(["z"])));
    assert_eq!(column(&get(a, "/queues"), "name"), json!(["q"]));

    let mut sent_back = get(b, "/message_streams/streams/s");
    sent_back["data_retention_period"] = "1h".into();
    assert_eq!(ok(b, "PUT", "/api/v5/stream/s", sent_back)["rules"]["max_age_ms"], 3_600_000);
    let mut settings = get(a, "/streams/config");
    settings["max_stream_count"] = 2.into();
    ok(a, "PUT", "/api/v5/message_streams/config", settings);
    assert_eq!(get(b, "/streams/config")["max_stream_count"], 2);

    let new = |name: &str| json!({"name": name, "topic_filter": null});
    for (method, path, body, error) in [
        ("POST", "/streams", new("s"), "400 ALREADY_EXISTS Message stream already"),
        ("POST", "/streams", new("q"), "400 ALREADY_EXISTS A queue has this name"),
        ("POST", "/streams", new("third"), "400 MAX_STREAM_COUNT_REACHED"),
        ("POST", "/streams", new("a b"), "400 BAD_REQUEST name: must be"),
        ("PUT", "/stream/s", json!({"is_lastvalue": true}), "400 BAD_REQUEST is_lastvalue: cannot be changed"),
        ("PUT", "/stream/s", json!({"max_deliveries": 3}), "400 BAD_REQUEST max_deliveries: does not work with a"),
        ("PUT", "/stream/s", json!({"key_expression": "no("}), "400 BAD_REQUEST key_expression:"),
        ("GET", "/stream/q", Value::Null, "404 NOT_FOUND Message stream not found"),
        ("DELETE", "/stream/q", Value::Null, "404 NOT_FOUND"),
        ("DELETE", "/queue/s/messages", Value::Null, "400 BAD_REQUEST A stream cannot be purged"),
    ] {
        let got = failure(a, method, path, body);
        assert!(got.starts_with(error), "{method} {path}: {got}");
    }
    ok(b, "DELETE", "/api/v5/stream/s", Value::Null);
    assert_eq!(column(&get(a, "/streams"), "name"), json!(["z"]));
}

#[tokio::test]
async fn a_stream_is_read_from_any_place_and_a_group_is_moved_to_one() {
    let cluster = Cluster::start(2).await;
    let (a, b) = (&cluster[0], &cluster[1]);
    create(a, json!({}));
    append(a, 0..2);
    // The next two need a millisecond of their own.
    tokio::time::sleep(Duration::from_millis(5)).await;
    append(b, 2..4);
    let third = get(a, "/stream/s/messages")["data"][2].take();
    let [time, id] = ["arrived_at", "id"].map(|name| third[name].as_str().unwrap());
    assert_eq!(third["key"], "http_api");
    for (from, count) in [
        ("first", 4),
        ("last", 1),
        ("next", 0),
        ("1", 3),
        ("99999999999999999999999", 0),
        (time, 2),
        (id, 2),
        ("1h", 4),
        ("1999-01-01T00:00:00Z", 4),
        ("2999-01-01T00:00:00Z", 0),
    ] {
        let offsets = column(&get(b, &format!("/stream/s/messages?from={from}")), "offset");
        assert_eq!(offsets, Value::from_iter(4 - count..4), "{from}");
    }
    for from in ["", "soon", "-1", "1.5", "2026-13-01T00:00:00Z", "2026-01-01", "1x"] {
        let got = failure(a, "GET", &format!("/stream/s/messages?from={from}"), Value::Null);
        assert!(got.starts_with("400 BAD_REQUEST from: must be first"), "{from}: {got}");
    }
    let page = get(a, "/stream/s/messages?from=1&limit=2");
    let rest = get(a, &format!("/stream/s/messages?from=1&cursor={}", page["meta"]["cursor"].as_str().unwrap()));
    assert_eq!((column(&rest, "payload"), &rest["meta"]), (json!(["3"]), &json!({"hasnext": false})));

    let group = post(b, "/stream/s/groups", json!({"name": "g", "from": time, "max_deliveries": 2}));
    assert_eq!((&group["queue"], &group["stats"]["lag"]), (&json!("s::g"), &json!(2)));
    let take = || {
        let taken = ok(a, "POST", "/api/queues/%2F/s::g/get", json!({"count": 9, "ackmode": "ack_requeue_false"}));
        column(&json!({"data": taken}), "payload")
    };
    assert_eq!(take(), json!(["2", "3"]));
    assert_eq!(post(a, "/stream/s/groups/g/move", json!({"from": 1}))["stats"]["next_offset"], 1);
    assert_eq!(take(), json!(["1", "2", "3"]));
    let queue = get(b, "/queue/s::g");
    assert_eq!((&queue["group_of"], &queue["max_deliveries"]), (&json!("s"), &json!(2)));
    assert_eq!(get(a, "/overview")["totals"]["ready"], 0);

    for (path, body, error) in [
        ("", json!({"name": "g", "from": 0}), "400 ALREADY_EXISTS"),
        ("", json!({"name": "h"}), "400 BAD_REQUEST from: is required"),
        ("", json!({"name": "h", "from": 0, "dedup_window": "1m"}), "400 BAD_REQUEST dedup_window: is a rule of"),
        ("/g/move", json!({"from": null}), "400 BAD_REQUEST from: must be"),
        ("/h/move", json!({"from": 0}), "404 NOT_FOUND Group not found"),
    ] {
        let got = failure(b, "POST", &format!("/stream/s/groups{path}"), body);
        assert!(got.starts_with(error), "{path}: {got}");
    }
    ok(b, "DELETE", "/api/v5/stream/s/groups/g", Value::Null);
    assert_eq!((get(a, "/stream/s/groups"), &get(a, "/stream/s")["stats"]["length"]), (json!([]), &json!(4)));
}

#[tokio::test]
async fn a_user_reads_only_its_own_streams_and_sees_only_its_own_groups() {
    let cluster = Cluster::start(1).await;
    create(&cluster[0], json!({}));
    post(&cluster[0], "/streams", json!({"name": "secret", "topic_filter": null}));
    post(&cluster[0], "/stream/s/groups", json!({"name": "theirs", "from": "first"}));
    let own = json!({"configure": "^s::own$", "write": "^$", "read": "^s(::own)?$"});
    let user = crate::access::Login::admin(&cluster[0]).add("app", "client", own);
    let group = |name: &str| json!({"name": name, "from": "first"});
    for (method, path, body, status) in [
        ("GET", "/stream/s/messages", Value::Null, 200),
        ("POST", "/stream/s/groups", group("own"), 200),
        ("POST", "/stream/s/groups/own/move", json!({"from": 0}), 200),
        ("POST", "/stream/s/groups", group("other"), 403),
        ("POST", "/stream/s/groups/theirs/move", json!({"from": 0}), 403),
        ("DELETE", "/stream/s/groups/theirs", Value::Null, 403),
        ("DELETE", "/stream/s", Value::Null, 403),
        ("GET", "/stream/secret/messages", Value::Null, 403),
        ("GET", "/queue/secret/delayed", Value::Null, 403),
        ("GET", "/queue/secret/keys", Value::Null, 403),
        ("GET", "/streams", Value::Null, 403),
    ] {
        assert_eq!(user.http(method, &format!("/api/v5{path}"), body).0, status, "{method} {path}");
    }
    let groups = user.http("GET", "/api/v5/stream/s/groups", Value::Null).1;
    assert_eq!(column(&json!({"data": groups}), "name"), json!(["own"]));
}

#[tokio::test]
async fn metrics_follow_a_group_that_nobody_uses_until_it_is_overtaken() {
    let node = triq().config("mq.unload_after = 1ms").start();
    create(&node, json!({"max_length": 10}));
    post(&node, "/stream/s/groups", json!({"name": "g", "from": "first"}));
    let of_group = |name: &str| node.metric(&format!("{name}{{vhost=\"/\",stream=\"s\",queue=\"s::g\"}}"));
    let seen = async || {
        let overtaken = node.metric("triq_queue_removed_total{vhost=\"/\",queue=\"s::g\",reason=\"overtaken\"}");
        [of_group("triq_stream_group_lag"), of_group("triq_stream_group_retention_used_ratio"), overtaken]
    };
    eventually(Some(0.0), async || node.metric("triq_queues_loaded ")).await;
    append(&node, 0..9);
    eventually([9.0, 0.9, 0.0].map(Some), seen).await;
    eventually(Some(0.0), async || node.metric("triq_queues_loaded ")).await;
    append(&node, 9..13);
    eventually([10.0, 1.0, 3.0].map(Some), seen).await;
    eventually(Some(3.0), async || node.metric("triq_messages_removed_total{reason=\"overtaken\"}")).await;
    assert_eq!(node.metric("triq_stream_messages{vhost=\"/\",stream=\"s\"}"), Some(10.0));
    assert_eq!(node.metric("triq_queue_messages_ready{vhost=\"/\",queue=\"s\"}"), None);
}

#[tokio::test]
async fn retention_by_age_is_measured_from_each_groups_own_oldest_message() {
    let node = triq().start();
    create(&node, json!({"data_retention_period": "100s"}));
    append(&node, 0..1);
    for (name, from) in [("behind", "first"), ("recent", "next")] {
        post(&node, "/stream/s/groups", json!({"name": name, "from": from}));
    }
    let stats = |group: &str| get(&node, &format!("/stream/s/groups/{group}"))["stats"].take();
    eventually(true, async || stats("behind")["retention_used"].as_f64().unwrap() > 0.002).await;
    assert_eq!(stats("recent")["retention_used"], 0.0);
    append(&node, 1..2);
    let arrivals = column(&get(&node, "/stream/s/messages"), "arrived_at");
    assert!(stats("recent")["oldest_at"].as_str() > arrivals[0].as_str(), "{} {arrivals}", stats("recent"));
}

#[tokio::test]
async fn streams_groups_and_queue_options_survive_an_export() {
    let (old, new) = (triq().start(), triq().start());
    let from_rabbitmq = json!({
        "rabbit_version": "4.2.5",
        "queues": [{
            "name": "events", "vhost": "/", "durable": true, "auto_delete": false, "type": "stream",
            "arguments": {"x-queue-type": "stream", "x-max-length-bytes": 1000, "x-stream-max-segment-size-bytes": 500},
        }],
        "policies": [{
            "name": "day", "vhost": "/", "pattern": "^events$", "apply-to": "streams", "priority": 0,
            "definition": {"max-age": "1D"},
        }],
    });
    assert_eq!(old.json("POST", "/api/definitions", Some(&from_rabbitmq)).0, 204);
    create(&old, json!({"key_expression": "message.topic", "dedup_window": "1m", "data_retention_period": "2h"}));
    post(&old, "/stream/s/groups", json!({"name": "g", "from": "next", "order_key": "message.from"}));
    let options = json!({"order_key": "message.topic", "dedup_window": 5000, "dedup_key": "message.payload"});
    let mut queue = options.clone();
    (queue["name"], queue["topic_filter"]) = (json!("q"), Value::Null);
    post(&old, "/queues", queue);
    let mut redis = redis::Client::open(old.redis_url()).unwrap().get_connection().unwrap();
    for group in ["one", "two"] {
        redis::cmd("XGROUP").arg(&["CREATE", "key", group, "0", "MKSTREAM"]).exec(&mut redis).unwrap();
    }

    let file = ok(&old, "GET", "/api/definitions", Value::Null);
    assert_eq!(new.json("POST", "/api/definitions", Some(&file)), (204, Value::Null));
    assert_eq!(ok(&new, "GET", "/api/definitions", Value::Null), file);
    let listed = json!({"data": ok(&new, "GET", "/api/queues", Value::Null)});
    assert_eq!(column(&listed, "name"), json!(["events", "key", "key::one", "key::two", "q", "s", "s::g"]));
    assert_eq!(
        column(&listed, "type"),
        json!(["stream", "stream", "classic", "classic", "classic", "stream", "classic"])
    );
    let (events, stream, queue) = (get(&new, "/stream/events"), get(&new, "/stream/s"), get(&new, "/queue/q"));
    assert_eq!((&events["rules"]["max_age_ms"], &events["max_length_bytes"]), (&json!(86_400_000), &json!(1000)));
    assert_eq!((&stream["key_expression"], &stream["dedup_window"]), (&json!("message.topic"), &json!(60_000)));
    assert_eq!(stream["data_retention_period"], 7_200_000);
    assert!(options.as_object().unwrap().iter().all(|(name, value)| queue[name] == *value), "{queue}");
    append(&new, 0..2);
    let group = get(&new, "/stream/s/groups/g");
    assert_eq!((&group["order_key"], &group["stats"]["lag"]), (&json!("message.from"), &json!(2)));
}
