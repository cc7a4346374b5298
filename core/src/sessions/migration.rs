//! Moving sessions from format 1, where each had a record and a queue of its own, into their shards.
//!
//! No node serves until all have moved. A session is built up in its shard, where it counts for nothing until its
//! import is finished, and only then are its old queue and records removed. So a migration that is cut short at any
//! step either builds a session again, or finds it finished.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use serde::Deserialize;

use super::directory::SessionInfo;
use super::hold::Hold;
use super::in_flight::{Awaiting, SavedInFlight};
use super::manager::SessionManager;
use super::stored::{self, Progress};
use super::wills::{SignedWill, Will};
use super::{SessionError, encode};
use crate::admin::queues::DeleteIf;
use crate::model::command::{Delivery, Op, QueueError};
use crate::model::entry::{Content, INLINE_BYTES_MAX};
use crate::model::ids::{ClientId, MessageId, QueueId};
use crate::model::message::{Message, Parts};
use crate::model::shard::{
    Imported, Opened, Opening, ShardReply, ShardRequest, SubscriptionChange, Tenure, WillNote, content_weight,
};
use crate::model::spec::{SESSION_QUEUE_PREFIX, StandsFor};
use crate::model::throttle::Throttle;
use crate::model::time::{Timestamp, lowest};
use crate::runtime::due::timer_key;
use crate::shard::WillTimer;
use crate::store::kinds::RecordKind;
use crate::store::records::Record;
use crate::store::shard_keys::{of_connection, will_timer};
use crate::txn::transaction::Transaction;

const SESSIONS_AT_ONCE: usize = 64;
const PAGE_SESSIONS: usize = 1024;
const PAGE_MESSAGES: u32 = 256;
/// Of one request to a shard, which is carried out in one step.
const APPEND_BYTES: usize = 48 << 10;
const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// After a timer's time: followed by the key of a session in format 1.
const TIMER_FOR_SESSION: u8 = 0;

#[derive(Deserialize)]
struct OldHead {
    vhost: String,
    info: SessionInfo,
    holder: Option<ClientId>,
    will: Option<Will>,
}

#[derive(Default, Deserialize)]
struct OldProgress {
    flights: Vec<(u16, Awaiting, Option<MessageId>)>,
    /// Messages that the client has had exactly once, and that the queue may still have.
    received: Vec<MessageId>,
    last_packet_id: u16,
    receipts: Vec<u16>,
}

impl OldHead {
    /// When its will or else its expiry is due, if it has had no connection since `left_at`.
    fn due_at(&self, left_at: Timestamp) -> Option<Timestamp> {
        let expiry_s = Some(self.info.expiry_s).filter(|expiry_s| *expiry_s != u32::MAX);
        let seconds = lowest(expiry_s, self.will.as_ref().map(|will| will.delay_s))?;
        Some(left_at.plus(u64::from(seconds) * 1000))
    }

    /// The record by which format 1 found the session when its node died, or when its time came.
    fn index_entry(&self, key: &[u8]) -> Option<(RecordKind, Vec<u8>)> {
        Some(match self.holder {
            Some(holder) => (RecordKind::SessionsHeld, [&holder.node.0.to_be_bytes(), key].concat()),
            None => {
                let due = self.due_at(self.info.disconnected_at?)?;
                (RecordKind::Timers, timer_key(due, &[&[TIMER_FOR_SESSION], key].concat()))
            }
        })
    }

    fn stored_will(&self) -> Option<(WillNote, bytes::Bytes)> {
        let (Will { message, delay_s }, vhost) = (self.will.clone()?, self.vhost.clone());
        let SessionInfo { client_id, username, protocol_version, peer, id, .. } = &self.info;
        let (client_id, username) = (client_id.clone(), username.clone());
        let signed =
            SignedWill { message, vhost, client_id, username, protocol_version: *protocol_version, peer: *peer };
        Some(signed.to_store(id.0, delay_s))
    }
}

/// Returns once no session is left in format 1. The leader moves them, and the other nodes wait.
pub(super) async fn run(manager: &Arc<SessionManager>) {
    let (log, mut moved) = (Throttle::new(), 0);
    loop {
        match pass(manager, &mut moved).await {
            Ok(true) => break,
            Ok(false) if manager.services().catalog.is_leader() => continue,
            Ok(false) if log.allow(manager.now()).is_some() => {
                tracing::info!("waiting for another node to move the sessions to the current format")
            }
            Err(error) if log.allow(manager.now()).is_some() => {
                tracing::warn!(%error, moved, "moving the sessions to the current format is tried again")
            }
            _ => {}
        }
        tokio::time::sleep(RETRY_PAUSE).await;
    }
    if moved > 0 {
        tracing::info!(moved, "the sessions have been moved to the current format");
    }
}

