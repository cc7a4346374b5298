//! Asking an authoriser, which no permission check waits for: after a method is refused, or before content is handled.

use triq_amqp_model::{Code, Exception, Scratch};
use triq_core::Broker;

use crate::channel::Channel;
use crate::frame::{Frame, Kind};
use crate::state::ConnectionState;

/// How often one frame has been handled again, with an authoriser's answers.
#[derive(Default)]
pub(crate) struct Repeats {
    unhandled_bytes: usize,
    rounds: u32,
}

impl Repeats {
    /// Whether a method was refused for want of answers, which have been fetched now. `unhandled` starts with its frame.
    pub(crate) async fn is_due(&mut self, broker: &Broker, kind: Kind, unhandled: &[u8], refusal: &Exception) -> bool {
        if self.unhandled_bytes != unhandled.len() {
            *self = Self { unhandled_bytes: unhandled.len(), rounds: 0 };
        }
        kind == Kind::Method && refusal.code == Code::AccessRefused && broker.ask_authorizer(&mut self.rounds).await
    }
}

/// A publish that comes in pieces cannot be repeated, so the authoriser is asked before each, which may be its last.
pub(crate) async fn prepare_for_content(state: &mut ConnectionState, channel: Option<&Channel>, frame: Frame<'_>) {
    let Some(mut incoming) = channel.and_then(Channel::unfinished_publish) else { return };
    if let (Kind::Header, Ok((_, properties))) = (frame.kind, frame.content_header()) {
        incoming.properties = properties;
    }
    let (ConnectionState { broker, client, .. }, mut scratch) = (state, Scratch::default());
    if let Ok((parts, blind_keys)) = incoming.to_parts(&mut scratch) {
        broker.prepare_to_publish(&client.identity().vhost, &parts, &blind_keys).await;
    }
}
