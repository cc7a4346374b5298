//! [`KeyExpression`]: works out a message's last-value key, in EMQX's Variform language.
//!
//! An expression is compiled once. Its syntax, functions, numbers of arguments and literal regular expressions are
//! checked then, so that all which can go wrong later is that some message has no key.

mod encodings;
mod fields;
mod functions;
mod parse;
mod strings;
#[cfg(test)]
mod tests;
mod value;

use std::borrow::Cow;
use std::sync::Arc;

use fields::Field;
use functions::{Body, Function};
use value::{Failure, Outcome, Value};

use super::identity::Identity;
use super::ids::NodeId;
use super::message::Parts;
use super::time::Timestamp;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{problem} at character {position}")]
pub struct KeyExpressionError {
    pub problem: String,
    /// Counted from 1.
    pub position: usize,
}

/// What an expression can see.
pub(crate) struct KeyContext<'a> {
    pub parts: &'a Parts<'a>,
    /// Absent for a message that no connection is publishing now, such as a dead letter.
    pub sender: Option<&'a Identity>,
    /// A function, since most expressions never ask, and reading the clock for every message is slow.
    pub now: &'a (dyn Fn() -> Timestamp + Sync),
    pub node: NodeId,
}

#[derive(Clone)]
pub struct KeyExpression(Arc<(String, Expression)>);

enum Expression {
    Field(Field),
    Literal(Value<'static>),
    Regex(Arc<fancy_regex::Regex>),
    List(Vec<Expression>),
    Call(&'static Function, Vec<Expression>),
}

impl KeyExpression {
    pub fn parse(text: &str) -> Result<Self, KeyExpressionError> {
        Ok(Self(Arc::new((text.into(), parse::parse(text)?))))
    }

    /// The first path that it reads and no message can have.
    pub(crate) fn impossible_path(&self) -> Option<&str> {
        self.0.1.impossible_path()
    }

    /// `None` if the message has no key.
    pub(crate) fn evaluate<'a>(&'a self, context: &KeyContext<'a>) -> Option<Cow<'a, [u8]>> {
        match self.0.1.evaluate(context).ok()? {
            value if value.is_empty() => Some(Cow::Borrowed(&[])),
            Value::List(_) | Value::Map(_) => None,
            value => Some(value.into_text()),
        }
    }
}

impl PartialEq for KeyExpression {
    fn eq(&self, other: &Self) -> bool {
        self.0.0 == other.0.0
    }
}

impl std::fmt::Debug for KeyExpression {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.0.fmt(f)
    }
}

impl Expression {
    fn impossible_path(&self) -> Option<&str> {
        match self {
            Self::Field(field) => field.impossible_path(),
            Self::Literal(_) | Self::Regex(_) => None,
            Self::List(items) | Self::Call(_, items) => items.iter().find_map(Self::impossible_path),
        }
    }

    fn evaluate<'a>(&'a self, context: &KeyContext<'a>) -> Outcome<'a> {
        let all = |items: &'a [Self]| items.iter().map(|item| item.evaluate(context)).collect::<Result<Vec<_>, _>>();
        match self {
            Self::Field(field) => field.read(context).ok_or(Failure::Absent),
            Self::Literal(Value::Text(text)) => Ok(Value::Text(Cow::Borrowed(text))),
            Self::Literal(value) => Ok(value.clone()),
            Self::Regex(regex) => Ok(Value::Regex(regex.clone())),
            Self::List(items) => all(items).map(Value::List),
            Self::Call(function, arguments) => match (function.body, arguments.as_slice()) {
                (Body::Plain(call), _) => call(&all(arguments)?)?.bounded(),
                (Body::Clock { unit_ms }, _) => Ok(Value::Integer(((context.now)().0 / unit_ms) as i64)),
                (Body::IsEmpty, _) => Ok(Value::Boolean(arguments[0].or_null(context)?.is_empty())),
                (Body::If, _) => {
                    let condition = arguments[0].or_null(context)?;
                    let fails = condition.is_empty() || matches!(condition, Value::Boolean(false));
                    arguments[1 + usize::from(fails)].evaluate(context)
                }
                (Body::Coalesce, [Self::List(items)]) => coalesce(items, context),
                (Body::Coalesce, items) => coalesce(items, context),
            },
        }
    }

    /// For the places where a path that the message lacks is no error.
    fn or_null<'a>(&'a self, context: &KeyContext<'a>) -> Outcome<'a> {
        self.evaluate(context)
            .or_else(|failure| if failure == Failure::Absent { Ok(Value::Null) } else { Err(failure) })
    }
}

fn coalesce<'a>(items: &'a [Expression], context: &KeyContext<'a>) -> Outcome<'a> {
    for item in items {
        let candidates = match item.or_null(context)? {
            Value::List(values) if items.len() == 1 => values,
            value => vec![value],
        };
        if let Some(value) = candidates.into_iter().find(|value| !value.is_empty()) {
            return Ok(value);
        }
    }
    Ok(Value::from(""))
}
