//! `triq stream`

use clap::{Args, Subcommand};
use serde_json::{Value, json};

use super::api::escaped;
use super::options::{ConsumerOptions, DedupOptions, stated};
use super::output::{cell, confirm, facts, picked, table};
use super::queues::{list, messages, with_short_payloads};
use super::rules::{in_force, removals, with_warnings};
use super::{Api, Run};
use crate::Failure;

const PLACES: &str = "first, last, next, an offset, a message's id, an age such as 1h, or a time such as \
                      2026-01-31T12:00:00Z";

#[derive(Debug, Subcommand)]
pub(crate) enum StreamCommand {
    /// List streams with their lengths
    List {
        /// Only those whose names hold this
        part: Option<String>,
    },
    /// Show a stream's length, retention and groups
    Show { name: String },
    /// Create a stream
    Create(Box<Create>),
    /// Read messages from a time or an offset, changing nothing
    Read {
        name: String,
        #[arg(long, value_name = "PLACE", default_value = "first", help = PLACES)]
        from: String,
        #[arg(long, short = 'n', default_value_t = 10)]
        limit: u32,
    },
    /// Delete a stream with its messages and groups
    Delete {
        name: String,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
    /// List, create, move and delete a stream's groups. To `triq queue`, a group is the queue STREAM::GROUP
    #[command(subcommand)]
    Group(GroupCommand),
}

#[derive(Debug, Subcommand)]
pub(crate) enum GroupCommand {
    /// List a stream's groups with their lag
    List { stream: String },
    /// Create a group
    Create {
        stream: String,
        group: String,
        #[arg(long, value_name = "PLACE", help = PLACES)]
        from: String,
        #[command(flatten)]
        options: Box<ConsumerOptions>,
    },
    /// Move a group, so that it skips messages or gets them again
    Move {
        stream: String,
        group: String,
        #[arg(long, value_name = "PLACE", help = PLACES)]
        to: String,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
    /// Delete a group. The stream keeps its messages
    Delete {
        stream: String,
        group: String,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(Debug, Args)]
pub(crate) struct Create {
    name: String,
    /// Collect what is published to these topics
    #[arg(long, value_name = "FILTER")]
    topic_filter: Option<String>,
    /// The key that is kept with each message [default: message.from]
    #[arg(long, value_name = "KEY_EXPRESSION")]
    key: Option<String>,
    /// Keep only the latest message of each key
    #[arg(long)]
    last_value: bool,
    /// Name each message's sender in headers that it cannot forge
    #[arg(long)]
    sender_headers: bool,
    /// How long a message is kept [default without another limit: streams.regular_stream_retention_period]
    #[arg(long, value_name = "DURATION")]
    retention: Option<String>,
    #[arg(long, value_name = "COUNT")]
    max_length: Option<u64>,
    #[arg(long, value_name = "SIZE")]
    max_length_bytes: Option<String>,
    #[command(flatten)]
    dedup: DedupOptions,
}

impl Create {
    fn body(&self) -> Value {
        let own = json!({
            "name": self.name, "is_lastvalue": self.last_value, "key_expression": self.key,
            "sender_headers": self.sender_headers, "data_retention_period": self.retention,
            "max_length": self.max_length, "max_length_bytes": self.max_length_bytes,
        });
        let mut body = stated([own, self.dedup.fields()]);
        body["topic_filter"] = json!(self.topic_filter);
        body
    }
}

fn path(api: &Api, stream: &str, rest: &str) -> String {
    format!("/api/v5/stream/{}{rest}?vhost={}", escaped(stream), api.vhost())
}

impl Run for StreamCommand {
    fn run(self, api: &Api) -> Result<(), Failure> {
        match self {
            Self::List { part } => api.show(&list(api, "streams", part.as_deref().unwrap_or_default())?, |streams| {
                let columns = [
                    ("NAME", "/name"),
                    ("MESSAGES", "/stats/length"),
                    ("BYTES", "/stats/bytes"),
                    ("GROUPS", "/group_count"),
                    ("OLDEST", "/stats/oldest_at"),
                    ("TOPIC FILTER", "/topic_filter"),
                ];
                table(streams, &columns, "There are no streams.")
            }),
            Self::Show { name } => {
                let mut stream = api.get(&path(api, &name, ""))?;
                stream["groups"] = api.get(&path(api, &name, "/groups"))?;
                api.show(&stream, describe)
            }
            Self::Create(create) => {
                let made = api.send("POST", &format!("/api/v5/streams?vhost={}", api.vhost()), &create.body())?;
                api.show(&made, |made| with_warnings(format!("Created {}.", cell(&made["name"])), made))
            }
            Self::Read { name, from, limit } => {
                let query = format!("from={}&limit={limit}&truncate={}", escaped(&from), api.payload_bytes());
                let page = api.get(&format!("{}&{query}", path(api, &name, "/messages")))?;
                let columns = [
                    ("OFFSET", "/offset"),
                    ("ARRIVED", "/arrived_at"),
                    ("TOPIC", "/topic"),
                    ("KEY", "/key"),
                    ("BYTES", "/payload_bytes"),
                    ("PAYLOAD", "/payload"),
                ];
                api.show(&page["data"], |all| {
                    table(&with_short_payloads(all), &columns, "There is nothing from there on.")
                })
            }
            Self::Delete { name, yes } => {
                let stream = api.get(&path(api, &name, ""))?;
                let (length, groups) = (messages(&stream["stats"]["length"]), &stream["group_count"]);
                confirm(&format!("Delete {name}, which holds {length}, and its groups ({groups})?"), yes)?;
                api.delete(&path(api, &name, ""))?;
                api.done(format!("Deleted {name}."))
            }
            Self::Group(command) => command.run(api),
        }
    }
}

impl Run for GroupCommand {
    fn run(self, api: &Api) -> Result<(), Failure> {
        let one =
            |stream: &str, group: &str, rest: &str| path(api, stream, &format!("/groups/{}{rest}", escaped(group)));
        let placed = |verb: &str, group: &Value| {
            format!("{verb} {}, which is {} behind.", cell(&group["queue"]), messages(&group["stats"]["lag"]))
        };
        match self {
            Self::List { stream } => api.show(&api.get(&path(api, &stream, "/groups"))?, groups_table),
            Self::Create { stream, group, from, options } => {
                let body = stated([json!({"name": group, "from": from}), options.fields()]);
                api.show(&api.send("POST", &path(api, &stream, "/groups"), &body)?, |made| placed("Created", made))
            }
            Self::Move { stream, group, to, yes } => {
                confirm(
                    &format!("Move {group} to {to}? It skips what is before that, and gets all from there on."),
                    yes,
                )?;
                let moved = api.send("POST", &one(&stream, &group, "/move"), &json!({"from": to}))?;
                api.show(&moved, |moved| placed("Moved", moved))
            }
            Self::Delete { stream, group, yes } => {
                let lag = messages(&api.get(&one(&stream, &group, ""))?["stats"]["lag"]);
                confirm(&format!("Delete {group}, which is {lag} behind?"), yes)?;
                api.delete(&one(&stream, &group, ""))?;
                api.done(format!("Deleted {group}."))
            }
        }
    }
}

fn groups_table(groups: &Value) -> String {
    let mut groups = groups.clone();
    for group in groups.as_array_mut().into_iter().flatten() {
        group["used"] = json!(group["stats"]["retention_used"].as_f64().map(|share| format!("{:.0}%", share * 100.0)));
    }
    let columns = [
        ("GROUP", "/name"),
        ("LAG", "/stats/lag"),
        ("UNACKED", "/stats/unacked"),
        ("CONSUMERS", "/stats/consumers"),
        ("NEXT OFFSET", "/stats/next_offset"),
        ("RETENTION USED", "/used"),
        ("OVERTAKEN", "/stats/overtaken"),
    ];
    table(&groups, &columns, "It has no groups.")
}

fn describe(stream: &Value) -> String {
    let stats = &stream["stats"];
    let rows = [
        picked(stream, "name topic_filter is_lastvalue key_expression dedup_key"),
        in_force(stream),
        picked(stats, "length bytes first_offset next_offset oldest_at arrived"),
        removals(stats),
    ];
    format!("{}\n\n{}", with_warnings(facts(rows.concat()), stream), groups_table(&stream["groups"]))
}
