//! A seeded simulation: random clients, devices and an operator use the queue rules and sessions while commits fail,
//! nodes die and links drop. A model of what the clients were told then checks the broker's promises. Each queue checks
//! its own invariants after every step. Odd seeds run with tiny limits, so that every loop has to stop and resume, and
//! every fourth seed steps the clock by days. Queues are unloaded as soon as they fall idle.
//!
//! There are two casts: that of queues and sessions, and that of streams, order by key, delay and de-duplication.
//!
//! `TRIQ_SEEDS=17` replays one seed, and `TRIQ_SEEDS=0..10000` runs many.

mod clients;
mod devices;
mod model;
mod operator;
mod roles;
mod scheduling;
mod sole_user;
mod streams;
mod visitor;

use std::cell::{Cell, RefCell};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::rc::Rc;
use std::sync::{Arc, Once};
use std::time::Duration;

use fastrand::Rng;
use tokio::task::{LocalSet, spawn_local};
use triq_core::*;
use triq_storage::Fault;

use self::model::Model;
use self::roles::number_in;
use crate::gate::Gated;
use crate::world::*;

const QUICK_SEEDS: Range<u64> = 0..60;
const CHAOS_MS: u64 = 20_000;
const CLIENTS: usize = 5;
/// All but the last dead-letter into the last, so nothing may vanish from them unless a rule that is set says so.
const QUEUES: [&str; 4] = ["a", "b", "c", "dead"];
const DEAD: usize = 3;
/// It gets a copy of all that is sent by topic, and comes and goes.
const PASSING: &str = "passing";

const DAY_MS: i64 = 24 * 3_600_000;
/// It still takes a chunk of a blob, and the largest transaction.
const TINY_BATCH_BYTES: usize = 200_000;

#[derive(Clone, Copy)]
enum Cast {
    QueuesAndSessions,
    StreamsAndScheduling,
}

/// What a seed with tiny limits runs with.
#[derive(Clone, Copy)]
struct TinyLimits {
    /// `None` leaves it to follow from the store's limit on a batch.
    commit_bytes: Option<usize>,
    memory_bytes: u64,
}

struct Simulation {
    tiny: Option<TinyLimits>,
    steps_by_days: bool,
    world: World,
    specs: Vec<QueueSpec>,
    ids: Vec<QueueId>,
    /// The queue that the operator deletes messages from, if any.
    tidied: Option<usize>,
    nodes: RefCell<Vec<(Broker, Arc<Gated>)>>,
    /// Those of all nodes that there have been.
    gates: RefCell<Vec<Arc<Gated>>>,
    model: RefCell<Model>,
    random: RefCell<Rng>,
    /// How far the clock has been stepped in all, either way.
    stepped_ms: Cell<u64>,
    is_over: Cell<bool>,
}

fn random_spec(name: &str, random: &mut Rng) -> QueueSpec {
    let mut maybe = |low, high| (random.u8(..3) == 0).then(|| random.u64(low..high));
    QueueSpec {
        message_ttl_ms: maybe(0, 8000),
        retention_ms: maybe(5000, 200_000),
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
        topic_filter: Some(format!("jobs/{name}")),
        ..dead_lettering_to("dead", |_| {})
    }
}

impl Simulation {
    fn pick(&self, range: Range<u64>) -> u64 {
        self.random.borrow_mut().u64(range)
    }

    fn one_in(&self, times: u64) -> bool {
        self.pick(0..times) == 0
    }

    async fn start_node(&self) -> (Broker, Arc<Gated>) {
        let gate = Gated::new(self.world.store.clone());
        self.gates.borrow_mut().push(gate.clone());
        loop {
            if let Ok(broker) = Broker::start(BrokerOptions { store: gate.clone(), ..self.world.options() }).await {
                testing::scrutinize_queues(&broker, self.tiny.and_then(|tiny| tiny.commit_bytes));
                let memory_limit = self.tiny.map(|tiny| tiny.memory_bytes);
                broker.set_resources(Resources { memory_limit, ..Resources::default() });
                return (broker, gate);
            }
        }
    }

