//! Values with units, as people write them in a file or a request.

use std::str::FromStr;

use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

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

/// A number of bytes, written as a number or as `200MB`. Units go by 1,024.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Value")]
pub struct Size(pub u64);

impl TryFrom<Value> for Size {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let text = value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_ascii_lowercase());
        let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
        let power = match unit.trim_start() {
            "" | "b" => Some(0),
            "k" | "kb" | "kib" => Some(1),
            "m" | "mb" | "mib" => Some(2),
            "g" | "gb" | "gib" => Some(3),
            "t" | "tb" | "tib" => Some(4),
            _ => None,
        };
        let bytes =
            number.parse::<u64>().ok().zip(power).and_then(|(number, power)| number.checked_mul(1024u64.pow(power)));
        bytes.map(Self).ok_or_else(|| format!("{value} is not a size such as 512, 64KB or 200MB"))
    }
}

/// A bound, or none, which is written `infinity`. `disabled` and `null` are read as that too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit<T>(pub Option<T>);

impl<T: Serialize> Serialize for Limit<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.0 {
            Some(bound) => bound.serialize(serializer),
            None => serializer.serialize_str("infinity"),
        }
    }
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for Limit<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Value::deserialize(deserializer)? {
            Value::Null => Ok(Self(None)),
            Value::String(text) if text == "infinity" || text == "disabled" => Ok(Self(None)),
            bound => T::deserialize(bound).map(|bound| Self(Some(bound))).map_err(D::Error::custom),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn sizes_are_read_as_people_write_them() {
        for (value, bytes) in [(json!(512), 512), (json!("200MB"), 200 << 20), (json!("64 kb"), 64 << 10)] {
            assert_eq!(Size::try_from(value), Ok(Size(bytes)));
        }
        for value in [json!(-1), json!("MB"), json!("1.5GB"), json!("99999999999TB"), json!(true)] {
            assert!(Size::try_from(value.clone()).is_err(), "{value}");
        }
    }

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
