//! Who may do what. Every permission is enforced here, whichever protocol asks.
//!
//! A broker handle acts for someone, and so does each client that it makes: that is its [`Access`]. The handle that
//! starting the broker gives is the broker's own, and may do anything. An adapter is given an unauthenticated one, which
//! may do nothing, and trades it for a user's by signing in.
//!
//! What sets up a later flow of messages (a binding, a topic filter, a dead-letter target, a trigger, a will) needs the
//! rights that sending or reading those messages would. After that the flow is the broker's own.

mod accounts;
mod attempts;
mod bans;
mod checks;
mod foreign_hash;
mod granted;
mod inquiry;
mod manage;
mod outside;
mod password;
mod peek;
mod rights;
mod sign_in;
mod standing;
mod user;

use std::sync::Arc;

use parking_lot::Mutex;

pub(crate) use accounts::{Account, Accounts};
pub(crate) use bans::Bans;
pub use bans::{Ban, BanKind};
pub use checks::REPLY_QUEUE_PREFIX;
pub use manage::{NewKey, Secret};
pub use password::PasswordHash;
pub(crate) use sign_in::Authenticator;
pub use sign_in::{Anonymous, Credentials, ListenerInfo, SignInError, SignInRefusal, is_local_host};
pub use user::{ApiKey, KeyPermission, Permission, TopicPermission, User, UserRecord, check_tags};

use super::definitions::Definitions;
use crate::model::identity::Identity;
use crate::model::ids::ClientId;
use crate::model::message::Protocol;
use crate::model::rights::{Denied, Role};
use crate::model::time::Timestamp;
use inquiry::Asking;
use rights::Rights;
use standing::Standing;

/// Whom a handle acts for.
#[derive(Clone)]
pub(crate) enum Access {
    /// The broker itself.
    Own,
    Unauthenticated(Arc<ListenerInfo>),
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
    asking: Asking,
    /// The open clients that act for it, which are mostly one.
    clients: Mutex<Vec<ClientId>>,
}

impl Principal {
    fn of(account: &Arc<Account>, key: Option<&ApiKey>) -> Self {
        let is_read_only = key.is_some_and(|key| key.read_only);
        Self {
            account: account.clone(),
            key: key.map(|key| key.id.clone()),
            is_read_only,
            entered: None,
            asking: Asking::Nobody,
            clients: Mutex::default(),
        }
    }

    fn role(&self) -> Role {
        self.account.user.role.min(if self.is_read_only { Role::Viewer } else { Role::Administrator })
    }

    fn rights(&self, vhost: &str) -> Option<&Rights> {
        match &self.entered {
            _ if self.is_read_only => None,
            Some((entered, _)) if entered != vhost => None,
            Some((_, Some(own))) => Some(own),
            _ if self.account.pass.as_ref().is_some_and(|pass| pass.authorizer().is_some()) => Some(&Rights::Asked),
            _ => self.account.rights.get(vhost),
        }
    }

    fn standing<'a>(&'a self, vhost: &'a str) -> Option<Standing<'a>> {
        Standing::new(self.rights(vhost)?, vhost, &self.asking)
    }
}

impl Access {
    pub(crate) fn role(&self) -> Option<Role> {
        match self {
            Self::Own | Self::Anonymous => Some(Role::Administrator),
            Self::Unauthenticated(_) => None,
            Self::User(principal) => Some(principal.role()),
        }
    }

    pub(crate) fn is_unlimited(&self) -> bool {
        self.role() == Some(Role::Administrator)
    }

    pub(crate) fn user(&self) -> Option<&User> {
        if let Self::User(principal) = self { Some(&principal.account.user) } else { None }
    }

    pub(crate) fn has_management_tag(&self) -> bool {
        matches!(self, Self::User(principal) if user::has_management_tag(&principal.account.tags))
    }

    /// The id of the API key or token that the holder signed in with.
    pub(crate) fn key_id(&self) -> Option<&str> {
        if let Self::User(principal) = self { principal.key.as_deref() } else { None }
    }

    /// Whether a source of sign-ins vouches for the holder.
    pub(crate) fn is_from_outside(&self) -> bool {
        matches!(self, Self::User(principal) if principal.account.pass.is_some())
    }

    pub(crate) fn has_expired(&self, now: Timestamp) -> bool {
        matches!(self, Self::User(principal) if principal.account.pass.as_ref().is_some_and(|it| it.has_expired(now)))
    }

