//! [`Transaction`]: publishes to any queues, settlements and writes to records, in one commit of the store.
//!
//! Its messages are checked against their queues' limits first, then committed to those queues' inboxes. From then on
//! they are admitted even if a queue has filled meanwhile.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::{join_all, try_join_all};
use triq_storage::{Batch, StoreError};

use super::Broker;
use super::lanes::Landing;
use super::node::{Node, PATIENCE};
use super::parcels::InboxWrites;
use super::records::{RECORD_KEY_BYTES_MAX, Record, StoredRecord, StoredValue};
use crate::client::{Client, Mailbox};
use crate::model::command::{Op, QueueError, Refusal, Settlement};
use crate::model::entry::{BlobRef, Content, Entry, INLINE_BYTES_MAX, Key};
use crate::model::ids::{ConsumerId, MessageId, QueueId, UniqueId};
use crate::model::key_expression::KeyContext;
use crate::model::message::{Message, Parts};
use crate::model::rights::Denied;
use crate::model::stats::Tally;
use crate::queue::Admission;
use crate::store::{blob, layout};

/// Blobs aside.
pub const TRANSACTION_BYTES_MAX: usize = 1_000_000;
/// What a transaction may hold in memory while it is built, blobs included.
const BUFFERED_BYTES_MAX: usize = 256 << 20;
/// What each write is counted as, besides its content.
const WRITE_BYTES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TransactionError {
    #[error("a record has changed since it was read")]
    Conflict,
    #[error(transparent)]
    Refused(Refusal),
    #[error("the transaction is over the limit of 1 MB, large values aside, or 256 MiB in all")]
    TooLarge,
    #[error("a key is over the limit of {RECORD_KEY_BYTES_MAX} bytes")]
    KeyTooLong,
    #[error(transparent)]
    Denied(#[from] Denied),
    /// The only error after which the transaction may have been committed.
    #[error("the store is unavailable")]
    Unavailable,
}

impl From<StoreError> for TransactionError {
    fn from(error: StoreError) -> Self {
        if let StoreError::TooLarge { .. } = error { Self::TooLarge } else { Self::Unavailable }
    }
}

/// Where one message of a committed transaction went.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reached {
    pub queues: u32,
    pub subscribers: u32,
    /// Why some queue did not take it. Only set after [`Transaction::skip_refusing_queues`].
    pub refusal: Option<Refusal>,
}

impl Reached {
    pub fn is_taken(&self) -> bool {
        self.queues + self.subscribers > 0
    }
}

/// What follows when a queue would refuse a message.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum OnRefusal {
    #[default]
    Fail,
    Skip,
    /// No queue is asked beforehand.
    LeaveToQueue,
}

/// Nothing happens until [`Broker::commit`], which is also when messages are routed.
#[derive(Clone, Default)]
pub struct Transaction {
    messages: Vec<(Arc<Mailbox>, Message, Vec<String>)>,
    /// Each with whether it is rejected.
    settled: Vec<(QueueId, MessageId, bool)>,
    /// By stored key. `None` deletes.
    writes: BTreeMap<Bytes, Option<Bytes>>,
    expected: BTreeMap<Bytes, Option<Bytes>>,
    on_refusal: OnRefusal,
    bytes: usize,
    buffered: usize,
}

impl Transaction {
    pub fn is_empty(&self) -> bool {
        self.messages.is_empty() && self.settled.is_empty() && self.writes.is_empty()
    }

    /// Lets a queue that refuses go without its copy, where it would otherwise fail the whole transaction. That
    /// still fails if nobody takes anything. Either way, a full queue counts what it refused, and may dead-letter it.
    pub fn skip_refusing_queues(&mut self) {
        self.on_refusal = OnRefusal::Skip;
    }

    /// For messages that nobody waits to hear about. Each meets its queue's rules on arrival, as a dead letter does.
    pub(crate) fn leave_refusals_to_queues(&mut self) {
        self.on_refusal = OnRefusal::LeaveToQueue;
    }

