//! The changes of definitions that concern users, and the making of their keys.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;

use super::password::{PasswordHash, random};
use super::user::{ApiKey, User, UserRecord};
use crate::catalog::definitions::{Change, DefineError, Definition, Draft};
use crate::model::spec::SpecError;
use crate::model::time::Timestamp;

#[derive(Clone, Debug)]
pub struct NewKey {
    /// No other key may have it.
    pub name: String,
    pub user: String,
    pub expires_at: Option<Timestamp>,
    pub read_only: bool,
}

/// A key that has just been made, with the secret that can be shown only now.
pub struct Secret {
    pub key: ApiKey,
    pub secret: String,
}

impl Secret {
    pub(crate) fn new(
        name: Option<String>,
        now: Timestamp,
        expires_at: Option<Timestamp>,
        read_only: bool,
    ) -> Result<Self, SpecError> {
        let id = format!("{:016x}", u64::from_be_bytes(random()?));
        let secret = BASE64_URL_SAFE_NO_PAD.encode(random::<32>()?);
        let key =
            ApiKey { id, name, secret: PasswordHash::of_random(&secret)?, created_at: now, expires_at, read_only };
        Ok(Self { key, secret })
    }

    /// Both as one word.
    pub fn token(&self) -> String {
        format!("{}.{}", self.key.id, self.secret)
    }
}

impl Draft<'_> {
    /// The rest of its record stays as it is.
    pub(crate) fn put_user(&mut self, user: User) -> Result<(), DefineError> {
        self.put_user_record(self.record_with(user))
    }

    /// The record that the user has, or would get, with these fields.
    pub(crate) fn record_with(&self, user: User) -> UserRecord {
        match self.current.user_record(&user.name) {
            Some(record) => UserRecord { user, ..record },
            None => user.into(),
        }
    }

    pub(crate) fn put_user_record(&mut self, mut record: UserRecord) -> Result<(), DefineError> {
        record.peek.retain(|vhost, text| !text.is_empty() && record.user.permissions.contains_key(vhost));
        let old = self.current.user_record(&record.user.name);
        old.iter().for_each(|old| record.user.keep_home_of(&old.user));
        if old.as_ref() == Some(&record) {
            return Ok(());
        }
        record.check()?;
        let user = &mut record.user;
        user.permissions.keys().chain(&user.default_vhost).try_for_each(|vhost| self.check_vhost(vhost))?;
        if old.is_some_and(|old| old.user.password != user.password) {
            user.keys.retain(|key| key.name.is_some());
        }
        self.changes.push(Change::Put(Definition::User(Box::new(record))));
        Ok(())
    }

    /// Once a user exists everyone must sign in, so without an administrator nobody could ever change anything again.
    pub(crate) fn check_an_administrator_remains(&self) -> Result<(), DefineError> {
        let mut changed = foldhash::HashMap::default();
        for change in &self.changes {
            match change {
                Change::Put(Definition::User(record)) => changed.insert(&record.user.name, Some(&record.user)),
                Change::Remove(Definition::User(record)) => changed.insert(&record.user.name, None),
                _ => None,
            };
        }
        // `wanted` comes first, since an import of a fleet checks this at each of its steps.
        let remains = |wanted: fn(&User) -> bool| {
            changed.values().flatten().any(|user| wanted(user))
                || self.current.users().any(|user| wanted(user) && !changed.contains_key(&user.name))
        };
        if !remains(|_| true) || remains(User::can_administer) { Ok(()) } else { Err(DefineError::NoAdministrator) }
    }

    pub(crate) fn edit_user(
        &mut self,
        name: &str,
        edit: impl Fn(&mut User) -> Result<(), DefineError>,
    ) -> Result<(), DefineError> {
        let mut user = self.current.user(name).cloned().ok_or_else(|| DefineError::NoUser(name.into()))?;
        edit(&mut user)?;
        self.put_user(user)?;
        self.check_an_administrator_remains()
    }
}
