//! Which queues this node owns: starting a task for each, getting commands to it, and letting it go.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use tokio::sync::{Notify, Semaphore, mpsc};

use super::driver::Driver;
use super::node::Node;
use super::tenure::{Claim, Ended, Tenure};
use crate::cluster::Payload;
use crate::definitions::QueueInfo;
use crate::model::command::{Commands, Notice};
use crate::model::ids::{IdMap, NodeId, QueueId};
use crate::model::stats::QueueStats;

/// How often a queue that another node still holds is tried again, in case word of its release is lost.
const CLAIM_RETRY: Duration = Duration::from_millis(250);
const CLAIMS_AT_ONCE: usize = 64;

pub(super) enum Input {
    Commands(NodeId, Commands),
    /// The definitions have changed, or the last owner has let go.
    Refresh,
}

/// Ports bound what they send, so the channel needs no bound of its own.
pub(super) type Inputs = mpsc::UnboundedReceiver<Input>;
/// `None` until the queue is open.
pub(super) type SharedStats = Arc<Mutex<Option<QueueStats>>>;

struct Handle {
    inputs: mpsc::UnboundedSender<Input>,
    stats: SharedStats,
}

pub(crate) struct Owners {
    tasks: RwLock<IdMap<QueueId, Handle>>,
    claims: Semaphore,
    leaving: AtomicBool,
    one_ended: Notify,
}

impl Default for Owners {
    fn default() -> Self {
        let claims = Semaphore::new(CLAIMS_AT_ONCE);
        Self { tasks: RwLock::default(), claims, leaving: AtomicBool::new(false), one_ended: Notify::new() }
    }
}

impl Owners {
    pub(super) fn is_leaving(&self) -> bool {
        self.leaving.load(Ordering::Relaxed)
    }

    pub(super) fn stats(&self) -> Vec<(QueueId, QueueStats)> {
        self.tasks.read().iter().filter_map(|(id, handle)| Some((*id, handle.stats.lock().clone()?))).collect()
    }

    /// `false` if this node does not own the queue.
    pub(crate) fn submit(&self, queue: QueueId, from: NodeId, commands: Commands) -> bool {
        self.send(queue, Input::Commands(from, commands))
    }

    pub(crate) fn refresh(&self, queue: QueueId) -> bool {
        self.send(queue, Input::Refresh)
    }

    fn send(&self, queue: QueueId, input: Input) -> bool {
        self.tasks.read().get(&queue).is_some_and(|handle| handle.inputs.send(input).is_ok())
    }

    /// Has every queue commit what it has and release its fence.
    pub(super) async fn release_all(&self) {
        self.leaving.store(true, Ordering::Relaxed);
        self.tasks.read().values().for_each(|handle| drop(handle.inputs.send(Input::Refresh)));
        while !self.tasks.read().is_empty() {
            self.one_ended.notified().await;
        }
    }
}

/// What the definitions say that this node should do about a queue.
pub(super) enum Duty {
    Own(Arc<QueueInfo>),
    HandOver,
    Deleted,
}

impl Node {
    pub(super) fn duty(&self, queue: QueueId) -> Duty {
        let definitions = self.definitions.read();
        match definitions.queue_by_id(queue) {
            Some(info) if definitions.owner_of(info) == Some(self.id) && !self.owners.is_leaving() => {
                Duty::Own(info.clone())
            }
            Some(_) => Duty::HandOver,
            None => Duty::Deleted,
        }
    }

    pub(super) fn reconcile_owner(self: &Arc<Self>, queue: QueueId) {
        let duty = self.duty(queue);
        let mut tasks = self.owners.tasks.write();
        if let Some(handle) = tasks.get(&queue) {
            let _ = handle.inputs.send(Input::Refresh);
        } else if let Duty::Own(info) = duty {
            let (sender, inputs) = mpsc::unbounded_channel();
            let stats = SharedStats::default();
            tasks.insert(queue, Handle { inputs: sender, stats: stats.clone() });
            drop(tasks);
            self.spawn(self.clone().own(queue, inputs, stats));
            // Its client may have gone while the declaration was on its way.
            if info.spec.exclusive_to.is_some_and(|client| !self.clients.lock().contains_key(&client.serial)) {
                self.remove_queues_later(vec![queue]);
            }
        }
    }

    async fn own(self: Arc<Self>, queue: QueueId, mut inputs: Inputs, stats: SharedStats) {
        let mut unserved = Vec::new();
        let outcome = match Box::pin(self.claim(queue, &mut inputs, &mut unserved)).await {
            Ok(Some(tenure)) => Driver::run(tenure, &mut inputs, &mut unserved, stats).await,
            Ok(None) => Ok(()),
            Err(ended) => Err(ended),
        };
        if let Err(ended) = outcome {
            if let Ended::Store(error) = ended {
                tracing::error!(queue = queue.0, %error, "a queue has to be loaded again");
                let _ = self.observe::<()>(Err(error));
            }
            // Either the queue is gone or this node is, and the definitions will say which.
            let _ = Box::pin(self.catch_up()).await;
            if matches!(self.duty(queue), Duty::Own(_)) {
                tokio::time::sleep(CLAIM_RETRY).await;
            }
        }
        self.owners.tasks.write().remove(&queue);
        inputs.close();
        unserved.extend(std::iter::from_fn(|| inputs.try_recv().ok()));
        self.reconcile_owner(queue);
        for input in unserved {
            if let Input::Commands(from, commands) = input {
                self.notify(from, queue, commands.session, vec![Notice::Lost]);
            }
        }
        self.owners.one_ended.notify_one();
    }

    /// `None` if the queue stops being this node's to claim. What arrives meanwhile is put in `early`.
    async fn claim(
        self: &Arc<Self>,
        queue: QueueId,
        inputs: &mut Inputs,
        early: &mut Vec<Input>,
    ) -> Result<Option<Tenure>, Ended> {
        while let Duty::Own(info) = self.duty(queue) {
            let permit = self.owners.claims.acquire().await;
            match Tenure::claim(self, &info).await? {
                Claim::Won(tenure) => return Ok(Some(*tenure)),
                Claim::Gone => return Err(Ended::ShutOut),
                Claim::Taken => drop(permit),
            }
            let _ = tokio::time::timeout(CLAIM_RETRY, async {
                while let Some(input @ Input::Commands(..)) = inputs.recv().await {
                    early.push(input);
                }
            })
            .await;
        }
        Ok(None)
    }

    /// Sends a queue's notices to its port on some node.
    pub(crate) fn notify(self: &Arc<Self>, to: NodeId, queue: QueueId, session: u64, notices: Vec<Notice>) {
        if to != self.id {
            self.peers.send(to, Payload::Notices { queue, session, notices });
            return;
        }
        let port = self.ports.read().get(&queue).cloned();
        if let Some(port) = port {
            port.receive(self, session, notices);
        }
    }
}
