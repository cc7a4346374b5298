//! Several nodes on one store: ownership, forwarding, and what holds everywhere.

use std::collections::BTreeSet;

use tokio::time::Instant;
use triq_core::topic::Pattern;
use triq_core::*;
use triq_storage::{Batch, Fault, Store};

use crate::gate::Gated;
use crate::world::*;

/// Three nodes and a queue, with the numbers of its owner and of the other two.
async fn three(spec: QueueSpec) -> (World, [usize; 3]) {
    let world = World::cluster(3).await;
    world.declare("q", spec).await;
    let owner = world.owner_of("q");
    (world, [owner, (owner + 1) % 3, (owner + 2) % 3])
}

/// Declares queues until one falls to the first node, and returns its name.
async fn owned_by_the_first(world: &World, spec: QueueSpec) -> String {
    for name in numbers(0..100) {
        world.declare(&name, spec.clone()).await;
        if world.owner_of(&name) == 0 {
            return name;
        }
    }
    panic!("none did");
}

#[tokio::test(start_paused = true)]
async fn a_change_holds_on_every_node_when_its_call_returns() {
    let (world, _) = three(QueueSpec::default()).await;
    assert!(world.nodes.iter().all(|node| node.queues().get(DEFAULT_VHOST, "q").is_some()));
    world.nodes[1].topology().bind(Binding::filter(DEFAULT_VHOST, "q", "t")).await.unwrap();
    assert!(matches!(world.user_on(2).publish(to_topic("t", "")).await, Ok(Routed::Queue(_))));
    world.set("mq.gc_interval", "2h").await;
    assert!(world.nodes.iter().all(|node| node.settings().mq.gc_interval.ms() == 7_200_000));
    world.nodes[2].queues().delete(world.id("q"), DeleteIf::default()).await.unwrap();
    assert!(world.nodes.iter().all(|node| node.queues().get(DEFAULT_VHOST, "q").is_none()));
}

