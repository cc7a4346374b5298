//! The management API under `/api`.

use std::io::{Read, Write};

use futures_util::StreamExt;
use lapin::BasicProperties;
use serde_json::{Value, json};
use triq_tests::{Cluster, Endpoints, eventually, in_time};

use crate::amqp::{Amqp, refusal};

fn get(node: &Endpoints, path: &str) -> Value {
    let (status, body) = node.json("GET", &format!("/api/{path}"), None);
    assert_eq!(status, 200, "{path}: {body}");
    body
}

fn send(node: &Endpoints, method: &str, path: &str, body: Value) -> (u16, Value) {
    node.json(method, &format!("/api/{path}"), Some(&body))
}

fn status(node: &Endpoints, method: &str, path: &str) -> u16 {
    node.request(method, &format!("/api/{path}"), None).0
}

fn publish(node: &Endpoints, exchange: &str, key: &str, payload: &str) -> (u16, Value) {
    let message = json!({ "routing_key": key, "payload": payload, "payload_encoding": "string", "properties": {} });
    send(node, "POST", &format!("exchanges/%2F/{exchange}/publish"), message)
}

#[tokio::test]
async fn a_queue_is_declared_counted_purged_and_deleted_from_any_node() {
    let cluster = Cluster::start(2).await;
    let (a, b, path) = (&cluster[0], &cluster[1], "queues/%2F/IT%2Fa+b");
    let queue = json!({ "durable": "true", "auto_delete": "false", "name": "spare", "arguments": { "x-message-ttl": 600_000 } });
    assert_eq!([send(a, "PUT", path, queue.clone()).0, send(b, "PUT", path, queue).0], [201, 204]);
    let reason = "inequivalent arg 'durable' for queue 'IT/a+b' in vhost '/': received 'false' but current is 'true'";
    assert_eq!(send(a, "PUT", path, json!({})), (400, json!({ "error": "bad_request", "reason": reason })));
    for payload in ["one", "two", "three"] {
        assert_eq!(publish(a, "amq.default", "IT/a+b", payload), (200, json!({ "routed": true })));
    }
    assert_eq!(publish(a, "", "elsewhere", ""), (200, json!({ "routed": false })));
    assert_eq!(publish(a, "missing", "", "").0, 404);
    let amqp = Amqp::connect(a).await;
    let _held = amqp.get("IT/a+b").await;

    let columns =
        "columns=messages,messages_ready,messages_unacknowledged,message_bytes,policy,message_stats.publish,none";
    let expected = json!({
        "messages": 3, "messages_ready": 2, "messages_unacknowledged": 1, "message_bytes": 11, "policy": null,
        "message_stats": { "publish": 3 },
    });
    assert_eq!(
        [get(b, &format!("{path}?{columns}")), get(b, &format!("queues/?{columns}"))[0].clone()],
        [expected.clone(), expected]
    );
    assert!(get(b, path)["message_stats"]["publish_details"]["rate"].is_f64());
    let overview = get(b, "overview");
    assert_eq!(
        (&overview["queue_totals"]["messages"], &overview["object_totals"]["connections"]),
        (&json!(3), &json!(1))
    );

    assert_eq!(status(b, "DELETE", &format!("{path}?if-empty=true")), 400);
    assert_eq!(status(b, "DELETE", &format!("{path}/contents")), 204);
    assert_eq!(get(a, path)["messages_ready"], 0);
    assert_eq!(
        [status(b, "DELETE", path), status(a, "DELETE", path), status(a, "GET", "queues/none")],
        [204, 404, 404]
    );
}

#[tokio::test]
async fn lists_are_filtered_sorted_and_paged() {
    let cluster = Cluster::start(1).await;
    let node = &cluster[0];
    for name in ["job.b", "job.c", "job.a", "other"] {
        send(node, "PUT", &format!("queues/%2F/{name}"), json!({}));
    }
    publish(node, "", "job.b", "");
    let page = get(node, "queues/%2F?page=2&page_size=2&use_regex=true&pagination=false&name=%5Ejob&columns=name");
    let expected = json!({
        "items": [{ "name": "job.c" }], "item_count": 1, "filtered_count": 3, "total_count": 4,
        "page": 2, "page_count": 2, "page_size": 2,
    });
    assert_eq!(page, expected);
    assert_eq!(get(node, "queues?sort=messages&sort_reverse=true&page=1&page_size=1")["items"][0]["name"], "job.b");
    assert_eq!(
        ["page=0", "page=9", "name=(&use_regex=true"].map(|query| status(node, "GET", &format!("queues?{query}"))),
        [400; 3]
    );
}

