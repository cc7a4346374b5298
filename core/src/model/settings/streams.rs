//! The settings of streams.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use super::{AutoCreate, FieldError, Limit, QueueFields, Span, span, switch_or_auto};
use crate::model::spec::QueueSpec;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct StreamSettings {
    /// Whether MQTT reads `$stream/` as a stream.
    #[serde(deserialize_with = "switch_or_auto")]
    pub enable: bool,
    /// Streams count towards `mq.max_queue_count` too.
    pub max_stream_count: Limit<u32>,
    pub gc_interval: Span,
    /// For a stream that has no retention of its own, or from a policy.
    pub regular_stream_retention_period: Span,
    #[serde(deserialize_with = "with_key_of_regular")]
    pub auto_create: AutoCreate,
}

/// A regular stream has a key expression, which a regular queue would be refused for.
fn with_key_of_regular<'de, D: Deserializer<'de>>(deserializer: D) -> Result<AutoCreate, D::Error> {
    let mut kinds = Value::deserialize(deserializer)?;
    let key = kinds.get_mut("regular").and_then(|fields| fields.as_object_mut()?.remove("key_expression"));
    let mut auto_create = AutoCreate::deserialize(kinds).map_err(D::Error::custom)?;
    if let (AutoCreate::Regular(fields), Some(key)) = (&mut auto_create, key) {
        fields.key_expression = Deserialize::deserialize(key).map_err(D::Error::custom)?;
    }
    if let AutoCreate::Regular(fields) | AutoCreate::LastValue(fields) = &auto_create {
        fields.new_stream(None, false).map_err(D::Error::custom)?;
    }
    Ok(auto_create)
}

impl Default for StreamSettings {
    fn default() -> Self {
        Self {
            enable: true,
            max_stream_count: Limit(None),
            gc_interval: span("1h"),
            regular_stream_retention_period: span("7d"),
            auto_create: AutoCreate::Regular(QueueFields::default()),
        }
    }
}

impl StreamSettings {
    /// The stream that a subscription to this filter makes, if the one that it names is missing.
    pub fn auto_created(&self, topic_filter: &str) -> Option<QueueSpec> {
        let (AutoCreate::Regular(fields) | AutoCreate::LastValue(fields)) = &self.auto_create else { return None };
        let mut spec =
            fields.new_stream(Some(topic_filter), matches!(self.auto_create, AutoCreate::LastValue(_))).ok()?;
        // Settings are shown, and so read back, with a queue's default retention filled in.
        spec.retention_ms.take_if(|ms| Some(*ms) == QueueSpec::collecting("").retention_ms);
        Some(spec)
    }

    pub(super) fn check(&self) -> Result<(), FieldError> {
        let retention = &self.regular_stream_retention_period;
        FieldError::unless(self.gc_interval.ms() > 0, "streams.gc_interval", "must be at least 1ms")?;
        FieldError::unless(retention.ms() > 0, "streams.regular_stream_retention_period", "must be at least 1ms")
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct RespSettings {
    /// Whether a key that `XADD` or `XGROUP CREATE` makes is a stream from the start, and not a queue.
    pub keep_acknowledged: bool,
}
