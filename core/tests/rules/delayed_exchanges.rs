//! When an `x-delayed-message` exchange routes, and what its messages survive.

use triq_core::*;

use crate::world::*;

async fn declare(world: &World) {
    let arguments = [(Exchange::DELAYED_TYPE.into(), "fanout".into())].into();
    let exchange = Exchange::of_type(DEFAULT_VHOST, "later", Exchange::DELAYED, arguments).unwrap();
    world.broker().topology().declare_exchange(exchange).await.unwrap();
    world.declare("q", QueueSpec::default()).await;
}

async fn bind(world: &World) {
    let matching = Matching::Key(ExchangeKind::Fanout);
    let binding = Binding { source: "later".into(), matching, ..Binding::filter(DEFAULT_VHOST, "q", "") };
    world.broker().topology().bind(binding).await.unwrap();
}

fn delayed<'a>(exchange: &'a str, key: &'a str, ms: &'a str, body: &'a str) -> Parts<'a> {
    let address = Address::Exchange { exchange, key: key.as_bytes(), also: Vec::new() };
    Parts { address, headers: vec![Header { name: b"x-delay", value: ms.as_bytes() }], ..to_queue("", body) }
}

#[tokio::test(start_paused = true)]
async fn a_message_is_routed_when_it_is_due_though_its_node_has_crashed() {
    for mut world in [World::alone().await, World::cluster(3).await] {
        declare(&world).await;
        let large = "x".repeat(100_000);
        for (ms, body) in [("61000", &*large), ("60000", "first"), ("60000", "second")] {
            assert!(world.user().publish(delayed("later", "", ms, body)).await.is_ok());
        }
        let due = world.broker().now().plus(60_000);
        world.crash().await;
        bind(&world).await;
        pass(due.ms_since(world.broker().now()) - 100).await;
        assert_eq!(world.ready("q").await, 0);
        pass(200).await;
        assert_eq!(world.user().drain("q").await, ["first", "second"]);
        pass(1000).await;
        assert_eq!(world.user().drain("q").await, [large]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_dead_letter_waits_in_a_delayed_exchange_and_keeps_its_history() {
    let world = World::alone().await;
    declare(&world).await;
    bind(&world).await;
    world.declare("work", spec(|it| it.dead_letter_exchange = Some("later".into()))).await;
    let mut user = world.user();
    user.publish(delayed("", "work", "5000", "job")).await.unwrap();
    let taken = user.pop("work", 1).await;
    user.settle_claims("work", &taken, Settlement::Reject).await;
    pass(4900).await;
    assert_eq!(world.ready("q").await, 0);
    pass(250).await;
    let letter = user.pop("q", 1).await.remove(0);
    assert_eq!(letter.parts().header(b"x-delay"), Some(&b"-5000"[..]));
    assert_eq!(letter.history.unwrap().first.queue, "work");
}

#[tokio::test(start_paused = true)]
async fn messages_with_more_copies_than_fit_in_a_commit_are_sent_once_and_keep_their_histories() {
    let world = World::alone().await;
    declare(&world).await;
    let queues = numbers(0..8);
    for queue in &queues {
        world.declare(queue, QueueSpec::default()).await;
        let matching = Matching::Key(ExchangeKind::Fanout);
        let binding = Binding { source: "later".into(), matching, ..Binding::filter(DEFAULT_VHOST, queue, "") };
        world.broker().topology().bind(binding).await.unwrap();
    }
    world.declare("work", spec(|it| it.dead_letter_exchange = Some("later".into()))).await;
    let (mut user, sent) = (world.user(), Vec::from_iter((0..100).map(|number| format!("{number:2000}"))));
    for body in &sent {
        user.publish(delayed("", "work", "5000", body)).await.unwrap();
    }
    let taken = user.pop("work", 100).await;
    user.settle_claims("work", &taken, Settlement::Reject).await;
    pass(6000).await;

    for queue in &queues {
        let letters = user.drain_messages(queue).await;
        assert!(bodies(&letters) == sent && letters.iter().all(|letter| letter.history.is_some()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiting_message_outlives_a_lowered_limit_on_bodies() {
    let world = World::alone().await;
    declare(&world).await;
    bind(&world).await;
    let large = "x".repeat(500_000);
    world.user().publish(delayed("later", "", "5000", &large)).await.unwrap();
    world.set("max_body_bytes", "100000").await;
    pass(6000).await;
    assert!(world.user().drain("q").await == [large]);
}
