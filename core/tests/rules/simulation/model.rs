//! [`Model`]: what the clients have been told, and the checks against it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::*;

#[derive(Default, Hash)]
pub(super) struct Model {
    /// By the number in each message's body.
    pub sent: Vec<Sent>,
    pub transactions: Vec<Transacted>,
    /// What the broker has said that it has committed an acknowledgement for, each with how many there were before it.
    acknowledged: BTreeMap<(usize, MessageId), usize>,
}

#[derive(Debug, Default, Hash)]
pub(super) struct Sent {
    pub queue: usize,
    pub priority: u8,
    /// The client and connection that sent it, unless a transaction did.
    pub sender: Option<(usize, u64)>,
    pub confirmed: bool,
    pub refused: bool,
    /// Its id in each queue that it was seen in, after each number of deaths.
    pub ids: BTreeMap<(usize, u64), MessageId>,
    /// Some client acknowledged it, though perhaps in vain.
    pub acked: bool,
    /// The broker said that the acknowledgement of a claim on it found it.
    pub done: bool,
}

#[derive(Debug, Hash)]
pub(super) struct Transacted {
    pub published: Vec<usize>,
    pub acknowledged: Vec<(usize, MessageId)>,
}

impl Model {
    pub(super) fn note_acknowledged(&mut self, queue: usize, id: MessageId) {
        let before = self.acknowledged.len();
        self.acknowledged.entry((queue, id)).or_insert(before);
    }

    /// For [`Self::was_acknowledged_by`].
    pub(super) fn moment(&self) -> usize {
        self.acknowledged.len()
    }

    pub(super) fn was_acknowledged_by(&self, moment: usize, queue: usize, id: MessageId) -> bool {
        self.acknowledged.get(&(queue, id)).is_some_and(|before| *before < moment)
    }
}

pub(super) fn check_counters(name: &str, stats: &QueueStats) {
    let removed: u64 = stats.counters.removals().map(|(_, count)| count).sum();
    let accounted = stats.counters.acknowledged + stats.total().count + removed;
    assert_eq!(stats.counters.arrived, accounted, "the counters of {name} do not add up: {stats:?}");
}

impl Simulation {
    /// Checks a delivery against the model, and returns its number.
    pub(super) fn observe(&self, queue: usize, delivery: &Delivery) -> usize {
        let text = delivery.parts().body.split(|byte| *byte == b' ').next().unwrap();
        let number: usize = str::from_utf8(text).unwrap().parse().unwrap();
        let deaths = delivery.history.iter().flat_map(|history| &history.deaths).map(|death| death.count).sum();
        let sent = &mut self.model.borrow_mut().sent[number];
        assert!(queue == sent.queue || queue == DEAD, "message {number} is in the wrong queue");
        assert!(!sent.refused || deaths > 0, "message {number} was refused, and stored");
        let id = *sent.ids.entry((queue, deaths)).or_insert(delivery.id);
        assert_eq!(id, delivery.id, "message {number} was stored twice");
        let allowed = self.specs[queue].max_deliveries.unwrap_or(u32::MAX);
        assert!(delivery.earlier_attempts < allowed, "message {number} had too many attempts");
        number
    }

    /// Empties every queue once all is calm, and checks that everything is accounted for.
    pub(super) async fn check_the_end(&self, sole_queues: &[String]) {
        let broker = self.any_node().0;
        let mut user = User::new(&broker);
        let (mut counters, mut left, mut left_ids) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
        for (queue, name) in QUEUES.into_iter().enumerate() {
            let (spec, before) = (&self.specs[queue], broker.queues().inspect(self.ids[queue]).await.unwrap());
            assert_eq!((before.unacked.count, before.delayed.count, before.consumers), (0, 0, 0), "{name} is stuck");
            check_limits(name, spec, before.ready);
            let mut order = Vec::new();
            for delivery in user.drain_messages(name).await {
                let number = self.observe(queue, &delivery);
                assert!(left.insert(number), "message {number} is there twice");
                left_ids.insert((queue, delivery.id));
                order.push((Reverse(delivery.parts().priority.min(spec.max_priority)), delivery.id));
            }
            assert!(order.is_sorted(), "{name} is out of order");
            let after = broker.queues().inspect(self.ids[queue]).await.unwrap();
            assert_eq!(after.total(), Tally::default(), "{name} does not drain");
            check_counters(name, &after);
            counters.push(after.counters);
        }
        self.check_messages(&counters, &left);
        self.check_dead_letters(&counters);
        self.check_acknowledgements(&left_ids);

        let others = sole_queues.iter().map(String::as_str).chain([PASSING]);
        for other in others.filter_map(|name| broker.queues().get(DEFAULT_VHOST, name)) {
            let deleted = broker.queues().delete(other.id, DeleteIf::default()).await;
            assert!(matches!(deleted, Ok(_) | Err(QueueError::Gone)), "{deleted:?}");
        }
    }

