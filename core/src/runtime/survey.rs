//! The survey: reads the fences, heads and inboxes of unloaded queues, to learn their counts and deadlines without a
//! commit. It runs for the queues that a node gains, and for all of them when a node has left.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::try_join_all;
use triq_storage::{Page, PageLimit, StoreError};

use super::lease;
use super::services::Services;
use crate::model::ids::QueueId;
use crate::queue::QueueHead;
use crate::store::layout::QueueKeys;

const QUEUES_PER_READER: usize = 128;
const READERS: usize = 8;
/// A fence, a head, and one key that shows that there is more.
const ONE_QUEUE: PageLimit = PageLimit::entries(3);
/// One read covers many queues if they are nearly empty. It also meets their packs, so it is only tried for at least
/// this many, and only for as long as each read covers that many.
const WIDE_QUEUES_MIN: usize = 8;
const MANY_QUEUES: PageLimit = PageLimit { entries: 1024, bytes: 32 << 10 };

pub(super) async fn run(services: Arc<Services>) -> Result<(), StoreError> {
    loop {
        let queues = services.owned.take_unread(READERS * QUEUES_PER_READER);
        if queues.is_empty() {
            services.owned.one_is_unread.notified().await;
            continue;
        }
        // A node that still takes itself for a queue's owner could change the queue after it has been read.
        services.catalog.wait_until_all_know_the_members().await;
        let outcome = try_join_all(queues.chunks(QUEUES_PER_READER).map(|some| read(&services, some))).await;
        services.storage.stop_on_failure(outcome)?;
        tokio::task::yield_now().await;
    }
}

async fn read(services: &Services, mut queues: &[(QueueId, u64)]) -> Result<(), StoreError> {
    let mut is_wide = true;
    while let (Some((first, _)), Some((last, _))) = (queues.first(), queues.last()) {
        is_wide &= queues.len() >= WIDE_QUEUES_MIN;
        let (last, limit) = if is_wide { (last, MANY_QUEUES) } else { (first, ONE_QUEUE) };
        let range = QueueKeys(*first).outline().start..QueueKeys(*last).outline().end;
        let page = services.storage.scan(range.clone(), limit).await?;
        let end = page.resume_at().unwrap_or(range.end);
        let covered = queues.partition_point(|(queue, _)| QueueKeys(*queue).outline().end <= end);
        for &(queue, serial) in &queues[..covered] {
            services.owned.note_read(queue, serial, head_if_quiet(services, queue, &page)?);
        }
        if covered == 0 && !is_wide {
            services.owned.note_read(queues[0].0, queues[0].1, None);
            queues = &queues[1..];
        }
        (queues, is_wide) = (&queues[covered..], is_wide && covered >= WIDE_QUEUES_MIN);
    }
    Ok(())
}

/// The fence's epoch and the head. `None` if the queue has an inbox, or a lease or messages to take over from its last owner.
fn head_if_quiet(services: &Services, queue: QueueId, page: &Page) -> Result<Option<(u64, QueueHead)>, StoreError> {
    let keys = QueueKeys(queue);
    let (outline, place) = (keys.outline(), |key: &Bytes| page.entries.partition_point(|(other, _)| other < key));
    let (fence, head) = match &page.entries[place(&outline.start)..place(&outline.end)] {
        [fence] => (fence, None),
        [fence, head] if head.0 == *keys.head() => (fence, Some(head)),
        _ => return Ok(None),
    };
    if fence.0 != outline.start {
        return Ok(None);
    }
    let head = head.map_or_else(|| Ok(QueueHead::default()), |(key, value)| QueueHead::decode(key, value))?;
    Ok(lease::epoch_at_rest(services, queue, &fence.1)?.map(|epoch| (epoch, head)))
}
