//! [`Consumers`]: who is attached to a queue, and whose turn it is.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::callers::CallerSession;
use super::sharing::{GroupDispatch, GroupMembers};
use super::watchers::Watchers;
use crate::model::affinity::Affinity;
use crate::model::command::{ConsumerRules, Take};
use crate::model::ids::{ConsumerId, IdMap, NodeId};
use crate::model::rules::Rules;
use crate::model::spec::Dispatch;
use crate::model::time::Timestamp;

/// Names a consumer throughout the cluster.
pub(super) type ConsumerKey = (NodeId, ConsumerId);

/// The lowest is the single active consumer.
type Rank = (Reverse<i32>, Timestamp);

/// A waiting take competes as a consumer with one credit. Its id is its request number with this bit set.
const WAITER: u64 = 1 << 63;

fn waiter(node: NodeId, request: u64) -> ConsumerKey {
    (node, ConsumerId(request | WAITER))
}

struct QueueConsumer {
    session: CallerSession,
    rules: ConsumerRules,
    /// The request number and the take, if this is a waiting take.
    waiting: Option<(u64, Take)>,
    /// The commit that the consumer's latest delivery waits for. Later deliveries may not overtake that one.
    gate: u64,
    in_flight: u32,
    credit: u32,
    /// Whether the consumer is in `Consumers::out_of_credit`.
    is_out_of_credit_listed: bool,
}

/// Who gets the next message.
pub(super) enum Recipient {
    /// The delivery must wait for the commit `gate`.
    Consumer { key: ConsumerKey, session: CallerSession, gate: u64 },
    /// It is no longer waiting.
    Take(WaitingTake),
}

pub(super) struct WaitingTake {
    pub session: CallerSession,
    pub request: u64,
    pub take: Take,
}

pub(crate) struct Consumers {
    all: IdMap<ConsumerKey, QueueConsumer>,
    /// The consumers with credit, by priority, in round-robin order.
    with_room: BTreeMap<i32, VecDeque<ConsumerKey>>,
    /// The consumers that have run out of credit since they were last told of waiting messages.
    out_of_credit: Vec<ConsumerKey>,
    /// All but the waiting takes, in the order in which they would become the single active consumer.
    by_seniority: BTreeSet<(Rank, ConsumerKey)>,
    /// In a quorum queue, a consumer of a higher priority takes over as the single active one.
    ranks_by_priority: bool,
    /// The consumer that last got a message as the single active one.
    last_active: Option<ConsumerKey>,
    pub(super) watchers: Watchers,
    random: fastrand::Rng,
    /// Made by the first pick in a queue that stands for a group.
    group: Option<Box<GroupDispatch>>,
}

impl Consumers {
    pub(super) fn new(seed: u64, ranks_by_priority: bool) -> Self {
        Self {
            ranks_by_priority,
            last_active: None,
            watchers: Watchers::default(),
            all: IdMap::default(),
            with_room: BTreeMap::new(),
            out_of_credit: Vec::new(),
            by_seniority: BTreeSet::new(),
            random: fastrand::Rng::with_seed(seed),
            group: None,
        }
    }

    fn rank(&self, rules: &ConsumerRules) -> Rank {
        (Reverse(if self.ranks_by_priority { rules.priority } else { 0 }), rules.since)
    }

    pub(super) fn attached(&self) -> u32 {
        self.by_seniority.len() as u32
    }

    pub(super) fn has_waiting_takes(&self) -> bool {
        self.all.len() > self.by_seniority.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty() && self.watchers.is_empty()
    }

    pub(super) fn any_on(&self, node: NodeId) -> bool {
        self.by_seniority.iter().any(|(_, key)| key.0 == node)
    }

    /// An exclusive consumer is always alone, so it is enough to look at one.
    pub(super) fn has_exclusive(&self) -> bool {
        self.by_seniority.first().is_some_and(|(_, key)| self.all[key].rules.exclusive)
    }

    /// The commit that a consumer's latest delivery waits for.
    pub(super) fn gate(&self, key: ConsumerKey) -> u64 {
        self.all.get(&key).map_or(0, |consumer| consumer.gate)
    }

