//! Reading a request as leniently as RabbitMQ's tools need, and the forms of an answer.

use std::collections::HashMap;
use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::Query;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use serde_json::{Map, Value, json};
use triq_amqp_model::arguments::Arguments;
use triq_amqp_model::{Code, Exception};
use triq_core::{Broker, DefineError, Denied, decode_text};

use super::rates::Rates;
use crate::body;

const DEFINITIONS_BYTES_MAX: usize = 64 << 20;
/// Arguments are stored inside other JSON, which must stay shallow enough to be read again.
const DEPTH_MAX: usize = 40;

pub(super) type CallResult = Result<Response, Failure>;

#[derive(Debug)]
pub(super) struct Failure {
    status: StatusCode,
    pub reason: String,
}

impl Failure {
    pub(super) fn new(status: StatusCode, reason: impl ToString) -> Self {
        Self { status, reason: reason.to_string() }
    }

    pub(super) fn bad(reason: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, reason)
    }

    pub(super) fn not_found() -> Self {
        Self::new(StatusCode::NOT_FOUND, "Not Found")
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let error = match self.status {
            StatusCode::NOT_FOUND => "Object Not Found".into(),
            status => status.canonical_reason().unwrap_or_default().to_ascii_lowercase().replace(' ', "_"),
        };
        (self.status, Json(json!({ "error": error, "reason": self.reason }))).into_response()
    }
}

impl From<Exception> for Failure {
    fn from(exception: Exception) -> Self {
        let status = match exception.code {
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::AccessRefused if exception.is_for_want_of_permission() => StatusCode::FORBIDDEN,
            Code::InternalError => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::BAD_REQUEST,
        };
        Self::new(status, exception.detail)
    }
}

impl From<DefineError> for Failure {
    fn from(error: DefineError) -> Self {
        match error {
            DefineError::Unavailable => Self::new(StatusCode::SERVICE_UNAVAILABLE, error),
            DefineError::NoUser(_) => Self::new(StatusCode::NOT_FOUND, error),
            DefineError::Denied(denied) => denied.into(),
            _ => Self::bad(error),
        }
    }
}

impl From<Denied> for Failure {
    fn from(denied: Denied) -> Self {
        Self::new(StatusCode::FORBIDDEN, denied)
    }
}

pub(super) fn ok(value: impl Into<Value>) -> CallResult {
    Ok(Json(value.into()).into_response())
}

pub(super) fn created(is_new: bool) -> Response {
    if is_new { StatusCode::CREATED } else { StatusCode::NO_CONTENT }.into_response()
}

pub(super) fn deleted(existed: bool) -> CallResult {
    existed.then(|| StatusCode::NO_CONTENT.into_response()).ok_or_else(Failure::not_found)
}

/// The segments of the path after `/api`. The path is split before it is decoded, since names hold slashes.
pub(super) fn segments(path: &str) -> Result<Vec<String>, Failure> {
    let decode = |segment| percent_decode_str(segment).decode_utf8().map(String::from);
    let segments = path.strip_suffix('/').unwrap_or(path).split('/').skip(2).map(decode);
    segments.collect::<Result<_, _>>().map_err(|_| Failure::bad("the path is not UTF-8"))
}

fn is_deeper_than(value: &Value, depth: usize) -> bool {
    match value {
        Value::Array(items) => depth == 0 || items.iter().any(|item| is_deeper_than(item, depth - 1)),
        Value::Object(fields) => depth == 0 || fields.values().any(|field| is_deeper_than(field, depth - 1)),
        _ => false,
    }
}

pub(super) struct Call {
    pub broker: Broker,
    pub rates: Arc<Mutex<Rates>>,
    query: HashMap<String, String>,
    body: Map<String, Value>,
    _reservation: Option<triq_core::Reservation>,
}

