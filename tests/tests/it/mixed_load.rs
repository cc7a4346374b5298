//! [`MixedLoad`]: [`Traffic`] for a stream, order by key, delays and persistent sessions, all at once.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rumqttc::v5::mqttbytes::v5::Packet;
use rumqttc::v5::{AsyncClient, MqttOptions};
use serde_json::json;
use tokio::task::JoinSet;
use triq_tests::{Endpoints, eventually};

use crate::clients::{Entries, command, count, drain, next_packet};
use crate::mqtt::{get, persistent, put, text};
use crate::traffic::{BATCH, Pace, Traffic, assert_each_stored_once};

/// Twelve writers share the machine with the nodes.
const PAUSE: Duration = Duration::from_millis(200);

pub(crate) struct MixedLoad {
    /// To the stream, the queue with order by key, that with delays, and the sessions' topic.
    traffic: [Traffic; 4],
    nodes: Arc<Mutex<Vec<Endpoints>>>,
    /// What a session has received while its client kept connecting again.
    received: Arc<Mutex<BTreeSet<u64>>>,
    _receiver: JoinSet<()>,
}

impl MixedLoad {
    pub(crate) async fn start(nodes: Vec<Endpoints>) -> Self {
        let node = &nodes[0];
        put(node, "/configs/mqtt", json!({"max_mqueue_len": "infinity"}));
        for line in [
            "MQ CREATE log TYPE stream",
            "XGROUP CREATE log g 0",
            "MQ CREATE keyed ORDERKEY message.headers.properties.'User-Property'.unit",
            "MQ CREATE later",
        ] {
            command::<()>(node, line).await;
        }
        for name in ["away", "present"] {
            let mut session = persistent(name).to(node).await;
            session.subscribe("fleet", 1).await;
            session.disconnect().await;
        }
        let start = |queue, header| Traffic::start_at(queue, nodes.clone(), Pace { pause: PAUSE, header });
        let by_batch = |first: u64| ("unit", first.to_string());
        let traffic = [
            start("log", by_batch),
            start("keyed", by_batch),
            start("later", |first| ("x-opt-delivery-delay", (first % 700).to_string())),
            start("$topic/fleet", by_batch),
        ];
        let (nodes, received) = (Arc::new(Mutex::new(nodes)), Arc::default());
        let _receiver = JoinSet::from_iter([receive(nodes.clone(), Arc::clone(&received))]);
        Self { traffic, nodes, received, _receiver }
    }

    pub(crate) fn set_nodes(&self, nodes: Vec<Endpoints>) {
        self.traffic.iter().for_each(|traffic| traffic.set_nodes(nodes.clone()));
        *self.nodes.lock().unwrap() = nodes;
    }

    /// Until each kind has had another batch confirmed.
    pub(crate) async fn wait_for_more(&self) {
        futures_util::future::join_all(self.traffic.iter().map(|traffic| traffic.wait_for_more(1))).await;
    }

    pub(crate) async fn stop_and_check(self, node: &Endpoints) {
        let stopped = futures_util::future::join_all(self.traffic.map(Traffic::stop)).await;
        let [appended, keyed, delayed, published] = &stopped[..] else { unreachable!() };
        let counts: Vec<_> = stopped.iter().map(Vec::len).collect();
        println!("confirmed for the stream, order by key, delays and sessions: {counts:?}");

        let log = read_stream(node).await;
        assert_each_stored_once(appended, &log);
        assert!(drain(node, "log::g").await == log, "the group differs from its stream");

        let (in_turn, mut last_of_key) = (drain(node, "keyed").await, BTreeMap::new());
        assert_each_stored_once(keyed, &in_turn);
        for number in in_turn.iter().map(|body| body.parse::<u64>().unwrap()) {
            assert!(last_of_key.insert(number / BATCH, number) < Some(number), "{number} was overtaken");
        }

        eventually(0, async || count(node, "later", "delayed").await).await;
        assert_each_stored_once(delayed, &drain(node, "later").await);

        let waiting = get(node, "/clients/away")["mqueue_len"].as_u64().unwrap();
        assert_each_stored_once(published, &persistent("away").to(node).await.bodies(waiting as usize).await);
        let missing = || published.iter().filter(|number| !self.received.lock().unwrap().contains(number)).count();
        eventually(0, async || missing()).await;
    }
}

async fn read_stream(node: &Endpoints) -> Vec<String> {
    let (mut bodies, mut from) = (Vec::new(), "-".to_owned());
    while let entries = command::<Entries>(node, &format!("XRANGE log {from} + COUNT 1000")).await
        && let Some((last, _)) = entries.last()
    {
        from = format!("({last}");
        bodies.extend(entries.iter().map(|(_, fields)| text(&fields[1])));
    }
    bodies
}

async fn receive(nodes: Arc<Mutex<Vec<Endpoints>>>, received: Arc<Mutex<BTreeSet<u64>>>) {
    for turn in 0.. {
        let node = nodes.lock().map(|nodes| nodes[turn % nodes.len()]).unwrap();
        let mut options = MqttOptions::new("present", "127.0.0.1", node.mqtt.port());
        // It has to notice a node that is paused.
        options.set_clean_start(false).set_session_expiry_interval(Some(3600)).set_keep_alive(Duration::from_secs(5));
        let (_client, mut events) = AsyncClient::new(options, 10);
        let body = |packet| if let Packet::Publish(publish) = packet { Some(text(&publish.payload)) } else { None };
        while let Ok(body) = next_packet(&mut events, body).await {
            received.lock().unwrap().insert(body.parse().unwrap());
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}
