//! `triq queue`

use clap::{Args, Subcommand};
use serde_json::{Value, json};

use super::api::escaped;
use super::output::{aligned, cell, confirm, table};
use super::{Api, Run};
use crate::Failure;

const PAGE: u32 = 1000;
/// How much of a payload a table shows.
const PAYLOAD_BYTES_SHOWN: usize = 80;

#[derive(Debug, Subcommand)]
pub(crate) enum QueueCommand {
    /// List queues with their counts
    List {
        /// Only those whose names hold this
        part: Option<String>,
    },
    /// Show a queue's counts, rules, consumers, and why it has stalled if it has
    Show { name: String },
    /// Create a queue
    Create(Box<Create>),
    /// Delete a queue with its messages
    Delete {
        name: String,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
    /// Remove all messages that no consumer holds
    Purge {
        name: String,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
    /// Look at the oldest messages, changing nothing
    Peek {
        name: String,
        #[arg(long, short = 'n', default_value_t = 10)]
        limit: u32,
        /// Start after this message
        #[arg(long, value_name = "ID")]
        after: Option<String>,
    },
    /// Move dead letters back to the queues that they died in
    Redrive {
        /// The queue that holds them, or one that has a dead-letter queue of its own
        name: String,
        /// At most this many
        #[arg(long, short = 'n')]
        limit: Option<u64>,
    },
}

#[derive(Debug, Args)]
pub(crate) struct Create {
    name: String,
    /// Collect what is published to these topics
    #[arg(long, value_name = "FILTER")]
    topic_filter: Option<String>,
    /// Keep only the latest message of each key
    #[arg(long, value_name = "KEY_EXPRESSION", num_args = 0..=1, default_missing_value = "message.from")]
    last_value: Option<String>,
    #[arg(long, value_parser = ["random", "round_robin", "least_inflight"], default_value = "round_robin")]
    dispatch: String,
    /// Name each message's sender in headers that it cannot forge
    #[arg(long)]
    sender_headers: bool,
    /// How long a message is kept, within mq.regular_queue_retention_period [default: 7d]
    #[arg(long, value_name = "DURATION")]
    retention: Option<String>,
    #[arg(long, value_name = "COUNT")]
    max_length: Option<u64>,
    #[arg(long, value_name = "SIZE")]
    max_length_bytes: Option<String>,
    /// What a publish to a full queue does [default: drop-head]
    #[arg(long, value_parser = ["drop-head", "reject-publish", "reject-publish-dlx"])]
    overflow: Option<String>,
    /// Dead-letter a message after this many deliveries
    #[arg(long, value_name = "COUNT")]
    max_deliveries: Option<u32>,
    /// Wait before each retry, doubling from the first delay to the longest
    #[arg(long, num_args = 2, value_names = ["FIRST", "LONGEST"])]
    backoff: Option<Vec<String>>,
    #[arg(long, value_name = "NAME")]
    dead_letter_exchange: Option<String>,
    #[arg(long, value_name = "KEY")]
    dead_letter_routing_key: Option<String>,
}

impl Create {
    fn body(&self) -> Value {
        let mut body = json!({
            "name": self.name, "is_lastvalue": self.last_value.is_some(), "key_expression": self.last_value,
            "dispatch_strategy": self.dispatch, "data_retention_period": self.retention, "max_length": self.max_length,
            "max_length_bytes": self.max_length_bytes, "overflow": self.overflow, "max_deliveries": self.max_deliveries,
            "backoff": self.backoff.as_ref().map(|delays| json!({"first_delay": delays[0], "max_delay": delays[1]})),
            "dead_letter_exchange": self.dead_letter_exchange, "dead_letter_routing_key": self.dead_letter_routing_key,
        });
        // To the API, `null` is no limit and not the default.
        body.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
        body["topic_filter"] = json!(self.topic_filter);
        body["sender_headers"] = self.sender_headers.into();
        body
    }
}

impl Run for QueueCommand {
    fn run(self, api: &Api) -> Result<(), Failure> {
        let path = |name: &str, rest: &str| format!("/api/v5/queue/{}{rest}?vhost={}", escaped(name), api.vhost());
        let ask_about = |verb: &str, name: &str, yes: bool| {
            let depth = &api.get(&path(name, ""))?["depth"];
            confirm(&format!("{verb} {name}, which holds {} messages?", cell(depth)), yes)
        };
        match self {
            Self::List { part } => api.show(&list(api, part.as_deref().unwrap_or_default())?, |queues| {
                let columns = [
                    ("NAME", "/name"),
                    ("READY", "/stats/ready"),
                    ("UNACKED", "/stats/unacked"),
                    ("CONSUMERS", "/stats/consumers"),
                    ("BYTES", "/stats/bytes"),
                    ("TOPIC FILTER", "/topic_filter"),
                    ("STALLED", "/stats/stall/cause"),
                ];
                table(queues, &columns, "There are no queues.")
            }),
            // The details name other users' connections, so only a viewer gets them.
            Self::Show { name } => {
                api.show(&api.get(&path(&name, "/details")).or_else(|_| api.get(&path(&name, "")))?, describe)
            }
            Self::Create(create) => {
                let made = api.send("POST", &format!("/api/v5/queues?vhost={}", api.vhost()), &create.body())?;
                api.show(&made, |made| format!("Created {}.", cell(&made["name"])))
            }
            Self::Delete { name, yes } => {
                ask_about("Delete", &name, yes)?;
                api.delete(&path(&name, ""))?;
                api.done(format!("Deleted {name}."))
            }
            Self::Purge { name, yes } => {
                ask_about("Purge", &name, yes)?;
                api.show(&api.delete(&path(&name, "/messages"))?, |answer| {
                    format!("Purged {}.", messages(&answer["purged"]))
                })
            }
            Self::Peek { name, limit, after } => {
                let cursor = after.map(|id| format!("&cursor={}", escaped(&id))).unwrap_or_default();
                let truncate = if api.wants_json { usize::MAX } else { PAYLOAD_BYTES_SHOWN };
                let page =
                    api.get(&format!("{}&limit={limit}&truncate={truncate}{cursor}", path(&name, "/messages")))?;
                api.show(&page["data"], peeked)
            }
            Self::Redrive { name, limit } => {
                let own = triq_core::dead_letter_queue_name(&name);
                let from = if api.find(&path(&own, ""))?.is_some() { own } else { name };
                api.show(&api.send("POST", &path(&from, "/redrive"), &json!({"limit": limit}))?, |answer| {
                    format!(
                        "Moved {} back from {}, which has {} left.",
                        messages(&answer["moved"]),
                        cell(&json!(from)),
                        answer["remaining"]
                    )
                })
            }
        }
    }
}

fn messages(count: &Value) -> String {
    format!("{count} message{}", if *count == 1 { "" } else { "s" })
}

fn list(api: &Api, part: &str) -> Result<Value, Failure> {
    let (mut queues, mut cursor) = (Vec::new(), String::new());
    loop {
        let query =
            format!("vhost={}&like_name={}&limit={PAGE}&cursor={}", api.vhost(), escaped(part), escaped(&cursor));
        let page = api.get(&format!("/api/v5/queues?{query}"))?;
        queues.extend(page["data"].as_array().into_iter().flatten().cloned());
        match page["meta"]["cursor"].as_str() {
            Some(next) => cursor = next.into(),
            None => return Ok(queues.into()),
        }
    }
}

fn peeked(messages: &Value) -> String {
    let mut messages = messages.clone();
    for message in messages.as_array_mut().into_iter().flatten() {
        let encoding = if message["payload_encoding"] == "base64" { "base64:" } else { "" };
        let more = if message["truncated"] == true { "…" } else { "" };
        message["payload"] = format!("{encoding}{}{more}", message["payload"].as_str().unwrap_or_default()).into();
    }
    let columns = [
        ("ID", "/id"),
        ("PROTOCOL", "/protocol"),
        ("TOPIC", "/topic"),
        ("ATTEMPTS", "/attempts"),
        ("DIED OF", "/deaths/0/reason"),
        ("BYTES", "/payload_bytes"),
        ("PAYLOAD", "/payload"),
    ];
    table(&messages, &columns, "The queue is empty.")
}

/// Leaves out what is unset or has never happened.
fn describe(queue: &Value) -> String {
    let fields = |value: &Value, prefix: &str| -> Vec<(String, Value)> {
        let all = value.as_object().into_iter().flatten();
        all.map(|(name, value)| (format!("{prefix}{}", name.replace('_', " ")), value.clone())).collect()
    };
    let pick = |from: &Value, names: &str| -> Vec<(String, Value)> {
        names.split(' ').map(|name| (name.replace('_', " "), from[name].clone())).collect()
    };
    let stats = &queue["stats"];
    let removed = fields(&stats["removed"], "removed: ").into_iter().filter(|(_, count)| *count != 0).collect();
    let rows = [
        pick(queue, "name vhost node durable topic_filter key_expression dispatch_strategy policy"),
        fields(&queue["rules"], ""),
        fields(&queue["backoff"], "backoff, ms: "),
        fields(&queue["dead_letters"], "dead letters: "),
        pick(stats, "ready unacked delayed bytes oldest_at arrived delivered acknowledged"),
        removed,
    ];
    let rows = rows.concat().into_iter().filter(|(_, value)| !value.is_null());
    let rows: Vec<_> = rows.map(|(name, value)| vec![name, cell(&value)]).collect();
    let columns = [
        ("CONSUMER", "/name"),
        ("PROTOCOL", "/protocol"),
        ("USER", "/username"),
        ("PEER", "/peer"),
        ("UNACKED", "/unacked"),
    ];
    let mut parts = vec![aligned(&rows)];
    parts.extend(queue.get("consumers").map(|consumers| table(consumers, &columns, "It has no consumers.")));
    let stall = &stats["stall"];
    parts.extend(
        stall.is_object().then(|| format!("Stalled since {}. {}", cell(&stall["since"]), cell(&stall["explanation"]))),
    );
    parts.join("\n\n")
}
