//! [`Authorizer`]: something outside the broker that is asked about each right as a client comes to need it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde::Serialize;

use super::rights::Right;
use super::sources::SignInAttempt;

#[async_trait]
pub trait Authorizer: Send + Sync {
    /// It must end in a bounded time. `client` has the name that signing in gave, and no password.
    async fn decide(&self, client: &SignInAttempt<'_>, question: &Question) -> Ruling;
}

/// An authoriser as part of a setting or a grant. It equals only itself.
#[derive(Clone)]
pub struct SharedAuthorizer(pub(crate) Arc<dyn Authorizer>);

impl SharedAuthorizer {
    pub fn new(authorizer: impl Authorizer + 'static) -> Self {
        Self(Arc::new(authorizer))
    }
}

impl PartialEq for SharedAuthorizer {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for SharedAuthorizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an authoriser")
    }
}

/// The authoriser of all sources is only asked about topics. That of a [`super::sources::Grant`] is asked the rest.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub enum Question {
    /// A topic to write, or a filter to read, in the default virtual host. `$queue/<name>` stands for a name.
    Topics {
        right: Right,
        filter: String,
    },
    Vhost {
        vhost: String,
    },
    /// Or a RESP string.
    Queue {
        vhost: String,
        right: Right,
        name: String,
    },
    Exchange {
        vhost: String,
        right: Right,
        name: String,
    },
    /// A routing key to write, or a binding key to read, of a topic exchange.
    RoutingKey {
        vhost: String,
        right: Right,
        exchange: String,
        key: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Decision {
    Allow,
    /// Nothing spoke for or against it. That is not enough for a name or a client event, nor for a stored user.
    AllowByDefault,
    Deny,
    /// It refuses too, but says nothing about the client's rights.
    Unavailable,
}

#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Ruling {
    pub decision: Decision,
    /// How long the connection may go by it.
    pub lasts: Duration,
}

impl Ruling {
    pub fn new(decision: Decision, lasts: Duration) -> Self {
        Self { decision, lasts }
    }
}
