//! [`Reader`]: the data types of 1.5, read from within one whole packet.

use mqttbytes_core::primitives;

use super::{Code, Fault};

/// The packet is all there, so a field that runs past its end is malformed, not incomplete.
const SHORT: Fault = Fault::malformed("a field runs past the end of the packet");

pub(super) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn take(&mut self, bytes: usize) -> Result<&'a [u8], Fault> {
        self.0.split_off(..bytes).ok_or(SHORT)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Fault> {
        let (array, rest) = self.0.split_first_chunk().ok_or(SHORT)?;
        self.0 = rest;
        Ok(*array)
    }

    pub(super) fn byte(&mut self) -> Result<u8, Fault> {
        self.array().map(u8::from_be_bytes)
    }

    pub(super) fn two_bytes(&mut self) -> Result<u16, Fault> {
        self.array().map(u16::from_be_bytes)
    }

    pub(super) fn four_bytes(&mut self) -> Result<u32, Fault> {
        self.array().map(u32::from_be_bytes)
    }

    pub(super) fn variable(&mut self) -> Result<usize, Fault> {
        let (bytes, value) =
            primitives::length(self.0.iter()).map_err(|_| Fault::malformed("a variable byte integer is not valid"))?;
        self.take(bytes)?;
        Ok(value)
    }

    pub(super) fn binary(&mut self) -> Result<&'a [u8], Fault> {
        let bytes = self.two_bytes()?;
        self.take(bytes.into())
    }

    pub(super) fn string(&mut self) -> Result<&'a str, Fault> {
        primitives::validate_mqtt_string(self.binary()?)
            .map_err(|_| Fault::malformed("a string is not UTF-8, or holds a NUL character"))
    }

    /// Reads a topic name, which may be empty.
    pub(super) fn topic(&mut self) -> Result<&'a str, Fault> {
        let topic = self.string()?;
        Fault::new(Code::TOPIC_INVALID, "a topic name cannot hold a wildcard")
            .when(!mqttbytes_core::valid_topic(topic))?;
        Ok(topic)
    }

    pub(super) fn packet_id(&mut self) -> Result<u16, Fault> {
        let id = self.two_bytes()?;
        Fault::protocol("a packet identifier cannot be 0").when(id == 0)?;
        Ok(id)
    }
}
