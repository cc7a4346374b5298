//! [`Backlog`]: a queue's messages. Nothing outside this folder knows of packs, paging or gaps.
//!
//! Its types make the caller respect the limits:
//!
//! - A search gives a [`Position`], or blocks for a read if the message may be on disk.
//! - A body is only reached through a [`Loaded`], which [`Backlog::load`] gives, or blocks for a read.
//! - A change takes a [`Reserved`](super::commit::Reserved) message, so it blocks when the next commit is full.
//!
//! What a blocked search has found so far stays in memory until it has its read. Nothing else is promised to stay.

mod cache;
mod changes;
#[cfg(feature = "testing")]
mod check;
mod counts;
mod encoding;
mod gaps;
mod key_lines;
mod last_values;
mod log;
mod ordering;
mod pack;
mod paging;
mod resident;
mod search;
mod streaming;
mod wakes;
mod writer;

use std::ops::Range;

pub(super) use counts::Counts;
pub(crate) use encoding::LoadedPack;
pub(super) use key_lines::KeySummary;
pub(super) use pack::{MessageState, Slot};
pub(super) use paging::SparsePack;
pub(super) use search::LogCursor;
pub(crate) use streaming::LOG_PAGE_BYTES;

use self::key_lines::KeyLines;
use self::last_values::LastValues;
use self::log::PackSize;
use self::resident::ResidentPacks;
use self::streaming::RecentRemovals;
use self::wakes::WakeIndex;
use self::writer::{PackForm, PackWriter};
use super::blocked::{Blocked, Extent, Read, Step};
use super::commit::Commit;
use super::limits::QueueLimits;
use super::records::BacklogHead;
use crate::model::command::Delivery;
use crate::model::entry::{Content, Entry};
use crate::model::ids::MessageId;
use crate::model::options::ExtendedRules;
use crate::model::rules::Rules;
use crate::model::spec::QueueSpec;
use crate::model::time::{Now, Timestamp};
use crate::store::layout::BacklogKeys;

/// In a quorum queue, how many high-priority messages may overtake a normal one, so that normal ones never starve.
const HIGH_TURNS_MAX: u8 = 2;
/// Bounds what one change to a pack writes of its progress.
const PACK_SLOTS_MAX: usize = 1000;
/// Replacing a value rewrites the progress record of its pack, which grows with the number of slots.
const LAST_VALUE_SLOTS_MAX: usize = 48;
/// Keys that are far apart take one message from each pack that they read.
const ORDERED_PACK_BYTES: usize = 32 << 10;

/// What kind of backlog a queue has. The default is that of the messages which are not due yet.
#[derive(Clone, Copy, Default)]
pub(super) struct BacklogShape {
    highest_priority: u8,
    shards: u16,
    ttl_ms: Option<u64>,
    is_last_value: bool,
    is_ordered: bool,
    is_group: bool,
    has_quorum_priorities: bool,
}

impl BacklogShape {
    pub(super) fn of(spec: &QueueSpec, rules: &Rules, extended: &ExtendedRules) -> Self {
        Self {
            highest_priority: spec.priority_for(u8::MAX),
            shards: rules.shards,
            ttl_ms: rules.ttl_ms,
            is_last_value: rules.last_value.is_some(),
            is_ordered: extended.order_key.is_some(),
            is_group: extended.is_group,
            has_quorum_priorities: spec.has_quorum_priorities(),
        }
    }
}

/// Where a message is in memory. It is valid until the queue's run ends, so a job that blocks keeps ids instead.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Position {
    pack: usize,
    slot: usize,
}

/// The position of a message whose body is in memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Loaded(Position);

impl Loaded {
    pub(crate) fn position(self) -> Position {
        self.0
    }
}

