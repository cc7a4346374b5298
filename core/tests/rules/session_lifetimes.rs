//! When a persistent session ends, when its will is published, and what it is sent again on resuming.

use std::time::Duration;

use triq_core::session::*;
use triq_core::*;
use triq_storage::Fault;

use crate::sessions::{publish_from, subscribe};
use crate::world::*;

fn options(expiry_s: u32, window: u16) -> SessionOptions {
    SessionOptions { expiry_s, ..crate::sessions::options("device", window) }
}

async fn connect(world: &World, window: u16) -> Session {
    Session::open(world.broker(), options(600, window)).await.unwrap().0
}

async fn subscribed(world: &World, window: u16, text: &str, qos: u8) -> Session {
    let mut session = connect(world, window).await;
    subscribe(&mut session, text, qos).await;
    session
}

async fn publish(world: &World, bodies: &[&str]) {
    for body in bodies {
        world.user().publish(Parts { qos: 2, ..to_topic("t", body) }).await.unwrap();
    }
}

/// All that comes until things are quiet, by packet id. A repeat is marked with `*`.
async fn sent(session: &mut Session) -> Vec<String> {
    let mut sent = Vec::new();
    loop {
        sent.extend(std::iter::from_fn(|| session.next_event()).map(|event| match event {
            SessionEvent::Offer(offer) => {
                let (body, mark) =
                    (String::from_utf8_lossy(offer.parts().body), if offer.duplicate { "*" } else { "" });
                format!("{} {body}{mark} q{}", offer.tag, offer.qos)
            }
            SessionEvent::Release(packet_id) => format!("{packet_id} release"),
            other => panic!("{other:?}"),
        }));
        session.flush().await.unwrap();
        if tokio::time::timeout(Duration::from_millis(200), session.wait()).await.is_err() {
            return sent;
        }
    }
}

async fn details(world: &World) -> Option<SessionDetails> {
    let sessions = world.broker().mqtt_sessions();
    let found = sessions.find(DEFAULT_VHOST, "device").await.unwrap()?;
    sessions.describe(DEFAULT_VHOST, found).await.unwrap()
}

async fn waiting(world: &World) -> Option<u64> {
    details(world).await.map(|details| details.waiting)
}

async fn retain(world: &World, qos: u8, body: &str) {
    let mut publisher = options(0, 1);
    publisher.identity.name = Some("publisher".into());
    let mut session = Session::open(world.broker(), publisher).await.unwrap().0;
    publish_from(&mut session, &Parts { qos, retain: true, ..to_topic("t", body) }, None).await;
}

/// Its will goes to the queue `q`.
async fn with_will(world: &World, expiry_s: u32, delay_s: u32) -> Session {
    let will = Some(Will { message: Message::new(&to_queue("q", "gone")), delay_s });
    Session::open(world.broker(), SessionOptions { will, ..options(expiry_s, 1) }).await.unwrap().0
}

