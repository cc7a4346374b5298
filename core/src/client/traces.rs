//! What a client reports to traces: its deliveries, and the messages that are refused or dropped at its connection.

use super::Client;
use super::events::{Answer, Event};
use crate::catalog::definitions::RouteError;
use crate::model::command::Delivery;
use crate::model::ids::QueueId;
use crate::model::message::Parts;
use crate::model::trace::TraceKind;
use crate::routing::trace::Observation;

impl Client {
    /// Reports a message of this client that was refused, or one for it that was dropped or delivered.
    #[cold]
    pub(crate) fn trace(&self, kind: TraceKind, reason: Option<&'static str>, parts: Option<&Parts<'_>>) {
        self.services.tracer.observe(&Observation { reason, ..Observation::at_client(kind, &self.mailbox, parts) });
    }

    #[inline]
    pub(crate) fn is_traced(&self) -> bool {
        self.services.tracer.is_on()
    }

    /// Gives the error back.
    #[cold]
    pub(super) fn trace_route_error<E: Copy + Into<RouteError>>(&self, parts: &Parts<'_>, error: E) -> E {
        let reason = match error.into() {
            // The publish is about to be repeated with an authoriser's answer.
            RouteError::Denied(_) if self.mailbox.access.is_undecided() => return error,
            RouteError::Denied(_) => "denied",
            RouteError::NoExchange => "no_exchange",
            RouteError::InternalExchange => "internal_exchange",
        };
        self.trace(TraceKind::Refused, Some(reason), Some(parts));
        error
    }

    #[cold]
    pub(super) fn trace_event(&self, event: &Event) {
        match event {
            Event::Delivery(consumer, delivery) => {
                let queue = self.consumers.get(consumer).map(|consumer| consumer.queue);
                self.trace_deliveries(queue, std::slice::from_ref(delivery));
            }
            Event::Topic(arrival) => self.trace(TraceKind::Delivered, None, Some(&arrival.message.parts())),
            _ => {}
        }
    }

    /// An answer does not name its queue, so it is reported where it is made.
    pub(super) fn trace_answer(&self, queue: QueueId, event: &Event) {
        if let Event::Answer(_, Ok(Answer::Messages(deliveries, _))) = event
            && self.is_traced()
        {
            self.trace_deliveries(Some(queue), deliveries);
        }
    }

    fn trace_deliveries(&self, queue: Option<QueueId>, deliveries: &[Delivery]) {
        let queue = queue.and_then(|queue| self.services.catalog.queue(queue));
        for delivery in deliveries {
            let parts = delivery.parts();
            self.services.tracer.observe(&Observation {
                id: Some(delivery.id),
                queues: queue.as_deref().as_slice(),
                ..Observation::at_client(TraceKind::Delivered, &self.mailbox, Some(&parts))
            });
        }
    }
}
