//! Where dead letters go, and what they carry there.

use std::sync::Arc;

use triq_storage::StoreError;

use super::Node;
use super::parcels::Parcels;
use crate::entry::{Content, Entry, INLINE_BYTES_MAX};
use crate::key_expression::KeyContext;
use crate::queue::DeadLetter;
use crate::{
    Address, DeadLetterTarget, Death, DefineError, History, Message, Parts, QueueInfo, QueueSpec, Throttle,
    dead_letter_queue_name,
};

static UNROUTED_LOG: Throttle = Throttle::new();

impl Node {
    pub(super) async fn address_dead_letters(
        self: &Arc<Self>,
        from: &QueueInfo,
        target: &DeadLetterTarget,
        letters: Vec<DeadLetter>,
        parcels: &mut Parcels,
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
            self.address(from, &parts, &entry.content, history, parcels).await?;
        }
        Ok(())
    }

    async fn address(
        self: &Arc<Self>,
        from: &QueueInfo,
        parts: &Parts<'_>,
        content: &Content,
        history: Arc<History>,
        parcels: &mut Parcels,
    ) -> Result<(), StoreError> {
        let mut route = self.definitions.read().route(&from.vhost, parts, &[]);
        let matched = route.queues.len();
        route.queues.retain(|queue| !history.would_cycle(&queue.name));
        let mut heard = false;
        for topic in route.topics {
            let audience = self.topics.read().audience(&from.vhost, &topic, None);
            if !audience.is_empty() {
                parcels.for_subscribers.add(&from.vhost, &audience, &Message::new(parts), parts.qos);
                heard = true;
            }
        }
        if route.queues.is_empty() {
            if !heard {
                self.count_unrouted(from, if matched > 0 { "cycle" } else { "no_route" });
            }
            return Ok(());
        }
        let content = match content {
            // A queue that is not durable keeps even a large message inline, but an inbox is stored.
            Content::Inline(message) if message.encoded().len() > INLINE_BYTES_MAX => {
                let staged = self.stage(message.encoded().clone()).await?;
                Content::Blob(parcels.staged.push_mut(staged).reference)
            }
            content => content.clone(),
        };
        let context = KeyContext { parts, sender: None, clock: &self.clock, node: self.id };
        let entry = |queue: &QueueInfo| Entry {
            history: Some(history.clone()),
            ..Entry::new(content.clone(), &context, &queue.rules)
        };
        parcels.add(route.queues.iter().map(|queue| (queue.id, entry(queue))).collect());
        Ok(())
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
