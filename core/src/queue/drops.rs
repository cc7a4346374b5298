//! [`Drops`]: a few of the messages that a commit refuses or removes, for traces.

use crate::model::entry::{Content, Entry};
use crate::model::ids::MessageId;
use crate::model::message::Message;
use crate::model::trace::TraceKind;

#[derive(Debug)]
pub(crate) struct DroppedMessage {
    pub kind: TraceKind,
    pub reason: &'static str,
    /// One that never got in has none.
    pub id: Option<MessageId>,
    /// Nothing is read from the store for this, so only a message in memory is here.
    pub message: Option<Message>,
}

#[derive(Debug, Default)]
pub(crate) struct Drops(Vec<DroppedMessage>);

impl Drops {
    /// Past the first `wanted`, it keeps one for each reason.
    pub(super) fn note(
        &mut self,
        kind: TraceKind,
        reason: &'static str,
        id: Option<MessageId>,
        entry: &Entry,
        wanted: usize,
    ) {
        let rest = self.0.get(wanted..).unwrap_or_default();
        if !rest.iter().any(|dropped| dropped.reason == reason) {
            let message = if let Content::Inline(message) = &entry.content { Some(message.clone()) } else { None };
            self.0.push(DroppedMessage { kind, reason, id, message });
        }
    }

    pub(crate) fn take(&mut self) -> Vec<DroppedMessage> {
        std::mem::take(&mut self.0)
    }
}
