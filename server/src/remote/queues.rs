//! `triq queue`

use clap::{Args, Subcommand};
use serde_json::{Value, json};

use super::api::escaped;
use super::messages::follow;
use super::options::{ConsumerOptions, DedupOptions, stated};
use super::output::{cell, confirm, facts, picked, prefixed, table};
use super::rules::{in_force, reason_name, removals, with_warnings};
use super::{Api, Run};
use crate::Failure;

const PAGE: u32 = 1000;

#[derive(Debug, Subcommand)]
pub(crate) enum QueueCommand {
    /// List queues with their counts
    List {
        /// Only those whose names hold this
        part: Option<String>,
    },
    /// Show a queue's counts, rules, bindings, consumers, and why it has stalled if it has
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
        /// Print each body on a line, and go on with those that arrive. A consumer may take one before it is seen
        #[arg(long, short, conflicts_with = "limit")]
        follow: bool,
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
    #[command(flatten)]
    consumers: ConsumerOptions,
    #[command(flatten)]
    dedup: DedupOptions,
}

impl Create {
    fn body(&self) -> Value {
        let own = json!({
            "name": self.name, "is_lastvalue": self.last_value.is_some(), "key_expression": self.last_value,
            "sender_headers": self.sender_headers, "data_retention_period": self.retention,
            "max_length": self.max_length, "max_length_bytes": self.max_length_bytes, "overflow": self.overflow,
        });
        let mut body = stated([own, self.consumers.fields(), self.dedup.fields()]);
        body["topic_filter"] = json!(self.topic_filter);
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
            Self::List { part } => api.show(&list(api, "queues", part.as_deref().unwrap_or_default())?, |queues| {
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
                let mut queue = api.get(&path(&name, "/details")).or_else(|_| api.get(&path(&name, "")))?;
                // Keys are taken from messages, so only someone who may read those gets them.
                if let Some(Ok(keys)) = queue["order_key"].is_string().then(|| api.get(&path(&name, "/keys"))) {
                    queue["keys"] = keys;
                }
                api.show(&queue, describe)
            }
            Self::Create(create) => {
                let made = api.send("POST", &format!("/api/v5/queues?vhost={}", api.vhost()), &create.body())?;
                let details = || api.get(&path(&create.name, "/details")).unwrap_or_default();
                api.show(&made, |made| with_warnings(format!("Created {}.", cell(&made["name"])), &details()))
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
            Self::Peek { name, after, follow: true, .. } => follow(api, &path(&name, "/messages"), after),
            Self::Peek { name, limit, after, .. } => {
                let cursor = after.map(|id| format!("&cursor={}", escaped(&id))).unwrap_or_default();
                let truncate = api.payload_bytes();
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

pub(super) fn messages(count: &Value) -> String {
    format!("{count} message{}", if *count == 1 { "" } else { "s" })
}

/// All the `queues` or `streams` whose names hold `part`.
pub(super) fn list(api: &Api, kind: &str, part: &str) -> Result<Value, Failure> {
    let (mut queues, mut cursor) = (Vec::new(), String::new());
    loop {
        let query =
            format!("vhost={}&like_name={}&limit={PAGE}&cursor={}", api.vhost(), escaped(part), escaped(&cursor));
        let page = api.get(&format!("/api/v5/{kind}?{query}"))?;
        queues.extend(page["data"].as_array().into_iter().flatten().cloned());
        match page["meta"]["cursor"].as_str() {
            Some(next) => cursor = next.into(),
            None => return Ok(queues.into()),
        }
    }
}

pub(super) fn with_short_payloads(messages: &Value) -> Value {
    let mut messages = messages.clone();
    for message in messages.as_array_mut().into_iter().flatten() {
        let encoding = if message["payload_encoding"] == "base64" { "base64:" } else { "" };
        let more = if message["truncated"] == true { "…" } else { "" };
        if let Some(reason) = message.pointer_mut("/deaths/0/reason") {
            *reason = reason_name(reason.as_str().unwrap_or_default()).into();
        }
        message["payload"] = format!("{encoding}{}{more}", message["payload"].as_str().unwrap_or_default()).into();
    }
    messages
}

fn peeked(messages: &Value) -> String {
    let columns = [
        ("ID", "/id"),
        ("PROTOCOL", "/protocol"),
        ("TOPIC", "/topic"),
        ("ATTEMPTS", "/attempts"),
        ("DIED OF", "/deaths/0/reason"),
        ("BYTES", "/payload_bytes"),
        ("PAYLOAD", "/payload"),
    ];
    table(&with_short_payloads(messages), &columns, "The queue is empty.")
}

/// Leaves out what is unset or has never happened.
fn describe(queue: &Value) -> String {
    let stats = &queue["stats"];
    // Someone who is not given the details gets only these of the rules.
    let few = || [picked(stats, "ttl_ms"), prefixed(&queue["backoff"], "backoff, ms: ")].concat();
    let rules = if queue["rules"].is_object() { in_force(queue) } else { few() };
    let lost = picked(stats, "dead_letters_lost").into_iter().filter(|(_, count)| *count != 0).collect();
    let rows = [
        picked(
            queue,
            "name vhost node durable group_of topic_filter key_expression order_key dedup_key dispatch_strategy policy",
        ),
        rules,
        prefixed(&queue["dead_letters"], "dead letters: "),
        picked(stats, "ready unacked delayed bytes oldest_at arrived delivered acknowledged"),
        removals(stats),
        lost,
    ];
    let columns = [
        ("CONSUMER", "/name"),
        ("PROTOCOL", "/protocol"),
        ("USER", "/username"),
        ("PEER", "/peer"),
        ("UNACKED", "/unacked"),
    ];
    let mut parts = vec![with_warnings(facts(rows.concat()), queue)];
    let bindings = [("BOUND TO", "/exchange"), ("KEY", "/key")];
    parts.extend(queue.get("bindings").map(|all| table(all, &bindings, "It has no bindings.")));
    parts.extend(queue.get("consumers").map(|consumers| table(consumers, &columns, "It has no consumers.")));
    if let Some(keys) = queue.get("keys") {
        let columns = |title| [(title, "/key"), ("MESSAGES", "/messages"), ("NO PROGRESS SINCE", "/since")];
        parts.push(table(&keys["busiest"], &columns("BUSIEST KEY"), "No key has messages."));
        parts.push(table(&keys["blocked"], &columns("BLOCKED KEY"), "No key is blocked."));
    }
    let stall = &stats["stall"];
    parts.extend(
        stall.is_object().then(|| format!("Stalled since {}. {}", cell(&stall["since"]), cell(&stall["explanation"]))),
    );
    parts.join("\n\n")
}
