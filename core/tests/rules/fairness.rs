//! One sender's flood, and what it costs everyone else.

use std::time::Duration;

use tokio::time::Instant;
use triq_core::session::Publisher;
use triq_core::topic::Pattern;
use triq_core::*;
use triq_storage::Fault;

use crate::world::*;

async fn delay(world: &World, from: &str, queue: &str, bodies: &[String], delay_s: u32) {
    let delayed = |body: &String| (Message::new(&Parts { from, qos: 1, ..to_queue(queue, body) }), Some(delay_s));
    let mut publisher = Publisher::new(world.broker(), Identity::new(Protocol::Mqtt));
    publisher.publish(bodies.iter().map(delayed).collect()).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_delayed_messages_keeps_its_order_and_makes_nobody_else_late() {
    let world = World::with(QueueSpec::default()).await;
    world.declare("flood", QueueSpec::default()).await;
    let (began, flood) = (Instant::now(), numbers(0..20_000));
    delay(&world, "busy", "flood", &flood, 10).await;
    delay(&world, "quiet", "q", &numbers(0..1), 11).await;
    pass(9900).await;
    // At this pace the flood takes several seconds.
    (0..1000).for_each(|_| world.store.inject(Fault::Stall(Duration::from_millis(15))));

    tokio::time::sleep_until(began + Duration::from_millis(11_250)).await;
    assert_eq!(world.ready("q").await, 1);
    assert!(world.ready("flood").await < 10_000);

    pass(30_000).await;
    assert_eq!(world.user().drain("flood").await, flood);
}

#[tokio::test(start_paused = true)]
async fn a_small_burst_of_delayed_messages_does_not_wait_for_another_senders_flood() {
    let world = World::with(QueueSpec::default()).await;
    world.declare("flood", QueueSpec::default()).await;
    let (began, flood, burst) = (Instant::now(), numbers(0..20_000), numbers(0..300));
    delay(&world, "busy", "flood", &flood, 10).await;
    delay(&world, "quiet", "q", &burst, 11).await;
    pass(9900).await;
    (0..1000).for_each(|_| world.store.inject(Fault::Stall(Duration::from_millis(15))));

    tokio::time::sleep_until(began + Duration::from_millis(11_500)).await;
    assert_eq!(world.ready("q").await, 300);
    assert!(world.ready("flood").await < 10_000);

    pass(30_000).await;
    assert_eq!((world.user().drain("q").await, world.user().drain("flood").await), (burst, flood));
}

#[tokio::test(start_paused = true)]
async fn many_floods_of_delayed_messages_each_keep_their_order() {
    let world = World::alone().await;
    let (senders, flood) = (numbers(0..9), numbers(0..600));
    for part in flood.chunks(50) {
        for sender in &senders {
            world.declare(sender, QueueSpec::default()).await;
            delay(&world, sender, sender, part, 10).await;
        }
        pass(1).await;
    }
    pass(9900).await;
    (0..1000).for_each(|_| world.store.inject(Fault::Stall(Duration::from_millis(15))));

    pass(30_000).await;
    for sender in &senders {
        assert_eq!(world.user().drain(sender).await, flood);
    }
}

#[tokio::test(start_paused = true)]
async fn a_publisher_that_cannot_stop_waits_for_its_copies_and_keeps_its_confirmations() {
    let world = World::alone().await;
    for name in numbers(0..200) {
        world.declare(&name, spec(|spec| spec.topic_filter = Some("all".into()))).await;
    }
    let mut user = world.user();
    for _ in 0..600 {
        user.client.publish(&to_topic("all", "x"), PublishOptions::CONFIRMED).unwrap();
        user.client.pace_publishes().await;
        assert!(user.client.has_room());
    }
    assert!(world.ready("199").await > 400);
    for _ in 0..600 {
        assert_eq!(user.confirmation().await.stored, 200);
    }
}

#[tokio::test(start_paused = true)]
async fn a_publisher_runs_out_of_room_by_its_copies_and_not_only_by_its_messages() {
    let world = World::alone().await;
    for name in numbers(0..200) {
        world.declare(&name, spec(|spec| spec.topic_filter = Some("all".into()))).await;
    }
    let (mut user, mut published) = (world.user(), 0);
    while user.client.has_room() {
        user.client.publish(&to_topic("all", "x"), PublishOptions::CONFIRMED).unwrap();
        published += 1;
    }
    assert!(published < 200, "{published} messages, of 200 copies each");
    for _ in 0..published {
        assert_eq!(user.confirmation().await.stored, 200);
    }
    assert!(user.client.has_room());
}

#[tokio::test(start_paused = true)]
async fn subscribers_share_a_burst_and_each_gets_it_in_order() {
    let world = World::alone().await;
    let mut subscribers: Vec<User> = (0..100).map(|_| world.user()).collect();
    for subscriber in &mut subscribers {
        subscriber.client.subscribe(0, Pattern::exactly(b"t"), SubscribeOptions::default()).await.unwrap();
    }
    let (mut publisher, burst) = (world.user(), numbers(0..3000));
    for body in &burst {
        publisher.client.publish(&to_topic("t", body), PublishOptions::default()).unwrap();
    }
    assert!(publisher.client.has_room(), "300,000 copies would have used it up");
    publisher.client.flush().await;
    for subscriber in &mut subscribers {
        assert!(topic_messages(subscriber).eq(burst.iter().cloned()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_client_with_two_subscriptions_gets_each_message_twice_before_the_next() {
    let world = World::alone().await;
    let (mut subscriber, mut publisher) = (world.user(), world.user());
    for key in 0..2 {
        subscriber.client.subscribe(key, Pattern::exactly(b"t"), SubscribeOptions::default()).await.unwrap();
    }
    for body in ["a", "b"] {
        publisher.client.publish(&to_topic("t", body), PublishOptions::default()).unwrap();
    }
    publisher.client.flush().await;
    assert!(topic_messages(&mut subscriber).eq(["a", "a", "b", "b"]));
}

fn topic_messages(user: &mut User) -> impl Iterator<Item = String> {
    std::iter::from_fn(|| user.client.next_event()).map(|event| match event {
        Event::Topic(it) => String::from_utf8_lossy(it.message.parts().body).into(),
        other => panic!("{other:?}"),
    })
}

#[tokio::test(start_paused = true)]
async fn a_publisher_whose_room_went_to_copies_for_subscribers_is_woken_once_they_are_sent() {
    let world = World::alone().await;
    let mut subscribers: Vec<User> = (0..100).map(|_| world.user()).collect();
    for (subscriber, topic) in subscribers.iter_mut().zip([b"a", b"b"].into_iter().cycle()) {
        subscriber.client.subscribe(0, Pattern::exactly(topic), SubscribeOptions::default()).await.unwrap();
    }
    let (mut publisher, mut topics) = (world.user(), ["a", "b"].into_iter().cycle().take(100_000));
    while publisher.client.has_room() {
        let topic = topics.next().expect("the copies are charged");
        publisher.client.publish(&to_topic(topic, "x"), PublishOptions::default()).unwrap();
    }
    publisher.client.flush().await;
    tokio::time::timeout(Duration::from_secs(1), publisher.client.wait()).await.unwrap();
    assert!(publisher.client.has_room());
}
