//! Keeping a link to every other member, and acting on what comes over it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore, mpsc};

use super::{Frame, Link, Network, Payload};
use crate::broker::Node;
use crate::definitions::NodeRecord;
use crate::model::command::Notice;
use crate::model::ids::NodeId;
use crate::model::message::Message;

const PING_EVERY: Duration = Duration::from_secs(1);
/// A link that has been silent for this many pings is given up, and dialled again.
const SILENT_PINGS_MAX: u32 = 10;
const REDIAL_PAUSE: Duration = Duration::from_millis(200);
/// How long a subscription or a start-up waits for other nodes. A node that is slower gets there without it.
const ROUND_TRIP_PATIENCE: Duration = Duration::from_secs(2);
/// Topic messages that wait for one link. Past this they are dropped and counted.
const TOPIC_BACKLOG_BYTES: usize = 128 << 20;

#[derive(Default)]
pub(crate) struct Peers {
    peers: Mutex<BTreeMap<NodeId, Peer>>,
    /// Set once this node has joined.
    dialling: Mutex<Option<(Arc<dyn Network>, Bytes)>>,
    /// Woken by any news of a peer.
    news: Notify,
    /// Woken when a peer has a later version of the definitions.
    pub(super) behind: Notify,
}

#[derive(Default)]
struct Peer {
    link: Option<Linked>,
    applied: u64,
    is_dialled: bool,
}

struct Linked {
    /// Tells this link from an earlier one to the same node.
    serial: u64,
    outgoing: mpsc::UnboundedSender<Frame>,
    topic_budget: Arc<Semaphore>,
    ponged: u64,
}

impl Linked {
    fn send(&self, payload: Payload) {
        // What a broken link loses, the next one makes up for.
        let _ = self.outgoing.send(Frame { payload, _budget: None });
    }
}

impl Peers {
    pub(crate) fn send(&self, to: NodeId, payload: Payload) {
        if let Some(link) = self.peers.lock().get(&to).and_then(|peer| peer.link.as_ref()) {
            link.send(payload);
        }
    }

    pub(crate) fn linked(&self) -> usize {
        self.peers.lock().values().filter(|peer| peer.link.is_some()).count()
    }

    pub(crate) fn broadcast(&self, payload: impl Fn() -> Payload) {
        self.peers.lock().values().filter_map(|peer| peer.link.as_ref()).for_each(|link| link.send(payload()));
    }

    pub(crate) fn send_topic_messages(&self, to: NodeId, vhost: String, messages: Vec<(Bytes, Message)>) {
        let bytes: usize = messages.iter().map(|(_, message)| message.encoded().len()).sum();
        let peers = self.peers.lock();
        let link = peers.get(&to).and_then(|peer| peer.link.as_ref());
        let budget =
            |link: &Linked| link.topic_budget.clone().try_acquire_many_owned(bytes.min(TOPIC_BACKLOG_BYTES) as u32);
        match link.and_then(|link| Some((link, budget(link).ok()?))) {
            Some((link, budget)) => drop(
                link.outgoing
                    .send(Frame { payload: Payload::TopicMessages { vhost, messages }, _budget: Some(budget) }),
            ),
            None => metrics::counter!("triq_topic_messages_dropped_total", "reason" => "node_link")
                .increment(messages.len() as u64),
        }
    }

    pub(crate) fn disconnect_all(&self) {
        self.peers.lock().clear();
        self.dialling.lock().take();
        self.news.notify_waiters();
    }

    pub(super) fn note_applied(&self, node: NodeId, version: u64) {
        self.update(node, |peer| peer.applied = peer.applied.max(version));
    }

    fn update(&self, node: NodeId, update: impl FnOnce(&mut Peer)) {
        self.peers.lock().get_mut(&node).map(update);
        self.news.notify_waiters();
    }

    fn is_current(&self, node: NodeId, serial: u64) -> bool {
        self.peers.lock().get(&node).and_then(|peer| peer.link.as_ref()).is_some_and(|link| link.serial == serial)
    }

    async fn wait_until_all(&self, condition: impl Fn(&Peer) -> bool) {
        loop {
            let news = self.news.notified();
            if self.peers.lock().values().all(&condition) {
                return;
            }
            news.await;
        }
    }
}

impl Node {
    /// Until every other member has applied the definitions as far as this node has, or is a member no more.
    pub(crate) async fn wait_for_all_nodes(&self) {
        let version = {
            let _applying = self.applying.lock();
            self.definitions.read().version()
        };
        self.peers.wait_until_all(|peer| peer.applied >= version).await;
    }

    pub(crate) fn announce_applied(&self, version: u64) {
        self.peers.broadcast(|| Payload::Applied(version));
    }

    /// Until the linked nodes have dealt with all that this node has sent them.
    pub(crate) async fn round_trip(&self) {
        let ping = self.next_serial();
        self.peers.broadcast(|| Payload::Ping(ping));
        let answered = |peer: &Peer| peer.link.as_ref().is_none_or(|link| link.ponged >= ping);
        let _ = tokio::time::timeout(ROUND_TRIP_PATIENCE, self.peers.wait_until_all(answered)).await;
    }

    /// Until this node has a link to every member, and knows what each has subscribers for.
    pub(super) async fn wait_for_links(&self) {
        let linked = |peer: &Peer| peer.link.as_ref().is_some_and(|link| link.ponged > 0);
        let _ = tokio::time::timeout(ROUND_TRIP_PATIENCE, self.peers.wait_until_all(linked)).await;
    }

