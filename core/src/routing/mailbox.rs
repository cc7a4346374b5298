//! [`Mailbox`]: where queues and publishers leave things for one client.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

use crate::catalog::access::Access;
use crate::model::command::{Delivery, Op, QueueError, Reply};
use crate::model::entry::Content;
use crate::model::identity::Identity;
use crate::model::ids::{ClientId, ConsumerId, QueueId};
use crate::model::message::Message;
use crate::model::time::{Timestamp, lowest};

/// What a subscriber that is not reading may have waiting, before the oldest is dropped and counted. One message is
/// always kept, however large.
const AT_MOST_ONCE: Bound = Bound { messages: usize::MAX, bytes: 8 << 20, reason: "slow_subscriber" };
const AT_LEAST_ONCE: Bound = Bound { messages: 100_000, bytes: 256 << 20, reason: "session_full" };

/// How many of the queues that a client has taken from are remembered.
const POLLED_MAX: usize = 16;

struct Bound {
    messages: usize,
    bytes: usize,
    reason: &'static str,
}

/// Ties a [`Confirmation`] to its publish, or an [`Answer`] to its request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Ticket(pub(crate) u64);

/// Why the broker wants a connection closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Closing {
    /// Stop reading, send the confirmations that are still to come, and say goodbye.
    ShuttingDown,
    /// The node has lost its store or its place in the cluster.
    Failed,
    /// An operator asked for it.
    Kicked,
}

#[derive(Clone, Debug)]
pub struct TopicMessage {
    /// That of the subscription. A message that matches several comes once for each.
    pub key: u64,
    /// The lower of the message's and the subscription's. Above 0, call `Client::settle_topic_message` for it.
    pub qos: u8,
    pub message: Message,
    pub arrived: Timestamp,
}

/// What queues send to a client. There is no more of it than the client has asked for or lent credit for.
pub(crate) enum Mail {
    Deliveries(ConsumerId, std::vec::IntoIter<Delivery<Content>>),
    Starved(ConsumerId),
    RecallOverdue(ConsumerId),
    /// Its queue is gone.
    Ended(ConsumerId),
    Published(Vec<Ticket>, Result<Reply, QueueError>),
    /// How many sessions of one shard took each publish. `None` if the shard did not answer.
    Collected(Vec<Ticket>, Option<Vec<u32>>),
    Reply {
        ticket: Ticket,
        queue: QueueId,
        op: Arc<Op>,
        reply: Result<Reply, QueueError>,
    },
}

/// Consecutive topic messages for one subscription.
pub(crate) struct TopicRun {
    pub key: u64,
    pub qos: u8,
    pub messages: SharedMessages,
}

/// Messages that every subscriber of an audience reads from the same memory. A clone has a position of its own.
#[derive(Clone)]
pub(crate) struct SharedMessages {
    /// Apart from `rest`, so that a single message needs no allocation.
    next: Message,
    /// In reverse order, of which the first `remaining` are yet to come.
    rest: Option<Arc<Vec<Message>>>,
    remaining: usize,
    /// The [`weight`] of all of them together.
    bytes: usize,
}

impl SharedMessages {
    /// Takes all of `messages`. `None` if there are none.
    pub(crate) fn take_from(messages: &mut Vec<Message>) -> Option<Self> {
        let bytes = messages.iter().map(weight).sum();
        messages.reverse();
        let (next, remaining) = (messages.pop()?, messages.len());
        Some(Self { next, rest: (remaining > 0).then(|| Arc::new(std::mem::take(messages))), remaining, bytes })
    }

    /// Moves on to the following message, and returns the one that was next. `None` if that is the last.
    fn advance(&mut self) -> Option<Message> {
        self.remaining = self.remaining.checked_sub(1)?;
        let rest = self.rest.as_mut()?;
        // The only reader takes the message out, which spares counting a reference that the publisher also counts.
        let following = match Arc::get_mut(rest) {
            Some(own) => own.swap_remove(self.remaining),
            None => rest[self.remaining].clone(),
        };
        Some(std::mem::replace(&mut self.next, following))
    }
}

/// What a message counts as in a subscriber's buffer, whether or not others share it.
fn weight(message: &Message) -> usize {
    size_of::<(u64, TopicMessage)>() + message.encoded().len()
}

