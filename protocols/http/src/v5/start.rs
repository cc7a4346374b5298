//! [`Start`]: the place in a stream from which a reader or a group begins, as a request writes it.

use serde::Deserialize;
use serde_json::Value;
use triq_core::{FieldError, Span, StreamStart, Timestamp};

use super::messages::read_id;
use super::paging::Moment;

const FORMS: &str =
    "must be first, last, next, an offset, a message's id, an age such as 1h, or a time such as 2026-01-31T12:00:00Z";

/// Text, or a number for an offset.
#[derive(Deserialize)]
pub(super) struct Start(Value);

impl Start {
    pub(super) fn at(&self, now: Timestamp) -> Result<StreamStart, FieldError> {
        let start = self.0.as_str().map_or_else(|| self.0.as_u64().map(StreamStart::Offset), |text| read(text, now));
        start.ok_or_else(|| FieldError::new("from", FORMS))
    }
}

fn read(text: &str, now: Timestamp) -> Option<StreamStart> {
    Some(match text {
        "first" | "earliest" => StreamStart::First,
        "last" => StreamStart::Last,
        "next" | "latest" => StreamStart::Next,
        _ if !text.starts_with(|first: char| first.is_ascii_digit()) => return None,
        // One that is too large to be read is past the end.
        _ if text.bytes().all(|byte| byte.is_ascii_digit()) => StreamStart::Offset(text.parse().unwrap_or(u64::MAX)),
        _ if text.contains(':') => StreamStart::Time(Moment::try_from(text.to_owned()).ok()?.0),
        _ if text.contains('-') => StreamStart::After(read_id(text)?.previous()),
        _ if text.ends_with(|last: char| last.is_ascii_alphabetic()) => {
            let age = Span::deserialize(Value::from(text)).ok()?;
            StreamStart::Time(Timestamp(now.0.saturating_sub(age.ms())))
        }
        _ => return None,
    })
}
