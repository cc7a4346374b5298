//! The stored layout: packs, backlog on disk, blobs, and what is left when all is gone.

use triq_core::*;
use triq_storage::{Batch, Store};

use crate::world::*;

/// Long enough for the janitor to clear a queue, and then the blobs that it held.
const SWEPT_MS: u64 = 30_000;

#[tokio::test(start_paused = true)]
async fn a_batch_is_a_few_keys_in_one_commit_and_leaves_nothing_behind() {
    let world = World::with(QueueSpec::default()).await;
    let mut user = world.user();
    user.send("q", &["warm-up"]).await;
    user.drain("q").await;
    let (commits, keys) = (world.store.commits(), world.store.entries().len());
    user.send("q", &numbers(0..2000)).await;
    assert_eq!((world.store.commits() - commits, world.store.entries().len() - keys), (1, 3));
    assert_eq!(user.drain("q").await, numbers(0..2000));
    assert_eq!(world.store.entries().len(), keys);
}

#[tokio::test(start_paused = true)]
async fn start_up_reads_no_backlog_and_a_take_reads_only_the_head() {
    let mut world = World::with(QueueSpec::default()).await;
    let all: Vec<String> = (0..10_000).map(|number| format!("{number:0500}")).collect();
    world.user().send("q", &all).await;
    let read = world.store.bytes_read();
    world.crash().await;
    let stats = world.stats("q").await;
    assert_eq!((stats.ready, stats.oldest), (Tally { count: 10_000, bytes: 5_000_000 }, Some(START)));
    assert!(world.store.bytes_read() - read < 5_000);
    let first = world.user().pop("q", 1).await;
    assert!(world.store.bytes_read() - read < 400_000);
    assert_eq!([bodies(&first), world.user().drain("q").await].concat(), all);
}

#[tokio::test(start_paused = true)]
async fn purge_spares_what_is_held_and_clears_the_disk() {
    for with_blob in [false, true] {
        let mut world = World::with(spec(|spec| spec.backoff = Some(Backoff { first_ms: 5000, max_ms: 5000 }))).await;
        let mut user = world.user();
        user.send("q", &numbers(0..10_000)).await;
        user.send("q", &["x".repeat(if with_blob { 200_000 } else { 1 })]).await;
        let taken = user.pop("q", 2).await;
        user.settle_claims("q", &taken[1..], Settlement::Retry).await;
        world.crash().await;

        assert_eq!(world.broker().queues().purge(world.id("q")).await, Ok(10_000));

        world.user().send("q", &["after"]).await;
        world.crash().await;
        pass(SWEPT_MS + 6000).await;
        assert!(world.stored_bytes() < 4000, "{}", world.stored_bytes());
        assert_eq!(world.user().drain("q").await, ["0", "after"]);
        assert_eq!(world.removed("q", Reason::Purged).await, 10_000);
    }
}

#[tokio::test(start_paused = true)]
async fn peek_goes_by_id_across_priorities_and_spends_nothing() {
    let mut world = World::with(spec(|spec| spec.max_priority = 2)).await;
    let mut user = world.user();
    for (number, body) in numbers(0..30).iter().enumerate() {
        user.publish(Parts { priority: number as u8 % 3, ..to_queue("q", body) }).await.unwrap();
    }
    world.crash().await;
    let all = world.broker().queues().peek(world.id("q"), MessageId::MIN..=MessageId::MAX, 100).await.unwrap();
    assert_eq!(bodies(&all), numbers(0..30));
    assert_eq!(
        bodies(&world.broker().queues().peek(world.id("q"), all[10].id..=all[20].id, 5).await.unwrap()),
        numbers(10..15)
    );
    assert!(world.user().drain_messages("q").await.iter().all(|delivery| !delivery.redelivered));
}

