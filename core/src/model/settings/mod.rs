//! [`Settings`]: the broker-wide values that can change while it runs.
//!
//! A node starts from the settings that it is given. Overrides, each a dotted key and a JSON value, are stored with the
//! definitions and laid over them on every node.

mod extended;
mod mqtt;
mod queue_fields;
mod streams;
mod units;

use std::num::NonZeroU16;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use extended::{ExtendedMqSettings, ExtendedMqttSettings, ExtendedSettings, ManagementSettings};
pub use mqtt::{AutoSubscribe, AutoSubscription, DelayedSettings, MqttSettings, Sharing};
pub use queue_fields::{BackoffFields, QueueFields, ShardLimits};
pub use streams::{RespSettings, StreamSettings};
pub use units::{Limit, Size, Span};

use super::plain_words;
use super::spec::QueueSpec;

/// A value that is not right, named as its writer would name it: `limits.max_shard_message_count`, `topics[2].qos`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {problem}")]
pub struct FieldError {
    pub field: String,
    pub problem: String,
}

impl FieldError {
    pub fn new(field: impl Into<String>, problem: impl ToString) -> Self {
        Self { field: field.into(), problem: problem.to_string() }
    }

    /// Reads `value` as a `T`.
    pub fn read<T: DeserializeOwned>(value: &Value) -> Result<T, Self> {
        serde_path_to_error::deserialize(value).map_err(Self::at_path)
    }

    pub fn read_json<T: DeserializeOwned>(text: &[u8]) -> Result<T, Self> {
        let mut reader = serde_json::Deserializer::from_slice(text);
        let value = serde_path_to_error::deserialize(&mut reader).map_err(Self::at_path)?;
        reader.end().map(|()| value).map_err(|error| Self::new("body", error))
    }

    fn at_path(error: serde_path_to_error::Error<serde_json::Error>) -> Self {
        let is_named = error.path().iter().len() > 0 && error.inner().is_data();
        Self::new(
            if is_named { error.path().to_string() } else { "body".into() },
            plain_words::of_value(&error.inner().to_string()),
        )
    }

    fn unless(holds: bool, field: &str, problem: &str) -> Result<(), Self> {
        if holds { Ok(()) } else { Err(Self::new(field, problem)) }
    }

    fn within(self, section: &str) -> Self {
        Self { field: format!("{section}.{}", self.field), ..self }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// The largest body that any protocol accepts.
    #[serde(deserialize_with = "body_size")]
    pub max_body_bytes: u32,
    pub mq: MqSettings,
    pub mqtt: MqttSettings,
    pub amqp: AmqpSettings,
    pub auto_subscribe: AutoSubscribe,
    pub delayed: DelayedSettings,
    pub monitoring: MonitoringSettings,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            max_body_bytes: 64 << 20,
            mq: MqSettings::default(),
            mqtt: MqttSettings::default(),
            amqp: AmqpSettings::default(),
            auto_subscribe: AutoSubscribe::default(),
            delayed: DelayedSettings::default(),
            monitoring: MonitoringSettings::default(),
        }
    }
}

fn body_size<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
    u32::try_from(Size::deserialize(deserializer)?.0).map_err(|_| serde::de::Error::custom("must be under 4GB"))
}

