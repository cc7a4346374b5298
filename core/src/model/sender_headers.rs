//! The headers by which a queue's messages name their sender, if the queue asks for them.

use super::message::{Arena, Header, Message};
use super::spec::QueueSpec;

/// The names of the headers with the sender's client id, user name and protocol.
pub const SENDER_HEADERS: [&str; 3] = ["x-sender-client-id", "x-sender-username", "x-sender-protocol"];
const ARGUMENT: &str = "x-sender-headers";

/// In any case, since some clients do not tell names apart by it.
pub fn is_sender_header(name: &[u8]) -> bool {
    SENDER_HEADERS.iter().any(|own| name.eq_ignore_ascii_case(own.as_bytes()))
}

impl QueueSpec {
    /// Cannot be changed, so that every message in the queue has them.
    pub fn has_sender_headers(&self) -> bool {
        self.arguments.get(ARGUMENT).is_some_and(|value| value == true)
    }

    pub fn set_sender_headers(&mut self, has_them: bool) {
        if has_them != self.has_sender_headers() {
            self.arguments.insert(ARGUMENT.into(), has_them.into());
        }
    }
}

impl Message {
    /// A copy with the sender headers, in place of any that the sender has written itself.
    pub(crate) fn with_sender_headers(&self, username: &str) -> Self {
        let mut parts = self.parts();
        parts.headers.retain(|header| !is_sender_header(header.name));
        let own = SENDER_HEADERS.into_iter().zip([parts.from, username, parts.protocol.name()]);
        parts.headers.extend(own.map(|(name, value)| Header { name: name.as_bytes(), value: value.as_bytes() }));
        Arena::default().message_with(&parts, &self.blind_keys())
    }
}
