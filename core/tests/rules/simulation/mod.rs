//! A seeded simulation: random clients use the queue rules while commits fail, nodes die and links drop. A model of what
//! the clients were told then checks the broker's promises.
//!
//! `TRIQ_SEEDS=17` replays one seed, and `TRIQ_SEEDS=0..10000` runs many.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use tokio::sync::watch;
use tokio::task::{LocalSet, spawn_local};
use triq_core::*;
use triq_storage::Fault;

use crate::cluster::Gated;
use crate::world::*;

const QUICK_SEEDS: std::ops::Range<u64> = 0..60;
const CHAOS_MS: u64 = 20_000;
const CLIENTS: usize = 5;
/// All but the last dead-letter into the last, so nothing may vanish from them unless a rule that is set says so.
const QUEUES: [&str; 4] = ["a", "b", "c", "dead"];

/// What the clients have been told, by the number in each message's body.
#[derive(Default)]
struct Model {
    sent: Vec<Sent>,
    /// The numbers of each transaction's messages.
    transactions: Vec<Vec<usize>>,
    over: bool,
}

#[derive(Debug, Default)]
struct Sent {
    queue: usize,
    priority: u8,
    /// The client and connection that sent it, unless a transaction did.
    sender: Option<(usize, u64)>,
    confirmed: bool,
    refused: bool,
    /// Its id in each queue that it was seen in.
    ids: BTreeMap<usize, MessageId>,
    /// Some client acknowledged it, though perhaps in vain.
    acked: bool,
    /// The broker said that the acknowledgement is committed.
    done: bool,
}

struct Simulation {
    world: World,
    specs: Vec<QueueSpec>,
    ids: Vec<QueueId>,
    nodes: RefCell<Vec<(Broker, Arc<Gated>)>>,
    model: RefCell<Model>,
    random: RefCell<Rng>,
}

fn random_spec(random: &mut Rng) -> QueueSpec {
    let mut maybe = |low, high| (random.u8(..3) == 0).then(|| random.u64(low..high));
    QueueSpec {
        message_ttl_ms: maybe(0, 8000),
        max_length: maybe(0, 300),
        max_length_bytes: maybe(1000, 200_000),
        max_deliveries: maybe(1, 5).map(|max| max as u32),
        backoff: maybe(1, 3000).map(|first_ms| Backoff { first_ms, max_ms: 4000 }),
        max_priority: maybe(1, 4).unwrap_or(0) as u8,
        last_value: maybe(0, 1).map(|_| "message.from".into()),
        max_shard_message_count: maybe(0, 2).filter(|half| *half == 0).map(|_| 20),
        shards: random.u16(1..4),
        ack_timeout_ms: random.u64(100..6000),
        overflow: random.choice(Overflow::ALL),
        dispatch: random.choice(Dispatch::ALL).unwrap(),
        single_active_consumer: random.u8(..8) == 0,
        ..dead_lettering_to("dead", |_| {})
    }
}

impl Simulation {
    fn pick(&self, range: std::ops::Range<u64>) -> u64 {
        self.random.borrow_mut().u64(range)
    }

    async fn start_node(&self) -> (Broker, Arc<Gated>) {
        let gate = Arc::new(Gated { store: self.world.store.clone(), open: watch::Sender::new(true) });
        loop {
            if let Ok(broker) = Broker::start(BrokerOptions { store: gate.clone(), ..self.world.options() }).await {
                return (broker, gate);
            }
        }
    }

    fn any_node(&self) -> (usize, Broker, Arc<Gated>) {
        let nodes = self.nodes.borrow();
        let place = self.pick(0..nodes.len() as u64) as usize;
        (place, nodes[place].0.clone(), nodes[place].1.clone())
    }

    /// Puts a new node in the place of one that has stopped, as a supervisor would.
    async fn supervise(self: Rc<Self>, place: usize) {
        loop {
            let broker = self.nodes.borrow()[place].0.clone();
            let stopped = broker.stopped().await;
            assert!(!matches!(stopped, Stopped::StoreFailed(_)), "{stopped}");
            pass(self.pick(1..2000)).await;
            let fresh = self.start_node().await;
            self.nodes.borrow_mut()[place] = fresh;
        }
    }

