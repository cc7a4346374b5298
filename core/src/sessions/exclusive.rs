//! The locks of exclusive subscriptions, one for each filter in the cluster.
//!
//! A lock names its session, and counts only while that session has the subscription. So none outlasts a crash.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::manager::SessionManager;
use super::presence::Presence;
use super::subscribing::SubscribeError;
use super::{SessionError, SessionId, directory, encode, record_key};
use crate::store::kinds::RecordKind;
use crate::txn::transaction::{Transaction, TransactionError};

#[derive(Serialize, Deserialize)]
struct Lock {
    session: SessionId,
    client_id: String,
}

pub(super) async fn lock(
    manager: &Arc<SessionManager>,
    by: &Presence,
    session: SessionId,
    filter: &str,
) -> Result<(), SubscribeError> {
    let key = record_key(by.vhost(), filter.as_bytes());
    loop {
        let record = manager.record(RecordKind::ExclusiveSubscriptions, &key).await?;
        match record.as_ref().map(|record| manager.decode::<Lock>(record)).transpose()? {
            Some(lock) if lock.session == session => return Ok(()),
            Some(lock) if is_held(manager, by.vhost(), &lock, filter).await? => return Err(SubscribeError::Taken),
            _ => {}
        }
        let mut transaction = Transaction::default();
        transaction.expect_in(RecordKind::ExclusiveSubscriptions, &key, record.as_ref())?;
        transaction.put_in(
            RecordKind::ExclusiveSubscriptions,
            &key,
            encode(&Lock { session, client_id: by.client_id().into() }),
        )?;
        match manager.commit(transaction).await {
            Err(TransactionError::Conflict) => {}
            outcome => return Ok(outcome.map(drop)?),
        }
    }
}

/// A session that is connected may be in the middle of subscribing, so its word is not asked for.
async fn is_held(
    manager: &Arc<SessionManager>,
    vhost: &str,
    lock: &Lock,
    filter: &str,
) -> Result<bool, TransactionError> {
    let name = record_key(vhost, lock.client_id.as_bytes());
    match manager.inspect(&name).await.map_err(|_| TransactionError::Unavailable)?.filter(|it| it.id == lock.session) {
        Some(session) if session.left_at.is_none() => Ok(true),
        Some(session) => manager.has_subscription(&name, session.slot, &format!("$exclusive/{filter}")).await,
        None => Ok(directory::may_be_connected(manager, vhost, &lock.client_id, lock.session.0).await),
    }
}

pub(super) async fn unlock(
    manager: &Arc<SessionManager>,
    vhost: &str,
    session: SessionId,
    filter: &str,
) -> Result<(), SessionError> {
    let key = record_key(vhost, filter.as_bytes());
    let Some(record) = manager.record(RecordKind::ExclusiveSubscriptions, &key).await? else { return Ok(()) };
    if manager.decode::<Lock>(&record)?.session != session {
        return Ok(());
    }
    let mut transaction = Transaction::default();
    transaction.expect_in(RecordKind::ExclusiveSubscriptions, &key, Some(&record))?;
    transaction.delete_in(RecordKind::ExclusiveSubscriptions, &key)?;
    match manager.commit(transaction).await {
        Ok(_) | Err(TransactionError::Conflict) => Ok(()),
        Err(_) => Err(SessionError::Unavailable),
    }
}
