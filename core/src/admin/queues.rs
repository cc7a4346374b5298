//! [`Queues`]: finding, declaring, changing, inspecting and deleting queues.

use std::future::pending;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};

use crate::catalog::access::Access;
use crate::catalog::definitions::{DefineError, QueueInfo};
use crate::model::command::{Op, QueueError, Reply};
use crate::model::ids::{ConsumerId, NodeId, QueueId};
use crate::model::rights::{Denied, Right};
use crate::model::spec::{QueueSpec, SpecError, check_queue_name};
use crate::model::stats::QueueStats;
use crate::runtime::services::Services;

#[derive(Clone, Debug)]
pub struct Declared {
    pub queue: Arc<QueueInfo>,
    /// If not, the queue is as it was, and comparing it with the declaration is up to the caller.
    pub created: bool,
}

/// Conditions that the queue itself checks, so that no message or consumer can slip in between.
#[derive(Clone, Copy, Debug, Default)]
pub struct DeleteIf {
    pub unused: bool,
    pub empty: bool,
}

/// Works on queues, with the rights of a [`crate::Broker`] handle. A change holds on every live node by the time its
/// call returns.
#[derive(Clone, Copy)]
pub struct Queues<'a> {
    pub(super) services: &'a Services,
    pub(super) access: &'a Access,
}

impl<'a> Queues<'a> {
    pub(crate) fn new(services: &'a Services, access: &'a Access) -> Self {
        Self { services, access }
    }

    /// Internal queues included.
    pub fn by_id(self, queue: QueueId) -> Option<Arc<QueueInfo>> {
        self.services.catalog.queue(queue)
    }

    /// A queue that clients may name, which an internal one is not.
    pub fn get(self, vhost: &str, name: &str) -> Option<Arc<QueueInfo>> {
        self.services.catalog.read().queue(vhost, name).filter(|queue| !queue.spec.internal).cloned()
    }

    /// What a queue command that names this queue works on: the queue itself, or a stream's first group if it has one.
    pub fn as_queue(self, queue: Arc<QueueInfo>) -> Arc<QueueInfo> {
        self.services.catalog.read().first_group_of(&queue).cloned().unwrap_or(queue)
    }

