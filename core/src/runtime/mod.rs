//! Running queues: which ones this node owns, the task that drives each, the ports by which any node reaches them, and
//! the node's timers, meters and alarms.

pub(crate) mod alarms;
pub(crate) mod budget;
mod driver;
pub(crate) mod due;
pub(crate) mod fence;
mod gathering;
mod lease;
pub(crate) mod ledger;
pub(crate) mod log_reader;
pub(crate) mod meters;
pub(crate) mod order;
pub(crate) mod owned;
pub(crate) mod owners;
mod pacing;
mod port;
pub(crate) mod ports;
mod reads;
pub(crate) mod services;
pub(crate) mod shard_ports;
mod survey;
pub(crate) mod timekeeper;
pub(crate) mod timers;
