//! Ways to look into a node's queues, and to make them work harder.

use crate::node::broker::Broker;
use crate::runtime::budget::Scrutiny;

/// Has every queue of the node panic if its invariants do not hold after a step. With `commit_bytes`, its commits,
/// packs and pages are about that small too. Only the first call for a node counts.
pub fn scrutinize_queues(broker: &Broker, commit_bytes: Option<usize>) {
    broker.services().budget.scrutiny.get_or_init(|| Scrutiny { commit_bytes });
}

/// What the metric `triq_queues_loaded` shows for this node.
pub fn loaded_queues(broker: &Broker) -> usize {
    broker.services().owned.loaded()
}

/// What the metric `triq_cache_bytes` shows for this node.
pub fn queue_cache_bytes(broker: &Broker) -> usize {
    broker.services().budget.used()
}

/// Whether a queue or a shard has yet to answer a request from this node, even one whose client has stopped waiting.
pub fn has_unanswered_requests(broker: &Broker) -> bool {
    !(broker.services().ports.are_idle() && broker.services().shard_ports.are_idle())
}
