//! [`Ports`]: how anything on this node reaches any queue. It keeps one [`Port`] for each queue in use.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::ledger::ConsumerInfo;
use super::meters::Meters;
use super::order::{Order, ReplyTo};
use super::owned::OwnedQueues;
use super::port::{Consumption, Port};
use crate::catalog::Catalog;
use crate::cluster::Payload;
use crate::cluster::links::Links;
use crate::model::command::{Commands, Notice, Op, QueueError, Reply};
use crate::model::ids::{ClientId, IdMap, MessageId, NodeId, QueueId};
use crate::routing::connections::ConnectionInfo;
use crate::system::local::LocalNode;
use crate::system::read_mostly::ReadMostly;

/// How long an unused port is kept, unless queues themselves are unloaded sooner.
const UNUSED_FOR_MAX: Duration = Duration::from_secs(5);

pub(crate) struct Ports {
    local: Arc<LocalNode>,
    catalog: Arc<Catalog>,
    links: Arc<Links>,
    owned: Arc<OwnedQueues>,
    meters: Arc<Meters>,
    by_queue: ReadMostly<IdMap<QueueId, Arc<Port>>>,
    /// Above the numbers of all ports that have been given up. It changes under the lock of `by_queue`.
    first_number: AtomicU64,
}

impl Ports {
    pub(crate) fn new(
        local: Arc<LocalNode>,
        catalog: Arc<Catalog>,
        links: Arc<Links>,
        owned: Arc<OwnedQueues>,
        meters: Arc<Meters>,
    ) -> Self {
        Self { local, catalog, links, owned, meters, by_queue: ReadMostly::default(), first_number: AtomicU64::new(0) }
    }

    pub(crate) fn submit(self: &Arc<Self>, queue: QueueId, orders: impl IntoIterator<Item = Order>) {
        let mut orders = orders.into_iter();
        while !self.port(queue).submit(self, &mut orders) {}
    }

    /// Makes one request, and waits for its answer.
    pub(crate) async fn ask(self: &Arc<Self>, queue: QueueId, op: Op) -> Result<Reply, QueueError> {
        let (caller, answer) = oneshot::channel();
        self.submit(queue, [Order::request(op, ReplyTo::Caller(caller))]);
        answer.await.unwrap_or(Err(QueueError::Unavailable))
    }

    /// Removes queues without asking their owners, once what this node has asked of them is stored. A rejection among
    /// that has a dead letter to get out.
    pub(crate) async fn remove_queues(self: Arc<Self>, queues: Vec<QueueId>) {
        let busy = queues.iter().filter(|queue| self.find(**queue).is_some_and(|port| !port.is_idle()));
        join_all(busy.map(|queue| self.ask(*queue, Op::AwaitCommit))).await;
        self.catalog.remove_queues(queues).await;
    }

    pub(crate) fn remove_queues_later(self: &Arc<Self>, queues: Vec<QueueId>) {
        self.spawn(self.clone().remove_queues(queues));
    }

    /// Sends a queue's notices to its port on some node, which may be this one.
    pub(crate) fn notify(self: &Arc<Self>, to: NodeId, queue: QueueId, session: u64, notices: Vec<Notice>) {
        if to != self.local.id() {
            self.links.send(to, Payload::Notices { queue, session, notices });
        } else if let Some(port) = self.find(queue) {
            port.receive(self, session, notices);
        }
    }

    /// Points a queue's port at the owner that the definitions name, or closes the port if the queue is gone.
    pub(crate) fn follow(self: &Arc<Self>, queue: QueueId) {
        let Some(port) = self.find(queue) else { return };
        port.set_consumption(self, self.consumption(queue));
        let followed = port.follow_owner(self, || {
            let definitions = self.catalog.read();
            let info = definitions.queue_by_id(queue).ok_or(QueueError::Gone)?;
            if self.local.is_stopped() { Err(QueueError::Unavailable) } else { Ok(definitions.owner_of(info)) }
        });
        if let Err(why) = followed {
            self.by_queue.write().remove(&queue);
            port.close(why);
        }
    }

