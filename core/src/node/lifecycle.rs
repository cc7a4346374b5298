//! Starting a node, and shutting it down.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{FutureExt, TryFutureExt};
use triq_storage::{Batch, Store, StoreError};

use super::monitor;
use super::wiring::Node;
use crate::admin::traces;
use crate::catalog::Catalog;
use crate::catalog::definitions::{DefineError, Draft};
use crate::cluster::ClusterOptions;
use crate::cluster::membership::Membership;
use crate::model::identity::DEFAULT_VHOST;
use crate::model::ids::NodeId;
use crate::model::settings::{ExtendedSettings, Settings};
use crate::model::time::Timestamp;
use crate::routing::mailbox::Closing;
use crate::runtime::due::DueScan;
use crate::runtime::services::Services;
use crate::runtime::shard_ports::ShardInput;
use crate::runtime::timekeeper::Timekeeper;
use crate::runtime::timers::{Job, JobError, RunsOn, Schedule};
use crate::store::backup;
use crate::store::layout::{self, FORMAT_VERSION};
use crate::store::staging::STRAY_SEARCH_EVERY;
use crate::store::storage::Storage;
use crate::store::sweeper::{SWEEP_EVERY, Sweeper};
use crate::system::clock::Clock;
use crate::system::local::{LocalNode, Stopped};
use crate::txn::strings::StringExpiry;

/// How long each step of a shutdown may take before the next one starts anyway.
const SHUTDOWN_STEP: Duration = Duration::from_secs(5);
/// How often requests are checked for their time-outs, and the store for a commit that hangs.
const WATCH_EVERY: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct BrokerOptions {
    pub store: Arc<dyn Store>,
    pub settings: Settings,
    pub clock: Clock,
    /// Without it the broker runs alone, and takes any other node that the store names for dead.
    pub cluster: Option<ClusterOptions>,
}

impl BrokerOptions {
    pub fn new(store: Arc<dyn Store>) -> Self {
        Self { store, settings: Settings::default(), clock: Clock::System, cluster: None }
    }
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum StartError {
    #[error("the data has format version {0}, and this triq reads up to version {FORMAT_VERSION}; use a newer triq")]
    NewerFormat(String),
    #[error(transparent)]
    Store(#[from] StoreError),
    /// Trying again may succeed.
    #[error("cannot join: {0}")]
    Join(#[from] DefineError),
}

/// Stops a node whose start fails or is given up.
struct Starting<'a>(Option<&'a LocalNode>);

impl Drop for Starting<'_> {
    fn drop(&mut self) {
        self.0.inspect(|local| local.stop(Stopped::ShutDown));
    }
}

pub(super) async fn start(options: BrokerOptions, extended: ExtendedSettings) -> Result<Arc<Node>, StartError> {
    let node = Node::new(&options, extended);
    let Services { local, storage, catalog, links, calls, timers, .. } = &*node.services;
    let mut starting = Starting(Some(local));
    check_format(storage).await?;
    let timekeeper = Timekeeper::new(local.clone(), storage.clone());
    timekeeper.resume().await?;
    monitor::serve(&node.services);
    traces::serve(&node.services);
    node.reports.serve(calls);
    node.sessions.prepare().await?;
    node.owners.start();
    catalog.load().await?;
    catalog.commit(|draft| draft.add_vhost(DEFAULT_VHOST)).await?;
    match &options.cluster {
        Some(cluster) => {
            let membership = Membership::new(local.clone(), storage.clone(), catalog.clone());
            let secret = membership.link_secret().await?;
            membership.join(links, cluster, secret).await?
        }
        None => start_alone(local.id(), catalog).await?,
    }
    timers.start(Timekeeper::schedule(), timekeeper);
    start_background_work(&node);
    node.sessions.start().await?;
    starting.0 = None;
    Ok(node.clone())
}

fn start_background_work(node: &Arc<Node>) {
    let Services { local, storage, blobs, records, catalog, timers, .. } = &*node.services;
    local.spawn(blobs.clone().release_unwanted());
    timers.start(Schedule::every("releasing stray large bodies", RunsOn::EveryNode, STRAY_SEARCH_EVERY), blobs.clone());
    // This job also keeps the node alive until it stops, whether or not anyone has a handle to it.
    let watched = node.clone();
    timers.start(Schedule::every("watching for time-outs", RunsOn::EveryNode, WATCH_EVERY), move || {
        watched.services.ports.time_out_requests();
        watched.services.ports.retire_unused();
        watched.services.shard_ports.time_out_requests();
        watched.services.storage.check_health();
        watched.services.connections.close_expired();
        let lead = Duration::from_millis(watched.services.local.steady().now().lead_ms());
        metrics::gauge!("triq_clock_lead_seconds").set(lead);
        watched.services.tracer.end_abandoned_traces();
    });
    let leftovers = Schedule::every("clearing what depended on a removed definition", RunsOn::Leader, SWEEP_EVERY);
    timers.start(Schedule { wake: node.has_leftovers.clone(), ..leftovers }, Leftovers(catalog.clone()));
    let sweep = |name| Schedule::every(name, RunsOn::Leader, SWEEP_EVERY);
    timers.start(sweep("clearing what was deleted"), Sweeper::new(storage.clone()));
    let expiries = DueScan::new(local.clone(), records.clone(), StringExpiry(node.services.clone()));
    timers.start(sweep("clearing expired strings"), expiries);
}

struct Leftovers(Arc<Catalog>);

impl Job for Leftovers {
    async fn run(&mut self) -> Result<Option<Timestamp>, JobError> {
        loop {
            let began = tokio::time::Instant::now();
            let step = self.0.commit(|draft| {
                draft.clear_leftovers();
                Ok(!draft.changes.is_empty())
            });
            if !step.await? {
                break;
            }
            // Changes that other nodes want to make can only get in between two steps.
            tokio::time::sleep(began.elapsed()).await;
        }
        Ok(None)
    }
}

/// Older data is marked with this version before anything else is written, so that the older triq
/// refuses it from then on.
async fn check_format(storage: &Storage) -> Result<(), StartError> {
    let (key, own) = (Bytes::from(layout::format()), Bytes::from(FORMAT_VERSION.to_string()));
    loop {
        let stored = storage.get_or_put(key.clone(), own.clone()).await?;
        if stored.starts_with(backup::UNFINISHED) {
            return Err(StoreError::Failed("a restore into it has not ended; run `triq restore` again".into()).into());
        }
        let text = String::from_utf8_lossy(&stored);
        match text.parse::<u32>() {
            Ok(FORMAT_VERSION) => return Ok(()),
            Ok(..FORMAT_VERSION) => {}
            _ => return Err(StartError::NewerFormat(text.escape_debug().to_string())),
        }
        let mut batch = Batch::default();
        batch.guard(key.clone(), Some(stored)).put(key.clone(), own.clone());
        match storage.commit(batch).await {
            Ok(()) | Err(StoreError::GuardFailed(_)) => {}
            Err(error) => return Err(error.into()),
        }
    }
}

/// Clears away what an earlier run left: its node, and the queues and exchanges that were not durable.
async fn start_alone(own: NodeId, catalog: &Catalog) -> Result<(), DefineError> {
    let remove_some = |draft: &mut Draft<'_>| {
        draft.clear_transient();
        Ok(!draft.changes.is_empty())
    };
    while catalog.commit(remove_some).await? {}
    catalog
        .commit(|draft| {
            draft.current.nodes().for_each(|dead| draft.remove_node(dead.id));
            draft.add_node(own, "");
            Ok(())
        })
        .await
}

