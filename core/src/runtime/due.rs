//! [`DueScan`]: carries out stored timers, whichever nodes are running when they fall due.
//!
//! A stored timer is a record whose key starts with its steady time. Its handler deletes it in the commit that does its work,
//! under a guard, so nothing is done twice while two nodes both take themselves for the leader.
//!
//! Timers are carried out in the order of their times, except that one source's flood must not make everyone else late.
//! A source with many timers due at once becomes *lagging*: the scan skips its timers, and a scan of its own, which
//! takes turns with the others, catches up on them in their order.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use foldhash::{HashMap, HashSet};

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
/// A scan forgets its counts when it has met this many sources, which then lag later than they should.
const SOURCES_COUNTED_MAX: usize = 10_000;
/// Each catch-up reads past the others' timers, so further lagging sources share one.
const CATCH_UPS_MAX: usize = 4;
/// How many pages of other sources' timers a catch-up reads past in one turn.
const SKIPPED_PAGES_MAX: usize = 64;
const TIME_BYTES: usize = size_of::<u64>();

pub(crate) trait TimerHandler: Send + Sync + 'static {
    const KIND: RecordKind;
    /// The most timers that one call of [`Self::fire`] takes.
    const AT_ONCE: usize;

    /// The start of what follows the time in a key, if that tells who set the timer.
    fn source(_rest: &[u8]) -> Option<&[u8]> {
        None
    }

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
    /// All timers up to this time have been carried out, unless they were committed late.
    done_until: Timestamp,
    scanned_fully_at: Timestamp,
    lag: Lag,
}

#[derive(Default)]
struct Lag {
    /// The key after which the scan goes on.
    scanned: Bytes,
    /// The next to have its turn is first.
    catch_ups: VecDeque<CatchUp>,
}

struct CatchUp {
    sources: HashSet<Bytes>,
    /// The key after which it goes on.
    after: Bytes,
}

impl Lag {
    fn has(&self, source: &Bytes) -> bool {
        self.catch_ups.iter().any(|catch_up| catch_up.sources.contains(source))
    }

    /// The source's timers are done up to the key `after`.
    fn add(&mut self, source: Bytes, after: &Bytes) {
        if self.catch_ups.len() < CATCH_UPS_MAX {
            return self.catch_ups.push_back(CatchUp { sources: HashSet::from_iter([source]), after: after.clone() });
        }
        // The one that is furthest on makes the source wait least.
        if let Some(catch_up) = self.catch_ups.iter_mut().max_by(|a, b| a.after.cmp(&b.after)) {
            catch_up.after = catch_up.after.clone().min(after.clone());
            catch_up.sources.insert(source);
        }
    }
}

/// The last key that a source can have at the time of `key`.
fn last_key_of(source: &[u8], key: &Bytes) -> Bytes {
    key.clone().max(timer_key(due_at(key), &[source, &[u8::MAX; 16]].concat()).into())
}

impl<H: TimerHandler> DueScan<H> {
    pub(crate) fn new(local: Arc<LocalNode>, records: Arc<RecordReader>, handler: H) -> Self {
        Self {
            done_until: Timestamp(0),
            scanned_fully_at: local.steady().now().time,
            local,
            records,
            handler,
            lag: Lag::default(),
        }
    }

    fn source_of(key: &Bytes) -> Option<Bytes> {
        H::source(key.get(TIME_BYTES..)?).map(|source| key.slice_ref(source))
    }

    /// Carries out the timers after the key `after` that are due, but for those of lagging sources. Returns when the
    /// next is due.
    async fn scan(&self, mut after: Bytes, now: Timestamp, lag: &mut Lag) -> Result<Option<Timestamp>, JobError> {
        let mut counts: HashMap<Bytes, usize> = HashMap::default();
        // Mostly nothing is due, and a timer can hold a message.
        let mut page_size = 1;
        loop {
            let (start, mut next_due) = (after.clone(), None);
            let is_wanted = |key: &Bytes| {
                if due_at(key) > now {
                    next_due.get_or_insert(due_at(key));
                    return false;
                }
                after = key.clone();
                let Some(source) = Self::source_of(key) else { return true };
                let count = counts.entry(source.clone()).or_default();
                *count += 1;
                if !lag.has(&source) {
                    if *count <= H::AT_ONCE {
                        return true;
                    }
                    lag.add(source.clone(), &start);
                }
                after = last_key_of(&source, key);
                false
            };
            let page = self.records.page_where(H::KIND, b"", Some(&start), page_size, is_wanted).await?;
            if !page.records.is_empty() {
                self.handler.fire(page.records).await?;
            }
            if page.next.is_none() || next_due.is_some() {
                lag.scanned = after;
                return Ok(next_due);
            }
            page_size = H::AT_ONCE;
            if counts.len() > SOURCES_COUNTED_MAX {
                counts.clear();
            }
        }
    }

    /// Carries out one page of the timers that the scan has skipped. Returns whether there may be more.
    async fn catch_up(&self, CatchUp { sources, after }: &mut CatchUp, scanned: &Bytes) -> Result<bool, JobError> {
        for _ in 0..SKIPPED_PAGES_MAX {
            let (start, mut is_done) = (after.clone(), false);
            let is_wanted = |key: &Bytes| {
                is_done |= key > scanned;
                let other = Self::source_of(key).filter(|source| !sources.contains(source));
                *after = other.as_ref().map_or_else(|| key.clone(), |source| last_key_of(source, key));
                !is_done && other.is_none()
            };
            let page = self.records.page_where(H::KIND, b"", Some(&start), H::AT_ONCE, is_wanted).await?;
            let (has_more, has_found) = (!is_done && page.next.is_some(), !page.records.is_empty());
            if has_found {
                self.handler.fire(page.records).await?;
            }
            if has_found || !has_more {
                return Ok(has_more);
            }
        }
        Ok(true)
    }
}

impl<H: TimerHandler> Job for DueScan<H> {
    async fn run(&mut self) -> Result<Option<Timestamp>, JobError> {
        // After an error the lag is forgotten, and the next scan starts from what is surely done.
        let (now, mut lag) = (self.local.steady().now().time, std::mem::take(&mut self.lag));
        if now.ms_since(self.scanned_fully_at) > FULL_SCAN_EVERY_MS {
            (self.done_until, self.scanned_fully_at) = (Timestamp(0), now);
        }
        let overlapping = || timer_key(Timestamp(self.done_until.0.min(now.0).saturating_sub(OVERLAP_MS)), b"").into();
        let after = if lag.catch_ups.is_empty() { overlapping() } else { lag.scanned.clone() };
        let next_due = self.scan(after, now, &mut lag).await?;
        let Some(mut catch_up) = lag.catch_ups.pop_front() else {
            self.done_until = now;
            return Ok(next_due);
        };
        if self.catch_up(&mut catch_up, &lag.scanned).await? {
            lag.catch_ups.push_back(catch_up);
        }
        self.lag = lag;
        Ok(Some(now))
    }
}
