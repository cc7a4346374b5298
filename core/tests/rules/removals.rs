//! Removing a definition that more depends on than one commit could hold.

use triq_core::*;

use crate::world::*;

/// Far less than the definitions of these tests take.
const BATCH_BYTES: usize = 200_000;

fn binding(source: &str, target: Target, key: &str) -> Binding {
    let matching = Matching::Key(ExchangeKind::Direct);
    Binding { source: source.into(), target, matching, ..Binding::filter(DEFAULT_VHOST, "", key) }
}

async fn bind_many(world: &World, source: &str, queues: &[String], each: usize) {
    let keys = numbers(0..each);
    let bindings =
        queues.iter().flat_map(|queue| keys.iter().map(|key| binding(source, Target::Queue(queue.clone()), key)));
    world.broker().topology().import(Import { bindings: bindings.collect(), ..Import::default() }).await.unwrap();
}

fn stored_bindings(world: &World) -> usize {
    world.store.entries().iter().filter(|(key, _)| key.starts_with(&[b'D', 60])).count()
}

fn listed_bindings(world: &World, source: &str) -> usize {
    world.broker().definitions().bindings_from(DEFAULT_VHOST, source).count()
}

async fn with_small_batches(world: World) -> World {
    world.store.set_batch_bytes_max(BATCH_BYTES);
    world
}

