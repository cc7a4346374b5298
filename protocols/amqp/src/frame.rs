//! [`Frame`]: cutting input into frames without copying it (AMQP 0-9-1, 4.2.3).

use triq_amqp_model::encoding::Reader;
use triq_amqp_model::{Code, Exception};

use crate::method::BASIC;

const HEAD_BYTES: usize = 7;
pub(crate) const END: u8 = 0xCE;
/// What a frame adds to its payload.
pub(crate) const OVERHEAD_BYTES: usize = HEAD_BYTES + 1;
/// What a content header's payload has before its properties: class, weight and body size.
pub(crate) const CONTENT_HEAD_BYTES: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Method = 1,
    Header = 2,
    Body = 3,
    Heartbeat = 8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Frame<'a> {
    pub kind: Kind,
    pub channel: u16,
    pub payload: &'a [u8],
}

impl<'a> Frame<'a> {
    /// Takes the first frame off `input`, if it is whole. One that is too large is refused on seeing its head.
    ///
    /// Some clients leave the overhead out when they count against frame-max. RabbitMQ allows that, so this does.
    pub(crate) fn take(input: &mut &'a [u8], frame_max: usize) -> Result<Option<Self>, Exception> {
        let Some((&[kind, c0, c1, s0, s1, s2, s3], rest)) = input.split_first_chunk::<HEAD_BYTES>() else {
            return Ok(None);
        };
        let (channel, size) = (u16::from_be_bytes([c0, c1]), u32::from_be_bytes([s0, s1, s2, s3]) as usize);
        let error = |problem: &str| Code::FrameError.because(format_args!("type {kind}, channel {channel}: {problem}"));
        let kind = match kind {
            1 => Kind::Method,
            2 => Kind::Header,
            3 => Kind::Body,
            8 => Kind::Heartbeat,
            _ => return Err(error("unknown_frame")),
        };
        if size > frame_max {
            return Err(error(&format!("{{frame_too_large,{size},{}}}", frame_max - OVERHEAD_BYTES)));
        }
        match rest.split_at_checked(size) {
            Some((payload, [END, rest @ ..])) => {
                *input = rest;
                Ok(Some(Self { kind, channel, payload }))
            }
            Some((_, [other, ..])) => Err(error(&format!("{{invalid_frame_end_marker,{other}}}"))),
            _ => Ok(None),
        }
    }

    /// A method's class and id. Zero for any other frame, which is how a close that it causes names it.
    pub(crate) fn method_id(&self) -> (u16, u16) {
        match (self.kind, self.payload) {
            (Kind::Method, &[c0, c1, m0, m1, ..]) => (u16::from_be_bytes([c0, c1]), u16::from_be_bytes([m0, m1])),
            _ => (0, 0),
        }
    }

    /// The body size and the encoded properties of a content header (4.2.6.1).
    pub(crate) fn content_header(&self) -> Result<(u64, &'a [u8]), Exception> {
        let mut reader = Reader(self.payload);
        let (class, _weight, size) = (reader.u16()?, reader.u16()?, reader.u64()?);
        if class != BASIC {
            let detail = format!("expected content header for class {BASIC}, got one for class {class} instead");
            return Err(Code::UnexpectedFrame.because(detail));
        }
        Ok((size, reader.0))
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::output::Output;

    fn frames(mut input: &[u8]) -> Vec<Frame<'_>> {
        std::iter::from_fn(|| Frame::take(&mut input, 4096).unwrap()).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(32))]
        #[test]
        fn content_comes_back_and_every_prefix_gives_only_whole_frames(channel: u16, body in vec(any::<u8>(), 0..9000)) {
            let mut out = Output::new(4096);
            out.content(channel, &[0, 0], &body);
            let all = frames(&out.bytes);
            prop_assert!(all.iter().all(|frame| frame.channel == channel && frame.payload.len() + OVERHEAD_BYTES <= 4096));
            prop_assert_eq!(all[0].content_header().unwrap(), (body.len() as u64, &[0, 0][..]));
            prop_assert_eq!(all[1..].iter().flat_map(|frame| frame.payload).copied().collect::<Vec<_>>(), body);
            for cut in 0..out.bytes.len() {
                let some = frames(&out.bytes[..cut]);
                prop_assert!(some.len() < all.len() && all.starts_with(&some));
            }
        }
    }

    #[test]
    fn a_bad_frame_is_refused_before_its_payload_arrives() {
        for (mut input, problem) in [
            (&b"\x01\0\0\xff\xff\xff\xff"[..], "frame_too_large"),
            (b"\x09\0\0\0\0\0\x01", "unknown_frame"),
            (b"\x08\0\0\0\0\0\0\0", "invalid_frame_end_marker"),
        ] {
            let error = Frame::take(&mut input, 4096).unwrap_err();
            assert!(error.code == Code::FrameError && error.detail.contains(problem), "{error}");
        }
    }
}
