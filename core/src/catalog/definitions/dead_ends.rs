//! Which queues are where dead letters end up.

use foldhash::HashSet;

use super::{Definitions, QueueInfo, Target};
use crate::model::ids::QueueId;
use crate::model::message::{Address, Parts, Protocol, TOPIC_EXCHANGE};
use crate::model::rules::{DeadLetterTarget, is_dead_letter_queue_name};
use crate::model::stats::QueueStats;

/// The queues that some dead-letter exchange leads to.
pub(crate) struct DeadEnds(HashSet<QueueId>);

impl DeadEnds {
    pub(crate) fn of(definitions: &Definitions) -> Self {
        // A queue that passes its messages on after a time is there for retries or delays, and they have not failed.
        let is_hop = |queue: QueueId| definitions.extended_rules(queue).forwards_after_ttl;
        let sources = definitions.queues().filter(|queue| !is_hop(queue.id));
        let targets: HashSet<_> = sources.filter_map(|queue| exchange_of(queue)).collect();
        let mut queues = HashSet::default();
        for (vhost, exchange, key) in targets {
            if let Some(key) = key {
                let address = Address::Exchange { exchange, key: key.as_bytes(), also: Vec::new() };
                let route = definitions.route(vhost, &Parts::new(Protocol::Http, address, "", b""), &[]);
                queues.extend(route.queues.iter().map(|queue| queue.id));
            } else if exchange != TOPIC_EXCHANGE {
                // The dead letters keep their keys, so any binding may take them.
                queues.extend(definitions.bindings_from(vhost, exchange).filter_map(|binding| match &binding.target {
                    Target::Queue(name) => Some(definitions.queue(vhost, name)?.id),
                    Target::Exchange(_) => None,
                }));
            }
        }
        queues.retain(|queue| !is_hop(*queue));
        Self(queues)
    }

    /// A dead-letter exchange may lead to a queue that has other work too. That counts only while nothing consumes it.
    pub(crate) fn holds_dead_letters(&self, queue: &QueueInfo, stats: &QueueStats) -> bool {
        let is_target = self.0.contains(&queue.id) && stats.consumers == 0;
        stats.total().count > 0 && (is_target || is_dead_letter_queue_name(&queue.name))
    }
}

/// The virtual host, exchange and key that the queue's failures go to.
fn exchange_of(queue: &QueueInfo) -> Option<(&str, &str, Option<&str>)> {
    match queue.rules.dead_letter.as_ref()? {
        DeadLetterTarget::Exchange { exchange, key } => Some((&queue.vhost, exchange, key.as_deref())),
        DeadLetterTarget::OwnQueue => None,
    }
}
