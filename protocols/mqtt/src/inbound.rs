//! A PUBLISH, or a will, as the message that every protocol can read.

use triq_core::session::{Destination, TEXT_BODY, reply_address, reply_topic};
use triq_core::{Header, Parts, Protocol, Settings};

use crate::codec::Publish;

/// In `native`, where a Payload Format Indicator would be.
pub(crate) const NO_FORMAT: u8 = 0xFF;

/// `native` is empty, or the Payload Format Indicator and then any Response Topic that `reply_to` would not give back
/// as it was spelled. All else has a place of its own.
pub(crate) fn with_parts<T>(
    publish: &Publish<'_>,
    destination: &Destination<'_>,
    client_id: &str,
    settings: &Settings,
    take: impl FnOnce(&Parts<'_>) -> T,
) -> T {
    let (reply_to, spelled);
    let mut parts = Parts::new(Protocol::Mqtt, destination.address(), client_id, publish.payload);
    (parts.qos, parts.retain) = (publish.qos, publish.retain);
    if let Some(properties) = &publish.properties {
        reply_to = properties.response_topic.map(|topic| reply_address(topic, settings));
        parts.reply_to = reply_to.as_deref();
        parts.headers = properties
            .user
            .iter()
            .map(|(name, value)| Header { name: name.as_bytes(), value: value.as_bytes() })
            .collect();
        parts.content_type = properties.content_type.map(str::as_bytes);
        parts.correlation = properties.correlation;
        parts.ttl_ms = properties.message_expiry_s.map(|seconds| u64::from(seconds) * 1000);
        parts.native = match properties.payload_is_text {
            Some(true) => &[TEXT_BODY],
            Some(false) => &[0],
            None => &[],
        };
        if let Some((topic, address)) = properties.response_topic.zip(parts.reply_to)
            && reply_topic(address) != topic.as_bytes()
        {
            spelled = [&[parts.native.first().copied().unwrap_or(NO_FORMAT)], topic.as_bytes()].concat();
            parts.native = &spelled;
        }
    }
    take(&parts)
}
