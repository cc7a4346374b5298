//! [`Pack`]: messages that were committed together as one stored value, and how far each has got.

use super::cache::CacheEntry;
use crate::model::affinity::Affinity;
use crate::model::entry::{Entry, History};
use crate::model::ids::MessageId;
use crate::model::stats::Tally;
pub(crate) use crate::model::status::{MessageState, Status};
use crate::model::time::{Timestamp, lowest};

/// Expiries in the wake index are rounded up to this, so a pack with many is not read again for each.
pub(super) const WAKE_STEP_MS: u64 = 250;

/// The time in the wake index for a message that expires at `expiry`.
pub(super) fn wake_for(expiry: Timestamp) -> Timestamp {
    Timestamp(expiry.plus(WAKE_STEP_MS - 1).0 / WAKE_STEP_MS * WAKE_STEP_MS)
}

/// What a state adds to a progress record if it is a claim.
pub(super) fn claim_bytes(state: &MessageState) -> usize {
    match state {
        MessageState::Claimed { claimant, .. } => 16 + claimant.as_ref().map_or(0, |name| name.len()),
        _ => 0,
    }
}

/// One message of a pack. Outside the backlog, all but its body can be read from here.
#[derive(Debug)]
pub(crate) struct Slot {
    pub(super) id: MessageId,
    /// How many messages the queue, or a group's stream, had taken in before. It is 0 for those that format 1 stored.
    pub(super) offset: u64,
    pub(super) entry: Entry,
    pub(super) status: Status,
}

impl Slot {
    pub(crate) fn id(&self) -> MessageId {
        self.id
    }

    pub(crate) fn offset(&self) -> u64 {
        self.offset
    }

    pub(crate) fn status(&self) -> &Status {
        &self.status
    }

    pub(crate) fn state(&self) -> &MessageState {
        &self.status.state
    }

    pub(crate) fn affinity(&self) -> Affinity {
        self.entry.affinity
    }

    pub(crate) fn shard(&self) -> usize {
        self.entry.shard.into()
    }

    /// `None` too while the body is not in memory.
    pub(crate) fn history(&self) -> Option<&History> {
        self.entry.history.as_deref()
    }

    pub(crate) fn size(&self) -> Tally {
        Tally::one(self.entry.bytes)
    }

    pub(super) fn is_live(&self) -> bool {
        self.status.state != MessageState::Settled
    }

    pub(super) fn own_expiry(&self) -> Option<Timestamp> {
        self.entry.ttl_ms.map(|ttl| self.id.time().plus(ttl))
    }

    pub(super) fn expiry(&self, queue_ttl_ms: Option<u64>) -> Option<Timestamp> {
        lowest(self.entry.ttl_ms, queue_ttl_ms).map(|ttl| self.id.time().plus(ttl))
    }

    /// When the message's state runs out. The queue's TTL needs no timer for ready messages, which expire from the
    /// head.
    pub(super) fn due(&self, queue_ttl_ms: Option<u64>) -> Option<Timestamp> {
        match self.status.state {
            MessageState::Ready => self.own_expiry(),
            MessageState::Delayed(until) => lowest(Some(until), self.expiry(queue_ttl_ms)),
            MessageState::Claimed { until, .. } => Some(until),
            MessageState::Held(..) | MessageState::Settled => None,
        }
    }
}

/// What the store has of a pack, once the commits that have been taken land.
#[derive(Debug)]
pub(super) struct StoredPack {
    /// How many messages the value holds, settled ones included.
    pub count: usize,
    /// How many values its progress record takes. Without one, this is 0.
    pub progress_parts: u8,
    pub wake: Option<Timestamp>,
}

/// Whether so few of a stored value's messages are left that it is worth writing again without the rest.
pub(super) fn is_sparse(live: usize, stored: usize) -> bool {
    live > 0 && live * 4 <= stored
}

/// Which indexes list a pack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Listing {
    pub ready: bool,
    pub held: bool,
    pub cached: Option<CacheEntry>,
}

#[derive(Debug)]
pub(super) struct Pack {
    pub priority: u8,
    /// The ids that the pack was made or read with. They stay, whatever is settled.
    pub first: MessageId,
    pub last: MessageId,
    /// By id. Settled ones may be missing.
    pub slots: Vec<Slot>,
    pub live: u32,
    pub ready: u32,
    pub held: u32,
    /// What its claims add to its progress record.
    pub claim_bytes: usize,
    /// No slot before this one is ready.
    pub ready_from: usize,
    /// Where the search for slots that are due goes on.
    pub due_from: usize,
    /// The weight of the entries when the pack was made, read or unloaded.
    pub bytes: usize,
    /// `false` while the bodies are left on disk.
    pub loaded: bool,
    /// `None` until the pack's first commit is taken.
    pub stored: Option<StoredPack>,
    /// The next commit stores the pack again, without its settled messages.
    pub rewrite: bool,
    /// The numbers of the commits that store the pack and its latest change.
    pub born_in: u64,
    pub changed_in: u64,
    /// The number of the last run in which a search led to the pack.
    pub used_in: u64,
    pub timer: Option<Timestamp>,
    pub listing: Listing,
}

