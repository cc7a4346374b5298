//! Brokers on virtual time, and a client that reads as a story.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use triq_core::testing::MemoryNetwork;
use triq_core::*;
use triq_storage::MemoryStore;

pub(crate) const START: Timestamp = Timestamp(1_800_000_000_000);

/// Lets every task run until this much virtual time has passed.
pub(crate) async fn pass(ms: u64) {
    tokio::time::sleep(Duration::from_millis(ms)).await;
}

pub(crate) fn spec(edit: impl FnOnce(&mut QueueSpec)) -> QueueSpec {
    let mut spec = QueueSpec::default();
    edit(&mut spec);
    spec
}

pub(crate) fn dead_lettering_to(queue: &str, edit: impl FnOnce(&mut QueueSpec)) -> QueueSpec {
    QueueSpec { dead_letter_exchange: Some(String::new()), dead_letter_routing_key: Some(queue.into()), ..spec(edit) }
}

pub(crate) fn numbers(range: std::ops::Range<usize>) -> Vec<String> {
    range.map(|number| number.to_string()).collect()
}

pub(crate) struct World {
    pub store: Arc<MemoryStore>,
    pub clock: Clock,
    pub network: Option<Arc<MemoryNetwork>>,
    pub nodes: Vec<Broker>,
}

impl World {
    pub(crate) async fn alone() -> Self {
        Self::start(None, 1).await
    }

    pub(crate) async fn cluster(nodes: usize) -> Self {
        Self::start(Some(Arc::default()), nodes).await
    }

    /// Alone, with one queue named `q`.
    pub(crate) async fn with(spec: QueueSpec) -> Self {
        let world = Self::alone().await;
        world.declare("q", spec).await;
        world
    }

    async fn start(network: Option<Arc<MemoryNetwork>>, nodes: usize) -> Self {
        let mut world = Self { store: Arc::default(), clock: Clock::virtual_from(START), network, nodes: Vec::new() };
        testing::use_few_shards(&*world.store, 4).await;
        for _ in 0..nodes {
            world.add_node().await;
        }
        world
    }

    pub(crate) fn options(&self) -> BrokerOptions {
        let cluster = self.network.as_ref().map(MemoryNetwork::options);
        BrokerOptions { clock: self.clock.clone(), cluster, ..BrokerOptions::new(self.store.clone()) }
    }

    pub(crate) async fn add_node(&mut self) -> usize {
        self.nodes.push(Broker::start(self.options()).await.unwrap());
        self.nodes.len() - 1
    }

    /// Crashes the first node, and starts another in its place.
    pub(crate) async fn crash(&mut self) {
        self.nodes[0].halt();
        self.nodes[0] = Broker::start(self.options()).await.unwrap();
    }

    /// Any node that is running.
    pub(crate) fn broker(&self) -> &Broker {
        self.nodes.iter().find(|node| node.unready_reason().is_none()).unwrap_or(&self.nodes[0])
    }

    pub(crate) async fn declare(&self, name: &str, spec: QueueSpec) -> QueueId {
        self.broker().queues().declare(DEFAULT_VHOST, name, spec).await.unwrap().queue.id
    }

    pub(crate) async fn update(&self, name: &str, edit: impl Fn(&mut QueueSpec) + Send + Sync + 'static) {
        self.broker().queues().update(&self.broker().queues().get(DEFAULT_VHOST, name).unwrap(), edit).await.unwrap();
    }

    pub(crate) async fn set(&self, key: &str, value: &str) {
        self.broker().topology().set_settings(vec![(key.into(), Some(value.into()))]).await.unwrap();
    }

    pub(crate) fn exists(&self, name: &str) -> bool {
        self.broker().queues().get(DEFAULT_VHOST, name).is_some()
    }

    pub(crate) fn id(&self, name: &str) -> QueueId {
        self.broker().queues().get(DEFAULT_VHOST, name).unwrap().id
    }

    pub(crate) async fn stats(&self, name: &str) -> QueueStats {
        self.broker().queues().inspect(self.id(name)).await.unwrap()
    }

    /// Has the queue loaded, which asking for its counts does not.
    pub(crate) async fn load(&self, name: &str) {
        self.broker().queues().peek(self.id(name), MessageId::MAX..=MessageId::MAX, 1).await.unwrap();
    }

    pub(crate) async fn ready(&self, name: &str) -> u64 {
        self.stats(name).await.ready.count
    }

    pub(crate) async fn removed(&self, name: &str, reason: Reason) -> u64 {
        self.stats(name).await.counters.removed(reason)
    }

    pub(crate) fn owner_of(&self, name: &str) -> usize {
        let definitions = self.broker().definitions();
        let owner = definitions.owner_of(definitions.queue(DEFAULT_VHOST, name).unwrap());
        self.nodes.iter().position(|node| Some(node.node_id()) == owner).unwrap()
    }

    pub(crate) fn user(&self) -> User {
        User::new(self.broker())
    }

    pub(crate) fn user_on(&self, node: usize) -> User {
        User::new(&self.nodes[node])
    }

    pub(crate) fn stored_bytes(&self) -> usize {
        self.store.entries().iter().map(|(key, value)| key.len() + value.len()).sum()
    }
}

pub(crate) fn body(delivery: &Delivery) -> String {
    String::from_utf8_lossy(delivery.parts().body).into()
}

pub(crate) fn bodies(deliveries: &[Delivery]) -> Vec<String> {
    deliveries.iter().map(body).collect()
}