    /// For what a connection left to be done later, with the rights that its user has by then. A source of sign-ins
    /// cannot be asked again, so for its users the check that was made when they connected stands. So do an authoriser's answers.
    pub(crate) fn on_behalf_of(
        definitions: &Definitions,
        username: Option<&str>,
        vhost: &str,
        client_id: &str,
    ) -> Option<Self> {
        let access = match username.and_then(|name| definitions.accounts().named(name)) {
            _ if definitions.is_open() => Self::Anonymous,
            Some(account) => {
                let asking = definitions.sign_in_sources().authorizer().map_or(Asking::Nobody, |_| Asking::Earlier);
                Self::User(Arc::new(Principal { asking, ..Principal::of(account, None) }))
            }
            None => definitions.may_sign_in(username?).then_some(Self::Own)?,
        };
        access.enter(definitions.has_vhost(vhost), vhost, Some(client_id)).ok()
    }

    /// The access of a connection to one virtual host. `client_id` is what `${clientid}` stands for.
    pub(crate) fn enter(&self, exists: bool, vhost: &str, client_id: Option<&str>) -> Result<Self, Denied> {
        self.require(Denied::Vhost, vhost, vhost.as_bytes(), |_| exists)?;
        let Self::User(principal) = self else { return Ok(self.clone()) };
        let user = &principal.account.user;
        let permission = user.permissions.get(vhost).filter(|permission| permission.names_the_client());
        let own = permission.map(|permission| Rights::new(permission, &user.name, vhost, client_id));
        Ok(Self::User(Arc::new(Principal {
            account: principal.account.clone(),
            key: principal.key.clone(),
            is_read_only: principal.is_read_only,
            entered: Some((vhost.into(), own)),
            asking: principal.asking.clone(),
            clients: Mutex::default(),
        })))
    }

    pub(crate) fn add_client(&self, client: ClientId) {
        if let Self::User(principal) = self {
            principal.clients.lock().push(client);
        }
    }

    pub(crate) fn remove_client(&self, client: ClientId) {
        if let Self::User(principal) = self {
            principal.clients.lock().retain(|open| *open != client);
        }
    }

    /// Over HTTP an administrator is never banned, since someone must be able to lift a ban.
    pub(crate) fn is_banned(&self, definitions: &Definitions, identity: &Identity, now: Timestamp) -> bool {
        let is_exempt = match self {
            Self::Own | Self::Unauthenticated(_) => true,
            _ => identity.protocol == Protocol::Http && self.is_unlimited() && !self.is_from_outside(),
        };
        let username = self.user().map(|user| &user.name).or(identity.username.as_ref()).map_or("", String::as_str);
        // In the other protocols a name is only a label.
        let client_id =
            identity.name.as_deref().filter(|_| matches!(identity.protocol, Protocol::Mqtt | Protocol::Amqp));
        let peer = identity.peer.map(|peer| peer.ip());
        !is_exempt && definitions.ban_list().keep_out(client_id.unwrap_or_default(), username, peer, now)
    }

    /// Whether signing in again would give the same rights. A connection for which it would not is closed.
    pub(crate) fn is_current(&self, definitions: &Definitions) -> bool {
        let principal = match self {
            Self::Own | Self::Unauthenticated(_) => return true,
            Self::Anonymous => return definitions.is_open(),
            Self::User(principal) => principal,
        };
        let then = &principal.account.user;
        if self.is_from_outside() {
            return definitions.user(&then.name).is_none();
        }
        let Some(now) = definitions.user(&then.name) else { return false };
        let peek = |vhost: &str| definitions.peek_pattern(&then.name, vhost);
        let is_same_in = |vhost: &String| {
            now.permissions.get(vhost) == then.permissions.get(vhost)
                && peek(vhost) == principal.account.peek.get(vhost).map(String::as_str)
        };
        let same_rights = || match &principal.entered {
            Some((vhost, _)) => is_same_in(vhost),
            None => now.permissions.keys().chain(then.permissions.keys()).all(is_same_in),
        };
        let has_key = principal.key.as_ref().is_none_or(|id| now.keys.iter().any(|key| key.id == *id));
        let keeps_tag = !self.has_management_tag() || user::has_management_tag(definitions.user_tags(&then.name));
        now.role == then.role && keeps_tag && has_key && (self.is_unlimited() || same_rights())
    }
}
