//! Attempts, back-off and claims.

use triq_core::*;

use crate::world::*;

#[tokio::test(start_paused = true)]
async fn a_returned_message_keeps_its_place_and_is_marked() {
    let world = World::with(QueueSpec::default()).await;
    let mut user = world.user();
    user.send("q", &numbers(0..3)).await;
    user.consume("q", 2).await;
    assert_eq!(user.received().await.len(), 2);
    drop(user);
    let again = world.user().pop("q", 3).await;
    let marks: Vec<_> =
        again.iter().map(|delivery| (body(delivery), delivery.redelivered, delivery.earlier_attempts)).collect();
    assert_eq!(marks, [("0".into(), true, 1), ("1".into(), true, 1), ("2".into(), false, 0)]);
}

#[tokio::test(start_paused = true)]
async fn max_deliveries_allows_n_and_a_delivery_limit_one_more() {
    for (limited, allowed) in
        [(spec(|spec| spec.max_deliveries = Some(3)), 3), (spec(|spec| spec.delivery_limit = Some(3)), 4)]
    {
        let mut world = World::with(limited).await;
        world.user().send("q", &["poison"]).await;
        let mut deliveries = 0;
        while let mut user = world.user()
            && let _ = user.consume("q", 1).await
            && !user.received().await.is_empty()
        {
            deliveries += 1;
            // Each attempt is stored before the delivery, so even crashing on it uses it up.
            world.crash().await;
        }
        assert_eq!((deliveries, world.removed("q", Reason::DeliveryLimit).await), (allowed, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_return_that_the_broker_causes_spends_no_attempt() {
    let mut world = World::with(spec(|spec| spec.max_deliveries = Some(1))).await;
    let mut user = world.user();
    user.send("q", &["job"]).await;
    user.consume("q", 1).await;
    assert_eq!(user.received().await.len(), 1);
    let closing = user.client.closing();
    tokio::join!(world.nodes[0].shut_down(), async move {
        assert_eq!(closing.await, Closing::ShuttingDown);
        drop(user);
    });
    world.crash().await;
    let again = world.user().pop("q", 1).await;
    assert_eq!((again[0].earlier_attempts, again[0].redelivered), (0, true));
}

#[tokio::test(start_paused = true)]
async fn back_off_doubles_to_its_cap_and_blocks_nothing() {
    let mut world = World::with(spec(|spec| spec.backoff = Some(Backoff { first_ms: 10_000, max_ms: 30_000 }))).await;
    world.user().send("q", &["flaky"]).await;
    for wait in [10_000, 20_000, 30_000, 30_000] {
        let mut user = world.user();
        let taken = user.pop("q", 1).await;
        assert_eq!(bodies(&taken), ["flaky"]);
        user.settle_claims("q", &taken, Settlement::Retry).await;
        user.send("q", &["other"]).await;
        assert_eq!(user.drain("q").await, ["other"]);
        world.crash().await;
        pass(wait - 10).await;
        let stats = world.stats("q").await;
        assert_eq!((stats.ready.count, stats.delayed.count), (0, 1));
        pass(20).await;
    }
    assert_eq!(world.ready("q").await, 1);
}

#[tokio::test(start_paused = true)]
async fn a_claim_outlives_its_connection_and_a_crash_then_lapses() {
    let mut world = World::with(QueueSpec::default()).await;
    world.user().send("q", &["kept", "lapsed"]).await;
    let taken = world.user().pop("q", 2).await;
    world.crash().await;
    let mut user = world.user();
    pass(29_000).await;
    assert!(user.pop("q", 2).await.is_empty());
    assert_eq!(user.settle_claims("q", &taken[..1], Settlement::Ack).await, 1);
    assert_eq!(user.settle_claims("q", &taken[..1], Settlement::Ack).await, 0);

    pass(1_001).await;

    assert_eq!(user.settle_claims("q", &taken[1..], Settlement::Ack).await, 0);
    let again = user.pop("q", 2).await;
    assert_eq!((again.len(), again[0].id, again[0].earlier_attempts), (1, taken[1].id, 1));
}

#[tokio::test(start_paused = true)]
async fn an_acknowledgement_is_stored_within_100_ms() {
    let mut world = World::with(QueueSpec::default()).await;
    let mut user = world.user();
    user.send("q", &["done", "not done"]).await;
    let consumer = user.consume("q", 2).await;
    let got = user.received().await;
    user.settle(consumer, &got[..1], Settlement::Ack).await;
    pass(100).await;
    world.crash().await;
    assert_eq!(world.user().drain("q").await, ["not done"]);
}

#[tokio::test(start_paused = true)]
async fn ids_rise_across_a_crash_and_a_clock_that_steps_back() {
    let mut world = World::with(QueueSpec::default()).await;
    world.user().send("q", &["a"]).await;
    let before = world.user().drain_messages("q").await[0].id;
    world.clock.step(-3_600_000);
    world.crash().await;
    world.user().send("q", &["b"]).await;
    let after = world.user().drain_messages("q").await[0].id;
    assert_eq!((after.time(), after.sequence()), (before.time(), before.sequence() + 1));
}
