//! Ways to a queue or a topic other than naming it.

use lapin::BasicProperties;
use lapin::options::{BasicConsumeOptions, BasicPublishOptions};
use rumqttc::v5::mqttbytes::v5::ConnectReturnCode::NotAuthorized;
use serde_json::{Value, json};
use triq_tests::{Cluster, eventually, in_time};

use super::Login;
use crate::amqp::{fields, refusal};
use crate::mqtt::{clean, message, persistent, retained, text};

/// An administrator, and a user who may do anything with what starts with `own`. The queue `other` collects `other/#`.
async fn owner() -> (Cluster, Login, Login) {
    let cluster = Cluster::start(1).await;
    let admin = Login::admin(&cluster[0]);
    let topics = json!({"write": ["own/#", "mq:trigger:own"], "read": ["own/#"]});
    let user =
        admin.add("u", "client", json!({"configure": "^own", "write": "^own", "read": "^own", "topics": topics}));
    admin.must("PUT", "/api/queues/%2F/other", json!({"durable": true, "arguments": {"x-topic-filter": "other/#"}}));
    user.declare("own");
    (cluster, admin, user)
}

#[tokio::test]
async fn bindings_and_dead_letter_targets_need_the_rights_of_the_messages_that_they_would_carry() {
    let (_cluster, admin, user) = owner().await;
    for exchange in ["own-x", "own-to-topics", "other-x"] {
        admin.must("PUT", &format!("/api/exchanges/%2F/{exchange}"), json!({"type": "topic"}));
    }
    admin.must("POST", "/api/bindings/%2F/e/own-to-topics/e/amq.topic", json!({"routing_key": "#"}));
    let check = |is_allowed: bool, method, path: &str, body: Value| {
        let (status, answer) = user.http(method, path, body.clone());
        assert!(if is_allowed { status < 300 } else { status == 403 }, "{path} {body}: {status} {answer}");
    };
    for (is_allowed, ends, key) in [
        (true, "amq.topic/q/own", "own.*"),
        (true, "amq.topic/e/own-x", "own.#"),
        (true, "own-x/q/own", "#"),
        (false, "amq.topic/q/own", "#"),
        (false, "amq.topic/q/own", "*.t"),
        (false, "amq.topic/q/own", "#.own"),
        (false, "amq.topic/e/own-x", "other.#"),
        (false, "other-x/q/own", "#"),
        (false, "own-x/q/other", "#"),
        (false, "own-x/e/other-x", "#"),
        (false, "own-x/e/amq.topic", "#"),
        (false, "own-x/e/own-to-topics", "#"),
    ] {
        check(is_allowed, "POST", &format!("/api/bindings/%2F/e/{ends}"), json!({"routing_key": key}));
    }
    let targets = [
        (true, "", Some("own")),
        (true, "own-x", None),
        (true, "amq.topic", Some("own.t")),
        (true, "own-to-topics", Some("own.t")),
        (false, "", Some("other")),
        (false, "", Some("$topic/other/t")),
        (false, "", None),
        (false, "other-x", None),
        (false, "amq.topic", Some("other.t")),
        (false, "amq.topic", None),
        (false, "own-to-topics", Some("other.t")),
        (false, "own-to-topics", None),
    ];
    for (number, (is_allowed, exchange, key)) in targets.into_iter().enumerate() {
        let mut arguments = json!({"x-dead-letter-exchange": exchange});
        key.inspect(|key| arguments["x-dead-letter-routing-key"] = json!(key));
        check(is_allowed, "PUT", &format!("/api/queues/%2F/own{number}"), json!({"arguments": arguments}));
        check(
            is_allowed,
            "PUT",
            "/api/v5/queue/own",
            json!({"dead_letter_exchange": exchange, "dead_letter_routing_key": key}),
        );
        if key.is_none() && !exchange.is_empty() {
            let body = json!({"type": "direct", "arguments": {"alternate-exchange": exchange}});
            check(is_allowed, "PUT", &format!("/api/exchanges/%2F/own{number}"), body);
        }
    }
    check(false, "PUT", "/api/v5/queue/own", json!({"topic_filter": "#"}));
    // What a policy leaves open must not be the user's to fill in.
    user.declare("own-capped");
    check(false, "PUT", "/api/v5/queue/own-capped", json!({"dead_letter_routing_key": "other.t"}));
    for exchange in ["", "amq.topic", "own-to-topics"] {
        admin.must(
            "PUT",
            "/api/policies/%2F/p",
            json!({"pattern": "capped", "definition": {"dead-letter-exchange": exchange}}),
        );
        check(false, "POST", "/api/bindings/%2F/e/own-x/q/own-capped", json!({"routing_key": "#"}));
    }
    assert_eq!(admin.http("PUT", "/api/queues/%2F/$topic%2Fother%2Ft", json!({})).0, 400);
    for (is_allowed, exchange, key, also) in [
        (true, "own-to-topics", "own.t", json!({})),
        (false, "own-to-topics", "other.t", json!({})),
        (false, "amq.default", "$topic/other/t", json!({})),
        (false, "amq.default", "own", json!({"CC": ["other"]})),
        (false, "amq.topic", "own.t", json!({"BCC": ["other.t"]})),
    ] {
        let body = json!({"routing_key": key, "payload": "m", "properties": {"headers": also}});
        check(is_allowed, "POST", &format!("/api/exchanges/%2F/{exchange}/publish"), body);
    }
    assert_eq!(admin.depth("other"), Some(0));
}

