//! Services that are asked about each right: EMQX's authorisers and RabbitMQ's HTTP backend.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use lapin::BasicProperties;
use lapin::options::QueueDeclareOptions;
use rumqttc::v5::mqttbytes::v5::ConnectReturnCode::{BadUserNamePassword, NotAuthorized, ServerUnavailable};
use serde_json::{Value, json};
use triq_tests::{Endpoints, eventually};

use super::Login;
use super::outside::Mock;
use super::sources::{by_secret, holder, login, rule, start};
use crate::amqp::{Amqp, fields, refusal};
use crate::mqtt::{clean, message, persistent};
use crate::triq;

fn result(word: &str) -> Option<(u16, String)> {
    Some((200, json!({"result": word}).to_string()))
}

/// A service that goes by the first level of the topic.
fn by_first_level() -> Mock {
    Mock::authorizer(|asked| match asked["topic"].as_str()?.split('/').next()? {
        "hangs" => None,
        "fails" => Some((500, json!({"result": "allow"}).to_string())),
        "nonsense" => Some((200, "allow".into())),
        "long" => Some((200, json!({"result": "allow", "padding": "x".repeat(300_000)}).to_string())),
        "empty" => Some((204, String::new())),
        "$SYS" => result(if asked["username"] == "monitor" { "allow" } else { "ignore" }),
        word @ ("allow" | "deny") => result(word),
        _ => result("ignore"),
    })
}

fn config(authorization: Value) -> Value {
    json!({"authentication": by_secret(), "authorization": authorization})
}

#[tokio::test]
async fn an_authoriser_decides_what_the_clients_own_rules_leave_open() {
    let (first, second) =
        (by_first_level(), Mock::authorizer(|it| result(if it["topic"] == "b" { "deny" } else { "ignore" })));
    let sources = [first.as_authorizer("2s"), second.as_authorizer("2s")];
    let (_cluster, admin, node) = start(config(json!({"no_match": "allow", "sources": sources}))).await;
    let topics = json!({"topics": {"write": ["deny/own", "#deny allow/own"], "read": []}});
    let list = json!([rule("allow", "all", "deny/own"), rule("deny", "all", "allow/own")]);
    let all = ["allow/t", "empty", "deny/t", "b", "unmatched", "deny/own", "allow/own"];
    let failures = ["hangs", "fails", "nonsense", "long", "$queue/q", "$SYS/brokers/n/clients/c/connected"];
    admin.declare("q");
    for (who, allowed) in [
        (holder(&node, json!({"acl": list})), &["allow/t", "empty", "unmatched", "deny/own"][..]),
        (holder(&node, json!({"acl": {"pub": ["deny/own"]}})), &["deny/own"]),
        (admin.add("stored", "client", topics).at(&node), &["allow/t", "empty", "deny/own"]),
    ] {
        let mut client = who.mqtt(clean("c").will(allowed[0], "m", 0)).await.unwrap();
        for topic in all.iter().chain(&failures) {
            assert_eq!(client.publish(message(topic, "m", 1)).await != 0x87, allowed.contains(topic), "{topic}");
        }
        client.disconnect().await;
        assert_eq!(who.mqtt(clean("").will("deny/t", "m", 0)).await.err(), Some(NotAuthorized));
    }
    assert!(!first.requests().iter().any(|request| request.contains("/own")), "a rule of its own comes first");
    assert!(!second.requests().iter().any(|request| request.contains("fails")), "a failure is not passed on");

    let mut watcher = holder(&node, json!({"sub": "monitor"})).mqtt(clean("w")).await.unwrap();
    let mut outsider = holder(&node, json!({})).mqtt(clean("o")).await.unwrap();
    assert_eq!([watcher.subscribe("$SYS/#", 1).await, outsider.subscribe("$SYS/#", 1).await], [1, 1]);
    assert_eq!(outsider.subscribe("$SYS/brokers/#", 1).await, 0x87);
    admin.at(&node).mqtt(clean("seen")).await.unwrap().disconnect().await;
    while !watcher.receive().await.topic.ends_with(b"/clients/seen/disconnected") {}
    assert!(outsider.ping().await.is_empty());
}

