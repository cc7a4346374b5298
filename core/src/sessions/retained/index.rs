//! The index of retained messages: each topic with its levels in reverse, written in the same commit as its message.
//!
//! Messages from before there was an index are added to it in the background, once one is first retained or searched for. Until that
//! is done, searches go without.

use std::sync::Arc;

use bytes::Bytes;

use super::Retained;
use super::search::PAGE;
use crate::sessions::manager::SessionManager;
use crate::sessions::{KEYED_NAME_BYTES, record_key};
use crate::store::kinds::RecordKind;
use crate::store::records::{COMPLETE_KEY, Record};
use crate::txn::transaction::{Transaction, TransactionError};

/// While the index is being filled, this has the key of the last message that was added. No virtual host's name is empty.
const PROGRESS_KEY: &[u8] = b"\0";

fn reversed(topic: &[u8]) -> Vec<u8> {
    topic.rsplit(|byte| *byte == b'/').collect::<Vec<_>>().join(&b'/')
}

/// `None` for a topic of one level, which no search of the index could find.
fn key(vhost: &str, topic: &[u8]) -> Option<Vec<u8>> {
    topic.contains(&b'/').then(|| record_key(vhost, &reversed(topic)))
}

/// The virtual host and the name in a record's key.
fn split_key(key: &[u8]) -> (&str, &[u8]) {
    let (vhost, name) =
        key.split_first().and_then(|(bytes, rest)| rest.split_at_checked((*bytes).into())).unwrap_or_default();
    (str::from_utf8(vhost).unwrap_or_default(), name)
}

pub(super) fn add(transaction: &mut Transaction, vhost: &str, topic: &[u8]) -> Result<(), TransactionError> {
    // Only a key that is cut short does not tell its topic.
    let value = if topic.len() >= KEYED_NAME_BYTES { Bytes::copy_from_slice(topic) } else { Bytes::new() };
    key(vhost, topic).map_or(Ok(()), |key| transaction.put_in(RecordKind::RetainedIndex, &key, value))
}

pub(super) fn remove(transaction: &mut Transaction, vhost: &str, topic: &[u8]) -> Result<(), TransactionError> {
    key(vhost, topic).map_or(Ok(()), |key| transaction.delete_in(RecordKind::RetainedIndex, &key))
}

pub(super) fn topic_of(entry: &Record) -> Vec<u8> {
    if entry.value.is_empty() { reversed(split_key(&entry.key).1) } else { entry.value.to_vec() }
}

/// Removes entries, each given with its message's key, whose messages were removed while the index was being filled.
pub(super) fn remove_dangling<'a>(
    manager: &Arc<SessionManager>,
    entries: impl Iterator<Item = &'a (Bytes, &'a Record)>,
) -> Result<(), TransactionError> {
    let mut removal = Transaction::default();
    for (key, entry) in entries {
        removal.expect_in(RecordKind::Retained, key, None)?;
        removal.delete_in(RecordKind::RetainedIndex, &entry.key)?;
    }
    super::commit_unawaited(manager, removal);
    Ok(())
}

/// Whether every retained message is in the index. If not, this sees to it that they will be.
pub(super) async fn is_complete(manager: &Arc<SessionManager>) -> Result<bool, TransactionError> {
    let is_complete = manager.services().records.is_complete(RecordKind::RetainedIndex).await?;
    complete_later(manager);
    Ok(is_complete)
}

pub(super) fn complete_later(manager: &Arc<SessionManager>) {
    let Some(turn) = manager.services().records.turn_to_fill(RecordKind::RetainedIndex) else { return };
    let filler = manager.clone();
    manager.services().local.spawn(async move {
        if let Err(error) = fill(&filler).await {
            tracing::warn!(%error, "indexing the retained messages failed, and goes on when they are next used");
        }
        drop(turn);
    });
}

/// Adding a message again is harmless, so several nodes may do this at once.
async fn fill(manager: &Arc<SessionManager>) -> Result<(), TransactionError> {
    if manager.services().records.is_complete(RecordKind::RetainedIndex).await? {
        return Ok(());
    }
    let mut after = manager.record(RecordKind::RetainedIndex, PROGRESS_KEY).await?.map(|record| record.value);
    loop {
        let (mut transaction, mut keys) = (Transaction::default(), Vec::new());
        let is_cut_short = |key: &Bytes| split_key(keys.push_mut(key.clone())).1.len() >= KEYED_NAME_BYTES;
        let records = &manager.services().records;
        let page = records.page_where(RecordKind::Retained, b"", after.as_deref(), PAGE, is_cut_short).await?;
        for (vhost, topic) in keys.iter().map(|key| split_key(key)).filter(|(_, name)| name.len() < KEYED_NAME_BYTES) {
            add(&mut transaction, vhost, topic)?;
        }
        // Each of these can add 33 KiB, so a page of them would not fit in one transaction.
        for record in &page.records {
            let (mut alone, retained) = (Transaction::default(), manager.decode::<Retained>(record)?);
            add(&mut alone, split_key(&record.key).0, &retained.message.parts().address.topic())?;
            manager.commit(alone).await?;
        }
        after = page.next;
        match &after {
            Some(after) => transaction.put_in(RecordKind::RetainedIndex, PROGRESS_KEY, after.clone())?,
            None => {
                transaction.delete_in(RecordKind::RetainedIndex, PROGRESS_KEY)?;
                transaction.put_in(RecordKind::RetainedIndex, COMPLETE_KEY, Bytes::new())?;
            }
        }
        manager.commit(transaction).await?;
        if after.is_none() {
            return Ok(());
        }
    }
}
