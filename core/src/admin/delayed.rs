//! [`DelayedMessages`]: the messages that wait to be routed, under `$delayed/` or in an `x-delayed-message` exchange.

use std::fmt;
use std::sync::Arc;

use crate::catalog::access::Access;
use crate::model::ids::NodeId;
use crate::model::message::{Address, Message, Parts};
use crate::model::rights::{Denied, Right, Role};
use crate::model::time::Timestamp;
use crate::routing::delayed::{Delayed, is_for_message};
use crate::runtime::services::Services;
use crate::store::kinds::RecordKind;
use crate::store::records::Record;
use crate::txn::transaction::{Transaction, TransactionError};

/// How many stored timers one page looks at.
const PAGE_TIMERS: usize = 1000;
const TIME_BYTES: usize = size_of::<Timestamp>();
const ID_BYTES: usize = TIME_BYTES + 25;

/// The key of a message's timer. Ids sort by when they are due, and are written in hexadecimal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DelayedId([u8; ID_BYTES]);

impl DelayedId {
    pub fn parse(text: &str) -> Option<Self> {
        let digits = text.chars().map(|digit| Some(digit.to_digit(16)? as u8)).collect::<Option<Vec<_>>>()?;
        let (pairs, []) = digits.as_chunks() else { return None };
        pairs.iter().map(|[high, low]| high << 4 | low).collect::<Vec<_>>().try_into().ok().map(Self)
    }

    fn of_key(key: &[u8]) -> Option<Self> {
        key.try_into().ok().filter(|_| is_for_message(&key[TIME_BYTES..])).map(Self)
    }

    fn number_at(self, place: usize) -> u64 {
        self.0[place..].first_chunk().map_or(0, |number| u64::from_be_bytes(*number))
    }

    /// In steady time.
    fn due(self) -> Timestamp {
        Timestamp(self.number_at(0))
    }

    /// The node that took the message. Any node may send it.
    pub fn node(self) -> NodeId {
        NodeId(self.number_at(ID_BYTES - 16))
    }
}

impl fmt::Display for DelayedId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DelayedMessage {
    pub id: DelayedId,
    pub due: Timestamp,
    /// When it was published, if that is known.
    pub since: Option<Timestamp>,
    pub username: Option<String>,
    /// Its address is where it goes when it is due. In a page it has no body, headers or properties.
    pub message: Message,
    pub body_bytes: usize,
}

#[derive(Debug, Default)]
#[non_exhaustive]
pub struct DelayedPage {
    /// The next to be due comes first.
    pub messages: Vec<DelayedMessage>,
    /// If there may be more, the `after` that gets them. A page can be empty and still have it.
    pub next: Option<DelayedId>,
}

/// Works with the rights of a [`crate::Broker`] handle on the topic, queue or exchange that a message is for.
#[derive(Clone, Copy)]
pub struct DelayedMessages<'a> {
    services: &'a Arc<Services>,
    access: &'a Access,
}

impl<'a> DelayedMessages<'a> {
    pub(crate) fn new(services: &'a Arc<Services>, access: &'a Access) -> Self {
        Self { services, access }
    }

    /// For a viewer, or a user with the tag `management`. It looks at a bounded number of timers.
    pub async fn page(self, vhost: &str, after: Option<DelayedId>) -> Result<DelayedPage, TransactionError> {
        if !self.access.may_survey(vhost) {
            self.access.check_role(Role::Viewer)?;
        }
        let (records, after) = (&self.services.records, after.as_ref().map(|id| &id.0[..]));
        let stored = records.page(RecordKind::Timers, b"", after, PAGE_TIMERS).await?;
        let mut page = DelayedPage { messages: Vec::new(), next: stored.next.map(|key| cursor_at(&key)) };
        for timer in stored.records {
            let Some(id) = DelayedId::of_key(&timer.key) else { continue };
            let delayed = Delayed::read(records, &timer)?;
            if delayed.vhost == vhost {
                let Parts { protocol, address, from, qos, .. } = delayed.message.parts();
                let outline = Message::new(&Parts { qos, ..Parts::new(protocol, address, from, b"") });
                page.messages.push(DelayedMessage { message: outline, ..self.describe(id, delayed) });
            }
        }
        Ok(page)
    }

