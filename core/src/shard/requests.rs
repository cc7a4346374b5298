//! [`Requests`]: what a shard has been asked, carried out in order and exactly once, over as many commits as it takes.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::records::{InboxRecord, Source};
use super::{Round, Shard};
use crate::model::entry::Content;
use crate::model::ids::{NodeId, UniqueId};
use crate::model::shard::{Arrival, ShardError, ShardNotice, ShardReply, ShardRequest};
use crate::store::{blob, parts};

/// How far ahead inbox records are read.
const READ_AHEAD: usize = 64;

struct Job {
    /// Who waits for the answer, and the request's number.
    caller: Option<(NodeId, u64)>,
    request: Arc<ShardRequest>,
    is_repeat: bool,
    /// How many sessions took each of its messages so far.
    reached: Vec<u32>,
    record: Fetched,
}

/// The inbox record that a job takes in.
enum Fetched {
    NotYet,
    Gone,
    /// With the number of its parts.
    Found(Box<InboxRecord>, u16),
}

#[derive(Default)]
pub(super) struct Requests {
    jobs: VecDeque<Job>,
    /// The number of each node's last request that has a job, and of the last that was carried out.
    accepted: BTreeMap<NodeId, u64>,
    applied: BTreeMap<NodeId, u64>,
    begun: BTreeMap<Source, usize>,
}

impl Job {
    fn unread_record(&self) -> Option<UniqueId> {
        match (&*self.request, &self.record) {
            (ShardRequest::Absorb(id), Fetched::NotYet) => Some(*id),
            _ => None,
        }
    }
}

impl Requests {
    pub(super) fn restore(applied: BTreeMap<NodeId, u64>, begun: BTreeMap<Source, usize>) -> Self {
        Self { jobs: VecDeque::new(), accepted: applied.clone(), applied, begun }
    }

    pub(super) fn progress(&self) -> (BTreeMap<NodeId, u64>, BTreeMap<Source, usize>) {
        (self.applied.clone(), self.begun.clone())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    pub(super) fn accept(&mut self, from: NodeId, number: u64, previous: u64, request: Arc<ShardRequest>) {
        let accepted = self.accepted.entry(from).or_default();
        // One before it was lost with a link. The sender sends both again when it hears of the next link.
        if previous > *accepted {
            return;
        }
        let is_repeat = number <= *accepted;
        *accepted = number.max(*accepted);
        self.push(Some((from, number)), request, is_repeat);
    }

    fn push(&mut self, caller: Option<(NodeId, u64)>, request: Arc<ShardRequest>, is_repeat: bool) {
        self.jobs.push_back(Job { caller, request, is_repeat, reached: Vec::new(), record: Fetched::NotYet });
    }

    pub(super) fn follow_members(&mut self, members: &[NodeId]) {
        self.accepted.retain(|node, _| members.contains(node));
        self.applied.retain(|node, _| members.contains(node));
        self.begun.retain(|source, _| !matches!(source, Source::Request(node, _) if !members.contains(node)));
    }

    fn mark_applied(&mut self, from: NodeId, number: u64) {
        let applied = self.applied.entry(from).or_default();
        *applied = number.max(*applied);
        self.begun.retain(|source, _| !matches!(source, Source::Request(node, it) if *node == from && *it <= number));
    }
}

impl Shard {
    /// For an inbox record that the driver has found, and that nobody may announce.
    pub(crate) fn absorb(&mut self, record: UniqueId) {
        self.requests.push(None, Arc::new(ShardRequest::Absorb(record)), false);
    }

    /// Call it between rounds, and [`Self::supply_record`] for each.
    pub(crate) fn wanted_records(&self) -> Vec<UniqueId> {
        self.requests.jobs.iter().take(READ_AHEAD).filter_map(Job::unread_record).collect()
    }

    /// With the number of its parts. `None` if it has been taken in already.
    pub(crate) fn supply_record(&mut self, id: UniqueId, record: Option<(InboxRecord, u16)>) {
        if let Some(job) = self.requests.jobs.iter_mut().find(|job| job.unread_record() == Some(id)) {
            job.record = record.map_or(Fetched::Gone, |(record, parts)| Fetched::Found(Box::new(record), parts));
        }
    }

