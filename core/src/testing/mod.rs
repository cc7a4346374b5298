//! What tests and fuzzers outside this crate need of its insides.

mod network;
mod parsers;

pub use network::MemoryNetwork;
pub use parsers::{key_of, reread};
