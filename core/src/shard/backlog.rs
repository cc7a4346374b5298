//! [`Backlog`]: the messages of one session, which have consecutive positions. The newest are in memory.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::records::{BacklogRecord, Lapses};
use crate::model::shard::{Collected, Run, content_weight};
use crate::model::time::Timestamp;

/// What one delivery takes from memory, so that a frame between nodes stays small.
const RUN_BYTES: usize = 256 << 10;
/// Further messages that expire join the last run.
const LAPSES_MAX: usize = 8;

pub(super) struct Backlog {
    /// All before this position are finished or dropped.
    floor: u64,
    next: u64,
    /// Those just before `next`, which are in the journal and not yet in a pack.
    recent: VecDeque<Arc<Collected>>,
    /// The positions of the session's packs. Those before `floor` wait to be cleared.
    packed: Range<u64>,
    dropped: u64,
    lapses: Lapses,
    /// Whether the session's record has to be written before the journal forgets a change.
    is_stale: bool,
}

impl Backlog {
    pub(super) fn starting_at(position: u64) -> Self {
        Self::restore(BacklogRecord { floor: position, packed: 0..0, dropped: 0, lapses: Lapses::default() })
    }

    pub(super) fn restore(BacklogRecord { floor, packed, dropped, lapses }: BacklogRecord) -> Self {
        Self { floor, next: floor.max(packed.end), recent: VecDeque::new(), packed, dropped, lapses, is_stale: false }
    }

    /// Call it only to store the result.
    pub(super) fn record(&mut self) -> BacklogRecord {
        self.is_stale = false;
        BacklogRecord {
            floor: self.floor,
            packed: self.packed.clone(),
            dropped: self.dropped,
            lapses: self.lapses.clone(),
        }
    }

    pub(super) fn floor(&self) -> u64 {
        self.floor
    }

    pub(super) fn next(&self) -> u64 {
        self.next
    }

    pub(super) fn len(&self) -> u64 {
        self.next - self.floor
    }

    pub(super) fn dropped(&self) -> u64 {
        self.dropped
    }

    pub(super) fn is_stale(&self) -> bool {
        self.is_stale
    }

    fn first_recent(&self) -> u64 {
        self.next - self.recent.len() as u64
    }

    /// Returns its position.
    pub(super) fn push(&mut self, message: Arc<Collected>, expires_at: Option<Timestamp>) -> u64 {
        // One that waits behind a message which never expires is only dropped when its turn comes.
        if let Some(at) = expires_at.filter(|_| self.lapses.last().map_or(self.floor, |(end, _)| *end) == self.next) {
            let mut lapses = std::mem::take(&mut self.lapses).into_vec();
            let joined = if lapses.len() < LAPSES_MAX { None } else { lapses.pop() };
            lapses.push((self.next + 1, joined.map_or(at, |(_, earlier)| at.max(earlier))));
            self.lapses = lapses.into();
        }
        if self.recent.capacity() == 0 {
            // A broadcast leaves one message with each of a million sessions.
            self.recent.reserve_exact(1);
        }
        self.recent.push_back(message);
        self.next += 1;
        self.next - 1
    }

    /// Finishes all before a position, which may lie ahead. Returns how many messages that were.
    pub(super) fn raise_floor(&mut self, floor: u64) -> u64 {
        if floor <= self.floor {
            return 0;
        }
        let finished = floor.min(self.next) - self.floor;
        self.recent.drain(..floor.min(self.next).saturating_sub(self.first_recent()) as usize);
        (self.floor, self.next) = (floor, self.next.max(floor));
        self.is_stale |= !self.packed.is_empty();
        self.forget_lapses(floor);
        finished
    }

    /// Where the first run of messages that expire ends, and when they all have.
    pub(super) fn first_lapse(&self) -> Option<(u64, Timestamp)> {
        self.lapses.first().copied()
    }

    /// Forgets the runs that end at or before a position.
    pub(super) fn forget_lapses(&mut self, until: u64) {
        if self.first_lapse().is_some_and(|(end, _)| end <= until) {
            self.lapses = self.lapses.iter().copied().filter(|(end, _)| *end > until).collect();
        }
    }

    pub(super) fn count_dropped(&mut self, more: u64) {
        self.dropped += more;
        self.is_stale |= more > 0;
    }

    /// Up to `max` messages from a position on, without those that the shard numbered `committed` or higher.
    pub(super) fn run(&self, from: u64, max: u32, committed: u64) -> Option<(Run, u32)> {
        let Some(place) = from.checked_sub(self.first_recent()) else {
            let count = (self.first_recent() - from).min(max.into()) as u32;
            return (count > 0).then_some((Run::Stored(count), count));
        };
        let mut bytes = 0;
        let fits = |message: &&Arc<Collected>| {
            let had_room = bytes < RUN_BYTES;
            bytes += content_weight(&message.content);
            had_room && message.number < committed
        };
        let recent = self.recent.range((place as usize).min(self.recent.len())..);
        let messages: Vec<_> = recent.take(max as usize).take_while(fits).cloned().collect();
        let count = messages.len() as u32;
        (count > 0).then_some((Run::Recent(messages), count))
    }

    /// Moves the oldest message in memory to the packs, if its number is under `below`. Returns it with its position.
    pub(super) fn spill_one(&mut self, below: u64) -> Option<(u64, Arc<Collected>)> {
        let position = self.first_recent();
        let Some(message) = self.recent.pop_front_if(|message| message.number < below) else {
            if self.recent.len() <= self.recent.capacity() / 4 {
                self.recent.shrink_to_fit();
            }
            return None;
        };
        self.packed = if self.packed.is_empty() { position } else { self.packed.start }..position + 1;
        self.is_stale = true;
        Some((position, message))
    }

    /// A pack whose last message has one of these positions is of no more use.
    pub(super) fn clearable(&self) -> Range<u64> {
        self.packed.start..self.packed.end.min(self.floor)
    }

    /// No pack is left whose last message is before this position.
    pub(super) fn mark_cleared(&mut self, until: u64) {
        self.packed = if until < self.packed.end { until.max(self.packed.start)..self.packed.end } else { 0..0 };
        self.is_stale = true;
    }
}
