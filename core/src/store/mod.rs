//! How the broker uses its store: where each record lives, and blobs.

pub(crate) mod blob;
pub(crate) mod layout;
