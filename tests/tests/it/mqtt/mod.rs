//! MQTT, through `rumqttc`: its clients, and its codec where a test has to decide each packet.

mod bad_input;
mod client;
mod clients;
mod cluster;
mod crossing;
mod groups;
mod queues;
mod sessions;
mod streams;
mod subscriptions;
mod timing;

pub(crate) use client::*;
use serde_json::{Value, json};
use triq_tests::Endpoints;

/// Makes a regular queue, unless `fields` say otherwise.
pub(crate) fn create_queue(node: &Endpoints, name: &str, filter: &str, mut fields: Value) -> Value {
    let defaults = json!({"name": name, "topic_filter": filter, "is_lastvalue": false});
    for (field, value) in defaults.as_object().unwrap() {
        fields.as_object_mut().unwrap().entry(field).or_insert(value.clone());
    }
    let (status, queue) = node.json("POST", "/api/v5/queues", Some(&fields));
    assert_eq!(status, 200, "{queue}");
    queue
}

pub(crate) fn get(node: &Endpoints, path: &str) -> Value {
    let (status, found) = node.json("GET", &format!("/api/v5{path}"), None);
    assert_eq!(status, 200, "{path}: {found}");
    found
}

pub(crate) fn put(node: &Endpoints, path: &str, body: Value) {
    let (status, reply) = node.request("PUT", &format!("/api/v5{path}"), Some(&body));
    assert!(matches!(status, 200 | 204), "{path}: {reply}");
}

fn numbers(range: std::ops::Range<usize>) -> Vec<String> {
    range.map(|number| number.to_string()).collect()
}
