//! MQTT over WebSocket (6): binary messages read as one byte stream, since packets may span them.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::server::{Callback, ErrorResponse, Request, Response};
use tokio_tungstenite::tungstenite::http::header::{HOST, ORIGIN, SEC_WEBSOCKET_PROTOCOL};
use tokio_tungstenite::tungstenite::http::{HeaderValue, StatusCode};
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use triq_core::access::is_local_host;
use triq_core::{Broker, ListenerInfo, WireOptions};

const SUBPROTOCOLS: [&str; 5] = ["mqtt", "mqttv3.1", "mqtt-v3", "mqtt-v3.1.1", "mqtt-v5"];
const READ_BYTES: usize = 4 << 10;
const WRITE_BYTES: usize = 32 << 10;
/// A client may put several packets in one message, so a small packet limit does not make messages as small.
const MESSAGE_BYTES_MIN: usize = 1 << 20;

/// As [`crate::serve`], for a connection that starts with a WebSocket handshake, at any path.
pub async fn serve_websocket(stream: impl AsyncRead + AsyncWrite + Unpin + Send, peer: SocketAddr, broker: Broker) {
    serve_websocket_with(stream, peer, broker, WireOptions::default()).await;
}

/// As [`serve_websocket`], with what the listener has for the connection.
pub async fn serve_websocket_with(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send,
    peer: SocketAddr,
    mut broker: Broker,
    options: WireOptions,
) {
    let settings = broker.settings();
    let message_bytes = Some(crate::handshake::packet_bytes_max(&settings).max(MESSAGE_BYTES_MIN));
    let config = WebSocketConfig::default()
        .read_buffer_size(READ_BYTES)
        .write_buffer_size(0)
        .max_write_buffer_size(4 * WRITE_BYTES)
        .max_message_size(message_bytes)
        .max_frame_size(message_bytes);
    let upgrade = tokio_tungstenite::accept_hdr_async_with_config(stream, Upgrade(&mut broker), Some(config));
    let time_limit = Duration::from_millis(settings.mqtt.idle_timeout.ms());
    match Box::pin(tokio::time::timeout(time_limit, upgrade)).await {
        Ok(Ok(socket)) => crate::serve_with(Stream { socket, unread: Bytes::new() }, peer, broker, options).await,
        Ok(Err(error)) => tracing::debug!(%peer, %error, "a WebSocket handshake failed"),
        Err(_) => tracing::debug!(%peer, "a WebSocket handshake took too long"),
    }
}

/// Answers with the first of the client's subprotocols that is MQTT, and refuses a client that offers none.
struct Upgrade<'a>(&'a mut Broker);

fn refusal(status: StatusCode, why: &str) -> ErrorResponse {
    let mut refusal = ErrorResponse::new(Some(format!("{why}\n")));
    *refusal.status_mut() = status;
    refusal
}

impl Callback for Upgrade<'_> {
    fn on_request(self, request: &Request, mut response: Response) -> Result<Response, ErrorResponse> {
        // Any web page may open a WebSocket to anywhere. It must not gain by where its browser is, or by its
        // certificate.
        let header = |name| request.headers().get(name).map(|value: &HeaderValue| value.to_str().unwrap_or_default());
        let (host, page) = (header(HOST), header(ORIGIN).map(|it| it.split_once("://").map_or(it, |(_, host)| host)));
        if self.0.trusts_this_machine() && !host.into_iter().chain(page).all(is_local_host) {
            return Err(refusal(StatusCode::FORBIDDEN, "until a user exists, only pages on this machine may connect"));
        }
        if page.is_some() && page != host {
            *self.0 = self.0.unauthenticated(ListenerInfo { certified: None, ..self.0.listener() });
        }
        let lists = request.headers().get_all(SEC_WEBSOCKET_PROTOCOL).iter().filter_map(|list| list.to_str().ok());
        let mut offered = lists.flat_map(|list| list.split(',')).map(str::trim);
        let Some(chosen) = offered.find_map(|offer| SUBPROTOCOLS.into_iter().find(|known| *known == offer)) else {
            return Err(refusal(StatusCode::BAD_REQUEST, "the subprotocol must be mqtt"));
        };
        response.headers_mut().insert(SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static(chosen));
        Ok(response)
    }
}

struct Stream<S> {
    socket: WebSocketStream<S>,
    unread: Bytes,
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for Stream<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        while self.unread.is_empty() {
            match ready!(self.socket.poll_next_unpin(cx)).transpose().map_err(io::Error::other)? {
                Some(Message::Binary(bytes)) => self.unread = bytes,
                Some(Message::Text(_)) => return Poll::Ready(Err(io::Error::other("MQTT needs binary messages"))),
                Some(Message::Close(_)) | None => return Poll::Ready(Ok(())),
                Some(Message::Ping(_) | Message::Pong(_) | Message::Frame(_)) => {}
            }
        }
        let taken = self.unread.len().min(into.remaining());
        into.put_slice(&self.unread.split_to(taken));
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for Stream<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        ready!(self.socket.poll_ready_unpin(cx)).map_err(io::Error::other)?;
        let taken = bytes.len().min(WRITE_BYTES);
        let sent = self.socket.start_send_unpin(Message::Binary(Bytes::copy_from_slice(&bytes[..taken])));
        Poll::Ready(sent.map(|()| taken).map_err(io::Error::other))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.socket.poll_flush_unpin(cx).map_err(io::Error::other)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.socket.poll_close_unpin(cx).map_err(io::Error::other)
    }
}