    /// After an error the transaction is as it was.
    pub fn publish(&mut self, by: &Client, parts: &Parts<'_>, blind_keys: &[&str]) -> Result<(), TransactionError> {
        by.check_publish(parts, blind_keys)?;
        by.note_publish();
        let message = Message::new(parts);
        self.count(blind_keys.iter().map(|key| key.len() + 1).sum(), message.encoded().len())?;
        self.messages.push((by.mailbox().clone(), message, blind_keys.iter().map(|key| key.to_string()).collect()));
        Ok(())
    }

    /// Makes an acknowledgement or a rejection part of the commit. A return needs none, since a crash brings it about
    /// too. Either way, call [`Client::settle`] after the commit, which is what frees the consumer's window.
    pub fn settle(&mut self, by: &Client, consumer: ConsumerId, message: MessageId, settlement: Settlement) {
        if let (Some(queue), Settlement::Ack | Settlement::Reject) = (by.queue_of(consumer), settlement) {
            self.settled.push((queue, message, settlement == Settlement::Reject));
        }
    }

    pub fn put(&mut self, space: &str, key: &[u8], value: Bytes) -> Result<(), TransactionError> {
        self.count(key.len(), value.len())?;
        self.writes.insert(stored_key(space, key)?, Some(value));
        Ok(())
    }

    pub fn delete(&mut self, space: &str, key: &[u8]) -> Result<(), TransactionError> {
        self.count(key.len(), 0)?;
        self.writes.insert(stored_key(space, key)?, None);
        Ok(())
    }

    /// Commits only if the record is still as it was read, or still absent.
    pub fn expect(&mut self, space: &str, key: &[u8], record: Option<&Record>) -> Result<(), TransactionError> {
        self.count(key.len(), 0)?;
        self.expected.insert(stored_key(space, key)?, record.map(|record| record.stored.clone()));
        Ok(())
    }

    fn count(&mut self, key_bytes: usize, content_bytes: usize) -> Result<(), TransactionError> {
        let inline = if content_bytes > INLINE_BYTES_MAX { 0 } else { content_bytes };
        let (bytes, buffered) = (self.bytes + WRITE_BYTES + key_bytes + inline, self.buffered + content_bytes);
        if bytes > TRANSACTION_BYTES_MAX || buffered > BUFFERED_BYTES_MAX {
            return Err(TransactionError::TooLarge);
        }
        (self.bytes, self.buffered) = (bytes, buffered);
        Ok(())
    }
}

fn stored_key(space: &str, key: &[u8]) -> Result<Bytes, TransactionError> {
    (key.len() <= RECORD_KEY_BYTES_MAX)
        .then(|| layout::records(space).bytes(key).into())
        .ok_or(TransactionError::KeyTooLong)
}

impl Broker {
    /// Starts at once, and goes on even if the future is dropped. It resolves when the queues have taken their messages
    /// in, with where each went. Flush the client first, or its earlier publishes may be overtaken.
    pub fn commit(
        &self,
        transaction: Transaction,
    ) -> impl Future<Output = Result<Vec<Reached>, TransactionError>> + Send + use<> {
        let node = self.node.clone();
        let allowed = self.check_string_writes(transaction.writes.keys());
        let task = self.node.spawn(async move {
            allowed?;
            let troubled = node.store_trouble.lock().is_some();
            // Transactions that nobody waits for any more must not pile up while the store is away.
            if troubled && node.lanes.are_all_busy() {
                Err(TransactionError::Unavailable)
            } else {
                node.run(transaction).await
            }
        });
        async move {
            let outcome = tokio::time::timeout(PATIENCE, task).await;
            outcome.ok().and_then(Result::ok).flatten().unwrap_or(Err(TransactionError::Unavailable))
        }
    }
}

/// A transaction's inbox records and blobs while they are worked out.
#[derive(Default)]
struct Prepared {
    inbox_writes: InboxWrites,
    blobs: Vec<(UniqueId, Bytes)>,
}

impl Prepared {
    /// `None` if the content is small enough to be stored in place.
    fn blob_for(&mut self, node: &Arc<Node>, content: &Bytes) -> Option<BlobRef> {
        let staged = (content.len() > INLINE_BYTES_MAX).then(|| node.new_blob(content))?;
        self.blobs.push((staged.reference.id, content.clone()));
        Some(self.inbox_writes.staged.push_mut(staged).reference)
    }
}

