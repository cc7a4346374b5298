//! [`PasswordHash`]: all that is kept of a password or a key's secret.

use std::fmt;
use std::sync::LazyLock;

use argon2::{Argon2, PasswordHasher, PasswordVerifier};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256, Sha512};
use subtle::ConstantTimeEq;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::foreign_hash::ForeignHash;
use crate::model::spec::SpecError;

pub(super) const PASSWORD_BYTES_MAX: usize = 1024;
const SALT_BYTES: usize = 4;
/// An imported Argon2 hash states its own cost, and every sign-in would pay it.
const ARGON2_KIB_PASSES_MAX: u64 = 1 << 20;

/// Each hash takes 19 MiB and a core for some 20 ms, and clients must not be able to take all of either.
static HASHERS: LazyLock<Semaphore> = LazyLock::new(|| {
    Semaphore::new(std::thread::available_parallelism().map_or(1, |cores| cores.get() / 2).clamp(1, 4))
});

pub(super) type Fingerprint = [u8; 32];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Algorithm {
    /// In the PHC string format. The next three are Base64 of a four-byte salt, then the digest of salt and password.
    Argon2,
    Sha256,
    Sha512,
    Md5,
    /// See [`ForeignHash`].
    Foreign,
}

/// As a definitions file names them.
const ALGORITHMS: [(Algorithm, &str); 5] = [
    (Algorithm::Argon2, "argon2id"),
    (Algorithm::Sha256, "rabbit_password_hashing_sha256"),
    (Algorithm::Sha512, "rabbit_password_hashing_sha512"),
    (Algorithm::Md5, "rabbit_password_hashing_md5"),
    (Algorithm::Foreign, "triq_imported"),
];

impl Algorithm {
    fn digest(self, salt: &[u8], password: &[u8]) -> Vec<u8> {
        let salted = [salt, password].concat();
        match self {
            Self::Sha512 => Sha512::digest(salted).to_vec(),
            Self::Md5 => md5::Md5::digest(salted).to_vec(),
            Self::Sha256 | Self::Argon2 | Self::Foreign => Sha256::digest(salted).to_vec(),
        }
    }
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PasswordHash {
    algorithm: Algorithm,
    hash: String,
}

impl fmt::Debug for PasswordHash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PasswordHash({:?})", self.algorithm)
    }
}

pub(super) fn random<const N: usize>() -> Result<[u8; N], SpecError> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| SpecError::new("password", format_args!("no randomness: {error}")))?;
    Ok(bytes)
}

/// A place among the few that may hash at once.
pub(super) struct Hasher(SemaphorePermit<'static>);

impl Hasher {
    pub(super) async fn wait() -> Self {
        Self(HASHERS.acquire().await.expect("it is never closed"))
    }

    /// The place is kept until the work ends, even if its caller has gone.
    async fn run<T: Send + 'static>(self, work: impl FnOnce() -> T + Send + 'static) -> Option<(Self, T)> {
        tokio::task::spawn_blocking(move || (work(), self.0)).await.ok().map(|(done, place)| (Self(place), done))
    }

    /// Without a hash it takes as long to say no, so that timing does not tell which names exist.
    pub(super) async fn verify(self, hash: Option<PasswordHash>, password: Vec<u8>) -> Option<(Self, bool)> {
        self.run(move || match hash {
            Some(hash) => hash.matches(&password),
            None => Argon2::default().hash_password_with_salt(&password, &[0; 16]).is_ok_and(|_| false),
        })
        .await
    }
}

impl PasswordHash {
    pub async fn of(password: &str) -> Result<Self, SpecError> {
        if !(1..=PASSWORD_BYTES_MAX).contains(&password.len()) {
            return Err(SpecError::new("password", format_args!("must be 1 to {PASSWORD_BYTES_MAX} bytes long")));
        }
        let (password, salt) = (password.to_owned(), random::<16>()?);
        let hash = move || Argon2::default().hash_password_with_salt(password.as_bytes(), &salt).ok();
        let hash = Hasher::wait().await.run(hash).await.and_then(|(_, hash)| hash);
        let hash = hash.ok_or_else(|| SpecError::new("password", "could not be hashed"))?.to_string();
        Ok(Self { algorithm: Algorithm::Argon2, hash })
    }

