//! What persistent sessions cost the store, and their limits.

use triq_core::session::*;

use crate::gate::Gated;
use crate::world::*;
use triq_core::*;

pub(crate) fn options(name: &str, window: u16) -> SessionOptions {
    let identity = Identity { name: Some(name.into()), ..Identity::new(Protocol::Mqtt) };
    SessionOptions {
        identity,
        is_name_unique: false,
        clean_start: false,
        expiry_s: 600,
        window,
        keep_alive_s: 0,
        will: None,
    }
}

async fn connect(broker: &Broker, name: &str, window: u16) -> Session {
    Session::open(broker, options(name, window)).await.unwrap().0
}

pub(crate) async fn subscribe(session: &mut Session, filter: &str, qos: u8) {
    session.subscribe(filter, SubscriptionOptions { qos, ..Default::default() }).await.unwrap();
    session.flush().await.unwrap();
}

/// Returns once the session has answered the publish.
pub(crate) async fn publish_from(session: &mut Session, parts: &Parts<'_>, delay_s: Option<u32>) {
    session.publish(parts, delay_s, 1);
    session.flush().await.unwrap();
    while session.next_event().is_none() {
        session.wait().await;
        session.flush().await.unwrap();
    }
}

async fn subscribed(broker: &Broker, name: &str, window: u16, filter: &str) -> Session {
    let mut session = connect(broker, name, window).await;
    subscribe(&mut session, filter, 1).await;
    session
}

async fn leave_subscribed(broker: &Broker, name: &str, filter: &str) {
    subscribed(broker, name, 1, filter).await.close(Parting::default()).await;
}

/// Returns how many sessions took the last.
async fn publish(broker: &Broker, topic: &str, bodies: &[String]) -> u32 {
    let mut client = broker.client(Identity::new(Protocol::Mqtt));
    bodies.iter().for_each(|body| _ = client.publish(&to_topic(topic, body), PublishOptions::CONFIRMED).unwrap());
    client.flush().await;
    let mut stored = 0;
    while client.unconfirmed() > 0 {
        match client.next_event() {
            Some(Event::Confirmed(confirmation)) => {
                stored = confirmation.verdict().map(|_| confirmation.stored).unwrap()
            }
            _ => client.wait().await,
        }
    }
    stored
}

/// All that comes until a second passes without anything.
async fn receive(session: &mut Session, acknowledges: bool) -> Vec<(u16, String)> {
    let mut received = Vec::new();
    loop {
        while let Some(SessionEvent::Offer(offer)) = session.next_event() {
            received.push((offer.tag, String::from_utf8_lossy(offer.parts().body).into()));
            acknowledges.then(|| session.acknowledge(offer.tag, true));
        }
        session.flush().await.unwrap();
        if tokio::time::timeout(std::time::Duration::from_secs(1), session.wait()).await.is_err() {
            return received;
        }
    }
}

async fn drain(session: &mut Session) -> Vec<String> {
    receive(session, true).await.into_iter().map(|(_, body)| body).collect()
}

async fn waiting_and_dropped(broker: &Broker, name: &str) -> (u64, u64) {
    let found = broker.mqtt_sessions().find(DEFAULT_VHOST, name).await.unwrap().unwrap();
    let details = broker.mqtt_sessions().describe(DEFAULT_VHOST, found).await.unwrap().unwrap();
    (details.waiting, details.dropped)
}

#[tokio::test(start_paused = true)]
async fn a_message_for_many_sessions_is_stored_once_for_each_shard_and_goes_with_the_last_of_them() {
    let mut world = World::alone().await;
    for name in numbers(0..200) {
        leave_subscribed(world.broker(), &name, "all").await;
    }
    let (before, body) = (world.stored_bytes(), "x".repeat(20_000));
    assert_eq!(publish(world.broker(), "all", std::slice::from_ref(&body)).await, 200);
    for wait_ms in [0, 5000] {
        pass(wait_ms).await;
        assert!((80_000..100_000).contains(&(world.stored_bytes() - before)), "{}", world.stored_bytes() - before);
        world.crash().await;
    }

    for name in numbers(0..200) {
        let mut session = connect(world.broker(), &name, 1).await;
        assert_eq!(drain(&mut session).await, std::slice::from_ref(&body));
        session.close(Parting::default()).await;
    }
    pass(20_000).await;
    assert!(world.stored_bytes() < before + 5000);
}