/// What a transaction would add to one queue. Of messages with the same last-value key, only the last counts.
#[derive(Default)]
struct Arriving {
    tally: Tally,
    by_key: BTreeMap<Key, Tally>,
}

impl Arriving {
    fn add(&mut self, entry: &Entry) {
        let size = Tally::one(entry.bytes);
        let replaced = entry.key.and_then(|key| self.by_key.insert(key, size));
        self.tally = self.tally.plus(size).minus(replaced.unwrap_or_default());
    }
}

impl Node {
    async fn run(self: &Arc<Self>, transaction: Transaction) -> Result<Vec<Reached>, TransactionError> {
        let mut prepared = Prepared::default();
        let reached = self.address_messages(&transaction, &mut prepared).await?;
        let may_skip = transaction.on_refusal == OnRefusal::Skip;
        let refusal = reached.iter().find_map(|reached| reached.refusal);
        if let Some(refusal) = refusal.filter(|_| !(may_skip && reached.iter().any(Reached::is_taken))) {
            metrics::counter!("triq_publishes_refused_total", "reason" => "transaction").increment(1);
            if may_skip {
                // Its inbox records hold nothing but what was refused.
                self.carry_out(&Transaction::default(), prepared).await?;
            }
            return Err(TransactionError::Refused(refusal));
        }
        self.carry_out(&transaction, prepared).await?;
        for ((sender, ..), reached) in transaction.messages.iter().zip(&reached) {
            let meter = self.meters.of(sender.identity.protocol);
            meter.published.add(1);
            meter.unrouted.add(u64::from(*reached == Reached::default()));
        }
        Ok(reached)
    }

    async fn carry_out(
        self: &Arc<Self>,
        transaction: &Transaction,
        mut prepared: Prepared,
    ) -> Result<(), TransactionError> {
        for &(queue, message, is_rejected) in &transaction.settled {
            prepared.inbox_writes.settle(queue, message, is_rejected);
        }
        let mut batch = Batch::default();
        for (key, value) in &transaction.writes {
            let Some(value) = value else {
                batch.delete(key.clone());
                continue;
            };
            let blob = prepared.blob_for(self, value);
            blob.into_iter().for_each(|blob| blob::hold(&mut batch, blob.id, &layout::record_hold(key)));
            let value = blob.map_or_else(|| StoredValue::Inline(value.clone()), StoredValue::Blob);
            batch.put(key.clone(), layout::encode(&StoredRecord { written_by: self.unique_id(), value }));
        }
        self.write_blobs(&prepared.blobs).await?;
        for record in prepared.inbox_writes.seal(self) {
            batch.append(record);
        }
        if !(batch.writes.is_empty() && transaction.expected.is_empty()) {
            while !self.try_commit(transaction, batch.clone()).await? {}
        }
        prepared.inbox_writes.deliver(self).await;
        Ok(())
    }

    /// `false` if a blob that it overwrites was replaced meanwhile, which is no conflict.
    async fn try_commit(self: &Arc<Self>, transaction: &Transaction, writes: Batch) -> Result<bool, TransactionError> {
        let mut batch = Batch::default();
        for (key, stored) in transaction.expected.clone() {
            batch.guard(key, stored);
        }
        // Guarding a record's hold, and not the record, lets writers of small values race without retrying.
        let holds = transaction.writes.keys().map(|key| async move {
            let hold = layout::record_hold(key);
            self.persist(|| self.store.get(&hold)).await.map(|blob| (hold, blob))
        });
        for (hold, blob) in try_join_all(holds).await? {
            if let Some(blob) = &blob {
                blob::release(&mut batch, layout::decode(&hold, blob)?, &hold);
            }
            batch.guard(hold, blob);
        }
        batch.append(writes);
        // An evicted node's view of its clients and locks is out of date.
        batch.guard(layout::NodeKeys(self.id).alive(), Some(Bytes::new()));
        let guards = batch.guards.len();
        match self.commit_once(batch).await? {
            Landing::Landed => Ok(true),
            Landing::Refused(guard) if guard < transaction.expected.len() => Err(TransactionError::Conflict),
            Landing::Refused(guard) if guard + 1 < guards => Ok(false),
            Landing::Refused(_) | Landing::ShutOut => Err(TransactionError::Unavailable),
        }
    }

