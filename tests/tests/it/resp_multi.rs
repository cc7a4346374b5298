//! `MULTI` as one transaction.

use redis::{Connection, Value};
use triq_tests::Cluster;

use crate::resp::{Entries, call, connect};
use crate::triq;

/// The elements of the reply to `EXEC`, with errors by their codes.
fn exec(redis: &mut Connection, lines: &[impl AsRef<str>]) -> Vec<String> {
    call::<()>(redis, "MULTI");
    lines.iter().for_each(|line| call::<()>(redis, line.as_ref()));
    redis.send_packed_command(&redis::cmd("EXEC").get_packed_command()).unwrap();
    let Value::Array(replies) = redis.recv_response().unwrap() else { panic!("EXEC gave no array") };
    let text = |reply| match reply {
        Value::ServerError(error) => error.code().into(),
        Value::Array(items) => redis::from_redis_value::<Vec<String>>(Value::Array(items)).unwrap().join(","),
        reply => redis::from_redis_value::<Option<String>>(reply).unwrap().unwrap_or("nil".into()),
    };
    replies.into_iter().map(text).collect()
}

#[tokio::test]
async fn a_queue_that_refuses_undoes_all_writes_and_stops_what_follows() {
    let cluster = Cluster::start(2).await;
    let redis = &mut connect(&cluster[0]);
    call::<()>(redis, "MQ CREATE full MAXLEN 1 OVERFLOW reject-publish");
    call::<()>(redis, "MQ PUSH full f v");
    call::<()>(redis, "RPUSH taken job");

    let replies = exec(redis, &["SET state done", "RPUSH log entry", "LREM taken 1 job", "MQ PUSH full f v"]);

    assert_eq!(replies, ["ERR", "ERR", "EXECABORT", "ERR"]);
    assert_eq!(exec(redis, &["GET state", "LLEN log", "LLEN taken"]), ["nil", "0", "1"]);
}

#[tokio::test]
async fn a_job_stays_whose_one_result_is_refused() {
    let cluster = Cluster::start(1).await;
    let redis = &mut connect(&cluster[0]);
    call::<()>(redis, "MQ CREATE full MAXLEN 1 OVERFLOW reject-publish");
    call::<()>(redis, "MQ PUSH full f v");
    call::<()>(redis, "RPUSH taken job");

    assert_eq!(exec(redis, &["MQ PUSH full f v", "LREM taken 1 job"]), ["ERR", "EXECABORT"]);
    assert_eq!(exec(redis, &["LREM taken 1 job", "MQ PUSH full f v"]), ["EXECABORT", "ERR"]);
    assert_eq!(call::<u64>(redis, "LLEN taken"), 1);
    // The read has to run first, and must not split the writes.
    assert_eq!(exec(redis, &["XLEN full", "SET state done", "MQ PUSH full f v"]), ["1", "ERR", "ERR"]);
}

#[tokio::test]
async fn reading_a_batch_and_then_removing_it_removes_nothing_unread() {
    let cluster = Cluster::start(1).await;
    for (push, batch) in [
        ("RPUSH a", ["LRANGE a 0 9", "LTRIM a 10 -1"]),
        ("LPUSH b", ["LRANGE b -10 -1", "LTRIM b 0 -11"]),
        ("RPUSH c", ["LRANGE c 0 -1", "DEL c"]),
    ] {
        let (mut pusher, mut worker) = (connect(&cluster[0]), connect(&cluster[0]));
        let pushing = tokio::task::spawn_blocking(move || {
            (0..300).for_each(|number| call::<()>(&mut pusher, &format!("{push} {number}")));
        });
        let working = tokio::task::spawn_blocking(move || {
            let mut got = Vec::new();
            while let (is_last, read) = (pushing.is_finished(), exec(&mut worker, &batch).remove(0))
                && !(is_last && read.is_empty())
            {
                got.extend(read.split_terminator(',').map(|element| element.parse::<u32>().unwrap()));
            }
            got
        });
        let mut got = working.await.unwrap();
        got.sort_unstable();
        assert_eq!(got, Vec::from_iter(0..300), "{batch:?}");
    }
}

#[tokio::test]
async fn a_list_is_deleted_whose_namesake_was_read_in_another_database() {
    let cluster = Cluster::start(1).await;
    let redis = &mut connect(&cluster[0]);
    ["SELECT 1", "RPUSH l x y", "SELECT 0"].into_iter().for_each(|line| call::<()>(redis, line));
    assert_eq!(exec(redis, &["LRANGE l 0 -1", "SELECT 1", "DEL l", "LLEN l"]), ["", "OK", "1", "0"]);
}

#[tokio::test]
async fn each_command_answers_as_if_it_had_run_in_its_place() {
    let cluster = Cluster::start(2).await;
    let redis = &mut connect(&cluster[0]);
    let lines =
        ["XADD s * n 0", "SET a 1", "RPUSH l x y", "XADD s * n 1", "INCR a", "RPUSH l z", "XADD s MAXLEN 2 * n 2"];
    let replies = exec(redis, &lines);
    assert_eq!([1, 2, 4, 5].map(|place| &replies[place]), ["OK", "2", "2", "3"]);
    let entries: Entries = call(redis, "XRANGE s - +");
    assert_eq!(entries.iter().map(|(id, _)| id).collect::<Vec<_>>(), [&replies[3], &replies[6]]);
    assert!(replies[0] != "0-0" && replies[0] != replies[3]);

    let lines = ["RPUSH l a", "INCR a", "LRANGE l 0 -1", "DEL l", "RPUSH l b", "LPUSH l c", "GET l", "INCR a"];
    assert_eq!(exec(redis, &lines), ["4", "3", "x,y,z,a", "1", "1", "ERR", "WRONGTYPE", "4"]);
}

#[tokio::test]
async fn no_other_clients_write_comes_between_its_commands() {
    let cluster = Cluster::start(2).await;
    let connections = [0, 1, 0, 1].map(|node| connect(&cluster[node]));
    let workers = connections.map(|mut redis| {
        tokio::task::spawn_blocking(move || {
            for _ in 0..25 {
                let replies = exec(&mut redis, &["GET a", "INCR a", "RPUSH log entry", "INCR b"]);
                assert_eq!(replies[1], replies[3]);
                assert_eq!(replies[0].parse().unwrap_or(0) + 1, replies[1].parse::<u64>().unwrap());
            }
        })
    });
    for worker in workers {
        worker.await.unwrap();
    }
    assert_eq!(exec(&mut connect(&cluster[0]), &["GET a", "LLEN log"]), ["100", "100"]);
}

#[test]
fn what_is_too_large_for_one_transaction_takes_several_in_order() {
    let triq = triq().start();
    let redis = &mut connect(&triq);
    let lines: Vec<String> = (1..=300).map(|number| format!("RPUSH l {number:010000}")).collect();

    assert_eq!(exec(redis, &lines), (1..=300).map(|length| length.to_string()).collect::<Vec<_>>());

    assert_eq!(call::<Vec<u64>>(redis, "LRANGE l 0 -1"), (1..=300).collect::<Vec<_>>());
}
