//! Joining, keeping one's lease, and evicting nodes that have lost theirs.
//!
//! A lease is a heartbeat record that its node keeps rewriting. Others count the rounds in which they could write their
//! own and saw that one unchanged. So no two clocks are ever compared, and an outage of the store evicts nobody.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use triq_storage::{Batch, PageLimit, StoreError};

use super::ClusterOptions;
use crate::broker::{Node, StartError, Stopped};
use crate::model::ids::NodeId;
use crate::store::layout::{self, NodeKeys};

const ROUND: Duration = Duration::from_millis(500);
const LEASE_ROUNDS: u32 = 10;
/// The log is kept this many versions behind the slowest member, for a node that is loading but has not joined yet.
const LOG_MARGIN: u64 = 1000;

#[derive(Serialize, Deserialize)]
struct Heartbeat {
    count: u64,
    /// Lets a change complete even while the link to this node is down.
    applied: u64,
}

/// For each other member, its heartbeat as last seen and for how many rounds it has been that.
type Watched = BTreeMap<NodeId, (Option<Bytes>, u32)>;

impl Node {
    pub(crate) async fn join_cluster(self: &Arc<Self>, options: &ClusterOptions) -> Result<(), StartError> {
        let mut secret = vec![0; 32];
        getrandom::fill(&mut secret)
            .map_err(|error| StoreError::Failed(format!("no random bytes for the link's secret: {error}")))?;
        let secret = self.get_or_put(layout::link_secret().into(), secret.into()).await?;
        self.start_links(options.network.clone(), secret);
        let join = self.commit_change(|draft| {
            draft.add_node(self.id, &options.address);
            Ok(())
        });
        join.await?;
        self.spawn(self.clone().keep_lease());
        self.spawn(self.clone().follow_log());
        self.wait_for_all_nodes().await;
        self.wait_for_links().await;
        Ok(())
    }

    async fn follow_log(self: Arc<Self>) {
        loop {
            let _ = tokio::time::timeout(ROUND, self.peers.behind.notified()).await;
            // An error that does not pass has stopped the node.
            let _ = self.catch_up().await;
        }
    }

    async fn keep_lease(self: Arc<Self>) {
        let mut watched = Watched::new();
        let mut log_starts_at = 0;
        for count in 0.. {
            let next = tokio::time::Instant::now() + ROUND;
            match self.observe(self.lease_round(count, &mut watched, &mut log_starts_at).await) {
                Ok(()) => {}
                Err(StoreError::GuardFailed(_)) if self.draining.load(std::sync::atomic::Ordering::Relaxed) => return,
                Err(StoreError::GuardFailed(_)) => return self.stop(Stopped::Evicted),
                // The others may not have reached the store either.
                Err(_) => watched.clear(),
            }
            tokio::time::sleep_until(next).await;
        }
    }

    async fn lease_round(
        self: &Arc<Self>,
        count: u64,
        watched: &mut Watched,
        log_starts_at: &mut u64,
    ) -> Result<(), StoreError> {
        let keys = NodeKeys(self.id);
        let mut slowest = {
            let _applying = self.applying.lock();
            self.definitions.read().version()
        };
        let mut batch = Batch::default();
        batch
            .guard(keys.alive(), Some(Bytes::new()))
            .put(keys.heartbeat(), layout::encode(&Heartbeat { count, applied: slowest }));
        self.store.commit(batch).await?;

        let page = self.store.scan(layout::heartbeats().range(), PageLimit::DEFAULT).await?;
        let heartbeats: BTreeMap<Bytes, Bytes> = page.entries.into_iter().collect();
        let members: Vec<NodeId> =
            self.definitions.read().nodes().map(|node| node.id).filter(|id| *id != self.id).collect();
        watched.retain(|node, _| members.contains(node));
        for member in members {
            let key = NodeKeys(member).heartbeat();
            let stored = heartbeats.get(&*key).cloned();
            let applied = stored
                .as_ref()
                .map_or(Ok(0), |value| layout::decode(&key, value).map(|beat: Heartbeat| beat.applied))?;
            self.peers.note_applied(member, applied);
            slowest = slowest.min(applied);
            let (seen, rounds) = watched.entry(member).or_default();
            *rounds = if std::mem::replace(seen, stored.clone()) == stored { *rounds + 1 } else { 0 };
            if *rounds >= LEASE_ROUNDS {
                self.evict(member, stored);
            }
        }

        if self.is_janitor() && slowest > *log_starts_at + 2 * LOG_MARGIN {
            let mut batch = Batch::default();
            batch.delete_range(
                layout::definitions_log().into()..layout::definitions_log().number(slowest - LOG_MARGIN).into(),
            );
            self.store.commit(batch).await?;
            *log_starts_at = slowest - LOG_MARGIN;
        }
        Ok(())
    }

    /// In a task, so that this node's own heartbeat does not wait for it.
    fn evict(self: &Arc<Self>, member: NodeId, heartbeat: Option<Bytes>) {
        let node = self.clone();
        self.spawn(async move {
            let evicted = node.commit_change(|draft| {
                // A node that comes back to life at the last moment stays.
                draft.batch.guard(NodeKeys(member).heartbeat(), heartbeat.clone());
                draft.remove_node(member);
                Ok(!draft.changes.is_empty())
            });
            if evicted.await == Ok(true) {
                metrics::counter!("triq_cluster_evictions_total").increment(1);
                tracing::warn!(node = %member, "evicted a node whose lease ran out");
            }
        });
    }
}
