//! [`Sessions`]: listing and changing the sessions of all nodes.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::directory::{SessionCall, SessionInfo, SessionReply, SubscriptionInfo, call_all, found};
use super::groups::Group;
use super::manager::SessionManager;
use super::source::Source;
use super::subscriptions::SubscriptionState;
use super::{SessionError, key_prefix, record_key, stored};
use crate::catalog::access::Access;
use crate::model::ids::QueueId;
use crate::model::rights::Role;
use crate::model::shard::{ShardReply, ShardRequest};
use crate::model::subscription::SubscriptionOptions;
use crate::shard::Head;
use crate::store::kinds::RecordKind;
use crate::store::layout;
use crate::store::records::Record;

const PAGE_SESSIONS_MAX: usize = 1000;
const DESCRIBED_AT_ONCE: usize = 64;

/// Some sessions, by client id. One that is not connected is only as it was when it last connected, without its
/// subscriptions: [`Sessions::describe`] has the rest.
#[derive(Debug)]
#[non_exhaustive]
pub struct SessionPage {
    pub sessions: Vec<SessionInfo>,
    /// If there may be more, the `after` that gets them.
    pub next: Option<Vec<u8>>,
}

/// A session as it is now.
#[derive(Debug)]
#[non_exhaustive]
pub struct SessionDetails {
    pub info: SessionInfo,
    /// How many messages wait for it alone, and how many it has lost. Those of its connection count while that lasts.
    pub waiting: u64,
    pub dropped: u64,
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

    /// All that are connected to any node and all that are stored, by client id. [`Self::page`] costs less.
    pub async fn list(self, vhost: &str) -> Result<Vec<SessionInfo>, SessionError> {
        let (mut all, mut after) = (Vec::new(), None);
        loop {
            let page = self.page(vhost, after.as_deref(), PAGE_SESSIONS_MAX).await?;
            all.extend(self.describe_all(vhost, page.sessions).await?.into_iter().map(|details| details.info));
            after = page.next;
            if after.is_none() {
                return Ok(all);
            }
        }
    }

    /// How many there are, connected or not.
    pub async fn count(self, vhost: &str) -> Result<u64, SessionError> {
        self.access.check_role(Role::Viewer)?;
        let services = self.manager.services();
        let ask = |shard| services.shard_ports.ask(shard, ShardRequest::Count(vhost.into()), Vec::new());
        let stored = try_join_all(services.session_routes.sharding().all().map(ask)).await?.into_iter();
        let stored = stored.map(|reply| if let ShardReply::Number(count) = reply { count } else { 0 });
        let clean = call_all(self.manager, SessionCall::CountClean(vhost.into())).await;
        Ok(stored.chain(clean.map(|reply| if let SessionReply::Count(count) = reply { count } else { 0 })).sum())
    }

    /// Up to `max` sessions, and no more than 1,000.
    pub async fn page(self, vhost: &str, after: Option<&[u8]>, max: usize) -> Result<SessionPage, SessionError> {
        self.access.check_role(Role::Viewer)?;
        let (prefix, max) = (key_prefix(vhost, b""), max.clamp(1, PAGE_SESSIONS_MAX));
        let heads = self.manager.records(RecordKind::SessionHeads, &prefix, after, max).await?;
        let mut all = BTreeMap::new();
        for head in &heads.records {
            all.insert(head.key.to_vec(), self.read_head(head)?);
        }
        let connected = call_all(self.manager, SessionCall::Page { prefix, after: after.map(Vec::from), max }).await;
        all.extend(found(connected).map(|session| (record_key(vhost, session.client_id.as_bytes()), session)));
        // A source that has more gave `max`, or is the store and says where it stopped.
        let last_in_page = all.keys().nth(max - 1).cloned();
        let next = [heads.next.map(Vec::from), last_in_page].into_iter().flatten().min();
        all.retain(|key, _| next.as_ref().is_none_or(|next| key <= next));
        Ok(SessionPage { sessions: all.into_values().collect(), next })
    }

    pub(super) fn read_head(self, record: &Record) -> Result<SessionInfo, SessionError> {
        let Head { id, details } = self.manager.decode(record)?;
        let info = self.manager.services().storage.stop_on_failure(layout::decode(&record.key, &details));
        Ok(SessionInfo { id, ..info.map_err(|_| SessionError::Unavailable)? })
    }

    /// Completes a session of a page. `None` if it has ended since.
    pub async fn describe(self, vhost: &str, info: SessionInfo) -> Result<Option<SessionDetails>, SessionError> {
        Ok(self.describe_all(vhost, vec![info]).await?.pop())
    }

