//! [`Links`]: keeps a link to every other member, and reports what comes over it.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore, mpsc};

use super::{Frame, Link, Network, Payload};
use crate::catalog::Catalog;
use crate::catalog::definitions::NodeRecord;
use crate::model::ids::NodeId;
use crate::model::message::Message;
use crate::system::local::LocalNode;
use crate::system::read_mostly::ReadMostly;

const PING_EVERY: Duration = Duration::from_secs(1);
/// A link that has been silent for this many pings is given up, and dialled again.
const SILENT_PINGS_MAX: u32 = 10;
const REDIAL_PAUSE: Duration = Duration::from_millis(200);
/// How long a subscription or a start-up waits for other nodes. A node that is slower gets there without it.
const ROUND_TRIP_TIMEOUT: Duration = Duration::from_secs(2);
/// Topic messages that wait for one link. Past this they are dropped and counted.
const TOPIC_BACKLOG_BYTES: usize = 128 << 20;

pub(crate) trait LinkObserver: Send + Sync {
    /// A link is up. Whatever was sent to or by the peer before may have been lost.
    fn link_opened(&self, peer: NodeId);

    fn member_left(&self, peer: NodeId);

    /// Called in the order in which the peer sent them, for the payloads that are not about the link itself.
    fn received(&self, peer: NodeId, payload: Payload);
}

pub(crate) struct Links {
    local: Arc<LocalNode>,
    catalog: Arc<Catalog>,
    peers: ReadMostly<BTreeMap<NodeId, Peer>>,
    /// The network and the links' secret. Set once this node is about to join.
    dialling: Mutex<Option<(Arc<dyn Network>, Bytes)>>,
    /// Woken by any news of a peer.
    news: Notify,
    /// Woken when a peer has a later version of the definitions.
    behind: Notify,
    observer: Weak<dyn LinkObserver>,
}

#[derive(Default)]
struct Peer {
    link: Option<Linked>,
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

impl Links {
    pub(crate) fn new(local: Arc<LocalNode>, catalog: Arc<Catalog>, observer: Weak<dyn LinkObserver>) -> Self {
        let (news, behind) = (Notify::new(), Notify::new());
        Self { local, catalog, peers: ReadMostly::default(), dialling: Mutex::default(), news, behind, observer }
    }

    /// Does nothing while there is no link to the node.
    pub(crate) fn send(&self, to: NodeId, payload: Payload) {
        if let Some(link) = self.peers.read().get(&to).and_then(|peer| peer.link.as_ref()) {
            link.send(payload);
        }
    }

    pub(crate) fn is_linked(&self, node: NodeId) -> bool {
        self.peers.read().get(&node).is_some_and(|peer| peer.link.is_some())
    }

    pub(crate) fn linked(&self) -> usize {
        self.peers.read().values().filter(|peer| peer.link.is_some()).count()
    }

    pub(crate) fn broadcast(&self, payload: impl Fn() -> Payload) {
        self.peers.read().values().filter_map(|peer| peer.link.as_ref()).for_each(|link| link.send(payload()));
    }

    pub(crate) fn send_topic_messages(&self, to: NodeId, vhost: String, messages: Vec<(Bytes, Message)>) {
        let bytes: usize = messages.iter().map(|(_, message)| message.encoded().len()).sum();
        let peers = self.peers.read();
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
        self.peers.write().clear();
        self.dialling.lock().take();
        self.news.notify_waiters();
    }

    fn update(&self, node: NodeId, update: impl FnOnce(&mut Peer)) {
        self.peers.write().get_mut(&node).map(update);
        self.news.notify_waiters();
    }

    fn is_current(&self, node: NodeId, serial: u64) -> bool {
        self.peers.read().get(&node).and_then(|peer| peer.link.as_ref()).is_some_and(|link| link.serial == serial)
    }

    async fn wait_until_all(&self, condition: impl Fn(&Peer) -> bool) {
        loop {
            let news = self.news.notified();
            if self.peers.read().values().all(&condition) {
                return;
            }
            news.await;
        }
    }

    /// Returns when a peer has told of a version of the definitions that this node lacks.
    pub(super) async fn fallen_behind(&self) {
        self.behind.notified().await;
    }

    /// Returns when the linked nodes have dealt with all that this node has sent them.
    pub(crate) async fn round_trip(&self) {
        let ping = self.local.next_serial();
        self.broadcast(|| Payload::Ping(ping));
        let answered = |peer: &Peer| peer.link.as_ref().is_none_or(|link| link.ponged >= ping);
        let _ = tokio::time::timeout(ROUND_TRIP_TIMEOUT, self.wait_until_all(answered)).await;
    }

