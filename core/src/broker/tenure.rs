//! [`Tenure`]: one node's right to write one queue, from claiming its fence to releasing it.

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use triq_storage::{Batch, MemoryStore, Store, StoreError};

use super::Stopped;
use super::lanes::{Landing, Witness};
use super::node::Node;
use super::parcels::InboxWrites;
use crate::definitions::QueueInfo;
use crate::model::entry::{BlobRef, Content};
use crate::model::ids::{MessageId, NodeId};
use crate::queue::Commit;
use crate::store::blob;
use crate::store::layout::{self, NodeKeys, QueueKeys};

/// Dead letters beyond this much in one commit go ahead of it, in commits of their own. A crash between those can repeat
/// one, but only a fan-out to dozens of queues comes near this.
const ATOMIC_BYTES: usize = 4 << 20;

/// Every commit checks and advances this. That shuts out a former owner, and the owner's own timed-out commits.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Fence {
    epoch: u64,
    sequence: u64,
    owner: Option<NodeId>,
}

pub(super) enum Claim {
    Won(Box<Tenure>),
    /// A live node has yet to release it.
    Taken,
    Gone,
}

/// Why a tenure ended before it was released.
#[derive(Debug)]
pub(super) enum Ended {
    /// The queue was deleted, or another node has taken it.
    ShutOut,
    Store(StoreError),
}

impl From<StoreError> for Ended {
    fn from(error: StoreError) -> Self {
        Self::Store(error)
    }
}

pub(super) struct Tenure {
    pub node: Arc<Node>,
    /// As it was when claimed. Only what never changes is read from it.
    pub queue: Arc<QueueInfo>,
    pub keys: QueueKeys,
    fence: Mutex<Fence>,
    /// Where a queue that is not durable keeps its own keys.
    memory: Option<MemoryStore>,
}

impl Tenure {
    pub(super) async fn claim(node: &Arc<Node>, queue: &Arc<QueueInfo>) -> Result<Claim, Ended> {
        let keys = QueueKeys(queue.id);
        let key = keys.fence();
        let Some(stored) = node.persist(|| node.store.get(&key)).await? else { return Ok(Claim::Gone) };
        let old: Fence = if stored.is_empty() { Fence::default() } else { layout::decode(&key, &stored)? };
        let mut batch = Batch::default();
        batch.guard(NodeKeys(node.id).alive(), Some(Bytes::new()));
        if let Some(owner) = old.owner.filter(|owner| *owner != node.id) {
            if node.definitions.read().node(owner).is_some() {
                return Ok(Claim::Taken);
            }
            // It may have joined too recently for this node to know, so the store has the last word.
            batch.guard(NodeKeys(owner).alive(), None);
        }
        let fence = Fence { epoch: old.epoch + 1, sequence: 0, owner: Some(node.id) };
        let witness = Witness { key: key.into(), old: Some(stored), new: layout::encode(&fence) };
        match node.commit_witnessed(batch, &witness).await? {
            Landing::Landed => {}
            Landing::Refused(0) => {
                node.stop(Stopped::Evicted);
                return Err(Ended::ShutOut);
            }
            Landing::Refused(_) | Landing::ShutOut => return Ok(Claim::Taken),
        }
        let mut tenure =
            Self { node: node.clone(), queue: queue.clone(), keys, fence: Mutex::new(fence), memory: None };
        if !queue.spec.durable {
            let handed_over = if old.epoch > 0 { tenure.receive_memory().await? } else { Vec::new() };
            tenure.memory = Some(MemoryStore::unlimited(handed_over));
        }
        Ok(Claim::Won(Box::new(tenure)))
    }

    /// The store with the keys that only the owner reads.
    pub(super) fn own_store(&self) -> &dyn Store {
        self.memory.as_ref().map_or(&*self.node.store, |memory| memory)
    }

    pub(super) async fn is_shut_out(&self) -> Result<bool, StoreError> {
        let key = self.keys.fence();
        let Some(stored) = self.node.persist(|| self.node.store.get(&key)).await? else { return Ok(true) };
        Ok(layout::decode::<Fence>(&key, &stored)?.epoch != self.fence.lock().epoch)
    }