    async fn cause_trouble(self: &Rc<Self>) {
        let (store, (_, node, gate)) = (&self.world.store, self.any_node());
        let stall = Fault::Stall(Duration::from_millis(self.pick(1..300)));
        let faults = [Fault::Unavailable, Fault::UnknownLanded, Fault::UnknownLost, Fault::UnknownLate, stall, stall];
        match (self.pick(0..100), self.world.network.clone()) {
            (0..2, _) => node.halt(),
            (2..4, _) => drop(spawn_local(async move { node.shut_down().await })),
            (4..7, _) => self.world.clock.step(self.pick(0..4000) as i64 - 2000),
            (7..9, _) => {
                store.set_available(false);
                pass(self.pick(1..3000)).await;
                store.set_available(true);
            }
            (9..11, _) => {
                gate.open.send_replace(false);
                pass(self.pick(1..9000)).await;
                gate.open.send_replace(true);
            }
            (11..20, Some(network)) => network.cut(node.node_id()),
            (20..22, Some(network)) => {
                network.set_isolated(node.node_id(), true);
                pass(self.pick(1..4000)).await;
                network.set_isolated(node.node_id(), false);
            }
            (22..26, _) => {
                let queue = self.ids[self.pick(0..4) as usize];
                spawn_local(async move { node.peek(queue, MessageId::MIN..=MessageId::MAX, 300).await });
            }
            _ => (0..self.pick(1..6)).for_each(|_| store.inject(faults[self.pick(0..6) as usize])),
        }
    }

    /// Makes up a message, and gives its parts to `send`.
    fn compose(&self, queue: usize, sender: Option<(usize, u64)>, send: impl FnOnce(&Parts<'_>)) -> usize {
        let priority = self.pick(0..4) as u8;
        let sent = &mut self.model.borrow_mut().sent;
        sent.push(Sent { queue, sender, priority: priority.min(self.specs[queue].max_priority), ..Sent::default() });
        let padding = match self.pick(0..200) {
            0 => 100_000,
            1..20 => 5000,
            _ => 0,
        };
        let (body, from) = (format!("{} {}", sent.len() - 1, "x".repeat(padding)), self.pick(0..40).to_string());
        let ttl_ms = (self.pick(0..10) == 0).then(|| self.pick(0..9000));
        send(&Parts { priority, ttl_ms, from: &from, ..to_queue(QUEUES[queue], &body) });
        sent.len() - 1
    }

    /// Checks a delivery against the model, and returns its number.
    fn observe(&self, queue: usize, delivery: &Delivery) -> usize {
        let number: usize = body(delivery).split(' ').next().unwrap().parse().unwrap();
        let sent = &mut self.model.borrow_mut().sent[number];
        assert!(queue == sent.queue || QUEUES[queue] == "dead", "message {number} is in the wrong queue");
        assert!(!sent.refused || queue != sent.queue, "message {number} was refused, and stored");
        assert_eq!(*sent.ids.entry(queue).or_insert(delivery.id), delivery.id, "message {number} was stored twice");
        let allowed = self.specs[queue].max_deliveries.unwrap_or(u32::MAX);
        assert!(delivery.earlier_attempts < allowed, "message {number} had too many attempts");
        number
    }

    fn settlement(&self) -> Settlement {
        [Settlement::Retry, Settlement::Retry, Settlement::Reject]
            .get(self.pick(0..10) as usize)
            .copied()
            .unwrap_or(Settlement::Ack)
    }
}

/// One connection of a random client.
struct Connection {
    simulation: Rc<Simulation>,
    user: User,
    name: (usize, u64),
    window: WindowId,
    consumers: BTreeMap<ConsumerId, usize>,
    held: Vec<(ConsumerId, usize, MessageId, usize)>,
    unconfirmed: VecDeque<usize>,
    /// Each with its queue, and the messages that were done when it was asked for.
    takes: BTreeMap<Ticket, (usize, BTreeSet<usize>)>,
    acks: BTreeMap<Ticket, usize>,
}

const WINDOW: usize = 40;

impl Connection {
    async fn act(&mut self) {
        let simulation = self.simulation.clone();
        let queue = simulation.pick(0..3) as usize;
        match simulation.pick(0..100) {
            0..25 => {
                let most = if simulation.pick(0..10) == 0 { 200 } else { 8 };
                for _ in 0..simulation.pick(1..most) {
                    let publish =
                        |parts: &Parts<'_>| assert!(self.user.client.publish(parts, PublishOptions::CONFIRMED).is_ok());
                    self.unconfirmed.push_back(simulation.compose(queue, Some(self.name), publish));
                }
            }
            25..28 => self.transact(),
            28..40 => {
                let model = simulation.model.borrow();
                let done = (0..model.sent.len()).filter(|number| model.sent[*number].done).collect();
                let take = Take { wait: simulation.pick(0..4) == 0, ..claim(simulation.pick(1..20) as u32) };
                self.takes.insert(self.user.client.take(simulation.ids[queue], take), (queue, done));
            }
            40..44 if self.consumers.len() < 3 => {
                let options = ConsumeOptions {
                    limit: Some(simulation.pick(1..30) as u32),
                    window: Some(self.window),
                    ..Default::default()
                };
                if let Ok(consumer) = self.user.client.consume(simulation.ids[queue], options).await {
                    self.consumers.insert(consumer, queue);
                }
            }
            44..46 => {
                if let Some((consumer, _)) = self.consumers.pop_first() {
                    self.user.client.cancel(consumer).await;
                }
            }
            _ => {
                for _ in 0..simulation.pick(0..self.held.len() as u64 + 1) {
                    let (consumer, _, id, number) =
                        self.held.swap_remove(simulation.pick(0..self.held.len() as u64) as usize);
                    let settlement = simulation.settlement();
                    simulation.model.borrow_mut().sent[number].acked |= settlement == Settlement::Ack;
                    self.user.client.settle(consumer, id, settlement);
                }
            }
        }
    }

