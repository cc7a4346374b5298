//! The jobs that bring messages in: from a publisher, and from the inbox.

use crate::model::command::{PublishedRun, Reply, Settlement};
use crate::model::entry::Entry;
use crate::model::ids::{MessageId, NodeId, UniqueId};
use crate::queue::blocked::{Read, Step};
use crate::queue::inbox::InboxPage;
use crate::queue::notices::Response;
use crate::queue::records::{Admission, InboxRecord, Receipt};
use crate::queue::rules::{admission, settlement};
use crate::queue::state::QueueState;

#[derive(Default)]
pub(super) struct PublishJob {
    /// What became of the messages so far.
    runs: Vec<PublishedRun>,
}

impl PublishJob {
    pub(super) fn run(
        &mut self,
        queue: &mut QueueState,
        node: NodeId,
        request: u64,
        entries: &[Entry],
    ) -> Step<Response> {
        match queue.callers.receipt(node, request) {
            Some(Receipt::Published(runs)) => self.runs.clone_from(runs),
            _ => self.runs.reserve_exact(1),
        }
        let before = self.done();
        let result = self.admit(queue, entries.get(before..).unwrap_or_default());
        // If the job has blocked, the receipt tells the next owner where to go on.
        if queue.callers.keeps_receipts() && self.done() > before {
            queue.callers.keep_receipt(node, request, Receipt::Published(self.runs.clone()), &mut queue.commits);
        }
        result.map(|()| queue.once_committed(Reply::Published(std::mem::take(&mut self.runs))))
    }

    fn done(&self) -> usize {
        self.runs.iter().map(|run| run.count as usize).sum()
    }

    fn admit(&mut self, queue: &mut QueueState, entries: &[Entry]) -> Step {
        for entry in entries {
            let verdict = admission::admit(queue, entry, Admission::Offered)?;
            match self.runs.last_mut() {
                Some(run) if run.first.map(|first| MessageId(first.0 + u64::from(run.count))) == verdict => {
                    run.count += 1
                }
                _ => self.runs.push(PublishedRun { count: 1, first: verdict }),
            }
        }
        Ok(())
    }
}

/// Takes in what one read of the inbox finds.
#[derive(Default)]
pub(super) struct AbsorbJob {
    /// `None` until it has been read.
    page: Option<InboxPage>,
    /// How many settlements of the next record are done.
    settled: usize,
    admitted: Vec<MessageId>,
}

impl AbsorbJob {
    /// Takes in one record, and returns the ids of the messages that were admitted from it.
    pub(super) fn run_for_ids(&mut self, queue: &mut QueueState, record: UniqueId) -> Step<Vec<MessageId>> {
        self.run(queue, Read::InboxRecord(record))?;
        Ok(std::mem::take(&mut self.admitted))
    }

    /// Returns the id of the last record that was read.
    pub(super) fn run(&mut self, queue: &mut QueueState, read: Read) -> Step<Option<UniqueId>> {
        let InboxPage { last, records } = match &mut self.page {
            Some(page) => page,
            unread => unread.insert(queue.inbox.fetch(read)?),
        };
        while let Some((id, record)) = records.last_mut() {
            queue.commits.reserve(())?;
            let ids = &mut self.admitted;
            match record {
                InboxRecord::Offered(entries) => admit_record(queue, *id, entries, Admission::Offered, ids)?,
                InboxRecord::Admitted(entries) => admit_record(queue, *id, entries, Admission::Admitted, ids)?,
                InboxRecord::Refused(entries) => admit_record(queue, *id, entries, Admission::Refused, ids)?,
                InboxRecord::Settled(messages) => settle_record(queue, *id, messages, &mut self.settled)?,
            }
            records.pop();
        }
        Ok(*last)
    }
}

/// Every commit leaves in the stored record exactly the messages that it does not store in the queue.
fn admit_record(
    queue: &mut QueueState,
    id: UniqueId,
    entries: &mut Vec<Entry>,
    admission: Admission,
    admitted: &mut Vec<MessageId>,
) -> Step {
    for taken in 0..entries.len() {
        // The sender is not waiting for the verdict. A refusal is counted all the same.
        match admission::admit(queue, &entries[taken], admission) {
            Ok(verdict) => admitted.extend(verdict),
            Err(blocked) => {
                if taken > 0 {
                    queue.inbox.shorten(id, admission, entries, taken, &mut queue.commits);
                }
                return Err(blocked);
            }
        }
    }
    queue.inbox.delete(id, entries, &mut queue.commits);
    Ok(())
}

/// The record is deleted with the last of its settlements. Ids are never used again, so repeating one is harmless.
fn settle_record(queue: &mut QueueState, id: UniqueId, messages: &[(MessageId, bool)], done: &mut usize) -> Step {
    while let Some(&(message, is_rejected)) = messages.get(*done) {
        // Nothing is acknowledged out of a stream, which the queue may have become since.
        if !queue.extended.is_stream
            && let Some(at) = queue.backlog.find(message)?
        {
            settlement::end_delivery(queue, at, if is_rejected { Settlement::Reject } else { Settlement::Ack })?;
        }
        *done += 1;
    }
    *done = 0;
    queue.inbox.delete(id, &[], &mut queue.commits);
    Ok(())
}

/// Takes in the whole inbox, page by page.
#[derive(Default)]
pub(super) struct InboxScanJob {
    after: Option<UniqueId>,
    page: AbsorbJob,
}

impl InboxScanJob {
    pub(super) fn run(&mut self, queue: &mut QueueState) -> Step {
        while let Some(last) = self.page.run(queue, Read::InboxPage(self.after))? {
            *self = Self { after: Some(last), page: AbsorbJob::default() };
            queue.commits.hurry();
        }
        Ok(())
    }
}
