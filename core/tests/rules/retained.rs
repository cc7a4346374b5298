//! Finding retained messages by a filter: all that match, in order, and for little more than their own cost.

use std::collections::BTreeSet;

use triq_core::session::Publisher;
use triq_core::topic::Pattern;
use triq_core::*;
use triq_storage::{Batch, Store};

use crate::world::*;

const BODY: &str = "a body that is long enough to show in what a search reads from the store";
const INDEX: &[u8] = b"Kretained-index\0";

async fn retain(broker: &Broker, topics: impl IntoIterator<Item = impl AsRef<str>>, body: &str) {
    let message = |topic: &str| Message::new(&Parts { retain: true, ..to_topic(topic, body) });
    let messages = topics.into_iter().map(|topic| (message(topic.as_ref()), None)).collect();
    Publisher::new(broker, Identity::new(Protocol::Mqtt)).publish(messages).await.unwrap();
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
