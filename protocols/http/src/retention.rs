//! How near a stream's retention is to messages that one of its groups has not read.

use triq_core::{QueueStats, Rules, Timestamp};

/// The share of the stream's limit of age, count or bytes that the group's backlog takes up, whichever is most. At 1,
/// retention removes what the group has not read.
pub(crate) fn used(stream: &Rules, group: &QueueStats, now: Timestamp) -> f64 {
    let age_ms = group.oldest.map_or(0, |oldest| now.ms_since(oldest));
    let of_all_shards = |limit: Option<u64>| limit.map(|each| each.saturating_mul(stream.shards.into()));
    let backlog = group.total();
    let shares = [
        (age_ms, stream.ttl_ms),
        (backlog.count, stream.max_length),
        (backlog.bytes, stream.max_length_bytes),
        (backlog.count, of_all_shards(stream.max_shard_message_count)),
        (backlog.bytes, of_all_shards(stream.max_shard_message_bytes)),
    ];
    let share = |(used, limit): (u64, Option<u64>)| Some(used as f64 / limit?.max(1) as f64);
    shares.into_iter().filter_map(share).fold(0.0, f64::max).min(1.0)
}
