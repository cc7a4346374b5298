//! A persistent session's records.
//!
//! Its [`Head`] changes seldom, and says which connection holds the session. Its [`Progress`] changes with each
//! exactly-once exchange. Every write of either is guarded by the head, which shuts out a connection that has been
//! taken over. Beside the head stands one index entry: under its holder's node, or among the timers while it has none.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::directory::SessionInfo;
use super::in_flight::SavedInFlight;
use super::lifecycle::Will;
use super::manager::SessionManager;
use super::publisher::Publisher;
use super::subscribing::give_up;
use super::{Session, SessionError, SessionId, encode, timers};
use crate::admin::queues::DeleteIf;
use crate::catalog::access::Access;
use crate::model::command::QueueError;
use crate::model::identity::Identity;
use crate::model::ids::{ClientId, ConsumerId, NodeId};
use crate::model::message::Protocol;
use crate::model::spec::{QueueSpec, SESSION_QUEUE_PREFIX, StandsFor};
use crate::model::time::{Timestamp, lowest};
use crate::store::kinds::RecordKind;
use crate::store::records::Record;
use crate::txn::transaction::{Transaction, TransactionError};

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Head {
    pub vhost: String,
    pub info: SessionInfo,
    pub holder: Option<ClientId>,
    /// While there is no holder, one that waits for its delay.
    pub will: Option<Will>,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Progress {
    pub flights: SavedInFlight,
    pub receipts: Vec<u16>,
}

/// What a connected session keeps of its records.
pub(super) struct Stored {
    /// The head as it was last written.
    pub record: Record,
    /// The subscriptions have changed since.
    pub is_changed: bool,
    /// Of the session's own queue.
    pub consumer: Option<ConsumerId>,
}

impl SessionId {
    /// A later session of the same name has another queue, so clearing away this one can never harm that one.
    pub(super) fn queue_name(self) -> String {
        format!("{SESSION_QUEUE_PREFIX}{}", self.0)
    }
}

pub(super) fn queue_spec() -> QueueSpec {
    QueueSpec { internal: true, stands_for: Some(StandsFor::Session), ..QueueSpec::default() }
}

impl std::ops::Deref for Head {
    type Target = SessionInfo;

    fn deref(&self) -> &SessionInfo {
        &self.info
    }
}

impl Head {
    /// `None` while it is held, or if it never does.
    fn expires_at(&self) -> Option<Timestamp> {
        self.disconnected_at.filter(|_| self.expiry_s != u32::MAX).map(|at| at.plus(u64::from(self.expiry_s) * 1000))
    }

    pub(super) fn has_expired(&self, now: Timestamp) -> bool {
        // Without an expiry it ends with its connection, whatever any clock says.
        self.expiry_s == 0 || self.expires_at().is_some_and(|at| at <= now)
    }

    fn will_is_due_at(&self) -> Option<Timestamp> {
        Some(self.disconnected_at?.plus(u64::from(self.will.as_ref()?.delay_s) * 1000))
    }

    pub(super) fn offline_info(self, now: Timestamp) -> Option<SessionInfo> {
        (!self.has_expired(now)).then_some(SessionInfo { node: None, in_flight: 0, ..self.info })
    }

    pub(super) fn left(mut self, now: Timestamp) -> Self {
        self.info.disconnected_at.get_or_insert(now);
        Self { holder: None, ..self }
    }

    fn index_entry(&self, key: &[u8]) -> Option<(RecordKind, Vec<u8>)> {
        match self.holder {
            Some(holder) => Some((RecordKind::SessionsHeld, [&held_prefix(holder.node), key].concat())),
            None => {
                let due = lowest(self.expires_at(), self.will_is_due_at())?;
                Some((RecordKind::Timers, timers::session_key(due, key)))
            }
        }
    }

    /// Unless its user has lost the right to send it since it connected.
    pub(super) fn permitted_will(&self, manager: &Arc<SessionManager>) -> Option<&Will> {
        self.will.as_ref().filter(|will| {
            let definitions = manager.definitions();
            let sender = Access::on_behalf_of(&definitions, self.username.as_deref(), &self.vhost, &self.client_id);
            sender.is_some_and(|it| it.check_send(&definitions, &self.vhost, &will.message.parts(), &[]).is_ok())
        })
    }

    pub(super) fn publisher(&self, manager: &Arc<SessionManager>) -> Publisher {
        let protocol = self.will.as_ref().map_or(Protocol::Mqtt, |will| will.message.parts().protocol);
        let identity = Identity {
            protocol_version: self.protocol_version,
            vhost: self.vhost.clone(),
            name: Some(self.client_id.clone()),
            username: self.username.clone(),
            peer: self.peer,
            ..Identity::new(protocol)
        };
        Publisher::acting_as(manager, identity, Access::Own)
    }
}

pub(super) fn held_prefix(node: NodeId) -> [u8; 8] {
    node.0.to_be_bytes()
}

pub(super) async fn read(
    manager: &Arc<SessionManager>,
    key: &[u8],
) -> Result<Option<(Record, Head)>, TransactionError> {
    let Some(record) = manager.record(RecordKind::Sessions, key).await? else { return Ok(None) };
    manager.decode(&record).map(|head| Some((record, head)))
}

pub(super) async fn read_progress(manager: &Arc<SessionManager>, key: &[u8]) -> Result<Progress, TransactionError> {
    manager
        .record(RecordKind::SessionProgress, key)
        .await?
        .map_or(Ok(Progress::default()), |record| manager.decode(&record))
}

/// Replaces or removes a head, with its index entry, if it is still as it was read.
pub(super) fn replacing(
    manager: &Arc<SessionManager>,
    key: &[u8],
    old: Option<&Record>,
    new: Option<&Head>,
) -> Result<Transaction, TransactionError> {
    let mut transaction = Transaction::default();
    transaction.expect_in(RecordKind::Sessions, key, old)?;
    let old = old.map(|record| manager.decode::<Head>(record)).transpose()?;
    if let Some((space, entry)) = old.and_then(|old| old.index_entry(key)) {
        transaction.delete_in(space, &entry)?;
    }
    if let Some((space, entry)) = new.and_then(|new| new.index_entry(key)) {
        transaction.put_in(space, &entry, Bytes::new())?;
    }
    match new {
        Some(new) => transaction.put_in(RecordKind::Sessions, key, encode(new))?,
        None => [RecordKind::Sessions, RecordKind::SessionProgress]
            .into_iter()
            .try_for_each(|space| transaction.delete_in(space, key))?,
    }
    Ok(transaction)
}

/// Writes a head, and returns it as it is stored.
pub(super) async fn write(
    manager: &Arc<SessionManager>,
    key: &[u8],
    old: Option<&Record>,
    new: &Head,
) -> Result<Record, SessionError> {
    manager.commit(replacing(manager, key, old, Some(new))?).await?;
    let stored = read(manager, key).await?.filter(|(_, head)| (head.id, head.holder) == (new.id, new.holder));
    stored.map(|(record, _)| record).ok_or(SessionError::TakenOver)
}

/// Ends a session for good, and publishes the will that it has left. If it is cut short, a timer finishes it.
pub(super) async fn discard(manager: &Arc<SessionManager>, mut record: Record, head: Head) -> Result<(), SessionError> {
    let (key, was_over) = (record.key.clone(), head.holder.is_none() && head.expiry_s == 0);
    let mut head = head.left(manager.now());
    head.info.expiry_s = 0;
    if !was_over {
        record = write(manager, &key, Some(&record), &head).await?;
    }
    let queue = manager.definitions().queue(&head.vhost, &head.id.queue_name()).map(|queue| queue.id);
    if let Some(queue) = queue
        && manager.queues().delete(queue, DeleteIf::default()).await.is_err_and(|error| error != QueueError::Gone)
    {
        return Err(SessionError::Unavailable);
    }
    for subscription in head.subscriptions.values() {
        give_up(manager, &head.vhost, head.id, &subscription.source).await?;
    }
    commit_with_will(manager, &head, replacing(manager, &key, Some(&record), None)?).await
}

async fn commit_with_will(
    manager: &Arc<SessionManager>,
    head: &Head,
    transaction: Transaction,
) -> Result<(), SessionError> {
    match head.permitted_will(manager) {
        Some(will) => head.publisher(manager).publish_stored(std::slice::from_ref(&will.message), transaction).await,
        None => Ok(manager.commit(transaction).await.map(drop)?),
    }
}

/// Does what is due for a session that has no connection: its will, its expiry.
pub(super) async fn attend(manager: &Arc<SessionManager>, record: Record, head: Head) -> Result<(), SessionError> {
    let now = manager.now();
    let is_abandoned = head.holder.is_some();
    let head = head.left(now);
    if head.has_expired(now) && !is_abandoned {
        discard(manager, record, head).await?;
    } else if head.will_is_due_at().is_some_and(|due| due <= now) {
        let rest = Head { will: None, ..head.clone() };
        commit_with_will(manager, &head, replacing(manager, &record.key, Some(&record), Some(&rest))?).await?;
    } else if is_abandoned {
        manager.commit(replacing(manager, &record.key, Some(&record), Some(&head))?).await?;
    } else {
        return Ok(());
    }
    manager.wake_timers();
    Ok(())
}

impl Session {
    pub(super) fn note_change(&mut self) {
        self.stored.iter_mut().for_each(|stored| stored.is_changed = true);
    }

    pub(super) fn head(&self) -> Head {
        let (vhost, will) = (self.presence.vhost().into(), self.will.as_deref().cloned());
        Head { vhost, info: self.presence.info_as(self.id), holder: Some(self.client.id()), will }
    }

    pub(super) fn write_progress(
        &self,
        transaction: &mut Transaction,
        receipts: Vec<u16>,
    ) -> Result<(), TransactionError> {
        let Some(Stored { record, .. }) = self.stored.as_deref() else { return Ok(()) };
        transaction.expect_in(RecordKind::Sessions, &record.key, Some(record))?;
        transaction.put_in(
            RecordKind::SessionProgress,
            &record.key,
            encode(&Progress { flights: self.in_flight.saved(), receipts }),
        )
    }

    /// Commits whatever of a persistent session has changed.
    pub(super) async fn save(&mut self) -> Result<(), SessionError> {
        let Some(stored) = &self.stored else { return Ok(()) };
        if stored.is_changed {
            let record = write(&self.manager, &stored.record.key, Some(&stored.record), &self.head()).await?;
            self.stored.iter_mut().for_each(|stored| (stored.record, stored.is_changed) = (record.clone(), false));
        }
        if self.in_flight.must_be_saved || self.publishing.receipts.must_be_saved {
            let mut transaction = Transaction::default();
            self.write_progress(&mut transaction, self.publishing.receipts.saved())?;
            self.manager.commit(transaction).await?;
            (self.in_flight.must_be_saved, self.publishing.receipts.must_be_saved) = (false, false);
        }
        Ok(())
    }
}
