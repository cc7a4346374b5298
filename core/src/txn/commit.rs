//! Committing a [`Transaction`]: routing its messages, asking their queues, and the one commit of the store.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::TryFutureExt;
use futures_util::future::{join_all, try_join_all};
use triq_storage::Batch;

use super::strings;
use super::transaction::{
    Committed, OnRefusal, Reached, TRANSACTION_BYTES_MAX, Transaction, TransactionError, WRITE_BYTES,
};
use crate::catalog::definitions::QueueInfo;
use crate::model::command::{Objection, Op, QueueError, Refusal, Reply};
use crate::model::entry::{Content, Entry, INLINE_BYTES_MAX, KeyHash};
use crate::model::exchange_traffic::ExchangeTraffic;
use crate::model::ids::{MessageId, QueueId};
use crate::model::shard::ShardRequest;
use crate::model::stats::Tally;
use crate::model::trace::TraceKind;
use crate::queue::Admission;
use crate::routing::inbox::InboxWrites;
use crate::routing::route_cache::RouteCache;
use crate::routing::router::Sender;
use crate::routing::trace::{Observation, Wanted};
use crate::runtime::services::Services;
use crate::store::records::{StoredRecord, StoredValue};
use crate::store::tokens::CommitResult;
use crate::store::{blob, layout};

const WAITING_FOR_STORE_MAX: usize = 64;

impl Transaction {
    /// Starts at once, and goes on even if the future is dropped. Nobody's rights are checked here.
    pub(crate) fn commit(
        self,
        services: &Arc<Services>,
    ) -> impl Future<Output = Result<Vec<Reached>, TransactionError>> + Send + use<> {
        self.commit_with_ids(services).map_ok(|committed| committed.reached)
    }

    pub(crate) fn commit_with_ids(
        mut self,
        services: &Arc<Services>,
    ) -> impl Future<Output = Result<Committed, TransactionError>> + Send + use<> {
        strings::start_expiries(&mut self, services.local.steady());
        let shared = services.clone();
        let committed = services.local.run_detached(async move {
            // Transactions that nobody waits for any more must not pile up while the store is away.
            if shared.tokens.in_use() >= WAITING_FOR_STORE_MAX && shared.storage.trouble().is_some() {
                return Err(TransactionError::Unavailable);
            }
            Committer {
                services: &shared,
                writes: InboxWrites::new(&shared.local, &shared.blobs),
                admitted: BTreeMap::new(),
                traced: Vec::new(),
            }
            .run(self)
            .await
        });
        async move { committed.await.unwrap_or(Err(TransactionError::Unavailable)) }
    }
}

/// What a transaction would add to one queue. Of messages with the same last-value key, only the last counts.
#[derive(Default)]
struct Arriving {
    tally: Tally,
    by_key: BTreeMap<KeyHash, Tally>,
}

impl Arriving {
    fn add(&mut self, entry: &Entry) {
        let size = Tally::one(entry.bytes);
        let replaced = entry.key.and_then(|key| self.by_key.insert(key, size));
        self.tally = self.tally.plus(size).minus(replaced.unwrap_or_default());
    }
}

/// The copies of one message, each with its queue.
type Copies = Vec<(Arc<QueueInfo>, Entry)>;

struct Committer<'a> {
    services: &'a Services,
    writes: InboxWrites<'a>,
    /// For each queue, the places in the transaction of the messages that it gets.
    admitted: BTreeMap<QueueId, Vec<usize>>,
    /// What traces are told if it commits.
    traced: Vec<Wanted>,
}

