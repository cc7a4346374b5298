//! What a node's port and a queue's owner say to each other. Every type here can cross a network.
//!
//! A port sends [`Commands`] and gets [`Notice`]s back, both in order and within a *session*. It starts a new session
//! whenever the owner changes or something may have been lost: [`Command::Suspend`], then every request that has no
//! answer yet, then [`Command::Resume`] with the state of its consumers.

use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::details::{Examined, QueueDetails};
use super::entry::{Content, Entry, History, KeyHash};
use super::ids::{ConsumerId, MessageId, NodeId, QueueId, UniqueId};
use super::message::{Message, Parts};
use super::rights::Denied;
use super::stats::{QueueStats, Tally};
use super::stream::{GroupPosition, LogBounds, LogPage};
use super::time::Timestamp;

/// The most messages that one take or peek returns.
pub const TAKE_MAX: u32 = 1000;
/// A take or peek ends with the message that reaches this many bytes, since its reply is held in memory whole.
pub(crate) const REPLY_BYTES: u64 = 64 << 20;
/// A claimant's name is stored with each claim.
pub const CLAIMANT_BYTES_MAX: usize = 255;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Commands {
    pub session: u64,
    /// The port has the answers to all requests below this number, so the queue can forget them.
    pub answered_below: u64,
    pub commands: Vec<Command>,
}

