//! [`QueueLease`]: one node's right to write one queue, from taking its fence to releasing it.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::oneshot;
use triq_storage::{Batch, MemoryStore, Page, PageLimit, Store, StoreError};

use super::fence::{Fence, Lease, LeaseLost};
use super::order::{Order, ReplyTo};
use super::pacing::PendingRecord;
use super::reads::PackStore;
use super::services::Services;
use super::shard_ports::Caller;
use crate::catalog::definitions::QueueInfo;
use crate::model::command::Op;
use crate::model::entry::BlobRef;
use crate::model::ids::{MessageId, QueueId};
use crate::model::shard::ShardRequest;
use crate::queue::Commit;
use crate::routing::inbox::InboxWrites;
use crate::store::blob;
use crate::store::layout::{self, QueueKeys};

/// What the fence and the other guards add to a batch, at most.
const FENCE_BYTES: usize = 1024;

/// The epoch of a stored fence, if its queue has all its state in the store and no member that could change it.
pub(super) fn epoch_at_rest(services: &Services, queue: QueueId, stored: &[u8]) -> Result<Option<u64>, StoreError> {
    let (fence, definitions) = (Fence::decode(&QueueKeys(queue).fence(), stored)?, services.catalog.read());
    let is_durable = definitions.queue_by_id(queue).is_some_and(|queue| queue.spec.durable);
    let is_at_rest =
        fence.epoch == 0 || is_durable && fence.owner.is_none_or(|owner| definitions.node(owner).is_none());
    Ok(is_at_rest.then_some(fence.epoch))
}

pub(super) enum Acquisition {
    Won(Arc<QueueLease>),
    /// A live node has yet to release it.
    Taken,
    Gone,
}

/// What a commit has sent to other queues.
pub(super) struct Committed {
    /// The most queues that one message went to.
    pub fan_out: usize,
    pub records: Vec<PendingRecord>,
}

pub(super) struct QueueLease {
    pub services: Arc<Services>,
    /// As it was when the lease began. Only what never changes is read from it.
    pub queue: Arc<QueueInfo>,
    pub keys: QueueKeys,
    lease: Lease,
    /// Where a queue that is not durable keeps its own keys.
    memory: Option<Box<MemoryStore>>,
}

impl QueueLease {
    pub(super) async fn acquire(services: &Arc<Services>, queue: &Arc<QueueInfo>) -> Result<Acquisition, LeaseLost> {
        let keys = QueueKeys(queue.id);
        let key = keys.fence();
        let Some(stored) = services.storage.get(&key).await? else { return Ok(Acquisition::Gone) };
        let Some(lease) = Lease::acquire(services, key.into(), Some(stored)).await? else {
            return Ok(Acquisition::Taken);
        };
        let mut lease = Self { services: services.clone(), queue: queue.clone(), keys, lease, memory: None };
        if !queue.spec.durable {
            let handed_over = if lease.epoch() > 1 { lease.receive_memory().await? } else { Vec::new() };
            lease.memory = Some(Box::new(MemoryStore::unlimited(handed_over)));
        }
        Ok(Acquisition::Won(Arc::new(lease)))
    }

    pub(super) fn epoch(&self) -> u64 {
        self.lease.epoch()
    }

    /// Reads a key that only the owner reads.
    pub(super) async fn own_get(&self, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        match &self.memory {
            Some(memory) => memory.get(key).await,
            None => self.services.storage.get(key).await,
        }
    }

    fn batch_bytes_max(&self) -> usize {
        self.services.storage.store().batch_bytes_max().saturating_sub(FENCE_BYTES)
    }

    pub(super) async fn is_fenced_out(&self) -> Result<bool, StoreError> {
        let key = self.keys.fence();
        let Some(stored) = self.services.storage.get(&key).await? else { return Ok(true) };
        Ok(layout::decode::<Fence>(&key, &stored)?.epoch != self.epoch())
    }

    pub(super) async fn commit(&self, commit: Commit) -> Result<Committed, LeaseLost> {
        let Commit { mut own, mut shared, dead_letters, dead_letter_target, mut lost, moves, fired, .. } = commit;
        let Services { local, blobs, catalog, forwarder, subscribers, ports, .. } = &*self.services;
        let mut inbox_writes = InboxWrites::new(local, blobs);
        if let Some(target) = dead_letter_target {
            forwarder.dead_letters(&self.queue, &target, dead_letters, &mut lost, &mut inbox_writes).await?;
        }
        for (to, entry) in moves {
            forwarder.redrive(to, entry, &mut inbox_writes).await?;
        }
        fired.into_iter().for_each(|message| forwarder.trigger(&self.queue, message, &mut inbox_writes));
        if self.memory.is_none() {
            shared.append(std::mem::take(&mut own));
        }
        let records = inbox_writes.seal(catalog).await?;
        let record_bytes: Vec<usize> = records.iter().map(Batch::bytes).collect();
        if !records.is_empty() {
            Box::pin(self.add_records(&mut shared, records)).await?;
        }
        if !shared.writes.is_empty() {
            self.lease.commit(shared).await?;
        }
        // Last, so that nothing is kept of a commit that the store has refused.
        if let Some(memory) = &self.memory {
            memory.commit(own).await?;
        }
        for (shard, record) in inbox_writes.take_shard_records() {
            self.services.shard_ports.submit(shard, ShardRequest::Absorb(record), Caller::Nobody, Vec::new());
        }
        for (source, count) in forwarder.report_lost(&self.queue, lost) {
            ports.submit(source, [Order::request(Op::CountLost(count), ReplyTo::Nobody)]);
        }
        let fan_out = inbox_writes.most_copies();
        let announce = |((queue, record), bytes)| {
            let (caller, absorbed) = oneshot::channel();
            ports.submit(queue, [Order::request(Op::Absorb(record), ReplyTo::Caller(caller))]);
            PendingRecord { bytes, absorbed }
        };
        let records = inbox_writes.finish(subscribers).into_iter().zip(record_bytes).map(announce).collect();
        Ok(Committed { fan_out, records })
    }

