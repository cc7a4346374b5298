//! [`Connection`]: one connection's loop, which hands frames and the broker's events to channels.
//!
//! Every adapter's loop has the same steps: `process` (`handle_input`, then `handle_events`), `flush` and `wait`, and
//! at last `close`.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::pin::{Pin, pin};

use amq_protocol::protocol::connection::{self, AMQPMethod};
use amq_protocol::protocol::{AMQPClass, channel};
use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{Instant, Sleep, sleep_until};
use triq_amqp_model::{Code, Exception};
use triq_core::{Broker, Closing, Event, Transfer, Wire, WireOptions};

use crate::authorizing::{Repeats, prepare_for_content};
use crate::channel::{Channel, Step};
use crate::ending::{departure, forced};
use crate::frame::{Frame, Kind};
use crate::handshake::{End, FIRST_FRAME_MAX, Socket};
use crate::heartbeats::Heartbeats;
use crate::holdback::{Holdback, Turn};
use crate::method::{self, CHANNEL_CLOSE, CHANNEL_CLOSE_OK, CHANNEL_OPEN, GET, MethodId};
use crate::output::Output;
use crate::report::Listing;
use crate::state::ConnectionState;

/// Deliveries stay in their queues while this much waits to be written.
const DELIVERY_BYTES: usize = 256 << 10;
/// No more input is read while this much waits to be written.
const OUTPUT_BYTES_MAX: usize = 16 << 20;
const UNCONFIRMED_KEPT: usize = 16;

/// Serves one connection until it ends.
pub async fn serve(stream: impl AsyncRead + AsyncWrite + Unpin + Send, peer: SocketAddr, broker: Broker) {
    serve_with(stream, peer, broker, WireOptions::default()).await;
}

/// As [`serve`], with what the listener has for the connection.
pub async fn serve_with(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send,
    peer: SocketAddr,
    broker: Broker,
    options: WireOptions,
) {
    let (mut socket, mut out) =
        (Socket { wire: Wire::with_options(stream, options), input: BytesMut::new() }, Output::new(FIRST_FRAME_MAX));
    let end = match Box::pin(socket.open(&mut out, &broker, peer)).await {
        Ok((broker, identity, negotiated)) => {
            let mut connection = Connection::new(ConnectionState::new(broker, identity, negotiated, out));
            let attendance = connection.state.broker.announce(&connection.state.client);
            let Err(end) = connection.run(&mut socket).await;
            let why = departure(&end, &attendance);
            out = Box::pin(connection.close(&end, &socket.input)).await;
            Box::pin(attendance.end(why)).await;
            end
        }
        Err(end) => end,
    };
    Box::pin(socket.close(out, end, peer)).await;
}

pub(crate) struct Connection {
    pub state: ConnectionState,
    pub channels: BTreeMap<u16, Box<Channel>>,
    pub holdback: Holdback,
    channels_opened: u64,
    heartbeats: Heartbeats,
}

impl Connection {
    fn new(state: ConnectionState) -> Self {
        Self {
            heartbeats: Heartbeats::new(state.negotiated.heartbeat_seconds, state.now),
            state,
            channels: BTreeMap::new(),
            holdback: Holdback::default(),
            channels_opened: 0,
        }
    }

    async fn run(&mut self, socket: &mut Socket<impl AsyncRead + AsyncWrite + Unpin>) -> Result<Infallible, End> {
        let listing = Listing::new(&self.state);
        let mut closing = pin!(self.state.client.closing());
        let mut timer = pin!(sleep_until(self.state.now));
        loop {
            let wants_input = self.work(socket).await?;
            self.wait(socket, wants_input, closing.as_mut(), timer.as_mut(), &listing).await?;
        }
    }

