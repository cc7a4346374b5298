//! [`Value`]: what an expression works with.

use std::borrow::Cow;
use std::sync::Arc;

use fancy_regex::{Regex, RegexBuilder};

/// What a function may make. An expression runs on a publisher's connection, and nested calls could grow without end.
pub(super) const TEXT_BYTES_MAX: usize = 1 << 20;
pub(super) const ITEMS_MAX: usize = 1 << 16;
const REGEX_STEPS_MAX: usize = 100_000;
const REGEX_BYTES_MAX: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Failure {
    /// The message has nothing at a path.
    Absent,
    /// A function cannot work with its arguments.
    Unfit,
}

pub(super) type Outcome<'a> = Result<Value<'a>, Failure>;

#[derive(Clone, Debug)]
pub(super) enum Value<'a> {
    Null,
    Boolean(bool),
    Integer(i64),
    Float(f64),
    /// Any bytes.
    Text(Cow<'a, [u8]>),
    List(Vec<Value<'a>>),
    Map(serde_json::Map<String, serde_json::Value>),
    /// A literal that was compiled with its expression.
    Regex(Arc<Regex>),
}

pub(super) fn compile_regex(pattern: &str) -> Result<Arc<Regex>, String> {
    RegexBuilder::new(pattern)
        .backtrack_limit(REGEX_STEPS_MAX)
        .delegate_size_limit(REGEX_BYTES_MAX)
        .build()
        .map(Arc::new)
        .map_err(|error| error.to_string())
}

/// Fails unless `holds`.
pub(super) fn require(holds: bool) -> Result<(), Failure> {
    if holds { Ok(()) } else { Err(Failure::Unfit) }
}

impl<'a> Value<'a> {
    pub(super) fn is_empty(&self) -> bool {
        match self {
            Self::Null => true,
            Self::Text(text) => text.is_empty(),
            Self::List(items) => items.is_empty(),
            _ => false,
        }
    }

    pub(super) fn bounded(self) -> Outcome<'a> {
        require(!matches!(&self, Self::Text(Cow::Owned(text)) if text.len() > TEXT_BYTES_MAX)).map(|()| self)
    }

    pub(super) fn list<T: Into<Self>>(items: impl Iterator<Item = T>) -> Outcome<'a> {
        let items: Vec<Self> = items.take(ITEMS_MAX + 1).map(T::into).collect();
        require(items.len() <= ITEMS_MAX).map(|()| Self::List(items))
    }

    /// Any value, written out.
    pub(super) fn into_text(self) -> Cow<'a, [u8]> {
        match self {
            Self::Text(text) => text,
            other => other.text().into_owned().into(),
        }
    }

    pub(super) fn text(&self) -> Cow<'_, [u8]> {
        let written = match self {
            Self::Text(text) => return Cow::Borrowed(text),
            Self::Null => "undefined".into(),
            Self::Float(number) => {
                let written = format!("{number:.10}");
                let trimmed = written.trim_end_matches('0');
                format!("{trimmed}{}", if trimmed.ends_with('.') { "0" } else { "" })
            }
            other => other.to_json().to_string(),
        };
        written.into_bytes().into()
    }

    pub(super) fn to_json(&self) -> serde_json::Value {
        match self {
            Self::Null | Self::Regex(_) => serde_json::Value::Null,
            Self::Boolean(value) => (*value).into(),
            Self::Integer(number) => (*number).into(),
            Self::Float(number) => (*number).into(),
            Self::Text(text) => String::from_utf8_lossy(text).into(),
            Self::List(items) => items.iter().map(Self::to_json).collect(),
            Self::Map(map) => map.clone().into(),
        }
    }

    pub(super) fn bytes(&self) -> Result<&[u8], Failure> {
        if let Self::Text(text) = self { Ok(text) } else { Err(Failure::Unfit) }
    }

    pub(super) fn str(&self) -> Result<&str, Failure> {
        str::from_utf8(self.bytes()?).map_err(|_| Failure::Unfit)
    }

    pub(super) fn items(&self) -> Result<&[Self], Failure> {
        if let Self::List(items) = self { Ok(items) } else { Err(Failure::Unfit) }
    }

    /// Headers and topic levels are text, so text that is a number counts as one.
    pub(super) fn integer(&self) -> Result<i64, Failure> {
        if let Self::Integer(number) = self { Ok(*number) } else { self.str()?.parse().map_err(|_| Failure::Unfit) }
    }

    pub(super) fn count(&self) -> Result<usize, Failure> {
        self.integer()?.try_into().map_err(|_| Failure::Unfit)
    }

    pub(super) fn number(&self) -> Result<f64, Failure> {
        match self {
            Self::Integer(number) => Ok(*number as f64),
            Self::Float(number) => Ok(*number),
            _ => self.str()?.parse().map_err(|_| Failure::Unfit),
        }
    }

    pub(super) fn regex(&self) -> Result<Arc<Regex>, Failure> {
        match self {
            Self::Regex(regex) => Ok(regex.clone()),
            _ => compile_regex(self.str()?).map_err(|_| Failure::Unfit),
        }
    }
}

impl From<bool> for Value<'_> {
    fn from(value: bool) -> Self {
        Self::Boolean(value)
    }
}

impl From<Vec<u8>> for Value<'_> {
    fn from(bytes: Vec<u8>) -> Self {
        Self::Text(bytes.into())
    }
}

impl From<String> for Value<'_> {
    fn from(text: String) -> Self {
        text.into_bytes().into()
    }
}

impl From<&str> for Value<'_> {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl From<serde_json::Value> for Value<'_> {
    fn from(json: serde_json::Value) -> Self {
        match json {
            serde_json::Value::Null => Self::Null,
            serde_json::Value::Bool(value) => Self::Boolean(value),
            serde_json::Value::Number(number) => match (number.as_i64(), number.as_f64()) {
                (Some(integer), _) => Self::Integer(integer),
                (None, Some(float)) if number.is_f64() => Self::Float(float),
                // Rounding a large id would give two things one key.
                (None, _) => number.to_string().into(),
            },
            serde_json::Value::String(text) => text.into(),
            serde_json::Value::Array(items) => Self::List(items.into_iter().map(Self::from).collect()),
            serde_json::Value::Object(map) => Self::Map(map),
        }
    }
}
