//! The probes, the metrics, `/api/v5` and the configuration file.

use std::io::{Read, Write};

use serde_json::{Value, json};
use triq_tests::{Cluster, Endpoints, WAIT_LIMIT, eventually};

use crate::mqtt::{Mqtt, create_queue, get, put, retained, text};
use crate::triq;

/// The status, code and message of a request that fails.
pub(crate) fn failure(node: &Endpoints, method: &str, path: &str, body: Value) -> String {
    let (status, error) = node.json(method, &format!("/api/v5{path}"), Some(&body).filter(|body| !body.is_null()));
    format!("{status} {} {}", error["code"].as_str().unwrap_or("?"), error["message"].as_str().unwrap_or("?"))
}

#[tokio::test]
async fn a_node_that_has_stopped_is_alive_but_not_ready() {
    let cluster = Cluster::start(1).await;
    let statuses = || {
        ["/healthz", "/readyz", "/status", "/api/v5/status?format=json"]
            .map(|path| cluster[0].request("GET", path, None).0)
    };
    assert_eq!(statuses(), [200; 4]);

    let (slot, watched) = tokio::sync::watch::channel(Err("starting".to_owned()));
    let metrics = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder().handle();
    let service = triq_http::Service::new(watched, metrics);
    let ask = async |path: &str| {
        use tokio::io::{AsyncReadExt, AsyncWriteExt};
        let ((mut near, far), mut reply) = (tokio::io::duplex(4096), String::new());
        near.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
        service.clone().serve(far, cluster[0].http).await;
        near.read_to_string(&mut reply).await.unwrap();
        format!("{} {}", &reply[9..12], reply.split_once("\r\n\r\n").unwrap().1.trim())
    };
    assert_eq!([ask("/healthz").await, ask("/readyz").await], ["200 ok", "503 starting"]);
    assert!(ask("/api/v5/queues").await.starts_with("503 "));
    cluster.broker(0).halt();
    slot.send_replace(Ok(cluster.broker(0).clone())).ok();
    assert_eq!([ask("/healthz").await, ask("/readyz").await], ["200 ok", "503 shutting down"]);
}

#[tokio::test(start_paused = true)]
async fn a_request_whose_head_never_ends_is_cut_off() {
    let (_slot, watched) = tokio::sync::watch::channel(Err(String::new()));
    let metrics = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder().handle();
    let ((mut near, far), started) = (tokio::io::duplex(4096), tokio::time::Instant::now());
    tokio::io::AsyncWriteExt::write_all(&mut near, b"GET /healthz HTTP/1.1\r\n").await.unwrap();
    let served = triq_http::Service::new(watched, metrics).serve(far, ([127, 0, 0, 1], 1).into());
    tokio::time::timeout(2 * WAIT_LIMIT, served).await.unwrap();
    assert_eq!(started.elapsed().as_secs(), 30);
}

#[tokio::test(start_paused = true)]
async fn a_request_whose_body_never_ends_is_cut_off_in_either_api() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let options = triq_core::BrokerOptions::new(std::sync::Arc::new(triq_storage::MemoryStore::default()));
    let (_slot, watched) = tokio::sync::watch::channel(Ok(triq_core::Broker::start(options).await.unwrap()));
    let metrics = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder().handle();
    let service = triq_http::Service::new(watched, metrics);
    for request in ["POST /api/v5/queues", "PUT /api/queues/%2F/q"] {
        let ((mut near, far), started) = (tokio::io::duplex(4096), tokio::time::Instant::now());
        let head = "HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: 2\r\n\r\n";
        near.write_all(format!("{request} {head}{{").as_bytes()).await.unwrap();
        tokio::time::timeout(4 * WAIT_LIMIT, service.clone().serve(far, ([127, 0, 0, 1], 1).into())).await.unwrap();
        let mut response = String::new();
        near.read_to_string(&mut response).await.unwrap();
        assert_eq!((&response[9..12], started.elapsed().as_secs()), ("408", 60), "{request}");
    }
}

