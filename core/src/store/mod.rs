//! How the broker uses its store: where each record lives, retries, commits that apply exactly once, blobs, and
//! clearing away what was deleted.

pub(crate) mod backup;
pub(crate) mod blob;
pub(crate) mod health;
pub(crate) mod kinds;
pub(crate) mod layout;
pub(crate) mod parts;
pub(crate) mod records;
pub(crate) mod shard_keys;
pub(crate) mod staging;
pub(crate) mod storage;
pub(crate) mod sweeper;
pub(crate) mod tokens;
