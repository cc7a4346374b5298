//! [`Config`]: what a node is set up with, besides its flags.

use triq_core::Settings;

use crate::Failure;
use crate::cli::ServeArguments;

pub(crate) struct Config {
    pub settings: Settings,
    /// `fdb.prefix`: deployments with different prefixes can share a FoundationDB cluster.
    pub fdb_prefix: String,
    /// `limits.memory`: publishers are held back above this many resident bytes. By default it follows the machine.
    pub memory_budget: Option<u64>,
    /// `limits.free_disk`: publishers are held back while the data folder's disk has fewer bytes free.
    pub free_disk_floor: u64,
}

impl Config {
    pub(crate) fn load(_arguments: &ServeArguments) -> Result<Self, Failure> {
        Ok(Self {
            settings: Settings::default(),
            fdb_prefix: std::env::var("TRIQ_FDB__PREFIX").unwrap_or_else(|_| "triq".into()),
            memory_budget: None,
            free_disk_floor: 256 << 20,
        })
    }
}