#[tokio::test(start_paused = true)]
async fn nodes_that_declare_the_same_queue_at_once_get_the_same_one() {
    let world = World::cluster(3).await;
    let declared = world.nodes.iter().map(|node| node.queues().declare(DEFAULT_VHOST, "q", QueueSpec::default()));
    let declared = futures_util::future::try_join_all(declared).await.unwrap();
    assert_eq!(declared.iter().filter(|declared| declared.created).count(), 1);
    assert_eq!(declared.iter().map(|declared| declared.queue.id).collect::<BTreeSet<_>>().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn queues_spread_onto_a_node_that_joins_with_their_messages() {
    let mut world = World::cluster(1).await;
    for name in numbers(0..60) {
        world.declare(&name, spec(|spec| spec.durable = name.len() == 2)).await;
        world.user().send(&name, &[&name]).await;
    }
    let joined = world.add_node().await;
    pass(100).await;
    let owned = [0, joined].map(|node| world.nodes[node].queues().owned().len());
    assert!(owned[0] + owned[1] == 60 && owned.iter().all(|count| *count >= 10), "{owned:?}");
    for name in numbers(0..60) {
        assert_eq!(world.user_on(joined).drain(&name).await, [name]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_consumer_outlives_its_queues_owner_and_its_acknowledgements_count() {
    for graceful in [true, false] {
        let (world, [owner, writer, reader]) = three(spec(|spec| spec.max_deliveries = Some(1))).await;
        let (mut writer, mut reader) = (world.user_on(writer), world.user_on(reader));
        writer.send("q", &numbers(0..4)).await;
        let consumer = reader.consume("q", 2).await;
        let held = reader.received().await;
        let began = Instant::now();
        match graceful {
            true => world.nodes[owner].shut_down().await,
            false => world.nodes[owner].halt(),
        }
        reader.settle(consumer, &held[..1], Settlement::Ack).await;
        writer.send("q", &["4"]).await;
        assert!(began.elapsed().as_millis() < if graceful { 1000 } else { 10_000 }, "{:?}", began.elapsed());
        reader.settle(consumer, &held[1..], Settlement::Ack).await;

        let next = reader.received().await;
        assert_eq!((bodies(&next), next[0].redelivered), (numbers(2..4), false));
        let stats = world.stats("q").await;
        assert_eq!((stats.counters.acknowledged, stats.unacked.count, stats.ready.count), (2, 2, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_forwarded_request_whose_answer_is_lost_is_carried_out_once() {
    let (world, [owner, other, _]) = three(QueueSpec::default()).await;
    let mut user = world.user_on(other);
    user.send("q", &["first"]).await;
    world.store.inject(Fault::Stall(std::time::Duration::from_millis(20)));
    user.client.publish(&to_queue("q", "once"), PublishOptions::CONFIRMED).unwrap();
    user.client.take(world.id("q"), claim(1));
    user.client.flush().await;
    pass(10).await;
    world.network.as_ref().unwrap().set_isolated(world.nodes[owner].node_id(), true);
    pass(20).await;
    world.nodes[owner].halt();

    assert!(matches!(user.confirmation().await.verdict(), Ok(Routed::Queue(_))));
    let Ok(Answer::Messages(taken, _)) = user.answer().await else { panic!() };
    assert_eq!((bodies(&taken), user.drain("q").await), (vec!["first".into()], vec!["once".into()]));
}

#[tokio::test(start_paused = true)]
async fn a_dead_nodes_deliveries_return_and_its_exclusive_queues_go() {
    let (world, [_, doomed, other]) = three(QueueSpec::default()).await;
    let mut user = world.user_on(doomed);
    world.declare("mine", spec(|spec| spec.exclusive_to = Some(user.client.id()))).await;
    user.send("q", &["held"]).await;
    user.consume("q", 1).await;
    assert_eq!(user.received().await.len(), 1);
    world.nodes[doomed].halt();
    pass(10_000).await;
    assert_eq!(world.user_on(other).pop("q", 1).await[0].earlier_attempts, 1);
    assert!(!world.exists("mine"));
}

#[tokio::test(start_paused = true)]
async fn an_owner_that_was_paused_past_its_lease_is_shut_out_and_drops_its_clients() {
    let mut world = World::cluster(0).await;
    let gate = Gated::new(world.store.clone());
    world.nodes.push(Broker::start(BrokerOptions { store: gate.clone(), ..world.options() }).await.unwrap());
    world.add_node().await;
    let name = owned_by_the_first(&world, QueueSpec::default()).await;
    let (mut local, mut remote) = (world.user_on(0), world.user_on(1));
    local.send(&name, &["before"]).await;
    gate.set_open(false);
    local.client.publish(&to_queue(&name, "stale"), PublishOptions::CONFIRMED).unwrap();
    local.client.flush().await;
    remote.send(&name, &["during"]).await;

    gate.set_open(true);

    assert_eq!(local.confirmation().await.verdict(), Err(Refusal::Unavailable));
    assert_eq!((world.nodes[0].stopped().await, local.client.closing().await), (Stopped::Evicted, Closing::Failed));
    world.nodes[1].shut_down().await;
    let fresh = world.add_node().await;
    assert_eq!(world.user_on(fresh).drain(&name).await, ["before", "during"]);
}

#[tokio::test(start_paused = true)]
async fn a_node_cut_off_from_its_peers_fails_only_what_needs_them_and_recovers() {
    let (world, [owner, cut_off, _]) = three(QueueSpec::default()).await;
    let (network, id) = (world.network.as_ref().unwrap(), world.nodes[cut_off].node_id());
    network.set_isolated(id, true);
    world.nodes[owner].queues().declare(DEFAULT_VHOST, "new", QueueSpec::default()).await.unwrap();
    assert!(world.nodes[cut_off].queues().get(DEFAULT_VHOST, "new").is_some());
    let mut user = world.user_on(cut_off);
    assert_eq!(user.publish(to_queue("q", "in doubt")).await, Err(Refusal::Unavailable));
    network.set_isolated(id, false);
    pass(1000).await;
    user.send("q", &["after"]).await;
    assert_eq!(user.drain("q").await, ["in doubt", "after"]);
}

#[tokio::test(start_paused = true)]
async fn a_node_is_sent_only_the_topics_that_it_has_subscribers_for() {
    let mut world = World::cluster(3).await;
    let mut listener = world.user_on(1);
    listener.client.subscribe(0, Pattern::from_filter("a/#").unwrap(), SubscribeOptions::default()).await.unwrap();
    let late = world.add_node().await;
    let sent = |node: usize| world.network.as_ref().unwrap().bytes_sent_to(world.nodes[node].node_id()) / 100_000;
    let body = "x".repeat(100_000);
    for (node, topic) in [(0, "a/1"), (0, "b"), (late, "a/2")] {
        world.user_on(node).publish(to_topic(topic, &body)).await.unwrap();
    }
    assert_eq!((listener.events().await.len(), sent(1), sent(2)), (2, 2, 0));
    drop(listener);
    pass(10).await;
    assert_eq!(world.user_on(0).publish(to_topic("a/1", &body)).await, Ok(Routed::Nowhere));
}

#[tokio::test(start_paused = true)]
async fn a_non_durable_queue_moves_with_a_hand_over_and_is_emptied_by_a_crash() {
    let (world, [owner, ..]) = three(spec(|spec| spec.durable = false)).await;
    world.user().send("q", &["small".into(), "large".repeat(100_000)]).await;
    world.nodes[owner].shut_down().await;
    assert_eq!(world.ready("q").await, 2);
    world.nodes[world.owner_of("q")].halt();
    assert_eq!(world.ready("q").await, 0);
    pass(30_000).await;
    assert!(world.stored_bytes() < 20_000);
}

#[tokio::test(start_paused = true)]
async fn a_hand_over_does_not_expire_a_queue_whose_consumer_is_elsewhere() {
    let (world, [owner, other, _]) = three(spec(|spec| (spec.auto_delete, spec.expires_ms) = (true, Some(1000)))).await;
    let mut user = world.user_on(other);
    let consumer = user.consume("q", 1).await;
    pass(100).await;
    world.nodes[owner].halt();
    pass(20_000).await;
    assert_eq!(world.stats("q").await.consumers, 1);
    user.client.cancel(consumer).await;
    assert!(!world.exists("q"));
}

#[tokio::test(start_paused = true)]
#[expect(deprecated)]
async fn calls_and_kicks_reach_other_nodes() {
    let world = World::cluster(3).await;
    for node in &world.nodes[..2] {
        node.answer_calls("echo", |_, request| async move { request });
    }
    assert_eq!(
        world.nodes[0].call_all("echo", "hello".into()).await.iter().map(|(_, answer)| &answer[..]).collect::<Vec<_>>(),
        [b"hello"; 2]
    );
    let user = world.user_on(2);
    world.nodes[0].kick(user.client.id());
    assert_eq!(user.client.closing().await, Closing::Kicked);
}

#[tokio::test(start_paused = true)]
async fn a_take_that_is_asked_to_stop_ends_even_if_its_queue_cannot_be_reached() {
    let (world, [_, cut_off, _]) = three(QueueSpec::default()).await;
    let mut user = world.user_on(cut_off);
    let ticket = user.client.take(world.id("q"), Take { wait: true, ..claim(1) });
    assert!(user.events().await.is_empty());
    world.network.as_ref().unwrap().set_isolated(world.nodes[cut_off].node_id(), true);
    user.client.stop_waiting(ticket);
    assert!(matches!(user.answer().await, Err(QueueError::Unavailable)));
}

#[tokio::test(start_paused = true)]
async fn an_evicted_owner_commits_nothing_even_before_its_queue_is_claimed() {
    let (world, [owner, ..]) = three(QueueSpec::default()).await;
    let mut user = world.user_on(owner);
    user.send("q", &["before"]).await;
    // What an eviction does first, in the store, before any node has acted on it.
    let mut eviction = Batch::default();
    eviction.delete([&b"n"[..], &world.nodes[owner].node_id().0.to_be_bytes(), b"a"].concat());
    world.store.commit(eviction).await.unwrap();
    assert_eq!(user.publish(to_queue("q", "after")).await, Err(Refusal::Unavailable));
}

#[tokio::test(start_paused = true)]
async fn a_former_owner_makes_nothing_of_what_it_reads() {
    // One misses a pack that it knows of, and the other finds one in a state that it never counted.
    for last_value in [Some("message.from".to_owned()), None] {
        let mut world = World::cluster(0).await;
        let gate = Gated::new(world.store.clone());
        world.nodes.push(Broker::start(BrokerOptions { store: gate.clone(), ..world.options() }).await.unwrap());
        world.add_node().await;
        let backoff = Some(Backoff { first_ms: 60_000, max_ms: 60_000 });
        let name =
            owned_by_the_first(&world, QueueSpec { last_value: last_value.clone(), backoff, ..spec(|_| {}) }).await;
        let (local, mut remote) = (world.nodes[0].clone(), world.user_on(1));
        remote.send(&name, &["left on disk"]).await;
        pass(5000).await;
        gate.set_open(false);
        let queue = world.id(&name);
        let peek = tokio::spawn(async move { local.queues().peek(queue, MessageId::MIN..=MessageId::MAX, 1).await });
        pass(10).await;
        let taken = remote.pop(&name, 1).await;
        remote.settle_claims(&name, &taken, last_value.map_or(Settlement::Retry, |_| Settlement::Ack)).await;

        gate.set_open(true);

        assert_eq!(peek.await.unwrap().err(), Some(QueueError::Unavailable));
        assert_eq!(world.nodes[0].stopped().await, Stopped::Evicted);
    }
}

#[tokio::test(start_paused = true)]
async fn a_pack_that_is_missing_under_its_owner_stops_the_node_and_is_named() {
    let world = World::with(spec(|spec| spec.last_value = Some("message.from".into()))).await;
    let mut user = world.user();
    user.send("q", &["left on disk"]).await;
    pass(5000).await;
    let (pack, _) = world.store.entries().into_iter().find(|(key, _)| key[0] == b'q' && key[9] == b'p').unwrap();
    let mut batch = Batch::default();
    batch.delete(pack.clone());
    world.store.commit(batch).await.unwrap();

    user.client.take(world.id("q"), claim(1));

    assert_eq!(user.answer().await.err(), Some(QueueError::Unavailable));
    assert!(world.nodes[0].stopped().await.to_string().contains(&pack.escape_ascii().to_string()));
}

#[tokio::test(start_paused = true)]
async fn no_exclusive_queue_is_made_for_a_client_whose_node_has_left() {
    let world = World::cluster(2).await;
    let departed = world.user_on(0).client.id();
    world.nodes[0].shut_down().await;
    let declared = world.nodes[1].queues().declare(DEFAULT_VHOST, "q", spec(|spec| spec.exclusive_to = Some(departed)));
    assert_eq!((declared.await.err(), world.exists("q")), (Some(DefineError::Unavailable), false));
}

#[tokio::test(start_paused = true)]
async fn credit_that_is_stuck_at_a_node_out_of_reach_does_not_starve_a_queue_within_reach() {
    for size in [Some(100), None] {
        let world = World::cluster(2).await;
        let near = owned_by_the_first(&world, QueueSpec::default()).await;
        let (mut far, mut user) = (None, world.user_on(0));
        for name in numbers(100..120) {
            world.declare(&name, QueueSpec::default()).await;
            far = far.or((world.owner_of(&name) == 1).then_some(name));
        }
        let window = user.client.open_window(size);
        let with_limit = |limit| ConsumeOptions { window: Some(window), limit, ..ConsumeOptions::default() };
        // The ten that have most are out of reach, and an idle one has the rest.
        world.declare("idle", spec(|spec| spec.exclusive_to = Some(user.client.id()))).await;
        assert_eq!(world.owner_of("idle"), 0);
        for _ in 0..10 {
            user.consume_with(far.as_ref().unwrap(), with_limit(size.map(|_| 10))).await;
            user.events().await;
        }
        if size.is_some() {
            user.client.resize_window(window, Some(105));
            user.consume_with("idle", with_limit(Some(5))).await;
        }
        user.send(&near, &["m"]).await;
        world.network.as_ref().unwrap().set_isolated(world.nodes[1].node_id(), true);

        user.consume_with(&near, with_limit(None)).await;

        let delivery =
            user.wait_for(|event| if let Event::Delivery(_, it) = event { Ok(it) } else { Err(event.into()) });
        assert_eq!(body(&delivery.await), "m");
    }
}

#[tokio::test(start_paused = true)]
async fn a_deletion_succeeds_even_if_the_owners_answer_is_lost() {
    let mut counts = BTreeSet::new();
    for cut_after_ms in 0..6 {
        let (world, [_, other, _]) = three(QueueSpec::default()).await;
        world.user().send("q", &["m"]).await;
        let (asker, network) = (&world.nodes[other], world.network.clone().unwrap());
        let cut = async {
            pass(cut_after_ms).await;
            tokio::task::yield_now().await;
            network.cut(asker.node_id());
        };
        let (deleted, ()) = tokio::join!(asker.queues().delete(world.id("q"), DeleteIf::default()), cut);
        counts.insert(deleted.unwrap());
    }
    assert_eq!(counts, BTreeSet::from([0, 1]), "the count is lost with the answer, and only then");
}

#[tokio::test(start_paused = true)]
async fn a_delivery_comes_back_whose_commit_outlasts_its_consumer() {
    let mut world = World::cluster(0).await;
    let gate = Gated::new(world.store.clone());
    world.nodes.push(Broker::start(BrokerOptions { store: gate.clone(), ..world.options() }).await.unwrap());
    let other = world.add_node().await;
    world.set("mq.unload_after", "20ms").await;
    // With a limit on attempts, a delivery waits for its commit.
    let rules = spec(|spec| (spec.max_deliveries, spec.ack_timeout_ms) = (Some(9), 500));
    let name = owned_by_the_first(&world, rules).await;
    let mut consumer = world.user_on(0);
    consumer.send(&name, &["m"]).await;
    consumer.pop(&name, 1).await;
    consumer.consume(&name, 1).await;
    consumer.client.flush().await;
    pass(200).await;

    gate.set_open(false);
    pass(500).await;
    drop(consumer);
    pass(2500).await;
    gate.set_open(true);
    pass(1000).await;

    assert_eq!(world.user_on(other).drain(&name).await, ["m"]);
}
