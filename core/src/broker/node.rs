//! [`Node`]: all that one broker process shares between its tasks.

use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use triq_storage::{Store, StoreError};

use super::{BrokerOptions, Stopped, calls, lanes, owner, port, staging, survey, topics, traffic};
use crate::client::{Closing, Mailbox};
use crate::cluster::Peers;
use crate::definitions::{Affected, Definitions};
use crate::model::command::QueueError;
use crate::model::ids::{IdMap, NodeId, QueueId, UniqueId};
use crate::model::time::Timestamp;
use crate::system::clock::Clock;

/// How long a client waits for the store or a queue's owner. It covers a takeover after a node's death.
pub(crate) const PATIENCE: Duration = Duration::from_secs(15);

/// Locks are taken in this order, and none is held over an await: `applying`, a port's own, `definitions`, the rest.
pub(crate) struct Node {
    pub id: NodeId,
    pub store: Arc<dyn Store>,
    pub clock: Clock,
    pub clustered: bool,
    pub definitions: RwLock<Definitions>,
    /// Held from applying a version until all that follows from it has been set going.
    pub applying: Mutex<()>,
    /// Keeps this node's own changes from conflicting with each other.
    pub changing: tokio::sync::Mutex<()>,
    /// Rises with every change of definitions or subscriptions, so that a client knows when its last route is stale.
    pub routing_version: AtomicU64,
    pub lanes: lanes::Lanes,
    pub ports: RwLock<IdMap<QueueId, Arc<port::Port>>>,
    pub owners: owner::Owners,
    pub topics: RwLock<topics::Subscribers>,
    pub peers: Peers,
    pub clients: Mutex<IdMap<u64, Arc<Mailbox>>>,
    pub staging: staging::Staging,
    pub calls: calls::Calls,
    pub meters: traffic::Meters,
    pub resources: Mutex<survey::Resources>,
    pub started: Timestamp,
    /// An `Alarm`, or 0.
    pub alarm: AtomicU8,
    /// Why the last call to the store failed, if it did.
    pub store_trouble: Mutex<Option<StoreError>>,
    /// From the start of a shutdown. New clients are turned away.
    pub draining: AtomicBool,
    pub stopped: OnceLock<Stopped>,
    serial: AtomicU64,
    pub halt: CancellationToken,
}

impl Node {
    pub(super) fn new(id: NodeId, options: &BrokerOptions) -> Self {
        Self {
            id,
            store: options.store.clone(),
            clock: options.clock.clone(),
            clustered: options.cluster.is_some(),
            definitions: RwLock::new(Definitions::new(options.settings.clone())),
            applying: Mutex::new(()),
            changing: tokio::sync::Mutex::new(()),
            routing_version: AtomicU64::new(0),
            lanes: lanes::Lanes::new(),
            ports: RwLock::default(),
            owners: owner::Owners::default(),
            topics: RwLock::default(),
            peers: Peers::default(),
            clients: Mutex::default(),
            staging: staging::Staging::default(),
            calls: calls::Calls::default(),
            meters: traffic::Meters::new(),
            resources: Mutex::default(),
            started: options.clock.now(),
            alarm: AtomicU8::new(0),
            store_trouble: Mutex::new(None),
            draining: AtomicBool::new(false),
            stopped: OnceLock::new(),
            serial: AtomicU64::new(1),
            halt: CancellationToken::new(),
        }
    }

    pub(crate) fn next_serial(&self) -> u64 {
        self.serial.fetch_add(1, Ordering::Relaxed)
    }

    pub(crate) fn unique_id(&self) -> UniqueId {
        UniqueId(self.id, self.next_serial())
    }

    /// Starts a task that ends when the node stops, with `None`.
    pub(crate) fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<Option<T>> {
        tokio::spawn(self.halt.child_token().run_until_cancelled_owned(task))
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.halt.is_cancelled()
    }

    /// Ends every task and client at once. Nothing is confirmed after this.
    pub(crate) fn stop(&self, why: Stopped) {
        if self.stopped.set(why.clone()).is_err() {
            return;
        }
        self.halt.cancel();
        self.peers.disconnect_all();
        self.calls.clear();
        let ports: Vec<_> = self.ports.write().drain().collect();
        ports.into_iter().for_each(|(_, port)| port.close(QueueError::Unavailable));
        self.close_clients(if why == Stopped::ShutDown { Closing::ShuttingDown } else { Closing::Failed });
    }

    pub(crate) fn close_clients(&self, why: Closing) {
        self.clients.lock().values().for_each(|mailbox| mailbox.ask_to_close(why));
    }

    /// Brings links, owners and ports into line with the definitions.
    pub(super) fn follow(self: &Arc<Self>, affected: Affected) {
        self.routing_version.fetch_add(1, Ordering::Release);
        if affected.members {
            self.follow_members();
        }
        for vhost in &affected.removed_vhosts {
            let clients = self.clients.lock();
            let homeless = clients.values().filter(|mailbox| mailbox.identity.vhost == *vhost);
            homeless.for_each(|mailbox| mailbox.ask_to_close(Closing::Kicked));
        }
        if affected.users {
            let (definitions, clients) = (self.definitions.read(), self.clients.lock());
            if !definitions.has_users() {
                tracing::warn!(
                    "no user is left, so nobody is asked to sign in, and nobody from beyond this machine gets in without --allow-anonymous"
                );
            }
            let outdated = clients.values().filter(|mailbox| !mailbox.access.is_current(&definitions));
            outdated.for_each(|mailbox| mailbox.ask_to_close(Closing::Kicked));
        }
        let mut queues = affected.queues;
        if affected.all_queues {
            queues.extend(self.definitions.read().all_queues().map(|queue| queue.id));
        }
        for queue in queues {
            self.reconcile_owner(queue);
            self.reconcile_port(queue);
        }
    }
}