    /// Adds inbox records to `batch` while it has room. The rest are committed ahead of it, where a crash can make a
    /// dead letter arrive twice. The queue sizes its commits so that this takes a sudden fan-out to dozens of queues.
    async fn add_records(&self, batch: &mut Batch, records: Vec<Batch>) -> Result<(), LeaseLost> {
        let bytes_max = self.batch_bytes_max();
        // If the batch is too large already, nothing may go ahead of it, or each attempt would send the same again.
        let mut room = bytes_max.checked_sub(batch.bytes()).unwrap_or(usize::MAX);
        let (mut ahead, mut ahead_bytes) = (Batch::default(), 0);
        for record in records {
            let bytes = record.bytes();
            if bytes <= room && ahead_bytes == 0 {
                room -= bytes;
                batch.append(record);
                continue;
            }
            if ahead_bytes > 0 && ahead_bytes + bytes > bytes_max {
                self.lease.commit(std::mem::take(&mut ahead)).await?;
                ahead_bytes = 0;
            }
            ahead_bytes += bytes;
            ahead.append(record);
        }
        if ahead_bytes > 0 {
            self.lease.commit(ahead).await?;
        }
        Ok(())
    }

    /// Whether an unloaded queue keeps its lease. If not, it releases it, so that it can change owner without a commit.
    pub(super) fn outlasts_unloading(&self) -> bool {
        self.memory.is_some() || !self.services.local.is_clustered()
    }

    /// Lets another node take the queue at once.
    pub(super) async fn release(&self) -> Result<(), LeaseLost> {
        let mut batch = Batch::default();
        let has_successor = self.services.catalog.members().iter().any(|member| *member != self.services.local.id());
        let mut staged = None;
        if let Some(memory) = self.memory.as_ref().filter(|_| has_successor) {
            let blob = self.services.blobs.stage(layout::encode(&memory.entries())).await?;
            blob::hold(&mut batch, blob.reference.id, &layout::blob_holds(&self.keys.prefix()));
            batch.put(self.keys.handover(), layout::encode(&blob.reference));
            staged = Some(blob);
        }
        let outcome = self.lease.release(batch).await;
        drop(staged);
        outcome
    }

    /// What the last owner of a non-durable queue handed over. If it died instead, its messages are gone.
    async fn receive_memory(&self) -> Result<Vec<(Bytes, Bytes)>, LeaseLost> {
        let (services, key) = (&self.services, self.keys.handover());
        let holds = layout::blob_holds(&self.keys.prefix());
        let mut batch = Batch::default();
        let Some(stored) = services.storage.get(&key).await? else {
            tracing::warn!(queue = ?self.queue.name, "the messages of a non-durable queue were lost with its node");
            let message_hold_bytes = self.keys.message_hold(MessageId::MIN).len();
            // Each hold takes three writes to release, of under 300 bytes each.
            let (mut range, limit) = (holds.range(), PageLimit::entries((self.batch_bytes_max() / 900).clamp(1, 1000)));
            loop {
                let page = services.storage.scan(range.clone(), limit).await?;
                for (key, blob) in page.entries.iter().filter(|(key, _)| key.len() == message_hold_bytes) {
                    blob::release(&mut batch, layout::decode(key, blob)?, key);
                }
                self.lease.commit(std::mem::take(&mut batch)).await?;
                let Some(next) = page.resume_at() else { break };
                range.start = next;
            }
            return Ok(Vec::new());
        };
        let reference: BlobRef = layout::decode(&key, &stored)?;
        let content = services.blobs.read(reference).await?;
        let entries = layout::decode(&key, &content.ok_or_else(|| layout::damaged(&key, "its blob is missing"))?)?;
        blob::release(&mut batch, reference.id, &holds);
        batch.delete(key);
        self.lease.commit(batch).await?;
        Ok(entries)
    }
}

/// For the keys that only the owner reads.
impl PackStore for QueueLease {
    async fn scan(&self, range: Range<Bytes>, limit: PageLimit) -> Result<Page, StoreError> {
        match &self.memory {
            Some(memory) => memory.scan(range, limit).await,
            None => self.services.storage.scan(range, limit).await,
        }
    }

    async fn scan_back(&self, range: Range<Bytes>, limit: PageLimit) -> Result<Page, StoreError> {
        match &self.memory {
            Some(memory) => memory.scan_back(range, limit).await,
            None => self.services.storage.scan_back(range, limit).await,
        }
    }
}
