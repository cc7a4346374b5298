//! Unused queues leave memory, and nothing but a client, a deadline or their inbox brings them back.

use futures_util::future::join_all;
use triq_core::testing::loaded_queues;
use triq_core::*;
use triq_storage::Fault;

use crate::world::*;

/// Longer than the default of `mq.unload_after`.
const UNUSED_MS: u64 = 35_000;

fn loaded(world: &World) -> usize {
    world.nodes.iter().map(loaded_queues).sum()
}

/// The ready messages of all queues, as the metrics see them.
fn ready_in_all(world: &World) -> u64 {
    world.nodes.iter().flat_map(|node| node.queues().owned()).map(|(_, stats)| stats.ready.count).sum()
}

/// Makes queues with a message each, and leaves them alone until they are unloaded.
async fn unused_queues(world: &World, count: usize) -> Vec<String> {
    let names = numbers(0..count);
    for name in &names {
        let last_value = name.ends_with('7').then(|| "message.from".into());
        world.declare(name, QueueSpec { last_value, ..QueueSpec::default() }).await;
        world.user().send(name, &[name]).await;
    }
    pass(UNUSED_MS).await;
    assert_eq!(loaded(world), 0);
    names
}

#[tokio::test(start_paused = true)]
async fn a_queue_is_unloaded_once_nobody_uses_it_and_goes_on_where_it_was() {
    for (world, durable) in
        [(World::alone().await, true), (World::cluster(2).await, true), (World::cluster(2).await, false)]
    {
        world.declare("q", spec(|spec| spec.durable = durable)).await;
        assert_eq!(loaded(&world), 0);
        let mut user = world.user();
        user.send("q", &["a", "b"]).await;
        let consumer = user.consume("q", 1).await;
        let held = user.received().await;
        pass(UNUSED_MS).await;
        assert_eq!(loaded(&world), 1);

        user.client.cancel(consumer).await;
        user.settle(consumer, &held, Settlement::Ack).await;
        pass(100).await;
        let before = world.stats("q").await;
        pass(UNUSED_MS).await;
        assert_eq!((loaded(&world), world.stats("q").await), (0, before));
        user.send("q", &["c"]).await;
        assert_eq!(user.drain("q").await, ["b", "c"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_start_commits_nothing_for_unused_queues_and_listing_them_loads_none() {
    let mut world = World::alone().await;
    let names = unused_queues(&world, 300).await;
    let before = world.store.commits();
    world.crash().await;
    let listed = join_all(names.iter().map(|name| world.stats(name))).await;
    assert!(listed.iter().all(|stats| stats.ready.count == 1 && stats.oldest.is_some()));
    assert_eq!((ready_in_all(&world), loaded(&world)), (300, 0));
    pass(2 * 3_600_000).await;
    assert!(world.store.commits() - before < 10);
    assert_eq!(world.user().drain("7").await, ["7"]);
}

#[tokio::test(start_paused = true)]
async fn a_queue_that_is_only_looked_at_is_unloaded_all_the_same() {
    let world = World::with(QueueSpec::default()).await;
    world.user().send("q", &["a"]).await;
    for _ in 0..UNUSED_MS / 500 {
        assert_eq!(world.ready("q").await, 1);
        pass(500).await;
    }
    assert_eq!(loaded(&world), 0);
    let began = tokio::time::Instant::now();
    world.user().send("q", &["b"]).await;
    assert!(began.elapsed().is_zero(), "the port had to start a new session");
}

#[tokio::test(start_paused = true)]
async fn unloaded_queues_change_owner_without_being_loaded() {
    let mut world = World::cluster(2).await;
    unused_queues(&world, 100).await;
    world.add_node().await;
    pass(1000).await;
    assert_eq!((ready_in_all(&world), loaded(&world)), (100, 0));
    let before = world.store.commits();
    world.nodes[0].halt();
    world.nodes[1].shut_down().await;
    pass(2000).await;
    assert_eq!((ready_in_all(&world), loaded(&world)), (100, 0));
    assert!(world.store.commits() - before < 40);
}

#[tokio::test(start_paused = true)]
async fn deadlines_are_kept_while_a_queue_is_unloaded_and_across_a_crash() {
    for crashes in [false, true] {
        let mut world = World::with(dead_lettering_to("dead", |spec| spec.message_ttl_ms = Some(200_000))).await;
        world.declare("dead", QueueSpec::default()).await;
        let mut user = world.user();
        user.send("q", &["by the queue's"]).await;
        user.publish(Parts { ttl_ms: Some(100_000), ..to_queue("q", "by its own") }).await.unwrap();
        if crashes {
            world.crash().await;
        }
        for dead in [0, 1] {
            pass(99_000).await;
            assert_eq!((loaded(&world), world.ready("dead").await), (0, dead));
            pass(1100).await;
            assert_eq!(world.ready("dead").await, dead + 1);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn unloading_neither_restarts_a_queues_expiry_nor_hides_a_declaration() {
    let world = World::with(spec(|spec| spec.expires_ms = Some(100_000))).await;
    world.user().send("q", &["a"]).await;
    pass(60_000).await;
    world.broker().queues().touch(world.id("q")).await.unwrap();
    assert_eq!(loaded(&world), 0);
    pass(99_000).await;
    assert!(world.exists("q"));
    pass(2000).await;
    assert!(!world.exists("q"));
}

#[tokio::test(start_paused = true)]
async fn an_unloaded_queue_follows_a_new_limit_and_a_step_of_the_clock() {
    let world = World::with(spec(|spec| spec.message_ttl_ms = Some(24 * 3_600_000))).await;
    world.user().send("q", &["a", "b", "c"]).await;
    pass(UNUSED_MS).await;
    world.update("q", |spec| (spec.max_length, spec.overflow) = (Some(2), Some(Overflow::RejectPublish))).await;
    pass(UNUSED_MS).await;
    assert_eq!((ready_in_all(&world), loaded(&world)), (2, 0));
    world.clock.step(25 * 3_600_000);
    pass(61_000).await;
    assert_eq!(ready_in_all(&world), 0);
}

#[tokio::test(start_paused = true)]
async fn an_unloaded_queue_takes_in_what_a_node_left_in_its_inbox_before_it_died() {
    let world = World::cluster(2).await;
    world.declare("q", QueueSpec::default()).await;
    world.set("mq.unload_after", "0ms").await;
    let (owner, sender) = (world.owner_of("q"), 1 - world.owner_of("q"));
    let mut transaction = Transaction::default();
    transaction.publish(&world.user_on(sender).client, &to_queue("q", "a"), &[]).unwrap();
    // The sender is cut off between its commit and telling the owner.
    (0..10).for_each(|_| world.store.inject(Fault::Stall(std::time::Duration::from_millis(10))));
    drop(world.nodes[sender].commit(transaction));
    while !world.store.entries().iter().any(|(key, _)| key[0] == b'q' && key[9] == b'I') {
        let is_asked = loaded(&world) > 0;
        pass(1).await;
        if is_asked && loaded(&world) == 0 {
            world.network.as_ref().unwrap().set_isolated(world.nodes[sender].node_id(), true);
        }
    }
    world.nodes[sender].halt();
    pass(1000).await;
    assert_eq!((ready_in_all(&world), loaded_queues(&world.nodes[owner])), (0, 0));
    pass(10_000).await;
    assert_eq!(ready_in_all(&world), 1);
}

#[tokio::test(start_paused = true)]
async fn deleting_an_unloaded_queue_counts_its_messages_and_keeps_its_conditions() {
    let world = World::alone().await;
    unused_queues(&world, 2).await;
    let queues = world.broker().queues();
    assert_eq!(queues.delete(world.id("0"), DeleteIf::default()).await, Ok(1));
    assert_eq!(queues.delete(world.id("1"), DeleteIf { empty: true, unused: false }).await, Err(QueueError::NotEmpty));
    assert_eq!((world.exists("0"), world.exists("1")), (false, true));
}
