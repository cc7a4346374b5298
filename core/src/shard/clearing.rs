//! Clearing away the packs that sessions have finished with, and all that an ended session has left.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use bytes::Bytes;

use super::records::{Phase, References};
use super::{Release, Round, Shard};
use crate::model::shard::{Slot, vhost_of};

/// Clearing reads between two commits, so it leaves the requests this long before it reads again.
const PAUSE_MS: u64 = 10;
/// The most that clearing one pack, or one page of subscriptions, adds to a commit.
const PACK_BYTES: usize = 64 << 10;
const SESSIONS_AT_ONCE: usize = 64;
const RELEASES_AT_ONCE: usize = 4;

#[derive(Default)]
pub(super) struct Upkeep {
    /// The sessions that have something to clear. They take turns, by slot.
    clearable: BTreeSet<Slot>,
    next_turn: Slot,
    pause_until_ms: u64,
    /// Ended sessions whose records outside the shard have to go first, and how many more are being released.
    unreleased: VecDeque<Slot>,
    releasing: usize,
}

/// What the driver is to read for one session.
pub(crate) struct Clearing {
    pub slot: Slot,
    /// The packs whose keys have these positions, but no more than `packs_max`.
    pub positions: Range<u64>,
    pub packs_max: usize,
    pub with_subscriptions: bool,
}

/// What the driver has found.
pub(crate) struct Remains {
    pub asked: Clearing,
    /// Each with the position in its key, and the shared messages that it refers to.
    pub packs: Vec<(u64, Vec<u64>)>,
    pub subscription_keys: Vec<Bytes>,
    pub has_more: bool,
}

impl Upkeep {
    pub(super) fn clear_soon(&mut self, slot: Slot) {
        self.clearable.insert(slot);
    }

    pub(super) fn note_ended(&mut self, slot: Slot, keeps_records: bool) {
        if keeps_records { self.unreleased.push_back(slot) } else { self.clear_soon(slot) }
    }

    pub(super) fn due_at_ms(&self) -> Option<u64> {
        (!self.clearable.is_empty()).then_some(self.pause_until_ms)
    }
}

impl Shard {
    /// Call it between rounds, and pass what is found to [`Self::clear`] before anything else changes.
    pub(crate) fn wanted_clearings(&mut self, round: &Round) -> Vec<Clearing> {
        let upkeep = &mut self.upkeep;
        if upkeep.due_at_ms().is_none_or(|at| round.monotonic_ms < at) {
            return Vec::new();
        }
        upkeep.pause_until_ms = round.monotonic_ms + PAUSE_MS;
        let in_turn = upkeep.clearable.range(upkeep.next_turn..).chain(upkeep.clearable.range(..upkeep.next_turn));
        // Those that the commit has no room for are read in vain, which is cheap while each has little.
        let slots: Vec<Slot> = in_turn.copied().take(SESSIONS_AT_ONCE).collect();
        let packs_max = (round.commit_bytes / PACK_BYTES / slots.len()).max(1);
        let wanted = |slot| {
            upkeep.clearable.remove(&slot);
            let session = self.sessions.get(slot)?;
            let with_subscriptions = session.life.phase == Phase::Ended && !session.life.keeps_records;
            Some(Clearing { slot, positions: session.backlog.clearable(), packs_max, with_subscriptions })
        };
        slots.into_iter().filter_map(wanted).collect()
    }

    /// `counts` are those of the shared messages that the packs refer to.
    pub(crate) fn clear(&mut self, found: Vec<Remains>, counts: Vec<(u64, References)>, round: &Round) {
        counts.into_iter().for_each(|(message, stored)| self.bodies.learn(message, stored));
        for remains in found {
            let slot = remains.asked.slot;
            let has_room = self.writes.has_room(round.commit_bytes / 8);
            if !has_room || remains.has_more {
                self.upkeep.clear_soon(slot);
            }
            if has_room {
                self.upkeep.next_turn = slot.saturating_add(1);
                self.clear_session(remains);
            }
        }
    }

    fn clear_session(&mut self, Remains { asked, packs, subscription_keys, has_more }: Remains) {
        let (slot, last_found) = (asked.slot, packs.last().map(|(last, _)| last + 1));
        for (last, shared) in packs {
            self.writes.batch.delete(self.keys.packs(slot).number(last));
            shared.into_iter().for_each(|message| self.bodies.remove_reference(message, &mut self.writes));
        }
        for key in subscription_keys {
            self.writes.batch.delete(key);
        }
        if asked.with_subscriptions && !has_more {
            self.writes.batch.delete(self.keys.session(slot));
            return self.sessions.remove(slot);
        }
        let until = if has_more { last_found.unwrap_or(asked.positions.start) } else { asked.positions.end };
        if !asked.positions.is_empty() {
            self.sessions.edit_backlog(slot, |backlog| backlog.mark_cleared(until));
            self.save(slot);
        }
    }

    /// Call it between rounds, since it must not be acted on before the session's end is committed.
    pub(crate) fn take_releases(&mut self) -> Vec<Release> {
        let count = self.upkeep.unreleased.len().min(RELEASES_AT_ONCE - self.upkeep.releasing);
        let release = |slot| {
            let session = self.sessions.get(slot)?;
            Some(Release { slot, id: session.life.id, vhost: String::from_utf8_lossy(vhost_of(&session.name)).into() })
        };
        let releases: Vec<Release> = self.upkeep.unreleased.drain(..count).filter_map(release).collect();
        self.upkeep.releasing += releases.len();
        releases
    }

    pub(crate) fn released(&mut self, slot: Slot) {
        self.upkeep.releasing = self.upkeep.releasing.saturating_sub(1);
        self.sessions.edit(slot, |session| session.life.keeps_records = false);
        self.upkeep.clear_soon(slot);
    }
}
