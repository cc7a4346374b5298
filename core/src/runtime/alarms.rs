//! [`Alarms`]: what this node is short of. A shortage holds publishers back, while consumers go on.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::routing::connections::Connections;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alarm {
    Memory = 1,
    Disk = 2,
}

impl Alarm {
    const ALL: [Self; 2] = [Self::Memory, Self::Disk];

    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Disk => "disk",
        }
    }
}

/// In bytes, as far as the process can tell. Publishers are held back at the limits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resources {
    pub memory_used: Option<u64>,
    pub memory_limit: Option<u64>,
    pub disk_free: Option<u64>,
    pub disk_free_limit: Option<u64>,
}

pub(crate) struct Alarms {
    connections: Arc<Connections>,
    /// An [`Alarm`], or 0.
    raised: AtomicU8,
    resources: Mutex<Resources>,
}

impl Alarms {
    pub(crate) fn new(connections: Arc<Connections>) -> Self {
        Self { connections, raised: AtomicU8::new(0), resources: Mutex::default() }
    }

    pub(crate) fn raised(&self) -> Option<Alarm> {
        let raised = self.raised.load(Ordering::Relaxed);
        Alarm::ALL.into_iter().find(|alarm| *alarm as u8 == raised)
    }

    pub(crate) fn set(&self, alarm: Option<Alarm>) {
        for each in Alarm::ALL {
            metrics::gauge!("triq_alarm", "resource" => each.name()).set(u8::from(alarm == Some(each)));
        }
        let raised = alarm.map_or(0, |alarm| alarm as u8);
        if self.raised.swap(raised, Ordering::Relaxed) != raised {
            match alarm {
                Some(alarm) => tracing::warn!("low on {}: publishers are held back", alarm.name()),
                None => tracing::info!("publishers may go on"),
            }
            self.connections.wake_all();
        }
    }

    pub(crate) fn resources(&self) -> Resources {
        *self.resources.lock()
    }

    pub(crate) fn set_resources(&self, resources: Resources) {
        *self.resources.lock() = resources;
    }
}
