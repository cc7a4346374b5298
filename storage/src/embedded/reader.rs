//! [`Reader`]: reads of one state of the embedded store.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use fjall::{Keyspace, Readable};

use super::folder::Folder;
use super::writer::View;
use crate::{Direction, Page, PageLimit, Snapshot, StoreError};

#[derive(Clone)]
pub(super) struct Reader {
    pub view: View,
    pub keyspace: Keyspace,
    pub folder: Arc<Folder>,
}

impl Reader {
    pub(super) async fn get(self, key: Vec<u8>) -> Result<Option<Bytes>, StoreError> {
        self.read(move |view, keyspace| match view.cleared.contains(&key) {
            true => Ok(None),
            false => Ok(view.snapshot.get(keyspace, key)?.map(Bytes::from)),
        })
        .await
    }

    pub(super) async fn page(
        self,
        range: Range<Bytes>,
        limit: PageLimit,
        direction: Direction,
    ) -> Result<Page, StoreError> {
        self.read(move |View { snapshot, cleared }, keyspace| {
            let entries = cleared.visible_parts(range).into_iter().flat_map(|part| snapshot.range(keyspace, part));
            let entries = entries.map(|entry| entry.into_inner().map(|(key, value)| (key.into(), value.into())));
            Page::fill_from(direction, entries, limit)
        })
        .await
    }

    /// Runs off the async threads, as it may wait for disk.
    async fn read<T: Send + 'static>(
        self,
        read: impl FnOnce(View, &Keyspace) -> fjall::Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        let Self { view, keyspace, folder } = self;
        let read = move || read(view, &keyspace).map_err(|error| folder.failed(&error));
        tokio::task::spawn_blocking(read).await.map_err(|error| StoreError::Failed(error.to_string()))?
    }
}

#[async_trait]
impl Snapshot for Reader {
    async fn scan(&self, range: Range<Bytes>, limit: PageLimit) -> Result<Page, StoreError> {
        self.clone().page(range, limit, Direction::Forward).await
    }
}
