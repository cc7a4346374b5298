//! Heartbeats for a connection whose own loop is waiting for the store.

use std::convert::Infallible;
use std::time::Duration;

use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{Instant, sleep_until};
use triq_core::Wire;

use crate::output::Output;

/// Sends until it is cancelled, and leaves in `unsent` what the stream has not taken of the last one.
pub(crate) async fn send(
    wire: &mut Wire<impl AsyncRead + AsyncWrite + Unpin>,
    mut due: Option<Instant>,
    pause: Duration,
    unsent: &mut BytesMut,
) -> Infallible {
    while let Some(at) = due {
        sleep_until(at).await;
        let mut out = Output::new(0);
        out.heartbeat();
        *unsent = out.bytes;
        while !unsent.is_empty() && wire.write(unsent).await.is_ok() {}
        // After an error, the connection's own next write reports it.
        due = unsent.is_empty().then(|| Instant::now() + pause);
    }
    std::future::pending().await
}
