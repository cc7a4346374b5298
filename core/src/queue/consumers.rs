//! [`Consumers`]: who is attached to a queue, and whose turn it is.

use std::collections::{BTreeMap, VecDeque};

use super::outbox::Session;
use super::sharing::{Group, Members};
use crate::model::affinity::Affinity;
use crate::model::command::{ConsumerRules, Take};
use crate::model::ids::{ConsumerId, IdMap, NodeId};
use crate::model::rules::Rules;
use crate::model::spec::Dispatch;
use crate::model::time::Timestamp;

pub(super) type Taker = (NodeId, ConsumerId);

/// A waiting take competes as a consumer with one credit. Its id is its request number with this bit set.
const WAITER: u64 = 1 << 63;

pub(super) fn waiter(node: NodeId, request: u64) -> Taker {
    (node, ConsumerId(request | WAITER))
}

pub(super) struct Consumer {
    pub session: Session,
    pub rules: ConsumerRules,
    /// The request number and the take, if this is a waiting take.
    pub waiting: Option<(u64, Take)>,
    /// The commit that its latest delivery waits for. Later ones may not overtake it.
    pub gate: u64,
    pub in_flight: u32,
    credit: u32,
    /// Whether it is in `Consumers::dry`.
    listed_dry: bool,
}

impl Consumer {
    pub(super) fn new(session: Session, rules: ConsumerRules, waiting: Option<(u64, Take)>) -> Self {
        Self { session, rules, waiting, gate: 0, in_flight: 0, credit: 0, listed_dry: false }
    }
}

pub(super) struct Consumers {
    all: IdMap<Taker, Consumer>,
    /// Those with credit, by priority, in round-robin order.
    with_room: BTreeMap<i32, VecDeque<Taker>>,
    /// Those that have run out of credit since they were last told of waiting messages.
    dry: Vec<Taker>,
    /// Those that are not waiting takes, in the order in which they would be the single active consumer.
    by_seniority: std::collections::BTreeSet<(Timestamp, Taker)>,
    random: fastrand::Rng,
    /// Made by the first pick in a queue that stands for a group.
    group: Option<Box<Group>>,
}

impl Consumers {
    pub(super) fn new(seed: u64) -> Self {
        Self {
            all: IdMap::default(),
            with_room: BTreeMap::new(),
            dry: Vec::new(),
            by_seniority: std::collections::BTreeSet::new(),
            random: fastrand::Rng::with_seed(seed),
            group: None,
        }
    }

    pub(super) fn attached(&self) -> u32 {
        self.by_seniority.len() as u32
    }

    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub(super) fn any_on(&self, node: NodeId) -> bool {
        self.by_seniority.iter().any(|(_, taker)| taker.0 == node)
    }

    /// An exclusive consumer is always alone, so it is enough to look at one.
    pub(super) fn has_exclusive(&self) -> bool {
        self.by_seniority.first().is_some_and(|(_, taker)| self.all[taker].rules.exclusive)
    }

    pub(super) fn get_mut(&mut self, taker: Taker) -> Option<&mut Consumer> {
        self.all.get_mut(&taker)
    }

    pub(super) fn add(&mut self, taker: Taker, mut consumer: Consumer) {
        self.remove(taker);
        if consumer.waiting.is_none() {
            self.by_seniority.insert((consumer.rules.since, taker));
            self.dry.push(taker);
            consumer.listed_dry = true;
        }
        self.all.insert(taker, consumer);
    }

    pub(super) fn remove(&mut self, taker: Taker) -> Option<Consumer> {
        self.take_credit(taker, u32::MAX);
        let consumer = self.all.remove(&taker)?;
        self.by_seniority.remove(&(consumer.rules.since, taker));
        self.group.iter_mut().for_each(|group| group.left(taker));
        if consumer.listed_dry {
            self.dry.retain(|other| *other != taker);
        }
        Some(consumer)
    }

