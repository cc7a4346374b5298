//! Reading a request's body within its limits of size and time, for both APIs.

use std::fmt;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::StatusCode;
use triq_core::Broker;

/// JSON in memory takes many times the size of its text, so few requests may be larger.
pub(crate) const BYTES_MAX: usize = 1 << 20;
const TIMEOUT: Duration = Duration::from_secs(60);

/// Room for the largest message in Base64.
pub(crate) fn publish_bytes_max(broker: &Broker) -> usize {
    broker.settings().max_body_bytes as usize / 3 * 4 + BYTES_MAX
}

pub(crate) enum Unread {
    TooLarge(usize),
    TooSlow,
}

impl Unread {
    pub(crate) fn status(&self) -> StatusCode {
        match self {
            Self::TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
            Self::TooSlow => StatusCode::REQUEST_TIMEOUT,
        }
    }
}

impl fmt::Display for Unread {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TooLarge(most) => write!(to, "The body must be whole, and at most {most} bytes"),
            Self::TooSlow => write!(to, "The body must arrive within {} s", TIMEOUT.as_secs()),
        }
    }
}

pub(crate) async fn read(body: Body, bytes_max: usize) -> Result<Bytes, Unread> {
    if hyper::body::Body::size_hint(&body).lower() > bytes_max as u64 {
        return Err(Unread::TooLarge(bytes_max));
    }
    let read = tokio::time::timeout(TIMEOUT, axum::body::to_bytes(body, bytes_max));
    read.await.map_err(|_| Unread::TooSlow)?.map_err(|_| Unread::TooLarge(bytes_max))
}
