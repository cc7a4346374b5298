//! Retained messages: finding all that match a filter for little more than their own cost, sending and removing them.

use std::collections::BTreeSet;

use triq_core::session::{Publisher, Session, SessionEvent, SessionOptions};
use triq_core::topic::Pattern;
use triq_core::*;
use triq_storage::{Batch, Store};

use crate::sessions::subscribe;
use crate::world::*;

const BODY: &str = "a body that is long enough to show in what a search reads from the store";
const INDEX: &[u8] = b"Kretained-index\0";

async fn publish(broker: &Broker, messages: impl IntoIterator<Item = Message>) {
    let messages = messages.into_iter().map(|message| (message, None)).collect();
    Publisher::new(broker, Identity::new(Protocol::Mqtt)).publish(messages).await.unwrap();
}

async fn retain(broker: &Broker, topics: impl IntoIterator<Item = impl AsRef<str>>, body: &str) {
    let message = |topic: &str| Message::new(&Parts { retain: true, ..to_topic(topic, body) });
    publish(broker, topics.into_iter().map(|topic| message(topic.as_ref()))).await;
}

async fn find(broker: &Broker, filter: &str) -> Vec<String> {
    let (mut topics, mut after) = (Vec::new(), None);
    loop {
        let (found, next) =
            broker.retained_messages().page(DEFAULT_VHOST, Some(filter), after.as_deref()).await.unwrap();
        topics.extend(found.iter().map(|it| String::from_utf8_lossy(&it.message.parts().address.topic()).into_owned()));
        after = next;
        if after.is_none() {
            return topics;
        }
    }
}

/// Ten sites, with 500 devices each.
fn fleet() -> impl Iterator<Item = String> {
    (0..5000).map(|device| format!("site/{}/{device}/state", device % 10))
}

/// How many messages a filter finds, and about how many stored ones were read for that.
async fn cost(world: &World, broker: &Broker, filter: &str) -> (usize, usize) {
    let before = world.store.bytes_read();
    (find(broker, filter).await.len(), (world.store.bytes_read() - before) as usize / BODY.len())
}

fn index_entries(world: &World) -> usize {
    world.store.entries().iter().filter(|(key, _)| key.starts_with(INDEX) && key.len() > INDEX.len() + 1).count()
}

#[tokio::test(start_paused = true)]
async fn a_search_on_any_node_reads_little_more_than_it_finds() {
    let world = World::cluster(2).await;
    retain(&world.nodes[0], fleet(), BODY).await;
    pass(100).await;
    for (filter, count, read_max) in
        [("site/+/77/state", 1, 5), ("+/+/77/+", 1, 150), ("site/+/77/#", 1, 700), ("site/7/+/state", 500, 1300)]
    {
        let (found, read) = cost(&world, &world.nodes[1], filter).await;
        assert!(found == count && read <= read_max, "{filter} found {found}, and read {read}");
    }
}

#[tokio::test(start_paused = true)]
async fn every_filter_finds_what_it_matches_once_and_in_order() {
    let world = World::alone().await;
    let (mut random, long) = (fastrand::Rng::with_seed(1), "l".repeat(1100));
    let words = ["", "a", "a-", "a0", "b", "$s", "é", "1", "2", "3"];
    let mut topic = || (0..random.usize(2..5)).map(|_| random.choice(words).unwrap()).collect::<Vec<_>>().join("/");
    let mut topics: BTreeSet<String> = (0..6000).map(|_| topic()).collect();
    topics.extend((0..300).map(|number| format!("z/{number}/{}", if number % 30 == 0 { "x" } else { "y" })));
    topics.extend((0..3000).map(|number| format!("z/{number}/w")));
    retain(world.broker(), &topics, "x").await;
    let longs = [format!("{long}/a/b"), format!("{long}/b/b"), format!("a/{long}/b"), format!("a/b/{long}")];
    retain(world.broker(), &longs, "x").await;
    let removed: Vec<String> = topics.extract_if(.., |topic| topic.ends_with("/2")).collect();
    retain(world.broker(), &removed, "").await;

    let words = ["+", "+", "+", "+", "", "a", "a-", "b", "$s", "2"];
    let filter = |place| (0..2 + place % 3).map(|_| random.choice(words).unwrap()).collect::<Vec<_>>().join("/");
    let filters = (0..120).map(filter).enumerate().map(|(place, it)| if place % 5 == 0 { it + "/#" } else { it });
    let chosen = ["#", "z/+/x", "z/+/y", "z/+/w", "+/+/b", "+/a/b", &format!("+/b/{long}"), &format!("{long}/+/b")];
    for filter in filters.chain(chosen.map(String::from)) {
        let pattern = Pattern::from_filter(&filter).unwrap();
        let matches = |topic: &&String| pattern.matches(topic.as_bytes());
        let (found_long, found): (Vec<_>, Vec<_>) =
            find(world.broker(), &filter).await.into_iter().partition(|topic| topic.len() > 1000);
        assert!(found.iter().eq(topics.iter().filter(matches)), "{filter}: {found:?}");
        assert_eq!(found_long.len(), longs.iter().filter(matches).count(), "{filter}");
    }
    world.broker().retained_messages().clear(DEFAULT_VHOST).await.unwrap();
    assert_eq!(index_entries(&world), 0);
}

