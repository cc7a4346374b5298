//! [`FdbStore`]: FoundationDB, under a key prefix. Each read is a transaction, and small commits share one.
//!
//! The binding's own retry loop is not used: it repeats a commit whose outcome is unknown without saying so.

mod errors;
mod status;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use foundationdb::api::{FdbApiBuilder, NetworkAutoStop};
use foundationdb::future::FdbSlice;
use foundationdb::options::{ConflictRangeType, DatabaseOption, StreamingMode, TransactionOption};
use foundationdb::{Database, FdbError, RangeOption, Transaction};
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use serde_json::Value;

use crate::sharing::{Outcome, SharedCommits};
use crate::{BATCH_BYTES_MAX, Batch, Direction, OpenError, Page, PageLimit, Store, StoreError, StoreStatus, Write};

/// Without a time-out a call to an unreachable cluster waits forever. This one is under the five-second limit.
const TIMEOUT: Duration = Duration::from_secs(4);
const PREFIX_BYTES_MAX: usize = 64;
/// A conflict means that a guarded key was written meanwhile, and reading it again tells whether the guard still holds.
const CONFLICT_TRIES: usize = 8;
/// After this many conflicts the batches of a group go alone, so that one with a contested key cannot fail the others.
const GROUP_CONFLICT_TRIES: usize = 2;
const STATUS_KEY: &[u8] = b"\xFF\xFF/status/json";
/// A cluster that has no database takes twelve seconds to say so.
const STATUS_TIMEOUT: Duration = Duration::from_secs(30);
const NOT_COMMITTED: i32 = 1020;

/// The client library's network thread. A process starts it once, and drops it after its last [`FdbStore`].
pub struct FdbNetwork {
    _running: NetworkAutoStop,
}

impl FdbNetwork {
    /// # Panics
    /// When called twice in a process.
    #[expect(unsafe_code, reason = "the client library can only be started by an unsafe call")]
    pub fn start() -> Result<Self, OpenError> {
        let refused = |error: FdbError| OpenError::FdbClient(error.message().into());
        let network = FdbApiBuilder::default().build().map_err(refused)?;
        // SAFETY: the network must be stopped before the library's destructors run at exit. Dropping `Self` stops it.
        let running = unsafe { network.boot() }.map_err(refused)?;
        Ok(Self { _running: running })
    }
}

pub struct FdbStore {
    database: Arc<Database>,
    prefix: Bytes,
    /// Why the cluster could not be reached at the last [`Store::status`]. The library's own errors only say "timed
    /// out".
    problem: Arc<Mutex<Option<String>>>,
    shared: Arc<SharedCommits>,
}

impl FdbStore {
    /// Reads the cluster file. The cluster itself is first reached by the first call.
    pub fn open(_network: &FdbNetwork, cluster_file: &Path, prefix: &str) -> Result<Self, OpenError> {
        if prefix.is_empty() || prefix.len() > PREFIX_BYTES_MAX {
            return Err(OpenError::Prefix(PREFIX_BYTES_MAX));
        }
        let refused = |error: FdbError| OpenError::ClusterFile { path: cluster_file.into(), cause: error.to_string() };
        let database = Database::from_path(&cluster_file.to_string_lossy()).map_err(refused)?;
        database.set_option(DatabaseOption::TransactionTimeout(TIMEOUT.as_millis() as i32)).map_err(refused)?;
        // UTF-8 never holds 0xFF, so `triq` and `triq2` do not share keys.
        Ok(Self {
            database: Arc::new(database),
            prefix: [prefix.as_bytes(), &[0xFF]].concat().into(),
            problem: Arc::default(),
            shared: Arc::new(SharedCommits::new()),
        })
    }

    /// The same store, for a task that may outlive its caller.
    fn handle(&self) -> Self {
        let Self { database, prefix, problem, shared } = self;
        Self { database: database.clone(), prefix: prefix.clone(), problem: problem.clone(), shared: shared.clone() }
    }

    fn key(&self, key: &[u8]) -> Vec<u8> {
        [&self.prefix[..], key].concat()
    }

    /// For any call that cannot have written anything.
    fn read_error(&self, error: FdbError) -> StoreError {
        match (errors::of_read(error), &*self.problem.lock()) {
            (StoreError::Unavailable(cause), Some(problem)) => StoreError::Unavailable(format!("{problem} ({cause})")),
            (error, _) => error,
        }
    }

    async fn cluster_status(&self) -> Result<Option<FdbSlice>, FdbError> {
        let transaction = self.database.create_trx()?;
        transaction.set_option(TransactionOption::Timeout(STATUS_TIMEOUT.as_millis() as i32))?;
        transaction.get(STATUS_KEY, true).await
    }

    fn begin(&self) -> Result<Transaction, StoreError> {
        self.database.create_trx().map_err(|error| self.read_error(error))
    }

    async fn page(&self, mut range: Range<Bytes>, limit: PageLimit, direction: Direction) -> Result<Page, StoreError> {
        if range.is_empty() {
            return Ok(Page::default());
        }
        let transaction = self.begin()?;
        let mut page = Page { entries: Vec::new(), more: true };
        let mut bytes = 0;
        // The server cuts a reply at about 80 KB. Going on in one transaction saves a read version for each.
        while page.more && page.entries.len() < limit.entries && bytes < limit.bytes {
            let options = RangeOption {
                limit: Some(limit.entries - page.entries.len()),
                target_bytes: limit.bytes - bytes,
                mode: StreamingMode::WantAll,
                reverse: direction == Direction::Backward,
                ..RangeOption::from((self.key(&range.start), self.key(&range.end)))
            };
            let values = transaction.get_range(&options, 1, true).await.map_err(|error| self.read_error(error))?;
            for entry in &values {
                let key = Bytes::copy_from_slice(&entry.key()[self.prefix.len()..]);
                bytes += key.len() + entry.value().len();
                page.entries.push((key, Bytes::copy_from_slice(entry.value())));
            }
            page.more = values.more();
            match direction {
                Direction::Forward => range.start = page.resume_at().unwrap_or(range.start),
                Direction::Backward => range.end = page.resume_before().unwrap_or(range.end),
            }
        }
        Ok(page)
    }