#[tokio::test]
async fn triggers_transactions_strings_and_patterns_are_checked() {
    let (_cluster, admin, user) = owner().await;
    admin.resp(&[&["SET", "other-string", "v"]]).await.unwrap();
    let (begin, commit): (&[&str], &[&str]) = (&["TXN", "BEGIN"], &["TXN", "COMMIT"]);
    let rows: [(bool, &[&[&str]]); 16] = [
        (true, &[&["MQ", "TRIGGER", "own", "PUBLISH own/t m"]]),
        (false, &[&["MQ", "TRIGGER", "own", "PUBLISH other/t m"]]),
        (false, &[&["MQ", "TRIGGER", "own", "MQ PUSH other payload m"]]),
        (false, &[&["MQ", "TRIGGER", "other", "PUBLISH own/t m"]]),
        (true, &[begin, &["MQ", "PUBLISH", "own", "payload", "m"], &["SET", "own-string", "v"], commit]),
        (false, &[begin, &["MQ", "PUBLISH", "other", "payload", "m"], commit]),
        (false, &[begin, &["SET", "other-string", "w"], commit]),
        (false, &[&["GET", "other-string"]]),
        (false, &[&["DEL", "other"]]),
        (false, &[&["XRANGE", "other", "-", "+"]]),
        (false, &[&["XLEN", "other"]]),
        (false, &[&["RPUSH", "other", "m"]]),
        (false, &[&["MQ", "ACK", "other", "1-0"]]),
        (true, &[&["PSUBSCRIBE", "own/*"]]),
        (false, &[&["PSUBSCRIBE", "o*"]]),
        (
            true,
            &[&["MQ", "CREATE", "own-jobs"], &["MQ", "PUSH", "own-jobs", "payload", "m"], &["MQ", "POP", "own-jobs"]],
        ),
    ];
    for (is_allowed, commands) in rows {
        assert_eq!(user.resp(commands).await, if is_allowed { Ok(()) } else { Err("NOPERM".into()) }, "{commands:?}");
    }
    admin.declare("list");
    let [writer, reader] = ["write", "read"].map(|right| admin.add(right, "client", json!({right: "^list$"})));
    assert_eq!(writer.resp(&[&["LPUSH", "list", "m"]]).await, Ok(()));
    assert_eq!(reader.resp(&[&["XGROUP", "CREATE", "list", "g", "0"], &["RPOP", "list"]]).await, Ok(()));
    assert_eq!(writer.resp(&[&["XGROUP", "DESTROY", "list", "g"]]).await, Err("NOPERM".into()));
    let mut scan = redis::cmd("SCAN");
    let (_, mut keys): (u64, Vec<String>) =
        scan.arg((0, "COUNT", 100)).query_async(&mut user.redis().await.unwrap()).await.unwrap();
    keys.sort();
    assert_eq!(keys, ["own", "own-jobs", "own-string"]);

    let channel = user.amqp().await.unwrap().connection.create_channel().await.unwrap();
    channel.tx_select().await.unwrap();
    channel
        .basic_publish("".into(), "other".into(), BasicPublishOptions::default(), b"m", BasicProperties::default())
        .await
        .unwrap();
    assert!(channel.tx_commit().await.is_err());
    assert_eq!(admin.depth("other"), Some(0));
}

