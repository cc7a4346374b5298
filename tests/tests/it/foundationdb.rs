//! The real binary as a cluster on a real `fdbserver`. With `--nocapture` it prints how long each recovery took.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use lapin::options::{BasicAckOptions, BasicQosOptions, QueueDeclareOptions};
use rustix::process::Signal;
use serde_json::json;
use triq_tests::{Endpoints, FdbServer, Proxy, Triq, eventually, in_time};

use crate::amqp::{Amqp, fields};
use crate::clients::*;
use crate::mixed_load::MixedLoad;
use crate::traffic::{Traffic, assert_each_stored_once};
use crate::{backup, crossing, triq};

fn cluster(server: &FdbServer, nodes: usize) -> Vec<Triq> {
    (0..nodes).map(|_| server.node(triq()).start()).collect()
}

fn endpoints(nodes: &[Triq]) -> Vec<Endpoints> {
    nodes.iter().map(|node| **node).collect()
}

/// Only a queue's owner has its series.
async fn owner_of(nodes: &[Triq], queue: &str) -> usize {
    let series = format!("triq_queue_messages_ready{{vhost=\"/\",queue=\"{queue}\"}}");
    let owners = || (0..nodes.len()).filter(|node| nodes[*node].metric(&series).is_some()).collect::<Vec<_>>();
    let mut found = Vec::new();
    eventually(1, async || std::mem::replace(&mut found, owners()).len().min(found.len())).await;
    found[0]
}

/// How long it takes until a push is confirmed.
async fn time_to_confirm(node: &Endpoints) -> Duration {
    // From the top, since the traffic counts from 0 and the refused push has the highest.
    static NEXT: AtomicU64 = AtomicU64::new(u64::MAX - 1);
    let began = Instant::now();
    let body = || [NEXT.fetch_sub(1, Ordering::Relaxed).to_string().into()];
    eventually(true, async || send(Via::Resp, node, "load", &body(), "").await.is_ok()).await;
    began.elapsed()
}

