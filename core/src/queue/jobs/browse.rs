//! The jobs that look at messages in the order of their ids, and change nothing.

use std::ops::RangeInclusive;

use crate::model::command::Reply;
use crate::model::details::{Examined, MessageDetails, Progress};
use crate::model::ids::MessageId;
use crate::queue::backlog::{MessageState, Position};
use crate::queue::blocked::Step;
use crate::queue::notices::Response;
use crate::queue::rules::dispatch::Gathered;
use crate::queue::state::QueueState;

/// The ids worth looking at: no ready message comes before the oldest. `None` if there is nothing to find.
fn narrowed(queue: &QueueState, ids: RangeInclusive<MessageId>, only_ready: bool) -> Option<RangeInclusive<MessageId>> {
    let lowest = if only_ready { queue.backlog.oldest_ready()? } else { MessageId::MIN };
    Some(lowest.max(*ids.start())..=*ids.end()).filter(|ids| !ids.is_empty())
}

/// Adds the message to `found`, unless it has expired or is not in a state that the peek wants.
fn gather(queue: &mut QueueState, at: Position, only_ready: bool, found: &mut Gathered) -> Step {
    let state = queue.backlog.message(at).state();
    if (state.is_held() || !queue.backlog.is_expired(at)) && (!only_ready || *state == MessageState::Ready) {
        let loaded = queue.backlog.load(at)?;
        found.add(&queue.backlog, loaded);
    }
    Ok(())
}

#[derive(Default)]
pub(super) struct PeekJob {
    /// All ids before this one have been looked at.
    from: MessageId,
    found: Gathered,
}

impl PeekJob {
    pub(super) fn run(
        &mut self,
        queue: &mut QueueState,
        ids: &RangeInclusive<MessageId>,
        max: u32,
        only_ready: bool,
    ) -> Step<Response> {
        if let Some(ids) = narrowed(queue, self.from.max(*ids.start())..=*ids.end(), only_ready) {
            self.from = *ids.start();
            while self.found.has_room(max)
                && let Some(at) = queue.backlog.first_from(self.from)?
                && let id = queue.backlog.message(at).id()
                && id <= *ids.end()
            {
                gather(queue, at, only_ready, &mut self.found)?;
                self.from = id.next();
            }
        }
        let reply = self.found.take_reply(queue);
        Ok(queue.once_committed(reply))
    }
}

#[derive(Default)]
pub(super) struct PeekNewestJob {
    /// Once the job has begun, all ids after this one have been looked at.
    through: Option<MessageId>,
    /// Newest first.
    found: Gathered,
}

impl PeekNewestJob {
    pub(super) fn run(
        &mut self,
        queue: &mut QueueState,
        ids: &RangeInclusive<MessageId>,
        max: u32,
        only_ready: bool,
    ) -> Step<Response> {
        let through = self.through.get_or_insert(*ids.end());
        if let Some(ids) = narrowed(queue, *ids.start()..=*through, only_ready) {
            while self.found.has_room(max)
                && let Some(at) = queue.backlog.last_through(*through)?
                && let id = queue.backlog.message(at).id()
                && id >= *ids.start()
            {
                gather(queue, at, only_ready, &mut self.found)?;
                *through = id.previous();
            }
        }
        self.found.reverse();
        let reply = self.found.take_reply(queue);
        Ok(queue.once_committed(reply))
    }
}

#[derive(Default)]
pub(super) struct ExamineJob {
    found: Vec<Option<Examined>>,
}

impl ExamineJob {
    pub(super) fn run(&mut self, queue: &mut QueueState, ids: &[MessageId]) -> Step<Response> {
        while let Some(&id) = ids.get(self.found.len()) {
            let at = queue.backlog.find(id)?;
            self.found.push(at.map(|at| examine(queue, at)).transpose()?);
        }
        Ok(queue.once_committed(Reply::Examined(std::mem::take(&mut self.found))))
    }
}

fn examine(queue: &mut QueueState, at: Position) -> Step<Examined> {
    let progress = match queue.backlog.message(at).state() {
        MessageState::Ready | MessageState::Settled => Progress::Ready,
        MessageState::Held(..) => Progress::Held,
        MessageState::Claimed { claimant, .. } => Progress::Claimed { claimant: claimant.clone() },
        MessageState::Delayed(until) => Progress::BackingOff { until: queue.now.on_wall_clock(*until) },
    };
    let loaded = queue.backlog.load(at)?;
    let entry = queue.backlog.entry(loaded);
    Ok(Examined { details: MessageDetails { progress, key: entry.key_text().cloned() }, key_hash: entry.key })
}
