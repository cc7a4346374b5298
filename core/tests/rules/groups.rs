//! A stream's groups, and a queue that turns into a stream.

use triq_core::*;

use crate::streams::stream;
use crate::world::*;

impl World {
    async fn group(&self, name: &str, start: StreamStart, spec: QueueSpec) -> QueueId {
        let stream = self.broker().queues().get(DEFAULT_VHOST, "q").unwrap();
        self.broker().streams().create_group(&stream, name, start, spec).await.unwrap().id
    }

    async fn move_group(&self, name: &str, start: StreamStart) {
        let group = self.broker().queues().get(DEFAULT_VHOST, name).unwrap();
        self.broker().streams().move_group(&group, start).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn each_group_gets_every_message_from_its_start_and_shows_its_lag() {
    let mut world = World::with(QueueSpec::stream()).await;
    world.user().send("q", &numbers(0..3000)).await;
    world.group("all", StreamStart::First, QueueSpec::default()).await;
    let late = world.group("late", StreamStart::Next, QueueSpec::default()).await;
    pass(60_000).await;
    assert_eq!(testing::loaded_queues(world.broker()), 0);
    world.user().send("q", &numbers(3000..3002)).await;
    assert_eq!((world.ready("q::all").await, world.ready("q::late").await), (3002, 2));
    world.crash().await;
    pass(100).await;
    let owned = world.broker().queues().owned();
    assert_eq!(owned.iter().find(|(queue, _)| queue.name == "q::all").unwrap().1.ready.count, 3002);

    let shown = world.broker().queues().peek(world.id("q::all"), MessageId::MIN..=MessageId::MAX, 1).await.unwrap();
    assert_eq!(bodies(&shown), ["0"]);
    let newest =
        world.broker().queues().peek_newest(world.id("q::all"), MessageId::MIN..=MessageId::MAX, 2, false).await;
    assert_eq!(bodies(&newest.unwrap()), ["3000", "3001"]);
    assert_eq!(world.user().drain("q::all").await, numbers(0..3002));
    let taken = world.user().pop("q::late", 1).await;
    let info = world.broker().streams().group_info(late).await.unwrap();
    assert_eq!((info.last_delivered, info.entries_read, info.lag), (taken[0].id, 3001, 1));
    assert_eq!(world.ready("q").await, 3002);
}

#[tokio::test(start_paused = true)]
async fn a_group_retries_backs_off_and_dead_letters_as_any_queue() {
    let mut world = World::with(QueueSpec::stream()).await;
    let rules = spec(|spec| (spec.max_deliveries, spec.backoff) = (Some(2), Some(Backoff::starting_at(5000))));
    world.group("g", StreamStart::First, rules).await;
    let large = "x".repeat(200_000);
    world.user().send("q", &[&large]).await;
    for _ in 0..2 {
        let taken = world.user().pop("q::g", 9).await;
        assert_eq!(world.user().settle_claims("q::g", &taken, Settlement::Retry).await, 1);
        world.crash().await;
        assert!(world.user().pop("q::g", 9).await.is_empty());
        pass(5100).await;
    }
    // The dead letter does not depend on the stream's copy.
    world.broker().queues().delete(world.id("q"), DeleteIf::default()).await.unwrap();
    pass(60_000).await;
    assert!(!world.exists("q::g"));
    assert_eq!(world.user().drain("q::g::mq:dlq").await, [large]);
}

#[tokio::test(start_paused = true)]
async fn twenty_groups_write_little_more_than_one() {
    let mut written = Vec::new();
    for groups in [1, 20] {
        let mut world = World::with(QueueSpec::stream()).await;
        for group in numbers(0..groups) {
            world.group(&group, StreamStart::First, QueueSpec::default()).await;
        }
        let meter = world.meter().await;
        for _ in 0..3 {
            world.user().send("q", &vec!["x".repeat(16); 1000]).await;
            for group in numbers(0..groups) {
                assert_eq!(world.user().drain(&format!("q::{group}")).await.len(), 1000);
            }
        }
        written.push(meter.bytes_written());
    }
    assert!(written[1] * 2 <= written[0] * 3, "{written:?}");
}

#[tokio::test(start_paused = true)]
async fn a_group_that_is_moved_keeps_its_claims_before_the_new_place() {
    let mut world = World::with(QueueSpec::stream()).await;
    world.group("g", StreamStart::First, QueueSpec::default()).await;
    world.user().send("q", &numbers(0..10)).await;
    let taken = world.user().pop("q::g", 6).await;
    world.move_group("q::g", StreamStart::Offset(3)).await;
    world.crash().await;
    assert_eq!(world.stats("q::g").await.unacked.count, 3);
    assert_eq!(world.user().drain("q::g").await, numbers(3..10));
    assert_eq!(world.user().settle_claims("q::g", &taken, Settlement::Ack).await, 3);

    world.move_group("q::g", StreamStart::First).await;
    world.move_group("q::g", StreamStart::Offset(8)).await;
    assert_eq!(world.user().drain("q::g").await, ["8", "9"]);
    world.move_group("q::g", StreamStart::First).await;
    assert_eq!(world.broker().queues().purge(world.id("q::g")).await, Ok(10));
    assert_eq!((world.ready("q::g").await, world.ready("q").await), (0, 10));
}

#[tokio::test(start_paused = true)]
async fn what_retention_takes_first_is_counted_against_the_group() {
    let world = World::with(stream(|spec| spec.max_length = Some(1500))).await;
    world.group("g", StreamStart::First, QueueSpec::default()).await;
    for first in (0..5000).step_by(500) {
        world.user().send("q", &numbers(first..first + 500)).await;
    }
    let stats = world.stats("q::g").await;
    assert_eq!((stats.ready.count, stats.counters.overtaken()), (1500, 3500));
    assert_eq!(world.user().drain("q::g").await, numbers(3500..5000));
}

#[tokio::test(start_paused = true)]
async fn deleting_from_a_stream_heeds_its_groups_as_asked() {
    let world = World::with(QueueSpec::stream()).await;
    world.group("g", StreamStart::First, QueueSpec::default()).await;
    let (mut user, streams, stream) = (world.user(), world.broker().streams(), world.id("q"));
    user.send("q", &numbers(0..6)).await;
    let ids: Vec<_> = streams.read(stream, MessageId::MIN, 9).await.unwrap().iter().map(|it| it.delivery.id).collect();
    let taken = user.pop("q::g", 4).await;
    user.settle_claims("q::g", &taken[..2], Settlement::Ack).await;

    assert_eq!(streams.trim(stream, 5, MessageId::MIN, DeleteMode::IfFinished).await, Ok(1));
    let outcome = streams.delete_messages(stream, &ids[..3], DeleteMode::IfFinished).await.unwrap();
    assert_eq!(outcome, [Deletion::Missing, Deletion::Deleted, Deletion::Kept]);
    assert_eq!(streams.trim(stream, 0, MessageId::MIN, DeleteMode::IfFinished).await, Ok(0));
    streams.delete_messages(stream, &[ids[2], ids[4]], DeleteMode::KeepClaims).await.unwrap();
    assert_eq!(world.stats("q::g").await.unacked.count, 2);
    streams.delete_messages(stream, &[ids[3]], DeleteMode::DropClaims).await.unwrap();
    assert_eq!(world.stats("q::g").await.unacked.count, 1);
    assert_eq!(user.drain("q::g").await, ["5"]);
}

#[tokio::test(start_paused = true)]
async fn nothing_can_be_sent_to_a_group_and_a_stream_has_only_so_many() {
    let world = World::with(QueueSpec::stream()).await;
    world.declare("q::taken", QueueSpec::default()).await;
    let stream = world.broker().queues().get(DEFAULT_VHOST, "q").unwrap();
    let create = async |name: &str| {
        world.broker().streams().create_group(&stream, name, StreamStart::First, QueueSpec::default()).await
    };
    for name in ["taken", "mq:dlq", "g::mq:dlq", ""] {
        assert!(matches!(create(name).await, Err(UsageError::Define(DefineError::Invalid(_)))), "{name}");
    }
    for name in numbers(0..STREAM_GROUPS_MAX) {
        create(&name).await.unwrap();
    }
    assert!(matches!(create("0").await, Err(UsageError::GroupExists)));
    assert!(create("more").await.unwrap_err().to_string().contains("limit of 256"));

    let mut user = world.user();
    user.client.publish(&to_queue("q::0", "x"), PublishOptions::CONFIRMED).unwrap();
    assert_eq!(user.confirmation().await.objection(), Some(Objection::SentToGroup));
    assert!(world.broker().topology().bind(Binding::filter(DEFAULT_VHOST, "q::0", "#")).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn a_queue_turns_into_a_stream_under_its_consumers_and_claims() {
    let mut world = World::with(spec(|spec| spec.max_deliveries = Some(1))).await;
    let (mut consuming, mut claiming) = (world.user(), world.user());
    claiming.send("q", &numbers(0..2500)).await;
    let claimed = [claiming.pop("q", 1000).await, claiming.pop("q", 500).await].concat();
    let consumer = consuming.consume("q", 2).await;
    let held = consuming.received().await;

    let queue = world.broker().queues().get(DEFAULT_VHOST, "q").unwrap();
    let stream = world.broker().streams().convert(&queue, None).await.unwrap();
    let first = world.broker().queues().as_queue(stream);
    assert_eq!(first.group_name(), Some(UNNAMED_GROUP));
    assert_eq!(world.stats(&first.name).await.unacked.count, 1502);
    consuming.settle(consumer, &held, Settlement::Ack).await;
    assert_eq!(bodies(&consuming.received().await), ["1502", "1503"]);
    consuming.client.cancel(consumer).await;

    world.crash().await;
    let mut user = world.user();
    assert_eq!(user.settle_claims("q", &claimed[1..], Settlement::Ack).await, 1499);
    user.settle_claims("q", &claimed[..1], Settlement::Retry).await;
    assert_eq!(user.drain("q").await, numbers(1504..2500));
    assert_eq!(user.drain("q::mq:dlq").await.len(), 3);
    assert_eq!(world.stats("q").await.ready.count, 2500);
    world.group("late", StreamStart::First, QueueSpec::default()).await;
    assert_eq!(user.drain("q::late").await, numbers(0..2500));
}

#[tokio::test(start_paused = true)]
async fn a_pack_keeps_a_thousand_claims_with_the_longest_names() {
    let mut world = World::with(QueueSpec::default()).await;
    let mut user = world.user();
    user.send("q", &vec![""; 1000]).await;
    let name = |number: usize| format!("{number:0CLAIMANT_BYTES_MAX$}");
    for number in 0..1000 {
        user.client.take(
            world.id("q"),
            Take { hold: Hold::Claim { timeout_ms: None, claimant: Some(name(number).into()) }, ..claim(1) },
        );
    }
    user.events().await;
    for (settled, left) in [(0, 1000), (990, 10)] {
        let filter = || ClaimFilter { ids: MessageId::MIN..=MessageId::MAX, max: 1000, claimant: None, idle_ms: 0 };
        let claims = world.broker().queues().claims(world.id("q"), filter()).await.unwrap();
        world
            .broker()
            .queues()
            .delete_messages(world.id("q"), claims[..settled].iter().map(|it| it.id).collect())
            .await
            .unwrap();
        world.crash().await;
        let claims = world.broker().queues().claims(world.id("q"), filter()).await.unwrap();
        assert!(claims.iter().map(|it| it.claimant.as_deref().unwrap().to_owned()).eq((1000 - left..1000).map(name)));
        assert!(world.store.entries().iter().all(|(_, value)| value.len() <= 100_000));
    }
}

#[tokio::test(start_paused = true)]
async fn only_the_group_that_a_stream_names_can_be_its_first_and_none_signs() {
    let world = World::with(QueueSpec::stream()).await;
    for (name, field) in [("x-first-group", "x-first-group"), ("x-sender-headers", "sender_headers")] {
        let arguments = [("x-group-of".into(), "q".into()), (name.into(), true.into())].into();
        let declared = world
            .broker()
            .queues()
            .declare(DEFAULT_VHOST, "q::g", QueueSpec { arguments, ..QueueSpec::default() })
            .await;
        assert!(matches!(&declared, Err(DefineError::Invalid(error)) if error.field == field), "{declared:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_is_in_use_while_a_group_has_a_consumer() {
    let world = World::with(QueueSpec::stream()).await;
    world.group("g", StreamStart::First, QueueSpec::default()).await;
    let (mut user, unused) = (world.user(), DeleteIf { unused: true, empty: false });
    let consumer = user.consume("q::g", 1).await;
    assert_eq!(world.broker().queues().delete(world.id("q"), unused).await, Err(QueueError::InUse));
    user.client.cancel(consumer).await;
    assert_eq!(world.broker().queues().delete(world.id("q"), unused).await, Ok(0));
}

#[tokio::test(start_paused = true)]
async fn a_claim_on_a_large_value_that_has_been_replaced_does_not_come_back() {
    let world = World::with(stream(|spec| spec.last_value = Some("message.from".into()))).await;
    world.group("g", StreamStart::First, QueueSpec::default()).await;
    let mut user = world.user();
    user.publish(Parts { from: "other", ..to_queue("q", "stays") }).await.unwrap();
    user.send("q", &["x".repeat(100_000)]).await;
    user.send("q", &["new"]).await;
    // Reading keeps the group's copy in memory until the blob has been swept.
    for _ in 0..20 {
        let head = user.pop("q::g", 1).await;
        user.settle_claims("q::g", &head, Settlement::Unsent).await;
        pass(1000).await;
    }
    assert_eq!(user.drain("q::g").await, ["stays", "new"]);
    assert_eq!(world.stats("q::g").await.total().count, 0);
}

#[tokio::test(start_paused = true)]
async fn a_queue_of_format_1_stays_what_it_was_whatever_its_arguments() {
    let mut world = World::with(QueueSpec::default()).await;
    world.user().send("q", &["kept"]).await;
    let is_the_queue = |(key, _): &(bytes::Bytes, _)| testing::kinds_of_key(key).contains(&"D 50".into());
    let (key, value) = world.store.entries().into_iter().find(is_the_queue).unwrap();
    let mut stored: serde_json::Value = serde_json::from_slice(&value).unwrap();
    stored["queue"].as_object_mut().unwrap().remove("format").unwrap();
    stored["queue"]["spec"]["arguments"] = serde_json::json!({
        "x-group-of": "other", "x-keep-acknowledged": true, "x-order-key": "message.from", "x-dedup-window": "long",
    });
    let mut batch = triq_storage::Batch::default();
    batch.put(key, stored.to_string());
    triq_storage::Store::commit(&*world.store, batch).await.unwrap();
    world.crash().await;
    world.update("q", |spec| spec.max_length = Some(9)).await;
    assert_eq!(world.user().drain("q").await, ["kept"]);
}

#[tokio::test(start_paused = true)]
async fn a_take_that_waits_while_its_queue_turns_into_a_stream_gets_the_next_message() {
    for earlier in [&["earlier"][..], &[]] {
        let world = World::with(QueueSpec::default()).await;
        let mut waiting = world.user();
        waiting.send("q", earlier).await;
        waiting.drain("q").await;
        waiting.client.take(world.id("q"), Take { wait: true, ..claim(1) });
        waiting.events().await;

        let queue = world.broker().queues().get(DEFAULT_VHOST, "q").unwrap();
        world.broker().streams().convert(&queue, None).await.unwrap();
        world.user().send("q", &["next"]).await;

        assert!(matches!(waiting.answer().await, Ok(Answer::Messages(taken, _)) if bodies(&taken) == ["next"]));
        assert_eq!(world.stats("q").await.ready.count, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_claimed_value_that_was_replaced_does_not_stay_in_the_stream_that_its_queue_turns_into() {
    let world = World::with(spec(|spec| spec.last_value = Some("message.from".into()))).await;
    let mut user = world.user();
    user.send("q", &["old"]).await;
    user.pop("q", 1).await;
    user.send("q", &["new"]).await;

    let queue = world.broker().queues().get(DEFAULT_VHOST, "q").unwrap();
    world.broker().streams().convert(&queue, None).await.unwrap();
    pass(1000).await;

    world.group("late", StreamStart::First, QueueSpec::default()).await;
    assert_eq!(user.drain("q::late").await, ["new"]);
}
