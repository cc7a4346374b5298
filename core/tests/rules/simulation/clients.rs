//! Random clients, which publish, consume, claim and commit transactions, and tell the model what they hear.

use std::collections::{BTreeMap, VecDeque};

use super::model::{Sent, Transacted};
use super::*;

const WINDOW: usize = 40;
/// How many last-value keys there are.
pub(super) const KEYS: u64 = 40;

struct Held {
    consumer: ConsumerId,
    queue: usize,
    id: MessageId,
    number: usize,
}

struct Connection {
    simulation: Rc<Simulation>,
    user: User,
    name: (usize, u64),
    window: WindowId,
    consumers: BTreeMap<ConsumerId, usize>,
    held: Vec<Held>,
    unconfirmed: VecDeque<usize>,
    /// Each with its queue, and the model's moment when it was asked for.
    takes: BTreeMap<Ticket, (usize, usize)>,
    /// Each with the queue, id and number of its message.
    acks: BTreeMap<Ticket, (usize, MessageId, usize)>,
}

pub(super) async fn run(simulation: Rc<Simulation>, client: usize) {
    for connection in 0.. {
        let mut user = User::new(&simulation.any_node().0);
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
            while !simulation.one_in(150) && !simulation.is_over.get() {
                connection.act().await;
                connection.user.client.flush().await;
                let patience = Duration::from_millis(simulation.pick(1..400));
                let _ = tokio::time::timeout(patience, connection.user.client.wait()).await;
                pass(simulation.pick(0..40)).await;
                connection.take_events();
            }
        };
        tokio::select! { biased; _ = closing => {}, () = work => {} }
        connection.take_events();
        drop(connection);
        if simulation.is_over.get() {
            return;
        }
        pass(100).await;
    }
}

impl Simulation {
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
        let (body, from) = (format!("{} {}", sent.len() - 1, "x".repeat(padding)), self.pick(0..KEYS).to_string());
        let ttl_ms = self.one_in(10).then(|| self.pick(0..9000));
        let topic = self.specs[queue].topic_filter.as_deref().filter(|_| self.one_in(4));
        let addressed = topic.map_or(to_queue(QUEUES[queue], &body), |topic| to_topic(topic, &body));
        send(&Parts { priority, ttl_ms, from: &from, ..addressed });
        sent.len() - 1
    }

    /// Chooses how a delivery ends.
    fn settlement(&self, number: usize) -> Settlement {
        match self.pick(0..10) {
            0..2 => Settlement::Retry,
            2 => Settlement::Reject,
            _ => {
                self.model.borrow_mut().sent[number].acked = true;
                Settlement::Ack
            }
        }
    }
}

impl Connection {
    async fn act(&mut self) {
        let simulation = self.simulation.clone();
        let queue = simulation.pick(0..DEAD as u64) as usize;
        match simulation.pick(0..100) {
            0..25 => {
                let most = if simulation.one_in(10) { 200 } else { 8 };
                for _ in 0..simulation.pick(1..most) {
                    let publish =
                        |parts: &Parts<'_>| assert!(self.user.client.publish(parts, PublishOptions::CONFIRMED).is_ok());
                    self.unconfirmed.push_back(simulation.compose(queue, Some(self.name), publish));
                }
            }
            25..30 => self.transact().await,
            30..42 => {
                let take = Take { wait: simulation.one_in(4), ..claim(simulation.pick(1..20) as u32) };
                let ticket = self.user.client.take(simulation.ids[queue], take);
                self.takes.insert(ticket, (queue, simulation.model.borrow().moment()));
            }
            42..46 if self.consumers.len() < 3 => {
                let options = ConsumeOptions {
                    limit: Some(simulation.pick(1..30) as u32),
                    window: Some(self.window),
                    priority: simulation.pick(0..2) as i32,
                    exclusive: simulation.one_in(20),
                };
                if let Ok(consumer) = self.user.client.consume(simulation.ids[queue], options).await {
                    self.consumers.insert(consumer, queue);
                }
            }
            46..48 => {
                if let Some((consumer, _)) = self.consumers.pop_first() {
                    self.user.client.cancel(consumer).await;
                }
            }
            _ => {
                for held in self.some_held() {
                    self.user.client.settle(held.consumer, held.id, simulation.settlement(held.number));
                }
            }
        }
    }

