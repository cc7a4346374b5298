//! [`Group`]: the sessions that share a subscription, as the consumers of one internal queue.
//!
//! The queue lasts while it has a consumer or a persistent member. Only those members have records, since only they can
//! be away.

use std::time::Duration;

use bytes::Bytes;

use super::subscribing::SubscribeError;
use super::{SessionError, SessionId, encode};
use crate::broker::{Broker, DeleteIf, Transaction, TransactionError};
use crate::definitions::DefineError;
use crate::model::ids::QueueId;
use crate::model::spec::{QueueSpec, StandsFor};

const MEMBERS: &str = "group-members";
const SWEEP_EVERY: Duration = Duration::from_secs(30);

pub(super) struct Group {
    vhost: String,
    queue: String,
    filter: String,
}

impl Group {
    pub(super) fn new(vhost: &str, group: &str, filter: &str) -> Self {
        Self { vhost: vhost.into(), queue: format!("$share/{group}/{filter}"), filter: filter.into() }
    }

    /// What the key of each member starts with.
    fn prefix(&self) -> [u8; 16] {
        xxhash_rust::xxh3::xxh3_128(&encode(&(&self.vhost, &self.queue))).to_be_bytes()
    }

    fn member_key(&self, member: SessionId) -> Vec<u8> {
        [&self.prefix()[..], &encode(&member)].concat()
    }

    pub(super) async fn declare(&self, broker: &Broker) -> Result<QueueId, DefineError> {
        let spec = QueueSpec {
            internal: true,
            stands_for: Some(StandsFor::Group),
            topic_filter: Some(self.filter.clone()),
            ..QueueSpec::default()
        };
        Ok(broker.declare_queue(&self.vhost, &self.queue, spec).await?.queue.id)
    }

    pub(super) async fn join(&self, broker: &Broker, persistent: Option<SessionId>) -> Result<(), SubscribeError> {
        if let Some(key) = persistent.map(|member| self.member_key(member))
            && broker.record(MEMBERS, &key).await?.is_none()
        {
            let mut transaction = Transaction::default();
            transaction.put(MEMBERS, &key, Bytes::new())?;
            broker.commit(transaction).await?;
        }
        match self.declare(broker).await {
            // The last member has just left. Attaching declares it again.
            Ok(_) | Err(DefineError::NoQueue(_)) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// For a member whose consumer has ended.
    pub(super) async fn leave(&self, broker: &Broker, member: SessionId) -> Result<(), SessionError> {
        let key = self.member_key(member);
        if broker.record(MEMBERS, &key).await?.is_some() {
            let mut transaction = Transaction::default();
            transaction.delete(MEMBERS, &key)?;
            broker.commit(transaction).await?;
        }
        // Members that a shutdown sends away are about to come back. If they do not, a sweep removes the queue.
        if broker.unready_reason().is_none() { self.remove_if_deserted(broker).await } else { Ok(()) }
    }

    async fn has_persistent_members(&self, broker: &Broker) -> Result<bool, TransactionError> {
        Ok(!broker.records(MEMBERS, &self.prefix(), None, 1).await?.records.is_empty())
    }

    async fn remove_if_deserted(&self, broker: &Broker) -> Result<(), SessionError> {
        let queue = broker.definitions().queue(&self.vhost, &self.queue).map(|queue| queue.id);
        if let Some(queue) = queue
            && !self.has_persistent_members(broker).await?
            && broker.delete_queue(queue, DeleteIf { unused: true, empty: false }).await.is_ok()
            // One may have joined and gone away again since the first look.
            && self.has_persistent_members(broker).await?
        {
            self.declare(broker).await?;
        }
        Ok(())
    }
}

/// Removes the groups whose last members went without leaving, as in a crash. A group must be found without consumers
/// twice running, which gives its members time to connect again.
pub(super) async fn sweep(broker: Broker) {
    let mut suspects = foldhash::HashSet::default();
    loop {
        tokio::time::sleep(SWEEP_EVERY).await;
        let earlier = std::mem::take(&mut suspects);
        for (queue, stats) in broker.owned_queues() {
            if queue.spec.stands_for != Some(StandsFor::Group) || stats.consumers > 0 {
                continue;
            }
            suspects.insert(queue.id);
            if let Some(filter) = queue.spec.topic_filter.clone().filter(|_| earlier.contains(&queue.id)) {
                let group = Group { vhost: queue.vhost.clone(), queue: queue.name.clone(), filter };
                // The next sweep tries again.
                let _ = group.remove_if_deserted(&broker).await;
            }
        }
    }
}
