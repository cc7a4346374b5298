//! [`Connection`]: the loop that hands frames and the broker's events to channels.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;

use amq_protocol::protocol::connection::{self, AMQPMethod};
use amq_protocol::protocol::{AMQPClass, channel};
use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{Instant, sleep_until};
use triq_amqp_model::{Code, Exception};
use triq_core::{Broker, Closing, Event, Transfer, Wire};

use crate::channel::{Channel, Step};
use crate::frame::{Frame, Kind};
use crate::handshake::{Ending, FIRST_FRAME_MAX, Socket};
use crate::method::{self, CHANNEL_CLOSE, CHANNEL_CLOSE_OK, CHANNEL_OPEN, GET, MethodId};
use crate::output::Output;
use crate::report::Listing;
use crate::session::Session;

/// Deliveries stay in their queues while this much waits to be written.
const DELIVERY_BYTES: usize = 256 << 10;
/// Nothing more is read while this much does.
const OUTPUT_BYTES_MAX: usize = 16 << 20;
const UNCONFIRMED_KEPT: usize = 16;

/// Serves one connection until it ends.
pub async fn serve(stream: impl AsyncRead + AsyncWrite + Unpin + Send, peer: SocketAddr, broker: Broker) {
    let (mut socket, mut out) =
        (Socket { wire: Wire::new(stream), input: BytesMut::new() }, Output::new(FIRST_FRAME_MAX));
    let ending = match Box::pin(socket.open(&mut out, &broker, peer)).await {
        Ok((broker, identity, terms)) => {
            let mut connection = Connection::new(Session::new(broker, identity, terms, out));
            let Err(ending) = connection.run(&mut socket).await;
            out = Box::pin(connection.finish(&ending)).await;
            ending
        }
        Err(ending) => ending,
    };
    Box::pin(socket.close(out, ending, peer)).await;
}

pub(crate) struct Connection {
    pub session: Session,
    pub channels: BTreeMap<u16, Box<Channel>>,
    /// Whether the client has been told that an alarm holds it back.
    pub is_blocked: bool,
    channels_opened: u64,
    /// When the client last showed that it lives, and when it was last sent anything.
    heard_at: Instant,
    wrote_at: Instant,
}

impl Connection {
    fn new(session: Session) -> Self {
        let now = session.now;
        Self { session, channels: BTreeMap::new(), is_blocked: false, channels_opened: 0, heard_at: now, wrote_at: now }
    }

