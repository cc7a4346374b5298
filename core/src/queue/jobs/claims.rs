//! The jobs on claims: listing them, making them last, and passing them to another claimant.

use crate::model::command::{Claim, ClaimFilter, Reclaim, Reply, Settlement, TAKE_MAX};
use crate::model::ids::MessageId;
use crate::queue::backlog::{Loaded, MessageState, Position, Slot};
use crate::queue::blocked::Step;
use crate::queue::notices::Response;
use crate::queue::rules::dispatch::Gathered;
use crate::queue::rules::settlement;
use crate::queue::state::QueueState;

fn claim_on(queue: &QueueState, message: &Slot) -> Option<Claim> {
    let MessageState::Claimed { since, claimant, .. } = message.state() else { return None };
    let (claimant, idle_ms) = (claimant.clone(), queue.now.time.ms_since(*since));
    Some(Claim { id: message.id(), claimant, idle_ms, attempts: message.status().attempts })
}

fn find_claim(queue: &QueueState, id: MessageId) -> Option<(Position, Claim)> {
    let at = queue.backlog.find_in_memory(id)?;
    Some((at, claim_on(queue, queue.backlog.message(at))?))
}

/// The first claims that pass the filter, by id.
pub(super) fn list(queue: &mut QueueState, filter: &ClaimFilter) -> Response {
    let max = filter.max.min(TAKE_MAX) as usize;
    let passes = |claim: &Claim| {
        claim.idle_ms >= filter.idle_ms && (filter.claimant.is_none() || claim.claimant == filter.claimant)
    };
    let mut claims = Vec::new();
    for messages in queue.backlog.held_within(&filter.ids) {
        claims.extend(messages.filter_map(|message| claim_on(queue, message)).filter(passes).take(max));
    }
    claims.sort_unstable_by_key(|claim| claim.id);
    claims.truncate(max);
    queue.once_committed(Reply::Claims(claims))
}

#[derive(Default)]
pub(super) struct ExtendJob {
    done: usize,
    extended: u64,
}

impl ExtendJob {
    pub(super) fn run(&mut self, queue: &mut QueueState, ids: &[MessageId], timeout_ms: Option<u64>) -> Step<Response> {
        while let Some(&id) = ids.get(self.done) {
            if let Some((at, claim)) = find_claim(queue, id) {
                let claim = settlement::new_claim(queue, timeout_ms, claim.claimant.as_ref());
                queue.backlog.set_state(queue.commits.reserve(at)?, claim, &mut queue.commits);
                self.extended += 1;
            }
            self.done += 1;
        }
        Ok(queue.counted(self.extended, true))
    }
}

#[derive(Default)]
pub(super) struct ReclaimJob {
    done: usize,
    messages: Gathered,
}

impl ReclaimJob {
    /// Passing a claim on is a return and a delivery in one, so a message that is out of attempts is dead-lettered.
    pub(super) fn run(&mut self, queue: &mut QueueState, reclaim: &Reclaim) -> Step<Response> {
        while let Some(&id) = reclaim.ids.get(self.done).filter(|_| self.messages.has_room(TAKE_MAX)) {
            match find_claim(queue, id).filter(|(_, claim)| claim.idle_ms >= reclaim.idle_ms) {
                Some((at, claim)) if reclaim.spends_attempt && queue.rules.is_out_of_attempts(claim.attempts) => {
                    settlement::end_delivery(queue, at, Settlement::Retry)?;
                }
                Some((at, claim)) => {
                    let loaded = queue.commits.reserve(queue.backlog.load(at)?)?;
                    let at = loaded.map(Loaded::position);
                    let state = settlement::new_claim(queue, reclaim.timeout_ms, Some(&reclaim.claimant));
                    let attempts = claim.attempts.saturating_add(reclaim.spends_attempt.into());
                    queue.backlog.set_state(at, state, &mut queue.commits);
                    queue.backlog.set_attempts(at, attempts, &mut queue.commits);
                    self.messages.add(&queue.backlog, *loaded);
                }
                None => {}
            }
            self.done += 1;
        }
        Ok(self.messages.respond_as_taken(queue, queue.commits.latest_number()))
    }
}
