//! Policies, and the other definitions that reach many queues at once.

use std::time::Duration;

use serde_json::{Value, json};
use triq_core::*;
use triq_storage::Fault;

use crate::world::*;

pub(crate) fn policy(name: &str, pattern: &str, definition: Value) -> Policy {
    let (vhost, definition) = (DEFAULT_VHOST.into(), serde_json::from_value(definition).unwrap());
    Policy { vhost, name: name.into(), pattern: pattern.into(), apply_to: ApplyTo::All, priority: 0, definition }
}

fn applied(world: &World, queue: &str) -> Option<String> {
    world.broker().definitions().queue(DEFAULT_VHOST, queue).unwrap().policy.as_ref().map(|policy| policy.name.clone())
}

#[tokio::test(start_paused = true)]
async fn only_the_highest_matching_policy_applies_and_it_survives_a_crash() {
    let mut world = World::alone().await;
    world.declare("old.jobs.2", QueueSpec::default()).await;
    world.declare("own", spec(|spec| spec.internal = true)).await;
    for policy in [
        Policy { priority: -1, ..policy("low", "^(?!amq)", json!({ "max-length": 1, "ha-mode": "all" })) },
        policy("jobs", "jobs", json!({ "message-ttl": 5 })),
        Policy { priority: 9, apply_to: ApplyTo::Exchanges, ..policy("exchanges", "", json!({ "max-length": 2 })) },
        Policy { priority: 9, apply_to: ApplyTo::QuorumQueues, ..policy("quorum", "", json!({ "max-length": 3 })) },
    ] {
        assert_eq!(world.broker().topology().set_policy(policy).await, Ok(true));
    }
    world.declare("JOBS", QueueSpec::default()).await;
    world.declare("amq.x", QueueSpec::default()).await;
    world.declare("r", spec(|spec| drop(spec.arguments.insert("x-queue-type".into(), "quorum".into())))).await;
    world.crash().await;

    let applied_to = ["old.jobs.2", "JOBS", "amq.x", "own", "r"].map(|queue| applied(&world, queue));
    assert_eq!(applied_to.each_ref().map(Option::as_deref), [Some("jobs"), Some("low"), None, None, Some("quorum")]);
    let rules = || world.broker().queues().get(DEFAULT_VHOST, "old.jobs.2").unwrap().rules.clone();
    assert_eq!((rules().ttl_ms, rules().max_length), (Some(5), None));
    assert_eq!(world.broker().topology().delete_policy(DEFAULT_VHOST, "jobs").await, Ok(true));
    assert_eq!((rules().ttl_ms, rules().max_length), (None, Some(1)));
}

#[tokio::test(start_paused = true)]
async fn the_lower_number_wins_and_otherwise_the_declaration() {
    let world = World::with(spec(|spec| {
        (spec.max_length, spec.max_length_bytes, spec.delivery_limit) = (Some(5), Some(500), Some(9));
        (spec.overflow, spec.dead_letter_exchange) = (Some(Overflow::DropHead), Some("declared".into()));
    }))
    .await;
    let definition = json!({
        "max-length": 7, "max-length-bytes": 100, "delivery-limit": 2, "overflow": "reject-publish",
        "dead-letter-exchange": "other", "dead-letter-routing-key": "key",
    });
    world.broker().topology().set_policy(policy("p", "q", definition)).await.unwrap();
    let rules = world.broker().queues().get(DEFAULT_VHOST, "q").unwrap().rules.clone();
    assert_eq!((rules.max_length, rules.max_length_bytes, rules.attempts_max), (Some(5), Some(100), Some(3)));
    let target = DeadLetterTarget::Exchange { exchange: "declared".into(), key: Some("key".into()) };
    assert_eq!((rules.overflow, &rules.dead_letter), (Overflow::DropHead, &Some(target)));
}

#[tokio::test(start_paused = true)]
async fn a_new_ttl_reaches_the_backlog_and_a_new_expiry_starts_counting_then() {
    let world = World::with(QueueSpec::default()).await;
    world.user().send("q", &["old"]).await;
    pass(60_000).await;
    world
        .broker()
        .topology()
        .set_policy(policy("p", "q", json!({ "message-ttl": 1000, "expires": 5000 })))
        .await
        .unwrap();
    pass(4900).await;
    assert_eq!(world.removed("q", Reason::Expired).await, 1);
    pass(200).await;
    assert!(!world.exists("q"));
}

