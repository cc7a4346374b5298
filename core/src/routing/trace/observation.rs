//! [`Observation`]: an event that only borrows, so that one which nobody wants costs no copy.

use std::hash::{BuildHasher, Hash, Hasher};

use bytes::Bytes;
use foldhash::quality::FixedState;

use crate::catalog::definitions::QueueInfo;
use crate::model::ids::{MessageId, NodeId};
use crate::model::message::{Address, Parts};
use crate::model::time::Timestamp;
use crate::model::trace::{TraceEvent, TraceFilter, TraceKind, TracedClient, TracedMessage};
use crate::routing::connections::ConnectionInfo;
use crate::routing::mailbox::Mailbox;

/// With these, an event takes under 4 KiB.
const NAME_BYTES_KEPT: usize = 512;
const BODY_BYTES_KEPT: usize = 256;
const QUEUES_KEPT: usize = 5;

#[derive(Clone, Copy)]
pub(crate) enum Party<'a> {
    Client(&'a Mailbox),
    /// By its client id. It need not be connected.
    Session(&'a str),
}

pub(crate) struct Observation<'a> {
    pub kind: TraceKind,
    pub reason: Option<&'static str>,
    pub vhost: &'a str,
    pub parts: Option<&'a Parts<'a>>,
    pub id: Option<MessageId>,
    pub queues: &'a [&'a QueueInfo],
    pub subscribers: u32,
    pub party: Option<Party<'a>>,
}

fn cut(text: &str) -> String {
    text[..text.floor_char_boundary(NAME_BYTES_KEPT)].into()
}

impl<'a> Observation<'a> {
    pub(crate) fn new(kind: TraceKind, vhost: &'a str) -> Self {
        Self { kind, reason: None, vhost, parts: None, id: None, queues: &[], subscribers: 0, party: None }
    }

    /// Of a message that a client sent, or that was on its way to the client.
    pub(crate) fn at_client(kind: TraceKind, mailbox: &'a Mailbox, parts: Option<&'a Parts<'a>>) -> Self {
        Self { parts, party: Some(Party::Client(mailbox)), ..Self::new(kind, &mailbox.identity.vhost) }
    }

    pub(crate) fn because(self, reason: &'static str) -> Self {
        Self { reason: Some(reason), ..self }
    }

    /// Losses with the same fingerprint share a place in the sample. What one queue or one receiver drops for one reason
    /// is all alike, and so is what one sender sends to one address.
    pub(super) fn fingerprint(&self) -> u64 {
        let mut hasher = FixedState::default().build_hasher();
        (self.kind, self.reason, self.vhost, self.queues.first().map(|queue| queue.id)).hash(&mut hasher);
        match (self.party, self.parts.filter(|_| self.kind != TraceKind::Dropped)) {
            (Some(Party::Client(mailbox)), Some(parts)) => {
                // A script that connects for each message has a new id every time.
                (&mailbox.identity.name, &mailbox.identity.username).hash(&mut hasher);
                hash_address(&parts.address, &mut hasher);
            }
            (Some(Party::Client(mailbox)), None) => mailbox.client.hash(&mut hasher),
            (Some(Party::Session(name)), _) => name.hash(&mut hasher),
            (None, Some(parts)) if self.queues.is_empty() => hash_address(&parts.address, &mut hasher),
            (None, _) => {}
        }
        hasher.finish()
    }

    pub(super) fn meets(&self, filter: &TraceFilter) -> bool {
        let address = self.parts.map(|parts| &parts.address);
        let names = self.queues.iter().flat_map(|queue| [&queue.name, queue.familiar_name()]);
        filter.vhost == self.vhost
            && meets_address(filter, address)
            && meets_queue(filter, address, names)
            && meets_client(filter, self.parts.map(|parts| parts.from), || self.client())
    }

    fn client(&self) -> Option<TracedClient> {
        Some(match self.party? {
            Party::Session(name) => TracedClient { name: cut(name), username: None, peer: None },
            Party::Client(mailbox) => {
                let ConnectionInfo { id, name, username, peer, .. } = ConnectionInfo::of(mailbox);
                let name = name.map_or_else(|| id.to_string(), |name| cut(&name));
                TracedClient { name, username: username.as_deref().map(cut), peer }
            }
        })
    }

    pub(super) fn to_event(&self, time: Timestamp, node: NodeId) -> TraceEvent {
        let message = self.parts.map(|parts| {
            let (exchange, key) = parts.address.exchange_and_key();
            TracedMessage {
                protocol: parts.protocol,
                exchange: cut(exchange),
                key: key[..key.len().min(NAME_BYTES_KEPT)].into(),
                from: cut(parts.from),
                body_bytes: parts.body.len() as u64,
                // The right to see it is checked against the key, which must then be whole.
                body: (key.len() <= NAME_BYTES_KEPT)
                    .then(|| Bytes::copy_from_slice(&parts.body[..parts.body.len().min(BODY_BYTES_KEPT)])),
            }
        });
        // The broker's own queues stand for groups of subscribers.
        let named = || self.queues.iter().filter(|queue| !queue.spec.internal);
        let queue_count = named().count() as u32;
        TraceEvent {
            time,
            node,
            kind: self.kind,
            reason: self.reason.map(Into::into),
            message,
            id: self.id,
            queues: named().take(QUEUES_KEPT).map(|queue| queue.name.clone()).collect(),
            queue_count,
            subscribers: self.subscribers + self.queues.len() as u32 - queue_count,
            client: self.client(),
            since: None,
        }
    }
}

fn hash_address(address: &Address<'_>, hasher: &mut impl Hasher) {
    match address {
        Address::Queue(name) => name.hash(hasher),
        Address::Topic(topic) => topic.hash(hasher),
        Address::Exchange { exchange, key, .. } => (exchange, key).hash(hasher),
    }
}

/// As [`Observation::meets`], for an event that has been kept.
pub(super) fn event_meets(event: &TraceEvent, filter: &TraceFilter) -> bool {
    let message = event.message.as_ref();
    let address = message.map(|it| Address::Exchange { exchange: &it.exchange, key: &it.key, also: Vec::new() });
    meets_address(filter, address.as_ref())
        && meets_queue(filter, address.as_ref(), event.queues.iter().map(String::as_str))
        && meets_client(filter, message.map(|it| it.from.as_str()), || event.client.clone())
}

fn meets_address(filter: &TraceFilter, address: Option<&Address<'_>>) -> bool {
    filter.topic.as_ref().is_none_or(|pattern| address.is_some_and(|it| pattern.matches(&it.topic())))
        && filter.exchange.as_ref().is_none_or(|name| address.is_some_and(|it| it.exchange_and_key().0 == name))
}

/// A message that was sent to the queue's name counts, even if there is no such queue.
fn meets_queue<'a>(
    filter: &TraceFilter,
    address: Option<&Address<'_>>,
    mut names: impl Iterator<Item = &'a str>,
) -> bool {
    filter.queue.as_ref().is_none_or(|wanted| {
        names.any(|name| name == wanted) || address.and_then(Address::queue) == Some(wanted.as_bytes())
    })
}

fn meets_client(filter: &TraceFilter, from: Option<&str>, client: impl FnOnce() -> Option<TracedClient>) -> bool {
    filter.client.as_ref().is_none_or(|wanted| {
        from == Some(wanted) || client().is_some_and(|it| it.name == *wanted || it.username.as_ref() == Some(wanted))
    })
}
