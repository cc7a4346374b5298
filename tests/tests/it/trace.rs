//! Traces and explained routes, through real clients and the API.

use serde_json::{Value, json};
use triq_tests::{Cluster, Endpoints, eventually};

use crate::access::Login;
use crate::amqp::Amqp;
use crate::clients::command;
use crate::mqtt::{Mqtt, clean, create_queue, get, message, persistent, put};
use crate::triq;

/// These parts of each item, with spaces between them.
fn lines(items: &Value, pointers: &str) -> Vec<String> {
    let word = |item: &Value, at| item.pointer(at).and_then(Value::as_str).unwrap_or("-").to_owned();
    let line = |item| pointers.split(' ').map(|at| word(item, at)).collect::<Vec<_>>().join(" ");
    items.as_array().unwrap().iter().map(line).collect()
}

fn sorted(mut lines: Vec<String>) -> Vec<String> {
    lines.sort();
    lines
}

fn route(node: &Endpoints, address: Value) -> Value {
    let (status, route) = node.json("POST", "/api/v5/trace/route", Some(&address));
    assert_eq!(status, 200, "{route}");
    route
}

#[tokio::test]
async fn a_client_is_followed_through_every_protocol_and_node() {
    let cluster = Cluster::start(2).await;
    create_queue(&cluster[0], "q", "t/#", json!({"is_lastvalue": false}));
    let mut session = persistent("keeper").to(&cluster[1]).await;
    session.subscribe("t/1", 1).await;
    let mut subscriber = clean("watcher").to(&cluster[0]).await;
    subscriber.subscribe("t/+", 0).await;
    let trace = get(&cluster[0], "/trace?client=sensor")["trace"].as_str().unwrap().to_owned();

    let mut sensor = clean("sensor").to(&cluster[1]).await;
    sensor.send_all("t/1", &["a", "b"]).await;
    Mqtt::connect(&cluster[0]).await.send_all("t/2", &["not traced"]).await;
    assert_eq!((session.bodies(2).await.len(), subscriber.bodies(3).await.len()), (2, 3));
    // It stays connected, or its message would go back and be delivered again.
    let amqp = Amqp::connect(&cluster[0]).await;
    assert!(amqp.get("q").await.is_some());
    let _: redis::Value = command(&cluster[1], "MQ POP q").await;

    let events = &get(&cluster[1], &format!("/trace?client=sensor&trace={trace}"))["events"];
    let mut told = lines(events, "/event /message/payload /queues/0 /client/name");
    // The two that took from the queue have no names but their ids.
    told.iter_mut().filter(|line| line.starts_with("delivered") && line.contains(" q ")).for_each(|it| it.truncate(13));
    let expected = [
        "delivered a - keeper",
        "delivered a - watcher",
        "delivered a q",
        "delivered b - keeper",
        "delivered b - watcher",
        "delivered b q",
        "published a q sensor",
        "published b q sensor",
    ];
    assert_eq!(sorted(told), expected);
}

#[tokio::test]
async fn what_is_lost_outside_a_queue_is_sampled_with_its_sender() {
    let triq = triq().start();
    put(&triq, "/configs/mqtt", json!({"max_mqueue_len": 1}));
    let mut away = persistent("away").to(&triq).await;
    away.subscribe("news", 1).await;
    away.disconnect().await;
    let mut sensor = clean("sensor").to(&triq).await;
    sensor.publish(message("plnat/1", "", 1)).await;
    sensor.publish(message("$delayed/soon/t", "", 1)).await;
    sensor.send_all("news", &["a", "b", "c"]).await;

    let expected =
        ["dropped session_full - away", "refused bad_destination $delayed/soon/t sensor", "unrouted - plnat/1 sensor"];
    let losses =
        async || sorted(lines(&get(&triq, "/trace/losses")["events"], "/event /reason /message/topic /client/name"));
    eventually(expected.map(String::from).to_vec(), losses).await;
    assert_eq!(get(&triq, "/trace/losses?topic=plnat/%23")["events"].as_array().unwrap().len(), 1);
    assert_eq!(triq.request("GET", "/api/v5/trace/losses?topik=a", None).0, 400);
}

#[tokio::test]
async fn a_trace_shows_no_body_that_its_user_may_not_read() {
    let triq = triq().start();
    let admin = Login::admin(&triq);
    let viewer = admin.add("viewer", "viewer", json!({"configure": "^$", "write": "^$", "read": "^open$"}));
    let client = admin.add("client", "client", json!({"configure": ".*", "write": "^$", "read": ".*"}));
    let publish = |login: &Login, queue: &str| {
        let body = json!({"routing_key": queue, "payload": "body", "payload_encoding": "string", "properties": {}});
        login.http("POST", "/api/exchanges/%2F/amq.default/publish", body).0
    };
    for path in ["/api/v5/trace", "/api/v5/trace/losses"] {
        assert_eq!(client.http("GET", path, Value::Null).0, 403);
    }
    assert_eq!(client.http("POST", "/api/v5/trace/route", json!({"topic": "t"})).0, 403);
    viewer.must("POST", "/api/v5/trace/route", json!({"topic": "t"}));

    let start = |login: &Login| login.must("GET", "/api/v5/trace", Value::Null)["trace"].as_str().unwrap().to_owned();
    let traces = [&viewer, &admin].map(|login| (login, start(login)));
    for queue in ["open", "secret"] {
        admin.must("PUT", &format!("/api/queues/%2F/{queue}"), json!({"durable": true}));
        assert_eq!(publish(&admin, queue), 200);
    }
    assert_ne!(publish(&client, "open"), 200);
    let seen = traces.map(|(login, trace)| {
        let page = login.must("GET", &format!("/api/v5/trace?trace={trace}"), Value::Null);
        lines(&page["events"], "/reason /message/routing_key /message/payload /client/username")
    });
    assert_eq!(seen[0], ["- open body root", "- secret - root", "denied open - client"]);
    assert_eq!(seen[1], ["- open body root", "- secret body root", "denied open body client"]);
}

