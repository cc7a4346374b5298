//! [`DueScan`]: carries out stored timers, whichever nodes are running when they fall due.
//!
//! A stored timer is a record whose key starts with its time. Its handler deletes it in the commit that does its work,
//! under a guard, so nothing is done twice while two nodes both take themselves for the leader.

use std::sync::Arc;

use bytes::Bytes;

use super::timers::{Job, JobError};
use crate::model::time::Timestamp;
use crate::store::kinds::RecordKind;
use crate::store::records::{Record, RecordReader};
use crate::system::local::LocalNode;

/// A scan starts this far before the end of the last one, and not across all the timers that were ever deleted. That
/// allows for a commit that was slow and a clock that is behind.
const OVERLAP_MS: u64 = 60_000;
/// How often a scan starts at the very beginning all the same.
const FULL_SCAN_EVERY_MS: u64 = 600_000;

pub(crate) trait TimerHandler: Send + Sync + 'static {
    const KIND: RecordKind;
    /// The most timers that one call of [`Self::fire`] takes.
    const AT_ONCE: usize;

    /// Carries out timers that are due, in their order.
    fn fire(&self, timers: Vec<Record>) -> impl Future<Output = Result<(), JobError>> + Send;
}

pub(crate) fn timer_key(due: Timestamp, rest: &[u8]) -> Vec<u8> {
    [&due.0.to_be_bytes(), rest].concat()
}

fn due_at(key: &[u8]) -> Timestamp {
    Timestamp(key.first_chunk().map_or(0, |time| u64::from_be_bytes(*time)))
}

pub(crate) struct DueScan<H> {
    local: Arc<LocalNode>,
    records: Arc<RecordReader>,
    handler: H,
    done_until: Timestamp,
    scanned_fully_at: Timestamp,
}

impl<H: TimerHandler> DueScan<H> {
    pub(crate) fn new(local: Arc<LocalNode>, records: Arc<RecordReader>, handler: H) -> Self {
        Self { done_until: Timestamp(0), scanned_fully_at: local.now(), local, records, handler }
    }
}

impl<H: TimerHandler> Job for DueScan<H> {
    async fn run(&mut self) -> Result<Option<Timestamp>, JobError> {
        let now = self.local.now();
        if now.0.abs_diff(self.scanned_fully_at.0) > FULL_SCAN_EVERY_MS {
            (self.done_until, self.scanned_fully_at) = (Timestamp(0), now);
        }
        let mut after = Bytes::from(timer_key(Timestamp(self.done_until.0.min(now.0).saturating_sub(OVERLAP_MS)), b""));
        // Mostly nothing is due, and a timer can hold a message.
        let mut page_size = 1;
        loop {
            let mut next_due = None;
            let is_due = |key: &Bytes| {
                next_due = next_due.or(Some(due_at(key)).filter(|due| *due > now));
                next_due.is_none()
            };
            let page = self.records.page_where(H::KIND, b"", Some(&after), page_size, is_due).await?;
            page_size = H::AT_ONCE;
            if !page.records.is_empty() {
                self.handler.fire(page.records).await?;
            }
            match page.next.filter(|_| next_due.is_none()) {
                Some(next) => after = next,
                None => {
                    self.done_until = now;
                    return Ok(next_due);
                }
            }
        }
    }
}
