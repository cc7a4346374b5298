//! Retained messages: the last one of each topic, as a record, for those who subscribe later.
//!
//! One is committed before it is routed, and a new subscription reads them after it has begun to listen. So the
//! subscriber gets the latest by one way or the other.

mod index;
mod search;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::manager::SessionManager;
use super::{encode, key_prefix, record_key};
use crate::catalog::access::Access;
use crate::model::message::{Address, Message, Parts};
use crate::model::rights::{Right, Role};
use crate::model::time::Timestamp;
use crate::model::topic::Pattern;
use crate::store::kinds::RecordKind;
use crate::store::records::Record;
use crate::txn::transaction::{Transaction, TransactionError};

/// How many are removed in one commit. Each adds three keys of up to 1.3 KB.
const REMOVALS_MAX: usize = 200;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Retained {
    /// By the wall clock for a caller, and in steady time as it is stored.
    pub since: Timestamp,
    pub message: Message,
}

impl Retained {
    fn has_expired(&self, now: Timestamp) -> bool {
        self.message.parts().ttl_ms.is_some_and(|ttl_ms| self.since.plus(ttl_ms) <= now)
    }
}

/// The topic for which a message asks to be retained. A queue keeps its messages anyway.
pub(super) fn topic_of<'a>(parts: &Parts<'a>) -> Option<&'a [u8]> {
    match parts.address {
        Address::Topic(topic) if parts.retain => Some(topic),
        _ => None,
    }
}

/// Retains a message that asks for it. One without a body removes its topic's.
pub(super) fn write(
    transaction: &mut Transaction,
    manager: &Arc<SessionManager>,
    vhost: &str,
    message: &Message,
) -> Result<(), TransactionError> {
    let parts = message.parts();
    let Some(topic) = topic_of(&parts) else { return Ok(()) };
    if parts.body.is_empty() {
        return remove(transaction, vhost, topic);
    }
    index::complete_later(manager);
    // First, since the transaction may fill up between the two, and an entry without its message is harmless.
    index::add(transaction, vhost, topic)?;
    let retained = Retained { since: manager.steady_now().time, message: message.clone() };
    transaction.put_in(RecordKind::Retained, &record_key(vhost, topic), encode(&retained))
}

fn remove(transaction: &mut Transaction, vhost: &str, topic: &[u8]) -> Result<(), TransactionError> {
    transaction.delete_in(RecordKind::Retained, &record_key(vhost, topic))?;
    index::remove(transaction, vhost, topic)
}

/// For clearing what a reader came across. If it fails, the next reader tries again.
fn commit_unawaited(manager: &Arc<SessionManager>, removal: Transaction) {
    if !removal.is_empty() {
        drop(manager.commit(removal));
    }
}

/// Reads and removes retained messages, with the rights of a [`crate::Broker`] handle.
#[derive(Clone, Copy)]
pub struct RetainedMessages<'a> {
    manager: &'a Arc<SessionManager>,
    access: &'a Access,
}

impl<'a> RetainedMessages<'a> {
    pub(crate) fn new(manager: &'a Arc<SessionManager>, access: &'a Access) -> Self {
        Self { manager, access }
    }

    pub async fn get(self, vhost: &str, topic: &str) -> Result<Option<Retained>, TransactionError> {
        if !self.access.has_peek_at(vhost, &Address::Topic(topic.as_bytes())) {
            self.access.check_topic(Right::Read, vhost, topic.as_bytes())?;
        }
        Ok(self.stored(vhost, topic).await?.map(|retained| self.on_wall_clock(retained)))
    }

    /// Some of those that match a filter, by topic, and the `after` that gets more if there may be any.
    /// A viewer may list them, so the caller must show no body.
    pub async fn page(
        self,
        vhost: &str,
        filter: Option<&str>,
        after: Option<&[u8]>,
    ) -> Result<(Vec<Retained>, Option<Bytes>), TransactionError> {
        self.access.check_role(Role::Viewer)?;
        let (found, next) = self.stored_page(vhost, filter, after).await?;
        Ok((found.into_iter().map(|retained| self.on_wall_clock(retained)).collect(), next))
    }

    fn on_wall_clock(self, retained: Retained) -> Retained {
        Retained { since: self.manager.steady_now().on_wall_clock(retained.since), ..retained }
    }

    async fn stored(self, vhost: &str, topic: &str) -> Result<Option<Retained>, TransactionError> {
        let record = self.manager.record(RecordKind::Retained, &record_key(vhost, topic.as_bytes())).await?;
        Ok(self.unexpired(vhost, record.as_slice())?.pop())
    }