#[tokio::test(flavor = "multi_thread")]
async fn protocols_cross_between_nodes_and_a_30_mib_message_makes_the_round_trip() {
    let server = FdbServer::start();
    let nodes = cluster(&server, 3);
    crossing::check_all(&nodes[0], &nodes[1]).await;

    command::<()>(&nodes[2], "MQ CREATE large").await;
    let large: Vec<u8> = (0..30 << 18).flat_map(u32::to_le_bytes).collect();
    send(Via::Amqp, &nodes[0], "large", std::slice::from_ref(&large), "").await.unwrap();
    assert!(receive(Via::Resp, &nodes[1], "large", 1).await[0].0 == large);

    let neighbour = server.node(triq().env("TRIQ_FDB__PREFIX", "another")).start();
    assert_eq!(command::<u64>(&neighbour, "EXISTS large").await, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn three_nodes_under_load_survive_every_failure_in_turn() {
    let mut server = FdbServer::start();
    let mut nodes = cluster(&server, 3);
    command::<()>(&nodes[0], "MQ CREATE load MAXDELIVERY 0").await;
    let (traffic, mixed) = (Traffic::start("load", endpoints(&nodes)), MixedLoad::start(endpoints(&nodes)).await);
    tokio::join!(traffic.wait_for_more(200), mixed.wait_for_more());

    let owner = owner_of(&nodes, "load").await;
    nodes[owner].kill();
    println!("kill -9 of the owner: {:?}", time_to_confirm(&nodes[(owner + 1) % 3]).await);
    nodes[owner].restart();
    traffic.set_nodes(endpoints(&nodes));
    mixed.set_nodes(endpoints(&nodes));
    tokio::join!(traffic.wait_for_more(200), mixed.wait_for_more());

    let owner = owner_of(&nodes, "load").await;
    nodes[owner].signal(Signal::STOP);
    println!("pause of the owner: {:?}", time_to_confirm(&nodes[(owner + 1) % 3]).await);
    nodes[owner].signal(Signal::CONT);
    eventually(2, async || nodes[owner].log().matches("INFO ready").count()).await;
    tokio::join!(traffic.wait_for_more(200), mixed.wait_for_more());

    for node in 0..3 {
        let (was_owner, mut longest) = (owner_of(&nodes, "load").await == node, Duration::ZERO);
        nodes[node].signal(Signal::TERM);
        while !nodes[node].has_ended() {
            longest = longest.max(time_to_confirm(&nodes[(node + 1) % 3]).await);
        }
        longest = longest.max(time_to_confirm(&nodes[(node + 1) % 3]).await);
        println!("SIGTERM of {}: {longest:?}", if was_owner { "the owner" } else { "another node" });
        assert!(nodes[node].wait_for_exit().success());
        nodes[node].restart();
        traffic.set_nodes(endpoints(&nodes));
        mixed.set_nodes(endpoints(&nodes));
        tokio::join!(traffic.wait_for_more(200), mixed.wait_for_more());
    }

    server.kill();
    for node in &nodes {
        eventually(
            true,
            async || matches!(node.request("GET", "/readyz", None), (503, why) if why.contains("FoundationDB")),
        )
        .await;
        assert_eq!(node.request("GET", "/healthz", None).0, 200);
    }
    let refused = send(Via::Resp, &nodes[0], "load", &[u64::MAX.to_string().into()], "").await.unwrap_err();
    assert!(refused.to_string().contains("unavailable"), "{refused}");
    server.restart();
    println!("restart of fdbserver: {:?}", time_to_confirm(&nodes[0]).await);
    tokio::join!(traffic.wait_for_more(200), mixed.wait_for_more());

    let confirmed = traffic.stop().await;
    println!("{} messages were confirmed", confirmed.len());
    mixed.stop_and_check(&nodes[2]).await;
    assert_each_stored_once(&confirmed, &drain(&nodes[1], "load").await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rolling_restart_under_load_spends_no_attempt() {
    let server = FdbServer::start();
    let mut nodes = cluster(&server, 3);
    // One spent attempt would send a message to the dead letters.
    command::<()>(&nodes[0], "MQ CREATE load MAXDELIVERY 1").await;
    let traffic = Traffic::start("load", endpoints(&nodes));
    let mut acknowledged = Vec::new();
    for node in 0..3 {
        let mut consumers = Vec::new();
        for node in &nodes {
            let amqp = Amqp::connect(node).await;
            amqp.basic_qos(20, BasicQosOptions::default()).await.unwrap();
            let mut consumer = amqp.consume("load", json!({})).await;
            let held: Vec<_> = in_time(consumer.by_ref().take(20).collect()).await;
            consumers.push((amqp, consumer, held));
        }
        assert!(nodes[node].stop().success());
        nodes[node].restart();
        traffic.set_nodes(endpoints(&nodes));
        consumers.remove(node);
        for (amqp, mut consumer, held) in consumers {
            amqp.basic_cancel(consumer.tag(), Default::default()).await.unwrap();
            assert!(in_time(consumer.next()).await.is_none());
            for delivery in held.into_iter().map(Result::unwrap) {
                delivery.ack(BasicAckOptions::default()).await.unwrap();
                acknowledged.push(String::from_utf8(delivery.data).unwrap());
            }
            amqp.connection.close(200, "".into()).await.unwrap();
        }
    }
    let confirmed = traffic.stop().await;
    eventually(0, async || count(&nodes[0], "load", "claimed").await).await;
    assert_eq!(command::<u64>(&nodes[0], "MQ DLQLEN load").await, 0);
    assert_each_stored_once(&confirmed, &[acknowledged, drain(&nodes[0], "load").await].concat());
}

/// The queues' definitions come to 12 MB, which is more than one commit. `TRIQ_EXCLUSIVE_QUEUES` sets how many there are.
#[tokio::test(flavor = "multi_thread")]
async fn a_node_that_dies_with_many_exclusive_queues_is_evicted() {
    let count: usize = std::env::var("TRIQ_EXCLUSIVE_QUEUES").map_or(700, |count| count.parse().unwrap());
    let server = FdbServer::start();
    let mut nodes = cluster(&server, 2);
    command::<()>(&nodes[0], "MQ CREATE load MAXDELIVERY 0").await;
    let owner = owner_of(&nodes, "load").await;
    let (amqp, arguments) = (Amqp::connect(&nodes[owner]).await, json!({"note": "n".repeat(12_000_000 / count)}));
    for number in 0..count {
        let name = format!("reply-{number}").into();
        amqp.queue_declare(name, QueueDeclareOptions::exclusive(), fields(arguments.clone())).await.unwrap();
    }

    nodes[owner].kill();

    let (began, survivor) = (Instant::now(), &nodes[1 - owner]);
    println!("kill -9 of the owner, with {count} exclusive queues: {:?}", time_to_confirm(survivor).await);
    for number in (0..count).step_by(100).chain([count - 1]) {
        eventually(0, async || command::<u64>(survivor, &format!("EXISTS reply-{number}")).await).await;
    }
    println!("they are gone: {:?}", began.elapsed());
}

/// Creates queues until one falls to this node, and returns its name.
async fn queue_owned_by(nodes: &[Triq], node: usize) -> &'static str {
    for number in 0..100 {
        let name = format!("q-{node}-{number}").leak();
        command::<()>(&nodes[0], &format!("MQ CREATE {name} MAXDELIVERY 0")).await;
        if owner_of(nodes, name).await == node {
            return name;
        }
    }
    panic!("none did");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_cut_off_from_the_store_confirms_nothing_and_the_others_take_over() {
    let proxy = Proxy::start();
    let server = FdbServer::start_behind(Some(&proxy));
    let nodes = cluster(&server, 3);
    command::<()>(&nodes[0], "MQ CREATE load MAXDELIVERY 0").await;
    let (traffic, mixed) = (Traffic::start("load", endpoints(&nodes)), MixedLoad::start(endpoints(&nodes)).await);
    tokio::join!(traffic.wait_for_more(200), mixed.wait_for_more());
    let owner = owner_of(&nodes, "load").await;
    let (cut_off, other) = (&nodes[owner], &nodes[(owner + 1) % 3]);
    let mut stranded = Writer::connect(Via::Resp, cut_off).await.unwrap();

    proxy.cut_off(cut_off.pid());

    let stranded = tokio::spawn(async move { stranded.send("load", &[u64::MAX.to_string().into()], "").await });
    println!("the owner is cut off from the store: {:?}", time_to_confirm(other).await);
    eventually(503, async || cut_off.request("GET", "/readyz", None).0).await;
    proxy.heal();
    assert!(in_time(stranded).await.unwrap().is_err());
    eventually(2, async || cut_off.log().matches("INFO ready").count()).await;
    time_to_confirm(cut_off).await;
    tokio::join!(traffic.wait_for_more(200), mixed.wait_for_more());
    let confirmed = traffic.stop().await;
    mixed.stop_and_check(other).await;
    assert_each_stored_once(&confirmed, &drain(other, "load").await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_cut_off_from_its_peers_serves_its_own_queues_and_loses_nothing() {
    let (server, proxy) = (FdbServer::start(), Proxy::start());
    // Of two nodes the later one dials, so all links of the first lead through its advertised address.
    let mut nodes = vec![server.node(triq().arguments(&["--cluster-advertise", &proxy.address().to_string()])).start()];
    proxy.lead_to(nodes[0].address_of("cluster").unwrap());
    nodes.extend(cluster(&server, 2));
    let (near, far) = (queue_owned_by(&nodes, 0).await, queue_owned_by(&nodes, 1).await);
    let mixed = MixedLoad::start(endpoints(&nodes)).await;
    mixed.wait_for_more().await;
    let traffic = [near, far].map(|queue| Traffic::start(queue, endpoints(&nodes)));
    for traffic in &traffic {
        traffic.wait_for_more(200).await;
    }
    let push = async |node: usize, queue, number: u64| {
        send(Via::Resp, &nodes[node], queue, &[(u64::MAX - number).to_string().into()], "").await
    };

    nodes[1..].iter().for_each(|node| proxy.cut_off(node.pid()));

    push(0, near, 0).await.unwrap();
    push(2, far, 0).await.unwrap();
    command::<()>(&nodes[2], "MQ CREATE meanwhile").await;
    assert_eq!(command::<u64>(&nodes[0], "EXISTS meanwhile").await, 1);
    for refused in <[_; 2]>::from(tokio::join!(push(0, far, 1), push(2, near, 1))) {
        assert!(refused.unwrap_err().to_string().contains("unavailable"));
    }
    proxy.heal();
    for (node, queue) in [(0, far), (2, near)] {
        let mut numbers = 2..;
        eventually(true, async || push(node, queue, numbers.next().unwrap()).await.is_ok()).await;
    }
    for (traffic, queue) in traffic.into_iter().zip([near, far]) {
        traffic.wait_for_more(200).await;
        assert_each_stored_once(&traffic.stop().await, &drain(&nodes[2], queue).await);
    }
    mixed.wait_for_more().await;
    mixed.stop_and_check(&nodes[0]).await;
    assert!(nodes.iter().all(|node| node.log().matches("INFO ready").count() == 1), "a node was evicted");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_disk_alarm_follows_the_room_that_the_cluster_reports() {
    let server = FdbServer::start();
    let [roomy, short] =
        ["1MB", "1000TB"].map(|floor| server.node(triq().env("TRIQ_LIMITS__FREE_DISK", floor)).start());
    let alarm = |node: &Triq| node.metric("triq_alarm{resource=\"disk\"}");

    eventually(Some(1.0), async || alarm(&short)).await;
    eventually(true, async || roomy.metric("triq_disk_free_bytes") > Some(1e6)).await;

    assert_eq!(alarm(&roomy), Some(0.0));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_says_why_it_cannot_use_its_cluster() {
    let mut server = FdbServer::start_without_database();
    let node = server.node(triq()).start_unready();
    let says = async |reason: &str| {
        eventually(true, async || node.request("GET", "/readyz", None).1.contains(reason)).await;
        assert!(node.log().contains(reason));
    };

    says("the cluster has no database yet").await;
    server.kill();
    says("no quorum of the coordinators (127.0.0.1:").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_without_a_certificate_says_that_its_cluster_file_asks_for_tls() {
    let server = FdbServer::start_without_database();
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("fdb.cluster");
    std::fs::write(&file, std::fs::read_to_string(server.cluster_file()).unwrap().replace('\n', ":tls\n")).unwrap();

    let node =
        triq().arguments(&["--fdb-cluster-file", file.to_str().unwrap(), "--cluster", "127.0.0.1:0"]).start_unready();

    eventually(true, async || node.log().contains("FDB_TLS_CERTIFICATE_FILE is not set")).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_backup_of_a_lone_node_restores_into_a_cluster() {
    let (taken, server) = (backup::Taken::under_load().await, FdbServer::start());
    let (file, cluster_file) = (taken.file.to_str().unwrap(), server.cluster_file());
    backup::run(&["restore", file, "--fdb-cluster-file", cluster_file.to_str().unwrap()]).unwrap();
    let nodes = cluster(&server, 2);
    // The node that the backup names has to be evicted first.
    let admin = crate::access::Login::new(&nodes[0], "root");
    eventually(2, async || admin.must("GET", "/api/v5/nodes", serde_json::Value::Null).as_array().unwrap().len()).await;
    taken.assert_is_in(&nodes[1]).await;
    assert!(backup::run(&["backup", file, "--url", &nodes[0].http.to_string()]).unwrap_err().contains("fdbbackup"));
}