/// Hands over the queues, asks the clients to close, commits what they settled, and leaves the cluster.
pub(super) async fn shut_down(node: &Node) {
    let Services { local, storage, catalog, connections, owned, ports, shard_ports, .. } = &*node.services;
    let id = local.id();
    local.start_draining();
    let drain = move |draft: &mut Draft<'_>| {
        draft.drain_node(id);
        Ok(())
    };
    let leave = move |draft: &mut Draft<'_>| {
        draft.remove_node(id);
        Ok(())
    };
    let mut timekeeper = Timekeeper::new(local.clone(), storage.clone());
    let steps = async {
        step("telling the other nodes", catalog.change(drain)).await;
        connections.close_all(Closing::ShuttingDown);
        step("closing the connections", until(|| connections.is_empty()).map(Ok)).await;
        step("announcing who has left", until(|| node.sessions.events().is_empty()).map(Ok)).await;
        step("answering the last requests", until(|| ports.are_idle() && shard_ports.are_idle()).map(Ok)).await;
        local.start_leaving();
        shard_ports.tell_all(|| ShardInput::Refresh);
        step("releasing the queues", owned.release_all().map(Ok)).await;
        step("releasing the sessions", until(|| node.sessions.has_released_shards()).map(Ok)).await;
        step("storing the time", timekeeper.store().map_err(|_| DefineError::Unavailable)).await;
        // The others drop their links to a node that has left, so there is no hearing from them afterwards.
        step("leaving the cluster", catalog.commit(leave)).await;
    };
    tokio::select! {
        biased;
        () = steps => {}
        _ = local.stopped() => {}
    }
    local.stop(Stopped::ShutDown);
}

/// Each step of a shutdown is worth trying even if the one before it could not finish.
async fn step(name: &str, work: impl Future<Output = Result<(), DefineError>>) {
    match tokio::time::timeout(SHUTDOWN_STEP, work).await {
        Ok(Ok(())) => {}
        Ok(Err(error)) => tracing::warn!(%error, "the shutdown goes on without {name}"),
        Err(_) => tracing::warn!("the shutdown goes on without {name}, which took too long"),
    }
}

async fn until(condition: impl Fn() -> bool) {
    while !condition() {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}
