//! What tests and fuzzers outside this crate need of its insides.

mod kinds;
mod network;
mod parsers;
mod queues;
mod shards;

pub use kinds::{all_record_kinds, kinds_of_key, retired_record_kinds};
pub use network::MemoryNetwork;
pub use parsers::{key_of, reread};
pub use queues::{has_unanswered_requests, loaded_queues, queue_cache_bytes, scrutinize_queues};
pub use shards::use_few_shards;
