//! [`Blocked`]: why a piece of a queue's work has to wait, and the reads that a queue asks its driver for.

use std::ops::Range;

use super::backlog::LoadedPack;
use super::dedup::DedupRecord;
use super::records::{InboxRecord, Wake};
use crate::model::ids::{MessageId, UniqueId};
use crate::model::stream::Logged;

/// Why work cannot go on yet. An operation that returns this has changed nothing, so it can simply be called again.
#[derive(Debug)]
pub(crate) enum Blocked {
    Read(Read),
    CommitFull,
    /// The queues that take this queue's dead letters have yet to take in the earlier ones. Only upkeep waits for that.
    DeadLettersPending,
    /// A group waits for its stream's answer to a [`super::StreamRequest`].
    AwaitingStream,
}

pub(crate) type Step<T = ()> = Result<T, Blocked>;

/// What a queue needs from the store before it can go on.
#[derive(Clone, Debug)]
pub(crate) enum Read {
    /// The driver may do these at the same time.
    Packs(Vec<PackRead>),
    /// The first entries of the wake index, from this one on.
    Wakes(Wake),
    InboxRecord(UniqueId),
    /// The first records of the inbox, or the first after this one.
    InboxPage(Option<UniqueId>),
    /// One of the first two, among the messages that are not due yet.
    Scheduled(Box<Read>),
    /// The first of these records of ids for de-duplication.
    DedupIds(Range<u64>),
    /// For a group's pack with these first and last ids: the messages that its stream still has of them.
    StreamBodies(MessageId, MessageId),
}

/// A read of some of the packs of one priority whose last ids are in `ids`.
#[derive(Clone, Debug)]
pub(crate) struct PackRead {
    pub priority: u8,
    pub ids: Range<MessageId>,
    pub extent: Extent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Extent {
    FirstPage,
    FirstPack,
    LastPack,
    /// The first page of key lists, which are the packs of a queue with keys without their bodies.
    KeyLists,
    /// The first pack, which the queue has in memory without its bodies. If it is not stored, the store is damaged.
    Bodies,
}

impl From<PackRead> for Blocked {
    fn from(read: PackRead) -> Self {
        Self::Read(Read::Packs(vec![read]))
    }
}

#[derive(Debug)]
pub(crate) enum ReadResult {
    Packs(Vec<PackPage>),
    Wakes(Vec<Wake>),
    InboxPage(Vec<(UniqueId, InboxRecord)>),
    Scheduled(Box<ReadResult>),
    /// With the number of the first record that has not been read.
    DedupIds(Vec<(u64, DedupRecord)>, u64),
    /// With the pack's last id.
    StreamBodies(MessageId, Vec<Logged>),
}

/// What one [`PackRead`] found.
#[derive(Debug)]
pub(crate) struct PackPage {
    pub priority: u8,
    /// No other stored pack has its last id in this range.
    pub covered: Range<MessageId>,
    pub has_bodies: bool,
    /// In the order of their ids.
    pub packs: Vec<LoadedPack>,
}
