//! [`SharedCommits`]: lets small batches that wait at the same time share one transaction.
//!
//! A transaction costs a cluster about the same whether it holds one small batch or a hundred. Only a few run at a time,
//! each led by one of the callers, so a batch that finds a turn free waits for nothing.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot};

use crate::{Batch, StoreError, Write};

const TRANSACTIONS_AT_ONCE: usize = 4;
/// A larger batch gains little from sharing, and would make the others wait.
const BATCH_BYTES_MAX: usize = 64 << 10;
/// FoundationDB advises against transactions of over a megabyte.
const GROUP_BYTES: usize = 512 << 10;
/// How many waiting batches are looked at for one group.
const GROUP_BATCHES_MAX: usize = 512;

/// `None` if nothing was written, and the batch should be tried in a transaction of its own.
pub(crate) type Outcome = Option<Result<(), StoreError>>;

struct Waiting {
    batch: Arc<Batch>,
    outcome: oneshot::Sender<Outcome>,
}

pub(crate) struct SharedCommits {
    line: Mutex<VecDeque<Waiting>>,
    turns: Arc<Semaphore>,
}

impl SharedCommits {
    pub(crate) fn new() -> Self {
        Self { line: Mutex::default(), turns: Arc::new(Semaphore::new(TRANSACTIONS_AT_ONCE)) }
    }

    /// `transact` commits those of a group's batches whose guards hold, and gives each batch's outcome. No batch of a
    /// group guards a key that an earlier one writes, so all guards can be checked against the state before the group.
    pub(crate) async fn commit<F>(&self, batch: &Arc<Batch>, transact: impl Fn(Vec<Arc<Batch>>) -> F) -> Outcome
    where
        F: Future<Output = Vec<Outcome>> + Send + 'static,
    {
        if batch.bytes() > BATCH_BYTES_MAX {
            return None;
        }
        let (sender, mut outcome) = oneshot::channel();
        self.line.lock().push_back(Waiting { batch: batch.clone(), outcome: sender });
        let answered = 'answer: {
            let turn = tokio::select! {
                biased;
                answered = &mut outcome => break 'answer answered,
                turn = self.turns.clone().acquire_owned() => turn,
            };
            let Some(group) = self.take_group(batch) else {
                drop(turn);
                break 'answer outcome.await;
            };
            let outcomes = transact(group.iter().map(|waiting| waiting.batch.clone()).collect());
            // In a task, since the others depend on it even if this caller goes away.
            tokio::spawn(async move {
                for (waiting, outcome) in group.into_iter().zip(outcomes.await) {
                    // A caller that has stopped waiting needs no answer.
                    let _ = waiting.outcome.send(outcome);
                }
                drop(turn);
            });
            outcome.await
        };
        answered.unwrap_or_else(|_| Some(Err(StoreError::OutcomeUnknown("its transaction was given up".into()))))
    }

    /// The leader's own batch, and all that can go with it. `None` if another leader has taken that batch.
    fn take_group(&self, own: &Arc<Batch>) -> Option<Vec<Waiting>> {
        let mut line = self.line.lock();
        let place = line.iter().position(|waiting| Arc::ptr_eq(&waiting.batch, own))?;
        let (own, count) = (line.remove(place), line.len().min(GROUP_BATCHES_MAX));
        let (mut group, mut later, mut written) = (Vec::new(), Vec::new(), Written::default());
        for waiting in own.into_iter().chain(line.drain(..count)).filter(|waiting| !waiting.outcome.is_closed()) {
            if written.bytes < GROUP_BYTES && !waiting.batch.guards.iter().any(|guard| written.has(&guard.key)) {
                written.add(&waiting.batch);
                group.push(waiting);
            } else {
                later.push(waiting);
            }
        }
        later.into_iter().rev().for_each(|waiting| line.push_front(waiting));
        Some(group)
    }
}

/// What the batches of a group write.
#[derive(Default)]
struct Written {
    keys: BTreeSet<Bytes>,
    ranges: Vec<Range<Bytes>>,
    bytes: usize,
}

impl Written {
    fn add(&mut self, batch: &Batch) {
        self.bytes += batch.bytes();
        for write in &batch.writes {
            match write {
                Write::Put(key, _) | Write::Delete(key) => drop(self.keys.insert(key.clone())),
                Write::DeleteRange(range) => self.ranges.push(range.clone()),
            }
        }
    }

    fn has(&self, key: &Bytes) -> bool {
        self.keys.contains(key) || self.ranges.iter().any(|range| range.contains(key))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};
    use std::time::Duration;

    use tokio::task::JoinSet;

    use super::*;
    use crate::{MemoryStore, Store};

    /// Checks all guards before any write, as a transaction does.
    struct Cluster {
        shared: SharedCommits,
        store: MemoryStore,
        transactions: AtomicUsize,
    }

    impl Cluster {
        fn new() -> Arc<Self> {
            Arc::new(Self { shared: SharedCommits::new(), store: MemoryStore::new(), transactions: 0.into() })
        }

        async fn transact(self: Arc<Self>, group: Vec<Arc<Batch>>) -> Vec<Outcome> {
            self.transactions.fetch_add(1, Ordering::Relaxed);
            tokio::time::sleep(Duration::from_millis(5)).await;
            let (mut outcomes, mut writes) = (Vec::new(), Vec::new());
            for batch in group {
                let checked = self.store.commit(Batch { guards: batch.guards.clone(), writes: Vec::new() }).await;
                writes.extend(batch.writes.iter().filter(|_| checked.is_ok()).cloned());
                outcomes.push(Some(checked));
            }
            self.store.commit(Batch { guards: Vec::new(), writes }).await.unwrap();
            outcomes
        }

        fn start(self: &Arc<Self>, batches: impl Iterator<Item = Batch>) -> JoinSet<Outcome> {
            let commit = |(cluster, batch): (Arc<Self>, Batch)| async move {
                cluster.shared.commit(&Arc::new(batch), |group| cluster.clone().transact(group)).await
            };
            batches.map(|batch| commit((self.clone(), batch))).collect()
        }
    }

    fn claim(key: String) -> Batch {
        let mut batch = Batch::default();
        batch.guard(key.clone(), None).put(key, "");
        batch
    }

    #[tokio::test]
    async fn waiting_batches_share_transactions_and_of_rivals_only_one_lands() {
        let cluster = Cluster::new();
        let outcomes = cluster.start((0..600).map(|number| claim((number / 3).to_string()))).join_all().await;
        let count =
            |outcome: Result<(), StoreError>| outcomes.iter().filter(|it| it.as_ref() == Some(&outcome)).count();
        assert_eq!((count(Ok(())), count(Err(StoreError::GuardFailed(0)))), (200, 400));
        assert!(cluster.transactions.load(Ordering::Relaxed) <= 12);
    }

    #[tokio::test]
    async fn a_leader_that_goes_away_fails_nobody() {
        let cluster = Cluster::new();
        let claims = |numbers: Range<usize>| cluster.start(numbers.map(|number| claim(number.to_string())));
        let (first, leader, followers) = (claims(0..TRANSACTIONS_AT_ONCE), claims(10..11), claims(20..30));
        while cluster.transactions.load(Ordering::Relaxed) <= TRANSACTIONS_AT_ONCE {
            tokio::task::yield_now().await;
        }
        drop((first, leader));
        let outcomes = followers.join_all().await;
        assert!(outcomes.iter().all(|outcome| *outcome == Some(Ok(()))));
        assert_eq!(claims(40..41).join_all().await, [Some(Ok(()))]);
    }
}
