//! [`Port`]: a node's one way to a queue, whichever node owns it.
//!
//! It numbers requests and keeps each until it is answered, so clients see a change of owner only as a pause.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::ledger::Ledger;
use super::node::{Node, PATIENCE};
use super::staging::Staged;
use super::survey::{ConnectionInfo, ConsumerInfo};
use crate::client::{Mail, Mailbox, Ticket};
use crate::cluster::Payload;
use crate::model::command::{Command, Commands, Delivery, Hold, Notice, Op, QueueError, Reply, Settlement, Take};
use crate::model::entry::Content;
use crate::model::ids::{ConsumerId, MessageId, NodeId, QueueId};

/// The pause before a new session with a node that does not own the queue yet.
const REJOIN_PAUSE: Duration = Duration::from_millis(20);

/// What a client asks of a port.
pub(crate) enum Order {
    /// The blobs stay held until the queue has answered, however long the client waits.
    Request(Op, ReplyTo, Vec<Arc<Staged>>),
    /// Starts an account for something that will hold deliveries.
    Open(ConsumerId, Arc<Mailbox>),
    Credit(ConsumerId, u32),
    /// Returns all but the first `handed` deliveries as unsent, and those as `rest`, if given.
    Cancel {
        consumer: ConsumerId,
        handed: u64,
        rest: Option<Settlement>,
        reply_to: ReplyTo,
    },
    StopWaiting(Arc<Mailbox>, Ticket),
}

impl Order {
    pub(crate) fn request(op: Op, reply_to: ReplyTo) -> Self {
        Self::Request(op, reply_to, Vec::new())
    }
}

pub(crate) enum ReplyTo {
    Nobody,
    Caller(oneshot::Sender<Result<Reply, QueueError>>),
    Client(Arc<Mailbox>, Ticket),
    /// With the ticket of each message.
    Publisher(Arc<Mailbox>, Vec<Ticket>),
}

struct Unanswered {
    op: Arc<Op>,
    reply_to: ReplyTo,
    asked_at: Instant,
    /// Whether the client of a recall has been told that.
    is_overdue: bool,
    _staged: Vec<Arc<Staged>>,
}

impl Unanswered {
    fn may_wait(&self) -> bool {
        matches!(*self.op, Op::Take(Take { wait: true, .. }))
    }
}

pub(crate) struct Port {
    pub queue: QueueId,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    owner: Option<NodeId>,
    session: u64,
    /// Whether the owner may know of the session. If not, a new one is on its way, and nothing is sent meanwhile.
    in_session: bool,
    next_request: u64,
    unanswered: BTreeMap<u64, Unanswered>,
    ledger: Ledger,
    outgoing: Vec<Command>,
    /// The queue has left a request unanswered for too long. New ones fail at once, which bounds what piles up.
    overdue: bool,
    closed: Option<QueueError>,
}

impl Node {
    /// The port of a queue that is gone answers everything so.
    pub(crate) fn port(self: &Arc<Self>, queue: QueueId) -> Arc<Port> {
        if let Some(port) = self.ports.read().get(&queue) {
            return port.clone();
        }
        let new = || Arc::new(Port { queue, state: Mutex::default() });
        let port = self.ports.write().entry(queue).or_insert_with(new).clone();
        self.reconcile_port(queue);
        port
    }

    pub(super) fn reconcile_port(self: &Arc<Self>, queue: QueueId) {
        let Some(port) = self.ports.read().get(&queue).cloned() else { return };
        let mut state = port.state.lock();
        let definitions = self.definitions.read();
        let owner = definitions.queue_by_id(queue).map(|info| definitions.owner_of(info));
        drop(definitions);
        match owner {
            Some(owner) if !self.is_stopped() => {
                if std::mem::replace(&mut state.owner, owner) != owner {
                    port.rejoin(self, &mut state);
                }
            }
            _ => {
                drop(state);
                self.ports.write().remove(&queue);
                port.close(if owner.is_none() { QueueError::Gone } else { QueueError::Unavailable });
            }
        }
    }

    fn all_ports(&self) -> Vec<Arc<Port>> {
        self.ports.read().values().cloned().collect()
    }

