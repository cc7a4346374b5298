//! SIGTERM, as a pod gets it, with clients of every protocol at work.

use std::process::Command;
use std::sync::{Arc, Mutex};

use futures_util::StreamExt;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use triq_tests::{eventually, in_time, wait_for_exit};

use crate::amqp::{Amqp, refusal};
use crate::clients::{command, count, drain};
use crate::mqtt::Mqtt;
use crate::traffic::{Traffic, assert_each_stored_once};
use crate::triq;

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn it_turns_unready_says_goodbye_in_each_protocol_and_spends_no_attempt() {
    let mut triq = triq().start();
    for line in ["MQ CREATE busy", "MQ CREATE m MAXDELIVERY 1", "MQ CREATE a MAXDELIVERY 1"] {
        command::<()>(&triq, line).await;
    }
    for queue in ["m", "a"] {
        command::<String>(&triq, &format!("MQ PUSH {queue} payload held")).await;
    }
    let (mut mqtt, amqp) = (Mqtt::connect(&triq).await, Amqp::connect(&triq).await);
    mqtt.subscribe("$queue/m", 1).await;
    mqtt.next().await;
    let mut consumer = amqp.consume("a", json!({})).await;
    in_time(consumer.next()).await.unwrap().unwrap();
    let mut blocked = TcpStream::connect(triq.resp).await.unwrap();
    blocked.write_all(b"PING\r\nBLPOP nothing 0\r\n").await.unwrap();
    in_time(blocked.read_exact(&mut [0; "+PONG\r\n".len()])).await.unwrap();
    let traffic = Traffic::start("busy", vec![*triq]);
    traffic.wait_for_more(200).await;
    let (node, probed) = (*triq, Arc::new(Mutex::new(Vec::new())));
    let probing = std::thread::spawn({
        let probed = probed.clone();
        move || {
            while let Ok((status, _)) = node.try_request("GET", "/readyz", None) {
                probed.lock().unwrap().push(status);
            }
        }
    });
    eventually(true, async || !probed.lock().unwrap().is_empty()).await;

    triq.signal(Signal::TERM);

    assert_eq!(mqtt.dismissal().await, 0x8B);
    assert!(refusal(in_time(consumer.next()).await.unwrap()).starts_with("320 "));
    let mut last_reply = String::new();
    in_time(blocked.read_to_string(&mut last_reply)).await.unwrap();
    assert_eq!(last_reply, "*-1\r\n");
    let confirmed = traffic.stop().await;
    assert!(triq.wait_for_exit().success());
    probing.join().unwrap();
    probed.lock().unwrap().dedup();
    assert_eq!(*probed.lock().unwrap(), [200, 503]);
    triq.restart();
    assert_each_stored_once(&confirmed, &drain(&triq, "busy").await);
    assert_eq!((count(&triq, "m", "ready").await, count(&triq, "a", "ready").await), (1, 1));
}

#[tokio::test]
async fn every_publish_that_it_stores_while_it_stops_is_confirmed() {
    let mut triq = triq().start();
    command::<()>(&triq, "MQ CREATE q").await;
    let (mut replies, mut requests) = TcpStream::connect(triq.resp).await.unwrap().into_split();
    let sending = tokio::spawn(async move {
        while requests.write_all("MQ PUSH q payload m\r\n".repeat(100).as_bytes()).await.is_ok() {}
    });
    let mut read = vec![0];
    in_time(replies.read_exact(&mut read)).await.unwrap();

    triq.signal(Signal::TERM);

    in_time(replies.read_to_end(&mut read)).await.unwrap();
    sending.abort();
    assert!(triq.wait_for_exit().success());
    triq.restart();
    assert_eq!(count(&triq, "q", "ready").await, read.iter().filter(|byte| **byte == b'$').count() as u64);
}

#[tokio::test]
async fn an_http_request_that_has_begun_is_answered() {
    let mut triq = triq().start();
    command::<()>(&triq, "MQ CREATE q").await;
    let body = json!({"topic": "$queue/q", "payload": "m"}).to_string();
    let mut stream = TcpStream::connect(triq.http).await.unwrap();
    let head = format!(
        "POST /api/v5/publish HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n\
         Content-Length: {}\r\nExpect: 100-continue\r\n\r\n",
        body.len()
    );
    stream.write_all(head.as_bytes()).await.unwrap();
    in_time(stream.read_exact(&mut [0; "HTTP/1.1 100 Continue\r\n\r\n".len()])).await.unwrap();

    triq.signal(Signal::TERM);

    eventually(true, async || TcpStream::connect(triq.http).await.is_err()).await;
    stream.write_all(body.as_bytes()).await.unwrap();
    let mut response = String::new();
    in_time(stream.read_to_string(&mut response)).await.unwrap();
    assert!(response.starts_with("HTTP/1.1 503"), "{response}");
    assert!(triq.wait_for_exit().success());
}

#[test]
fn signals_during_start_up_are_caught() {
    let folder = tempfile::tempdir().unwrap();
    let config = folder.path().join("triq.conf");
    assert!(Command::new("mkfifo").arg(&config).status().unwrap().success());
    let mut child = triq().arguments(&["--config", "triq.conf"]).spawn(folder.path());
    // Start-up waits for as long as this is open.
    let _pipe = std::fs::File::create(config).unwrap();

    for signal in [Signal::HUP, Signal::TERM] {
        kill_process(Pid::from_child(&child), signal).unwrap();
    }

    assert!(wait_for_exit(&mut child).success());
}
