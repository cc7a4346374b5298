//! [`Catalog`]: all that is defined in the cluster (nodes, virtual hosts, queues, exchanges, bindings, policies, users
//! and settings), and the one way to change it.
//!
//! Every node keeps a full copy, the [`Definitions`], and follows a stored log of changes.

pub(crate) mod access;
pub(crate) mod definitions;
mod grouping;
pub(crate) mod log;
mod replicas;
mod watchers;

use std::ops::Deref;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use triq_storage::{Batch, StoreError};

use self::definitions::{Affected, Change, DefineError, Definitions, Draft, QueueInfo};
use self::grouping::WaitingChanges;
use self::log::DefinitionsLog;
use self::replicas::Replicas;
use self::watchers::QueueWatchers;
use crate::model::ids::{NodeId, QueueId};
use crate::model::options::ExtendedRules;
use crate::model::route_stamps::RouteStamps;
use crate::model::settings::Settings;
use crate::model::throttle::Throttle;
use crate::store::storage::{Durability, Storage};
use crate::store::tokens::{CommitResult, TokenPool};
use crate::system::local::{LocalNode, REQUEST_TIMEOUT, Stopped};
use crate::system::read_mostly::ReadMostly;

/// About how much one change removes. It is small, so that other changes and heartbeats get their turns.
const REMOVAL_BUDGET_BYTES: usize = 512 << 10;
const REMOVAL_RETRY_PAUSE: Duration = Duration::from_secs(1);

pub(crate) trait CatalogObserver: Send + Sync {
    /// Called for each version that this node applies as a member, in order.
    fn changed(&self, affected: Affected);

    /// Called once all that follows from a version has been set going.
    fn applied(&self, version: u64);
}

/// The next version, ready to be committed.
struct Proposal {
    version: u64,
    changes: Vec<Change>,
    batch: Batch,
    durability: Durability,
}

impl Proposal {
    /// `writes` are those of the draft's changes.
    fn add(&mut self, draft: Draft<'_>, writes: Batch) {
        if self.durability == Durability::Unsynced && !draft.is_transient() {
            self.durability = Durability::Synced;
        }
        self.changes.extend(draft.changes);
        self.batch.append(writes).append(draft.batch);
    }
}

/// Locks are taken in this order, and only `committing` is held over an await: `applying`, a port's, `current`, others.
pub(crate) struct Catalog {
    local: Arc<LocalNode>,
    storage: Arc<Storage>,
    tokens: Arc<TokenPool>,
    log: DefinitionsLog,
    current: ReadMostly<Arc<Definitions>>,
    /// That of `current`, to check without its lock.
    version: AtomicU64,
    /// The latest version in which a node joined, began to shut down or left.
    members_version: AtomicU64,
    route_stamps: Arc<RouteStamps>,
    /// Held from applying a version until the observer has heard of it.
    applying: Mutex<()>,
    /// Keeps this node's own changes from conflicting with each other.
    committing: tokio::sync::Mutex<()>,
    waiting: Mutex<WaitingChanges>,
    replicas: Replicas,
    watchers: QueueWatchers,
    observer: Weak<dyn CatalogObserver>,
}

impl Catalog {
    pub(crate) fn new(
        local: Arc<LocalNode>,
        storage: Arc<Storage>,
        tokens: Arc<TokenPool>,
        definitions: Definitions,
        observer: Weak<dyn CatalogObserver>,
    ) -> Self {
        Self {
            log: DefinitionsLog::new(storage.clone(), local.is_clustered()),
            local,
            storage,
            tokens,
            current: ReadMostly::new(Arc::new(definitions)),
            version: AtomicU64::new(0),
            members_version: AtomicU64::new(0),
            route_stamps: Arc::default(),
            applying: Mutex::new(()),
            committing: tokio::sync::Mutex::new(()),
            waiting: Mutex::default(),
            replicas: Replicas::default(),
            watchers: QueueWatchers::new(),
            observer,
        }
    }

