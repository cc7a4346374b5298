//! [`Authenticator`]: from a connection's credentials to the user that it acts for.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use parking_lot::Mutex;
use subtle::ConstantTimeEq;
use xxhash_rust::xxh3::xxh3_64;

use super::attempts::{Attempt, Attempts, Source, Standing};
use super::inquiry::Asking;
use super::password::{self, Hasher, PASSWORD_BYTES_MAX, PasswordHash};
use super::{Access, Principal, outside};
use crate::catalog::Catalog;
use crate::model::identity::Identity;
use crate::model::message::Protocol;
use crate::model::sources::{Objection, SignInAttempt, SignInSources};
use crate::model::spec::NAME_BYTES_MAX;
use crate::model::throttle::Throttle;
use crate::system::local::LocalNode;

/// Who gets in without an account while no user exists.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Anonymous {
    Nobody,
    /// Programs on this machine, but no web page from elsewhere that a browser here has open.
    #[default]
    Local,
    Anyone,
}

/// What a listener knows of a connection before the client has said anything.
#[derive(Clone, Debug, Default)]
pub struct ListenerInfo {
    pub anonymous: Anonymous,
    /// The user that the client's certificate names, if that was verified and may be used to sign in.
    pub certified: Option<String>,
    /// The limit on connections that this one is over. The adapter tells the client so, and closes the connection.
    pub refusal: Option<&'static str>,
}

#[derive(Clone, Copy, Default)]
pub struct Credentials<'a> {
    /// A user's name, or an API key's id.
    pub username: Option<&'a str>,
    /// Without one, the certificate is used.
    pub password: Option<&'a [u8]>,
}

