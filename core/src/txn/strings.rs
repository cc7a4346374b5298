//! A small store of named strings that may expire, kept in records so that they can commit together with messages.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_64;

use super::transaction::{Transaction, TransactionError, check_key_length};
use crate::catalog::access::Access;
use crate::model::rights::{Denied, Right};
use crate::model::time::{Now, Timestamp};
use crate::runtime::alarms::Alarm;
use crate::runtime::due::TimerHandler;
use crate::runtime::services::Services;
use crate::runtime::timers::JobError;
use crate::store::kinds::RecordKind;
use crate::store::layout;
use crate::store::records::Record;
use crate::system::steady_clock::SteadyClock;

const NEVER: u64 = u64::MAX;
/// The most timers that a string has for one TTL, however often it is written.
const TIMERS_PER_TTL: u64 = 32;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredString {
    pub value: Bytes,
    /// By the wall clock.
    pub expires_at: Option<Timestamp>,
}

/// Where a name comes in a scan. Being a number, it can serve as a cursor that no node has to remember.
pub fn string_position(name: &[u8]) -> u64 {
    xxh3_64(name)
}

/// What the keys of a virtual host's strings start with, and those of its retained messages.
pub(crate) fn vhost_prefix(vhost: &str) -> Vec<u8> {
    [&[vhost.len() as u8], vhost.as_bytes()].concat()
}

fn key(vhost: &str, name: &[u8]) -> Vec<u8> {
    [&vhost_prefix(vhost), &string_position(name).to_be_bytes()[..], name].concat()
}

fn seal(value: &[u8], expires_at: Option<Timestamp>) -> Bytes {
    [&expires_at.map_or(NEVER, |at| at.0).to_be_bytes(), value].concat().into()
}

/// In steady time.
fn stored_expiry(record: &Record) -> Option<Timestamp> {
    record.value.first_chunk().map(|at| u64::from_be_bytes(*at)).filter(|at| *at != NEVER).map(Timestamp)
}

fn open(record: &Record, now: Now) -> Option<StoredString> {
    let (expires_at, value) = (stored_expiry(record), record.value.slice(size_of::<u64>().min(record.value.len())..));
    let string = StoredString { value, expires_at: expires_at.map(|at| now.on_wall_clock(at)) };
    expires_at.is_none_or(|at| now.time < at).then_some(string)
}

#[derive(Clone, Copy)]
pub(super) struct Expiry {
    on_wall_clock: Timestamp,
    /// A new one has none until the commit.
    steady: Option<Timestamp>,
}

/// A transaction that reads and writes strings, and sees its own writes.
#[derive(Default)]
pub struct StringTransaction {
    pub transaction: Transaction,
    seen: BTreeMap<Vec<u8>, Option<StoredString>>,
    /// Those that were read from the store. One that is written back keeps its time, whatever the clock has done since.
    expiries_read: BTreeMap<Vec<u8>, Expiry>,
}

impl StringTransaction {
    /// What this transaction has written or read under the name, if anything.
    pub fn seen(&self, vhost: &str, name: &[u8]) -> Option<Option<StoredString>> {
        self.seen.get(&key(vhost, name)).cloned()
    }

    /// `None` deletes.
    pub fn write(&mut self, vhost: &str, name: &[u8], string: Option<StoredString>) -> Result<(), TransactionError> {
        let key = key(vhost, name);
        let expiry = string.as_ref().and_then(|string| string.expires_at).map(|at| self.expiry(&key, at));
        if expiry.is_some() {
            self.transaction.count(check_key_length(size_of::<u64>() + key.len())?, 0)?;
        }
        match &string {
            Some(it) => self.transaction.put_in(RecordKind::Strings, &key, seal(&it.value, it.expires_at))?,
            None => self.transaction.delete_in(RecordKind::Strings, &key)?,
        }
        self.transaction.string_expiries.remove(&key);
        self.transaction.string_expiries.extend(expiry.map(|expiry| (key.clone(), expiry)));
        self.seen.insert(key, string);
        Ok(())
    }

    fn expiry(&self, key: &[u8], on_wall_clock: Timestamp) -> Expiry {
        let kept = self.expiries_read.get(key).filter(|read| read.on_wall_clock == on_wall_clock);
        kept.copied().unwrap_or(Expiry { on_wall_clock, steady: None })
    }
}

/// Reads strings with the rights of a [`crate::Broker`] handle. A [`StringTransaction`] writes them.
#[derive(Clone, Copy)]
pub struct Strings<'a> {
    services: &'a Services,
    access: &'a Access,
}

impl<'a> Strings<'a> {
    pub(crate) fn new(services: &'a Services, access: &'a Access) -> Self {
        Self { services, access }
    }

    pub async fn get(self, vhost: &str, name: &[u8]) -> Result<Option<StoredString>, TransactionError> {
        let record = self.services.records.get(RecordKind::Strings, &key(vhost, name)).await?;
        Ok(self.reveal(record.as_ref(), vhost, name)?)
    }

