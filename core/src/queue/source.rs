//! [`StreamSource`]: how far a group has got in its stream, and what it has been told of the rest.
//!
//! A group takes messages into its backlog only a little ahead of its consumers. All that comes after its position is
//! its *lag*, which costs it nothing. It asks its stream one thing at a time, through its driver.

use std::collections::VecDeque;

use super::backlog::Slot;
use super::blocked::{Blocked, Step};
use crate::model::command::{Op, TAKE_MAX};
use crate::model::ids::MessageId;
use crate::model::spec::QueueSpec;
use crate::model::stats::{Counters, Reason, Removal, Tally};
use crate::model::stream::{GroupPosition, LogBounds, LogPage, Logged};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StreamRequest {
    /// For up to this many messages after the id. With none, only for the stream's bounds.
    Read(MessageId, u32),
    Inherit(MessageId),
}

/// Messages of the stream that the group has gone past without getting them.
pub(super) type Missed = Option<(Removal, u64)>;

pub(crate) struct StreamSource {
    position: GroupPosition,
    bounds: LogBounds,
    /// With how many jobs had been submitted when it was made.
    request: Option<(StreamRequest, u64)>,
    /// The jobs with lower numbers were submitted before the stream last answered, so the group knows of every message
    /// that had been confirmed when they were sent.
    current_below: u64,
    needs_bounds: bool,
    needs_page: bool,
    /// What is left of the last page, and where that page ends.
    arrived: VecDeque<Logged>,
    page_end: Option<(MessageId, LogBounds)>,
    /// The offset at which the group was, until it knows the one to which it has been moved.
    moved_from: Option<u64>,
    /// Messages in the backlog whose bodies the stream no longer has.
    lost: Vec<MessageId>,
    /// No waiting message in the backlog has a lower id.
    swept_to: MessageId,
}

impl StreamSource {
    pub(super) fn open(spec: &QueueSpec, stored: Option<GroupPosition>) -> Self {
        let (after, inherits) = (spec.group_start(), spec.is_first_group());
        Self {
            position: stored.unwrap_or(GroupPosition {
                after,
                last_delivered: after,
                inherits,
                ..GroupPosition::default()
            }),
            bounds: LogBounds::default(),
            request: None,
            current_below: 0,
            needs_bounds: true,
            needs_page: false,
            arrived: VecDeque::new(),
            page_end: None,
            moved_from: None,
            lost: Vec::new(),
            swept_to: MessageId::MIN,
        }
    }

    pub(super) fn position(&self) -> GroupPosition {
        self.position
    }

    pub(super) fn bounds(&self) -> LogBounds {
        self.bounds
    }

    pub(super) fn is_idle(&self) -> bool {
        self.request.is_none() && self.page_end.is_none() && !self.needs_bounds && self.lost.is_empty()
    }

    fn is_behind(&self) -> bool {
        self.position.after < self.bounds.last_id
    }

    /// How many messages the stream has taken in after the group's position, whether it still has them or not.
    fn distance(&self) -> u64 {
        let next_offset = self.position.next_offset.filter(|_| self.is_behind());
        next_offset.map_or(0, |next| self.bounds.next_offset.saturating_sub(next))
    }

    /// Its bytes are those of as many average messages of the stream.
    pub(super) fn lag(&self) -> Tally {
        let (count, Tally { count: all, bytes }) = (self.distance().min(self.bounds.length.count), self.bounds.length);
        Tally { count, bytes: (u128::from(bytes) * u128::from(count) / u128::from(all.max(1))) as u64 }
    }

    pub(super) fn add_counters_to(&self, counters: &mut Counters) {
        let lag = self.lag().count;
        counters.arrived += lag;
        if self.distance() > lag {
            counters.count_passed_over(self.why_gone(self.position.after.next()), self.distance() - lag);
        }
    }

    /// Why the stream no longer has the message with this id.
    pub(super) fn why_gone(&self, id: MessageId) -> Removal {
        match () {
            () if self.bounds.is_last_value => Reason::Superseded.into(),
            () if id < self.bounds.first_id => Removal::Overtaken,
            () => Reason::Deleted.into(),
        }
    }

    pub(super) fn note_bounds(&mut self, bounds: LogBounds) {
        // The stream tells of its commits by one way, and answers by another.
        if (bounds.last_id, bounds.first_id) >= (self.bounds.last_id, self.bounds.first_id) {
            self.bounds = bounds;
        }
    }

    pub(super) fn note_delivered(&mut self, message: &Slot) {
        self.note_delivery_of(message.id(), message.offset());
    }

    fn note_delivery_of(&mut self, id: MessageId, offset: u64) {
        if id > self.position.last_delivered {
            (self.position.last_delivered, self.position.entries_read) = (id, Some(offset + 1));
        }
    }

    pub(super) fn note_lost(&mut self, ids: &[MessageId]) {
        self.lost.extend_from_slice(ids);
    }

    pub(super) fn lost(&mut self) -> &mut Vec<MessageId> {
        &mut self.lost
    }

    /// The id below which the stream has nothing left, if waiting messages have yet to be held against it.
    pub(super) fn unswept_floor(&self) -> Option<MessageId> {
        Some(self.bounds.first_id).filter(|floor| *floor > self.swept_to)
    }