    fn transact(&self) {
        let (simulation, mut transaction) = (self.simulation.clone(), Transaction::default());
        let mut compose = |queue| {
            simulation.compose(queue, None, |parts| transaction.publish(&self.user.client, parts, &[]).unwrap())
        };
        let numbers: Vec<usize> = (0..3).map(&mut compose).collect();
        simulation.model.borrow_mut().transactions.push(numbers.clone());
        let commit = self.user.broker.commit(transaction);
        spawn_local(async move {
            let outcome = commit.await;
            for number in numbers {
                let sent = &mut simulation.model.borrow_mut().sent[number];
                (sent.confirmed, sent.refused) =
                    (outcome.is_ok(), matches!(outcome, Err(TransactionError::Refused(_))));
            }
        });
    }

    fn take_events(&mut self) {
        let simulation = self.simulation.clone();
        while let Some(event) = self.user.client.next_event() {
            match event {
                Event::Confirmed(confirmation) => {
                    let sent = &mut simulation.model.borrow_mut().sent[self.unconfirmed.pop_front().unwrap()];
                    match confirmation.verdict() {
                        Ok(Routed::Queue(id)) => {
                            sent.confirmed = true;
                            assert_eq!(*sent.ids.entry(sent.queue).or_insert(id), id, "confirmed under another id");
                        }
                        Err(refusal) => sent.refused = refusal == Refusal::Full,
                        Ok(other) => panic!("routed to {other:?}"),
                    }
                }
                Event::Delivery(consumer, delivery) => {
                    let queue = self.consumers[&consumer];
                    self.held.push((consumer, queue, delivery.id, simulation.observe(queue, &delivery)));
                    assert!(self.held.len() <= WINDOW, "the window was overrun");
                }
                Event::Answer(ticket, Ok(Answer::Messages(taken, _))) => self.settle_taken(ticket, &taken),
                Event::Answer(ticket, Ok(Answer::Count(count))) => {
                    self.acks
                        .remove(&ticket)
                        .into_iter()
                        .for_each(|number| simulation.model.borrow_mut().sent[number].done |= count == 1);
                }
                Event::Answer(_, Err(error)) => assert_eq!(error, QueueError::Unavailable),
                other => panic!("{other:?}"),
            }
        }
    }

