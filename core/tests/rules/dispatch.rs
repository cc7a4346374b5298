//! Who gets which message, and in what order.

use triq_core::topic::Pattern;
use triq_core::*;

use crate::world::*;

async fn workers(world: &World, count: usize, limit: u32) -> Vec<(User, ConsumerId)> {
    let mut workers = Vec::new();
    for _ in 0..count {
        let mut user = world.user();
        let consumer = user.consume("q", limit).await;
        workers.push((user, consumer));
    }
    workers
}

async fn counts(workers: &mut [(User, ConsumerId)]) -> Vec<usize> {
    let mut counts = Vec::new();
    for (user, _) in workers {
        counts.push(user.received().await.len());
    }
    counts
}

#[tokio::test(start_paused = true)]
async fn a_consumer_gets_messages_in_order_and_no_more_than_its_limit() {
    let world = World::with(QueueSpec::default()).await;
    let mut user = world.user();
    user.send("q", &numbers(0..5)).await;
    let consumer = user.consume("q", 2).await;
    let first = user.received().await;
    assert_eq!(bodies(&first), ["0", "1"]);

    user.settle(consumer, &first[..1], Settlement::Ack).await;

    assert_eq!(bodies(&user.received().await), ["2"]);
    let stats = world.stats("q").await;
    assert_eq!((stats.ready.count, stats.unacked.count, stats.consumers), (2, 2, 1));
}

#[tokio::test(start_paused = true)]
async fn round_robin_takes_turns_among_those_with_room() {
    let world = World::with(QueueSpec::default()).await;
    let mut all = workers(&world, 2, 100).await;
    all.extend(workers(&world, 1, 2).await);
    world.user().send("q", &numbers(0..30)).await;
    assert_eq!(counts(&mut all).await, [14, 14, 2]);
}

#[tokio::test(start_paused = true)]
async fn random_dispatch_spreads_without_taking_turns() {
    let world = World::with(spec(|spec| spec.dispatch = Dispatch::Random)).await;
    let mut all = workers(&world, 2, 1000).await;
    world.user().send("q", &numbers(0..1000)).await;
    let first: Vec<usize> = bodies(&all[0].0.received().await).iter().map(|body| body.parse().unwrap()).collect();
    assert!((350..650).contains(&first.len()), "{}", first.len());
    assert!(first.windows(2).any(|pair| pair[1] == pair[0] + 1));
    assert_eq!(first.len() + all[1].0.received().await.len(), 1000);
}

