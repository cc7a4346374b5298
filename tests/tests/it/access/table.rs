//! Each role and permission, allowed and refused, over each protocol and from another node than the one that made it.

use lapin::BasicProperties;
use lapin::options::{BasicGetOptions, QueueBindOptions, QueueDeclareOptions};
use rumqttc::v5::mqttbytes::v5::ConnectReturnCode;
use serde_json::{Value, json};
use triq_tests::Cluster;

use super::Login;
use crate::amqp::{fields, refusal};
use crate::mqtt::{clean, message};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Action {
    Create,
    Send,
    Receive,
    Publish,
    Subscribe,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Via {
    Mqtt,
    Resp,
    Amqp,
    RestV5,
    Management,
}

use Action::*;

pub(super) const ACTIONS: [Action; 5] = [Create, Send, Receive, Publish, Subscribe];
pub(super) const VIAS: [Via; 5] = [Via::Mqtt, Via::Resp, Via::Amqp, Via::RestV5, Via::Management];

/// Whether it was allowed. Any answer but success and the protocol's own refusal fails the test.
pub(super) async fn attempt(who: &Login, via: Via, action: Action, queue: &str, topic: &str) -> bool {
    let (key, address) = (topic.replace('/', "."), format!("$queue/{queue}"));
    let http = |method, path: String, body| match who.http(method, &path, body) {
        (200..300, _) => true,
        (401 | 403, _) => false,
        other => panic!("{method} {path}: {other:?}"),
    };
    let publish = |key: &str| json!({"routing_key": key, "payload": "m", "properties": {}});
    match (via, action) {
        (Via::Mqtt, _) => {
            let mut client = match who.mqtt(clean("")).await {
                Ok(client) => client,
                Err(ConnectReturnCode::NotAuthorized | ConnectReturnCode::BadUserNamePassword) => return false,
                Err(other) => panic!("{other:?}"),
            };
            let code = match action {
                Create => client.subscribe(&format!("{address}/{topic}"), 1).await,
                Send => client.publish(message(&address, "m", 1)).await,
                Receive => client.subscribe(&address, 1).await,
                Publish => client.publish(message(topic, "m", 1)).await,
                Subscribe => client.subscribe(topic, 1).await,
            };
            client.disconnect().await;
            assert!(code < 0x80 || code == 0x87, "{code:#x}");
            code != 0x87
        }
        (Via::Resp, _) => {
            let words: &[&str] = match action {
                Create => &["MQ", "CREATE", queue, "TOPIC", topic],
                Send => &["MQ", "PUSH", queue, "payload", "m"],
                Receive => &["MQ", "POP", queue],
                Publish => &["PUBLISH", topic, "m"],
                Subscribe => &["SUBSCRIBE", topic],
            };
            who.resp(&[words]).await.inspect_err(|code| assert!(code == "NOPERM" || code == "AUTH", "{code}")).is_ok()
        }
        (Via::Amqp, _) => {
            let outcome = async {
                let amqp = who.amqp().await?;
                match action {
                    Create => {
                        let arguments = fields(json!({"x-topic-filter": topic}));
                        amqp.queue_declare(queue.into(), QueueDeclareOptions::durable(), arguments).await.map(drop)
                    }
                    Send => amqp.publish("", queue, b"m", BasicProperties::default()).await.map(drop),
                    Receive => amqp.basic_get(queue.into(), BasicGetOptions::default()).await.map(drop),
                    Publish => amqp.publish("amq.topic", &key, b"m", BasicProperties::default()).await.map(drop),
                    Subscribe => {
                        let (options, arguments) = (QueueBindOptions::default(), fields(json!({})));
                        amqp.queue_bind("inbox".into(), "amq.topic".into(), key.as_str().into(), options, arguments)
                            .await
                    }
                }
            };
            let Err(error) = outcome.await else { return true };
            let why = refusal::<()>(Err(error));
            assert!(why.starts_with("403 ") || why.starts_with("530 "), "{why}");
            false
        }
        (Via::RestV5, Create) => http("POST", "/api/v5/queues".into(), json!({"name": queue, "topic_filter": topic})),
        (Via::RestV5, Send) => http("POST", "/api/v5/publish".into(), json!({"topic": address, "payload": "m"})),
        (Via::RestV5, Receive) => http("GET", format!("/api/v5/queue/{queue}/messages"), Value::Null),
        (Via::RestV5, Publish) => http("POST", "/api/v5/publish".into(), json!({"topic": topic, "payload": "m"})),
        (Via::RestV5, Subscribe) => http("GET", format!("/api/v5/mqtt/retainer/message/{topic}"), Value::Null),
        (Via::Management, Create) => {
            http("PUT", format!("/api/queues/%2F/{queue}"), json!({"arguments": {"x-topic-filter": topic}}))
        }
        (Via::Management, Send) => http("POST", "/api/exchanges/%2F/amq.default/publish".into(), publish(queue)),
        (Via::Management, Receive) => {
            http("POST", format!("/api/queues/%2F/{queue}/get"), json!({"ackmode": "ack_requeue_true"}))
        }
        (Via::Management, Publish) => http("POST", "/api/exchanges/%2F/amq.topic/publish".into(), publish(&key)),
        (Via::Management, Subscribe) => {
            http("POST", "/api/bindings/%2F/e/amq.topic/q/inbox".into(), json!({"routing_key": key}))
        }
    }
}

/// What a role alone allows, which only HTTP has a way to ask for.
const FOR_VIEWERS: [&str; 7] = [
    "/metrics",
    "/api/overview",
    "/api/queues",
    "/api/definitions",
    "/api/v5/clients",
    "/api/v5/configs/mqtt",
    "/api/v5/queue/other",
];
const FOR_ADMINISTRATORS: [(&str, &str); 9] = [
    ("GET", "/api/users"),
    ("GET", "/api/permissions"),
    ("GET", "/api/definitions?users=true"),
    ("GET", "/api/v5/api_key"),
    ("PUT", "/api/users/spare"),
    ("PUT", "/api/vhosts/spare"),
    ("PUT", "/api/v5/configs/mqtt"),
    ("POST", "/api/definitions"),
    ("DELETE", "/api/v5/mqtt/retainer/messages?vhost=spare"),
];

#[tokio::test]
async fn each_role_and_permission_holds_over_each_protocol() {
    let cluster = Cluster::start(2).await;
    let admin = Login::admin(&cluster[0]);
    let (app, topics) = ("^app", json!(["app/#"]));
    let all =
        json!({"configure": app, "write": "^app|^inbox$", "read": app, "topics": {"write": topics, "read": topics}});
    let but = |pointer: &str, none: Value| {
        let mut permission = all.clone();
        *permission.pointer_mut(pointer).unwrap() = none;
        permission
    };
    let client = |name, permission| admin.add(name, "client", permission);
    let stranger = Login { password: "wrong".into(), ..admin.clone() };
    let by_exchange = "^app|^inbox$|^amq\\.topic$";
    #[rustfmt::skip]
    let rows: [(&str, Login, &str, &[Action]); 14] = [
        ("an administrator",         admin.clone(), "administrator", &ACTIONS),
        ("a viewer",                 admin.add("viewer", "viewer", Value::Null), "viewer", &[]),
        ("a viewer who may read",    admin.add("auditor", "viewer", json!({"read": app})), "viewer", &[Receive]),
        ("no permission",            client("none", Value::Null), "client", &[]),
        ("all permissions",          client("all", all.clone()), "client", &ACTIONS),
        ("all but configure",        client("c", but("/configure", json!(""))), "client", &[Send, Receive, Publish, Subscribe]),
        ("all but write",            client("w", but("/write", json!("^inbox$"))), "client", &[Receive, Publish, Subscribe]),
        ("all but writing topics",   client("tw", but("/topics/write", json!([]))), "client", &[Create, Send, Receive, Subscribe]),
        ("all but reading topics",   client("tr", but("/topics/read", json!([]))), "client", &[Send, Receive, Publish]),
        ("write only",               client("r", json!({"write": app})), "client", &[Send]),
        ("topics by their exchange", client("x", json!({"write": by_exchange, "read": by_exchange})), "client",
                                     &[Send, Receive, Publish, Subscribe]),
        ("a user's key",             admin.key(json!({"name": "k", "user": "r"})), "client", &[Send]),
        ("a read-only key",          admin.key(json!({"name": "ro", "role": "viewer"})), "viewer", &[]),
        ("a wrong password",         stranger, "", &[]),
    ];
    ["app", "other", "inbox"].into_iter().for_each(|queue| admin.declare(queue));
    admin.must("PUT", "/api/vhosts/spare", json!({}));
    for topic in ["app/t", "other/t"] {
        admin.must("POST", "/api/v5/publish", json!({"topic": topic, "payload": "m", "retain": true}));
    }

    let mut made = 0;
    for (label, who, role, allowed) in rows {
        let who = who.at(&cluster[1]);
        for (via, action, scope) in VIAS
            .iter()
            .flat_map(|via| ACTIONS.map(|action| ["app", "other"].map(|scope| (*via, action, scope))))
            .flatten()
        {
            let expected = match (role, scope, action) {
                ("administrator", ..) => true,
                (_, "app", _) => allowed.contains(&action),
                (_, _, Publish | Subscribe) => who.name == "x",
                _ => false,
            };
            made += 1;
            let queue = if action == Create { format!("{scope}{made}") } else { scope.into() };
            let before = admin.depth(&queue);
            let seen = attempt(&who, via, action, &queue, &format!("{scope}/t")).await;
            assert_eq!(seen, expected, "{label}: {action:?} in {scope} over {via:?}");
            match action {
                Create => {
                    assert_eq!(admin.http("DELETE", &format!("/api/v5/queue/{queue}"), Value::Null).0 == 204, expected)
                }
                Send => assert_eq!(admin.depth(&queue), before.map(|depth| depth + u64::from(expected))),
                _ => {}
            }
        }
        let status = |is_allowed: bool| if is_allowed { 2 } else { 4 };
        for path in FOR_VIEWERS {
            assert_eq!(who.status(path) / 100, status(matches!(role, "viewer" | "administrator")), "{label}: {path}");
        }
        for (method, path) in FOR_ADMINISTRATORS {
            let body = if matches!(method, "PUT" | "POST") { json!({}) } else { Value::Null };
            assert_eq!(
                who.http(method, path, body).0 / 100,
                status(role == "administrator"),
                "{label}: {method} {path}"
            );
        }
    }
}

#[tokio::test]
async fn every_route_but_the_probes_and_the_sign_in_refuses_a_stranger() {
    let cluster = Cluster::start(1).await;
    let document = Login::admin(&cluster[0]).must("GET", "/api/v5/openapi.json", Value::Null);
    let mut open = Vec::new();
    for (path, methods) in document["paths"].as_object().unwrap() {
        for method in methods.as_object().unwrap().keys().map(|method| method.to_uppercase()) {
            let body = matches!(method.as_str(), "PUT" | "POST").then(|| json!({}));
            if cluster[0].request(&method, &path.replace(['{', '}'], ""), body.as_ref()).0 != 401 {
                open.push(path.as_str());
            }
        }
    }
    assert_eq!(open, ["/api/v5/login", "/api/v5/status", "/healthz", "/readyz", "/status"]);
}
