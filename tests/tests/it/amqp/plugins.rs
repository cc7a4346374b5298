//! The exchanges that are plugins in RabbitMQ: `x-delayed-message` and `x-consistent-hash`.

use triq_tests::Cluster;

use super::*;

const WAITING: &str = "/api/v5/mqtt/delayed/messages";

fn durable() -> ExchangeDeclareOptions {
    ExchangeDeclareOptions { durable: true, ..Default::default() }
}

fn with(headers: Value) -> BasicProperties {
    BasicProperties::default().with_headers(fields(headers))
}

async fn delayed_to_q(node: &Endpoints) -> Amqp {
    let amqp = Amqp::connect(node).await;
    amqp.exchange("later", "x-delayed-message", durable(), json!({ "x-delayed-type": "direct" })).await.unwrap();
    amqp.declare("q", json!({})).await;
    amqp.bind("q", "later", "k", json!({})).await;
    amqp
}

#[tokio::test]
async fn a_delayed_exchange_reads_its_header_leniently_and_negates_it() {
    let cluster = Cluster::start(2).await;
    let (admin, user) = (delayed_to_q(&cluster[0]).await, Amqp::connect(&cluster[1]).await);
    for at_once in [json!(0), json!(-5), json!("soon"), json!(4_294_967_296_u64), json!(null)] {
        user.publish("later", "k", b"", with(json!({ "x-delay": at_once }))).await.unwrap();
        assert_eq!(headers(&admin.get("q").await.unwrap()), json!({ "x-delay": at_once }));
    }
    let mut consumer = admin.consume("q", json!({})).await;
    for delay in [json!(50), json!(50.7), json!("50")] {
        let confirmation = user.publish("later", "k", b"", with(json!({ "n": 1, "x-delay": delay }))).await.unwrap();
        assert!(matches!(confirmation, Confirmation::Ack(None)), "{confirmation:?}");
        let delivery = next(&mut consumer).await;
        assert_eq!((delivery.exchange.as_str(), headers(&delivery)), ("later", json!({ "n": 1, "x-delay": -50 })));
    }
}

#[tokio::test]
async fn waiting_messages_are_listed_cancelled_and_sent_now() {
    let cluster = Cluster::start(2).await;
    let (amqp, node) = (delayed_to_q(&cluster[0]).await, &cluster[1]);
    let transactional = amqp.other().await;
    transactional.tx_select().await.unwrap();
    for (body, hours) in [("rolled back", 1), ("second", 3), ("first", 2)] {
        let (options, properties) = (BasicPublishOptions::default(), with(json!({ "x-delay": hours * 3_600_000 })));
        transactional.basic_publish("later".into(), "k".into(), options, body.as_bytes(), properties).await.unwrap();
        if hours == 1 { transactional.tx_rollback().await } else { transactional.tx_commit().await }.unwrap();
    }
    let by_topic = json!({ "topic": "$delayed/60/a/b", "payload": "topic" });
    assert_eq!(node.json("POST", "/api/v5/publish", Some(&by_topic)).0, 200);

    let list = |query: &str| node.json("GET", &format!("{WAITING}?{query}"), None).1;
    let page = list("limit=1");
    assert_eq!((&page["data"][0]["topic"], &page["data"][0]["delayed_interval"]), (&json!("a/b"), &json!(60)));
    let rest = list(&format!("cursor={}", page["meta"]["cursor"].as_str().unwrap()));
    assert_eq!((&rest["data"], &list("")["meta"]["count"]), (&list("exchange=later")["data"], &json!(3)));
    let path = |at: usize| format!("{WAITING}/any/{}", rest["data"][at]["msgid"].as_str().unwrap());
    assert_eq!(node.json("GET", &path(0), None).1["payload"], "Zmlyc3Q=");
    let status = |method, path: &str| node.request(method, path, None).0;
    assert_eq!([status("DELETE", &path(0)), status("DELETE", &path(0))], [204, 404]);
    assert_eq!(status("GET", &format!("{WAITING}/any/00")), 400);
    let by_topic = format!("{WAITING}/a%2Fb");
    assert_eq!([status("DELETE", &by_topic), status("DELETE", &by_topic)], [204, 404]);
    assert_eq!(amqp.depth("q").await, Some(0));
    assert_eq!(status("POST", &format!("{}/send", path(1))), 204);
    assert_eq!(body(&next(&mut amqp.consume("q", json!({})).await).await), "second");
    assert_eq!(list("")["data"], json!([]));
}

