//! Blocked commands and moves between lists, across nodes.

use std::thread::JoinHandle;
use std::time::Duration;

use redis::{FromRedisValue, RedisResult, Value};
use triq_tests::{Cluster, Endpoints};

use crate::resp::{Entries, call, connect, try_call};
use crate::triq;

/// Starts a command, and gives it time to block. The tests hold even if that was too short.
pub(crate) async fn blocked<T: FromRedisValue + Send + 'static>(
    node: &Endpoints,
    line: &str,
) -> JoinHandle<RedisResult<T>> {
    let (mut redis, line) = (connect(node), line.to_owned());
    let command = std::thread::spawn(move || try_call(&mut redis, &line));
    tokio::time::sleep(Duration::from_millis(200)).await;
    command
}

#[tokio::test]
async fn a_blocked_reader_hears_that_its_group_or_its_stream_is_gone() {
    let cluster = Cluster::start(2).await;
    let redis = &mut connect(&cluster[0]);
    for ending in ["XGROUP DESTROY s g", "DEL s"] {
        call::<()>(redis, "XGROUP CREATE s g 0 MKSTREAM");
        let reader = blocked::<Value>(&cluster[1], "XREADGROUP GROUP g c BLOCK 0 STREAMS s >").await;

        call::<()>(redis, ending);

        let error = reader.join().unwrap().unwrap_err();
        assert!(matches!(error.code(), Some("NOGROUP" | "UNBLOCKED")), "{error}");
    }
}

#[tokio::test]
async fn a_blocked_reader_outlasts_other_changes_to_its_stream() {
    let cluster = Cluster::start(2).await;
    let redis = &mut connect(&cluster[0]);
    call::<()>(redis, "XGROUP CREATE s g 0 MKSTREAM");
    let reader = blocked::<Vec<(String, Entries)>>(&cluster[1], "XREADGROUP GROUP g c BLOCK 0 STREAMS s >").await;

    call::<()>(redis, "MQ CREATE s MAXDELIVERY 7");
    let id: String = call(redis, "XADD s * f v");

    assert_eq!(reader.join().unwrap().unwrap()[0].1[0].0, id);
}

#[tokio::test]
async fn what_a_deleted_consumer_held_goes_to_another() {
    let triq = triq().start();
    let redis = &mut connect(&triq);
    call::<()>(redis, "XGROUP CREATE s g 0 MKSTREAM");
    let ids = [0, 1].map(|_| call::<String>(redis, "XADD s * f v"));
    for consumer in ["gone", "alive"] {
        call::<()>(redis, &format!("XREADGROUP GROUP g {consumer} COUNT 1 STREAMS s >"));
    }

    assert_eq!(call::<u64>(redis, "XGROUP DELCONSUMER s g gone"), 1);

    let read: Vec<(String, Entries)> = call(redis, "XREADGROUP GROUP g next STREAMS s >");
    assert_eq!(read[0].1.iter().map(|(id, _)| id).collect::<Vec<_>>(), [&ids[0]]);
}

#[tokio::test]
async fn a_blocked_move_is_woken_by_a_list_that_another_node_makes() {
    let cluster = Cluster::start(2).await;
    let mover = blocked::<String>(&cluster[1], "BLMOVE todo doing RIGHT LEFT 0").await;
    let redis = &mut connect(&cluster[0]);

    call::<()>(redis, "LPUSH todo job");

    assert_eq!(mover.join().unwrap().unwrap(), "job");
    assert_eq!(call::<Vec<String>>(redis, "LRANGE doing 0 -1"), ["job"]);
    assert_eq!(call::<u64>(redis, "LREM doing 1 job"), 1);
}

#[tokio::test]
async fn a_move_that_is_refused_leaves_the_element_first_in_its_list() {
    let triq = triq().start();
    let redis = &mut connect(&triq);
    call::<()>(redis, "MQ CREATE doing MAXLEN 1 OVERFLOW reject-publish");
    call::<()>(redis, "LPUSH todo a b c");
    assert_eq!(call::<String>(redis, "RPOPLPUSH todo doing"), "a");

    assert!(try_call::<Value>(redis, "RPOPLPUSH todo doing").is_err());

    assert_eq!(call::<Vec<String>>(redis, "RPOP todo 5"), ["b", "c"]);
}

#[test]
fn after_a_crash_each_moved_element_is_in_exactly_one_list() {
    let mut triq = triq().start();
    let elements: Vec<u32> = (0..2000).collect();
    let redis = &mut connect(&triq);
    redis::cmd("LPUSH").arg("todo").arg(&elements).exec(redis).unwrap();
    let mut worker = connect(&triq);
    let mover = std::thread::spawn(move || while try_call::<u32>(&mut worker, "RPOPLPUSH todo doing").is_ok() {});
    while call::<u64>(redis, "LLEN doing") < 50 {}

    triq.restart();

    mover.join().unwrap();
    let redis = &mut connect(&triq);
    let mut found: Vec<u32> = ["todo", "doing"]
        .iter()
        .flat_map(|list| call::<Entries>(redis, &format!("XRANGE {list} - +")))
        .map(|(_, fields)| fields[1].parse().unwrap())
        .collect();
    found.sort_unstable();
    assert_eq!(found, elements);
}

