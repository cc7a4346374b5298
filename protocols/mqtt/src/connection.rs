//! [`Connection`]: one connection's loop, and the ways in which a connection ends.
//!
//! Every adapter's loop has the same steps: `process` (`handle_input`, then `handle_events`), `flush` and `wait`, and
//! at last `close`.

use std::convert::Infallible;
use std::io;
use std::pin::{Pin, pin};
use std::time::Duration;

use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{Instant, Sleep, sleep_until, timeout, timeout_at};
use triq_core::session::{Ending, Parting};
use triq_core::{Departure, Throttle, Transfer, Wire};

use crate::codec::{self, Code, Fault};
use crate::state::ConnectionState;

/// With this much unwritten, no more events are taken from the session, so messages wait where their number is bounded.
const OUTPUT_BYTES: usize = 256 << 10;
/// A client that does not read may add this much to a full output by its own requests. Then its input is not read.
const REPLY_BYTES: usize = 64 << 10;
/// How long a connection that is being closed waits for the answers to what it has published.
const LAST_ANSWERS_TIMEOUT: Duration = Duration::from_secs(3);

/// A connection's stream and its two buffers.
pub(crate) struct Socket<S> {
    pub wire: Wire<S>,
    pub input: BytesMut,
    pub output: BytesMut,
}

/// Why a connection ends.
#[derive(Debug)]
pub(crate) enum End {
    /// The client has sent DISCONNECT.
    Requested(Parting),
    /// The stream has ended or failed.
    Lost,
    /// The client's publishes are answered first, and then it is sent a DISCONNECT.
    Refused(Fault),
    /// The client is sent a DISCONNECT at once, without further answers.
    Aborted(Fault),
}

impl From<Fault> for End {
    fn from(fault: Fault) -> Self {
        Self::Refused(fault)
    }
}

impl From<Ending> for End {
    fn from(ending: Ending) -> Self {
        let aborted = |code, why| Self::Aborted(Fault::new(code, why));
        match ending {
            Ending::ShuttingDown => Self::Refused(Fault::new(Code::SHUTTING_DOWN, "the server is shutting down")),
            Ending::Failed => aborted(Code::UNSPECIFIED, "the server has lost its store or its cluster"),
            Ending::TakenOver => Self::Aborted(triq_core::session::SessionError::TakenOver.into()),
            Ending::Kicked => aborted(Code::ADMINISTRATIVE_ACTION, "an operator closed the connection"),
        }
    }
}

impl End {
    /// `None` if the session knows better.
    fn departure(&self) -> Option<Departure> {
        match self {
            Self::Requested(_) => Some(Departure::Normal),
            Self::Lost => Some(Departure::ConnectionLost),
            Self::Refused(fault) | Self::Aborted(fault) => match fault.code {
                Code::SHUTTING_DOWN | Code::TAKEN_OVER | Code::ADMINISTRATIVE_ACTION => None,
                Code::KEEP_ALIVE_TIMEOUT => Some(Departure::KeepAliveTimeout),
                Code::NOT_AUTHORIZED => Some(Departure::NotAuthorized),
                Code::UNSPECIFIED | Code::IMPLEMENTATION_SPECIFIC => Some(Departure::InternalError),
                _ => Some(Departure::ProtocolError),
            },
        }
    }
}

