//! [`Calls`]: questions that one node asks another, or all, about what only that node knows.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;

use super::Payload;
use super::links::Links;
use crate::catalog::Catalog;
use crate::model::ids::NodeId;
use crate::store::layout;
use crate::system::local::LocalNode;

const CALL_TIMEOUT: Duration = Duration::from_secs(5);
/// The clients of a node that has just left call that node as they connect elsewhere. They must not wait for the
/// time-out, so a caller checks this often whether the callee is still a member.
const MEMBERSHIP_CHECK: Duration = Duration::from_millis(25);

type Handler = Arc<dyn Fn(Bytes) -> BoxFuture<'static, Option<Bytes>> + Send + Sync>;

pub(crate) struct Calls {
    local: Arc<LocalNode>,
    catalog: Arc<Catalog>,
    links: Arc<Links>,
    handlers: Mutex<HashMap<&'static str, Handler>>,
    waiting: Mutex<HashMap<u64, oneshot::Sender<Option<Bytes>>>>,
}

/// Forgets a call however its caller stops waiting.
struct OpenCall<'a>(&'a Calls, u64);

impl Drop for OpenCall<'_> {
    fn drop(&mut self) {
        self.0.waiting.lock().remove(&self.1);
    }
}

fn decode_all<A: DeserializeOwned>(answers: Vec<(NodeId, Bytes)>) -> Vec<(NodeId, A)> {
    answers.into_iter().filter_map(|(node, answer)| Some((node, postcard::from_bytes(&answer).ok()?))).collect()
}

impl Calls {
    pub(crate) fn new(local: Arc<LocalNode>, catalog: Arc<Catalog>, links: Arc<Links>) -> Self {
        Self { local, catalog, links, handlers: Mutex::default(), waiting: Mutex::default() }
    }

    /// Has this node answer calls of this name, in place of any earlier handler. A handler should refer to the node's
    /// parts weakly, or the node is only freed by [`Self::clear`].
    pub(crate) fn serve<F>(&self, name: &'static str, handler: impl Fn(Bytes) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Option<Bytes>> + Send + 'static,
    {
        self.handlers.lock().insert(name, Arc::new(move |request| handler(request).boxed()));
    }

    pub(crate) fn clear(&self) {
        let dropped_outside_the_lock = std::mem::take(&mut *self.handlers.lock());
        drop(dropped_outside_the_lock);
    }

    /// `None` if the node has no such handler, has left, or did not answer in time.
    pub(crate) async fn call(&self, node: NodeId, name: &str, request: Bytes) -> Option<Bytes> {
        if node == self.local.id() {
            return self.handle(name, request).await;
        }
        self.catalog.is_member(node).then_some(())?;
        let (caller, answer) = oneshot::channel();
        let open = OpenCall(self, self.local.next_serial());
        self.waiting.lock().insert(open.1, caller);
        self.links.send(node, Payload::Call { call: open.1, name: name.into(), request });
        let left = async {
            while self.catalog.is_member(node) {
                tokio::time::sleep(MEMBERSHIP_CHECK).await;
            }
        };
        tokio::select! {
            biased;
            answer = tokio::time::timeout(CALL_TIMEOUT, answer) => answer.ok()?.ok()?,
            () = left => None,
        }
    }

    /// The answers of all nodes that gave one, this one included.
    pub(crate) async fn call_all(&self, name: &str, request: Bytes) -> Vec<(NodeId, Bytes)> {
        self.call_each(self.catalog.members(), name, request).await
    }

    async fn call_each(&self, nodes: Vec<NodeId>, name: &str, request: Bytes) -> Vec<(NodeId, Bytes)> {
        let request = &request;
        let call = |node| async move { Some((node, self.call(node, name, request.clone()).await?)) };
        join_all(nodes.into_iter().map(call)).await.into_iter().flatten().collect()
    }

    /// As [`Self::call_all`], for a handler that takes and gives values in the stored encoding.
    pub(crate) async fn ask_all<A: DeserializeOwned>(&self, name: &str, question: &impl Serialize) -> Vec<(NodeId, A)> {
        decode_all(self.call_all(name, layout::encode(question)).await)
    }

    /// As [`Self::ask_all`], without waiting for the nodes that this one has no link to, which cannot hear it.
    pub(crate) async fn ask_linked<A: DeserializeOwned>(
        &self,
        name: &str,
        question: &impl Serialize,
    ) -> Vec<(NodeId, A)> {
        let mut nodes = self.catalog.members();
        nodes.retain(|node| *node == self.local.id() || self.links.is_linked(*node));
        decode_all(self.call_each(nodes, name, layout::encode(question)).await)
    }

    /// Answers a call that has come over a link.
    pub(crate) fn received_call(self: &Arc<Self>, from: NodeId, call: u64, name: String, request: Bytes) {
        let calls = self.clone();
        self.local.spawn(async move {
            let answer = calls.handle(&name, request).await;
            calls.links.send(from, Payload::Return { call, answer });
        });
    }

    pub(crate) fn received_answer(&self, call: u64, answer: Option<Bytes>) {
        if let Some(caller) = self.waiting.lock().remove(&call) {
            // The caller may have stopped waiting just now.
            let _ = caller.send(answer);
        }
    }

    async fn handle(&self, name: &str, request: Bytes) -> Option<Bytes> {
        let handler = self.handlers.lock().get(name)?.clone();
        handler(request).await
    }
}
