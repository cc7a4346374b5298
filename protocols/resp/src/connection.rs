//! [`Connection`]: one connection's loop, which runs commands and writes their replies.
//!
//! Every adapter's loop has the same steps: `process` (`handle_input`, then `handle_events`), `flush` and `wait`, and
//! at last `close`.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{Instant, sleep_until};
use triq_core::{Attendance, Broker, Client, ClientId, Closing, Departure, Transfer, Wire, WireOptions};

use crate::commands::{self, Run, Turn};
use crate::reply::Error;
use crate::request::Parser;
use crate::state::{ConnectionState, Origin};

/// RESP has no handshake, and pools open connections long before they use them. So this time-out runs from the first
/// byte of the first command. A client that has to sign in must do so within it, from the time it connects.
const FIRST_COMMAND_TIMEOUT: Duration = Duration::from_secs(30);
/// The largest request that is buffered for a client that has not signed in.
const UNAUTHENTICATED_BYTES_MAX: usize = 16 << 10;

/// Serves one connection until it ends.
pub async fn serve(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, peer: SocketAddr, broker: Broker) {
    serve_with(stream, peer, broker, WireOptions::default()).await;
}

/// As [`serve`], with what the listener has for the connection.
pub async fn serve_with(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    peer: SocketAddr,
    broker: Broker,
    options: WireOptions,
) {
    if let Some(limit) = broker.listener().refusal {
        let refusal = format!("-ERR max number of clients reached: {limit}\r\n");
        return Box::pin(Wire::new(stream).close(refusal.as_str().into())).await;
    }
    let origin = Origin { unauthenticated: broker, peer };
    let login = Box::pin(origin.without_credentials()).await;
    if let Err(Error(refusal)) = login.check_connection_limit().await {
        return Box::pin(Wire::new(stream).close(format!("-{refusal}\r\n").as_str().into())).await;
    }
    let mut connection = Connection {
        state: ConnectionState::new(origin, login, Wire::with_options(Box::new(stream), options)),
        parser: Parser::default(),
        input: BytesMut::new(),
        has_run_a_command: false,
        first_command_due: None,
        announced: Announced::default(),
    };
    let Err(end) = connection.run().await;
    Box::pin(connection.close(end)).await;
}

/// Why a connection ends.
enum End {
    /// The client has quit or finished sending, or the broker has ended the connection. Replies are still written.
    Finished,
    /// The stream has failed, or the client took too long.
    Lost(io::Error),
}

struct Connection {
    state: ConnectionState,
    parser: Parser,
    input: BytesMut,
    has_run_a_command: bool,
    first_command_due: Option<Instant>,
    announced: Announced,
}

/// The client that events have told of. A connection gets another with each user and database, and has none until it
/// has signed in and sent a command, so that a probe of the port is not announced.
#[derive(Default)]
struct Announced(Option<(ClientId, Attendance)>);

impl Announced {
    fn follow(&mut self, broker: &Broker, client: &Client) {
        if self.0.as_ref().is_none_or(|(announced, _)| *announced != client.id()) {
            self.0.take().into_iter().for_each(|(_, earlier)| drop(earlier.end(Departure::Normal)));
            self.0 = broker.role().map(|_| (client.id(), broker.announce(client)));
        }
    }
}

impl Connection {
    async fn run(&mut self) -> Result<Infallible, End> {
        loop {
            let wants_input = self.process().await;
            if self.has_run_a_command {
                self.announced.follow(&self.state.broker, &self.state.client);
            }
            self.flush().await?;
            self.wait(wants_input).await?;
        }
    }

    /// Does all that needs no waiting for the socket. Returns whether there is room for more input.
    async fn process(&mut self) -> bool {
        self.state.broker.forget_old_answers();
        loop {
            let needs_input = self.handle_input().await;
            commands::save(&mut self.state).await;
            // Events may let in the commands that had to wait.
            if !self.handle_events() || needs_input {
                return needs_input;
            }
        }
    }

    /// Ends the loop if the connection is ending and owes no more replies.
    async fn flush(&mut self) -> Result<(), End> {
        let ConnectionState { client, pipeline, is_ending, multi, .. } = &mut self.state;
        client.flush().await;
        if *is_ending && pipeline.is_settled() && !multi.is_running() { Err(End::Finished) } else { Ok(()) }
    }

    async fn wait(&mut self, wants_input: bool) -> Result<(), End> {
        let due = (self.state.needs_auth() || !self.has_run_a_command && !self.input.is_empty())
            .then(|| self.first_command_due.unwrap_or_else(|| Instant::now() + FIRST_COMMAND_TIMEOUT));
        self.first_command_due = due;
        // A client that has not signed in is cut off long before its request is large, and gets no reservation.
        let announced_bytes = if self.state.needs_auth() { 0 } else { self.parser.announced_bytes() };
        let ConnectionState { client, pipeline, is_ending, wire, closing, multi, reporter, .. } = &mut self.state;
        wire.announce(announced_bytes);
        wire.watch_for_close(client.held_back().is_some());
        let wants_events = pipeline.has_room_for_events();
        tokio::select! {
            transfer = wire.transfer(&mut self.input, pipeline.output(), wants_input) => {
                *is_ending |= transfer.map_err(End::Lost)? == Transfer::Ended;
                // The rest of an `EXEC` would keep the connection until the alarm ends.
                if *is_ending && multi.is_running() && client.held_back().is_some() {
                    return Err(End::Finished);
                }
            }
            () = client.wait(), if wants_events => {}
            () = reporter.asked() => commands::answer_questions(&self.state),
            why = closing, if !*is_ending => match why {
                Closing::ShuttingDown => *is_ending = true,
                _ => return Err(End::Finished),
            },
            () = async { sleep_until(due.unwrap_or_else(Instant::now)).await }, if due.is_some() => {
                return Err(End::Lost(io::ErrorKind::TimedOut.into()));
            }
        }
        Ok(())
    }

