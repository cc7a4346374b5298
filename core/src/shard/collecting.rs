//! A message's way through a shard: into its sessions' backlogs, out to their connections, and into packs.

use std::sync::Arc;

use super::records::Packed;
use super::sessions::Reader;
use super::{Round, Shard};
use crate::model::entry::Content;
use crate::model::ids::NodeId;
use crate::model::shard::{Arrival, Collected, Flow, ShardNotice, Slot, vhost_of};
use crate::model::time::Timestamp;
use crate::store::layout;

/// With one more message, a pack still fits in a stored value. Clearing one changes a count for each of its messages.
const PACK_BYTES: usize = 32 << 10;
const PACK_MESSAGES: usize = 64;
/// What a raised floor is counted as in a commit.
const LAPSE_BYTES: usize = 64;
/// More than any connection has in flight.
const IN_FLIGHT_MAX: u64 = 1 << 16;

impl Shard {
    /// Returns how many sessions took it.
    pub(super) fn collect(&mut self, vhost: &str, arrival: &Arrival, round: &Round) -> u32 {
        let mut slots = self.filters.find(self.sharding.filter_keys(vhost.as_bytes()), &arrival.topics);
        slots.retain(|slot| self.sessions.get(*slot).is_some_and(|it| vhost_of(&it.name) == vhost.as_bytes()));
        if !slots.is_empty() {
            self.append(&slots, round.now, arrival.content.clone());
            slots.iter().for_each(|slot| self.keep_to_limit(*slot, round.waiting_max));
        }
        slots.len() as u32
    }

    /// The slots must be in rising order.
    pub(super) fn append(&mut self, slots: &[Slot], arrived: Timestamp, content: Content) {
        let is_shared = slots.len() > 1 || matches!(content, Content::Blob(_));
        let message = Arc::new(Collected { number: self.journal.draw_number(), arrived, content, is_shared });
        let expires_at = message.expires_at();
        let push = |slot: &Slot| {
            (*slot, self.sessions.edit_backlog(*slot, |backlog| backlog.push(message.clone(), expires_at)))
        };
        let copies: Vec<(Slot, u64)> = slots.iter().map(push).collect();
        self.writes.reserve(self.journal.add(message, &copies));
    }

    /// Drops the oldest messages that wait. Those in flight, and those that there is credit for, do not wait.
    pub(super) fn keep_to_limit(&mut self, slot: Slot, waiting_max: u64) {
        let Some(session) = self.sessions.get_mut(slot) else { return };
        let (floor, next) = (session.backlog.floor(), session.backlog.next());
        let (new_floor, dropped) = match session.reader() {
            Some(reader) => {
                if reader.credit > 0 {
                    self.stirred.push(slot);
                }
                let kept_from = next.saturating_sub(waiting_max.saturating_add(reader.credit.into()));
                let dropped = reader.skip_to(kept_from);
                // A message that is never acknowledged must not keep all that came after it on disk.
                let forced = next.saturating_sub(waiting_max.saturating_mul(2).saturating_add(IN_FLIGHT_MAX));
                // It counts once, when it is passed. The floor then follows over messages that were answered or dropped.
                let is_passed = forced > floor && !std::mem::replace(&mut reader.is_floor_forced, true);
                (forced, dropped + u64::from(is_passed))
            }
            None => (next.saturating_sub(waiting_max), (next - floor).saturating_sub(waiting_max)),
        };
        if new_floor > floor || dropped > 0 {
            session.backlog.count_dropped(dropped);
            self.effects.dropped += dropped;
            if dropped > 0 && self.effects.one_full.is_none() {
                self.effects.one_full = Some(session.name.to_vec());
            }
            self.raise_floor(slot, new_floor);
            self.journal.note_floor(slot);
        }
    }

    /// Drops a session's first run of messages that expire. A connection drops those that it is sent itself.
    pub(super) fn drop_expired(&mut self, slot: Slot) {
        let Some(session) = self.sessions.get(slot) else { return };
        let (Some((end, _)), floor) = (session.backlog.first_lapse(), session.backlog.floor()) else { return };
        if session.holder.is_none() && self.raise_floor(slot, end) {
            self.effects.expired += end - floor;
            self.journal.note_floor(slot);
            self.writes.reserve(LAPSE_BYTES);
        }
        self.sessions.edit_backlog(slot, |backlog| backlog.forget_lapses(end));
    }

