//! [`Parcels`]: messages that one commit writes to the inboxes of queues that any node may own.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::join_all;
use triq_storage::Batch;

use super::port::{Order, ReplyTo};
use super::staging::Staged;
use super::{Node, topics};
use crate::command::Op;
use crate::entry::Entry;
use crate::ids::UniqueId;
use crate::layout::{self, QueueKeys};
use crate::queue::Parcel;
use crate::{QueueId, blob};

/// With one more entry, a parcel still fits in a stored value.
const PARCEL_BYTES: usize = 32 << 10;

#[derive(Default)]
pub(crate) struct Parcels {
    /// By queue, and by whether they are admitted whatever its limits say.
    unsealed: BTreeMap<(QueueId, bool), Vec<Entry>>,
    sealed: Vec<(QueueId, UniqueId)>,
    most_copies: usize,
    /// Blobs that were staged for the entries, held until the parcels hold them.
    pub staged: Vec<Staged>,
    /// Sent once the commit has landed.
    pub for_subscribers: topics::Outgoing,
}

impl Parcels {
    /// Adds the copies of one message.
    pub(crate) fn add(&mut self, copies: Vec<(QueueId, Entry)>, admitted: bool) {
        self.most_copies = self.most_copies.max(copies.len());
        copies.into_iter().for_each(|(queue, entry)| self.unsealed.entry((queue, admitted)).or_default().push(entry));
    }

    pub(super) fn most_copies(&self) -> usize {
        self.most_copies
    }

    /// The writes for each parcel.
    pub(crate) fn seal(&mut self, node: &Node) -> Vec<Batch> {
        let mut batches = Vec::new();
        for ((queue, admitted), entries) in std::mem::take(&mut self.unsealed) {
            let mut entries = entries.into_iter().peekable();
            while entries.peek().is_some() {
                let mut bytes = 0;
                let fitting = std::iter::from_fn(|| {
                    entries.next_if(|_| bytes < PARCEL_BYTES).inspect(|entry| bytes += entry.weight())
                });
                let (id, parcel) = (node.unique_id(), Parcel { admitted, entries: fitting.collect() });
                let (keys, mut batch) = (QueueKeys(queue), Batch::default());
                for (place, entry) in parcel.entries.iter().enumerate() {
                    entry
                        .blob()
                        .into_iter()
                        .for_each(|blob| blob::hold(&mut batch, blob.id, &keys.parcel_hold(id, place)));
                }
                batch.put(keys.inbox().unique(id), layout::encode(&parcel));
                batches.push(batch);
                self.sealed.push((queue, id));
            }
        }
        batches
    }

    /// Tells the owners and subscribers, after the commit.
    pub(crate) fn announce(mut self, node: &Arc<Node>) {
        for (queue, parcel) in self.sealed {
            node.port(queue).submit(node, [Order::request(Op::Absorb(parcel), ReplyTo::Nobody)]);
        }
        self.for_subscribers.send(node);
    }

    /// As [`Self::announce`], and waits for the owners. One that does not answer takes its parcels in later.
    pub(crate) async fn deliver(mut self, node: &Arc<Node>) {
        self.for_subscribers.send(node);
        join_all(self.sealed.into_iter().map(|(queue, parcel)| node.ask(queue, Op::Absorb(parcel)))).await;
    }
}
