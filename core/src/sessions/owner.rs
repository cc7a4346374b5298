//! Whose a client id is. Taking over a session would give its messages to another user, or lose them.

use std::sync::Arc;

use super::directory::{SessionCall, call_all, found};
use super::listing::Sessions;
use super::manager::SessionManager;
use super::{SessionError, record_key};
use crate::catalog::access::Access;
use crate::model::identity::Identity;
use crate::model::rights::Denied;
use crate::store::kinds::RecordKind;

/// Deleting a user frees its sessions.
pub(super) async fn check_is_theirs(
    manager: &Arc<SessionManager>,
    access: &Access,
    identity: &Identity,
    clean_start: bool,
) -> Result<(), SessionError> {
    let name = identity.name.as_deref().unwrap_or_default();
    let owner = owner(manager, record_key(&identity.vhost, name.as_bytes()), clean_start).await?;
    match owner.filter(|owner| Some(owner) != identity.username.as_ref() && manager.definitions().may_sign_in(owner)) {
        Some(_) => Err(access.refuse(Denied::Session, &identity.vhost, name.as_bytes()).into()),
        None => Ok(()),
    }
}

/// Every named connection pays for this, so it looks in the cheapest places first.
async fn owner(manager: &Arc<SessionManager>, key: Vec<u8>, clean_start: bool) -> Result<Option<String>, SessionError> {
    if let Some(here) = manager.registry().get(&key).filter(|presence| presence.shared.lock().session.is_some()) {
        return Ok(here.mailbox.identity.username.clone());
    }
    if manager.services().local.is_clustered()
        && let Some(elsewhere) = found(call_all(manager, SessionCall::Describe(key.clone())).await).next()
    {
        return Ok(elsewhere.username);
    }
    // A clean start seldom meets a stored session, and the shard knows that without a read.
    if clean_start && manager.inspect(&key).await?.is_none() {
        return Ok(None);
    }
    let Some(head) = manager.record(RecordKind::SessionHeads, &key).await? else { return Ok(None) };
    Ok(Sessions::new(manager, &Access::Own).read_head(&head)?.username)
}
