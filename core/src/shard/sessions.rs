//! [`Sessions`]: what a shard keeps in memory of each of its sessions, found by slot, by name and by expiry.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;
use slab::Slab;

use super::ShardTotals;
use super::backlog::Backlog;
use super::records::{Life, Phase, SessionRecord};
use super::small_set::SmallSet;
use crate::model::ids::ClientId;
use crate::model::shard::{Slot, Tenure, vhost_of};
use crate::model::time::Timestamp;

pub(super) struct Session {
    pub name: Arc<[u8]>,
    pub life: Life,
    pub holder: Option<Box<Holder>>,
    /// Change it through [`Sessions::edit_backlog`].
    pub backlog: Backlog,
    /// The own keys of the filters that it collects.
    pub filters: SmallSet<u64>,
}

pub(super) struct Holder {
    pub client: ClientId,
    /// Absent until this owner of the shard has heard from the connection.
    pub reader: Option<Reader>,
}

/// How far a connection has been sent its messages.
pub(super) struct Reader {
    pub generation: u32,
    pub cursor: u64,
    /// Where the last delivery ended, which is before the cursor if messages were dropped since.
    pub sent_until: u64,
    pub credit: u32,
    /// The positions above the floor that were dropped from behind those in flight.
    pub gaps: VecDeque<Range<u64>>,
    /// Whether the floor has been moved past a message that the connection has not finished with.
    pub is_floor_forced: bool,
}

impl Reader {
    /// Drops the messages before a position that have not been sent. Returns how many.
    pub(super) fn skip_to(&mut self, position: u64) -> u64 {
        let skipped = self.cursor..position.max(self.cursor);
        match self.gaps.back_mut() {
            Some(gap) if gap.end == skipped.start => gap.end = skipped.end,
            _ => self.gaps.extend((!skipped.is_empty()).then_some(skipped.clone())),
        }
        self.cursor = skipped.end;
        skipped.end - skipped.start
    }

    pub(super) fn follow_floor(&mut self, floor: u64) {
        self.cursor = self.cursor.max(floor);
        while self.gaps.pop_front_if(|gap| gap.end <= floor).is_some() {}
        self.gaps.front_mut().into_iter().for_each(|gap| gap.start = gap.start.max(floor));
    }
}

impl Session {
    pub(super) fn restore(SessionRecord { name, holder, life, backlog }: SessionRecord) -> Self {
        Self {
            name: name[..].into(),
            life,
            holder: holder.map(Holder::new),
            backlog: Backlog::restore(backlog),
            filters: SmallSet::Empty,
        }
    }

    pub(super) fn record(&mut self) -> SessionRecord {
        let (name, holder) = (Bytes::copy_from_slice(&self.name), self.client());
        SessionRecord { name, holder, life: self.life.clone(), backlog: self.backlog.record() }
    }

    pub(super) fn client(&self) -> Option<ClientId> {
        self.holder.as_ref().map(|holder| holder.client)
    }

    pub(super) fn reader(&mut self) -> Option<&mut Reader> {
        self.holder.as_mut()?.reader.as_mut()
    }

    /// `None` while it is held, or if it never does.
    pub(super) fn expires_at(&self) -> Option<Timestamp> {
        let Life { left_at, expiry_s, phase, .. } = self.life;
        let can_expire = self.holder.is_none() && expiry_s != u32::MAX && phase == Phase::Live;
        can_expire.then(|| left_at.plus(u64::from(expiry_s) * 1000))
    }
}

impl Holder {
    pub(super) fn new(client: ClientId) -> Box<Self> {
        Box::new(Self { client, reader: None })
    }
}

#[derive(Default)]
pub(super) struct Sessions {
    slots: Slab<Session>,
    /// These three leave out the sessions that have ended.
    by_name: HashMap<Arc<[u8]>, Slot>,
    by_vhost: BTreeMap<Box<[u8]>, u64>,
    by_expiry: BTreeSet<(Timestamp, Slot)>,
    /// By when their oldest messages have expired.
    by_lapse: BTreeSet<(Timestamp, Slot)>,
    messages: u64,
}

impl Sessions {
    /// From sessions in the order of their slots.
    pub(super) fn restore(sessions: Vec<(usize, Session)>) -> Self {
        let mut all = Self { slots: sessions.into_iter().collect(), ..Self::default() };
        all.by_name.reserve(all.slots.len());
        all.slots().into_iter().for_each(|slot| all.index(slot));
        all
    }

