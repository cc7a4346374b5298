//! [`Port`]: a node's one way to a queue, whichever node owns it.
//!
//! It numbers requests and keeps each until it is answered, so clients see a change of owner only as a pause.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::ledger::{ConsumerInfo, Ledger};
use super::order::{Order, ReplyTo};
use super::ports::Ports;
use crate::model::command::{Command, Commands, Delivery, Hold, Notice, Op, QueueError, Reply, Settlement, Take};
use crate::model::entry::Content;
use crate::model::ids::{ConsumerId, MessageId, NodeId, QueueId};
use crate::routing::connections::ConnectionInfo;
use crate::routing::mailbox::Mail;
use crate::store::staging::StagedBlob;
use crate::system::local::REQUEST_TIMEOUT;

/// The pause before a new session with a node that does not own the queue yet.
const REJOIN_PAUSE: Duration = Duration::from_millis(20);

struct Unanswered {
    op: Arc<Op>,
    reply_to: ReplyTo,
    /// The queue has said that the request is for its first group, which this node has yet to hear of.
    is_redirected: bool,
    asked_at: Instant,
    /// For a recall: whether its client has been told that the answer is late.
    is_overdue: bool,
    _staged: Vec<Arc<StagedBlob>>,
}

impl Unanswered {
    fn may_wait(&self) -> bool {
        matches!(*self.op, Op::Take(Take { wait: true, .. }) | Op::AwaitArrival(_))
    }
}

/// Whom a port's consumers talk to.
#[derive(Clone, Default)]
pub(super) enum Consumption {
    #[default]
    Queue,
    /// The queue is a stream, and this is the port of its first group.
    FirstGroup(Arc<Port>),
    /// The queue is a stream without a first group.
    Nobody,
}

/// Deliveries to a consumer that has gone may still be waiting for a commit, and only its port can return them. So a port
/// that has had consumers is given up only once the queue has committed all that it did for them.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Returns {
    /// The port has had no consumer.
    #[default]
    None,
    Unconfirmed,
    /// They are stored once the port has no request unanswered.
    Awaited,
}

pub(super) struct Port {
    queue: QueueId,
    state: Mutex<PortState>,
}

#[derive(Default)]
struct PortState {
    owner: Option<NodeId>,
    session: u64,
    /// Whether the owner may know of the session. If not, a new one is on its way, and nothing is sent meanwhile.
    in_session: bool,
    next_request: u64,
    unanswered: BTreeMap<u64, Unanswered>,
    ledger: Ledger,
    returns: Returns,
    consumption: Consumption,
    outgoing: Vec<Command>,
    /// The queue has left a request unanswered for too long. New ones fail at once, which bounds what piles up.
    overdue: bool,
    closed: Option<QueueError>,
    used_at: Option<Instant>,
    /// It was unused and has been given up. Whoever still has it must get the queue's next port.
    is_retired: bool,
}

impl Port {
    /// The queue may remember the sessions and requests of an earlier port, so `first_number` must be above them all.
    pub(super) fn new(queue: QueueId, first_number: u64) -> Self {
        let state = PortState { session: first_number, next_request: first_number, ..PortState::default() };
        Self { queue, state: Mutex::new(state) }
    }

    /// Gives the port up if it keeps nothing and has been unused for this long. Returns a number above all it has used.
    pub(super) fn retire_if_unused(&self, now: Instant, pause: Duration) -> Option<u64> {
        let mut state = self.state.lock();
        let is_empty = state.is_empty() && state.returns != Returns::Unconfirmed;
        if !is_empty || state.used_at.is_some_and(|used_at| now < used_at + pause) {
            return None;
        }
        (state.is_retired, state.in_session) = (true, false);
        Some(state.next_request.max(state.session) + 1)
    }

    /// Turns to the node that `find_owner` names, which runs under the port's lock so that a later answer always wins.
    pub(super) fn follow_owner(
        self: &Arc<Self>,
        ports: &Arc<Ports>,
        find_owner: impl FnOnce() -> Result<Option<NodeId>, QueueError>,
    ) -> Result<(), QueueError> {
        let mut state = self.state.lock();
        let owner = find_owner()?;
        if std::mem::replace(&mut state.owner, owner) != owner {
            self.rejoin(ports, &mut state);
        }
        Ok(())
    }

