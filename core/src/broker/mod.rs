//! [`Broker`]: starting and stopping a node, and what adapters can ask of it besides moving messages.

mod admin;
mod alarm;
mod browse;
mod calls;
mod changes;
mod dead_letters;
mod driver;
mod janitor;
mod lanes;
mod ledger;
mod node;
mod owner;
mod parcels;
pub(crate) mod port;
mod reads;
mod records;
pub(crate) mod staging;
mod store_calls;
mod strings;
pub(crate) mod survey;
mod tenure;
pub(crate) mod topics;
pub(crate) mod traffic;
mod transaction;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use triq_storage::{Store, StoreError};

pub use admin::{Declared, DeleteIf};
pub use alarm::Alarm;
pub(crate) use node::{Node, PATIENCE};
pub use records::{RECORD_KEY_BYTES_MAX, Record, RecordPage};
pub use strings::{StoredString, StringTransaction, string_position};
pub use transaction::{Reached, TRANSACTION_BYTES_MAX, Transaction, TransactionError};

use crate::access::Access;
use crate::client::{Client, Closing};
use crate::cluster::ClusterOptions;
pub use crate::definitions::DefineError;
use crate::definitions::{Definitions, Draft, QueueInfo};
use crate::model::identity::{DEFAULT_VHOST, Identity};
use crate::model::ids::NodeId;
use crate::model::settings::Settings;
use crate::model::stats::QueueStats;
use crate::model::time::Timestamp;
use crate::store::layout::{self, FORMAT_VERSION};
use crate::system::clock::Clock;

/// How long each step of a shutdown may take before the next one starts anyway.
const SHUTDOWN_STEP: Duration = Duration::from_secs(5);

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

/// Why a broker has stopped. It never starts again; a new one does.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Stopped {
    #[error("shutting down")]
    ShutDown,
    #[error("the other nodes took this one for dead")]
    Evicted,
    #[error("{0}")]
    StoreFailed(String),
}

/// A handle to one running node, which does only what its holder may (see [`Self::sign_in`]). Clones share both.
#[derive(Clone)]
pub struct Broker {
    pub(crate) node: Arc<Node>,
    pub(crate) access: Access,
}

/// Stops a node whose start fails or is given up.
struct Starting(Option<Arc<Node>>);

impl Drop for Starting {
    fn drop(&mut self) {
        self.0.iter().for_each(|node| node.stop(Stopped::ShutDown));
    }
}

impl Broker {
    /// Waits for as long as the store is unavailable.
    pub async fn start(options: BrokerOptions) -> Result<Self, StartError> {
        let node = Arc::new(Node::new(new_node_id(&options.clock), &options));
        let mut starting = Starting(Some(node.clone()));
        check_format(&node).await?;
        node.load_definitions().await?;
        node.commit_change(|draft| draft.add_vhost(DEFAULT_VHOST)).await?;
        match &options.cluster {
            Some(cluster) => node.join_cluster(cluster).await?,
            None => start_alone(&node).await?,
        }
        node.spawn(node.clone().time_out_requests());
        node.spawn(node.clone().release_unwanted_blobs());
        node.spawn(node.clone().keep_house());
        starting.0 = None;
        Ok(node.broker())
    }

    /// Makes the client for one connection.
    pub fn client(&self, identity: Identity) -> Client {
        let username = self.user().map(|user| user.name.clone()).or(identity.username);
        Client::new(self.node.clone(), Identity { username, ..identity }, self.access.clone())
    }

    pub fn node_id(&self) -> NodeId {
        self.node.id
    }

    pub fn now(&self) -> Timestamp {
        self.node.clock.now()
    }

    /// Holds a lock that every publisher needs, so look and let go.
    pub fn definitions(&self) -> impl std::ops::Deref<Target = Definitions> {
        self.node.definitions.read()
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.definitions().settings().clone()
    }

    /// A queue that clients may name, which an internal one is not.
    pub fn queue(&self, vhost: &str, name: &str) -> Option<Arc<QueueInfo>> {
        self.definitions().queue(vhost, name).filter(|queue| !queue.spec.internal).cloned()
    }

    /// The queues that this node owns, without asking them. Over all nodes, each queue appears once.
    pub fn owned_queues(&self) -> Vec<(Arc<QueueInfo>, QueueStats)> {
        let stats = self.node.owners.stats();
        let definitions = self.definitions();
        stats.into_iter().filter_map(|(id, stats)| Some((definitions.queue_by_id(id)?.clone(), stats))).collect()
    }

