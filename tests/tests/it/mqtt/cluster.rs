//! Sessions across nodes.

use rumqttc::v5::mqttbytes::v5::Packet;
use serde_json::json;
use triq_tests::{Cluster, eventually};

use super::*;

#[tokio::test]
async fn topics_and_retained_and_delayed_messages_reach_every_node() {
    let cluster = Cluster::start(2).await;
    let (mut subscriber, mut publisher) = (Mqtt::connect(&cluster[0]).await, Mqtt::connect(&cluster[1]).await);
    publisher.publish(retained("t", "retained")).await;
    subscriber.subscribe("t", 2).await;
    assert_eq!(subscriber.bodies(1).await, ["retained"]);
    publisher.publish(message("t", "live", 2)).await;
    publisher.publish(message("$delayed/1/t", "delayed", 1)).await;
    assert_eq!(subscriber.bodies(2).await, ["live", "delayed"]);
}

#[tokio::test]
async fn a_client_id_has_one_connection_in_the_cluster() {
    let cluster = Cluster::start(2).await;
    for hello in [clean("c"), persistent("p")] {
        let first = hello.clone().to(&cluster[0]).await;
        let second = hello.clone().to(&cluster[1]).await;
        assert_eq!((first.dismissal().await, second.resumed), (0x8E, !hello.connect.clean_start));
    }
}

#[tokio::test]
async fn a_session_resumes_elsewhere_after_its_node_has_crashed() {
    let cluster = Cluster::start(3).await;
    let mut watcher = Mqtt::connect(&cluster[2]).await;
    watcher.subscribe("will", 1).await;
    let mut client = persistent("c").will("will", "crashed", 0).to(&cluster[0]).await;
    client.subscribe("t", 2).await;
    watcher.publish(message("t", "in flight", 2)).await;
    let sent = client.next().await;

    cluster.broker(0).halt();

    assert_eq!(watcher.bodies(1).await, ["crashed"]);
    watcher.send_all("t", &["later"]).await;
    let mut client = persistent("c").to(&cluster[1]).await;
    let again = client.receive().await;
    assert_eq!((client.resumed, again.pkid, again.dup), (true, sent.pkid, true));
    assert_eq!(client.bodies(1).await, ["later"]);
}

#[tokio::test]
async fn a_node_that_shuts_down_closes_its_sessions_in_full() {
    let cluster = Cluster::start(2).await;
    let mut watcher = Mqtt::connect(&cluster[1]).await;
    watcher.subscribe("will", 1).await;
    let _with_will = clean("c").will("will", "sent away", 0).to(&cluster[0]).await;
    let mut client = persistent("p").to(&cluster[0]).await;
    client.subscribe("t", 1).await;
    watcher.send_all("t", &["done", "in flight"]).await;
    client.receive().await;
    let sent = client.next().await;
    client.ping().await;

    cluster.shut_down(0).await;

    assert_eq!((client.dismissal().await, watcher.bodies(1).await), (0x8B, vec!["sent away".into()]));
    let again = persistent("p").to(&cluster[1]).await.next().await;
    assert_eq!((again.payload, again.pkid, again.dup), (sent.payload, sent.pkid, true));
}

#[tokio::test]
async fn of_clients_that_connect_at_once_under_one_id_exactly_one_stays() {
    let cluster = Cluster::start(3).await;
    for hello in [clean("c"), persistent("p")].iter().cycle().take(20) {
        let mut clients = Vec::new();
        for node in [0, 1, 2, 0] {
            clients.push(Mqtt::dial(&cluster[node]).await);
        }
        for client in &mut clients {
            client.send(Packet::Connect(hello.connect.clone(), None, None)).await;
        }
        // Each has taken over or been refused by the time that it is answered.
        for client in &mut clients {
            client.frame().await.unwrap();
        }
        let mut staying = 0;
        for mut client in clients {
            staying += usize::from(client.is_served().await);
            client.vanish().await;
        }
        assert_eq!(staying, 1);
    }
}

#[tokio::test]
async fn an_exclusive_subscription_is_held_until_its_session_lets_go() {
    let cluster = Cluster::start(3).await;
    put(&cluster[0], "/configs/global_zone", json!({"mqtt": {"exclusive_subscription": true}}));
    let (mut holder, mut rival) = (persistent("holder").to(&cluster[1]).await, Mqtt::connect(&cluster[2]).await);
    assert_eq!([holder.subscribe("$exclusive/t", 1).await, holder.subscribe("$exclusive/t", 1).await], [1, 1]);
    assert_eq!([rival.subscribe("$exclusive/t", 1).await, rival.subscribe("t", 1).await], [0x97, 1]);
    rival.send_all("t", &["for both"]).await;
    assert_eq!([holder.bodies(1).await, rival.bodies(1).await], [["for both"]; 2]);
    holder.disconnect().await;
    assert_eq!(rival.subscribe("$exclusive/t", 1).await, 0x97);

    let mut holder = clean("holder").to(&cluster[1]).await;
    assert_eq!([rival.subscribe("$exclusive/t", 1).await, holder.subscribe("$exclusive/t", 1).await], [1, 0x97]);
    rival.unsubscribe("$exclusive/t").await;
    assert_eq!(holder.subscribe("$exclusive/t", 1).await, 1);

    cluster.broker(1).halt();
    eventually(2, async || cluster.broker(2).definitions().nodes().count()).await;
    assert_eq!(rival.subscribe("$exclusive/t", 1).await, 1);
}

#[tokio::test]
async fn the_api_of_any_node_lists_subscribes_and_kicks() {
    let cluster = Cluster::start(2).await;
    let api = &cluster[1];
    let mut device = persistent("device").to(&cluster[0]).await;
    let mut away = persistent("away").to(&cluster[1]).await;
    away.subscribe("$share/g/t/#", 2).await;
    away.disconnect().await;
    let listed = |path: &str| {
        get(api, path)["data"].as_array().unwrap().iter().map(|it| it["clientid"].clone()).collect::<Vec<_>>()
    };
    let post = |path: &str, body| api.json("POST", &format!("/api/v5/clients/{path}"), Some(&body));

    assert_eq!(post("device/subscribe", json!({"topic": "u", "qos": 1, "rap": 1})).1["rap"], 1);
    assert_eq!(post("device/subscribe", json!({"topic": "a/#/b"})).0, 400);
    assert_eq!(post("away/subscribe", json!({"topic": "u"})).0, 404);
    api.request("POST", "/api/v5/publish", Some(&json!({"topic": "u", "payload": "by request", "qos": 1})));
    assert_eq!(device.bodies(1).await, ["by request"]);
    for (path, expected) in [
        ("/clients", &["away", "device"][..]),
        ("/clients?limit=1&page=2", &["device"]),
        ("/clients?conn_state=disconnected", &["away"]),
        ("/clients?like_clientid=vic", &["device"]),
        ("/subscriptions?match_topic=t/1", &["away"]),
        ("/subscriptions?share_group=g", &["away"]),
        ("/subscriptions?topic=u&qos=1", &["device"]),
    ] {
        assert_eq!(listed(path), expected, "{path}");
    }
    assert_eq!(post("device/unsubscribe", json!({"topic": "u"})).0, 204);
    assert_eq!(get(api, "/clients/device/subscriptions"), json!([]));

    for (client, status) in [("device", 204), ("away", 204), ("device", 404)] {
        assert_eq!(api.request("DELETE", &format!("/api/v5/clients/{client}"), None).0, status);
    }
    assert_eq!(device.dismissal().await, 0x98);
    assert!(!persistent("device").to(&cluster[0]).await.resumed);
}
