//! A session's life in its shard: opened, left, resumed and ended, with its will at each of those.

use bytes::Bytes;

use super::backlog::Backlog;
use super::records::{Head, Life, Phase, WillTimer};
use super::sessions::{Holder, Session};
use super::small_set::SmallSet;
use super::writes::stored_record;
use super::{Round, Shard};
use crate::model::ids::NodeId;
use crate::model::shard::{
    Imported, Leaving, Opened, Opening, SessionId, SessionState, ShardError, ShardReply, Slot, SubscriptionChange,
    Tenure, WillNote, vhost_of,
};
use crate::model::time::{Timestamp, lowest};
use crate::store::kinds::RecordKind;
use crate::store::layout;
use crate::store::shard_keys::{AT_ONCE, of_connection, will_timer};

/// A message for all of a shard's sessions is one step, and this keeps that step within a commit.
const SESSIONS_MAX: u64 = 200_000;

#[derive(Clone, Copy)]
pub(super) enum Suspicion {
    /// Its holder's node may have left.
    Abandoned,
    /// The virtual host of the session with this id was removed.
    Homeless(SessionId),
}

impl Session {
    /// For a session that has no holder. A will waits for its delay, but no longer than its session lasts.
    fn will_timer(&self) -> Option<(WillNote, Timestamp)> {
        let will = **self.life.will.as_ref()?;
        if will.delay_s == 0 || self.life.expiry_s == 0 {
            return Some((will, AT_ONCE));
        }
        let delayed = self.life.left_at.plus(u64::from(will.delay_s) * 1000);
        Some((will, lowest(Some(delayed), self.expires_at())?))
    }

    fn has_expired(&self, now: Timestamp) -> bool {
        // Without an expiry it ends with its connection, whatever any clock says.
        self.expires_at().is_some_and(|at| at <= now || self.life.expiry_s == 0)
    }
}

impl Shard {
    pub(super) fn save(&mut self, slot: Slot) {
        if let Some(session) = self.sessions.get_mut(slot) {
            self.writes.batch.put(self.keys.session(slot), layout::encode_sized(&session.record(), 160));
        }
    }

    /// A request that `is_repeat` has been carried out, and only needs its answer again.
    pub(super) fn open(
        &mut self,
        opening: &Opening,
        is_repeat: bool,
        round: &mut Round,
    ) -> Result<ShardReply, ShardError> {
        let earlier = self.sessions.named(&opening.name);
        match earlier {
            Some((_, it)) if Some(it.life.id) == opening.import && it.life.phase == Phase::Live => {
                return Ok(ShardReply::Done);
            }
            Some((slot, it)) if it.client() == Some(opening.client) => return self.opened(slot, opening),
            None if is_repeat && opening.expiry_s == 0 => return Ok(ShardReply::NoSession),
            _ if is_repeat => return Err(ShardError::TakenOver),
            _ => {}
        }
        let slot = match earlier.map(|(slot, _)| slot).filter(|slot| self.make_way(*slot, opening, round)) {
            Some(slot) => slot,
            None if opening.import.is_some() => self.create(opening),
            None if opening.expiry_s == 0 => return Ok(ShardReply::NoSession),
            None if round.sessions_room == 0 || self.totals().sessions >= SESSIONS_MAX => {
                return Err(ShardError::TooManySessions);
            }
            None => {
                round.sessions_room -= 1;
                self.create(opening)
            }
        };
        self.sessions.edit(slot, |session| {
            session.holder = Some(Holder::new(opening.client));
            session.life.expiry_s = opening.expiry_s;
            session.life.will = opening.will.as_ref().map(|(note, _)| Box::new(*note));
        });
        self.save(slot);
        if let Some((note, record)) = opening.will.as_ref().filter(|(note, _)| !note.is_large) {
            self.writes.put_record(RecordKind::Wills, &of_connection(note.connection), opening.client, record.clone());
        }
        let reply = self.opened(slot, opening)?;
        if let ShardReply::Opened(opened) = &reply {
            self.writes.batch.put(layout::records(RecordKind::SessionHeads).bytes(&opening.name), opened.head.clone());
        }
        Ok(reply)
    }

