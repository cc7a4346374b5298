//! [`Parser`]: requests, as arrays of bulk strings or as inline commands.
//!
//! It is flat, so no input can make it recurse, and it resumes where it stopped, so a long request is read once.

use std::ops::{Index, Range};
use std::str::FromStr;

const INLINE_BYTES_MAX: usize = 64 << 10;
const ARGUMENTS_MAX: usize = 1 << 20;
/// What a request may hold besides one argument of the largest size.
const OVERHEAD_BYTES_MAX: usize = 1 << 20;
/// A type byte, a sign, 19 digits and CRLF.
const LENGTH_LINE_BYTES_MAX: usize = 23;
const SPANS_KEPT: usize = 64;

/// The stream cannot be followed past one of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum FramingError {
    #[error("invalid multibulk length")]
    ArrayLength,
    #[error("invalid bulk length")]
    BulkLength,
    #[error("invalid multibulk length: a request can have {ARGUMENTS_MAX} arguments")]
    TooManyArguments,
    #[error("invalid bulk length: over max_body_bytes")]
    BulkTooBig,
    #[error("expected '$', got '{}'", .0.escape_ascii())]
    NotBulk(u8),
    #[error("expected CRLF after a bulk string")]
    BulkEnd,
    #[error("too big request: more than 1 MiB over max_body_bytes")]
    TooBig,
    #[error("too big inline request: over 64 KiB")]
    InlineTooBig,
    #[error("unbalanced quotes in request")]
    Quotes,
}

/// The words of a request. Indexing past the end panics, so the command table checks arity first.
#[derive(Clone, Copy)]
pub(crate) struct Args<'a> {
    bytes: &'a [u8],
    spans: &'a [Range<usize>],
}

impl<'a> Args<'a> {
    pub(crate) fn len(self) -> usize {
        self.spans.len()
    }

    pub(crate) fn get(self, index: usize) -> Option<&'a [u8]> {
        self.spans.get(index).map(|span| &self.bytes[span.clone()])
    }

    /// All but the first `count`.
    pub(crate) fn skip(self, count: usize) -> Self {
        Self { spans: self.spans.get(count..).unwrap_or_default(), ..self }
    }

    pub(crate) fn iter(self) -> impl ExactSizeIterator<Item = &'a [u8]> + Clone {
        self.spans.iter().map(|span| &self.bytes[span.clone()])
    }

    /// An odd last word is left out.
    pub(crate) fn pairs(self) -> impl ExactSizeIterator<Item = (&'a [u8], &'a [u8])> + Clone {
        self.spans.chunks_exact(2).map(|pair| (&self.bytes[pair[0].clone()], &self.bytes[pair[1].clone()]))
    }
}

impl Index<usize> for Args<'_> {
    type Output = [u8];

    fn index(&self, index: usize) -> &[u8] {
        &self.bytes[self.spans[index].clone()]
    }
}

/// A number as Redis reads one: no `+`, no spaces.
pub(crate) fn number<T: FromStr>(word: &[u8]) -> Option<T> {
    str::from_utf8(word).ok().filter(|text| !text.starts_with('+'))?.parse().ok()
}

#[derive(Default)]
pub(crate) struct Parser {
    /// How much of the input belongs to the request so far.
    at: usize,
    /// How many words the request has, once that is known.
    expected: Option<usize>,
    /// Where the latest bulk string ends, which may not have arrived yet.
    announced_bytes: usize,
    spans: Vec<Range<usize>>,
    /// The words of an inline command, without their quotes and escapes.
    unquoted: Vec<u8>,
}

