//! What a sender can ask for one message: when it is first due, by which id repeats are known, and which id it gets.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use super::command::Objection;
use super::ids::MessageId;
use super::message::Parts;
use super::time::Timestamp;

/// In milliseconds from now.
pub const DELAY_HEADER: &str = "x-opt-delivery-delay";
/// In Unix milliseconds.
pub const DELIVERY_TIME_HEADER: &str = "x-opt-delivery-time";
/// Ten years.
pub const DELAY_MS_MAX: u64 = 3653 * 24 * 3_600_000;

/// Leaves a stream more ids of its own than it could ever use.
pub const WANTED_ID_MAX: MessageId = MessageId(17_000_000_000_000 << 20);

/// The hash of an id for de-duplication. With 96 bits, a full window takes a new id for a repeat once in 10^21 times.
pub(crate) type DedupId = [u8; 12];

pub(crate) fn dedup_id(id: &[u8]) -> Option<DedupId> {
    xxh3_128(id).to_le_bytes().first_chunk().copied().filter(|_| !id.is_empty())
}

/// The id that a sender wants for a message of a stream. It must be above all that the stream has given out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum WantedId {
    Exactly(MessageId),
    /// The next one in this millisecond.
    At(Timestamp),
}

impl WantedId {
    /// The id that the message gets in a stream whose last is `last`. `None` if it is refused there.
    pub fn following(self, last: MessageId) -> Option<MessageId> {
        match self {
            Self::Exactly(id) => (id > last && id <= WANTED_ID_MAX).then_some(id),
            Self::At(time) => {
                Some(MessageId::new(time.0, 0)?.max(last.next())).filter(|id| *id <= WANTED_ID_MAX && id.time() == time)
            }
        }
    }
}

/// What a protocol knows of a message that is not among its [`Parts`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Marks {
    pub(crate) dedup_id: Option<DedupId>,
    pub(crate) wanted_id: Option<WantedId>,
    /// Only for a dead letter: whether the broker has written its sender headers.
    pub(crate) is_signed: bool,
}

impl Marks {
    /// The id that the sender gave the message, by which a queue with a de-duplication window knows a repeat. AMQP's
    /// `message_id` needs no mark.
    pub fn with_message_id(self, id: &[u8]) -> Self {
        Self { dedup_id: dedup_id(id), ..self }
    }

    pub fn with_wanted_id(self, id: WantedId) -> Self {
        Self { wanted_id: Some(id), ..self }
    }
}

/// When a message is first due. The clock may step back before its queue gets it, so this has the wait as well.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Due {
    pub at: Timestamp,
    pub wait_ms: u64,
}

/// When a message is first due, if its headers say so and that is later than now. Of two times, the later one holds.
pub(crate) fn due_time(parts: &Parts<'_>, now: impl Fn() -> Timestamp) -> Result<Option<Due>, Objection> {
    let number = |name: &str| {
        let parse = |value| str::from_utf8(value).ok()?.trim().parse::<f64>().ok().filter(|ms| ms.is_finite());
        // The cast makes a number below zero 0, and so a time in the past.
        parts.header(name.as_bytes()).map(|value| parse(value).map(|ms| ms as u64).ok_or(Objection::DelayIsNoNumber))
    };
    let (delay, time) = (number(DELAY_HEADER).transpose()?, number(DELIVERY_TIME_HEADER).transpose()?);
    if delay.or(time).is_none() {
        return Ok(None);
    }
    let now = now();
    match delay.unwrap_or(0).max(Timestamp(time.unwrap_or(0)).ms_since(now)) {
        0 => Ok(None),
        wait_ms @ ..=DELAY_MS_MAX => Ok(Some(Due { at: now.plus(wait_ms), wait_ms })),
        _ => Err(Objection::DelayIsTooLong),
    }
}