    /// Why clients should not be sent here now, if they should not.
    pub fn unready_reason(&self) -> Option<String> {
        let stopped = self.node.stopped.get().cloned();
        let draining = self.node.draining.load(Ordering::Relaxed).then_some(Stopped::ShutDown);
        let trouble = self.node.store_trouble.lock().as_ref().map(StoreError::to_string);
        stopped.or(draining).map(|why| why.to_string()).or(trouble)
    }

    pub async fn stopped(&self) -> Stopped {
        self.node.halt.cancelled().await;
        self.node.stopped.get().cloned().unwrap_or(Stopped::ShutDown)
    }

    /// Hands over the queues, asks the clients to close, commits what they settled, and leaves the cluster.
    pub async fn shut_down(&self) {
        let (node, id) = (&self.node, self.node.id);
        node.draining.store(true, Ordering::Relaxed);
        let drain = move |draft: &mut Draft<'_>| {
            draft.drain_node(id);
            Ok(())
        };
        let leave = move |draft: &mut Draft<'_>| {
            draft.remove_node(id);
            Ok(())
        };
        let steps = async {
            // Each step is worth trying even if the one before it could not finish.
            let _ = tokio::time::timeout(SHUTDOWN_STEP, node.change(drain)).await;
            node.close_clients(Closing::ShuttingDown);
            let _ = tokio::time::timeout(SHUTDOWN_STEP, until(|| node.clients.lock().is_empty())).await;
            let _ = tokio::time::timeout(SHUTDOWN_STEP, until(|| node.ports_are_idle())).await;
            let _ = tokio::time::timeout(SHUTDOWN_STEP, node.owners.release_all()).await;
            // The others drop their links to a node that has left, so there is no hearing from them afterwards.
            let _ = tokio::time::timeout(SHUTDOWN_STEP, node.commit_change(leave)).await;
        };
        tokio::select! {
            biased;
            () = steps => {}
            _ = self.stopped() => {}
        }
        node.stop(Stopped::ShutDown);
    }

    /// Stops at once and commits nothing more, as a crash would.
    pub fn halt(&self) {
        self.node.stop(Stopped::ShutDown);
    }
}

async fn until(condition: impl Fn() -> bool) {
    while !condition() {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

/// Two processes that start at the same moment must not draw the same id, but a simulation must be able to replay.
fn new_node_id(clock: &Clock) -> NodeId {
    let unpredictable = matches!(clock, Clock::System).then(getrandom::u64).and_then(Result::ok);
    NodeId(unpredictable.unwrap_or_else(|| fastrand::u64(..)))
}

async fn check_format(node: &Node) -> Result<(), StartError> {
    let stored = node.get_or_put(layout::format().into(), FORMAT_VERSION.to_string().into()).await?;
    let stored = String::from_utf8_lossy(&stored);
    match stored.parse::<u32>() {
        Ok(version) if version <= FORMAT_VERSION => Ok(()),
        _ => Err(StartError::NewerFormat(stored.escape_debug().to_string())),
    }
}

/// Clears away what an earlier run left: its node, and the queues and exchanges that were not durable.
async fn start_alone(node: &Arc<Node>) -> Result<(), DefineError> {
    // Enough to be quick, and few enough for one commit.
    const REMOVALS_AT_ONCE: usize = 500;
    let remove_transient = |draft: &mut Draft<'_>| {
        let current = draft.current;
        let queues = current.all_queues().filter(|queue| !queue.spec.durable || queue.spec.exclusive_to.is_some());
        queues.take(REMOVALS_AT_ONCE).for_each(|queue| draft.remove_queue(queue.id));
        let exchanges =
            current.vhosts().flat_map(|vhost| current.exchanges(vhost)).filter(|exchange| !exchange.durable);
        exchanges.take(REMOVALS_AT_ONCE).for_each(|exchange| draft.remove_exchange(exchange));
        Ok(!draft.changes.is_empty())
    };
    while node.commit_change(remove_transient).await? {}
    node.commit_change(|draft| {
        draft.current.nodes().for_each(|dead| draft.remove_node(dead.id));
        draft.add_node(node.id, "");
        Ok(())
    })
    .await
}

impl Node {
    /// The broker's own handle.
    pub(crate) fn broker(self: &Arc<Self>) -> Broker {
        Broker { node: self.clone(), access: Access::Own }
    }
}
