//! Traces, and the sample of lost messages.

use triq_core::topic::Pattern;
use triq_core::*;

use crate::world::*;

fn filter(edit: impl FnOnce(&mut TraceFilter)) -> TraceFilter {
    let mut filter = TraceFilter::default();
    filter.vhost = DEFAULT_VHOST.into();
    edit(&mut filter);
    filter
}

/// Each as its kind, reason, key and queues.
fn told(page: &TracePage) -> Vec<String> {
    let line = |event: &TraceEvent| {
        let key = event.message.as_ref().map(|message| String::from_utf8_lossy(&message.key));
        let words = [event.kind.name()].into_iter().chain(event.reason.as_deref()).chain(key.as_deref());
        words.chain(event.queues.iter().map(String::as_str)).collect::<Vec<_>>().join(" ")
    };
    page.events.iter().map(line).collect()
}

async fn losses(world: &World) -> Vec<String> {
    pass(100).await;
    told(&world.broker().traces().losses(filter(|_| {})).await.unwrap())
}

#[tokio::test(start_paused = true)]
async fn a_trace_follows_a_message_across_nodes_and_takes_nothing() {
    let world = World::cluster(3).await;
    world.declare("q", dead_lettering_to("dead", |spec| spec.topic_filter = Some("a/#".into()))).await;
    world.declare("dead", QueueSpec::default()).await;
    let wanted = filter(|it| it.queue = Some("q".into()));
    world.nodes[0].traces().follow(1, wanted.clone()).await.unwrap();

    let mut consumer = world.user_on(2);
    world.user_on(1).publish(to_topic("a/b", "hello")).await.unwrap();
    world.user_on(1).publish(to_topic("elsewhere", "")).await.unwrap();
    pass(1).await;
    let taken = consumer.pop("q", 1).await;
    pass(1).await;
    consumer.settle_claims("q", &taken, Settlement::Reject).await;

    // Any node may be asked next.
    let page = world.nodes[2].traces().follow(1, wanted.clone()).await.unwrap();
    assert_eq!(told(&page), ["published a.b q", "delivered a.b q", "dead_lettered rejected a.b q"]);
    assert_eq!([page.events[0].node, page.events[1].node], [world.nodes[1].node_id(), world.nodes[2].node_id()]);
    assert_eq!(page.events[1].message.as_ref().unwrap().body.as_deref(), Some(&b"hello"[..]));
    assert_eq!(told(&world.nodes[0].traces().follow(1, wanted.clone()).await.unwrap()), [""; 0]);
    assert_eq!(consumer.drain("dead").await, ["hello"]);

    world.nodes[1].halt();
    assert_eq!(world.nodes[0].traces().follow(1, wanted).await.unwrap().silent_nodes, [world.nodes[1].node_id()]);
}

#[tokio::test(start_paused = true)]
async fn traces_are_bounded_and_end_when_nobody_asks() {
    let world = World::with(QueueSpec::default()).await;
    let (traces, all) = (world.broker().traces(), filter(|_| {}));
    for id in 0..16 {
        assert!(traces.follow(id, all.clone()).await.unwrap().silent_nodes.is_empty());
    }
    assert_eq!(traces.follow(16, all.clone()).await.unwrap().silent_nodes, [world.broker().node_id()]);
    world.user().send("q", &numbers(0..1200)).await;
    let page = traces.follow(0, all.clone()).await.unwrap();
    assert_eq!((page.events.len(), page.missed), (1000, 200));

    pass(12_000).await;
    assert!(traces.follow(16, all.clone()).await.unwrap().silent_nodes.is_empty());
    assert!(traces.follow(1, all).await.unwrap().events.is_empty());
}

#[tokio::test(start_paused = true)]
async fn every_way_to_lose_a_message_in_a_queue_is_sampled_without_a_trace() {
    let world = World::alone().await;
    world.declare("head", spec(|it| it.max_length = Some(1))).await;
    world.declare("full", spec(|it| (it.max_length, it.overflow) = (Some(0), Some(Overflow::RejectPublish)))).await;
    world.declare("brief", spec(|it| it.message_ttl_ms = Some(10))).await;
    world.declare("hop", dead_lettering_to("missing", |it| it.message_ttl_ms = Some(30))).await;
    let mut user = world.user();
    user.send("head", &["old", "new"]).await;
    pass(100).await;
    assert_eq!(user.publish(to_queue("full", "")).await, Err(Refusal::Full));
    user.send("brief", &["a"]).await;
    pass(100).await;
    user.send("hop", &["a"]).await;
    pass(100).await;
    world.broker().queues().purge(world.id("head")).await.unwrap();
    let to_nowhere = Address::Exchange { exchange: "none", key: b"k", also: Vec::new() };
    let refused = user.client.publish(&Parts { address: to_nowhere, ..to_queue("", "") }, PublishOptions::CONFIRMED);
    assert_eq!(refused.err(), Some(RouteError::NoExchange));

    let expected = [
        "dropped maxlen head head",
        "refused refused full full",
        "dropped expired brief brief",
        "unrouted dead_letter missing",
        "refused no_exchange k",
    ];
    assert_eq!(losses(&world).await, expected);
    let page = world.broker().traces().losses(filter(|it| it.queue = Some("head".into()))).await.unwrap();
    let message = page.events[0].message.as_ref().unwrap();
    assert_eq!((page.events.len(), &*message.from, message.body_bytes, &message.body), (1, "tester", 3, &None));
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_one_loss_hides_no_other_and_many_stay_bounded() {
    let world = World::alone().await;
    let mut user = world.user();
    user.publish(to_topic("rare", "")).await.unwrap();
    for _ in 0..600 {
        pass(500).await;
        user.publish(to_topic("flood", "")).await.unwrap();
    }
    assert_eq!(losses(&world).await, ["unrouted rare", "unrouted flood"]);
    let wanted = filter(|it| it.topic = Pattern::from_filter("flood/#").ok());
    let flood = world.broker().traces().losses(wanted).await.unwrap().events.remove(0);
    assert!(flood.time.0 - flood.since.unwrap().0 > 290_000);

    for topic in numbers(0..1000) {
        pass(20).await;
        user.publish(to_topic(&topic, "")).await.unwrap();
    }
    let kept = losses(&world).await;
    assert_eq!((kept.len(), kept.last().unwrap().as_str()), (250, "unrouted 999"));
}

#[tokio::test(start_paused = true)]
async fn a_transaction_is_traced_only_if_it_commits() {
    let world = World::with(QueueSpec::default()).await;
    world.declare("full", spec(|it| (it.max_length, it.overflow) = (Some(0), Some(Overflow::RejectPublish)))).await;
    let (user, all) = (world.user(), filter(|_| {}));
    world.broker().traces().follow(1, all.clone()).await.unwrap();
    for queues in [&["q", "full"][..], &["q"]] {
        let mut transaction = Transaction::default();
        queues.iter().for_each(|queue| transaction.publish(&user.client, &to_queue(queue, ""), &[]).unwrap());
        assert_eq!(world.broker().commit(transaction).await.is_ok(), queues.len() == 1);
    }
    assert_eq!(
        told(&world.broker().traces().follow(1, all).await.unwrap()),
        ["refused transaction full", "published q q"]
    );
}

#[tokio::test(start_paused = true)]
async fn a_replaced_value_is_among_the_losses() {
    let world = World::with(spec(|spec| spec.last_value = Some("message.from".into()))).await;
    world.user().send("q", &["old", "new"]).await;
    assert_eq!(losses(&world).await, ["dropped superseded q q"]);
}
