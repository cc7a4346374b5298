//! [`Driver`]: gives a shard its inputs, the time and its reads, commits its changes, and passes on what it says.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use metrics::Gauge;
use tokio::time::{Instant, timeout_at};

use super::replication::Replication;
use super::{Inputs, is_ours, reads};
use crate::model::ids::NodeId;
use crate::model::shard::{Run, ShardId, ShardMessage, ShardNotice, content_weight, vhost_of};
use crate::model::trace::TraceKind;
use crate::routing::trace::{Observation, Party};
use crate::runtime::fence::{Lease, LeaseLost};
use crate::runtime::services::Services;
use crate::runtime::shard_ports::ShardInput;
use crate::sessions::manager::SessionManager;
use crate::sessions::releasing;
use crate::shard::{Round, Shard, ShardTotals};
use crate::store::shard_keys::ShardKeys;

/// All shards may commit at once, and a small write takes several times its size in memory on its way to the store.
const COMMIT_BYTES: usize = 256 << 10;
const FRAME_BYTES: usize = 1 << 20;
const INPUTS_AT_ONCE: usize = 4096;
/// An inbox record is announced by its writer. This finds one whose announcement timed out, and bounds how late a
/// session expires after the clock was set forward.
const INBOX_SCAN_EVERY: Duration = Duration::from_secs(30);

/// The shard's part in the node's gauges, which goes with it.
struct Gauges {
    sessions: Gauge,
    messages: Gauge,
    shown: ShardTotals,
}

impl Gauges {
    fn show(&mut self, totals: ShardTotals) {
        let shown = std::mem::replace(&mut self.shown, totals);
        if shown != totals {
            self.sessions.increment(totals.sessions as f64 - shown.sessions as f64);
            self.messages.increment(totals.messages as f64 - shown.messages as f64);
        }
    }
}

impl Drop for Gauges {
    fn drop(&mut self) {
        self.show(ShardTotals::default());
    }
}

pub(super) struct Driver<'a> {
    manager: &'a Arc<SessionManager>,
    services: &'a Services,
    id: ShardId,
    lease: Lease,
    shard: Shard,
    replication: Replication,
    gauges: Gauges,
    started: Instant,
    /// As the shard was last told.
    members: Vec<NodeId>,
    scan_inbox_at: Instant,
    /// Whether the last scan left some, to be found once those that it found are taken in.
    has_more_in_inbox: bool,
}

impl<'a> Driver<'a> {
    pub(super) fn new(manager: &'a Arc<SessionManager>, id: ShardId, lease: Lease, shard: Shard) -> Self {
        let (sessions, messages) = (metrics::gauge!("triq_sessions"), metrics::gauge!("triq_session_messages"));
        Self {
            manager,
            services: manager.services(),
            id,
            replication: Replication::new(id, lease.epoch()),
            lease,
            shard,
            gauges: Gauges { sessions, messages, shown: ShardTotals::default() },
            started: Instant::now(),
            members: Vec::new(),
            scan_inbox_at: Instant::now(),
            has_more_in_inbox: false,
        }
    }

    /// Returns when the shard has been handed over.
    pub(super) async fn run(mut self, inputs: &mut Inputs) -> Result<(), LeaseLost> {
        let definitions = self.services.catalog.snapshot();
        self.shard.follow_vhosts(|vhost| !str::from_utf8(vhost).is_ok_and(|vhost| definitions.has_vhost(vhost)));
        drop(definitions);
        // Before the announcement, so that no later publish overtakes what a transaction has stored.
        self.scan_inbox().await?;
        self.replication.announce(self.services, &self.shard, &self.services.catalog.members());
        let mut is_last = !is_ours(self.services, self.id);
        loop {
            let mut round = self.round();
            self.work(&mut round, is_last).await?;
            if is_last {
                return self.lease.release(Default::default()).await;
            }
            let first = match self.deadline(&round) {
                Some(deadline) => timeout_at(deadline, inputs.recv()).await.ok().flatten(),
                None => {
                    tokio::task::yield_now().await;
                    None
                }
            };
            let rest = std::iter::from_fn(|| inputs.try_recv().ok());
            for input in first.into_iter().chain(rest).take(INPUTS_AT_ONCE) {
                is_last |= matches!(input, ShardInput::Refresh) && !is_ours(self.services, self.id);
                self.take(input);
            }
        }
    }

    fn take(&mut self, input: ShardInput) {
        match input {
            ShardInput::Command(from, command) => self.shard.submit(from, command),
            ShardInput::RoutesApplied(node, version) => self.replication.note_applied(node, version),
            ShardInput::LinkOpened(node) => self.replication.announce(self.services, &self.shard, &[node]),
            ShardInput::VhostsRemoved(gone) => {
                self.shard.follow_vhosts(|vhost| gone.iter().any(|gone| gone.as_bytes() == vhost))
            }
            ShardInput::Released(slot, epoch) if epoch == self.lease.epoch() => self.shard.released(slot),
            ShardInput::Released(..) | ShardInput::Refresh => {}
        }
    }