    fn some_held(&mut self) -> Vec<Held> {
        let pick = |below: usize| self.simulation.pick(0..below as u64) as usize;
        (0..pick(self.held.len() + 1)).map(|_| self.held.swap_remove(pick(self.held.len()))).collect()
    }

    async fn transact(&mut self) {
        let (simulation, mut transaction, held) = (self.simulation.clone(), Transaction::default(), self.some_held());
        let client = &mut self.user.client;
        let compose = |queue| simulation.compose(queue, None, |parts| transaction.publish(client, parts, &[]).unwrap());
        let published: Vec<usize> = (0..DEAD).map(compose).collect();
        for held in &held {
            transaction.settle(client, held.consumer, held.id, Settlement::Ack);
            simulation.model.borrow_mut().sent[held.number].acked = true;
        }
        let acknowledged: Vec<_> = held.iter().map(|held| (held.queue, held.id)).collect();
        let transacted = Transacted { published: published.clone(), acknowledged: acknowledged.clone() };
        simulation.model.borrow_mut().transactions.push(transacted);
        let commit = self.user.broker.commit(transaction);
        let is_committed = spawn_local(async move {
            let outcome = commit.await;
            let model = &mut *simulation.model.borrow_mut();
            for number in published {
                model.sent[number].confirmed = outcome.is_ok();
                model.sent[number].refused = matches!(outcome, Err(TransactionError::Refused(_)));
            }
            for (queue, id) in acknowledged.into_iter().filter(|_| outcome.is_ok()) {
                model.note_acknowledged(queue, id);
            }
            outcome.is_ok()
        });
        if !held.is_empty() {
            let settlement = if is_committed.await.unwrap() { Settlement::Ack } else { Settlement::Retry };
            held.iter().for_each(|held| client.settle(held.consumer, held.id, settlement));
        }
    }

    fn take_events(&mut self) {
        let simulation = self.simulation.clone();
        while let Some(event) = self.user.client.next_event() {
            match event {
                Event::Confirmed(confirmation) => self.note_confirmation(confirmation),
                Event::Delivery(consumer, delivery) => {
                    let queue = self.consumers[&consumer];
                    self.held.push(Held {
                        consumer,
                        queue,
                        id: delivery.id,
                        number: simulation.observe(queue, &delivery),
                    });
                    assert!(self.held.len() <= WINDOW, "the window was overrun");
                }
                Event::Answer(ticket, Ok(Answer::Messages(taken, _))) => self.settle_taken(ticket, &taken),
                Event::Answer(ticket, Ok(Answer::Count(count))) => {
                    if let Some((queue, id, number)) = self.acks.remove(&ticket).filter(|_| count == 1) {
                        let model = &mut *simulation.model.borrow_mut();
                        model.sent[number].done = true;
                        model.note_acknowledged(queue, id);
                    }
                }
                Event::Answer(_, Err(error)) => assert_eq!(error, QueueError::Unavailable),
                other => panic!("{other:?}"),
            }
        }
    }

    fn note_confirmation(&mut self, confirmation: Confirmation) {
        let sent = &mut self.simulation.model.borrow_mut().sent[self.unconfirmed.pop_front().unwrap()];
        match confirmation.strict_verdict() {
            Ok(Routed::Queue(id)) => {
                sent.confirmed = true;
                // With a copy in the passing queue, the id may be that one's.
                if confirmation.stored == 1 {
                    assert_eq!(*sent.ids.entry((sent.queue, 0)).or_insert(id), id, "confirmed under another id");
                }
            }
            Err(refusal) => sent.refused = refusal == Refusal::Full,
            Ok(other) => panic!("routed to {other:?}"),
        }
    }

    fn settle_taken(&mut self, ticket: Ticket, taken: &[Delivery]) {
        let simulation = &self.simulation;
        let (queue, asked_at) = self.takes.remove(&ticket).unwrap();
        for delivery in taken {
            let number = simulation.observe(queue, delivery);
            let has_returned = simulation.model.borrow().was_acknowledged_by(asked_at, queue, delivery.id);
            assert!(!has_returned, "message {number} came back after its acknowledgement was committed");
            if !simulation.one_in(10) {
                let settlement = simulation.settlement(number);
                let ticket = self.user.client.settle_claims(simulation.ids[queue], vec![delivery.id], settlement);
                self.acks.extend((settlement == Settlement::Ack).then_some((ticket, (queue, delivery.id, number))));
            }
        }
    }
}
