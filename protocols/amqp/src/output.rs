//! [`Output`]: the frames that wait to be written.

use amq_protocol::frame::WriteContext;
use amq_protocol::protocol::{AMQPClass, gen_class};
use bytes::{BufMut, BytesMut};
use triq_amqp_model::Exception;
use triq_amqp_model::encoding::{plain_short_string, put_short_string};

use crate::frame::{CONTENT_HEAD_BYTES, END, Kind, OVERHEAD_BYTES};
use crate::method::{BASIC, CHANNEL_CLOSE, CONNECTION_CLOSE, MethodId};

pub(crate) struct Output {
    pub bytes: BytesMut,
    pub frame_max: usize,
    /// The bytes of all frames so far, written or not.
    pub position: u64,
}

impl Output {
    pub(crate) fn new(frame_max: usize) -> Self {
        Self { bytes: BytesMut::new(), frame_max, position: 0 }
    }

    /// The position of the first byte that has not been written.
    pub(crate) fn written(&self) -> u64 {
        self.position.saturating_sub(self.bytes.len() as u64)
    }

    fn frame(&mut self, kind: Kind, channel: u16, payload: impl FnOnce(&mut BytesMut)) {
        let [high, low] = channel.to_be_bytes();
        self.bytes.extend_from_slice(&[kind as u8, high, low, 0, 0, 0, 0]);
        let start = self.bytes.len();
        payload(&mut self.bytes);
        let size = (self.bytes.len() - start) as u32;
        self.bytes[start - 4..start].copy_from_slice(&size.to_be_bytes());
        self.bytes.put_u8(END);
        self.position += u64::from(size) + OVERHEAD_BYTES as u64;
    }

    /// For a method that repeats no text of a client's, since the library cannot write all that it reads.
    pub(crate) fn control(&mut self, channel: u16, method: AMQPClass) {
        let written = gen_class(&method)(WriteContext::from(Vec::new())).expect("the broker's own text encodes");
        self.frame(Kind::Method, channel, |out| out.put_slice(&written.write));
    }

    pub(crate) fn method(&mut self, channel: u16, (class, id): MethodId, fields: impl FnOnce(&mut BytesMut)) {
        self.frame(Kind::Method, channel, |out| {
            out.put_u32(u32::from(class) << 16 | u32::from(id));
            fields(out);
        });
    }

    pub(crate) fn content(&mut self, channel: u16, properties: &[u8], body: &[u8]) {
        let piece_bytes = self.frame_max - OVERHEAD_BYTES;
        let frames = 1 + body.len().div_ceil(piece_bytes);
        self.bytes.reserve(frames * OVERHEAD_BYTES + CONTENT_HEAD_BYTES + properties.len() + body.len());
        self.frame(Kind::Header, channel, |out| {
            out.put_u32(u32::from(BASIC) << 16);
            out.put_u64(body.len() as u64);
            out.put_slice(properties);
        });
        for piece in body.chunks(piece_bytes) {
            self.frame(Kind::Body, channel, |out| out.put_slice(piece));
        }
    }

    /// Properties cannot be split over frames.
    pub(crate) fn properties_bytes_max(&self) -> usize {
        self.frame_max - OVERHEAD_BYTES - CONTENT_HEAD_BYTES
    }

    pub(crate) fn heartbeat(&mut self) {
        self.frame(Kind::Heartbeat, 0, |_| {});
    }

    /// Closes a channel or, on channel 0, the connection.
    pub(crate) fn close(&mut self, channel: u16, exception: &Exception, (class, id): MethodId) {
        self.method(channel, if channel == 0 { CONNECTION_CLOSE } else { CHANNEL_CLOSE }, |out| {
            out.put_u16(exception.code as u16);
            put_short_string(out, plain_short_string(exception.to_string().as_bytes()).as_bytes());
            out.put_u16(class);
            out.put_u16(id);
        });
    }
}