    async fn address_messages(
        self: &Arc<Self>,
        transaction: &Transaction,
        prepared: &mut Prepared,
    ) -> Result<Vec<Reached>, TransactionError> {
        let mut addressed: Vec<(Reached, Vec<(QueueId, Entry)>)> = Vec::new();
        let mut arriving: BTreeMap<QueueId, Arriving> = BTreeMap::new();
        let asks_first = transaction.on_refusal != OnRefusal::LeaveToQueue;
        let mut bytes = 0;
        for (sender, message, blind_keys) in &transaction.messages {
            let (parts, vhost) = (message.parts(), &sender.identity.vhost);
            let blind_keys: Vec<&str> = blind_keys.iter().map(String::as_str).collect();
            let (route, body_bytes_max) = {
                let definitions = self.definitions.read();
                (definitions.route(vhost, &parts, &blind_keys), definitions.settings().max_body_bytes)
            };
            if parts.body.len() > body_bytes_max as usize {
                return Err(TransactionError::Refused(Refusal::TooLarge));
            }
            let mut reached = Reached::default();
            for topic in &route.topics {
                let audience = self.topics.read().audience(vhost, topic, Some(sender.client));
                reached.subscribers += audience.len() as u32;
                prepared.inbox_writes.for_subscribers.add(vhost, &audience, message, parts.qos);
            }
            let blob = if route.queues.is_empty() { None } else { prepared.blob_for(self, message.encoded()) };
            let content = blob.map_or_else(|| Content::Inline(message.clone()), Content::Blob);
            let context =
                KeyContext { parts: &parts, sender: Some(&sender.identity), now: &|| self.clock.now(), node: self.id };
            let mut copies = Vec::new();
            for queue in route.queues.iter().filter(|queue| queue.takes(&parts)) {
                let entry = Entry::new(content.clone(), &context, &queue.rules);
                if asks_first && entry.lacks_key(&queue.rules) && parts.address.queue().is_some() {
                    reached.refusal = Some(Refusal::NoKey);
                    continue;
                }
                bytes += if blob.is_some() { WRITE_BYTES } else { message.encoded().len() };
                if asks_first {
                    arriving.entry(queue.id).or_default().add(&entry);
                }
                copies.push((queue.id, entry));
            }
            if bytes > TRANSACTION_BYTES_MAX {
                return Err(TransactionError::TooLarge);
            }
            addressed.push((reached, copies));
        }

        let admission = if asks_first { Admission::Admitted } else { Admission::Offered };
        self.admit(addressed, arriving, admission, &mut prepared.inbox_writes).await
    }

    /// Asks the queues that something is arriving at, and puts the copies into inbox records.
    async fn admit(
        self: &Arc<Self>,
        addressed: Vec<(Reached, Vec<(QueueId, Entry)>)>,
        arriving: BTreeMap<QueueId, Arriving>,
        admission: Admission,
        inbox_writes: &mut InboxWrites,
    ) -> Result<Vec<Reached>, TransactionError> {
        let asked = arriving.into_iter().map(|(queue, Arriving { tally, by_key })| async move {
            (queue, self.ask(queue, Op::Fits(tally, by_key.into_keys().collect())).await.err())
        });
        let answers: BTreeMap<QueueId, Option<QueueError>> = join_all(asked).await.into_iter().collect();
        if answers.values().any(|answer| *answer == Some(QueueError::Unavailable)) {
            return Err(TransactionError::Unavailable);
        }
        let answer = |queue: &QueueId| answers.get(queue).copied().flatten();
        let mut all = Vec::with_capacity(addressed.len());
        for (mut reached, copies) in addressed {
            let (copies, mut refused): (Vec<_>, Vec<_>) =
                copies.into_iter().partition(|(queue, _)| answer(queue).is_none());
            refused.retain(|(queue, _)| answer(queue) == Some(QueueError::Full));
            reached.refusal = refused.first().map(|_| Refusal::Full).or(reached.refusal);
            reached.queues = copies.len() as u32;
            inbox_writes.add(copies, admission);
            inbox_writes.add(refused, Admission::Refused);
            all.push(reached);
        }
        Ok(all)
    }
}
