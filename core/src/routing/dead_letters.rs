//! [`Forwarder`]: what a queue sends to other queues, above all dead letters: their addresses, and what they carry.

use std::sync::Arc;
use std::time::Duration;

use triq_storage::StoreError;
use xxhash_rust::xxh3::xxh3_64;

use super::inbox::InboxWrites;
use super::route_cache::RouteCache;
use super::router::{Router, Sender};
use super::trace::Tracer;
use crate::catalog::Catalog;
use crate::catalog::definitions::{DefineError, QueueInfo};
use crate::model::entry::{Content, Death, Entry, History};
use crate::model::ids::QueueId;
use crate::model::marks::Marks;
use crate::model::message::{Address, Arena, Header, Message, Parts};
use crate::model::rules::{DeadLetterTarget, dead_letter_queue_name};
use crate::model::spec::QueueSpec;
use crate::model::throttle::Throttle;
use crate::queue::{Admission, DeadLetter, LostLetters};
use crate::store::staging::Blobs;
use crate::system::local::LocalNode;

const DECLARE_RETRY_PAUSE: Duration = Duration::from_millis(100);
const DROP_LOGS: usize = 64;

pub(crate) struct Forwarder {
    local: Arc<LocalNode>,
    catalog: Arc<Catalog>,
    blobs: Arc<Blobs>,
    router: Arc<Router>,
    tracer: Arc<Tracer>,
    /// By a hash of the queue's name, so that one queue's losses seldom keep another's out of the log.
    drop_logs: [Throttle; DROP_LOGS],
}

impl Forwarder {
    pub(crate) fn new(
        local: Arc<LocalNode>,
        catalog: Arc<Catalog>,
        blobs: Arc<Blobs>,
        router: Arc<Router>,
        tracer: Arc<Tracer>,
    ) -> Self {
        Self { local, catalog, blobs, router, tracer, drop_logs: [const { Throttle::new() }; DROP_LOGS] }
    }

    pub(crate) async fn dead_letters(
        &self,
        from: &QueueInfo,
        target: &DeadLetterTarget,
        letters: Vec<DeadLetter>,
        lost: &mut LostLetters,
        writes: &mut InboxWrites<'_>,
    ) -> Result<(), StoreError> {
        let (exchange, fixed_key) = match target {
            DeadLetterTarget::Exchange { exchange, key } => (exchange.as_str(), key.clone()),
            DeadLetterTarget::OwnQueue => ("", Some(self.declare_dead_letter_queue(from).await)),
        };
        let mut cache = RouteCache::default();
        for DeadLetter { entry, reason, time } in letters {
            let Some(message) = self.blobs.fetch(&entry.content).await? else {
                lost.add(&from.name, "missing_body");
                continue;
            };
            let marks = entry.marks();
            // A group has no hold on its stream's blob, and so cannot pass one on.
            let content = if from.spec.group_of().is_some() { Content::Inline(message.clone()) } else { entry.content };
            let mut parts = message.parts();
            let came_by = entry.history.as_deref().map_or(parts.address.clone(), History::address);
            let (came_through, own_key) = came_by.exchange_and_key();
            // A message keeps its further keys for as long as no dead-letter target has replaced its own key.
            let (also, blind_keys) = match &parts.address {
                Address::Exchange { key, also, .. } if **key == *own_key => (also.clone(), message.blind_keys()),
                _ => Default::default(),
            };
            let keys = [own_key.to_vec()].into_iter().chain(also.iter().map(|key| key.as_bytes().into())).collect();
            let death = Death {
                queue: from.name.clone(),
                reason,
                count: 1,
                time,
                exchange: came_through.into(),
                keys,
                ttl_ms: entry.ttl_ms,
            };
            let (key, also, blind_keys) = match &fixed_key {
                Some(key) => (key.as_bytes(), Vec::new(), Vec::new()),
                None => (&*own_key, also, blind_keys),
            };
            let history = Arc::new(History::after(entry.history.as_deref(), death, exchange, key));
            (parts.address, parts.ttl_ms) = (Address::Exchange { exchange, key, also }, None);
            let sender = Sender::DeadLetter(&from.vhost, &history);
            if let Some(reason) = self.forward(&mut cache, sender, &parts, &blind_keys, (&content, marks), writes) {
                lost.add(&from.name, reason);
            }
        }
        Ok(())
    }

    /// A dead letter goes back under the address that it had when it died, and keeps the record of its deaths.
    pub(crate) async fn redrive(
        &self,
        to: QueueId,
        entry: Entry,
        writes: &mut InboxWrites<'_>,
    ) -> Result<(), StoreError> {
        let marks = entry.marks();
        let (queue, message) = (self.catalog.queue(to), self.blobs.fetch(&entry.content).await?);
        let (Some(queue), Some(message), Some(history)) = (queue, message, entry.history) else {
            metrics::counter!("triq_messages_deleted_with_queue_total").increment(1);
            return Ok(());
        };
        let history = Arc::new(history.before_last_death());
        let parts = redriven(&message, &history);
        let sender = Sender::Redrive(&queue, &history);
        self.forward(&mut RouteCache::default(), sender, &parts, &[], (&entry.content, marks), writes);
        Ok(())
    }

