//! [`Tracer`]: what this node tells an operator of single messages.
//!
//! It always keeps a sample of lost messages. For all other traffic it costs one flag to read, until a trace runs.

mod live;
mod observation;
mod sample;

use std::sync::Arc;

pub(crate) use self::live::BUFFER_EVENTS;
pub(crate) use self::observation::{Observation, Party};

use self::live::LiveTraces;
use self::sample::LossSample;
use super::router::{Plan, Sender};
use crate::catalog::definitions::QueueInfo;
use crate::model::message::Message;
use crate::model::trace::{TraceEvent, TraceFilter, TraceKind, TracePage};
use crate::queue::DroppedMessage;
use crate::system::local::LocalNode;

pub(crate) struct Tracer {
    local: Arc<LocalNode>,
    live: LiveTraces,
    sample: LossSample,
}

/// An event that somebody wants, and that is yet to be kept for them.
pub(crate) struct Wanted {
    event: Box<TraceEvent>,
    vhost: String,
    traces: Vec<u64>,
    /// What tells it from other losses, if it goes into the sample.
    fingerprint: Option<u64>,
}

impl Tracer {
    pub(crate) fn new(local: Arc<LocalNode>) -> Self {
        Self { local, live: LiveTraces::default(), sample: LossSample::default() }
    }

    /// Whether any trace runs. If none does, only losses need be reported.
    #[inline]
    pub(crate) fn is_on(&self) -> bool {
        self.live.is_on()
    }

    pub(crate) fn observe(&self, observation: &Observation<'_>) {
        self.keep(self.consider(observation));
    }

    pub(crate) fn observe_drop(&self, queue: &QueueInfo, DroppedMessage { kind, reason, id, message }: DroppedMessage) {
        let parts = message.as_ref().map(Message::parts);
        let observation = Observation::new(kind, &queue.vhost).because(reason);
        self.observe(&Observation { parts: parts.as_ref(), id, queues: &[queue], ..observation });
    }

    /// What becomes of a planned message, for a caller that may yet give up sending it.
    #[inline]
    pub(crate) fn consider_plan(&self, plan: &Plan<'_>) -> Option<Wanted> {
        let is_lost = !plan.is_matched() || plan.refusal().is_some();
        if is_lost || self.is_on() { self.consider_route(plan) } else { None }
    }

    fn consider_route(&self, plan: &Plan<'_>) -> Option<Wanted> {
        let (sender, parts) = (plan.origin().0, plan.parts());
        let by_broker = match sender {
            Sender::Client(_) | Sender::Transaction(_) | Sender::Stored(_) => None,
            Sender::Trigger(_) => Some("trigger"),
            Sender::DeadLetter(..) => Some("dead_letter"),
            Sender::Redrive(..) => Some("redriven"),
        };
        let (kind, reason) = match plan.refusal() {
            Some(objection) => (TraceKind::Refused, Some(objection.name())),
            // A retained message is kept for later subscribers.
            None if plan.is_matched() || parts.retain => (TraceKind::Published, by_broker),
            None => (TraceKind::Unrouted, by_broker),
        };
        let queues: Vec<_> = plan.queues().map(AsRef::as_ref).collect();
        self.consider(&Observation {
            reason,
            parts: Some(parts),
            party: sender.client().map(Party::Client),
            queues: &queues,
            subscribers: plan.subscribers() + plan.shards().count() as u32,
            ..Observation::new(kind, plan.vhost())
        })
    }

    fn consider(&self, observation: &Observation<'_>) -> Option<Wanted> {
        let now = self.local.now();
        let (traces, fingerprint) = (self.live.wanting(observation), self.sample.admit(observation, now));
        (!traces.is_empty() || fingerprint.is_some()).then(|| {
            let event = observation.to_event(now, self.local.id());
            Wanted { event: Box::new(event), vhost: observation.vhost.into(), traces, fingerprint }
        })
    }

    #[inline]
    pub(crate) fn keep(&self, wanted: impl IntoIterator<Item = Wanted>) {
        for wanted in wanted {
            self.live.add(&wanted.traces, &wanted.event);
            if let Some(fingerprint) = wanted.fingerprint {
                self.sample.add(fingerprint, wanted.vhost, *wanted.event);
            }
        }
    }

    /// Starts or renews a trace, and takes what it has seen. `None` if too many run.
    pub(crate) fn take(&self, trace: u64, filter: TraceFilter) -> Option<TracePage> {
        self.live.take(trace, filter)
    }

    pub(crate) fn end_abandoned_traces(&self) {
        self.live.end_abandoned();
    }

    pub(crate) fn losses(&self, filter: &TraceFilter) -> Vec<TraceEvent> {
        self.sample.find(filter)
    }
}
