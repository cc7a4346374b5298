//! [`DeferredInput`]: publishes that wait, still encoded, for an alarm to end.
//!
//! A worker's acknowledgements come on the same stream as its publishes. Setting the publishes aside lets the adapter
//! read on to the acknowledgements, so that the worker can drain the queue that caused the alarm.

use bytes::BytesMut;

const CONSUMER_BYTES_MAX: usize = 1 << 20;
/// Enough for a worker that announces itself before it subscribes. A node may have very many plain publishers.
const PUBLISHER_BYTES_MAX: usize = 4 << 10;

#[derive(Default)]
pub struct DeferredInput {
    frames: Vec<u8>,
    /// How much of the input's start has been put back there, and is not handled yet.
    restored_bytes: u32,
    is_consumer: bool,
}

impl DeferredInput {
    /// Raises the bound, for a connection that may have deliveries to acknowledge.
    pub fn mark_consumer(&mut self) {
        self.is_consumer = true;
    }

    pub fn is_consumer(&self) -> bool {
        self.is_consumer
    }

    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    pub fn has_room_for(&self, bytes: usize) -> bool {
        self.frames.len() + bytes <= if self.is_consumer { CONSUMER_BYTES_MAX } else { PUBLISHER_BYTES_MAX }
    }

    /// Sets a whole frame aside, and returns `false` if there is no room for it.
    pub fn push(&mut self, frame: &[u8]) -> bool {
        let has_room = self.has_room_for(frame.len());
        if has_room {
            self.frames.extend_from_slice(frame);
        }
        has_room
    }

    /// Puts the frames back in front of `input`, in the order in which they came.
    pub fn restore(&mut self, input: &mut BytesMut) {
        if !self.is_empty() {
            self.restored_bytes += self.frames.len() as u32;
            let later = std::mem::replace(input, BytesMut::from(&std::mem::take(&mut self.frames)[..]));
            input.extend_from_slice(&later);
        }
    }

    /// Says that so many bytes have been taken off the input's start.
    pub fn note_handled(&mut self, bytes: usize) {
        self.restored_bytes = (self.restored_bytes as usize).saturating_sub(bytes) as u32;
    }

    /// Takes every frame that was set aside and has not been handled, whether or not it is back in `input`.
    pub fn take_unhandled(&mut self, input: &[u8]) -> Vec<u8> {
        let mut frames = std::mem::take(&mut self.frames);
        frames.extend(input.iter().take(std::mem::take(&mut self.restored_bytes) as usize));
        frames
    }
}
