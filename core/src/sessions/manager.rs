//! [`SessionManager`]: what all the sessions of one node share.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use serde::de::DeserializeOwned;
use tokio::sync::Notify;

use super::presence::Registry;
use super::{directory, groups, timers};
use crate::admin::queues::Queues;
use crate::admin::topology::Topology;
use crate::catalog::access::Access;
use crate::catalog::definitions::Definitions;
use crate::model::ids::NodeId;
use crate::model::settings::Settings;
use crate::model::time::Timestamp;
use crate::runtime::services::Services;
use crate::store::kinds::RecordKind;
use crate::store::records::{Record, RecordPage};
use crate::txn::transaction::{Reached, Transaction, TransactionError};

/// It works with the broker's own rights. A session's client has those of its user.
pub(crate) struct SessionManager {
    services: Arc<Services>,
    registry: Arc<Registry>,
    timer_set: Arc<Notify>,
    /// Keeps the delayed publishes of one millisecond in their order.
    delayed_serial: AtomicU64,
}

impl SessionManager {
    pub(crate) fn new(services: Arc<Services>) -> Self {
        Self { services, registry: Arc::default(), timer_set: Arc::default(), delayed_serial: AtomicU64::new(0) }
    }

    /// Has this node answer the others' calls about its sessions. Call it before the node joins.
    pub(crate) fn serve(self: &Arc<Self>) {
        directory::serve(self);
    }

    /// Starts the timers of sessions. Call it once the node has joined.
    pub(crate) fn start_timers(self: &Arc<Self>) {
        timers::start(self, self.timer_set.clone());
        groups::start_sweeping(self);
    }

    /// Call it after committing a timer.
    pub(super) fn wake_timers(&self) {
        self.timer_set.notify_one();
    }

    pub(super) fn next_delayed_serial(&self) -> u64 {
        self.delayed_serial.fetch_add(1, Ordering::Relaxed)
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

    pub(super) fn settings(&self) -> Arc<Settings> {
        self.services.catalog.settings()
    }

    /// See [`crate::catalog::Catalog::read`].
    pub(super) fn definitions(&self) -> impl Deref<Target = Definitions> {
        self.services.catalog.read()
    }

    pub(super) fn queues(&self) -> Queues<'_> {
        Queues::new(&self.services, &Access::Own)
    }

    pub(super) fn topology(&self) -> Topology<'_> {
        Topology::new(&self.services, &Access::Own)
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
