//! One connection's loop: run what was read, write what is ready, wait.

use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{Instant, sleep_until};
use triq_core::{Broker, Closing, Event, Transfer, Wire};

use crate::commands::{self, Run};
use crate::reply::Error;
use crate::request::Parser;
use crate::session::Session;

/// RESP has no handshake, and pools open connections long before they use them. So this runs from the first byte of the
/// first command.
const FIRST_COMMAND_TIMEOUT: Duration = Duration::from_secs(30);

/// Serves one connection until it ends.
pub async fn serve(stream: impl AsyncRead + AsyncWrite + Unpin + Send, peer: SocketAddr, broker: Broker) {
    let mut wire = Wire::new(stream);
    let mut connection = Connection {
        session: Session::new(broker, peer),
        parser: Parser::default(),
        input: BytesMut::new(),
        has_spoken: false,
    };
    match connection.run(&mut wire).await {
        Ok(()) => wire.close(connection.into_output()).await,
        Err(error) => tracing::debug!(%peer, %error, "RESP connection lost"),
    }
}

struct Connection {
    session: Session,
    parser: Parser,
    input: BytesMut,
    has_spoken: bool,
}

impl Connection {
    async fn run(&mut self, wire: &mut Wire<impl AsyncRead + AsyncWrite + Unpin>) -> std::io::Result<()> {
        let mut closing = pin!(self.session.client.closing());
        let mut first_command_due = None;
        loop {
            let (wants_input, wants_events) = self.work().await;
            let Session { client, pipeline, is_ending, .. } = &mut self.session;
            client.flush().await;
            if *is_ending && pipeline.is_settled() {
                return Ok(());
            }
            first_command_due = (!self.has_spoken && !self.input.is_empty())
                .then(|| first_command_due.unwrap_or_else(|| Instant::now() + FIRST_COMMAND_TIMEOUT));
            tokio::select! {
                transfer = wire.transfer(&mut self.input, pipeline.output(), wants_input) => {
                    *is_ending |= transfer? == Transfer::Ended;
                }
                () = client.wait(), if wants_events => {}
                why = &mut closing, if !*is_ending => match why {
                    Closing::ShuttingDown => *is_ending = true,
                    _ => return Ok(()),
                },
                () = async { sleep_until(first_command_due.unwrap_or_else(Instant::now)).await },
                    if first_command_due.is_some() => return Err(std::io::ErrorKind::TimedOut.into()),
            }
        }
    }

    /// Does all that needs no waiting. Returns whether more input, and more events, could be dealt with.
    async fn work(&mut self) -> (bool, bool) {
        loop {
            let wants_input = self.run_commands().await;
            // Events may let in the commands that had to wait.
            if !self.take_events() || wants_input {
                return (wants_input, self.session.pipeline.has_room_for_events());
            }
        }
    }

    /// Returns whether there were any.
    fn take_events(&mut self) -> bool {
        let Session { client, pipeline, .. } = &mut self.session;
        let mut any = false;
        while pipeline.has_room_for_events()
            && let Some(event) = client.next_event()
        {
            any = true;
            match event {
                Event::Confirmed(confirmation) => pipeline.confirmed(confirmation),
                Event::Answer(ticket, answer) => pipeline.answered(ticket, answer),
                // No command makes a consumer or a subscription.
                _ => {}
            }
        }
        any
    }

    /// Returns whether it stopped for lack of input, rather than to let replies catch up.
    async fn run_commands(&mut self) -> bool {
        let session = &mut self.session;
        let bulk_bytes_max = session.broker.definitions().settings().max_body_bytes as usize;
        while !session.is_ending && session.pipeline.has_room_for_commands() && session.client.has_room() {
            let args = match self.parser.parse(&self.input, bulk_bytes_max) {
                Ok(Some(args)) => args,
                Ok(None) => return true,
                Err(error) => {
                    metrics::counter!("triq_protocol_errors_total", "protocol" => "resp").increment(1);
                    session.pipeline.reply().error(&Error::because(format_args!("Protocol error: {error}")));
                    session.is_ending = true;
                    break;
                }
            };
            if args.len() > 0 {
                let outcome = match commands::find(args) {
                    Ok((Run::Ahead(run), args)) => run(session, args),
                    Ok((Run::Alone(run), args)) if session.pipeline.is_settled() => run(session, args).await,
                    Ok((Run::Alone(_), _)) => break,
                    Err(error) => Err(error),
                };
                outcome.unwrap_or_else(|error| session.pipeline.reply().error(&error));
            }
            self.input.advance(self.parser.finish());
            self.has_spoken = true;
        }
        false
    }

    fn into_output(mut self) -> BytesMut {
        std::mem::take(self.session.pipeline.output())
    }
}