#[tokio::test(start_paused = true)]
async fn a_long_backlog_is_not_read_at_start_and_comes_whole_and_in_order() {
    let mut world = World::alone().await;
    leave_subscribed(world.broker(), "slow", "t").await;
    let bodies: Vec<String> = (0..3000).map(|number| format!("{number:0>1000}")).collect();
    publish(world.broker(), "t", &bodies).await;
    pass(5000).await;
    let is_read_at_start = |key: &[u8]| key[0] == b's' && b"sj".contains(&key[2]);
    let read: usize = world.store.entries().iter().filter(|(key, _)| is_read_at_start(key)).map(|it| it.1.len()).sum();
    assert!(read < 1000, "{read}");

    world.crash().await;

    assert_eq!(drain(&mut connect(world.broker(), "slow", 50).await).await, bodies);
}

#[tokio::test(start_paused = true)]
async fn a_subscription_on_one_node_holds_for_a_publish_on_any_other_and_outlives_its_shards_owner() {
    let mut world = World::cluster(3).await;
    for (number, name) in numbers(0..12).iter().enumerate() {
        let session = subscribed(&world.nodes[number % 3], name, 1, &format!("to/{name}/#")).await;
        assert_eq!(publish(&world.nodes[(number + 1) % 3], &format!("to/{name}"), &["first".into()]).await, 1);
        session.close(Parting::default()).await;
    }
    let mut staying = subscribed(&world.nodes[2], "staying", 10, "to/#").await;
    world.nodes[0].halt();
    world.nodes[1].shut_down().await;
    let newcomer = world.add_node().await;

    for name in numbers(0..12) {
        assert_eq!(publish(&world.nodes[newcomer], &format!("to/{name}"), &["second".into()]).await, 2);
        assert_eq!(drain(&mut connect(&world.nodes[2], &name, 1).await).await, ["first", "second"]);
    }
    assert_eq!(drain(&mut staying).await, ["second"; 12]);
}

#[tokio::test(start_paused = true)]
async fn the_limit_on_waiting_messages_spares_those_in_flight_and_counts_each_drop_once() {
    let world = World::alone().await;
    world.broker().topology().set_settings(vec![("mqtt.max_mqueue_len".into(), Some(3.into()))]).await.unwrap();
    let mut session = subscribed(world.broker(), "slow", 2, "t").await;
    publish(world.broker(), "t", &numbers(0..2)).await;
    let in_flight = receive(&mut session, false).await;
    publish(world.broker(), "t", &numbers(2..10)).await;
    assert_eq!(waiting_and_dropped(world.broker(), "slow").await, (3, 5));

    in_flight.iter().for_each(|(packet_id, _)| session.acknowledge(*packet_id, true));
    assert_eq!(receive(&mut session, false).await.len(), 2);
    publish(world.broker(), "t", &numbers(10..14)).await;
    assert_eq!(waiting_and_dropped(world.broker(), "slow").await, (3, 7));
    session.close(Parting::default()).await;

    assert_eq!(waiting_and_dropped(world.broker(), "slow").await, (3, 9));
    assert_eq!(drain(&mut connect(world.broker(), "slow", 2).await).await, numbers(11..14));
}

#[tokio::test(start_paused = true)]
async fn past_the_limit_on_sessions_only_new_persistent_ones_are_refused() {
    let world = World::cluster(2).await;
    world.broker().topology().set_settings(vec![("mqtt.max_sessions".into(), Some(3.into()))]).await.unwrap();
    for name in numbers(0..3) {
        leave_subscribed(&world.nodes[0], &name, "t").await;
    }
    let open = async |options| Session::try_open(&world.nodes[1], options).await.map(|(_, resumed)| resumed);
    assert_eq!(open(options("new", 1)).await, Err(OpenError::TooManySessions));
    assert_eq!(open(options("0", 1)).await, Ok(true));
    assert_eq!(open(SessionOptions { clean_start: true, ..options("1", 1) }).await, Ok(false));
    assert_eq!(open(SessionOptions { expiry_s: 0, ..options("clean", 1) }).await, Ok(false));
    world.broker().mqtt_sessions().end(DEFAULT_VHOST, "2").await.unwrap();
    pass(10).await;
    assert_eq!(open(options("new", 1)).await, Ok(false));
}

