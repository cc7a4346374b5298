//! A queue's `x-` arguments: what each does to a [`QueueSpec`], and how it is read back from one.

use std::collections::BTreeMap;

use serde_json::Value;
use triq_core::{Backoff, DECLARED_ARGUMENTS, Dispatch, Overflow, QueueSpec, is_storage_tuning};

use crate::{Exception, Named, streams};

pub type Arguments = BTreeMap<String, Value>;

/// Ten years.
pub(crate) const DURATION_MS_MAX: u64 = 315_360_000_000;

struct Argument {
    name: &'static str,
    /// The field of the spec that the core's errors name.
    field: &'static str,
    /// `None` if it is not set.
    get: fn(&QueueSpec) -> Option<Value>,
    /// An error is a problem in RabbitMQ's notation.
    set: fn(&mut QueueSpec, &Value) -> Result<(), String>,
}

/// An argument that fills an optional field.
macro_rules! optional {
    ($name:literal, $field:ident, $read:expr) => {
        Argument {
            name: $name,
            field: stringify!($field),
            get: |spec| spec.$field.as_ref().map(|value| serde_json::json!(value)),
            set: |spec, value| $read(value).map(|read| spec.$field = Some(read)),
        }
    };
}

/// An argument for a field that has a default.
macro_rules! defaulted {
    ($name:literal, $field:ident, $read:expr) => {
        Argument {
            name: $name,
            field: stringify!($field),
            get: |spec| {
                let is_set = spec.$field != QueueSpec::default().$field || spec.arguments.contains_key($name);
                is_set.then(|| serde_json::json!(spec.$field))
            },
            set: |spec, value| $read(value).map(|read| spec.$field = read),
        }
    };
}

/// The `x-` arguments of a queue, in the order in which they are applied.
const ARGUMENTS: &[Argument] = &[
    optional!("x-message-ttl", message_ttl_ms, duration),
    optional!("x-expires", expires_ms, positive_duration),
    optional!("x-max-length", max_length, count),
    optional!("x-max-length-bytes", max_length_bytes, count),
    optional!("x-overflow", overflow, |value| choice(value, Overflow::from_name, "invalid_overflow")),
    optional!("x-dead-letter-exchange", dead_letter_exchange, text),
    optional!("x-dead-letter-routing-key", dead_letter_routing_key, text),
    Argument {
        name: "x-delivery-limit",
        field: "delivery_limit",
        get: |spec| spec.delivery_limit.map(Value::from),
        // RabbitMQ writes "no limit" as -1.
        set: |spec, value| (value != -1).then(|| count(value)).transpose().map(|limit| spec.delivery_limit = limit),
    },
    optional!("x-consumer-timeout", consumer_timeout_ms, positive_duration),
    defaulted!("x-max-priority", max_priority, priority),
    defaulted!("x-single-active-consumer", single_active_consumer, flag),
    // The rest are triq's own.
    optional!("x-key-expression", last_value, text),
    defaulted!("x-dispatch-strategy", dispatch, |value| choice(
        value,
        Dispatch::from_name,
        "invalid_dispatch_strategy"
    )),
    Argument {
        name: "x-backoff",
        field: "backoff",
        get: |spec| spec.backoff.map(|backoff| backoff.first_ms.into()),
        set: |spec, value| {
            let first_ms = positive_duration(value)?;
            spec.backoff = Some(Backoff::starting_at(first_ms));
            Ok(())
        },
    },
    Argument {
        name: "x-backoff-max",
        field: "backoff",
        get: |spec| spec.backoff.map(|backoff| backoff.max_ms.into()),
        set: |spec, value| {
            spec.backoff.as_mut().ok_or("x_backoff_is_not_set")?.max_ms = duration(value)?;
            Ok(())
        },
    },
    Argument {
        name: "x-sender-headers",
        field: "sender_headers",
        get: |spec| spec.has_sender_headers().then_some(true.into()),
        set: |spec, value| flag(value).map(|has_them| spec.set_sender_headers(has_them)),
    },
    optional!("x-topic-filter", topic_filter, text),
    optional!("x-max-deliveries", max_deliveries, count),
    defaulted!("x-claim-timeout", ack_timeout_ms, positive_duration),
    optional!("x-debounce", debounce_ms, duration),
    optional!("x-retention", retention_ms, duration),
    defaulted!("x-follows-regular-retention", follows_regular_retention, flag),
    defaulted!("x-shards", shards, count),
    optional!("x-max-shard-message-count", max_shard_message_count, count),
    optional!("x-max-shard-message-bytes", max_shard_message_bytes, count),
];