#[derive(Default)]
struct TopicBuffer {
    /// Each with its place among the runs of both buffers, and when it arrived.
    runs: VecDeque<(u64, Timestamp, TopicRun)>,
    messages: usize,
    bytes: usize,
    dropped: u64,
}

impl TopicBuffer {
    /// Returns the last that it dropped to make room.
    fn push(&mut self, place: u64, arrived: Timestamp, run: TopicRun, bound: &Bound) -> Option<Message> {
        self.messages += run.messages.remaining + 1;
        self.bytes += run.messages.bytes;
        self.runs.push_back((place, arrived, run));
        let (before, mut last_dropped) = (self.messages, None);
        while self.messages > 1 && (self.messages > bound.messages || self.bytes > bound.bytes) {
            last_dropped = self.pop();
        }
        if self.messages < before {
            let dropped = (before - self.messages) as u64;
            self.dropped += dropped;
            metrics::counter!("triq_topic_messages_dropped_total", "reason" => bound.reason).increment(dropped);
        }
        last_dropped.map(|dropped| dropped.message)
    }

    fn pop(&mut self) -> Option<TopicMessage> {
        let (_, arrived, run) = self.runs.front_mut()?;
        let (arrived, key, qos) = (*arrived, run.key, run.qos);
        let message = match run.messages.advance() {
            Some(message) => message,
            None => self.runs.pop_front()?.2.messages.next,
        };
        (self.messages, self.bytes) = (self.messages - 1, self.bytes - weight(&message));
        Some(TopicMessage { key, qos, message, arrived })
    }
}

#[derive(Default)]
struct Contents {
    mail: VecDeque<Mail>,
    /// For messages at QoS 0, and above.
    buffers: [TopicBuffer; 2],
    runs_posted: u64,
    /// In place of the count in [`AT_LEAST_ONCE`].
    waiting_max: Option<usize>,
    notes: Option<Box<Notes>>,
    closed: bool,
}

/// What only an operator looks at, and most clients have none of.
#[derive(Default)]
struct Notes {
    /// A name that the client has taken since it connected.
    name: Option<String>,
    /// The messages that its session has given up, after they had left the buffers.
    dropped: u64,
    /// The queues that it has taken from. A new one pushes out the first.
    polled: VecDeque<QueueId>,
}

impl Notes {
    fn note_take(&mut self, queue: QueueId) {
        if !self.polled.contains(&queue) {
            if self.polled.len() == POLLED_MAX {
                self.polled.pop_front();
            }
            self.polled.push_back(queue);
        }
    }
}

pub(crate) struct Mailbox {
    pub client: ClientId,
    pub identity: Identity,
    pub access: Access,
    contents: Mutex<Contents>,
    arrived: Notify,
    closing: OnceLock<Closing>,
    asked_to_close: Notify,
}

impl Mailbox {
    pub(crate) fn new(client: ClientId, identity: Identity, access: Access) -> Self {
        Self {
            client,
            identity,
            access,
            contents: Mutex::default(),
            arrived: Notify::new(),
            closing: OnceLock::new(),
            asked_to_close: Notify::new(),
        }
    }

    /// Gives the mail back if the client has gone.
    pub(crate) fn post(&self, mail: Mail) -> Option<Mail> {
        let mut contents = self.contents.lock();
        if contents.closed {
            return Some(mail);
        }
        if let Mail::Reply { queue, op, .. } = &mail
            && matches!(**op, Op::Take(_))
        {
            contents.notes.get_or_insert_default().note_take(*queue);
        }
        contents.mail.push_back(mail);
        drop(contents);
        self.arrived.notify_one();
        None
    }

    pub(crate) fn name(&self) -> Option<String> {
        self.identity.name.clone().or_else(|| self.contents.lock().notes.as_ref()?.name.clone())
    }

    pub(crate) fn set_name(&self, name: Option<&str>) {
        self.contents.lock().notes.get_or_insert_default().name = name.map(String::from);
    }

    pub(crate) fn polled(&self) -> Vec<QueueId> {
        self.contents.lock().notes.iter().flat_map(|notes| &notes.polled).copied().collect()
    }

    pub(crate) fn count_dropped(&self) {
        self.contents.lock().notes.get_or_insert_default().dropped += 1;
    }

