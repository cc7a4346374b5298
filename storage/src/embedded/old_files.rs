//! [`OldFiles`]: keeps the files that a compaction has replaced, so that the reclaimer is the one to delete them.
//!
//! A file is deleted by whoever lets go of it last. fjall would do that under a lock which commits need, and deleting
//! gigabytes can take seconds.

use std::any::Any;

use fjall::{Database, SeqNo};

/// Versions of the tree, each with a sequence number from after it was replaced. fjall does not export their type.
#[derive(Default)]
pub(super) struct OldFiles(Vec<(SeqNo, Box<dyn Any>)>);

impl OldFiles {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `version` has just been replaced.
    pub(super) fn keep(&mut self, version: impl Any, database: &Database) {
        self.0.push((database.seqno(), Box::new(version)));
    }

    /// For after a flush, in which fjall lets go of the versions that no scan or backup still reads.
    pub(super) fn delete_unread(&mut self, database: &Database) {
        let unread_below = database.supervisor.snapshot_tracker.get_seqno_safe_to_gc();
        self.0.retain(|(replaced, _)| *replaced > unread_below);
    }
}
