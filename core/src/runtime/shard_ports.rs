//! [`ShardPorts`]: this node's proxy for each shard of sessions, wherever its owner is.
//!
//! A port sends to the node that last announced the shard's routes. An owner announces them when it has loaded the
//! shard and when a link comes up, which are just the times after which a port has to send everything again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use crate::cluster::Payload;
use crate::cluster::links::Links;
use crate::model::ids::{IdMap, NodeId};
use crate::model::shard::{
    Flow, Run, SHARDS_MAX, ShardCommand, ShardError, ShardId, ShardMessage, ShardNotice, ShardReply, ShardRequest, Slot,
};
use crate::routing::mailbox::{Mail, Mailbox, Ticket};
use crate::routing::session_routes::SessionRoutes;
use crate::store::staging::StagedBlob;
use crate::system::local::{LocalNode, REQUEST_TIMEOUT};

/// With this many unanswered, no session is opened. Each attempt may leave a request that never lapses.
const UNANSWERED_MAX: usize = 100_000;

pub(crate) type ShardAnswer = Result<ShardReply, ShardError>;

/// What the task of a shard is told on the node that runs it.
pub(crate) enum ShardInput {
    Command(NodeId, ShardCommand),
    RoutesApplied(NodeId, (u64, u64)),
    LinkOpened(NodeId),
    /// The members have changed, or this node is leaving.
    Refresh,
    VhostsRemoved(Arc<[String]>),
    /// A [`crate::shard::Release`] is done, which was begun under the lease with this epoch.
    Released(Slot, u64),
}

pub(crate) enum Caller {
    Nobody,
    Publisher(Arc<Mailbox>, Vec<Ticket>),
    Waiting(oneshot::Sender<ShardAnswer>),
}

impl Caller {
    fn answer(self, answer: ShardAnswer) {
        match self {
            Self::Nobody => {}
            Self::Publisher(mailbox, tickets) => {
                let counts = if let Ok(ShardReply::Collected(counts)) = answer { Some(counts) } else { None };
                mailbox.post(Mail::Collected(tickets, counts));
            }
            // The caller may have stopped waiting.
            Self::Waiting(caller) => _ = caller.send(answer),
        }
    }
}

pub(crate) enum FeedItem {
    /// What was on its way in either direction may have been lost.
    Restart,
    Run {
        generation: u32,
        follows: u64,
        first: u64,
        run: Run,
    },
}

/// Where a shard's deliveries wait for one connection. There are no more of them than it has given credit for.
pub(crate) struct FeedBox {
    mailbox: Arc<Mailbox>,
    items: Mutex<Vec<FeedItem>>,
    has_items: AtomicBool,
}

impl FeedBox {
    fn post(&self, item: FeedItem) {
        self.items.lock().push(item);
        self.has_items.store(true, Ordering::Release);
        self.mailbox.wake();
    }

    pub(crate) fn take(&self) -> Vec<FeedItem> {
        let has_items = self.has_items.load(Ordering::Relaxed) && self.has_items.swap(false, Ordering::Acquire);
        if has_items { std::mem::take(&mut self.items.lock()) } else { Vec::new() }
    }
}

struct Unanswered {
    request: Arc<ShardRequest>,
    caller: Caller,
    staged: Vec<Arc<StagedBlob>>,
    since: Instant,
}

impl Unanswered {
    fn new(request: Arc<ShardRequest>, caller: Caller, staged: Vec<Arc<StagedBlob>>) -> Self {
        Self { request, caller, staged, since: Instant::now() }
    }
}

#[derive(Default)]
struct Port {
    owner: Option<NodeId>,
    /// A request has timed out. Until the owner is heard from, sending more would only pile up on the way to it.
    is_stalled: bool,
    is_closed: bool,
    last_number: u64,
    unanswered: BTreeMap<u64, Unanswered>,
    /// The blobs of requests that were sent and have timed out, which may yet be carried out.
    parked: Vec<(u64, Vec<Arc<StagedBlob>>)>,
    /// By the serial of their client.
    feeds: IdMap<u64, Arc<FeedBox>>,
}