    async fn add_stored(self, vhost: &str, mut info: SessionInfo) -> Result<Option<SessionDetails>, SessionError> {
        let name = record_key(vhost, info.client_id.as_bytes());
        let state = if info.is_persistent { self.manager.inspect(&name).await? } else { None };
        let Some(state) = state.filter(|state| state.id == info.id) else {
            return Ok(info.node.map(|_| SessionDetails { info, waiting: 0, dropped: 0 }));
        };
        if info.node.is_none() {
            let left_at = state.left_at.map(|at| self.manager.steady_now().on_wall_clock(at));
            (info.disconnected_at, info.expiry_s) = (left_at, state.expiry_s);
            let stored = stored::read_subscriptions(self.manager, self.manager.shard_of(&name), state.slot).await?;
            let listed = stored.into_iter().map(|(stored, source)| {
                (stored.text, SubscriptionInfo { source, options: stored.options, state: SubscriptionState::Active })
            });
            info.subscriptions = listed.collect();
        }
        Ok(Some(SessionDetails { info, waiting: state.waiting, dropped: state.dropped }))
    }

    /// As [`Self::describe`], for several at once, in their order.
    pub async fn describe_all(self, vhost: &str, all: Vec<SessionInfo>) -> Result<Vec<SessionDetails>, SessionError> {
        self.access.check_role(Role::Viewer)?;
        let described = stream::iter(all).map(|info| self.add_stored(vhost, info)).buffered(DESCRIBED_AT_ONCE);
        let mut all: Vec<_> = described.try_collect::<Vec<_>>().await?.into_iter().flatten().collect();
        let mut connected: Vec<_> = all.iter_mut().filter(|details| details.info.node.is_some()).collect();
        for some in connected.chunks_mut(PAGE_SESSIONS_MAX) {
            let keys = some.iter().map(|details| record_key(vhost, details.info.client_id.as_bytes())).collect();
            for reply in call_all(self.manager, SessionCall::Backlogs(keys)).await {
                let SessionReply::Backlogs(backlogs) = reply else { continue };
                for (details, (waiting, dropped)) in some.iter_mut().zip(backlogs) {
                    (details.waiting, details.dropped) = (details.waiting + waiting, details.dropped + dropped);
                }
            }
        }
        Ok(all)
    }

    /// The queue in which a subscription's messages wait for any of its members: a group's own, or one that it names.
    pub fn shared_queue(self, vhost: &str, source: &Source) -> Option<QueueId> {
        match source {
            Source::Group { group, filter } => Group::new(vhost, group, filter).queue_id(self.manager),
            Source::Queue { name, .. } => {
                let queues = self.manager.queues();
                Some(queues.as_queue(queues.get(vhost, name)?)).filter(|it| !it.spec.is_stream()).map(|it| it.id)
            }
            Source::Topics(_) | Source::Exclusive(_) => None,
        }
    }

    /// The session of one client id, as a page would have it.
    pub async fn find(self, vhost: &str, client_id: &str) -> Result<Option<SessionInfo>, SessionError> {
        self.access.check_role(Role::Viewer)?;
        let key = record_key(vhost, client_id.as_bytes());
        match found(call_all(self.manager, SessionCall::Describe(key.clone())).await).next() {
            Some(connected) => Ok(Some(connected)),
            None => {
                self.manager.record(RecordKind::SessionHeads, &key).await?.map(|it| self.read_head(&it)).transpose()
            }
        }
    }

    pub async fn get(self, vhost: &str, client_id: &str) -> Result<Option<SessionInfo>, SessionError> {
        match self.find(vhost, client_id).await? {
            Some(away) if away.node.is_none() => Ok(self.describe(vhost, away).await?.map(|details| details.info)),
            connected => Ok(connected),
        }
    }

    /// Always `None`, since a session's messages wait in its shard and not in a queue. [`Self::describe`] counts them.
    pub fn queue_of(self, _vhost: &str, _session: &SessionInfo) -> Option<QueueId> {
        None
    }

    /// Closes a session's connection, and discards the session. `false` if there is none.
    pub async fn end(self, vhost: &str, client_id: &str) -> Result<bool, SessionError> {
        self.access.check_role(Role::Administrator)?;
        let key = record_key(vhost, client_id.as_bytes());
        let mut kicked = call_all(self.manager, SessionCall::Kick(key.clone())).await;
        let was_connected = kicked.any(|reply| matches!(reply, SessionReply::Done));
        let (ports, shard) = (&self.manager.services().shard_ports, self.manager.shard_of(&key));
        let ended = ports.ask(shard, ShardRequest::End(key.into()), Vec::new()).await?;
        Ok(was_connected || matches!(ended, ShardReply::Done))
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
            SessionReply::NotHere | SessionReply::Found(_) | SessionReply::Count(_) | SessionReply::Backlogs(_) => None,
        })
    }
}
