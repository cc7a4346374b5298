//! [`LiveTraces`]: the traces that run on this node. Each buffers its events until its operator asks for them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use tokio::time::Instant;

use super::observation::Observation;
use crate::model::trace::{TraceEvent, TraceFilter, TracePage};

/// A trace ends when nobody has asked for this long. It is above the time that asking a dead node takes.
const TRACE_LEASE: Duration = Duration::from_secs(10);
pub(crate) const BUFFER_EVENTS: usize = 1000;
const TRACES_MAX: usize = 16;

struct Trace {
    id: u64,
    filter: TraceFilter,
    asked_at: Instant,
    page: Mutex<TracePage>,
}

#[derive(Default)]
pub(super) struct LiveTraces {
    is_on: AtomicBool,
    traces: RwLock<Vec<Trace>>,
}

impl LiveTraces {
    #[inline]
    pub(super) fn is_on(&self) -> bool {
        self.is_on.load(Ordering::Relaxed)
    }

    /// The traces that have room for it. Those that want it and have none count it as missed.
    pub(super) fn wanting(&self, observation: &Observation<'_>) -> Vec<u64> {
        if !self.is_on() {
            return Vec::new();
        }
        let traces = self.traces.read();
        let matching = traces.iter().filter(|trace| observation.meets(&trace.filter));
        matching.filter(|trace| has_room(&mut trace.page.lock())).map(|trace| trace.id).collect()
    }

    pub(super) fn add(&self, wanting: &[u64], event: &TraceEvent) {
        if wanting.is_empty() {
            return;
        }
        for trace in self.traces.read().iter().filter(|trace| wanting.contains(&trace.id)) {
            let mut page = trace.page.lock();
            if has_room(&mut page) {
                page.events.push(event.clone());
            }
        }
    }

    /// A trace that is asked with another filter starts again.
    pub(super) fn take(&self, id: u64, filter: TraceFilter) -> Option<TracePage> {
        let mut traces = self.traces.write();
        let old = traces.extract_if(.., |trace| trace.id == id).next().filter(|old| old.filter == filter);
        (traces.len() < TRACES_MAX).then_some(())?;
        traces.push(Trace { id, filter, asked_at: Instant::now(), page: Mutex::default() });
        self.is_on.store(true, Ordering::Relaxed);
        Some(old.map(|old| old.page.into_inner()).unwrap_or_default())
    }

    pub(super) fn end_abandoned(&self) {
        if self.is_on() {
            let mut traces = self.traces.write();
            traces.retain(|trace| trace.asked_at.elapsed() < TRACE_LEASE);
            self.is_on.store(!traces.is_empty(), Ordering::Relaxed);
        }
    }
}

fn has_room(page: &mut TracePage) -> bool {
    let is_full = page.events.len() >= BUFFER_EVENTS;
    page.missed += u64::from(is_full);
    !is_full
}
