//! [`Wire`]: a connection's byte stream with its two buffers, for adapters to build their loops on.

mod allowance;
mod deferred;

use std::future::poll_fn;
use std::io;
use std::mem::MaybeUninit;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::time::{Sleep, sleep, timeout};

use self::allowance::LargeInput;
pub use self::allowance::{InputAllowance, Reservation};
pub use self::deferred::DeferredInput;

/// Reads start small, and grow while the peer fills them.
const READ_BYTES_MIN: usize = 512;
const READ_BYTES_MAX: usize = 256 << 10;
/// How often buffers that have grown are given back, if they are empty.
const TRIM_EVERY: Duration = Duration::from_secs(1);
/// How long a closing peer may take to accept more of what is written, and then to close its own side.
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);
const LINGER: Duration = Duration::from_secs(1);
const LINGER_MAX: Duration = Duration::from_secs(15);
/// How often a stream that is not read is checked for having been closed.
const PROBE_EVERY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transfer {
    /// There is more input. Output may have gone too.
    Read,
    Wrote,
    /// The peer will send nothing more.
    Ended,
}

/// Tells whether the peer has closed a stream, without reading the input that comes before the end.
pub trait CloseProbe: Send + Sync {
    fn has_closed(&self) -> bool;
}

/// What a listener can give a connection beside its stream.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct WireOptions {
    /// Without an allowance, large input is read at once.
    pub allowance: Option<InputAllowance>,
    /// Without a probe, the end of a stream is noticed only by reading up to it.
    pub close_probe: Option<Arc<dyn CloseProbe>>,
}

pub struct Wire<S> {
    stream: S,
    options: WireOptions,
    read_bytes: usize,
    unflushed: bool,
    trim: Option<Pin<Box<Sleep>>>,
    announced_bytes: usize,
    large: Option<Box<LargeInput>>,
    next_probe: Option<Pin<Box<Sleep>>>,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Wire<S> {
    pub fn new(stream: S) -> Self {
        Self::with_options(stream, WireOptions::default())
    }

    pub fn with_options(stream: S, options: WireOptions) -> Self {
        Self {
            stream,
            options,
            read_bytes: READ_BYTES_MIN,
            unflushed: false,
            trim: None,
            announced_bytes: 0,
            large: None,
            next_probe: None,
        }
    }

    /// Says how large the input that has not arrived whole will be, or 0. If that is large, [`Self::transfer`] reads on
    /// only once it has a reservation from the node's allowance.
    pub fn announce(&mut self, bytes: usize) {
        self.announced_bytes = bytes;
    }

    /// Says that a request of this size has been taken off `input`. If it was large, its buffer is freed now, and its
    /// reservation at the next [`Self::transfer`], by when the adapter has flushed the message to the store.
    pub fn finish_request(&mut self, bytes: usize, input: &mut BytesMut) {
        if bytes > InputAllowance::SMALL_BYTES_MAX && input.len() < bytes {
            *input = BytesMut::from(&input[..]);
        }
        if let Some(large) = &mut self.large {
            large.is_finished = true;
        }
    }

    /// Whether large input has a reservation, or waits for one. The adapter must then let it arrive even during an
    /// alarm, since half a body would hold its memory, and its reservation, until the alarm ends.
    pub fn is_receiving_large(&self) -> bool {
        self.large.as_ref().is_some_and(|large| !large.is_finished)
    }

    /// Whether the stream is not being read for want of a reservation.
    pub fn waits_for_allowance(&self) -> bool {
        self.large.as_ref().is_some_and(|large| large.is_waiting())
    }

    /// While this is on, a [`Self::transfer`] that may not read still ends when the peer closes, and the unread input is
    /// lost. It is for waits that have no bound, during which closed connections would otherwise pile up.
    pub fn watch_for_close(&mut self, is_on: bool) {
        let is_on = is_on && self.options.close_probe.is_some();
        self.next_probe = is_on.then(|| self.next_probe.take().unwrap_or_else(|| Box::pin(sleep(PROBE_EVERY))));
    }

    /// Writes from `output` and, if `may_read`, reads into `input`, until either has made progress. It is safe to
    /// cancel. Doing both at once keeps a peer that writes much before it reads from deadlocking.
    pub async fn transfer(
        &mut self,
        input: &mut BytesMut,
        output: &mut BytesMut,
        may_read: bool,
    ) -> io::Result<Transfer> {
        poll_fn(|cx| {
            let wrote = self.poll_write(cx, output)?.is_ready();
            let is_allowed = self.poll_allowance(cx, may_read).is_ready();
            let read = match may_read {
                true if is_allowed => self.poll_read(cx, input)?,
                true => Poll::Pending,
                false => self.poll_closed(cx).map(|()| 0),
            };
            match read {
                Poll::Ready(0) => Poll::Ready(Ok(Transfer::Ended)),
                Poll::Ready(_) => Poll::Ready(Ok(Transfer::Read)),
                Poll::Pending => {
                    self.large.as_mut().map_or(Ok(()), |large| large.check_progress(cx))?;
                    if wrote {
                        return Poll::Ready(Ok(Transfer::Wrote));
                    }
                    self.poll_trim(cx, input, output);
                    Poll::Pending
                }
            }
        })
        .await
    }

    /// Writes some of `output`, and does nothing else. It is safe to cancel.
    pub async fn write(&mut self, output: &mut BytesMut) -> io::Result<()> {
        poll_fn(|cx| self.poll_write(cx, output)).await
    }

    /// Whether the peer is known to have closed the stream, which may still have input.
    pub fn has_closed(&self) -> bool {
        self.options.close_probe.as_ref().is_some_and(|probe| probe.has_closed())
    }

    /// Ready if the announced input is small, or has its reservation.
    fn poll_allowance(&mut self, cx: &mut Context<'_>, may_read: bool) -> Poll<()> {
        let is_large = self.announced_bytes > InputAllowance::SMALL_BYTES_MAX;
        self.large.take_if(|large| large.is_finished || !is_large);
        if is_large && may_read && self.large.is_none() {
            self.large = self.options.allowance.clone().map(|allowance| Box::new(LargeInput::new(allowance)));
        }
        self.large.as_mut().map_or(Poll::Ready(()), |large| large.poll_reserve(cx, self.announced_bytes))
    }

    fn poll_closed(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let (Some(due), Some(probe)) = (&mut self.next_probe, &self.options.close_probe) else { return Poll::Pending };
        loop {
            ready!(due.as_mut().poll(cx));
            if probe.has_closed() {
                break;
            }
            due.set(sleep(PROBE_EVERY));
        }
        metrics::counter!("triq_connections_abandoned_total").increment(1);
        tracing::debug!("a client closed its connection while it was not being read");
        (self.next_probe, self.options.close_probe) = (None, None);
        Poll::Ready(())
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, output: &mut BytesMut) -> Poll<io::Result<()>> {
        let mut progress = Poll::Pending;
        if !output.is_empty() {
            match ready!(Pin::new(&mut self.stream).poll_write(cx, output))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => {
                    if written > READ_BYTES_MIN {
                        self.trim_later();
                    }
                    output.advance(written);
                }
            }
            (self.unflushed, progress) = (true, Poll::Ready(Ok(())));
        }
        if self.unflushed && output.is_empty() {
            self.unflushed = Pin::new(&mut self.stream).poll_flush(cx)?.is_pending();
        }
        progress
    }

