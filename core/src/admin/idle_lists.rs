//! Making room under a limit on queues, by removing lists that have been emptied.
//!
//! In Redis an emptied list is gone. Removing its queue each time would cost two changes of the definitions for every
//! element that a waiting worker takes, so the queue stays until its place is needed.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::Instant;

use super::queues::Queues;
use crate::catalog::definitions::{Definitions, QueueInfo, Target};
use crate::model::command::Op;
use crate::model::ids::QueueId;
use crate::model::spec::QueueSpec;
use crate::runtime::services::ListSweep;

const ASKED_AT_ONCE: usize = 256;
/// A sweep ends once it has removed this many lists, or has taken this long. The next goes on from there.
const REMOVED_ENOUGH: usize = 1024;
const SWEEP_TIMEOUT: Duration = Duration::from_secs(2);
/// With room for more queues than this, no sweep is under way, nor expected before a push that is sent now arrives.
const ROOM_MARGIN: u64 = 4 * REMOVED_ENOUGH as u64;

/// Whether a push made the queue, and nobody has configured or bound it since.
fn is_plain_list(definitions: &Definitions, queue: &QueueInfo) -> bool {
    queue.spec.push_end().is_some_and(|end| queue.spec == QueueSpec::list(end))
        && definitions.bindings_to(&queue.vhost, &Target::Queue(queue.name.clone())).next().is_none()
}

impl Queues<'_> {
    /// Whether emptied lists may be removed at any moment now, so that a push has to see that its list was still there.
    pub fn is_short_of_room(self, vhost: &str) -> bool {
        self.services.catalog.read().room_for_queues(vhost) <= ROOM_MARGIN
    }

    /// Returns whether the virtual host has room for a queue afterwards.
    pub(super) async fn remove_idle_lists(self, vhost: &str) -> bool {
        let (catalog, asked_at) = (&self.services.catalog, Instant::now());
        let has_room = || catalog.read().room_for_queues(vhost) > 0;
        let mut sweep = self.services.list_sweep.lock().await;
        // One sweep serves all who waited for it.
        if has_room() || sweep.began.as_ref().is_some_and(|(at, swept)| *at > asked_at && swept == vhost) {
            return has_room();
        }
        let (began, mut removed) = (Instant::now(), 0);
        sweep.began = Some((began, vhost.into()));
        for lists in self.lists_to_ask(vhost, &sweep).chunks(ASKED_AT_ONCE) {
            let ask = |list: &QueueId| self.services.ports.ask(*list, Op::RetireIfIdle);
            let answers = join_all(lists.iter().map(ask)).await;
            let retired: Vec<_> = lists.iter().zip(answers).filter(|(_, it)| it.is_ok()).map(|(id, _)| *id).collect();
            removed += retired.len();
            catalog.remove_queues(retired).await;
            sweep.last_asked = lists.last().copied();
            if removed >= REMOVED_ENOUGH || began.elapsed() >= SWEEP_TIMEOUT {
                break;
            }
        }
        has_room()
    }

    /// Those that would make room in the virtual host, starting after the one that was asked last.
    fn lists_to_ask(self, vhost: &str, sweep: &ListSweep) -> Vec<QueueId> {
        let definitions = self.services.catalog.snapshot();
        let is_own_limit = definitions.room_in_vhost(vhost) == 0;
        let helps = |queue: &QueueInfo| (!is_own_limit || queue.vhost == vhost) && is_plain_list(&definitions, queue);
        let mut lists: Vec<QueueId> = definitions.queues().filter(|queue| helps(queue)).map(|queue| queue.id).collect();
        let asked = lists.partition_point(|list| Some(*list) <= sweep.last_asked);
        lists.rotate_left(asked);
        lists
    }
}
