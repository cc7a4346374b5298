//! Commands, carried out one after another. A job that stalls stays first in line, with its [`Progress`].

use super::outbox::Session;
use super::paging::Read;
use super::records::Receipt;
use super::{Queue, Step};
use crate::model::command::{Command, Commands, Delivery, Hold, Notice, Op, QueueError, Reply, Take};
use crate::model::entry::Content;
use crate::model::ids::{MessageId, NodeId, UniqueId};

pub(super) struct Job {
    task: Task,
    /// Boxed, as few jobs ever stall.
    progress: Option<Box<Progress>>,
}

enum Task {
    Command(Session, Command),
    NodeLeft(NodeId),
    /// Takes in the inbox records after this one.
    ScanInbox(Option<UniqueId>),
    SettleInboxRecord(UniqueId, Vec<(MessageId, bool)>),
}

/// How far a job has got. Each kind of job uses what it needs of this.
#[derive(Default)]
pub(super) struct Progress {
    pub done: usize,
    pub cursor: MessageId,
    pub count: u64,
    pub found: Vec<Delivery<Content>>,
    /// The commit that must land before `found` may go out.
    pub gate: u64,
}

pub(super) struct Answer {
    pub reply: Result<Reply, QueueError>,
    pub commits_ahead: usize,
    pub receipt: Option<Receipt>,
}

impl Answer {
    pub(super) fn now(reply: Reply) -> Self {
        Self::after(0, reply)
    }

    pub(super) fn after(commits_ahead: usize, reply: Reply) -> Self {
        Self { reply: Ok(reply), commits_ahead, receipt: None }
    }

    fn refused(error: QueueError) -> Self {
        Self { reply: Err(error), commits_ahead: 0, receipt: None }
    }
}

impl Queue {
    pub(crate) fn submit(&mut self, node: NodeId, batch: Commands) {
        let session = Session { node, number: batch.session };
        let peer = self.peers.entry(node).or_default();
        if matches!(batch.commands.first(), Some(Command::Suspend)) {
            peer.session = peer.session.max(Some(batch.session));
        }
        if peer.session != Some(batch.session) {
            return self.outbox.notices(session, 0).push(Notice::Lost);
        }
        peer.note_answered_below(batch.answered_below);
        for command in batch.commands {
            if let Command::Request(request, _) = command {
                peer.highest_request = peer.highest_request.max(request);
            }
            self.jobs.push_back(Job { task: Task::Command(session, command), progress: None });
        }
    }

    /// Returns what the consumers of nodes that are no longer members held.
    pub(crate) fn set_members(&mut self, is_member: impl Fn(NodeId) -> bool) {
        let left = self.peers.keys().filter(|node| !is_member(**node));
        self.jobs.extend(left.map(|node| Job { task: Task::NodeLeft(*node), progress: None }));
    }

    /// Looks for inbox records that nobody has announced, as when their sender died just after it committed them.
    pub(crate) fn scan_inbox(&mut self) {
        self.jobs.push_back(Job { task: Task::ScanInbox(None), progress: None });
    }

    /// Puts an inbox record's settlements ahead of the other jobs, one of which may be about to return those messages.
    pub(super) fn settle_next(&mut self, record: UniqueId, messages: Vec<(MessageId, bool)>) {
        self.jobs.push_front(Job { task: Task::SettleInboxRecord(record, messages), progress: None });
    }

    /// `false` if there was none.
    pub(super) fn do_next_job(&mut self) -> Step<bool> {
        if !self.jobs.is_empty() {
            self.commits.check_room()?;
        }
        let Some(Job { mut task, progress }) = self.jobs.pop_front() else { return Ok(false) };
        let mut progress = progress.map_or_else(Progress::default, |progress| *progress);
        let outcome = self.do_task(&mut task, &mut progress);
        if outcome.is_err() {
            self.jobs.push_front(Job { task, progress: Some(Box::new(progress)) });
        }
        outcome.map(|()| true)
    }

    fn do_task(&mut self, task: &mut Task, progress: &mut Progress) -> Step {
        match task {
            Task::Command(session, Command::Request(request, op)) => {
                let receipt = self.peers.get(&session.node).and_then(|peer| peer.receipt(*request)).cloned();
                let answer = match receipt {
                    Some(receipt) => Some(self.answer_again(session.node, op, receipt, progress)?),
                    None => self.carry_out(*session, *request, op, progress)?,
                };
                answer.into_iter().for_each(|answer| self.answer(*session, *request, answer));
            }
            Task::Command(session, Command::Credit(id, credit)) => {
                self.consumers.give_credit((session.node, *id), *credit)
            }
            Task::Command(session, Command::Suspend) => self.suspend(session.node)?,
            Task::Command(session, Command::Resume(consumers)) => self.resume(*session, consumers, progress)?,
            Task::NodeLeft(node) => self.forget_node(*node)?,
            Task::SettleInboxRecord(record, messages) => self.settle_inbox_record(*record, messages, progress)?,
            Task::ScanInbox(after) => {
                while let Some(last) = self.absorb(Read::InboxPage(*after))? {
                    *after = Some(last);
                    self.commits.hurry();
                }
            }
        }
        Ok(())
    }