    /// Resolves once a queue with one of these names has been declared or redefined, counting from this call. A deletion
    /// need not resolve it: takes that wait on the queue hear of that themselves.
    pub fn watch<'n>(self, vhost: &str, names: impl Iterator<Item = &'n str>) -> BoxFuture<'static, ()> {
        let each: FuturesUnordered<_> = names.map(|name| self.services.catalog.watch_queue(vhost, name)).collect();
        if each.is_empty() { pending().boxed() } else { each.into_future().map(drop).boxed() }
    }

    /// The queues that this node owns, without asking them. Over all nodes, each queue appears once.
    pub fn owned(self) -> Vec<(Arc<QueueInfo>, QueueStats)> {
        let stats = self.services.owned.stats();
        let definitions = self.services.catalog.read();
        stats.into_iter().filter_map(|(id, stats)| Some((definitions.queue_by_id(id)?.clone(), stats))).collect()
    }

    /// The queue may have expired or been deleted again by the time this returns. At a limit on queues, lists that have
    /// been emptied make way for it.
    pub async fn declare(self, vhost: &str, name: &str, spec: QueueSpec) -> Result<Declared, DefineError> {
        self.access.prepare_to_declare(&self.services.catalog, (vhost, name), &spec).await;
        // Others may take the room that was made, but not again and again.
        for _ in 0..3 {
            let declared = self.declare_in_room(vhost, name, spec.clone()).await;
            let is_at_limit = matches!(
                declared,
                Err(DefineError::TooManyQueues(_) | DefineError::Invalid(SpecError { field: "vhost", .. }))
            );
            if !is_at_limit || !Box::pin(self.remove_idle_lists(vhost)).await {
                return declared;
            }
        }
        self.declare_in_room(vhost, name, spec).await
    }

    async fn declare_in_room(self, vhost: &str, name: &str, spec: QueueSpec) -> Result<Declared, DefineError> {
        let (vhost, name, access) = (vhost.to_owned(), name.to_owned(), self.access.clone());
        let declared = self.services.catalog.change_queues(move |draft| match draft.current.queue(&vhost, &name) {
            Some(queue) if queue.spec.internal != spec.internal => Err(SpecError::new("name", "is reserved").into()),
            Some(queue) if access.may_see(&vhost, name.as_bytes()) => {
                Ok(Declared { queue: queue.clone(), created: false })
            }
            _ => {
                access.check_spec(draft.current, (&vhost, &name), None, &spec)?;
                // The right to configure a stream is one to its first group, but not to a queue that only has such a name.
                if draft.current.queue(&vhost, &name).is_some() {
                    return Err(access.refuse(Denied::Queue(Right::Configure), &vhost, name.as_bytes()).into());
                }
                // The broker's own names are built from clients' ids, which may be longer.
                if !spec.internal {
                    check_queue_name(&name)?;
                }
                let id = draft.add_queue(&vhost, &name, &spec)?;
                let queue = draft.current.queue_info(id, vhost.clone(), name.clone(), spec.clone());
                Ok(Declared { queue, created: true })
            }
        });
        declared.await
    }

    /// `edit` is given the latest spec, and may be called more than once.
    pub async fn update(
        self,
        queue: &QueueInfo,
        edit: impl Fn(&mut QueueSpec) + Send + Sync + 'static,
    ) -> Result<Arc<QueueInfo>, DefineError> {
        let (id, missing, access) = (queue.id, DefineError::NoQueue(queue.name.clone()), self.access.clone());
        let updated = self.services.catalog.change_queues(move |draft| {
            let Some(queue) = draft.current.queue_by_id(id) else { return Ok(()) };
            let mut spec = queue.spec.clone();
            edit(&mut spec);
            if spec != queue.spec || !access.may_see(&queue.vhost, queue.name.as_bytes()) {
                access.check_spec(draft.current, (&queue.vhost, &queue.name), Some(&queue.spec), &spec)?;
            }
            draft.edit_queue(queue, spec)
        });
        updated.await?;
        self.by_id(id).ok_or(missing)
    }

    /// Returns how many messages were waiting, or 0 if that is lost with the queue. They are not dead-lettered.
    pub async fn delete(self, queue: QueueId, conditions: DeleteIf) -> Result<u64, QueueError> {
        self.access.prepare(|| self.check(Right::Configure, queue)).await;
        self.check(Right::Configure, queue)?;
        let groups: Vec<QueueId> = self.services.catalog.read().groups_of(queue).map(|group| group.id).collect();
        for group in groups.into_iter().filter(|_| conditions.unused) {
            let stats = self.services.ports.ask(group, Op::Inspect { as_use: false }).await.and_then(Reply::stats);
            match stats {
                Ok(QueueStats { consumers: 0, .. }) | Err(QueueError::Gone) => {}
                other => return Err(other.err().unwrap_or(QueueError::InUse)),
            }
        }
        let (existed, retire) =
            (self.by_id(queue).is_some(), Op::Retire { if_unused: conditions.unused, if_empty: conditions.empty });
        let reply = match self.services.ports.ask(queue, retire).await {
            // News of the removal can overtake the answer of an owner on another node.
            Err(QueueError::Gone) if existed => return Ok(0),
            reply => reply?,
        };
        // The owner removes a retired queue too, but the caller wants to return only once it is gone everywhere.
        self.services.catalog.remove_queue(queue).await.map_err(|_| QueueError::Unavailable)?;
        Ok(reply.count())
    }

    /// Removes every message that no consumer holds, and returns how many there were.
    pub async fn purge(self, queue: QueueId) -> Result<u64, QueueError> {
        Ok(self.ask_to_read(queue, Op::Purge).await?.count())
    }

    /// The queue's counts as they are now.
    pub async fn inspect(self, queue: QueueId) -> Result<QueueStats, QueueError> {
        self.access.check_sight(&self.services.catalog, queue)?;
        self.services.ports.ask(queue, Op::Inspect { as_use: false }).await?.stats()
    }

    /// As [`Self::inspect`], and restarts the countdown of queue expiry, as a declaration does.
    pub async fn touch(self, queue: QueueId) -> Result<QueueStats, QueueError> {
        self.access.check_sight(&self.services.catalog, queue)?;
        self.services.ports.ask(queue, Op::Inspect { as_use: true }).await?.stats()
    }

    /// The one consumer that gets messages, with its node, if the queue has a single active consumer.
    pub async fn active_consumer(self, queue: QueueId) -> Result<Option<(NodeId, ConsumerId)>, QueueError> {
        self.access.check_sight(&self.services.catalog, queue)?;
        let reply = self.services.ports.ask(queue, Op::ActiveConsumer).await?;
        if let Reply::Consumer(active) = reply { Ok(active) } else { Err(QueueError::Unavailable) }
    }

    pub(super) fn check(self, right: Right, queue: QueueId) -> Result<(), Denied> {
        self.access.check_queue(right, &self.services.catalog, queue)
    }

    /// For a request that only looks at messages.
    pub(super) async fn ask_to_peek(self, queue: QueueId, op: Op) -> Result<Reply, QueueError> {
        match self.access.has_peek_on(&self.services.catalog, queue) {
            true => self.services.ports.ask(queue, op).await,
            false => self.ask_to_read(queue, op).await,
        }
    }

    pub(super) async fn ask_to_read(self, queue: QueueId, op: Op) -> Result<Reply, QueueError> {
        self.access.prepare(|| self.check(Right::Read, queue)).await;
        self.check(Right::Read, queue)?;
        self.services.ports.ask(queue, op).await
    }
}
