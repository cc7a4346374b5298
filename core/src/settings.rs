//! [`Settings`]: the broker-wide values that can change while it runs.
//!
//! A node starts from the settings that it is given. Overrides, each a dotted key and a JSON value, are stored with the
//! definitions and laid over them on every node.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{QueueSpec, SpecError};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// The largest body that any protocol accepts.
    pub max_body_bytes: u32,
    pub mq: MqSettings,
    pub mqtt: MqttSettings,
}

impl Default for Settings {
    fn default() -> Self {
        Self { max_body_bytes: 64 << 20, mq: MqSettings::default(), mqtt: MqttSettings::default() }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MqSettings {
    /// Whether MQTT reads `$queue/` as a queue.
    pub enable: bool,
    pub gc_interval: Span,
    pub regular_queue_retention_period: Span,
    pub find_queue_retry_interval: Span,
    pub max_queue_count: u64,
    pub queue_expiry: QueueExpiry,
    pub auto_create: AutoCreate,
}

impl Default for MqSettings {
    fn default() -> Self {
        let span = |text: &str| text.parse().expect("a valid span");
        Self {
            enable: true,
            gc_interval: span("1h"),
            regular_queue_retention_period: span("7d"),
            find_queue_retry_interval: span("10s"),
            max_queue_count: 100_000,
            queue_expiry: QueueExpiry::WhenUnused,
            auto_create: AutoCreate::LastValue,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum QueueExpiry {
    /// An unused queue expires with its messages, and auto-delete acts as soon as the last consumer leaves.
    WhenUnused,
    /// Only an empty queue expires, and auto-delete makes the countdown wait for a last consumer to leave.
    WhenEmpty,
}

/// What kind of queue a subscription makes when the one that it names is missing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AutoCreate {
    Off,
    Regular,
    LastValue,
}

impl AutoCreate {
    pub fn spec(self, topic_filter: &str) -> Option<QueueSpec> {
        match self {
            Self::Off => None,
            Self::Regular => Some(QueueSpec { last_value: None, ..QueueSpec::collecting(topic_filter) }),
            Self::LastValue => Some(QueueSpec::collecting(topic_filter)),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MqttSettings {
    /// Caps a client's Receive Maximum.
    pub max_inflight: u16,
}

impl Default for MqttSettings {
    fn default() -> Self {
        Self { max_inflight: 1024 }
    }
}

impl Settings {
    pub(crate) fn overridden(&self, overrides: &BTreeMap<String, Value>) -> Result<Self, SpecError> {
        let mut tree = serde_json::to_value(self).expect("settings always encode");
        let mut settings = self.clone();
        for (key, value) in overrides {
            let invalid = |problem: String| SpecError::new("settings", format!("{key}: {problem}"));
            let slot = key.split('.').try_fold(&mut tree, |node, name| node.get_mut(name));
            *slot.ok_or_else(|| invalid("no such setting".into()))? = value.clone();
            settings = Self::deserialize(&tree).map_err(|error| invalid(error.to_string()))?;
        }
        Ok(settings)
    }
}

/// A length of time, such as `500ms`, `1.5h` or `1h30m`, that remembers how it was written. A bare number is in ms.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Value", into = "String")]
pub struct Span {
    ms: u64,
    written: String,
}

impl Span {
    pub fn ms(&self) -> u64 {
        self.ms
    }
}

impl FromStr for Span {
    type Err = String;

    fn from_str(written: &str) -> Result<Self, String> {
        const DAY: f64 = 86_400_000.0;
        let invalid = || format!("{written:?} is not a duration such as 500ms, 10s, 1h30m or 7d");
        let text = written.trim().to_ascii_lowercase();
        if let Ok(ms) = text.parse::<u64>() {
            return Ok(Self { ms, written: format!("{ms}ms") });
        }
        let (mut rest, mut ms) = (text.as_str(), 0.0);
        loop {
            let (number, after) = rest.split_at(rest.find(|c: char| c.is_ascii_alphabetic()).ok_or_else(invalid)?);
            let (unit, after) = after.split_at(after.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(after.len()));
            let unit_ms = match unit {
                "ms" => 1.0,
                "s" => 1_000.0,
                "m" => 60_000.0,
                "h" => 3_600_000.0,
                "d" => DAY,
                "w" => 7.0 * DAY,
                "f" => 14.0 * DAY,
                _ => return Err(invalid()),
            };
            ms += number.trim().parse::<f64>().ok().filter(|number| *number >= 0.0).ok_or_else(invalid)? * unit_ms;
            rest = after;
            if rest.is_empty() {
                return Ok(Self { ms: ms.round() as u64, written: written.into() });
            }
        }
    }
}

impl TryFrom<Value> for Span {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        value.as_str().map_or_else(|| value.to_string().parse(), str::parse)
    }
}

impl From<Span> for String {
    fn from(span: Span) -> Self {
        span.written
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_are_read_as_people_write_them() {
        for (text, ms) in [("250", 250), ("500ms", 500), ("1.5H", 5_400_000), ("1h30m", 5_400_000), ("7d", 604_800_000)]
        {
            assert_eq!(text.parse::<Span>().unwrap().ms(), ms, "{text}");
        }
        for text in ["", "h", "-1s", "1x", "1h30", "1.5"] {
            assert!(text.parse::<Span>().is_err(), "{text}");
        }
    }
}