    pub(super) fn note_swept(&mut self, floor: MessageId) {
        self.swept_to = floor;
    }

    /// Blocks the job with this number, if its answer depends on the stream, until the stream has been asked after it came.
    pub(super) fn check_is_current_for(&mut self, op: &Op, job: u64) -> Step {
        use Op::*;
        let depends_on_stream = matches!(
            op,
            Take(_)
                | Peek { .. }
                | PeekNewest { .. }
                | Inspect { .. }
                | Position
                | Purge
                | Retire { if_empty: true, .. }
        );
        if depends_on_stream && (job >= self.current_below || self.position.next_offset.is_none()) {
            self.needs_bounds |= self.page_end.is_none() && self.request.is_none_or(|(_, covers)| job >= covers);
            return Err(Blocked::AwaitingStream);
        }
        Ok(())
    }

    /// Blocks until the backlog has been given more, unless it has all that the stream is known to have.
    pub(super) fn check_has_read_all(&mut self) -> Step {
        self.needs_page = self.is_behind();
        if self.needs_page { Err(Blocked::AwaitingStream) } else { Ok(()) }
    }

    /// `has_room` says whether the backlog should be given more, if there is any.
    pub(super) fn next_request(&mut self, has_room: bool, jobs: u64) -> Option<StreamRequest> {
        let GroupPosition { after, next_offset, inherits, .. } = self.position;
        let is_overtaken = after.next() < self.bounds.first_id;
        let wants_more = has_room || self.needs_page || is_overtaken;
        let request = match () {
            () if self.request.is_some() || self.page_end.is_some() => return None,
            () if inherits => StreamRequest::Inherit(after),
            () if wants_more && (self.is_behind() || self.needs_bounds) || next_offset.is_none() => {
                StreamRequest::Read(after, TAKE_MAX)
            }
            () if self.needs_bounds => StreamRequest::Read(after, 0),
            () => return None,
        };
        (self.request, self.needs_bounds, self.needs_page) = (Some((request, jobs)), false, false);
        Some(request)
    }

    pub(super) fn take_answer(&mut self, page: Option<LogPage>) {
        let (Some((request, jobs)), Some(page)) = (self.request.take(), page) else {
            self.needs_bounds = true;
            return;
        };
        self.note_bounds(page.bounds);
        match request {
            StreamRequest::Inherit(_) if page.messages.is_empty() => {
                (self.position.inherits, self.needs_bounds) = (false, true);
                return;
            }
            StreamRequest::Inherit(_) => {}
            StreamRequest::Read(after, max) => {
                self.current_below = jobs;
                // The group may have been moved meanwhile.
                if max == 0 || after != self.position.after {
                    return;
                }
            }
        }
        (self.arrived, self.page_end) = (page.messages.into(), Some((page.through, page.bounds)));
    }

    pub(super) fn has_arrivals(&self) -> bool {
        self.page_end.is_some()
    }

    /// Moves on to the next message that has arrived, or else to the end of its page.
    pub(super) fn advance(&mut self) -> (Missed, Option<Logged>) {
        let Some(message) = self.arrived.pop_front() else {
            let Some((through, bounds)) = self.page_end.take() else { return (None, None) };
            let missed = (through >= bounds.last_id).then(|| self.go_to_offset(bounds.next_offset)).flatten();
            self.position.after = self.position.after.max(through);
            return (missed, None);
        };
        let missed = self.go_to_offset(message.offset);
        (self.position.after, self.position.next_offset) = (message.id, self.position.next_offset.map(|next| next + 1));
        if message.status.as_ref().is_some_and(|status| status.attempts > 0) {
            self.note_delivery_of(message.id, message.offset);
        }
        (missed, Some(message))
    }

    fn go_to_offset(&mut self, offset: u64) -> Missed {
        self.position.entries_read.get_or_insert(offset);
        let (from, why) = match self.position.next_offset {
            Some(next) if next >= offset => return None,
            Some(next) => (Some(next), self.why_gone(self.position.after.next())),
            None => (self.moved_from.take(), Reason::Purged.into()),
        };
        self.position.next_offset = Some(offset);
        Some((why, offset.checked_sub(from?)?))
    }

    /// Has the group go on after this id.
    pub(super) fn seek(&mut self, after: MessageId) {
        self.moved_from = self.position.next_offset.or(self.moved_from);
        self.position = GroupPosition { after, last_delivered: after, ..GroupPosition::default() };
        (self.page_end, self.swept_to) = (None, MessageId::MIN);
        self.arrived.clear();
    }

    /// Gives up the lag. Returns how long it was, and what else was passed over.
    pub(super) fn skip_to_end(&mut self) -> (u64, Missed) {
        let (lag, why) = (self.lag().count, self.why_gone(self.position.after.next()));
        let (gone, after) = (self.distance() - lag, self.position.after.max(self.bounds.last_id));
        let next_offset = self.position.next_offset.map(|next| next.max(self.bounds.next_offset));
        self.position =
            GroupPosition { after, next_offset, last_delivered: after, entries_read: next_offset, inherits: false };
        self.page_end = None;
        self.arrived.clear();
        (lag, Some((why, gone)))
    }
}
