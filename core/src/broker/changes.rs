//! The stored log of definitions: loading it, following it, and adding to it.

use std::sync::Arc;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use triq_storage::{Batch, StoreError};

use super::Stopped;
use super::lanes::Landing;
use super::node::{Node, PATIENCE};
use crate::definitions::{Change, DefineError, Definitions, Draft, to_json};
use crate::store::layout;

fn from_json<T: DeserializeOwned>(key: &[u8], value: &[u8]) -> Result<T, StoreError> {
    serde_json::from_slice(value).map_err(|error| layout::damaged(key, error))
}

fn stored_version(version: u64) -> Option<Bytes> {
    (version > 0).then(|| layout::encode(&version))
}

impl Node {
    async fn read_version(&self) -> Result<u64, StoreError> {
        let key = layout::definitions_version();
        self.persist(|| self.store.get(&key)).await?.map_or(Ok(0), |value| layout::decode(&key, &value))
    }

    /// The scan may see parts of later versions. Replaying the log from the version read before it puts that right.
    pub(super) async fn load_definitions(self: &Arc<Self>) -> Result<(), StoreError> {
        loop {
            let version = self.read_version().await?;
            let stored = self.scan_all(layout::definitions().range()).await?;
            let changes = stored.iter().map(|(key, value)| from_json(key, value).map(Change::Put));
            let mut loaded = Definitions::new(self.definitions.read().base_settings().clone());
            loaded.apply(version, changes.collect::<Result<_, _>>()?);
            *self.definitions.write() = loaded;
            if self.replay_log().await? {
                return Ok(());
            }
        }
    }

    pub(crate) async fn catch_up(self: &Arc<Self>) -> Result<(), StoreError> {
        // The log is kept for every member, so a node that finds it cut short is no member.
        if !self.observe(self.replay_log().await)? {
            self.stop(Stopped::Evicted);
        }
        Ok(())
    }

    /// `false` if the log no longer reaches back to this node's version.
    async fn replay_log(self: &Arc<Self>) -> Result<bool, StoreError> {
        let next = self.definitions.read().version() + 1;
        let end = self.read_version().await? + 1;
        if end <= next {
            return Ok(true);
        }
        let at = |version| Bytes::from(layout::definitions_log().number(version));
        let entries = self.scan_all(at(next)..at(end)).await?;
        let mut versions = entries.chunk_by(|(a, _), (b, _)| a[..a.len() - 8] == b[..b.len() - 8]);
        for version in next..end {
            let Some(entries) = versions.next().filter(|entries| entries[0].0.starts_with(&at(version))) else {
                return Ok(self.definitions.read().version() >= version);
            };
            self.apply(version, entries.iter().map(|(key, value)| from_json(key, value)).collect::<Result<_, _>>()?);
        }
        Ok(true)
    }

    fn apply(self: &Arc<Self>, version: u64, changes: Vec<Change>) {
        let _applying = self.applying.lock();
        let mut definitions = self.definitions.write();
        if definitions.version() + 1 != version {
            return;
        }
        let was_member = definitions.node(self.id).is_some();
        let affected = definitions.apply(version, changes);
        let is_member = definitions.node(self.id).is_some();
        drop(definitions);
        match (was_member, is_member) {
            (_, true) => self.follow(affected),
            (true, false) if !self.owners.is_leaving() => return self.stop(Stopped::Evicted),
            _ => {}
        }
        self.announce_applied(version);
    }

    /// Makes the change that `plan` drafts, and returns once every node has applied it or been evicted. `plan` runs
    /// again whenever another change gets in first, so it must have no effect but on the draft.
    pub(crate) async fn change<T, F>(self: &Arc<Self>, plan: F) -> Result<T, DefineError>
    where
        T: Send + 'static,
        F: Fn(&mut Draft<'_>) -> Result<T, DefineError> + Send + Sync + 'static,
    {
        // In a task, so that a caller that goes away cannot leave a change committed but not applied.
        let node = self.clone();
        let task = self.spawn(async move {
            let outcome = node.commit_change(plan).await?;
            node.wait_for_all_nodes().await;
            Ok(outcome)
        });
        let outcome = tokio::time::timeout(PATIENCE, task).await;
        outcome.ok().and_then(Result::ok).flatten().unwrap_or(Err(DefineError::Unavailable))
    }

    /// As [`Self::change`], without the wait for other nodes and without a time limit once its turn has come.
    pub(crate) async fn commit_change<T>(
        self: &Arc<Self>,
        plan: impl Fn(&mut Draft<'_>) -> Result<T, DefineError>,
    ) -> Result<T, DefineError> {
        let mut turn = None;
        loop {
            let (outcome, version, changes, batch) = {
                let definitions = self.definitions.read();
                let mut draft = Draft::new(&definitions);
                (plan(&mut draft)?, draft.version(), draft.changes, draft.batch)
            };
            if changes.is_empty() {
                return Ok(outcome);
            }
            if turn.is_none() {
                turn = Some(
                    tokio::time::timeout(PATIENCE, self.changing.lock()).await.map_err(|_| DefineError::Unavailable)?,
                );
                if self.definitions.read().version() + 1 != version {
                    continue;
                }
            }
            match self.commit_once(self.log_entry(version, &changes, batch)).await {
                Ok(Landing::Landed) => {
                    self.apply(version, changes);
                    return Ok(outcome);
                }
                Ok(Landing::Refused(0)) if !self.is_stopped() => {
                    self.catch_up().await.map_err(|_| DefineError::Unavailable)?
                }
                Err(StoreError::TooLarge { .. }) => return Err(DefineError::TooLarge),
                Ok(_) | Err(_) => return Err(DefineError::Unavailable),
            }
        }
    }

    fn log_entry(&self, version: u64, changes: &[Change], rest: Batch) -> Batch {
        let mut batch = Batch::default();
        batch.guard(layout::definitions_version(), stored_version(version - 1));
        batch.put(layout::definitions_version(), layout::encode(&version));
        for (change, place) in changes.iter().zip(0..) {
            match change {
                Change::Put(definition) => batch.put(definition.key(), to_json(definition)),
                Change::Remove(definition) => batch.delete(definition.key()),
            };
            // The log is only there for other nodes.
            if self.clustered {
                batch.put(layout::definitions_log().number(version).number(place), to_json(change));
            }
        }
        batch.append(rest);
        batch
    }
}
