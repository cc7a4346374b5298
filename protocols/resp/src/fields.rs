//! A message as RESP sees it: a list of fields.
//!
//! The field `payload` is the body, three others are properties, and the rest are headers. Without a `payload` the body
//! is a JSON object of all the fields. `Parts::native` lists the fields that are not headers, each with its place, so
//! that the list comes back as it was written. It is empty for the usual case, a `payload` that comes first.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use triq_core::{Address, Delivery, Header, Parts, Protocol, TOPIC_AS_QUEUE_PREFIX, is_sender_header};

use crate::reply::Writer;
use crate::request::Args;

/// In the order of [`special_values`]. A field's index here is its kind in `native`.
const SPECIAL: [&[u8]; 4] = [b"payload", b"content_type", b"correlation_id", b"reply_to"];
const PAYLOAD: usize = 0;
const CONTENT_TYPE: usize = 1;
/// The kind of a field that `native` holds whole.
const WHOLE: u8 = 255;
const PAYLOAD_FIRST: &[u8] = &[0, 0, 0, 0, PAYLOAD as u8];
/// A larger field that the JSON body carries already is not made a header too.
const REPEATED_BYTES_MAX: usize = 4096;
const TOPIC: &[u8] = b"topic";
/// Goes before the name of another protocol's header that would pass for one of the fields above.
const HEADER_PREFIX: &[u8] = b"header.";

/// What a message's parts borrow besides the request.
#[derive(Default)]
pub(crate) struct Scratch {
    native: Vec<u8>,
    json: Vec<u8>,
}

pub(crate) fn to_parts<'a>(
    address: Address<'a>,
    from: &'a str,
    fields: Args<'a>,
    scratch: &'a mut Scratch,
) -> Parts<'a> {
    let mut parts = Parts::new(Protocol::Resp, address, from, &[]);
    if fields.len() == 2 && fields[0] == *SPECIAL[PAYLOAD] {
        parts.body = fields.get(1).unwrap_or_default();
        return parts;
    }
    let has_payload = fields.pairs().any(|(name, _)| name == SPECIAL[PAYLOAD]);
    let mut special = [None; SPECIAL.len()];
    if !has_payload {
        write_json(fields, &mut scratch.json);
        (special[PAYLOAD], special[CONTENT_TYPE]) = (Some(&scratch.json[..]), Some(&b"application/json"[..]));
        // Tells this from a `payload` that comes first, even if every field is a header.
        scratch.native.extend(u32::MAX.to_be_bytes());
    }
    let mut placed = Vec::new();
    for ((name, value), place) in fields.pairs().zip(0u32..) {
        match SPECIAL.iter().position(|special| *special == name).filter(|kind| special[*kind].is_none()) {
            Some(kind) => {
                special[kind] = Some(value);
                placed.extend(place.to_be_bytes().into_iter().chain([kind as u8]));
            }
            // The core can replace a sender header only if it is a header.
            None if !has_payload && name.len() + value.len() > REPEATED_BYTES_MAX && !is_sender_header(name) => {
                placed.extend(place.to_be_bytes().into_iter().chain([WHOLE]));
                for text in [name, value] {
                    placed.extend((text.len() as u32).to_be_bytes());
                    placed.extend_from_slice(text);
                }
            }
            None => parts.headers.push(Header { name, value }),
        }
    }
    if !placed.is_empty() {
        scratch.native = if placed == PAYLOAD_FIRST { Vec::new() } else { placed };
    }
    let [body, content_type, correlation, reply_to] = special;
    Parts { body: body.unwrap_or_default(), content_type, correlation, reply_to, native: &scratch.native, ..parts }
}

/// A value that is not UTF-8 becomes `{"base64": "…"}`, and such a name gets `\xNN` escapes.
fn write_json(fields: Args<'_>, json: &mut Vec<u8>) {
    let string = |json: &mut Vec<u8>, text: &str| serde_json::to_writer(json, text).expect("a vector takes any text");
    for (place, (name, value)) in fields.pairs().enumerate() {
        json.push(if place == 0 { b'{' } else { b',' });
        match str::from_utf8(name) {
            Ok(name) => string(json, name),
            Err(_) => string(json, &name.escape_ascii().to_string()),
        }
        json.push(b':');
        match str::from_utf8(value) {
            Ok(value) => string(json, value),
            Err(_) => json.extend(format!(r#"{{"base64":"{}"}}"#, BASE64_STANDARD.encode(value)).into_bytes()),
        }
    }
    json.push(b'}');
}

fn special_values<'a>(parts: &Parts<'a>) -> [Option<&'a [u8]>; SPECIAL.len()] {
    [Some(parts.body), parts.content_type, parts.correlation, parts.reply_to]
}

/// The fields that `native` lists, with their places.
fn placed_fields<'a>(parts: &Parts<'a>) -> impl Iterator<Item = (usize, Header<'a>)> + Clone + use<'a> {
    fn number(bytes: &mut &[u8]) -> Option<usize> {
        Some(u32::from_be_bytes(bytes.split_off(..4)?.try_into().ok()?) as usize)
    }
    fn text<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
        let length = number(bytes)?;
        bytes.split_off(..length)
    }
    let values = special_values(parts);
    let mut rest = if parts.native.is_empty() { PAYLOAD_FIRST } else { parts.native };
    std::iter::from_fn(move || {
        let place = number(&mut rest)?;
        let field = match *rest.split_off_first()? {
            WHOLE => Header { name: text(&mut rest)?, value: text(&mut rest)? },
            kind => Header { name: SPECIAL.get(usize::from(kind))?, value: values[usize::from(kind)]? },
        };
        Some((place, field))
    })
}

