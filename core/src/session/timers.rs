//! What has to happen later, whichever nodes are running then: delayed publishes, wills and the expiry of sessions.
//!
//! Each is a record whose key starts with its time. The oldest node carries them out. Guards see to it that nothing is
//! done twice while nodes disagree about which one that is.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use super::publisher::Publisher;
use super::publishing::{RUN_BYTES, RUN_MESSAGES};
use super::{SessionError, decode, encode, stored};
use crate::broker::{Broker, Record, Transaction, TransactionError};
use crate::client::Client;
use crate::model::identity::Identity;
use crate::model::ids::NodeId;
use crate::model::message::Message;
use crate::model::time::Timestamp;

pub(super) const TIMERS: &str = "timers";
const FOR_SESSION: u8 = 0;
const FOR_PUBLISH: u8 = 1;
/// In a cluster, other nodes set timers without a word.
const POLL_EVERY: Duration = Duration::from_millis(250);
/// A clock can be set forward, so no sleep is long.
const SLEEP_MAX: Duration = Duration::from_secs(60);
/// Reading starts this far before the last timer that was done, and not across all that were ever deleted. It allows
/// for a commit that was slow and a clock that is behind. Once in a while it starts at the very beginning.
const OVERLAP_MS: u64 = 30_000;
const FULL_READ_EVERY_MS: u64 = 600_000;
const SESSIONS_AT_ONCE: usize = 32;

#[derive(Serialize, Deserialize)]
struct Delayed {
    vhost: String,
    username: Option<String>,
    message: Message,
}

#[derive(Default)]
struct Alarm {
    set: Notify,
    /// Keeps the delayed publishes of one millisecond in their order.
    delayed: AtomicU64,
}

/// Call it after committing a timer.
pub(super) fn wake(broker: &Broker) {
    broker.extension(Alarm::default).set.notify_one();
}

pub(super) fn session_key(due: Timestamp, session: &[u8]) -> Vec<u8> {
    [&due.0.to_be_bytes()[..], &[FOR_SESSION], session].concat()
}

pub(super) fn delay(
    transaction: &mut Transaction,
    broker: &Broker,
    by: &Client,
    message: &Message,
    delay_s: u32,
) -> Result<(), TransactionError> {
    let due = broker.now().plus(u64::from(delay_s) * 1000).0.to_be_bytes();
    let place = broker.extension(Alarm::default).delayed.fetch_add(1, Ordering::Relaxed);
    let key = [&due[..], &[FOR_PUBLISH], &broker.node_id().0.to_be_bytes(), &place.to_be_bytes()].concat();
    let Identity { vhost, username, .. } = by.identity().clone();
    transaction.put(TIMERS, &key, encode(&Delayed { vhost, username, message: message.clone() }))
}

fn due_at(timer: &Record) -> Timestamp {
    Timestamp(timer.key.first_chunk().map_or(0, |time| u64::from_be_bytes(*time)))
}

pub(super) async fn run(broker: Broker) {
    let alarm = broker.extension(Alarm::default);
    let (mut members, mut done_until, mut read_fully_at) = (Vec::new(), Timestamp(0), broker.now());
    loop {
        let mut pause = if broker.node.clustered { POLL_EVERY } else { SLEEP_MAX };
        let (now, mut nodes) = (broker.now(), broker.definitions().nodes().cloned().collect::<Vec<_>>());
        nodes.sort_by_key(|node| (node.draining, node.joined));
        let nodes: Vec<NodeId> = nodes.iter().map(|node| node.id).collect();
        if now.0.abs_diff(read_fully_at.0) > FULL_READ_EVERY_MS {
            (done_until, read_fully_at, members) = (Timestamp(0), now, Vec::new());
        }
        if nodes.first() == Some(&broker.node_id()) {
            if members != nodes && close_abandoned(&broker).await.is_ok() {
                members = nodes;
            }
            match do_due(&broker, Timestamp(done_until.0.min(now.0).saturating_sub(OVERLAP_MS)), now).await {
                Ok(next) => {
                    done_until = now;
                    pause = next.map_or(pause, |next| pause.min(Duration::from_millis(next.ms_since(broker.now()))));
                }
                Err(_) => pause = POLL_EVERY,
            }
            if members.is_empty() {
                pause = pause.min(POLL_EVERY);
            }
        }
        if tokio::time::timeout(pause, alarm.set.notified()).await.is_ok() {
            // Many sessions close at once, and one read serves them all.
            tokio::time::sleep(POLL_EVERY / 10).await;
        }
    }
}

