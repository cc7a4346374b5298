//! Storing large messages as blobs before they are sent to their queues, and reading them back.

use std::sync::{Arc, Weak};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::Notify;
use triq_storage::{Batch, StoreError};

use super::node::{Node, PATIENCE};
use crate::model::command::{Delivery, QueueError};
use crate::model::entry::{BlobRef, Content};
use crate::model::ids::UniqueId;
use crate::model::message::Message;
use crate::store::blob;
use crate::store::layout::{self, NodeKeys};

const BATCH_BYTES: usize = 900_000;
const BATCHES_AT_ONCE: usize = 4;
const RELEASES_PER_BATCH: usize = 2000;

#[derive(Default)]
pub(crate) struct Staging {
    unwanted: Mutex<Vec<UniqueId>>,
    more_unwanted: Notify,
}

/// This node's own hold on a blob. It is kept until the queues have theirs, and ends when this is dropped.
pub(crate) struct Staged {
    pub reference: BlobRef,
    node: Weak<Node>,
}

impl Drop for Staged {
    fn drop(&mut self) {
        if let Some(node) = self.node.upgrade() {
            node.staging.unwanted.lock().push(self.reference.id);
            node.staging.more_unwanted.notify_one();
        }
    }
}

impl Node {
    /// Names a blob that [`Self::write_blobs`] is to store.
    pub(crate) fn new_blob(self: &Arc<Self>, content: &Bytes) -> Staged {
        let reference = BlobRef { id: self.unique_id(), bytes: u32::try_from(content.len()).unwrap_or(u32::MAX) };
        Staged { reference, node: Arc::downgrade(self) }
    }

    pub(crate) async fn stage(self: &Arc<Self>, content: Bytes) -> Result<Staged, StoreError> {
        let staged = self.new_blob(&content);
        self.write_blobs(&[(staged.reference.id, content)]).await?;
        Ok(staged)
    }

    /// Writing the same chunk twice is harmless, so an unknown outcome needs no care here.
    pub(crate) async fn write_blobs(&self, blobs: &[(UniqueId, Bytes)]) -> Result<(), StoreError> {
        let keys = NodeKeys(self.id);
        let mut batches: Vec<Batch> = Vec::new();
        let mut room = 0;
        for (id, content) in blobs {
            let mut held_in = None;
            for (key, chunk) in blob::chunks(*id, content) {
                if room < chunk.len() {
                    batches.push(Batch::default());
                    room = BATCH_BYTES;
                }
                room -= chunk.len();
                let number = batches.len();
                let batch = &mut batches[number - 1];
                if batch.guards.is_empty() {
                    batch.guard(keys.alive(), Some(Bytes::new()));
                }
                // Any batch may be the only one to land, and no chunk may be stored without a hold that leads to it.
                if held_in.replace(number) != Some(number) {
                    blob::hold(batch, *id, &keys.staging_hold(*id));
                }
                batch.put(key, chunk);
            }
        }
        let commits = stream::iter(batches).map(|batch| self.persist(move || self.store.commit(batch.clone())));
        commits.buffer_unordered(BATCHES_AT_ONCE).try_collect().await
    }

    pub(super) async fn release_unwanted_blobs(self: Arc<Self>) {
        loop {
            self.staging.more_unwanted.notified().await;
            let unwanted = std::mem::take(&mut *self.staging.unwanted.lock());
            for blobs in unwanted.chunks(RELEASES_PER_BATCH) {
                let mut batch = Batch::default();
                blobs.iter().for_each(|id| blob::release(&mut batch, *id, &NodeKeys(self.id).staging_hold(*id)));
                // What is left goes with this node's other keys.
                let _ = self.persist(|| self.store.commit(batch.clone())).await;
            }
        }
    }

    /// `None` if the message left its queue and its blob was swept before it could be read.
    pub(crate) async fn fetch(&self, content: &Content) -> Result<Option<Message>, StoreError> {
        match content {
            Content::Inline(message) => Ok(Some(message.clone())),
            Content::Unloaded => Ok(None),
            Content::Blob(reference) => {
                let encoded = self.persist(|| blob::fetch(&*self.store, *reference)).await?;
                let message = encoded.map(Message::try_from).transpose();
                self.observe(message.map_err(|error| layout::damaged(&layout::blob(reference.id), error)))
            }
        }
    }

    pub(crate) async fn fetch_all(&self, found: Vec<Delivery<Content>>) -> Result<Vec<Delivery>, QueueError> {
        let mut deliveries = Vec::with_capacity(found.len());
        for delivery in found {
            let message = tokio::time::timeout(PATIENCE, self.fetch(&delivery.message)).await;
            let message = message.ok().and_then(Result::ok).ok_or(QueueError::Unavailable)?;
            deliveries.extend(message.map(|message| delivery.with(message)));
        }
        Ok(deliveries)
    }
}
