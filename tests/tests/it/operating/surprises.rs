//! What an operator does has the effect that is reported, and none that is not.

use lapin::options::QueueDeclareOptions;

use super::*;
use crate::amqp::{Amqp, fields, refusal};
use crate::mqtt::{Mqtt, create_queue, put};
use crate::rest::failure;
use crate::triq;

#[tokio::test]
async fn an_edit_locks_out_neither_the_declaration_that_made_a_queue_nor_one_that_follows_the_edit() {
    let mut node = triq().start();
    let declared = json!({"x-max-length": 5, "x-dead-letter-exchange": "old", "x-dedup-window": 1000});
    Amqp::connect(&node).await.declare("q", declared.clone()).await;
    put(&node, "/queue/q", json!({"max_length": 7, "dedup_window": 5000}));
    put(&node, "/queue/q", json!({"max_length": 9, "dead_letter_exchange": null, "dedup_window": 2000}));
    node.restart();

    let (amqp, edited) = (Amqp::connect(&node).await, json!({"x-max-length": 9, "x-dedup-window": 2000}));
    amqp.declare("q", declared).await;
    amqp.declare("q", edited.clone()).await;
    assert_eq!(ok(&node, "GET", "/api/queues/%2F/q", Value::Null)["arguments"], edited);
    for other in [json!({"x-max-length": 7}), json!({"x-max-length": 5, "x-dedup-window": 5000}), json!({})] {
        let amqp = Amqp::connect(&node).await;
        let outcome = amqp.queue_declare("q".into(), QueueDeclareOptions::durable(), fields(other)).await;
        assert!(refusal(outcome).starts_with("406 PRECONDITION_FAILED - inequivalent arg"));
    }
}

