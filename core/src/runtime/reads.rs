//! The reads that a queue asks its driver for.

use std::ops::Range;

use bytes::Bytes;
use foldhash::HashMap;
use futures_util::future::try_join_all;
use triq_storage::{Page, PageLimit, StoreError};

use super::fence::LeaseLost;
use super::lease::QueueLease;
use super::log_reader::LogReader;
use crate::model::ids::{MessageId, NodeId, UniqueId};
use crate::queue::{Extent, LoadedPack, PackPage, PackRead, QueueHead, Read, ReadResult, ReceiptRecord, Wake};
use crate::store::layout::{self, BacklogKeys};
use crate::store::storage::{Storage, all_pages};

const PAGE_ENTRIES: usize = 2000;
/// Few packs of a stream have any progress, unless it keeps last values.
const LOG_PROGRESS_PAGE: PageLimit = PageLimit::entries(64);
const WAKE_PAGE: PageLimit = PageLimit::entries(64);

/// Where packs are kept: in the store, or in the memory of a queue that is not durable.
pub(super) trait PackStore: Sync {
    fn scan(&self, range: Range<Bytes>, limit: PageLimit) -> impl Future<Output = Result<Page, StoreError>> + Send;
    fn scan_back(&self, range: Range<Bytes>, limit: PageLimit)
    -> impl Future<Output = Result<Page, StoreError>> + Send;
}

impl PackStore for Storage {
    async fn scan(&self, range: Range<Bytes>, limit: PageLimit) -> Result<Page, StoreError> {
        Storage::scan(self, range, limit).await
    }

    async fn scan_back(&self, range: Range<Bytes>, limit: PageLimit) -> Result<Page, StoreError> {
        self.read(|| self.store().scan_back(range.clone(), limit)).await
    }
}

impl QueueLease {
    pub(super) async fn read_head(&self) -> Result<(QueueHead, Vec<ReceiptRecord>), StoreError> {
        let key = self.keys.head();
        let stored = self.own_get(&key).await?;
        let head = stored.map_or_else(|| Ok(QueueHead::default()), |value| QueueHead::decode(&key, &value))?;
        let mut receipts = Vec::new();
        for (sender, first) in head.receipts().collect::<Vec<_>>() {
            let all = self.keys.receipts(sender);
            let range = all.clone().number(first).into()..all.range().end;
            for (key, value) in all_pages(range, |range| self.scan(range, PageLimit::DEFAULT)).await? {
                receipts.push(layout::decode(&key, &value)?);
            }
        }
        Ok((head, receipts))
    }

    /// Once another node has the queue, a read finds that node's changes, which do not fit the counts in memory or look
    /// like damage. A fence that is still this one's afterwards shows that there were none.
    pub(super) async fn read(&self, read: Read, page_bytes: usize) -> Result<ReadResult, LeaseLost> {
        let is_of_backlog = matches!(read, Read::Packs(_) | Read::Wakes(_) | Read::Scheduled(_));
        let may_be_stale = is_of_backlog && self.services.local.is_clustered() && self.queue.spec.durable;
        let limit = PageLimit { entries: PAGE_ENTRIES, bytes: page_bytes };
        let outcome = match read {
            Read::Scheduled(read) => {
                let outcome = self.read_unfenced(*read, self.keys.schedule(), limit).await;
                outcome.map(|result| ReadResult::Scheduled(Box::new(result)))
            }
            read => self.read_unfenced(read, self.keys.backlog(), limit).await,
        };
        if (may_be_stale || outcome.is_err()) && self.is_fenced_out().await? {
            return Err(LeaseLost::FencedOut);
        }
        Ok(outcome?)
    }