#[tokio::test(start_paused = true)]
async fn least_inflight_avoids_a_consumer_that_does_not_acknowledge() {
    let world = World::with(spec(|spec| spec.dispatch = Dispatch::LeastInflight)).await;
    let mut all = workers(&world, 2, 100).await;
    for body in numbers(0..10) {
        world.user().send("q", &[body]).await;
        let (quick, consumer) = &mut all[1];
        let got = quick.received().await;
        quick.settle(*consumer, &got, Settlement::Ack).await;
    }
    assert_eq!(all[0].0.received().await.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn higher_priorities_go_first_and_each_keeps_its_order_across_a_crash() {
    let mut world = World::with(spec(|spec| spec.max_priority = 5)).await;
    for (body, priority) in [("low", 0), ("mid", 2), ("top", 5), ("clamped", 200), ("mid2", 2)] {
        world.user().publish(Parts { priority, ..to_queue("q", body) }).await.unwrap();
    }
    world.crash().await;
    assert_eq!(world.user().drain("q").await, ["top", "clamped", "mid", "mid2", "low"]);
}

#[tokio::test(start_paused = true)]
async fn a_lower_consumer_gets_only_what_the_higher_has_no_room_for() {
    let world = World::with(QueueSpec::default()).await;
    let (mut low, mut high) = (world.user(), world.user());
    low.consume("q", 10).await;
    high.consume_with("q", ConsumeOptions { limit: Some(2), priority: 1, ..ConsumeOptions::default() }).await;
    world.user().send("q", &numbers(0..3)).await;
    assert_eq!((bodies(&high.received().await), bodies(&low.received().await)), (numbers(0..2), numbers(2..3)));
}

#[tokio::test(start_paused = true)]
async fn a_single_active_consumer_gets_all_until_it_leaves() {
    let world = World::with(spec(|spec| spec.single_active_consumer = true)).await;
    let mut all = workers(&world, 2, 2).await;
    world.user().send("q", &numbers(0..3)).await;
    assert_eq!(counts(&mut all).await, [2, 0]);
    all.remove(0);
    assert_eq!(all[0].0.received().await.len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_consumer_that_comes_after_the_clock_was_set_back_does_not_pass_the_active_one() {
    let world = World::with(spec(|spec| spec.single_active_consumer = true)).await;
    let mut all = workers(&world, 1, 2).await;
    world.clock.step(-3_600_000);
    all.extend(workers(&world, 1, 2).await);
    world.user().send("q", &numbers(0..3)).await;
    assert_eq!(counts(&mut all).await, [2, 0]);
}

#[tokio::test(start_paused = true)]
async fn an_exclusive_consumer_is_alone() {
    let world = World::with(QueueSpec::default()).await;
    let (mut user, id) = (world.user(), world.id("q"));
    let exclusive = ConsumeOptions { exclusive: true, ..ConsumeOptions::default() };
    let plain = user.consume("q", 1).await;
    assert_eq!(user.client.consume(id, exclusive).await, Err(QueueError::ExclusiveUse));
    user.client.cancel(plain).await;
    user.consume_with("q", exclusive).await;
    assert_eq!(user.client.consume(id, ConsumeOptions::default()).await, Err(QueueError::ExclusiveUse));
}

#[tokio::test(start_paused = true)]
async fn one_credit_serves_two_queues_and_a_topic_in_turn() {
    let world = World::with(QueueSpec::default()).await;
    world.declare("r", QueueSpec::default()).await;
    let (mut user, mut sender) = (world.user(), world.user());
    let window = user.client.open_window(Some(1));
    user.client.limit_topic_messages(window);
    user.client.subscribe(0, Pattern::everything(), SubscribeOptions { qos: 1, ..Default::default() }).await.unwrap();
    for queue in ["q", "r"] {
        user.consume_with(queue, ConsumeOptions { window: Some(window), ..ConsumeOptions::default() }).await;
    }
    assert!(user.events().await.is_empty());
    sender.send("r", &["r"; 4]).await;
    sender.send("q", &["q"; 4]).await;
    for _ in 0..4 {
        sender.publish(to_topic("t", "t")).await.unwrap();
    }

    let mut got = String::new();
    for _ in 0..12 {
        match &user.events().await[..] {
            [Event::Delivery(consumer, delivery)] => {
                got += &body(delivery);
                user.client.settle(*consumer, delivery.id, Settlement::Ack);
            }
            [Event::Topic(_)] => {
                got += "t";
                user.client.settle_topic_message();
            }
            other => panic!("after {got:?} the window let through {other:?}"),
        }
    }
    assert!(["q", "r", "t"].iter().all(|source| got[..5].contains(source)), "one source was starved: {got}");
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_consumer_keeps_what_it_was_given_and_returns_the_rest_untouched() {
    let world = World::with(QueueSpec::default()).await;
    let mut user = world.user();
    let consumer = user.consume("q", 10).await;
    world.user().send("q", &["seen"]).await;
    let seen = user.received().await;
    world.user().send("q", &["unseen"]).await;

    user.client.cancel(consumer).await;

    let returned = world.user().pop("q", 10).await;
    assert_eq!((bodies(&returned), returned[0].redelivered), (vec!["unseen".into()], false));
    user.settle(consumer, &seen, Settlement::Ack).await;
    assert_eq!(world.stats("q").await.counters.acknowledged, 1);
}

#[tokio::test(start_paused = true)]
async fn a_waiting_take_competes_with_consumers_and_takes_nothing_once_its_client_is_gone() {
    let world = World::with(QueueSpec::default()).await;
    let (mut gone, mut waiter, mut consumer) = (world.user(), world.user(), world.user());
    for user in [&mut gone, &mut waiter] {
        user.client.take(world.id("q"), Take { wait: true, ..claim(1) });
        user.client.flush().await;
    }
    consumer.consume("q", 10).await;
    drop(gone);
    pass(60_000).await;

    world.user().send("q", &numbers(0..3)).await;

    let Ok(Answer::Messages(taken, _)) = waiter.answer().await else { panic!() };
    assert_eq!((bodies(&taken), bodies(&consumer.received().await)), (numbers(0..1), numbers(1..3)));
}

#[tokio::test(start_paused = true)]
async fn a_topic_reaches_every_matching_queue_once_and_its_subscribers() {
    let world = World::with(spec(|spec| spec.topic_filter = Some("plant/+/temp".into()))).await;
    world.declare("other", spec(|spec| spec.topic_filter = Some("office/#".into()))).await;
    world.broker().topology().bind(Binding::filter(DEFAULT_VHOST, "q", "plant/#")).await.unwrap();
    let mut user = world.user();
    assert_eq!(user.publish(to_topic("nowhere", "")).await, Ok(Routed::Nowhere));
    let mut listener = world.user();
    listener.client.subscribe(7, Pattern::from_filter("#").unwrap(), SubscribeOptions::default()).await.unwrap();

    assert_eq!(user.publish(to_topic("nowhere", "")).await, Ok(Routed::SubscribersOnly));
    assert!(matches!(user.publish(to_topic("plant/a/temp", "21")).await, Ok(Routed::Queue(_))));

    assert_eq!((world.ready("q").await, world.ready("other").await), (1, 0));
    assert!(matches!(
        &listener.events().await[..],
        [Event::Topic(_), Event::Topic(TopicMessage { key: 7, qos: 0, .. })]
    ));
}

#[tokio::test(start_paused = true)]
async fn a_subscriber_that_does_not_read_loses_the_oldest_and_touches_no_store() {
    let world = World::alone().await;
    let (mut listener, mut user) = (world.user(), world.user());
    listener.client.subscribe(0, Pattern::everything(), SubscribeOptions::default()).await.unwrap();
    let commits = world.store.commits();
    for number in 0..20 {
        user.publish(to_topic("t", &format!("{number:02}{}", "x".repeat(1 << 20)))).await.unwrap();
    }
    let kept = listener.events().await;
    let Event::Topic(first) = &kept[0] else { panic!() };
    assert_eq!((kept.len(), &first.message.parts().body[..2], world.store.commits()), (7, &b"13"[..], commits));
}

/// Credit that went back and forth without end would keep virtual time from passing, and this would never return.
#[tokio::test(start_paused = true)]
async fn standing_by_on_two_queues_with_one_credit_is_quiet_until_it_is_needed() {
    let world = World::alone().await;
    let (mut active, mut standby) = (world.user(), world.user());
    let window = Some(standby.client.open_window(Some(1)));
    for queue in ["a", "b"] {
        world.declare(queue, spec(|spec| spec.single_active_consumer = true)).await;
        active.send(queue, &numbers(0..3)).await;
        active.consume(queue, 1).await;
        standby.consume_with(queue, ConsumeOptions { window, ..ConsumeOptions::default() }).await;
    }
    assert!(standby.events().await.is_empty());
    drop(active);
    assert_eq!(standby.received().await.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn what_waits_for_a_client_that_takes_nothing_does_not_grow_with_its_consumers() {
    let world = World::with(QueueSpec::default()).await;
    world.user().send("q", &numbers(0..30_000)).await;
    let mut user = world.user();
    let unlimited = user.client.open_window(None);
    for window in [None, Some(unlimited)].repeat(10) {
        user.consume_with("q", ConsumeOptions { window, ..ConsumeOptions::default() }).await;
    }
    pass(1000).await;
    let waiting = world.stats("q").await.unacked.count;
    assert!((8192..=8192 + 20).contains(&waiting), "{waiting}");

    assert_eq!(user.received().await.len(), 30_000);
}

#[tokio::test(start_paused = true)]
async fn a_busy_consumer_keeps_its_credit_beside_idle_ones() {
    let world = World::with(QueueSpec::default()).await;
    world.declare("idle", QueueSpec::default()).await;
    let (mut user, mut sender) = (world.user(), world.user());
    for queue in ["idle"; 15].into_iter().chain(["q"]) {
        user.consume_with(queue, ConsumeOptions::default()).await;
    }
    for _ in 0..100 {
        sender.send("q", &numbers(0..50)).await;
        assert_eq!(user.received().await.len(), 50);
    }

    sender.send("q", &numbers(0..1000)).await;

    assert_eq!(world.stats("q").await.ready.count, 1000 - 8192 / 16);
}

#[tokio::test(start_paused = true)]
async fn a_watcher_is_woken_by_an_arrival_under_a_new_owner_and_takes_nothing() {
    let world = World::cluster(2).await;
    let queue = world.declare("q", QueueSpec::default()).await;
    let owner = world.owner_of("q");
    let (mut watcher, mut sender) = (world.user_on(1 - owner), world.user_on(1 - owner));
    sender.send("q", &["seen"]).await;
    watcher.client.await_arrival(queue, world.stats("q").await.last_id);
    watcher.client.flush().await;

    world.nodes[owner].halt();
    pass(60_000).await;
    assert!(watcher.events().await.is_empty());
    sender.send("q", &["news"]).await;

    assert!(matches!(watcher.events().await[..], [Event::Answer(_, Ok(_))]));
    assert_eq!(world.ready("q").await, 2);
}

#[tokio::test(start_paused = true)]
async fn a_quorum_queue_gives_every_third_turn_to_the_oldest_message() {
    let world = World::with(spec(|spec| _ = spec.arguments.insert("x-queue-type".into(), "quorum".into()))).await;
    let mut user = world.user();
    for body in ["n1", "n2", "n3", "h1", "h2", "h3", "h4", "h5"] {
        let priority = if body.starts_with('h') { 9 } else { 0 };
        user.publish(Parts { priority, ..to_queue("q", body) }).await.unwrap();
    }
    assert_eq!(user.drain("q").await, ["h1", "h2", "n1", "h3", "h4", "n2", "h5", "n3"]);
    assert_eq!(world.stats("q").await.counters.delivered, 8);
}

#[tokio::test(start_paused = true)]
async fn a_delivery_that_is_lost_with_a_link_comes_when_the_link_is_back() {
    let world = World::cluster(2).await;
    world.declare("q", QueueSpec::default()).await;
    let (near, network) = (world.owner_of("q"), world.network.clone().unwrap());
    let (far, mut consumer) = (world.nodes[1 - near].node_id(), world.user_on(1 - near));
    consumer.consume("q", 5).await;
    world.user_on(near).send("q", &["arrives"]).await;
    assert_eq!(bodies(&consumer.received().await), ["arrives"]);

    network.set_isolated(far, true);
    world.user_on(near).send("q", &["lost"]).await;
    pass(100).await;
    network.set_isolated(far, false);
    pass(2000).await;

    assert_eq!(bodies(&consumer.received().await), ["lost"]);
}