    /// `None` if the answer comes later.
    fn carry_out(&mut self, session: Session, request: u64, op: &Op, progress: &mut Progress) -> Step<Option<Answer>> {
        let node = session.node;
        Ok(Some(match op {
            Op::Publish(entries) => {
                let outcomes = self.publish(entries);
                let receipt = self.keeps_receipts.then(|| Receipt::Published(outcomes.clone()));
                Answer { receipt, ..self.once_committed(Reply::Published(outcomes)) }
            }
            Op::Attach(id, rules) => {
                self.attach(session, *id, *rules).map_or_else(Answer::refused, |()| Answer::now(Reply::Done))
            }
            Op::Cancel(id) => {
                self.consumers.remove((node, *id));
                self.note_consumers_on(node);
                self.retire_if_due();
                Answer::now(self.lifetime.retired.map_or(Reply::Done, |_| Reply::Retired(self.ready().count)))
            }
            Op::Recall(id, most) => {
                let gate = self.consumers.get_mut((node, *id)).map_or(0, |consumer| consumer.gate);
                Answer::after(
                    self.commits.ahead(gate),
                    Reply::Count(self.consumers.take_credit((node, *id), *most).into()),
                )
            }
            Op::Settle(consumer, settlement, ids) => {
                self.settle(consumer.map(|id| (node, id)), *settlement, ids, progress)?;
                // Only the port waits for a consumer's settlement, so that one rides the next commit.
                self.counted(progress.count, consumer.is_none())
            }
            Op::Take(take) => return self.take(session, request, take, progress),
            Op::StopWaiting(waiting) => {
                self.stop_waiting(node, *waiting);
                Answer::now(Reply::Done)
            }
            Op::Claims(filter) => self.once_committed(Reply::Claims(self.list_claims(filter))),
            Op::Extend(ids, timeout_ms) => {
                self.extend_claims(ids, *timeout_ms, progress)?;
                self.counted(progress.count, true)
            }
            Op::Reclaim(reclaim) => {
                self.reclaim(reclaim, progress)?;
                progress.gate = self.commits.latest_number();
                self.taken(progress)
            }
            Op::Delete(ids) => {
                self.delete(ids, progress)?;
                self.counted(progress.count, true)
            }
            Op::Trim { keep, below } => {
                self.trim_oldest(*keep, *below, progress)?;
                self.counted(progress.count, true)
            }
            Op::Move { ids, to } => {
                self.move_to(*to, ids, progress)?;
                self.counted(progress.count, true)
            }
            Op::Peek { ids, max, only_ready } => {
                self.peek(ids, *max, *only_ready, progress)?;
                self.once_committed(Reply::Messages(std::mem::take(&mut progress.found), self.ready().count))
            }
            Op::Purge => {
                self.purge(progress)?;
                self.counted(progress.count, true)
            }
            Op::Inspect { as_use } => {
                if *as_use {
                    self.lifetime.used_at = self.now;
                }
                Answer::now(Reply::Stats(Box::new(self.stats())))
            }
            Op::Retire { if_unused, if_empty } => self
                .retire(*if_unused, *if_empty)
                .map_or_else(Answer::refused, |count| Answer::now(Reply::Retired(count))),
            Op::AbsorbWaiting => {
                self.absorb(Read::InboxPage(None))?;
                self.once_committed(Reply::Done)
            }
            Op::Absorb(record) => {
                self.absorb(Read::InboxRecord(*record))?;
                self.once_committed(Reply::Done)
            }
            Op::Fits(arriving, keys) if self.would_refuse(*arriving, keys) => Answer::refused(QueueError::Full),
            Op::Fits(..) => Answer::now(Reply::Done),
        }))
    }

    fn answer_again(&mut self, node: NodeId, op: &Op, receipt: Receipt, progress: &mut Progress) -> Step<Answer> {
        let reply = match (receipt, op) {
            (Receipt::Published(outcomes), _) => Reply::Published(outcomes),
            (Receipt::Count(count), _) => Reply::Count(count),
            (Receipt::Taken(ids), Op::Take(Take { hold: Hold::Consumer(holder), .. })) => {
                self.taken_again(Some((node, *holder)), &ids, progress)?
            }
            (Receipt::Taken(ids), _) => self.taken_again(None, &ids, progress)?,
        };
        Ok(self.once_committed(reply))
    }

    fn once_committed(&mut self, reply: Reply) -> Answer {
        Answer::after(self.commits.awaited(self.commits.latest_number()), reply)
    }

    fn counted(&mut self, count: u64, awaited: bool) -> Answer {
        let number = self.commits.latest_number();
        let commits_ahead = if awaited { self.commits.awaited(number) } else { self.commits.ahead(number) };
        let receipt = (self.keeps_receipts && count > 0).then_some(Receipt::Count(count));
        Answer { receipt, ..Answer::after(commits_ahead, Reply::Count(count)) }
    }

    pub(super) fn answer(&mut self, session: Session, request: u64, answer: Answer) {
        if let Some(receipt) = answer.receipt {
            self.keep_receipt(session.node, request, receipt);
        }
        self.outbox.notices(session, answer.commits_ahead).push(Notice::Reply(request, answer.reply));
    }
}
