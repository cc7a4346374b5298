//! Blobs: immutable byte strings that are too large for one stored value, and the holds that keep them.
//!
//! A blob is born held, and a hold is only ever added while another exists. So a blob that has no holder never gets one
//! again, and the sweeper may delete it without a guard. Each hold is stored twice: under the blob, to tell whether any
//! is left, and under its holder, so that a deleted queue or a dead node can let go of all of its own.

use bytes::{Bytes, BytesMut};
use triq_storage::{Batch, PageLimit, Store, StoreError};

use super::layout;
use crate::model::entry::BlobRef;
use crate::model::ids::UniqueId;

const CHUNK_BYTES: usize = 90_000;

pub(crate) fn hold(batch: &mut Batch, blob: UniqueId, listed_at: &[u8]) {
    batch.put(layout::blob_holders(blob).bytes(listed_at), Bytes::new());
    batch.put(Bytes::copy_from_slice(listed_at), layout::encode(&blob));
}

pub(crate) fn release(batch: &mut Batch, blob: UniqueId, listed_at: &[u8]) {
    batch.delete(layout::blob_holders(blob).bytes(listed_at));
    batch.delete(Bytes::copy_from_slice(listed_at));
    batch.put(layout::released_blobs().unique(blob).bytes(listed_at), layout::encode(&blob));
}

/// The keys and values that store `content` as the blob `id`.
pub(crate) fn chunks(id: UniqueId, content: &Bytes) -> impl Iterator<Item = (Bytes, Bytes)> {
    let chunks = content.chunks(CHUNK_BYTES).zip(0..);
    chunks.map(move |(chunk, number)| (layout::blob(id).number(number).into(), content.slice_ref(chunk)))
}

/// `None` if the blob has been swept.
pub(crate) async fn fetch(store: &dyn Store, blob: BlobRef) -> Result<Option<Bytes>, StoreError> {
    let mut content = BytesMut::with_capacity(blob.bytes as usize);
    let mut range = layout::blob(blob.id).range();
    while content.len() < blob.bytes as usize {
        let page = store.scan(range.clone(), PageLimit::DEFAULT).await?;
        page.entries.iter().for_each(|(_, chunk)| content.extend_from_slice(chunk));
        let Some(next) = page.resume_at() else { break };
        range.start = next;
    }
    Ok((content.len() == blob.bytes as usize).then(|| content.freeze()))
}
