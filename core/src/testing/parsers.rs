//! Ways to reach the readers of stored records and of key expressions without a broker.

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use triq_storage::StoreError;

use crate::catalog::definitions::{Change, Definition, Definitions, to_json};
use crate::model::entry::BlobRef;
use crate::model::identity::{DEFAULT_VHOST, Identity};
use crate::model::ids::{NodeId, UniqueId};
use crate::model::key_expression::{KeyContext, KeyExpression};
use crate::model::message::Parts;
use crate::model::settings::{ExtendedSettings, Settings};
use crate::model::shard::StoredSubscription;
use crate::model::time::Timestamp;
use crate::queue::{DedupRecord, Format1Head, InboxRecord, LoadedPack, QueueHead, ReceiptRecord};
use crate::shard;
use crate::store::layout;
use crate::system::clock::Clock;

/// The last-value key of a message.
pub fn key_of(expression: &KeyExpression, parts: &Parts<'_>) -> Option<Vec<u8>> {
    let sender = Identity::new(parts.protocol);
    let context = KeyContext { parts, sender: Some(&sender), now: &|| Clock::System.now(), node: NodeId(0) };
    expression.evaluate(&context).map(Vec::from)
}

/// Reads a value as a broker would, and writes it again. `None` for a key whose value is not read here.
pub fn reread(key: &[u8], value: &[u8]) -> Option<Result<Bytes, StoreError>> {
    if let [b's', _, kind, rest @ ..] = key {
        return shard_record(key, (*kind, rest.len()), value);
    }
    Some(match (key.first()?, key.get(9)) {
        (b'D', _) => definition::<Definition>(key, value, Change::Put),
        (b'L', _) => definition::<Change>(key, value, |change| change),
        (b'q', Some(b'H')) if layout::after_mark(value).is_none() => record::<Format1Head>(key, value),
        (b'q', Some(b'H')) => QueueHead::decode(key, value).map(|head| head.encode()),
        (b'T', _) => record::<Timestamp>(key, value),
        (b'q', Some(b'u')) => record::<DedupRecord>(key, value),
        (b'q', Some(b'I')) => record::<InboxRecord>(key, value),
        (b'q', Some(b'r')) => record::<ReceiptRecord>(key, value),
        (b'q', Some(b'M')) => record::<BlobRef>(key, value),
        (b'q', Some(b'p' | b'k' | b'd')) => LoadedPack::reread(key, value),
        (b'q', Some(b'g' | b'e')) => LoadedPack::reread_progress(key, value),
        (b'q' | b'n', Some(b'B')) | (b'r' | b'R', _) => record::<UniqueId>(key, value),
        _ => return None,
    })
}

/// The kind comes with the length of what follows it in the key.
fn shard_record(key: &[u8], kind: (u8, usize), value: &[u8]) -> Option<Result<Bytes, StoreError>> {
    Some(match kind {
        (b'H', _) => record::<shard::ShardHead>(key, value),
        (b'I', _) => record::<shard::InboxRecord>(key, value),
        (b's', 8) => record::<shard::SessionRecord>(key, value),
        (b's', _) => record::<StoredSubscription>(key, value),
        (b'j', _) => record::<shard::JournalRecord>(key, value),
        (b'p', _) => record::<Vec<shard::Packed>>(key, value),
        (b'm', _) => record::<shard::StoredBody>(key, value),
        (b'r', _) => record::<shard::References>(key, value),
        (b'B', _) => record::<UniqueId>(key, value),
        _ => return None,
    })
}

fn record<T: Serialize + DeserializeOwned>(key: &[u8], value: &[u8]) -> Result<Bytes, StoreError> {
    layout::decode::<T>(key, value).map(|record| layout::encode(&record))
}

fn definition<T: Serialize + DeserializeOwned>(
    key: &[u8],
    value: &[u8],
    change: fn(T) -> Change,
) -> Result<Bytes, StoreError> {
    let read: T = serde_json::from_slice(value).map_err(|error| layout::damaged(key, error))?;
    let again = to_json(&read);
    let vhost = Change::Put(Definition::Vhost(DEFAULT_VHOST.into()));
    Definitions::new(Settings::default(), ExtendedSettings::default()).apply(1, vec![vhost, change(read)]);
    Ok(again.into())
}