#[tokio::test]
async fn wills_retained_and_delayed_messages_and_groups_are_checked() {
    let (_cluster, admin, user) = owner().await;
    for topic in ["other/t", "$queue/other"] {
        assert_eq!(user.mqtt(clean("").will(topic, "m", 0)).await.err(), Some(NotAuthorized));
    }
    admin.must("PUT", "/api/v5/mqtt/auto_subscribe", json!([{"topic": "other/#"}]));
    let mut client = user.mqtt(persistent("c")).await.unwrap();
    assert_eq!(admin.must("GET", "/api/v5/clients/c/subscriptions", Value::Null), json!([]));
    for publish in [retained("other/t", "m"), message("$delayed/1/other/t", "m", 1), message("$queue/other", "m", 2)] {
        assert_eq!(client.publish(publish).await, 0x87);
    }
    for (filter, code) in [("$share/g/own/#", 1), ("$share/g/other/#", 0x87), ("+/t", 0x87), ("$queue/own2/#", 0x87)] {
        assert_eq!(client.subscribe(filter, 1).await, code, "{filter}");
    }
    assert_eq!((admin.status("/api/v5/mqtt/retainer/message/other/t"), admin.depth("other")), (404, Some(0)));
}

#[tokio::test]
async fn what_a_session_left_behind_follows_its_users_rights() {
    let (_cluster, admin, user) = owner().await;
    let mut watcher = admin.mqtt(clean("")).await.unwrap();
    watcher.subscribe("own/#", 1).await;
    let mut client = user.mqtt(persistent("c").will("own/will", "m", 0)).await.unwrap();
    assert_eq!((client.subscribe("own/kept", 1).await, client.subscribe("own/lost", 1).await), (1, 1));

    admin.must("PUT", "/api/permissions/%2F/u", json!({"topics": {"read": ["own/kept"]}}));
    assert_eq!(client.dismissal().await, 0x98);
    let connected = async || admin.must("GET", "/api/v5/clients/c", Value::Null)["connected"].clone();
    eventually(json!(false), connected).await;
    for topic in ["own/lost", "own/kept"] {
        admin.must("POST", "/api/v5/publish", json!({"topic": topic, "payload": topic, "qos": 1}));
    }

    assert_eq!(watcher.bodies(2).await, ["own/lost", "own/kept"]);
    let mut client = user.mqtt(persistent("c")).await.unwrap();
    assert_eq!((client.resumed, client.bodies(1).await), (true, vec!["own/kept".into()]));
}

