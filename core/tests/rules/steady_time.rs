//! The timers outside queues when the wall clock is set back.

use triq_core::access::{PasswordHash, SignInError};
use triq_core::session::*;
use triq_core::*;

use crate::sessions::{publish_from, subscribe};
use crate::world::*;

const DAY_MS: i64 = 24 * 3_600_000;
/// How long each of the things that [`set_timers`] makes lasts.
const LASTS_MS: u64 = 60_000;

async fn write_string(broker: &Broker, string: StoredString) {
    let mut writes = StringTransaction::default();
    writes.write(DEFAULT_VHOST, b"lock", Some(string)).unwrap();
    broker.commit(writes.transaction).await.unwrap();
}

async fn read_string(broker: &Broker) -> Option<StoredString> {
    broker.strings().get(DEFAULT_VHOST, b"lock").await.unwrap()
}

async fn publish(session: &mut Session, parts: Parts<'_>, delay_s: Option<u32>) {
    publish_from(session, &Parts { qos: 1, ..parts }, delay_s).await;
}

async fn next_offer(session: &mut Session) -> Offer {
    for _ in 0..10 {
        session.flush().await.unwrap();
        if let Some(SessionEvent::Offer(offer)) = session.next_event() {
            return offer;
        }
        pass(1).await;
    }
    panic!("no message came");
}

/// The will and the delayed message go to the queue `q`.
async fn set_timers(broker: &Broker) {
    let (seconds, ttl_ms) = ((LASTS_MS / 1000) as u32, Some(LASTS_MS));
    let will = Some(Will { message: Message::new(&to_queue("q", "will")), delay_s: seconds });
    let mut lasting =
        Session::open(broker, SessionOptions { will, ..crate::sessions::options("lasting", 1) }).await.unwrap().0;
    subscribe(&mut lasting, "inbox", 1).await;
    lasting.close(Parting::default()).await;
    let options = SessionOptions { expiry_s: seconds, ..crate::sessions::options("brief", 1) };
    let mut brief = Session::open(broker, options).await.unwrap().0;
    publish(&mut brief, Parts { ttl_ms, ..to_topic("inbox", "waiting") }, None).await;
    publish(&mut brief, Parts { ttl_ms, retain: true, ..to_topic("state", "retained") }, None).await;
    publish(&mut brief, to_queue("q", "delayed"), Some(seconds)).await;
    brief.close(Parting::default()).await;
    write_string(broker, StoredString { value: "v".into(), expires_at: Some(broker.now().plus(LASTS_MS)) }).await;
}

async fn session(broker: &Broker, name: &str) -> Option<SessionDetails> {
    let found = broker.mqtt_sessions().find(DEFAULT_VHOST, name).await.unwrap()?;
    broker.mqtt_sessions().describe(DEFAULT_VHOST, found).await.unwrap()
}

/// The session, the message in a session, the retained message, the string, and what has yet to reach the queue.
async fn still_waiting(world: &World, node: usize) -> [u64; 5] {
    let broker = &world.nodes[node];
    [
        session(broker, "brief").await.is_some().into(),
        session(broker, "lasting").await.unwrap().waiting,
        broker.retained_messages().get(DEFAULT_VHOST, "state").await.unwrap().is_some().into(),
        read_string(broker).await.is_some().into(),
        2 - world.ready("q").await,
    ]
}

/// Checks on each running node that all of them end together, `due_ms` from now.
async fn assert_all_end_in(world: &World, due_ms: u64, late_ms: u64) {
    for (wait_ms, expected) in [(due_ms - 500, [1, 1, 1, 1, 2]), (1000 + late_ms, [0; 5])] {
        pass(wait_ms).await;
        for node in (0..world.nodes.len()).filter(|node| world.nodes[*node].unready_reason().is_none()) {
            assert_eq!(still_waiting(world, node).await, expected, "node {node}");
        }
    }
}

