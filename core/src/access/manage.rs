//! Making, changing and deleting users and their keys.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;

use super::password::{PasswordHash, random};
use super::user::{ApiKey, User};
use crate::broker::Broker;
use crate::definitions::{Change, DefineError, Definition, Draft};
use crate::model::rights::{Denied, Role};
use crate::model::spec::{SpecError, check_name};
use crate::model::time::Timestamp;

/// A user's keys are part of its record, which must fit in one stored value.
const KEYS_MAX: usize = 100;
const TOKENS_MAX: usize = 50;
const TOKEN_LIFE_MS: u64 = 12 * 3_600_000;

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
    fn new(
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
    pub(crate) fn put_user(&mut self, mut user: User) -> Result<(), DefineError> {
        let old = self.current.user(&user.name);
        if old == Some(&user) {
            return Ok(());
        }
        user.check()?;
        let vhosts = user.permissions.keys().chain(&user.default_vhost);
        vhosts.into_iter().try_for_each(|vhost| self.check_vhost(vhost))?;
        if old.is_some_and(|old| old.password != user.password) {
            user.keys.retain(|key| key.name.is_some());
        }
        self.changes.push(Change::Put(Definition::User(Box::new(user))));
        Ok(())
    }

    /// Once a user exists everyone must sign in, so without an administrator nobody could ever change anything again.
    pub(crate) fn check_keeper(&self) -> Result<(), DefineError> {
        let mut changed = foldhash::HashMap::default();
        for change in &self.changes {
            match change {
                Change::Put(Definition::User(user)) => changed.insert(&user.name, Some(&**user)),
                Change::Remove(Definition::User(user)) => changed.insert(&user.name, None),
                _ => None,
            };
        }
        let unchanged = self.current.users().filter(|user| !changed.contains_key(&user.name));
        let mut users = changed.values().flatten().copied().chain(unchanged).peekable();
        if users.peek().is_none() || users.any(User::is_keeper) { Ok(()) } else { Err(DefineError::NoAdministrator) }
    }

    fn edit_user(
        &mut self,
        name: &str,
        edit: impl Fn(&mut User) -> Result<(), DefineError>,
    ) -> Result<(), DefineError> {
        let mut user = self.current.user(name).cloned().ok_or_else(|| DefineError::NoUser(name.into()))?;
        edit(&mut user)?;
        self.put_user(user)?;
        self.check_keeper()
    }
}

impl Broker {
    /// Makes the user if it is missing, and returns whether it was. `edit` may be called more than once.
    pub async fn set_user(
        &self,
        name: &str,
        edit: impl Fn(&mut User) + Send + Sync + 'static,
    ) -> Result<bool, DefineError> {
        let name = name.to_owned();
        self.administer(move |draft| {
            let old = draft.current.user(&name);
            let mut user = old.cloned().unwrap_or_else(|| User::new(&name, Role::Client));
            edit(&mut user);
            draft.put_user(user)?;
            draft.check_keeper().map(|()| old.is_none())
        })
        .await
    }

    /// As [`Self::set_user`], for one that must exist. Its connections are closed if their rights change.
    pub async fn edit_user(
        &self,
        name: &str,
        edit: impl Fn(&mut User) + Send + Sync + 'static,
    ) -> Result<(), DefineError> {
        let name = name.to_owned();
        self.administer(move |draft| {
            draft.edit_user(&name, |user| {
                edit(user);
                Ok(())
            })
        })
        .await
    }

    /// Makes an administrator unless some user exists, and returns whether it did.
    pub async fn add_first_user(&self, name: &str, password: PasswordHash) -> Result<bool, DefineError> {
        let user = User { password: Some(password), ..User::new(name, Role::Administrator) };
        self.administer(move |draft| match draft.current.has_users() {
            true => Ok(false),
            false => draft.put_user(user.clone()).map(|()| true),
        })
        .await
    }