    /// Takes a session from whoever has it. Returns whether it is to be resumed, and otherwise ends it.
    fn make_way(&mut self, slot: Slot, opening: &Opening, round: &mut Round) -> bool {
        // Its holder has crashed or does not answer, and is closed as if its connection had been lost.
        self.abandon(slot, round);
        let Some(session) = self.sessions.get(slot) else { return false };
        if session.life.phase != Phase::Live
            || opening.clean_start
            || opening.import.is_some()
            || session.has_expired(round.now)
        {
            self.end(slot, round);
            round.sessions_room += 1;
            return false;
        }
        match session.will_timer() {
            Some((will, due)) if due > round.now => {
                self.writes.delete_record(RecordKind::Timers, &will_timer(due, will.connection));
                self.discard_will(will);
            }
            Some((will, due)) => self.hasten_will(will, due),
            None => {}
        }
        true
    }

    fn create(&mut self, opening: &Opening) -> Slot {
        let life = Life {
            id: opening.import.unwrap_or(SessionId(opening.client)),
            phase: if opening.import.is_some() { Phase::Importing } else { Phase::Live },
            left_at: Timestamp(0),
            expiry_s: opening.expiry_s,
            will: None,
            unsure_until: 0,
            keeps_records: false,
        };
        // Above all that the journal has for an earlier session in this slot.
        let backlog = Backlog::starting_at(self.journal.draw_number() + 1);
        let holder = Some(Holder::new(opening.client));
        self.sessions.insert(Session { name: opening.name[..].into(), life, holder, backlog, filters: SmallSet::Empty })
    }

    fn opened(&self, slot: Slot, opening: &Opening) -> Result<ShardReply, ShardError> {
        let Session { life, backlog, .. } = self.sessions.get(slot).ok_or(ShardError::TakenOver)?;
        let head = layout::encode(&Head { id: life.id, details: opening.details.clone() });
        Ok(ShardReply::Opened(Box::new(Opened {
            slot,
            id: life.id,
            head: stored_record(opening.client, head),
            floor: backlog.floor(),
            unsure_until: life.unsure_until,
            keeps_records: life.keeps_records,
        })))
    }

    pub(super) fn subscribe(
        &mut self,
        tenure: Tenure,
        changes: &[SubscriptionChange],
    ) -> Result<ShardReply, ShardError> {
        let (slot, session) = (tenure.slot, self.sessions.held(tenure).ok_or(ShardError::TakenOver)?);
        let keys = self.sharding.filter_keys(vhost_of(&session.name));
        for change in changes {
            match change {
                SubscriptionChange::Put(subscription) => {
                    self.writes
                        .batch
                        .put(self.keys.subscription(slot, &subscription.text), layout::encode(subscription));
                    if let Some(filter) = subscription.collected_filter() {
                        session.filters.insert(self.filters.insert(keys, filter, slot));
                    }
                }
                SubscriptionChange::Remove(text) => _ = self.writes.batch.delete(self.keys.subscription(slot, text)),
                SubscriptionChange::StopCollecting(filter) => {
                    if let Some(key) = keys.path(filter).pop() {
                        session.filters.remove(key);
                        self.filters.remove(key, slot);
                    }
                }
            }
        }
        Ok(ShardReply::Subscribed(if session.backlog.len() > 0 { session.backlog.next() } else { 0 }))
    }

    pub(super) fn keep_records(&mut self, tenure: Tenure) -> Result<ShardReply, ShardError> {
        self.sessions.held(tenure).ok_or(ShardError::TakenOver)?.life.keeps_records = true;
        self.save(tenure.slot);
        Ok(ShardReply::Done)
    }

