//! All that depends on time, on virtual time: the adapter and a broker in this process, over pipes.

use std::sync::Arc;
use std::time::Duration;

use rumqttc::v5::mqttbytes::v5::{Packet, Publish, PublishProperties};
use tokio::time::Instant;
use triq_core::{Broker, BrokerOptions, Clock, CloseProbe, DEFAULT_VHOST, Settings, Sharing, Timestamp, WireOptions};
use triq_storage::{Fault, MemoryStore};

use super::*;

struct Node {
    broker: Broker,
    options: BrokerOptions,
    store: Arc<MemoryStore>,
}

impl Node {
    async fn start(edit: impl FnOnce(&mut Settings)) -> Self {
        let store = Arc::<MemoryStore>::default();
        let clock = Clock::virtual_from(Timestamp(1_800_000_000_000));
        let mut options = BrokerOptions { clock, ..BrokerOptions::new(store.clone()) };
        edit(&mut options.settings);
        Self { broker: Self::broker(&options).await, options, store }
    }

    async fn broker(options: &BrokerOptions) -> Broker {
        Broker::start(options.clone()).await.unwrap()
    }

    async fn crash(&mut self) {
        self.broker.halt();
        self.broker = Self::broker(&self.options).await;
    }

    fn dial(&self) -> Mqtt {
        let (near, far) = tokio::io::duplex(64 << 10);
        tokio::spawn(triq_mqtt::serve(far, ([127, 0, 0, 1], 1).into(), self.broker.clone()));
        Mqtt::new(near)
    }

    async fn connect(&self, hello: Hello) -> Mqtt {
        hello.over(self.dial()).await
    }

    async fn subscriber(&self, text: &str) -> Mqtt {
        let mut client = self.connect(clean("")).await;
        client.subscribe(text, 1).await;
        client
    }

    fn queues(&self) -> usize {
        self.broker.definitions().all_queues().count()
    }
}

async fn pass(seconds: u64) {
    tokio::time::sleep(Duration::from_secs(seconds)).await;
}

/// What a future gives, and how many whole seconds it took.
async fn timed<T>(future: impl Future<Output = T>) -> (T, u64) {
    let started = Instant::now();
    (future.await, started.elapsed().as_secs_f64().round() as u64)
}

fn lasting(seconds: u32, client_id: &str) -> Hello {
    persistent(client_id).with(|asked| asked.session_expiry_interval = Some(seconds))
}

fn expiring(seconds: u32, publish: Publish) -> Publish {
    Publish {
        properties: Some(PublishProperties { message_expiry_interval: Some(seconds), ..Default::default() }),
        ..publish
    }
}

#[tokio::test(start_paused = true)]
async fn a_trickled_connect_is_cut_off() {
    let node = Node::start(|_| {}).await;
    let mut client = node.dial();
    for byte in b"\x10\x20\0" {
        client.write(&[*byte]).await;
        pass(4).await;
    }
    assert_eq!(timed(client.frame()).await, (None, 3));
}

#[tokio::test(start_paused = true)]
async fn a_silent_client_is_dropped_after_one_and_a_half_keep_alives() {
    let node = Node::start(|_| {}).await;
    let mut watcher = node.subscriber("will").await;
    let mut hello = clean("c").will("will", "silent", 0);
    hello.connect.keep_alive = 10;
    let mut client = node.connect(hello).await;
    for _ in 0..3 {
        pass(14).await;
        client.ping().await;
    }
    assert_eq!(timed(client.dismissal()).await, (0x8D, 15));
    assert_eq!(watcher.bodies(1).await, ["silent"]);
}

#[tokio::test(start_paused = true)]
async fn a_will_waits_for_its_delay_or_the_sessions_end_and_a_resume_cancels_it() {
    let node = Node::start(|_| {}).await;
    let mut watcher = node.subscriber("will").await;
    node.connect(lasting(60, "back").will("will", "cancelled", 5)).await.vanish().await;
    pass(4).await;
    let _back = node.connect(lasting(60, "back")).await;
    for (expiry_s, waited) in [(60, 8), (3, 3), (0, 0)] {
        let name = expiry_s.to_string();
        node.connect(lasting(expiry_s, &name).will("will", &name, 8)).await.vanish().await;
        assert_eq!(timed(watcher.bodies(1)).await, (vec![name], waited));
    }
}

