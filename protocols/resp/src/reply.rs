//! [`Writer`]: replies, in the version of the protocol that the connection speaks, and the [`Error`]s among them.

use std::borrow::Cow;

use bytes::BytesMut;
use redis_protocol::resp2::encode::extend_encode_borrowed;
use redis_protocol::resp2::types::BorrowedFrame;
use triq_core::{
    Confirmation, DefineError, Denied, MessageId, Objection, QueueError, Refusal, RouteError, Routed, SignInError,
    TransactionError, UsageError,
};

/// How much of a client's own text an error repeats.
const ECHO_BYTES_MAX: usize = 128;

/// An error reply, starting with its code. It leaves the connection usable.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Error(pub Cow<'static, str>);

impl Error {
    pub(crate) const SYNTAX: Self = Self::fixed("ERR syntax error");
    pub(crate) const NOT_AN_INTEGER: Self = Self::fixed("ERR value is not an integer or out of range");
    pub(crate) const NO_QUEUE: Self = Self::fixed("ERR stream is not a durable queue");
    pub(crate) const NO_KEY: Self = Self::fixed("ERR no such key");
    pub(crate) const ID_TOO_LOW: Self =
        Self::fixed("ERR The ID specified in XADD is equal or smaller than the target stream top item");
    pub(crate) const WRONG_TYPE: Self =
        Self::fixed("WRONGTYPE Operation against a key holding the wrong kind of value");
    pub(crate) const BAD_NAME: Self = Self::fixed("ERR a queue's name must be 1 to 255 bytes of UTF-8");

    /// A reply is gathered whole before it is written.
    pub(crate) fn check_reply_size(bytes: usize) -> Result<(), Self> {
        if bytes > 256 << 20 { Err(Self::fixed("ERR the reply would be over 256 MiB: ask for less")) } else { Ok(()) }
    }

    pub(crate) const fn fixed(text: &'static str) -> Self {
        Self(Cow::Borrowed(text))
    }

    /// An error with the general code, `ERR`.
    pub(crate) fn because(cause: impl std::fmt::Display) -> Self {
        Self(format!("ERR {cause}").into())
    }

    pub(crate) fn arity(command: &str) -> Self {
        Self::because(format_args!("wrong number of arguments for '{command}' command"))
    }
}

/// A client's word, fit to be repeated in an error.
pub(crate) fn echo(word: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(&word[..word.len().min(ECHO_BYTES_MAX)])
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        Self::because(refusal)
    }
}

impl From<Objection> for Error {
    fn from(objection: Objection) -> Self {
        if objection == Objection::IdTooLow { Self::ID_TOO_LOW } else { Self::because(objection) }
    }
}

/// Where a message went, or the exact reason why it was refused.
pub(crate) fn verdict(confirmation: Confirmation) -> Result<Routed, Error> {
    confirmation.verdict().map_err(|refusal| confirmation.objection().map_or_else(|| refusal.into(), Error::from))
}

impl From<QueueError> for Error {
    fn from(error: QueueError) -> Self {
        match error {
            QueueError::Gone => Self::NO_QUEUE,
            QueueError::Denied(denied) => denied.into(),
            error => Self::because(error),
        }
    }
}

impl From<TransactionError> for Error {
    fn from(error: TransactionError) -> Self {
        if let TransactionError::Denied(denied) = error { denied.into() } else { Self::because(error) }
    }
}

impl From<DefineError> for Error {
    fn from(error: DefineError) -> Self {
        if let DefineError::Denied(denied) = error { denied.into() } else { Self::because(error) }
    }
}

impl From<UsageError> for Error {
    fn from(error: UsageError) -> Self {
        match error {
            UsageError::GroupExists => Self::fixed("BUSYGROUP Consumer Group name already exists"),
            UsageError::Queue(error) => error.into(),
            UsageError::Define(error) => error.into(),
            error => Self::because(error),
        }
    }
}

impl From<RouteError> for Error {
    fn from(error: RouteError) -> Self {
        if let RouteError::Denied(denied) = error { denied.into() } else { Self::because(error) }
    }
}

impl Error {
    pub(crate) fn is_denial(&self) -> bool {
        self.0.starts_with("NOPERM")
    }
}

impl From<Denied> for Error {
    fn from(denied: Denied) -> Self {
        Self(format!("NOPERM {denied}").into())
    }
}

