//! [`Alarm`]: a shortage that holds publishers back, while consumers go on.

use std::sync::atomic::Ordering;

use super::Broker;
use super::node::Node;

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

impl Node {
    pub(crate) fn alarm(&self) -> Option<Alarm> {
        let raised = self.alarm.load(Ordering::Relaxed);
        Alarm::ALL.into_iter().find(|alarm| *alarm as u8 == raised)
    }
}

impl Broker {
    pub fn alarm(&self) -> Option<Alarm> {
        self.node.alarm()
    }

    /// While there is one, a client of this node that publishes has no room until it ends.
    pub fn set_alarm(&self, alarm: Option<Alarm>) {
        for each in Alarm::ALL {
            metrics::gauge!("triq_alarm", "resource" => each.name()).set(u8::from(alarm == Some(each)));
        }
        let raised = alarm.map_or(0, |alarm| alarm as u8);
        if self.node.alarm.swap(raised, Ordering::Relaxed) != raised {
            match alarm {
                Some(alarm) => tracing::warn!("low on {}: publishers are held back", alarm.name()),
                None => tracing::info!("publishers may go on"),
            }
            self.node.clients.lock().values().for_each(|mailbox| mailbox.wake());
        }
    }
}