    /// `false` if there was none.
    pub async fn delete_user(&self, name: &str) -> Result<bool, DefineError> {
        let name = name.to_owned();
        self.administer(move |draft| {
            let Some(user) = draft.current.user(&name) else { return Ok(false) };
            draft.changes.push(Change::Remove(Definition::User(Box::new(User::new(&user.name, user.role)))));
            draft.check_keeper().map(|()| true)
        })
        .await
    }

    pub async fn add_key(&self, new: NewKey) -> Result<Secret, DefineError> {
        check_name(&new.name)?;
        let secret = Secret::new(Some(new.name), self.now(), new.expires_at, new.read_only)?;
        let key = secret.key.clone();
        self.administer(move |draft| {
            if draft.current.users().flat_map(|user| &user.keys).any(|other| other.name == key.name) {
                return Err(SpecError::new("name", "another key has this name").into());
            }
            draft.edit_user(&new.user, |user| {
                user.keys.push(key.clone());
                match user.keys.iter().filter(|key| key.name.is_some()).count() {
                    ..=KEYS_MAX => Ok(()),
                    _ => Err(SpecError::new("user", format_args!("may have at most {KEYS_MAX} keys")).into()),
                }
            })
        })
        .await?;
        Ok(secret)
    }

    /// `false` if there was none.
    pub async fn delete_key(&self, name: &str) -> Result<bool, DefineError> {
        let name = Some(name.to_owned());
        self.administer(move |draft| {
            let mut users = draft.current.users();
            let Some(owner) = users.find(|user| user.keys.iter().any(|key| key.name == name)) else { return Ok(false) };
            let keys = owner.keys.iter().filter(|key| key.name != name).cloned().collect();
            draft.put_user(User { keys, ..owner.clone() }).map(|()| true)
        })
        .await
    }

    /// A key for this handle's own user that lasts twelve hours, or until its password changes. `None` if it has no user.
    pub async fn add_token(&self) -> Result<Option<Secret>, DefineError> {
        let (Some(user), now) = (self.user().cloned(), self.now()) else { return Ok(None) };
        // A token would outlive a key, and might do more.
        if self.key_id().is_some() {
            return Err(Denied::Role(Role::Administrator).into());
        }
        let secret = Secret::new(None, now, Some(now.plus(TOKEN_LIFE_MS)), false)?;
        let token = secret.key.clone();
        let add = move |now_is: &mut User| {
            if now_is.password != user.password {
                return Err(DefineError::NoUser(user.name.clone()));
            }
            let mut over = (now_is.keys.iter().filter(|key| key.name.is_none()).count() + 1).saturating_sub(TOKENS_MAX);
            now_is.keys.retain(|key| {
                let goes = key.name.is_none() && (over > 0 || key.has_expired(now));
                over = over.saturating_sub(goes.into());
                !goes
            });
            now_is.keys.push(token.clone());
            Ok(())
        };
        self.change_own_user(add).await.map(|()| Some(secret))
    }

    /// Ends the token that this handle signed in with, if it did.
    pub async fn delete_own_token(&self) -> Result<(), DefineError> {
        let id = self.key_id().map(String::from);
        self.change_own_user(move |user| {
            user.keys.retain(|key| key.name.is_some() || Some(&key.id) != id.as_ref());
            Ok(())
        })
        .await
    }

    async fn change_own_user(
        &self,
        edit: impl Fn(&mut User) -> Result<(), DefineError> + Send + Sync + 'static,
    ) -> Result<(), DefineError> {
        let Some(name) = self.user().map(|user| user.name.clone()) else { return Ok(()) };
        self.node.change(move |draft| draft.edit_user(&name, &edit)).await
    }

    /// A change that only an administrator may make.
    pub(crate) async fn administer<T: Send + 'static>(
        &self,
        plan: impl Fn(&mut Draft<'_>) -> Result<T, DefineError> + Send + Sync + 'static,
    ) -> Result<T, DefineError> {
        self.check_role(Role::Administrator)?;
        let access = self.access.clone();
        self.node
            .change(move |draft| match access.is_current(draft.current) {
                true => plan(draft),
                // Above all, someone else has made the first user since this one came in without an account.
                false => Err(Denied::Role(Role::Administrator).into()),
            })
            .await
    }
}
