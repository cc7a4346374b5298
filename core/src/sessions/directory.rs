//! Reaching a session on whichever node it is: to list it, to change its subscriptions, or to send it away.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::manager::SessionManager;
use super::presence::{Ending, Presence};
use super::source::Source;
use super::subscriptions::SubscriptionState;
use super::{SessionError, SessionId, encode, record_key};
use crate::model::ids::{ClientId, NodeId};
use crate::model::subscription::SubscriptionOptions;
use crate::model::time::Timestamp;
use crate::system::local::REQUEST_TIMEOUT;

const CALL: &str = "sessions";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SubscriptionInfo {
    pub source: Source,
    pub options: SubscriptionOptions,
    pub state: SubscriptionState,
}

/// The order of these fields is part of the stored format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SessionInfo {
    pub client_id: String,
    /// Of its connection, or else of its last one.
    pub username: Option<String>,
    pub peer: Option<SocketAddr>,
    pub protocol_version: u8,
    pub keep_alive_s: u16,
    pub clean_start: bool,
    pub connected_at: Timestamp,
    pub expiry_s: u32,
    /// Absent while it is not connected.
    pub node: Option<NodeId>,
    pub disconnected_at: Option<Timestamp>,
    pub is_persistent: bool,
    pub in_flight: u32,
    /// By their text.
    pub subscriptions: BTreeMap<String, SubscriptionInfo>,
    pub(super) id: SessionId,
}

impl SessionInfo {
    /// What a persistent session's head keeps of it.
    pub(super) fn details(&self) -> Bytes {
        // With the longest client id, it still fits in a stored value. No user has a name anywhere near as long.
        const USERNAME_BYTES_MAX: usize = 16 << 10;
        let username = self.username.as_ref().map(|name| name[..name.floor_char_boundary(USERNAME_BYTES_MAX)].into());
        let (client_id, subscriptions) = (self.client_id.clone(), BTreeMap::new());
        encode(&Self { client_id, username, subscriptions, node: None, is_persistent: true, in_flight: 0, ..*self })
    }
}

impl Presence {
    /// `None` until the session is open.
    fn info(&self) -> Option<SessionInfo> {
        let session = self.shared.lock().session?;
        Some(self.info_as(session))
    }

