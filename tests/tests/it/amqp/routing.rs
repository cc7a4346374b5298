//! Exchanges and bindings. They are made on one node and used on another.

use lapin::ExchangeKind;
use triq_tests::Cluster;

use super::*;

async fn two_nodes(queues: &[&str]) -> (Cluster, Amqp, Amqp) {
    let cluster = Cluster::start(2).await;
    let (admin, user) = (Amqp::connect(&cluster[0]).await, Amqp::connect(&cluster[1]).await);
    for queue in queues {
        admin.declare(queue, json!({})).await;
    }
    (cluster, admin, user)
}

impl Amqp {
    pub(super) async fn exchange(
        &self,
        name: &str,
        kind: &str,
        options: ExchangeDeclareOptions,
        arguments: Value,
    ) -> lapin::Result<()> {
        let kind = ExchangeKind::Custom(kind.into());
        self.other().await.exchange_declare(name.into(), kind, options, fields(arguments)).await
    }

    /// Publishes a message, and returns those of `queues` that got it, once for each copy.
    async fn route(&self, exchange: &str, key: &str, headers: Value, queues: &[&'static str]) -> Vec<&'static str> {
        let properties = BasicProperties::default().with_headers(fields(headers));
        let returned = self.publish(exchange, key, b"", properties).await.unwrap().take_message();
        let mut reached = Vec::new();
        for queue in queues {
            reached.extend(self.drain(queue).await.iter().map(|_| *queue));
        }
        assert_eq!(returned.map(|message| message.reply_code), reached.is_empty().then_some(312));
        reached
    }
}

#[tokio::test]
async fn each_kind_of_exchange_routes_by_its_rule() {
    let queues = &["a", "b"];
    let (_cluster, admin, user) = two_nodes(queues).await;
    for (queue, exchange, key, arguments) in [
        ("a", "amq.direct", "x.*", json!({})),
        ("b", "amq.direct", "", json!({})),
        ("a", "amq.fanout", "one", json!({})),
        ("a", "amq.fanout", "two", json!({})),
        ("b", "amq.fanout", "", json!({})),
        ("a", "amq.topic", "*.b", json!({})),
        ("b", "amq.topic", "a.#.z", json!({})),
        ("a", "amq.headers", "", json!({ "n": 1, "s": "x" })),
        ("b", "amq.headers", "", json!({ "x-match": "any", "n": 1, "on": true, "x-ignored": 1 })),
    ] {
        admin.bind(queue, exchange, key, arguments).await;
    }
    for (exchange, key, headers, expected) in [
        ("amq.direct", "x.*", json!({}), &["a"][..]),
        ("amq.direct", "x.y", json!({}), &[]),
        ("amq.direct", "", json!({}), &["b"]),
        ("amq.fanout", "any", json!({}), &["a", "b"]),
        ("amq.fanout", "", json!({}), &["a", "b"]),
        ("amq.topic", "a/1.b", json!({}), &["a"]),
        ("amq.topic", "a.z", json!({}), &["b"]),
        ("amq.topic", "a.b.c.z", json!({}), &["b"]),
        ("amq.topic", "b", json!({}), &[]),
        ("amq.headers", "", json!({ "n": 1, "s": "x" }), &["a", "b"]),
        ("amq.headers", "", json!({ "on": true, "s": "x" }), &["b"]),
        ("amq.headers", "", json!({ "n": 2, "x-ignored": 1 }), &[]),
        ("", "b", json!({}), &["b"]),
    ] {
        assert_eq!(user.route(exchange, key, headers, queues).await, expected, "{exchange} {key}");
    }
    admin.bind("a", "amq.direct", &".".repeat(255), json!({})).await;
    assert_eq!(user.route("amq.direct", &".".repeat(255), json!({}), queues).await, ["a"]);
    admin.queue_unbind("b".into(), "amq.fanout".into(), "".into(), FieldTable::default()).await.unwrap();
    assert_eq!(user.route("amq.fanout", "", json!({}), queues).await, ["a"]);
}

#[tokio::test]
async fn exchanges_chain_through_cycles_and_fall_back_on_alternates() {
    let queues = &["bound", "spare"];
    let (_cluster, admin, user) = two_nodes(queues).await;
    let (plain, internal) =
        (ExchangeDeclareOptions::default(), ExchangeDeclareOptions { internal: true, ..Default::default() });
    admin.exchange("front", "direct", plain, json!({ "alternate-exchange": "amq.fanout" })).await.unwrap();
    admin.exchange("inner", "fanout", internal, json!({})).await.unwrap();
    for (to, from) in [("inner", "front"), ("front", "inner")] {
        admin.exchange_bind(to.into(), from.into(), "k".into(), Default::default(), Default::default()).await.unwrap();
    }
    admin.bind("bound", "inner", "", json!({})).await;
    admin.bind("spare", "amq.fanout", "", json!({})).await;
    assert_eq!(user.route("front", "k", json!({}), queues).await, ["bound"]);
    assert_eq!(user.route("front", "other", json!({}), queues).await, ["spare"]);
    assert_eq!(user.route("front", "other", json!({ "CC": ["k"] }), queues).await, ["bound"]);

    admin
        .exchange_unbind("inner".into(), "front".into(), "k".into(), Default::default(), Default::default())
        .await
        .unwrap();
    assert_eq!(user.route("front", "k", json!({}), queues).await, ["spare"]);
    let refused = refusal(user.publish("inner", "", b"", BasicProperties::default()).await);
    assert_eq!(refused, "403 ACCESS_REFUSED - cannot publish to internal exchange 'inner' in vhost '/'");
}

#[tokio::test]
async fn cc_and_bcc_add_keys_and_only_cc_is_seen() {
    let (_cluster, admin, user) = two_nodes(&["to", "copy", "blind"]).await;
    let sent = json!({ "CC": ["copy", "to"], "BCC": ["blind"], "n": 1 });
    assert_eq!(user.route("", "to", sent, &["to", "copy"]).await, ["to", "copy"]);
    let blind = admin.get("blind").await.unwrap();
    assert_eq!((blind.routing_key.as_str(), headers(&blind)), ("to", json!({ "CC": ["copy", "to"], "n": 1 })));
    let bad = BasicProperties::default().with_headers(fields(json!({ "CC": "copy" })));
    assert!(refusal(user.publish("", "to", b"", bad).await).starts_with("406"));
}

#[tokio::test]
async fn exchanges_are_compared_guarded_and_deleted() {
    let (_cluster, admin, user) = two_nodes(&["q"]).await;
    let plain = ExchangeDeclareOptions::default();
    let (passive, auto_delete) =
        (ExchangeDeclareOptions { passive: true, ..plain }, ExchangeDeclareOptions { auto_delete: true, ..plain });
    admin.exchange("x", "topic", auto_delete, json!({})).await.unwrap();
    admin.bind("q", "x", "#", json!({})).await;
    for (name, kind, expected) in [
        ("x", "direct", "406 PRECONDITION_FAILED - inequivalent arg 'type' for exchange 'x' in vhost '/'"),
        ("x", "topic", "406 PRECONDITION_FAILED - inequivalent arg 'auto_delete'"),
        ("y", "magic", "406 PRECONDITION_FAILED - unknown exchange type 'magic'"),
        ("amq.y", "topic", "403 ACCESS_REFUSED - exchange name 'amq.y' contains reserved prefix 'amq.*'"),
        ("", "direct", "403 ACCESS_REFUSED - operation not permitted on the default exchange"),
    ] {
        let refused = refusal(user.exchange(name, kind, plain, json!({})).await);
        assert!(refused.starts_with(expected), "{refused}");
    }
    let delete = async |name: &str| {
        user.other().await.exchange_delete(name.into(), ExchangeDeleteOptions { if_unused: true, nowait: false }).await
    };
    assert_eq!(refusal(delete("x").await), "406 PRECONDITION_FAILED - exchange 'x' in vhost '/' in use");
    assert!(refusal(delete("amq.direct").await).starts_with("403"));
    delete("absent").await.unwrap();

    // It goes with its last binding.
    admin.queue_delete("q".into(), Default::default()).await.unwrap();
    assert_eq!(
        refusal(user.exchange("x", "", passive, json!({})).await),
        "404 NOT_FOUND - no exchange 'x' in vhost '/'"
    );
    assert!(refusal(user.publish("x", "", b"", BasicProperties::default()).await).starts_with("404"));
}