    fn poll_read(&mut self, cx: &mut Context<'_>, input: &mut BytesMut) -> Poll<io::Result<usize>> {
        let missing = self.announced_bytes.saturating_sub(input.len());
        if input.len() > InputAllowance::SMALL_BYTES_MAX && input.capacity() - input.len() < missing {
            // Growing by doubling would copy a large body several times, and leave it in a buffer of twice its size.
            input.reserve(missing + READ_BYTES_MAX);
        }
        let read = if input.is_empty() && self.trim.is_none() {
            // A quiet connection has no buffer while it waits.
            *input = BytesMut::new();
            let mut first = [MaybeUninit::uninit(); READ_BYTES_MIN];
            let mut first = ReadBuf::uninit(&mut first);
            ready!(Pin::new(&mut self.stream).poll_read(cx, &mut first))?;
            input.extend_from_slice(first.filled());
            input.len()
        } else {
            input.reserve(self.read_bytes);
            ready!(pin!(self.stream.read_buf(input)).poll(cx))?
        };
        if let Some(large) = &mut self.large {
            large.note_received(read);
        }
        if read >= self.read_bytes {
            self.read_bytes = (self.read_bytes * 4).min(READ_BYTES_MAX);
        }
        if input.len() >= READ_BYTES_MIN {
            self.trim_later();
        }
        Poll::Ready(Ok(read))
    }

    fn trim_later(&mut self) {
        self.trim.get_or_insert_with(|| Box::pin(sleep(TRIM_EVERY)));
    }

    fn poll_trim(&mut self, cx: &mut Context<'_>, input: &mut BytesMut, output: &mut BytesMut) {
        if self.trim.as_mut().is_some_and(|due| due.as_mut().poll(cx).is_ready()) {
            (self.trim, self.read_bytes) = (None, READ_BYTES_MIN);
            for buffer in [input, output].into_iter().filter(|buffer| buffer.is_empty()) {
                *buffer = BytesMut::new();
            }
        }
    }

    /// Writes what is left, and closes. It discards input for a moment, because closing a socket that has unread input
    /// resets the connection, and the peer might never see the last output.
    pub async fn close(mut self, mut output: BytesMut) {
        while !output.is_empty() {
            if !matches!(timeout(WRITE_TIMEOUT, self.stream.write_buf(&mut output)).await, Ok(Ok(1..))) {
                tracing::debug!(unwritten = output.len(), "a closing connection did not take its last output");
                return;
            }
        }
        let linger = async {
            self.stream.shutdown().await?;
            // A peer that still sends is still working through what it was sent.
            let mut discarded = vec![0; 8 << 10];
            while timeout(LINGER, self.stream.read(&mut discarded)).await?? > 0 {}
            io::Result::Ok(())
        };
        if let Ok(Err(error)) = timeout(LINGER_MAX, linger).await {
            tracing::trace!(%error, "a peer did not close its side of a connection");
        }
    }
}
