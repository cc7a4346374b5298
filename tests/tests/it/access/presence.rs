//! Client events, and who may send and receive them.

use std::collections::BTreeMap;

use futures_util::StreamExt;
use lapin::{BasicProperties, Connection, ConnectionProperties};
use serde_json::{Value, json};
use triq_core::{Identity, Protocol};
use triq_tests::{Cluster, Endpoints, eventually, in_time};

use super::Login;
use super::outside::seconds_from_now;
use super::sources::{by_secret, holder, start};
use crate::amqp::{Amqp, refusal};
use crate::mqtt::{Mqtt, clean, message, persistent, text};
use crate::triq;

const EVENTS: &str = "$SYS/brokers/+/clients/+/+";

/// The topic from the client's id on, with the reason if there is one; and the body.
async fn next_event(watcher: &mut Mqtt) -> (String, Value) {
    let event = watcher.receive().await;
    let (topic, body): (_, Value) = (text(&event.topic), serde_json::from_slice(&event.payload).unwrap());
    assert!(topic.starts_with("$SYS/brokers/triq@"), "{topic}");
    let end = topic.split_once("/clients/").unwrap().1;
    (body["reason"].as_str().map_or(end.into(), |reason| format!("{end} {reason}")), body)
}

async fn expect(watcher: &mut Mqtt, events: &[&str]) {
    for event in events {
        assert_eq!(next_event(watcher).await.0, *event);
    }
}

async fn watch(node: &Endpoints) -> Mqtt {
    let mut watcher = clean("watcher").to(node).await;
    assert_eq!(watcher.subscribe(EVENTS, 1).await, 1);
    watcher
}

async fn named_amqp(node: &Endpoints, name: &str) -> Connection {
    let properties = ConnectionProperties::default().with_connection_name(name.into());
    Connection::connect(&node.amqp_url(), properties).await.unwrap()
}

/// The recipe of the manual.
fn make_table(node: &Endpoints) {
    let queue = json!({"name": "online", "topic_filter": EVENTS, "data_retention_period": "infinity"});
    assert_eq!(node.request("POST", "/api/v5/queues", Some(&queue)).0, 200);
}

/// By client id, `connected` or the reason for leaving.
fn table(node: &Endpoints) -> BTreeMap<String, String> {
    let asked = json!({"count": 1000, "ackmode": "ack_requeue_true"});
    let rows = node.json("POST", "/api/queues/%2F/online/get", Some(&asked)).1;
    let row = |row: &Value| {
        let event: Value = serde_json::from_str(row["payload"].as_str().unwrap()).unwrap();
        (event["clientid"].as_str().unwrap().into(), event["reason"].as_str().unwrap_or("connected").into())
    };
    rows.as_array().into_iter().flatten().map(row).collect()
}

fn rows<const N: usize>(rows: [(&str, &str); N]) -> BTreeMap<String, String> {
    rows.into_iter().map(|(id, state)| (id.into(), state.into())).collect()
}

