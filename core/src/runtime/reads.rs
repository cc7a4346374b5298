//! The reads that a queue asks its driver for.

use std::ops::Range;

use bytes::Bytes;
use foldhash::HashMap;
use triq_storage::{PageLimit, StoreError};

use super::lease::{LeaseLost, QueueLease};
use crate::model::ids::{MessageId, NodeId, UniqueId};
use crate::queue::{Filled, Head, LoadedPack, Read, ReceiptRecord, Wake};
use crate::store::layout;
use crate::store::storage::all_pages;

const PACK_PAGE: PageLimit = PageLimit { entries: 2000, bytes: 256 << 10 };
const WAKE_PAGE: PageLimit = PageLimit::entries(64);

impl QueueLease {
    async fn own_range(&self, range: Range<Bytes>) -> Result<Vec<(Bytes, Bytes)>, StoreError> {
        all_pages(range, |range| self.own_scan(range, PageLimit::DEFAULT)).await
    }

    pub(super) async fn read_head(&self) -> Result<(Head, Vec<ReceiptRecord>), StoreError> {
        let key = self.keys.head();
        let stored = self.own_get(&key).await?;
        let head: Head = stored.map_or_else(|| Ok(Head::default()), |value| layout::decode(&key, &value))?;
        let mut receipts = Vec::new();
        for (sender, first) in head.receipts().collect::<Vec<_>>() {
            let all = self.keys.receipts(sender);
            for (key, value) in self.own_range(all.clone().number(first).into()..all.range().end).await? {
                receipts.push(layout::decode(&key, &value)?);
            }
        }
        Ok((head, receipts))
    }

    /// Once another node has the queue, a read finds that node's changes, which do not fit the counts in memory or look
    /// like damage. A fence that is still this one's afterwards shows that there were none.
    pub(super) async fn read(&self, read: Read) -> Result<Filled, LeaseLost> {
        let may_be_stale = matches!(read, Read::Packs { .. } | Read::Bodies { .. })
            && self.services.local.is_clustered()
            && self.queue.spec.durable;
        let outcome = self.read_unfenced(read).await;
        if (may_be_stale || outcome.is_err()) && self.is_fenced_out().await? {
            return Err(LeaseLost::FencedOut);
        }
        Ok(outcome?)
    }

    async fn read_unfenced(&self, read: Read) -> Result<Filled, StoreError> {
        let inbox = self.keys.inbox();
        match read {
            Read::Packs { priority, ids, single, key_lists } => self.read_packs(priority, ids, single, key_lists).await,
            Read::Bodies { priority, ids } => match self.read_packs(priority, ids.clone(), false, false).await? {
                Filled::Packs { packs, .. } if packs.first().is_none_or(|pack| pack.last() != ids.start) => {
                    Err(layout::damaged(&self.keys.packs(priority).number(ids.start.0), "it is missing"))
                }
                filled => Ok(filled),
            },
            Read::Wakes(from) => {
                let range = self.keys.wake(from.at, from.priority, from.pack).into()..self.keys.wakes().range().end;
                let page = self.own_scan(range, WAKE_PAGE).await?;
                Ok(Filled::Wakes(page.entries.iter().map(|(key, _)| Wake::from_key(key)).collect::<Result<_, _>>()?))
            }
            Read::InboxRecord(id) => self.read_inbox(inbox.unique(id).range()).await,
            Read::InboxPage(after) => {
                let all = inbox.clone().range();
                self.read_inbox(after.map_or(all.start, |id| inbox.unique(id).range().end)..all.end).await
            }
        }
    }

    async fn read_packs(
        &self,
        priority: u8,
        ids: Range<MessageId>,
        single: bool,
        key_lists: bool,
    ) -> Result<Filled, StoreError> {
        let values = if key_lists { self.keys.key_lists(priority) } else { self.keys.packs(priority) };
        let limit = if single { PageLimit::entries(1) } else { PACK_PAGE };
        let page = self.own_scan(values.ids(&ids), limit).await?;
        let id_of = |key: &Bytes| layout::number_at(key, 0).map(MessageId);
        let mut packs = Vec::with_capacity(page.entries.len());
        if let (Some((first, _)), Some((last, _))) = (page.entries.first(), page.entries.last()) {
            let progress =
                self.own_range(self.keys.progress(priority).ids(&(id_of(first)?..id_of(last)?.next()))).await?;
            let progress = progress.into_iter().map(|(key, value)| Ok((id_of(&key)?, value)));
            let progress: HashMap<MessageId, Bytes> = progress.collect::<Result<_, StoreError>>()?;
            for (key, value) in &page.entries {
                packs.push(LoadedPack::decode(key, value, progress.get(&id_of(key)?))?);
            }
        }
        let end = packs.last().filter(|_| page.more).map_or(ids.end, |pack| pack.last().next());
        Ok(Filled::Packs { priority, covered: ids.start..end, key_lists, packs })
    }

    async fn read_inbox(&self, range: Range<Bytes>) -> Result<Filled, StoreError> {
        let page = self.services.storage.scan(range, PACK_PAGE).await?;
        let records = page.entries.iter().map(|(key, value)| {
            let id = UniqueId(NodeId(layout::number_at(key, 8)?), layout::number_at(key, 0)?);
            Ok((id, layout::decode(key, value)?))
        });
        Ok(Filled::InboxPage(records.collect::<Result<_, StoreError>>()?))
    }
}
