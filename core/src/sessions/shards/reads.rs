//! What a shard needs from the store: itself, its inbox records, and what there is to clear.

use std::collections::BTreeSet;

use bytes::Bytes;
use futures_util::future::try_join_all;
use triq_storage::{PageLimit, StoreError};

use crate::model::ids::{NodeId, UniqueId};
use crate::model::shard::Sharding;
use crate::shard::{Clearing, InboxRecord, Loader, Packed, References, Remains, Shard};
use crate::store::shard_keys::ShardKeys;
use crate::store::storage::Storage;
use crate::store::{layout, parts};

/// All shards load at once, and each has one page in memory.
const LOAD_PAGE: PageLimit = PageLimit::entries(2000);
const INBOX_PAGE: PageLimit = PageLimit::entries(256);
const SUBSCRIPTIONS_PAGE: PageLimit = PageLimit { entries: 128, bytes: 64 << 10 };
/// Bounds the reads of one round. The sessions that are left over have their turn in the next.
const COUNTS_MAX: usize = 1024;

pub(super) async fn load(storage: &Storage, keys: ShardKeys, sharding: Sharding) -> Result<Shard, StoreError> {
    let mut loader = Loader::new(keys, sharding);
    // Every commit writes the head, so a shard without one has nothing.
    let Some(head) = storage.get(&keys.head()).await? else { return loader.finish(None, &[]) };
    let mut range = keys.sessions().range();
    loop {
        let page = storage.scan(range.clone(), LOAD_PAGE).await?;
        loader.add(&page.entries)?;
        let Some(next) = page.resume_at() else { break };
        range.start = next;
    }
    let mut shard = loader.finish(Some(head), &storage.scan_all(keys.journal().range()).await?)?;
    shard.learn_references(&storage.scan_all(shard.recent_references()).await?)?;
    Ok(shard)
}

/// The first inbox records, and whether there may be more.
pub(super) async fn inbox(storage: &Storage, keys: ShardKeys) -> Result<(Vec<UniqueId>, bool), StoreError> {
    let page = storage.scan(keys.inbox().range(), INBOX_PAGE).await?;
    let id = |key: &[u8]| Ok(UniqueId(NodeId(layout::number_at(key, 8)?), layout::number_at(key, 0)?));
    Ok((parts::join(&page.entries).map(|(key, ..)| id(key)).collect::<Result<_, StoreError>>()?, page.more))
}

/// With the number of its parts.
pub(super) async fn inbox_record(
    storage: &Storage,
    keys: ShardKeys,
    id: UniqueId,
) -> Result<Option<(InboxRecord, u16)>, StoreError> {
    let entries = storage.scan_all(keys.inbox().unique(id).range()).await?;
    parts::join(&entries).next().map(|(key, value, parts)| Ok((layout::decode(key, &value)?, parts))).transpose()
}

/// What the sessions have left, and the counts of the shared messages among that.
pub(super) async fn remains(
    storage: &Storage,
    keys: ShardKeys,
    wanted: Vec<Clearing>,
) -> Result<(Vec<Remains>, Vec<(u64, References)>), StoreError> {
    let mut found = try_join_all(wanted.into_iter().map(|asked| remains_of(storage, keys, asked))).await?;
    let mut shared = BTreeSet::new();
    for remains in &mut found {
        if shared.len() >= COUNTS_MAX {
            (remains.packs, remains.has_more) = (Vec::new(), true);
        }
        shared.extend(remains.packs.iter().flat_map(|(_, shared)| shared));
    }
    let count = |message: u64| async move {
        let key = keys.references().number(message);
        let stored = storage.get(&key).await?.ok_or_else(|| layout::damaged(&key, "it is missing"))?;
        Ok::<_, StoreError>((message, layout::decode(&key, &stored)?))
    };
    Ok((found, try_join_all(shared.into_iter().map(count)).await?))
}

async fn remains_of(storage: &Storage, keys: ShardKeys, asked: Clearing) -> Result<Remains, StoreError> {
    let (slot, positions, packs_max) = (asked.slot, asked.positions.clone(), asked.packs_max);
    let mut remains = Remains { asked, packs: Vec::new(), subscription_keys: Vec::new(), has_more: false };
    if !positions.is_empty() {
        let key = |position| Bytes::from(keys.packs(slot).number(position));
        let page = storage.scan(key(positions.start)..key(positions.end), PageLimit::entries(packs_max)).await?;
        for (key, pack) in &page.entries {
            let shared = |packed| if let Packed::Shared(message) = packed { Some(message) } else { None };
            let shared = layout::decode::<Vec<Packed>>(key, pack)?.into_iter().filter_map(shared).collect();
            remains.packs.push((layout::number_at(key, 0)?, shared));
        }
        remains.has_more = page.more;
    }
    if remains.asked.with_subscriptions && !remains.has_more {
        let page = storage.scan(keys.subscriptions(slot).range(), SUBSCRIPTIONS_PAGE).await?;
        (remains.subscription_keys, remains.has_more) =
            (page.entries.into_iter().map(|(key, _)| key).collect(), page.more);
    }
    Ok(remains)
}