    pub(super) fn info_as(&self, id: SessionId) -> SessionInfo {
        let (identity, shared) = (&self.mailbox.identity, self.shared.lock());
        SessionInfo {
            id,
            client_id: self.client_id().into(),
            username: identity.username.clone(),
            peer: identity.peer,
            protocol_version: identity.protocol_version,
            keep_alive_s: self.keep_alive_s,
            clean_start: self.clean_start,
            connected_at: self.connected_at,
            expiry_s: self.expiry_s,
            node: Some(self.mailbox.client.node),
            disconnected_at: None,
            is_persistent: shared.is_persistent,
            in_flight: self.in_flight.load(Ordering::Relaxed),
            subscriptions: shared.subscriptions.clone().into_iter().collect(),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) enum SessionCall {
    /// The first of those whose keys start with the prefix and come after `after`.
    Page {
        prefix: Vec<u8>,
        after: Option<Vec<u8>>,
        max: usize,
    },
    /// Those in a virtual host that are not persistent.
    CountClean(String),
    Describe(Vec<u8>),
    /// Has the session with this key close for another connection, which may ask for a clean start.
    TakeOver(Vec<u8>, ClientId, bool),
    Kick(Vec<u8>),
    Change(Vec<u8>, String, Option<SubscriptionOptions>),
    /// For each of these keys, the messages that wait for its connection, and those that it has dropped.
    Backlogs(Vec<Vec<u8>>),
}

#[derive(Serialize, Deserialize)]
pub(super) enum SessionReply {
    Count(u64),
    NotHere,
    Found(Vec<SessionInfo>),
    Done,
    Refused(String),
    Backlogs(Vec<(u64, u64)>),
}

pub(super) fn serve(manager: &Arc<SessionManager>) {
    let weak = Arc::downgrade(manager);
    manager.services().calls.serve(CALL, move |call| {
        let manager = weak.upgrade();
        async move { Some(encode(&answer(&manager?, postcard::from_bytes(&call).ok()?).await)) }
    });
}

async fn answer(manager: &Arc<SessionManager>, call: SessionCall) -> SessionReply {
    let registry = manager.registry();
    let presence = match &call {
        SessionCall::Page { prefix, after, max } => {
            let page = registry.page(prefix, after.as_deref(), *max);
            return SessionReply::Found(page.iter().filter_map(|presence| presence.info()).collect());
        }
        SessionCall::CountClean(vhost) => return SessionReply::Count(registry.count_clean(vhost)),
        SessionCall::Backlogs(keys) => {
            let backlog = |key: &Vec<u8>| registry.get(key).map(|it| it.mailbox.backlog()).unwrap_or_default();
            return SessionReply::Backlogs(keys.iter().map(backlog).collect());
        }
        SessionCall::Describe(key)
        | SessionCall::TakeOver(key, ..)
        | SessionCall::Kick(key)
        | SessionCall::Change(key, ..) => registry.get(key),
    };
    let Some(presence) = presence else { return SessionReply::NotHere };
    let is_opening = presence.shared.lock().session.is_none();
    match call {
        SessionCall::Page { .. } | SessionCall::CountClean(_) | SessionCall::Backlogs(_) | SessionCall::Describe(_) => {
            return SessionReply::Found(presence.info().into_iter().collect());
        }
        // On its own node, a connection has taken over already.
        SessionCall::TakeOver(_, by, _) if by.node == manager.node_id() => return SessionReply::NotHere,
        // Two that connect at once each call the other, and both must agree on which one stays.
        SessionCall::TakeOver(_, by, _) if is_opening && presence.mailbox.client > by => {
            return SessionReply::Refused(String::new());
        }
        SessionCall::TakeOver(.., clean_start) => presence.hand_over(clean_start).await,
        SessionCall::Kick(_) => presence.end(Ending::Kicked).await,
        SessionCall::Change(_, text, options) => {
            let (sender, problem) = oneshot::channel();
            presence.ask((text, options, sender));
            return match tokio::time::timeout(REQUEST_TIMEOUT, problem).await {
                Ok(Ok(problem)) => problem.map_or(SessionReply::Done, SessionReply::Refused),
                _ => SessionReply::NotHere,
            };
        }
    }
    SessionReply::Done
}

pub(super) async fn call_all(
    manager: &Arc<SessionManager>,
    call: SessionCall,
) -> impl Iterator<Item = SessionReply> + use<> {
    manager.services().calls.ask_all(CALL, &call).await.into_iter().map(|(_, reply)| reply)
}

/// Ends the connection that has this name on any other node.
pub(super) async fn take_over(manager: &Arc<SessionManager>, presence: &Presence) -> Result<(), SessionError> {
    let call = SessionCall::TakeOver(presence.key(), presence.mailbox.client, presence.clean_start);
    let mut replies = call_all(manager, call).await;
    if replies.any(|reply| matches!(reply, SessionReply::Refused(_))) { Err(SessionError::TakenOver) } else { Ok(()) }
}

/// `true` too if its node is a member, but does not answer.
pub(super) async fn may_be_connected(
    manager: &Arc<SessionManager>,
    vhost: &str,
    client_id: &str,
    connection: ClientId,
) -> bool {
    let call = encode(&SessionCall::Describe(record_key(vhost, client_id.as_bytes())));
    match manager
        .services()
        .calls
        .call(connection.node, CALL, call)
        .await
        .and_then(|reply| postcard::from_bytes(&reply).ok())
    {
        // One that is still opening may be in the middle of its automatic subscriptions.
        Some(SessionReply::Found(found)) => found.iter().all(|session| session.id.0 == connection),
        Some(_) => false,
        None => manager.definitions().node(connection.node).is_some(),
    }
}

pub(super) fn found(replies: impl Iterator<Item = SessionReply>) -> impl Iterator<Item = SessionInfo> {
    replies.flat_map(|reply| if let SessionReply::Found(found) = reply { found } else { Vec::new() })
}