    /// How many topic messages wait, and how many have been dropped.
    pub(crate) fn backlog(&self) -> (u64, u64) {
        let Contents { buffers: [first, second], notes, .. } = &*self.contents.lock();
        let given_up = notes.as_ref().map_or(0, |notes| notes.dropped);
        ((first.messages + second.messages) as u64, first.dropped + second.dropped + given_up)
    }

    pub(crate) fn limit_waiting(&self, messages: usize) {
        self.contents.lock().waiting_max = Some(messages);
    }

    /// Returns one of the messages that it dropped to make room, with the reason.
    pub(crate) fn post_topic_messages(
        &self,
        runs: Vec<TopicRun>,
        arrived: Timestamp,
    ) -> Option<(&'static str, Message)> {
        let (mut contents, mut one_dropped) = (self.contents.lock(), None);
        let messages_max = contents.waiting_max.unwrap_or(AT_LEAST_ONCE.messages);
        let bounds = [AT_MOST_ONCE, Bound { messages: messages_max, ..AT_LEAST_ONCE }];
        for run in runs {
            contents.runs_posted += 1;
            let (place, buffer) = (contents.runs_posted, usize::from(run.qos > 0));
            let dropped = contents.buffers[buffer].push(place, arrived, run, &bounds[buffer]);
            one_dropped = one_dropped.or(dropped.map(|message| (bounds[buffer].reason, message)));
        }
        drop(contents);
        self.arrived.notify_one();
        one_dropped
    }

    pub(crate) fn wake(&self) {
        self.arrived.notify_one();
    }

    /// Returns once there is something new, or [`Self::wake`] has been called.
    pub(crate) fn woken(&self) -> Notified<'_> {
        self.arrived.notified()
    }

    pub(crate) fn is_asked_to_close(&self) -> bool {
        self.closing.get().is_some()
    }

    pub(crate) fn closing(&self) -> Option<Closing> {
        self.closing.get().copied()
    }

    pub(crate) async fn asked_to_close(&self) -> Closing {
        loop {
            let asked = self.asked_to_close.notified();
            match self.closing.get() {
                Some(why) => return *why,
                None => asked.await,
            }
        }
    }

    pub(crate) fn ask_to_close(&self, why: Closing) {
        self.closing.get_or_init(|| why);
        self.asked_to_close.notify_waiters();
    }

    pub(crate) fn take_mail(&self, into: &mut VecDeque<Mail>) {
        debug_assert!(into.is_empty());
        std::mem::swap(&mut self.contents.lock().mail, into);
    }

    /// Moves all mail behind that in `into`, and gives the replies to publishes among both to `take` instead.
    pub(crate) fn take_publish_replies(&self, into: &mut VecDeque<Mail>, mut take: impl FnMut(Mail)) {
        let arrived = std::mem::take(&mut self.contents.lock().mail);
        for mail in std::mem::take(into).into_iter().chain(arrived) {
            match mail {
                Mail::Published(..) | Mail::Collected(..) => take(mail),
                other => into.push_back(other),
            }
        }
    }

    /// Takes topic messages in the order of their arrival, but no more than `room` of those above QoS 0. Returns how
    /// many of those it took, and whether more are waiting.
    pub(crate) fn take_topic_messages(&self, into: &mut VecDeque<TopicMessage>, room: u32) -> (u32, bool) {
        const AT_ONCE: usize = 256;
        let buffers = &mut self.contents.lock().buffers;
        let mut taken = 0;
        while into.len() < AT_ONCE {
            let place = |buffer: usize| {
                buffers[buffer].runs.front().filter(|_| buffer == 0 || taken < room).map(|(place, ..)| (*place, buffer))
            };
            let Some((_, buffer)) = lowest(place(0), place(1)) else { break };
            taken += buffer as u32;
            into.extend(buffers[buffer].pop());
        }
        if into.is_empty() {
            // A burst must not leave its memory with an idle connection.
            buffers.iter_mut().filter(|buffer| buffer.runs.is_empty()).for_each(|buffer| buffer.runs.shrink_to(1024));
        }
        (taken, !buffers[1].runs.is_empty())
    }

    /// Refuses all further mail, and returns what had not been taken.
    pub(crate) fn close(&self) -> VecDeque<Mail> {
        std::mem::replace(&mut *self.contents.lock(), Contents { closed: true, ..Contents::default() }).mail
    }
}
