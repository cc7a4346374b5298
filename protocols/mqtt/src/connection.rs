//! [`Connection`]: the loop that moves bytes between a client and its session, and the ways in which it ends.

use std::pin::pin;
use std::time::Duration;

use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{Instant, sleep_until, timeout};
use triq_core::session::{Ending, Parting};
use triq_core::{Throttle, Transfer, Wire};

use crate::codec::{Code, Fault};
use crate::packets::Exchange;

/// With this much unwritten, no more is taken from the session, so messages wait where their number is bounded.
const OUTPUT_BYTES: usize = 256 << 10;
/// How much a client that does not read may add to that by its own requests, before it is not read from either.
const REPLY_BYTES: usize = 64 << 10;
/// How long a connection that is being closed waits for the answers to what it has published.
const LAST_ANSWERS: Duration = Duration::from_secs(3);

pub(crate) struct Link<S> {
    pub wire: Wire<S>,
    pub input: BytesMut,
    pub output: BytesMut,
}

#[derive(Debug)]
pub(crate) enum End {
    /// The client has sent DISCONNECT.
    Left(Parting),
    /// The stream has ended or failed.
    Lost,
    /// The client is answered for what it has published, then told why.
    Dismissed(Fault),
    /// As `Dismissed`, with no further answers.
    Cut(Fault),
}

impl From<Fault> for End {
    fn from(fault: Fault) -> Self {
        Self::Dismissed(fault)
    }
}

impl From<Ending> for End {
    fn from(ending: Ending) -> Self {
        match ending {
            Ending::ShuttingDown => Self::Dismissed(Fault::new(Code::SHUTTING_DOWN, "the server is shutting down")),
            Ending::Failed => Self::Cut(Fault::new(Code::UNSPECIFIED, "the server has lost its store or its cluster")),
            Ending::TakenOver => Self::Cut(triq_core::session::SessionError::TakenOver.into()),
            Ending::Kicked => Self::Cut(Fault::new(Code::ADMINISTRATIVE_ACTION, "an operator closed the connection")),
        }
    }
}