    /// Returns whether it moved.
    pub(super) fn raise_floor(&mut self, slot: Slot, floor: u64) -> bool {
        let finished = self.sessions.edit_backlog(slot, |backlog| backlog.raise_floor(floor.min(backlog.next())));
        let Some(session) = self.sessions.get_mut(slot) else { return false };
        let floor = session.backlog.floor();
        if let Some(reader) = session.reader() {
            reader.follow_floor(floor);
        }
        finished > 0
    }

    pub(super) fn take_flow(&mut self, Flow { tenure, generation, start, floor, credit }: Flow) {
        let Some(session) = self.sessions.held(tenure) else { return };
        let next = session.backlog.next();
        let Some(holder) = &mut session.holder else { return };
        match (&mut holder.reader, start) {
            (Some(reader), None) if reader.generation == generation => {
                reader.credit = reader.credit.saturating_add(credit)
            }
            (reader, Some(start)) if reader.as_ref().is_none_or(|reader| reader.generation < generation) => {
                *reader = Some(Reader {
                    generation,
                    cursor: start.min(next),
                    sent_until: start,
                    credit,
                    gaps: Default::default(),
                    is_floor_forced: false,
                })
            }
            _ => {}
        }
        if self.raise_floor(tenure.slot, floor) {
            self.sessions.held(tenure).and_then(|it| it.reader()).into_iter().for_each(|it| it.is_floor_forced = false);
            self.journal.note_floor(tenure.slot);
        }
        self.stirred.push(tenure.slot);
    }

    /// The committed messages that connections have credit for. Call it only between two rounds' changes.
    pub(crate) fn take_deliveries(&mut self) -> Vec<(NodeId, ShardNotice)> {
        let (mut deliveries, committed) = (Vec::new(), self.journal.first_unsealed());
        for slot in std::mem::take(&mut self.stirred) {
            let Some(session) = self.sessions.get_mut(slot) else { continue };
            let Some(holder) = &mut session.holder else { continue };
            let Some(reader) = &mut holder.reader else { continue };
            while let Some((run, count)) = session.backlog.run(reader.cursor, reader.credit, committed) {
                let (serial, generation, first) = (holder.client.serial, reader.generation, reader.cursor);
                let follows = std::mem::replace(&mut reader.sent_until, first + u64::from(count));
                deliveries
                    .push((holder.client.node, ShardNotice::Delivery { serial, generation, follows, first, run }));
                (reader.cursor, reader.credit) = (first + u64::from(count), reader.credit - count);
            }
        }
        deliveries
    }

    /// Moves what is left of the oldest journal records into packs, and deletes those records.
    pub(super) fn spill(&mut self, round: &Round, bytes_max: usize) {
        let Some((mut records, below)) = self.journal.due(round.monotonic_ms) else { return };
        while records > 0 && self.writes.has_room(bytes_max) {
            match self.journal.next_to_spill() {
                Some(slot) => {
                    let is_done = self.spill_session(slot, below, bytes_max);
                    self.journal.end_turn(is_done);
                }
                None => {
                    self.journal.delete_oldest(&mut self.writes.batch);
                    records -= 1;
                }
            }
        }
    }

    /// Returns whether the session has no message under this number left in memory.
    fn spill_session(&mut self, slot: Slot, below: u64, bytes_max: usize) -> bool {
        let Some(session) = self.sessions.get_mut(slot) else { return true };
        let (mut pack, mut bytes, mut last, mut is_done) = (Vec::new(), 0, 0, false);
        while pack.is_empty() || bytes < PACK_BYTES && pack.len() < PACK_MESSAGES && self.writes.has_room(bytes_max) {
            let Some((position, message)) = session.backlog.spill_one(below) else {
                is_done = true;
                break;
            };
            last = position;
            pack.push(match &message.content {
                Content::Inline(own) if !message.is_shared => {
                    bytes += own.size();
                    Packed::Own(message.arrived, own.clone())
                }
                _ => {
                    self.bodies.add_reference(&message, &mut self.writes);
                    Packed::Shared(message.number)
                }
            });
        }
        if !pack.is_empty() {
            self.writes.batch.put(self.keys.packs(slot).number(last), layout::encode_sized(&pack, bytes + 64));
        }
        if !session.backlog.clearable().is_empty() {
            self.upkeep.clear_soon(slot);
        }
        if session.backlog.is_stale() {
            self.save(slot);
        }
        is_done
    }
}