    /// For a quick look. Every change waits for the guard, and every publisher waits for that change.
    pub(crate) fn read(&self) -> impl Deref<Target = Arc<Definitions>> {
        self.current.read()
    }

    /// The definitions as they are now, to keep for any time. A change that comes meanwhile has to copy them.
    pub(crate) fn snapshot(&self) -> Arc<Definitions> {
        self.current.read().clone()
    }

    pub(crate) fn settings(&self) -> Arc<Settings> {
        self.read().settings().clone()
    }

    /// How long a queue stays loaded after its last use, if not for ever.
    pub(crate) fn unload_after(&self) -> Option<Duration> {
        self.read().extended_settings().mq.unload_after.0.as_ref().map(|span| Duration::from_millis(span.ms()))
    }

    pub(crate) fn queue(&self, id: QueueId) -> Option<Arc<QueueInfo>> {
        self.read().queue_by_id(id).cloned()
    }

    pub(crate) fn extended_rules(&self, queue: QueueId) -> Arc<ExtendedRules> {
        self.read().extended_rules(queue).clone()
    }

    /// A group's own rules, and the id of its stream.
    pub(crate) fn stream_of_group(&self, group: QueueId) -> Option<(Arc<ExtendedRules>, QueueId)> {
        let definitions = self.read();
        Some((definitions.extended_rules(group).clone(), definitions.stream_of(definitions.queue_by_id(group)?)?.id))
    }

    /// Resolves once a queue of this name has been declared or redefined, counting from this call.
    pub(crate) fn watch_queue(self: &Arc<Self>, vhost: &str, name: &str) -> impl Future<Output = ()> + Send + use<> {
        let (catalog, vhost, name) = (self.clone(), vhost.to_owned(), name.to_owned());
        let seen = self.read().queue(&vhost, &name).cloned();
        async move {
            loop {
                let woken = catalog.watchers.next_wake(&name);
                if catalog.read().queue(&vhost, &name).map(Arc::as_ptr) != seen.as_ref().map(Arc::as_ptr) {
                    return;
                }
                woken.await;
            }
        }
    }

    pub(crate) fn is_member(&self, node: NodeId) -> bool {
        self.read().node(node).is_some()
    }

    pub(crate) fn members(&self) -> Vec<NodeId> {
        self.read().nodes().map(|node| node.id).collect()
    }

    /// Whether this node does the work that one node does for all. The leader is the oldest member that is not shutting
    /// down. Two nodes can take themselves for it for a moment, so that work must be guarded or harmless to repeat.
    pub(crate) fn is_leader(&self) -> bool {
        self.read().nodes().min_by_key(|node| (node.draining, node.joined)).is_some_and(|it| it.id == self.local.id())
    }

    /// Definitions that are read after this call are at least this new.
    pub(crate) fn version(&self) -> u64 {
        self.version.load(Ordering::Acquire)
    }

    pub(crate) fn route_stamps(&self) -> &Arc<RouteStamps> {
        &self.route_stamps
    }

    /// The latest version that this node has also acted on.
    pub(crate) fn applied_version(&self) -> u64 {
        let _applying = self.applying.lock();
        self.version()
    }

    /// Notes how far another node has got.
    pub(crate) fn note_applied(&self, node: NodeId, version: u64) {
        self.replicas.note_applied(node, version);
    }

    /// Returns when every other member has applied the definitions as far as this node has, or is a member no more.
    pub(crate) async fn wait_for_all_nodes(&self) {
        tokio::select! {
            biased;
            () = self.replicas.wait_for(self.applied_version()) => {}
            _ = self.local.stopped() => {}
        }
    }

    /// Whether every other member has acted on the members that this node knows, and so agrees on who owns what.
    pub(crate) fn all_know_the_members(&self) -> bool {
        self.replicas.have_applied(self.members_version.load(Ordering::Acquire))
    }

    pub(crate) async fn wait_until_all_know_the_members(&self) {
        while !self.all_know_the_members() {
            self.replicas.wait_for(self.members_version.load(Ordering::Acquire)).await;
        }
    }