#[tokio::test]
async fn a_queues_series_are_escaped_and_go_with_it() {
    let node = triq().start();
    let amqp = crate::amqp::Amqp::connect(&node).await;
    amqp.declare("a\"\\b", json!({"x-max-length": 2})).await;
    let mut client = crate::mqtt::persistent("c").to(&node).await;
    client.subscribe("t", 1).await;
    client.send_all("$queue/a\"\\b", &["one", "two", "three"]).await;
    let labels = r#"{vhost="/",queue="a\"\\b""#;
    for (series, value) in [("messages_ready", 2.0), ("bytes", 8.0), ("consumers", 0.0)] {
        eventually(Some(value), async || node.metric(&format!("triq_queue_{series}{labels}}}"))).await;
    }
    assert_eq!(node.metric(&format!("triq_queue_removed_total{labels},reason=\"maxlen\"}}")), Some(1.0));
    assert_eq!(node.request("DELETE", "/api/v5/queue/a%22%5Cb", None).0, 204);
    assert_eq!(node.metric("triq_queue_"), None);
}

#[test]
fn a_queue_is_reached_at_every_path_and_put_changes_only_what_is_sent() {
    let mut node = triq().start();
    let fields = json!({
        "limits": {"max_shard_message_count": 10, "max_shard_message_bytes": "200MB"},
        "shards": 4, "max_deliveries": 3, "backoff": {"first_delay": "1s", "max_delay": "1m"},
        "max_length": 9, "max_length_bytes": "1KB", "overflow": "reject-publish",
        "dead_letter_exchange": "", "dead_letter_routing_key": "failed", "ping_interval": "10s",
    });
    let mut expected = create_queue(&node, "q", "t/#", fields);
    assert_eq!(expected["backoff"], json!({"first_delay": 1000, "max_delay": 60_000}));
    assert_eq!(
        json!([expected["data_retention_period"], expected["max_length_bytes"], expected["shards"]]),
        json!([604_800_000, 1024, 4])
    );
    put(&node, "/queue/q", expected.clone());
    put(&node, "/message_queues/q", json!({"limits": {"max_shard_message_count": "infinity"}, "backoff": null}));
    node.restart();

    (expected["limits"]["max_shard_message_count"], expected["backoff"]) = (json!("infinity"), Value::Null);
    for path in ["/queue/q", "/message_queues/q", "/message_queues/queues/q"] {
        assert_eq!(get(&node, path), expected);
    }
    for path in ["/queues", "/message_queues", "/message_queues/queues"] {
        assert_eq!(get(&node, path), json!({"data": [expected], "meta": {"hasnext": false}}));
    }
    assert_eq!(node.request("DELETE", "/api/v5/message_queues/queues/q", None).0, 204);
    assert_eq!(failure(&node, "GET", "/queue/q", Value::Null), "404 NOT_FOUND Message queue not found");
}

#[test]
fn a_cursor_walks_the_queues_by_name() {
    let node = triq().start();
    ["c", "a", "b"].iter().for_each(|name| drop(create_queue(&node, name, "t", json!({}))));
    let first = get(&node, "/queues?limit=2");
    let rest = get(&node, &format!("/queues?limit=2&cursor={}", first["meta"]["cursor"].as_str().unwrap()));
    assert_eq!(
        json!([first["data"][0]["name"], first["data"][1]["name"], rest["data"][0]["name"]]),
        json!(["a", "b", "c"])
    );
    assert_eq!(rest["meta"], json!({"hasnext": false}));
}

