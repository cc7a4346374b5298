//! [`Accounts`]: a node's copy of the users, indexed for signing in.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;

use super::outside::Pass;
use super::password::Fingerprint;
use super::rights::{Expression, Rights, Values};
use super::user::{ApiKey, User, UserRecord};

pub(crate) struct Account {
    pub user: User,
    pub tags: Vec<String>,
    pub peek: BTreeMap<String, String>,
    pub(super) peek_patterns: BTreeMap<String, Expression>,
    /// By virtual host, for a connection without a client id.
    pub(super) rights: BTreeMap<String, Rights>,
    /// Of the password, once it has been verified, so that a fleet which reconnects at once costs one hash.
    pub(super) verified: Mutex<Option<Fingerprint>>,
    /// Only one that a source of sign-ins vouches for has it. Such an account lasts as long as its connection.
    pub(super) pass: Option<Box<Pass>>,
}

impl Account {
    pub(crate) fn record(&self) -> UserRecord {
        UserRecord { user: self.user.clone(), tags: self.tags.clone(), peek: self.peek.clone() }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Accounts {
    by_name: BTreeMap<String, Arc<Account>>,
    by_key: HashMap<String, Arc<Account>>,
}

impl Accounts {
    pub(crate) fn iter(&self) -> impl Iterator<Item = &User> {
        self.by_name.values().map(|account| &account.user)
    }

    pub(crate) fn named(&self, name: &str) -> Option<&Arc<Account>> {
        self.by_name.get(name)
    }

    pub(super) fn with_key(&self, id: &str) -> Option<(&Arc<Account>, &ApiKey)> {
        let account = self.by_key.get(id)?;
        Some((account, account.user.keys.iter().find(|key| key.id == id)?))
    }

    pub(crate) fn put(&mut self, UserRecord { user, tags, peek }: UserRecord) {
        // A fingerprint covers the stored hash, so one from before a change of password matches nothing.
        let verified = Mutex::new(self.remove(&user.name).and_then(|old| *old.verified.lock()));
        let rights =
            user.permissions.iter().map(|(vhost, it)| (vhost.clone(), Rights::new(it, &user.name, vhost, None)));
        // Only HTTP and RESP can peek, and neither has a client id.
        let pattern = |vhost, text| Expression::new(text, Values { username: &user.name, vhost, client_id: None });
        let peek_patterns = peek.iter().map(|(vhost, text)| (vhost.clone(), pattern(vhost, text))).collect();
        let account =
            Arc::new(Account { rights: rights.collect(), peek_patterns, verified, user, tags, peek, pass: None });
        self.by_key.extend(account.user.keys.iter().map(|key| (key.id.clone(), account.clone())));
        self.by_name.insert(account.user.name.clone(), account);
    }

    pub(crate) fn remove(&mut self, name: &str) -> Option<Arc<Account>> {
        let account = self.by_name.remove(name)?;
        account.user.keys.iter().for_each(|key| drop(self.by_key.remove(&key.id)));
        Some(account)
    }
}
