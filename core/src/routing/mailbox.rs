//! [`Mailbox`]: where queues and publishers leave things for one client.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

use super::topic_buffers::{TopicBuffers, TopicMessage, TopicRun};
use crate::catalog::access::Access;
use crate::model::command::{Delivery, Op, QueueError, Reply};
use crate::model::entry::Content;
use crate::model::identity::Identity;
use crate::model::ids::{ClientId, ConsumerId, QueueId};
use crate::model::message::Message;
use crate::model::time::Timestamp;

/// How many of the queues that a client has taken from are remembered.
const POLLED_MAX: usize = 16;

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

#[derive(Default)]
struct Contents {
    mail: VecDeque<Mail>,
    topics: TopicBuffers,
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
        let contents = self.contents.lock();
        let (waiting, dropped) = contents.topics.counts();
        (waiting, dropped + contents.notes.as_ref().map_or(0, |notes| notes.dropped))
    }

    pub(crate) fn limit_waiting(&self, messages: usize) {
        self.contents.lock().topics.waiting_max = Some(messages);
    }

    /// Returns one of the messages that it dropped to make room, with the reason.
    pub(crate) fn post_topic_messages(
        &self,
        runs: Vec<TopicRun>,
        arrived: Timestamp,
    ) -> Option<(&'static str, Message)> {
        let one_dropped = self.contents.lock().topics.push(runs, arrived);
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

    /// See [`TopicBuffers::take`].
    pub(crate) fn take_topic_messages(&self, into: &mut VecDeque<TopicMessage>, room: u32) -> (u32, bool) {
        self.contents.lock().topics.take(into, room)
    }

    /// Refuses all further mail, and returns what had not been taken.
    pub(crate) fn close(&self) -> VecDeque<Mail> {
        std::mem::replace(&mut *self.contents.lock(), Contents { closed: true, ..Contents::default() }).mail
    }
}
