//! The metrics, as a real Prometheus reads them too, and JSON logs.

use std::collections::BTreeSet;
use std::fs::{File, read_to_string};
use std::process::{Child, Command};

use serde_json::{Value, json};
use triq_tests::{Cluster, Endpoints, Triq, eventually};

use super::ok;
use crate::triq;

fn fill(node: &Endpoints, queue: &str, count: usize) {
    ok(node, "PUT", &format!("/api/queues/%2F/{queue}"), json!({"durable": true}));
    let message = json!({"topic": format!("$queue/{queue}"), "payload": "four"});
    ok(node, "POST", "/api/v5/publish/bulk", json!(vec![message; count]));
}

/// With a stalled queue whose name needs escaping, a dead letter, and a queue, a stream and a group past the cap.
async fn busy_node() -> Triq {
    let node = triq().config("monitoring { max_queues = 3, stalled_after = 1ms }").start();
    fill(&node, "a%22%5C%0Ab", 2);
    let jobs = json!({"name": "jobs", "topic_filter": null, "is_lastvalue": false, "max_deliveries": 1});
    ok(&node, "POST", "/api/v5/queues", jobs);
    ok(&node, "POST", "/api/v5/publish", json!({"topic": "$queue/jobs", "payload": "x"}));
    ok(&node, "POST", "/api/queues/%2F/jobs/get", json!({"ackmode": "reject_requeue_true"}));
    eventually(Some(3.0), async || node.metric("triq_queues ")).await;
    fill(&node, "late", 5);
    eventually(Some(3.0), async || node.metric("triq_queues_stalled ")).await;
    ok(&node, "POST", "/api/v5/streams", json!({"name": "s", "topic_filter": null}));
    ok(&node, "POST", "/api/v5/stream/s/groups", json!({"name": "g", "from": "first"}));
    eventually(Some(0.0), async || node.metric("triq_stream_group_lag{")).await;
    node
}

#[tokio::test]
async fn what_alerts_need_is_there_from_the_start() {
    let node = triq().start();
    for (series, value) in [
        ("triq_ready ", 1.0),
        ("triq_store_reachable ", 1.0),
        ("triq_store_errors_total ", 0.0),
        ("triq_cluster_nodes ", 1.0),
        ("triq_cluster_evictions_total ", 0.0),
        ("triq_queues_stalled ", 0.0),
        ("triq_alarm{resource=\"memory\"}", 0.0),
        ("triq_dead_letters_total{reason=\"delivery_limit\"}", 0.0),
        ("triq_dead_letters_dropped_total{reason=\"no_route\"}", 0.0),
        ("triq_connections{protocol=\"amqp\"}", 0.0),
        ("triq_publish_confirm_seconds_count{protocol=\"mqtt\"}", 0.0),
    ] {
        assert_eq!(node.metric(series), Some(value), "{series}");
    }
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    assert!((now - node.metric("process_start_time_seconds ").unwrap()).abs() < 120.0);
}

#[tokio::test]
async fn a_store_that_stops_answering_shows_until_it_is_back() {
    let cluster = Cluster::start(2).await;
    let seen = async || ["triq_store_reachable ", "triq_ready ", "triq_cluster_links "].map(|it| cluster[0].metric(it));
    eventually([Some(1.0); 3], seen).await;
    cluster.store.set_available(false);
    eventually([Some(0.0), Some(0.0), Some(1.0)], seen).await;
    cluster.store.set_available(true);
    eventually([Some(1.0); 3], seen).await;
}

#[tokio::test]
async fn queues_past_the_cap_are_summed_and_still_counted() {
    let node = triq().config("monitoring { max_queues = 1, stalled_after = 1ms }").start();
    for (queue, count) in [("z", 1), ("b", 2), ("a", 4)] {
        fill(&node, queue, count);
    }
    ok(&node, "POST", "/api/queues/%2F/a/get", json!({"ackmode": "reject_requeue_false"}));
    ok(&node, "POST", "/api/queues/%2F/a/get", json!({"ackmode": "ack_requeue_false"}));
    for (series, value) in [
        ("triq_queue_messages_ready{vhost=\"/\",queue=\"z\"}", Some(1.0)),
        ("triq_queue_messages_ready{vhost=\"/\",queue=\"a\"}", None),
        ("triq_queue_messages_ready{vhost=\"\",queue=\"\"}", Some(4.0)),
        ("triq_queue_stalled{vhost=\"\",queue=\"\"}", Some(2.0)),
        ("triq_queues_over_series_cap ", Some(2.0)),
        ("triq_messages_removed_total{reason=\"rejected\"}", Some(1.0)),
        ("triq_messages_acknowledged_total ", Some(1.0)),
        ("triq_dead_letters_total{reason=\"rejected\"}", Some(0.0)),
        ("triq_messages_published_total{protocol=\"http\"}", Some(7.0)),
        ("triq_messages_delivered_total{protocol=\"http\"}", Some(2.0)),
        // One for each batch.
        ("triq_publish_confirm_seconds_count{protocol=\"http\"}", Some(3.0)),
    ] {
        eventually((series, value), async || (series, node.metric(series))).await;
    }
}

