//! [`InboxReader`]: reads the records that other commits have left for a queue, and gives each of them out once.

use std::collections::BTreeSet;

use super::blocked::{Blocked, Read, Step};
use super::commit::Commits;
use super::records::{Admission, InboxRecord};
use crate::model::entry::Entry;
use crate::model::ids::UniqueId;
use crate::store::layout::{self, QueueKeys};

/// What one read of the inbox found.
pub(super) struct InboxPage {
    /// The id of the last record that was read.
    pub last: Option<UniqueId>,
    /// The records that are yet to be taken in, with the next one last.
    pub records: Vec<(UniqueId, InboxRecord)>,
}

pub(crate) struct InboxReader {
    keys: QueueKeys,
    /// What the last read found.
    fetched: Option<Vec<(UniqueId, InboxRecord)>>,
    /// Records that are still stored, but deleted by the next commit and by the one in flight.
    deleted: [BTreeSet<UniqueId>; 2],
}

impl InboxReader {
    pub(super) fn new(keys: QueueKeys) -> Self {
        Self { keys, fetched: None, deleted: Default::default() }
    }

    pub(super) fn fill(&mut self, records: Vec<(UniqueId, InboxRecord)>) {
        self.fetched = Some(records);
    }

    pub(super) fn fetch(&mut self, read: Read) -> Step<InboxPage> {
        let mut records = self.fetched.take().ok_or(Blocked::Read(read))?;
        let last = records.last().map(|(id, _)| *id);
        records.retain(|(id, _)| !self.deleted.iter().any(|deleted| deleted.contains(id)));
        records.reverse();
        Ok(InboxPage { last, records })
    }

    /// Deletes a record that has been taken in, and lets go of the blobs of its `entries`.
    pub(super) fn delete(&mut self, id: UniqueId, entries: &[Entry], commits: &mut Commits) {
        self.deleted[0].insert(id);
        commits.shared().delete(self.keys.inbox().unique(id));
        self.release_blobs(id, entries, commits);
    }

    /// Stores a record again without its first `taken` entries, since the rest may have to wait for a later commit.
    pub(super) fn shorten(
        &self,
        id: UniqueId,
        admission: Admission,
        entries: &mut Vec<Entry>,
        taken: usize,
        commits: &mut Commits,
    ) {
        self.release_blobs(id, entries, commits);
        entries.drain(..taken);
        for (place, blob) in entries.iter().enumerate().filter_map(|(place, entry)| Some((place, entry.blob()?))) {
            commits.hold_blob(blob.id, &self.keys.inbox_hold(id, place));
        }
        let record = layout::encode(&InboxRecord::of(admission, entries.clone()));
        commits.charge(record.len());
        commits.shared().put(self.keys.inbox().unique(id), record);
    }

    fn release_blobs(&self, id: UniqueId, entries: &[Entry], commits: &mut Commits) {
        for (place, blob) in entries.iter().enumerate().filter_map(|(place, entry)| Some((place, entry.blob()?))) {
            commits.release_blob(blob.id, &self.keys.inbox_hold(id, place));
        }
    }

    pub(super) fn commit_taken(&mut self) {
        self.deleted.swap(0, 1);
    }

    pub(super) fn commit_landed(&mut self) {
        // A read from before this commit may show records that it deleted.
        self.fetched = None;
        self.deleted[1].clear();
    }
}
