//! Transactions, which commit messages, settlements and records together, and the strings that are built on them.

mod commit;
pub(crate) mod records;
pub(crate) mod strings;
pub(crate) mod transaction;
