//! [`Dedup`]: the ids of the messages that a queue has stored within its window.
//!
//! Each commit stores its new ids in a record. In memory they are in *generations*: hash tables that are filled one
//! after another and dropped whole, so that an id costs no timer and no list entry.

mod sieve;

use std::collections::VecDeque;
use std::ops::{Range, RangeInclusive};

use foldhash::HashMap;
use triq_storage::Batch;

use self::sieve::Sieve;
use super::blocked::{Blocked, Read, Step};
use super::commit::Commits;
use super::records::DedupHead;
use crate::model::ids::MessageId;
use crate::model::marks::DedupId;
use crate::model::options::{DedupRules, ExtendedRules};
use crate::model::time::Timestamp;
use crate::store::layout::{self, QueueKeys};

/// What a table of 2^20 slots holds without growing.
const GENERATION_IDS_MAX: u64 = 7 << 17;
/// A smaller table is quick to ask, and not worth the memory of a [`Sieve`].
const SIEVED_IDS_MIN: usize = 1 << 19;
/// A generation takes at most this share of a queue's ids, and of its window. Memory is over by no more than that.
const GENERATIONS_MIN: u64 = 8;
/// Keeps a record within one stored value.
const RECORD_IDS_MAX: usize = 4000;
const STORED_ID_BYTES: usize = 24;

/// When its ids came, and each with that of its message, as the distance from the one before.
pub(crate) type DedupRecord = (RangeInclusive<Timestamp>, Vec<(DedupId, u64)>);

/// When a message came that came within `span`. Its id tells that, unless a sender has chosen the stream's ids.
fn arrival(message: MessageId, span: &RangeInclusive<Timestamp>) -> Timestamp {
    Some(message.time()).filter(|time| span.contains(time)).unwrap_or(*span.end())
}

struct Generation {
    /// The message's id is in bytes, so that an entry needs no padding.
    ids: HashMap<DedupId, [u8; 8]>,
    began: Timestamp,
    newest: Timestamp,
    /// No earlier record has any of its ids.
    first_record: u64,
    /// Its bit in the sieve, once it is full and if it is large.
    bit: Option<u16>,
}

pub(crate) struct Dedup {
    keys: QueueKeys,
    head: DedupHead,
    unread: Range<u64>,
    /// Oldest first.
    generations: VecDeque<Generation>,
    sieve: Sieve,
    unstored: Vec<(DedupId, MessageId)>,
    unstored_since: Timestamp,
}

impl Dedup {
    pub(super) fn open(keys: QueueKeys, head: Option<DedupHead>) -> Self {
        let head = head.unwrap_or_default();
        Self {
            keys,
            unread: head.records.clone(),
            head,
            generations: VecDeque::new(),
            sieve: Sieve::default(),
            unstored: Vec::new(),
            unstored_since: Timestamp::default(),
        }
    }

    pub(super) fn len(&self) -> u64 {
        self.generations.iter().map(|generation| generation.ids.len() as u64).sum()
    }

    /// When the oldest ids are all out of the window.
    pub(super) fn deadline(&self, rules: &ExtendedRules) -> Option<Timestamp> {
        let unread = (!self.unread.is_empty()).then_some(self.head.newest);
        let newest = unread.or(self.generations.front().map(|oldest| oldest.newest))?;
        Some(newest.plus(rules.dedup_window_ms().unwrap_or(0)))
    }

    /// Forgets what is out of the window, and blocks until the rest has been read.
    pub(super) fn recover(&mut self, rules: &ExtendedRules, now: Timestamp, commits: &mut Commits) -> Step {
        let ids_max = rules.dedup.as_ref().map_or(0, |dedup| dedup.ids_max);
        let kept_from = self.head.records.start;
        while let Some(deadline) = self.deadline(rules) {
            let has_enough = |oldest: &Generation| self.len() - oldest.ids.len() as u64 >= ids_max;
            match self.unread.is_empty() {
                false if deadline > now && ids_max > 0 => {
                    return Err(Blocked::Read(Read::DedupIds(self.unread.clone())));
                }
                false => (self.unread, self.generations, self.sieve) = Default::default(),
                true if deadline > now && !self.generations.front().is_some_and(has_enough) => break,
                true => self
                    .generations
                    .pop_front()
                    .and_then(|it| it.bit)
                    .into_iter()
                    .for_each(|bit| self.sieve.remove(bit)),
            }
            self.head.records.start = self.generations.front().map_or(self.head.records.end, |it| it.first_record);
        }
        if kept_from < self.head.records.start {
            let key = |record| self.keys.dedup_ids(record).into();
            commits.own().delete_range(key(kept_from)..key(self.head.records.start));
        }
        if self.generations.is_empty() {
            self.unstored.clear();
        }
        Ok(())
    }

