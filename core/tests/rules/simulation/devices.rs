//! Devices with persistent sessions, which connect to any node, take over their own sessions, vanish and leave wills.
//!
//! Each keeps what an MQTT client keeps between connections. They send each other messages at QoS 2, which must arrive
//! exactly once, and all get a broadcast at QoS 1, which must arrive at least once and in order.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::FutureExt;
use triq_core::session::*;

use super::*;

const DEVICES: usize = 4;
const WILLS: &str = "wills";
const PATIENCE: Duration = Duration::from_millis(CHAOS_MS + 120_000);

/// What a device keeps between its connections.
#[derive(Default)]
struct Device {
    has_session: bool,
    is_subscribed: bool,
    /// Its own publishes by packet id. The body is gone once the broker has said that it has the message.
    sending: BTreeMap<u16, Option<(usize, String)>>,
    last_packet_id: u16,
    /// The packet ids of the messages that it has had at QoS 2, until the broker releases them.
    unreleased: BTreeSet<u16>,
    had: BTreeSet<String>,
    /// For each of the broadcaster's connections, the number of the latest message that has come.
    latest: BTreeMap<String, u64>,
    /// What the broker has confirmed to a sender, and this device has not had.
    owed: BTreeSet<String>,
}

pub(super) struct Fleet {
    simulation: Rc<Simulation>,
    devices: [RefCell<Device>; DEVICES],
    serial: Cell<u64>,
    /// Those of connections that were accepted, and that did not say goodbye.
    wills_owed: RefCell<BTreeSet<String>>,
    is_broadcast_over: Cell<bool>,
}

pub(super) async fn run(simulation: Rc<Simulation>) -> Rc<Fleet> {
    let spec = QueueSpec { topic_filter: Some(WILLS.into()), ..QueueSpec::default() };
    while simulation.any_node().0.queues().declare(DEFAULT_VHOST, WILLS, spec.clone()).await.is_err() {
        pass(100).await;
    }
    let (devices, serial, wills_owed, is_broadcast_over) = Default::default();
    let fleet = Rc::new(Fleet { simulation, devices, serial, wills_owed, is_broadcast_over });
    let tasks: Vec<_> = (0..DEVICES).map(|device| spawn_local(fleet.clone().live(device))).collect();
    fleet.broadcast().await;
    fleet.is_broadcast_over.set(true);
    for task in tasks {
        task.await.unwrap();
    }
    fleet
}

/// A body is its name, and perhaps padding after a space.
fn name_of(parts: &Parts<'_>) -> String {
    String::from_utf8_lossy(parts.body).split(' ').next().unwrap().into()
}

impl Fleet {
    fn next_serial(&self) -> u64 {
        self.serial.replace(self.serial.get() + 1)
    }

    fn padded(&self, name: &str) -> String {
        let padding = [40_000, 9000, 9000].get(self.simulation.pick(0..40) as usize).unwrap_or(&0);
        format!("{name} {}", "x".repeat(*padding))
    }

    fn owe(&self, device: usize, name: &str) {
        let mut device = self.devices[device].borrow_mut();
        if !device.had.contains(name) {
            device.owed.insert(name.into());
        }
    }

    fn is_done(&self) -> bool {
        let is_settled =
            |device: &RefCell<Device>| device.borrow().sending.is_empty() && device.borrow().owed.is_empty();
        self.is_broadcast_over.get() && self.devices.iter().all(is_settled)
    }

    async fn broadcast(&self) {
        while !self.simulation.is_over.get() {
            let mut user = User::new(&self.simulation.any_node().0);
            let (connection, closing) = (self.next_serial(), user.client.closing());
            tokio::select! { biased; _ = closing => {}, () = self.send_bursts(&mut user.client, connection) => {} }
            pass(100).await;
        }
    }

    async fn send_bursts(&self, client: &mut Client, connection: u64) {
        while !self.simulation.is_over.get() && !self.simulation.one_in(20) {
            let subscribed: Vec<usize> = (0..DEVICES).filter(|it| self.devices[*it].borrow().is_subscribed).collect();
            let names = (0..self.simulation.pick(1..8)).map(|_| format!("all:{connection}:{}", self.next_serial()));
            let names: Vec<String> = names.collect();
            for name in &names {
                client.publish(&to_topic("all", &self.padded(name)), PublishOptions::CONFIRMED).unwrap();
            }
            client.flush().await;
            for name in &names {
                let confirmation = loop {
                    match client.next_event() {
                        Some(Event::Confirmed(confirmation)) => break confirmation,
                        _ => client.wait().await,
                    }
                };
                // What was refused may be stored late, and so out of its order.
                if confirmation.verdict().is_err() {
                    return;
                }
                subscribed.iter().for_each(|device| self.owe(*device, name));
            }
            pass(self.simulation.pick(1..600)).await;
        }
    }

