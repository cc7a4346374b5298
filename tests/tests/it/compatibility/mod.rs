//! Every folder in `tests/fixtures` was written by some version of triq, and this version must open it whole.
//!
//! A folder is never written again. A new kind of record goes into `write.rs`, and from there into a new folder:
//! `TRIQ_WRITE_FIXTURE=<name> cargo test --workspace --test it compatibility`.

mod kinds;
mod migration;
mod write;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use rumqttc::v5::mqttbytes::v5::{Packet, Publish};
use serde_json::json;
use triq_core::testing::all_record_kinds;
use triq_core::{BrokerOptions, Clock, DEFAULT_VHOST, QueueSpec, StreamStart, Timestamp};
use triq_storage::{EmbeddedStore, PageLimit, Store};
use triq_tests::{Cluster, Endpoints, eventually};

use crate::access::Login;
use crate::amqp::Amqp;
use crate::clients::{PROTOCOLS, Via, command, count, drain, receive};
use crate::durability::files;
use crate::mqtt::{self, Mqtt, PUBREC, message, persistent};
use crate::triq;

/// The clock starts here for writing and for reading, so nothing expires as the years pass.
const WRITTEN_AT: Timestamp = Timestamp(1_800_000_000_000);
const HOUR_MS: i64 = 3_600_000;

/// Too large to be stored in place.
fn large() -> String {
    "large".repeat(6600)
}

fn fixtures_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures")
}

fn copy_of(fixture: &Path) -> tempfile::TempDir {
    let copy = tempfile::tempdir().unwrap();
    for file in files(fixture) {
        let to = copy.path().join(file.strip_prefix(fixture).unwrap());
        std::fs::create_dir_all(to.parent().unwrap()).unwrap();
        std::fs::copy(file, to).unwrap();
    }
    copy
}

/// A copy of each, with whether it is in format 1.
fn fixtures() -> Vec<(tempfile::TempDir, bool)> {
    let folders = fixtures_folder().read_dir().unwrap().map(|entry| entry.unwrap().path());
    let copies: Vec<_> = folders.map(|folder| (copy_of(&folder), folder.ends_with("format-1"))).collect();
    assert!(!copies.is_empty());
    copies
}

async fn entries_of(folder: &tempfile::TempDir) -> Vec<(Bytes, Bytes)> {
    let store = EmbeddedStore::open(folder.path()).unwrap();
    let page = store.scan(Bytes::new()..Bytes::from_static(b"\xFF"), PageLimit::DEFAULT).await.unwrap();
    assert!(!page.more);
    page.entries
}

async fn stored_entries() -> Vec<(Bytes, Bytes)> {
    let mut entries = Vec::new();
    for (folder, _) in fixtures() {
        entries.extend(entries_of(&folder).await);
    }
    entries
}

#[tokio::test]
async fn every_kind_of_record_is_in_a_fixture() {
    kinds::assert_all_are_among(&stored_entries().await, all_record_kinds());
}