#[tokio::test]
async fn devices_cannot_speak_for_each_other() {
    let cluster = Cluster::start(2).await;
    let admin = Login::admin(&cluster[0]);
    let topics = json!({"write": ["d/${username}/${clientid}/#"], "read": ["d/${username}/${clientid}/#"]});
    let [a, b] = ["a", "b"].map(|name| admin.add(name, "client", json!({"write": "^${username}$", "topics": topics})));
    ["a", "b"].into_iter().for_each(|queue| admin.declare(queue));

    let mut one = a.mqtt(persistent("1")).await.unwrap();
    for (topic, code) in [("d/a/1/t", 0x10), ("d/a/2/t", 0x87), ("d/b/1/t", 0x87), ("$queue/a", 0), ("$queue/b", 0x87)]
    {
        assert_eq!(one.publish(message(topic, "m", 1)).await, code, "{topic}");
    }
    for client_id in ["#", "+", "1/t"] {
        let mut client = a.mqtt(clean(client_id)).await.unwrap();
        assert_eq!(client.subscribe("d/a/1/t", 1).await, 0x87, "{client_id}");
    }
    assert_eq!(a.resp(&[&["PUBLISH", "d/a/1/t", "m"]]).await, Err("NOPERM".into()));

    // Neither while it is connected nor while it is away, until its user is deleted.
    assert_eq!(b.at(&cluster[1]).mqtt(clean("1")).await.err(), Some(NotAuthorized));
    assert_eq!(admin.mqtt(clean("1")).await.err(), Some(NotAuthorized));
    assert!(one.is_served().await);
    one.disconnect().await;
    assert_eq!(b.at(&cluster[1]).mqtt(persistent("1")).await.err(), Some(NotAuthorized));
    admin.must("DELETE", "/api/users/a", Value::Null);
    assert!(b.mqtt(clean("1")).await.is_ok());
}

#[tokio::test]
async fn a_rule_on_routing_keys_holds_for_topics_too() {
    let cluster = Cluster::start(1).await;
    let admin = Login::admin(&cluster[0]);
    let user = admin.add("u", "client", json!({"configure": ".*", "write": ".*", "read": ".*"}));
    let own = "^{username}\\.";
    admin.must("PUT", "/api/topic-permissions/%2F/u", json!({"exchange": "amq.topic", "write": own, "read": own}));
    let mut client = user.mqtt(clean("")).await.unwrap();
    assert_eq!((client.subscribe("u/#", 0).await, client.subscribe("#", 0).await), (0, 0x87));
    assert_eq!((client.publish(message("v/t", "m", 1)).await, client.publish(message("u/t", "m", 1)).await), (0x87, 0));
    let published = user.amqp().await.unwrap().publish("amq.topic", "v.t", b"m", BasicProperties::default()).await;
    assert!(refusal(published).ends_with("no write permission on the topic"));
}

#[tokio::test]
async fn a_direct_reply_needs_no_permission_of_its_own() {
    let (_cluster, admin, user) = owner().await;
    let requester = user.amqp().await.unwrap();
    let (replies, no_ack) = ("amq.rabbitmq.reply-to", BasicConsumeOptions { no_ack: true, ..Default::default() });
    let mut consumer = requester.basic_consume(replies.into(), "".into(), no_ack, fields(json!({}))).await.unwrap();
    requester.publish("", "own", b"?", BasicProperties::default().with_reply_to(replies.into())).await.unwrap();

    let responder = admin.add("responder", "client", json!({"read": "^own$"})).amqp().await.unwrap();
    let reply_to = responder.get("own").await.unwrap().properties.reply_to().clone().unwrap();
    responder.publish("", reply_to.as_str(), b"!", BasicProperties::default()).await.unwrap();
    assert_eq!(text(&in_time(futures_util::StreamExt::next(&mut consumer)).await.unwrap().unwrap().data), "!");
    assert_eq!(user.resp(&[&["MQ", "CREATE", "amq.rabbitmq.reply-to.x"]]).await, Err("NOPERM".into()));

    // A viewer can list its name, which gives it nothing.
    let (viewer, path) = (admin.add("v", "viewer", json!({})), format!("/api/v5/queue/{reply_to}"));
    assert_eq!(viewer.status(&format!("{path}/messages")), 403);
    assert_eq!(viewer.http("PUT", &path, json!({"topic_filter": "#"})).0, 403);
    assert_eq!(viewer.resp(&[&["MQ", "PUSH", reply_to.as_str(), "payload", "forged"]]).await, Err("NOPERM".into()));
    assert_eq!(viewer.http("DELETE", &path, Value::Null).0, 403);
}

