//! Searching, filtering and sorting the lists, across nodes.

use serde_json::{Value, json};
use triq_tests::{Cluster, Endpoints, eventually};

use super::{column, get, ok, post};
use crate::amqp::Amqp;
use crate::mqtt::persistent;

fn queue(node: &Endpoints, name: &str, fields: Value) {
    let mut body = json!({"name": name, "topic_filter": null, "is_lastvalue": false});
    body.as_object_mut().unwrap().extend(fields.as_object().cloned().unwrap_or_default());
    post(node, "/queues", body);
}

fn send(node: &Endpoints, topic: &str, payloads: impl IntoIterator<Item = impl ToString>) {
    let message = |payload: String| json!({"topic": topic, "payload": payload, "qos": 1});
    post(node, "/publish/bulk", payloads.into_iter().map(|payload| message(payload.to_string())).collect());
}

#[tokio::test]
async fn queues_of_all_nodes_are_sorted_filtered_and_summed() {
    let cluster = Cluster::start(3).await;
    let node = &cluster[0];
    for number in 1..=12 {
        queue(node, &format!("Job-{number:02}"), Value::Null);
        send(node, &format!("$queue/Job-{number:02}"), 0..number);
    }
    // The dead letters of a queue with a TTL are retries, and do not make those of their target.
    let onward = json!({"x-message-ttl": 60_000, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "Job-01"});
    ok(node, "PUT", "/api/queues/%2F/retry", json!({"durable": true, "arguments": onward}));
    queue(node, "source", json!({"dead_letter_exchange": "", "dead_letter_routing_key": "Job-02"}));

    let deepest = "/queues?search=%20jOB%20&sort=depth&sort_reverse=true&limit=3&page=2";
    eventually(json!(78), async || get(node, deepest)["meta"]["totals"]["ready"].take()).await;
    let page = get(&cluster[1], deepest);
    assert_eq!((column(&page, "depth"), &page["meta"]["count"]), (json!([9, 8, 7]), &json!(12)));
    assert_eq!(column(&get(node, "/queues?sort_reverse=true&limit=2"), "name"), json!(["source", "retry"]));
    assert_eq!(column(&get(node, "/queues?condition=dead_letters"), "name"), json!(["Job-02"]));
    assert_eq!(get(node, "/overview")["deepest"]["first"][0], json!({"vhost": "/", "name": "Job-12", "depth": 12}));
    assert_eq!(get(node, "/vhosts")["data"][0]["totals"]["queues"], 14);
    assert_eq!(get(node, &format!("/queues?sort=name&page={}", usize::MAX))["data"], json!([]));
    for path in ["/queues?sort=colour", "/queues?sort=name&like_name=J", "/users?sort=name&page=101"] {
        assert_eq!(node.request("GET", &format!("/api/v5{path}"), None).0, 400, "{path}");
    }
}

#[tokio::test]
async fn queues_groups_and_streams_are_browsed_from_any_place_in_both_directions() {
    let cluster = Cluster::start(2).await;
    let node = &cluster[0];
    queue(node, "q", json!({"topic_filter": "t"}));
    post(node, "/streams", json!({"name": "s", "topic_filter": "t", "is_lastvalue": false}));
    post(node, "/stream/s/groups", json!({"name": "g", "from": "first"}));
    send(node, "t", ["a", "Big", "c", "big", "e"]);
    for path in ["/queue/q/messages", "/queue/s::g/messages", "/stream/s/messages"] {
        let payloads = |query: &str| column(&get(&cluster[1], &format!("{path}?{query}")), "payload");
        let newest = get(node, &format!("{path}?newest_first=true&limit=3"));
        let (third, cursor) = (newest["data"][2]["id"].as_str().unwrap(), newest["meta"]["cursor"].as_str().unwrap());
        assert_eq!(column(&newest, "payload"), json!(["e", "big", "c"]), "{path}");
        assert_eq!(payloads(&format!("newest_first=true&cursor={cursor}")), json!(["Big", "a"]), "{path}");
        assert_eq!(payloads(&format!("from={third}")), json!(["c", "big", "e"]), "{path}");
        assert_eq!(payloads(&format!("from={third}&newest_first=true")), json!(["c", "Big", "a"]), "{path}");
        assert_eq!(payloads("from=last"), json!(["e"]), "{path}");
        assert_eq!(payloads("from=9999-01-01T00:00:00Z"), json!([]), "{path}");
        assert_eq!(payloads("search=%20BIG&newest_first=true"), json!(["big", "Big"]), "{path}");
        assert_eq!(get(node, &format!("{path}?search=zzz"))["meta"], json!({"hasnext": false, "searched": 5}));
    }
    assert_eq!(node.request("GET", "/api/v5/queue/q/messages?from=3", None).0, 400);
}