    fn any_node(&self) -> (Broker, Arc<Gated>) {
        let nodes = self.nodes.borrow();
        nodes[self.pick(0..nodes.len() as u64) as usize].clone()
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

    fn step_clock(&self, ms: i64) {
        self.world.clock.step(ms);
        self.stepped_ms.set(self.stepped_ms.get() + ms.unsigned_abs());
    }

    async fn cause_trouble(&self) {
        let (store, (node, gate)) = (&self.world.store, self.any_node());
        let stall = Fault::Stall(Duration::from_millis(self.pick(1..300)));
        let faults = [Fault::Unavailable, Fault::UnknownLanded, Fault::UnknownLost, Fault::UnknownLate, stall, stall];
        match (self.pick(0..100), self.world.network.clone()) {
            (0..2, _) => node.halt(),
            (2..4, _) => drop(spawn_local(async move { node.shut_down().await })),
            (4..7, _) if self.steps_by_days && self.one_in(2) => self.step_clock((self.pick(0..7) as i64 - 3) * DAY_MS),
            (4..7, _) => self.step_clock(self.pick(0..4000) as i64 - 2000),
            (7..9, _) => {
                store.set_available(false);
                pass(self.pick(1..3000)).await;
                store.set_available(true);
            }
            (9..11, _) => {
                gate.set_open(false);
                pass(self.pick(1..9000)).await;
                gate.set_open(true);
            }
            (11..20, Some(network)) => network.cut(node.node_id()),
            (20..22, Some(network)) => {
                network.set_isolated(node.node_id(), true);
                pass(self.pick(1..4000)).await;
                network.set_isolated(node.node_id(), false);
            }
            _ => (0..self.pick(1..6)).for_each(|_| store.inject(faults[self.pick(0..6) as usize])),
        }
    }
}

impl Simulation {
    async fn go_through_chaos(&self) {
        let end = tokio::time::Instant::now() + Duration::from_millis(CHAOS_MS);
        while tokio::time::Instant::now() < end {
            pass(self.pick(1..300)).await;
            self.cause_trouble().await;
        }
        self.is_over.set(true);
    }

    async fn calm_down(&self) {
        pass(90_000).await;
        // A lone node that is idle makes no commits to use them up.
        self.world.store.withdraw_faults();
    }

    async fn play_queues_and_sessions(self: &Rc<Self>) {
        let mut users: Vec<_> = (0..CLIENTS).map(|client| spawn_local(clients::run(self.clone(), client))).collect();
        users.push(spawn_local(self.clone().operate()));
        let sole_user = spawn_local(sole_user::run(self.clone()));
        users.push(spawn_local(visitor::run(self.clone())));
        let fleet = spawn_local(devices::run(self.clone()));
        self.go_through_chaos().await;
        for user in users {
            user.await.unwrap();
        }
        let (sole_queues, fleet) = (sole_user.await.unwrap(), fleet.await.unwrap());
        self.calm_down().await;
        fleet.check_the_end().await;
        self.check_the_end(&sole_queues).await;
        self.check_the_store_is_cleared().await;
        pass(3000).await;
        fleet.check_nothing_is_left();
    }

