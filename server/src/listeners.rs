//! The sockets that clients connect to, and what comes before a connection's own protocol: a PROXY header, and TLS.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::{Instant, timeout_at};
use tokio_util::task::TaskTracker;
use triq_core::access::Anonymous;
use triq_core::{Broker, Clock, InputAllowance, ListenerInfo, Throttle, WireOptions};
use triq_http::BrokerSlot;

use crate::admission::{ListenerLimits, Permit};
use crate::config::{ListenerConfig, Service};
use crate::socket::Socket;
use crate::tls::Acceptor;
use crate::{Failure, proxy};

const BACKLOG: u32 = 4096;
/// The pause after a failed accept, as when file descriptors have run out. Trying again at once would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// The time allowed for the PROXY header and the TLS handshake together.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Listener {
    pub config: ListenerConfig,
    socket: TcpListener,
    tls: Option<Arc<Acceptor>>,
    anonymous: Anonymous,
}

/// A TLS acceptor for each listener that has TLS. Listeners with the same options share one.
pub(crate) fn acceptors(wanted: &[ListenerConfig]) -> Result<Vec<Arc<Acceptor>>, String> {
    let mut acceptors: Vec<Arc<Acceptor>> = Vec::new();
    for options in wanted.iter().filter_map(|wanted| wanted.tls.as_ref()) {
        if !acceptors.iter().any(|acceptor| acceptor.is_for(options)) {
            acceptors.push(Acceptor::new(options.clone())?.into());
        }
    }
    Ok(acceptors)
}

/// Binds all or none, so that a port in use stops start-up before any client is served.
pub(crate) fn bind_all(
    wanted: &[ListenerConfig],
    acceptors: &[Arc<Acceptor>],
    allow_anonymous: bool,
) -> Result<Vec<Listener>, Failure> {
    let listen = |wanted: &ListenerConfig| {
        let anonymous = match wanted.is_on_loopback() {
            _ if allow_anonymous => Anonymous::Anyone,
            true => Anonymous::Local,
            false => Anonymous::Nobody,
        };
        let tls = wanted.tls.as_ref().and_then(|options| acceptors.iter().find(|it| it.is_for(options))).cloned();
        Ok(Listener { socket: bind(&wanted.asked_by, wanted.address)?, config: wanted.clone(), tls, anonymous })
    };
    wanted.iter().map(listen).collect()
}

pub(crate) fn bind(asked_by: &str, address: SocketAddr) -> Result<TcpListener, Failure> {
    let bind = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        // A restart must not have to wait for the last run's connections to time out.
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    bind().map_err(|error: io::Error| format!("cannot listen on {address} ({asked_by}): {error}").into())
}