#[tokio::test]
async fn an_answer_is_kept_until_it_runs_out_and_an_outage_costs_no_subscription() {
    let [allows, is_down] = [true, false].map(|at_first| Arc::new(AtomicBool::new(at_first)));
    let (allowing, down) = (allows.clone(), is_down.clone());
    let service = Mock::authorizer(move |_| match down.load(Ordering::Relaxed) {
        true => Some((503, String::new())),
        false => result(if allowing.load(Ordering::Relaxed) { "allow" } else { "deny" }),
    });
    let with_cache = |cache| config(json!({"cache": cache, "sources": [service.as_authorizer("10s")]}));
    let (mut cluster, admin, node) = start(with_cache(json!({"ttl": "1h"}))).await;
    let uncached = cluster.add_node_with_sources(&with_cache(json!({"enable": false}))).await;
    let who = holder(&node, json!({}));

    for _ in 0..2 {
        who.mqtt(clean("c")).await.unwrap().send_all("t", &["m"; 50]).await;
    }
    let [request]: [String; 1] = service.requests().try_into().unwrap();
    let asked: Value = serde_json::from_str(request.split_once("\r\n\r\n").unwrap().1).unwrap();
    assert_eq!(asked, json!({"username": "any", "clientid": "c", "topic": "t", "action": "publish"}));

    let mut client = who.at(&uncached).mqtt(persistent("p")).await.unwrap();
    assert_eq!([client.subscribe("kept", 1).await, client.publish(message("t", "m", 1)).await], [1, 0x10]);
    allows.store(false, Ordering::Relaxed);
    assert_eq!(client.publish(message("t", "m", 1)).await, 0x87, "a route that is known gives no right");
    client.disconnect().await;

    allows.store(true, Ordering::Relaxed);
    is_down.store(true, Ordering::Relaxed);
    assert_eq!(who.at(&uncached).mqtt(persistent("p")).await.err(), Some(ServerUnavailable));
    is_down.store(false, Ordering::Relaxed);
    admin.must("POST", "/api/v5/publish", json!({"topic": "kept", "payload": "m", "qos": 1}));
    assert_eq!(who.at(&uncached).mqtt(persistent("p")).await.unwrap().bodies(1).await, ["m"]);
}

#[tokio::test]
async fn a_slow_authoriser_gets_few_calls_and_holds_up_only_those_who_wait_for_it() {
    let service = by_first_level();
    let mut source = service.as_authorizer("60s");
    source["pool_size"] = 2.into();
    let (_cluster, admin, node) = start(config(json!({"sources": [source]}))).await;
    let who = holder(&node, json!({"acl": [rule("allow", "all", "own")]}));
    let mut known = who.mqtt(clean("known")).await.unwrap();
    assert_eq!(known.publish(message("allow/t", "m", 1)).await, 0x10);
    let mut waiting = Vec::new();
    for _ in 0..20 {
        waiting.push(who.mqtt(clean("")).await.unwrap());
        waiting.last_mut().unwrap().publish(message("hangs", "m", 0)).await;
    }
    eventually(3, async || service.requests().len()).await;

    assert_eq!(known.publish(message("allow/t", "m", 1)).await, 0x10);
    assert_eq!(who.mqtt(clean("")).await.unwrap().publish(message("own", "m", 1)).await, 0x10);
    admin.at(&node).declare("definitions-can-change");
    assert_eq!(service.requests().len(), 3);
}

