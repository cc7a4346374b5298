//! A stream with writers, readers, groups that are rewound, and a retention. It begins as a queue with consumers, and
//! turns into a stream while they work.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::*;

const LOG: &str = "log";
/// The first is what the queue's consumers go on with. The second is moved about.
const GROUPS: [&str; 3] = ["first", "moved", "ordered"];
const MOVED: usize = 1;

#[derive(Default)]
struct Told {
    sent: usize,
    confirmed: BTreeMap<usize, MessageId>,
    /// Of every message that anyone has seen.
    numbers: BTreeMap<MessageId, usize>,
    offsets: BTreeMap<u64, MessageId>,
    /// For each group, what some client has acknowledged, though perhaps in vain.
    acked: [BTreeSet<usize>; GROUPS.len()],
    /// Pairs of offsets that a reader got one after the other, though they are not neighbours.
    jumps: Vec<(u64, u64)>,
}

pub(super) struct Streaming {
    simulation: Rc<Simulation>,
    has_retention: bool,
    told: RefCell<Told>,
}

fn group_name(group: usize) -> String {
    group_queue_name(LOG, GROUPS[group])
}

pub(super) async fn run(simulation: Rc<Simulation>) -> Rc<Streaming> {
    let max_length = simulation.one_in(3).then(|| simulation.pick(5..300));
    let retention_ms = simulation.one_in(4).then(|| simulation.pick(500..8000));
    let has_retention = max_length.or(retention_ms).is_some();
    let this = Rc::new(Streaming { simulation: simulation.clone(), has_retention, told: RefCell::default() });
    let queue = QueueSpec { ack_timeout_ms: 3000, ..QueueSpec::default() };
    simulation.until_done(async |broker| broker.queues().declare(DEFAULT_VHOST, LOG, queue.clone()).await.ok()).await;
    let mut tasks = vec![spawn_local(this.clone().write()), spawn_local(this.clone().work(0, LOG.into()))];
    pass(simulation.pick(0..6000)).await;
    let convert = async |broker: &Broker| {
        let stream =
            broker.streams().convert(&*broker.queues().get(DEFAULT_VHOST, LOG)?, Some(GROUPS[0])).await.ok()?;
        // A group counts what it loses only once it has read its stream, which this waits for.
        broker.streams().group_info(broker.queues().get(DEFAULT_VHOST, &group_name(0))?.id).await.ok()?;
        let limit = move |spec: &mut QueueSpec| (spec.max_length, spec.retention_ms) = (max_length, retention_ms);
        broker.queues().update(&stream, limit).await.ok()
    };
    let stream = simulation.until_done(convert).await;
    for (group, name) in GROUPS.into_iter().enumerate().skip(1) {
        let mut spec = QueueSpec {
            backoff: simulation.one_in(2).then_some(Backoff { first_ms: 50, max_ms: 900 }),
            ..queue.clone()
        };
        spec.set_order_key((name == "ordered").then_some("message.from"));
        let create = async |broker: &Broker| {
            let created = broker.streams().create_group(&stream, name, StreamStart::First, spec.clone()).await;
            matches!(created, Ok(_) | Err(UsageError::GroupExists)).then_some(())
        };
        simulation.until_done(create).await;
        tasks.push(spawn_local(this.clone().work(group, group_name(group))));
    }
    tasks.extend([spawn_local(this.clone().read(stream.id)), spawn_local(this.clone().rewind())]);
    for task in tasks {
        task.await.unwrap();
    }
    this
}

impl Streaming {
    fn observe(&self, delivery: &Delivery) -> usize {
        let number = number_in(delivery);
        let told = &mut *self.told.borrow_mut();
        assert_eq!(*told.numbers.entry(delivery.id).or_insert(number), number, "two messages have one id");
        assert!(told.confirmed.get(&number).is_none_or(|id| *id == delivery.id), "message {number} has two ids");
        number
    }

