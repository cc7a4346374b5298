//! Opening the store that the flags ask for.

use std::sync::Arc;

use triq_storage::{EmbeddedStore, Store};

use crate::Failure;
use crate::cli::ServeArguments;
use crate::config::Config;

/// Fields drop in order, so the store goes before what it runs on.
pub(crate) struct Opened {
    pub store: Arc<dyn Store>,
    #[cfg(feature = "fdb")]
    _network: Option<triq_storage::FdbNetwork>,
}

pub(crate) fn open(arguments: &ServeArguments, config: &Config) -> Result<Opened, Failure> {
    match &arguments.fdb_cluster_file {
        Some(cluster_file) => open_fdb(cluster_file, &config.node.fdb.prefix),
        None => Ok(Opened {
            store: Arc::new(EmbeddedStore::open(&arguments.data_dir)?),
            #[cfg(feature = "fdb")]
            _network: None,
        }),
    }
}

#[cfg(feature = "fdb")]
fn open_fdb(cluster_file: &std::path::Path, prefix: &str) -> Result<Opened, Failure> {
    let network = triq_storage::FdbNetwork::start()?;
    let store = Arc::new(triq_storage::FdbStore::open(&network, cluster_file, prefix)?);
    Ok(Opened { store, _network: Some(network) })
}

#[cfg(not(feature = "fdb"))]
fn open_fdb(_cluster_file: &std::path::Path, _prefix: &str) -> Result<Opened, Failure> {
    Err("this build has no FoundationDB support; install FoundationDB 7.3's client package and libclang, then build with \
         `cargo build --release --features fdb`"
        .into())
}
