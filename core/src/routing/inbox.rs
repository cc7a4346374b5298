//! [`InboxWrites`]: messages and settlements that one commit writes to the inboxes of queues and shards that any node may own.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::Notify;
use triq_storage::{Batch, StoreError};

use super::delayed::NewTimer;
use super::router::Plan;
use super::subscribers::Subscribers;
use super::topic_batch::TopicBatch;
use crate::catalog::Catalog;
use crate::catalog::definitions::QueueInfo;
use crate::model::entry::{BlobRef, Content, Entry, INLINE_BYTES_MAX};
use crate::model::ids::{MessageId, QueueId, UniqueId};
use crate::model::message::Message;
use crate::model::shard::{Arrival, ShardId};
use crate::queue::{Admission, InboxRecord};
use crate::shard;
use crate::store::kinds::RecordKind;
use crate::store::layout::{self, QueueKeys};
use crate::store::records::{StoredRecord, StoredValue};
use crate::store::shard_keys::ShardKeys;
use crate::store::staging::{Blobs, StagedBlob};
use crate::store::{blob, parts};
use crate::system::local::LocalNode;

/// With one more entry, an inbox record still fits in a stored value.
const RECORD_BYTES: usize = 32 << 10;
const RECORD_SETTLEMENTS: usize = 2000;

/// Splits messages into runs of which each makes one record.
fn in_records<T>(messages: Vec<T>, weight: fn(&T) -> usize) -> impl Iterator<Item = Vec<T>> {
    let mut messages = messages.into_iter().peekable();
    std::iter::from_fn(move || {
        let mut bytes = 0;
        messages.peek()?;
        Some(
            std::iter::from_fn(|| messages.next_if(|_| bytes < RECORD_BYTES).inspect(|it| bytes += weight(it)))
                .collect(),
        )
    })
}

/// Use it in this order: add messages and settlements; [`Self::seal`]; commit the batches; [`Self::finish`].
pub(crate) struct InboxWrites<'a> {
    local: &'a LocalNode,
    blobs: &'a Arc<Blobs>,
    unsealed: BTreeMap<(QueueId, Admission), Vec<Entry>>,
    /// Each with whether it is rejected.
    settled: BTreeMap<QueueId, Vec<(MessageId, bool)>>,
    sealed: Vec<(QueueId, UniqueId)>,
    /// By shard and virtual host.
    for_sessions: BTreeMap<(ShardId, String), Vec<Arrival>>,
    sealed_for_sessions: Vec<(ShardId, UniqueId)>,
    /// The messages that delayed exchanges hold back, and whom to tell of them.
    timers: Vec<Batch>,
    timer_set: Option<Arc<Notify>>,
    most_copies: usize,
    /// Blobs that [`Self::seal`] has to store first.
    unwritten: Vec<(UniqueId, Bytes)>,
    /// This node's holds on those blobs, which last until the commit has added its own.
    staged: Vec<StagedBlob>,
    for_subscribers: TopicBatch,
}

impl<'a> InboxWrites<'a> {
    pub(crate) fn new(local: &'a LocalNode, blobs: &'a Arc<Blobs>) -> Self {
        Self {
            local,
            blobs,
            unsealed: BTreeMap::new(),
            settled: BTreeMap::new(),
            sealed: Vec::new(),
            for_sessions: BTreeMap::new(),
            sealed_for_sessions: Vec::new(),
            timers: Vec::new(),
            timer_set: None,
            most_copies: 0,
            unwritten: Vec::new(),
            staged: Vec::new(),
            for_subscribers: TopicBatch::default(),
        }
    }

    /// Has content stored as a blob. `None` if it is small enough to be stored in place.
    pub(crate) fn blob_for(&mut self, content: &Bytes) -> Option<BlobRef> {
        let staged = (content.len() > INLINE_BYTES_MAX).then(|| self.blobs.reserve(content))?;
        self.unwritten.push((staged.reference.id, content.clone()));
        Some(self.staged.push_mut(staged).reference)
    }

    /// Follows a plan: gathers `message()` for subscribers and sessions, and returns the queues' copies of `content`, which the
    /// caller passes to [`Self::add`] once it knows how each is to be admitted.
    pub(crate) fn follow(
        &mut self,
        plan: &Plan<'_>,
        content: &Content,
        message: impl Fn() -> Message,
    ) -> Vec<(Arc<QueueInfo>, Entry)> {
        if plan.subscribers() > 0 || !plan.shards().is_empty() || plan.delays() > 0 {
            let message = message();
            plan.timers(&message).for_each(|timer| self.add_timer(plan, timer));
            plan.gather(&mut self.for_subscribers, &message);
            self.add_for_sessions(plan, message);
        }
        // An inbox is stored, even that of a queue which keeps its own large messages in memory.
        let blob = match content {
            Content::Inline(message) if plan.queues().next().is_some() => self.blob_for(message.encoded()),
            _ => None,
        };
        let content = blob.map_or_else(|| content.clone(), Content::Blob);
        let signed = plan.has_signing_queue().then(|| plan.signed(&message())).flatten();
        let signed = signed.map(|it| self.blob_for(it.encoded()).map_or(Content::Inline(it), Content::Blob));
        let content =
            |queue: &QueueInfo| signed.as_ref().filter(|_| queue.spec.has_sender_headers()).unwrap_or(&content);
        plan.queues().map(|queue| (queue.clone(), plan.entry(queue, content(queue).clone()))).collect()
    }