impl Commands {
    /// How many are requests of the usual kinds whose sender waits for a commit.
    pub(crate) fn awaiting_commit(&self) -> u32 {
        let awaits = |op: &Op| matches!(op, Op::Publish(_) | Op::Take(_) | Op::Settle(None, ..));
        self.commands.iter().filter(|command| matches!(command, Command::Request(_, op) if awaits(op))).count() as u32
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Command {
    /// A numbered request, which gets exactly one [`Notice::Reply`]. If it is sent again, it gets the first answer.
    Request(u64, Arc<Op>),
    /// Lets the queue send this many more deliveries.
    Credit(ConsumerId, u32),
    /// Starts a session. The queue drops the node's consumers, and keeps the messages that they hold.
    Suspend,
    /// Restores the node's consumers. The queue takes back any message that none of them lists as held.
    Resume(Vec<ConsumerState>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Op {
    Publish(Vec<Entry>),
    Attach(ConsumerId, ConsumerRules),
    /// Stops deliveries. What the consumer holds stays held.
    Cancel(ConsumerId),
    /// Asks for up to this much unused credit back.
    Recall(ConsumerId, u32),
    /// Settles what a consumer holds or, without one, what anyone has claimed.
    Settle(Option<ConsumerId>, Settlement, Vec<MessageId>),
    Take(Take),
    /// Ends the waiting take with this request number, which is answered with no messages.
    StopWaiting(u64),
    Peek {
        ids: RangeInclusive<MessageId>,
        max: u32,
        only_ready: bool,
    },
    Claims(ClaimFilter),
    Extend(Vec<MessageId>, Option<u64>),
    Reclaim(Reclaim),
    Delete(Vec<MessageId>),
    /// It ends at the message `spared_from`.
    Trim {
        keep: u64,
        below: MessageId,
        spared_from: MessageId,
    },
    /// Moves the messages that are ready, of those named, to another queue's inbox.
    Move {
        ids: Vec<MessageId>,
        to: QueueId,
    },
    Purge,
    /// `as_use` restarts the countdown of queue expiry.
    Inspect {
        as_use: bool,
    },
    /// Stops the queue for good, if the conditions hold, so that it can be deleted.
    Retire {
        if_unused: bool,
        if_empty: bool,
    },
    /// Takes in a record that was committed to the queue's inbox.
    Absorb(UniqueId),
    /// Takes in the first page of the inbox, whatever is in it.
    AbsorbWaiting,
    /// Asks whether the queue would now accept messages of this number and size, with these last-value keys.
    Fits(Tally, Vec<KeyHash>),
    /// Asks which of these dead letters the queue could take back now.
    WouldTakeBack(Vec<Returning>),
    /// Tells the queue that this many of its dead letters were lost.
    CountLost(u64),
    /// Counts some of the oldest messages, and changes nothing.
    CountExcess(Excess),
    /// As [`Op::Peek`], for the last messages in `ids`. They come oldest first too.
    PeekNewest {
        ids: RangeInclusive<MessageId>,
        max: u32,
        only_ready: bool,
    },
    DeleteReady(Vec<MessageId>),
    /// Waits until the queue's last id is above this one, or for [`Op::StopWaiting`].
    AwaitArrival(MessageId),
    /// As [`Op::Retire`], only if the queue has no message in any state, expects none, and nobody waits for one.
    RetireIfIdle,
    /// Asks for the single active consumer.
    ActiveConsumer,
    Details,
    /// Asks a stream for its committed messages after this id, up to this many.
    Read(MessageId, u32),
    /// From a stream's first group, which has stored all up to this id: asks for the next messages, with their states.
    Inherit(MessageId),
    /// Makes a stream give out only ids above this one.
    RaiseLastId(MessageId),
    /// Asks a group where it is.
    Position,
    /// Has a group go on after this id.
    Seek(MessageId),
    /// Asks a group which of these messages it has yet to finish with.
    Unfinished(Vec<MessageId>),
    /// Lists the messages that are not due yet, from this id on and up to this many.
    Scheduled(MessageId, u32),
    CancelScheduled(Vec<MessageId>),
    SendScheduled(Vec<MessageId>),
    /// Asks for the state and the key of each of these messages.
    Examine(Vec<MessageId>),
    /// Answered once all that came before it is committed.
    AwaitCommit,
}

/// A dead letter, as the queue that it died in would see it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Returning {
    /// Its id among the dead letters.
    pub id: MessageId,
    pub bytes: u32,
    pub key: Option<KeyHash>,
    pub shard: u8,
}

/// The waiting messages that lower limits would remove: the oldest, until both conditions are met.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Excess {
    /// Those before this id have been counted.
    pub from: MessageId,
    pub ttl_ms: Option<u64>,
    /// How many bytes still have to go.
    pub bytes: u64,
}

impl Op {
    /// Whether it is about deliveries. A stream has none, and leaves these to its first group.
    pub(crate) fn is_for_consumers(&self) -> bool {
        use Op::*;
        matches!(
            self,
            Attach(..)
                | Cancel(_)
                | Recall(..)
                | Settle(..)
                | Take(_)
                | Claims(_)
                | Extend(..)
                | Reclaim(_)
                | Move { .. }
                | ActiveConsumer
        )
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ConsumerRules {
    pub priority: i32,
    pub exclusive: bool,
    /// Orders the consumers of a single-active-consumer queue, the same way under every owner.
    pub since: Timestamp,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ConsumerState {
    pub id: ConsumerId,
    /// `None` if the consumer only holds messages, and takes no more.
    pub rules: Option<ConsumerRules>,
    pub credit: u32,
    pub held: Vec<MessageId>,
}

/// How a delivery ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Settlement {
    /// The message is done with.
    Ack,
    /// Deliver the message again, if it has attempts left.
    Retry,
    /// Do not deliver the message again: dead-letter it.
    Reject,
    /// The client got the message, but the broker cut its work short. Spends no attempt.
    Interrupted,
    /// The client never got the message. Spends no attempt, and does not mark it as redelivered.
    Unsent,
}

/// A request for messages that are ready now.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Take {
    /// Capped at [`TAKE_MAX`]. Fewer may come if they are large.
    pub max: u32,
    pub hold: Hold,
    /// If no message is ready, compete with the consumers for the next one, until `Client::stop_waiting`.
    pub wait: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Hold {
    /// Held as if delivered to this consumer, and so returned when it closes.
    Consumer(ConsumerId),
    /// Held until anyone settles it or the claim lapses: after `timeout_ms`, or else the queue's own time-out.
    Claim { timeout_ms: Option<u64>, claimant: Option<Arc<str>> },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub id: MessageId,
    pub claimant: Option<Arc<str>>,
    /// The time since the claim was made, extended or passed on.
    pub idle_ms: u64,
    pub attempts: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClaimFilter {
    pub ids: RangeInclusive<MessageId>,
    /// Capped at [`TAKE_MAX`].
    pub max: u32,
    pub claimant: Option<Arc<str>>,
    /// Only claims that have been idle for at least this long.
    pub idle_ms: u64,
}

/// A request to pass claims to another claimant, if they have been idle for at least `idle_ms`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reclaim {
    /// Only the first [`TAKE_MAX`] claims that are found are passed on, and fewer if their messages are large.
    pub ids: Vec<MessageId>,
    pub idle_ms: u64,
    pub claimant: Arc<str>,
    pub timeout_ms: Option<u64>,
    pub spends_attempt: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Notice {
    Reply(u64, Result<Reply, QueueError>),
    Deliveries(ConsumerId, Vec<Delivery<Content>>),
    /// Messages are waiting, and this consumer has no credit.
    Starved(ConsumerId),
    /// Whoever got the session's commands does not own the queue, or knows nothing of the session.
    Lost,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Reply {
    Done,
    Count(u64),
    Published(Vec<PublishedRun>),
    /// The messages, and the number that are still ready in the queue.
    Messages(Vec<Delivery<Content>>, u64),
    Stats(Box<QueueStats>),
    Claims(Vec<Claim>),
    /// The request was carried out, and the queue has stopped for good.
    Retired(u64),
    /// The ids that the messages of an inbox record were given, unless it had been taken in already.
    Absorbed(Vec<MessageId>),
    Consumer(Option<(NodeId, ConsumerId)>),
    Details(Box<QueueDetails>),
    Page(Box<LogPage>),
    Position(Box<(GroupPosition, LogBounds)>),
    Ids(Vec<MessageId>),
    /// `rest` is the request that counts on.
    Excess {
        count: u64,
        rest: Box<Excess>,
        is_done: bool,
    },
    /// Each with when it is due.
    Scheduled(Vec<(Delivery<Content>, Timestamp)>),
    /// The queue has become a stream, and the request is for its first group.
    Redirected,
    /// `None` for a message that the queue does not have.
    Examined(Vec<Option<Examined>>),
}

impl Reply {
    pub(crate) fn count(&self) -> u64 {
        match self {
            Self::Count(count) | Self::Retired(count) => *count,
            Self::Stats(stats) => stats.ready.count,
            _ => 0,
        }
    }

    pub(crate) fn stats(self) -> Result<QueueStats, QueueError> {
        if let Self::Stats(stats) = self { Ok(*stats) } else { Err(QueueError::Unavailable) }
    }
}

/// What became of consecutive messages of one publish.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PublishedRun {
    pub count: u32,
    /// The id of the first message, which the others follow one by one, or why they were all refused.
    pub first: Result<MessageId, Objection>,
}

/// Why a queue did not confirm a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("queue is full")]
    Full,
    #[error("the message has no last-value key")]
    NoKey,
    #[error("the message is over the size limit")]
    TooLarge,
    /// The message may have been stored all the same.
    #[error("the queue is unavailable")]
    Unavailable,
}

/// As [`Refusal`], with the reasons that it has no variant for. New ones go last: the order is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum Objection {
    #[error("{}", Refusal::Full)]
    Full,
    #[error("{}", Refusal::NoKey)]
    NoKey,
    #[error("{}", Refusal::TooLarge)]
    TooLarge,
    #[error("{}", Refusal::Unavailable)]
    Unavailable,
    #[error("x-opt-delivery-delay and x-opt-delivery-time must be numbers, in milliseconds")]
    DelayIsNoNumber,
    #[error("the delay is over the limit of ten years")]
    DelayIsTooLong,
    #[error("a stream takes no delayed message")]
    DelayInStream,
    #[error("nothing can be sent to a group: send it to the group's stream")]
    SentToGroup,
    #[error("the id is not above all that the stream has given out")]
    IdTooLow,
    #[error("only a stream takes a message with an id of its own")]
    IdInQueue,
    #[error("the id is of a time that the stream's retention has passed")]
    IdTooOld,
}

impl Objection {
    /// As metrics and traces call it.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Full => "refused",
            Self::NoKey => "no_key",
            Self::TooLarge => "too_large",
            Self::Unavailable => "unavailable",
            Self::DelayIsNoNumber | Self::DelayIsTooLong | Self::DelayInStream => "bad_delay",
            Self::SentToGroup => "bad_destination",
            Self::IdTooLow | Self::IdInQueue | Self::IdTooOld => "bad_id",
        }
    }

    /// What is wrong with the message itself comes out as [`Refusal::NoKey`], which is the nearest.
    pub fn refusal(self) -> Refusal {
        match self {
            Self::Full => Refusal::Full,
            Self::TooLarge => Refusal::TooLarge,
            Self::Unavailable => Refusal::Unavailable,
            _ => Refusal::NoKey,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum QueueError {
    #[error("no such queue")]
    Gone,
    /// No answer came in time. The request may take effect all the same.
    #[error("the queue is unavailable")]
    Unavailable,
    #[error("the queue is in exclusive use")]
    ExclusiveUse,
    #[error("the queue is in use")]
    InUse,
    #[error("the queue is not empty")]
    NotEmpty,
    #[error("queue is full")]
    Full,
    #[error(transparent)]
    Denied(#[from] Denied),
}

/// A message as a queue hands it out.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Delivery<M = Message> {
    pub id: MessageId,
    pub message: M,
    /// Attempts that were spent before this one.
    pub earlier_attempts: u32,
    /// Whether a client may have had it before.
    pub redelivered: bool,
    /// When the message's own expiry runs out. Dead-lettering removes it.
    pub expires_at: Option<Timestamp>,
    pub history: Option<Arc<History>>,
}

impl Delivery {
    /// The message's parts, with the address and expiry that dead-lettering has given it.
    pub fn parts(&self) -> Parts<'_> {
        let mut parts = self.message.parts();
        if let Some(history) = &self.history {
            parts.address = history.address();
            parts.ttl_ms = None;
        }
        parts
    }
}

impl<M> Delivery<M> {
    pub(crate) fn with<N>(self, message: N) -> Delivery<N> {
        let Self { id, earlier_attempts, redelivered, expires_at, history, .. } = self;
        Delivery { id, message, earlier_attempts, redelivered, expires_at, history }
    }
}
