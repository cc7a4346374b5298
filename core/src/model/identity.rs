//! [`Identity`]: who is at the other end of a connection.

use std::net::SocketAddr;

use super::message::Protocol;

pub const DEFAULT_VHOST: &str = "/";

/// Who is at the other end of a connection.
#[derive(Clone, Debug)]
pub struct Identity {
    pub protocol: Protocol,
    pub protocol_version: u8,
    pub vhost: String,
    /// The client id or connection name, if it gave one when it connected.
    pub name: Option<String>,
    pub username: Option<String>,
    pub peer: Option<SocketAddr>,
}

impl Identity {
    pub fn new(protocol: Protocol) -> Self {
        Self { protocol, protocol_version: 0, vhost: DEFAULT_VHOST.into(), name: None, username: None, peer: None }
    }
}