    pub(crate) async fn load(&self) -> Result<(), StoreError> {
        loop {
            let old = self.snapshot();
            let mut loaded = Definitions::new(old.base_settings().clone(), old.base_extended_settings().clone());
            self.log.read_all(&mut loaded).await?;
            let version = loaded.version();
            *self.current.write() = Arc::new(loaded);
            self.version.store(version, Ordering::Release);
            if self.replay_log().await? {
                return Ok(());
            }
        }
    }

    /// Applies the changes that other nodes have made. An error has stopped the node.
    pub(crate) async fn catch_up(&self) -> Result<(), StoreError> {
        // The log is kept for every member, so a node that finds it cut short is no member.
        if !self.storage.stop_on_failure(self.replay_log().await)? {
            self.local.stop(Stopped::Evicted);
        }
        Ok(())
    }

    pub(crate) async fn trim_log_before(&self, version: u64) -> Result<(), StoreError> {
        self.log.trim_before(version).await
    }

    /// `false` if the log no longer reaches back to this node's version.
    async fn replay_log(&self) -> Result<bool, StoreError> {
        let mut version = self.read().version();
        let tail = self.log.read_after(version).await?;
        for changes in tail.versions {
            version += 1;
            self.apply(version, changes);
        }
        // This node may itself have made the missing version meanwhile.
        Ok(!tail.has_gap || self.read().version() > version)
    }

    fn apply(&self, version: u64, changes: Vec<Change>) {
        let _applying = self.applying.lock();
        if self.read().version() + 1 != version {
            return;
        }
        let own = self.local.id();
        let was_member = self.is_member(own);
        let mut affected = self.edit(|definitions| definitions.apply(version, changes));
        self.route_stamps.note_change(affected.routes.drain(..));
        self.version.store(version, Ordering::Release);
        let queues = affected.queues.iter().chain(&affected.added_queues);
        queues.filter_map(|id| self.queue(*id)).for_each(|queue| self.watchers.wake(&queue.name));
        let Some(observer) = self.observer.upgrade() else { return };
        if self.is_member(own) {
            if affected.members {
                self.replicas.set_members(self.members().into_iter().filter(|node| *node != own));
                self.members_version.store(version, Ordering::Release);
            }
            observer.changed(affected);
        } else if was_member && !self.local.is_leaving() {
            return self.local.stop(Stopped::Evicted);
        }
        observer.applied(version);
    }

    /// Changes the definitions in place or, if someone has a snapshot, in a copy that readers need not wait for.
    fn edit<T>(&self, edit: impl FnOnce(&mut Definitions) -> T) -> T {
        let mut current = self.current.write();
        if let Some(definitions) = Arc::get_mut(&mut current) {
            return edit(definitions);
        }
        let shared = current.clone();
        drop(current);
        let mut copy = Definitions::clone(&shared);
        let result = edit(&mut copy);
        *self.current.write() = Arc::new(copy);
        result
    }