/// The rules that the core reads from the arguments itself, and checks.
const READ_BY_CORE: [&str; 12] = [
    "x-max-age",
    "x-stream-key",
    "x-order-key",
    "x-dedup-window",
    "x-dedup-key",
    "x-message-deduplication",
    "x-cache-ttl",
    "x-cache-size",
    "x-deduplication-header",
    "x-delayed-retry-type",
    "x-delayed-retry-min",
    "x-delayed-retry-max",
];
/// What the core notes among the arguments of a stream or a group, and an export therefore has.
const NOTED_BY_CORE: [&str; 6] =
    ["x-keep-acknowledged", "x-stream-group", "x-group-of", "x-group-after", "x-first-group", "x-group-consumers"];

/// Arguments that choose among RabbitMQ's ways of storing a queue, and the choices that triq has or can stand for.
const STORAGE: [(&str, &[&str]); 2] =
    [("x-queue-type", &["classic", "quorum", "stream"]), ("x-queue-mode", &["default", "lazy"])];

fn unacceptable_type(value: &Value) -> String {
    format!("{{unacceptable_type,{}}}", type_name(value))
}

pub(crate) fn type_name(value: &Value) -> &'static str {
    match value {
        Value::Null => "void",
        Value::Bool(_) => "bool",
        Value::Number(number) if number.is_f64() => "double",
        // The width that was sent is not kept. Most clients pick it by the value.
        Value::Number(number) if number.as_i64().is_some_and(|number| i32::try_from(number).is_ok()) => "signedint",
        Value::Number(_) => "long",
        Value::String(_) => "longstr",
        Value::Array(_) => "array",
        Value::Object(_) => "table",
    }
}

pub(crate) fn count<T: TryFrom<u64>>(value: &Value) -> Result<T, String> {
    match (value.as_u64(), value.as_i64()) {
        (Some(count), _) => T::try_from(count).map_err(|_| format!("{{value_too_large,{count}}}")),
        (None, Some(negative)) => Err(format!("{{value_negative,{negative}}}")),
        (None, None) => Err(not_an_integer(value)),
    }
}

pub fn not_an_integer(value: &Value) -> String {
    format!("\"expected integer, got {}\"", type_name(value))
}

fn priority(value: &Value) -> Result<u8, String> {
    let levels: u64 = count(value)?;
    levels.try_into().map_err(|_| format!("{{max_value_exceeded,{levels}}}"))
}

fn duration(value: &Value) -> Result<u64, String> {
    count(value).and_then(|ms| if ms > DURATION_MS_MAX { Err(format!("{{value_too_large,{ms}}}")) } else { Ok(ms) })
}

pub fn positive_duration(value: &Value) -> Result<u64, String> {
    duration(value).and_then(|ms| if ms == 0 { Err("{value_zero,0}".into()) } else { Ok(ms) })
}

pub(crate) fn text(value: &Value) -> Result<String, String> {
    value.as_str().map(String::from).ok_or_else(|| unacceptable_type(value))
}

fn flag(value: &Value) -> Result<bool, String> {
    value.as_bool().ok_or_else(|| unacceptable_type(value))
}

fn choice<T>(value: &Value, from_name: impl Fn(&str) -> Option<T>, problem: &str) -> Result<T, String> {
    from_name(&text(value)?).ok_or_else(|| problem.into())
}

