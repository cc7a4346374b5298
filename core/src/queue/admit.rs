//! Taking messages in, from publishers and from the inbox: keys, last values and the refusing length limits.

use std::collections::BTreeSet;

use super::pack::State;
use super::paging::Read;
use super::records::{Admission, InboxRecord};
use super::{At, Queue, Stall, Step};
use crate::model::command::{Outcome, Refusal};
use crate::model::entry::{Entry, Key};
use crate::model::ids::{MessageId, UniqueId};
use crate::model::spec::Overflow;
use crate::model::stats::{Reason, Tally};
use crate::store::blob;

#[derive(Default)]
pub(super) struct Inbox {
    /// What the last read found.
    pub fetched: Option<Vec<(UniqueId, InboxRecord)>>,
    /// Records that are taken in but still stored: until the next commit lands, and until the one in flight does.
    absorbed: [BTreeSet<UniqueId>; 2],
}

impl Inbox {
    pub(super) fn commit_taken(&mut self) {
        self.absorbed.swap(0, 1);
    }

    pub(super) fn commit_landed(&mut self) {
        // A read from before this commit may show inbox records that it deleted.
        self.fetched = None;
        self.absorbed[1].clear();
    }
}

impl Queue {
    pub(super) fn publish(&mut self, entries: &[Entry]) -> Vec<Outcome> {
        let mut outcomes: Vec<Outcome> = Vec::with_capacity(1);
        for entry in entries {
            let outcome = self.admit(entry.clone(), Admission::Offered);
            let continues = |run: &Outcome| run.first.map(|first| MessageId(first.0 + u64::from(run.count))) == outcome;
            match outcomes.last_mut() {
                Some(run) if continues(run) => run.count += 1,
                _ => outcomes.push(Outcome { count: 1, first: outcome }),
            }
        }
        outcomes
    }

    /// Whether a length limit would refuse these messages, which replace those with their keys.
    pub(super) fn would_refuse(&self, arriving: Tally, keys: &[Key]) -> bool {
        if self.rules.overflow == Overflow::DropHead {
            return false;
        }
        let older = keys.iter().filter_map(|key| self.latest_with(key)).map(|at| self.slot(at));
        let replaced = older.filter(|slot| slot.marks.state == State::Ready).map(|slot| Tally::one(slot.entry.bytes));
        replaced
            .fold(self.ready(), Tally::minus)
            .plus(arriving)
            .exceeds(self.rules.max_length, self.rules.max_length_bytes)
    }

    fn latest_with(&self, key: &Key) -> Option<At> {
        self.latest.get(key).and_then(|(priority, id)| self.find_in_log(usize::from(*priority), *id))
    }

    fn admit(&mut self, entry: Entry, admission: Admission) -> Result<MessageId, Refusal> {
        self.totals.counters.arrived += 1;
        if entry.lacks_key(&self.rules) {
            return self.refuse(Reason::NoKey, Refusal::NoKey);
        }
        let is_refused = match admission {
            Admission::Offered => self.would_refuse(Tally::one(entry.bytes), entry.key.as_slice()),
            decided => decided == Admission::Refused,
        };
        if is_refused {
            if self.rules.overflow == Overflow::RejectPublishDlx {
                self.dead_letter(entry, Reason::MaxLength);
            }
            return self.refuse(Reason::Refused, Refusal::Full);
        }
        if let Some(older) = entry.key.and_then(|key| self.latest_with(&key)) {
            self.supersede(older);
        }
        let at = self.append(entry);
        let id = self.slot(at).id;
        // Offering it now is what lets a waiting consumer have a message that a TTL or length of 0 would remove.
        // A waiting take is otherwise left to dispatch, which can give it the whole batch.
        if self.ready().count == 1 && (self.consumers.attached() > 0 || self.is_expired(at)) {
            self.offer(at);
        }
        if self.rules.trigger.is_some() {
            self.upkeep.trigger_at.get_or_insert(self.now.plus(self.rules.trigger_window_ms));
        }
        Ok(id)
    }

    fn refuse(&mut self, reason: Reason, refusal: Refusal) -> Result<MessageId, Refusal> {
        self.totals.counters.count_removed(reason, 1);
        self.commits.charge(0);
        Err(refusal)
    }

    fn supersede(&mut self, older: At) {
        if self.slot(older).marks.state.is_held() {
            self.marks_mut(older).stale = true;
        } else {
            self.remove(older, Reason::Superseded);
        }
    }

    /// Takes in what `read` finds in the inbox, and returns the id of the last inbox record.
    pub(super) fn absorb(&mut self, read: Read) -> Step<Option<UniqueId>> {
        let records = self.inbox.fetched.take().ok_or(Stall::Read(read))?;
        let last = records.last().map(|(id, _)| *id);
        for (id, record) in records {
            match record {
                InboxRecord::Offered(entries) => self.admit_inbox_record(id, entries, Admission::Offered),
                InboxRecord::Admitted(entries) => self.admit_inbox_record(id, entries, Admission::Admitted),
                InboxRecord::Refused(entries) => self.admit_inbox_record(id, entries, Admission::Refused),
                InboxRecord::Settled(messages) => self.settle_next(id, messages),
            }
        }
        Ok(last)
    }

    fn admit_inbox_record(&mut self, id: UniqueId, entries: Vec<Entry>, admission: Admission) {
        if self.inbox.absorbed[1].contains(&id) || !self.inbox.absorbed[0].insert(id) {
            return;
        }
        self.commits.shared().delete(self.keys.inbox().unique(id));
        for (place, entry) in entries.into_iter().enumerate() {
            if let Some(blob) = entry.blob() {
                blob::release(self.commits.shared(), blob.id, &self.keys.inbox_hold(id, place));
            }
            // The sender is not waiting for the outcome. A refusal is counted all the same.
            let _ = self.admit(entry, admission);
        }
    }
}
