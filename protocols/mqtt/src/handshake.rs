//! From a connection's first byte to its CONNACK (3.1, 3.2).

use std::net::SocketAddr;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite};
use triq_core::access::SignInRefusal;
use triq_core::session::{Destination, OpenError, Session, SessionError, SessionOptions, Will};
use triq_core::{
    Broker, Credentials, DeferredInput, Denied, Identity, Message, Protocol, Settings, SignInError, Throttle, Transfer,
    Wire,
};

use crate::aliases::{InboundAliases, OutboundAliases};
use crate::codec::encode::Encoder;
use crate::codec::{self, Code, Connect, Fault, Packet, PropertyWriter, Version, property};
use crate::connection::{Connection, Socket};
use crate::inbound;
use crate::state::{ConnectionState, Limits};

/// The most that a client can make the server buffer before it has signed in. Each of a CONNECT's fields is at most 64
/// KiB.
const CONNECT_BYTES_MAX: usize = 1 << 20;
/// What a packet may hold besides its body, unless `mqtt.max_packet_size` says otherwise.
const OVERHEAD_BYTES: usize = 1 << 20;
/// The Receive Maximum of a client that states none.
const DEFAULT_WINDOW: u16 = 32;

impl From<SessionError> for Fault {
    fn from(error: SessionError) -> Self {
        match error {
            SessionError::TakenOver => Self::new(Code::TAKEN_OVER, "another connection has this client identifier"),
            SessionError::Unavailable => Self::new(Code::IMPLEMENTATION_SPECIFIC, "the store is unavailable"),
            SessionError::Denied(denied) => denied.into(),
        }
    }
}

impl From<Denied> for Fault {
    fn from(denied: Denied) -> Self {
        let why = match denied {
            Denied::Session => "the client identifier is another user's",
            Denied::Vhost => "no permission in the virtual host",
            _ => "no write permission for the will",
        };
        Self::new(Code::NOT_AUTHORIZED, why)
    }
}

impl From<SignInError> for Fault {
    fn from(error: SignInError) -> Self {
        match error {
            SignInError::Missing => Self::new(Code::NOT_AUTHORIZED, "credentials are needed"),
            SignInError::Wrong => Self::new(Code::BAD_CREDENTIALS, "the user name or the password is wrong"),
            SignInError::Barred => Self::new(Code::CONNECTION_RATE_EXCEEDED, "too many sign-ins have failed"),
        }
    }
}

impl From<SignInRefusal> for Fault {
    fn from(refusal: SignInRefusal) -> Self {
        match refusal {
            SignInRefusal::Banned => Self::new(Code::BANNED, "the client is banned"),
            refusal => SignInError::from(refusal).into(),
        }
    }
}

pub(crate) async fn accept<S>(wire: Wire<S>, peer: SocketAddr, broker: Broker) -> Option<Box<Connection<S>>>
where
    S: AsyncRead + AsyncWrite + Unpin,
{
    static LOG: Throttle = Throttle::new();
    let mut socket = Socket { wire, input: BytesMut::new(), output: BytesMut::new() };
    // A client whose version is unknown is answered as the specification that most clients follow says.
    let mut encoder = Encoder::new(Version::V311);
    match read_connect(&mut socket, &mut encoder, peer, &broker).await {
        Ok(Some((state, keep_alive))) => return Some(Box::new(Connection::new(socket, state, keep_alive))),
        Ok(None) => {}
        Err(fault) => {
            if let Some(held_back) = LOG.allow(broker.now()) {
                tracing::info!(%peer, %fault, held_back, "refused an MQTT connection");
            }
            encoder.refuse_connection(&mut socket.output, fault);
            socket.wire.close(socket.output).await;
        }
    }
    None
}

