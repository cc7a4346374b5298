//! Order by key, de-duplication and delay, as REST sets and shows them.

use serde_json::{Value, json};
use triq_tests::{Cluster, eventually};

use super::{column, get, ok, post};
use crate::rest::failure;

#[tokio::test]
async fn a_queue_is_given_its_options_and_shows_its_keys_and_duplicates() {
    let cluster = Cluster::start(2).await;
    let (a, b) = (&cluster[0], &cluster[1]);
    post(a, "/queues", json!({"name": "q", "topic_filter": "t/#", "order_key": "message.topic"}));
    let mut sent_back = get(b, "/queue/q");
    (sent_back["dedup_window"], sent_back["dedup_key"]) = (json!("1m"), json!("message.payload"));
    assert_eq!(ok(b, "PUT", "/api/v5/queue/q", sent_back)["dedup_window"], 60_000);
    let messages = [("t/a", "1"), ("t/a", "2"), ("t/b", "3"), ("t/b", "4"), ("t/b", "5"), ("t/b", "5")];
    post(
        a,
        "/publish/bulk",
        messages.iter().map(|(topic, payload)| json!({"topic": topic, "payload": payload})).collect(),
    );
    let mut redis = redis::Client::open(b.redis_url()).unwrap().get_connection().unwrap();
    redis::cmd("MQ").arg(&["POP", "q"]).exec(&mut redis).unwrap();

    let keys = get(b, "/queue/q/keys");
    assert_eq!(
        (&keys["count"], &keys["busiest"][0]["key"], &keys["busiest"][0]["messages"]),
        (&json!(2), &json!("t/b"), &json!(3))
    );
    assert_eq!(keys["blocked"][0]["key"], "t/a");
    assert_eq!(get(a, "/queue/q")["stats"]["removed"]["duplicate"], 1);
    let series = "triq_queue_removed_total{vhost=\"/\",queue=\"q\",reason=\"duplicate\"}";
    eventually(Some(1.0), async || a.metric(series).or(b.metric(series))).await;

    for (body, error) in [
        (json!({"order_key": null}), "order_key: cannot be changed"),
        (json!({"dedup_window": "8d"}), "dedup_window: must be from 1 ms to 7 days"),
        (json!({"dedup_window": "soon"}), "dedup_window:"),
        (json!({"dedup_window": null}), "dedup_key: needs a de-duplication window"),
        (json!({"dedup_key": "no("}), "dedup_key:"),
    ] {
        let got = failure(a, "PUT", "/queue/q", body);
        assert!(got.starts_with(&format!("400 BAD_REQUEST {error}")), "{got}");
    }
    let both = json!({"name": "r", "topic_filter": null, "order_key": "message.from", "is_lastvalue": true});
    assert!(failure(a, "POST", "/queues", both).starts_with("400 BAD_REQUEST order_key:"));
    let off = ok(a, "PUT", "/api/v5/queue/q", json!({"dedup_window": null, "dedup_key": null}));
    assert_eq!(off["dedup_window"], Value::Null);
}

#[tokio::test]
async fn a_queues_delayed_messages_are_listed_cancelled_and_sent_from_any_node() {
    let cluster = Cluster::start(2).await;
    let (a, b) = (&cluster[0], &cluster[1]);
    post(a, "/queues", json!({"name": "q", "topic_filter": null, "is_lastvalue": false}));
    let timed = |payload: &str, time: &str| json!({"topic": "$queue/q", "payload": payload, "properties": {"user_properties": {"x-opt-delivery-time": time}}});
    let in_a_day = (std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() + 86_400_000).to_string();
    post(b, "/publish/bulk", ["a", "b", "c"].iter().map(|payload| timed(payload, &in_a_day)).collect());
    let (status, refusal) = a.json("POST", "/api/v5/publish", Some(&timed("d", "soon")));
    assert!(status == 400 && refusal["message"].as_str().unwrap().contains("must be numbers"), "{refusal}");

    let page = get(a, "/queue/q/delayed?limit=2");
    let rest = get(b, &format!("/queue/q/delayed?cursor={}", page["meta"]["cursor"].as_str().unwrap()));
    assert_eq!((column(&page, "payload"), column(&rest, "payload")), (json!(["a", "b"]), json!(["c"])));
    assert!(page["data"][0]["due_at"].as_str() > page["data"][0]["arrived_at"].as_str());
    let [first, second] = [0, 1].map(|at| format!("/queue/q/delayed/{}", page["data"][at]["id"].as_str().unwrap()));
    ok(a, "DELETE", &format!("/api/v5{first}"), Value::Null);
    post(b, &format!("{second}/send"), Value::Null);
    assert_eq!(column(&get(a, "/queue/q/messages"), "payload"), json!(["b"]));
    assert_eq!(get(b, "/queue/q")["stats"]["delayed"], 1);
    assert!(failure(b, "DELETE", &first, Value::Null).starts_with("404 MESSAGE_ID_NOT_FOUND"));
    assert!(failure(b, "POST", &format!("{second}/send"), Value::Null).starts_with("404 MESSAGE_ID_NOT_FOUND"));
    assert_eq!(failure(b, "DELETE", "/queue/q/delayed/x", Value::Null), "400 BAD_REQUEST id: must be a message's id");
}

#[test]
fn a_bad_delay_is_counted_once_and_delayed_messages_are_not_listed_backwards() {
    let node = crate::triq().start();
    ok(&node, "POST", "/api/v5/queues", json!({"name": "q", "topic_filter": "t", "is_lastvalue": false}));
    let properties = json!({"user_properties": {"x-opt-delivery-delay": "soon"}});
    let message = json!({"topic": "$queue/q", "payload": "m", "qos": 1, "properties": properties});
    assert!(node.json("POST", "/api/v5/publish", Some(&message)).1.to_string().contains("delay"));
    assert_eq!(node.metric(r#"triq_publishes_refused_total{reason="bad_delay"}"#), Some(1.0));
    assert_eq!(node.json("GET", "/api/v5/queue/q/delayed?newest_first=true", None).0, 400);
}
