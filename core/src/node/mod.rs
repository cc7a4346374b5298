//! One running node: wiring its parts together, starting and stopping it, and the handle that adapters hold.

pub(crate) mod broker;
pub(crate) mod deprecated;
pub(crate) mod lifecycle;
pub(crate) mod monitor;
pub(crate) mod ranking;
mod wiring;
