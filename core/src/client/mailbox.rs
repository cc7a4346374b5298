//! [`Mailbox`]: where queues and publishers leave things for one client.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::events::{Closing, Ticket, TopicMessage};
use crate::access::Access;
use crate::model::command::{Delivery, Op, QueueError, Reply};
use crate::model::entry::Content;
use crate::model::identity::Identity;
use crate::model::ids::{ClientId, ConsumerId, QueueId};
use crate::model::time::lowest;

/// What a subscriber that is not reading may have waiting, before the oldest is dropped and counted. One message is
/// always kept, however large.
const AT_MOST_ONCE: Bound = Bound { messages: usize::MAX, bytes: 8 << 20, reason: "slow_subscriber" };
const AT_LEAST_ONCE: Bound = Bound { messages: 100_000, bytes: 256 << 20, reason: "session_full" };

struct Bound {
    messages: usize,
    bytes: usize,
    reason: &'static str,
}

/// There is no more of this than the client has asked for or lent credit for.
pub(crate) enum Mail {
    Deliveries(ConsumerId, std::vec::IntoIter<Delivery<Content>>),
    Starved(ConsumerId),
    RecallOverdue(ConsumerId),
    /// Its queue is gone.
    Ended(ConsumerId),
    Published(Vec<Ticket>, Result<Reply, QueueError>),
    Reply {
        ticket: Ticket,
        queue: QueueId,
        op: Arc<Op>,
        reply: Result<Reply, QueueError>,
    },
}

#[derive(Default)]
struct Lane {
    /// Each with its place among the messages of both lanes.
    messages: VecDeque<(u64, TopicMessage)>,
    bytes: usize,
}

impl Lane {
    fn push(&mut self, place: u64, message: TopicMessage, bound: &Bound) {
        self.bytes += weight(&message);
        self.messages.push_back((place, message));
        let before = self.messages.len();
        while self.messages.len() > 1 && (self.messages.len() > bound.messages || self.bytes > bound.bytes) {
            self.pop();
        }
        if self.messages.len() < before {
            let dropped = (before - self.messages.len()) as u64;
            metrics::counter!("triq_topic_messages_dropped_total", "reason" => bound.reason).increment(dropped);
        }
    }

    fn pop(&mut self) -> Option<TopicMessage> {
        let (_, message) = self.messages.pop_front()?;
        self.bytes -= weight(&message);
        Some(message)
    }
}

fn weight(message: &TopicMessage) -> usize {
    size_of::<(u64, TopicMessage)>() + message.message.encoded().len()
}

#[derive(Default)]
struct Contents {
    mail: VecDeque<Mail>,
    /// For messages at QoS 0, and above.
    lanes: [Lane; 2],
    topic_messages: u64,
    /// In place of the count in [`AT_LEAST_ONCE`].
    waiting_max: Option<usize>,
    closed: bool,
}

pub(crate) struct Mailbox {
    pub client: ClientId,
    pub identity: Identity,
    pub access: Access,
    contents: Mutex<Contents>,
    pub(super) arrived: Notify,
    pub(super) closing: OnceLock<Closing>,
    pub(super) asked_to_close: Notify,
}

impl Mailbox {
    pub(super) fn new(client: ClientId, identity: Identity, access: Access) -> Self {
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
        contents.mail.push_back(mail);
        drop(contents);
        self.arrived.notify_one();
        None
    }

    pub(crate) fn limit_waiting(&self, messages: usize) {
        self.contents.lock().waiting_max = Some(messages);
    }

    pub(crate) fn post_topic_messages(&self, messages: Vec<TopicMessage>) {
        let mut contents = self.contents.lock();
        let messages_max = contents.waiting_max.unwrap_or(AT_LEAST_ONCE.messages);
        let bounds = [AT_MOST_ONCE, Bound { messages: messages_max, ..AT_LEAST_ONCE }];
        for message in messages {
            contents.topic_messages += 1;
            let (place, lane) = (contents.topic_messages, usize::from(message.qos > 0));
            contents.lanes[lane].push(place, message, &bounds[lane]);
        }
        drop(contents);
        self.arrived.notify_one();
    }

    pub(crate) fn wake(&self) {
        self.arrived.notify_one();
    }

    pub(crate) fn ask_to_close(&self, why: Closing) {
        self.closing.get_or_init(|| why);
        self.asked_to_close.notify_waiters();
    }

    pub(super) fn take_mail(&self, into: &mut VecDeque<Mail>) {
        debug_assert!(into.is_empty());
        std::mem::swap(&mut self.contents.lock().mail, into);
    }

    /// Takes topic messages in the order of their arrival, but no more than `room` of those above QoS 0. Returns how
    /// many of those it took, and whether more are waiting.
    pub(super) fn take_topic_messages(&self, into: &mut VecDeque<TopicMessage>, room: u32) -> (u32, bool) {
        const AT_ONCE: usize = 256;
        let lanes = &mut self.contents.lock().lanes;
        let mut taken = 0;
        while into.len() < AT_ONCE {
            let place = |lane: usize| {
                lanes[lane].messages.front().filter(|_| lane == 0 || taken < room).map(|(place, _)| (*place, lane))
            };
            let Some((_, lane)) = lowest(place(0), place(1)) else { break };
            taken += lane as u32;
            into.extend(lanes[lane].pop());
        }
        if into.is_empty() {
            // A burst must not leave its memory with an idle connection.
            lanes.iter_mut().filter(|lane| lane.messages.is_empty()).for_each(|lane| lane.messages.shrink_to(1024));
        }
        (taken, !lanes[1].messages.is_empty())
    }

    /// Refuses all further mail, and returns what had not been taken.
    pub(super) fn close(&self) -> VecDeque<Mail> {
        std::mem::replace(&mut *self.contents.lock(), Contents { closed: true, ..Contents::default() }).mail
    }
}
