//! [`QueueFields`]: a queue as the REST API and the auto-creation settings describe it.

use std::num::{NonZeroU32, NonZeroU64};

use serde::{Deserialize, Deserializer, Serialize};

use super::FieldError;
use super::units::{Limit, Size, Span};
use crate::model::spec::{Backoff, Dispatch, Overflow, QueueSpec, SpecError};

/// A field that is absent changes nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct QueueFields {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key_expression: Option<String>,
    pub dispatch_strategy: Option<Dispatch>,
    #[serde(deserialize_with = "present", serialize_with = "in_ms")]
    pub data_retention_period: Option<Limit<Span>>,
    pub limits: ShardLimits,
    pub shards: Option<u16>,
    #[serde(deserialize_with = "present")]
    pub max_deliveries: Option<Limit<NonZeroU32>>,
    #[serde(deserialize_with = "present")]
    pub backoff: Option<Option<BackoffFields>>,
    #[serde(deserialize_with = "present")]
    pub max_length: Option<Limit<u64>>,
    #[serde(deserialize_with = "present")]
    pub max_length_bytes: Option<Limit<Size>>,
    pub overflow: Option<Overflow>,
    #[serde(deserialize_with = "present")]
    pub dead_letter_exchange: Option<Option<String>>,
    #[serde(deserialize_with = "present")]
    pub dead_letter_routing_key: Option<Option<String>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ShardLimits {
    #[serde(deserialize_with = "present")]
    pub max_shard_message_count: Option<Limit<NonZeroU64>>,
    #[serde(deserialize_with = "present")]
    pub max_shard_message_bytes: Option<Limit<Size>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BackoffFields {
    #[serde(serialize_with = "span_in_ms")]
    pub first_delay: Span,
    #[serde(serialize_with = "span_in_ms")]
    pub max_delay: Span,
}

/// Tells a field that is `null` from one that is absent.
fn present<'de, D: Deserializer<'de>, T: Deserialize<'de>>(deserializer: D) -> Result<Option<T>, D::Error> {
    T::deserialize(deserializer).map(Some)
}

fn span_in_ms<S: serde::Serializer>(span: &Span, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_u64(span.ms())
}

fn in_ms<S: serde::Serializer>(span: &Option<Limit<Span>>, serializer: S) -> Result<S::Ok, S::Error> {
    span.as_ref().map(|limit| Limit(limit.0.as_ref().map(Span::ms))).serialize(serializer)
}

impl From<SpecError> for FieldError {
    fn from(error: SpecError) -> Self {
        let is_key = matches!(error.field, "last_value" | "x-stream-key");
        Self::new(if is_key { "key_expression" } else { error.field }, error.problem)
    }
}

impl QueueFields {
    /// Every field, as the queue has it.
    pub fn of(spec: &QueueSpec) -> Self {
        let span = |ms: u64| super::span(&ms.to_string());
        let backoff = |b: Backoff| BackoffFields { first_delay: span(b.first_ms), max_delay: span(b.max_ms) };
        Self {
            key_expression: spec.last_value.as_deref().or(spec.stream_key()).map(String::from),
            dispatch_strategy: Some(spec.dispatch),
            data_retention_period: Some(Limit(spec.retention_ms.map(span))),
            limits: ShardLimits {
                max_shard_message_count: Some(Limit(spec.max_shard_message_count.and_then(NonZeroU64::new))),
                max_shard_message_bytes: Some(Limit(spec.max_shard_message_bytes.map(Size))),
            },
            shards: Some(spec.shards),
            max_deliveries: Some(Limit(spec.max_deliveries.and_then(NonZeroU32::new))),
            backoff: Some(spec.backoff.map(backoff)),
            max_length: Some(Limit(spec.max_length)),
            max_length_bytes: Some(Limit(spec.max_length_bytes.map(Size))),
            overflow: Some(spec.overflow.unwrap_or_default()),
            dead_letter_exchange: Some(spec.dead_letter_exchange.clone()),
            dead_letter_routing_key: Some(spec.dead_letter_routing_key.clone()),
        }
    }

    /// A queue with these fields, and the defaults of [`QueueSpec::collecting`] for the rest.
    pub fn new_spec(&self, topic_filter: Option<&str>, last_value: bool) -> Result<QueueSpec, FieldError> {
        let mut spec = QueueSpec { topic_filter: topic_filter.map(String::from), ..QueueSpec::collecting("") };
        spec.last_value.take_if(|_| !last_value);
        self.apply(&mut spec)?;
        Ok(spec)
    }

    /// A stream with these fields. Its key is the publisher, unless they say otherwise.
    pub fn new_stream(&self, topic_filter: Option<&str>, last_value: bool) -> Result<QueueSpec, FieldError> {
        let mut spec = QueueSpec { topic_filter: topic_filter.map(String::from), ..QueueSpec::stream() };
        match QueueSpec::collecting("").last_value {
            key if last_value => spec.last_value = key,
            key => spec.set_stream_key(key.as_deref()),
        }
        self.apply(&mut spec)?;
        Ok(spec)
    }

    /// After an error, the spec is not fit to be used.
    pub fn apply(&self, spec: &mut QueueSpec) -> Result<(), FieldError> {
        fn set<T>(slot: &mut T, value: Option<T>) {
            value.into_iter().for_each(|value| *slot = value);
        }
        let mut fields = self.clone();
        if let Some(key) = fields.key_expression.take_if(|_| spec.is_stream() && spec.last_value.is_none()) {
            spec.set_stream_key(Some(&key));
        }
        let keyed = spec.last_value.is_some() || fields.key_expression.is_none();
        FieldError::unless(keyed, "key_expression", "only a last-value queue has one")?;
        let retention_ms = fields.data_retention_period.map(|limit| limit.0.map(|span| span.ms()));
        FieldError::unless(retention_ms != Some(Some(0)), "data_retention_period", "must be at least 1ms")?;
        let bytes = |limit: Limit<Size>| limit.0.map(|size| size.0);
        let backoff = |b: BackoffFields| Backoff { first_ms: b.first_delay.ms(), max_ms: b.max_delay.ms() };
        set(&mut spec.last_value, fields.key_expression.map(Some));
        set(&mut spec.dispatch, fields.dispatch_strategy);
        set(&mut spec.retention_ms, retention_ms);
        set(&mut spec.max_shard_message_count, fields.limits.max_shard_message_count.map(|max| max.0.map(u64::from)));
        set(&mut spec.max_shard_message_bytes, fields.limits.max_shard_message_bytes.map(bytes));
        set(&mut spec.shards, fields.shards);
        set(&mut spec.max_deliveries, fields.max_deliveries.map(|max| max.0.map(u32::from)));
        set(&mut spec.backoff, fields.backoff.map(|fields| fields.map(backoff)));
        set(&mut spec.max_length, fields.max_length.map(|max| max.0));
        set(&mut spec.max_length_bytes, fields.max_length_bytes.map(bytes));
        let stated = spec.overflow.unwrap_or_default();
        set(&mut spec.overflow, fields.overflow.filter(|overflow| *overflow != stated).map(Some));
        set(&mut spec.dead_letter_exchange, fields.dead_letter_exchange);
        set(&mut spec.dead_letter_routing_key, fields.dead_letter_routing_key);
        Ok(spec.check()?)
    }
}