    async fn read_unfenced(&self, read: Read, keys: BacklogKeys, limit: PageLimit) -> Result<ReadResult, StoreError> {
        let inbox = self.keys.inbox();
        match read {
            Read::Packs(reads) => {
                let pages = reads.into_iter().map(|read| read_packs(self, keys, read, limit));
                Ok(ReadResult::Packs(try_join_all(pages).await?))
            }
            Read::Wakes(from) => {
                let range = keys.wake(from.at, from.priority, from.pack).into()..keys.wakes().range().end;
                let page = self.scan(range, WAKE_PAGE).await?;
                let wakes = page.entries.iter().map(|(key, _)| Wake::from_key(key));
                Ok(ReadResult::Wakes(wakes.collect::<Result<_, _>>()?))
            }
            Read::InboxRecord(id) => self.read_inbox(inbox.unique(id).range(), limit).await,
            Read::InboxPage(after) => {
                let all = inbox.clone().range();
                self.read_inbox(after.map_or(all.start, |id| inbox.unique(id).range().end)..all.end, limit).await
            }
            Read::DedupIds(Range { start, end }) => {
                let range = self.keys.dedup_ids(start).into()..self.keys.dedup_ids(end).into();
                let page = self.scan(range, PageLimit::DEFAULT).await?;
                let records = page
                    .entries
                    .iter()
                    .map(|(key, value)| Ok((layout::number_at(key, 0)?, layout::decode(key, value)?)));
                let records: Vec<(u64, _)> = records.collect::<Result<_, StoreError>>()?;
                let next = records.last().filter(|_| page.more).map_or(end, |(last, _)| last + 1);
                Ok(ReadResult::DedupIds(records, next))
            }
            Read::StreamBodies(first, last) => {
                let (rules, stream) = self.services.catalog.stream_of_group(self.queue.id).unzip();
                let found = match rules.zip(stream) {
                    Some((rules, stream)) => LogReader(&self.services, stream).bodies(first, last, &rules).await?,
                    None => Vec::new(),
                };
                Ok(ReadResult::StreamBodies(last, found))
            }
            Read::Scheduled(_) => unreachable!("a schedule has no schedule"),
        }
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

async fn read_packs(
    store: &impl PackStore,
    keys: BacklogKeys,
    read: PackRead,
    limit: PageLimit,
) -> Result<PackPage, StoreError> {
    let PackRead { priority, ids, extent } = read;
    let (values, one) = (keys.packs(priority).ids(&ids), PageLimit::entries(1));
    let page = match extent {
        Extent::FirstPage => store.scan(values, limit).await?,
        Extent::FirstPack | Extent::Bodies => store.scan(values, one).await?,
        Extent::LastPack => store.scan_back(values, one).await?,
        Extent::KeyLists => store.scan(keys.key_lists(priority).ids(&ids), limit).await?,
    };
    let (mut packs, mut covered) = (Vec::new(), ids);
    if let (Some((first, _)), Some((last, _))) = (page.entries.first(), page.entries.last()) {
        let found = id_of(first)?..id_of(last)?.next();
        let range = keys.progress(priority).ids(&found);
        packs =
            decode_packs(&page, all_pages(range, |range| store.scan(range, PageLimit::DEFAULT)).await?, first.len())?;
        match extent {
            Extent::LastPack if page.more => covered.start = found.start,
            _ if page.more => covered.end = found.end,
            _ => {}
        }
    } else if extent == Extent::Bodies {
        return Err(layout::damaged(&keys.packs(priority).number(covered.start.0), "it is missing"));
    }
    Ok(PackPage { priority, covered, has_bodies: extent != Extent::KeyLists, packs })
}

/// The first packs of a stream under `ids`, for a reader other than its owner, and the id before which they are all.
///
/// The owner commits meanwhile. Progress is read first, since an old pack without its progress would show what has been
/// deleted from it, while a new pack with old progress is right.
pub(super) async fn read_log_packs(
    storage: &Storage,
    keys: BacklogKeys,
    mut ids: Range<MessageId>,
    bytes: usize,
) -> Result<(Vec<LoadedPack>, MessageId), StoreError> {
    let key_bytes = keys.packs(0).number(0).len();
    let progress = storage.scan(keys.progress(0).ids(&ids), LOG_PROGRESS_PAGE).await?;
    let mut parts = progress.entries;
    if let Some((last, _)) = parts.last().filter(|_| progress.more) {
        // The page may end in the middle of a record.
        ids.end = id_of(last.get(..key_bytes).unwrap_or(last))?.next();
        let rest = [last, &[0][..]].concat().into()..keys.progress(0).number(ids.end.0).into();
        parts.extend(storage.scan_all(rest).await?);
    }
    let page = storage.scan(keys.packs(0).ids(&ids), PageLimit { bytes, ..PageLimit::DEFAULT }).await?;
    let end =
        page.entries.last().filter(|_| page.more).map_or(Ok(ids.end), |(last, _)| id_of(last).map(MessageId::next))?;
    Ok((decode_packs(&page, parts, key_bytes)?, end))
}

fn id_of(key: &[u8]) -> Result<MessageId, StoreError> {
    layout::number_at(key, 0).map(MessageId)
}

/// A pack's key is `key_bytes` long. That of a further part of its progress is longer.
fn decode_packs(packs: &Page, parts: Vec<(Bytes, Bytes)>, key_bytes: usize) -> Result<Vec<LoadedPack>, StoreError> {
    let mut progress: HashMap<MessageId, Vec<Bytes>> = HashMap::default();
    for (key, part) in parts {
        progress.entry(id_of(key.get(..key_bytes).unwrap_or(&key))?).or_default().push(part);
    }
    let decode = |(key, value): &(Bytes, Bytes)| {
        LoadedPack::decode(key, value, progress.get(&id_of(key)?).map_or(&[], Vec::as_slice))
    };
    packs.entries.iter().map(decode).collect()
}
