//! Which job each request is, and the requests that are too small to need one.

use super::browse::{ExamineJob, PeekJob, PeekNewestJob};
use super::claims::{self, ExtendJob, ReclaimJob};
use super::consuming::{self, RepeatTakeJob, SettleJob, TakeJob};
use super::deleting::{DeleteJob, MoveJob, PurgeJob, TrimJob};
use super::details::DetailsJob;
use super::excess::ExcessJob;
use super::publishing::{AbsorbJob, PublishJob};
use super::scheduled::{ChangeScheduledJob, ListScheduledJob};
use super::streams::{self, InheritJob, SeekJob, UnfinishedJob};
use super::{Finish, SavedJob};
use crate::model::command::{Op, QueueError, Reply};
use crate::queue::blocked::{Read, Step};
use crate::queue::callers::CallerSession;
use crate::queue::notices::Response;
use crate::queue::records::Receipt;
use crate::queue::rules::{admission, lifetime, redrive};
use crate::queue::state::QueueState;

pub(super) fn carry_out(
    queue: &mut QueueState,
    session: CallerSession,
    request: u64,
    op: &Op,
    saved: &mut SavedJob,
) -> Step<Finish> {
    let node = session.node;
    if queue.extended.is_stream && op.is_for_consumers() {
        return Ok(Finish::Response(Response::now(Reply::Redirected)));
    }
    // A request that is sent again gets its first reply. A publish sees to that itself, as its receipt may be partial.
    match queue.callers.receipt(node, request) {
        Some(&Receipt::Count(count)) => return Ok(Finish::Response(queue.once_committed(Reply::Count(count)))),
        Some(Receipt::Taken(ids)) => {
            let ids = ids.clone();
            return saved.resume(|job: &mut RepeatTakeJob| job.run(queue, node, op, &ids)).map(Finish::Response);
        }
        Some(Receipt::Published(_)) | None => {}
    }
    Ok(Finish::Response(match op {
        Op::Publish(entries) => saved.resume(|job: &mut PublishJob| job.run(queue, node, request, entries))?,
        Op::Fits(arriving, keys) if queue.extended.is_group || admission::would_refuse(queue, *arriving, keys) => {
            Response::refused(QueueError::Full)
        }
        Op::Fits(..) => {
            queue.lifetime.expect_arrival(queue.now.time);
            Response::now(Reply::Done)
        }
        Op::WouldTakeBack(letters) => {
            queue.lifetime.expect_arrival(queue.now.time);
            Response::now(Reply::Ids(redrive::acceptable(queue, letters)))
        }
        Op::CountLost(count) => {
            queue.backlog.count_lost_dead_letters(*count, &mut queue.commits);
            queue.counted(*count, false)
        }
        Op::AwaitCommit => queue.once_committed(Reply::Done),
        Op::CountExcess(excess) => saved.resume(|job: &mut ExcessJob| job.run(queue, *excess))?,
        Op::Absorb(record) => {
            let ids = saved.resume(|job: &mut AbsorbJob| job.run_for_ids(queue, *record))?;
            queue.once_committed(Reply::Absorbed(ids))
        }
        Op::AbsorbWaiting => {
            saved.resume(|job: &mut AbsorbJob| job.run(queue, Read::InboxPage(None)))?;
            queue.once_committed(Reply::Done)
        }

        Op::Attach(id, rules) => consuming::attach(queue, session, *id, *rules),
        Op::Cancel(id) => consuming::cancel(queue, (node, *id)),
        Op::Recall(id, most) => consuming::recall(queue, (node, *id), *most),
        Op::Take(take) => return saved.resume(|job: &mut TakeJob| job.run(queue, session, request, take)),
        Op::AwaitArrival(after) => {
            queue.consumers.watchers.add(session, request, *after);
            return Ok(Finish::Waiting);
        }
        Op::ActiveConsumer => Response::now(Reply::Consumer(queue.consumers.single_active(&queue.rules))),
        Op::StopWaiting(take) => consuming::stop_waiting(queue, node, *take),
        Op::Settle(consumer, settlement, ids) => {
            saved.resume(|job: &mut SettleJob| job.run(queue, consumer.map(|id| (node, id)), *settlement, ids))?
        }

        Op::Claims(filter) => claims::list(queue, filter),
        Op::Extend(ids, timeout_ms) => saved.resume(|job: &mut ExtendJob| job.run(queue, ids, *timeout_ms))?,
        Op::Reclaim(reclaim) => saved.resume(|job: &mut ReclaimJob| job.run(queue, reclaim))?,

        Op::Peek { ids, max, only_ready } => {
            saved.resume(|job: &mut PeekJob| job.run(queue, ids, *max, *only_ready))?
        }
        Op::PeekNewest { ids, max, only_ready } => {
            saved.resume(|job: &mut PeekNewestJob| job.run(queue, ids, *max, *only_ready))?
        }
        Op::Examine(ids) => saved.resume(|job: &mut ExamineJob| job.run(queue, ids))?,
        Op::Inspect { as_use } => {
            if *as_use {
                queue.lifetime.note_use(queue.now.time);
            }
            Response::now(Reply::Stats(Box::new(queue.stats())))
        }

        Op::Details => saved.resume(|job: &mut DetailsJob| job.run(queue))?,
        Op::Scheduled(from, max) => saved.resume(|job: &mut ListScheduledJob| job.run(queue, *from, *max))?,
        Op::CancelScheduled(ids) => saved.resume(|job: &mut ChangeScheduledJob| job.cancel(queue, ids))?,
        Op::SendScheduled(ids) => saved.resume(|job: &mut ChangeScheduledJob| job.send(queue, ids))?,

        Op::Read(after, max) => streams::read(queue, *after, *max)?,
        Op::Inherit(after) => saved.resume(|job: &mut InheritJob| job.run(queue, *after))?,
        Op::RaiseLastId(id) => streams::raise_last_id(queue, *id),
        Op::Position => streams::position(queue),
        Op::Seek(after) => saved.resume(|job: &mut SeekJob| job.run(queue, *after))?,
        Op::Unfinished(ids) => saved.resume(|job: &mut UnfinishedJob| job.run(queue, ids))?,

        Op::Delete(ids) => saved.resume(|job: &mut DeleteJob| job.run(queue, ids, false))?,
        Op::DeleteReady(ids) => saved.resume(|job: &mut DeleteJob| job.run(queue, ids, true))?,
        Op::Trim { keep, below, spared_from } => {
            saved.resume(|job: &mut TrimJob| job.run(queue, *keep, *below, *spared_from))?
        }
        Op::Move { ids, to } => saved.resume(|job: &mut MoveJob| job.run(queue, ids, *to))?,
        Op::Purge => saved.resume(|job: &mut PurgeJob| job.run_unread(queue))?,
        Op::RetireIfIdle => lifetime::retire_if_idle(queue).map_or_else(Response::refused, |()| queue.retired(0)),
        Op::Retire { if_unused, if_empty } => lifetime::retire(queue, *if_unused, *if_empty)
            .map_or_else(Response::refused, |waiting| queue.retired(waiting)),
    }))
}