#[tokio::test]
async fn a_message_names_its_key_and_its_holder_on_another_node() {
    let cluster = Cluster::start(2).await;
    let node = &cluster[0];
    queue(node, "q", json!({"topic_filter": "t/+", "is_lastvalue": true, "key_expression": "message.topic"}));
    send(node, "t/claimed", ["m"]);
    let client = redis::Client::open(cluster[1].redis_url()).unwrap();
    let mut redis = client.get_multiplexed_async_connection().await.unwrap();
    redis::cmd("MQ").arg(&["POP", "q"]).exec_async(&mut redis).await.unwrap();
    let mut worker = persistent("worker").to(&cluster[1]).await;
    worker.subscribe("$queue/q", 1).await;
    send(node, "t/held", ["m"]);

    let holder = async || get(node, "/queue/q/messages")["data"][1]["holder"]["name"].take();
    eventually(json!("worker"), holder).await;
    let page = get(node, "/queue/q/messages");
    assert_eq!(column(&page, "key"), json!(["t/claimed", "t/held"]));
    assert_eq!(column(&page, "state"), json!(["claimed", "held"]));
}

#[tokio::test]
async fn amqp_and_redis_clients_on_another_node_tell_what_they_consume() {
    let cluster = Cluster::start(2).await;
    let node = &cluster[0];
    queue(node, "q", Value::Null);
    post(node, "/streams", json!({"name": "s", "topic_filter": null, "is_lastvalue": false}));
    let amqp = Amqp::connect_to(&cluster[1].amqp_url()).await.unwrap();
    amqp.channel.basic_qos(5, Default::default()).await.unwrap();
    let mut consumers = Vec::new();
    for name in ["q", "s"] {
        let consumer = amqp.channel.basic_consume(name.into(), name.into(), Default::default(), Default::default());
        consumers.push(consumer.await.unwrap());
    }
    let client = redis::Client::open(cluster[1].redis_url()).unwrap();
    let mut redis = client.get_multiplexed_async_connection().await.unwrap();
    let commands = ["CLIENT SETNAME Reader", "SELECT 1", "SELECT 0", "XREAD STREAMS s 0", "RPOP q"];
    for command in commands {
        redis::Cmd::new().arg(Vec::from_iter(command.split(' '))).exec_async(&mut redis).await.unwrap();
    }

    let sources = |query: &str| {
        let id = get(node, &format!("/connections?{query}"))["data"][0]["id"].take();
        let page = json!({"data": get(node, &format!("/connections/{}", id.as_str().unwrap()))["sources"]});
        (column(&page, "name"), column(&page, "state"))
    };
    assert_eq!(sources("protocol=amqp"), (json!(["q", "s"]), json!(["consuming", "reading"])));
    assert_eq!(sources("search=rEADER%20"), (json!(["q", "s"]), json!(["polling", "reading"])));
    let sorted = get(node, "/connections?sort=protocol&sort_reverse=true");
    assert_eq!(column(&sorted, "protocol"), json!(["resp", "amqp"]));
}

#[tokio::test]
async fn an_exchange_counts_what_is_published_to_it_on_any_node_for_as_long_as_it_exists() {
    let cluster = Cluster::start(2).await;
    let node = &cluster[0];
    let declare = || ok(node, "PUT", "/api/exchanges/%2F/x", json!({"type": "direct"}));
    let counts = |name: &str| {
        let shown = get(node, &format!("/exchange/{name}"));
        json!([shown["published"], shown["unrouted"]])
    };
    queue(node, "q", Value::Null);
    declare();
    ok(node, "POST", "/api/bindings/%2F/e/x/q/q", json!({"routing_key": "bound"}));
    let amqp = Amqp::connect_to(&cluster[1].amqp_url()).await.unwrap();
    let publish = async |exchange: &str, key: &str| {
        amqp.basic_publish(exchange.into(), key.into(), Default::default(), b"m", Default::default()).await.unwrap();
    };
    for (exchange, key) in [("x", "bound"), ("", "q"), ("x", "bound"), ("x", "mistyped")] {
        publish(exchange, key).await;
    }
    ok(node, "POST", "/api/exchanges/%2F/x/publish", json!({"routing_key": "bound", "payload": "m"}));
    post(node, "/publish", json!({"topic": "nobody", "payload": "m", "retain": true}));
    eventually(json!([4, 1]), async || counts("x")).await;
    assert_eq!((counts("amq.default"), counts("amq.topic")), (json!([1, 0]), json!([1, 1])));
    assert_eq!(column(&get(node, "/exchanges?sort=published&sort_reverse=true&limit=1"), "name"), json!(["x"]));

    ok(node, "DELETE", "/api/exchanges/%2F/x", Value::Null);
    declare();
    publish("x", "mistyped").await;
    eventually(json!([1, 1]), async || counts("x")).await;
}
