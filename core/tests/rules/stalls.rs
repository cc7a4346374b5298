//! Stalls and their causes, and what an operator sees of consumers and nodes.

use triq_core::*;

use crate::world::*;

const THRESHOLD_MS: u64 = 30_000;

async fn cause(world: &World) -> Option<StallCause> {
    let broker = world.broker();
    world.stats("q").await.stall(broker.now(), &broker.settings()).map(|stall| stall.cause)
}

#[tokio::test(start_paused = true)]
async fn a_queue_that_nobody_reads_stalls_after_the_threshold_whatever_arrives_or_overflows() {
    let world = World::with(spec(|spec| spec.max_length = Some(1))).await;
    let mut user = world.user();
    pass(2 * THRESHOLD_MS).await;
    assert_eq!(cause(&world).await, None);

    user.send("q", &["a"]).await;
    pass(THRESHOLD_MS - 1000).await;
    user.send("q", &["b"]).await;
    assert_eq!(cause(&world).await, None);
    pass(1000).await;
    assert_eq!(cause(&world).await, Some(StallCause::NoConsumers));

    world.set("monitoring.stalled_after", "1h").await;
    assert_eq!(cause(&world).await, None);
    user.drain("q").await;
    assert_eq!(world.stats("q").await.standstill, None);
}

