//! Where a queue's rules come from, what is wrong with them, and what a change of them would do.

use serde_json::json;
use triq_core::*;

use crate::policies::policy;
use crate::world::*;

async fn preview(world: &World, proposal: Proposal) -> Preview {
    world.broker().topology().preview(proposal).await.unwrap()
}

async fn preview_edit(world: &World, name: &str, edit: impl Fn(&mut QueueSpec)) -> Preview {
    let mut spec = world.broker().queues().get(DEFAULT_VHOST, name).unwrap().spec.clone();
    edit(&mut spec);
    preview(world, Proposal::EditQueue(world.id(name), spec)).await
}

fn losses(preview: &Preview) -> Vec<(&str, u64, u64)> {
    preview.losses.iter().map(|loss| (&*loss.queue.name, loss.removed, loss.expiring)).collect()
}

fn problems(warnings: &[FieldError]) -> Vec<&str> {
    warnings.iter().map(|warning| &*warning.problem).collect()
}

#[tokio::test(start_paused = true)]
async fn each_rule_names_its_source_and_an_edit_that_cannot_hold_names_what_decides() {
    let world = World::with(spec(|spec| {
        (spec.follows_regular_retention, spec.max_length, spec.max_length_bytes) = (true, Some(9), Some(500));
        spec.delivery_limit = Some(2);
        spec.arguments.insert("x-delivery-limit".into(), 2.into());
    }))
    .await;
    world.broker().topology().set_policy(policy("p", "q", json!({"max-length": 7}))).await.unwrap();
    let definitions = world.broker().definitions();
    let from = definitions.rule_sources(definitions.queue(DEFAULT_VHOST, "q").unwrap());
    use RuleSource::*;
    assert_eq!(
        [from.ttl, from.max_length, from.max_length_bytes, from.max_deliveries, from.expiry],
        [
            Some(Setting("mq.regular_queue_retention_period")),
            Some(Policy),
            Some(Queue),
            Some(Argument("x-delivery-limit")),
            None
        ]
    );

    let in_vain =
        preview_edit(&world, "q", |spec| (spec.max_length, spec.retention_ms) = (None, Some(u64::MAX / 2))).await;
    let expected = [
        "The new retention does not hold, because the setting mq.regular_queue_retention_period decides it.",
        "The new length limit does not hold, because the policy p decides it.",
    ];
    assert_eq!((in_vain.has_effect, problems(&in_vain.warnings)), (false, expected.into()));
    let lower = preview_edit(&world, "q", |spec| spec.max_length = Some(3)).await;
    assert_eq!((lower.has_effect, lower.warnings), (true, vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_preview_counts_what_the_change_then_removes() {
    type Edit = fn(&mut QueueSpec);
    let edits: [(Edit, u64); 5] = [
        (|spec| spec.max_length = Some(10), 11_990),
        (|spec| spec.max_length_bytes = Some(400), 11_900),
        (|spec| spec.retention_ms = Some(15_000), 7000),
        (|spec| spec.retention_ms = Some(1), 12_000),
        (|spec| spec.retention_ms = Some(60_000), 0),
    ];
    for (edit, expected) in edits {
        let world = World::cluster(2).await;
        world.declare("q", QueueSpec::default()).await;
        for (count, then_ms) in [(7000, 20_000), (5000, 1000)] {
            world.user().send("q", &vec!["four"; count]).await;
            pass(then_ms).await;
        }
        let counted = preview_edit(&world, "q", edit).await;
        assert_eq!(counted.losses.first().map_or(0, |loss| loss.removed), expected);
        assert_eq!((counted.uncounted, world.ready("q").await), (0, 12_000));
        world.update("q", edit).await;
        pass(5000).await;
        assert_eq!(world.ready("q").await, 12_000 - expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_groups_count_takes_in_what_is_still_only_in_its_stream() {
    let world = World::with(QueueSpec::stream()).await;
    let stream = world.broker().queues().get(DEFAULT_VHOST, "q").unwrap();
    world.broker().streams().create_group(&stream, "g", StreamStart::First, QueueSpec::default()).await.unwrap();
    world.user().send("q", &numbers(0..4000)).await;
    pass(120_000).await;
    world.user().send("q", &["new"]).await;
    for name in ["q", "q::g"] {
        assert_eq!(
            losses(&preview_edit(&world, name, |spec| spec.retention_ms = Some(60_000)).await),
            [(name, 4000, 0)]
        );
    }
}

#[tokio::test(start_paused = true)]
async fn policies_and_settings_are_previewed_for_every_queue_that_they_reach() {
    let world = World::alone().await;
    for (name, bodies) in [("pay.eu", 5), ("pay.us", 9), ("other", 3)] {
        world.declare(name, spec(|spec| (spec.max_deliveries, spec.follows_regular_retention) = (Some(1), true))).await;
        world.user().send(name, &numbers(0..bodies)).await;
    }
    let cap = |pattern: &str| policy("cap", pattern, json!({"max-length": 2}));
    let capped = preview(&world, Proposal::SetPolicy(cap(r"^pay\."))).await;
    assert_eq!(losses(&capped), [("pay.us", 7, 0), ("pay.eu", 3, 0)]);
    let sparing = r"^(?!.*::mq:dlq$)pay\.";
    let warning = format!(
        "This also limits pay.eu::mq:dlq and 1 more, so dead letters can be lost. The pattern {sparing} spares them."
    );
    assert_eq!(problems(&capped.warnings), [warning]);
    let spared = preview(&world, Proposal::SetPolicy(cap(sparing))).await;
    assert_eq!((losses(&spared), &spared.warnings), (losses(&capped), &vec![]));

    let expiry = preview(&world, Proposal::SetPolicy(policy("e", "other$", json!({"expires": 1000})))).await;
    assert_eq!(losses(&expiry), [("other", 0, 3)]);
    assert!(!preview(&world, Proposal::SetPolicy(cap("nothing"))).await.has_effect);

    for policy in [Policy { priority: 1, ..policy("roomy", "eu", json!({"max-length": 99})) }, cap("eu$")] {
        world.broker().topology().set_policy(policy).await.unwrap();
    }
    let next_in_rank = Proposal::DeletePolicy { vhost: DEFAULT_VHOST.into(), name: "roomy".into() };
    assert_eq!(losses(&preview(&world, next_in_rank).await), [("pay.eu", 3, 0)]);
    let matched = world.broker().definitions().queues_matching(&cap("^pay")).unwrap();
    let matched: Vec<_> =
        matched.iter().map(|it| (&*it.queue.name, it.outranked_by.as_ref().map(|by| &*by.name))).collect();
    assert_eq!(matched, [("pay.eu", Some("roomy")), ("pay.us", None)]);

    pass(2000).await;
    let shorter = Proposal::Settings(vec![("mq.regular_queue_retention_period".into(), Some("1s".into()))]);
    assert_eq!(losses(&preview(&world, shorter).await), [("pay.us", 9, 0), ("pay.eu", 5, 0), ("other", 3, 0)]);
    assert_eq!(world.ready("pay.us").await, 9);
}

#[tokio::test(start_paused = true)]
async fn what_cannot_work_is_accepted_with_a_warning() {
    let world = World::with(QueueSpec::default()).await;
    world.declare("latest", QueueSpec::collecting("t")).await;
    let to = |exchange: &str, key: Option<&str>| {
        spec(|spec| {
            (spec.dead_letter_exchange, spec.dead_letter_routing_key) = (Some(exchange.into()), key.map(String::from))
        })
    };
    let cases = [
        (to("", Some("q")), ""),
        (to("amq.topic", None), ""),
        (
            spec(|spec| spec.set_order_key(Some("concat(message.flags, message.headers.properties.User-Property.a)"))),
            "",
        ),
        (to("", Some("typo")), r#"there is no queue "typo""#),
        (to("", None), "no routing key"),
        (to("", Some("latest")), "replace each other"),
        (to("typo", None), r#"there is no exchange "typo""#),
        (to("amq.fanout", None), "nothing is bound"),
        (to("amq.direct", Some("k")), r#"has no binding for "k""#),
        (
            spec(|spec| spec.last_value = Some("concat('a', message.clientid)".into())),
            "No message has message.clientid",
        ),
        (spec(|spec| spec.set_order_key(Some("message.payload.id"))), "No message has message.payload.id"),
        (QueueSpec::collecting("t/1 "), "ends with a space"),
    ];
    for (number, (spec, expected)) in cases.into_iter().enumerate() {
        let queue = world.broker().queues().by_id(world.declare(&number.to_string(), spec).await).unwrap();
        let said = problems(&world.broker().definitions().warnings(&queue)).concat();
        assert!(said.contains(expected) && said.is_empty() == expected.is_empty(), "{number}: {said}");
    }
}