#[tokio::test]
async fn the_right_to_peek_shows_the_bodies_that_it_covers_and_no_others() {
    let triq = triq().start();
    // A second group turns the queue into a stream, and its consumers go on in the first.
    for line in ["XGROUP CREATE grown first 0 MKSTREAM", "XGROUP CREATE grown second 0", "XADD grown * payload body"] {
        let _: redis::Value = command(&triq, line).await;
    }
    let admin = Login::admin(&triq);
    let peeks = |name, peek| admin.add(name, "viewer", json!({"configure": "", "write": "", "read": "", "peek": peek}));
    let start = |login: &Login| login.must("GET", "/api/v5/trace", Value::Null)["trace"].as_str().unwrap().to_owned();
    let viewers = [peeks("queues", "^(open|grown)$"), peeks("topics", r"^amq\.topic$")];
    let traces = viewers.each_ref().map(|login| (login, start(login)));
    for queue in ["open", "secret"] {
        admin.must("PUT", &format!("/api/queues/%2F/{queue}"), json!({"durable": true}));
        admin.must("POST", "/api/v5/publish", json!({"queue": queue, "payload": "body", "qos": 1}));
    }
    admin.must("POST", "/api/v5/publish", json!({"topic": "news", "payload": "body"}));
    admin.must("POST", "/api/v5/queue/grown::first/take", json!({"limit": 1}));

    let seen = traces.map(|(login, trace)| {
        let page = login.must("GET", &format!("/api/v5/trace?trace={trace}"), Value::Null);
        lines(&page["events"], "/event /queues/0 /message/payload")
    });
    assert_eq!(seen[0], ["published open body", "published secret -", "unrouted - -", "delivered grown::first body"]);
    assert_eq!(seen[1], ["published open -", "published secret -", "unrouted - body", "delivered grown::first -"]);
}

#[tokio::test]
async fn a_route_is_explained_with_its_near_misses() {
    let cluster = Cluster::start(2).await;
    let node = &cluster[0];
    let define =
        |method, path: &str, body: Value| assert!(node.request(method, &format!("/api/{path}"), Some(&body)).0 < 300);
    create_queue(node, "orders", "shop/+/orders", json!({}));
    define("PUT", "exchanges/%2F/jobs", json!({"type": "direct", "arguments": {"alternate-exchange": "amq.fanout"}}));
    define("POST", "bindings/%2F/e/jobs/q/orders", json!({"routing_key": "resize.*"}));
    define("POST", "bindings/%2F/e/amq.match/q/orders", json!({"arguments": {"kind": "pdf"}}));
    let mut subscriber = Mqtt::connect(&cluster[1]).await;
    subscriber.subscribe("shop/eu/#", 0).await;
    subscriber.subscribe("Shop/+/odrers", 0).await;
    let near = |route: &Value| lines(&route["near_misses"], "/kind /name");

    let hit = route(node, json!({"topic": "shop/eu/orders"}));
    assert_eq!((&hit["queues"], &hit["subscriptions"]), (&json!(["orders"]), &json!(["shop/eu/#"])));
    assert_eq!(lines(&hit["bindings"], "/exchange /key /destination"), ["amq.topic shop/+/orders orders"]);

    let slip = route(node, json!({"topic": "shop/us/odrers"}));
    assert_eq!((&slip["queue_count"], &slip["subscriptions"]), (&json!(0), &json!([])));
    assert_eq!(near(&slip)[..2], ["subscription Shop/+/odrers", "binding shop/+/orders"]);

    let literal = route(node, json!({"exchange": "jobs", "routing_key": "resize.png"}));
    assert_eq!(literal["alternates"], json!([{"exchange": "jobs", "alternate": "amq.fanout"}]));
    assert!(literal["near_misses"][0]["explanation"].as_str().unwrap().contains("wildcard is taken literally"));

    let unknown = route(node, json!({"exchange": "Jobs", "routing_key": "shop.eu.orders"}));
    assert_eq!(
        (near(&unknown), &unknown["error"]),
        (vec!["exchange jobs".into(), "binding shop/+/orders".into()], &json!("no such exchange"))
    );
    assert_eq!(near(&route(node, json!({"topic": "$queue/order"}))), ["queue orders"]);
    let by_headers = |kind| route(node, json!({"exchange": "amq.match", "headers": {"kind": kind}}));
    assert_eq!((by_headers("pdf")["queue_count"].as_u64(), near(&by_headers("png")).len()), (Some(1), 1));
    assert_eq!(get(node, "/queue/orders")["depth"], 0);
}