impl Committer<'_> {
    async fn run(mut self, transaction: Transaction) -> Result<Committed, TransactionError> {
        let Services { catalog, meters, tracer, .. } = self.services;
        let reached = self.route(&transaction).await?;
        let may_skip = transaction.on_refusal == OnRefusal::Skip;
        let refusal = reached.iter().find_map(|reached| reached.refusal);
        if let Some(refusal) = refusal.filter(|_| !(may_skip && reached.iter().any(Reached::is_taken))) {
            metrics::counter!("triq_publishes_refused_total", "reason" => "transaction").increment(1);
            for ((sender, message), _) in
                transaction.messages.iter().zip(&reached).filter(|(_, it)| it.refusal.is_some())
            {
                let parts = message.parts();
                let refused = Observation::at_client(TraceKind::Refused, sender, Some(&parts));
                tracer.observe(&refused.because("transaction"));
            }
            if may_skip {
                // The inbox records hold nothing but what was refused, for the queues to count.
                self.carry_out(&Transaction::default()).await?;
            }
            return Err(TransactionError::Refused(refusal));
        }
        let (admitted, traced) = (std::mem::take(&mut self.admitted), std::mem::take(&mut self.traced));
        let (absorbed, mut ids) = (self.carry_out(&transaction).await?, vec![None; reached.len()]);
        for (queue, places) in admitted {
            // With an id missing, there is no telling whose the others are.
            let given = absorbed.get(&queue).filter(|given| given.len() == places.len());
            places.into_iter().zip(given.into_iter().flatten()).for_each(|(place, id)| ids[place] = Some(*id));
        }
        tracer.keep(traced);
        for ((sender, message, ..), reached) in transaction.messages.iter().zip(&reached) {
            let (meter, traffic) =
                (meters.of(sender.identity.protocol), ExchangeTraffic::one(*reached == Reached::default()));
            meter.published.add(traffic.published);
            meter.unrouted.add(traffic.unrouted);
            if let Some(meter) = catalog.read().meter_for(&sender.identity.vhost, &message.parts().address) {
                meter.add(traffic);
            }
        }
        Ok(Committed { reached, ids })
    }

    async fn route(&mut self, transaction: &Transaction) -> Result<Vec<Reached>, TransactionError> {
        let mut routed: Vec<(Reached, Copies)> = Vec::new();
        let mut arriving: BTreeMap<QueueId, Arriving> = BTreeMap::new();
        let asks_first = transaction.on_refusal != OnRefusal::LeaveToQueue;
        let (mut cache, mut cached_for, mut bytes) = (RouteCache::default(), None, 0);
        for (sender, message) in &transaction.messages {
            if cached_for.replace(sender.client) != Some(sender.client) {
                cache = RouteCache::default();
            }
            let (parts, blind_keys) = (message.parts(), message.blind_keys());
            let as_dead_letter = |history| Sender::DeadLetter(&sender.identity.vhost, history);
            let by = if asks_first { Sender::Transaction(sender) } else { Sender::Stored(sender) };
            let by = transaction.histories.get(&routed.len()).map_or(by, as_dead_letter);
            let Ok(plan) = self.services.router.plan(&mut cache, by, &parts, &blind_keys) else {
                routed.push(Default::default());
                continue;
            };
            let plan = plan.with_marks(transaction.marks.get(&routed.len()).copied().unwrap_or_default());
            let traced = self.services.tracer.consider_plan(&plan);
            if let Some(objection) = plan.refuse() {
                self.services.tracer.keep(traced);
                return Err(TransactionError::Refused(objection.refusal()));
            }
            self.traced.extend(traced);
            // A shard counts as one subscriber, as another node does, and so does a delayed exchange.
            let shards = plan.shards().count() + plan.delays();
            let mut reached = Reached { subscribers: plan.subscribers() + shards as u32, ..Reached::default() };
            bytes += shards * if message.size() > INLINE_BYTES_MAX { WRITE_BYTES } else { message.size() };
            let mut copies = self.writes.follow(&plan, &Content::Inline(message.clone()), || message.clone());
            if asks_first {
                // A last-value queue only discards what reaches it by a binding and has no key.
                let is_named = parts.address.queue().is_some();
                let objects = |queue: &QueueInfo, entry: &Entry| {
                    plan.objection(queue, entry).is_some_and(|it| is_named || it != Objection::NoKey)
                };
                let refused = copies.extract_if(.., |(queue, entry)| objects(queue, entry));
                reached.refusal = refused.last().map(|_| Refusal::NoKey);
            }
            for (queue, entry) in &copies {
                bytes += if entry.blob().is_some() { WRITE_BYTES } else { message.encoded().len() };
                if asks_first {
                    arriving.entry(queue.id).or_default().add(entry);
                }
            }
            if bytes > TRANSACTION_BYTES_MAX {
                return Err(TransactionError::TooLarge);
            }
            routed.push((reached, copies));
        }
        let admission = if asks_first { Admission::Admitted } else { Admission::Offered };
        let reached = self.admit(routed, arriving, admission).await?;
        if transaction.needs_queues && reached.iter().any(|reached| reached.queues == 0 && reached.refusal.is_none()) {
            return Err(TransactionError::Conflict);
        }
        Ok(reached)
    }

    /// Asks the queues that something is arriving at, and puts the copies into inbox records.
    async fn admit(
        &mut self,
        routed: Vec<(Reached, Copies)>,
        arriving: BTreeMap<QueueId, Arriving>,
        admission: Admission,
    ) -> Result<Vec<Reached>, TransactionError> {
        let ports = &self.services.ports;
        let asked = arriving.into_iter().map(|(queue, Arriving { tally, by_key })| async move {
            (queue, ports.ask(queue, Op::Fits(tally, by_key.into_keys().collect())).await.err())
        });
        let answers: BTreeMap<QueueId, Option<QueueError>> = join_all(asked).await.into_iter().collect();
        if answers.values().any(|answer| *answer == Some(QueueError::Unavailable)) {
            return Err(TransactionError::Unavailable);
        }
        let answer = |queue: &QueueInfo| answers.get(&queue.id).copied().flatten();
        let mut all = Vec::with_capacity(routed.len());
        for (mut reached, copies) in routed {
            let (copies, mut refused): (Vec<_>, Vec<_>) =
                copies.into_iter().partition(|(queue, _)| answer(queue).is_none());
            refused.retain(|(queue, _)| answer(queue) == Some(QueueError::Full));
            reached.refusal = refused.first().map(|_| Refusal::Full).or(reached.refusal);
            reached.queues = copies.len() as u32;
            copies.iter().for_each(|(queue, _)| self.admitted.entry(queue.id).or_default().push(all.len()));
            self.writes.add(copies, admission);
            self.writes.add(refused, Admission::Refused);
            all.push(reached);
        }
        Ok(all)
    }

    /// Returns the ids that each queue has given to the messages that it took in.
    async fn carry_out(
        mut self,
        transaction: &Transaction,
    ) -> Result<BTreeMap<QueueId, Vec<MessageId>>, TransactionError> {
        let Services { local, catalog, subscribers, ports, .. } = self.services;
        for &(queue, message, is_rejected) in &transaction.settled {
            // The queue may have become a stream since the delivery.
            let first_group = catalog.queue(queue).and_then(|queue| Some(catalog.read().first_group_of(&queue)?.id));
            self.writes.settle(first_group.unwrap_or(queue), message, is_rejected);
        }
        let mut batch = Batch::default();
        for (key, value) in &transaction.writes {
            let Some(value) = value else {
                batch.delete(key.clone());
                continue;
            };
            let blob = self.writes.blob_for(value);
            blob.into_iter().for_each(|blob| blob::hold(&mut batch, blob.id, &layout::record_hold(key)));
            let value = blob.map_or_else(|| StoredValue::Inline(value.clone()), StoredValue::Blob);
            batch.put(key.clone(), layout::encode(&StoredRecord { written_by: local.unique_id(), value }));
        }
        for record in self.writes.seal(catalog).await? {
            batch.append(record);
        }
        if !(batch.writes.is_empty() && transaction.expected.is_empty()) {
            // Small values seldom replace blobs, so their first attempt guesses that none does, which saves a read for each.
            let mut reads_holds = transaction.writes.values().flatten().any(|value| value.len() > INLINE_BYTES_MAX);
            while !self.try_commit(transaction, batch.clone(), reads_holds).await? {
                reads_holds = true;
            }
        }
        // A queue that does not answer takes its inbox records in later.
        let announce = |(shard, record)| self.services.shard_ports.ask(shard, ShardRequest::Absorb(record), Vec::new());
        let shards: Vec<_> = self.writes.take_shard_records().into_iter().map(announce).collect();
        let records = self.writes.finish(subscribers).into_iter();
        let asked = records.map(|(queue, record)| async move { (queue, ports.ask(queue, Op::Absorb(record)).await) });
        let mut absorbed: BTreeMap<QueueId, Vec<MessageId>> = BTreeMap::new();
        for (queue, reply) in join_all(asked).await {
            if let Ok(Reply::Absorbed(ids)) = reply {
                absorbed.entry(queue).or_default().extend(ids);
            }
        }
        join_all(shards).await;
        Ok(absorbed)
    }

    /// `false` if the transaction overwrites other blobs than this has expected, which is no conflict.
    async fn try_commit(
        &self,
        transaction: &Transaction,
        writes: Batch,
        reads_holds: bool,
    ) -> Result<bool, TransactionError> {
        let mut batch = Batch::default();
        for (key, stored) in transaction.expected.clone() {
            batch.guard(key, stored);
        }
        // Guarding a record's hold, and not the record, lets writers of small values race without retrying.
        let holds = transaction.writes.keys().map(|key| async move {
            let hold = layout::record_hold(key);
            let blob = if reads_holds { self.services.storage.get(&hold).await } else { Ok(None) };
            blob.map(|blob| (hold, blob))
        });
        for (hold, blob) in try_join_all(holds).await? {
            if let Some(blob) = &blob {
                blob::release(&mut batch, layout::decode(&hold, blob)?, &hold);
            }
            batch.guard(hold, blob);
        }
        batch.append(writes);
        // An evicted node's view of its clients and locks is out of date.
        batch.guard(layout::NodeKeys(self.services.local.id()).alive(), Some(Bytes::new()));
        let guards = batch.guards.len();
        match self.services.tokens.commit_once(batch).await? {
            CommitResult::Committed => Ok(true),
            CommitResult::GuardFailed(guard) if guard < transaction.expected.len() => Err(TransactionError::Conflict),
            CommitResult::GuardFailed(guard) if guard + 1 < guards => Ok(false),
            CommitResult::GuardFailed(_) | CommitResult::FencedOut => Err(TransactionError::Unavailable),
        }
    }
}