pub(crate) struct Backlog {
    keys: BacklogKeys,
    is_stream: bool,
    removals: RecentRemovals,
    /// A group has its messages under their ids in its stream, which keeps their bodies and blobs.
    is_group: bool,
    limits: QueueLimits,
    now: Now,
    /// The queue's own TTL.
    ttl_ms: Option<u64>,
    last_id: MessageId,
    next_offset: u64,
    counts: Counts,
    packs: ResidentPacks,
    writer: PackWriter,
    wakes: WakeIndex,
    last_values: Option<LastValues>,
    key_lines: Option<Box<KeyLines>>,
    /// What must be read before anything else, to know all that is held and every last-value key.
    unrecovered: Vec<(u8, Range<MessageId>)>,
    /// When the head of the queue was last asked for, or packs were last read.
    read_at: Timestamp,
    emptied_at: Timestamp,
    /// When to look for the oldest message again, since values on disk have been replaced.
    find_oldest_at: Option<Timestamp>,
    /// With a quorum queue's priorities, how many messages have been handed out since normal ones last had a turn.
    high_turns: Option<u8>,
}

impl Backlog {
    pub(super) fn open(
        keys: BacklogKeys,
        shape: BacklogShape,
        head: &BacklogHead,
        limits: QueueLimits,
        now: Now,
    ) -> Self {
        let BacklogShape { is_last_value, is_group, .. } = shape;
        let highest_stored = head.logs.iter().map(|log| log.priority).max().unwrap_or(0);
        let priorities = usize::from(shape.highest_priority.max(highest_stored)) + 1;
        // Format 1 let a queue have the argument without heeding it. Such a queue keeps order once it has been empty.
        let has_messages = head.totals.all.count > 0;
        let is_ordered = shape.is_ordered && priorities == 1 && (head.is_ordered || !has_messages);
        let form = match () {
            () if is_group => PackForm::References,
            () if is_last_value || is_ordered => PackForm::EntriesAndKeyList,
            () => PackForm::Entries,
        };
        let (mut packs, mut unrecovered) = (ResidentPacks::new(priorities), Vec::new());
        for log in &head.logs {
            let all = log.first..head.last_id.next();
            packs.open_gap(log.priority.into(), all.clone());
            let needed = if is_last_value { Some(all) } else { log.held.map(|(first, last)| first..last.next()) };
            unrecovered.extend(needed.map(|ids| (log.priority, ids)));
        }
        Self {
            keys,
            is_stream: false,
            removals: RecentRemovals::default(),
            is_group,
            limits,
            now,
            ttl_ms: shape.ttl_ms,
            last_id: head.last_id,
            next_offset: head.next_offset,
            counts: Counts::new(head.totals.clone(), shape.shards.max(1).into()),
            packs,
            writer: PackWriter::new(keys, form),
            wakes: WakeIndex::new(head.next_wake),
            last_values: is_last_value.then(|| LastValues::new(priorities)),
            key_lines: is_ordered.then(|| Box::new(KeyLines::new(has_messages, limits.pack_bytes))),
            unrecovered,
            read_at: Timestamp::default(),
            emptied_at: now.time,
            find_oldest_at: None,
            high_turns: shape.has_quorum_priorities.then_some(0),
        }
    }

    pub(super) fn begin_run(&mut self, now: Now, limits: QueueLimits) {
        (self.now, self.limits) = (now, limits);
        self.packs.begin_run();
    }

    pub(super) fn set_ttl(&mut self, ttl_ms: Option<u64>) {
        if std::mem::replace(&mut self.ttl_ms, ttl_ms) != ttl_ms {
            let packs: Vec<usize> = self.packs.iter().map(|(index, _)| index).collect();
            packs.into_iter().for_each(|pack| self.packs.reset_timer(pack, ttl_ms));
        }
    }

    pub(super) fn counts(&self) -> &Counts {
        &self.counts
    }

    pub(super) fn last_id(&self) -> MessageId {
        self.last_id
    }

    pub(super) fn priorities(&self) -> usize {
        self.packs.logs().len()
    }

    fn pack_size(&self) -> PackSize {
        PackSize {
            slots: if self.last_values.is_some() { LAST_VALUE_SLOTS_MAX } else { PACK_SLOTS_MAX },
            bytes: self.limits.pack_bytes.min(if self.is_ordered() { ORDERED_PACK_BYTES } else { usize::MAX }),
        }
    }