#[tokio::test]
async fn clients_of_every_protocol_are_announced_with_why_they_left() {
    let cluster = Cluster::start(2).await;
    let (mut watcher, node) = (watch(&cluster[0]).await, &cluster[1]);

    let device = clean("a/b#").login("ann", "").to(node).await;
    let (event, body) = next_event(&mut watcher).await;
    assert_eq!(event, "a%2Fb%23/connected");
    let fields = ["clientid", "username", "ipaddress", "protocol", "proto_ver", "clean_start"].map(|name| &body[name]);
    assert_eq!(json!(fields), json!(["a/b#", "ann", "127.0.0.1", "mqtt", 5, true]));
    device.disconnect().await;
    expect(&mut watcher, &["a%2Fb%23/disconnected normal"]).await;

    clean("d").to(node).await.vanish().await;
    expect(&mut watcher, &["d/connected", "d/disconnected tcp_closed"]).await;
    clean("d").to(node).await.write(b"\xF0\0").await;
    expect(&mut watcher, &["d/connected", "d/disconnected protocol_error"]).await;
    let mut silent = clean("d");
    silent.connect.keep_alive = 1;
    let _silent = silent.to(node).await;
    expect(&mut watcher, &["d/connected", "d/disconnected keepalive_timeout"]).await;
    let _kicked = clean("d").to(node).await;
    assert_eq!(cluster[0].request("DELETE", "/api/v5/clients/d", None).0, 204);
    expect(&mut watcher, &["d/connected", "d/disconnected kicked"]).await;
    let _banned = clean("d").to(node).await;
    node.request("POST", "/api/v5/banned", Some(&json!({"as": "clientid", "who": "d"})));
    expect(&mut watcher, &["d/connected", "d/disconnected banned"]).await;

    named_amqp(node, "worker").await.close(200, "bye".into()).await.unwrap();
    expect(&mut watcher, &["worker/connected", "worker/disconnected normal"]).await;

    let mut redis = redis::Client::open(node.redis_url()).unwrap().get_connection().unwrap();
    redis::cmd("PING").exec(&mut redis).unwrap();
    let (event, body) = next_event(&mut watcher).await;
    let id = body["connection"].as_str().unwrap();
    assert_eq!((event, &body["protocol"]), (format!("{id}/connected"), &json!("resp")));
    drop(redis);
    expect(&mut watcher, &[&format!("{id}/disconnected normal")]).await;

    let _last = clean("last").to(node).await;
    cluster.shut_down(1).await;
    expect(&mut watcher, &["last/connected", "last/disconnected server_shutting_down"]).await;
}

#[tokio::test]
async fn a_takeover_is_told_in_order_on_one_node_and_across_nodes() {
    let cluster = Cluster::start(2).await;
    let mut watcher = watch(&cluster[0]).await;
    let mut connections = vec![persistent("d").to(&cluster[0]).await];
    expect(&mut watcher, &["d/connected"]).await;
    for (node, hello, event) in [
        (0, persistent("d"), "d/disconnected takenover"),
        (1, persistent("d"), "d/disconnected takenover"),
        (0, clean("d"), "d/disconnected discarded"),
    ] {
        connections.push(hello.to(&cluster[node]).await);
        expect(&mut watcher, &[event, "d/connected"]).await;
    }
}

#[tokio::test]
async fn a_last_value_queue_is_a_table_of_who_is_online_through_races_and_a_nodes_death() {
    let cluster = Cluster::start(3).await;
    make_table(&cluster[0]);
    let racer = async |node: usize| clean("racer").try_over(Mqtt::dial(&cluster[node]).await).await;
    for _ in 0..10 {
        futures_util::future::join_all([0, 1, 2].map(racer)).await;
    }
    let _racer = racer(0).await.unwrap();
    let _on_the_doomed = (clean("lost").to(&cluster[2]).await, persistent("moved").to(&cluster[2]).await);
    let _workers = (named_amqp(&cluster[0], "workers").await, named_amqp(&cluster[2], "workers").await);
    named_amqp(&cluster[1], "workers").await.close(200, "bye".into()).await.unwrap();
    let online = ["racer", "lost", "moved", "workers"].map(|id| (id, "connected"));
    eventually(rows(online), async || table(&cluster[0])).await;

    cluster.broker(2).halt();
    eventually(2, async || cluster.broker(1).definitions().nodes().count()).await;
    let _moved = persistent("moved").to(&cluster[1]).await;
    let mut expected = rows(online);
    expected.insert("lost".into(), "node_down".into());
    eventually(expected, async || table(&cluster[0])).await;
}

