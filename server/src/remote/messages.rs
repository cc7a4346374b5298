//! `triq publish`, `triq consume` and `triq queue peek --follow`

use std::io::{BufRead, IsTerminal};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use clap::{ArgGroup, Args};
use serde_json::{Map, Value, json};

use super::api::{escaped, read_file};
use super::output::{emit, printable};
use super::queues::messages;
use super::{Api, Run};
use crate::Failure;

/// Between two looks at something that is followed.
pub(super) const POLL_PAUSE: Duration = Duration::from_millis(250);
const BATCH: u64 = 100;
/// A reader that takes longer over a batch gets one message at a time, so that few claims can lapse behind it.
const BATCH_TIME_MAX: Duration = Duration::from_secs(1);
const WAIT_MS: u64 = 10_000;

// Where a message is sent.
#[derive(Debug, Args)]
#[command(group(ArgGroup::new("address").required(true)))]
pub(super) struct Addressing {
    /// To this topic, as over MQTT
    #[arg(long, short, group = "address")]
    pub topic: Option<String>,
    /// Straight to this queue or stream
    #[arg(long, short, group = "address", value_name = "NAME")]
    queue: Option<String>,
    /// To this exchange, as over AMQP
    #[arg(long, short, group = "address", value_name = "NAME")]
    exchange: Option<String>,
    /// The routing key for --exchange
    #[arg(long, short, conflicts_with_all = ["topic", "queue"])]
    key: Option<String>,
    /// It may repeat
    #[arg(long, short = 'H', value_name = "NAME=VALUE", value_parser = name_and_value)]
    header: Vec<(String, String)>,
}

pub(super) fn name_and_value(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("expected NAME=VALUE")
}

impl Addressing {
    /// `None` for a topic.
    pub(super) fn exchange_and_key(&self) -> Option<(&str, &str)> {
        match (self.queue.as_deref(), self.exchange.as_deref()) {
            (Some(queue), _) => Some(("amq.default", queue)),
            (_, Some("")) => Some(("amq.default", self.key.as_deref().unwrap_or_default())),
            (_, exchange) => Some((exchange?, self.key.as_deref().unwrap_or_default())),
        }
    }

    pub(super) fn headers(&self) -> Map<String, Value> {
        self.header.iter().map(|(name, value)| (name.clone(), json!(value))).collect()
    }
}

#[derive(Debug, Args)]
pub(crate) struct Publish {
    #[command(flatten)]
    addressing: Addressing,
    /// The body [default: all of standard input]
    payload: Option<String>,
    /// The body is this file's bytes
    #[arg(long, short, conflicts_with = "payload")]
    file: Option<PathBuf>,
    /// Send each line of standard input that is not empty as a message
    #[arg(long, short, conflicts_with_all = ["payload", "file"])]
    lines: bool,
    #[arg(long)]
    content_type: Option<String>,
    /// Later subscribers of the topic get it too. An empty body clears what is retained
    #[arg(long, short, conflicts_with_all = ["queue", "exchange"])]
    retain: bool,
}

impl Run for Publish {
    fn run(self, api: &Api) -> Result<(), Failure> {
        let mut sent = 0;
        if self.lines {
            for (line, number) in std::io::stdin().lock().split(b'\n').zip(1..) {
                let line = line?;
                let line = line.strip_prefix(b"\xEF\xBB\xBF").filter(|_| number == 1).unwrap_or(&line);
                let line = line.strip_suffix(b"\r").unwrap_or(line);
                if !line.is_empty() {
                    self.send(api, line)
                        .map_err(|why| format!("line {number}: {why}; those before it were published"))?;
                    sent += 1;
                }
            }
        } else {
            let from_file = || read_file(self.file.as_deref().unwrap_or(Path::new("-")));
            self.send(api, &self.payload.clone().map_or_else(from_file, |payload| Ok(payload.into_bytes()))?)?;
            sent += 1;
        }
        api.show(&json!({"published": sent}), |answer| format!("Published {}.", messages(&answer["published"])))
    }
}