#[tokio::test(start_paused = true)]
async fn messages_from_before_the_index_are_found_at_once_and_indexed_even_across_a_crash() {
    let mut world = World::alone().await;
    retain(world.broker(), fleet(), BODY).await;
    pass(100).await;
    let mut forget = Batch::default();
    forget.delete_range(INDEX.into()..b"Kretained-index\x01"[..].into());
    world.store.commit(forget).await.unwrap();
    world.crash().await;

    (0..20).for_each(|_| world.store.inject(triq_storage::Fault::Stall(std::time::Duration::from_millis(10))));
    assert_eq!(find(world.broker(), "site/+/4999/state").await, ["site/9/4999/state"]);
    pass(55).await;
    world.store.withdraw_faults();
    world.crash().await;
    assert!((1..5000).contains(&index_entries(&world)));
    assert_eq!(find(world.broker(), "site/+/4999/state").await, ["site/9/4999/state"]);
    pass(100).await;
    assert_eq!(index_entries(&world), 5000);
    assert!(cost(&world, world.broker(), "site/+/4999/state").await < (1, 5));
}

#[tokio::test(start_paused = true)]
async fn a_message_that_is_deleted_or_found_expired_leaves_nothing() {
    let world = World::alone().await;
    let retained = world.broker().retained_messages();
    let brief = Message::new(&Parts { retain: true, ttl_ms: Some(1000), ..to_topic("a/brief", "x") });
    publish(world.broker(), [brief]).await;
    retain(world.broker(), ["a/deleted", "a/lasting"], "x").await;
    pass(1000).await;

    for had_one in [true, false] {
        assert_eq!(retained.delete(DEFAULT_VHOST, "a/deleted").await, Ok(had_one));
    }
    assert_eq!(find(world.broker(), "a/#").await, ["a/lasting"]);

    pass(100).await;
    let stored = world.store.entries().iter().filter(|(key, _)| key.starts_with(b"Kretained\0")).count();
    assert_eq!((stored, index_entries(&world)), (1, 1));
}

/// All that comes until things are quiet, as topic and body. With `acknowledges`, the window never stays full.
async fn offers(session: &mut Session, acknowledges: bool) -> Vec<String> {
    let mut offers = Vec::new();
    for _ in 0..20 {
        session.flush().await.unwrap();
        while let Some(SessionEvent::Offer(offer)) = session.next_event() {
            let parts = offer.parts();
            offers.push(format!("{} {}", parts.address.topic().escape_ascii(), parts.body.escape_ascii()));
            if acknowledges {
                session.acknowledge(offer.tag, true);
            }
        }
        pass(1).await;
    }
    offers
}

/// It has the first of three retained messages, under the packet id 1, and no room for more.
async fn session_with_a_full_window(world: &World) -> Session {
    let message = |topic| Message::new(&Parts { retain: true, qos: 1, ..to_topic(topic, "old") });
    publish(world.broker(), ["a/1", "a/2", "a/3"].map(message)).await;
    let options = SessionOptions { expiry_s: 0, ..crate::sessions::options("device", 1) };
    let mut session = Session::open(world.broker(), options).await.unwrap().0;
    subscribe(&mut session, "a/#", 1).await;
    assert_eq!(offers(&mut session, false).await, ["a/1 old"]);
    session
}

#[tokio::test(start_paused = true)]
async fn a_message_that_waits_for_room_does_not_follow_the_one_that_replaced_it() {
    let world = World::alone().await;
    let mut session = session_with_a_full_window(&world).await;

    // At QoS 0 they need no room.
    let live = |topic, retain, body| Message::new(&Parts { retain, qos: 0, ..to_topic(topic, body) });
    publish(world.broker(), [live("a/2", true, "new"), live("a/3", false, "not retained")]).await;

    assert_eq!(offers(&mut session, false).await, ["a/2 new", "a/3 not retained"]);
    session.acknowledge(1, true);
    assert_eq!(offers(&mut session, true).await, ["a/3 old"]);
}

#[tokio::test(start_paused = true)]
async fn messages_that_wait_for_room_go_with_their_subscription() {
    let world = World::alone().await;
    let mut session = session_with_a_full_window(&world).await;

    assert!(session.unsubscribe("a/#").await);

    session.acknowledge(1, true);
    assert_eq!(offers(&mut session, true).await, [""; 0]);
}