    fn settle_taken(&mut self, ticket: Ticket, taken: &[Delivery]) {
        let simulation = &self.simulation;
        let (queue, done) = self.takes.remove(&ticket).unwrap();
        for delivery in taken {
            let number = simulation.observe(queue, delivery);
            assert!(!done.contains(&number), "message {number} came back after its acknowledgement was committed");
            if simulation.pick(0..10) > 0 {
                let settlement = simulation.settlement();
                let ticket = self.user.client.settle_claims(simulation.ids[queue], vec![delivery.id], settlement);
                if settlement == Settlement::Ack {
                    simulation.model.borrow_mut().sent[number].acked = true;
                    self.acks.insert(ticket, number);
                }
            }
        }
    }
}

async fn run_client(simulation: Rc<Simulation>, client: usize) {
    for connection in 0.. {
        let mut user = User::new(&simulation.any_node().1);
        let closing = user.client.closing();
        let mut connection = Connection {
            simulation: simulation.clone(),
            window: user.client.open_window(Some(WINDOW as u32)),
            user,
            name: (client, connection),
            consumers: BTreeMap::new(),
            held: Vec::new(),
            unconfirmed: VecDeque::new(),
            takes: BTreeMap::new(),
            acks: BTreeMap::new(),
        };
        let work = async {
            while simulation.pick(0..150) > 0 && !simulation.model.borrow().over {
                connection.act().await;
                connection.user.client.flush().await;
                let _ =
                    tokio::time::timeout(Duration::from_millis(simulation.pick(1..400)), connection.user.client.wait())
                        .await;
                pass(simulation.pick(0..40)).await;
                connection.take_events();
            }
        };
        tokio::select! { biased; _ = closing => {}, () = work => {} }
        connection.take_events();
        drop(connection);
        if simulation.model.borrow().over {
            return;
        }
        pass(100).await;
    }
}

impl Simulation {
    /// Empties every queue once all is calm, and checks that everything is accounted for.
    async fn check_the_end(&self) {
        let broker = self.any_node().1;
        let mut user = User::new(&broker);
        let (mut stats, mut left) = (Vec::new(), BTreeMap::new());
        for (queue, name) in QUEUES.into_iter().enumerate() {
            let before = broker.inspect(self.ids[queue]).await.unwrap();
            assert_eq!((before.unacked.count, before.delayed.count, before.consumers), (0, 0, 0), "{name} is stuck");
            let drained = user.drain_messages(name).await;
            let mut order = Vec::new();
            for delivery in &drained {
                let number = self.observe(queue, delivery);
                assert_eq!(left.insert(number, queue), None, "message {number} is there twice");
                order.push((
                    std::cmp::Reverse(delivery.parts().priority.min(self.specs[queue].max_priority)),
                    delivery.id,
                ));
            }
            assert!(order.is_sorted(), "{name} is out of order");
            if self.specs[queue].overflow == Some(Overflow::DropHead) {
                assert!(
                    before.ready.count <= self.specs[queue].max_length.unwrap_or(u64::MAX),
                    "{name} is over its limit"
                );
            }
            let after = broker.inspect(self.ids[queue]).await.unwrap();
            let removed: u64 = Reason::ALL.map(|reason| after.counters.removed(reason)).iter().sum();
            assert_eq!(
                (after.total(), after.counters.arrived),
                (Tally::default(), after.counters.acknowledged + removed),
                "{name}"
            );
            stats.push(after.counters);
        }
        self.check_the_model(&stats, &left);
        pass(40_000).await;
        let bulky =
            self.world.store.entries().into_iter().find(|(key, _)| {
                key[0] == b'b' || key.get(9).is_some_and(|tag| key[0] == b'q' && b"pgkIB".contains(tag))
            });
        assert_eq!(bulky.map(|(key, _)| key), None, "something was left in the store");
    }