#[test]
fn a_bad_field_is_named() {
    let node = triq().start();
    create_queue(&node, "q", "t", json!({}));
    let new = |field: &str, value: Value| {
        let mut queue = json!({"name": "new", "topic_filter": "t"});
        queue[field] = value;
        queue
    };
    let publish = |field: &str, value: Value| {
        let mut publish = json!({"topic": "t", "payload": "?"});
        publish[field] = value;
        publish
    };
    for (method, path, body, field) in [
        ("POST", "/queues", json!({"name": "new"}), "topic_filter"),
        ("POST", "/queues", new("name", json!("a/b")), "name"),
        ("POST", "/queues", new("topic_filter", json!("a/#/b")), "topic_filter"),
        ("POST", "/queues", new("is_lastvalue", json!("yes")), "is_lastvalue"),
        ("POST", "/queues", new("key_expression", json!("nope(1)")), "key_expression"),
        ("POST", "/queues", new("data_retention_period", json!("soon")), "data_retention_period"),
        ("POST", "/queues", new("limits", json!({"max_shard_message_count": 0})), "limits.max_shard_message_count"),
        ("POST", "/queues", new("shards", json!(0)), "shards"),
        ("POST", "/queues", new("backoff", json!({"first_delay": 2, "max_delay": 1})), "backoff"),
        ("POST", "/queues", new("colour", json!("red")), "colour"),
        ("PUT", "/queue/q", json!({"is_lastvalue": true}), "is_lastvalue"),
        ("PUT", "/queue/q", json!({"key_expression": "message.from"}), "key_expression"),
        ("PUT", "/queue/q", json!({"shards": 2}), "shards"),
        ("GET", "/queues?limit=0", Value::Null, "limit"),
        ("GET", "/queues?cursor=!", Value::Null, "cursor"),
        ("PUT", "/queues/config", json!({"gc_interval": "soon"}), "mq.gc_interval"),
        ("PUT", "/queues/config", json!({"gc": 1}), "gc"),
        ("PUT", "/queues/config", json!({"auto_create": {"regular": {}, "lastvalue": {}}}), "mq.auto_create"),
        ("PUT", "/configs/mqtt", json!({"shared_subscription_strategy": "fair"}), "mqtt.shared_subscription_strategy"),
        ("PUT", "/mqtt/auto_subscribe", json!([{"topic": "${nobody}"}]), "auto_subscribe.topics[0].topic"),
        ("POST", "/publish", publish("topic", json!("a/+")), "topic"),
        ("POST", "/publish", publish("qos", json!(3)), "qos"),
        ("POST", "/publish", publish("payload_encoding", json!("base64")), "payload"),
        ("POST", "/publish/bulk", json!([publish("qos", json!(0)), publish("retain", json!(1))]), "[1].retain"),
    ] {
        let found = failure(&node, method, path, body);
        assert!(found.starts_with(&format!("400 BAD_REQUEST {field}: ")), "{field}: {found}");
    }
    assert_eq!(get(&node, "/queue/q")["depth"], 0);
    assert!(failure(&node, "POST", "/queues", new("name", json!("q"))).starts_with("400 ALREADY_EXISTS"));
    assert!(
        failure(&node, "PUT", "/mqtt/auto_subscribe", json!(vec![json!({"topic": "t"}); 21]))
            .starts_with("409 EXCEED_LIMIT")
    );
    assert!(failure(&node, "GET", "/nothing", Value::Null).starts_with("404 NOT_FOUND"));
}

#[test]
fn a_body_that_is_not_json_or_too_large_is_refused() {
    let node = triq().start();
    for (headers, body, status) in [
        ("text/plain\r\nContent-Length: 2", "{}", "415"),
        ("application/json\r\nContent-Length: 1", "{", "400"),
        ("application/json\r\nContent-Length: 99999999999", "", "413"),
    ] {
        let (mut stream, mut reply) = (std::net::TcpStream::connect(node.http).unwrap(), [0; 12]);
        write!(stream, "POST /api/v5/queues HTTP/1.1\r\nHost: localhost\r\nContent-Type: {headers}\r\n\r\n{body}")
            .unwrap();
        stream.read_exact(&mut reply).unwrap();
        assert_eq!(text(&reply[9..]), status);
    }
}

#[tokio::test]
async fn a_changed_setting_acts_at_once_on_every_node() {
    let cluster = Cluster::start(2).await;
    create_queue(&cluster[1], "q", "t", json!({"limits": {"max_shard_message_count": 2}}));
    Mqtt::connect(&cluster[1]).await.send_all("t", &["1", "2", "3"]).await;
    let depth = async || get(&cluster[1], "/queue/q")["depth"].take();
    assert_eq!(depth().await, 3);
    put(&cluster[0], "/queues/config", json!({"gc_interval": "10ms", "max_queue_count": 1}));
    eventually(json!(2), depth).await;
    let refused = failure(&cluster[1], "POST", "/queues", json!({"name": "r", "topic_filter": null}));
    assert!(refused.starts_with("400 MAX_QUEUE_COUNT_REACHED"), "{refused}");
    put(&cluster[0], "/message_queues/config", json!({"regular_queue_retention_period": "1ms"}));
    eventually(json!(0), depth).await;
}