#[tokio::test]
async fn every_series_has_help_and_is_in_the_manual() {
    let (_, page) = busy_node().await.request("GET", "/metrics", None);
    let named = |start| page.lines().filter_map(|line| line.strip_prefix(start)?.split(' ').next()).collect();
    let (described, served): (BTreeSet<_>, BTreeSet<_>) = (named("# HELP "), named("# TYPE "));
    assert_eq!(described, served);
    let rows = include_str!("../../../../docs/monitoring.md").lines().filter_map(|line| line.split('|').nth(1));
    let is_series = |word: &&str| word.starts_with("triq_") || word.starts_with("process_");
    assert_eq!(rows.flat_map(|cell| cell.split('`')).filter(is_series).collect::<BTreeSet<_>>(), served);
}

#[tokio::test]
async fn logs_can_be_json_with_a_level_of_their_own() {
    let launch = triq().config("log.file.enable = true").env("TRIQ_LOG__CONSOLE__FORMATTER", "json");
    let mut node = launch.env("TRIQ_LOG", "debug").start();
    node.stop();
    let lines: Vec<Value> = node.log().lines().map(|line| serde_json::from_str(line).expect(line)).collect();
    let with = |text| lines.iter().find(|line| line["message"].as_str().unwrap().contains(text)).expect(text);
    assert_eq!((&with("log.file")["level"], &with("stopping")["level"]), (&json!("WARN"), &json!("INFO")));
    assert!(lines.iter().any(|line| line["message"] == "ready" && line["version"] == env!("CARGO_PKG_VERSION")));
    assert!(lines.iter().any(|line| line["level"] == "DEBUG"));
}

struct Prometheus(Child);

impl Drop for Prometheus {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[tokio::test]
#[ignore = "needs prometheus and promtool"]
async fn a_real_prometheus_scrapes_it_and_promtool_finds_no_fault() {
    let (node, folder) = (busy_node().await, tempfile::tempdir().unwrap());
    let path = |name| folder.path().join(name);
    std::fs::write(path("page"), node.request("GET", "/metrics", None).1).unwrap();
    let checked = Command::new("promtool").args(["check", "metrics"]).stdin(File::open(path("page")).unwrap()).output();
    let checked = checked.unwrap();
    assert!(checked.status.success() && checked.stderr.is_empty() && checked.stdout.is_empty(), "{checked:?}");

    let job = json!({"job_name": "triq", "scrape_interval": "1s", "static_configs": [{"targets": [node.http]}]});
    std::fs::write(path("prometheus.yml"), json!({"scrape_configs": [job]}).to_string()).unwrap();
    let mut command = Command::new("prometheus");
    command.args(["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0"]);
    let _running = Prometheus(command.current_dir(&folder).stderr(File::create(path("log")).unwrap()).spawn().unwrap());
    let address = || {
        let log = read_to_string(path("log")).ok()?;
        log.split_once("\"Listening on\" address=")?.1.split_once(['\n', ' '])?.0.parse().ok()
    };
    eventually(true, async || address().is_some()).await;
    let prometheus = Endpoints { http: address().unwrap(), ..*node };

    for (query, value) in [
        ("up", "1"),
        (r#"triq_queue_messages_ready{queue="a\"\\\nb"}"#, "2"),
        ("sum(triq_queue_messages_ready)", "8"),
        (r#"count(triq_queue_stall_seconds{cause="no_consumers"})"#, "2"),
        ("sum(triq_dead_letters_total)", "1"),
        ("histogram_quantile(0.5, triq_store_commit_seconds_bucket) > bool 0", "1"),
        (r#"histogram_quantile(0.5, triq_publish_confirm_seconds_bucket{protocol="http"}) > bool 0"#, "1"),
    ] {
        let path =
            format!("/api/v1/query?query={}", query.bytes().map(|byte| format!("%{byte:02x}")).collect::<String>());
        let ask = || prometheus.json("GET", &path, None).1["data"]["result"][0]["value"][1].clone();
        eventually((query, json!(value)), async || (query, ask())).await;
    }
}