/// Waits for the CONNECT and opens its session. `None` if the client went away or took too long.
async fn read_connect<S: AsyncRead + AsyncWrite + Unpin>(
    socket: &mut Socket<S>,
    encoder: &mut Encoder,
    peer: SocketAddr,
    broker: &Broker,
) -> Result<Option<(ConnectionState, Option<Duration>)>, Fault> {
    let settings = broker.settings();
    let deadline = tokio::time::sleep(Duration::from_millis(settings.mqtt.idle_timeout.ms()));
    let mut deadline = std::pin::pin!(deadline);
    let bytes_max = CONNECT_BYTES_MAX.min(limits(&settings).packet_bytes);
    loop {
        if let Some(version) = codec::connect_version(&socket.input)? {
            encoder.version = version;
            if let Some(frame) = codec::frame(&socket.input, bytes_max)?
                && let Packet::Connect(connect) = frame.packet(version)?
            {
                let (bytes, opened) = (frame.bytes, open(&connect, encoder, peer, broker, &mut socket.output).await?);
                socket.input.advance(bytes);
                return Ok(Some(opened));
            }
        }
        tokio::select! {
            moved = socket.wire.transfer(&mut socket.input, &mut socket.output, true) => {
                if !matches!(moved, Ok(Transfer::Read)) {
                    tracing::debug!(%peer, outcome = ?moved, "an MQTT connection ended before its CONNECT");
                    return Ok(None);
                }
            }
            () = &mut deadline => return Ok(None),
        }
    }
}

fn limits(settings: &Settings) -> Limits {
    let mqtt = &settings.mqtt;
    let for_any_body = settings.max_body_bytes as usize + OVERHEAD_BYTES;
    Limits {
        packet_bytes: mqtt
            .max_packet_size
            .0
            .map_or(for_any_body, |size| size.0 as usize)
            .min(codec::REMAINING_BYTES_MAX),
        topic_levels: mqtt.max_topic_levels.get(),
        qos: mqtt.max_qos_allowed,
        retain: mqtt.retain_available,
        unfinished_publishes: mqtt.receive_maximum.get(),
    }
}

pub(crate) fn packet_bytes_max(settings: &Settings) -> usize {
    limits(settings).packet_bytes
}

async fn open(
    connect: &Connect<'_>,
    encoder: &mut Encoder,
    peer: SocketAddr,
    broker: &Broker,
    output: &mut BytesMut,
) -> Result<(ConnectionState, Option<Duration>), Fault> {
    let (settings, version, asked) = (broker.settings(), encoder.version, &connect.properties);
    let (mqtt, limits) = (&settings.mqtt, limits(&settings));
    encoder.packet_bytes_max = asked.maximum_packet_size.map_or(usize::MAX, |bytes| bytes as usize);
    encoder.explains = asked.wants_problem_information.unwrap_or(true);
    broker.listener().refusal.map_or(Ok(()), |limit| Err(Fault::new(Code::QUOTA_EXCEEDED, limit)))?;
    Fault::new(Code::BAD_AUTHENTICATION_METHOD, "no authentication method is supported")
        .when(asked.authentication_method.is_some())?;
    Fault::new(Code::CLIENT_ID_INVALID, "the client identifier is longer than mqtt.max_clientid_len")
        .when(connect.client_id.len() > mqtt.max_clientid_len.into())?;
    // Before MQTT 5 a client is not told the identifier that it is given, so it could never resume.
    Fault::new(Code::CLIENT_ID_INVALID, "a client identifier is needed").when(
        connect.client_id.is_empty() && (version == Version::V31 || version == Version::V311 && !connect.clean_start),
    )?;
    let name = if connect.client_id.is_empty() { Session::unique_name() } else { connect.client_id.into() };
    let credentials = Credentials { username: connect.username, password: connect.password };
    let user = broker.sign_in_as(&name, credentials, Protocol::Mqtt, peer).await?;
    user.prepare_to_enter(user.default_vhost()).await;
    let broker = &user.enter(user.default_vhost(), Some(&name))?;
    let has_room = broker.check_connection_limit(broker.default_vhost()).await;
    has_room.map_err(|_| Fault::new(Code::QUOTA_EXCEEDED, "the virtual host's connection limit is reached"))?;
    let will = will(connect, &name, limits, broker)?;
    let expiry_s = match (version, &mqtt.session_expiry_interval.0) {
        (Version::V5, _) => asked.session_expiry_s.unwrap_or(0),
        _ if connect.clean_start => 0,
        (_, span) => span.as_ref().and_then(|span| span.ms().div_ceil(1000).try_into().ok()).unwrap_or(u32::MAX),
    };
    let imposed_keep_alive = mqtt.server_keepalive.0.filter(|_| version == Version::V5);
    let keep_alive_s = imposed_keep_alive.unwrap_or(connect.keep_alive_s);
    let options = SessionOptions {
        identity: Identity {
            protocol_version: version as u8,
            vhost: broker.default_vhost().into(),
            name: Some(name),
            username: user.user().map(|user| user.name.as_str()).or(connect.username).map(String::from),
            peer: Some(peer),
            ..Identity::new(Protocol::Mqtt)
        },
        is_name_unique: connect.client_id.is_empty(),
        clean_start: connect.clean_start,
        expiry_s,
        window: asked.receive_maximum.unwrap_or(DEFAULT_WINDOW),
        keep_alive_s,
        will,
    };
    let (session, resumed) = Session::try_open(broker, options).await.map_err(|error| match error {
        OpenError::Session(SessionError::Denied(denied)) => denied.into(),
        OpenError::Session(error) => Fault { code: Code::SERVER_UNAVAILABLE, ..error.into() },
        _ => Fault::new(Code::QUOTA_EXCEEDED, "there are too many persistent sessions (mqtt.max_sessions)"),
    })?;

    let mut granted = capabilities(&settings, limits);
    imposed_keep_alive.inspect(|seconds| granted.fixed(property::SERVER_KEEP_ALIVE, seconds.to_be_bytes()));
    if connect.client_id.is_empty() {
        granted.binary(property::ASSIGNED_CLIENT_ID, session.client_id().as_bytes());
    }
    encoder.accept_connection(output, resumed, &granted);
    let keep_alive = Duration::from_secs_f64(f64::from(keep_alive_s) * mqtt.keepalive_multiplier);
    let state = ConnectionState {
        client_id: session.client_id().into(),
        session,
        broker: broker.clone(),
        deferred: DeferredInput::default(),
        encoder: *encoder,
        limits,
        is_paused: false,
        is_bridge: connect.is_bridge,
        may_outlast_connection: expiry_s > 0,
        inbound_aliases: InboundAliases::new(mqtt.max_topic_alias),
        outbound_aliases: OutboundAliases::new(asked.topic_alias_maximum.unwrap_or(0)),
    };
    Ok((state, (keep_alive_s > 0).then_some(keep_alive)))
}

