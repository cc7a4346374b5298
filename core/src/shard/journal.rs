//! [`Journal`]: the shard's latest messages and acknowledgements, with one record for each commit.

use std::collections::VecDeque;
use std::sync::Arc;

use triq_storage::Batch;

use super::records::{CopyStep, JournalRecord};
use super::sessions::Sessions;
use crate::model::entry::Content;
use crate::model::ids::UniqueId;
use crate::model::shard::{Collected, Slot, content_weight};
use crate::store::shard_keys::ShardKeys;
use crate::store::{blob, layout, parts};

/// A record is spilled at this age, by when a connected session has mostly finished with its messages.
const SPILL_AFTER_MS: u64 = 1000;
/// Records that fall due within this time of each other are spilled by one commit.
const SPILL_TOGETHER_MS: u64 = 250;
/// Past this weight records are spilled whatever their age, and past twice this no message is taken in.
const WEIGHT_MAX: usize = 512 << 10;
/// What a message weighs for each of its sessions.
const COPY_WEIGHT: usize = 32;
/// The most that a session adds to a record, for a message and for a floor.
const COPY_BYTES: usize = 16;
const FLOOR_BYTES: usize = 26;

/// A stored record, as far as spilling needs it.
struct Sealed {
    number: u64,
    parts: u16,
    sealed_at_ms: u64,
    /// The numbers of its messages start here, and end before `messages_end`.
    messages_start: u64,
    messages_end: u64,
    /// Its sessions that have yet to be spilled.
    slots: VecDeque<Slot>,
    /// Each with its message's number.
    blobs: Vec<(u64, UniqueId)>,
    weight: usize,
}

pub(super) struct Journal {
    keys: ShardKeys,
    sealed: VecDeque<Sealed>,
    next_record: u64,
    next_message: u64,
    /// The number of the first message that the next commit has.
    first_unsealed: u64,
    unsealed: JournalRecord,
    /// The sessions whose floors have moved, some of them more than once.
    moved: Vec<Slot>,
    /// Of all records and of the unsealed messages.
    weight: usize,
}

fn weight_of(message: &Collected, sessions: usize) -> usize {
    content_weight(&message.content) + sessions * COPY_WEIGHT
}

/// The slot and the position of a message in each of its sessions.
pub(super) fn copies(message: &Collected, steps: &[CopyStep]) -> impl Iterator<Item = (Slot, u64)> {
    let number = message.number;
    steps.iter().scan((0, 0), move |(slot, behind): &mut (Slot, u64), (step, change)| {
        (*slot, *behind) = (slot.wrapping_add(*step), *behind ^ change);
        Some((*slot, number.wrapping_sub(*behind)))
    })
}

impl Journal {
    pub(super) fn new(keys: ShardKeys, next_message: u64) -> Self {
        Self {
            keys,
            sealed: VecDeque::new(),
            next_record: 0,
            next_message,
            first_unsealed: next_message,
            unsealed: JournalRecord::default(),
            moved: Vec::new(),
            weight: 0,
        }
    }

    /// No session has a position above this.
    pub(super) fn next_message(&self) -> u64 {
        self.next_message
    }

    /// The messages before this number are committed, or in the commit that is being made.
    pub(super) fn first_unsealed(&self) -> u64 {
        self.first_unsealed
    }

    pub(super) fn oldest_message(&self) -> u64 {
        self.sealed.front().map_or(self.first_unsealed, |record| record.messages_start)
    }

    pub(super) fn draw_number(&mut self) -> u64 {
        self.next_message += 1;
        self.next_message - 1
    }

    pub(super) fn has_new_messages(&self) -> bool {
        !self.unsealed.messages.is_empty()
    }

    pub(super) fn has_new_floors(&self) -> bool {
        !self.moved.is_empty()
    }

    pub(super) fn is_full(&self) -> bool {
        self.weight > 2 * WEIGHT_MAX
    }

    /// Takes a message with its slots, in rising order, and its position in each. Returns the most that this and
    /// their floors add to the commit.
    pub(super) fn add(&mut self, message: Arc<Collected>, copies: &[(Slot, u64)]) -> usize {
        let mut last = (0, 0);
        let steps = copies.iter().map(|(slot, position)| {
            let (slot_before, behind_before) = std::mem::replace(&mut last, (*slot, message.number - position));
            (slot - slot_before, last.1 ^ behind_before)
        });
        let (steps, bytes) = (steps.collect(), content_weight(&message.content));
        self.weight += weight_of(&message, copies.len());
        self.unsealed.messages.push((message, steps));
        bytes + copies.len() * (COPY_BYTES + FLOOR_BYTES)
    }

