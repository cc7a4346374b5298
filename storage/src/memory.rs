//! [`MemoryStore`]: a store that keeps nothing, and fails on request.

use std::collections::{BTreeMap, VecDeque};
use std::convert::Infallible;
use std::ops::Range;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;

use crate::{BATCH_BYTES_MAX, Batch, Direction, Page, PageLimit, Store, StoreError, Write};

/// What happens to one commit instead of a plain success.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Not written, and reported so.
    Unavailable,
    /// Written, but reported as unknown.
    UnknownLanded,
    /// Not written, and reported as unknown.
    UnknownLost,
    /// Reported as unknown at once, and tried just after the next commit, as a timed-out commit can be.
    UnknownLate,
    /// Written after this delay.
    Stall(Duration),
    /// Not written, and every later call fails too.
    Fail,
}

#[derive(Default)]
pub struct MemoryStore {
    state: Mutex<State>,
    unlimited: bool,
}

#[derive(Default)]
struct State {
    entries: BTreeMap<Bytes, Bytes>,
    faults: VecDeque<Fault>,
    late: Vec<Batch>,
    outage: Option<StoreError>,
    commits: u64,
    bytes_read: u64,
    batch_bytes_max: Option<usize>,
    largest_batch_bytes: usize,
    batches_refused: u64,
}

impl MemoryStore {
    pub fn new() -> Self {
        Self::default()
    }

    /// A store without size limits, for data that never goes to another store as it is.
    pub fn unlimited(entries: impl IntoIterator<Item = (Bytes, Bytes)>) -> Self {
        let state = State { entries: entries.into_iter().collect(), ..State::default() };
        Self { state: Mutex::new(state), unlimited: true }
    }

    /// Lowers the limit on a batch, so that a little data is enough to make a caller split its work.
    pub fn set_batch_bytes_max(&self, bytes: usize) {
        self.state.lock().batch_bytes_max = Some(bytes.min(BATCH_BYTES_MAX));
    }

    /// Queues a fault. Each commit takes the next one.
    pub fn inject(&self, fault: Fault) {
        self.state.lock().faults.push_back(fault);
    }

    /// Takes back the faults that no commit has met yet.
    pub fn withdraw_faults(&self) {
        self.state.lock().faults.clear();
    }

    /// While `false`, every call fails with [`StoreError::Unavailable`].
    pub fn set_available(&self, available: bool) {
        self.state.lock().outage = (!available).then(|| StoreError::Unavailable("injected outage".into()));
    }

    pub fn entries(&self) -> Vec<(Bytes, Bytes)> {
        self.state.lock().entries.iter().map(|(key, value)| (key.clone(), value.clone())).collect()
    }

    /// How many batches have been written.
    pub fn commits(&self) -> u64 {
        self.state.lock().commits
    }

    /// How many bytes of values all reads have returned.
    pub fn bytes_read(&self) -> u64 {
        self.state.lock().bytes_read
    }

    /// The largest [`Batch::bytes`] that was offered, whether or not it was written. An unlimited store does not count.
    pub fn largest_batch_bytes(&self) -> usize {
        self.state.lock().largest_batch_bytes
    }

    /// How many batches have been refused with [`StoreError::TooLarge`].
    pub fn batches_refused(&self) -> u64 {
        self.state.lock().batches_refused
    }

    fn page(&self, range: Range<Bytes>, limit: PageLimit, direction: Direction) -> Result<Page, StoreError> {
        let mut state = self.state.lock();
        state.check_up()?;
        if range.is_empty() {
            return Ok(Page::default());
        }
        let entries = state.entries.range(range).map(|(key, value)| Ok::<_, Infallible>((key.clone(), value.clone())));
        let Ok(page) = Page::fill_from(direction, entries, limit);
        state.bytes_read += page.entries.iter().map(|(_, value)| value.len() as u64).sum::<u64>();
        Ok(page)
    }
}

impl State {
    fn admit(&mut self, batch: &Batch) -> Result<(), StoreError> {
        self.largest_batch_bytes = self.largest_batch_bytes.max(batch.bytes());
        batch
            .check_limits(0, self.batch_bytes_max.unwrap_or(BATCH_BYTES_MAX))
            .inspect_err(|_| self.batches_refused += 1)
    }

    fn check_up(&self) -> Result<(), StoreError> {
        self.outage.clone().map_or(Ok(()), Err)
    }

    fn apply(&mut self, batch: Batch) -> Result<(), StoreError> {
        self.check_up()?;
        let broken = batch.guards.iter().position(|guard| self.entries.get(&guard.key) != guard.expected.as_ref());
        if let Some(position) = broken {
            return Err(StoreError::GuardFailed(position));
        }
        for write in batch.writes {
            match write {
                Write::Put(key, value) => drop(self.entries.insert(key, value)),
                Write::Delete(key) => drop(self.entries.remove(&key)),
                Write::DeleteRange(range) => self.entries.extract_if(range, |_, _| true).for_each(drop),
            }
        }
        self.commits += 1;
        Ok(())
    }
}

struct Copied(MemoryStore);

#[async_trait]
impl crate::Snapshot for Copied {
    async fn scan(&self, range: Range<Bytes>, limit: PageLimit) -> Result<Page, StoreError> {
        self.0.scan(range, limit).await
    }
}

#[async_trait]
impl Store for MemoryStore {
    fn snapshot(&self) -> Option<Box<dyn crate::Snapshot>> {
        Some(Box::new(Copied(Self::unlimited(self.entries()))))
    }

    async fn get(&self, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        let mut state = self.state.lock();
        state.check_up()?;
        let value = state.entries.get(key).cloned();
        state.bytes_read += value.as_ref().map_or(0, |value| value.len() as u64);
        Ok(value)
    }

    async fn scan(&self, range: Range<Bytes>, limit: PageLimit) -> Result<Page, StoreError> {
        self.page(range, limit, Direction::Forward)
    }

    async fn scan_back(&self, range: Range<Bytes>, limit: PageLimit) -> Result<Page, StoreError> {
        self.page(range, limit, Direction::Backward)
    }

    fn batch_bytes_max(&self) -> usize {
        self.state.lock().batch_bytes_max.unwrap_or(BATCH_BYTES_MAX)
    }

    async fn commit(&self, batch: Batch) -> Result<(), StoreError> {
        if !self.unlimited {
            self.state.lock().admit(&batch)?;
        }
        let fault = self.state.lock().faults.pop_front();
        if let Some(Fault::Stall(delay)) = fault {
            tokio::time::sleep(delay).await;
        }
        let mut state = self.state.lock();
        let late = std::mem::take(&mut state.late);
        let unknown = || Err(StoreError::OutcomeUnknown("injected".into()));
        let outcome = match fault {
            None | Some(Fault::Stall(_)) => state.apply(batch),
            Some(Fault::Unavailable) => Err(StoreError::Unavailable("injected".into())),
            Some(Fault::UnknownLanded) => state.apply(batch).and_then(|()| unknown()),
            Some(Fault::UnknownLost) => unknown(),
            Some(Fault::UnknownLate) => {
                state.late.push(batch);
                unknown()
            }
            Some(Fault::Fail) => Err(state.outage.insert(StoreError::Failed("injected".into())).clone()),
        };
        for batch in late {
            // Nobody waits for a late commit, so its outcome goes nowhere.
            let _ = state.apply(batch);
        }
        outcome
    }
}