#[tokio::test]
async fn a_key_goes_to_one_queue_from_every_node() {
    let cluster = Cluster::start(2).await;
    let nodes = [Amqp::connect(&cluster[0]).await, Amqp::connect(&cluster[1]).await];
    type Keyed = fn(u64) -> (String, BasicProperties);
    let ways: [(Value, Keyed); 5] = [
        (json!({}), |n| (n.to_string(), with(json!({})))),
        (json!({ "hash-header": "h" }), |n| (String::new(), with(json!({ "h": n })))),
        (json!({ "hash-property": "message_id" }), |n| {
            (String::new(), with(json!({ "a": 1 })).with_priority(1).with_message_id(n.to_string().into()))
        }),
        (json!({ "hash-property": "correlation_id" }), |n| {
            (String::new(), with(json!({})).with_correlation_id(n.to_string().into()))
        }),
        (json!({ "hash-property": "timestamp" }), |n| (String::new(), with(json!({})).with_timestamp(n))),
    ];
    for (place, (arguments, keyed)) in ways.into_iter().enumerate() {
        let name = format!("hash{place}");
        nodes[0].exchange(&name, "x-consistent-hash", durable(), arguments).await.unwrap();
        // A queue's second weight does not count.
        for (queue, weight) in [("a", "1"), ("b", "1"), ("b", "10000")] {
            nodes[0].declare(queue, json!({})).await;
            nodes[0].bind(queue, &name, weight, json!({})).await;
        }
        let mut spreads = Vec::new();
        for node in &nodes {
            for (n, (key, properties)) in (0..24).map(keyed).enumerate() {
                node.publish(&name, &key, n.to_string().as_bytes(), properties).await.unwrap();
            }
            spreads.push([node.drain("a").await, node.drain("b").await]);
        }
        let [a, b] = spreads[0].each_ref().map(Vec::len);
        assert!(spreads[0] == spreads[1] && a + b == 24 && a.min(b) >= 4, "{name}: {spreads:?}");
    }
}

#[tokio::test]
async fn both_types_are_checked_and_keep_their_names_through_an_export() {
    let (cluster, other) = (Cluster::start(1).await, Cluster::start(1).await);
    let amqp = delayed_to_q(&cluster[0]).await;
    let (delayed, hash) = ("x-delayed-message", "x-consistent-hash");
    amqp.exchange("hash", hash, durable(), json!({ "hash-header": "h" })).await.unwrap();
    amqp.bind("q", "hash", "3", json!({})).await;
    for (name, kind, arguments, expected) in [
        ("x", delayed, json!({}), "'x-delayed-type' must be an existing exchange type"),
        ("x", delayed, json!({ "x-delayed-type": delayed }), "can't be used for 'x-delayed-type'"),
        ("x", hash, json!({ "hash-header": "h", "hash-property": "timestamp" }), "are mutually exclusive"),
        ("x", hash, json!({ "hash-property": "type" }), "Unsupported property: type"),
        ("later", "direct", json!({}), "received 'direct' but current is 'x-delayed-message'"),
        ("later", delayed, json!({ "x-delayed-type": "topic" }), "inequivalent arg 'x-delayed-type'"),
    ] {
        let refused = refusal(amqp.exchange(name, kind, durable(), arguments).await);
        assert!(refused.starts_with("406") && refused.contains(expected), "{refused}");
    }
    for (key, expected) in [("a", "be an integer: \"a\""), ("0", "be greater than 0"), ("10001", "not exceed 10000")] {
        let channel = amqp.other().await;
        let bound = channel.queue_bind("q".into(), "hash".into(), key.into(), Default::default(), Default::default());
        assert_eq!(refusal(bound.await), format!("406 PRECONDITION_FAILED - The binding key must {expected}"));
    }

    let mut file = cluster[0].json("GET", "/api/definitions", None).1;
    assert_eq!(other[0].json("POST", "/api/definitions", Some(&file)).0, 204);
    assert_eq!(other[0].json("GET", "/api/definitions", None).1, file);
    let shown = other[0].json("GET", "/api/exchanges/%2F/later", None).1;
    assert_eq!((&shown["type"], &shown["arguments"]), (&json!(delayed), &json!({ "x-delayed-type": "direct" })));
    file["bindings"].as_array_mut().unwrap().iter_mut().for_each(|binding| binding["routing_key"] = "heavy".into());
    let (status, answer) = other[0].json("POST", "/api/definitions", Some(&file));
    assert!(status == 400 && answer["reason"].as_str().unwrap().contains("must be an integer"), "{answer}");
}
