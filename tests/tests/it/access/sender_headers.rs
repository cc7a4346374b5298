//! The headers that tell a queue's consumers who sent each message.

use lapin::BasicProperties;
use lapin::options::BasicRejectOptions;
use rumqttc::v5::mqttbytes::v5::{Publish, PublishProperties};
use serde_json::{Value, json};
use triq_tests::{Cluster, eventually};

use super::Login;
use crate::amqp::{Amqp, fields, headers};
use crate::mqtt::{clean, message};

const FORGED: [(&str, &str); 2] = [("x-sender-username", "root"), ("X-Sender-Client-Id", "other")];

fn forged(topic: &str, body: &str, qos: u8) -> Publish {
    let user_properties = FORGED.map(|(name, value)| (name.into(), value.into())).into();
    Publish {
        properties: Some(PublishProperties { user_properties, ..Default::default() }),
        ..message(topic, body, qos)
    }
}

fn sender(client_id: &str, username: &str, protocol: &str) -> Value {
    json!({"x-sender-client-id": client_id, "x-sender-username": username, "x-sender-protocol": protocol})
}

async fn next_headers(worker: &Amqp, queue: &str) -> Value {
    let mut found = None;
    eventually(true, async || {
        found = worker.get(queue).await;
        found.is_some()
    })
    .await;
    headers(&found.unwrap())
}

#[tokio::test]
async fn a_queue_names_each_sender_whatever_that_claims() {
    let cluster = Cluster::start(2).await;
    let admin = Login::admin(&cluster[0]);
    let ann = admin.add("ann", "client", json!({"write": ".*"})).at(&cluster[1]);
    let worker = admin.amqp().await.unwrap();
    worker.declare("signed", json!({"x-sender-headers": true, "x-topic-filter": "t"})).await;
    worker.declare("plain", json!({"x-topic-filter": "t"})).await;
    let as_forged = Value::from_iter(FORGED);

    // At QoS 2 a persistent session publishes in a transaction, and a large body is stored apart.
    let mut device = ann.mqtt(crate::mqtt::persistent("d").will("t", "gone", 0)).await.unwrap();
    let large = "x".repeat(100_000);
    for (topic, body, qos) in
        [("t", "m", 1), ("t", &large, 1), ("t", "m", 2), ("t", &large, 2), ("$delayed/1/t", "m", 1)]
    {
        assert_eq!(device.publish(forged(topic, body, qos)).await, 0);
        assert_eq!(next_headers(&worker, "signed").await, sender("d", "ann", "mqtt"), "{topic} {qos}");
        assert_eq!(next_headers(&worker, "plain").await, as_forged, "another queue's copy stays as it was sent");
    }
    device.vanish().await;
    assert_eq!(next_headers(&worker, "signed").await, sender("d", "ann", "mqtt"));

    let properties = BasicProperties::default().with_headers(fields(json!({"x-sender-username": "root", "n": 7})));
    ann.amqp().await.unwrap().publish("", "signed", b"m", properties).await.unwrap();
    let seen = next_headers(&worker, "signed").await;
    assert_eq!(json!([seen["x-sender-username"], seen["x-sender-protocol"], seen["n"]]), json!(["ann", "amqp", 7]));

    let request = json!({"topic": "$queue/signed", "payload": "m", "properties": {"user_properties": as_forged}});
    ann.must("POST", "/api/v5/publish", request);
    let mut subscriber = admin.mqtt(clean("")).await.unwrap();
    subscriber.subscribe("$queue/signed", 1).await;
    let seen = Value::from_iter(subscriber.receive().await.properties.unwrap().user_properties);
    assert_eq!(seen, sender("http_api", "ann", "http"));
    subscriber.disconnect().await;

    let push = ["MQ", "PUSH", "signed", "x-sender-username", &large, "n", "1"];
    ann.resp(&[&["CLIENT", "SETNAME", "app"], &push]).await.unwrap();
    let mut redis = admin.redis().await.unwrap();
    let popped: Vec<(String, Vec<String>)> =
        redis::cmd("MQ").arg(&["POP", "signed"]).query_async(&mut redis).await.unwrap();
    let expected = ["n", "1", "x-sender-client-id", "app", "x-sender-username", "ann", "x-sender-protocol", "resp"];
    assert_eq!(popped[0].1, expected);
}

#[tokio::test]
async fn a_dead_letter_keeps_its_sender_only_if_a_queue_has_vouched_for_that() {
    let cluster = Cluster::start(1).await;
    let admin = Login::admin(&cluster[0]);
    let ann = admin.add("ann", "client", json!({"write": ".*"}));
    let (worker, mut device) = (admin.amqp().await.unwrap(), ann.mqtt(clean("d")).await.unwrap());
    admin.resp(&[&["MQ", "CREATE", "dead", "SENDERHEADERS", "1"]]).await.unwrap();
    for (queue, is_signed, username) in [("signed", true, "ann"), ("plain", false, "")] {
        let arguments =
            json!({"x-sender-headers": is_signed, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"});
        worker.declare(queue, arguments).await;
        device.publish(forged(&format!("$queue/{queue}"), "m", 1)).await;
        worker.get(queue).await.unwrap().reject(BasicRejectOptions { requeue: false }).await.unwrap();
        let seen = next_headers(&worker, "dead").await;
        assert_eq!(json!([seen["x-sender-client-id"], seen["x-sender-username"]]), json!(["d", username]));
    }
}

#[tokio::test]
async fn the_option_is_fixed_and_a_name_that_nobody_checked_is_left_empty() {
    let cluster = Cluster::start(1).await;
    let node = &cluster[0];
    let queue = json!({"name": "q", "topic_filter": null, "is_lastvalue": false, "sender_headers": true});
    assert_eq!(node.json("POST", "/api/v5/queues", Some(&queue)).1["sender_headers"], true);
    assert_eq!(node.request("PUT", "/api/v5/queue/q", Some(&json!({"sender_headers": false}))).0, 400);
    assert_eq!(node.json("GET", "/api/queues/%2F/q", None).1["arguments"]["x-sender-headers"], true);
    clean("d").login("root", "").to(node).await.publish(message("$queue/q", "m", 1)).await;
    assert_eq!(next_headers(&Amqp::connect(node).await, "q").await, sender("d", "", "mqtt"));
}
