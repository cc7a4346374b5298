//! [`JobQueue`]: commands, carried out one after another.
//!
//! Each kind of job that can block has a type of its own for how far it has got. A job that blocks stays first in line,
//! and is run again with that state.

mod browse;
mod claims;
mod consuming;
mod deleting;
mod details;
mod excess;
mod publishing;
mod requests;
mod scheduled;
mod sessions;
mod streams;

use std::any::Any;
use std::collections::VecDeque;
use std::sync::Arc;

use self::deleting::PurgeJob;
use self::publishing::InboxScanJob;
use self::sessions::{NodeLeftJob, ResumeJob};
use super::blocked::Step;
use super::callers::CallerSession;
use super::commit::Spender;
use super::notices::Response;
use super::records::Receipt;
use super::rules::dispatch::{self, NextInLine};
use super::state::QueueState;
use crate::model::command::{Command, Op, QueueError, Reply};
use crate::model::ids::NodeId;

enum QueuedJob {
    Command(CallerSession, Command),
    NodeLeft(NodeId),
    ScanInbox,
}

/// How a request leaves the line.
enum Finish {
    Response(Response),
    /// A take waits for a message, as a consumer does.
    Waiting,
    /// A take steps aside until upkeep has found the next message.
    Deferred,
}

/// The state of the job that is first in line, if that job has blocked. Few ever do, so only then is it boxed.
#[derive(Default)]
struct SavedJob(Option<Box<dyn Any + Send>>);

impl SavedJob {
    /// Runs a job from its saved state, or else from the start, and saves its state if it blocks.
    fn resume<J: Default + Send + 'static, T>(&mut self, run: impl FnOnce(&mut J) -> Step<T>) -> Step<T> {
        let mut job: J = self.0.take().and_then(|saved| saved.downcast().ok()).map_or_else(J::default, |saved| *saved);
        let result = run(&mut job);
        if result.is_err() {
            self.0 = Some(Box::new(job));
        }
        result
    }
}

/// A purge that has to read what it removes. Nothing waits in line behind it.
struct LongPurge {
    session: CallerSession,
    request: u64,
    job: PurgeJob,
}

#[derive(Default)]
pub(super) struct JobQueue {
    line: VecDeque<QueuedJob>,
    /// How many jobs have left the line.
    finished: u64,
    saved: SavedJob,
    long_purges: VecDeque<LongPurge>,
    /// The takes that have stepped aside, with their request numbers.
    deferred: Vec<(CallerSession, u64, Arc<Op>)>,
}

impl JobQueue {
    pub(super) fn add_commands(&mut self, session: CallerSession, commands: Vec<Command>) {
        self.line.extend(commands.into_iter().map(|command| QueuedJob::Command(session, command)));
    }

    pub(super) fn is_empty(&self) -> bool {
        self.line.is_empty() && self.long_purges.is_empty() && self.deferred.is_empty()
    }

    /// How many jobs have been in the line so far.
    pub(super) fn submitted(&self) -> u64 {
        self.finished + self.line.len() as u64
    }

    pub(super) fn add_node_left(&mut self, node: NodeId) {
        self.line.push_back(QueuedJob::NodeLeft(node));
    }

    pub(super) fn add_inbox_scan(&mut self) {
        self.line.push_back(QueuedJob::ScanInbox);
    }

    /// Gives long purges their turn, and then finishes the first job in line. Returns `false` if there was none.
    pub(super) fn run_next(&mut self, queue: &mut QueueState) -> Step<bool> {
        if !self.long_purges.is_empty() {
            queue.as_upkeep(Spender::Upkeep, |queue| self.run_long_purges(queue))?;
        }
        if !self.deferred.is_empty()
            && self.saved.0.is_none()
            && !matches!(dispatch::next_in_line(queue)?, NextInLine::Pending)
        {
            for (session, request, op) in self.deferred.drain(..).rev() {
                self.line.push_front(QueuedJob::Command(session, Command::Request(request, op)));
            }
        }
        let Some(job) = self.line.front() else { return Ok(false) };
        let saved = &mut self.saved;
        if saved.0.is_none() {
            queue.commits.check_room_for_job()?;
            if let (Some(source), QueuedJob::Command(_, Command::Request(_, op))) = (&mut queue.source, job) {
                source.check_is_current_for(op, self.finished)?;
            }
        }
        match *job {
            QueuedJob::Command(session, Command::Request(request, ref op))
                if matches!(**op, Op::Purge) && !(self.long_purges.is_empty() && PurgeJob::needs_no_reads(queue)) =>
            {
                let job = saved.resume(|job: &mut PurgeJob| Ok(std::mem::take(job)))?.up_to_newest(queue);
                self.long_purges.push_back(LongPurge { session, request, job });
            }
            QueuedJob::Command(session, Command::Request(request, ref op)) => {
                if let Op::StopWaiting(take) = **op
                    && let Some(place) =
                        self.deferred.iter().position(|(by, number, _)| (*by, *number) == (session, take))
                {
                    self.deferred.remove(place);
                    queue.respond(session, take, Response::now(Reply::Messages(Vec::new(), queue.ready_count())));
                }
                match requests::carry_out(queue, session, request, op, saved)? {
                    Finish::Response(response) => queue.respond(session, request, response),
                    Finish::Waiting => {}
                    Finish::Deferred => self.deferred.push((session, request, op.clone())),
                }
            }
            QueuedJob::Command(session, Command::Credit(id, credit)) => {
                queue.consumers.give_credit((session.node, id), credit)
            }
            QueuedJob::Command(session, Command::Suspend) => {
                self.deferred.retain(|(earlier, ..)| earlier.node != session.node);
                sessions::suspend(queue, session.node);
            }
            QueuedJob::Command(session, Command::Resume(ref consumers)) => {
                saved.resume(|job: &mut ResumeJob| job.run(queue, session, consumers))?
            }
            QueuedJob::NodeLeft(node) => {
                self.deferred.retain(|(session, ..)| session.node != node);
                saved.resume(|job: &mut NodeLeftJob| job.run(queue, node))?;
            }
            QueuedJob::ScanInbox => saved.resume(|job: &mut InboxScanJob| job.run(queue))?,
        }
        self.line.pop_front();
        self.finished += 1;
        self.saved = SavedJob::default();
        Ok(true)
    }

    fn run_long_purges(&mut self, queue: &mut QueueState) -> Step {
        while let Some(LongPurge { session, request, job }) = self.long_purges.front_mut() {
            let response = match queue.callers.receipt(session.node, *request) {
                Some(&Receipt::Count(count)) => queue.once_committed(Reply::Count(count)),
                _ => job.run_reading(queue)?,
            };
            queue.respond(*session, *request, response);
            self.long_purges.pop_front();
        }
        Ok(())
    }

    /// Fails the requests that have begun and are not finished.
    pub(super) fn fail_started(&mut self, queue: &mut QueueState) {
        let first = match self.line.front().filter(|_| self.saved.0.is_some()) {
            Some(QueuedJob::Command(session, Command::Request(request, _))) => Some((*session, *request)),
            _ => None,
        };
        for (session, request) in
            self.long_purges.front().map(|purge| (purge.session, purge.request)).into_iter().chain(first)
        {
            queue.respond(session, request, Response::refused(QueueError::Unavailable));
        }
    }
}
