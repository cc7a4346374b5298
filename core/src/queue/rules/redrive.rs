//! Taking dead letters back. They must cost the queue nothing that it has: neither a newer value nor its oldest message.

use crate::model::command::Returning;
use crate::model::entry::KeyHash;
use crate::model::ids::MessageId;
use crate::model::spec::Overflow;
use crate::model::stats::Tally;
use crate::queue::state::QueueState;

/// Whether the queue has a value for this key. It came after the dead letter, which it would have replaced otherwise.
pub(super) fn is_outdated(queue: &QueueState, key: Option<KeyHash>) -> bool {
    key.is_some_and(|key| queue.backlog.has_value_for(&key))
}

fn is_over_length(queue: &QueueState, arriving: Tally) -> bool {
    let length = queue.backlog.counts().ready().plus(queue.schedule.length()).plus(arriving);
    length.exceeds(queue.rules.max_length, queue.rules.max_length_bytes)
}

/// Whether a letter that was found to fit would push another message out after all, and can be a dead letter again.
pub(super) fn must_go_back(queue: &QueueState, bytes: u32) -> bool {
    queue.rules.overflow == Overflow::DropHead
        && queue.rules.dead_letter.is_some()
        && is_over_length(queue, Tally::one(bytes))
}

/// Those of the letters that the queue can take now. None goes ahead of an earlier one for which there is no room.
pub(crate) fn acceptable(queue: &QueueState, letters: &[Returning]) -> Vec<MessageId> {
    let (counts, rules) = (queue.backlog.counts(), &queue.rules);
    let mut by_shard: Vec<Tally> = (0..counts.shards()).map(|shard| counts.waiting_in_shard(shard)).collect();
    let mut arriving = Tally::default();
    let fits = |letter: &&Returning| {
        let (size, shard) = (Tally::one(letter.bytes), &mut by_shard[usize::from(letter.shard) % counts.shards()]);
        (arriving, *shard) = (arriving.plus(size), shard.plus(size));
        !is_over_length(queue, arriving) && !shard.exceeds(rules.max_shard_message_count, rules.max_shard_message_bytes)
    };
    let current = letters.iter().filter(|letter| !queue.extended.is_group && !is_outdated(queue, letter.key));
    current.take_while(fits).map(|letter| letter.id).collect()
}
