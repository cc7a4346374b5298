//! The right to look at messages, and to do nothing else with them.

use serde_json::{Value, json};
use triq_tests::Cluster;

use super::Login;
use crate::mqtt::persistent;

#[tokio::test]
async fn peek_shows_messages_on_every_node_and_lets_none_be_taken() {
    let cluster = Cluster::start(2).await;
    let admin = Login::admin(&cluster[0]);
    ["jobs", "secret"].into_iter().for_each(|queue| admin.declare(queue));
    admin.must("POST", "/api/v5/streams", json!({"name": "log", "topic_filter": "t", "is_lastvalue": false}));
    admin.must("POST", "/api/v5/publish", json!({"topic": "$queue/jobs", "payload": "m", "qos": 1}));
    admin.must("POST", "/api/v5/publish", json!({"topic": "t", "payload": "m", "qos": 1, "retain": true}));
    let permission = json!({"configure": "", "write": "", "read": "", "peek": r"^(jobs|log|amq\.topic)$"});
    let audit = admin.add("audit", "viewer", permission.clone()).at(&cluster[1]);

    let looks = ["queue/jobs/messages", "queue/jobs/delayed", "stream/log/messages", "mqtt/retainer/message/t"];
    assert_eq!(looks.map(|path| audit.status(&format!("/api/v5/{path}"))), [200; 4]);
    assert_eq!(audit.status("/api/v5/queue/secret/messages"), 403);
    assert_eq!(audit.resp(&[&["LRANGE", "jobs", "0", "-1"], &["XRANGE", "log", "-", "+"]]).await, Ok(()));
    for (method, path, body) in [
        ("DELETE", "/api/v5/queue/jobs/messages", Value::Null),
        ("POST", "/api/v5/queue/jobs/redrive", json!({})),
        ("POST", "/api/queues/%2F/jobs/get", json!({"ackmode": "ack_requeue_false"})),
        ("DELETE", "/api/v5/mqtt/retainer/message/t", Value::Null),
    ] {
        assert_eq!(audit.http(method, path, body).0, 403, "{method} {path}");
    }
    let changes: [&[&str]; 5] = [
        &["LPOP", "jobs"],
        &["LREM", "jobs", "0", "m"],
        &["LTRIM", "jobs", "1", "0"],
        &["MQ", "POP", "jobs"],
        &["XTRIM", "log", "MAXLEN", "0"],
    ];
    for command in changes {
        assert_eq!(audit.resp(&[command]).await, Err("NOPERM".into()), "{command:?}");
    }
    assert_eq!(audit.mqtt(persistent("a")).await.unwrap().subscribe("$queue/jobs", 1).await, 0x87);
    assert_eq!((admin.depth("jobs"), admin.depth("log")), (Some(1), Some(1)));
    let key = admin.key(json!({"name": "figures", "user": "audit", "role": "viewer"}));
    assert_eq!(key.status("/api/v5/queue/jobs/messages"), 403);

    // A tool that knows nothing of the right takes it away, and an import brings it back.
    let exported = admin.must("GET", "/api/definitions?users=true", Value::Null);
    admin.must("PUT", "/api/permissions/%2F/audit", json!({"configure": "", "write": "", "read": ""}));
    assert_eq!(audit.status("/api/v5/queue/jobs/messages"), 403);
    admin.must("POST", "/api/definitions", exported);
    assert_eq!(admin.must("GET", "/api/permissions/%2F/audit", Value::Null)["peek"], permission["peek"]);
    assert_eq!(audit.status("/api/v5/queue/jobs/messages"), 200);
    assert_eq!(admin.http("PUT", "/api/permissions/%2F/audit", json!({"peek": "("})).0, 400);
}

#[tokio::test]
async fn peek_moves_no_group_and_passes_no_limit_on_routing_keys() {
    let cluster = Cluster::start(1).await;
    let admin = Login::admin(&cluster[0]);
    admin.must("POST", "/api/v5/streams", json!({"name": "log", "topic_filter": "t", "is_lastvalue": false}));
    admin.must("POST", "/api/v5/stream/log/groups", json!({"name": "g", "from": "first"}));
    let worker = admin.add("worker", "viewer", json!({"configure": "", "write": "", "read": "^log::g$", "peek": ".*"}));
    assert_eq!(worker.status("/api/v5/stream/log/messages"), 200);
    assert_eq!(worker.http("POST", "/api/v5/stream/log/groups/g/move", json!({"from": 0})).0, 403);

    let delayed = json!({"type": "x-delayed-message", "arguments": {"x-delayed-type": "topic"}});
    admin.must("PUT", "/api/exchanges/%2F/later", delayed);
    let message = json!({"routing_key": "other.a", "payload": "m", "properties": {"headers": {"x-delay": 600_000}}});
    admin.must("POST", "/api/exchanges/%2F/later/publish", message);
    let all = "/api/v5/mqtt/delayed/messages";
    let one = format!("{all}/n/{}", admin.must("GET", all, Value::Null)["data"][0]["msgid"].as_str().unwrap());
    assert_eq!(worker.status(&one), 200);
    admin.must("PUT", "/api/topic-permissions/%2F/worker", json!({"exchange": "later", "write": "", "read": "^own"}));
    assert_eq!(worker.status(&one), 403);
}
