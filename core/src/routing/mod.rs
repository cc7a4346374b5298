//! Where a message goes: the one router, the topic subscribers and their mailboxes, queues' inboxes, and dead letters.

pub(crate) mod connections;
pub(crate) mod dead_letters;
pub(crate) mod delayed;
pub(crate) mod groups;
pub(crate) mod inbox;
pub(crate) mod listening;
pub(crate) mod mailbox;
pub(crate) mod route_cache;
pub(crate) mod router;
pub(crate) mod session_routes;
mod signing;
pub(crate) mod subscribers;
pub(crate) mod topic_batch;
pub(crate) mod topic_buffers;
pub(crate) mod trace;
