//! [`Users`]: making, changing and deleting users, their keys, and bans.

use super::administer;
use crate::catalog::access::{Access, Ban, NewKey, PasswordHash, Secret, User, UserRecord};
use crate::catalog::definitions::{Change, DefineError, Definition};
use crate::model::rights::{Denied, Role};
use crate::model::spec::{SpecError, check_name};
use crate::runtime::services::Services;

/// A user's keys are part of its record, which must fit in one stored value.
const KEYS_MAX: usize = 100;
const TOKENS_MAX: usize = 50;
const TOKEN_LIFE_MS: u64 = 12 * 3_600_000;

/// Works on users and their keys, with the rights of a [`crate::Broker`] handle.
#[derive(Clone, Copy)]
pub struct Users<'a> {
    services: &'a Services,
    access: &'a Access,
}

impl<'a> Users<'a> {
    pub(crate) fn new(services: &'a Services, access: &'a Access) -> Self {
        Self { services, access }
    }

    /// Makes the user if it is missing, and returns whether it was. `edit` may be called more than once.
    pub async fn set(self, name: &str, edit: impl Fn(&mut User) + Send + Sync + 'static) -> Result<bool, DefineError> {
        self.set_with_tags(name, None, edit).await
    }

    /// As [`Self::set`], and replaces the user's tags if any are given. They do not change its role.
    pub async fn set_with_tags(
        self,
        name: &str,
        tags: Option<Vec<String>>,
        edit: impl Fn(&mut User) + Send + Sync + 'static,
    ) -> Result<bool, DefineError> {
        let edit = move |record: &mut UserRecord, _| {
            edit(&mut record.user);
            tags.iter().for_each(|tags| record.tags.clone_from(tags));
            Ok(())
        };
        self.set_record(name, edit).await
    }

    /// As [`Self::set`], on all that is stored of the user. `edit` is told whether the user is new, and may refuse: it
    /// sees the record that the change would replace, so it can tell that someone else has changed it meanwhile.
    pub async fn set_record(
        self,
        name: &str,
        edit: impl Fn(&mut UserRecord, bool) -> Result<(), DefineError> + Send + Sync + 'static,
    ) -> Result<bool, DefineError> {
        let name = name.to_owned();
        administer(self.services, self.access, move |draft| {
            let old = draft.current.user_record(&name);
            let (is_new, mut record) = (old.is_none(), old.unwrap_or_else(|| User::new(&name, Role::Client).into()));
            edit(&mut record, is_new)?;
            draft.put_user_record(record)?;
            draft.check_an_administrator_remains().map(|()| is_new)
        })
        .await
    }

    /// As [`Self::set`], for one that must exist. Its connections are closed if their rights change.
    pub async fn edit(self, name: &str, edit: impl Fn(&mut User) + Send + Sync + 'static) -> Result<(), DefineError> {
        let name = name.to_owned();
        administer(self.services, self.access, move |draft| {
            draft.edit_user(&name, |user| {
                edit(user);
                Ok(())
            })
        })
        .await
    }

    /// Makes an administrator unless some user exists, and returns whether it did.
    pub async fn add_first(self, name: &str, password: PasswordHash) -> Result<bool, DefineError> {
        let user = User { password: Some(password), ..User::new(name, Role::Administrator) };
        administer(self.services, self.access, move |draft| match draft.current.has_users() {
            true => Ok(false),
            false => draft.put_user(user.clone()).map(|()| true),
        })
        .await
    }

    /// `false` if there was none.
    pub async fn delete(self, name: &str) -> Result<bool, DefineError> {
        self.remove(name, true).await
    }

    /// As [`Self::delete`], and refuses if everyone could then get in without signing in.
    pub async fn delete_unless_last(self, name: &str) -> Result<bool, DefineError> {
        self.remove(name, false).await
    }

    async fn remove(self, name: &str, may_open: bool) -> Result<bool, DefineError> {
        let name = name.to_owned();
        administer(self.services, self.access, move |draft| {
            let Some(user) = draft.current.user(&name) else { return Ok(false) };
            if !may_open && draft.current.has_one_way_in() {
                return Err(SpecError::new("user", "is the last one, without which nobody has to sign in").into());
            }
            draft.changes.push(Change::Remove(Definition::User(Box::new(User::new(&user.name, user.role).into()))));
            draft.check_an_administrator_remains().map(|()| true)
        })
        .await
    }

    pub async fn add_key(self, new: NewKey) -> Result<Secret, DefineError> {
        check_name(&new.name)?;
        let secret = Secret::new(Some(new.name), self.services.local.now(), new.expires_at, new.read_only)?;
        let key = secret.key.clone();
        administer(self.services, self.access, move |draft| {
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
    pub async fn delete_key(self, name: &str) -> Result<bool, DefineError> {
        let name = Some(name.to_owned());
        administer(self.services, self.access, move |draft| {
            let mut users = draft.current.users();
            let Some(owner) = users.find(|user| user.keys.iter().any(|key| key.name == name)) else { return Ok(false) };
            let keys = owner.keys.iter().filter(|key| key.name != name).cloned().collect();
            draft.put_user(User { keys, ..owner.clone() }).map(|()| true)
        })
        .await
    }

    /// A key for this handle's own user that lasts twelve hours, or until its password changes. `None` if it has no user.
    pub async fn add_token(self) -> Result<Option<Secret>, DefineError> {
        let (Some(user), now) = (self.access.user().cloned(), self.services.local.now()) else { return Ok(None) };
        // A token would outlive a key or a source's word, and might do more.
        if self.access.key_id().is_some() || self.access.is_from_outside() {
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
    pub async fn delete_own_token(self) -> Result<(), DefineError> {
        let id = self.access.key_id().map(String::from);
        self.change_own_user(move |user| {
            user.keys.retain(|key| key.name.is_some() || Some(&key.id) != id.as_ref());
            Ok(())
        })
        .await
    }

    /// Closes the connections that it concerns, on every node.
    pub async fn ban(self, ban: Ban) -> Result<(), DefineError> {
        let now = self.services.local.now();
        administer(self.services, self.access, move |draft| draft.put_ban(&ban, now)).await
    }

    /// Returns how many there were.
    pub async fn lift_bans(
        self,
        goes: impl Fn(&Ban) -> bool + Clone + Send + Sync + 'static,
    ) -> Result<usize, DefineError> {
        let (mut lifted, most) = (0, self.services.catalog.read().bans().count());
        loop {
            let goes = goes.clone();
            let more = administer(self.services, self.access, move |draft| Ok(draft.remove_bans(&goes))).await?;
            lifted += more;
            if more == 0 || lifted >= most {
                return Ok(lifted);
            }
        }
    }

    async fn change_own_user(
        self,
        edit: impl Fn(&mut User) -> Result<(), DefineError> + Send + Sync + 'static,
    ) -> Result<(), DefineError> {
        let stored = self.access.user().filter(|_| !self.access.is_from_outside());
        let Some(name) = stored.map(|user| user.name.clone()) else { return Ok(()) };
        self.services.catalog.change(move |draft| draft.edit_user(&name, &edit)).await
    }
}