#[tokio::test(start_paused = true)]
async fn a_large_body_is_stored_once_for_all_its_queues_and_goes_with_the_last() {
    let mut world = World::alone().await;
    for queue in ["acked", "deleted", "last"] {
        world.declare(queue, spec(|spec| spec.topic_filter = Some("t".into()))).await;
    }
    let large: String = (0..400_000).map(|number| format!("{number:010}")).collect();
    world.user().publish(to_topic("t", &large)).await.unwrap();
    world.crash().await;
    assert_eq!(world.user().drain("acked").await, std::slice::from_ref(&large));
    world.broker().queues().delete(world.id("deleted"), DeleteIf::default()).await.unwrap();
    pass(SWEPT_MS).await;
    assert!((4_000_000..4_020_000).contains(&world.stored_bytes()));
    let mut user = world.user();
    let consumer = user.consume("last", 1).await;
    let got = user.received().await;
    assert_eq!(bodies(&got), [large]);
    user.settle(consumer, &got, Settlement::Ack).await;
    pass(SWEPT_MS).await;
    assert!(world.stored_bytes() < 5000);
}

#[tokio::test(start_paused = true)]
async fn a_blob_that_a_crash_left_half_written_is_swept() {
    let mut world = World::with(QueueSpec::default()).await;
    let mut user = world.user();
    pass(100).await;
    world.store.inject(triq_storage::Fault::Stall(std::time::Duration::from_secs(1)));
    user.client.publish(&to_queue("q", &"x".repeat(3_000_000)), PublishOptions::CONFIRMED).unwrap();
    assert!(tokio::time::timeout(std::time::Duration::from_millis(10), user.client.flush()).await.is_err());
    assert!(world.stored_bytes() > 1_000_000);
    world.crash().await;
    pass(SWEPT_MS).await;
    assert!(world.stored_bytes() < 5000);
}

#[tokio::test(start_paused = true)]
async fn a_blob_is_swept_whose_write_lands_after_its_client_has_gone() {
    let world = World::with(QueueSpec::default()).await;
    let mut user = world.user();
    pass(100).await;
    world.store.inject(triq_storage::Fault::UnknownLate);
    user.client.publish(&to_queue("q", &"x".repeat(100_000)), PublishOptions::CONFIRMED).unwrap();
    assert!(tokio::time::timeout(std::time::Duration::from_millis(1), user.client.flush()).await.is_err());
    drop(user);
    pass(100).await;
    assert!(world.stored_bytes() > 100_000);
    pass(30_000 + SWEPT_MS).await;
    assert!(world.stored_bytes() < 5000);
}

#[tokio::test(start_paused = true)]
async fn a_newer_format_is_refused_by_name() {
    let world = World::alone().await;
    world.nodes[0].halt();
    let mut batch = Batch::default();
    batch.put("F", "3");
    world.store.commit(batch).await.unwrap();
    let refusal = Broker::start(world.options()).await.err().unwrap().to_string();
    assert!(refusal.contains("format version 3"), "{refusal}");
}

#[tokio::test(start_paused = true)]
async fn an_older_format_is_marked_so_that_the_older_version_refuses_it() {
    let world = World::alone().await;
    world.nodes[0].halt();
    let mut batch = Batch::default();
    batch.put("F", "1");
    world.store.commit(batch).await.unwrap();
    Broker::start(world.options()).await.unwrap();
    assert_eq!(world.store.get(b"F").await.unwrap().unwrap(), "2");
}

#[tokio::test(start_paused = true)]
async fn the_bodies_of_much_that_is_held_stay_on_disk_until_they_are_needed() {
    let world = World::with(dead_lettering_to("dead", |_| {})).await;
    world.declare("dead", QueueSpec::default()).await;
    let (mut user, all) = (world.user(), (0..1200).map(|number| format!("{number:020000}")).collect::<Vec<_>>());
    let consumer = user.consume_with("q", ConsumeOptions::default()).await;
    let mut held = Vec::new();
    for some in all.chunks(100) {
        user.send("q", some).await;
        held.extend(user.received().await);
    }
    user.client.cancel(consumer).await;
    let read = world.store.bytes_read();

    user.settle(consumer, &held[..100], Settlement::Ack).await;
    assert_eq!((world.stats("q").await.unacked.count, world.store.bytes_read()), (1100, read));

    user.settle(consumer, &held[100..200], Settlement::Reject).await;
    user.settle(consumer, &held[200..], Settlement::Retry).await;
    assert!(user.drain("q").await == all[200..] && user.drain("dead").await == all[100..200]);
    assert!(world.store.bytes_read() - read > 12 << 20);
}