    pub(super) fn remove_all_on(&mut self, node: NodeId) {
        let takers: Vec<Taker> = self.all.keys().copied().filter(|taker| taker.0 == node).collect();
        takers.into_iter().for_each(|taker| drop(self.remove(taker)));
    }

    pub(super) fn give_credit(&mut self, taker: Taker, credit: u32) {
        let Some(consumer) = self.all.get_mut(&taker) else { return };
        if consumer.credit == 0 && credit > 0 {
            self.with_room.entry(consumer.rules.priority).or_default().push_back(taker);
            self.group.iter_mut().for_each(|group| group.got_room(taker));
        }
        consumer.credit = consumer.credit.saturating_add(credit);
    }

    /// Returns how much there was to take.
    pub(super) fn take_credit(&mut self, taker: Taker, most: u32) -> u32 {
        let Some(consumer) = self.all.get_mut(&taker) else { return 0 };
        let taken = consumer.credit.min(most);
        consumer.credit -= taken;
        if taken > 0 && consumer.credit == 0 {
            if !std::mem::replace(&mut consumer.listed_dry, true) {
                self.dry.push(taker);
            }
            if let Some(line) = self.with_room.get_mut(&consumer.rules.priority) {
                // Round robin has just moved it to the back.
                line.iter().rposition(|other| *other == taker).and_then(|place| line.remove(place));
                if line.is_empty() {
                    self.with_room.remove(&consumer.rules.priority);
                }
            }
        }
        taken
    }

    pub(super) fn count_settled(&mut self, taker: Taker) {
        if let Some(consumer) = self.all.get_mut(&taker) {
            consumer.in_flight = consumer.in_flight.saturating_sub(1);
        }
    }

    fn single_active(&self, rules: &Rules) -> Option<Taker> {
        self.by_seniority.first().filter(|_| rules.single_active_consumer).map(|(_, taker)| *taker)
    }

    pub(super) fn any_has_room(&self, rules: &Rules) -> bool {
        self.single_active(rules).map_or(!self.with_room.is_empty(), |active| self.all[&active].credit > 0)
    }

    /// When a message stops waiting for one member of a group.
    pub(super) fn deadline(&self, now: Timestamp) -> Option<Timestamp> {
        self.group.as_ref()?.deadline(now)
    }

    /// Picks who gets the next message, and spends one of its credits.
    pub(super) fn pick(&mut self, rules: &Rules, affinity: Affinity, now: Timestamp) -> Option<Taker> {
        let taker = match (self.single_active(rules), rules.group) {
            (Some(active), _) => active,
            (None, Some(group)) => {
                let all = self.by_seniority.iter().map(|(_, taker)| *taker);
                let members =
                    Members { all, with_room: self.with_room.last_entry()?.into_mut(), random: &mut self.random };
                self.group.get_or_insert_default().pick(group, affinity, members, now)?
            }
            (None, None) => {
                let line = self.with_room.last_entry()?.into_mut();
                let place = match rules.dispatch {
                    Dispatch::RoundRobin => 0,
                    Dispatch::Random => self.random.usize(..line.len()),
                    Dispatch::LeastInflight => (0..line.len()).min_by_key(|place| self.all[&line[*place]].in_flight)?,
                };
                let taker = line.remove(place)?;
                line.push_back(taker);
                taker
            }
        };
        (self.take_credit(taker, 1) == 1).then_some(taker)
    }

    /// Those that are out of credit and have not been told since, each with its session and gate.
    /// One that is standing by for a single active consumer could not use credit, so it is told only when its turn comes.
    pub(super) fn take_starved(&mut self, rules: &Rules) -> impl Iterator<Item = (ConsumerId, Session, u64)> {
        let active = self.single_active(rules);
        self.dry.extract_if(.., move |taker| active.is_none_or(|active| active == *taker)).filter_map(|taker| {
            let consumer = self.all.get_mut(&taker)?;
            consumer.listed_dry = false;
            (consumer.credit == 0).then_some((taker.1, consumer.session, consumer.gate))
        })
    }
}