#[tokio::test(start_paused = true)]
async fn a_long_trim_goes_in_batches_while_the_queue_serves_on_another_node() {
    const BACKLOG: u64 = 60_000;
    for (dead_letter_key, dead) in [(None, 0), (Some("dead"), BACKLOG - 10)] {
        let world = World::cluster(2).await;
        world.declare("q", QueueSpec::default()).await;
        world.declare("dead", QueueSpec::default()).await;
        let elsewhere = 1 - world.owner_of("q");
        let mut user = world.user_on(elsewhere);
        user.send("q", &(0..BACKLOG).map(|number| format!("{number:0400}")).collect::<Vec<_>>()).await;
        let mut definition = json!({ "max-length": 10 });
        if let Some(key) = dead_letter_key {
            (definition["dead-letter-exchange"], definition["dead-letter-routing-key"]) = (json!(""), json!(key));
        }
        (0..1000).for_each(|_| world.store.inject(Fault::Stall(Duration::from_millis(10))));

        world.nodes[elsewhere].topology().set_policy(policy("p", "^q$", definition)).await.unwrap();

        assert!(world.ready("q").await > BACKLOG / 2, "the trim held up the queue");
        user.send("q", &["meanwhile"]).await;
        assert_eq!(user.pop("q", 1).await.len(), 1);
        pass(20_000).await;
        assert_eq!((world.ready("q").await, world.ready("dead").await), (10, dead));
    }
}

#[tokio::test(start_paused = true)]
async fn a_policy_gives_an_exchange_its_alternate() {
    let world = World::with(QueueSpec::default()).await;
    let (target, matching) = (Target::Queue("q".into()), Matching::Key(ExchangeKind::Fanout));
    let binding = Binding { source: "amq.fanout".into(), target, matching, ..Binding::filter(DEFAULT_VHOST, "", "") };
    world.broker().topology().bind(binding).await.unwrap();
    let mut user = world.user();
    world
        .broker()
        .topology()
        .set_policy(policy("p", "topic", json!({ "alternate-exchange": "amq.fanout" })))
        .await
        .unwrap();
    assert!(matches!(user.publish(to_topic("a", "")).await, Ok(Routed::Queue(_))));
    world.broker().topology().delete_policy(DEFAULT_VHOST, "p").await.unwrap();
    assert_eq!(user.publish(to_topic("a", "")).await, Ok(Routed::Nowhere));
}

#[tokio::test(start_paused = true)]
async fn a_pattern_that_would_take_for_ever_matches_nothing() {
    let world = World::alone().await;
    world.declare(&"a".repeat(200), QueueSpec::default()).await;
    world.broker().topology().set_policy(policy("p", r"^(a|a)*(?=a)\1b", json!({ "max-length": 1 }))).await.unwrap();
    assert_eq!(applied(&world, &"a".repeat(200)), None);
}

#[tokio::test(start_paused = true)]
async fn a_large_virtual_host_is_imported_and_deleted_whole() {
    let mut world = World::cluster(2).await;
    let names = numbers(0..1500);
    let matching = Matching::Key(ExchangeKind::Direct);
    let import = Import {
        users: Vec::new(),
        vhosts: vec!["v".into()],
        policies: vec![Policy { vhost: "v".into(), ..policy("p", "", json!({ "max-length": 1 })) }],
        exchanges: vec![Exchange::new("v", "x", ExchangeKind::Direct)],
        queues: names.iter().map(|name| ("v".into(), name.clone(), QueueSpec::default())).collect(),
        bindings: names
            .iter()
            .map(|name| Binding { source: "x".into(), matching, ..Binding::filter("v", name, name) })
            .collect(),
    };
    assert_eq!(import.problems(&world.broker().definitions()), [""; 0]);
    world.nodes[0].topology().import(import).await.unwrap();
    assert_eq!(world.nodes[1].definitions().bindings_from("v", "x").count(), names.len());
    let client = world.nodes[1].client(Identity { vhost: "v".into(), ..Identity::new(Protocol::Amqp) });

    assert_eq!(world.nodes[0].topology().delete_vhost("v").await, Ok(true));

    assert_eq!(client.closing().await, Closing::Kicked);
    let late = world.add_node().await;
    assert_eq!(world.nodes[late].definitions().vhosts().collect::<Vec<_>>(), [DEFAULT_VHOST]);
    assert_eq!(world.nodes[late].definitions().all_queues().count(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_declaration_succeeds_even_if_its_queue_expires_before_every_node_has_heard() {
    let world = World::cluster(3).await;
    world.broker().topology().set_policy(policy("p", "", json!({ "expires": 1 }))).await.unwrap();
    // Until the others take it for dead, each change waits for it.
    world.nodes[2].halt();
    let names = numbers(0..20);
    let declarations =
        names.iter().map(|name| world.nodes[0].queues().declare(DEFAULT_VHOST, name, QueueSpec::default()));
    assert!(futures_util::future::join_all(declarations).await.iter().all(Result::is_ok));
    assert!(names.iter().any(|name| !world.exists(name)));
}