#[tokio::test(start_paused = true)]
async fn held_messages_that_are_all_headers_stay_on_disk_too_even_after_a_peek() {
    let world = World::with(QueueSpec::default()).await;
    let (mut user, bulk) = (world.user(), [7; 20_000]);
    user.consume_with("q", ConsumeOptions::default()).await;
    for _ in 0..2000 {
        user.publish(Parts { native: &bulk, ..to_queue("q", "") }).await.unwrap();
    }
    assert_eq!(user.received().await.len(), 2000);

    for _ in 0..2 {
        let (read, mut from) = (world.store.bytes_read(), MessageId::MIN);
        while let Some(last) =
            world.broker().queues().peek(world.id("q"), from..=MessageId::MAX, 100).await.unwrap().last()
        {
            from = last.id.next();
        }
        assert!(world.store.bytes_read() - read > 20 << 20);
    }
}

#[tokio::test(start_paused = true)]
async fn peek_newest_reads_only_the_end_of_a_backlog() {
    let mut world = World::with(QueueSpec::default()).await;
    let all: Vec<String> = (0..10_000).map(|number| format!("{number:0500}")).collect();
    world.user().send("q", &all).await;
    world.crash().await;
    let (queues, read) = (world.broker().queues(), world.store.bytes_read());

    let last = queues.peek_newest(world.id("q"), MessageId::MIN..=MessageId::MAX, 10, true).await.unwrap();
    let before = queues.peek_newest(world.id("q"), MessageId::MIN..=last[0].id.previous(), 200, true).await.unwrap();

    assert!(bodies(&last) == all[9990..] && bodies(&before) == all[9790..9990]);
    assert!(world.store.bytes_read() - read < 250_000);
}

#[tokio::test(start_paused = true)]
async fn peek_newest_goes_by_id_across_priorities_from_any_id_with_no_memory_to_spare() {
    let mut world = World::with(spec(|spec| spec.max_priority = 2)).await;
    let mut user = world.user();
    for (number, body) in numbers(0..60).iter().enumerate() {
        let parts = Parts { priority: number as u8 % 3, ..to_queue("q", body) };
        user.client.publish(&parts, PublishOptions::CONFIRMED).unwrap();
        if number % 10 == 9 {
            user.events().await;
        }
    }
    let held = user.pop("q", 1).await;
    world.crash().await;
    world.broker().set_resources(Resources { memory_limit: Some(0), ..Resources::default() });
    let (queues, id) = (world.broker().queues(), world.id("q"));
    let all = queues.peek(id, MessageId::MIN..=MessageId::MAX, 100).await.unwrap();

    for end in 0..60 {
        let newest = queues.peek_newest(id, all[1].id..=all[end].id, 15, false).await.unwrap();
        assert_eq!(bodies(&newest), numbers(end.saturating_sub(14).max(1)..end + 1));
    }
    let ready = queues.peek_newest(id, MessageId::MIN..=all[4].id, 15, true).await.unwrap();
    assert_eq!((bodies(&held), bodies(&ready).concat()), (numbers(2..3), "0134".into()));
}

#[tokio::test(start_paused = true)]
async fn a_purge_does_not_read_what_it_deletes() {
    let mut world = World::with(QueueSpec::default()).await;
    world.user().send("q", &vec!["x".repeat(1000); 1000]).await;
    world.crash().await;
    let before = world.store.bytes_read();
    assert_eq!(world.broker().queues().purge(world.id("q")).await, Ok(1000));
    assert!(world.store.bytes_read() - before < 100_000);
}
