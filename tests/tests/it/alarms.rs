//! What clients can do during an alarm, and how an alarm ends.

use std::time::Duration;

use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use triq_core::{Alarm, ConnectionFilter, Protocol};
use triq_tests::{Cluster, Triq, eventually, in_time};

use crate::amqp::Amqp;
use crate::amqp::raw::{frame, opening, publish};
use crate::back_pressure::{MQTT_CONNECT, say};
use crate::clients::{command, count, drain};
use crate::mqtt::{Mqtt, clean, message};
use crate::triq;

async fn alarm_is(triq: &Triq, resource: &str, is_raised: bool) {
    let series = format!("triq_alarm{{resource=\"{resource}\"}}");
    eventually(Some(f64::from(u8::from(is_raised))), async || triq.metric(&series)).await;
}

#[tokio::test]
async fn connections_that_close_while_they_are_not_read_are_freed() {
    let triq = triq().env("TRIQ_LIMITS__FREE_DISK", "1000TB").start();
    alarm_is(&triq, "disk", true).await;
    // Each sends more than is set aside, and leaves nothing unread, so only its FIN tells that it has gone.
    let mqtt = [MQTT_CONNECT, &b"\x30\x04\0\x01tx".repeat(2000)].concat();
    let amqp = [opening(0, ""), [publish(1, b"\0\0"), frame(3, 1, b"x")].concat().repeat(200)].concat();
    let blocked = [&b"BLPOP nothing 0\r\n"[..], &b"PING\r\n".repeat(180_000)].concat();
    let mut streams = Vec::new();
    for (address, bytes) in
        [(triq.mqtt, mqtt), (triq.amqp, amqp), (triq.resp, b"RPUSH list a\r\n".repeat(9)), (triq.resp, blocked)]
    {
        streams.push(say(address, &bytes).await);
    }
    let connections = async || {
        ["mqtt", "amqp", "resp"].map(|name| triq.metric(&format!("triq_connections{{protocol=\"{name}\"}}")).unwrap())
    };
    eventually([1.0, 1.0, 2.0], connections).await;

    for stream in &mut streams {
        stream.shutdown().await.unwrap();
    }

    eventually([0.0; 3], connections).await;
    assert!(triq.metric("triq_connections_abandoned_total") >= Some(3.0));
    assert_eq!(command::<u64>(&triq, "LLEN list").await, 1);
}

async fn cluster_with_jobs(jobs: &[&str]) -> Cluster {
    let cluster = Cluster::start(1).await;
    let amqp = Amqp::connect(&cluster[0]).await;
    amqp.declare("jobs", json!({})).await;
    amqp.declare("status", json!({})).await;
    amqp.send("jobs", jobs).await;
    cluster.broker(0).set_alarm(Some(Alarm::Memory));
    cluster
}

