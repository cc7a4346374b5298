//! Every test that drives triq from outside, linked into one binary.

mod amqp;
mod management;
mod resp;
mod startup;
mod store_contract;

use triq_tests::Launch;

/// The binary under test, not yet started.
fn triq() -> Launch {
    Launch::new(env!("CARGO_BIN_EXE_triq-under-test"))
}
