//! Writing a fixture: three nodes are used in every way that stores something, and caught in the middle of their work.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use rumqttc::v5::mqttbytes::v5::PublishProperties;
use triq_core::*;
use triq_storage::{Batch, MemoryStore, Page, StoreError, Write};

use super::*;
use crate::clients::send;
use crate::durability::flush_to_tables;

/// Never answers the calls by which a record that is stored only for a moment would be cleared away.
struct Preserving {
    store: Arc<MemoryStore>,
    /// Whether that goes for parcels, journals and the holds of staged blobs too, without which queues cannot work.
    is_ending: Arc<AtomicBool>,
}

fn is_queue_key(key: &[u8], tag: u8) -> bool {
    key[0] == b'q' && key.get(9) == Some(&tag)
}

fn is_shard_key(key: &[u8], tag: u8) -> bool {
    key[0] == b's' && key.get(2) == Some(&tag)
}

async fn hang_if(condition: bool) {
    if condition {
        std::future::pending().await
    }
}

#[async_trait::async_trait]
impl Store for Preserving {
    async fn get(&self, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        hang_if(is_queue_key(key, b'M')).await;
        self.store.get(key).await
    }

    async fn scan(&self, range: Range<Bytes>, limit: PageLimit) -> Result<Page, StoreError> {
        let is_inbox = is_queue_key(&range.start, b'I') || is_shard_key(&range.start, b'I');
        hang_if(range.start[0] == b'x' || is_inbox && self.is_ending.load(Ordering::Relaxed)).await;
        self.store.scan(range, limit).await
    }

    async fn commit(&self, batch: Batch) -> Result<(), StoreError> {
        let clears = |write: &Write| matches!(write, Write::Delete(key) if key[0] == b'n' || is_shard_key(key, b'j'));
        hang_if(batch.writes.iter().any(clears) && self.is_ending.load(Ordering::Relaxed)).await;
        self.store.commit(batch).await
    }
}

async fn declare(broker: &Broker, name: &str, edit: impl FnOnce(&mut QueueSpec)) -> QueueId {
    let mut spec = QueueSpec::default();
    edit(&mut spec);
    broker.queues().declare(DEFAULT_VHOST, name, spec).await.unwrap().queue.id
}

fn to_queue<'a>(queue: &'a str, body: &'a str) -> Parts<'a> {
    Parts::new(Protocol::Resp, Address::Queue(queue), "writer", body.as_bytes())
}

async fn push(node: &Endpoints, queue: &str, body: &str) {
    command::<()>(node, &format!("MQ PUSH {queue} payload {body}")).await;
}

/// The last node leaves while it owns a queue that is not durable.
async fn hand_over(cluster: &Cluster) {
    let broker = cluster.broker(0);
    while let queue = declare(broker, "in-memory", |spec| spec.durable = false).await
        && cluster.owner_of("in-memory") != 2
    {
        broker.queues().delete(queue, DeleteIf::default()).await.unwrap();
    }
    send(Via::Resp, &cluster[0], "in-memory", &["handed over".into()], "").await.unwrap();
    cluster.shut_down(2).await;
}

async fn define(broker: &Broker, node: &Endpoints) {
    for name in ["plain", "results", "dead", "once"] {
        declare(broker, name, |_| {}).await;
    }
    for name in ["later", "wills"] {
        declare(broker, name, |spec| spec.topic_filter = Some(name.into())).await;
    }
    declare(broker, "online", |spec| spec.topic_filter = Some("$SYS/brokers/+/clients/device/+".into())).await;
    declare(broker, "latest", |spec| spec.last_value = Some("message.topic".into())).await;
    declare(broker, "ranked", |spec| spec.max_priority = 3).await;
    declare(broker, "timed", |spec| spec.ack_timeout_ms = HOUR_MS as u64).await;
    broker.queues().delete(declare(broker, "deleted", |_| {}).await, DeleteIf::default()).await.unwrap();
    broker.topology().set_settings(vec![("mqtt.exclusive_subscription".into(), Some(true.into()))]).await.unwrap();
    for (method, path, body) in [
        ("PUT", "/api/vhosts/other", json!({})),
        ("PUT", "/api/policies/%2F/short", json!({"pattern": "^ranked$", "definition": {"max-length": 99}})),
        ("PUT", "/api/exchanges/%2F/orders", json!({"type": "topic", "durable": true})),
        ("POST", "/api/bindings/%2F/e/orders/q/plain", json!({"routing_key": "*.paid"})),
    ] {
        assert_eq!(node.request(method, path, Some(&body)).0, 201, "{path}");
    }
}

