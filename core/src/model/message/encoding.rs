//! A message's bytes, which are part of the stored format.
//!
//! A byte of flags comes first. Then five counted fields: the exchange, the rest of the address, the publisher,
//! [`Extras`] and the native part. A message with blind routing keys has them in a sixth. The body is all that follows.
//! Every message is written once and read at least once, so the usual one, which has no extras, does not go through serde.

use bytes::{BufMut, BytesMut};
use serde::{Deserialize, Serialize};

use super::{Address, Header, Parts, Protocol};

/// In the order of their numbers in the flags.
const PROTOCOLS: [Protocol; 4] = [Protocol::Mqtt, Protocol::Resp, Protocol::Amqp, Protocol::Http];

/// The flag of a message that has blind keys.
const HAS_BLIND_KEYS: u8 = 1 << 7;

/// What most messages do without. It is left out if it is all as by default.
#[derive(Default, Serialize, Deserialize)]
struct Extras<'a> {
    #[serde(borrow)]
    also: Vec<&'a str>,
    #[serde(borrow)]
    headers: Vec<Header<'a>>,
    #[serde(borrow, with = "serde_bytes")]
    content_type: Option<&'a [u8]>,
    #[serde(borrow, with = "serde_bytes")]
    correlation: Option<&'a [u8]>,
    #[serde(borrow, with = "serde_bytes")]
    reply_to: Option<&'a [u8]>,
    priority: u8,
    ttl_ms: Option<u64>,
}

pub(super) struct Encoder<'a> {
    parts: &'a Parts<'a>,
    flags: u8,
    address: [&'a [u8]; 2],
    extras: Vec<u8>,
    blind_keys: Option<Vec<u8>>,
}

impl<'a> Encoder<'a> {
    pub(super) fn new(parts: &'a Parts<'a>, blind_keys: &[&str]) -> Self {
        let (kind, address, also): (u8, [&[u8]; 2], &[&str]) = match &parts.address {
            Address::Queue(name) => (0, [b"", name.as_bytes()], &[]),
            Address::Topic(topic) => (1, [b"", topic], &[]),
            Address::Exchange { exchange, key, also } => (2, [exchange.as_bytes(), key], also),
        };
        let Parts { content_type, correlation, reply_to, priority, ttl_ms, .. } = *parts;
        let is_plain = also.is_empty() && parts.headers.is_empty() && priority == 0 && ttl_ms.is_none();
        let extras = if is_plain && content_type.or(correlation).or(reply_to).is_none() {
            Vec::new()
        } else {
            let extras = Extras {
                also: also.into(),
                headers: parts.headers.clone(),
                content_type,
                correlation,
                reply_to,
                priority,
                ttl_ms,
            };
            postcard::to_extend(&extras, Vec::with_capacity(128)).expect("a vector takes any amount")
        };
        let flags = parts.protocol as u8 | kind << 2 | parts.qos.min(2) << 4 | u8::from(parts.retain) << 6;
        let blind_keys = (!blind_keys.is_empty())
            .then(|| postcard::to_extend(blind_keys, Vec::new()).expect("a vector takes any amount"));
        let flags = if blind_keys.is_some() { flags | HAS_BLIND_KEYS } else { flags };
        Self { parts, flags, address, extras, blind_keys }
    }

    fn counted(&self) -> [&[u8]; 5] {
        [self.address[0], self.address[1], self.parts.from.as_bytes(), &self.extras, self.parts.native]
    }

    pub(super) fn len(&self) -> usize {
        let blind_keys = self.blind_keys.as_deref().map_or(0, counted_len);
        1 + self.counted().map(counted_len).iter().sum::<usize>() + blind_keys + self.parts.body.len()
    }

    pub(super) fn write(&self, out: &mut BytesMut) {
        out.extend_from_slice(&[self.flags]);
        for field in self.counted() {
            put_counted(out, field);
        }
        self.blind_keys.iter().for_each(|keys| put_counted(out, keys));
        out.extend_from_slice(self.parts.body);
    }
}

/// A count is one byte, or this and then four.
const LONG: u8 = u8::MAX;

fn counted_len(field: &[u8]) -> usize {
    field.len() + if field.len() < LONG as usize { 1 } else { 5 }
}