    async fn live(self: Rc<Self>, device: usize) {
        let (simulation, began) = (&self.simulation, tokio::time::Instant::now());
        while !self.is_done() {
            let waits_for = |it: &RefCell<Device>| (it.borrow().owed.clone(), it.borrow().sending.len());
            assert!(began.elapsed() < PATIENCE, "never came: {:?}", self.devices.each_ref().map(waits_for));
            let will = format!("will:{}", self.next_serial());
            let delay_s = if simulation.one_in(4) { 2 } else { 0 };
            let Some(mut session) = self.connect(device, &will, delay_s).await else {
                pass(100).await;
                continue;
            };
            let says_goodbye = self.talk(device, &mut session).await.is_some() && simulation.one_in(3);
            if !says_goodbye && delay_s == 0 {
                self.wills_owed.borrow_mut().insert(will);
            }
            if says_goodbye || simulation.one_in(2) {
                session.close(Parting { drops_will: says_goodbye, expiry_s: None }).await;
                pass(simulation.pick(0..3000)).await;
            } else {
                // The broker has not noticed that the connection is lost, so the next one takes over.
                spawn_local(async move {
                    let _ = tokio::time::timeout(Duration::from_secs(8), session.ending()).await;
                    session.close(Parting::default()).await;
                });
            }
        }
    }

    async fn connect(&self, device: usize, will: &str, delay_s: u32) -> Option<Session> {
        let options = SessionOptions {
            identity: Identity { name: Some(format!("device-{device}")), ..Identity::new(Protocol::Mqtt) },
            is_name_unique: false,
            clean_start: false,
            expiry_s: u32::MAX,
            window: self.simulation.pick(1..20) as u16,
            keep_alive_s: 0,
            will: Some(Will { message: Message::new(&to_topic(WILLS, &self.padded(will))), delay_s }),
        };
        let (session, is_resumed) = Session::open(&self.simulation.any_node().0, options).await.ok()?;
        let had_session = std::mem::replace(&mut self.devices[device].borrow_mut().has_session, true);
        assert!(is_resumed || !had_session, "device {device} lost its session");
        Some(session)
    }

    /// `None` if the connection has failed or is lost.
    async fn talk(&self, device: usize, session: &mut Session) -> Option<()> {
        let simulation = &self.simulation;
        if !self.devices[device].borrow().is_subscribed {
            for (filter, qos) in [(format!("to/{device}/#"), 2), ("all".into(), 1)] {
                session.subscribe(&filter, SubscriptionOptions { qos, ..Default::default() }).await.ok()?;
            }
            session.flush().await.ok()?;
            self.devices[device].borrow_mut().is_subscribed = true;
        }
        let mut to_send: Vec<u16> = self.devices[device].borrow().sending.keys().copied().collect();
        while !self.is_done() && (simulation.is_over.get() || !simulation.one_in(25)) {
            session.ending().now_or_never().is_none().then_some(())?;
            to_send.extend(self.think_of_a_message(device));
            let released: Vec<u16> = to_send.drain(..).filter(|id| self.send(device, session, *id)).collect();
            let events: Vec<SessionEvent> = std::iter::from_fn(|| session.next_event()).collect();
            session.flush().await.ok()?;
            released.iter().for_each(|id| drop(self.devices[device].borrow_mut().sending.remove(id)));
            let is_quiet = events.is_empty();
            for event in events {
                // The connection can be lost before a packet arrives, and before its answer does.
                let is_lost = || !simulation.is_over.get() && simulation.one_in(120);
                (!is_lost()).then_some(())?;
                self.note(device, &event);
                (!is_lost()).then_some(())?;
                match event {
                    SessionEvent::Published { tag, .. } => to_send.push(tag),
                    SessionEvent::Offer(Offer { qos: 1, tag, .. }) => session.acknowledge(tag, true),
                    SessionEvent::Offer(Offer { tag, .. }) => {
                        assert!(session.mark_received(tag));
                        session.flush().await.ok()?;
                        (!is_lost()).then_some(())?;
                        self.note(device, &SessionEvent::Release(tag));
                        (!is_lost()).then_some(())?;
                        session.complete(tag);
                    }
                    SessionEvent::Release(tag) => session.complete(tag),
                }
            }
            if is_quiet {
                let _ = tokio::time::timeout(Duration::from_millis(300), session.wait()).await;
            }
            pass(simulation.pick(1..30)).await;
        }
        Some(())
    }

