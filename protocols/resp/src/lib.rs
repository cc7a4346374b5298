use std::net::SocketAddr;

use tokio::io::{AsyncRead, AsyncWrite};
use triq_core::Broker;

/// Serves one connection until it ends.
pub async fn serve(_stream: impl AsyncRead + AsyncWrite + Unpin + Send, _peer: SocketAddr, _broker: Broker) {}