    async fn write(self: Rc<Self>) {
        let simulation = &self.simulation;
        let work = async |user: &mut User| {
            let mut unconfirmed = VecDeque::new();
            while !simulation.is_over.get() {
                for _ in 0..simulation.pick(0..if simulation.one_in(20) { 60 } else { 4 }) {
                    let number = self.told.borrow().sent;
                    self.told.borrow_mut().sent += 1;
                    let (body, from) = (simulation.body_for(number), (number % 7).to_string());
                    user.client
                        .publish(&Parts { from: &from, ..to_queue(LOG, &body) }, PublishOptions::CONFIRMED)
                        .unwrap();
                    unconfirmed.push_back(number);
                }
                pass(simulation.pick(0..200)).await;
                for event in simulation.next_events(user).await {
                    let Event::Confirmed(confirmation) = event else { panic!("{event:?}") };
                    if let (Some(number), Ok(Routed::Queue(id))) = (unconfirmed.pop_front(), confirmation.verdict()) {
                        self.told.borrow_mut().confirmed.insert(number, id);
                    }
                }
            }
        };
        simulation.connect_again_and_again(work).await;
    }

    async fn read(self: Rc<Self>, stream: QueueId) {
        let simulation = &self.simulation;
        let work = async |user: &mut User| {
            let known = self.told.borrow().offsets.keys().next_back().map_or(1, |last| last + 1);
            let wanted = simulation.pick(0..known);
            let is_there = !self.has_retention && self.told.borrow().offsets.contains_key(&wanted);
            let options = ConsumeOptions { limit: Some(simulation.pick(1..200) as u32), ..ConsumeOptions::default() };
            let Ok(reader) = user.client.read_stream(stream, StreamStart::Offset(wanted), None, options).await else {
                return;
            };
            let mut previous: Option<u64> = None;
            while !simulation.is_over.get() && !simulation.one_in(30) {
                simulation.pause(user).await;
                while let Some(event) = user.client.next_event() {
                    let Event::Delivery(_, delivery) = event else { panic!("{event:?}") };
                    let offset = user.client.stream_place(reader).unwrap().offset;
                    self.observe(&delivery);
                    let told = &mut *self.told.borrow_mut();
                    assert_eq!(
                        *told.offsets.entry(offset).or_insert(delivery.id),
                        delivery.id,
                        "two messages have one offset"
                    );
                    match previous.replace(offset) {
                        None => {
                            assert!(offset == wanted || offset > wanted && !is_there, "began at {offset}, not {wanted}")
                        }
                        Some(previous) if offset != previous + 1 => told.jumps.push((previous, offset)),
                        Some(_) => {}
                    }
                    user.client.settle(reader, delivery.id, Settlement::Ack);
                }
            }
        };
        simulation.connect_again_and_again(work).await;
    }

    async fn work(self: Rc<Self>, group: usize, name: String) {
        let settle = |delivery: &Delivery| {
            let number = self.observe(delivery);
            let is_done = !self.simulation.one_in(6);
            self.told.borrow_mut().acked[group].extend(is_done.then_some(number));
            if is_done { Settlement::Ack } else { Settlement::Retry }
        };
        self.simulation.work_on(&name, |delivery| _ = self.observe(delivery), settle).await;
    }

    async fn rewind(self: Rc<Self>) {
        let simulation = &self.simulation;
        while !simulation.is_over.get() {
            pass(simulation.pick(100..3000)).await;
            let broker = simulation.any_node().0;
            let Some(group) = broker.queues().get(DEFAULT_VHOST, &group_name(simulation.pick(1..3) as usize)) else {
                continue;
            };
            let Ok(info) = broker.streams().group_info(group.id).await else { continue };
            model::check_counters(&group.name, &info.stats);
            // Only back to what has been acknowledged all through, since a move skips what comes before its place.
            let place = self.all_acked_before(GROUPS.iter().position(|it| Some(*it) == group.group_name()).unwrap());
            let _ = broker.streams().move_group(&group, StreamStart::After(place)).await;
        }
    }