    /// Processes and flushes. Either may wait for the store, which neither side must take for the other's silence.
    async fn work(&mut self, socket: &mut Socket<impl AsyncRead + AsyncWrite + Unpin>) -> Result<bool, End> {
        // A heartbeat cannot go between the parts of a frame.
        let (may_beat, heartbeats, mut unsent) = (self.state.out.bytes.is_empty(), self.heartbeats, BytesMut::new());
        let beating = async { Box::pin(heartbeats.keep_sending(&mut socket.wire, &mut unsent)).await };
        let wants_input = tokio::select! {
            biased;
            wants_input = async {
                let wants_input = self.process(&mut socket.input).await?;
                self.flush().await;
                Ok(wants_input)
            } => wants_input,
            never = beating, if may_beat => match never {},
        };
        if !unsent.is_empty() {
            unsent.extend_from_slice(&self.state.out.bytes);
            self.state.out.bytes = unsent;
        }
        self.heartbeats.excuse_since(self.state.now);
        wants_input
    }

    /// Does all that needs no waiting for the socket. Returns whether there is room for more input.
    async fn process(&mut self, input: &mut BytesMut) -> Result<bool, End> {
        self.state.broker.forget_old_answers();
        self.state.now = Instant::now();
        self.state.body_bytes_max = self.state.broker.settings().max_body_bytes as usize;
        loop {
            let needs_input = self.handle_input(input).await?;
            self.handle_events().await?;
            // Events may let in the frames that had to wait.
            if needs_input || self.holdback.is_stalled() || !self.wants_input() {
                return Ok(needs_input);
            }
        }
    }

    async fn flush(&mut self) {
        self.state.client.flush().await;
        if self.holdback.announce(&mut self.state) {
            self.heartbeats.heard();
        }
    }

