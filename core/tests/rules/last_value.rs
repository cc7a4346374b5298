//! Last-value queues.

use std::time::Duration;

use triq_core::*;
use triq_storage::Fault;

use crate::world::*;

fn keyed_by_sender() -> QueueSpec {
    spec(|spec| spec.last_value = Some("message.from".into()))
}

async fn set(user: &mut User, values: &[&str]) {
    for value in values {
        user.publish(Parts { from: &value[..1], ..to_queue("q", value) }).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_message_replaces_the_waiting_one_with_its_key_and_joins_the_tail() {
    let mut world = World::with(keyed_by_sender()).await;
    set(&mut world.user(), &["a1", "b1", "c1", "a2"]).await;
    world.crash().await;
    set(&mut world.user(), &["b2"]).await;
    assert_eq!(world.user().drain("q").await, ["c1", "a2", "b2"]);
    assert_eq!(world.removed("q", Reason::Superseded).await, 2);
}

#[tokio::test(start_paused = true)]
async fn only_backlog_collapses() {
    let world = World::with(keyed_by_sender()).await;
    let mut user = world.user();
    let consumer = user.consume("q", 2).await;
    user.send("q", &numbers(0..5)).await;
    let first = user.received().await;
    user.settle(consumer, &first, Settlement::Ack).await;
    assert_eq!((bodies(&first), bodies(&user.received().await)), (numbers(0..2), numbers(4..5)));
}

#[tokio::test(start_paused = true)]
async fn a_returned_message_is_superseded_even_if_the_newer_one_is_done() {
    let mut world = World::with(keyed_by_sender()).await;
    let mut user = world.user();
    set(&mut user, &["a1", "b1"]).await;
    let old = user.pop("q", 2).await;
    set(&mut user, &["a2"]).await;
    assert_eq!(user.drain("q").await, ["a2"]);
    world.crash().await;

    world.user().settle_claims("q", &old, Settlement::Retry).await;

    assert_eq!(world.user().drain("q").await, ["b1"]);
}

#[tokio::test(start_paused = true)]
async fn a_message_without_a_key_is_counted_and_refused_only_if_it_named_the_queue() {
    let expression = "message.headers.properties.'User-Property'.unit";
    let world = World::with(QueueSpec { last_value: Some(expression.into()), ..QueueSpec::collecting("t") }).await;
    let mut user = world.user();
    assert_eq!(user.publish(to_queue("q", "")).await, Err(Refusal::NoKey));
    assert_eq!(user.publish(to_topic("t", "")).await, Ok(Routed::Discarded));
    let keyed = Parts { headers: vec![Header { name: b"unit", value: b"" }], ..to_topic("t", "") };
    assert!(matches!(user.publish(keyed).await, Ok(Routed::Queue(_))));
    assert_eq!((world.ready("q").await, world.removed("q", Reason::NoKey).await), (1, 2));
}

#[tokio::test(start_paused = true)]
async fn replacing_a_value_is_not_refused_by_a_full_queue() {
    let full = |spec: &mut QueueSpec| (spec.max_length, spec.overflow) = (Some(1), Some(Overflow::RejectPublish));
    let world = World::with(QueueSpec { last_value: Some("message.from".into()), ..spec(full) }).await;
    set(&mut world.user(), &["a1", "a2"]).await;
    assert_eq!(world.user().publish(to_queue("q", "another key")).await, Err(Refusal::Full));
}

#[tokio::test(start_paused = true)]
async fn start_up_reads_keys_but_no_bodies_and_gc_frees_what_was_replaced() {
    let mut world = World::with(keyed_by_sender()).await;
    let mut user = world.user();
    let padding = "x".repeat(1000);
    // Each round leaves one value alive in a pack that was written full.
    for round in 0..20 {
        let keys = numbers(round..60);
        for key in &keys {
            user.client.publish(&Parts { from: key, ..to_queue("q", &padding) }, PublishOptions::CONFIRMED).unwrap();
        }
        for _ in &keys {
            user.confirmation().await;
        }
    }
    let read = world.store.bytes_read();
    world.crash().await;
    world.load("q").await;
    assert_eq!(world.ready("q").await, 60);
    assert!(world.store.bytes_read() - read < 50_000 && world.stored_bytes() > 900_000);
    world.crash().await;

    pass(3_600_100).await;

    assert!(world.stored_bytes() < 80_000, "{}", world.stored_bytes());
    let senders: Vec<_> =
        world.user().drain_messages("q").await.iter().map(|got| got.parts().from.to_owned()).collect();
    assert_eq!(senders, numbers(0..60));
}

#[tokio::test(start_paused = true)]
async fn a_value_on_disk_is_replaced_in_any_state_and_leaves_nothing_behind() {
    let backoff = Some(Backoff { first_ms: 3_600_000, max_ms: 3_600_000 });
    let mut world = World::with(QueueSpec { backoff, ..keyed_by_sender() }).await;
    let mut user = world.user();
    set(&mut user, &["a1"]).await;
    let delayed = user.pop("q", 1).await;
    user.settle_claims("q", &delayed, Settlement::Retry).await;
    set(&mut user, &[&"b".repeat(100_000)]).await;
    user.publish(Parts { from: "c", ttl_ms: Some(3_600_000), ..to_queue("q", "c1") }).await.unwrap();
    world.crash().await;

    set(&mut world.user(), &["a2", "b2", "c2"]).await;

    world.crash().await;
    assert_eq!(world.user().drain("q").await, ["a2", "b2", "c2"]);
    assert_eq!((world.stats("q").await.total().count, world.removed("q", Reason::Superseded).await), (0, 3));
    pass(30_000).await;
    let is_left = |key: &[u8]| key[0] == b'b' || key[0] == b'q' && b"pgkwB".contains(&key[9]);
    assert_eq!(world.store.entries().into_iter().find(|(key, _)| is_left(key)), None);
}

#[tokio::test(start_paused = true)]
async fn the_age_of_the_oldest_value_follows_its_replacement() {
    let world = World::with(keyed_by_sender()).await;
    let mut user = world.user();
    set(&mut user, &["a1"]).await;
    pass(10_000).await;
    set(&mut user, &["b1"]).await;
    pass(10_000).await;
    set(&mut user, &["a2"]).await;
    pass(1100).await;
    assert_eq!(world.stats("q").await.oldest, Some(START.plus(10_000)));
}

#[tokio::test(start_paused = true)]
async fn a_held_value_stays_its_holders_to_acknowledge_when_a_newer_one_comes() {
    let world = World::with(keyed_by_sender()).await;
    let mut user = world.user();
    set(&mut user, &["a1"]).await;
    let held = user.pop("q", 1).await;
    set(&mut user, &["a2"]).await;
    assert_eq!(user.settle_claims("q", &held, Settlement::Ack).await, 1);
    assert_eq!((user.drain("q").await, world.removed("q", Reason::Superseded).await), (vec!["a2".into()], 0));
}

#[tokio::test(start_paused = true)]
async fn a_transaction_and_a_dead_letter_replace_a_value_as_a_publish_does() {
    let world = World::with(keyed_by_sender()).await;
    world.declare("brief", dead_lettering_to("q", |spec| spec.message_ttl_ms = Some(0))).await;
    let (mut user, mut transaction) = (world.user(), Transaction::default());
    set(&mut user, &["a1", "b1"]).await;
    transaction.publish(&user.client, &Parts { from: "a", ..to_queue("q", "a2") }, &[]).unwrap();
    user.broker.commit(transaction).await.unwrap();
    user.publish(Parts { from: "b", ..to_queue("brief", "b2") }).await.unwrap();
    pass(1000).await;
    assert_eq!(user.drain("q").await, ["a2", "b2"]);
}

#[tokio::test(start_paused = true)]
async fn a_value_that_is_read_from_disk_before_its_replacement_is_committed_is_not_delivered() {
    let mut world = World::with(keyed_by_sender()).await;
    let mut user = world.user();
    for value in ["a1", "b1", "c1"] {
        user.client.publish(&Parts { from: &value[..1], ..to_queue("q", value) }, PublishOptions::CONFIRMED).unwrap();
    }
    user.events().await;
    world.crash().await;
    let (mut publisher, mut consumer) = (world.user(), world.user());
    set(&mut publisher, &["d1"]).await;

    world.store.inject(Fault::Stall(Duration::from_millis(500)));
    publisher.client.publish(&Parts { from: "a", ..to_queue("q", "a2") }, PublishOptions::CONFIRMED).unwrap();
    publisher.events().await;
    consumer.consume("q", 9).await;
    let mut received = consumer.received().await;
    pass(1000).await;

    received.extend(consumer.received().await);
    assert_eq!(bodies(&received), ["b1", "c1", "d1", "a2"]);
}