    fn think_of_a_message(&self, device: usize) -> Option<u16> {
        let to = self.simulation.pick(0..DEVICES as u64) as usize;
        let has_one = !self.simulation.is_over.get() && self.simulation.one_in(3);
        (has_one && self.devices[to].borrow().is_subscribed).then_some(())?;
        let (body, mut device) =
            (self.padded(&format!("once:{}", self.next_serial())), self.devices[device].borrow_mut());
        // Packet ids are used again soon, so that one which the broker remembers for too long loses a message.
        let packet_id =
            (1..=8).map(|step| (device.last_packet_id + step) % 8 + 1).find(|id| !device.sending.contains_key(id))?;
        device.last_packet_id = packet_id;
        device.sending.insert(packet_id, Some((to, body)));
        Some(packet_id)
    }

    /// Takes the next step of an exchange. Returns whether that was its release.
    fn send(&self, device: usize, session: &mut Session, packet_id: u16) -> bool {
        let device = self.devices[device].borrow();
        let Some(Some((to, body))) = device.sending.get(&packet_id) else {
            session.release(packet_id);
            return true;
        };
        session.publish(&Parts { qos: 2, ..to_topic(&format!("to/{to}/x"), body) }, None, packet_id);
        false
    }

    fn note(&self, number: usize, event: &SessionEvent) {
        let mut device = self.devices[number].borrow_mut();
        match event {
            SessionEvent::Published { tag, outcome, .. } => {
                assert!(!outcome.is_refusal(), "{outcome:?}");
                let (to, body) = device.sending.insert(*tag, None).flatten().expect("it was sent");
                drop(device);
                self.owe(to, body.split(' ').next().unwrap());
            }
            SessionEvent::Release(tag) => _ = device.unreleased.remove(tag),
            SessionEvent::Offer(offer) if offer.qos == 2 && !device.unreleased.insert(offer.tag) => {
                assert!(
                    device.had.contains(&name_of(&offer.parts())),
                    "packet id {} was used again too soon",
                    offer.tag
                );
            }
            SessionEvent::Offer(offer) => {
                let name = name_of(&offer.parts());
                let is_first = device.had.insert(name.clone());
                device.owed.remove(&name);
                assert!(is_first || offer.qos == 1, "device {number} had {name} twice");
                if let Some((connection, serial)) = name.rsplit_once(':').filter(|_| is_first && offer.qos == 1) {
                    let earlier = device.latest.insert(connection.into(), serial.parse().unwrap());
                    assert!(earlier < serial.parse().ok(), "{earlier:?} overtook {name}");
                }
            }
        }
    }

    /// Checks the wills, and ends the sessions.
    pub(super) async fn check_the_end(&self) {
        let broker = self.simulation.any_node().0;
        let published: Vec<String> =
            User::new(&broker).drain_messages(WILLS).await.iter().map(|will| name_of(&will.parts())).collect();
        let distinct: BTreeSet<String> = published.iter().cloned().collect();
        assert_eq!(distinct.len(), published.len(), "a will was published twice: {published:?}");
        let owed = self.wills_owed.borrow().clone();
        assert!(owed.is_subset(&distinct), "wills were lost: {:?}", &owed - &distinct);
        for session in broker.mqtt_sessions().list(DEFAULT_VHOST).await.unwrap() {
            assert!(session.disconnected_at.is_some(), "{} still counts as connected", session.client_id);
            assert!(broker.mqtt_sessions().end(DEFAULT_VHOST, &session.client_id).await.unwrap());
        }
    }

    pub(super) fn check_nothing_is_left(&self) {
        let is_of_a_session = |key: &[u8]| key[0] == b'K' || key[0] == b's' && !b"FH".contains(&key[2]);
        let left =
            self.simulation.world.store.entries().into_iter().map(|(key, _)| key).find(|key| is_of_a_session(key));
        assert_eq!(left, None, "a session left something in the store");
    }
}
