//! [`Wire`]: a connection's byte stream with its two buffers, for adapters to build their loops on.

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::{Sleep, sleep, timeout};

/// Reads start small, and grow while the peer fills them.
const READ_BYTES_MIN: usize = 512;
const READ_BYTES_MAX: usize = 256 << 10;
/// How often buffers that have grown are given back, if they are empty.
const TRIM_EVERY: Duration = Duration::from_secs(1);
/// How long a closing peer may take to accept more of what is written, and then to close its own side.
const WRITE_PATIENCE: Duration = Duration::from_secs(5);
const LINGER: Duration = Duration::from_secs(1);
const LINGER_MAX: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transfer {
    /// There is more input. Output may have gone too.
    Read,
    Wrote,
    /// The peer will send nothing more.
    Ended,
}

pub struct Wire<S> {
    stream: S,
    read_bytes: usize,
    unflushed: bool,
    trim: Option<Pin<Box<Sleep>>>,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Wire<S> {
    pub fn new(stream: S) -> Self {
        Self { stream, read_bytes: READ_BYTES_MIN, unflushed: false, trim: None }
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
            match if may_read { self.poll_read(cx, input)? } else { Poll::Pending } {
                Poll::Ready(0) => Poll::Ready(Ok(Transfer::Ended)),
                Poll::Ready(_) => Poll::Ready(Ok(Transfer::Read)),
                Poll::Pending if wrote => Poll::Ready(Ok(Transfer::Wrote)),
                Poll::Pending => {
                    self.poll_trim(cx, input, output);
                    Poll::Pending
                }
            }
        })
        .await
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
        input.reserve(self.read_bytes);
        let read = ready!(pin!(self.stream.read_buf(input)).poll(cx))?;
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
    /// resets the connection, and the peer might never see the last words.
    pub async fn close(mut self, mut output: BytesMut) {
        while !output.is_empty() {
            if !matches!(timeout(WRITE_PATIENCE, self.stream.write_buf(&mut output)).await, Ok(Ok(1..))) {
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
        let _ = timeout(LINGER_MAX, linger).await;
    }
}
