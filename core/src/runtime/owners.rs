//! [`Owners`]: loads the queues that the definitions give to this node when they are needed, and runs a task for each,
//! from taking its lease to letting go.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use super::driver::{self, Driver, SLEEP_MAX};
use super::fence::LeaseLost;
use super::lease::{Acquisition, QueueLease};
use super::owned::{Attended, Cause, Duty, Input, Inputs, Kept, Loading};
use super::services::Services;
use super::survey;
use crate::model::command::{Commands, Notice};
use crate::model::ids::{NodeId, QueueId};

/// How often a lease that another node still holds is tried again, in case word of its release is lost.
const ACQUIRE_RETRY: Duration = Duration::from_millis(250);
const ACQUISITIONS_AT_ONCE: usize = 256;
/// Of the queues that no client waits for. However many are due, a client's queue waits behind no more than these.
const BACKGROUND_LOADS_AT_ONCE: usize = 32;

pub(crate) struct Owners {
    services: Arc<Services>,
    acquisitions: Semaphore,
}

impl Owners {
    pub(crate) fn new(services: Arc<Services>) -> Self {
        Self { services, acquisitions: Semaphore::new(ACQUISITIONS_AT_ONCE) }
    }

    pub(crate) fn start(self: &Arc<Self>) {
        let local = &self.services.local;
        local.spawn(self.clone().attend_unloaded());
        local.spawn(self.clone().load_when_due());
        local.spawn(survey::run(self.services.clone()));
    }

    /// Takes the queue on or gives it up, as the definitions say, or has its task look at them again.
    pub(crate) fn follow(&self, queue: QueueId, cause: Cause) {
        let services = &self.services;
        let followed = services.owned.follow(queue, cause);
        // An exclusive queue's client may have gone while the declaration was on its way.
        let client = followed.gained.and_then(|info| info.spec.exclusive_to);
        if client.is_some_and(|client| !services.connections.is_open(client)) {
            services.catalog.remove_queues_later(vec![queue]);
        }
        self.end_sessions(queue, followed.unserved);
    }

    fn end_sessions(&self, queue: QueueId, unserved: Vec<Input>) {
        for input in unserved {
            if let Input::Commands(from, commands) = input {
                self.services.ports.notify(from, queue, commands.session, vec![Notice::Lost]);
            }
        }
    }

    async fn attend_unloaded(self: Arc<Self>) {
        let Services { local, owned, ports, .. } = &*self.services;
        loop {
            while let Some(Attended { queue, notices, loading }) = owned.attend() {
                let notices = notices.into_iter().filter(|(.., notices)| !notices.is_empty());
                notices.for_each(|(to, session, notices)| ports.notify(to, queue, session, notices));
                if let Some(loading) = loading {
                    local.spawn(self.clone().own(queue, loading, None));
                }
                tokio::task::coop::consume_budget().await;
            }
            owned.one_is_called.notified().await;
        }
    }

    async fn load_when_due(self: Arc<Self>) {
        let Services { local, owned, .. } = &*self.services;
        let turns = Arc::new(Semaphore::new(BACKGROUND_LOADS_AT_ONCE));
        loop {
            match owned.first_due().map(|due| due.saturating_duration_since(Instant::now())) {
                None => owned.first_due_changed.notified().await,
                Some(Duration::ZERO) => {
                    let turn = turns.clone().acquire_owned().await.ok();
                    if let Some((queue, loading)) = owned.load_first_due() {
                        local.spawn(self.clone().own(queue, loading, turn));
                    }
                }
                Some(wait) => drop(tokio::time::timeout(wait.min(SLEEP_MAX), owned.first_due_changed.notified()).await),
            }
        }
    }

    /// Passes on commands that have come over a link.
    pub(crate) fn received(&self, from: NodeId, queue: QueueId, commands: Commands) {
        let session = commands.session;
        if !self.services.owned.submit(queue, from, commands) {
            self.services.ports.notify(from, queue, session, vec![Notice::Lost]);
        }
    }

    /// `turn` is given back once the queue is open, or has to wait for another node.
    async fn own(self: Arc<Self>, queue: QueueId, loading: Loading, mut turn: Option<OwnedSemaphorePermit>) {
        let (services, mut unserved) = (&self.services, Vec::new());
        let Loading { kept: Kept { summary, epoch, lease }, mut inputs, stats } = loading;
        let served = async {
            if let Some(summary) = &summary
                && let Some(why) = summary.retirement()
            {
                driver::remove_retired(services, queue, why, summary.messages()).await;
                return Ok(None);
            }
            let lease = match lease {
                None => Box::pin(self.acquire(queue, &mut inputs, &mut unserved, &mut turn)).await?,
                kept => kept,
            };
            let Some(lease) = lease else { return Ok(None) };
            // The queue may have been another node's for a moment, while this one was letting go or taking it back.
            let summary = summary.filter(|_| lease.epoch() <= epoch + 1);
            let driver = Box::pin(Driver::open(lease, summary)).await?;
            turn = None;
            driver.run(&mut inputs, &mut unserved, stats).await
        };
        let outcome = match served.await {
            Ok(Some(kept)) => return services.owned.unload(queue, kept, &mut inputs),
            outcome => outcome.map(drop),
        };
        drop(turn);
        if let Err(lost) = outcome {
            if let LeaseLost::Store(error) = lost {
                tracing::error!(queue = queue.0, %error, "a queue has to be loaded again");
                let _ = services.storage.stop_on_failure::<()>(Err(error));
            }
            // Either the queue is gone or this node is, and the definitions will say which.
            if Box::pin(services.catalog.catch_up()).await.is_ok() && matches!(services.owned.duty(queue), Duty::Own(_))
            {
                tokio::time::sleep(ACQUIRE_RETRY).await;
            }
        }
        services.owned.remove(queue);
        inputs.close();
        unserved.extend(std::iter::from_fn(|| inputs.try_recv().ok()));
        self.follow(queue, Cause::Other);
        self.end_sessions(queue, unserved);
    }

    /// `None` if the queue stops being this node's to own. What arrives meanwhile is put in `early`.
    async fn acquire(
        &self,
        queue: QueueId,
        inputs: &mut Inputs,
        early: &mut Vec<Input>,
        turn: &mut Option<OwnedSemaphorePermit>,
    ) -> Result<Option<Arc<QueueLease>>, LeaseLost> {
        while let Duty::Own(info) = self.services.owned.duty(queue) {
            let permit = self.acquisitions.acquire().await;
            match QueueLease::acquire(&self.services, &info).await? {
                Acquisition::Won(lease) => return Ok(Some(lease)),
                Acquisition::Gone => return Err(LeaseLost::FencedOut),
                Acquisition::Taken => drop((permit, turn.take())),
            }
            let _ = tokio::time::timeout(ACQUIRE_RETRY, async {
                // A group asks its stream in any case, once it is open.
                while let Some(input) = inputs.recv().await.filter(|input| !matches!(input, Input::Refresh)) {
                    early.extend(matches!(input, Input::Commands(..)).then_some(input));
                }
            })
            .await;
        }
        Ok(None)
    }
}