    async fn stored_page(
        self,
        vhost: &str,
        filter: Option<&str>,
        after: Option<&[u8]>,
    ) -> Result<(Vec<Retained>, Option<Bytes>), TransactionError> {
        let pattern = match filter {
            None => Some(Pattern::everything()),
            Some(filter) if filter.contains(['+', '#']) => Pattern::from_filter(filter).ok(),
            Some(topic) => return Ok((self.stored(vhost, topic).await?.into_iter().collect(), None)),
        };
        let Some(pattern) = pattern else { return Ok((Vec::new(), None)) };
        let page = Box::pin(search::page(self.manager, vhost, &pattern, after)).await?;
        let mut found = self.unexpired(vhost, &page.records)?;
        found.retain(|retained| pattern.matches(&retained.message.parts().address.topic()));
        Ok((found, page.next))
    }

    /// `false` if the topic had none.
    pub async fn delete(self, vhost: &str, topic: &str) -> Result<bool, TransactionError> {
        self.access.check_topic(Right::Write, vhost, topic.as_bytes())?;
        if self.stored(vhost, topic).await?.is_none() {
            return Ok(false);
        }
        let mut transaction = Transaction::default();
        remove(&mut transaction, vhost, topic.as_bytes())?;
        self.manager.commit(transaction).await.map(|_| true)
    }

    /// It takes a commit for each page, so a failure can leave some.
    pub async fn clear(self, vhost: &str) -> Result<(), TransactionError> {
        self.access.check_role(Role::Administrator)?;
        let mut after = None;
        loop {
            let page = self
                .manager
                .records(RecordKind::Retained, &key_prefix(vhost, b""), after.as_deref(), REMOVALS_MAX)
                .await?;
            let mut transaction = Transaction::default();
            for record in &page.records {
                let retained: Retained = self.manager.decode(record)?;
                remove(&mut transaction, vhost, &retained.message.parts().address.topic())?;
            }
            self.manager.commit(transaction).await?;
            after = page.next;
            if after.is_none() {
                return Ok(());
            }
        }
    }

    /// Those that have expired are removed on the way.
    fn unexpired(self, vhost: &str, records: &[Record]) -> Result<Vec<Retained>, TransactionError> {
        let (now, mut found, mut removal) = (self.manager.steady_now().time, Vec::new(), Transaction::default());
        for (place, record) in records.iter().enumerate() {
            let retained: Retained = self.manager.decode(record)?;
            if !retained.has_expired(now) {
                found.push(retained);
            } else if place - found.len() < REMOVALS_MAX {
                removal.expect_in(RecordKind::Retained, &record.key, Some(record))?;
                remove(&mut removal, vhost, &retained.message.parts().address.topic())?;
            }
        }
        commit_unawaited(self.manager, removal);
        Ok(found)
    }
}

struct Scan {
    filter: String,
    after: Option<Bytes>,
}

/// The retained messages that a session has yet to be sent. Only a page is in memory at a time.
#[derive(Default)]
pub(super) struct RetainedBacklog {
    /// By the key of their subscription.
    scans: BTreeMap<u64, Scan>,
    /// Each with the key of its subscription.
    pub page: VecDeque<(u64, Retained)>,
    read_at: Timestamp,
}

impl RetainedBacklog {
    pub(super) fn add(&mut self, subscription: u64, filter: &str) {
        self.scans.insert(subscription, Scan { filter: filter.into(), after: None });
    }

    pub(super) fn remove(&mut self, subscription: u64) {
        self.scans.remove(&subscription);
        self.page.retain(|(key, _)| *key != subscription);
    }

    /// Forgets what a message that was routed at this time has replaced. If that was before the page was read, the page
    /// is at least as new.
    pub(super) fn supersede(&mut self, message: &Message, sent_at: Timestamp) {
        if !self.page.is_empty()
            && sent_at >= self.read_at
            && let Some(topic) = topic_of(&message.parts())
        {
            self.page.retain(|(_, old)| topic_of(&old.message.parts()) != Some(topic));
        }
    }

    pub(super) fn wants_page(&self) -> bool {
        self.page.is_empty() && !self.scans.is_empty()
    }

    /// The page may turn out empty.
    pub(super) async fn read_page(
        &mut self,
        manager: &Arc<SessionManager>,
        vhost: &str,
    ) -> Result<(), TransactionError> {
        let Some((subscription, scan)) = self.scans.pop_first() else { return Ok(()) };
        self.read_at = manager.steady_now().time;
        let (found, next) = RetainedMessages::new(manager, &Access::Own)
            .stored_page(vhost, Some(&scan.filter), scan.after.as_deref())
            .await?;
        self.page = found.into_iter().map(|retained| (subscription, retained)).collect();
        match next {
            Some(_) => drop(self.scans.insert(subscription, Scan { after: next, ..scan })),
            // An emptied tree keeps its last node.
            None if self.scans.is_empty() => self.scans = BTreeMap::new(),
            None => {}
        }
        Ok(())
    }
}