/// The argument that sets a field of the spec, or else the field's own name.
pub(crate) fn name_of(field: &'static str) -> &'static str {
    ARGUMENTS.iter().find(|argument| argument.field == field).map_or(field, |argument| argument.name)
}

/// Whether triq does what the argument asks, or has no need to. Any other is only stored.
pub fn is_known(name: &str) -> bool {
    ARGUMENTS.iter().any(|argument| argument.name == name)
        || STORAGE.iter().any(|(known, _)| *known == name)
        || READ_BY_CORE.iter().chain(&NOTED_BY_CORE).chain(&streams::TUNING).any(|known| *known == name)
        || name.strip_prefix("x-").is_some_and(is_storage_tuning)
}

/// `classic`, `quorum` or `stream`, as it was declared.
pub fn queue_type(spec: &QueueSpec) -> &str {
    spec.arguments.get("x-queue-type").and_then(Value::as_str).unwrap_or("classic")
}

pub fn to_spec(
    queue: Named<'_>,
    durable: bool,
    auto_delete: bool,
    arguments: Arguments,
) -> Result<QueueSpec, Exception> {
    let mut spec = QueueSpec { durable, auto_delete, ..QueueSpec::default() };
    for argument in ARGUMENTS {
        if let Some(value) = arguments.get(argument.name) {
            (argument.set)(&mut spec, value).map_err(|problem| queue.invalid(argument.name, problem))?;
        }
    }
    for (name, choices) in STORAGE {
        if let Some(value) = arguments.get(name).filter(|value| !choices.iter().any(|choice| value == choice)) {
            let (what, value) =
                (name.trim_start_matches("x-queue-"), text(value).unwrap_or_else(|_| value.to_string()));
            return Err(queue.invalid(name, format_args!("\"unsupported queue {what} '{value}'\"")));
        }
    }
    if spec.dead_letter_routing_key.is_some() && spec.dead_letter_exchange.is_none() {
        return Err(queue.invalid("x-dead-letter-routing-key", "routing_key_but_no_dlx_defined"));
    }
    spec.arguments = arguments;
    if spec.is_declared_stream() {
        streams::check_arguments(queue, &spec)?;
    }
    // The caller may have more to say about the flags, so a stream's are checked when it is declared.
    let unflagged = QueueSpec { durable: true, auto_delete: false, ..spec.clone() };
    unflagged.check().map_err(|invalid| queue.define_error(invalid.into()))?;
    Ok(spec)
}

/// The queue as its arguments alone describe it, without later edits. Also the arguments that could not be read.
fn as_declared(spec: &QueueSpec) -> (QueueSpec, Vec<&'static str>) {
    let mut declared = QueueSpec { arguments: spec.arguments.clone(), ..QueueSpec::default() };
    let fails =
        |it: &&Argument| spec.arguments.get(it.name).is_some_and(|value| (it.set)(&mut declared, value).is_err());
    let unreadable = ARGUMENTS.iter().filter(fails).map(|argument| argument.name).collect();
    (declared, unreadable)
}

/// The arguments that would declare this queue as it is now, whoever made or changed it. Those that it was declared
/// with stay as they were written, or a tool that compares the two would delete the queue to put that right.
pub fn of(spec: &QueueSpec) -> Arguments {
    let (mut arguments, (declared, unreadable)) = (spec.arguments.clone(), as_declared(spec));
    arguments.remove(DECLARED_ARGUMENTS);
    for argument in ARGUMENTS {
        let is_readable = !unreadable.contains(&argument.name);
        match (argument.get)(spec) {
            now if is_readable && now == (argument.get)(&declared) => continue,
            Some(value) => arguments.insert(argument.name.into(), value),
            None => arguments.remove(argument.name),
        };
    }
    arguments
}

/// An argument is compared if either declaration stated it. What only another protocol has set is no difference, and
/// RabbitMQ never compares `x-consumer-timeout`. A value may be the declared one or the one that an edit has given the
/// queue since, so that an operator's edit locks out neither the old client nor one that follows the edit.
pub fn check_equivalent(queue: Named<'_>, received: &QueueSpec, current: &QueueSpec) -> Result<(), Exception> {
    check_flag(queue, "durable", received.durable, current.durable)?;
    check_flag(queue, "auto_delete", received.auto_delete, current.auto_delete)?;
    // A queue that has become a stream may be declared as either.
    if received.is_declared_stream() != current.is_declared_stream() && !current.keeps_acknowledged() {
        let [received, current] = [received, current].map(|spec| Value::from(queue_type(spec)));
        check_value(queue, "x-queue-type", Some(&received), Some(&current))?;
    }
    // Any protocol may have set these, so only those that this declaration states are compared.
    for name in READ_BY_CORE.into_iter().filter(|name| received.arguments.contains_key(*name)) {
        if received.arguments.get(name) != current.declared_argument(name) {
            check_value(queue, name, received.arguments.get(name), current.arguments.get(name))?;
        }
    }
    let (declared, _) = as_declared(current);
    let stated =
        |argument: &&Argument| [received, current].iter().any(|spec| spec.arguments.contains_key(argument.name));
    for argument in ARGUMENTS.iter().filter(|argument| argument.name != "x-consumer-timeout").filter(stated) {
        let value = (argument.get)(received);
        if value != (argument.get)(&declared) || !current.arguments.contains_key(argument.name) {
            check_value(queue, argument.name, value.as_ref(), (argument.get)(current).as_ref())?;
        }
    }
    Ok(())
}

pub(crate) fn check_flag(named: Named<'_>, name: &str, received: bool, current: bool) -> Result<(), Exception> {
    check_value(named, name, Some(&received.into()), Some(&current.into()))
}

pub(crate) fn check_value(
    named: Named<'_>,
    name: &str,
    received: Option<&Value>,
    current: Option<&Value>,
) -> Result<(), Exception> {
    let describe = |value: Option<&Value>, other: Option<&Value>| {
        let Some(value) = value else { return "none".into() };
        let text = value.as_str().map_or_else(|| value.to_string(), String::from);
        if other.is_some() { format!("'{text}'") } else { format!("the value '{text}' of type '{}'", type_name(value)) }
    };
    match received == current {
        true => Ok(()),
        false => Err(named.inequivalent(name, &describe(received, current), &describe(current, received))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arguments_are_reported_as_they_were_declared_until_the_queue_is_changed() {
        let json =
            serde_json::json!({ "x-delivery-limit": -1, "x-backoff": 5, "x-max-priority": 0, "x-max-length": 3 });
        let declared: Arguments = serde_json::from_value(json).unwrap();
        let mut spec = to_spec(Named::queue("/", "q"), true, false, declared.clone()).unwrap();
        assert_eq!(of(&spec), declared);
        (spec.max_length, spec.delivery_limit) = (None, Some(2));
        assert_eq!((of(&spec).get("x-max-length"), &of(&spec)["x-delivery-limit"]), (None, &Value::from(2)));
    }

    #[test]
    fn the_arguments_of_any_queue_declare_the_same_queue() {
        let made_elsewhere = QueueSpec {
            backoff: Some(Backoff { first_ms: 5, max_ms: 50 }),
            overflow: Some(Overflow::RejectPublishDlx),
            max_deliveries: Some(3),
            ack_timeout_ms: 10,
            shards: 4,
            max_shard_message_count: Some(7),
            ..QueueSpec::collecting("plant/#")
        };
        let declared = to_spec(Named::queue("/", "q"), true, false, of(&made_elsewhere)).unwrap();
        assert_eq!(check_equivalent(Named::queue("/", "q"), &declared, &made_elsewhere), Ok(()));
        assert_eq!(QueueSpec { arguments: Arguments::new(), ..declared }, made_elsewhere);
    }
}
