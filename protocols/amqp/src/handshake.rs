//! Opening and closing a connection (AMQP 0-9-1, 2.2.4).

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use amq_protocol::protocol::AMQPClass;
use amq_protocol::protocol::connection::{self, AMQPMethod, StartOk, TuneOk};
use amq_protocol::types::{AMQPValue, FieldTable};
use bytes::{Buf, BytesMut};
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::timeout;
use triq_amqp_model::arguments::Arguments;
use triq_amqp_model::{Code, Exception, table};
use triq_core::{Broker, Credentials, Identity, Protocol, SignInError, Transfer, Wire};

use crate::frame::{Frame, Kind};
use crate::method::{self, CONNECTION_CLOSE, CONNECTION_CLOSE_OK, MethodId};
use crate::output::Output;

const PROTOCOL_HEADER: &[u8] = b"AMQP\0\0\x09\x01";
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const CLOSE_OK_TIMEOUT: Duration = Duration::from_secs(3);
const FRAME_MAX: u32 = 131_072;
const FRAME_MIN: u32 = 4096;
/// The limit on a frame until frame-max is agreed.
pub(crate) const FIRST_FRAME_MAX: usize = 8192;
const HEARTBEAT_SECONDS: u16 = 60;
const CAPABILITIES: [&str; 9] = [
    "publisher_confirms",
    "exchange_exchange_bindings",
    "basic.nack",
    "consumer_cancel_notify",
    "connection.blocked",
    "consumer_priorities",
    "authentication_failure_close",
    "per_consumer_qos",
    "direct_reply_to",
];

/// The limits agreed in the handshake, and what the client said about itself there.
pub(crate) struct Negotiated {
    pub channel_max: u16,
    pub heartbeat_seconds: u16,
    pub mechanism: String,
    pub client_properties: Arguments,
}

impl Negotiated {
    pub(crate) fn client_can(&self, capability: &str) -> bool {
        self.client_properties.get("capabilities").is_some_and(|all| all[capability] == true)
    }

    /// kombu, on py-amqp, expects any server that is not named RabbitMQ to follow the specification: a prefetch that is
    /// not global is shared by the channel, and a change reaches its consumers at once. Celery stalls without that.
    pub(crate) fn expects_prefetch_by_channel(&self) -> bool {
        self.client_properties.get("product").is_some_and(|product| product == "py-amqp")
    }
}

/// Why a connection ends.
pub(crate) enum End {
    /// The stream has ended or failed.
    Lost(io::Error),
    /// The client has asked to close.
    Requested,
    /// The broker closes the connection, because of this exception in this method.
    Refused(Exception, MethodId),
}

impl From<io::Error> for End {
    fn from(error: io::Error) -> Self {
        Self::Lost(error)
    }
}

impl From<Exception> for End {
    fn from(exception: Exception) -> Self {
        Self::Refused(exception, (0, 0))
    }
}

