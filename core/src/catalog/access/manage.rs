//! The changes of definitions that concern users, and the making of their keys.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;

use super::password::{PasswordHash, random};
use super::user::{ApiKey, User, UserRecord, check_tags};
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
    /// Its tags stay as they are.
    pub(crate) fn put_user(&mut self, user: User) -> Result<(), DefineError> {
        self.put_tagged_user(user, None)
    }

    pub(crate) fn put_tagged_user(&mut self, mut user: User, tags: Option<&[String]>) -> Result<(), DefineError> {
        let (old, old_tags) = (self.current.user(&user.name), self.current.user_tags(&user.name));
        let tags = tags.unwrap_or(old_tags);
        if old == Some(&user) && old_tags == tags {
            return Ok(());
        }
        user.check()?;
        check_tags(tags)?;
        let vhosts = user.permissions.keys().chain(&user.default_vhost);
        vhosts.into_iter().try_for_each(|vhost| self.check_vhost(vhost))?;
        if old.is_some_and(|old| old.password != user.password) {
            user.keys.retain(|key| key.name.is_some());
        }
        self.changes.push(Change::Put(Definition::User(Box::new(UserRecord { user, tags: tags.into() }))));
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
