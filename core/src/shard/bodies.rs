//! [`Bodies`]: the messages that are stored once for the packs of several sessions, and go with the last of those.

use std::collections::BTreeMap;

use triq_storage::Batch;

use super::records::{References, StoredBody};
use super::writes::Writes;
use crate::model::entry::Content;
use crate::model::shard::Collected;
use crate::store::shard_keys::ShardKeys;
use crate::store::{blob, layout};

/// The most that a changed count adds to a commit.
const COUNT_BYTES: usize = 256;

pub(super) struct Bodies {
    keys: ShardKeys,
    /// By message: the counts that the next commit changes, and those that spilling may still raise, each with
    /// whether it has changed.
    counts: BTreeMap<u64, (References, bool)>,
}

impl Bodies {
    pub(super) fn new(keys: ShardKeys) -> Self {
        Self { keys, counts: BTreeMap::new() }
    }

    /// Takes a count as it is stored, unless a later one is known.
    pub(super) fn learn(&mut self, message: u64, stored: References) {
        self.counts.entry(message).or_insert((stored, false));
    }

    pub(super) fn add_reference(&mut self, message: &Collected, writes: &mut Writes) {
        let (references, has_changed) = self.counts.entry(message.number).or_default();
        if references.count == 0 {
            let body = StoredBody { arrived: message.arrived, content: message.content.clone() };
            writes.batch.put(self.keys.body(message.number), layout::encode(&body));
            if let Content::Blob(blob) = message.content {
                blob::hold(&mut writes.batch, blob.id, &self.keys.body_hold(message.number));
                references.blob = Some(blob.id);
            }
        }
        references.count += 1;
        writes.reserve(if std::mem::replace(has_changed, true) { 0 } else { COUNT_BYTES });
    }

    /// The count must have been learnt.
    pub(super) fn remove_reference(&mut self, message: u64, writes: &mut Writes) {
        let Some((references, has_changed)) = self.counts.get_mut(&message) else { return };
        references.count = references.count.saturating_sub(1);
        writes.reserve(if std::mem::replace(has_changed, true) { 0 } else { COUNT_BYTES });
        if references.count == 0 {
            writes.batch.delete(self.keys.body(message));
            if let Some(blob) = references.blob.take() {
                blob::release(&mut writes.batch, blob, &self.keys.body_hold(message));
            }
        }
    }

    /// Writes the counts that have changed, and forgets those of the messages that have left the journal.
    pub(super) fn seal(&mut self, batch: &mut Batch, oldest_in_journal: u64) {
        self.counts.retain(|message, (references, has_changed)| {
            match (std::mem::take(has_changed), references.count) {
                (true, 0) => _ = batch.delete(self.keys.references().number(*message)),
                (true, _) => _ = batch.put(self.keys.references().number(*message), layout::encode(references)),
                (false, _) => {}
            }
            references.count > 0 && *message >= oldest_in_journal
        });
    }
}
