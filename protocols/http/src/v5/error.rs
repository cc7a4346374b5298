//! [`Error`]: a failed request, as `{"code", "message"}`.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::json;
use triq_core::session::SessionError;
use triq_core::{DefineError, Denied, FieldError, QueueError, TransactionError, UsageError, in_plain_words};

#[derive(Debug)]
pub(crate) struct Error {
    status: StatusCode,
    code: &'static str,
    message: String,
}

impl Error {
    pub(super) fn new(status: StatusCode, code: &'static str, message: impl ToString) -> Self {
        Self { status, code, message: message.to_string() }
    }

    pub(super) fn bad_request(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "BAD_REQUEST", in_plain_words(&message.to_string()))
    }

    pub(super) fn field(field: &str, problem: impl ToString) -> Self {
        FieldError::new(field, problem).into()
    }

    pub(super) fn not_found(message: &str) -> Self {
        Self::new(StatusCode::NOT_FOUND, "NOT_FOUND", message)
    }

    pub(super) fn no_queue() -> Self {
        Self::not_found("Message queue not found")
    }

    pub(super) fn no_stream() -> Self {
        Self::not_found("Message stream not found")
    }

    pub(super) fn already_exists(message: &str) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "ALREADY_EXISTS", message)
    }

    pub(super) fn unavailable(message: impl ToString) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "SERVICE_UNAVAILABLE", message)
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        (self.status, Json(json!({"code": self.code, "message": self.message}))).into_response()
    }
}

impl From<FieldError> for Error {
    fn from(mut error: FieldError) -> Self {
        // The core knows these options by their AMQP names.
        if let "x-order-key" | "x-dedup-window" | "x-dedup-key" = error.field.as_str() {
            error.field = error.field["x-".len()..].replace('-', "_");
        }
        Self::bad_request(error)
    }
}

impl From<DefineError> for Error {
    fn from(error: DefineError) -> Self {
        match error {
            // The text of a settings error already starts with the setting's key.
            DefineError::Invalid(error) if error.field == "settings" => Self::bad_request(error.problem),
            DefineError::Invalid(error) if error.field == "streams" => {
                Self::new(StatusCode::BAD_REQUEST, "MAX_STREAM_COUNT_REACHED", "Max stream count reached")
            }
            DefineError::Invalid(error) => FieldError::from(error).into(),
            DefineError::TooManyQueues(_) => {
                Self::new(StatusCode::BAD_REQUEST, "MAX_QUEUE_COUNT_REACHED", "Max queue count reached")
            }
            DefineError::NoQueue(_) => Self::no_queue(),
            DefineError::Denied(denied) => denied.into(),
            DefineError::Unavailable => Self::unavailable(error),
            _ => Self::bad_request(error),
        }
    }
}

impl From<QueueError> for Error {
    fn from(error: QueueError) -> Self {
        match error {
            QueueError::Gone => Self::no_queue(),
            QueueError::Denied(denied) => denied.into(),
            error => Self::unavailable(error),
        }
    }
}

impl From<UsageError> for Error {
    fn from(error: UsageError) -> Self {
        match error {
            UsageError::GroupExists => Self::already_exists("Group already exists"),
            UsageError::Queue(error) => error.into(),
            UsageError::Define(error) => error.into(),
            error => Self::bad_request(error),
        }
    }
}

impl From<SessionError> for Error {
    fn from(error: SessionError) -> Self {
        if let SessionError::Denied(denied) = error { denied.into() } else { Self::unavailable(error) }
    }
}

impl From<TransactionError> for Error {
    fn from(error: TransactionError) -> Self {
        if let TransactionError::Denied(denied) = error { denied.into() } else { Self::unavailable(error) }
    }
}

impl From<Denied> for Error {
    fn from(denied: Denied) -> Self {
        Self::new(StatusCode::FORBIDDEN, "FORBIDDEN", denied)
    }
}