impl From<SignInError> for Error {
    fn from(error: SignInError) -> Self {
        match error {
            SignInError::Barred => Self::because(error),
            _ => Self::fixed("WRONGPASS invalid username-password pair or user is disabled."),
        }
    }
}

/// Aggregates are written as a header and then their items, so that no reply is built in memory twice.
#[derive(Default)]
pub(crate) struct Writer {
    pub bytes: BytesMut,
    pub resp3: bool,
}

impl Writer {
    pub(crate) fn ok(&mut self) {
        self.status("OK");
    }

    pub(crate) fn status(&mut self, text: &'static str) {
        self.scalar(BorrowedFrame::SimpleString(text.as_bytes()));
    }

    /// A line break in repeated input would end the error early, and pass the rest off as another reply.
    pub(crate) fn error(&mut self, error: &Error) {
        self.scalar(BorrowedFrame::Error(&error.0.replace(['\r', '\n'], " ")));
    }

    /// The library counts digits in floating point, and so leaves a stray byte after some large numbers.
    pub(crate) fn integer(&mut self, value: i64) {
        self.header(b':', value);
    }

    pub(crate) fn count(&mut self, value: u64) {
        self.integer(i64::try_from(value).unwrap_or(i64::MAX));
    }

    pub(crate) fn null(&mut self) {
        if self.resp3 { self.bytes.extend_from_slice(b"_\r\n") } else { self.scalar(BorrowedFrame::Null) }
    }

    /// The library has no frame for this.
    pub(crate) fn null_array(&mut self) {
        self.bytes.extend_from_slice(if self.resp3 { b"_\r\n" } else { b"*-1\r\n" });
    }

    /// Starts something that no command asked for. RESP2 has an array instead.
    pub(crate) fn push(&mut self, items: usize) {
        self.header(if self.resp3 { b'>' } else { b'*' }, items);
    }

    pub(crate) fn bulk(&mut self, value: impl AsRef<[u8]>) {
        self.string(b'$', &[value.as_ref()]);
    }

    /// Text for people to read, which RESP3 marks as such.
    pub(crate) fn text(&mut self, text: &str) {
        if self.resp3 { self.string(b'=', &[b"txt:", text.as_bytes()]) } else { self.bulk(text) }
    }

    pub(crate) fn id(&mut self, id: MessageId) {
        let (mut ms, mut sequence) = (itoa::Buffer::new(), itoa::Buffer::new());
        self.string(b'$', &[ms.format(id.time().0).as_bytes(), b"-", sequence.format(id.sequence()).as_bytes()]);
    }

    /// One string, made of `pieces`.
    pub(crate) fn joined(&mut self, pieces: &[&[u8]]) {
        self.string(b'$', pieces);
    }

    pub(crate) fn array(&mut self, items: usize) {
        self.header(b'*', items);
    }

    /// RESP2 has a flat array instead.
    pub(crate) fn map(&mut self, pairs: usize) {
        if self.resp3 { self.header(b'%', pairs) } else { self.array(pairs * 2) }
    }

    fn string(&mut self, kind: u8, pieces: &[&[u8]]) {
        self.header(kind, pieces.iter().map(|piece| piece.len()).sum::<usize>());
        pieces.iter().for_each(|piece| self.bytes.extend_from_slice(piece));
        self.bytes.extend_from_slice(b"\r\n");
    }

    fn header(&mut self, kind: u8, number: impl itoa::Integer) {
        self.bytes.extend_from_slice(&[kind]);
        self.bytes.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
        self.bytes.extend_from_slice(b"\r\n");
    }

    fn scalar(&mut self, frame: BorrowedFrame<'_>) {
        extend_encode_borrowed(&mut self.bytes, &frame, false).expect("the buffer grows to fit");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeated_input_cannot_forge_a_reply() {
        let mut out = Writer::default();
        out.error(&Error::because(echo(b"x\r\n+OK")));
        assert_eq!(out.bytes, "-ERR x  +OK\r\n");
    }

    #[test]
    fn integers_keep_every_digit() {
        for value in [0, 9, 10, 99, 100, 999_999_999_999_999_999, i64::MAX, -1, -10, i64::MIN + 1] {
            let mut out = Writer::default();
            out.integer(value);
            assert_eq!(out.bytes, format!(":{value}\r\n"));
        }
    }
}
