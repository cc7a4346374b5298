//! Carrying out the stored timers: wills, and the messages of `$delayed/` and of delayed exchanges.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::sync::Notify;

use super::manager::SessionManager;
use super::publisher::Publisher;
use super::publishing::{RUN_BYTES, RUN_MESSAGES};
use super::{SessionError, wills};
use crate::catalog::access::Access;
use crate::client::Client;
use crate::model::identity::Identity;
use crate::model::message::Message;
use crate::model::time::Timestamp;
use crate::routing::delayed::{Delayed, is_for_message};
use crate::runtime::due::{DueScan, TimerHandler, timer_key};
use crate::runtime::services::Services;
use crate::runtime::timers::{Job, JobError, RunsOn, Schedule};
use crate::store::kinds::RecordKind;
use crate::store::records::Record;
use crate::store::shard_keys::{AT_ONCE, TIMER_FOR_WILL};
use crate::txn::transaction::{Transaction, TransactionError};

/// In a cluster, other nodes set timers without a word.
const POLL_EVERY: Duration = Duration::from_millis(250);
/// A clock can be set forward, so no pause is long.
const PAUSE_MAX: Duration = Duration::from_secs(60);
const WILLS_AT_ONCE: usize = 32;

pub(super) fn delay(
    transaction: &mut Transaction,
    manager: &Arc<SessionManager>,
    by: &Client,
    message: &Message,
    delay_s: u32,
) -> Result<(), TransactionError> {
    let Identity { vhost, username, .. } = by.identity().clone();
    let delayed = Delayed { vhost, username, message: message.clone(), since: None, history: None };
    let timer = manager.services().router.delays().timer(delayed, u64::from(delay_s) * 1000);
    transaction.put_in(RecordKind::Timers, &timer.key, timer.value)
}

pub(super) fn start(manager: &Arc<SessionManager>, wake: Arc<Notify>) {
    let Services { local, records, timers, .. } = &**manager.services();
    let pause = Duration::ZERO..=if local.is_clustered() { POLL_EVERY } else { PAUSE_MAX };
    let schedule = Schedule { name: "carrying out the timers of sessions", runs_on: RunsOn::Leader, pause, wake };
    let later = DueScan::new(local.clone(), records.clone(), SessionTimers(manager.clone()));
    timers.start(schedule, AllTimers { at_once: SessionTimers(manager.clone()), later });
}

/// A scan looks only a little way back, so the timers that are due at once are read apart.
struct AllTimers {
    at_once: SessionTimers,
    later: DueScan<SessionTimers>,
}

impl Job for AllTimers {
    async fn run(&mut self) -> Result<Option<Timestamp>, JobError> {
        let page = self.at_once.0.records(RecordKind::Timers, &timer_key(AT_ONCE, b""), None, RUN_MESSAGES).await?;
        let fired = self.at_once.fire(page.records).await;
        let next = self.later.run().await?;
        fired.map(|()| if page.next.is_some() { Some(AT_ONCE) } else { next })
    }
}

struct SessionTimers(Arc<SessionManager>);

impl TimerHandler for SessionTimers {
    const KIND: RecordKind = RecordKind::Timers;
    const AT_ONCE: usize = RUN_MESSAGES;

    /// Each sender of delayed messages is a source, and all wills together are one.
    fn source(rest: &[u8]) -> Option<&[u8]> {
        rest.get(..if is_for_message(rest) { 9 } else { 1 })
    }

    async fn fire(&self, timers: Vec<Record>) -> Result<(), JobError> {
        let of_kind = |is_wanted: fn(&[u8]) -> bool| -> Vec<_> {
            timers.iter().filter(|timer| timer.key.get(8..).is_some_and(is_wanted)).collect()
        };
        publish_delayed(&self.0, of_kind(is_for_message)).await?;
        let for_wills = of_kind(|rest| rest.first() == Some(&TIMER_FOR_WILL));
        // One that fails does not stop the others.
        let fired: Vec<_> = for_wills.into_iter().map(|timer| wills::fire(&self.0, timer)).collect();
        let outcomes = stream::iter(fired).buffer_unordered(WILLS_AT_ONCE).collect::<Vec<_>>().await;
        Ok(outcomes.into_iter().collect::<Result<(), _>>()?)
    }
}

async fn publish_delayed(manager: &Arc<SessionManager>, timers: Vec<&Record>) -> Result<(), SessionError> {
    let read = |timer| Delayed::read(&manager.services().records, timer).map(|delayed| (timer, delayed));
    let delayed = timers.into_iter().map(read).collect::<Result<Vec<_>, _>>().map_err(TransactionError::from)?;
    let sender = |it: &Delayed| (it.vhost.clone(), it.username.clone(), it.message.parts().protocol);
    // A run must fit in one commit, or a crash could repeat its messages.
    let mut bytes = 0;
    let belong_together = |(timer, a): &(&Record, Delayed), (_, b): &(&Record, Delayed)| {
        bytes += timer.value.len();
        let is_one_run = bytes < RUN_BYTES && sender(a) == sender(b);
        bytes = if is_one_run { bytes } else { 0 };
        is_one_run
    };
    let mut runs: Vec<_> = delayed.chunk_by(belong_together).collect();
    runs.reverse();
    while let Some(run) = runs.pop() {
        let mut removal = Transaction::default();
        for (timer, _) in run {
            removal.expect_in(RecordKind::Timers, &timer.key, Some(timer))?;
            removal.delete_in(RecordKind::Timers, &timer.key)?;
        }
        let (vhost, username, protocol) = sender(&run[0].1);
        let messages: Vec<_> = run.iter().map(|(_, it)| (it.message.clone(), it.history.clone())).collect();
        let identity = Identity { vhost, username, ..Identity::new(protocol) };
        let mut publisher = Publisher::acting_as(manager, identity, Access::Own);
        if run.len() == 1 {
            publisher.publish_with_histories(&messages, removal).await?;
            continue;
        }
        match publisher.commit_stored(&messages, removal).await {
            Ok(()) => {}
            Err(error @ (TransactionError::Conflict | TransactionError::Unavailable)) => return Err(error.into()),
            // Mostly they have too many copies together.
            Err(_) => runs.extend([&run[run.len() / 2..], &run[..run.len() / 2]]),
        }
    }
    Ok(())
}
