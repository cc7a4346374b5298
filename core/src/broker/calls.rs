//! State that an adapter keeps on each node, and calls by which any node can reach it on all of them.

use std::any::{Any, TypeId};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::Broker;
use super::node::Node;
use crate::client::Closing;
use crate::cluster::Payload;
use crate::model::ids::{ClientId, NodeId};

const CALL_PATIENCE: Duration = Duration::from_secs(5);
/// The clients of a node that has just left call it as they connect elsewhere, and must not wait out the patience.
const MEMBERSHIP_CHECK: Duration = Duration::from_millis(25);

type Handler = Arc<dyn Fn(Broker, Bytes) -> BoxFuture<'static, Bytes> + Send + Sync>;

#[derive(Default)]
pub(crate) struct Calls {
    extensions: Mutex<HashMap<TypeId, Arc<dyn Any + Send + Sync>>>,
    handlers: Mutex<HashMap<&'static str, Handler>>,
    waiting: Mutex<HashMap<u64, oneshot::Sender<Option<Bytes>>>>,
}

impl Calls {
    /// They may hold the broker, which would then never be freed.
    pub(super) fn clear(&self) {
        let dropped_outside_the_locks =
            (std::mem::take(&mut *self.extensions.lock()), std::mem::take(&mut *self.handlers.lock()));
        drop(dropped_outside_the_locks);
    }

    pub(crate) fn returned(&self, call: u64, answer: Option<Bytes>) {
        if let Some(caller) = self.waiting.lock().remove(&call) {
            let _ = caller.send(answer);
        }
    }
}

/// Forgets a call however its caller stops waiting.
struct Waiting<'a>(&'a Calls, u64);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.waiting.lock().remove(&self.1);
    }
}

impl Broker {
    /// This node's one value of a type. `make` runs the first time, and may not ask for an extension itself.
    pub fn extension<T: Any + Send + Sync>(&self, make: impl FnOnce() -> T) -> Arc<T> {
        let mut extensions = self.node.calls.extensions.lock();
        let extension = extensions.entry(TypeId::of::<T>()).or_insert_with(|| Arc::new(make())).clone();
        extension.downcast().expect("stored under its own type")
    }

    /// Runs a task until the node stops.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.node.spawn(task);
    }

    /// Has this node answer calls of this name, in place of any earlier handler.
    pub fn answer_calls<F>(&self, name: &'static str, handler: impl Fn(Broker, Bytes) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Bytes> + Send + 'static,
    {
        self.node.calls.handlers.lock().insert(name, Arc::new(move |broker, request| handler(broker, request).boxed()));
    }

    /// `None` if the node has no such handler, has left, or did not answer within five seconds.
    pub async fn call(&self, node: NodeId, name: &str, request: Bytes) -> Option<Bytes> {
        let own = &self.node;
        if node == own.id {
            return own.handle_call(name, request).await;
        }
        own.definitions.read().node(node)?;
        let (caller, answer) = oneshot::channel();
        let waiting = Waiting(&own.calls, own.next_serial());
        own.calls.waiting.lock().insert(waiting.1, caller);
        own.peers.send(node, Payload::Call { call: waiting.1, name: name.into(), request });
        let left = async {
            while own.definitions.read().node(node).is_some() {
                tokio::time::sleep(MEMBERSHIP_CHECK).await;
            }
        };
        tokio::select! {
            biased;
            answer = tokio::time::timeout(CALL_PATIENCE, answer) => answer.ok()?.ok()?,
            () = left => None,
        }
    }

    /// The answers of all nodes that gave one, this one included.
    pub async fn call_all(&self, name: &str, request: Bytes) -> Vec<(NodeId, Bytes)> {
        let nodes: Vec<NodeId> = self.definitions().nodes().map(|node| node.id).collect();
        let request = &request;
        let calls =
            nodes.into_iter().map(|node| async move { Some((node, self.call(node, name, request.clone()).await?)) });
        join_all(calls).await.into_iter().flatten().collect()
    }

    /// Asks a client on any node to close, with [`Closing::Kicked`]. It does not wait for that.
    pub fn kick(&self, client: ClientId) {
        match client.node == self.node.id {
            true => self.node.kick(client.serial),
            false => self.node.peers.send(client.node, Payload::Kick(client.serial)),
        }
    }
}

impl Node {
    pub(crate) async fn handle_call(self: &Arc<Self>, name: &str, request: Bytes) -> Option<Bytes> {
        let broker = self.broker();
        if name == super::survey::CALL {
            return broker.answer_survey(&request);
        }
        let handler = self.calls.handlers.lock().get(name)?.clone();
        Some(handler(broker, request).await)
    }

    pub(crate) fn kick(&self, serial: u64) {
        self.clients.lock().get(&serial).into_iter().for_each(|mailbox| mailbox.ask_to_close(Closing::Kicked));
    }
}
