//! How near a stream's retention is to messages that one of its groups has not read.

use triq_core::{QueueStats, Rules, Timestamp};

/// When the oldest message arrived that waits for the group.
pub(crate) fn oldest_unread(group: &QueueStats, stream: Option<&QueueStats>) -> Option<Timestamp> {
    // A group that has taken in nothing of its stream knows no time, and the stream's oldest is the safe guess.
    group.oldest.or(stream.and_then(|stream| stream.oldest)).filter(|_| group.ready.count > 0)
}

/// The share of the stream's limit of age, count or bytes that the group's backlog takes up, whichever is most. At 1,
/// retention removes what the group has not read.
pub(crate) fn used(rules: &Rules, group: &QueueStats, stream: Option<&QueueStats>, now: Timestamp) -> f64 {
    let age_ms = oldest_unread(group, stream).map_or(0, |oldest| now.ms_since(oldest));
    let of_all_shards = |limit: Option<u64>| limit.map(|each| each.saturating_mul(rules.shards.into()));
    let backlog = group.total();
    let shares = [
        (age_ms, rules.ttl_ms),
        (backlog.count, rules.max_length),
        (backlog.bytes, rules.max_length_bytes),
        (backlog.count, of_all_shards(rules.max_shard_message_count)),
        (backlog.bytes, of_all_shards(rules.max_shard_message_bytes)),
    ];
    let share = |(used, limit): (u64, Option<u64>)| Some(used as f64 / limit?.max(1) as f64);
    shares.into_iter().filter_map(share).fold(0.0, f64::max).min(1.0)
}
