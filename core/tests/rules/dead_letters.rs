//! Dead letters: where they go, what they carry, and that the move is whole.

use triq_core::*;
use triq_storage::Fault;

use crate::world::*;

fn deaths(delivery: &Delivery) -> Vec<(&str, Reason, u64)> {
    delivery
        .history
        .iter()
        .flat_map(|history| &history.deaths)
        .map(|death| (&*death.queue, death.reason, death.count))
        .collect()
}

#[tokio::test(start_paused = true)]
async fn a_queue_with_max_deliveries_makes_its_own_dead_letter_queue() {
    let world = World::with(spec(|spec| (spec.max_deliveries, spec.ack_timeout_ms) = (Some(1), 100))).await;
    let mut user = world.user();
    user.publish(Parts { ttl_ms: Some(60_000), ..to_queue("q", "poison") }).await.unwrap();
    user.pop("q", 1).await;
    pass(120_000).await;
    let dead = user.drain_messages("q::mq:dlq").await;
    assert_eq!((body(&dead[0]), deaths(&dead[0])), ("poison".into(), vec![("q", Reason::DeliveryLimit, 1)]));
    let first = &dead[0].history.as_ref().unwrap().first;
    assert_eq!((first.ttl_ms, &first.keys[..], dead[0].expires_at), (Some(60_000), &[b"q".to_vec()][..], None));
}

