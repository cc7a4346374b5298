//! Work that is larger than one commit, and commits that the store refuses.

use triq_core::*;

use crate::world::*;

/// Each message in a commit, and so in a pack, of its own.
async fn send_singly(user: &mut User, count: usize) {
    for number in numbers(0..count) {
        user.publish(Parts { from: &number, ..to_queue("q", &number) }).await.unwrap();
    }
}

fn claim_for(claimant: &str) -> Take {
    Take { hold: Hold::Claim { timeout_ms: None, claimant: Some(claimant.into()) }, ..claim(TAKE_MAX) }
}

#[tokio::test(start_paused = true)]
async fn passing_on_claims_in_many_packs_takes_several_commits() {
    let world = World::with(QueueSpec::default()).await;
    world.store.set_batch_bytes_max(1_000_000);
    let (mut user, queues, one, other) = (world.user(), world.broker().queues(), "a".repeat(64), "b".repeat(64));
    let reclaim =
        |ids| Reclaim { ids, idle_ms: 0, claimant: other.as_str().into(), timeout_ms: None, spends_attempt: false };
    let mut spread = Vec::new();
    for _ in 0..20 {
        user.send("q", &[""; 1000]).await;
        user.client.take(world.id("q"), claim_for(&one));
        let Ok(Answer::Messages(taken, _)) = user.answer().await else { panic!("the take failed") };
        // Claimants that alternate make a pack's progress as large as it can be.
        let ids: Vec<MessageId> = taken.iter().map(|delivery| delivery.id).collect();
        queues.reclaim(world.id("q"), reclaim(ids.iter().copied().step_by(2).collect())).await.unwrap();
        spread.extend(ids.into_iter().skip(1).step_by(150));
    }

    let passed = queues.reclaim(world.id("q"), reclaim(spread.clone())).await.unwrap();

    assert_eq!(passed.iter().map(|delivery| delivery.id).collect::<Vec<_>>(), spread);
    assert_eq!(world.store.batches_refused(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_take_from_many_packs_takes_several_commits_and_is_whole() {
    let mut world = World::with(QueueSpec::default()).await;
    let mut user = world.user();
    send_singly(&mut user, 1000).await;
    world.store.set_batch_bytes_max(150_000);

    user.client.take(world.id("q"), claim_for(&"a".repeat(64)));

    let Ok(Answer::Messages(taken, _)) = user.answer().await else { panic!("the take failed") };
    assert_eq!((bodies(&taken), world.store.batches_refused()), (numbers(0..1000), 0));
    world.crash().await;
    assert_eq!(world.stats("q").await.unacked.count, 1000);
}

#[tokio::test(start_paused = true)]
async fn a_publish_over_several_commits_stores_each_message_once_when_its_owner_dies_between_them() {
    let world = World::cluster(2).await;
    world.declare("q", spec(|spec| spec.last_value = Some("message.from".into()))).await;
    let (owner, keys) = (world.owner_of("q"), numbers(0..500));
    let mut user = world.user_on(1 - owner);
    send_singly(&mut user, keys.len()).await;
    // Each new value deletes a pack, which takes far more room in a commit than the value does.
    world.store.set_batch_bytes_max(150_000);
    (0..3).for_each(|_| world.store.inject(triq_storage::Fault::Stall(std::time::Duration::from_millis(10))));

    for key in &keys {
        user.client.publish(&Parts { from: key, ..to_queue("q", "new") }, PublishOptions::CONFIRMED).unwrap();
    }
    user.client.flush().await;
    pass(25).await;
    world.nodes[owner].halt();

    for _ in &keys {
        assert!(matches!(user.confirmation().await.verdict(), Ok(Routed::Queue(_))));
    }
    let stats = user.broker.queues().inspect(world.id("q")).await.unwrap();
    assert_eq!((stats.counters.arrived, world.store.batches_refused()), (1000, 0));
    assert_eq!(user.drain("q").await, ["new"; 500]);
}

#[tokio::test(start_paused = true)]
async fn a_purge_that_must_read_deletes_a_little_in_each_commit_and_spares_what_arrives_meanwhile() {
    let mut world = World::with(QueueSpec::default()).await;
    send_singly(&mut world.user(), 5000).await;
    // Only its pack says which blob to let go of.
    world.user().send("q", &["x".repeat(100_000)]).await;
    let meter = world.meter().await;
    let (mut user, broker, id) = (world.user(), world.broker().clone(), world.id("q"));
    let held = user.pop("q", 1).await;

    let purge = tokio::spawn(async move { broker.queues().purge(id).await });
    pass(5).await;
    user.send("q", &["meanwhile"]).await;

    assert!(!purge.is_finished(), "the publish waited for the purge");
    assert_eq!(purge.await.unwrap(), Ok(5000));
    assert!(meter.most_keys_deleted() < 2000, "{}", meter.most_keys_deleted());
    world.crash().await;
    world.user().settle_claims("q", &held, Settlement::Retry).await;
    assert_eq!(world.user().drain("q").await, ["0", "meanwhile"]);
}

#[tokio::test(start_paused = true)]
async fn a_purge_between_many_held_messages_takes_several_commits() {
    let mut world = World::with(QueueSpec::default()).await;
    let mut user = world.user();
    send_singly(&mut user, 1000).await;
    let taken = user.pop("q", TAKE_MAX).await;
    let returned: Vec<Delivery> = taken.into_iter().step_by(2).collect();
    user.settle_claims("q", &returned, Settlement::Retry).await;
    pass(5000).await;
    world.store.set_batch_bytes_max(150_000);

    assert_eq!(world.broker().queues().purge(world.id("q")).await, Ok(500));

    world.crash().await;
    let stats = world.stats("q").await;
    assert_eq!((stats.ready.count, stats.unacked.count, world.store.batches_refused()), (0, 500, 0));
}

#[tokio::test(start_paused = true)]
async fn a_long_trim_deletes_a_little_in_each_commit() {
    let mut world = World::with(QueueSpec::default()).await;
    send_singly(&mut world.user(), 5000).await;
    let meter = world.meter().await;
    assert_eq!(world.broker().queues().trim(world.id("q"), 1, MessageId::MIN).await, Ok(4999));
    assert!(meter.most_keys_deleted() < 2500, "{}", meter.most_keys_deleted());
}

#[tokio::test(start_paused = true)]
async fn dead_letters_that_fan_out_stay_within_the_limit_of_the_store() {
    let fanning = |spec: &mut QueueSpec| {
        (spec.dead_letter_exchange, spec.dead_letter_routing_key) = (Some(TOPIC_EXCHANGE.into()), Some("dead".into()))
    };
    let world = World::with(spec(fanning)).await;
    let targets = numbers(0..150);
    for target in &targets {
        world.declare(target, spec(|spec| spec.topic_filter = Some("dead".into()))).await;
    }
    world.store.set_batch_bytes_max(200_000);
    let (mut user, all) = (world.user(), (0..30).map(|number| format!("{number:01000}")).collect::<Vec<_>>());
    user.send("q", &all).await;
    let taken = user.pop("q", TAKE_MAX).await;

    assert_eq!(user.settle_claims("q", &taken, Settlement::Reject).await, 30);

    for target in &targets {
        assert!(user.drain(target).await == all, "{target} has other messages");
    }
    assert_eq!(world.store.batches_refused(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_fan_out_that_has_grown_since_the_last_dead_letter_does_not_fill_a_commit() {
    let world = World::with(QueueSpec {
        dead_letter_exchange: Some(TOPIC_EXCHANGE.into()),
        ..dead_lettering_to("dead", |_| {})
    })
    .await;
    world.store.set_batch_bytes_max(400_000);
    let mut user = world.user();
    for targets in [0..1, 1..12] {
        for target in numbers(targets) {
            world.declare(&target, spec(|spec| spec.topic_filter = Some("dead".into()))).await;
        }
        pass(2000).await;
        user.send("q", &vec!["x".repeat(1000); 50]).await;
        let taken = user.pop("q", TAKE_MAX).await;
        assert_eq!(user.settle_claims("q", &taken, Settlement::Reject).await, 50);
    }
    // A full commit would have sent the rest of its copies ahead, where a crash can repeat them.
    assert!(world.store.largest_batch_bytes() < 200_000, "{}", world.store.largest_batch_bytes());
    assert_eq!((world.ready("0").await, world.ready("11").await), (100, 50));
}

#[tokio::test(start_paused = true)]
async fn a_refused_commit_fails_its_requests_once_and_the_queue_serves_on() {
    for nodes in [1, 2] {
        let world = if nodes == 1 { World::alone().await } else { World::cluster(nodes).await };
        world.declare("q", QueueSpec::default()).await;
        let elsewhere = (world.owner_of("q") + 1) % nodes;
        let (mut user, mut reader) = (world.user_on(elsewhere), world.user_on(elsewhere));
        reader.consume("q", 10).await;
        user.send("q", &["before"]).await;
        world.store.set_batch_bytes_max(20_000);
        let began = tokio::time::Instant::now();

        assert_eq!(user.publish(to_queue("q", &"x".repeat(30_000))).await, Err(Refusal::Unavailable));

        user.send("q", &["after"]).await;
        assert!(began.elapsed().as_secs() < 1, "the request was left to time out");
        pass(60_000).await;
        assert_eq!(bodies(&reader.received().await), ["before", "after"]);
        assert_eq!((world.store.batches_refused(), world.stats("q").await.counters.arrived), (1, 2));
    }
}

#[tokio::test(start_paused = true)]
async fn upkeep_that_the_store_refuses_is_tried_ever_more_rarely_while_the_queue_serves() {
    let world = World::with(dead_lettering_to("dead", |_| {})).await;
    world.declare("dead", QueueSpec::default()).await;
    let (mut user, large) = (world.user(), "x".repeat(30_000));
    user.publish(Parts { ttl_ms: Some(1000), ..to_queue("q", &large) }).await.unwrap();
    world.store.set_batch_bytes_max(20_000);

    pass(300_000).await;

    assert!((2..15).contains(&world.store.batches_refused()), "{}", world.store.batches_refused());
    user.send("q", &["meanwhile"]).await;
    world.store.set_batch_bytes_max(usize::MAX);
    pass(61_000).await;
    assert!(user.drain("dead").await == [large] && user.drain("q").await == ["meanwhile"]);
}