    /// A transaction with the writes of those batches whose guards hold, and for each batch whether they do.
    async fn prepare(&self, batches: &[Arc<Batch>]) -> Result<(Transaction, Vec<Result<(), StoreError>>), FdbError> {
        let transaction = self.database.create_trx()?;
        let keys: BTreeSet<&Bytes> = batches.iter().flat_map(|batch| &batch.guards).map(|guard| &guard.key).collect();
        // Snapshot reads, since the guards of a batch that is left out must not make the others conflict.
        let values = try_join_all(keys.iter().map(|key| transaction.get(&self.key(key), true))).await?;
        let current: BTreeMap<&Bytes, Option<FdbSlice>> = keys.into_iter().zip(values).collect();
        let mut checked = Vec::with_capacity(batches.len());
        for batch in batches {
            let failed = batch.guards.iter().position(|it| it.expected.as_deref() != current[&it.key].as_deref());
            checked.push(failed.map_or(Ok(()), |position| Err(StoreError::GuardFailed(position))));
        }
        let passed = || batches.iter().zip(&checked).filter(|(_, checked)| checked.is_ok()).map(|(batch, _)| batch);
        // Before any write, since the library leaves out a conflict range for what the transaction has written itself.
        for key in passed().flat_map(|batch| &batch.guards).map(|guard| self.key(&guard.key)) {
            transaction.add_conflict_range(&key, &[&key[..], &[0]].concat(), ConflictRangeType::Read)?;
        }
        for write in passed().flat_map(|batch| &batch.writes) {
            match write {
                Write::Put(key, value) => transaction.set(&self.key(key), value),
                Write::Delete(key) => transaction.clear(&self.key(key)),
                Write::DeleteRange(range) => transaction.clear_range(&self.key(&range.start), &self.key(&range.end)),
            }
        }
        Ok((transaction, checked))
    }

    /// Commits the batches whose guards hold in one transaction. A lone batch always gets an answer.
    async fn transact(&self, batches: Vec<Arc<Batch>>) -> Vec<Outcome> {
        let is_alone = batches.len() == 1;
        for _ in 0..if is_alone { CONFLICT_TRIES } else { GROUP_CONFLICT_TRIES } {
            let (transaction, checked) = match self.prepare(&batches).await {
                Ok(prepared) => prepared,
                Err(error) => return vec![Some(Err(self.read_error(error))); batches.len()],
            };
            metrics::counter!("triq_fdb_transactions_total").increment(1);
            let error: FdbError = match transaction.commit().await {
                Ok(_) => return checked.into_iter().map(Some).collect(),
                Err(error) => error.into(),
            };
            if error.code() != NOT_COMMITTED {
                let outcome = |(batch, checked): (&Arc<Batch>, Result<(), StoreError>)| {
                    let outcome = checked.and(Err(errors::of_commit(error, batch)));
                    // Only alone does it show whose size was the cause.
                    Some(outcome).filter(|outcome| is_alone || !matches!(outcome, Err(StoreError::TooLarge { .. })))
                };
                return batches.iter().zip(checked).map(outcome).collect();
            }
        }
        vec![is_alone.then(|| Err(errors::of_read(FdbError::from_code(NOT_COMMITTED)))); batches.len()]
    }
}

#[async_trait]
impl Store for FdbStore {
    async fn get(&self, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        let transaction = self.begin()?;
        let value = transaction.get(&self.key(key), true).await.map_err(|error| self.read_error(error))?;
        Ok(value.map(|value| Bytes::copy_from_slice(&value)))
    }

    async fn scan(&self, range: Range<Bytes>, limit: PageLimit) -> Result<Page, StoreError> {
        self.page(range, limit, Direction::Forward).await
    }

    async fn scan_back(&self, range: Range<Bytes>, limit: PageLimit) -> Result<Page, StoreError> {
        self.page(range, limit, Direction::Backward).await
    }

    async fn status(&self) -> StoreStatus {
        let parse = |read: Result<Option<FdbSlice>, FdbError>| {
            let json = read.inspect_err(|error| tracing::debug!(%error, "cannot read FoundationDB's status"));
            json.ok().flatten().and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or(Value::Null)
        };
        let cluster = parse(self.cluster_status().await);
        let client = parse(self.database.get_client_status().await.map(Some));
        let problem = status::problem(&cluster, &client, std::env::var_os("FDB_TLS_CERTIFICATE_FILE").is_some());
        self.problem.lock().clone_from(&problem);
        StoreStatus { free_bytes: status::free_bytes(&cluster), problem }
    }

    fn batch_bytes_max(&self) -> usize {
        crate::batch::bytes_max_behind(self.prefix.len())
    }

    async fn commit(&self, batch: Batch) -> Result<(), StoreError> {
        batch.check_limits(self.prefix.len(), BATCH_BYTES_MAX)?;
        let batch = Arc::new(batch);
        let transact = |group| {
            let store = self.handle();
            async move { store.transact(group).await }
        };
        match self.shared.commit(&batch, transact).await {
            Some(outcome) => outcome,
            None => self.transact(vec![batch]).await.pop().flatten().expect("a lone batch gets an answer"),
        }
    }
}
