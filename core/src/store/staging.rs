//! [`Blobs`]: storing large messages as blobs before they are sent to their queues, and reading them back.

use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashSet;
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::Notify;
use triq_storage::{Batch, PageLimit, StoreError};

use super::blob;
use super::layout::{self, NodeKeys};
use super::storage::Storage;
use crate::model::command::{Delivery, QueueError};
use crate::model::entry::{BlobRef, Content};
use crate::model::ids::UniqueId;
use crate::model::message::Message;
use crate::system::local::{LocalNode, REQUEST_TIMEOUT};

const BATCH_BYTES: usize = 900_000;
const BATCHES_AT_ONCE: usize = 4;
const RELEASES_PER_BATCH: usize = 2000;
pub(crate) const STRAY_SEARCH_EVERY: Duration = Duration::from_secs(30);

pub(crate) struct Blobs {
    local: Arc<LocalNode>,
    storage: Arc<Storage>,
    /// Staged blobs that this node has yet to release.
    unwanted: Mutex<Vec<UniqueId>>,
    more_unwanted: Notify,
    /// The blobs that have a [`StagedBlob`].
    staged: Mutex<HashSet<UniqueId>>,
}

/// This node's own hold on a blob. It is kept until the queues have theirs, and ends when this is dropped.
pub(crate) struct StagedBlob {
    pub reference: BlobRef,
    blobs: Weak<Blobs>,
}

impl Drop for StagedBlob {
    fn drop(&mut self) {
        if let Some(blobs) = self.blobs.upgrade() {
            blobs.staged.lock().remove(&self.reference.id);
            blobs.release(self.reference.id);
        }
    }
}

impl Blobs {
    pub(crate) fn new(local: Arc<LocalNode>, storage: Arc<Storage>) -> Self {
        Self { local, storage, unwanted: Mutex::default(), more_unwanted: Notify::new(), staged: Mutex::default() }
    }

    /// Names a blob that [`Self::write`] is to store.
    pub(crate) fn reserve(self: &Arc<Self>, content: &Bytes) -> StagedBlob {
        let reference = BlobRef { id: self.local.unique_id(), bytes: u32::try_from(content.len()).unwrap_or(u32::MAX) };
        self.staged.lock().insert(reference.id);
        StagedBlob { reference, blobs: Arc::downgrade(self) }
    }

    pub(crate) async fn stage(self: &Arc<Self>, content: Bytes) -> Result<StagedBlob, StoreError> {
        let staged = self.reserve(&content);
        self.write(&[(staged.reference.id, content)]).await?;
        Ok(staged)
    }

    /// Writing the same chunk twice is harmless, so an unknown outcome needs no care here.
    pub(crate) async fn write(&self, blobs: &[(UniqueId, Bytes)]) -> Result<(), StoreError> {
        let keys = NodeKeys(self.local.id());
        let mut batches: Vec<Batch> = Vec::new();
        let mut room = 0;
        for (id, content) in blobs {
            let mut held_in = None;
            for (key, chunk) in blob::chunks(*id, content) {
                if room < chunk.len() {
                    batches.push(Batch::default());
                    room = BATCH_BYTES.min(self.storage.store().batch_bytes_max() / 2).max(chunk.len());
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
        let commits = stream::iter(batches).map(|batch| self.storage.commit(batch));
        commits.buffer_unordered(BATCHES_AT_ONCE).try_collect().await
    }

    fn release(&self, id: UniqueId) {
        self.unwanted.lock().push(id);
        self.more_unwanted.notify_one();
    }

    /// Releases the blobs whose [`StagedBlob`] has been dropped, for as long as the node runs.
    pub(crate) async fn release_unwanted(self: Arc<Self>) {
        loop {
            self.more_unwanted.notified().await;
            let unwanted = std::mem::take(&mut *self.unwanted.lock());
            for blobs in unwanted.chunks(RELEASES_PER_BATCH) {
                let mut batch = Batch::default();
                blobs
                    .iter()
                    .for_each(|id| blob::release(&mut batch, *id, &NodeKeys(self.local.id()).staging_hold(*id)));
                if let Err(error) = self.storage.commit(batch).await {
                    tracing::warn!(%error, "some large bodies stay stored a little longer");
                }
            }
        }
    }

    /// A write that was given up or repeated can land after its blob's release, and hold it again. This finds such holds.
    pub(crate) async fn release_strays(&self) -> Result<(), StoreError> {
        let mut holds = Some(layout::blob_holds(&NodeKeys(self.local.id()).prefix()).range());
        while let Some(range) = holds {
            let page = self.storage.scan(range.clone(), PageLimit::entries(RELEASES_PER_BATCH)).await?;
            for (key, id) in &page.entries {
                let id = layout::decode(key, id)?;
                if !self.staged.lock().contains(&id) {
                    self.release(id);
                }
            }
            holds = page.resume_at().map(|next| next..range.end);
        }
        Ok(())
    }

    /// `None` if the blob has been swept.
    pub(crate) async fn read(&self, reference: BlobRef) -> Result<Option<Bytes>, StoreError> {
        self.storage.read(|| blob::fetch(self.storage.store(), reference)).await
    }

    /// `None` if the message left its queue and its blob was swept before it could be read.
    pub(crate) async fn fetch(&self, content: &Content) -> Result<Option<Message>, StoreError> {
        match content {
            Content::Inline(message) => Ok(Some(message.clone())),
            Content::Unloaded => Ok(None),
            Content::Blob(reference) => {
                let encoded = self.read(*reference).await?;
                let message = encoded.map(Message::try_from).transpose();
                self.storage
                    .stop_on_failure(message.map_err(|error| layout::damaged(&layout::blob(reference.id), error)))
            }
        }
    }

    /// As [`Self::fetch`], for a client that must get an answer even while the store is away.
    pub(crate) async fn fetch_in_time(&self, content: Content) -> Result<Option<Message>, QueueError> {
        if let Content::Inline(message) = content {
            return Ok(Some(message));
        }
        let message = Box::pin(tokio::time::timeout(REQUEST_TIMEOUT, self.fetch(&content))).await;
        message.ok().and_then(Result::ok).ok_or(QueueError::Unavailable)
    }

    pub(crate) async fn fetch_all(&self, found: Vec<Delivery<Content>>) -> Result<Vec<Delivery>, QueueError> {
        let mut deliveries = Vec::with_capacity(found.len());
        for delivery in found {
            let message = self.fetch_in_time(delivery.message.clone()).await?;
            deliveries.extend(message.map(|message| delivery.with(message)));
        }
        Ok(deliveries)
    }
}