    pub(super) fn note_floor(&mut self, slot: Slot) {
        self.moved.push(slot);
    }

    pub(super) fn seal(&mut self, batch: &mut Batch, now_ms: u64, sessions: &mut Sessions) {
        let (mut record, mut moved) = (std::mem::take(&mut self.unsealed), std::mem::take(&mut self.moved));
        moved.sort_unstable();
        moved.dedup();
        let floor = |slot| sessions.get(slot).map(|it| (slot, it.backlog.floor(), it.backlog.dropped()));
        record.floors = moved.into_iter().filter_map(floor).collect();
        record.messages_start = std::mem::replace(&mut self.first_unsealed, self.next_message);
        if record.messages.is_empty() && record.floors.is_empty() {
            return;
        }
        let weight = record.messages.iter().map(|(message, steps)| weight_of(message, steps.len())).sum();
        self.weight -= weight;
        let key = self.keys.journal().number(self.next_record);
        let parts = parts::put(batch, &key, &layout::encode_sized(&record, weight));
        self.keep(self.next_record, parts, &record, now_ms);
        for (message, blob) in self.sealed.back().into_iter().flat_map(|sealed| &sealed.blobs) {
            blob::hold(batch, *blob, &self.keys.journal_hold(*message));
        }
    }

    /// Notes a record that is stored.
    pub(super) fn keep(&mut self, number: u64, parts: u16, record: &JournalRecord, sealed_at_ms: u64) {
        let (mut slots, mut blobs) = (Vec::from_iter(record.floors.iter().map(|(slot, ..)| *slot)), Vec::new());
        let mut weight = size_of::<Sealed>() + slots.len() * FLOOR_BYTES;
        for (message, steps) in &record.messages {
            slots.extend(copies(message, steps).map(|(slot, _)| slot));
            weight += weight_of(message, steps.len());
            if let Content::Blob(blob) = message.content {
                blobs.push((message.number, blob.id));
            }
        }
        slots.sort_unstable();
        slots.dedup();
        slots.shrink_to_fit();
        let slots = slots.into();
        let messages_start = record.messages_start;
        let messages_end = record.messages.last().map_or(messages_start, |(last, _)| last.number + 1);
        self.sealed.push_back(Sealed {
            number,
            parts,
            sealed_at_ms,
            messages_start,
            messages_end,
            slots,
            blobs,
            weight,
        });
        (self.weight, self.next_record) = (self.weight + weight, number + 1);
    }

    pub(super) fn spill_at_ms(&self) -> Option<u64> {
        let oldest = self.sealed.front()?;
        Some(if self.weight > WEIGHT_MAX { 0 } else { oldest.sealed_at_ms + SPILL_AFTER_MS + SPILL_TOGETHER_MS })
    }

    /// How many records are due to be spilled, and the number at which their messages end.
    pub(super) fn due(&self, now_ms: u64) -> Option<(usize, u64)> {
        self.spill_at_ms().filter(|at| *at <= now_ms)?;
        let mut excess = if self.weight > WEIGHT_MAX { self.weight - WEIGHT_MAX / 2 } else { 0 };
        let due = self.sealed.iter().take_while(|record| {
            let is_due = excess > 0 || record.sealed_at_ms + SPILL_AFTER_MS <= now_ms;
            excess = excess.saturating_sub(record.weight);
            is_due
        });
        due.enumerate().last().map(|(place, record)| (place + 1, record.messages_end))
    }

    /// The next session that the oldest record has to have spilled.
    pub(super) fn next_to_spill(&self) -> Option<Slot> {
        self.sealed.front()?.slots.front().copied()
    }

    /// Sessions take turns, a pack at a time, so that one commit changes a shared message's count for many of them.
    pub(super) fn end_turn(&mut self, is_done: bool) {
        if let Some(Sealed { slots, .. }) = self.sealed.front_mut() {
            let slot = slots.pop_front();
            slots.extend(slot.filter(|_| !is_done));
        }
    }

    /// For when none of its sessions is left to spill.
    pub(super) fn delete_oldest(&mut self, batch: &mut Batch) {
        let Some(oldest) = self.sealed.pop_front() else { return };
        self.weight -= oldest.weight;
        parts::delete(batch, &self.keys.journal().number(oldest.number), oldest.parts);
        for (message, blob) in oldest.blobs {
            blob::release(batch, blob, &self.keys.journal_hold(message));
        }
        if self.sealed.is_empty() {
            self.sealed = VecDeque::new();
        }
    }
}
