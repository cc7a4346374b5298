//! [`Router`]: the one place that decides where a message goes, whoever sends it.
//!
//! [`Router::plan`] makes a [`Plan`], and stores and sends nothing. A plan is then committed in one of two ways: a client
//! sends its copies straight to their queues, or they go to the queues' inboxes as part of some other commit.

use std::sync::Arc;

use super::mailbox::Mailbox;
use super::subscribers::{Audience, Subscribers};
use super::topic_batch::TopicBatch;
use crate::catalog::Catalog;
use crate::catalog::definitions::{QueueInfo, RouteError};
use crate::model::command::Refusal;
use crate::model::entry::{Content, Entry, History};
use crate::model::key_expression::KeyContext;
use crate::model::message::{Address, Message, Parts};
use crate::system::local::LocalNode;

/// Who sends a message.
#[derive(Clone, Copy)]
pub(crate) enum Sender<'a> {
    /// A client that publishes now.
    Client(&'a Mailbox),
    /// A client whose transaction is being committed. Its rights were checked when it added the message.
    Transaction(&'a Mailbox),
    /// The trigger of a queue in this virtual host.
    Trigger(&'a str),
    /// A queue in this virtual host, in which the message has died.
    DeadLetter(&'a str, &'a Arc<History>),
    /// An operator, who moves a dead letter back to this queue.
    Redrive(&'a Arc<QueueInfo>, &'a Arc<History>),
}

impl<'a> Sender<'a> {
    fn client(self) -> Option<&'a Mailbox> {
        if let Self::Client(mailbox) | Self::Transaction(mailbox) = self { Some(mailbox) } else { None }
    }

    fn vhost(self) -> &'a str {
        match self {
            Self::Client(mailbox) | Self::Transaction(mailbox) => &mailbox.identity.vhost,
            Self::Trigger(vhost) | Self::DeadLetter(vhost, _) => vhost,
            Self::Redrive(queue, _) => &queue.vhost,
        }
    }

    fn history(self) -> Option<&'a Arc<History>> {
        if let Self::DeadLetter(_, history) | Self::Redrive(_, history) = self { Some(history) } else { None }
    }
}

/// Where one sender's last message went, which is mostly where its next one goes. Use one for each sender.
#[derive(Default)]
pub(crate) struct RouteCache {
    /// The [`Router::version`] that the route holds for, if it can be used again.
    version: Option<u64>,
    address: (u8, String, Vec<u8>),
    queues: Vec<Arc<QueueInfo>>,
    audiences: Vec<Audience>,
    body_bytes_max: usize,
}

/// One message's way.
pub(crate) struct Plan<'a> {
    local: &'a LocalNode,
    sender: Sender<'a>,
    parts: &'a Parts<'a>,
    queues: &'a [Arc<QueueInfo>],
    audiences: &'a [Audience],
    refusal: Option<Refusal>,
    is_matched: bool,
    is_new_route: bool,
}

pub(crate) struct Router {
    local: Arc<LocalNode>,
    catalog: Arc<Catalog>,
    subscribers: Arc<Subscribers>,
}

impl Router {
    pub(crate) fn new(local: Arc<LocalNode>, catalog: Arc<Catalog>, subscribers: Arc<Subscribers>) -> Self {
        Self { local, catalog, subscribers }
    }