impl Publish {
    /// It returns once the message is confirmed. One that nothing takes is a failure, so that a script notices.
    fn send(&self, api: &Api, body: &[u8]) -> Result<(), Failure> {
        let (payload, headers) = (BASE64_STANDARD.encode(body), self.addressing.headers());
        let is_taken = match self.addressing.exchange_and_key() {
            Some((exchange, key)) => {
                let mut properties = json!({"headers": headers, "delivery_mode": 2});
                self.content_type.iter().for_each(|name| properties["content_type"] = json!(name));
                let body = json!({"routing_key": key, "payload": payload, "payload_encoding": "base64", "properties": properties});
                let path = format!("/api/exchanges/{}/{}/publish", api.vhost(), escaped(exchange));
                api.send("POST", &path, &body)?["routed"] == true
            }
            None => {
                let body = json!({
                    "topic": self.addressing.topic, "payload": payload, "payload_encoding": "base64", "qos": 1,
                    "retain": self.retain, "properties": {"user_properties": headers, "content_type": self.content_type},
                });
                api.send("POST", &format!("/api/v5/publish?vhost={}", api.vhost()), &body)?["id"].is_string()
                    || self.retain
            }
        };
        if is_taken { Ok(()) } else { Err("no queue and no subscriber took it; `triq route` shows near misses".into()) }
    }
}

#[derive(Debug, Args)]
pub(crate) struct Consume {
    /// A queue, or a stream's group as STREAM::GROUP
    queue: String,
    /// End after this many messages
    #[arg(long, short = 'n')]
    count: Option<u64>,
    /// End when the queue is empty
    #[arg(long)]
    until_empty: bool,
}

impl Run for Consume {
    fn run(self, api: &Api) -> Result<(), Failure> {
        let path = |action: &str| format!("/api/v5/queue/{}/{action}?vhost={}", escaped(&self.queue), api.vhost());
        let (mut left, wait_ms) = (self.count.unwrap_or(u64::MAX), if self.until_empty { 0 } else { WAIT_MS });
        let mut batch = 1;
        while left > 0 {
            let page = api.send("POST", &path("take"), &json!({"limit": left.min(batch), "wait_ms": wait_ms}))?;
            let taken = page["data"].as_array().map_or(&[][..], Vec::as_slice);
            // Only what has been written is acknowledged, so a reader that goes away costs no message.
            let began = Instant::now();
            let (written, outcome) = write_messages(api, taken);
            batch = if began.elapsed() < BATCH_TIME_MAX { BATCH.min(2 * batch) } else { 1 };
            for (settled, outcome) in [(&taken[..written], "ack"), (&taken[written..], "release")] {
                if !settled.is_empty() {
                    let ids = Value::from_iter(settled.iter().map(|message| message["id"].clone()));
                    api.send("POST", &path("settle"), &json!({"ids": ids, "outcome": outcome}))?;
                }
            }
            outcome?;
            if written < taken.len() || taken.is_empty() && self.until_empty {
                break;
            }
            left -= written as u64;
        }
        Ok(())
    }
}

/// Prints the messages that arrive in a queue after `cursor`, or from its oldest, for as long as anyone reads them.
pub(super) fn follow(api: &Api, messages_path: &str, mut cursor: Option<String>) -> Result<(), Failure> {
    loop {
        let after = cursor.as_deref().map(|id| format!("&cursor={}", escaped(id))).unwrap_or_default();
        let page = api.get(&format!("{messages_path}&limit={BATCH}&truncate={}{after}", usize::MAX))?;
        let found = page["data"].as_array().map_or(&[][..], Vec::as_slice);
        let (written, outcome) = write_messages(api, found);
        if written < found.len() {
            return outcome;
        }
        cursor = found.last().and_then(|last| last["id"].as_str()).map(String::from).or(cursor);
        if page["meta"]["hasnext"] != true {
            std::thread::sleep(POLL_PAUSE);
        }
    }
}

/// Returns how many were written. That is fewer than all if writing failed, or if the reader has gone.
fn write_messages(api: &Api, all: &[Value]) -> (usize, Result<(), Failure>) {
    for (written, message) in all.iter().enumerate() {
        match as_line(api, message).and_then(|line| emit(&line)) {
            Ok(true) => {}
            stopped => return (written, stopped.map(drop)),
        }
    }
    (all.len(), Ok(()))
}

/// A program gets the body's own bytes. A terminal gets them escaped.
fn as_line(api: &Api, message: &Value) -> Result<Vec<u8>, Failure> {
    let payload = message["payload"].as_str().unwrap_or_default();
    let body = if message["payload_encoding"] == "base64" { BASE64_STANDARD.decode(payload)? } else { payload.into() };
    let mut line = match api.wants_json {
        true => message.to_string().into_bytes(),
        false if std::io::stdout().is_terminal() => printable(&String::from_utf8_lossy(&body)).into_bytes(),
        false => body,
    };
    line.push(b'\n');
    Ok(line)
}