#[tokio::test(start_paused = true)]
async fn sessions_that_connect_at_once_pass_the_limit_by_no_more_than_each_shard_had_room_for() {
    let world = World::alone().await;
    world.broker().topology().set_settings(vec![("mqtt.max_sessions".into(), Some(2.into()))]).await.unwrap();
    let names = numbers(0..100);
    let opening = names.iter().map(|name| Session::try_open(world.broker(), options(name, 1)));
    let opened = futures_util::future::join_all(opening).await;
    assert!((2..=2 * 4).contains(&opened.iter().flatten().count()));
}

#[tokio::test(start_paused = true)]
async fn dead_letters_and_transactions_reach_a_session_that_is_away() {
    let world = World::cluster(2).await;
    let (exchange, key) = (Some("amq.topic".into()), Some("t.dead".into()));
    let spec = QueueSpec { dead_letter_exchange: exchange, dead_letter_routing_key: key, ..QueueSpec::default() };
    world.declare("q", QueueSpec { message_ttl_ms: Some(100), ..spec }).await;
    leave_subscribed(world.broker(), "away", "t/+").await;
    let (user, mut transaction) = (world.user_on(1), Transaction::default());
    transaction.publish(&user.client, &to_topic("t/1", "committed"), &[]).unwrap();
    transaction.publish(&user.client, &to_queue("q", "expired"), &[]).unwrap();
    assert!(user.broker.commit(transaction).await.unwrap()[0].is_taken());
    pass(1000).await;
    assert_eq!(drain(&mut connect(world.broker(), "away", 5).await).await, ["committed", "expired"]);
}

#[tokio::test(start_paused = true)]
async fn pages_have_every_session_once_wherever_it_is() {
    let world = World::cluster(2).await;
    let (mut connected, names): (_, Vec<String>) = (Vec::new(), (0..30).map(|number| format!("{number:02}")).collect());
    for (number, name) in names.iter().enumerate() {
        let expiry_s = if number % 3 == 0 { 0 } else { 600 };
        let opened = Session::open(&world.nodes[number % 2], SessionOptions { expiry_s, ..options(name, 1) }).await;
        match opened.unwrap().0 {
            session if number % 3 == 1 => session.close(Parting::default()).await,
            session => connected.push(session),
        }
    }
    let (sessions, mut listed, mut after) = (world.broker().mqtt_sessions(), Vec::new(), None);
    while let page = sessions.page(DEFAULT_VHOST, after.as_deref(), 4).await.unwrap()
        && !page.sessions.is_empty()
    {
        assert!(page.sessions.len() <= 4);
        listed.extend(page.sessions.into_iter().map(|session| session.client_id));
        let Some(next) = page.next else { break };
        after = Some(next);
    }
    assert_eq!((listed, sessions.count(DEFAULT_VHOST).await), (names, Ok(30)));
}

#[tokio::test(start_paused = true)]
async fn the_sessions_of_a_virtual_host_go_with_it() {
    let world = World::alone().await;
    let topology = world.broker().topology();
    topology.add_vhost("other").await.unwrap();
    let mut elsewhere = options("device", 1);
    elsewhere.identity.vhost = "other".into();
    Session::open(world.broker(), elsewhere).await.unwrap().0.close(Parting::default()).await;
    leave_subscribed(world.broker(), "device", "t").await;
    topology.delete_vhost("other").await.unwrap();
    topology.add_vhost("other").await.unwrap();
    let sessions = world.broker().mqtt_sessions();
    assert_eq!((sessions.count("other").await, sessions.count(DEFAULT_VHOST).await), (Ok(0), Ok(1)));
}

