//! The expiry of messages and of queues.

use triq_core::*;

use crate::world::*;

#[tokio::test(start_paused = true)]
async fn the_lowest_of_retention_queue_ttl_and_message_expiry_holds() {
    for (retention, ttl, own) in [(5_000, 9_000, 9_000), (9_000, 5_000, 9_000), (9_000, 9_000, 5_000)] {
        let world =
            World::with(spec(|spec| (spec.retention_ms, spec.message_ttl_ms) = (Some(retention), Some(ttl)))).await;
        world.user().publish(Parts { ttl_ms: Some(own), ..to_queue("q", "brief") }).await.unwrap();
        pass(4_990).await;
        assert_eq!(world.ready("q").await, 1);
        pass(10).await;
        assert!(world.user().pop("q", 1).await.is_empty());
        assert_eq!(world.removed("q", Reason::Expired).await, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_message_leaves_within_a_second_from_behind_a_backlog_on_disk() {
    let mut world = World::with(dead_lettering_to("dead", |_| {})).await;
    world.declare("dead", QueueSpec::default()).await;
    let mut user = world.user();
    user.send("q", &numbers(0..5000)).await;
    user.publish(Parts { ttl_ms: Some(60_000), ..to_queue("q", "brief") }).await.unwrap();
    user.send("q", &numbers(5000..6000)).await;
    world.crash().await;
    let read = world.store.bytes_read();

    pass(61_000).await;

    assert!(world.store.bytes_read() - read < 5_000, "it read the backlog");
    assert_eq!(user_drain(&world, "dead").await, ["brief"]);
    assert_eq!(user_drain(&world, "q").await, numbers(0..6000));
}

async fn user_drain(world: &World, queue: &str) -> Vec<String> {
    world.user().drain(queue).await
}

#[tokio::test(start_paused = true)]
async fn a_ttl_of_zero_reaches_only_a_consumer_that_is_ready() {
    let world = World::with(spec(|spec| spec.message_ttl_ms = Some(0))).await;
    let mut user = world.user();
    user.send("q", &["missed"]).await;
    user.consume("q", 1).await;
    user.send("q", &["caught", "no room"]).await;
    assert_eq!(bodies(&user.received().await), ["caught"]);
    assert_eq!(world.removed("q", Reason::Expired).await, 2);
}

#[tokio::test(start_paused = true)]
async fn a_held_message_expires_only_when_it_is_returned() {
    let world = World::with(spec(|spec| spec.message_ttl_ms = Some(1000))).await;
    let mut user = world.user();
    user.send("q", &["acked", "returned"]).await;
    let taken = user.pop("q", 2).await;
    pass(5000).await;
    assert_eq!(user.settle_claims("q", &taken[..1], Settlement::Ack).await, 1);
    assert_eq!(user.settle_claims("q", &taken[1..], Settlement::Retry).await, 1);
    assert_eq!((world.ready("q").await, world.removed("q", Reason::Expired).await), (0, 1));
}

#[tokio::test(start_paused = true)]
async fn the_regular_retention_period_reaches_only_the_queues_that_follow_it() {
    let world = World::with(QueueSpec::default()).await;
    world.declare("regular", QueueSpec { last_value: None, ..QueueSpec::collecting("t") }).await;
    world.declare("latest", QueueSpec::collecting("t")).await;
    for queue in ["q", "regular", "latest"] {
        world.user().send(queue, &["old"]).await;
    }
    world.set("mq.regular_queue_retention_period", "1m").await;
    pass(60_001).await;
    assert_eq!([world.ready("q").await, world.ready("regular").await, world.ready("latest").await], [1, 0, 1]);
    world.clock.step(7 * 24 * 3_600_000 - 60_001);
    pass(60_001).await;
    assert_eq!([world.ready("q").await, world.ready("latest").await], [1, 0]);
}

#[tokio::test(start_paused = true)]
async fn an_unused_queue_expires_with_its_messages() {
    let world = World::with(spec(|spec| spec.expires_ms = Some(1000))).await;
    let mut user = world.user();
    let consumer = user.consume("q", 1).await;
    pass(5000).await;
    user.client.cancel(consumer).await;
    pass(900).await;
    world.broker().queues().touch(world.id("q")).await.unwrap();
    pass(900).await;
    user.pop("q", 1).await;
    pass(900).await;
    user.send("q", &["publishing is not use"]).await;
    assert!(world.exists("q"));
    pass(110).await;
    assert!(!world.exists("q"));
}

#[tokio::test(start_paused = true)]
async fn auto_delete_acts_at_once_but_only_after_a_first_consumer() {
    let world = World::with(spec(|spec| spec.auto_delete = true)).await;
    let mut user = world.user();
    user.send("q", &["left"]).await;
    pass(60_000).await;
    let consumers = [user.consume("q", 1).await, user.consume("q", 1).await];
    user.client.cancel(consumers[0]).await;
    assert!(world.exists("q"));
    user.client.cancel(consumers[1]).await;
    assert!(!world.exists("q"));
}

#[tokio::test(start_paused = true)]
async fn a_crash_does_not_auto_delete_a_queue_with_messages() {
    let mut world = World::with(spec(|spec| spec.auto_delete = true)).await;
    let mut user = world.user();
    user.consume("q", 1).await;
    user.send("q", &["kept"]).await;
    world.crash().await;
    pass(60_000).await;
    assert_eq!(world.ready("q").await, 1);
}

#[tokio::test(start_paused = true)]
async fn when_empty_spares_a_full_queue_and_waits_for_a_last_consumer() {
    let world = World::with(spec(|spec| spec.expires_ms = Some(1000))).await;
    world.set("mq.queue_expiry", "when_empty").await;
    world.declare("auto", spec(|spec| (spec.expires_ms, spec.auto_delete) = (Some(1000), true))).await;
    let mut user = world.user();
    user.send("q", &["kept"]).await;
    pass(60_000).await;

    assert_eq!(user.drain("q").await, ["kept"]);
    let consumer = user.consume("auto", 1).await;
    user.client.cancel(consumer).await;

    pass(900).await;
    assert!(world.exists("q") && world.exists("auto"));
    pass(200).await;
    assert!(!world.exists("q") && !world.exists("auto"));
}

#[tokio::test(start_paused = true)]
async fn exclusive_queues_go_with_their_client_and_non_durable_ones_with_a_restart() {
    let mut world = World::with(spec(|spec| spec.durable = false)).await;
    let user = world.user();
    world.declare("mine", spec(|spec| spec.exclusive_to = Some(user.client.id()))).await;
    world.load("q").await;
    let commits = world.store.commits();
    world.user().send("q", &["small".into(), "large".repeat(100_000)]).await;
    assert_eq!(world.user().pop("q", 2).await.len(), 2);
    assert_eq!(world.store.commits(), commits);
    drop(user);
    pass(10).await;
    assert!(!world.exists("mine") && world.exists("q"));
    world.crash().await;
    assert!(!world.exists("q"));
}

#[tokio::test(start_paused = true)]
async fn deleting_can_be_conditional_and_ends_the_consumers() {
    let world = World::with(QueueSpec::default()).await;
    let (mut user, id) = (world.user(), world.id("q"));
    user.send("q", &numbers(0..3)).await;
    let consumer = user.consume("q", 1).await;
    user.received().await;
    let delete = |unused, empty| world.broker().queues().delete(id, DeleteIf { unused, empty });
    assert_eq!(delete(true, false).await, Err(QueueError::InUse));
    assert_eq!(delete(false, true).await, Err(QueueError::NotEmpty));

    assert_eq!(delete(false, false).await, Ok(2));

    assert!(matches!(user.events().await[..], [Event::Ended(ended)] if ended == consumer));
    assert_eq!(user.publish(to_queue("q", "late")).await, Ok(Routed::Nowhere));
    assert_ne!(world.declare("q", QueueSpec::default()).await, id);
    assert_eq!(world.ready("q").await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_message_that_expires_sooner_than_the_one_before_it_leaves_on_time() {
    let world = World::with(dead_lettering_to("dead", |_| {})).await;
    world.declare("dead", QueueSpec::default()).await;
    let mut user = world.user();
    for ttl_ms in [20_000, 5000] {
        user.client.publish(&Parts { ttl_ms: Some(ttl_ms), ..to_queue("q", "") }, PublishOptions::CONFIRMED).unwrap();
    }
    user.events().await;
    pass(6000).await;
    assert_eq!(world.ready("dead").await, 1);
}

#[tokio::test(start_paused = true)]
async fn when_empty_counts_from_the_moment_that_the_last_message_went() {
    for is_purged in [false, true] {
        let mut world = World::with(spec(|spec| spec.expires_ms = Some(5000))).await;
        world.set("mq.queue_expiry", "when_empty").await;
        world.user().send("q", &["last"]).await;
        let held = if is_purged { Vec::new() } else { world.user().pop("q", 1).await };
        world.crash().await;
        pass(10_000).await;
        match held.first() {
            Some(held) => world.broker().queues().delete_messages(world.id("q"), vec![held.id]).await.unwrap(),
            None => world.broker().queues().purge(world.id("q")).await.unwrap(),
        };
        pass(4000).await;
        assert_eq!(world.broker().queues().purge(world.id("q")).await, Ok(0));
        pass(1100).await;
        assert!(!world.exists("q"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiting_take_keeps_a_queue_from_expiring() {
    let world = World::with(spec(|spec| spec.expires_ms = Some(1000))).await;
    let mut user = world.user();
    user.client.take(world.id("q"), Take { wait: true, ..claim(1) });
    user.client.flush().await;
    pass(5000).await;
    assert!(world.exists("q"));
}

#[tokio::test(start_paused = true)]
async fn after_a_crash_auto_delete_ends_an_empty_queue_only_if_it_has_had_a_consumer() {
    for has_consumer in [false, true] {
        let mut world = World::with(spec(|spec| spec.auto_delete = true)).await;
        let mut user = world.user();
        user.send("q", &["a"]).await;
        user.drain("q").await;
        if has_consumer {
            user.consume("q", 1).await;
        }
        pass(200).await;
        world.crash().await;
        pass(60_000).await;
        assert_eq!(world.exists("q"), !has_consumer);
    }
}