    /// Adds a consumer without credit, which already holds `in_flight` messages.
    pub(super) fn attach(&mut self, session: CallerSession, id: ConsumerId, rules: ConsumerRules, in_flight: u32) {
        let key = (session.node, id);
        self.remove(key);
        self.by_seniority.insert((self.rank(&rules), key));
        if in_flight > 0 {
            self.last_active = Some(key);
        }
        self.out_of_credit.push(key);
        let consumer = QueueConsumer {
            session,
            rules,
            waiting: None,
            gate: 0,
            in_flight,
            credit: 0,
            is_out_of_credit_listed: true,
        };
        self.all.insert(key, consumer);
    }

    pub(super) fn start_waiting(&mut self, WaitingTake { session, request, take }: WaitingTake) {
        let (key, rules, waiting) = (waiter(session.node, request), ConsumerRules::default(), Some((request, take)));
        self.remove(key);
        let consumer =
            QueueConsumer { session, rules, waiting, gate: 0, in_flight: 0, credit: 0, is_out_of_credit_listed: false };
        self.all.insert(key, consumer);
        self.give_credit(key, 1);
    }

    pub(super) fn stop_waiting(&mut self, node: NodeId, request: u64) -> Option<WaitingTake> {
        let QueueConsumer { session, waiting, .. } = self.take_out(waiter(node, request))?;
        waiting.map(|(request, take)| WaitingTake { session, request, take })
    }

    pub(super) fn remove(&mut self, key: ConsumerKey) {
        self.take_out(key);
    }

    fn take_out(&mut self, key: ConsumerKey) -> Option<QueueConsumer> {
        self.take_credit(key, u32::MAX);
        let consumer = self.all.remove(&key)?;
        self.by_seniority.remove(&(self.rank(&consumer.rules), key));
        self.group.iter_mut().for_each(|group| group.left(key));
        if consumer.is_out_of_credit_listed {
            self.out_of_credit.retain(|other| *other != key);
        }
        Some(consumer)
    }

    /// Removes every consumer, and returns the takes that were waiting. Watchers stay.
    pub(super) fn remove_all(&mut self) -> Vec<WaitingTake> {
        let mut keys: Vec<ConsumerKey> = self.all.keys().copied().collect();
        keys.sort_unstable();
        let consumers = keys.into_iter().filter_map(|key| self.take_out(key));
        consumers
            .filter_map(|it| it.waiting.map(|(request, take)| WaitingTake { session: it.session, request, take }))
            .collect()
    }

    pub(super) fn remove_all_on(&mut self, node: NodeId) {
        let keys: Vec<ConsumerKey> = self.all.keys().copied().filter(|key| key.0 == node).collect();
        keys.into_iter().for_each(|key| self.remove(key));
        self.watchers.remove_all_on(node);
    }

    pub(super) fn give_credit(&mut self, key: ConsumerKey, credit: u32) {
        let Some(consumer) = self.all.get_mut(&key) else { return };
        if consumer.credit == 0 && credit > 0 {
            self.with_room.entry(consumer.rules.priority).or_default().push_back(key);
            self.group.iter_mut().for_each(|group| group.got_room(key));
        }
        consumer.credit = consumer.credit.saturating_add(credit);
    }

    /// Takes up to `most` of a consumer's credit, and returns how much it took.
    pub(super) fn take_credit(&mut self, key: ConsumerKey, most: u32) -> u32 {
        let Some(consumer) = self.all.get_mut(&key) else { return 0 };
        let taken = consumer.credit.min(most);
        consumer.credit -= taken;
        if taken > 0 && consumer.credit == 0 {
            if !std::mem::replace(&mut consumer.is_out_of_credit_listed, true) {
                self.out_of_credit.push(key);
            }
            if let Some(line) = self.with_room.get_mut(&consumer.rules.priority) {
                // Round robin has just moved it to the back.
                line.iter().rposition(|other| *other == key).and_then(|place| line.remove(place));
                if line.is_empty() {
                    self.with_room.remove(&consumer.rules.priority);
                }
            }
        }
        taken
    }

    pub(super) fn count_settled(&mut self, key: ConsumerKey) {
        if let Some(consumer) = self.all.get_mut(&key) {
            consumer.in_flight = consumer.in_flight.saturating_sub(1);
        }
    }

    pub(super) fn single_active(&self, rules: &Rules) -> Option<ConsumerKey> {
        self.by_seniority.first().filter(|_| rules.single_active_consumer).map(|(_, key)| *key)
    }

