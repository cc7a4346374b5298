//! [`Loader`]: builds a shard from what is stored. It reads every session and subscription, and no pack.

use bytes::Bytes;
use triq_storage::StoreError;

use super::Shard;
use super::bodies::Bodies;
use super::filters::Filters;
use super::journal::{self, Journal};
use super::records::{JournalRecord, Phase, SessionRecord, ShardHead};
use super::requests::Requests;
use super::sessions::{Session, Sessions};
use crate::model::shard::{Sharding, Slot, StoredSubscription, vhost_of};
use crate::store::shard_keys::ShardKeys;
use crate::store::{layout, parts};

pub(crate) struct Loader {
    keys: ShardKeys,
    sharding: Sharding,
    sessions: Vec<(usize, Session)>,
    filters: Filters,
}

impl Loader {
    pub(crate) fn new(keys: ShardKeys, sharding: Sharding) -> Self {
        Self { keys, sharding, sessions: Vec::new(), filters: Filters::default() }
    }

    /// Takes the next entries under [`ShardKeys::sessions`].
    pub(crate) fn add(&mut self, entries: &[(Bytes, Bytes)]) -> Result<(), StoreError> {
        let session_key_bytes = self.keys.session(0).len();
        for (key, value) in entries {
            let slot = layout::number_at(key, key.len().saturating_sub(session_key_bytes))?;
            let slot = Slot::try_from(slot).map_err(|error| layout::damaged(key, error))?;
            if key.len() == session_key_bytes {
                self.sessions.push((slot as usize, Session::restore(layout::decode::<SessionRecord>(key, value)?)));
                continue;
            }
            let last = self.sessions.last_mut().filter(|(last, _)| *last == slot as usize);
            let (_, session) = last.ok_or_else(|| layout::damaged(key, "its session is missing"))?;
            let subscription: StoredSubscription = layout::decode(key, value)?;
            if let Some(filter) = subscription.collected_filter().filter(|_| session.life.phase != Phase::Ended) {
                let keys = self.sharding.filter_keys(vhost_of(&session.name));
                session.filters.insert(self.filters.insert(keys, filter, slot));
            }
        }
        Ok(())
    }

    /// Takes the shard's head and all of its journal. Pass the shard [`Shard::learn_references`] next.
    pub(crate) fn finish(self, head: Option<Bytes>, journal: &[(Bytes, Bytes)]) -> Result<Shard, StoreError> {
        let Self { keys, sharding, sessions, mut filters } = self;
        let head: ShardHead = head.map(|head| layout::decode(&keys.head(), &head)).transpose()?.unwrap_or_default();
        filters.start_noting_changes();
        let mut shard = Shard {
            keys,
            sharding,
            sessions: Sessions::restore(sessions),
            filters,
            journal: Journal::new(keys, head.next_message),
            bodies: Bodies::new(keys),
            requests: Requests::restore(head.applied, head.begun),
            upkeep: Default::default(),
            stirred: Vec::new(),
            suspects: Default::default(),
            writes: Default::default(),
            lazy_since_ms: None,
            effects: Default::default(),
        };
        for (key, value, parts) in parts::join(journal) {
            let record: JournalRecord = layout::decode(key, &value)?;
            shard.replay(&record);
            shard.journal.keep(layout::number_at(key, 0)?, parts, &record, 0);
        }
        shard.sessions.slots().into_iter().for_each(|slot| shard.settle_loaded(slot));
        Ok(shard)
    }
}

impl Shard {
    /// A session's own record may be older than a journal record, or newer.
    fn replay(&mut self, record: &JournalRecord) {
        for (message, steps) in &record.messages {
            let expires_at = message.expires_at();
            for (slot, position) in journal::copies(message, steps) {
                self.sessions.edit_backlog(slot, |backlog| {
                    // What it had not finished with before a gap would have been spilled, and so be in its record.
                    if position > backlog.next() {
                        backlog.raise_floor(position);
                    }
                    if position == backlog.next() {
                        backlog.push(message.clone(), expires_at);
                    }
                });
            }
        }
        for &(slot, floor, dropped) in &record.floors {
            self.sessions.edit_backlog(slot, |backlog| {
                if floor >= backlog.floor() {
                    backlog.raise_floor(floor);
                    backlog.count_dropped(dropped.saturating_sub(backlog.dropped()));
                }
            });
        }
    }

    fn settle_loaded(&mut self, slot: Slot) {
        let next_message = self.journal.next_message();
        let Some(session) = self.sessions.get(slot) else { return };
        let (has_ended, keeps_records) = (session.life.phase == Phase::Ended, session.life.keeps_records);
        // Nothing is stored of how far a session without messages has come, and its positions must never fall.
        let is_clearable = self.sessions.edit_backlog(slot, |backlog| {
            if backlog.len() == 0 || has_ended {
                backlog.raise_floor(next_message);
            }
            !backlog.clearable().is_empty()
        });
        if has_ended {
            self.upkeep.note_ended(slot, keeps_records);
        } else if is_clearable {
            self.upkeep.clear_soon(slot);
        }
    }

    /// The keys whose entries [`Self::learn_references`] needs.
    pub(crate) fn recent_references(&self) -> std::ops::Range<Bytes> {
        self.keys.references().number(self.journal.oldest_message()).into()..self.keys.references().range().end
    }

    pub(crate) fn learn_references(&mut self, entries: &[(Bytes, Bytes)]) -> Result<(), StoreError> {
        for (key, value) in entries {
            self.bodies.learn(layout::number_at(key, 0)?, layout::decode(key, value)?);
        }
        Ok(())
    }
}
