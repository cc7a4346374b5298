//! Messages that say when they are first due, and RabbitMQ's delayed retries.

use triq_core::*;

use crate::world::*;

fn with_header<'a>(name: &'a str, value: &'a str, body: &'a str) -> Parts<'a> {
    Parts { headers: vec![Header { name: name.as_bytes(), value: value.as_bytes() }], ..to_queue("q", body) }
}

impl User {
    async fn send_delayed(&mut self, delay_ms: u64, body: &str) -> MessageId {
        self.client
            .publish(&with_header(DELAY_HEADER, &delay_ms.to_string(), body), PublishOptions::CONFIRMED)
            .unwrap();
        self.confirmation().await.id.unwrap()
    }
}

#[tokio::test(start_paused = true)]
async fn a_message_is_due_on_time_through_crashes_and_unloading() {
    const YEAR_MS: u64 = 365 * 86_400_000;
    let mut world = World::with(QueueSpec::default()).await;
    let mut user = world.user();
    user.send_delayed(YEAR_MS, "year").await;
    user.send_delayed(100_000, "later").await;
    user.publish(with_header(DELIVERY_TIME_HEADER, &world.broker().now().plus(50_000).0.to_string(), "sooner"))
        .await
        .unwrap();
    user.publish(with_header(DELIVERY_TIME_HEADER, "5", "past")).await.unwrap();
    user.publish(with_header(DELAY_HEADER, "-5", "negative")).await.unwrap();
    assert_eq!(user.drain("q").await, ["past", "negative"]);
    world.crash().await;
    for body in ["sooner", "later"] {
        pass(49_900).await;
        assert_eq!((world.ready("q").await, world.stats("q").await.standstill), (0, None));
        pass(100).await;
        assert_eq!(world.user().drain("q").await, [body]);
    }
    assert_eq!(world.stats("q").await.delayed.count, 1);
    world.clock.step(YEAR_MS as i64);
    pass(61_000).await;
    assert_eq!(world.user().drain("q").await, ["year"]);
}

#[tokio::test(start_paused = true)]
async fn its_ttl_priority_and_place_begin_when_it_is_due_and_a_dead_letter_is_not_delayed_again() {
    let world =
        World::with(dead_lettering_to("dead", |spec| (spec.message_ttl_ms, spec.max_priority) = (Some(1000), 1))).await;
    world.declare("dead", QueueSpec::default()).await;
    let mut user = world.user();
    user.send_delayed(5000, "delayed").await;
    user.publish(Parts { priority: 1, ..with_header(DELAY_HEADER, "5000", "urgent") }).await.unwrap();
    pass(4500).await;
    user.send("q", &["plain"]).await;
    pass(900).await;
    let taken = user.pop("q", 9).await;
    assert_eq!(bodies(&taken), ["urgent", "plain", "delayed"]);
    user.settle_claims("q", &taken[2..], Settlement::Reject).await;
    pass(10).await;
    assert_eq!(user.drain("dead").await, ["delayed"]);
}

#[tokio::test(start_paused = true)]
async fn waiting_messages_are_listed_cancelled_sent_and_purged() {
    let mut world = World::with(QueueSpec::default()).await;
    let (mut ids, large) = (Vec::new(), "x".repeat(100_000));
    for body in ["a", "b", &large, "d"] {
        ids.push(world.user().send_delayed(60_000, body).await);
    }
    world.crash().await;
    let (queues, queue) = (world.broker().queues(), world.id("q"));
    let listed = queues.scheduled(queue, ids[1], 2).await.unwrap();
    assert_eq!(
        listed.iter().map(|it| (body(&it.delivery), it.due)).collect::<Vec<_>>(),
        [("b".into(), START.plus(60_000)), (large.clone(), START.plus(60_000))]
    );
    assert_eq!(queues.cancel_scheduled(queue, vec![ids[0], ids[0]]).await, Ok(1));
    assert_eq!(queues.send_scheduled_now(queue, vec![ids[2], ids[0]]).await, Ok(1));
    assert_eq!(world.user().drain("q").await, [large]);
    assert_eq!(queues.delete(queue, DeleteIf { empty: true, unused: false }).await, Err(QueueError::NotEmpty));
    assert_eq!(queues.purge(queue).await, Ok(2));
    let stats = world.stats("q").await;
    assert_eq!((stats.total().count, stats.counters.arrived, stats.counters.removed(Reason::Deleted)), (0, 4, 1));
}