    /// Whether the active consumer must wait for one that it has displaced to settle its messages, to keep their order.
    fn awaits_handover(&self, active: ConsumerKey) -> bool {
        let displaced = self.last_active.filter(|last| self.ranks_by_priority && *last != active);
        displaced.and_then(|last| self.all.get(&last)).is_some_and(|consumer| consumer.in_flight > 0)
    }

    pub(super) fn any_has_room(&self, rules: &Rules) -> bool {
        let has_room = |active| self.all[&active].credit > 0 && !self.awaits_handover(active);
        self.single_active(rules).map_or(!self.with_room.is_empty(), has_room)
    }

    /// When a message stops waiting for the one member of a group that it is meant for.
    pub(super) fn deadline(&self, now: Timestamp) -> Option<Timestamp> {
        self.group.as_ref()?.deadline(now)
    }

    /// Chooses who gets a message that may go out once the commit `gate` has landed, and spends one credit.
    pub(super) fn assign(&mut self, rules: &Rules, affinity: Affinity, gate: u64, now: Timestamp) -> Option<Recipient> {
        let key = self.pick(rules, affinity, now)?;
        let consumer = self.all.get_mut(&key)?;
        if let Some((request, _)) = consumer.waiting {
            return self.stop_waiting(key.0, request).map(Recipient::Take);
        }
        consumer.in_flight += 1;
        consumer.gate = consumer.gate.max(gate);
        Some(Recipient::Consumer { key, session: consumer.session, gate: consumer.gate })
    }

    fn pick(&mut self, rules: &Rules, affinity: Affinity, now: Timestamp) -> Option<ConsumerKey> {
        let key = match (self.single_active(rules), rules.group) {
            (Some(active), _) if self.awaits_handover(active) => return None,
            (Some(active), _) => *self.last_active.insert(active),
            (None, Some(group)) => {
                let all = self.by_seniority.iter().map(|(_, key)| *key);
                let members =
                    GroupMembers { all, with_room: self.with_room.last_entry()?.into_mut(), random: &mut self.random };
                self.group.get_or_insert_default().pick(group, affinity, members, now)?
            }
            (None, None) => {
                let line = self.with_room.last_entry()?.into_mut();
                let place = match rules.dispatch {
                    Dispatch::RoundRobin => 0,
                    Dispatch::Random => self.random.usize(..line.len()),
                    Dispatch::LeastInflight => (0..line.len()).min_by_key(|place| self.all[&line[*place]].in_flight)?,
                };
                let key = line.remove(place)?;
                line.push_back(key);
                key
            }
        };
        (self.take_credit(key, 1) == 1).then_some(key)
    }

    /// The consumers that are out of credit and have yet to be told of waiting messages, each with its session and
    /// gate. One that is standing by for a single active consumer could not use credit, so it is told only when its
    /// turn comes.
    pub(super) fn take_starved(&mut self, rules: &Rules) -> impl Iterator<Item = (ConsumerId, CallerSession, u64)> {
        let active = self.single_active(rules);
        self.out_of_credit.extract_if(.., move |key| active.is_none_or(|active| active == *key)).filter_map(|key| {
            let consumer = self.all.get_mut(&key)?;
            consumer.is_out_of_credit_listed = false;
            (consumer.credit == 0).then_some((key.1, consumer.session, consumer.gate))
        })
    }

    /// Panics if an index disagrees with the consumers, or one counts more in flight than `holders` has for it.
    #[cfg(feature = "testing")]
    pub(super) fn check(&self, holders: impl Iterator<Item = ConsumerKey>) {
        let mut held: IdMap<ConsumerKey, u32> = IdMap::default();
        holders.for_each(|key| *held.entry(key).or_default() += 1);
        for (key, consumer) in &self.all {
            let line = self.with_room.get(&consumer.rules.priority);
            assert_eq!(line.is_some_and(|line| line.contains(key)), consumer.credit > 0, "credit is out of line");
            assert_eq!(self.out_of_credit.contains(key), consumer.is_out_of_credit_listed);
            assert_eq!(self.by_seniority.contains(&(self.rank(&consumer.rules), *key)), consumer.waiting.is_none());
            assert!(consumer.in_flight <= held.get(key).copied().unwrap_or(0), "a settled message counts as in flight");
        }
        assert!(
            self.with_room.values().flatten().all(|key| self.all.contains_key(key)),
            "a consumer has left its turn"
        );
    }
}
