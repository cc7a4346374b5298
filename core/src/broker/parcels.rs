//! [`InboxWrites`]: messages and settlements that one commit writes to the inboxes of queues that any node may own.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::join_all;
use triq_storage::Batch;

use super::node::Node;
use super::port::{Order, ReplyTo};
use super::staging::Staged;
use super::topics;
use crate::model::command::Op;
use crate::model::entry::Entry;
use crate::model::ids::{MessageId, QueueId, UniqueId};
use crate::queue::{Admission, InboxRecord};
use crate::store::blob;
use crate::store::layout::{self, QueueKeys};

/// With one more entry, an inbox record still fits in a stored value.
const RECORD_BYTES: usize = 32 << 10;
const RECORD_SETTLEMENTS: usize = 2000;

#[derive(Default)]
pub(crate) struct InboxWrites {
    unsealed: BTreeMap<(QueueId, Admission), Vec<Entry>>,
    /// Each with whether it is rejected.
    settled: BTreeMap<QueueId, Vec<(MessageId, bool)>>,
    sealed: Vec<(QueueId, UniqueId)>,
    most_copies: usize,
    /// Blobs that were staged for the entries, held until the inbox records hold them.
    pub staged: Vec<Staged>,
    /// Sent once the commit has landed.
    pub for_subscribers: topics::Outgoing,
}

impl InboxWrites {
    /// Adds the copies of one message.
    pub(crate) fn add(&mut self, copies: Vec<(QueueId, Entry)>, admission: Admission) {
        self.most_copies = self.most_copies.max(copies.len());
        copies.into_iter().for_each(|(queue, entry)| self.unsealed.entry((queue, admission)).or_default().push(entry));
    }

    pub(super) fn settle(&mut self, queue: QueueId, message: MessageId, is_rejected: bool) {
        self.settled.entry(queue).or_default().push((message, is_rejected));
    }

    pub(super) fn most_copies(&self) -> usize {
        self.most_copies
    }

    /// The writes for each inbox record, to be committed at once: a deleted queue's keys are cleared only once, and soon.
    pub(crate) fn seal(&mut self, node: &Node) -> Vec<Batch> {
        let mut batches = Vec::new();
        let is_durable = |queue| node.definitions.read().queue_by_id(queue).map(|queue| queue.spec.durable);
        for ((queue, admission), entries) in std::mem::take(&mut self.unsealed) {
            if is_durable(queue).is_none() {
                metrics::counter!("triq_messages_deleted_with_queue_total").increment(entries.len() as u64);
                continue;
            }
            let mut entries = entries.into_iter().peekable();
            while entries.peek().is_some() {
                let mut bytes = 0;
                let fitting = std::iter::from_fn(|| {
                    entries.next_if(|_| bytes < RECORD_BYTES).inspect(|entry| bytes += entry.weight())
                });
                let (id, fitting): (_, Vec<Entry>) = (node.unique_id(), fitting.collect());
                let mut batch = Batch::default();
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
                batches.push(self.post(Batch::default(), queue, node.unique_id(), &InboxRecord::Settled(some.into())));
            }
        }
        batches
    }

    fn post(&mut self, mut batch: Batch, queue: QueueId, id: UniqueId, record: &InboxRecord) -> Batch {
        batch.put(QueueKeys(queue).inbox().unique(id), layout::encode(record));
        self.sealed.push((queue, id));
        batch
    }

    /// Tells the owners and subscribers, after the commit.
    pub(crate) fn announce(mut self, node: &Arc<Node>) {
        for (queue, record) in self.sealed {
            node.port(queue).submit(node, [Order::request(Op::Absorb(record), ReplyTo::Nobody)]);
        }
        self.for_subscribers.send(node);
    }

    /// As [`Self::announce`], and waits for the owners. One that does not answer takes its inbox records in later.
    pub(crate) async fn deliver(mut self, node: &Arc<Node>) {
        self.for_subscribers.send(node);
        join_all(self.sealed.into_iter().map(|(queue, record)| node.ask(queue, Op::Absorb(record)))).await;
    }
}