    /// `blind_keys` route like the address's own keys, but are not part of the message. Only [`Sender::Client`] can
    /// get an error.
    #[inline]
    pub(crate) fn plan<'a>(
        &'a self,
        cache: &'a mut RouteCache,
        sender: Sender<'a>,
        parts: &'a Parts<'a>,
        blind_keys: &[&str],
    ) -> Result<Plan<'a>, RouteError> {
        let mut plan = Plan {
            local: &self.local,
            sender,
            parts,
            queues: &[],
            audiences: &[],
            refusal: None,
            is_matched: true,
            is_new_route: false,
        };
        if let Sender::Redrive(queue, _) = sender {
            return Ok(Plan { queues: std::slice::from_ref(queue), ..plan });
        }
        plan.is_new_route = self.refresh(cache, sender, parts, blind_keys)?;
        plan.is_matched = !cache.queues.is_empty() || cache.audiences.iter().any(|audience| !audience.is_empty());
        // What the broker itself passes on was accepted once, and a limit that was lowered since must not lose it.
        if parts.body.len() > cache.body_bytes_max && sender.client().is_some() {
            metrics::counter!("triq_publishes_refused_total", "reason" => "too_large").increment(1);
            return Ok(Plan { refusal: Some(Refusal::TooLarge), ..plan });
        }
        Ok(Plan { queues: &cache.queues, audiences: &cache.audiences, ..plan })
    }

    /// Rises with every change of definitions or subscriptions.
    fn version(&self) -> u64 {
        self.catalog.version() + self.subscribers.version()
    }

    /// Makes the cache hold the route of this message. `false` if it did already.
    #[inline]
    fn refresh(
        &self,
        cache: &mut RouteCache,
        sender: Sender<'_>,
        parts: &Parts<'_>,
        blind_keys: &[&str],
    ) -> Result<bool, RouteError> {
        let (kind, exchange, key, has_one_key) = match &parts.address {
            Address::Queue(name) => (0, "", name.as_bytes(), true),
            Address::Topic(topic) => (1, "", *topic, true),
            Address::Exchange { exchange, key, also } => (2, *exchange, *key, also.is_empty()),
        };
        let version = (has_one_key && blind_keys.is_empty()).then(|| self.version());
        // Comparing two empty slices by `memcmp` is slow on some processors, and the exchange is mostly empty.
        let same = |a: &[u8], b: &[u8]| a.len() == b.len() && (a.is_empty() || a == b);
        let is_same_address = cache.address.0 == kind
            && same(cache.address.1.as_bytes(), exchange.as_bytes())
            && same(&cache.address.2, key);
        if version.is_some() && cache.version == version && is_same_address {
            return Ok(false);
        }
        let depends_on_headers = self.look_up(cache, sender, parts, blind_keys)?;
        cache.version = version.filter(|_| !depends_on_headers);
        cache.address.0 = kind;
        exchange.clone_into(&mut cache.address.1);
        key.clone_into(&mut cache.address.2);
        Ok(true)
    }

    /// Fills the cache's queues and audiences. Returns whether another message to the same address could go elsewhere.
    fn look_up(
        &self,
        cache: &mut RouteCache,
        sender: Sender<'_>,
        parts: &Parts<'_>,
        blind_keys: &[&str],
    ) -> Result<bool, RouteError> {
        let (vhost, definitions) = (sender.vhost(), self.catalog.read());
        if let Sender::Client(mailbox) = sender {
            mailbox.access.check_send(&definitions, vhost, parts, blind_keys)?;
            definitions.check_address(vhost, &parts.address)?;
        }
        let matches = definitions.route(vhost, parts, blind_keys);
        cache.body_bytes_max = definitions.settings().max_body_bytes as usize;
        drop(definitions);
        let publisher = sender.client().map(|mailbox| mailbox.client);
        cache.audiences = matches.topics.iter().map(|it| self.subscribers.audience(vhost, it, publisher)).collect();
        cache.queues = matches.queues;
        Ok(matches.depends_on_headers)
    }
}

impl<'a> Plan<'a> {
    /// A plan that refuses its message has no queues and no subscribers.
    pub(crate) fn refusal(&self) -> Option<Refusal> {
        self.refusal
    }

    /// Whether any queue or subscriber matched the address, even if none of them gets this message.
    pub(crate) fn is_matched(&self) -> bool {
        self.is_matched
    }

    /// Whether the sender's message before this one had another route.
    pub(crate) fn is_new_route(&self) -> bool {
        self.is_new_route
    }

    /// How many subscribers get the message. Those of another node count as one.
    pub(crate) fn subscribers(&self) -> u32 {
        self.audiences.iter().map(Audience::len).sum::<usize>() as u32
    }

    /// The queues that get a copy.
    pub(crate) fn queues(&self) -> impl Iterator<Item = &'a Arc<QueueInfo>> {
        self.queues.iter().filter(|queue| queue.takes(self.parts) && !self.closes_cycle(queue))
    }

    /// Whether some queue goes without a dead letter, because that would go round for ever.
    pub(crate) fn breaks_cycle(&self) -> bool {
        self.queues.iter().any(|queue| self.closes_cycle(queue))
    }

    fn closes_cycle(&self, queue: &QueueInfo) -> bool {
        matches!(self.sender, Sender::DeadLetter(_, history) if history.would_cycle(&queue.name))
    }

    /// The copy for one of [`Self::queues`], with all that the queue's rules need to know about the message.
    pub(crate) fn entry(&self, queue: &QueueInfo, content: Content) -> Entry {
        let sender = self.sender.client().map(|mailbox| &mailbox.identity);
        let context = KeyContext { parts: self.parts, sender, now: &|| self.local.now(), node: self.local.id() };
        let mut entry = Entry::new(content, &context, &queue.rules);
        entry.history = self.sender.history().cloned();
        entry
    }

    /// Adds the message for each of its subscribers.
    pub(crate) fn gather(&self, batch: &mut TopicBatch, message: &Message) {
        self.audiences.iter().for_each(|audience| batch.add(self.sender.vhost(), audience, message, self.parts.qos));
    }
}
