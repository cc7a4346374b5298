//! Counting the messages that stricter rules would remove from queues.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};

use crate::catalog::definitions::QueueInfo;
use crate::model::command::{Excess, Op, QueueError, Reply};
use crate::model::ids::{MessageId, QueueId};
use crate::model::rules::Rules;
use crate::model::settings::QueueExpiry;
use crate::model::stats::QueueStats;
use crate::model::time::Timestamp;
use crate::runtime::services::Services;

/// The queues that have not been counted by then are reported as that.
const COUNT_TIME_MAX: Duration = Duration::from_secs(10);
const COUNTED_AT_ONCE: usize = 32;

/// A queue as it is, and as it would be.
pub(super) type Changed = (Arc<QueueInfo>, Arc<QueueInfo>);

/// Messages that a change would cost one queue.
#[derive(Debug)]
#[non_exhaustive]
pub struct Loss {
    /// As it would be.
    pub queue: Arc<QueueInfo>,
    /// How many a lower limit or retention would remove.
    pub removed: u64,
    /// How many more would go with the queue, which would expire if it stays as unused as it is.
    pub expiring: u64,
}

/// The new limit, if it is below the old one.
fn lowered(old: &Rules, new: &Rules, limit: fn(&Rules) -> Option<u64>) -> Option<u64> {
    limit(new).filter(|new| limit(old).is_none_or(|old| *new < old))
}

fn expires_sooner(old: &Rules, new: &Rules) -> bool {
    let expiry = |rules: &Rules| rules.expires_ms.filter(|_| rules.queue_expiry == QueueExpiry::WhenUnused);
    lowered(old, new, expiry).is_some()
}

pub(super) fn is_stricter(old: &Rules, new: &Rules) -> bool {
    let limits: [fn(&Rules) -> Option<u64>; 5] = [
        |rules| rules.ttl_ms,
        |rules| rules.max_length,
        |rules| rules.max_length_bytes,
        |rules| rules.max_shard_message_count,
        |rules| rules.max_shard_message_bytes,
    ];
    limits.into_iter().any(|limit| lowered(old, new, limit).is_some()) || expires_sooner(old, new)
}

/// Also returns how many queues could not be counted.
pub(super) async fn count_losses(services: &Services, mut changed: Vec<Changed>) -> (Vec<Loss>, u64) {
    changed.retain(|(old, new)| is_stricter(&old.rules, &new.rules));
    let (mut losses, mut uncounted) = (Vec::new(), changed.len() as u64);
    let counts = stream::iter(changed).map(|(old, new)| loss_of(services, old, new)).buffer_unordered(COUNTED_AT_ONCE);
    let mut counts = Box::pin(counts.take_until(tokio::time::sleep(COUNT_TIME_MAX)));
    while let Some(counted) = counts.next().await {
        uncounted -= u64::from(matches!(counted, Ok(_) | Err(QueueError::Gone)));
        losses.extend(counted.ok().filter(|loss| loss.removed + loss.expiring > 0));
    }
    losses.sort_by_key(|loss| (std::cmp::Reverse(loss.removed + loss.expiring), loss.queue.id));
    (losses, uncounted)
}

/// Every limit removes the oldest first, so the one that removes most decides. With priorities or several shards, other
/// messages may go than those counted, and the count is an estimate.
async fn loss_of(services: &Services, old: Arc<QueueInfo>, queue: Arc<QueueInfo>) -> Result<Loss, QueueError> {
    let stats = services.ports.ask(queue.id, Op::Inspect { as_use: false }).await?.stats()?;
    let (old, new, waiting) = (&*old.rules, &*queue.rules, stats.ready.plus(stats.delayed));
    let over = |have: u64, shards: u16, limit| {
        lowered(old, new, limit).map_or(0, |most| have.saturating_sub(most.saturating_mul(shards.into())))
    };
    let count = over(stats.ready.count, 1, |rules| rules.max_length)
        .max(over(waiting.count, new.shards, |rules| rules.max_shard_message_count));
    let bytes =
        over(stats.ready.bytes, 1, |rules| rules.max_length_bytes)
            .max(over(waiting.bytes, new.shards, |rules| rules.max_shard_message_bytes));
    let excess = Excess { from: MessageId::MIN, ttl_ms: lowered(old, new, |rules| rules.ttl_ms), bytes };
    let removed = count.max(count_oldest(services, queue.id, &stats, excess).await?);
    let is_expiring = expires_sooner(old, new) && stats.consumers == 0;
    let expiring = if is_expiring { stats.total().count.saturating_sub(removed) } else { 0 };
    Ok(Loss { queue, removed, expiring })
}

async fn count_oldest(
    services: &Services,
    queue: QueueId,
    stats: &QueueStats,
    excess: Excess,
) -> Result<u64, QueueError> {
    let is_too_old = |time: Timestamp| excess.ttl_ms.is_some_and(|ttl| time.plus(ttl) <= services.local.now());
    // Most queues have nothing that old, or nothing else, and so need not be loaded.
    if excess.bytes == 0 && !stats.oldest.is_some_and(is_too_old) {
        return Ok(0);
    }
    if is_too_old(stats.last_id.time()) {
        return Ok(stats.ready.count);
    }
    let (mut count, rest) = count_in(services, queue, excess).await?;
    // A group has the first of its messages itself, and the rest are still only in its stream.
    if let Some((_, stream)) = services.catalog.stream_of_group(queue)
        && let Reply::Position(position) = services.ports.ask(queue, Op::Position).await?
    {
        count += count_in(services, stream, Excess { from: position.0.after.next(), ..rest }).await?.0;
    }
    Ok(count)
}

/// Also returns what is left of `excess` where the count ended.
async fn count_in(services: &Services, queue: QueueId, mut excess: Excess) -> Result<(u64, Excess), QueueError> {
    let mut total = 0;
    loop {
        let reply = services.ports.ask(queue, Op::CountExcess(excess)).await?;
        let Reply::Excess { count, rest, is_done } = reply else { return Err(QueueError::Unavailable) };
        (total, excess) = (total + count, *rest);
        if is_done {
            return Ok((total, excess));
        }
    }
}