pub(crate) struct Connection<S> {
    socket: Socket<S>,
    state: ConnectionState,
    /// How long the client may be silent (3.1.2.10), and when it last showed that it is alive.
    keep_alive: Option<Duration>,
    heard_at: Instant,
    /// How much of the output the session has been flushed for, so that it may be written.
    committed: usize,
    /// The replies that the client's own requests have added since the output became full.
    reply_bytes: usize,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Connection<S> {
    pub(crate) fn new(socket: Socket<S>, state: ConnectionState, keep_alive: Option<Duration>) -> Self {
        Self { committed: socket.output.len(), socket, state, keep_alive, heard_at: Instant::now(), reply_bytes: 0 }
    }

    pub(crate) async fn run(&mut self) -> Result<Infallible, End> {
        let mut closing = pin!(self.state.session.ending());
        let mut timer = pin!(sleep_until(self.heard_at + self.keep_alive.unwrap_or_default()));
        loop {
            let woken_at = Instant::now();
            let wants_events = self.process().await?;
            self.flush().await?;
            // A wait for the store is not the client's silence.
            self.heard_at += woken_at.elapsed();
            self.wait(wants_events, closing.as_mut(), timer.as_mut()).await?;
        }
    }

    /// Does all that needs no waiting for the socket. Returns whether there is room for more events.
    async fn process(&mut self) -> Result<bool, End> {
        self.handle_input().await?;
        let wants_events = self.handle_events()?;
        if self.socket.output.len() < OUTPUT_BYTES {
            self.reply_bytes = 0;
        }
        Ok(wants_events)
    }

    fn wants_input(&self) -> bool {
        let Socket { wire, input, .. } = &self.socket;
        let has_room = self.state.session.has_room()
            || wire.is_receiving_large()
            || self.state.is_held_back() && self.state.deferred.has_room_for(codec::announced_bytes(input));
        has_room && self.reply_bytes < REPLY_BYTES
    }

    async fn handle_input(&mut self) -> Result<(), End> {
        let Socket { wire, input, output } = &mut self.socket;
        if !self.state.deferred.is_empty() && !self.state.is_held_back() {
            self.state.deferred.restore(input);
        }
        if !input.is_empty() {
            let (input_bytes, output_bytes) = (input.len(), output.len());
            let handled = self.state.handle_packets(input, output, wire.is_receiving_large()).await;
            // Nothing is acted on after a packet that ends the connection.
            self.state.deferred.note_handled(if handled.is_ok() { input_bytes - input.len() } else { input_bytes });
            handled?;
            self.reply_bytes += output.len() - output_bytes;
            if input.len() < input_bytes {
                wire.finish_request(input_bytes - input.len(), input);
            }
            // A packet that will be set aside is bounded by the room for that, and must not pass as admitted.
            let will_defer = !wire.is_receiving_large() && self.state.is_deferring();
            wire.announce(if will_defer { 0 } else { codec::announced_bytes(input) });
        }
        Ok(())
    }

    /// Moves the session's events into the output. Returns whether they ran out before the output was full.
    fn handle_events(&mut self) -> Result<bool, End> {
        while self.socket.output.len() < OUTPUT_BYTES {
            if !self.state.handle_event(&mut self.socket.output)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// If the session cannot be flushed, the output is cut back to what an earlier flush has covered.
    async fn flush(&mut self) -> Result<(), End> {
        let flushed = self.state.session.flush().await;
        match flushed {
            Ok(()) => self.committed = self.socket.output.len(),
            Err(_) => self.socket.output.truncate(self.committed),
        }
        flushed.map_err(|error| End::Aborted(error.into()))
    }

    async fn wait(
        &mut self,
        wants_events: bool,
        closing: Pin<&mut impl Future<Output = Ending>>,
        mut timer: Pin<&mut Sleep>,
    ) -> Result<(), End> {
        if self.state.is_paused && (self.state.session.has_room() || self.state.is_held_back()) {
            // The subscribers get their turn before the rest of the input is published.
            tokio::task::yield_now().await;
            return Ok(());
        }
        let wants_input = self.wants_input() && !self.state.is_paused;
        let Socket { wire, input, output } = &mut self.socket;
        wire.watch_for_close(self.state.is_held_back());
        let is_unread = |wire: &Wire<S>| !wants_input || wire.waits_for_allowance();
        let mut outcome = Ok(());
        tokio::select! {
            transfer = wire.transfer(input, output, wants_input) => match transfer {
                Ok(Transfer::Read) => self.heard_at = Instant::now(),
                // Its packets may be waiting unread, and a client that takes output is alive.
                Ok(Transfer::Wrote) if is_unread(wire) => self.heard_at = Instant::now(),
                Ok(Transfer::Wrote) => {}
                Ok(Transfer::Ended) => outcome = Err(End::Lost),
                // A client that was too slow may still be sending, so the rest of its input is not read.
                Err(error) if error.kind() == io::ErrorKind::TimedOut => outcome = Err(End::Lost),
                Err(error) => {
                    tracing::debug!(client = ?self.state.client_id, %error, "MQTT connection lost");
                    outcome = Err(Box::pin(self.handle_remaining_input()).await);
                }
            },
            () = self.state.session.wait(), if wants_events => {}
            why = closing => {
                // A client that has reconnected may have said goodbye first.
                let has_left = matches!(why, Ending::TakenOver) && wire.has_closed();
                outcome = Err(if has_left { Box::pin(self.handle_remaining_input()).await } else { why.into() });
            }
            () = &mut timer, if self.keep_alive.is_some() => {
                // Silence is not the client's fault while the broker does not read it, unless it takes no output either.
                let is_excused = wants_events && is_unread(wire);
                outcome = self.handle_timeout(is_excused, timer);
            }
        }
        self.committed = self.socket.output.len();
        outcome
    }

    fn handle_timeout(&mut self, is_excused: bool, timer: Pin<&mut Sleep>) -> Result<(), End> {
        let now = Instant::now();
        self.heard_at = if is_excused { now } else { self.heard_at };
        let deadline = self.heard_at + self.keep_alive.unwrap_or_default();
        if deadline <= now {
            return Err(End::Aborted(Fault::new(Code::KEEP_ALIVE_TIMEOUT, "the keep-alive time has passed")));
        }
        timer.reset(deadline);
        Ok(())
    }

    /// For a client that has closed its socket. What it sent before that may still be unread: its last publishes and
    /// acknowledgements, and the DISCONNECT that cancels its will.
    async fn handle_remaining_input(&mut self) -> End {
        let Socket { wire, input, output } = &mut self.socket;
        // No more can come than the system has buffered, so that needs no reservation.
        wire.announce(0);
        self.state.deferred.note_handled(input.len());
        loop {
            output.clear();
            self.committed = 0;
            let was_paused = self.state.is_paused;
            if !was_paused {
                let read = timeout(Duration::ZERO, tokio::task::unconstrained(wire.transfer(input, output, true)));
                let Ok(Ok(Transfer::Read)) = read.await else { return End::Lost };
            }
            // Nobody takes the answers any more, so no room will come.
            match self.state.handle_packets(input, output, was_paused).await {
                Err(End::Requested(parting)) => return End::Requested(parting),
                Ok(()) if self.state.session.flush().await.is_ok() => {}
                _ => return End::Lost,
            }
        }
    }

    async fn send_last_answers(&mut self) -> Result<(), End> {
        let deadline = Instant::now() + LAST_ANSWERS_TIMEOUT;
        while self.flush().await.map(|()| self.state.session.unanswered() > 0)? {
            let has_room = self.handle_events()?;
            self.flush().await?;
            let session = &mut self.state.session;
            if !has_room || session.unanswered() > 0 && timeout_at(deadline, session.wait()).await.is_err() {
                break;
            }
        }
        Ok(())
    }

    pub(crate) async fn close(mut self: Box<Self>, end: End) {
        static LOG: Throttle = Throttle::new();
        let (fault, parting) = match end {
            End::Requested(parting) => (None, parting),
            End::Lost => (None, Parting::default()),
            End::Refused(fault) | End::Aborted(fault) => (Some(fault), Parting::default()),
        };
        let mut flushed = Ok(());
        let deferred = self.state.deferred.take_unhandled(&self.socket.input);
        if !deferred.is_empty() {
            flushed = self.state.publish_deferred(&deferred).await.map_err(End::from).and(self.flush().await);
        }
        if let End::Refused(_) = end {
            flushed = flushed.and(self.send_last_answers().await);
        }
        if self.socket.output.len() > self.committed && !matches!(end, End::Lost) {
            flushed = flushed.and(self.flush().await);
        }
        // After an error the output holds only what may be written, so the close goes on as it would have.
        if let Err(error) = flushed {
            tracing::debug!(client = ?self.state.client_id, ?error, "an MQTT client missed its last answers");
        }
        let Self { socket: Socket { wire, mut output, .. }, mut state, .. } = *self;
        if let Some(fault) = fault {
            if fault.code != Code::SHUTTING_DOWN
                && let Some(held_back) = LOG.allow(state.session.now())
            {
                tracing::info!(client = ?state.client_id, %fault, held_back, "closed an MQTT connection");
            }
            state.encoder.disconnect(&mut output, fault);
        }
        // The session closes first, so that a client which has seen its connection close finds its session settled.
        state.session.close_because(parting, end.departure()).await;
        if !matches!(end, End::Lost) {
            wire.close(output).await;
        }
    }
}