#[tokio::test]
async fn a_hop_through_a_delay_queue_is_no_dead_letter_but_one_that_a_policy_refuses_is_a_lost_one() {
    let node = triq().start();
    let amqp = Amqp::connect(&node).await;
    let delay = json!({"x-message-ttl": 1, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "pay.eu"});
    amqp.declare("delay", delay).await;
    amqp.declare("pay.eu", json!({"x-max-deliveries": 1})).await;
    let cap = json!({"pattern": "^pay\\.", "definition": {"max-length": 1, "overflow": "reject-publish"}});
    ok(&node, "PUT", "/api/policies/%2F/cap", cap);
    for _ in 0..2 {
        amqp.send("delay", &["task"]).await;
        eventually(Some(1), async || amqp.depth("pay.eu").await).await;
        ok(&node, "POST", "/api/queues/%2F/pay.eu/get", json!({"ackmode": "reject_requeue_false"}));
    }

    eventually(json!(1), async || get(&node, "/queue/pay.eu")["stats"]["dead_letters_lost"].take()).await;
    for (series, value) in [
        (r#"triq_queue_dead_letters_lost_total{vhost="/",queue="pay.eu"}"#, 1.0),
        (r#"triq_dead_letters_dropped_total{reason="refused"}"#, 1.0),
        (r#"triq_dead_letters_total{reason="rejected"}"#, 2.0),
        (r#"triq_messages_removed_total{reason="expired"}"#, 2.0),
        (r#"triq_dead_letters_total{reason="expired"}"#, 0.0),
    ] {
        eventually(Some(value), async || node.metric(series)).await;
    }
    let log = node.log();
    let line = log.lines().find(|line| line.contains("mq_dead_letter_dropped")).unwrap();
    assert!(line.contains(r#"queue="pay.eu" reason="refused" count=1 to="pay.eu::mq:dlq""#), "{line}");
}

#[tokio::test]
async fn a_subscription_made_at_the_queue_limit_gets_its_queue_once_there_is_room() {
    let cluster = Cluster::start(1).await;
    let node = &cluster[0];
    put(node, "/queues/config", json!({"max_queue_count": 0, "find_queue_retry_interval": "20ms"}));
    let mut client = Mqtt::connect(node).await;
    assert_eq!(client.subscribe("$queue/q/t", 1).await, 1);
    put(node, "/queues/config", json!({"max_queue_count": 1}));
    eventually(200, async || node.request("GET", "/api/v5/queue/q", None).0).await;
    post(node, "/publish", json!({"topic": "t", "payload": "m", "qos": 1}));
    assert_eq!(client.bodies(1).await, ["m"]);
}

#[tokio::test]
async fn a_publish_explains_all_that_it_did() {
    let cluster = Cluster::start(2).await;
    let node = &cluster[0];
    let by_header = json!({"is_lastvalue": true, "key_expression": "message.headers.properties.User-Property.k"});
    create_queue(node, "latest", "keyed", by_header);
    create_queue(node, "short", "t", json!({"max_length": 1, "dedup_window": "1h"}));
    let with = |header: &str| json!({"user_properties": {header: "60000"}});
    let (key, id, none) = (with("k"), with("x-deduplication-header"), json!({}));
    let stored = "Stored in 1 queue or session";
    for (topic, payload, retain, properties, has_effect, expected) in [
        ("typo", "m", false, &none, false, "No queue and no subscriber matches the topic.".to_owned()),
        ("keyed", "m", false, &none, false, "latest discarded it for want of a key.".into()),
        ("keyed", "m", false, &key, true, format!("{stored}.")),
        ("keyed", "m", false, &key, true, format!("{stored}. In latest it replaced the message with its key.")),
        ("t", "m", false, &id, true, format!("{stored}.")),
        ("t", "m", false, &id, false, "short dropped it as a duplicate.".into()),
        ("t", "m", false, &none, true, format!("{stored}. short was full, and dropped its oldest.")),
        ("t", "m", false, &with(triq_core::DELAY_HEADER), true, format!("{stored}, where it waits until it is due.")),
        ("$delayed/60/t", "m", false, &none, true, "Held for 60 s.".into()),
        ("r", "m", true, &none, true, "Retained for later subscribers.".into()),
        ("r", "", true, &none, true, "The empty payload cleared the topic's retained message.".into()),
        ("r", "", true, &none, false, "An empty payload clears a retained message, and the topic had none.".into()),
    ] {
        let body =
            json!({"topic": topic, "payload": payload, "retain": retain, "properties": properties, "explain": true});
        let answer = post(node, "/publish", body);
        assert!(answer["explanation"].as_str().unwrap().starts_with(&expected), "{expected}: {answer}");
        assert_eq!(answer["has_effect"], has_effect, "{expected}");
    }
    let plain = post(node, "/publish", json!({"topic": "keyed", "payload": "m"}));
    assert_eq!(plain["explanation"], "A last-value queue matched, and discarded it for want of a key.");
    let (status, named) = node.json("POST", "/api/v5/publish", Some(&json!({"queue": "latest", "payload": "m"})));
    assert_eq!((status, &named["explanation"]), (400, &json!("Refused: the message has no last-value key.")));
}

#[tokio::test]
async fn settings_are_previewed_with_what_sessions_would_lose_and_the_rules_that_they_break() {
    let cluster = Cluster::start(2).await;
    let node = &cluster[0];
    let mut away = persistent("away").to(node).await;
    away.subscribe("t", 1).await;
    away.disconnect().await;
    Mqtt::connect(node).await.send_all("t", &["1", "2", "3"]).await;
    let rules = ["a/#", "$exclusive/a", "$share/g", "$delayed/1/a", "$queue/a b/t", "$queue/${clientid}/t"];
    put(node, "/mqtt/auto_subscribe", rules.iter().map(|topic| json!({"topic": topic})).collect());
    let named = |warnings: &Value| -> Vec<&str> {
        let mentions = |rule: &&str| warnings.to_string().contains(&format!("rule {rule} cannot work"));
        rules.into_iter().filter(mentions).collect()
    };
    assert_eq!(named(&get(node, "/configs/warnings")), rules[1..5]);

    let preview =
        post(node, "/preview/settings", json!({"mqtt": {"max_mqueue_len": 1, "wildcard_subscription": false}}));
    assert_eq!((&preview["from_sessions"], named(&preview["warnings"])), (&json!(2), vec!["a/#"]));
    assert_eq!(get(node, "/configs/mqtt")["wildcard_subscription"], true);
}

#[tokio::test]
async fn errors_name_no_rust_type() {
    let cluster = Cluster::start(1).await;
    let count = json!({"auto_create": {"regular": {"limits": {"max_shard_message_count": "10,000"}}}});
    for (method, path, body, expected) in [
        (
            "PUT",
            "/queues/config",
            count,
            r#"max_shard_message_count: must be a whole number of 1 or more, not "10,000""#,
        ),
        ("PUT", "/configs/mqtt", json!({"max_inflight": -1}), "must be a whole number from 0 to 65535, not -1"),
        ("POST", "/queues", json!({"name": 5}), "name: must be text, not 5"),
        ("POST", "/publish", json!({"topic": "t"}), "payload: is required"),
        ("GET", "/queues?limit=ten", Value::Null, "limit: must be a whole number of 0 or more, in digits only"),
    ] {
        let said = failure(&cluster[0], method, path, body);
        assert!(said.ends_with(expected), "{said}");
    }
}
