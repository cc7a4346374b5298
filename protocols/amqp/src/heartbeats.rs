//! [`Heartbeats`]: when a connection has to show that it lives, and when its client is given up.

use std::convert::Infallible;
use std::time::Duration;

use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{Instant, sleep_until};
use triq_core::Wire;

use crate::output::Output;

/// A heartbeat goes out after half an interval of silence, and a client is given up after two (4.2.7).
#[derive(Clone, Copy)]
pub(crate) struct Heartbeats {
    /// `None` if the client wants none.
    interval: Option<Duration>,
    heard_at: Instant,
    wrote_at: Instant,
}

impl Heartbeats {
    pub(crate) fn new(interval_seconds: u16, now: Instant) -> Self {
        let interval = (interval_seconds > 0).then(|| Duration::from_secs(interval_seconds.into()));
        Self { interval, heard_at: now, wrote_at: now }
    }

    /// The client has shown that it lives, or its silence so far was the broker's doing.
    pub(crate) fn heard(&mut self) {
        self.heard_at = Instant::now();
    }

    pub(crate) fn wrote(&mut self) {
        self.wrote_at = Instant::now();
    }

    /// Leaves the time since `start` out of the client's silence.
    pub(crate) fn excuse_since(&mut self, start: Instant) {
        let now = Instant::now();
        self.heard_at = now.min(self.heard_at + (now - start));
    }

    pub(crate) fn send_at(&self) -> Option<Instant> {
        self.interval.map(|interval| self.wrote_at + interval / 2)
    }

    pub(crate) fn give_up_at(&self) -> Option<Instant> {
        self.interval.map(|interval| self.heard_at + interval * 2)
    }

    /// For a connection whose own loop is waiting for the store. Sends until it is cancelled, and leaves in `unsent`
    /// what the stream has not taken of the last one.
    pub(crate) async fn keep_sending(
        mut self,
        wire: &mut Wire<impl AsyncRead + AsyncWrite + Unpin>,
        unsent: &mut BytesMut,
    ) -> Infallible {
        // After an error, the connection's own next write reports it.
        while let Some(at) = self.send_at().filter(|_| unsent.is_empty()) {
            sleep_until(at).await;
            let mut out = Output::new(0);
            out.heartbeat();
            *unsent = out.bytes;
            while !unsent.is_empty() && wire.write(unsent).await.is_ok() {}
            self.wrote();
        }
        std::future::pending().await
    }
}
