//! [`Shard`]: one of the fixed groups into which persistent sessions are divided, as a state machine with no I/O and
//! no clock.
//!
//! A message is first stored in the shard's *journal*, once, with the list of the sessions that take it. Mostly they
//! have finished with it within a second, and it is never written again. What they have not finished with is then
//! *spilled* into packs of their own, so that memory and start-up do not grow with any backlog.
//!
//! A driver works in rounds: [`Shard::submit`] what has arrived, do the reads that the shard wants, [`Shard::run`],
//! commit what [`Shard::take_commit`] gives, and then [`Shard::committed`]. Nothing is said before it is committed.

mod backlog;
mod bodies;
mod clearing;
mod collecting;
mod filters;
mod journal;
mod lifecycle;
mod loading;
mod records;
mod requests;
mod sessions;
mod small_set;
mod writes;

use std::collections::VecDeque;

use triq_storage::Batch;

pub(crate) use clearing::{Clearing, Remains};
pub(crate) use loading::Loader;
pub(crate) use records::{Head, InboxRecord, Packed, References, StoredBody, WillTimer};
#[cfg(feature = "testing")]
pub(crate) use records::{JournalRecord, SessionRecord, ShardHead};

use crate::model::ids::{ClientId, NodeId};
use crate::model::shard::{SessionId, ShardCommand, ShardNotice, Sharding, Slot};
use crate::model::time::{Timestamp, lowest};
use crate::store::layout;
use crate::store::shard_keys::ShardKeys;

/// How long an acknowledgement waits for a commit to ride with.
const LAZY_COMMIT_MS: u64 = 50;

/// What a round is told of the world.
pub(crate) struct Round {
    pub now: Timestamp,
    /// By a clock that never steps.
    pub monotonic_ms: u64,
    /// A round takes on no more work once its commit has this size.
    pub commit_bytes: usize,
    /// How many messages may wait for one session.
    pub waiting_max: u64,
    /// How many more sessions may be made.
    pub sessions_room: u64,
    pub members: Vec<NodeId>,
}

/// A session that has ended, and has records outside its shard. Call [`Shard::released`] once they are gone.
pub(crate) struct Release {
    pub slot: Slot,
    pub id: SessionId,
    pub vhost: String,
}

/// What the driver has to do, now that the changes behind it are committed.
#[derive(Default)]
pub(crate) struct Effects {
    pub notices: Vec<(NodeId, ShardNotice)>,
    /// Connections that have lost their sessions.
    pub kicks: Vec<ClientId>,
    pub has_set_timers: bool,
    /// How many messages were dropped for full sessions.
    pub dropped: u64,
    /// The name of one of those sessions.
    pub one_full: Option<Vec<u8>>,
    /// How many went with sessions that ended.
    pub abandoned: u64,
    pub expired: u64,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct ShardTotals {
    pub sessions: u64,
    /// Each counts once for every session that has not finished with it.
    pub messages: u64,
}

pub(crate) struct Shard {
    keys: ShardKeys,
    sharding: Sharding,
    sessions: sessions::Sessions,
    filters: filters::Filters,
    journal: journal::Journal,
    bodies: bodies::Bodies,
    requests: requests::Requests,
    upkeep: clearing::Upkeep,
    /// The sessions that may have something to be sent.
    stirred: Vec<Slot>,
    /// The sessions that are to be looked at because their node or their virtual host may have gone.
    suspects: VecDeque<(Slot, lifecycle::Suspicion)>,
    writes: writes::Writes,
    /// When the oldest change that nobody waits for was made.
    lazy_since_ms: Option<u64>,
    effects: Effects,
}

impl Shard {
    pub(crate) fn submit(&mut self, from: NodeId, command: ShardCommand) {
        match command {
            ShardCommand::Request { number, previous, request } => {
                self.requests.accept(from, number, previous, request)
            }
            ShardCommand::Flow(flow) => self.take_flow(flow),
        }
    }

    /// Does as much as one commit has room for.
    pub(crate) fn run(&mut self, round: &mut Round) {
        // Each kind of upkeep has its share, so that neither it nor the requests can keep the other waiting.
        self.attend_sessions(round, round.commit_bytes / 4);
        self.spill(round, round.commit_bytes / 2);
        self.serve_requests(round);
    }

    /// `None` if nothing has to be committed yet. With `is_last`, nothing is put off.
    pub(crate) fn take_commit(&mut self, round: &Round, is_last: bool) -> Option<Batch> {
        if self.writes.is_empty() && !self.journal.has_new_messages() && self.effects.expired == 0 {
            let since = self.journal.has_new_floors().then(|| *self.lazy_since_ms.get_or_insert(round.monotonic_ms))?;
            if !is_last && round.monotonic_ms < since + LAZY_COMMIT_MS {
                return None;
            }
        }
        self.lazy_since_ms = None;
        let mut batch = self.writes.take();
        self.journal.seal(&mut batch, round.monotonic_ms, &mut self.sessions);
        self.bodies.seal(&mut batch, self.journal.oldest_message());
        let (applied, begun) = self.requests.progress();
        let head = records::ShardHead { next_message: self.journal.next_message(), applied, begun };
        batch.put(self.keys.head(), layout::encode(&head));
        Some(batch)
    }

    /// Ends a round, whether or not it had a commit.
    pub(crate) fn committed(&mut self) -> Effects {
        let mut effects = std::mem::take(&mut self.effects);
        effects.notices.extend(self.take_deliveries());
        effects
    }

    /// The keys of [`crate::model::filter_keys`] that were added and removed since the last call.
    pub(crate) fn take_route_changes(&mut self) -> (Vec<u64>, Vec<u64>) {
        self.filters.take_changes()
    }

    pub(crate) fn routes(&self) -> impl Iterator<Item = u64> {
        self.filters.keys()
    }

    pub(crate) fn totals(&self) -> ShardTotals {
        self.sessions.totals()
    }

    /// How long there is nothing to do unless something arrives. `None` is for ever.
    pub(crate) fn idle_ms(&self, round: &Round) -> Option<u64> {
        if !self.requests.is_empty() || !self.suspects.is_empty() {
            return Some(0);
        }
        let lazy = self.lazy_since_ms.map(|since| since + LAZY_COMMIT_MS);
        let monotonic = lowest(lowest(lazy, self.journal.spill_at_ms()), self.upkeep.due_at_ms());
        let expiry =
            lowest(self.sessions.next_expiry(), self.sessions.next_lapse()).map(|(at, _)| at.ms_since(round.now));
        lowest(monotonic.map(|at| at.saturating_sub(round.monotonic_ms)), expiry)
    }
}
