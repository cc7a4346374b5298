//! [`Connection`]: a socket with its two buffers, and the two roles that a protocol can play on it.

use std::io;

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncReadExt, Interest};
use tokio::net::TcpStream;

use super::options::Endpoint;
use crate::Failure;

/// A connection starts with small reads, so that thousands of them take little memory.
const READ_BYTES_MIN: usize = 1 << 10;
const READ_BYTES_MAX: usize = 256 << 10;

pub(super) struct Connection {
    socket: TcpStream,
    read_bytes: usize,
    pub input: BytesMut,
    pub output: BytesMut,
}

pub(super) trait Producer {
    fn publish(&mut self, body: &[u8], output: &mut BytesMut);

    /// Takes whole replies from the input, and returns how many more messages are confirmed.
    fn take_confirmations(&mut self, connection: &mut Connection) -> Result<u64, Failure>;

    /// The broker's own limit on unconfirmed messages.
    fn window_max(&self) -> u64 {
        u64::MAX
    }
}

pub(super) trait Consumer {
    /// Takes whole messages from the input, and writes their acknowledgements.
    fn take_messages(&mut self, connection: &mut Connection, received: &mut dyn FnMut(&[u8])) -> Result<(), Failure>;

    /// Whether acknowledgements still wait for a reply.
    fn is_settling(&self) -> bool {
        false
    }
}

impl Connection {
    pub(super) async fn open(endpoint: &Endpoint) -> Result<Self, Failure> {
        let socket =
            TcpStream::connect(&endpoint.address).await.map_err(|error| format!("{}: {error}", endpoint.address))?;
        socket.set_nodelay(true)?;
        Ok(Self { socket, read_bytes: READ_BYTES_MIN, input: BytesMut::new(), output: BytesMut::new() })
    }

    /// Writes what the socket will take, and waits until something was read or a full socket has been emptied into.
    /// Writes and reads at the same time, or a broker that is blocked on its replies could never be unblocked. It is
    /// safe to cancel.
    pub(super) async fn exchange(&mut self) -> Result<(), Failure> {
        let mut was_full = false;
        loop {
            if self.try_write()? && was_full {
                return Ok(());
            }
            was_full = !self.output.is_empty();
            self.input.reserve(self.read_bytes.max(self.input.len()));
            let read = if !was_full {
                // This takes a short read to mean that the socket is empty, which saves a system call.
                self.socket.read_buf(&mut self.input).await
            } else if self.socket.ready(Interest::READABLE | Interest::WRITABLE).await?.is_readable() {
                self.socket.try_read_buf(&mut self.input)
            } else {
                continue;
            };
            match read {
                Ok(0) => return Err("the broker closed the connection".into()),
                Ok(bytes) => {
                    self.read_bytes = self.read_bytes.max(4 * bytes).min(READ_BYTES_MAX);
                    return Ok(());
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// `true` if nothing is left to write.
    pub(super) fn try_write(&mut self) -> io::Result<bool> {
        while !self.output.is_empty() {
            match self.socket.try_write(&self.output) {
                Ok(written) => self.output.advance(written),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
                Err(error) => return Err(error),
            }
        }
        Ok(true)
    }

    pub(super) async fn flush(&mut self) -> Result<(), Failure> {
        while !self.try_write()? {
            self.socket.writable().await?;
        }
        Ok(())
    }

    /// Sends what is buffered, and reads until `parse` finds a whole reply, whose length it gives.
    pub(super) async fn reply<T>(
        &mut self,
        parse: impl Fn(&[u8]) -> Result<Option<(T, usize)>, Failure>,
    ) -> Result<T, Failure> {
        loop {
            if let Some((reply, length)) = parse(&self.input)? {
                self.input.advance(length);
                return Ok(reply);
            }
            self.exchange().await?;
        }
    }
}
