//! What AMQP's arguments say about a stream: how one is declared, and where a reader or a group starts.

use serde_json::Value;
use triq_core::{QueueSpec, StreamStart, Timestamp, age_in_ms};

use crate::arguments::{count, queue_type};
use crate::{Code, Exception, Named};

/// The argument of a consumer or a group, and the header of a delivery.
pub const OFFSET: &str = "x-stream-offset";
/// JSON has no type for an AMQP timestamp, so as an [`OFFSET`] that is an object with the seconds under this name.
pub const TIMESTAMP: &str = "timestamp";

/// The arguments that RabbitMQ refuses for a stream. `x-max-length` is not among them, as in LavinMQ.
const FOR_QUEUES: [&str; 9] = [
    "x-message-ttl",
    "x-expires",
    "x-overflow",
    "x-dead-letter-exchange",
    "x-dead-letter-routing-key",
    "x-delivery-limit",
    "x-max-priority",
    "x-single-active-consumer",
    "x-queue-mode",
];
/// These tune RabbitMQ's segments and Bloom filters, which triq does not have.
pub(crate) const TUNING: [&str; 2] = ["x-stream-max-segment-size-bytes", "x-stream-filter-size-bytes"];

/// RabbitMQ's refusal of an argument that belongs to another type of queue.
pub fn wrong_type(queue: Named<'_>, spec: &QueueSpec, argument: &str) -> Exception {
    let kind = queue_type(spec);
    let detail = format!("invalid arg '{argument}' for {queue} of queue type rabbit_{kind}_queue");
    Code::PreconditionFailed.because(detail)
}

pub fn invalid_property(queue: Named<'_>, property: &str) -> Exception {
    Code::PreconditionFailed.because(format_args!("invalid property '{property}' for {queue}"))
}

/// The flags are left to [`check_flags`], since a definitions file has other defaults for them.
pub(crate) fn check_arguments(stream: Named<'_>, spec: &QueueSpec) -> Result<(), Exception> {
    if let Some(argument) = FOR_QUEUES.into_iter().find(|name| spec.arguments.contains_key(*name)) {
        return Err(wrong_type(stream, spec, argument));
    }
    for (name, value) in TUNING.into_iter().filter_map(|name| Some((name, spec.arguments.get(name)?))) {
        count::<u64>(value).map_err(|problem| stream.invalid(name, problem))?;
    }
    Ok(())
}

pub(crate) fn check_flags(stream: Named<'_>, spec: &QueueSpec) -> Result<(), Exception> {
    let flags = [
        ("auto-delete", spec.auto_delete),
        ("exclusive-owner", spec.exclusive_to.is_some()),
        ("non-durable", !spec.durable),
    ];
    flags.into_iter().find(|(_, is_set)| *is_set).map_or(Ok(()), |(name, _)| Err(invalid_property(stream, name)))
}

/// Reads an [`OFFSET`].
pub fn start(queue: Named<'_>, offset: &Value, now: Timestamp) -> Result<StreamStart, Exception> {
    let at = |ms| StreamStart::Time(Timestamp(ms));
    let start = match offset {
        Value::String(text) => match text.as_str() {
            "first" => Some(StreamStart::First),
            "last" => Some(StreamStart::Last),
            "next" => Some(StreamStart::Next),
            age => age_in_ms(age).map(|ms| at(now.0.saturating_sub(ms))),
        },
        Value::Number(number) if !number.is_f64() => Some(StreamStart::Offset(number.as_u64().unwrap_or(0))),
        Value::Object(time) => time.get(TIMESTAMP).and_then(Value::as_u64).map(|s| at(s.saturating_mul(1000))),
        _ => None,
    };
    let expected = "expected first, last, next, an offset, a timestamp or an age such as 1h";
    start.ok_or_else(|| queue.invalid(OFFSET, format_args!("{{invalid_stream_offset_arg,{offset}}}: {expected}")))
}