    /// Returns when this node has a link to every member, and knows what each has subscribers for.
    pub(super) async fn wait_for_links(&self) {
        let linked = |peer: &Peer| peer.link.as_ref().is_some_and(|link| link.ponged > 0);
        let _ = tokio::time::timeout(ROUND_TRIP_TIMEOUT, self.wait_until_all(linked)).await;
    }

    pub(super) fn listen(self: &Arc<Self>, network: Arc<dyn Network>, secret: Bytes) {
        let mut accepted = network.listen(self.local.id(), secret.clone());
        *self.dialling.lock() = Some((network, secret));
        let links = self.clone();
        self.local.spawn(async move {
            while let Some((peer, link)) = accepted.recv().await {
                let serving = links.clone();
                links.local.spawn(async move {
                    // The peer dials as soon as it has joined, which this node may not have read yet.
                    if serving.catalog.catch_up().await.is_ok() {
                        serving.serve_link(peer, link).await;
                    }
                });
            }
        });
    }

    pub(crate) fn follow_members(self: &Arc<Self>) {
        let members: BTreeMap<NodeId, NodeRecord> =
            self.catalog.read().nodes().map(|node| (node.id, node.clone())).collect();
        let joined = members.get(&self.local.id()).map_or(0, |own| own.joined);
        let dialling = self.dialling.lock().clone();
        let mut peers = self.peers.write();
        let left: Vec<NodeId> = peers.extract_if(.., |id, _| !members.contains_key(id)).map(|(id, _)| id).collect();
        for member in members.into_values().filter(|member| member.id != self.local.id()) {
            let peer = peers.entry(member.id).or_default();
            if let Some((network, secret)) = dialling.clone().filter(|_| member.joined < joined && !peer.is_dialled) {
                peer.is_dialled = true;
                self.local.spawn(self.clone().dial(member, network, secret));
            }
        }
        drop(peers);
        if let Some(observer) = self.observer.upgrade() {
            left.into_iter().for_each(|node| observer.member_left(node));
        }
        self.news.notify_waiters();
    }

    async fn dial(self: Arc<Self>, peer: NodeRecord, network: Arc<dyn Network>, secret: Bytes) {
        let mut reported = false;
        while self.peers.read().contains_key(&peer.id) {
            match network.connect(self.local.id(), &peer, secret.clone()).await {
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
        let serial = self.local.next_serial();
        let Some(observer) = self.observer.upgrade() else { return };
        let link = Linked { serial, outgoing, topic_budget: Arc::new(Semaphore::new(TOPIC_BACKLOG_BYTES)), ponged: 0 };
        // The link is registered before this node's state is read for it, so that no later change can be missed.
        self.update(peer, |peer| peer.link = Some(link));
        self.send_time(peer);
        observer.link_opened(peer);
        self.send(peer, Payload::Applied(self.catalog.applied_version()));
        self.send(peer, Payload::Ping(serial));
        let mut pings = tokio::time::interval(PING_EVERY);
        pings.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let mut silent = 0;
        while silent <= SILENT_PINGS_MAX {
            tokio::select! {
                biased;
                _ = pings.tick() => {
                    silent += 1;
                    self.send_time(peer);
                    self.send(peer, Payload::Ping(0));
                }
                frame = incoming.recv() => {
                    let Some(frame) = frame.filter(|_| self.is_current(peer, serial)) else { break };
                    silent = 0;
                    self.act_on(&*observer, peer, frame.payload);
                }
            }
        }
        self.update(peer, |peer| drop(peer.link.take_if(|link| link.serial == serial)));
    }

    fn send_time(&self, to: NodeId) {
        self.send(to, Payload::Time(self.local.steady().now().time));
    }

    fn act_on(&self, observer: &dyn LinkObserver, peer: NodeId, payload: Payload) {
        match payload {
            Payload::Applied(version) => {
                self.catalog.note_applied(peer, version);
                if version > self.catalog.version() {
                    self.behind.notify_one();
                }
            }
            Payload::Ping(ping) => self.send(peer, Payload::Pong(ping)),
            Payload::Pong(ping) => {
                self.update(peer, |peer| peer.link.iter_mut().for_each(|link| link.ponged = link.ponged.max(ping)))
            }
            Payload::Time(time) => self.local.steady().observe(time),
            payload => observer.received(peer, payload),
        }
    }
}