/// Writes `[id, [field, value, …]]`.
pub(crate) fn write_entry(out: &mut Writer, delivery: &Delivery) {
    out.array(2);
    out.id(delivery.id);
    write_fields(out, &delivery.message.parts());
}

pub(crate) fn write_fields(out: &mut Writer, parts: &Parts<'_>) {
    let is_from_topic = parts.address.queue().is_none_or(|name| name.starts_with(TOPIC_AS_QUEUE_PREFIX.as_bytes()));
    let others = parts.headers.len() + usize::from(is_from_topic);
    let field = |out: &mut Writer, prefix: &[u8], field: Header<'_>| {
        out.joined(&[prefix, field.name]);
        out.bulk(field.value);
    };
    if parts.protocol == Protocol::Resp {
        let placed = placed_fields(parts);
        let count = placed.clone().count();
        out.array(2 * (count + others));
        let (mut placed, mut headers) = (placed.peekable(), parts.headers.iter().copied());
        for place in 0..count + parts.headers.len() {
            let next = placed.next_if(|(at, _)| *at <= place || headers.len() == 0).map(|(_, field)| field);
            next.or_else(|| headers.next()).into_iter().for_each(|next| field(out, b"", next));
        }
    } else {
        let values = SPECIAL.into_iter().zip(special_values(parts));
        let special = values.filter_map(|(name, value)| Some(Header { name, value: value? }));
        out.array(2 * (special.clone().count() + others));
        special.clone().for_each(|special| field(out, b"", special));
        for header in &parts.headers {
            let clashes =
                special.clone().any(|special| special.name == header.name) || (is_from_topic && header.name == TOPIC);
            field(out, if clashes { HEADER_PREFIX } else { b"" }, *header);
        }
    }
    if is_from_topic {
        field(out, b"", Header { name: TOPIC, value: &parts.address.topic() });
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use triq_core::Message;

    use super::*;
    use crate::request::Parser;
    use crate::request::tests::encode;

    fn pushed(request: &[u8]) -> Message {
        let mut parser = Parser::default();
        let fields = parser.parse(request, 1 << 20).unwrap().unwrap();
        Message::new(&to_parts(Address::Queue("q"), "me", fields, &mut Scratch::default()))
    }

    fn shown(parts: &Parts<'_>) -> Vec<u8> {
        let mut out = Writer::default();
        write_fields(&mut out, parts);
        out.bytes.into()
    }

    fn word() -> impl Strategy<Value = Vec<u8>> {
        let special = proptest::sample::select(SPECIAL.to_vec()).prop_map(Vec::from);
        prop_oneof![4 => special, 4 => vec(any::<u8>(), 0..4), 1 => Just(vec![b'x'; REPEATED_BYTES_MAX + 1])]
    }

    proptest! {
        #[test]
        fn fields_come_back_as_they_were_written(fields in vec([word(), word()], 1..7)) {
            let request = encode(fields.as_flattened());
            prop_assert_eq!(shown(&pushed(&request).parts()), request);
        }
    }

    #[test]
    fn fields_without_a_payload_are_json_to_others() {
        let message = pushed(b"a \"\\\"1\" \"\\xff\" \"\\xfe\" reply_to back\n");
        let parts = message.parts();
        assert_eq!(parts.body, br#"{"a":"\"1","\\xff":{"base64":"/g=="},"reply_to":"back"}"#);
        assert_eq!((parts.content_type, parts.reply_to), (Some(&b"application/json"[..]), Some(&b"back"[..])));
        assert_eq!(parts.header(b"a"), Some(&b"\"1"[..]));
    }

    #[test]
    fn a_header_cannot_pass_for_the_payload_or_the_topic() {
        let mut parts = Parts::new(Protocol::Mqtt, Address::Topic(b"a/b"), "me", b"body");
        parts.headers = vec![Header { name: b"payload", value: b"1" }, Header { name: b"topic", value: b"2" }];
        let expected = ["payload", "body", "header.payload", "1", "header.topic", "2", "topic", "a/b"];
        assert_eq!(shown(&parts), encode(&expected.map(Vec::from)));
    }
}