#[inline]
fn put_counted(out: &mut BytesMut, field: &[u8]) {
    out.extend_from_slice(&[field.len().min(LONG.into()) as u8]);
    if field.len() >= LONG.into() {
        out.put_u32(field.len() as u32);
    }
    if !field.is_empty() {
        out.extend_from_slice(field);
    }
}

fn take_counted<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = match *bytes.split_off_first()? {
        LONG => u32::from_be_bytes(bytes.split_off(..4)?.try_into().ok()?) as usize,
        short => short.into(),
    };
    bytes.split_off(..length)
}

pub(super) fn blind_keys(mut bytes: &[u8]) -> Option<Vec<&str>> {
    bytes.split_off_first().filter(|flags| **flags & HAS_BLIND_KEYS != 0)?;
    postcard::from_bytes(std::iter::from_fn(|| take_counted(&mut bytes)).nth(5)?).ok()
}

#[inline]
pub(super) fn decode(mut bytes: &[u8]) -> Option<Parts<'_>> {
    let flags = *bytes.split_off_first()?;
    let mut next = || take_counted(&mut bytes);
    let (exchange, key, from, extras, native) = (next()?, next()?, next()?, next()?, next()?);
    if flags & HAS_BLIND_KEYS != 0 {
        next()?;
    }
    let Extras { also, headers, content_type, correlation, reply_to, priority, ttl_ms } =
        if extras.is_empty() { Extras::default() } else { postcard::from_bytes(extras).ok()? };
    let address = match flags >> 2 & 3 {
        0 => Address::Queue(str::from_utf8(key).ok()?),
        1 => Address::Topic(key),
        2 => Address::Exchange { exchange: str::from_utf8(exchange).ok()?, key, also },
        _ => return None,
    };
    let (protocol, qos, retain) = (PROTOCOLS[usize::from(flags & 3)], flags >> 4 & 3, flags >> 6 & 1 == 1);
    let from = str::from_utf8(from).ok()?;
    Some(Parts {
        protocol,
        address,
        from,
        headers,
        content_type,
        correlation,
        reply_to,
        priority,
        ttl_ms,
        qos,
        retain,
        native,
        body: bytes,
    })
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::option;
    use proptest::prelude::*;

    use super::*;
    use crate::model::message::{Arena, Message};

    proptest! {
        #[test]
        fn parts_come_back_as_they_went_in(
            (protocol, kind, qos, retain, priority) in (0..4usize, 0..3, 0..3u8, any::<bool>(), prop_oneof![Just(0u8), any::<u8>()]),
            (text, bytes) in (".{0,300}", vec(any::<u8>(), 0..600)),
            (header, property, ttl_ms) in (option::of(0..3usize), option::of(0..3usize), option::of(any::<u64>())),
        ) {
            let address = match kind {
                0 => Address::Queue(&text),
                1 => Address::Topic(&bytes),
                _ => Address::Exchange { exchange: &text, key: &bytes, also: vec![&text; header.unwrap_or(0)] },
            };
            let headers = vec![Header { name: text.as_bytes(), value: &bytes }; header.unwrap_or(0)];
            let [content_type, correlation, reply_to] = [0, 1, 2].map(|which| (property == Some(which)).then_some(&bytes[..]));
            let plain = Parts::new(PROTOCOLS[protocol], address, &text, &bytes);
            let parts = Parts { headers, content_type, correlation, reply_to, priority, ttl_ms, qos, retain, native: &bytes, ..plain };
            let mut arena = Arena::default();
            for blind_keys in [0, 0, 1, 2].map(|count| vec![text.as_str(); count]) {
                let message = arena.message_with(&parts, &blind_keys);
                prop_assert_eq!(message.encoded().len(), Encoder::new(&parts, &blind_keys).len());
                prop_assert_eq!(message.blind_keys(), blind_keys);
                prop_assert_eq!(&message.parts(), &parts);
            }
        }

        #[test]
        fn whatever_is_accepted_can_be_read(bytes in vec(prop_oneof![0..4u8, any::<u8>()], 0..40)) {
            if let Ok(message) = Message::try_from(bytes::Bytes::from(bytes.clone())) {
                prop_assert!(bytes.ends_with(message.parts().body));
            }
        }
    }
}
