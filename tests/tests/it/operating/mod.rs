//! The routes by which an operator looks into queues and nodes.

mod finding;
mod monitoring;
mod scheduling;
mod streams;
mod surprises;

use serde_json::{Value, json};
use triq_tests::{Cluster, Endpoints, eventually};

use crate::mqtt::persistent;

fn ok(node: &Endpoints, method: &str, path: &str, body: Value) -> Value {
    let (status, reply) = node.json(method, path, Some(&body).filter(|body| !body.is_null()));
    assert!((200..300).contains(&status), "{method} {path}: {status} {reply}");
    reply
}

fn get(node: &Endpoints, path: &str) -> Value {
    ok(node, "GET", &format!("/api/v5{path}"), Value::Null)
}

fn post(node: &Endpoints, path: &str, body: Value) -> Value {
    ok(node, "POST", &format!("/api/v5{path}"), body)
}

fn column(page: &Value, name: &str) -> Value {
    page["data"].as_array().unwrap().iter().map(|row| row[name].clone()).collect()
}

#[tokio::test]
async fn messages_are_peeked_redriven_and_purged_in_any_virtual_host_from_any_node() {
    let cluster = Cluster::start(2).await;
    let (a, b) = (&cluster[0], &cluster[1]);
    ok(a, "PUT", "/api/vhosts/shop", Value::Null);
    let queue = json!({"name": "jobs", "topic_filter": null, "is_lastvalue": false, "max_deliveries": 1});
    ok(a, "POST", "/api/v5/queues?vhost=shop", queue);
    let messages = json!([
        {"topic": "$queue/jobs", "payload": "héé", "properties": {"user_properties": {"k": "v"}}},
        {"topic": "$queue/jobs", "payload": "/wAB", "payload_encoding": "base64"},
        {"topic": "$queue/jobs", "payload": "c"},
    ]);
    ok(b, "POST", "/api/v5/publish/bulk?vhost=shop", messages);

    let page = get(b, "/queue/jobs/messages?vhost=shop&limit=2&truncate=2");
    assert_eq!(column(&page, "payload"), json!(["h", "/wA="]));
    assert_eq!(column(&page, "payload_encoding"), json!(["plain", "base64"]));
    assert_eq!((column(&page, "payload_bytes"), column(&page, "truncated")), (json!([5, 3]), json!([true, true])));
    assert_eq!(page["data"][0]["headers"], json!([{"name": "k", "value": "v"}]));
    let rest = get(a, &format!("/queue/jobs/messages?vhost=shop&cursor={}", page["meta"]["cursor"].as_str().unwrap()));
    assert_eq!((column(&rest, "payload"), &rest["meta"]), (json!(["c"]), &json!({"hasnext": false})));

    ok(a, "POST", "/api/queues/shop/jobs/get", json!({"count": 3, "ackmode": "reject_requeue_true"}));
    let dead = "/queue/jobs%3A%3Amq%3Adlq";
    eventually(json!(3), async || b.json("GET", &format!("/api/v5{dead}?vhost=shop"), None).1["depth"].take()).await;
    let letter = get(b, &format!("{dead}/messages?vhost=shop"))["data"][0].take();
    let death = &letter["deaths"][0];
    assert_eq!((&letter["topic"], &letter["routing_key"]), (&json!("jobs"), &json!("jobs::mq:dlq")));
    assert_eq!((&death["queue"], &death["reason"]), (&json!("jobs"), &json!("delivery_limit")));
    let redriven = ok(b, "POST", &format!("/api/v5{dead}/redrive?vhost=shop"), json!({"limit": 2}));
    assert_eq!(redriven, json!({"moved": 2, "remaining": 1}));
    let again = ok(a, "POST", "/api/v5/queue/jobs/redrive?vhost=shop", json!({}));
    assert_eq!(again, json!({"moved": 0, "remaining": 2}));

    assert_eq!(ok(a, "DELETE", "/api/v5/queue/jobs/messages?vhost=shop", Value::Null), json!({"purged": 2}));
    let details = get(b, "/queue/jobs/details?vhost=shop");
    assert_eq!(
        (&details["stats"]["removed"]["delivery_limit"], &details["stats"]["removed"]["purged"]),
        (&json!(3), &json!(2))
    );
    assert_eq!(details["dead_letters"]["queue"], "jobs::mq:dlq");

    for (path, status) in [("", 404), ("?vhost=nope", 404), ("?vhost=shop&limit=0", 400), ("?vhost=shop&cursor=x", 400)]
    {
        assert_eq!(a.request("GET", &format!("/api/v5/queue/jobs/messages{path}"), None).0, status, "{path}");
    }
}

#[tokio::test]
async fn a_consumer_on_another_node_is_shown_with_the_stall_that_it_causes_and_can_be_closed() {
    let settings = triq_core::Settings::from_tree(&json!({"monitoring": {"stalled_after": "1ms"}})).unwrap();
    let cluster = Cluster::start_with(2, settings).await;
    let node = &cluster[0];
    ok(node, "POST", "/api/v5/queues", json!({"name": "q", "topic_filter": "t", "is_lastvalue": false}));
    let mut worker = persistent("worker").to(&cluster[1]).await;
    worker.subscribe("$queue/q", 1).await;
    ok(node, "POST", "/api/v5/publish/bulk", json!(vec![json!({"topic": "t", "payload": "m", "qos": 1}); 40]));

    eventually(json!(32), async || get(node, "/queue/q/details")["consumers"][0]["unacked"].clone()).await;
    eventually(json!("not_acknowledging"), async || get(node, "/overview")["stalled"][0]["stall"]["cause"].clone())
        .await;
    let details = get(node, "/queue/q/details");
    assert_eq!(details["consumers_by_protocol"], json!({"mqtt": 1, "resp": 0, "amqp": 0, "http": 0}));
    assert_eq!(details["stats"]["stall"]["cause"], "not_acknowledging");
    let overview = get(node, "/overview");
    assert_eq!((&overview["totals"]["ready"], &overview["protocols"]["http"]["published"]), (&json!(8), &json!(40)));
    assert_eq!(column(&json!({"data": get(node, "/nodes")}), "node_status"), json!(["running", "running"]));

    let found = get(node, "/connections?search=work");
    assert_eq!(column(&found, "protocol"), json!(["mqtt"]));
    let path = format!("/api/v5/connections/{}", found["data"][0]["id"].as_str().unwrap());
    ok(node, "DELETE", &path, Value::Null);
    eventually(404, async || node.request("DELETE", &path, None).0).await;
}
