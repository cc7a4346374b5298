//! [`SessionManager`]: what all the sessions of one node share.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use tokio::sync::Notify;
use triq_storage::StoreError;

use super::presence::Registry;
use super::shards::{self, Leases};
use super::{directory, events, groups, migration, timers};
use crate::admin::queues::Queues;
use crate::catalog::access::Access;
use crate::catalog::definitions::{DefineError, Definitions};
use crate::model::ids::NodeId;
use crate::model::settings::Settings;
use crate::model::shard::{SessionState, ShardError, ShardId, ShardReply, ShardRequest, Slot};
use crate::model::time::{Now, Timestamp};
use crate::runtime::services::Services;
use crate::store::kinds::RecordKind;
use crate::store::records::{Record, RecordPage};
use crate::store::shard_keys::ShardKeys;
use crate::txn::transaction::{Reached, Transaction, TransactionError};

const ANNOUNCEMENTS_TIMEOUT: Duration = Duration::from_secs(1);

/// It works with the broker's own rights. A session's client has those of its user.
pub(crate) struct SessionManager {
    services: Arc<Services>,
    registry: Arc<Registry>,
    events: events::Backlog,
    leases: Leases,
    timer_set: Arc<Notify>,
    members_changed: Arc<Notify>,
}

impl SessionManager {
    pub(crate) fn new(services: Arc<Services>) -> Self {
        Self {
            timer_set: services.router.delays().timer_set.clone(),
            services,
            registry: Arc::default(),
            events: events::Backlog::default(),
            leases: Leases::default(),
            members_changed: Arc::default(),
        }
    }

    /// Call it before the node joins.
    pub(crate) async fn prepare(self: &Arc<Self>) -> Result<(), StoreError> {
        directory::serve(self);
        self.services.session_routes.set_sharding(shards::read_sharding(&self.services).await?);
        Ok(())
    }

    /// Call it once the node has joined. It returns when the node can serve sessions.
    pub(crate) async fn start(self: &Arc<Self>) -> Result<(), DefineError> {
        let Services { local, session_routes, .. } = &*self.services;
        shards::start(self);
        let ready = async {
            // A shard whose owner has just died is only heard from after its eviction. Until then it is sent everything.
            let patience = if local.is_clustered() { ANNOUNCEMENTS_TIMEOUT } else { Duration::MAX };
            let _ = tokio::time::timeout(patience, session_routes.heard_all()).await;
            migration::run(self).await;
        };
        tokio::select! {
            biased;
            _ = local.stopped() => return Err(DefineError::Unavailable),
            () = Box::pin(ready) => {}
        }
        timers::start(self, self.timer_set.clone());
        groups::start_sweeping(self);
        events::start(self, self.members_changed.clone());
        Ok(())
    }

    pub(crate) fn follow_members(&self) {
        self.members_changed.notify_one();
    }

    /// For a node that is leaving.
    pub(crate) fn has_released_shards(&self) -> bool {
        self.leases.are_released()
    }

    pub(crate) fn events(&self) -> &events::Backlog {
        &self.events
    }

    pub(super) fn leases(&self) -> &Leases {
        &self.leases
    }

    pub(super) fn shard_of(&self, name: &[u8]) -> ShardId {
        self.services.session_routes.sharding().shard_of(name)
    }

    /// What its shard knows of the persistent session with this name.
    pub(super) async fn inspect(&self, name: &[u8]) -> Result<Option<SessionState>, ShardError> {
        let request = ShardRequest::Inspect(Bytes::copy_from_slice(name));
        let reply = self.services.shard_ports.ask(self.shard_of(name), request, Vec::new()).await?;
        Ok(if let ShardReply::State(state) = reply { Some(*state) } else { None })
    }

    /// Whether the persistent session with this name and slot has a subscription stored.
    pub(super) async fn has_subscription(&self, name: &[u8], slot: Slot, text: &str) -> Result<bool, TransactionError> {
        let (storage, key) = (&self.services.storage, ShardKeys(self.shard_of(name)).subscription(slot, text));
        Ok(storage.try_read(storage.store().get(&key)).await?.is_some())
    }

    /// Call it after committing a timer.
    pub(super) fn wake_timers(&self) {
        self.timer_set.notify_one();
    }

    pub(super) fn services(&self) -> &Arc<Services> {
        &self.services
    }

    pub(super) fn registry(&self) -> &Arc<Registry> {
        &self.registry
    }

    pub(super) fn node_id(&self) -> NodeId {
        self.services.local.id()
    }

    pub(super) fn now(&self) -> Timestamp {
        self.services.local.now()
    }

    pub(super) fn steady_now(&self) -> Now {
        self.services.local.steady().now()
    }

    pub(super) fn settings(&self) -> Arc<Settings> {
        self.services.catalog.settings()
    }

    /// See [`crate::catalog::Catalog::read`].
    pub(super) fn definitions(&self) -> impl Deref<Target = Arc<Definitions>> {
        self.services.catalog.read()
    }

    pub(super) fn queues(&self) -> Queues<'_> {
        Queues::new(&self.services, &Access::Own)
    }

    pub(super) async fn record(&self, kind: RecordKind, key: &[u8]) -> Result<Option<Record>, TransactionError> {
        Ok(self.services.records.get(kind, key).await?)
    }

    pub(super) async fn records(
        &self,
        kind: RecordKind,
        prefix: &[u8],
        after: Option<&[u8]>,
        max: usize,
    ) -> Result<RecordPage, TransactionError> {
        Ok(self.services.records.page(kind, prefix, after, max).await?)
    }

    pub(super) fn decode<T: DeserializeOwned>(&self, record: &Record) -> Result<T, TransactionError> {
        Ok(self.services.records.decode(record)?)
    }

    pub(super) fn commit(
        &self,
        transaction: Transaction,
    ) -> impl Future<Output = Result<Vec<Reached>, TransactionError>> + Send + use<> {
        transaction.commit(&self.services)
    }
}