pub(crate) struct ShardPorts {
    local: Arc<LocalNode>,
    links: Arc<Links>,
    routes: Arc<SessionRoutes>,
    ports: Vec<Mutex<Port>>,
    inputs: Vec<mpsc::UnboundedSender<ShardInput>>,
    unclaimed_inputs: Mutex<Vec<mpsc::UnboundedReceiver<ShardInput>>>,
}

impl ShardPorts {
    pub(crate) fn new(local: Arc<LocalNode>, links: Arc<Links>, routes: Arc<SessionRoutes>) -> Self {
        let (inputs, receivers) = (0..SHARDS_MAX).map(|_| mpsc::unbounded_channel()).unzip();
        let ports = (0..SHARDS_MAX).map(|_| Mutex::default()).collect();
        Self { local, links, routes, ports, inputs, unclaimed_inputs: Mutex::new(receivers) }
    }

    /// What comes for each shard, in the order of their ids. Only the first call gets any.
    pub(crate) fn take_inputs(&self) -> Vec<mpsc::UnboundedReceiver<ShardInput>> {
        std::mem::take(&mut self.unclaimed_inputs.lock())
    }

    pub(crate) fn tell(&self, shard: ShardId, input: ShardInput) {
        // Its task has ended only if the node has stopped, or if the store has fewer shards.
        self.inputs.get(usize::from(shard.0)).map(|inputs| inputs.send(input));
    }

    pub(crate) fn tell_all(&self, input: impl Fn() -> ShardInput) {
        (0..SHARDS_MAX).for_each(|shard| self.tell(ShardId(shard), input()));
    }

