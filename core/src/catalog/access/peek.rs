//! The right to look at messages without taking or removing any. `read` includes it.
//!
//! These only say whether `peek` allows something. If it does not, the caller checks `read`, which reports the refusal.

use super::Access;
use crate::catalog::Catalog;
use crate::catalog::definitions::QueueInfo;
use crate::model::client_events;
use crate::model::ids::QueueId;
use crate::model::message::{Address, TOPIC_EXCHANGE};
use crate::model::rights::Right;
use crate::model::rules::covers_queue;

impl Access {
    /// On a queue or an exchange.
    pub(super) fn has_peek(&self, vhost: &str, name: &[u8]) -> bool {
        let Self::User(principal) = self else { return false };
        let pattern = principal.account.peek_patterns.get(vhost).filter(|_| principal.rights(vhost).is_some());
        pattern.is_some_and(|it| covers_queue(name, |name| it.matches(name)))
    }

    pub(crate) fn has_peek_on(&self, catalog: &Catalog, queue: QueueId) -> bool {
        let has_any = matches!(self, Self::User(principal) if !principal.account.peek.is_empty());
        has_any.then(|| catalog.queue(queue)).flatten().is_some_and(|queue| self.has_peek_into(&queue))
    }

    /// A queue that has become a stream goes on as its first group, which its old name still covers.
    pub(super) fn has_peek_into(&self, queue: &QueueInfo) -> bool {
        [&queue.name, queue.familiar_name()].iter().any(|name| self.has_peek(&queue.vhost, name.as_bytes()))
    }

    /// On a message that waits outside any queue. As with `read`, the right on `amq.topic` is that on every topic but
    /// the client events. It does not hold where the permission tells topics or routing keys apart.
    pub(crate) fn has_peek_at(&self, vhost: &str, address: &Address<'_>) -> bool {
        match address.exchange_and_key() {
            ("", name) => self.has_peek(vhost, &name),
            (TOPIC_EXCHANGE, _) if self.narrows_topics(vhost) || client_events::is_event(&address.topic()) => false,
            (exchange, _) => self.has_peek(vhost, exchange.as_bytes()) && self.reads_every_key(vhost, exchange),
        }
    }

    fn reads_every_key(&self, vhost: &str, exchange: &str) -> bool {
        let Self::User(principal) = self else { return false };
        principal.rights(vhost).is_some_and(|rights| rights.on_routing_key(Right::Read, exchange, None))
    }
}
