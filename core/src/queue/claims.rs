//! Claims as things in their own right: listing them, making them last, and passing them to another claimant.

use std::sync::Arc;

use super::jobs::Progress;
use super::pack::State;
use super::{At, Queue, Step};
use crate::model::command::{CLAIMANT_BYTES_MAX, Claim, ClaimFilter, Reclaim, Settlement, TAKE_MAX};
use crate::model::ids::MessageId;
use crate::model::time::Timestamp;

impl Queue {
    /// Makes the state for a claim that starts now.
    pub(super) fn new_claim(&mut self, timeout_ms: Option<u64>, claimant: Option<&Arc<str>>) -> State {
        self.commits.charge(32 + CLAIMANT_BYTES_MAX);
        let until = self.now.plus(timeout_ms.unwrap_or(self.rules.ack_timeout_ms));
        State::Claimed {
            since: self.now,
            until,
            claimant: claimant.filter(|name| name.len() <= CLAIMANT_BYTES_MAX).cloned(),
        }
    }

    /// The first claims that pass the filter, by id.
    pub(super) fn list_claims(&self, filter: &ClaimFilter) -> Vec<Claim> {
        let max = filter.max.min(TAKE_MAX) as usize;
        let mut claims = Vec::new();
        for log in &self.logs {
            let start = log.pack_around(*filter.ids.start()).map_or(MessageId::MIN, |pack| self.packs[pack].first);
            let slots = log.with_held.range(start..).flat_map(|(_, pack)| &self.packs[*pack].slots);
            let within =
                slots.skip_while(|slot| slot.id < *filter.ids.start()).take_while(|slot| slot.id <= *filter.ids.end());
            let found = within.filter_map(|slot| match &slot.marks.state {
                State::Claimed { since, claimant, .. } => {
                    let (claimant, idle_ms) = (claimant.clone(), self.now.ms_since(*since));
                    Some(Claim { id: slot.id, claimant, idle_ms, attempts: slot.marks.attempts })
                }
                _ => None,
            });
            let passes = |claim: &Claim| {
                claim.idle_ms >= filter.idle_ms && (filter.claimant.is_none() || claim.claimant == filter.claimant)
            };
            claims.extend(found.filter(passes).take(max));
        }
        claims.sort_unstable_by_key(|claim| claim.id);
        claims.truncate(max);
        claims
    }

    fn claimed(&self, id: MessageId) -> Option<(At, Timestamp, Option<Arc<str>>)> {
        let at = self.find_in_memory(id)?;
        let State::Claimed { since, claimant, .. } = &self.slot(at).marks.state else { return None };
        Some((at, *since, claimant.clone()))
    }

    pub(super) fn extend_claims(
        &mut self,
        ids: &[MessageId],
        timeout_ms: Option<u64>,
        progress: &mut Progress,
    ) -> Step {
        while let Some(&id) = ids.get(progress.done) {
            if let Some((at, _, claimant)) = self.claimed(id) {
                self.commits.check_room()?;
                let claim = self.new_claim(timeout_ms, claimant.as_ref());
                self.set_state(at, claim);
                progress.count += 1;
            }
            progress.done += 1;
        }
        Ok(())
    }

    /// Passing a claim on is a return and a delivery in one, so a message that is out of attempts is dead-lettered.
    pub(super) fn reclaim(&mut self, reclaim: &Reclaim, progress: &mut Progress) -> Step {
        while let Some(&id) = reclaim.ids.get(progress.done).filter(|_| progress.wants_more(TAKE_MAX)) {
            if let Some((at, ..)) =
                self.claimed(id).filter(|(_, since, _)| self.now.ms_since(*since) >= reclaim.idle_ms)
            {
                self.load_bodies(at.pack)?;
                let attempts = self.slot(at).marks.attempts;
                if reclaim.spends_attempt && self.rules.is_out_of_attempts(attempts) {
                    self.end_delivery(at, Settlement::Retry)?;
                } else {
                    let claim = self.new_claim(reclaim.timeout_ms, Some(&reclaim.claimant));
                    self.set_state(at, claim);
                    self.marks_mut(at).attempts = attempts.saturating_add(reclaim.spends_attempt.into());
                    progress.count += self.slot(at).entry.fetched_bytes();
                    progress.found.push(self.slot(at).delivery());
                }
            }
            progress.done += 1;
        }
        Ok(())
    }
}