    /// As [`Self::get`], and the transaction's commit fails with a conflict if the string changes after this.
    pub async fn get_in(
        self,
        transaction: &mut StringTransaction,
        vhost: &str,
        name: &[u8],
    ) -> Result<Option<StoredString>, TransactionError> {
        if let Some(seen) = transaction.seen(vhost, name) {
            return Ok(seen);
        }
        let key = key(vhost, name);
        let record = self.services.records.get(RecordKind::Strings, &key).await?;
        let string = self.reveal(record.as_ref(), vhost, name)?;
        transaction.transaction.expect_in(RecordKind::Strings, &key, record.as_ref())?;
        if let Some(on_wall_clock) = string.as_ref().and_then(|string| string.expires_at) {
            let steady = record.as_ref().and_then(stored_expiry);
            transaction.expiries_read.insert(key.clone(), Expiry { on_wall_clock, steady });
        }
        Ok(transaction.seen.entry(key).or_insert(string).clone())
    }

    /// Whether a string may be set now. While the disk is short, a write is refused and not held back as a publish is,
    /// since the same connection may be a consumer's. Deleting is always allowed.
    pub fn check_room(self) -> Result<(), Alarm> {
        self.services.alarms.raised().filter(|alarm| *alarm == Alarm::Disk).map_or(Ok(()), Err)
    }

    /// Some names from a position on, and the position to go on from if there may be more.
    pub async fn names(
        self,
        vhost: &str,
        from: u64,
        max: usize,
    ) -> Result<(Vec<Bytes>, Option<u64>), TransactionError> {
        let prefix = vhost_prefix(vhost);
        // Just before every key at `from`, and after all before it but for names that start with many 0xFF.
        let after = from.checked_sub(1).map(|before| [&prefix, &before.to_be_bytes()[..], &[u8::MAX; 64]].concat());
        let page = self.services.records.page(RecordKind::Strings, &prefix, after.as_deref(), max).await?;
        let name = |key: &Bytes| key.slice(prefix.len() + 8..);
        let live = page.records.iter().filter(|record| open(record, self.services.local.steady().now()).is_some());
        let next = page.next.and_then(|last| string_position(&name(&last)).checked_add(1));
        Ok((live.map(|record| name(&record.key)).filter(|name| self.access.may_see(vhost, name)).collect(), next))
    }

    /// Learning that there is no string needs no permission, since whoever makes a queue must learn that its name is free.
    fn reveal(self, record: Option<&Record>, vhost: &str, name: &[u8]) -> Result<Option<StoredString>, Denied> {
        let string = record.and_then(|record| open(record, self.services.local.steady().now()));
        string.map(|string| self.access.check_string(Right::Read, vhost, name).map(|()| string)).transpose()
    }

    /// Checks the right to every string that a transaction writes.
    pub(crate) fn check_writes(self, transaction: &Transaction) -> Result<(), Denied> {
        transaction.keys_written_in(RecordKind::Strings).try_for_each(|key| {
            let (vhost, name) = split_key(key).unwrap_or_default();
            self.access.check_string(Right::Write, &String::from_utf8_lossy(vhost), name)
        })
    }
}

/// The virtual host and the name in a [`key`].
fn split_key(key: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = key.split_first()?;
    let (vhost, rest) = rest.split_at_checked((*length).into())?;
    Some((vhost, rest.get(size_of::<u64>()..)?))
}

/// Gives the strings that a transaction writes their timers, and turns their expiries into steady time.
pub(super) fn start_expiries(transaction: &mut Transaction, clock: &SteadyClock) {
    for (key, Expiry { on_wall_clock, steady }) in std::mem::take(&mut transaction.string_expiries) {
        let now = clock.now();
        let due = steady.unwrap_or(now.of_wall_clock(on_wall_clock));
        if due != on_wall_clock
            && let Some(Some(stored)) = transaction.writes.get_mut(&*layout::records(RecordKind::Strings).bytes(&key))
        {
            *stored = seal(&stored[size_of::<u64>()..], Some(due));
        }
        // A write leaves the timer of the one before it in place. So timers are rounded up, and writes that are close in
        // time share one.
        let step = (due.ms_since(now.time) / TIMERS_PER_TTL).next_power_of_two();
        let rounded = due.0.checked_next_multiple_of(step).unwrap_or(due.0);
        let timer = layout::records(RecordKind::StringExpiries).number(rounded).bytes(&key);
        transaction.writes.insert(timer.into(), Some(Bytes::new()));
    }
}

/// Frees the space of expired strings. Readers do not depend on it: they check the expiry themselves.
pub(crate) struct StringExpiry(pub Arc<Services>);

impl TimerHandler for StringExpiry {
    const KIND: RecordKind = RecordKind::StringExpiries;
    /// Few enough for one transaction, even with the longest names.
    const AT_ONCE: usize = 64;

    async fn fire(&self, timers: Vec<Record>) -> Result<(), JobError> {
        let (now, mut transaction) = (self.0.local.steady().now(), Transaction::default());
        for timer in timers {
            transaction.delete_in(Self::KIND, &timer.key)?;
            // The string may have been given another expiry since, or none.
            let key = timer.key.get(size_of::<u64>()..).unwrap_or_default();
            let string = self.0.records.get(RecordKind::Strings, key).await?;
            if let Some(expired) = string.filter(|record| open(record, now).is_none()) {
                transaction.expect_in(RecordKind::Strings, key, Some(&expired))?;
                transaction.delete_in(RecordKind::Strings, key)?;
            }
        }
        transaction.commit(&self.0).await?;
        Ok(())
    }
}
