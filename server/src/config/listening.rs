//! Which listeners to open: the defaults, the file's over them, and the flags' in place of both.

use std::net::SocketAddr;

use triq_core::FieldError;

use super::node::{CertificateName, NodeSections, Tls, Verify};
use crate::cli::{Listen, ServeArguments};

/// The protocol that a listener speaks, inside TLS if it has that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Service {
    Mqtt,
    MqttWebSocket,
    Resp,
    Amqp,
    Http,
}

/// Each service with its flag, and its listener kinds in the file: without TLS, and with it.
const SERVICES: [(Service, &str, [&str; 2]); 5] = [
    (Service::Mqtt, "mqtt", ["tcp", "ssl"]),
    (Service::MqttWebSocket, "mqtt-ws", ["ws", "wss"]),
    (Service::Resp, "resp", ["resp", "resps"]),
    (Service::Amqp, "amqp", ["amqp", "amqps"]),
    (Service::Http, "http", ["http", "https"]),
];

/// By kind and name, with the port on loopback.
pub(super) const DEFAULTS: [(&str, &str, u16); 5] = [
    ("tcp", "default", 1883),
    ("resp", "default", 6379),
    ("amqp", "default", 5672),
    ("http", "default", 18083),
    ("http", "management", 15672),
];

/// The listener kinds of the file, each with whether it has TLS.
pub(super) fn kinds() -> impl Iterator<Item = (&'static str, bool)> {
    SERVICES.iter().flat_map(|(.., kinds)| kinds.iter().copied().zip([false, true]))
}

impl Service {
    pub(crate) fn flag(self) -> &'static str {
        SERVICES[self as usize].1
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ListenerConfig {
    pub service: Service,
    pub address: SocketAddr,
    /// Whether each connection starts with a PROXY header.
    pub is_proxied: bool,
    pub tls: Option<Tls>,
    pub max_connections: Option<u64>,
    /// The flag or the key that asks for it.
    pub asked_by: String,
}

impl ListenerConfig {
    pub(crate) fn is_on_loopback(&self) -> bool {
        self.address.ip().is_loopback()
    }
}

pub(super) fn choose(sections: &NodeSections, arguments: &ServeArguments) -> Result<Vec<ListenerConfig>, FieldError> {
    let flags = [&arguments.mqtt, &arguments.mqtt_ws, &arguments.resp, &arguments.amqp, &arguments.http];
    let mut wanted = Vec::new();
    for ((service, flag, kinds), given) in SERVICES.into_iter().zip(flags) {
        for Listen { address, has_tls, is_proxied } in given.iter().copied() {
            let tls = has_tls.then(|| checked(&sections.tls, "tls")).transpose()?;
            wanted.extend(address.map(|address| ListenerConfig {
                service,
                address,
                is_proxied,
                tls,
                max_connections: None,
                asked_by: format!("--{flag}"),
            }));
        }
        // WebSocket is one more way to reach MQTT.
        if !given.is_empty() || service == Service::MqttWebSocket && !arguments.mqtt.is_empty() {
            continue;
        }
        for (kind, has_tls) in kinds.into_iter().zip([false, true]) {
            for (name, section) in sections.listeners.get(kind).into_iter().flatten().filter(|(_, it)| it.enable) {
                let key = format!("listeners.{kind}.{name}");
                let address = section.bind.ok_or_else(|| FieldError::new(&key, "needs `bind`"))?;
                let tls = has_tls.then(|| checked(&section.ssl_options, &format!("{key}.ssl_options"))).transpose()?;
                wanted.push(ListenerConfig {
                    service,
                    address,
                    is_proxied: section.proxy_protocol,
                    tls,
                    max_connections: section.max_connections.0,
                    asked_by: key,
                });
            }
        }
    }
    // One listener may inherit it and ask for no certificate, but if none does it is a mistake.
    let naming =
        wanted.iter().filter(|it| it.tls.as_ref().is_some_and(|tls| tls.peer_cert_as_username == CertificateName::Cn));
    if naming.clone().next().is_some() && !naming.flat_map(|it| &it.tls).any(|tls| tls.verify == Verify::Peer) {
        return Err(FieldError::new("tls.peer_cert_as_username", "needs verify = verify_peer"));
    }
    Ok(wanted)
}

fn checked(tls: &Tls, key: &str) -> Result<Tls, FieldError> {
    let (field, problem) = match tls.verify {
        _ if tls.certfile.is_none() => ("certfile", "is needed by a TLS listener"),
        _ if tls.keyfile.is_none() => ("keyfile", "is needed by a TLS listener"),
        Verify::Peer if tls.cacertfile.is_none() => ("cacertfile", "is needed by verify_peer"),
        Verify::None if tls.fail_if_no_peer_cert => ("fail_if_no_peer_cert", "needs verify = verify_peer"),
        _ => return Ok(tls.clone()),
    };
    Err(FieldError::new(format!("{key}.{field}"), problem))
}
