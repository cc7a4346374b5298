//! [`Health`]: whether the store works, judged from how this node's calls to it go.
//!
//! A store that is full or has lost its log still answers reads. So only a commit ends the trouble that a commit had.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use foldhash::quality::FixedState;
use parking_lot::Mutex;
use slab::Slab;
use tokio::time::Instant;
use triq_storage::StoreError;

/// A commit that takes this long counts as trouble even without an error, which a hung disk never gives.
const HUNG_AFTER: Duration = Duration::from_secs(10);

/// Commits in flight are spread over this many lists, by thread, so that two cores seldom meet at one.
const LISTS: usize = 32;

#[derive(Default)]
pub(super) struct Health {
    /// While it is unset, a call that succeeds has nothing to note, and takes no lock.
    is_troubled: AtomicBool,
    seen: Mutex<Observations>,
    /// Set by each commit, and only written when that changes it.
    has_committed: AtomicBool,
    /// When each commit in flight began.
    commits: [CachePadded<Mutex<Slab<Instant>>>; LISTS],
}

#[derive(Default)]
struct Observations {
    read_error: Option<StoreError>,
    commit_error: Option<StoreError>,
    /// As of the last [`Health::oldest_commit`], so that asking for the trouble needs no search.
    hung_for: Option<Duration>,
}

/// Counts as a commit in flight until it is dropped.
pub(super) struct CommitInFlight<'a>(&'a Mutex<Slab<Instant>>, usize);

impl Drop for CommitInFlight<'_> {
    fn drop(&mut self) {
        self.0.lock().remove(self.1);
    }
}

impl Observations {
    fn trouble(&self) -> Option<StoreError> {
        let hung =
            |age: Duration| StoreError::Unavailable(format!("a commit has been waiting for {} s", age.as_secs()));
        self.commit_error.clone().or_else(|| self.read_error.clone()).or_else(|| self.hung_for.map(hung))
    }
}

impl Health {
    pub(super) fn trouble(&self) -> Option<StoreError> {
        self.is_troubled.load(Ordering::Relaxed).then(|| self.seen.lock().trouble()).flatten()
    }

    pub(super) fn begin_commit(&self) -> CommitInFlight<'_> {
        if !self.has_committed.load(Ordering::Relaxed) {
            self.has_committed.store(true, Ordering::Relaxed);
        }
        let list = &self.commits[FixedState::default().hash_one(std::thread::current().id()) as usize % LISTS];
        CommitInFlight(list, list.lock().insert(Instant::now()))
    }

    pub(super) fn take_has_committed(&self) -> bool {
        self.has_committed.swap(false, Ordering::Relaxed)
    }

    fn is_news(&self, error: Option<&StoreError>) -> bool {
        error.is_some_and(StoreError::is_passing) || self.is_troubled.load(Ordering::Relaxed)
    }

    pub(super) fn note_read(&self, error: Option<&StoreError>) {
        if self.is_news(error) {
            self.update(|seen| seen.read_error = passing(error));
        }
    }

    pub(super) fn note_commit(&self, error: Option<&StoreError>) {
        if !self.is_news(error) {
            return;
        }
        self.update(|seen| match passing(error) {
            Some(error) => seen.commit_error = Some(error),
            None if error.is_none() => (seen.commit_error, seen.read_error, seen.hung_for) = (None, None, None),
            // A guard or a limit refused the batch before anything was written, which shows nothing.
            None => {}
        });
    }

    /// How long the oldest commit in flight has been under way. Call it regularly: it is what notices a hung store.
    pub(super) fn oldest_commit(&self) -> Option<Duration> {
        self.update(|seen| {
            let first_began = |list: &CachePadded<Mutex<Slab<Instant>>>| list.lock().iter().map(|(_, at)| *at).min();
            let age = self.commits.iter().filter_map(first_began).min().map(|began| began.elapsed());
            seen.hung_for = age.filter(|age| *age >= HUNG_AFTER);
            age
        })
    }

    /// Logs when trouble begins and when it ends.
    fn update<T>(&self, update: impl FnOnce(&mut Observations) -> T) -> T {
        let mut seen = self.seen.lock();
        let was_troubled = seen.trouble().is_some();
        let result = update(&mut seen);
        let trouble = seen.trouble();
        self.is_troubled.store(trouble.is_some(), Ordering::Relaxed);
        drop(seen);
        match (was_troubled, trouble) {
            (false, Some(error)) => tracing::warn!(%error, "waiting for the store"),
            (true, None) => tracing::info!("the store answers again"),
            _ => {}
        }
        result
    }
}

/// The error if it is one that may pass, which is then counted.
fn passing(error: Option<&StoreError>) -> Option<StoreError> {
    error
        .filter(|error| error.is_passing())
        .inspect(|_| metrics::counter!("triq_store_errors_total").increment(1))
        .cloned()
}
