//! [`Owners`]: runs a task for each queue that the definitions give to this node, from taking its lease to letting go.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;

use super::driver::Driver;
use super::lease::{Acquisition, LeaseLost, QueueLease};
use super::owned::{Input, Inputs, SharedStats};
use super::services::Services;
use crate::catalog::definitions::QueueInfo;
use crate::model::command::{Commands, Notice};
use crate::model::ids::{NodeId, QueueId};

/// How often a lease that another node still holds is tried again, in case word of its release is lost.
const ACQUIRE_RETRY: Duration = Duration::from_millis(250);
const ACQUISITIONS_AT_ONCE: usize = 64;

/// What the definitions say that this node should do about a queue.
pub(super) enum Duty {
    Own(Arc<QueueInfo>),
    HandOver,
    Deleted,
}

impl Duty {
    pub(super) fn of(services: &Services, queue: QueueId) -> Self {
        let (local, definitions) = (&services.local, services.catalog.read());
        match definitions.queue_by_id(queue) {
            Some(info) if definitions.owner_of(info) == Some(local.id()) && !local.is_leaving() => {
                Self::Own(info.clone())
            }
            Some(_) => Self::HandOver,
            None => Self::Deleted,
        }
    }
}

pub(crate) struct Owners {
    services: Arc<Services>,
    acquisitions: Semaphore,
}

impl Owners {
    pub(crate) fn new(services: Arc<Services>) -> Self {
        Self { services, acquisitions: Semaphore::new(ACQUISITIONS_AT_ONCE) }
    }

    /// Starts a task for the queue if this node should own it, or has its running task look at the definitions again.
    pub(crate) fn follow(self: &Arc<Self>, queue: QueueId) {
        let services = &self.services;
        let info = if let Duty::Own(info) = Duty::of(services, queue) { Some(info) } else { None };
        let Some((inputs, stats)) = services.owned.refresh_or_add(queue, info.is_some()) else { return };
        services.local.spawn(self.clone().own(queue, inputs, stats));
        // An exclusive queue's client may have gone while the declaration was on its way.
        if info.and_then(|info| info.spec.exclusive_to).is_some_and(|client| !services.connections.is_open(client)) {
            services.catalog.remove_queues_later(vec![queue]);
        }
    }

    /// Passes on commands that have come over a link.
    pub(crate) fn received(&self, from: NodeId, queue: QueueId, commands: Commands) {
        let session = commands.session;
        if !self.services.owned.submit(queue, from, commands) {
            self.services.ports.notify(from, queue, session, vec![Notice::Lost]);
        }
    }

    async fn own(self: Arc<Self>, queue: QueueId, mut inputs: Inputs, stats: SharedStats) {
        let (services, mut unserved) = (&self.services, Vec::new());
        let outcome = match Box::pin(self.acquire(queue, &mut inputs, &mut unserved)).await {
            Ok(Some(lease)) => Driver::run(lease, &mut inputs, &mut unserved, stats).await,
            Ok(None) => Ok(()),
            Err(lost) => Err(lost),
        };
        if let Err(lost) = outcome {
            if let LeaseLost::Store(error) = lost {
                tracing::error!(queue = queue.0, %error, "a queue has to be loaded again");
                let _ = services.storage.stop_on_failure::<()>(Err(error));
            }
            // Either the queue is gone or this node is, and the definitions will say which.
            if Box::pin(services.catalog.catch_up()).await.is_ok() && matches!(Duty::of(services, queue), Duty::Own(_))
            {
                tokio::time::sleep(ACQUIRE_RETRY).await;
            }
        }
        services.owned.remove(queue);
        inputs.close();
        unserved.extend(std::iter::from_fn(|| inputs.try_recv().ok()));
        self.follow(queue);
        for input in unserved {
            if let Input::Commands(from, commands) = input {
                services.ports.notify(from, queue, commands.session, vec![Notice::Lost]);
            }
        }
    }

    /// `None` if the queue stops being this node's to own. What arrives meanwhile is put in `early`.
    async fn acquire(
        &self,
        queue: QueueId,
        inputs: &mut Inputs,
        early: &mut Vec<Input>,
    ) -> Result<Option<QueueLease>, LeaseLost> {
        while let Duty::Own(info) = Duty::of(&self.services, queue) {
            let permit = self.acquisitions.acquire().await;
            match QueueLease::acquire(&self.services, &info).await? {
                Acquisition::Won(lease) => return Ok(Some(*lease)),
                Acquisition::Gone => return Err(LeaseLost::FencedOut),
                Acquisition::Taken => drop(permit),
            }
            let _ = tokio::time::timeout(ACQUIRE_RETRY, async {
                while let Some(input @ Input::Commands(..)) = inputs.recv().await {
                    early.push(input);
                }
            })
            .await;
        }
        Ok(None)
    }
}