async fn store_messages(node: &Endpoints) {
    for via in PROTOCOLS {
        send(via, node, "plain", &[format!("{via:?}").into()], "kg").await.unwrap();
    }
    push(node, "latest", "old").await;
    push(node, "latest", "new").await;
    let amqp = Amqp::connect(node).await;
    for (body, priority) in [("low", 0), ("high", 2)] {
        let properties = lapin::BasicProperties::default().with_priority(priority);
        amqp.publish("", "ranked", body.as_bytes(), properties).await.unwrap();
    }
    push(node, "timed", "claimed").await;
    command::<()>(node, "MQ POP timed").await;
    let properties = Some(PublishProperties { message_expiry_interval: Some(3600), ..Default::default() });
    Mqtt::connect(node).await.publish(Publish { properties, ..message("$queue/timed", "expiring", 1) }).await;
    command::<()>(node, "SET brief string EX 3600").await;
    command::<()>(node, &format!("SET large {}", large())).await;
}

async fn store_a_stream_and_a_schedule(broker: &Broker, node: &Endpoints) {
    let stream = broker.queues().declare(DEFAULT_VHOST, "log", QueueSpec::stream()).await.unwrap().queue;
    let group = QueueSpec { ack_timeout_ms: HOUR_MS as u64, ..QueueSpec::default() };
    broker.streams().create_group(&stream, "group", StreamStart::First, group).await.unwrap();
    send(Via::Resp, node, "log", &["claimed", "unread"].map(Vec::from), "").await.unwrap();
    command::<()>(node, "MQ POP log::group").await;
    declare(broker, "ruled", |spec| {
        spec.set_order_key(Some("message.topic"));
        spec.set_dedup_window_ms(Some(DEDUP_WINDOW_MS_MAX));
    })
    .await;
    command::<()>(node, &format!("MQ PUSH ruled payload first {DEDUP_HEADER} 1")).await;
    command::<()>(node, &format!("MQ PUSH ruled payload scheduled {DELAY_HEADER} {HOUR_MS}")).await;
}

/// Returns the client that stays connected.
async fn store_sessions(node: &Endpoints) -> Mqtt {
    let mut member = persistent("member").to(node).await;
    member.subscribe("$share/group/shared", 1).await;
    member.subscribe("$exclusive/lock", 1).await;
    member.disconnect().await;
    persistent("mortal").will("wills", "will", 3000).to(node).await.vanish().await;
    let mut away = persistent("away").to(node).await;
    away.subscribe("away", 1).await;
    away.disconnect().await;
    Mqtt::connect(node).await.publish(message("away", large(), 1)).await;
    let mut device = persistent("device").to(node).await;
    device.subscribe("commands", 2).await;
    device.publish(message("shared", "for the group", 1)).await;
    device.publish(mqtt::retained("kept", "retained")).await;
    device.publish(mqtt::retained("kept/below", "indexed")).await;
    device.publish(message("$delayed/3600/later", "delayed", 1)).await;
    device.publish(message("commands", "in flight", 2)).await;
    device.next().await;
    device.send(Packet::Publish(Publish { pkid: 700, ..message("$queue/once", "once", 2) })).await;
    device.expect(PUBREC, 700).await;
    device
}