    async fn close(self, end: End) {
        let ConnectionState { wire, mut pipeline, client, origin, .. } = self.state;
        // The client lets go of its queues now, since writing the last replies may take long.
        drop(client);
        if let Some((_, attendance)) = self.announced.0 {
            // Most clients leave by closing their socket, so that is as normal as `QUIT`.
            let own = if let End::Finished = end { Departure::Normal } else { Departure::ConnectionLost };
            let why = attendance.dismissal().unwrap_or(own);
            attendance.end(why).await;
        }
        match end {
            End::Finished => wire.close(std::mem::take(pipeline.output())).await,
            End::Lost(error) => tracing::debug!(peer = %origin.peer, %error, "RESP connection lost"),
        }
    }

    /// Turns the broker's events into replies. Returns whether there were any.
    fn handle_events(&mut self) -> bool {
        let state = &mut self.state;
        let mut any = false;
        while state.pipeline.has_room_for_events()
            && let Some(event) = state.client.next_event()
        {
            any = true;
            state.handle_event(event);
        }
        if state.subscriptions.has_held() && !state.is_amid_reply() {
            state.subscriptions.write_held(state.pipeline.out_of_turn());
        }
        any
    }

    /// Returns whether it stopped for lack of input, rather than to let replies catch up.
    async fn handle_input(&mut self) -> bool {
        let (state, mut rounds) = (&mut self.state, 0);
        let bulk_bytes_max = state.broker.settings().max_body_bytes as usize;
        while (!state.is_ending || state.multi.is_running())
            && state.pipeline.has_room_for_commands()
            && (state.client.has_room() || state.wire.is_receiving_large())
        {
            if state.client.has_full_batch() {
                Box::pin(state.client.flush_early()).await;
            }
            let args = match self.parser.parse(&self.input, bulk_bytes_max) {
                Ok(Some(args)) => args,
                Ok(None) if self.input.len() > UNAUTHENTICATED_BYTES_MAX && state.needs_auth() => {
                    state.pipeline.reply().error(&Error::fixed("NOAUTH a request before AUTH may have 16384 bytes"));
                    state.is_ending = true;
                    break;
                }
                Ok(None) => return true,
                Err(error) => {
                    commands::save(state).await;
                    metrics::counter!("triq_protocol_errors_total", "protocol" => "resp").increment(1);
                    state.pipeline.reply().error(&Error::because(format_args!("Protocol error: {error}")));
                    (state.is_ending, state.multi) = (true, commands::Multi::default());
                    break;
                }
            };
            if args.len() > 0 {
                // The command may block for as long as the connection lasts.
                self.announced.follow(&state.broker, &state.client);
                if state.unsaved.must_precede(args) {
                    commands::save(state).await;
                }
                let was_running = state.multi.is_running();
                state.input_bytes = self.input.len();
                let decided = match was_running {
                    true => Box::pin(commands::next_in_exec(state, &self.input)).await,
                    false => Turn::Run,
                };
                let admitted = match decided {
                    Turn::Run => commands::admit(state, args),
                    Turn::Answered => Ok(None),
                    Turn::AwaitsReplies => break,
                };
                let outcome = match admitted {
                    Ok(None) => Ok(()),
                    Ok(Some((Run::Ahead(run), args))) => match run(state, args) {
                        Err(error) if error == Error::NO_QUEUE => Err(commands::why_no_queue(state, &args[0]).await),
                        outcome => outcome,
                    },
                    Ok(Some((Run::InTurn(run), args))) => run(state, args).await,
                    Ok(Some((Run::Alone(run), args))) if state.pipeline.is_settled() => {
                        state.client.flush().await;
                        run(state, args).await
                    }
                    Ok(Some((Run::Alone(_), _))) => break,
                    Err(error) => Err(error),
                };
                if let Err(error) = outcome {
                    // A command that fails has given no reply, so it can run again with the authoriser's answers.
                    if error.is_denial() && Box::pin(state.broker.ask_authorizer(&mut rounds)).await {
                        continue;
                    }
                    commands::save(state).await;
                    state.pipeline.reply().error(&error);
                    commands::note_failure(state, args);
                }
                if was_running {
                    state.multi.ran_one();
                }
            }
            let request_bytes = self.parser.finish();
            self.input.advance(request_bytes);
            state.wire.finish_request(request_bytes, &mut self.input);
            if !state.read_ahead.is_empty() {
                self.input.unsplit(std::mem::take(&mut state.read_ahead));
            }
            if let Some(mut queued) = state.multi.take_released() {
                queued.extend_from_slice(&self.input);
                self.input = queued;
            }
            (self.has_run_a_command, rounds) = (true, 0);
        }
        false
    }
}