    fn consumption(self: &Arc<Self>, queue: QueueId) -> Consumption {
        let definitions = self.catalog.read();
        let stream = definitions.queue_by_id(queue).filter(|queue| queue.spec.is_stream());
        let first_group = stream.map(|stream| definitions.first_group_of(stream).map(|group| group.id));
        drop(definitions);
        match first_group {
            None => Consumption::Queue,
            Some(None) => Consumption::Nobody,
            Some(Some(group)) => Consumption::FirstGroup(self.port(group)),
        }
    }

    /// Starts new sessions with a node, as anything sent to it or by it before its link came up may be lost.
    pub(crate) fn link_opened(self: &Arc<Self>, peer: NodeId) {
        self.all().iter().for_each(|port| port.rejoin_if_owned_by(self, peer));
    }

    /// This node's consumers of a queue, and the takes that wait for it.
    pub(crate) fn consumers(&self, queue: QueueId) -> Vec<ConsumerInfo> {
        self.find(queue).map(|port| port.consumers()).unwrap_or_default()
    }

    /// Those of [`Self::consumers`] that are one client's, over all queues.
    pub(crate) fn consumers_of(&self, client: ClientId) -> impl Iterator<Item = (QueueId, ConsumerInfo)> {
        let ports: Vec<_> = self.by_queue.read().iter().map(|(queue, port)| (*queue, port.clone())).collect();
        let all = ports.into_iter().flat_map(|(queue, port)| port.consumers().into_iter().map(move |it| (queue, it)));
        all.filter(move |(_, consumer)| consumer.connection.id == client)
    }

    /// This node's connections that hold any of these messages.
    pub(crate) fn holders(&self, queue: QueueId, ids: &[MessageId]) -> Vec<(MessageId, ConnectionInfo)> {
        self.find(queue).map(|port| port.holders(ids)).unwrap_or_default()
    }

    /// Whether every request has been answered.
    pub(crate) fn are_idle(&self) -> bool {
        self.all().iter().all(|port| port.is_idle())
    }

    pub(crate) fn time_out_requests(self: &Arc<Self>) {
        let now = Instant::now();
        self.all().iter().for_each(|port| port.time_out(self, now));
    }

    pub(crate) fn retire_unused(&self) {
        let pause = self.catalog.unload_after().map_or(UNUSED_FOR_MAX, |pause| pause.min(UNUSED_FOR_MAX));
        let (now, mut by_queue) = (Instant::now(), self.by_queue.write());
        by_queue.retain(|_, port| {
            // A stream's port may be keeping it.
            let number = (Arc::strong_count(port) == 1).then(|| port.retire_if_unused(now, pause)).flatten();
            number.map(|number| self.first_number.fetch_max(number, Ordering::Relaxed)).is_none()
        });
        if by_queue.capacity() > 1024.max(8 * by_queue.len()) {
            by_queue.shrink_to_fit();
        }
    }

    pub(crate) fn close_all(&self) {
        let ports: Vec<_> = self.by_queue.write().drain().collect();
        ports.into_iter().for_each(|(_, port)| port.close(QueueError::Unavailable));
    }

    /// `false` if the owner is this node, and is not serving the queue yet.
    pub(super) fn send_to_owner(&self, owner: NodeId, queue: QueueId, commands: Commands) -> bool {
        if owner == self.local.id() {
            return self.owned.submit(queue, owner, commands);
        }
        self.links.send(owner, Payload::Commands { queue, commands });
        true
    }

    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.local.spawn(task);
    }

    pub(super) fn meters(&self) -> &Meters {
        &self.meters
    }

    /// For a queue that is gone, this gives a port that answers everything so.
    fn port(self: &Arc<Self>, queue: QueueId) -> Arc<Port> {
        self.find(queue).unwrap_or_else(|| {
            let new = || Arc::new(Port::new(queue, self.first_number.load(Ordering::Relaxed)));
            let port = self.by_queue.write().entry(queue).or_insert_with(new).clone();
            self.follow(queue);
            port
        })
    }

    fn find(&self, queue: QueueId) -> Option<Arc<Port>> {
        self.by_queue.read().get(&queue).cloned()
    }

    fn all(&self) -> Vec<Arc<Port>> {
        self.by_queue.read().values().cloned().collect()
    }
}