#[tokio::test(start_paused = true)]
async fn what_a_client_sent_before_it_reconnected_counts_though_the_store_was_slow() {
    struct Closed;
    impl CloseProbe for Closed {
        fn has_closed(&self) -> bool {
            true
        }
    }
    let node = Node::start(|_| {}).await;
    let mut watcher = node.subscriber("seen").await;
    let ((near, far), mut options) = (tokio::io::duplex(1 << 20), WireOptions::default());
    options.close_probe = Some(Arc::new(Closed));
    tokio::spawn(triq_mqtt::serve_with(far, ([127, 0, 0, 1], 1).into(), node.broker.clone(), options));
    let mut device = clean("device").will("seen", "will", 0).over(Mqtt::new(near)).await;
    pass(1).await;

    node.store.inject(Fault::Stall(Duration::from_secs(2)));
    device.send(Packet::Publish(Publish { pkid: 1, ..retained("state", "on") })).await;
    pass(1).await;
    // So many that they take several reads.
    let readings = vec!["r".repeat(1000); 500];
    for reading in &readings {
        device.publish(message("seen", reading, 0)).await;
    }
    device.write(b"\xE0\0").await;
    let mut again = node.connect(clean("device")).await;
    again.publish(message("seen", "back", 0)).await;

    assert!(watcher.bodies(500).await == readings);
    assert_eq!(watcher.bodies(1).await, ["back"]);
}

#[tokio::test(start_paused = true)]
async fn an_expired_session_leaves_nothing_behind_even_after_a_crash() {
    let mut node = Node::start(|settings| settings.mqtt.exclusive_subscription = true).await;
    let mut client = node.connect(lasting(100, "leaves-no-trace")).await;
    for text in ["t", "$share/g/t", "$exclusive/leaves-no-trace"] {
        client.subscribe(text, 2).await;
    }
    client.publish(message("t", "leaves-no-trace", 2)).await;
    pass(500).await;
    node.crash().await;

    pass(99).await;
    assert_eq!((node.queues(), node.broker.mqtt_sessions().list(DEFAULT_VHOST).await.unwrap().len()), (1, 1));
    pass(2).await;
    assert_eq!((node.queues(), node.broker.mqtt_sessions().list(DEFAULT_VHOST).await.unwrap().len()), (0, 0));
    pass(600).await;
    let traces = node
        .store
        .entries()
        .into_iter()
        .filter(|(key, value)| text(&[&key[..], value].concat()).contains("leaves-no-trace"));
    assert_eq!(traces.collect::<Vec<_>>(), []);
}

#[tokio::test(start_paused = true)]
async fn a_disconnect_can_change_the_expiry_and_3_1_1_takes_it_from_the_settings() {
    let node = Node::start(|_| {}).await;
    let mut client = node.connect(lasting(1, "new")).await;
    client.write(b"\xE0\x07\0\x05\x11\0\0\0\x09").await;
    node.dial().write(b"\x10\x0F\0\x04MQTT\x04\0\0\0\0\x03old\xE0\0").await;
    for (seconds, sessions) in [(8, 2), (2, 1), (7189, 1), (2, 0)] {
        pass(seconds).await;
        assert_eq!(node.broker.mqtt_sessions().list(DEFAULT_VHOST).await.unwrap().len(), sessions);
    }
}

