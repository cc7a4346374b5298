//! A [`Cluster`] for tests in other languages, which need no FoundationDB this way.

use crate::Cluster;

const NODES: usize = 3;

/// Prints a line of JSON with each node's name and addresses. Then each line of input is `isolate` or `crash` and a
/// node's number, and the end of the input stops them all.
pub fn serve_cluster() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let cluster = runtime.block_on(Cluster::start(NODES));
    let describe = |node: usize| {
        let (id, crate::Endpoints { mqtt, resp, amqp, http }) = (cluster.broker(node).node_id(), cluster[node]);
        serde_json::json!({"id": id.to_string(), "mqtt": mqtt, "resp": resp, "amqp": amqp, "http": http})
    };
    println!("{}", serde_json::Value::from_iter((0..NODES).map(describe)));
    for line in std::io::stdin().lines() {
        let node = |number: &str| cluster.broker(number.parse().expect("a node's number"));
        match line.unwrap().split_once(' ') {
            Some(("isolate", number)) => cluster.network.set_isolated(node(number).node_id(), true),
            Some(("crash", number)) => node(number).halt(),
            other => panic!("no such command: {other:?}"),
        }
    }
}
