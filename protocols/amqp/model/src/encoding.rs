//! AMQP's integers and strings (AMQP 0-9-1, 4.2.5).

use bytes::BufMut;

pub const SHORT_STRING_BYTES_MAX: usize = 255;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("a field runs past the end of what holds it")]
    Truncated,
    #[error("bytes are left after the last field")]
    Trailing,
    #[error("unknown field type '{}'", .0.escape_ascii())]
    FieldType(u8),
    #[error("tables and arrays are nested too deeply, past 32 levels")]
    TooDeep,
    #[error("unknown property flags")]
    Flags,
    #[error("a name or short string is over 255 bytes")]
    TooLong,
}

/// What is left to read.
#[derive(Clone, Copy)]
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn bytes(&mut self, count: usize) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..count).ok_or(Malformed::Truncated)
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (first, rest) = self.0.split_first_chunk().ok_or(Malformed::Truncated)?;
        self.0 = rest;
        Ok(*first)
    }

    pub fn u8(&mut self) -> Result<u8, Malformed> {
        self.array().map(u8::from_be_bytes)
    }

    pub fn u16(&mut self) -> Result<u16, Malformed> {
        self.array().map(u16::from_be_bytes)
    }

    pub fn u32(&mut self) -> Result<u32, Malformed> {
        self.array().map(u32::from_be_bytes)
    }

    pub fn u64(&mut self) -> Result<u64, Malformed> {
        self.array().map(u64::from_be_bytes)
    }

    pub fn short_string(&mut self) -> Result<&'a [u8], Malformed> {
        let length = self.u8()?;
        self.bytes(length.into())
    }

    pub fn long_string(&mut self) -> Result<&'a [u8], Malformed> {
        let length = self.u32()?;
        self.bytes(length as usize)
    }

    pub fn end(self) -> Result<(), Malformed> {
        self.0.is_empty().then_some(()).ok_or(Malformed::Trailing)
    }
}

/// Cuts what is too long, so callers that must lose nothing check first.
pub fn put_short_string(out: &mut impl BufMut, text: &[u8]) {
    let text = &text[..text.len().min(SHORT_STRING_BYTES_MAX)];
    out.put_u8(text.len() as u8);
    out.put_slice(text);
}

pub fn put_long_string(out: &mut impl BufMut, text: &[u8]) {
    out.put_u32(text.len() as u32);
    out.put_slice(text);
}

/// Whether every client can read this as a short string. Some end the connection over NUL or invalid UTF-8.
pub fn is_plain_short_string(text: &[u8]) -> bool {
    text.len() <= SHORT_STRING_BYTES_MAX && !text.contains(&0) && str::from_utf8(text).is_ok()
}

/// The nearest thing to `text` that [`is_plain_short_string`].
pub fn plain_short_string(text: &[u8]) -> String {
    let mut plain =
        String::from_utf8_lossy(&text[..text.len().min(2 * SHORT_STRING_BYTES_MAX)]).replace('\0', "\u{fffd}");
    plain.truncate(plain.floor_char_boundary(SHORT_STRING_BYTES_MAX));
    plain
}