#[tokio::test(start_paused = true)]
async fn message_expiry_counts_down_wherever_a_message_waits() {
    let node = Node::start(|_| {}).await;
    let mut away = node.connect(persistent("away")).await;
    away.subscribe("t/+", 1).await;
    away.disconnect().await;
    let mut slow = node.connect(clean("").window(1)).await;
    slow.subscribe("#", 1).await;
    slow.send_all("first", &["fills the window"]).await;
    let held = slow.next().await;
    slow.publish(expiring(5, retained("t/1", "short"))).await;
    slow.publish(expiring(60, retained("t/2", "long"))).await;

    pass(10).await;

    slow.acknowledge(&held).await;
    for mut client in [slow, node.connect(persistent("away")).await, node.subscriber("t/+").await] {
        let publish = client.next().await;
        assert_eq!(
            (text(&publish.payload), publish.properties.unwrap().message_expiry_interval),
            ("long".into(), Some(50))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn delayed_messages_come_on_time_in_order_and_are_retained_only_then() {
    let node = Node::start(|_| {}).await;
    let mut client = node.subscriber("t").await;
    client.publish(retained("$delayed/20/t", "late")).await;
    client.send_all("$delayed/5/t", &numbers(0..300)).await;
    assert_eq!(timed(client.bodies(300)).await, (numbers(0..300), 5));
    assert!(node.broker.retained_messages().get(DEFAULT_VHOST, "t").await.unwrap().is_none());
    assert_eq!(timed(client.bodies(1)).await, (vec!["late".into()], 15));
    assert_eq!(node.subscriber("t").await.bodies(1).await, ["late"]);
}

#[tokio::test(start_paused = true)]
async fn a_stuck_member_holds_up_its_group_for_a_second_only() {
    let node = Node::start(|settings| settings.mqtt.shared_subscription_strategy = Sharing::Sticky).await;
    let mut stuck = node.connect(clean("").window(1)).await;
    stuck.subscribe("$share/g/t", 1).await;
    let mut publisher = node.connect(clean("")).await;
    publisher.send_all("t", &["held"]).await;
    let held = stuck.next().await;
    let mut other = node.subscriber("$share/g/t").await;

    publisher.send_all("t", &numbers(0..100)).await;

    assert_eq!(timed(other.bodies(100)).await, (numbers(0..100), 1));
    stuck.acknowledge(&held).await;
    stuck.ping().await;
    publisher.send_all("t", &["its own again"]).await;
    assert_eq!(stuck.bodies(1).await, ["its own again"]);
}

#[tokio::test(start_paused = true)]
async fn a_client_of_a_node_that_has_just_left_connects_elsewhere_without_a_long_wait() {
    let network = Arc::<triq_core::testing::MemoryNetwork>::default();
    let Node { broker: alone, options, store } = Node::start(|_| {}).await;
    alone.shut_down().await;
    let member = || BrokerOptions { cluster: Some(network.options()), ..options.clone() };
    let (leaving, broker) = (Node::broker(&member()).await, Node::broker(&member()).await);
    let staying = Node { broker, options: member(), store };
    pass(1).await;
    leaving.shut_down().await;
    assert!(timed(staying.connect(clean("c"))).await.1 < 3);
}

#[tokio::test(start_paused = true)]
async fn a_group_stores_a_message_of_qos_0_only_while_no_member_is_connected() {
    let node = Node::start(|_| {}).await;
    let (mut member, mut publisher) = (node.connect(persistent("m")).await, node.connect(clean("")).await);
    member.subscribe("$share/g/t", 1).await;
    pass(2).await;
    let before = node.store.entries();
    publisher.publish(message("t", "live", 0)).await;
    assert_eq!(member.bodies(1).await, ["live"]);
    pass(1).await;
    assert_eq!(node.store.entries(), before);

    member.disconnect().await;
    publisher.publish(message("t", "stored", 0)).await;
    pass(1).await;
    assert_eq!(node.connect(persistent("m")).await.bodies(1).await, ["stored"]);
}

#[tokio::test(start_paused = true)]
async fn a_group_whose_members_crashed_waits_a_while_for_them() {
    let mut node = Node::start(|_| {}).await;
    let _member = node.subscriber("$share/g/t").await;
    node.crash().await;
    for (seconds, queues) in [(29, 1), (62, 0)] {
        pass(seconds).await;
        assert_eq!(node.queues(), queues);
    }
}

#[tokio::test(start_paused = true)]
async fn delayed_messages_meet_a_length_limit_one_by_one() {
    let node = Node::start(|_| {}).await;
    let overflow = Some(triq_core::Overflow::RejectPublish);
    let spec = triq_core::QueueSpec { max_length: Some(10), overflow, ..Default::default() };
    let queue = node.broker.queues().declare(DEFAULT_VHOST, "q", spec).await.unwrap().queue.id;
    let mut client = node.connect(clean("")).await;
    client.send_all("$delayed/1/$queue/q", &numbers(0..25)).await;
    client.send_all("$delayed/1/$queue/missing", &["m"]).await;
    pass(2).await;
    let stats = node.broker.queues().inspect(queue).await.unwrap();
    assert_eq!((stats.ready.count, stats.counters.removed(triq_core::Reason::Refused)), (10, 15));
    let status = node.broker.monitor().node_statuses().await.remove(0).1.unwrap();
    assert_eq!(status.traffic.iter().map(|traffic| traffic.unrouted).sum::<u64>(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_slow_commit_is_not_taken_for_the_clients_silence() {
    let node = Node::start(|_| {}).await;
    // Either of two things that are ready at once may be looked at first.
    for _ in 0..20 {
        let mut client = node.dial();
        client.write(b"\x10\x0d\0\x04MQTT\x05\x02\0\x01\0\0\0").await;
        client.reply().await;
        (0..3).for_each(|_| node.store.inject(triq_storage::Fault::Stall(Duration::from_secs(3))));
        client.publish(retained("t", "m")).await;
        assert!(client.is_served().await);
    }
}

#[tokio::test(start_paused = true)]
async fn an_old_message_from_a_sessions_queue_does_not_replace_a_newer_retained_one() {
    let node = Node::start(|_| {}).await;
    let mut client = node.connect(persistent("p").window(1)).await;
    client.subscribe("s/2", 1).await;
    let mut publisher = node.connect(clean("")).await;
    publisher.publish(message("s/2", "fills the window", 1)).await;
    let held = client.next().await;
    for number in 0..5 {
        publisher.publish(retained(&format!("s/1/{number}"), "ahead of it")).await;
    }
    // In one write, so that both are retained before either is routed.
    publisher.write(b"\x33\x0b\0\x03s/2\0\x09\0old\x31\x09\0\x03s/2\0new").await;
    publisher.reply().await;
    assert_eq!(client.next().await.payload, "new");
    pass(1).await;

    client.subscribe("s/#", 1).await;
    client.acknowledge(&held).await;

    assert_eq!(client.bodies(7).await[6], "new");
}