#[test]
fn a_stored_setting_overrides_the_file_and_the_environment_until_it_is_reset() {
    let config = "mq { gc_interval = 5m, max_queue_count = 7 }\nnode.name = \"emqx@127.0.0.1\"";
    let mut node = triq().config(config).env("TRIQ_MQ__GC_INTERVAL", "10m").start();
    let mut settings = get(&node, "/queues/config");
    assert_eq!(json!([settings["gc_interval"], settings["max_queue_count"]]), json!(["10m", 7]));
    assert!(node.log().contains("no effect in triq: node"));
    settings["gc_interval"] = json!("2h");
    put(&node, "/queues/config", settings.clone());
    node.restart();
    assert_eq!(get(&node, "/queues/config"), settings);
    assert!(node.log().contains("mq.gc_interval was changed at run time"));
    put(&node, "/queues/config", json!({"gc_interval": null}));
    assert_eq!(get(&node, "/queues/config")["gc_interval"], "10m");
}

#[test]
fn a_bad_configuration_stops_start_up_with_one_line() {
    assert_eq!(
        triq().config("mq {\n  gc_interval = 1h\n  }\n}\n").refusal(),
        "triq: triq.conf:4: this `}` closes nothing\n"
    );
    assert!(triq().arguments(&["--config", "absent.conf"]).refusal().starts_with("triq: cannot read absent.conf: "));
}

#[tokio::test]
async fn publishing_says_what_became_of_each_message() {
    let node = triq().start();
    create_queue(&node, "q", "t", json!({"max_length": 1, "overflow": "reject-publish"}));
    let properties = json!({"user_properties": {"k": "v"}, "content_type": "a/b", "response_topic": "r", "payload_format_indicator": 1});
    let first = json!({"topic": "t", "payload": "w6k=", "payload_encoding": "base64", "properties": properties});
    let (status, stored) = node.json("POST", "/api/v5/publish", Some(&first));
    assert_eq!((status, stored["id"].is_string()), (200, true));
    let batch = ["$delayed/600/t", "unheard", "$queue/none", "t"].map(|topic| json!({"topic": topic, "payload": ""}));
    let (status, answers) = node.json("POST", "/api/v5/publish/bulk", Some(&json!(batch)));
    let codes: Value = answers.as_array().unwrap().iter().map(|answer| answer["reason_code"].clone()).collect();
    assert_eq!((status, codes), (503, json!([null, 0x10, 0x90, 0x97])));

    let mut client = Mqtt::connect(&node).await;
    client.subscribe("$queue/q", 1).await;
    let read = client.receive().await;
    let properties = read.properties.unwrap();
    assert_eq!((text(&read.payload), properties.user_properties), ("é".into(), vec![("k".into(), "v".into())]));
    assert_eq!((properties.response_topic.as_deref(), properties.payload_format_indicator), (Some("r"), Some(1)));
}

#[tokio::test]
async fn retained_messages_are_listed_read_and_deleted() {
    let node = triq().start();
    let (mut client, long) = (Mqtt::connect(&node).await, "l".repeat(5000));
    for topic in ["a/1", "a/2", "b", &format!("{long}/1"), &format!("{long}/2")] {
        client.publish(retained(topic, "x")).await;
    }
    let count = |query: &str| get(&node, &format!("/mqtt/retainer/messages{query}"))["meta"]["count"].take();
    assert_eq!([count(""), count("?topic=a/%2B"), count(&format!("?topic={long}/%23"))], [5, 2, 2]);
    assert_eq!(get(&node, "/mqtt/retainer/messages?limit=1&page=2")["data"][0]["topic"], "a/2");
    assert_eq!(get(&node, "/mqtt/retainer/message/a%2F1")["payload"], "eA==");
    for (path, status, left) in [("message/a/1", 204, 4), ("message/a/1", 404, 4), ("messages", 204, 0)] {
        assert_eq!(node.request("DELETE", &format!("/api/v5/mqtt/retainer/{path}"), None).0, status);
        assert_eq!(count(""), left);
    }
}
