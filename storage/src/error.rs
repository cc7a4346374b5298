//! What can go wrong with a store, sorted by what the caller can do about it.

use std::path::PathBuf;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StoreError {
    /// Nothing was written. The number is the position of the first guard that did not hold.
    #[error("guard {0} did not hold")]
    GuardFailed(usize),
    /// Nothing was written, and the same batch will never be.
    #[error("a {what} of {bytes} bytes is over the store's limit of {limit}")]
    TooLarge { what: &'static str, bytes: usize, limit: usize },
    /// Nothing was written. Trying again may succeed.
    #[error("the store is unavailable: {0}")]
    Unavailable(String),
    /// The batch may have been written, or may be yet. Only a guard makes a retry safe.
    #[error("the outcome of a commit is unknown: {0}")]
    OutcomeUnknown(String),
    /// The store is broken until it is opened again. The batch may or may not be there then.
    #[error("the store has failed: {0}")]
    Failed(String),
}

impl StoreError {
    /// Whether the same call is worth making again.
    pub fn is_passing(&self) -> bool {
        matches!(self, Self::Unavailable(_) | Self::OutcomeUnknown(_))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("the data folder {0} is in use by another triq")]
    Locked(PathBuf),
    #[error("cannot use the data folder {path}: {cause}")]
    Folder { path: PathBuf, cause: String },
    #[error("cannot use the FoundationDB cluster file {path}: {cause}")]
    ClusterFile { path: PathBuf, cause: String },
    #[error("cannot start the FoundationDB client: {0}")]
    FdbClient(String),
    #[error("the FoundationDB key prefix must be 1 to {0} bytes long")]
    Prefix(usize),
}
