//! Reaching a session on whichever node it is: to list it, to change its subscriptions, or to send it away.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::presence::{Ending, Presence, Registry};
use super::source::Source;
use super::subscriptions::SubscriptionState;
use super::{SessionError, SessionId, decode, encode, key_prefix, record_key, stored};
use crate::broker::{Broker, PATIENCE};
use crate::model::ids::{ClientId, NodeId, QueueId};
use crate::model::rights::Role;
use crate::model::subscription::SubscriptionOptions;
use crate::model::time::Timestamp;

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
enum Call {
    /// Those whose keys start with this.
    List(Vec<u8>),
    Describe(Vec<u8>),
    /// Has the session with this key close for another connection.
    TakeOver(Vec<u8>, ClientId),
    Kick(Vec<u8>),
    Change(Vec<u8>, String, Option<SubscriptionOptions>),
}

#[derive(Serialize, Deserialize)]
enum Reply {
    NotHere,
    Found(Vec<SessionInfo>),
    Done,
    Refused(String),
}

pub(super) fn answer_calls(broker: &Broker) {
    broker.answer_calls(CALL, async |broker: Broker, call: Bytes| match postcard::from_bytes(&call) {
        Ok(call) => encode(&answer(&broker, call).await),
        Err(_) => Bytes::new(),
    });
}

async fn answer(broker: &Broker, call: Call) -> Reply {
    let registry = Registry::of(broker);
    let presence = match &call {
        Call::List(prefix) => {
            let all = registry
                .0
                .lock()
                .iter()
                .filter(|(key, _)| key.starts_with(prefix))
                .map(|(_, it)| it.clone())
                .collect::<Vec<_>>();
            return Reply::Found(all.iter().filter_map(|presence| presence.info()).collect());
        }
        Call::Describe(key) | Call::TakeOver(key, _) | Call::Kick(key) | Call::Change(key, ..) => {
            registry.0.lock().get(key).cloned()
        }
    };
    let Some(presence) = presence else { return Reply::NotHere };
    let is_opening = presence.shared.lock().session.is_none();
    match call {
        Call::List(_) | Call::Describe(_) => return Reply::Found(presence.info().into_iter().collect()),
        // On its own node, a connection has taken over already.
        Call::TakeOver(_, by) if by.node == broker.node_id() => return Reply::NotHere,
        // Two that connect at once each call the other, and both must agree on which one stays.
        Call::TakeOver(_, by) if is_opening && presence.mailbox.client > by => return Reply::Refused(String::new()),
        Call::TakeOver(..) => presence.end(Ending::TakenOver).await,
        Call::Kick(_) => presence.end(Ending::Kicked).await,
        Call::Change(_, text, options) => {
            let (sender, problem) = oneshot::channel();
            presence.ask((text, options, sender));
            return match tokio::time::timeout(PATIENCE, problem).await {
                Ok(Ok(problem)) => problem.map_or(Reply::Done, Reply::Refused),
                _ => Reply::NotHere,
            };
        }
    }
    Reply::Done
}

async fn call_all(broker: &Broker, call: Call) -> impl Iterator<Item = Reply> + use<> {
    let replies = broker.call_all(CALL, encode(&call)).await;
    replies.into_iter().filter_map(|(_, reply)| postcard::from_bytes(&reply).ok())
}

/// Ends the connection that has this name on any other node.
pub(super) async fn take_over(broker: &Broker, presence: &Presence) -> Result<(), SessionError> {
    let mut replies = call_all(broker, Call::TakeOver(presence.key(), presence.mailbox.client)).await;
    if replies.any(|reply| matches!(reply, Reply::Refused(_))) { Err(SessionError::TakenOver) } else { Ok(()) }
}

/// `true` too if its node is a member, but does not answer.
pub(super) async fn may_be_connected(broker: &Broker, vhost: &str, client_id: &str, connection: ClientId) -> bool {
    let call = encode(&Call::Describe(record_key(vhost, client_id.as_bytes())));
    match broker.call(connection.node, CALL, call).await.and_then(|reply| postcard::from_bytes(&reply).ok()) {
        // One that is still opening may be in the middle of its automatic subscriptions.
        Some(Reply::Found(found)) => found.iter().all(|session| session.id.0 == connection),
        Some(_) => false,
        None => broker.definitions().node(connection.node).is_some(),
    }
}

fn found(replies: impl Iterator<Item = Reply>) -> impl Iterator<Item = SessionInfo> {
    replies.flat_map(|reply| if let Reply::Found(found) = reply { found } else { Vec::new() })
}

impl Broker {
    /// Those that are connected to any node and those that are stored, by client id.
    pub async fn sessions(&self, vhost: &str) -> Result<Vec<SessionInfo>, SessionError> {
        self.check_role(Role::Viewer)?;
        let (prefix, now) = (key_prefix(vhost, b""), self.now());
        let (mut all, mut after) = (BTreeMap::new(), None);
        loop {
            let page = self.records(stored::HEADS, &prefix, after.as_deref(), 1000).await?;
            for record in &page.records {
                all.extend(
                    decode::<stored::Head>(self, record)?.offline_info(now).map(|it| (it.client_id.clone(), it)),
                );
            }
            after = page.next;
            if after.is_none() {
                break;
            }
        }
        all.extend(found(call_all(self, Call::List(prefix)).await).map(|session| (session.client_id.clone(), session)));
        Ok(all.into_values().collect())
    }

    pub async fn session(&self, vhost: &str, client_id: &str) -> Result<Option<SessionInfo>, SessionError> {
        self.check_role(Role::Viewer)?;
        let key = record_key(vhost, client_id.as_bytes());
        let connected = found(call_all(self, Call::Describe(key.clone())).await).next();
        match connected {
            Some(session) => Ok(Some(session)),
            None => Ok(stored::read(self, &key).await?.and_then(|(_, head)| head.offline_info(self.now()))),
        }
    }

    /// The queue in which a persistent session's messages wait, once it has subscribed to any.
    pub fn session_queue(&self, vhost: &str, session: &SessionInfo) -> Option<QueueId> {
        self.definitions().queue(vhost, &session.id.queue_name()).map(|queue| queue.id)
    }

    /// Closes a session's connection, and discards the session. `false` if there is none.
    pub async fn end_session(&self, vhost: &str, client_id: &str) -> Result<bool, SessionError> {
        self.check_role(Role::Administrator)?;
        let key = record_key(vhost, client_id.as_bytes());
        let was_connected = call_all(self, Call::Kick(key.clone())).await.any(|reply| matches!(reply, Reply::Done));
        let Some((record, head)) = stored::read(self, &key).await? else { return Ok(was_connected) };
        match stored::discard(self, record, head).await {
            // It has connected again already, and that is a new matter.
            Ok(()) | Err(SessionError::TakenOver) => Ok(true),
            Err(error) => Err(error),
        }
    }

    /// Subscribes a connected session or, without options, unsubscribes it. `None` if it is not connected.
    pub async fn change_subscription(
        &self,
        vhost: &str,
        client_id: &str,
        text: &str,
        options: Option<SubscriptionOptions>,
    ) -> Option<Result<(), String>> {
        if let Err(denied) = self.check_role(Role::Administrator) {
            return Some(Err(denied.to_string()));
        }
        let call = Call::Change(record_key(vhost, client_id.as_bytes()), text.into(), options);
        call_all(self, call).await.find_map(|reply| match reply {
            Reply::Done => Some(Ok(())),
            Reply::Refused(problem) => Some(Err(problem)),
            Reply::NotHere | Reply::Found(_) => None,
        })
    }
}