#[tokio::test]
async fn messages_keep_their_properties_between_http_and_amqp() {
    let cluster = Cluster::start(1).await;
    let (node, amqp) = (&cluster[0], Amqp::connect(&cluster[0]).await);
    amqp.declare("dead", json!({})).await;
    let arguments = json!({ "x-delivery-limit": 0, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead" });
    amqp.declare("q", arguments).await;
    let properties = json!({ "delivery_mode": 2, "message_id": "m", "timestamp": 7, "headers": { "n": [1, true] } });
    let message =
        json!({ "routing_key": "q", "payload": "/wA=", "payload_encoding": "base64", "properties": properties });
    send(node, "POST", "exchanges/%2F/amq.default/publish", message);
    amqp.send("q", &["second", "third"]).await;
    let take = |queue: &str, count: &str, ackmode: &str| {
        let request = json!({ "count": count, "ackmode": ackmode, "encoding": "auto", "truncate": 3 });
        send(node, "POST", &format!("queues/%2F/{queue}/get"), request).1
    };

    let expected = json!([
        {
            "payload": "/wA=", "payload_encoding": "base64", "payload_bytes": 2, "redelivered": false, "exchange": "",
            "routing_key": "q", "message_count": 2, "properties": properties,
        },
        {
            "payload": "sec", "payload_encoding": "string", "payload_bytes": 6, "redelivered": false, "exchange": "",
            "routing_key": "q", "message_count": 1, "properties": [],
        },
    ]);
    assert_eq!(take("q", "2", "ack_requeue_true"), expected);
    // That spent no attempt, or the limit would have removed them.
    let first = amqp.get("q").await.unwrap();
    assert_eq!((&first.data[..], first.properties.message_id()), (&b"\xff\0"[..], &Some("m".into())));
    take("q", "1", "reject_requeue_false");
    assert_eq!(take("q", "9", "ack_requeue_false")[0]["payload"], "thi");
    assert_eq!(take("q", "9", "ack_requeue_true"), json!([]));
    let reason =
        async || take("dead", "1", "ack_requeue_true")[0]["properties"]["headers"]["x-death"][0]["reason"].clone();
    eventually(json!("rejected"), reason).await;
}

#[tokio::test]
async fn exchanges_and_bindings_are_made_listed_and_removed() {
    let cluster = Cluster::start(1).await;
    let (node, between) = (&cluster[0], "bindings/%2F/e/x/q/q");
    send(node, "PUT", "queues/%2F/q", json!({ "arguments": { "x-topic-filter": "a/+/v1.2" } }));
    let declare = |kind| send(node, "PUT", "exchanges/%2F/x", json!({ "type": kind, "durable": true })).0;
    assert_eq!([declare("topic"), declare("topic"), declare("direct")], [201, 204, 400]);
    for binding in
        [json!({ "routing_key": "a.#" }), json!({ "routing_key": "a.#", "arguments": { "n": 1 } }), json!({})]
    {
        assert_eq!(send(node, "POST", between, binding).0, 201);
    }
    assert_eq!(send(node, "POST", "bindings/%2F/e/x/q/missing", json!({})).0, 404);
    let keys = get(node, "queues/%2F/q/bindings")
        .as_array()
        .unwrap()
        .iter()
        .map(|row| row["routing_key"].clone())
        .collect::<Value>();
    assert_eq!(keys, json!(["q", "a.*.v1/2", "", "a.#", "a.#"]));
    assert_eq!(publish(node, "x", "a.b", "").1["routed"], true);

    for row in get(node, between).as_array().unwrap() {
        assert_eq!(status(node, "DELETE", &format!("{between}/{}", row["properties_key"].as_str().unwrap())), 204);
    }
    assert_eq!(get(node, "exchanges/%2F/x/bindings/source"), json!([]));
    assert_eq!(get(node, "exchanges/%2F").as_array().unwrap().len(), 7);
    assert_eq!(
        ["x", "x", "amq.topic"].map(|name| status(node, "DELETE", &format!("exchanges/%2F/{name}"))),
        [204, 404, 400]
    );
}

#[tokio::test]
async fn a_policy_from_one_node_holds_at_once_for_a_queue_that_redis_made_on_another() {
    let cluster = Cluster::start(2).await;
    let mut redis = redis::Client::open(cluster[1].redis_url()).unwrap();
    let mut mq = |words: &[&str]| redis::cmd("MQ").arg(words).query::<String>(&mut redis);
    mq(&["CREATE", "jobs"]).unwrap();
    let node = &cluster[1 - cluster.owner_of("jobs")];
    let set = |policy| send(node, "PUT", "policies/%2F/limit", policy);
    let policy = json!({ "pattern": "^job", "definition": { "max-length": 1, "overflow": "reject-publish", "queue-mode": "lazy" } });
    assert_eq!([set(policy.clone()).0, set(policy.clone()).0], [201, 204]);

    mq(&["PUSH", "jobs", "n", "1"]).unwrap();
    assert_eq!(mq(&["PUSH", "jobs", "n", "2"]).unwrap_err().detail(), Some("queue is full"));
    assert_eq!(publish(node, "", "jobs", "").0, 400);
    let queue = get(node, "queues/%2F/jobs");
    assert_eq!((&queue["policy"], &queue["effective_policy_definition"]), (&json!("limit"), &policy["definition"]));

    for (bad, named) in [
        (json!({ "pattern": "", "definition": { "federation-upstream": "a" } }), "'federation-upstream'"),
        (json!({ "pattern": "", "definition": { "max-length": "1" } }), "'max-length'"),
        (json!({ "pattern": "", "definition": {} }), "definition"),
        (json!({ "pattern": "(", "definition": { "expires": 1 } }), "pattern"),
        (json!({ "pattern": "", "definition": { "expires": 1 }, "apply-to": "me" }), "apply-to"),
    ] {
        let (status, answer) = set(bad);
        assert!(status == 400 && answer["reason"].as_str().unwrap().contains(named), "{answer}");
    }
    assert_eq!(status(node, "DELETE", "policies/%2F/limit"), 204);
    mq(&["PUSH", "jobs", "n", "2"]).unwrap();
}

#[tokio::test]
async fn clients_of_other_nodes_are_listed_and_closed() {
    let cluster = Cluster::start(2).await;
    let (node, amqp) = (&cluster[0], Amqp::connect(&cluster[1]).await);
    amqp.declare("q", json!({})).await;
    amqp.send("q", &["1", "2"]).await;
    let mut consumer = amqp.consume("q", json!({})).await;
    let _held = [in_time(consumer.next()).await, in_time(consumer.next()).await];

    let channels = get(node, "channels?columns=number,confirm,consumer_count,messages_unacknowledged");
    assert_eq!(channels, json!([{ "number": 1, "confirm": true, "consumer_count": 1, "messages_unacknowledged": 2 }]));
    let consumers = get(node, "consumers/%2F?columns=consumer_tag,queue.name");
    assert_eq!(consumers, json!([{ "consumer_tag": consumer.tag().as_str(), "queue": { "name": "q" } }]));
    let connection = get(node, "connections")[0].clone();
    assert_eq!((&connection["user"], &connection["channels"]), (&json!("guest"), &json!(1)));

    let name = connection["name"].as_str().unwrap().replace(' ', "%20").replace('>', "%3E");
    assert_eq!(status(node, "DELETE", &format!("connections/{name}")), 204);
    assert!(refusal(in_time(consumer.next()).await.unwrap()).starts_with("320 CONNECTION_FORCED"));
    eventually(json!(2), async || get(node, "queues/%2F/q")["messages_ready"].clone()).await;
    assert_eq!(get(node, "connections"), json!([]));
}

#[tokio::test]
async fn virtual_hosts_keep_their_names_apart_and_end_their_clients_when_deleted() {
    let cluster = Cluster::start(2).await;
    let url = cluster[1].amqp_url().replace("%2f", "shop");
    assert_eq!(refusal(Amqp::connect_to(&url).await), "530 NOT_ALLOWED - vhost shop not found");
    assert_eq!([status(&cluster[0], "PUT", "vhosts/shop"), status(&cluster[0], "PUT", "vhosts/shop")], [201, 204]);
    let (shop, default) = (Amqp::connect_to(&url).await.unwrap(), Amqp::connect(&cluster[1]).await);
    for amqp in [&shop, &default] {
        amqp.declare("q", json!({ "x-topic-filter": "#" })).await;
    }
    shop.publish("amq.topic", "a", b"", BasicProperties::default()).await.unwrap();
    assert_eq!([shop.depth("q").await, default.depth("q").await], [Some(1), Some(0)]);

    assert_eq!([status(&cluster[0], "DELETE", "vhosts/shop"), status(&cluster[0], "DELETE", "vhosts/%2F")], [204, 400]);
    eventually(false, async || shop.connection.status().connected()).await;
    assert_eq!(get(&cluster[1], "queues?columns=vhost,name"), json!([{ "vhost": "/", "name": "q" }]));
}

fn definitions() -> Value {
    json!({
        "users": [{ "name": "app", "password_hash": "" }],
        "global_parameters": [{ "name": "internal_cluster_id", "value": "x" }],
        "vhosts": [{ "name": "/" }, { "name": "shop" }],
        "policies": [{ "vhost": "shop", "name": "p", "pattern": "", "definition": { "max-length": 9, "ha-mode": "all" } }],
        "exchanges": [{ "vhost": "shop", "name": "x", "type": "headers", "durable": true, "arguments": [] }],
        "queues": [{ "vhost": "shop", "name": "q", "durable": true, "arguments": { "x-queue-type": "quorum" } }],
        "bindings": [
            { "vhost": "shop", "source": "x", "destination": "q", "destination_type": "queue", "arguments": { "a": 1 } },
            { "vhost": "shop", "source": "amq.topic", "destination": "x", "destination_type": "exchange", "routing_key": "#" },
        ],
    })
}

#[tokio::test]
async fn definitions_are_imported_and_an_export_makes_the_same_again() {
    let (first, second) = (Cluster::start(2).await, Cluster::start(1).await);
    let report = json!({ "skipped": ["user 'app'"], "left_as_they_were": [] });
    assert_eq!(send(&first[0], "POST", "definitions", definitions()), (200, report));
    let mut redis = redis::Client::open(first[0].redis_url()).unwrap();
    redis::cmd("MQ").arg(&["CREATE", "jobs", "TOPIC", "a/#", "BACKOFF", "5"]).exec(&mut redis).unwrap();

    let export = get(&first[1], "definitions");
    assert_eq!(
        ["vhosts", "policies", "exchanges", "queues", "bindings"].map(|key| export[key].as_array().unwrap().len()),
        [2, 1, 1, 2, 2]
    );
    assert_eq!(send(&second[0], "POST", "definitions", export.clone()).0, 204);
    assert_eq!(get(&second[0], "definitions"), export);
    assert_eq!(publish(&second[0], "amq.topic", "a.b", "").1["routed"], true);

    // One virtual host goes into another, where a queue that conflicts is left as it is.
    send(&second[0], "PUT", "queues/%2F/q", json!({ "durable": false }));
    assert_eq!(send(&second[0], "POST", "definitions/%2F", get(&first[0], "definitions/shop")).0, 204);
    assert_eq!(get(&second[0], "queues/%2F/q?columns=durable,policy"), json!({ "durable": false, "policy": "p" }));
}

#[tokio::test]
async fn a_file_with_any_problem_changes_nothing_and_has_each_named() {
    let cluster = Cluster::start(1).await;
    let (before, mut file) = (get(&cluster[0], "definitions"), definitions());
    for (section, entry) in [
        ("queues", json!({ "vhost": "shop", "name": "log", "arguments": { "x-queue-type": "ring" } })),
        ("queues", json!({ "vhost": "nowhere", "name": "lost" })),
        ("exchanges", json!({ "vhost": "/", "name": "hash", "type": "x-modulus-hash" })),
        (
            "policies",
            json!({ "vhost": "/", "name": "federate", "pattern": "", "definition": { "federation-upstream": "a" } }),
        ),
        ("bindings", json!({ "vhost": "shop", "source": "x", "destination": "absent", "destination_type": "queue" })),
    ] {
        file[section].as_array_mut().unwrap().push(entry);
    }
    let (status, answer) = send(&cluster[0], "POST", "definitions", file);
    assert_eq!(status, 400);
    for name in ["'log'", "'lost'", "'hash'", "'federate'", "'absent'"] {
        assert!(answer["reason"].as_str().unwrap().contains(name), "{name}: {answer}");
    }
    assert_eq!(get(&cluster[0], "definitions"), before);
}

#[tokio::test]
async fn bad_requests_are_refused_before_they_change_anything() {
    let cluster = Cluster::start(1).await;
    for (rest, expected) in [
        ("Content-Length: 3\r\n\r\n{{{", "not_json"),
        ("Content-Length: 13\r\n\r\n{\"durable\":1}", "'durable' must be true or false"),
        ("Content-Length: 99999999999\r\n\r\n", "payload_too_large"),
        ("Origin: http://other.invalid\r\nContent-Length: 2\r\n\r\n{}", "forbidden"),
    ] {
        let (mut socket, mut answer) = (std::net::TcpStream::connect(cluster[0].http).unwrap(), String::new());
        write!(socket, "PUT /api/queues/%2F/q HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n{rest}").unwrap();
        socket.read_to_string(&mut answer).unwrap();
        assert!(answer.contains(expected), "{answer}");
    }
    let deep = (0..124).fold(json!(1), |inner, _| json!([inner]));
    assert_eq!(send(&cluster[0], "PUT", "queues/%2F/q", json!({ "arguments": { "deep": deep } })).0, 400);
    assert_eq!(get(&cluster[0], "queues"), json!([]));
}