/// Only the first status got in during the alarm. The rest follow in order once it ends, or their connection does.
async fn assert_statuses_wait_until(cluster: &Cluster, release: impl AsyncFnOnce()) {
    eventually(0, async || count(&cluster[0], "jobs", "ready").await + count(&cluster[0], "jobs", "claimed").await)
        .await;
    assert_eq!(count(&cluster[0], "status", "ready").await, 1);
    release().await;
    eventually(4, async || count(&cluster[0], "status", "ready").await).await;
    assert_eq!(drain(&cluster[0], "status").await, ["online", "a", "b", "c"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_mqtt_worker_that_also_publishes_drains_its_queue_during_an_alarm() {
    for leaves in [false, true] {
        let cluster = cluster_with_jobs(&["a", "b", "c"]).await;
        let mut worker = clean("worker").window(1).to(&cluster[0]).await;
        worker.publish(message("$queue/status", "online", 1)).await;
        worker.subscribe("$queue/jobs", 1).await;
        for _ in 0..3 {
            let job = worker.next().await;
            worker.publish(message("$queue/status", &job.payload, 0)).await;
            worker.acknowledge(&job).await;
        }
        worker.ping().await;

        let mut worker = Some(worker);
        assert_statuses_wait_until(&cluster, async || match leaves {
            true => worker.take().unwrap().disconnect().await,
            false => cluster.broker(0).set_alarm(None),
        })
        .await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_amqp_worker_that_also_publishes_drains_its_queue_during_an_alarm() {
    let cluster = cluster_with_jobs(&["a", "b", "c"]).await;
    let status = |body: &[u8]| {
        let header = [b"\0\x3c\0\0", &(body.len() as u64).to_be_bytes()[..], b"\0\0"].concat();
        [crate::amqp::raw::method(1, 60, 40, b"\0\0\0\x06status\0"), frame(2, 1, &header), frame(3, 1, body)].concat()
    };
    let consume = crate::amqp::raw::method(1, 60, 20, b"\0\0\x04jobs\x01t\0\0\0\0\0");
    let mut worker = say(cluster[0].amqp, &[opening(0, ""), status(b"online"), consume].concat()).await;
    let mut heard = Vec::new();
    for (tag, job) in [(1u64, b"a"), (2, b"b"), (3, b"c")] {
        let body = frame(3, 1, job);
        while !heard.windows(body.len()).any(|window| window == body) {
            assert!(in_time(worker.read_buf(&mut heard)).await.unwrap() > 0);
        }
        let ack = crate::amqp::raw::method(1, 60, 80, &[&tag.to_be_bytes()[..], b"\0"].concat());
        worker.write_all(&[status(job), ack].concat()).await.unwrap();
    }

    assert_statuses_wait_until(&cluster, async || cluster.broker(0).set_alarm(None)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_worker_is_read_no_further_once_a_mebibyte_of_its_publishes_waits() {
    let cluster = cluster_with_jobs(&["a"]).await;
    let mut worker = Mqtt::connect(&cluster[0]).await;
    worker.subscribe("$queue/jobs", 1).await;
    let job = worker.next().await;
    // The first is taken, 32 fit, and the last does not.
    for sent in 1..=34 {
        worker.publish(message("$queue/status", vec![0; 32_000], 0)).await;
        if sent == 33 {
            worker.ping().await;
        }
    }
    worker.acknowledge(&job).await;

    tokio::time::sleep(Duration::from_millis(500)).await;
    assert_eq!(count(&cluster[0], "jobs", "claimed").await, 1);

    cluster.broker(0).set_alarm(None);
    eventually(0, async || count(&cluster[0], "jobs", "claimed").await).await;
    eventually(34, async || count(&cluster[0], "status", "ready").await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_memory_alarm_ends_on_an_idle_node_once_its_queues_are_empty() {
    let triq = triq().env("TRIQ_LIMITS__MEMORY", "150MB").start();
    let queue = json!({"durable": false});
    assert_eq!(triq.request("PUT", "/api/queues/%2F/t", Some(&queue)).0, 201);
    let push = [&b"*3\r\n$5\r\nRPUSH\r\n$1\r\nt\r\n$30000\r\n"[..], &[7; 30_000], b"\r\n"].concat();
    let (mut replies, mut publisher) = say(triq.resp, b"").await.into_split();
    let flood = tokio::spawn(async move {
        let mut sink = tokio::io::sink();
        let send = async {
            for _ in 0..20_000 {
                publisher.write_all(&push).await.unwrap();
            }
        };
        tokio::join!(send, tokio::io::copy(&mut replies, &mut sink)).1
    });
    alarm_is(&triq, "memory", true).await;
    flood.abort();

    assert_eq!(triq.request("DELETE", "/api/queues/%2F/t/contents", None).0, 204);

    // Asking for the metrics would keep the allocator at work.
    eventually(true, async || triq.log().contains("publishers may go on")).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn publishes_that_were_set_aside_survive_a_close_just_after_the_alarm() {
    // More than a connection may have unconfirmed, so that some wait again once the alarm has ended.
    const STATUSES: u64 = 50_000;
    let cluster = cluster_with_jobs(&["a"]).await;
    let subscribe = b"\x82\x06\0\x01\0\x01t\0";
    let statuses = b"\x30\x10\0\x0d$queue/statusx".repeat(STATUSES as usize);
    let mut worker = say(cluster[0].mqtt, &[MQTT_CONNECT, subscribe, &statuses, b"\xc0\0"].concat()).await;
    let mut heard = Vec::new();
    while !heard.ends_with(b"\xd0\0") {
        assert!(in_time(worker.read_buf(&mut heard)).await.unwrap() > 0);
    }
    let before = count(&cluster[0], "status", "ready").await;
    assert!(before < STATUSES - 20_000, "{before}");
    let filter = ConnectionFilter { id: None, vhost: None, protocol: Some(Protocol::Mqtt), search: None, max: 1 };
    let (connections, _) = cluster.broker(0).monitor().connections(filter).await;

    cluster.broker(0).set_alarm(None);
    tokio::time::sleep(Duration::from_millis(20)).await;
    cluster.broker(0).kick(connections[0].id);

    eventually(STATUSES, async || count(&cluster[0], "status", "ready").await).await;
}
