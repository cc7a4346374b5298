//! The files and tools that people bring from RabbitMQ and EMQX.

use serde_json::{Value, json};
use triq_tests::{Cluster, Endpoints, eventually};

use crate::mqtt::{clean, persistent, retained};

fn get(node: &Endpoints, path: &str) -> Value {
    let (status, body) = node.json("GET", &format!("/api/{path}"), None);
    assert_eq!(status, 200, "{path}: {body}");
    body
}

fn import(node: &Endpoints, query: &str, file: &Value) -> (u16, Value) {
    node.json("POST", &format!("/api/definitions?{query}"), Some(file))
}

#[tokio::test]
async fn a_file_means_what_it_means_to_rabbitmq_and_the_rest_is_named() {
    let cluster = Cluster::start(1).await;
    let file = json!({
        "vhosts": [
            { "name": "/", "limits": [], "metadata": { "description": "Default virtual host", "tags": [] } },
            { "name": "shop", "tracing": true, "metadata": { "default_queue_type": "quorum", "tags": "eu, live" } },
        ],
        "parameters": [{ "vhost": "shop", "component": "vhost-limits", "name": "limits", "value": { "max-queues": 5 } }],
        "policies": [{
            "vhost": "shop", "name": "p", "pattern": "", "apply-to": "quorum_queues",
            "definition": { "max-length": 9, "queue-leader-locator": "balanced", "dead-letter-strategy": "at-least-once" },
        }],
        "exchanges": [{ "vhost": "shop", "name": "x", "type": "topic", "arguments": { "x-cache-size": 1 } }],
        "queues": [
            { "vhost": "shop", "name": "q", "type": "", "arguments": { "x-quorum-initial-group-size": 3 } },
            { "vhost": "shop", "name": "passing", "durable": false },
        ],
    });
    let skipped = ["tracing of vhost 'shop'", "argument 'x-cache-size' of exchange 'x' in vhost 'shop'"];
    assert_eq!(import(&cluster[0], "", &file).1["skipped"], json!(skipped));
    let queues = json!([
        { "durable": false, "type": "classic", "policy": null }, { "durable": true, "type": "quorum", "policy": "p" },
    ]);
    assert_eq!(get(&cluster[0], "queues/shop?columns=durable,type,policy"), queues);
    assert_eq!(get(&cluster[0], "exchanges/shop/x")["durable"], true);

    let copy = Cluster::start(1).await;
    assert_eq!(import(&copy[0], "", &get(&cluster[0], "definitions")).1["skipped"], json!(skipped[1..]));
    assert_eq!(get(&copy[0], "vhost-limits"), json!([{ "vhost": "shop", "value": { "max-queues": 5 } }]));
    let metadata = json!({ "description": "", "tags": ["eu", "live"], "default_queue_type": "quorum" });
    assert_eq!(get(&copy[0], "vhosts/shop")["metadata"], metadata);
}

#[tokio::test]
async fn an_import_can_leave_out_what_cannot_be_honoured_with_all_that_depends_on_it() {
    let cluster = Cluster::start(1).await;
    let bound =
        |source: &str| json!({ "vhost": "/", "source": source, "destination": "q", "destination_type": "queue" });
    let file = json!({
        "policies": [{ "vhost": "/", "name": "federate", "pattern": "", "definition": { "federation-upstream": "a" } }],
        "exchanges": [{ "vhost": "/", "name": "recent", "type": "x-recent-history" }],
        "queues": [{ "vhost": "/", "name": "q" }],
        "bindings": [bound("recent"), bound("amq.fanout")],
    });
    assert_eq!(import(&cluster[0], "", &file).0, 400);
    let (status, report) = import(&cluster[0], "skip_unsupported=true", &file);
    assert_eq!((status, report["skipped"].as_array().unwrap().len()), (200, 3), "{report}");
    assert_eq!(
        get(&cluster[0], "queues/%2F/q/bindings?columns=source"),
        json!([{ "source": "" }, { "source": "amq.fanout" }])
    );
}

#[tokio::test]
async fn a_file_whose_only_administrator_is_guest_is_refused_for_that_reason() {
    let cluster = Cluster::start(1).await;
    let users =
        json!([{ "name": "guest", "password": "guest", "tags": "administrator" }, { "name": "shop", "tags": "" }]);
    let (status, answer) = import(&cluster[0], "users=true", &json!({ "users": users }));
    assert!(status == 400 && answer["reason"].as_str().unwrap().contains("user 'guest'"), "{answer}");
}

#[test]
fn a_setting_puts_the_users_into_an_export_that_does_not_ask_for_them() {
    for (setting, users) in [("false", 0), ("true", 1)] {
        let triq =
            crate::triq().config(&format!("management.export_users = {setting}\nadmin.password = secret")).start();
        let exported = |path: &str| {
            let signed_in = [("Authorization", "Basic YWRtaW46c2VjcmV0")];
            let (_, file) = triq.try_request_with(&signed_in, "GET", path, None).unwrap();
            serde_json::from_str::<Value>(&file).unwrap()["users"].as_array().unwrap().len()
        };
        assert_eq!([exported("/api/definitions"), exported("/api/definitions?users=false")], [users, 0]);
        assert_eq!(triq.log().contains("exported without the users"), users == 0);
    }
}