/// A RabbitMQ backend for which the user `app` has all rights on the names and keys that have no `other` in them.
fn backend() -> Mock {
    Mock::backend(|path, field| match (path, &*field("username")) {
        ("/user", "hangs") => None,
        ("/user", "vague") => Some("maybe".into()),
        ("/user", _) if field("password") != "right" => Some("deny wrong password".into()),
        ("/user", "ops") => Some("allow management monitoring".into()),
        ("/vhost", _) => Some(if field("vhost") == "/" { "allow" } else { "deny" }.into()),
        _ if field("name") == "lies" => Some("allowed".into()),
        _ => Some(if (field("name") + &field("routing_key")).contains("other") { "deny" } else { "allow" }.into()),
    })
}

async fn to_vhost(node: &Endpoints, vhost: &str) -> lapin::Result<Amqp> {
    Amqp::connect_to(&format!("amqp://app:right@{}/{vhost}", node.amqp)).await
}

#[tokio::test]
async fn rabbitmqs_backend_is_asked_about_users_virtual_hosts_names_and_keys() {
    let service = backend();
    let config = json!({"admin": {"password": "secret-of-admin"}, "authentication": service.as_backend("post", "1s")});
    let triq = triq().config(&config.to_string()).start();
    let admin = Login::new(&triq, "admin");
    admin.must("PUT", "/api/vhosts/spare", json!({}));
    for (name, password) in [("app", "wrong"), ("app", ""), ("hangs", "right"), ("vague", "right")] {
        let refused = login(&triq, name, password).mqtt(clean("")).await.err();
        assert!(matches!(refused, Some(BadUserNamePassword | NotAuthorized)), "{name} {password}");
    }
    assert!(refusal(to_vhost(&triq, "spare").await).starts_with("530 "));
    assert_eq!(["app", "ops"].map(|name| login(&triq, name, "right").status("/api/v5/clients")), [403, 200]);

    // A queue whose name the broker makes up, and a message of several frames with a further key.
    let amqp = to_vhost(&triq, "%2f").await.unwrap();
    let made = amqp.queue_declare("".into(), QueueDeclareOptions::exclusive(), fields(json!({}))).await.unwrap();
    let copied = |to: &str| BasicProperties::default().with_headers(fields(json!({"CC": [to]})));
    amqp.publish("", "nowhere", &[7; 300_000], copied(made.name().as_str())).await.unwrap();
    assert_eq!(amqp.get(made.name().as_str()).await.unwrap().data.len(), 300_000);
    amqp.publish("amq.direct", "other", b"m", BasicProperties::default()).await.unwrap();
    assert!(refusal(amqp.publish("", "nowhere", &[7; 300_000], copied("other")).await).starts_with("403 "));

    let app = login(&triq, "app", "right");
    admin.declare("other");
    assert_eq!(app.resp(&[&["SET", "lies", "1"]]).await, Err("NOPERM".into()));
    let mut redis = app.redis().await.unwrap();
    let mut writes = redis::pipe();
    writes.atomic().set("a", 1).ignore().set("b", 2).ignore().rpush("list", "x").ignore();
    writes.exec_async(&mut redis).await.unwrap();
    let mut reads = redis::pipe();
    reads.set("c", 3).ignore().mget(&["a", "b", "c"]).rpush("list", "y").lpop("list", None).del(&["a", "list"]);
    let read: (Vec<u8>, u8, String, u8) = reads.query_async(&mut redis).await.unwrap();
    assert_eq!(read, (vec![1, 2, 3], 2, "x".into(), 2));
    assert_eq!(app.resp(&[&["LPOP", "other"]]).await, Err("NOPERM".into()));

    app.mqtt(clean("c&d")).await.unwrap().publish(message("a/b&c", "m", 1)).await;
    let asked =
        "username=app&vhost=%2F&resource=topic&name=amq.topic&permission=write&routing_key=a.b%26c&client_id=c%26d";
    assert!(service.requests().iter().any(|it| it.starts_with("POST /topic ") && it.ends_with(asked)));
    let metrics = admin.must("GET", "/metrics", Value::Null);
    assert!(metrics.as_str().unwrap().contains("triq_authorizer_calls_total{outcome=\"unavailable\"} 1\n"));
    assert!(triq.log().contains("sign_in_service_failed") && !triq.log().contains("right"));
}