    pub(super) fn serve_requests(&mut self, round: &mut Round) {
        while self.writes.has_room(round.commit_bytes)
            && let Some(mut job) = self.requests.jobs.pop_front()
        {
            // An evicted node's clients have gone, and nothing would close a session that one of them opened now.
            if job.caller.is_some_and(|(node, _)| !round.members.contains(&node)) {
                continue;
            }
            let Some(answer) = self.work_on(&mut job, round) else { return self.requests.jobs.push_front(job) };
            if let Some((from, number)) = job.caller {
                self.requests.mark_applied(from, number);
                self.effects.notices.push((from, ShardNotice::Answer(number, answer)));
            }
        }
        if self.requests.jobs.is_empty() {
            self.requests.jobs.shrink_to(READ_AHEAD);
        }
    }

    /// `None` if the job has to wait for another round.
    fn work_on(&mut self, job: &mut Job, round: &mut Round) -> Option<Result<ShardReply, ShardError>> {
        Some(match &*job.request.clone() {
            // Whether anyone took them is not stored. Saying so cannot make a publisher lose a message.
            ShardRequest::Publish { arrivals, .. } if job.is_repeat => {
                Ok(ShardReply::Collected(vec![1; arrivals.len()]))
            }
            ShardRequest::Publish { vhost, arrivals } => {
                let source = job.caller.map(|(node, number)| Source::Request(node, number))?;
                self.collect_all(source, vhost, arrivals, &mut job.reached, round)?;
                Ok(ShardReply::Collected(std::mem::take(&mut job.reached)))
            }
            ShardRequest::Absorb(id) => self.take_in(*id, job, round).map(|()| Ok(ShardReply::Done))?,
            ShardRequest::Open(opening) => self.open(opening, job.is_repeat, round),
            ShardRequest::Subscribe(tenure, changes) => self.subscribe(*tenure, changes),
            ShardRequest::KeepRecords(tenure) => self.keep_records(*tenure),
            ShardRequest::Close(leaving) => self.close(leaving, round),
            // The name may have another session by now.
            ShardRequest::End(_) if job.is_repeat => Ok(ShardReply::Done),
            ShardRequest::End(name) => Ok(match self.sessions.named(name) {
                Some((slot, _)) => {
                    self.end(slot, round);
                    ShardReply::Done
                }
                None => ShardReply::NoSession,
            }),
            ShardRequest::Inspect(name) => Ok(self.inspect(name, round.now)),
            ShardRequest::Count(vhost) => Ok(ShardReply::Number(self.sessions.count_in(vhost.as_bytes()))),
            // The importer starts again, since the positions that they got are not known.
            ShardRequest::Append(..) if job.is_repeat => Err(ShardError::Unavailable),
            ShardRequest::Append(..) if self.journal.is_full() => return None,
            ShardRequest::Append(tenure, messages) => {
                let first = self.sessions.held(*tenure).map(|session| session.backlog.next());
                for (arrived, content) in messages.iter().filter(|_| first.is_some()) {
                    self.append(&[tenure.slot], *arrived, content.clone());
                }
                first.map(ShardReply::Number).ok_or(ShardError::TakenOver)
            }
            ShardRequest::FinishImport(tenure, imported) => self.finish_import(*tenure, imported),
        })
    }

    /// `None` if the commit or the journal was full before the last.
    fn collect_all(
        &mut self,
        source: Source,
        vhost: &str,
        arrivals: &[Arrival],
        reached: &mut Vec<u32>,
        round: &Round,
    ) -> Option<()> {
        // An earlier owner may have taken in the first few.
        reached.resize(self.requests.begun.remove(&source).unwrap_or(0).max(reached.len()), 1);
        while let Some(arrival) = arrivals.get(reached.len()) {
            if self.journal.is_full() || !self.writes.has_room(round.commit_bytes) {
                self.requests.begun.insert(source, reached.len());
                return None;
            }
            reached.push(self.collect(vhost, arrival, round));
        }
        Some(())
    }

    fn take_in(&mut self, id: UniqueId, job: &mut Job, round: &Round) -> Option<()> {
        let (record, parts) = match &job.record {
            Fetched::NotYet => return None,
            Fetched::Gone => return Some(()),
            Fetched::Found(record, parts) => (record, *parts),
        };
        self.collect_all(Source::Inbox(id), &record.vhost, &record.arrivals, &mut job.reached, round)?;
        parts::delete(&mut self.writes.batch, &self.keys.inbox().unique(id), parts);
        for (place, arrival) in record.arrivals.iter().enumerate() {
            if let Content::Blob(blob) = arrival.content {
                blob::release(&mut self.writes.batch, blob.id, &self.keys.inbox_hold(id, place));
            }
        }
        // It can be both announced and found.
        for other in self.requests.jobs.iter_mut().take(READ_AHEAD) {
            if matches!(*other.request, ShardRequest::Absorb(same) if same == id) {
                other.record = Fetched::Gone;
            }
        }
        Some(())
    }
}
