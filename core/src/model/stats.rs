//! What a queue holds and has done: [`QueueStats`].

use serde::{Deserialize, Serialize};

use super::ids::MessageId;
use super::settings::Settings;
use super::time::Timestamp;

/// Why a message left a queue unacknowledged, or never got in. New reasons go last: the order is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Reason {
    Rejected,
    Expired,
    MaxLength,
    DeliveryLimit,
    Superseded,
    ShardLimit,
    Purged,
    Deleted,
    /// Never got in: the queue was full.
    Refused,
    /// Never got in: it had no last-value key.
    NoKey,
    /// A dead letter that was moved back to where it died.
    Redriven,
}

impl Reason {
    pub const ALL: [Self; 11] = [
        Self::Rejected,
        Self::Expired,
        Self::MaxLength,
        Self::DeliveryLimit,
        Self::Superseded,
        Self::ShardLimit,
        Self::Purged,
        Self::Deleted,
        Self::Refused,
        Self::NoKey,
        Self::Redriven,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Rejected => "rejected",
            Self::Expired => "expired",
            Self::MaxLength => "maxlen",
            Self::DeliveryLimit => "delivery_limit",
            Self::Superseded => "superseded",
            Self::ShardLimit => "shard_limit",
            Self::Purged => "purged",
            Self::Deleted => "deleted",
            Self::Refused => "refused",
            Self::NoKey => "no_key",
            Self::Redriven => "redriven",
        }
    }
}

/// A [`Reason`], or one of those that it has no variant for. Programs match on every `Reason`, so it cannot gain one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Removal {
    For(Reason),
    /// Never got in: a message with its id had, within the window.
    Duplicate,
    /// It left a stream before this group had finished with it.
    Overtaken,
}

impl From<Reason> for Removal {
    fn from(reason: Reason) -> Self {
        Self::For(reason)
    }
}

impl Removal {
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        Reason::ALL.into_iter().map(Self::For).chain([Self::Duplicate, Self::Overtaken])
    }

    /// Its place in [`Self::all`], which is stored.
    fn index(self) -> usize {
        match self {
            Self::For(reason) => reason as usize,
            Self::Duplicate => Reason::ALL.len(),
            Self::Overtaken => Reason::ALL.len() + 1,
        }
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::For(reason) => reason.name(),
            Self::Duplicate => "duplicate",
            Self::Overtaken => "overtaken",
        }
    }

    pub(crate) fn dead_letters(self) -> bool {
        matches!(self, Self::For(Reason::Rejected | Reason::Expired | Reason::MaxLength | Reason::DeliveryLimit))
    }
}

/// A number of messages, and the bytes of their bodies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    pub count: u64,
    pub bytes: u64,
}

impl Tally {
    pub(crate) fn one(bytes: u32) -> Self {
        Self { count: 1, bytes: bytes.into() }
    }

    pub(crate) fn plus(self, other: Self) -> Self {
        Self { count: self.count + other.count, bytes: self.bytes + other.bytes }
    }

    pub(crate) fn minus(self, other: Self) -> Self {
        debug_assert!(self.count >= other.count && self.bytes >= other.bytes, "{self:?} - {other:?}");
        Self { count: self.count.saturating_sub(other.count), bytes: self.bytes.saturating_sub(other.bytes) }
    }

    pub(crate) fn exceeds(self, count: Option<u64>, bytes: Option<u64>) -> bool {
        count.is_some_and(|max| self.count > max) || bytes.is_some_and(|max| self.bytes > max)
    }
}

/// Totals since the queue was made. `arrived` = `acknowledged` + all that were removed + all that are in the queue.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    pub arrived: u64,
    pub delivered: u64,
    pub acknowledged: u64,
    /// By `Removal`, and then [`LOST_DEAD_LETTERS`], as far as the last one that has occurred.
    removed: Vec<u64>,
}

/// The place of that count in [`Counters::removed`]. A new [`Removal`] goes after it.
const LOST_DEAD_LETTERS: usize = Reason::ALL.len() + 2;

impl Counters {
    pub fn removed(&self, reason: Reason) -> u64 {
        self.of(reason.into())
    }