    fn port(&self, shard: ShardId) -> parking_lot::MutexGuard<'_, Port> {
        self.ports[usize::from(shard.0 % SHARDS_MAX)].lock()
    }

    /// Whether another session may be opened.
    pub(crate) fn has_room(&self, shard: ShardId) -> bool {
        self.port(shard).unanswered.len() < UNANSWERED_MAX
    }

    pub(crate) fn submit(&self, shard: ShardId, request: ShardRequest, caller: Caller, staged: Vec<Arc<StagedBlob>>) {
        let mut port = self.port(shard);
        if port.is_closed {
            return caller.answer(Err(ShardError::Unavailable));
        }
        self.enqueue(shard, &mut port, Unanswered::new(Arc::new(request), caller, staged));
    }

    /// The request is sent at once, whether or not the future is awaited.
    pub(crate) fn ask(
        &self,
        shard: ShardId,
        request: ShardRequest,
        staged: Vec<Arc<StagedBlob>>,
    ) -> impl Future<Output = ShardAnswer> + Send + use<> {
        let (caller, answer) = oneshot::channel();
        self.submit(shard, request, Caller::Waiting(caller), staged);
        async { answer.await.unwrap_or(Err(ShardError::Unavailable)) }
    }

    fn enqueue(&self, shard: ShardId, port: &mut Port, unanswered: Unanswered) {
        port.last_number += 1;
        let (number, request) = (port.last_number, unanswered.request.clone());
        port.unanswered.insert(number, unanswered);
        if !port.is_stalled {
            self.send_request(shard, port, number, request);
        }
    }

    fn send_request(&self, shard: ShardId, port: &Port, number: u64, request: Arc<ShardRequest>) {
        let previous = port.unanswered.range(..number).next_back().map_or(0, |(previous, _)| *previous);
        self.send_command(shard, port, ShardCommand::Request { number, previous, request });
    }

    fn send_command(&self, shard: ShardId, port: &Port, command: ShardCommand) {
        match port.owner {
            Some(owner) if owner == self.local.id() => self.tell(shard, ShardInput::Command(owner, command)),
            Some(owner) => self.links.send(owner, Payload::Shard(ShardMessage::Command(shard, command))),
            None => {}
        }
    }

    fn send_again(&self, shard: ShardId, port: &mut Port) {
        port.is_stalled = false;
        port.unanswered.iter().for_each(|(number, it)| self.send_request(shard, port, *number, it.request.clone()));
    }

    pub(crate) fn send_flow(&self, shard: ShardId, flow: Flow) {
        self.send_command(shard, &self.port(shard), ShardCommand::Flow(flow));
    }

    pub(crate) fn open_feed(&self, shard: ShardId, mailbox: Arc<Mailbox>) -> Arc<FeedBox> {
        let serial = mailbox.client.serial;
        let feed = Arc::new(FeedBox { mailbox, items: Mutex::default(), has_items: AtomicBool::new(false) });
        self.port(shard).feeds.insert(serial, feed.clone());
        feed
    }

    pub(crate) fn close_feed(&self, shard: ShardId, serial: u64) {
        self.port(shard).feeds.remove(&serial);
    }

    /// Sends to any node, this one included.
    pub(crate) fn send(&self, to: NodeId, message: ShardMessage) {
        if to == self.local.id() { self.received(to, message) } else { self.links.send(to, Payload::Shard(message)) }
    }

    pub(crate) fn received(&self, from: NodeId, message: ShardMessage) {
        match message {
            ShardMessage::Command(shard, command) => self.tell(shard, ShardInput::Command(from, command)),
            ShardMessage::RoutesApplied(shard, version) => self.tell(shard, ShardInput::RoutesApplied(from, version)),
            ShardMessage::Notices(shard, notices) => self.take_notices(shard, from, notices),
            ShardMessage::Routes(update) => {
                // Under the port's lock, so that two owners' announcements take effect in the order of their epochs.
                let (shard, mut port) = (update.shard, self.port(update.shard));
                if !self.routes.apply(&update) {
                    return;
                }
                if from != self.local.id() {
                    self.links.send(from, Payload::Shard(ShardMessage::RoutesApplied(shard, update.version)));
                }
                if update.is_whole {
                    port.owner = Some(from);
                    self.send_again(shard, &mut port);
                    port.feeds.values().for_each(|feed| feed.post(FeedItem::Restart));
                }
            }
        }
    }

    fn take_notices(&self, shard: ShardId, from: NodeId, notices: Vec<ShardNotice>) {
        let mut port = self.port(shard);
        for notice in notices {
            match notice {
                ShardNotice::Answer(number, answer) => {
                    port.parked.retain(|(parked, _)| *parked > number);
                    if let Some(unanswered) = port.unanswered.remove(&number) {
                        unanswered.caller.answer(answer);
                    }
                }
                ShardNotice::Delivery { serial, generation, follows, first, run } if port.owner == Some(from) => {
                    if let Some(feed) = port.feeds.get(&serial) {
                        feed.post(FeedItem::Run { generation, follows, first, run });
                    }
                }
                ShardNotice::Delivery { .. } => {}
            }
        }
        if port.is_stalled {
            self.send_again(shard, &mut port);
        }
    }

    pub(crate) fn time_out_requests(&self) {
        for shard in self.routes.sharding().all() {
            let mut port = self.port(shard);
            while let Some(oldest) =
                port.unanswered.first_entry().filter(|it| it.get().since.elapsed() >= REQUEST_TIMEOUT)
            {
                let (number, Unanswered { request, caller, staged, .. }) = oldest.remove_entry();
                caller.answer(Err(ShardError::Unavailable));
                port.is_stalled = port.owner.is_some();
                if !staged.is_empty() {
                    port.parked.push((number, staged));
                }
                // A session whose closing was lost would count as connected, and never expire.
                if matches!(*request, ShardRequest::Close(_)) {
                    self.enqueue(shard, &mut port, Unanswered::new(request, Caller::Nobody, Vec::new()));
                }
            }
            // Only a later answer frees the parked blobs, and no client may ever ask again.
            if port.unanswered.is_empty() && !port.parked.is_empty() {
                let probe = Unanswered::new(Arc::new(ShardRequest::Count(String::new())), Caller::Nobody, Vec::new());
                self.enqueue(shard, &mut port, probe);
            }
            // Its answer ends the stall.
            if let Some((number, oldest)) = port.unanswered.first_key_value().filter(|_| port.is_stalled) {
                self.send_request(shard, &port, *number, oldest.request.clone());
            }
        }
    }

    pub(crate) fn are_idle(&self) -> bool {
        self.ports.iter().all(|port| port.lock().unanswered.is_empty())
    }

    /// Fails every request, now and from now on.
    pub(crate) fn close_all(&self) {
        for port in &self.ports {
            let closed = std::mem::replace(&mut *port.lock(), Port { is_closed: true, ..Port::default() });
            closed.unanswered.into_values().for_each(|it| it.caller.answer(Err(ShardError::Unavailable)));
        }
    }
}