pub(crate) fn to_queue<'a>(queue: &'a str, body: &'a str) -> Parts<'a> {
    Parts::new(Protocol::Resp, Address::Queue(queue), "tester", body.as_bytes())
}

pub(crate) fn to_topic<'a>(topic: &'a str, body: &'a str) -> Parts<'a> {
    Parts { address: Address::Topic(topic.as_bytes()), ..to_queue("", body) }
}

pub(crate) fn claim(max: u32) -> Take {
    Take { max, hold: Hold::Claim { timeout_ms: None, claimant: None }, wait: false }
}

pub(crate) struct User {
    pub client: Client,
    pub broker: Broker,
    /// Events that came while it waited for another.
    events: VecDeque<Event>,
}

impl User {
    pub(crate) fn new(broker: &Broker) -> Self {
        Self { client: broker.client(Identity::new(Protocol::Resp)), broker: broker.clone(), events: VecDeque::new() }
    }

    fn id(&self, queue: &str) -> QueueId {
        self.broker.queues().get(DEFAULT_VHOST, queue).unwrap().id
    }

    pub(crate) async fn wait_for<T>(&mut self, mut pick: impl FnMut(Event) -> Result<T, Box<Event>>) -> T {
        self.client.flush().await;
        loop {
            while let Some(event) = self.client.next_event() {
                match pick(event) {
                    Ok(picked) => return picked,
                    Err(other) => self.events.push_back(*other),
                }
            }
            self.client.flush().await;
            tokio::time::timeout(Duration::from_secs(120), self.client.wait()).await.expect("no event came");
        }
    }

    pub(crate) async fn confirmation(&mut self) -> Confirmation {
        self.wait_for(
            |event| if let Event::Confirmed(confirmation) = event { Ok(confirmation) } else { Err(event.into()) },
        )
        .await
    }

    pub(crate) async fn answer(&mut self) -> Result<Answer, QueueError> {
        self.wait_for(|event| if let Event::Answer(_, answer) = event { Ok(answer) } else { Err(event.into()) }).await
    }

    pub(crate) async fn publish(&mut self, parts: Parts<'_>) -> Result<Routed, Refusal> {
        self.client.publish(&parts, PublishOptions::CONFIRMED).unwrap();
        self.confirmation().await.verdict()
    }

    /// Publishes them as one batch, and expects each to be stored.
    pub(crate) async fn send(&mut self, queue: &str, bodies: &[impl AsRef<str>]) {
        for body in bodies {
            self.client.publish(&to_queue(queue, body.as_ref()), PublishOptions::CONFIRMED).unwrap();
        }
        for _ in bodies {
            assert!(matches!(self.confirmation().await.verdict(), Ok(Routed::Queue(_))));
        }
    }

    pub(crate) async fn pop(&mut self, queue: &str, max: u32) -> Vec<Delivery> {
        self.client.take(self.id(queue), claim(max));
        let Ok(Answer::Messages(messages, _)) = self.answer().await else { panic!("the take failed") };
        messages
    }

    pub(crate) async fn settle_claims(&mut self, queue: &str, deliveries: &[Delivery], settlement: Settlement) -> u64 {
        self.client.settle_claims(self.id(queue), deliveries.iter().map(|delivery| delivery.id).collect(), settlement);
        let Ok(Answer::Count(count)) = self.answer().await else { panic!("settling failed") };
        count
    }

    /// Takes and acknowledges all that is ready.
    pub(crate) async fn drain_messages(&mut self, queue: &str) -> Vec<Delivery> {
        let mut all = Vec::new();
        while let taken = self.pop(queue, TAKE_MAX).await
            && !taken.is_empty()
        {
            assert_eq!(self.settle_claims(queue, &taken, Settlement::Ack).await, taken.len() as u64);
            // The simulation takes very many calls to the store at one instant for a loop.
            if !all.is_empty() {
                pass(1).await;
            }
            all.extend(taken);
        }
        all
    }

    pub(crate) async fn drain(&mut self, queue: &str) -> Vec<String> {
        bodies(&self.drain_messages(queue).await)
    }

    pub(crate) async fn consume(&mut self, queue: &str, limit: u32) -> ConsumerId {
        self.consume_with(queue, ConsumeOptions { limit: Some(limit), ..ConsumeOptions::default() }).await
    }

    pub(crate) async fn consume_with(&mut self, queue: &str, options: ConsumeOptions) -> ConsumerId {
        let consumer = self.client.consume(self.id(queue), options).await.unwrap();
        self.client.flush().await;
        consumer
    }

    /// All that comes until things are quiet. It takes some 30 ms.
    pub(crate) async fn events(&mut self) -> Vec<Event> {
        for _ in 0..6 {
            self.client.flush().await;
            let _ = tokio::time::timeout(Duration::from_millis(5), async {
                loop {
                    self.events.extend(std::iter::from_fn(|| self.client.next_event()));
                    self.client.flush().await;
                    self.client.wait().await;
                }
            })
            .await;
        }
        self.events.drain(..).collect()
    }

    pub(crate) async fn received(&mut self) -> Vec<Delivery> {
        let events = self.events().await.into_iter();
        events
            .filter_map(|event| if let Event::Delivery(_, delivery) = event { Some(delivery) } else { None })
            .collect()
    }

    pub(crate) async fn settle(&mut self, consumer: ConsumerId, deliveries: &[Delivery], settlement: Settlement) {
        deliveries.iter().for_each(|delivery| self.client.settle(consumer, delivery.id, settlement));
        self.client.flush().await;
    }
}