    /// Starts new sessions with a node, as anything sent to it or by it before its link came up may be lost.
    pub(crate) fn rejoin_ports(self: &Arc<Self>, owner: NodeId) {
        for port in self.all_ports() {
            let mut state = port.state.lock();
            if state.owner == Some(owner) {
                port.rejoin(self, &mut state);
            }
        }
    }

    pub(super) fn ports_are_idle(&self) -> bool {
        self.all_ports().iter().all(|port| port.state.lock().unanswered.is_empty())
    }

    pub(super) async fn time_out_requests(self: Arc<Self>) {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let now = Instant::now();
            self.all_ports().iter().for_each(|port| port.time_out(now));
        }
    }

    /// Makes one request, and waits for its answer.
    pub(crate) async fn ask(self: &Arc<Self>, queue: QueueId, op: Op) -> Result<Reply, QueueError> {
        let (caller, answer) = oneshot::channel();
        self.port(queue).submit(self, [Order::request(op, ReplyTo::Caller(caller))]);
        answer.await.unwrap_or(Err(QueueError::Unavailable))
    }
}

impl Port {
    pub(crate) fn submit(self: &Arc<Self>, node: &Arc<Node>, orders: impl IntoIterator<Item = Order>) {
        let mut state = self.state.lock();
        orders.into_iter().for_each(|order| state.take_order(self.queue, order));
        self.send(node, &mut state);
    }

    pub(crate) fn receive(self: &Arc<Self>, node: &Arc<Node>, session: u64, notices: Vec<Notice>) {
        let mut state = self.state.lock();
        if session != state.session || !state.in_session {
            return;
        }
        for notice in notices {
            match notice {
                Notice::Reply(request, reply) => state.take_reply(node, self.queue, request, reply),
                Notice::Deliveries(consumer, deliveries) => state.take_deliveries(self.queue, consumer, deliveries),
                Notice::Starved(consumer) => {
                    state
                        .ledger
                        .active(consumer)
                        .into_iter()
                        .for_each(|account| drop(account.mailbox.post(Mail::Starved(consumer))));
                }
                Notice::Lost => return self.rejoin_soon(node, &mut state),
            }
        }
        self.send(node, &mut state);
    }

    /// This node's consumers of the queue, and the takes that wait for it.
    pub(super) fn consumers(&self) -> Vec<ConsumerInfo> {
        let state = self.state.lock();
        let waiting = state.unanswered.values().filter_map(|request| match (&*request.op, &request.reply_to) {
            (Op::Take(Take { wait: true, max, .. }), ReplyTo::Client(mailbox, _)) => Some(ConsumerInfo {
                connection: ConnectionInfo::of(mailbox),
                is_attached: false,
                unacked: 0,
                room: *max,
            }),
            _ => None,
        });
        state.ledger.consumers().chain(waiting).collect()
    }

    /// Fails all that is unanswered, ends every consumer, and does the same to whatever comes later.
    pub(super) fn close(&self, why: QueueError) {
        let mut state = self.state.lock();
        (state.closed, state.in_session, state.owner) = (Some(why), false, None);
        for (_, request) in std::mem::take(&mut state.unanswered) {
            request.reply_to.send(self.queue, &request.op, Err(why));
        }
        // A node that stops closes its clients itself, and their queues have not ended.
        let ended = state.ledger.drain().filter(|_| why == QueueError::Gone);
        ended.for_each(|(consumer, mailbox)| drop(mailbox.post(Mail::Ended(consumer))));
    }

    /// A request that has timed out is still carried out. Only its client stops waiting.
    fn time_out(&self, now: Instant) {
        let mut state = self.state.lock();
        let pending = state.unanswered.iter().filter(|(_, request)| !request.may_wait());
        let mut late = Vec::new();
        for (number, request) in pending.take_while(|(_, request)| request.asked_at + PATIENCE <= now) {
            // A take may wait for as long as it likes, but only until it is asked to stop.
            late.push(if let Op::StopWaiting(take) = *request.op { take } else { *number });
        }
        state.overdue = !late.is_empty();
        for number in late {
            let Some(request) = state.unanswered.get_mut(&number) else { continue };
            // Its client needs the answer, however late, to know how much credit is out.
            if let (Op::Recall(consumer, _), ReplyTo::Client(mailbox, _)) = (&*request.op, &request.reply_to) {
                if !std::mem::replace(&mut request.is_overdue, true) {
                    mailbox.post(Mail::RecallOverdue(*consumer));
                }
                continue;
            }
            let reply_to = std::mem::replace(&mut request.reply_to, ReplyTo::Nobody);
            reply_to.send(self.queue, &request.op, Err(QueueError::Unavailable));
        }
    }