/// Carries out the timers from `from` to `now`, and returns when the next is due.
async fn do_due(broker: &Broker, from: Timestamp, now: Timestamp) -> Result<Option<Timestamp>, SessionError> {
    let mut after = bytes::Bytes::copy_from_slice(&from.0.to_be_bytes());
    // Mostly nothing is due, and a timer can hold a large message.
    let mut page_size = 1;
    loop {
        let page = broker.records(TIMERS, b"", Some(&after), std::mem::replace(&mut page_size, RUN_MESSAGES)).await?;
        let (due, later) = page.records.split_at(page.records.partition_point(|timer| due_at(timer) <= now));
        let (publishes, sessions): (Vec<&Record>, Vec<&Record>) =
            due.iter().partition(|timer| timer.key.get(8) == Some(&FOR_PUBLISH));
        publish_delayed(broker, publishes).await?;
        let sessions = sessions.into_iter().map(|timer| timer.key.slice(9..)).collect();
        attend_all(broker, sessions).await?;
        match (later.first(), page.next) {
            (None, Some(next)) => after = next,
            (next, _) => return Ok(next.map(due_at)),
        }
    }
}

async fn publish_delayed(broker: &Broker, timers: Vec<&Record>) -> Result<(), SessionError> {
    let delayed = timers.into_iter().map(|timer| decode::<Delayed>(broker, timer).map(|delayed| (timer, delayed)));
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
            removal.expect(TIMERS, &timer.key, Some(timer))?;
            removal.delete(TIMERS, &timer.key)?;
        }
        let (vhost, username, protocol) = sender(&run[0].1);
        let messages: Vec<Message> = run.iter().map(|(_, delayed)| delayed.message.clone()).collect();
        let identity = Identity { vhost, username, ..Identity::new(protocol) };
        Publisher::new(broker, identity).publish_stored(&messages, removal).await?;
    }
    Ok(())
}

/// Attends to those of these sessions that no live node holds. One that fails does not stop the others.
async fn attend_all(broker: &Broker, keys: Vec<bytes::Bytes>) -> Result<(), SessionError> {
    let attend = |key: bytes::Bytes| async move {
        let Some((record, head)) = stored::read(broker, &key).await? else { return Ok(()) };
        if head.holder.is_some_and(|holder| broker.definitions().node(holder.node).is_some()) {
            return Ok(());
        }
        match stored::attend(broker, record, head).await {
            Ok(()) | Err(SessionError::TakenOver) => Ok(()),
            Err(error) => Err(error),
        }
    };
    let outcomes = stream::iter(keys).map(attend).buffer_unordered(SESSIONS_AT_ONCE);
    outcomes.collect::<Vec<_>>().await.into_iter().collect()
}

/// Starts the countdowns of the sessions whose nodes have gone without closing them.
async fn close_abandoned(broker: &Broker) -> Result<(), SessionError> {
    let mut after: Option<Vec<u8>> = None;
    loop {
        let page = broker.records(stored::HELD, b"", after.as_deref(), RUN_MESSAGES).await?;
        let Some(prefix) = page.records.first().and_then(|entry| entry.key.first_chunk::<8>()) else { return Ok(()) };
        let node = NodeId(u64::from_be_bytes(*prefix));
        if broker.definitions().node(node).is_some() {
            let Some(next) = node.0.checked_add(1) else { return Ok(()) };
            after = Some(stored::held_prefix(NodeId(next)).into());
            continue;
        }
        let entries: Vec<_> = page.records.iter().filter(|entry| entry.key.starts_with(prefix)).collect();
        after = entries.last().map(|entry| entry.key.to_vec());
        attend_all(broker, entries.iter().map(|entry| entry.key.slice(8..)).collect()).await?;
    }
}
