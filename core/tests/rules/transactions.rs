//! Transactions and records.

use bytes::Bytes;
use triq_core::*;
use triq_storage::Fault;

use crate::world::*;

fn order(user: &User, queues: &[&str]) -> Transaction {
    let mut transaction = Transaction::default();
    transaction.put("orders", b"99", "paid".into()).unwrap();
    queues.iter().for_each(|queue| transaction.publish(&user.client, &to_queue(queue, "ship"), &[]).unwrap());
    transaction
}

async fn value(world: &World, key: &[u8]) -> Option<Bytes> {
    world.broker().application_records().get("orders", key).await.unwrap().map(|record| record.value)
}

#[tokio::test(start_paused = true)]
async fn a_transaction_reaches_queues_on_every_node_exactly_once() {
    for fault in [Fault::UnknownLanded, Fault::UnknownLost, Fault::UnknownLate] {
        let world = World::cluster(3).await;
        let queues = ["a", "b", "c", "d", "e", "f"];
        for queue in queues {
            world.declare(queue, QueueSpec::default()).await;
        }
        pass(100).await;
        world.store.inject(fault);
        world.broker().commit(order(&world.user(), &queues)).await.unwrap();
        for queue in queues {
            assert_eq!(world.ready(queue).await, 1);
        }
        assert_eq!(value(&world, b"99").await.unwrap(), "paid");
    }
}