/// Returns whether there was nothing to do.
async fn pass(manager: &Arc<SessionManager>, moved: &mut usize) -> Result<bool, SessionError> {
    static LOG: Throttle = Throttle::new();
    let (is_leader, mut after, mut has_found) = (manager.services().catalog.is_leader(), None, false);
    loop {
        let max = if is_leader { PAGE_SESSIONS } else { 1 };
        let page = manager.records(RecordKind::Sessions, b"", after.as_deref(), max).await?;
        has_found |= !page.records.is_empty();
        if has_found && !is_leader {
            return Ok(false);
        }
        let imports = stream::iter(page.records).map(|record| move_session(manager, record));
        for outcome in imports.buffer_unordered(SESSIONS_AT_ONCE).collect::<Vec<_>>().await {
            outcome?;
            *moved += 1;
        }
        after = page.next;
        if after.is_none() {
            break;
        }
        if LOG.allow(manager.now()).is_some() {
            tracing::info!(moved, "moving the sessions to the current format");
        }
    }
    if !has_found {
        // A crash in format 1 could leave a queue without its session.
        for queue in old_queues(manager) {
            delete_queue(manager, queue).await?;
        }
    }
    Ok(!has_found)
}

fn old_queues(manager: &SessionManager) -> Vec<QueueId> {
    let definitions = manager.definitions();
    let queues = definitions.all_queues().filter(|queue| queue.spec.stands_for == Some(StandsFor::Session));
    queues.map(|queue| queue.id).collect()
}

async fn delete_queue(manager: &SessionManager, queue: QueueId) -> Result<(), SessionError> {
    match manager.queues().delete(queue, DeleteIf::default()).await {
        Ok(_) | Err(QueueError::Gone) => Ok(()),
        Err(_) => Err(SessionError::Unavailable),
    }
}

async fn move_session(manager: &Arc<SessionManager>, record: Record) -> Result<(), SessionError> {
    let (head, local): (OldHead, _) = (manager.decode(&record)?, &manager.services().local);
    let (id, left_at) = (head.info.id, head.info.disconnected_at.unwrap_or_else(|| manager.steady_now().time));
    let queue = manager.definitions().queue(&head.vhost, &format!("{SESSION_QUEUE_PREFIX}{}", id.0)).map(|it| it.id);
    let (name, client) = (record.key.clone(), ClientId { node: local.id(), serial: local.next_serial() });
    let hold = Hold::new(manager, name.clone(), client)?;
    let (expiry_s, details) = (head.info.expiry_s, head.info.details());
    let opening = Opening { name, client, clean_start: true, expiry_s, details, will: None, import: Some(id) };
    let will = head.stored_will();
    if let ShardReply::Opened(opened) = hold.ask(ShardRequest::Open(Box::new(opening))).await? {
        let tenure = Tenure { slot: opened.slot, client };
        let import = Import { manager, hold: &hold, tenure, queue, from: MessageId::MIN, unsure_until: 0 };
        let (keeps_records, unsure_until) = import.fill(&record, &head, *opened).await?;
        let imported = Imported { left_at, will: will.as_ref().map(|(note, _)| *note), keeps_records, unsure_until };
        hold.ask(ShardRequest::FinishImport(tenure, imported)).await?;
    }
    if !manager.definitions().has_vhost(&head.vhost) {
        hold.ask(ShardRequest::End(record.key.clone())).await?;
    }
    hold.forget();
    if let Some(queue) = queue {
        delete_queue(manager, queue).await?;
    }
    let mut removal = Transaction::default();
    removal.expect_in(RecordKind::Sessions, &record.key, Some(&record))?;
    let own = [RecordKind::Sessions, RecordKind::SessionProgress].map(|kind| (kind, record.key.to_vec()));
    own.into_iter().chain(head.index_entry(&record.key)).try_for_each(|(kind, key)| removal.delete_in(kind, &key))?;
    if let Some(((_, will), due)) = will.zip(head.due_at(left_at)) {
        removal.put_in(RecordKind::Wills, &of_connection(id.0), will)?;
        removal.put_in(RecordKind::Timers, &will_timer(due, id.0), encode(&WillTimer::Publish))?;
    }
    Ok(manager.commit(removal).await.map(drop)?)
}

struct Import<'a> {
    manager: &'a Arc<SessionManager>,
    hold: &'a Hold,
    tenure: Tenure,
    queue: Option<QueueId>,
    /// The first of the old queue's messages that has not been copied.
    from: MessageId,
    unsure_until: u64,
}