    async fn fenced(&self, mut batch: Batch, owner: Option<NodeId>) -> Result<(), Ended> {
        if self.node.clustered {
            // The others look for an evicted node's inbox records once, so it may not write any after that.
            batch.guard(NodeKeys(self.node.id).alive(), Some(Bytes::new()));
        }
        let old = *self.fence.lock();
        let new = Fence { sequence: old.sequence + 1, owner, ..old };
        let witness =
            Witness { key: self.keys.fence().into(), old: Some(layout::encode(&old)), new: layout::encode(&new) };
        match self.node.commit_witnessed(batch, &witness).await? {
            Landing::Landed => *self.fence.lock() = new,
            Landing::ShutOut | Landing::Refused(_) => return Err(Ended::ShutOut),
        }
        Ok(())
    }

    /// Returns the most queues that one of its dead letters went to.
    pub(super) async fn commit(&self, commit: Commit) -> Result<usize, Ended> {
        let Commit { own, mut shared, dead_letters, dead_letter_target, moves, fired } = commit;
        let mut inbox_writes = InboxWrites::default();
        if let Some(target) = dead_letter_target {
            self.node.address_dead_letters(&self.queue, &target, dead_letters, &mut inbox_writes).await?;
        }
        for (to, entry) in moves {
            self.node.address_redriven(to, entry, &mut inbox_writes).await?;
        }
        for message in fired {
            let content = Content::Inline(message.clone());
            self.node.address(&self.queue.vhost, &message.parts(), &content, None, &mut inbox_writes).await?;
        }
        let mut inbox_bytes = 0;
        for record in inbox_writes.seal(&self.node) {
            inbox_bytes += record.bytes();
            if inbox_bytes > ATOMIC_BYTES {
                self.fenced(record, Some(self.node.id)).await?;
            } else {
                shared.append(record);
            }
        }
        match &self.memory {
            Some(memory) => memory.commit(own).await?,
            None => drop(shared.append(own)),
        }
        if !shared.writes.is_empty() {
            self.fenced(shared, Some(self.node.id)).await?;
        }
        let copies = inbox_writes.most_copies();
        inbox_writes.announce(&self.node);
        Ok(copies)
    }

    /// Lets another node claim the queue at once.
    pub(super) async fn release(&self) -> Result<(), Ended> {
        let mut batch = Batch::default();
        let has_successor = self.node.definitions.read().nodes().any(|node| node.id != self.node.id);
        let mut staged = None;
        if let Some(memory) = self.memory.as_ref().filter(|_| has_successor) {
            let blob = self.node.stage(layout::encode(&memory.entries())).await?;
            blob::hold(&mut batch, blob.reference.id, &layout::blob_holds(&self.keys.prefix()));
            batch.put(self.keys.handover(), layout::encode(&blob.reference));
            staged = Some(blob);
        }
        let outcome = self.fenced(batch, None).await;
        drop(staged);
        outcome
    }

    /// What the last owner of a non-durable queue handed over. If it died instead, its messages are gone.
    async fn receive_memory(&self) -> Result<Vec<(Bytes, Bytes)>, Ended> {
        let (node, key) = (&self.node, self.keys.handover());
        let holds = layout::blob_holds(&self.keys.prefix());
        let mut batch = Batch::default();
        let Some(stored) = node.persist(|| node.store.get(&key)).await? else {
            tracing::warn!(queue = ?self.queue.name, "the messages of a non-durable queue were lost with its node");
            let message_hold_bytes = self.keys.message_hold(MessageId::MIN).len();
            let listed = node.scan_all(holds.range()).await?;
            for (key, blob) in listed.iter().filter(|(key, _)| key.len() == message_hold_bytes) {
                blob::release(&mut batch, layout::decode(key, blob)?, key);
                if batch.writes.len() >= 3000 {
                    self.fenced(std::mem::take(&mut batch), Some(node.id)).await?;
                }
            }
            self.fenced(batch, Some(node.id)).await?;
            return Ok(Vec::new());
        };
        let reference: BlobRef = layout::decode(&key, &stored)?;
        let content = node.persist(|| blob::fetch(&*node.store, reference)).await?;
        let entries = layout::decode(&key, &content.ok_or_else(|| layout::damaged(&key, "its blob is missing"))?)?;
        blob::release(&mut batch, reference.id, &holds);
        batch.delete(key);
        self.fenced(batch, Some(node.id)).await?;
        Ok(entries)
    }
}