async fn worlds() -> [World; 2] {
    let worlds = [World::alone().await, World::cluster(3).await];
    for world in &worlds {
        world.declare("q", QueueSpec::default()).await;
    }
    worlds
}

#[tokio::test(start_paused = true)]
async fn timers_run_at_the_real_rate_whether_they_were_set_before_the_step_or_after() {
    for (before_ms, after_ms) in [(0, -DAY_MS), (-DAY_MS, 0), (-DAY_MS, DAY_MS), (-300, 0)] {
        for world in worlds().await {
            world.clock.step(before_ms);
            set_timers(world.broker()).await;
            world.clock.step(after_ms);

            assert_all_end_in(&world, LASTS_MS, 0).await;

            pass(30_000).await;
            assert!(world.store.entries().iter().all(|(key, _)| !key.starts_with(b"Kstring")));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_restart_goes_on_from_the_stored_time() {
    // A node that is idle and has no lead stops storing its time, ten seconds after its last commit.
    let cases = [(false, false, 5000), (true, false, 0), (false, true, 15_000), (true, true, 0)];
    for (is_clean, steps_while_stopped, late_ms) in cases {
        let mut world = World::with(QueueSpec::default()).await;
        world.clock.step(if steps_while_stopped { 0 } else { -DAY_MS });
        set_timers(world.broker()).await;
        pass(25_000).await;
        if is_clean {
            world.nodes[0].shut_down().await;
        }
        world.nodes[0].halt();
        world.clock.step(if steps_while_stopped { -DAY_MS } else { 0 });
        world.crash().await;

        assert_all_end_in(&world, LASTS_MS - 25_000, late_ms).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_clock_that_is_put_right_while_no_node_runs_makes_nothing_early() {
    let mut world = World::with(QueueSpec::default()).await;
    world.clock.step(-DAY_MS);
    set_timers(world.broker()).await;
    world.nodes[0].shut_down().await;
    world.clock.step(DAY_MS);
    world.crash().await;

    assert_all_end_in(&world, LASTS_MS, 0).await;
}

#[tokio::test(start_paused = true)]
async fn a_node_that_joins_after_the_step_takes_the_others_time_and_keeps_it_when_they_have_gone() {
    let mut world = World::cluster(1).await;
    world.declare("q", QueueSpec::default()).await;
    world.clock.step(-DAY_MS);
    pass(9000).await;
    let joined = world.add_node().await;
    set_timers(&world.nodes[joined]).await;
    let left_ms = read_string(&world.nodes[0]).await.unwrap().expires_at.unwrap().ms_since(world.clock.now());
    assert!(left_ms.abs_diff(LASTS_MS) < 10, "{left_ms}");
    world.nodes[0].halt();

    assert_all_end_in(&world, LASTS_MS, 0).await;
}

#[tokio::test(start_paused = true)]
async fn nodes_agree_again_after_one_clock_has_been_ahead() {
    let mut world = World::cluster(1).await;
    world.declare("q", QueueSpec::default()).await;
    let own_clock = Clock::virtual_from(world.clock.now());
    world.nodes.push(Broker::start(BrokerOptions { clock: own_clock.clone(), ..world.options() }).await.unwrap());
    own_clock.step(DAY_MS);
    pass(2000).await;
    own_clock.step(-DAY_MS);

    set_timers(&world.nodes[0]).await;

    assert_all_end_in(&world, LASTS_MS, 0).await;
}

#[tokio::test(start_paused = true)]
async fn the_times_that_clients_see_are_those_of_the_wall_clock() {
    let world = World::with(QueueSpec::default()).await;
    let broker = world.broker();
    set_timers(broker).await;
    world.clock.step(-DAY_MS);
    let string = read_string(broker).await.unwrap();
    for _ in 0..100 {
        tokio::time::advance(std::time::Duration::from_micros(700)).await;
        write_string(broker, read_string(broker).await.unwrap()).await;
    }

    assert_eq!(read_string(broker).await.unwrap(), string);
    let delayed = broker.delayed_messages().page(DEFAULT_VHOST, None).await.unwrap().messages.remove(0);
    let set_at = [
        session(broker, "brief").await.unwrap().info.disconnected_at.unwrap(),
        broker.retained_messages().get(DEFAULT_VHOST, "state").await.unwrap().unwrap().since,
        delayed.since.unwrap(),
        Timestamp(delayed.due.0 - LASTS_MS),
        Timestamp(string.expires_at.unwrap().0 - LASTS_MS),
    ];
    let now = world.clock.now();
    assert!(set_at.iter().all(|at| (now.0 - 500..=now.0).contains(&at.0)), "{set_at:?} at {now:?}");

    assert!(broker.delayed_messages().send_now(DEFAULT_VHOST, delayed.id).await.unwrap());
    pass(100).await;
    assert_eq!(world.user().drain("q").await, ["delayed"]);
}

#[tokio::test(start_paused = true)]
async fn a_string_that_is_written_back_keeps_its_time_though_the_clock_steps_after_the_read() {
    for step_ms in [DAY_MS, -DAY_MS] {
        let world = World::with(QueueSpec::default()).await;
        world.clock.step(-DAY_MS);
        set_timers(world.broker()).await;
        let mut writes = StringTransaction::default();
        let string = world.broker().strings().get_in(&mut writes, DEFAULT_VHOST, b"lock").await.unwrap();
        world.clock.step(step_ms);
        writes.write(DEFAULT_VHOST, b"lock", string).unwrap();
        world.broker().commit(writes.transaction).await.unwrap();

        assert_all_end_in(&world, LASTS_MS, 0).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_message_that_waits_for_room_in_a_window_ages_at_the_real_rate() {
    for (is_retained, step_ms) in [(false, -DAY_MS), (false, DAY_MS), (true, -DAY_MS), (true, DAY_MS)] {
        let world = World::alone().await;
        world.clock.step(-DAY_MS);
        let open = async |name| {
            let options = SessionOptions { expiry_s: 0, ..crate::sessions::options(name, 1) };
            Session::open(world.broker(), options).await.unwrap().0
        };
        let (mut publisher, mut subscriber) = (open("publisher").await, open("subscriber").await);
        if !is_retained {
            subscribe(&mut subscriber, "t/#", 1).await;
        }
        for (topic, ttl_ms) in [("t/1", 60_000), ("t/2", 1000), ("t/3", 60_000)] {
            let parts = Parts { ttl_ms: Some(ttl_ms), retain: is_retained, ..to_topic(topic, topic) };
            publish(&mut publisher, parts, None).await;
        }
        if is_retained {
            subscribe(&mut subscriber, "t/#", 1).await;
        }
        let first = next_offer(&mut subscriber).await;
        world.clock.step(step_ms);
        pass(2000).await;
        subscriber.acknowledge(first.tag, true);

        let next = next_offer(&mut subscriber).await;

        assert_eq!(next.parts().body, b"t/3");
        assert!((57_000..=58_000).contains(&next.parts().ttl_ms.unwrap()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_bar_on_guessing_passwords_lasts_its_minute() {
    let world = World::alone().await;
    world.broker().users().add_first("admin", PasswordHash::imported(None, &"A".repeat(48)).unwrap()).await.unwrap();
    let stranger = world.broker().unauthenticated(ListenerInfo::default());
    let guess = async |password: u8| {
        let credentials = Credentials { username: Some("admin"), password: Some(&[password]) };
        stranger.sign_in(credentials, Protocol::Amqp, ([127, 0, 0, 1], 1).into()).await.err()
    };
    for password in 0..10 {
        assert_eq!(guess(password).await, Some(SignInError::Wrong));
    }

    world.clock.step(-DAY_MS);

    pass(59_000).await;
    assert_eq!(guess(10).await, Some(SignInError::Barred));
    pass(2000).await;
    assert_eq!(guess(10).await, Some(SignInError::Wrong));
}
