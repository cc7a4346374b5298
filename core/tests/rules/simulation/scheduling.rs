//! A queue with order by key and de-duplication, whose senders delay some messages and send some again.

use std::collections::BTreeMap;

use tokio::time::Instant;

use super::*;

const QUEUE: &str = "scheduled";
const KEYS: u64 = 6;

struct Sent {
    /// Those with the key 0 have none.
    key: u64,
    delay_ms: u64,
    /// When it was first sent, and how far the clock had been stepped by then.
    at: (Instant, u64),
    is_confirmed: bool,
    id: Option<MessageId>,
    /// Moments, counted in things that clients have done.
    first_seen: Option<usize>,
    first_acked: Option<usize>,
}

pub(super) struct Scheduling {
    simulation: Rc<Simulation>,
    sent: RefCell<Vec<Sent>>,
    moment: Cell<usize>,
}

pub(super) async fn run(simulation: Rc<Simulation>) -> Rc<Scheduling> {
    let backoff = simulation.one_in(2).then_some(Backoff { first_ms: 20, max_ms: 2000 });
    let mut spec = QueueSpec { backoff, ack_timeout_ms: simulation.pick(500..5000), ..QueueSpec::default() };
    spec.set_order_key(Some("message.from"));
    spec.set_dedup_window_ms(Some(DEDUP_WINDOW_MS_MAX));
    simulation.until_done(async |broker| broker.queues().declare(DEFAULT_VHOST, QUEUE, spec.clone()).await.ok()).await;
    let this = Rc::new(Scheduling { simulation, sent: RefCell::default(), moment: Cell::new(0) });
    let senders = (0..2).map(|_| spawn_local(this.clone().send()));
    let tasks: Vec<_> = senders.chain((0..3).map(|_| spawn_local(this.clone().work()))).collect();
    for task in tasks {
        task.await.unwrap();
    }
    this
}

impl Scheduling {
    fn next_moment(&self) -> usize {
        self.moment.replace(self.moment.get() + 1)
    }

    /// A new message, or one that has been sent before, by any connection and whether it was confirmed or not.
    fn choose(&self) -> usize {
        let (simulation, sent) = (&self.simulation, &mut *self.sent.borrow_mut());
        // Steps of days may take a message out of the window.
        if !sent.is_empty() && !simulation.steps_by_days && simulation.one_in(4) {
            return sent.len() - 1 - simulation.pick(0..sent.len().min(60) as u64) as usize;
        }
        let (key, delay_ms) =
            (simulation.pick(0..KEYS), if simulation.one_in(4) { simulation.pick(1..15_000) } else { 0 });
        let at = (Instant::now(), simulation.stepped_ms.get());
        sent.push(Sent { key, delay_ms, at, is_confirmed: false, id: None, first_seen: None, first_acked: None });
        sent.len() - 1
    }

    async fn send(self: Rc<Self>) {
        let simulation = &self.simulation;
        let work = async |user: &mut User| {
            let mut unconfirmed = std::collections::VecDeque::new();
            while !simulation.is_over.get() {
                let mut transaction = simulation.one_in(8).then(Transaction::default);
                for _ in 0..simulation.pick(0..if simulation.one_in(20) { 50 } else { 4 }) {
                    let number = self.choose();
                    let (key, delay) =
                        self.sent.borrow().get(number).map(|it| (it.key, it.delay_ms.to_string())).unwrap();
                    let (body, id, from) = (simulation.body_for(number), number.to_string(), "k".repeat(key as usize));
                    let headers = [(DEDUP_HEADER, &id), (DELAY_HEADER, &delay)];
                    let headers =
                        headers.map(|(name, value)| Header { name: name.as_bytes(), value: value.as_bytes() }).into();
                    let parts = Parts { from: &from, headers, ..to_queue(QUEUE, &body) };
                    match &mut transaction {
                        Some(transaction) => transaction.publish(&user.client, &parts, &[]).unwrap(),
                        None => unconfirmed
                            .push_back((number, user.client.publish(&parts, PublishOptions::CONFIRMED).unwrap()).0),
                    }
                }
                drop(transaction.map(|transaction| user.broker.commit(transaction)));
                pass(simulation.pick(0..400)).await;
                for event in simulation.next_events(user).await {
                    let Event::Confirmed(confirmation) = event else { panic!("{event:?}") };
                    self.sent.borrow_mut()[unconfirmed.pop_front().unwrap()].is_confirmed |=
                        confirmation.verdict().is_ok();
                }
            }
        };
        simulation.connect_again_and_again(work).await;
    }

    fn observe(&self, delivery: &Delivery) -> usize {
        let (number, moment) = (number_in(delivery), self.next_moment());
        let sent = &mut self.sent.borrow_mut()[number];
        assert_eq!(*sent.id.get_or_insert(delivery.id), delivery.id, "message {number} was stored twice");
        // A queue does not correct for being ahead of the clock by under a second.
        let (began, stepped_before) = sent.at;
        let waited = began.elapsed().as_millis() as u64 + self.simulation.stepped_ms.get() - stepped_before + 1000;
        assert!(waited >= sent.delay_ms, "message {number} came after {waited} of {} ms", sent.delay_ms);
        sent.first_seen.get_or_insert(moment);
        number
    }

    fn acknowledge(&self, delivery: &Delivery) -> Settlement {
        self.sent.borrow_mut()[number_in(delivery)].first_acked.get_or_insert(self.next_moment());
        Settlement::Ack
    }

    async fn work(self: Rc<Self>) {
        let settle = |delivery: &Delivery| {
            if self.simulation.one_in(5) { Settlement::Retry } else { self.acknowledge(delivery) }
        };
        self.simulation.work_on(QUEUE, |delivery| _ = self.observe(delivery), settle).await;
    }

    pub(super) async fn check_the_end(&self) {
        let broker = self.simulation.any_node().0;
        let (queue, mut user) = (broker.queues().get(DEFAULT_VHOST, QUEUE).unwrap().id, User::new(&broker));
        while let taken = user.pop(QUEUE, TAKE_MAX).await
            && !taken.is_empty()
        {
            taken.iter().for_each(|delivery| _ = self.observe(delivery));
            taken.iter().for_each(|delivery| _ = self.acknowledge(delivery));
            user.settle_claims(QUEUE, &taken, Settlement::Ack).await;
            pass(1).await;
        }
        let stats = broker.queues().inspect(queue).await.unwrap();
        assert_eq!(stats.total(), Tally::default(), "the queue does not drain");
        model::check_counters(QUEUE, &stats);
        self.check_order();
        broker.queues().delete(queue, DeleteIf::default()).await.unwrap();
    }

    fn check_order(&self) {
        let sent = self.sent.borrow();
        let lost = sent.iter().position(|sent| sent.is_confirmed && sent.first_acked.is_none());
        assert_eq!(lost, None, "a message was lost");
        let in_order: BTreeMap<_, _> =
            sent.iter().enumerate().filter_map(|(number, it)| Some(((it.key, it.id?), number))).collect();
        let in_order: Vec<usize> = in_order.into_values().collect();
        for &[first, second] in
            in_order.array_windows().filter(|[a, b]| sent[*a].key == sent[*b].key && sent[*a].key > 0)
        {
            let is_in_turn = sent[first].first_acked.is_some_and(|acked| Some(acked) < sent[second].first_seen);
            assert!(is_in_turn, "message {second} went out before {first}, which has its key, was acknowledged");
        }
    }
}
