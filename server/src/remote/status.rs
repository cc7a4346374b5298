//! `triq status`

use clap::Args;
use serde_json::{Value, json};

use super::output::{cell, facts, picked, table};
use super::{Api, Run};
use crate::Failure;

#[derive(Debug, Args)]
pub(crate) struct Status {}

impl Run for Status {
    fn run(self, api: &Api) -> Result<(), Failure> {
        let overview = api.get("/api/v5/overview")?;
        api.show(&overview, describe)?;
        let mut nodes = overview["nodes"].as_array().into_iter().flatten();
        match nodes.find(|node| node["node_status"] != "running" || node["alarm"].is_string()) {
            Some(node) if node["alarm"].is_string() => {
                Err(format!("{} is low on {}", cell(&node["node"]), cell(&node["alarm"])).into())
            }
            Some(node) => Err(format!("{} is {}", cell(&node["node"]), cell(&node["node_status"])).into()),
            None => Ok(()),
        }
    }
}

fn describe(overview: &Value) -> String {
    let nodes = [
        ("NODE", "/node"),
        ("STATUS", "/node_status"),
        ("VERSION", "/version"),
        ("CONNECTIONS", "/connections"),
        ("QUEUES", "/totals/queues"),
        ("MEMORY", "/memory_used"),
        ("DISK FREE", "/disk_free"),
        ("ALARM", "/alarm"),
    ];
    let protocols = overview["protocols"].as_object().into_iter().flatten();
    let protocols = protocols.map(|(name, traffic)| json!({"name": name, "traffic": traffic})).collect();
    let traffic = [
        ("PROTOCOL", "/name"),
        ("CONNECTIONS", "/traffic/connections"),
        ("PUBLISHED", "/traffic/published"),
        ("UNROUTED", "/traffic/unrouted"),
        ("DELIVERED", "/traffic/delivered"),
    ];
    let stalled =
        [("STALLED QUEUE", "/name"), ("VHOST", "/vhost"), ("MESSAGES", "/depth"), ("WHY", "/stall/explanation")];
    [
        table(&overview["nodes"], &nodes, ""),
        table(&protocols, &traffic, ""),
        facts(picked(&overview["totals"], "queues ready unacked delayed bytes consumers")),
        table(&overview["stalled"], &stalled, "No queue is stalled."),
    ]
    .join("\n\n")
}