    /// When a queue becomes a stream, its consumers move to its first group as they would to a new owner.
    pub(super) fn set_consumption(&self, ports: &Arc<Ports>, consumption: Consumption) {
        let mut state = self.state.lock();
        if matches!(consumption, Consumption::Queue) {
            return;
        }
        let mut ledger = std::mem::take(&mut state.ledger);
        match &consumption {
            Consumption::FirstGroup(port) if !ledger.is_empty() => {
                let mut group = port.state.lock();
                group.outgoing.push(Command::Resume(ledger.states()));
                group.ledger.append(ledger);
                port.send(ports, &mut group);
            }
            _ => ledger.drain().for_each(|(consumer, mailbox)| drop(mailbox.post(Mail::Ended(consumer)))),
        }
        state.consumption = consumption;
        let redirected: Vec<_> = state.unanswered.extract_if(.., |_, request| request.is_redirected).collect();
        redirected.into_iter().for_each(|(_, request)| state.redirect(ports, self.queue, request));
    }

    pub(super) fn rejoin_if_owned_by(self: &Arc<Self>, ports: &Arc<Ports>, owner: NodeId) {
        let mut state = self.state.lock();
        if state.owner == Some(owner) {
            self.rejoin(ports, &mut state);
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.state.lock().unanswered.is_empty()
    }

    /// `false` if the port has been given up, and has taken none of the orders.
    pub(super) fn submit(self: &Arc<Self>, ports: &Arc<Ports>, orders: &mut impl Iterator<Item = Order>) -> bool {
        let mut state = self.state.lock();
        if state.is_retired {
            return false;
        }
        state.used_at = Some(Instant::now());
        if let Consumption::Queue = state.consumption {
            orders.for_each(|order| state.take_order(self.queue, order));
        } else {
            let (for_consumers, own): (Vec<_>, Vec<_>) = orders.flat_map(Order::for_either).partition(|(_, it)| *it);
            own.into_iter().for_each(|(order, _)| state.take_order(self.queue, order));
            state.pass_on(ports, self.queue, for_consumers.into_iter().map(|(order, _)| order).collect());
        }
        self.send(ports, &mut state);
        true
    }

    pub(super) fn receive(self: &Arc<Self>, ports: &Arc<Ports>, session: u64, notices: Vec<Notice>) {
        let mut state = self.state.lock();
        if session != state.session || !state.in_session {
            return;
        }
        for notice in notices {
            match notice {
                Notice::Reply(request, reply) => state.take_reply(ports, self.queue, request, reply),
                Notice::Deliveries(consumer, deliveries) => state.take_deliveries(self.queue, consumer, deliveries),
                Notice::Starved(consumer) => {
                    state
                        .ledger
                        .active(consumer)
                        .into_iter()
                        .for_each(|account| drop(account.mailbox.post(Mail::Starved(consumer))));
                }
                Notice::Lost => return self.rejoin_soon(ports, &mut state),
            }
        }
        self.send(ports, &mut state);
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

    pub(super) fn holders(&self, ids: &[MessageId]) -> Vec<(MessageId, ConnectionInfo)> {
        self.state.lock().ledger.holders(ids)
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
    pub(super) fn time_out(self: &Arc<Self>, ports: &Arc<Ports>, now: Instant) {
        let mut state = self.state.lock();
        let is_abandoned =
            |it: &Unanswered| it.may_wait() && matches!(&it.reply_to, ReplyTo::Caller(caller) if caller.is_closed());
        let abandoned: Vec<u64> =
            state.unanswered.iter().filter(|(_, it)| is_abandoned(it)).map(|(number, _)| *number).collect();
        for number in abandoned {
            state.unanswered.entry(number).and_modify(|request| request.reply_to = ReplyTo::Nobody);
            state.request(self.queue, Op::StopWaiting(number), ReplyTo::Nobody, Vec::new());
        }
        if state.returns == Returns::Unconfirmed && state.is_empty() {
            state.returns = Returns::Awaited;
            state.request(self.queue, Op::AwaitCommit, ReplyTo::Nobody, Vec::new());
        }
        self.send(ports, &mut state);
        let pending = state.unanswered.iter().filter(|(_, request)| !request.may_wait());
        let mut late = Vec::new();
        for (number, request) in pending.take_while(|(_, request)| request.asked_at + REQUEST_TIMEOUT <= now) {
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

    fn rejoin(self: &Arc<Self>, ports: &Arc<Ports>, state: &mut PortState) {
        if state.is_retired {
            return;
        }
        state.session += 1;
        state.in_session = true;
        if state.returns == Returns::Awaited {
            state.returns = Returns::Unconfirmed;
        }
        let replay = state.unanswered.iter().map(|(number, request)| Command::Request(*number, request.op.clone()));
        state.outgoing =
            [Command::Suspend].into_iter().chain(replay).chain([Command::Resume(state.ledger.states())]).collect();
        self.send(ports, state);
    }

    fn rejoin_soon(self: &Arc<Self>, ports: &Arc<Ports>, state: &mut PortState) {
        state.in_session = false;
        let (port, later, session) = (self.clone(), ports.clone(), state.session);
        ports.spawn(async move {
            tokio::time::sleep(REJOIN_PAUSE).await;
            let mut state = port.state.lock();
            if state.session == session && state.closed.is_none() {
                port.rejoin(&later, &mut state);
            }
        });
    }

    fn send(self: &Arc<Self>, ports: &Arc<Ports>, state: &mut PortState) {
        let commands = std::mem::take(&mut state.outgoing);
        let Some(owner) = state.owner.filter(|_| state.in_session && !commands.is_empty()) else { return };
        let first_open = state.unanswered.iter().find(|(_, request)| !request.may_wait());
        let answered_below = first_open.map_or(state.next_request, |(number, _)| *number);
        let commands = Commands { session: state.session, answered_below, commands };
        if !ports.send_to_owner(owner, self.queue, commands) {
            self.rejoin_soon(ports, state);
        }
    }
}

impl PortState {
    fn is_empty(&self) -> bool {
        self.in_session && self.unanswered.is_empty() && self.ledger.is_empty()
    }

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
                self.returns = Returns::Unconfirmed;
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

    fn request(&mut self, queue: QueueId, op: Op, reply_to: ReplyTo, staged: Vec<Arc<StagedBlob>>) {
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
            Unanswered {
                op,
                reply_to,
                is_redirected: false,
                asked_at: Instant::now(),
                is_overdue: false,
                _staged: staged,
            },
        );
        self.next_request += 1;
    }

    /// For a stream: gives orders to its first group, or else refuses them.
    fn pass_on(&self, ports: &Arc<Ports>, queue: QueueId, orders: Vec<Order>) {
        let mut orders = orders.into_iter();
        if let Consumption::FirstGroup(port) = &self.consumption {
            port.submit(ports, &mut orders);
        }
        for order in orders {
            match order {
                Order::Request(op, reply_to, _) => drop(reply_to.send(queue, &Arc::new(op), Err(QueueError::Gone))),
                Order::Cancel { consumer, reply_to, .. } => {
                    drop(reply_to.send(queue, &Arc::new(Op::Cancel(consumer)), Ok(Reply::Done)))
                }
                _ => {}
            }
        }
    }

    fn redirect(&self, ports: &Arc<Ports>, queue: QueueId, request: Unanswered) {
        self.pass_on(ports, queue, vec![Order::request(Op::clone(&request.op), request.reply_to)]);
    }

    fn take_reply(&mut self, ports: &Arc<Ports>, queue: QueueId, number: u64, mut reply: Result<Reply, QueueError>) {
        let Some(request) = self.unanswered.remove(&number) else { return };
        let has_moved = !matches!(self.consumption, Consumption::Queue);
        // These two are about an account, which has moved.
        if matches!(reply, Ok(Reply::Redirected)) || has_moved && matches!(*request.op, Op::Attach(..) | Op::Recall(..))
        {
            match has_moved {
                true => self.redirect(ports, queue, request),
                false => drop(self.unanswered.insert(number, Unanswered { is_redirected: true, ..request })),
            }
            return;
        }
        let Unanswered { op, reply_to, asked_at, .. } = request;
        if let ReplyTo::Publisher(mailbox, _) = &reply_to {
            ports.meters().of(mailbox.identity.protocol).confirm_seconds.record(asked_at.elapsed());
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