#[tokio::test]
async fn all_the_clients_of_a_dead_node_are_announced_however_many_and_long_their_ids() {
    let cluster = Cluster::start(2).await;
    make_table(&cluster[0]);
    let announce = |number: usize| {
        let name = Some(format!("{}{number}", "/".repeat(number * 3)));
        let client = cluster.broker(1).client(Identity { name, ..Identity::new(Protocol::Mqtt) });
        (cluster.broker(1).announce(&client), client)
    };
    let _clients: Vec<_> = (0..600).map(announce).collect();
    let count = |state: &str| table(&cluster[0]).values().filter(|seen| *seen == state).count();
    eventually(600, async || count("connected")).await;
    cluster.broker(1).halt();
    eventually(1, async || cluster.broker(0).definitions().nodes().count()).await;
    eventually(600, async || count("node_down")).await;
    assert!(!has_rolls(&cluster));
}

#[tokio::test]
async fn the_end_of_a_token_and_the_loss_of_a_right_reach_watchers_of_every_protocol() {
    let (_cluster, admin, node) = start(json!({"authentication": by_secret()})).await;
    let acl = json!({"sub": ["$SYS/brokers/#"]});
    let mut by_token = holder(&node, json!({"acl": acl})).mqtt(clean("w")).await.unwrap();
    by_token.subscribe("$SYS/brokers/+/clients/+/disconnected", 1).await;
    let url = format!("redis://{}:{}@{}", admin.name, admin.password, node.resp);
    let mut by_pattern = redis::Client::open(url).unwrap().get_async_pubsub().await.unwrap();
    by_pattern.psubscribe("$SYS/*/brief/disconnected").await.unwrap();
    admin.declare("bound");
    admin.must("POST", "/api/bindings/%2F/e/amq.topic/q/bound", json!({"routing_key": "$SYS.#.brief.disconnected"}));

    let _brief = holder(&node, json!({"exp": seconds_from_now(3)})).mqtt(clean("brief")).await.unwrap();
    expect(&mut by_token, &["brief/disconnected expired"]).await;
    assert!(
        in_time(by_pattern.on_message().next()).await.unwrap().get_payload::<String>().unwrap().contains("expired")
    );
    let _revoked = admin.add("ann", "client", json!({})).mqtt(clean("revoked")).await.unwrap();
    admin.must("DELETE", "/api/permissions/%2F/ann", Value::Null);
    expect(&mut by_token, &["revoked/disconnected not_authorized"]).await;
    assert!(admin.amqp().await.unwrap().drain("bound").await[0].contains("expired"));
}

#[tokio::test]
async fn connections_past_the_limit_for_one_name_go_by_their_own_ids() {
    let cluster = Cluster::start(1).await;
    make_table(&cluster[0]);
    let workers = futures_util::future::join_all([(); 66].map(|()| named_amqp(&cluster[0], "workers"))).await;
    let states = || table(&cluster[0]).into_values().collect::<Vec<_>>();
    eventually(vec!["connected".to_owned(); 3], async || states()).await;
    assert!(has_rolls(&cluster));
    futures_util::future::join_all(workers.iter().map(|worker| worker.close(200, "bye".into()))).await;
    eventually(vec!["normal".to_owned(); 3], async || states()).await;
    assert!(!has_rolls(&cluster));
}

fn has_rolls(cluster: &Cluster) -> bool {
    cluster.store.entries().iter().any(|(key, _)| key.starts_with(b"Kpresence"))
}

#[tokio::test]
async fn a_lone_node_announces_the_clients_that_its_crash_cut_off() {
    let mut triq = triq().start();
    make_table(&triq);
    let _device = clean("d").to(&triq).await;
    eventually(rows([("d", "connected")]), async || table(&triq)).await;
    triq.kill();
    triq.restart();
    eventually(rows([("d", "node_down")]), async || table(&triq)).await;
    eventually(Some(1.0), async || triq.metric("triq_client_events_total{event=\"disconnected\"}")).await;
}