    fn check_the_model(&self, stats: &[Counters], left: &BTreeMap<usize, usize>) {
        let model = self.model.borrow();
        let may_vanish = |queue: usize| {
            self.specs[queue].last_value.is_some() || self.specs[queue].max_shard_message_count.is_some()
        };
        let mut vanished = [0; 3];
        let mut last_ids = BTreeMap::new();
        for (number, sent) in model.sent.iter().enumerate() {
            assert!(
                !(sent.done && left.contains_key(&number)),
                "message {number} outlived its acknowledgement: {sent:?}"
            );
            if (sent.confirmed || !sent.ids.is_empty()) && !sent.acked && !left.contains_key(&number) {
                assert!(may_vanish(sent.queue), "message {number} was lost: {sent:?}");
                vanished[sent.queue] += 1;
            }
            if let (Some(sender), Some(id)) = (sent.sender, sent.ids.get(&sent.queue)) {
                assert!(
                    last_ids.insert((sender, sent.queue, sent.priority), *id) < Some(*id),
                    "message {number} overtook another"
                );
            }
        }
        let mut dead_letters = 0;
        for (queue, counters) in stats[..3].iter().enumerate() {
            assert!(
                vanished[queue] <= counters.removed(Reason::Superseded) + counters.removed(Reason::ShardLimit),
                "uncounted losses"
            );
            let reasons = [Reason::Rejected, Reason::Expired, Reason::MaxLength, Reason::DeliveryLimit];
            dead_letters += reasons.map(|reason| counters.removed(reason)).iter().sum::<u64>();
            if self.specs[queue].overflow == Some(Overflow::RejectPublishDlx) {
                dead_letters += counters.removed(Reason::Refused);
            }
        }
        assert_eq!(dead_letters, stats[3].arrived, "a dead letter was lost or doubled on its way");
        for numbers in &model.transactions {
            let traceable = numbers.iter().map(|number| &model.sent[*number]).filter(|sent| !may_vanish(sent.queue));
            let seen: BTreeSet<bool> = traceable.map(|sent| !sent.ids.is_empty()).collect();
            assert!(seen.len() <= 1, "the transaction with messages {numbers:?} is not whole");
        }
    }
}

async fn simulate(seed: u64) {
    let mut random = Rng::with_seed(seed);
    let nodes = if seed.is_multiple_of(3) { 1 } else { 3 };
    let world = if nodes == 1 { World::alone().await } else { World::cluster(1).await };
    let mut specs: Vec<QueueSpec> = (0..3).map(|_| random_spec(&mut random)).collect();
    specs.push(QueueSpec::default());
    let mut ids = Vec::new();
    for (name, spec) in QUEUES.into_iter().zip(&specs) {
        ids.push(world.declare(name, spec.clone()).await);
    }
    world.set("mq.gc_interval", "3s").await;
    world.nodes[0].shut_down().await;
    let simulation = Rc::new(Simulation {
        world,
        specs,
        ids,
        nodes: RefCell::default(),
        model: RefCell::default(),
        random: RefCell::new(random),
    });
    let mut supervisors = Vec::new();
    for place in 0..nodes {
        let node = simulation.start_node().await;
        simulation.nodes.borrow_mut().push(node);
        supervisors.push(spawn_local(simulation.clone().supervise(place)));
    }
    let clients: Vec<_> = (0..CLIENTS).map(|client| spawn_local(run_client(simulation.clone(), client))).collect();
    let end = tokio::time::Instant::now() + Duration::from_millis(CHAOS_MS);
    while tokio::time::Instant::now() < end {
        pass(simulation.pick(1..300)).await;
        simulation.cause_trouble().await;
    }
    simulation.model.borrow_mut().over = true;
    for client in clients {
        client.await.unwrap();
    }
    pass(90_000).await;
    simulation.check_the_end().await;
    assert!(!supervisors.iter().any(|supervisor| supervisor.is_finished()));
    simulation.nodes.borrow().iter().for_each(|(node, _)| node.halt());
}

#[test]
fn the_promises_hold_under_random_faults() {
    let seeds = std::env::var("TRIQ_SEEDS").map_or(QUICK_SEEDS, |text| match text.split_once("..") {
        Some((first, end)) => first.parse().unwrap()..end.parse().unwrap(),
        None => text.parse().map(|seed| seed..seed + 1).unwrap(),
    });
    for seed in seeds {
        let outcome = std::panic::catch_unwind(|| {
            // Node ids are drawn from this, and they decide who owns what.
            fastrand::seed(seed);
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
            LocalSet::new().block_on(&runtime, simulate(seed));
        });
        assert!(outcome.is_ok(), "replay this with TRIQ_SEEDS={seed}");
    }
}
