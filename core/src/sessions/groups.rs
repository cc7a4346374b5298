//! [`Group`]: the sessions that share a subscription, as the consumers of one internal queue.
//!
//! The queue lasts while it has a consumer or a persistent member. Only those members have records, since only they can
//! be away.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;
use serde::{Deserialize, Serialize};

use super::manager::SessionManager;
use super::subscribing::SubscribeError;
use super::{SessionError, SessionId, encode, record_key};
use crate::admin::queues::DeleteIf;
use crate::catalog::definitions::DefineError;
use crate::client::Client;
use crate::cluster::Interest;
use crate::model::ids::{ConsumerId, QueueId};
use crate::model::spec::{GROUP_QUEUE_PREFIX, QueueSpec, StandsFor};
use crate::model::time::Timestamp;
use crate::routing::groups::interest_of;
use crate::routing::subscribers::{Subscriber, Subscribers};
use crate::runtime::timers::{Job, JobError, RunsOn, Schedule};
use crate::store::kinds::RecordKind;
use crate::store::records::Record;
use crate::txn::transaction::{Transaction, TransactionError};

const SWEEP_EVERY: Duration = Duration::from_secs(30);
const FORGOTTEN_AT_ONCE: usize = 100;

/// A persistent member. Its record counts only while the session has this subscription. In format 1 the record is empty.
#[derive(Serialize, Deserialize)]
pub(super) struct Member {
    pub session: SessionId,
    pub client_id: String,
    pub subscription: String,
}

pub(super) struct Group {
    vhost: String,
    queue: String,
    filter: String,
}

impl Group {
    pub(super) fn new(vhost: &str, group: &str, filter: &str) -> Self {
        Self { vhost: vhost.into(), queue: format!("{GROUP_QUEUE_PREFIX}{group}/{filter}"), filter: filter.into() }
    }

    /// What the key of each member starts with.
    fn prefix(&self) -> [u8; 16] {
        xxhash_rust::xxh3::xxh3_128(&encode(&(&self.vhost, &self.queue))).to_be_bytes()
    }

    fn member_key(&self, member: SessionId) -> Vec<u8> {
        [&self.prefix()[..], &encode(&member)].concat()
    }

    pub(super) fn queue_id(&self, manager: &SessionManager) -> Option<QueueId> {
        manager.definitions().queue(&self.vhost, &self.queue).map(|queue| queue.id)
    }

    pub(super) async fn declare(&self, manager: &Arc<SessionManager>) -> Result<QueueId, DefineError> {
        let spec = QueueSpec {
            internal: true,
            stands_for: Some(StandsFor::Group),
            topic_filter: Some(self.filter.clone()),
            ..QueueSpec::default()
        };
        Ok(manager.queues().declare(&self.vhost, &self.queue, spec).await?.queue.id)
    }

