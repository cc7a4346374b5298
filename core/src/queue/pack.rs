//! [`Pack`]: messages that were committed together as one stored value, and how far each has got.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::model::command::Delivery;
use crate::model::entry::{Content, Entry};
use crate::model::ids::{ConsumerId, MessageId, NodeId};
use crate::model::rules::Rules;
use crate::model::time::{Timestamp, lowest};

/// Both bounds keep a pack, and its progress at worst, within one stored value.
pub(super) const PACK_BYTES: usize = 64 << 10;
pub(super) const PACK_SLOTS: usize = 1000;
/// Expiries in the stored index are rounded up to this, so a pack with many is not read again for each.
const WAKE_STEP_MS: u64 = 250;

/// The order of the variants and fields is part of the stored format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum State {
    Ready,
    /// The consumer is not stored. It is unknown from a change of owner until its node has said what it holds.
    Held(NodeId, #[serde(skip)] Option<ConsumerId>),
    Claimed {
        since: Timestamp,
        until: Timestamp,
        claimant: Option<Arc<str>>,
    },
    /// Waiting out a back-off.
    Delayed(Timestamp),
    Settled,
}

impl State {
    pub(super) fn is_held(&self) -> bool {
        matches!(self, Self::Held(..) | Self::Claimed { .. })
    }

    pub(super) fn is_waiting(&self) -> bool {
        matches!(self, Self::Ready | Self::Delayed(_))
    }
}

/// All that changes about a message while it is in the queue.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Marks {
    pub state: State,
    pub attempts: u32,
    /// It reached a client once without spending an attempt.
    pub interrupted: bool,
    /// Its key got a newer value while it was held, so it must not come back.
    pub stale: bool,
}

impl Marks {
    pub(super) const NEW: Self = Self { state: State::Ready, attempts: 0, interrupted: false, stale: false };
}

#[derive(Debug)]
pub(super) struct Slot {
    pub id: MessageId,
    pub entry: Entry,
    pub marks: Marks,
}

impl Slot {
    pub(super) fn is_live(&self) -> bool {
        self.marks.state != State::Settled
    }

    pub(super) fn own_expiry(&self) -> Option<Timestamp> {
        self.entry.ttl_ms.map(|ttl| self.id.time().plus(ttl))
    }

    pub(super) fn expiry(&self, rules: &Rules) -> Option<Timestamp> {
        lowest(self.entry.ttl_ms, rules.ttl_ms).map(|ttl| self.id.time().plus(ttl))
    }

    /// When its state runs out. The queue's TTL needs no timer for a ready message: those expire from the head.
    pub(super) fn due(&self, rules: &Rules) -> Option<Timestamp> {
        match self.marks.state {
            State::Ready => self.own_expiry(),
            State::Delayed(until) => lowest(Some(until), self.expiry(rules)),
            State::Claimed { until, .. } => Some(until),
            State::Held(..) | State::Settled => None,
        }
    }

    pub(super) fn delivery(&self) -> Delivery<Content> {
        let earlier_attempts = self.marks.attempts.saturating_sub(self.marks.state.is_held().into());
        Delivery {
            id: self.id,
            message: self.entry.content.clone(),
            earlier_attempts,
            redelivered: earlier_attempts > 0 || self.marks.interrupted,
            expires_at: self.own_expiry(),
            history: self.entry.history.clone(),
        }
    }
}

/// What the store has of a pack, once the commits that have been taken land.
#[derive(Debug)]
pub(super) struct Stored {
    /// How many messages the value holds, settled ones included.
    pub count: usize,
    pub has_progress: bool,
    pub wake: Option<Timestamp>,
}

/// Which of the queue's sets a pack is in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Filing {
    pub ready: bool,
    pub held: bool,
    pub spare: bool,
    /// Its bodies are in memory for the sake of held messages alone.
    pub pinned: bool,
}

#[derive(Debug)]
pub(super) struct Pack {
    pub priority: u8,
    /// The ids that the pack was made with. They stay, whatever is settled.
    pub first: MessageId,
    pub last: MessageId,
    /// By id. Settled ones may be missing.
    pub slots: Vec<Slot>,
    pub live: u32,
    pub ready: u32,
    pub held: u32,
    /// No slot before this one is ready.
    pub ready_from: usize,
    /// The weight of the entries when it was made or loaded.
    pub bytes: usize,
    /// `false` while the bodies are left on disk: in a last-value queue, or when consumers hold much.
    pub loaded: bool,
    /// `None` until its first commit is taken.
    pub stored: Option<Stored>,
    pub rewrite: bool,
    /// The numbers of the commits that store it and its latest change.
    pub born_in: u64,
    pub changed_in: u64,
    pub timer: Option<Timestamp>,
    pub filing: Filing,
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
            ready_from: 0,
            bytes: 0,
            loaded: true,
            stored: None,
            rewrite: false,
            born_in,
            changed_in: 0,
            timer: None,
            filing: Filing::default(),
        }
    }

    pub(super) fn live_slots(&self) -> impl Iterator<Item = &Slot> {
        self.slots.iter().filter(|slot| slot.is_live())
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

    pub(super) fn first_ready(&self) -> Option<usize> {
        (self.ready_from..self.slots.len()).find(|index| self.slots[*index].marks.state == State::Ready)
    }

    /// When the pack must be read again if it is not in memory by then.
    pub(super) fn wake(&self, rules: &Rules) -> Option<Timestamp> {
        let due = self.slots.iter().filter_map(|slot| match slot.marks.state {
            State::Ready => {
                slot.own_expiry().map(|at| Timestamp(at.plus(WAKE_STEP_MS - 1).0 / WAKE_STEP_MS * WAKE_STEP_MS))
            }
            State::Delayed(_) => slot.due(rules),
            _ => None,
        });
        due.min()
    }

    /// Whether most of the stored value is settled messages.
    pub(super) fn is_sparse(&self) -> bool {
        self.live > 0 && self.stored.as_ref().is_some_and(|stored| self.live as usize * 4 <= stored.count)
    }

    pub(super) fn drop_settled_slots(&mut self) {
        self.slots.retain(Slot::is_live);
        self.slots.shrink_to_fit();
        self.ready_from = 0;
    }
}
