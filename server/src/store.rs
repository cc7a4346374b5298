//! Opening the store that the flags ask for, and watching its status.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use triq_storage::{EmbeddedStore, Store, StoreStatus};

use crate::Failure;
use crate::cli::ServeArguments;
use crate::config::Config;

const LOCAL_STATUS_EVERY: Duration = Duration::from_millis(250);
/// A cluster gathers its status from all its processes, so it is asked seldom unless it is close to full.
const CLUSTER_STATUS_EVERY: Duration = Duration::from_secs(10);
const CLUSTER_STATUS_EVERY_IF_SHORT: Duration = Duration::from_secs(1);
const CLUSTER_SHORT_BYTES: u64 = 8 << 30;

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

/// Asks the store for its status for as long as the runtime lives, and logs each new problem.
pub(crate) fn watch_status(store: Arc<dyn Store>, is_cluster: bool, floor: u64) -> watch::Receiver<StoreStatus> {
    let (published, latest) = watch::channel(StoreStatus::default());
    tokio::spawn(async move {
        loop {
            let mut status = store.status().await;
            let before = published.borrow().clone();
            if let Some(problem) = status.problem.as_ref().filter(|_| status.problem != before.problem) {
                tracing::warn!("store_unavailable: {problem}");
            }
            // A full cluster may not answer, and that must not end the alarm.
            status.free_bytes = status.free_bytes.or(before.free_bytes);
            let is_roomy = status.free_bytes.is_some_and(|free| free > floor.saturating_add(CLUSTER_SHORT_BYTES));
            let pause = match is_cluster {
                true if is_roomy && status.problem.is_none() => CLUSTER_STATUS_EVERY,
                true => CLUSTER_STATUS_EVERY_IF_SHORT,
                false => LOCAL_STATUS_EVERY,
            };
            published.send_replace(status);
            tokio::time::sleep(pause).await;
        }
    });
    latest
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
