//! The reads that a queue asks its driver for.

use std::ops::Range;

use bytes::Bytes;
use foldhash::HashMap;
use futures_util::future::try_join_all;
use triq_storage::{PageLimit, StoreError};

use super::fence::LeaseLost;
use super::lease::QueueLease;
use crate::model::ids::{MessageId, NodeId, UniqueId};
use crate::queue::{Extent, LoadedPack, PackPage, PackRead, QueueHead, Read, ReadResult, ReceiptRecord, Wake};
use crate::store::layout;
use crate::store::storage::all_pages;

const PAGE_ENTRIES: usize = 2000;
const WAKE_PAGE: PageLimit = PageLimit::entries(64);

impl QueueLease {
    async fn own_range(&self, range: Range<Bytes>) -> Result<Vec<(Bytes, Bytes)>, StoreError> {
        all_pages(range, |range| self.own_scan(range, PageLimit::DEFAULT)).await
    }

    pub(super) async fn read_head(&self) -> Result<(QueueHead, Vec<ReceiptRecord>), StoreError> {
        let key = self.keys.head();
        let stored = self.own_get(&key).await?;
        let head: QueueHead = stored.map_or_else(|| Ok(QueueHead::default()), |value| layout::decode(&key, &value))?;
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
    pub(super) async fn read(&self, read: Read, page_bytes: usize) -> Result<ReadResult, LeaseLost> {
        let may_be_stale =
            matches!(read, Read::Packs(_)) && self.services.local.is_clustered() && self.queue.spec.durable;
        let outcome = self.read_unfenced(read, PageLimit { entries: PAGE_ENTRIES, bytes: page_bytes }).await;
        if (may_be_stale || outcome.is_err()) && self.is_fenced_out().await? {
            return Err(LeaseLost::FencedOut);
        }
        Ok(outcome?)
    }

    async fn read_unfenced(&self, read: Read, limit: PageLimit) -> Result<ReadResult, StoreError> {
        let inbox = self.keys.inbox();
        match read {
            Read::Packs(reads) => {
                Ok(ReadResult::Packs(try_join_all(reads.into_iter().map(|read| self.read_packs(read, limit))).await?))
            }
            Read::Wakes(from) => {
                let range = self.keys.wake(from.at, from.priority, from.pack).into()..self.keys.wakes().range().end;
                let page = self.own_scan(range, WAKE_PAGE).await?;
                let wakes = page.entries.iter().map(|(key, _)| Wake::from_key(key));
                Ok(ReadResult::Wakes(wakes.collect::<Result<_, _>>()?))
            }
            Read::InboxRecord(id) => self.read_inbox(inbox.unique(id).range(), limit).await,
            Read::InboxPage(after) => {
                let all = inbox.clone().range();
                self.read_inbox(after.map_or(all.start, |id| inbox.unique(id).range().end)..all.end, limit).await
            }
        }
    }

    async fn read_packs(&self, read: PackRead, limit: PageLimit) -> Result<PackPage, StoreError> {
        let PackRead { priority, ids, extent } = read;
        let (values, one) = (self.keys.packs(priority).ids(&ids), PageLimit::entries(1));
        let page = match extent {
            Extent::FirstPage => self.own_scan(values, limit).await?,
            Extent::FirstPack | Extent::Bodies => self.own_scan(values, one).await?,
            Extent::LastPack => self.own_scan_back(values, one).await?,
            Extent::KeyLists => self.own_scan(self.keys.key_lists(priority).ids(&ids), limit).await?,
        };
        let id_of = |key: &Bytes| layout::number_at(key, 0).map(MessageId);
        let (mut packs, mut covered) = (Vec::with_capacity(page.entries.len()), ids);
        if let (Some((first, _)), Some((last, _))) = (page.entries.first(), page.entries.last()) {
            let found = id_of(first)?..id_of(last)?.next();
            let progress = self.own_range(self.keys.progress(priority).ids(&found)).await?;
            let progress = progress.into_iter().map(|(key, value)| Ok((id_of(&key)?, value)));
            let progress: HashMap<MessageId, Bytes> = progress.collect::<Result<_, StoreError>>()?;
            for (key, value) in &page.entries {
                packs.push(LoadedPack::decode(key, value, progress.get(&id_of(key)?))?);
            }
            match extent {
                Extent::LastPack if page.more => covered.start = found.start,
                _ if page.more => covered.end = found.end,
                _ => {}
            }
        } else if extent == Extent::Bodies {
            return Err(layout::damaged(&self.keys.packs(priority).number(covered.start.0), "it is missing"));
        }
        Ok(PackPage { priority, covered, has_bodies: extent != Extent::KeyLists, packs })
    }

    async fn read_inbox(&self, range: Range<Bytes>, limit: PageLimit) -> Result<ReadResult, StoreError> {
        let page = self.services.storage.scan(range, limit).await?;
        let records = page.entries.iter().map(|(key, value)| {
            let id = UniqueId(NodeId(layout::number_at(key, 8)?), layout::number_at(key, 0)?);
            Ok((id, layout::decode(key, value)?))
        });
        Ok(ReadResult::InboxPage(records.collect::<Result<_, StoreError>>()?))
    }
}
