//! The job that gathers a queue's [`QueueDetails`].

use crate::model::command::Reply;
use crate::model::details::{KeyBacklog, QueueDetails};
use crate::queue::backlog::KeySummary;
use crate::queue::blocked::Step;
use crate::queue::notices::Response;
use crate::queue::state::QueueState;

const KEYS_SHOWN: usize = 10;

/// Only a message has the text of its key, so each key that is shown may take a read.
#[derive(Default)]
pub(super) struct DetailsJob {
    /// The busiest and the longest blocked. `None` until they have been chosen.
    chosen: Option<[Vec<KeySummary>; 2]>,
    named: [Vec<KeyBacklog>; 2],
}

impl DetailsJob {
    pub(super) fn run(&mut self, queue: &mut QueueState) -> Step<Response> {
        let chosen = self.chosen.get_or_insert_with(|| queue.backlog.outstanding_keys(KEYS_SHOWN));
        for (chosen, named) in chosen.iter_mut().zip(&mut self.named) {
            while let Some(&KeySummary { first, count, since }) = chosen.first() {
                if let Some(at) = first.map_or(Ok(None), |id| queue.backlog.find(id))? {
                    let at = queue.backlog.load(at)?;
                    let key = queue.backlog.entry(at).key_text().cloned().unwrap_or_default();
                    named.push(KeyBacklog { key, messages: count.into(), since: queue.now.on_wall_clock(since) });
                }
                chosen.remove(0);
            }
        }
        let [busiest_keys, blocked_keys] = std::mem::take(&mut self.named);
        let (scheduled, remembered_ids, keys) = (queue.schedule.length(), queue.dedup.len(), queue.backlog.key_count());
        Ok(Response::now(Reply::Details(Box::new(QueueDetails {
            scheduled,
            remembered_ids,
            keys,
            busiest_keys,
            blocked_keys,
            has_waiting_takes: queue.consumers.has_waiting_takes(),
        }))))
    }
}