    /// How many were confirmed and dropped, because the queue had stored their ids within its window.
    pub fn duplicates(&self) -> u64 {
        self.of(Removal::Duplicate)
    }

    /// How many left a stream before this group had finished with them.
    pub fn overtaken(&self) -> u64 {
        self.of(Removal::Overtaken)
    }

    /// How many of this queue's dead letters had nowhere to go, or were refused or dropped by the queue that they went to.
    pub fn lost_dead_letters(&self) -> u64 {
        self.removed.get(LOST_DEAD_LETTERS).copied().unwrap_or(0)
    }

    /// The count for every reason, by its name: those of [`Reason`], `duplicate` and `overtaken`.
    pub fn removals(&self) -> impl Iterator<Item = (&'static str, u64)> {
        Removal::all().map(|removal| (removal.name(), self.of(removal)))
    }

    pub(crate) fn of(&self, removal: Removal) -> u64 {
        self.removed.get(removal.index()).copied().unwrap_or(0)
    }

    pub(crate) fn count_removed(&mut self, removal: impl Into<Removal>, count: u64) {
        self.add_at(removal.into().index(), count);
    }

    pub(crate) fn count_lost_dead_letters(&mut self, count: u64) {
        self.add_at(LOST_DEAD_LETTERS, count);
    }

    fn add_at(&mut self, index: usize, count: u64) {
        if self.removed.len() <= index {
            self.removed.resize(index + 1, 0);
        }
        self.removed[index] += count;
    }

    /// Counts messages that arrived and left at once.
    pub(crate) fn count_passed_over(&mut self, removal: impl Into<Removal>, count: u64) {
        self.arrived += count;
        self.count_removed(removal, count);
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueStats {
    pub ready: Tally,
    /// Waiting out a back-off, or not due yet.
    pub delayed: Tally,
    /// Delivered or claimed, and not yet acknowledged.
    pub unacked: Tally,
    pub consumers: u32,
    /// When the oldest ready message arrived.
    pub oldest: Option<Timestamp>,
    pub last_id: MessageId,
    pub counters: Counters,
    /// However short. [`Self::stall`] says when it is worth a warning.
    pub standstill: Option<Standstill>,
}

impl QueueStats {
    /// The standstill, once it has lasted for `monitoring.stalled_after`.
    pub fn stall(&self, now: Timestamp, settings: &Settings) -> Option<Standstill> {
        self.standstill.filter(|standstill| now.ms_since(standstill.since) >= settings.monitoring.stalled_after.ms())
    }

    pub fn total(&self) -> Tally {
        self.ready.plus(self.delayed).plus(self.unacked)
    }
}

/// A time in which a queue has had messages waiting, and its consumers have finished with none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standstill {
    pub since: Timestamp,
    pub cause: StallCause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StallCause {
    NoConsumers,
    NotAcknowledging,
    UnsettledClaims,
    FailingDeliveries,
    BackingOff,
    NoRoom,
}

impl StallCause {
    pub fn name(self) -> &'static str {
        match self {
            Self::NoConsumers => "no_consumers",
            Self::NotAcknowledging => "not_acknowledging",
            Self::UnsettledClaims => "unsettled_claims",
            Self::FailingDeliveries => "failing_deliveries",
            Self::BackingOff => "backing_off",
            Self::NoRoom => "no_room",
        }
    }

    /// For an operator.
    pub fn explanation(self) -> &'static str {
        match self {
            Self::NoConsumers => "Nothing is consuming this queue.",
            Self::NotAcknowledging => {
                "Its consumers hold as many messages as they may, and acknowledge none. They get more once they do."
            }
            Self::UnsettledClaims => {
                "Messages were taken and never acknowledged, and nothing is taking more. They return when their claims \
                 lapse or their holders disconnect."
            }
            Self::FailingDeliveries => {
                "Messages are delivered and keep coming back. A delivery limit would move them aside as dead letters."
            }
            Self::BackingOff => "Every message has failed, and is waiting out its back-off.",
            Self::NoRoom => {
                "Its consumers have no room for it: unacknowledged messages from elsewhere fill their windows, or they \
                 have paused."
            }
        }
    }
}