fn span(text: &str) -> Span {
    text.parse().expect("a valid span")
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AmqpSettings {
    /// How long a consumer may hold a delivery before its channel is closed. 0 is no limit.
    pub consumer_timeout: Span,
    /// These two are for one connection.
    pub channel_max: NonZeroU16,
    pub max_consumers: u32,
}

impl Default for AmqpSettings {
    fn default() -> Self {
        Self {
            consumer_timeout: span("30m"),
            channel_max: NonZeroU16::new(2047).expect("not zero"),
            max_consumers: 10_000,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MonitoringSettings {
    /// How many of a node's queues have series of their own. The rest are summed.
    pub max_queues: Limit<u32>,
    /// How long a queue may have messages waiting, and none finished with, before it counts as stalled.
    pub stalled_after: Span,
}

impl Default for MonitoringSettings {
    fn default() -> Self {
        Self { max_queues: Limit(Some(1000)), stalled_after: span("30s") }
    }
}

impl Settings {
    /// The defaults, with what `tree` says laid over them.
    pub fn from_tree(tree: &Value) -> Result<Self, FieldError> {
        let settings: Self = FieldError::read(tree)?;
        settings.mq.check().map_err(|error| error.within("mq"))?;
        settings.mqtt.check().map_err(|error| error.within("mqtt"))?;
        settings.auto_subscribe.check().map_err(|error| error.within("auto_subscribe"))?;
        Ok(settings)
    }

    pub fn to_tree(&self) -> Value {
        serde_json::to_value(self).expect("settings always encode")
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MqSettings {
    /// Whether MQTT reads `$queue/` as a queue.
    #[serde(deserialize_with = "switch_or_auto")]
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
        Self {
            enable: true,
            gc_interval: span("1h"),
            regular_queue_retention_period: span("7d"),
            find_queue_retry_interval: span("10s"),
            max_queue_count: 250_000,
            queue_expiry: QueueExpiry::WhenUnused,
            auto_create: AutoCreate::LastValue(QueueFields::default()),
        }
    }
}

/// EMQX's `auto` starts queues on demand, and here they are always running.
fn switch_or_auto<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    let value = Value::deserialize(deserializer)?;
    let switch = value.as_bool().or((value == "auto").then_some(true));
    switch.ok_or_else(|| serde::de::Error::custom("must be true, false or auto"))
}

impl MqSettings {
    fn check(&self) -> Result<(), FieldError> {
        for (field, span) in [
            ("gc_interval", &self.gc_interval),
            ("regular_queue_retention_period", &self.regular_queue_retention_period),
            ("find_queue_retry_interval", &self.find_queue_retry_interval),
        ] {
            FieldError::unless(span.ms() > 0, field, "must be at least 1ms")?;
        }
        Ok(())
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
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "AutoCreateKinds", into = "AutoCreateKinds")]
pub enum AutoCreate {
    Off,
    Regular(QueueFields),
    LastValue(QueueFields),
}

/// As it is written: each kind is `false`, or else `true` or the fields of its queues.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct AutoCreateKinds {
    regular: Option<Value>,
    lastvalue: Option<Value>,
}

impl AutoCreate {
    pub fn spec(&self, topic_filter: &str) -> Option<QueueSpec> {
        match self {
            Self::Off => None,
            Self::Regular(fields) => fields.new_spec(Some(topic_filter), false).ok(),
            Self::LastValue(fields) => fields.new_spec(Some(topic_filter), true).ok(),
        }
    }
}

impl TryFrom<AutoCreateKinds> for AutoCreate {
    type Error = String;

    fn try_from(kinds: AutoCreateKinds) -> Result<Self, String> {
        let fields = |kind: &str, value: &Value| {
            let fields = if *value == true { Ok(QueueFields::default()) } else { FieldError::read(value) };
            let checked = fields.and_then(|fields| fields.new_spec(None, kind == "lastvalue").map(|_| fields));
            checked.map_err(|error| error.within(kind).to_string())
        };
        match (kinds.regular.filter(|regular| *regular != false), kinds.lastvalue) {
            (None, Some(Value::Bool(false))) => Ok(Self::Off),
            (None, last_value) => fields("lastvalue", &last_value.unwrap_or(true.into())).map(Self::LastValue),
            (Some(regular), None | Some(Value::Bool(false))) => fields("regular", &regular).map(Self::Regular),
            (Some(_), Some(_)) => Err("regular and lastvalue cannot both be on".into()),
        }
    }
}

impl From<AutoCreate> for AutoCreateKinds {
    fn from(auto_create: AutoCreate) -> Self {
        let shown = |fields: &QueueFields, last_value| {
            let spec = fields.new_spec(None, last_value).ok();
            serde_json::to_value(spec.as_ref().map_or_else(|| fields.clone(), QueueFields::of)).ok()
        };
        let off = || Some(false.into());
        match &auto_create {
            AutoCreate::Off => Self { regular: off(), lastvalue: off() },
            AutoCreate::Regular(fields) => Self { regular: shown(fields, false), lastvalue: off() },
            AutoCreate::LastValue(fields) => Self { regular: off(), lastvalue: shown(fields, true) },
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn auto_create(kinds: Value) -> Result<Option<QueueSpec>, String> {
        let settings =
            Settings::from_tree(&json!({"mq": {"auto_create": kinds}})).map_err(|error| error.to_string())?;
        assert_eq!(Settings::from_tree(&settings.to_tree()).unwrap().to_tree(), settings.to_tree());
        Ok(settings.mq.auto_create.spec("t"))
    }

    #[test]
    fn auto_creation_makes_one_kind_of_queue() {
        assert_eq!(auto_create(json!({})), Ok(Some(QueueSpec::collecting("t"))));
        assert_eq!(auto_create(json!({"lastvalue": false})), Ok(None));
        let regular = auto_create(json!({"regular": {"data_retention_period": "1s"}})).unwrap().unwrap();
        assert_eq!((regular.last_value, regular.retention_ms), (None, Some(1000)));
        assert!(auto_create(json!({"regular": true, "lastvalue": {}})).unwrap_err().contains("both"));
        let error = auto_create(json!({"lastvalue": {"key_expression": "concat("}})).unwrap_err();
        assert!(error.starts_with("mq.auto_create: lastvalue.key_expression:"), "{error}");
    }

    #[test]
    fn a_bad_setting_is_named() {
        for (tree, field) in [
            (json!({"mq": {"gc_interval": "soon"}}), "mq.gc_interval"),
            (json!({"mq": {"gc_interval": 0}}), "mq.gc_interval"),
            (json!({"mq": {"gc": 1}}), "mq.gc"),
            (json!({"mqtt": {"max_qos_allowed": 3}}), "mqtt.max_qos_allowed"),
            (json!({"auto_subscribe": {"topics": [{"topic": "a/#/b"}]}}), "auto_subscribe.topics[0].topic"),
        ] {
            assert_eq!(Settings::from_tree(&tree).unwrap_err().field, field);
        }
    }
}