#[tokio::test]
async fn a_stored_record_is_written_as_it_was_read_and_refused_if_cut_at_any_byte() {
    let mut checked = 0;
    for (key, value) in stored_entries().await {
        let Some(again) = triq_core::testing::reread(&key, &value) else { continue };
        // A definition gains the fields that were added since.
        assert!(again.as_ref().is_ok_and(|again| *again == value || b"DL".contains(&key[0])), "{key:?}: {again:?}");
        for cut in 0..value.len() {
            assert!(triq_core::testing::reread(&key, &value[..cut]).unwrap().is_err(), "{key:?} at {cut}");
        }
        checked += 1;
    }
    assert!(checked > 50, "{checked}");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_binary_starts_alone_on_each_fixture_and_has_its_messages() {
    for (folder, _) in fixtures() {
        let triq = triq().arguments(&["--data-dir", folder.path().to_str().unwrap()]).start();
        check_and_remove_users(&triq);
        check_messages(&triq).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_finds_all_that_each_fixture_was_written_with() {
    for (folder, is_format_1) in fixtures() {
        let (store, clock) = (Arc::new(EmbeddedStore::open(folder.path()).unwrap()), Clock::virtual_from(WRITTEN_AT));
        let cluster =
            Cluster::start_from(1, |_| BrokerOptions { clock: clock.clone(), ..BrokerOptions::new(store) }).await;
        // The nodes that wrote it have to be evicted first.
        eventually(1, async || cluster.broker(0).definitions().nodes().count()).await;
        let node = &cluster[0];
        check_and_remove_users(node);
        check_messages(node).await;
        check_definitions(&cluster).await;
        check_sessions(node).await;
        if !is_format_1 {
            let waiting = persistent("away").to(node).await.bodies(3).await;
            assert_eq!(waiting, [large(), "in the journal".into(), "in the inbox".into()]);
            assert_eq!(drain(node, "log::group").await, ["unread"]);
            command::<()>(node, "MQ PUSH ruled x-deduplication-header 1 payload again").await;
            assert_eq!(drain(node, "ruled").await, ["first"]);
        }
        assert_eq!(drain(node, "in-memory").await, ["handed over"]);
        assert_eq!(command::<Vec<String>>(node, "MGET brief large").await, ["string".into(), large()]);
        assert_eq!((count(node, "timed", "claimed").await, drain(node, "later").await), (1, vec![]));

        clock.step(2 * HOUR_MS);

        eventually(vec!["claimed".to_owned()], async || drain(node, "timed").await).await;
        eventually(vec!["delayed".to_owned()], async || drain(node, "later").await).await;
        eventually(vec!["will".to_owned()], async || drain(node, "wills").await).await;
        assert_eq!(command::<Option<String>>(node, "GET brief").await, None);
        if !is_format_1 {
            eventually(vec!["claimed".to_owned()], async || drain(node, "log::group").await).await;
            eventually(vec!["scheduled".to_owned()], async || drain(node, "ruled").await).await;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_queue_of_each_fixture_can_become_a_stream() {
    for (folder, _) in fixtures() {
        let store = Arc::new(EmbeddedStore::open(folder.path()).unwrap());
        let cluster = Cluster::start_from(1, |_| BrokerOptions::new(store)).await;
        eventually(1, async || cluster.broker(0).definitions().nodes().count()).await;
        let (broker, node) = (cluster.broker(0), &cluster[0]);
        check_and_remove_users(node);
        let queue = broker.queues().get(DEFAULT_VHOST, "plain").unwrap();
        let stream = broker.streams().convert(&queue, Some("first")).await.unwrap();
        command::<()>(node, "MQ PUSH plain payload new").await;
        broker.streams().create_group(&stream, "second", StreamStart::First, QueueSpec::default()).await.unwrap();
        for group in ["plain::first", "plain::second"] {
            assert_eq!(count(node, group, "ready").await, 5);
            assert_eq!(drain(node, group).await[3..], [large(), "new".into()]);
        }
    }
}

fn check_and_remove_users(node: &Endpoints) {
    let (admin, worker) = (Login::new(node, "root"), Login::new(node, "worker"));
    assert_eq!(node.request("GET", "/api/whoami", None).0, 401);
    assert_eq!(worker.must("GET", "/api/whoami", json!(null))["role"], "client");
    let permission = admin.must("GET", "/api/permissions/%2F/worker", json!(null));
    assert_eq!((&permission["write"], &permission["topics"]["write"]), (&json!("^results$"), &json!(["a/#"])));
    assert_eq!(admin.must("GET", "/api/v5/api_key/robot", json!(null))["role"], "viewer");
    for path in ["/api/v5/api_key/robot", "/api/users/worker", "/api/users/root"] {
        admin.must("DELETE", path, json!(null));
    }
}

/// What does not depend on the time.
async fn check_messages(node: &Endpoints) {
    let expected = PROTOCOLS.map(|via| (format!("{via:?}").into_bytes(), Some("kg".to_owned())));
    assert_eq!(receive(Via::Resp, node, "plain", 3).await, expected);
    assert_eq!(drain(node, "plain").await, [large()]);
    assert_eq!(drain(node, "latest").await, ["new"]);
    assert_eq!(drain(node, "results").await, ["result"]);
    let amqp = Amqp::connect(node).await;
    assert_eq!(amqp.drain("ranked").await, ["high", "low"]);
    assert_eq!(amqp.drain("jobs").await, ["waiting"]);
    for body in ["died first", "died last"] {
        let letter = amqp.get("dead").await.unwrap();
        let has_history = letter.properties.headers().as_ref().unwrap().contains_key("x-death");
        assert_eq!((&letter.data[..], has_history), (body.as_bytes(), true));
    }
}

async fn check_definitions(cluster: &Cluster) {
    let broker = cluster.broker(0);
    assert!(broker.settings().mqtt.exclusive_subscription && broker.definitions().has_vhost("other"));
    assert_eq!(broker.queues().get(DEFAULT_VHOST, "ranked").unwrap().rules.max_length, Some(99));
    assert!(broker.queues().get(DEFAULT_VHOST, "deleted").is_none());
    let amqp = Amqp::connect(&cluster[0]).await;
    amqp.publish("orders", "eu.paid", b"routed", Default::default()).await.unwrap();
    assert_eq!(amqp.drain("plain").await, ["routed"]);
}

async fn check_sessions(node: &Endpoints) {
    let mut stranger = Mqtt::connect(node).await;
    assert_eq!(stranger.subscribe("$exclusive/lock", 1).await, 0x97);
    stranger.subscribe("kept", 1).await;
    assert_eq!(stranger.bodies(1).await, ["retained"]);

    let mut member = persistent("member").to(node).await;
    assert_eq!((member.resumed, member.bodies(1).await), (true, vec!["for the group".to_owned()]));

    let mut device = persistent("device").to(node).await;
    let resent = device.next().await;
    assert_eq!((resent.dup, &resent.payload[..]), (true, &b"in flight"[..]));
    device.send(Packet::Publish(Publish { pkid: 700, dup: true, ..message("$queue/once", "once", 2) })).await;
    device.expect(PUBREC, 700).await;
    assert_eq!(drain(node, "once").await, ["once"]);
}