    pub(super) fn fill(&mut self, records: Vec<(u64, DedupRecord)>, next: u64, rules: &ExtendedRules) {
        self.unread.start = next;
        let Some(rules) = &rules.dedup else { return };
        for (number, (span, record)) in records {
            let mut message = MessageId::MIN;
            for (id, step) in record {
                message = MessageId(message.0.saturating_add(step));
                self.insert((id, message), arrival(message, &span), number, rules);
            }
        }
    }

    /// The id of the message that was stored with `id` within the window.
    pub(super) fn find(&self, id: &DedupId, rules: &ExtendedRules, now: Timestamp) -> Option<MessageId> {
        let bits = self.sieve.candidates(id);
        let mut candidates = self.generations.iter().rev().filter(|it| it.bit.is_none_or(|bit| bits & bit != 0));
        let (first, generation) = candidates.find_map(|it| Some((it.ids.get(id)?, it)))?;
        let first = MessageId(u64::from_le_bytes(*first));
        let came = arrival(first, &(generation.began..=generation.newest));
        (came.plus(rules.dedup_window_ms().unwrap_or(0)) > now).then_some(first)
    }

    /// Stores an id with the next commit, which is the one that stores its message.
    pub(super) fn remember(
        &mut self,
        ids: (DedupId, MessageId),
        now: Timestamp,
        rules: &ExtendedRules,
        commits: &mut Commits,
    ) {
        if let Some(rules) = &rules.dedup {
            self.insert(ids, now, self.head.records.end, rules);
            if self.unstored.is_empty() {
                self.unstored_since = now;
            }
            self.unstored.push(ids);
            self.head.newest = now;
            commits.charge(STORED_ID_BYTES);
        }
    }

    fn insert(&mut self, (id, message): (DedupId, MessageId), time: Timestamp, record: u64, rules: &DedupRules) {
        let ids_max = (rules.ids_max / GENERATIONS_MIN).clamp(1, GENERATION_IDS_MAX);
        let has_room = |newest: &&mut Generation| {
            (newest.ids.len() as u64) < ids_max && time.ms_since(newest.began) <= rules.window_ms / GENERATIONS_MIN
        };
        let generation = match self.generations.back_mut().filter(has_room) {
            Some(newest) => newest,
            None => {
                let full = self.generations.back_mut().filter(|full| full.ids.len() >= SIEVED_IDS_MIN);
                // One that follows a large one would otherwise grow to its size step by step.
                let ids =
                    HashMap::with_capacity_and_hasher(full.as_ref().map_or(0, |full| full.ids.len()), <_>::default());
                full.into_iter().for_each(|full| full.bit = self.sieve.add(full.ids.keys()));
                self.generations.push_back_mut(Generation {
                    ids,
                    began: time,
                    newest: time,
                    first_record: record,
                    bit: None,
                })
            }
        };
        generation.ids.insert(id, message.0.to_le_bytes());
        generation.newest = generation.newest.max(time);
    }

    pub(super) fn write_changes(&mut self, batch: &mut Batch) -> Option<DedupHead> {
        for ids in std::mem::take(&mut self.unstored).chunks(RECORD_IDS_MAX) {
            let mut previous = 0;
            let steps = ids.iter().map(|(id, message)| (*id, message.0 - std::mem::replace(&mut previous, message.0)));
            let record: DedupRecord = (self.unstored_since..=self.head.newest, steps.collect());
            batch.put(self.keys.dedup_ids(self.head.records.end), layout::encode_sized(&record, 16 * ids.len()));
            self.head.records.end += 1;
        }
        (!self.head.records.is_empty()).then(|| self.head.clone())
    }
}
