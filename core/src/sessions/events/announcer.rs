//! Publishing client events: those of this node's backlog, and on the leader those that a dead node could not.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::Notify;

use super::backlog::Notice;
use super::is_heard;
use super::roll::{Event, Roll};
use crate::catalog::access::Access;
use crate::model::identity::Identity;
use crate::model::ids::{ClientId, NodeId};
use crate::model::message::Protocol;
use crate::model::time::Timestamp;
use crate::runtime::timers::{Job, JobError, RunsOn, Schedule};
use crate::sessions::manager::SessionManager;
use crate::sessions::publisher::Publisher;
use crate::sessions::{SessionError, encode, record_key};
use crate::store::kinds::RecordKind;
use crate::store::records::Record;
use crate::txn::transaction::{Transaction, TransactionError};

/// The first byte of a key. A roll's goes on with its virtual host and client id, and an index entry's with a connection.
const ROLL: u8 = 0;
const INDEX: u8 = 1;
/// How many notices share a commit, unless their rolls are too large for that.
const NOTICES_AT_ONCE: usize = 256;
const READS_AT_ONCE: usize = 32;
const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// How long the members must stay the same before the leader looks for lost clients, and its longest pause.
const SETTLE: Duration = Duration::from_millis(500);
const PAUSE_MAX: Duration = Duration::from_secs(60);

/// `wake` is notified when the members change.
pub(crate) fn start(manager: &Arc<SessionManager>, wake: Arc<Notify>) {
    let services = manager.services();
    services.local.spawn(publish_backlog(manager.clone()));
    let schedule = Schedule {
        name: "announcing the clients of dead nodes",
        runs_on: RunsOn::Leader,
        pause: SETTLE..=PAUSE_MAX,
        wake,
    };
    services.timers.start(schedule, LostClients { manager: manager.clone(), seen: Vec::new(), done: Vec::new() });
}

fn index_key(ClientId { node, serial }: ClientId) -> Vec<u8> {
    [&[INDEX][..], &node.0.to_be_bytes(), &serial.to_be_bytes()].concat()
}

/// A roll as it was stored, and as it is now.
struct OpenRoll {
    record: Option<Record>,
    stored: Vec<ClientId>,
    roll: Roll,
}

/// The changes to rolls of one virtual host, and their events, for one commit.
struct Changes<'a> {
    manager: &'a Arc<SessionManager>,
    vhost: &'a str,
    rolls: BTreeMap<String, OpenRoll>,
    events: Vec<Event>,
}

impl<'a> Changes<'a> {
    fn new(manager: &'a Arc<SessionManager>, vhost: &'a str) -> Self {
        Self { manager, vhost, rolls: BTreeMap::new(), events: Vec::new() }
    }

    fn key(&self, client_id: &str) -> Vec<u8> {
        [&[ROLL][..], &record_key(self.vhost, client_id.as_bytes())].concat()
    }

    /// Reads the rolls, and ends the visits in them whose nodes are gone.
    async fn open(&mut self, client_ids: BTreeSet<String>) -> Result<(), TransactionError> {
        let manager = self.manager;
        let read = |client_id: String| {
            let key = self.key(&client_id);
            async move { manager.record(RecordKind::Presence, &key).await.map(|record| (client_id, record)) }
        };
        let reads: Vec<_> = client_ids.into_iter().filter(|it| !self.rolls.contains_key(it)).map(read).collect();
        let found: Vec<_> = stream::iter(reads).buffered(READS_AT_ONCE).try_collect().await?;
        let members = manager.services().catalog.members();
        for (client_id, record) in found {
            let stored = record.as_ref().map(|record| manager.decode::<Roll>(record)).transpose()?;
            let mut roll = stored.unwrap_or_else(|| Roll::new(&client_id));
            let stored = roll.connections().collect();
            roll.close_lost(|connection| !members.contains(&connection.node), manager.now(), &mut self.events);
            self.rolls.insert(client_id, OpenRoll { record, stored, roll });
        }
        Ok(())
    }

    /// A notice may come again after a commit whose outcome is unknown, and then changes nothing.
    async fn add(&mut self, notice: &Notice) -> Result<(), TransactionError> {
        let Notice { visit, departure, is_on_roll, .. } = notice;
        let is_elsewhere = |OpenRoll { roll, .. }: &OpenRoll| {
            !roll.has(visit.connection) && if departure.is_some() { *is_on_roll } else { roll.is_full() }
        };
        let mut client_id = notice.client_id.clone();
        if self.rolls.get(&client_id).is_some_and(is_elsewhere) {
            client_id = visit.connection.to_string();
            self.open([client_id.clone()].into()).await?;
        }
        let Some(OpenRoll { roll, .. }) = self.rolls.get_mut(&client_id) else { return Ok(()) };
        match (*departure, roll.has(visit.connection)) {
            (None, false) => roll.arrive(visit, &mut self.events),
            (Some(departure), has_it) if has_it || !is_on_roll => roll.depart(visit, departure, &mut self.events),
            _ => {}
        }
        Ok(())
    }

    fn writes(&self) -> Result<Transaction, TransactionError> {
        let mut writes = Transaction::default();
        for (client_id, OpenRoll { record, stored, roll }) in &self.rolls {
            let key = self.key(client_id);
            writes.expect_in(RecordKind::Presence, &key, record.as_ref())?;
            match roll.connections().next() {
                Some(_) => writes.put_in(RecordKind::Presence, &key, encode(roll))?,
                None => writes.delete_in(RecordKind::Presence, &key)?,
            }
            for gone in stored.iter().filter(|connection| !roll.has(**connection)) {
                writes.delete_in(RecordKind::Presence, &index_key(*gone))?;
            }
            for new in roll.connections().filter(|connection| !stored.contains(connection)) {
                writes.put_in(RecordKind::Presence, &index_key(new), encode(&(self.vhost, client_id)))?;
            }
        }
        Ok(writes)
    }