#[tokio::test(start_paused = true)]
async fn many_wait_on_disk_slow_no_other_message_and_come_in_order() {
    let mut world = World::with(QueueSpec::default()).await;
    let mut user = world.user();
    let due = START.plus(20_000).0.to_string();
    for body in numbers(0..10_000) {
        user.client.publish(&with_header(DELIVERY_TIME_HEADER, &due, &body), PublishOptions::default()).unwrap();
    }
    user.send("q", &["now"]).await;
    pass(3000).await;
    assert!(testing::queue_cache_bytes(world.broker()) < 100_000);
    world.crash().await;
    let before = world.store.bytes_read();
    assert_eq!(world.user().drain("q").await, ["now"]);
    assert!(world.store.bytes_read() - before < 10_000);
    pass(17_100).await;
    assert_eq!(world.user().drain("q").await, numbers(0..10_000));
}

#[tokio::test(start_paused = true)]
async fn a_delay_runs_at_the_real_rate_after_the_clock_steps_back_and_counts_towards_a_limit() {
    let world =
        World::with(spec(|spec| (spec.max_length, spec.overflow) = (Some(1), Some(Overflow::RejectPublish)))).await;
    let (mut user, mut transaction) = (world.user(), Transaction::default());
    transaction.publish(&user.client, &with_header(DELAY_HEADER, "5000", "delayed"), &[]).unwrap();
    world.broker().commit(transaction).await.unwrap();
    assert_eq!(user.publish(to_queue("q", "more")).await, Err(Refusal::Full));
    world.clock.step(-3_600_000);
    pass(4900).await;
    assert_eq!(world.ready("q").await, 0);
    pass(200).await;
    assert_eq!(user.drain("q").await, ["delayed"]);
}

#[tokio::test(start_paused = true)]
async fn a_delay_that_is_no_number_or_too_long_is_refused_with_the_reason() {
    let world = World::with(QueueSpec::default()).await;
    let mut user = world.user();
    let too_long = (DELAY_MS_MAX + 1).to_string();
    for (name, value, objection) in [
        (DELAY_HEADER, "soon", Objection::DelayIsNoNumber),
        (DELAY_HEADER, "NaN", Objection::DelayIsNoNumber),
        (DELIVERY_TIME_HEADER, "", Objection::DelayIsNoNumber),
        (DELAY_HEADER, &too_long, Objection::DelayIsTooLong),
        (DELIVERY_TIME_HEADER, "1e300", Objection::DelayIsTooLong),
    ] {
        let (parts, mut transaction) = (with_header(name, value, "x"), Transaction::default());
        user.client.publish(&parts, PublishOptions::CONFIRMED).unwrap();
        assert_eq!(user.confirmation().await.objection(), Some(objection), "{value}");
        assert_eq!(user.client.objection_to(&parts, Marks::default()), Some(objection));
        transaction.publish(&user.client, &parts, &[]).unwrap();
        assert!(world.broker().commit(transaction).await.is_err());
    }
    assert_eq!(world.stats("q").await.total().count, 0);
}

#[tokio::test(start_paused = true)]
async fn a_delayed_retry_waits_one_more_step_each_time() {
    let arguments =
        serde_json::json!({ "x-delayed-retry-type": "all", "x-delayed-retry-min": 1000, "x-delayed-retry-max": 3500 });
    let world = World::with(spec(|spec| spec.arguments = serde_json::from_value(arguments).unwrap())).await;
    let mut user = world.user();
    user.send("q", &["x"]).await;
    for wait_ms in [1000, 2000, 3000, 3500] {
        let taken = user.pop("q", 1).await;
        assert_eq!(user.settle_claims("q", &taken, Settlement::Retry).await, 1);
        pass(wait_ms - 10).await;
        assert_eq!(world.ready("q").await, 0);
        pass(20).await;
    }
}