    pub(super) fn close(&mut self, leaving: &Leaving, round: &Round) -> Result<ShardReply, ShardError> {
        let held = self.sessions.named(&leaving.name).filter(|(_, session)| session.client() == Some(leaving.client));
        let (slot, mut dropped_will) = (held.ok_or(ShardError::TakenOver)?.0, None);
        self.raise_floor(slot, leaving.floor);
        self.sessions.edit(slot, |Session { life, .. }| {
            life.expiry_s = leaving.expiry_s.unwrap_or(life.expiry_s);
            dropped_will = life.will.take_if(|_| leaving.drops_will);
        });
        dropped_will.into_iter().for_each(|will| self.discard_will(*will));
        let will_due = self.leave(slot, round);
        self.end_if_over(slot, round);
        Ok(ShardReply::Closed(will_due))
    }

    /// Starts the countdowns of a session whose holder has gone. Returns when its will is due.
    fn leave(&mut self, slot: Slot, round: &Round) -> Option<Timestamp> {
        let mut skipped = 0;
        self.sessions.edit(slot, |session| {
            skipped = session.reader().map_or(0, |reader| reader.gaps.iter().map(|gap| gap.end - gap.start).sum());
            (session.holder, session.life.left_at) = (None, round.now);
        });
        // What was dropped from behind those in flight was counted then. Now that nothing is in flight, it goes.
        self.sessions.edit_backlog(slot, |backlog| {
            backlog.raise_floor(backlog.floor() + skipped.min(backlog.len().saturating_sub(round.waiting_max)))
        });
        self.keep_to_limit(slot, round.waiting_max);
        self.save(slot);
        let session = self.sessions.get(slot)?;
        if !session.backlog.clearable().is_empty() {
            self.upkeep.clear_soon(slot);
        }
        let (will, due) = session.will_timer()?;
        self.set_will_timer(will, due, WillTimer::Publish);
        Some(due)
    }

    /// Takes a session from a holder that has not closed it.
    fn abandon(&mut self, slot: Slot, round: &Round) {
        let Some(session) = self.sessions.get_mut(slot) else { return };
        let Some(client) = session.client() else { return };
        session.life.unsure_until = session.backlog.next();
        self.effects.kicks.push(client);
        self.leave(slot, round);
    }

    fn end_if_over(&mut self, slot: Slot, round: &Round) {
        let is_over = |it: &Session| it.has_expired(round.now) || it.life.phase == Phase::Importing;
        if self.sessions.get(slot).is_some_and(is_over) {
            self.end(slot, round);
        }
    }

    /// Its will, if it has one, is due at once.
    pub(super) fn end(&mut self, slot: Slot, round: &Round) {
        self.abandon(slot, round);
        let Some(session) = self.sessions.get_mut(slot).filter(|it| it.life.phase != Phase::Ended) else { return };
        let will = session.will_timer();
        session.life.will = None;
        // An import that is discarded has only copies.
        self.effects.abandoned += if session.life.phase == Phase::Live { session.backlog.len() } else { 0 };
        std::mem::take(&mut session.filters).iter().for_each(|key| self.filters.remove(key, slot));
        self.writes.delete_record(RecordKind::SessionHeads, &session.name);
        self.upkeep.note_ended(slot, session.life.keeps_records);
        if let Some((will, due)) = will {
            self.hasten_will(will, due);
        }
        self.sessions.mark_ended(slot);
        self.save(slot);
    }

    /// Makes a will due at once, even if its time has come here: a crash or another node's clock could put it off.
    /// If it has been published already, the new timer finds nothing.
    fn hasten_will(&mut self, will: WillNote, due: Timestamp) {
        if due != AT_ONCE {
            self.writes.delete_record(RecordKind::Timers, &will_timer(due, will.connection));
            self.set_will_timer(will, AT_ONCE, WillTimer::Publish);
        }
    }

