//! Wills: the messages that are published for clients that go without a goodbye.
//!
//! A persistent session's will is a record. Its shard sets a timer for it when the connection ends, and removes that if
//! the session resumes in time. The will and its timer go in the commit that publishes it.

use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::manager::SessionManager;
use super::publisher::Publisher;
use super::{SessionError, encode};
use crate::catalog::access::Access;
use crate::model::entry::INLINE_BYTES_MAX;
use crate::model::identity::Identity;
use crate::model::ids::ClientId;
use crate::model::message::Message;
use crate::model::shard::WillNote;
use crate::model::time::Timestamp;
use crate::shard::WillTimer;
use crate::store::kinds::RecordKind;
use crate::store::records::Record;
use crate::store::shard_keys::will_timer;
use crate::txn::transaction::Transaction;

/// What is published for a client whose connection ends without a goodbye.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Will {
    pub message: Message,
    /// It is dropped if the session is resumed within this time, and published sooner if the session ends.
    pub delay_s: u32,
}

/// A will with its sender. The order of these fields is part of the stored format.
#[derive(Serialize, Deserialize)]
pub(super) struct SignedWill {
    pub message: Message,
    pub vhost: String,
    pub client_id: String,
    pub username: Option<String>,
    pub protocol_version: u8,
    pub peer: Option<SocketAddr>,
}

impl SignedWill {
    pub(super) fn new(will: &Will, by: &Identity) -> Self {
        let Identity { vhost, name, username, protocol_version, peer, .. } = by.clone();
        Self {
            message: will.message.clone(),
            vhost,
            client_id: name.unwrap_or_default(),
            username,
            protocol_version,
            peer,
        }
    }

    /// What its shard is told, and its record.
    pub(super) fn to_store(&self, connection: ClientId, delay_s: u32) -> (WillNote, Bytes) {
        let record = encode(self);
        (WillNote { connection, delay_s, is_large: record.len() > INLINE_BYTES_MAX }, record)
    }

    /// `false` if its user has lost the right to send it since it connected.
    pub(super) fn is_permitted(&self, manager: &SessionManager) -> bool {
        let definitions = manager.definitions();
        let sender = Access::on_behalf_of(&definitions, self.username.as_deref(), &self.vhost, &self.client_id);
        sender.is_some_and(|it| it.check_send(&definitions, &self.vhost, &self.message.parts(), &[]).is_ok())
    }

    fn publisher(&self, manager: &Arc<SessionManager>) -> Publisher {
        let identity = Identity {
            protocol_version: self.protocol_version,
            vhost: self.vhost.clone(),
            name: Some(self.client_id.clone()),
            username: self.username.clone(),
            peer: self.peer,
            ..Identity::new(self.message.parts().protocol)
        };
        Publisher::acting_as(manager, identity, Access::Own)
    }
}

/// Carries out a will's timer, unless that has been done or withdrawn meanwhile.
pub(super) async fn fire(manager: &Arc<SessionManager>, timer: &Record) -> Result<(), SessionError> {
    let (key, mut removal) = (timer.key.get(size_of::<u64>() + 1..).unwrap_or_default(), Transaction::default());
    let record = manager.record(RecordKind::Wills, key).await?;
    removal.expect_in(RecordKind::Timers, &timer.key, Some(timer))?;
    removal.delete_in(RecordKind::Timers, &timer.key)?;
    removal.expect_in(RecordKind::Wills, key, record.as_ref())?;
    removal.delete_in(RecordKind::Wills, key)?;
    let is_due = manager.decode::<WillTimer>(timer)? == WillTimer::Publish;
    let will = record.filter(|_| is_due).map(|record| manager.decode::<SignedWill>(&record)).transpose()?;
    let outcome = match will.filter(|will| will.is_permitted(manager)) {
        Some(will) => will.publisher(manager).publish_stored(std::slice::from_ref(&will.message), removal).await,
        None => manager.commit(removal).await.map(drop).map_err(SessionError::from),
    };
    outcome.or_else(|error| if error == SessionError::TakenOver { Ok(()) } else { Err(error) })
}

/// For a connection whose will is due as it closes, so that it is published before anyone sees the connection gone.
pub(super) async fn fire_now(
    manager: &Arc<SessionManager>,
    due: Timestamp,
    connection: ClientId,
) -> Result<(), SessionError> {
    match manager.record(RecordKind::Timers, &will_timer(due, connection)).await? {
        Some(timer) => fire(manager, &timer).await,
        None => Ok(()),
    }
}
