//! Order by key.

use triq_core::*;

use crate::world::*;

fn ordered(edit: impl FnOnce(&mut QueueSpec)) -> QueueSpec {
    let mut spec = spec(edit);
    spec.set_order_key(Some("message.from"));
    spec
}

impl User {
    /// The key of each is what comes before its first digit.
    async fn send_keyed(&mut self, bodies: &[impl AsRef<str>]) {
        for body in bodies.iter().map(AsRef::as_ref) {
            let from = body.split(|c: char| c.is_ascii_digit()).next().unwrap();
            self.client.publish(&Parts { from, ..to_queue("q", body) }, PublishOptions::CONFIRMED).unwrap();
        }
        for _ in bodies {
            self.confirmation().await.verdict().unwrap();
        }
    }
}

fn of_key(key: &str, count: usize) -> Vec<String> {
    (0..count).map(|number| format!("{key}{number}")).collect()
}

#[tokio::test(start_paused = true)]
async fn a_key_waits_through_returns_back_offs_and_crashes_while_others_pass() {
    let mut world = World::with(ordered(|spec| spec.backoff = Some(Backoff::starting_at(5000)))).await;
    let mut user = world.user();
    user.send_keyed(&["a1", "a2", "b1", "b2", "1", "2"]).await;
    let first = user.pop("q", 9).await;
    assert_eq!(bodies(&first), ["a1", "b1", "1", "2"]);
    user.settle_claims("q", &first[..1], Settlement::Retry).await;
    user.settle_claims("q", &first[2..], Settlement::Ack).await;
    world.crash().await;
    let mut user = world.user();
    assert!(user.pop("q", 9).await.is_empty());
    user.settle_claims("q", &first[1..2], Settlement::Reject).await;
    assert_eq!(user.drain("q").await, ["b2"]);
    pass(5000).await;
    assert_eq!(user.drain("q").await, ["a1", "a2"]);
}

#[tokio::test(start_paused = true)]
async fn keys_take_turns() {
    let world = World::with(ordered(|_| {})).await;
    let mut user = world.user();
    user.send_keyed(&[of_key("a", 4), of_key("b", 2), of_key("c", 1)].concat()).await;
    let mut order = Vec::new();
    while let [delivery] = &user.pop("q", 1).await[..] {
        order.push(body(delivery));
        user.settle_claims("q", std::slice::from_ref(delivery), Settlement::Ack).await;
    }
    assert_eq!(order, ["a0", "b0", "c0", "a1", "b1", "a2", "a3"]);
}

#[tokio::test(start_paused = true)]
async fn the_backlog_of_a_stuck_key_stays_on_disk_and_delays_no_other() {
    let mut world = World::with(ordered(|spec| spec.ack_timeout_ms = u64::MAX)).await;
    let padding = " ".repeat(500);
    for round in 0..100 {
        let stuck: Vec<String> = of_key("stuck", 200).iter().map(|body| format!("{body}{padding}")).collect();
        world.user().send_keyed(&[stuck, vec![format!("rare{round}")]].concat()).await;
    }
    let stuck = world.user().pop("q", 1).await;
    world.crash().await;
    let before = world.store.bytes_read();
    assert_eq!(world.user().drain("q").await, of_key("rare", 100));
    assert!(world.store.bytes_read() - before < 5_000_000, "the stuck key's bodies were read");
    pass(5000).await;
    assert!(testing::queue_cache_bytes(world.broker()) < 200_000);

    world.user().send_keyed(&["other1"]).await;
    let details = world.broker().queues().details(world.id("q")).await.unwrap();
    let shown = |keys: &[KeyBacklog]| keys.iter().map(|it| (it.key.to_vec(), it.messages)).collect::<Vec<_>>();
    assert_eq!(shown(&details.busiest_keys), [(b"stuck".to_vec(), 20_000), (b"other".to_vec(), 1)]);
    assert_eq!(shown(&details.blocked_keys), [(b"stuck".to_vec(), 20_000)]);
    assert_eq!(details.blocked_keys[0].since, stuck[0].id.time());
}

