//! What clients see when the store misbehaves.

use std::time::Duration;

use triq_core::*;
use triq_storage::{Batch, Fault, Store};

use crate::world::*;

#[tokio::test(start_paused = true)]
async fn nothing_is_confirmed_or_delivered_before_its_commit() {
    let world = World::with(QueueSpec::default()).await;
    let mut user = world.user();
    user.consume("q", 1).await;
    pass(100).await;
    world.store.inject(Fault::Stall(Duration::from_secs(1)));
    user.client.publish(&to_queue("q", "slow"), PublishOptions::CONFIRMED).unwrap();
    assert!(user.events().await.is_empty());
    pass(1000).await;
    assert_eq!(user.events().await.len(), 2);
}

#[tokio::test(start_paused = true)]
async fn an_unknown_outcome_neither_loses_nor_repeats() {
    for fault in [Fault::Unavailable, Fault::UnknownLanded, Fault::UnknownLost, Fault::UnknownLate] {
        let mut world = World::alone().await;
        world.store.inject(fault);
        assert!(world.broker().queues().declare(DEFAULT_VHOST, "q", QueueSpec::default()).await.unwrap().created);
        for body in numbers(0..3) {
            world.store.inject(fault);
            world.user().send("q", &[body]).await;
        }
        world.crash().await;
        assert_eq!(world.user().drain("q").await, numbers(0..3), "{fault:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn after_the_store_fails_nothing_more_is_confirmed() {
    let world = World::with(QueueSpec::default()).await;
    let mut user = world.user();
    user.send("q", &["safe"]).await;
    world.store.inject(Fault::Fail);
    assert_eq!(user.publish(to_queue("q", "doomed")).await, Err(Refusal::Unavailable));
    world.store.set_available(true);
    assert_eq!(user.publish(to_queue("q", "later")).await, Err(Refusal::Unavailable));
    assert_eq!(user.client.closing().await, Closing::Failed);
    assert!(matches!(world.nodes[0].stopped().await, Stopped::StoreFailed(_)));
}

#[tokio::test(start_paused = true)]
async fn a_damaged_pack_stops_the_broker_and_is_named() {
    let mut world = World::with(QueueSpec::default()).await;
    world.user().send("q", &["a body to find the pack by"]).await;
    let (key, value) =
        world.store.entries().into_iter().find(|(_, value)| value.windows(6).any(|part| part == b"a body")).unwrap();
    let mut batch = Batch::default();
    batch.put(key, value.slice(..value.len() / 2));
    world.store.commit(batch).await.unwrap();
    world.crash().await;
    let mut user = world.user();
    user.client.take(world.id("q"), claim(1));
    assert!(matches!(user.answer().await, Err(QueueError::Unavailable)));
    assert!(world.nodes[0].stopped().await.to_string().contains("is damaged"));
}

#[tokio::test(start_paused = true)]
async fn while_the_store_is_away_publishers_wait_then_fail_and_service_resumes_unaided() {
    let world = World::cluster(3).await;
    world.declare("q", QueueSpec::default()).await;
    let mut user = world.user_on((world.owner_of("q") + 1) % 3);
    user.send("q", &["before"]).await;
    world.store.set_available(false);

    let began = tokio::time::Instant::now();
    assert_eq!(user.publish(to_queue("q", "in doubt")).await, Err(Refusal::Unavailable));
    assert!((15..=16).contains(&began.elapsed().as_secs()));
    assert_eq!(user.publish(to_queue("q", "refused at once")).await, Err(Refusal::Unavailable));
    assert!(began.elapsed().as_secs() <= 16);
    assert!(world.nodes.iter().all(|node| node.unready_reason().unwrap().contains("injected outage")));
    pass(60_000).await;
    world.store.set_available(true);
    pass(2000).await;

    assert!(world.nodes.iter().all(|node| node.unready_reason().is_none()));
    user.send("q", &["after"]).await;
    assert_eq!(user.drain("q").await, ["before", "in doubt", "after"]);
}

#[tokio::test(start_paused = true)]
async fn reads_that_work_do_not_hide_commits_that_fail() {
    let world = World::with(QueueSpec::default()).await;
    let mut user = world.user();
    user.send("q", &["first"]).await;
    (0..20).for_each(|_| world.store.inject(Fault::Unavailable));
    user.client.publish(&to_queue("q", "second"), PublishOptions::default()).unwrap();
    user.client.flush().await;
    for _ in 0..20 {
        pass(100).await;
        assert_eq!(world.nodes[0].strings().get(DEFAULT_VHOST, b"absent").await, Ok(None));
        assert!(world.nodes[0].unready_reason().is_some() && !world.nodes[0].monitor().reach().store);
    }
    pass(10_000).await;
    assert_eq!(world.nodes[0].unready_reason(), None);
}

#[tokio::test(start_paused = true)]
async fn a_commit_that_hangs_makes_the_node_unready_until_it_ends() {
    let world = World::with(QueueSpec::default()).await;
    let mut user = world.user();
    user.send("q", &["first"]).await;
    world.store.inject(Fault::Stall(Duration::from_secs(60)));
    user.client.publish(&to_queue("q", "second"), PublishOptions::default()).unwrap();
    user.client.flush().await;
    pass(9000).await;
    assert_eq!(world.nodes[0].unready_reason(), None);
    pass(3000).await;
    assert!(world.nodes[0].unready_reason().unwrap().contains("a commit has been waiting for 1"));
    pass(50_000).await;
    assert_eq!(world.nodes[0].unready_reason(), None);
}

#[tokio::test(start_paused = true)]
async fn a_node_whose_last_commit_was_given_up_finds_out_by_itself_that_the_store_is_back() {
    let world = World::with(QueueSpec::default()).await;
    let mut user = world.user();
    user.send("q", &["first"]).await;
    world.store.set_available(false);
    assert_eq!(user.publish(to_queue("q", &"large".repeat(20_000))).await, Err(Refusal::Unavailable));
    world.store.set_available(true);
    pass(2000).await;
    assert_eq!(world.nodes[0].unready_reason(), None);
}

#[tokio::test(start_paused = true)]
async fn a_message_expires_whose_delivery_outlasted_its_consumer() {
    // With a limit on attempts, a delivery waits for its commit.
    let rules = dead_lettering_to("dead", |spec| {
        (spec.max_deliveries, spec.ack_timeout_ms, spec.message_ttl_ms) = (Some(9), 500, Some(30_000));
    });
    let world = World::with(rules).await;
    world.declare("dead", QueueSpec::default()).await;
    let mut consumer = world.user();
    consumer.send("q", &["m"]).await;
    consumer.pop("q", 1).await;
    consumer.consume("q", 1).await;
    pass(200).await;

    world.store.inject(Fault::Stall(Duration::from_secs(10)));
    pass(500).await;
    drop(consumer);
    pass(40_000).await;

    assert_eq!(world.user().drain("dead").await, ["m"]);
}

#[tokio::test(start_paused = true)]
async fn nothing_overtakes_a_large_delivery_whose_body_cannot_be_read_for_a_while() {
    let world = World::with(QueueSpec::default()).await;
    let (mut user, sent) = (world.user(), ["x".repeat(100_000), "small".into()]);
    user.send("q", &sent).await;
    user.consume("q", 10).await;
    pass(100).await;

    world.store.set_available(false);
    user.client.publish(&to_queue("q", "refused"), PublishOptions::CONFIRMED).unwrap();
    assert!(user.confirmation().await.verdict().is_err());
    world.store.set_available(true);
    pass(1000).await;

    let got: Vec<usize> = user.received().await.iter().map(|delivery| body(delivery).len()).collect();
    assert_eq!(got[..2], [100_000, 5]);
}

fn has_large_bodies(world: &World) -> bool {
    world.store.entries().iter().any(|(key, _)| key[0] == b'b')
}

#[tokio::test(start_paused = true)]
async fn a_large_body_whose_write_lands_again_after_its_release_is_cleared() {
    let world = World::with(QueueSpec::default()).await;
    let (mut user, mut repeat) = (world.user(), Batch::default());
    let stall = Fault::Stall(Duration::from_millis(100));
    [stall, stall].into_iter().for_each(|fault| world.store.inject(fault));
    let copy_staged = async {
        pass(150).await;
        let staged = world
            .store
            .entries()
            .into_iter()
            .filter(|(key, _)| b"bh".contains(&key[0]) || key[0] == b'n' && key[9] == b'B');
        staged.for_each(|(key, value)| _ = repeat.put(key, value));
    };
    let large = ["x".repeat(100_000)];
    tokio::join!(user.send("q", &large), copy_staged);
    user.drain("q").await;
    pass(60_000).await;
    assert!(!has_large_bodies(&world));

    world.store.commit(repeat).await.unwrap();

    assert!(has_large_bodies(&world));
    pass(90_000).await;
    assert!(!has_large_bodies(&world));
}

#[tokio::test(start_paused = true)]
async fn a_large_body_for_a_shard_that_did_not_answer_is_cleared_though_nothing_more_is_sent() {
    let world = World::cluster(2).await;
    let (network, isolated) = (world.network.as_ref().unwrap(), world.nodes[1].node_id());
    for name in numbers(0..4) {
        let options = session::SessionOptions { expiry_s: 60, ..crate::sessions::options(&name, 1) };
        let mut device = session::Session::open(&world.nodes[0], options).await.unwrap().0;
        device.subscribe("t", session::SubscriptionOptions { qos: 1, ..Default::default() }).await.unwrap();
        device.flush().await.unwrap();
        device.close(session::Parting::default()).await;
    }
    network.set_isolated(isolated, true);
    let large = "x".repeat(100_000);
    // For one of the nodes at least, a session is on the other.
    let publish = async |node| world.user_on(node).publish(Parts { qos: 1, ..to_topic("t", &large) }).await;
    let outcomes = tokio::join!(publish(0), publish(1));
    network.set_isolated(isolated, false);

    assert!(outcomes.0.and(outcomes.1).is_err() && has_large_bodies(&world));
    pass(180_000).await;
    assert!(!has_large_bodies(&world));
}
