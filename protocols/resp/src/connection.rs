//! One connection's loop: run what was read, write what is ready, wait.

use std::net::SocketAddr;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{Instant, sleep_until};
use triq_core::{Broker, Closing, Transfer, Wire};

use crate::commands::{self, Run};
use crate::reply::Error;
use crate::request::Parser;
use crate::session::{Entrance, Session};

/// RESP has no handshake, and pools open connections long before they use them. So this runs from the first byte of the
/// first command, or for a stranger until it signs in.
const FIRST_COMMAND_TIMEOUT: Duration = Duration::from_secs(30);
/// All of one request that a stranger can make the server hold.
const STRANGER_BYTES_MAX: usize = 16 << 10;

/// Serves one connection until it ends.
pub async fn serve(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, peer: SocketAddr, broker: Broker) {
    if let Some(limit) = broker.door().refusal {
        let refusal = format!("-ERR max number of clients reached: {limit}\r\n");
        return Box::pin(Wire::new(stream).close(refusal.as_str().into())).await;
    }
    let entrance = Entrance { stranger: broker, peer };
    let broker = Box::pin(entrance.without_credentials()).await;
    let mut connection = Connection {
        session: Session::new(entrance, broker, Box::new(stream)),
        parser: Parser::default(),
        input: BytesMut::new(),
        has_spoken: false,
    };
    let outcome = connection.run().await;
    // The client must not hold anything back while the last replies linger.
    let Session { wire, mut pipeline, client, .. } = connection.session;
    drop(client);
    match outcome {
        Ok(()) => wire.close(std::mem::take(pipeline.output())).await,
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
    async fn run(&mut self) -> std::io::Result<()> {
        let mut first_command_due = None;
        loop {
            let (wants_input, wants_events) = self.work().await;
            let is_stranger = self.session.is_stranger();
            let Session { client, pipeline, is_ending, wire, closing, multi, .. } = &mut self.session;
            client.flush().await;
            if *is_ending && pipeline.is_settled() && !multi.is_running() {
                return Ok(());
            }
            first_command_due = (is_stranger || !self.has_spoken && !self.input.is_empty())
                .then(|| first_command_due.unwrap_or_else(|| Instant::now() + FIRST_COMMAND_TIMEOUT));
            tokio::select! {
                transfer = wire.transfer(&mut self.input, pipeline.output(), wants_input) => {
                    *is_ending |= transfer? == Transfer::Ended;
                }
                () = client.wait(), if wants_events => {}
                why = closing, if !*is_ending => match why {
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
        let session = &mut self.session;
        let mut any = false;
        while session.pipeline.has_room_for_events()
            && let Some(event) = session.client.next_event()
        {
            any = true;
            session.handle(event);
        }
        if session.subscriptions.has_held() && !session.is_amid_reply() {
            session.subscriptions.write_held(session.pipeline.out_of_turn());
        }
        any
    }

    /// Returns whether it stopped for lack of input, rather than to let replies catch up.
    async fn run_commands(&mut self) -> bool {
        let session = &mut self.session;
        let bulk_bytes_max = session.broker.definitions().settings().max_body_bytes as usize;
        while (!session.is_ending || session.multi.is_running())
            && session.pipeline.has_room_for_commands()
            && session.client.has_room()
        {
            let args = match self.parser.parse(&self.input, bulk_bytes_max) {
                Ok(Some(args)) => args,
                Ok(None) if self.input.len() > STRANGER_BYTES_MAX && session.is_stranger() => {
                    session.pipeline.reply().error(&Error::fixed("NOAUTH a request before AUTH may have 16384 bytes"));
                    session.is_ending = true;
                    break;
                }
                Ok(None) => return true,
                Err(error) => {
                    metrics::counter!("triq_protocol_errors_total", "protocol" => "resp").increment(1);
                    session.pipeline.reply().error(&Error::because(format_args!("Protocol error: {error}")));
                    (session.is_ending, session.multi) = (true, commands::Multi::default());
                    break;
                }
            };
            if args.len() > 0 {
                let was_running = session.multi.is_running();
                session.input_bytes = self.input.len();
                let outcome = match commands::admit(session, args) {
                    Ok(None) => Ok(()),
                    Ok(Some((Run::Ahead(run), args))) => match run(session, args) {
                        Err(error) if error == Error::NO_QUEUE => Err(commands::why_no_queue(session, &args[0]).await),
                        outcome => outcome,
                    },
                    Ok(Some((Run::InTurn(run), args))) => run(session, args).await,
                    Ok(Some((Run::Alone(run), args))) if session.pipeline.is_settled() => {
                        session.client.flush().await;
                        run(session, args).await
                    }
                    Ok(Some((Run::Alone(_), _))) => break,
                    Err(error) => Err(error),
                };
                if let Err(error) = outcome {
                    session.pipeline.reply().error(&error);
                    commands::note_failure(session, args);
                }
                if was_running {
                    session.multi.ran_one();
                }
            }
            self.input.advance(self.parser.finish());
            if !session.read_ahead.is_empty() {
                self.input.unsplit(std::mem::take(&mut session.read_ahead));
            }
            if let Some(mut queued) = session.multi.take_released() {
                queued.extend_from_slice(&self.input);
                self.input = queued;
            }
            self.has_spoken = true;
        }
        false
    }
}
