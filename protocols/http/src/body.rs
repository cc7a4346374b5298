//! Reading a request's body within its limits of size and time, for both APIs.

use std::fmt;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::StatusCode;
use axum::http::request::Parts;
use triq_core::{Broker, InputAllowance, Reservation};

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

/// A large body waits for its part of the node's allowance. The caller keeps that until it has dealt with the body.
pub(crate) async fn read(head: &Parts, body: Body, bytes_max: usize) -> Result<(Bytes, Option<Reservation>), Unread> {
    let size = hyper::body::Body::size_hint(&body);
    if size.lower() > bytes_max as u64 {
        return Err(Unread::TooLarge(bytes_max));
    }
    let bytes = size.upper().map_or(bytes_max, |bytes| bytes as usize);
    // Only routes that need a sign-in take more than `BYTES_MAX`.
    let reservation = match head.extensions.get::<InputAllowance>() {
        Some(allowance) if bytes > BYTES_MAX => Some(allowance.reserve(bytes).await),
        _ => None,
    };
    let read = tokio::time::timeout(TIMEOUT, axum::body::to_bytes(body, bytes_max));
    Ok((read.await.map_err(|_| Unread::TooSlow)?.map_err(|_| Unread::TooLarge(bytes_max))?, reservation))
}