    async fn commit(mut self) -> Result<(), TransactionError> {
        let writes = self.writes()?;
        self.events.retain(|event| is_heard(self.manager.services(), self.vhost, &event.topic()));
        if self.events.is_empty() {
            return self.manager.commit(writes).await.map(drop);
        }
        let messages: Vec<_> = self.events.iter().map(|event| event.message(self.manager.now())).collect();
        let identity = Identity { vhost: self.vhost.into(), ..Identity::new(Protocol::Http) };
        match Publisher::acting_as(self.manager, identity, Access::Own).publish_stored(&messages, writes).await {
            Ok(()) => {}
            Err(SessionError::TakenOver) => return Err(TransactionError::Conflict),
            Err(_) => return Err(TransactionError::Unavailable),
        }
        self.events
            .iter()
            .for_each(|it| metrics::counter!("triq_client_events_total", "event" => it.name()).increment(1));
        Ok(())
    }
}

async fn publish_backlog(manager: Arc<SessionManager>) {
    loop {
        let (mut notices, last) = manager.events().first(NOTICES_AT_ONCE).await;
        notices.sort_by(|a, b| a.vhost.cmp(&b.vhost));
        for mut rest in notices.chunk_by(|a, b| a.vhost == b.vhost) {
            let mut at_once = rest.len();
            while !rest.is_empty() {
                let (some, later) = rest.split_at(at_once.min(rest.len()));
                match publish(&manager, some).await {
                    Ok(()) => rest = later,
                    // Another node has changed a roll. A smaller commit is less likely to meet that again.
                    Err(TransactionError::TooLarge | TransactionError::Conflict) if at_once > 1 => at_once /= 2,
                    Err(TransactionError::Conflict) => {}
                    Err(_) => {
                        at_once = at_once.div_ceil(2);
                        tokio::time::sleep(RETRY_PAUSE).await;
                    }
                }
            }
        }
        manager.events().finish(last);
    }
}

/// The notices are of one virtual host.
async fn publish(manager: &Arc<SessionManager>, notices: &[Notice]) -> Result<(), TransactionError> {
    let mut changes = Changes::new(manager, &notices[0].vhost);
    changes.open(notices.iter().map(|notice| notice.client_id.clone()).collect()).await?;
    for notice in notices {
        changes.add(notice).await?;
    }
    changes.commit().await
}

/// Announces the end of the visits of nodes that are gone. It reads the store only after a change of members.
struct LostClients {
    manager: Arc<SessionManager>,
    /// The members at the last run, and at the last that finished its work.
    seen: Vec<NodeId>,
    done: Vec<NodeId>,
}

impl Job for LostClients {
    async fn run(&mut self) -> Result<Option<Timestamp>, JobError> {
        let members = self.manager.services().catalog.members();
        // It waits one round, in which the queues take in what a dead node had committed for them.
        if std::mem::replace(&mut self.seen, members.clone()) != members {
            self.done.clear();
            return Ok(Some(self.manager.steady_now().time));
        }
        if self.done != members {
            let mut after = None;
            while let Some(node) = self.next_node(after).await? {
                if !self.manager.services().catalog.is_member(node) {
                    self.close_visits(node).await?;
                }
                after = Some(node);
            }
            self.done = members;
        }
        Ok(None)
    }
}

impl LostClients {
    /// The next node that has entries in the index.
    async fn next_node(&self, after: Option<NodeId>) -> Result<Option<NodeId>, TransactionError> {
        let after = after.map(|node| index_key(ClientId { node, serial: u64::MAX }));
        let page = self.manager.records(RecordKind::Presence, &[INDEX], after.as_deref(), 1).await?;
        Ok(page.records.first().and_then(|entry| Some(NodeId(u64::from_be_bytes(*entry.key.get(1..)?.first_chunk()?)))))
    }

    async fn close_visits(&self, node: NodeId) -> Result<(), TransactionError> {
        let (prefix, mut at_once) = ([&[INDEX][..], &node.0.to_be_bytes()].concat(), NOTICES_AT_ONCE);
        let mut after: Option<Bytes> = None;
        loop {
            let page = self.manager.records(RecordKind::Presence, &prefix, after.as_deref(), at_once).await?;
            match self.close_listed(&page.records).await {
                Ok(()) if page.next.is_none() => return Ok(()),
                Ok(()) => (after, at_once) = (page.next, NOTICES_AT_ONCE.min(2 * at_once)),
                // The clients are connecting to other nodes meanwhile.
                Err(TransactionError::TooLarge | TransactionError::Conflict) if at_once > 1 => at_once /= 2,
                Err(TransactionError::Conflict) => {}
                Err(error) => return Err(error),
            }
        }
    }

    async fn close_listed(&self, entries: &[Record]) -> Result<(), TransactionError> {
        let mut by_vhost: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
        for entry in entries {
            let (vhost, client_id) = self.manager.decode(entry)?;
            by_vhost.entry(vhost).or_default().insert(client_id);
        }
        for (vhost, client_ids) in by_vhost {
            let mut changes = Changes::new(&self.manager, &vhost);
            changes.open(client_ids).await?;
            changes.commit().await?;
        }
        Ok(())
    }
}
