//! The sockets that clients connect to.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_util::task::TaskTracker;
use triq_core::{Protocol, Throttle};
use triq_http::BrokerSlot;

use crate::Failure;
use crate::cli::ServeArguments;

const MQTT_WS: &str = "mqtt-ws";
const BACKLOG: u32 = 4096;
/// After a failed accept, as when file descriptors have run out. Trying again at once would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct Listener {
    pub protocol: Protocol,
    /// As its flag is called.
    name: &'static str,
    socket: TcpListener,
}

/// Binds all or none, so that a port in use stops start-up before any client is served.
pub(crate) fn bind_all(arguments: &ServeArguments) -> Result<Vec<Listener>, Failure> {
    let wanted = [
        (Protocol::Mqtt, "mqtt", &arguments.mqtt),
        (Protocol::Mqtt, MQTT_WS, &arguments.mqtt_ws),
        (Protocol::Resp, "resp", &arguments.resp),
        (Protocol::Amqp, "amqp", &arguments.amqp),
        (Protocol::Http, "http", &arguments.http),
    ];
    let mut listeners = Vec::new();
    for (protocol, name, addresses) in wanted {
        for address in addresses.iter().filter_map(|listen| listen.0) {
            if !address.ip().is_loopback() && !arguments.allow_anonymous {
                let advice = "anyone who can reach it could read and delete every message; pass --allow-anonymous to accept that";
                return Err(format!("--{name} {address} is not on loopback: {advice}").into());
            }
            listeners.push(Listener { protocol, name, socket: bind(name, address)? });
        }
    }
    Ok(listeners)
}

pub(crate) fn bind(flag: &str, address: SocketAddr) -> Result<TcpListener, Failure> {
    let bind = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        // A restart must not have to wait for the last run's connections to time out.
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    bind().map_err(|error: io::Error| format!("cannot listen on {address} (--{flag}): {error}").into())
}

pub(crate) async fn accept(socket: &TcpListener) -> (TcpStream, SocketAddr) {
    static LOG: Throttle = Throttle::new();
    loop {
        match socket.accept().await {
            Ok((stream, peer)) => {
                // Adapters gather their own writes. Without these options a connection still works, if less well.
                let _ = stream.set_nodelay(true);
                let _ = rustix::net::sockopt::set_socket_keepalive(&stream, true);
                return (stream, peer);
            }
            Err(error) => {
                if LOG.allow(triq_core::Clock::System.now()).is_some() {
                    tracing::warn!(%error, "cannot accept a connection");
                }
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

impl Listener {
    pub(crate) fn announce(&self) {
        if let Ok(address) = self.socket.local_addr() {
            tracing::info!("listening for {} on {address}", self.name);
        }
    }

    /// HTTP answers even while there is no broker, for the sake of the probes. Other clients wait in the backlog.
    pub(crate) async fn run(self, mut slot: BrokerSlot, http: triq_http::Service, connections: TaskTracker) {
        loop {
            let (stream, peer) = accept(&self.socket).await;
            if self.protocol == Protocol::Http {
                tokio::spawn(http.clone().serve(stream, peer));
                continue;
            }
            let Ok(Ok(broker)) = slot.wait_for(Result::is_ok).await.map(|broker| broker.clone()) else { return };
            match self.protocol {
                Protocol::Mqtt if self.name == MQTT_WS => {
                    connections.spawn(triq_mqtt::serve_websocket(stream, peer, broker))
                }
                Protocol::Mqtt => connections.spawn(triq_mqtt::serve(stream, peer, broker)),
                Protocol::Resp => connections.spawn(triq_resp::serve(stream, peer, broker)),
                Protocol::Amqp | Protocol::Http => connections.spawn(triq_amqp::serve(stream, peer, broker)),
            };
        }
    }
}