#[tokio::test(start_paused = true)]
async fn a_queue_that_only_holds_messages_for_their_ttl_is_not_stalled_unless_it_has_had_a_consumer() {
    const TTL_MS: Option<u64> = Some(3_600_000);
    for (queue_ttl_ms, ttl_ms, expected) in
        [(TTL_MS, None, None), (None, TTL_MS, None), (None, None, Some(StallCause::NoConsumers))]
    {
        let mut world = World::with(dead_lettering_to("work", |spec| spec.message_ttl_ms = queue_ttl_ms)).await;
        world.user().publish(Parts { ttl_ms, ..to_queue("q", "later") }).await.unwrap();
        pass(2 * THRESHOLD_MS).await;
        assert_eq!(cause(&world).await, expected);
        world.crash().await;
        pass(2 * THRESHOLD_MS).await;
        assert_eq!(cause(&world).await, expected);

        world.user().consume("q", 1).await;
        pass(2 * THRESHOLD_MS).await;
        assert_eq!(cause(&world).await, Some(StallCause::NoConsumers));
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_job_is_a_stall_only_once_something_has_waited_behind_it_and_an_ack_ends_that() {
    let world = World::with(QueueSpec::default()).await;
    let mut user = world.user();
    let consumer = user.consume("q", 1).await;
    user.send("q", &["a"]).await;
    let held = user.received().await;
    pass(2 * THRESHOLD_MS).await;
    user.send("q", &["b", "c"]).await;
    assert_eq!(cause(&world).await, None);

    pass(THRESHOLD_MS).await;
    assert_eq!(cause(&world).await, Some(StallCause::NotAcknowledging));

    user.settle(consumer, &held, Settlement::Ack).await;
    assert_eq!((cause(&world).await, world.ready("q").await), (None, 1));
}

#[tokio::test(start_paused = true)]
async fn a_message_that_keeps_coming_back_is_a_stall_though_it_is_never_seen_waiting() {
    let world = World::with(QueueSpec::default()).await;
    let mut user = world.user();
    let consumer = user.consume("q", 1).await;
    user.send("q", &["poison"]).await;
    for _ in 0..5 {
        let held = user.received().await;
        user.settle(consumer, &held, Settlement::Retry).await;
        pass(THRESHOLD_MS / 3).await;
    }
    assert_eq!((cause(&world).await, world.ready("q").await), (Some(StallCause::FailingDeliveries), 0));
}

#[tokio::test(start_paused = true)]
async fn one_failure_before_a_long_job_is_no_stall() {
    let world = World::with(QueueSpec::default()).await;
    let mut user = world.user();
    let consumer = user.consume("q", 1).await;
    user.send("q", &["a"]).await;
    let held = user.received().await;
    user.settle(consumer, &held, Settlement::Retry).await;
    assert_eq!(user.received().await.len(), 1);
    pass(2 * THRESHOLD_MS).await;
    assert_eq!(cause(&world).await, None);
}

#[tokio::test(start_paused = true)]
async fn claims_and_back_offs_are_told_apart() {
    let backoff = Some(Backoff { first_ms: 600_000, max_ms: 600_000 });
    let world = World::with(spec(|spec| (spec.ack_timeout_ms, spec.backoff) = (600_000, backoff))).await;
    let mut user = world.user();
    user.send("q", &["a", "b"]).await;
    let mut claimed = user.pop("q", 1).await;
    pass(THRESHOLD_MS).await;
    assert_eq!(cause(&world).await, Some(StallCause::UnsettledClaims));

    claimed.extend(user.pop("q", 1).await);
    user.settle_claims("q", &claimed, Settlement::Retry).await;
    pass(THRESHOLD_MS).await;
    assert_eq!(cause(&world).await, Some(StallCause::BackingOff));
}

#[tokio::test(start_paused = true)]
async fn a_window_that_another_queue_has_filled_is_named() {
    let world = World::with(QueueSpec::default()).await;
    world.declare("other", QueueSpec::default()).await;
    let mut user = world.user();
    let options = ConsumeOptions { window: Some(user.client.open_window(Some(1))), ..ConsumeOptions::default() };
    user.consume_with("other", options).await;
    user.send("other", &["a"]).await;
    assert_eq!(user.received().await.len(), 1);
    user.consume_with("q", options).await;
    user.send("q", &["b"]).await;
    pass(THRESHOLD_MS).await;
    assert_eq!(cause(&world).await, Some(StallCause::NoRoom));
}

#[tokio::test(start_paused = true)]
async fn any_node_sees_the_consumers_connections_and_stalls_of_all() {
    let world = World::cluster(3).await;
    let queue = world.declare("q", QueueSpec::default()).await;
    let (mut pushed, mut waiting) = (world.user_on(1), world.user_on(2));
    pushed.consume("q", 2).await;
    pushed.send("q", &["a", "b"]).await;
    pushed.received().await;
    waiting.client.take(queue, Take { wait: true, ..claim(5) });
    waiting.client.flush().await;

    let asked = &world.nodes[0];
    let consumers = asked.monitor().consumers(queue).await;
    let seen = |user: &User| {
        let found = consumers.iter().find(|consumer| consumer.connection.id == user.client.id()).unwrap();
        (found.is_attached, found.unacked, found.room)
    };
    assert_eq!((consumers.len(), seen(&pushed), seen(&waiting)), (2, (true, 2, 0), (false, 0, 5)));
    let filter = ConnectionFilter { id: None, vhost: None, protocol: Some(Protocol::Resp), search: None, max: 1 };
    let (first, count) = asked.monitor().connections(filter).await;
    assert_eq!((first.len(), count), (1, 2));

    drop(waiting);
    pass(100).await;
    pushed.send("q", &["c"]).await;
    pass(THRESHOLD_MS).await;
    let statuses: Vec<_> =
        asked.monitor().node_statuses().await.into_iter().map(|(_, status)| status.unwrap()).collect();
    let stalled: Vec<_> = statuses.iter().flat_map(|status| &status.stalled).map(|it| (it.1, it.2, it.3)).collect();
    assert_eq!(stalled, [(queue, StallCause::NotAcknowledging, 3)]);
    let traffic = statuses.iter().map(|status| status.traffic[Protocol::Resp as usize]);
    let busy: Vec<_> = traffic.filter(|traffic| *traffic != Traffic::default()).collect();
    assert_eq!(busy, [Traffic { connections: 1, published: 3, unrouted: 0, delivered: 2 }]);
}

#[tokio::test(start_paused = true)]
async fn a_queue_stalls_after_some_of_its_messages_were_finished_even_if_it_forwards_the_expired() {
    for settlements in
        [&[Settlement::Ack][..], &[Settlement::Reject], &[Settlement::Retry], &[Settlement::Ack, Settlement::Retry]]
    {
        let rules = |spec: &mut QueueSpec| (spec.message_ttl_ms, spec.max_deliveries) = (Some(3_600_000), Some(1));
        let world = World::with(dead_lettering_to("work", rules)).await;
        let mut user = world.user();
        user.send("q", &["a", "b", "c"]).await;
        for settlement in settlements {
            let taken = user.pop("q", 1).await;
            user.settle_claims("q", &taken, *settlement).await;
        }
        pass(THRESHOLD_MS / 2).await;
        user.send("q", &["d"]).await;
        pass(THRESHOLD_MS / 2 + 1000).await;
        assert_eq!(cause(&world).await, Some(StallCause::NoConsumers), "{settlements:?}");
    }
}
