//! De-duplication.

use serde_json::json;
use triq_core::*;

use crate::world::*;

fn with_window(window_ms: u64, mut spec: QueueSpec) -> QueueSpec {
    spec.set_dedup_window_ms(Some(window_ms));
    spec
}

fn with_id<'a>(id: &'a str, body: &'a str) -> Parts<'a> {
    Parts { headers: vec![Header { name: DEDUP_HEADER.as_bytes(), value: id.as_bytes() }], ..to_queue("q", body) }
}

impl World {
    fn stored_records_of_ids(&self) -> usize {
        self.store.entries().iter().filter(|(key, _)| testing::kinds_of_key(key).contains(&"q u".into())).count()
    }
}

#[tokio::test(start_paused = true)]
async fn a_repeat_within_the_window_gets_the_first_id_even_after_a_crash() {
    for kind in [QueueSpec::default(), QueueSpec::stream()] {
        let mut world = World::with(with_window(100_000, kind)).await;
        let first = world.user().publish(with_id("a", "first")).await;
        world.broker().queues().purge(world.id("q")).await.unwrap();
        world.crash().await;
        pass(99_000).await;
        assert_eq!(world.user().publish(with_id("a", "again")).await, first);
        world.user().send("q", &["no id", "no id"]).await;
        let stats = world.stats("q").await;
        assert_eq!((stats.ready.count, stats.counters.duplicates()), (2, 1));
        pass(1100).await;
        assert_ne!(world.user().publish(with_id("a", "anew")).await, first);
        pass(101_000).await;
        assert_eq!(world.stored_records_of_ids(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_repeat_is_known_on_another_node_after_a_takeover_and_in_a_transaction() {
    let world = World::cluster(3).await;
    world.declare("q", with_window(600_000, QueueSpec::default())).await;
    let owner = world.owner_of("q");
    world.user_on(owner).publish(with_id("a", "first")).await.unwrap();
    world.nodes[owner].halt();
    pass(20_000).await;
    let (mut user, mut transaction) = (world.user(), Transaction::default());
    for (id, body) in [("a", "again"), ("b", "other"), ("b", "again")] {
        transaction
            .publish_marked(&user.client, &to_queue("q", body), &[], Marks::default().with_message_id(id.as_bytes()))
            .unwrap();
    }
    world.broker().commit(transaction).await.unwrap();
    assert_eq!(user.drain("q").await, ["first", "other"]);
}

#[tokio::test(start_paused = true)]
async fn a_refused_message_and_a_dead_letter_that_comes_round_are_no_repeats() {
    let full =
        dead_lettering_to("q", |spec| (spec.max_length, spec.overflow) = (Some(1), Some(Overflow::RejectPublish)));
    let world = World::with(with_window(60_000, full)).await;
    let mut user = world.user();
    user.publish(with_id("a", "a")).await.unwrap();
    assert_eq!(user.publish(with_id("b", "b")).await, Err(Refusal::Full));
    let taken = user.pop("q", 1).await;
    user.settle_claims("q", &taken, Settlement::Reject).await;
    pass(10).await;
    assert_eq!(user.drain("q").await, ["a"]);
    user.publish(with_id("b", "b")).await.unwrap();
    assert_eq!(user.drain("q").await, ["b"]);
}

#[tokio::test(start_paused = true)]
async fn a_key_expression_gives_the_id_and_a_policy_the_window() {
    let mut by_body = with_window(60_000, QueueSpec::default());
    by_body.set_dedup_key(Some("message.payload"));
    let world = World::with(QueueSpec::default()).await;
    world.declare("by-body", by_body).await;
    let mut user = world.user();
    user.send("by-body", &["a", "b", "a"]).await;
    assert_eq!(user.drain("by-body").await, ["a", "b"]);

    let definition = serde_json::from_value(json!({ "dedup-window": 60_000 })).unwrap();
    let (vhost, name, pattern) = (DEFAULT_VHOST.into(), "p".into(), "^q$".into());
    world
        .broker()
        .topology()
        .set_policy(Policy { vhost, name, pattern, apply_to: ApplyTo::All, priority: 0, definition })
        .await
        .unwrap();
    for body in ["first", "again"] {
        user.publish(with_id("a", body)).await.unwrap();
    }
    world.broker().topology().delete_policy(DEFAULT_VHOST, "p").await.unwrap();
    user.publish(with_id("a", "unruled")).await.unwrap();
    assert_eq!(user.drain("q").await, ["first", "unruled"]);
    assert_eq!(world.stored_records_of_ids(), 1);
}

#[tokio::test(start_paused = true)]
async fn only_so_many_ids_are_remembered() {
    let arguments = serde_json::from_value(json!({ "x-message-deduplication": true, "x-cache-size": 80 })).unwrap();
    let mut world = World::with(QueueSpec { arguments, ..QueueSpec::default() }).await;
    for id in numbers(0..300) {
        world.user().publish(with_id(&id, &id)).await.unwrap();
    }
    world.user().drain("q").await;
    world.crash().await;
    assert!((80..=90).contains(&world.broker().queues().details(world.id("q")).await.unwrap().remembered_ids));
    assert!(world.stored_records_of_ids() <= 90);
    for id in ["220", "299", "200"] {
        world.user().publish(with_id(id, id)).await.unwrap();
    }
    assert_eq!(world.user().drain("q").await, ["200"]);
}

#[tokio::test(start_paused = true)]
async fn the_window_runs_by_the_clock_whatever_ids_a_sender_chooses() {
    for ms in [1, START.0 * 2] {
        let mut world = World::with(with_window(10_000, QueueSpec::default().keeping_acknowledged())).await;
        for (wait_ms, length) in [(0, 1), (9000, 1), (2000, 2)] {
            world.crash().await;
            pass(wait_ms).await;
            let (mut user, marks) = (world.user(), Marks::default().with_wanted_id(WantedId::At(Timestamp(ms))));
            user.client.publish_marked(&with_id("a", "x"), PublishOptions::CONFIRMED, marks).unwrap();
            user.confirmation().await.verdict().unwrap();
            assert_eq!(world.ready("q").await, length, "{ms} after {wait_ms}");
        }
    }
}
