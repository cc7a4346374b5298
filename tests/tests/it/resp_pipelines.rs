//! Pipelined `SET`s share commits, and are answered as if each had its own.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};

use triq_tests::{Cluster, Endpoints};

/// Sends all at once, and returns each line of the replies, with errors cut to their codes.
fn pipeline(node: &Endpoints, lines: &[String]) -> Vec<String> {
    let (mut connection, mut replies) = (TcpStream::connect(node.resp).unwrap(), String::new());
    connection.write_all((lines.join("\r\n") + "\r\n").as_bytes()).unwrap();
    connection.shutdown(Shutdown::Write).unwrap();
    connection.read_to_string(&mut replies).unwrap();
    replies.lines().map(|line| line.split(' ').next().unwrap().into()).collect()
}

#[tokio::test]
async fn a_thousand_sets_take_a_few_commits() {
    let cluster = Cluster::start(1).await;
    let mut lines: Vec<String> = (0..1000).map(|number| format!("SET key{} {number}", number % 600)).collect();
    lines.push("MGET key0 key599".into());
    let before = cluster.store.commits();
    let replies = pipeline(&cluster[0], &lines);
    assert!(cluster.store.commits() - before < 30);
    assert!(replies[..1000].iter().all(|reply| reply == "+OK"));
    assert_eq!(replies[1000..], ["*2", "$3", "600", "$3", "599"]);
}

#[tokio::test]
async fn each_set_is_answered_in_its_place_and_fails_alone() {
    let cluster = Cluster::start(1).await;
    let too_long = format!("SET {} 1", "k".repeat(5000));
    let steps = [
        ("SET a 1", "+OK"),
        ("SET a 2 NX", "$-1"),
        ("SETEX b 100 1", "+OK"),
        ("SET b 2 EX never", "-ERR"),
        ("SET c 1", "+OK"),
        (&too_long, "-ERR"),
        ("SET d 1", "+OK"),
        ("SET", "-ERR"),
        ("SET e 1", "+OK"),
        ("EXISTS a b c d e", ":5"),
        ("SET f 1", "+OK"),
        ("*x", "-ERR"),
    ];
    assert_eq!(pipeline(&cluster[0], &steps.map(|(line, _)| line.to_owned())), steps.map(|(_, reply)| reply));
}