    async fn run(
        &mut self,
        socket: &mut Socket<impl AsyncRead + AsyncWrite + Unpin>,
    ) -> Result<std::convert::Infallible, Ending> {
        let listing = Listing::new(&self.session);
        let mut closing = pin!(self.session.client.closing());
        let mut timer = pin!(sleep_until(self.session.now));
        loop {
            let may_read = self.work(&mut socket.input).await?;
            self.session.client.flush().await;
            self.tell_of_alarm();
            let due = self.next_due();
            // Moving a timer takes a lock, so one that is early is left to fire.
            if let Some(due) = due.filter(|due| *due < timer.deadline() || timer.is_elapsed()) {
                timer.as_mut().reset(due);
            }
            let wants_events = self.wants_events();
            let Session { client, out, .. } = &mut self.session;
            // A client cannot be heard while it is not read, and is then only at fault if it takes no output.
            let is_excused = !may_read && out.bytes.is_empty();
            tokio::select! {
                transfer = socket.wire.transfer(&mut socket.input, &mut out.bytes, may_read) => match transfer? {
                    Transfer::Read => self.heard_at = Instant::now(),
                    Transfer::Wrote => {
                        self.wrote_at = Instant::now();
                        self.heard_at = if may_read { self.heard_at } else { self.wrote_at };
                    }
                    Transfer::Ended => return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into()),
                },
                () = client.wait(), if wants_events => {}
                () = &mut timer, if due.is_some() => self.keep_time(is_excused).await?,
                () = listing.asked() => listing.answer(self),
                why = &mut closing => return Err(forced(why).into()),
            }
        }
    }

    /// Does all that needs no waiting for the socket. Returns whether more input could be dealt with.
    async fn work(&mut self, input: &mut BytesMut) -> Result<bool, Ending> {
        self.session.now = Instant::now();
        self.session.body_bytes_max = self.session.broker.definitions().settings().max_body_bytes as usize;
        loop {
            let mut rest = &input[..];
            let outcome = self.take_frames(&mut rest).await;
            input.advance(input.len() - rest.len());
            let needs_input = outcome?;
            self.take_events().await?;
            // Events may let in the frames that had to wait.
            if needs_input || !self.wants_frames() {
                return Ok(needs_input);
            }
        }
    }

    fn wants_frames(&self) -> bool {
        self.session.get.is_none() && self.session.client.has_room() && self.session.out.bytes.len() < OUTPUT_BYTES_MAX
    }

    /// Confirmations queue behind deliveries. A client that publishes much before it reads again would stop itself for
    /// good, if they were not let through.
    fn wants_events(&self) -> bool {
        let is_stuck = !self.session.client.has_room() && self.session.client.unconfirmed() > 0;
        self.session.out.bytes.len() < if is_stuck { OUTPUT_BYTES_MAX } else { DELIVERY_BYTES }
    }

    /// Returns whether it stopped for lack of a whole frame.
    async fn take_frames(&mut self, rest: &mut &[u8]) -> Result<bool, Ending> {
        while self.wants_frames() {
            let Some(frame) = Frame::take(rest, self.session.out.frame_max)? else { return Ok(true) };
            let outcome = match self.channels.get_mut(&frame.channel) {
                Some(channel) if !channel.is_closing => match channel.take_frame(&mut self.session, frame, rest) {
                    Ok(Step::Done) => continue,
                    Ok(Step::Control) => Box::pin(self.control(frame)).await,
                    Err(exception) => Err(exception),
                },
                _ if frame.channel == 0 => {
                    self.connection_frame(frame)?;
                    continue;
                }
                _ => self.frame_without_channel(frame),
            };
            if let Err(exception) = outcome {
                let cause = if frame.kind == Kind::Method { frame.method_id() } else { method::PUBLISH };
                Box::pin(self.refuse(frame.channel, exception, cause)).await?;
            }
        }
        Ok(false)
    }

    async fn control(&mut self, frame: Frame<'_>) -> Result<(), Exception> {
        let (method, session) = (method::read(&frame)?, &mut self.session);
        let Some(channel) = self.channels.get_mut(&frame.channel) else { return Ok(()) };
        // What this method sees and changes comes after all that the client has sent before it.
        session.client.flush().await;
        let outcome = if frame.method_id() == CHANNEL_CLOSE {
            channel.release(session).await;
            self.channels.remove(&frame.channel);
            session.out.method(frame.channel, CHANNEL_CLOSE_OK, |_| {});
            Ok(())
        } else {
            channel.control(session, method).await
        };
        // The time that this took was not the client's silence.
        (session.now, self.heard_at) = (Instant::now(), Instant::now());
        outcome
    }

    fn connection_frame(&mut self, frame: Frame<'_>) -> Result<(), Ending> {
        let refuse = |exception| Ending::Refused(exception, frame.method_id());
        match frame.kind {
            Kind::Heartbeat => Ok(()),
            Kind::Header | Kind::Body => Err(refuse(Code::UnexpectedFrame.because("content on channel 0"))),
            Kind::Method => match method::read(&frame).map_err(refuse)? {
                AMQPClass::Connection(AMQPMethod::Close(_)) => Err(Ending::Asked),
                AMQPClass::Connection(AMQPMethod::UpdateSecret(_)) => {
                    self.send(AMQPMethod::UpdateSecretOk(connection::UpdateSecretOk {}));
                    Ok(())
                }
                _ => Err(refuse(Code::CommandInvalid.because("unexpected method in connection state running"))),
            },
        }
    }

    fn send(&mut self, method: AMQPMethod) {
        self.session.out.control(0, AMQPClass::Connection(method));
    }

    /// For a channel that is not open, or that the broker has asked to close.
    fn frame_without_channel(&mut self, frame: Frame<'_>) -> Result<(), Exception> {
        let (number, most) = (frame.channel, self.session.terms.channel_max);
        match (self.channels.contains_key(&number), frame.method_id()) {
            // The two closes crossed. The client still owes its answer to ours.
            (true, CHANNEL_CLOSE) => self.session.out.method(number, CHANNEL_CLOSE_OK, |_| {}),
            (_, CHANNEL_CLOSE_OK) => drop(self.channels.remove(&number)),
            (_, CHANNEL_OPEN) if number > most => {
                let detail =
                    format!("number of channels opened ({number}) has reached the negotiated channel_max ({most})");
                return Err(Code::NotAllowed.because(detail));
            }
            (_, CHANNEL_OPEN) => {
                self.channels_opened += 1;
                self.channels.insert(number, Box::new(Channel::new(number, self.channels_opened)));
                self.session.out.control(number, AMQPClass::Channel(channel::AMQPMethod::OpenOk(channel::OpenOk {})));
            }
            // It was sent before the client heard of the close.
            (true, _) => {}
            (false, _) => return Err(Code::ChannelError.because("expected 'channel.open'")),
        }
        Ok(())
    }

    /// Closes the channel, or the connection if the exception calls for that.
    async fn refuse(&mut self, number: u16, exception: Exception, cause: MethodId) -> Result<(), Ending> {
        let Some(channel) = self.channels.get_mut(&number).filter(|_| exception.code.closes_only_its_channel()) else {
            return Err(Ending::Refused(exception, cause));
        };
        tracing::debug!(client = %self.session.client.id(), reason = ?exception.to_string(), "closing an AMQP channel");
        channel.release(&mut self.session).await;
        self.session.out.close(number, &exception, cause);
        Ok(())
    }

    async fn take_events(&mut self) -> Result<(), Ending> {
        let (mut confirming, mut failed_get) = (None, None);
        while self.wants_events()
            && let Some(event) = self.session.client.next_event()
        {
            let session = &mut self.session;
            match event {
                Event::Confirmed(confirmation) => self.confirm(confirmation.strict_verdict().is_ok(), &mut confirming),
                Event::Delivery(id, delivery) => {
                    let channel =
                        session.consumers.get(&id).and_then(|consumer| self.channels.get_mut(&consumer.channel));
                    channel.into_iter().for_each(|channel| channel.deliver(session, id, &delivery));
                }
                Event::Answer(ticket, answer) => {
                    if let Some(get) = session.get.take_if(|get| get.ticket == ticket)
                        && let Some(channel) = self.channels.get_mut(&get.channel)
                    {
                        failed_get = channel.finish_get(session, &get, answer).err().map(|error| (get.channel, error));
                    }
                }
                Event::Ended(id) => self.channels.values_mut().for_each(|channel| channel.queue_ended(session, id)),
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
        let Some(publish) = self.session.unconfirmed.pop_front() else { return };
        if *confirming != Some(publish.channel) {
            self.send_confirms(confirming.replace(publish.channel));
        }
        if let Some(channel) =
            self.channels.get_mut(&publish.channel).filter(|channel| channel.is_still(publish.serial))
        {
            channel.confirm(&mut self.session.out, is_taken);
        }
    }

    fn send_confirms(&mut self, number: Option<u16>) {
        if let Some(channel) = number.and_then(|number| self.channels.get_mut(&number)) {
            channel.send_confirms(&mut self.session.out);
        }
    }

    fn tell_of_alarm(&mut self) {
        let alarm = self.session.client.held_back();
        if std::mem::replace(&mut self.is_blocked, alarm.is_some()) == self.is_blocked {
            return;
        }
        self.heard_at = self.session.now;
        if self.session.terms.client_can("connection.blocked") {
            self.send(alarm.map_or(AMQPMethod::Unblocked(connection::Unblocked {}), |alarm| {
                AMQPMethod::Blocked(connection::Blocked { reason: format!("low on {}", alarm.name()).into() })
            }));
        }
    }

    /// A heartbeat goes out after half an interval of silence, and a client is given up after two (4.2.7).
    fn heartbeats_due(&self) -> Option<(Instant, Instant)> {
        let interval = Duration::from_secs(self.session.terms.heartbeat_seconds.into());
        (!interval.is_zero()).then(|| (self.wrote_at + interval / 2, self.heard_at + interval * 2))
    }

    fn next_due(&self) -> Option<Instant> {
        self.heartbeats_due().map(|(send, hear)| send.min(hear)).into_iter().chain(self.session.first_ack_due).min()
    }

    async fn keep_time(&mut self, is_excused: bool) -> Result<(), Ending> {
        let now = Instant::now();
        self.heard_at = if is_excused { now } else { self.heard_at };
        match self.heartbeats_due() {
            Some((_, hear)) if hear <= now => {
                return Err(io::Error::new(io::ErrorKind::TimedOut, "missed heartbeats").into());
            }
            Some((send, _)) if send <= now => {
                self.session.out.heartbeat();
                self.wrote_at = now;
                self.session.unconfirmed.shrink_to(UNCONFIRMED_KEPT);
            }
            _ => {}
        }
        if self.session.first_ack_due.take_if(|due| *due <= now).is_some() {
            let dues: Vec<_> =
                self.channels.iter().filter_map(|(number, channel)| Some((*number, channel.ack_due()?))).collect();
            self.session.first_ack_due = dues.iter().map(|(_, (due, _))| *due).filter(|due| *due > now).min();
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

    /// Ends the client. One that closes in good order finds, once it has its answer, that all it published is stored and
    /// its exclusive queues are gone.
    async fn finish(mut self, ending: &Ending) -> Output {
        self.session.client.flush().await;
        if let Ending::Lost(_) = ending {
            self.channels.values().for_each(|channel| channel.return_unwritten(&mut self.session));
            return self.session.out;
        }
        for id in std::mem::take(&mut self.session.consumers).into_keys() {
            self.session.client.detach(id).await;
        }
        let mut confirming = None;
        while self.session.client.unconfirmed() > 0 {
            match self.session.client.next_event() {
                Some(Event::Confirmed(outcome)) => self.confirm(outcome.strict_verdict().is_ok(), &mut confirming),
                None if self.session.client.unconfirmed() > 0 => self.session.client.wait().await,
                _ => {}
            }
        }
        // A client that has asked to close takes nothing but the answer to that.
        self.send_confirms(confirming.filter(|_| !matches!(ending, Ending::Asked)));
        self.session.client.close().await;
        self.session.out
    }
}

fn forced(why: Closing) -> Exception {
    Code::ConnectionForced.because(match why {
        Closing::ShuttingDown => "broker forced connection closure with reason 'shutdown'",
        Closing::Failed => "the node has lost its store or its place in the cluster",
        Closing::Kicked => "closed by an administrator",
    })
}
