//! Cached routes: they are kept through changes that do not concern them, and follow every change that does.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use triq_core::topic::Pattern;
use triq_core::*;

use crate::world::*;

/// A subscriber to `devices/#`, whose filter runs once for each route that is looked up.
async fn count_look_ups(world: &World) -> (User, impl Fn() -> usize + use<>) {
    let (mut user, count) = (world.user(), Arc::new(AtomicUsize::new(0)));
    let counted = count.clone();
    let filter: TopicFilter = Arc::new(move |_| counted.fetch_add(1, Ordering::Relaxed) == usize::MAX);
    let pattern = Pattern::from_filter("devices/#").unwrap();
    user.client.subscribe_filtered(0, pattern, SubscribeOptions::default(), Some(filter)).await.unwrap();
    (user, move || count.swap(0, Ordering::Relaxed))
}

/// Publishes to each device's topic, and returns the devices whose topic has a subscriber or a queue.
fn command_devices(publisher: &mut User, devices: usize) -> Vec<usize> {
    let mut is_matched = |device: &usize| {
        let topic = format!("devices/{device}/command");
        publisher.client.publish(&to_topic(&topic, "on"), PublishOptions::default()).unwrap().matched
    };
    (0..devices).filter(&mut is_matched).collect()
}

async fn subscribe(user: &mut User, key: u64, filter: &str) {
    user.client.subscribe(key, Pattern::from_filter(filter).unwrap(), SubscribeOptions::default()).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_publisher_to_many_topics_looks_up_only_the_routes_that_a_change_concerns() {
    let world = World::alone().await;
    let (_counter, look_ups) = count_look_ups(&world).await;
    let (mut publisher, mut subscriber) = (world.user(), world.user());
    for _ in 0..3 {
        command_devices(&mut publisher, 2000);
    }
    look_ups();
    assert!(command_devices(&mut publisher, 2000).is_empty());
    assert_eq!(look_ups(), 0);

    subscribe(&mut subscriber, 1, "devices/7/command").await;
    subscribe(&mut subscriber, 2, "elsewhere/#").await;
    world.declare("q", spec(|spec| spec.topic_filter = Some("devices/9/+".into()))).await;
    assert_eq!(command_devices(&mut publisher, 2000), [7, 9]);
    assert!(look_ups() < 10);

    subscriber.client.unsubscribe(1);
    world.broker().queues().delete(world.id("q"), DeleteIf::default()).await.unwrap();
    assert!(command_devices(&mut publisher, 2000).is_empty());
    assert!(look_ups() < 10);

    subscribe(&mut subscriber, 3, "+/+/command").await;
    assert_eq!(command_devices(&mut publisher, 2000).len(), 2000);
}

#[tokio::test(start_paused = true)]
async fn a_publisher_keeps_a_bounded_number_of_routes() {
    let world = World::alone().await;
    let (_counter, look_ups) = count_look_ups(&world).await;
    let mut publisher = world.user();
    command_devices(&mut publisher, 30_000);
    look_ups();
    command_devices(&mut publisher, 30_000);
    assert!((10_000..26_000).contains(&look_ups()));
}

#[tokio::test(start_paused = true)]
async fn a_cached_route_follows_subscriptions_on_another_node() {
    let world = World::cluster(2).await;
    let (mut publisher, mut subscriber) = (world.user_on(0), world.user_on(1));
    for _ in 0..3 {
        command_devices(&mut publisher, 200);
    }
    subscribe(&mut subscriber, 1, "devices/150/#").await;
    assert_eq!(command_devices(&mut publisher, 200), [150]);
    drop(subscriber);
    pass(100).await;
    assert!(command_devices(&mut publisher, 200).is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_cached_route_follows_each_exchange_and_queue_on_its_way() {
    let world = World::with(QueueSpec::default()).await;
    let (topology, mut publisher) = (world.broker().topology(), world.user());
    let mut is_matched = |address: &Address<'_>| {
        let parts = Parts { address: address.clone(), ..to_queue("", "") };
        publisher.client.publish(&parts, PublishOptions::default()).map(|accepted| accepted.matched)
    };
    let to_front = Address::Exchange { exchange: "front", key: b"a.b", also: Vec::new() };
    let front = Exchange::new(DEFAULT_VHOST, "front", ExchangeKind::Direct);
    topology.declare_exchange(Exchange { alternate: Some("spare".into()), ..front }).await.unwrap();
    assert_eq!(is_matched(&to_front), Ok(false));

    topology.declare_exchange(Exchange::new(DEFAULT_VHOST, "spare", ExchangeKind::Topic)).await.unwrap();
    assert_eq!(is_matched(&to_front), Ok(false));
    let (source, matching) = ("spare".into(), Matching::Key(ExchangeKind::Topic));
    topology.bind(Binding { source, matching, ..Binding::filter(DEFAULT_VHOST, "q", "a.*") }).await.unwrap();
    assert_eq!(is_matched(&to_front), Ok(true));
    topology.delete_exchange(DEFAULT_VHOST, "spare", false).await.unwrap();
    assert_eq!(is_matched(&to_front), Ok(false));
    topology.delete_exchange(DEFAULT_VHOST, "front", false).await.unwrap();
    assert_eq!(is_matched(&to_front), Err(RouteError::NoExchange));

    assert_eq!(is_matched(&Address::Queue("later")), Ok(false));
    world.declare("later", QueueSpec::default()).await;
    assert_eq!(is_matched(&Address::Queue("later")), Ok(true));
}
