//! The commands that send, take and follow messages, and those for clients, exchanges and bindings.

use std::io::{BufRead, BufReader};

use serde_json::json;
use triq_tests::{eventually, wait_for_exit};

use crate::command_line::Shell;
use crate::mqtt::{clean, persistent};
use crate::triq;

fn words(text: String) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[tokio::test]
async fn what_is_published_is_consumed_byte_for_byte() {
    let triq = triq().start();
    let shell = Shell::at(triq.http);
    shell.run("queue create q --topic-filter t/#");
    assert_eq!(shell.run("publish --topic t/1 first -H kind=test"), "Published 1 message.");
    assert_eq!(shell.feed("publish -q q --lines", b"\xEF\xBB\xBFa\r\n\r\n b \nc").unwrap(), "Published 3 messages.");
    shell.feed("publish --queue q", b"\xFF\x00").unwrap();
    assert!(shell.failure("publish --topic elsewhere lost").contains("no queue and no subscriber took it"));
    assert!(shell.failure("publish --queue none lost").contains("no queue and no subscriber took it"));

    assert_eq!(shell.json("consume q -n 1")["headers"], json!([{"name": "kind", "value": "test"}]));
    let rest = shell.start("consume q --until-empty").wait_with_output().unwrap();
    assert_eq!(rest.stdout, b"a\n b \nc\n\xFF\x00\n");
    assert_eq!(shell.json("queue show q")["depth"], 0);
}

#[tokio::test]
async fn a_publish_to_a_full_queue_says_so_in_words() {
    let triq = triq().start();
    let shell = Shell::at(triq.http);
    shell.run("queue create q --topic-filter t --max-length 1 --overflow reject-publish");
    shell.run("publish -q q first");
    for (address, expected) in [
        ("--topic t", "Refused: the queue is full."),
        ("--topic $queue/q", "Refused: the queue is full."),
        ("--queue q", "Unable to publish message: queue is full"),
    ] {
        let said = shell.failure(&format!("publish {address} more"));
        assert!(said.ends_with(expected), "{address}: {said}");
    }
}

#[tokio::test]
async fn a_consumer_waits_and_acknowledges_only_what_it_could_write() {
    let triq = triq().start();
    let shell = Shell::at(triq.http);
    shell.run("queue create q --max-deliveries 1");
    let mut consumer = shell.start("consume q");
    shell.run("publish -q q read");
    assert_eq!(BufReader::new(consumer.stdout.take().unwrap()).lines().next().unwrap().unwrap(), "read");

    shell.run("publish -q q unread");
    assert!(wait_for_exit(&mut consumer).success());
    assert_eq!(shell.run("consume q --until-empty"), "unread");
}

#[tokio::test]
async fn a_queue_and_a_trace_are_followed_and_nothing_is_taken() {
    let triq = triq().start();
    let shell = Shell::at(triq.http);
    shell.run("queue create q --topic-filter shop/+/orders");
    shell.run("publish -q q old");
    let (mut peeker, mut tracer) = (shell.start("queue peek q --follow"), shell.start("trace -t shop/# -n 2"));
    let mut peeked = BufReader::new(peeker.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(peeked.next().unwrap(), "old");
    BufReader::new(tracer.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();

    shell.run("publish -t shop/eu/orders new\u{1b}[2J");
    shell.failure("publish -t shop/eu/odrers lost");
    assert_eq!(peeked.next().unwrap(), "new\u{1b}[2J");
    let traced = String::from_utf8(tracer.wait_with_output().unwrap().stdout).unwrap();
    let traced: Vec<_> = traced.lines().map(|line| words(line.split_once(' ').unwrap().1.into())).collect();
    let expected = [
        "published topic shop/eu/orders from=http_api queues=q bytes=7 payload=new\\u{1b}[2J",
        "unrouted topic shop/eu/odrers from=http_api bytes=4 payload=lost",
    ];
    assert_eq!(traced, expected);
    assert!(words(shell.run("trace --lost")).ends_with("unrouted - topic shop/eu/odrers http_api - http_api"));
    let route = words(shell.run("route -t shop/eu/odrers"));
    assert!(route.starts_with("It would go nowhere. Near misses: The binding \"shop/+/orders\" from amq.topic to q"));

    drop(peeked);
    shell.run("publish -q q last");
    assert!(wait_for_exit(&mut peeker).success());
    assert_eq!(shell.json("queue show q")["stats"]["ready"], 3);
}

#[tokio::test]
async fn exchanges_and_bindings_are_made_shown_and_removed() {
    let triq = triq().start();
    let shell = Shell::at(triq.http);
    shell.run("queue create q");
    assert_eq!(shell.run("exchange create jobs --type topic --alternate amq.fanout"), "Created jobs.");
    assert_eq!(shell.run("binding add jobs q img.*"), "Bound q to jobs.");
    shell.run("binding add amq.match q --argument kind=pdf");
    assert!(words(shell.run("exchange list")).contains("jobs topic true"));
    assert!(words(shell.run("exchange show jobs")).ends_with("jobs img.* queue q {}"));
    assert!(words(shell.run("queue show q")).contains("jobs img.*"));
    assert!(shell.run("route -e jobs -k img.png").starts_with("Queues: q"));
    shell.run("publish -e jobs -k img.png a");
    shell.run("publish -e amq.match -H kind=pdf b");
    assert_eq!(shell.run("consume q --until-empty"), "a\nb");

    assert!(shell.failure("binding delete jobs q other").contains("no binding with that key"));
    shell.run("binding delete amq.match q --argument kind=pdf");
    shell.run("binding delete jobs q img.*");
    assert_eq!(shell.run("binding list"), "There are no bindings.");
    shell.run("exchange delete jobs");
    assert!(!shell.run("exchange list").contains("jobs"));
}

#[tokio::test]
async fn clients_are_listed_and_closed_and_status_tells_of_trouble() {
    let triq = triq().start();
    let shell = Shell::at(triq.http);
    let mut away = persistent("away").to(&triq).await;
    away.subscribe("t", 1).await;
    away.disconnect().await;
    let present = clean("present").to(&triq).await;
    shell.run("publish -t t waiting");

    let listed = |line: &str, field: &str| -> Vec<String> {
        shell.json(line).as_array().unwrap().iter().map(|row| row[field].as_str().unwrap().into()).collect()
    };
    eventually(vec!["away".to_owned()], async || listed("client sessions --offline", "clientid")).await;
    let shown = words(shell.run("client show away"));
    assert!(shown.contains("waiting 1") && shown.contains("STATE t 1"), "{shown}");
    shell.run(&format!("client close {}", listed("client list pres --protocol mqtt", "id")[0]));
    assert_eq!(present.dismissal().await, 0x98);
    shell.run("client end away");
    eventually("There are none.".to_owned(), async || shell.run("client sessions")).await;

    let status = words(shell.run("status"));
    assert!(status.contains("running") && status.ends_with("No queue is stalled."), "{status}");
    let short_of_disk = crate::triq().env("TRIQ_LIMITS__FREE_DISK", "1000000GB").start();
    let status =
        async || Shell::at(short_of_disk.http).feed("status", b"").is_err_and(|why| why.ends_with("low on disk"));
    eventually(true, status).await;
}
