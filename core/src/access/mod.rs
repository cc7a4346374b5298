//! Who may do what. Every permission is enforced here, whichever protocol asks.
//!
//! A [`Broker`] handle acts for someone, and so does each [`crate::Client`] that it makes. The handle that
//! [`Broker::start`] gives is the broker's own, and may do anything. An adapter is given a stranger's
//! ([`Broker::at_door`]), which may do nothing, and trades it for a user's with [`Broker::sign_in`].
//!
//! What sets up a later flow of messages (a binding, a topic filter, a dead-letter target, a trigger, a will) needs the
//! rights that sending or reading those messages would. After that the flow is the broker's own.

mod accounts;
mod attempts;
mod checks;
mod manage;
mod password;
mod rights;
mod sign_in;
mod user;

use std::sync::Arc;

pub use crate::model::rights::{Denied, Right, Role};
pub(crate) use accounts::{Account, Accounts};
pub use checks::REPLY_QUEUE_PREFIX;
pub use manage::{NewKey, Secret};
pub use password::PasswordHash;
pub use sign_in::{Anonymous, Credentials, Door, SignInError, is_local_host};
pub use user::{ApiKey, KeyPermission, Permission, TopicPermission, User};

use crate::broker::Broker;
use crate::definitions::Definitions;
use crate::model::identity::DEFAULT_VHOST;
use rights::Rights;

/// Whom a handle acts for.
#[derive(Clone)]
pub(crate) enum Access {
    /// The broker itself.
    Own,
    Stranger(Arc<Door>),
    /// Someone who came in while no user existed.
    Anonymous,
    User(Arc<Principal>),
}

/// A user, as it was when it signed in.
pub(crate) struct Principal {
    account: Arc<Account>,
    /// The API key that it signed in with.
    key: Option<String>,
    is_read_only: bool,
    /// A connection's virtual host, and its rights there if they depend on its client id.
    entered: Option<(String, Option<Rights>)>,
}

impl Principal {
    fn of(account: &Arc<Account>, key: Option<&ApiKey>) -> Self {
        let is_read_only = key.is_some_and(|key| key.read_only);
        Self { account: account.clone(), key: key.map(|key| key.id.clone()), is_read_only, entered: None }
    }

    fn role(&self) -> Role {
        self.account.user.role.min(if self.is_read_only { Role::Viewer } else { Role::Administrator })
    }

    fn rights(&self, vhost: &str) -> Option<&Rights> {
        match &self.entered {
            _ if self.is_read_only => None,
            Some((entered, _)) if entered != vhost => None,
            Some((_, Some(own))) => Some(own),
            _ => self.account.rights.get(vhost),
        }
    }
}

impl Access {
    fn role(&self) -> Option<Role> {
        match self {
            Self::Own | Self::Anonymous => Some(Role::Administrator),
            Self::Stranger(_) => None,
            Self::User(principal) => Some(principal.role()),
        }
    }

    pub(crate) fn is_unlimited(&self) -> bool {
        self.role() == Some(Role::Administrator)
    }

    pub(crate) fn user(&self) -> Option<&User> {
        if let Self::User(principal) = self { Some(&principal.account.user) } else { None }
    }

    /// Whether signing in again would give the same rights. A connection for which it would not is closed.
    pub(crate) fn is_current(&self, definitions: &Definitions) -> bool {
        let principal = match self {
            Self::Own | Self::Stranger(_) => return true,
            Self::Anonymous => return !definitions.has_users(),
            Self::User(principal) => principal,
        };
        let then = &principal.account.user;
        let Some(now) = definitions.user(&then.name) else { return false };
        let same_rights = || match &principal.entered {
            Some((vhost, _)) => now.permissions.get(vhost) == then.permissions.get(vhost),
            None => now.permissions == then.permissions,
        };
        let has_key = principal.key.as_ref().is_none_or(|id| now.keys.iter().any(|key| key.id == *id));
        now.role == then.role && has_key && (self.is_unlimited() || same_rights())
    }
}

impl Broker {
    pub(crate) fn acting_as(&self, access: Access) -> Self {
        Self { node: self.node.clone(), access }
    }

    /// For the broker's own bookkeeping on a user's behalf.
    pub(crate) fn own(&self) -> Self {
        self.acting_as(Access::Own)
    }

    /// For what a connection left to be done later, with the rights that its user has by then.
    pub(crate) fn on_behalf_of(&self, username: Option<&str>, vhost: &str, client_id: &str) -> Option<Self> {
        let access = {
            let definitions = self.definitions();
            match definitions.has_users() {
                true => Access::User(Arc::new(Principal::of(definitions.accounts().named(username?)?, None))),
                false => Access::Anonymous,
            }
        };
        self.acting_as(access).enter(vhost, Some(client_id)).ok()
    }

    /// `None` for a stranger.
    pub fn role(&self) -> Option<Role> {
        self.access.role()
    }

    /// The user that this handle acts for, which is none while none exists.
    pub fn user(&self) -> Option<&User> {
        self.access.user()
    }

    /// The id of the API key or token that it signed in with.
    pub fn key_id(&self) -> Option<&str> {
        if let Access::User(principal) = &self.access { principal.key.as_deref() } else { None }
    }

    /// For protocols that name no virtual host.
    pub fn default_vhost(&self) -> &str {
        self.user().and_then(|user| user.default_vhost.as_deref()).unwrap_or(DEFAULT_VHOST)
    }

    /// The handle for a connection to one virtual host. `client_id` is what `${clientid}` stands for.
    pub fn enter(&self, vhost: &str, client_id: Option<&str>) -> Result<Self, Denied> {
        let exists = self.definitions().has_vhost(vhost);
        self.access.require(Denied::Vhost, vhost, vhost.as_bytes(), |_| exists)?;
        let Access::User(principal) = &self.access else { return Ok(self.clone()) };
        let user = &principal.account.user;
        let permission = user.permissions.get(vhost).filter(|permission| permission.names_the_client());
        let own = permission.map(|permission| Rights::new(permission, &user.name, vhost, client_id));
        let (account, key, entered) = (principal.account.clone(), principal.key.clone(), Some((vhost.into(), own)));
        Ok(self.acting_as(Access::User(Arc::new(Principal { account, key, entered, ..**principal }))))
    }
}
