//! Every test that drives triq from outside, linked into one binary.

mod access;
#[cfg(target_os = "linux")]
mod alarms;
mod amqp;
#[cfg(target_os = "linux")]
mod back_pressure;
mod backup;
mod clients;
mod command_line;
mod command_line_messages;
mod compatibility;
mod cost;
mod crossing;
mod draining;
mod durability;
#[cfg(feature = "fdb")]
mod foundationdb;
mod large_bodies;
mod limits;
mod management;
mod mixed_load;
mod moving_in;
mod mqtt;
mod operating;
mod resp;
mod resp_blocking;
mod resp_multi;
mod resp_pipelines;
mod resp_queues;
mod resp_side_by_side;
mod resp_streams;
mod resp_timing;
mod rest;
mod scheduling;
mod startup;
mod store_contract;
mod tls;
mod trace;
mod traffic;

use triq_tests::Launch;

/// The binary under test, not yet started.
fn triq() -> Launch {
    Launch::new(env!("CARGO_BIN_EXE_triq-under-test"))
}
