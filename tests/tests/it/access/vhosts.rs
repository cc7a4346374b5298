//! Virtual hosts: their options and limits, who may list them, and Redis's databases.

use triq_tests::{Cluster, eventually};

use super::*;
use crate::amqp::refusal;
use crate::mqtt::clean;

fn everything() -> Value {
    json!({"configure": ".*", "write": ".*", "read": ".*"})
}

#[tokio::test]
async fn a_virtual_hosts_options_and_a_users_tags_stay_as_given_through_a_restart() {
    let mut triq = crate::triq().start();
    let admin = Login::admin(&triq);
    admin.must("PUT", "/api/vhosts/shop", json!({"description": "The shop", "default_queue_type": "quorum"}));
    admin.must("PUT", "/api/vhost-limits/shop/max-queues", json!({"value": 1}));
    admin.must("PUT", "/api/vhosts/shop", json!({"tags": "eu"}));
    admin.must("PUT", "/api/users/ops", json!({"password": "secret-of-ops", "tags": "team-a,monitoring,management"}));
    admin.must("PUT", "/api/permissions/shop/ops", everything());
    admin.must("PUT", "/api/users/ops", admin.must("GET", "/api/users/ops", Value::Null));

    triq.kill();
    triq.restart();

    let (admin, ops) = (admin.at(&triq), Login::new(&triq, "ops"));
    let shown = ops.must("GET", "/api/vhosts/shop?columns=description,tags", Value::Null);
    assert_eq!(shown, json!({"description": "The shop", "tags": ["eu"]}));
    let tags = || admin.must("GET", "/api/users/ops", Value::Null)["tags"].clone();
    assert_eq!(tags(), json!(["team-a", "monitoring", "management"]));
    admin.must("PUT", "/api/users/ops", json!({"role": "client"}));
    assert_eq!(tags(), json!(["team-a", "management"]));

    ops.must("PUT", "/api/queues/shop/first", json!({"durable": true}));
    assert_eq!(ops.must("GET", "/api/queues/shop/first", Value::Null)["type"], "quorum");
    let (status, answer) = ops.http("PUT", "/api/queues/shop/second", json!({}));
    assert!(status == 400 && answer["reason"].to_string().contains("queue limit in vhost 'shop' (1)"), "{answer}");
    admin.must("DELETE", "/api/vhost-limits/shop/max-queues", Value::Null);
    ops.must("PUT", "/api/queues/shop/second", json!({}));
    assert_eq!(admin.http("PUT", "/api/vhost-limits/shop/max-channels", json!({"value": 1})).0, 400);
}

#[tokio::test]
async fn a_virtual_hosts_limit_counts_the_connections_of_all_protocols_and_nodes() {
    let cluster = Cluster::start(2).await;
    let here = Login::admin(&cluster[0]);
    let there = here.at(&cluster[1]);
    here.must("PUT", "/api/vhost-limits/%2F/max-connections", json!({"value": 3}));
    let (_amqp, _redis) = (here.amqp().await.unwrap(), here.redis().await.unwrap());
    let mqtt = there.mqtt(clean("third")).await.unwrap();

    assert!(refusal(there.amqp().await).ends_with("connection limit (3) is reached"));
    assert!(there.redis().await.is_err());
    assert_eq!(here.mqtt(clean("fourth")).await.err(), Some(ConnectReturnCode::QuotaExceeded));

    mqtt.disconnect().await;
    eventually(true, async || here.amqp().await.is_ok()).await;
}

#[tokio::test]
async fn the_management_tag_lists_the_users_own_virtual_hosts_and_gives_nothing_else() {
    let cluster = Cluster::start(1).await;
    let admin = Login::admin(&cluster[0]);
    let (flower, plain) = (admin.add("flower", "client", json!({})), admin.add("plain", "client", everything()));
    admin.must("PUT", "/api/users/flower", json!({"tags": ["management"]}));
    admin.must("PUT", "/api/vhosts/other", json!({}));
    admin.must("PUT", "/api/queues/other/hidden", json!({}));
    admin.declare("jobs");
    let (_own, others) = (flower.amqp().await.unwrap(), plain.amqp().await.unwrap());
    let no_ack = lapin::options::BasicConsumeOptions { no_ack: true, ..Default::default() };
    let _replies = others.basic_consume("amq.rabbitmq.reply-to".into(), "".into(), no_ack, Default::default()).await;

    let listed = |path: &str| flower.must("GET", &format!("/api/{path}"), Value::Null);
    assert_eq!(listed("queues?columns=name,messages"), json!([{"name": "jobs", "messages": 0}]));
    assert_eq!(listed("queues/%2F/jobs?columns=messages"), json!({"messages": 0}));
    assert_eq!(listed("vhosts?columns=name"), json!([{"name": "/"}]));
    assert_eq!(listed("connections?columns=user"), json!([{"user": "flower"}]));
    assert_eq!((listed("consumers"), &listed("overview")["object_totals"]["queues"]), (json!([]), &json!(1)));
    for path in ["queues/other", "queues/other/hidden", "vhosts/absent", "definitions", "nodes", "users", "v5/queues"] {
        assert_eq!(flower.status(&format!("/api/{path}")), 403, "{path}");
    }
    let get = json!({"count": 1, "ackmode": "ack_requeue_true", "encoding": "auto"});
    assert_eq!(flower.http("POST", "/api/queues/%2F/jobs/get", get).0, 403);
    assert_eq!(plain.status("/api/queues/%2F"), 403);
}

#[tokio::test]
async fn a_database_is_a_virtual_host_that_only_an_administrator_makes() {
    let cluster = Cluster::start(2).await;
    let admin = Login::admin(&cluster[0]);
    let worker = admin.add("worker", "client", everything()).at(&cluster[1]);
    let push: &[&[&str]] = &[&["SELECT", "3"], &["RPUSH", "jobs", "a"], &["SELECT", "0"], &["SET", "jobs", "x"]];
    assert_eq!(worker.resp(push).await, Err("NOPERM".into()));
    assert_eq!(admin.status("/api/vhosts/db3"), 404);

    assert_eq!(admin.resp(push).await, Ok(()));
    assert_eq!(worker.resp(push).await, Err("NOPERM".into()));
    admin.must("PUT", "/api/permissions/db3/worker", everything());
    assert_eq!(worker.resp(push).await, Ok(()));

    assert_eq!(admin.must("GET", "/api/queues/db3/jobs", Value::Null)["messages"], 2);
    assert_eq!(admin.resp(&[&["SELECT", "16"]]).await, Err("ERR".into()));
}

#[tokio::test]
async fn client_list_shows_a_client_only_its_own_users_connections() {
    let cluster = Cluster::start(2).await;
    let admin = Login::admin(&cluster[0]);
    let worker = admin.add("worker", "client", everything()).at(&cluster[1]);
    let mut connections = [admin.redis().await.unwrap(), worker.redis().await.unwrap()];
    for (connection, expected) in connections.iter_mut().zip([[true, true], [false, true]]) {
        let list: String = redis::cmd("CLIENT").arg("LIST").query_async(connection).await.unwrap();
        assert_eq!([" user=root ", " user=worker "].map(|user| list.contains(user)), expected, "{list}");
    }
}
