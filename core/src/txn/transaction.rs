//! [`Transaction`]: publishes to any queues, settlements and writes to records, in one commit of the store.
//!
//! Its messages are checked against their queues' limits first, then committed to those queues' inboxes. From then on
//! they are admitted even if a queue has filled meanwhile.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use triq_storage::StoreError;

use super::strings::Expiry;
use crate::model::command::Refusal;
use crate::model::entry::{History, INLINE_BYTES_MAX};
use crate::model::ids::{MessageId, QueueId};
use crate::model::marks::Marks;
use crate::model::message::Message;
use crate::model::rights::Denied;
use crate::routing::mailbox::Mailbox;
use crate::store::kinds::{ApplicationSpace, RecordKind, Space};
use crate::store::layout;
use crate::store::records::{RECORD_KEY_BYTES_MAX, Record};

/// The most that a transaction may write, without the large values and bodies that are stored as blobs.
pub const TRANSACTION_BYTES_MAX: usize = 1_000_000;
/// What a transaction may hold in memory while it is built, blobs included.
const BUFFERED_BYTES_MAX: usize = 256 << 20;
/// What each write is counted as, besides its content.
pub(super) const WRITE_BYTES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TransactionError {
    #[error("a record has changed since it was read")]
    Conflict,
    #[error(transparent)]
    Refused(Refusal),
    #[error("the transaction is over the limit of 1 MB, large values aside, or 256 MiB in all")]
    TooLarge,
    #[error("a key is over the limit of {RECORD_KEY_BYTES_MAX} bytes")]
    KeyTooLong,
    #[error(transparent)]
    Denied(#[from] Denied),
    /// The only error after which the transaction may have been committed.
    #[error("the store is unavailable")]
    Unavailable,
}

impl From<StoreError> for TransactionError {
    fn from(error: StoreError) -> Self {
        if let StoreError::TooLarge { .. } = error { Self::TooLarge } else { Self::Unavailable }
    }
}

/// Where one message of a committed transaction went.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reached {
    pub queues: u32,
    pub subscribers: u32,
    /// Why some queue did not take it. Only set after [`Transaction::skip_refusing_queues`].
    pub refusal: Option<Refusal>,
}

impl Reached {
    pub fn is_taken(&self) -> bool {
        self.queues + self.subscribers > 0
    }
}

/// What became of a committed transaction's messages, in their order.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Committed {
    pub reached: Vec<Reached>,
    /// Each message's id in one of its queues. It has none if that queue was changing its owner just then.
    pub ids: Vec<Option<MessageId>>,
}

/// What follows when a queue would refuse a message.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum OnRefusal {
    #[default]
    Fail,
    Skip,
    /// No queue is asked beforehand.
    LeaveToQueue,
}

/// Nothing happens until [`crate::Broker::commit`], which is also when messages are routed.
#[derive(Clone, Default)]
pub struct Transaction {
    pub(super) messages: Vec<(Arc<Mailbox>, Message)>,
    /// Those of the messages that are dead letters, by their places.
    pub(super) histories: BTreeMap<usize, Arc<History>>,
    /// By place in `messages`, for those that have any.
    pub(super) marks: BTreeMap<usize, Marks>,
    /// Each with whether it is rejected.
    pub(super) settled: Vec<(QueueId, MessageId, bool)>,
    /// By stored key. `None` deletes.
    pub(super) writes: BTreeMap<Bytes, Option<Bytes>>,
    pub(super) expected: BTreeMap<Bytes, Option<Bytes>>,
    /// By a string's key. Their timers are counted in `bytes` already, and written at the commit, which has a clock.
    pub(super) string_expiries: BTreeMap<Vec<u8>, Expiry>,
    pub(super) on_refusal: OnRefusal,
    /// Whether a message that goes to no queue fails the commit.
    pub(super) needs_queues: bool,
    bytes: usize,
    buffered: usize,
}

impl Transaction {
    pub fn is_empty(&self) -> bool {
        self.messages.is_empty() && self.settled.is_empty() && self.writes.is_empty()
    }

    /// Lets a queue that refuses go without its copy, where it would otherwise fail the whole transaction. That
    /// still fails if nobody takes anything. Either way, a full queue counts what it refused, and may dead-letter it.
    pub fn skip_refusing_queues(&mut self) {
        self.on_refusal = OnRefusal::Skip;
    }