    pub(super) async fn check_the_store_is_cleared(&self) {
        pass(40_000).await;
        let is_bulky = |key: &[u8]| key[0] == b'b' || key[0] == b'q' && b"pgkIBMdevu".contains(&key[9]);
        let bulky = self.world.store.entries().into_iter().map(|(key, _)| key).find(|key| is_bulky(key));
        assert_eq!(bulky, None, "something was left in the store");
    }

    fn may_vanish_from(&self, queue: usize) -> bool {
        let spec = &self.specs[queue];
        spec.last_value.is_some() || spec.max_shard_message_count.is_some() || self.tidied == Some(queue)
    }

    fn check_messages(&self, counters: &[Counters], left: &BTreeSet<usize>) {
        let (mut vanished, mut last_ids) = ([0; DEAD], BTreeMap::new());
        for (number, sent) in self.model.borrow().sent.iter().enumerate() {
            assert!(!(sent.done && left.contains(&number)), "message {number} outlived its acknowledgement: {sent:?}");
            if (sent.confirmed || !sent.ids.is_empty()) && !sent.acked && !left.contains(&number) {
                assert!(self.may_vanish_from(sent.queue), "message {number} was lost: {sent:?}");
                vanished[sent.queue] += 1;
            }
            if let (Some(sender), Some(id)) = (sent.sender, sent.ids.get(&(sent.queue, 0))) {
                let earlier = last_ids.insert((sender, sent.queue, sent.priority), *id);
                assert!(earlier < Some(*id), "message {number} overtook another");
            }
        }
        for (vanished, counters) in vanished.into_iter().zip(counters) {
            let reasons = [Reason::Superseded, Reason::ShardLimit, Reason::Purged, Reason::Deleted];
            assert!(vanished <= reasons.map(|reason| counters.removed(reason)).iter().sum::<u64>(), "uncounted losses");
        }
    }

    fn check_dead_letters(&self, counters: &[Counters]) {
        let mut dead_letters = 0;
        for (spec, counters) in self.specs.iter().zip(&counters[..DEAD]) {
            let reasons = [Reason::Rejected, Reason::Expired, Reason::MaxLength, Reason::DeliveryLimit];
            dead_letters += reasons.map(|reason| counters.removed(reason)).iter().sum::<u64>();
            // A queue that drops its head refuses only a redriven letter that no longer fits, and sends that back.
            if spec.overflow != Some(Overflow::RejectPublish) {
                dead_letters += counters.removed(Reason::Refused);
            }
        }
        assert_eq!(dead_letters, counters[DEAD].arrived, "a dead letter was lost or doubled on its way");
    }

    fn check_acknowledgements(&self, left: &BTreeSet<(usize, MessageId)>) {
        let model = self.model.borrow();
        let returned = model.acknowledged.keys().find(|message| left.contains(message));
        assert_eq!(returned, None, "a message outlived its acknowledgement");
        for transaction in &model.transactions {
            let published = transaction.published.iter().map(|number| &model.sent[*number]);
            let traceable = published.filter(|sent| !self.may_vanish_from(sent.queue));
            let mut took_effect: BTreeSet<bool> = traceable.map(|sent| !sent.ids.is_empty()).collect();
            took_effect.extend(transaction.acknowledged.iter().any(|message| left.contains(message)).then_some(false));
            assert!(took_effect.len() <= 1, "a transaction is not whole: {transaction:?}");
        }
    }
}

/// A queue that refuses may be over its length, since what comes back to it is never refused.
fn check_limits(name: &str, spec: &QueueSpec, ready: Tally) {
    let is_within = |amount, limit: Option<u64>| limit.is_none_or(|limit| amount <= limit);
    if spec.overflow == Some(Overflow::DropHead) {
        assert!(is_within(ready.count, spec.max_length), "{name} is over its length");
        assert!(is_within(ready.bytes, spec.max_length_bytes), "{name} is over its bytes");
    }
    let in_all_shards = spec.max_shard_message_count.map(|each| each * u64::from(spec.shards));
    assert!(is_within(ready.count, in_all_shards), "{name} is over its shard limits");
    assert!(spec.last_value.is_none() || ready.count <= clients::KEYS, "{name} has two values for a key");
}