impl Pack {
    pub(super) fn new(priority: u8, first: MessageId, born_in: u64) -> Self {
        Self {
            priority,
            first,
            last: first,
            slots: Vec::new(),
            live: 0,
            ready: 0,
            held: 0,
            claim_bytes: 0,
            ready_from: 0,
            due_from: 0,
            bytes: 0,
            loaded: true,
            stored: None,
            rewrite: false,
            born_in,
            changed_in: 0,
            used_in: 0,
            timer: None,
            listing: Listing::default(),
        }
    }

    pub(super) fn live_slots(&self) -> impl Iterator<Item = &Slot> {
        self.slots.iter().filter(|slot| slot.is_live())
    }

    pub(super) fn live_weight(&self) -> usize {
        self.live_slots().map(|slot| slot.entry.weight()).sum()
    }

    pub(super) fn find(&self, id: MessageId) -> Option<usize> {
        // Ids mostly run without holes, so the first guess is mostly right.
        let guess = id.0.checked_sub(self.slots.first()?.id.0)? as usize;
        let index = match self.slots.get(guess) {
            Some(slot) if slot.id == id => guess,
            _ => self.slots.binary_search_by_key(&id, |slot| slot.id).ok()?,
        };
        self.slots[index].is_live().then_some(index)
    }

    /// The first slot with an id of at least `from` that is `wanted`.
    pub(super) fn find_from(&self, from: MessageId, wanted: impl Fn(&Slot) -> bool) -> Option<usize> {
        (self.slots.partition_point(|slot| slot.id < from)..self.slots.len()).find(|slot| wanted(&self.slots[*slot]))
    }

    pub(super) fn first_ready(&self) -> Option<usize> {
        (self.ready_from..self.slots.len()).find(|index| self.slots[*index].status.state == MessageState::Ready)
    }

    /// Changes a slot's state, keeps the pack's counts in step, and returns the old state.
    pub(super) fn replace_state(&mut self, slot: usize, new: MessageState) -> MessageState {
        if new == MessageState::Ready {
            self.ready += 1;
            self.ready_from = self.ready_from.min(slot);
        } else if self.ready_from == slot {
            self.ready_from += 1;
        }
        self.held += u32::from(new.is_held());
        self.claim_bytes += claim_bytes(&new);
        self.live -= u32::from(new == MessageState::Settled);
        let old = std::mem::replace(&mut self.slots[slot].status.state, new);
        assert!(old != MessageState::Settled, "a settled message cannot be found");
        self.ready -= u32::from(old == MessageState::Ready);
        self.held -= u32::from(old.is_held());
        self.claim_bytes -= claim_bytes(&old);
        old
    }

    /// When the pack must be read again if it is not in memory by then.
    pub(super) fn wake(&self, queue_ttl_ms: Option<u64>) -> Option<Timestamp> {
        let due = self.slots.iter().filter_map(|slot| match slot.status.state {
            MessageState::Ready => slot.own_expiry().map(wake_for),
            MessageState::Delayed(_) => slot.due(queue_ttl_ms),
            _ => None,
        });
        due.min()
    }

    pub(super) fn is_sparse(&self) -> bool {
        self.stored.as_ref().is_some_and(|stored| is_sparse(self.live as usize, stored.count))
    }

    pub(super) fn drop_settled_slots(&mut self) {
        self.slots.retain(Slot::is_live);
        self.slots.shrink_to_fit();
        (self.ready_from, self.due_from) = (0, 0);
    }

    /// Leaves the bodies and headers on disk.
    pub(super) fn unload(&mut self) {
        self.drop_settled_slots();
        self.slots.iter_mut().for_each(|slot| slot.entry = slot.entry.unloaded());
        (self.bytes, self.loaded) = (self.live_weight(), false);
    }

    /// Takes the bodies back from the slots that a read found.
    pub(super) fn reload(&mut self, stored: Vec<Slot>) {
        for stored in stored {
            if let Some(slot) = self.find(stored.id) {
                self.slots[slot].entry = stored.entry;
            }
        }
        (self.bytes, self.loaded) = (self.live_weight(), true);
    }
}
