//! The jobs that take messages out of a queue on request: deleting, trimming, moving and purging.

use crate::model::ids::{MessageId, QueueId};
use crate::model::stats::Reason;
use crate::queue::backlog::{LogCursor, MessageState};
use crate::queue::blocked::Step;
use crate::queue::notices::Response;
use crate::queue::rules::{groups, settlement};
use crate::queue::state::QueueState;

#[derive(Default)]
pub(super) struct DeleteJob {
    done: usize,
    deleted: u64,
}

impl DeleteJob {
    pub(super) fn run(&mut self, queue: &mut QueueState, ids: &[MessageId], only_ready: bool) -> Step<Response> {
        while let Some(&id) = ids.get(self.done) {
            if let Some(at) = queue.backlog.find(id)?
                && (!only_ready || *queue.backlog.message(at).state() == MessageState::Ready)
            {
                settlement::remove(queue, at, Reason::Deleted)?;
                self.deleted += 1;
            } else if !only_ready && queue.schedule.cancel(id, &mut queue.commits)? {
                self.deleted += 1;
            }
            self.done += 1;
        }
        Ok(queue.counted(self.deleted, true))
    }
}

#[derive(Default)]
pub(super) struct TrimJob {
    /// All messages before this id are gone.
    from: MessageId,
    deleted: u64,
}

impl TrimJob {
    /// Deletes the oldest messages, held or not, while the queue has more than `keep` or their ids are under `below`.
    pub(super) fn run(
        &mut self,
        queue: &mut QueueState,
        keep: u64,
        below: MessageId,
        spared_from: MessageId,
    ) -> Step<Response> {
        let is_too_long = |queue: &QueueState| queue.backlog.counts().all().count > keep;
        while (is_too_long(queue) || self.from < below)
            && let Some(at) = queue.backlog.first_from(self.from)?
            && let id = queue.backlog.message(at).id()
            && (is_too_long(queue) || id < below)
            && id < spared_from
        {
            settlement::remove(queue, at, Reason::Deleted)?;
            self.from = id.next();
            self.deleted += 1;
        }
        Ok(queue.counted(self.deleted, true))
    }
}

#[derive(Default)]
pub(super) struct MoveJob {
    done: usize,
    moved: u64,
}

impl MoveJob {
    pub(super) fn run(&mut self, queue: &mut QueueState, ids: &[MessageId], to: QueueId) -> Step<Response> {
        while let Some(&id) = ids.get(self.done) {
            let found = queue.backlog.find(id)?;
            if let Some(at) = found.filter(|at| *queue.backlog.message(*at).state() == MessageState::Ready) {
                let loaded = queue.commits.reserve(queue.backlog.load(at)?)?;
                let entry = loaded.map(|loaded| queue.backlog.entry(loaded).clone());
                settlement::remove(queue, at, Reason::Redriven)?;
                queue.commits.add_move(to, entry);
                self.moved += 1;
            }
            self.done += 1;
        }
        Ok(queue.counted(self.moved, true))
    }
}

/// Removes every message that nobody holds.
#[derive(Default)]
pub(super) struct PurgeJob {
    /// For a purge that reads: how far it has got, and the newest message that it may remove.
    cursor: LogCursor,
    through: MessageId,
    scheduled: LogCursor,
    purged: u64,
}

impl PurgeJob {
    pub(super) fn needs_no_reads(queue: &QueueState) -> bool {
        queue.backlog.can_purge_unread() && queue.schedule.can_purge_unread()
    }

    /// Removes what is in memory one by one, and the rest unread. No other job may run until this one has finished.
    pub(super) fn run_unread(&mut self, queue: &mut QueueState) -> Step<Response> {
        self.purged += groups::skip_to_end(queue);
        queue.schedule.purge_unread(&mut self.purged, &mut queue.commits)?;
        // It starts from the head each time, since upkeep may have brought more into memory while it was blocked.
        let mut cursor = LogCursor::default();
        while let Some(at) = queue.backlog.next_waiting_in_memory(&mut cursor) {
            settlement::remove(queue, at, Reason::Purged)?;
            self.purged += 1;
        }
        self.purged += queue.backlog.purge_unread(queue.commits.reserve(())?, &mut queue.commits);
        Ok(queue.counted(self.purged, true))
    }

    /// Prepares for [`Self::run_reading`], which spares the messages that arrive from now on.
    pub(super) fn up_to_newest(self, queue: &mut QueueState) -> Self {
        Self { through: queue.last_id(), purged: self.purged + groups::skip_to_end(queue), ..self }
    }

    /// Reads the messages and removes them one by one. Other jobs may run meanwhile.
    pub(super) fn run_reading(&mut self, queue: &mut QueueState) -> Step<Response> {
        while queue.schedule.purge_next(&mut self.scheduled, self.through, &mut queue.commits)? {
            self.purged += 1;
        }
        while let Some(at) = queue.backlog.next_waiting(&mut self.cursor, self.through)? {
            settlement::remove(queue, at, Reason::Purged)?;
            self.purged += 1;
        }
        Ok(queue.counted(self.purged, true))
    }
}
