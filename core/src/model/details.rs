//! What a queue can tell of its delayed messages, its keys and its window, beyond [`super::stats::QueueStats`].

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::command::Delivery;
use super::entry::KeyHash;
use super::stats::Tally;
use super::time::Timestamp;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct QueueDetails {
    /// The messages that are not due yet. They are among [`super::stats::QueueStats::delayed`].
    pub scheduled: Tally,
    /// How many ids the queue keeps in memory for de-duplication.
    pub remembered_ids: u64,
    /// For a queue with order by key: how many keys have messages, and those that stand out.
    pub keys: u64,
    pub busiest_keys: Vec<KeyBacklog>,
    /// Of the keys with messages waiting behind one that is out, those that have gone longest without finishing one.
    pub blocked_keys: Vec<KeyBacklog>,
    pub(crate) has_waiting_takes: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct KeyBacklog {
    /// Its first 255 bytes.
    pub key: Bytes,
    pub messages: u64,
    /// When the key last finished a message, or else got the first that it has.
    pub since: Timestamp,
}

/// A message that is not due yet. It gets a new id when it is.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ScheduledMessage {
    pub delivery: Delivery,
    pub due: Timestamp,
}

/// How far a message has got in its queue, and the key that it has there.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MessageDetails {
    pub progress: Progress,
    /// The start of its order key or last-value key. A last-value key that came from the sender's connection is not kept.
    pub key: Option<Bytes>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Progress {
    #[default]
    Ready,
    /// By a consumer, whose connection [`crate::Monitor::holders`] finds.
    Held,
    Claimed {
        claimant: Option<Arc<str>>,
    },
    BackingOff {
        until: Timestamp,
    },
}

/// What a queue itself knows of a message. Of a last-value key that is only the hash.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Examined {
    pub details: MessageDetails,
    pub key_hash: Option<KeyHash>,
}