pub(crate) async fn accept(socket: &TcpListener) -> (TcpStream, SocketAddr) {
    static LOG: Throttle = Throttle::new();
    loop {
        match socket.accept().await {
            Ok((stream, peer)) => {
                // Adapters gather their own writes. Without these options a connection still works, if less well.
                let keep_alive = rustix::net::sockopt::set_socket_keepalive(&stream, true).map_err(io::Error::from);
                if let Err(error) = stream.set_nodelay(true).and(keep_alive) {
                    tracing::debug!(%peer, %error, "cannot set a socket's options");
                }
                return (stream, peer);
            }
            Err(error) => {
                if LOG.allow(Clock::System.now()).is_some() {
                    tracing::warn!(%error, "cannot accept a connection");
                }
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

/// What a listener hands its connections to.
#[derive(Clone)]
pub(crate) struct Adapters {
    pub slot: BrokerSlot,
    pub http: triq_http::Service,
    pub allowance: InputAllowance,
    /// The connections' tasks, which a shutdown waits for.
    pub connections: TaskTracker,
}

impl Listener {
    pub(crate) fn announce(&self) {
        if let Ok(address) = self.socket.local_addr() {
            let tls = if self.tls.is_some() { "-tls" } else { "" };
            tracing::info!("listening for {}{tls} on {address}", self.config.service.flag());
        }
    }

    /// HTTP answers even while there is no broker, for the sake of the probes. Other clients wait in the backlog.
    pub(crate) async fn run(self, mut adapters: Adapters, listener_limits: ListenerLimits) {
        let (service, is_proxied, anonymous) = (self.config.service, self.config.is_proxied, self.anonymous);
        loop {
            let (stream, peer) = accept(&self.socket).await;
            let broker = match service {
                Service::Http => None,
                _ => match adapters.slot.wait_for(Result::is_ok).await {
                    Ok(broker) => broker.clone().ok(),
                    Err(_) => return,
                },
            };
            let Some(permit) = listener_limits.admit() else { continue };
            let (stream, mut options) = (Socket::new(stream), WireOptions::default());
            (options.allowance, options.close_probe) = (Some(adapters.allowance.clone()), Some(stream.probe()));
            let accepted = Accepted {
                options,
                service,
                peer,
                origin: ListenerInfo { anonymous, certified: None, refusal: permit.refusal },
                permit,
                broker,
                adapters: adapters.clone(),
            };
            if is_proxied || self.tls.is_some() {
                tokio::spawn(accepted.handshake(stream, is_proxied, self.tls.clone()));
            } else {
                accepted.hand_over(stream);
            }
        }
    }
}

/// A connection on its way to its adapter.
struct Accepted {
    service: Service,
    peer: SocketAddr,
    origin: ListenerInfo,
    permit: Permit,
    options: WireOptions,
    /// `None` for HTTP, which looks the broker up for each request.
    broker: Option<Broker>,
    adapters: Adapters,
}

impl Accepted {
    async fn handshake(mut self, mut stream: Socket, is_proxied: bool, tls: Option<Arc<Acceptor>>) {
        static LOG: Throttle = Throttle::new();
        let (deadline, from, listener) =
            (Instant::now() + self.permit.time_limit(HANDSHAKE_TIMEOUT), self.peer, self.service.flag());
        let handshake = async {
            if is_proxied {
                self.peer = proxy::read_source(&mut stream).await?.unwrap_or(self.peer);
            }
            match tls {
                Some(tls) => {
                    let (stream, certified) = tls.accept(stream).await?;
                    self.origin.certified = certified;
                    self.hand_over(Box::new(stream));
                }
                None => self.hand_over(stream),
            }
            io::Result::Ok(())
        };
        match timeout_at(deadline, handshake).await.unwrap_or_else(|late| Err(late.into())) {
            Err(error) if matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::TimedOut) => {
                if let Some(held_back) = LOG.allow(Clock::System.now()) {
                    tracing::info!(peer = %from, listener, %error, held_back, "handshake_failed: refused a connection");
                }
            }
            // A load balancer's health check connects and leaves.
            Err(error) => tracing::debug!(peer = %from, listener, %error, "a connection ended in its handshake"),
            Ok(()) => {}
        }
    }

    /// Each adapter gets a task of its own type, so that none is as large as the largest.
    fn hand_over(self, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        let Self { service, peer, origin, permit, options, broker, adapters: Adapters { http, connections, .. } } =
            self;
        match (service, broker.map(|broker| broker.unauthenticated(origin.clone()))) {
            (Service::Mqtt, Some(broker)) => {
                connections.spawn(permit.during(triq_mqtt::serve_with(stream, peer, broker, options)))
            }
            (Service::MqttWebSocket, Some(broker)) => {
                connections.spawn(permit.during(triq_mqtt::serve_websocket_with(stream, peer, broker, options)))
            }
            (Service::Resp, Some(broker)) => {
                connections.spawn(permit.during(triq_resp::serve_with(stream, peer, broker, options)))
            }
            (Service::Amqp, Some(broker)) => {
                connections.spawn(permit.during(triq_amqp::serve_with(stream, peer, broker, options)))
            }
            (Service::Http, _) | (_, None) => connections.spawn(permit.during(http.serve_at(origin, stream, peer))),
        };
    }
}
