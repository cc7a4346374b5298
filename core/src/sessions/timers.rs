//! The stored timers of sessions: delayed publishes, wills and the expiry of sessions.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use xxhash_rust::xxh3::xxh3_64;

use super::manager::SessionManager;
use super::publisher::Publisher;
use super::publishing::{RUN_BYTES, RUN_MESSAGES};
use super::{SessionError, encode, stored};
use crate::catalog::access::Access;
use crate::client::Client;
use crate::model::identity::Identity;
use crate::model::ids::NodeId;
use crate::model::message::Message;
use crate::model::time::Timestamp;
use crate::runtime::due::{DueScan, TimerHandler, timer_key};
use crate::runtime::services::Services;
use crate::runtime::timers::{Job, JobError, RunsOn, Schedule};
use crate::store::kinds::RecordKind;
use crate::store::records::Record;
use crate::txn::transaction::{Transaction, TransactionError};

/// After a timer's time: followed by the session's key.
const FOR_SESSION: u8 = 0;
/// Followed by eight bytes that stand for the sender, and then by what makes the key unique.
const FOR_PUBLISH: u8 = 1;
/// In a cluster, other nodes set timers without a word.
const POLL_EVERY: Duration = Duration::from_millis(250);
/// A clock can be set forward, so no pause is long.
const PAUSE_MAX: Duration = Duration::from_secs(60);
const SESSIONS_AT_ONCE: usize = 32;

#[derive(Serialize, Deserialize)]
struct Delayed {
    vhost: String,
    username: Option<String>,
    message: Message,
}

pub(super) fn session_key(due: Timestamp, session: &[u8]) -> Vec<u8> {
    timer_key(due, &[&[FOR_SESSION], session].concat())
}

pub(super) fn delay(
    transaction: &mut Transaction,
    manager: &Arc<SessionManager>,
    by: &Client,
    message: &Message,
    delay_s: u32,
) -> Result<(), TransactionError> {
    let due = manager.now().plus(u64::from(delay_s) * 1000);
    let place = manager.next_delayed_serial();
    let Identity { vhost, username, .. } = by.identity().clone();
    let sender = xxh3_64(&encode(&(&vhost, &username, message.parts().from))).to_be_bytes();
    let serial = [manager.node_id().0.to_be_bytes(), place.to_be_bytes()].concat();
    let key = timer_key(due, &[&[FOR_PUBLISH][..], &sender, &serial].concat());
    transaction.put_in(RecordKind::Timers, &key, encode(&Delayed { vhost, username, message: message.clone() }))
}

pub(super) fn start(manager: &Arc<SessionManager>, wake: Arc<Notify>) {
    let Services { local, records, timers, .. } = &**manager.services();
    let pause = Duration::ZERO..=if local.is_clustered() { POLL_EVERY } else { PAUSE_MAX };
    let schedule = |name, wake| Schedule { name, runs_on: RunsOn::Leader, pause: pause.clone(), wake };
    let closer = AbandonedSessions { manager: manager.clone(), members: Vec::new(), checked_at: local.now() };
    timers.start(schedule("closing the sessions of departed nodes", Arc::default()), closer);
    let scan = DueScan::new(local.clone(), records.clone(), SessionTimers(manager.clone()));
    timers.start(schedule("carrying out the timers of sessions", wake), scan);
}

struct SessionTimers(Arc<SessionManager>);

impl TimerHandler for SessionTimers {
    const KIND: RecordKind = RecordKind::Timers;
    const AT_ONCE: usize = RUN_MESSAGES;

    /// Each sender of delayed messages is a source, and all sessions together are one.
    fn source(rest: &[u8]) -> Option<&[u8]> {
        rest.get(..if rest.first() == Some(&FOR_PUBLISH) { 9 } else { 1 })
    }

    async fn fire(&self, timers: Vec<Record>) -> Result<(), JobError> {
        let (publishes, sessions): (Vec<&Record>, Vec<&Record>) =
            timers.iter().partition(|timer| timer.key.get(8) == Some(&FOR_PUBLISH));
        publish_delayed(&self.0, publishes).await?;
        Ok(attend_all(&self.0, sessions.into_iter().map(|timer| timer.key.slice(9..)).collect()).await?)
    }
}

