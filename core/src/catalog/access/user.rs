//! [`User`]: an account with its permissions and keys, as it is stored.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::password::PasswordHash;
use super::rights;
use crate::model::identity::DEFAULT_VHOST;
use crate::model::rights::Role;
use crate::model::spec::{SpecError, check_name};
use crate::model::time::Timestamp;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct User {
    pub name: String,
    pub role: Role,
    /// Without one it signs in only by certificate or API key.
    pub password: Option<PasswordHash>,
    /// For protocols that name none, in place of `/`.
    pub default_vhost: Option<String>,
    /// By virtual host.
    pub permissions: BTreeMap<String, Permission>,
    pub keys: Vec<ApiKey>,
}

/// Lets a client see all that is defined in the virtual hosts where it has a permission. RabbitMQ's `policymaker`
/// includes it.
const MANAGEMENT_TAGS: [&str; 2] = ["management", "policymaker"];
const TAGS_MAX: usize = 64;

/// A user as it is stored, with what [`User`] has no field for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct UserRecord {
    #[serde(flatten)]
    pub user: User,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tags: Vec<String>,
    /// By virtual host, the names whose messages it may look at but not take, as a [`Permission`] has them. An entry
    /// counts only beside a permission there.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub peek: BTreeMap<String, String>,
}

impl UserRecord {
    pub(crate) fn check(&self) -> Result<(), SpecError> {
        self.user.check()?;
        check_tags(&self.tags)?;
        self.check_peek()
    }

    /// Whether its patterns for peeking are valid.
    pub fn check_peek(&self) -> Result<(), SpecError> {
        self.peek.values().try_for_each(|text| rights::check_expression("peek", text))
    }
}

impl From<User> for UserRecord {
    fn from(user: User) -> Self {
        Self { user, tags: Vec::new(), peek: BTreeMap::new() }
    }
}

/// Whether a user may have these tags.
pub fn check_tags(tags: &[String]) -> Result<(), SpecError> {
    let fits = tags.len() <= TAGS_MAX && tags.iter().all(|tag| check_name(tag).is_ok());
    fits.then_some(()).ok_or_else(|| SpecError::new("tags", "must be at most 64, of 1 to 255 bytes each"))
}

pub(super) fn has_management_tag(tags: &[String]) -> bool {
    tags.iter().any(|tag| MANAGEMENT_TAGS.contains(&tag.as_str()))
}

/// The three are regular expressions, sought in the names of queues, exchanges and strings. An empty one matches none.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Permission {
    pub configure: String,
    pub write: String,
    pub read: String,
    /// Without it, a right on the exchange `amq.topic` is that right on every topic.
    pub topics: Option<TopicPermission>,
    /// Narrows what may be done with an exchange, by its name.
    pub routing_keys: BTreeMap<String, KeyPermission>,
}

/// Topic filters. One that follows [`Self::DENY`] refuses all that could match it, whatever the others allow.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TopicPermission {
    pub write: Vec<String>,
    pub read: Vec<String>,
}

impl TopicPermission {
    /// No filter can start with it.
    pub const DENY: &str = "#deny ";
}

/// Regular expressions, for the routing key of a publish and for the key of a binding.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct KeyPermission {
    pub write: String,
    pub read: String,
}

/// Signs in as its user, with the id as the name and a secret as the password.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ApiKey {
    pub id: String,
    /// `None` for a token, which stands for one sign-in to the dashboard.
    pub name: Option<String>,
    pub(super) secret: PasswordHash,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
    /// It is at most a viewer, and has none of its user's permissions.
    pub read_only: bool,
}

impl ApiKey {
    pub fn has_expired(&self, now: Timestamp) -> bool {
        self.expires_at.is_some_and(|at| at <= now)
    }
}

impl User {
    pub fn new(name: &str, role: Role) -> Self {
        Self { name: name.into(), role, ..Self::default() }
    }

    /// The virtual host for protocols that name none: the user's own default, or else `/`. A client that has a
    /// permission in only one gets that one, since it could connect to no other.
    pub fn home_vhost(&self) -> &str {
        let only = self.permissions.keys().next().filter(|_| self.role == Role::Client && self.permissions.len() == 1);
        self.default_vhost.as_ref().or(only).map_or(DEFAULT_VHOST, String::as_str)
    }

    /// A second permission must not move a client's devices away from the virtual host of its first.
    pub(super) fn keep_home_of(&mut self, old: &Self) {
        let home = old.home_vhost();
        let is_unchosen = old.default_vhost.is_none() && self.default_vhost.is_none();
        if is_unchosen && home != self.home_vhost() && home != DEFAULT_VHOST && self.permissions.contains_key(home) {
            self.default_vhost = Some(home.into());
        }
    }

    /// Whether the user is an administrator with a password, who could let the others back in.
    pub(crate) fn can_administer(&self) -> bool {
        self.role == Role::Administrator && self.password.is_some()
    }

    pub(crate) fn check(&self) -> Result<(), SpecError> {
        check_name(&self.name)?;
        if self.name.contains(|c: char| c == ':' || c.is_control()) {
            // HTTP's Basic scheme ends a name at its first colon.
            return Err(SpecError::new("name", "cannot hold a colon or a control character"));
        }
        self.permissions.values().try_for_each(rights::check)
    }
}