impl Call {
    pub(super) async fn read(
        broker: Broker,
        rates: Arc<Mutex<Rates>>,
        head: Parts,
        body: Body,
    ) -> Result<Self, Failure> {
        let Query(query) = Query::try_from_uri(&head.uri).map_err(Failure::bad)?;
        let most = match head.uri.path() {
            path if path.starts_with("/api/definitions") => DEFINITIONS_BYTES_MAX,
            path if path.ends_with("/publish") => body::publish_bytes_max(&broker),
            _ => body::BYTES_MAX,
        };
        let read = body::read(&head, body, most).await;
        let (bytes, reservation) = read.map_err(|unread| Failure::new(unread.status(), unread))?;
        let body = match &bytes[..] {
            [] => Map::new(),
            bytes => {
                let text = decode_text(bytes).ok_or_else(|| {
                    Failure::bad("not_json: the body is not UTF-8 text, nor UTF-16 with a byte-order mark")
                })?;
                serde_json::from_str(&text).map_err(|error| Failure::bad(format_args!("not_json: {error}")))?
            }
        };
        if body.values().any(|value| is_deeper_than(value, DEPTH_MAX)) {
            return Err(Failure::bad(format_args!("a body may be nested {DEPTH_MAX} levels deep")));
        }
        Ok(Self { broker, rates, query, body, _reservation: reservation })
    }

    pub(super) fn parameter(&self, name: &str) -> Option<&str> {
        self.query.get(name).map(String::as_str)
    }

    pub(super) fn is_set(&self, parameter: &str) -> bool {
        self.parameter(parameter) == Some("true")
    }

    pub(super) fn body(&self) -> Fields<'_> {
        Fields(&self.body)
    }

    /// The one that the path names, or else all that the sender may list.
    pub(super) fn vhosts(&self, only: Option<&str>) -> Vec<String> {
        self.broker
            .definitions()
            .vhosts()
            .filter(|vhost| only.is_none_or(|only| only == *vhost) && self.broker.may_survey(vhost))
            .map(String::from)
            .collect()
    }
}

/// A JSON object. Booleans and numbers may come as strings, `null` is as absent, and spare keys are ignored.
#[derive(Clone, Copy)]
pub(super) struct Fields<'a>(pub &'a Map<String, Value>);

impl<'a> Fields<'a> {
    fn read<T>(self, key: &str, kind: &str, read: impl Fn(&'a Value) -> Option<T>) -> Result<Option<T>, Failure> {
        let value = self.0.get(key).filter(|value| !value.is_null());
        value.map(|value| read(value).ok_or_else(|| Failure::bad(format_args!("'{key}' must be {kind}")))).transpose()
    }

    pub(super) fn text(self, key: &str) -> Result<Option<&'a str>, Failure> {
        self.read(key, "a string", Value::as_str)
    }

    pub(super) fn required(self, key: &str) -> Result<&'a str, Failure> {
        self.text(key)?.ok_or_else(|| Failure::bad(format_args!("'{key}' is missing")))
    }

    /// `false` if it is absent.
    pub(super) fn flag(self, key: &str) -> Result<bool, Failure> {
        self.flag_or(key, false)
    }

    pub(super) fn flag_or(self, key: &str, default: bool) -> Result<bool, Failure> {
        let read = |value: &Value| value.as_bool().or_else(|| value.as_str()?.parse().ok());
        Ok(self.read(key, "true or false", read)?.unwrap_or(default))
    }

    pub(super) fn integer(self, key: &str) -> Result<Option<i64>, Failure> {
        self.read(key, "an integer", |value| value.as_i64().or_else(|| value.as_str()?.parse().ok()))
    }

    /// Empty if it is absent. RabbitMQ writes an empty object as an empty array in places.
    pub(super) fn object(self, key: &str) -> Result<Map<String, Value>, Failure> {
        let read = |value: &Value| value.as_object().cloned().or_else(|| value.as_array()?.is_empty().then(Map::new));
        Ok(self.read(key, "an object", read)?.unwrap_or_default())
    }

    /// An array, or before RabbitMQ 3.9 one string with commas.
    pub(super) fn tags(self) -> Result<Option<Vec<String>>, Failure> {
        let read = |value: &'a Value| match value {
            Value::Array(tags) => tags.iter().map(Value::as_str).collect(),
            other => Some(other.as_str()?.split(',').collect::<Vec<_>>()),
        };
        let tags = self.read("tags", "a string or an array of strings", read)?;
        Ok(tags.map(|tags| tags.into_iter().map(str::trim).filter(|tag| !tag.is_empty()).map(String::from).collect()))
    }

    pub(super) fn arguments(self) -> Result<Arguments, Failure> {
        Ok(self.object("arguments")?.into_iter().collect())
    }

    /// Empty if it is absent.
    pub(super) fn objects(self, key: &str) -> Result<Vec<Self>, Failure> {
        let read = |value: &'a Value| value.as_array()?.iter().map(|item| item.as_object().map(Fields)).collect();
        Ok(self.read(key, "an array of objects", read)?.unwrap_or_default())
    }
}
