//! [`Membership`]: joining, keeping one's lease, and evicting nodes that have lost theirs.
//!
//! A lease is a heartbeat record that its node keeps rewriting. Each node counts the rounds in which it could write
//! its own heartbeat and saw another's unchanged. So no two clocks are compared, and an outage of the store evicts
//! nobody.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use triq_storage::{Batch, PageLimit, StoreError};

use super::ClusterOptions;
use super::links::Links;
use crate::catalog::Catalog;
use crate::catalog::definitions::DefineError;
use crate::catalog::log::LOG_MARGIN;
use crate::model::ids::NodeId;
use crate::store::layout::{self, NodeKeys};
use crate::store::storage::Storage;
use crate::system::local::{LocalNode, Stopped};

const ROUND: Duration = Duration::from_millis(500);
const LEASE_ROUNDS: u32 = 10;

#[derive(Serialize, Deserialize)]
struct Heartbeat {
    count: u64,
    /// Lets a change complete even while the link to this node is down.
    applied: u64,
}

pub(crate) struct Membership {
    local: Arc<LocalNode>,
    storage: Arc<Storage>,
    catalog: Arc<Catalog>,
    /// For each other member, its heartbeat as last seen, and for how many rounds that has not changed.
    watched: BTreeMap<NodeId, (Option<Bytes>, u32)>,
    /// The version before which this node last trimmed the definitions' log.
    log_starts_at: u64,
}

impl Membership {
    pub(crate) fn new(local: Arc<LocalNode>, storage: Arc<Storage>, catalog: Arc<Catalog>) -> Self {
        Self { local, storage, catalog, watched: BTreeMap::new(), log_starts_at: 0 }
    }

    /// The secret that the nodes prove to each other, which the first of them draws.
    pub(crate) async fn link_secret(&self) -> Result<Bytes, StoreError> {
        let mut secret = vec![0; 32];
        getrandom::fill(&mut secret)
            .map_err(|error| StoreError::Failed(format!("no random bytes for the link's secret: {error}")))?;
        self.storage.get_or_put(layout::link_secret().into(), secret.into()).await
    }

    /// Becomes a member, and stays one for as long as the node runs and keeps its lease.
    pub(crate) async fn join(
        self,
        links: &Arc<Links>,
        options: &ClusterOptions,
        secret: Bytes,
    ) -> Result<(), DefineError> {
        let (local, catalog) = (self.local.clone(), self.catalog.clone());
        links.listen(options.network.clone(), secret);
        let join = catalog.commit(|draft| {
            draft.add_node(local.id(), &options.address);
            Ok(())
        });
        join.await?;
        local.spawn(self.keep_lease());
        local.spawn(follow_log(catalog.clone(), links.clone()));
        catalog.wait_for_all_nodes().await;
        links.wait_for_links().await;
        Ok(())
    }

    async fn keep_lease(mut self) {
        for count in 0.. {
            let next = tokio::time::Instant::now() + ROUND;
            let outcome = self.lease_round(count).await;
            match self.storage.stop_on_failure(outcome) {
                Ok(()) => {}
                Err(StoreError::GuardFailed(_)) if self.local.is_draining() => return,
                Err(StoreError::GuardFailed(_)) => return self.local.stop(Stopped::Evicted),
                // The others may not have reached the store either. `Storage` has logged the error.
                Err(_) => self.watched.clear(),
            }
            tokio::time::sleep_until(next).await;
        }
    }

    async fn lease_round(&mut self, count: u64) -> Result<(), StoreError> {
        let (own, mut slowest) = (self.local.id(), self.catalog.applied_version());
        let mut batch = Batch::default();
        batch
            .guard(NodeKeys(own).alive(), Some(Bytes::new()))
            .put(NodeKeys(own).heartbeat(), layout::encode(&Heartbeat { count, applied: slowest }));
        self.storage.try_commit(batch).await?;

        let scan = self.storage.store().scan(layout::heartbeats().range(), PageLimit::DEFAULT);
        let heartbeats: BTreeMap<Bytes, Bytes> = self.storage.try_read(scan).await?.entries.into_iter().collect();
        let members: Vec<NodeId> = self.catalog.members().into_iter().filter(|id| *id != own).collect();
        self.watched.retain(|node, _| members.contains(node));
        for member in members {
            let key = NodeKeys(member).heartbeat();
            let stored = heartbeats.get(&*key).cloned();
            let applied = stored
                .as_ref()
                .map_or(Ok(0), |value| layout::decode(&key, value).map(|beat: Heartbeat| beat.applied))?;
            self.catalog.note_applied(member, applied);
            slowest = slowest.min(applied);
            let (seen, rounds) = self.watched.entry(member).or_default();
            *rounds = if std::mem::replace(seen, stored.clone()) == stored { *rounds + 1 } else { 0 };
            if *rounds >= LEASE_ROUNDS {
                // In a task, so that this node's own heartbeat does not wait for the eviction.
                self.local.spawn(evict(self.catalog.clone(), member, stored));
            }
        }

        if self.catalog.is_leader() && slowest > self.log_starts_at + 2 * LOG_MARGIN {
            self.catalog.trim_log_before(slowest - LOG_MARGIN).await?;
            self.log_starts_at = slowest - LOG_MARGIN;
        }
        Ok(())
    }
}

async fn follow_log(catalog: Arc<Catalog>, links: Arc<Links>) {
    loop {
        let _ = tokio::time::timeout(ROUND, links.fallen_behind()).await;
        if let Err(error) = catalog.catch_up().await {
            tracing::error!(%error, "cannot read the other nodes' changes");
        }
    }
}

async fn evict(catalog: Arc<Catalog>, member: NodeId, heartbeat: Option<Bytes>) {
    let evicted = catalog.commit(|draft| {
        // A node that comes back to life at the last moment stays.
        draft.batch.guard(NodeKeys(member).heartbeat(), heartbeat.clone());
        draft.remove_node(member);
        Ok(!draft.changes.is_empty())
    });
    match evicted.await {
        Ok(true) => {
            metrics::counter!("triq_cluster_evictions_total").increment(1);
            tracing::warn!(node = %member, "evicted a node whose lease ran out");
        }
        Ok(false) => {}
        Err(error) => tracing::warn!(node = %member, %error, "a node whose lease ran out was not evicted this time"),
    }
}