    async fn play_streams_and_scheduling(self: &Rc<Self>) {
        let (streaming, scheduling) =
            (spawn_local(streams::run(self.clone())), spawn_local(scheduling::run(self.clone())));
        self.go_through_chaos().await;
        let (streaming, scheduling) = (streaming.await.unwrap(), scheduling.await.unwrap());
        self.calm_down().await;
        streaming.check_the_end().await;
        scheduling.check_the_end().await;
        self.check_the_store_is_cleared().await;
    }
}

/// Returns a hash of all that happened.
async fn simulate(seed: u64, cast: Cast) -> u64 {
    let mut random = Rng::with_seed(seed);
    let nodes = if seed.is_multiple_of(3) { 1 } else { 3 };
    let world = if nodes == 1 { World::alone().await } else { World::cluster(1).await };
    let mut specs: Vec<QueueSpec> = QUEUES[..DEAD].iter().map(|name| random_spec(name, &mut random)).collect();
    specs.push(QueueSpec::default());
    let mut ids = Vec::new();
    for (name, spec) in QUEUES.into_iter().zip(&specs) {
        ids.push(world.declare(name, spec.clone()).await);
    }
    world.set("mq.gc_interval", "3s").await;
    world.set("mq.unload_after", random.choice(["0ms", "1ms", "20ms", "500ms"]).unwrap()).await;
    world.nodes[0].shut_down().await;
    let tiny = (seed % 2 == 1).then(|| TinyLimits {
        commit_bytes: random.choice([Some(1), Some(1500), Some(6000), None]).unwrap(),
        memory_bytes: random.choice([0, 100_000]).unwrap(),
    });
    if tiny.is_some() {
        world.store.set_batch_bytes_max(TINY_BATCH_BYTES);
    }
    let simulation = Rc::new(Simulation {
        tiny,
        steps_by_days: matches!(seed % 8, 2 | 7),
        world,
        specs,
        ids,
        tidied: random.bool().then(|| random.usize(..DEAD)),
        nodes: RefCell::default(),
        gates: RefCell::default(),
        model: RefCell::default(),
        random: RefCell::new(random),
        stepped_ms: Cell::new(0),
        is_over: Cell::new(false),
    });
    for place in 0..nodes {
        let node = simulation.start_node().await;
        simulation.nodes.borrow_mut().push(node);
        spawn_local(simulation.clone().supervise(place));
    }
    match cast {
        Cast::QueuesAndSessions => simulation.play_queues_and_sessions().await,
        Cast::StreamsAndScheduling => simulation.play_streams_and_scheduling().await,
    }
    assert_eq!(simulation.world.store.batches_refused(), 0, "a commit was over the limit");
    for (node, _) in simulation.nodes.borrow().iter() {
        assert!(!testing::has_unanswered_requests(node), "a request was never answered");
        assert_eq!(testing::queue_cache_bytes(node), 0, "an empty queue keeps memory");
        assert_eq!(testing::loaded_queues(node), 0, "an unused queue stays loaded");
    }
    simulation.nodes.borrow().iter().for_each(|(node, _)| node.halt());

    let mut trace = DefaultHasher::new();
    simulation.gates.borrow().iter().for_each(|gate| gate.trace().hash(&mut trace));
    simulation.model.borrow().hash(&mut trace);
    trace.finish()
}

/// `None` if anything panicked, even a task that nobody waits for.
fn run(seed: u64, cast: Cast) -> Option<u64> {
    thread_local!(static HAS_PANICKED: Cell<bool> = const { Cell::new(false) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            HAS_PANICKED.set(true);
            report(panic);
        }));
    });
    let outcome = std::panic::catch_unwind(|| {
        // Node ids are drawn from this, and they decide who owns what.
        fastrand::seed(seed);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        LocalSet::new().block_on(&runtime, simulate(seed, cast))
    });
    if HAS_PANICKED.take() { None } else { outcome.ok() }
}

fn seeds(default: Range<u64>) -> Range<u64> {
    std::env::var("TRIQ_SEEDS").map_or(default, |text| match text.split_once("..") {
        Some((first, end)) => first.parse().unwrap()..end.parse().unwrap(),
        None => text.parse().map(|seed| seed..seed + 1).unwrap(),
    })
}

#[test]
fn the_promises_hold_under_random_faults() {
    run_all(Cast::QueuesAndSessions, &[205, 319, 865, 5302]);
}

#[test]
fn streams_order_delay_and_dedup_hold_under_random_faults() {
    run_all(Cast::StreamsAndScheduling, &[6306]);
}

/// `rare` are seeds that have found a fault. Any change of timing gives a seed another course, so a fault needs a test
/// of its own too.
fn run_all(cast: Cast, rare: &[u64]) {
    let rare = rare.iter().copied().filter(|_| std::env::var_os("TRIQ_SEEDS").is_none());
    let failed = seeds(QUICK_SEEDS).chain(rare).filter(|seed| run(*seed, cast).is_none());
    let failed: Vec<u64> = failed.inspect(|seed| println!("replay this with TRIQ_SEEDS={seed}")).take(20).collect();
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}

#[test]
fn a_seed_replays_call_for_call() {
    let mut traces = std::collections::BTreeSet::new();
    for seed in seeds(0..8) {
        // Another thread has other addresses, and other seeds for its hash tables and for tokio's choices.
        let cast = if seed % 4 == 3 { Cast::StreamsAndScheduling } else { Cast::QueuesAndSessions };
        let again = std::thread::spawn(move || run(seed, cast)).join().unwrap();
        assert_eq!(run(seed, cast), again, "seed {seed}");
        assert!(traces.insert(again.unwrap()), "seed {seed} went as another did");
    }
}
