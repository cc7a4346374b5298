//! The types of exchange that are RabbitMQ plugins: `x-delayed-message` and `x-consistent-hash`.
//!
//! [`ExchangeKind`] is closed, so such an exchange has the nearest kind, and its real type among its arguments.

use std::collections::BTreeMap;

use serde_json::Value;

use super::records::{Binding, Exchange, ExchangeKind, Matching};
use crate::model::message::Parts;
use crate::model::spec::SpecError;

/// The argument that holds the real type. Whatever a client declares under this name is dropped.
const TYPE: &str = "triq:type";
pub(crate) const DELAY_HEADER: &str = "x-delay";
const WEIGHT_MAX: i64 = 10_000;

impl Exchange {
    /// Holds a message back for its `x-delay`, and then routes it as the type in [`Self::DELAYED_TYPE`] does.
    pub const DELAYED: &str = "x-delayed-message";
    pub const DELAYED_TYPE: &str = "x-delayed-type";
    /// Sends each message to one of its bindings, whose keys are their weights.
    pub const CONSISTENT_HASH: &str = "x-consistent-hash";
    pub const HASH_HEADER: &str = "hash-header";
    /// LavinMQ's name for [`Self::HASH_HEADER`].
    pub const HASH_ON: &str = "x-hash-on";
    pub const HASH_PROPERTY: &str = "hash-property";
    pub const HASH_PROPERTIES: [&str; 3] = ["message_id", "correlation_id", "timestamp"];

    /// A durable exchange of any type. `None` if the type is unknown, or is delayed and names no type that routes.
    pub fn of_type(vhost: &str, name: &str, type_name: &str, mut arguments: BTreeMap<String, Value>) -> Option<Self> {
        arguments.remove(TYPE);
        let routing = if type_name == Self::DELAYED { arguments.get(Self::DELAYED_TYPE)?.as_str()? } else { type_name };
        // Like a headers exchange, it does not match on its bindings' keys.
        let kind =
            if routing == Self::CONSISTENT_HASH { ExchangeKind::Headers } else { ExchangeKind::from_name(routing)? };
        if type_name != kind.name() {
            arguments.insert(TYPE.into(), type_name.into());
        }
        Some(Self { arguments, ..Self::new(vhost, name, kind) })
    }

    /// The type that it was declared with.
    pub fn type_name(&self) -> &str {
        self.text(TYPE).unwrap_or(self.kind.name())
    }

    /// The arguments that it was declared with.
    pub fn declared_arguments(&self) -> BTreeMap<String, Value> {
        let mut arguments = self.arguments.clone();
        arguments.remove(TYPE);
        arguments
    }

    pub fn is_delayed(&self) -> bool {
        self.text(TYPE) == Some(Self::DELAYED)
    }

    /// Whether it routes as [`Self::CONSISTENT_HASH`], at once or after a delay.
    pub fn routes_by_hash(&self) -> bool {
        self.text(if self.is_delayed() { Self::DELAYED_TYPE } else { TYPE }) == Some(Self::CONSISTENT_HASH)
    }

    fn text(&self, argument: &str) -> Option<&str> {
        self.arguments.get(argument)?.as_str()
    }

    /// What is hashed in place of the routing key, if anything is. Messages that lack it all go the same way.
    pub(super) fn hashed_part<'a>(&self, parts: &Parts<'a>) -> Option<&'a [u8]> {
        let value = match self.text(Self::HASH_HEADER).or_else(|| self.text(Self::HASH_ON)) {
            Some(header) => parts.header(header.as_bytes()),
            None => match self.text(Self::HASH_PROPERTY)? {
                "message_id" => parts.amqp_message_id(),
                "timestamp" => parts.amqp_timestamp(),
                _ => parts.correlation,
            },
        };
        Some(value.unwrap_or_default())
    }

    /// Refuses a binding from this exchange that needs a weight and has none.
    pub(super) fn check_weight(&self, binding: &Binding) -> Result<(), SpecError> {
        if self.routes_by_hash() { read_weight(&binding.key).map(drop) } else { Ok(()) }
    }
}

impl Binding {
    /// Judged without its exchange, so that a binding can be indexed whenever it arrives.
    pub(super) fn weight(&self) -> Option<u32> {
        (self.matching == Matching::Key(ExchangeKind::Headers)).then(|| read_weight(&self.key).ok())?
    }
}

fn read_weight(key: &str) -> Result<u32, SpecError> {
    let problem = match key.parse::<i64>() {
        Ok(weight @ 1..=WEIGHT_MAX) => return Ok(weight as u32),
        Ok(..1) => "be greater than 0".into(),
        Ok(_) => format!("not exceed {WEIGHT_MAX}"),
        Err(_) => format!("be an integer: {key:?}"),
    };
    Err(SpecError::new("weight", format_args!("The binding key must {problem}")))
}

/// As the plugin reads it: whatever is no positive number of milliseconds that fits 32 bits asks for no delay.
pub(crate) fn requested_delay_ms(parts: &Parts<'_>) -> Option<u32> {
    let ms: f64 = str::from_utf8(parts.header(DELAY_HEADER.as_bytes())?).ok()?.parse().ok()?;
    (1.0..=f64::from(u32::MAX)).contains(&ms.trunc()).then_some(ms as u32)
}