pub(crate) struct Connection<S> {
    link: Link<S>,
    exchange: Exchange,
    /// How long the client may be silent (3.1.2.10).
    keep_alive: Option<Duration>,
    /// How much of the output the session has been flushed for, so that it may be written.
    committed: usize,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Connection<S> {
    pub(crate) fn new(link: Link<S>, exchange: Exchange, keep_alive: Option<Duration>) -> Self {
        Self { committed: link.output.len(), link, exchange, keep_alive }
    }

    pub(crate) async fn run(&mut self) -> End {
        let mut ending = pin!(self.exchange.session.ending());
        let mut heard_at = Instant::now();
        let mut silence = pin!(sleep_until(heard_at + self.keep_alive.unwrap_or_default()));
        let (mut has_input, mut replies) = (true, 0);
        loop {
            let woken_at = Instant::now();
            let Link { input, output, .. } = &mut self.link;
            self.committed = output.len();
            if std::mem::take(&mut has_input) {
                if let Err(end) = self.exchange.take_packets(input, output).await {
                    return end;
                }
                replies += output.len() - self.committed;
            }
            let is_drained = match self.take_events().await {
                Ok(is_drained) => is_drained,
                Err(end) => return end,
            };
            // A wait for the store is not the client's silence.
            heard_at += woken_at.elapsed();
            let Link { wire, input, output } = &mut self.link;
            replies = if output.len() < OUTPUT_BYTES { 0 } else { replies };
            let has_room = self.exchange.session.has_room();
            let may_read = has_room && replies < REPLY_BYTES;
            tokio::select! {
                moved = wire.transfer(input, output, may_read) => match moved {
                    Ok(Transfer::Read) => (has_input, heard_at) = (true, Instant::now()),
                    // Its packets may be waiting unread, and a client that takes output is alive.
                    Ok(Transfer::Wrote) if !may_read => heard_at = Instant::now(),
                    Ok(Transfer::Wrote) => {}
                    Ok(Transfer::Ended) => return End::Lost,
                    Err(_) => return Box::pin(self.read_last_words()).await,
                },
                () = self.exchange.session.wait(), if is_drained => {}
                ending = &mut ending => {
                    self.committed = self.link.output.len();
                    return ending.into();
                }
                () = &mut silence, if self.keep_alive.is_some() => {
                    let now = Instant::now();
                    // Silence is not the client's fault while the broker holds it back.
                    heard_at = if has_room || !is_drained { heard_at } else { now };
                    let deadline = heard_at + self.keep_alive.unwrap_or_default();
                    if deadline <= now {
                        self.committed = self.link.output.len();
                        return End::Cut(Fault::new(Code::KEEP_ALIVE_TIMEOUT, "the keep-alive time has passed"));
                    }
                    silence.as_mut().reset(deadline);
                }
            }
        }
    }

    /// Moves the session's events into the output, and flushes the session. `true` if it has no more.
    async fn take_events(&mut self) -> Result<bool, End> {
        let mut is_drained = false;
        while !is_drained && self.link.output.len() < OUTPUT_BYTES {
            is_drained = !self.exchange.take_event(&mut self.link.output)?;
        }
        self.flush().await.map(|()| is_drained)
    }

    async fn flush(&mut self) -> Result<(), End> {
        let flushed = self.exchange.session.flush().await;
        match flushed {
            Ok(()) => self.committed = self.link.output.len(),
            Err(_) => self.link.output.truncate(self.committed),
        }
        flushed.map_err(|error| End::Cut(error.into()))
    }

    /// A write fails once the client has closed its socket, but what it sent before that may still be unread: its last
    /// publishes and acknowledgements, and the DISCONNECT that cancels its will.
    async fn read_last_words(&mut self) -> End {
        let Link { wire, input, output } = &mut self.link;
        loop {
            output.clear();
            self.committed = 0;
            let Ok(Ok(Transfer::Read)) =
                timeout(Duration::ZERO, tokio::task::unconstrained(wire.transfer(input, output, true))).await
            else {
                return End::Lost;
            };
            match self.exchange.take_packets(input, output).await {
                Err(End::Left(parting)) => return End::Left(parting),
                Ok(()) if self.exchange.session.flush().await.is_ok() => {}
                _ => return End::Lost,
            }
        }
    }

    async fn send_last_answers(&mut self) -> Result<(), End> {
        let deadline = Instant::now() + LAST_ANSWERS;
        while self.flush().await.map(|()| self.exchange.session.unanswered() > 0)? {
            if !self.take_events().await? {
                break;
            }
            if self.exchange.session.unanswered() > 0
                && tokio::time::timeout_at(deadline, self.exchange.session.wait()).await.is_err()
            {
                break;
            }
        }
        Ok(())
    }

    pub(crate) async fn close(mut self: Box<Self>, end: End) {
        static LOG: Throttle = Throttle::new();
        let (fault, parting) = match end {
            End::Left(parting) => (None, parting),
            End::Lost => (None, Parting::default()),
            End::Dismissed(fault) | End::Cut(fault) => (Some(fault), Parting::default()),
        };
        // An error has left the output with only what may be written, and changes nothing about the ending.
        let _ = if let End::Dismissed(_) = end { self.send_last_answers().await } else { Ok(()) };
        if self.link.output.len() > self.committed && !matches!(end, End::Lost) {
            let _ = self.flush().await;
        }
        let Self { link: Link { wire, mut output, .. }, mut exchange, .. } = *self;
        if let Some(fault) = fault {
            if fault.code != Code::SHUTTING_DOWN
                && let Some(held_back) = LOG.allow(exchange.session.now())
            {
                tracing::info!(client = ?exchange.client_id, %fault, held_back, "closed an MQTT connection");
            }
            exchange.encoder.disconnect(&mut output, fault);
        }
        // First, so that a client which has seen its connection close finds its session settled.
        exchange.session.close(parting).await;
        if !matches!(end, End::Lost) {
            wire.close(output).await;
        }
    }
}
