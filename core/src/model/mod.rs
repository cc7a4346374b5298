//! Plain data and the rules that need no state: ids, messages, topics, specs, settings and counters. No I/O, no clock.

pub(crate) mod affinity;
pub(crate) mod client_events;
pub(crate) mod command;
pub(crate) mod entry;
pub(crate) mod filter_keys;
pub(crate) mod identity;
pub(crate) mod ids;
pub(crate) mod key_expression;
pub(crate) mod message;
pub(crate) mod reply;
pub(crate) mod rights;
pub(crate) mod route_stamps;
pub(crate) mod rules;
pub(crate) mod settings;
pub(crate) mod shard;
pub(crate) mod small;
pub(crate) mod sources;
pub(crate) mod spec;
pub(crate) mod stats;
pub(crate) mod subscription;
pub(crate) mod text;
pub(crate) mod throttle;
pub(crate) mod time;
pub mod topic;
pub(crate) mod trie;
pub(crate) mod usage;