#[tokio::test(start_paused = true)]
async fn a_delivery_that_is_lost_with_a_link_comes_again_even_if_a_later_one_gets_through_first() {
    // Node ids decide who owns a shard, so some rounds have their shards on the far side.
    for _ in 0..4 {
        let world = World::cluster(1).await;
        let (near, network, gate) = (world.broker(), world.network.clone().unwrap(), Gated::new(world.store.clone()));
        let far = Broker::start(BrokerOptions { store: gate.clone(), ..world.options() }).await.unwrap();
        let mut sessions = Vec::new();
        for name in numbers(0..12) {
            sessions.push(subscribed(near, &name, 10, "t").await);
        }
        pass(2000).await;
        let send = |body: &str| {
            let (far, bodies) = (far.clone(), [body.to_owned()]);
            tokio::spawn(async move { publish(&far, "t", &bodies).await })
        };

        network.set_isolated(near.node_id(), true);
        let lost = send("lost with the link");
        pass(100).await;
        gate.set_open(false);
        let late = send("committed as the link is back");
        pass(100).await;
        network.set_isolated(near.node_id(), false);
        pass(600).await;
        gate.set_open(true);

        assert_eq!((lost.await.unwrap(), late.await.unwrap()), (12, 12));
        for session in &mut sessions {
            assert_eq!(drain(session).await, ["lost with the link", "committed as the link is back"]);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_shard_that_moves_while_a_subscription_waits_goes_on_taking_requests() {
    for _ in 0..8 {
        let world = World::cluster(3).await;
        let (asking, network) = (world.nodes[1].clone(), world.network.clone().unwrap());
        let mut sessions = Vec::new();
        for name in numbers(0..12) {
            sessions.push(connect(&asking, &name, 1).await);
        }
        let count = || {
            let asking = asking.clone();
            tokio::spawn(async move { asking.mqtt_sessions().count(DEFAULT_VHOST).await })
        };
        network.set_isolated(world.nodes[2].node_id(), true);
        for mut session in sessions {
            session.subscribe("t", SubscriptionOptions { qos: 1, ..Default::default() }).await.unwrap();
            tokio::spawn(async move { session.flush().await.map(|()| session) });
        }
        pass(100).await;
        // This is answered and stores nothing, so the next owner does not know of it.
        count();
        pass(100).await;

        world.nodes[0].halt();
        network.set_isolated(world.nodes[2].node_id(), false);

        assert_eq!(count().await.unwrap(), Ok(12));
    }
}

#[tokio::test(start_paused = true)]
async fn a_shared_subscription_ends_whose_last_member_left_while_the_store_was_away() {
    let world = World::alone().await;
    leave_subscribed(world.broker(), "stays", "$share/kept/t").await;
    let mut leaving = subscribed(world.broker(), "leaves", 1, "$share/left/t").await;
    world.store.set_available(false);
    assert!(leaving.unsubscribe("$share/left/t").await);
    world.store.set_available(true);
    leaving.flush().await.unwrap();
    pass(100_000).await;

    let definitions = world.broker().definitions();
    let groups: Vec<_> = definitions.all_queues().map(|queue| &queue.name).collect();
    assert!(groups.len() == 1 && groups[0].contains("kept"), "{groups:?}");
}

#[tokio::test(start_paused = true)]
async fn a_subscription_is_refused_if_its_kind_is_off_or_it_is_one_too_many() {
    for (setting, refusing, granting, text) in [
        ("mqtt.wildcard_subscription", false.into(), true.into(), "t/+"),
        ("mqtt.shared_subscription", false.into(), true.into(), "$share/g/t"),
        ("mqtt.exclusive_subscription", false.into(), true.into(), "$exclusive/t"),
        ("mqtt.max_subscriptions", 1.into(), 2.into(), "t"),
    ] {
        for (value, is_granted) in [(refusing, false), (granting, true)] {
            let world = World::alone().await;
            world.broker().topology().set_settings(vec![(setting.into(), Some(value))]).await.unwrap();
            let mut session = subscribed(world.broker(), "device", 1, "first").await;
            assert_eq!(session.subscribe(text, Default::default()).await.is_ok(), is_granted, "{setting}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_subscription_makes_no_queue_with_an_odd_name_but_may_wait_for_one() {
    let world = World::alone().await;
    let mut session = connect(world.broker(), "device", 1).await;
    for (text, is_granted) in
        [("$queue/plain/t", true), ("$queue/a%20b", true), ("$queue/a%20b/t", false), ("$queue/a b", false)]
    {
        assert_eq!(session.subscribe(text, Default::default()).await.is_ok(), is_granted, "{text}");
    }
    assert!(world.exists("plain") && !world.exists("a b"));
}
