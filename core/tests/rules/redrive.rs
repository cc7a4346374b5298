//! A redrive costs the queue that takes its dead letters back nothing that it has.

use std::time::Duration;

use triq_core::*;
use triq_storage::Fault;

use crate::world::*;

async fn world_with(nodes: usize, edit: impl FnOnce(&mut QueueSpec)) -> World {
    let world = World::cluster(nodes).await;
    world.declare("q", dead_lettering_to("dead", edit)).await;
    world.declare("dead", QueueSpec::default()).await;
    world
}

/// A value's first letter is its sender.
async fn set(user: &mut User, value: &str) {
    user.publish(Parts { from: &value[..1], ..to_queue("q", value) }).await.unwrap();
}

async fn kill(user: &mut User, values: &[impl AsRef<str>]) {
    for value in values {
        set(user, value.as_ref()).await;
        let taken = user.pop("q", 1).await;
        user.settle_claims("q", &taken, Settlement::Reject).await;
    }
    pass(100).await;
}

async fn redrive(world: &World, max: u64) -> u64 {
    let queues = world.broker().queues();
    queues.redrive(&queues.get(DEFAULT_VHOST, "dead").unwrap(), max).await.unwrap()
}

fn keyed_by_sender(spec: &mut QueueSpec) {
    spec.last_value = Some("message.from".into());
}

#[tokio::test(start_paused = true)]
async fn a_dead_letter_stays_if_its_key_has_a_newer_value_in_the_queue_or_among_the_dead() {
    let world = world_with(2, keyed_by_sender).await;
    let mut user = world.user();
    // The newest of b is more than a page behind its oldest.
    let many: Vec<_> = (0..1100).map(|number| format!("b{number}")).collect();
    kill(&mut user, &["a-stale", "c-only"]).await;
    kill(&mut user, &many).await;
    set(&mut user, "a-fresh").await;

    assert_eq!(redrive(&world, u64::MAX).await, 2);

    assert_eq!(user.drain("q").await, ["a-fresh", "c-only", "b1099"]);
    assert_eq!((world.ready("dead").await, world.removed("q", Reason::Superseded).await), (1100, 0));
}

#[tokio::test(start_paused = true)]
async fn a_dead_letter_stays_if_it_would_come_back_without_a_key() {
    let world = world_with(1, keyed_by_sender).await;
    kill(&mut world.user(), &["a"]).await;
    world.update("q", |spec| spec.last_value = Some("message.headers.properties.User-Property.id".into())).await;
    assert_eq!((redrive(&world, 9).await, world.ready("dead").await), (0, 1));
}

#[tokio::test(start_paused = true)]
async fn a_dead_letter_needs_room_in_its_own_shard() {
    let world = world_with(1, |spec| (spec.shards, spec.max_shard_message_count) = (256, Some(1))).await;
    let mut user = world.user();
    kill(&mut user, &["a1", "b1", "a2"]).await;
    assert_eq!(redrive(&world, 9).await, 2);
    assert_eq!(user.drain("q").await, ["a1", "b1"]);
}

#[tokio::test(start_paused = true)]
async fn only_as_many_go_back_as_push_nothing_out() {
    let limits: [fn(&mut QueueSpec); 3] = [
        |spec| spec.max_length = Some(3),
        |spec| spec.max_length_bytes = Some(6),
        |spec| spec.max_shard_message_count = Some(3),
    ];
    for limit in limits {
        let world = world_with(2, limit).await;
        let mut user = world.user();
        kill(&mut user, &["d1", "d2", "d3"]).await;
        user.send("q", &["g1", "g2"]).await;
        assert_eq!((redrive(&world, 9).await, redrive(&world, 9).await), (1, 0));
        assert_eq!(user.drain("q").await, ["g1", "g2", "d1"]);
        assert_eq!(user.drain("dead").await, ["d2", "d3"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_publish_that_overtakes_a_redrive_is_kept() {
    type Rule = fn(&mut QueueSpec);
    let cases: [(Rule, u64); 2] = [(keyed_by_sender, 0), (|spec| spec.max_length = Some(1), 1)];
    for (rule, dead_again) in cases {
        let world = world_with(1, rule).await;
        let mut user = world.user();
        kill(&mut user, &["a-stale"]).await;
        world.store.inject(Fault::Stall(Duration::from_millis(50)));
        let overtake = async {
            pass(10).await;
            set(&mut user, "a-fresh").await;
        };
        assert_eq!(tokio::join!(redrive(&world, 1), overtake).0, 1);
        pass(100).await;
        assert_eq!((user.drain("q").await, world.ready("dead").await), (vec!["a-fresh".into()], dead_again));
    }
}

#[tokio::test(start_paused = true)]
async fn a_redrive_fails_if_a_queue_cannot_be_asked() {
    let mut world = World::alone().await;
    world.declare("q", dead_lettering_to("dead", |_| {})).await;
    world.declare("dead", QueueSpec::default()).await;
    kill(&mut world.user(), &["a"]).await;
    pass(1000).await;
    world.crash().await;
    let queues = world.broker().queues();
    queues.peek(world.id("dead"), MessageId::MIN..=MessageId::MAX, 1).await.unwrap();
    pass(100).await;

    world.store.set_available(false);
    let redriven = queues.redrive(&queues.get(DEFAULT_VHOST, "dead").unwrap(), 9).await;
    assert_eq!(redriven, Err(QueueError::Unavailable));
}