/// Leaves a parcel of each kind in an inbox, and a blob with its staging hold. Returns the client that holds a job.
async fn stop_halfway(cluster: &Cluster, is_ending: &AtomicBool) -> Client {
    let (broker, node) = (cluster.broker(0), &cluster[0]);
    let jobs = declare(broker, "jobs", |spec| {
        (spec.dead_letter_exchange, spec.dead_letter_routing_key) = (Some(String::new()), Some("dead".into()));
    })
    .await;
    let bodies = ["died first", "died last", "done", "waiting"].map(Vec::from);
    send(Via::Resp, node, "jobs", &bodies, "").await.unwrap();
    let mut worker = broker.client(Identity::new(Protocol::Resp));
    let holder = worker.holder(jobs);
    worker.take(jobs, Take { max: 3, hold: Hold::Consumer(holder), wait: false });
    worker.flush().await;
    let held = loop {
        match worker.next_event() {
            Some(Event::Answer(_, Ok(Answer::Messages(held, _)))) => break held,
            _ => worker.wait().await,
        }
    };
    worker.settle(holder, held[0].id, Settlement::Reject);
    worker.flush().await;
    eventually(1, async || count(node, "dead", "ready").await).await;

    eventually(false, async || cluster.store.entries().iter().any(|(key, _)| is_shard_key(key, b'j'))).await;

    // Loading a queue reads its inbox, which is about to hang.
    command::<()>(node, "MQ PEEK results").await;
    is_ending.store(true, Ordering::Relaxed);
    Mqtt::connect(node).await.publish(message("away", "in the journal", 1)).await;
    let parcels = || cluster.store.entries().iter().filter(|(key, _)| is_queue_key(key, b'I')).count();
    eventually(0, async || parcels()).await;
    push(node, "plain", &large()).await;
    worker.settle(holder, held[1].id, Settlement::Reject);
    worker.flush().await;
    let mut transaction = Transaction::default();
    transaction.publish(&worker, &to_queue("results", "result"), &[]).unwrap();
    let for_a_session = Parts { address: Address::Topic(b"away"), ..to_queue("", "in the inbox") };
    transaction.publish(&worker, &for_a_session, &[]).unwrap();
    transaction.settle(&worker, holder, held[2].id, Settlement::Ack);
    eventually(1, async || parcels()).await;
    drop(broker.commit(transaction));
    eventually(3, async || parcels()).await;
    worker
}

/// Half of them end up in a table and a blob file, and half in the journal.
async fn write_folder(folder: &Path, entries: Vec<(Bytes, Bytes)>) {
    for half in 0..2 {
        let mut batch = Batch::default();
        entries.iter().skip(half).step_by(2).for_each(|(key, value)| _ = batch.put(key.clone(), value.clone()));
        EmbeddedStore::open(folder).unwrap().commit(batch).await.unwrap();
        if half == 0 {
            flush_to_tables(folder);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_fixture_would_hold_every_kind_of_record() {
    let is_ending = Arc::new(AtomicBool::new(false));
    let options = |store| BrokerOptions {
        clock: Clock::virtual_from(WRITTEN_AT),
        ..BrokerOptions::new(Arc::new(Preserving { store, is_ending: is_ending.clone() }))
    };
    let cluster = Cluster::start_from(3, options).await;
    hand_over(&cluster).await;
    define(cluster.broker(0), &cluster[0]).await;
    store_messages(&cluster[1]).await;
    store_a_stream_and_a_schedule(cluster.broker(0), &cluster[1]).await;
    let _connected = (store_sessions(&cluster[0]).await, stop_halfway(&cluster, &is_ending).await);

    // The first user sends every client away, so only the definitions are taken from after that.
    let is_definition = |(key, _): &(Bytes, Bytes)| b"DLV".contains(&key[0]);
    let mut entries: Vec<_> = cluster.store.entries().into_iter().filter(|entry| !is_definition(entry)).collect();
    let admin = Login::admin(&cluster[0]);
    admin.add(
        "worker",
        "client",
        json!({"configure": "", "write": "^results$", "read": "", "topics": {"write": ["a/#"], "read": []}}),
    );
    admin.must("POST", "/api/v5/api_key", json!({"name": "robot", "role": "viewer"}));

    entries.extend(cluster.store.entries().into_iter().filter(is_definition));
    kinds::assert_all_are_among(&entries, &all_record_kinds() - &testing::retired_record_kinds());
    if let Ok(name) = std::env::var("TRIQ_WRITE_FIXTURE") {
        let folder = fixtures_folder().join(name);
        std::fs::create_dir(&folder).expect("a fixture is never written again");
        write_folder(&folder, entries).await;
    }
}
