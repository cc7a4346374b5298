//! The two AMQP properties that routing and de-duplication need and that [`Parts`] has no field for.
//!
//! They are read from the message itself, so they also hold for a dead letter and for a message that was delayed.

use super::{Parts, Protocol};

/// How each property up to the timestamp is laid out (AMQP 0-9-1, 4.2.6.1): the bytes of its length, or else its width.
const LAYOUT: [(usize, usize); 10] = [(1, 0), (1, 0), (4, 0), (0, 1), (0, 1), (1, 0), (1, 0), (1, 0), (1, 0), (0, 8)];

impl<'a> Parts<'a> {
    pub(crate) fn amqp_message_id(&self) -> Option<&'a [u8]> {
        self.amqp_property(8)
    }

    pub(crate) fn amqp_timestamp(&self) -> Option<&'a [u8]> {
        self.amqp_property(9)
    }

    fn amqp_property(&self, wanted: usize) -> Option<&'a [u8]> {
        let (flags, mut rest) = self.native.split_first_chunk().filter(|_| self.protocol == Protocol::Amqp)?;
        let is_present = |place: &usize| u16::from_be_bytes(*flags) & 0x8000 >> place != 0;
        for place in (0..=wanted).filter(is_present) {
            let (length_bytes, width) = LAYOUT[place];
            let length = rest.split_off(..length_bytes)?.iter().fold(0, |sum, byte| sum << 8 | usize::from(*byte));
            let value = rest.split_off(..length + width)?;
            if place == wanted {
                return Some(value);
            }
        }
        None
    }
}
