//! [`Socket`]: a client's TCP stream, which can be asked whether the client has closed it while input is still unread.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;
use triq_core::CloseProbe;

/// A client that closes with data still to send never gets its FIN through a full receive window, and its system gives
/// up in silence. Only a keep-alive finds that out, and the system's own starts after two hours.
const UNREAD_KEEP_ALIVE: Duration = Duration::from_secs(10);

/// TLS and WebSocket own the stream that they wrap, so the probe shares it. One task uses both, so the lock is free.
pub(crate) struct Socket(Arc<Shared>);

struct Shared(Mutex<State>);

struct State {
    stream: TcpStream,
    has_short_keep_alive: bool,
}

impl Socket {
    pub(crate) fn new(stream: TcpStream) -> Self {
        Self(Arc::new(Shared(Mutex::new(State { stream, has_short_keep_alive: false }))))
    }

    pub(crate) fn probe(&self) -> Arc<dyn CloseProbe> {
        self.0.clone()
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl CloseProbe for Shared {
    fn has_closed(&self) -> bool {
        let State { stream, has_short_keep_alive } = &mut *self.lock();
        if !std::mem::replace(has_short_keep_alive, true)
            && let Err(error) = sockopt::set_tcp_keepidle(&*stream, UNREAD_KEEP_ALIVE)
        {
            tracing::debug!(%error, "cannot shorten a socket's keep-alive");
        }
        let readiness = stream.ready(Interest::READABLE).now_or_never();
        readiness.is_some_and(|readiness| readiness.is_err() || readiness.is_ok_and(|ready| ready.is_read_closed()))
    }
}

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0.lock().stream).poll_read(cx, into)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0.lock().stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0.lock().stream).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.0.lock().stream.is_write_vectored()
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0.lock().stream).poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0.lock().stream).poll_shutdown(cx)
    }
}