    /// The copy that [`Self::redrive`] would give the queue, without a body. `None` if the queue would refuse it for what
    /// it is.
    pub(crate) fn redriven_entry(&self, queue: &Arc<QueueInfo>, message: &Message, history: &History) -> Option<Entry> {
        let (history, mut cache) = (Arc::new(history.before_last_death()), RouteCache::default());
        let parts = redriven(message, &history);
        let plan = self.router.plan(&mut cache, Sender::Redrive(queue, &history), &parts, &[]).ok()?;
        Some(plan.entry(queue, Content::Unloaded)).filter(|entry| plan.objection(queue, entry).is_none())
    }

    /// Publishes one message of a queue's trigger. Nobody need be listening.
    pub(crate) fn trigger(&self, from: &QueueInfo, message: Message, writes: &mut InboxWrites<'_>) {
        let content = Content::Inline(message.clone());
        self.forward(
            &mut RouteCache::default(),
            Sender::Trigger(&from.vhost),
            &message.parts(),
            &[],
            (&content, Marks::default()),
            writes,
        );
    }

    /// If the message goes nowhere, returns why.
    fn forward(
        &self,
        cache: &mut RouteCache,
        sender: Sender<'_>,
        parts: &Parts<'_>,
        blind_keys: &[&str],
        (content, marks): (&Content, Marks),
        writes: &mut InboxWrites<'_>,
    ) -> Option<&'static str> {
        let with_deaths =
            if let Sender::DeadLetter(_, history) = sender { Some(as_delivered(parts, history)) } else { None };
        let Ok(plan) = self.router.plan(cache, sender, with_deaths.as_ref().unwrap_or(parts), blind_keys) else {
            return Some("no_route");
        };
        let plan = plan.with_marks(marks);
        self.tracer.keep(self.tracer.consider_plan(&plan));
        let copies = writes.follow(&plan, content, || Arena::default().message_with(parts, blind_keys));
        if copies.is_empty() && plan.subscribers() == 0 && plan.shards().is_empty() && plan.delays() == 0 {
            return Some(if plan.breaks_cycle() { "cycle" } else { "no_route" });
        }
        // Whoever asked for a redrive has checked that the queue has room.
        writes.add(copies, if let Sender::Redrive(..) = sender { Admission::Admitted } else { Admission::Offered });
        None
    }

    /// Logs and counts the dead letters that a commit of the queue `at` has lost. Returns the queues that they died in,
    /// each with a count for it to keep.
    pub(crate) fn report_lost(&self, at: &QueueInfo, lost: LostLetters) -> Vec<(QueueId, u64)> {
        let mut sources = Vec::new();
        for ((queue, reason), count) in lost.0 {
            let is_on_its_way = matches!(reason, "no_route" | "cycle" | "missing_body");
            // One that was redriven is an ordinary message again, and so is one in a queue that stands for subscribers.
            if !is_on_its_way && (queue == at.name || at.spec.internal) {
                continue;
            }
            metrics::counter!("triq_dead_letters_dropped_total", "reason" => reason).increment(count);
            let log = &self.drop_logs[xxh3_64(queue.as_bytes()) as usize % DROP_LOGS];
            if let Some(held_back) = log.allow(self.local.now()) {
                let (vhost, target) = (&at.vhost, (!is_on_its_way).then_some(at.name.as_str()));
                tracing::warn!(
                    ?vhost,
                    ?queue,
                    reason,
                    count,
                    to = target,
                    held_back,
                    "mq_dead_letter_dropped: dead letters were lost"
                );
            }
            sources.extend(self.catalog.read().queue(&at.vhost, &queue).map(|source| (source.id, count)));
        }
        sources
    }

    /// The new queue may pass `mq.max_queue_count`, since the other choice is to lose the message.
    async fn declare_dead_letter_queue(&self, from: &QueueInfo) -> String {
        let name = dead_letter_queue_name(from.familiar_name());
        while self.catalog.read().queue(&from.vhost, &name).is_none() {
            let (vhost, queue) = (from.vhost.clone(), name.clone());
            let declared = self.catalog.change(move |draft| match draft.current.queue(&vhost, &queue) {
                Some(_) => Ok(()),
                None => draft.add_queue_past_limit(&vhost, &queue, &QueueSpec::default()).map(drop),
            });
            match declared.await {
                Ok(()) => break,
                Err(DefineError::Unavailable) => tokio::time::sleep(DECLARE_RETRY_PAUSE).await,
                Err(error) => {
                    tracing::warn!(queue = ?name, %error, "cannot declare a dead-letter queue");
                    break;
                }
            }
        }
        name
    }
}

fn redriven<'a>(message: &'a Message, history: &'a History) -> Parts<'a> {
    Parts { address: history.address(), ttl_ms: None, ..message.parts() }
}

/// A dead letter with the headers that tell of its deaths, which a headers exchange may be bound on.
fn as_delivered<'a>(parts: &Parts<'a>, history: &'a History) -> Parts<'a> {
    const FIRST: [&str; 3] = ["x-first-death-reason", "x-first-death-queue", "x-first-death-exchange"];
    const LAST: [&str; 3] = ["x-last-death-reason", "x-last-death-queue", "x-last-death-exchange"];
    let mut delivered = parts.clone();
    // A dead letter that a client has published again brings its first death along.
    let first = Some(&history.first).filter(|_| parts.header(FIRST[0].as_bytes()).is_none());
    for (names, death) in [(FIRST, first), (LAST, history.deaths.first())] {
        let values = death.into_iter().flat_map(|death| [death.reason.name(), &death.queue, &death.exchange]);
        let headers = names.into_iter().zip(values);
        delivered
            .headers
            .extend(headers.map(|(name, value)| Header { name: name.as_bytes(), value: value.as_bytes() }));
    }
    delivered
}