impl<'a> Credentials<'a> {
    /// From a [`super::Secret::token`], or from a JWT, which is a password without a name.
    pub fn from_token(token: &'a str) -> Self {
        let (id, secret) = token.split_once('.').filter(|(_, rest)| !rest.contains('.')).unwrap_or(("", token));
        Self { username: Some(id), password: Some(secret.as_bytes()) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SignInError {
    #[error("credentials are needed")]
    Missing,
    #[error("the user name or the password is wrong")]
    Wrong,
    #[error("too many sign-ins have failed; try again in a minute")]
    Barred,
}

/// As [`SignInError`], and tells a ban from wrong credentials.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SignInRefusal {
    #[error(transparent)]
    Credentials(#[from] SignInError),
    /// Only a client whose credentials are right is told so.
    #[error("the client is banned")]
    Banned,
}

impl From<SignInRefusal> for SignInError {
    fn from(refusal: SignInRefusal) -> Self {
        if let SignInRefusal::Credentials(error) = refusal { error } else { Self::Wrong }
    }
}

/// Whether the `host[:port]` of a URL can only mean this machine. Any other name could be made to resolve to it.
pub fn is_local_host(authority: &str) -> bool {
    let host = match authority.rsplit_once(':') {
        Some((host, port)) if port.bytes().all(|byte| byte.is_ascii_digit()) => host,
        _ => authority,
    };
    let address = host.trim_start_matches('[').trim_end_matches(']').parse::<IpAddr>();
    let name = host.strip_suffix('.').unwrap_or(host).to_ascii_lowercase();
    address.is_ok_and(|address| address.is_loopback()) || name == "localhost" || name.ends_with(".localhost")
}

pub(crate) struct Authenticator {
    local: Arc<LocalNode>,
    catalog: Arc<Catalog>,
    attempts: Mutex<Attempts>,
    outcomes: Mutex<BTreeMap<&'static str, u64>>,
    refusals: Mutex<BTreeMap<&'static str, u64>>,
}

impl Authenticator {
    pub(crate) fn new(local: Arc<LocalNode>, catalog: Arc<Catalog>) -> Self {
        Self { local, catalog, attempts: Mutex::default(), outcomes: Mutex::default(), refusals: Mutex::default() }
    }

    pub(crate) async fn sign_in(
        &self,
        listener: ListenerInfo,
        credentials: Credentials<'_>,
        client_id: &str,
        protocol: Protocol,
        peer: SocketAddr,
    ) -> Result<Access, SignInRefusal> {
        static LOG: Throttle = Throttle::new();
        let mut objection = None;
        let outcome = match self.sources_for(&listener, credentials, protocol) {
            None => self.identify(listener, credentials, peer).await,
            Some(sources) => {
                // As in EMQX, where a service may take the name on trust because a certificate gave it.
                let username = listener.certified.as_deref().or(credentials.username).unwrap_or_default();
                let password = credentials.password.unwrap_or_default();
                let attempt = SignInAttempt { username, password, client_id, peer, now: self.local.now() };
                let asked = Box::pin(self.ask(&sources, &attempt)).await;
                objection = asked.as_ref().err().copied();
                match self.count(asked) {
                    // It takes as long as a stored user's wrong password, and counts against the address as one does.
                    Err(Objection::Unknown) => self.identify(listener, credentials, peer).await,
                    asked => asked.map_err(|_| SignInError::Wrong),
                }
            }
        };
        let refusal = match outcome {
            Ok(access) => {
                let (name, username) = (Some(client_id.into()), credentials.username.map(String::from));
                let identity = Identity { name, username, peer: Some(peer), ..Identity::new(protocol) };
                if !access.is_banned(&self.catalog.read(), &identity, self.local.now()) {
                    return Ok(self.with_authorizer(access, client_id, peer));
                }
                SignInRefusal::Banned
            }
            // Every RESP connection and every browser begins without credentials.
            Err(SignInError::Missing) => return Err(SignInError::Missing.into()),
            Err(error) => error.into(),
        };
        let reason = match refusal {
            SignInRefusal::Banned => "banned",
            SignInRefusal::Credentials(SignInError::Barred) => "too_many_attempts",
            SignInRefusal::Credentials(_) => objection.map_or("wrong_password", Objection::name),
        };
        metrics::counter!("triq_sign_in_failures_total", "protocol" => protocol.name()).increment(1);
        metrics::counter!("triq_sign_in_refusals_total", "reason" => reason).increment(1);
        *self.refusals.lock().entry(reason).or_default() += 1;
        if let Some(held_back) = LOG.allow(self.local.now()) {
            // A name that is nobody's may be a password that was typed in the wrong place.
            let user = credentials.username.filter(|name| self.catalog.read().user(name).is_some());
            tracing::warn!(%peer, protocol = protocol.name(), user, reason, held_back, "sign_in_failed: {refusal}");
        }
        Err(refusal)
    }

    /// `access` is new, so nothing else refers to it yet.
    fn with_authorizer(&self, mut access: Access, client_id: &str, peer: SocketAddr) -> Access {
        if !access.is_unlimited()
            && let Access::User(principal) = &mut access
            && let Some(Principal { account, asking, .. }) = Arc::get_mut(principal)
        {
            let (own, definitions) = (account.pass.as_ref().and_then(|pass| pass.authorizer()), self.catalog.read());
            if let Some(authorizer) = own.or(definitions.sign_in_sources().authorizer()) {
                *asking = Asking::now(authorizer, [&account.user.name, client_id], peer, self.local.clock());
            }
        }
        access
    }

    /// `None` if the credentials are for a stored user to answer to, whose password no source may be shown.
    fn sources_for(
        &self,
        listener: &ListenerInfo,
        Credentials { username, password }: Credentials<'_>,
        protocol: Protocol,
    ) -> Option<SignInSources> {
        let (definitions, name) = (self.catalog.read(), username.unwrap_or_default());
        let (sources, accounts) = (definitions.sign_in_sources(), definitions.accounts());
        let is_certified_user = listener.certified.as_ref().is_some_and(|name| accounts.named(name).is_some());
        // Only MQTT has a use for a name or a client id alone.
        let is_complete = password.is_some_and(|it| !it.is_empty()) || protocol == Protocol::Mqtt && !is_certified_user;
        let is_theirs = !sources.is_empty() && accounts.named(name).is_none() && accounts.with_key(name).is_none();
        (is_complete && is_theirs).then(|| sources.clone())
    }

    async fn ask(&self, sources: &SignInSources, attempt: &SignInAttempt<'_>) -> Result<Access, Objection> {
        let user = outside::ask(sources, attempt).await?;
        let account = outside::account(&self.catalog.read(), user, attempt)?;
        Ok(Access::User(Arc::new(Principal::of(&Arc::new(account), None))))
    }

    /// A stored user's sign-in does not run out, so there is nothing to renew.
    pub(crate) async fn renew(&self, access: &Access, secret: &[u8]) -> Result<(), SignInError> {
        let Access::User(principal) = access else { return Ok(()) };
        let Some(pass) = &principal.account.pass else { return Ok(()) };
        let sources = self.catalog.read().sign_in_sources().clone();
        self.count(pass.renew(&principal.account, &sources, secret, self.local.now()).await)
            .map_err(|_| SignInError::Wrong)
    }

    fn count<T>(&self, asked: Result<T, Objection>) -> Result<T, Objection> {
        let outcome = asked.as_ref().map_or_else(|objection| objection.name(), |_| "admitted");
        metrics::counter!("triq_outside_sign_ins_total", "outcome" => outcome).increment(1);
        *self.outcomes.lock().entry(outcome).or_default() += 1;
        asked
    }

    pub(crate) fn outcomes(&self) -> BTreeMap<&'static str, u64> {
        self.outcomes.lock().clone()
    }

    pub(crate) fn refusals(&self) -> BTreeMap<&'static str, u64> {
        self.refusals.lock().clone()
    }

    async fn identify(
        &self,
        listener: ListenerInfo,
        credentials: Credentials<'_>,
        peer: SocketAddr,
    ) -> Result<Access, SignInError> {
        let now = self.local.now();
        let (name, password) =
            (credentials.username.unwrap_or_default(), credentials.password.filter(|it| !it.is_empty()));
        let (principal, hash) = {
            let definitions = self.catalog.read();
            let accounts = definitions.accounts();
            match (password, accounts.named(name), accounts.with_key(name)) {
                _ if definitions.is_open() => return admit_anonymous(listener.anonymous, peer),
                (None, ..) => {
                    let certified = listener.certified.ok_or(SignInError::Missing)?;
                    let account = accounts.named(&certified).filter(|_| name.is_empty() || name == certified);
                    return Ok(Access::User(Arc::new(Principal::of(account.ok_or(SignInError::Wrong)?, None))));
                }
                (_, Some(account), _) => (Some(Principal::of(account, None)), account.user.password.clone()),
                (_, _, Some((account, key))) if !key.has_expired(now) => {
                    (Some(Principal::of(account, Some(key))), Some(key.secret.clone()))
                }
                _ => (None, None),
            }
        };
        let password = password.filter(|it| it.len() <= PASSWORD_BYTES_MAX && name.len() <= NAME_BYTES_MAX);
        self.verify(name, password.ok_or(SignInError::Wrong)?, hash, principal.as_ref(), peer).await?;
        principal.map(|principal| Access::User(Arc::new(principal))).ok_or(SignInError::Wrong)
    }

    async fn verify(
        &self,
        name: &str,
        password: &[u8],
        hash: Option<PasswordHash>,
        principal: Option<&Principal>,
        peer: SocketAddr,
    ) -> Result<(), SignInError> {
        let attempts = &self.attempts;
        let fingerprint = password::fingerprint(hash.as_ref(), password);
        let attempt =
            Attempt { source: Source::of(Some(peer.ip())), name: xxh3_64(name.as_bytes()), password: fingerprint };
        let verified = principal.map(|principal| &principal.account.verified);
        let without_hashing = || {
            let is_right = match &hash {
                Some(hash) if !hash.is_slow() => Some(hash.matches(password)),
                _ => verified.and_then(|it| *it.lock()).filter(|it| it.ct_eq(&fingerprint).into()).map(|_| true),
            };
            let (mut attempts, now) = (attempts.lock(), self.local.steady().now().time);
            let error = match (attempts.standing(&attempt, now), is_right) {
                (Standing::NameBarred, _) => return Some(Err(SignInError::Barred)),
                (Standing::KnownWrong, _) => return Some(Err(SignInError::Wrong)),
                (_, Some(true)) => return Some(Ok(())),
                (Standing::Unknown, None) => return None,
                (Standing::Unknown, Some(false)) => SignInError::Wrong,
                // Names that are nobody's must not use up what keeps its other users signing in.
                (Standing::SourceBarred, _) if hash.is_none() => return Some(Err(SignInError::Barred)),
                (Standing::SourceBarred, _) => SignInError::Barred,
            };
            attempts.failed(&attempt, now);
            Some(Err(error))
        };
        if let Some(outcome) = without_hashing() {
            return outcome;
        }
        let hasher = Hasher::wait().await;
        // Those before it in the line may have settled it.
        if let Some(outcome) = without_hashing() {
            return outcome;
        }
        let (_hasher, is_right) = hasher.verify(hash.clone(), password.into()).await.ok_or(SignInError::Wrong)?;
        match verified.filter(|_| is_right) {
            Some(verified) => *verified.lock() = Some(fingerprint),
            None => attempts.lock().failed(&attempt, self.local.steady().now().time),
        }
        is_right.then_some(()).ok_or(SignInError::Wrong)
    }
}

fn admit_anonymous(anonymous: Anonymous, peer: SocketAddr) -> Result<Access, SignInError> {
    match anonymous {
        // Behind a proxy, a listener on loopback has clients that are not.
        Anonymous::Local if peer.ip().to_canonical().is_loopback() => Ok(Access::Anonymous),
        Anonymous::Anyone => Ok(Access::Anonymous),
        Anonymous::Local | Anonymous::Nobody => Err(SignInError::Missing),
    }
}

#[cfg(test)]
mod tests {
    use super::is_local_host;

    #[test]
    fn only_names_of_this_machine_are_local() {
        for local in
            ["localhost", "LOCALHOST:18083", "a.localhost:1", "localhost.", "127.0.0.1:80", "[::1]", "[::1]:80"]
        {
            assert!(is_local_host(local), "{local}");
        }
        for foreign in ["", "null", "localhost.example.com", "127.0.0.1.example.com:80", "192.0.2.1", "notlocalhost"] {
            assert!(!is_local_host(foreign), "{foreign}");
        }
    }
}