    fn add_timer(&mut self, plan: &Plan<'_>, NewTimer { key, value }: NewTimer) {
        let (key, mut batch) = (Bytes::from(layout::records(RecordKind::Timers).bytes(&key)), Batch::default());
        let blob = self.blob_for(&value);
        blob.into_iter().for_each(|blob| blob::hold(&mut batch, blob.id, &layout::record_hold(&key)));
        let value = blob.map_or(StoredValue::Inline(value), StoredValue::Blob);
        batch.put(key, layout::encode(&StoredRecord { written_by: self.local.unique_id(), value }));
        self.timers.push(batch);
        self.timer_set = Some(plan.timer_set());
    }

    fn add_for_sessions(&mut self, plan: &Plan<'_>, message: Message) {
        if !plan.shards().is_empty() {
            let content = self.blob_for(message.encoded()).map_or(Content::Inline(message), Content::Blob);
            for (shard, arrival) in plan.arrivals(content) {
                self.for_sessions.entry((shard, plan.vhost().into())).or_default().push(arrival);
            }
            self.most_copies = self.most_copies.max(plan.shards().count() + plan.queues().count());
        }
    }

    /// Adds the copies of one message.
    pub(crate) fn add(&mut self, copies: Vec<(Arc<QueueInfo>, Entry)>, admission: Admission) {
        self.most_copies = self.most_copies.max(copies.len());
        copies
            .into_iter()
            .for_each(|(queue, entry)| self.unsealed.entry((queue.id, admission)).or_default().push(entry));
    }

    pub(crate) fn settle(&mut self, queue: QueueId, message: MessageId, is_rejected: bool) {
        self.settled.entry(queue).or_default().push((message, is_rejected));
    }

    pub(crate) fn most_copies(&self) -> usize {
        self.most_copies
    }

    /// Stores the blobs, and returns the writes for each inbox record. Commit them without delay: a deleted queue's keys
    /// are cleared only once, and soon.
    pub(crate) async fn seal(&mut self, catalog: &Catalog) -> Result<Vec<Batch>, StoreError> {
        if !self.unwritten.is_empty() {
            Box::pin(self.blobs.write(&std::mem::take(&mut self.unwritten))).await?;
        }
        let mut batches = Vec::new();
        let is_durable = |queue| catalog.queue(queue).map(|queue| queue.spec.durable);
        for ((queue, admission), entries) in std::mem::take(&mut self.unsealed) {
            if is_durable(queue).is_none() {
                metrics::counter!("triq_messages_deleted_with_queue_total").increment(entries.len() as u64);
                continue;
            }
            for fitting in in_records(entries, Entry::weight) {
                let (id, mut batch) = (self.local.unique_id(), Batch::default());
                for (place, entry) in fitting.iter().enumerate() {
                    if let Some(blob) = entry.blob() {
                        blob::hold(&mut batch, blob.id, &QueueKeys(queue).inbox_hold(id, place));
                    }
                }
                batches.push(self.post(batch, queue, id, &InboxRecord::of(admission, fitting)));
            }
        }
        for (queue, settled) in
            std::mem::take(&mut self.settled).into_iter().filter(|(queue, _)| is_durable(*queue) == Some(true))
        {
            for some in settled.chunks(RECORD_SETTLEMENTS) {
                batches.push(self.post(
                    Batch::default(),
                    queue,
                    self.local.unique_id(),
                    &InboxRecord::Settled(some.into()),
                ));
            }
        }
        self.seal_for_sessions(&mut batches);
        batches.append(&mut self.timers);
        Ok(batches)
    }

    fn seal_for_sessions(&mut self, batches: &mut Vec<Batch>) {
        for ((shard, vhost), arrivals) in std::mem::take(&mut self.for_sessions) {
            for arrivals in in_records(arrivals, Arrival::weight) {
                let (keys, id, mut batch) = (ShardKeys(shard), self.local.unique_id(), Batch::default());
                for (place, arrival) in arrivals.iter().enumerate() {
                    if let Content::Blob(blob) = arrival.content {
                        blob::hold(&mut batch, blob.id, &keys.inbox_hold(id, place));
                    }
                }
                let record = shard::InboxRecord { vhost: vhost.clone(), arrivals };
                parts::put(&mut batch, &keys.inbox().unique(id), &layout::encode(&record));
                self.sealed_for_sessions.push((shard, id));
                batches.push(batch);
            }
        }
    }

    /// After the commit: the inbox records for their shards to be told of. Their batches came after the queues'.
    pub(crate) fn take_shard_records(&mut self) -> Vec<(ShardId, UniqueId)> {
        std::mem::take(&mut self.sealed_for_sessions)
    }

    fn post(&mut self, mut batch: Batch, queue: QueueId, id: UniqueId, record: &InboxRecord) -> Batch {
        batch.put(QueueKeys(queue).inbox().unique(id), layout::encode(record));
        self.sealed.push((queue, id));
        batch
    }

    /// After the commit: sends to the subscribers, and returns the inbox records for their queues to be told of.
    pub(crate) fn finish(mut self, subscribers: &Subscribers) -> Vec<(QueueId, UniqueId)> {
        subscribers.send(&mut self.for_subscribers);
        self.timer_set.inspect(|timer_set| timer_set.notify_one());
        self.sealed
    }
}