    /// Makes the change that `plan` drafts, and returns once every node has applied it or been evicted. `plan` runs
    /// again whenever another change gets in first, so it must have no effect but on the draft.
    pub(crate) async fn change<T, F>(self: &Arc<Self>, plan: F) -> Result<T, DefineError>
    where
        T: Send + 'static,
        F: Fn(&mut Draft<'_>) -> Result<T, DefineError> + Send + Sync + 'static,
    {
        // Detached, so that a caller that goes away cannot leave a change committed but not applied.
        let catalog = self.clone();
        let changed = self.local.run_detached(async move {
            let outcome = catalog.commit(plan).await?;
            catalog.wait_for_all_nodes().await;
            Ok(outcome)
        });
        changed.await.unwrap_or(Err(DefineError::Unavailable))
    }

    /// As [`Self::change`], without the wait for other nodes and without a time limit once its turn has come.
    pub(crate) async fn commit<T>(
        &self,
        plan: impl Fn(&mut Draft<'_>) -> Result<T, DefineError>,
    ) -> Result<T, DefineError> {
        let (mut turn, budget) = (None, self.removal_budget());
        loop {
            let (outcome, proposal) = {
                let definitions = self.read();
                let mut draft = Draft::new(&definitions, budget);
                let mut outcome = Some(plan(&mut draft)?);
                if draft.waits_for_leftovers {
                    // The plan runs again once this step has been committed in its place.
                    (draft, outcome) = (Draft::new(&definitions, budget), None);
                    draft.clear_leftovers();
                }
                if draft.changes.is_empty() {
                    return outcome.ok_or(DefineError::Unavailable);
                }
                let (mut proposal, writes) =
                    (self.proposal(draft.version()), self.log.writes(draft.version(), 0, &draft.changes));
                proposal.add(draft, writes);
                (outcome, proposal)
            };
            if turn.is_none() {
                let waited = tokio::time::timeout(REQUEST_TIMEOUT, self.committing.lock()).await;
                turn = Some(waited.map_err(|_| DefineError::Unavailable)?);
                if self.read().version() + 1 != proposal.version {
                    continue;
                }
            }
            match (self.propose(proposal).await?, outcome) {
                (true, Some(outcome)) => return Ok(outcome),
                (true, None) => turn = None,
                (false, _) => {}
            }
        }
    }

    fn removal_budget(&self) -> usize {
        REMOVAL_BUDGET_BYTES.min(self.storage.store().batch_bytes_max() / 4)
    }

    /// One without changes yet. In a cluster nothing is transient, as the other nodes outlive this one.
    fn proposal(&self, version: u64) -> Proposal {
        let durability = if self.local.is_clustered() { Durability::Synced } else { Durability::Unsynced };
        Proposal { version, changes: Vec::new(), batch: self.log.begin(version), durability }
    }

    /// Commits and applies a version. `false` if another node has made that version first, which has then been applied.
    async fn propose(&self, Proposal { version, changes, batch, durability }: Proposal) -> Result<bool, DefineError> {
        match self.tokens.commit_once_as(batch, durability).await {
            Ok(CommitResult::Committed) => {
                self.apply(version, changes);
                Ok(true)
            }
            Ok(CommitResult::GuardFailed(0)) if !self.local.is_stopped() => {
                self.catch_up().await.map(|()| false).map_err(|_| DefineError::Unavailable)
            }
            Err(StoreError::TooLarge { .. }) => Err(DefineError::TooLarge),
            Ok(_) | Err(_) => Err(DefineError::Unavailable),
        }
    }

    /// Removes a queue's definition, and returns once the queue is gone on every node.
    pub(crate) async fn remove_queue(self: &Arc<Self>, queue: QueueId) -> Result<(), DefineError> {
        self.change_queues(move |draft| {
            draft.remove_queue(queue);
            Ok(())
        })
        .await
    }

    /// As [`Self::remove_queue`], in as few changes as they fit in, and tries for as long as the node runs.
    pub(crate) async fn remove_queues(self: &Arc<Self>, queues: Vec<QueueId>) {
        static LOG: Throttle = Throttle::new();
        let (queues, mut next): (Arc<[QueueId]>, _) = (queues.into(), 0);
        while next < queues.len() && !self.local.is_stopped() {
            let rest = queues.clone();
            let removed = self.change_queues(move |draft| {
                draft.remove_queues(rest[next..].iter().copied());
                Ok(())
            });
            if let Err(error) = removed.await {
                if let Some(held_back) = LOG.allow(self.local.now()) {
                    tracing::warn!(%error, held_back, "removing a queue failed, and is tried again");
                }
                tokio::time::sleep(REMOVAL_RETRY_PAUSE).await;
                continue;
            }
            next += queues[next..].iter().take_while(|queue| self.queue(**queue).is_none()).count();
        }
    }

    pub(crate) fn remove_queues_later(self: &Arc<Self>, queues: Vec<QueueId>) {
        let catalog = self.clone();
        self.local.spawn(async move { catalog.remove_queues(queues).await });
    }
}