#[tokio::test]
async fn wildcards_do_not_listen_and_nothing_is_stored_without_a_listener() {
    let cluster = Cluster::start(1).await;
    let node = &cluster[0];
    node.request("PUT", "/api/queues/%2F/all", Some(&json!({})));
    node.request("POST", "/api/bindings/%2F/e/amq.topic/q/all", Some(&json!({"routing_key": "#"})));
    let mut patterns = redis::Client::open(node.redis_url()).unwrap().get_async_pubsub().await.unwrap();
    patterns.psubscribe("*").await.unwrap();
    let mut unheard = clean("unheard").to(node).await;

    // Events are published in order, so one for the first client would be done by the time of this one's.
    let mut watcher = clean("watcher").to(node).await;
    watcher.subscribe("$SYS/brokers/+/clients/heard/+", 1).await;
    clean("heard").to(node).await.disconnect().await;
    expect(&mut watcher, &["heard/connected", "heard/disconnected normal"]).await;
    assert!(!has_rolls(&cluster));

    unheard.publish(message("$SYS/ordinary", "m", 1)).await;
    assert_eq!(in_time(patterns.on_message().next()).await.unwrap().get_channel_name(), "$SYS/ordinary");
    assert_eq!(Amqp::connect(node).await.drain("all").await, ["m"]);
}

#[tokio::test]
async fn only_those_whose_permission_names_the_events_receive_or_publish_them() {
    let cluster = Cluster::start(2).await;
    let admin = Login::admin(&cluster[0]);
    let all_and = |topics: Value| json!({"configure": ".*", "write": ".*", "read": ".*", "topics": topics});
    let broad = [
        admin.add("by-exchange", "client", all_and(Value::Null)),
        admin.add("by-wildcard", "client", all_and(json!({"write": ["#"], "read": ["#"]}))),
    ];
    let named = admin.add("named", "client", all_and(json!({"write": ["$SYS/#"], "read": ["$SYS/#"]})));
    admin.declare("q");
    admin.must("POST", "/api/bindings/%2F/e/amq.fanout/e/amq.topic", json!({"routing_key": ""}));
    let forged = "$SYS/brokers/n/clients/d/connected";
    let mut outsiders = Vec::new();
    for who in &broad {
        for hello in [clean(""), persistent(&who.name)] {
            let mut client = who.at(&cluster[1]).mqtt(hello).await.unwrap();
            assert_eq!(client.subscribe("$SYS/#", 1).await, 1, "the rest of $SYS is an ordinary topic");
            for filter in [EVENTS, "$share/g/$SYS/#", "$queue/new/$SYS/#"] {
                assert_eq!(client.subscribe(filter, 1).await, 0x87, "{filter}");
            }
            assert_eq!(client.publish(message(forged, "m", 1)).await, 0x87);
            outsiders.push(client);
        }
        let binding = json!({"routing_key": "$SYS.#"});
        assert_eq!(who.http("POST", "/api/bindings/%2F/e/amq.topic/q/q", binding).0, 403);
        assert_eq!(who.resp(&[&["PUBLISH", forged, "m"]]).await, Err("NOPERM".into()));
        assert_eq!(who.resp(&[&["PSUBSCRIBE", "$SYS/brokers/*"]]).await, Err("NOPERM".into()));
        for (exchange, key) in [("amq.fanout", forged.replace('/', ".")), ("", format!("$topic/{forged}"))] {
            let sent = who.amqp().await.unwrap().publish(exchange, &key, b"m", BasicProperties::default()).await;
            assert!(refusal(sent).starts_with("403 "), "{key}");
        }
    }

    let mut watcher = named.mqtt(persistent("watcher")).await.unwrap();
    watcher.subscribe("$SYS/+/+/clients/d/+", 1).await;
    admin.mqtt(clean("d")).await.unwrap().disconnect().await;
    expect(&mut watcher, &["d/connected", "d/disconnected normal"]).await;
    assert!(watcher.publish(message("$SYS/brokers/n/note", "named", 1)).await < 0x80);
    watcher.publish(message("$SYS/broker/state", "ordinary", 1)).await;
    for client in &mut outsiders {
        assert_eq!(client.bodies(1).await, ["ordinary"]);
    }
}