#[tokio::test]
async fn a_delayed_message_needs_the_rights_of_where_it_will_go() {
    let (_cluster, admin, user) = owner().await;
    let delayed = json!({"type": "x-delayed-message", "arguments": {"x-delayed-type": "fanout"}});
    admin.must("PUT", "/api/exchanges/%2F/own-later", delayed);
    admin.must("POST", "/api/bindings/%2F/e/own-later/e/amq.topic", json!({}));
    for (key, status) in [("other.a", 403), ("own.a", 200)] {
        let message = json!({"routing_key": key, "payload": "m", "properties": {"headers": {"x-delay": 600_000}}});
        assert_eq!(user.http("POST", "/api/exchanges/%2F/own-later/publish", message).0, status);
    }
    admin.must("POST", "/api/v5/publish", json!({"topic": "$delayed/900/other/a", "payload": "m"}));
    let all = "/api/v5/mqtt/delayed/messages";
    assert_eq!(user.status(all), 403);
    let waiting = admin.must("GET", all, Value::Null);
    let [own, other] = [0, 1].map(|at| format!("{all}/n/{}", waiting["data"][at]["msgid"].as_str().unwrap()));
    for (method, path) in [("GET", &other), ("DELETE", &other), ("POST", &format!("{other}/send"))] {
        assert_eq!(user.http(method, path, Value::Null).0, 403, "{method}");
    }
    assert_eq!((user.status(&own), user.http("DELETE", &own, Value::Null).0), (200, 204));
}

#[tokio::test]
async fn a_stream_is_read_and_given_groups_only_by_permission() {
    let (_cluster, admin, user) = owner().await;
    let worker = admin.add("w", "client", json!({"configure": "^$", "write": "^own$", "read": "^own$"}));
    let second: &[&str] = &["XGROUP", "CREATE", "own", "second", "0"];
    assert_eq!(worker.resp(&[&["XGROUP", "CREATE", "own", "first", "0"]]).await, Ok(()));
    for turning in [second, &["XADD", "own", "5-0", "a", "b"], &["XGROUP", "SETID", "own", "first", "0"]] {
        assert_eq!(worker.resp(&[turning]).await, Err("NOPERM".into()), "{turning:?}");
    }
    assert_eq!(user.resp(&[second]).await, Ok(()));
    // Whoever worked in the queue's group goes on doing so, and gets no other.
    for (group, expected) in [("first", Ok(())), ("second", Err("NOPERM".into()))] {
        let read: &[&str] = &["XREADGROUP", "GROUP", group, "c", "STREAMS", "own", ">"];
        assert_eq!(worker.resp(&[&["XINFO", "GROUPS", "own"], read]).await, expected, "{group}");
    }

    admin.must("PUT", "/api/queues/%2F/log", json!({"durable": true, "arguments": {"x-queue-type": "stream"}}));
    let grouper = admin.add("g", "client", json!({"configure": "^log::", "write": "^$", "read": "^log::"}));
    let group = json!({"durable": true, "arguments": {"x-stream-offset": "first"}});
    assert_eq!(grouper.http("PUT", "/api/queues/%2F/log::g", group).0, 403);
    let mut mqtt = user.mqtt(clean("")).await.unwrap();
    for (filter, code) in [("$stream/own", 1), ("$stream/log", 0x87), ("$stream/own-new/other/#", 0x87)] {
        assert_eq!(mqtt.subscribe(filter, 1).await, code, "{filter}");
    }
}