impl Parser {
    /// The request at the start of `input`, once it is whole. It may have no words. Until [`Self::finish`], each call
    /// must be given the same input, or more.
    pub(crate) fn parse<'a>(
        &'a mut self,
        input: &'a [u8],
        bulk_bytes_max: usize,
    ) -> Result<Option<Args<'a>>, FramingError> {
        let (whole, bytes) = match input.first() {
            None => return Ok(None),
            Some(b'*') => (self.parse_array(input, bulk_bytes_max)?, input),
            Some(_) => (self.parse_inline(input)?, &self.unquoted[..]),
        };
        Ok(whole.then_some(Args { bytes, spans: &self.spans }))
    }

    /// The least size that the current request will have.
    pub(crate) fn announced_bytes(&self) -> usize {
        self.announced_bytes
    }

    /// Ends a whole request, and returns how many bytes of the input it took.
    pub(crate) fn finish(&mut self) -> usize {
        (self.expected, self.announced_bytes) = (None, 0);
        self.spans.clear();
        self.spans.shrink_to(SPANS_KEPT);
        self.unquoted = Vec::new();
        std::mem::take(&mut self.at)
    }

    fn parse_array(&mut self, input: &[u8], bulk_bytes_max: usize) -> Result<bool, FramingError> {
        if self.expected.is_none() {
            let Some((count, line)) = length_line(input, FramingError::ArrayLength)? else { return Ok(false) };
            if count > ARGUMENTS_MAX as i64 {
                return Err(FramingError::TooManyArguments);
            }
            (self.expected, self.at) = (Some(count.max(0) as usize), line);
        }
        while Some(self.spans.len()) < self.expected {
            match input.get(self.at) {
                None => return Ok(false),
                Some(b'$') => {}
                Some(other) => return Err(FramingError::NotBulk(*other)),
            }
            let Some((length, line)) = length_line(&input[self.at..], FramingError::BulkLength)? else {
                return Ok(false);
            };
            let length = usize::try_from(length).map_err(|_| FramingError::BulkLength)?;
            let start = self.at + line;
            let end =
                start + Some(length).filter(|length| *length <= bulk_bytes_max).ok_or(FramingError::BulkTooBig)?;
            if end > bulk_bytes_max + OVERHEAD_BYTES_MAX {
                return Err(FramingError::TooBig);
            }
            self.announced_bytes = end + 2;
            match input.get(end..end + 2) {
                None => return Ok(false),
                Some(b"\r\n") => self.spans.push(start..end),
                Some(_) => return Err(FramingError::BulkEnd),
            }
            self.at = end + 2;
        }
        Ok(true)
    }

    fn parse_inline(&mut self, input: &[u8]) -> Result<bool, FramingError> {
        if self.expected.is_some() {
            return Ok(true);
        }
        let window = &input[..input.len().min(INLINE_BYTES_MAX)];
        let Some(newline) = window[self.at..].iter().position(|byte| *byte == b'\n') else {
            self.at = window.len();
            return if input.len() > INLINE_BYTES_MAX { Err(FramingError::InlineTooBig) } else { Ok(false) };
        };
        self.at += newline + 1;
        let mut rest = input[..self.at].trim_ascii();
        while !rest.is_empty() {
            let start = self.unquoted.len();
            rest = unquote_word(rest, &mut self.unquoted)?.trim_ascii_start();
            self.spans.push(start..self.unquoted.len());
        }
        self.expected = Some(self.spans.len());
        Ok(true)
    }
}

/// The number after the type byte that `input` starts with, and the length of its line.
fn length_line(input: &[u8], invalid: FramingError) -> Result<Option<(i64, usize)>, FramingError> {
    let window = &input[..input.len().min(LENGTH_LINE_BYTES_MAX)];
    let negative = window.get(1) == Some(&b'-');
    let first = 1 + usize::from(negative);
    let mut value: i64 = 0;
    for (at, byte) in window.iter().enumerate().skip(first) {
        match (byte, window.get(at + 1)) {
            (b'0'..=b'9', _) => value = value.saturating_mul(10).saturating_add((byte - b'0').into()),
            (b'\r', Some(b'\n')) if at > first => return Ok(Some((if negative { -value } else { value }, at + 2))),
            (b'\r', None) => break,
            _ => return Err(invalid),
        }
    }
    if window.len() == LENGTH_LINE_BYTES_MAX { Err(invalid) } else { Ok(None) }
}