    /// Needs `read` or `peek`.
    pub async fn get(self, vhost: &str, id: DelayedId) -> Result<Option<DelayedMessage>, TransactionError> {
        let Some((_, delayed)) = self.find_unchecked(vhost, id).await? else { return Ok(None) };
        if !self.access.has_peek_at(vhost, &delayed.message.parts().address) {
            self.check(Right::Read, &delayed)?;
        }
        Ok(Some(self.describe(id, delayed)))
    }

    /// Needs `read`, as purging a queue does. `false` if it does not wait any more.
    pub async fn cancel(self, vhost: &str, id: DelayedId) -> Result<bool, TransactionError> {
        let Some((timer, _)) = self.find(vhost, id).await? else { return Ok(false) };
        let was_waiting = self.remove(&timer, Transaction::default()).await?;
        metrics::counter!("triq_delayed_messages_cancelled_total").increment(was_waiting.into());
        Ok(was_waiting)
    }

    /// Makes it due. Needs `read` and `write`. `false` if it does not wait any more.
    pub async fn send_now(self, vhost: &str, id: DelayedId) -> Result<bool, TransactionError> {
        let Some((timer, delayed)) = self.find(vhost, id).await? else { return Ok(false) };
        self.check(Right::Write, &delayed)?;
        let (now, mut transaction) = (self.services.local.steady().now().time, Transaction::default());
        if id.due() <= now {
            return Ok(true);
        }
        let key = [&now.0.to_be_bytes(), &id.0[TIME_BYTES..]].concat();
        transaction.put_in(RecordKind::Timers, &key, timer.value.clone())?;
        let was_waiting = self.remove(&timer, transaction).await?;
        self.services.router.delays().timer_set.notify_one();
        Ok(was_waiting)
    }

    fn describe(self, id: DelayedId, Delayed { username, message, since, .. }: Delayed) -> DelayedMessage {
        let now = self.services.local.steady().now();
        let (due, since) = (now.on_wall_clock(id.due()), since.map(|since| now.on_wall_clock(since)));
        DelayedMessage { id, due, since, username, body_bytes: message.parts().body.len(), message }
    }

    async fn find(self, vhost: &str, id: DelayedId) -> Result<Option<(Record, Delayed)>, TransactionError> {
        let found = self.find_unchecked(vhost, id).await?;
        found.iter().try_for_each(|(_, delayed)| self.check(Right::Read, delayed))?;
        Ok(found)
    }

    async fn find_unchecked(self, vhost: &str, id: DelayedId) -> Result<Option<(Record, Delayed)>, TransactionError> {
        let records = &self.services.records;
        let timer = records.get(RecordKind::Timers, &id.0).await?;
        let Some(timer) = timer.filter(|timer| DelayedId::of_key(&timer.key).is_some()) else { return Ok(None) };
        Ok(Some(Delayed::read(records, &timer)?).filter(|it| it.vhost == vhost).map(|delayed| (timer, delayed)))
    }

    fn check(self, right: Right, Delayed { vhost, message, .. }: &Delayed) -> Result<(), Denied> {
        match message.parts().address {
            Address::Queue(name) => self.access.check_queue_name(right, vhost, name.as_bytes()),
            Address::Topic(topic) => self.access.check_topic(right, vhost, topic),
            Address::Exchange { exchange, key, .. } => {
                self.access.check_exchange(right, vhost, exchange)?;
                self.access.check_routing_key(&self.services.catalog.read(), right, (vhost, exchange), Some(key))
            }
        }
    }

    /// The guard decides a race with the timer itself.
    async fn remove(self, timer: &Record, mut transaction: Transaction) -> Result<bool, TransactionError> {
        transaction.expect_in(RecordKind::Timers, &timer.key, Some(timer))?;
        transaction.delete_in(RecordKind::Timers, &timer.key)?;
        match transaction.commit(self.services).await {
            Err(TransactionError::Conflict) => Ok(false),
            outcome => outcome.map(|_| true),
        }
    }
}

/// The timer that ends a page may be a will's, whose key is shorter than an id.
fn cursor_at(key: &[u8]) -> DelayedId {
    DelayedId(std::array::from_fn(|place| key.get(place).copied().unwrap_or(0)))
}
