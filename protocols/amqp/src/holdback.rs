//! [`Holdback`]: which of a connection's frames wait while an alarm holds its client back.

use amq_protocol::protocol::AMQPClass;
use amq_protocol::protocol::connection::{AMQPMethod, Blocked, Unblocked};
use bytes::BytesMut;
use triq_core::DeferredInput;

use crate::frame::{Frame, Kind};
use crate::method;
use crate::state::ConnectionState;

#[derive(Default)]
pub(crate) struct Holdback {
    /// The frames of the publishes that wait for the alarm to end.
    pub deferred: DeferredInput,
    is_blocked: bool,
    is_stalled: bool,
}

/// When a frame is handled.
pub(crate) enum Turn {
    Now,
    /// The frame belongs to a publish, and has been set aside so that acknowledgements can pass it.
    Deferred,
    /// There is no room to set the frame aside, or it may depend on the publishes before it, as a `tx.commit` or a
    /// close does. Reading stops there.
    AfterDeferred,
}

impl Holdback {
    /// Whether the client has been told that an alarm holds it back.
    pub(crate) fn is_blocked(&self) -> bool {
        self.is_blocked
    }

    /// Whether the next frame must wait for the alarm to end, and cannot be set aside.
    pub(crate) fn is_stalled(&self) -> bool {
        self.is_stalled
    }

    /// Comes before each pass over the input. If the alarm has ended, it puts the deferred frames back there.
    pub(crate) fn resume(&mut self, state: &ConnectionState, input: &mut BytesMut) {
        self.is_stalled = false;
        if state.client.held_back().is_none() {
            self.deferred.restore(input);
        }
    }

    /// Whether any frame may have to wait.
    pub(crate) fn applies(&self, state: &ConnectionState) -> bool {
        !self.deferred.is_empty() || state.client.held_back().is_some()
    }

    /// Decides on a frame while [`Self::applies`]. `encoded` is the frame as it came.
    pub(crate) fn admit(&mut self, frame: &Frame<'_>, encoded: &[u8]) -> Turn {
        let turn = match (frame.kind, frame.method_id()) {
            (Kind::Header | Kind::Body, _) | (_, method::PUBLISH) if self.deferred.push(encoded) => Turn::Deferred,
            (Kind::Header | Kind::Body, _) | (_, method::PUBLISH) => Turn::AfterDeferred,
            (Kind::Heartbeat, _) | (_, method::ACK | method::NACK | method::REJECT) => Turn::Now,
            _ if self.deferred.is_empty() => Turn::Now,
            _ => Turn::AfterDeferred,
        };
        self.is_stalled = matches!(turn, Turn::AfterDeferred);
        turn
    }

    /// Tells the client when an alarm begins or ceases to hold it back. Returns whether one has.
    pub(crate) fn announce(&mut self, state: &mut ConnectionState) -> bool {
        let alarm = state.client.held_back();
        let has_changed = std::mem::replace(&mut self.is_blocked, alarm.is_some()) != self.is_blocked;
        if has_changed && state.negotiated.client_can("connection.blocked") {
            let method = alarm.map_or(AMQPMethod::Unblocked(Unblocked {}), |alarm| {
                AMQPMethod::Blocked(Blocked { reason: format!("low on {}", alarm.name()).into() })
            });
            state.out.control(0, AMQPClass::Connection(method));
        }
        has_changed
    }
}