    fn rejoin(self: &Arc<Self>, node: &Arc<Node>, state: &mut State) {
        state.session += 1;
        state.in_session = true;
        let replay = state.unanswered.iter().map(|(number, request)| Command::Request(*number, request.op.clone()));
        state.outgoing =
            [Command::Suspend].into_iter().chain(replay).chain([Command::Resume(state.ledger.states())]).collect();
        self.send(node, state);
    }

    fn rejoin_soon(self: &Arc<Self>, node: &Arc<Node>, state: &mut State) {
        state.in_session = false;
        let (port, later, session) = (self.clone(), node.clone(), state.session);
        node.spawn(async move {
            tokio::time::sleep(REJOIN_PAUSE).await;
            let mut state = port.state.lock();
            if state.session == session && state.closed.is_none() {
                port.rejoin(&later, &mut state);
            }
        });
    }

    fn send(self: &Arc<Self>, node: &Arc<Node>, state: &mut State) {
        let commands = std::mem::take(&mut state.outgoing);
        let Some(owner) = state.owner.filter(|_| state.in_session && !commands.is_empty()) else { return };
        let first_open = state.unanswered.iter().find(|(_, request)| !request.may_wait());
        let answered_below = first_open.map_or(state.next_request, |(number, _)| *number);
        let commands = Commands { session: state.session, answered_below, commands };
        if owner != node.id {
            node.peers.send(owner, Payload::Commands { queue: self.queue, commands });
        } else if !node.owners.submit(self.queue, node.id, commands) {
            self.rejoin_soon(node, state);
        }
    }
}

impl State {
    fn take_order(&mut self, queue: QueueId, order: Order) {
        match order {
            Order::Request(op, reply_to, staged) => self.request(queue, op, reply_to, staged),
            Order::Open(consumer, mailbox) if self.closed.is_none() => self.ledger.open(consumer, mailbox),
            Order::Open(..) => {}
            Order::Credit(consumer, credit) => {
                if let Some(account) = self.ledger.active(consumer) {
                    account.credit += credit;
                    self.outgoing.push(Command::Credit(consumer, credit));
                }
            }
            Order::Cancel { consumer, handed, rest, reply_to } => {
                let [seen, unseen] = self.ledger.cancel(consumer, handed);
                // First, or what is returned could go straight back to the same consumer.
                self.request(queue, Op::Cancel(consumer), reply_to, Vec::new());
                for (settlement, messages) in
                    rest.map(|rest| (rest, seen)).into_iter().chain([(Settlement::Unsent, unseen)])
                {
                    self.settle(queue, Some(consumer), settlement, messages);
                }
            }
            Order::StopWaiting(mailbox, ticket) => {
                let is_it =
                    |to: &ReplyTo| matches!(to, ReplyTo::Client(m, t) if Arc::ptr_eq(m, &mailbox) && *t == ticket);
                if let Some((&waiting, _)) = self.unanswered.iter().find(|(_, request)| is_it(&request.reply_to)) {
                    self.request(queue, Op::StopWaiting(waiting), ReplyTo::Nobody, Vec::new());
                }
            }
        }
    }

    fn settle(&mut self, queue: QueueId, holder: Option<ConsumerId>, how: Settlement, messages: Vec<MessageId>) {
        if !messages.is_empty() {
            self.request(queue, Op::Settle(holder, how, messages), ReplyTo::Nobody, Vec::new());
        }
    }

