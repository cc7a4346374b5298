//! [`SignInSource`]: something outside the broker that vouches for clients, and what it may say of one.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use async_trait::async_trait;

use super::authorizer::SharedAuthorizer;
use super::rights::{Right, Role};
use super::time::Timestamp;

#[async_trait]
pub trait SignInSource: Send + Sync {
    /// For operators. It holds no secret.
    fn describe(&self) -> SourceInfo;

    /// It must end in a bounded time.
    async fn decide(&self, attempt: &SignInAttempt<'_>) -> Verdict;
}

#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct SourceInfo {
    pub mechanism: String,
    pub detail: String,
    /// Why it lets nobody in, if it does not.
    pub problem: Option<String>,
}

impl SourceInfo {
    pub fn new(mechanism: &str, detail: &str, problem: Option<String>) -> Self {
        Self { mechanism: mechanism.into(), detail: detail.into(), problem }
    }
}

/// The sources that are asked, in order, about a name that is no stored user's. With any, everyone must sign in.
#[derive(Clone, Default)]
pub struct SignInSources {
    sources: Arc<[Arc<dyn SignInSource>]>,
    authorizer: Option<SharedAuthorizer>,
}

impl SignInSources {
    pub fn iter(&self) -> impl Iterator<Item = &dyn SignInSource> {
        self.sources.iter().map(|source| &**source)
    }

    pub fn is_empty(&self) -> bool {
        self.sources.is_empty()
    }

    /// It is asked about the topics that a client's own rules neither allow nor deny.
    pub fn with_authorizer(self, authorizer: Option<SharedAuthorizer>) -> Self {
        Self { authorizer, ..self }
    }

    pub(crate) fn authorizer(&self) -> Option<&SharedAuthorizer> {
        self.authorizer.as_ref()
    }
}

impl FromIterator<Arc<dyn SignInSource>> for SignInSources {
    fn from_iter<T: IntoIterator<Item = Arc<dyn SignInSource>>>(sources: T) -> Self {
        Self { sources: sources.into_iter().collect(), authorizer: None }
    }
}

impl fmt::Debug for SignInSources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter().map(SignInSource::describe)).finish()
    }
}

impl PartialEq for SignInSources {
    fn eq(&self, other: &Self) -> bool {
        self.authorizer == other.authorizer
            && self.sources.len() == other.sources.len()
            && self.sources.iter().zip(&*other.sources).all(|(one, other)| Arc::ptr_eq(one, other))
    }
}

/// All but the address and the time is the client's own word. What it left out is empty.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct SignInAttempt<'a> {
    pub username: &'a str,
    pub password: &'a [u8],
    pub client_id: &'a str,
    pub peer: SocketAddr,
    pub now: Timestamp,
}

#[non_exhaustive]
pub enum Verdict {
    Admit(OutsideUser),
    /// No later source is asked.
    Refuse(Objection),
    /// The next source is asked. The objection is the reason for refusing, if none admits.
    Pass(Option<Objection>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Objection {
    /// No source knew the client.
    Unknown,
    Denied,
    /// It is too long, or no key of the source's has signed it.
    BadToken,
    /// Or not valid yet.
    Expired,
    WrongClaim,
    /// The rights that were given cannot be read.
    BadRules,
    /// The name is too long, has a control character, or is a stored user's.
    BadName,
    /// The service failed, took too long, or answered nonsense.
    Unavailable,
    NotInForce,
}

impl Objection {
    pub fn name(self) -> &'static str {
        match self {
            Self::Unknown => "unknown",
            Self::Denied => "denied",
            Self::BadToken => "bad_token",
            Self::Expired => "expired",
            Self::WrongClaim => "wrong_claim",
            Self::BadRules => "bad_rules",
            Self::BadName => "bad_name",
            Self::Unavailable => "unavailable",
            Self::NotInForce => "not_in_force",
        }
    }
}

/// Someone whom a source vouches for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OutsideUser {
    pub name: String,
    pub role: Role,
    pub tags: Vec<String>,
    pub grant: Grant,
    /// Its connections are closed then.
    pub expires_at: Option<Timestamp>,
}

impl OutsideUser {
    pub fn new(name: &str, grant: Grant, expires_at: Option<Timestamp>) -> Self {
        Self { name: name.into(), role: Role::Client, tags: Vec::new(), grant, expires_at }
    }
}

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Grant {
    /// All that a client can do in the default virtual host.
    Everything,
    /// In the default virtual host. The first rule that applies decides, and without one the authoriser does, or the answer is no.
    Topics(Vec<TopicRule>),
    Scopes(Vec<Scope>),
    /// Whatever this allows, in any virtual host.
    Asked(SharedAuthorizer),
}

/// A rule whose filter starts with `$queue/` also applies to the queues, exchanges and strings that the rest names.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct TopicRule {
    pub allows: bool,
    pub on_write: bool,
    pub on_read: bool,
    /// It may hold `${clientid}` and `${username}`.
    pub filter: String,
    /// It applies to this very filter, and not to the topics that the filter matches.
    pub is_literal: bool,
}

/// A right on the names and routing keys that match, in the virtual hosts that do.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Scope {
    pub right: Right,
    pub vhost: Glob,
    pub name: Glob,
    pub routing_key: Glob,
}

impl Scope {
    pub fn new(right: Right, [vhost, name, routing_key]: [Glob; 3]) -> Self {
        Self { right, vhost, name, routing_key }
    }
}

/// Pieces of text, with any text between each two. In a scope, `{vhost}` stands for the virtual host.
#[derive(Clone, Debug, PartialEq)]
pub struct Glob(pub(crate) Vec<String>);

impl FromIterator<String> for Glob {
    fn from_iter<T: IntoIterator<Item = String>>(pieces: T) -> Self {
        Self(pieces.into_iter().collect())
    }
}

impl Glob {
    pub(crate) fn matches_all(&self) -> bool {
        self.0.len() > 1 && self.0.iter().all(String::is_empty)
    }

    pub(crate) fn matches(&self, text: &[u8]) -> bool {
        let text = String::from_utf8_lossy(text);
        match self.0.as_slice() {
            [] => false,
            [whole] => *whole == text,
            [first, between @ .., last] => {
                let inside = text.strip_prefix(first.as_str()).and_then(|rest| rest.strip_suffix(last.as_str()));
                let after = |rest, piece: &String| str::split_once(rest, piece.as_str()).map(|(_, rest)| rest);
                inside.and_then(|inside| between.iter().try_fold(inside, after)).is_some()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Glob;

    #[test]
    fn a_glob_matches_the_whole_text() {
        let matches =
            |glob: &str, text: &str| Glob::from_iter(glob.split('*').map(String::from)).matches(text.as_bytes());
        for (glob, text) in [("*", ""), ("a", "a"), ("a*", "ab"), ("*b", "ab"), ("a*b*c", "a.b.b.c"), ("a**c", "ac")] {
            assert!(matches(glob, text), "{glob} {text}");
        }
        for (glob, text) in [("", "a"), ("a", "ab"), ("a*a", "a"), ("a*b*c", "a.c"), ("*b*a*", "ab"), ("a.c", "abc")] {
            assert!(!matches(glob, text), "{glob} {text}");
        }
    }
}