/// A connection's socket, and what it has read but not dealt with.
pub(crate) struct Socket<S> {
    pub wire: Wire<S>,
    pub input: BytesMut,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Socket<S> {
    pub(crate) async fn open(
        &mut self,
        out: &mut Output,
        broker: &Broker,
        peer: SocketAddr,
    ) -> Result<(Broker, Identity, Negotiated), End> {
        timeout(HANDSHAKE_TIMEOUT, self.negotiate(out, broker, peer)).await.map_err(io::Error::from)?
    }

    async fn negotiate(
        &mut self,
        out: &mut Output,
        broker: &Broker,
        peer: SocketAddr,
    ) -> Result<(Broker, Identity, Negotiated), End> {
        while self.input.len() < PROTOCOL_HEADER.len() {
            self.read_more(out).await?;
        }
        if self.input.split_to(PROTOCOL_HEADER.len()) != PROTOCOL_HEADER {
            out.bytes.extend_from_slice(PROTOCOL_HEADER);
            return Err(io::Error::new(io::ErrorKind::InvalidData, "not an AMQP 0-9-1 header").into());
        }
        let unexpected = |method| Code::CommandInvalid.because(format_args!("expected 'connection.{method}'"));

        out.control(0, AMQPClass::Connection(AMQPMethod::Start(start(broker.listener().certified.is_some()))));
        let AMQPMethod::StartOk(start_ok) = self.next_method(out).await? else {
            return Err(unexpected("start_ok").into());
        };
        broker.listener().refusal.map_or(Ok(()), |limit| Err(Code::NotAllowed.because(limit)))?;
        let (credentials, client_properties) =
            (credentials(&start_ok)?, method::arguments(&start_ok.client_properties)?);
        let name = client_properties.get("connection_name").and_then(Value::as_str).filter(|name| !name.is_empty());
        let user = broker.sign_in_as(name.unwrap_or_default(), credentials, Protocol::Amqp, peer).await;
        let user = user.map_err(|refusal| match refusal.into() {
            SignInError::Barred => Code::AccessRefused.because(refusal),
            SignInError::Missing | SignInError::Wrong => login_refused(&start_ok),
        })?;
        let username =
            user.user().map(|user| user.name.as_str()).or(credentials.username).unwrap_or_default().to_owned();

        let most_channels = broker.settings().amqp.channel_max.get();
        let tune = connection::Tune { channel_max: most_channels, frame_max: FRAME_MAX, heartbeat: HEARTBEAT_SECONDS };
        out.control(0, AMQPClass::Connection(AMQPMethod::Tune(tune)));
        let AMQPMethod::TuneOk(tune_ok) = self.next_method(out).await? else {
            return Err(unexpected("tune_ok").into());
        };
        let TuneOk { channel_max, frame_max, heartbeat } = tune_ok;
        let channel_max = agree("channel_max", channel_max, 1, most_channels)?;
        out.frame_max = agree("frame_max", frame_max, FRAME_MIN, FRAME_MAX)? as usize;

        let AMQPMethod::Open(open) = self.next_method(out).await? else { return Err(unexpected("open").into()) };
        let vhost = String::from(open.virtual_host);
        let not_allowed = |why: String| End::Refused(Code::NotAllowed.because(why), (10, 40));
        if !broker.topology().has_vhost(&vhost) {
            return Err(not_allowed(format!("vhost {vhost} not found")));
        }
        user.prepare_to_enter(&vhost).await;
        let entered = user.enter(&vhost, name);
        let broker =
            entered.map_err(|_| not_allowed(format!("access to vhost '{vhost}' refused for user '{username}'")))?;
        let has_room = broker.check_connection_limit(&vhost).await;
        has_room.map_err(|limit| {
            not_allowed(format!("access to vhost '{vhost}' refused for user '{username}': {limit}"))
        })?;
        out.control(0, AMQPClass::Connection(AMQPMethod::OpenOk(connection::OpenOk {})));

        let (name, username, peer) = (name.map(String::from), Some(username), Some(peer));
        let identity = Identity { vhost, name, username, peer, ..Identity::new(Protocol::Amqp) };
        let mechanism = start_ok.mechanism.into();
        Ok((broker, identity, Negotiated { channel_max, heartbeat_seconds: heartbeat, mechanism, client_properties }))
    }

    async fn read_more(&mut self, out: &mut Output) -> io::Result<()> {
        match self.wire.transfer(&mut self.input, &mut out.bytes, true).await? {
            Transfer::Ended => Err(io::ErrorKind::UnexpectedEof.into()),
            Transfer::Read | Transfer::Wrote => Ok(()),
        }
    }

    /// Gives frames to `pick` until it wants one.
    async fn next<T>(&mut self, out: &mut Output, pick: impl Fn(Frame<'_>) -> Option<T>) -> Result<T, End> {
        loop {
            let mut rest = &self.input[..];
            let Some(frame) = Frame::take(&mut rest, out.frame_max)? else {
                self.read_more(out).await?;
                continue;
            };
            let (picked, used) = (pick(frame), self.input.len() - rest.len());
            self.input.advance(used);
            if let Some(picked) = picked {
                return Ok(picked);
            }
        }
    }

    async fn next_method(&mut self, out: &mut Output) -> Result<AMQPMethod, End> {
        let pick = |frame: Frame<'_>| match (frame.kind, frame.channel) {
            (Kind::Heartbeat, 0) => None,
            (Kind::Method, 0) => Some(method::read(&frame)),
            _ => Some(Err(Code::UnexpectedFrame.because("the connection is not open yet"))),
        };
        match self.next(out, pick).await?? {
            AMQPClass::Connection(AMQPMethod::Close(_)) => Err(End::Requested),
            AMQPClass::Connection(method) => Ok(method),
            _ => Err(Code::CommandInvalid.because("the connection is not open yet").into()),
        }
    }

    pub(crate) async fn close(mut self, mut out: Output, end: End, peer: SocketAddr) {
        match end {
            End::Lost(error) => tracing::debug!(%peer, %error, "AMQP connection lost"),
            End::Requested => out.method(0, CONNECTION_CLOSE_OK, |_| {}),
            End::Refused(exception, method) => {
                if exception.code != Code::ConnectionForced {
                    metrics::counter!("triq_protocol_errors_total", "protocol" => "amqp").increment(1);
                }
                tracing::debug!(%peer, reason = ?exception.to_string(), "closing an AMQP connection");
                out.close(0, &exception, method);
                let is_close = |frame: Frame<'_>| {
                    Some(frame.method_id()).filter(|id| [CONNECTION_CLOSE, CONNECTION_CLOSE_OK].contains(id))
                };
                if let Ok(Ok(CONNECTION_CLOSE)) = timeout(CLOSE_OK_TIMEOUT, self.next(&mut out, is_close)).await {
                    out.method(0, CONNECTION_CLOSE_OK, |_| {});
                }
            }
        }
        self.wire.close(out.bytes).await;
    }
}

