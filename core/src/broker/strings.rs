//! A small store of named strings that may expire, kept in records so that they can commit together with messages.

use std::collections::BTreeMap;

use bytes::{Buf, Bytes};
use xxhash_rust::xxh3::xxh3_64;

use super::Broker;
use super::records::Record;
use super::transaction::{Transaction, TransactionError};
use crate::model::rights::{Denied, Right};
use crate::model::time::Timestamp;
use crate::store::layout;

/// Keyed by virtual host, then by [`string_position`], then by name.
const STRINGS: &str = "strings";
/// Keyed by when a string expires, then by its key. An entry may outlive its reason, so the sweep checks each.
const EXPIRIES: &str = "string-expiries";
const NEVER: u64 = u64::MAX;
/// Few enough for one transaction, even with the longest names.
const SWEPT_AT_ONCE: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredString {
    pub value: Bytes,
    pub expires_at: Option<Timestamp>,
}

/// Where a name comes in a scan. Being a number, it can serve as a cursor that no node has to remember.
pub fn string_position(name: &[u8]) -> u64 {
    xxh3_64(name)
}

fn vhost_prefix(vhost: &str) -> Vec<u8> {
    [&[vhost.len() as u8], vhost.as_bytes()].concat()
}

fn key(vhost: &str, name: &[u8]) -> Vec<u8> {
    [&vhost_prefix(vhost), &string_position(name).to_be_bytes()[..], name].concat()
}

fn open(record: &Record, now: Timestamp) -> Option<StoredString> {
    let mut value = record.value.clone();
    let expires_at = value.try_get_u64().ok().filter(|at| *at != NEVER).map(Timestamp);
    expires_at.is_none_or(|at| now < at).then_some(StoredString { value, expires_at })
}

/// A transaction that reads and writes strings, and sees its own writes.
#[derive(Default)]
pub struct StringTransaction {
    pub transaction: Transaction,
    seen: BTreeMap<Vec<u8>, Option<StoredString>>,
}

impl StringTransaction {
    /// What this transaction has written or read under the name, if anything.
    pub fn seen(&self, vhost: &str, name: &[u8]) -> Option<Option<StoredString>> {
        self.seen.get(&key(vhost, name)).cloned()
    }

    /// The commit fails with a conflict if the string changes after this.
    pub async fn read(
        &mut self,
        broker: &Broker,
        vhost: &str,
        name: &[u8],
    ) -> Result<Option<StoredString>, TransactionError> {
        if let Some(seen) = self.seen(vhost, name) {
            return Ok(seen);
        }
        let key = key(vhost, name);
        let record = broker.record(STRINGS, &key).await?;
        let string = broker.reveal(record.as_ref(), vhost, name)?;
        self.transaction.expect(STRINGS, &key, record.as_ref())?;
        Ok(self.seen.entry(key).or_insert(string).clone())
    }

    /// `None` deletes.
    pub fn write(&mut self, vhost: &str, name: &[u8], string: Option<StoredString>) -> Result<(), TransactionError> {
        let key = key(vhost, name);
        match &string {
            Some(StoredString { value, expires_at }) => {
                let at = expires_at.map_or(NEVER, |at| at.0).to_be_bytes();
                if expires_at.is_some() {
                    self.transaction.put(EXPIRIES, &[&at, &key[..]].concat(), Bytes::new())?;
                }
                self.transaction.put(STRINGS, &key, [&at, &value[..]].concat().into())?;
            }
            None => self.transaction.delete(STRINGS, &key)?,
        }
        self.seen.insert(key, string);
        Ok(())
    }
}

impl Broker {
    pub async fn string(&self, vhost: &str, name: &[u8]) -> Result<Option<StoredString>, TransactionError> {
        Ok(self.reveal(self.record(STRINGS, &key(vhost, name)).await?.as_ref(), vhost, name)?)
    }

    /// That there is none needs no permission, since whoever makes a queue must learn that its name is free.
    fn reveal(&self, record: Option<&Record>, vhost: &str, name: &[u8]) -> Result<Option<StoredString>, Denied> {
        let string = record.and_then(|record| open(record, self.now()));
        string.map(|string| self.access.check_string(Right::Read, vhost, name).map(|()| string)).transpose()
    }

    /// Checks those of a transaction's stored keys that are strings'.
    pub(super) fn check_string_writes<'a>(&self, stored_keys: impl Iterator<Item = &'a Bytes>) -> Result<(), Denied> {
        let space = Bytes::from(layout::records(STRINGS));
        stored_keys.filter_map(|stored| stored.strip_prefix(&space[..])).try_for_each(|key| {
            let (vhost, rest) = key[1..].split_at(key[0].into());
            self.access.check_string(Right::Write, &String::from_utf8_lossy(vhost), &rest[8..])
        })
    }

    /// Some names from a position on, and the position to go on from if there may be more.
    pub async fn string_names(
        &self,
        vhost: &str,
        from: u64,
        max: usize,
    ) -> Result<(Vec<Bytes>, Option<u64>), TransactionError> {
        let prefix = vhost_prefix(vhost);
        // Just before every key at `from`, and after all before it but for names that start with many 0xFF.
        let after = from.checked_sub(1).map(|before| [&prefix, &before.to_be_bytes()[..], &[u8::MAX; 64]].concat());
        let page = self.records(STRINGS, &prefix, after.as_deref(), max).await?;
        let name = |key: &Bytes| key.slice(prefix.len() + 8..);
        let live = page.records.iter().filter(|record| open(record, self.now()).is_some());
        let next = page.next.and_then(|last| string_position(&name(&last)).checked_add(1));
        Ok((live.map(|record| name(&record.key)).filter(|name| self.may_see(vhost, name)).collect(), next))
    }

    /// Frees the space of strings that expired at or after `since`.
    pub(super) async fn sweep_strings(&self, since: Timestamp) -> Result<(), TransactionError> {
        let (now, mut after) = (self.now(), Bytes::copy_from_slice(&since.0.to_be_bytes()));
        loop {
            let page = self.records(EXPIRIES, b"", Some(&after), SWEPT_AT_ONCE).await?;
            let mut transaction = Transaction::default();
            for entry in page.records.iter().take_while(|entry| entry.key[..8] <= now.0.to_be_bytes()[..]) {
                let key = &entry.key[8..];
                transaction.delete(EXPIRIES, &entry.key)?;
                if let Some(expired) = self.record(STRINGS, key).await?.filter(|record| open(record, now).is_none()) {
                    transaction.expect(STRINGS, key, Some(&expired))?;
                    transaction.delete(STRINGS, key)?;
                }
                after = entry.key.clone();
            }
            if transaction.is_empty() {
                return Ok(());
            }
            self.commit(transaction).await?;
        }
    }
}
