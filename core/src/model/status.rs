//! [`Status`]: how far a message has got in its queue.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::ids::{ConsumerId, NodeId};
use super::time::Timestamp;

/// The order of the variants and fields is part of the stored format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum MessageState {
    Ready,
    /// The consumer is not stored. It is unknown from a change of owner until its node has said what it holds.
    Held(NodeId, #[serde(skip)] Option<ConsumerId>),
    Claimed {
        since: Timestamp,
        until: Timestamp,
        claimant: Option<Arc<str>>,
    },
    /// Waiting out a back-off.
    Delayed(Timestamp),
    /// Acknowledged or removed. No search finds such a message.
    Settled,
}

impl MessageState {
    pub(crate) fn is_held(&self) -> bool {
        matches!(self, Self::Held(..) | Self::Claimed { .. })
    }

    pub(crate) fn is_waiting(&self) -> bool {
        matches!(self, Self::Ready | Self::Delayed(_))
    }
}

/// All that changes about a message while it is in the queue. The order of the fields is part of the stored format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Status {
    pub state: MessageState,
    pub attempts: u32,
    /// The message reached a client once without spending an attempt.
    pub interrupted: bool,
    /// The message's key got a newer value while it was held, so it must not come back.
    pub stale: bool,
}

impl Status {
    pub(crate) fn with_times(mut self, convert: impl Fn(Timestamp) -> Timestamp) -> Self {
        match &mut self.state {
            MessageState::Claimed { since, until, .. } => (*since, *until) = (convert(*since), convert(*until)),
            MessageState::Delayed(until) => *until = convert(*until),
            MessageState::Ready | MessageState::Held(..) | MessageState::Settled => {}
        }
        self
    }

    pub(crate) const NEW: Self = Self { state: MessageState::Ready, attempts: 0, interrupted: false, stale: false };
}