    fn request(&mut self, queue: QueueId, op: Op, reply_to: ReplyTo, staged: Vec<Arc<Staged>>) {
        let op = Arc::new(op);
        // These finish something that has begun, so there can only be so many of them.
        let must_go = matches!(
            *op,
            Op::Settle(Some(_), ..) | Op::Cancel(_) | Op::Recall(..) | Op::StopWaiting(_) | Op::Absorb(_)
        );
        if let Some(why) = self.closed.or((self.overdue && !must_go).then_some(QueueError::Unavailable)) {
            reply_to.send(queue, &op, Err(why));
            return;
        }
        if let Op::Settle(Some(consumer), _, messages) = &*op {
            self.ledger.settle(*consumer, messages);
        }
        self.outgoing.push(Command::Request(self.next_request, op.clone()));
        self.unanswered.insert(
            self.next_request,
            Unanswered { op, reply_to, asked_at: Instant::now(), is_overdue: false, _staged: staged },
        );
        self.next_request += 1;
    }

    fn take_reply(&mut self, node: &Node, queue: QueueId, request: u64, mut reply: Result<Reply, QueueError>) {
        let Some(Unanswered { op, reply_to, asked_at, .. }) = self.unanswered.remove(&request) else { return };
        if let ReplyTo::Publisher(mailbox, _) = &reply_to {
            node.meters.of(mailbox.identity.protocol).confirm_seconds.record(asked_at.elapsed());
        }
        self.overdue = false;
        let mut unwanted = (None, Vec::new());
        match (&*op, &mut reply) {
            (Op::Attach(consumer, rules), Ok(_)) => {
                self.ledger.active(*consumer).into_iter().for_each(|a| a.rules = Some(*rules))
            }
            (Op::Recall(consumer, _), Ok(Reply::Count(returned))) => {
                self.ledger
                    .active(*consumer)
                    .into_iter()
                    .for_each(|a| a.credit = a.credit.saturating_sub(*returned as u32));
            }
            (Op::Take(Take { hold: Hold::Consumer(consumer), .. }), Ok(Reply::Messages(taken, _))) => {
                match self.ledger.active(*consumer).filter(|_| !matches!(reply_to, ReplyTo::Nobody)) {
                    Some(account) => account.hold(taken),
                    None => unwanted = (Some(*consumer), taken.drain(..).map(|delivery| delivery.id).collect()),
                }
            }
            _ => {}
        }
        // Nobody is left to hear of these claims, so the messages need not wait for them to lapse.
        if let (Some(Ok(Reply::Messages(taken, _))), Op::Take(Take { hold: Hold::Claim { .. }, .. })) =
            (reply_to.send(queue, &op, reply), &*op)
        {
            unwanted.1 = taken.iter().map(|delivery| delivery.id).collect();
        }
        self.settle(queue, unwanted.0, Settlement::Unsent, unwanted.1);
    }

    fn take_deliveries(&mut self, queue: QueueId, consumer: ConsumerId, deliveries: Vec<Delivery<Content>>) {
        match self.ledger.active(consumer) {
            Some(account) => {
                account.credit = account.credit.saturating_sub(deliveries.len() as u32);
                account.hold(&deliveries);
                // If the client has gone, its cancellation is on its way and returns these.
                account.mailbox.post(Mail::Deliveries(consumer, deliveries.into_iter()));
            }
            None => self.settle(
                queue,
                Some(consumer),
                Settlement::Unsent,
                deliveries.iter().map(|delivery| delivery.id).collect(),
            ),
        }
    }
}

impl ReplyTo {
    /// Gives the reply back if nobody takes it.
    fn send(self, queue: QueueId, op: &Arc<Op>, reply: Result<Reply, QueueError>) -> Option<Result<Reply, QueueError>> {
        let returned = match self {
            Self::Nobody => return Some(reply),
            Self::Caller(caller) => return caller.send(reply).err(),
            Self::Client(mailbox, ticket) => mailbox.post(Mail::Reply { ticket, queue, op: op.clone(), reply }),
            Self::Publisher(mailbox, tickets) => mailbox.post(Mail::Published(tickets, reply)),
        };
        if let Some(Mail::Reply { reply, .. }) = returned { Some(reply) } else { None }
    }
}
