//! Reaching a session on whichever node it is: to list it, to change its subscriptions, or to send it away.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::manager::SessionManager;
use super::presence::{Ending, Presence};
use super::source::Source;
use super::subscriptions::SubscriptionState;
use super::{SessionError, SessionId, encode, key_prefix, record_key, stored};
use crate::catalog::access::Access;
use crate::model::ids::{ClientId, NodeId, QueueId};
use crate::model::rights::Role;
use crate::model::subscription::SubscriptionOptions;
use crate::model::time::Timestamp;
use crate::store::kinds::RecordKind;
use crate::system::local::REQUEST_TIMEOUT;

const CALL: &str = "sessions";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SubscriptionInfo {
    pub source: Source,
    pub options: SubscriptionOptions,
    pub state: SubscriptionState,
}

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
enum SessionCall {
    /// Those whose keys start with this.
    List(Vec<u8>),
    Describe(Vec<u8>),
    /// Has the session with this key close for another connection.
    TakeOver(Vec<u8>, ClientId),
    Kick(Vec<u8>),
    Change(Vec<u8>, String, Option<SubscriptionOptions>),
}

#[derive(Serialize, Deserialize)]
enum SessionReply {
    NotHere,
    Found(Vec<SessionInfo>),
    Done,
    Refused(String),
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
        SessionCall::List(prefix) => {
            let all = registry
                .0
                .lock()
                .iter()
                .filter(|(key, _)| key.starts_with(prefix))
                .map(|(_, it)| it.clone())
                .collect::<Vec<_>>();
            return SessionReply::Found(all.iter().filter_map(|presence| presence.info()).collect());
        }
        SessionCall::Describe(key)
        | SessionCall::TakeOver(key, _)
        | SessionCall::Kick(key)
        | SessionCall::Change(key, ..) => registry.0.lock().get(key).cloned(),
    };
    let Some(presence) = presence else { return SessionReply::NotHere };
    let is_opening = presence.shared.lock().session.is_none();
    match call {
        SessionCall::List(_) | SessionCall::Describe(_) => {
            return SessionReply::Found(presence.info().into_iter().collect());
        }
        // On its own node, a connection has taken over already.
        SessionCall::TakeOver(_, by) if by.node == manager.node_id() => return SessionReply::NotHere,
        // Two that connect at once each call the other, and both must agree on which one stays.
        SessionCall::TakeOver(_, by) if is_opening && presence.mailbox.client > by => {
            return SessionReply::Refused(String::new());
        }
        SessionCall::TakeOver(..) => presence.end(Ending::TakenOver).await,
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

async fn call_all(manager: &Arc<SessionManager>, call: SessionCall) -> impl Iterator<Item = SessionReply> + use<> {
    manager.services().calls.ask_all(CALL, &call).await.into_iter().map(|(_, reply)| reply)
}

/// Ends the connection that has this name on any other node.
pub(super) async fn take_over(manager: &Arc<SessionManager>, presence: &Presence) -> Result<(), SessionError> {
    let mut replies = call_all(manager, SessionCall::TakeOver(presence.key(), presence.mailbox.client)).await;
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

fn found(replies: impl Iterator<Item = SessionReply>) -> impl Iterator<Item = SessionInfo> {
    replies.flat_map(|reply| if let SessionReply::Found(found) = reply { found } else { Vec::new() })
}

/// Lists and changes sessions on any node, with the rights of a [`crate::Broker`] handle.
#[derive(Clone, Copy)]
pub struct Sessions<'a> {
    manager: &'a Arc<SessionManager>,
    access: &'a Access,
}

impl<'a> Sessions<'a> {
    pub(crate) fn new(manager: &'a Arc<SessionManager>, access: &'a Access) -> Self {
        Self { manager, access }
    }

    /// Those that are connected to any node and those that are stored, by client id.
    pub async fn list(self, vhost: &str) -> Result<Vec<SessionInfo>, SessionError> {
        self.access.check_role(Role::Viewer)?;
        let (prefix, now) = (key_prefix(vhost, b""), self.manager.now());
        let (mut all, mut after) = (BTreeMap::new(), None);
        loop {
            let page = self.manager.records(RecordKind::Sessions, &prefix, after.as_deref(), 1000).await?;
            for record in &page.records {
                all.extend(
                    self.manager.decode::<stored::Head>(record)?.offline_info(now).map(|it| (it.client_id.clone(), it)),
                );
            }
            after = page.next;
            if after.is_none() {
                break;
            }
        }
        all.extend(
            found(call_all(self.manager, SessionCall::List(prefix)).await)
                .map(|session| (session.client_id.clone(), session)),
        );
        Ok(all.into_values().collect())
    }

    pub async fn get(self, vhost: &str, client_id: &str) -> Result<Option<SessionInfo>, SessionError> {
        self.access.check_role(Role::Viewer)?;
        let key = record_key(vhost, client_id.as_bytes());
        let connected = found(call_all(self.manager, SessionCall::Describe(key.clone())).await).next();
        match connected {
            Some(session) => Ok(Some(session)),
            None => {
                Ok(stored::read(self.manager, &key).await?.and_then(|(_, head)| head.offline_info(self.manager.now())))
            }
        }
    }

    /// The queue in which a persistent session's messages wait, once it has subscribed to any.
    pub fn queue_of(self, vhost: &str, session: &SessionInfo) -> Option<QueueId> {
        self.manager.definitions().queue(vhost, &session.id.queue_name()).map(|queue| queue.id)
    }

    /// Closes a session's connection, and discards the session. `false` if there is none.
    pub async fn end(self, vhost: &str, client_id: &str) -> Result<bool, SessionError> {
        self.access.check_role(Role::Administrator)?;
        let key = record_key(vhost, client_id.as_bytes());
        let was_connected = call_all(self.manager, SessionCall::Kick(key.clone()))
            .await
            .any(|reply| matches!(reply, SessionReply::Done));
        let Some((record, head)) = stored::read(self.manager, &key).await? else { return Ok(was_connected) };
        match stored::discard(self.manager, record, head).await {
            // It has connected again already, and that is a new matter.
            Ok(()) | Err(SessionError::TakenOver) => Ok(true),
            Err(error) => Err(error),
        }
    }

    /// Subscribes a connected session or, without options, unsubscribes it. `None` if it is not connected.
    pub async fn change_subscription(
        self,
        vhost: &str,
        client_id: &str,
        text: &str,
        options: Option<SubscriptionOptions>,
    ) -> Option<Result<(), String>> {
        if let Err(denied) = self.access.check_role(Role::Administrator) {
            return Some(Err(denied.to_string()));
        }
        let call = SessionCall::Change(record_key(vhost, client_id.as_bytes()), text.into(), options);
        call_all(self.manager, call).await.find_map(|reply| match reply {
            SessionReply::Done => Some(Ok(())),
            SessionReply::Refused(problem) => Some(Err(problem)),
            SessionReply::NotHere | SessionReply::Found(_) => None,
        })
    }
}