#[tokio::test(start_paused = true)]
async fn a_node_starts_however_many_bindings_its_transient_queues_had() {
    let mut world = with_small_batches(World::with(QueueSpec::default()).await).await;
    world.user().send("q", &["precious"]).await;
    let transient = numbers(0..20);
    for name in &transient {
        world.declare(name, spec(|spec| spec.durable = false)).await;
    }
    bind_many(&world, "amq.direct", &transient, 260).await;

    world.crash().await;

    assert!(transient.iter().all(|name| !world.exists(name)));
    assert_eq!(listed_bindings(&world, "amq.direct"), 0);
    assert_eq!(world.user().drain("q").await, ["precious"]);
    pass(10_000).await;
    assert_eq!((stored_bindings(&world), world.store.batches_refused()), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_queue_goes_at_once_and_its_bindings_are_cleared_even_across_a_crash() {
    let mut world = with_small_batches(World::with(QueueSpec::default()).await).await;
    bind_many(&world, "amq.direct", &["q".into()], 5000).await;

    world.broker().queues().delete(world.id("q"), DeleteIf::default()).await.unwrap();
    assert!(!world.exists("q") && listed_bindings(&world, "amq.direct") == 0);
    assert!(stored_bindings(&world) > 4000, "they cannot all have fitted");
    world.crash().await;

    assert!(!world.exists("q") && listed_bindings(&world, "amq.direct") == 0);
    pass(10_000).await;
    assert_eq!((stored_bindings(&world), world.store.batches_refused()), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_name_that_is_declared_again_inherits_no_binding() {
    let world = with_small_batches(World::cluster(2).await).await;
    let (topology, exchange) = (world.nodes[1].topology(), Exchange::new(DEFAULT_VHOST, "x", ExchangeKind::Direct));
    world.declare("q", QueueSpec::default()).await;
    topology.declare_exchange(exchange.clone()).await.unwrap();

    bind_many(&world, "x", &["q".into()], 3000).await;
    assert!(topology.delete_exchange(DEFAULT_VHOST, "x", false).await.unwrap());
    assert!(topology.declare_exchange(exchange).await.unwrap());
    assert_eq!((listed_bindings(&world, "x"), stored_bindings(&world)), (0, 0));

    bind_many(&world, "x", &["q".into()], 3000).await;
    world.broker().queues().delete(world.id("q"), DeleteIf::default()).await.unwrap();
    world.declare("q", QueueSpec::default()).await;
    assert_eq!((listed_bindings(&world, "x"), stored_bindings(&world), world.store.batches_refused()), (0, 0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_binding_that_awaits_clearing_does_not_keep_a_message_from_the_alternate_exchange() {
    let world = with_small_batches(World::with(QueueSpec::default()).await).await;
    let exchange = Exchange::new(DEFAULT_VHOST, "x", ExchangeKind::Direct);
    let topology = world.broker().topology();
    topology.declare_exchange(Exchange { alternate: Some("amq.fanout".into()), ..exchange }).await.unwrap();
    world.declare("rest", QueueSpec::default()).await;
    topology.bind(binding("amq.fanout", Target::Queue("rest".into()), "")).await.unwrap();
    bind_many(&world, "x", &["q".into()], 1000).await;

    world.broker().queues().delete(world.id("q"), DeleteIf::default()).await.unwrap();
    let mut user = world.user();
    for key in numbers(0..1000) {
        let address = Address::Exchange { exchange: "x", key: key.as_bytes(), also: Vec::new() };
        assert!(
            user.client.publish(&Parts { address, ..to_queue("", "") }, PublishOptions::default()).unwrap().matched
        );
    }
    assert!(stored_bindings(&world) > 500, "they must not have been cleared yet");
}

#[tokio::test(start_paused = true)]
async fn a_dead_node_is_evicted_however_large_its_exclusive_queues_are() {
    let world = with_small_batches(World::cluster(2).await).await;
    world.declare("q", QueueSpec::default()).await;
    world.user().send("q", &["waiting"]).await;
    let dead = world.owner_of("q");
    let owner = world.user_on(dead);
    for name in numbers(0..300) {
        let exclusive = spec(|spec| {
            spec.exclusive_to = Some(owner.client.id());
            spec.arguments.insert("note".into(), "x".repeat(2000).into());
        });
        world.nodes[dead].queues().declare(DEFAULT_VHOST, &name, exclusive).await.unwrap();
    }

    world.nodes[dead].halt();
    pass(7000).await;

    assert_eq!(world.user().drain("q").await, ["waiting"]);
    let definitions = world.broker().definitions();
    assert_eq!((definitions.nodes().count(), definitions.queues().count(), world.store.batches_refused()), (1, 1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_client_takes_all_its_exclusive_queues_with_it_in_few_changes() {
    let world = with_small_batches(World::alone().await).await;
    let owner = world.user();
    for name in numbers(0..500) {
        world.declare(&name, spec(|spec| spec.exclusive_to = Some(owner.client.id()))).await;
    }
    let before = world.broker().definitions().version();

    owner.client.close().await;

    let definitions = world.broker().definitions();
    assert_eq!((definitions.queues().count(), world.store.batches_refused()), (0, 0));
    assert!(definitions.version() - before < 30);
}

#[tokio::test(start_paused = true)]
async fn a_long_chain_of_auto_delete_exchanges_goes_with_its_last_binding() {
    let world = with_small_batches(World::with(QueueSpec::default()).await).await;
    let names = numbers(0..2000);
    let exchange =
        |name: &String| Exchange { auto_delete: true, ..Exchange::new(DEFAULT_VHOST, name, ExchangeKind::Direct) };
    let links = names.windows(2).map(|pair| binding(&pair[1], Target::Exchange(pair[0].clone()), ""));
    let bindings = links.chain([binding("0", Target::Queue("q".into()), "")]).collect();
    let import = Import { exchanges: names.iter().map(exchange).collect(), bindings, ..Import::default() };
    world.broker().topology().import(import).await.unwrap();

    world.broker().queues().delete(world.id("q"), DeleteIf::default()).await.unwrap();
    pass(10_000).await;

    assert!(names.iter().all(|name| world.broker().topology().exchange(DEFAULT_VHOST, name).is_none()));
    assert_eq!((stored_bindings(&world), world.store.batches_refused()), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_virtual_host_takes_its_strings_and_its_retained_and_delayed_messages_with_it() {
    let world = World::alone().await;
    let broker = world.broker();
    for vhost in ["gone", "gone2"] {
        broker.topology().add_vhost(vhost).await.unwrap();
        let mut writes = StringTransaction::default();
        for name in numbers(0..300) {
            writes.write(vhost, name.as_bytes(), Some(StoredString { value: "v".into(), expires_at: None })).unwrap();
        }
        broker.commit(writes.transaction).await.unwrap();
        let message = Message::new(&Parts { retain: true, ..to_topic("a/b", "m") });
        let mut publisher =
            session::Publisher::new(broker, Identity { vhost: vhost.into(), ..Identity::new(Protocol::Mqtt) });
        publisher.publish(vec![(message.clone(), None), (message, Some(60))]).await.unwrap();
    }

    assert_eq!(broker.topology().delete_vhost("gone").await, Ok(true));
    broker.topology().add_vhost("gone").await.unwrap();

    for (vhost, expected) in [("gone", [0, 0, 0]), ("gone2", [300, 1, 1])] {
        let strings = broker.strings().names(vhost, 0, 1000).await.unwrap().0;
        let retained = broker.retained_messages().page(vhost, None, None).await.unwrap().0;
        let delayed = broker.delayed_messages().page(vhost, None).await.unwrap().messages;
        assert_eq!([strings.len(), retained.len(), delayed.len()], expected);
    }
}