/// Appends the first word of `text` to `word`, by the quoting rules of `redis-cli`, and returns what follows it.
fn unquote_word<'a>(mut text: &'a [u8], word: &mut Vec<u8>) -> Result<&'a [u8], FramingError> {
    let hex = |digit: &u8| char::from(*digit).to_digit(16).map(|value| value as u8);
    let mut quote = None;
    loop {
        let (byte, rest) = match (quote, text) {
            (None, []) => return Ok(text),
            (Some(_), []) => return Err(FramingError::Quotes),
            (None, [space, ..]) if space.is_ascii_whitespace() => return Ok(text),
            (None, [opening @ (b'"' | b'\''), rest @ ..]) => {
                (quote, text) = (Some(*opening), rest);
                continue;
            }
            (Some(opening), [closing, rest @ ..]) if opening == *closing => {
                return rest.first().is_none_or(u8::is_ascii_whitespace).then_some(rest).ok_or(FramingError::Quotes);
            }
            (Some(b'"'), [b'\\', b'x', high, low, rest @ ..])
                if let (Some(high), Some(low)) = (hex(high), hex(low)) =>
            {
                (high << 4 | low, rest)
            }
            (Some(b'"'), [b'\\', escaped, rest @ ..]) => {
                let control = b"nrtba".iter().position(|letter| letter == escaped);
                (control.map_or(*escaped, |place| b"\n\r\t\x08\x07"[place]), rest)
            }
            (Some(b'\''), [b'\\', b'\'', rest @ ..]) => (b'\'', rest),
            (_, [byte, rest @ ..]) => (*byte, rest),
        };
        word.push(byte);
        text = rest;
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    type Request = Vec<Vec<u8>>;

    pub(crate) fn encode(words: &[Vec<u8>]) -> Vec<u8> {
        let bulks = words.iter().flat_map(|word| [format!("${}\r\n", word.len()).as_bytes(), word, b"\r\n"].concat());
        format!("*{}\r\n", words.len()).bytes().chain(bulks).collect()
    }

    /// Reads `input` as it would arrive in pieces of `step` bytes.
    fn read(input: &[u8], step: usize) -> Result<Vec<Request>, FramingError> {
        let (mut parser, mut buffer, mut requests) = (Parser::default(), Vec::new(), Vec::new());
        for piece in input.chunks(step) {
            buffer.extend_from_slice(piece);
            while let Some(args) = parser.parse(&buffer, 1000)? {
                requests.push(args.iter().map(Vec::from).collect());
                buffer.drain(..parser.finish());
            }
        }
        Ok(requests)
    }

    proptest! {
        #[test]
        fn requests_come_back_however_they_are_split(requests in vec(vec(vec(any::<u8>(), 0..20), 0..5), 0..5)) {
            let input: Vec<u8> = requests.iter().flat_map(|words| encode(words)).collect();
            for step in [1, 7, usize::MAX] {
                prop_assert_eq!(&read(&input, step).unwrap(), &requests);
            }
        }

        #[test]
        fn splitting_changes_nothing_even_in_nonsense(input in "([*$\"'\\\\ xa-]|[0-3]|\r\n|\n){0,40}") {
            prop_assert_eq!(read(input.as_bytes(), 1), read(input.as_bytes(), usize::MAX));
        }
    }

    #[test]
    fn inline_commands_follow_the_quoting_of_redis_cli() {
        let words: [&[u8]; 5] = [b"SET", b"a b", b"\xff\n\"", b"it's", b""];
        let input = b"  SET \"a b\"\t\"\\xff\\n\\\"\" 'it\\'s' ''\r\n\r\n";
        assert_eq!(read(input, 1).unwrap(), [words.map(Vec::from).to_vec(), Vec::new()]);
    }

    #[test]
    fn bad_framing_is_refused_before_its_declared_size_arrives() {
        let many = [&b"*2000\r\n"[..], &[b"$1000\r\n", &[0; 1000][..], b"\r\n"].concat().repeat(1100)].concat();
        for (input, error) in [
            (&b"*1048577\r\n"[..], FramingError::TooManyArguments),
            (b"*x", FramingError::ArrayLength),
            (b"*0000000000000000000000001", FramingError::ArrayLength),
            (b"*1\r\n*1\r\n", FramingError::NotBulk(b'*')),
            (b"*1\r\n$1001\r\n", FramingError::BulkTooBig),
            (b"*1\r\n$-1\r\n", FramingError::BulkLength),
            (b"*1\r\n$1\r\nabc", FramingError::BulkEnd),
            (b"GET \"a\n", FramingError::Quotes),
            (b"GET 'a'b\n", FramingError::Quotes),
            (&[b'a'; INLINE_BYTES_MAX + 1], FramingError::InlineTooBig),
            (&many, FramingError::TooBig),
        ] {
            assert_eq!(read(input, 4096), Err(error));
        }
    }
}
