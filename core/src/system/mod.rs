//! What the broker takes from the process around it: the time, tasks and sockets.

pub(crate) mod clock;
pub(crate) mod local;
pub(crate) mod process;
pub(crate) mod read_mostly;
pub(crate) mod steady_clock;
pub(crate) mod wire;