    pub(super) fn start_links(self: &Arc<Self>, network: Arc<dyn Network>, secret: Bytes) {
        let mut accepted = network.listen(self.id, secret.clone());
        *self.peers.dialling.lock() = Some((network, secret));
        let node = self.clone();
        self.spawn(async move {
            while let Some((peer, link)) = accepted.recv().await {
                let linked = node.clone();
                node.spawn(async move {
                    // It dials as soon as it has joined, which this node may not have read yet.
                    if linked.catch_up().await.is_ok() {
                        linked.serve_link(peer, link).await;
                    }
                });
            }
        });
    }

    pub(crate) fn follow_members(self: &Arc<Self>) {
        let members: BTreeMap<NodeId, NodeRecord> =
            self.definitions.read().nodes().map(|node| (node.id, node.clone())).collect();
        let joined = members.get(&self.id).map_or(0, |own| own.joined);
        let dialling = self.peers.dialling.lock().clone();
        let mut peers = self.peers.peers.lock();
        let left: Vec<NodeId> = peers.extract_if(.., |id, _| !members.contains_key(id)).map(|(id, _)| id).collect();
        for member in members.into_values().filter(|member| member.id != self.id) {
            let peer = peers.entry(member.id).or_default();
            if let Some((network, secret)) = dialling.clone().filter(|_| member.joined < joined && !peer.is_dialled) {
                peer.is_dialled = true;
                self.spawn(self.clone().dial(member, network, secret));
            }
        }
        drop(peers);
        left.into_iter().for_each(|node| self.remove_interests(node, None));
        self.peers.news.notify_waiters();
    }

    async fn dial(self: Arc<Self>, peer: NodeRecord, network: Arc<dyn Network>, secret: Bytes) {
        let mut reported = false;
        while self.peers.peers.lock().contains_key(&peer.id) {
            match network.connect(self.id, &peer, secret.clone()).await {
                Ok(link) => {
                    reported = false;
                    self.serve_link(peer.id, link).await;
                }
                Err(error) if !std::mem::replace(&mut reported, true) => {
                    tracing::warn!(node = %peer.id, address = ?peer.address, %error, "cannot reach a node");
                }
                Err(_) => {}
            }
            tokio::time::sleep(REDIAL_PAUSE).await;
        }
    }

    async fn serve_link(self: &Arc<Self>, peer: NodeId, Link { outgoing, mut incoming }: Link) {
        let serial = self.next_serial();
        self.remove_interests(peer, None);
        {
            // Both locks keep news from falling between what the link is first told and its becoming known.
            let (_applying, topics) = (self.applying.lock(), self.topics.read());
            let link =
                Linked { serial, outgoing, topic_budget: Arc::new(Semaphore::new(TOPIC_BACKLOG_BYTES)), ponged: 0 };
            link.send(Payload::Interested(topics.interests().cloned().collect()));
            link.send(Payload::Applied(self.definitions.read().version()));
            link.send(Payload::Ping(serial));
            self.peers.update(peer, |peer| peer.link = Some(link));
        }
        self.rejoin_ports(peer);
        let mut pings = tokio::time::interval(PING_EVERY);
        pings.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let mut silent = 0;
        while silent <= SILENT_PINGS_MAX {
            tokio::select! {
                biased;
                _ = pings.tick() => {
                    silent += 1;
                    self.peers.send(peer, Payload::Ping(0));
                }
                frame = incoming.recv() => {
                    let Some(frame) = frame.filter(|_| self.peers.is_current(peer, serial)) else { break };
                    silent = 0;
                    self.act_on(peer, frame.payload);
                }
            }
        }
        self.peers.update(peer, |peer| drop(peer.link.take_if(|link| link.serial == serial)));
    }

    fn act_on(self: &Arc<Self>, peer: NodeId, payload: Payload) {
        match payload {
            Payload::Commands { queue, commands } => {
                let session = commands.session;
                if !self.owners.submit(queue, peer, commands) {
                    self.notify(peer, queue, session, vec![Notice::Lost]);
                }
            }
            Payload::Notices { queue, session, notices } => self.notify(self.id, queue, session, notices),
            Payload::Released(queue) => drop(self.owners.refresh(queue)),
            Payload::Applied(version) => {
                self.peers.note_applied(peer, version);
                if version > self.definitions.read().version() {
                    self.peers.behind.notify_one();
                }
            }
            Payload::Interested(interests) => self.add_interests(peer, interests),
            Payload::NotInterested(interest) => self.remove_interests(peer, Some(interest)),
            Payload::TopicMessages { vhost, messages } => self.receive_topic_messages(&vhost, messages),
            Payload::Call { call, name, request } => {
                let node = self.clone();
                self.spawn(async move {
                    let answer = node.handle_call(&name, request).await;
                    node.peers.send(peer, Payload::Return { call, answer });
                });
            }
            Payload::Return { call, answer } => self.calls.returned(call, answer),
            Payload::Kick(serial) => self.kick(serial),
            Payload::Ping(ping) => self.peers.send(peer, Payload::Pong(ping)),
            Payload::Pong(ping) => self
                .peers
                .update(peer, |peer| peer.link.iter_mut().for_each(|link| link.ponged = link.ponged.max(ping))),
        }
    }
}