    fn round(&self) -> Round {
        let Services { local, catalog, storage, session_routes, .. } = self.services;
        let definitions = catalog.read();
        let sessions_max = definitions.extended_settings().mqtt.max_sessions.0.map_or(u64::MAX, u64::from);
        Round {
            now: local.steady().now().time,
            monotonic_ms: self.started.elapsed().as_millis() as u64,
            commit_bytes: COMMIT_BYTES.min(storage.store().batch_bytes_max() / 8),
            waiting_max: definitions.settings().mqtt.max_mqueue_len.0.map_or(u64::MAX, u64::from),
            sessions_room: sessions_max.saturating_sub(session_routes.sessions()),
            members: definitions.nodes().map(|node| node.id).collect(),
        }
    }

    /// When the next round is due if nothing arrives. `None` is at once.
    fn deadline(&mut self, round: &Round) -> Option<Instant> {
        let idle = self.shard.idle_ms(round).map_or(INBOX_SCAN_EVERY, Duration::from_millis).min(INBOX_SCAN_EVERY);
        if idle.is_zero() {
            return None;
        }
        if std::mem::take(&mut self.has_more_in_inbox) {
            self.scan_inbox_at = Instant::now();
        }
        let due = self.started + Duration::from_millis(round.monotonic_ms) + idle;
        Some(due.min(self.scan_inbox_at).min(self.replication.deadline().unwrap_or(due)))
    }

    async fn work(&mut self, round: &mut Round, is_last: bool) -> Result<(), LeaseLost> {
        if round.members != self.members {
            // A node that has left may not have announced its last inbox records.
            if self.members.iter().any(|node| !round.members.contains(node)) {
                self.scan_inbox_at = Instant::now();
            }
            self.members.clone_from(&round.members);
            self.shard.follow_members(&self.members);
        }
        // What was waiting for credit need not wait for this round's commit too.
        let deliveries = self.shard.take_deliveries();
        self.send(deliveries);
        self.read(round).await?;
        self.shard.run(round);
        if let Some(batch) = self.shard.take_commit(round, is_last) {
            self.lease.commit(batch).await?;
        }
        self.pass_on_effects();
        Ok(())
    }

    async fn scan_inbox(&mut self) -> Result<(), LeaseLost> {
        let (records, has_more) = reads::inbox(&self.services.storage, ShardKeys(self.id)).await?;
        records.into_iter().for_each(|record| self.shard.absorb(record));
        (self.scan_inbox_at, self.has_more_in_inbox) = (Instant::now() + INBOX_SCAN_EVERY, has_more);
        Ok(())
    }

    async fn read(&mut self, round: &Round) -> Result<(), LeaseLost> {
        let (storage, keys) = (&*self.services.storage, ShardKeys(self.id));
        if self.scan_inbox_at <= Instant::now() {
            self.scan_inbox().await?;
        }
        let wanted = self.shard.wanted_records();
        let records = try_join_all(wanted.iter().map(|id| reads::inbox_record(storage, keys, *id))).await?;
        wanted.into_iter().zip(records).for_each(|(id, record)| self.shard.supply_record(id, record));
        let wanted = self.shard.wanted_clearings(round);
        if !wanted.is_empty() {
            let (found, counts) = reads::remains(storage, keys, wanted).await?;
            self.shard.clear(found, counts, round);
        }
        Ok(())
    }

    fn pass_on_effects(&mut self) {
        let mut effects = self.shard.committed();
        self.replication.send_changes(self.services, &mut self.shard, &self.members);
        self.replication.hold_subscriptions(&mut effects.notices, &self.members);
        self.gauges.show(self.shard.totals());
        for (reason, count) in
            [("session_full", effects.dropped), ("session_ended", effects.abandoned), ("expired", effects.expired)]
        {
            if count > 0 {
                metrics::counter!("triq_topic_messages_dropped_total", "reason" => reason).increment(count);
            }
        }
        if let Some(name) = &effects.one_full {
            let [vhost, client_id] = [vhost_of(name), &name[1 + vhost_of(name).len()..]].map(String::from_utf8_lossy);
            let dropped = Observation::new(TraceKind::Dropped, &vhost).because("session_full");
            self.services.tracer.observe(&Observation { party: Some(Party::Session(&client_id)), ..dropped });
        }
        self.send(effects.notices);
        effects.kicks.into_iter().for_each(|client| self.services.connections.kick(client));
        if effects.has_set_timers {
            self.manager.wake_timers();
        }
        for release in self.shard.take_releases() {
            let (manager, shard, epoch) = (self.manager.clone(), self.id, self.lease.epoch());
            self.services.local.spawn(async move {
                releasing::release(&manager, shard, &release).await;
                manager.services().shard_ports.tell(shard, ShardInput::Released(release.slot, epoch));
            });
        }
    }

    fn send(&self, notices: Vec<(NodeId, ShardNotice)>) {
        let send = |node, frame| self.services.shard_ports.send(node, ShardMessage::Notices(self.id, frame));
        let mut frames: BTreeMap<NodeId, (Vec<ShardNotice>, usize)> = BTreeMap::new();
        for (node, notice) in notices {
            let (frame, bytes) = frames.entry(node).or_default();
            if let ShardNotice::Delivery { run: Run::Recent(messages), .. } = &notice {
                *bytes += messages.iter().map(|message| content_weight(&message.content)).sum::<usize>();
            }
            frame.push(notice);
            if *bytes >= FRAME_BYTES {
                send(node, std::mem::take(frame));
                *bytes = 0;
            }
        }
        frames.into_iter().filter(|(_, (frame, _))| !frame.is_empty()).for_each(|(node, (frame, _))| send(node, frame));
    }
}