fn will(connect: &Connect<'_>, client_id: &str, limits: Limits, broker: &Broker) -> Result<Option<Will>, Fault> {
    let Some(will) = &connect.will else { return Ok(None) };
    limits.check(will)?;
    let settings = broker.settings();
    let destination = Destination::parse(will.topic, &settings, || broker.now()).filter(|it| it.delay_s.is_none());
    let destination = destination.ok_or(Fault::new(Code::TOPIC_INVALID, "the will's topic is not valid"))?;
    let message = inbound::with_parts(will, &destination, client_id, &settings, Message::new);
    Ok(Some(Will { message, delay_s: will.properties.as_ref().and_then(|it| it.will_delay_s).unwrap_or(0) }))
}

/// What a CONNACK leaves out, the client takes to be without limit or available (3.2.2.3).
fn capabilities(settings: &Settings, limits: Limits) -> PropertyWriter {
    let (mqtt, mut granted) = (&settings.mqtt, PropertyWriter::default());
    granted.fixed(property::RECEIVE_MAXIMUM, limits.unfinished_publishes.to_be_bytes());
    granted.fixed(property::MAXIMUM_PACKET_SIZE, (limits.packet_bytes as u32).to_be_bytes());
    granted.fixed(property::TOPIC_ALIAS_MAXIMUM, mqtt.max_topic_alias.to_be_bytes());
    if limits.qos < 2 {
        granted.fixed(property::MAXIMUM_QOS, [limits.qos]);
    }
    for (id, available) in [
        (property::RETAIN_AVAILABLE, limits.retain),
        (property::WILDCARDS_AVAILABLE, mqtt.wildcard_subscription),
        (property::SHARED_AVAILABLE, mqtt.shared_subscription),
    ] {
        if !available {
            granted.fixed(id, [0]);
        }
    }
    granted
}