    /// Makes the commit fail with a conflict if one of its messages reaches no queue, as when that has just been deleted.
    pub fn require_queues(&mut self) {
        self.needs_queues = true;
    }

    /// For messages that nobody waits to hear about. Each meets its queue's rules on arrival, as a dead letter does.
    pub(crate) fn leave_refusals_to_queues(&mut self) {
        self.on_refusal = OnRefusal::LeaveToQueue;
    }

    /// Writes a record in a space of the caller's own.
    pub fn put(&mut self, space: &str, key: &[u8], value: Bytes) -> Result<(), TransactionError> {
        self.put_in(ApplicationSpace(space), key, value)
    }

    pub fn delete(&mut self, space: &str, key: &[u8]) -> Result<(), TransactionError> {
        self.delete_in(ApplicationSpace(space), key)
    }

    /// Commits only if the record is still as it was read, or still absent.
    pub fn expect(&mut self, space: &str, key: &[u8], record: Option<&Record>) -> Result<(), TransactionError> {
        self.expect_in(ApplicationSpace(space), key, record)
    }

    pub(crate) fn put_in(&mut self, space: impl Space, key: &[u8], value: Bytes) -> Result<(), TransactionError> {
        self.count(key.len(), value.len())?;
        self.writes.insert(stored_key(space, key)?, Some(value));
        Ok(())
    }

    pub(crate) fn delete_in(&mut self, space: impl Space, key: &[u8]) -> Result<(), TransactionError> {
        self.count(key.len(), 0)?;
        self.writes.insert(stored_key(space, key)?, None);
        Ok(())
    }

    pub(crate) fn expect_in(
        &mut self,
        space: impl Space,
        key: &[u8],
        record: Option<&Record>,
    ) -> Result<(), TransactionError> {
        self.count(key.len(), 0)?;
        self.expected.insert(stored_key(space, key)?, record.map(|record| record.stored.clone()));
        Ok(())
    }

    pub(crate) fn add_message(&mut self, sender: Arc<Mailbox>, message: Message) -> Result<(), TransactionError> {
        self.count(0, message.encoded().len())?;
        self.messages.push((sender, message));
        Ok(())
    }

    /// Makes the next message a dead letter.
    pub(crate) fn add_history(&mut self, history: Arc<History>) {
        self.histories.insert(self.messages.len(), history);
    }

    pub(crate) fn mark_last_message(&mut self, marks: Marks) {
        if marks != Marks::default() {
            self.marks.insert(self.messages.len() - 1, marks);
        }
    }

    pub(crate) fn add_settlement(&mut self, queue: QueueId, message: MessageId, is_rejected: bool) {
        self.settled.push((queue, message, is_rejected));
    }

    /// The keys that the transaction writes or deletes in one of the broker's own spaces.
    pub(crate) fn keys_written_in(&self, kind: RecordKind) -> impl Iterator<Item = &[u8]> {
        let prefix = if self.writes.is_empty() { Bytes::new() } else { layout::records(kind).into() };
        self.writes.keys().filter_map(move |stored| stored.strip_prefix(&prefix[..]))
    }

    pub(super) fn count(&mut self, key_bytes: usize, content_bytes: usize) -> Result<(), TransactionError> {
        let inline = if content_bytes > INLINE_BYTES_MAX { 0 } else { content_bytes };
        let (bytes, buffered) = (self.bytes + WRITE_BYTES + key_bytes + inline, self.buffered + content_bytes);
        if bytes > TRANSACTION_BYTES_MAX || buffered > BUFFERED_BYTES_MAX {
            return Err(TransactionError::TooLarge);
        }
        (self.bytes, self.buffered) = (bytes, buffered);
        Ok(())
    }
}

fn stored_key(space: impl Space, key: &[u8]) -> Result<Bytes, TransactionError> {
    check_key_length(key.len()).map(|_| layout::records(space).bytes(key).into())
}

pub(super) fn check_key_length(bytes: usize) -> Result<usize, TransactionError> {
    (bytes <= RECORD_KEY_BYTES_MAX).then_some(bytes).ok_or(TransactionError::KeyTooLong)
}
