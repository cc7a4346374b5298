//! Declaring, changing, inspecting and deleting queues, exchanges, bindings, policies, virtual hosts and settings.
//!
//! A change holds on every live node by the time its call returns.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use super::Broker;
use super::node::Node;
use crate::definitions::{Binding, DefineError, Draft, Exchange, Policy, QueueInfo};
use crate::model::command::{Op, QueueError};
use crate::model::ids::QueueId;
use crate::model::rights::Right;
use crate::model::spec::{QueueSpec, SpecError, check_queue_name};
use crate::model::stats::QueueStats;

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

impl Broker {
    /// The queue may have expired or been deleted again by the time this returns.
    pub async fn declare_queue(&self, vhost: &str, name: &str, spec: QueueSpec) -> Result<Declared, DefineError> {
        let (vhost, name, access) = (vhost.to_owned(), name.to_owned(), self.access.clone());
        let declared = self.node.change(move |draft| match draft.current.queue(&vhost, &name) {
            Some(queue) if queue.spec.internal != spec.internal => Err(SpecError::new("name", "is reserved").into()),
            Some(queue) if access.may_see(&vhost, name.as_bytes()) => {
                Ok(Declared { queue: queue.clone(), created: false })
            }
            _ => {
                access.check_spec(draft.current, (&vhost, &name), None, &spec)?;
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
    pub async fn update_queue(
        &self,
        queue: &QueueInfo,
        edit: impl Fn(&mut QueueSpec) + Send + Sync + 'static,
    ) -> Result<Arc<QueueInfo>, DefineError> {
        let (id, missing, access) = (queue.id, DefineError::NoQueue(queue.name.clone()), self.access.clone());
        let updated = self.node.change(move |draft| {
            let Some(queue) = draft.current.queue_by_id(id) else { return Ok(()) };
            let mut spec = queue.spec.clone();
            edit(&mut spec);
            if spec != queue.spec || !access.may_see(&queue.vhost, queue.name.as_bytes()) {
                access.check_spec(draft.current, (&queue.vhost, &queue.name), Some(&queue.spec), &spec)?;
            }
            draft.update_queue(queue, &spec)
        });
        updated.await?;
        self.definitions().queue_by_id(id).cloned().ok_or(missing)
    }

    /// As [`Self::update_queue`], for what an adapter notes among the arguments about how the queue is used. It needs only
    /// the right to that use.
    pub async fn note_use(
        &self,
        queue: &QueueInfo,
        right: Right,
        edit: impl Fn(&mut BTreeMap<String, Value>) + Send + Sync + 'static,
    ) -> Result<Arc<QueueInfo>, DefineError> {
        self.check_queue(right, queue.id)?;
        self.own().update_queue(queue, move |spec| edit(&mut spec.arguments)).await
    }

    /// Returns how many messages were waiting. They are not dead-lettered.
    pub async fn delete_queue(&self, queue: QueueId, conditions: DeleteIf) -> Result<u64, QueueError> {
        self.check_queue(Right::Configure, queue)?;
        let reply =
            self.node.ask(queue, Op::Retire { if_unused: conditions.unused, if_empty: conditions.empty }).await?;
        self.node.finish_retirement(queue).await?;
        Ok(reply.count())
    }

    /// Removes every message that no consumer holds, and returns how many there were.
    pub async fn purge(&self, queue: QueueId) -> Result<u64, QueueError> {
        Ok(self.ask_to_read(queue, Op::Purge).await?.count())
    }

    /// The counts as they are now.
    pub async fn inspect(&self, queue: QueueId) -> Result<QueueStats, QueueError> {
        self.access.check_sight(&self.node, queue)?;
        self.node.ask(queue, Op::Inspect { as_use: false }).await?.stats()
    }

    /// As [`Self::inspect`], and restarts the countdown of queue expiry, as a declaration does.
    pub async fn touch(&self, queue: QueueId) -> Result<QueueStats, QueueError> {
        self.access.check_sight(&self.node, queue)?;
        self.node.ask(queue, Op::Inspect { as_use: true }).await?.stats()
    }

    /// `false` if it exists.
    pub async fn add_vhost(&self, name: &str) -> Result<bool, DefineError> {
        let name = name.to_owned();
        self.administer(move |draft| draft.add_vhost(&name)).await
    }

    /// Deletes all that it holds, in as many changes as that takes, and then closes its clients. `false` if there was none.
    pub async fn delete_vhost(&self, name: &str) -> Result<bool, DefineError> {
        let name = name.to_owned();
        let shrink = move |draft: &mut Draft<'_>| draft.shrink_vhost(&name);
        let existed = self.administer(shrink.clone()).await?;
        while self.node.change(shrink.clone()).await? {}
        Ok(existed)
    }

    /// It holds for living queues at once. `false` if it replaces one of that name.
    pub async fn set_policy(&self, policy: Policy) -> Result<bool, DefineError> {
        self.administer(move |draft| draft.set_policy(&policy)).await
    }

    /// `false` if there was none.
    pub async fn delete_policy(&self, vhost: &str, name: &str) -> Result<bool, DefineError> {
        let (vhost, name) = (vhost.to_owned(), name.to_owned());
        self.administer(move |draft| Ok(draft.remove_policy(&vhost, &name))).await
    }

    /// `false` if one of that name exists. It is left as it is, for the caller to compare.
    pub async fn declare_exchange(&self, exchange: Exchange) -> Result<bool, DefineError> {
        self.access.check_new_exchange(&self.definitions(), &exchange)?;
        self.node.change(move |draft| draft.add_exchange(&exchange)).await
    }

    /// `false` if there was none.
    pub async fn delete_exchange(&self, vhost: &str, name: &str, if_unused: bool) -> Result<bool, DefineError> {
        self.access.check_exchange(Right::Configure, vhost, name)?;
        let (vhost, name) = (vhost.to_owned(), name.to_owned());
        let deleted = self.node.change(move |draft| {
            let Some(exchange) = draft.current.exchange(&vhost, &name) else { return Ok(false) };
            if if_unused && draft.current.bindings_from(&vhost, &name).next().is_some() {
                return Err(DefineError::ExchangeInUse);
            }
            draft.remove_exchange(exchange);
            Ok(true)
        });
        deleted.await
    }

    /// With [`crate::Matching::Key`], the source's own kind is used, whichever is given.
    pub async fn bind(&self, binding: Binding) -> Result<(), DefineError> {
        self.access.check_binding(&self.definitions(), &binding)?;
        self.node.change(move |draft| draft.add_binding(&binding)).await
    }

    /// `false` if there was no such binding.
    pub async fn unbind(&self, binding: Binding) -> Result<bool, DefineError> {
        self.access.check_binding(&self.definitions(), &binding)?;
        self.node.change(move |draft| Ok(draft.remove_binding(&binding))).await
    }

    /// Overrides settings, all or none, by dotted key such as `mq.gc_interval`. `None` resets one.
    pub async fn set_settings(&self, settings: Vec<(String, Option<Value>)>) -> Result<(), DefineError> {
        self.administer(move |draft| draft.set_settings(&settings)).await
    }
}

fn removing(queues: Vec<QueueId>) -> impl Fn(&mut Draft<'_>) -> Result<(), DefineError> + Clone {
    move |draft| {
        queues.iter().for_each(|queue| draft.remove_queue(*queue));
        Ok(())
    }
}

impl Node {
    /// The owner of a retired queue removes it too, but a caller wants to return only once it is gone everywhere.
    pub(crate) async fn finish_retirement(self: &Arc<Self>, queue: QueueId) -> Result<(), QueueError> {
        self.change(removing(vec![queue])).await.map_err(|_| QueueError::Unavailable)
    }

    /// Tries for as long as the node runs.
    pub(crate) async fn remove_queues(self: &Arc<Self>, queues: &[QueueId]) {
        for queue in queues {
            while self.change(removing(vec![*queue])).await.is_err() && !self.is_stopped() {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }

    pub(crate) fn remove_queues_later(self: &Arc<Self>, queues: Vec<QueueId>) {
        let node = self.clone();
        self.spawn(async move { node.remove_queues(&queues).await });
    }
}
