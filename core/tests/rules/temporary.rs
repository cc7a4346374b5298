//! Definitions that come and go quickly: they share commits, and wait for no disk if a restart would end them anyway.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use triq_core::*;
use triq_storage::{Batch, Fault, MemoryStore, Page, PageLimit, Store, StoreError};

use crate::world::*;

/// Counts the commits that would wait for an fsync.
#[derive(Default)]
struct Disk {
    store: MemoryStore,
    syncs: AtomicU64,
}

#[async_trait::async_trait]
impl Store for Disk {
    async fn get(&self, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        self.store.get(key).await
    }

    async fn scan(&self, range: Range<Bytes>, limit: PageLimit) -> Result<Page, StoreError> {
        self.store.scan(range, limit).await
    }

    async fn commit(&self, batch: Batch) -> Result<(), StoreError> {
        self.syncs.fetch_add(1, Ordering::Relaxed);
        self.store.commit(batch).await
    }

    async fn commit_unsynced(&self, batch: Batch) -> Result<(), StoreError> {
        self.store.commit(batch).await
    }
}

fn binding(source: &str, queue: &str) -> Binding {
    let matching = Matching::Key(ExchangeKind::Direct);
    Binding { source: source.into(), matching, ..Binding::filter(DEFAULT_VHOST, queue, "key") }
}

#[tokio::test(start_paused = true)]
async fn on_a_lone_node_only_what_outlives_a_restart_waits_for_the_disk() {
    let disk = Arc::new(Disk::default());
    let options = BrokerOptions { clock: Clock::virtual_from(START), ..BrokerOptions::new(disk.clone()) };
    let broker = Broker::start(options).await.unwrap();
    let (queues, topology, mut user) = (broker.queues(), broker.topology(), User::new(&broker));
    let syncs = || disk.syncs.swap(0, Ordering::Relaxed);
    syncs();

    let exclusive = spec(|spec| (spec.durable, spec.exclusive_to) = (false, Some(user.client.id())));
    let replies = queues.declare(DEFAULT_VHOST, "replies", exclusive.clone()).await.unwrap().queue.id;
    topology.bind(binding("amq.direct", "replies")).await.unwrap();
    user.send("replies", &["a"]).await;
    assert_eq!(user.drain("replies").await, ["a"]);
    queues.delete(replies, DeleteIf::default()).await.unwrap();
    assert_eq!(syncs(), 0);

    let jobs = queues.declare(DEFAULT_VHOST, "jobs", QueueSpec::default()).await.unwrap().queue.id;
    assert_eq!(syncs(), 1);
    topology.bind(binding("amq.direct", "jobs")).await.unwrap();
    assert_eq!(syncs(), 1);
    user.send("jobs", &["a"]).await;
    assert_eq!(syncs(), 1);
    queues.delete(jobs, DeleteIf::default()).await.unwrap();
    assert_eq!(syncs(), 1);

    let both = [("temporary", exclusive), ("lasting", QueueSpec::default())];
    join_all(both.map(|(name, spec)| queues.declare(DEFAULT_VHOST, name, spec))).await;
    assert_eq!(syncs(), 1);
}

#[tokio::test(start_paused = true)]
async fn declarations_that_wait_together_commit_together_and_each_gets_its_own_answer() {
    let mut world = World::cluster(2).await;
    world.broker().topology().set_settings(vec![("mq.max_queue_count".into(), Some(150.into()))]).await.unwrap();
    let before = world.broker().definitions().version();
    world.store.inject(Fault::Stall(Duration::from_millis(10)));
    let names: Vec<String> = numbers(0..100).into_iter().chain(numbers(0..200)).collect();
    let declare =
        |(place, name): (usize, _)| world.nodes[place % 3 % 2].queues().declare(DEFAULT_VHOST, name, spec(|_| {}));
    let outcomes = join_all(names.iter().map(String::as_str).enumerate().map(declare)).await;
    assert!(world.broker().definitions().version() - before < 10);

    let created: Vec<_> = outcomes.iter().flatten().filter(|it| it.created).map(|it| &it.queue).collect();
    assert_eq!(created.iter().map(|queue| &queue.name).collect::<BTreeSet<_>>().len(), 150);
    assert_eq!(created.len(), 150);
    assert!(outcomes.iter().filter_map(|it| it.as_ref().err()).all(|error| *error == DefineError::TooManyQueues(150)));
    world.crash().await;
    for node in &world.nodes {
        assert!(created.iter().all(|queue| node.queues().get(DEFAULT_VHOST, &queue.name).unwrap().id == queue.id));
    }
}

#[tokio::test(start_paused = true)]
async fn declarations_at_the_same_time_keep_to_their_virtual_hosts_limit() {
    let world = World::alone().await;
    world.broker().topology().set_vhost("small", |options| options.max_queues = Some(3)).await.unwrap();
    let names = numbers(0..10);
    let declared =
        join_all(names.iter().map(|name| world.broker().queues().declare("small", name, spec(|_| {})))).await;
    assert_eq!(declared.iter().flatten().count(), 3);
}

#[tokio::test(start_paused = true)]
async fn changes_that_concern_each_other_take_turns() {
    let world = World::alone().await;
    let (queues, topology) = (world.broker().queues(), world.broker().topology());
    let exchange = Exchange { auto_delete: true, ..Exchange::new(DEFAULT_VHOST, "x", ExchangeKind::Direct) };
    topology.declare_exchange(exchange).await.unwrap();
    for name in ["a", "b"] {
        world.declare(name, QueueSpec::default()).await;
        topology.bind(binding("x", name)).await.unwrap();
    }
    join_all(["a", "b"].map(|name| topology.unbind(binding("x", name)))).await;
    assert!(topology.exchange(DEFAULT_VHOST, "x").is_none());

    let queue = queues.get(DEFAULT_VHOST, "a").unwrap();
    join_all((0..5).map(|_| queues.update(&queue, |spec| *spec.max_length.get_or_insert(0) += 1))).await;
    assert_eq!(queues.get(DEFAULT_VHOST, "a").unwrap().spec.max_length, Some(5));
}

#[tokio::test(start_paused = true)]
async fn a_definition_that_is_too_large_fails_alone() {
    let world = World::with(QueueSpec::default()).await;
    let large = [("large".to_owned(), "x".repeat(200_000).into())].into();
    let bindings = [Binding { arguments: large, ..binding("amq.direct", "q") }, binding("amq.direct", "q")];
    let outcomes = join_all(bindings.map(|binding| world.broker().topology().bind(binding))).await;
    assert_eq!(outcomes, [Err(DefineError::TooLarge), Ok(())]);
}