    async fn wait(
        &mut self,
        socket: &mut Socket<impl AsyncRead + AsyncWrite + Unpin>,
        wants_input: bool,
        closing: Pin<&mut impl Future<Output = Closing>>,
        mut timer: Pin<&mut Sleep>,
        listing: &Listing,
    ) -> Result<(), End> {
        let due = self.next_due();
        // Moving a timer takes a lock, so one that is early is left to fire.
        if let Some(due) = due.filter(|due| *due < timer.deadline() || timer.is_elapsed()) {
            timer.as_mut().reset(due);
        }
        let wants_events = self.wants_events();
        let ConnectionState { client, out, announced_bytes, has_finished_large, .. } = &mut self.state;
        let Socket { wire, input } = socket;
        if std::mem::take(has_finished_large) {
            // The body was put together in its channel, so the input has not grown.
            wire.finish_request(0, input);
        }
        wire.announce(*announced_bytes);
        wire.watch_for_close(self.holdback.is_stalled());
        let is_unread = |wire: &Wire<_>| !wants_input || wire.waits_for_allowance();
        tokio::select! {
            transfer = wire.transfer(input, &mut out.bytes, wants_input) => match transfer? {
                Transfer::Read => self.heartbeats.heard(),
                Transfer::Wrote => {
                    self.heartbeats.wrote();
                    if is_unread(wire) {
                        self.heartbeats.heard();
                    }
                }
                Transfer::Ended => return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into()),
            },
            () = client.wait(), if wants_events => {}
            why = closing => return Err(forced(why).into()),
            () = timer, if due.is_some() => {
                // Silence is not the client's fault while the broker does not read it, unless it takes no output either.
                let is_excused = is_unread(wire) && out.bytes.is_empty();
                self.handle_timeout(is_excused).await?;
            }
            () = listing.asked() => listing.answer(self),
        }
        Ok(())
    }

    /// A client that an alarm holds back is still read, since its publishes are set aside.
    fn wants_input(&self) -> bool {
        let ConnectionState { get, client, out, .. } = &self.state;
        get.is_none() && (client.has_room() || client.held_back().is_some()) && out.bytes.len() < OUTPUT_BYTES_MAX
    }

    /// Confirmations queue behind deliveries. A client that publishes much before it reads again would stop itself for
    /// good, if they were not let through.
    fn wants_events(&self) -> bool {
        let is_stuck = !self.state.client.has_room() && self.state.client.unconfirmed() > 0;
        self.state.out.bytes.len() < if is_stuck { OUTPUT_BYTES_MAX } else { DELIVERY_BYTES }
    }

    /// Returns whether it stopped for lack of a whole frame, rather than for lack of room.
    async fn handle_input(&mut self, input: &mut BytesMut) -> Result<bool, End> {
        self.holdback.resume(&self.state, input);
        let mut rest = &input[..];
        let needs_input = self.handle_frames(&mut rest).await;
        self.holdback.deferred.note_handled(input.len() - rest.len());
        input.advance(input.len() - rest.len());
        needs_input
    }

    async fn handle_frames(&mut self, rest: &mut &[u8]) -> Result<bool, End> {
        let mut repeats = Repeats::default();
        while self.wants_input() {
            if self.state.client.has_full_batch() {
                Box::pin(self.state.client.flush_early()).await;
            }
            let unhandled = *rest;
            let Some(frame) = Frame::take(rest, self.state.out.frame_max)? else { return Ok(true) };
            if self.holdback.applies(&self.state)
                && !self.channels.get(&frame.channel).is_some_and(|channel| channel.is_amid_publish())
            {
                match self.holdback.admit(&frame, &unhandled[..unhandled.len() - rest.len()]) {
                    Turn::Now => {}
                    Turn::Deferred => continue,
                    Turn::AfterDeferred => {
                        *rest = unhandled;
                        break;
                    }
                }
            }
            if frame.kind != Kind::Method && self.state.broker.has_authorizer() {
                let channel = self.channels.get(&frame.channel).map(Box::as_ref);
                Box::pin(prepare_for_content(&mut self.state, channel, frame)).await;
                self.heartbeats.heard();
            }
            let outcome = match self.channels.get_mut(&frame.channel) {
                Some(channel) if !channel.is_closing => match channel.handle_frame(&mut self.state, frame, rest) {
                    Ok(Step::Done) => continue,
                    Ok(Step::Control) => Box::pin(self.control(frame)).await,
                    Err(exception) => Err(exception),
                },
                _ if frame.channel == 0 => {
                    Box::pin(self.handle_connection_frame(frame)).await?;
                    continue;
                }
                _ => self.handle_frame_without_channel(frame),
            };
            if let Err(exception) = outcome {
                if Box::pin(repeats.is_due(&self.state.broker, frame.kind, unhandled, &exception)).await {
                    *rest = unhandled;
                    self.heartbeats.heard();
                    continue;
                }
                let cause = if frame.kind == Kind::Method { frame.method_id() } else { method::PUBLISH };
                Box::pin(self.refuse(frame.channel, exception, cause)).await?;
            }
        }
        Ok(false)
    }

    /// Publishes what is set aside, alarm or not, when the connection ends. Acknowledgements that came later have been
    /// acted on, so dropping it would lose the results of work that counts as done.
    async fn publish_deferred(&mut self, input: &[u8]) {
        let frames = self.holdback.deferred.take_unhandled(input);
        let (mut rest, mut repeats) = (&frames[..], Repeats::default());
        while let unhandled = rest
            && let Ok(Some(frame)) = Frame::take(&mut rest, self.state.out.frame_max)
        {
            if self.state.broker.has_authorizer() {
                prepare_for_content(&mut self.state, self.channels.get(&frame.channel).map(Box::as_ref), frame).await;
            }
            if let Some(channel) = self.channels.get_mut(&frame.channel).filter(|channel| !channel.is_closing)
                && let Err(exception) = channel.handle_frame(&mut self.state, frame, &mut rest)
            {
                if repeats.is_due(&self.state.broker, frame.kind, unhandled, &exception).await {
                    rest = unhandled;
                    continue;
                }
                tracing::debug!(client = %self.state.client.id(), reason = ?exception.to_string(), "refused a publish");
                channel.release(&mut self.state).await;
            }
            self.state.client.pace_publishes().await;
        }
    }

    async fn control(&mut self, frame: Frame<'_>) -> Result<(), Exception> {
        let (method, state) = (method::read(&frame)?, &mut self.state);
        let Some(channel) = self.channels.get_mut(&frame.channel) else { return Ok(()) };
        // What this method sees and changes comes after all that the client has sent before it.
        state.client.flush().await;
        let outcome = if frame.method_id() == CHANNEL_CLOSE {
            channel.release(state).await;
            self.channels.remove(&frame.channel);
            state.out.method(frame.channel, CHANNEL_CLOSE_OK, |_| {});
            Ok(())
        } else {
            channel.control(state, method).await
        };
        // The time that the method took was not the client's silence.
        state.now = Instant::now();
        self.heartbeats.heard();
        outcome
    }

    async fn handle_connection_frame(&mut self, frame: Frame<'_>) -> Result<(), End> {
        let refuse = |exception| End::Refused(exception, frame.method_id());
        match frame.kind {
            Kind::Heartbeat => Ok(()),
            Kind::Header | Kind::Body => Err(refuse(Code::UnexpectedFrame.because("content on channel 0"))),
            Kind::Method => match method::read(&frame).map_err(refuse)? {
                AMQPClass::Connection(AMQPMethod::Close(_)) => Err(End::Requested),
                AMQPClass::Connection(AMQPMethod::UpdateSecret(update)) => {
                    let renewed = self.state.broker.renew(update.new_secret.as_bytes()).await;
                    renewed.map_err(|_| {
                        refuse(Code::NotAllowed.because("New secret was refused by one of the backends"))
                    })?;
                    self.heartbeats.heard();
                    let done = AMQPMethod::UpdateSecretOk(connection::UpdateSecretOk {});
                    self.state.out.control(0, AMQPClass::Connection(done));
                    Ok(())
                }
                _ => Err(refuse(Code::CommandInvalid.because("unexpected method in connection state running"))),
            },
        }
    }

    /// Handles a frame for a channel that is not open, or that the broker has asked to close.
    fn handle_frame_without_channel(&mut self, frame: Frame<'_>) -> Result<(), Exception> {
        let (number, most) = (frame.channel, self.state.negotiated.channel_max);
        match (self.channels.contains_key(&number), frame.method_id()) {
            // The two closes crossed. The client still owes its answer to ours.
            (true, CHANNEL_CLOSE) => self.state.out.method(number, CHANNEL_CLOSE_OK, |_| {}),
            (_, CHANNEL_CLOSE_OK) => drop(self.channels.remove(&number)),
            (_, CHANNEL_OPEN) if number > most => {
                let detail =
                    format!("number of channels opened ({number}) has reached the negotiated channel_max ({most})");
                return Err(Code::NotAllowed.because(detail));
            }
            (_, CHANNEL_OPEN) => {
                self.channels_opened += 1;
                self.channels.insert(number, Box::new(Channel::new(number, self.channels_opened)));
                self.state.out.control(number, AMQPClass::Channel(channel::AMQPMethod::OpenOk(channel::OpenOk {})));
            }
            // The frame was sent before the client heard of the close.
            (true, _) => {}
            (false, _) => return Err(Code::ChannelError.because("expected 'channel.open'")),
        }
        Ok(())
    }

    /// Closes the channel, or the connection if the exception calls for that.
    async fn refuse(&mut self, number: u16, exception: Exception, cause: MethodId) -> Result<(), End> {
        let Some(channel) = self.channels.get_mut(&number).filter(|_| exception.code.closes_only_its_channel()) else {
            return Err(End::Refused(exception, cause));
        };
        tracing::debug!(client = %self.state.client.id(), reason = ?exception.to_string(), "closing an AMQP channel");
        channel.release(&mut self.state).await;
        self.state.out.close(number, &exception, cause);
        Ok(())
    }

    async fn handle_events(&mut self) -> Result<(), End> {
        let (mut confirming, mut failed_get) = (None, None);
        while self.wants_events()
            && let Some(event) = self.state.client.next_event()
        {
            let state = &mut self.state;
            match event {
                Event::Confirmed(confirmation) => self.confirm(confirmation.strict_verdict().is_ok(), &mut confirming),
                Event::Delivery(id, delivery) => {
                    self.holdback.deferred.mark_consumer();
                    let channel =
                        state.consumers.get(&id).and_then(|consumer| self.channels.get_mut(&consumer.channel));
                    channel.into_iter().for_each(|channel| channel.deliver(state, id, &delivery));
                }
                Event::Answer(ticket, answer) => {
                    self.holdback.deferred.mark_consumer();
                    if let Some(get) = state.get.take_if(|get| get.ticket == ticket)
                        && let Some(channel) = self.channels.get_mut(&get.channel)
                    {
                        failed_get = channel.finish_get(state, &get, answer).err().map(|error| (get.channel, error));
                    }
                }
                Event::Ended(id) => self.channels.values_mut().for_each(|channel| channel.queue_ended(state, id)),
                _ => {}
            }
        }
        self.send_confirms(confirming);
        match failed_get {
            Some((number, exception)) => Box::pin(self.refuse(number, exception, GET)).await,
            None => Ok(()),
        }
    }

    /// `confirming` is the channel that has acknowledgements gathered, to go as one.
    fn confirm(&mut self, is_taken: bool, confirming: &mut Option<u16>) {
        let Some(publish) = self.state.unconfirmed.pop_front() else { return };
        if *confirming != Some(publish.channel) {
            self.send_confirms(confirming.replace(publish.channel));
        }
        if let Some(channel) =
            self.channels.get_mut(&publish.channel).filter(|channel| channel.is_still(publish.serial))
        {
            channel.confirm(&mut self.state.out, is_taken);
        }
    }

    fn send_confirms(&mut self, number: Option<u16>) {
        if let Some(channel) = number.and_then(|number| self.channels.get_mut(&number)) {
            channel.send_confirms(&mut self.state.out);
        }
    }

    fn next_due(&self) -> Option<Instant> {
        [self.heartbeats.send_at(), self.heartbeats.give_up_at(), self.state.first_ack_due].into_iter().flatten().min()
    }

    async fn handle_timeout(&mut self, is_excused: bool) -> Result<(), End> {
        let now = Instant::now();
        if is_excused {
            self.heartbeats.heard();
        } else if self.heartbeats.give_up_at().is_some_and(|at| at <= now) {
            return Err(io::Error::new(io::ErrorKind::TimedOut, "missed heartbeats").into());
        }
        if self.heartbeats.send_at().is_some_and(|at| at <= now) {
            self.state.out.heartbeat();
            self.heartbeats.wrote();
            self.state.unconfirmed.shrink_to(UNCONFIRMED_KEPT);
        }
        if self.state.first_ack_due.take_if(|due| *due <= now).is_some() {
            let dues: Vec<_> =
                self.channels.iter().filter_map(|(number, channel)| Some((*number, channel.ack_due()?))).collect();
            self.state.first_ack_due = dues.iter().map(|(_, (due, _))| *due).filter(|due| *due > now).min();
            for (number, (_, timeout)) in dues.into_iter().filter(|(_, (due, _))| *due <= now) {
                let detail = format!(
                    "delivery acknowledgement on channel {number} timed out. Timeout value used: {} ms",
                    timeout.as_millis()
                );
                Box::pin(self.refuse(number, Code::PreconditionFailed.because(detail), (0, 0))).await?;
            }
        }
        Ok(())
    }

    /// Releases what the connection holds in the broker. By the time a client gets its `close-ok`, all that it published
    /// is stored and its exclusive queues are gone.
    async fn close(mut self, end: &End, input: &[u8]) -> Output {
        self.publish_deferred(input).await;
        self.state.client.flush().await;
        if let End::Lost(_) = end {
            self.channels.values().for_each(|channel| channel.return_unwritten(&mut self.state));
            return self.state.out;
        }
        for id in std::mem::take(&mut self.state.consumers).into_keys() {
            self.state.client.detach(id).await;
        }
        let mut confirming = None;
        while self.state.client.unconfirmed() > 0 {
            match self.state.client.next_event() {
                Some(Event::Confirmed(outcome)) => self.confirm(outcome.strict_verdict().is_ok(), &mut confirming),
                None if self.state.client.unconfirmed() > 0 => self.state.client.wait().await,
                _ => {}
            }
        }
        // A client that has asked to close takes nothing but the answer to that.
        self.send_confirms(confirming.filter(|_| !matches!(end, End::Requested)));
        self.state.client.close().await;
        self.state.out
    }
}