    fn all_acked_before(&self, group: usize) -> MessageId {
        let told = self.told.borrow();
        let acked = told.confirmed.iter().take_while(|(number, _)| told.acked[group].contains(number));
        let ids: Vec<MessageId> = acked.map(|(_, id)| *id).collect();
        ids.get(self.simulation.pick(0..ids.len() as u64 + 1) as usize).copied().unwrap_or_default()
    }

    pub(super) async fn check_the_end(&self) {
        let broker = self.simulation.any_node().0;
        let (stream, mut user) = (broker.queues().get(DEFAULT_VHOST, LOG).unwrap(), User::new(&broker));
        let mut log = Vec::new();
        while let from = log.last().map_or(MessageId::MIN, |last: &StreamMessage| last.delivery.id.next())
            && let page = broker.streams().read(stream.id, from, TAKE_MAX).await.unwrap()
            && !page.is_empty()
        {
            log.extend(page);
        }
        let kept: Vec<usize> = log.iter().map(|message| self.observe(&message.delivery)).collect();
        let stats = broker.queues().inspect(stream.id).await.unwrap();
        assert_eq!(
            (stats.total().count, stats.ready.count),
            (kept.len() as u64, kept.len() as u64),
            "the log is miscounted"
        );
        model::check_counters(LOG, &stats);
        self.check_offsets(&log);

        for group in 0..GROUPS.len() {
            let name = group_name(group);
            let left: Vec<usize> =
                user.drain_messages(&name).await.iter().map(|delivery| self.observe(delivery)).collect();
            let stats = broker.queues().inspect(broker.queues().get(DEFAULT_VHOST, &name).unwrap().id).await.unwrap();
            assert_eq!(stats.total().count, 0, "{name} does not drain");
            model::check_counters(&name, &stats);
            let told = self.told.borrow();
            let missed =
                told.confirmed.keys().filter(|number| !told.acked[group].contains(number) && !left.contains(number));
            // What the queue's consumers finished with before it became a stream is not in the log.
            let missed: Vec<&usize> = missed
                .filter(|number| group == 0 || !told.acked[0].contains(number) || kept.contains(number))
                .collect();
            assert!(missed.iter().all(|number| !kept.contains(number)), "{name} has passed over some of {missed:?}");
            assert!(self.has_retention || missed.is_empty(), "{name} has lost {missed:?}");
            // A group cannot count what went before it had first read its stream, or just as it was moved.
            if group == 0 {
                let counted = stats.counters.overtaken() + stats.counters.removed(Reason::Deleted);
                assert!(missed.len() as u64 <= counted, "{name} has not counted all of {missed:?}");
            }
        }

        let moved = broker.queues().get(DEFAULT_VHOST, &group_name(MOVED)).unwrap();
        broker.streams().move_group(&moved, StreamStart::First).await.unwrap();
        let again: Vec<usize> = user.drain_messages(&moved.name).await.iter().map(number_in).collect();
        assert_eq!(again, kept, "a group that starts again does not get the log");
        broker.queues().delete(stream.id, DeleteIf::default()).await.unwrap();
        assert!(broker.queues().by_id(moved.id).is_none(), "a group has outlived its stream");
    }

    fn check_offsets(&self, log: &[StreamMessage]) {
        let told = &mut *self.told.borrow_mut();
        for message in log {
            let id = told.offsets.entry(message.place.offset).or_insert(message.delivery.id);
            assert_eq!(*id, message.delivery.id, "two messages have one offset");
        }
        assert!(told.offsets.values().is_sorted_by(|a, b| a < b), "offsets do not rise with ids");
        for (from, to) in &told.jumps {
            let passed_over = log.iter().find(|message| (from + 1..*to).contains(&message.place.offset));
            assert!(from < to && passed_over.is_none(), "a reader went from {from} to {to}");
        }
    }
}