    /// When the last message left, or else when the queue was opened.
    pub(super) fn emptied_at(&self) -> Timestamp {
        self.emptied_at
    }

    pub(super) fn set_emptied_at(&mut self, at: Timestamp) {
        self.emptied_at = at;
    }

    pub(super) fn message(&self, at: Position) -> &Slot {
        &self.packs[at.pack].slots[at.slot]
    }

    pub(super) fn is_expired(&self, at: Position) -> bool {
        self.message(at).expiry(self.ttl_ms).is_some_and(|expiry| expiry <= self.now.time)
    }

    /// The number of the commit that first stores the message. A group only gets what its stream has committed.
    pub(super) fn stored_by(&self, at: Position) -> u64 {
        if self.is_group { 0 } else { self.packs[at.pack].born_in }
    }

    pub(super) fn load(&mut self, at: Position) -> Step<Loaded> {
        if self.packs[at.pack].loaded {
            return Ok(Loaded(at));
        }
        self.packs.mark_used(at.pack);
        let pack = &self.packs[at.pack];
        if self.is_group {
            return Err(Blocked::Read(Read::StreamBodies(pack.first, pack.last)));
        }
        resident::read(pack.priority.into(), pack.last..pack.last.next(), Extent::Bodies)
    }

    pub(super) fn entry(&self, at: Loaded) -> &Entry {
        &self.message(at.0).entry
    }

    pub(super) fn delivery(&self, at: Loaded) -> Delivery<Content> {
        let slot = self.message(at.0);
        let earlier_attempts = slot.status.attempts.saturating_sub(slot.status.state.is_held().into());
        Delivery {
            id: slot.id,
            message: slot.entry.content.clone(),
            earlier_attempts,
            redelivered: earlier_attempts > 0 || slot.status.interrupted,
            expires_at: slot.own_expiry().map(|at| self.now.on_wall_clock(at)),
            history: slot.entry.history.clone(),
        }
    }

    /// The times at which [`Self::next_due`], [`Self::find_oldest`] or [`Self::evict`] next has something to do.
    pub(super) fn deadlines(&self) -> [Option<Timestamp>; 4] {
        let [resident, stored] = self.timers();
        [resident, stored, self.find_oldest_at, self.eviction_deadline()]
    }

    /// Those of [`Self::deadlines`] at which a message's own expiry, back-off or claim ends.
    pub(super) fn timers(&self) -> [Option<Timestamp>; 2] {
        [self.packs.first_timer().map(|(at, _)| at), self.wakes.unread_from().map(|wake| wake.at)]
    }

    /// Whether dropping all that is in memory would leave no work undone.
    pub(super) fn is_idle(&self) -> bool {
        self.unrecovered.is_empty()
            && self.find_oldest_at.is_none()
            && !self.is_searching_keys()
            && self.wakes.due().next().is_none()
            && !self.packs.iter().any(|(_, pack)| pack.is_sparse())
    }

    /// For a backlog in which nothing is held, and that is only asked for its counts and deadlines.
    pub(super) fn skip_recovery(&mut self) {
        self.unrecovered.clear();
    }

    /// Adds every change to `commit`, and returns the backlog's part of the head record.
    pub(super) fn write_changes(&mut self, commit: &mut Commit) -> BacklogHead {
        // First, since a pack that was changed on disk may have been read and changed again since.
        if let Some(last_values) = &mut self.last_values {
            last_values.write_changes(self.keys, &mut commit.own);
        }
        self.writer.write(&mut self.packs, &mut self.wakes, self.ttl_ms, &mut commit.own);
        self.packs.close_open_packs();
        BacklogHead {
            last_id: self.last_id,
            next_offset: self.next_offset,
            totals: self.counts.stored().clone(),
            logs: if self.counts.all().count > 0 { self.packs.log_heads() } else { Vec::new() },
            next_wake: self.wakes.first(),
            is_ordered: self.is_ordered(),
        }
    }

    pub(super) fn commit_landed(&mut self, commits: &super::commit::Commits) {
        self.writer.commit_landed(&mut self.packs, commits);
    }
}