#[test]
fn an_unsupported_command_is_counted_and_logged_with_its_client() {
    let triq = triq().start();
    let redis = &mut connect(&triq);
    call::<()>(redis, "CLIENT SETNAME scheduler");

    assert!(try_call::<Value>(redis, "ZADD jobs 1 a").is_err());

    assert_eq!(triq.metric("triq_resp_unsupported_commands_total"), Some(1.0));
    assert!(triq.log().lines().any(|line| line.contains("ZADD") && line.contains("scheduler")), "{}", triq.log());
}

#[tokio::test]
async fn a_worker_that_moves_its_jobs_drains_its_list_during_an_alarm() {
    let cluster = Cluster::start(1).await;
    let redis = &mut connect(&cluster[0]);
    call::<()>(redis, "LPUSH todo a b c");
    cluster.broker(0).set_alarm(Some(triq_core::Alarm::Memory));

    for job in ["a", "b", "c"] {
        assert_eq!(call::<String>(redis, "BRPOPLPUSH todo doing 0"), job);
        assert_eq!(call::<u64>(redis, &format!("LREM doing 1 {job}")), 1);
    }
}

#[test]
fn a_range_keeps_its_places_while_others_push() {
    let triq = triq().start();
    let (redis, mut pusher) = (&mut connect(&triq), connect(&triq));
    redis::cmd("RPUSH").arg("l").arg((0..5000).collect::<Vec<u32>>()).exec(redis).unwrap();
    let pushing = std::thread::spawn(move || (0..500).for_each(|_| call::<()>(&mut pusher, "RPUSH l 0")));

    while !pushing.is_finished() {
        assert_eq!(call::<Vec<u32>>(redis, "LRANGE l 4990 4991"), [4990, 4991]);
    }
    pushing.join().unwrap();
}

#[test]
fn an_element_is_either_popped_or_removed_and_never_both() {
    let triq = triq().start();
    let (redis, mut popper) = (&mut connect(&triq), connect(&triq));
    redis::cmd("RPUSH").arg("l").arg(vec!["job"; 600]).exec(redis).unwrap();

    let popping =
        std::thread::spawn(move || std::iter::from_fn(|| call::<Option<String>>(&mut popper, "LPOP l")).count());
    let removed = (0..).take_while(|_| call::<u64>(redis, "LREM l 1 job") == 1).count();

    assert_eq!(removed + popping.join().unwrap(), 600);
}

#[tokio::test]
async fn a_blocked_xread_is_woken_by_an_entry_on_any_of_its_streams_and_takes_nothing() {
    let cluster = Cluster::start(2).await;
    let redis = &mut connect(&cluster[0]);
    let old: String = call(redis, "XADD s * f old");
    for key in ["s", "new"] {
        let line = format!("XREAD BLOCK 0 STREAMS {key} other {} 0", if key == "s" { &old } else { "0" });
        let readers = [
            blocked::<Vec<(String, Entries)>>(&cluster[0], &line).await,
            blocked::<Vec<(String, Entries)>>(&cluster[1], &line).await,
        ];

        let id: String = call(redis, &format!("XADD {key} * f v"));

        for reader in readers {
            assert_eq!(
                reader.join().unwrap().unwrap(),
                [(key.into(), vec![(id.clone(), vec!["f".into(), "v".into()])])]
            );
        }
    }
    assert_eq!(call::<u64>(redis, "XLEN s"), 2);
    assert_eq!(call::<Value>(redis, "XREAD BLOCK 20 STREAMS s $"), Value::Nil);
}

#[tokio::test]
async fn blocked_and_subscribed_clients_of_all_nodes_are_listed_and_their_patterns_counted() {
    let cluster = Cluster::start(2).await;
    let (redis, mut here, mut there) = (&mut connect(&cluster[0]), connect(&cluster[0]), connect(&cluster[1]));
    call::<()>(&mut there, "CLIENT SETNAME listener");
    let (mut here, mut there) = (here.as_pubsub(), there.as_pubsub());
    ["a*", "a?"].iter().for_each(|pattern| there.psubscribe(pattern).unwrap());
    here.psubscribe("a*").unwrap();
    let waiter = blocked::<Value>(&cluster[1], "BLPOP jobs 0").await;

    assert_eq!(call::<u64>(redis, "PUBSUB NUMPAT"), 2);
    triq_tests::eventually(4, async || call::<String>(redis, "CLIENT LIST").lines().count()).await;
    let subscribed: String = call(redis, "CLIENT LIST TYPE pubsub");
    assert_eq!(subscribed.lines().count(), 2);
    assert!(
        subscribed.lines().any(|line| line.contains(" name=listener ") && line.contains(" psub=2 ")),
        "{subscribed}"
    );

    call::<()>(redis, "RPUSH jobs 1");
    waiter.join().unwrap().unwrap();
}

#[test]
fn lists_that_are_used_once_never_fill_the_queue_limit_and_lose_nothing() {
    let triq = triq().config("mq.max_queue_count = 12").start();
    std::thread::scope(|scope| {
        for client in 0..3 {
            let redis = &mut connect(&triq);
            call::<()>(redis, &format!("RPUSH kept-{client} element"));
            let mut redis = connect(&triq);
            scope.spawn(move || {
                for round in 0..40 {
                    // Every other list is one that was used before, and may be making way just now.
                    let list = format!("reply-{client}-{}", round % 2 * round);
                    assert_eq!(call::<u64>(&mut redis, &format!("RPUSH {list} {round}")), 1);
                    assert_eq!(call::<u64>(&mut redis, &format!("LPOP {list}")), round);
                }
            });
        }
    });
    assert_eq!(call::<Vec<String>>(&mut connect(&triq), "KEYS *").len(), 3);
}