    fn set_will_timer(&mut self, will: WillNote, due: Timestamp, action: WillTimer) {
        let key = will_timer(due, will.connection);
        self.writes.put_record(RecordKind::Timers, &key, will.connection, layout::encode(&action));
        self.effects.has_set_timers = true;
    }

    fn discard_will(&mut self, will: WillNote) {
        match will.is_large {
            true => self.set_will_timer(will, AT_ONCE, WillTimer::Discard),
            false => self.writes.delete_record(RecordKind::Wills, &of_connection(will.connection)),
        }
    }

    /// The importer sets the timer of the will, in the commit that removes the older records.
    pub(super) fn finish_import(&mut self, tenure: Tenure, imported: &Imported) -> Result<ShardReply, ShardError> {
        self.sessions.held(tenure).ok_or(ShardError::TakenOver)?;
        let Imported { left_at, will, keeps_records, unsure_until } = *imported;
        self.sessions.edit(tenure.slot, |session| {
            let (phase, will) = (Phase::Live, will.map(Box::new));
            session.life = Life { phase, left_at, will, unsure_until, keeps_records, ..session.life };
            session.holder = None;
        });
        self.save(tenure.slot);
        Ok(ShardReply::Done)
    }

    pub(super) fn inspect(&self, name: &Bytes, now: Timestamp) -> ShardReply {
        let Some((slot, session)) = self.sessions.named(name).filter(|(_, it)| !it.has_expired(now)) else {
            return ShardReply::NoSession;
        };
        let Session { life, holder, backlog, .. } = session;
        let cursor = holder.as_ref().and_then(|holder| holder.reader.as_ref()).map(|reader| reader.cursor);
        ShardReply::State(Box::new(SessionState {
            slot,
            id: life.id,
            left_at: holder.is_none().then_some(life.left_at),
            expiry_s: life.expiry_s,
            waiting: backlog.next() - cursor.unwrap_or(backlog.floor()),
            dropped: backlog.dropped(),
        }))
    }

    /// Call it after loading, and whenever the members have changed.
    pub(crate) fn follow_members(&mut self, members: &[NodeId]) {
        let is_abandoned = |session: &Session| session.client().is_some_and(|client| !members.contains(&client.node));
        let abandoned = self.sessions.iter().filter(|(_, session)| is_abandoned(session));
        self.suspects.extend(abandoned.map(|(slot, _)| (slot, Suspicion::Abandoned)));
        self.requests.follow_members(members);
    }

    /// Has the sessions of the virtual hosts that are gone ended.
    pub(crate) fn follow_vhosts(&mut self, is_gone: impl Fn(&[u8]) -> bool) {
        if self.sessions.vhosts().any(&is_gone) {
            let homeless = self.sessions.iter().filter(|(_, session)| is_gone(vhost_of(&session.name)));
            self.suspects.extend(homeless.map(|(slot, session)| (slot, Suspicion::Homeless(session.life.id))));
        }
    }

    /// Does what time, and the loss of nodes and virtual hosts, mean for sessions.
    pub(super) fn attend_sessions(&mut self, round: &Round, bytes_max: usize) {
        while self.writes.has_room(bytes_max) {
            if let Some((slot, suspicion)) = self.suspects.pop_front() {
                let Some(session) = self.sessions.get(slot) else { continue };
                match suspicion {
                    Suspicion::Homeless(id) if id == session.life.id => self.end(slot, round),
                    Suspicion::Abandoned if session.client().is_some_and(|it| !round.members.contains(&it.node)) => {
                        self.abandon(slot, round);
                        self.end_if_over(slot, round);
                    }
                    _ => {}
                }
            } else if let Some((_, slot)) = self.sessions.next_expiry().filter(|(at, _)| *at <= round.now) {
                self.end(slot, round);
            } else if let Some((_, slot)) = self.sessions.next_lapse().filter(|(at, _)| *at <= round.now) {
                self.drop_expired(slot);
            } else {
                break;
            }
        }
    }
}