/// Looks for sessions that a departed node still holds, whenever the members have changed.
struct AbandonedSessions {
    manager: Arc<SessionManager>,
    members: Vec<NodeId>,
    checked_at: Timestamp,
}

impl Job for AbandonedSessions {
    async fn run(&mut self) -> Result<Option<Timestamp>, JobError> {
        /// A node can join and leave between two looks at the members.
        const RECHECK_MS: u64 = 600_000;
        let (members, now) = (self.manager.services().catalog.members(), self.manager.now());
        if members != self.members || now.0.abs_diff(self.checked_at.0) > RECHECK_MS {
            close_abandoned(&self.manager).await?;
            (self.members, self.checked_at) = (members, now);
        }
        Ok(None)
    }
}

async fn publish_delayed(manager: &Arc<SessionManager>, timers: Vec<&Record>) -> Result<(), SessionError> {
    let delayed = timers.into_iter().map(|timer| manager.decode::<Delayed>(timer).map(|delayed| (timer, delayed)));
    let delayed = delayed.collect::<Result<Vec<_>, _>>()?;
    let sender = |it: &Delayed| (it.vhost.clone(), it.username.clone(), it.message.parts().protocol);
    // A run must fit in one commit, or a crash could repeat its messages.
    let mut bytes = 0;
    let belong_together = |(timer, a): &(&Record, Delayed), (_, b): &(&Record, Delayed)| {
        bytes += timer.value.len();
        let is_one_run = bytes < RUN_BYTES && sender(a) == sender(b);
        bytes = if is_one_run { bytes } else { 0 };
        is_one_run
    };
    let runs: Vec<_> = delayed.chunk_by(belong_together).collect();
    for run in runs {
        let mut removal = Transaction::default();
        for (timer, _) in run {
            removal.expect_in(RecordKind::Timers, &timer.key, Some(timer))?;
            removal.delete_in(RecordKind::Timers, &timer.key)?;
        }
        let (vhost, username, protocol) = sender(&run[0].1);
        let messages: Vec<Message> = run.iter().map(|(_, delayed)| delayed.message.clone()).collect();
        let identity = Identity { vhost, username, ..Identity::new(protocol) };
        Publisher::acting_as(manager, identity, Access::Own).publish_stored(&messages, removal).await?;
    }
    Ok(())
}

/// Attends to those of these sessions that no live node holds. One that fails does not stop the others.
async fn attend_all(manager: &Arc<SessionManager>, keys: Vec<bytes::Bytes>) -> Result<(), SessionError> {
    let attend = |key: bytes::Bytes| async move {
        let Some((record, head)) = stored::read(manager, &key).await? else { return Ok(()) };
        if head.holder.is_some_and(|holder| manager.definitions().node(holder.node).is_some()) {
            return Ok(());
        }
        match stored::attend(manager, record, head).await {
            Ok(()) | Err(SessionError::TakenOver) => Ok(()),
            Err(error) => Err(error),
        }
    };
    let outcomes = stream::iter(keys).map(attend).buffer_unordered(SESSIONS_AT_ONCE);
    outcomes.collect::<Vec<_>>().await.into_iter().collect()
}

/// Starts the countdowns of the sessions whose nodes have gone without closing them.
async fn close_abandoned(manager: &Arc<SessionManager>) -> Result<(), SessionError> {
    let mut after: Option<Vec<u8>> = None;
    loop {
        let page = manager.records(RecordKind::SessionsHeld, b"", after.as_deref(), RUN_MESSAGES).await?;
        let Some(prefix) = page.records.first().and_then(|entry| entry.key.first_chunk::<8>()) else { return Ok(()) };
        let node = NodeId(u64::from_be_bytes(*prefix));
        if manager.definitions().node(node).is_some() {
            let Some(next) = node.0.checked_add(1) else { return Ok(()) };
            after = Some(stored::held_prefix(NodeId(next)).into());
            continue;
        }
        let entries: Vec<_> = page.records.iter().filter(|entry| entry.key.starts_with(prefix)).collect();
        after = entries.last().map(|entry| entry.key.to_vec());
        attend_all(manager, entries.iter().map(|entry| entry.key.slice(8..)).collect()).await?;
    }
}
