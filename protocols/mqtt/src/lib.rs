//! MQTT 3.1, 3.1.1 and 5, over any byte stream or over WebSocket.
//!
//! `codec` turns bytes into packets and back. `connection` is the loop. `state` turns packets into calls on a
//! [`triq_core::session::Session`], which holds every rule, and its events into packets. `inbound` and `outbound` map a
//! PUBLISH to and from the message that all protocols share.

mod aliases;
mod codec;
mod connection;
mod handshake;
mod inbound;
mod outbound;
mod state;
mod websocket;

use std::net::SocketAddr;

use tokio::io::{AsyncRead, AsyncWrite};
use triq_core::{Broker, Wire, WireOptions};

pub use websocket::{serve_websocket, serve_websocket_with};

/// Serves one connection until it ends.
pub async fn serve(stream: impl AsyncRead + AsyncWrite + Unpin + Send, peer: SocketAddr, broker: Broker) {
    serve_with(stream, peer, broker, WireOptions::default()).await;
}

/// As [`serve`], with what the listener has for the connection.
pub fn serve_with(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send,
    peer: SocketAddr,
    broker: Broker,
    options: WireOptions,
) -> impl Future<Output = ()> {
    // The handshake with its arguments, and the close, are boxed, so that they do not add to every open connection.
    let accepting = Box::pin(handshake::accept(Wire::with_options(stream, options), peer, broker));
    async move {
        let Some(mut connection) = accepting.await else { return };
        let Err(end) = connection.run().await;
        Box::pin(connection.close(end)).await;
    }
}
