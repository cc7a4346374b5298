//! [`Delayed`]: a message that is stored until it is due, and only then routed.
//!
//! Each is one record among the stored timers, so none takes memory while it waits. `sessions::timers` sends them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use triq_storage::StoreError;
use xxhash_rust::xxh3::xxh3_64;

use crate::catalog::definitions::{DELAY_HEADER, requested_delay_ms};
use crate::model::entry::History;
use crate::model::message::{Address, Arena, Message, Parts};
use crate::model::time::Timestamp;
use crate::store::layout;
use crate::store::records::{Record, RecordReader};
use crate::system::local::LocalNode;

/// After a timer's time: followed by eight bytes that stand for its source, and then by what makes the key unique.
const FOR_MESSAGE: u8 = 3;
/// The same in format 1, whose value ends after the message.
const FOR_FORMAT_1_MESSAGE: u8 = 1;

/// Whether what follows the time in a timer's key is that of a delayed message.
pub(crate) fn is_for_message(rest: &[u8]) -> bool {
    matches!(rest.first(), Some(&(FOR_MESSAGE | FOR_FORMAT_1_MESSAGE)))
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Delayed {
    pub vhost: String,
    pub username: Option<String>,
    pub message: Message,
    /// When it was published, in steady time. Format 1 did not keep that.
    pub since: Option<Timestamp>,
    /// That of a dead letter.
    pub history: Option<Arc<History>>,
}

impl Delayed {
    pub(crate) fn read(records: &RecordReader, timer: &Record) -> Result<Self, StoreError> {
        if timer.key.get(size_of::<Timestamp>()) == Some(&FOR_MESSAGE) {
            return records.decode(timer);
        }
        let (vhost, username, message) = records.decode(timer)?;
        Ok(Self { vhost, username, message, since: None, history: None })
    }
}

/// A record for [`crate::store::kinds::RecordKind::Timers`].
pub(crate) struct NewTimer {
    pub key: Vec<u8>,
    pub value: Bytes,
}

/// What a node needs to delay messages.
pub(crate) struct Delays {
    local: Arc<LocalNode>,
    /// Keeps the messages of one millisecond in their order.
    serial: AtomicU64,
    /// Notify it after committing a timer.
    pub timer_set: Arc<Notify>,
}

impl Delays {
    pub(crate) fn new(local: Arc<LocalNode>) -> Self {
        Self { local, serial: AtomicU64::new(0), timer_set: Arc::default() }
    }

    pub(crate) fn timer(&self, delayed: Delayed, delay_ms: u64) -> NewTimer {
        let now = self.local.steady().now().time;
        let source = xxh3_64(&layout::encode(&(&delayed.vhost, &delayed.username, delayed.message.parts().from)));
        let unique = [source, self.local.id().0, self.serial.fetch_add(1, Ordering::Relaxed)].map(u64::to_be_bytes);
        let key = [&now.plus(delay_ms).0.to_be_bytes()[..], &[FOR_MESSAGE], unique.as_flattened()].concat();
        NewTimer { key, value: layout::encode(&Delayed { since: Some(now), ..delayed }) }
    }
}

/// The message as a delayed exchange sends it on, and its delay. The negated header keeps it from waiting again.
pub(super) fn held_by(exchange: &str, message: &Message, address: &Address<'_>) -> (Message, u64) {
    let ((_, key), parts) = (address.exchange_and_key(), message.parts());
    let also = if let Address::Exchange { also, .. } = address { also.clone() } else { Vec::new() };
    let delay_ms = requested_delay_ms(&parts).unwrap_or(0);
    let negated = format!("-{delay_ms}");
    let mut parts = Parts { address: Address::Exchange { exchange, key: &key, also }, retain: false, ..parts };
    for header in parts.headers.iter_mut().filter(|header| header.name == DELAY_HEADER.as_bytes()) {
        header.value = negated.as_bytes();
    }
    (Arena::default().message_with(&parts, &message.blind_keys()), delay_ms.into())
}
