//! [`Incoming`]: a message as an AMQP publisher sent it, and what it becomes for the core.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use triq_core::{Address, Header, Parts, Protocol};

use crate::arguments::{DURATION_MS_MAX, type_name};
use crate::outgoing::{CORRELATION_HEADER, ESCAPED_CORRELATION_PREFIX};
use crate::properties::{Properties, Property};
use crate::{Code, DIRECT_REPLY_TO, Exception, table};

#[derive(Clone, Copy)]
pub struct Incoming<'a> {
    pub exchange: &'a str,
    pub key: &'a [u8],
    /// Encoded. They are stored so, and given back byte for byte.
    pub properties: &'a [u8],
    pub body: &'a [u8],
    pub from: &'a str,
    /// The name that the publisher signed in under, if `user_id` is to be checked.
    pub user: Option<&'a str>,
    /// Where the publisher's direct replies go, if it consumes them.
    pub reply_queue: Option<&'a str>,
}

/// What a message's parts borrow besides the message itself. For most messages it stays empty.
#[derive(Default)]
pub struct Scratch {
    properties: Vec<u8>,
    header_texts: Vec<u8>,
    correlation: Vec<u8>,
}

fn refuse(detail: std::fmt::Arguments<'_>) -> Exception {
    Code::PreconditionFailed.because(detail)
}

impl<'a> Incoming<'a> {
    /// Also returns the routing keys of the `BCC` header, which is taken out of the message.
    pub fn to_parts(self, scratch: &'a mut Scratch) -> Result<(Parts<'a>, Vec<&'a str>), Exception> {
        let mut properties = Properties::read(self.properties)?;
        let headers = properties.headers();
        table::check(headers)?;
        if let (Some(claimed), Some(user)) = (properties[Property::UserId], self.user)
            && claimed != user.as_bytes()
        {
            let claimed = String::from_utf8_lossy(claimed);
            return Err(refuse(format_args!(
                "user_id property set to '{claimed}' but authenticated user was '{user}'"
            )));
        }
        let (also, blind_keys) = (routing_keys(headers, "CC")?, routing_keys(headers, "BCC")?);
        let wants_direct_reply = properties[Property::ReplyTo] == Some(DIRECT_REPLY_TO.as_bytes());
        if wants_direct_reply {
            let queue = self.reply_queue.ok_or_else(|| refuse(format_args!("fast reply consumer does not exist")))?;
            properties[Property::ReplyTo] = Some(queue.as_bytes());
        }
        let mut native = self.properties;
        if wants_direct_reply || blind_keys.is_some() {
            let visible = table::without(headers, |name| name == b"BCC");
            let mut edited: Properties<'_> = properties;
            edited[Property::Headers] = edited[Property::Headers].and(Some(&visible));
            scratch.properties = edited.encode();
            native = &scratch.properties;
        }
        let address = Address::Exchange { exchange: self.exchange, key: self.key, also: also.unwrap_or_default() };
        let parts = Parts {
            headers: text_headers(headers, &mut scratch.header_texts),
            content_type: properties[Property::ContentType],
            correlation: correlation(&properties, &mut scratch.correlation),
            reply_to: properties[Property::ReplyTo],
            priority: properties[Property::Priority].map_or(0, |byte| byte[0]),
            ttl_ms: properties[Property::Expiration].map(expiration_ms).transpose()?,
            native,
            ..Parts::new(Protocol::Amqp, address, self.from, self.body)
        };
        Ok((parts, blind_keys.unwrap_or_default()))
    }
}

fn routing_keys<'a>(headers: &'a [u8], name: &str) -> Result<Option<Vec<&'a str>>, Exception> {
    match table::get(headers, name) {
        None => Ok(None),
        Some(keys) if keys.tag == b'A' => {
            Ok(Some(keys.items().filter_map(|key| str::from_utf8(key.as_string()?).ok()).collect()))
        }
        Some(other) => {
            let kind = type_name(&other.to_json());
            Err(refuse(format_args!("invalid message: {{unacceptable_type_in_header,\"{name}\",{kind}}}")))
        }
    }
}

fn text_headers<'a>(headers: &'a [u8], texts: &'a mut Vec<u8>) -> Vec<Header<'a>> {
    let visible = table::entries(headers).filter(|(name, _)| *name != b"BCC");
    let mut lengths = Vec::new();
    for (_, typed) in visible.clone().filter(|(_, field)| field.as_string().is_none()) {
        let start = texts.len();
        typed.append_text(texts);
        lengths.push(texts.len() - start);
    }
    let (mut lengths, mut texts) = (lengths.into_iter(), &texts[..]);
    let mut next_text = || texts.split_off(..lengths.next()?);
    visible
        .map(|(name, field)| Header { name, value: field.as_string().or_else(&mut next_text).unwrap_or_default() })
        .collect()
}

/// Undoes what was done to fit another protocol's correlation into a request, when a reply repeats it.
fn correlation<'a>(properties: &Properties<'a>, decoded: &'a mut Vec<u8>) -> Option<&'a [u8]> {
    let Some(id) = properties[Property::CorrelationId] else {
        return table::get(properties.headers(), CORRELATION_HEADER)?.as_string();
    };
    match id.strip_prefix(ESCAPED_CORRELATION_PREFIX.as_bytes()) {
        Some(escaped) if BASE64_STANDARD.decode_vec(escaped, decoded).is_ok() => Some(decoded),
        _ => Some(id),
    }
}

fn expiration_ms(text: &[u8]) -> Result<u64, Exception> {
    let text = String::from_utf8_lossy(text);
    let problem = match text.parse::<i128>() {
        Ok(ms) if ms < 0 => format!("{{value_negative,{ms}}}"),
        Ok(ms) if ms > DURATION_MS_MAX.into() => format!("{{value_too_large,{ms}}}"),
        Ok(ms) => return Ok(ms as u64),
        Err(_) => match text.trim_start_matches(|c: char| c.is_ascii_digit()) {
            rest if rest.len() < text.len() => format!("{{leftover_string,{rest:?}}}"),
            _ => "no_integer".into(),
        },
    };
    Err(refuse(format_args!("invalid expiration '{text}': {problem}")))
}
