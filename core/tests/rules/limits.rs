//! Length limits, shard limits, and the limits of the broker.

use triq_core::*;

use crate::world::*;

async fn limited(edit: impl FnOnce(&mut QueueSpec)) -> World {
    let world = World::with(dead_lettering_to("dead", edit)).await;
    world.declare("dead", QueueSpec::default()).await;
    world
}

#[tokio::test(start_paused = true)]
async fn each_overflow_mode_is_exact() {
    for (overflow, refused, kept, dead) in [
        (Overflow::DropHead, false, ["1", "2"], &["0"][..]),
        (Overflow::RejectPublish, true, ["0", "1"], &[]),
        (Overflow::RejectPublishDlx, true, ["0", "1"], &["2"]),
    ] {
        for (count, bytes) in [(Some(2), None), (None, Some(2))] {
            let world = limited(|spec| {
                (spec.max_length, spec.max_length_bytes, spec.overflow) = (count, bytes, Some(overflow))
            })
            .await;
            let mut user = world.user();
            user.send("q", &["0", "1"]).await;
            assert_eq!(user.publish(to_queue("q", "2")).await == Err(Refusal::Full), refused);
            assert_eq!(user.drain("q").await, kept);
            assert_eq!(user.drain("dead").await, dead);
            assert_eq!(world.removed("q", if refused { Reason::Refused } else { Reason::MaxLength }).await, 1);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn only_ready_messages_count_and_a_return_past_the_limit_trims_only_drop_head() {
    for (overflow, left) in [(Overflow::DropHead, &["new"][..]), (Overflow::RejectPublish, &["held", "new"])] {
        let world = limited(|spec| (spec.max_length, spec.overflow) = (Some(1), Some(overflow))).await;
        let mut user = world.user();
        user.send("q", &["held"]).await;
        let held = user.pop("q", 1).await;
        user.send("q", &["new"]).await;
        user.settle_claims("q", &held, Settlement::Retry).await;
        assert_eq!(user.drain("q").await, left);
    }
}

#[tokio::test(start_paused = true)]
async fn a_limit_of_zero_reaches_a_ready_consumer_and_an_oversized_body_empties_the_queue() {
    let world = limited(|spec| spec.max_length = Some(0)).await;
    let mut user = world.user();
    user.consume("q", 1).await;
    user.send("q", &["caught", "dropped"]).await;
    assert_eq!(
        (bodies(&user.received().await), user.drain("dead").await),
        (vec!["caught".into()], vec!["dropped".into()])
    );

    let world = limited(|spec| spec.max_length_bytes = Some(4)).await;
    world.user().send("q", &["ab", "cd", "too long"]).await;
    assert_eq!((world.ready("q").await, world.ready("dead").await), (0, 3));
}

#[tokio::test(start_paused = true)]
async fn a_lowered_limit_trims_a_large_backlog_in_batches() {
    let world = limited(|spec| spec.overflow = Some(Overflow::RejectPublish)).await;
    world.user().send("q", &numbers(0..20_000)).await;
    let commits = world.store.commits();
    world.update("q", |spec| spec.max_length = Some(10)).await;
    pass(1000).await;
    assert!(world.store.commits() - commits > 5);
    assert_eq!(world.user().drain("q").await, numbers(19_990..20_000));
    assert_eq!(world.user().drain("dead").await, numbers(0..19_990));
}

#[tokio::test(start_paused = true)]
async fn one_full_queue_does_not_refuse_a_topic_that_another_takes() {
    let full = |spec: &mut QueueSpec| (spec.max_length, spec.overflow) = (Some(0), Some(Overflow::RejectPublish));
    let world = World::with(QueueSpec { topic_filter: Some("t".into()), ..spec(full) }).await;
    let mut user = world.user();
    assert_eq!(user.publish(to_topic("t", "")).await, Err(Refusal::Full));
    world.declare("roomy", spec(|spec| spec.topic_filter = Some("t".into()))).await;
    user.client.publish(&to_topic("t", ""), PublishOptions::CONFIRMED).unwrap();
    let confirmation = user.confirmation().await;
    assert_eq!((confirmation.verdict().is_ok(), confirmation.strict_verdict()), (true, Err(Refusal::Full)));
}

#[tokio::test(start_paused = true)]
async fn gc_trims_each_shard_to_exactly_its_limit() {
    for (count, bytes) in [(Some(3), None), (None, Some(9))] {
        let limits =
            |spec: &mut QueueSpec| (spec.max_shard_message_count, spec.max_shard_message_bytes) = (count, bytes);
        let mut world = World::with(QueueSpec { shards: 256, ..spec(limits) }).await;
        world.set("mq.gc_interval", "10s").await;
        let mut user = world.user();
        for body in ["a-0", "b-0", "a-1", "a-2", "a-3", "b-1", "a-4"] {
            user.publish(Parts { from: &body[..1], ..to_queue("q", body) }).await.unwrap();
        }
        world.crash().await;
        assert_eq!(world.ready("q").await, 7);
        pass(10_001).await;
        assert_eq!(world.user().drain("q").await, ["b-0", "a-2", "a-3", "b-1", "a-4"]);
        assert_eq!(world.removed("q", Reason::ShardLimit).await, 2);
    }
}

#[tokio::test(start_paused = true)]
async fn the_queue_count_the_name_and_the_body_are_limited() {
    let world = World::with(QueueSpec::default()).await;
    let limits = vec![("mq.max_queue_count".into(), Some(1.into())), ("max_body_bytes".into(), Some(3.into()))];
    world.broker().topology().set_settings(limits).await.unwrap();
    let declare = async |name: &str| {
        world.broker().queues().declare(DEFAULT_VHOST, name, QueueSpec::default()).await.map(|d| d.created)
    };
    assert_eq!(declare("q").await, Ok(false));
    assert_eq!(declare("second").await, Err(DefineError::TooManyQueues(1)));
    assert!(matches!(declare(&"n".repeat(256)).await, Err(DefineError::Invalid(SpecError { field: "name", .. }))));
    assert_eq!(world.user().publish(to_queue("q", "four")).await, Err(Refusal::TooLarge));
}

#[tokio::test(start_paused = true)]
async fn an_alarm_holds_back_publishers_and_not_consumers() {
    let world = World::with(QueueSpec::default()).await;
    let (mut publisher, mut consumer) = (world.user(), world.user());
    world.broker().set_alarm(Some(Alarm::Disk));
    publisher.send("q", &["already read"]).await;
    assert_eq!(consumer.drain("q").await, ["already read"]);
    assert_eq!((publisher.client.has_room(), consumer.client.has_room()), (false, true));
    world.broker().set_alarm(None);
    assert!(publisher.client.has_room());
}

#[tokio::test(start_paused = true)]
async fn at_the_queue_limit_only_a_plain_list_that_is_empty_and_unused_makes_way() {
    let world = World::cluster(2).await;
    world.broker().topology().set_settings(vec![("mq.max_queue_count".into(), Some(7.into()))]).await.unwrap();
    let kept = ["filled", "claimed", "awaited", "bound", "configured", "expecting"];
    for name in kept.into_iter().chain(["emptied"]) {
        world.declare(name, QueueSpec::list(ListEnd::Right)).await;
    }
    let mut user = world.user();
    for name in ["filled", "claimed", "emptied"] {
        user.send(name, &["element"]).await;
    }
    let mut transaction = Transaction::default();
    transaction.publish(&user.client, &to_queue("expecting", "element"), &[]).unwrap();
    user.broker.commit(transaction).await.unwrap();
    assert_eq!([user.drain("emptied").await.len(), user.drain("expecting").await.len()], [1, 1]);
    user.pop("claimed", 1).await;
    user.client.take(world.id("awaited"), Take { wait: true, ..claim(1) });
    user.client.flush().await;
    world.broker().topology().bind(Binding::filter(DEFAULT_VHOST, "bound", "t")).await.unwrap();
    world.update("configured", |spec| spec.max_length = Some(9)).await;

    world.declare("new", QueueSpec::default()).await;

    assert!(!world.exists("emptied") && kept.iter().all(|name| world.exists(name)));
    let refused = world.broker().queues().declare(DEFAULT_VHOST, "one more", QueueSpec::default()).await;
    assert_eq!(refused.err(), Some(DefineError::TooManyQueues(7)));
}

#[tokio::test(start_paused = true)]
async fn a_transaction_pushes_out_the_head_of_a_full_queue_as_a_publish_does() {
    let world = limited(|spec| spec.max_length = Some(1)).await;
    let (mut user, mut transaction) = (world.user(), Transaction::default());
    user.send("q", &["old"]).await;
    transaction.publish(&user.client, &to_queue("q", "new"), &[]).unwrap();
    user.broker.commit(transaction).await.unwrap();
    pass(100).await;
    assert_eq!([user.drain("q").await, user.drain("dead").await], [["new"], ["old"]]);
}

#[tokio::test(start_paused = true)]
async fn gc_comes_on_time_to_a_queue_that_nothing_else_wakes_whether_it_is_loaded_or_not() {
    for (unload_after, loaded) in [("1h", 1), ("1s", 0)] {
        let world = World::alone().await;
        world.set("mq.gc_interval", "20s").await;
        world.set("mq.unload_after", unload_after).await;
        world.declare("q", spec(|spec| spec.max_shard_message_count = Some(1))).await;
        world.user().send("q", &["a", "b"]).await;
        // Asking the queue itself would wake it.
        pass(19_000).await;
        let before = world.store.commits();
        assert_eq!(testing::loaded_queues(world.broker()), loaded);
        pass(2000).await;
        assert!(world.store.commits() > before);
        assert_eq!(world.user().drain("q").await, ["b"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_group_counts_its_lag_in_a_take_a_purge_and_a_deletion_and_keeps_it_within_a_length_limit() {
    let world = World::with(QueueSpec::stream()).await;
    let (queues, mut user) = (world.broker().queues(), world.user());
    user.send("q", &numbers(0..4000)).await;
    let stream = queues.get(DEFAULT_VHOST, "q").unwrap();
    for (name, max_length) in [("purged", None), ("deleted", None), ("limited", Some(2000))] {
        let rules = spec(|spec| spec.max_length = max_length);
        world.broker().streams().create_group(&stream, name, StreamStart::First, rules).await.unwrap();
    }

    user.client.take(world.id("q::purged"), claim(1));
    assert!(matches!(user.answer().await, Ok(Answer::Messages(_, 3999))));
    assert_eq!(queues.purge(world.id("q::purged")).await, Ok(3999));
    assert_eq!(world.removed("q::purged", Reason::Purged).await, 3999);
    user.pop("q::deleted", 1).await;
    assert_eq!(queues.delete(world.id("q::deleted"), DeleteIf::default()).await, Ok(3999));
    world.load("q::limited").await;
    pass(1000).await;
    assert_eq!(bodies(&user.pop("q::limited", 1).await), ["2000"]);
}

#[tokio::test(start_paused = true)]
async fn a_group_counts_what_was_trimmed_from_its_stream_before_it_got_there() {
    let world = World::with(QueueSpec::stream()).await;
    let (streams, mut user) = (world.broker().streams(), world.user());
    user.send("q", &numbers(0..4000)).await;
    let stream = world.broker().queues().get(DEFAULT_VHOST, "q").unwrap();
    streams.create_group(&stream, "g", StreamStart::First, QueueSpec::default()).await.unwrap();
    user.pop("q::g", 1).await;
    world.update("q", |spec| spec.max_length = Some(10)).await;
    pass(5000).await;
    let delivered = 1 + user.drain("q::g").await.len() as u64;
    assert!(delivered < 4000);
    assert_eq!(world.stats("q::g").await.counters.overtaken(), 4000 - delivered);
}

#[tokio::test(start_paused = true)]
async fn one_take_gets_no_more_than_64_mib() {
    let world = World::with(QueueSpec::default()).await;
    let (mut user, body) = (world.user(), "x".repeat(1 << 20));
    for _ in 0..66 {
        user.send("q", &[&body]).await;
    }
    assert_eq!([user.pop("q", 99).await.len(), user.pop("q", 99).await.len()], [64, 2]);
}

#[tokio::test(start_paused = true)]
async fn one_gc_trims_every_shard_that_is_over_its_limit() {
    let world = World::with(spec(|spec| (spec.shards, spec.max_shard_message_count) = (256, Some(1)))).await;
    world.set("mq.gc_interval", "10s").await;
    let mut user = world.user();
    for body in ["a-0", "a-1", "b-0", "b-1", "c-0", "c-1"] {
        user.publish(Parts { from: &body[..1], ..to_queue("q", body) }).await.unwrap();
    }
    pass(10_001).await;
    assert_eq!(user.drain("q").await, ["a-1", "b-1", "c-1"]);
}