fn start(has_certificate: bool) -> connection::Start {
    let (mut server_properties, mut capabilities) = (FieldTable::default(), FieldTable::default());
    for capability in CAPABILITIES {
        capabilities.insert(capability.into(), AMQPValue::Boolean(true));
    }
    server_properties.insert("capabilities".into(), AMQPValue::FieldTable(capabilities));
    for (name, value) in [
        ("product", "triq"),
        ("version", triq_amqp_model::RABBITMQ_VERSION),
        ("triq_version", env!("CARGO_PKG_VERSION")),
        ("platform", "Rust"),
        ("cluster_name", "triq"),
    ] {
        server_properties.insert(name.into(), AMQPValue::LongString(value.into()));
    }
    let mechanisms = if has_certificate { "PLAIN AMQPLAIN EXTERNAL" } else { "PLAIN AMQPLAIN" };
    let (mechanisms, locales) = (mechanisms.into(), "en_US".into());
    connection::Start { version_major: 0, version_minor: 9, server_properties, mechanisms, locales }
}

fn login_refused(start_ok: &StartOk) -> Exception {
    Code::AccessRefused
        .because(format_args!("Login was refused using authentication mechanism {}.", start_ok.mechanism))
}

fn credentials(start_ok: &StartOk) -> Result<Credentials<'_>, Exception> {
    let response = start_ok.response.as_bytes();
    let (name, password) = match start_ok.mechanism.as_str() {
        "PLAIN" => {
            // The identity to act as, the name and the password (RFC 4616).
            let mut fields = response.splitn(3, |byte| *byte == 0).skip(1);
            (fields.next(), fields.next())
        }
        "AMQPLAIN" => {
            ["LOGIN", "PASSWORD"].map(|name| table::get(response, name).and_then(table::Field::as_string)).into()
        }
        "EXTERNAL" => return Ok(Credentials::default()),
        _ => (None, None),
    };
    let name = name.and_then(|name| str::from_utf8(name).ok()).ok_or_else(|| login_refused(start_ok))?;
    Ok(Credentials { username: Some(name), password })
}

/// Zero is a client's way of asking for no limit of its own.
fn agree<T: Copy + Default + Ord + std::fmt::Display>(name: &str, asked: T, least: T, most: T) -> Result<T, Exception> {
    let problem = match asked {
        _ if asked == T::default() => return Ok(most),
        _ if asked < least => format!("lower than the minimum allowed value ({least})"),
        _ if asked > most => format!("higher than the maximum allowed value ({most})"),
        _ => return Ok(asked),
    };
    Err(Code::NotAllowed.because(format_args!("negotiated {name} = {asked} is {problem}")))
}
