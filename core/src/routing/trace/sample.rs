//! [`LossSample`]: the latest unrouted, refused and dropped messages of this node, without their bodies.
//!
//! A flood of one loss takes one place and no lock, so it neither hides a rare one nor slows its sender.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use super::observation::{Observation, event_meets};
use crate::model::time::Timestamp;
use crate::model::trace::{TraceEvent, TraceFilter, TraceKind};

/// For each kind of loss.
const KEPT: usize = 250;
const ADMITTED_PER_SECOND: u64 = 100;
const RECENT_SLOTS: usize = 256;

struct Loss {
    fingerprint: u64,
    vhost: String,
    event: TraceEvent,
}

struct OfKind {
    /// The fingerprints that were admitted lately, each mixed with its second.
    recent: [AtomicU64; RECENT_SLOTS],
    second: AtomicU64,
    admitted: AtomicU64,
    /// The oldest first.
    losses: Mutex<VecDeque<Loss>>,
}

impl Default for OfKind {
    fn default() -> Self {
        let (second, admitted, losses) = Default::default();
        Self { recent: [const { AtomicU64::new(0) }; RECENT_SLOTS], second, admitted, losses }
    }
}

#[derive(Default)]
pub(super) struct LossSample([OfKind; TraceKind::LOSSES.len()]);

impl LossSample {
    fn of(&self, kind: TraceKind) -> Option<&OfKind> {
        TraceKind::LOSSES.iter().position(|loss| *loss == kind).map(|place| &self.0[place])
    }

    /// Its fingerprint, if it is a loss that is to be kept. Threads that race here only let in a few more or fewer.
    pub(super) fn admit(&self, observation: &Observation<'_>, now: Timestamp) -> Option<u64> {
        let (of_kind, second) = (self.of(observation.kind)?, now.0 / 1000);
        if of_kind.second.load(Relaxed) != second {
            of_kind.second.store(second, Relaxed);
            of_kind.admitted.store(0, Relaxed);
        }
        (of_kind.admitted.load(Relaxed) < ADMITTED_PER_SECOND).then_some(())?;
        let fingerprint = observation.fingerprint();
        let recent = &of_kind.recent[fingerprint as usize % RECENT_SLOTS];
        (recent.load(Relaxed) != fingerprint ^ second).then_some(())?;
        recent.store(fingerprint ^ second, Relaxed);
        of_kind.admitted.fetch_add(1, Relaxed);
        Some(fingerprint)
    }

    pub(super) fn add(&self, fingerprint: u64, vhost: String, mut event: TraceEvent) {
        let Some(mut losses) = self.of(event.kind).map(|of_kind| of_kind.losses.lock()) else { return };
        let earlier = losses.iter().position(|loss| loss.fingerprint == fingerprint).and_then(|at| losses.remove(at));
        event.since = earlier.and_then(|earlier| earlier.event.since).or(Some(event.time));
        event.message.iter_mut().for_each(|message| message.body = None);
        if losses.len() == KEPT {
            losses.pop_front();
        }
        losses.push_back(Loss { fingerprint, vhost, event });
    }

    pub(super) fn find(&self, filter: &TraceFilter) -> Vec<TraceEvent> {
        let mut found = Vec::new();
        for losses in self.0.iter().map(|of_kind| of_kind.losses.lock()) {
            let meeting = losses.iter().filter(|loss| loss.vhost == filter.vhost && event_meets(&loss.event, filter));
            found.extend(meeting.map(|loss| loss.event.clone()));
        }
        found
    }
}