    pub(super) fn insert(&mut self, session: Session) -> Slot {
        let slot = self.slots.insert(session) as Slot;
        self.index(slot);
        slot
    }

    fn index(&mut self, slot: Slot) {
        let session = &self.slots[slot as usize];
        self.messages += session.backlog.len();
        self.by_lapse.extend(session.backlog.first_lapse().map(|(_, at)| (at, slot)));
        if session.life.phase != Phase::Ended {
            self.by_name.insert(session.name.clone(), slot);
            match self.by_vhost.get_mut(vhost_of(&session.name)) {
                Some(count) => *count += 1,
                None => drop(self.by_vhost.insert(vhost_of(&session.name).into(), 1)),
            }
            self.by_expiry.extend(session.expires_at().map(|at| (at, slot)));
        }
    }

    /// Frees its name. Its slot stays taken until [`Self::remove`].
    pub(super) fn mark_ended(&mut self, slot: Slot) {
        self.edit(slot, |session| session.life.phase = Phase::Ended);
        self.edit_backlog(slot, |backlog| backlog.raise_floor(backlog.next()));
        let name = &self.slots[slot as usize].name;
        self.by_name.remove(name);
        self.by_vhost.get_mut(vhost_of(name)).into_iter().for_each(|count| *count -= 1);
        if self.by_vhost.get(vhost_of(name)) == Some(&0) {
            self.by_vhost.remove(vhost_of(name));
        }
    }

    pub(super) fn remove(&mut self, slot: Slot) {
        self.slots.try_remove(slot as usize);
    }

    pub(super) fn get(&self, slot: Slot) -> Option<&Session> {
        self.slots.get(slot as usize)
    }

    /// Not for changes that move its expiry, or the ends of its backlog.
    pub(super) fn get_mut(&mut self, slot: Slot) -> Option<&mut Session> {
        self.slots.get_mut(slot as usize)
    }

    pub(super) fn held(&mut self, tenure: Tenure) -> Option<&mut Session> {
        self.get_mut(tenure.slot).filter(|session| session.client() == Some(tenure.client))
    }

    pub(super) fn named(&self, name: &[u8]) -> Option<(Slot, &Session)> {
        let slot = *self.by_name.get(name)?;
        Some((slot, self.get(slot)?))
    }

    /// For a change that may move the session's expiry.
    pub(super) fn edit(&mut self, slot: Slot, edit: impl FnOnce(&mut Session)) {
        let Some(session) = self.slots.get_mut(slot as usize) else { return };
        session.expires_at().map(|at| self.by_expiry.remove(&(at, slot)));
        edit(session);
        self.by_expiry.extend(session.expires_at().map(|at| (at, slot)));
    }

    pub(super) fn edit_backlog<T: Default>(&mut self, slot: Slot, edit: impl FnOnce(&mut Backlog) -> T) -> T {
        let Some(Session { backlog, .. }) = self.slots.get_mut(slot as usize) else { return T::default() };
        self.messages -= backlog.len();
        let (lapse, outcome) = (backlog.first_lapse(), edit(backlog));
        if lapse != backlog.first_lapse() {
            lapse.map(|(_, at)| self.by_lapse.remove(&(at, slot)));
            self.by_lapse.extend(backlog.first_lapse().map(|(_, at)| (at, slot)));
        }
        self.messages += backlog.len();
        outcome
    }

    pub(super) fn slots(&self) -> Vec<Slot> {
        self.iter().map(|(slot, _)| slot).collect()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (Slot, &Session)> {
        self.slots.iter().map(|(slot, session)| (slot as Slot, session))
    }

    pub(super) fn next_expiry(&self) -> Option<(Timestamp, Slot)> {
        self.by_expiry.first().copied()
    }

    pub(super) fn next_lapse(&self) -> Option<(Timestamp, Slot)> {
        self.by_lapse.first().copied()
    }

    pub(super) fn count_in(&self, vhost: &[u8]) -> u64 {
        self.by_vhost.get(vhost).copied().unwrap_or(0)
    }

    pub(super) fn vhosts(&self) -> impl Iterator<Item = &[u8]> {
        self.by_vhost.keys().map(|vhost| &vhost[..])
    }

    pub(super) fn totals(&self) -> ShardTotals {
        ShardTotals { sessions: self.by_name.len() as u64, messages: self.messages }
    }
}