impl Import<'_> {
    /// Returns whether the session has records outside its shard, and [`Imported::unsure_until`].
    async fn fill(mut self, record: &Record, head: &OldHead, opened: Opened) -> Result<(bool, u64), SessionError> {
        let old = self.manager.record(RecordKind::SessionProgress, &record.key).await?;
        let old: OldProgress = old.map(|old| self.manager.decode(&old)).transpose()?.unwrap_or_default();
        let mut positions = BTreeMap::new();
        self.copy_messages(&old, &mut positions).await?;
        let subscriptions = head.info.subscriptions.iter();
        let changes =
            subscriptions.map(|(text, it)| SubscriptionChange::Put(it.source.to_store(text, it.options))).collect();
        stored::send_changes(self.hold, self.tenure, changes).await?;
        // Queues run meanwhile, so a dead letter may have come before the subscriptions were in force.
        self.copy_messages(&old, &mut positions).await?;
        let flight = |(packet_id, awaiting, id): &(u16, Awaiting, Option<MessageId>)| {
            let position = id.and_then(|id| positions.get(&id).copied());
            (position.is_some() || *awaiting != Awaiting::Acknowledgement).then_some((*packet_id, *awaiting, position))
        };
        let flights = old.flights.iter().filter_map(flight).collect();
        let flights = SavedInFlight { flights, finished_until: 0, last_packet_id: old.last_packet_id };
        let progress = Progress { flights, receipts: old.receipts };
        if !progress.is_empty() {
            let (mut transaction, head) = (Transaction::default(), Record::as_stored(record.key.clone(), opened.head));
            transaction.expect_in(RecordKind::SessionHeads, &head.key, Some(&head))?;
            transaction.put_in(RecordKind::SessionExchanges, &stored::progress_key(opened.id), encode(&progress))?;
            self.manager.commit(transaction).await?;
        }
        // An earlier attempt may have stored progress, too.
        let has_records = !old.flights.is_empty() || head.info.subscriptions.values().any(|it| it.source.has_records());
        Ok((has_records || !progress.is_empty(), self.unsure_until))
    }

    /// Notes the positions of those that are in flight.
    async fn copy_messages(
        &mut self,
        old: &OldProgress,
        positions: &mut BTreeMap<MessageId, u64>,
    ) -> Result<(), SessionError> {
        let Some(queue) = self.queue else { return Ok(()) };
        let services = self.manager.services();
        let in_flight: BTreeMap<MessageId, Awaiting> =
            old.flights.iter().filter_map(|(_, awaiting, id)| Some(((*id)?, *awaiting))).collect();
        let was_received = |id| old.received.contains(&id) || in_flight.get(&id) == Some(&Awaiting::Completion);
        services.ports.ask(queue, Op::AbsorbWaiting).await.map_err(|_| SessionError::Unavailable)?;
        loop {
            let page = self.manager.queues().peek(queue, self.from..=MessageId::MAX, PAGE_MESSAGES).await;
            let page = page.map_err(|_| SessionError::Unavailable)?;
            let Some(last) = page.last() else { return Ok(()) };
            self.from = last.id.next();
            let waiting: Vec<&Delivery> = page.iter().filter(|it| it.parts().qos > 0 && !was_received(it.id)).collect();
            let mut waiting = waiting.into_iter().peekable();
            while waiting.peek().is_some() {
                let (mut some, mut messages, mut staged, mut bytes) = (Vec::new(), Vec::new(), Vec::new(), 0);
                while let Some(delivery) = waiting.next_if(|_| bytes < APPEND_BYTES) {
                    let message = as_delivered(delivery);
                    let content = if message.size() > INLINE_BYTES_MAX {
                        let blob = services.blobs.stage(message.encoded().clone()).await;
                        Content::Blob(staged.push_mut(Arc::new(blob.map_err(|_| SessionError::Unavailable)?)).reference)
                    } else {
                        Content::Inline(message)
                    };
                    bytes += content_weight(&content);
                    messages.push((delivery.id.time(), content));
                    some.push(delivery);
                }
                let append =
                    services.shard_ports.ask(self.hold.shard(), ShardRequest::Append(self.tenure, messages), staged);
                let ShardReply::Number(first) = append.await? else { return Err(SessionError::Unavailable) };
                for (delivery, position) in some.into_iter().zip(first..) {
                    positions.extend(in_flight.contains_key(&delivery.id).then_some((delivery.id, position)));
                    self.unsure_until = if delivery.redelivered { position + 1 } else { self.unsure_until };
                }
            }
        }
    }
}

/// A dead letter has the address of its last death, and no expiry.
fn as_delivered(delivery: &Delivery) -> Message {
    match &delivery.history {
        Some(history) => Message::new(&Parts { address: history.address(), ttl_ms: None, ..delivery.message.parts() }),
        None => delivery.message.clone(),
    }
}