#[tokio::test(start_paused = true)]
async fn a_will_is_published_once_after_its_delay_or_at_the_end_of_its_session() {
    for (expiry_s, delay_s, due_s) in [(600, 20, 20), (10, 20, 10), (600, 0, 0)] {
        let world = World::with(QueueSpec::default()).await;
        with_will(&world, expiry_s, delay_s).await.close(Parting::default()).await;
        if due_s > 0 {
            pass(due_s * 1000 - 100).await;
            assert_eq!(world.ready("q").await, 0);
        }
        pass(1200).await;
        assert_eq!(world.ready("q").await, 1);
        pass(30_000).await;
        assert_eq!(world.ready("q").await, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_delayed_will_is_dropped_by_resuming_and_published_at_once_by_starting_clean() {
    for clean_start in [false, true] {
        let world = World::with(QueueSpec::default()).await;
        with_will(&world, 600, 20).await.close(Parting::default()).await;
        pass(5000).await;
        let _next = Session::open(world.broker(), SessionOptions { clean_start, ..options(600, 1) }).await.unwrap();
        for wait_ms in [1200, 30_000] {
            pass(wait_ms).await;
            assert_eq!(world.ready("q").await, u64::from(clean_start));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_session_is_resumed_until_its_expiry_which_a_parting_may_change() {
    for (parting_s, away_ms, is_resumed) in
        [(None, 9900, true), (None, 10_100, false), (Some(0), 0, false), (Some(20), 19_900, true)]
    {
        let world = World::alone().await;
        let session = Session::open(world.broker(), options(10, 1)).await.unwrap().0;
        session.close(Parting { expiry_s: parting_s, ..Parting::default() }).await;
        pass(away_ms).await;
        assert_eq!(world.broker().mqtt_sessions().count(DEFAULT_VHOST).await, Ok(is_resumed.into()));
        assert_eq!(Session::open(world.broker(), options(10, 1)).await.unwrap().1, is_resumed);
    }
}

#[tokio::test(start_paused = true)]
async fn a_crash_starts_the_countdowns_of_the_sessions_that_were_connected() {
    let mut world = World::with(QueueSpec::default()).await;
    let _lost = with_will(&world, 20, 10).await;
    pass(60_000).await;
    world.crash().await;
    pass(9000).await;
    assert_eq!((world.ready("q").await, waiting(&world).await), (0, Some(0)));
    pass(3000).await;
    assert_eq!((world.ready("q").await, waiting(&world).await), (1, Some(0)));
    pass(10_000).await;
    assert_eq!((world.ready("q").await, waiting(&world).await), (1, None));
}

#[tokio::test(start_paused = true)]
async fn expired_messages_stop_waiting_and_take_no_others_with_them() {
    let world = World::alone().await;
    subscribed(&world, 1, "t", 1).await.close(Parting::default()).await;
    for (body, ttl_ms) in [("short", Some(5000)), ("long", Some(15_000)), ("lasting", None), ("behind", Some(5000))] {
        world.user().publish(Parts { qos: 1, ttl_ms, ..to_topic("t", body) }).await.unwrap();
    }
    for expected in [4, 3, 2] {
        assert_eq!(waiting(&world).await, Some(expected));
        pass(10_000).await;
    }
    assert_eq!(sent(&mut connect(&world, 9).await).await, ["1 lasting q1"]);
}

#[tokio::test(start_paused = true)]
async fn only_what_was_not_acknowledged_comes_again_and_under_its_packet_id() {
    let world = World::alone().await;
    let mut session = subscribed(&world, 3, "t", 1).await;
    publish(&world, &["a", "b", "c", "d"]).await;
    assert_eq!(sent(&mut session).await, ["1 a q1", "2 b q1", "3 c q1"]);
    session.acknowledge(2, true);
    session.close(Parting::default()).await;

    let mut session = connect(&world, 3).await;

    assert_eq!(sent(&mut session).await, ["1 a* q1", "3 c* q1", "4 d q1"]);
}

#[tokio::test(start_paused = true)]
async fn each_exactly_once_exchange_goes_on_from_its_own_step_after_a_crash() {
    let mut world = World::alone().await;
    let mut session = subscribed(&world, 4, "t", 2).await;
    publish(&world, &["a", "b", "c", "d"]).await;
    assert_eq!(sent(&mut session).await, ["1 a q2", "2 b q2", "3 c q2", "4 d q2"]);
    assert_eq!([2, 3, 4].map(|packet_id| session.mark_received(packet_id)), [true; 3]);
    session.complete(3);
    session.flush().await.unwrap();
    world.crash().await;
    publish(&world, &["e", "f", "g"]).await;

    let mut session = connect(&world, 4).await;

    // A packet id that has yet to be let go of takes a place in the window.
    assert_eq!(sent(&mut session).await, ["2 release", "4 release", "1 a* q2", "5 e q2"]);
    [2, 4].into_iter().for_each(|packet_id| session.complete(packet_id));
    assert_eq!(sent(&mut session).await, ["6 f q2", "7 g q2"]);
}

#[tokio::test(start_paused = true)]
async fn an_exactly_once_message_keeps_its_packet_id_through_a_crash_before_any_answer() {
    let mut world = World::alone().await;
    let mut session = subscribed(&world, 1, "t", 2).await;
    publish(&world, &["a"]).await;
    assert_eq!(sent(&mut session).await, ["1 a q2"]);
    world.crash().await;
    assert_eq!(sent(&mut connect(&world, 1).await).await, ["1 a* q2"]);
}

#[tokio::test(start_paused = true)]
async fn a_message_that_is_answered_before_it_comes_again_does_not_come_again() {
    let world = World::alone().await;
    let mut session = subscribed(&world, 2, "t", 2).await;
    publish(&world, &["a", "b", "c"]).await;
    assert_eq!(sent(&mut session).await, ["1 a q2", "2 b q2"]);
    session.close(Parting::default()).await;

    let mut session = connect(&world, 2).await;
    assert!(session.mark_received(2));

    assert_eq!(sent(&mut session).await, ["1 a* q2"]);
    session.complete(2);
    assert_eq!(sent(&mut session).await, ["3 c q2"]);
}

#[tokio::test(start_paused = true)]
async fn the_packet_id_of_an_exactly_once_message_that_the_limit_dropped_is_released() {
    for (qos, expected) in [(1, &["2 b q1"][..]), (2, &["1 release", "2 b q2"])] {
        let world = World::alone().await;
        world.broker().topology().set_settings(vec![("mqtt.max_mqueue_len".into(), Some(1.into()))]).await.unwrap();
        let mut session = subscribed(&world, 2, "t", qos).await;
        publish(&world, &["a"]).await;
        assert_eq!(sent(&mut session).await.len(), 1);
        session.close(Parting::default()).await;
        publish(&world, &["b"]).await;
        assert_eq!(sent(&mut connect(&world, 2).await).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_retained_message_in_flight_comes_again_once_and_is_answered_at_its_own_qos() {
    for qos in [1, 2] {
        let world = World::alone().await;
        retain(&world, qos, "kept").await;
        let mut session = subscribed(&world, 1, "t", qos).await;
        assert_eq!(sent(&mut session).await, [format!("1 kept q{qos}")]);
        session.close(Parting::default()).await;

        let mut session = connect(&world, 1).await;

        assert_eq!(sent(&mut session).await, [format!("1 kept* q{qos}")]);
        assert_eq!(session.mark_received(1), qos == 2);
        session.close(Parting::default()).await;
        assert_eq!(sent(&mut connect(&world, 1).await).await, [if qos == 2 { "1 release" } else { "1 kept* q1" }]);
    }
}

#[tokio::test(start_paused = true)]
async fn unsubscribing_from_a_queue_returns_its_messages_and_their_packet_ids_stay_in_the_window() {
    let world = World::with(QueueSpec::default()).await;
    world.declare("other", QueueSpec::default()).await;
    world.user().send("q", &["a"]).await;
    let mut session = subscribed(&world, 2, "$queue/q", 1).await;
    assert_eq!(sent(&mut session).await, ["1 a q1"]);
    world.user().send("other", &["b", "c", "d"]).await;
    subscribe(&mut session, "$queue/other", 1).await;
    assert_eq!(sent(&mut session).await, ["2 b q1"]);

    session.unsubscribe("$queue/q").await;
    session.acknowledge(2, true);

    assert_eq!(sent(&mut session).await, ["3 c q1"]);
    session.acknowledge(1, true);
    assert_eq!(sent(&mut session).await, ["4 d q1"]);
    assert_eq!((world.ready("q").await, world.stats("other").await.counters.acknowledged), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn a_message_at_qos_0_leaves_its_queue_once_it_has_been_offered() {
    let world = World::with(QueueSpec::default()).await;
    let mut session = subscribed(&world, 1, "$queue/q", 0).await;
    world.user().send("q", &["a", "b"]).await;
    assert_eq!(sent(&mut session).await, ["0 a q0", "0 b q0"]);
    assert_eq!(world.stats("q").await.total().count, 0);
}

#[tokio::test(start_paused = true)]
async fn a_group_passes_on_a_leaving_members_message_unless_that_could_deliver_it_twice_at_qos_2() {
    for (qos, retries, is_received, expected) in
        [(1, false, false, 1), (2, false, false, 0), (2, false, true, 0), (2, true, false, 1), (2, true, true, 0)]
    {
        let world = World::alone().await;
        if retries {
            world.set("mqtt.shared_subscription_retry", "1ms").await;
        }
        let mut leaving = Session::open(world.broker(), options(0, 1)).await.unwrap().0;
        subscribe(&mut leaving, "$share/g/t", qos).await;
        publish(&world, &["a"]).await;
        assert_eq!(sent(&mut leaving).await.len(), 1);
        if is_received {
            leaving.mark_received(1);
        }
        let mut staying = options(0, 1);
        staying.identity.name = Some("staying".into());
        let mut staying = Session::open(world.broker(), staying).await.unwrap().0;
        subscribe(&mut staying, "$share/g/t", qos).await;

        leaving.close(Parting::default()).await;

        assert_eq!(sent(&mut staying).await.len(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_retained_message_does_not_overtake_older_ones_that_wait_for_the_session() {
    let world = World::alone().await;
    subscribed(&world, 1, "t", 1).await.close(Parting::default()).await;
    publish(&world, &["a", "b"]).await;
    retain(&world, 1, "newest").await;
    let mut session = subscribed(&world, 9, "t", 1).await;
    assert_eq!(sent(&mut session).await[..3], ["1 a q1", "2 b q1", "3 newest q1"]);
}

#[tokio::test(start_paused = true)]
async fn a_session_is_sent_nothing_before_its_commit() {
    let world = World::alone().await;
    let (mut session, mut publisher) = (subscribed(&world, 9, "t", 1).await, world.user());
    sent(&mut session).await;
    for (body, stall_ms) in [("a", 100), ("b", 1000)] {
        world.store.inject(Fault::Stall(Duration::from_millis(stall_ms)));
        publisher.client.publish(&Parts { qos: 1, ..to_topic("t", body) }, PublishOptions::CONFIRMED).unwrap();
        publisher.events().await;
    }
    assert_eq!(sent(&mut session).await, ["1 a q1"]);
    pass(1000).await;
    assert_eq!(sent(&mut session).await, ["2 b q1"]);
}

#[tokio::test(start_paused = true)]
async fn what_was_acknowledged_or_dropped_long_before_a_crash_is_not_forgotten() {
    let mut world = World::alone().await;
    world.broker().topology().set_settings(vec![("mqtt.max_mqueue_len".into(), Some(2.into()))]).await.unwrap();
    subscribed(&world, 1, "t", 1).await.close(Parting::default()).await;
    publish(&world, &["a", "b", "c"]).await;
    pass(20_000).await;
    let mut session = connect(&world, 1).await;
    assert_eq!(sent(&mut session).await, ["1 b q1"]);
    session.acknowledge(1, true);
    assert_eq!(sent(&mut session).await, ["2 c q1"]);
    pass(20_000).await;

    world.crash().await;

    assert_eq!(details(&world).await.map(|it| (it.waiting, it.dropped)), Some((1, 1)));
}

#[tokio::test(start_paused = true)]
async fn a_queue_tries_again_what_a_session_refuses() {
    let world = World::with(QueueSpec::default()).await;
    world.user().send("q", &["a"]).await;
    let mut session = subscribed(&world, 1, "$queue/q", 1).await;
    assert_eq!(sent(&mut session).await, ["1 a q1"]);
    session.acknowledge(1, false);
    assert_eq!(sent(&mut session).await, ["2 a* q1"]);
}

#[tokio::test(start_paused = true)]
async fn an_answer_that_came_before_its_message_holds_through_one_more_reconnect() {
    for (qos, expected) in [(1, &["1 a* q1"][..]), (2, &["2 release", "1 a* q2"])] {
        let world = World::alone().await;
        let mut session = subscribed(&world, 2, "t", qos).await;
        publish(&world, &["a", "b"]).await;
        assert_eq!(sent(&mut session).await.len(), 2);
        session.close(Parting::default()).await;

        let mut brief = connect(&world, 2).await;
        match qos {
            1 => brief.acknowledge(2, true),
            _ => assert!(brief.mark_received(2)),
        }
        brief.close(Parting::default()).await;

        assert_eq!(sent(&mut connect(&world, 2).await).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_connection_without_an_expiry_resumes_or_discards_the_stored_session_and_leaves_none() {
    for (clean_start, expected) in [(false, &["1 a q1"][..]), (true, &[])] {
        let world = World::alone().await;
        subscribed(&world, 1, "t", 1).await.close(Parting::default()).await;
        publish(&world, &["a"]).await;

        let (mut session, is_resumed) =
            Session::open(world.broker(), SessionOptions { clean_start, ..options(0, 1) }).await.unwrap();

        assert_eq!(is_resumed, !clean_start);
        assert_eq!(sent(&mut session).await, expected);
        session.close(Parting::default()).await;
        assert_eq!(waiting(&world).await, None);
    }
}

#[tokio::test(start_paused = true)]
async fn a_session_whose_name_the_broker_chose_is_stored_if_it_has_an_expiry() {
    let world = World::alone().await;
    let chosen = SessionOptions { is_name_unique: true, ..options(600, 1) };
    Session::open(world.broker(), chosen).await.unwrap().0.close(Parting::default()).await;
    assert_eq!(waiting(&world).await, Some(0));
    assert_ne!(Session::unique_name(), Session::unique_name());
}

#[tokio::test(start_paused = true)]
async fn the_will_of_a_session_without_an_expiry_is_published_when_its_connection_is_lost() {
    for resumes in [false, true] {
        let world = World::with(QueueSpec::default()).await;
        if resumes {
            connect(&world, 1).await.close(Parting::default()).await;
        }
        with_will(&world, 0, 20).await.close(Parting::default()).await;
        pass(1200).await;
        assert_eq!(world.user().drain("q").await, ["gone"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_will_that_was_due_when_its_client_came_back_is_published_once_though_the_clock_is_set_back() {
    const DAY_MS: i64 = 86_400_000;
    for (clean_start, time_to_publish_ms) in [(false, 0), (true, 0), (false, 30_000), (true, 30_000)] {
        let world = World::with(QueueSpec::default()).await;
        with_will(&world, 600, 20).await.close(Parting::default()).await;
        pass(time_to_publish_ms + 100).await;
        world.clock.step(20_000);
        let _next = Session::open(world.broker(), SessionOptions { clean_start, ..options(600, 1) }).await.unwrap();

        world.clock.step(-DAY_MS);

        pass(60_000).await;
        assert_eq!(world.user().drain("q").await, ["gone"]);
        assert!(world.store.entries().iter().all(|(key, _)| !key.starts_with(b"Ktimers")));
    }
}

#[tokio::test(start_paused = true)]
async fn a_connect_whose_answer_is_lost_with_a_link_makes_one_session_and_publishes_no_will() {
    let world = World::cluster(2).await;
    world.declare("q", QueueSpec::default()).await;
    let (network, broker) = (world.network.as_ref().unwrap(), &world.nodes[1]);
    let mut sessions = Vec::new();
    // Some of these names have their shard on the other node. The second round ends what the first made.
    for (expiry_s, name) in
        [600, 0].into_iter().flat_map(|expiry_s| numbers(0..8).into_iter().map(move |it| (expiry_s, it)))
    {
        let will = (expiry_s > 0).then(|| Will { message: Message::new(&to_queue("q", "gone")), delay_s: 0 });
        let options = SessionOptions { will, expiry_s, clean_start: true, ..crate::sessions::options(&name, 1) };
        if expiry_s == 0 {
            let earlier: Session = sessions.remove(0);
            earlier.close(Parting { drops_will: true, ..Parting::default() }).await;
        }
        (0..4).for_each(|_| world.store.inject(Fault::Stall(Duration::from_millis(20))));
        let cut = async {
            pass(10).await;
            network.cut(broker.node_id());
        };

        let (opened, ()) = tokio::join!(Session::try_open(broker, options), cut);

        let (mut session, is_resumed) = opened.unwrap();
        assert!(!is_resumed);
        world.store.withdraw_faults();
        pass(2000).await;
        subscribe(&mut session, "t", 1).await;
        sessions.push(session);
    }
    assert_eq!(world.ready("q").await, 0);
}
