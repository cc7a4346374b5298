//! [`Counts`]: how many messages a queue has in each state, on disk and in memory, and what became of the others.

use super::pack::MessageState;
use crate::model::stats::{Counters, Reason, Tally};
use crate::queue::records::Totals;

pub(crate) struct Counts {
    stored: Totals,
    /// What consumers hold or have claimed. Packs with such messages are always in memory, so this is not stored.
    held: Tally,
    held_by_shard: Vec<Tally>,
}

impl Counts {
    pub(super) fn new(mut stored: Totals, shards: usize) -> Self {
        stored.by_shard.resize(shards, Tally::default());
        Self { stored, held: Tally::default(), held_by_shard: vec![Tally::default(); shards] }
    }

    /// Every message that is not settled.
    pub(crate) fn all(&self) -> Tally {
        self.stored.all
    }

    pub(crate) fn held(&self) -> Tally {
        self.held
    }

    pub(crate) fn delayed(&self) -> Tally {
        self.stored.delayed
    }

    /// The messages that are ready or delayed.
    pub(crate) fn waiting(&self) -> Tally {
        self.stored.all.minus(self.held)
    }

    pub(crate) fn ready(&self) -> Tally {
        self.waiting().minus(self.stored.delayed)
    }

    pub(crate) fn shards(&self) -> usize {
        self.held_by_shard.len()
    }

    pub(crate) fn waiting_in_shard(&self, shard: usize) -> Tally {
        self.stored.by_shard[shard].minus(self.held_by_shard[shard])
    }

    pub(crate) fn counters(&self) -> &Counters {
        &self.stored.counters
    }

    pub(super) fn stored(&self) -> &Totals {
        &self.stored
    }

    pub(super) fn counters_mut(&mut self) -> &mut Counters {
        &mut self.stored.counters
    }

    /// Counts a new message, which is ready.
    pub(super) fn add(&mut self, size: Tally, shard: usize, is_blob: bool) {
        self.stored.counters.arrived += 1;
        self.stored.blobs += u64::from(is_blob);
        self.stored.all = self.stored.all.plus(size);
        self.stored.by_shard[shard] = self.stored.by_shard[shard].plus(size);
    }

    /// Counts a message that has come into `state` from being ready.
    pub(super) fn enter(&mut self, state: &MessageState, size: Tally, shard: usize) {
        if *state == MessageState::Settled {
            self.stored.all = self.stored.all.minus(size);
            self.stored.by_shard[shard] = self.stored.by_shard[shard].minus(size);
        }
        self.adjust(state, size, shard, Tally::plus);
    }

    /// Counts a message that was in `state` as ready.
    pub(super) fn leave(&mut self, state: &MessageState, size: Tally, shard: usize) {
        self.adjust(state, size, shard, Tally::minus);
    }

    fn adjust(&mut self, state: &MessageState, size: Tally, shard: usize, change: impl Fn(Tally, Tally) -> Tally) {
        match state {
            MessageState::Delayed(_) => self.stored.delayed = change(self.stored.delayed, size),
            MessageState::Held(..) | MessageState::Claimed { .. } => {
                self.held = change(self.held, size);
                self.held_by_shard[shard] = change(self.held_by_shard[shard], size);
            }
            MessageState::Ready | MessageState::Settled => {}
        }
    }

    pub(super) fn note_blob_released(&mut self) {
        self.stored.blobs -= 1;
    }

    /// Counts every waiting message as purged, and returns their number.
    pub(super) fn purge_waiting(&mut self) -> u64 {
        let purged = self.waiting().count;
        self.stored.counters.count_removed(Reason::Purged, purged);
        (self.stored.all, self.stored.delayed) = (self.held, Tally::default());
        self.stored.by_shard.clone_from(&self.held_by_shard);
        purged
    }
}
