//! `triq trace` and `triq route`

use clap::Args;
use serde_json::{Value, json};

use super::api::escaped;
use super::messages::{Addressing, POLL_PAUSE};
use super::output::{aligned, cell, emit, table};
use super::queues::with_short_payloads;
use super::{Api, Run};
use crate::Failure;

#[derive(Debug, Args)]
pub(crate) struct Trace {
    /// Only these topics, or routing keys as topics
    #[arg(long, short, value_name = "FILTER")]
    topic: Option<String>,
    /// Only what was published to this exchange
    #[arg(long, short, value_name = "NAME")]
    exchange: Option<String>,
    /// Only what goes into or leaves this queue
    #[arg(long, short, value_name = "NAME")]
    queue: Option<String>,
    /// Only what this client id, connection name or user sends or gets
    #[arg(long, short, value_name = "NAME")]
    client: Option<String>,
    /// Show the latest unrouted, refused and dropped messages, and end
    #[arg(long)]
    lost: bool,
    /// End after this many events
    #[arg(long, short = 'n', conflicts_with = "lost")]
    count: Option<u64>,
}

impl Run for Trace {
    fn run(self, api: &Api) -> Result<(), Failure> {
        let filters =
            [("topic", &self.topic), ("exchange", &self.exchange), ("queue", &self.queue), ("client", &self.client)];
        let given = filters.iter().filter_map(|(name, value)| Some(format!("&{name}={}", escaped(value.as_ref()?))));
        let query = format!("vhost={}{}", api.vhost(), given.collect::<String>());
        if self.lost {
            let page = api.get(&format!("/api/v5/trace/losses?{query}"))?;
            warn_of_silence(&page);
            return api.show(&page["events"], losses);
        }
        let started = api.get(&format!("/api/v5/trace?{query}"))?;
        eprintln!("Tracing. Nothing is consumed.");
        let (path, mut left) = (format!("/api/v5/trace?{query}&trace={}", cell(&started["trace"])), self.count);
        let mut silent = json!([]);
        while left != Some(0) {
            std::thread::sleep(POLL_PAUSE);
            let page = api.get(&path)?;
            if std::mem::replace(&mut silent, page["silent_nodes"].clone()) != page["silent_nodes"] {
                warn_of_silence(&page);
            }
            for event in page["events"].as_array().into_iter().flatten().take(left.unwrap_or(u64::MAX) as usize) {
                let line = if api.wants_json { event.to_string() } else { line(event) };
                if !emit(format!("{line}\n").as_bytes())? {
                    return Ok(());
                }
                left = left.map(|left| left - 1);
            }
            if page["missed"] != 0 {
                eprintln!("{} more events came too fast to show. A narrower trace misses fewer.", page["missed"]);
            }
        }
        Ok(())
    }
}

fn warn_of_silence(answer: &Value) {
    if answer["silent_nodes"] != json!([]) {
        eprintln!("Nothing is known of these nodes, which did not answer: {}", cell(&answer["silent_nodes"]));
    }
}

fn address(message: &Value) -> String {
    match (&message["topic"], message["exchange"].as_str()) {
        (_, None) => "-".into(),
        (topic @ Value::String(_), _) => format!("topic {}", cell(topic)),
        (_, Some("")) => format!("queue {}", cell(&message["routing_key"])),
        _ => format!("exchange {} key {}", cell(&message["exchange"]), cell(&message["routing_key"])),
    }
}

fn line(event: &Value) -> String {
    let (message, mut words) = (&event["message"], vec![cell(&event["time"]), cell(&event["event"])]);
    let mut add = |label: &str, value: &Value| {
        if !matches!(value, Value::Null) && *value != 0 && *value != json!([]) {
            words.push(format!("{label}={}", cell(value)));
        }
    };
    add("reason", &event["reason"]);
    add("from", &message["from"]);
    add("client", Some(&event["client"]["name"]).filter(|name| **name != message["from"]).unwrap_or(&Value::Null));
    add("queues", &event["queues"]);
    add("subscribers", &event["subscribers"]);
    add("bytes", &message["payload_bytes"]);
    if message["payload"].is_string() {
        add("payload", &with_short_payloads(&json!([message]))[0]["payload"]);
    }
    words.insert(2, address(message));
    words.join("  ")
}

fn losses(events: &Value) -> String {
    let row = |event: &Value| {
        let [time, kind, reason, queues] = ["time", "event", "reason", "queues"].map(|name| cell(&event[name]));
        let (message, client) = (&event["message"], cell(&event["client"]["name"]));
        vec![time, kind, reason, address(message), cell(&message["from"]), queues, client]
    };
    let mut rows =
        vec![["LAST SEEN", "EVENT", "REASON", "SENT TO", "FROM", "QUEUE", "CLIENT"].map(String::from).to_vec()];
    rows.extend(events.as_array().into_iter().flatten().map(row));
    if rows.len() == 1 { "No lost message has been seen since the start.".into() } else { aligned(&rows) }
}

#[derive(Debug, Args)]
pub(crate) struct Route {
    #[command(flatten)]
    addressing: Addressing,
}

impl Run for Route {
    fn run(self, api: &Api) -> Result<(), Failure> {
        let headers = self.addressing.headers();
        let body = match self.addressing.exchange_and_key() {
            Some((exchange, key)) => json!({"exchange": exchange, "routing_key": key, "headers": headers}),
            None => json!({"topic": self.addressing.topic, "headers": headers}),
        };
        let route = api.send("POST", &format!("/api/v5/trace/route?vhost={}", api.vhost()), &body)?;
        warn_of_silence(&route);
        api.show(&route, explain)
    }
}

fn explain(route: &Value) -> String {
    let items = |name: &str| route[name].as_array().into_iter().flatten();
    let mut parts = Vec::from_iter(route["error"].as_str().map(|error| format!("It would be refused: {error}.")));
    if route["queue_count"] != 0 {
        let unlisted = route["queue_count"].as_u64().unwrap_or(0) - items("queues").count() as u64;
        let more = if unlisted > 0 { format!(" and {unlisted} more") } else { String::new() };
        parts.push(format!("Queues: {}{more}", cell(&route["queues"])));
    }
    parts.extend(items("subscriptions").next().map(|_| format!("Subscriptions: {}", cell(&route["subscriptions"]))));
    parts.extend((route["persistent_sessions"] == true).then(|| "A persistent MQTT session collects it.".into()));
    if parts.is_empty() {
        parts.push("It would go nowhere.".into());
    }
    parts.extend(items("alternates").map(|it| {
        format!("{} has no binding for it, and passes it to {}.", cell(&it["exchange"]), cell(&it["alternate"]))
    }));
    if items("bindings").next().is_some() {
        let columns =
            [("EXCHANGE", "/exchange"), ("KEY", "/key"), ("TO", "/destination_type"), ("NAME", "/destination")];
        parts.push(format!("\n{}", table(&route["bindings"], &columns, "")));
    }
    parts.extend(items("near_misses").next().map(|_| "\nNear misses:".into()));
    parts.extend(items("near_misses").map(|near| {
        let binding = &near["binding"];
        let place = match near["vhost"].is_string() {
            true => format!(" in {}", cell(&near["vhost"])),
            false if binding.is_object() => {
                let [from, to, vhost] = ["exchange", "destination", "vhost"].map(|name| cell(&binding[name]));
                format!(" from {from} to {to} in {vhost}")
            }
            false => String::new(),
        };
        format!("  The {} \"{}\"{place}. {}", cell(&near["kind"]), cell(&near["name"]), cell(&near["explanation"]))
    }));
    parts.join("\n")
}
