//! Large bodies that are still arriving share one allowance for the node.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::time::timeout;
use triq_core::{Alarm, Broker, InputAllowance, WireOptions};

use crate::amqp::raw::{broker, frame, opening, publish, ready};
use crate::clients::{PROTOCOLS, Via};

const MIB: usize = 1 << 20;
/// Under the period in which a sender must make progress.
const A_WHILE: Duration = Duration::from_secs(2);

/// The adapters in this process, over pipes and on virtual time. The broker has the queue `q`.
struct Node {
    broker: Broker,
    allowance: InputAllowance,
}

impl Node {
    async fn with_allowance(bytes: usize) -> Self {
        Self { broker: broker().await, allowance: InputAllowance::new(bytes) }
    }

    fn dial(&self, via: Via) -> DuplexStream {
        let ((near, far), peer) = (tokio::io::duplex(64 << 10), ([127, 0, 0, 1], 1).into());
        let (broker, mut options) = (self.broker.clone(), WireOptions::default());
        options.allowance = Some(self.allowance.clone());
        match via {
            Via::Mqtt => tokio::spawn(triq_mqtt::serve_with(far, peer, broker, options)),
            Via::Resp => tokio::spawn(triq_resp::serve_with(far, peer, broker, options)),
            Via::Amqp => tokio::spawn(triq_amqp::serve_with(far, peer, broker, options)),
        };
        near
    }

    /// Sends in the background, and keeps the connection open.
    fn send(&self, via: Via, bytes: Vec<u8>) -> tokio::task::JoinHandle<DuplexStream> {
        let mut stream = self.dial(via);
        tokio::spawn(async move { stream.write_all(&bytes).await.map(|()| stream).unwrap() })
    }
}

fn push(sizes: &[usize]) -> Vec<u8> {
    let bulks = sizes.iter().map(|size| [format!("${size}\r\n").as_bytes(), &vec![7; *size], b"\r\n"].concat());
    [format!("*{}\r\n$5\r\nRPUSH\r\n$1\r\nq\r\n", sizes.len() + 2).into(), bulks.collect::<Vec<_>>().concat()].concat()
}

/// All that a client sends to connect and to put a body of this size into `q`.
fn one_message(via: Via, bytes: usize) -> Vec<u8> {
    let body = vec![7; bytes];
    match via {
        Via::Mqtt => {
            let mut packet = bytes::BytesMut::from(&b"\x10\x0d\0\x04MQTT\x05\x02\0\0\0\0\0"[..]);
            crate::mqtt::message("$queue/q", body, 0).write(&mut packet).unwrap();
            packet.into()
        }
        Via::Resp => push(&[bytes]),
        Via::Amqp => {
            let pieces: Vec<_> = body.chunks(8000).map(|piece| frame(3, 1, piece)).collect();
            [opening(0, ""), publish(bytes as u64, b"\0\0"), pieces.concat()].concat()
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_large_body_waits_for_the_allowance_and_a_small_one_does_not() {
    for via in PROTOCOLS {
        let node = Node::with_allowance(3 * MIB).await;
        let (first, mut holder) = (one_message(via, 2 * MIB), node.dial(via));
        holder.write_all(&first[..MIB]).await.unwrap();

        let mut waiter = node.send(via, one_message(via, 2 * MIB));
        assert!(timeout(A_WHILE, &mut waiter).await.is_err(), "{via:?}");
        let _small = node.send(via, one_message(via, 400_000)).await;
        assert_eq!(ready(&node.broker).await, 1);

        holder.write_all(&first[MIB..]).await.unwrap();
        let _waiter = timeout(A_WHILE, waiter).await.unwrap();
        assert_eq!(ready(&node.broker).await, 3);
    }
}

#[tokio::test(start_paused = true)]
async fn a_sender_that_stalls_is_closed_only_once_it_keeps_another_waiting() {
    for via in PROTOCOLS {
        let node = Node::with_allowance(MIB).await;
        let mut holder = node.dial(via);
        holder.write_all(&one_message(via, 2 * MIB)[..MIB]).await.unwrap();
        let (long, mut heard) = (Duration::from_secs(25), Vec::new());
        assert!(timeout(long, holder.read_to_end(&mut heard)).await.is_err());

        let _waiter = timeout(long, node.send(via, one_message(via, 2 * MIB))).await.unwrap();

        timeout(long, holder.read_to_end(&mut heard)).await.unwrap().unwrap();
        assert_eq!(ready(&node.broker).await, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn requests_that_outgrow_their_reservations_together_do_not_deadlock() {
    let node = Node::with_allowance(4 * MIB).await;
    let (request, mut streams) = (push(&[MIB, 3 * MIB]), [(); 3].map(|()| node.dial(Via::Resp)));
    for stream in &mut streams {
        stream.write_all(&request[..MIB]).await.unwrap();
    }

    let rests = streams.iter_mut().map(|stream| stream.write_all(&request[MIB..]));
    timeout(A_WHILE, futures_util::future::try_join_all(rests)).await.unwrap().unwrap();

    assert_eq!(ready(&node.broker).await, 6);
}

#[tokio::test(start_paused = true)]
async fn a_body_that_has_begun_is_not_left_half_read_by_an_alarm() {
    let node = Node::with_allowance(4 * MIB).await;
    let (request, mut stream) = (push(&[2 * MIB]), node.dial(Via::Resp));
    // Having published in one alarm, it is held back from the start of the next.
    node.broker.set_alarm(Some(Alarm::Memory));
    stream.write_all(&push(&[1])).await.unwrap();
    assert_eq!(ready(&node.broker).await, 1);
    node.broker.set_alarm(None);
    stream.write_all(&request[..MIB]).await.unwrap();
    node.broker.set_alarm(Some(Alarm::Memory));

    timeout(A_WHILE, stream.write_all(&[&request[MIB..], &push(&[1])].concat())).await.unwrap().unwrap();

    assert_eq!(ready(&node.broker).await, 2);
}

#[cfg(target_os = "linux")]
#[tokio::test(flavor = "multi_thread")]
async fn four_producers_of_60_mb_bodies_stay_under_a_limit_of_256_mb() {
    let triq = crate::triq().env("TRIQ_LIMITS__MEMORY", "256MB").start();
    crate::clients::command::<()>(&triq, "MQ CREATE q").await;
    let producers = [(Via::Mqtt, triq.mqtt), (Via::Resp, triq.resp), (Via::Amqp, triq.amqp), (Via::Resp, triq.resp)];

    let sending = producers.map(async |(via, to)| crate::back_pressure::say(to, &one_message(via, 60_000_000)).await);
    let _open = futures_util::future::join_all(sending).await;

    triq_tests::eventually(4, async || crate::clients::count(&triq, "q", "ready").await).await;
    let status = std::fs::read_to_string(format!("/proc/{}/status", triq.pid())).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()).unwrap();
    println!("peak resident memory: {peak} KiB");
    assert!(peak.parse::<usize>().unwrap() << 10 < 256 * MIB, "{peak} KiB");
}
