//! [`OwnedQueues`]: the queues that have a task on this node, and the way to each task.

use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use tokio::sync::{Notify, mpsc};

use crate::model::command::Commands;
use crate::model::ids::{IdMap, NodeId, QueueId};
use crate::model::stats::QueueStats;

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

#[derive(Default)]
pub(crate) struct OwnedQueues {
    tasks: RwLock<IdMap<QueueId, Handle>>,
    one_ended: Notify,
}

impl OwnedQueues {
    pub(crate) fn stats(&self) -> Vec<(QueueId, QueueStats)> {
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

    /// Has a queue's task look at the definitions again. If there is no task and `wants_one`, this registers one, and
    /// returns what the new task is to serve.
    pub(super) fn refresh_or_add(&self, queue: QueueId, wants_one: bool) -> Option<(Inputs, SharedStats)> {
        let mut tasks = self.tasks.write();
        if let Some(handle) = tasks.get(&queue) {
            // A task that is just ending looks at the definitions again in any case.
            let _ = handle.inputs.send(Input::Refresh);
            return None;
        }
        let ((sender, inputs), stats) = wants_one.then(|| (mpsc::unbounded_channel(), SharedStats::default()))?;
        tasks.insert(queue, Handle { inputs: sender, stats: stats.clone() });
        Some((inputs, stats))
    }

    pub(super) fn remove(&self, queue: QueueId) {
        self.tasks.write().remove(&queue);
        self.one_ended.notify_one();
    }

    /// For a node that is leaving: has every queue commit what it has and release its lease, and waits for that.
    pub(crate) async fn release_all(&self) {
        self.tasks.read().values().for_each(|handle| drop(handle.inputs.send(Input::Refresh)));
        while !self.tasks.read().is_empty() {
            self.one_ended.notified().await;
        }
    }
}