#[tokio::test(start_paused = true)]
async fn a_crash_at_any_step_leaves_all_or_nothing() {
    for (crash_after, expected) in [(5, 0), (15, 1), (25, 1)] {
        let mut world = World::with(QueueSpec::default()).await;
        world.declare("r", QueueSpec::default()).await;
        tokio::join!(world.load("q"), world.load("r"));
        (0..3).for_each(|_| world.store.inject(Fault::Stall(std::time::Duration::from_millis(10))));
        drop(world.broker().commit(order(&world.user(), &["q", "r"])));
        pass(crash_after).await;
        world.crash().await;
        let stored = value(&world, b"99").await.map_or(0, |_| 1);
        assert_eq!([stored, world.ready("q").await, world.ready("r").await], [expected; 3]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_full_queue_refuses_the_whole_transaction_unless_it_may_be_skipped() {
    let world = World::with(QueueSpec::default()).await;
    world
        .declare("full", spec(|spec| (spec.max_length, spec.overflow) = (Some(1), Some(Overflow::RejectPublish))))
        .await;
    let mut transaction = order(&world.user(), &["q", "full", "full"]);
    assert_eq!(world.broker().commit(transaction.clone()).await, Err(TransactionError::Refused(Refusal::Full)));
    assert_eq!((value(&world, b"99").await, world.ready("q").await), (None, 0));
    transaction.skip_refusing_queues();
    let reached = world.broker().commit(transaction).await.unwrap();
    assert_eq!((reached[0].queues, reached[1].refusal, world.ready("full").await), (1, Some(Refusal::Full), 0));
}

#[tokio::test(start_paused = true)]
async fn a_guard_notices_any_write_since_the_read() {
    let world = World::alone().await;
    world.broker().commit(order(&world.user(), &[])).await.unwrap();
    let read = world.broker().application_records().get("orders", b"99").await.unwrap();
    let mut guarded = order(&world.user(), &[]);
    guarded.expect("orders", b"99", read.as_ref()).unwrap();
    assert_eq!(world.broker().commit(guarded.clone()).await, Ok(Vec::new()));
    assert_eq!(world.broker().commit(guarded).await, Err(TransactionError::Conflict));
}

#[tokio::test(start_paused = true)]
async fn records_may_be_large_are_listed_in_pages_and_free_their_space() {
    let world = World::alone().await;
    let mut transaction = Transaction::default();
    for (key, bytes) in [("a/1", 1), ("a/2", 2_000_000), ("a/3", 3), ("b", 4)] {
        transaction.put("orders", key.as_bytes(), vec![7; bytes].into()).unwrap();
    }
    world.broker().commit(transaction).await.unwrap();
    let first = world.broker().application_records().page("orders", b"a/", None, 2).await.unwrap();
    let second = world.broker().application_records().page("orders", b"a/", first.next.as_deref(), 2).await.unwrap();
    let sizes: Vec<usize> = first.records.iter().chain(&second.records).map(|record| record.value.len()).collect();
    assert_eq!((sizes, second.next), (vec![1, 2_000_000, 3], None));

    let mut transaction = Transaction::default();
    transaction.delete("orders", b"a/2").unwrap();
    world.broker().commit(transaction).await.unwrap();
    pass(30_000).await;
    assert!(world.stored_bytes() < 5000);
}

#[tokio::test(start_paused = true)]
async fn a_transaction_is_limited_to_a_megabyte_blobs_aside() {
    let world = World::with(QueueSpec::default()).await;
    let (user, mut transaction) = (world.user(), Transaction::default());
    transaction.publish(&user.client, &to_queue("q", &"x".repeat(5_000_000)), &[]).unwrap();
    let inline = "x".repeat(30_000);
    let added = (0..).take_while(|_| transaction.publish(&user.client, &to_queue("q", &inline), &[]).is_ok()).count();
    assert_eq!(added, 33);
    world.broker().commit(transaction).await.unwrap();
    assert_eq!(world.user().drain("q").await.len(), 34);
}

#[tokio::test(start_paused = true)]
async fn a_string_expires_and_then_frees_its_space() {
    let world = World::alone().await;
    let stored = world.stored_bytes();
    let mut writes = StringTransaction::default();
    for (name, ms) in [(b"brief", 1000), (b"later", 1000), (b"later", 60_000)] {
        let string = StoredString { value: vec![7; 10_000].into(), expires_at: Some(START.plus(ms)) };
        writes.write(DEFAULT_VHOST, name, Some(string)).unwrap();
    }
    world.broker().commit(writes.transaction).await.unwrap();
    pass(1000).await;
    assert_eq!(world.broker().strings().get(DEFAULT_VHOST, b"brief").await, Ok(None));
    pass(30_000).await;
    assert_eq!(world.broker().strings().names(DEFAULT_VHOST, 0, 10).await, Ok((vec!["later".into()], None)));
    assert!((10_000..11_000).contains(&(world.stored_bytes() - stored)));
    pass(60_000).await;
    assert!(world.stored_bytes() - stored < 100);
}

#[tokio::test(start_paused = true)]
async fn a_crash_at_any_step_keeps_acknowledgements_and_publishes_together() {
    let mut outcomes = std::collections::BTreeSet::new();
    for (nodes, crash_after) in [1, 3].into_iter().flat_map(|nodes| (0..8).map(move |step| (nodes, 5 * step))) {
        let mut world = if nodes == 1 { World::alone().await } else { World::cluster(nodes).await };
        world.declare("q", dead_lettering_to("dead", |_| {})).await;
        world.declare("dead", QueueSpec::default()).await;
        world.declare("results", QueueSpec::default()).await;
        tokio::join!(world.load("dead"), world.load("results"));
        let node = (world.owner_of("q") + 1) % nodes;
        let mut worker = world.user_on(node);
        worker.send("q", &["good", "bad"]).await;
        let consumer = worker.consume("q", 2).await;
        let mut transaction = order(&worker, &["results"]);
        for (job, settlement) in worker.received().await.iter().zip([Settlement::Ack, Settlement::Reject]) {
            transaction.settle(&worker.client, consumer, job.id, settlement);
        }
        pass(100).await;
        (0..3).for_each(|_| world.store.inject(Fault::Stall(std::time::Duration::from_millis(10))));
        drop(worker.broker.commit(transaction));
        pass(crash_after).await;
        world.nodes[node].halt();
        world.add_node().await;
        pass(10_000).await;
        outcomes.insert([world.ready("q").await, world.ready("dead").await, world.ready("results").await]);
    }
    assert_eq!(outcomes, [[2, 0, 0], [0, 1, 1]].into());
}

#[tokio::test(start_paused = true)]
async fn a_slow_transaction_leaves_nothing_under_a_queue_that_was_deleted_meanwhile() {
    let world = World::with(QueueSpec::default()).await;
    let (user, mut transaction) = (world.user(), Transaction::default());
    transaction.publish(&user.client, &to_queue("q", &"x".repeat(100_000)), &[]).unwrap();
    pass(100).await;
    world.store.inject(Fault::Stall(std::time::Duration::from_secs(14)));
    let commit = world.broker().commit(transaction);
    pass(100).await;
    world.broker().queues().delete(world.id("q"), DeleteIf::default()).await.unwrap();
    commit.await.unwrap();
    pass(30_000).await;
    assert_eq!(world.store.entries().iter().find(|(key, _)| b"qb".contains(&key[0])), None);
}

#[tokio::test(start_paused = true)]
async fn a_string_whose_expiry_keeps_being_renewed_takes_no_more_space() {
    let world = World::alone().await;
    let stored = world.stored_bytes();
    for _ in 0..1000 {
        let string = StoredString { value: "v".into(), expires_at: Some(world.broker().now().plus(86_400_000)) };
        let mut writes = StringTransaction::default();
        writes.write(DEFAULT_VHOST, b"hot", Some(string)).unwrap();
        world.broker().commit(writes.transaction).await.unwrap();
        pass(10).await;
    }
    assert!(world.stored_bytes() - stored < 500);
}