#[tokio::test(start_paused = true)]
async fn long_lines_of_many_keys_come_out_whole_and_in_order() {
    let mut world = World::with(ordered(|_| {})).await;
    let keys = ["a", "b", "c", ""];
    let sent: Vec<String> = (0..1200).map(|number| format!("{}{number}", keys[number * number % 7 % 4])).collect();
    world.user().send_keyed(&sent).await;
    world.crash().await;
    let got = world.user().drain("q").await;
    for key in keys {
        let of_key = |all: &[String]| {
            all.iter().filter(|it| it.trim_end_matches(char::is_numeric) == key).cloned().collect::<Vec<_>>()
        };
        assert_eq!(of_key(&got), of_key(&sent), "{key}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_goes_on_when_its_first_message_expires_or_is_deleted() {
    let world = World::with(ordered(|_| {})).await;
    let mut user = world.user();
    user.publish(Parts { from: "a", ttl_ms: Some(100), ..to_queue("q", "a0") }).await.unwrap();
    user.send_keyed(&["a1", "a2"]).await;
    pass(400).await;
    let taken = user.pop("q", 9).await;
    assert_eq!(bodies(&taken), ["a1"]);
    world.broker().queues().delete_messages(world.id("q"), vec![taken[0].id]).await.unwrap();
    assert_eq!(user.drain("q").await, ["a2"]);
}

#[tokio::test(start_paused = true)]
async fn a_group_reads_on_past_a_stuck_key() {
    let world = World::with(QueueSpec::stream()).await;
    let stream = world.broker().queues().get(DEFAULT_VHOST, "q").unwrap();
    world.broker().streams().create_group(&stream, "g", StreamStart::First, ordered(|_| {})).await.unwrap();
    let mut user = world.user();
    user.send_keyed(&[of_key("stuck", 4000), of_key("b", 2)].concat()).await;
    let consumer = user.consume("q::g", 5).await;
    let first = user.received().await;
    assert_eq!(bodies(&first), ["stuck0", "b0"]);
    user.settle(consumer, &first[1..], Settlement::Ack).await;
    assert_eq!(bodies(&user.received().await), ["b1"]);
}

#[tokio::test(start_paused = true)]
async fn order_by_key_is_fixed_and_refuses_priorities_and_last_value() {
    let world = World::with(ordered(|_| {})).await;
    let queues = world.broker().queues();
    let mut broken = ordered(|_| {});
    broken.set_order_key(Some("no_such_function()"));
    for spec in
        [ordered(|spec| spec.max_priority = 1), ordered(|spec| spec.last_value = Some("message.from".into())), broken]
    {
        let declared = queues.declare(DEFAULT_VHOST, "other", spec).await;
        assert!(matches!(declared, Err(DefineError::Invalid(SpecError { field: "x-order-key", .. }))), "{declared:?}");
    }
    assert!(queues.update(&queues.get(DEFAULT_VHOST, "q").unwrap(), |spec| spec.set_order_key(None)).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn a_take_that_has_a_group_read_on_holds_up_no_acknowledgement() {
    let mut world = World::with(QueueSpec::stream()).await;
    let stream = world.broker().queues().get(DEFAULT_VHOST, "q").unwrap();
    world.broker().streams().create_group(&stream, "g", StreamStart::First, ordered(|_| {})).await.unwrap();
    world.user().send_keyed(&of_key("stuck", 15_000)).await;
    world.meter().await;
    let (mut first, mut second) = (world.user(), world.user());
    let head = first.pop("q::g", 1).await;
    second.client.take(world.id("q::g"), claim(1));
    second.client.flush().await;
    pass(1).await;
    first.settle_claims("q::g", &head, Settlement::Ack).await;
    assert!(matches!(second.answer().await, Ok(Answer::Messages(taken, _)) if bodies(&taken) == ["stuck1"]));
}

#[tokio::test(start_paused = true)]
async fn messages_without_a_key_come_back_to_their_places_among_those_that_are_still_held() {
    let world = World::with(ordered(|_| {})).await;
    let mut user = world.user();
    user.send_keyed(&numbers(0..300)).await;
    let first = user.pop("q", 1).await;
    user.settle_claims("q", &first, Settlement::Retry).await;
    let mut held = Vec::new();
    for _ in 0..200 {
        held.extend(user.pop("q", 1).await);
    }
    assert_eq!(bodies(&held), numbers(0..200));
    user.settle_claims("q", &held[..100], Settlement::Retry).await;
    assert_eq!(user.drain("q").await, [numbers(0..100), numbers(200..300)].concat());
}

#[tokio::test(start_paused = true)]
async fn a_key_is_blocked_while_one_message_is_out_and_another_waits_and_since_its_last_was_finished() {
    let world = World::with(ordered(|_| {})).await;
    let mut user = world.user();
    user.send_keyed(&["a1", "a2", "a3", "b1", "1"]).await;
    let first = user.pop("q", 2).await;
    pass(5000).await;
    user.settle_claims("q", &first[..1], Settlement::Ack).await;
    let finished_at = world.broker().now();
    assert_eq!(bodies(&user.pop("q", 2).await), ["1", "a2"]);
    user.send_keyed(&["c1", "c2", "2"]).await;

    let details = world.broker().queues().details(world.id("q")).await.unwrap();

    let blocked: Vec<_> = details.blocked_keys.iter().map(|it| (&it.key[..], it.messages)).collect();
    assert_eq!((details.keys, blocked), (3, vec![(&b"a"[..], 2)]));
    assert!(finished_at.ms_since(details.blocked_keys[0].since) < 1000);
}

#[tokio::test(start_paused = true)]
async fn a_group_that_is_moved_back_gives_each_key_in_order_again() {
    let mut world = World::with(QueueSpec::stream()).await;
    let stream = world.broker().queues().get(DEFAULT_VHOST, "q").unwrap();
    let group = world.broker().streams().create_group(&stream, "g", StreamStart::First, ordered(|_| {})).await.unwrap();
    world.user().send_keyed(&of_key("a", 100)).await;
    for crashes in [false, true] {
        world.user().pop("q::g", 1).await;
        if crashes {
            world.crash().await;
        }
        world.broker().streams().move_group(&group, StreamStart::First).await.unwrap();
    }
    assert_eq!(world.user().drain("q::g").await, of_key("a", 100));
}

#[tokio::test(start_paused = true)]
async fn a_group_that_is_moved_back_before_it_has_looked_at_all_its_keys_gets_every_message_in_order() {
    let mut world = World::with(QueueSpec::stream()).await;
    let stream = world.broker().queues().get(DEFAULT_VHOST, "q").unwrap();
    let group = world.broker().streams().create_group(&stream, "g", StreamStart::First, ordered(|_| {})).await.unwrap();
    let key = |number: usize| String::from_iter([number % 26, number / 26 % 26].map(|it| char::from(b'a' + it as u8)));
    let sent: Vec<_> = (0..4000).map(|number| format!("{}{}", key(number % 500), number / 500)).collect();
    world.user().send_keyed(&sent).await;
    pass(1000).await;
    world.crash().await;
    world.user().pop("q::g", 1).await;

    world.broker().streams().move_group(&group, StreamStart::First).await.unwrap();

    let (mut received, mut expected) = (world.user().drain("q::g").await, sent);
    for bodies in [&mut received, &mut expected] {
        bodies.sort_by_key(|body| body[..2].to_owned());
    }
    assert_eq!(received, expected);
}