    /// A member that `is_new` always writes its record, since a sweep may be about to remove one that it left behind.
    pub(super) async fn join(
        &self,
        manager: &Arc<SessionManager>,
        persistent: Option<Member>,
        is_new: bool,
    ) -> Result<(), SubscribeError> {
        if let Some(member) = persistent
            && let key = self.member_key(member.session)
            && (is_new || manager.record(RecordKind::GroupMembers, &key).await?.is_none())
        {
            let mut transaction = Transaction::default();
            transaction.put_in(RecordKind::GroupMembers, &key, encode(&member))?;
            manager.commit(transaction).await?;
        }
        match self.declare(manager).await {
            // The last member has just left. Attaching declares it again.
            Ok(_) | Err(DefineError::NoQueue(_)) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// For a member whose consumer has ended.
    pub(super) async fn leave(&self, manager: &Arc<SessionManager>, member: SessionId) -> Result<(), SessionError> {
        let key = self.member_key(member);
        if manager.record(RecordKind::GroupMembers, &key).await?.is_some() {
            let mut transaction = Transaction::default();
            transaction.delete_in(RecordKind::GroupMembers, &key)?;
            manager.commit(transaction).await?;
        }
        // Members that a shutdown sends away are about to come back. If they do not, a sweep removes the queue.
        if manager.services().unready_reason().is_none() { self.remove_if_deserted(manager).await } else { Ok(()) }
    }

    async fn has_persistent_members(&self, manager: &Arc<SessionManager>) -> Result<bool, TransactionError> {
        Ok(!manager.records(RecordKind::GroupMembers, &self.prefix(), None, 1).await?.records.is_empty())
    }

    /// Removes the first records for as long as they are of members that have left, as when that was during an outage.
    async fn forget_former_members(&self, manager: &Arc<SessionManager>) -> Result<(), SessionError> {
        for _ in 0..FORGOTTEN_AT_ONCE {
            let first = manager.records(RecordKind::GroupMembers, &self.prefix(), None, 1).await?.records.pop();
            let Some(record) = first else { break };
            if self.is_member(manager, &record).await? {
                break;
            }
            let mut removal = Transaction::default();
            removal.expect_in(RecordKind::GroupMembers, &record.key, Some(&record))?;
            removal.delete_in(RecordKind::GroupMembers, &record.key)?;
            manager.commit(removal).await?;
        }
        Ok(())
    }

    /// A subscription is stored before its member's record, so the store's word is enough.
    async fn is_member(&self, manager: &Arc<SessionManager>, record: &Record) -> Result<bool, TransactionError> {
        if record.value.is_empty() {
            return Ok(true);
        }
        let member: Member = manager.decode(record)?;
        let name = record_key(&self.vhost, member.client_id.as_bytes());
        let session = manager.inspect(&name).await.map_err(|_| TransactionError::Unavailable)?;
        let Some(session) = session.filter(|session| session.id == member.session) else { return Ok(false) };
        manager.has_subscription(&name, session.slot, &member.subscription).await
    }

    async fn remove_if_deserted(&self, manager: &Arc<SessionManager>) -> Result<(), SessionError> {
        if let Some(queue) = self.queue_id(manager)
            && !self.has_persistent_members(manager).await?
            && manager.queues().delete(queue, DeleteIf { unused: true, empty: false }).await.is_ok()
            // One may have joined and gone away again since the first look.
            && self.has_persistent_members(manager).await?
        {
            self.declare(manager).await?;
        }
        Ok(())
    }
}

/// While it lasts, a connected member is sent its share of the group's messages of QoS 0 without the queue.
pub(super) struct LiveMember {
    subscribers: Arc<Subscribers>,
    interest: Interest,
    subscriber: Subscriber,
}

impl LiveMember {
    /// `key` is that of the subscription. `None` if the consumer has ended.
    pub(super) fn new(manager: &SessionManager, client: &Client, consumer: ConsumerId, key: u64) -> Option<Box<Self>> {
        let interest = interest_of(client.queue_of(consumer)?, (client.id().node, consumer));
        let subscriber =
            Subscriber { mailbox: client.mailbox().clone(), key, options: Default::default(), filter: None };
        let subscribers = manager.services().subscribers.clone();
        subscribers.subscribe(interest.clone(), subscriber.clone());
        Some(Box::new(Self { subscribers, interest, subscriber }))
    }
}

impl Drop for LiveMember {
    fn drop(&mut self) {
        self.subscribers.unsubscribe(self.interest.clone(), self.subscriber.clone());
    }
}

pub(super) fn start_sweeping(manager: &Arc<SessionManager>) {
    let schedule = Schedule::every("removing deserted groups", RunsOn::EveryNode, SWEEP_EVERY);
    manager
        .services()
        .timers
        .start(schedule, DesertedGroups { manager: manager.clone(), suspects: HashSet::default() });
}

/// Removes the groups whose last members went without leaving, as in a crash. A group must be found without consumers
/// twice running, which gives its members time to connect again.
struct DesertedGroups {
    manager: Arc<SessionManager>,
    suspects: HashSet<QueueId>,
}

impl Job for DesertedGroups {
    async fn run(&mut self) -> Result<Option<Timestamp>, JobError> {
        let (earlier, mut outcome) = (std::mem::take(&mut self.suspects), Ok(()));
        for (queue, stats) in self.manager.queues().owned() {
            if queue.spec.stands_for != Some(StandsFor::Group) || stats.consumers > 0 {
                continue;
            }
            self.suspects.insert(queue.id);
            if let Some(filter) = queue.spec.topic_filter.clone().filter(|_| earlier.contains(&queue.id)) {
                let group = Group { vhost: queue.vhost.clone(), queue: queue.name.clone(), filter };
                outcome = outcome.and(group.forget_former_members(&self.manager).await);
                outcome = outcome.and(group.remove_if_deserted(&self.manager).await);
            }
        }
        Ok(outcome.map(|()| None)?)
    }
}