#[tokio::test]
async fn health_checks_and_nodes_tell_of_an_alarm_on_any_node() {
    let cluster = Cluster::start(2).await;
    let check = |name: &str| cluster[0].json("GET", &format!("/api/{name}"), None);
    let checks =
        ["health/checks/alarms", "health/checks/local-alarms", "health/checks/is-in-service", "aliveness-test/%2F"];
    assert_eq!(checks.map(check), [(); 4].map(|()| (200, json!({ "status": "ok" }))));
    let missing = (404, json!({ "error": "Object Not Found", "reason": "Not Found" }));
    assert_eq!(["aliveness-test/nowhere", "shovels"].map(check), [missing.clone(), missing]);

    cluster.broker(1).set_alarm(Some(triq_core::Alarm::Disk));
    let node = format!("triq@{}", cluster.broker(1).node_id());
    assert_eq!(checks.map(|name| check(name).0), [503, 200, 200, 200]);
    assert_eq!(check(checks[0]).1["alarms"], json!([{ "node": node, "resource": "disk" }]));
    let shown = get(&cluster[0], &format!("nodes/{node}?columns=running,mem_alarm,disk_free_alarm"));
    assert_eq!(shown, json!({ "running": true, "mem_alarm": false, "disk_free_alarm": true }));
    let shown = get(&cluster[0], &format!("nodes/{node}"));
    assert_eq!(shown["os_pid"], std::process::id().to_string());
    assert!(shown["fd_used"].as_u64() > Some(3) && shown["fd_total"].as_u64() > shown["fd_used"].as_u64(), "{shown}");
    assert_eq!(get(&cluster[0], "feature-flags?name=stream")[0]["state"], "enabled");
}

#[tokio::test]
async fn a_filter_is_applied_or_refused_and_never_ignored() {
    let cluster = Cluster::start(2).await;
    let (node, _here, _there) =
        (&cluster[0], clean("here").to(&cluster[0]).await, persistent("there").to(&cluster[1]).await);
    let found = |query: &str| {
        let page = get(node, &format!("v5/clients?{query}"));
        page["data"].as_array().unwrap().iter().map(|client| client["clientid"].as_str().unwrap()).collect::<String>()
    };
    assert_eq!(found(&format!("node=triq@{}", cluster.broker(1).node_id())), "there");
    assert_eq!(
        found("clean_start=true&proto_ver=5&ip_address=127.0.0.1&gte_connected_at=2020-01-01T00:00:00Z"),
        "here"
    );
    for nobody in ["ip_address=192.0.2.1", "proto_ver=4", "lte_connected_at=1000"] {
        assert_eq!(found(nobody), "");
    }
    for (method, path) in [
        ("GET", "clients?gte_created_at=0"),
        ("GET", "clients?gte_connected_at=yesterday"),
        ("GET", "subscriptions?node=n"),
        ("GET", "queues?name=q"),
        ("DELETE", "mqtt/retainer/messages?topic=only/this"),
    ] {
        assert_eq!(node.json(method, &format!("/api/v5/{path}"), None).0, 400, "{path}");
    }
    assert_eq!(node.json("POST", "/api/v5/clients/kickout/bulk", Some(&json!(["there", "absent"]))).0, 204);
    assert_eq!(found(""), "here");
}

#[tokio::test]
async fn emqxs_figures_count_the_sessions_and_messages_of_all_nodes() {
    let cluster = Cluster::start(2).await;
    let (mut here, mut there) = (clean("here").to(&cluster[0]).await, clean("there").to(&cluster[1]).await);
    let mut away = persistent("away").to(&cluster[1]).await;
    here.subscribe("a/#", 1).await;
    there.subscribe("a/#", 1).await;
    there.subscribe("$share/g/b", 1).await;
    away.subscribe("c", 1).await;
    away.disconnect().await;
    here.publish(retained("kept", "1")).await;

    let stats = json!({
        "connections.count": 3, "channels.count": 3, "sessions.count": 3, "cluster_sessions.count": 3,
        "live_connections.count": 2, "subscriptions.count": 4, "subscribers.count": 3, "subscriptions.shared.count": 1,
        "topics.count": 3, "retained.count": 1,
    });
    eventually(stats, async || get(&cluster[1], "v5/stats?aggregate=true")).await;
    eventually(json!(1), async || get(&cluster[1], "v5/metrics?aggregate=true")["messages.received"].clone()).await;
    let by_node = get(&cluster[0], "v5/stats");
    assert_eq!([0, 1].map(|node| by_node[node]["live_connections.count"].as_u64()), [Some(1); 2]);
    let scraped = |mode: &str| cluster[1].request("GET", &format!("/api/v5/prometheus/stats?mode={mode}"), None).1;
    assert!(scraped("node").contains("\nemqx_live_connections_count 1\n"));
    assert!(
        scraped("all_nodes_aggregated").contains("# TYPE emqx_messages_received counter\nemqx_messages_received 1\n")
    );

    let node = format!("triq@{}", cluster.broker(1).node_id());
    let routes = json!([{ "topic": "a/#", "node": node }, { "topic": "b", "node": node }]);
    assert_eq!(get(&cluster[0], &format!("v5/topics?node={node}"))["data"], routes);
    assert_eq!(get(&cluster[0], "v5/topics/a%2F%23").as_array().unwrap().len(), 2);
    assert_eq!(cluster[0].json("GET", "/api/v5/topics/kept", None).0, 404);
}