    /// For a secret that is too long and random to be guessed, and so needs no slow hash.
    pub(super) fn of_random(secret: &str) -> Result<Self, SpecError> {
        let (algorithm, salt) = (Algorithm::Sha256, random::<SALT_BYTES>()?);
        Ok(Self {
            algorithm,
            hash: BASE64_STANDARD.encode([&salt[..], &algorithm.digest(&salt, secret.as_bytes())].concat()),
        })
    }

    /// From a definitions file. One that names no algorithm means SHA-256.
    pub fn imported(algorithm: Option<&str>, hash: &str) -> Result<Self, SpecError> {
        let named = |name: &str| ALGORITHMS.iter().find(|(_, known)| *known == name).map(|(algorithm, _)| *algorithm);
        let algorithm = algorithm.map_or(Some(Algorithm::Sha256), named);
        let algorithm = algorithm.ok_or_else(|| SpecError::new("hashing_algorithm", "is not one that triq knows"))?;
        let is_valid = match algorithm {
            Algorithm::Argon2 => {
                let cost = argon2::PasswordHash::new(hash).ok().and_then(|hash| argon2::Params::try_from(&hash).ok());
                cost.is_some_and(|cost| u64::from(cost.m_cost()) * u64::from(cost.t_cost()) <= ARGON2_KIB_PASSES_MAX)
            }
            Algorithm::Foreign => ForeignHash::read(hash).is_some(),
            _ => BASE64_STANDARD.decode(hash).is_ok_and(|it| it.len() == SALT_BYTES + algorithm.digest(b"", b"").len()),
        };
        let invalid = || SpecError::new("password_hash", "is not a usable hash of that algorithm");
        is_valid.then(|| Self { algorithm, hash: hash.into() }).ok_or_else(invalid)
    }

    /// What [`Self::imported`] takes.
    pub fn exported(&self) -> (&'static str, &str) {
        (ALGORITHMS.iter().find(|(algorithm, _)| *algorithm == self.algorithm).map_or("", |(_, name)| name), &self.hash)
    }

    pub async fn is_of(&self, password: &str) -> bool {
        Hasher::wait().await.verify(Some(self.clone()), password.into()).await.is_some_and(|(_, matches)| matches)
    }

    pub(super) fn is_slow(&self) -> bool {
        self.algorithm == Algorithm::Argon2 || self.foreign().is_some_and(|hash| hash.is_slow())
    }

    fn foreign(&self) -> Option<ForeignHash<'_>> {
        (self.algorithm == Algorithm::Foreign).then(|| ForeignHash::read(&self.hash))?
    }

    pub(super) fn matches(&self, password: &[u8]) -> bool {
        match self.algorithm {
            Algorithm::Argon2 => return Argon2::default().verify_password(password, self.hash.as_str()).is_ok(),
            Algorithm::Foreign => return self.foreign().is_some_and(|hash| hash.matches(password)),
            Algorithm::Sha256 | Algorithm::Sha512 | Algorithm::Md5 => {}
        }
        let stored = BASE64_STANDARD.decode(&self.hash).unwrap_or_default();
        stored
            .split_at_checked(SALT_BYTES)
            .is_some_and(|(salt, digest)| digest.ct_eq(&self.algorithm.digest(salt, password)).into())
    }
}

/// Recognises an attempt that has been made before against the same hash. It is only ever held in memory.
pub(super) fn fingerprint(hash: Option<&PasswordHash>, password: &[u8]) -> Fingerprint {
    Sha256::new()
        .chain_update(hash.map_or("", |it| &it.hash))
        .chain_update([0])
        .chain_update(password)
        .finalize()
        .into()
}
