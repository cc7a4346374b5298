//! What a queue sends to other queues, above all dead letters: where they go, and what they carry there.

use std::sync::Arc;

use triq_storage::StoreError;

use super::node::Node;
use super::parcels::InboxWrites;
use crate::definitions::{DefineError, QueueInfo};
use crate::model::entry::{Content, Death, Entry, History, INLINE_BYTES_MAX};
use crate::model::ids::QueueId;
use crate::model::key_expression::KeyContext;
use crate::model::message::{Address, Message, Parts};
use crate::model::rules::{DeadLetterTarget, dead_letter_queue_name};
use crate::model::spec::QueueSpec;
use crate::model::throttle::Throttle;
use crate::queue::{Admission, DeadLetter};

static UNROUTED_LOG: Throttle = Throttle::new();

impl Node {
    pub(super) async fn address_dead_letters(
        self: &Arc<Self>,
        from: &QueueInfo,
        target: &DeadLetterTarget,
        letters: Vec<DeadLetter>,
        inbox_writes: &mut InboxWrites,
    ) -> Result<(), StoreError> {
        let (exchange, fixed_key) = match target {
            DeadLetterTarget::Exchange { exchange, key } => (exchange.as_str(), key.clone()),
            DeadLetterTarget::OwnQueue => ("", Some(self.make_dead_letter_queue(from).await)),
        };
        for DeadLetter { entry, reason, time } in letters {
            let Some(message) = self.fetch(&entry.content).await? else {
                self.count_unrouted(from, "missing_body");
                continue;
            };
            let mut parts = message.parts();
            let came_by = entry.history.as_deref().map_or(parts.address.clone(), History::address);
            let (came_through, own_key) = came_by.exchange_and_key();
            let also = if let Address::Exchange { also, .. } = came_by.clone() { also } else { Vec::new() };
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
            let (key, also) = fixed_key.as_ref().map_or((&*own_key, also), |key| (key.as_bytes(), Vec::new()));
            let history = Arc::new(History::after(entry.history.as_deref(), death, exchange, key));
            (parts.address, parts.ttl_ms) = (Address::Exchange { exchange, key, also }, None);
            if let Some(reason) = self.address(&from.vhost, &parts, &entry.content, Some(history), inbox_writes).await?
            {
                self.count_unrouted(from, reason);
            }
        }
        Ok(())
    }

    /// Routes a message that the broker itself sends. If it goes nowhere, returns why.
    pub(super) async fn address(
        self: &Arc<Self>,
        vhost: &str,
        parts: &Parts<'_>,
        content: &Content,
        history: Option<Arc<History>>,
        inbox_writes: &mut InboxWrites,
    ) -> Result<Option<&'static str>, StoreError> {
        let mut route = self.definitions.read().route(vhost, parts, &[]);
        let mut unrouted = Some(if route.queues.is_empty() { "no_route" } else { "cycle" });
        route.queues.retain(|queue| !history.as_ref().is_some_and(|history| history.would_cycle(&queue.name)));
        for topic in route.topics {
            let audience = self.topics.read().audience(vhost, &topic, None);
            if !audience.is_empty() {
                inbox_writes.for_subscribers.add(vhost, &audience, &Message::new(parts), parts.qos);
                unrouted = None;
            }
        }
        if route.queues.is_empty() {
            return Ok(unrouted);
        }
        let copies = self.copies(&route.queues, parts, content, history, inbox_writes).await?;
        inbox_writes.add(copies, Admission::Offered);
        Ok(None)
    }

    /// The message goes back under the address that it had when it died, and keeps the record of its deaths.
    pub(super) async fn address_redriven(
        self: &Arc<Self>,
        to: QueueId,
        entry: Entry,
        inbox_writes: &mut InboxWrites,
    ) -> Result<(), StoreError> {
        let queue = self.definitions.read().queue_by_id(to).cloned();
        let (Some(queue), Some(message), Some(history)) = (queue, self.fetch(&entry.content).await?, entry.history)
        else {
            metrics::counter!("triq_messages_deleted_with_queue_total").increment(1);
            return Ok(());
        };
        let death = history.deaths.first().unwrap_or(&history.first);
        let key = death.keys.first().cloned().unwrap_or_default();
        let history = Arc::new(History { exchange: death.exchange.clone(), key, ..History::clone(&history) });
        let parts = Parts { address: history.address(), ttl_ms: None, ..message.parts() };
        let copies = self.copies(&[queue], &parts, &entry.content, Some(history.clone()), inbox_writes).await?;
        inbox_writes.add(copies, Admission::Admitted);
        Ok(())
    }

    async fn copies(
        self: &Arc<Self>,
        queues: &[Arc<QueueInfo>],
        parts: &Parts<'_>,
        content: &Content,
        history: Option<Arc<History>>,
        inbox_writes: &mut InboxWrites,
    ) -> Result<Vec<(QueueId, Entry)>, StoreError> {
        let content = match content {
            // A queue that is not durable keeps even a large message inline, but an inbox is stored.
            Content::Inline(message) if message.encoded().len() > INLINE_BYTES_MAX => {
                let staged = self.stage(message.encoded().clone()).await?;
                Content::Blob(inbox_writes.staged.push_mut(staged).reference)
            }
            content => content.clone(),
        };
        let context = KeyContext { parts, sender: None, node: self.id, now: &|| self.clock.now() };
        let entry = |queue: &QueueInfo| Entry {
            history: history.clone(),
            ..Entry::new(content.clone(), &context, &queue.rules)
        };
        Ok(queues.iter().map(|queue| (queue.id, entry(queue))).collect())
    }

    fn count_unrouted(&self, from: &QueueInfo, reason: &'static str) {
        metrics::counter!("triq_dead_letters_dropped_total", "reason" => reason).increment(1);
        if let Some(held_back) = UNROUTED_LOG.allow(self.clock.now()) {
            tracing::warn!(queue = ?from.name, reason, held_back, "mq_dead_letter_dropped: a dead letter had nowhere to go");
        }
    }

    /// It may pass `mq.max_queue_count`, since the other choice is to lose the message.
    async fn make_dead_letter_queue(self: &Arc<Self>, from: &QueueInfo) -> String {
        let name = dead_letter_queue_name(&from.name);
        while self.definitions.read().queue(&from.vhost, &name).is_none() {
            let (vhost, name) = (from.vhost.clone(), name.clone());
            let made = self.change(move |draft| match draft.current.queue(&vhost, &name) {
                Some(_) => Ok(()),
                None => draft.add_queue_past_limit(&vhost, &name, &QueueSpec::default()).map(drop),
            });
            if made.await != Err(DefineError::Unavailable) {
                break;
            }
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
        name
    }
}