#[tokio::test(start_paused = true)]
async fn an_exchange_routes_a_dead_letter_by_its_own_key_to_every_match() {
    let world = World::with(spec(|spec| {
        (spec.topic_filter, spec.dead_letter_exchange) = (Some("jobs/#".into()), Some("amq.direct".into()));
    }))
    .await;
    for (queue, key) in [("a", "jobs.resize"), ("b", "jobs.resize"), ("c", "jobs.other")] {
        world.declare(queue, QueueSpec::default()).await;
        let matching = Matching::Key(ExchangeKind::Direct);
        let binding = Binding { source: "amq.direct".into(), matching, ..Binding::filter(DEFAULT_VHOST, queue, key) };
        world.broker().topology().bind(binding).await.unwrap();
    }
    let mut user = world.user();
    user.publish(to_topic("jobs/resize", "bad")).await.unwrap();
    let taken = user.pop("q", 1).await;
    user.settle_claims("q", &taken, Settlement::Reject).await;
    assert_eq!([world.ready("a").await, world.ready("b").await, world.ready("c").await], [1, 1, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_cycle_ends_unless_a_rejection_is_part_of_it() {
    let world = World::with(dead_lettering_to("wait", |_| {})).await;
    world.declare("wait", dead_lettering_to("q", |spec| spec.message_ttl_ms = Some(1000))).await;
    let mut user = world.user();
    user.send("q", &["retry"]).await;
    for _ in 0..3 {
        let taken = user.pop("q", 1).await;
        user.settle_claims("q", &taken, Settlement::Reject).await;
        pass(1100).await;
    }
    assert_eq!(deaths(&user.drain_messages("q").await[0]), [("wait", Reason::Expired, 3), ("q", Reason::Rejected, 3)]);

    world.update("q", |spec| spec.message_ttl_ms = Some(1000)).await;
    user.send("q", &["looping"]).await;
    pass(60_000).await;
    assert_eq!((world.stats("q").await.total().count, world.stats("wait").await.total().count), (0, 0));
    assert_eq!(world.removed("q", Reason::Expired).await, 1);
}

#[tokio::test(start_paused = true)]
async fn a_dead_letter_meets_its_targets_overflow_rule() {
    let world = World::with(dead_lettering_to("dead", |spec| spec.max_length = Some(0))).await;
    world
        .declare("dead", spec(|spec| (spec.max_length, spec.overflow) = (Some(1), Some(Overflow::RejectPublish))))
        .await;
    world.user().send("q", &["first", "second"]).await;
    assert_eq!(
        (world.user().drain("dead").await, world.removed("dead", Reason::Refused).await),
        (vec!["first".into()], 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_crash_at_any_point_of_the_move_leaves_exactly_one_copy() {
    let stall = Fault::Stall(std::time::Duration::from_millis(10));
    for crash_after in [5, 15, 25] {
        let mut world = World::with(dead_lettering_to("dead", |_| {})).await;
        world.declare("dead", QueueSpec::default()).await;
        let mut user = world.user();
        user.send("q", &["large".repeat(100_000)]).await;
        let taken = user.pop("q", 1).await;
        pass(100).await;
        let stored = world.stored_bytes();
        (0..2).for_each(|_| world.store.inject(stall));
        user.client.settle_claims(world.id("q"), vec![taken[0].id], Settlement::Reject);
        user.client.flush().await;
        pass(crash_after).await;
        world.crash().await;
        pass(60_000).await;
        assert!(world.stored_bytes() < stored + 2000, "the body was copied");
        let copies = [world.user().drain("q").await, world.user().drain("dead").await];
        assert_eq!(copies.each_ref().map(Vec::len), if crash_after < 10 { [1, 0] } else { [0, 1] });
        assert_eq!(copies.concat(), [body(&taken[0])]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_dead_letters_sender_headers_count_only_if_a_queue_wrote_them() {
    let signing = |spec: &mut QueueSpec| spec.set_sender_headers(true);
    let world = World::with(dead_lettering_to("waiting", |_| {})).await;
    world.declare("waiting", dead_lettering_to("signing", |spec| spec.message_ttl_ms = Some(1000))).await;
    world.declare("signing", spec(signing)).await;
    let (mut user, name) = (world.user(), SENDER_HEADERS[1].as_bytes());
    user.publish(Parts { headers: vec![Header { name, value: b"admin" }], ..to_queue("q", "forged") }).await.unwrap();
    let taken = user.pop("q", 1).await;
    user.settle_claims("q", &taken, Settlement::Reject).await;
    world.broker().queues().delete(world.id("q"), DeleteIf::default()).await.unwrap();
    world.declare("q", spec(signing)).await;
    pass(1100).await;
    assert_eq!(user.pop("signing", 1).await[0].parts().header(name), Some(&b""[..]));
}

#[tokio::test(start_paused = true)]
async fn every_lost_dead_letter_is_counted_on_the_queue_that_it_died_in() {
    let targets = [
        None,
        Some(spec(|spec| (spec.max_length, spec.overflow) = (Some(0), Some(Overflow::RejectPublish)))),
        Some(spec(|spec| spec.max_length = Some(0))),
        Some(spec(|spec| spec.message_ttl_ms = Some(10))),
        Some(spec(|spec| spec.last_value = Some("message.headers.properties.User-Property.id".into()))),
    ];
    for target in targets {
        let mut world = World::cluster(2).await;
        world.declare("q", dead_lettering_to("dead", |spec| spec.max_length = Some(1))).await;
        if let Some(target) = target.clone() {
            world.declare("dead", target).await;
        }
        world.user().send("q", &["a", "b", "c"]).await;
        pass(1000).await;
        world.crash().await;
        pass(30_000).await;
        assert_eq!(world.stats("q").await.counters.lost_dead_letters(), 2, "{target:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_queue_gets_its_last_dead_letters_out_however_it_ends() {
    for ending in ["deleted", "auto-delete", "closed", "dropped"] {
        let world = World::alone().await;
        let mut user = world.user();
        world.declare("dead", QueueSpec::default()).await;
        let rules = dead_lettering_to("dead", |spec| {
            spec.auto_delete = ending == "auto-delete";
            spec.exclusive_to = matches!(ending, "closed" | "dropped").then(|| user.client.id());
        });
        let queue = world.declare("q", rules).await;
        user.send("q", &["bad"]).await;
        let consumer = user.consume("q", 1).await;
        let got = user.received().await;
        pass(100).await;

        world.store.inject(Fault::Stall(std::time::Duration::from_secs(1)));
        user.settle(consumer, &got, Settlement::Reject).await;
        pass(10).await;
        match ending {
            "deleted" => _ = world.broker().queues().delete(queue, DeleteIf::default()).await.unwrap(),
            "auto-delete" => user.client.cancel(consumer).await,
            "closed" => user.client.close().await,
            _ => drop(user),
        }
        pass(2000).await;

        assert!(!world.exists("q"), "{ending}");
        assert_eq!(world.user().drain("dead").await, ["bad"], "{ending}");
    }
}
