//! [`Pass`]: asking the sources of sign-ins about a client, and making an account of what they say.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use parking_lot::Mutex;

use super::accounts::Account;
use super::granted::{Scopes, TopicRules};
use super::rights::{Rights, Values};
use super::user::{Permission, User};
use crate::catalog::definitions::Definitions;
use crate::model::authorizer::SharedAuthorizer;
use crate::model::identity::DEFAULT_VHOST;
use crate::model::sources::{Grant, Objection, OutsideUser, SignInAttempt, SignInSources, Verdict};
use crate::model::spec::NAME_BYTES_MAX;
use crate::model::time::Timestamp;

const TOKEN_BYTES_MAX: usize = 16 << 10;

/// What an account that is not stored rests on.
pub(super) struct Pass {
    expires_at: Mutex<Option<Timestamp>>,
    /// The rest is kept to judge a renewal.
    username: Box<str>,
    client_id: Box<str>,
    peer: SocketAddr,
    grant: Grant,
}

pub(super) async fn ask(sources: &SignInSources, attempt: &SignInAttempt<'_>) -> Result<OutsideUser, Objection> {
    if attempt.username.len().max(attempt.password.len()) > TOKEN_BYTES_MAX {
        return Err(Objection::BadToken);
    }
    let mut first = None;
    for source in sources.iter() {
        match source.decide(attempt).await {
            Verdict::Admit(user) if user.expires_at.is_some_and(|at| at <= attempt.now) => {
                return Err(Objection::Expired);
            }
            Verdict::Admit(user) => return Ok(user),
            Verdict::Refuse(objection) => return Err(objection),
            Verdict::Pass(objection) => first = first.or(objection),
        }
    }
    Err(first.unwrap_or(Objection::Unknown))
}

pub(super) fn account(
    definitions: &Definitions,
    OutsideUser { name, role, tags, grant, expires_at }: OutsideUser,
    attempt: &SignInAttempt<'_>,
) -> Result<Account, Objection> {
    // With a stored user's name it would have that user's sessions.
    let is_plain = (1..=NAME_BYTES_MAX).contains(&name.len()) && !name.contains(char::is_control);
    if !is_plain || definitions.user(&name).is_some() {
        return Err(Objection::BadName);
    }
    let username = if attempt.password.is_empty() { &name } else { attempt.username };
    let in_default = |rights| BTreeMap::from([(DEFAULT_VHOST.to_owned(), rights)]);
    let rights = match &grant {
        Grant::Everything => {
            let [configure, write, read] = [".*"; 3].map(String::from);
            let all = Permission { configure, write, read, ..Permission::default() };
            in_default(Rights::new(&all, &name, DEFAULT_VHOST, None))
        }
        Grant::Topics(rules) => {
            let values = Values { username, vhost: DEFAULT_VHOST, client_id: Some(attempt.client_id) };
            in_default(Rights::Topics(TopicRules::new(rules, values)))
        }
        Grant::Scopes(scopes) => {
            let within = |vhost: &str| Scopes::within(scopes, vhost).map(|it| (vhost.to_owned(), Rights::Scopes(it)));
            definitions.vhosts().filter_map(within).collect()
        }
        Grant::Asked(_) => BTreeMap::new(),
    };
    let (username, client_id) = (username.into(), attempt.client_id.into());
    let pass = Pass { expires_at: Mutex::new(expires_at), username, client_id, peer: attempt.peer, grant };
    let (peek, peek_patterns) = Default::default();
    Ok(Account {
        user: User::new(&name, role),
        tags,
        peek,
        peek_patterns,
        rights,
        verified: Mutex::default(),
        pass: Some(Box::new(pass)),
    })
}

impl Pass {
    /// The one that decides all its rights, if one does.
    pub(super) fn authorizer(&self) -> Option<&SharedAuthorizer> {
        if let Grant::Asked(authorizer) = &self.grant { Some(authorizer) } else { None }
    }

    pub(super) fn has_expired(&self, now: Timestamp) -> bool {
        self.expires_at.lock().is_some_and(|at| at <= now)
    }

    /// Bindings and consumers were checked against the rights that it has, so a new secret must give the same.
    pub(super) async fn renew(
        &self,
        account: &Account,
        sources: &SignInSources,
        password: &[u8],
        now: Timestamp,
    ) -> Result<(), Objection> {
        let attempt =
            SignInAttempt { username: &self.username, password, client_id: &self.client_id, peer: self.peer, now };
        let new = ask(sources, &attempt).await?;
        if (&new.name, new.role, &new.tags, &new.grant)
            != (&account.user.name, account.user.role, &account.tags, &self.grant)
        {
            return Err(Objection::WrongClaim);
        }
        *self.expires_at.lock() = new.expires_at;
        Ok(())
    }
}
