//! The words in which permissions are granted and refused: [`Right`], [`Role`] and [`Denied`].

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Right {
    /// To make, change and delete.
    Configure,
    /// To send to, and to bind to.
    Write,
    /// To receive from, look into, purge, and bind from.
    Read,
}

impl fmt::Display for Right {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Configure => "configure",
            Self::Write => "write",
            Self::Read => "read",
        })
    }
}

/// What was lacking. The log has the names, which may be of things that the asker did not name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Denied {
    #[error("no {0} permission on the queue")]
    Queue(Right),
    #[error("no {0} permission on the exchange")]
    Exchange(Right),
    #[error("no {0} permission on the topic")]
    Topic(Right),
    #[error("no {0} permission on the key")]
    String(Right),
    #[error("no permission in the virtual host")]
    Vhost,
    #[error("the session is another user's")]
    Session,
    #[error("this needs the role {0}")]
    Role(Role),
}

/// What a user may do broker-wide, on top of its permissions. Each includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    #[default]
    Client,
    /// Sees what exists and its figures, in every virtual host. Bodies need the read permission.
    Viewer,
    Administrator,
}

impl Role {
    pub const ALL: [Self; 3] = [Self::Client, Self::Viewer, Self::Administrator];

    pub fn name(self) -> &'static str {
        match self {
            Self::Client => "client",
            Self::Viewer => "viewer",
            Self::Administrator => "administrator",
        }
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|role| role.name() == name)
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
